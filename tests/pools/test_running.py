"""Eyrie's schedd and stock workers: files, policy, claims, spooling and DAGMan."""

import os
import re
import shutil
import signal
import tempfile
import time
from pathlib import Path

import pytest

from pool import stays, until

pytestmark = pytest.mark.jobs


@pytest.fixture(scope="module")
def schedd(module_pool):
    """Its worker is behind a NAT, and shares no way to authenticate with it but the claim's own session."""
    cm = module_pool.cm()
    until(lambda: cm.names("-collector"))
    module_pool.worker(f"CCB_ADDRESS = {cm.address}\nSite = \"north\"\nSTARTD_ATTRS = Site", cpus=8, partitionable=True).refuse_inbound()
    return module_pool.own_schedd("PERIODIC_EXPR_INTERVAL = 1\nDENY_DAEMON = */worker.pool.example\nDENY_WRITE = */worker.pool.example")


def logged(job, *wanted):
    """Those of the `wanted` event types that the job's log has, in the log's order."""
    return [event.type.name for event in job.events() if event.type.name in wanted]


def test_a_job_runs_again_until_it_succeeds_or_its_policy_holds_it(schedd):
    script = 'grep -q "^NumJobCompletions = 2" .job.ad'
    retried = schedd.submit("max_retries = 5", script)
    spent = schedd.submit("max_retries = 1", script)
    held = schedd.submit('on_exit_hold = ExitCode == 3\non_exit_hold_reason = "three"', "exit 3")
    late = schedd.submit("allowed_execute_duration = 1")
    assert (retried.finish(), spent.finish(), len(retried.starts()), len(spent.starts())) == ([0], [1], 3, 2)
    assert [event["TerminatedAndRequeued"] for event in retried.events("JOB_EVICTED")] == [True, True]
    until(lambda: (held.field("HoldReasonCode", "HoldReason"), late.field("HoldReasonCode")), ("3 three", "47"))


def test_the_slot_fills_in_its_attributes_and_usage_comes_back(schedd):
    job = schedd.submit("arguments = $$(Site) $$([TARGET.Cpus + 1])\njob_machine_attrs = Site", 'echo "$@"')
    assert job.finish() == [0] and job.output() == "north 2\n"
    [event] = job.events("JOB_TERMINATED")
    assert (event["RequestMemory"], event["Cpus"], event["ReceivedBytes"] > 0) == (64, 1, True)
    until(lambda: job.field("MachineAttrSite0", "NumJobStarts", "RemoteHost", tool="condor_history"), "north 1 undefined")


def test_a_run_that_policy_ends_is_recorded_as_stock_records_it(schedd):
    """The values are those that a stock 25.14 schedd leaves, but that it counts a policy's hold several times."""
    held = schedd.submit("periodic_hold = JobStatus == 2 && NumJobStarts > 0 && RemoteWallClockTime > 1")
    vacated = schedd.submit("""
        periodic_vacate = NumJobStarts == 1 && NumShadowStarts == 1
        job_machine_attrs = Site
        job_machine_attrs_history_length = 2
    """, 'grep -q "^MachineAttrSite1 = .north" .job.ad || exec sleep 600')
    until(lambda: held.field("HoldReasonCode", "NumHoldsByReason.JobPolicy", "VacateReasonCode", "ShadowBday"), "3 1 1009 undefined")
    assert logged(held, "JOB_EVICTED", "JOB_HELD") == ["JOB_HELD"]
    assert vacated.finish() == [0] and logged(vacated, "EXECUTE", "JOB_EVICTED") == ["EXECUTE", "JOB_EVICTED", "EXECUTE"]
    until(lambda: vacated.field("NumVacates", "VacateReasonCode", "NumInputTransferStarts", "BytesRecvd > BytesSent",
                                "ImageSize >= ImageSize_RAW", tool="condor_history"), "1 undefined 2 true true")


def test_the_schedd_logs_each_start_eviction_hold_and_end_with_the_job_its_owner_and_its_slot(schedd):
    job = schedd.submit(script='grep -q "^NumJobStarts = 2" .job.ad || exec sleep 600; exit 7')
    for starts, tool in ((1, "condor_vacate_job"), (2, "condor_hold")):
        until(lambda: len(job.starts()), starts)
        schedd.run(tool, job.id, user="alice")
    until(lambda: job.events("JOB_HELD"))
    schedd.run("condor_release", job.id, user="alice")
    assert job.finish() == [7]

    def lines():
        return re.findall(rf"the job (has started|was evicted|is held|has ended with exit code \d+).* job={job.id}\.0 owner=alice "
                          r"slot=slot\S+@worker\.pool\.example", schedd.log())

    vacated = ["has started", "was evicted"]
    held = ["has started", "was evicted", "is held"]
    until(lines, [*vacated, *held, "has started", "has ended with exit code 7"])


