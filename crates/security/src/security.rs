//! The security state of one daemon or tool. The modules that start and authorize commands add their own methods to it.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};

use crate::family::FamilySession;
use crate::host_names::HostNameCache;
use crate::idtoken::TokenSpec;
use crate::session::SessionCache;
use crate::settings::SecuritySettings;
use crate::token_claims::TokenError;
use crate::token_requests::TokenRequestTable;

/// The security state of one daemon or tool: its settings, and its sessions in both directions.
pub struct Security {
    settings: RwLock<Arc<SecuritySettings>>,
    /// The sessions in which this end is the server, by session id.
    pub(crate) incoming: SessionCache,
    /// The sessions in which this end is the client, by the server's address and a command.
    pub(crate) outgoing: SessionCache,
    pub(crate) hosts: HostNameCache,
    pub(crate) family: Mutex<Option<FamilySession>>,
    pub(crate) requests: Mutex<TokenRequestTable>,
    /// Gives the Unix time.
    pub(crate) clock: fn() -> i64,
}

impl Security {
    /// A state with no sessions. `clock` gives the Unix time.
    pub fn new(settings: SecuritySettings, clock: fn() -> i64) -> Self {
        Self::without_sessions(Arc::new(settings), clock)
    }

    /// Another client, which shares these settings and has no sessions yet.
    pub fn sibling(&self) -> Self {
        Self::without_sessions(self.settings(), self.clock)
    }

    fn without_sessions(settings: Arc<SecuritySettings>, clock: fn() -> i64) -> Self {
        Self {
            settings: RwLock::new(settings),
            incoming: SessionCache::default(),
            outgoing: SessionCache::default(),
            hosts: HostNameCache::default(),
            family: Mutex::default(),
            requests: Mutex::default(),
            clock,
        }
    }

    /// Takes new settings. Incoming sessions and open connections stay, and face the new settings with their next
    /// command.
    pub fn reconfigure(&self, settings: SecuritySettings) {
        let settings = Arc::new(settings);
        let now = (self.clock)();
        *self.settings.write() = settings.clone();
        self.incoming.retain(|session| !settings.tokens.revokes(&session.identity, now));
        self.outgoing.retain(|_| false);
        self.hosts.clear();
        // As in HTCondor, a reconfig is how an administrator withdraws the auto-approval rules.
        self.requests.lock().forget_rules();
    }

    /// Frees the sessions that have expired. Call it every minute or so.
    pub fn sweep(&self) {
        let now = (self.clock)();
        self.incoming.retain(|session| session.is_live(now));
        self.outgoing.retain(|session| session.is_live(now));
    }

    /// The number of incoming sessions.
    pub fn session_count(&self) -> usize {
        self.incoming.len()
    }

    /// The name of the host at an address, if that name leads back to the address.
    pub async fn host_name(&self, ip: IpAddr) -> Option<String> {
        self.hosts.names(ip, (self.clock)()).await?.first().cloned()
    }

    /// The files and folders that hold this daemon's passwords, keys and tokens.
    pub fn secret_paths(&self) -> Vec<PathBuf> {
        let settings = self.settings();
        settings.keyring.paths().chain(settings.tls.keys()).cloned().collect()
    }

    /// Signs an IDTOKEN with one of this host's keys.
    pub fn mint(&self, spec: &TokenSpec) -> Result<String, TokenError> {
        let settings = self.settings();
        let now = (self.clock)();
        settings.tokens.mint(spec, &settings.keyring.keys(now), now)
    }

    pub(crate) fn settings(&self) -> Arc<SecuritySettings> {
        self.settings.read().clone()
    }
}
