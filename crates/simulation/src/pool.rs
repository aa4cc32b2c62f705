//! Plays a scenario: the pool's one clock, and the loop that picks what happens next.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use eyrie_config::ConfigSource;
use fastrand::Rng;
use parking_lot::Mutex;

use crate::daemons::{DaemonProcess, FOLDERS, config_text};
use crate::lifeline::Lifeline;
use crate::machine::{PoolMachine, ip_of};
use crate::network::Network;
use crate::process::{ProcessHandle, TURN, VirtualProcess};
use crate::record::PoolRecord;
use crate::scenario::{Fault, MachineRole, Scenario};
use crate::trace::Trace;
use crate::users::PoolUsers;

/// How long the pool may take to drain once the faults are over.
pub(crate) const DRAIN_LIMIT: Duration = Duration::from_secs(3600);
/// How soon a daemon that has exited by itself is started again.
const RESTART_DELAY: Duration = Duration::from_secs(10);

pub(crate) struct SimulatedPool {
    scenario: Arc<Scenario>,
    now: Duration,
    rng: Rng,
    trace: Trace,
    network: Arc<Mutex<Network>>,
    record: Arc<Mutex<PoolRecord>>,
    members: Vec<PoolMember>,
    /// By time, and then in the order in which they were planned.
    agenda: BTreeMap<(Duration, usize), PlannedEvent>,
    planned: usize,
}

/// A machine, and what runs on it now.
struct PoolMember {
    machine: Arc<PoolMachine>,
    source: ConfigSource,
    process: Option<VirtualProcess>,
    /// How long the machine stays down after the coming end of its process.
    downtime: Option<Duration>,
}

enum PlannedEvent {
    Start(MachineRole),
    Fault(Fault),
    /// Crashes that are still waiting for their step are called off.
    Calm,
}

/// Where the next thing to happen comes from.
#[derive(Clone, Copy)]
enum EventSource {
    Agenda,
    Network,
    /// The timers of the member with this index.
    Timers(usize),
}

impl SimulatedPool {
    /// The machines keep their files under `root`.
    pub(crate) fn new(scenario: Scenario, root: &Path, trace: Trace) -> Self {
        // The scenario was drawn from the seed itself.
        let mut rng = Rng::with_seed(!scenario.seed);
        let roles = scenario.servers().into_iter().chain([MachineRole::Login]);
        let members = Vec::from_iter(roles.map(|role| PoolMember::new(&scenario, PoolMachine::new(role, root))));
        let hidden = scenario.workers.iter().enumerate().filter(|(_, worker)| worker.is_hidden);
        let firewalled = hidden.map(|(number, _)| ip_of(MachineRole::Worker(number))).collect();
        let mut pool = Self {
            now: Duration::ZERO,
            network: Arc::new(Mutex::new(Network::new(rng.fork(), trace.clone(), firewalled))),
            record: Arc::default(),
            agenda: BTreeMap::new(),
            planned: 0,
            scenario: Arc::new(scenario),
            rng,
            trace,
            members,
        };
        for index in 0..pool.members.len() {
            pool.plan(Duration::ZERO, PlannedEvent::Start(pool.members[index].machine.role));
        }
        for (time, fault) in pool.scenario.faults.clone() {
            pool.plan(time, PlannedEvent::Fault(fault));
        }
        pool.plan(pool.scenario.calm, PlannedEvent::Calm);
        pool
    }

    /// Runs until the pool has drained or has had its time for that, or until `must_stop`.
    pub(crate) fn run(&mut self, must_stop: impl Fn() -> bool) {
        let deadline = self.scenario.calm + DRAIN_LIMIT;
        while self.now < deadline && self.record.lock().history.is_none() && !must_stop() {
            let (time, source) = self.next_event();
            self.now = self.now.max(time);
            match source {
                EventSource::Agenda => self.follow_agenda(),
                EventSource::Network => self.deliver(),
                EventSource::Timers(index) => self.members[index].run_timers(self.now),
            }
            self.now += TURN;
            self.bury_dead_processes();
        }
    }

    pub(crate) fn now(&self) -> Duration {
        self.now
    }

    /// How many steps the present process of a machine has taken.
    pub(crate) fn steps_of(&self, role: MachineRole) -> u64 {
        self.members[self.index_of(role)].process.as_ref().map_or(0, |process| process.handle.lifeline.steps())
    }

    /// Takes the record as it is now. Programs that still run have no end in it.
    pub(crate) fn finish(self) -> PoolRecord {
        let mut record = self.record.lock();
        let runs = record.runs.clone();
        std::mem::replace(&mut record, PoolRecord { runs, ..PoolRecord::default() })
    }

    fn next_event(&self) -> (Duration, EventSource) {
        let planned = self.agenda.first_key_value().map(|((time, _), _)| (*time, EventSource::Agenda));
        let arrival = self.network.lock().next_arrival().map(|time| (time, EventSource::Network));
        let turns = self.members.iter().enumerate().filter_map(|(index, member)| {
            member.process.as_ref().map(|process| (process.next_turn, EventSource::Timers(index)))
        });
        planned.into_iter().chain(arrival).chain(turns).min_by_key(|(time, _)| *time).expect("the users' process runs")
    }

