//! `$$(Name)`, `$$(Name:default)` and `$$([expression])`: the parts of a job that its slot fills in.
//!
//! The job keeps its own text. What that became is kept as `MATCH_EXP_<attribute>`, so it outlasts a restart.

use eyrie_classad::{Ad, AdBuilder, EvalContext, Expr, Name, Value};

use crate::job::view::{EXPANDED_PREFIX, NEGOTIATOR_PREFIX};
use crate::job::{Hold, code, literal_string};

/// What a slot has for `CondorScratchDir`. The starter replaces it, once it has made that directory.
const SCRATCH_MARKER: &str = "#CoNdOrScRaTcHdIr#";
/// The most that a job's expansions may come to.
const MAX_BYTES: usize = 1 << 20;

/// The attributes to add to the job for this slot.
pub(super) fn all(job: &Ad, slot: &Ad, now: i64) -> Result<Ad, Hold> {
    let mut added = Ad::builder();
    let mut room = MAX_BYTES;
    let context = EvalContext::modest(now).my(job).target(slot);
    for attribute in job.iter().filter(|it| it.text().contains("$$(") && is_users_own(it.name().as_str())) {
        let name = attribute.name();
        let failed = |part: &str| {
            Hold::new(code::UNSPECIFIED, format!("Cannot expand $$ expression ({part}). It is in the job's {name}."))
        };
        let literal = literal_string(attribute);
        let mut rest = literal.as_deref().unwrap_or(attribute.text());
        let mut text = String::new();
        while let Some((before, after)) = rest.split_once("$$(") {
            let end = if after.starts_with('[') { after.find("])").map(|end| end + 1) } else { after.find(')') };
            let Some((part, after)) = end.map(|end| (&after[..end], &after[end + 1..])) else { break };
            let value = fill(part, slot, &context, now, &mut added).filter(|value| value.len() <= room);
            let value = value.ok_or_else(|| failed(part))?;
            (room, rest) = (room - value.len(), after);
            text.extend([before, &value.replace(char::is_control, " ")]);
        }
        let name = format!("{EXPANDED_PREFIX}{name}");
        let text = text + rest;
        _ = if literal.is_some() { added.set(&name, text) } else { added.set_text(&name, &text) };
    }
    for attribute in slot.iter().filter(|it| it.name().as_str().starts_with(NEGOTIATOR_PREFIX)).take(100) {
        added.set(&format!("{EXPANDED_PREFIX}{}", attribute.name()), slot.value(attribute.name().as_str()));
    }
    Ok(added.build())
}

/// The others quote a worker, or an earlier failure to expand.
fn is_users_own(name: &str) -> bool {
    let starts = ["MATCH_", "MachineAttr", "RemoteHost", "LastRemoteHost", "SpooledOutputFiles"];
    !name.ends_with("Reason") && !starts.iter().any(|start| name.starts_with(start))
}

fn fill(part: &str, slot: &Ad, context: &EvalContext, now: i64, added: &mut AdBuilder) -> Option<String> {
    if let Some(expr) = part.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        return Expr::parse(&format!("string({expr})")).ok()?.eval(context).as_str().map(String::from);
    }
    let (name, default) = part.split_once(':').map_or((part, None), |(name, default)| (name, Some(default)));
    if name.eq_ignore_ascii_case("DOLLARDOLLAR") {
        return Some("$$".into());
    }
    let default = default.or(name.eq_ignore_ascii_case("CondorScratchDir").then_some(SCRATCH_MARKER));
    let value = match (EvalContext::modest(now).my(slot).attribute(&Name::new(name)), default) {
        (Value::Undefined | Value::Error, Some(default)) => Value::from(default),
        (Value::Undefined, None) if slot.attribute(name).is_none() => return None,
        (Value::Str(text), _) => Value::from(text.replace(char::is_control, " ")),
        (value, _) => value,
    };
    let text = value.as_str().map_or_else(|| value.to_string(), String::from);
    added.set(&format!("MATCH_{}", name.replace(|it: char| !it.is_ascii_alphanumeric(), "_")), value);
    Some(text)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::queue::tests::ad;

    fn expanded(job: &str) -> Result<Ad, Hold> {
        let job = ad(job);
        let slot = ad(r#"Site = "a \"b\""; Memory = 100"#);
        Ok(crate::job::view::as_matched(&job.edit().merge(&all(&job, &slot, 0)?).build()).build())
    }

    #[test]
    fn names_defaults_and_expressions_are_filled_in_and_a_missing_name_holds_the_job() {
        let job = expanded(r#"Args = "\"$$(Site) $$(Gone:x) $$([TARGET.Memory / 2]) $$(DollarDollar) $$(""#).unwrap();
        assert_eq!(job.string("Args").unwrap(), r#""a "b" x 50 $$ $$("#);
        assert!(expanded(r#"Args = "$$(Gone)""#).unwrap_err().reason.contains("(Gone). It is in the job's Args"));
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
