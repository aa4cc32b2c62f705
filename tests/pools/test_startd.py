"""Eyrie's startd under a stock schedd and stock tools: slots, policy and administration."""

import re

import pytest

from pool import stays, until

pytestmark = pytest.mark.jobs

WAIT_FOR_GO = "until [ -e /tmp/go ]; do sleep 0.2; done"


def states(cm, *names):
    return sorted(cm.run("condor_status", "-af", *(names or ("State", "Activity"))).splitlines())


def logged(worker, job, event):
    """How many lines of the worker's log tell of this event of the job, with its id, owner and slot."""
    return len(re.findall(rf"the job {event} job={job.id}\.0 owner=alice slot=slot\d", worker.log()))


def test_slots_are_laid_out_and_described_as_stock_does_it(pool):
    config = """
        MACHINE_RESOURCE_Widgets = w1 w2 w3
        MACHINE_RESOURCE_Bricks = 8
        SLOT_TYPE_1 = cpus=2, ram=25%, widgets=1, bricks=1/4
        NUM_SLOTS_TYPE_1 = 2
        SLOT_TYPE_2 = cpus=auto, ram=auto, widgets=1
        NUM_SLOTS_TYPE_2 = 1
        SLOT_TYPE_2_PARTITIONABLE = true
        SLOT_TYPE_2_START = TARGET.Owner == "bob"
        Colour = "red"
        SLOT2_Colour = "blue"
        STARTD_ATTRS = Colour
    """
    cm = pool.cm()
    pool.own_worker(config, name="own", cpus=8), pool.worker(config, name="stock", cpus=8, kind="stock")
    names = """SlotID SlotType SlotTypeID PartitionableSlot Cpus Memory TotalCpus TotalMemory TotalSlots TotalSlotCpus Widgets Bricks
               TotalWidgets AssignedWidgets Colour Start Rank SlotWeight State Activity Arch OpSys OpSysAndVer OpSysMajorVer Microarch
               has_avx2 UidDomain HasFileTransfer MachineMaxVacateTime""".split()
    until(lambda: len(cm.names()), 6)
    own, stock = ([[ad.get(name) for name in names] for ad in sorted(cm.ads(f"{host}.pool.example"), key=lambda ad: ad["SlotID"])]
                  for host in ("own", "stock"))
    assert own == stock and len(own) == 3
    assert cm.names("-direct", "own.pool.example") == cm.names("own.pool.example")
    assert cm.names("-direct", "own.pool.example", "-constraint", "SlotID == 2") == {"slot2@own.pool.example"}


def test_a_job_gets_its_own_units_of_a_resource_and_one_that_wants_a_container_waits(pool):
    cm, schedd = pool.cm(), pool.schedd()
    pool.own_worker("MACHINE_RESOURCE_GPUs = GPU-a, GPU-b", cpus=8, partitionable=True)
    unfit = [schedd.submit(feature) for feature in ("container_image = /images/one.sif", "stream_output = true")]
    job = schedd.submit("request_gpus = 1", 'echo "$CUDA_VISIBLE_DEVICES" >/tmp/$_CONDOR_SLOT; exec sleep 600', count=3)
    until(lambda: states(cm, "SlotType", "GPUs", "AssignedGPUs"), ["Dynamic 1 GPU-a", "Dynamic 1 GPU-b", "Partitionable 0 GPU-a,GPU-b"])
    until(lambda: sorted(path.read_text() for path in (pool.dir / "worker/tmp").glob("slot*")), ["GPU-a\n", "GPU-b\n"])
    stays(lambda: (job.running(), [one.field("JobStatus", "NumShadowStarts") for one in unfit]), (2, ["1 undefined"] * 2), seconds=4)


def test_cron_jobs_add_attributes_and_a_bad_one_changes_nothing(pool):
    cm, worker = pool.cm(), pool.own_worker(start=False, cpus=2)
    script = worker.write("probe", '#!/bin/sh\nprintf \'User = "%s"\\r\\nState = "Forged"\\n\' "$(id -run)"; cat "$1"\n', 0o755)
    figure = worker.write("figure", "Heat = 1\n")
    worker.configure(f"""
        STARTD_CRON_JOBLIST = probe
        STARTD_CRON_PROBE_EXECUTABLE = {script}
        STARTD_CRON_PROBE_ARGS = {figure}
        STARTD_CRON_PROBE_PERIOD = 1s
        STARTD_CRON_PROBE_SLOTS = 2
        IS_OWNER = Heat =?= 2
    """)
    worker.start()
    until(lambda: states(cm, "SlotID", "Heat", "User", "State"), ["1 undefined undefined Unclaimed", "2 1 condor Unclaimed"])
    figure.write_text("Heat = 2\n")
    until(lambda: states(cm, "Heat", "State"), ["2 Owner", "undefined Unclaimed"])
    figure.write_text("Heat = = 3\n")
    until(lambda: "cron job probe failed" in worker.log())
    assert states(cm, "Heat") == ["2", "undefined"]


