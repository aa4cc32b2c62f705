//! Builds the expression tree, by precedence climbing.
//!
//! From the loosest to the tightest, the levels are `? :`, `||`, `&&`, the binary operators, the unary operators, and
//! the postfix operators `.name`, `[index]` and `?:`.

use std::mem;

use super::SyntaxDialect;
use super::error::{SyntaxError, SyntaxProblem};
use super::lexer::{ExprLexer, ExprToken};
use crate::expr::{
    ChainStep, Expr, ExprNode, FunctionCall, OperatorChain, ScopeKeyword, ScopedReference, sorted_fields,
};
use crate::functions::BuiltinFunction;
use crate::limits;
use crate::name::Name;
use crate::operator::{BinaryOperator, UnaryOperator};
use crate::time::{self, AbsTime};

type ParseResult<T = Expr> = Result<T, SyntaxError>;

/// Parses a whole expression. `depth` is how much of [`limits::NESTING`] the caller has already used.
pub(crate) fn parse(source: &str, dialect: SyntaxDialect, depth: u32) -> ParseResult {
    if source.len() > limits::SOURCE_BYTES {
        return Err(SyntaxError::new(SyntaxProblem::TooLong, source, source.floor_char_boundary(limits::SOURCE_BYTES)));
    }
    let mut lexer = ExprLexer::new(source, dialect);
    let (token, offset) = lexer.next();
    let mut parser = ExprParser { source, lexer, token, offset, depth };
    let expr = parser.expression()?;
    // HTCondor ignores whatever follows an outermost `a ? b : c`, so working configs have stray brackets there.
    if parser.token != ExprToken::End && !matches!(expr.0, ExprNode::Conditional(_)) {
        return Err(parser.expected("an operator or the end of the expression"));
    }
    Ok(expr)
}

struct ExprParser<'a> {
    source: &'a str,
    lexer: ExprLexer<'a>,
    /// The next token, which has not been consumed yet. It starts at `offset`.
    token: ExprToken<'a>,
    offset: usize,
    depth: u32,
}

impl<'a> ExprParser<'a> {
    fn expression(&mut self) -> ParseResult {
        let condition = self.disjunction()?;
        if self.eat(b'?') { self.branches(condition) } else { Ok(condition) }
    }

    fn branches(&mut self, condition: Expr) -> ParseResult {
        let then = self.nested(1, Self::expression)?;
        self.require(b':', "`:`")?;
        let otherwise = self.nested(1, Self::expression)?;
        Ok(Expr(ExprNode::Conditional(Box::new([condition, then, otherwise]))))
    }

    /// Parses a run of `&&` and `||` in one loop, so that its length does not deepen the stack.
    fn disjunction(&mut self) -> ParseResult {
        let mut alternatives = Vec::new();
        let mut conditions = Vec::new();
        loop {
            let operand = self.binary(0)?;
            if self.token == ExprToken::And {
                conditions.push(operand);
            } else {
                let alternative = joined(mem::take(&mut conditions), operand, ExprNode::And);
                if self.token != ExprToken::Or {
                    return Ok(joined(alternatives, alternative, ExprNode::Or));
                }
                alternatives.push(alternative);
            }
            self.advance();
        }
    }

    /// Parses an operand, and the operators after it that bind more tightly than `floor`.
    fn binary(&mut self, floor: u8) -> ParseResult {
        let first = self.unary()?;
        let mut steps = Vec::new();
        while let ExprToken::Operator(operator) = self.token
            && operator.precedence() > floor
        {
            self.advance();
            steps.push(ChainStep::Binary(operator, self.nested(1, |parser| parser.binary(operator.precedence()))?));
        }
        Ok(chained(first, steps))
    }

