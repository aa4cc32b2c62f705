//! The attributes of the host that change as it runs, such as its load, the time of day and the owner's last keystroke.

use std::sync::Arc;

use eyrie_classad::AdBuilder;
use eyrie_daemon::Daemon;
use eyrie_exec::{IsolationMethod, Launcher};
use eyrie_host::now;
use parking_lot::Mutex;

use crate::host_facts;
use crate::keyboard::ConsoleActivity;
use crate::lifetime::LifetimeDeadlines;
use crate::plugins::SharedPlugins;
use crate::settings::StartdSettings;
use crate::shared_machine::SharedMachine;

pub(crate) struct HostMonitor {
    pub(crate) daemon: Arc<Daemon>,
    pub(crate) machine: Arc<SharedMachine>,
    pub(crate) launcher: Launcher,
    pub(crate) plugins: SharedPlugins,
    pub(crate) has_cgroups: bool,
    pub(crate) console: Mutex<ConsoleActivity>,
}

impl HostMonitor {
    /// Reads the host anew, and gives the result to the slots.
    pub(crate) fn refresh(&self) {
        let settings = self.machine.settings();
        let mut ad = self.daemon.describe();
        let clock = eyrie_host::local_time();
        ad.set("ClockMin", i64::from(clock.hour()) * 60 + i64::from(clock.minute()));
        ad.set("ClockDay", i64::from(clock.weekday().to_sunday_zero_offset()));
        self.describe_lifetime(&settings, &mut ad);
        ad.set("HasFileTransferPluginMethods", self.plugins.read().methods());
        self.describe_confinement(&settings, &mut ad);

        let last_input = self.console.lock().last_input(&settings.keyboard, now());
        let load = host_facts::load_average();
        self.machine.update(|machine| {
            machine.last_input = last_input;
            machine.describe_host(ad, load);
        });
    }

    fn describe_lifetime(&self, settings: &StartdSettings, ad: &mut AdBuilder) {
        let deadlines = LifetimeDeadlines::of(settings, self.daemon.start_time());
        let ends = deadlines.iter().map(|deadlines| deadlines.die).chain(settings.death_time);
        ad.set("TimeToLive", ends.min().map_or(i32::MAX.into(), |end| end.saturating_sub(now()).max(0)));
        if let Some(deadlines) = deadlines {
            ad.set("GLIDEIN_ToRetire", deadlines.retire).set("GLIDEIN_ToDie", deadlines.die);
        }
    }

    fn describe_confinement(&self, settings: &StartdSettings, ad: &mut AdBuilder) {
        let method = settings.starter.program.isolation.as_ref().and(self.launcher.abilities().isolation_method());
        let method_name = match method {
            Some(IsolationMethod::Namespaces) => "namespaces",
            Some(IsolationMethod::Landlock) => "landlock",
            None => "none",
        };
        ad.set("EyrieHasCgroups", self.has_cgroups).set("EyrieIsolation", method_name);
        ad.set("EyrieHidesKeys", self.launcher.has_mounts() || method.is_some());
    }
}
