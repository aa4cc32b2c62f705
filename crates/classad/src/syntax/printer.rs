//! Writes expressions and values as text.

use std::fmt::{self, Write};

use super::SyntaxDialect;
use super::lexer::{CONTROLS, keyword};
use crate::expr::{ChainStep, Expr, ExprNode, field_order};
use crate::name::Name;
use crate::number::ScientificNotation;
use crate::operator::{BinaryOperator, UnaryOperator};
use crate::time::IntervalText;
use crate::value::{ListMembers, ListValue, NestedAd, NestedAdContents, Value};
use crate::{Binding, EvalScope};

impl fmt::Display for Expr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        ExprPrinter::new(f, SyntaxDialect::Old).expr(self)
    }
}

impl fmt::Debug for Expr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        ExprPrinter::new(f, SyntaxDialect::Old).value(self)
    }
}

/// Prints in either syntax. The old one parses back to what was printed. The new one is, byte for byte, what HTCondor's
/// `unparse()` gives.
pub(crate) struct ExprPrinter<'w> {
    out: &'w mut dyn Write,
    dialect: SyntaxDialect,
    /// Whether what is being printed ends the text.
    ends_text: bool,
    /// The margin, if the members of lists and records go on lines of their own.
    margin: Option<usize>,
}

/// The punctuation of a list or a record.
struct BlockStyle {
    open: &'static str,
    separator: &'static str,
    close: &'static str,
    indent: usize,
}

const LIST: &BlockStyle = &BlockStyle { open: "{ ", separator: ",", close: " }", indent: 3 };
const RECORD: &BlockStyle = &BlockStyle { open: "[ ", separator: "; ", close: " ]", indent: 4 };

impl<'w> ExprPrinter<'w> {
    pub(crate) fn new(out: &'w mut dyn Write, dialect: SyntaxDialect) -> Self {
        Self { out, dialect, ends_text: true, margin: None }
    }

    /// Puts each member of a list or a record on a line of its own.
    pub(crate) fn indented(&mut self) -> &mut Self {
        self.margin = Some(0);
        self
    }

    pub(crate) fn expr(&mut self, expr: &Expr) -> fmt::Result {
        match &expr.0 {
            ExprNode::Parenthesized(inner) => self.bracketed("(", [&**inner], "", ")", Self::expr),
            ExprNode::Unary(operator, operand) => self.unary(*operator, operand),
            ExprNode::Chain(chain) => self.chain(&chain.first, &chain.steps),
            ExprNode::And(operands) => self.separated(operands, " && ", Self::expr),
            ExprNode::Or(operands) => self.separated(operands, " || ", Self::expr),
            ExprNode::Conditional(operands) => self.conditional(operands),
            ExprNode::Call(call) => self.call(&call.name, &call.arguments),
            ExprNode::List(members) => self.block(LIST, members.iter(), Self::expr),
            ExprNode::Record(fields) => self.fields(fields),
            _ => self.leaf(expr),
        }
    }

    pub(crate) fn value(&mut self, value: &Value<'_>) -> fmt::Result {
        match value {
            Value::List(ListValue(ListMembers::Written(members, _))) => self.block(LIST, members.iter(), Self::expr),
            Value::List(ListValue(ListMembers::Built(members))) => self.block(LIST, members.iter(), Self::value),
            Value::Record(record) => self.record(record),
            _ => self.scalar(value),
        }
    }

    fn call(&mut self, name: &Name, arguments: &[Expr]) -> fmt::Result {
        self.name(name)?;
        self.bracketed("(", arguments, ",", ")", Self::expr)
    }

    fn leaf(&mut self, expr: &Expr) -> fmt::Result {
        match &expr.0 {
            ExprNode::Attribute(name, _) => self.name(name),
            ExprNode::Scoped(scoped) => {
                self.name(&scoped.scope)?;
                self.selection(&scoped.name)
            }
            ExprNode::Absolute(name) => {
                self.out.write_char('.')?;
                self.name(name)
            }
            ExprNode::RelTime(seconds) => self.scalar(&Value::RelTime(*seconds)),
            _ => expr.as_literal().map_or(Ok(()), |value| self.scalar(&value)),
        }
    }

