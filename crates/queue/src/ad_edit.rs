//! The attributes that HTCondor's schedd and shadow keep up in a job's ad, with a method for each moment of its life.

mod changes;
mod named_counts;
mod transfers;

pub use changes::{AttributeChange, apply_change, attribute_changes};
use eyrie_classad::{Ad, AdBuilder, Value};
use eyrie_job::view::RUN_PREFIX;
use eyrie_job::{HoldCode, JobStatus, RunsOn, StopReason, TransferDirection, attr};
use named_counts::NamedCounts;
pub use transfers::{TransferAmounts, TransferStep};

use crate::state::status_of;

const HOLD_REASON: [&str; 3] = [attr::HOLD_REASON, attr::HOLD_REASON_CODE, attr::HOLD_REASON_SUB_CODE];
const VACATE_REASON: [&str; 3] = [attr::VACATE_REASON, attr::VACATE_REASON_CODE, attr::VACATE_REASON_SUB_CODE];
/// A job loses these when its run is closed, along with all whose names start with [`RUN_PREFIX`].
const ONLY_DURING_A_RUN: [&str; 8] = [
    attr::SHADOW_BDAY,
    attr::STARTD_IP_ADDR,
    attr::REMOTE_SLOT_ID,
    attr::JOB_DISCONNECTED_DATE,
    attr::EYRIE_IS_EXECUTING,
    attr::TRANSFERRING_INPUT,
    attr::TRANSFERRING_OUTPUT,
    attr::TRANSFER_QUEUED,
];

/// One change to a job's ad. Every method reads the ad as it was before the change, so each is called at most once.
pub struct JobAdEdit<'a> {
    /// The ad as it was before the change.
    pub old: &'a Ad,
    /// The ad as it will be.
    pub ad: &'a mut AdBuilder,
    pub cluster: &'a Ad,
    pub now: i64,
}

