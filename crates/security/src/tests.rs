//! A client and a server, each with its own config, over an in-memory connection.

mod certificates;
mod requests;
mod saved;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use eyrie_config::{Config, ConfigSource};
use eyrie_wire::{Address, Command, Reassembler, Stream};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::TempDir;

use crate::*;

const NOW: i64 = 1_800_000_000;
const READ: Command = Command::DC_NOP_READ;
const WRITE: Command = Command::DC_NOP_WRITE;
const ADMINISTER: Command = Command::DC_NOP_ADMINISTRATOR;
const REQUIREMENTS: &[&str] = &["NEVER", "OPTIONAL", "PREFERRED", "REQUIRED"];
const BY_TOKEN: &str = "SEC_DEFAULT_AUTHENTICATION = REQUIRED\nSEC_DEFAULT_AUTHENTICATION_METHODS = IDTOKENS\n";

struct NopCommands;

impl CommandTable for NopCommands {
    fn levels(&self, command: Command) -> Option<&'static [AccessLevel]> {
        self.all().into_iter().find(|entry| entry.0 == command).map(|entry| entry.1)
    }

    fn all(&self) -> Vec<(Command, &'static [AccessLevel])> {
        vec![(READ, &[AccessLevel::Read]), (WRITE, &[AccessLevel::Write]), (ADMINISTER, &[AccessLevel::Administrator])]
    }
}

struct SecuredHost {
    folder: TempDir,
    security: Security,
}

impl SecuredHost {
    fn new(config: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        create_key(&folder.path().join("keys/POOL")).unwrap();
        Self { security: Security::new(Self::settings(&folder, config), || NOW), folder }
    }

    /// A host with the same pool key.
    fn trusted(&self, config: &str) -> Self {
        Self::new(&format!("SEC_PASSWORD_DIRECTORY = {}/keys\n{config}", self.folder.path().display()))
    }

    fn holding(token: &str) -> Self {
        let host = Self::new(&format!("{BY_TOKEN}SEC_PASSWORD_DIRECTORY = /nonexistent"));
        let file = host.folder.path().join("tokens/token");
        create_key(&file).unwrap();
        std::fs::write(file, format!("\u{feff}# saved on Windows\r\n\r\n{token}\r\n")).unwrap();
        host
    }

    fn settings(folder: &TempDir, config: &str) -> SecuritySettings {
        let folder = folder.path().display();
        let base = format!(
            "SEC_PASSWORD_DIRECTORY = {folder}/keys\nSEC_TOKEN_DIRECTORY = {folder}/tokens\nFS_LOCAL_DIR = {folder}"
        );
        let text =
            format!("{base}\nLOCAL_DIR = {folder}\nUID_DOMAIN = test\nALLOW_READ = *\nALLOW_WRITE = *\n{config}");
        SecuritySettings::read(&Config::load(&ConfigSource::text(&text), "COLLECTOR", None).unwrap()).unwrap()
    }

    fn reconfigure(&self, config: &str) {
        self.security.reconfigure(Self::settings(&self.folder, config));
    }

    fn token(&self, scopes: &[AccessLevel], seconds: i64) -> String {
        self.security.mint(&TokenSpec { user: "alice@test", key: "POOL", scopes, seconds: Some(seconds) }).unwrap()
    }
}

fn socket() -> SocketAddr {
    ([127, 0, 0, 1], 9618).into()
}

fn run<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(work)
}

/// The client as the server sees it, once a payload has got through; or what each of the two has to say.
fn call(client: &SecuredHost, server: &SecuredHost, command: Command, claim: Option<&ClaimId>) -> Result<Peer, String> {
    call_by(client, server, command, claim, false)
}

