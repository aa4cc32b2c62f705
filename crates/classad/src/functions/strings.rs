//! Building, cutting and comparing strings.

use std::borrow::Cow;
use std::cmp::Ordering;

use super::{CallArgs, CallResult, ExceptionalValue, defined};
use crate::value::Value;
use crate::{bytes_from_text, text_from_bytes};

pub(super) fn strcat<'a>(args: CallArgs<'_, 'a>) -> CallResult<Value<'a>> {
    let mut joined = String::new();
    for index in 0..args.exprs.len() {
        joined.push_str(&args.text(args.value(index))?);
    }
    Ok(joined.into())
}

/// `join(list)`, `join(separator, list)` or `join(separator, item, …)`.
pub(super) fn join<'a>(args: CallArgs<'_, 'a>) -> CallResult<Value<'a>> {
    match (args.value_or(0, ""), args.exprs.len()) {
        (Value::List(list), 1) => joined(args, "".into(), &mut args.evaluator.members(&list)),
        (separator, 2) => match args.value(1) {
            Value::List(list) => joined(args, separator, &mut args.evaluator.members(&list)),
            item => joined(args, separator, &mut std::iter::once(item)),
        },
        (separator, count) => joined(args, separator, &mut (1..count).map(|index| args.value(index))),
    }
}

/// Joins the items that are not undefined. The result is undefined only if that leaves nothing.
fn joined<'a>(
    args: CallArgs<'_, 'a>,
    separator: Value<'a>,
    items: &mut dyn Iterator<Item = Value<'a>>,
) -> CallResult<Value<'a>> {
    let mut skipped = matches!(separator, Value::Undefined);
    let separator = if skipped { "".into() } else { args.text(separator)? };
    let mut joined = None::<String>;
    for item in items {
        if matches!(item, Value::Undefined) {
            skipped = true;
            continue;
        }
        let joined = joined.get_or_insert_default();
        if !joined.is_empty() {
            args.charge_bytes(separator.len())?;
            joined.push_str(&separator);
        }
        joined.push_str(&args.text(item)?);
    }
    if skipped && joined.is_none() { Err(ExceptionalValue::Undefined) } else { Ok(joined.unwrap_or_default().into()) }
}

/// `substr(text, offset, length)`, which counts bytes. A negative offset is from the end, and a negative length leaves
/// that much off the end.
pub(super) fn substr<'a>(args: CallArgs<'_, 'a>) -> CallResult<Value<'a>> {
    let values = defined([args.value(0), args.value(1), args.value_or(2, i64::from(i32::MAX))])?;
    let [Value::Str(text), Value::Int(offset), Value::Int(length)] = values else {
        return Err(ExceptionalValue::Error);
    };
    let bytes = bytes_from_text(&text);
    // HTCondor keeps the low 32 bits of each.
    let size = bytes.len() as i64;
    let offset = i64::from(offset as i32);
    let length = i64::from(length as i32);
    let start = if offset < 0 { size + offset } else { offset }.clamp(0, size);
    let end = if length < 0 { size + length } else { start + length }.clamp(start, size);
    let range = start as usize..end as usize;
    Ok(Value::Str(match (&text, &bytes) {
        (Cow::Borrowed(whole), Cow::Borrowed(_)) => text_from_bytes(&whole.as_bytes()[range]),
        _ => text_from_bytes(&bytes[range]).into_owned().into(),
    }))
}

/// `strcmp` and `stricmp`.
pub(super) fn compare<'a>(args: CallArgs<'_, 'a>, order: fn(&str, &str) -> Ordering) -> CallResult<Value<'a>> {
    let [a, b] = defined([args.value(0), args.value(1)])?;
    Ok(Value::Int(order(&args.text(a)?, &args.text(b)?) as i64))
}

/// `versioncmp`, `versionLT` and their like. `verdict` turns the order of the two versions into the result.
pub(super) fn versions<'a>(args: CallArgs<'_, 'a>, verdict: fn(i64) -> Value<'a>) -> CallResult<Value<'a>> {
    let [a, b] = defined([args.value(0), args.value(1)])?;
    Ok(verdict(version_order(&args.text(a)?, &args.text(b)?)))
}

pub(super) fn version_in_range<'a>(args: CallArgs<'_, 'a>) -> CallResult<Value<'a>> {
    let [low, high] = defined([args.value(1), args.value(2)])?;
    let version = args.text(args.value(0)).or(Err(ExceptionalValue::Error))?;
    let low = args.text(low)?;
    let high = args.text(high)?;
    Ok((version_order(&low, &version) <= 0 && version_order(&version, &high) <= 0).into())
}

/// Runs of digits compare as numbers, and as fractions if they have leading zeros. `versioncmp` shows the size of
/// the result as well as its sign.
fn version_order(a: &str, b: &str) -> i64 {
    let a = a.as_bytes();
    let b = b.as_bytes();
    let same = a.iter().zip(b).take_while(|(a, b)| a == b).count();
    let byte = |text: &[u8]| text.get(same).map_or(0, |byte| i64::from(*byte as i8));
    let start = same - a[..same].iter().rev().take_while(|byte| byte.is_ascii_digit()).count();
    // The leading zeros and all the digits of the number in which the two part. A last digit is not a leading zero.
    let zeros_and_digits = |text: &[u8]| {
        let digits = text[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
        let zeros = text[start..].iter().take(digits.saturating_sub(1)).take_while(|byte| **byte == b'0').count();
        (zeros as i64, digits as i64)
    };
    match (zeros_and_digits(a), zeros_and_digits(b)) {
        ((_, 0), _) | (_, (_, 0)) => byte(a) - byte(b),
        ((a_zeros, _), (b_zeros, _)) if a_zeros != b_zeros => b_zeros - a_zeros,
        ((0, a_digits), (0, b_digits)) if a_digits != b_digits => a_digits - b_digits,
        _ => byte(a) - byte(b),
    }
}
