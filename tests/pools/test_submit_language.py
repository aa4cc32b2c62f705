"""`eyrie submit --dry-run` against `condor_submit -dry-run`: the same description must give the same job ads."""

import re
import shutil

import pytest

# Deliberate differences from both releases, apart from those of test_deliberate_differences.
IGNORED = {
    "condorversion", "condorplatform", "submitversion", "jobsubmitmethod",  # they name the program that submitted
    "qdate", "enteredcurrentstatus",  # the time
    "holdreason",  # Eyrie's own words; the code is compared
}

# Where the releases differ, Eyrie follows 25.14. These settings and `as_in_25` bring 23.9 into line.
CONFIG = """
    JOB_DEFAULT_REQUESTMEMORY = 128
    JOB_DEFAULT_REQUESTDISK = MAX({1024, (TransferInputSizeMB+1) * 1.25}) * 1024
    SUBMIT_PREVENT_MULTI_QUEUE = false
"""

FILES = {
    "job.sh": "#!/bin/sh\n", "a.in": "a" * 3000, "b.in": "b" * 2_000_000, ".hidden.in": "", "image.sif": "x",
    "run0/data": "x" * 5000, "run1/data": "x", "run1/deep/more": "x" * 9000,
    "rows.txt": "alpha, 1, one more\nbeta 2 two\n# gamma,3,three\n", "common.inc": "request_cpus = 3\nflavour = mint\n",
}

