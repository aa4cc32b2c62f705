"""Eyrie as the master of stock daemons, and as a daemon of a stock master."""

import os
import signal
from pathlib import Path

import pytest

from pool import machine, stays, until

pytestmark = pytest.mark.reach

QUICK = "MASTER_BACKOFF_CONSTANT = 1\nMASTER_BACKOFF_FACTOR = 1\n"


def with_schedd(pool, config=""):
    cm = pool.cm(f"DAEMON_LIST = $(DAEMON_LIST) SCHEDD\nEYRIE_STOCK_DAEMONS = SCHEDD\n{QUICK}{config}")
    until(lambda: cm.names("-schedd"), {cm.fqdn})
    return cm


def test_a_stock_daemon_is_restarted_reconfigured_and_turned_off_and_on(pool):
    cm = with_schedd(pool)
    first = cm.pid_of("condor_schedd")
    os.kill(first, signal.SIGKILL)
    until(lambda: cm.pid_of("condor_schedd") not in (None, first) and cm.run("condor_q"))
    cm.configure("Colour = 7\nSCHEDD_ATTRS = Colour")
    cm.run("condor_reconfig")
    until(lambda: cm.names("-schedd", "-constraint", "Colour == 7"))
    cm.run("condor_off", "-schedd")
    until(lambda: (cm.pid_of("condor_schedd"), cm.names("-schedd")), (None, set()))
    stays(lambda: cm.pid_of("condor_schedd"), None, seconds=3)
    cm.run("condor_on", "-schedd")
    second = until(lambda: cm.names("-schedd") and cm.pid_of("condor_schedd"))
    cm.run("condor_restart")
    until(lambda: cm.pid_of("condor_schedd") not in (None, second) and cm.run("condor_q"))
    assert until(lambda: cm.ads("-master"))[0]["SCHEDD_StartTime"] > 0
    cm.stop()


def test_a_daemon_that_keeps_failing_waits_longer_each_time_and_status_99_keeps_it_down(pool):
    cm = pool.collector("""
        DAEMON_LIST = $(DAEMON_LIST) FLAKY DONE MISSING
        MASTER_BACKOFF_CONSTANT = 0
        FLAKY = /bin/sh
        FLAKY_ARGS = "-c 'echo $GREETING $(DOLLAR)(id -un) >>/tmp/flaky; exit 1'"
        FLAKY_ENVIRONMENT = "GREETING='hello there'"
        FLAKY_USERID = alice
        DONE = /bin/sh
        DONE_ARGS = "-c 'echo ran >>/tmp/done; exit 99'"
        MISSING = /no/such/program
    """)
    until(lambda: "Next try in 4 s" in "".join(line for line in cm.log().splitlines() if "FLAKY" in line))
    assert (cm.dir / "tmp/flaky").read_text() == "hello there alice\n" * 3
    assert (cm.dir / "tmp/done").read_text() == "ran\n"
    assert until(lambda: "cannot run /no/such/program" in cm.log()) and cm.names() == set()


def test_a_peaceful_stop_lets_the_job_finish(pool):
    cm = with_schedd(pool, "DAEMON_LIST = $(DAEMON_LIST) STARTD\nNUM_CPUS = 1\nEYRIE_STOCK_DAEMONS = SCHEDD STARTD")
    job = cm.submit(script="until [ -e /tmp/go ]; do sleep 0.2; done")
    until(job.starts)
    cm.run("condor_off", "-peaceful", "-startd")
    stays(job.running, 1, seconds=3)
    cm.run("touch", "/tmp/go")
    assert job.finish() == [0] and len(job.starts()) == 1
    until(lambda: cm.pid_of("condor_startd"), None)


@pytest.mark.parametrize("stock", ["COLLECTOR", "NEGOTIATOR"])
def test_a_role_can_be_left_to_its_stock_program(pool, stock):
    cm = with_schedd(pool, f"EYRIE_STOCK_DAEMONS = SCHEDD {stock}")
    pool.worker()
    assert cm.submit(script="true").finish() == [0]
    assert ["EyrieVersion" in until(lambda: cm.ads(flag))[0] for flag in ("-collector", "-negotiator")] == [
        stock != "COLLECTOR", stock != "NEGOTIATOR"]


