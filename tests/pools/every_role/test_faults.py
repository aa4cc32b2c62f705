"""Crashes, full and hung disks, leaks and stalls.

Tests marked `beyond` need Eyrie's own commands, or HTCondor has the fault too or was not tried.
They need `tc`, `cc`, `curl`, mkfs.ext4 and loop devices.
"""


import contextlib
import json
import os
import shutil
import signal
import subprocess
import time

import pytest
from machines import Box, Desk, cpu, family, field, pid_of, size, throttle, tmpfs, unthrottle

from pool import stays, until

MB = 1 << 20
beyond = pytest.mark.beyond


@pytest.fixture(scope="module")
def schedd(module_pool):
    module_pool.cm()
    worker, host = module_pool.worker(cpus=4, partitionable=True), module_pool.schedd()
    host.worker = worker
    return host


@pytest.fixture
def boxes(pool):
    made = []
    yield lambda name: made.append(Box(pool, name)) or made[-1]
    for box in made:
        box.close()


def outcome(job, timeout=60):
    """The exit code, or the signal, or the reason for the hold."""
    [event, *_] = until(lambda: job.events("JOB_TERMINATED") + job.events("JOB_HELD"), timeout=timeout)
    return event.get("ReturnValue", event.get("HoldReason", f"signal {event.get('TerminatedBySignal')}"))


def own_disk(host):
    """An ext4 of alice's, which only this host sees. The host must not have started."""
    image, home = host.dir / "home.img", host.dir / "home"
    host.run("sh", "-ec", f"truncate -s 64M {image}; mkfs.ext4 -q {image}; mkdir {home}; "
                          f"mount -o loop {image} {home}; chown alice {home}; sync -f {home}")
    return image, home


# Lost or wrong data

@beyond  # stock leaves a truncated file
@pytest.mark.parametrize("fault", ["worker dies", "worker falls silent"])
def test_a_broken_output_transfer_leaves_the_old_file_whole(pool, fault):
    pool.cm()
    worker, host = pool.worker(), pool.schedd()
    job = host.submit("transfer_input_files = state.dat\ntransfer_output_files = state.dat\njob_lease_duration = 20",
                      "wc -c <state.dat; tr a b <state.dat >new; mv new state.dat", files={"state.dat": "a" * 30 * MB})
    throttle(worker, "20mbit")
    until(lambda: any("output" in line for line in (job.dir / "events.log").read_text().splitlines()))
    time.sleep(2)
    if fault == "worker dies":
        worker.crash()
    else:
        host.firewall(f"ip saddr {worker.ip} drop")
        time.sleep(30)  # the worker gives the job up
        host.firewall()
    until(lambda: job.events("JOB_EVICTED"))
    unthrottle(worker)
    if fault == "worker dies":
        worker.start()
    assert (outcome(job), size(job.dir / "state.dat")) == (0, 30 * MB)


@beyond
def test_a_job_that_is_signalled_with_its_glidein_is_not_finished(pool):
    """At the end of an allocation, Slurm sends SIGTERM to every process in it. It is a race, so it is run many times."""
    desk = Desk(pool)

    def sleeping():
        return sum(line == "sleep 333" for line in desk.far.processes().values())

    try:
        desk.shell("eyrie submit --count 4 -- sh -c 'trap \"echo partial; exit 0\" TERM; sleep 333 & wait'")
        for _ in range(10):
            until(sleeping, 4)
            for pid in sorted(desk.far.processes()):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGTERM)
            desk.glidein.wait(60)
            assert "completed" not in desk.shell("eyrie history").stdout
            desk.lend()
    finally:
        desk.close()


def full_spool(pool):
    pool.cm()
    host = pool.schedd("MASTER_BACKOFF_CONSTANT = 1\nMASTER_BACKOFF_FACTOR = 1", start=False)
    tmpfs(host, host.dir / "spool", "6m")
    host.start()
    job, other = host.submit(), host.submit()
    host.attempt("sh", "-c", f"cat /dev/zero >{host.dir}/spool/filler")
    # Uses up what room is left within the queue's own files.
    until(lambda: host.attempt("condor_qedit", other.id, "Pad", f'"{time.time()}{"x" * 60000}"', user="alice").returncode)
    return host, job


