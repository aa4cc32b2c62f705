//! Values as JSON, in the form that `condor_status -json` has.

use serde_json::Value as Json;

use crate::expr::{Expr, ExprNode, RecordField};
use crate::value::{ListMembers, ListValue, NestedAdContents, Value};
use crate::{Attribute, Binding, EvalScope};

impl Value<'_> {
    /// Converts the value to JSON. `undefined` is `null`, and what JSON cannot hold becomes the string `/Expr(…)/`.
    pub fn to_json(&self) -> Json {
        match self {
            Self::Undefined => Json::Null,
            Self::Bool(value) => (*value).into(),
            Self::Int(value) => (*value).into(),
            Self::Real(value) if value.is_finite() => (*value).into(),
            Self::Str(text) => (**text).into(),
            Self::List(ListValue(ListMembers::Built(members))) => members.iter().map(Self::to_json).collect(),
            Self::List(ListValue(ListMembers::Written(members, _))) => members.iter().map(Expr::to_json).collect(),
            Self::Record(record) => match record.contents() {
                NestedAdContents::Fields(fields) => fields_to_json(fields),
                NestedAdContents::Ad(ad) => ad_to_json(ad),
            },
            _ => expr_string(self),
        }
    }
}

impl Attribute<'_> {
    /// As [`Value::to_json`], with nothing evaluated.
    pub fn to_json(&self) -> Json {
        binding_to_json(self.binding())
    }
}

impl Expr {
    /// As [`Value::to_json`], with nothing evaluated.
    pub(crate) fn to_json(&self) -> Json {
        match &self.0 {
            ExprNode::List(members) => members.iter().map(Self::to_json).collect(),
            ExprNode::Record(fields) => fields_to_json(fields),
            _ => self.as_literal().map_or_else(|| expr_string(self), |value| value.to_json()),
        }
    }
}

fn fields_to_json(fields: &[RecordField]) -> Json {
    fields.iter().map(|(name, expr)| (name.as_str(), expr.to_json())).collect()
}

fn ad_to_json(ad: &dyn EvalScope) -> Json {
    ad.names().iter().filter_map(|name| Some((name.as_str(), binding_to_json(ad.lookup(name)?)))).collect()
}

fn binding_to_json(binding: Binding) -> Json {
    match binding {
        Binding::Value(value) => value.to_json(),
        Binding::Expr(expr) => expr.to_json(),
    }
}

fn expr_string(source: &dyn std::fmt::Display) -> Json {
    format!("/Expr({source})/").into()
}
