//! The server's side of the start of a command: a bare command, a resumed session, or a new one.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;

use eyrie_classad::Ad;
use eyrie_wire::{Address, Command, Datagram, Message, SessionKey, Stream, WireError, handshake_version};

use crate::authenticate::context::Authenticator;
use crate::command_table::{CommandTable, valid_commands};
use crate::crypto::{KeyExchange, nonce, random_hex};
use crate::endpoint::LocalEndpoint;
use crate::error::{PolicyMismatch, SecurityError};
use crate::handshake_limiter::HandshakeLimiter;
use crate::level::{AccessLevel, AccessLevelSet};
use crate::method::AuthMethod;
use crate::peer::{Peer, PeerIdentity, address_digest};
use crate::policy::{NegotiatedPolicy, SecRequirement};
use crate::security::Security;
use crate::security_ad::{ciphers_in, is_yes, methods_in, read_security_ad, version_in};
use crate::session::SecuritySession;
use crate::settings::SecuritySettings;

/// The longest that a session for UDP lasts.
const UDP_SECONDS: i64 = 60;
/// The same for a child collector, which speaks for thousands of workers and so must notice a restart sooner.
const FORWARDER_UDP_SECONDS: i64 = 10;

/// What these commands may do depends on who sends them, so they demand authentication whatever the policy.
const AUTHENTICATED_COMMANDS: [Command; 7] = [
    Command::DC_LIST_TOKEN_REQUEST,
    Command::DC_APPROVE_TOKEN_REQUEST,
    Command::QMGMT_WRITE_CMD,
    Command::ACT_ON_JOBS,
    Command::SPOOL_JOB_FILES_WITH_PERMS,
    Command::TRANSFER_DATA_WITH_PERMS,
    Command::QUERY_JOB_ADS_WITH_AUTH,
];

/// An authorized command.
pub struct AuthorizedCommand {
    pub command: Command,
    pub peer: Peer,
    /// The rest of the message that held the command, if the payload is there.
    pub payload: Option<Message>,
}

impl Security {
    /// Takes a connection from the first message, whose command has been read, to an authorized command.
    /// `None` if the client wanted only a session, or to know whether it would be let in.
    pub async fn accept(
        &self,
        stream: &mut Stream,
        (command, mut first): (Command, Message),
        from: SocketAddr,
        local: &LocalEndpoint<'_>,
        commands: &impl CommandTable,
    ) -> Result<Option<AuthorizedCommand>, SecurityError> {
        if command != Command::DC_AUTHENTICATE {
            let peer = Peer { is_relayed: local.is_relayed, ..Peer::unauthenticated(from) };
            return self.admit(command, peer, Some(first), commands).await.map(Some);
        }
        let request = read_security_ad(&mut first)?;
        drop(first);
        let command = command_in(&request, "Command")?;
        let is_inquiry = [Command::DC_AUTHENTICATE, Command::DC_SEC_QUERY].contains(&command);
        let wanted = if is_inquiry { command_in(&request, "AuthCommand")? } else { command };
        let levels = commands.levels(wanted).ok_or(SecurityError::UnknownCommand(wanted))?;

        let peer = if is_yes(&request, "UseSession") {
            Peer { is_relayed: local.is_relayed, ..self.resume(stream, &request, from).await? }
        } else {
            let timeout = self.settings().rules(levels[0]).timeout;
            let negotiation = pin!(self.negotiate(stream, &request, (wanted, levels), from, local, commands));
            // A handshake that began any later could hardly finish, and would only waste the CPU.
            let in_turns = HandshakeLimiter::for_levels(levels).run(timeout / 4 * 3, negotiation);
            let ended = match tokio::time::timeout(timeout, in_turns).await {
                Ok(ended) => ended.unwrap_or(Err(SecurityError::TooManyHandshakes)),
                Err(_) => Err(WireError::TimedOut(timeout.as_secs()).into()),
            };
            ended.inspect_err(|why| {
                let caller = request.string("ServerCommandSock").and_then(|text| Address::parse(&text).ok());
                commands.refused(from, caller.as_ref().and_then(|caller| caller.param("alias")), why);
            })?
        };
        let admitted = self.admit(wanted, peer.clone(), None, commands).await;
        if command == Command::DC_SEC_QUERY {
            stream.send(stream.message().ad(&ping_reply(&peer, admitted.is_ok()))).await?;
        }
        admitted.map(|accepted| (!is_inquiry).then_some(accepted))
    }

