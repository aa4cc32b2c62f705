//! Splits source text into tokens.

use std::borrow::Cow;

use super::SyntaxDialect;
use super::error::SyntaxProblem;
use crate::limits;
use crate::operator::BinaryOperator;
use crate::value::Value;

#[derive(Debug, PartialEq)]
pub(super) enum ExprToken<'a> {
    Undefined,
    Error,
    Bool(bool),
    Int(i64),
    Real(f64),
    Str(Cow<'a, str>),
    Name(Cow<'a, str>),
    Operator(BinaryOperator),
    And,
    Or,
    /// The operator `?:`.
    Elvis,
    /// Any other single byte; the parser knows which of them it wants.
    Mark(u8),
    /// Text that is no token. The parser reports the problem when it gets there.
    Bad(SyntaxProblem),
    End,
}

/// The value of a wire text that is one scalar, if reading it needs no allocation.
pub(crate) fn scalar(text: &str) -> Option<Value<'_>> {
    match text.as_bytes() {
        long if long.len() > limits::SOURCE_BYTES => None,
        [b'"', inner @ .., b'"'] => memchr::memchr2(b'"', 0, inner).is_none().then(|| text[1..text.len() - 1].into()),
        [b'0'..=b'9' | b'.', ..] | [b'-', b'0'..=b'9' | b'.', ..] => match number(text) {
            (ExprToken::Int(value), length) if length == text.len() => Some(Value::Int(value)),
            (ExprToken::Real(value), length) if length == text.len() => Some(Value::Real(value)),
            _ => None,
        },
        _ => match keyword(text)? {
            ExprToken::Bool(value) => Some(Value::Bool(value)),
            ExprToken::Undefined => Some(Value::Undefined),
            ExprToken::Error => Some(Value::Error),
            _ => None,
        },
    }
}

pub(super) struct ExprLexer<'a> {
    source: &'a str,
    position: usize,
    dialect: SyntaxDialect,
    /// After an operand, `-1` is a subtraction; anywhere else it is a number.
    after_operand: bool,
}

impl<'a> ExprLexer<'a> {
    pub(super) fn new(source: &'a str, dialect: SyntaxDialect) -> Self {
        Self { source, position: 0, dialect, after_operand: false }
    }

    /// The next token, and the offset at which it starts.
    pub(super) fn next(&mut self) -> (ExprToken<'a>, usize) {
        if let Err(problem) = self.skip_blanks() {
            return (ExprToken::Bad(problem), self.position);
        }
        let start = self.position;
        let (token, length) = self.token(&self.source[start..]);
        self.position += length;
        self.after_operand = match token {
            ExprToken::Operator(_) | ExprToken::And | ExprToken::Or | ExprToken::Elvis => false,
            ExprToken::Mark(mark) => b".)]}".contains(&mark),
            _ => true,
        };
        (token, start)
    }

    fn skip_blanks(&mut self) -> Result<(), SyntaxProblem> {
        loop {
            let rest = self.source[self.position..].trim_start_matches(is_space);
            self.position = self.source.len() - rest.len();
            self.position += match rest.as_bytes() {
                [b'/', b'/', ..] => rest.find('\n').unwrap_or(rest.len()),
                [b'/', b'*', ..] => rest[2..].find("*/").ok_or(SyntaxProblem::Unclosed("comment"))? + 4,
                _ => return Ok(()),
            };
        }
    }

