"""What test_fidelity.py adds to the harness: a user's folder and jobs, and a site's services."""

import contextlib
import subprocess
import tempfile
from pathlib import Path

from pool import Cluster, ToolError, until

HERE = Path(__file__).resolve().parent
PLUGIN = (HERE / "mock_plugin.py").read_text()
PYTHON = "/usr/bin/python3"
WEB_PORT = 8080

# Seconds for a short job to be matched, run and recorded. It is also how long a job that never starts takes to fail.
JOB_TIMEOUT = 25

# A line of a job's script that waits for Job.go().
PAUSE = 'until [ -e "$SUBMITTED_FROM/go" ]; do sleep 0.2; done'

SCHEDD = """
    FILESYSTEM_DOMAIN = pool.example
    PERIODIC_EXPR_INTERVAL = 1
    PERIODIC_EXPR_TIMESLICE = 0.5
    DAGMAN_USER_LOG_SCAN_INTERVAL = 1
"""

# Without cgroups, it takes a policy to keep a job to its memory.
WORKER = """
    FILESYSTEM_DOMAIN = pool.example
    use POLICY : Hold_If_Memory_Exceeded
    POLLING_INTERVAL = 1
    PID_SNAPSHOT_INTERVAL = 1
    STARTER_INITIAL_UPDATE_INTERVAL = 1
    STARTER_UPDATE_INTERVAL = 1
"""

# A script that needs 300 MB. In a smaller slot it keeps them until it is stopped.
HUNGRY = f"""
    memory=$(sed -n 's/^Memory = //p' "$_CONDOR_MACHINE_AD")
    {PYTHON} -c "import time; kept = b'x' * (300 << 20); time.sleep(0 if $memory > 400 else 600)" && echo "$memory"
"""


def plugins(pool, *extra):
    """A worker's transfer plugins. Eyrie is not lent HTCondor's for http: its own is the one on trial."""
    stock = [] if "execute" in pool.software.roles else ["$(LIBEXEC)/curl_plugin"]
    return f"FILETRANSFER_PLUGINS = {', '.join(map(str, [*stock, *extra]))}\n"


@contextlib.contextmanager
def web_server(host, port=WEB_PORT, certificate=None):
    """Serve the host's directory, and so the folders that jobs are submitted from, with mock_web.py."""
    command = [*host.enter(), "env", f"--chdir={host.dir}", PYTHON, HERE / "mock_web.py", str(port)]
    with subprocess.Popen(command + ([certificate] if certificate else []), stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout.readline() == b"ready\n", "the web server did not start"
            yield
        finally:
            server.kill()


def folder(host, files, prepare=""):
    """A new folder of alice's with these files, all executable, in which she has run the shell command `prepare`."""
    made = Path(tempfile.mkdtemp(prefix="job-", dir=host.dir))
    for name, text in files.items():
        (made / name).parent.mkdir(parents=True, exist_ok=True)
        (made / name).write_text(text.replace("@FOLDER@", str(made)))
    host.run("sh", "-c", "chmod -R 755 . && chown -R alice: .", cwd=made)
    host.run("sh", "-ec", prepare, user="alice", cwd=made)
    until(lambda: host.run("condor_q", "-totals", user="alice"))
    return made


def submit(host, description="", script="true", *, files=None, prepare="", queue="1", jobs=1, flags=()):
    """Like Host.submit, with any queue statement (which makes `jobs` jobs), files in folders, and condor_submit's flags.

    The submit folder is $(here) to the description, $(web) as a URL, $SUBMITTED_FROM to the script and @FOLDER@ to any file.
    """
    made = folder(host, {"job.sh": f"#!/bin/sh\nSUBMITTED_FROM=@FOLDER@\n{script}\n", **(files or {}), "job.sub": f"""
        here = @FOLDER@
        web = http://{host.fqdn}:{WEB_PORT}/$BASENAME(here)
        libexec = {host.stock}/libexec/condor
        executable = job.sh
        log = $(here)/events.log
        output = out.$(Process)
        error = err.$(Process)
        should_transfer_files = YES
        request_memory = 128
        request_disk = 10MB
        {description}
        queue {queue}
    """}, prepare)
    first = host.run("condor_submit", "-terse", *flags, "job.sub", user="alice", cwd=made)
    return Job(host, made, first.split(".")[0].strip(), jobs)


def warm_up(schedd):
    """Run one job. The first of a new pool can take 20 s longer than any other, which no test should be charged for."""
    submit(schedd).succeed(timeout=90)


class StillQueued(ToolError):
    """`until` tries again, and shows this if it gives up."""


class Job(Cluster):
    """A cluster of alice's."""

    def tool(self, *argv, **options):
        return self.host.run(*argv, user="alice", cwd=self.dir, **options)

    def queued(self, *attributes):
        return self.tool("condor_q", self.id, "-af", *attributes).splitlines()

    def history(self, *attributes):
        return self.tool("condor_history", self.id, "-af", *attributes).splitlines()

    def read(self, name):
        """A file of the submit folder, or None."""
        return (self.dir / name).read_text() if (self.dir / name).is_file() else None

    def go(self):
        (self.dir / "go").touch()

    def begin(self):
        """Wait until the first job runs."""
        until(self.starts, timeout=JOB_TIMEOUT)
        until(lambda: "2" in self.queued("JobStatus"), timeout=JOB_TIMEOUT)

    def outcome(self, timeout=JOB_TIMEOUT, through_holds=False):
        """Wait until all jobs are in the history or one is held. Returns the exit codes, or "held: REASON"."""
        def seen():
            queue = self.queued("JobStatus", "HoldReason")
            held = [line for line in queue if line.startswith("5 ")]
            if held and not through_holds:
                return f"held: {held[0][2:]}"
            ends = self.history("ExitBySignal =?= true ? -ExitSignal : ExitCode")
            if len(ends) < self.count:
                raise StillQueued(f"JobStatus and HoldReason: {queue}")
            return ends

        return until(seen, timeout=timeout)

    def succeed(self, **options):
        outcome = self.outcome(**options)
        assert outcome == ["0"] * self.count, f"outcome: {outcome}; standard error: {self.read('err.0')!r}"
