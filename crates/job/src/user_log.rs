//! The user log, which a submit file's `log` command names: which logs an event goes to, and how it reads there.

mod event;
mod resources;
mod text;

use std::fmt;
use std::path::Path;

pub use event::UserLogEvent;
use eyrie_classad::Ad;

use crate::attr;
use crate::id::JobId;

/// The line that ends each event.
pub const EVENT_END: &str = "...\n";
/// For a log's name and the job's directory together. No file has a longer path.
const MAX_PATH: usize = 8192;

/// An event with the job's ad as it was then. It is cheap to make, so that its text can be written later.
#[derive(Clone, Debug)]
pub struct UserLogEntry {
    pub id: JobId,
    pub job: Ad,
    pub event: UserLogEvent,
    /// In seconds since the epoch.
    pub time: i64,
}

impl UserLogEntry {
    /// `None` for a job that names no log.
    pub fn new(id: JobId, job: &Ad, event: UserLogEvent, time: i64) -> Option<Self> {
        let has_log = job.attribute(attr::USER_LOG).is_some() || job.attribute(attr::DAGMAN_NODES_LOG).is_some();
        has_log.then(|| Self { id, job: job.clone(), event, time })
    }

    /// The absolute paths of the job's own log, and of DAGMan's if that asks for this kind of event.
    pub fn paths(&self) -> Vec<String> {
        let job = &self.job;
        let log = |name| job.string(name).filter(|path| !path.is_empty() && path != "/dev/null");
        let is_listed = |mask: &str| mask.split(',').any(|number| number.trim().parse() == Ok(self.event.number()));
        let dagman_log = log(attr::DAGMAN_NODES_LOG)
            .filter(|_| job.string(attr::DAGMAN_NODES_MASK).is_none_or(|mask| is_listed(&mask)));
        let iwd = job.string(attr::IWD).unwrap_or_default();
        let mut paths = Vec::from_iter(log(attr::USER_LOG).into_iter().chain(dagman_log));
        paths.retain(|path| path.len() + iwd.len() < MAX_PATH);
        paths.dedup();
        paths.iter().map(|path| Path::new("/").join(&*iwd).join(&**path).to_string_lossy().into()).collect()
    }

    /// The whole event in HTCondor's format. `local_time` is [`Self::time`] written as `2026-12-25 14:00:00`.
    pub fn text(&self, local_time: impl fmt::Display) -> String {
        let JobId { cluster, proc } = self.id;
        let mut text = format!("{:03} ({cluster:03}.{proc:03}.000) {local_time} ", self.event.number());
        // Writing to a string cannot fail.
        let _ = text::write_body(&self.event, &self.job, self.time, &mut text);
        text + EVENT_END
    }
}

#[cfg(test)]
mod tests {
    use eyrie_classad::split_line;

    use super::*;
    use crate::{HoldCode, StopReason, TransferDirection, TransferStage};

    /// From assignments with `;` between them.
    fn ad(text: &str) -> Ad {
        let mut ad = Ad::builder();
        for (name, value) in text.split(';').filter_map(split_line) {
            ad.set_text(name, value);
        }
        ad.build()
    }

    fn entry(job: &Ad, event: UserLogEvent) -> UserLogEntry {
        UserLogEntry { id: JobId::default(), job: job.clone(), event, time: 0 }
    }

    #[test]
    fn an_event_goes_to_the_jobs_own_log_and_to_dagmans_if_that_asks_for_it() {
        let job = ad(r#"Iwd = "/home"; UserLog = "own"; DAGManNodesLog = "/dag"; DAGManNodesMask = "0, 5""#);
        assert_eq!(entry(&job, UserLogEvent::Terminated).paths(), ["/home/own", "/dag"]);
        assert_eq!(entry(&job, UserLogEvent::ImageSize).paths(), ["/home/own"]);
        assert!(entry(&ad(r#"UserLog = "/dev/null""#), UserLogEvent::Terminated).paths().is_empty());
    }

    #[test]
    fn nobodys_text_can_begin_a_line_of_the_log() {
        let forged = "x\n...\n005 (001.000.000) 2026-01-01 00:00:00 Job terminated.";
        let mut job = Ad::builder();
        for name in ["RemoteHost", "SubmitEventNotes", "AssignedGPUs", "JobCoreFileName", "StartdIpAddr"] {
            job.set(name, forged);
        }
        let job = job.set("GPUsProvisioned", 1).set("ExitBySignal", true).set("JobCoreDumped", true).build();
        let text = || forged.to_owned();
        let reason = || StopReason::new(HoldCode::USER_REQUEST, forged);
        for event in [
            UserLogEvent::Submit { host: "<a>".into() },
            UserLogEvent::Execute { host: text(), scratch: Some(text()) },
            UserLogEvent::Evicted(reason()),
            UserLogEvent::Requeued(text()),
            UserLogEvent::FileTransfer(TransferDirection::Input, TransferStage::Started),
            UserLogEvent::Aborted(text()),
            UserLogEvent::Held(reason()),
            UserLogEvent::Released(text()),
            UserLogEvent::RemoteError { is_critical: true, reason: reason() },
            UserLogEvent::Disconnected { reason: text(), startd: text() },
            UserLogEvent::Reconnected { startd: text(), starter: text() },
            UserLogEvent::ReconnectFailed(text()),
        ] {
            let text = entry(&job, event).text("then");
            let unindented = Vec::from_iter(text.lines().skip(1).filter(|line| !line.starts_with(['\t', ' '])));
            assert_eq!(unindented, ["..."], "{text}");
        }
    }

    /// The expected text is from HTCondor 25.14's log.
    #[test]
    fn an_eviction_reads_as_htcondors() {
        let job = ad(
            "CpusProvisioned = 1; RequestCpus = 1; CpusUsage = 0.0; GPUsProvisioned = 0; EyrieRunInputBytes = 160.0; \
             DiskProvisioned = 10240; RequestDisk = DiskUsage; EyrieRunRequestDisk = 10240; DiskUsage = 17; \
             DiskUsage_RAW = 16; ActivationExecutionDuration = 3; ActivationDuration = 4",
        );
        let reason = StopReason::new(HoldCode::SCHEDD_VACATE, "Job vacated by schedd");
        let event = entry(&job, UserLogEvent::Evicted(reason)).text("then");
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
