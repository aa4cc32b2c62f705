//! Finds and evaluates the attribute that a name stands for.
//!
//! A name is looked for in the innermost record, then in each enclosing one, then in the ad. An unscoped name that an
//! ad lacks is looked for in the other ad of the match. An attribute that needs its own value finds it undefined.

use std::cell::Cell;
use std::sync::Arc;

use super::{Binding, EvalScope, ExprEvaluator};
use crate::expr::{Expr, RecordField, ScopeKeyword, ScopedReference, field_order};
use crate::limits;
use crate::name::Name;
use crate::value::{ListMembers, ListValue, NestedAd, NestedAdOrigin, TreeSlice, Value};

/// One of the context's two ads. Inside its target, `MY` means that target.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum MatchSide {
    My,
    Target,
}

impl MatchSide {
    fn other(self) -> Self {
        match self {
            Self::My => Self::Target,
            Self::Target => Self::My,
        }
    }
}

/// An ad or a record, in which the search for a name begins.
#[derive(Clone)]
pub(crate) enum LookupScope<'a> {
    /// A scope with no attributes, such as the one around a record that a function made.
    Nowhere,
    Ad(MatchSide),
    Nested(Arc<RecordScope<'a>>),
}

/// A record, and the scope that encloses it.
#[derive(Clone)]
pub(crate) struct RecordScope<'a> {
    pub(crate) fields: TreeSlice<'a, RecordField>,
    pub(super) parent: LookupScope<'a>,
    /// The ad in which the record stands, however deeply.
    side: Option<MatchSide>,
    /// How many records enclose the fields, this one included.
    depth: u32,
    /// Whether an unscoped name that is not found goes on to the other ad.
    falls_through: bool,
}

impl LookupScope<'_> {
    /// Lets unscoped names go on to the other ad, if this scope is a record that stands directly in an ad.
    pub(crate) fn falling_through(self) -> Self {
        match self {
            Self::Nested(mut nested) if matches!(nested.parent, Self::Ad(_)) => {
                Arc::make_mut(&mut nested).falls_through = true;
                Self::Nested(nested)
            }
            other => other,
        }
    }

    /// The other ad, in which an unscoped name is looked for last. A name inside a record normally does not reach it.
    pub(super) fn fallback_scope(&self) -> Option<Self> {
        match self {
            Self::Nested(nested) if !nested.falls_through => None,
            _ => Some(Self::Ad(self.side()?.other())),
        }
    }

    fn side(&self) -> Option<MatchSide> {
        match self {
            Self::Nowhere => None,
            Self::Ad(side) => Some(*side),
            Self::Nested(nested) => nested.side,
        }
    }

    /// What tells this scope from all others. Ads share equal expressions, so a record's address alone is not enough.
    fn identity(&self) -> (Option<MatchSide>, *const RecordField) {
        (self.side(), if let Self::Nested(nested) = self { nested.fields.as_ptr() } else { std::ptr::null() })
    }

    /// A copy that borrows nothing from the expression in which it was written.
    fn detached<'any>(&self) -> LookupScope<'any> {
        match self {
            Self::Nowhere => LookupScope::Nowhere,
            Self::Ad(side) => LookupScope::Ad(*side),
            Self::Nested(nested) => LookupScope::Nested(nested.detached()),
        }
    }

    fn depth(&self) -> u32 {
        if let Self::Nested(nested) = self { nested.depth } else { 0 }
    }
}

impl RecordScope<'_> {
    pub(super) fn position(&self, name: &Name) -> Option<usize> {
        self.fields.binary_search_by(|(field, _)| field_order(field, name)).ok()
    }

    fn detached<'any>(&self) -> Arc<RecordScope<'any>> {
        let Self { fields, parent, side, depth, .. } = self;
        Arc::new(RecordScope {
            fields: fields.shared(),
            parent: parent.detached(),
            side: *side,
            depth: *depth,
            falls_through: false,
        })
    }
}

/// An attribute whose evaluation has begun and not ended. Each links to its caller, so that a cycle can be found.
pub(super) struct AttributeInProgress<'s> {
    holder: (Option<MatchSide>, *const RecordField),
    name: &'s Name,
    caller: Option<&'s AttributeInProgress<'s>>,
}

/// The scope that [`ExprEvaluator::move_scope`] chose, for the rest of one attribute's evaluation.
pub(super) type ScopeOverride = Cell<Option<&'static LookupScope<'static>>>;

