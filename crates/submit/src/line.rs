//! One submit command, with its macros expanded, and the ways to read its value.

use std::fmt::Display;

use eyrie_classad::{EvalContext, Expr, Value, is_private};
use eyrie_config::KnobOrigin;

use crate::SubmitError;
use crate::error::excerpt;

pub(crate) const KIB: u64 = 1 << 10;
pub(crate) const MIB: u64 = 1 << 20;

/// One `name = value` of a description.
pub(crate) struct SubmitLine {
    pub(crate) name: String,
    /// It is trimmed, and not empty.
    pub(crate) value: String,
    pub(crate) origin: KnobOrigin,
}

impl SubmitLine {
    /// A line for a value that comes from the pool's config.
    pub(crate) fn of_knob(name: &str, value: &str) -> Self {
        Self { name: name.to_owned(), value: value.to_owned(), origin: KnobOrigin::Default }
    }

    /// An error that quotes the line.
    pub(crate) fn error(&self, problem: impl Display) -> SubmitError {
        SubmitError::at(&self.origin, format_args!("{} = {}: {problem}", self.name, excerpt(&self.value)))
    }

    /// An error that names the command without its value, which may hold a secret.
    pub(crate) fn error_without_value(&self, problem: impl Display) -> SubmitError {
        SubmitError::at(&self.origin, format_args!("{}: {problem}", self.name))
    }

    pub(crate) fn expr(&self) -> Result<Expr, SubmitError> {
        Expr::parse(&self.value).map_err(|why| self.error(format_args!("expected a ClassAd expression: {why}")))
    }

    pub(crate) fn boolean(&self) -> Result<bool, SubmitError> {
        constant(&self.value, |value| value.as_bool()).ok_or_else(|| self.error("expected true or false"))
    }

    pub(crate) fn integer(&self) -> Result<i64, SubmitError> {
        integer(&self.value).ok_or_else(|| self.error("expected a whole number"))
    }

    /// The one of `choices` that the value names, in any case.
    pub(crate) fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T, SubmitError> {
        let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(&self.value));
        chosen.map(|&(_, choice)| choice).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
            self.error(format_args!("expected one of {}", names.join(", ")))
        })
    }

    pub(crate) fn unquoted(&self) -> &str {
        self.value.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(&self.value)
    }

    /// File names, which only commas separate.
    pub(crate) fn files(&self) -> Vec<&str> {
        self.unquoted().split(',').map(str::trim_ascii).filter(|file| !file.is_empty()).collect()
    }

    /// A number with K, M, G or T after it, or else in `unit`s already. It is rounded up to whole `unit`s.
    pub(crate) fn size(&self, unit: u64) -> Option<i64> {
        let end = self.value.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(self.value.len());
        let (number, suffix) = self.value.split_at(end);
        let scale = match suffix.trim_ascii().to_ascii_lowercase().as_str() {
            "" => unit,
            "k" | "kb" | "kib" => KIB,
            "m" | "mb" | "mib" => MIB,
            "g" | "gb" | "gib" => 1 << 30,
            "t" | "tb" | "tib" => 1 << 40,
            _ => return None,
        };
        let size = ((number.parse::<f64>().ok()? * scale as f64).floor() / unit as f64).ceil();
        (size < i64::MAX as f64).then_some(size as i64)
    }
}

/// Digits, or an expression that needs no ad.
pub(crate) fn integer(text: &str) -> Option<i64> {
    // For the ClassAd parser a leading zero is special.
    text.parse().ok().or_else(|| constant(text, |value| value.as_int()))
}

pub(crate) fn constant<T>(text: &str, convert: impl FnOnce(Value) -> Option<T>) -> Option<T> {
    convert(Expr::parse(text).ok()?.eval(&EvalContext::new(eyrie_host::now())))
}

/// What follows `prefix`, in any case.
pub(crate) fn strip_prefix_any_case<'a>(text: &'a str, prefix: &str) -> Option<&'a str> {
    let (start, rest) = text.split_at_checked(prefix.len())?;
    start.eq_ignore_ascii_case(prefix).then_some(rest)
}

/// Items that commas or white space separate.
pub(crate) fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c == ',' || c.is_ascii_whitespace()).filter(|item| !item.is_empty())
}

/// Whether a user may give a job an attribute of this name.
pub(crate) fn is_attribute(name: &str) -> bool {
    const MAX_NAME_BYTES: usize = 256;
    is_identifier(name) && name.len() <= MAX_NAME_BYTES && !is_private(name)
}

pub(crate) fn is_identifier(text: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || c == '_';
    text.starts_with(|c: char| !c.is_ascii_digit()) && text.chars().all(is_allowed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_binary_and_round_up() {
        let size = |text| SubmitLine::of_knob("size", text).size(MIB);
        for (text, mib) in [("5", 5), ("2 GB", 2048), ("1.5g", 1536), ("1k", 1), ("0", 0), ("1TiB", 1 << 20)] {
            assert_eq!(size(text), Some(mib), "{text}");
        }
        for text in ["2 * 1024", "GB", "1.2.3", "-1", "5 parsecs", "99999999999999999999999 T"] {
            assert_eq!(size(text), None, "{text}");
        }
    }
}
