"""SSL in both directions, proxies, known hosts, SciTokens, and the methods that prove nothing."""

import base64
import json
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pool import certificate, until
from test_security import SSL, ping, ssl_pool

pytestmark = pytest.mark.security

# Servers make their own certificates, and clients have none.
BOOTSTRAPPED = """
SEC_DEFAULT_AUTHENTICATION = REQUIRED
SEC_DEFAULT_AUTHENTICATION_METHODS = FS, SSL
ALLOW_READ = *
"""


def openssl(folder, *args, input=None):
    return subprocess.run(["openssl", *args], cwd=folder, input=input, check=True, capture_output=True).stdout


def status(host, *args, **config):
    """What `eyrie status` complains of; nothing if it worked."""
    done = host.attempt(host.pool.dir / "eyrie", "status", *args, config=config)
    return done.stderr if done.returncode else ""


def test_eyrie_advertises_to_a_stock_collector_over_ssl(pool):
    certificate(pool.dir, "ca")
    for name in ("cm", "negotiator"):
        certificate(pool.dir, f"{name}.pool.example", "ca")
    (pool.dir / "mapfile").write_text(r'SSL "/CN=([a-z]*)\.pool\.example$" \1@hosts.example' "\n")
    cm = pool.host("cm", "stock", "MASTER COLLECTOR", "ALLOW_NEGOTIATOR = *@hosts.example", security=SSL, password=None)
    negotiator = pool.negotiator(security=SSL, password=None)
    [ad] = until(lambda: cm.ads("-negotiator"))
    assert (ad["AuthenticatedIdentity"], ad["AuthenticationMethod"]) == ("negotiator@hosts.example", "SSL")

    assert not status(negotiator, ALLOW_CLIENT="cm@hosts.example")
    assert "ALLOW_CLIENT" in status(negotiator, ALLOW_CLIENT="other@hosts.example")
    misnamed = ["--pool", f"<{cm.ip}:{pool.port}?alias=other.example>"]
    assert 'is not for "other.example"' in status(negotiator, *misnamed)
    assert not status(negotiator, *misnamed, SSL_SKIP_HOST_CHECK=True)


@pytest.mark.parametrize("server", ["cm", "stock"])
def test_a_self_made_certificate_is_trusted_at_first_use_and_then_held_to(pool, server):
    cm = pool.host("cm", server, "MASTER COLLECTOR", security=BOOTSTRAPPED)
    ours, theirs = (pool.desk(name=name, security=BOOTSTRAPPED) for name in ("ours", "theirs"))
    shutil.chown(theirs.dir, "condor")  # condor_ping writes as that user
    until(lambda: ping(cm, "READ") and (cm.dir / "hostcert.pem").exists())
    assert "remove the !" in status(ours) and not ping(theirs, "READ")
    refused = (ours.dir / "known_hosts").read_text()
    assert refused == (theirs.dir / "known_hosts").read_text() and refused.startswith("!cm.pool.example SSL ")
    for host in (ours, theirs):
        (host.dir / "known_hosts").unlink()
    assert not status(ours, BOOTSTRAP_SSL_SERVER_TRUST=True)
    assert ping(theirs, "READ", config={"BOOTSTRAP_SSL_SERVER_TRUST": True})["Authenticated using"] == "SSL"
    assert not status(ours) and ping(theirs, "READ")

    cm.stop()
    for made in ("hostcert.pem", "hostkey.pem", "trust_domain_ca.pem", "trust_domain_ca_key.pem"):
        (cm.dir / made).unlink()
    cm.start()
    until(lambda: "is not the one in" in status(ours, BOOTSTRAP_SSL_SERVER_TRUST=True))
    assert not status(ours, AUTH_SSL_CLIENT_CAFILE=cm.dir / "trust_domain_ca.pem")


@pytest.mark.parametrize("setting", ["MaxProtocol = TLSv1.2", "Groups = P-384:X25519", "Groups = P-521"])
def test_ssl_works_both_ways_with_an_openssl_that_prefers_something_else(pool, setting):
    config = pool.dir / "openssl.cnf"
    config.write_text(f"openssl_conf = a\n[a]\nssl_conf = b\n[b]\nsystem_default = c\n[c]\n{setting}\n")
    ssl_pool(pool, worker1="ca")
    stock = pool.host("worker1", "stock", "MASTER COLLECTOR", "CONDOR_HOST = worker1.pool.example", security=SSL, start=False)
    stock.env["OPENSSL_CONF"] = str(config)
    stock.start()
    assert ping(stock, "READ")["Remote Mapping"] == "worker1@hosts.example"
    del stock.env["OPENSSL_CONF"]
    until(lambda: status(stock), "")


