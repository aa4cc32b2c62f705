//! A clause that compares something with a constant, and the nearest constant that some slot would pass.
//!
//! The clause is taken apart by its text, which may misread an odd one. That does no harm: no change is suggested
//! before the changed job has matched.

use std::collections::BTreeMap;

use eyrie_classad::{Ad, Expr, Value};

use crate::evaluator::{InTime, TimedEvaluator};

/// Each operator, and what takes its place so that the new constant itself passes.
const OPERATORS: [(&str, &str); 7] =
    [(">=", ">="), (">", ">="), ("<=", "<="), ("<", "<="), ("==", "=="), ("=?=", "=?="), ("is", "is")];
const MAX_CONSTANT_BYTES: usize = 100;

pub(super) struct ConstantComparison {
    subject: Expr,
    operator: &'static str,
    /// The constant. `None` if it is a string.
    number: Option<f64>,
    constant_first: bool,
}

impl ConstantComparison {
    pub(super) fn of(clause: &str) -> Option<Self> {
        OPERATORS.iter().find_map(|&(written, operator)| {
            let (left, right) = clause.split_once(&format!(" {written} "))?;
            [(left, right, false), (right, left, true)].into_iter().find_map(|(subject, constant, constant_first)| {
                let number = match Value::literal(constant)? {
                    Value::Str(_) if !operator.starts_with(['<', '>']) => None,
                    other => Some(number(&other)?),
                };
                Some(Self { subject: Expr::parse(subject).ok()?, operator, number, constant_first })
            })
        })
    }

    /// The clause with the nearest number that one of the slots has, or with their commonest string.
    pub(super) fn nearest(&self, evaluator: &TimedEvaluator, job: &Ad, slots: &[&Ad]) -> InTime<Option<String>> {
        let mut costs = BTreeMap::<String, f64>::new();
        for &slot in slots {
            let value = self.subject.eval(&evaluator.facing(job, slot)?);
            match (self.number, number(&value), value.as_str()) {
                (Some(wanted), Some(found), _) => {
                    costs.insert(value.to_string(), (wanted - found).abs());
                }
                (None, _, Some(text)) if text.len() <= MAX_CONSTANT_BYTES => {
                    *costs.entry(value.to_string()).or_default() -= 1.0
                }
                _ => {}
            }
        }
        let Self { subject, operator, .. } = self;
        Ok(costs.into_iter().min_by(|a, b| a.1.total_cmp(&b.1)).map(|(constant, _)| match self.constant_first {
            true => format!("{constant} {operator} {subject}"),
            false => format!("{subject} {operator} {constant}"),
        }))
    }
}

fn number(value: &Value) -> Option<f64> {
    value.as_real().filter(|number| number.is_finite() && !matches!(value, Value::Bool(_)))
}
