"""Troubles that people who use HTCondor have reported, and their near kin."""

import itertools
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from pool import Cluster, stays, until


@pytest.fixture(scope="module")
def schedd(module_pool):
    shared = "FILESYSTEM_DOMAIN = pool.example\n"
    module_pool.cm()
    module_pool.worker(shared + """
        POLLING_INTERVAL = 2
        STARTER_INITIAL_UPDATE_INTERVAL = 2
        STARTER_UPDATE_INTERVAL = 2
        Site = "north"
        STARTD_ATTRS = Site
        MACHINE_RESOURCE_GPUs = GPU-aaaa, GPU-bbbb
        WANT_SUSPEND = TARGET.Naps =?= true
        SUSPEND = time() - JobStart < 6
        CONTINUE = time() - EnteredCurrentActivity > 12
        WANT_HOLD = TARGET.Watched =?= "own" && MY.ImageSize > 150000 || TARGET.Watched =?= "job" && TARGET.ImageSize > 150000
        PREEMPT = $(WANT_HOLD)
    """, cpus=8, partitionable=True)
    return module_pool.schedd(shared + """
        PERIODIC_EXPR_INTERVAL = 2
        PERIODIC_EXPR_TIMESLICE = 0.9
        SHADOW_QUEUE_UPDATE_INTERVAL = 2
        SCHEDULER_UNIVERSE_COOL_DOWN_DURATION = 0
    """)


def submit(schedd, description="", script="true", setup="", flags=()):
    """One job, from a folder that the shell commands `setup` have furnished. Its script knows that folder as HERE."""
    folder = Path(schedd.run("mktemp", "-d", "-p", schedd.dir).strip())
    (folder / "job.sh").write_text(f"#!/bin/sh\n{script}\n".replace("HERE", str(folder)))
    (folder / "job.sub").write_text("executable = job.sh\nlog = events.log\noutput = out.0\nerror = err.0\n"
                                    "should_transfer_files = YES\nrequest_memory = 64\nrequest_disk = 1024\n"
                                    f"{description}\nqueue\n".replace("HERE", str(folder)))
    subprocess.run(["sh", "-ec", f"chmod 755 . job.sh\n{setup}\nchown -hR alice: ."], cwd=folder, check=True)
    until(lambda: schedd.run("condor_q", "-totals", user="alice"))
    first = schedd.run("condor_submit", "-terse", *flags, "job.sub", user="alice", cwd=folder)
    return Cluster(schedd, folder, first.split(".")[0].strip(), 1)


def tool(job, name, *args):
    return job.host.run(name, job.id, *args, user="alice", cwd=job.dir).strip()


def outcome(job, timeout=90):
    """The exit code, "removed", or "held: REASON", whichever comes first."""
    ends = ("JOB_TERMINATED", "JOB_ABORTED", "JOB_HELD")
    event = until(lambda: [event for event in job.events() if event.type.name in ends], timeout=timeout)[0]
    if event.type.name == "JOB_HELD":
        return f"held: {event['HoldReason']}"
    return "removed" if event.type.name == "JOB_ABORTED" else event.get("ReturnValue")


def recorded(job):
    return until(lambda: job.host.json("condor_history", job.id))[0]


def has_begun(job):
    until((job.dir / "begun").exists)


def dag(schedd, text, files):
    """Run DAGMan on `text`. The submit file `node.sub` runs `node.sh` with the node's name."""
    holder = submit(schedd, "hold = true")
    node = ("executable = node.sh\narguments = $(JOB)\noutput = $(JOB).out\nlog = nodes.log\n"
            "should_transfer_files = YES\nrequest_memory = 64\nrequest_disk = 1024\nqueue\n")
    for name, content in {"flow.dag": text, "node.sub": node, **files}.items():
        (holder.dir / name).write_text(content.replace("HERE", str(holder.dir)))
        (holder.dir / name).chmod(0o755)
        shutil.chown(holder.dir / name, "alice")
    tool(holder, "condor_rm")
    return start_dag(schedd, holder.dir)


def start_dag(schedd, folder):
    said = schedd.run("condor_submit_dag", "-update_submit", "flow.dag", user="alice", cwd=folder,
                      config={"DAGMAN_USER_LOG_SCAN_INTERVAL": 1, "DAGMAN_USE_STRICT": 0})
    return Cluster(schedd, folder, re.search(r"cluster (\d+)", said)[1], 1)


