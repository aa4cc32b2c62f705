//! The broker's knobs.

use std::path::PathBuf;
use std::time::Duration;

use eyrie_config::{BadKnob, Config};
use eyrie_wire::Address;

/// `condor_preen` deletes the files in SPOOL that lack this in their name.
const SUFFIX: &str = ".ccb_reconnect";

pub struct BrokerSettings {
    pub(crate) enabled: bool,
    spool: PathBuf,
    file: Option<String>,
    pub(crate) reconnect_from: ReconnectFrom,
    /// An id is kept for two of these after its target has gone.
    pub(crate) sweep_interval: Duration,
    /// A target is tested after two of these in silence, and dropped after the third.
    pub(crate) heartbeat: Option<Duration>,
    /// How long a target may take over a request.
    pub(crate) request_timeout: Duration,
    /// `None` if `CCB_SERVER_STREAMING` is false.
    pub(crate) relay: Option<RelayLimits>,
    /// What the `Recent` statistics cover.
    pub(crate) window: Duration,
}

/// From where a target may come back for its CCBID.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ReconnectFrom {
    SameIp,
    AnyIp,
}

#[derive(Clone, Copy)]
pub(crate) struct RelayLimits {
    /// The most relays, counting those that still wait for their target.
    pub(crate) sessions: usize,
    /// The most that may be waiting for their target.
    pub(crate) handshakes: usize,
    pub(crate) handshake_timeout: Duration,
}

impl BrokerSettings {
    pub fn read(config: &Config) -> Result<Self, BadKnob> {
        let second = Duration::from_secs(1);
        let time = |knob| config.seconds(knob).map(|time| Some(time).filter(|time| !time.is_zero()));
        let limit = |knob| config.optional(knob).map(|set| set.filter(|&most| most > 0).unwrap_or(usize::MAX));
        let relay = RelayLimits {
            sessions: limit("CCB_SERVER_MAX_STREAMING_SESSIONS")?,
            handshakes: limit("CCB_SERVER_MAX_STREAMING_HANDSHAKES")?,
            handshake_timeout: time("CCB_SERVER_STREAMING_HANDSHAKE_TIMEOUT")?.unwrap_or(Duration::MAX),
        };
        Ok(Self {
            enabled: config.optional("ENABLE_CCB_SERVER")?.unwrap_or(true),
            spool: config.path("SPOOL")?,
            file: config.optional("CCB_RECONNECT_FILE")?,
            reconnect_from: match config.optional("CCB_RECONNECT_ALLOWED_FROM_ANY_IP")? {
                Some(true) => ReconnectFrom::AnyIp,
                Some(false) | None => ReconnectFrom::SameIp,
            },
            sweep_interval: config.seconds("CCB_SWEEP_INTERVAL")?.max(second),
            heartbeat: time("CCB_HEARTBEAT_INTERVAL")?,
            request_timeout: config.optional("CCB_TIMEOUT")?.unwrap_or(300 * second).max(second),
            relay: config.boolean("CCB_SERVER_STREAMING")?.then_some(relay),
            window: config.optional("STATISTICS_WINDOW_SECONDS")?.unwrap_or(1200 * second).max(second),
        })
    }

    /// The reconnect file of the broker at this address, under the name that HTCondor gives it.
    pub(crate) fn file(&self, broker: &Address) -> PathBuf {
        match &self.file {
            Some(file) if file.contains(SUFFIX) => file.into(),
            Some(file) => format!("{file}{SUFFIX}").into(),
            None => {
                let place = broker.sock().map_or_else(|| broker.port().to_string(), String::from);
                self.spool.join(format!("{}-{place}{SUFFIX}", broker.host().replace(':', "-")))
            }
        }
    }
}
