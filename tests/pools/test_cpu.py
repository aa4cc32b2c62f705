"""The manager says where its CPU time goes."""

import pytest

from pool import certificate, until
from test_security import SSL

pytestmark = [pytest.mark.negotiator, pytest.mark.beyond]

PARTS = ["Handshakes", "Updates", "Queries", "Ccb", "Forwarding", "Housekeeping", "Matching", "Accounts", "Other"]


def cpu(host, daemon):
    [ad] = until(lambda: host.ads(daemon))
    return {name.removeprefix("EyrieCpu"): value for name, value in ad.items() if name.startswith("EyrieCpu")}


def test_a_job_starts_promptly_on_115_slots_that_need_ssl_and_the_cost_shows(pool):
    certificate(pool.dir, "ca")
    for name in ("cm", "submit", "worker"):
        certificate(pool.dir, f"{name}.pool.example", "ca")
    (pool.dir / "mapfile").write_text(r'SSL "/CN=([a-z]*)\.pool\.example$" \1@hosts.example' "\n")
    ssl = {"security": SSL, "password": None}
    # With this interval, only the submit can start the cycle in time.
    cm = pool.cm("NEGOTIATOR_INTERVAL = 300\nCOLLECTOR_UPDATE_INTERVAL = 2", **ssl)
    worker = pool.worker("CCB_ADDRESS = $(COLLECTOR_HOST)\nUPDATE_INTERVAL = 10", cpus=115, **ssl)
    schedd = pool.schedd("""
        SEC_DEFAULT_AUTHENTICATION_METHODS = SSL
        SEC_WRITE_AUTHENTICATION_METHODS = FS, SSL
        SEC_READ_AUTHENTICATION_METHODS = FS, SSL
        SEC_CLIENT_AUTHENTICATION_METHODS = FS, SSL
        ALLOW_READ = $(ALLOW_READ), alice@*, root@*, condor@*
        ALLOW_WRITE = alice@*, *@hosts.example
    """, **ssl)
    until(cm.names, worker.slots)
    assert {ad["AuthenticationMethod"] for ad in cm.ads("-attributes", "AuthenticationMethod")} == {"SSL"}
    until(schedd.submit().starts, ["worker"], timeout=60)

    busy = {"Handshakes", "Updates", "Queries", "Ccb", "Matching"}
    for daemon in ("-collector", "-negotiator"):
        until(lambda daemon=daemon: busy - {name for name, seconds in cpu(cm, daemon).items() if seconds}, set())
        seconds = cpu(cm, daemon)
        assert set(seconds) == {*PARTS, "Total"} and seconds["Forwarding"] == 0
        assert sum(seconds[part] for part in PARTS if part not in ("Updates", "Other")) <= seconds["Total"] + 0.05
        assert seconds["Other"] < seconds["Total"] * 0.75, seconds