    fn scalar(&mut self, value: &Value<'_>) -> fmt::Result {
        match value {
            Value::Undefined => self.out.write_str("undefined"),
            Value::Error => self.out.write_str("error"),
            Value::Bool(value) => write!(self.out, "{value}"),
            Value::Int(value) => write!(self.out, "{value}"),
            Value::Real(value) => self.real(*value),
            Value::Str(text) => self.string(text),
            Value::AbsTime(time) => write!(self.out, "absTime(\"{time}\")"),
            Value::RelTime(seconds) => write!(self.out, "relTime(\"{}\")", IntervalText(*seconds)),
            Value::List(_) | Value::Record(_) => self.value(value),
        }
    }

    fn real(&mut self, value: f64) -> fmt::Result {
        if !value.is_finite() {
            write!(self.out, "real(\"{}\")", ScientificNotation(value))
        } else if self.dialect == SyntaxDialect::Old || value == 0.0 {
            write!(self.out, "{value:?}")
        } else {
            write!(self.out, "{}", ScientificNotation(value))
        }
    }

    /// Old syntax has no literal for a quote before a newline, nor for a final backslash in the middle of a line.
    /// Printed plainly they would end the string in the wrong place, so they become calls that give the same value.
    fn string(&mut self, text: &str) -> fmt::Result {
        if self.dialect == SyntaxDialect::New {
            self.quoted(text, '"')
        } else if text.contains("\"\n") {
            self.bracketed("strcat(", text.split_inclusive('"'), ",", ")", Self::string)
        } else if text.ends_with('\\') && !self.ends_text {
            self.out.write_str("substr(")?;
            self.quoted(&format!("{text} "), '"')?;
            self.out.write_str(",0,-1)")
        } else {
            self.quoted(text, '"')
        }
    }

    fn quoted(&mut self, text: &str, quote: char) -> fmt::Result {
        self.out.write_char(quote)?;
        for (index, piece) in text.split(quote).enumerate() {
            if index > 0 {
                write!(self.out, "\\{quote}")?;
            }
            match self.dialect {
                SyntaxDialect::Old => self.out.write_str(piece)?,
                SyntaxDialect::New => crate::bytes_from_text(piece).iter().try_for_each(|byte| self.escaped(*byte))?,
            }
        }
        self.out.write_char(quote)
    }

    fn escaped(&mut self, byte: u8) -> fmt::Result {
        match CONTROLS.iter().find(|(_, control)| *control == byte) {
            Some((letter, _)) => write!(self.out, "\\{}", char::from(*letter)),
            None if matches!(byte, b' '..=b'~') => self.out.write_char(byte.into()),
            None => write!(self.out, "\\{byte:03o}"),
        }
    }

    pub(crate) fn name(&mut self, name: &Name) -> fmt::Result {
        let text = name.as_str();
        let plain = text.starts_with(|c: char| !c.is_ascii_digit())
            && text.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_')
            && keyword(text).is_none()
            && !(self.dialect == SyntaxDialect::New && name.is("parent"));
        if plain { self.out.write_str(text) } else { self.quoted(text, '\'') }
    }

    pub(crate) fn selection(&mut self, name: &Name) -> fmt::Result {
        self.out.write_char('.')?;
        match self.dialect {
            SyntaxDialect::Old => self.name(name),
            SyntaxDialect::New => self.out.write_str(name.as_str()),
        }
    }

    fn unary(&mut self, operator: UnaryOperator, operand: &Expr) -> fmt::Result {
        let leading = if let ExprNode::Chain(chain) = &operand.0 { &chain.first } else { operand };
        // `-1` is a literal, which binds more tightly than the operator in `- 1`.
        let apart = operator == UnaryOperator::Minus && matches!(leading.0, ExprNode::Int(_) | ExprNode::Real(_));
        match self.dialect {
            SyntaxDialect::New => write!(self.out, " {}", operator.symbol()),
            SyntaxDialect::Old => write!(self.out, "{}{}", operator.symbol(), if apart { " " } else { "" }),
        }?;
        self.expr(operand)
    }

    pub(crate) fn chain(&mut self, first: &Expr, steps: &[ChainStep]) -> fmt::Result {
        let ends_text = std::mem::replace(&mut self.ends_text, false);
        self.expr(first)?;
        let mut after_integer = matches!(first.0, ExprNode::Int(_));
        for (index, step) in steps.iter().enumerate() {
            self.ends_text = ends_text && index + 1 == steps.len();
            self.step(step, std::mem::take(&mut after_integer))?;
        }
        self.ends_text = ends_text;
        Ok(())
    }

