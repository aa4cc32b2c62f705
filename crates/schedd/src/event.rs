//! The text of a job's event log, in HTCondor's format.

mod resources;

use std::fmt::{self, Write};

use eyrie_classad::{Ad, Value};
use eyrie_host::now;
use eyrie_job::attr;

use crate::job::transfers::{Direction, TransferStep};
use crate::job::{Hold, JobId, Place, one_line, view};

pub(crate) const END: &str = "...\n";

pub(crate) enum Event<'a> {
    Submit {
        host: &'a str,
    },
    Execute {
        host: &'a str,
        scratch: Option<&'a str>,
    },
    Evicted(&'a Hold),
    /// It has exited, and for this reason is to run again.
    Requeued(&'a str),
    Terminated,
    ImageSize,
    Aborted(&'a str),
    Suspended {
        processes: i64,
    },
    Unsuspended,
    Held(&'a Hold),
    Released(&'a str),
    RemoteError {
        is_critical: bool,
        hold: &'a Hold,
    },
    Disconnected {
        reason: &'a str,
        startd: &'a str,
    },
    Reconnected {
        startd: &'a str,
        starter: &'a str,
    },
    ReconnectFailed(&'a str),
    /// An instance has been launched.
    GridSubmit,
    Transfer(Direction, TransferStep<'a>),
}

impl Event<'_> {
    pub(crate) fn number(&self) -> u8 {
        match self {
            Self::Submit { .. } => 0,
            Self::Execute { .. } => 1,
            Self::Evicted(_) | Self::Requeued(_) => 4,
            Self::Terminated => 5,
            Self::ImageSize => 6,
            Self::Aborted(_) => 9,
            Self::Suspended { .. } => 10,
            Self::Unsuspended => 11,
            Self::Held(_) => 12,
            Self::Released(_) => 13,
            Self::RemoteError { .. } => 21,
            Self::Disconnected { .. } => 22,
            Self::Reconnected { .. } => 23,
            Self::ReconnectFailed(_) => 24,
            Self::GridSubmit => 27,
            Self::Transfer(..) => 40,
        }
    }

    /// `time` is as `2026-12-25 14:00:00`.
    pub(crate) fn text(&self, id: JobId, job: &Ad, time: impl fmt::Display) -> String {
        let mut text = format!("{:03} ({:03}.{:03}.000) {time} ", self.number(), id.cluster, id.proc);
        // Writing to a string cannot fail.
        let _ = self.body(job, &mut text);
        text + END
    }

    fn body(&self, job: &Ad, out: &mut String) -> fmt::Result {
        let string = |name| job.string(name).map(|text| one_line(&text)).filter(|text| !text.is_empty());
        let slot = || string("RemoteHost").or_else(|| string("LastRemoteHost")).unwrap_or_default();
        let unrounded = || view::while_running(job, now()).build();
        match self {
            Self::Submit { host } => {
                writeln!(out, "Job submitted from host: {host}")?;
                let mut notes = ["SubmitEventNotes", "SubmitEventUserNotes"].into_iter().filter_map(string);
                notes.try_for_each(|note| writeln!(out, "    {note}"))
            }
            Self::Execute { host, scratch } => {
                writeln!(out, "Job executing on host: {}", one_line(host))?;
                string("RemoteHost").map_or(Ok(()), |slot| writeln!(out, "\tSlotName: {slot}"))?;
                if let Some(scratch) = scratch {
                    writeln!(out, "\tCondorScratchDir = {}", Value::from(one_line(scratch)))?;
                }
                resources::write_provisioned(job, out)
            }
            Self::Evicted(_) if Place::of(job) == Place::Here => {
                writeln!(out, "Job was evicted.\n\t(0) CPU times")?;
                run_usage(job, out)
            }
            Self::Evicted(Hold { reason, code, subcode }) => {
                writeln!(out, "Job was evicted. Code {code} Subcode {subcode}\n\t(0) CPU times")?;
                run_usage(job, out)?;
                if !reason.is_empty() {
                    writeln!(out, "\tReason: {reason}")?;
                }
                resources::write_usage(&unrounded(), out)
            }
            Self::Requeued(reason) => {
                writeln!(out, "Job was evicted.\n\t(0) Job terminated and was requeued")?;
                run_usage(job, out)?;
                exit(job, out)?;
                reason_line(out, reason)
            }
            Self::Terminated => {
                writeln!(out, "Job terminated.")?;
                exit(job, out)?;
                cpu(job, out, "Run", "")?;
                cpu(job, out, "Total", "Cumulative")?;
                bytes(job, out, "Run", |way| way.attributes().run_bytes)?;
                bytes(job, out, "Total", |way| way.attributes().total_bytes)?;
                resources::write_usage(&unrounded(), out)
            }
            Self::ImageSize => {
                let job = unrounded();
                let [image, memory, resident] =
                    ["ImageSize", "MemoryUsage", "ResidentSetSize"].map(|name| job.int(name).unwrap_or(0));
                writeln!(out, "Image size of job updated: {image}\n\t{memory}  -  MemoryUsage of job (MB)")?;
                writeln!(out, "\t{resident}  -  ResidentSetSize of job (KB)")?;
                let proportional = job.int("ProportionalSetSizeKb");
                proportional.map_or(Ok(()), |size| writeln!(out, "\t{size}  -  ProportionalSetSize of job (KB)"))
            }
            Self::Aborted(reason) => writeln!(out, "Job was aborted.").and(reason_line(out, reason)),
            Self::Suspended { processes } => {
                writeln!(out, "Job was suspended.\n\tNumber of processes actually suspended: {processes}")
            }
            Self::GridSubmit => {
                let [resource, id] = ["GridResource", "GridJobId"].map(|name| string(name).unwrap_or_default());
                writeln!(out, "Job submitted to grid resource\n    GridResource: {resource}\n    GridJobId: {id}")
            }
            Self::Unsuspended => writeln!(out, "Job was unsuspended."),
            Self::Held(Hold { reason, code, subcode }) => {
                let reason = if reason.is_empty() { "Reason unspecified" } else { reason };
                writeln!(out, "Job was held.\n\t{reason}\n\tCode {code} Subcode {subcode}")
            }
            Self::Released(reason) => writeln!(out, "Job was released.").and(reason_line(out, reason)),
            Self::RemoteError { is_critical, hold: Hold { reason, code, subcode } } => {
                let kind = if *is_critical { "Error" } else { "Message" };
                writeln!(out, "{kind} from starter on {}:\n\t{reason}", slot())?;
                if *code == 0 { Ok(()) } else { writeln!(out, "\tCode {code} Subcode {subcode}") }
            }
            Self::Disconnected { reason, startd } => {
                writeln!(out, "Job disconnected, attempting to reconnect\n    {}", one_line(reason))?;
                writeln!(out, "    Trying to reconnect to {} {}", slot(), one_line(startd))
            }
            Self::Reconnected { startd, starter } => {
                writeln!(out, "Job reconnected to {}\n    startd address: {}", slot(), one_line(startd))?;
                writeln!(out, "    starter address: {}", one_line(starter))
            }
            Self::ReconnectFailed(reason) => {
                writeln!(out, "Job reconnection failed\n    {}", one_line(reason))?;
                writeln!(out, "    Can not reconnect to {}, rescheduling job", slot())
            }
            Self::Transfer(direction, step) => transfer(job, out, *direction, *step),
        }
    }
}

fn reason_line(out: &mut String, reason: &str) -> fmt::Result {
    if reason.is_empty() { Ok(()) } else { writeln!(out, "\t{}", one_line(reason)) }
}

fn exit(job: &Ad, out: &mut String) -> fmt::Result {
    let number = |name| job.int(name).unwrap_or(0);
    if job.boolean("ExitBySignal") != Some(true) {
        return writeln!(out, "\t(1) Normal termination (return value {})", number("ExitCode"));
    }
    writeln!(out, "\t(0) Abnormal termination (signal {})", number("ExitSignal"))?;
    match job.string("JobCoreFileName").filter(|_| job.boolean("JobCoreDumped") == Some(true)) {
        Some(path) => writeln!(out, "\t(1) Corefile in: {}", one_line(&path)),
        None => writeln!(out, "\t(0) No core file"),
    }
}

fn transfer(job: &Ad, out: &mut String, direction: Direction, step: TransferStep) -> fmt::Result {
    let words = match step {
        TransferStep::Queued => "Entered queue to transfer",
        TransferStep::Started => "Started transferring",
        TransferStep::Finished(_) => "Finished transferring",
    };
    writeln!(out, "{words} {} files", if direction == Direction::Input { "input" } else { "output" })?;
    let queued =
        job.int(direction.attributes().queued).filter(|time| Some(*time) >= job.int(attr::JOB_CURRENT_START_DATE));
    match (step, queued, job.string("StartdIpAddr")) {
        (TransferStep::Finished(_), ..) => Ok(()),
        (TransferStep::Started, Some(queued), _) => {
            writeln!(out, "\tSeconds spent in queue: {}", now().saturating_sub(queued).max(0))
        }
        (.., Some(host)) if direction == Direction::Input => {
            writeln!(out, "\tTransferring to host: {}", one_line(&host))
        }
        _ => Ok(()),
    }
}

fn run_usage(job: &Ad, out: &mut String) -> fmt::Result {
    cpu(job, out, "Run", "")?;
    bytes(job, out, "Run", |way| way.attributes().run_bytes)
}

fn cpu(job: &Ad, out: &mut String, span: &str, prefix: &str) -> fmt::Result {
    let clock = |kind| {
        let seconds = job.int(&format!("{prefix}Remote{kind}Cpu")).unwrap_or(0).clamp(0, i32::MAX.into());
        format!("{} {:02}:{:02}:{:02}", seconds / 86_400, seconds / 3600 % 24, seconds / 60 % 60, seconds % 60)
    };
    writeln!(out, "\t\tUsr {}, Sys {}  -  {span} Remote Usage", clock("User"), clock("Sys"))?;
    writeln!(out, "\t\tUsr 0 00:00:00, Sys 0 00:00:00  -  {span} Local Usage")
}

fn bytes(job: &Ad, out: &mut String, span: &str, attribute: fn(Direction) -> &'static str) -> fmt::Result {
    let count = |way| job.int(attribute(way)).unwrap_or(0);
    writeln!(out, "\t{}  -  {span} Bytes Sent By Job", count(Direction::Output))?;
    writeln!(out, "\t{}  -  {span} Bytes Received By Job", count(Direction::Input))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nobodys_text_can_begin_a_line_of_the_log() {
        let forged = "x\n...\n005 (001.000.000) 2026-01-01 00:00:00 Job terminated.";
        let mut job = Ad::builder();
        for name in ["RemoteHost", "SubmitEventNotes", "AssignedGPUs", "JobCoreFileName", "StartdIpAddr"] {
            job.set(name, forged);
        }
        let job = job.set("GPUsProvisioned", 1).set("ExitBySignal", true).set("JobCoreDumped", true).build();
        let hold = Hold::new(1, forged);
        for event in [
            Event::Submit { host: "<a>" },
            Event::Execute { host: forged, scratch: Some(forged) },
            Event::Evicted(&hold),
            Event::Requeued(forged),
            Event::Transfer(Direction::Input, TransferStep::Started),
            Event::Aborted(forged),
            Event::Held(&hold),
            Event::Released(forged),
            Event::RemoteError { is_critical: true, hold: &hold },
            Event::Disconnected { reason: forged, startd: forged },
            Event::Reconnected { startd: forged, starter: forged },
            Event::ReconnectFailed(forged),
        ] {
            let text = event.text(JobId { cluster: 1, proc: 0 }, &job, "then");
            let unindented = Vec::from_iter(text.lines().skip(1).filter(|line| !line.starts_with(['\t', ' '])));
            assert_eq!(unindented, ["..."], "{text}");
        }
    }

    /// The expected text is from HTCondor 25.14's log.
    #[test]
    fn an_eviction_reads_as_htcondors() {
        let job = crate::queue::tests::ad(
            "CpusProvisioned = 1; RequestCpus = 1; CpusUsage = 0.0; GPUsProvisioned = 0; EyrieRunInputBytes = 160.0; \
             DiskProvisioned = 10240; RequestDisk = DiskUsage; EyrieRunRequestDisk = 10240; DiskUsage = 17; \
             DiskUsage_RAW = 16; ActivationExecutionDuration = 3; ActivationDuration = 4",
        );
        let event = Event::Evicted(&Hold::new(1022, "Job vacated by schedd")).text(JobId::default(), &job, "then");
        let expected = [
            "004 (000.000.000) then Job was evicted. Code 1022 Subcode 0",
            "\t(0) CPU times",
            "\t\tUsr 0 00:00:00, Sys 0 00:00:00  -  Run Remote Usage",
            "\t\tUsr 0 00:00:00, Sys 0 00:00:00  -  Run Local Usage",
            "\t0  -  Run Bytes Sent By Job",
            "\t160  -  Run Bytes Received By Job",
            "\tReason: Job vacated by schedd",
            "\tPartitionable Resources :    Usage  Request Allocated ",
            "\t   Cpus                 :        0        1         1 ",
            "\t   Disk (KB)            :       16    10240     10240 ",
            "\t   GPUs                 :                           0 ",
            "\t   TimeExecute (s)      :        3                    ",
            "\t   TimeSlotBusy (s)     :        4                    ",
            "...",
        ];
        assert_eq!(Vec::from_iter(event.lines()), expected);
    }
}