fn call_by(
    client: &SecuredHost,
    server: &SecuredHost,
    command: Command,
    claim: Option<&ClaimId>,
    is_relayed: bool,
) -> Result<Peer, String> {
    let (near, far) = tokio::io::duplex(1 << 16);
    let address = Address::of(socket(), &[]).with("alias", "cm.test");
    let calling = async {
        let mut stream = Stream::new(near, Duration::from_secs(60));
        client
            .security
            .start(
                &mut stream,
                &DialTarget { address: &address, socket: socket(), is_relayed: false, reply_to: None },
                command,
                claim,
            )
            .await?;
        Ok::<_, SecurityError>(stream.send(stream.message().secret("payload")).await?)
    };
    let serving = async {
        let mut stream = Stream::new(far, Duration::from_secs(60));
        let mut first = stream.receive().await?;
        let local = LocalEndpoint { socket: socket(), sock: None, address: &address, is_relayed };
        let accepted = server
            .security
            .accept(&mut stream, (first.command()?, first), socket(), &local, &NopCommands)
            .await?
            .unwrap();
        let mut payload = match accepted.payload {
            Some(payload) => payload,
            None => stream.receive().await?,
        };
        assert_eq!(payload.secret()?, "payload");
        Ok::<_, SecurityError>(accepted.peer)
    };
    match run(async { tokio::join!(calling, serving) }) {
        (Ok(()), Ok(peer)) => Ok(peer),
        (client, server) => Err(format!(
            "client: {:?}; server: {:?}",
            client.err().map(|error| error.to_string()),
            server.err().map(|error| error.to_string())
        )),
    }
}

#[track_caller]
fn assert_refused(outcome: Result<Peer, String>, why: &str) {
    let message = outcome.unwrap_err();
    assert!(message.contains(why), "{message}");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), cases: 150, ..ProptestConfig::default() })]

    #[test]
    fn whatever_the_two_policies_a_connection_has_all_that_either_requires(
        needs in prop::array::uniform2(prop::array::uniform4(prop::sample::select(REQUIREMENTS))),
        cipher in prop::sample::select(&["AES", "BLOWFISH", "3DES"][..]),
    ) {
        let config = |needs: [&str; 4]| {
            let features = ["AUTHENTICATION", "ENCRYPTION", "INTEGRITY", "NEGOTIATION"].iter().zip(needs);
            let lines: String = features.map(|(feature, need)| format!("SEC_DEFAULT_{feature} = {need}\n")).collect();
            format!("{lines}SEC_DEFAULT_CRYPTO_METHODS = {cipher}\nSEC_DEFAULT_AUTHENTICATION_METHODS = PASSWORD")
        };
        let server = SecuredHost::new(&config(needs[1]));
        let client = server.trusted(&config(needs[0]));
        let any = |feature: usize, need| needs.iter().any(|side| side[feature] == need);
        for _new_then_resumed in 0..2 {
            match call(&client, &server, WRITE, None) {
                Ok(peer) => {
                    let has = [peer.method().is_some(), peer.encrypted, peer.signed];
                    prop_assert!((0..3).all(|feature| has[feature] || !any(feature, "REQUIRED")));
                }
                Err(why) => {
                    let all = needs.as_flattened();
                    prop_assert!(all.contains(&"NEVER") && all.contains(&"REQUIRED"), "{why}");
                }
            }
        }
    }
}

#[test]
fn a_failed_method_gives_way_to_the_next() {
    let config = "SEC_DEFAULT_AUTHENTICATION = REQUIRED\nSEC_DEFAULT_AUTHENTICATION_METHODS = PASSWORD, IDTOKENS, FS";
    let server = SecuredHost::new(config);
    assert_eq!(call(&SecuredHost::new(config), &server, WRITE, None).unwrap().method(), Some("FS"));
    assert_eq!(call(&server.trusted(config), &server, WRITE, None).unwrap().user(), "condor@password");
    assert_refused(call(&SecuredHost::new(&config.replace(", FS", "")), &server, WRITE, None), "different passwords");
}

#[test]
fn a_map_file_renames_local_users() {
    let map = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&map, "\u{feff}# users\r\nSSL .* nobody\r\nfs \"^(.)\" local_\\1\r\n").unwrap();
    let server = SecuredHost::new(&format!(
        "SEC_DEFAULT_AUTHENTICATION = REQUIRED\nCERTIFICATE_MAPFILE = {}",
        map.path().display()
    ));
    let user = call(&SecuredHost::new(""), &server, WRITE, None).unwrap().user().to_string();
    assert!(user.starts_with("local_") && user.ends_with("@test") && user.len() == 12, "{user}");
}

