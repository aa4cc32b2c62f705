//! The text of a job's event log, in HTCondor's format.

use std::fmt::{self, Write};

use eyrie_classad::Ad;

use crate::job::{Hold, JobId, one_line};

pub(crate) const END: &str = "...\n";

pub(crate) enum Event<'a> {
    Submit {
        host: &'a str,
    },
    Execute {
        host: &'a str,
    },
    Evicted {
        reason: &'a str,
        has_exited: bool,
    },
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
    /// Such as "Started transferring input files".
    Transfer(&'a str),
}

impl Event<'_> {
    pub(crate) fn number(&self) -> u8 {
        match self {
            Self::Submit { .. } => 0,
            Self::Execute { .. } => 1,
            Self::Evicted { .. } => 4,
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
            Self::Transfer(_) => 40,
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
        match self {
            Self::Submit { host } => {
                writeln!(out, "Job submitted from host: {host}")?;
                let mut notes = ["SubmitEventNotes", "SubmitEventUserNotes"].into_iter().filter_map(string);
                notes.try_for_each(|note| writeln!(out, "    {note}"))
            }
            Self::Execute { host } => {
                writeln!(out, "Job executing on host: {}", one_line(host))?;
                string("RemoteHost").map_or(Ok(()), |slot| writeln!(out, "\tSlotName: {slot}"))?;
                resources(job).try_for_each(|(name, provided)| writeln!(out, "\t{name} = {provided}"))
            }
            Self::Evicted { reason, has_exited } => {
                let how = if *has_exited { "Job terminated and was requeued" } else { "CPU times" };
                writeln!(out, "Job was evicted.\n\t(0) {how}")?;
                cpu(job, out, "Run", "")?;
                bytes(job, out, "Run", "EyrieRun")?;
                if *has_exited {
                    exit(job, out)?;
                }
                reason_line(out, reason)
            }
            Self::Terminated => {
                writeln!(out, "Job terminated.")?;
                exit(job, out)?;
                cpu(job, out, "Run", "")?;
                cpu(job, out, "Total", "Cumulative")?;
                bytes(job, out, "Run", "EyrieRun")?;
                bytes(job, out, "Total", "")?;
                usage(job, out)
            }
            Self::ImageSize => {
                let [image, memory, resident] =
                    ["ImageSize", "MemoryUsage", "ResidentSetSize"].map(|name| job.int(name).unwrap_or(0));
                writeln!(out, "Image size of job updated: {image}\n\t{memory}  -  MemoryUsage of job (MB)")?;
                writeln!(out, "\t{resident}  -  ResidentSetSize of job (KB)")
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
            Self::Transfer(step) => writeln!(out, "{step}"),
        }
    }
}

fn reason_line(out: &mut String, reason: &str) -> fmt::Result {
    if reason.is_empty() { Ok(()) } else { writeln!(out, "\t{}", one_line(reason)) }
}

fn exit(job: &Ad, out: &mut String) -> fmt::Result {
    let number = |name| job.int(name).unwrap_or(0);
    match job.boolean("ExitBySignal") {
        Some(true) => writeln!(out, "\t(0) Abnormal termination (signal {})\n\t(0) No core file", number("ExitSignal")),
        _ => writeln!(out, "\t(1) Normal termination (return value {})", number("ExitCode")),
    }
}

fn cpu(job: &Ad, out: &mut String, span: &str, prefix: &str) -> fmt::Result {
    let clock = |kind| {
        let seconds = job.int(&format!("{prefix}Remote{kind}Cpu")).unwrap_or(0).clamp(0, i32::MAX.into());
        format!("{} {:02}:{:02}:{:02}", seconds / 86_400, seconds / 3600 % 24, seconds / 60 % 60, seconds % 60)
    };
    writeln!(out, "\t\tUsr {}, Sys {}  -  {span} Remote Usage", clock("User"), clock("Sys"))?;
    writeln!(out, "\t\tUsr 0 00:00:00, Sys 0 00:00:00  -  {span} Local Usage")
}

/// The ad counts bytes as the schedd sees them, and the log as the job does.
fn bytes(job: &Ad, out: &mut String, span: &str, prefix: &str) -> fmt::Result {
    let count = |way| job.int(&format!("{prefix}Bytes{way}")).unwrap_or(0);
    writeln!(out, "\t{}  -  {span} Bytes Sent By Job", count("Recvd"))?;
    writeln!(out, "\t{}  -  {span} Bytes Received By Job", count("Sent"))
}

/// What the slot gave of each resource.
fn resources(job: &Ad) -> impl Iterator<Item = (&'static str, i64)> {
    let names = ["Cpus", "Disk", "GPUs", "Memory"].into_iter();
    names.filter_map(|name| Some((name, job.int(&format!("{name}Provisioned"))?)))
}

fn usage(job: &Ad, out: &mut String) -> fmt::Result {
    for (row, (name, provided)) in resources(job).enumerate() {
        if row == 0 {
            writeln!(out, "\tPartitionable Resources : {:>12} {:>12} {:>12} ", "Usage", "Request", "Allocated")?;
        }
        let figure = |name: String| match job.real(&name).filter(|figure| figure.abs() < 1e12) {
            Some(figure) if figure.fract() != 0.0 && figure < 1e6 => format!("{figure:.2}"),
            figure => figure.map(|figure| format!("{figure:.0}")).unwrap_or_default(),
        };
        let (used, asked) = (figure(format!("{name}Usage")), figure(format!("Request{name}")));
        let label = match name {
            "Disk" => "Disk (KB)",
            "Memory" => "Memory (MB)",
            other => other,
        };
        writeln!(out, "\t   {label:<20} : {used:>12} {asked:>12} {provided:>12} ")?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nobodys_text_can_begin_a_line_of_the_log() {
        let forged = "x\n...\n005 (001.000.000) 2026-01-01 00:00:00 Job terminated.";
        let job = Ad::builder().set("RemoteHost", forged).set("SubmitEventNotes", forged).build();
        let hold = Hold::new(1, forged);
        for event in [
            Event::Submit { host: "<a>" },
            Event::Execute { host: forged },
            Event::Evicted { reason: forged, has_exited: true },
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
}
