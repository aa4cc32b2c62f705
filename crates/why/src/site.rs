//! Which site a slot is at.

use eyrie_classad::{Ad, EvalContext, Expr, Value};

use eyrie_incidents::{NO_SITE, excerpt};

/// The attributes in which glideins usually name their site.
pub(crate) const USUAL_SITE: &str = "GLIDEIN_Site ?: GLIDEIN_CMSSite ?: GLIDEIN_ResourceName ?: Site ?: SiteName";

/// The expression that gives a slot's site.
#[derive(Clone, PartialEq)]
pub struct SiteNaming(Option<Expr>);

impl SiteNaming {
    /// Without an expression, it goes by the attributes that glideins usually have.
    pub fn by(expression: Option<Expr>) -> Self {
        Self(expression.or_else(|| Expr::parse(USUAL_SITE).ok()))
    }

    /// The slot's site, or `(none)`.
    pub fn of(&self, slot: &Ad) -> String {
        name(self.0.as_ref().map_or(Value::Undefined, |by| by.eval(&EvalContext::for_field().my(slot))))
    }
}

pub(crate) fn name(site: Value) -> String {
    match site {
        Value::Undefined => NO_SITE.into(),
        Value::Str(text) => excerpt(text, 100),
        other => excerpt(other, 100),
    }
}
