//! Functions of dates, times and intervals.

use super::convert::to_int;
use super::strftime::strftime;
use super::{CallArgs, CallResult, ExceptionalValue, string};
use crate::eval::LookupScope;
use crate::expr::{Expr, ExprNode, sorted_fields};
use crate::name::Name;
use crate::number::{truncate, truncate_to_32};
use crate::time::{AbsTime, CivilTime, DAY};
use crate::value::{TreeSlice, Value};

const PARTS: [&str; 6] = ["Year", "Month", "Day", "Hours", "Minutes", "Seconds"];

/// `absTime(seconds, offset)`. Numbers are cut to 32 bits, as in HTCondor. Only the parser reads a time from a string;
/// here a string passes through.
pub(super) fn absolute<'a>(args: CallArgs<'_, 'a>) -> CallResult<Value<'a>> {
    let offset = args.optional(1).map(|offset| match offset {
        Value::Int(offset) => Ok(offset as i32),
        Value::Real(offset) => Ok(truncate_to_32(offset)),
        Value::RelTime(offset) => Ok(truncate(offset) as i32),
        _ => Err(ExceptionalValue::Error),
    });
    let offset = offset.transpose()?;
    let seconds = match args.optional(0) {
        None => args.evaluator.now(),
        Some(Value::Int(_)) if offset == Some(-1) => return Err(args.abort()),
        Some(Value::Int(seconds)) => (seconds as i32).into(),
        Some(Value::Real(seconds)) => truncate_to_32(seconds).into(),
        Some(Value::RelTime(seconds)) => truncate(seconds),
        Some(same @ (Value::AbsTime(_) | Value::Str(_))) => return Ok(same),
        Some(other) => return Err(ExceptionalValue::of(&other)),
    };
    Ok(Value::AbsTime(offset.map_or_else(|| AbsTime::local(seconds), |offset| AbsTime { seconds, offset })))
}

/// `relTime(seconds)`. Only the parser reads an interval from a string; here a string is zero, as in HTCondor.
pub(super) fn relative<'a>(args: CallArgs<'_, 'a>) -> CallResult<Value<'a>> {
    Ok(Value::RelTime(match args.value(0) {
        Value::Int(seconds) => (seconds as i32).into(),
        Value::Real(seconds) | Value::RelTime(seconds) => seconds,
        Value::AbsTime(time) => time.seconds as f64,
        Value::Str(_) => 0.0,
        other => return Err(ExceptionalValue::of(&other)),
    }))
}

pub(super) fn zone_offset<'a>(args: CallArgs<'_, 'a>) -> CallResult<Value<'a>> {
    Ok(Value::RelTime(AbsTime::local(args.evaluator.now()).offset.into()))
}

pub(super) fn since_midnight<'a>(args: CallArgs<'_, 'a>) -> CallResult<Value<'a>> {
    Ok(Value::RelTime(AbsTime::local(args.evaluator.now()).wall().rem_euclid(DAY) as f64))
}

/// `getYear` and its like, in this machine's time zone whatever offset the time has.
pub(super) fn date_part<'a>(args: CallArgs<'_, 'a>, part: fn(CivilTime) -> i64) -> CallResult<Value<'a>> {
    let Value::AbsTime(time) = args.value(0) else { return Err(ExceptionalValue::Error) };
    Ok(part(AbsTime::local(time.seconds).civil()).into())
}

pub(super) fn days<'a>(args: CallArgs<'_, 'a>) -> CallResult<Value<'a>> {
    let Value::RelTime(seconds) = args.value(0) else { return Err(ExceptionalValue::Error) };
    Ok((truncate(seconds) / DAY).into())
}

/// `getHours`, `getMinutes` and `getSeconds`: the part that counts in `unit` seconds, up to `count`.
pub(super) fn clock_part<'a>(args: CallArgs<'_, 'a>, unit: i64, count: i64) -> CallResult<Value<'a>> {
    let seconds = match args.value(0) {
        Value::AbsTime(time) => AbsTime::local(time.seconds).wall().rem_euclid(DAY),
        Value::RelTime(seconds) => truncate(seconds),
        _ => return Err(ExceptionalValue::Error),
    };
    Ok((seconds / unit % count).into())
}

