//! Functions of lists.

use super::{CallArgs, CallResult, ExceptionalValue, list};
use crate::operator::BinaryOperator;
use crate::value::{NestedAdContents, Value};

/// `size(x)`: the bytes of a string, the members of a list, or the attributes of a record.
pub(super) fn size<'a>(args: CallArgs<'_, 'a>) -> CallResult<Value<'a>> {
    let size = match args.value(0) {
        Value::Str(text) => crate::bytes_from_text(&text).len(),
        Value::List(list) => list.len(),
        Value::Record(record) => match record.contents() {
            NestedAdContents::Fields(fields) => fields.len(),
            NestedAdContents::Ad(ad) => {
                let count = ad.names().len();
                args.evaluator.budget.spend(count);
                count
            }
        },
        other => return Err(ExceptionalValue::of(&other)),
    };
    Ok(Value::Int(size as i64))
}

/// `member(value, list)` with `==`, and `identicalMember(value, list)` with `=?=`.
pub(super) fn member<'a>(args: CallArgs<'_, 'a>, equality: BinaryOperator) -> CallResult<Value<'a>> {
    let wanted = args.value(0);
    let members = list(args.value(1));
    match wanted {
        Value::Undefined if equality == BinaryOperator::Equal => Err(ExceptionalValue::Undefined),
        Value::Error if equality == BinaryOperator::Equal => members.and(Err(ExceptionalValue::Error)),
        Value::List(_) | Value::Record(_) => members.and(Err(ExceptionalValue::Error)),
        _ => Ok(args.evaluator.members(&members?).any(|member| equality.apply(&member, &wanted).is_true()).into()),
    }
}

/// How many members of a list a comparison must hold for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Quantifier {
    Any,
    All,
}

/// `anyCompare(operator, list, value)` and `allCompare(operator, list, value)`.
pub(super) fn compare<'a>(args: CallArgs<'_, 'a>, quantifier: Quantifier) -> CallResult<Value<'a>> {
    // One comparison with this result settles the answer.
    let decisive = quantifier == Quantifier::Any;
    let symbol = args.value(0);
    let operator = match symbol.as_str().ok_or(ExceptionalValue::of(&symbol))? {
        "<" => BinaryOperator::Less,
        "<=" => BinaryOperator::LessOrEqual,
        "==" => BinaryOperator::Equal,
        "!=" => BinaryOperator::NotEqual,
        ">=" => BinaryOperator::GreaterOrEqual,
        ">" => BinaryOperator::Greater,
        "is" => BinaryOperator::Is,
        "isnt" => BinaryOperator::Isnt,
        _ => return Err(ExceptionalValue::Error),
    };
    let members = list(args.value(1))?;
    let other = args.value(2);
    for member in args.evaluator.members(&members) {
        match operator.apply(&member, &other) {
            Value::Bool(holds) if holds == decisive => return Ok(decisive.into()),
            Value::Bool(_) => {}
            Value::Undefined => return Ok(false.into()),
            _ => return Err(ExceptionalValue::Error),
        }
    }
    Ok((!decisive).into())
}

pub(super) fn sum<'a>(args: CallArgs<'_, 'a>) -> CallResult<Value<'a>> {
    Ok(reduce(args, |sum, next| BinaryOperator::Add.apply(&sum, &next))?.unwrap_or(Value::Int(0)))
}

pub(super) fn average<'a>(args: CallArgs<'_, 'a>) -> CallResult<Value<'a>> {
    let mut count = 1.0;
    let sum = reduce(args, |sum, next| {
        count += 1.0;
        BinaryOperator::Add.apply(&sum, &next)
    });
    Ok(sum?.map_or(Value::Int(0), |sum| BinaryOperator::Divide.apply(&sum, &count.into())))
}

/// `min(list)` and `max(list)`. As in arithmetic, one real makes the result real, and booleans become integers.
pub(super) fn extreme<'a>(args: CallArgs<'_, 'a>, beats: BinaryOperator) -> CallResult<Value<'a>> {
    let better = |best: Value<'a>, next: Value<'a>| {
        let winner = if beats.apply(&next, &best).is_true() { &next } else { &best };
        match (&best, &next) {
            (Value::Real(_), _) | (_, Value::Real(_)) => winner.as_real().map(Value::Real),
            _ => winner.as_int().map(Value::Int),
        }
        .unwrap_or(Value::Error)
    };
    reduce(args, better)?.ok_or(ExceptionalValue::Undefined)
}

/// Combines the numbers in a list, skipping members that are undefined.
fn reduce<'a>(
    args: CallArgs<'_, 'a>,
    mut combine: impl FnMut(Value<'a>, Value<'a>) -> Value<'a>,
) -> CallResult<Option<Value<'a>>> {
    let mut result = None;
    for member in args.evaluator.members(&list(args.value(0))?) {
        result = match (result, member) {
            (result, Value::Undefined) => result,
            (_, member) if member.as_real().is_none() => return Err(ExceptionalValue::Error),
            (Some(result), member) => Some(combine(result, member)),
            (None, member) => Some(member),
        };
    }
    Ok(result)
}
