//! Compiles and caches PCRE2 patterns, and holds each search to the evaluation's budget.

use std::cell::RefCell;
use std::rc::Rc;

use foldhash::HashMap;
use pcre2::bytes::{CaptureLocations, Regex, RegexBuilder};

use super::{CallResult, ExceptionalValue};
use crate::eval::EvalBudget;
use crate::limits;

/// PCRE2 does not say how much it backtracked, so a search is tried under each of these limits in turn, and pays
/// for the one that sufficed. The last is PCRE2's default, which HTCondor uses.
const MATCH_LIMITS: [usize; 6] = [64, 1 << 10, 1 << 13, 1 << 16, 1 << 20, 10_000_000];

/// The options of a pattern, which ClassAd functions take as a string of letters.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct RegexOptions {
    caseless: bool,
    multi_line: bool,
    dot_all: bool,
    extended: bool,
    /// An empty match does not count where the search begins.
    pub(super) advancing: bool,
}

impl RegexOptions {
    pub(super) fn new(letters: &str) -> Self {
        Self {
            caseless: letters.contains('i'),
            multi_line: letters.contains('m'),
            dot_all: letters.contains('s'),
            extended: letters.contains('x'),
            advancing: false,
        }
    }
}

/// A compiled pattern, and what is needed to estimate the cost of a search with it.
pub(super) struct CachedRegex {
    source: Box<str>,
    options: RegexOptions,
    /// Whether one part of the pattern can run over the whole subject, which the match limit does not count.
    repeats: bool,
    /// Whether PCRE2 will try it only at the starts of lines.
    anchored: bool,
    /// The pattern as machine code, under the first of [`MATCH_LIMITS`].
    jit: Regex,
}

thread_local! {
    /// This thread's patterns, by the hash of their source and options. A collision costs a compilation.
    static CACHE: RefCell<HashMap<u64, Rc<CachedRegex>>> = RefCell::default();
}

impl CachedRegex {
    pub(super) fn cached(source: &str, options: RegexOptions, budget: &EvalBudget) -> CallResult<Rc<Self>> {
        CACHE.with_borrow_mut(|cache| {
            let key = std::hash::BuildHasher::hash_one(cache.hasher(), (source, options));
            if let Some(known) = cache.get(&key).filter(|known| *known.source == *source && known.options == options) {
                return Ok(known.clone());
            }
            let jit = compile(source, options, MATCH_LIMITS[0], budget)?;
            let repeats = source.contains(['*', '+', '{']);
            let pattern = Rc::new(Self { source: source.into(), options, repeats, anchored: is_anchored(source), jit });
            if cache.len() >= limits::CACHED_PATTERNS {
                // A random half is evicted, so that a working set that is a little too large still mostly hits.
                cache.retain(|_, _| fastrand::bool());
            }
            cache.insert(key, pattern.clone());
            Ok(pattern)
        })
    }

    pub(super) fn is_match(&self, subject: &str, budget: &EvalBudget) -> CallResult<bool> {
        let subject = subject.as_bytes();
        let found = self.search(subject, 0, budget, |regex| Ok(regex.find(subject)?.map(|found| (found.start(), ()))));
        Ok(found?.is_some())
    }

    /// The groups of the first match at or after `from`.
    pub(super) fn captures(
        &self,
        subject: &[u8],
        from: usize,
        budget: &EvalBudget,
    ) -> CallResult<Option<CaptureLocations>> {
        self.search(subject, from, budget, |regex| {
            let mut groups = regex.capture_locations();
            Ok(regex.captures_read_at(&mut groups, subject, from)?.map(|found| (found.start(), groups)))
        })
    }

    /// Runs `attempt` under rising match limits until one suffices. It gives the offset of a match, and whatever else
    /// is wanted of it.
    fn search<T>(
        &self,
        subject: &[u8],
        from: usize,
        budget: &EvalBudget,
        attempt: impl Fn(&Regex) -> Result<Option<(usize, T)>, pcre2::Error>,
    ) -> CallResult<Option<T>> {
        let reach = if self.repeats { subject.len() } else { self.source.len() };
        for limit in MATCH_LIMITS {
            // The limit holds for each place where a match might start.
            let cost = |last_start: usize| {
                let passed = last_start.saturating_sub(from);
                let starts = if self.anchored && limit > MATCH_LIMITS[0] {
                    passed.min(memchr::memchr_iter(b'\n', subject).count())
                } else {
                    passed
                };
                let tries = (starts + 1).saturating_mul(limit);
                limits::STEPS_PER_SEARCH
                    + tries / limits::TRIES_PER_STEP
                    + tries.saturating_mul(reach) / limits::SCANNED_PER_STEP
            };
            if !budget.has(cost(subject.len())) {
                break;
            }
            let found = if limit == MATCH_LIMITS[0] {
                attempt(&self.jit)
            } else {
                attempt(&compile(&self.source, self.options, limit, budget)?)
            };
            budget.spend(cost(if let Ok(Some((start, _))) = found { start } else { subject.len() }));
            if let Ok(found) = found {
                return Ok(found.map(|(_, result)| result));
            }
        }
        Err(ExceptionalValue::Error)
    }
}

/// Whether a match can start only at the start of a line. When in doubt it says no: a pattern with any rare way of
/// hiding a bracket is not looked into.
fn is_anchored(source: &str) -> bool {
    let obscure = ["\\Q", "\\c", "#", "(*", "(?C", "[]", "[^]", "[:", "[ ", "[^ ", "\t", "\\E"];
    if !(source.starts_with('^') || source.starts_with(".*")) || obscure.iter().any(|mark| source.contains(mark)) {
        return false;
    }
    let mut bytes = source.bytes();
    let mut depth = 0;
    let mut in_class = false;
    while let Some(byte) = bytes.next() {
        match (byte, in_class) {
            (b'\\', _) => _ = bytes.next(),
            (b'[' | b']', _) => in_class = byte == b'[',
            (b'(', false) => depth += 1,
            (b')', false) => depth -= 1,
            (b'|', false) if depth == 0 => return false,
            _ => {}
        }
    }
    true
}

fn compile(source: &str, options: RegexOptions, limit: usize, budget: &EvalBudget) -> CallResult<Regex> {
    // The pattern is the only way to set limits, and the last setting in it wins.
    if source.len() > limits::PATTERN_BYTES || source.contains("(*LIMIT_") {
        return Err(ExceptionalValue::Error);
    }
    let jit = limit == MATCH_LIMITS[0];
    if !budget.spend(source.len() + if jit { limits::STEPS_PER_JIT } else { limits::STEPS_PER_JIT / 16 }) {
        return Err(ExceptionalValue::Error);
    }
    let advancing = if options.advancing { "(*NOTEMPTY_ATSTART)" } else { "" };
    RegexBuilder::new()
        .caseless(options.caseless)
        .multi_line(options.multi_line)
        .dotall(options.dot_all)
        .extended(options.extended)
        .jit_if_available(jit)
        .build(&format!("(*LIMIT_MATCH={limit})(*LIMIT_HEAP={}){advancing}{source}", limits::MATCH_KIB))
        .or(Err(ExceptionalValue::Error))
}