def test_time_limit_on_remote_wall_clock_time(schedd):
    """Nextflow writes a task's time limit against RemoteWallClockTime; it must stop a job in its first run."""
    job = submit(schedd, "periodic_remove = (RemoteWallClockTime - CumulativeSuspensionTime) > 5",
                 "sleep 30; touch HERE/finished")
    assert (outcome(job), (job.dir / "finished").exists()) == ("removed", False)


def test_releases_bounded_by_holds_of_one_kind(schedd):
    """Submit files retry a failed input a few times by counting NumHoldsByReason."""
    job = submit(schedd, """
        hold = true
        transfer_input_files = data
        periodic_release = HoldReasonCode == 13 && (NumHoldsByReason.TransferInputError ?: 0) < 2
    """, setup="touch data")
    (job.dir / "data").unlink()
    tool(job, "condor_release")
    def holds():
        return sum(event["HoldReasonCode"] == 13 for event in job.events("JOB_HELD"))
    try:
        until(lambda: holds() >= 2)
        stays(holds, 2, seconds=12)
    finally:
        tool(job, "condor_rm")


def test_wrapper_that_fails_sends_the_job_back(pool):
    """A pilot's wrapper reports a broken worker in _CONDOR_WRAPPER_ERROR_FILE, so that the job is not blamed."""
    pool.cm()
    # A stock starter under root finds the file only with the last two; a pilot's, which is not root, always does.
    worker = pool.worker("USER_JOB_WRAPPER = $(LOCAL_DIR)/wrapper\nSTARTER_NESTED_SCRATCH = false\n"
                         "JOB_EXECDIR_PERMISSIONS = world", start=False)
    worker.write("wrapper", """#!/bin/sh
        mkdir /tmp/tried 2>/dev/null || exec "$@"
        [ -z "$_CONDOR_WRAPPER_ERROR_FILE" ] || printf 'no software area\\non this host\\n' >"$_CONDOR_WRAPPER_ERROR_FILE"
        exit 1\n""", mode=0o755)
    worker.start()
    job = submit(pool.schedd(), script="echo ran")
    assert (outcome(job), job.output()) == (0, "ran\n")


def test_stack_limit(schedd):
    """Jobs crashed at a site that gave them an 8 MB stack; HTCondor lifts that limit, or sets the job's stack_size."""
    usual, own = (submit(schedd, text, "ulimit -s; ulimit -Hs") for text in ("", "stack_size = 33554432"))
    assert (outcome(usual), outcome(own)) == (0, 0)
    soft, hard = usual.output().split()
    assert (soft == hard or int(soft) > 100_000, own.output().split()[0]) == (True, "32768"), usual.output()


def test_remote_initial_directory(schedd):
    """Pegasus sends jobs on a shared file system to their work folder with remote_initialdir."""
    job = submit(schedd, "should_transfer_files = NO\nremote_initialdir = HERE/work", "touch result", "mkdir work")
    assert (outcome(job), [str(path.relative_to(job.dir)) for path in job.dir.rglob("result")]) == (0, ["work/result"])


def test_job_without_gpus_is_shown_none(schedd):
    """A job that asked for no GPU could use those of other jobs, even on a worker that offers none."""
    schedd.pool.worker('START = TARGET.Plain =?= true', name="plain")
    jobs = [submit(schedd, text, 'echo "${CUDA_VISIBLE_DEVICES-every GPU}"') for text in (
        "request_gpus = 1", "", '+Plain = true\nrequirements = Machine == "plain.pool.example"')]
    assert [outcome(job) for job in jobs] == [0, 0, 0] and jobs[0].output() in ("GPU-aaaa\n", "GPU-bbbb\n")
    assert ["GPU" in job.output() for job in jobs[1:]] == [False, False]


TRAPS = 'for s in TERM USR1 USR2; do trap "echo $s | tee HERE/signal state; exit 1" $s; done\n' \
        '[ -e HERE/begun ] && { cat state; exit; }; echo working; touch HERE/begun; while sleep 0.3; do :; done'


@pytest.mark.parametrize("how", ["condor_vacate_job", "condor_hold"])
def test_saved_state_survives_an_interruption(schedd, how):
    """A job that saves its state when it is told to stop was held, or began anew."""
    job = submit(schedd, "when_to_transfer_output = ON_EXIT_OR_EVICT\ntransfer_output_files = state", TRAPS)
    has_begun(job)
    tool(job, how)
    if how == "condor_hold":
        until((job.dir / "signal").exists)
        time.sleep(3)
        tool(job, "condor_release")
    assert job.finish() == [0] and job.output().endswith("TERM\n")