def test_a_job_of_a_higher_rank_takes_over_once_the_other_has_retired(pool):
    cm, schedd = pool.cm("NEGOTIATOR_CONSIDER_EARLY_PREEMPTION = true"), pool.schedd()
    worker = pool.own_worker('RANK = TARGET.Owner == "bob"\nMAXJOBRETIREMENTTIME = 3600')
    first = schedd.submit(script=WAIT_FOR_GO)
    until(first.starts)
    second = schedd.submit(user="bob")
    until(lambda: states(cm, "Activity", "PreemptingUser"), ["Retiring bob@pool.example"])
    worker.run("touch", "/tmp/go")
    assert first.finish() == [0] and until(second.starts) == ["worker"] and not first.events("JOB_EVICTED")
    until(lambda: [logged(worker, first, event) for event in (r"has started as process \d+", "has ended with exit status: 0")], [1, 1])


def test_the_policy_suspends_continues_preempts_and_holds(pool):
    cm, schedd = pool.cm(), pool.schedd()
    worker = pool.own_worker("""
        WANT_SUSPEND = TARGET.Fate =?= "pause"
        SUSPEND = TotalJobSuspendTime is undefined && TARGET.JobPid > 0
        CONTINUE = TotalJobSuspendTime > 6
        PREEMPT = WANT_HOLD || TARGET.Fate =?= "preempt" && TARGET.NumJobStarts =!= 1 && TotalJobRunTime > 1
        WANT_HOLD = TARGET.Fate =?= "hold"
        WANT_HOLD_REASON = "not here"
        WANT_HOLD_SUBCODE = 7
    """, cpus=3)
    paused, preempted, held = (schedd.submit(f'+Fate = "{fate}"') for fate in ("pause", "preempt", "hold"))
    until(lambda: "Claimed Suspended" in states(cm))
    until(lambda: (len(paused.events("JOB_SUSPENDED")), len(paused.events("JOB_UNSUSPENDED"))), (1, 1))
    until(lambda: preempted.events("JOB_EVICTED") and len(preempted.starts()) > 1)
    until(lambda: held.field("HoldReasonCode", "HoldReasonSubCode"), "21 7")
    assert "not here" in held.field("HoldReason")
    until(lambda: logged(worker, held, r"is held \(StartdHeldJob\): not here"), 1)
    until(lambda: logged(worker, preempted, r"is evicted \(StartdPreemptExpression\): .*PREEMPT is true"))


@pytest.mark.parametrize("schedd_of", ["schedd", "own_schedd"], ids=["stock", "eyrie"])
def test_a_fault_of_the_scratch_disk_sends_jobs_back_and_shuts_the_worker_until_it_passes(pool, schedd_of):
    cm, schedd = pool.cm(), getattr(pool, schedd_of)()
    worker = pool.own_worker("POLLING_INTERVAL = 1", cpus=2, partitionable=True, start=False)
    execute = worker.dir / "execute"
    worker.run("mount", "-t", "tmpfs", "-o", "size=20m,nr_inodes=200,mode=755", "tmpfs", execute)
    worker.start()

    def slot():
        return cm.run("condor_status", "-constraint", "PartitionableSlot", "-af", "Disk / 1024", "EyrieScratchFault").strip()

    # Others fill the disk and leave again. The job loses a write meanwhile, and does not notice.
    until_updated = "until grep -q Busy .update.ad; do sleep 0.2; done"
    over_its_slot = "head -c 1500000 /dev/zero >over"
    job = schedd.submit(script=f"{until_updated}; {over_its_slot}; touch /tmp/begun; {WAIT_FOR_GO}; head -c 100000 /dev/zero; true")
    until((worker.dir / "tmp/begun").exists)
    worker.run("sh", "-c", f"cat /dev/zero > {execute}/other; touch /tmp/go")
    until(lambda: slot().startswith("0 ") and slot().endswith("is full"))
    until(lambda: job.events("JOB_EVICTED"))
    worker.run("truncate", "-s", "15M", execute / "other")
    assert job.finish() == [0] and len(job.output()) == 100000 and not job.events("JOB_HELD")
    assert not (job.dir / ".update.ad").exists()
    until(slot, "5 undefined")
    if schedd_of == "schedd":
        return

    for cause, repair, fault in [
        (f"mkdir {execute}/many; cd {execute}/many; seq 300 | xargs touch", f"rm -r {execute}/many", "has no inodes left"),
        (f"mount -o remount,ro {execute}", f"mount -o remount,rw {execute}", "is read-only"),
    ]:
        worker.attempt("sh", "-c", cause)
        job = schedd.submit(script="true")
        until(lambda fault=fault: slot().endswith(fault))
        worker.run("sh", "-c", repair)
        assert job.finish() == [0] and not job.events("JOB_HELD")


