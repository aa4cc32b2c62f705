//! What a name means: the two ads, the records inside them, and cycles.

use std::cell::Cell;
use std::sync::Arc;

use super::{Binding, EvalScope, Evaluator};
use crate::expr::{Expr, Field, Keyword, Scoped, field_order};
use crate::limits;
use crate::name::Name;
use crate::value::{Held, ListValue, Members, NestedAd, Origin, Value};

/// One of the context's two ads. Inside its target, `MY` means that target.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    My,
    Target,
}

impl Role {
    fn other(self) -> Self {
        match self {
            Self::My => Self::Target,
            Self::Target => Self::My,
        }
    }
}

/// Where the search for a name begins.
#[derive(Clone)]
pub(crate) enum Place<'a> {
    /// Around a record that a function made.
    Nowhere,
    Ad(Role),
    Nested(Arc<Frame<'a>>),
}

/// A record, and what encloses it.
#[derive(Clone)]
pub(crate) struct Frame<'a> {
    pub(crate) fields: Held<'a, Field>,
    pub(super) parent: Place<'a>,
    /// The ad that all of it is in.
    role: Option<Role>,
    depth: u32,
    falls_through: bool,
}

impl Place<'_> {
    /// The same place, from which unscoped names go on to the other ad if it is a record that stands directly in an ad.
    pub(crate) fn falling_through(self) -> Self {
        match self {
            Self::Nested(mut frame) if matches!(frame.parent, Self::Ad(_)) => {
                Arc::make_mut(&mut frame).falls_through = true;
                Self::Nested(frame)
            }
            other => other,
        }
    }

    /// Where an unscoped name is looked for last. A name inside a record normally has no such place.
    pub(super) fn alternative(&self) -> Option<Self> {
        match self {
            Self::Nested(frame) if !frame.falls_through => None,
            _ => Some(Self::Ad(self.role()?.other())),
        }
    }

    fn role(&self) -> Option<Role> {
        match self {
            Self::Nowhere => None,
            Self::Ad(role) => Some(*role),
            Self::Nested(frame) => frame.role,
        }
    }

    /// Ads share equal expressions, so an address alone does not tell them apart.
    fn identity(&self) -> (Option<Role>, *const Field) {
        (self.role(), if let Self::Nested(frame) = self { frame.fields.as_ptr() } else { std::ptr::null() })
    }

    fn detached<'any>(&self) -> Place<'any> {
        match self {
            Self::Nowhere => Place::Nowhere,
            Self::Ad(role) => Place::Ad(*role),
            Self::Nested(frame) => Place::Nested(frame.detached()),
        }
    }

    fn depth(&self) -> u32 {
        if let Self::Nested(frame) = self { frame.depth } else { 0 }
    }
}

impl Frame<'_> {
    pub(super) fn position(&self, name: &Name) -> Option<usize> {
        self.fields.binary_search_by(|(field, _)| field_order(field, name)).ok()
    }

    fn detached<'any>(&self) -> Arc<Frame<'any>> {
        let Self { fields, parent, role, depth, .. } = self;
        Arc::new(Frame {
            fields: fields.shared(),
            parent: parent.detached(),
            role: *role,
            depth: *depth,
            falls_through: false,
        })
    }
}

/// An attribute whose evaluation has begun and not ended.
pub(super) struct Active<'s> {
    holder: (Option<Role>, *const Field),
    name: &'s Name,
    caller: Option<&'s Active<'s>>,
}

pub(super) type Moved = Cell<Option<&'static Place<'static>>>;

