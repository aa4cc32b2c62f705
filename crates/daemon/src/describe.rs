//! What every daemon says about itself in its ad.

use std::time::Duration;

use eyrie_classad::AdBuilder;
use eyrie_host::{Instant, now, process};
use eyrie_wire::{PLATFORM, VERSION};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::{CpuActivity, Daemon};

/// "Recent" is the last one to two of these.
const WINDOW: Duration = Duration::from_secs(120);

type Addendum = Box<dyn Fn(&mut AdBuilder) + Send>;

pub(crate) struct SelfMonitor {
    started: i64,
    reconfigured: watch::Sender<i64>,
    addendum: Mutex<Option<Addendum>>,
    first: Sample,
    recent: Mutex<[Sample; 2]>,
}

#[derive(Clone, Copy)]
struct Sample {
    at: Instant,
    user: f64,
    system: f64,
}

impl Daemon {
    /// The attributes that every daemon's ad has. The `MonitorSelf` figures are those of the whole process.
    pub fn describe(&self) -> AdBuilder {
        let general = self.general();
        let monitor = &self.monitor;
        let now = now();
        let (latest, recent) = monitor.sample();
        let cores = process::cores() as f64;
        let status = process::read_proc("/proc/self/status");
        let kilobytes = |name| {
            let figure = status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
            figure.and_then(|digits| digits.parse::<i64>().ok()).unwrap_or(0)
        };
        let mut ad = general.attributes.edit();
        ad.set("Machine", general.network.hostname.as_str())
            .set("MyAddress", self.address().to_string())
            .set("CondorVersion", VERSION)
            .set("CondorPlatform", PLATFORM)
            .set("EyrieVersion", env!("CARGO_PKG_VERSION"))
            .set("MyCurrentTime", now)
            .set("DaemonStartTime", monitor.started)
            .set("DaemonLastReconfigTime", *monitor.reconfigured.borrow())
            .set("DaemonCoreDutyCycle", latest.cores_since(monitor.first) / cores)
            .set("RecentDaemonCoreDutyCycle", latest.cores_since(recent) / cores)
            .set("MonitorSelfTime", now)
            .set("MonitorSelfAge", now - monitor.started)
            .set("MonitorSelfCPUUsage", 100.0 * latest.cores_since(recent))
            .set("MonitorSelfUserCpuTime", latest.user as i64)
            .set("MonitorSelfSysCpuTime", latest.system as i64)
            .set("MonitorSelfImageSize", kilobytes("VmSize:"))
            .set("MonitorSelfResidentSetSize", kilobytes("VmRSS:"))
            .set("MonitorSelfRegisteredSocketCount", crate::fd_budget::FD_BUDGET.connections() as i64)
            .set("MonitorSelfSecuritySessions", self.security().session_count() as i64);
        describe_cpu(&mut ad, latest.user + latest.system);
        if let Some(add) = &*monitor.addendum.lock() {
            add(&mut ad);
        }
        ad
    }

    /// Lets a second role that lives in this daemon add to its ad.
    pub fn describe_also(&self, add: impl Fn(&mut AdBuilder) + Send + 'static) {
        *self.monitor.addendum.lock() = Some(Box::new(add));
    }

    pub fn start_time(&self) -> i64 {
        self.monitor.started
    }

    pub fn hostname(&self) -> String {
        self.general().network.hostname.clone()
    }

    /// The `Name` for its ad, given the value of a knob such as `MASTER_NAME`.
    pub fn name(&self, configured: Option<&str>) -> String {
        let general = self.general();
        let host = &general.network.hostname;
        let is_host = |name: &str| {
            [host.as_str(), host.split('.').next().unwrap_or(host)].iter().any(|own| own.eq_ignore_ascii_case(name))
        };
        match configured {
            None => general.default_name.clone(),
            Some(name) if name.contains('@') => name.into(),
            Some(name) if is_host(name) => host.clone(),
            Some(name) => format!("{name}@{host}"),
        }
    }
}

fn describe_cpu(ad: &mut AdBuilder, total: f64) {
    // Microseconds, since all that a small pool asks of its broker can take less than a millisecond.
    let rounded = |seconds: f64| (seconds * 1e6).round() / 1e6;
    let mut other = total;
    for activity in CpuActivity::ALL {
        let seconds = activity.total().as_secs_f64();
        ad.set(&format!("EyrieCpu{activity:?}"), rounded(seconds));
        other -= seconds;
    }
    ad.set("EyrieCpuOther", rounded(other.max(0.0))).set("EyrieCpuTotal", rounded(total));
}

impl SelfMonitor {
    pub(crate) fn new() -> Self {
        let started = now();
        let first = Sample::take();
        let reconfigured = watch::Sender::new(started);
        let addendum = Mutex::default();
        Self { started, reconfigured, addendum, first, recent: Mutex::new([first; 2]) }
    }

    pub(crate) fn reconfigured(&self) {
        self.reconfigured.send_replace(now());
    }

    /// Changes whenever new settings are in force.
    pub(crate) fn reconfigurations(&self) -> watch::Receiver<i64> {
        self.reconfigured.subscribe()
    }

    /// The present sample, and the one at which "recent" begins.
    fn sample(&self) -> (Sample, Sample) {
        let latest = Sample::take();
        let mut recent = self.recent.lock();
        if latest.at - recent[1].at >= WINDOW {
            *recent = [recent[1], latest];
        }
        (latest, recent[0])
    }
}

impl Sample {
    fn take() -> Self {
        let used = process::cpu_times();
        Self { at: Instant::now(), user: used.user.as_secs_f64(), system: used.system.as_secs_f64() }
    }

    fn cores_since(self, earlier: Self) -> f64 {
        (self.user + self.system - earlier.user - earlier.system) / (self.at - earlier.at).as_secs_f64().max(1.0)
    }
}
