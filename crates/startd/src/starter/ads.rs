//! The ads that a job finds in its folder, and what its schedd learns of its slot and its end.

use std::convert::Infallible;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use eyrie_classad::{Ad, AdBuilder, bytes_from_text, path_from_text, text_from_os};
use eyrie_job::attr;
use tracing::debug;

use super::JobSandbox;
use crate::acting_as;
use crate::resources::Resources;

pub(super) const UPDATE_AD: &str = ".update.ad";
pub(super) const UNFINISHED_UPDATE_AD: &str = ".update.ad.tmp";
/// What the C library calls Linux's signals, from 1 on.
const SIGNALS: [&str; 31] = [
    "Hangup",
    "Interrupt",
    "Quit",
    "Illegal instruction",
    "Trace/breakpoint trap",
    "Aborted",
    "Bus error",
    "Floating point exception",
    "Killed",
    "User defined signal 1",
    "Segmentation fault",
    "User defined signal 2",
    "Broken pipe",
    "Alarm clock",
    "Terminated",
    "Stack fault",
    "Child exited",
    "Continued",
    "Stopped (signal)",
    "Stopped",
    "Stopped (tty input)",
    "Stopped (tty output)",
    "Urgent I/O condition",
    "CPU time limit exceeded",
    "File size limit exceeded",
    "Virtual timer expired",
    "Profiling timer expired",
    "Window changed",
    "I/O possible",
    "Power failure",
    "Bad system call",
];
const FIRST_REAL_TIME_SIGNAL: i32 = 34;

impl JobSandbox<'_> {
    /// What `.job.ad` holds: the job's paths as they are here, and under other names as they were submitted.
    pub(super) fn job_ad_for_file(&self) -> Ad {
        let mut ad = self.job.edit();
        ad.set("OrigCmd", self.job.value(attr::CMD)).set("OrigIwd", self.job.value(attr::IWD));
        ad.set("Iwd", &*text_from_os(&self.working_folder()));
        ad.set("ProvisionedResources", self.run.slot.value("MachineResources"));
        if self.account.home.is_absolute() {
            ad.set("OSHomeDir", &*text_from_os(&self.account.home));
        }
        let Some(files) = &self.files else { return ad.build() };
        for ((name, original), local) in
            [("Out", "OriginalOut"), ("Err", "OriginalErr")].into_iter().zip(files.streams())
        {
            if let Some(local) = local {
                ad.set(original, self.job.value(name)).set(name, local);
            }
        }
        if let Some(proxy) = self.job.string(attr::X509_USER_PROXY) {
            ad.set("x509userproxy", &*text_from_os(&self.arrived(&proxy)));
        }
        ad.build()
    }

    /// Policies tell a job that hangs by when it last wrote to its streams.
    pub(super) async fn note_stream_times(&self) {
        let Some(files) = &self.files else { return };
        let paths = files.streams().map(|name| Some(self.folder.join(path_from_text(&name?))));
        if paths == [None, None] {
            return;
        }
        let [output, error] = paths;
        // Joined streams have one file, which counts as the output.
        let paths = [output.clone(), error.filter(|error| Some(error) != output.as_ref())];
        let read = move || Ok(paths.map(|path| Some(fs::symlink_metadata(path?).ok()?.mtime())));
        let times = acting_as(&self.account, read).await.unwrap_or_default();
        self.run.usage.send_modify(|usage| {
            let mut ad = usage.edit();
            for (name, time) in ["StdoutMtime", "StderrMtime"].into_iter().zip(times) {
                if let Some(time) = time {
                    ad.set(name, time);
                }
            }
            *usage = ad.build();
        });
    }

    /// Keeps the slot's ad of the moment in the job's folder.
    pub(super) async fn keep_update_ad(&self) -> Infallible {
        loop {
            tokio::time::sleep(self.run.settings.polling_interval).await;
            self.note_stream_times().await;
            let slot = self.run.startd.machine.lock().ad(self.run.id);
            let folder = self.folder.clone();
            let write = move || {
                let unfinished = folder.join(UNFINISHED_UPDATE_AD);
                // Usually nothing has the name. What does could be a link.
                let _ = fs::remove_file(&unfinished);
                File::create_new(&unfinished)?.write_all(&bytes_from_text(&slot.to_string()))?;
                fs::rename(unfinished, folder.join(UPDATE_AD))
            };
            if let Err(why) = acting_as(&self.account, write).await {
                debug!("cannot write the {UPDATE_AD} of the job in {}: {why}", self.run.id);
            }
        }
    }
}

/// What every update to the schedd says, from the first on.
pub(crate) fn first_update(resources: &Resources) -> Ad {
    let mut ad = Ad::builder();
    for resource in &resources.0 {
        ad.set(&format!("{}Provisioned", resource.name), resource.amount);
        if let Some(ids) = resource.ids.as_ref().filter(|ids| !ids.is_empty()) {
            ad.set(&format!("Assigned{}", resource.name), ids.join(","));
        }
    }
    ad.set("ExecuteDirWasEncrypted", false).build()
}

/// The attributes in which a schedd learns how a program ended.
pub(super) fn describe_exit(status: ExitStatus, ad: &mut AdBuilder) {
    ad.set("JobState", "Exited").set("NumPids", 0).set("ExitBySignal", status.signal().is_some());
    match status.signal() {
        Some(signal) => ad.set("ExitSignal", i64::from(signal)).set("ExitReason", exit_reason(signal)),
        None => ad.set("ExitCode", i64::from(status.code().unwrap_or(0))),
    };
    if status.core_dumped() {
        ad.set("JobCoreDumped", true);
    }
}

fn exit_reason(signal: i32) -> String {
    match usize::try_from(signal - 1).ok().and_then(|index| SIGNALS.get(index)) {
        Some(name) => format!("died on signal {signal} ({name})"),
        None if signal < FIRST_REAL_TIME_SIGNAL => format!("died on signal {signal} (Unknown signal {signal})"),
        None => format!("died on signal {signal} (Real-time signal {})", signal - FIRST_REAL_TIME_SIGNAL),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_death_is_told_with_its_signals_name_and_its_core() {
        let mut ad = Ad::builder();
        describe_exit(ExitStatus::from_raw(0x80 | 11), &mut ad);
        let ad = ad.build();
        assert_eq!(ad.string("ExitReason").as_deref(), Some("died on signal 11 (Segmentation fault)"));
        assert_eq!(ad.boolean("JobCoreDumped"), Some(true));
    }
}
