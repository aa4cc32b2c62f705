//! SSL, with certificates that the hosts make.

use std::path::PathBuf;

use openssl::asn1::{Asn1Object, Asn1OctetString};
use openssl::hash::MessageDigest;
use openssl::pkey::PKey;
use openssl::x509::{X509, X509Extension};

use super::*;
use crate::bootstrap::{distinguished_name, new_key, unsigned_certificate};

const BY_SSL: &str = "SEC_DEFAULT_AUTHENTICATION = REQUIRED\nSEC_DEFAULT_AUTHENTICATION_METHODS = SSL
    AUTH_SSL_SERVER_USE_DEFAULT_CAS = false\nAUTH_SSL_CLIENT_USE_DEFAULT_CAS = false
    AUTH_SSL_SERVER_CAFILE = $(TRUST_DOMAIN_CAFILE)\nAUTH_SSL_SERVER_CERTFILE = $(AUTH_SSL_AUTOGENERATE_CERTFILE)
    AUTH_SSL_SERVER_KEYFILE = $(AUTH_SSL_AUTOGENERATE_KEYFILE)\nHOST_ALIAS = cm.test\n";
const FIRST_USE: &str = "BOOTSTRAP_SSL_SERVER_TRUST = true";

impl SecuredHost {
    /// OpenSSL checks certificates by the real clock.
    fn with_ssl(config: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let now = || std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64;
        Self { security: Security::new(Self::settings(&folder, &format!("{BY_SSL}{config}")), now), folder }
    }

    fn certified(config: &str) -> Self {
        let host = Self::with_ssl(config);
        assert_eq!(host.security.settings().create_missing_credentials().len(), 2);
        host
    }

    fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// A client that trusts this host's CA, and has a certificate from the CA of `issuer`, with proxies after it.
    fn client(&self, issuer: &SecuredHost, proxy_policies: &[u8]) -> SecuredHost {
        let read = |name| std::fs::read(issuer.file(name)).unwrap();
        let mut signer = X509::from_pem(&read("trust_domain_ca.pem")).unwrap();
        let mut key = PKey::private_key_from_pem(&read("trust_domain_ca_privkey.pem")).unwrap();
        let mut subject = vec![("O", "Pool")];
        let mut chain = Vec::new();
        for policy in [None].into_iter().chain(proxy_policies.iter().map(Some)) {
            subject.push(("CN", if policy.is_some() { "proxy" } else { "ann" }));
            let own_key = new_key().unwrap();
            let mut certificate = unsigned_certificate(&distinguished_name(&subject).unwrap(), &own_key, 1).unwrap();
            certificate.set_issuer_name(signer.subject_name()).unwrap();
            if let Some(policy) = policy {
                let info = [b"\x30\x0c\x30\x0a\x06\x08\x2b\x06\x01\x05\x05\x07\x15", &[*policy][..]].concat();
                let id = Asn1Object::from_str("proxyCertInfo");
                let info = Asn1OctetString::new_from_bytes(&info);
                let extension = X509Extension::new_from_der(&id.unwrap(), true, &info.unwrap());
                certificate.append_extension(extension.unwrap()).unwrap();
            }
            certificate.sign(&key, MessageDigest::sha256()).unwrap();
            signer = certificate.build();
            key = own_key;
            chain = [signer.to_pem().unwrap(), chain].concat();
        }
        let client = SecuredHost::with_ssl(&format!(
            "AUTH_SSL_CLIENT_CAFILE = {}\nAUTH_SSL_CLIENT_CERTFILE = $(ETC)/own\nAUTH_SSL_CLIENT_KEYFILE = $(ETC)/own",
            self.file("trust_domain_ca.pem").display()
        ));
        std::fs::write(client.file("own"), [chain, key.private_key_to_pem_pkcs8().unwrap()].concat()).unwrap();
        client
    }
}

