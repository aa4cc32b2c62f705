//! Builds the tree, by precedence climbing.

use std::mem;

use super::Dialect;
use super::error::{Problem, SyntaxError};
use super::lexer::{Lexer, Token};
use crate::expr::{Call, Chain, Expr, Keyword, Node, Scoped, Step, sorted_fields};
use crate::functions::Function;
use crate::limits;
use crate::name::Name;
use crate::operator::{Binary, Unary};
use crate::time::{self, AbsTime};

type Parsed<T = Expr> = Result<T, SyntaxError>;

/// `depth` is how much of the stack's allowance the caller has already used.
pub(crate) fn parse(source: &str, dialect: Dialect, depth: u32) -> Parsed {
    if source.len() > limits::SOURCE_BYTES {
        return Err(SyntaxError::new(Problem::TooLong, source, source.floor_char_boundary(limits::SOURCE_BYTES)));
    }
    let mut lexer = Lexer::new(source, dialect);
    let (token, offset) = lexer.next();
    let mut parser = Parser { source, lexer, token, offset, depth };
    let expr = parser.expression()?;
    // HTCondor ignores whatever follows an outermost `a ? b : c`, so working configs have stray brackets there.
    if parser.token != Token::End && !matches!(expr.0, Node::Conditional(_)) {
        return Err(parser.expected("an operator or the end of the expression"));
    }
    Ok(expr)
}

struct Parser<'a> {
    source: &'a str,
    lexer: Lexer<'a>,
    token: Token<'a>,
    offset: usize,
    depth: u32,
}

impl<'a> Parser<'a> {
    fn expression(&mut self) -> Parsed {
        let condition = self.disjunction()?;
        if self.eat(b'?') { self.branches(condition) } else { Ok(condition) }
    }

    fn branches(&mut self, condition: Expr) -> Parsed {
        let then = self.nested(1, Self::expression)?;
        self.require(b':', "`:`")?;
        let otherwise = self.nested(1, Self::expression)?;
        Ok(Expr(Node::Conditional(Box::new([condition, then, otherwise]))))
    }

    fn disjunction(&mut self) -> Parsed {
        let mut alternatives = Vec::new();
        let mut conditions = Vec::new();
        loop {
            let operand = self.binary(0)?;
            if self.token == Token::And {
                conditions.push(operand);
            } else {
                let alternative = joined(mem::take(&mut conditions), operand, Node::And);
                if self.token != Token::Or {
                    return Ok(joined(alternatives, alternative, Node::Or));
                }
                alternatives.push(alternative);
            }
            self.advance();
        }
    }

    /// An operand, and the operators after it that bind more tightly than `floor`.
    fn binary(&mut self, floor: u8) -> Parsed {
        let first = self.unary()?;
        let mut steps = Vec::new();
        while let Token::Operator(operator) = self.token
            && operator.precedence() > floor
        {
            self.advance();
            steps.push(Step::Binary(operator, self.nested(1, |parser| parser.binary(operator.precedence()))?));
        }
        Ok(chained(first, steps))
    }

    fn unary(&mut self) -> Parsed {
        let operator = match self.token {
            Token::Operator(Binary::Add) => Unary::Plus,
            Token::Operator(Binary::Subtract) => Unary::Minus,
            Token::Mark(b'!') => Unary::Not,
            Token::Mark(b'~') => Unary::Complement,
            _ => return self.postfix(),
        };
        self.advance();
        self.nested(1, Self::unary).map(|operand| Expr(Node::Unary(operator, Box::new(operand))))
    }

    fn postfix(&mut self) -> Parsed {
        let first = self.primary()?;
        let mut steps = Vec::new();
        while matches!(self.token, Token::Mark(b'.' | b'[') | Token::Elvis) {
            steps.push(self.step()?);
        }
        Ok(chained(first, steps))
    }

    fn step(&mut self) -> Parsed<Step> {
        match self.advance() {
            Token::Elvis => self.nested(1, Self::postfix).map(Step::Default),
            Token::Mark(b'[') => self.closed_by(b']', "`]`").map(Step::Index),
            _ => self.name().map(Step::Select),
        }
    }

    fn primary(&mut self) -> Parsed {
        let node = match self.token {
            Token::Name(_) => self.reference_or_call(),
            Token::Mark(b'(') => {
                self.advance();
                self.closed_by(b')', "`)`").map(|inner| Node::Parenthesized(Box::new(inner)))
            }
            Token::Mark(b'{') => self.members(b",", b'}', "`,` or `}`").map(|members| Node::List(members.into())),
            Token::Mark(b'[') => self.record(),
            _ => self.leaf(),
        };
        node.map(Expr)
    }

    fn leaf(&mut self) -> Parsed<Node> {
        if self.eat(b'.') {
            return self.name().map(Node::Absolute);
        }
        let node = match &mut self.token {
            Token::Undefined => Node::Undefined,
            Token::Error => Node::Error,
            Token::Bool(value) => Node::Bool(*value),
            Token::Int(value) => Node::Int(*value),
            Token::Real(value) => Node::Real(*value),
            Token::Str(text) => Node::Str(mem::take(text).into()),
            _ => return Err(self.expected("a value")),
        };
        self.advance();
        Ok(node)
    }