def test_had_turns_the_negotiator_on_and_its_death_turns_it_off(pool):
    cm = pool.cm("""
        DAEMON_LIST = $(DAEMON_LIST) HAD DEFRAG
        HAD_USE_SHARED_PORT = true
        HAD_SOCKET_NAME = had
        HAD_LIST = $(FULL_HOSTNAME):$(COLLECTOR_PORT)?sock=had
        HAD_CONNECTION_TIMEOUT = 1
        HAD_USE_REPLICATION = false
        MASTER_NEGOTIATOR_CONTROLLER = HAD
    """)
    until(lambda: cm.names("-negotiator"), {cm.fqdn})
    until(lambda: "NEGOTIATOR is at" in cm.log())
    assert cm.log().index("got CHILD_ON") < cm.log().index("NEGOTIATOR is at")
    until(lambda: cm.names("-defrag"))
    os.kill(cm.pid_of("condor_had"), signal.SIGKILL)
    until(lambda: cm.names("-negotiator"), set(), timeout=8)


def test_it_gives_up_root_and_keeps_its_logs_limits_and_keys(pool):
    cm = pool.collector("""
        CONDOR_IDS = 1.1
        LOG = $(LOCAL_DIR)/logs
        SPOOL = $(LOCAL_DIR)/state
        COLLECTOR_MAX_FILE_DESCRIPTORS = 1500
        MAX_DEFAULT_LOG = 1 Kb
        ALLOW_ADMINISTRATOR = *@pool.example
        use FEATURE : ChildCollector(7)
    """)
    desk = pool.desk(password="new secret")
    until(cm.names, set())
    pid = cm.pid_of("eyrie serve")
    status = dict(line.split(":\t") for line in Path(f"/proc/{pid}/status").read_text().splitlines() if ":\t" in line)
    assert status["Uid"].split() == status["Gid"].split() == ["1"] * 4 and int(status["CapEff"], 16) == 0
    assert [line.split()[3] for line in Path(f"/proc/{pid}/limits").read_text().splitlines() if "open files" in line] == ["3000"]

    address = f"<{cm.ip}:{pool.port}>"
    assert not desk.ping("DAEMON", address)
    cm.run("condor_store_cred", "-f", cm.dir / "password_file", "-p", "new secret")
    until(lambda: desk.ping("DAEMON", address))
    for _ in range(8):
        desk.ping("CONFIG", f"<{cm.ip}:{pool.port}?sock=collector7>")
    cm.stop()
    assert {"MasterLog", "CollectorLog", "Collector7Log", "Collector7Log.old"} <= set(os.listdir(cm.dir / "logs"))
    assert "ALLOW_CONFIG" in (cm.dir / "logs/Collector7Log.old").read_text()


def test_the_shared_port_waits_for_a_client_that_sends_a_byte_at_a_time(pool):
    cm, desk = with_schedd(pool), pool.desk()
    assert desk.raw("""
        import subprocess, threading, time
        relay = socket.create_server(("127.0.0.1", 0))

        def copy(source, sink, dribbled):
            while data := source.recv(1 if dribbled > 0 else 4096):
                sink.sendall(data)
                time.sleep(0.002 if dribbled > 0 else 0)
                dribbled -= 1
            sink.shutdown(socket.SHUT_WR)

        def serve():
            while True:
                near, far = relay.accept()[0], connect(port)
                far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                first = near.recv(4096, socket.MSG_PEEK)
                # A stock daemon drops a packet that the clock's next second interrupts, so it gets its own bytes whole.
                dribbled = 4 + int.from_bytes(first[1:5], "big") if b"schedd\\0" in first else 1 << 30
                for ends in ((near, far, dribbled), (far, near, 0)):
                    threading.Thread(target=copy, args=ends, daemon=True).start()

        threading.Thread(target=serve, daemon=True).start()
        addresses = [f"<127.0.0.1:{relay.getsockname()[1]}{sock}>" for sock in ("", "?sock=collector", "?sock=schedd")]
        result = [subprocess.run(["condor_ping", "-address", address, "-quiet", "WRITE"]).returncode for address in addresses]
    """) == [0, 0, 0]
    assert "dropped" not in cm.log()


def test_half_sent_commands_and_a_stuck_daemon_delay_nobody_and_are_closed(pool):
    cm, desk = with_schedd(pool), pool.desk()
    os.kill(cm.pid_of("condor_schedd"), signal.SIGSTOP)
    assert desk.raw("""
        hello = lambda name: message(75, name + b"\\0test\\0" + number(-1) + number(0))
        whole = hello(b"collector") + message(QUERY_STARTD_ADS, ad("A = 1"))
        halves = [connect(port) for _ in range(500)]
        for count, link in enumerate(halves):
            link.sendall(whole[:count % len(whole)])
        for _ in range(300):
            connect(port).sendall(hello(b"schedd") + message(60011, b""))
        answered = len(htcondor2.Collector().query(htcondor2.AdType.Negotiator))
        for link in halves:
            link.settimeout(45)

        def is_closed(link):
            try:
                return link.recv(1) == b""
            except ConnectionResetError:
                return True

        result = answered, all(map(is_closed, halves))""", timeout=90) == [1, True]


