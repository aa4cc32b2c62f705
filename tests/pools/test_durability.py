"""Eyrie's schedd through crashes, a full disk, and a move from stock."""

import collections
import os
import random
import signal
import threading
import time

import pytest

from pool import until

pytestmark = [pytest.mark.jobs, pytest.mark.beyond]
# The master starts a schedd that was killed again at once.
RESTART_AT_ONCE = "MASTER_BACKOFF_CONSTANT = 0\nMASTER_BACKOFF_FACTOR = 1\n"


def test_kills_at_random_moments_lose_no_job_and_finish_none_twice(pool, pytestconfig):
    pool.cm()
    pool.worker(cpus=4)
    schedd = pool.own_schedd(RESTART_AT_ONCE)
    first = schedd.submit(script="true")
    acknowledged = [first.id]
    is_over = threading.Event()
    moments = random.Random(1)

    def keep_submitting():
        while not is_over.is_set():
            done = schedd.attempt("condor_submit", "-terse", "job.sub", user="alice", cwd=first.dir)
            acknowledged.extend(done.stdout.split(".")[:1] if done.returncode == 0 else [])
            time.sleep(0.25)

    submitter = threading.Thread(target=keep_submitting)
    submitter.start()
    try:
        for _ in range(pytestconfig.getoption("kills")):
            pid = until(lambda: schedd.pid_of("eyrie schedd"), pause=0.02)
            time.sleep(moments.uniform(0, 2))
            os.kill(pid, signal.SIGKILL)
            until(lambda killed=pid: schedd.pid_of("eyrie schedd") != killed, pause=0.02)
    finally:
        is_over.set()
        submitter.join()
    until(lambda: schedd.run("condor_q", "-allusers", "-af", "ClusterId"), "", timeout=180)

    history = collections.Counter(schedd.run("condor_history", "-af", "ClusterId", "ExitCode").splitlines())
    assert {f"{job} 0" for job in acknowledged} <= set(history) and set(history.values()) == {1}
    for kind in ("SUBMIT", "JOB_TERMINATED"):
        assert collections.Counter(f"{event.cluster} 0" for event in first.events(kind)) == history
    print(f"{len(acknowledged)} jobs acknowledged, {len(history)} finished, {len(first.events('JOB_RECONNECTED'))} reconnections")


def test_a_claim_that_had_no_job_is_given_up_after_a_crash(pool):
    cm = pool.cm()
    schedd = pool.own_schedd(RESTART_AT_ONCE)
    pool.worker()
    assert schedd.submit("keep_claim_idle = 600", "true").finish() == [0]
    until(lambda: cm.run("condor_status", "-af", "State", "Activity"), "Claimed Idle\n")
    os.kill(schedd.pid_of("eyrie schedd"), signal.SIGKILL)
    until(lambda: cm.run("condor_status", "-af", "State"), "Unclaimed\n")


def test_a_full_disk_refuses_submits_and_loses_nothing(pool):
    pool.cm()
    worker = pool.worker()
    schedd = pool.own_schedd(RESTART_AT_ONCE, start=False)
    disk = schedd.dir / "spool"
    schedd.run("mount", "-t", "tmpfs", "-o", "size=2m,mode=777", "tmpfs", disk)
    running = schedd.start().submit(script="until [ -e /tmp/go ]; do sleep 0.2; done; echo kept")
    until(running.starts)
    schedd.run("sh", "-c", f"! cat /dev/zero > {disk}/filler")

    def submit():
        done = schedd.attempt("condor_submit", "-terse", "-append", "hold = true", "job.sub", user="alice", cwd=running.dir)
        return done.stdout.split(".")[0] if done.returncode == 0 else done.stderr

    acknowledged = []
    while (said := submit()).isdigit():
        acknowledged.append(said)
    assert "cannot save the queue" in said
    worker.run("touch", "/tmp/go")
    until(lambda: (running.dir / "out.0").exists() and running.output(), "kept\n")
    os.kill(schedd.pid_of("eyrie schedd"), signal.SIGKILL)
    until(lambda: schedd.log().count("the queue has"), 2)
    schedd.run("rm", disk / "filler")
    assert running.finish() == [0] and running.starts() == ["worker"]
    acknowledged.append(submit())
    until(lambda: schedd.run("condor_q", "-allusers", "-af", "ClusterId").split(), acknowledged)