impl<'a> ExprEvaluator<'_, 'a> {
    /// Makes later names be looked up from `to`.
    ///
    /// HTCondor stays where it last searched for a definition, until the attribute that it is evaluating ends. So after
    /// `countMatches(TARGET.x, …)`, `MY` and `TARGET` have changed places.
    pub(crate) fn move_scope(&self, to: &LookupScope<'_>) {
        let to = match to {
            LookupScope::Nowhere => &LookupScope::Nowhere,
            LookupScope::Ad(MatchSide::My) => &LookupScope::Ad(MatchSide::My),
            LookupScope::Ad(MatchSide::Target) => &LookupScope::Ad(MatchSide::Target),
            LookupScope::Nested(_) => return,
        };
        if let Some(scope_override) = self.scope_override {
            scope_override.set(Some(to));
        }
    }

    /// The scope in which the search for a name begins.
    pub(super) fn current_scope(&self) -> &LookupScope<'a> {
        self.scope_override.and_then(Cell::get).unwrap_or(self.scope)
    }

    /// Evaluates a name with no prefix.
    pub(super) fn unscoped(&self, name: &Name, keyword: Option<ScopeKeyword>) -> Value<'a> {
        self.search(self.current_scope(), name, keyword)
            .or_else(|| self.eval_own_attribute(&self.current_scope().fallback_scope()?, name))
            .unwrap_or(Value::Undefined)
    }

    /// Evaluates `MY.name` or `TARGET.name`.
    pub(super) fn scoped(&self, ScopedReference { scope, in_target, name, keyword }: &ScopedReference) -> Value<'a> {
        let side = match self.current_scope() {
            LookupScope::Ad(side) if *in_target => side.other(),
            LookupScope::Ad(side) => *side,
            _ => {
                let keyword = if *in_target { ScopeKeyword::Target } else { ScopeKeyword::My };
                return self.select(&self.unscoped(scope, Some(keyword)), name);
            }
        };
        if self.ad(side).is_none() {
            return Value::Undefined;
        }
        self.search(&LookupScope::Ad(side), name, *keyword).unwrap_or(Value::Undefined)
    }

    /// Evaluates `.name`, in the outermost scope. While two ads are matched that is the match, which holds only `LEFT`
    /// and `RIGHT`.
    pub(super) fn absolute(&self, name: &Name) -> Value<'a> {
        let keyword = ScopeKeyword::of(name);
        let is_side = matches!(keyword, Some(ScopeKeyword::Left | ScopeKeyword::Right | ScopeKeyword::CurrentTime));
        match keyword {
            _ if !self.is_matching() => self.search(&LookupScope::Ad(MatchSide::My), name, keyword),
            Some(keyword) if is_side => self.keyword_value(keyword, &LookupScope::Ad(MatchSide::My)),
            _ => None,
        }
        .unwrap_or(Value::Undefined)
    }

    /// Evaluates `container.name`. For a list, it selects from each member.
    pub(crate) fn select(&self, container: &Value<'a>, name: &Name) -> Value<'a> {
        let Some(_level) = self.budget.descend(2) else { return Value::Error };
        match container {
            Value::Undefined => Value::Undefined,
            Value::Record(record) => {
                self.search(&record.scope(), name, ScopeKeyword::of(name)).unwrap_or(Value::Undefined)
            }
            Value::List(list) => self.select_each(list, name),
            _ => Value::Error,
        }
    }

    fn select_each(&self, list: &ListValue<'a>, name: &Name) -> Value<'a> {
        let Some(_level) = self.budget.descend(2) else { return Value::Error };
        self.list(self.members(list).map(|member| self.select(&member, name)))
    }

    /// Evaluates `name` in `scope`, or in the nearest enclosing scope that has it.
    fn search(&self, mut scope: &LookupScope<'a>, name: &Name, keyword: Option<ScopeKeyword>) -> Option<Value<'a>> {
        loop {
            let found = self.eval_own_attribute(scope, name).or_else(|| self.keyword_value(keyword?, scope));
            match scope {
                LookupScope::Nested(nested) if found.is_none() && self.budget.spend(1) => scope = &nested.parent,
                _ => return found,
            }
        }
    }

    /// Evaluates an attribute that `scope` itself has. One that needs its own value finds it undefined.
    pub(super) fn eval_own_attribute(&self, scope: &LookupScope<'a>, name: &Name) -> Option<Value<'a>> {
        let value = match scope {
            LookupScope::Nowhere => return None,
            LookupScope::Ad(side) => match self.ad(*side)?.lookup(name)? {
                Binding::Value(value) => return Some(self.charged(value)),
                Binding::Expr(expr) => self.enter(scope, name, |inside| inside.eval(expr)),
            },
            LookupScope::Nested(nested) => {
                let index = nested.position(name)?;
                self.enter(scope, name, |inside| inside.field(nested, index))
            }
        };
        Some(value.unwrap_or(Value::Undefined))
    }

    pub(super) fn field(&self, nested: &RecordScope<'a>, index: usize) -> Value<'a> {
        match &nested.fields {
            TreeSlice::Borrowed(fields) => self.eval(&fields[index].1),
            TreeSlice::Shared(fields) => self.eval_transient(&fields[index].1),
        }
    }

    /// Does `work` inside the attribute `name` of `scope`, unless the evaluation is inside it already.
    pub(crate) fn enter<T>(
        &self,
        scope: &LookupScope<'a>,
        name: &Name,
        work: impl FnOnce(&ExprEvaluator<'_, 'a>) -> T,
    ) -> Option<T> {
        let holder = scope.identity();
        self.budget.spend(self.budget.depth() as usize / limits::CALLERS_PER_STEP);
        let mut callers = std::iter::successors(self.in_progress, |in_progress| in_progress.caller);
        if callers.any(|in_progress| in_progress.holder == holder && in_progress.name == name) {
            return None;
        }
        let in_progress = AttributeInProgress { holder, name, caller: self.in_progress };
        Some(work(&ExprEvaluator {
            scope,
            scope_override: Some(&ScopeOverride::default()),
            in_progress: Some(&in_progress),
            ..*self
        }))
    }

    /// What a keyword such as `MY` or `parent` stands for in `scope`, if anything.
    pub(super) fn keyword_value(&self, keyword: ScopeKeyword, scope: &LookupScope<'a>) -> Option<Value<'a>> {
        let matching = self.is_matching();
        let meant = match (keyword, scope) {
            (ScopeKeyword::CurrentTime, _) => return Some(Value::Int(self.now())),
            (ScopeKeyword::My | ScopeKeyword::This, _) => scope,
            (ScopeKeyword::Parent, LookupScope::Nested(nested)) => &nested.parent,
            (ScopeKeyword::Root, _) if matching => return Some(Value::Undefined),
            (ScopeKeyword::Root, _) => &LookupScope::Ad(MatchSide::My),
            (ScopeKeyword::Target | ScopeKeyword::Other, LookupScope::Ad(side)) => &LookupScope::Ad(side.other()),
            (ScopeKeyword::Ad, LookupScope::Ad(_)) if matching => scope,
            (ScopeKeyword::Left, LookupScope::Ad(_)) if matching => &LookupScope::Ad(MatchSide::My),
            (ScopeKeyword::Right, LookupScope::Ad(_)) => &LookupScope::Ad(MatchSide::Target),
            _ => return None,
        };
        self.scope_as_record(meant)
    }

    fn scope_as_record(&self, scope: &LookupScope<'a>) -> Option<Value<'a>> {
        Some(Value::Record(NestedAd(match scope {
            LookupScope::Nowhere => return None,
            LookupScope::Ad(side) => NestedAdOrigin::Ad(self.ad(*side)?, *side),
            LookupScope::Nested(nested) => NestedAdOrigin::Nested(nested.clone()),
        })))
    }

    pub(super) fn ad(&self, side: MatchSide) -> Option<&'a dyn EvalScope> {
        match side {
            MatchSide::My => Some(self.context.my),
            MatchSide::Target => self.context.target,
        }
    }

    /// Makes the value of a record whose enclosing scope is `parent`.
    pub(crate) fn record(&self, fields: TreeSlice<'a, RecordField>, parent: LookupScope<'a>) -> Value<'a> {
        let depth = parent.depth() + 1;
        if depth > limits::RECORD_DEPTH {
            self.budget.exhaust();
        }
        self.budget.spend(limits::STEPS_PER_MEMBER);
        Value::Record(NestedAd(NestedAdOrigin::Nested(Arc::new(RecordScope {
            fields,
            side: parent.side(),
            parent,
            depth,
            falls_through: false,
        }))))
    }

    /// Evaluates an expression that will not live as long as its value must.
    pub(crate) fn eval_transient(&self, expr: &Expr) -> Value<'a> {
        let short_lived: &ExprEvaluator<'_, '_> = self;
        self.detached(short_lived.eval(expr))
    }

    /// Copies what `value` borrows from its expression, and charges the budget for that.
    fn detached(&self, value: Value<'_>) -> Value<'a> {
        let Some(_level) = self.budget.descend(4) else { return Value::Error };
        let scope = |scope: &LookupScope<'_>| {
            self.budget.spend(scope.depth() as usize * limits::STEPS_PER_MEMBER);
            scope.detached()
        };
        match value {
            Value::Undefined => Value::Undefined,
            Value::Error => Value::Error,
            Value::Bool(value) => Value::Bool(value),
            Value::Int(value) => Value::Int(value),
            Value::Real(value) => Value::Real(value),
            Value::Str(text) => self.charged(text.into_owned().into()),
            Value::AbsTime(time) => Value::AbsTime(time),
            Value::RelTime(seconds) => Value::RelTime(seconds),
            Value::Record(record) => self.scope_as_record(&scope(&record.scope())).unwrap_or(Value::Undefined),
            Value::List(ListValue(ListMembers::Written(members, written_in))) => {
                Value::List(ListValue(ListMembers::Written(members.shared(), scope(&written_in))))
            }
            Value::List(ListValue(ListMembers::Built(members))) => {
                self.list(members.iter().map(|member| self.detached(member.clone())))
            }
        }
    }
}