    fn token(&self, rest: &'a str) -> (ExprToken<'a>, usize) {
        let operator = |operator: BinaryOperator| (ExprToken::Operator(operator), operator.symbol().len());
        match rest.as_bytes() {
            [] => (ExprToken::End, 0),
            [b'0'..=b'9', ..] | [b'.', b'0'..=b'9', ..] => number(rest),
            [b'-', b'0'..=b'9', ..] | [b'-', b'.', b'0'..=b'9', ..] if !self.after_operand => number(rest),
            [b'a'..=b'z' | b'A'..=b'Z' | b'_', ..] => {
                let word = &rest[..rest.bytes().take_while(|b| b.is_ascii_alphanumeric() || *b == b'_').count()];
                (keyword(word).unwrap_or(ExprToken::Name(word.into())), word.len())
            }
            [quote @ (b'"' | b'\''), ..] => {
                let quoted = match self.dialect {
                    SyntaxDialect::Old => old_string(rest, *quote),
                    SyntaxDialect::New => new_string(rest, *quote),
                };
                match quoted {
                    Ok((text, _)) if text.contains('\0') => (ExprToken::Bad(SyntaxProblem::Nul), 0),
                    Ok((text, length)) if *quote == b'"' => (ExprToken::Str(text), length),
                    Ok((text, length)) => (ExprToken::Name(text), length),
                    Err(problem) => (ExprToken::Bad(problem), 0),
                }
            }
            [b'?', ..] => match rest[1..].trim_start_matches(is_space).strip_prefix(':') {
                Some(after) => (ExprToken::Elvis, rest.len() - after.len()),
                None => (ExprToken::Mark(b'?'), 1),
            },
            [b'&', b'&', ..] => (ExprToken::And, 2),
            [b'|', b'|', ..] => (ExprToken::Or, 2),
            [b'=', b'?', b'=', ..] => operator(BinaryOperator::Is),
            [b'=', b'!', b'=', ..] => operator(BinaryOperator::Isnt),
            [b'=', b'=', ..] => operator(BinaryOperator::Equal),
            [b'!', b'=', ..] => operator(BinaryOperator::NotEqual),
            [b'<', b'=', ..] => operator(BinaryOperator::LessOrEqual),
            [b'<', b'<', ..] => operator(BinaryOperator::ShiftLeft),
            [b'<', ..] => operator(BinaryOperator::Less),
            [b'>', b'=', ..] => operator(BinaryOperator::GreaterOrEqual),
            [b'>', b'>', b'>', ..] => operator(BinaryOperator::ShiftRightUnsigned),
            [b'>', b'>', ..] => operator(BinaryOperator::ShiftRight),
            [b'>', ..] => operator(BinaryOperator::Greater),
            [b'+', ..] => operator(BinaryOperator::Add),
            [b'-', ..] => operator(BinaryOperator::Subtract),
            [b'*', ..] => operator(BinaryOperator::Multiply),
            [b'/', ..] => operator(BinaryOperator::Divide),
            [b'%', ..] => operator(BinaryOperator::Remainder),
            [b'&', ..] => operator(BinaryOperator::BitAnd),
            [b'|', ..] => operator(BinaryOperator::BitOr),
            [b'^', ..] => operator(BinaryOperator::BitXor),
            [mark, ..] => (ExprToken::Mark(*mark), rest.ceil_char_boundary(1)),
        }
    }
}

/// C's `isspace`.
pub(crate) fn is_space(c: char) -> bool {
    matches!(c, ' ' | '\t'..='\r')
}

/// The token for a reserved word, in any case.
pub(super) fn keyword(word: &str) -> Option<ExprToken<'static>> {
    let is = |keyword: &str| word.eq_ignore_ascii_case(keyword);
    Some(match word.len() {
        2 if is("is") => ExprToken::Operator(BinaryOperator::Is),
        4 if is("true") => ExprToken::Bool(true),
        4 if is("isnt") => ExprToken::Operator(BinaryOperator::Isnt),
        5 if is("false") => ExprToken::Bool(false),
        5 if is("error") => ExprToken::Error,
        9 if is("undefined") => ExprToken::Undefined,
        _ => return None,
    })
}