def test_a_job_whose_directory_is_gone_is_held_before_it_runs(schedd):
    folder = users_folder(schedd, {})
    job = schedd.submit(f"initialdir = {folder}\nlog = /dev/null\nhold = true")
    shutil.rmtree(folder)
    schedd.run("condor_release", job.id, user="alice")
    until(lambda: job.field("HoldReasonCode", "HoldReasonSubCode", "NumJobStarts"), "14 2 0")


def test_a_failing_job_of_the_scheduler_universe_cools_down(schedd):
    job = schedd.submit("universe = scheduler\non_exit_remove = false", "exit 1")
    until(lambda: job.field("JobStatus", "NumJobCoolDowns", "JobCoolDownExpiration > time() + 200"), "1 1 true")
    stays(lambda: job.field("NumJobStarts"), "1", seconds=1)
    schedd.run("condor_qedit", job.id, "JobCoolDownExpiration", "0", user="alice")
    until(lambda: job.field("JobStatus", "NumJobStarts"), "1 2")


def test_files_move_with_the_owners_rights_and_urls_are_left_to_the_worker(schedd):
    secret = schedd.write("secret", "root's", mode=0o600)
    shared = schedd.write("shared", "anyone's")
    fetched = schedd.submit(f"transfer_input_files = file://{shared}", "cat shared")
    reading = schedd.submit(f"skip_filechecks = true\ntransfer_input_files = {secret}", "cat secret")
    writing = schedd.submit(f'transfer_output_files = made\ntransfer_output_remaps = "made = {shared}"', "echo mine >made")
    broken = schedd.submit(files={"job.sh": "#!/no/such/shell\n"})
    assert fetched.finish() == [0] and fetched.output() == "anyone's"
    until(lambda: [job.field("HoldReasonCode", "HoldReasonSubCode") for job in (reading, writing, broken)], ["13 13", "12 13", "6 2"])
    assert shared.read_text() == "anyone's"


def test_a_vacated_job_starts_again_from_the_files_that_it_saved(schedd):
    script = "[ -e state ] && exec cat state; trap 'echo saved >state; exit 1' TERM; touch /tmp/trapped; sleep 600 & wait"
    job = schedd.submit("when_to_transfer_output = ON_EXIT_OR_EVICT", script)
    until((schedd.pool.dir / "worker/tmp/trapped").exists)
    schedd.run("condor_vacate_job", job.id, user="alice")
    assert job.finish() == [0] and job.output() == "saved\n"
    assert logged(job, "EXECUTE", "JOB_EVICTED") == ["EXECUTE", "JOB_EVICTED", "EXECUTE"]
    until(lambda: list((schedd.dir / "spool").glob(f"*/*/cluster{job.id}.*")), [])


def test_a_spooled_job_keeps_its_outputs_until_they_are_fetched(schedd):
    job = schedd.submit("transfer_input_files = data", "tr a-z A-Z <data >upper; echo done", files={"data": "text"}, flags=["-spool"])
    (job.dir / "data").unlink()
    until(lambda: job.field("JobStatus"), "4")
    assert not (job.dir / "upper").exists()
    schedd.attempt("condor_transfer_data", job.id, user="bob")
    assert not (job.dir / "upper").exists()
    schedd.run("condor_transfer_data", job.id, user="alice")
    assert ((job.dir / "upper").read_text(), job.output(), job.finish()) == ("TEXT", "done\n", [0])
    schedd.attempt("condor_rm", job.id, user="alice")
    until(lambda: (job.field("JobStatus"), list((schedd.dir / "spool").glob(f"*/*/cluster{job.id}.*"))), ("", []))


