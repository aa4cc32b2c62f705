//! Conversions from one type to another.

use std::borrow::Cow;
use std::fmt::{self, Write};

use super::{Args, Fault, Outcome};
use crate::eval::Budget;
use crate::number;
use crate::syntax::{Dialect, Printer};
use crate::time::Interval;
use crate::value::Value;

pub(super) fn to_bool(value: &Value<'_>) -> Outcome<bool> {
    match value {
        Value::Str(text) if text.eq_ignore_ascii_case("true") => Ok(true),
        Value::Str(text) if text.eq_ignore_ascii_case("false") => Ok(false),
        Value::Str(_) => Err(Fault::Undefined),
        Value::RelTime(seconds) => Ok(number::truncate(*seconds) != 0),
        _ => value.as_bool().ok_or(Fault::of(value)),
    }
}

pub(super) fn to_int(value: &Value<'_>) -> Outcome<i64> {
    match value {
        Value::Int(value) => Ok(*value),
        Value::AbsTime(time) => Ok(time.seconds),
        _ => to_real(value).map(number::truncate),
    }
}

pub(super) fn to_real(value: &Value<'_>) -> Outcome<f64> {
    match value {
        Value::Str(text) => number::leading_real(text).ok_or(Fault::Error),
        Value::AbsTime(time) => Ok(time.seconds as f64),
        Value::RelTime(seconds) => Ok(number::truncate(*seconds) as f64),
        _ => value.as_real().ok_or(Fault::of(value)),
    }
}

impl<'a> Args<'_, 'a> {
    /// What `string()` gives.
    pub(super) fn text(self, value: Value<'a>) -> Outcome<Cow<'a, str>> {
        match value {
            Value::Str(text) => Ok(text),
            Value::Undefined | Value::Error => Err(Fault::of(&value)),
            Value::AbsTime(time) => Ok(time.to_string().into()),
            Value::RelTime(seconds) => Ok(Interval(whole(seconds)).to_string().into()),
            _ => self.printed(|printer| printer.value(&value)).map(Cow::Owned),
        }
    }

    /// Prints in new syntax, for as long as the budget lasts.
    pub(super) fn printed(self, print: impl FnOnce(&mut Printer<'_>) -> fmt::Result) -> Outcome<String> {
        let mut out = Metered { budget: self.evaluator.budget, text: String::new() };
        print(&mut Printer::new(&mut out, Dialect::New)).or(Err(Fault::Error))?;
        Ok(out.text)
    }
}

fn whole(seconds: f64) -> f64 {
    number::truncate(seconds) as f64
}

struct Metered<'b> {
    budget: &'b Budget,
    text: String,
}

impl Write for Metered<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.budget.meter().write_str(text)?;
        self.text.write_str(text)
    }
}
