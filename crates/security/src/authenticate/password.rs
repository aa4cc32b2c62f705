//! PASSWORD and IDTOKENS: each end proves that it knows a shared key, in three messages.
//!
//! The key comes from the pool password or from a token's signature. All three messages are sent even
//! after a failure, with empty fields, so that the next method starts in step.

use std::path::PathBuf;

use eyrie_wire::{Message, OutgoingMessage, Stream, Version, WireError};

use crate::authenticate::context::{Authenticator, MethodOutcome, ServerToAuthenticate};
use crate::crypto::{constant_time_eq, hkdf, hmac_sha1, random};
use crate::error::SecurityError;
use crate::idtoken::{ClientToken, TokenSpec};
use crate::keyring::PoolPasswordError;
use crate::method::AuthMethod;
use crate::peer::{IdentityProof, PeerIdentity};
use crate::token_claims::TokenError;

const GOOD: i64 = 0;
const FAILED: i64 = -1;
const CHALLENGE_BYTES: usize = 256;

/// A constant of HTCondor's protocol.
const SEED: &[u8; 256] = b"\
    \x3e\x4a\x50\x20\x47\xd5\xf4\xe5\xdc\x7c\x69\xbb\x52\x10\xcb\xb6\x16\x7a\xdd\x80\x84\xf7\xdd\x9e\xf3\xad\x2c\xca\
    \x71\xd2\x83\xdd\x11\x4a\x4f\xbb\x7b\x1e\xe9\x0a\xdf\xa8\x62\xc4\x43\x04\xde\x54\x73\xa3\x17\x2f\x73\x5c\x2c\xbb\
    \x6e\x77\x5b\x5d\x40\xd3\x9f\xac\xe8\x73\x18\x25\x23\xf9\x25\x2b\x62\x3b\xe0\xd4\xb1\x67\xa3\xa8\x04\x0c\xac\xfe\
    \xe9\xee\x3d\xa0\x2c\x0a\xbb\xf4\xd9\xd8\xb1\x1f\x89\x00\x4c\x94\x39\x23\xce\x5d\x95\x08\xbb\x3f\x04\xbc\x66\xa3\
    \xfa\x20\xa1\x3a\x41\x6c\x5e\x6f\x4e\x0d\x31\x87\xd4\x5f\xc7\x83\x35\xc5\xe4\x85\xdb\x2c\x5a\x37\x17\x97\x0c\xc2\
    \x6e\x7b\x6b\x9d\x19\x65\xb4\x7a\x67\xdf\x77\xa3\x1f\x22\xf0\x8a\x6c\x0b\xa5\x70\x97\xa2\x1a\x9c\xa7\xc6\x04\x24\
    \xf7\x27\x39\xab\x5c\xb9\x15\xa4\x18\x5b\xd1\x09\x82\x8e\x35\xe4\x21\x08\xab\x85\x1c\x08\xa3\xdf\xfd\xe0\xe3\xb0\
    \x6f\x3d\x39\x38\xcd\xad\x6d\xf6\xef\x9a\x6f\x6d\xc2\xcb\x74\xf0\x22\x85\x12\xeb\x7a\x3d\x68\x23\x01\x06\x84\xb0\
    \x15\xc1\x2a\xc3\x01\x4c\x4f\x9f\x93\x8e\x38\x4d\xad\x1e\x3b\xd7\x45\xff\x8c\x14\x1f\xd7\x0b\x46\x5b\xa8\xaf\x5d\
    \x1b\x98\xb4\xb1";

/// Why PASSWORD or IDTOKENS failed.
#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum SharedKeyError {
    #[error(transparent)]
    Password(#[from] PoolPasswordError),
    #[error(transparent)]
    Token(#[from] TokenError),
    #[error("there is no token, with mode 0600, in {}", .0.display())]
    NoToken(PathBuf),
    #[error("the client cannot read its SEC_PASSWORD_FILE")]
    ClientLacksPassword,
    #[error(
        "the client has no token that was issued by {issuer:?} (TRUST_DOMAIN) and signed with one of the keys \
         {keys:?}"
    )]
    ClientLacksToken { issuer: String, keys: Vec<String> },
    #[error("the client calls itself {0:?}, which is not the pool's name")]
    NotThePoolUser(String),
    #[error("the two ends have different passwords in SEC_PASSWORD_FILE")]
    DifferentPasswords,
    #[error("the token was signed with another key than the server's key of that name")]
    DifferentSigningKeys,
    #[error("the server refused it; its log says why")]
    Refused,
}