#[test]
fn a_slow_handshake_does_not_make_the_keys_be_read_again() {
    let server = SecuredHost::new("");
    let keyring = &server.security.settings().keyring;
    let keys = run(keyring.fresh_keys(NOW));
    assert!(Arc::ptr_eq(&keys, &keyring.keys(NOW - 5)) && Arc::ptr_eq(&keys, &keyring.keys(NOW)));
    assert!(!Arc::ptr_eq(&keys, &keyring.keys(NOW + 1)));
}

#[test]
fn each_fault_of_a_token_has_its_own_message_at_the_server() {
    let server = SecuredHost::new("TRUST_DOMAIN = new, old\nSEC_TOKEN_MAX_AGE = 100");
    let settings = server.security.settings();
    let keys = settings.keyring.keys(NOW);
    let verify = |token: String, now| settings.tokens.verify(token.rsplit_once('.').unwrap().0, &keys, now).map(drop);
    assert_eq!(verify(server.trusted("TRUST_DOMAIN = old").token(&[], 10), NOW), Ok(()));
    assert!(matches!(verify(server.trusted("").token(&[], 10), NOW), Err(TokenError::WrongIssuer { .. })));
    assert_eq!(verify(server.token(&[], 10), NOW + 15), Err(TokenError::Expired(5)));
    assert_eq!(verify(server.token(&[], 1000), NOW + 101), Err(TokenError::TooOld));
    assert_eq!(verify("e30.e30.".into(), NOW), Err(TokenError::Malformed));

    let other = SecuredHost::new("TRUST_DOMAIN = new");
    create_key(&other.folder.path().join("keys/site")).unwrap();
    let token = other.security.mint(&TokenSpec { user: "a@b", key: "site", scopes: &[], seconds: None }).unwrap();
    assert_eq!(verify(token, NOW), Err(TokenError::UnknownKey("site".into())));
}

#[test]
fn a_token_is_held_to_its_scopes_and_its_key() {
    let server = SecuredHost::new(BY_TOKEN);
    let reader = SecuredHost::holding(&server.token(&[AccessLevel::Read], 10));
    assert_eq!(call(&reader, &server, READ, None).unwrap().user(), "alice@test");
    assert_refused(call(&reader, &server, WRITE, None), "scopes that lack WRITE");
    assert_refused(
        call(&SecuredHost::holding(&SecuredHost::new("").token(&[], 10)), &server, READ, None),
        "another key",
    );
}

#[test]
fn open_connections_and_sessions_face_a_new_config() {
    let server = SecuredHost::new(BY_TOKEN);
    let client = SecuredHost::holding(&server.token(&[], 10));
    let peer = call(&client, &server, WRITE, None).unwrap();
    let may_write = || run(server.security.authorize(&peer, &[AccessLevel::Write]));
    server.reconfigure(&format!("{BY_TOKEN}DENY_WRITE = alice@*/127.*"));
    assert!(matches!(may_write(), Err(AccessDenied::Excluded { .. })));
    server.reconfigure("SEC_WRITE_AUTHENTICATION_METHODS = FS");
    assert!(matches!(may_write(), Err(AccessDenied::Weak { .. })));
    server.reconfigure(&format!("{BY_TOKEN}SEC_TOKEN_REVOCATION_EXPR = sub == \"alice@test\""));
    assert!(matches!(may_write(), Err(AccessDenied::Revoked { .. })));
    assert_refused(call(&client, &server, WRITE, None), "session is unknown");
    assert_refused(call(&client, &server, WRITE, None), "is revoked");
}

