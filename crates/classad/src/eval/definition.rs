//! Finds what a reference stands for, without evaluating it.

use std::fmt;
use std::sync::Arc;

use super::{Binding, Evaluator, Frame, Place, Role};
use crate::expr::{Expr, Keyword, Node, Scoped, Step};
use crate::name::Name;
use crate::syntax::Printer;
use crate::value::Value;

/// An expression that names an attribute.
pub(crate) enum Reference<'a> {
    Unscoped(&'a Name),
    Absolute(&'a Name),
    Scoped(&'a Scoped),
    Selected { first: &'a Expr, steps: &'a [Step], name: &'a Name },
}

impl<'a> Reference<'a> {
    pub(crate) fn of(expr: &'a Expr) -> Option<Self> {
        match &expr.0 {
            Node::Attribute(name, _) => Some(Self::Unscoped(name)),
            Node::Absolute(name) => Some(Self::Absolute(name)),
            Node::Scoped(scoped) => Some(Self::Scoped(scoped)),
            Node::Chain(chain) => Self::selection(&chain.first, &chain.steps),
            _ => None,
        }
    }

    pub(crate) fn selection(first: &'a Expr, steps: &'a [Step]) -> Option<Self> {
        let (Step::Select(name), steps) = steps.split_last()? else { return None };
        Some(Self::Selected { first, steps, name })
    }

    pub(crate) fn name(&self) -> &'a Name {
        match self {
            Self::Unscoped(name) | Self::Absolute(name) | Self::Selected { name, .. } => name,
            Self::Scoped(scoped) => &scoped.name,
        }
    }

    pub(crate) fn print(&self, printer: &mut Printer<'_>) -> fmt::Result {
        match self {
            Self::Unscoped(name) => return printer.name(name),
            Self::Absolute(_) => {}
            Self::Scoped(scoped) => printer.name(&scoped.scope)?,
            Self::Selected { first, steps, .. } => printer.chain(first, steps)?,
        }
        printer.selection(self.name())
    }
}

pub(crate) enum Resolution<'a> {
    Found(Place<'a>, Definition<'a>),
    /// With the place where the search ended.
    Missing(Place<'a>),
    /// What stands before the dot is undefined.
    UndefinedScope,
    /// What stands before the dot has no attributes.
    BadScope,
}

pub(crate) enum Definition<'a> {
    Bound(Binding<'a>),
    Field(Arc<Frame<'a>>, usize),
}

impl Definition<'_> {
    pub(crate) fn binding(&self) -> Binding<'_> {
        match self {
            Self::Bound(binding) => binding.clone(),
            Self::Field(frame, index) => Binding::Expr(&frame.fields[*index].1),
        }
    }
}

impl<'a> Evaluator<'_, 'a> {
    /// With `fall_through`, an unscoped name is looked for in the other ad too.
    pub(crate) fn resolve(&self, reference: &Reference<'a>, fall_through: bool) -> Resolution<'a> {
        let name = reference.name();
        let container = match reference {
            Reference::Unscoped(_) => {
                return match (self.resolve_from(self.here(), name), self.here().alternative()) {
                    (Resolution::Missing(_), Some(other)) if fall_through && self.is_matching() => {
                        self.resolve_from(&other, name)
                    }
                    (resolution, _) => resolution,
                };
            }
            Reference::Absolute(_) => return self.resolve_from(&self.outermost(), name),
            Reference::Scoped(scoped) => self.unscoped(&scoped.scope, Keyword::of(&scoped.scope)),
            Reference::Selected { first, steps, .. } => self.chain(first, steps),
        };
        match container {
            Value::Record(record) => self.resolve_from(&record.place(), name),
            Value::List(_) if fall_through => {
                Resolution::Found(self.here().clone(), Definition::Bound(Binding::Value(self.select(&container, name))))
            }
            Value::Undefined => Resolution::UndefinedScope,
            _ => Resolution::BadScope,
        }
    }

    /// In the innermost ad or record alone.
    pub(crate) fn definition_here(&self, name: &Name) -> Option<Definition<'a>> {
        match self.here() {
            Place::Nowhere => None,
            Place::Ad(role) => self.ad(*role)?.lookup(name).map(Definition::Bound),
            Place::Nested(frame) => Some(Definition::Field(frame.clone(), frame.position(name)?)),
        }
    }

    pub(crate) fn eval_definition(&self, definition: &Definition<'a>) -> Value<'a> {
        match definition {
            Definition::Bound(Binding::Value(value)) => self.paid(value.clone()),
            Definition::Bound(Binding::Expr(expr)) => self.eval(expr),
            Definition::Field(frame, index) => self.field(frame, *index),
        }
    }

    fn resolve_from(&self, mut place: &Place<'a>, name: &Name) -> Resolution<'a> {
        let keyword = Keyword::of(name);
        loop {
            let meaning = || Some(Definition::Bound(Binding::Value(self.meaning(keyword?, place)?)));
            match (self.at(place).definition_here(name).or_else(meaning), place) {
                (Some(definition), _) => return Resolution::Found(place.clone(), definition),
                (None, Place::Nested(frame)) if self.budget.spend(1) => place = &frame.parent,
                (None, _) => return Resolution::Missing(self.outermost()),
            }
        }
    }

    /// Around two matched ads is the match, in which neither's attributes can be seen.
    fn outermost(&self) -> Place<'a> {
        if self.is_matching() { Place::Nowhere } else { Place::Ad(Role::My) }
    }
}