@pytest.mark.parametrize("config", [
    "",
    "USE_SHARED_PORT = false\nCOLLECTOR_ARGS = collector\nNEGOTIATOR_ARGS = negotiator",
], ids=["shared-port", "own-ports"])
def test_a_stock_master_runs_eyrie_as_its_collector_and_negotiator(pool, config):
    view = f"cm.pool.example:{pool.new_port()}"
    cm = pool.host("cm", "stock", "MASTER COLLECTOR NEGOTIATOR SCHEDD VIEW", f"""
        COLLECTOR = {pool.dir}/eyrie
        NEGOTIATOR = $(COLLECTOR)
        VIEW = $(COLLECTOR)
        VIEW_ARGS = -p {view.split(":")[1]}
        CONDOR_VIEW_HOST = {view}
        {config}
    """)
    worker = pool.worker()
    assert cm.submit(script="true").finish() == [0]
    assert all("EyrieVersion" in ad for flag in ("-collector", "-negotiator") for ad in until(lambda: cm.ads(flag)))
    until(lambda: cm.names("-pool", view), worker.slots)
    worker.advertise("UPDATE_STARTD_AD", machine("datagram"), flags=["-udp"])
    until(lambda: "datagram" in cm.names())
    cm.configure("Colour = green")
    cm.run("condor_reconfig")
    until(lambda: cm.run("condor_config_val", "-negotiator", "Colour"), "green\n")
    assert "cannot tell" not in "".join((cm.dir / "log" / name).read_text() for name in ("CollectorLog", "NegotiatorLog", "ViewLog"))
    cm.stop(timeout=20)


@pytest.mark.parametrize("count, recipe", [
    (70, 'C{n}_ARGS = -f -p {port}\nC{n}_ENVIRONMENT = "_CONDOR_COLLECTOR_LOG=$(LOG)/Old{n}Log _CONDOR_USE_SHARED_PORT=False"'),
    (41, 'C{n}_ARGS = -f -local-name C{n} -p {port} -sock collector{n}\nC{n}_ENVIRONMENT = "_CONDOR_COLLECTOR_LOG=$(LOG)/Old{n}Log"'),
], ids=["seventy-ports", "glideinwms"])
def test_a_big_tree_is_one_process_and_a_hidden_worker_under_it_runs_a_job(pool, count, recipe):
    ports = [pool.new_port() for _ in range(count)]
    children = "".join(f"C{n} = $(COLLECTOR)\nDAEMON_LIST = $(DAEMON_LIST) C{n}\n{recipe.format(n=n, port=port)}\n"
                       for n, port in enumerate(ports))
    cm = pool.cm(f"CONDOR_VIEW_HOST = localhost\n{children}")
    until(lambda: cm.names("-negotiator"))
    child = f"cm.pool.example:{ports[-1]}"
    worker = pool.worker(f"COLLECTOR_HOST = {child}\nCCB_ADDRESS = {child}", start=False)
    worker.refuse_inbound()
    worker.start()
    assert pool.schedd().submit(script="true").finish() == [0]
    assert [line for line in cm.processes() if "condor_" in line] == []
    assert f"C{count - 1} is at" in (cm.dir / f"log/Old{count - 1}Log").read_text()


def test_it_exits_when_its_root_helper_dies_but_not_when_that_is_asked_to_stop(pool):
    cm, desk = with_schedd(pool), pool.desk()
    helper = cm.pid_of("eyrie keeper")
    os.kill(helper, signal.SIGTERM)
    stays(lambda: desk.names("-schedd"), {cm.fqdn}, seconds=2)
    os.kill(helper, signal.SIGKILL)
    assert cm.process.wait(30) == 1
    cm.crash()
    assert "its keeper process has ended" in cm.log()


def test_a_collector_that_cannot_start_does_not_keep_a_reconfig_from_stock_daemons(pool):
    cm = with_schedd(pool, "SCHEDD_ARGS = -p 9777")
    cm.configure("""
        DAEMON_LIST = $(DAEMON_LIST) COLLECTOR2
        COLLECTOR2 = $(COLLECTOR)
        COLLECTOR2_ARGS = -local-name COLLECTOR2 -p 9777
        Colour = 7
        SCHEDD_ATTRS = Colour
    """)
    cm.run("condor_reconfig")
    until(lambda: cm.names("-schedd", "-constraint", "Colour == 7"))
    until(lambda: "in use" in cm.log())
