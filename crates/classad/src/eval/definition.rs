//! Finds what a reference stands for, without evaluating it.

use std::fmt;
use std::sync::Arc;

use super::{Binding, ExprEvaluator, LookupScope, MatchSide, RecordScope};
use crate::expr::{ChainStep, Expr, ExprNode, ScopeKeyword, ScopedReference};
use crate::name::Name;
use crate::syntax::ExprPrinter;
use crate::value::Value;

/// An expression that names an attribute.
pub(crate) enum AttributeReference<'a> {
    Unscoped(&'a Name),
    Absolute(&'a Name),
    Scoped(&'a ScopedReference),
    Selected { first: &'a Expr, steps: &'a [ChainStep], name: &'a Name },
}

impl<'a> AttributeReference<'a> {
    /// The reference that `expr` is, if it is one.
    pub(crate) fn of(expr: &'a Expr) -> Option<Self> {
        match &expr.0 {
            ExprNode::Attribute(name, _) => Some(Self::Unscoped(name)),
            ExprNode::Absolute(name) => Some(Self::Absolute(name)),
            ExprNode::Scoped(scoped) => Some(Self::Scoped(scoped)),
            ExprNode::Chain(chain) => Self::selection(&chain.first, &chain.steps),
            _ => None,
        }
    }

    pub(crate) fn selection(first: &'a Expr, steps: &'a [ChainStep]) -> Option<Self> {
        let (ChainStep::Select(name), steps) = steps.split_last()? else { return None };
        Some(Self::Selected { first, steps, name })
    }

    pub(crate) fn name(&self) -> &'a Name {
        match self {
            Self::Unscoped(name) | Self::Absolute(name) | Self::Selected { name, .. } => name,
            Self::Scoped(scoped) => &scoped.name,
        }
    }

    pub(crate) fn print(&self, printer: &mut ExprPrinter<'_>) -> fmt::Result {
        match self {
            Self::Unscoped(name) => return printer.name(name),
            Self::Absolute(_) => {}
            Self::Scoped(scoped) => printer.name(&scoped.scope)?,
            Self::Selected { first, steps, .. } => printer.chain(first, steps)?,
        }
        printer.selection(self.name())
    }
}

/// The result of looking for the attribute that a reference names.
pub(crate) enum ReferenceResolution<'a> {
    /// The scope that has the attribute, and its definition there.
    Found(LookupScope<'a>, AttributeDefinition<'a>),
    /// No scope has the attribute. The search ended in this one.
    Missing(LookupScope<'a>),
    /// What stands before the dot is undefined.
    UndefinedScope,
    /// What stands before the dot has no attributes.
    BadScope,
}

/// An attribute's unevaluated expression: one of an ad, or a record's field by its index.
pub(crate) enum AttributeDefinition<'a> {
    Bound(Binding<'a>),
    Field(Arc<RecordScope<'a>>, usize),
}

impl AttributeDefinition<'_> {
    pub(crate) fn binding(&self) -> Binding<'_> {
        match self {
            Self::Bound(binding) => binding.clone(),
            Self::Field(nested, index) => Binding::Expr(&nested.fields[*index].1),
        }
    }
}

impl<'a> ExprEvaluator<'_, 'a> {
    /// Finds the attribute that `reference` names. With `fall_through`, an unscoped name is looked for in the other ad
    /// too.
    pub(crate) fn resolve(&self, reference: &AttributeReference<'a>, fall_through: bool) -> ReferenceResolution<'a> {
        let name = reference.name();
        let container = match reference {
            AttributeReference::Unscoped(_) => {
                return match (self.resolve_from(self.current_scope(), name), self.current_scope().fallback_scope()) {
                    (ReferenceResolution::Missing(_), Some(other)) if fall_through && self.is_matching() => {
                        self.resolve_from(&other, name)
                    }
                    (resolution, _) => resolution,
                };
            }
            AttributeReference::Absolute(_) => return self.resolve_from(&self.outermost(), name),
            AttributeReference::Scoped(scoped) => self.unscoped(&scoped.scope, ScopeKeyword::of(&scoped.scope)),
            AttributeReference::Selected { first, steps, .. } => self.chain(first, steps),
        };
        match container {
            Value::Record(record) => self.resolve_from(&record.scope(), name),
            Value::List(_) if fall_through => ReferenceResolution::Found(
                self.current_scope().clone(),
                AttributeDefinition::Bound(Binding::Value(self.select(&container, name))),
            ),
            Value::Undefined => ReferenceResolution::UndefinedScope,
            _ => ReferenceResolution::BadScope,
        }
    }

    /// Finds an attribute in the innermost ad or record alone.
    pub(crate) fn definition_here(&self, name: &Name) -> Option<AttributeDefinition<'a>> {
        match self.current_scope() {
            LookupScope::Nowhere => None,
            LookupScope::Ad(side) => self.ad(*side)?.lookup(name).map(AttributeDefinition::Bound),
            LookupScope::Nested(nested) => Some(AttributeDefinition::Field(nested.clone(), nested.position(name)?)),
        }
    }

    pub(crate) fn eval_definition(&self, definition: &AttributeDefinition<'a>) -> Value<'a> {
        match definition {
            AttributeDefinition::Bound(Binding::Value(value)) => self.charged(value.clone()),
            AttributeDefinition::Bound(Binding::Expr(expr)) => self.eval(expr),
            AttributeDefinition::Field(nested, index) => self.field(nested, *index),
        }
    }

    fn resolve_from(&self, mut scope: &LookupScope<'a>, name: &Name) -> ReferenceResolution<'a> {
        let keyword = ScopeKeyword::of(name);
        loop {
            let keyword_value =
                || Some(AttributeDefinition::Bound(Binding::Value(self.keyword_value(keyword?, scope)?)));
            match (self.in_scope(scope).definition_here(name).or_else(keyword_value), scope) {
                (Some(definition), _) => return ReferenceResolution::Found(scope.clone(), definition),
                (None, LookupScope::Nested(nested)) if self.budget.spend(1) => scope = &nested.parent,
                (None, _) => return ReferenceResolution::Missing(self.outermost()),
            }
        }
    }

    /// The scope that encloses all others. For two matched ads that is the match, in which neither's attributes can be
    /// seen.
    fn outermost(&self) -> LookupScope<'a> {
        if self.is_matching() { LookupScope::Nowhere } else { LookupScope::Ad(MatchSide::My) }
    }
}
