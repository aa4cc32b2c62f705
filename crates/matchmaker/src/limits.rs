//! Concurrency limits: licences and other things of which the whole pool has only so many.

use eyrie_host::hash::HashMap;

/// The most limits that one job may name. A job that names more is never matched.
pub(crate) const MAX_PER_JOB: usize = 256;

/// How much there is of each. Names are in lower case.
#[derive(Clone, Default)]
pub struct ConcurrencyLimits {
    /// The limits that have a knob `NAME_LIMIT`.
    pub named: HashMap<String, f64>,
    /// `CONCURRENCY_LIMIT_DEFAULT_SET`, for a limit `set.name` that has no knob of its own.
    pub sets: HashMap<String, f64>,
    /// `CONCURRENCY_LIMIT_DEFAULT`.
    pub others: Option<f64>,
}

impl ConcurrencyLimits {
    pub fn size_of_limit(&self, name: &str) -> f64 {
        let of_set = || self.sets.get(name.rsplit_once('.')?.0);
        self.named.get(name).or_else(of_set).copied().or(self.others).unwrap_or(f64::INFINITY)
    }

    /// The first of the limits in `list` that has no room.
    pub(crate) fn exceeded<'l>(&self, list: &'l str, in_use: &HashMap<String, f64>) -> Option<&'l str> {
        let is_full = |name: &str, amount| in_use.get(name).unwrap_or(&0.0) + amount > self.size_of_limit(name);
        let mut limits = parse_limits(list).enumerate();
        limits.find(|&(at, (name, amount))| at >= MAX_PER_JOB || is_full(name, amount)).map(|(_, (name, _))| name)
    }
}

/// The names and amounts in a list such as `matlab, db.big:3`. As in HTCondor, what is not a name is skipped.
pub fn parse_limits(list: &str) -> impl Iterator<Item = (&str, f64)> {
    /// Keeps sums finite, whatever a job says.
    const MAX_AMOUNT: f64 = 1e12;
    let is_word = |word: &str| {
        word.starts_with(|first: char| !first.is_ascii_digit())
            && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    };
    let limits = list.split(|next: char| next == ',' || next.is_whitespace()).filter_map(move |limit| {
        let (name, amount) = limit.split_once(':').unwrap_or((limit, ""));
        let amount = amount.parse().ok().filter(|&amount: &f64| amount > 0.0).unwrap_or(1.0);
        name.splitn(2, '.').all(is_word).then_some((name, amount.min(MAX_AMOUNT)))
    });
    limits.take(MAX_PER_JOB + 1)
}
