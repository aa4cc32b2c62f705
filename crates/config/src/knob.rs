//! From a knob's text to a typed value.

use std::fmt::{self, Display};
use std::path::PathBuf;
use std::time::Duration;

use eyrie_classad::{Expr, SyntaxError};

use crate::limits::excerpt;
use crate::{KnobOrigin, RawKnob, evaluate};

/// A type that [`Config::optional`](crate::Config::optional) can return.
pub trait FromKnob: Sized {
    /// Converts an expanded value that is not empty.
    fn from_knob(value: &str) -> Result<Self, BadValue>;
}

/// What a value should have been.
#[derive(Debug, thiserror::Error)]
pub enum BadValue {
    #[error("expected true or false")]
    Boolean,
    #[error("expected a whole number, or an expression that gives one")]
    Integer,
    #[error("expected a whole number from 0 to 65535")]
    Port,
    #[error("expected a whole number, 0 or more")]
    Count,
    #[error("expected a number, or an expression that gives one")]
    Real,
    #[error("expected a size, such as 4096 or 10 Mb")]
    Size,
    #[error("expected a number of seconds from 0 to {}, without a unit", u32::MAX)]
    Seconds,
    #[error("expected a ClassAd expression: {0}")]
    Expression(SyntaxError),
}

/// A knob whose value cannot be used: its name and value, where it was set, and the problem.
#[derive(Clone, Debug)]
pub struct BadKnob {
    name: String,
    set: Option<Box<(String, KnobOrigin)>>,
    problem: String,
}

impl BadKnob {
    pub(crate) fn new(name: &str, setting: Option<RawKnob>, value: Option<&str>, problem: impl Display) -> Self {
        let (name, set) = match setting {
            Some(setting) => (setting.name, Some(Box::new((excerpt(value.unwrap_or_default()), setting.origin)))),
            None => (name.to_owned(), None),
        };
        Self { name, set, problem: problem.to_string() }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn origin(&self) -> Option<&KnobOrigin> {
        self.set.as_deref().map(|(_, origin)| origin)
    }
}

impl Display for BadKnob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, set, problem } = self;
        match set.as_deref() {
            Some((value, origin)) if value.is_empty() => write!(f, "{name} is empty ({origin}): {problem}"),
            Some((value, origin)) => write!(f, "{name} = {value} ({origin}): {problem}"),
            None => write!(f, "{name} is not set: {problem}"),
        }
    }
}

impl std::error::Error for BadKnob {}

impl FromKnob for String {
    fn from_knob(value: &str) -> Result<Self, BadValue> {
        Ok(value.to_owned())
    }
}

impl FromKnob for PathBuf {
    fn from_knob(value: &str) -> Result<Self, BadValue> {
        Ok(eyrie_classad::path_from_text(value))
    }
}

impl FromKnob for bool {
    fn from_knob(value: &str) -> Result<Self, BadValue> {
        evaluate::boolean(value).ok_or(BadValue::Boolean)
    }
}

impl FromKnob for i64 {
    fn from_knob(value: &str) -> Result<Self, BadValue> {
        evaluate::integer(value).ok_or(BadValue::Integer)
    }
}

impl FromKnob for u16 {
    fn from_knob(value: &str) -> Result<Self, BadValue> {
        unsigned(value).ok_or(BadValue::Port)
    }
}

impl FromKnob for usize {
    fn from_knob(value: &str) -> Result<Self, BadValue> {
        unsigned(value).ok_or(BadValue::Count)
    }
}

impl FromKnob for f64 {
    fn from_knob(value: &str) -> Result<Self, BadValue> {
        let number = evaluate::real(value).filter(|number| !number.is_nan());
        number.ok_or(BadValue::Real)
    }
}

impl FromKnob for Duration {
    fn from_knob(value: &str) -> Result<Self, BadValue> {
        // The bound keeps `now + duration` from overflowing in a caller.
        let seconds = unsigned::<u32>(value).map(|seconds| Self::from_secs(seconds.into()));
        seconds.ok_or(BadValue::Seconds)
    }
}

impl FromKnob for Expr {
    fn from_knob(value: &str) -> Result<Self, BadValue> {
        Self::parse(value).map_err(BadValue::Expression)
    }
}

pub(crate) fn bytes(value: &str) -> Result<u64, BadValue> {
    let size = with_unit(value.trim_ascii()).or_else(|| unsigned(value));
    size.ok_or(BadValue::Size)
}

fn with_unit(value: &str) -> Option<u64> {
    let (number, unit) = value.split_at(value.find(|c: char| !c.is_ascii_digit())?);
    let unit = unit.trim_ascii();
    // Stock reads a lone `m` as minutes.
    if unit == "m" {
        return None;
    }
    let shift = match unit.to_ascii_lowercase().trim_end_matches('s') {
        "b" | "byte" => 0,
        "k" | "kb" | "kib" | "kilobyte" => 10,
        "m" | "mb" | "mib" | "megabyte" => 20,
        "g" | "gb" | "gib" | "gigabyte" => 30,
        "t" | "tb" | "tib" | "terabyte" => 40,
        _ => return None,
    };
    number.parse::<u64>().ok()?.checked_mul(1 << shift)
}

fn unsigned<T: TryFrom<i64>>(value: &str) -> Option<T> {
    evaluate::integer(value)?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_have_binary_units() {
        for (text, size) in [("0", 0), ("10 Mb", 10 << 20), ("2GiB", 2 << 30), ("1 M", 1 << 20), ("128*1024", 1 << 17)]
        {
            assert_eq!(bytes(text).ok(), Some(size), "{text}");
        }
    }

    #[test]
    fn times_and_overflows_are_not_sizes() {
        for text in ["1 day", "5m", "5 min", "3 s", "-1", "Mb", "99999999999 Tb"] {
            assert!(bytes(text).is_err(), "{text}");
        }
    }
}
