//! The client's side of the start of a command: it sends a bare command, resumes a security session, or negotiates a
//! new one.

use std::sync::Arc;

use eyrie_classad::{Ad, AdBuilder};
use eyrie_wire::{Command, OutgoingMessage, Protection, SessionKey, Stream, VERSION, WireError, seal_datagrams};

use crate::authenticate::context::{Authenticator, ServerToAuthenticate};
use crate::claim_id::ClaimId;
use crate::crypto::{KeyExchange, nonce};
use crate::endpoint::DialTarget;
use crate::error::{PolicyMismatch, SecurityError};
use crate::level::AccessLevel;
use crate::peer::{IdentityProof, Peer, PeerIdentity};
use crate::policy::{SecRequirement, SecurityPolicy};
use crate::security::Security;
use crate::security_ad::{list_items, read_security_ad, version_in};
use crate::session::SecuritySession;
use crate::settings::SecuritySettings;

impl Security {
    /// Starts a command on a new connection. The command's payload may follow at once.
    ///
    /// After [`SecurityError::UnknownSession`], try again on another connection, without a claim.
    pub async fn start(
        &self,
        stream: &mut Stream,
        to: &DialTarget<'_>,
        command: Command,
        claim: Option<&ClaimId>,
    ) -> Result<Peer, SecurityError> {
        let settings = self.settings();
        let family = match claim {
            Some(_) => None,
            None => self.family.lock().as_ref().and_then(|family| family.claim_for(to)),
        };
        if let Some(claim) = claim.or(family.as_ref()) {
            // Only the daemon that made the claim id can answer under its key, so ALLOW_CLIENT has nothing to add.
            let session = claim.session(
                PeerIdentity::new("server-side@matchsession", IdentityProof::Match),
                AccessLevel::Client,
                &settings,
            )?;
            let resumed = resume(stream, to, command, &session).await;
            if family.is_some()
                && matches!(resumed, Err(SecurityError::UnknownSession))
                && let Some(family) = &mut *self.family.lock()
            {
                family.add_outsider(to.address);
            }
            return resumed;
        }
        let peer = if client_policy(&settings)?.negotiation == SecRequirement::Never {
            stream.send_part(stream.message().command(command)).await?;
            Peer { is_relayed: to.is_relayed, ..Peer::unauthenticated(to.socket) }
        } else if let Some(session) = self.outgoing.find(&cache_key(to, command), (self.clock)()) {
            resume(stream, to, command, &session).await.inspect_err(|_| self.forget_session(&session.id))?
        } else {
            self.negotiate_with(stream, to, command, None).await?
        };
        self.authorize_server(peer, command).await
    }

    /// Negotiates the session that [`Security::datagrams`] needs. The connection has no further use.
    pub async fn prepare(
        &self,
        stream: &mut Stream,
        to: &DialTarget<'_>,
        command: Command,
    ) -> Result<(), SecurityError> {
        let peer = self.negotiate_with(stream, to, Command::DC_AUTHENTICATE, Some(command)).await?;
        self.authorize_server(peer, command).await?;
        Ok(())
    }

    /// The UDP packets for a command and its payload; `None` while there is no session that can send them.
    pub fn datagrams(
        &self,
        to: &DialTarget<'_>,
        command: Command,
        payload: impl FnOnce(&mut OutgoingMessage),
    ) -> Result<Option<Vec<Vec<u8>>>, SecurityError> {
        let settings = self.settings();
        if client_policy(&settings)?.negotiation == SecRequirement::Never {
            let mut message = OutgoingMessage::new(None);
            payload(message.command(command));
            return Ok(Some(seal_datagrams(message, "")?));
        }
        let Some(session) = self.outgoing.find(&cache_key(to, command), (self.clock)()) else { return Ok(None) };
        let key = session.udp_key(settings.udp_cipher);
        if key.is_none() && !session.keys.is_empty() {
            return Ok(None);
        }
        let mut message = OutgoingMessage::new(session.protection(key).as_ref());
        payload(message.command(Command::DC_AUTHENTICATE).ad(&resume_request(to, command, &session, key)?.build()));
        Ok(Some(seal_datagrams(message, &session.id)?))
    }

    /// Drops a session that its server says it does not know.
    pub fn forget_session(&self, id: &str) {
        self.outgoing.retain(|session| session.id != id);
    }

    /// Checks the server against `ALLOW_CLIENT` and `DENY_CLIENT`.
    async fn authorize_server(&self, server: Peer, command: Command) -> Result<Peer, SecurityError> {
        self.authorize(&server, &[AccessLevel::Client]).await.map_err(|why| SecurityError::Denied { command, why })?;
        Ok(server)
    }

