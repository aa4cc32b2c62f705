"""The manager explains a missing worker, and the doctor a config."""

import json
import subprocess

import pytest

from pool import certificate, machine, until

pytestmark = [pytest.mark.collector, pytest.mark.beyond]

TOKENS = """
SEC_DEFAULT_AUTHENTICATION = REQUIRED
SEC_DEFAULT_AUTHENTICATION_METHODS = FS, IDTOKENS
ALLOW_READ = *
ALLOW_DAEMON = condor@*, root@*, pilot@*
"""


def ask(host, *words, **options):
    return json.loads(host.attempt(host.pool.dir / "eyrie", *words, "--json", **options).stdout)


def causes(cm, worker, among="refusals"):
    return {event["cause"] for event in ask(cm, "why", "worker", worker)[among]}


def failures(worker):
    return [step["step"] for step in ask(worker, "doctor", "--connect")["steps"] if step["status"] == "failed"]


def errors(host):
    return {(found["check"], found["knob"]) for found in ask(host, "doctor")["findings"] if found["severity"] == "error"}


def test_one_command_shows_the_pilot_without_a_token(pool):
    """Field case R31."""
    cm = pool.collector(security=TOKENS)
    workers = {name: pool.worker(f'GLIDEIN_Site = "north"\nSTARTD_ATTRS = GLIDEIN_Site\nCCB_ADDRESS = {cm.address}', name=name,
                                 security=TOKENS, password=None, start=False) for name in ("pilot", "stranger", "bare")}
    for name in ("pilot", "stranger"):
        workers[name].write("tokens.d/token", cm.run(pool.dir / "eyrie", "token", "create", name), 0o600)
    assert [failures(worker) for worker in workers.values()] == [[], ["authorization"] * 2, ["authentication"] * 2]
    for worker in workers.values():
        worker.start()
    until(cm.names, workers["pilot"].slots)

    until(lambda: "authentication" in causes(cm, "bare"))
    until(lambda: any(event["host"] == "bare.pool.example" for event in ask(cm, "why", "worker", workers["bare"].ip)["refusals"]))
    assert causes(cm, "stranger.pool.example") >= {"authorization"}
    assert causes(cm, "pilot") == set()
    sums = ask(cm, "why", "worker")["refusals"]
    assert {("authentication", "north"), ("authorization", "north")} <= {(row["cause"], row["site"]) for row in sums}
    printed = cm.run(pool.dir / "eyrie", "why", "worker")
    assert "authentication" in printed and "no token" in printed and workers["bare"].ip in printed

    workers["pilot"].crash()
    until(lambda: "died" in causes(cm, "slot1@pilot.pool.example", "losses"))
    assert causes(cm, "pilot", "losses") & {"ccb_closed", "ccb_lost"}


def test_the_log_and_the_doctor_name_allow_daemon(pool):
    """Field case S4."""
    write_only = "SEC_DEFAULT_AUTHENTICATION = REQUIRED\nSEC_DEFAULT_AUTHENTICATION_METHODS = FS, PASSWORD\nALLOW_WRITE = condor_pool@*/*\n"
    cm = pool.collector(security=write_only)
    until(lambda: "No worker of another host can join: ALLOW_DAEMON" in cm.log())
    assert errors(cm) == {("admits_no_worker", "ALLOW_DAEMON")}


def test_the_doctor_tells_an_expired_certificate_from_one_that_expires_soon(pool):
    cm = pool.collector(start=False)
    certificate(cm.dir, "ca")
    certificate(cm.dir, "host", "ca")
    usual = ask(cm, "doctor")["findings"]
    cm.configure(f"AUTH_SSL_SERVER_CERTFILE = {cm.dir}/host.pem\nAUTH_SSL_SERVER_KEYFILE = {cm.dir}/host.key")
    added = [found for found in ask(cm, "doctor")["findings"] if found not in usual and found["severity"] != "info"]
    assert [(found["severity"], found["check"]) for found in added] == [("warning", "expired")]
    subprocess.run(["openssl", "x509", "-in", "host.pem", "-key", "host.key", "-days", "-1", "-out", "host.pem"], cwd=cm.dir, check=True)
    (cm.dir / "host.key").chmod(0o644)
    assert errors(cm) == {("expired", "AUTH_SSL_SERVER_CERTFILE"), ("exposed_key", "AUTH_SSL_SERVER_KEYFILE")}


def test_the_tools_work_against_a_stock_collector(pool):
    cm = pool.host("cm", "stock", "MASTER COLLECTOR")
    until(cm.names, set())
    slots = [machine(f"slot{n}", State="Unclaimed", Cpus=n, Site="north" if n < 3 else "south") for n in (1, 2, 3)]
    assert cm.advertise("UPDATE_STARTD_AD", *slots)
    until(lambda: [(row["key"], row["cpus"]) for row in ask(cm, "status", "--group-by", "Site")["groups"]],
          [(["north"], 3), (["south"], 3)])
    assert "must be Eyrie's" in cm.attempt(pool.dir / "eyrie", "why", "worker").stderr
    good, wrong = (pool.worker(f"CCB_ADDRESS = {cm.address}", name=name, password=password, start=False)
                   for name, password in [("good", "pool secret"), ("wrong", "guess")])
    assert (failures(good), failures(wrong)) == ([], ["authentication"] * 2)


def test_http_is_off_until_asked_for_and_then_demands_a_token_of_other_hosts(pool):
    cm, desk = pool.cm(), pool.desk()
    job = pool.schedd().submit("requirements = Memory > 999999")
    assert cm.advertise("UPDATE_STARTD_AD", machine("small", State="Unclaimed", Memory=5, Cpus=1, Requirements=True))

    def get(path, token=""):
        return desk.python(f"""
            import http.client
            try:
                server = http.client.HTTPConnection("{cm.fqdn}", 9680)
                server.request("GET", "{path}", headers={{"Authorization": "Bearer {token}"}} if "{token}" else {{}})
                answer = server.getresponse()
                result = [answer.status, answer.read().decode()]
            except ConnectionRefusedError:
                result = [None, ""]
        """)

    assert get("/healthz")[0] is None
    cm.configure("EYRIE_HTTP_ADDRESS = 0.0.0.0:9680")
    cm.signal("HUP")
    until(lambda: get("/healthz")[0], 200)
    assert get("/api/v1/slots")[0] == 401
    token = cm.run("condor_token_create", "-identity", "viewer@pool.example", "-authz", "READ").strip()
    assert json.loads(get("/api/v1/slots", token)[1])["total"] == 1
    until(lambda: json.loads(get(f"/api/v1/why/job?id={job.id}.0", token)[1]).get("reason"), "job_requirements")
    assert token.split(".")[2] not in cm.log()
