"""Asking for tokens and approving them, with stock tools and `eyrie token`; and how long sessions last."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from pool import machine, stays, until
from test_security import TOKENS, ping, token_collector, with_token

pytestmark = pytest.mark.security

# A new pool: its collector makes its own key and certificate, and the other hosts have nothing.
NEW_POOL = TOKENS + """
SEC_DEFAULT_AUTHENTICATION_METHODS = FS, IDTOKENS, SSL
BOOTSTRAP_SSL_SERVER_TRUST = true
ALLOW_ADMINISTRATOR = condor@pool.example, root@pool.example
"""


def new_pool(pool, config="", kind="cm"):
    cm = pool.host("cm", kind, "MASTER COLLECTOR", config, security=NEW_POOL, password=None)
    until(lambda: ping(cm, "READ"))
    return cm, pool.desk(security=NEW_POOL, password=None)


def eyrie_token(host, *args, **options):
    return host.run(host.pool.dir / "eyrie", "token", *args, **options)


def waiting(cm, **options):
    return json.loads(eyrie_token(cm, "list", "--requests", "--json", **options))


def test_a_request_waits_until_its_own_user_or_an_administrator_approves(pool):
    cm, desk = new_pool(pool)
    with ThreadPoolExecutor() as threads:
        asking = threads.submit(desk.run, "condor_token_request", "-identity", "alice@pool.example",
                                "-authz", "WRITE", "-lifetime", 600, "-token", "asked")
        [request] = until(lambda: waiting(cm))
        assert (request["RequestedIdentity"], request["PeerLocation"]) == ("alice@pool.example", desk.ip)
        assert request["RequestId"] in cm.run("condor_token_request_list")
        assert desk.attempt("condor_token_request_list").returncode and waiting(cm, user="bob") == []
        approve = ["condor_token_request_approve", "-reqid", request["RequestId"]]
        cm.attempt(*approve, user="bob", input="yes\n")
        assert waiting(cm, user="alice") == [request]
        cm.run(*approve, user="alice", input="yes\n")
        asking.result()
    assert ping(desk, "WRITE")["Remote Mapping"] == "alice@pool.example"
    [held] = json.loads(eyrie_token(desk, "list", "--json"))
    assert (held["sub"], held["scope"], held["kid"]) == ("alice@pool.example", "condor:/WRITE", "POOL")
    secret = (desk.dir / "tokens.d/asked").read_text().strip().split(".")[2]
    assert secret not in cm.log() + eyrie_token(desk, "list")


@pytest.mark.parametrize("server", ["cm", "stock"])
def test_eyrie_token_approves_a_request(pool, server):
    cm, desk = new_pool(pool, kind=server)
    with ThreadPoolExecutor() as threads:
        asking = threads.submit(desk.run, "condor_token_request", "-identity", "bob@pool.example", "-token", "asked")
        [request] = until(lambda: waiting(cm))
        assert "bob@pool.example" in eyrie_token(cm, "approve", request["RequestId"])
        asking.result()
    assert ping(desk, "WRITE")["Remote Mapping"] == "bob@pool.example"
    assert "not waiting" in cm.attempt(pool.dir / "eyrie", "token", "approve", request["RequestId"]).stderr


def test_a_worker_asks_by_itself_and_joins_once_a_rule_covers_it(pool):
    cm, desk = new_pool(pool)
    worker = pool.worker(security=NEW_POOL, password=None)
    until(lambda: "ADVERTISE_STARTD" in [request["LimitAuthorization"] for request in waiting(cm)])
    rule = ["condor_token_request_auto_approve", "-lifetime", 600, "-netblock"]
    assert cm.attempt(*rule, f"{worker.ip}/32", user="alice").returncode
    cm.run(*rule, f"{desk.ip}/32")
    stays(cm.names, set(), seconds=3)
    cm.run(*rule, f"{worker.ip}/32")
    until(cm.names, worker.slots)
    assert cm.ads()[0]["AuthenticatedIdentity"].startswith("condor@")
    late = pool.worker(name="late", security=NEW_POOL, password=None, start=False)
    cm.run(*rule, f"{late.ip}/32")
    late.start()
    until(cm.names, worker.slots | late.slots)


def test_a_fetched_token_can_do_no_more_than_the_login_that_fetched_it(pool):
    cm, desk = new_pool(pool)
    fetch = ["condor_token_fetch", "-type", "collector"]
    assert desk.attempt(*fetch).returncode
    desk.write("tokens.d/token", cm.run(*fetch, "-authz", "READ", user="alice"), mode=0o600)
    assert desk.attempt(*fetch, "-authz", "WRITE").returncode
    desk.write("tokens.d/token", desk.run(*fetch), mode=0o600)
    assert ping(desk, "READ")["Remote Mapping"] == "alice@pool.example" and not ping(desk, "WRITE")


def test_a_stock_collector_accepts_a_token_that_eyrie_signed(pool):
    cm, desk = new_pool(pool, kind="stock")
    desk.write("tokens.d/token", eyrie_token(cm, "create", "glidein", "--scope", "WRITE", "--lifetime", 600), mode=0o600)
    assert ping(desk, "WRITE")["Remote Mapping"] == "glidein@pool.example" and not ping(desk, "DAEMON")
    assert "glidein@pool.example" in desk.run("condor_token_list")


def test_a_stock_child_that_forwards_by_udp_delivers_again_after_its_parent_is_killed(pool):
    cm = pool.collector("USE_SHARED_PORT = false")
    child = pool.host("child", "stock", "MASTER COLLECTOR",
                      f"CONDOR_HOST = child.pool.example\nCONDOR_VIEW_HOST = {cm.address}")
    cm.firewall(f"udp dport {pool.port} counter")

    def delivers(name):
        child.advertise("UPDATE_STARTD_AD", machine(name))
        return name in cm.names()

    until(lambda: delivers("before"))
    assert cm.counted() > 0
    cm.crash()
    cm.start()
    until(lambda: delivers("after"))


@pytest.mark.beyond
def test_an_ad_is_replaced_by_an_administrator_and_once_it_has_expired_by_anyone(pool):
    cm = token_collector(pool, "ALLOW_ADVERTISE_STARTD = *@pool.example")
    ann, bob = (with_token(pool.desk(name=name, security=TOKENS, password=None), cm,
                           "-identity", f"{name}@pool.example", "-authz", "ADVERTISE_STARTD") for name in ("ann", "bob"))

    def senders():
        return {ad["Name"]: ad["AuthenticatedIdentity"].split("@")[0] for ad in cm.ads()}

    ann.advertise("UPDATE_STARTD_AD", machine("brief", ClassAdLifetime=1), machine("lasting"))
    until(senders, {"lasting": "ann"})
    bob.advertise("UPDATE_STARTD_AD", machine("lasting"), machine("brief"))
    until(senders, {"brief": "bob", "lasting": "ann"})
    ann.advertise("INVALIDATE_STARTD_ADS", {"MyType": "Query", "TargetType": "Machine", "Requirements": True})
    until(senders, {"brief": "bob"})
    cm.advertise("UPDATE_STARTD_AD", machine("brief"))
    until(senders, {"brief": "condor"})
    bob.advertise("UPDATE_STARTD_AD", machine("named"), machine("matched"))
    until(senders, {"brief": "condor", "named": "bob", "matched": "bob"})
    cm.advertise("INVALIDATE_STARTD_ADS", machine("named", MyType="Query", TargetType="Machine"))
    until(senders, {"brief": "condor", "matched": "bob"})
    cm.advertise("INVALIDATE_STARTD_ADS", {"MyType": "Query", "TargetType": "Machine", "Requirements": True})
    until(senders, {})