    fn unary(&mut self) -> ParseResult {
        let operator = match self.token {
            ExprToken::Operator(BinaryOperator::Add) => UnaryOperator::Plus,
            ExprToken::Operator(BinaryOperator::Subtract) => UnaryOperator::Minus,
            ExprToken::Mark(b'!') => UnaryOperator::Not,
            ExprToken::Mark(b'~') => UnaryOperator::Complement,
            _ => return self.postfix(),
        };
        self.advance();
        self.nested(1, Self::unary).map(|operand| Expr(ExprNode::Unary(operator, Box::new(operand))))
    }

    fn postfix(&mut self) -> ParseResult {
        let first = self.primary()?;
        let mut steps = Vec::new();
        while matches!(self.token, ExprToken::Mark(b'.' | b'[') | ExprToken::Elvis) {
            steps.push(self.step()?);
        }
        Ok(chained(first, steps))
    }

    fn step(&mut self) -> ParseResult<ChainStep> {
        match self.advance() {
            ExprToken::Elvis => self.nested(1, Self::postfix).map(ChainStep::Default),
            ExprToken::Mark(b'[') => self.closed_by(b']', "`]`").map(ChainStep::Index),
            _ => self.name().map(ChainStep::Select),
        }
    }

    fn primary(&mut self) -> ParseResult {
        let node = match self.token {
            ExprToken::Name(_) => self.reference_or_call(),
            ExprToken::Mark(b'(') => {
                self.advance();
                self.closed_by(b')', "`)`").map(|inner| ExprNode::Parenthesized(Box::new(inner)))
            }
            ExprToken::Mark(b'{') => {
                self.members(b",", b'}', "`,` or `}`").map(|members| ExprNode::List(members.into()))
            }
            ExprToken::Mark(b'[') => self.record(),
            _ => self.leaf(),
        };
        node.map(Expr)
    }

    fn leaf(&mut self) -> ParseResult<ExprNode> {
        if self.eat(b'.') {
            return self.name().map(ExprNode::Absolute);
        }
        let node = match &mut self.token {
            ExprToken::Undefined => ExprNode::Undefined,
            ExprToken::Error => ExprNode::Error,
            ExprToken::Bool(value) => ExprNode::Bool(*value),
            ExprToken::Int(value) => ExprNode::Int(*value),
            ExprToken::Real(value) => ExprNode::Real(*value),
            ExprToken::Str(text) => ExprNode::Str(mem::take(text).into()),
            _ => return Err(self.expected("a value")),
        };
        self.advance();
        Ok(node)
    }

    fn reference_or_call(&mut self) -> ParseResult<ExprNode> {
        let start = self.offset;
        let name = self.name()?;
        if self.token != ExprToken::Mark(b'(') {
            return self.reference(name);
        }
        let arguments = self.members(b",;", b')', "`,` or `)`")?;
        call(name, arguments).map_err(|problem| SyntaxError::new(problem, self.source, start))
    }

    fn reference(&mut self, first: Name) -> ParseResult<ExprNode> {
        let keyword = ScopeKeyword::of(&first);
        if !(matches!(keyword, Some(ScopeKeyword::My | ScopeKeyword::Target)) && self.eat(b'.')) {
            return Ok(ExprNode::Attribute(first, keyword));
        }
        let name = self.name()?;
        let in_target = keyword == Some(ScopeKeyword::Target);
        Ok(ExprNode::Scoped(ScopedReference { scope: first, in_target, keyword: ScopeKeyword::of(&name), name }))
    }

    /// Parses the expressions from an opening bracket to its `close`.
    fn members(&mut self, separators: &[u8], close: u8, wanted: &'static str) -> ParseResult<Vec<Expr>> {
        self.advance();
        let mut members = Vec::new();
        if self.eat(close) {
            return Ok(members);
        }
        loop {
            members.push(self.nested(limits::BRACKET, Self::expression)?);
            if !separators.iter().any(|separator| self.eat(*separator)) {
                return self.require(close, wanted).map(|()| members);
            }
        }
    }

