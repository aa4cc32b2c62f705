"""Looking into a host, and breaking it."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from pool import until


def family(host):
    """The command line, by process id, of everything that the host's daemons have started."""
    found, todo = {}, [host.process.pid]
    while todo:
        pid = todo.pop()
        try:
            found[pid] = Path(f"/proc/{pid}/cmdline").read_bytes().replace(b"\0", b" ").decode(errors="replace")
            for task in Path(f"/proc/{pid}/task").iterdir():
                todo += map(int, (task / "children").read_text().split())
        except OSError:
            pass
    return found


def pid_of(host, role):
    """The process id of `eyrie ROLE`, such as `eyrie schedd`, or of the stock daemon in its place."""
    stock = {"serve": "condor_master"}.get(role, f"condor_{role}")
    def look():
        for pid, line in family(host).items():
            words = line.split()
            if words and (os.path.basename(words[0]) == stock or
                          os.path.basename(words[0]) == "eyrie" and words[1:2] == [role]):
                return pid
    return until(look, timeout=40)


def cpu(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()
    return (int(fields[11]) + int(fields[12])) / 100


def throttle(host, rate="40mbit"):
    host.run("tc", "qdisc", "replace", "dev", "eth0", "root", "tbf", "rate", rate, "burst", "256kb", "latency", "100ms")


def unthrottle(host):
    host.attempt("tc", "qdisc", "del", "dev", "eth0", "root")


def tmpfs(host, path, size, owner="condor", mode="755"):
    """Mount a small disk that only the host sees."""
    host.run("sh", "-ec", f"mkdir -p {path}; mount -t tmpfs -o size={size},mode={mode} tmpfs {path}; chown {owner}: {path}")


def folder(host, user="alice", mode=0o755):
    made = Path(tempfile.mkdtemp(prefix="w-", dir=host.dir))
    made.chmod(mode)
    shutil.chown(made, user, user)
    return made


def field(job, *attributes, tool="condor_q"):
    return job.host.run(tool, job.id, "-af", *attributes, user="alice").strip()


def size(path):
    try:
        return path.stat().st_size
    except OSError:
        return None


class Box:
    """A machine with no HTCondor and no cgroups, on which people run `eyrie up` and `eyrie glidein` by hand."""

    def __init__(self, pool, name):
        self.host, self.eyrie, self.started = pool.desk(name=name), pool.dir / "eyrie", []
        self.host.run("mount", "-t", "tmpfs", "tmpfs", "/sys/fs/cgroup")  # in the host's own mount namespace
        # Jobs get a /var/tmp of their own, so the homes are also at /home, where real ones are.
        self.homes = {user: folder(self.host, user) for user in ("root", "alice", "bob")}
        self.host.run("mount", "--bind", self.host.dir, "/home")

    def inside(self, path):
        return Path("/home") / Path(path).relative_to(self.host.dir)

    def _command(self, argv, user, env):
        become = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"] if user != "root" else []
        env = {"HOME": self.inside(self.homes[user]), "PATH": f"{self.host.pool.dir}:{self.host.env['PATH']}", **env}
        return [*self.host.enter(), *become, "env", "-i", f"--chdir={self.inside(self.homes[user])}",
                *(f"{key}={value}" for key, value in env.items()), *map(str, argv)]

    def start(self, *argv, user, **env):
        log = self.host.dir / f"console.{len(self.started)}"
        process = subprocess.Popen(self._command(argv, user, env), stdout=open(log, "w"), stderr=subprocess.STDOUT,
                                   stdin=subprocess.DEVNULL, process_group=0)
        process.log = log
        self.started.append(process)
        return process

    def up(self, *flags, user, **env):
        process = self.start("eyrie", "up", *flags, user=user, **env)
        until(lambda: "Eyrie is up" in process.log.read_text())
        process.state = self.homes[user] / ".local/state/eyrie"
        return process

    def run(self, *argv, user, timeout=60, input="", **env):
        return subprocess.run(self._command(argv, user, env), capture_output=True, text=True, errors="replace",
                              timeout=timeout, input=input)

    def processes(self):
        """Everything in this box's network namespace: only what the test started, and its children."""
        own, found = os.readlink(f"/proc/{self.host.holder.pid}/ns/net"), {}
        for pid in filter(str.isdigit, os.listdir("/proc")):
            try:
                if os.readlink(f"/proc/{pid}/ns/net") == own and int(pid) != self.host.holder.pid:
                    found[int(pid)] = Path(f"/proc/{pid}/cmdline").read_bytes().replace(b"\0", b" ").decode().strip()
            except OSError:
                pass
        return found

    def close(self):
        for pid in self.processes():
            try:
                os.kill(pid, 9)
            except ProcessLookupError:
                pass
        for process in self.started:
            process.kill()  # one that has only just begun may not have entered the namespace yet
            process.wait()


class Desk:
    """alice's `eyrie up`, which runs no jobs itself, and a glidein of bob's on a machine that cannot see her files."""

    def __init__(self, pool):
        self.box, self.far = Box(pool, "box"), Box(pool, "far")
        state = self.box.homes["alice"] / ".local/state/eyrie"
        self.box.run("sh", "-ec", "umask 077; mkdir -p .local/state/eyrie; cat >.local/state/eyrie/local.conf", user="alice",
                     input="DAEMON_LIST = MASTER, COLLECTOR, NEGOTIATOR, SCHEDD\n")
        self.box.up("--listen", self.box.host.ip, user="alice")
        self.far.run("sh", "-c", "umask 077; cat >token", user="bob", input=(state / "glidein.token").read_text())
        self.lend()

    def lend(self):
        self.glidein = self.far.start("eyrie", "glidein", "--pool", f"{self.box.host.ip}:9618", "--token", "token",
                                      "--cpus", 4, "--memory", 4096, user="bob")

    def shell(self, script):
        """Run it as alice in a new folder; gives its result, with that folder as `dir`."""
        here = Path(tempfile.mkdtemp(dir=self.box.homes["alice"]))
        shutil.chown(here, "alice", "alice")
        done = self.box.run("sh", "-ec", f"cd {here.name}\n{script}", user="alice", timeout=120)
        done.dir = here
        return done

    def close(self):
        self.far.close()
        self.box.close()
