"""The negotiator among stock schedds that are strict, restarting, frozen or insistent."""

import os
import platform
import signal
from pathlib import Path

import pytest

from pool import machine, until

pytestmark = pytest.mark.negotiator

# With these, only a schedd's request starts a cycle.
ON_REQUEST = "NEGOTIATOR_INTERVAL = 3600\nNEGOTIATOR_UPDATE_AFTER_CYCLE = true\n"

TOKENS = """
SEC_DEFAULT_AUTHENTICATION = REQUIRED
SEC_DEFAULT_AUTHENTICATION_METHODS = FS, IDTOKENS
SEC_TOKEN_POOL_SIGNING_KEY_FILE = $(SEC_PASSWORD_DIRECTORY)/POOL
SEC_TOKEN_DIRECTORY = $(SEC_TOKEN_SYSTEM_DIRECTORY)
SEC_READ_AUTHENTICATION = OPTIONAL
ALLOW_READ = *
ALLOW_WRITE = *@pool.example
ALLOW_DAEMON = condor@*, root@pool.example
ALLOW_NEGOTIATOR = $(ALLOW_DAEMON)
ALLOW_ADMINISTRATOR = $(ALLOW_DAEMON)
"""

# Just enough of the protocol, in the clear, on a socket named `peer`.
PACKETS = r'''
import re, socket, struct, subprocess, time

def number(value):
    return struct.pack(">q", value)

def ad(*lines):
    return number(len(lines)) + b"".join(line.encode() + b"\0" for line in lines) + b"\0\0"

def send(body):
    peer.sendall(b"\1" + struct.pack(">I", len(body)) + body)

def receive():
    body, last = b"", False
    while not last:
        last, length = struct.unpack(">BI", peer.recv(5, socket.MSG_WAITALL))
        body += peer.recv(length, socket.MSG_WAITALL)
    return body
'''

# Asks for a cycle a hundred times. A stock schedd would space its own requests out.
STORM = r'''
host, port = re.match(r"<([\d.]+):(\d+)", ADDRESS).groups()
for result in range(100):
    with socket.create_connection((host, int(port)), timeout=15) as peer:
        if sock := re.search(r"sock=([^&>]+)", ADDRESS):
            send(number(75) + sock[1].encode() + b"\0storm\0" + number(-1) + number(0))
        send(number(421))
        assert peer.recv(1) == b""
    time.sleep(0.01)
'''

# Plays a schedd with one job, and reports what came with its first match.
WITNESS = r'''
listener = socket.create_server((IP, 0))
listener.settimeout(40)
address = f"<{IP}:{listener.getsockname()[1]}>"
subprocess.run(["condor_advertise", "UPDATE_SUBMITTOR_AD"], text=True, check=True, capture_output=True, input=f"""
MyType = "Submitter"
Name = "alice@pool.example"
ScheddName = "witness"
SubmitterTag = ""
MyAddress = "{address}"
ScheddIpAddr = "{address}"
CondorVersion = "$CondorVersion: 23.9.6 2024-08-08 $"
IdleJobs = 1""")
peer = listener.accept()[0]
receive()
send(ad('Authentication = "NO"', 'Encryption = "NO"', 'Integrity = "NO"', 'Enact = "YES"', 'SessionDuration = "60"',
        'RemoteVersion = "$CondorVersion: 23.9.6 2024-08-08 $"'))
send(ad('ReturnCode = "AUTHORIZED"', 'Sid = "witness:1"', 'ValidCommands = "416"'))
while not (message := receive()).startswith(number(472)):
    if message.startswith(number(518)):
        send(number(419) + ad("ClusterId = 1", "ProcId = 0", "AutoClusterId = 1", "Requirements = true",
                              "RequestCpus = 1", "RequestMemory = 1", "RequestDisk = 1"))
        send(number(418))
claim, rest = message[8:].split(b"\0", 1)
result = {"claim": claim.decode(), "lines": rest[8:].decode().split("\0")}
'''


def cycle(cm, name):
    """A figure of the last negotiation cycle."""
    ads = cm.ads("-negotiator")
    return ads[0].get(f"LastNegotiationCycle{name}0") if ads else None


def accounts(host, *attributes, source="-negotiator"):
    lines = host.run("condor_userprio", source, "-allusers", "-af", "Name", *attributes).splitlines()
    return {name.split("@")[0]: [round(float(value)) for value in values]
            for name, *values in map(str.split, lines) if "@" in name}


