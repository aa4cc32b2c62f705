"""Dead workers leave in seconds, and nothing else does."""

import os
import signal
from pathlib import Path

import pytest

from pool import children, machine, stays, until

pytestmark = [pytest.mark.collector, pytest.mark.beyond]

QUIET = "UPDATE_INTERVAL = 300\nMASTER_UPDATE_INTERVAL = 300\nMASTER_BACKOFF_CONSTANT = 300\n"
OWN_PORT = "USE_SHARED_PORT = false\n"


def hidden(pool, name, broker, config=""):
    worker = pool.worker(f"{QUIET}CCB_ADDRESS = {broker.address}\n{config}", name=name, start=False)
    worker.refuse_inbound()
    return worker.start()


def kill_startd(worker):
    """Its master and its shared port live on."""
    family = [worker.process.pid]
    for pid in family:
        if Path(f"/proc/{pid}/comm").read_text().strip() == "condor_startd":
            return os.kill(pid, signal.SIGKILL)
        family += children(pid)
    raise AssertionError("no startd is running")


def slots(*workers):
    return set().union(*(worker.slots for worker in workers))


def departed(cm):
    return cm.run("condor_status", "-collector", cm.fqdn, "-af", "EyrieDepartedStartds", "EyrieDepartedSlots").split()


def test_dead_workers_leave_and_are_not_matched_while_the_rest_stay(pool):
    """Field case R6."""
    cm = pool.cm()
    schedd = pool.schedd()
    crashed, alone = pool.worker(QUIET, name="crashed", cpus=2), pool.worker(QUIET + OWN_PORT, name="alone")
    orphaned, alive = pool.worker(QUIET, name="orphaned"), pool.worker(QUIET, name="alive")
    cut_off = pool.worker(QUIET + "START = false", name="cut-off")
    until(cm.names, slots(crashed, alone, orphaned, alive, cut_off))
    # A probe would find that nothing listens there.
    assert cm.advertise("UPDATE_STARTD_AD", machine("by-hand", MyAddress=f"<{cm.ip}:1>"),
                        machine("brief", ClassAdLifetime=3))

    # Its hanging up arrives, but no probe is answered.
    cut_off.firewall("tcp flags syn drop")
    for worker in (crashed, alone, cut_off):
        worker.crash()
    kill_startd(orphaned)
    rest = slots(alive, cut_off) | {"by-hand"}
    until(cm.names, rest, timeout=20)
    until(lambda: departed(cm), ["3", "4"])
    job = schedd.submit(count=2)
    until(job.starts, ["alive"])
    stays(cm.names, rest, seconds=2)
    assert set(schedd.run("condor_q", "-af", "NumJobMatches").split()) <= {"1", "undefined"}


def test_hidden_workers_leave_by_the_word_of_this_broker_or_another(pool):
    other = pool.host("other", "stock", "MASTER COLLECTOR", "CONDOR_HOST = other.pool.example")
    cm = pool.collector(f"EYRIE_PROBE_BROKERS = {other.address}\nCCB_RECONNECT_TIME = 2")
    until(lambda: other.names("-collector") and cm.names("-collector"))
    crashed, orphaned = hidden(pool, "crashed", cm), hidden(pool, "orphaned", cm)
    far, alive = hidden(pool, "far", other, OWN_PORT), hidden(pool, "alive", cm)
    until(lambda: cm.names("-constraint", 'regexp("CCBID", MyAddress)'), slots(crashed, orphaned, far, alive))
    crashed.crash()
    far.crash()
    kill_startd(orphaned)
    until(cm.names, alive.slots, timeout=20)
    until(lambda: departed(cm), ["3", "3"])


def test_a_parent_hears_of_a_dead_worker_but_probes_none_for_a_dead_child(pool):
    top = pool.collector("CONDOR_HOST = top.pool.example", name="top")
    # This startd shares the forwarder's host, and dies with it.
    cm = pool.collector(f"CONDOR_VIEW_HOST = {top.address}\nDAEMON_LIST = $(DAEMON_LIST) STARTD\nNUM_CPUS = 1\n{QUIET}")
    doomed, beside = pool.worker(QUIET, name="doomed"), {f"slot1@{cm.fqdn}"}
    until(top.names, doomed.slots | beside)
    doomed.crash()
    until(top.names, beside, timeout=20)
    cm.crash()
    stays(top.names, beside, seconds=3)