    /// Decrypts and authorizes a command that came by UDP.
    pub async fn accept_datagram(
        &self,
        datagram: Datagram,
        from: SocketAddr,
        commands: &impl CommandTable,
    ) -> Result<AuthorizedCommand, SecurityError> {
        let cipher = self.settings().udp_cipher;
        let keyed = match datagram.session() {
            Some(id) => Some(self.find_session(id).await?.ok_or(SecurityError::UnknownSession)?),
            None => None,
        };
        let encrypted = datagram.is_encrypted();
        let signed = datagram.is_signed();
        let mut message = datagram.open(keyed.as_ref().and_then(|session| session.udp_key(cipher)))?;
        let command = message.command()?;
        if command != Command::DC_AUTHENTICATE {
            return self.admit(command, Peer::unauthenticated(from), Some(message), commands).await;
        }
        let request = read_security_ad(&mut message)?;
        let session = self.find_session(&request.string("Sid").unwrap_or_default()).await?;
        let session = session.ok_or(SecurityError::UnknownSession)?;
        // Session ids travel in the clear, so only the session's key shows that this is its owner.
        let is_proved = keyed.is_some_and(|keyed| Arc::ptr_eq(&keyed, &session));
        if !is_proved && (session.encrypt || encrypted || signed) {
            return Err(WireError::Forged.into());
        }
        if !is_proved && let Some(protection) = session.protection(session.udp_key(cipher)) {
            message.unlock_secrets(&protection)?;
        }
        // Stock senders never sign a datagram, so its encryption has to count for integrity as well.
        let peer = Peer { encrypted, signed: signed || encrypted, ..session.peer(from, None) };
        self.admit(command_in(&request, "Command")?, peer, Some(message), commands).await
    }

    /// Authorizes one more command from a peer that is already known.
    pub async fn admit(
        &self,
        command: Command,
        peer: Peer,
        payload: Option<Message>,
        commands: &impl CommandTable,
    ) -> Result<AuthorizedCommand, SecurityError> {
        let levels = commands.levels(command).ok_or(SecurityError::UnknownCommand(command))?;
        let verdict = self.authorize(&peer, levels).await.map_err(|why| SecurityError::Denied { command, why });
        verdict.inspect_err(|why| commands.refused(peer.socket, None, why))?;
        Ok(AuthorizedCommand { command, peer, payload })
    }

    /// Resumes the session that the client names, and switches the stream to its key.
    async fn resume(&self, stream: &mut Stream, request: &Ad, from: SocketAddr) -> Result<Peer, SecurityError> {
        let session = self.find_session(&request.string("Sid").unwrap_or_default()).await?;
        if request.boolean("ResumeResponse") == Some(true) {
            let mut reply = Ad::builder();
            reply.set("ReturnCode", if session.is_some() { "AUTHORIZED" } else { "SID_NOT_FOUND" });
            reply.set("RemoteVersion", handshake_version(&self.settings().subsystem));
            stream.send(stream.message().ad(&reply.set("Nonce", nonce()?).build())).await?;
        }
        let session = session.ok_or(SecurityError::UnknownSession)?;
        let asked = ciphers_in(request, "CryptoMethods");
        let key = session.keys.iter().find(|key| asked.first() == Some(&key.cipher())).or(session.keys.first());
        let protection = session.protection(key);
        let mut peer = session.peer(from, protection.as_ref());
        peer.version = peer.version.max(version_in(request));
        peer.listens_at =
            request.string("ServerCommandSock").and_then(|text| Some(address_digest(&Address::parse(&text).ok()?)));
        if let Some(protection) = protection {
            stream.protect(protection)?;
        }
        Ok(peer)
    }

    /// Makes a new session: it agrees on a policy, authenticates, derives the key, and tells the client whether it is
    /// authorized.
    async fn negotiate(
        &self,
        stream: &mut Stream,
        request: &Ad,
        (command, levels): (Command, &[AccessLevel]),
        from: SocketAddr,
        local: &LocalEndpoint<'_>,
        commands: &impl CommandTable,
    ) -> Result<Peer, SecurityError> {
        let settings = self.settings();
        let now = (self.clock)();
        let negotiated = settings.negotiate_policy(request, command, levels[0], now).await?;
        let mut decision = Ad::builder();
        negotiated.write(&mut decision);
        let key_names = settings.keyring.fresh_keys(now).await.names().collect::<Vec<_>>().join(",");
        decision.set("Enact", "YES").set("NegotiatedSession", true);
        decision.set("RemoteVersion", handshake_version(&settings.subsystem));
        decision.set("TrustDomain", settings.tokens.issuer()).set("IssuerKeys", key_names);

        // Clients before 23.10 expect a key only along with authentication.
        let wants_key = negotiated.authenticate
            || negotiated.encrypt
            || negotiated.sign
            || request.attribute("AuthenticationNew").is_some();
        let exchange = match (request.string("ECDHPublicKey"), negotiated.ciphers.first()) {
            (Some(theirs), Some(&cipher)) if wants_key => Some((KeyExchange::new()?, theirs, cipher)),
            _ if negotiated.encrypt || negotiated.sign => {
                return Err(PolicyMismatch::ClientPredatesEcdh.into());
            }
            _ => None,
        };
        if let Some((ours, ..)) = &exchange {
            decision.set("ECDHPublicKey", ours.public()?);
        }
        stream.send(stream.message().ad(&decision.build())).await?;

        let authenticator = Authenticator { settings: &settings, peer_version: version_in(request), now };
        let identity = if negotiated.authenticate {
            let served = authenticator.serve(stream, &negotiated, local).await;
            served.map_err(|why| settings.add_token_hint(why, &negotiated, levels[0]))?
        } else {
            PeerIdentity::unauthenticated()
        };
        let identity = PeerIdentity { is_startd: request.string("Subsystem").as_deref() == Some("STARTD"), ..identity };
        let key = exchange
            .map(|(ours, theirs, cipher)| ours.finish(&theirs).map(|key| SessionKey::new(cipher, &key)))
            .transpose()?;
        let session =
            SecuritySession::negotiated(&negotiated, key, settings.udp_cipher, identity, authenticator.peer_version);
        let session = session.with_id_and_lifetime(
            format!("eyrie:{}", random_hex::<16>()?),
            &negotiated,
            now,
            settings.duration_slop,
        );
        let session = SecuritySession { origin: settings.origin_of(&session, levels[0], now), ..session };
        let protection = session.protection(session.keys.first());
        let peer = Peer { is_relayed: local.is_relayed, ..session.peer(from, protection.as_ref()) };
        if let Some(protection) = protection {
            stream.protect(protection)?;
        }

        // The client will reuse the session for each of these, so none may demand more than it has.
        // A command that is open to all shows nothing about the others, which a better login might be allowed.
        let is_open_to_all = levels.contains(&AccessLevel::Allow);
        let covered = if is_open_to_all { AccessLevelSet::default() } else { AccessLevelSet::of([levels[0]]) };
        let valid = valid_commands(commands, |command, others| {
            let is_covered =
                |&other: &AccessLevel| covered.contains(other) && settings.check_policy(&peer, other).is_ok();
            (negotiated.authenticate || !AUTHENTICATED_COMMANDS.contains(&command))
                && (others == levels || others.iter().any(is_covered))
        });
        let verdict = self.authorize(&peer, levels).await;
        let mut reply = Ad::builder();
        reply.set("ReturnCode", if verdict.is_ok() { "AUTHORIZED" } else { "DENIED" }).set("Sid", session.id.as_str());
        reply.set("User", peer.user()).set("ValidCommands", valid).set("TriedAuthentication", negotiated.authenticate);
        if verdict.is_ok() {
            self.incoming.remember(session.id.clone(), Arc::new(session));
        }
        stream.send(stream.message().ad(&reply.build())).await?;
        verdict.map_err(|why| SecurityError::Denied { command, why })?;
        Ok(peer)
    }
}

