"""A schedd that only negotiates: it asks for slots, notes what it is given, and claims nothing."""

import contextlib
import socket
import threading
from dataclasses import dataclass

from cedar import Incoming, message, pack, packet, sinful

DC_AUTHENTICATE, NEGOTIATE, SEND_RESOURCE_REQUEST_LIST, JOB_INFO, NO_MORE_JOBS = 60010, 416, 518, 419, 418
PERMISSION_AND_AD, REJECTED_WITH_REASON, END_NEGOTIATE = 472, 476, 425
VERSION = "$CondorVersion: 23.9.6 2024-08-08 $"

JOB = {"Requirements": True, "Rank": 0, "RequestCpus": 1, "RequestMemory": 1, "RequestDisk": 1}


@dataclass
class Request:
    """A cluster of like jobs."""
    user: str
    idle: int
    job: dict


@dataclass
class Match:
    user: str
    job: dict
    slot: dict


class ScriptedSchedd:
    def __init__(self, host, name="scripted", ips=(), running=()):
        """Listens on `host`, at its usual address or at `ips`. `running` has a (user, weight) for each job that already holds a slot."""
        self.name, self.running = name, running
        self.requests, self.matches = [], []
        self.lists_sent = 0
        self.awake = threading.Event()  # clear it, and the schedd hangs halfway through its next list
        self.awake.set()
        self._listener = host.socket(socket.AF_INET6 if ips else socket.AF_INET)
        self._listener.bind(("", 0))
        self._listener.listen()
        self.address = sinful(ips or [host.ip], self._listener.getsockname()[1])
        self._sockets = [self._listener]
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.awake.set()
        for link in self._sockets:
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
            link.close()

    def submit(self, user, count=1, **attributes):
        self.requests.append(Request(user, count, JOB | attributes))

    def submitter_ads(self):
        ads = []
        for user in sorted({request.user for request in self.requests} | {user for user, _ in self.running}):
            requests = [request for request in self.requests if request.user == user]
            weights = [weight for holder, weight in self.running if holder == user]
            ads.append({"MyType": "Submitter", "Name": user, "ScheddName": self.name, "SubmitterTag": "",
                        "MyAddress": self.address, "ScheddIpAddr": self.address, "CondorVersion": VERSION,
                        "IdleJobs": sum(request.idle for request in requests),
                        "WeightedIdleJobs": sum(request.idle * request.job["RequestCpus"] for request in requests),
                        "RunningJobs": len(weights), "WeightedRunningJobs": float(sum(weights))})
        return ads

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                link = self._listener.accept()[0]
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets.append(link)
                threading.Thread(target=self._serve, args=[link], daemon=True).start()

    def _serve(self, link):
        with contextlib.suppress(OSError):
            assert Incoming(link).number() == DC_AUTHENTICATE
            # NEGOTIATE is not among the session's commands, so no later connection tries to resume it.
            link.sendall(packet(pack({"Authentication": "NO", "Encryption": "NO", "Integrity": "NO", "Enact": "YES",
                                      "SessionDuration": "60", "RemoteVersion": VERSION}))
                         + packet(pack({"ReturnCode": "AUTHORIZED", "Sid": f"{self.address}:{len(self._sockets)}",
                                        "ValidCommands": "60011"})))
            header = Incoming(link)
            while True:
                self._round(link, header.ad()["Owner"])
                header = Incoming(link)
                assert header.number() == NEGOTIATE

    def _round(self, link, user):
        unsent = [cluster for cluster, request in enumerate(self.requests, 1) if request.user == user]
        while True:
            order = Incoming(link)
            command = order.number()
            if command == SEND_RESOURCE_REQUEST_LIST:
                if not self._send_list(link, unsent, order.number()):
                    return
            elif command == PERMISSION_AND_AD:
                _claim, slot = order.string(), order.ad()
                request = self.requests[slot["_condor_RESOURCE_CLUSTER"] - 1]
                request.idle -= not slot.get("Offline")
                self.matches.append(Match(user, request.job, slot))
            elif command == END_NEGOTIATE:
                return
            else:
                assert command == REJECTED_WITH_REASON, f"unexpected command {command}"

    def _send_list(self, link, unsent, most):
        """Says whether the round goes on, as it does unless the list is empty."""
        self.lists_sent += 1
        sent = 0
        while unsent and sent < most:
            cluster = unsent.pop(0)
            request = self.requests[cluster - 1]
            if request.idle > 0:
                link.sendall(message(JOB_INFO, pack({"ClusterId": cluster, "ProcId": 0, "AutoClusterId": cluster,
                                                     "_condor_RESOURCE_COUNT": request.idle, "WantMatchDiagnostics": 2,
                                                     **request.job})))
                sent += 1
        self.awake.wait()
        if sent < most:
            link.sendall(message(NO_MORE_JOBS))
        return sent > 0
