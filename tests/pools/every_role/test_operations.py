"""What administrators rely on: an access point's policy and records, pilots and workers, and a manager's upkeep."""

import json

import pytest

from pool import BASE, ToolError, stays, until

START = 30  # seconds for daemons to come up, or for a job to get going
SOON = 15  # seconds for the effect of something that has already happened
WAIT_FOR_GO = "until [ -e /tmp/go ]; do sleep 0.5; done; echo done"


@pytest.fixture(autouse=True)
def short_standoffs(monkeypatch):
    """Two stock daemons that authenticate to each other at the same moment both hang until this timeout, 20 s by default."""
    monkeypatch.setattr("pool.BASE", BASE + "SEC_DEFAULT_AUTHENTICATION_TIMEOUT = 5\n")


def manager(pool, config=""):
    cm = pool.cm(config)
    until(cm.names, set(), START)
    return cm


def answering(schedd):
    until(lambda: schedd.run("condor_q", "-totals"), timeout=START)
    return schedd


def access_point(pool, config="", cpus=1):
    """Start a manager, a worker unless `cpus` is 0, and a schedd with this config."""
    manager(pool)
    if cpus:
        pool.worker(cpus=cpus)
    return answering(pool.schedd(config))


def queue(schedd):
    return set(schedd.run("condor_q", "-allusers", "-af", "ClusterId").split())


# Access points


def test_ban_list_refuses_a_submit(pool):
    """A user in the map file is refused with the admin's reason, until a reconfig finds that line gone."""
    schedd = pool.schedd("""
        SCHEDD_CLASSAD_USER_MAP_NAMES = Bans
        CLASSAD_USER_MAPFILE_Bans = $(LOCAL_DIR)/bans
        SUBMIT_REQUIREMENT_NAMES = Welcome
        SUBMIT_REQUIREMENT_Welcome = userMap("Bans", Owner) =!= "banned"
        SUBMIT_REQUIREMENT_Welcome_REASON = "Talk to the help desk"
    """, start=False)
    schedd.write("bans", "* bob banned\n")
    manager(pool)
    allowed = answering(schedd.start()).submit()
    with pytest.raises(ToolError, match="Talk to the help desk"):
        schedd.submit(user="bob")
    assert queue(schedd) == {allowed.id}
    schedd.write("bans", "* carol banned\n")
    schedd.run("condor_reconfig")
    until(lambda: schedd.submit(user="bob"), timeout=SOON)


def test_limit_directory_access_keeps_other_files_in(pool):
    """A job whose input lies outside the listed directories is held, and one whose input is inside runs."""
    schedd = access_point(pool, "LIMIT_DIRECTORY_ACCESS = $(LOCAL_DIR)/job-*", cpus=2)
    outside = schedd.submit(f"transfer_input_files = {schedd.write('notes', 'outside')}", "cat notes")
    inside = schedd.submit("transfer_input_files = notes", "cat notes", files={"notes": "inside"})
    assert (inside.finish(START), inside.output()) == ([0], "inside")
    until(lambda: outside.events("JOB_HELD") or outside.starts(), timeout=START)
    assert outside.starts() == []


def test_peaceful_off_lets_running_jobs_finish(pool):
    """To retire an access point: its running job ends as usual, no other starts, and then the schedd leaves."""
    manager(pool)
    worker, schedd = pool.worker(), answering(pool.schedd())
    running = schedd.submit(script=WAIT_FOR_GO)
    until(running.starts, timeout=START)
    waiting = schedd.submit()
    schedd.run("condor_off", "-peaceful", "-schedd")
    stays(running.running, 1)
    worker.run("touch", "/tmp/go")
    assert (running.finish(SOON), running.output()) == ([0], "done\n")
    until(lambda: schedd.attempt("condor_q").returncode != 0, timeout=START)
    assert (running.starts(), waiting.starts()) == (["worker"], [])