impl SecuritySettings {
    /// HTCondor's client leaves IDTOKENS out if it has no token, and then fails at a method that was never meant for
    /// it. The error should name the real cause.
    fn add_token_hint(&self, error: SecurityError, negotiated: &NegotiatedPolicy, level: AccessLevel) -> SecurityError {
        let takes_tokens = self.policy(level).is_ok_and(|policy| policy.methods.contains(&AuthMethod::Token));
        match error {
            SecurityError::Authentication(why) if takes_tokens && !negotiated.methods.contains(&AuthMethod::Token) => {
                let hint = "IDTOKENS: the client has no token, or only expired ones, or does not list the method";
                SecurityError::Authentication(format!("{why}. {hint}"))
            }
            error => error,
        }
    }

    /// Combines the level's policy with the client's request. SSL and SCITOKENS are left out if this host has no
    /// certificate.
    async fn negotiate_policy(
        &self,
        request: &Ad,
        command: Command,
        level: AccessLevel,
        now: i64,
    ) -> Result<NegotiatedPolicy, SecurityError> {
        let mut policy = self.policy(level).map_err(|why| SecurityError::Denied { command, why })?.clone();
        if AUTHENTICATED_COMMANDS.contains(&command) {
            policy.authentication = SecRequirement::Required;
        }
        let offered = methods_in(request, "AuthMethods");
        let may_use_tls = policy.methods.iter().any(|method| method.uses_tls() && offered.contains(method));
        let no_tls = if may_use_tls { self.tls.server.context(now).await.err() } else { None };
        policy.methods.retain(|method| no_tls.is_none() || !method.uses_tls());
        let mut negotiated = policy.decide(request).map_err(|error| match (error, no_tls) {
            (SecurityError::Authentication(why), Some(cause)) => {
                SecurityError::Authentication(format!("{why}. SSL is not offered, since {cause}"))
            }
            (error, _) => error,
        })?;
        // A session made for no command is for UDP, whose sender never learns that a restart has ended it.
        if request.int("Command") == Some(Command::DC_AUTHENTICATE.0) {
            let is_collector = request.string("Subsystem").as_deref() == Some("COLLECTOR");
            negotiated.duration =
                negotiated.duration.min(if is_collector { FORWARDER_UDP_SECONDS } else { UDP_SECONDS });
        }
        Ok(negotiated)
    }
}

fn command_in(request: &Ad, name: &str) -> Result<Command, WireError> {
    request.int(name).map(Command).ok_or(WireError::Missing("a command number"))
}

/// The answer to `DC_SEC_QUERY`, which `condor_ping` sends.
fn ping_reply(peer: &Peer, authorized: bool) -> Ad {
    let mut reply = Ad::builder();
    if let Some(token) = &peer.identity.token {
        reply.set("AuthTokenSubject", token.text("sub")).set("AuthTokenIssuer", token.text("iss"));
        reply.set("AuthTokenId", token.text("jti"));
    }
    reply.set("AuthorizationSucceeded", authorized).build()
}
