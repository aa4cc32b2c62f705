//! `$$(Name)`, `$$(Name:default)` and `$$([expression])`: the parts of a job that its slot fills in.
//!
//! The job keeps its own text. What that became is kept as `MATCH_EXP_<attribute>`, so it outlasts a restart.

use eyrie_classad::{Ad, AdBuilder, EvalContext, Expr, Name, Value};
use eyrie_job::view::{EXPANDED_PREFIX, NEGOTIATOR_PREFIX};
use eyrie_job::{HoldCode, StopReason, literal_string};

/// What a slot has for `CondorScratchDir`. The starter replaces it, once it has made that directory.
const SCRATCH_MARKER: &str = "#CoNdOrScRaTcHdIr#";
/// The most that a job's expansions may come to.
const MAX_BYTES: usize = 1 << 20;
const MAX_NEGOTIATOR_EXPRESSIONS: usize = 100;

/// Gives the attributes to add to the job for this slot.
pub(super) fn expand_for_slot(job: &Ad, slot: &Ad, now: i64) -> Result<Ad, StopReason> {
    let mut added = Ad::builder();
    let mut room = MAX_BYTES;
    let context = EvalContext::for_policy(now).my(job).target(slot);
    for attribute in job.iter() {
        let name = attribute.name();
        if !attribute.text().contains("$$(") || !is_written_by_user(name.as_str()) {
            continue;
        }
        let literal = literal_string(attribute);
        let mut rest = literal.as_deref().unwrap_or(attribute.text());
        let mut text = String::new();
        while let Some([before, reference, after]) = split_at_reference(rest) {
            let Some(value) = resolve(reference, slot, &context, now, &mut added).filter(|value| value.len() <= room)
            else {
                let message = format!("Cannot expand $$ expression ({reference}). It is in the job's {name}.");
                return Err(StopReason::new(HoldCode::UNSPECIFIED, message));
            };
            room -= value.len();
            text.extend([before, &value.replace(char::is_control, " ")]);
            rest = after;
        }
        text.push_str(rest);
        let expanded_name = format!("{EXPANDED_PREFIX}{name}");
        if literal.is_some() {
            added.set(&expanded_name, text);
        } else {
            added.set_text(&expanded_name, &text);
        }
    }
    let names = slot.iter().map(|attribute| attribute.name().as_str());
    for name in names.filter(|name| name.starts_with(NEGOTIATOR_PREFIX)).take(MAX_NEGOTIATOR_EXPRESSIONS) {
        added.set(&format!("{EXPANDED_PREFIX}{name}"), slot.value(name));
    }
    Ok(added.build())
}

/// Any other attribute may quote a worker, or an earlier failure to expand.
fn is_written_by_user(name: &str) -> bool {
    let prefixes = ["MATCH_", "MachineAttr", "RemoteHost", "LastRemoteHost", "SpooledOutputFiles"];
    !name.ends_with("Reason") && !prefixes.iter().any(|prefix| name.starts_with(prefix))
}

/// Gives the text before the first whole `$$(...)`, that between its parentheses, and that after it.
fn split_at_reference(text: &str) -> Option<[&str; 3]> {
    let (before, rest) = text.split_once("$$(")?;
    let end = if rest.starts_with('[') { rest.find("])")? + 1 } else { rest.find(')')? };
    Some([before, &rest[..end], &rest[end + 1..]])
}

/// Gives the text for one reference. The value of a name is also added to the job, as `MATCH_<name>`.
fn resolve(reference: &str, slot: &Ad, context: &EvalContext, now: i64, added: &mut AdBuilder) -> Option<String> {
    if let Some(expr) = reference.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        return Expr::parse(&format!("string({expr})")).ok()?.eval(context).as_str().map(String::from);
    }
    let (name, default) = reference.split_once(':').map_or((reference, None), |(name, default)| (name, Some(default)));
    if name.eq_ignore_ascii_case("DOLLARDOLLAR") {
        return Some("$$".into());
    }
    let default = default.or(name.eq_ignore_ascii_case("CondorScratchDir").then_some(SCRATCH_MARKER));
    let value = match (EvalContext::for_policy(now).my(slot).attribute(&Name::new(name)), default) {
        (Value::Undefined | Value::Error, Some(default)) => Value::from(default),
        (Value::Undefined, None) if slot.attribute(name).is_none() => return None,
        (Value::Str(text), _) => Value::from(text.replace(char::is_control, " ")),
        (value, _) => value,
    };
    let text = value.as_str().map_or_else(|| value.to_string(), String::from);
    added.set(&format!("MATCH_{}", name.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_")), value);
    Some(text)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::queue::tests::ad;

    fn expanded(job: &str) -> Result<Ad, StopReason> {
        let job = ad(job);
        let slot = ad(r#"Site = "a \"b\""; Memory = 100"#);
        Ok(eyrie_job::view::as_matched(&job.edit().merge(&expand_for_slot(&job, &slot, 0)?).build()).build())
    }

    #[test]
    fn names_defaults_and_expressions_are_filled_in_and_a_missing_name_holds_the_job() {
        let job = expanded(r#"Args = "\"$$(Site) $$(Gone:x) $$([TARGET.Memory / 2]) $$(DollarDollar) $$(""#).unwrap();
        assert_eq!(job.string("Args").unwrap(), r#""a "b" x 50 $$ $$("#);
        assert!(expanded(r#"Args = "$$(Gone)""#).unwrap_err().message.contains("(Gone). It is in the job's Args"));
    }

    #[test]
    fn what_a_name_came_to_is_recorded_with_its_type_and_the_scratch_directory_is_left_to_the_starter() {
        let job = expanded(r#"Environment = "A=$$(Memory) B=$$(CondorScratchDir)/b""#).unwrap();
        assert_eq!(job.string("Environment").unwrap(), "A=100 B=#CoNdOrScRaTcHdIr#/b");
        assert_eq!(job.attribute("MATCH_Memory").unwrap().text(), "100");
    }

    #[test]
    fn the_reason_for_an_earlier_hold_does_not_hold_the_job_again() {
        assert!(expanded(r#"LastHoldReason = "Cannot expand $$(Gone)""#).is_ok());
    }

    #[test]
    fn a_user_cannot_expand_a_job_into_another_owner() {
        let job = expanded(r#"Owner = "alice"; MATCH_EXP_Owner = "bob""#).unwrap();
        assert_eq!(job.string("Owner").unwrap(), "alice");
    }
}
