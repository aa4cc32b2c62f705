//! The collector's knobs.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use eyrie_classad::{Ad, Expr, Name};
use eyrie_config::{BadKnob, Config};
use eyrie_why::SiteNaming;
use eyrie_wire::Address;

use crate::forward::policy::{ForwardFilter, ForwardPolicy};

pub struct CollectorSettings {
    pub(crate) name: Option<String>,
    pub(crate) admin: Option<String>,
    /// How long an ad outlives its last update, unless it sets `ClassAdLifetime` itself.
    pub(crate) lifetime: i64,
    pub(crate) update_interval: Duration,
    /// `COLLECTOR_REQUIREMENTS`. Updates for which it is not true are refused.
    pub(crate) admit: Option<Expr>,
    /// Whether ads are stamped with `UpdatesTotal` and its kin.
    pub(crate) count_updates: bool,
    pub(crate) only_one_negotiator: bool,
    pub(crate) ignore_invalidations: bool,
    /// Whether an invalidated ad is treated as one that expired, and so may become absent.
    pub(crate) expire_invalidated: bool,
    /// `ABSENT_REQUIREMENTS`. Slots for which it is true stay, marked absent, when they expire.
    pub(crate) absent: Option<Expr>,
    pub(crate) absent_lifetime: i64,
    pub(crate) offline_lifetime: i64,
    /// `COLLECTOR_PERSISTENT_AD_LOG`.
    pub(crate) journal: Option<PathBuf>,
    /// Whether a startd that hangs up is probed, and loses its ads if it has gone.
    pub(crate) probes: bool,
    /// The brokers outside this process that a probe may ask.
    pub(crate) probe_brokers: Vec<SocketAddr>,
    /// How long a living worker may take to come back to its broker.
    pub(crate) reregistration: Duration,
    /// How long a reader may take over each part of its answer.
    pub(crate) query_timeout: Duration,
    /// How long a reader may take over its whole answer.
    pub(crate) query_deadline: Duration,
    /// The span of the `Recent` statistics, in seconds.
    pub(crate) window: i64,
    /// The collectors outside this process that it forwards to.
    pub(crate) parents: Vec<Address>,
    pub(crate) forward: ForwardPolicy,
    pub(crate) sites: SiteNaming,
}

impl CollectorSettings {
    /// `view_hosts` are the entries of `CONDOR_VIEW_HOST` that are not collectors of this process.
    pub fn read(config: &Config, view_hosts: Vec<Address>) -> Result<Self, BadKnob> {
        let flag = |name, default| config.optional(name).map(|set| set.unwrap_or(default));
        // For each of these, 0 asks for the fallback.
        let seconds = |name, default, for_zero: i32| match config.optional::<i64>(name)?.unwrap_or(default) {
            0 => Ok(for_zero.unsigned_abs()),
            seconds @ 1.. => Ok(seconds.min(i32::MAX.into()) as u32),
            _ => Err(config.bad(name, "it must not be negative")),
        };
        let duration =
            |name, default, for_zero| seconds(name, default, for_zero).map(|n| Duration::from_secs(n.into()));
        let forever = i32::MAX;
        let lifetime = seconds("CLASSAD_LIFETIME", 900, forever)?.into();
        let probes = flag("EYRIE_PROBE_STARTDS", true)?;
        let reconnect = duration("CCB_RECONNECT_TIME", 60, 0)?;
        Ok(Self {
            probes,
            probe_brokers: if probes { probe_brokers(config)? } else { Vec::new() },
            reregistration: reconnect + reconnect / 4,
            name: config.get("COLLECTOR_NAME")?,
            admin: config.get("CONDOR_ADMIN")?,
            lifetime,
            update_interval: duration("COLLECTOR_UPDATE_INTERVAL", 900, 900)?,
            admit: config.optional("COLLECTOR_REQUIREMENTS")?,
            count_updates: flag("COLLECTOR_DAEMON_STATS", true)?,
            only_one_negotiator: flag("COLLECTOR_ALLOW_ONLY_ONE_NEGOTIATOR", false)?,
            ignore_invalidations: flag("IGNORE_INVALIDATE", false)?,
            expire_invalidated: flag("EXPIRE_INVALIDATED_ADS", false)?,
            absent: config.optional("ABSENT_REQUIREMENTS")?,
            absent_lifetime: seconds("ABSENT_EXPIRE_ADS_AFTER", 30 * 86_400, forever)?.into(),
            offline_lifetime: seconds("OFFLINE_EXPIRE_ADS_AFTER", 0, forever)?.into(),
            journal: config.optional("COLLECTOR_PERSISTENT_AD_LOG")?.or(config.optional("OFFLINE_LOG")?),
            query_timeout: duration("QUERY_TIMEOUT", 60, 60)?,
            query_deadline: duration("COLLECTOR_QUERY_MAX_WORKTIME", 0, 3600)?,
            window: seconds("STATISTICS_WINDOW_SECONDS", 1200, 1200)?.into(),
            forward: if view_hosts.is_empty() { ForwardPolicy::default() } else { forwarding(config, lifetime)? },
            parents: view_hosts,
            sites: SiteNaming::by(config.optional("EYRIE_PARTITION_BY")?),
        })
    }

    /// The last second in which an ad is alive.
    pub(crate) fn expiry(&self, ad: &Ad, now: i64) -> i64 {
        ad.int("LastHeardFrom").unwrap_or(now).saturating_add(ad.int("ClassAdLifetime").unwrap_or(self.lifetime))
    }
}

/// The addresses of the brokers that a probe may ask, without those whose names are not found. It may wait for DNS.
fn probe_brokers(config: &Config) -> Result<Vec<SocketAddr>, BadKnob> {
    let knob = if config.get("EYRIE_PROBE_BROKERS")?.is_some() { "EYRIE_PROBE_BROKERS" } else { "COLLECTOR_HOST" };
    let brokers = eyrie_daemon::collectors(config, knob)?;
    let found = brokers.iter().flat_map(|broker| eyrie_host::dns::lookup(broker.host(), broker.port()));
    Ok(found.flatten().collect())
}

fn forwarding(config: &Config, lifetime: i64) -> Result<ForwardPolicy, BadKnob> {
    // Forwarding is always by TCP, so a request for UDP is left unread, and is reported.
    let by_tcp = "UPDATE_VIEW_COLLECTOR_WITH_TCP";
    if config.explain(by_tcp).is_some_and(|setting| setting.raw.eq_ignore_ascii_case("true")) {
        config.boolean(by_tcp)?;
    }
    let filter = || {
        let watched = config.list("COLLECTOR_FORWARD_WATCH_LIST")?.iter().map(|name| Name::new(name)).collect();
        match config.optional("COLLECTOR_FORWARD_INTERVAL")?.unwrap_or(lifetime / 3) {
            interval @ 0.. => Ok(ForwardFilter { watched, interval }),
            _ => Err(config.bad("COLLECTOR_FORWARD_INTERVAL", "it must not be negative")),
        }
    };
    Ok(ForwardPolicy {
        types: config.list("CONDOR_VIEW_CLASSAD_TYPES")?,
        filter: config.boolean("COLLECTOR_FORWARD_FILTERING")?.then(filter).transpose()?,
        projection: config.optional("COLLECTOR_FORWARD_PROJECTION")?,
        sends_changes: config.optional("EYRIE_FORWARD_CHANGES")?.unwrap_or(true),
        claimed_private_ads: config.boolean("COLLECTOR_FORWARD_CLAIMED_PRIVATE_ADS")?,
    })
}
