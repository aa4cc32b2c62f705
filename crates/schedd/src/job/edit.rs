//! The attributes that stock's schedd and shadow keep up in a job's ad, a function for each moment of the job's life.

use std::collections::BTreeMap;

use eyrie_classad::{Ad, AdBuilder, Value};
use eyrie_job::attr;

use super::{Hold, Place, RUN_PREFIX, Status, code};

/// `JobStatus` of a running job that its worker has suspended.
const SUSPENDED: i64 = 7;
const HOLD_REASON: [&str; 3] = ["HoldReason", attr::HOLD_REASON_CODE, "HoldReasonSubCode"];
const VACATE_REASON: [&str; 3] = ["VacateReason", "VacateReasonCode", "VacateReasonSubCode"];
/// Whether the present run's program has begun. The dates cannot tell, if two runs start in one second.
pub(crate) const IS_EXECUTING: &str = "EyrieIsExecuting";
/// When the present run's program ended.
pub(crate) const EXECUTION_END: &str = "EyrieRunExecutionEnd";
/// The present run's share of `CumulativeSuspensionTime`.
const SUSPENSION_TIME: &str = "EyrieRunSuspensionTime";

/// One change to a job's ad. Every step reads the ad as it was before the change, so each is taken at most once.
pub(crate) struct JobEdit<'a> {
    pub(crate) old: &'a Ad,
    pub(crate) ad: &'a mut AdBuilder,
    pub(crate) cluster: &'a Ad,
    pub(crate) now: i64,
}

