//! The operators whose operands are always evaluated, and what they do to values.

use std::cmp::Ordering;
use std::mem::discriminant;

use crate::time::AbsTime;
use crate::value::Value;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum UnaryOperator {
    Plus,
    Minus,
    Not,
    Complement,
}

impl UnaryOperator {
    pub(crate) fn symbol(self) -> &'static str {
        match self {
            Self::Plus => "+",
            Self::Minus => "-",
            Self::Not => "!",
            Self::Complement => "~",
        }
    }

    pub(crate) fn apply(self, operand: &Value<'_>) -> Value<'static> {
        match (self, operand) {
            (_, Value::Undefined) => Value::Undefined,
            (Self::Not, _) => operand.as_bool().map_or(Value::Error, |truth| Value::Bool(!truth)),
            (Self::Plus, Value::Int(value)) => Value::Int(*value),
            (Self::Plus, Value::Real(value)) => Value::Real(*value),
            (Self::Plus, Value::RelTime(value)) => Value::RelTime(*value),
            (Self::Minus, Value::Int(value)) => Value::Int(value.wrapping_neg()),
            (Self::Minus, Value::Real(value)) => Value::Real(-value),
            (Self::Minus, Value::RelTime(value)) => Value::RelTime(-value),
            (Self::Complement, Value::Int(value)) => Value::Int(!value),
            _ => Value::Error,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum BinaryOperator {
    BitOr,
    BitXor,
    BitAnd,
    Equal,
    NotEqual,
    Is,
    Isnt,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    ShiftLeft,
    ShiftRight,
    ShiftRightUnsigned,
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
}

impl BinaryOperator {
    pub(crate) fn symbol(self) -> &'static str {
        self.grammar().0
    }

    /// How tightly the operator binds. A higher number binds more tightly.
    pub(crate) fn precedence(self) -> u8 {
        self.grammar().1
    }

    fn grammar(self) -> (&'static str, u8) {
        match self {
            Self::BitOr => ("|", 1),
            Self::BitXor => ("^", 2),
            Self::BitAnd => ("&", 3),
            Self::Equal => ("==", 4),
            Self::NotEqual => ("!=", 4),
            Self::Is => ("=?=", 4),
            Self::Isnt => ("=!=", 4),
            Self::Less => ("<", 5),
            Self::LessOrEqual => ("<=", 5),
            Self::Greater => (">", 5),
            Self::GreaterOrEqual => (">=", 5),
            Self::ShiftLeft => ("<<", 6),
            Self::ShiftRight => (">>", 6),
            Self::ShiftRightUnsigned => (">>>", 6),
            Self::Add => ("+", 7),
            Self::Subtract => ("-", 7),
            Self::Multiply => ("*", 8),
            Self::Divide => ("/", 8),
            Self::Remainder => ("%", 8),
        }
    }

    pub(crate) fn apply(self, left: &Value<'_>, right: &Value<'_>) -> Value<'static> {
        let result = match (self, left, right) {
            (Self::Is, ..) => identical(left, right).map(Value::Bool),
            (Self::Isnt, ..) => identical(left, right).map(|same| Value::Bool(!same)),
            (_, Value::Error, _) | (_, _, Value::Error) => None,
            (_, Value::Undefined, _) | (_, _, Value::Undefined) => Some(Value::Undefined),
            (Self::Equal, Value::Str(a), Value::Str(b)) => Some(Value::Bool(a.eq_ignore_ascii_case(b))),
            (Self::NotEqual, Value::Str(a), Value::Str(b)) => Some(Value::Bool(!a.eq_ignore_ascii_case(b))),
            (Self::Equal, ..) => compared(left, right, |order| order == Some(Ordering::Equal)),
            (Self::NotEqual, ..) => compared(left, right, |order| order != Some(Ordering::Equal)),
            (Self::Less, ..) => compared(left, right, |order| order.is_some_and(Ordering::is_lt)),
            (Self::LessOrEqual, ..) => compared(left, right, |order| order.is_some_and(Ordering::is_le)),
            (Self::Greater, ..) => compared(left, right, |order| order.is_some_and(Ordering::is_gt)),
            (Self::GreaterOrEqual, ..) => compared(left, right, |order| order.is_some_and(Ordering::is_ge)),
            (Self::Add | Self::Subtract | Self::Multiply | Self::Divide | Self::Remainder, ..) => {
                match numbers(left, right) {
                    Some(NumericOperands::Ints(a, b)) => self.on_ints(a, b).map(Value::Int),
                    Some(NumericOperands::Reals(a, b)) => self.on_reals(a, b).map(Value::Real),
                    None => self.on_times(left, right),
                }
            }
            (_, Value::Int(a), Value::Int(b)) => self.on_ints(*a, *b).map(Value::Int),
            _ => None,
        };
        result.unwrap_or(Value::Error)
    }

    /// Applies the operator to integers. Overflow and oversized shifts do what HTCondor does on x86-64.
    fn on_ints(self, a: i64, b: i64) -> Option<i64> {
        Some(match self {
            Self::Add => a.wrapping_add(b),
            Self::Subtract => a.wrapping_sub(b),
            Self::Multiply => a.wrapping_mul(b),
            Self::Divide if b != 0 => a.saturating_div(b),
            Self::Remainder if b != 0 => a.wrapping_rem(b),
            Self::BitOr => a | b,
            Self::BitXor => a ^ b,
            Self::BitAnd => a & b,
            Self::ShiftLeft => a.wrapping_shl(b as u32),
            Self::ShiftRight | Self::ShiftRightUnsigned if a >= 0 => a.wrapping_shr(b as u32),
            Self::ShiftRight => a >> b.clamp(0, 63),
            Self::ShiftRightUnsigned => ((a >> 1) & i64::MAX).wrapping_shr(b.wrapping_sub(1) as u32),
            _ => return None,
        })
    }

    fn on_reals(self, a: f64, b: f64) -> Option<f64> {
        let result = match self {
            Self::Add => a + b,
            Self::Subtract => a - b,
            Self::Multiply => a * b,
            Self::Divide => a / b,
            _ => return None,
        };
        // HTCondor lets NaN and negative infinity through.
        (result != f64::INFINITY).then_some(result)
    }

    fn on_times(self, left: &Value<'_>, right: &Value<'_>) -> Option<Value<'static>> {
        use Value::{AbsTime as Abs, Int, Real, RelTime as Rel};
        let moved = |time: &AbsTime, by: f64| Abs(AbsTime { seconds: time.seconds.wrapping_add(by as i64), ..*time });
        Some(match (self, left, right) {
            (Self::Add, Abs(time), Rel(by)) | (Self::Add, Rel(by), Abs(time)) => moved(time, *by),
            (Self::Add, Rel(a), Rel(b)) => Rel(a + b),
            (Self::Subtract, Abs(time), Rel(by)) => moved(time, -by),
            (Self::Subtract, Abs(a), Abs(b)) => Rel(a.seconds.wrapping_sub(b.seconds) as f64),
            (Self::Subtract, Rel(a), Rel(b)) => Rel(a - b),
            (Self::Multiply, Rel(a), by @ (Int(_) | Real(_))) | (Self::Multiply, by @ (Int(_) | Real(_)), Rel(a)) => {
                Rel(a * by.as_real()?)
            }
            (Self::Divide, Rel(a), by @ (Int(_) | Real(_))) => Rel(a / by.as_real()?),
            _ => return None,
        })
    }
}

