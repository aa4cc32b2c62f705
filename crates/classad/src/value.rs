//! What an expression evaluates to.

use std::borrow::Cow;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use crate::eval::{EvalScope, LookupScope, MatchSide, RecordScope};
use crate::expr::{Expr, ExprNode, RecordField};
use crate::syntax;
use crate::time::AbsTime;

/// The result of an evaluation. It borrows from the ads and the expression that gave it, and prints in wire syntax.
#[derive(Clone, Debug, PartialEq)]
pub enum Value<'a> {
    /// The value of a missing attribute, and of most operations on one.
    Undefined,
    /// The value of an operation that makes no sense, such as `1 / 0`.
    Error,
    Bool(bool),
    Int(i64),
    Real(f64),
    Str(Cow<'a, str>),
    List(ListValue<'a>),
    Record(NestedAd<'a>),
    AbsTime(AbsTime),
    /// An interval, in seconds.
    RelTime(f64),
}

impl<'a> Value<'a> {
    /// Whether a constraint with this value holds: it is `true`, or a number other than zero.
    pub fn is_true(&self) -> bool {
        self.as_bool() == Some(true)
    }

    /// The truth of a boolean or a number. Any number but zero is true.
    pub fn as_bool(&self) -> Option<bool> {
        match *self {
            Self::Bool(value) => Some(value),
            Self::Int(value) => Some(value != 0),
            Self::Real(value) => Some(value != 0.0),
            _ => None,
        }
    }

    /// A number or a boolean as an integer. A real loses its fraction.
    pub fn as_int(&self) -> Option<i64> {
        match *self {
            Self::Bool(value) => Some(value.into()),
            Self::Int(value) => Some(value),
            Self::Real(value) => Some(value as i64),
            _ => None,
        }
    }

    /// A number or a boolean as a real.
    pub fn as_real(&self) -> Option<f64> {
        match *self {
            Self::Bool(value) => Some(value.into()),
            Self::Int(value) => Some(value as f64),
            Self::Real(value) => Some(value),
            _ => None,
        }
    }

    pub fn as_str(&self) -> Option<&str> {
        if let Self::Str(text) = self { Some(text) } else { None }
    }

    pub fn into_str(self) -> Option<Cow<'a, str>> {
        if let Self::Str(text) = self { Some(text) } else { None }
    }

    /// The members of a list that holds nothing but literal strings.
    pub fn strings(&self) -> Option<Vec<String>> {
        match self {
            Self::List(ListValue(ListMembers::Built(members))) => {
                members.iter().map(|member| Some(member.as_str()?.to_owned())).collect()
            }
            Self::List(ListValue(ListMembers::Written(members, _))) => members
                .iter()
                .map(|member| if let ExprNode::Str(text) = &member.0 { Some(text.to_string()) } else { None })
                .collect(),
            _ => None,
        }
    }

    /// Reads a wire text that is one scalar, without allocating. Returns `None` for a text that needs the parser.
    pub fn literal(text: &'a str) -> Option<Self> {
        syntax::scalar(text)
    }
}

impl From<bool> for Value<'_> {
    fn from(value: bool) -> Self {
        Self::Bool(value)
    }
}

impl From<i64> for Value<'_> {
    fn from(value: i64) -> Self {
        Self::Int(value)
    }
}

impl From<f64> for Value<'_> {
    fn from(value: f64) -> Self {
        Self::Real(value)
    }
}

impl<'a> From<&'a str> for Value<'a> {
    fn from(text: &'a str) -> Self {
        Self::Str(Cow::Borrowed(text))
    }
}

impl From<String> for Value<'_> {
    fn from(text: String) -> Self {
        Self::Str(Cow::Owned(text))
    }
}

/// Collects into a list.
impl<'a> FromIterator<Value<'a>> for Value<'a> {
    fn from_iter<I: IntoIterator<Item = Self>>(members: I) -> Self {
        Self::List(ListValue(ListMembers::Built(members.into_iter().collect())))
    }
}

/// The value of a list. Two lists are equal if they print alike.
#[derive(Clone)]
pub struct ListValue<'a>(pub(crate) ListMembers<'a>);

#[derive(Clone)]
pub(crate) enum ListMembers<'a> {
    /// The expressions of a list literal, and the scope around it. Each is evaluated when it is asked for.
    Written(TreeSlice<'a, Expr>, LookupScope<'a>),
    /// Values that a function has computed.
    Built(Arc<[Value<'a>]>),
}

impl ListValue<'_> {
    pub(crate) fn len(&self) -> usize {
        match &self.0 {
            ListMembers::Written(members, _) => members.len(),
            ListMembers::Built(members) => members.len(),
        }
    }
}

/// A nested ad, or the whole of `MY` or `TARGET`. Two records are equal if they print alike.
#[derive(Clone)]
pub struct NestedAd<'a>(pub(crate) NestedAdOrigin<'a>);

/// What a record value stands for: one of the context's ads, or a record literal.
#[derive(Clone)]
pub(crate) enum NestedAdOrigin<'a> {
    Ad(&'a dyn EvalScope, MatchSide),
    Nested(Arc<RecordScope<'a>>),
}

/// The attributes of a record value, for printing or counting them.
pub(crate) enum NestedAdContents<'r> {
    Ad(&'r dyn EvalScope),
    Fields(&'r [RecordField]),
}

impl<'a> NestedAd<'a> {
    pub(crate) fn contents(&self) -> NestedAdContents<'_> {
        match &self.0 {
            NestedAdOrigin::Ad(ad, _) => NestedAdContents::Ad(*ad),
            NestedAdOrigin::Nested(nested) => NestedAdContents::Fields(&nested.fields),
        }
    }

    pub(crate) fn scope(&self) -> LookupScope<'a> {
        match &self.0 {
            NestedAdOrigin::Ad(_, side) => LookupScope::Ad(*side),
            NestedAdOrigin::Nested(nested) => LookupScope::Nested(nested.clone()),
        }
    }
}

impl fmt::Debug for ListValue<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&Value::List(self.clone()), f)
    }
}

impl fmt::Debug for NestedAd<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&Value::Record(self.clone()), f)
    }
}

impl PartialEq for ListValue<'_> {
    fn eq(&self, other: &Self) -> bool {
        format!("{self:?}") == format!("{other:?}")
    }
}

impl PartialEq for NestedAd<'_> {
    fn eq(&self, other: &Self) -> bool {
        format!("{self:?}") == format!("{other:?}")
    }
}

/// The members of a list or a record in an expression tree. They are borrowed where possible, since threads would
/// contend for the reference count.
#[derive(Clone)]
pub(crate) enum TreeSlice<'a, T> {
    Borrowed(&'a Arc<[T]>),
    Shared(Arc<[T]>),
}

impl<T> TreeSlice<'_, T> {
    pub(crate) fn shared<'any>(&self) -> TreeSlice<'any, T> {
        TreeSlice::Shared(Arc::clone(self))
    }
}

impl<T> Deref for TreeSlice<'_, T> {
    type Target = Arc<[T]>;

    fn deref(&self) -> &Self::Target {
        match self {
            Self::Borrowed(parts) => parts,
            Self::Shared(parts) => parts,
        }
    }
}