    fn deliver(&mut self) {
        let now = self.now;
        let Some(delivery) = self.network.lock().take_arrival(now) else { return };
        let member = self.members.iter_mut().find(|member| member.machine.ip == delivery.to);
        let deliver = || self.network.lock().deliver(delivery, now);
        match member.and_then(|member| member.process.as_mut()) {
            Some(process) => process.run(now, deliver),
            None => deliver(),
        }
    }

    fn follow_agenda(&mut self) {
        match self.agenda.pop_first().expect("the agenda was just seen to have an event").1 {
            PlannedEvent::Start(role) => self.start(role),
            PlannedEvent::Fault(fault) => self.inject(fault),
            PlannedEvent::Calm => {
                self.trace.event(self.now, format_args!("the faults are over"));
                for process in self.members.iter().filter_map(|member| member.process.as_ref()) {
                    process.handle.lifeline.cancel_crash();
                }
            }
        }
    }

    fn start(&mut self, role: MachineRole) {
        let index = self.index_of(role);
        let machines = self.members.iter().map(|member| member.machine.clone()).collect();
        let PoolMember { machine, source, .. } = &self.members[index];
        self.trace.event(self.now, format_args!("{} starts", machine.name));
        self.network.lock().switch_on(machine.ip);
        let begin = || Lifeline::begin(machine.clone(), self.network.clone(), self.trace.clone(), self.now);
        let mut process = VirtualProcess::new(begin, machines, self.rng.fork());
        let handle = process.handle.clone();
        let scenario = self.scenario.clone();
        let record = self.record.clone();
        process.run(self.now, || match role {
            MachineRole::Login => drop(tokio::spawn(PoolUsers::new(handle.lifeline, source, record).run(scenario))),
            _ => drop(tokio::spawn(DaemonProcess { scenario, source: source.clone(), process: handle, record }.run())),
        });
        self.members[index].process = Some(process);
    }

    fn inject(&mut self, fault: Fault) {
        let now = self.now;
        self.trace.event(now, format_args!("{fault:?}"));
        match fault {
            Fault::Crash { machine, kind, after_steps, downtime } => {
                self.bring_down(machine, downtime, |process| match after_steps {
                    Some(steps) => process.lifeline.crash_after(steps, kind),
                    None => process.lifeline.crash(kind),
                });
            }
            Fault::Restart { machine, downtime } => {
                self.bring_down(machine, downtime, |process| process.stop.notify_one())
            }
            Fault::Partition { machine, from, lasts } => {
                let others = self.members.iter().map(|member| member.machine.role);
                for other in others.filter(|other| from.is_none_or(|from| from == *other)) {
                    self.network.lock().partition([ip_of(machine), ip_of(other)], now + lasts);
                }
            }
            Fault::BadNetwork { lasts } => self.network.lock().spoil(now + lasts),
            Fault::FullDisk { machine, lasts } => self.members[self.index_of(machine)].machine.fill_disk(now + lasts),
        }
    }

    /// A machine that is down already is left alone.
    fn bring_down(&mut self, role: MachineRole, downtime: Duration, how: impl FnOnce(&ProcessHandle)) {
        let index = self.index_of(role);
        let member = &mut self.members[index];
        if let Some(process) = &mut member.process {
            member.downtime = Some(downtime);
            let handle = process.handle.clone();
            process.run(self.now, || how(&handle));
        }
    }

    /// Drops the tasks of each process that has ended, and plans its next start.
    fn bury_dead_processes(&mut self) {
        for index in 0..self.members.len() {
            let member = &mut self.members[index];
            if member.process.take_if(|process| !process.handle.lifeline.is_alive()).is_some() {
                let role = member.machine.role;
                let back = match member.downtime.take() {
                    Some(downtime) => self.scenario.calm.min(self.now + downtime),
                    None => self.now + RESTART_DELAY,
                };
                self.plan(back, PlannedEvent::Start(role));
            }
        }
    }

    fn plan(&mut self, time: Duration, event: PlannedEvent) {
        self.planned += 1;
        self.agenda.insert((time, self.planned), event);
    }

    fn index_of(&self, role: MachineRole) -> usize {
        self.members.iter().position(|member| member.machine.role == role).expect("the scenario has this machine")
    }
}

impl PoolMember {
    fn new(scenario: &Scenario, machine: PoolMachine) -> Self {
        for folder in FOLDERS {
            std::fs::create_dir_all(machine.folder.join(folder)).expect("the simulation's folder is new");
        }
        let source = ConfigSource::text(&config_text(scenario, &machine));
        Self { machine: Arc::new(machine), source, process: None, downtime: None }
    }

    fn run_timers(&mut self, now: Duration) {
        if let Some(process) = &mut self.process {
            process.run_timers(now);
        }
    }
}
