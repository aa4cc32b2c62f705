//! Numbers as C prints them, where ClassAd functions make that visible.

use std::fmt;

/// `%.15E`, with HTCondor's spelling of the values that are not finite.
pub(crate) struct Scientific(pub(crate) f64);

impl fmt::Display for Scientific {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match split_exponent(self.0, 15) {
            Some((mantissa, exponent)) => write!(f, "{mantissa}E{exponent:+03}"),
            None if self.0.is_nan() => f.write_str("NaN"),
            None => f.write_str(if self.0 < 0.0 { "-INF" } else { "INF" }),
        }
    }
}

/// `%g`: six significant digits, without trailing zeros.
pub(crate) fn general(value: f64) -> String {
    let trimmed = |digits: &str| match digits.contains('.') {
        true => digits.trim_end_matches('0').trim_end_matches('.').to_owned(),
        false => digits.to_owned(),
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
