"""What a manager still knows after SIGTERM and after kill -9."""

import time

import pytest

from console import TRUSTING, Console, free_slot
from pool import machine, until
from test_reach import hidden_worker, slot_address, tree
from test_security import TOKENS, token_collector, with_token

pytestmark = pytest.mark.beyond

OFTEN = "EYRIE_SNAPSHOT_INTERVAL = 1\n"
QUIET = "UPDATE_INTERVAL = 300\nMASTER_UPDATE_INTERVAL = 300\n"


def state(cm):
    return cm.dir / "spool/eyrie.state"


def saved(cm, text):
    return state(cm).exists() and text.encode() in state(cm).read_bytes()


def own_ad(cm):
    return until(lambda: cm.ads("-collector"))[0]


def test_a_job_runs_on_a_worker_that_has_not_reported_since_a_crash_and_a_stop(pool):
    cm, worker, schedd = pool.cm(OFTEN), pool.worker(QUIET, cpus=2), pool.schedd()
    until(lambda: all(saved(cm, slot) for slot in worker.slots))
    cm.firewall(f"ip saddr {worker.ip} drop")
    for end in (cm.crash, cm.stop):
        end()
        cm.start()
        assert until(cm.names) == worker.slots
    assert schedd.submit(script="true").finish() == [0]
    assert state(cm).stat().st_mode & 0o777 == 0o600 and state(cm).owner() == "condor"


def test_a_hidden_worker_keeps_its_sub_collector_and_its_address_through_a_crash(pool):
    cm, subs = tree(pool, "sockets", count=2)
    cm.configure(OFTEN)
    cm.signal("HUP")
    worker = hidden_worker(pool, f"{QUIET}COLLECTOR_HOST = {subs[0]}\nCCB_ADDRESS = {subs[1]}\nCCB_RECONNECT_TIME = 2")
    desk = pool.desk()
    address = until(lambda: "CCBID=" in (seen := slot_address(desk, worker)) and seen)
    until(lambda: saved(cm, address))
    cm.crash()
    cm.firewall(f"ip saddr {worker.ip} drop")
    cm.start()
    assert until(lambda: desk.names("-pool", subs[0])) == worker.slots and desk.names("-pool", subs[1]) == set()
    cm.firewall("accept")
    until(lambda: desk.ping("READ", address))


def test_the_first_answer_has_all_ten_thousand_slots_and_the_collector_says_what_it_vouches_for(pool):
    """Field case R4."""
    cm, desk = pool.collector(security=TRUSTING), pool.desk(security=TRUSTING)
    with Console(desk, cm) as console:
        console.publish([free_slot(f"slot{n}") for n in range(10_000)], [])
    cold = own_ad(cm)
    assert (cold["EyrieViewComplete"], cold["EyrieViewCompleteBefore"], cold["EyrieRestoredAds"]) == (False, 0, 0)
    assert 900 <= cold["EyrieViewCompleteTime"] - cold["DaemonStartTime"] < 960

    parent = pool.collector("CONDOR_HOST = parent.pool.example", name="parent", security=TRUSTING)
    cm.stop()
    cm.configure(f"""
        COLLECTOR_REQUIREMENTS = Name =!= "slot0"
        CONDOR_VIEW_HOST = {parent.address}
    """)
    cm.start()
    with Console(desk, cm) as console:
        assert len(console.ads("Machine")) == own_ad(cm)["EyrieRestoredAds"] == 9_999
    until(lambda: len(parent.names()), 9_999)


def test_a_crash_leaves_the_view_incomplete_and_no_ad_of_a_daemon_that_is_gone(pool):
    cm = pool.cm(OFTEN + "CLASSAD_LIFETIME = 3")
    until(lambda: own_ad(cm)["EyrieViewComplete"])
    before = int(time.time())
    assert cm.advertise("UPDATE_STARTD_AD", machine("by-hand", ClassAdLifetime=600))
    until(lambda: saved(cm, "by-hand"))
    assert not saved(cm, "NegotiatorIpAddr")
    cm.crash()
    cm.configure("CLASSAD_LIFETIME = 900")
    cm.start()
    ad = own_ad(cm)
    assert not ad["EyrieViewComplete"] and before <= ad["EyrieViewCompleteBefore"] <= ad["DaemonStartTime"]
    assert ad["EyrieRestoredAds"] == 1 and cm.names() == {"by-hand"}


def test_a_worker_with_an_expired_token_returns_by_its_session_and_a_revoked_one_does_not(pool):
    """Field case R29."""
    cm = token_collector(pool)
    cm.configure("ALLOW_DAEMON = $(ALLOW_DAEMON), banned@pool.example")
    cm.signal("HUP")
    late, banned = (pool.worker(name=name, security=TOKENS, password=None, start=False) for name in ("late", "banned"))
    with_token(late, cm, "-identity", "glidein@pool.example", "-key", "site", "-lifetime", 15).start()
    expiry = time.time() + 15
    with_token(banned, cm, "-identity", "banned@pool.example", "-key", "site").start()
    until(cm.names, late.slots | banned.slots)
    until(lambda: time.time() > expiry + 1)

    def told(worker, text, since):
        return any(f"peer={worker.ip}:" in line and text in line for line in cm.log()[since:].splitlines())

    cm.stop()
    cm.configure('SEC_TOKEN_REVOCATION_EXPR = sub == "banned@pool.example"')
    heard = f"LastHeardFrom > {int(time.time())}"
    cm.start()
    until(lambda: cm.names("-constraint", heard) == late.slots and told(banned, "is revoked", 0))
    assert "revoked by SEC_TOKEN_REVOCATION_EXPR" in next(line for line in cm.log().splitlines() if "sessions back" in line)

    cm.stop()
    state(cm).unlink()
    since = len(cm.log())
    cm.start()
    until(lambda: told(late, "expired", since))
    assert until(lambda: "starting cold" in cm.log()[since:]) and cm.names() == set()


def test_a_full_disk_and_a_damaged_file_each_cost_one_warning(pool):
    cm = pool.collector(OFTEN, start=False)
    spool = cm.dir / "spool"
    cm.run("mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", spool)
    cm.start()
    until(lambda: cm.advertise("UPDATE_STARTD_AD", machine("small")))
    until(lambda: cm.run("grep", "-c", "small", state(cm)))
    assert cm.advertise("UPDATE_STARTD_AD", machine("large", Filler="x" * 100_000))
    until(lambda: "No space left" in cm.log())
    assert cm.names() == {"small", "large"}
    cm.stop()  # tries once more
    assert cm.log().count("cannot save") == 1 and cm.run("ls", spool) == "eyrie.state\n"

    for change, names in (("true", {"small"}), (f"truncate -s -1 {state(cm)}", set())):
        cm.run("sh", "-c", change)
        cm.start()
        own_ad(cm)
        assert cm.names() == names
        cm.stop()
    assert (cm.dir / "log/MasterLog").read_text().count("cannot be used: its checksum is wrong") == 1


def test_an_interval_of_zero_restores_nothing(pool):
    cm = pool.collector()
    until(lambda: cm.advertise("UPDATE_STARTD_AD", machine("by-hand")) and cm.names())
    cm.stop()
    cm.configure("EYRIE_SNAPSHOT_INTERVAL = 0")
    cm.start()
    assert own_ad(cm)["EyrieRestoredAds"] == 0 and cm.names() == set() and saved(cm, "by-hand")