# Each has `executable = job.sh` before it, and `queue` after it unless it has its own.
CORPUS = {
    "bare": "",
    "ec2": """
        universe = grid
        grid_resource = ec2 https://ec2.example.invalid/
        ec2_access_key_id = a.in
        ec2_secret_access_key = b.in
        ec2_ami_id = ami-1
        ec2_instance_type = m5.large
        ec2_keypair_file = key.pem
        ec2_security_groups = a, b
        ec2_user_data = hello
        ec2_user_data_file = rows.txt
        ec2_spot_price = 0.1
        ec2_availability_zone = z
        ec2_ebs_volumes = vol-1:/dev/sdf
        ec2_tag_names = Team
        ec2_tag_Team = x
        ec2_parameter_names = Monitoring.Enabled
        ec2_parameter_Monitoring_Enabled = true""",
    "streams": "input = a.in \n output = out.$(Cluster).$(Process) \n error = /dev/null \n log = run0/log \n queue 3",
    "stream switches": "input = a.in \n output = o \n error = e \n stream_output = true \n transfer_error = false \n stream_input = 1",
    "other names": "stdin = a.in \n stdout = o \n Args = x y \n RequestMemory = 2G \n prio = -3 \n initial_dir = . \n JobBatchName = b",
    "initialdir": "initialdir = run$(Process) \n log = log \n input = data \n arguments = $Ff(input) \n queue 2",
    "old arguments": r'arguments = one   \"two\" it' + "'s  a\\b",
    "new arguments": """arguments = "one 'two  words' ""quoted"" 'it''s' '' back\\slash" """,
    "old environment": "environment = B=1;A=x y; C=",
    "new environment": """environment = "A='x y' B=""q"" HOME=mine" \n getenv = HOME, CONDOR_*""",
    "getenv": "getenv = true \n environment = X=1",
    "getenv but": "getenv = !HOME, !OPENSSL*",
    "macros": """
        base = a.in
        step = own
        arguments = $(base) $(BASE) $(none:fallback) $(none) $(step) $Fn(base) $Fx(base) $ENV(HOME) $(DOLLAR)(base) $$(Memory)
        n = $(Process) * 2 + 1
        +Line = "$INT(n,%03d) $REAL(n,%.1f) $CHOICE(Process, x, y) $SUBSTR(base,2) $(JobId) $(ARCH) $(OPSYS) $(SUBMIT_FILE)"
        arguments = $(arguments) more
        queue 2""",
    "conditions": """
        include : common.inc
        include ifexist : nothing.inc
        if defined flavour
            +Flavour = "$(flavour)"
        elif true
            +Flavour = "none"
        endif
        if version < 8.0
            request_memory = 1
        else
            request_memory = $(request_cpus) * 100
        endif""",
    "layout": 'ARGUMENTS = a \\\n  # left out \\\n  b\n\n# comment\n\t Request_Cpus\t=\t2  \nMY.List @=end\n{1,\n2}\n@end\nQUEUE  2 ',
    "attributes": """
        +Text = "a \\"b\\""
        MY.Sum = 1+2 *Cpus
        +Nothing =
        +Record = [a = 1.50; b = {"x", TRUE}]
        +JobPrio = $(Process)
        +Rank = Mips
        queue 2""",
    "in": '+Seen = "$(Item) $(Row) $(Step) $(ItemIndex)" \n queue 2 in (a, b c)',
    "in lines": "queue arguments in [1:] (\n a b\n # no\n c,d\n)",
    "from file": '+Seen = "$(name)|$(number)|$(rest)" \n queue name, number rest from rows.txt',
    "from lines": '+Seen = "$(x)|$(y)" \n queue 1+1 x,y from [::2] (\n a, b c\n d, e\n f\tg\n)',
    "from command": '+Seen = "$(Item)" \n queue from [-2:] /usr/bin/seq 5 |',
    "matching": '+Seen = "$(Item)" \n queue matching *.in run? ./a.* a.in run*/d*',
    "matching files": '+Seen = "$(f)" \n queue f matching files run1/* [ab].in',
    "matching dirs": '+Seen = "$(Item)" \n queue matching dirs [:1] r*',
    "several statements": "arguments = a \n queue \n arguments = b$(Process) \n request_cpus = 2 \n queue 2",
    "sizes": "request_memory = 1.5 GB \n request_disk = 3m \n request_cpus = 4 \n image_size = 2M",
    "expressions": "request_memory = max({2048, MemoryUsage}) \n request_disk = 0 \n request_cpus = TARGET.Cpus",
    "no requests": "request_memory = undefined \n request_disk = undefined \n request_cpus = undefined",
    "custom resources": 'request_Tapes = 2 \n request_fpgas = 0 \n request_Kind = "^x" \n +RequestBeds = Wanted',
    "gpus": """
        request_gpus = 2
        require_gpus = DriverVersion > 11 || Ecc
        gpus_minimum_capability = 7.5
        gpus_minimum_memory = 8 GB
        gpus_minimum_runtime = 12.1""",
    "plain gpus": "request_GPUs = 1",
    "requirements": 'requirements = Site == "x" || HasThing \n rank = Memory / 2',
    "own platform": 'requirements = TARGET.Arch == "x" && OpSysAndVer == "y" && Disk > 5 && Cpus > 1 \n request_cpus = 2',
    "own transfer": 'requirements = HasFileTransfer && FileSystemDomain == "z"',
    "whole requirements": "+Requirements = true",
    "transfer": """
        should_transfer_files = yes
        when_to_transfer_output = on_exit_or_evict
        transfer_input_files = a.in , b.in,run1/, https://example.org/x
        transfer_output_files = x, y/z
        transfer_output_remaps = "x = run0/x; z = osdf:///z"
        max_transfer_input_mb = 100
        max_transfer_output_mb = 2 * 100""",
    "no transfer": "should_transfer_files = NO",
    "evict": "when_to_transfer_output = ON_EXIT_OR_EVICT",
    "on success": 'when_to_transfer_output = ON_SUCCESS \n preserve_relative_paths = true \n transfer_output_files = ""',
    "plugins": "transfer_plugins = box,zip=job.sh \n transfer_input_files = box://a \n output_destination = dav://b",
    "checkpoints": "checkpoint_exit_code = 85 \n transfer_checkpoint_files = state",
    "resident executable": "executable = /bin/sh \n transfer_executable = false",
    "hold": "hold = $(Process) \n leave_in_queue = JobStatus == 4 \n queue 2",
    "retries": "max_retries = 3",
    "retry until code": "retry_until = 13 \n success_exit_code = 2 \n on_exit_hold = ExitCode == 9",
    "retry until": "max_retries = 5 \n retry_until = ExitCode > 3 && Late \n on_exit_remove = A ? B : C",
    "policy": """
        on_exit_remove = ExitCode == 0
        on_exit_hold = ExitBySignal
        on_exit_hold_reason = "killed"
        on_exit_hold_subcode = 4
        periodic_hold = time() - QDate > 60
        periodic_hold_reason = strcat("old: ", QDate)
        periodic_hold_subcode = 7
        periodic_release = NumHolds < 3
        periodic_remove = JobStatus == 5
        periodic_vacate = false
        allowed_job_duration = 3600
        allowed_execute_duration = 30 * 60
        job_lease_duration = 5
        job_max_vacate_time = 10
        max_job_retirement_time = 0
        want_graceful_removal = true""",
    "signals": "kill_sig = 2 \n remove_kill_sig = sigusr1 \n hold_kill_sig = SIGQUIT \n kill_sig_timeout = 9",
    "accounting": "accounting_group = physics.cms \n concurrency_limits = Matlab:2, db.large licence \n priority = 10",
    "accounting user": 'accounting_group_user = carol \n concurrency_limits_expr = strcat("site_", TARGET.Site)',
    "nice": "nice_user = true",
    "notes": """
        batch_name = "my batch"
        batch_id = 7
        description = a test
        notification = Error
        notify_user = alice@pool.example
        email_attributes = A B, C
        job_machine_attrs = Site
        job_machine_attrs_history_length = 3
        job_ad_information_attrs = Site
        ulog_execute_attrs = Site
        submit_event_notes = note
        submit_event_user_notes = more
        log_xml = true
        dagman_log = nodes.log
        dag_node_name = A
        dagman_job_id = 4""",
    "rare": """
        keep_claim_idle = 20
        next_job_start_delay = 1
        match_list_length = 2
        noop_job = true
        noop_job_exit_code = 3
        noop_job_exit_signal = 9
        core_size = 0
        stack_size = 8192
        run_as_owner = true
        want_io_proxy = true
        manifest = true
        manifest_dir = m
        remote_initialdir = /scratch
        erase_output_and_error_on_restart = false
        checkpoint_destination = dav://x""",
    "scheduler": "universe = Scheduler \n output = o",
    "docker": "universe = docker \n docker_image = debian:13 \n docker_network_type = lab \n docker_pull_policy = always",
    "docker entry point": "universe = docker \n docker_image = debian \n executable = \n docker_override_entrypoint = false",
    "container from a registry": "container_image = docker://debian:13 \n container_target_dir = /work",
    "container file": "universe = container \n container_image = ./image.sif \n transfer_input_files = a.in",
    "container on the workers": "container_image = /cvmfs/images/debian/",
    "docker image": "docker_image = debian",
    "shell": "executable = \n shell = echo 'a b' > out",
    "new in 25": "project_name = p \n mount_under_scratch = /var/tmp",
}
ONLY_25 = {"shell", "new in 25"}

