//! Expressions and long strings: stored once, however many ads hold them.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use crate::intern::{self, Interner};
use crate::{Expr, Name, ReferenceScope, SyntaxError, Value};

/// The one copy of a value's wire text. Its syntax has been checked.
pub(super) struct InternedValue {
    text: Box<str>,
    /// The tree, from the first time that it is needed. A scalar holds `None`.
    parsed: OnceLock<Option<Box<ParsedExpr>>>,
}

/// An expression's tree, and the names that it may find in its own ad.
pub(super) struct ParsedExpr {
    pub(super) expr: Expr,
    pub(super) own_references: Box<[Name]>,
}

/// Why a text cannot be an attribute's value. Nothing of the text is kept, since it may be a secret.
#[derive(Debug, thiserror::Error)]
pub(super) enum ValueSyntaxError {
    #[error("it holds a NUL byte")]
    Nul,
    /// The message of [`SyntaxError::without_text`].
    #[error("{0}")]
    Syntax(String),
}

impl From<SyntaxError> for ValueSyntaxError {
    fn from(error: SyntaxError) -> Self {
        Self::Syntax(error.without_text())
    }
}

/// Whether a valid text needs the parser to be evaluated.
pub(super) enum ValueForm {
    Scalar,
    Expression,
}

static VALUES: Interner<InternedValue> = Interner::new();

impl InternedValue {
    /// Finds the copy of `text`, or checks its syntax and makes one.
    pub(super) fn of(text: &str) -> Result<Arc<Self>, ValueSyntaxError> {
        let hash = intern::hash(text.as_bytes());
        if let Some(known) = VALUES.find(hash, |known| *known.text == *text) {
            return Ok(known);
        }
        let parsed = match check_syntax(text)? {
            ValueForm::Scalar => OnceLock::from(None),
            ValueForm::Expression => OnceLock::new(),
        };
        Ok(VALUES.add(hash, Self { text: text.into(), parsed }))
    }

    pub(super) fn text(&self) -> &str {
        &self.text
    }

    /// The tree, unless the value is a scalar. Most expressions are only ever passed on, so the tree is kept from its
    /// first use, not before.
    pub(super) fn parsed(&self) -> Option<&ParsedExpr> {
        self.parsed.get_or_init(|| Expr::parse(&self.text).ok().map(ParsedExpr::new)).as_deref()
    }
}

/// Checks the syntax, and says whether the text is one scalar.
pub(super) fn check_syntax(text: &str) -> Result<ValueForm, ValueSyntaxError> {
    if Value::literal(text).is_some() {
        return Ok(ValueForm::Scalar);
    }
    if text.contains('\0') {
        return Err(ValueSyntaxError::Nul);
    }
    Expr::parse(text)?;
    Ok(ValueForm::Expression)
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