impl JobAdEdit<'_> {
    /// Sets `JobStatus`, with `LastJobStatus` and `EnteredCurrentStatus`.
    pub(crate) fn enter(&mut self, status: JobStatus) -> &mut Self {
        if JobStatus::of(self.old) == Some(JobStatus::Suspended) {
            self.count_suspended_time();
        }
        if status_of(self.old) != status {
            self.ad.set(attr::LAST_JOB_STATUS, self.old.value(attr::JOB_STATUS));
        }
        self.ad.set(attr::JOB_STATUS, status).set(attr::ENTERED_CURRENT_STATUS, self.now);
        self
    }

    /// Records the reason of a hold, and counts the hold.
    pub(crate) fn hold(&mut self, hold: &StopReason) {
        self.set_reason(HOLD_REASON, hold);
        let is_on_worker = RunsOn::of(self.old) == RunsOn::Slot && self.old.int(attr::SHADOW_BDAY).is_some();
        // A hold by HTCondor's shadow leaves `ReleaseReason` where it is.
        if !is_on_worker || hold.code == HoldCode::USER_REQUEST {
            self.keep_as_last(&[attr::RELEASE_REASON]);
        }
        self.add(attr::NUM_HOLDS, 1).count_by_reason(attr::NUM_HOLDS_BY_REASON, &[hold.code.name()]);
        // HTCondor counts what the schedd or its grid manager could not do, and not what a shadow or a policy decided.
        let is_by_system = match RunsOn::of(self.old) {
            RunsOn::Slot => matches!(hold.code, HoldCode::UNSPECIFIED | HoldCode::FAILED_TO_ACCESS_USER_ACCOUNT),
            RunsOn::Schedd | RunsOn::Ec2 => !hold.code.is_requested(),
        };
        self.add(attr::NUM_SYSTEM_HOLDS, is_by_system.into());
    }

    /// The job is released or removed, so the reason of its hold, if it has one, becomes `LastHoldReason`.
    pub(crate) fn leave_hold(&mut self) -> &mut Self {
        self.keep_as_last(&HOLD_REASON)
    }

    /// A shadow starts the job, so what the last run has left is cleared.
    pub(crate) fn start_run(&mut self) {
        let old = self.old;
        let now = self.now;
        self.add(attr::JOB_RUN_COUNT, 1).clear_all(&VACATE_REASON).clear_run_attributes();
        // A `RemotePool` that the job's user has set would count the job as flocked.
        self.clear_all(&[attr::EXECUTE_DIR_WAS_ENCRYPTED, attr::REMOTE_POOL]);
        self.ad
            .set(attr::CURRENT_HOSTS, 1)
            .set(attr::SHADOW_BDAY, now)
            .set(attr::ORIG_MAX_HOSTS, old.int(attr::MAX_HOSTS).unwrap_or(1));
        self.ad
            .set(attr::JOB_START_DATE, old.int(attr::JOB_START_DATE).unwrap_or(now))
            .set(attr::JOB_CURRENT_START_DATE, now);
        self.ad.set(attr::REMOTE_USER_CPU, 0.0).set(attr::REMOTE_SYS_CPU, 0.0).set(attr::LAST_SUSPENSION_TIME, 0);
        if let Some(last) = old.int(attr::JOB_CURRENT_START_DATE) {
            self.ad.set(attr::JOB_LAST_START_DATE, last);
        }
        if RunsOn::of(old) != RunsOn::Schedd {
            self.add(attr::NUM_SHADOW_STARTS, 1).ad.set(attr::EYRIE_IS_EXECUTING, false);
        }
    }

    /// The run is on a slot. `first_match` is when the first job of the cluster got one.
    pub(crate) fn note_match(&mut self, first_match: i64) {
        self.ad.set(attr::FIRST_JOB_MATCH_DATE, self.old.int(attr::FIRST_JOB_MATCH_DATE).unwrap_or(first_match));
        transfers::inputs_by_protocol(self.old).write(self.ad, attr::TRANSFER_INPUT_FILE_COUNTS);
    }

    /// Records one step of a transfer of the job's files.
    pub fn note_transfer(&mut self, direction: TransferDirection, step: TransferStep) {
        transfers::note_step(self.old, self.ad, direction, step, self.now);
    }

    /// The job's program has begun.
    pub(crate) fn begin_execution(&mut self) {
        self.add(attr::NUM_JOB_STARTS, 1);
        let runs_on = RunsOn::of(self.old);
        if runs_on != RunsOn::Schedd {
            self.ad.set(attr::JOB_CURRENT_START_EXECUTING_DATE, self.now).set(attr::EYRIE_IS_EXECUTING, true);
        }
        if runs_on == RunsOn::Slot {
            let seconds = self.seconds_since(attr::JOB_CURRENT_START_DATE);
            self.ad.set(attr::ACTIVATION_SETUP_DURATION, seconds);
            // The list is of an earlier run, and this run's worker may send none.
            self.clear_all(&[attr::SPOOLED_OUTPUT_FILES]).note_first_run();
        }
    }

    pub(crate) fn suspend(&mut self) {
        self.add(attr::TOTAL_SUSPENSIONS, 1);
        self.ad.set(attr::LAST_SUSPENSION_TIME, self.now);
        self.ad.set(attr::LAST_JOB_STATUS, JobStatus::Running).set(attr::JOB_STATUS, JobStatus::Suspended);
    }

    pub(crate) fn unsuspend(&mut self) {
        self.count_suspended_time();
        self.ad.set(attr::LAST_JOB_STATUS, JobStatus::Suspended).set(attr::JOB_STATUS, JobStatus::Running);
    }

    /// The worker is done with the job, or is told to be. `execution_end` is when the program ended, if that is known.
    pub fn end_activation(&mut self, execution_end: Option<i64>) -> &mut Self {
        if RunsOn::of(self.old) != RunsOn::Slot || !is_executing(self.old) {
            return self;
        }
        let began = self.old.int(attr::JOB_CURRENT_START_EXECUTING_DATE).unwrap_or(self.now).min(self.now);
        let ended = execution_end.map(|time| time.clamp(began, self.now));
        let seconds = self.seconds_since(attr::JOB_CURRENT_START_DATE);
        self.ad.set(attr::ACTIVATION_DURATION, seconds);
        self.ad.set(attr::ACTIVATION_TEARDOWN_DURATION, ended.map_or(0, |ended| self.now.saturating_sub(ended)));
        if let Some(ended) = ended {
            self.ad.set(attr::ACTIVATION_EXECUTION_DURATION, ended.saturating_sub(began));
        }
        self
    }

    /// The run is cut short. Only the first reason of a run is kept and counted.
    pub(crate) fn vacate(&mut self, why: &StopReason) {
        if vacate_reason(self.old).is_some() {
            return;
        }
        let name = why.code.name();
        let by_protocol = failed_protocol(why).map(|protocol| format!("{name}{protocol}"));
        let names = Vec::from_iter([name].into_iter().chain(by_protocol.as_deref()));
        self.set_reason(VACATE_REASON, why)
            .add(attr::NUM_VACATES, 1)
            .count_by_reason(attr::NUM_VACATES_BY_REASON, &names);
        if !is_executing(self.old) {
            self.add(attr::NUM_VACATES_PRE_EXECUTION, 1)
                .count_by_reason(attr::NUM_VACATES_BY_REASON_PRE_EXECUTION, &names);
        }
        if RunsOn::of(self.old) != RunsOn::Schedd {
            self.ad.set(attr::LAST_VACATE_TIME, self.now);
        }
    }

    /// Keeps the job from being started again for so many seconds.
    pub fn cool_down(&mut self, seconds: i64) -> &mut Self {
        if seconds > 0 {
            self.ad.set(attr::JOB_COOL_DOWN_EXPIRATION, self.now.saturating_add(seconds));
            self.add(attr::NUM_JOB_COOL_DOWNS, 1);
        }
        self
    }

    /// The program has exited, and the policy has it run again.
    pub(crate) fn requeue(&mut self, reason: &str) -> &mut Self {
        if RunsOn::of(self.old) != RunsOn::Schedd {
            self.ad.set(attr::REQUEUE_REASON, reason);
        }
        self
    }

    /// The job has ended for good, so the time since its start or its last checkpoint was well spent.
    pub(crate) fn complete(&mut self) -> &mut Self {
        let old = self.old;
        self.ad.set(attr::COMPLETION_DATE, self.now);
        if RunsOn::of(old) == RunsOn::Schedd {
            return self;
        }
        let since =
            old.int(attr::JOB_CURRENT_START_DATE).max(old.int(attr::JOB_LAST_CHECKPOINT_TIME)).unwrap_or(self.now);
        let seconds = self.now.saturating_sub(since).max(0);
        self.add(attr::COMMITTED_TIME, seconds).add_real(attr::COMMITTED_SLOT_TIME, slot_weight(old) * seconds as f64);
        self.add(attr::COMMITTED_SUSPENSION_TIME, old.int(attr::EYRIE_RUN_SUSPENSION_TIME).unwrap_or(0));
        if RunsOn::of(old) == RunsOn::Slot {
            self.ad.set(attr::TERMINATION_PENDING, true);
        }
        self
    }

    /// As [`Self::close_run`], for a program that has ended by itself, whatever the policy made of that.
    pub(crate) fn close_exited_run(&mut self) {
        self.ad.set(attr::NUM_JOB_COMPLETIONS, completions_after_exit(self.old));
        self.close_run();
    }

    /// The schedd has let go of the run, however that ended.
    pub(crate) fn close_run(&mut self) {
        if self.old.int(attr::SHADOW_BDAY).is_some() {
            let seconds = self.seconds_since(attr::SHADOW_BDAY) as f64;
            self.add_real(attr::REMOTE_WALL_CLOCK_TIME, seconds);
            self.add_real(attr::CUMULATIVE_SLOT_TIME, slot_weight(self.old) * seconds);
            self.ad.set(attr::LAST_REMOTE_WALL_CLOCK_TIME, seconds);
        }
        if RunsOn::of(self.old) == RunsOn::Slot {
            self.note_first_run();
        }
        self.ad.set(attr::CURRENT_HOSTS, 0);
        self.clear_all(&[attr::LAST_REMOTE_POOL]);
        self.keep_as_last(&[attr::REMOTE_HOST, attr::REMOTE_POOL, attr::PUBLIC_CLAIM_ID]);
        self.clear_all(&ONLY_DURING_A_RUN).clear_run_attributes();
        // Leaving a suspension in this same change sets this attribute, which the old ad may not have had.
        self.ad.remove(attr::EYRIE_RUN_SUSPENSION_TIME);
    }

    /// All that follows from the job's end has been done.
    pub(crate) fn note_finished(&mut self) {
        self.ad.set(attr::JOB_FINISHED_HOOK_DONE, self.now);
    }

    /// The job's input files are in the spool.
    pub(crate) fn note_spooling(&mut self, started: i64, finished: i64) {
        self.ad.set(attr::STAGE_IN_START, started).set(attr::STAGE_IN_FINISH, finished);
    }

    /// `condor_rm -forcex`: the job is to leave the queue whatever it, or its instance, says.
    pub(crate) fn force_removal(&mut self) {
        self.ad.set(attr::LEAVE_JOB_IN_QUEUE, false);
        if RunsOn::of(self.old) == RunsOn::Ec2 {
            self.ad.set(attr::EYRIE_IS_ABANDONED, true);
        }
    }

    /// Makes a user's changes. A job cannot lack what its cluster has, so a removal leaves such an attribute undefined.
    pub(crate) fn change(&mut self, changes: &[AttributeChange]) {
        for (name, text) in changes {
            let text = text.or_else(|| self.cluster.attribute(name).map(|_| "undefined"));
            apply_change((name, text), self.ad);
        }
    }

    /// Makes those of its cluster's changes for which the job has no value of its own.
    pub(crate) fn inherit(&mut self, old_cluster: &Ad, changes: &[AttributeChange]) {
        let text = |ad, name| Ad::attribute(ad, name).map(|attribute| attribute.text());
        for change @ (name, _) in changes {
            if text(self.old, name) == text(old_cluster, name) {
                apply_change(*change, self.ad);
            }
        }
    }

    pub fn set<'v>(&mut self, name: &str, value: impl Into<Value<'v>>) {
        self.ad.set(name, value);
    }

    /// Adds to an integer, which is 0 if the job lacks it.
    pub fn add(&mut self, counter: &str, more: i64) -> &mut Self {
        self.ad.set(counter, self.old.int(counter).unwrap_or(0).saturating_add(more));
        self
    }

    pub fn add_real(&mut self, sum: &str, more: f64) -> &mut Self {
        self.ad.set(sum, self.old.real(sum).unwrap_or(0.0) + more);
        self
    }

    /// Takes the attributes out of the ad. One that the cluster has would come back with the next restart, so it is
    /// made undefined instead.
    pub fn clear_all(&mut self, names: &[&str]) -> &mut Self {
        for name in names.iter().filter(|name| self.old.attribute(name).is_some()) {
            match self.cluster.attribute(name) {
                Some(_) => self.ad.set(name, Value::Undefined),
                None => self.ad.remove(name),
            };
        }
        self
    }

    /// Sets what a job has once it has been on a worker. HTCondor sets these too late for the first run's `.job.ad`.
    fn note_first_run(&mut self) {
        if self.old.attribute(attr::INITIAL_WAIT_DURATION).is_none() {
            let queued = self.old.int(attr::Q_DATE).unwrap_or(self.now);
            let started = self.old.int(attr::JOB_CURRENT_START_DATE).unwrap_or(self.now);
            self.ad.set(attr::INITIAL_WAIT_DURATION, started.saturating_sub(queued));
        }
        transfers::start_totals(self.old, self.ad);
    }

    fn clear_run_attributes(&mut self) -> &mut Self {
        let names = self.old.iter().map(|attribute| attribute.name().as_str());
        self.clear_all(&Vec::from_iter(names.filter(|name| name.starts_with(RUN_PREFIX))))
    }

    /// Moves each attribute to `Last<Name>`.
    fn keep_as_last(&mut self, names: &[&str]) -> &mut Self {
        for name in names {
            if let Some(attribute) = self.old.attribute(name).filter(|old| old.text() != "undefined") {
                self.ad.copy(&format!("Last{name}"), attribute);
            }
        }
        self.clear_all(names)
    }

    fn set_reason(&mut self, [reason, code, subcode]: [&str; 3], why: &StopReason) -> &mut Self {
        self.ad.set(reason, why.message.as_str()).set(code, why.code).set(subcode, why.subcode);
        self
    }

    fn count_by_reason(&mut self, table: &str, reasons: &[&str]) -> &mut Self {
        let mut counts = NamedCounts::read(self.old, table);
        for reason in reasons {
            counts.add(reason, 1);
        }
        counts.write(self.ad, table);
        self
    }

    fn count_suspended_time(&mut self) {
        if self.old.int(attr::LAST_SUSPENSION_TIME).is_some_and(|since| since > 0) {
            let seconds = self.seconds_since(attr::LAST_SUSPENSION_TIME);
            self.add(attr::CUMULATIVE_SUSPENSION_TIME, seconds).add(attr::EYRIE_RUN_SUSPENSION_TIME, seconds);
        }
        self.ad.set(attr::LAST_SUSPENSION_TIME, 0);
    }

    fn seconds_since(&self, date: &str) -> i64 {
        self.old.int(date).map_or(0, |date| self.now.saturating_sub(date).max(0))
    }
}

