//! The built-in functions: their names, and how they get their arguments.

mod command_line;
mod convert;
mod lists;
mod math;
mod reflection;
mod regex;
mod regexp;
mod strftime;
mod string_lists;
mod strings;
mod times;
mod users;

use std::borrow::Cow;
use std::cmp::Ordering;
use std::ops::RangeInclusive;

use crate::eval::Evaluator;
use crate::expr::Expr;
use crate::name::Name;
use crate::operator::Binary;
use crate::value::{ListValue, Value};

pub(crate) struct Function {
    name: &'static str,
    arity: RangeInclusive<usize>,
    pub(crate) reads: Reads,
    body: Body,
}

/// What a function's result depends on, besides the time.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reads {
    Arguments,
    /// Its arguments, and the members of those that are lists. It returns no list that it was given.
    Lists,
    /// The expression that its first argument names. Looking for that moves the scope, for the rest of the caller too.
    Definition,
    Anything,
}

impl Function {
    pub(crate) fn named(name: &Name) -> Option<&'static Self> {
        FUNCTIONS.iter().find(|function| name.is(function.name))
    }

    pub(crate) fn call<'a>(&self, evaluator: &Evaluator<'_, 'a>, exprs: &'a [Expr]) -> Value<'a> {
        if !self.arity.contains(&exprs.len()) {
            return Value::Error;
        }
        match (self.body)(Args { evaluator, exprs }) {
            Ok(value) => value,
            Err(Fault::Undefined) => Value::Undefined,
            Err(Fault::Error) => Value::Error,
        }
    }

    const fn new(name: &'static str, arity: RangeInclusive<usize>, body: Body) -> Self {
        Self { name, arity, reads: Reads::Arguments, body }
    }

    const fn reading(self, reads: Reads) -> Self {
        Self { reads, ..self }
    }
}

const MANY: usize = usize::MAX;

