//! Values that may be written as ClassAd expressions. Each function gives `None` for text of another type.

use std::time::SystemTime;

use eyrie_classad::{EvalContext, Expr, Value};

/// A real is truncated, and a boolean is 0 or 1.
pub(crate) fn integer(text: &str) -> Option<i64> {
    // Not left to the ClassAd parser, for which a leading zero is special.
    text.trim_ascii().parse().ok().or_else(|| evaluate(text, |value| value.as_int()))
}

pub(crate) fn real(text: &str) -> Option<f64> {
    text.trim_ascii().parse().ok().or_else(|| evaluate(text, |value| value.as_real()))
}

/// A number is true unless it is zero.
pub(crate) fn boolean(text: &str) -> Option<bool> {
    evaluate(text, |value| value.as_bool())
}

pub(crate) fn string(text: &str) -> Option<String> {
    evaluate(text, |value| value.as_str().map(str::to_owned))
}

/// A string without its quotes, and any other value in the new ClassAd syntax.
pub(crate) fn printed(text: &str) -> Option<String> {
    evaluate(text, |value| match value {
        Value::Str(text) => Some(text.to_string()),
        // `Display` writes the old syntax, which spells reals and backslashes differently.
        Value::Real(_) | Value::List(_) | Value::Record(_) => string(&format!("string({value})")),
        _ => Some(value.to_string()),
    })
}

fn evaluate<T>(text: &str, convert: impl FnOnce(Value) -> Option<T>) -> Option<T> {
    let now = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs().cast_signed());
    convert(Expr::parse(text).ok()?.eval(&EvalContext::new(now)))
}
