"""Small things on a job's path that users rely on without knowing it. Getting one wrong loses work, mostly in silence."""

import json
import shutil

import pytest
from everyday import HUNGRY, JOB_TIMEOUT, PAUSE, PLUGIN, PYTHON, SCHEDD, WORKER, plugins, submit, warm_up, web_server

from pool import certificate, stays, until

TLS_PORT = 8443


@pytest.fixture(scope="module")
def site(module_pool):
    """The submit host of a pool that has a web server, and whose worker gives each job its own /tmp."""
    module_pool.cm()
    schedd = module_pool.schedd(SCHEDD + """
        SEC_DEFAULT_AUTHENTICATION_METHODS = FS, PASSWORD, IDTOKENS
        SEC_TOKEN_POOL_SIGNING_KEY_FILE = $(SEC_PASSWORD_FILE)
    """)
    worker = module_pool.worker(WORKER + plugins(module_pool, "/tmp/site_plugin") + """
        MOUNT_UNDER_SCRATCH = /tmp
        use POLICY : Hold_If_Disk_Exceeded
        STARTD_ENFORCE_DISK_LIMITS = false
    """, cpus=8, partitionable=True, start=False)
    worker.write("tmp/site_plugin", PLUGIN, 0o755)
    worker.start()
    warm_up(schedd)
    with web_server(schedd):
        yield schedd


@pytest.fixture
def schedd(site, module_pool):
    """The submit host, whose queue is emptied afterwards. Naming the pool keeps its files if the test fails."""
    yield site
    site.attempt("condor_rm", "alice", user="alice")


@pytest.fixture
def eyrie_is_the_worker(request):
    if "execute" not in request.config.software.roles:
        pytest.skip("stock HTCondor does not do this")


def output_of(schedd, description, script, **options):
    """The output of a job that must succeed."""
    job = submit(schedd, description, script, **options)
    job.succeed()
    return job.output().strip()


def output_of_python(schedd, program):
    """The same, for a Python program that is itself the job's first process."""
    return output_of(schedd, "transfer_input_files = main.py", f"exec {PYTHON} main.py", files={"main.py": program})


# The job's process


def test_stack_is_large_by_default(schedd):
    """Fortran and C programs with big automatic arrays do not crash at a login shell's 8 MiB."""
    limit = output_of(schedd, "", "ulimit -s")
    assert limit == "unlimited" or int(limit) >= 64 * 1024


def test_stack_size(schedd):
    """The stack is as large as the submit file says."""
    assert output_of(schedd, f"stack_size = {64 << 20}", "ulimit -s") == str(64 * 1024)


def test_core_size(schedd):
    """A job that asks for core files may write them. The shell counts in blocks of 512 bytes."""
    assert output_of(schedd, f"core_size = {1 << 20}", "ulimit -c") == "2048"


@pytest.mark.parametrize("transfer", ["YES", "NO"])
def test_remote_initialdir(schedd, transfer):
    """The job starts in the folder that it names."""
    assert output_of(schedd, f"should_transfer_files = {transfer}\nremote_initialdir = /usr/share", "pwd") == "/usr/share"


ENDED_ORPHAN = """
import os, subprocess, time
orphan = int(subprocess.check_output("sleep 0.2 >/dev/null & echo $!", shell=True))
try:
    for _ in range(40):
        os.kill(orphan, 0)
        time.sleep(0.1)
    print("still there")
except ProcessLookupError:
    print("gone")
"""

NO_CHILDREN = """
import os, subprocess
subprocess.run("setsid sleep 600 >/dev/null 2>&1 &", shell=True)
try:
    os.waitpid(-1, os.WNOHANG)
    print("has a child")
except ChildProcessError:
    print("has no child")
"""


def test_background_process_is_gone_once_it_ends(schedd):
    """A program that polls for the end of a grandchild sees it, since the orphan does not become its own zombie."""
    assert output_of_python(schedd, ENDED_ORPHAN) == "gone"


def test_program_does_not_inherit_orphans(schedd):
    """A program that waits until it has no children is not kept waiting by a daemon that one of them started."""
    assert output_of_python(schedd, NO_CHILDREN) == "has no child"


# Memory and disk

FORKS = """
import os, time
shared = b"x" * (100 << 20)
for _ in range(3):
    os.fork()
time.sleep(6)
"""