def descendants(pid):
    children = [int(child) for task in Path(f"/proc/{pid}/task").iterdir()
                for child in (task / "children").read_text().split()]
    return children + [process for child in children for process in descendants(child)]


def test_a_match_carries_no_secret_but_its_claim_id(pool):
    cm = pool.cm("EYRIE_NEGOTIATE_ON_CHANGE = false")  # the witness takes one connection, and a cycle makes only one
    worker = pool.worker('_condor_privPlanted = "hush"\nPlanted = "aloud"\nSTARTD_ATTRS = _condor_privPlanted Planted')
    until(cm.names, worker.slots)
    desk = pool.desk()
    match = desk.python(f"IP = {desk.ip!r}\n{PACKETS}\n{WITNESS}")
    assert match["claim"].startswith(f"<{worker.ip}:")
    assert 'Planted = "aloud"' in match["lines"]
    names = {line.split(" = ")[0].lower() for line in match["lines"]}
    assert not names & {"zkm", "claimid", "claimids", "claimidlist", "childclaimids", "capability", "transferkey"}
    assert not [name for name in names if name.startswith("_condor_priv")]
    assert not [line for line in match["lines"] if match["claim"].split("]")[-1] in line]


def test_a_narrow_allow_client_does_not_stop_negotiation(pool):
    pool.cm("ALLOW_CLIENT = $(DAEMONS), */cm.pool.example")
    pool.worker()
    until(pool.schedd().submit().running, 1)


@pytest.mark.parametrize("enabled", [True, False])
def test_only_the_submitter_ads_session_opens_a_schedd_that_trusts_no_negotiator(pool, enabled):
    cm = pool.cm(f"SEC_ENABLE_MATCH_PASSWORD_AUTHENTICATION = {enabled}")
    worker = pool.worker()
    schedd = pool.schedd("ALLOW_NEGOTIATOR = nobody@nowhere.example")
    until(cm.names, worker.slots)
    job = schedd.submit()
    if not enabled:
        until(lambda: cycle(cm, "SubmittersFailed"), "alice@pool.example")
        assert job.starts() == []
        schedd.configure("ALLOW_NEGOTIATOR = $(DAEMONS)")
        schedd.run("condor_reconfig", "-schedd")
    until(job.running, 1)


def test_a_schedd_whose_token_only_lets_it_advertise_can_ask_for_a_cycle(pool):
    cm = pool.cm(ON_REQUEST, security=TOKENS, password=None, start=False)
    cm.run("condor_store_cred", "-f", cm.dir / "passwords.d/POOL", "-p", "the signing key")
    until(cm.start().names, set())
    worker = pool.worker(security=TOKENS, password=None, start=False)
    schedd = pool.schedd(security=TOKENS, password=None, start=False)
    for host, scope in ((worker, "ADVERTISE_STARTD"), (schedd, "ADVERTISE_SCHEDD")):
        token = cm.run("condor_token_create", "-identity", "condor@pool.example", "-authz", scope, "-authz", "READ")
        host.write("tokens.d/token", token, mode=0o600)
        host.start()
    until(cm.names, worker.slots)
    until(schedd.submit().running, 1)


def test_matching_resumes_after_the_schedd_and_then_the_collector_restart(pool):
    collector, negotiator = pool.collector(), pool.negotiator("NEGOTIATOR_UPDATE_AFTER_CYCLE = true")
    pool.worker("CLAIM_WORKLIFE = 0")
    schedd = pool.schedd()
    assert schedd.submit(script="true").finish() == [0]
    for host in (schedd, collector):
        host.crash()
        host.start()
        assert schedd.submit(script="true").finish() == [0]
        until(lambda: cycle(negotiator, "SubmittersFailed"), "")


def test_cycles_go_on_under_a_storm_of_reschedules(pool):
    cm = pool.cm(ON_REQUEST + """
        NEGOTIATOR_MIN_INTERVAL = 0
        NEGOTIATOR_CYCLE_DELAY = 0
        NEGOTIATOR.SEC_DAEMON_AUTHENTICATION = OPTIONAL
        NEGOTIATOR.ALLOW_DAEMON = *
    """)
    worker, schedd = pool.worker(cpus=3), pool.schedd()
    until(cm.names, worker.slots)
    schedd.submit("requirements = false", user="bob")  # so that every cycle talks to the schedd
    address = until(lambda: cm.ads("-negotiator"))[0]["MyAddress"]

    def running_after_a_storm():
        schedd.python(f"ADDRESS = {address!r}\n{PACKETS}\n{STORM}")
        assert not cycle(cm, "SubmittersFailed")
        return job.running()

    for _ in range(3):
        job = schedd.submit()
        until(running_after_a_storm, 1)


