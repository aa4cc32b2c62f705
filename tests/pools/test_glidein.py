"""`eyrie glidein`, run by an ordinary user behind a NAT, in a pool whose manager and schedd are stock's."""

import contextlib
import os
import shutil
import signal
import time

import pytest

from pool import SECURITY, stays, until

pytestmark = [pytest.mark.jobs, pytest.mark.beyond]

TOKENS = SECURITY + """
SEC_DEFAULT_AUTHENTICATION_METHODS = FS, PASSWORD, IDTOKENS
ALLOW_ADVERTISE_STARTD = glidein@pool.example
"""


def manager(pool):
    cm = pool.host("cm", "stock", "MASTER COLLECTOR NEGOTIATOR", security=TOKENS)
    until(lambda: cm.names("-collector"))
    return cm


def glidein(cm, *flags, where=None):
    host = cm.pool.desk(name="borrowed", password=None)
    (host.dir / "own").mkdir()
    token = host.write("own/token", cm.run("condor_token_create", "-identity", "glidein@pool.example", "-authz", "ADVERTISE_STARTD"), 0o600)
    for path in (token, token.parent, host.dir):
        shutil.chown(path, "bob")
    host.refuse_inbound()
    bob = ["setpriv", "--reuid=bob", "--regid=bob", "--clear-groups", "env", "-i", "SLURM_CPUS_ON_NODE=3", "SLURM_MEM_PER_CPU=300"]
    return host.start([*bob, cm.pool.dir / "eyrie", "glidein", "--pool", where or cm.address, "--token", token, *flags])


def assert_it_leaves(host, cm):
    assert host.process.wait(90) == 0
    host.process = None
    until(cm.names, set(), timeout=10)
    assert list((host.dir / "tmp").iterdir()) == []


def test_it_runs_jobs_that_cannot_get_its_token_and_leaves_when_told(pool):
    cm = manager(pool)
    # The token lies in /var/tmp, which a job would otherwise not see at all.
    host, schedd = glidein(cm, "--no-isolation", "--site", "Far Away", "--set", "MOUNT_UNDER_SCRATCH = /tmp"), pool.schedd()
    [ad] = until(cm.ads)
    assert (ad["Cpus"], ad["Memory"], ad["GLIDEIN_Site"], "CCBID" in ad["MyAddress"]) == (3, 900, "Far Away", True)
    token = host.dir / "own/token"
    job = schedd.submit("transfer_input_files = in", f"""
        cat in; id -un; touch /tmp/litter; umount {token}; ln {token} hard
        cat {token} hard /proc/[0-9]*/root{token}; head -c 1 /proc/$PPID/maps; true""", files={"in": "as "})
    assert job.finish() == [0]
    if not ad["EyrieHidesKeys"]:
        pytest.skip("this machine gives users no namespaces")
    assert job.output() == "as bob\n"
    thief = schedd.submit(script=f"ln -s {token} loot")
    assert thief.finish() == [0] and (thief.dir / "loot").read_text() == ""
    for wish in ("input = /proc/self/environ", "output = /proc/self/comm"):
        peeper = schedd.submit(f"""
            should_transfer_files = NO
            requirements = FileSystemDomain =!= ""
            skip_filechecks = true
            output = /dev/null
            error = /dev/null
            {wish}""")
        until(lambda: "/proc/self" in peeper.field("HoldReason"))
    assert schedd.submit(script=f"mv {token.parent} {host.dir}/moved").finish() == [0]
    again = schedd.submit(script=f"cat {host.dir}/moved/token")
    assert again.finish() == [0] and again.output() == ""

    last = schedd.submit()
    until(last.starts)
    host.signal("TERM")
    assert_it_leaves(host, cm)
    until(lambda: last.events("JOB_EVICTED"))


def test_its_jobs_are_isolated_and_are_evicted_whoever_hears_a_signal_first(pool):
    cm = manager(pool)
    software = pool.dir / "shared, software"
    software.mkdir()
    (software / "tool").write_text("shared\n")
    host, schedd = glidein(cm, "--share", software, "--set", "EYRIE_EVICTION_WINDOW = 4"), pool.schedd()
    if until(cm.ads)[0]["EyrieIsolation"] != "namespaces":
        pytest.skip("this machine gives users no namespaces")
    trapper = schedd.submit(script="echo secret >key; trap 'exit 0' HUP; sleep 607 & wait")
    until(lambda: host.pid_of("sleep 607"))
    diary = host.write("own/diary", "secret\n")
    peeper = schedd.submit(script=f"cat '{software}/tool' {diary} ../*/key /proc/[0-9]*/cwd/key; true")
    alone = schedd.submit(script="kill $$")
    assert peeper.finish() == [0] and peeper.output() == "shared\n"
    assert until(lambda: alone.events("JOB_TERMINATED"))[0]["TerminatedBySignal"] == signal.SIGTERM

    first = host.pid_of("sleep 607")
    ours = [pid for line, pid in host.processes().items() if line.startswith(("sleep 607", "job-supervisor")) or "job.sh" in line]
    for pid in sorted(ours, reverse=True):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGHUP)
        time.sleep(0.2)
    until(lambda: trapper.events("JOB_EVICTED") and host.pid_of("sleep 607") not in (None, first))
    host.signal("USR1")
    assert_it_leaves(host, cm)
    until(lambda: len(trapper.events("JOB_EVICTED")), 2)
    assert trapper.events("JOB_TERMINATED") == []


def test_it_passes_over_a_dead_collector_and_rejoins_one_that_restarts(pool):
    cm = manager(pool)
    glidein(cm, "--set", "EYRIE_STARTD_REJOIN_AFTER = 1", where=f"{cm.fqdn}:{pool.port}-{pool.port + 1}")
    names = until(cm.names)
    cm.crash()
    until(cm.start().names, names)
    assert pool.schedd().submit(script="true").finish() == [0]


def test_near_its_end_it_takes_no_job_and_then_sends_away_the_one_that_it_has(pool):
    cm, schedd = manager(pool), pool.schedd()
    long = schedd.submit()
    # At their first meeting, stock's schedd and negotiator may wait 20 s for each other.
    until(lambda: "Negotiating for" in (schedd.dir / "log/SchedLog").read_text())
    host = glidein(cm, "--lifetime", "40", "--set", "EYRIE_STARTD_RETIREMENT = 20")
    until(long.starts)
    until(lambda: cm.names("-constraint", 'Activity == "Retiring"'))
    late = schedd.submit()
    stays(late.starts, [], seconds=3)
    assert_it_leaves(host, cm)
    until(lambda: long.events("JOB_EVICTED"))
    assert late.starts() == []


def test_without_work_it_leaves(pool):
    cm = manager(pool)
    host = glidein(cm, "--idle-exit", "8")
    until(cm.names)
    assert_it_leaves(host, cm)
