//! Reading names and values that a user or a worker has written into a job's ad.

use eyrie_classad::{Ad, Attribute, EvalContext, Expr, Name, Value};

/// The longest text that [`one_line`] keeps, in bytes.
const MAX_LINE: usize = 8000;

/// The text without control characters. A line break would let its writer forge an event, or a record in the history.
pub fn one_line(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_LINE)].trim().replace(char::is_control, " ")
}

/// Whether the name can be written in an ad without quotes.
pub fn is_identifier(name: &str) -> bool {
    const KEYWORDS: [&str; 7] = ["true", "false", "undefined", "error", "is", "isnt", "parent"];
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        && !KEYWORDS.iter().any(|word| word.eq_ignore_ascii_case(name))
}

/// The attribute's value, if that is a string and takes no evaluation.
pub fn literal_string(attribute: Attribute) -> Option<String> {
    let value = attribute.expr().map_or_else(|| Value::literal(attribute.text()), Expr::as_literal);
    Some(value?.into_str()?.into())
}

/// A time or a limit that the user may have written as an expression. Unlike [`Ad::int`], this gives it the clock.
pub fn evaluated_int(job: &Ad, name: &str, now: i64) -> Option<i64> {
    EvalContext::for_policy(now).my(job).attribute(&Name::new(name)).as_int()
}
