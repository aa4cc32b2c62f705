//! Fetching, requesting and approving tokens.

use eyrie_classad::Ad;

use super::*;
use crate::method::AuthMethod;
use crate::peer::{IdentityProof, PeerIdentity};
use crate::token_claims::TokenClaims;

const ADMINISTERED: &str = "ALLOW_ADMINISTRATOR = admin@test\n";

fn peer(user: &str, host: u8) -> Peer {
    let identity = Arc::new(PeerIdentity::new(user, IdentityProof::Method(AuthMethod::Ssl)));
    Peer {
        identity,
        encrypted: true,
        signed: true,
        in_session: true,
        ..Peer::unauthenticated(([10, 0, 0, host], 1).into())
    }
}

fn grant(user: &str, scopes: &str) -> Ad {
    Ad::builder().set("User", user).set("ClientId", "client").set("LimitAuthorization", scopes).build()
}

fn request_reference(id: &str, client: &str) -> Ad {
    Ad::builder().set("RequestId", id).set("ClientId", client).build()
}

impl SecuredHost {
    /// One attribute of the first answer, or the refusal.
    fn ask(&self, peer: &Peer, command: Command, question: &Ad, name: &str) -> Result<String, String> {
        let answers = run(self.security.token_answers(command, question, peer)).map_err(|why| why.to_string())?;
        Ok(answers[0].string(name).unwrap_or_default().into())
    }

    fn request(&self, from: &Peer, grant: &Ad) -> Result<String, String> {
        self.ask(from, Command::DC_START_TOKEN_REQUEST, grant, "RequestId")
    }

    fn approve(&self, by: &Peer, id: &str) -> Result<String, String> {
        self.ask(by, Command::DC_APPROVE_TOKEN_REQUEST, &request_reference(id, "client"), "Token")
    }

    fn collect(&self, from: &Peer, id: &str, client: &str) -> Result<String, String> {
        self.ask(from, Command::DC_FINISH_TOKEN_REQUEST, &request_reference(id, client), "Token")
    }

    fn holder(&self, token: &str) -> Peer {
        call(&SecuredHost::holding(token), self, READ, None).unwrap()
    }
}

#[test]
fn an_approved_token_goes_once_and_only_to_its_requester() {
    let server = SecuredHost::new(ADMINISTERED);
    let stranger = peer("unauthenticated@unmapped", 1);
    let id = server.request(&stranger, &grant("bob@test", "READ")).unwrap();
    assert_eq!(server.collect(&stranger, &id, "client").unwrap(), "");
    assert!(server.approve(&stranger, &id).unwrap_err().contains("maps to a user"));
    assert!(server.approve(&peer("eve@test", 1), &id).unwrap_err().contains("only an administrator"));
    assert_eq!(server.approve(&peer("admin@test", 2), &id).unwrap(), "");
    assert!(server.collect(&stranger, &id, "guess").is_err());
    assert!(server.collect(&Peer { encrypted: false, ..stranger.clone() }, &id, "client").is_err());

    // Guessing uses up the turns of other addresses, and not the requester's.
    let guesser = peer("eve@test", 3);
    assert_eq!((0..50).filter(|_| server.collect(&guesser, &id, "guess").is_err()).count(), 9);
    assert_eq!(server.collect(&guesser, &id, "client").unwrap(), "");
    assert_eq!(server.holder(&server.collect(&stranger, &id, "client").unwrap()).user(), "bob@test");
    assert_eq!(server.collect(&stranger, &id, "client").unwrap_or_default(), "");
}

#[test]
fn a_token_cannot_be_used_to_get_a_stronger_or_longer_one() {
    let server = SecuredHost::new("");
    let reader = server.holder(&server.token(&[AccessLevel::Read], 100));
    let lasting = |scopes, seconds: i64| grant("alice@test", scopes).edit().set("TokenLifetime", seconds).build();
    for (grant, is_granted) in [
        (lasting("READ", 100), true),
        (lasting("READ", 101), false),
        (lasting("READ", -1), false),
        (lasting("WRITE", 100), false),
        (lasting("", 100), false),
    ] {
        let id = server.request(&reader, &grant).unwrap();
        let listed = server.ask(&reader, Command::DC_LIST_TOKEN_REQUEST, &request_reference(&id, ""), "ClientId");
        assert_eq!(listed.unwrap() == "client", is_granted);
        assert_eq!(server.approve(&reader, &id).is_ok(), is_granted);
    }
    let fetch = |grant| server.ask(&reader, Command::DC_GET_SESSION_TOKEN, &grant, "Token");
    let claims = TokenClaims::describe(&fetch(grant("admin@test", "")).unwrap()).unwrap().build();
    assert_eq!(claims.int("exp"), Some(NOW + 100));
    assert_eq!(["sub", "scope"].map(|name| claims.string(name).unwrap()), ["alice@test", "condor:/READ"]);
    assert!(fetch(lasting("WRITE", 1)).is_err() && fetch(Ad::builder().set("RequestedKey", "site").build()).is_err());
}