/// What a client proves that it knows, and what it says in the clear.
struct ClientSecret {
    key: Vec<u8>,
    user: String,
    /// The token without its signature. It is empty for PASSWORD.
    public_token: String,
}

pub(super) async fn serve(
    authenticator: &Authenticator<'_>,
    stream: &mut Stream,
    method: AuthMethod,
) -> Result<MethodOutcome<SharedKeyError>, SecurityError> {
    let mut hello = stream.receive().await?;
    let status = hello.int()?;
    let client = read_name(&mut hello)?;
    let token = if method == AuthMethod::Token { Some(hello.string()?) } else { None };
    let theirs = hello.blob()?.to_vec();
    let known = if status == GOOD && theirs.len() == CHALLENGE_BYTES {
        authenticator.expected_identity_and_key(&client, token.as_deref())
    } else {
        Err(authenticator.what_the_client_lacks(method))
    };

    let server = authenticator.pool_user();
    let ours = random::<CHALLENGE_BYTES>()?;
    let mut reply = stream.message();
    match &known {
        Ok((_, key)) => {
            let proof = server_proof(key, &client, &server, &theirs, &ours);
            put_name(put_name(reply.int(GOOD), &client), &server).blob(&theirs).blob(&ours).blob(&proof)
        }
        Err(_) => put_name(put_name(reply.int(FAILED), ""), "").blob(&[]).blob(&[]).blob(&[]),
    };
    stream.send(&mut reply).await?;

    let last = stream.receive().await;
    let (identity, key) = match known {
        Ok(known) => known,
        Err(why) => return Ok(Err(why)),
    };
    let mut last = last?;
    if last.int()? != GOOD {
        return Ok(Err(mismatch(method)));
    }
    let echoed = read_name(&mut last)? == client && last.blob()? == ours;
    if echoed && constant_time_eq(last.blob()?, &client_proof(&key, &client, &ours)) {
        return Ok(Ok(identity));
    }
    // The client believes that it has succeeded, so no other method can follow.
    Err(SecurityError::Authentication(format!("{}: the client's proof is wrong", method.name())))
}

pub(super) async fn request(
    authenticator: &Authenticator<'_>,
    stream: &mut Stream,
    method: AuthMethod,
    server: &ServerToAuthenticate<'_>,
) -> Result<MethodOutcome<SharedKeyError>, SecurityError> {
    let secret = authenticator.client_secret(method, server);
    let ours = random::<CHALLENGE_BYTES>()?;
    let client = secret.as_ref().map_or("", |secret| &secret.user);
    let challenge: &[u8] = if secret.is_ok() { &ours } else { &[] };
    let mut hello = stream.message();
    put_name(hello.int(if secret.is_ok() { GOOD } else { FAILED }), client);
    if method == AuthMethod::Token {
        hello.string(secret.as_ref().map_or("", |secret| &secret.public_token));
    }
    stream.send(hello.blob(challenge)).await?;

    let mut reply = stream.receive().await?;
    let status = reply.int()?;
    // The echoes of the client's name and challenge need no check, since the server's proof covers both.
    read_name(&mut reply)?;
    let server = read_name(&mut reply)?;
    reply.blob()?;
    let theirs = reply.blob()?.to_vec();
    let proof = reply.blob()?.to_vec();
    let key = match &secret {
        Err(why) => Err(why.clone()),
        Ok(_) if status != GOOD => Err(SharedKeyError::Refused),
        Ok(ClientSecret { key, .. })
            if theirs.len() == CHALLENGE_BYTES
                && constant_time_eq(&proof, &server_proof(key, client, &server, &ours, &theirs)) =>
        {
            Ok(key)
        }
        Ok(_) => Err(mismatch(method)),
    };
    let mut last = stream.message();
    match key {
        Ok(key) => put_name(last.int(GOOD), client).blob(&theirs).blob(&client_proof(key, client, &theirs)),
        Err(_) => put_name(last.int(FAILED), "").blob(&[]).blob(&[]),
    };
    stream.send(&mut last).await?;
    Ok(key.map(|_| PeerIdentity::new(server, IdentityProof::Method(method))))
}

