//! The knobs that size concurrency limits. Jobs make up their names, so every knob of the right form is read.

use eyrie_config::{BadKnob, Config};
use eyrie_matchmaker::ConcurrencyLimits;

const OF_SETS: &str = "concurrency_limit_default_";

pub(super) fn read(config: &Config) -> Result<ConcurrencyLimits, BadKnob> {
    let mut limits =
        ConcurrencyLimits { others: config.optional("CONCURRENCY_LIMIT_DEFAULT")?, ..ConcurrencyLimits::default() };
    let prefixes = [Some(config.subsystem()), config.local_name()].into_iter().flatten();
    let prefixes: Vec<_> = prefixes.map(|prefix| prefix.to_ascii_lowercase() + ".").collect();
    for name in config.names().iter().map(|name| name.to_ascii_lowercase()) {
        let name = prefixes.iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(&name);
        if let Some(set) = name.strip_prefix(OF_SETS) {
            limits.sets.extend(config.optional(name)?.map(|most| (set.to_owned(), most)));
        } else if let Some(limit) = name.strip_suffix("_limit")
            && config.explain(name).is_some_and(|knob| config.is_set(name) && knob.default.is_none())
        {
            match config.optional(name) {
                Ok(most) => limits.named.extend(most.map(|most| (limit.to_owned(), most))),
                // It may be meant for another daemon, so it does not stop the negotiator.
                Err(why) => {
                    tracing::warn!("jobs that name the concurrency limit {limit} will wait: {why}");
                    limits.named.insert(limit.to_owned(), 0.0);
                }
            }
        }
    }
    Ok(limits)
}
