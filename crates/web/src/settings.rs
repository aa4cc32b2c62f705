//! The `EYRIE_HTTP_*` knobs.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};

use eyrie_config::{BadKnob, Config};
use eyrie_why::SiteNaming;

/// Where the HTTP server listens, and whom it answers.
#[derive(Clone)]
pub struct WebSettings {
    pub address: SocketAddr,
    /// The names by which clients may address it, besides IP addresses.
    pub(crate) hosts: Vec<String>,
    pub(crate) demands_token: bool,
    /// Of this host's users, only the daemon's own and root may do without a token.
    pub(crate) is_owner_only: bool,
    /// Only the daemon's own user and root may learn of jobs that have left the queue.
    pub(crate) has_private_jobs: bool,
    /// Stands at the top of the dashboard.
    pub(crate) notice: Option<String>,
    pub(crate) sites: SiteNaming,
}

impl WebSettings {
    /// `None` if HTTP is off. It may wait for DNS.
    pub fn read(config: &Config) -> Result<Option<Self>, BadKnob> {
        const ADDRESS: &str = "EYRIE_HTTP_ADDRESS";
        const TOKEN: &str = "EYRIE_HTTP_REQUIRE_TOKEN";
        let Some(text) = config.get(ADDRESS)? else { return Ok(None) };
        let only_port = text.parse().ok().map(|port: u16| (Ipv4Addr::LOCALHOST, port).into());
        let address = only_port.or_else(|| text.to_socket_addrs().ok()?.min_by_key(SocketAddr::is_ipv6));
        let address =
            address.ok_or_else(|| config.bad(ADDRESS, "expected a place to listen, such as 127.0.0.1:9680"))?;
        let demands_token = match (config.optional(TOKEN)?, address.ip().is_loopback()) {
            (Some(false), false) => return Err(config.bad(TOKEN, "only on loopback can it do without tokens")),
            (configured, is_loopback) => configured.unwrap_or(!is_loopback),
        };
        let mut hosts = config.list("EYRIE_HTTP_HOSTS")?;
        hosts.extend(
            [config.get("FULL_HOSTNAME")?, config.get("HOSTNAME")?, Some("localhost".into())].into_iter().flatten(),
        );
        hosts.extend(text.rsplit_once(':').map(|(host, _)| host.into()));
        let notice = config.get("EYRIE_HTTP_NOTICE")?;
        let sites = SiteNaming::by(config.optional("EYRIE_PARTITION_BY")?);
        let is_owner_only = config.optional("EYRIE_HTTP_OWNER_ONLY")?.unwrap_or(false);
        let has_private_jobs = config.optional("EYRIE_PRIVATE_JOBS")?.unwrap_or(false);
        Ok(Some(Self { address, hosts, demands_token, is_owner_only, has_private_jobs, notice, sites }))
    }
}
