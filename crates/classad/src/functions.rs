//! The built-in functions.

use std::ops::RangeInclusive;

use crate::eval::Evaluator;
use crate::expr::Expr;
use crate::name::Name;
use crate::value::Value;

pub(crate) struct Function {
    name: &'static str,
    arity: RangeInclusive<usize>,
    pub(crate) reads: Reads,
    body: for<'a> fn(&Evaluator<'_, 'a>, &'a [Expr]) -> Value<'a>,
}

/// What a function's result depends on, besides the time.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reads {
    Arguments,
    /// Its arguments, and the members of those that are lists. It returns no list that it was given.
    Lists,
    Anything,
}

static FUNCTIONS: &[Function] = &[
    Function { name: "time", arity: 0..=0, reads: Reads::Arguments, body: |e, _| e.now().into() },
    Function {
        name: "isUndefined",
        arity: 1..=1,
        reads: Reads::Arguments,
        body: |e, a| matches!(e.eval(&a[0]), Value::Undefined).into(),
    },
    Function {
        name: "ifThenElse",
        arity: 3..=3,
        reads: Reads::Arguments,
        body: |e, a| a.try_into().map_or(Value::Error, |operands| e.conditional(operands)),
    },
];

impl Function {
    pub(crate) fn named(name: &Name) -> Option<&'static Self> {
        FUNCTIONS.iter().find(|function| name.is(function.name))
    }

    pub(crate) fn call<'a>(&self, evaluator: &Evaluator<'_, 'a>, arguments: &'a [Expr]) -> Value<'a> {
        if self.arity.contains(&arguments.len()) { (self.body)(evaluator, arguments) } else { Value::Error }
    }
}
