"""What a job of test_job_differential.py saw and left, as facts that can be compared between pools.

A fact's name is "PART: DETAIL", such as "history: ExitCode". What must differ between any two runs, such as a time or a
measured size, is reduced to its kind, so a value that is missing, or zero where it should not be, still shows.
"""

import re
import stat
import zlib

import htcondor2

# Attributes whose numbers are measured.
MEASURED = re.compile(r"""(?ix) .*(Duration|Time|Cpu|CpusUsage|Seconds|Pid|_RAW) | ImageSize | ResidentSetSize | MemoryUsage
    | ProportionalSetSize.* | DiskUsage | DiskProvisioned | ProvisionedResources | (Recent)?Block.* | IOWait | (Recent)?Stats.*
    | ClusterId | RemoteSlotID | ScratchDirFileCount""")
# Attributes and variables that name a claim, a process, an address or a build.
PARTICULAR = re.compile(r"""(?ix) .*(ClaimId|IpAddr|Address|Version|Platform|TransferSocket|TransferKey) | GlobalJobId
    | CONDOR_SECURITY_SESSION | CONDOR_ID | CONDOR_STARTER_PID | _CONDOR_ANCESTOR_N""")
# Attributes that two runs on stock do not agree on, since they depend on timing or on the other jobs.
BY_CHANCE = re.compile(r"(?ix) LastRejMatch.* | AutoCluster.* | FirstJobMatchDate | CpusUsage | JobCurrentFinishTransferOutputDate")
# The hold codes of users and policies, whose reasons are compared word for word. Others explain a failure in their own words.
FIXED_WORDING = ("1", "3", "15", "16")
EARLIEST_TIME = 1_500_000_000
# Of events, the attributes that programs act on.
EVENT_DETAILS = ("ReturnValue", "TerminatedBySignal", "HoldReasonCode", "HoldReasonSubCode", "Type",
                 "ReasonCode", "ReasonSubCode", "TerminatedAndRequeued")
# Orders of events that stock gives by chance, and the one that each counts as. Its shadow learns from a child process that
# the inputs (types 2 and 3) or the outputs (5 and 6) are through, and its schedd logs a release after it has acted on it.
RACES = [
    (r"EXECUTE\n(FILE_TRANSFER Type=3\n)", r"\1EXECUTE\n"),
    (r"FILE_TRANSFER Type=6\n(REMOTE_ERROR)", r"\1"),
    (r"((?:(?:FILE_TRANSFER Type=[23]|EXECUTE)\n)+)JOB_RELEASED\n", r"JOB_RELEASED\n\1"),
]
# The worker's own files in a scratch folder.
WORKERS_OWN = re.compile(r"\./(\.(job|machine|update|execution_overlay)\.ad|\.chirp\.config|\.condor_creds.*|_condor_std(out|err))$")


