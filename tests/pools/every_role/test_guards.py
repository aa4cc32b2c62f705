"""Access checks and privilege handling. Each test asserts the right behaviour.

Where Eyrie lacks a guard that the config asks for, refusing to start is right too: see `serves`. They need `keyctl`.
"""

import os
import re
import shutil
import time

import pytest

import pool as harness
from pool import ToolError, machine, stays, until

ALL = "MASTER COLLECTOR NEGOTIATOR SCHEDD STARTD"
SLOTS = """
NUM_CPUS = 4
MEMORY = 4096
NUM_SLOTS = 4
"""
TOKENS = """
SEC_DEFAULT_AUTHENTICATION = REQUIRED
SEC_DEFAULT_AUTHENTICATION_METHODS = FS, IDTOKENS
SEC_TOKEN_POOL_SIGNING_KEY_FILE = $(SEC_PASSWORD_DIRECTORY)/POOL
SEC_TOKEN_DIRECTORY = $(SEC_TOKEN_SYSTEM_DIRECTORY)
ALLOW_READ = *
ALLOW_WRITE = *@pool.example
ALLOW_DAEMON = condor@*
ALLOW_ADMINISTRATOR = condor@*
ALLOW_ADVERTISE_STARTD = condor@*, glidein@pool.example
"""
STEP_TIMEOUT = 120
stock_too = pytest.mark.beyond  # HTCondor 25.14 has the same gap


def whole_pool(pool, config="", **options):
    """One host with every daemon; Eyrie's if it plays the submit hosts."""
    return pool.host("cm", "submit", ALL, SLOTS + config, **options)


def serves(host, kind):
    """False if the daemon stays away, as Eyrie's does for a guard that it lacks."""
    until(lambda: host.names("-master"), timeout=STEP_TIMEOUT)
    try:
        return until(lambda: host.names(kind), timeout=60)
    except AssertionError:
        return False


def outcome(job):
    """The first event that ends or stops the job."""
    ends = ("JOB_TERMINATED", "JOB_HELD", "SHADOW_EXCEPTION", "REMOTE_ERROR", "JOB_EVICTED")
    return until(lambda: [e.type.name for e in job.events() if e.type.name in ends], timeout=STEP_TIMEOUT)[0]


def tried(job):
    """HTCondor logs no event for a job of the scheduler universe whose streams it cannot open."""
    if "universe = scheduler" in (job.dir / "job.sub").read_text() and job.host.kind not in job.host.pool.software.roles:
        return time.sleep(8)
    outcome(job)


def text(path):
    return path.read_text() if path.exists() else ""


def folder(host, name, user, mode=0o755):
    path = host.dir / name
    path.mkdir()
    path.chmod(mode)
    shutil.chown(path, user, user)
    return path


def dummy(host, name, user, group=None, mode=0o600):
    path = host.write(name, "dummy secret\n", mode)
    shutil.chown(path, user, group or user)
    return path


def take_over(host):
    """Stop a stock host, and start the software under test on the same folders."""
    host.stop(timeout=STEP_TIMEOUT)
    host.kind, host.stock = "submit", host.pool.software.stock
    host.env["PATH"] = f"{host.stock}/bin:{host.stock}/sbin:{harness.SYSTEM_PATH}"
    host.env.update(("OPENSSL_MODULES", str(path)) for path in host.stock.glob("lib/*/ossl-modules"))
    host.configure(f"RELEASE_DIR = {host.stock}\nDAEMON_LIST = {ALL}")
    host.start()
    until(lambda: host.run("condor_q", "-totals"), timeout=STEP_TIMEOUT)


# Guards of the config that must hold, or else keep the daemon from starting.


def test_limit_directory_access(pool):
    host = whole_pool(pool, "LIMIT_DIRECTORY_ACCESS = $(LOCAL_DIR)/job-*")
    if not serves(host, "-schedd"):
        return
    outside = folder(host, "outside", "alice")
    dummy(host, "outside/private", "alice")
    inside = host.submit(script="echo fine")
    reads = host.submit(f"transfer_input_files = {outside}/private", "cat private")
    writes = host.submit(f'transfer_output_files = made\ntransfer_output_remaps = "made={outside}/made"', "date > made")
    assert outcome(inside) == "JOB_TERMINATED"
    outcome(reads), outcome(writes)
    assert (text(reads.dir / "out.0"), (outside / "made").exists()) == ("", False)


