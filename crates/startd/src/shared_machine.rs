//! The lock around the [`Machine`], through which every task of the startd reads and changes it.

use std::sync::Arc;
use std::time::Duration;

use eyrie_daemon::Daemon;
use eyrie_host::{Instant, now};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{timeout, timeout_at};

use crate::claim::StartdClaim;
use crate::machine::Machine;
use crate::schedd_calls::ScheddCall;
use crate::settings::StartdSettings;

/// How long a startd that stops waits for its last `RELEASE_CLAIM`s to be sent.
const FINAL_RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct SharedMachine {
    machine: Mutex<Machine>,
    daemon: Arc<Daemon>,
    /// Wakes its waiters at each change.
    changed: Notify,
    /// Wakes the advertiser at a change that a match could depend on.
    urgent: Notify,
    /// The calls that are telling schedds that their claims have ended.
    release_tasks: Mutex<JoinSet<()>>,
}

impl SharedMachine {
    pub(crate) fn new(machine: Machine, daemon: Arc<Daemon>) -> Self {
        Self {
            machine: Mutex::new(machine),
            daemon,
            changed: Notify::new(),
            urgent: Notify::new(),
            release_tasks: Mutex::default(),
        }
    }

    /// Locks the machine for reading. A change that anybody should hear of goes through [`Self::update`].
    pub(crate) fn lock(&self) -> MutexGuard<'_, Machine> {
        self.machine.lock()
    }

    pub(crate) fn settings(&self) -> Arc<StartdSettings> {
        self.lock().settings.clone()
    }

    /// Sets the machine's clock, changes the machine, and tells whoever should know of the change.
    pub(crate) fn update<T>(&self, change: impl FnOnce(&mut Machine) -> T) -> T {
        let mut machine = self.lock();
        machine.now = now();
        let result = change(&mut machine);
        let ended_claims = std::mem::take(&mut machine.pending.ended_claims);
        let is_urgent = machine.pending.is_urgent;
        drop(machine);
        for claim in ended_claims {
            self.send_release(&claim);
        }
        if is_urgent {
            self.urgent.notify_one();
        }
        self.changed.notify_waiters();
        result
    }

    /// Waits until `is_done` is true of the machine, but no longer than `limit`.
    pub(crate) async fn wait_until(&self, limit: Duration, is_done: impl Fn(&Machine) -> bool) {
        let deadline = Instant::now() + limit;
        loop {
            let changed = self.changed.notified();
            if is_done(&self.lock()) || timeout_at(deadline, changed).await.is_err() {
                return;
            }
        }
    }

    /// Waits for a change that the collectors should hear of soon.
    pub(crate) async fn urgent_change(&self) {
        self.urgent.notified().await;
    }

    /// Gives the `RELEASE_CLAIM`s that are under way a moment to arrive.
    pub(crate) async fn finish_releases(&self) {
        let tasks = std::mem::take(&mut *self.release_tasks.lock());
        // A schedd that is not reached finds out when it next uses the claim.
        let _ = timeout(FINAL_RELEASE_TIMEOUT, tasks.join_all()).await;
    }

    fn send_release(&self, claim: &StartdClaim) {
        let call = ScheddCall::about(claim, &self.daemon);
        let mut tasks = self.release_tasks.lock();
        while tasks.try_join_next().is_some() {}
        tasks.spawn(async move { call.release_claim().await });
    }
}
