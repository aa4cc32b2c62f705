//! Functions that treat an expression as data: they parse it, print it, or evaluate it somewhere else.

use std::collections::BTreeMap;

use super::regex::{Options, Pattern};
use super::{Args, Fault, Outcome, list};
use crate::eval::{Binding, Definition, Evaluator, Reference, Resolution};
use crate::expr::{Expr, Node, Step};
use crate::limits;
use crate::syntax::{self, Dialect};
use crate::value::Value;

pub(super) fn eval<'a>(args: Args<'_, 'a>) -> Outcome<Value<'a>> {
    let source = args.text(args.value(0)).or(Err(Fault::Error))?;
    // A tree is many times the size of its text.
    args.afford(source.len().saturating_mul(limits::BYTES_PER_STEP * 4))?;
    let expr = syntax::parse(&source, Dialect::New, args.evaluator.budget.depth()).or(Err(Fault::Error))?;
    Ok(args.evaluator.eval_transient(&expr))
}

/// The source of an attribute. Only a plain name finds one, and only in the innermost ad or record.
pub(super) fn unparse<'a>(args: Args<'_, 'a>) -> Outcome<Value<'a>> {
    let definition = match Reference::of(&args.exprs[0]).ok_or(Fault::Error)? {
        Reference::Unscoped(name) => args.evaluator.definition_here(name),
        _ => None,
    };
    let Some(definition) = definition else { return Ok("".into()) };
    args.printed(|printer| printer.indented().binding(&definition.binding())).map(Value::from)
}

/// The names that an attribute needs and cannot find, or whether any of them matches a pattern.
pub(super) fn unresolved<'a>(args: Args<'_, 'a>) -> Outcome<Value<'a>> {
    let reference = Reference::of(&args.exprs[0]).ok_or(Fault::Error)?;
    let Resolution::Found(place, definition) = look_up(args, &reference) else {
        return Err(Fault::Undefined);
    };
    let mut missing = BTreeMap::new();
    if let Binding::Expr(expr) = definition.binding() {
        find_missing(Args { evaluator: &args.evaluator.at(&place), exprs: &[] }, expr, &mut missing);
    }
    let names = missing.iter().map(|(folded, name)| &name[if folded.starts_with("target.") { 7 } else { 0 }..]);
    let Some(source) = args.optional(1) else { return Ok(names.collect::<Vec<_>>().join(",").into()) };
    let budget = args.evaluator.budget;
    let source = source.into_str().ok_or_else(|| args.abort())?;
    let pattern = Pattern::cached(&format!("(*NOTEMPTY){source}"), Options::new("i"), budget)?;
    Ok(names.into_iter().any(|name| pattern.is_match(name, budget) == Ok(true)).into())
}

/// Collects names by their lower case. `None` ends the whole search: HTCondor gives up at a cycle or a bad selection.
fn find_missing<'a>(args: Args<'_, 'a>, expr: &'a Expr, missing: &mut BTreeMap<String, String>) -> Option<()> {
    let _level = args.evaluator.budget.descend(4)?;
    let (reference, rest) = match &expr.0 {
        Node::Chain(chain) => match chain.steps.iter().rposition(|step| matches!(step, Step::Select(_))) {
            Some(last) => (Reference::selection(&chain.first, &chain.steps[..=last]), &chain.steps[last + 1..]),
            None => (None, &[][..]),
        },
        _ => (Reference::of(expr), &[][..]),
    };
    let Some(reference) = reference else {
        let mut going = Some(());
        expr.children(&mut |child| going = going.and_then(|()| find_missing(args, child, missing)));
        return going;
    };
    follow(args, &reference, missing)?;
    rest.iter().filter_map(Step::operand).try_for_each(|operand| find_missing(args, operand, missing))
}

fn follow<'a>(args: Args<'_, 'a>, reference: &Reference<'a>, missing: &mut BTreeMap<String, String>) -> Option<()> {
    let name = match args.evaluator.resolve(reference, false) {
        Resolution::Found(place, definition) => {
            let Binding::Expr(expr) = definition.binding() else { return Some(()) };
            let search = |evaluator: &Evaluator<'_, 'a>| find_missing(Args { evaluator, exprs: &[] }, expr, missing);
            return args.evaluator.enter(&place, reference.name(), search)?;
        }
        Resolution::Missing(_) => reference.name().to_string(),
        Resolution::UndefinedScope => args.printed(|printer| reference.print(printer)).ok()?,
        Resolution::BadScope => return None,
    };
    args.afford(name.len()).ok()?;
    missing.entry(name.to_ascii_lowercase()).or_insert(name);
    Some(())
}

fn look_up<'a>(args: Args<'_, 'a>, reference: &Reference<'a>) -> Resolution<'a> {
    let resolution = args.evaluator.resolve(reference, true);
    if let Resolution::Found(place, _) | Resolution::Missing(place) = &resolution {
        args.evaluator.move_scope(place);
    }
    resolution
}

pub(super) fn eval_in_each_context<'a>(args: Args<'_, 'a>) -> Outcome<Value<'a>> {
    in_each_record(args, |values| args.evaluator.list(values))
}

pub(super) fn count_matches<'a>(args: Args<'_, 'a>) -> Outcome<Value<'a>> {
    match in_each_record(args, |values| Value::Int(values.filter(Value::is_true).count() as i64)) {
        Err(Fault::Undefined) => Ok(Value::Int(0)),
        counted => counted,
    }
}

/// Evaluates the first argument inside each record of the second.
///
/// A reference stands for its attribute's expression, and HTCondor then looks for the list from wherever the
/// search for that attribute ended.
fn in_each_record<'a>(
    args: Args<'_, 'a>,
    gather: impl FnOnce(&mut dyn Iterator<Item = Value<'a>>) -> Value<'a>,
) -> Outcome<Value<'a>> {
    let itself = Definition::Bound(Binding::Expr(&args.exprs[0]));
    let (place, definition) = match Reference::of(&args.exprs[0]).map(|first| look_up(args, &first)) {
        Some(Resolution::Found(place, definition)) => (Some(place), definition),
        Some(Resolution::Missing(place)) => (Some(place), itself),
        _ => (None, itself),
    };
    let outside = place.as_ref().map_or(*args.evaluator, |place| args.evaluator.at(place));
    let is_literal = matches!(args.exprs[1].0, Node::List(_));
    let records = list(if is_literal { args.value(1) } else { outside.eval(&args.exprs[1]) })?;
    let _level = args.evaluator.budget.descend(3).ok_or(Fault::Error)?;
    Ok(gather(&mut outside.members(&records).map(|member| match member {
        Value::Record(record) => outside.at(&record.place().falling_through()).eval_definition(&definition),
        Value::Undefined => Value::Undefined,
        _ => Value::Error,
    })))
}
