"""The manual's way of moving a pool over, followed to the letter."""

import re
from pathlib import Path

import pytest

from pool import until

MANUAL = Path(__file__).parents[2] / "docs/moving.md"


@pytest.mark.reach
def test_each_step_and_the_way_back_leave_a_pool_that_runs_jobs(pool):
    blocks = MANUAL.read_text().replace("/usr/bin/eyrie", f"{pool.dir}/eyrie")
    watching, collector, negotiator, own_schedd, own_startd = re.findall(r"```\n(.*?)```", blocks, re.DOTALL)
    cm = pool.host("cm", "stock", "MASTER COLLECTOR NEGOTIATOR")
    worker = pool.worker("UPDATE_INTERVAL = 2")
    schedd = pool.schedd("SCHEDD_INTERVAL = 2")

    def are_eyrie(flag):
        return sorted("EyrieVersion" in ad for ad in cm.ads(flag))

    def runs_a_job(*, collectors, negotiators):
        assert schedd.submit(script="true").finish() == [0]
        until(lambda: are_eyrie("-collector"), collectors)
        until(lambda: are_eyrie("-negotiator"), negotiators)

    def restart(config):
        cm.stop()
        cm.write("config/99-eyrie", config)
        cm.start()

    until(cm.names, worker.slots)
    restart(watching)
    until(lambda: cm.names("-pool", f"{cm.fqdn}:9700"), worker.slots)
    runs_a_job(collectors=[False, True], negotiators=[False])
    cm.run("condor_userprio", "-setfactor", "alice@pool.example", "1234")
    restart(collector)
    runs_a_job(collectors=[True], negotiators=[False])
    restart(collector + negotiator)
    runs_a_job(collectors=[True], negotiators=[True])
    assert "1234.00" in cm.run("condor_userprio", "-allusers")
    cm.run("condor_preen", "-r")
    assert (cm.dir / "spool/Accounts.sqlite").exists()
    schedd.stop()
    schedd.configure(own_schedd)
    schedd.start()
    until(lambda: are_eyrie("-schedd"), [True])
    worker.stop()
    worker.configure(own_startd)
    worker.start()
    until(lambda: are_eyrie("-startd"), [True])
    restart("")
    runs_a_job(collectors=[False], negotiators=[False])


@pytest.mark.jobs
def test_the_queue_goes_to_eyrie_back_and_to_eyrie_again_while_a_job_runs(pool):
    pool.cm()
    worker = pool.worker(cpus=2)
    schedd = pool.own_schedd("EYRIE_STOCK_DAEMONS = SCHEDD")

    def move(stock_daemons):
        schedd.stop()
        schedd.configure(f"EYRIE_STOCK_DAEMONS = {stock_daemons}")
        schedd.start()
        until(lambda: schedd.attempt("condor_q").returncode, 0)

    def queued():
        return set(schedd.run("condor_q", "-allusers", "-af", "ClusterId").split())

    def bob_is_refused():
        return "disabled" in schedd.attempt("condor_submit", "-", input="executable = /bin/true\nqueue", user="bob").stderr

    first = schedd.submit("hold = true", "true")
    bobs = schedd.submit("hold = true", user="bob")
    schedd.run("condor_qusers", "-disable", "bob@pool.example")
    move("")
    schedd.run("condor_release", first.id, user="alice")
    second = schedd.submit("hold = true", "true")
    running = schedd.submit(script="until [ -e /tmp/go ]; do sleep 0.2; done")
    assert first.finish() == [0] and until(running.starts) and bob_is_refused()

    move("SCHEDD")
    assert queued() == {bobs.id, second.id, running.id} and bob_is_refused()
    until(lambda: running.events("JOB_RECONNECTED"))
    schedd.run("condor_release", second.id, user="alice")
    third = schedd.submit("hold = true")
    assert second.finish() == [0] and int(third.id) > int(running.id)
    until(queued, {bobs.id, running.id, third.id})

    move("")
    assert queued() == {bobs.id, running.id, third.id} and bob_is_refused()
    worker.run("touch", "/tmp/go")
    assert running.finish() == [0]
    assert [len(job.starts()) for job in (first, second, running)] == [1, 1, 1]
    schedd.run("condor_qusers", "-enable", "bob@pool.example")
    schedd.submit("hold = true", user="bob")


@pytest.mark.jobs
def test_stock_does_not_start_over_the_spooled_files_that_a_crash_left(pool):
    pool.cm()
    schedd = pool.own_schedd("EYRIE_STOCK_DAEMONS = SCHEDD")

    def start(stock_daemons):
        schedd.configure(f"EYRIE_STOCK_DAEMONS = {stock_daemons}")
        schedd.start()

    def answers():
        return schedd.attempt("condor_q").returncode == 0

    until(answers)
    schedd.stop()
    start("")
    until(answers)
    job = schedd.submit("transfer_input_files = data", files={"data": "kept"}, flags=["-spool"])
    folder = job.field("Iwd")
    schedd.crash()

    start("SCHEDD")
    until(lambda: "requires that I support spool version" in schedd.run("cat", schedd.dir / "log/SchedLog"))
    schedd.stop()
    start("")
    until(answers)
    schedd.stop()
    start("SCHEDD")
    until(answers)
    assert job.field("Iwd") == folder and schedd.run("cat", f"{folder}/data") == "kept"


@pytest.mark.jobs
def test_the_live_job_queue_log_has_every_status_and_a_crash_doubles_no_job(pool):
    pool.cm()
    pool.worker()
    schedd = pool.own_schedd("EYRIE_WRITE_JOB_QUEUE_LOG = true")
    log = schedd.run("condor_config_val", "JOB_QUEUE_LOG").strip()
    waiting = schedd.submit("hold = true")
    job = schedd.submit("hold = true", "true")
    schedd.run("condor_release", job.id, user="alice")
    assert job.finish() == [0]
    until(lambda: f"102 {job.id}.0" in schedd.run("cat", log))
    assert re.findall(rf"^103 {job.id}\.0 JobStatus (\d)$", schedd.run("cat", log), re.M) == ["5", "1", "2", "4"]

    schedd.crash()
    schedd.start()
    until(lambda: schedd.attempt("condor_q", "-allusers", "-af", "ClusterId").stdout.split(), [waiting.id])
    assert schedd.run("cat", log).startswith("107 2 ")
    assert f"101 {waiting.id}.0 " in schedd.run("cat", log)