/// Reads the number that `text` starts with, and gives its length too.
fn number(text: &str) -> (ExprToken<'static>, usize) {
    let bytes = text.as_bytes();
    let digits = |from: usize| from + bytes[from..].iter().take_while(|b| b.is_ascii_digit()).count();
    let sign = usize::from(bytes[0] == b'-');
    let whole = digits(sign);
    let mut end = whole;
    if bytes.get(end) == Some(&b'.') {
        end = digits(whole + 1);
        if end == whole + 1 {
            return (ExprToken::Bad(SyntaxProblem::Expected("a number with digits after its point")), 0);
        }
    }
    if let Some(b'e' | b'E') = bytes.get(end) {
        end = digits(end + 1 + usize::from(matches!(bytes.get(end + 1), Some(b'+' | b'-'))));
    }
    let token = match &bytes[..end] {
        _ if end > whole => text[..end]
            .parse()
            .map_or(ExprToken::Bad(SyntaxProblem::Expected("a number with digits in its exponent")), ExprToken::Real),
        [b'0', _, ..] => ExprToken::Bad(SyntaxProblem::LeadingZero),
        // HTCondor lets `-017` through, as a decimal, but not `-018`.
        [b'-', b'0', rest @ ..] if rest.iter().any(|digit| *digit > b'7') => ExprToken::Bad(SyntaxProblem::LeadingZero),
        // It reads an integer that does not fit as zero.
        _ => ExprToken::Int(text[..end].parse().unwrap_or(0)),
    };
    (token, end)
}

fn unclosed(quote: u8) -> SyntaxProblem {
    SyntaxProblem::Unclosed(if quote == b'"' { "string" } else { "quoted name" })
}

/// Reads a quoted string in old syntax, and gives its length in the source too. A backslash escapes a quote, unless
/// that quote ends the line.
fn old_string(source: &str, quote: u8) -> Result<(Cow<'_, str>, usize), SyntaxProblem> {
    let bytes = source.as_bytes();
    let mut unescaped = String::new();
    let mut start = 1;
    for at in memchr::memchr_iter(quote, bytes).skip(1) {
        if bytes[at - 1] == b'\\' && !matches!(bytes.get(at + 1), None | Some(b'\n')) {
            unescaped.push_str(&source[start..at - 1]);
            start = at;
        } else if start == 1 {
            return Ok((source[1..at].into(), at + 1));
        } else {
            return Ok(((unescaped + &source[start..at]).into(), at + 1));
        }
    }
    Err(unclosed(quote))
}

/// Reads a quoted string in new syntax, and gives its length in the source too. As in C, strings with only space
/// between them are one.
fn new_string(source: &str, quote: u8) -> Result<(Cow<'_, str>, usize), SyntaxProblem> {
    let mut text = Vec::new();
    let mut rest = &source.as_bytes()[1..];
    loop {
        let (byte, after) = match rest {
            [] => return Err(unclosed(quote)),
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', after @ ..] => (octal(&[*a, *b, *c]), after),
            [b'\\', a @ b'0'..=b'7', b @ b'0'..=b'7', after @ ..] => (octal(&[*a, *b]), after),
            [b'\\', a @ b'0'..=b'7', after @ ..] => (octal(&[*a]), after),
            [b'\\', letter, after @ ..] => {
                (CONTROLS.iter().find(|(name, _)| name == letter).map_or(*letter, |(_, control)| *control), after)
            }
            [byte, after @ ..] if *byte != quote => (*byte, after),
            [_, after @ ..] => {
                let length = source.len() - after.len();
                match source[length..].trim_start_matches(is_space).as_bytes() {
                    [next, after @ ..] if *next == quote => rest = after,
                    _ => return Ok((crate::text_from_bytes(&text).into_owned().into(), length)),
                }
                continue;
            }
        };
        text.push(byte);
        rest = after;
    }
}

/// The letters that follow a backslash in new syntax, and what they stand for.
pub(super) const CONTROLS: [(u8, u8); 8] =
    [(b'a', 7), (b'b', 8), (b't', 9), (b'n', 10), (b'v', 11), (b'f', 12), (b'r', 13), (b'\\', b'\\')];

fn octal(digits: &[u8]) -> u8 {
    digits.iter().fold(0, |value, digit| value * 8 + (digit - b'0'))
}
