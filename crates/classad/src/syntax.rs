//! From text to expressions, and back.

mod error;
mod lexer;
mod parser;
mod printer;

pub use error::SyntaxError;
pub(crate) use lexer::{is_space, scalar};
pub(crate) use parser::parse;
pub(crate) use printer::ExprPrinter;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SyntaxDialect {
    /// What daemons speak: a backslash escapes only a quote.
    Old,
    /// C's escapes. `eval()` reads it and `unparse()` writes it.
    New,
}

#[cfg(test)]
pub(crate) mod tests;