def test_suspended_time_is_counted(schedd):
    """Time limits leave out CumulativeSuspensionTime, and workflow tools watch for suspended jobs."""
    job = submit(schedd, "+Naps = true", "for n in 1 2 3 4 5 6; do sleep 1; done")
    assert outcome(job) == 0 and job.events("JOB_SUSPENDED") and job.events("JOB_UNSUSPENDED")
    ad = recorded(job)
    assert (ad.get("TotalSuspensions"), ad.get("CumulativeSuspensionTime", 0) >= 10) == (1, True)


def test_startd_cron_with_several_ads(pool):
    """A monitor prints one named ad for each slot or device, and says which slots each is for."""
    cm = pool.collector()
    worker = pool.worker("""
        STARTD_CRON_JOBLIST = probe
        STARTD_CRON_probe_EXECUTABLE = $(LOCAL_DIR)/probe
        STARTD_CRON_probe_PERIOD = 60
    """, cpus=2, start=False)
    worker.write("probe", """#!/bin/sh
        printf '%s\\n' 'SlotMergeConstraint = SlotID == 1' 'Healthy = false' '- first' \\
                       'SlotID = 2' 'Healthy = true' '- second' 'Probed = true' '- all'\n""", mode=0o755)
    worker.start()
    until(lambda: cm.names("-constraint", "Probed"), worker.slots)
    assert sorted((ad["SlotID"], ad.get("Healthy")) for ad in cm.ads()) == [(1, False), (2, True)]


def test_held_dag_resumes_without_running_nodes_again(schedd):
    """CRAB holds and releases its DAGs, and saw jobs that had succeeded run again."""
    flow = dag(schedd, "JOB a node.sub\nJOB b node.sub\nJOB c node.sub\nPARENT a CHILD b\nPARENT b CHILD c\nRETRY c 1\n", {
        "node.sh": "#!/bin/sh\necho $1 >>HERE/runs\n[ $1 != b ] || { touch HERE/begun; sleep 6; }\n"
                   "[ $1 != c ] || [ $(grep -c c HERE/runs) = 2 ]\n"})
    until((flow.dir / "begun").exists, timeout=120)
    tool(flow, "condor_hold")
    time.sleep(8)
    tool(flow, "condor_release")
    until(lambda: schedd.json("condor_history", flow.id), timeout=150)
    assert (recorded(flow)["ExitCode"], (flow.dir / "runs").read_text().split()) == (0, ["a", "b", "c", "c"])


def test_memory_request_grows_after_a_hold(schedd):
    """PyCBC and Galaxy release a job that was held for its memory, and ask for more; the first retry got no more."""
    job = submit(schedd, """
        request_memory = ifThenElse(LastHoldReasonCode =?= 3, 3 * MemoryUsage / 2, 128)
        periodic_hold = JobStatus == 2 && MemoryUsage > MemoryProvisioned
    """, """[ -e HERE/begun ] && pause=4 || pause=60; touch HERE/begun
        exec python3 -c "import time; data = b'x' * 200_000_000; time.sleep($pause)" """)
    assert str(outcome(job)).startswith("held")
    if job.events("JOB_HELD")[0]["HoldReasonCode"] == 34:  # The worker was quicker than the policy.
        tool(job, "condor_qedit", "RequestMemory", "3 * MemoryUsage")
    time.sleep(3)
    tool(job, "condor_release")
    assert job.finish() == [0] and len(job.events("JOB_HELD")) == 1
    assert recorded(job)["MemoryProvisioned"] > 200


def test_site_attributes_of_a_resizable_job(schedd):
    """WMCore sizes a job to its slot, and reads the site from attributes that were sometimes missing."""
    job = submit(schedd, """
        request_cpus = ifThenElse(TARGET.Cpus >= 2, 2, 1)
        job_lease_duration = isUndefined(MachineAttrSleeps0) ? 1200 : MachineAttrSleeps0
        job_machine_attrs = Site
        +Where = "$$([ifThenElse(Site is undefined, \\"nowhere\\", Site)])"
        arguments = $$(Site:nowhere) $$(Cpus) $$(Rack:none)
    """, 'echo "$@" $OMP_NUM_THREADS')
    assert (outcome(job), job.output()) == (0, "north 2 none 2\n")
    ad = recorded(job)
    assert [ad.get(name) for name in ("MATCH_EXP_Where", "MATCH_Site", "MachineAttrSite0")] == ["north"] * 3


