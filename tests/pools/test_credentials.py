"""Tokens made elsewhere, revocation, and every mix of security settings."""

import base64
import hashlib
import hmac
import itertools
import json
import time

import pytest

from pool import machine, stays, until
from test_security import TOKENS, ping, token_collector, with_token

pytestmark = pytest.mark.security


def mint(key_file, **claims):
    """An IDTOKEN, made as a provisioner makes one: without HTCondor."""
    master = bytes(byte ^ mask for byte, mask in zip(key_file.read_bytes(), itertools.cycle(b"\xde\xad\xbe\xef")))
    key = hmac.digest(hmac.digest(b"htcondor", master, "sha256"), b"master jwt\x01", "sha256")

    def encode(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    header = {"alg": "HS256", "kid": claims.pop("kid", key_file.name), "typ": "JWT"}
    claims = {"sub": "alice@pool.example", "iss": "pool.example", "iat": int(time.time()), "jti": "one", **claims}
    public = b".".join(encode(json.dumps(part).encode()) for part in (header, claims))
    return (public + b"." + encode(hmac.digest(key, public, hashlib.sha256))).decode()


def test_each_fault_of_a_token_gets_its_own_message(pool):
    cm = token_collector(pool, "TRUST_DOMAIN = pool.example, old.example")
    desk = pool.desk(security=TOKENS, password=None)

    def present(**claims):
        desk.write("tokens.d/token", mint(cm.dir / "passwords.d/site", **claims), mode=0o600)
        return ping(desk, "WRITE"), desk.attempt(pool.dir / "eyrie", "status", config={"SEC_READ_AUTHENTICATION": "REQUIRED"})

    report, status = present()
    assert report["Remote Mapping"] == "alice@pool.example" and status.returncode == 0
    for claims, told, logged in [
        ({"iss": "other.example"}, 'issued by "other.example"', 'no token that was issued by "pool.example"'),
        ({"kid": "lost"}, 'no signing key named "lost"', '["POOL", "site"]'),
        ({"exp": int(time.time()) - 100}, "expired", "expired"),
    ]:
        report, status = present(**claims)
        assert not report and told in status.stderr
        until(lambda: logged in cm.log(), timeout=5)


def test_revoking_a_token_stops_its_new_logins_and_its_live_connections(pool):
    cm = token_collector(pool)
    revoked, kept = (pool.worker(name=name, security=TOKENS, password=None, start=False) for name in ("revoked", "kept"))
    for host in (revoked, kept):
        host.write("tokens.d/token", mint(cm.dir / "passwords.d/site", sub="glidein@pool.example", jti=host.name), mode=0o600)
        host.start()
    until(cm.names, revoked.slots | kept.slots)
    cm.configure('SEC_TOKEN_REVOCATION_EXPR = jti == "revoked"\nALLOW_ADMINISTRATOR = condor@*, root@*')
    cm.signal("HUP")
    until(lambda: ping(revoked, "READ"), None)
    assert ping(kept, "READ")
    recently = ["-constraint", f"LastHeardFrom > {int(time.time())}"]
    until(lambda: cm.names(*recently), kept.slots)
    stays(lambda: cm.names(*recently), kept.slots)


def test_a_token_scoped_to_daemon_cannot_advertise(pool):
    cm, desk = token_collector(pool), pool.desk(security=TOKENS, password=None)
    with_token(desk, cm, "-identity", "glidein@pool.example", "-authz", "DAEMON")
    assert ping(desk, "WRITE") and not ping(desk, "ADVERTISE_STARTD")


NEEDS = ["NEVER", "OPTIONAL", "PREFERRED", "REQUIRED"]


@pytest.mark.parametrize("server", [
    ("OPTIONAL", "OPTIONAL", "OPTIONAL"), ("REQUIRED", "REQUIRED", "REQUIRED"), ("PREFERRED", "NEVER", "REQUIRED"),
    ("NEVER", "NEVER", "NEVER"),
], ids="-".join)
def test_every_client_policy_fares_as_it_does_with_stock(pool, server):
    features = ["AUTHENTICATION", "ENCRYPTION", "INTEGRITY"]
    security = "SEC_DEFAULT_AUTHENTICATION_METHODS = FS, PASSWORD\nALLOW_READ = *\nALLOW_WRITE = *\nALLOW_DAEMON = *\n"
    config = "".join(f"SEC_WRITE_{feature} = {need}\n" for feature, need in zip(features, server))
    hosts = [pool.host(name, kind, "MASTER COLLECTOR", f"CONDOR_HOST = {name}.pool.example\n{config}", security=security)
             for name, kind in (("cm", "cm"), ("judge", "stock"))]
    desk = pool.desk(security=security)

    def outcome(host, client):
        settings = {f"SEC_CLIENT_{feature}": need for feature, need in zip(features, client)}
        report = desk.ping("WRITE", f"<{host.ip}:{pool.port}>", config=settings)
        return report and report["Remote Mapping"]

    for host in hosts:
        until(lambda: desk.ping("READ", f"<{host.ip}:{pool.port}>"))
    ours, theirs = ({client: outcome(host, client) for client in itertools.product(NEEDS, repeat=3)} for host in hosts)
    assert ours == theirs and any(ours.values())


@pytest.mark.parametrize("cipher", ["BLOWFISH", "3DES"])
@pytest.mark.parametrize("encryption, integrity", [("REQUIRED", "REQUIRED"), ("REQUIRED", "NEVER"), ("NEVER", "REQUIRED")])
def test_a_slot_is_claimed_under_a_legacy_cipher(pool, cipher, encryption, integrity):
    config = f"SEC_DEFAULT_CRYPTO_METHODS = {cipher}\nSEC_DEFAULT_ENCRYPTION = {encryption}\nSEC_DEFAULT_INTEGRITY = {integrity}"
    pool.cm(config)
    pool.worker(config)
    schedd = pool.schedd(config)
    job = schedd.submit()
    # The job itself may not start: under Blowfish a stock shadow and starter fail to talk to each other.
    until(lambda: schedd.run("condor_q", job.id, "-af", "NumShadowStarts > 0"), "true\n")
    if encryption == "REQUIRED":
        schedd.advertise("UPDATE_STARTD_AD", machine("datagram", ClaimId="hush", Pad="x" * 3000), flags=["-udp"])
        until(lambda: "datagram" in schedd.names())


def test_a_method_that_eyrie_lacks_is_reported_and_admits_nobody(pool):
    cm = pool.collector("SEC_WRITE_AUTHENTICATION_METHODS = KERBEROS")
    until(lambda: ping(cm, "READ"))
    assert not ping(cm, "WRITE") and ping(cm, "DAEMON")
    until(lambda: "does not have KERBEROS" in cm.log())