def test_on_a_full_disk_what_a_tool_reports_stands_before_and_after_a_crash(pool):
    pool.collector()
    schedd = pool.own_schedd(RESTART_AT_ONCE, start=False)
    disk = schedd.dir / "spool"
    schedd.run("mount", "-t", "tmpfs", "-o", "size=3m,mode=777", "tmpfs", disk)
    doomed = schedd.start().submit(count=300)
    held = schedd.submit()
    parked = schedd.submit("hold = true")

    def succeeds(*command):
        schedd.run("sh", "-c", f"! cat /dev/zero >> {disk}/filler")
        done = schedd.attempt(*command, user="alice")
        return done.returncode == 0 and not done.stderr

    edits = 0
    while succeeds("condor_qedit", held.id, "Edits", str(edits + 1)):
        edits += 1
    assert succeeds("condor_rm", doomed.id) and succeeds("condor_hold", held.id)
    is_released = succeeds("condor_release", parked.id)
    has_priority = succeeds("condor_prio", "-p", "7", parked.id)

    def check():
        assert set(doomed.field("JobStatus").split()) <= {"3"}
        assert held.field("JobStatus", "Edits ?: 0") == f"5 {edits}"
        assert parked.field("JobStatus", "JobPrio") == f"{1 if is_released else 5} {7 if has_priority else 0}"

    check()
    os.kill(schedd.pid_of("eyrie schedd"), signal.SIGKILL)
    until(lambda: schedd.log().count("the queue has") == 2 and schedd.attempt("condor_q").returncode == 0)
    check()
    schedd.run("rm", disk / "filler")
    until(lambda: doomed.field("JobStatus"), "")
    check()
    assert (len(doomed.events("JOB_ABORTED")), len(held.events("JOB_HELD"))) == (300, 1)


def test_after_a_crash_and_a_new_address_its_own_dead_jobs_do_not_count_as_running(pool):
    host = pool.host("desk", "stock", "MASTER", start=False)
    state = host.dir / "state"
    host.run("install", "-d", "-o", "alice", state)

    def up(address):
        become_alice = ["setpriv", "--reuid=alice", "--regid=alice", "--init-groups"]
        host.start([*become_alice, pool.dir / "eyrie", "up", "--dir", state, "--listen", address])
        until(lambda: f"Eyrie is up on {address}" in host.log())

    def tool(*command):
        return host.attempt("env", f"CONDOR_CONFIG={state}/condor_config", *command, user="alice", cwd=state)

    up(host.ip)
    until(lambda: tool(pool.dir / "eyrie", "submit", "--", "sleep", "600").returncode, 0)
    until(lambda: tool("condor_q", "-af", "NumJobStarts").stdout, "1\n")
    host.crash()
    host.firewall(f"ip daddr {host.ip} drop")
    up("127.0.0.1")
    until(lambda: tool("condor_q", "-af", "NumShadowStarts").stdout, "2\n")


def test_it_takes_over_a_stock_schedds_jobs_while_one_is_running(pool):
    pool.cm()
    worker = pool.worker()
    schedd = pool.own_schedd("EYRIE_STOCK_DAEMONS = SCHEDD")
    running = schedd.submit(script="until [ -e /tmp/go ]; do sleep 0.2; done; echo moved")
    held = schedd.submit("hold = true", "echo later", user="bob")
    until(running.starts)
    schedd.crash()
    schedd.configure("EYRIE_STOCK_DAEMONS =")
    schedd.start()
    until(lambda: running.events("JOB_RECONNECTED"))
    worker.run("touch", "/tmp/go")
    schedd.run("condor_release", held.id, user="bob")
    assert (running.finish(), running.starts(), running.output(), held.finish()) == ([0], ["worker"], "moved\n", [0])
    assert int(schedd.submit().id) > int(held.id) and until(lambda: "imports 2 jobs" in schedd.log())


def test_a_stock_master_runs_it_and_a_clean_restart_leaves_jobs_running(pool):
    pool.cm()
    worker = pool.worker()
    schedd = pool.host("submit", "stock", "MASTER SCHEDD", f"SCHEDD = {pool.dir}/eyrie")
    job = schedd.submit(script="until [ -e /tmp/go ]; do sleep 0.2; done")
    here = schedd.submit("universe = scheduler", "id -un; exec sleep 600", user="bob")
    until(lambda: job.starts() and here.events("EXECUTE"))
    assert "EyrieVersion" in until(lambda: schedd.ads("-schedd"))[0]
    schedd.run("condor_preen", "-r")
    schedd.stop()
    schedd.start()
    until(lambda: job.events("JOB_RECONNECTED") and len(here.events("EXECUTE")) == 2)
    worker.run("touch", "/tmp/go")
    assert job.finish() == [0] and job.starts() == ["worker"]
    until(here.output, "bob\n")


def test_a_peaceful_restart_waits_for_the_running_job_and_a_forced_stop_does_not(pool):
    pool.cm()
    worker = pool.worker()
    schedd = pool.own_schedd(RESTART_AT_ONCE)
    first = schedd.submit(script="until [ -e /tmp/go ]; do sleep 0.2; done")
    until(first.starts)
    second = schedd.submit()
    schedd.run("condor_restart", "-peaceful")
    until(lambda: "starts no more jobs" in schedd.log())
    worker.run("touch", "/tmp/go")
    assert first.finish() == [0] and not first.events("JOB_DISCONNECTED")
    until(second.starts)
    assert schedd.log().count("the queue has 1 jobs, of which 0 were running") == 1

    schedd.run("condor_off", "-peaceful", "-schedd")
    until(lambda: schedd.log().count("starts no more jobs") > 1)
    schedd.run("condor_off", "-force-graceful", "-schedd")
    until(lambda: schedd.pid_of("eyrie schedd") is None)