    /// Negotiates a new session and caches it. With `on_behalf_of`, the session is made for that command, which is sent
    /// later.
    async fn negotiate_with(
        &self,
        stream: &mut Stream,
        to: &DialTarget<'_>,
        command: Command,
        on_behalf_of: Option<Command>,
    ) -> Result<Peer, SecurityError> {
        let settings = self.settings();
        let now = (self.clock)();
        let exchange = KeyExchange::new()?;
        let policy = client_policy(&settings)?;
        let mut request = request_header(to, command);
        policy.write_request(&mut request);
        request.set("NewSession", "YES").set("NegotiatedSession", true).set("Enact", "NO");
        request.set("ECDHPublicKey", exchange.public()?).set("TrustDomain", settings.tokens.issuer());
        request.set("Subsystem", settings.subsystem.as_str()).set("ServerPid", i64::from(eyrie_host::process::id()));
        if let Some(real) = on_behalf_of {
            request.set("AuthCommand", real.0);
        }
        stream.send(stream.message().command(Command::DC_AUTHENTICATE).ad(&request.build())).await?;

        let command = on_behalf_of.unwrap_or(command);
        let decision = match stream.receive().await {
            Err(WireError::Closed) => return Err(SecurityError::HungUp(command)),
            message => read_security_ad(&mut message?)?,
        };
        let negotiated = policy.accept(&decision)?;
        let list = |name| list_items(&decision.string(name).unwrap_or_default()).map(String::from).collect();
        let server = ServerToAuthenticate {
            address: to.address,
            socket: to.socket,
            is_relayed: to.is_relayed,
            issuers: list("TrustDomain"),
            keys: list("IssuerKeys"),
        };
        let authenticator = Authenticator { settings: &settings, peer_version: version_in(&decision), now };
        let identity = if negotiated.authenticate {
            authenticator.request(stream, &negotiated, &server).await?
        } else {
            PeerIdentity::unauthenticated()
        };
        let key = match (decision.string("ECDHPublicKey"), negotiated.ciphers.first()) {
            (Some(theirs), Some(&cipher)) => Some(SessionKey::new(cipher, &exchange.finish(&theirs)?)),
            _ if negotiated.encrypt || negotiated.sign => {
                return Err(PolicyMismatch::ServerSentNoKey.into());
            }
            _ => None,
        };
        let session =
            SecuritySession::negotiated(&negotiated, key, settings.udp_cipher, identity, authenticator.peer_version);
        let peer = protect(stream, to, &session, session.protection(session.keys.first()))?;

        let verdict = read_security_ad(&mut stream.receive().await?)?;
        let text = |name| verdict.string(name).unwrap_or_default();
        if !matches!(&*text("ReturnCode"), "AUTHORIZED" | "") {
            return Err(SecurityError::DeniedByServer { command, user: text("User").into() });
        }
        let session = Arc::new(session.with_id_and_lifetime(text("Sid").into(), &negotiated, now, 0));
        for valid in list_items(&text("ValidCommands")).filter_map(|number| number.parse().ok()).take(1000) {
            self.outgoing.remember(cache_key(to, Command(valid)), session.clone());
        }
        Ok(peer)
    }
}

/// Names a session that both ends know, and switches the stream to its key.
async fn resume(
    stream: &mut Stream,
    to: &DialTarget<'_>,
    command: Command,
    session: &SecuritySession,
) -> Result<Peer, SecurityError> {
    let request = resume_request(to, command, session, session.keys.first())?.set("ResumeResponse", true).build();
    stream.send(stream.message().command(Command::DC_AUTHENTICATE).ad(&request)).await?;
    let reply = read_security_ad(&mut stream.receive().await?)?;
    if reply.string("ReturnCode").as_deref() != Some("AUTHORIZED") {
        return Err(SecurityError::UnknownSession);
    }
    let peer = protect(stream, to, session, session.protection(session.keys.first()))?;
    Ok(Peer { version: version_in(&reply), ..peer })
}

/// Turns on the session's encryption and integrity checks, and gives the server as the session knows it.
fn protect(
    stream: &mut Stream,
    to: &DialTarget,
    session: &SecuritySession,
    protection: Option<Protection>,
) -> Result<Peer, SecurityError> {
    let peer = Peer { is_relayed: to.is_relayed, ..session.peer(to.socket, protection.as_ref()) };
    if let Some(protection) = protection {
        stream.protect(protection)?;
    }
    Ok(peer)
}

fn resume_request(
    to: &DialTarget,
    command: Command,
    session: &SecuritySession,
    key: Option<&SessionKey>,
) -> Result<AdBuilder, SecurityError> {
    let mut request = request_header(to, command);
    request.set("UseSession", "YES").set("Sid", session.id.as_str()).set("Nonce", nonce()?);
    if let Some(key) = key {
        request.set("CryptoMethods", key.cipher().name());
    }
    Ok(request)
}

/// The attributes that every request has, whether it resumes a session or negotiates one.
fn request_header(to: &DialTarget, command: Command) -> AdBuilder {
    let mut request = Ad::builder();
    request.set("Command", command.0).set("RemoteVersion", VERSION).set("ConnectSinful", to.address.to_string());
    if let Some(address) = to.reply_to {
        request.set("ServerCommandSock", address.to_string());
    }
    request
}

fn client_policy(settings: &SecuritySettings) -> Result<&SecurityPolicy, SecurityError> {
    settings.policy(AccessLevel::Client).map_err(|why| SecurityError::Policy(PolicyMismatch::OwnPolicyUnusable(why)))
}

/// A client finds its sessions by the server's address and the command.
fn cache_key(to: &DialTarget, command: Command) -> String {
    format!("{}{}", to.address, command.0)
}