static FUNCTIONS: &[Function] = &[
    Function::new("ifThenElse", 3..=3, |args| {
        Ok(args.evaluator.conditional(args.exprs.try_into().or(Err(Fault::Error))?))
    }),
    Function::new("debug", 1..=1, |args| Ok(args.value(0))),
    // Types
    Function::new("isUndefined", 1..=1, |args| Ok(matches!(args.value(0), Value::Undefined).into())),
    Function::new("isError", 1..=1, |args| Ok(matches!(args.value(0), Value::Error).into())),
    Function::new("isBoolean", 1..=1, |args| Ok(matches!(args.value(0), Value::Bool(_)).into())),
    Function::new("isInteger", 1..=1, |args| Ok(matches!(args.value(0), Value::Int(_)).into())),
    Function::new("isReal", 1..=1, |args| Ok(matches!(args.value(0), Value::Real(_)).into())),
    Function::new("isString", 1..=1, |args| Ok(matches!(args.value(0), Value::Str(_)).into())),
    Function::new("isList", 1..=1, |args| Ok(matches!(args.value(0), Value::List(_)).into())),
    Function::new("isClassAd", 1..=1, |args| Ok(matches!(args.value(0), Value::Record(_)).into())),
    Function::new("isAbsTime", 1..=1, |args| Ok(matches!(args.value(0), Value::AbsTime(_)).into())),
    Function::new("isRelTime", 1..=1, |args| Ok(matches!(args.value(0), Value::RelTime(_)).into())),
    Function::new("bool", 1..=1, |args| convert::to_bool(&args.value(0)).map(Value::Bool)),
    Function::new("int", 1..=1, |args| convert::to_int(&args.value(0)).map(Value::Int)),
    Function::new("real", 1..=1, |args| convert::to_real(&args.value(0)).map(Value::Real)),
    Function::new("string", 1..=1, |args| args.text(args.value(0)).map(Value::Str)),
    // Numbers
    Function::new("floor", 1..=1, |args| math::round(args, f64::floor)),
    Function::new("ceil", 1..=1, |args| math::round(args, f64::ceil)),
    Function::new("ceiling", 1..=1, |args| math::round(args, f64::ceil)),
    Function::new("round", 1..=1, |args| math::round(args, f64::round_ties_even)),
    Function::new("pow", 2..=2, math::pow),
    Function::new("quantize", 2..=2, math::quantize),
    Function::new("random", 0..=1, math::random).reading(Reads::Anything),
    // Strings
    Function::new("strcat", 0..=MANY, strings::strcat),
    Function::new("join", 0..=MANY, strings::join).reading(Reads::Lists),
    Function::new("substr", 2..=3, strings::substr),
    Function::new("toLower", 1..=1, |args| Ok(args.text(args.value(0))?.to_ascii_lowercase().into())),
    Function::new("toUpper", 1..=1, |args| Ok(args.text(args.value(0))?.to_ascii_uppercase().into())),
    Function::new("strcmp", 2..=2, |args| strings::compare(args, str::cmp)),
    Function::new("stricmp", 2..=2, |args| strings::compare(args, crate::operator::compare_ignoring_case)),
    Function::new("versioncmp", 2..=2, |args| strings::versions(args, Value::Int)),
    Function::new("versionLT", 2..=2, |args| strings::versions(args, |order| (order < 0).into())),
    Function::new("versionLE", 2..=2, |args| strings::versions(args, |order| (order <= 0).into())),
    Function::new("versionEQ", 2..=2, |args| strings::versions(args, |order| (order == 0).into())),
    Function::new("versionGE", 2..=2, |args| strings::versions(args, |order| (order >= 0).into())),
    Function::new("versionGT", 2..=2, |args| strings::versions(args, |order| (order > 0).into())),
    Function::new("version_in_range", 3..=3, strings::version_in_range),
    // Regular expressions
    Function::new("regexp", 2..=3, regexp::matches),
    Function::new("regexpMember", 2..=3, regexp::matches_member).reading(Reads::Lists),
    Function::new("stringList_regexpMember", 2..=4, regexp::matches_item),
    Function::new("regexps", 3..=4, |args| regexp::substitute(args, "")),
    Function::new("replace", 3..=4, |args| regexp::substitute(args, "f")),
    Function::new("replaceAll", 3..=4, |args| regexp::substitute(args, "fg")),
    // Lists
    Function::new("size", 1..=1, lists::size).reading(Reads::Lists),
    Function::new("member", 2..=2, |args| lists::member(args, Binary::Equal)).reading(Reads::Lists),
    Function::new("identicalMember", 2..=2, |args| lists::member(args, Binary::Is)).reading(Reads::Lists),
    Function::new("anyCompare", 3..=3, |args| lists::compare(args, true)).reading(Reads::Lists),
    Function::new("allCompare", 3..=3, |args| lists::compare(args, false)).reading(Reads::Lists),
    Function::new("sum", 1..=1, lists::sum).reading(Reads::Lists),
    Function::new("avg", 1..=1, lists::average).reading(Reads::Lists),
    Function::new("min", 1..=1, |args| lists::extreme(args, Binary::Less)).reading(Reads::Lists),
    Function::new("max", 1..=1, |args| lists::extreme(args, Binary::Greater)).reading(Reads::Lists),
    // Lists in strings
    Function::new("split", 1..=2, string_lists::split),
    Function::new("stringListSize", 1..=2, string_lists::size),
    Function::new("stringListSum", 1..=2, |args| string_lists::total(args, |sum, _| sum)),
    Function::new("stringListAvg", 1..=2, |args| string_lists::total(args, |sum, count| sum / count)),
    Function::new("stringListMin", 1..=2, |args| string_lists::extreme(args, Ordering::Less)),
    Function::new("stringListMax", 1..=2, |args| string_lists::extreme(args, Ordering::Greater)),
    Function::new("stringListMember", 2..=3, |args| string_lists::membership(args, string_lists::has)),
    Function::new("stringListIMember", 2..=3, |args| string_lists::membership(args, string_lists::has_in_any_case)),
    Function::new("stringListSubsetMatch", 2..=3, |args| string_lists::membership(args, string_lists::has_all)),
    Function::new("stringListISubsetMatch", 2..=3, |args| {
        string_lists::membership(args, string_lists::has_all_in_any_case)
    }),
    Function::new("stringListsIntersect", 2..=3, string_lists::intersect),
    // Command lines and environments
    Function::new("argsToList", 1..=2, command_line::args_to_list),
    Function::new("listToArgs", 1..=2, command_line::list_to_args).reading(Reads::Lists),
    Function::new("envV1ToV2", 1..=1, command_line::upgrade_environment),
    Function::new("mergeEnvironment", 0..=MANY, command_line::merge_environment),
    // Users
    Function::new("splitUserName", 1..=1, |args| users::split_at_sign(args, |whole| (whole, ""))),
    Function::new("splitSlotName", 1..=1, |args| users::split_at_sign(args, |whole| ("", whole))),
    Function::new("userMap", 2..=4, users::map),
    Function::new("userHome", 1..=2, users::home),
    // Times
    Function::new("time", 0..=0, |args| Ok(args.evaluator.now().into())),
    Function::new("currentTime", 0..=0, times::absolute),
    Function::new("absTime", 0..=2, times::absolute),
    Function::new("relTime", 1..=1, times::relative),
    Function::new("timeZoneOffset", 0..=0, times::zone_offset),
    Function::new("dayTime", 0..=0, times::since_midnight),
    Function::new("getYear", 1..=1, |args| times::date_part(args, |date| date.year)),
    Function::new("getMonth", 1..=1, |args| times::date_part(args, |date| date.in_cycle.month().into())),
    Function::new("getDayOfYear", 1..=1, |args| times::date_part(args, |date| date.day_of_year())),
    Function::new("getDayOfMonth", 1..=1, |args| times::date_part(args, |date| date.in_cycle.day().into())),
    Function::new("getDayOfWeek", 1..=1, |args| times::date_part(args, |date| date.day_of_week())),
    Function::new("getDays", 1..=1, times::days),
    Function::new("getHours", 1..=1, |args| times::clock_part(args, 3600, 24)),
    Function::new("getMinutes", 1..=1, |args| times::clock_part(args, 60, 60)),
    Function::new("getSeconds", 1..=1, |args| times::clock_part(args, 1, 60)),
    Function::new("splitTime", 1..=1, times::split),
    Function::new("formatTime", 0..=2, times::format),
    Function::new("interval", 1..=1, times::interval),
    // Expressions as data
    Function::new("eval", 1..=1, reflection::eval).reading(Reads::Anything),
    Function::new("unparse", 1..=1, reflection::unparse).reading(Reads::Anything),
    Function::new("unresolved", 1..=2, reflection::unresolved).reading(Reads::Definition),
    Function::new("evalInEachContext", 2..=2, reflection::eval_in_each_context).reading(Reads::Definition),
    Function::new("countMatches", 2..=2, reflection::count_matches).reading(Reads::Definition),
];

