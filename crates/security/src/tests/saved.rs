//! Sessions through a restart.

use eyrie_classad::{ArchiveReader, ArchiveWriter};

use super::*;

impl SecuredHost {
    /// Gives the reasons for which sessions were not restored.
    pub(super) fn restart(&mut self, config: &str, clock: fn() -> i64) -> String {
        let saved = self.security.save_sessions();
        let mut bytes = Vec::new();
        let mut out = ArchiveWriter::new(&mut bytes);
        saved.write(&mut out);
        out.finish().unwrap();
        self.security = Security::new(Self::settings(&self.folder, config), clock);
        let saved = SavedSessions::read(&mut ArchiveReader::new(&mut &bytes[..])).unwrap();
        self.security.restore_sessions(saved).1.into_keys().collect()
    }
}

fn joined_by_token() -> (SecuredHost, SecuredHost) {
    let server = SecuredHost::new(BY_TOKEN);
    let client = SecuredHost::holding(&server.token(&[AccessLevel::Write], 10));
    call(&client, &server, WRITE, None).unwrap();
    (client, server)
}

#[test]
fn a_restored_session_outlives_its_token_and_keeps_its_scopes() {
    let (client, mut server) = joined_by_token();
    assert_eq!(server.restart(&format!("{BY_TOKEN}ALLOW_ADMINISTRATOR = *"), || NOW + 100), "");
    let peer = call(&client, &server, WRITE, None).unwrap();
    assert_eq!((peer.user(), peer.method(), peer.encrypted), ("alice@test", Some("IDTOKENS"), true));
    assert!(matches!(
        run(server.security.authorize(&peer, &[AccessLevel::Administrator])),
        Err(AccessDenied::Scope { .. })
    ));
    server.restart(&format!("{BY_TOKEN}DENY_WRITE = alice@*"), || NOW + 100);
    assert_refused(call(&client, &server, WRITE, None), "DENY_WRITE");
}

#[test]
fn a_session_that_the_new_config_would_not_grant_is_not_restored() {
    for (change, why) in [
        ("SEC_TOKEN_REVOCATION_EXPR = sub == \"alice@test\"", "revoked"),
        ("TRUST_DOMAIN = other", "TRUST_DOMAIN"),
        ("SEC_PASSWORD_DIRECTORY = /nonexistent", "signing key"),
        ("SEC_WRITE_AUTHENTICATION_METHODS = FS", "weaker"),
        ("SEC_WRITE_CRYPTO_METHODS = BLOWFISH", "weaker"),
        ("SEC_WRITE_SESSION_DURATION = 50", "expired"),
        ("SEC_WRITE_SESSION_LEASE = 50", "expired"),
    ] {
        let (client, mut server) = joined_by_token();
        assert!(server.restart(&format!("{BY_TOKEN}{change}"), || NOW + 100).contains(why), "{change}");
        assert_refused(call(&client, &server, WRITE, None), "session is unknown");
    }
    assert_eq!(joined_by_token().1.restart(BY_TOKEN, || NOW + 4000), "expired");
    let elsewhere = format!("{BY_TOKEN}SEC_ADMINISTRATOR_AUTHENTICATION_METHODS = FS");
    assert_eq!(joined_by_token().1.restart(&elsewhere, || NOW), "");
}

#[test]
fn a_session_in_the_clear_is_not_restored_once_protection_is_required() {
    let open = "SEC_DEFAULT_AUTHENTICATION = OPTIONAL\nSEC_DEFAULT_CRYPTO_METHODS = BLOWFISH\n\
                SEC_DEFAULT_ENCRYPTION = OPTIONAL\nSEC_DEFAULT_INTEGRITY = OPTIONAL\n";
    for feature in ["AUTHENTICATION", "ENCRYPTION", "INTEGRITY"] {
        let mut server = SecuredHost::new(open);
        call(&SecuredHost::new(open), &server, WRITE, None).unwrap();
        assert_eq!(server.restart(open, || NOW), "");
        assert!(server.restart(&format!("{open}SEC_WRITE_{feature} = REQUIRED"), || NOW).contains("weaker"));
    }
}

#[test]
fn a_secret_that_was_replaced_before_the_save_still_ends_its_sessions() {
    for method in ["IDTOKENS", "PASSWORD"] {
        let config = format!("{BY_TOKEN}SEC_DEFAULT_AUTHENTICATION_METHODS = {method}");
        let mut server = SecuredHost::new(&config);
        call(&server.trusted(&config), &server, WRITE, None).unwrap();
        assert_eq!(server.restart(&config, || NOW), "");
        let key = server.folder.path().join("keys/POOL");
        std::fs::remove_file(&key).and_then(|()| create_key(&key)).unwrap();
        server.reconfigure(&config);
        assert!(server.restart(&config, || NOW).contains("another signing key"), "{method}");
    }
}

#[test]
fn a_new_map_file_ends_the_sessions_that_it_may_have_named() {
    let map = tempfile::NamedTempFile::new().unwrap();
    let config = format!("SEC_DEFAULT_AUTHENTICATION = REQUIRED\nCERTIFICATE_MAPFILE = {}", map.path().display());
    std::fs::write(&map, "FS .* ann").unwrap();
    let mut server = SecuredHost::new(&config);
    assert_eq!(call(&SecuredHost::new(""), &server, WRITE, None).unwrap().user(), "ann@test");
    assert_eq!(server.restart(&config, || NOW), "");
    std::fs::write(&map, "FS .* bob").unwrap();
    assert!(server.restart(&config, || NOW).contains("map file"));
}

#[test]
fn the_sessions_of_the_family_and_of_capabilities_are_not_saved() {
    let mut server = SecuredHost::new("");
    server.security.join_family(&ClaimId::parse(&new_family_session().unwrap()).unwrap()).unwrap();
    server.security.admin_capability(&Address::of(socket(), &[]), &NopCommands, 60).unwrap();
    assert_eq!(server.security.session_count(), 2);
    assert_eq!((server.restart("", || NOW).as_str(), server.security.session_count()), ("", 0));
}
