//! What a daemon's ad says of its age and of its process's use of the machine, as in `MonitorSelfCPUUsage`.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use eyrie_classad::AdBuilder;
use eyrie_host::{Instant, now, process};
use eyrie_meter::CpuActivity;
use parking_lot::Mutex;

use crate::fd_budget::FD_BUDGET;

/// "Recent" in an attribute's name means the last one to two of these.
const RECENT_WINDOW: Duration = Duration::from_secs(120);

pub(crate) struct SelfMonitor {
    pub(crate) start_time: i64,
    reconfig_time: AtomicI64,
    first: CpuSample,
    windows: Mutex<RecentWindows>,
}

/// The samples at which the last two windows began.
struct RecentWindows {
    previous: CpuSample,
    current: CpuSample,
}

#[derive(Clone, Copy)]
struct CpuSample {
    taken: Instant,
    user_seconds: f64,
    system_seconds: f64,
}

impl SelfMonitor {
    pub(crate) fn new() -> Self {
        let start_time = now();
        let first = CpuSample::take();
        let windows = Mutex::new(RecentWindows { previous: first, current: first });
        Self { start_time, reconfig_time: start_time.into(), first, windows }
    }

    pub(crate) fn note_reconfig(&self) {
        self.reconfig_time.store(now(), Relaxed);
    }

    pub(crate) fn describe(&self, ad: &mut AdBuilder, security_sessions: usize) {
        let now = now();
        let latest = CpuSample::take();
        let recent = self.start_of_recent(latest);
        let cores = process::cores() as f64;
        let status = process::read_proc("/proc/self/status");
        let kilobytes = |name| {
            let figure = status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
            figure.and_then(|digits| digits.parse::<i64>().ok()).unwrap_or(0)
        };
        ad.set("MyCurrentTime", now)
            .set("DaemonStartTime", self.start_time)
            .set("DaemonLastReconfigTime", self.reconfig_time.load(Relaxed))
            .set("DaemonCoreDutyCycle", latest.busy_cores_since(self.first) / cores)
            .set("RecentDaemonCoreDutyCycle", latest.busy_cores_since(recent) / cores)
            .set("MonitorSelfTime", now)
            .set("MonitorSelfAge", now - self.start_time)
            .set("MonitorSelfCPUUsage", 100.0 * latest.busy_cores_since(recent))
            .set("MonitorSelfUserCpuTime", latest.user_seconds as i64)
            .set("MonitorSelfSysCpuTime", latest.system_seconds as i64)
            .set("MonitorSelfImageSize", kilobytes("VmSize:"))
            .set("MonitorSelfResidentSetSize", kilobytes("VmRSS:"))
            .set("MonitorSelfRegisteredSocketCount", FD_BUDGET.connections() as i64)
            .set("MonitorSelfSecuritySessions", security_sessions as i64);
        describe_activities(ad, latest.total_seconds());
    }

    fn start_of_recent(&self, latest: CpuSample) -> CpuSample {
        let mut windows = self.windows.lock();
        if latest.taken - windows.current.taken >= RECENT_WINDOW {
            *windows = RecentWindows { previous: windows.current, current: latest };
        }
        windows.previous
    }
}

/// Sets `EyrieCpuUpdates` and its kin, which say where the process's CPU time went.
fn describe_activities(ad: &mut AdBuilder, total_seconds: f64) {
    // The figures are to the microsecond, since all that a small pool asks of its broker can take under a millisecond.
    let rounded = |seconds: f64| (seconds * 1e6).round() / 1e6;
    let mut other = total_seconds;
    for activity in CpuActivity::ALL {
        let seconds = activity.total().as_secs_f64();
        ad.set(&format!("EyrieCpu{activity:?}"), rounded(seconds));
        other -= seconds;
    }
    ad.set("EyrieCpuOther", rounded(other.max(0.0))).set("EyrieCpuTotal", rounded(total_seconds));
}

impl CpuSample {
    fn take() -> Self {
        let used = process::cpu_times();
        Self { taken: Instant::now(), user_seconds: used.user.as_secs_f64(), system_seconds: used.system.as_secs_f64() }
    }

    fn total_seconds(self) -> f64 {
        self.user_seconds + self.system_seconds
    }

    /// How many cores the process has kept busy on average.
    fn busy_cores_since(self, earlier: Self) -> f64 {
        (self.total_seconds() - earlier.total_seconds()) / (self.taken - earlier.taken).as_secs_f64().max(1.0)
    }
}