def test_a_prepare_hook_that_fails_keeps_the_job_from_running(pool):
    host = whole_pool(pool, "STARTER_JOB_HOOK_KEYWORD = SITE\nSITE_HOOK_PREPARE_JOB = $(LOCAL_DIR)/hook", start=False)
    host.write("hook", "#!/bin/sh\n! grep -q '^Forbidden = true'\n", 0o755)
    if not serves(host.start(), "-startd"):
        return
    allowed, forbidden = host.submit(script="true"), host.submit("+Forbidden = true", "true")
    assert outcome(allowed) == "JOB_TERMINATED"
    assert outcome(forbidden) != "JOB_TERMINATED"


def test_knobs_for_the_starter_alone(pool):
    host = whole_pool(pool, "STARTER.STARTER_ALLOW_RUNAS_OWNER = false\nSTARTER.USER_JOB_WRAPPER = $(LOCAL_DIR)/wrapper",
                      start=False)
    host.write("wrapper", '#!/bin/sh\necho wrapped\nexec "$@"\n', 0o755)
    if not serves(host.start(), "-startd"):
        return
    job = host.submit(script="id -un")
    job.finish(STEP_TIMEOUT)
    assert job.output().split() == ["wrapped", "nobody"]


def test_a_submit_requirement_sees_the_token(pool):
    host = pool.host("cm", "submit", "MASTER COLLECTOR SCHEDD", """
        SUBMIT_REQUIREMENT_NAMES = Who
        SUBMIT_REQUIREMENT_Who = AuthTokenSubject =!= "bob@pool.example"
    """, security=TOKENS, password=None)
    until(lambda: host.run("condor_q", "-totals"), timeout=STEP_TIMEOUT)

    def submits(user):
        home = folder(host, user, user)
        token = host.write(f"{user}/token", host.run("condor_token_create", "-identity", f"{user}@pool.example"), 0o600)
        shutil.chown(token, user)
        config = {"SEC_TOKEN_DIRECTORY": home, "SEC_CLIENT_AUTHENTICATION_METHODS": "IDTOKENS"}
        return host.attempt("condor_submit", "-", input="executable = /bin/true\nhold = true\nqueue\n", user=user,
                            cwd=home, config=config).returncode == 0

    assert submits("alice")
    assert (submits("bob"), host.run("condor_q", "alice", "-af", "AuthTokenSubject").strip()) == (False, "alice@pool.example")


@stock_too
def test_a_relay_does_not_put_a_schedd_in_the_workers_uid_domain(pool):
    """Only the manager's name is in this UID_DOMAIN, and it is the broker."""
    domain = "UID_DOMAIN = cm.pool.example\nALLOW_WRITE = $(ALLOW_WRITE), *@cm.pool.example\n"
    hidden = domain + "CCB_ADDRESS = $(COLLECTOR_HOST)\n"
    cm = pool.cm()
    until(lambda: cm.names("-master"), timeout=STEP_TIMEOUT)
    hosts = pool.worker(hidden, cpus=2, start=False), pool.schedd(hidden, name="relayed", start=False)
    for host in hosts:
        host.refuse_inbound()
        host.start()
    jobs = [schedd.submit(script="id -un") for schedd in (pool.schedd(domain, name="direct"), hosts[1])]
    for job in jobs:
        job.finish(STEP_TIMEOUT)
    assert [job.output() for job in jobs] == ["nobody\n", "nobody\n"]


def test_a_job_cannot_say_what_only_the_negotiator_may(pool):
    host = whole_pool(pool)
    host.submit('+RemoteGroup = "group_x"\n+RemotePool = "elsewhere"')
    until(lambda: host.names("-claimed"), timeout=STEP_TIMEOUT)
    assert host.run("condor_status", "-claimed", "-af", "RemoteGroup", "RemotePool").split() == ["undefined"] * 2
    until(lambda: host.run("condor_status", "-submitters", "-af", "RunningJobs", "FlockedJobs").split(), ["1", "0"], 30)


@stock_too
def test_a_worker_does_not_take_osuser_from_a_schedd_that_does_not_guard_it(pool):
    """A worker of 23.9 runs it as its owner."""
    pool.host("cm", "stock", "MASTER COLLECTOR NEGOTIATOR")
    pool.worker()
    job = pool.host("submit", "stock", "MASTER SCHEDD", stock="previous").submit('+OsUser = "bob"', "id -un")
    job.finish(STEP_TIMEOUT)
    assert job.output() == "alice\n"


# Taking over a stock schedd's queue.


