//! Why a description makes no jobs.

use std::fmt::Display;

use eyrie_config::{KnobOrigin, LoadError};

#[derive(Debug, thiserror::Error)]
pub enum SubmitError {
    /// The lines or their macros cannot be read.
    #[error(transparent)]
    Syntax(#[from] LoadError),
    /// They can be read, but do not describe a job.
    #[error("{origin}: {problem}")]
    Meaning { origin: KnobOrigin, problem: String },
}

impl SubmitError {
    pub(crate) fn at(origin: &KnobOrigin, problem: impl Display) -> Self {
        Self::Meaning { origin: origin.clone(), problem: problem.to_string() }
    }
}

/// Enough of `text` to recognise it in a message.
pub fn excerpt(text: &str) -> String {
    text.char_indices().nth(200).map_or_else(|| text.to_owned(), |(end, _)| format!("{}...", &text[..end]))
}