/// `splitTime(time)`: a record of the parts of a time or an interval.
pub(super) fn split<'a>(args: CallArgs<'_, 'a>) -> CallResult<Value<'a>> {
    let fields = match args.value(0) {
        Value::RelTime(seconds) => interval_fields(seconds),
        other => {
            let time = instant(&other)?;
            let parts = PARTS.into_iter().zip(time.civil().parts().map(ExprNode::Int));
            parts
                .chain([("Type", ExprNode::Str("AbsoluteTime".into())), ("Offset", ExprNode::Int(time.offset.into()))])
                .collect()
        }
    };
    args.evaluator.budget.spend(fields.len() * crate::limits::STEPS_PER_MEMBER);
    let fields = fields.into_iter().map(|(name, node)| (Name::new(name), Expr(node))).collect();
    Ok(args.evaluator.record(TreeSlice::Shared(sorted_fields(fields)), LookupScope::Nowhere))
}

/// The parts of an interval. The first that is not zero carries the sign.
fn interval_fields(total: f64) -> Vec<(&'static str, ExprNode)> {
    let whole = total.abs() as i64;
    let mut parts = [whole / DAY, whole % DAY / 3600, whole % 3600 / 60];
    let mut seconds = (whole % 60) as f64 + total.abs().fract();
    match parts.iter_mut().find(|part| **part > 0) {
        Some(first) if total < 0.0 => *first = -*first,
        None if total < 0.0 => seconds = -seconds,
        _ => {}
    }
    let parts = ["Days", "Hours", "Minutes"].into_iter().zip(parts.map(ExprNode::Int));
    parts.chain([("Seconds", ExprNode::Real(seconds)), ("Type", ExprNode::Str("RelativeTime".into()))]).collect()
}

/// `formatTime(time, format)`. It also takes a record such as `splitTime` gives.
pub(super) fn format<'a>(args: CallArgs<'_, 'a>) -> CallResult<Value<'a>> {
    let parts = match args.value_or(0, args.evaluator.now()) {
        record @ Value::Record(_) => {
            let mut parts = [1900, 1, 0, 0, 0, 0];
            for (part, name) in parts.iter_mut().zip(PARTS) {
                if let Value::Int(value) = args.evaluator.select(&record, &Name::new(name)) {
                    *part = (value as i32).into();
                }
            }
            parts
        }
        other => instant(&other).or(Err(ExceptionalValue::Error))?.civil().parts(),
    };
    let format = string(args.value_or(1, "%c"))?;
    args.evaluator.budget.spend(format.len() * crate::limits::STEPS_PER_MEMBER);
    strftime(&format, parts).map(Value::from).ok_or(ExceptionalValue::Error)
}

/// `interval(seconds)`, as `[[[days+]hours:]minutes:]seconds`, of which only the first part is signed.
pub(super) fn interval<'a>(args: CallArgs<'_, 'a>) -> CallResult<Value<'a>> {
    let total = to_int(&args.value(0)).or(Err(ExceptionalValue::Error))? as i32;
    let sign = if total < 0 { "-" } else { "" };
    let total = i64::from(total).abs();
    Ok(Value::from(match (total / DAY, total % DAY / 3600, total % 3600 / 60, total % 60) {
        (0, 0, 0, seconds) => format!("{sign}{seconds}"),
        (0, 0, minutes, seconds) => format!("{sign}{minutes}:{seconds:02}"),
        (0, hours, minutes, seconds) => format!("{sign}{hours}:{minutes:02}:{seconds:02}"),
        (days, hours, minutes, seconds) => format!("{sign}{days}+{hours:02}:{minutes:02}:{seconds:02}"),
    }))
}

fn instant(value: &Value<'_>) -> CallResult<AbsTime> {
    match value {
        Value::AbsTime(time) => Ok(*time),
        Value::Int(seconds) => Ok(AbsTime::local(*seconds)),
        Value::Real(seconds) => Ok(AbsTime::local(truncate_to_32(*seconds).into())),
        _ => Err(ExceptionalValue::of(value)),
    }
}
