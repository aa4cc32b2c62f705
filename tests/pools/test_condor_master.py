"""Eyrie through a link named condor_master. Without --eyrie, the same tests run against HTCondor's master."""

import os
import signal
from pathlib import Path

import pytest

from pool import stock_prefix, until

# A personal pool, whose daemons find their collector through its address file.
PERSONAL = """
    COLLECTOR_HOST = $(FULL_HOSTNAME):0
    SHARED_PORT_PORT = 0
    NUM_CPUS = 1
    MASTER_BACKOFF_CONSTANT = 0
"""
READY = 'IsReady && STARTD_State =?= "Ready"'


def master_of(host):
    if "cm" not in host.pool.software.roles:
        return host.stock / "sbin/condor_master"
    link = host.dir / "condor_master"
    link.symlink_to(host.pool.dir / "eyrie")
    return link


def who(host, *flags):
    """The master's answer to condor_who, with strings still in their quotes."""
    return dict(line.split(" = ", 1) for line in host.run("condor_who", *flags).splitlines() if " = " in line)


def wait_for(host, condition, **states):
    """An answer that comes only because the 20 s have run out does not count."""
    wanted = {"IsReady": "true"} | {name: f'"{state}"' for name, state in states.items()}
    return until(lambda: wanted.items() <= (answer := who(host, "-wait:20", condition)).items() and answer, timeout=120)


@pytest.mark.parametrize("config", ["", "USE_SHARED_PORT = false"], ids=["shared-port", "own-ports"])
def test_condor_who_follows_a_personal_pool_from_its_start_to_a_running_job(pool, config):
    host = pool.host("cm", "cm", "MASTER COLLECTOR NEGOTIATOR SCHEDD STARTD", PERSONAL + config, start=False)
    host.start([master_of(host), "-f"])
    ready = wait_for(host, READY, STARTD_State="Ready")
    assert [ready[name] for name in ("MASTER", "COLLECTOR", "NEGOTIATOR", "SCHEDD", "STARTD")] == ['"Alive"'] * 5
    assert ready["STARTD_State"] == '"Ready"' and ("SHARED_PORT" in ready) == (not config)
    assert ready["NumAlive"] == ready["NumDaemons"]

    job = host.submit("environment = KEY=hush")
    until(lambda: "alice@" in host.run("condor_who"))
    if pool.software.stock == stock_prefix("current"):
        snapshot = until(lambda: "Slot.Claim" in (ads := host.run("condor_who", "-snapshot", "-long")) and ads, timeout=30)
        # HTCondor shows the job's whole ad to whoever may read.
        assert ("hush" in snapshot) == ("cm" not in pool.software.roles)
    host.run("condor_rm", job.id)
    host.run("condor_off", "-fast", "-schedd")
    held = wait_for(host, 'SCHEDD == "Hold"', SCHEDD="Hold")
    assert (held["SCHEDD"], held["SCHEDD_PID"], held["NumHold"]) == ('"Hold"', "0", "1")
    host.run("condor_on", "-schedd")
    assert wait_for(host, 'SCHEDD == "Alive"', SCHEDD="Alive")["SCHEDD_PID"] not in ("0", ready["SCHEDD_PID"])
    assert "Error" in who(host, "-wait:20", "NoSuchDaemon")
    assert host.log() == ""


def test_it_goes_into_the_background_keeps_a_second_master_out_and_is_stopped_by_its_pid_file(pool):
    host = pool.host("cm", "cm", "MASTER COLLECTOR", PERSONAL, start=False)
    master, log = master_of(host), host.dir / "log"
    # One shell runs it all, so that every process is in the host's PID namespace and ends with it.
    host.start(["sh", "-ec", f"""
        {master} -pidfile {log}/pid -a mine -n other
        condor_who -wait:60 IsReady -af MASTER_PID >/tmp/reported
        cp {log}/pid /tmp/written
        if {master} -f; then exit 1; fi
        until condor_status -master -af Name | grep other@ >/tmp/name; do sleep 0.2; done
        {master} -k pid
    """])
    assert host.process.wait(120) == 0, host.log()
    assert (host.dir / "tmp/reported").read_text().split() == (host.dir / "tmp/written").read_text().split()
    assert (host.dir / "tmp/name").read_text() == f"other@{host.fqdn}\n"
    assert (log / "MasterLog.mine").stat().st_size > 0 and (log / "CollectorLog").stat().st_size > 0
    assert not (log / "pid").exists() and not (log / ".master_address").exists()


def test_a_local_name_picks_the_masters_knobs_and_t_logs_to_the_terminal(pool):
    host = pool.host("cm", "cm", "MASTER", "MINE.DAEMON_LIST = MASTER COLLECTOR SCHEDD", start=False)
    port = pool.new_port()
    host.start([master_of(host), "-t", "-local-name", "MINE", "-p", str(port)])
    until(lambda: host.names("-schedd"), {host.fqdn})
    # HTCondor's master ignores -p while it uses the shared port.
    assert bool(host.ping("READ", f"<{host.ip}:{port}>")) == ("cm" in pool.software.roles)
    until(lambda: "SCHEDD" in host.log().upper())
    assert not {"MasterLog", "MineLog"} & set(os.listdir(host.dir / "log"))


@pytest.mark.beyond
def test_each_process_has_a_name_and_a_daemon_that_dies_is_reported(pool):
    host = pool.host("cm", "cm", "MASTER COLLECTOR SCHEDD STARTD", "MASTER_BACKOFF_CONSTANT = 600", start=False)
    master = master_of(host)
    host.start([master, "-f"])
    wait_for(host, READY, STARTD_State="Ready")
    for command_line, name in [(f"{master} -f", "condor_master"), ("eyrie keeper", "eyrie-keeper"),
                               ("eyrie schedd -f", "eyrie-schedd"), ("eyrie startd -f", "eyrie-startd")]:
        pid = next(pid for line, pid in host.processes().items() if line.startswith(command_line))
        assert Path(f"/proc/{pid}/comm").read_text() == f"{name}\n"

    os.kill(host.pid_of("eyrie schedd"), signal.SIGKILL)
    dead = who(host, "-wait:60", 'SCHEDD == "Dead"')
    assert (dead["SCHEDD"], dead["NumDead"], dead["IsReady"]) == ('"Dead"', "1", "false")