impl JobEdit<'_> {
    pub(crate) fn enter(&mut self, status: Status) -> &mut Self {
        if is_suspended(self.old) {
            self.count_suspended_time();
        }
        if Status::of(self.old) != status {
            self.ad.set(attr::LAST_JOB_STATUS, self.old.value(attr::JOB_STATUS));
        }
        self.ad.set(attr::JOB_STATUS, status as i64).set("EnteredCurrentStatus", self.now);
        self
    }

    pub(crate) fn hold(&mut self, hold: &Hold) -> &mut Self {
        self.enter(Status::Held).set_reason(HOLD_REASON, hold);
        let is_on_worker = Place::of(self.old) == Place::Workers && self.old.int(attr::SHADOW_BDAY).is_some();
        // A hold by stock's shadow leaves it where it is.
        if !is_on_worker || hold.code == code::USER_REQUEST {
            self.keep_as_last(&[attr::RELEASE_REASON]);
        }
        self.add("NumHolds", 1).count_by_reason("NumHoldsByReason", &[code::name(hold.code)]);
        // Stock counts what the schedd or its grid manager could not do, and not what a shadow or a policy decided.
        let is_by_system = match Place::of(self.old) {
            Place::Workers => matches!(hold.code, code::UNSPECIFIED | code::NO_ACCOUNT),
            Place::Here | Place::Cloud => !code::is_requested(hold.code),
        };
        self.add("NumSystemHolds", is_by_system.into())
    }

    /// For a job that is released or removed.
    pub(crate) fn leave_hold(&mut self) -> &mut Self {
        self.keep_as_last(&HOLD_REASON)
    }

    pub(crate) fn start_run(&mut self) {
        let old = self.old;
        let now = self.now;
        self.enter(Status::Running).add("JobRunCount", 1).clear_all(&VACATE_REASON).clear_run_attributes();
        // A job's own word for `RemotePool` would count it as flocked.
        self.clear_all(&["ExecuteDirWasEncrypted", "RemotePool"]);
        self.ad
            .set(attr::CURRENT_HOSTS, 1)
            .set(attr::SHADOW_BDAY, now)
            .set("OrigMaxHosts", old.int(attr::MAX_HOSTS).unwrap_or(1));
        self.ad
            .set(attr::JOB_START_DATE, old.int(attr::JOB_START_DATE).unwrap_or(now))
            .set(attr::JOB_CURRENT_START_DATE, now);
        self.ad.set(attr::REMOTE_USER_CPU, 0.0).set("RemoteSysCpu", 0.0).set(attr::LAST_SUSPENSION_TIME, 0);
        if let Some(last) = old.int(attr::JOB_CURRENT_START_DATE) {
            self.ad.set(attr::JOB_LAST_START_DATE, last);
        }
        if Place::of(old) != Place::Here {
            self.add("NumShadowStarts", 1).ad.set(IS_EXECUTING, false);
        }
    }

    /// The job's program has begun.
    pub(crate) fn begin_execution(&mut self) {
        self.add("NumJobStarts", 1);
        let place = Place::of(self.old);
        if place != Place::Here {
            self.ad.set(attr::JOB_CURRENT_START_EXECUTING_DATE, self.now).set(IS_EXECUTING, true);
        }
        if place == Place::Workers {
            let seconds = self.seconds_since(attr::JOB_CURRENT_START_DATE);
            self.ad.set(attr::ACTIVATION_SETUP_DURATION, seconds);
            // The list is of an earlier run, and this run's worker may send none.
            self.clear_all(&["SpooledOutputFiles"]).note_first_run();
        }
    }

    pub(crate) fn suspend(&mut self) {
        self.add("TotalSuspensions", 1);
        self.ad.set(attr::LAST_SUSPENSION_TIME, self.now);
        self.ad.set(attr::LAST_JOB_STATUS, Status::Running as i64).set(attr::JOB_STATUS, SUSPENDED);
    }

    pub(crate) fn resume(&mut self) {
        self.count_suspended_time();
        self.ad.set(attr::LAST_JOB_STATUS, SUSPENDED).set(attr::JOB_STATUS, Status::Running as i64);
    }

    /// The worker is done with the job, or is told to be. `execution_end` is when the program ended, if that is known.
    pub(crate) fn end_activation(&mut self, execution_end: Option<i64>) -> &mut Self {
        if Place::of(self.old) != Place::Workers || !is_executing(self.old) {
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
    pub(crate) fn vacate(&mut self, why: &Hold) -> &mut Self {
        if vacate_reason(self.old).is_some() {
            return self;
        }
        let name = code::name(why.code);
        let by_protocol = failed_protocol(why).map(|protocol| format!("{name}{protocol}"));
        let names = Vec::from_iter([name].into_iter().chain(by_protocol.as_deref()));
        self.set_reason(VACATE_REASON, why).add("NumVacates", 1).count_by_reason("NumVacatesByReason", &names);
        if !is_executing(self.old) {
            self.add("NumVacatesPreExecution", 1).count_by_reason("NumVacatesByReasonPreExecution", &names);
        }
        if Place::of(self.old) != Place::Here {
            self.ad.set(attr::LAST_VACATE_TIME, self.now);
        }
        self
    }

    pub(crate) fn cool_down(&mut self, seconds: i64) -> &mut Self {
        if seconds > 0 {
            self.ad.set(attr::JOB_COOL_DOWN_EXPIRATION, self.now.saturating_add(seconds));
            self.add("NumJobCoolDowns", 1);
        }
        self
    }

    /// The program has ended by itself, whatever policy then makes of that.
    pub(crate) fn count_completion(&mut self) -> &mut Self {
        self.ad.set(attr::NUM_JOB_COMPLETIONS, completions_after_exit(self.old));
        self
    }

    /// The job has ended for good, so the time since its start or its last checkpoint was well spent.
    pub(crate) fn complete(&mut self) -> &mut Self {
        let old = self.old;
        self.enter(Status::Completed);
        self.ad.set(attr::COMPLETION_DATE, self.now);
        if Place::of(old) == Place::Here {
            return self;
        }
        let since = old.int(attr::JOB_CURRENT_START_DATE).max(old.int("JobLastCheckpointTime")).unwrap_or(self.now);
        let seconds = self.now.saturating_sub(since).max(0);
        self.add("CommittedTime", seconds).add_real("CommittedSlotTime", slot_weight(old) * seconds as f64);
        self.add("CommittedSuspensionTime", old.int(SUSPENSION_TIME).unwrap_or(0));
        if Place::of(old) == Place::Workers {
            self.ad.set(attr::TERMINATION_PENDING, true);
        }
        self
    }

    /// The schedd has let go of the run, however that ended.
    pub(crate) fn close_run(&mut self) {
        if self.old.int(attr::SHADOW_BDAY).is_some() {
            let seconds = self.seconds_since(attr::SHADOW_BDAY) as f64;
            self.add_real(attr::REMOTE_WALL_CLOCK_TIME, seconds);
            self.add_real("CumulativeSlotTime", slot_weight(self.old) * seconds);
            self.ad.set(attr::LAST_REMOTE_WALL_CLOCK_TIME, seconds);
        }
        if Place::of(self.old) == Place::Workers {
            self.note_first_run();
        }
        self.ad.set(attr::CURRENT_HOSTS, 0);
        self.clear_all(&["LastRemotePool"]).keep_as_last(&["RemoteHost", "RemotePool", "PublicClaimId"]);
        self.clear_all(&[attr::SHADOW_BDAY, "StartdIpAddr", "RemoteSlotID", "JobDisconnectedDate", IS_EXECUTING]);
        self.clear_all(&["TransferringInput", "TransferringOutput", attr::TRANSFER_QUEUED]).clear_run_attributes();
        // Leaving a suspension in this same change sets it, where the old ad may not have had it.
        self.ad.remove(SUSPENSION_TIME);
    }

    pub(crate) fn add(&mut self, counter: &str, more: i64) -> &mut Self {
        self.ad.set(counter, self.old.int(counter).unwrap_or(0).saturating_add(more));
        self
    }

    pub(crate) fn add_real(&mut self, sum: &str, more: f64) -> &mut Self {
        self.ad.set(sum, self.old.real(sum).unwrap_or(0.0) + more);
        self
    }

    /// Takes the attributes out of the ad. One that the cluster has would come back with the next restart, so it is
    /// made undefined instead.
    pub(crate) fn clear_all(&mut self, names: &[&str]) -> &mut Self {
        for name in names.iter().filter(|name| self.old.attribute(name).is_some()) {
            match self.cluster.attribute(name) {
                Some(_) => self.ad.set(name, Value::Undefined),
                None => self.ad.remove(name),
            };
        }
        self
    }

    /// What a job has once it has been on a worker. Stock sets these too late for the first run's `.job.ad`.
    fn note_first_run(&mut self) {
        if self.old.attribute(attr::INITIAL_WAIT_DURATION).is_none() {
            let [queued, started] =
                ["QDate", attr::JOB_CURRENT_START_DATE].map(|date| self.old.int(date).unwrap_or(self.now));
            self.ad.set(attr::INITIAL_WAIT_DURATION, started.saturating_sub(queued));
        }
        self.start_transfer_totals();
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

    fn set_reason(&mut self, [reason, code, subcode]: [&str; 3], why: &Hold) -> &mut Self {
        self.ad.set(reason, why.reason.as_str()).set(code, why.code).set(subcode, why.subcode);
        self
    }

    fn count_by_reason(&mut self, table: &str, reasons: &[&str]) -> &mut Self {
        let mut counts = Counts::read(self.old, table);
        for reason in reasons {
            counts.add(reason, 1);
        }
        counts.write(self.ad, table);
        self
    }

    fn count_suspended_time(&mut self) {
        if self.old.int(attr::LAST_SUSPENSION_TIME).is_some_and(|since| since > 0) {
            let seconds = self.seconds_since(attr::LAST_SUSPENSION_TIME);
            self.add("CumulativeSuspensionTime", seconds).add(SUSPENSION_TIME, seconds);
        }
        self.ad.set(attr::LAST_SUSPENSION_TIME, 0);
    }

    fn seconds_since(&self, date: &str) -> i64 {
        self.old.int(date).map_or(0, |date| self.now.saturating_sub(date).max(0))
    }
}

/// An attribute that is a nested ad of integers, such as `NumHoldsByReason`.
#[derive(Default)]
pub(crate) struct Counts(pub(crate) BTreeMap<String, i64>);

impl Counts {
    /// More would be made up, by the job's user or by a worker.
    const MAX_NAMES: usize = 200;

    pub(crate) fn read(job: &Ad, name: &str) -> Self {
        let mut counts = Self::default();
        for (name, value) in job.attribute(name).and_then(|table| table.expr()?.as_record()).unwrap_or_default() {
            if let Some(count) = value.as_literal().and_then(|value| value.as_int()) {
                counts.add(name.as_str(), count);
            }
        }
        counts
    }

    pub(crate) fn add(&mut self, name: &str, more: i64) {
        if let Some(count) = self.0.get_mut(name) {
            *count = count.saturating_add(more);
        } else if self.0.len() < Self::MAX_NAMES && name.len() <= 64 && is_identifier(name) {
            self.0.insert(name.into(), more);
        }
    }

    pub(crate) fn write(&self, ad: &mut AdBuilder, name: &str) {
        let fields = Vec::from_iter(self.0.iter().map(|(name, count)| format!("{name} = {count}")));
        ad.set_text(name, &format!("[ {} ]", fields.join("; ")));
    }
}

/// Whether the name can be written in an ad without quotes.
pub(crate) fn is_identifier(name: &str) -> bool {
    const KEYWORDS: [&str; 7] = ["true", "false", "undefined", "error", "is", "isnt", "parent"];
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        && !KEYWORDS.iter().any(|word| word.eq_ignore_ascii_case(name))
}

pub(crate) fn is_suspended(job: &Ad) -> bool {
    job.int(attr::JOB_STATUS) == Some(SUSPENDED)
}

/// Whether the present run's program has begun. A job from a stock queue has only its dates to go by.
pub(crate) fn is_executing(job: &Ad) -> bool {
    let by_dates = || {
        job.int(attr::JOB_CURRENT_START_EXECUTING_DATE)
            .is_some_and(|it| Some(it) >= job.int(attr::JOB_CURRENT_START_DATE))
    };
    job.boolean(IS_EXECUTING).unwrap_or_else(by_dates)
}

/// Why the present or the latest run was cut short.
pub(crate) fn vacate_reason(job: &Ad) -> Option<Hold> {
    read_reason(job, VACATE_REASON)
}

pub(crate) fn hold_reason(job: &Ad) -> Option<Hold> {
    read_reason(job, HOLD_REASON)
}

fn read_reason(job: &Ad, [reason, code, subcode]: [&str; 3]) -> Option<Hold> {
    Some(Hold::new(job.int(code)?, job.string(reason).unwrap_or_default()).with(job.int(subcode).unwrap_or(0)))
}

/// Stock never counts them in the scheduler universe, where `max_retries` therefore retries for ever. Eyrie counts
/// there for a job that has that limit.
pub(crate) fn completions_after_exit(job: &Ad) -> i64 {
    let counts = Place::of(job) != Place::Here || job.attribute(attr::JOB_MAX_RETRIES).is_some();
    job.int(attr::NUM_JOB_COMPLETIONS).unwrap_or(0).saturating_add(counts.into())
}

fn slot_weight(job: &Ad) -> f64 {
    job.real(attr::MACHINE_ATTR_SLOT_WEIGHT0).unwrap_or(1.0)
}

/// For a failed transfer: the scheme of the URL that its reason names, or else HTCondor's own protocol.
fn failed_protocol(why: &Hold) -> Option<String> {
    if !matches!(why.code, code::INPUT_TRANSFER | code::OUTPUT_TRANSFER) {
        return None;
    }
    let Some((before, _)) = why.reason.split_once("://") else { return Some("Cedar".into()) };
    let mut scheme = before.rsplit(|letter: char| !letter.is_ascii_alphanumeric()).next()?.to_ascii_lowercase();
    scheme.get_mut(..1)?.make_ascii_uppercase();
    Some(if scheme == "Osdf" { "Pelican".into() } else { scheme })
}