def test_a_removal_that_condor_rm_confirms_on_a_full_spool_stands(pool):
    host, job = full_spool(pool)
    is_confirmed = host.attempt("condor_rm", job.id, user="alice").returncode == 0
    host.crash()
    host.run("rm", host.dir / "spool/filler")
    host.start()
    until(lambda: host.run("condor_q", "-totals", user="alice"))
    assert not (is_confirmed and field(job, "JobStatus") == "1"), "condor_rm exited with 0, and the job is back"


def test_an_edit_that_is_reported_failed_has_no_effect(pool):
    host, job = full_spool(pool)
    host.attempt("condor_qedit", job.id, "Seed", f'"{"7" * 60000}"', user="alice").returncode or pytest.skip("it fitted")
    host.run("rm", host.dir / "spool/filler")
    until(lambda: host.run("condor_q", "-totals", user="alice"))
    assert field(job, "Seed")[:9] == "undefined"


def test_a_job_gets_an_unlimited_stack_as_under_stock(schedd):
    source = schedd.write("stack.c", "int main() { volatile double a[2000][1000]; "
                                     "for (int i = 0; i < 2000; i++) a[i][0] = i; return 0; }")
    subprocess.run(["cc", "-o", schedd.dir / "stack", source], check=True)
    assert outcome(schedd.submit(f"transfer_input_files = {schedd.dir}/stack", "exec ./stack")) == 0


def test_stack_size_and_core_size_are_applied(schedd):
    job = schedd.submit("stack_size = 64000000\ncore_size = 1024000", "ulimit -s; ulimit -c")
    assert (outcome(job), job.output().split()) == (0, ["62500", "2000"])


def test_bytes_that_are_not_utf8_reach_the_job_or_are_refused(schedd):
    job = schedd.submit("hold = true", 'printf %s "$1" | od -An -tx1')
    (job.dir / "latin1.sub").write_bytes(b"executable = job.sh\narguments = caf\xe9\noutput = hex\nlog = events.log\n"
                                         b"should_transfer_files = YES\nrequest_disk = 100\nqueue\n")
    if schedd.attempt("condor_submit", "latin1.sub", user="alice", cwd=job.dir).returncode == 0:
        assert outcome_of_last(job) == 0 and (job.dir / "hex").read_text().split() == ["63", "61", "66", "e9"]


def outcome_of_last(job):
    return until(lambda: job.events("JOB_TERMINATED"))[-1]["ReturnValue"]


@beyond  # stock does not sync them either
def test_outputs_are_on_disk_once_the_job_is_recorded_as_done(pool):
    pool.cm(), pool.worker()
    host = pool.schedd(start=False)
    image, home = own_disk(host)
    job = host.start().submit(f'transfer_output_remaps = "result = {home}/result"', "head -c 100000 /dev/urandom >result")
    until(lambda: field(job, "JobStatus", tool="condor_history"), "4")
    shutil.copy(image, host.dir / "after.img")  # what a loss of power would leave
    host.crash()
    left = host.attempt("sh", "-c", f"umount {home}; mount -o loop {host.dir}/after.img {home}; wc -c <{home}/result")
    assert left.stdout.strip() == "100000"