    fn step(&mut self, step: &ChainStep, after_integer: bool) -> fmt::Result {
        let (symbol, operand) = match step {
            // `1.a` would read as a broken real.
            ChainStep::Select(name) if after_integer && self.dialect == SyntaxDialect::Old => {
                self.out.write_char(' ')?;
                return self.selection(name);
            }
            ChainStep::Select(name) => return self.selection(name),
            ChainStep::Index(index) => return self.bracketed("[", [index], "", "]", Self::expr),
            ChainStep::Default(fallback) => ("?:", fallback),
            ChainStep::Binary(BinaryOperator::Is, operand) if self.dialect == SyntaxDialect::New => ("is", operand),
            ChainStep::Binary(BinaryOperator::Isnt, operand) if self.dialect == SyntaxDialect::New => ("isnt", operand),
            ChainStep::Binary(operator, operand) => (operator.symbol(), operand),
        };
        write!(self.out, " {symbol} ")?;
        self.expr(operand)
    }

    fn conditional(&mut self, [condition, then, otherwise]: &[Expr; 3]) -> fmt::Result {
        self.bracketed("", [condition, then], " ? ", " : ", Self::expr)?;
        self.expr(otherwise)
    }

    fn record(&mut self, record: &NestedAd<'_>) -> fmt::Result {
        match record.contents() {
            NestedAdContents::Fields(fields) => self.fields(fields),
            NestedAdContents::Ad(ad) => self.ad(ad),
        }
    }

    fn fields(&mut self, fields: &[(Name, Expr)]) -> fmt::Result {
        self.block(RECORD, fields, |printer, (name, expr)| printer.field(name, &Binding::Expr(expr)))
    }

    fn ad(&mut self, ad: &dyn EvalScope) -> fmt::Result {
        let mut names = ad.names();
        names.sort_by(field_order);
        let fields = names.iter().filter_map(|name| Some((name, ad.lookup(name)?)));
        self.block(RECORD, fields, |printer, (name, binding)| printer.field(name, &binding))
    }

    fn field(&mut self, name: &Name, binding: &Binding<'_>) -> fmt::Result {
        self.name(name)?;
        self.out.write_str(" = ")?;
        self.binding(binding)
    }

    pub(crate) fn binding(&mut self, binding: &Binding<'_>) -> fmt::Result {
        match binding {
            Binding::Value(value) => self.value(value),
            Binding::Expr(expr) => self.expr(expr),
        }
    }

    fn block<T>(
        &mut self,
        block: &BlockStyle,
        items: impl IntoIterator<Item = T>,
        print: impl Fn(&mut Self, T) -> fmt::Result,
    ) -> fmt::Result {
        let Some(margin) = self.margin else {
            return self.bracketed(block.open, items, block.separator, block.close, print);
        };
        let outer = margin + block.indent;
        let inner = margin + 2 * block.indent;
        write!(self.out, "\n{:outer$}{}", "", block.open.trim())?;
        self.margin = Some(inner);
        self.separated(items, block.separator, |printer, item| {
            write!(printer.out, "\n{:inner$}", "")?;
            print(printer, item)
        })?;
        self.margin = Some(margin);
        write!(self.out, "\n{:outer$}{}", "", block.close.trim())
    }

    fn bracketed<T>(
        &mut self,
        open: &str,
        items: impl IntoIterator<Item = T>,
        separator: &str,
        close: &str,
        print: impl Fn(&mut Self, T) -> fmt::Result,
    ) -> fmt::Result {
        let ends_text = std::mem::replace(&mut self.ends_text, false);
        self.out.write_str(open)?;
        self.separated(items, separator, print)?;
        self.ends_text = ends_text;
        self.out.write_str(close)
    }

    fn separated<T>(
        &mut self,
        items: impl IntoIterator<Item = T>,
        separator: &str,
        print: impl Fn(&mut Self, T) -> fmt::Result,
    ) -> fmt::Result {
        let ends_text = self.ends_text;
        let mut items = items.into_iter().peekable();
        while let Some(item) = items.next() {
            let more = items.peek().is_some();
            self.ends_text = ends_text && !more;
            print(self, item)?;
            if more {
                self.out.write_str(separator)?;
            }
        }
        Ok(())
    }
}
