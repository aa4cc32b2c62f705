//! The built-in functions: the table of their names, and how they get their arguments.
//!
//! The submodules hold the functions themselves, by subject. Arguments are evaluated only when a function asks for
//! them.

mod command_line;
mod convert;
mod lists;
mod math;
mod reflection;
mod regex_cache;
mod regexp;
mod strftime;
mod string_lists;
mod strings;
mod times;
mod users;

use std::borrow::Cow;
use std::cmp::Ordering;
use std::ops::RangeInclusive;

use lists::Quantifier;

use crate::eval::ExprEvaluator;
use crate::expr::Expr;
use crate::name::Name;
use crate::operator::BinaryOperator;
use crate::value::{ListValue, Value};

/// One entry of [`FUNCTIONS`].
pub(crate) struct BuiltinFunction {
    name: &'static str,
    arity: RangeInclusive<usize>,
    pub(crate) reads: FunctionInputs,
    body: FunctionBody,
}

/// What a function's result depends on, besides the time.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum FunctionInputs {
    Arguments,
    /// Its arguments, and the members of those that are lists. It returns no list that it was given.
    Lists,
    /// The expression that its first argument names. Looking for that moves the scope, for the rest of the caller too.
    Definition,
    Anything,
}

impl BuiltinFunction {
    /// Finds a function by its name, in any case.
    pub(crate) fn named(name: &Name) -> Option<&'static Self> {
        FUNCTIONS.iter().find(|function| name.is(function.name))
    }

    pub(crate) fn call<'a>(&self, evaluator: &ExprEvaluator<'_, 'a>, exprs: &'a [Expr]) -> Value<'a> {
        if !self.arity.contains(&exprs.len()) {
            return Value::Error;
        }
        match (self.body)(CallArgs { evaluator, exprs }) {
            Ok(value) => value,
            Err(ExceptionalValue::Undefined) => Value::Undefined,
            Err(ExceptionalValue::Error) => Value::Error,
        }
    }

    const fn new(name: &'static str, arity: RangeInclusive<usize>, body: FunctionBody) -> Self {
        Self { name, arity, reads: FunctionInputs::Arguments, body }
    }

    const fn reading(self, reads: FunctionInputs) -> Self {
        Self { reads, ..self }
    }
}

const MANY: usize = usize::MAX;