/// Whether the present run's program has begun. A job from HTCondor's queue has only its dates to go by.
pub fn is_executing(job: &Ad) -> bool {
    let by_dates = || {
        job.int(attr::JOB_CURRENT_START_EXECUTING_DATE)
            .is_some_and(|began| Some(began) >= job.int(attr::JOB_CURRENT_START_DATE))
    };
    job.boolean(attr::EYRIE_IS_EXECUTING).unwrap_or_else(by_dates)
}

/// Why the present or the latest run was cut short.
pub fn vacate_reason(job: &Ad) -> Option<StopReason> {
    read_reason(job, VACATE_REASON)
}

pub(crate) fn hold_reason(job: &Ad) -> Option<StopReason> {
    read_reason(job, HOLD_REASON)
}

fn read_reason(job: &Ad, [reason, code, subcode]: [&str; 3]) -> Option<StopReason> {
    let code = HoldCode(job.int(code)?);
    let subcode = job.int(subcode).unwrap_or(0);
    Some(StopReason::new(code, job.string(reason).unwrap_or_default()).with_subcode(subcode))
}

/// The job's `NumJobCompletions` once its program has exited.
///
/// HTCondor never counts them in the scheduler universe, where `max_retries` therefore retries for ever. Eyrie counts
/// there for a job that has that limit.
pub(crate) fn completions_after_exit(job: &Ad) -> i64 {
    let counts = RunsOn::of(job) != RunsOn::Schedd || job.attribute(attr::JOB_MAX_RETRIES).is_some();
    job.int(attr::NUM_JOB_COMPLETIONS).unwrap_or(0).saturating_add(counts.into())
}

fn slot_weight(job: &Ad) -> f64 {
    job.real(attr::MACHINE_ATTR_SLOT_WEIGHT0).unwrap_or(1.0)
}

/// The protocol of a failed transfer: the scheme of the URL that its reason names, or else HTCondor's own protocol.
fn failed_protocol(why: &StopReason) -> Option<String> {
    if !matches!(why.code, HoldCode::TRANSFER_INPUT_ERROR | HoldCode::TRANSFER_OUTPUT_ERROR) {
        return None;
    }
    let Some((before, _)) = why.message.split_once("://") else { return Some("Cedar".into()) };
    let mut scheme = before.rsplit(|letter: char| !letter.is_ascii_alphanumeric()).next()?.to_ascii_lowercase();
    scheme.get_mut(..1)?.make_ascii_uppercase();
    Some(if scheme == "Osdf" { "Pelican".into() } else { scheme })
}