def test_malformed_hold_reason_does_not_stop_the_host(pool):
    """A slip in the text of a reason costs that text: jobs still run, and the policy still holds those that it should."""
    schedd = access_point(pool, """
        PERIODIC_EXPR_INTERVAL = 2
        SYSTEM_PERIODIC_HOLD = Suspect =?= true
        SYSTEM_PERIODIC_HOLD_REASON = strcat("Suspect job of ", Owner
    """)
    suspect = schedd.submit("+Suspect = true\nrequirements = false")
    assert schedd.submit(script="true").finish(START) == [0]
    [event] = until(lambda: suspect.events("JOB_HELD"), timeout=SOON)
    assert event["HoldReasonCode"] == 26


def move(schedd, kind):
    """Restart the host as "stock", or as "submit", which is Eyrie's if it plays that role."""
    if schedd.process:
        schedd.stop()
    schedd.kind = kind
    answering(schedd.start())


def test_no_job_is_lost_in_a_move_a_rollback_and_a_second_move(pool):
    """Each move takes the queue as it then stands, and no cluster id is given twice."""
    manager(pool)
    worker, schedd = pool.worker(), pool.schedd(start=False)
    move(schedd, "stock")
    first = schedd.submit("hold = true", "true")
    move(schedd, "submit")
    schedd.run("condor_release", first.id, user="alice")
    assert first.finish(START) == [0]

    # The way back that asks least of Eyrie: an empty queue, and a fresh start for HTCondor.
    until(lambda: queue(schedd), set(), SOON)
    schedd.stop()
    (schedd.dir / "spool/job_queue.log").unlink(missing_ok=True)
    schedd.configure("SCHEDD_CLUSTER_INITIAL_VALUE = 100")
    move(schedd, "stock")
    running, held = schedd.submit(script=WAIT_FOR_GO), schedd.submit("hold = true")
    until(running.starts, timeout=START)

    move(schedd, "submit")
    assert queue(schedd) == {running.id, held.id}
    assert int(schedd.submit("hold = true").id) > int(held.id)
    worker.run("touch", "/tmp/go")
    assert (running.finish(), running.output()) == ([0], "done\n")
    assert schedd.run("condor_history", first.id, "-af", "ExitCode") == "0\n"


def test_disabled_user_stays_disabled_after_a_move(pool):
    """Changing the schedd's software lets nobody back in."""
    manager(pool)
    schedd = pool.schedd(start=False)
    move(schedd, "stock")
    schedd.submit(user="bob")
    schedd.run("condor_qusers", "-disable", "bob")
    move(schedd, "submit")
    schedd.submit()
    with pytest.raises(ToolError, match="disabled"):
        schedd.submit(user="bob")


# Pilots and workers


def test_defrag_drains_a_partitionable_slot(pool):
    """condor_defrag picks a machine that is partly in use, starts nothing there until its job ends, and then reopens it."""
    cm = manager(pool, """
        DAEMON_LIST = $(DAEMON_LIST) DEFRAG
        DEFRAG_INTERVAL = 2
        DEFRAG_DRAINING_MACHINES_PER_HOUR = 3600
    """)
    worker = pool.worker("MAXJOBRETIREMENTTIME = 3600", cpus=2, partitionable=True)
    schedd = answering(pool.schedd())
    running = schedd.submit(script=WAIT_FOR_GO)
    until(running.starts, timeout=START)
    until(lambda: cm.names("-constraint", "PartitionableSlot && Draining"), worker.slots, START)
    waiting = schedd.submit(script="true")
    stays(waiting.starts, [])
    worker.run("touch", "/tmp/go")
    assert (running.finish(START), running.starts()) == ([0], ["worker"])
    assert waiting.finish(START) == [0]


# Managers

