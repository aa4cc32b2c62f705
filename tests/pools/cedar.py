"""Bare HTCondor commands, for what no stock tool would send. A test runs this inside a host with `Host.raw`."""

import socket
import struct

UPDATE_STARTD_AD, QUERY_STARTD_ADS, UPDATE_STARTD_AD_WITH_ACK, MERGE_STARTD_AD = 0, 5, 60, 73


def number(value):
    return struct.pack(">q", value)


def ad(*lines):
    return number(len(lines)) + b"".join(line.encode() + b"\0" for line in lines) + b"\0\0"


def slot(name, *lines):
    return ad('MyType = "Machine"', f'Name = "{name}"', 'MyAddress = "<10.77.0.250:20000>"', *lines)


def message(command, body):
    return struct.pack(">BI", 1, len(body) + 8) + number(command) + body


def connect(port, receive_buffer=None):
    link = socket.socket()
    link.settimeout(30)
    if receive_buffer:
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    link.connect(("cm.pool.example", port))
    return link
