"""Jobs made from a seed, for test_job_differential.py. Each mixes a few features of the submit language."""

import random
from dataclasses import dataclass, field

# Both hosts of every pool see the jobs' folders here, so that paths are the same in all of them.
ROOT = "/srv"

# Each run writes what it sees straight to the shared disk, where no fault of file transfer can touch it.
PROBE = r"""#!/bin/sh
run=1; while [ -e {seen}/run$run ]; do run=$((run + 1)); done
at={seen}/run$run; mkdir $at
for word in "$@"; do printf '%s\0' "$word"; done >$at/arguments
cat /proc/$$/environ >$at/environment
cat >$at/input
{{ find . -mindepth 1 -printf '%p %y %m %l\n'; find . -type f -exec cksum {{}} +; }} >$at/files
{{ pwd -P; id -un; umask; ulimit -s; ulimit -c; nice; }} >$at/process
[ -z "$_CONDOR_JOB_AD" ] || cat "$_CONDOR_JOB_AD" >$at/job_ad
echo "out $run"; echo "err $run" >&2
"""

# The first run waits to be interrupted, and any later one goes on.
WAIT = "[ $run != 1 ] || { touch $at/waiting; while :; do sleep 300 & wait; done; }"


@dataclass
class JobScenario:
    seed: int
    commands: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)  # name: text
    links: dict = field(default_factory=dict)  # name: target
    folders: list = field(default_factory=list)
    script: list = field(default_factory=list)
    spools: bool = False
    interruption: str | None = None  # what its owner does once it waits
    lost_input: str | None = None  # removed after the submit
    releases: int = 0  # how many holds its owner ends by releasing it; at the next she removes it

    @property
    def home(self):
        return f"{ROOT}/{self.seed}/home"

    @property
    def seen(self):
        return f"{ROOT}/{self.seed}/seen"

    def program(self):
        return PROBE.format(seen=self.seen) + "".join(f"{line}\n" for line in self.script)

    def description(self):
        return "".join(f"{name} = {value}\n" for name, value in self.commands.items())

    def __str__(self):
        plan = {name: getattr(self, name) for name in ("links", "spools", "interruption", "lost_input", "releases")}
        return f"seed {self.seed}: {plan}\n{self.description()}--\n" + "\n".join(self.script)


def generate(seed):
    chance = random.Random(seed)
    job = JobScenario(seed, {"executable": "job.sh", "log": f"{ROOT}/{seed}/seen/events.log", "request_memory": "64",
                             "request_disk": "10MB", "+Seed": str(seed)})
    place = chance.choices(["transfer", "spool", "shared", "scheduler"], [68, 12, 12, 8])[0]
    job.spools = place == "spool"
    if place == "scheduler":
        job.commands["universe"] = "scheduler"
    else:
        job.commands["should_transfer_files"] = "NO" if place == "shared" else "YES"
    transfers = place in ("transfer", "spool")

    add_arguments(job, chance, is_matched=place != "scheduler")
    add_environment(job, chance)
    add_streams(job, chance)
    add_settings(job, chance, is_matched=place != "scheduler")
    if transfers:
        add_inputs(job, chance)
    add_outputs(job, chance, transfers)
    chance.choices([plain_end, policy_at_exit, interrupted, policy_while_running], [45, 20, 25, 10])[0](job, chance, place)
    return job


def add_arguments(job, chance, is_matched):
    old = ["one", "--flag=3", "-", "a\\b", "café", "it's", "$(Process)", "*", "a;b", '\\"q\\"', "$(DOLLAR)HOME"]
    new = ["one", "'two words'", "''", "'it''s'", '""q""', "a\\b", "'tab\there'", "日本", "$(Process)", "#no", "ends\\"]
    if is_matched:
        new += ["$$(Cpus)", "$$(Rack:none)", "$$([Cpus+1])", "$$(OpSys)"]
    match chance.choice(["none", "old", "new", "new"]):
        case "old":
            job.commands["arguments"] = " ".join(chance.sample(old, chance.randint(1, 4)))
        case "new":
            job.commands["arguments"] = '"' + " ".join(chance.sample(new, chance.randint(1, 5))) + '"'


