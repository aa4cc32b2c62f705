//! What went wrong in a source text, and where.

use std::fmt;

use crate::limits;

const EXCERPT_CHARS: usize = 20;
/// How much of a long line is shown on each side of the caret.
const POINTER_CHARS: usize = 60;

/// Why a text is not an expression. Its `Display` and `Debug` quote the source; [`SyntaxError::without_text`] does not.
#[derive(Clone, Debug, PartialEq)]
pub struct SyntaxError(Box<SyntaxErrorDetails>);

#[derive(Clone, Debug, PartialEq)]
struct SyntaxErrorDetails {
    problem: SyntaxProblem,
    offset: usize,
    line: usize,
    column: usize,
    excerpt: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum SyntaxProblem {
    Expected(&'static str),
    Unclosed(&'static str),
    LeadingZero,
    LongName,
    Nul,
    TooDeep,
    TooLong,
}

impl SyntaxError {
    pub(super) fn new(problem: SyntaxProblem, source: &str, offset: usize) -> Self {
        let (before, after) = source.split_at(offset);
        let line = before.matches('\n').count() + 1;
        let column = last_line(before).chars().count() + 1;
        let mut excerpt = escaped(after.chars().take(EXCERPT_CHARS));
        if after.chars().nth(EXCERPT_CHARS).is_some() {
            excerpt.push('…');
        }
        Self(Box::new(SyntaxErrorDetails { problem, offset, line, column, excerpt }))
    }

    /// Where the fault is, in bytes from the start of the source.
    pub fn offset(&self) -> usize {
        self.0.offset
    }

    /// The line of the fault, counted from one.
    pub fn line(&self) -> usize {
        self.0.line
    }

    /// The message with nothing of the source in it, for ads that may hold secrets.
    pub fn without_text(&self) -> String {
        let SyntaxErrorDetails { problem, line, column, .. } = &*self.0;
        match line {
            1 => format!("{problem} at column {column}"),
            _ => format!("{problem} at line {line}, column {column}"),
        }
    }

    /// Two lines: the line of `source` that is at fault, and a caret under the place.
    pub fn pointer(&self, source: &str) -> String {
        let (before, after) = source.split_at(source.floor_char_boundary(self.0.offset));
        let before = last_line(before);
        let after = after.lines().next().unwrap_or_default();
        let hidden = before.chars().count().saturating_sub(POINTER_CHARS);
        let lead = format!("{}{}", if hidden > 0 { "…" } else { "" }, escaped(before.chars().skip(hidden)));
        let more = if after.chars().nth(POINTER_CHARS).is_some() { "…" } else { "" };
        let indent = lead.chars().count();
        format!("{lead}{}{more}\n{:indent$}^", escaped(after.chars().take(POINTER_CHARS)), "")
    }
}

fn last_line(text: &str) -> &str {
    text.rsplit_once('\n').map_or(text, |(_, line)| line)
}

fn escaped(chars: impl Iterator<Item = char>) -> String {
    let mut text = String::new();
    for c in chars {
        match c {
            '"' | '\'' | '\\' => text.push(c),
            _ => text.extend(c.escape_debug()),
        }
    }
    text
}

impl fmt::Display for SyntaxError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.excerpt.as_str() {
            "" => write!(f, "{}, where the text ends", self.without_text()),
            excerpt => write!(f, "{}: `{excerpt}`", self.without_text()),
        }
    }
}

impl std::error::Error for SyntaxError {}

impl fmt::Display for SyntaxProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Expected(what) => write!(f, "expected {what}"),
            Self::Unclosed(what) => write!(f, "expected an end to the {what} that starts"),
            Self::LeadingZero => f.write_str("expected an integer with no leading zero"),
            Self::LongName => write!(f, "expected a name of at most {} bytes", limits::NAME_BYTES),
            Self::Nul => f.write_str("expected no NUL in the string"),
            Self::TooDeep => f.write_str("the expression nests too deeply"),
            Self::TooLong => write!(f, "the expression passes the limit of {} MiB", limits::SOURCE_BYTES >> 20),
        }
    }
}
