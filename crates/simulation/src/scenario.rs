//! What a seed stands for: the pool's machines, what its users do, and what goes wrong.

use std::time::Duration;

use fastrand::Rng;

/// Users act and faults begin within this time from the start.
const BUSY_SECONDS: u64 = 150;
/// A crash may wait at least this long for its step.
const WAIT_FOR_STEP: Duration = Duration::from_secs(10);
/// How long a job may run on without a word from its schedd. Many faults last more than twice as long.
pub(crate) const LEASE: Duration = Duration::from_secs(40);
pub(crate) const USERS: [&str; 2] = ["alice", "bob"];
/// The memory that a worker has for each of its CPUs.
pub(crate) const MIB_PER_CPU: u32 = 1024;

#[derive(Clone, Debug)]
pub(crate) struct Scenario {
    pub(crate) seed: u64,
    pub(crate) workers: Vec<WorkerPlan>,
    /// Whether the negotiator has a machine of its own, and so downloads the pool from the collector.
    pub(crate) is_negotiator_apart: bool,
    pub(crate) updates_by_udp: bool,
    /// The size of the concurrency limit `license`.
    pub(crate) licenses: u32,
    pub(crate) actions: Vec<(Duration, UserAction)>,
    pub(crate) faults: Vec<(Duration, Fault)>,
    /// When the faults are over, and the pool must begin to drain.
    pub(crate) calm: Duration,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct WorkerPlan {
    pub(crate) cpus: u32,
    /// Otherwise it has a static slot for each CPU.
    pub(crate) is_partitionable: bool,
    /// Whether it is behind a firewall, and is reached through CCB.
    pub(crate) is_hidden: bool,
}

/// Names one machine of the pool.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum MachineRole {
    /// The collector and its broker, and the negotiator unless that is apart.
    Manager,
    Negotiator,
    Schedd,
    Worker(usize),
    /// Where the users run their tools. It never crashes.
    Login,
}

/// An action on one job is aimed at whichever job is known by then.
#[derive(Clone, Copy, Debug)]
pub(crate) enum UserAction {
    Submit(ClusterPlan),
    Edit,
    /// Holds a job, and releases it after this long.
    Hold(Duration),
    Remove,
}