impl<'a> Evaluator<'_, 'a> {
    /// HTCondor stays where it last searched for a definition, until the attribute that it is evaluating ends. After
    /// `countMatches(TARGET.x, …)`, `MY` and `TARGET` have changed places.
    pub(crate) fn move_scope(&self, to: &Place<'_>) {
        let to = match to {
            Place::Nowhere => &Place::Nowhere,
            Place::Ad(Role::My) => &Place::Ad(Role::My),
            Place::Ad(Role::Target) => &Place::Ad(Role::Target),
            Place::Nested(_) => return,
        };
        self.moved.inspect(|moved| moved.set(Some(to)));
    }

    /// Where the search for a name begins.
    pub(super) fn here(&self) -> &Place<'a> {
        self.moved.and_then(Cell::get).unwrap_or(self.place)
    }

    pub(super) fn unscoped(&self, name: &Name, keyword: Option<Keyword>) -> Value<'a> {
        self.search(self.here(), name, keyword)
            .or_else(|| self.own(&self.here().alternative()?, name))
            .unwrap_or(Value::Undefined)
    }

    pub(super) fn scoped(&self, Scoped { scope, in_target, name, keyword }: &Scoped) -> Value<'a> {
        let role = match self.here() {
            Place::Ad(role) if *in_target => role.other(),
            Place::Ad(role) => *role,
            _ => {
                let keyword = if *in_target { Keyword::Target } else { Keyword::My };
                return self.select(&self.unscoped(scope, Some(keyword)), name);
            }
        };
        self.ad(role).and_then(|_| self.search(&Place::Ad(role), name, *keyword)).unwrap_or(Value::Undefined)
    }

    /// While two ads are matched, the outermost scope is the match, which holds only `LEFT` and `RIGHT`.
    pub(super) fn absolute(&self, name: &Name) -> Value<'a> {
        let keyword = Keyword::of(name);
        let is_side = matches!(keyword, Some(Keyword::Left | Keyword::Right | Keyword::CurrentTime));
        match keyword {
            _ if !self.is_matching() => self.search(&Place::Ad(Role::My), name, keyword),
            Some(keyword) if is_side => self.meaning(keyword, &Place::Ad(Role::My)),
            _ => None,
        }
        .unwrap_or(Value::Undefined)
    }

    /// `container.name`, which maps over a list.
    pub(crate) fn select(&self, container: &Value<'a>, name: &Name) -> Value<'a> {
        let Some(_level) = self.budget.descend(2) else { return Value::Error };
        match container {
            Value::Undefined => Value::Undefined,
            Value::Record(record) => self.search(&record.place(), name, Keyword::of(name)).unwrap_or(Value::Undefined),
            Value::List(list) => self.select_each(list, name),
            _ => Value::Error,
        }
    }

    fn select_each(&self, list: &ListValue<'a>, name: &Name) -> Value<'a> {
        let Some(_level) = self.budget.descend(2) else { return Value::Error };
        self.list(self.members(list).map(|member| self.select(&member, name)))
    }

    /// Looks outwards from `place`.
    fn search(&self, mut place: &Place<'a>, name: &Name, keyword: Option<Keyword>) -> Option<Value<'a>> {
        loop {
            let found = self.own(place, name).or_else(|| self.meaning(keyword?, place));
            match place {
                Place::Nested(frame) if found.is_none() && self.budget.spend(1) => place = &frame.parent,
                _ => return found,
            }
        }
    }

    /// Evaluates an attribute that `place` itself has. One that needs its own value finds it undefined.
    pub(super) fn own(&self, place: &Place<'a>, name: &Name) -> Option<Value<'a>> {
        let value = match place {
            Place::Nowhere => return None,
            Place::Ad(role) => match self.ad(*role)?.lookup(name)? {
                Binding::Value(value) => return Some(self.paid(value)),
                Binding::Expr(expr) => self.enter(place, name, |inside| inside.eval(expr)),
            },
            Place::Nested(frame) => {
                let index = frame.position(name)?;
                self.enter(place, name, |inside| inside.field(frame, index))
            }
        };
        value.or(Some(Value::Undefined))
    }

    pub(super) fn field(&self, frame: &Frame<'a>, index: usize) -> Value<'a> {
        match &frame.fields {
            Held::Borrowed(fields) => self.eval(&fields[index].1),
            Held::Shared(fields) => self.eval_transient(&fields[index].1),
        }
    }

    /// Does `work` inside the attribute `name` of `place`, unless the evaluation is inside it already.
    pub(crate) fn enter<T>(
        &self,
        place: &Place<'a>,
        name: &Name,
        work: impl FnOnce(&Evaluator<'_, 'a>) -> T,
    ) -> Option<T> {
        let holder = place.identity();
        self.budget.spend(self.budget.depth() as usize / limits::CALLERS_PER_STEP);
        let mut callers = std::iter::successors(self.active, |active| active.caller);
        if callers.any(|active| active.holder == holder && active.name == name) {
            return None;
        }
        let active = Active { holder, name, caller: self.active };
        Some(work(&Evaluator { place, moved: Some(&Moved::default()), active: Some(&active), ..*self }))
    }

    pub(super) fn meaning(&self, keyword: Keyword, place: &Place<'a>) -> Option<Value<'a>> {
        let matching = self.is_matching();
        let meant = match (keyword, place) {
            (Keyword::CurrentTime, _) => return Some(Value::Int(self.now())),
            (Keyword::My | Keyword::This, _) => place,
            (Keyword::Parent, Place::Nested(frame)) => &frame.parent,
            (Keyword::Root, _) if matching => return Some(Value::Undefined),
            (Keyword::Root, _) => &Place::Ad(Role::My),
            (Keyword::Target | Keyword::Other, Place::Ad(role)) => &Place::Ad(role.other()),
            (Keyword::Ad, Place::Ad(_)) if matching => place,
            (Keyword::Left, Place::Ad(_)) if matching => &Place::Ad(Role::My),
            (Keyword::Right, Place::Ad(_)) => &Place::Ad(Role::Target),
            _ => return None,
        };
        self.whole(meant)
    }

    fn whole(&self, place: &Place<'a>) -> Option<Value<'a>> {
        Some(Value::Record(NestedAd(match place {
            Place::Nowhere => return None,
            Place::Ad(role) => Origin::Ad(self.ad(*role)?, *role),
            Place::Nested(frame) => Origin::Nested(frame.clone()),
        })))
    }

    pub(super) fn ad(&self, role: Role) -> Option<&'a dyn EvalScope> {
        match role {
            Role::My => Some(self.context.my),
            Role::Target => self.context.target,
        }
    }

    pub(crate) fn record(&self, fields: Held<'a, Field>, parent: Place<'a>) -> Value<'a> {
        let depth = parent.depth() + 1;
        if depth > limits::RECORD_DEPTH {
            self.budget.exhaust();
        }
        self.budget.spend(limits::STEPS_PER_MEMBER);
        Value::Record(NestedAd(Origin::Nested(Arc::new(Frame {
            fields,
            role: parent.role(),
            parent,
            depth,
            falls_through: false,
        }))))
    }

    /// Evaluates an expression that will not live as long as its value must.
    pub(crate) fn eval_transient(&self, expr: &Expr) -> Value<'a> {
        let brief: &Evaluator<'_, '_> = self;
        self.detached(brief.eval(expr))
    }

    fn detached(&self, value: Value<'_>) -> Value<'a> {
        let Some(_level) = self.budget.descend(4) else { return Value::Error };
        let place = |place: &Place<'_>| {
            self.budget.spend(place.depth() as usize * limits::STEPS_PER_MEMBER);
            place.detached()
        };
        match value {
            Value::Undefined => Value::Undefined,
            Value::Error => Value::Error,
            Value::Bool(value) => Value::Bool(value),
            Value::Int(value) => Value::Int(value),
            Value::Real(value) => Value::Real(value),
            Value::Str(text) => self.paid(text.into_owned().into()),
            Value::AbsTime(time) => Value::AbsTime(time),
            Value::RelTime(seconds) => Value::RelTime(seconds),
            Value::Record(record) => self.whole(&place(&record.place())).unwrap_or(Value::Undefined),
            Value::List(ListValue(Members::Written(members, at))) => {
                Value::List(ListValue(Members::Written(members.shared(), place(&at))))
            }
            Value::List(ListValue(Members::Built(members))) => {
                self.list(members.iter().map(|member| self.detached(member.clone())))
            }
        }
    }
}
