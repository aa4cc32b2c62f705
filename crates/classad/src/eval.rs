//! Evaluates expressions against a pair of ads, `MY` and `TARGET`.
//!
//! This file walks the tree. `lookup` finds the attribute that a name stands for, `definition` does so without
//! evaluating it, and `budget` bounds the work.

mod budget;
mod definition;
mod lookup;

use std::fmt::Write;

pub(crate) use budget::EvalBudget;
pub(crate) use definition::{AttributeDefinition, AttributeReference, ReferenceResolution};
use lookup::{AttributeInProgress, ScopeOverride};
pub(crate) use lookup::{LookupScope, MatchSide, RecordScope};

use crate::expr::{ChainStep, Expr, ExprNode, FunctionCall};
use crate::limits;
use crate::name::Name;
use crate::value::{ListMembers, ListValue, TreeSlice, Value};

/// Anything in which attributes can be looked up.
pub trait EvalScope: Sync {
    /// What the attribute `name` stands for, if there is one.
    fn lookup(&self, name: &Name) -> Option<Binding<'_>>;
    /// The names of all the attributes.
    fn names(&self) -> Vec<Name>;
}

/// What an attribute stands for.
#[derive(Clone, Debug)]
pub enum Binding<'a> {
    Value(Value<'a>),
    Expr(&'a Expr),
}

/// The ads and the time that an evaluation sees.
#[derive(Clone, Copy)]
pub struct EvalContext<'a> {
    now: i64,
    my: &'a dyn EvalScope,
    target: Option<&'a dyn EvalScope>,
    steps: usize,
}

impl<'a> EvalContext<'a> {
    /// A context with no ads and the full budget. `now` is in Unix seconds.
    pub fn new(now: i64) -> Self {
        Self { now, my: &EmptyScope, target: None, steps: crate::limits::STEPS }
    }

    /// A context with no clock and a very small budget, for reading a field on a thread that others wait for.
    pub fn for_field() -> Self {
        Self { steps: crate::limits::BRIEF_STEPS, ..Self::new(0) }
    }

    /// A context whose budget lasts a few milliseconds at most, for a policy that is evaluated on a thread that others
    /// wait for.
    pub fn for_policy(now: i64) -> Self {
        Self { steps: crate::limits::STEPS / 25, ..Self::new(now) }
    }

    /// Sets the ad that `MY` stands for, in which unscoped names are looked up first.
    #[must_use]
    pub fn my(self, my: &'a dyn EvalScope) -> Self {
        Self { my, ..self }
    }

    /// Sets the ad that `TARGET` stands for, in which unscoped names are looked up if `MY` lacks them.
    #[must_use]
    pub fn target(self, target: &'a dyn EvalScope) -> Self {
        Self { target: Some(target), ..self }
    }

    /// Evaluates an attribute of `MY`; undefined if it has none of that name.
    pub fn attribute(&self, name: &Name) -> Value<'a> {
        match self.my.lookup(name) {
            Some(Binding::Value(value)) => value,
            Some(Binding::Expr(expr)) => expr.eval(self),
            None => Value::Undefined,
        }
    }

    /// Runs one evaluation with a fresh budget. The result is `error` if the budget runs out.
    pub(crate) fn run(&self, evaluate: impl FnOnce(&ExprEvaluator<'_, 'a>) -> Value<'a>) -> Value<'a> {
        let budget = EvalBudget::new(self.steps);
        let value = evaluate(&ExprEvaluator {
            context: self,
            budget: &budget,
            scope: &LookupScope::Ad(MatchSide::My),
            scope_override: Some(&ScopeOverride::default()),
            in_progress: None,
        });
        // Not even `isError` may see a limit being reached: the answer would depend on where that happened.
        if budget.is_spent() { Value::Error } else { value }
    }
}

/// Stands for `MY` in a context that was given no ad.
struct EmptyScope;

