//! Authentication, sessions and authorization, as HTCondor does them. What Eyrie cannot check, it refuses.

mod access_list;
mod authorize;
mod bearer;
mod bootstrap;
mod claim;
mod client;
mod crypto;
mod error;
mod family;
mod handshake_limiter;
mod host_names;
mod issuing;
mod key_reader;
mod keyring;
mod level;
mod map_file;
mod method;
mod peer;
mod policy;
mod review;
mod saved;
mod scitoken;
mod server;
mod session;
mod settings;
mod shared;
#[cfg(test)]
mod tests;
mod tls;
mod token;
mod user_tables;

use std::sync::Arc;

pub use bearer::BearerError;
pub use claim::{ClaimId, WORKER, negotiators_pool, new_secret};
pub use client::DialTarget;
pub use error::{AccessDenied, SecurityError};
pub use family::{found_family, shared_port_cookie};
pub use key_reader::{KeyReader, OwnRightsReader, use_vault};
pub use keyring::create_key;
pub use level::AccessLevel;
pub use map_file::UserMap;
use parking_lot::{Mutex, RwLock};
pub use peer::Peer;
pub use saved::SavedSessions;
pub use server::{AuthorizedCommand, CommandTable, LocalEndpoint};
pub use settings::SecuritySettings;
pub use token::{TokenError, TokenSpec};
pub use user_tables::DaemonUserTables;

/// The security state of one daemon or tool: its settings, and its sessions in both directions.
pub struct Security {
    settings: RwLock<Arc<SecuritySettings>>,
    /// By session id.
    incoming: session::SessionCache,
    /// By the server's address and a command.
    outgoing: session::SessionCache,
    hosts: host_names::HostNameCache,
    family: Mutex<Option<family::FamilySession>>,
    requests: Mutex<issuing::TokenRequests>,
    /// Unix time.
    clock: fn() -> i64,
}

impl Security {
    pub fn new(settings: SecuritySettings, clock: fn() -> i64) -> Self {
        let (incoming, outgoing, hosts, family, requests) = Default::default();
        Self { settings: RwLock::new(Arc::new(settings)), incoming, outgoing, hosts, family, requests, clock }
    }

    /// Sessions and connections stay, and face the new settings with their next command.
    pub fn reconfigure(&self, settings: SecuritySettings) {
        let settings = Arc::new(settings);
        let now = (self.clock)();
        *self.settings.write() = settings.clone();
        self.incoming.retain(|session| !settings.tokens.revokes(&session.identity, now));
        self.outgoing.retain(|_| false);
        self.hosts.clear();
        // As in stock, this is how an administrator withdraws them.
        self.requests.lock().forget_rules();
    }

    /// Frees what has expired. Call it every minute or so.
    pub fn sweep(&self) {
        let now = (self.clock)();
        self.incoming.retain(|session| session.is_live(now));
        self.outgoing.retain(|session| session.is_live(now));
    }

    pub fn session_count(&self) -> usize {
        self.incoming.len()
    }

    /// The name of the host, if that leads back to the address.
    pub async fn host_name(&self, ip: std::net::IpAddr) -> Option<String> {
        self.hosts.names(ip, (self.clock)()).await?.first().cloned()
    }

    /// The files and folders that hold its passwords, keys and tokens.
    pub fn secret_paths(&self) -> Vec<std::path::PathBuf> {
        let settings = self.settings();
        settings.keyring.paths().chain(settings.tls.keys()).cloned().collect()
    }

    /// Signs an IDTOKEN with one of this host's keys.
    pub fn mint(&self, spec: &TokenSpec) -> Result<String, TokenError> {
        let settings = self.settings();
        let now = (self.clock)();
        settings.tokens.mint(spec, &settings.keyring.keys(now), now)
    }

    fn settings(&self) -> Arc<SecuritySettings> {
        self.settings.read().clone()
    }
}