def add_environment(job, chance):
    new = ["A=1", "EMPTY=''", "WORDS='a b'", "QUOTE='it''s'", "EQUALS=a=b", "NAME=Zoë", "SEMI=a;b", "OMP_NUM_THREADS=7",
           "TMPDIR=/var/tmp", "HOME=/nowhere", "PATH=/usr/bin:/bin", "CUDA_VISIBLE_DEVICES=3", "BATCH_SYSTEM=mine"]
    match chance.choice(["none", "old", "new", "new"]):
        case "old":
            job.commands["environment"] = ";".join(chance.sample(["A=1", "WORDS=a b", "EQUALS=a=b", "QUOTE=it's"], 2))
        case "new":
            job.commands["environment"] = '"' + " ".join(chance.sample(new, chance.randint(1, 4))) + '"'
    if chance.random() < 0.15:
        job.commands["getenv"] = "EXPORTED"


def add_streams(job, chance):
    job.folders.append("logs")
    output, error = chance.choices(
        [("out", "err"), ("both", "both"), ("logs/out", "logs/err"), (f"{job.home}/logs/out", "err"), ("/dev/null", "err"),
         ("out", None), (None, None), ("out put", "err.$(Process)")], [6, 2, 2, 1, 1, 1, 1, 1])[0]
    job.commands.update({name: value for name, value in (("output", output), ("error", error)) if value})
    if chance.random() < 0.3:
        job.commands["input"] = name = chance.choice(["stdin.txt", "feed/stdin.txt"])
        job.files[name] = "line 1\nline 2\n"
    if output == "out" and chance.random() < 0.2:
        job.files["out"] = "from an earlier job, and longer than the new output\n"


def add_settings(job, chance, is_matched):
    settings = [("priority", "5"), ("batch_name", "batch one"), ("+Project", '"a \\"b\\""'), ("+Sizes", "{1, 2.5, \"x\"}"),
                ("accounting_group", "physics"), ("description", "a job"), ("job_lease_duration", "300")]
    if is_matched:
        settings += [("stack_size", str(32 << 20)), ("core_size", "0"), ("request_cpus", "2"), ("job_machine_attrs", "OpSys, Arch"),
                     ("rank", "Memory"), ("+Host", '"$$(Machine)"'), ("request_memory", "100"), ("nice_user", "true")]
    chosen = dict(chance.sample(settings, chance.randint(0, 3)))
    if "nice_user" in chosen:
        chosen.pop("accounting_group", None)
    job.commands.update(chosen)


def add_inputs(job, chance):
    job.files.update({"a.txt": "A\n", "empty": "", "with space": "S\n", "données": "D\n", "data/one": "1\n", "data/deep/two": "2\n",
                      "more/three": "3\n", "big": "0123456789" * 20_000, "tool.sh": "#!/bin/sh\n"})
    job.folders.append("hollow")
    job.links.update({"alias": "a.txt", "more/near": "three"})
    entries = ["a.txt", "empty", "with space", "données", "big", "tool.sh", "alias", "hollow", "more",
               chance.choice(["data", "data/", "data/deep/two", f"{job.home}/data/one"])]
    if job.spools:  # HTCondor's tools cannot spool a name with a space.
        entries.remove("with space")
    inputs = chance.sample(entries, chance.choice([0, 1, 2, 4]))
    if inputs:
        job.commands["transfer_input_files"] = ", ".join(inputs)
    # HTCondor's starter cannot find a standard input whose path is preserved.
    if chance.random() < 0.2 and "/" not in job.commands.get("input", ""):
        job.commands["preserve_relative_paths"] = "true"
    if "a.txt" in inputs and chance.random() < 0.4:
        # HTCondor finds changed files by their size and the second of their change, so the size must change.
        job.script.append("echo changed >>a.txt")
    elif "empty" in inputs and not job.spools and chance.random() < 0.3:
        job.lost_input = "empty"


def add_outputs(job, chance, transfers):
    makers = {
        "result": "echo R$run >result",
        "nothing": ": >nothing",
        "two words": "echo W >'two words'",
        "résumé": "echo U >résumé",
        ".hidden": "echo H >.hidden",
        "made.sh": "echo true >made.sh; chmod 755 made.sh",
        "secret": "echo P >secret; chmod 600 secret",
        "large": "head -c 300000 /dev/zero >large",
        "tree": "mkdir -p tree/branch tree/bare; echo L >tree/branch/leaf; echo T >tree/top",
        "pointer": "echo T >target; ln -sf target pointer",
        "far": f"ln -sf {job.seen}/reference far",
    }
    made = chance.sample(sorted(makers), chance.choice([0, 1, 2, 4]))
    job.script += [makers[name] for name in made]
    if "result" in made and chance.random() < 0.3:
        job.files["result"] = "an older and longer result\n"
    if not transfers:
        return
    named = chance.random() < 0.5
    if named:
        listed = [chance.choice(["tree", "tree/", "tree/branch/leaf"]) if name == "tree" else name
                  for name in made if chance.random() < 0.8]
        if chance.random() < 0.1:
            listed.append("never-made")
        job.commands["transfer_output_files"] = ", ".join(listed) or '""'
    targets = {"result": ["renamed", "logs/kept", f"{job.home}/logs/whole"], "large": ["logs/large"], "two words": ["one-word"]}
    remaps = [f"{name} = {chance.choice(targets[name])}" for name in made if name in targets and chance.random() < 0.5]
    if remaps:
        job.commands["transfer_output_remaps"] = '"' + "; ".join(remaps) + '"'