@pytest.mark.beyond
def test_memory_shared_by_forks_counts_once(eyrie_is_the_worker, schedd):
    """Eight processes that share 100 MB use about 100 MB, so a policy on MemoryUsage leaves them alone in 384.

    Beyond: stock counts so only in a cgroup, which these hosts do not have. Without one it adds up resident sizes.
    """
    job = submit(schedd, "transfer_input_files = main.py\nrequest_memory = 384\nperiodic_hold = MemoryUsage > RequestMemory",
                 f"exec {PYTHON} main.py", files={"main.py": FORKS})
    job.succeed()
    assert 100 <= int(job.history("MemoryUsage")[0]) < 384


def test_job_held_for_memory_shows_what_it_used(schedd):
    """A retry that asks for a multiple of MemoryUsage asks for more than before."""
    job = submit(schedd, script=HUNGRY)
    assert job.outcome().startswith("held")
    until(lambda: job.queued("MemoryUsage >= RequestMemory"), ["true"], timeout=5)


# Files


def test_output_of_an_evicted_run_can_be_kept(schedd):
    """With erase_output_and_error_on_restart = false, the second run adds to what the first one printed."""
    job = submit(schedd, "when_to_transfer_output = ON_EXIT_OR_EVICT\nerase_output_and_error_on_restart = false",
                 '[ -e state ] && exec echo second; echo first; touch state "$SUBMITTED_FROM/ready"; exec sleep 600')
    job.begin()
    until((job.dir / "ready").exists)
    job.tool("condor_vacate_job", job.id)
    job.succeed(timeout=60)
    assert job.output() == "first\nsecond\n"


def test_link_that_the_job_made_to_shared_data(schedd):
    """A job links a reference file into its scratch folder, and its results still come back."""
    job = submit(schedd, script='ln -s "$SUBMITTED_FROM/shared/reference" .; cat reference >result',
                 files={"shared/reference": "A"})
    job.succeed()
    assert job.read("result") == "A"


def test_results_folder_is_a_link_to_another_disk(schedd):
    """Outputs follow the link that the user made for them."""
    disk = schedd.dir / "big-disk"
    disk.mkdir()
    shutil.chown(disk, "alice")
    job = submit(schedd, "transfer_output_files = results", "mkdir results; printf A >results/a", prepare=f"ln -s {disk} results")
    job.succeed()
    assert (job.dir / "results").is_symlink() and (disk / "a").read_text() == "A"


def test_changed_input_that_was_a_link(schedd):
    """The job's version of the file comes back under the name that it was sent by."""
    job = submit(schedd, "transfer_input_files = database", "printf B >>database",
                 files={"elsewhere/database": "A"}, prepare="ln -s elsewhere/database .")
    job.succeed()
    assert job.read("database") == "AB"


# URLs

QUIET_FAILURE = """#!/bin/sh
[ "$1" = -classad ] && exec printf 'MultipleFileSupport = true\\nPluginType = "FileTransfer"\\nSupportedMethods = "mine"\\n'
touch @FOLDER@/called
while [ "$1" != -outfile ]; do shift; done
echo '[ TransferSuccess = false; TransferError = "quota exceeded"; TransferUrl = "mine://store/result";' \\
     'TransferFileName = "result"; TransferProtocol = "mine" ]' >"$2"
"""


def test_plugin_that_reports_failure_but_exits_with_zero(schedd):
    """An output that was not stored holds the job."""
    job = submit(schedd, 'transfer_plugins = mine = plugin\ntransfer_output_remaps = "result = mine://store/result"',
                 "printf A >result", files={"plugin": QUIET_FAILURE})
    outcome = job.outcome()
    assert (job.dir / "called").exists() and str(outcome).startswith("held")


def test_site_plugin_under_tmp(schedd):
    """A plugin that the worker advertises works, even from a folder that jobs have their own copy of."""
    assert output_of(schedd, "transfer_input_files = site://$(here)/store/in", "cat in", files={"store/in": "A"}) == "A"


def upload(schedd, url):
    job = submit(schedd, f'transfer_output_remaps = "result = {url}"', "printf new >result", files={"stored": "old"})
    return job.outcome(), job.read("stored")


