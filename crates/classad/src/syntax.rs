//! Parses text into expressions, and prints expressions and values as text.

mod error;
mod lexer;
mod parser;
mod printer;

pub use error::SyntaxError;
pub(crate) use lexer::{is_space, scalar};
pub(crate) use parser::parse;
pub(crate) use printer::ExprPrinter;

/// HTCondor's two syntaxes for ClassAds, which differ mainly in their strings.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SyntaxDialect {
    /// Old ClassAd syntax, which daemons use on the wire. A backslash escapes only a quote.
    Old,
    /// New ClassAd syntax, which has C's escapes. `eval()` reads it and `unparse()` writes it.
    New,
}

#[cfg(test)]
pub(crate) mod tests;