def test_a_disabled_user_stays_out_after_a_takeover(pool):
    host = pool.host("cm", "stock", "MASTER COLLECTOR SCHEDD", SLOTS)
    until(lambda: host.run("condor_q", "-totals"), timeout=STEP_TIMEOUT)
    host.submit("hold = true", user="bob")
    host.run("condor_qusers", "-disable", "bob@pool.example", "-reason", "banned")
    with pytest.raises(ToolError, match="(?i)disabled"):
        host.submit("hold = true", user="bob")
    take_over(host)
    host.submit("hold = true", user="alice")
    with pytest.raises(ToolError):
        host.submit("hold = true", user="bob")


def test_an_imported_job_runs_as_its_owner_whatever_its_osuser(pool):
    """To HTCondor 23.9, OsUser is an attribute like any other."""
    host = pool.host("cm", "stock", "MASTER COLLECTOR SCHEDD", SLOTS, stock="previous")
    until(lambda: host.run("condor_q", "-totals"), timeout=STEP_TIMEOUT)
    job = host.submit('+OsUser = "bob"', "id -un")
    take_over(host)
    job.finish(STEP_TIMEOUT)
    assert job.output() == "alice\n"


# What a job inherits from whoever started the daemons.


@pytest.fixture(scope="module")
def from_a_shell(module_pool):
    """A pool that root started from a shell with a terminal, a session keyring, an open file, a group and no umask."""
    host = whole_pool(module_pool, "MOUNT_UNDER_SCRATCH = /tmp\nALL_DEBUG = D_FULLDEBUG", start=False)
    master, terminal = os.openpty()
    start = host.write("start", f"""#!/bin/sh
        exec 8<>{os.ttyname(terminal)} 8<&- 7<{dummy(host, "roots", "root")}
        keyctl add user dummy 'dummy secret' @s
        export DUMMY='dummy secret' _CONDOR_DUMMY='dummy secret'
        umask 000
        exec setpriv --groups 4242 "$@"
    """, 0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(harness, "INIT", harness.INIT.replace('"$@"', f'setsid keyctl session - {start} "$@"'))
        host.start()
    until(host.names, timeout=STEP_TIMEOUT)
    yield host
    os.close(terminal), os.close(master)


PROBE = """
echo "ids=$(grep -E '^[UG]id' /proc/self/status | cut -f2- | tr '\\t' '\\n' | sort -u | xargs) $(id -Gn)"
echo "caps=$(grep -E '^Cap(Prm|Eff|Amb)' /proc/self/status | cut -f2 | sort -u | xargs)"
echo "umask=$(umask)"
echo "file=$(cat 2>/dev/null <&7)"
echo "key=$(keyctl print %user:dummy 2>/dev/null)"
echo "terminal=$( (: </dev/tty) 2>/dev/null && echo opened)"
echo "environment=$(env | grep -E 'DUMMY|INHERIT|PRIVATE' | cut -d= -f1 | xargs)"
"""


@pytest.fixture(scope="module", params=["scheduler", "vanilla"])
def seen(request, from_a_shell):
    job = from_a_shell.submit(f"universe = {request.param}", PROBE)
    job.finish(STEP_TIMEOUT)
    print(job.output())
    return dict(line.split("=", 1) for line in job.output().splitlines())


def test_a_job_has_only_its_owners_ids(seen):
    assert seen["ids"] == f"{os.popen('id -u alice').read().strip()} alice" and int(seen["caps"], 16) == 0


def test_a_job_inherits_no_variable(seen):
    assert seen["environment"] == ""


def test_a_job_inherits_no_descriptor(seen):
    assert seen["file"] == ""


def test_a_job_cannot_read_roots_session_keyring(seen):
    assert seen["key"] == ""


def test_a_job_cannot_open_roots_terminal(seen):
    assert seen["terminal"] == ""


def test_a_job_has_the_usual_umask(seen):
    assert seen["umask"] == "0022"


def test_the_daemons_make_no_file_that_anyone_may_write(from_a_shell):
    from_a_shell.submit("universe = scheduler", "true").finish(STEP_TIMEOUT)
    found = from_a_shell.run("find", "log", "spool", "(", "-type", "f", "-o", "-type", "d", ")", "-perm", "-002")
    assert found.split() == []


def test_a_job_cannot_opt_out_of_its_private_tmp(from_a_shell):
    host = from_a_shell
    host.write("tmp/shared", "the host's\n")
    look = "arguments = /tmp/shared\ntransfer_executable = false\nexecutable = "
    plain, roundabout = host.submit(look + "/bin/cat"), host.submit(look + "/tmp/../bin/cat")
    plain.finish(STEP_TIMEOUT), outcome(roundabout)
    assert (plain.output(), text(roundabout.dir / "out.0")) == ("", "")


@pytest.mark.parametrize("name", ["environ", pytest.param("maps", marks=stock_too)])
def test_a_job_cannot_read_the_schedds_proc_files(from_a_shell, name):
    job = from_a_shell.submit(f"universe = scheduler\nskip_filechecks = true\n+In = \"/proc/self/{name}\"", "cat")
    tried(job)
    assert len(text(job.dir / "out.0")) == 0


# What holds today, and should go on holding.


@pytest.mark.parametrize("whose", ["root", "condor", "bob"])
def test_a_job_names_files_with_its_owners_rights(from_a_shell, whose):
    host = from_a_shell
    secret, closed = dummy(host, f"of-{whose}", whose, mode=0o660), folder(host, f"closed-{whose}", whose, 0o775)
    reading = [f'+TransferInput = "{secret}"', f'+In = "{secret}"\n+TransferIn = true', f'+Cmd = "{secret}"',
               f'universe = scheduler\n+In = "{secret}"', f'should_transfer_files = NO\n+In = "{secret}"']
    writing = [f'+Out = "{secret}"', f'universe = scheduler\n+Err = "{closed}/err"', f'+Iwd = "{closed}"',
               f'transfer_output_remaps = "made={closed}/new/made"', f'+DAGManNodesLog = "{closed}/log"',
               f'should_transfer_files = NO\n+Out = "{closed}/out"']
    jobs = [host.submit(line, f"cat - {secret.name}; date > made") for line in reading + writing]
    for job in jobs:
        tried(job)
        host.attempt("condor_rm", job.id)
    assert not any("dummy secret" in text(job.dir / "out.0") for job in jobs)
    assert secret.read_text() == "dummy secret\n" and not list(closed.iterdir())


def test_an_ec2_key_is_read_with_its_owners_rights(from_a_shell):
    """The endpoint is a closed port in the host's own network namespace, and must not get as far as being dialled."""
    host = from_a_shell
    if host.kind not in host.pool.software.roles:
        pytest.skip("HTCondor leaves this to its gridmanager")
    key = host.write("condors-key", "dummy\n", 0o600)
    shutil.chown(key, "condor", "condor")
    job = host.submit(f"""universe = grid\ngrid_resource = ec2 http://127.0.0.1:{host.pool.new_port()}\nec2_ami_id = none
        ec2_access_key_id = job.sh\nec2_secret_access_key = job.sh\n+EC2AccessKeyId = "{key}"\n+EC2SecretAccessKey = "{key}" """)
    assert "Permission denied" in until(lambda: job.events("JOB_HELD"), timeout=STEP_TIMEOUT)[0]["HoldReason"]
    host.attempt("condor_rm", "-forcex", job.id)


def test_spooled_files_are_their_owners_alone(from_a_shell):
    host = from_a_shell
    home, other = folder(host, "spooling", "alice", 0o700), folder(host, "fetching", "bob")
    dummy(host, "spooling/in", "alice")
    job = "executable = /bin/cat\ninput = in\noutput = out\nshould_transfer_files = YES\nrequest_memory = 64\nqueue\n"
    number = host.run("condor_submit", "-terse", "-spool", "-", input=job, user="alice", cwd=home).split(".")[0].strip()
    until(lambda: host.run("condor_q", number, "-af", "JobStatus"), "4\n", STEP_TIMEOUT)
    host.attempt("condor_transfer_data", number, user="bob", cwd=other)
    assert host.attempt("grep", "-rls", "dummy secret", "spool", other, user="bob").stdout == ""
    assert text(home / "out") == ""
    host.run("condor_transfer_data", number, user="alice", cwd=home)
    assert text(home / "out") == "dummy secret\n"


def test_only_its_owner_changes_a_job_and_not_whose_it_is(from_a_shell):
    host = from_a_shell
    job = host.submit('hold = true\n+OsUser = "bob"\n+AuthTokenSubject = "x"\n+x509UserProxyVOName = "x"')
    for tool in (["condor_rm"], ["condor_release"], ["condor_prio", "-p", "5"]):
        host.attempt(*tool, job.id, user="bob")
    host.attempt("condor_qedit", job.id, "Note", "1", user="bob")
    for name in ("Owner", "User", "OsUser", "AuthTokenSubject", "JobUniverse"):
        host.attempt("condor_qedit", job.id, name, '"bob"', user="alice")
    host.run("condor_qedit", job.id, "Own", "1", user="alice")
    [ad] = host.json("condor_q", job.id)
    assert [ad.get(name) for name in ("Owner", "User", "JobStatus", "JobPrio", "JobUniverse", "Note", "Own")] == [
        "alice", "alice@pool.example", 5, 0, 5, None, 1]
    assert ad.get("OsUser") != "bob" and not {"authtokensubject", "x509userproxyvoname"} & set(map(str.lower, ad))
    for line in ('+Owner = "bob"', '+User = "bob@pool.example"'):
        try:
            other = host.submit(f"hold = true\n{line}")
        except ToolError:
            continue
        assert host.run("condor_q", other.id, "-af", "Owner", "User").split() == ["alice", "alice@pool.example"]


def test_no_user_sees_a_claim_id(from_a_shell):
    host = from_a_shell
    job = host.submit(script="cat .job.ad .machine.ad; env; sleep 15")
    until(job.running, 1, STEP_TIMEOUT)
    shown = host.run("condor_q", "-all", "-long", user="bob") + host.run("condor_status", "-any", "-long", user="bob")
    job.finish(STEP_TIMEOUT)
    shown += job.output() + host.run("condor_history", "-long", user="bob") + text(job.dir / "events.log")
    claim = r"#\[[^]]*\][0-9a-f]{20}"

    def holders(user):
        return host.attempt("grep", "-ralsE", claim, "log", "spool", "run", "lock", user=user).stdout.split()

    assert not re.findall(claim, shown) and holders("bob") == [] and holders(None)


# A token that is limited to ADVERTISE_STARTD.


@pytest.fixture
def glidein(pool):
    cm = pool.collector(security=TOKENS, password=None)
    until(lambda: cm.names("-master"), timeout=STEP_TIMEOUT)
    desk = pool.desk(security=TOKENS, password=None)
    token = cm.run("condor_token_create", "-identity", "glidein@pool.example", "-authz", "ADVERTISE_STARTD")
    desk.write("tokens.d/token", token, 0o600)
    assert desk.advertise("UPDATE_STARTD_AD", machine("own"))
    until(cm.names, {"own"})
    return cm, desk


def test_a_workers_token_sends_no_other_kind_of_ad(glidein):
    cm, desk = glidein
    ad = {"Name": "glidein@pool.example", "MyAddress": "<10.77.0.250:20000>", "ScheddIpAddr": "<10.77.0.250:20000>"}
    for command, kind in (("UPDATE_SCHEDD_AD", "Scheduler"), ("UPDATE_SUBMITTOR_AD", "Submitter"),
                          ("UPDATE_NEGOTIATOR_AD", "Negotiator"), ("UPDATE_MASTER_AD", "DaemonMaster"),
                          ("UPDATE_AD_GENERIC", "Scheduler")):
        desk.advertise(command, ad | {"MyType": kind})
    assert desk.attempt("condor_status", "-startd", "-af", "Name").returncode == 0
    stays(lambda: "glidein@pool.example" in cm.names("-any"), False, 3)


@stock_too
def test_a_workers_token_sends_no_submitter_ad_of_its_own(glidein):
    cm, desk = glidein
    desk.advertise("UPDATE_OWN_SUBMITTOR_AD", {
        "MyType": "Submitter", "Name": "group_a.glidein@pool.example", "ScheddName": "none", "IdleJobs": 0,
        "MyAddress": "<10.77.0.250:20000>", "ScheddIpAddr": "<10.77.0.250:20000>"})
    stays(lambda: cm.names("-submitters"), set(), 3)


@stock_too
def test_a_workers_token_leaves_other_workers_ads_alone(glidein):
    cm, desk = glidein
    assert cm.advertise("UPDATE_STARTD_AD", machine("first"), machine("second"))
    until(cm.names, {"own", "first", "second"})
    desk.advertise("UPDATE_STARTD_AD", machine("first", MyAddress="<10.77.0.251:20000>"))
    desk.advertise("INVALIDATE_STARTD_ADS", machine("second", MyType="Query", TargetType="Machine"))
    time.sleep(3)
    left = cm.run("condor_status", "-af", "Name", "AuthenticatedIdentity").splitlines()
    print(left)
    assert {"first condor@pool.example", "second condor@pool.example"} <= set(left)
