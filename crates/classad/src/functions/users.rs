//! Functions of user names.

use super::{CallArgs, CallResult, ExceptionalValue, string};
use crate::value::Value;
use crate::{UserTables, limits, user_tables};

/// `splitUserName` and `splitSlotName`. `without` gives the two halves of a name that has no `@`.
pub(super) fn split_at_sign<'a>(args: CallArgs<'_, 'a>, without: fn(&str) -> (&str, &str)) -> CallResult<Value<'a>> {
    let name = string(args.value(0))?;
    let halves: [&str; 2] = name.split_once('@').unwrap_or_else(|| without(&name)).into();
    Ok(args.evaluator.list(halves.into_iter().map(|half| half.to_owned().into())))
}

/// `userMap(map, user)` gives all that the map says. With a third argument it gives one item of that: the one which the
/// argument names, or else the first. A fourth is the answer for a user whom the map lacks.
pub(super) fn map<'a>(args: CallArgs<'_, 'a>) -> CallResult<Value<'a>> {
    let mapped = match (args.value(0), args.value(1)) {
        (Value::Error, _) | (_, Value::Error) => return Err(ExceptionalValue::Error),
        (Value::Str(map), Value::Str(user)) => look_up(args, |tables| tables.map(&map, &user))?,
        _ => None,
    };
    let answer = match (mapped, args.optional(2)) {
        (Some(items), Some(preferred)) => choose(&items, preferred.into_str().as_deref()),
        (mapped, _) => mapped,
    };
    answer.map(Value::from).or_else(|| args.optional(3)).ok_or(ExceptionalValue::Undefined)
}

fn choose(items: &str, preferred: Option<&str>) -> Option<String> {
    let mut items = items.split(',').map(str::trim).filter(|item| !item.is_empty());
    let is_preferred = |item: &&str| preferred.is_some_and(|preferred| preferred.eq_ignore_ascii_case(item));
    items.clone().find(is_preferred).or(items.next()).map(String::from)
}

/// `userHome(user)`, or `userHome(user, default)`.
pub(super) fn home<'a>(args: CallArgs<'_, 'a>) -> CallResult<Value<'a>> {
    let user = args.value(0);
    if let Value::Str(user) = &user
        && let Some(home) = look_up(args, |tables| tables.home(user))?
    {
        return Ok(home.into());
    }
    match (user, args.value_or(1, "")) {
        (_, Value::Str(default)) if !default.is_empty() => Ok(Value::Str(default)),
        (Value::Str(_) | Value::Undefined, _) => Err(ExceptionalValue::Undefined),
        _ => Err(ExceptionalValue::Error),
    }
}

fn look_up(args: CallArgs<'_, '_>, question: impl Fn(&dyn UserTables) -> Option<String>) -> CallResult<Option<String>> {
    if !args.evaluator.budget.spend(limits::STEPS_PER_USER_LOOKUP) {
        return Err(ExceptionalValue::Error);
    }
    Ok(user_tables::ask(question))
}