def test_vacate_and_drain(pool):
    cm, schedd = pool.cm(), pool.schedd()
    worker = pool.own_worker("MAXJOBRETIREMENTTIME = 3600", cpus=2, partitionable=True)
    job = schedd.submit(script=WAIT_FOR_GO)
    until(job.starts)
    cm.attempt("condor_vacate", "-fast", worker.fqdn, user="alice")
    assert cm.attempt("condor_drain", worker.fqdn, user="alice").returncode != 0
    stays(lambda: job.events("JOB_EVICTED"), [], seconds=2)
    cm.run("condor_vacate", "-fast", worker.fqdn)
    until(lambda: len(job.starts()), 2)

    cm.run("condor_drain", "-reason", "new disks", worker.fqdn)
    until(lambda: states(cm, "State", "Activity", "DrainReason"), ["Claimed Retiring new disks", "Drained Retiring new disks"])
    waiting = schedd.submit(script="true")
    worker.run("touch", "/tmp/go")
    assert job.finish() == [0]
    until(lambda: states(cm), ["Drained Idle"])
    stays(waiting.starts, [], seconds=3)
    cm.run("condor_drain", "-cancel", worker.fqdn)
    assert waiting.finish() == [0]

    cm.run("condor_drain", "-exit-on-completion", worker.fqdn)
    until(lambda: (cm.names(), worker.pid_of("eyrie startd")), (set(), None))


def test_a_job_outlives_its_manager_and_ends_while_its_schedd_is_away(pool):
    cm, schedd, worker = pool.cm("EYRIE_SNAPSHOT_INTERVAL = 0"), pool.schedd(), pool.own_worker("UPDATE_INTERVAL = 3000", cpus=2)
    job = schedd.submit(script=f"{WAIT_FOR_GO}; echo $_CONDOR_SLOT", count=2)
    until(lambda: len(job.starts()), 2)
    slots = job.field("RemoteHost").split()
    cm.crash()
    until(lambda: states(cm) if cm.process else cm.start(), ["Claimed Busy"] * 2)
    schedd.crash()
    worker.run("touch", "/tmp/go")
    until(lambda: worker.pid_of("/bin/sh"), None)
    schedd.start()
    assert job.finish() == [0, 0] and len(job.starts()) == 2
    assert [job.output(n) for n in (0, 1)] == [slot.split("@")[0] + "\n" for slot in slots]


@pytest.mark.parametrize("fault", ["crash", "silence"])
def test_a_job_whose_schedd_stays_away_ends_with_its_lease(pool, fault):
    cm, schedd, worker = pool.cm(), pool.schedd(), pool.own_worker()
    until(schedd.submit("job_lease_duration = 20").starts)
    schedd.crash() if fault == "crash" else schedd.firewall("drop")
    stays(lambda: bool(worker.pid_of("sleep")), True, seconds=5)
    until(lambda: (worker.pid_of("sleep"), states(cm)), (None, ["Unclaimed Idle"]))


@pytest.mark.parametrize("master", ["own", "stock"])
def test_a_peaceful_stop_waits_for_the_job(pool, master):
    cm, schedd = pool.cm(), pool.schedd()
    worker = pool.own_worker() if master == "own" else pool.worker(f"STARTD = {pool.dir}/eyrie", kind="stock")
    job = schedd.submit(script=WAIT_FOR_GO)
    until(job.starts)
    assert states(cm, "isString(EyrieVersion)") == ["true"]
    worker.run("condor_off", "-peaceful", "-startd")
    until(lambda: states(cm), ["Claimed Retiring"])
    worker.run("touch", "/tmp/go")
    assert job.finish() == [0]
    until(cm.names, set())


def test_a_confinement_that_eyrie_lacks_keeps_the_startd_from_starting(pool):
    cm, worker = pool.cm(), pool.own_worker("SINGULARITY_JOB = true")
    until(lambda: "SINGULARITY_JOB" in worker.log() and worker.fqdn in cm.names("-master"))
    stays(cm.names, set(), seconds=3)