def test_the_python_bindings_submit_edit_and_follow_a_job(schedd):
    folder = users_folder(schedd, {})
    until(lambda: schedd.run("condor_q", user="alice"))
    assert schedd.python("""
        import os, pwd, time
        alice = pwd.getpwnam("alice")  # only now, since Python itself may be closed to her
        os.setgid(alice.pw_gid), os.setuid(alice.pw_uid)
        schedd = htcondor2.Schedd()
        job = {"executable": "/bin/echo", "arguments": "$(word)", "output": "out.$(word)", "log": "log", "hold": "true",
               "request_memory": "64", "request_disk": "1024"}
        cluster = schedd.submit(htcondor2.Submit(job), itemdata=iter([{"word": "one"}, {"word": "two"}])).cluster()
        schedd.edit(f"ClusterId == {cluster}", "Colour", '"blue"')
        queued = [(ad["JobStatus"], ad["Colour"]) for ad in schedd.query(f"ClusterId == {cluster}", ["JobStatus", "Colour"])]
        schedd.act(htcondor2.JobAction.Release, f"ClusterId == {cluster}")
        while schedd.query(f"ClusterId == {cluster}", ["ProcId"]):
            time.sleep(0.3)
        codes = [ad["ExitCode"] for ad in schedd.history(f"ClusterId == {cluster}", ["ExitCode"])]
        result = queued, codes, open("out.two").read()
    """, cwd=folder) == [[[5, "blue"]] * 2, [0, 0], "two\n"]


def users_folder(host, files):
    folder = Path(tempfile.mkdtemp(prefix="job-", dir=host.dir))
    for name, text in files.items():
        (folder / name).write_text(text)
    for path in (folder, *folder.iterdir()):
        path.chmod(0o755)
        shutil.chown(path, "alice", "alice")
    return folder


def submit_dag(schedd, dag, script):
    node = "executable = node.sh\narguments = $(JOB) $(RETRY)\noutput = $(JOB).out\nrequest_memory = 64\nrequest_disk = 1024\nqueue\n"
    folder = users_folder(schedd, {"node.sh": f"#!/bin/sh\n{script}\n", "node.sub": node, "test.dag": dag})
    quick = {"DAGMAN_USER_LOG_SCAN_INTERVAL": 1, "DAGMAN_SUBMIT_DELAY": 0}
    until(lambda: schedd.run("condor_q", user="alice"))
    said = schedd.run("condor_submit_dag", "-include_env", "OPENSSL_MODULES", "test.dag", user="alice", cwd=folder, config=quick)
    return folder, said.split("submitted to cluster ")[1].split(".")[0]


def test_a_stock_dagman_finishes_a_diamond_with_a_retry(schedd):
    nodes = "".join(f'JOB {name} node.sub\nVARS {name} RETRY="$(RETRY)"\n' for name in "ABCD")
    dag = nodes + "PARENT A CHILD B C\nPARENT B C CHILD D\nRETRY B 2\n"
    folder, dagman = submit_dag(schedd, dag, 'echo "$@"; [ "$*" != "B 0" ]')
    until(lambda: schedd.run("condor_history", dagman, "-af", "ExitCode", "DAG_NodesDone"), "0 4\n", timeout=120)
    assert [(folder / f"{name}.out").read_text() for name in "ABCD"] == ["A 0\n", "B 1\n", "C 0\n", "D 0\n"]
    assert (folder / "test.dag.dagman.out").owner() == "alice"


def test_removing_dagman_removes_its_nodes(schedd):
    _, dagman = submit_dag(schedd, "JOB A node.sub\n", "exec sleep 600")
    family = ["condor_q", "-constraint", f"ClusterId == {dagman} || DAGManJobId == {dagman}", "-af", "JobStatus"]
    until(lambda: schedd.run(*family).split(), ["2", "2"])
    schedd.run("condor_rm", dagman, user="alice")
    until(lambda: schedd.run(*family), "")


def test_one_match_fills_a_partitionable_slot_up_to_the_limit_and_its_claims_are_used_again(pool):
    cm = pool.cm()
    worker = pool.worker(cpus=4, partitionable=True)
    job = pool.own_schedd("MAX_JOBS_RUNNING = 3\nJOB_START_DELAY = 1").submit(script="until [ -e /tmp/go ]; do sleep 0.2; done", count=6)
    until(lambda: len(job.starts()), 3)
    cm.crash()
    stays(job.running, 3, seconds=2)
    times = sorted(map(int, job.field("JobCurrentStartDate ?: 0").split()))
    assert times[-1] - times[-3] >= 1
    worker.run("touch", "/tmp/go")
    assert job.finish() == [0] * 6