REFUSED = {
    "executable =": "nothing to run",
    "executable = missing.sh": "missing.sh cannot be read",
    "initialdir = missing": "no folder",
    'arguments = a "b"': "double quotes",
    "arguments = \"'a\"": "never closed",
    'environment = "A"': "NAME=value",
    "+Bad = 1 +": "ClassAd expression",
    "request_memory = lots of it": "expected a size",
    "requirements = Requirements && true": "refers to itself",
    "hold = yes": "true or false",
    "kill_sig = SIGNOPE": "expected a signal",
    "notification = sometimes": "expected one of",
    "should_transfer_files = NO \n transfer_input_files = a.in": "should_transfer_files is NO",
    "should_transfer_files = IF_NEEDED \n when_to_transfer_output = ON_EXIT_OR_EVICT": "write YES",
    "concurrency_limits = a-b": "expected names",
    "queue -1": "expected a count",
    "queue in (\n a": "never end",
}


@pytest.fixture(scope="module")
def desk(module_pool):
    if not module_pool.software.eyrie:
        pytest.skip("needs --eyrie")
    desk = module_pool.desk(CONFIG)
    desk.work = desk.dir / "work"
    for name, text in FILES.items():
        (desk.work / name).parent.mkdir(parents=True, exist_ok=True)
        (desk.work / name).write_text(text)
    for path in (desk.work, *desk.work.rglob("*")):
        shutil.chown(path, "alice", "alice")
    desk.is_previous = " 23." in desk.run("condor_version")
    return desk


def both(desk, description, **options):
    """What condor_submit and eyrie submit make of it."""
    if not re.search(r"^\s*queue\b", description, re.M | re.I):
        description += "\nqueue"
    (desk.work / "test.sub").write_text(f"executable = job.sh\n{description}\n")
    commands = [("condor_submit", "-dry-run", "-"), (desk.pool.dir / "eyrie", "submit", "--dry-run")]
    return [desk.attempt(*command, "test.sub", user="alice", cwd=desk.work, **options) for command in commands]


def attributes(text):
    return {name.lower(): value for name, value in re.findall(r"^(\w+) ?= ?(.*)$", text, re.M)}


def words(text):
    """Both programs group words with single quotes, but not at the same places."""
    found = re.findall(r"(?:'(?:[^']|'')*'|[^ '])+", text[1:-1])
    return [re.sub(r"'((?:[^']|'')*)'", lambda group: group[1].replace("''", "'"), word) for word in found]


