//! Functions of numbers.

use super::convert::to_real;
use super::{CallArgs, CallResult, ExceptionalValue};
use crate::number::truncate;
use crate::value::Value;

pub(super) fn round<'a>(args: CallArgs<'_, 'a>, rounding: fn(f64) -> f64) -> CallResult<Value<'a>> {
    match args.value(0) {
        whole @ Value::Int(_) => Ok(whole),
        other => Ok(truncate(rounding(real(&other)?)).into()),
    }
}

pub(super) fn pow<'a>(args: CallArgs<'_, 'a>) -> CallResult<Value<'a>> {
    let base = args.value(0);
    let exponent = args.value(1);
    let power = real(&base)?.powf(real(&exponent)?);
    Ok(if let (Value::Int(_), Value::Int(0..)) = (base, exponent) { truncate(power).into() } else { power.into() })
}

/// Rounds up to a multiple of a step. Given a list, it takes the first member that is large enough, and past the
/// end of the list the last member is the step.
pub(super) fn quantize<'a>(args: CallArgs<'_, 'a>) -> CallResult<Value<'a>> {
    let value = args.value(0);
    let mut step = args.value(1);
    let amount = real(&value)?;
    if let Value::List(sizes) = step {
        step = Value::Int(0);
        for size in args.evaluator.members(&sizes) {
            if real(&size)? >= amount {
                return Ok(size);
            }
            step = size;
        }
    }
    let unit = real(&step)?;
    Ok(match (&value, step) {
        _ if unit.abs() <= 1e-8 => value,
        (Value::Int(value), Value::Int(step)) => {
            Value::Int(value.wrapping_add(step).wrapping_sub(1).wrapping_div(step).wrapping_mul(step))
        }
        _ => Value::Real((amount / unit).ceil() * unit),
    })
}

pub(super) fn random<'a>(args: CallArgs<'_, 'a>) -> CallResult<Value<'a>> {
    match args.value_or(0, 1.0) {
        Value::Int(bound @ 1..) => Ok(fastrand::i64(0..bound).into()),
        Value::Real(bound) if bound > 0.0 => Ok((fastrand::f64() * bound).into()),
        Value::Int(_) | Value::Real(_) => Err(args.abort()),
        _ => Err(ExceptionalValue::Error),
    }
}

/// Converts an argument to a real. The functions of numbers make `undefined` an error.
fn real(value: &Value<'_>) -> CallResult<f64> {
    to_real(value).or(Err(ExceptionalValue::Error))
}