static FUNCTIONS: &[BuiltinFunction] = &[
    BuiltinFunction::new("ifThenElse", 3..=3, |args| {
        Ok(args.evaluator.conditional(args.exprs.try_into().or(Err(ExceptionalValue::Error))?))
    }),
    BuiltinFunction::new("debug", 1..=1, |args| Ok(args.value(0))),
    // Types
    BuiltinFunction::new("isUndefined", 1..=1, |args| Ok(matches!(args.value(0), Value::Undefined).into())),
    BuiltinFunction::new("isError", 1..=1, |args| Ok(matches!(args.value(0), Value::Error).into())),
    BuiltinFunction::new("isBoolean", 1..=1, |args| Ok(matches!(args.value(0), Value::Bool(_)).into())),
    BuiltinFunction::new("isInteger", 1..=1, |args| Ok(matches!(args.value(0), Value::Int(_)).into())),
    BuiltinFunction::new("isReal", 1..=1, |args| Ok(matches!(args.value(0), Value::Real(_)).into())),
    BuiltinFunction::new("isString", 1..=1, |args| Ok(matches!(args.value(0), Value::Str(_)).into())),
    BuiltinFunction::new("isList", 1..=1, |args| Ok(matches!(args.value(0), Value::List(_)).into())),
    BuiltinFunction::new("isClassAd", 1..=1, |args| Ok(matches!(args.value(0), Value::Record(_)).into())),
    BuiltinFunction::new("isAbsTime", 1..=1, |args| Ok(matches!(args.value(0), Value::AbsTime(_)).into())),
    BuiltinFunction::new("isRelTime", 1..=1, |args| Ok(matches!(args.value(0), Value::RelTime(_)).into())),
    BuiltinFunction::new("bool", 1..=1, |args| convert::to_bool(&args.value(0)).map(Value::Bool)),
    BuiltinFunction::new("int", 1..=1, |args| convert::to_int(&args.value(0)).map(Value::Int)),
    BuiltinFunction::new("real", 1..=1, |args| convert::to_real(&args.value(0)).map(Value::Real)),
    BuiltinFunction::new("string", 1..=1, |args| args.text(args.value(0)).map(Value::Str)),
    // Numbers
    BuiltinFunction::new("floor", 1..=1, |args| math::round(args, f64::floor)),
    BuiltinFunction::new("ceil", 1..=1, |args| math::round(args, f64::ceil)),
    BuiltinFunction::new("ceiling", 1..=1, |args| math::round(args, f64::ceil)),
    BuiltinFunction::new("round", 1..=1, |args| math::round(args, f64::round_ties_even)),
    BuiltinFunction::new("pow", 2..=2, math::pow),
    BuiltinFunction::new("quantize", 2..=2, math::quantize),
    BuiltinFunction::new("random", 0..=1, math::random).reading(FunctionInputs::Anything),
    // Strings
    BuiltinFunction::new("strcat", 0..=MANY, strings::strcat),
    BuiltinFunction::new("join", 0..=MANY, strings::join).reading(FunctionInputs::Lists),
    BuiltinFunction::new("substr", 2..=3, strings::substr),
    BuiltinFunction::new("toLower", 1..=1, |args| Ok(args.text(args.value(0))?.to_ascii_lowercase().into())),
    BuiltinFunction::new("toUpper", 1..=1, |args| Ok(args.text(args.value(0))?.to_ascii_uppercase().into())),
    BuiltinFunction::new("strcmp", 2..=2, |args| strings::compare(args, str::cmp)),
    BuiltinFunction::new("stricmp", 2..=2, |args| strings::compare(args, crate::operator::compare_ignoring_case)),
    BuiltinFunction::new("versioncmp", 2..=2, |args| strings::versions(args, Value::Int)),
    BuiltinFunction::new("versionLT", 2..=2, |args| strings::versions(args, |order| (order < 0).into())),
    BuiltinFunction::new("versionLE", 2..=2, |args| strings::versions(args, |order| (order <= 0).into())),
    BuiltinFunction::new("versionEQ", 2..=2, |args| strings::versions(args, |order| (order == 0).into())),
    BuiltinFunction::new("versionGE", 2..=2, |args| strings::versions(args, |order| (order >= 0).into())),
    BuiltinFunction::new("versionGT", 2..=2, |args| strings::versions(args, |order| (order > 0).into())),
    BuiltinFunction::new("version_in_range", 3..=3, strings::version_in_range),
    // Regular expressions
    BuiltinFunction::new("regexp", 2..=3, regexp::matches),
    BuiltinFunction::new("regexpMember", 2..=3, regexp::matches_member).reading(FunctionInputs::Lists),
    BuiltinFunction::new("stringList_regexpMember", 2..=4, regexp::matches_item),
    BuiltinFunction::new("regexps", 3..=4, |args| regexp::substitute(args, "")),
    BuiltinFunction::new("replace", 3..=4, |args| regexp::substitute(args, "f")),
    BuiltinFunction::new("replaceAll", 3..=4, |args| regexp::substitute(args, "fg")),
    // Lists
    BuiltinFunction::new("size", 1..=1, lists::size).reading(FunctionInputs::Lists),
    BuiltinFunction::new("member", 2..=2, |args| lists::member(args, BinaryOperator::Equal))
        .reading(FunctionInputs::Lists),
    BuiltinFunction::new("identicalMember", 2..=2, |args| lists::member(args, BinaryOperator::Is))
        .reading(FunctionInputs::Lists),
    BuiltinFunction::new("anyCompare", 3..=3, |args| lists::compare(args, Quantifier::Any))
        .reading(FunctionInputs::Lists),
    BuiltinFunction::new("allCompare", 3..=3, |args| lists::compare(args, Quantifier::All))
        .reading(FunctionInputs::Lists),
    BuiltinFunction::new("sum", 1..=1, lists::sum).reading(FunctionInputs::Lists),
    BuiltinFunction::new("avg", 1..=1, lists::average).reading(FunctionInputs::Lists),
    BuiltinFunction::new("min", 1..=1, |args| lists::extreme(args, BinaryOperator::Less))
        .reading(FunctionInputs::Lists),
    BuiltinFunction::new("max", 1..=1, |args| lists::extreme(args, BinaryOperator::Greater))
        .reading(FunctionInputs::Lists),
    // Lists in strings
    BuiltinFunction::new("split", 1..=2, string_lists::split),
    BuiltinFunction::new("stringListSize", 1..=2, string_lists::size),
    BuiltinFunction::new("stringListSum", 1..=2, |args| string_lists::total(args, |sum, _| sum)),
    BuiltinFunction::new("stringListAvg", 1..=2, |args| string_lists::total(args, |sum, count| sum / count)),
    BuiltinFunction::new("stringListMin", 1..=2, |args| string_lists::extreme(args, Ordering::Less)),
    BuiltinFunction::new("stringListMax", 1..=2, |args| string_lists::extreme(args, Ordering::Greater)),
    BuiltinFunction::new("stringListMember", 2..=3, |args| string_lists::membership(args, string_lists::has)),
    BuiltinFunction::new("stringListIMember", 2..=3, |args| {
        string_lists::membership(args, string_lists::has_in_any_case)
    }),
    BuiltinFunction::new("stringListSubsetMatch", 2..=3, |args| string_lists::membership(args, string_lists::has_all)),
    BuiltinFunction::new("stringListISubsetMatch", 2..=3, |args| {
        string_lists::membership(args, string_lists::has_all_in_any_case)
    }),
    BuiltinFunction::new("stringListsIntersect", 2..=3, string_lists::intersect),
    // Command lines and environments
    BuiltinFunction::new("argsToList", 1..=2, command_line::args_to_list),
    BuiltinFunction::new("listToArgs", 1..=2, command_line::list_to_args).reading(FunctionInputs::Lists),
    BuiltinFunction::new("envV1ToV2", 1..=1, command_line::upgrade_environment),
    BuiltinFunction::new("mergeEnvironment", 0..=MANY, command_line::merge_environment),
    // Users
    BuiltinFunction::new("splitUserName", 1..=1, |args| users::split_at_sign(args, |whole| (whole, ""))),
    BuiltinFunction::new("splitSlotName", 1..=1, |args| users::split_at_sign(args, |whole| ("", whole))),
    BuiltinFunction::new("userMap", 2..=4, users::map),
    BuiltinFunction::new("userHome", 1..=2, users::home),
    // Times
    BuiltinFunction::new("time", 0..=0, |args| Ok(args.evaluator.now().into())),
    BuiltinFunction::new("currentTime", 0..=0, times::absolute),
    BuiltinFunction::new("absTime", 0..=2, times::absolute),
    BuiltinFunction::new("relTime", 1..=1, times::relative),
    BuiltinFunction::new("timeZoneOffset", 0..=0, times::zone_offset),
    BuiltinFunction::new("dayTime", 0..=0, times::since_midnight),
    BuiltinFunction::new("getYear", 1..=1, |args| times::date_part(args, |date| date.year)),
    BuiltinFunction::new("getMonth", 1..=1, |args| times::date_part(args, |date| date.in_cycle.month().into())),
    BuiltinFunction::new("getDayOfYear", 1..=1, |args| times::date_part(args, |date| date.day_of_year())),
    BuiltinFunction::new("getDayOfMonth", 1..=1, |args| times::date_part(args, |date| date.in_cycle.day().into())),
    BuiltinFunction::new("getDayOfWeek", 1..=1, |args| times::date_part(args, |date| date.day_of_week())),
    BuiltinFunction::new("getDays", 1..=1, times::days),
    BuiltinFunction::new("getHours", 1..=1, |args| times::clock_part(args, 3600, 24)),
    BuiltinFunction::new("getMinutes", 1..=1, |args| times::clock_part(args, 60, 60)),
    BuiltinFunction::new("getSeconds", 1..=1, |args| times::clock_part(args, 1, 60)),
    BuiltinFunction::new("splitTime", 1..=1, times::split),
    BuiltinFunction::new("formatTime", 0..=2, times::format),
    BuiltinFunction::new("interval", 1..=1, times::interval),
    // Expressions as data
    BuiltinFunction::new("eval", 1..=1, reflection::eval).reading(FunctionInputs::Anything),
    BuiltinFunction::new("unparse", 1..=1, reflection::unparse).reading(FunctionInputs::Anything),
    BuiltinFunction::new("unresolved", 1..=2, reflection::unresolved).reading(FunctionInputs::Definition),
    BuiltinFunction::new("evalInEachContext", 2..=2, reflection::eval_in_each_context)
        .reading(FunctionInputs::Definition),
    BuiltinFunction::new("countMatches", 2..=2, reflection::count_matches).reading(FunctionInputs::Definition),
];

