//! Functions that treat an expression as data: they parse it, print it, or evaluate it somewhere else.

use std::collections::BTreeMap;

use super::regex_cache::{CachedRegex, RegexOptions};
use super::{CallArgs, CallResult, ExceptionalValue, list};
use crate::eval::{AttributeDefinition, AttributeReference, Binding, ExprEvaluator, ReferenceResolution};
use crate::expr::{ChainStep, Expr, ExprNode};
use crate::limits;
use crate::syntax::{self, SyntaxDialect};
use crate::value::Value;

/// `eval(text)`: parses a string in new syntax, and evaluates it in the current scope.
pub(super) fn eval<'a>(args: CallArgs<'_, 'a>) -> CallResult<Value<'a>> {
    let source = args.text(args.value(0)).or(Err(ExceptionalValue::Error))?;
    // A tree is many times the size of its text.
    args.charge_bytes(source.len().saturating_mul(limits::BYTES_PER_STEP * 4))?;
    let expr =
        syntax::parse(&source, SyntaxDialect::New, args.evaluator.budget.depth()).or(Err(ExceptionalValue::Error))?;
    Ok(args.evaluator.eval_transient(&expr))
}

/// `unparse(name)`: the source of an attribute. Only a plain name finds one, and only in the innermost ad or record.
pub(super) fn unparse<'a>(args: CallArgs<'_, 'a>) -> CallResult<Value<'a>> {
    let definition = match AttributeReference::of(&args.exprs[0]).ok_or(ExceptionalValue::Error)? {
        AttributeReference::Unscoped(name) => args.evaluator.definition_here(name),
        _ => None,
    };
    let Some(definition) = definition else { return Ok("".into()) };
    args.printed(|printer| printer.indented().binding(&definition.binding())).map(Value::from)
}

/// `unresolved(name, pattern)`: the names that an attribute needs and cannot find, or whether any of them matches the
/// pattern.
pub(super) fn unresolved<'a>(args: CallArgs<'_, 'a>) -> CallResult<Value<'a>> {
    let reference = AttributeReference::of(&args.exprs[0]).ok_or(ExceptionalValue::Error)?;
    let ReferenceResolution::Found(scope, definition) = look_up(args, &reference) else {
        return Err(ExceptionalValue::Undefined);
    };
    let mut missing = BTreeMap::new();
    if let Binding::Expr(expr) = definition.binding() {
        find_missing(CallArgs { evaluator: &args.evaluator.in_scope(&scope), exprs: &[] }, expr, &mut missing);
    }
    let names = missing.iter().map(|(folded, name)| &name[if folded.starts_with("target.") { 7 } else { 0 }..]);
    let Some(source) = args.optional(1) else { return Ok(names.collect::<Vec<_>>().join(",").into()) };
    let budget = args.evaluator.budget;
    let source = source.into_str().ok_or_else(|| args.abort())?;
    let pattern = CachedRegex::cached(&format!("(*NOTEMPTY){source}"), RegexOptions::new("i"), budget)?;
    Ok(names.into_iter().any(|name| pattern.is_match(name, budget) == Ok(true)).into())
}

/// Collects the names that `expr` cannot find, keyed by their lower case. `None` ends the whole search, since HTCondor
/// gives up at a cycle or a bad selection.
fn find_missing<'a>(args: CallArgs<'_, 'a>, expr: &'a Expr, missing: &mut BTreeMap<String, String>) -> Option<()> {
    let _level = args.evaluator.budget.descend(4)?;
    let (reference, rest) = match &expr.0 {
        ExprNode::Chain(chain) => match chain.steps.iter().rposition(|step| matches!(step, ChainStep::Select(_))) {
            Some(last) => {
                (AttributeReference::selection(&chain.first, &chain.steps[..=last]), &chain.steps[last + 1..])
            }
            None => (None, &[][..]),
        },
        _ => (AttributeReference::of(expr), &[][..]),
    };
    let Some(reference) = reference else {
        let mut outcome = Some(());
        expr.children(&mut |child| {
            if outcome.is_some() {
                outcome = find_missing(args, child, missing);
            }
        });
        return outcome;
    };
    follow_reference(args, &reference, missing)?;
    rest.iter().filter_map(ChainStep::operand).try_for_each(|operand| find_missing(args, operand, missing))
}