def test_http_upload(schedd):
    """An output is PUT to its URL."""
    assert upload(schedd, "$(web)/stored") == (["0"], "new")


def test_http_upload_answered_by_302(schedd):
    """Either the output is stored where the server points, or the job is held. It never completes with the output lost."""
    outcome, stored = upload(schedd, "$(web)/stored?moved")
    assert (outcome, stored) == (["0"], "new") or str(outcome).startswith("held")


def test_download_that_stalls_is_given_up(schedd):
    """A server that falls silent costs a slot about a minute: then the job is held, or the download is tried again."""
    job = submit(schedd, "transfer_input_files = $(web)/data?stall", files={"data": "A" * 100_000})
    job.outcome(timeout=100)


@pytest.mark.parametrize("setting", ["X509_CERT_DIR", "http_proxy"])
def test_https_download_under_a_sites_environment(pool, setting):
    """The worker trusts the grid's CAs in X509_CERT_DIR, and keeps a proxy that is set for http out of https."""
    pool.cm()
    schedd, worker = pool.schedd(), pool.worker(plugins(pool), start=False)
    certificate(schedd.dir, "ca")
    certificate(schedd.dir, schedd.fqdn, "ca")
    schedd.run("sh", "-ec", "mkdir trusted; cp ca.pem trusted; env -u OPENSSL_MODULES openssl rehash trusted")
    schedd.write("data", "A")
    worker.env["X509_CERT_DIR"] = str(schedd.dir / "trusted")
    if setting == "http_proxy":  # the CA is given both ways, so that only the proxy is on trial
        worker.env |= {"http_proxy": f"http://{schedd.fqdn}:3128", "SSL_CERT_FILE": str(schedd.dir / "ca.pem")}
    worker.start()
    with web_server(schedd, 3128), web_server(schedd, TLS_PORT, schedd.fqdn):
        job = submit(schedd, f"transfer_input_files = https://{schedd.fqdn}:{TLS_PORT}/data", "cat data")
        job.succeed(timeout=60)
    assert job.output() == "A"


# Credentials


def test_job_of_a_stock_schedd_never_runs_without_its_tokens(pool):
    """The worker that the job prefers either gives it its OAuth tokens, or leaves it to a stock worker that does."""
    cm = pool.cm("NEGOTIATOR_PRE_JOB_RANK = 0")
    schedd = pool.host("submit", "stock", "MASTER SCHEDD",
                       "SEC_CREDENTIAL_DIRECTORY_OAUTH = $(LOCAL_DIR)/oauth\nSEC_DEFAULT_ENCRYPTION = REQUIRED")
    (schedd.dir / "oauth/alice").mkdir(parents=True)
    schedd.write("oauth/alice/storage.use", json.dumps({"access_token": "open sesame"}), 0o600)
    pool.worker()
    pool.host("spare", "stock", "MASTER STARTD", "NUM_CPUS = 1")
    until(lambda: len(cm.names()), 2)
    job = submit(schedd, '+OAuthServicesNeeded = "storage"\nrank = Machine == "worker.pool.example"',
                 'cat "$_CONDOR_CREDS/storage.use"')
    job.succeed(timeout=60)
    assert "open sesame" in job.output()


def test_job_submitted_with_a_token_names_it(schedd):
    """A site's policies and accounting can tell which token a job came in with."""
    token = schedd.run("condor_token_create", "-identity", "alice@pool.example")
    first = submit(schedd, "hold = true", files={"tokens/mine": token}, prepare="chmod -R go= tokens")
    by_token = {"SEC_CLIENT_AUTHENTICATION_METHODS": "IDTOKENS", "SEC_TOKEN_DIRECTORY": first.dir / "tokens"}
    second = first.tool("condor_submit", "-terse", "job.sub", config=by_token).split()[0]
    names = first.tool("condor_q", second, "-af", "AuthTokenSubject", "AuthTokenIssuer", "isString(AuthTokenId)")
    assert names.split() == ["alice@pool.example", "pool.example", "true"]
    assert first.queued("AuthTokenSubject") == ["undefined"]


# The queue and its records