#[test]
fn a_certificate_is_mapped_and_a_proxy_stands_for_it_only_where_allowed() {
    let inherits_all = 1;
    let independent = 2;
    let server = SecuredHost::certified("");
    assert_eq!(call(&server.client(&server, &[]), &server, READ, None).unwrap().user(), "ssl@unmapped");
    assert_refused(
        call(&server.client(&server, &[inherits_all]), &server, READ, None),
        "proxy certificates not allowed",
    );
    assert_refused(
        call(&server.client(&SecuredHost::certified(""), &[]), &server, READ, None),
        "certificate is refused",
    );

    std::fs::write(server.file("map"), "@include more\nSSL .* nobody").unwrap();
    std::fs::write(server.file("more"), "SSL ^/O=Pool/CN=ann$ ann").unwrap();
    server.reconfigure(&format!("{BY_SSL}CERTIFICATE_MAPFILE = $(ETC)/map\nAUTH_SSL_ALLOW_CLIENT_PROXY = true"));
    assert!(server.security.settings().key_reader_paths().contains(&server.file("more")));
    for proxies in [&[][..], &[inherits_all; 2]] {
        assert_eq!(call(&server.client(&server, proxies), &server, READ, None).unwrap().user(), "ann@test");
    }
    assert_refused(call(&server.client(&server, &[independent, inherits_all]), &server, READ, None), "independent");
}

#[test]
fn a_server_may_demand_a_certificate_and_a_mapping() {
    let server =
        SecuredHost::certified("AUTH_SSL_REQUIRE_CLIENT_CERTIFICATE = true\nAUTH_SSL_REQUIRE_CLIENT_MAPPING = true");
    assert_refused(call(&SecuredHost::with_ssl(FIRST_USE), &server, READ, None), "the client has no certificate");
    assert_refused(call(&server.client(&server, &[]), &server, READ, None), "/O=Pool/CN=ann");
}

#[test]
fn a_client_holds_a_server_to_its_name_and_its_first_certificate() {
    let server = SecuredHost::certified("");
    let wary = SecuredHost::with_ssl("");
    let trusting = SecuredHost::with_ssl(FIRST_USE);
    assert_refused(call(&wary, &server, READ, None), "remove the !");
    let noted = std::fs::read_to_string(wary.file("known_hosts")).unwrap();
    std::fs::write(wary.file("known_hosts"), noted.strip_prefix('!').unwrap()).unwrap();
    assert_eq!(call(&wary, &server, READ, None).unwrap().user(), "unauthenticated@unmapped");

    assert_refused(call(&trusting, &SecuredHost::certified("HOST_ALIAS = other.test"), READ, None), "is not for");
    call(&trusting, &server, READ, None).unwrap();
    trusting.security.outgoing.retain(|_| false);
    assert_refused(call(&trusting, &SecuredHost::certified(""), READ, None), "is not the one in");
}

#[test]
fn ssl_gives_way_to_the_next_method_however_it_fails() {
    let either = "SEC_DEFAULT_AUTHENTICATION_METHODS = SSL, CLAIMTOBE\nSEC_CLAIMTOBE_USER = carol\n";
    let demanding = format!("{either}AUTH_SSL_REQUIRE_CLIENT_CERTIFICATE = true");
    for (client, server) in [
        (SecuredHost::with_ssl(either), SecuredHost::with_ssl(either)),
        (SecuredHost::with_ssl(either), SecuredHost::certified(either)),
        (SecuredHost::with_ssl(&demanding), SecuredHost::certified(either)),
        (SecuredHost::with_ssl(&format!("{either}{FIRST_USE}")), SecuredHost::certified(&demanding)),
    ] {
        assert_eq!(call(&client, &server, READ, None).unwrap().user(), "carol@test");
    }
    assert_refused(call(&SecuredHost::with_ssl(""), &SecuredHost::with_ssl(""), READ, None), "SSL is not offered");
}

#[test]
fn daemons_with_equal_knobs_share_what_is_costly() {
    let host = SecuredHost::certified("");
    let one = host.security.settings();
    let other = SecuredHost::settings(&host.folder, BY_SSL);
    assert!(Arc::ptr_eq(&one.tls.server, &other.tls.server) && Arc::ptr_eq(&one.keyring, &other.keyring));
    assert!(Arc::ptr_eq(&one.map, &other.map) && other.create_missing_credentials().is_empty());
    assert!(!Arc::ptr_eq(&one.tls.server, &SecuredHost::with_ssl("").security.settings().tls.server));
}

#[test]
fn a_session_is_not_restored_once_its_ca_is_gone() {
    let now = || std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64;
    let mut server = SecuredHost::certified("");
    call(&server.client(&server, &[]), &server, READ, None).unwrap();
    assert_eq!(server.restart(BY_SSL, now), "");
    assert_eq!(server.security.session_count(), 1);
    std::fs::copy(SecuredHost::certified("").file("trust_domain_ca.pem"), server.file("trust_domain_ca.pem")).unwrap();
    assert!(server.restart(BY_SSL, now).contains("CAs"));
}