    fn reference_or_call(&mut self) -> Parsed<Node> {
        let start = self.offset;
        let name = self.name()?;
        if self.token != Token::Mark(b'(') {
            return self.reference(name);
        }
        let arguments = self.members(b",;", b')', "`,` or `)`")?;
        call(name, arguments).map_err(|problem| SyntaxError::new(problem, self.source, start))
    }

    fn reference(&mut self, first: Name) -> Parsed<Node> {
        let keyword = Keyword::of(&first);
        if !(matches!(keyword, Some(Keyword::My | Keyword::Target)) && self.eat(b'.')) {
            return Ok(Node::Attribute(first, keyword));
        }
        let name = self.name()?;
        let in_target = keyword == Some(Keyword::Target);
        Ok(Node::Scoped(Scoped { scope: first, in_target, keyword: Keyword::of(&name), name }))
    }

    /// From an opening bracket to its `close`.
    fn members(&mut self, separators: &[u8], close: u8, wanted: &'static str) -> Parsed<Vec<Expr>> {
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

    fn record(&mut self) -> Parsed<Node> {
        self.advance();
        let mut fields = Vec::new();
        while !self.eat(b']') {
            let name = self.field_name()?;
            fields.push((name, self.nested(limits::BRACKET, Self::expression)?));
            if !matches!(self.token, Token::Mark(b';' | b']')) {
                return Err(self.expected("`;` or `]`"));
            }
            while self.eat(b';') {}
        }
        Ok(Node::Record(sorted_fields(fields)))
    }

    fn field_name(&mut self) -> Parsed<Name> {
        while self.eat(b';') {}
        if self.token == Token::Name("".into()) {
            return Err(self.expected("an attribute name"));
        }
        let name = self.name()?;
        self.require(b'=', "`=`").map(|()| name)
    }

    fn name(&mut self) -> Parsed<Name> {
        let Token::Name(text) = &self.token else { return Err(self.expected("an attribute name")) };
        if text.len() > limits::NAME_BYTES {
            return Err(SyntaxError::new(Problem::LongName, self.source, self.offset));
        }
        let name = Name::new(text);
        self.advance();
        Ok(name)
    }

    fn closed_by(&mut self, close: u8, wanted: &'static str) -> Parsed {
        let inner = self.nested(limits::BRACKET, Self::expression)?;
        self.require(close, wanted).map(|()| inner)
    }

    fn nested(&mut self, cost: u32, parse: impl FnOnce(&mut Self) -> Parsed) -> Parsed {
        if self.depth + cost > limits::NESTING {
            return Err(SyntaxError::new(Problem::TooDeep, self.source, self.offset));
        }
        self.depth += cost;
        let parsed = parse(self);
        self.depth -= cost;
        parsed
    }

    fn require(&mut self, mark: u8, wanted: &'static str) -> Parsed<()> {
        if self.eat(mark) { Ok(()) } else { Err(self.expected(wanted)) }
    }

    fn eat(&mut self, mark: u8) -> bool {
        let found = matches!(self.token, Token::Mark(found) if found == mark);
        if found {
            self.advance();
        }
        found
    }

    fn advance(&mut self) -> Token<'a> {
        let (next, offset) = self.lexer.next();
        self.offset = offset;
        mem::replace(&mut self.token, next)
    }

    fn expected(&self, wanted: &'static str) -> SyntaxError {
        let problem = if let Token::Bad(problem) = self.token { problem } else { Problem::Expected(wanted) };
        SyntaxError::new(problem, self.source, self.offset)
    }
}

/// `absTime("…")` and `relTime("…")` are how times are written as literals.
fn call(name: Name, arguments: Vec<Expr>) -> Result<Node, Problem> {
    match &*arguments {
        [Expr(Node::Str(text))] if name.is("absTime") => AbsTime::parse(text)
            .map(Node::AbsTime)
            .ok_or(Problem::Expected("a time such as \"2030-01-25T09:00:00-06:00\"")),
        [Expr(Node::Str(text))] if name.is("relTime") => {
            time::parse_interval(text).map(Node::RelTime).ok_or(Problem::Expected("an interval such as \"1+02:03:04\""))
        }
        _ => Ok(Node::Call(Box::new(Call { function: Function::named(&name), name, arguments: arguments.into() }))),
    }
}

fn joined(mut operands: Vec<Expr>, last: Expr, node: fn(Box<[Expr]>) -> Node) -> Expr {
    if operands.is_empty() {
        return last;
    }
    operands.push(last);
    Expr(node(operands.into()))
}

fn chained(first: Expr, steps: Vec<Step>) -> Expr {
    if steps.is_empty() { first } else { Expr(Node::Chain(Box::new(Chain { first, steps: steps.into() }))) }
}
