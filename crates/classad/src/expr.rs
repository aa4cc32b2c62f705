//! The expression tree, and what can be learned from it without evaluating it.

use std::sync::Arc;

use crate::eval::{AttributeReference, EvalContext};
use crate::functions::{BuiltinFunction, FunctionInputs};
use crate::name::Name;
use crate::operator::{BinaryOperator, UnaryOperator};
use crate::syntax::{self, SyntaxDialect, SyntaxError};
use crate::time::AbsTime;
use crate::value::Value;

/// A parsed expression. It prints in wire syntax.
#[derive(Clone, PartialEq)]
pub struct Expr(pub(crate) ExprNode);

/// Where a reference asks for its attribute to be looked up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ReferenceScope {
    My,
    Target,
    /// In `MY`, and failing that in `TARGET`.
    Unscoped,
}

impl Expr {
    /// Parses the daemons' syntax, in which the only escape in a string is `\"`.
    pub fn parse(text: &str) -> Result<Self, SyntaxError> {
        syntax::parse(text, SyntaxDialect::Old, 0)
    }

    /// Parses new syntax, in which strings have C's escapes.
    pub fn parse_new(text: &str) -> Result<Self, SyntaxError> {
        syntax::parse(text, SyntaxDialect::New, 0)
    }

    /// Evaluates the expression as if it were an attribute of the context's `MY`.
    pub fn eval<'a>(&'a self, context: &EvalContext<'a>) -> Value<'a> {
        context.run(|evaluator| evaluator.eval(self))
    }

    /// Visits every attribute that this names directly, in order and with repeats.
    pub fn references(&self, visit: &mut dyn FnMut(ReferenceScope, &Name)) {
        match &self.0 {
            ExprNode::Attribute(_, Some(ScopeKeyword::My | ScopeKeyword::Target)) => {}
            ExprNode::Attribute(name, _) | ExprNode::Absolute(name) => visit(ReferenceScope::Unscoped, name),
            ExprNode::Scoped(scoped) => visit(scoped.side(), &scoped.name),
            _ => self.children(&mut |child| child.references(visit)),
        }
    }

    /// Whether the value can depend on more than the time and on what [`Expr::references`] visits.
    pub fn is_dynamic(&self) -> bool {
        let is_ad = |keyword: Option<ScopeKeyword>| keyword.is_some_and(|keyword| keyword != ScopeKeyword::CurrentTime);
        match &self.0 {
            ExprNode::Attribute(_, keyword) => is_ad(*keyword),
            ExprNode::Scoped(scoped) => is_ad(scoped.keyword),
            ExprNode::Absolute(_) => true,
            // A name that a record lacks is looked up in whichever ad holds the record.
            ExprNode::Chain(chain) if chain.steps.iter().any(|step| matches!(step, ChainStep::Select(_))) => true,
            // Functions evaluate a list's members where they are called, which may be in the other ad.
            ExprNode::List(_) => self.has_references() || self.any_child(Self::is_dynamic),
            ExprNode::Call(call) if matches!(call.reads(), FunctionInputs::Definition | FunctionInputs::Anything) => {
                true
            }
            ExprNode::Call(call) if call.reads() == FunctionInputs::Lists => {
                self.any_child(|argument| match argument.0 {
                    ExprNode::List(_) => argument.any_child(Self::is_dynamic),
                    _ => argument.is_dynamic(),
                })
            }
            _ => self.any_child(Self::is_dynamic),
        }
    }

    /// Whether equal attributes and an equal time always give an equal value: it calls neither `random` nor `eval`.
    pub fn is_repeatable(&self) -> bool {
        !matches!(&self.0, ExprNode::Call(call) if call.reads() == FunctionInputs::Anything)
            && !self.any_child(|child| !child.is_repeatable())
    }

    /// The operands of the top-level `&&`, through parentheses and in order.
    ///
    /// Each means alone what it means in the whole. A few calls change what the names after them mean, and an
    /// expression with such a call before its last operand is not split.
    pub fn conjuncts(&self) -> Vec<&Self> {
        let mut found = Vec::new();
        let mut pending = vec![self];
        while let Some(expr) = pending.pop().map(Self::without_parentheses) {
            match &expr.0 {
                ExprNode::And(operands) => pending.extend(operands.iter().rev()),
                _ => found.push(expr),
            }
        }
        if found.iter().rev().skip(1).any(|operand| operand.moves_scope()) { vec![self] } else { found }
    }

    /// The attribute, if this is nothing but a reference to one.
    pub fn as_reference(&self) -> Option<(ReferenceScope, &Name)> {
        match &self.without_parentheses().0 {
            ExprNode::Attribute(name, None) => Some((ReferenceScope::Unscoped, name)),
            ExprNode::Scoped(scoped) if scoped.keyword.is_none() => Some((scoped.side(), &scoped.name)),
            _ => None,
        }
    }