/// Orders as C's `strcasecmp` does.
pub(crate) fn compare_ignoring_case(a: &str, b: &str) -> Ordering {
    a.bytes().map(|byte| byte.to_ascii_lowercase()).cmp(b.bytes().map(|byte| byte.to_ascii_lowercase()))
}

/// Evaluates `=?=`. Returns `None` for two lists or two records, which cannot be compared.
fn identical(left: &Value<'_>, right: &Value<'_>) -> Option<bool> {
    match (left, right) {
        // To HTCondor, a list that a function made is of another type than one that was written.
        (Value::List(a), Value::List(b)) if discriminant(&a.0) != discriminant(&b.0) => Some(false),
        (Value::List(_), Value::List(_)) | (Value::Record(_), Value::Record(_)) => None,
        _ => Some(left == right),
    }
}

fn compared(left: &Value<'_>, right: &Value<'_>, holds: impl Fn(Option<Ordering>) -> bool) -> Option<Value<'static>> {
    let order = match (left, right) {
        (Value::Str(a), Value::Str(b)) => Some(compare_ignoring_case(a, b)),
        (Value::AbsTime(a), Value::AbsTime(b)) => Some(a.seconds.cmp(&b.seconds)),
        (Value::RelTime(a), Value::RelTime(b)) => a.partial_cmp(b),
        _ => match numbers(left, right)? {
            NumericOperands::Ints(a, b) => Some(a.cmp(&b)),
            NumericOperands::Reals(a, b) => a.partial_cmp(&b),
        },
    };
    Some(Value::Bool(holds(order)))
}

enum NumericOperands {
    Ints(i64, i64),
    Reals(f64, f64),
}

/// Converts two operands to one numeric type. Booleans count as integers, and one real makes both real.
fn numbers(left: &Value<'_>, right: &Value<'_>) -> Option<NumericOperands> {
    Some(match (left, right) {
        (Value::Real(_), _) | (_, Value::Real(_)) => NumericOperands::Reals(left.as_real()?, right.as_real()?),
        _ => NumericOperands::Ints(left.as_int()?, right.as_int()?),
    })
}