class PoolRecords:
    def __init__(self, pool, schedd):
        self.pool = pool
        ads = [attributes(text) for text in schedd.run("condor_history", "-long", timeout=300).split("\n\n") if text.strip()]
        self.history = {}
        for ad in ads:
            self.history.setdefault(ad["Seed"], []).append(ad)

    def facts(self, folder):
        seen = folder / "seen"
        facts = event_facts(seen / "events.log") | files_left(folder / "home")
        if (seen / "refused").exists():
            facts["tools: refusal"] = (seen / "refused").read_text()
        runs = sorted(seen.glob("run*"))
        facts["runs: count"] = len(runs)
        for run in runs:
            facts.update(self.run_facts(run))
        for note in seen.glob("queue.*"):
            facts.update(self.ad_facts(note.name, attributes(note.read_text())))
        records = self.history.get(folder.name, [])
        facts["records: count"] = len(records)
        for ad in records:
            facts.update(self.ad_facts("history", ad))
        return facts | {"parts: all": sorted({name.split(":")[0] for name in facts})}

    def run_facts(self, run):
        def read(name):
            return self.plain((run / name).read_text(errors="backslashreplace")) if (run / name).exists() else None

        facts = {f"{run.name}: {name}": read(name) for name in ("arguments", "input", "process", "signal")}
        for entry in (read("environment") or "").split("\0"):
            name, _, value = entry.partition("=")
            name = re.sub(r"_\d+$", "_N", name)
            facts[f"{run.name}.environment: {name}"] = "given" if PARTICULAR.fullmatch(name) else value
        for line in (read("files") or "").splitlines():
            if listed := re.fullmatch(r"(\./.*) ([a-z] \d+ .*)", line) or re.fullmatch(r"(?P<sum>\d+ \d+) (\./.*)", line):
                name, detail = (listed[2], listed[1]) if "sum" in listed.groupdict() else listed.groups()
                if not WORKERS_OWN.match(name):
                    key = f"{run.name}.files: {name}"
                    facts[key] = f"{facts.get(key, '')}{detail};"
        if (run / "job_ad").exists():
            facts.update(self.ad_facts(f"{run.name}.job_ad", attributes((run / "job_ad").read_text())))
        return facts

    def ad_facts(self, part, ad):
        def is_prose(name):
            return f"{name}Code" in ad and ad[f"{name}Code"] not in FIXED_WORDING

        if ad.get("NumJobStarts") == "0":  # whether stock counts the empty streams of a failed start is a matter of chance
            ad = {name: text for name, text in ad.items() if name not in ("TransferOutFinished", "TransferOutputStats")}
        # To an expression, an attribute that is undefined is the same as none.
        return {f"{part}: {name.lower()}": "a reason" if is_prose(name) else self.value(name, text)
                for name, text in ad.items() if text != "undefined" and not BY_CHANCE.fullmatch(name)}

    def value(self, name, text):
        if re.fullmatch(r"-?[\d.]+(E[-+]\d+)?", text, re.I):
            if float(text) > EARLIEST_TIME:
                return "a time"
            return "a number" if MEASURED.fullmatch(name) else float(text)
        if PARTICULAR.fullmatch(name):
            return "given"
        if name in ("SpooledOutputFiles", "TransferIntermediate"):  # stock lists them in the order of a folder
            return ",".join(sorted(text.strip('"').split(",")))
        if text.startswith("["):
            fields = (field.partition("=") for field in text.strip("[ ]").split(";") if field.strip())
            return {key.strip().lower(): self.value(key.strip(), value.strip()) for key, _, value in fields}
        return self.plain(text)

    def plain(self, text):
        """Without what differs between any two pools or runs."""
        text = text.replace(str(self.pool.dir), "POOL")
        for pattern, name in ((r"POOL/worker/execute/\w+(/scratch)?", "SCRATCH"), (r"slot1_\d+", "slot1_N"),
                              (r"<10\.77[^>]*>", "ADDRESS"), (r"spool/\d+/0/cluster\d+", "spool/JOB"),
                              (r"local_univ_execute/\w+", "local_univ_execute/JOB")):
            text = re.sub(pattern, name, text)
        return text


def attributes(text):
    return dict(line.split(" = ", 1) for line in text.splitlines() if " = " in line)


def event_facts(path):
    """The events, and the attributes that cannot be compared because stock's shadow has missed the start of a transfer."""
    if not path.exists():
        return {"events: order": [], "events: by chance": []}
    with htcondor2.JobEventLog(str(path)) as log:
        # How many IMAGE_SIZE events there are depends on when the job was measured.
        lines = [" ".join([event.type.name, *(f"{name}={event[name]}" for name in EVENT_DETAILS if event.get(name, False) is not False)])
                 for event in log.events(stop_after=0) if event.type.name != "IMAGE_SIZE"]
    text = "".join(f"{line}\n" for line in lines)
    for pattern, usual in RACES:
        text = re.sub(pattern, usual, text)
    text, missed = re.subn(r"EXECUTE\n(FILE_TRANSFER Type=6|REMOTE_ERROR HoldReasonCode=1[23])", r"EXECUTE\nFILE_TRANSFER Type=5\n\1", text)
    by_chance = ["numoutputtransferstarts", "transferoutstarted"] if missed else []
    return {"events: order": text.splitlines(), "events: by chance": by_chance}


def files_left(home):
    facts = {}
    for path in home.rglob("*"):
        mode = path.lstat().st_mode
        if stat.S_ISLNK(mode):
            detail = f"-> {path.readlink()}"
        elif stat.S_ISREG(mode):
            data = path.read_bytes()
            detail = repr(data) if len(data) < 80 else f"{len(data)} bytes, CRC {zlib.crc32(data)}"
        else:
            detail = ""
        facts[f"left: {path.relative_to(home)}"] = f"{stat.filemode(mode)} {detail}"
    return facts
