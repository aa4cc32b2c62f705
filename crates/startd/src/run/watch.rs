//! A running program: passing on orders, measuring it, and holding it to its slot's limits.

use std::process::ExitStatus;
use std::time::Duration;

use eyrie_daemon::now;
use rustix::process::Signal;
use tokio::time::{Instant, sleep_until};

use super::{Site, describe_exit};
use crate::order::{Cause, Order, code};
use crate::process::Process;
use crate::process::tree::{self, Usage};
use crate::scratch::{self, Size};
use crate::{acting_as, host};

const MEMORY: i64 = 102;
const DISK: i64 = 104;
/// With less than this many KiB free, a job that has more than its share of the disk is stopped.
const NEARLY_FULL: i64 = 64 << 10;
const FULL: i64 = 1 << 10;

/// What has been measured so far.
struct Meter {
    began: Instant,
    /// The greatest of each figure.
    peak: Usage,
    disk: Size,
    /// A large folder is measured less often.
    next_walk: Instant,
    /// When the CPU time was last read, and what it was.
    latest: (Instant, f64),
    cores: f64,
    greedy_since: Option<Instant>,
}

impl Site<'_> {
    /// Gives how the program ended, and why if it was made to.
    pub(super) async fn watch(&self, mut process: Process) -> (ExitStatus, Option<Cause>) {
        let (began, mut orders, mut obeyed) = (Instant::now(), self.run.orders.subscribe(), Order::Run);
        let (peak, disk, cores, greedy_since) = Default::default();
        let mut meter = Meter { began, peak, disk, next_walk: began, latest: (began, 0.0), cores, greedy_since };
        let pid = process.pid().map_or(0, |pid| pid.as_raw_pid().into());
        self.run.usage.send_modify(|ad| {
            *ad = ad.edit().set("JobState", "Running").set("JobPid", pid).set("JobStartDate", now()).build()
        });
        // The first look is early, so that a short job has a size too.
        let (mut due, mut overrun) = (began + Duration::from_secs(1), None);
        orders.mark_changed();
        loop {
            tokio::select! {
                biased;
                () = process.exited() => break,
                Ok(()) = orders.changed() => {
                    let order = orders.borrow_and_update().clone();
                    self.obey(&process, &std::mem::replace(&mut obeyed, order.clone()), &order);
                }
                () = sleep_until(due), if overrun.is_none() => {
                    overrun = Box::pin(self.measure(&process, &mut meter)).await;
                    overrun.iter().for_each(|_| process.signal_all(Signal::KILL));
                    due = Instant::now() + self.run.settings.polling_interval;
                }
            }
        }
        let ended = process.wait().await;
        meter.note(ended.usage);
        meter.next_walk = began;
        let overrun = overrun.or(self.out_of_memory()).or(self.measure_disk(&mut meter).await);
        self.publish(&meter, 0);
        self.run.usage.send_modify(|ad| {
            let mut ended_ad = ad.edit();
            describe_exit(ended.status, ended_ad.set("JobDuration", began.elapsed().as_secs_f64()));
            *ad = ended_ad.build();
        });
        (ended.status, overrun.or(obeyed.cause().cloned()))
    }

    fn obey(&self, process: &Process, old: &Order, order: &Order) {
        if (*old == Order::Suspend) != (*order == Order::Suspend) {
            let (signal, state) =
                if *order == Order::Suspend { (Signal::STOP, "Suspended") } else { (Signal::CONT, "Running") };
            process.signal_all(signal);
            self.run.usage.send_modify(|ad| *ad = ad.edit().set("JobState", state).build());
            drop(self.shadow.report_usage(self.run.usage.borrow().clone()));
        }
        match order {
            Order::Vacate(_) => process.signal(self.soft_kill()),
            Order::Kill(_) => process.signal_all(Signal::KILL),
            Order::Run | Order::Suspend => {}
        }
    }

    fn soft_kill(&self) -> Signal {
        let by_name =
            || Some(self.job.string("KillSig")?.to_uppercase().parse::<nix::sys::signal::Signal>().ok()? as i32);
        let number = self.job.int("KillSig").and_then(|number| number.try_into().ok()).or_else(by_name);
        number.and_then(Signal::from_named_raw).unwrap_or(Signal::TERM)
    }

    /// Gives the limit that the job has gone over.
    async fn measure(&self, process: &Process, meter: &mut Meter) -> Option<Cause> {
        let (pid, jobs, assets) = (process.pid()?, &self.run.settings.jobs.program, &self.run.assets);
        let limit = Some(assets.memory() * 1024).filter(|_| jobs.limits_memory && self.cgroup.is_none());
        let look = move || {
            let (family, mut sum) = (tree::family(pid), Usage::default());
            for one in family.iter().map(|pid| tree::usage(*pid)) {
                (sum.user, sum.system, sum.processes) =
                    (sum.user + one.user, sum.system + one.system, sum.processes + one.processes);
                (sum.image, sum.resident) = (sum.image + one.image, sum.resident + one.resident);
            }
            // The sum counts shared pages again and again.
            (
                sum,
                limit
                    .filter(|limit| sum.resident > *limit)
                    .map(|_| tree::own_memory(&family))
                    .filter(|own| Some(*own) > limit),
            )
        };
        let (usage, too_much) = tokio::task::spawn_blocking(look).await.ok()?;
        meter.note(usage);
        let disk = self.measure_disk(meter).await;
        self.publish(meter, usage.processes);

        let is_greedy = self.cgroup.is_none() && meter.cores > assets.cpus() as f64 * jobs.cpu_factor;
        meter.greedy_since = is_greedy.then(|| meter.greedy_since.unwrap_or(meter.latest.0));
        let cpu =
            meter.greedy_since.zip(jobs.cpu_overrun).filter(|(since, allowed)| since.elapsed() >= *allowed).map(|_| {
                let text = format!(
                    "The job keeps using {:.1} cores, and its slot has {}; raise request_cpus",
                    meter.cores,
                    assets.cpus()
                );
                Cause::new(code::OVERRUN, text)
            });
        too_much
            .map(|used| self.memory_overrun(&format!("has used {} MB", used / 1024)))
            .or(self.out_of_memory())
            .or(disk)
            .or(cpu)
    }

    async fn measure_disk(&self, meter: &mut Meter) -> Option<Cause> {
        let (folder, began) = (self.folder.clone(), Instant::now());
        if began < meter.next_walk {
            return None;
        }
        let (size, free) =
            acting_as(&self.account, move || Ok((scratch::measure(&folder), host::free_disk(&folder)))).await.ok()?;
        meter.next_walk = began + began.elapsed() * 50;
        meter.disk = Size { kibibytes: size.kibibytes.max(meter.disk.kibibytes), ..size };
        let (used, own) = (size.kibibytes, self.run.assets.disk());
        let text = format!("The job has used {used} KiB of disk, and its slot has {own}; raise request_disk");
        // A slot may have the whole disk, and so never quite reach its share.
        let has_filled_it = free < NEARLY_FULL && used > own || free < FULL && used > own - own / 10;
        (has_filled_it || self.run.settings.jobs.limits_disk && used > own)
            .then(|| Cause::new(code::OVERRUN, text).with(DISK))
    }

    fn out_of_memory(&self) -> Option<Cause> {
        self.cgroup.as_ref().filter(|cgroup| cgroup.has_run_out()).map(|_| self.memory_overrun("has run out of memory"))
    }

    fn memory_overrun(&self, what: &str) -> Cause {
        let text =
            format!("The job {what}, and its slot has {} MB of memory; raise request_memory", self.run.assets.memory());
        Cause::new(code::OVERRUN, text).with(MEMORY)
    }

    fn publish(&self, meter: &Meter, processes: i64) {
        let Meter { peak, disk, began, .. } = meter;
        self.run.usage.send_modify(|old| {
            let mut ad = old.edit();
            ad.set("RemoteUserCpu", peak.user).set("RemoteSysCpu", peak.system).set("NumPids", processes);
            ad.set("CpusUsage", (peak.user + peak.system) / began.elapsed().as_secs_f64().max(1.0));
            ad.set("ImageSize", peak.image).set("ResidentSetSize", peak.resident);
            ad.set_text("MemoryUsage", "((ResidentSetSize + 1023) / 1024)");
            *old = ad.set("DiskUsage", disk.kibibytes).set("ScratchDirFileCount", disk.files).build();
        });
    }
}

impl Meter {
    fn note(&mut self, usage: Usage) {
        let Self { peak, latest, .. } = self;
        (peak.user, peak.system) = (peak.user.max(usage.user), peak.system.max(usage.system));
        (peak.image, peak.resident) = (peak.image.max(usage.image), peak.resident.max(usage.resident));
        let (then, before) = std::mem::replace(latest, (Instant::now(), peak.user + peak.system));
        self.cores = (latest.1 - before) / then.elapsed().as_secs_f64().max(0.001);
    }
}