    /// The string comparisons that an ad must pass for this constraint to be true, which an index can answer.
    ///
    /// Each inner list is a set of alternatives: at least one of its attributes must equal its string, if case is
    /// ignored.
    pub fn required_strings(&self) -> Vec<Vec<(&Name, &str)>> {
        if self.moves_scope() { Vec::new() } else { self.string_demands() }
    }

    fn string_demands(&self) -> Vec<Vec<(&Name, &str)>> {
        match &self.without_parentheses().0 {
            ExprNode::And(operands) => operands.iter().flat_map(Self::string_demands).collect(),
            ExprNode::Or(operands) => {
                let choices: Option<Vec<_>> =
                    operands.iter().map(|operand| operand.string_demands().into_iter().next()).collect();
                choices.map(|choices| choices.concat()).into_iter().collect()
            }
            _ => self.as_equality().map(|choice| vec![choice]).into_iter().collect(),
        }
    }

    /// The parts of `attribute == "string"` or `attribute =?= "string"`, in either order, for an attribute of `MY`.
    fn as_equality(&self) -> Option<(&Name, &str)> {
        let ExprNode::Chain(chain) = &self.without_parentheses().0 else { return None };
        let [ChainStep::Binary(BinaryOperator::Equal | BinaryOperator::Is, second)] = &*chain.steps else {
            return None;
        };
        [(&chain.first, second), (second, &chain.first)].into_iter().find_map(|(reference, literal)| {
            match (reference.as_reference()?, &literal.without_parentheses().0) {
                ((ReferenceScope::My | ReferenceScope::Unscoped, name), ExprNode::Str(text)) => Some((name, &**text)),
                _ => None,
            }
        })
    }

    /// The attributes, if this is nothing but `[ name = …; … ]`.
    pub fn as_record(&self) -> Option<&[(Name, Self)]> {
        if let ExprNode::Record(fields) = &self.0 { Some(fields) } else { None }
    }

    /// The members, if this is nothing but `{ …, … }`.
    pub fn as_list(&self) -> Option<&[Self]> {
        if let ExprNode::List(members) = &self.0 { Some(members) } else { None }
    }

    /// The value, if this is nothing but a scalar.
    pub fn as_literal(&self) -> Option<Value<'_>> {
        Some(match &self.0 {
            ExprNode::Undefined => Value::Undefined,
            ExprNode::Error => Value::Error,
            ExprNode::Bool(value) => Value::Bool(*value),
            ExprNode::Int(value) => Value::Int(*value),
            ExprNode::Real(value) => Value::Real(*value),
            ExprNode::Str(text) => Value::from(&**text),
            ExprNode::AbsTime(time) => Value::AbsTime(*time),
            // HTCondor prints this literal as an interval, but evaluates it to a plain number.
            ExprNode::RelTime(seconds) => Value::Real(*seconds),
            _ => return None,
        })
    }

    /// The expression inside any parentheses around this one.
    pub(crate) fn without_parentheses(mut self: &Self) -> &Self {
        while let ExprNode::Parenthesized(inner) = &self.0 {
            self = inner;
        }
        self
    }

    /// Visits the direct operands, arguments or members of this expression.
    pub(crate) fn children<'a>(&'a self, visit: &mut dyn FnMut(&'a Self)) {
        match &self.0 {
            ExprNode::Parenthesized(operand) | ExprNode::Unary(_, operand) => visit(operand),
            ExprNode::And(operands) | ExprNode::Or(operands) => operands.iter().for_each(visit),
            ExprNode::Conditional(operands) => operands.iter().for_each(visit),
            ExprNode::List(members) => members.iter().for_each(visit),
            ExprNode::Call(call) => call.arguments.iter().for_each(visit),
            ExprNode::Record(fields) => fields.iter().for_each(|(_, expr)| visit(expr)),
            ExprNode::Chain(chain) => {
                visit(&chain.first);
                chain.steps.iter().filter_map(ChainStep::operand).for_each(visit);
            }
            _ => {}
        }
    }

    fn any_child(&self, test: impl Fn(&Self) -> bool) -> bool {
        let mut found = false;
        self.children(&mut |child| found = found || test(child));
        found
    }

    /// Whether this holds a call, such as `countMatches`, that changes the scope of the names after it.
    fn moves_scope(&self) -> bool {
        if let ExprNode::Call(call) = &self.0
            && call.reads() == FunctionInputs::Definition
            && call.arguments.first().and_then(AttributeReference::of).is_some()
        {
            return true;
        }
        self.any_child(Self::moves_scope)
    }

    fn has_references(&self) -> bool {
        let mut found = false;
        self.references(&mut |_, _| found = true);
        found
    }
}