type FunctionBody = for<'a> fn(CallArgs<'_, 'a>) -> CallResult<Value<'a>>;

/// The result of a function or of one of its steps, so that `?` passes on `undefined` and `error`.
type CallResult<T> = Result<T, ExceptionalValue>;

/// The two values that end a function early.
#[derive(Clone, Copy, Debug, PartialEq)]
enum ExceptionalValue {
    Undefined,
    Error,
}

impl ExceptionalValue {
    /// What an argument of the wrong type leads to: `undefined` is passed on, and anything else is `error`.
    fn of(value: &Value<'_>) -> Self {
        if matches!(value, Value::Undefined) { Self::Undefined } else { Self::Error }
    }
}

/// The arguments of a call, not yet evaluated. Their number has been checked.
#[derive(Clone, Copy)]
struct CallArgs<'e, 'a> {
    evaluator: &'e ExprEvaluator<'e, 'a>,
    exprs: &'a [Expr],
}

impl<'a> CallArgs<'_, 'a> {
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

    /// Charges the budget for text before it is built.
    fn charge_bytes(self, bytes: usize) -> CallResult<()> {
        if self.evaluator.budget.spend_bytes(bytes) { Ok(()) } else { Err(ExceptionalValue::Error) }
    }

    /// Makes the whole evaluation an error, for the few mistakes that HTCondor does not let `isError` catch.
    fn abort(self) -> ExceptionalValue {
        self.evaluator.budget.exhaust();
        ExceptionalValue::Error
    }
}

/// Requires a string. Anything else is an error, even `undefined`.
fn string(value: Value<'_>) -> CallResult<Cow<'_, str>> {
    value.into_str().ok_or(ExceptionalValue::Error)
}

/// Requires a list, and passes on `undefined`.
fn list(value: Value<'_>) -> CallResult<ListValue<'_>> {
    match value {
        Value::List(list) => Ok(list),
        other => Err(ExceptionalValue::of(&other)),
    }
}

/// Passes on `undefined`, whatever else is wrong.
fn defined<const N: usize>(values: [Value<'_>; N]) -> CallResult<[Value<'_>; N]> {
    if values.iter().any(|value| matches!(value, Value::Undefined)) {
        Err(ExceptionalValue::Undefined)
    } else {
        Ok(values)
    }
}

/// Passes on `error`, and failing that `undefined`.
fn strict<const N: usize>(values: [Value<'_>; N]) -> CallResult<[Value<'_>; N]> {
    if values.iter().any(|value| matches!(value, Value::Error)) {
        Err(ExceptionalValue::Error)
    } else {
        defined(values)
    }
}

#[cfg(test)]
mod tests;
