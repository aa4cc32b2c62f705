//! Conversions from one type to another.

use std::borrow::Cow;
use std::fmt::{self, Write};

use super::{CallArgs, CallResult, ExceptionalValue};
use crate::eval::EvalBudget;
use crate::number;
use crate::syntax::{ExprPrinter, SyntaxDialect};
use crate::time::IntervalText;
use crate::value::Value;

pub(super) fn to_bool(value: &Value<'_>) -> CallResult<bool> {
    match value {
        Value::Str(text) if text.eq_ignore_ascii_case("true") => Ok(true),
        Value::Str(text) if text.eq_ignore_ascii_case("false") => Ok(false),
        Value::Str(_) => Err(ExceptionalValue::Undefined),
        Value::RelTime(seconds) => Ok(number::truncate(*seconds) != 0),
        _ => value.as_bool().ok_or(ExceptionalValue::of(value)),
    }
}

pub(super) fn to_int(value: &Value<'_>) -> CallResult<i64> {
    match value {
        Value::Int(value) => Ok(*value),
        Value::AbsTime(time) => Ok(time.seconds),
        _ => to_real(value).map(number::truncate),
    }
}

pub(super) fn to_real(value: &Value<'_>) -> CallResult<f64> {
    match value {
        Value::Str(text) => number::leading_real(text).ok_or(ExceptionalValue::Error),
        Value::AbsTime(time) => Ok(time.seconds as f64),
        Value::RelTime(seconds) => Ok(number::truncate(*seconds) as f64),
        _ => value.as_real().ok_or(ExceptionalValue::of(value)),
    }
}

impl<'a> CallArgs<'_, 'a> {
    /// Converts a value to text, as `string()` does.
    pub(super) fn text(self, value: Value<'a>) -> CallResult<Cow<'a, str>> {
        match value {
            Value::Str(text) => Ok(text),
            Value::Undefined | Value::Error => Err(ExceptionalValue::of(&value)),
            Value::AbsTime(time) => Ok(time.to_string().into()),
            Value::RelTime(seconds) => Ok(IntervalText(whole_seconds(seconds)).to_string().into()),
            _ => self.printed(|printer| printer.value(&value)).map(Cow::Owned),
        }
    }

    /// Prints in new syntax, for as long as the budget lasts.
    pub(super) fn printed(self, print: impl FnOnce(&mut ExprPrinter<'_>) -> fmt::Result) -> CallResult<String> {
        let mut out = MeteredString { budget: self.evaluator.budget, text: String::new() };
        print(&mut ExprPrinter::new(&mut out, SyntaxDialect::New)).or(Err(ExceptionalValue::Error))?;
        Ok(out.text)
    }
}

fn whole_seconds(seconds: f64) -> f64 {
    number::truncate(seconds) as f64
}

/// A string that charges the budget as it grows.
struct MeteredString<'b> {
    budget: &'b EvalBudget,
    text: String,
}

impl Write for MeteredString<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.budget.meter().write_str(text)?;
        self.text.write_str(text)
    }
}
