"""Eyrie's job commands against a stock schedd and a stock worker."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest

from pool import until

SCHEDD = """
    MAX_JOBS_PER_SUBMISSION = 1500
    SUBMIT_REQUIREMENT_NAMES = Modest, Named
    SUBMIT_REQUIREMENT_Modest = RequestCpus < 100
    SUBMIT_REQUIREMENT_Modest_REASON = "ask for fewer cores"
    SUBMIT_REQUIREMENT_Named = JobBatchName =!= "unwise"
    SUBMIT_REQUIREMENT_Named_REASON = "that name is unwise"
    SUBMIT_REQUIREMENT_Named_IS_WARNING = true
"""


@pytest.fixture(scope="module")
def schedd(module_pool):
    if not module_pool.software.eyrie:
        pytest.skip("needs --eyrie")
    module_pool.cm()
    schedd = module_pool.schedd(SCHEDD)
    module_pool.worker(cpus=4)
    until(lambda: schedd.run("condor_q", "-totals", user="alice"), pause=0.1)
    return schedd


class User:
    """Someone in a folder of their own."""

    def __init__(self, host, name):
        self.host, self.name, self.dir = host, name, Path(tempfile.mkdtemp(prefix="job-", dir=host.dir))
        shutil.chown(self.dir, name, name)
        self.dir.chmod(0o755)

    def attempt(self, *argv, **options):
        return self.host.attempt(self.host.pool.dir / "eyrie", *argv, user=self.name, cwd=self.dir, **options)

    def run(self, *argv, **options):
        done = self.attempt(*argv, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def fail(self, *argv, status=1, **options):
        done = self.attempt(*argv, **options)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def json(self, command, *argv):
        return json.loads(self.run(command, "--json", *argv))

    def park(self, count, *overrides):
        """Submit jobs that match no slot, and give their cluster."""
        description = f"shell = true \n requirements = false \n queue {count}"
        return self.run("submit", "--terse", "-", *overrides, input=description).strip()

    def stock(self, cluster, *attributes):
        return self.host.run("condor_q", "-allusers", cluster, "-af", *attributes).splitlines()


@pytest.fixture
def alice(schedd):
    return User(schedd, "alice")


@pytest.fixture
def bob(schedd):
    return User(schedd, "bob")


def test_a_large_cluster_arrives_whole_and_is_summed_by_batch(alice, bob):
    large, small = alice.park(1200, "batch_name=sweep", "+Seed=$(Process) * 2"), alice.park(2, "batch_name=sweep", "hold=true")
    assert alice.stock(large, "ProcId", "Seed", "Owner") == [f"{n} {2 * n} alice" for n in range(1200)]
    alice.run("rm", f"{large}.7")

    def sweeps(user, *flags):
        return [batch for batch in user.json("q", *flags)["batches"] if batch["name"] == "sweep"]

    [batch] = sweeps(alice)
    assert batch["clusters"] == [int(large), int(small)]
    assert [batch[count] for count in ("done", "running", "idle", "held", "total")] == [1, 0, 1199, 2, 1202]
    assert sweeps(bob) == []
    assert sweeps(bob, "--all") == sweeps(bob, "--user", "alice") == [batch]
    assert [job["id"] for job in bob.json("q", large, "--jobs", "--constraint", "Seed == 10")["jobs"]] == [f"{large}.5"]
    table = alice.run("q", large, small).splitlines()
    assert table[1].split()[:3] + table[1].split()[-5:] == [f"{large},{small}", "alice", "sweep", "1", "-", "1199", "2", "1202"]
    assert table[-1].startswith(f"{small}.") and "is held: submitted with hold" in table[-1]
    assert alice.run("rm", large, small) == "1201 jobs removed.\n"


def test_a_refused_or_broken_submission_leaves_no_job(alice):
    def submit(lines):
        return alice.fail("submit", "-", input=f"shell = true \n +Doomed = true \n {lines}")

    assert "MAX_JOBS_PER_SUBMISSION" in submit("queue 1501")
    assert "ask for fewer cores" in submit("request_cpus = 200 \n queue")
    assert "standard input, line 4: priority = high" in submit("queue 600 \n priority = high \n queue")
    assert alice.json("q", "--constraint", "Doomed")["totals"]["total"] == 0
    receipt = alice.json("submit", "--batch-name", "unwise", "--hold", "+Doomed=true", "--", "true")
    assert "that name is unwise" in receipt["warnings"][0]
    assert alice.run("rm", "--constraint", "Doomed") == "1 job removed.\n"


def test_jobs_are_held_released_and_removed_by_their_owner_alone(alice, bob):
    cluster, bobs = alice.park(3), bob.park(1)
    assert alice.run("hold", f"{cluster}.0", f"{cluster}.2", "--reason", "out of \"tape\"") == "2 jobs held.\n"
    assert alice.stock(cluster, "JobStatus") == ["5", "1", "5"]
    assert "out of 'tape' (by user alice" in alice.run("q", f"{cluster}.2")

    assert f"job {cluster}.0 is not yours" in bob.fail("release", f"{cluster}.0")
    assert f"cluster {cluster} are not yours" in bob.fail("rm", cluster)
    assert bob.run("rm", "--all") == "1 job removed.\n"
    assert "has no job that can be held" in bob.fail("hold", bobs)

    partly = alice.fail("release", f"{cluster}.0", f"{cluster}.1", f"{cluster}.9")
    assert "1 job released." in partly and f"{cluster}.1 is not held" in partly and f"{cluster}.9 is not in the queue" in partly
    assert alice.json("release", cluster) == {"changed": 1, "errors": []}
    assert alice.stock(cluster, "JobStatus") == ["1", "1", "1"]
    assert alice.run("rm", cluster, "--constraint", "ProcId > 0", "--reason", "enough") == "2 jobs removed.\n"
    until(lambda: alice.stock(cluster, "ProcId"), ["0"], pause=0.1)
    assert {job["reason"].split(" (")[0] for job in alice.json("history", cluster)["jobs"]} == {"enough"}


def test_wait_tells_a_timeout_from_a_hold_and_a_removal(alice):
    cluster = alice.park(2)
    assert "time ran out" in alice.fail("wait", cluster, "--timeout", "0.2", status=4)
    assert "neither the queue nor the history" in alice.fail("wait", cluster, "99999.0")
    alice.run("hold", f"{cluster}.0")
    alice.run("rm", f"{cluster}.1")
    lines = alice.fail("wait", cluster, status=3).splitlines()
    assert lines[0].startswith(f"{cluster}.0 held: via eyrie hold")
    assert lines[2] == "2 jobs: 1 held, 1 removed."


def test_a_named_schedd_is_found_through_the_collector(schedd, alice):
    cluster, desk = alice.park(1), User(schedd.pool.desk(), "bob")
    assert "no schedd runs on this host" in desk.fail("q")
    until(lambda: schedd.names("-schedd"), pause=0.1)
    assert desk.json("q", "--name", "submit", f"{cluster}.0")["jobs"][0]["owner"] == "alice"
    # Nobody can authenticate from there, which a reader need not do.
    assert f"{cluster}.0" not in desk.run("q", "--jobs", "--name", schedd.fqdn).split()
    assert f"{cluster}.0" in User(desk.host, "alice").run("q", "--jobs", "--name", schedd.fqdn).split()
    assert "cannot change jobs at" in desk.fail("rm", "--name", "submit", cluster)
    assert f"the collector knows of {schedd.fqdn}" in desk.fail("q", "--name", "elsewhere")


def test_jobs_run_and_their_ends_are_reported(alice):
    (alice.dir / "job.sh").write_text('#!/bin/sh\ncat - extra\necho "$GREETING $2"\nexit $1\n')
    (alice.dir / "job.sh").chmod(0o755)
    (alice.dir / "in").write_text("from stdin\n")
    (alice.dir / "extra").write_text("from a file\n")
    (alice.dir / "job.sub").write_text("""
        executable = job.sh
        arguments = "$(code) 'two words'"
        environment = "GREETING=$(word)"
        input = in
        output = out.$(Process)
        transfer_input_files = extra
        word = hello
        queue code in (0, 7)
    """)
    from_file = str(alice.json("submit", "job.sub", "word=goodbye")["cluster"])
    script = """echo $(Process) $(echo "it's") "$1" """
    command = alice.run("submit", "--terse", "--count", "2", "--memory", "64MB", "--", "sh", "-c", script, "sh", "a  b").strip()

    assert alice.run("wait", command, f"{from_file}.0", "--timeout", "50s") == "3 jobs: 3 completed.\n"
    assert alice.fail("wait", from_file, status=3) == f"{from_file}.1 failed: exit code 7\n2 jobs: 1 completed, 1 failed.\n"
    assert (alice.dir / "out.1").read_text() == "from stdin\nfrom a file\ngoodbye two words\n"
    assert (alice.dir / f"job.{command}.1.out").read_text() == "1 it's a  b\n"

    until(lambda: alice.stock(from_file, "ProcId"), [], pause=0.1)
    past = {job["id"]: (job["state"], job["exit_code"]) for job in alice.json("history", from_file)["jobs"]}
    assert past == {f"{from_file}.0": ("completed", 0), f"{from_file}.1": ("failed", 7)}
    assert "exit code 7" in alice.run("history", "--constraint", "ExitCode == 7", "--limit", "1").splitlines()[1]


COMMAND = """mkdir a b out; echo A >a/x; echo B >b/x; echo old >all; seq 3 >n; export ALPHA=0.9
"$0" submit --wait --memory 64 should_transfer_files=YES -- sh -c \\
    'cat a/x b/x; wc -l; echo $ALPHA; mkdir -p new/deep; echo made >new/deep/file; name=al; echo row >>${name}l' <n"""


def shell(user, script):
    """Run it with Eyrie's program as $0."""
    done = user.host.attempt("sh", "-ec", script, user.host.pool.dir / "eyrie", user=user.name, cwd=user.dir)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_a_stock_schedd_keeps_what_a_command_makes_apart(alice):
    done = shell(alice, COMMAND)
    [kept] = alice.dir.glob("job.*.files")
    assert done.stdout == "A\nB\n3\n0.9\n" and kept.name in done.stderr
    assert [path.read_text() for path in (kept / "new/deep/file", kept / "all", alice.dir / "all")] == ["made\n", "row\n", "old\n"]
    assert not list(alice.dir.glob(".eyrie-*"))


def test_a_command_of_eyries_schedd_runs_on_a_stock_worker_as_in_the_shell(schedd):
    host = schedd.pool.own_schedd(name="own")
    until(lambda: host.run("condor_q", "-totals", user="alice"), pause=0.1)
    alice = User(host, "alice")
    done = shell(alice, COMMAND)
    assert done.stdout == "A\nB\n3\n0.9\n" and "all.job.1.0" in done.stderr
    assert [(alice.dir / name).read_text() for name in ("new/deep/file", "all.job.1.0", "all")] == ["made\n", "row\n", "old\n"]
    assert sorted(path.name for path in alice.dir.glob("job.*")) == ["job.1.0.err", "job.1.0.out"]

    alice.dir.chmod(0o777)
    command = 'echo so far; : >"$FOLDER/begun"; exec sleep 600'
    alice.run("submit", "--memory", "64", "--env", f"FOLDER={alice.dir}", "should_transfer_files=YES", "--", "sh", "-c", command)
    until((alice.dir / "begun").exists, pause=0.1)
    alice.run("rm", "2")
    alice.fail("wait", "2", status=3)
    assert (alice.dir / "job.2.0.out").read_text() == "so far\n"