def ending(chance):
    return chance.choices(["exit 0", "exit 1", "exit 85", "exit 255", "kill -KILL $$", "kill -TERM $$", "kill -USR1 $$"],
                          [10, 2, 1, 1, 1, 1, 1])[0]


def plain_end(job, chance, place):
    job.script.append(ending(chance))
    if place == "transfer" and chance.random() < 0.15:
        job.commands.update(when_to_transfer_output="ON_SUCCESS", success_exit_code="0", max_retries="0")
    if not job.spools and chance.random() < 0.15:
        job.commands["hold"] = "true"
        job.releases = chance.randint(0, 1)


def policy_at_exit(job, chance, place):
    commands, script = chance.choice([
        ({"max_retries": "2"}, "exit 1"),
        ({"max_retries": "3"}, "[ $run = 2 ]"),
        ({"max_retries": "2", "success_exit_code": "7"}, "exit $((5 + run))"),
        ({"max_retries": "3", "retry_until": "ExitCode == 2"}, "exit $run"),
        ({"on_exit_remove": "ExitBySignal == false"}, "[ $run != 1 ] || kill -KILL $$"),
        ({"on_exit_remove": "NumJobStarts >= 2"}, "exit 0"),
        ({"on_exit_hold": "ExitCode != 0"}, "[ $run != 1 ]"),
        ({"on_exit_hold": "ExitCode == 3", "on_exit_hold_reason": 'strcat("it gave ", ExitCode)', "on_exit_hold_subcode": "42"},
         "exit $((2 + run))"),
        ({"on_exit_hold": "ExitBySignal"}, "[ $run != 1 ] || kill -TERM $$"),
    ])
    job.commands.update(commands)
    job.script.append(script)
    job.releases = chance.randint(0, 1)


def add_signal_handling(job, chance, place):
    if chance.random() < 0.4:
        job.commands["kill_sig"] = chance.choice(["SIGUSR1", "SIGHUP", "15"])
    if chance.random() < 0.25:
        job.commands[chance.choice(["remove_kill_sig", "hold_kill_sig"])] = "SIGUSR2"
    code = chance.choice([0, 1])
    job.script.append(f'for s in TERM HUP USR1 USR2; do trap "echo $s >$at/signal; echo $s >state; exit {code}" $s; done')
    if place == "transfer" and "transfer_output_files" not in job.commands and chance.random() < 0.4:
        job.commands["when_to_transfer_output"] = "ON_EXIT_OR_EVICT"
    job.script += [WAIT, ending(chance)]


def interrupted(job, chance, place):
    job.interruption = chance.choice(["Vacate", "Vacate", "VacateFast", "Hold", "Hold", "Remove"])
    job.releases = chance.randint(0, 1)
    add_signal_handling(job, chance, place)


def policy_while_running(job, chance, place):
    if place != "scheduler" and chance.random() < 0.5:
        # A shadow sees these.
        is_due = "JobStatus == 2 && JobRunCount == 1 && RemoteWallClockTime > 6"
        choices = [{"allowed_execute_duration": "15"}, {"allowed_job_duration": "20"}]
    else:
        # The schedd sees this: its owner sets Ready once the job waits.
        job.interruption = "Edit"
        is_due, choices = "JobStatus == 2 && JobRunCount == 1 && Ready =?= true", []
    job.commands.update(chance.choice([
        *choices,
        {"periodic_hold": is_due},
        {"periodic_hold": is_due, "periodic_hold_reason": '"too long"', "periodic_hold_subcode": "7"},
        {"periodic_remove": is_due},
    ]))
    job.releases = chance.randint(0, 1)
    add_signal_handling(job, chance, place)