def test_a_server_offers_ssl_only_once_it_has_a_certificate_and_takes_up_a_renewed_one(pool):
    for ca in ("ca", "other-ca"):
        certificate(pool.dir, ca)
    config = "SEC_DEFAULT_AUTHENTICATION_METHODS = SSL, PASSWORD\nAUTH_SSL_REQUIRE_CLIENT_CERTIFICATE = false\nALLOW_READ = *"
    cm, desk = pool.collector(config, security=SSL), pool.desk(config + "\nAUTH_SSL_CLIENT_CERTFILE =", security=SSL)

    def method():
        return (ping(desk, "READ") or {}).get("Authenticated using")

    until(method, "PASSWORD")
    until(lambda: "SSL cannot be used as a server" in cm.log())
    for ca, expected in (("ca", "SSL"), ("other-ca", "PASSWORD")):
        certificate(pool.dir, cm.fqdn, ca)
        cm.signal("HUP")
        until(method, expected, timeout=20)


def test_a_proxy_stands_for_its_owner_where_proxies_are_allowed(pool):
    cm = ssl_pool(pool, desk="ca")
    desk = pool.desk(security=SSL, password=None)
    signer, subject, chain = desk.fqdn, f"/O=Pool/CN={desk.fqdn}", (pool.dir / f"{desk.fqdn}.pem").read_text()
    for name in ("1", "2"):
        subject += f"/CN={name}"
        openssl(pool.dir, "req", "-x509", "-newkey", "rsa:2048", "-noenc", "-days", "1", "-subj", subject,
                "-CA", f"{signer}.pem", "-CAkey", f"{signer}.key", "-keyout", f"{name}.key", "-out", f"{name}.pem",
                "-addext", "basicConstraints=CA:FALSE", "-addext", "proxyCertInfo=critical,language:id-ppl-inheritAll")
        signer, chain = name, (pool.dir / f"{name}.pem").read_text() + chain
    proxy = desk.write("proxy", chain + (pool.dir / "2.key").read_text())
    desk.configure(f"AUTH_SSL_CLIENT_CERTFILE = {proxy}\nAUTH_SSL_CLIENT_KEYFILE = {proxy}")
    assert not ping(desk, "READ")

    cm.configure("AUTH_SSL_ALLOW_CLIENT_PROXY = true\nSEC_DEFAULT_AUTHENTICATION_METHODS = GSI, SSL")
    cm.signal("HUP")
    assert until(lambda: ping(desk, "READ"), timeout=20)["Remote Mapping"] == "operator@people.example"
    assert not status(desk)
    until(lambda: "GSI is skipped" in cm.log())


def test_a_folder_of_cas_counts_only_those_that_are_hashed(pool):
    cm = ssl_pool(pool, worker1="ca", worker2="other-ca")
    first, second = (pool.desk(name=name, security=SSL, password=None) for name in ("worker1", "worker2"))
    folder = cm.dir / "authorities"
    folder.mkdir()
    (folder / "other-ca.pem").write_text((pool.dir / "other-ca.pem").read_text())
    openssl(folder, "rehash", ".")
    (folder / "ca.pem").write_text((pool.dir / "ca.pem").read_text())
    cm.configure(f"AUTH_SSL_SERVER_CAFILE =\nAUTH_SSL_SERVER_CADIR = {folder}")
    cm.signal("HUP")
    until(lambda: ping(second, "READ"), timeout=20)
    assert not ping(first, "READ")


@pytest.mark.parametrize("method", ["ANONYMOUS", "CLAIMTOBE"])
def test_a_method_that_proves_nothing_gives_stocks_name_and_only_where_it_is_listed(pool, method):
    config = f"SEC_READ_AUTHENTICATION = REQUIRED\nSEC_READ_AUTHENTICATION_METHODS = {method}\nALLOW_WRITE = *"
    config += "\nSEC_CLAIMTOBE_INCLUDE_DOMAIN = true"  # not the default in 23.9
    hosts = [pool.host(name, kind, "MASTER COLLECTOR", f"CONDOR_HOST = {name}.pool.example\n{config}")
             for name, kind in (("cm", "cm"), ("judge", "stock"))]
    desk = pool.desk(f"SEC_CLIENT_AUTHENTICATION_METHODS = {method}\nSEC_CLAIMTOBE_USER = carol")
    ours, theirs = (until(lambda host=host: desk.ping("READ", f"<{host.ip}:{pool.port}>")) for host in hosts)
    assert (ours["Authenticated using"], ours["Remote Mapping"]) == (method, theirs["Remote Mapping"])
    assert not ping(desk, "WRITE")
    assert not status(desk, "--pool", hosts[1].address)