def whole_jobs(cluster, own_parts):
    jobs = []
    for own in own_parts:
        job = {name: value for name, value in (cluster | own).items() if name not in IGNORED and value != "undefined"}
        job.update({name: words(job[name]) for name in ("arguments", "environment") if name in job})
        jobs.append(job | {"environment": sorted(job.get("environment", []))})
    return jobs


def jobs_of_both(desk, description, **options):
    stock, eyrie = both(desk, description, **options)
    assert (stock.returncode, eyrie.returncode) == (0, 0), stock.stderr + eyrie.stderr
    theirs = [part for part in map(attributes, re.split(r"^\.$", stock.stdout, flags=re.M)) if part]
    cluster, *ours = map(attributes, eyrie.stdout.split("\n\n"))
    theirs, ours = whole_jobs(theirs[0], theirs), whole_jobs(cluster, ours)
    return [as_in_25(job, ours[0]) for job in theirs] if desk.is_previous else theirs, ours


def as_in_25(job, ours):
    """23.9 rounds the input's size down, always tests a slot's disk, and lacks a few attributes."""
    disk = "(TARGET.Disk >= RequestDisk)"
    lenient = f'(versionGE(split(TARGET.CondorVersion)[1],"25.12.0") || {disk})'
    if lenient in ours["requirements"]:
        job["requirements"] = job["requirements"].replace(disk, lenient)
    job["transferinputsizemb"] = str(-(-int(job["diskusage"]) // 1024))
    newer = ("containerimagesource", "containerimagefullpath", "wanttransferpluginmethods")
    return {name: ours[name] for name in newer if name in ours} | job


@pytest.mark.parametrize("name", CORPUS)
def test_a_description_gives_the_jobs_that_stock_makes(desk, name):
    if desk.is_previous and name in ONLY_25:
        pytest.skip("23.9 lacks these commands")
    theirs, ours = jobs_of_both(desk, CORPUS[name])
    assert ours == theirs


def test_the_pools_config_shapes_jobs_as_in_stock(desk):
    config = {
        "SUBMIT_ATTRS": "Site, +Forced", "Site": '"home"', "Forced": "1", "APPEND_REQUIREMENTS": "Healthy",
        "APPEND_RANK": "Fast", "DEFAULT_RANK": "Mips", "JOB_DEFAULT_REQUESTMEMORY": "1GB", "JOB_DEFAULT_NOTIFICATION": "always",
        "JOB_DEFAULT_LEASE_DURATION": "99", "SUBMIT_DEFAULT_SHOULD_TRANSFER_FILES": "YES", "DEFAULT_JOB_MAX_RETRIES": "7",
    }
    theirs, ours = jobs_of_both(desk, "requirements = Cheap \n success_exit_code = 1", config=config)
    assert ours == theirs
    assert (ours[0]["site"], ours[0]["requestmemory"]) == ('"home"', "1024")


@pytest.mark.parametrize("description", REFUSED)
def test_what_stock_refuses_is_refused_with_its_line(desk, description):
    stock, eyrie = both(desk, description)
    assert stock.returncode != 0 or desk.is_previous and "itself" in REFUSED[description]  # 23.9 lets that through
    assert (eyrie.returncode, eyrie.stdout) == (1, "")
    assert re.match(rf"error: test.sub, line \d: .*{REFUSED[description]}", eyrie.stderr)


def test_both_warn_of_a_line_that_is_not_used(desk):
    stock, eyrie = both(desk, "reqest_memory = 1 \n used = 2 \n priority = $(used)")
    assert "reqest_memory" in stock.stderr and "'used" not in stock.stderr
    assert eyrie.stderr == "warning: test.sub, line 2: `reqest_memory` is not used; did you mean `request_memory`?\n"


@pytest.mark.parametrize(("description", "attribute", "in_stock", "in_eyrie"), [
    pytest.param("hold = $(Process) == 0 \n queue 2", "holdreasoncode", ["15", "15"], ["15", None],
                 id="a job does not inherit what only the first one has"),
    pytest.param("queue from /usr/bin/printf a\\n\\nb\\n |", "procid", ["0", "1", "2"], ["0", "1"], id="a blank line is no item"),
    pytest.param("+B = \"$(b)\" \n queue a,b from (\n x , y\n)", "b", ['", y"'], ['"y"'], id="spaces may precede a comma"),
    pytest.param("env = A=1", "env", ['"A=1"'], [None], id="env is another name for environment"),
])
def test_deliberate_differences(desk, description, attribute, in_stock, in_eyrie):
    theirs, ours = jobs_of_both(desk, description)
    assert [job.get(attribute) for job in theirs] == in_stock
    assert [job.get(attribute) for job in ours] == in_eyrie
