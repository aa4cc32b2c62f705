"""HTCondor's wire format, in the clear. Import it, or run it inside a host with `Host.raw`."""

import io
import json
import socket
import struct

UPDATE_STARTD_AD, QUERY_STARTD_ADS, UPDATE_STARTD_AD_WITH_ACK, MERGE_STARTD_AD = 0, 5, 60, 73


def number(value):
    return struct.pack(">q", value)


def ad(*lines):
    return number(len(lines)) + b"".join(line.encode() + b"\0" for line in lines) + b"\0\0"


def slot(name, *lines):
    return ad('MyType = "Machine"', f'Name = "{name}"', 'MyAddress = "<10.77.0.250:20000>"', *lines)


class Expression(str):
    """A value that `pack` writes without quotes."""


def assignments(attributes):
    return [f"{name} = {value if isinstance(value, Expression) else json.dumps(value)}" for name, value in attributes.items()]


def pack(attributes):
    """An ad, from a dict."""
    return ad(*assignments(attributes))


def sinful(ips, port):
    """A daemon's address."""
    hosts = [f"[{ip}]" if ":" in ip else ip for ip in ips]
    return f"<{hosts[0]}:{port}?addrs={'+'.join(f'{host}-{port}'.replace(':', '-') for host in hosts)}>"


def packet(body):
    return struct.pack(">BI", 1, len(body)) + body


def message(command, body=b""):
    return packet(number(command) + body)


class Incoming:
    """The next message on a socket, to be read field by field."""

    def __init__(self, link):
        body, last = b"", False
        while not last:
            last, length = struct.unpack(">BI", self._exactly(link, 5))
            body += self._exactly(link, length)
        self._body = io.BytesIO(body)

    @staticmethod
    def _exactly(link, length):
        data = b""
        while len(data) < length:
            if not (more := link.recv(length - len(data))):
                raise ConnectionResetError("the peer closed the connection")
            data += more
        return data

    def number(self):
        return struct.unpack(">q", self._body.read(8))[0]

    def string(self):
        return b"".join(iter(lambda: self._body.read(1) or b"\0", b"\0")).decode()

    def ad(self):
        """A dict. Whatever is not a plain value is an `Expression`."""
        attributes = {}
        for _ in range(self.number()):
            name, text = map(str.strip, self.string().split("=", 1))
            try:
                attributes[name] = json.loads(text)
            except ValueError:
                attributes[name] = Expression(text)
        self.string(), self.string()  # MyType and TargetType
        return attributes


def connect(port, receive_buffer=None):
    link = socket.socket()
    link.settimeout(30)
    if receive_buffer:
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    link.connect(("cm.pool.example", port))
    return link
