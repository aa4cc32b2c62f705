//! The text of each event in a user log. DAGMan and other programs parse it, so it is HTCondor's to the letter.

use std::fmt::{self, Write};

use eyrie_classad::{Ad, Value};

use super::event::UserLogEvent;
use super::resources;
use crate::hold_code::HoldCode;
use crate::stop_reason::StopReason;
use crate::transfer::{TransferDirection, TransferStage};
use crate::universe::RunsOn;
use crate::values::one_line;
use crate::{attr, view};

/// Writes all that comes between the event's time and its last line.
pub(super) fn write_body(event: &UserLogEvent, job: &Ad, now: i64, out: &mut String) -> fmt::Result {
    let string = |name| job.string(name).map(|text| one_line(&text)).filter(|text| !text.is_empty());
    let slot = || string(attr::REMOTE_HOST).or_else(|| string(attr::LAST_REMOTE_HOST)).unwrap_or_default();
    let unrounded = || view::while_running(job, now).build();
    match event {
        UserLogEvent::Submit { host } => {
            writeln!(out, "Job submitted from host: {host}")?;
            let mut notes = [attr::SUBMIT_EVENT_NOTES, attr::SUBMIT_EVENT_USER_NOTES].into_iter().filter_map(string);
            notes.try_for_each(|note| writeln!(out, "    {note}"))
        }
        UserLogEvent::Execute { host, scratch } => {
            writeln!(out, "Job executing on host: {}", one_line(host))?;
            if let Some(slot) = string(attr::REMOTE_HOST) {
                writeln!(out, "\tSlotName: {slot}")?;
            }
            if let Some(scratch) = scratch {
                writeln!(out, "\tCondorScratchDir = {}", Value::from(one_line(scratch)))?;
            }
            resources::write_provisioned(job, out)
        }
        UserLogEvent::Evicted(_) if RunsOn::of(job) == RunsOn::Schedd => {
            writeln!(out, "Job was evicted.\n\t(0) CPU times")?;
            write_run_usage(job, out)
        }
        UserLogEvent::Evicted(StopReason { message, code: HoldCode(code), subcode }) => {
            writeln!(out, "Job was evicted. Code {code} Subcode {subcode}\n\t(0) CPU times")?;
            write_run_usage(job, out)?;
            if !message.is_empty() {
                writeln!(out, "\tReason: {message}")?;
            }
            resources::write_usage(&unrounded(), out)
        }
        UserLogEvent::Requeued(reason) => {
            writeln!(out, "Job was evicted.\n\t(0) Job terminated and was requeued")?;
            write_run_usage(job, out)?;
            write_exit(job, out)?;
            write_reason(out, reason)
        }
        UserLogEvent::Terminated => {
            writeln!(out, "Job terminated.")?;
            write_exit(job, out)?;
            write_cpu(job, out, "Run", "")?;
            write_cpu(job, out, "Total", "Cumulative")?;
            write_bytes(job, out, "Run", |direction| direction.attributes().run_bytes)?;
            write_bytes(job, out, "Total", |direction| direction.attributes().total_bytes)?;
            resources::write_usage(&unrounded(), out)
        }
        UserLogEvent::ImageSize => {
            let job = unrounded();
            let image = job.int(attr::IMAGE_SIZE).unwrap_or(0);
            let memory = job.int(attr::MEMORY_USAGE).unwrap_or(0);
            let resident = job.int(attr::RESIDENT_SET_SIZE).unwrap_or(0);
            writeln!(out, "Image size of job updated: {image}\n\t{memory}  -  MemoryUsage of job (MB)")?;
            writeln!(out, "\t{resident}  -  ResidentSetSize of job (KB)")?;
            if let Some(size) = job.int(attr::PROPORTIONAL_SET_SIZE_KB) {
                writeln!(out, "\t{size}  -  ProportionalSetSize of job (KB)")?;
            }
            Ok(())
        }
        UserLogEvent::Aborted(reason) => {
            writeln!(out, "Job was aborted.")?;
            write_reason(out, reason)
        }
        UserLogEvent::Suspended { processes } => {
            writeln!(out, "Job was suspended.\n\tNumber of processes actually suspended: {processes}")
        }
        UserLogEvent::GridSubmit => {
            let resource = string(attr::GRID_RESOURCE).unwrap_or_default();
            let id = string(attr::GRID_JOB_ID).unwrap_or_default();
            writeln!(out, "Job submitted to grid resource\n    GridResource: {resource}\n    GridJobId: {id}")
        }
        UserLogEvent::Unsuspended => writeln!(out, "Job was unsuspended."),
        UserLogEvent::Held(StopReason { message, code: HoldCode(code), subcode }) => {
            let reason = if message.is_empty() { "Reason unspecified" } else { message };
            writeln!(out, "Job was held.\n\t{reason}\n\tCode {code} Subcode {subcode}")
        }
        UserLogEvent::Released(reason) => {
            writeln!(out, "Job was released.")?;
            write_reason(out, reason)
        }
        UserLogEvent::RemoteError { is_critical, reason: StopReason { message, code: HoldCode(code), subcode } } => {
            let kind = if *is_critical { "Error" } else { "Message" };
            writeln!(out, "{kind} from starter on {}:\n\t{message}", slot())?;
            if *code == 0 { Ok(()) } else { writeln!(out, "\tCode {code} Subcode {subcode}") }
        }
        UserLogEvent::Disconnected { reason, startd } => {
            writeln!(out, "Job disconnected, attempting to reconnect\n    {}", one_line(reason))?;
            writeln!(out, "    Trying to reconnect to {} {}", slot(), one_line(startd))
        }
        UserLogEvent::Reconnected { startd, starter } => {
            writeln!(out, "Job reconnected to {}\n    startd address: {}", slot(), one_line(startd))?;
            writeln!(out, "    starter address: {}", one_line(starter))
        }
        UserLogEvent::ReconnectFailed(reason) => {
            writeln!(out, "Job reconnection failed\n    {}", one_line(reason))?;
            writeln!(out, "    Can not reconnect to {}, rescheduling job", slot())
        }
        UserLogEvent::FileTransfer(direction, stage) => write_transfer(job, out, *direction, *stage, now),
    }
}