@pytest.mark.parametrize("where", [".", "work"])
def test_pipe_or_dead_link_among_the_outputs(schedd, where):
    """A named pipe in the sandbox hung the transfer of outputs; a link to nowhere is its nearest kin."""
    job = submit(schedd, "transfer_output_files = work" if where == "work" else "",
                 f"mkdir work; cd {where}; touch 1.r 2.r 3.r 4.r; mkfifo pipe; ln -s gone latest; touch 5.r 6.r 7.r 8.r")
    assert (outcome(job), len(list((job.dir / where).glob("*.r")))) == (0, 8)


def test_execute_duration_without_file_transfer(schedd):
    """allowed_execute_duration was not enforced for a job that transferred no input."""
    job = submit(schedd, "should_transfer_files = NO\nallowed_execute_duration = 4", "sleep 40")
    assert str(outcome(job)).startswith("held") and job.events("JOB_HELD")[0]["HoldReasonCode"] == 47


def test_history_has_what_accounting_reads(schedd):
    """Grid accounting prints fixed columns from the history, among them the sizes before rounding."""
    job = submit(schedd, script="sleep 4")
    assert outcome(job) == 0
    wanted = """GlobalJobId Owner RemoteWallClockTime RemoteUserCpu RemoteSysCpu JobStartDate EnteredCurrentStatus
                ResidentSetSize_RAW ImageSize_RAW DiskUsage_RAW RequestCpus LastRemoteHost""".split()
    assert [name for name in wanted if name not in recorded(job)] == []


def test_retry_avoids_the_machines_that_failed(pool):
    """Submit files keep a retry off the machines that it has failed on, with job_machine_attrs."""
    cm = pool.cm()
    for name in ("one", "two", "three"):
        pool.worker(name=name, cpus=2, partitionable=True)
    until(lambda: len(cm.names()), 3)
    job = pool.schedd().submit("""
        max_retries = 2
        job_machine_attrs = Machine
        job_machine_attrs_history_length = 3
        requirements = TARGET.Machine =!= MachineAttrMachine1 && TARGET.Machine =!= MachineAttrMachine2
    """, "exit 1")
    assert job.finish() == [1] and sorted(job.starts()) == ["one", "three", "two"]


def test_draining_shows_the_states_that_provisioners_know(pool):
    """TARDIS drains a worker by its slot's name, and ends it when the slot goes from Drained/Retiring to Drained/Idle."""
    cm = pool.cm()
    worker = pool.worker("MAXJOBRETIREMENTTIME = 3600", cpus=2, partitionable=True)
    job = pool.schedd().submit(script="until [ -e /tmp/go ]; do sleep 1; done")
    def state():
        return cm.run("condor_status", "-constraint", "PartitionableSlot", "-af", "State", "Activity").split()
    until(job.starts)
    cm.run("condor_drain", "-graceful", *worker.slots)
    until(state, ["Drained", "Retiring"])
    worker.run("touch", "/tmp/go")
    assert job.finish() == [0] and len(job.starts()) == 1
    until(state, ["Drained", "Idle"])


def test_defrag_drains_the_cheapest_machine(pool):
    """condor_defrag crashed on its ranks; by default it ranks machines by the work that draining them would lose."""
    cm = pool.cm()
    schedd, jobs = pool.schedd(), {}
    for name in ("aged", "fresh", "older"):
        pool.worker(name=name, cpus=2, partitionable=True)
    for name, pause in (("aged", 0), ("older", 12), ("fresh", 4)):
        jobs[name] = schedd.submit(f'requirements = Machine == "{name}.pool.example"')
        until(jobs[name].starts)
        time.sleep(pause)
    costs = {ad["Machine"].split(".")[0]: ad.get("ExpectedMachineGracefulDrainingBadput")
             for ad in cm.ads("-constraint", "PartitionableSlot")}
    pool.host("defrag", "stock", "MASTER DEFRAG", """
        DEFRAG_INTERVAL = 5
        DEFRAG_DRAINING_MACHINES_PER_HOUR = 720
        DEFRAG_MAX_CONCURRENT_DRAINING = 1
        DEFRAG_MAX_WHOLE_MACHINES = 1
    """)
    evicted = until(lambda: [name for name, job in jobs.items() if job.events("JOB_EVICTED")])
    assert (evicted, None in costs.values()) == (["fresh"], False), costs


