//! The knobs for flocking: which other pools the schedd asks for slots, and when a job may go to one.

use std::time::Duration;

use eyrie_classad::Expr;
use eyrie_config::{BadKnob, Config};
use eyrie_daemon::collectors;
use eyrie_wire::Address;

const DEFAULT_OFFER_WINDOW: Duration = Duration::from_secs(5);
const MAX_OFFER_WINDOW: Duration = Duration::from_secs(60);

pub(crate) struct FlockSettings {
    /// The pools of `FLOCK_TO`, in order.
    pub(crate) pools: Vec<FlockPool>,
    pub(crate) levels: FlockLevelRules,
    /// A job waits for its own pool so many times as long as its transfers to another would take.
    pub(crate) wait_factor: f64,
    /// The administrator's order among several pools' offers.
    pub(crate) rank: Option<Expr>,
    /// For how long offers are gathered before the best are taken.
    pub(crate) offer_window: Duration,
}

pub(crate) struct FlockPool {
    /// The collector as the config has it, which is the pool's name in ads.
    pub(crate) name: String,
    pub(crate) collector: Address,
    /// The bytes a second that the link to the pool is taken to carry, until transfers have measured it.
    pub(crate) assumed_rate: Option<u64>,
    /// The most bytes a second that the schedd moves over that link.
    pub(crate) max_rate: Option<u64>,
}

/// How a submitter's flock level rises. At level N it asks its own pool and the first N of `FLOCK_TO`.
#[derive(Clone, Copy)]
pub(crate) struct FlockLevelRules {
    pub(crate) min: usize,
    pub(crate) max: usize,
    pub(crate) increment: usize,
    /// How long a pool may ignore idle jobs before the next is asked.
    pub(crate) silence_timeout: Duration,
}

impl FlockSettings {
    /// `update_interval` is `SCHEDD_INTERVAL`.
    pub(crate) fn read(config: &Config, update_interval: Duration) -> Result<Self, BadKnob> {
        let pools = read_pools(config)?;
        let wait_factor = config.optional("EYRIE_FLOCK_PATIENCE")?.unwrap_or(1.0);
        if !(0.0..=1000.0).contains(&wait_factor) {
            return Err(config.bad("EYRIE_FLOCK_PATIENCE", "expected a number from 0 to 1000"));
        }
        let offer_window = config.optional("EYRIE_FLOCK_OFFER_WINDOW")?.unwrap_or(DEFAULT_OFFER_WINDOW);
        if offer_window > MAX_OFFER_WINDOW {
            return Err(config.bad("EYRIE_FLOCK_OFFER_WINDOW", "a match does not last; give at most 60 seconds"));
        }
        let rank = config.optional::<Expr>("EYRIE_FLOCK_RANK")?;
        // Offers can be ranked only if every pool is asked.
        let min_increment = if rank.is_some() { pools.len() } else { 1 };
        let levels = FlockLevelRules {
            min: config.integer("MIN_FLOCK_LEVEL")?.max(0) as usize,
            max: pools.len(),
            increment: (config.integer("FLOCK_INCREMENT")?.max(0) as usize).max(min_increment),
            silence_timeout: update_interval.saturating_mul(2),
        };
        Ok(Self { pools, levels, wait_factor, rank, offer_window })
    }

    /// The flock level from which the pool is asked. The schedd's own pool has the empty name, and level 0.
    pub(crate) fn level_of(&self, pool: &str) -> Option<usize> {
        if pool.is_empty() {
            return Some(0);
        }
        Some(self.pools.iter().position(|listed| listed.name == pool)? + 1)
    }
}

fn read_pools(config: &Config) -> Result<Vec<FlockPool>, BadKnob> {
    let names = config.list("FLOCK_COLLECTOR_HOSTS")?;
    let collectors = collectors(config, "FLOCK_COLLECTOR_HOSTS")?;
    let usual_assumed_rate = config.bytes("EYRIE_FLOCK_LINK_RATE")?;
    let usual_max_rate = config.bytes("EYRIE_FLOCK_BANDWIDTH")?;
    let mut pools = Vec::new();
    if !config.boolean("FLOCK_BY_DEFAULT")? {
        return Ok(pools);
    }
    for (name, collector) in names.into_iter().zip(collectors) {
        let host = collector.host().replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
        let assumed_rate = config.bytes(&format!("EYRIE_FLOCK_LINK_RATE_{host}"))?.or(usual_assumed_rate);
        let max_rate = config.bytes(&format!("EYRIE_FLOCK_BANDWIDTH_{host}"))?.or(usual_max_rate);
        pools.push(FlockPool {
            name,
            collector,
            assumed_rate: assumed_rate.filter(|rate| *rate > 0),
            max_rate: max_rate.filter(|rate| *rate > 0),
        });
    }
    Ok(pools)
}
