//! The caps that keep any input within a 2 MiB stack, and within bounded time and memory.

/// The longest source text, in bytes.
pub(crate) const SOURCE_BYTES: usize = 4 << 20;

/// The longest name, in bytes. Names are compared without being paid for.
pub(crate) const NAME_BYTES: usize = 1000;

/// How deep the parser goes. An operator that nests costs one, and a bracket costs [`BRACKET`].
pub(crate) const NESTING: u32 = 600;
pub(crate) const BRACKET: u32 = 3;

/// How deep an evaluation goes, through operators, calls and attributes.
pub(crate) const DEPTH: u32 = 600;

/// How many records may enclose one another.
pub(crate) const RECORD_DEPTH: u32 = NESTING / BRACKET;

/// The work of one evaluation. Text is paid for by its length, so this bounds memory as well as time.
pub(crate) const STEPS: usize = 10_000_000;
/// The work of reading one of an ad's own fields, such as its `Name`.
pub(crate) const BRIEF_STEPS: usize = 20_000;
/// How much text one step pays for.
pub(crate) const BYTES_PER_STEP: usize = 8;
/// Entering an attribute searches those already entered for a cycle. One step pays for this many of them.
pub(crate) const CALLERS_PER_STEP: usize = 8;
/// The cost of each member of a list that an evaluation builds.
pub(crate) const STEPS_PER_MEMBER: usize = 8;

/// The cost of `userMap` and `userHome`, which may try many patterns or ask the user directory.
pub(crate) const STEPS_PER_USER_LOOKUP: usize = 1000;

/// The longest regular expression.
pub(crate) const PATTERN_BYTES: usize = 64 << 10;
/// How many compiled regular expressions each thread keeps.
pub(crate) const CACHED_PATTERNS: usize = 256;
/// The memory in which one match backtracks.
pub(crate) const MATCH_KIB: usize = 16 << 10;
/// The cost of compiling a regular expression to machine code.
pub(crate) const STEPS_PER_JIT: usize = 1000;
/// The fixed cost of one search with a regular expression.
pub(crate) const STEPS_PER_SEARCH: usize = 32;
/// How many backtracking attempts one step pays for. A search pays for the worst that its limit allows, which almost no
/// pattern comes near, so the price is low.
pub(crate) const TRIES_PER_STEP: usize = 64;
/// How many bytes one step pays for, of those that the attempts might scan.
pub(crate) const SCANNED_PER_STEP: usize = 32 << 10;

#[cfg(test)]
mod tests;