type Body = for<'a> fn(Args<'_, 'a>) -> Outcome<Value<'a>>;

type Outcome<T> = Result<T, Fault>;

/// The two values that end a function early.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Undefined,
    Error,
}

impl Fault {
    /// For a value of the wrong type, where `undefined` is passed on.
    fn of(value: &Value<'_>) -> Self {
        if matches!(value, Value::Undefined) { Self::Undefined } else { Self::Error }
    }
}

/// The arguments of a call, not yet evaluated. Their number has been checked.
#[derive(Clone, Copy)]
struct Args<'e, 'a> {
    evaluator: &'e Evaluator<'e, 'a>,
    exprs: &'a [Expr],
}

impl<'a> Args<'_, 'a> {
    fn value(self, index: usize) -> Value<'a> {
        self.evaluator.eval(&self.exprs[index])
    }

    fn optional(self, index: usize) -> Option<Value<'a>> {
        self.exprs.get(index).map(|expr| self.evaluator.eval(expr))
    }

    /// An optional argument, or `default` if it was left out.
    fn value_or(self, index: usize, default: impl Into<Value<'a>>) -> Value<'a> {
        self.optional(index).unwrap_or_else(|| default.into())
    }

    /// Pays for text before it is built.
    fn afford(self, bytes: usize) -> Outcome<()> {
        self.evaluator.budget.spend_bytes(bytes).then_some(()).ok_or(Fault::Error)
    }

    /// For the few mistakes that HTCondor does not let `isError` catch.
    fn abort(self) -> Fault {
        self.evaluator.budget.exhaust();
        Fault::Error
    }
}

/// Anything but a string is an error, even `undefined`.
fn string(value: Value<'_>) -> Outcome<Cow<'_, str>> {
    value.into_str().ok_or(Fault::Error)
}

fn list(value: Value<'_>) -> Outcome<ListValue<'_>> {
    match value {
        Value::List(list) => Ok(list),
        other => Err(Fault::of(&other)),
    }
}

/// Passes on `undefined`, whatever else is wrong.
fn defined<const N: usize>(values: [Value<'_>; N]) -> Outcome<[Value<'_>; N]> {
    if values.iter().any(|value| matches!(value, Value::Undefined)) { Err(Fault::Undefined) } else { Ok(values) }
}

/// Passes on `error`, and failing that `undefined`.
fn strict<const N: usize>(values: [Value<'_>; N]) -> Outcome<[Value<'_>; N]> {
    if values.iter().any(|value| matches!(value, Value::Error)) { Err(Fault::Error) } else { defined(values) }
}

#[cfg(test)]
mod tests;
