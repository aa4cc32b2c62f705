"""The central manager as an administrator meets it: its own ads, its config, and the tools that steer it."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from pool import machine, stays, until

pytestmark = pytest.mark.collector


def manager(pool, config=""):
    cm = pool.cm(config)
    until(lambda: cm.names("-negotiator") and cm.names("-master"))
    return cm


def test_collector_and_master_ads_describe_the_same_manager(pool):
    cm = manager(pool, 'Site = "north"\nCOLLECTOR_ATTRS = Site')
    cm.advertise("UPDATE_STARTD_AD", machine("a"))
    until(cm.names)
    [collector], [master] = cm.ads("-collector"), cm.ads("-master")
    assert collector["Machine"] == master["Machine"] == cm.fqdn
    assert all(isinstance(ad["DaemonStartTime"], int) for ad in (collector, master))
    assert (collector["MachineAds"], collector["UpdatesTotal_Slot"], collector["Site"]) == (1, 1, "north")
    assert {"RecentUpdatesLost", "RecentDaemonCoreDutyCycle", "HostsTotal", "MonitorSelfResidentSetSize"} <= collector.keys()
    assert cm.fqdn in cm.run("condor_status", "-collector") and cm.fqdn in cm.run("condor_status", "-master")


@pytest.mark.parametrize("config", ["", "USE_SHARED_PORT = false"], ids=["shared-port", "own-ports"])
def test_config_val_asks_each_daemon(pool, config):
    cm = manager(pool, f"{config}\nColour = grey\nCOLLECTOR.Colour = red\nNEGOTIATOR.Colour = $(Shade) blue\nShade = pale")
    desk = pool.desk()
    ask = ["condor_config_val", "-name", cm.fqdn]
    assert [desk.run(*ask, flag, "colour") for flag in ("-master", "-negotiator")] == ["grey\n", "pale blue\n"]
    assert "00-test, line 3" in cm.run("condor_config_val", "-collector", "-verbose", "Colour")
    assert "Not defined" in desk.attempt(*ask, "-master", "NoSuchKnob").stdout
    assert "shade = pale" in desk.run(*ask, "-master", "-dump", "Shad").lower()
    assert "shade = pale" in desk.run(*ask, "-master", "-summary").lower()


def test_reconfig_keeps_ads_and_connections_and_a_bad_config_changes_nothing(pool):
    cm, worker = manager(pool), pool.worker()
    until(cm.names, worker.slots)

    def connections():
        return sorted(line.split()[-1] for line in cm.run("ss", "-Htn", "state", "established", "dst", worker.ip).splitlines())

    until(lambda: len(connections()), 2)
    before = connections()
    cm.advertise("UPDATE_STARTD_AD", machine("early"))
    until(cm.names, worker.slots | {"early"})
    cm.configure('COLLECTOR_REQUIREMENTS = Name != "late"')
    cm.run("condor_reconfig")
    until(lambda: cm.run("condor_config_val", "-collector", "COLLECTOR_REQUIREMENTS"))
    cm.configure("COLLECTOR_REQUIREMENTS = true\nCLASSAD_LIFETIME = soon")
    cm.run("condor_reconfig")
    until(lambda: "02-test, line 2" in cm.log())
    cm.advertise("UPDATE_STARTD_AD", machine("late"))
    stays(cm.names, worker.slots | {"early"})
    assert connections() == before


def test_daemons_go_off_and_on_and_restart(pool):
    cm, desk = manager(pool), pool.desk()
    cm.attempt("condor_off", "-negotiator", user="alice")
    stays(lambda: cm.names("-negotiator"), {cm.fqdn}, seconds=2)
    desk.run("condor_off", "-name", cm.fqdn, "-negotiator")
    until(lambda: cm.names("-negotiator"), set())
    cm.run("condor_on", "-negotiator")
    [started] = until(lambda: [ad["DaemonStartTime"] for ad in cm.ads("-negotiator")])
    stays(lambda: cm.names("-negotiator"), {cm.fqdn}, seconds=1)
    cm.run("condor_restart")
    until(lambda: [ad["DaemonStartTime"] > started for ad in cm.ads("-negotiator")], [True])
    cm.run("condor_off")
    until(lambda: desk.attempt("condor_status").returncode != 0)
    cm.run("condor_on")
    until(lambda: desk.names("-master"), {cm.fqdn})
    cm.run("condor_off", "-master")
    assert cm.process.wait(30) == 0
    cm.process = None


def test_a_collectors_administrator_reaches_a_manager_through_its_capability(pool, request):
    if request.config.getoption("stock") == "previous":
        pytest.skip("the tools of 23.9 do not use it, even with a stock master")
    pool.host("cm", "stock", "MASTER COLLECTOR")
    other, desk = pool.negotiator("ALLOW_ADMINISTRATOR = nobody@nowhere"), pool.desk()
    until(lambda: desk.names("-negotiator") and other.fqdn in desk.names("-master"))
    desk.run("condor_off", "-name", other.fqdn, "-negotiator")
    until(lambda: desk.names("-negotiator"), set())


@pytest.mark.parametrize("methods", ["PASSWORD", "IDTOKENS"])
@pytest.mark.parametrize("by_tcp", [True, False], ids=["tcp", "udp"])
def test_a_manager_reports_to_a_stock_collector(pool, methods, by_tcp):
    config = f"SEC_DEFAULT_AUTHENTICATION_METHODS = FS, {methods}\nUPDATE_COLLECTOR_WITH_TCP = {by_tcp}"
    cm = pool.host("cm", "stock", "MASTER COLLECTOR", config)
    cm.firewall(f"udp dport {pool.port} counter")
    other = pool.negotiator(config)
    [ad] = until(lambda: cm.ads("-negotiator"))
    assert ad["AuthenticatedIdentity"] == "condor@password"
    assert (cm.counted() == 0) == by_tcp
    other.stop()
    until(lambda: cm.names("-negotiator"), set())


def test_a_pool_on_ipv6(pool):
    hosts = [pool.cm(start=False), pool.worker(start=False), pool.schedd(start=False)]
    for number, host in enumerate(hosts, 1):
        host.run("ip", "address", "add", f"fd77::{number}/64", "dev", "eth0", "nodad")
        with open(pool.dir / "hosts", "a") as names:
            names.write(f"fd77::{number} {host.fqdn}\n")
        host.configure(f"ENABLE_IPV4 = false\nENABLE_IPV6 = true\nNETWORK_INTERFACE = fd77::{number}\nCONDOR_HOST = [fd77::1]")
        host.start()
    assert hosts[2].submit(script="true").finish() == [0]
    assert hosts[0].ads("-collector")[0]["MyAddress"].startswith("<[fd77::1]:")


def test_a_stock_worker_joins_with_what_up_prints_and_runs_a_job(pool):
    host = pool.host("laptop", "stock", "", start=False, security="", password=None)
    command = [*host.enter(), pool.dir / "eyrie", "up", "--dir", host.dir / "state"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as up:
        try:
            export = next(line for line in up.stdout if "export" in line)
            host.configure(Path(host.dir / "state/worker.conf").read_text() + "NUM_CPUS = 1")
            assert host.start().submit(script="echo hello").finish() == [0]
            for tool in ("condor_status", f"{pool.dir}/eyrie status"):
                assert "slot1@laptop.pool.example" in host.run("sh", "-c", f"{export}{tool}")
        finally:
            os.kill(up.pid, signal.SIGINT)
    assert up.returncode == 0


def test_up_shows_its_jobs_only_to_its_owner_and_to_holders_of_a_token(pool):
    host = pool.host("laptop", "stock", "", start=False, security="", password=None)
    state, eyrie = host.dir / "my state, 2", pool.dir / "eyrie"
    host.run("install", "-d", "-o", "alice", state)
    host.start(["setpriv", "--reuid=alice", "--regid=alice", "--init-groups", eyrie, "up", "--dir", state])

    def tool(user, *command, **config):
        settings = {"cwd": state, "user": user, "config": config}
        return host.attempt("env", f"CONDOR_CONFIG={state}/condor_config", *command, **settings)

    def holding(user, token):
        host.run("mkdir", "-p", f"{user}-tokens")
        folder = host.write(f"{user}-tokens/token", token, mode=0o600).parent
        host.run("chown", "-R", user, folder)
        return {"SEC_TOKEN_DIRECTORY": folder, "SEC_CLIENT_AUTHENTICATION_METHODS": "IDTOKENS"}

    def dashboard(user):
        return tool(user, "curl", "-sw", "%{http_code}", "-o", "/dev/null", "127.0.0.1:9680/api/v1/slots").stdout

    until(lambda: tool("alice", "condor_q").returncode, 0)
    assert tool("alice", eyrie, "submit", "--wait", "--", "echo", "hunter2").stdout == "hunter2\n"
    assert tool("alice", eyrie, "submit", "--hold", "--", "true").returncode == 0
    address = host.write("address", (state / "spool/.schedd_address").read_text())
    queue = [f"_CONDOR_SCHEDD_ADDRESS_FILE={address}", "condor_q", "-allusers", "-af", "ClusterId"]
    assert (tool("alice", *queue).stdout, dashboard("alice")) == ("2\n", "200")
    assert tool("bob", *queue).stdout == "" and dashboard("bob") == "401"
    assert tool("bob", eyrie, "status").returncode != 0

    worker = holding("bob", (state / "glidein.token").read_text())
    assert tool("bob", eyrie, "status", **worker).returncode == 0 and tool("bob", *queue, **worker).stdout == ""
    viewer = holding("bob", tool("alice", eyrie, "token", "create", "viewer", "--scope", "READ").stdout)
    assert tool("bob", *queue, **viewer).stdout == "2\n"


def test_up_under_root_keeps_each_users_history_and_environment_from_the_others(pool):
    host = pool.host("laptop", "stock", "", start=False, security="", password=None)
    state, eyrie = host.dir / "state", pool.dir / "eyrie"
    host.run("install", "-d", "-o", "alice", "work")
    host.start([eyrie, "up", "--dir", state])

    def tool(user, *command, **options):
        return host.attempt("env", f"CONDOR_CONFIG={state}/condor_config", *command, user=user, cwd=host.dir / "work", **options)

    until(lambda: tool("alice", "condor_q").returncode, 0)
    job = "executable = /bin/true\nenvironment = KEY=hunter2\nhold = $(ProcId)\nqueue 2\n"
    assert tool("alice", "condor_submit", "-", input=job).returncode == 0
    assert tool("alice", eyrie, "wait", "1.0").returncode == 0
    assert "1.1" in tool("alice", eyrie, "q").stdout and "1.0" in tool("alice", eyrie, "history").stdout

    guess = 'regexp("hunter2", eval(strcat("Envi", "ronment")))'
    history = ["condor_history", "-name", until(lambda: tool(None, "condor_status", "-schedd", "-af", "Name").stdout).strip()]
    for user, may_read in (("alice", True), (None, True), ("bob", False)):
        for command in (["condor_q", "-allusers", "-long"], ["condor_q", "-allusers", "-af", "Environment"], [*history, "-long"]):
            answer = tool(user, *command)
            assert (answer.returncode, "hunter2" in answer.stdout) == (0, may_read), (user, command, answer.stderr)
        for command in (["condor_q", "-allusers"], history):
            assert bool(tool(user, *command, "-constraint", guess, "-af", "ProcId").stdout.strip()) == may_read
        assert ("There is no such job" not in tool(user, eyrie, "why", "job", "1.0").stdout) == may_read
        answer = tool(user, "curl", "-fs", "127.0.0.1:9680/api/v1/why/job?id=1.0")
        assert (answer.returncode, "There is no such job" not in answer.stdout) == (0, user is None)
    assert tool("bob", "condor_q", "-allusers", "-af", "Owner").stdout == "alice\n"
    assert "hunter2" not in tool("bob", "curl", "-s", f"127.0.0.1:9680/api/v1/job?id=1.1&schedd={history[-1]}").stdout
    assert tool("bob", "grep", "-rls", "hunter2", state).stdout == ""
    assert "spool/history" in tool(None, "grep", "-rls", "hunter2", state).stdout