#[test]
fn a_rule_approves_only_daemons_in_its_network_until_a_reconfig() {
    let server = SecuredHost::new(ADMINISTERED);
    let rule = Ad::builder().set("Subnet", "10.0.0.0/30").set("Lifetime", 60).build();
    server.ask(&peer("admin@test", 9), Command::DC_AUTO_APPROVE_TOKEN_REQUEST, &rule, "").unwrap();
    let is_granted = |host, user, scopes| {
        let token =
            server.ask(&peer("ssl@unmapped", host), Command::DC_START_TOKEN_REQUEST, &grant(user, scopes), "Token");
        !token.unwrap().is_empty()
    };
    assert!(is_granted(1, "condor@test", "ADVERTISE_STARTD") && !is_granted(4, "condor@test", "ADVERTISE_STARTD"));
    assert!(!is_granted(1, "bob@test", "ADVERTISE_STARTD") && !is_granted(1, "condor@test", ""));
    assert!(!is_granted(1, "condor@test", "ADVERTISE_STARTD,DAEMON"));
    server.reconfigure(ADMINISTERED);
    assert!(!is_granted(1, "condor@test", "ADVERTISE_STARTD"));
}

#[test]
fn no_rule_for_the_brokers_network_approves_a_relayed_request() {
    let server = SecuredHost::new(ADMINISTERED);
    let administrator = peer("admin@test", 9);
    let relayed = Peer { is_relayed: true, ..peer("ssl@unmapped", 1) };
    let grant = grant("condor@test", "ADVERTISE_STARTD");
    let earlier = server.request(&relayed, &grant).unwrap();
    let rule = Ad::builder().set("Subnet", "10.0.0.0/30").set("Lifetime", 60).build();
    server.ask(&administrator, Command::DC_AUTO_APPROVE_TOKEN_REQUEST, &rule, "").unwrap();
    assert_eq!(server.collect(&relayed, &earlier, "client").unwrap(), "");
    assert_eq!(server.ask(&relayed, Command::DC_START_TOKEN_REQUEST, &grant, "Token").unwrap(), "");

    let location =
        server.ask(&administrator, Command::DC_LIST_TOKEN_REQUEST, &request_reference(&earlier, ""), "PeerLocation");
    assert!(location.unwrap().contains("relayed"));
    server.approve(&administrator, &earlier).unwrap();
    assert_ne!(server.collect(&relayed, &earlier, "client").unwrap(), "");
}

#[test]
fn requests_are_held_to_the_knobs_and_one_host_cannot_fill_the_table() {
    let server = SecuredHost::new("SEC_TOKEN_REQUEST_LIMITS = READ");
    let one = peer("ssl@unmapped", 1);
    assert!(server.request(&one, &grant("a@b", "WRITE")).unwrap_err().contains("SEC_TOKEN_REQUEST_LIMITS"));
    assert!(server.request(&Peer::unauthenticated(socket()), &grant("a@b", "")).unwrap_err().contains("encryption"));
    assert_eq!((0..600).filter(|_| server.request(&one, &grant("a@b", "")).is_ok()).count(), 500);
    assert!(server.request(&peer("ssl@unmapped", 2), &grant("a@b", "")).is_ok());
    server.reconfigure("SEC_DAEMON_AUTHENTICATION_METHODS = FS");
    assert!(server.request(&one, &grant("a@b", "")).unwrap_err().contains("SEC_DAEMON_*"));
    server.reconfigure("SEC_ENABLE_TOKEN_REQUEST = false");
    assert!(server.request(&one, &grant("a@b", "")).unwrap_err().contains("is off"));
}