def test_history_finds_a_job_by_its_id(schedd):
    """A search of the history by id stopped early, at an unrelated job; `since` failed in the bindings."""
    slow, removed, quick = submit(schedd, script="sleep 6"), submit(schedd, "hold = true"), submit(schedd)
    tool(removed, "condor_rm")
    assert (outcome(slow), outcome(quick)) == (0, 0) and recorded(slow)
    for job, remote in itertools.product((slow, removed, quick), ((), ("-name", schedd.fqdn))):
        assert schedd.run("condor_history", *remote, f"{job.id}.0", "-af", "ClusterId").split() == [job.id]
    assert int(slow.id) in schedd.python(f"""
        ads = htcondor2.Schedd().history(projection=["ClusterId"], since="ClusterId == {removed.id}")
        result = [ad["ClusterId"] for ad in ads]
    """)


def test_job_that_saves_its_state_and_exits_to_go_on(pool):
    """PyCBC and Bilby exit with a code of their own after each checkpoint, and resume from it after an eviction."""
    pool.cm()
    pool.host("worker", "stock", "MASTER STARTD", "NUM_CPUS = 1")  # Eyrie's startd does not take such jobs.
    job = submit(pool.schedd(), "checkpoint_exit_code = 85\ntransfer_checkpoint_files = state", """
        [ "$(cat state)" = xx ] || { printf x >>state; echo saved; exit 85; }
        [ -e HERE/begun ] || { touch HERE/begun; exec sleep 600; }
        cat state""")
    has_begun(job)
    tool(job, "condor_vacate_job")
    assert (outcome(job), job.output()) == (0, "saved\nsaved\nxx")


def test_outputs_go_into_a_linked_folder(schedd):
    """Users make their results folder a link to bigger storage, and name it in transfer_output_files."""
    job = submit(schedd, "transfer_output_files = results", "mkdir results; echo made >results/file",
                 "mkdir storage; ln -s storage results")
    assert outcome(job) == 0 and (job.dir / "storage/file").read_text() == "made\n"


@pytest.mark.parametrize("layout", [
    "NUM_SLOTS = 1\nSLOT_TYPE_1 = cpus=4 disk=100000\nMACHINE_RESOURCE_GPUs = 0",
    "SLOT_TYPE_1 = cpus=1 \nNUM_SLOTS_TYPE_1 = 4\nSLOT_TYPE_1_PARTITIONABLE = false\nMACHINE_RESOURCE_GPUs = 0",
    "NUM_SLOTS = 1\nSLOT_TYPE_1 = cpus=4 , GPUs=100%\nMACHINE_RESOURCE_GPUs = 2",
    "NUM_SLOTS = 1\nSLOT_TYPE_1 = cpus=4\nNUM_CPUS = 4+0+2\nMEMORY = 4096+256\nMACHINE_RESOURCE_ioslot = 2\n"
    "SLOT_TYPE_3 = cpus=1, ioslot=1, ram=128\nSLOT_TYPE_3_PARTITIONABLE = false\nNUM_SLOTS_TYPE_3 = 2",
], ids=["disk", "fixed", "gpus", "extra"])
def test_slot_layouts_that_pilots_write(pool, layout):
    """glideinWMS writes its slots in several loose forms; each must give the slots that HTCondor makes of it."""
    cm = pool.collector()
    common = "NUM_CPUS = 4\nMEMORY = 4096\nNUM_SLOTS_TYPE_1 = 1\nSLOT_TYPE_1_PARTITIONABLE = true\n"
    ours, oracle = (pool.host(kind, kind, "MASTER STARTD", common + layout) for kind in ("execute", "stock"))
    def slots(host):
        return sorted([ad["Name"].split("@")[0], *(ad.get(name, 0) for name in "SlotType Cpus Memory GPUs ioslot".split())]
                      for ad in cm.ads("-constraint", f'Machine == "{host.fqdn}"'))
    until(lambda: slots(oracle))
    time.sleep(3)
    until(lambda: slots(ours), slots(oracle), timeout=20)


@pytest.mark.beyond  # Stock starts one such job on a partitionable slot in each cycle.
def test_jobs_with_a_limit_fill_a_partitionable_slot_quickly(pool):
    """Pegasus gave up labelling its jobs with concurrency limits, since 15 jobs then took 15 cycles to start."""
    if "cm" not in pool.software.roles:
        pytest.skip("only Eyrie does this")
    cm = pool.cm("NEGOTIATOR_INTERVAL = 60\nNEGOTIATOR_MIN_INTERVAL = 5\nNEGOTIATOR_CYCLE_DELAY = 20")
    worker = pool.worker(cpus=10, partitionable=True)
    until(cm.names, worker.slots)
    until(pool.schedd().submit("concurrency_limits = flow.step", count=10).running, 10, timeout=45)
