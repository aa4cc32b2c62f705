"""A manager that is short of descriptors, of patient readers or of disk keeps serving its pool."""

import contextlib
import resource
import socket

import pytest

from cedar import QUERY_STARTD_ADS, UPDATE_STARTD_AD, ad, message, slot
from pool import OPEN, SECURITY, machine, until

pytestmark = [pytest.mark.negotiator, pytest.mark.beyond]

# Daemons authenticate as usual, and bare updates are let in too.
LAX = SECURITY + "SEC_ADVERTISE_STARTD_AUTHENTICATION = OPTIONAL\nALLOW_ADVERTISE_STARTD = *\n"
BROKERED = "CCB_ADDRESS = $(COLLECTOR_HOST)\n"


@pytest.fixture(name="dial")
def _dial(pool):
    """Opens a connection to the manager, and sends some bytes. It stays open until the test ends."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    desk = pool.desk(name="crowd")
    with contextlib.ExitStack() as links:
        def dial(data=b""):
            link = links.enter_context(desk.socket())
            link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            link.settimeout(30)
            link.connect((pool.ip("cm"), pool.port))
            link.sendall(data)
            return link
        yield dial


def is_open(link):
    return link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1) == b"\x01"


def hidden_worker(pool, cm):
    """One that finds no broker does not look again for a minute."""
    until(lambda: cm.names("-collector"))
    worker = pool.worker(BROKERED, start=False)
    worker.refuse_inbound()
    return worker.start()


def statistic(cm, name):
    return int(cm.run("condor_status", "-collector", "-af", name))


def test_out_of_descriptors_newcomers_are_shed_and_a_job_still_runs_through_the_broker(pool, dial):
    cm = pool.cm("COLLECTOR_MAX_FILE_DESCRIPTORS = 300", security=LAX)
    worker = hidden_worker(pool, cm)
    until(lambda: cm.names("-constraint", 'regexp("CCBID", MyAddress)'), worker.slots)
    lasting = [dial(message(UPDATE_STARTD_AD, slot(f"s{n}"))) for n in range(250)]
    until(lambda: len(cm.names()), 251)
    until(lambda: 150 < sum(map(is_open, lasting)) <= 172)
    kept = [link for link in lasting if is_open(link)]

    # Half are silent, and half stop in their first message.
    for n in range(300):
        dial(message(UPDATE_STARTD_AD, slot("half"))[:n % 2 * 20])
    assert cm.ping("ADMINISTRATOR", f"<{cm.ip}:{pool.port}>", timeout=20)
    assert pool.schedd().submit(script="true").finish() == [0]
    assert all(map(is_open, kept))
    assert until(lambda: cm.log().count("Raise COLLECTOR_MAX_FILE_DESCRIPTORS")) <= 3
    assert "Too many open files" not in cm.log()

    for link in kept:
        link.close()
    cm.run("condor_reconfig")
    late = dial(message(UPDATE_STARTD_AD, slot("late")))
    late.settimeout(2)
    with pytest.raises(TimeoutError):
        late.recv(1)


def test_a_thousand_readers_that_never_read_lock_nobody_out(pool, dial):
    cm = pool.collector(security=OPEN)
    until(cm.names, set())
    dial(b"".join(message(UPDATE_STARTD_AD, slot(f"s{n}", f'Pad = "{n:0100000}"')) for n in range(20)))
    until(lambda: len(cm.names()), 20)
    for _ in range(1050):
        dial(message(QUERY_STARTD_ADS, ad('TargetType = "Machine"')))
    assert len(cm.ads()) == 20
    # On a slow machine the first have been dropped before the last have come.
    assert 65 < statistic(cm, "ActiveQueryWorkersPeak") <= 1000
    assert statistic(cm, "DroppedQueries") == 0
    # The 64 that may lag, and this query.
    until(lambda: statistic(cm, "ActiveQueryWorkers"), 65, timeout=40)
    assert until(lambda: cm.log().count("too slow to take its answer")) < 30


def test_a_full_disk_stops_nothing_not_even_a_restart_and_is_reported_once(pool):
    cm = pool.cm("""
        DISK = $(LOCAL_DIR)/spool
        COLLECTOR_LOG = $(DISK)/CollectorLog
        COLLECTOR_PERSISTENT_AD_LOG = $(DISK)/absent
    """, start=False)
    disk = cm.dir / "spool"
    cm.run("mount", "-t", "tmpfs", "-o", "size=2m,mode=777", "tmpfs", disk)
    cm.start()
    until(lambda: cm.names("-negotiator"))
    cm.stop()
    cm.run("sh", "-c", f"rm {disk}/CollectorLog; ! cat /dev/zero > {disk}/filler")
    cm.start()

    worker, schedd = hidden_worker(pool, cm), pool.schedd()
    until(cm.names, worker.slots)
    assert cm.advertise("UPDATE_STARTD_AD", machine("asleep", Offline=True))
    assert schedd.submit(script="true").finish() == [0]
    cm.attempt("condor_userprio", "-setfactor", "bob@pool.example", "7")
    complaints = ["CollectorLog: No space", "absent: No space", "ccb_reconnect, so", "cannot save the accounts"]
    until(lambda: [cm.log().count(text) for text in complaints[:3]] + [complaints[3] in cm.log()], [1, 1, 1, True])

    cm.run("rm", disk / "filler")
    until(lambda: "asleep" in cm.run("cat", disk / "absent"))
    cm.stop()
    assert "could not be written to this file" in cm.run("cat", disk / "CollectorLog")
    assert worker.ip in cm.run("sh", "-c", f"cat {disk}/*.ccb_reconnect")
    cm.start()
    until(lambda: "7.00" in cm.run("condor_userprio", "-allusers", "-priority"))
