//! A running program: passing on orders, and judging whether its end was its own.

mod meter;

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use std::time::Duration;

use eyrie_classad::text_from_bytes;
use eyrie_exec::{ProcessUsage, ProgramExit, Signal};
use eyrie_host::{Instant, now};
use eyrie_job::attr;
use meter::UsageMeter;
use nix::libc::{O_NOFOLLOW, O_NONBLOCK};
use tokio::time::sleep_until;

use super::program::WRAPPER_FAILURE;
use super::{JobSandbox, describe_exit};
use crate::acting_as;
use crate::order::{Cause, ShutdownMode, StarterOrder, code};
use crate::process::JobProcess;

/// The first look at a job is early, so that a short one has a size too.
const FIRST_LOOK: Duration = Duration::from_secs(1);
const MAX_WRAPPER_FAILURE: u64 = 2000;

impl JobSandbox<'_> {
    /// Gives how the program ended, and why if it was made to.
    pub(super) async fn watch(&self, mut process: JobProcess) -> (ExitStatus, Option<Cause>) {
        let began = now();
        let mut meter = UsageMeter::new();
        let mut orders = self.run.orders.subscribe();
        let mut obeyed = StarterOrder::Run;
        let mut next_look = Instant::now() + FIRST_LOOK;
        let mut overrun = None;
        // The startd's policy kills only a job that the startd has told to leave, and not one that an outside signal evicts.
        let mut kill_at = None;
        self.run.usage.send_modify(|old| {
            let mut ad = old.edit();
            ad.set("JobState", "Running").set("JobPid", i64::from(process.pid())).set("JobStartDate", now());
            self.cgroup.is_some().then(|| ad.set("CgroupEnforced", true));
            *old = ad.build();
        });
        orders.mark_changed();
        while !process.has_exited() {
            let was_signalled = process.outside_signal().is_some();
            tokio::select! {
                biased;
                () = process.exited(), if was_signalled => {}
                () = process.exited_or_signalled(), if !was_signalled => {
                    if let Some(signal) = process.outside_signal() {
                        self.evict(signal);
                        kill_at = Some(Instant::now() + self.vacate_time());
                    }
                }
                Ok(()) = orders.changed() => {
                    let order = orders.borrow_and_update().clone();
                    self.obey(&process, &obeyed, &order);
                    obeyed = order;
                }
                () = sleep_until(kill_at.unwrap_or(next_look)), if kill_at.is_some() => {
                    process.signal_all(Signal::KILL);
                    kill_at = None;
                }
                () = sleep_until(next_look), if overrun.is_none() => {
                    overrun = Box::pin(self.measure(&process, &mut meter)).await;
                    overrun.iter().for_each(|_| process.signal_all(Signal::KILL));
                    next_look = Instant::now() + self.run.settings.polling_interval;
                }
            }
        }
        let ended = process.wait().await;
        let final_overrun = Box::pin(self.measure_at_exit(&ended, &mut meter)).await;
        let mut cause = overrun.or(final_overrun).or(obeyed.cause().cloned());
        if cause.is_none() {
            cause = Box::pin(self.wait_for_eviction(&process, &ended, meter.peak())).await;
        }
        if cause.is_none() && self.run.settings.jobs.program.wrapper.is_some() {
            cause = Box::pin(self.wrapper_failure()).await;
        }
        if ended.status.core_dumped() {
            Box::pin(self.name_core_file(process.pid(), began)).await;
        }
        self.run.usage.send_modify(|old| {
            let mut ad = old.edit();
            describe_exit(ended.status, ad.set("JobDuration", ended.duration.as_secs_f64()));
            ended.status.core_dumped().then(|| ad.set("JobCoreDumped", true));
            *old = ad.build();
        });
        (ended.status, cause)
    }

    fn obey(&self, process: &JobProcess, old: &StarterOrder, order: &StarterOrder) {
        if (*old == StarterOrder::Suspend) != (*order == StarterOrder::Suspend) {
            let (signal, state) =
                if *order == StarterOrder::Suspend { (Signal::STOP, "Suspended") } else { (Signal::CONT, "Running") };
            process.signal_all(signal);
            self.run.usage.send_modify(|ad| *ad = ad.edit().set("JobState", state).build());
            drop(self.shadow.report_usage(self.run.usage.borrow().clone()));
        }
        match order {
            StarterOrder::Vacate(cause) => process.signal(self.soft_kill(cause)),
            StarterOrder::Kill(_) => process.signal_all(Signal::KILL),
            StarterOrder::Run | StarterOrder::Suspend => {}
        }
    }

    /// HTCondor's starter uses `HoldKillSig` only for a hold of the worker's own, and `RemoveKillSig` for every other reason.
    fn soft_kill(&self, cause: &Cause) -> Signal {
        let named = |attribute| {
            let by_name =
                || Some(self.job.string(attribute)?.to_uppercase().parse::<nix::sys::signal::Signal>().ok()? as i32);
            let number = self.job.int(attribute).and_then(|number| number.try_into().ok()).or_else(by_name);
            number.and_then(Signal::from_named_raw)
        };
        let chosen =
            if cause.holds() { named("HoldKillSig") } else { named("RemoveKillSig").or_else(|| named("KillSig")) };
        chosen.unwrap_or(Signal::TERM)
    }

    fn vacate_time(&self) -> Duration {
        let allowed = self.run.slot.int("MachineMaxVacateTime").unwrap_or(600);
        Duration::from_secs(
            self.job.int(attr::JOB_MAX_VACATE_TIME).unwrap_or(allowed).min(allowed).clamp(0, 1 << 24) as u64
        )
    }

    /// With an order, the schedd hears of an eviction and not of an error.
    pub(super) fn evict(&self, signal: Signal) -> Cause {
        let cause = Cause::new(code::SHUTDOWN, format!("The worker's processes were sent signal {}", signal.as_raw()));
        self.run.orders.send_if_modified(|order| order.replace(StarterOrder::Vacate(cause.clone())));
        cause
    }

    /// For a program that has ended with no order. `Some` if it turns out to have been signalled along with the worker.
    async fn wait_for_eviction(&self, process: &JobProcess, ended: &ProgramExit, seen: &ProcessUsage) -> Option<Cause> {
        let window = self.run.settings.jobs.program.eviction_window;
        let is_stopping =
            self.run.startd.machine.lock().leaving.as_ref().is_some_and(|it| it.pace > ShutdownMode::Peaceful);
        let doubt = if is_stopping { window } else { ended.doubt(window, seen) };
        self.eviction_within(process, doubt).await
    }

    /// Waits this long to hear that the worker is being ended, from the process's supervisor or from the startd.
    pub(super) async fn eviction_within(&self, process: &JobProcess, doubt: Duration) -> Option<Cause> {
        tokio::select! {
            biased;
            cause = self.run.interrupted(true) => match process.outside_signal() {
                Some(signal) => Some(self.evict(signal)),
                None => Some(cause).filter(|cause| cause.code == code::SHUTDOWN),
            },
            signal = process.outside_signal_within(doubt) => signal.map(|signal| self.evict(signal)),
        }
    }

    async fn wrapper_failure(&self) -> Option<Cause> {
        let path = self.folder.join(WRAPPER_FAILURE);
        let read = move || {
            let file = File::options().read(true).custom_flags(O_NOFOLLOW | O_NONBLOCK).open(path)?;
            let mut complaint = Vec::new();
            file.take(MAX_WRAPPER_FAILURE).read_to_end(&mut complaint).map(|_| complaint)
        };
        let complaint = acting_as(&self.account, read).await.ok()?;
        let complaint = text_from_bytes(&complaint).trim().replace('\n', "|");
        Some(Cause::new(code::STARTER_ERROR, format!("The job wrapper failed to execute the job: {complaint}")))
    }

    /// HTCondor calls it `core.CLUSTER.PROC`, so that it replaces no other job's.
    async fn name_core_file(&self, pid: i32, began: i64) {
        let folder = self.start_folder();
        let [cluster, proc] = ["ClusterId", "ProcId"].map(|name| self.job.int(name).unwrap_or(0));
        let rename = move || {
            let paths = [format!("core.{pid}"), "core".into()].map(|name| folder.join(name));
            let dump = paths.iter().find(|path| is_core_file(path, began));
            dump.map_or(Ok(()), |dump| fs::rename(dump, folder.join(format!("core.{cluster}.{proc}"))))
        };
        // The kernel's `core_pattern` may have put it elsewhere.
        let _ = acting_as(&self.account, rename).await;
    }
}

/// Whether the kernel has dumped a core there since about that time. A user's own file or folder may be called `core` too.
fn is_core_file(path: &Path, since: i64) -> bool {
    /// The ELF header's `e_type` of a core file, which follows 16 bytes of identity.
    const ET_CORE: [u8; 2] = 4_u16.to_ne_bytes();
    let Ok(mut file) = File::options().read(true).custom_flags(O_NOFOLLOW | O_NONBLOCK).open(path) else {
        return false;
    };
    let mut header = [0; 18];
    file.metadata().is_ok_and(|found| found.is_file() && found.mtime() >= since - 2)
        && file.read_exact(&mut header).is_ok()
        && header.starts_with(b"\x7fELF")
        && header.ends_with(&ET_CORE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_fresh_dump_is_taken_for_a_core_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("core");
        for (kind, since, expected) in [(4_u16, 0, true), (4, now() + 1000, false), (2, 0, false)] {
            fs::write(&path, [&b"\x7fELF"[..], &[0; 12], &kind.to_ne_bytes()].concat()).unwrap();
            assert_eq!(is_core_file(&path, since), expected);
        }
        assert!(!is_core_file(folder.path(), 0));
    }
}