def test_priority_factor_survives_a_failover(pool):
    """With HAD and replication, the backup manager takes over with the accounts that the primary had."""
    config = f"""
        DAEMON_LIST = $(DAEMON_LIST) HAD REPLICATION
        COLLECTOR_HOST = primary.pool.example:{pool.port}, backup.pool.example:{pool.port}
        HAD_LIST = $(COLLECTOR_HOST)
        REPLICATION_LIST = $(COLLECTOR_HOST)
        HAD_USE_SHARED_PORT = true
        HAD_USE_PRIMARY = true
        HAD_USE_REPLICATION = true
        HAD_CONNECTION_TIMEOUT = 1
        REPLICATION_INTERVAL = 3
        NEGOTIATOR_NAME = negotiator@pool.example
        HAD_CONTROLLEE = NEGOTIATOR
        MASTER_NEGOTIATOR_CONTROLLER = HAD
        STATE_FILE = $(SPOOL)/Accountantnew.log
    """
    primary, backup = pool.cm(config, name="primary"), pool.cm(config, name="backup", start=False)

    def userprio(cm, *args):
        return cm.run("condor_userprio", "-pool", cm.address, *args, timeout=SOON)

    def factors(cm):
        rows = map(str.split, userprio(cm, "-negotiator", "-allusers", "-af", "Name", "PriorityFactor").splitlines())
        return [round(float(row[1])) for row in rows if row[:1] == ["bob@pool.example"]]

    def in_charge(cm):
        return [ad["Machine"] for ad in cm.ads("-negotiator", "-pool", cm.address)]

    until(lambda: in_charge(primary), [primary.fqdn])
    backup.start()  # only now: two HADs that start in step wait for each other, and both win
    until(lambda: in_charge(backup), [primary.fqdn])
    until(lambda: userprio(primary, "-setfactor", "bob@pool.example", 4242))
    until(lambda: factors(primary), [4242], SOON)
    stays(lambda: factors(primary), [4242], seconds=15)  # several rounds of replication
    primary.crash()
    until(lambda: in_charge(backup), [backup.fqdn])
    until(lambda: factors(backup), [4242], SOON)


# eyrie doctor

@pytest.fixture
def doctor(pool):
    """Gives the exit status of `eyrie doctor` on a host, and the knobs that it names in a warning or an error."""
    if not pool.software.eyrie:
        pytest.skip("stock HTCondor does not do this")

    def examine(host):
        done = host.attempt(pool.dir / "eyrie", "doctor", "--json")
        findings = json.loads(done.stdout)["findings"]
        return done.returncode, {finding["knob"] for finding in findings if finding["severity"] != "info"}

    return examine


@pytest.mark.beyond
@pytest.mark.parametrize("setting", ["SLOT_TYPE_1 = cpus=64", "ENCRYPT_EXECUTE_DIRECTORY = true"])
def test_doctor_fails_a_config_on_which_a_daemon_will_not_start(pool, doctor, setting):
    """Its exit status is a safe go or no-go: here the startd is asked for cores, or for a protection, that it lacks."""
    worker = pool.worker(start=False)
    assert doctor(worker)[0] == 0
    worker.configure(setting)
    assert doctor(worker)[0] == 1


@pytest.mark.beyond
@pytest.mark.parametrize("role, knob, value", [
    ("worker", "ENCRYPT_EXECUTE_DIRECTORY", "true"),
    ("worker", "VM_TYPE", "kvm"),
    ("worker", "NAMED_CHROOT", "old=/srv/old"),
    ("schedd", "DEDICATED_SCHEDULER_USE_SERIAL_CLAIMS", "true"),
    ("cm", "PLUGINS", "/opt/site/plugin.so"),
])
def test_doctor_warns_of_a_knob_that_is_not_honoured(pool, doctor, role, knob, value):
    """No setting that HTCondor would act on is dropped in silence, or with a mere note."""
    host = getattr(pool, role)(start=False)
    assert knob not in doctor(host)[1]
    host.configure(f"{knob} = {value}")
    assert knob in doctor(host)[1]