/// One node of the tree. Runs of operators are flat, so the height of a tree follows its brackets, not its length.
#[derive(Clone, PartialEq)]
pub(crate) enum ExprNode {
    Undefined,
    Error,
    Bool(bool),
    Int(i64),
    Real(f64),
    Str(Box<str>),
    AbsTime(AbsTime),
    RelTime(f64),
    /// A name with no prefix, and what it means if no attribute has it.
    Attribute(Name, Option<ScopeKeyword>),
    Scoped(ScopedReference),
    /// `.name`: looked up in the outermost scope.
    Absolute(Name),
    /// Parentheses are kept, because `unparse()` shows them.
    Parenthesized(Box<Expr>),
    Unary(UnaryOperator, Box<Expr>),
    Chain(Box<OperatorChain>),
    And(Box<[Expr]>),
    Or(Box<[Expr]>),
    Conditional(Box<[Expr; 3]>),
    Call(Box<FunctionCall>),
    /// `{ a, b }`. Lists and records are reference-counted, so that a value can outlive the text that `eval()` parsed.
    List(Arc<[Expr]>),
    /// `[ a = 1; b = 2 ]`, in [`field_order`] and without repeated names.
    Record(Arc<[RecordField]>),
}

/// One attribute of a record.
pub(crate) type RecordField = (Name, Expr);

/// The order in which HTCondor keeps and prints the attributes of a record.
pub(crate) fn field_order(a: &Name, b: &Name) -> std::cmp::Ordering {
    let a = a.as_str();
    let b = b.as_str();
    a.len().cmp(&b.len()).then_with(|| crate::operator::compare_ignoring_case(a, b))
}

/// Puts a record's fields in [`field_order`]. Of fields with one name, the first gives the spelling and the last the
/// value.
pub(crate) fn sorted_fields(mut fields: Vec<RecordField>) -> Arc<[RecordField]> {
    fields.sort_by(|a, b| field_order(&a.0, &b.0));
    fields.dedup_by(|later, first| {
        let repeated = later.0 == first.0;
        if repeated {
            std::mem::swap(&mut later.1, &mut first.1);
        }
        repeated
    });
    fields.into()
}

/// `MY.name` or `TARGET.name`.
#[derive(Clone, PartialEq)]
pub(crate) struct ScopedReference {
    /// `MY` or `TARGET`, as it was spelled.
    pub(crate) scope: Name,
    pub(crate) in_target: bool,
    pub(crate) name: Name,
    pub(crate) keyword: Option<ScopeKeyword>,
}

impl ScopedReference {
    fn side(&self) -> ReferenceScope {
        if self.in_target { ReferenceScope::Target } else { ReferenceScope::My }
    }
}

/// An operand, and what is done to it from left to right.
#[derive(Clone, PartialEq)]
pub(crate) struct OperatorChain {
    pub(crate) first: Expr,
    pub(crate) steps: Box<[ChainStep]>,
}

/// One operation of an [`OperatorChain`], applied to the value so far.
#[derive(Clone, PartialEq)]
pub(crate) enum ChainStep {
    Binary(BinaryOperator, Expr),
    /// `.name`
    Select(Name),
    /// `[index]`
    Index(Expr),
    /// `?: fallback`
    Default(Expr),
}

impl ChainStep {
    pub(crate) fn operand(&self) -> Option<&Expr> {
        match self {
            Self::Binary(_, operand) | Self::Index(operand) | Self::Default(operand) => Some(operand),
            Self::Select(_) => None,
        }
    }
}

/// `name(arguments)`.
#[derive(Clone)]
pub(crate) struct FunctionCall {
    pub(crate) name: Name,
    /// `None` for an unknown function. Calling one is an error of evaluation, not of syntax.
    pub(crate) function: Option<&'static BuiltinFunction>,
    pub(crate) arguments: Box<[Expr]>,
}

impl FunctionCall {
    fn reads(&self) -> FunctionInputs {
        self.function.map_or(FunctionInputs::Arguments, |function| function.reads)
    }
}

impl PartialEq for FunctionCall {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name && self.arguments == other.arguments
    }
}

/// What a name means when no attribute has it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ScopeKeyword {
    My,
    This,
    Parent,
    Root,
    CurrentTime,
    // These exist only while two ads are matched.
    Target,
    Other,
    Ad,
    Left,
    Right,
}

impl ScopeKeyword {
    pub(crate) fn of(name: &Name) -> Option<Self> {
        const ALL: [(&str, ScopeKeyword); 11] = [
            ("my", ScopeKeyword::My),
            ("self", ScopeKeyword::This),
            ("parent", ScopeKeyword::Parent),
            ("root", ScopeKeyword::Root),
            ("toplevel", ScopeKeyword::Root),
            ("CurrentTime", ScopeKeyword::CurrentTime),
            ("target", ScopeKeyword::Target),
            ("other", ScopeKeyword::Other),
            ("ad", ScopeKeyword::Ad),
            ("left", ScopeKeyword::Left),
            ("right", ScopeKeyword::Right),
        ];
        ALL.iter().find(|(word, _)| name.is(word)).map(|(_, keyword)| *keyword)
    }
}

#[cfg(test)]
mod tests;
