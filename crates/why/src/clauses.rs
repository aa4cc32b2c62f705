//! An ad's `Requirements`, split at `&&`, through attributes such as `START`.

use eyrie_classad::{Ad, Attribute, Expr, Name, ReferenceScope};

const MAX_CLAUSES: usize = 256;
const MAX_OPENED: usize = 16;

/// One operand of a chain of `&&`.
#[derive(Clone, Copy)]
pub(crate) struct RequirementsClause<'a> {
    pub(crate) expr: &'a Expr,
    /// The attribute in which it stands.
    pub(crate) within: &'a Name,
}

/// The clauses of one ad. There are none if `Requirements` is a plain value or is missing.
#[derive(Default)]
pub(crate) struct RequirementsClauses<'a> {
    pub(crate) list: Vec<RequirementsClause<'a>>,
    /// The attributes that were split. Inside an attribute, that attribute is undefined, so a clause that reads one of
    /// these may mean something else on its own.
    pub(crate) opened: Vec<&'a Name>,
    /// Whether the list stops short of the last clause.
    pub(crate) is_partial: bool,
}

impl<'a> RequirementsClauses<'a> {
    pub(crate) fn of(ad: &'a Ad, requirements: &Name) -> Self {
        let mut clauses = Self::default();
        if let Some(attribute) = ad.get(requirements) {
            clauses.open(ad, attribute);
        }
        clauses
    }

    fn open(&mut self, ad: &'a Ad, attribute: Attribute<'a>) {
        self.opened.push(attribute.name());
        for expr in attribute.expr().map(Expr::conjuncts).unwrap_or_default() {
            let inner = expr
                .as_reference()
                .filter(|(side, _)| *side != ReferenceScope::Target)
                .and_then(|(_, name)| ad.get(name));
            match inner {
                Some(inner) if self.may_open(inner) => self.open(ad, inner),
                _ if self.list.len() < MAX_CLAUSES => {
                    self.list.push(RequirementsClause { expr, within: attribute.name() })
                }
                _ => {
                    self.is_partial = true;
                    return;
                }
            }
        }
    }

    fn may_open(&self, attribute: Attribute) -> bool {
        attribute.expr().is_some() && self.opened.len() < MAX_OPENED && !self.opened.contains(&attribute.name())
    }
}