def encode(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


@pytest.fixture
def issuer(pool):
    """Runs an issuer at https://issuer.pool.example/*, and gives a function that signs its tokens."""
    host = pool.desk(name="issuer")
    certificate(pool.dir, "ca")
    for name in ("cm", "issuer"):
        certificate(pool.dir, f"{name}.pool.example", "ca")
    for key in ("signing", "forged"):
        openssl(pool.dir, "ecparam", "-name", "prime256v1", "-genkey", "-out", key)
    point = openssl(pool.dir, "pkey", "-in", "signing", "-pubout", "-outform", "DER")[-64:]
    jwk = {"kty": "EC", "crv": "P-256", "alg": "ES256", "kid": "one", "x": encode(point[:32]), "y": encode(point[32:])}
    (pool.dir / "jwks.json").write_text(json.dumps({"keys": [jwk]}))
    (pool.dir / "asked").touch()

    def sign(path, key="signing", **claims):
        now = int(time.time())
        claims = {"iss": f"https://{host.fqdn}/{path}", "sub": "pilot", "aud": "cm.pool.example", "ver": "scitoken:2.0",
                  "scope": "condor:/WRITE", "jti": "a", "iat": now, "nbf": now, "exp": now + 600, **claims}
        signed = ".".join(encode(json.dumps(part).encode()) for part in ({"alg": "ES256", "kid": "one"}, claims))
        der = openssl(pool.dir, "dgst", "-sha256", "-sign", key, input=signed.encode())
        numbers = re.findall(r"INTEGER +:(\w+)", openssl(pool.dir, "asn1parse", "-inform", "DER", input=der).decode())
        return f"{signed}.{encode(b''.join(int(number, 16).to_bytes(32) for number in numbers))}"

    program = host.write("issuer.py", Path(__file__).with_name("issuer.py").read_text())
    with subprocess.Popen([*host.enter(), sys.executable, program, pool.dir, host.fqdn], stdout=subprocess.PIPE) as server:
        assert server.stdout.readline() == b"ready\n"
        yield sign
        server.kill()


def scitoken_pool(pool):
    """Starts a collector, and gives a function that presents a token to it."""
    (pool.dir / "mapfile").write_text(r'SCITOKENS "^https://issuer\.pool\.example/(vo|silent),(.*)$" \2@vo.example' "\n")
    config = """
        SEC_DEFAULT_AUTHENTICATION_METHODS = FS, SCITOKENS
        SCITOKENS_SERVER_AUDIENCE = cm.pool.example
        ALLOW_READ = *
        ALLOW_DAEMON = pilot@vo.example
    """
    cm, desk = pool.collector(config, security=SSL, start=False), pool.desk(config, security=SSL)
    cm.env["SSL_CERT_FILE"] = str(pool.dir / "ca.pem")
    cm.start()
    until(lambda: ping(cm, "READ"))

    def present(token, level="WRITE"):
        return ping(desk, level, config={"SCITOKENS_FILE": desk.write(token[-12:], token)})

    return cm, present


def test_a_scitoken_is_held_to_its_issuer_audience_and_scopes(pool, issuer):
    cm, present = scitoken_pool(pool)
    token = issuer("vo")
    report = present(token)
    assert (report["Authenticated using"], report["Remote Mapping"]) == ("SCITOKENS", "pilot@vo.example")
    assert not present(token, "DAEMON") and present(issuer("vo", scope="condor:/DAEMON"), "DAEMON")
    for refused in (issuer("vo", key="forged"), issuer("vo", aud="other"), issuer("vo", exp=1), issuer("unmapped")):
        assert not present(refused, "READ")
    assert (pool.dir / "asked").read_text().split() == ["/vo/.well-known/openid-configuration", "/keys"]
    assert token.split(".")[2] not in cm.log()


def test_a_restored_session_ends_when_the_issuer_withdraws_its_key(pool, issuer):
    cm, _ = scitoken_pool(pool)
    client = pool.desk("SEC_DEFAULT_AUTHENTICATION_METHODS = SCITOKENS", name="client", security=SSL)
    token = client.write("token", issuer("vo", scope="condor:/READ"))
    # One process keeps its session, and asks the collector once for each line that it reads.
    program = client.write("ask.py", """
import sys, htcondor2
for _ in sys.stdin:
    try:
        htcondor2.Collector().query(htcondor2.AdTypes.Collector)
        print("answered", flush=True)
    except Exception:
        print("refused", flush=True)
""")
    env = {"CONDOR_CONFIG": client.env["CONDOR_CONFIG"], "_CONDOR_SCITOKENS_FILE": str(token)}
    with subprocess.Popen([*client.enter(), sys.executable, program], env=env, text=True,
                          stdin=subprocess.PIPE, stdout=subprocess.PIPE) as asker:
        def ask():
            print(file=asker.stdin, flush=True)
            return asker.stdout.readline().strip()

        def restart():
            cm.stop()
            cm.start()
            until(lambda: ping(cm, "READ"))

        assert ask() == "answered"
        token.unlink()
        restart()
        assert ask() == "answered"
        (pool.dir / "jwks.json").write_text('{"keys": []}')
        restart()
        assert ask() == "refused"


def test_a_silent_issuer_delays_only_its_own_tokens(pool, issuer):
    cm, present = scitoken_pool(pool)
    stuck, good = issuer("silent"), issuer("vo")
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(present, stuck)
        until(lambda: "/silent" in (pool.dir / "asked").read_text())
        assert present(good) and not waiting.done()
        assert not waiting.result()
    until(lambda: "no answer within" in cm.log(), timeout=10)