    fn record(&mut self) -> ParseResult<ExprNode> {
        self.advance();
        let mut fields = Vec::new();
        while !self.eat(b']') {
            let name = self.field_name()?;
            fields.push((name, self.nested(limits::BRACKET, Self::expression)?));
            if !matches!(self.token, ExprToken::Mark(b';' | b']')) {
                return Err(self.expected("`;` or `]`"));
            }
            while self.eat(b';') {}
        }
        Ok(ExprNode::Record(sorted_fields(fields)))
    }

    fn field_name(&mut self) -> ParseResult<Name> {
        while self.eat(b';') {}
        if self.token == ExprToken::Name("".into()) {
            return Err(self.expected("an attribute name"));
        }
        let name = self.name()?;
        self.require(b'=', "`=`")?;
        Ok(name)
    }

    fn name(&mut self) -> ParseResult<Name> {
        let ExprToken::Name(text) = &self.token else { return Err(self.expected("an attribute name")) };
        if text.len() > limits::NAME_BYTES {
            return Err(SyntaxError::new(SyntaxProblem::LongName, self.source, self.offset));
        }
        let name = Name::new(text);
        self.advance();
        Ok(name)
    }

    fn closed_by(&mut self, close: u8, wanted: &'static str) -> ParseResult {
        let inner = self.nested(limits::BRACKET, Self::expression)?;
        self.require(close, wanted).map(|()| inner)
    }

    /// Runs `parse` deeper by `cost`, unless that would pass the limit on nesting.
    fn nested(&mut self, cost: u32, parse: impl FnOnce(&mut Self) -> ParseResult) -> ParseResult {
        if self.depth + cost > limits::NESTING {
            return Err(SyntaxError::new(SyntaxProblem::TooDeep, self.source, self.offset));
        }
        self.depth += cost;
        let parsed = parse(self);
        self.depth -= cost;
        parsed
    }

    fn require(&mut self, mark: u8, wanted: &'static str) -> ParseResult<()> {
        if self.eat(mark) { Ok(()) } else { Err(self.expected(wanted)) }
    }

    /// Consumes the next token if it is `mark`, and says whether it was.
    fn eat(&mut self, mark: u8) -> bool {
        let found = matches!(self.token, ExprToken::Mark(found) if found == mark);
        if found {
            self.advance();
        }
        found
    }

    fn advance(&mut self) -> ExprToken<'a> {
        let (next, offset) = self.lexer.next();
        self.offset = offset;
        mem::replace(&mut self.token, next)
    }

    fn expected(&self, wanted: &'static str) -> SyntaxError {
        let problem = if let ExprToken::Bad(problem) = self.token { problem } else { SyntaxProblem::Expected(wanted) };
        SyntaxError::new(problem, self.source, self.offset)
    }
}

/// Makes the node for a call. `absTime("…")` and `relTime("…")` become literals, since that is how times are written.
fn call(name: Name, arguments: Vec<Expr>) -> Result<ExprNode, SyntaxProblem> {
    match &*arguments {
        [Expr(ExprNode::Str(text))] if name.is("absTime") => AbsTime::parse(text)
            .map(ExprNode::AbsTime)
            .ok_or(SyntaxProblem::Expected("a time such as \"2030-01-25T09:00:00-06:00\"")),
        [Expr(ExprNode::Str(text))] if name.is("relTime") => time::parse_interval(text)
            .map(ExprNode::RelTime)
            .ok_or(SyntaxProblem::Expected("an interval such as \"1+02:03:04\"")),
        _ => Ok(ExprNode::Call(Box::new(FunctionCall {
            function: BuiltinFunction::named(&name),
            name,
            arguments: arguments.into(),
        }))),
    }
}

fn joined(mut operands: Vec<Expr>, last: Expr, node: fn(Box<[Expr]>) -> ExprNode) -> Expr {
    if operands.is_empty() {
        return last;
    }
    operands.push(last);
    Expr(node(operands.into()))
}

fn chained(first: Expr, steps: Vec<ChainStep>) -> Expr {
    if steps.is_empty() { first } else { Expr(ExprNode::Chain(Box::new(OperatorChain { first, steps: steps.into() }))) }
}