def test_a_frozen_schedd_delays_only_its_own_jobs(pool):
    """The timeouts outlast the test, so a negotiator that waited for the frozen schedd would never reach the other."""
    pool.collector()
    frozen, lively = pool.schedd(name="frozen"), pool.schedd(name="lively")
    pool.worker(cpus=2)
    late, prompt = frozen.submit(), lively.submit(user="bob")
    until(lambda: [ad["IdleJobs"] for ad in lively.ads("-submitters")], [1, 1])
    daemons = descendants(frozen.process.pid)[2:]  # below the namespace's own first process and the master
    for pid in daemons:
        os.kill(pid, signal.SIGSTOP)
    pool.negotiator("NEGOTIATOR_TIMEOUT = 600\nNEGOTIATOR_MAX_TIME_PER_SCHEDD = 600")
    until(prompt.running, 1)
    assert late.starts() == []
    for pid in daemons:
        os.kill(pid, signal.SIGCONT)
    until(late.running, 1)


def test_the_pool_can_be_downloaded_from_a_stock_collector(pool):
    cm = pool.host("cm", "stock", "MASTER COLLECTOR")
    negotiator = pool.negotiator()
    pool.worker(cpus=4, partitionable=True)
    until(pool.schedd().submit("request_cpus = 2", count=3).running, 2)
    until(lambda: accounts(cm, "ResourcesUsed", "WeightedResourcesUsed", source="-collector"), {"alice": [2, 4]})
    negotiator.stop()
    until(lambda: cm.names("-any", "-constraint", 'MyType == "Negotiator" || MyType == "Accounting"'), set())


def test_an_offline_slot_is_marked_as_wanted_but_never_claimed_and_outlives_a_restart(pool):
    cm, schedd = pool.cm("COLLECTOR_PERSISTENT_AD_LOG = $(SPOOL)/offline"), pool.schedd()
    until(cm.names, set())
    asleep = {"Offline": True, "State": "Unclaimed", "Requirements": True, "StartdIpAddr": machine("")["MyAddress"], "Cpus": 1,
              "Disk": 10**6, "Arch": platform.machine().upper(), "OpSys": "LINUX", "HasFileTransfer": True,
              "CondorVersion": "$CondorVersion: 23.9.6 2024-08-08 $"}
    assert cm.advertise("UPDATE_STARTD_AD", machine("fitting", Memory=1024, **asleep), machine("cramped", Memory=1, **asleep))
    until(cm.names, {"fitting", "cramped"})
    job = schedd.submit()

    def wanted():
        return cm.names("-constraint", "MachineLastMatchTime > 0")

    until(wanted, {"fitting"})
    assert schedd.run("condor_q", job.id, "-af", "NumJobMatches ?: 0").split() == ["0"]
    schedd.run("condor_hold", job.id, user="alice")  # so that only memory can bring the mark back
    cm.stop()
    until(cm.start().names, {"fitting", "cramped"})
    assert wanted() == {"fitting"}
    pool.worker(name="awake")
    schedd.run("condor_release", job.id, user="alice")
    until(job.starts, ["awake"])


def test_an_administrators_edits_show_everywhere_and_survive_a_crash(pool):
    cm = pool.cm()
    for user in ("alice", "bob"):
        until(lambda user=user: cm.run("condor_userprio", "-setfactor", f"{user}@pool.example", 10))
    cm.run("condor_userprio", "-setprio", "alice@pool.example", 50)
    cm.run("condor_userprio", "-setaccum", "alice@pool.example", 7200)
    cm.run("condor_userprio", "-delete", "bob@pool.example")
    cm.attempt("condor_userprio", "-delete", "alice@pool.example", user="bob")
    assert cm.attempt("condor_userprio", "-setfactor", "bob@pool.example", 1, user="bob").returncode
    for source in ("-negotiator", "-collector"):
        until(lambda source=source: accounts(cm, "PriorityFactor", "WeightedAccumulatedUsage", source=source),
              {"alice": [10, 7200]})
    for form in ([], ["-grouprollup"]):
        assert "alice@pool.example" in cm.run("condor_userprio", "-negotiator", "-allusers", *form)

    cm.crash()
    cm.start()
    assert 495 < until(lambda: accounts(cm, "Priority"))["alice"][0] <= 500
    cm.run("condor_userprio", "-resetusage", "alice@pool.example")
    until(lambda: accounts(cm, "PriorityFactor", "WeightedAccumulatedUsage"), {"alice": [10, 0]})
