//! Values as JSON, in the form that `condor_status -json` has.

use serde_json::Value as Json;

use crate::expr::{Expr, Field, Node};
use crate::value::{Contents, ListValue, Members, Value};
use crate::{Attribute, Binding, EvalScope};

impl Value<'_> {
    /// `undefined` is `null`. What JSON cannot hold becomes the string `/Expr(…)/`.
    pub fn to_json(&self) -> Json {
        match self {
            Self::Undefined => Json::Null,
            Self::Bool(value) => (*value).into(),
            Self::Int(value) => (*value).into(),
            Self::Real(value) if value.is_finite() => (*value).into(),
            Self::Str(text) => (**text).into(),
            Self::List(ListValue(Members::Built(members))) => members.iter().map(Self::to_json).collect(),
            Self::List(ListValue(Members::Written(members, _))) => members.iter().map(Expr::to_json).collect(),
            Self::Record(record) => match record.contents() {
                Contents::Fields(fields) => object(fields),
                Contents::Ad(ad) => whole(ad),
            },
            _ => quoted(self),
        }
    }
}

impl Attribute<'_> {
    /// As [`Value::to_json`], with nothing evaluated.
    pub fn to_json(&self) -> Json {
        bound(self.binding())
    }
}

impl Expr {
    /// As [`Value::to_json`], with nothing evaluated.
    pub(crate) fn to_json(&self) -> Json {
        match &self.0 {
            Node::List(members) => members.iter().map(Self::to_json).collect(),
            Node::Record(fields) => object(fields),
            _ => self.as_literal().map_or_else(|| quoted(self), |value| value.to_json()),
        }
    }
}

fn object(fields: &[Field]) -> Json {
    fields.iter().map(|(name, expr)| (name.as_str(), expr.to_json())).collect()
}

fn whole(ad: &dyn EvalScope) -> Json {
    ad.names().iter().filter_map(|name| Some((name.as_str(), bound(ad.lookup(name)?)))).collect()
}

fn bound(binding: Binding) -> Json {
    match binding {
        Binding::Value(value) => value.to_json(),
        Binding::Expr(expr) => expr.to_json(),
    }
}

fn quoted(source: &dyn std::fmt::Display) -> Json {
    format!("/Expr({source})/").into()
}