@beyond
def test_a_damaged_journal_does_not_drop_acknowledged_jobs_in_silence(pool):
    pool.cm()
    host = pool.schedd()
    for _ in range(10):
        host.submit(count=50)
    host.crash()
    journal = host.dir / "spool/job_queue.log.sqlite-wal"
    data = bytearray(journal.read_bytes())
    data[len(data) // 4] ^= 0x10
    journal.write_bytes(data)
    (host.dir / "log/console").write_text("")
    host.start()
    time.sleep(5)
    jobs = host.attempt("condor_q", "-allusers", "-af", "ProcId")
    assert jobs.returncode or len(jobs.stdout.split()) == 500 or "damaged" in (host.dir / "log/console").read_text()


# Leaks under the default settings

@beyond
def test_up_with_listen_keeps_job_environments_from_strangers(boxes):
    box, far = boxes("box"), boxes("far")
    box.up("--listen", box.host.ip, user="alice")
    assert box.run("eyrie", "submit", "--hold", "environment=KEY=hunter2", "--", "true", user="alice").returncode == 0
    config = far.host.write("stranger", f"COLLECTOR_HOST = {box.host.ip}:9618\nENABLE_IPV6 = false\n"
                                        "SEC_CLIENT_AUTHENTICATION = NEVER\nSEC_DEFAULT_ENCRYPTION = OPTIONAL\n"
                                        "SEC_DEFAULT_INTEGRITY = OPTIONAL\n")
    until(lambda: json.loads(box.run("curl", "-s", "127.0.0.1:9680/api/v1/schedds", user="alice").stdout).get("ads")
          or "alice" in box.run("eyrie", "status", user="alice").stdout)
    seen = far.run("condor_q", "-global", "-allusers", "-af", "Environment", user="bob", CONDOR_CONFIG=config)
    assert "hunter2" not in seen.stdout


@beyond
def test_up_keeps_its_history_from_other_local_users(boxes):
    box = boxes("box")
    up = box.up(user="alice")
    assert box.run("eyrie", "submit", "--wait", "environment=KEY=hunter2", "--", "true", user="alice").returncode == 0
    assert box.run("grep", "-rlas", "hunter2", box.inside(up.state), user="bob").stdout == ""


@beyond
@pytest.mark.parametrize("state", ["state", "my state"])
def test_up_hides_its_tokens_from_jobs_wherever_they_lie(boxes, state):
    box = boxes("box")
    box.up("--dir", state, user="alice")
    here = box.inside(box.homes["alice"]) / state
    done = box.run("eyrie", "submit", "--wait", "--", "sh", "-c", f"cat '{here}/glidein.token'; echo ran", user="alice",
                   CONDOR_CONFIG=here / "condor_config")
    assert done.stdout == "ran\n", done.stderr


@beyond
@pytest.mark.parametrize("user, attempt", [("bob", "cat {home}/id_key"), ("root", "cat /proc/[0-9]*/cwd/id_key")])
def test_a_glideins_job_cannot_read_what_is_not_its_own(boxes, user, attempt):
    """Without root: the lender's files. With root: those of another user's job."""
    box, far = boxes("box"), boxes("far")
    state = box.homes["root"] / ".local/state/eyrie"
    state.mkdir(parents=True)
    (state / "local.conf").write_text("DAEMON_LIST = MASTER, COLLECTOR, NEGOTIATOR, SCHEDD\n")
    box.up("--listen", box.host.ip, user="root")
    config, home = {"CONDOR_CONFIG": box.inside(state) / "condor_config"}, far.inside(far.homes[user])
    far.run("sh", "-c", "umask 077; chmod 700 .; cat >token; echo hunter2 >id_key", user=user,
            input=(state / "glidein.token").read_text())
    far.start("eyrie", "glidein", "--pool", f"{box.host.ip}:9618", "--token", "token", "--cpus", 2, user=user)
    small = ["--memory", "64MB", "--disk", "1MB", "--", "sh", "-c"]
    box.run("eyrie", "submit", *small, "umask 077; echo hunter2 >id_key; exec sleep 555", user="bob", **config)
    until(lambda: any(line.endswith("sleep 555") and "sh" not in line for line in far.processes().values()))
    done = box.run("eyrie", "submit", "--wait", *small, attempt.format(home=home) + "; echo ran", user="alice", **config)
    assert "ran" in done.stdout and "hunter2" not in done.stdout


# One user's trouble stalls everyone

def test_two_slow_queries_do_not_shut_out_other_users(pool):
    pool.cm()
    host = pool.schedd()
    host.submit("arguments = --sample-" + "a" * 30 + "-$(Process).", count=1000)
    bobs = host.submit(user="bob")
    for _ in range(2):  # alice gets a pattern wrong, presses Ctrl-C, and tries again
        host.attempt("timeout", "2", "condor_q", "-constraint", 'regexp("^([a-z-]+[0-9]*)+$", Args ?: Arguments)', user="alice")
    host.run("condor_q", "-totals", user="bob", timeout=15)
    host.run("condor_rm", bobs.id, user="bob", timeout=15)


@beyond
def test_one_users_hung_disk_does_not_hang_the_schedd(pool):
    pool.cm(), pool.worker(cpus=600, partitionable=True)
    host = pool.schedd(start=False)
    _, home = own_disk(host)
    job = host.start().submit(f"output = {home}/out.$(Process)\nhold = true", "echo x", count=560)
    host.run("fsfreeze", "--freeze", home)  # as an NFS server that is away
    try:
        host.run("condor_release", job.id, user="alice")
        stays(lambda: host.attempt("condor_q", "-totals", user="bob", timeout=12).returncode, 0, seconds=30)
    finally:
        host.run("fsfreeze", "--unfreeze", home)


# Ordinary work that is blocked

@pytest.mark.parametrize("description, script", [
    ("", "ln -s /etc/passwd reference.db; echo 42 >result"),
    ("transfer_output_files = d", "mkdir d; echo 42 >d/result; ln -s gone d/latest"),
], ids=["to shared data", "dangling"])
def test_a_link_that_a_job_leaves_does_not_hold_it(schedd, description, script):
    assert outcome(schedd.submit(description, script)) == 0


def test_a_users_own_bug_does_not_cost_her_the_only_machine_that_fits(pool):
    pool.cm(), pool.worker(name="plain"), pool.worker("HasGpu = true\nSTARTD_ATTRS = HasGpu", name="gpu")
    host = pool.schedd()
    until(host.submit("requirements = HasGpu =!= true").starts)
    host.submit("requirements = HasGpu", "exit 1", count=5).finish()
    assert outcome(host.submit("requirements = HasGpu", "true"), timeout=30) == 0


@beyond
def test_wait_succeeds_although_other_users_fill_the_history(pool):
    pool.cm()
    worker, host = pool.worker(cpus=2), pool.schedd("MAX_HISTORY_LOG = 100000")
    job = host.submit("arguments = $(Process)", "[ $1 = 0 ] || until [ -e /tmp/go ]; do sleep 1; done", count=2)
    waiter = subprocess.Popen([*host.enter(), "setpriv", "--reuid=alice", "--regid=alice", "--clear-groups",
                               pool.dir / "eyrie", "wait", job.id], env=host.env)
    try:
        until(lambda: job.events("JOB_TERMINATED"))
        for _ in range(4):
            host.run("condor_rm", host.submit("hold = true\nlog =", count=200, user="bob").id, user="bob")
            until(lambda: host.run("condor_q", "bob", "-limit", 1, "-af", "ProcId"), "")
            time.sleep(1)
        assert field(job, "ProcId", tool="condor_history") == "", "the first job's record should be gone"
        worker.run("touch", "/tmp/go")
        assert job.finish() == [0, 0] and waiter.wait(60) == 0
    finally:
        waiter.kill()


@beyond
def test_damaged_accounts_do_not_take_the_collector_down(pool):
    cm = pool.cm()
    until(lambda: cm.names("-negotiator"))
    cm.stop()
    (cm.dir / "spool/Accounts.sqlite").write_bytes(b"x" * 5000)
    cm.start()
    time.sleep(5)
    assert cm.process.poll() is None and cm.names("-collector")


# Growth and leftovers

@beyond
@pytest.mark.parametrize("command", ["transfer_output_files", "transfer_output_remaps"])
def test_ten_times_the_named_outputs_cost_about_ten_times(schedd, command):
    def cost(count):
        names = [f"o{n}" for n in range(count)]
        text = ",".join(names) if "files" in command else '"' + ";".join(f"{name}=r{name}" for name in names) + '"'
        before = cpu(pid)
        schedd.submit(f"{command} = {text}", f"seq 0 {count - 1} | sed s/^/o/ | xargs touch").finish(200)
        return cpu(pid) - before
    pid = pid_of(schedd, "schedd")
    assert cost(30000) < 20 * cost(3000)


def test_a_scheduler_jobs_children_do_not_run_beside_its_next_start(pool):
    pool.cm()
    host = pool.schedd("MASTER_BACKOFF_CONSTANT = 1\nMASTER_BACKOFF_FACTOR = 1")
    job = host.submit("universe = scheduler", "sleep 444; true")

    def copies():
        return sum(line.startswith("sleep 444") for line in family(host).values())

    until(lambda: job.events("EXECUTE") and copies() == 1)
    os.kill(pid_of(host, "schedd"), 9)
    until(lambda: len(job.events("EXECUTE")), 2)
    time.sleep(3)
    assert copies() == 1