fn write_reason(out: &mut String, reason: &str) -> fmt::Result {
    if reason.is_empty() { Ok(()) } else { writeln!(out, "\t{}", one_line(reason)) }
}

fn write_exit(job: &Ad, out: &mut String) -> fmt::Result {
    let number = |name| job.int(name).unwrap_or(0);
    if job.boolean(attr::EXIT_BY_SIGNAL) != Some(true) {
        return writeln!(out, "\t(1) Normal termination (return value {})", number(attr::EXIT_CODE));
    }
    writeln!(out, "\t(0) Abnormal termination (signal {})", number(attr::EXIT_SIGNAL))?;
    match job.string(attr::JOB_CORE_FILE_NAME).filter(|_| job.boolean(attr::JOB_CORE_DUMPED) == Some(true)) {
        Some(path) => writeln!(out, "\t(1) Corefile in: {}", one_line(&path)),
        None => writeln!(out, "\t(0) No core file"),
    }
}

fn write_transfer(
    job: &Ad,
    out: &mut String,
    direction: TransferDirection,
    stage: TransferStage,
    now: i64,
) -> fmt::Result {
    let words = match stage {
        TransferStage::Queued => "Entered queue to transfer",
        TransferStage::Started => "Started transferring",
        TransferStage::Finished => "Finished transferring",
    };
    writeln!(out, "{words} {} files", if direction == TransferDirection::Input { "input" } else { "output" })?;
    let queued =
        job.int(direction.attributes().queued_date).filter(|time| Some(*time) >= job.int(attr::JOB_CURRENT_START_DATE));
    match (stage, queued, job.string(attr::STARTD_IP_ADDR)) {
        (TransferStage::Finished, ..) => Ok(()),
        (TransferStage::Started, Some(queued), _) => {
            writeln!(out, "\tSeconds spent in queue: {}", now.saturating_sub(queued).max(0))
        }
        (.., Some(host)) if direction == TransferDirection::Input => {
            writeln!(out, "\tTransferring to host: {}", one_line(&host))
        }
        _ => Ok(()),
    }
}

fn write_run_usage(job: &Ad, out: &mut String) -> fmt::Result {
    write_cpu(job, out, "Run", "")?;
    write_bytes(job, out, "Run", |direction| direction.attributes().run_bytes)
}

/// `span` is `Run` or `Total`, and `prefix` starts the names of the attributes that have the times for it.
fn write_cpu(job: &Ad, out: &mut String, span: &str, prefix: &str) -> fmt::Result {
    let clock = |kind| {
        let seconds = job.int(&format!("{prefix}Remote{kind}Cpu")).unwrap_or(0).clamp(0, i32::MAX.into());
        format!("{} {:02}:{:02}:{:02}", seconds / 86_400, seconds / 3600 % 24, seconds / 60 % 60, seconds % 60)
    };
    writeln!(out, "\t\tUsr {}, Sys {}  -  {span} Remote Usage", clock(attr::USER), clock("Sys"))?;
    writeln!(out, "\t\tUsr 0 00:00:00, Sys 0 00:00:00  -  {span} Local Usage")
}

fn write_bytes(
    job: &Ad,
    out: &mut String,
    span: &str,
    attribute: fn(TransferDirection) -> &'static str,
) -> fmt::Result {
    let count = |direction| job.int(attribute(direction)).unwrap_or(0);
    writeln!(out, "\t{}  -  {span} Bytes Sent By Job", count(TransferDirection::Output))?;
    writeln!(out, "\t{}  -  {span} Bytes Received By Job", count(TransferDirection::Input))
}
