"""A manager driven by bare commands, which take a millisecond where a stock tool takes a hundred."""

import math
import re

from cedar import UPDATE_STARTD_AD, Expression, Incoming, message, number, pack
from pool import OPEN, ToolError, until

# The manager's `security`: bare commands carry no identity.
TRUSTING = OPEN + "ALLOW_WRITE = *\nALLOW_ADMINISTRATOR = *\n"

# After the cycle that comes with starting, only `reschedule` brings any matching.
ON_COMMAND = """
NEGOTIATOR_INTERVAL = 3600
NEGOTIATOR_MIN_INTERVAL = 0
NEGOTIATOR_CYCLE_DELAY = 0
NEGOTIATOR_UPDATE_AFTER_CYCLE = true
EYRIE_NEGOTIATE_ON_CHANGE = false
"""

# Nothing listens here.
NOWHERE = "<10.77.0.250:20000>"

UPDATE_SUBMITTOR_AD, SHARED_PORT_CONNECT, RESCHEDULE = 11, 75, 421
SET_PRIORITYFACTOR, SET_CEILING, SET_FLOOR = 459, 525, 530
QUERIES = {"Machine": 5, "Submitter": 12, "Negotiator": 50}


def free_slot(name, **attributes):
    """A slot ad with all that a negotiator needs."""
    address = attributes.get("MyAddress", NOWHERE)
    return {"MyType": "Machine", "Name": name, "MyAddress": address, "StartdIpAddr": address, "State": "Unclaimed",
            "Activity": "Idle", "Cpus": 1, "Memory": 1024, "Disk": 1024, "SlotWeight": Expression("Cpus"),
            "Requirements": True, "Rank": 0, "CurrentRank": 0.0, **attributes}


def claimed_by(user):
    """What a claim changes in a slot ad."""
    owner = user.split("@")[0].split(".")[-1] + "@" + user.split("@")[1]
    return {"State": "Claimed", "Activity": "Busy", "RemoteUser": owner, "RemoteOwner": owner,
            **({"AccountingGroup": user} if user != owner else {})}


class Console:
    def __init__(self, desk, manager):
        """Waits for the manager's collector. Commands come from the host `desk`."""
        self.desk, self.manager = desk, manager
        self._claims = 0
        until(lambda: self.ads("Negotiator") is not None, pause=0.05)
        self._updates = self._dial()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._updates.close()

    def _dial(self, address=None):
        self.desk.pool.check_alive()
        link = self.desk.socket()
        link.settimeout(30)
        port = int(re.search(r":(\d+)", address)[1]) if address else self.desk.pool.port
        link.connect((self.manager.ip, port))
        if name := re.search(r"sock=([^&>]+)", address or ""):
            link.sendall(message(SHARED_PORT_CONNECT, name[1].encode() + b"\0console\0" + number(-1) + number(0)))
        return link

    # The collector

    def ads(self, kind):
        try:
            with self._dial() as link:
                link.sendall(message(QUERIES[kind], pack({"MyType": "Query", "TargetType": kind, "Requirements": True})))
                reply = Incoming(link)
        except ConnectionError as error:
            raise ToolError(f"{self.manager.name}: {error}") from None
        return [reply.ad() for _ in iter(reply.number, 0)]

    def advertise_slots(self, slots):
        """Each gets a new claim id, or one for each core if it has a consumption policy."""
        for slot in slots:
            claims = [self._new_claim(slot) for _ in range(slot["Cpus"] if "ConsumptionCpus" in slot else 1)]
            private = {"MyType": "Machine", "Name": slot["Name"], "MyAddress": slot["MyAddress"], "ClaimId": claims[0]}
            if len(claims) > 1:
                private["ClaimIdList"] = " ".join(claims)
            self._updates.sendall(message(UPDATE_STARTD_AD, pack(slot) + pack(private)))

    def _new_claim(self, slot):
        self._claims += 1
        return f"{slot['MyAddress']}#1#{self._claims}#secret"

    def advertise_submitters(self, schedd):
        for submitter in schedd.submitter_ads():
            self._updates.sendall(message(UPDATE_SUBMITTOR_AD, pack(submitter)))

    def publish(self, slots, schedds):
        """Add to the collector, and wait until it holds everything."""
        before = len(self.ads("Machine"))
        self.advertise_slots(slots)
        for schedd in schedds:
            self.advertise_submitters(schedd)
        expected = before + len(slots), sum(len(schedd.submitter_ads()) for schedd in schedds)
        until(lambda: (len(self.ads("Machine")), len(self.ads("Submitter"))), expected, pause=0.05)

    # The negotiator, which needs NEGOTIATOR_UPDATE_AFTER_CYCLE

    def cycle(self, figure, age=0):
        """A figure of the last cycle, or of an earlier one."""
        ads = self.ads("Negotiator")
        return ads[0].get(f"LastNegotiationCycle{figure}{age}") if ads else None

    def await_first_cycle(self):
        until(lambda: self.cycle("End"), pause=0.05)

    def negotiate(self, slots, schedds):
        """Show an ON_COMMAND manager a pool, run one cycle with the schedds, and wait for its matches to arrive."""
        # Stock takes RemoteGroupQuota from the cycle before, so that one has the slots too.
        for age, news in enumerate([(slots, []), ([], schedds)]):
            self.publish(*news)
            self.reschedule()
            until(lambda age=age: self.cycle("TotalSlots", age), len(slots), pause=0.05)
        until(lambda: sum(len(schedd.matches) for schedd in schedds), self.cycle("Matches"), pause=0.05)
        assert not self.cycle("SubmittersFailed")
        assert self.cycle("TotalSlots", age=2) == 0, "there was a cycle too many"

    def _command(self, command, body=b""):
        [negotiator] = self.ads("Negotiator")
        with self._dial(negotiator["MyAddress"]) as link:
            link.sendall(message(command, body))
            while link.recv(4096):  # it closes when it has acted
                pass

    def reschedule(self):
        self._command(RESCHEDULE)

    def set_factor(self, user, factor):
        fraction, exponent = math.frexp(factor)
        self._command(SET_PRIORITYFACTOR, user.encode() + b"\0" + number(int(fraction * (2**31 - 1))) + number(exponent))

    def set_floor(self, user, floor):
        self._command(SET_FLOOR, user.encode() + b"\0" + number(floor))

    def set_ceiling(self, user, ceiling):
        self._command(SET_CEILING, user.encode() + b"\0" + number(ceiling))