def test_release_by_the_count_of_holds_for_one_reason(schedd):
    """A policy that reads NumHoldsByReason retries a failed transfer twice, and then leaves the job held."""
    job = submit(schedd, "transfer_output_files = never-written\nperiodic_release = NumHoldsByReason.TransferOutputError < 3")
    until(lambda: job.events("JOB_HELD"), timeout=JOB_TIMEOUT)
    until(lambda: job.events("JOB_RELEASED"), timeout=8)
    until(lambda: job.queued("JobStatus", "NumHoldsByReason.TransferOutputError"), ["5 3"])
    stays(lambda: len(job.events("JOB_HELD")), 3, seconds=3)


def test_dependent_jobs_leave_when_their_leader_exits(schedd):
    """OtherJobRemoveRequirements, which DAGMan relies on, applies however the job that has it leaves the queue."""
    dependent, bystander = submit(schedd, "+Follower = true\nhold = true"), submit(schedd, "hold = true")
    submit(schedd, 'universe = scheduler\n+OtherJobRemoveRequirements = "Follower =?= true"').succeed()
    until(lambda: dependent.history("JobStatus"), ["3"], timeout=10)
    assert bystander.queued("JobStatus") == ["5"]


def test_events_reach_a_log_whose_folder_was_briefly_away(schedd):
    """condor_wait and DAGMan learn of a job that ended while the log's disk was not mounted."""
    job = submit(schedd, "log = mount/events.log", f"{PAUSE}; echo done", prepare="mkdir mount; ln -s mount/events.log .")
    job.begin()
    (job.dir / "mount").rename(job.dir / "away")
    job.go()
    until(lambda: job.read("out.0"), "done\n", timeout=JOB_TIMEOUT)
    stays(lambda: job.read("events.log"), None, seconds=3)
    (job.dir / "away").rename(job.dir / "mount")
    assert job.finish(timeout=JOB_TIMEOUT) == [0]


# What accounting probes, dashboards and users' own reports read from a finished job.
ACCOUNTED = {
    "identity": "GlobalJobId ClusterId ProcId Owner User Cmd Iwd JobUniverse JobPrio AccountingGroup AcctGroup AcctGroupUser",
    "outcome": "JobStatus LastJobStatus ExitCode ExitBySignal ExitStatus JobFinishedHookDone",
    "attempts": "JobRunCount NumJobMatches NumJobStarts NumShadowStarts NumJobCompletions NumRestarts NumSystemHolds",
    "place": "LastRemoteHost StartdPrincipal MachineAttrCpus0 MachineAttrSlotWeight0",
    "dates": """QDate FirstJobMatchDate LastMatchTime JobStartDate JobCurrentStartDate JobCurrentStartExecutingDate
                CompletionDate EnteredCurrentStatus""",
    "time": """RemoteWallClockTime LastRemoteWallClockTime CommittedTime CommittedSlotTime CumulativeSlotTime InitialWaitDuration
               ActivationDuration ActivationSetupDuration ActivationExecutionDuration ActivationTeardownDuration
               TotalSuspensions CumulativeSuspensionTime CommittedSuspensionTime""",
    "cpu": "RequestCpus CpusProvisioned RemoteUserCpu RemoteSysCpu CumulativeRemoteUserCpu CumulativeRemoteSysCpu",
    "memory": "RequestMemory MemoryProvisioned MemoryUsage ResidentSetSize ResidentSetSize_RAW ImageSize",
    "disk": "RequestDisk DiskProvisioned DiskUsage DiskUsage_RAW ScratchDirFileCount",
    "transfer": """BytesSent BytesRecvd TransferInputSizeMB TransferInputStats TransferOutputStats
                   JobCurrentStartTransferInputDate JobCurrentFinishTransferInputDate
                   JobCurrentStartTransferOutputDate JobCurrentFinishTransferOutputDate""",
}


def test_history_has_what_accounting_reads(schedd):
    """A site's reports have no holes. The list is what HTCondor 25.14 records for an ordinary job."""
    job = submit(schedd, "transfer_input_files = in\naccounting_group = physics", "sleep 3; cp in result",
                 files={"in": "A" * 10_000})
    job.succeed()
    [ad] = schedd.json("condor_history", job.id)
    present = {name.lower() for name, value in ad.items() if value is not None}
    missing = [name for names in ACCOUNTED.values() for name in names.split() if name.lower() not in present]
    assert not missing, f"missing from the history: {' '.join(missing)}"
