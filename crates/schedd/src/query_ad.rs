//! Reading the ad with which a tool asks a question: its constraint, its projection and its limits.

use eyrie_classad::{Ad, Expr, Value};
use eyrie_store::Projection;

/// `None` if the ad lacks the attribute, or its text does not parse.
pub(crate) fn expression(query: &Ad, name: &str) -> Option<Expr> {
    Expr::parse(query.attribute(name)?.text()).ok()
}

/// The attributes that the tool wants, which it names in a string or in a list.
pub(crate) fn projection(query: &Ad) -> Projection {
    match query.value("Projection") {
        Value::Str(names) => Projection::parse(&names),
        list => Projection::parse(&list.strings().unwrap_or_default().join(",")),
    }
}

/// A limit that is missing or negative is no limit.
pub(crate) fn limit(query: &Ad, name: &str) -> usize {
    query.int(name).and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX)
}

pub(crate) fn flag(query: &Ad, name: &str) -> bool {
    query.boolean(name) == Some(true)
}
