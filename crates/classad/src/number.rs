//! Numbers as C prints, reads and casts them, where ClassAd functions make that visible.

use std::fmt;

use crate::syntax::is_space;

/// Prints as C's `%.15E`, with HTCondor's spelling of the values that are not finite.
pub(crate) struct ScientificNotation(pub(crate) f64);

impl fmt::Display for ScientificNotation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match split_exponent(self.0, 15) {
            Some((mantissa, exponent)) => write!(f, "{mantissa}E{exponent:+03}"),
            None if self.0.is_nan() => f.write_str("NaN"),
            None => f.write_str(if self.0 < 0.0 { "-INF" } else { "INF" }),
        }
    }
}

/// Prints as C's `%g`: six significant digits, without trailing zeros.
pub(crate) fn general(value: f64) -> String {
    let trimmed = |digits: &str| {
        if digits.contains('.') {
            digits.trim_end_matches('0').trim_end_matches('.').to_owned()
        } else {
            digits.to_owned()
        }
    };
    match split_exponent(value, 5) {
        Some((_, exponent @ -4..=5)) => trimmed(&format!("{value:.*}", (5 - exponent) as usize)),
        Some((mantissa, exponent)) => format!("{}e{exponent:+03}", trimmed(&mantissa)),
        None => value.to_string().to_ascii_lowercase(),
    }
}

fn split_exponent(value: f64, decimals: usize) -> Option<(String, i32)> {
    let text = format!("{value:.decimals$e}");
    let (mantissa, exponent) = text.split_once('e')?;
    Some((mantissa.to_owned(), exponent.parse().ok()?))
}

/// C's cast to a 64-bit integer on x86-64, where whatever does not fit becomes the least one.
pub(crate) fn truncate(value: f64) -> i64 {
    if value < -(i64::MIN as f64) { value as i64 } else { i64::MIN }
}

/// As [`truncate`], for 32 bits.
pub(crate) fn truncate_to_32(value: f64) -> i32 {
    i32::try_from(truncate(value)).unwrap_or(i32::MIN)
}

/// Reads the number that `text` starts with, as C's `strtod` does.
pub(crate) fn leading_real(text: &str) -> Option<f64> {
    let text = text.trim_start_matches(is_space);
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let after =
        |prefix: &str| unsigned.split_at_checked(prefix.len()).filter(|(start, _)| start.eq_ignore_ascii_case(prefix));
    let magnitude = if after("inf").is_some() {
        f64::INFINITY
    } else if after("nan").is_some() {
        f64::NAN
    } else if let Some(value) = after("0x").and_then(|(_, digits)| hexadecimal(digits)) {
        value
    } else {
        let (mantissa, exponent) = numeral(unsigned, 10, ['e', 'E']);
        unsigned[..mantissa.len() + exponent.len()].parse().ok()?
    };
    Some(if text.starts_with('-') { -magnitude } else { magnitude })
}

fn hexadecimal(text: &str) -> Option<f64> {
    let (mantissa, exponent) = numeral(text, 16, ['p', 'P']);
    let value =
        mantissa.chars().filter_map(|c| c.to_digit(16)).map(f64::from).reduce(|sum, digit| sum * 16.0 + digit)?;
    let fraction = mantissa.split_once('.').map_or(0, |(_, fraction)| fraction.len());
    let exponent: f64 = exponent.get(1..).map_or(Some(0.0), |exponent| exponent.parse().ok())?;
    Some(if value == 0.0 { 0.0 } else { value * (exponent - 4.0 * fraction as f64).exp2() })
}

/// The digits and point that `text` starts with, and the exponent after them, with its mark.
fn numeral(text: &str, radix: u32, marks: [char; 2]) -> (&str, &str) {
    let is_digit = |c: char| c.is_digit(radix);
    let rest = text.trim_start_matches(is_digit);
    let rest = rest.strip_prefix('.').map_or(rest, |fraction| fraction.trim_start_matches(is_digit));
    let digits = rest.strip_prefix(marks).map(|signed| signed.strip_prefix(['+', '-']).unwrap_or(signed));
    let digits = digits.filter(|digits| digits.starts_with(|c: char| c.is_ascii_digit()));
    let end = digits.map_or(rest, |digits| digits.trim_start_matches(|c: char| c.is_ascii_digit()));
    (&text[..text.len() - rest.len()], &rest[..rest.len() - end.len()])
}
