//! A setting, and the place that it came from.

use std::fmt;
use std::sync::Arc;

/// One knob as it was written, before its macros are expanded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RawKnob {
    /// The spelling that won, with its prefix if it has one.
    pub name: String,
    pub raw: String,
    pub origin: KnobOrigin,
    /// The built-in default, unexpanded.
    pub default: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KnobOrigin {
    Default,
    /// A fact about this host or process.
    Detected,
    /// A `_CONDOR_` variable.
    Environment,
    /// An argument of the program, which no line of a [`SubmitMacros`](crate::SubmitMacros) can change.
    Argument,
    /// A line of a file, or of a command's output.
    Line {
        file: Arc<str>,
        line: usize,
    },
    /// A template such as `ROLE:Submit`, and the place that used it.
    Template {
        name: &'static str,
        used_at: Arc<KnobOrigin>,
    },
}

impl KnobOrigin {
    /// The file and line; for a template, those that used it.
    pub fn place(&self) -> Option<(&str, usize)> {
        match self {
            Self::Line { file, line } => Some((file, *line)),
            Self::Template { used_at, .. } => used_at.place(),
            _ => None,
        }
    }

    /// Whether a file or the environment is the source, and not a default.
    pub fn is_administrator(&self) -> bool {
        match self {
            Self::Default | Self::Detected => false,
            Self::Environment | Self::Argument | Self::Line { .. } => true,
            Self::Template { used_at, .. } => used_at.is_administrator(),
        }
    }
}

impl fmt::Display for KnobOrigin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("<Default>"),
            Self::Detected => f.write_str("<Detected>"),
            Self::Environment => f.write_str("<Environment>"),
            Self::Argument => f.write_str("the command line"),
            Self::Line { file, line } => write!(f, "{file}, line {line}"),
            Self::Template { name, used_at } => write!(f, "{used_at}, use {name}"),
        }
    }
}