impl EvalScope for EmptyScope {
    fn lookup(&self, _: &Name) -> Option<Binding<'_>> {
        None
    }

    fn names(&self) -> Vec<Name> {
        Vec::new()
    }
}

/// An evaluation under way, as seen from one scope. Entering another scope makes a copy.
#[derive(Clone, Copy)]
pub(crate) struct ExprEvaluator<'s, 'a> {
    context: &'s EvalContext<'a>,
    pub(crate) budget: &'s EvalBudget,
    /// The scope in which the expression was written.
    scope: &'s LookupScope<'a>,
    /// The scope in which its names are looked up instead, after [`ExprEvaluator::move_scope`].
    scope_override: Option<&'s ScopeOverride>,
    /// The innermost attribute that is being evaluated.
    in_progress: Option<&'s AttributeInProgress<'s>>,
}

impl<'a> ExprEvaluator<'_, 'a> {
    pub(crate) fn now(&self) -> i64 {
        self.context.now
    }

    fn is_matching(&self) -> bool {
        self.context.target.is_some()
    }

    pub(crate) fn eval(&self, expr: &'a Expr) -> Value<'a> {
        let Some(_level) = self.budget.descend(1) else { return Value::Error };
        let expr = expr.without_parentheses();
        match &expr.0 {
            ExprNode::Attribute(name, keyword) => self.unscoped(name, *keyword),
            ExprNode::Scoped(scoped) => self.scoped(scoped),
            ExprNode::Absolute(name) => self.absolute(name),
            ExprNode::Unary(operator, operand) => operator.apply(&self.eval(operand)),
            ExprNode::Chain(chain) => self.chain(&chain.first, &chain.steps),
            ExprNode::And(operands) => self.logical(operands, false),
            ExprNode::Or(operands) => self.logical(operands, true),
            ExprNode::Conditional(operands) => self.conditional(operands),
            ExprNode::Call(call) => self.call(call),
            _ => self.constant(expr),
        }
    }

    /// Evaluates a literal, a list or a record. The members of the last two are evaluated only when asked for.
    fn constant(&self, expr: &'a Expr) -> Value<'a> {
        match &expr.0 {
            ExprNode::List(members) => {
                Value::List(ListValue(ListMembers::Written(TreeSlice::Borrowed(members), self.scope.clone())))
            }
            ExprNode::Record(fields) => self.record(TreeSlice::Borrowed(fields), self.scope.clone()),
            _ => self.charged(expr.as_literal().unwrap_or(Value::Error)),
        }
    }

    /// Evaluates a run of `&&` or `||`. `decisive` is the operand value that settles the result: false for `&&`, true
    /// for `||`.
    fn logical(&self, operands: &'a [Expr], decisive: bool) -> Value<'a> {
        let mut undefined = false;
        for operand in operands {
            let value = self.eval(operand);
            match value.as_bool() {
                Some(truth) if truth == decisive => return Value::Bool(decisive),
                Some(_) => {}
                None if matches!(value, Value::Undefined) => undefined = true,
                None => return Value::Error,
            }
        }
        if undefined { Value::Undefined } else { Value::Bool(!decisive) }
    }

    /// Evaluates `condition ? then : otherwise`, and `ifThenElse`.
    pub(crate) fn conditional(&self, [condition, then, otherwise]: &'a [Expr; 3]) -> Value<'a> {
        let condition = self.eval(condition);
        match condition.as_bool() {
            Some(truth) => self.eval(if truth { then } else { otherwise }),
            None if matches!(condition, Value::Undefined) => Value::Undefined,
            None => Value::Error,
        }
    }

    fn chain(&self, first: &'a Expr, steps: &'a [ChainStep]) -> Value<'a> {
        let before = self.scope_override.and_then(ScopeOverride::get);
        let mut value = self.eval(first);
        for step in steps {
            value = match step {
                ChainStep::Binary(operator, operand) => operator.apply(&value, &self.eval(operand)),
                ChainStep::Select(name) => {
                    if let Some(scope_override) = self.scope_override {
                        scope_override.set(before);
                    }
                    self.select(&value, name)
                }
                ChainStep::Index(index) => self.subscript(&value, &self.eval(index)),
                ChainStep::Default(fallback) if matches!(value, Value::Undefined) => self.eval(fallback),
                ChainStep::Default(_) => continue,
            };
        }
        value
    }

    fn call(&self, call: &'a FunctionCall) -> Value<'a> {
        let Some(_level) = self.budget.descend(1) else { return Value::Error };
        match call.function {
            Some(function) => self.charged(function.call(self, &call.arguments)),
            None => Value::Error,
        }
    }

    /// Evaluates `container[index]`, for a list and an integer or for a record and a string.
    fn subscript(&self, container: &Value<'a>, index: &Value<'a>) -> Value<'a> {
        match (container, index) {
            (Value::Error, _) | (_, Value::Error) => Value::Error,
            (Value::Undefined, _) | (_, Value::Undefined) => Value::Undefined,
            (Value::Record(record), Value::Str(name)) => {
                self.eval_own_attribute(&record.scope(), &Name::new(name)).unwrap_or(Value::Undefined)
            }
            // HTCondor keeps the low 32 bits of an index.
            (Value::List(list), Value::Int(index)) => match (&list.0, usize::try_from(*index as i32)) {
                (ListMembers::Written(_, scope), Ok(index)) => self.in_scope(scope).member(list, index),
                (ListMembers::Built(_), Ok(index)) => self.member(list, index),
                _ => Value::Error,
            },
            _ => Value::Error,
        }
    }

    /// Evaluates a list's members in the current scope, as HTCondor's functions do, even if the list was written in the
    /// other ad.
    pub(crate) fn members(&self, list: &ListValue<'a>) -> impl Iterator<Item = Value<'a>> {
        (0..list.len()).take_while(|_| !self.budget.is_spent()).map(|index| self.member(list, index))
    }

    fn member(&self, list: &ListValue<'a>, index: usize) -> Value<'a> {
        let (members, scope) = match &list.0 {
            _ if index >= list.len() => return Value::Error,
            ListMembers::Built(members) if self.budget.spend(1) => return self.charged(members[index].clone()),
            ListMembers::Built(_) => return Value::Error,
            ListMembers::Written(members, scope) => (members, scope),
        };
        // A record or a list belongs where it was written.
        let is_container = matches!(members[index].without_parentheses().0, ExprNode::Record(_) | ExprNode::List(_));
        let evaluator = if is_container { self.in_scope(scope) } else { *self };
        match members {
            TreeSlice::Borrowed(members) => evaluator.eval(&members[index]),
            TreeSlice::Shared(members) => evaluator.eval_transient(&members[index]),
        }
    }

    /// Builds a list, for as long as the budget lasts.
    pub(crate) fn list(&self, members: impl Iterator<Item = Value<'a>>) -> Value<'a> {
        let affordable = |member: &Value<'a>| match member {
            // These cost nothing to repeat, but whoever prints the list would have to write each in full.
            Value::Record(_) | Value::List(ListValue(ListMembers::Written(..))) => {
                write!(self.budget.meter(), "{member}").is_ok()
            }
            _ => true,
        };
        members.take_while(|member| self.budget.spend(limits::STEPS_PER_MEMBER) && affordable(member)).collect()
    }

    /// Charges the budget for a string's length when it is produced, which covers whatever then reads it once.
    pub(crate) fn charged(&self, value: Value<'a>) -> Value<'a> {
        match &value {
            Value::Str(text) if !self.budget.spend_bytes(text.len()) => Value::Error,
            _ => value,
        }
    }

    /// The same evaluation, seen from another scope.
    pub(crate) fn in_scope<'t>(&'t self, scope: &'t LookupScope<'a>) -> ExprEvaluator<'t, 'a> {
        ExprEvaluator { scope, scope_override: None, ..*self }
    }
}

#[cfg(test)]
pub(crate) mod tests;