def test_a_spool_that_is_closed_to_users_stops_only_the_jobs_that_keep_files_there(pool):
    pool.cm()
    pool.worker()
    schedd = pool.own_schedd()
    (schedd.dir / "spool").chmod(0o700)
    assert schedd.submit(script="true").finish() == [0]
    saving = schedd.submit("when_to_transfer_output = ON_EXIT_OR_EVICT", "true")
    until(lambda: saving.field("HoldReasonCode", "HoldReasonSubCode"), "13 13")


def test_an_idle_claim_is_kept_alive_past_its_lease(pool):
    pool.cm()
    pool.worker("MAX_CLAIM_ALIVES_MISSED = 3")
    schedd = pool.own_schedd("ALIVE_INTERVAL = 2\nJOB_DEFAULT_LEASE_DURATION =")
    first = schedd.submit("keep_claim_idle = 600", "true")
    assert first.finish() == [0]
    claim = until(lambda: first.field("LastPublicClaimId", tool="condor_history"))
    time.sleep(9)
    second = schedd.submit()
    until(second.starts)
    assert second.field("PublicClaimId") == claim


@pytest.mark.beyond
@pytest.mark.parametrize("is_hidden", [False, True], ids=["direct", "behind-ccb"])
def test_a_job_leaves_a_dead_worker_within_a_minute_whatever_its_lease(pool, is_hidden):
    cm = pool.cm()
    until(lambda: cm.names("-collector"))
    doomed = pool.worker(f"CCB_ADDRESS = {cm.address}" * is_hidden, name="doomed")
    job = pool.own_schedd().submit(script='[ "$(hostname)" = spare.pool.example ] || sleep 600')
    until(job.starts, ["doomed"])
    pool.worker(name="spare")
    doomed.crash()
    assert job.finish(timeout=60) == [0] and job.starts() == ["doomed", "spare"]
    assert logged(job, "JOB_DISCONNECTED", "JOB_RECONNECT_FAILED") == ["JOB_DISCONNECTED", "JOB_RECONNECT_FAILED"]


@pytest.mark.parametrize("is_schedd_away", [False, True], ids=["watched", "across-a-restart"])
def test_a_lost_run_is_logged_as_an_eviction_unless_the_schedd_was_away(pool, is_schedd_away):
    pool.cm()
    worker = pool.worker()
    schedd = pool.own_schedd()
    job = schedd.submit("requirements = NumJobStarts =!= 1")
    until(job.starts)
    if is_schedd_away:
        schedd.crash()
    os.kill(worker.pid_of("condor_starter"), signal.SIGKILL)
    if is_schedd_away:
        schedd.start()
    until(lambda: job.field("JobStatus", "VacateReasonCode"), "1 1008")
    ending = ["JOB_RECONNECT_FAILED"] + ["JOB_EVICTED"] * (not is_schedd_away)
    until(lambda: logged(job, "JOB_RECONNECT_FAILED", "JOB_EVICTED"), ending)
    stays(lambda: logged(job, "JOB_RECONNECT_FAILED", "JOB_EVICTED"), ending, seconds=2)


def test_a_job_outlasts_a_fault_of_the_network(pool):
    pool.cm()
    worker = pool.worker()
    schedd = pool.own_schedd("TCP_KEEPALIVE_INTERVAL = 1")
    job = schedd.submit(script="until [ -e /tmp/go ]; do sleep 0.2; done")
    until(job.starts)
    worker.firewall(f"ip saddr {schedd.ip} ct state established meta l4proto tcp reject with tcp reset")
    until(lambda: job.events("JOB_DISCONNECTED"))
    stays(job.running, 1, seconds=2)
    worker.firewall()
    worker.run("touch", "/tmp/go")
    assert job.finish() == [0] and job.starts() == ["worker"]


@pytest.mark.beyond
def test_a_worker_that_fails_every_job_at_once_is_set_aside(pool):
    cm = pool.cm()
    good = pool.worker(name="good")
    broken = pool.worker(name="broken")
    until(cm.names, good.slots | broken.slots)
    schedd = pool.own_schedd()
    job = schedd.submit(script='[ "$(hostname)" = good.pool.example ] && exec sleep 600', count=20)
    until(lambda: '"broken.pool.example" is set aside' in schedd.log())
    until(lambda: len(job.events("JOB_TERMINATED")), 5)
    stays(lambda: job.starts().count("broken"), 5, seconds=4)
    assert schedd.submit(script="true", user="bob").finish() == [0]
