//! What a tool may set: in any ad, and in a job or a cluster that is already queued.

use eyrie_classad::{Ad, Expr, Value};
use eyrie_job::attr;
use eyrie_queue::apply_change;

use super::refusal::{MAX_AD_BYTES, QmgmtRefusal};
use crate::queue::QueueHandle;

const MAX_NAME_BYTES: usize = 256;

/// A name or a value that passes can be stored as one `Name = value` line, and read back.
pub(super) fn check_syntax(name: &str, value: Option<&str>) -> Result<(), QmgmtRefusal> {
    let is_name = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        && (1..=MAX_NAME_BYTES).contains(&name.len())
        && !name.starts_with(|first: char| first.is_ascii_digit());
    match value {
        _ if !is_name => Err(QmgmtRefusal::BadName),
        Some(value) if value.contains(['\n', '\r']) => Err(QmgmtRefusal::LineBreak(name.into())),
        Some(value) if Value::literal(value).is_none() && Expr::parse(value).is_err() => {
            Err(QmgmtRefusal::BadExpression(name.into()))
        }
        _ => Ok(()),
    }
}

/// Checks the new value of a queued job's attribute, so that an edit cannot do what a submission may not.
pub(super) fn check_new_value(
    job: &Ad,
    name: &str,
    value: Option<&str>,
    queue: &QueueHandle,
) -> Result<(), QmgmtRefusal> {
    if let Some(value) = value {
        eyrie_support::check_attribute(name, value)
            .map_err(|why| QmgmtRefusal::UnsupportedAttribute(why.to_string()))?;
        // By this the job router takes a job for itself. It could never mark the job as completed, and so would run
        // copies of it without end.
        if name.eq_ignore_ascii_case("Managed") && value.eq_ignore_ascii_case("\"External\"") {
            return Err(QmgmtRefusal::ExternalManager);
        }
        // A job must stay with one submitter while nothing changes it.
        if name.eq_ignore_ascii_case(attr::ACCOUNTING_GROUP) && Value::literal(value).is_none() {
            return Err(QmgmtRefusal::AccountingGroupExpression);
        }
    }
    if name.eq_ignore_ascii_case(attr::PROJECT_NAME) {
        let mut edited = job.edit();
        apply_change((name, value), &mut edited);
        let users = queue.read(|queue| queue.users().clone());
        users.check_project_of(&edited.build())?;
    }
    // The ad has its cluster's attributes too, which may take as much again.
    let bytes: usize = job.iter().map(|attribute| attribute.name().as_str().len() + attribute.text().len()).sum();
    if bytes / 2 + value.map_or(0, str::len) > MAX_AD_BYTES {
        return Err(QmgmtRefusal::AdTooLarge);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::queue::tests::{ad, queue_of};

    #[test]
    fn only_what_can_be_stored_as_one_line_and_read_back_passes() {
        assert!(check_syntax("Request_2", Some("1 + A")).is_ok() && check_syntax("A", None).is_ok());
        for name in ["", "2A", "A = 1", &"A".repeat(MAX_NAME_BYTES + 1)] {
            assert!(matches!(check_syntax(name, None), Err(QmgmtRefusal::BadName)), "{name}");
        }
        assert!(matches!(check_syntax("A", Some("1\nOwner = 2")), Err(QmgmtRefusal::LineBreak(_))));
        assert!(matches!(check_syntax("A", Some("1 +")), Err(QmgmtRefusal::BadExpression(_))));
    }

    #[test]
    fn the_job_router_cannot_take_a_job_for_itself() {
        let set_manager = |value| check_new_value(&ad("JobUniverse = 5"), "managed", Some(value), &queue_of(&[]));
        assert!(matches!(set_manager("\"External\""), Err(QmgmtRefusal::ExternalManager)));
        assert!(set_manager("\"Schedd\"").is_ok());
    }
}
