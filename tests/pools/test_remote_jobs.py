"""What a job from another host's schedd can reach on the machine of `eyrie up`."""

import pytest

from pool import until

pytestmark = [pytest.mark.jobs, pytest.mark.beyond]


def test_up_keeps_its_owners_files_from_a_job_of_another_host_only(pool):
    laptop, eyrie = pool.desk(name="laptop"), pool.dir / "eyrie"
    state = laptop.dir / "state"
    laptop.run("install", "-d", "-o", "alice", state)
    diary = laptop.write("state/diary", "private\n")
    clean = ["env", "-i", "PATH=/usr/bin:/bin", f"CONDOR_CONFIG={state}/condor_config"]
    alice = ["setpriv", "--reuid=alice", "--regid=alice", "--clear-groups", *clean]
    laptop.start([*alice, eyrie, "up", "--dir", state, "--listen", laptop.ip, "--port", str(pool.port)])

    def tool(*words):
        return laptop.run(*clean, eyrie, *words, user="alice", cwd=state)

    until(lambda: tool("q"))
    script = f"cat {diary} || echo unreachable"
    assert tool("submit", "--wait", "--", "sh", "-c", script) == "private\n"

    guest = pool.host("guest", "stock", "", start=False, security="", password=None)
    guest.run("mkdir", "guest-tokens")
    token = guest.write("guest-tokens/token", tool("token", "create", "worker"), mode=0o600)
    guest.configure((state / "worker.conf").read_text() + f"DAEMON_LIST = MASTER, SCHEDD\nSEC_TOKEN_DIRECTORY = {token.parent}")
    job = guest.start().submit(script=script)
    assert job.finish() == [0]
    assert job.output() == "unreachable\n"
