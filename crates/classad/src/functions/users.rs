//! Functions of user names. No map file and no password database is ever consulted.

use super::{Args, Fault, Outcome, string};
use crate::value::Value;

/// `without` gives the two halves of a name that has no `@`.
pub(super) fn split_at_sign<'a>(args: Args<'_, 'a>, without: fn(&str) -> (&str, &str)) -> Outcome<Value<'a>> {
    let name = string(args.value(0))?;
    let halves: [&str; 2] = name.split_once('@').unwrap_or_else(|| without(&name)).into();
    Ok(args.evaluator.list(halves.into_iter().map(|half| half.to_owned().into())))
}

/// As in a pool that defines no `CLASSAD_USER_MAP_NAMES`: nobody is mapped, which leaves the default.
pub(super) fn map<'a>(args: Args<'_, 'a>) -> Outcome<Value<'a>> {
    match (args.value(0), args.value(1)) {
        (Value::Error, _) | (_, Value::Error) => Err(Fault::Error),
        _ => args.optional(3).ok_or(Fault::Undefined),
    }
}

/// As in a pool that leaves `CLASSAD_ENABLE_USER_HOME` off: nobody has a home, which leaves the default.
pub(super) fn home<'a>(args: Args<'_, 'a>) -> Outcome<Value<'a>> {
    match (args.value(0), args.value_or(1, "")) {
        (_, Value::Str(default)) if !default.is_empty() => Ok(Value::Str(default)),
        (Value::Str(_) | Value::Undefined, _) => Err(Fault::Undefined),
        _ => Err(Fault::Error),
    }
}