impl Authenticator<'_> {
    /// The name of whoever holds the pool password, which depends on the other end's version.
    fn pool_user(&self) -> String {
        if self.peer_version >= Version(23, 9, 0) {
            "condor@password".into()
        } else {
            format!("condor_pool@{}", self.settings.uid_domain)
        }
    }

    /// Who the client is if it can prove that it knows the shared key, and that key.
    fn expected_identity_and_key(
        &self,
        client: &str,
        token: Option<&str>,
    ) -> Result<(PeerIdentity, Vec<u8>), SharedKeyError> {
        let Some(token) = token else {
            if client != "condor@password" && !client.starts_with("condor_pool@") {
                return Err(SharedKeyError::NotThePoolUser(client.into()));
            }
            return Ok((
                PeerIdentity::new(self.pool_user(), IdentityProof::Method(AuthMethod::Password)),
                self.password_key()?,
            ));
        };
        let keys = self.settings.keyring.keys(self.now);
        let (claims, signature) = self.settings.tokens.verify(token, &keys, self.now)?;
        let identity = PeerIdentity::new(claims.text("sub"), IdentityProof::Method(AuthMethod::Token));
        Ok((PeerIdentity { token: Some(claims), ..identity }, token_key(token, &signature)))
    }

    fn what_the_client_lacks(&self, method: AuthMethod) -> SharedKeyError {
        if method == AuthMethod::Password {
            return SharedKeyError::ClientLacksPassword;
        }
        let keys = self.settings.keyring.keys(self.now);
        SharedKeyError::ClientLacksToken {
            issuer: self.settings.tokens.issuer().into(),
            keys: keys.names().map(String::from).collect(),
        }
    }

    fn client_secret(&self, method: AuthMethod, server: &ServerToAuthenticate) -> Result<ClientSecret, SharedKeyError> {
        if method != AuthMethod::Token {
            return Ok(ClientSecret { key: self.password_key()?, user: self.pool_user(), public_token: String::new() });
        }
        let token = self.token_for(server)?;
        Ok(ClientSecret {
            key: token_key(&token.public, &token.signature),
            user: token.user,
            public_token: token.public,
        })
    }

    fn password_key(&self) -> Result<Vec<u8>, SharedKeyError> {
        let keys = self.settings.keyring.keys(self.now);
        let password = keys.password.as_ref().map_err(PoolPasswordError::clone)?;
        Ok(hmac_sha1(SEED, &[password, password]).into())
    }

    /// The first held token that the server could accept. Failing that, it signs a short-lived one, if this host has
    /// one of the server's signing keys.
    fn token_for(&self, server: &ServerToAuthenticate) -> Result<ClientToken, SharedKeyError> {
        let settings = self.settings;
        let user = self.pool_user();
        let keys = settings.keyring.keys(self.now);
        let is_same_issuer = server.issuers.iter().any(|theirs| theirs == settings.tokens.issuer());
        let signing_keys: &[String] = if is_same_issuer { &server.keys } else { &[] };
        let minted = signing_keys.iter().filter_map(|key| {
            settings.tokens.mint(&TokenSpec { user: &user, key, scopes: &[], seconds: Some(60) }, &keys, self.now).ok()
        });
        let mut first_problem = None;
        for token in settings.keyring.tokens().into_iter().chain(minted) {
            match ClientToken::fitting(&token, &server.issuers, &server.keys, self.now) {
                Ok(credential) => return Ok(credential),
                Err(why) => first_problem = first_problem.or(Some(why)),
            }
        }
        let folder = settings.keyring.locations.token_folder.clone().unwrap_or_default();
        Err(first_problem.map_or(SharedKeyError::NoToken(folder), SharedKeyError::Token))
    }
}

/// What it means when the two ends' proofs differ.
fn mismatch(method: AuthMethod) -> SharedKeyError {
    match method {
        AuthMethod::Token => SharedKeyError::DifferentSigningKeys,
        _ => SharedKeyError::DifferentPasswords,
    }
}

fn token_key(public: &str, signature: &[u8]) -> Vec<u8> {
    hkdf(signature, &[SEED, public.as_bytes()].concat(), b"master ka").into()
}

fn server_proof(key: &[u8], client: &str, server: &str, first: &[u8], second: &[u8]) -> [u8; 20] {
    hmac_sha1(key, &[client.as_bytes(), b" ", server.as_bytes(), &[0], first, second])
}

fn client_proof(key: &[u8], client: &str, challenge: &[u8]) -> [u8; 20] {
    hmac_sha1(key, &[client.as_bytes(), &[0], challenge])
}

/// A name comes after its length, which the string's own end makes redundant.
fn read_name(message: &mut Message) -> Result<String, WireError> {
    message.int()?;
    message.string()
}

fn put_name<'a>(message: &'a mut OutgoingMessage, name: &str) -> &'a mut OutgoingMessage {
    message.int(name.len() as i64).string(name)
}
