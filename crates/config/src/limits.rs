//! The caps that keep a bad config from hanging or exhausting the process. All are far above real pools' needs.

use std::time::{Duration, Instant};

const MIB: usize = 1 << 20;

pub(crate) const MAX_FILE_BYTES: usize = 16 * MIB;
pub(crate) const MAX_VALUE_BYTES: usize = 4 * MIB;
pub(crate) const MAX_TABLE_BYTES: usize = 64 * MIB;
pub(crate) const MAX_FILES: usize = 10_000;
/// The same as in HTCondor.
pub(crate) const MAX_INCLUDE_DEPTH: usize = 20;
pub(crate) const MAX_MACRO_DEPTH: usize = 1_000;
/// Lower than the depth of macros, because each level takes stack.
pub(crate) const MAX_FUNCTION_DEPTH: usize = 64;
pub(crate) const MAX_WARNINGS: usize = 100;
/// For all the commands of one load together.
pub(crate) const COMMANDS_TIMEOUT: Duration = Duration::from_secs(50);

#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum ConfigLimit {
    #[error("macros refer to each other in a loop ({0}); remove one of these references")]
    MacroLoop(String),
    #[error("macros are nested more than {MAX_MACRO_DEPTH} deep; shorten the chain of references")]
    MacroDepth,
    #[error("$FUNCTION() calls are nested more than {MAX_FUNCTION_DEPTH} deep; look for one that reads its own knob")]
    FunctionDepth,
    #[error("the value grows beyond {} MiB; look for macros that each use the one before twice", MAX_VALUE_BYTES / MIB)]
    ValueSize,
    #[error("the settings take more than {} MiB in all; look for copies of a large value", MAX_TABLE_BYTES / MIB)]
    TableSize,
    #[error("this takes too much work; look for macros or includes that each use the one before several times")]
    Work,
    #[error("includes and templates are nested {MAX_INCLUDE_DEPTH} deep; look for a file that includes itself")]
    IncludeDepth,
    #[error("the config names more than {MAX_FILES} files; look for files that include each other")]
    Files,
}

/// Work that may still be done, counted in steps rather than time so that a busy host gives the same answer.
pub(crate) struct WorkBudget {
    /// The work that is left, in bytes examined one at a time.
    left: usize,
    /// A backstop for ClassAd expressions, whose steps are not counted here.
    deadline: Instant,
}

impl WorkBudget {
    const STEP: usize = 128;
    /// Copying and searching handle this many bytes for the price of examining one.
    const BULK: usize = 128;

    pub(crate) fn for_knob() -> Self {
        Self { left: 250_000 * Self::STEP, deadline: Instant::now() + Duration::from_secs(20) }
    }

    pub(crate) fn for_load() -> Self {
        Self { left: 2_000_000 * Self::STEP, deadline: Instant::now() + 2 * COMMANDS_TIMEOUT }
    }

    /// Pays for one statement or substitution that copies or searches `bytes`.
    pub(crate) fn step(&mut self, bytes: usize) -> Result<(), ConfigLimit> {
        self.examine(Self::STEP + bytes / Self::BULK)
    }

    /// Pays for parsing and evaluating an expression of `bytes`.
    pub(crate) fn evaluate(&mut self, bytes: usize) -> Result<(), ConfigLimit> {
        if Instant::now() > self.deadline { Err(ConfigLimit::Work) } else { self.examine(4 * bytes) }
    }

    pub(crate) fn examine(&mut self, bytes: usize) -> Result<(), ConfigLimit> {
        self.left = self.left.checked_sub(bytes).ok_or(ConfigLimit::Work)?;
        Ok(())
    }
}

/// Enough of `text` to recognise it in a message.
pub(crate) fn excerpt(text: &str) -> String {
    match text.char_indices().nth(200) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}