#[test]
fn a_capability_opens_a_session_only_with_its_secret() {
    let server = SecuredHost::new(BY_TOKEN);
    let client = SecuredHost::new("");
    let secrets = server.security.admin_capability(&Address::of(socket(), &[]), &NopCommands, 60).unwrap();
    let text = secrets.expose("_condor_PrivRemoteAdminCapability").unwrap();
    let claim = ClaimId::parse(&text).unwrap();
    assert_eq!(call(&client, &server, ADMINISTER, Some(&claim)).unwrap().method(), Some("MATCH"));
    assert!(!format!("{claim:?}").contains(text.rsplit(']').next().unwrap()));
    let guess = ClaimId::parse(&format!("{text}0")).unwrap();
    assert_refused(call(&client, &server, ADMINISTER, Some(&guess)), "integrity check");
}

#[test]
fn a_datagram_needs_its_sessions_key() {
    let server = SecuredHost::new(BY_TOKEN);
    let client = server.trusted(BY_TOKEN);
    let address = Address::of(socket(), &[]).with("alias", "cm.test");
    call(&client, &server, WRITE, None).unwrap();
    let accept = |packet: &[u8]| {
        let datagram = Reassembler::default().take(packet, socket(), eyrie_host::Instant::now()).unwrap().unwrap();
        run(server.security.accept_datagram(datagram, socket(), &NopCommands))
    };
    let to = DialTarget { address: &address, socket: socket(), is_relayed: false, reply_to: None };
    let packets = client.security.datagrams(&to, WRITE, |message| _ = message.int(7)).unwrap().unwrap();
    assert_eq!(accept(&packets[0]).unwrap().payload.unwrap().int().unwrap(), 7);

    let overheard = String::from_utf8_lossy(&packets[0][10..48]).into_owned();
    let request = eyrie_classad::Ad::builder().set("Sid", overheard).set("Command", WRITE.0).build();
    let mut forged = eyrie_wire::OutgoingMessage::new(None);
    forged.command(Command::DC_AUTHENTICATE).ad(&request).int(7);
    let refusal = accept(&eyrie_wire::seal_datagrams(forged, "").unwrap()[0]).err().unwrap();
    assert!(refusal.to_string().contains("integrity check"), "{refusal}");
}

#[test]
fn a_relayed_peer_is_never_taken_to_be_on_the_brokers_host() {
    let call = |lists: &str, is_relayed| {
        let server = SecuredHost::new(&format!("{BY_TOKEN}{lists}"));
        call_by(&server.trusted(BY_TOKEN), &server, ADMINISTER, None, is_relayed)
    };
    let by_host = "ALLOW_ADMINISTRATOR = condor@*/127.0.0.1";
    assert_eq!(call(by_host, false).unwrap().ip(), Some(socket().ip()));
    assert_refused(call(by_host, true), "a broker relays");
    assert_eq!(call("ALLOW_ADMINISTRATOR = condor@*", true).unwrap().ip(), None);
    assert_refused(call("ALLOW_ADMINISTRATOR = condor@*\nDENY_ADMINISTRATOR = 10.9.9.9", true), "DENY_ADMINISTRATOR");
}

#[test]
fn a_client_checks_its_server_against_allow_client() {
    let server = SecuredHost::new(BY_TOKEN);
    assert!(call(&server.trusted(&format!("{BY_TOKEN}ALLOW_CLIENT = condor@*")), &server, READ, None).is_ok());
    assert_refused(
        call(&server.trusted(&format!("{BY_TOKEN}ALLOW_CLIENT = bob@*")), &server, READ, None),
        "ALLOW_CLIENT",
    );
}

#[test]
fn a_key_that_others_may_read_is_not_used() {
    use std::os::unix::fs::PermissionsExt;
    let host = SecuredHost::new("");
    std::fs::set_permissions(host.folder.path().join("keys/POOL"), std::fs::Permissions::from_mode(0o644)).unwrap();
    let refusal = host.security.mint(&TokenSpec { user: "a@b", key: "POOL", scopes: &[], seconds: None }).unwrap_err();
    assert!(refusal.to_string().contains("mode 0600"));
}

#[test]
fn a_deny_entry_that_cannot_be_checked_is_a_config_error() {
    let config = Config::load(&ConfigSource::text("DENY_WRITE = +staff"), "COLLECTOR", None).unwrap();
    assert!(SecuritySettings::read(&config).err().unwrap().to_string().contains("netgroup"));
}