fn follow_reference<'a>(
    args: CallArgs<'_, 'a>,
    reference: &AttributeReference<'a>,
    missing: &mut BTreeMap<String, String>,
) -> Option<()> {
    let name = match args.evaluator.resolve(reference, false) {
        ReferenceResolution::Found(scope, definition) => {
            let Binding::Expr(expr) = definition.binding() else { return Some(()) };
            let search =
                |evaluator: &ExprEvaluator<'_, 'a>| find_missing(CallArgs { evaluator, exprs: &[] }, expr, missing);
            return args.evaluator.enter(&scope, reference.name(), search)?;
        }
        ReferenceResolution::Missing(_) => reference.name().to_string(),
        ReferenceResolution::UndefinedScope => args.printed(|printer| reference.print(printer)).ok()?,
        ReferenceResolution::BadScope => return None,
    };
    args.charge_bytes(name.len()).ok()?;
    missing.entry(name.to_ascii_lowercase()).or_insert(name);
    Some(())
}

/// Resolves a reference, and leaves the scope where the search ended, as HTCondor does.
fn look_up<'a>(args: CallArgs<'_, 'a>, reference: &AttributeReference<'a>) -> ReferenceResolution<'a> {
    let resolution = args.evaluator.resolve(reference, true);
    if let ReferenceResolution::Found(scope, _) | ReferenceResolution::Missing(scope) = &resolution {
        args.evaluator.move_scope(scope);
    }
    resolution
}

pub(super) fn eval_in_each_context<'a>(args: CallArgs<'_, 'a>) -> CallResult<Value<'a>> {
    in_each_record(args, |values| args.evaluator.list(values))
}

pub(super) fn count_matches<'a>(args: CallArgs<'_, 'a>) -> CallResult<Value<'a>> {
    match in_each_record(args, |values| Value::Int(values.filter(Value::is_true).count() as i64)) {
        Err(ExceptionalValue::Undefined) => Ok(Value::Int(0)),
        counted => counted,
    }
}

/// Evaluates the first argument inside each record of the second.
///
/// A reference stands for its attribute's expression, and HTCondor then looks for the list from wherever the
/// search for that attribute ended.
fn in_each_record<'a>(
    args: CallArgs<'_, 'a>,
    gather: impl FnOnce(&mut dyn Iterator<Item = Value<'a>>) -> Value<'a>,
) -> CallResult<Value<'a>> {
    let itself = AttributeDefinition::Bound(Binding::Expr(&args.exprs[0]));
    let (scope, definition) = match AttributeReference::of(&args.exprs[0]).map(|first| look_up(args, &first)) {
        Some(ReferenceResolution::Found(scope, definition)) => (Some(scope), definition),
        Some(ReferenceResolution::Missing(scope)) => (Some(scope), itself),
        _ => (None, itself),
    };
    let outside = scope.as_ref().map_or(*args.evaluator, |scope| args.evaluator.in_scope(scope));
    let is_literal = matches!(args.exprs[1].0, ExprNode::List(_));
    let records = list(if is_literal { args.value(1) } else { outside.eval(&args.exprs[1]) })?;
    let _level = args.evaluator.budget.descend(3).ok_or(ExceptionalValue::Error)?;
    Ok(gather(&mut outside.members(&records).map(|member| match member {
        Value::Record(record) => outside.in_scope(&record.scope().falling_through()).eval_definition(&definition),
        Value::Undefined => Value::Undefined,
        _ => Value::Error,
    })))
}
