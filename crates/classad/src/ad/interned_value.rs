//! Expressions and long strings: stored once, however many ads hold them.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use crate::intern::{self, Interner};
use crate::{Expr, Name, ReferenceScope, Value};

pub(super) struct InternedValue {
    text: Box<str>,
    /// `None` for a scalar.
    parsed: OnceLock<Option<Box<ParsedExpr>>>,
}

pub(super) struct ParsedExpr {
    pub(super) expr: Expr,
    pub(super) own_references: Box<[Name]>,
}

static VALUES: Interner<InternedValue> = Interner::new();

impl InternedValue {
    /// The error says what is wrong without quoting the text, which may be a secret.
    pub(super) fn of(text: &str) -> Result<Arc<Self>, String> {
        let hash = intern::hash(text.as_bytes());
        if let Some(known) = VALUES.find(hash, |known| *known.text == *text) {
            return Ok(known);
        }
        let parsed = if check_syntax(text)? { OnceLock::from(None) } else { OnceLock::new() };
        Ok(VALUES.add(hash, Self { text: text.into(), parsed }))
    }

    pub(super) fn text(&self) -> &str {
        &self.text
    }

    /// Most expressions are only ever passed on, so the tree is kept from its first use, not before.
    pub(super) fn parsed(&self) -> Option<&ParsedExpr> {
        self.parsed.get_or_init(|| Expr::parse(&self.text).ok().map(ParsedExpr::new)).as_deref()
    }
}

/// Checks the syntax, and says whether the text is one scalar.
pub(super) fn check_syntax(text: &str) -> Result<bool, String> {
    if Value::literal(text).is_some() {
        return Ok(true);
    }
    if text.contains('\0') {
        return Err("it holds a NUL byte".into());
    }
    Expr::parse(text).map(|_| false).map_err(|error| error.without_text())
}

impl ParsedExpr {
    fn new(expr: Expr) -> Box<Self> {
        let mut seen = HashSet::new();
        let mut names = Vec::new();
        expr.references(&mut |side, name| {
            if !matches!(side, ReferenceScope::Target) && seen.insert(name.clone()) {
                names.push(name.clone());
            }
        });
        Box::new(Self { expr, own_references: names.into() })
    }
}

impl Drop for InternedValue {
    fn drop(&mut self) {
        VALUES.forget(intern::hash(self.text.as_bytes()), self);
    }
}