/// The jobs of one submit file.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ClusterPlan {
    pub(crate) user: &'static str,
    pub(crate) jobs: u32,
    pub(crate) cpus: u32,
    pub(crate) seconds: u64,
    pub(crate) exit_code: u8,
    pub(crate) needs_license: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Fault {
    /// The machine's process dies now, or else at one of its later steps. A step is a write to the disk or the network.
    Crash {
        machine: MachineRole,
        kind: CrashKind,
        after_steps: Option<u64>,
        downtime: Duration,
    },
    /// The machine's daemons stop in good order, and start again.
    Restart {
        machine: MachineRole,
        downtime: Duration,
    },
    /// Nothing passes between the machine and one other, or all others.
    Partition {
        machine: MachineRole,
        from: Option<MachineRole>,
        lasts: Duration,
    },
    /// Everywhere, some messages come late, and some are lost.
    BadNetwork {
        lasts: Duration,
    },
    FullDisk {
        machine: MachineRole,
        lasts: Duration,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum CrashKind {
    /// The kernel closes the process's connections, and refuses new ones.
    Process,
    /// The machine falls silent.
    Machine,
}

impl Scenario {
    pub(crate) fn from_seed(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut scenario = Self {
            seed,
            workers: (0..rng.usize(2..=3)).map(|_| WorkerPlan::random(&mut rng)).collect(),
            is_negotiator_apart: rng.u8(..4) == 0,
            updates_by_udp: rng.u8(..4) == 0,
            licenses: rng.u32(1..=2),
            actions: Vec::new(),
            faults: Vec::new(),
            calm: Duration::ZERO,
        };
        // The first worker can run any job.
        scenario.workers[0].is_partitionable = true;
        scenario.add_actions(&mut rng);
        for _ in 0..rng.u8(2..=8) {
            scenario.add_fault(&mut rng);
        }
        scenario
    }

    /// One short job on one worker, with no fault.
    pub(crate) fn one_job() -> Self {
        Self {
            seed: 0,
            workers: vec![WorkerPlan { cpus: 1, is_partitionable: true, is_hidden: false }],
            is_negotiator_apart: false,
            updates_by_udp: false,
            licenses: 1,
            actions: vec![(Duration::from_secs(2), UserAction::Submit(ClusterPlan::SHORT_JOB))],
            faults: Vec::new(),
            calm: Duration::from_secs(15),
        }
    }

    /// The machines that run daemons.
    pub(crate) fn servers(&self) -> Vec<MachineRole> {
        let mut servers = vec![MachineRole::Manager, MachineRole::Schedd];
        servers.extend(self.is_negotiator_apart.then_some(MachineRole::Negotiator));
        servers.extend((0..self.workers.len()).map(MachineRole::Worker));
        servers
    }

    fn add_actions(&mut self, rng: &mut Rng) {
        self.actions.push((seconds(rng, 1, 10), UserAction::Submit(ClusterPlan::random(rng))));
        for _ in 0..rng.u8(1..=3) {
            self.actions.push((seconds(rng, 1, BUSY_SECONDS / 2), UserAction::Submit(ClusterPlan::random(rng))));
        }
        for _ in 0..rng.u8(..=6) {
            let action = match rng.u8(..5) {
                0 | 1 => UserAction::Edit,
                2 => UserAction::Hold(Duration::ZERO),
                3 => UserAction::Hold(seconds(rng, 0, 60)),
                _ => UserAction::Remove,
            };
            self.actions.push((seconds(rng, 5, BUSY_SECONDS), action));
        }
    }

    fn add_fault(&mut self, rng: &mut Rng) {
        // Half of the faults begin just before a user's action, since that is when most happens.
        let begins = match rng.bool() {
            true => self.actions[rng.usize(..self.actions.len())].0.saturating_sub(seconds(rng, 0, 1)),
            false => seconds(rng, 0, BUSY_SECONDS),
        };
        let lasts = if rng.bool() { seconds(rng, 0, 15) } else { seconds(rng, 15, 140) };
        let machine = self.random_server(rng);
        let fault = match rng.u8(..10) {
            0..=3 => Fault::Crash {
                machine,
                kind: if rng.u8(..3) == 0 { CrashKind::Machine } else { CrashKind::Process },
                after_steps: (rng.u8(..5) > 0).then(|| rng.u64(..100)),
                downtime: lasts,
            },
            4 => Fault::Restart { machine, downtime: lasts },
            5 => Fault::Partition { machine, from: None, lasts },
            6 => Fault::Partition { machine, from: Some(self.random_server(rng)), lasts },
            7 => Fault::BadNetwork { lasts },
            _ => Fault::FullDisk { machine, lasts },
        };
        self.faults.push((begins, fault));
        self.calm = self.calm.max(begins + lasts + WAIT_FOR_STEP);
    }

    /// The schedd has the most to lose, and so is chosen most often.
    fn random_server(&self, rng: &mut Rng) -> MachineRole {
        let servers = self.servers();
        if rng.u8(..3) == 0 { MachineRole::Schedd } else { servers[rng.usize(..servers.len())] }
    }
}

impl WorkerPlan {
    fn random(rng: &mut Rng) -> Self {
        Self { cpus: rng.u32(2..=3), is_partitionable: rng.bool(), is_hidden: rng.u8(..4) == 0 }
    }
}

impl ClusterPlan {
    pub(crate) const SHORT_JOB: Self =
        Self { user: USERS[0], jobs: 1, cpus: 1, seconds: 2, exit_code: 0, needs_license: false };

    fn random(rng: &mut Rng) -> Self {
        // A long job outlasts its lease several times over, so that a run that fails to stop is noticed.
        let is_long = rng.u8(..3) == 0;
        Self {
            user: USERS[rng.usize(..USERS.len())],
            jobs: if is_long { rng.u32(1..=2) } else { rng.u32(1..=4) },
            cpus: if rng.u8(..4) == 0 { 2 } else { 1 },
            seconds: if is_long { rng.u64(100..=180) } else { rng.u64(..=20) },
            exit_code: rng.u8(..3),
            needs_license: rng.u8(..3) == 0,
        }
    }
}

/// A random time in a range of seconds, to the millisecond.
fn seconds(rng: &mut Rng, least: u64, most: u64) -> Duration {
    Duration::from_millis(rng.u64(least * 1000..=most * 1000))
}
