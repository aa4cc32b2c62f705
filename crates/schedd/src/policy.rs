//! The expressions by which a job, or the administrator, holds, releases, removes and reruns it.

use std::time::Duration;

use eyrie_classad::{Ad, EvalContext, Expr, Name, Value};
use eyrie_config::{BadKnob, Config};
use eyrie_job::attr;
use tracing::warn;

use crate::job::edit::{completions_after_exit, is_executing};
use crate::job::rounding::Rounding;
use crate::job::{Hold, Place, Status, code, evaluated_int, view};

#[derive(Default)]
pub(crate) struct Policy {
    of_schedd: SystemRules,
    /// For a job that is running on a worker. `SHADOW.` knobs can make them differ.
    of_shadow: SystemRules,
    /// `SHADOW.PERIODIC_EXPR_INTERVAL`, if the schedd's own reviews of all jobs are too rare for it.
    pub(crate) shadow_interval: Option<Duration>,
    /// `SYSTEM_MAX_RELEASES`; `None` for no limit.
    max_releases: Option<i64>,
    /// `SYSTEM_ON_VACATE_COOL_DOWN`: for how many seconds a job stays idle after its run was cut short.
    vacate_cool_down: Option<Expr>,
    /// The seconds for which a job of the scheduler universe stays idle after it has failed.
    pub(crate) scheduler_cool_down: i64,
    pub(crate) rounding: Rounding,
}

/// `SYSTEM_PERIODIC_*`.
#[derive(Default)]
struct SystemRules {
    hold: Vec<Rule>,
    release: Vec<Rule>,
    remove: Vec<Rule>,
    vacate: Vec<Rule>,
}

/// One of the administrator's.
struct Rule {
    knob: String,
    when: Expr,
    reason: Option<Expr>,
    subcode: Option<Expr>,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Verdict {
    Hold(Hold),
    Release(String),
    Remove(String),
    Vacate(Hold),
    /// It has exited, and is to run again.
    Rerun(String),
    /// It has ended, and no longer asks to stay in the queue.
    Leave,
}

impl SystemRules {
    fn read(config: &Config) -> Result<Self, BadKnob> {
        let rules = |what| {
            let base = format!("SYSTEM_PERIODIC_{what}");
            let named = config.list(&format!("{base}_NAMES"))?.into_iter().map(|name| format!("{base}_{name}"));
            let mut rules = Vec::new();
            for knob in named.chain([base.clone()]) {
                let [reason, subcode] =
                    ["REASON", "SUBCODE"].map(|part| explanation(config, &format!("{knob}_{part}")));
                rules.extend(config.optional(&knob)?.map(|when| Rule { knob, when, reason, subcode }));
            }
            Ok::<_, BadKnob>(rules)
        };
        Ok(Self {
            hold: rules("HOLD")?,
            release: rules("RELEASE")?,
            remove: rules("REMOVE")?,
            vacate: rules("VACATE")?,
        })
    }
}

impl Policy {
    pub(crate) fn read(config: &Config) -> Result<Self, BadKnob> {
        let shadow = config.part().unwrap_or(config);
        let usual_interval = config.seconds("PERIODIC_EXPR_INTERVAL")?;
        let is_shorter = |own: &Duration| !own.is_zero() && (usual_interval.is_zero() || *own < usual_interval);
        Ok(Self {
            of_schedd: SystemRules::read(config)?,
            of_shadow: SystemRules::read(shadow)?,
            shadow_interval: Some(shadow.seconds("PERIODIC_EXPR_INTERVAL")?).filter(is_shorter),
            max_releases: Some(config.integer("SYSTEM_MAX_RELEASES")?).filter(|limit| *limit >= 0),
            vacate_cool_down: config.optional("SYSTEM_ON_VACATE_COOL_DOWN")?,
            scheduler_cool_down: config.integer("SCHEDULER_UNIVERSE_COOL_DOWN_DURATION")?,
            rounding: Rounding::read(config)?,
        })
    }

    pub(crate) fn periodic(&self, job: &Ad, now: i64) -> Option<Verdict> {
        if Status::of(job) != Status::Running {
            return self.check(job, now);
        }
        let job = match Place::of(job) {
            Place::Workers => view::while_running(job, now).build(),
            Place::Here | Place::Cloud => job.clone(),
        };
        let vacate = || {
            let mut why =
                fired(&job, &EvalContext::modest(now).my(&job), attr::PERIODIC_VACATE, &self.rules_for(&job).vacate)?;
            why.code = if why.code == code::JOB_POLICY { code::JOB_POLICY_VACATE } else { code::SYSTEM_POLICY_VACATE };
            Some(Verdict::Vacate(why))
        };
        overtime(&job, now).map(Verdict::Hold).or_else(vacate).or_else(|| self.check(&job, now))
    }

    /// For a running job whose ad has its exit status. `None` if it is complete.
    pub(crate) fn at_exit(&self, job: &Ad, now: i64) -> Option<Verdict> {
        let mut ad = if Place::of(job) == Place::Workers { view::while_running(job, now) } else { job.edit() };
        let job = ad.set(attr::NUM_JOB_COMPLETIONS, completions_after_exit(job)).build();
        let context = EvalContext::modest(now).my(&job);
        let rerun = || {
            let check = job.attribute(attr::ON_EXIT_REMOVE)?;
            let reason = || format!("The job attribute OnExitRemove expression '{}' evaluated to FALSE", check.text());
            (context.attribute(check.name()).as_bool() == Some(false)).then(|| Verdict::Rerun(reason()))
        };
        let periodic = overtime(&job, now).map(Verdict::Hold).or_else(|| self.check(&job, now));
        periodic.or_else(|| fired(&job, &context, attr::ON_EXIT_HOLD, &[]).map(Verdict::Hold)).or_else(rerun)
    }

    /// Whether `SYSTEM_MAX_RELEASES` lets a user who is no superuser release this held job.
    pub(crate) fn may_release(&self, job: &Ad) -> bool {
        self.max_releases.is_none_or(|limit| job.int("NumHolds").unwrap_or(0) <= limit)
    }

    /// For how many seconds a job whose run was cut short stays idle. If at all, that takes the place of a hold.
    pub(crate) fn cool_down_after_vacate(&self, job: &Ad, now: i64) -> i64 {
        let rule = self.vacate_cool_down.as_ref().filter(|_| Place::of(job) == Place::Workers);
        rule.and_then(|rule| rule.eval(&EvalContext::modest(now).my(job)).as_int()).unwrap_or(0).max(0)
    }

    fn rules_for(&self, job: &Ad) -> &SystemRules {
        let has_shadow = Status::of(job) == Status::Running && Place::of(job) == Place::Workers;
        if has_shadow { &self.of_shadow } else { &self.of_schedd }
    }

    /// What applies to a job whether or not it runs.
    fn check(&self, job: &Ad, now: i64) -> Option<Verdict> {
        let status = Status::of(job);
        let context = EvalContext::modest(now).my(job);
        let rules = self.rules_for(job);
        let fired = |attribute, rules| fired(job, &context, attribute, rules);
        if status.is_final() && !context.attribute(&Name::new(attr::LEAVE_JOB_IN_QUEUE)).is_true() {
            return Some(Verdict::Leave);
        }
        let hold_code = job.int(attr::HOLD_REASON_CODE).filter(|_| status == Status::Held);
        if status == Status::Removed || hold_code == Some(code::SPOOLING) {
            return None;
        }
        // Stock lets a policy release a job once less often than it lets a user.
        let may_release = || self.max_releases.is_none_or(|limit| job.int("NumHolds").unwrap_or(0) < limit);
        let change = || match status {
            Status::Idle | Status::Running => fired(attr::PERIODIC_HOLD, &rules.hold).map(Verdict::Hold),
            Status::Held if hold_code != Some(code::USER_REQUEST) && may_release() => {
                fired(attr::PERIODIC_RELEASE, &rules.release).map(|why| Verdict::Release(why.reason))
            }
            _ => None,
        };
        let remove = || fired(attr::PERIODIC_REMOVE, &rules.remove).map(|why| Verdict::Remove(why.reason));
        timer(job, now).or_else(change).or_else(remove)
    }
}

/// A rule's reason or subcode. A slip in it costs only that text, since the rule itself can still be enforced.
fn explanation(config: &Config, knob: &str) -> Option<Expr> {
    config.optional(knob).inspect_err(|why| warn!("{why}; the rule applies without it")).ok()?
}

fn timer(job: &Ad, now: i64) -> Option<Verdict> {
    let timer = job.attribute(attr::TIMER_REMOVE)?;
    let reason = |value| format!("The job attribute TimerRemove expression '{}' evaluated to {value}", timer.text());
    match evaluated_int(job, attr::TIMER_REMOVE, now) {
        Some(time) => (0..now).contains(&time).then(|| Verdict::Remove(reason("TRUE"))),
        None if Status::of(job) == Status::Running && Place::of(job) == Place::Workers => {
            Some(Verdict::Hold(Hold::new(code::JOB_POLICY_UNDEFINED, reason("UNDEFINED"))))
        }
        None => None,
    }
}

/// Why, if the job's own expression or one of the rules is true.
fn fired(job: &Ad, context: &EvalContext, attribute: &str, rules: &[Rule]) -> Option<Hold> {
    let explained = |code, reason: Value, subcode: Value, usual: String| {
        let reason = reason.as_str().filter(|reason| !reason.is_empty()).unwrap_or(&usual);
        Hold::new(code, reason).with(subcode.as_int().unwrap_or(0))
    };
    if let Some(own) = job.attribute(attribute).filter(|own| context.attribute(own.name()).is_true()) {
        let [reason, subcode] =
            ["Reason", "SubCode"].map(|part| context.attribute(&Name::new(&[attribute, part].concat())));
        let usual = format!("The job attribute {attribute} expression '{}' evaluated to TRUE", own.text());
        return Some(explained(code::JOB_POLICY, reason, subcode, usual));
    }
    let Rule { knob, when, reason, subcode } = rules.iter().find(|rule| rule.when.eval(context).is_true())?;
    let [reason, subcode] =
        [reason, subcode].map(|part| part.as_ref().map_or(Value::Undefined, |part| part.eval(context)));
    let usual = format!("The system macro {knob} expression '{when}' evaluated to TRUE");
    Some(explained(code::SYSTEM_POLICY, reason, subcode, usual))
}

fn overtime(job: &Ad, now: i64) -> Option<Hold> {
    let started = job.int(attr::JOB_CURRENT_START_DATE)?;
    let exceeded = |code, what, allowed| {
        Hold::new(code, format!("The job exceeded allowed {what} duration of {}", short_duration(allowed)))
    };
    if let Some(allowed) = evaluated_int(job, attr::ALLOWED_JOB_DURATION, now)
        && now.saturating_sub(started) >= allowed
    {
        return Some(exceeded(code::JOB_DURATION, "job", allowed));
    }
    let allowed = evaluated_int(job, attr::ALLOWED_EXECUTE_DURATION, now)?;
    let executing = match Place::of(job) {
        Place::Here => started,
        _ => job.int(attr::JOB_CURRENT_START_EXECUTING_DATE).filter(|_| is_executing(job))?,
    };
    // The limit holds for the time since the last checkpoint.
    let since = executing.max(job.int("TransferOutFinished").unwrap_or(0));
    (now.saturating_sub(since) > allowed).then(|| exceeded(code::EXECUTE_DURATION, "execute", allowed))
}

/// As `00:03`, `1:00:00` or `2+00:00:00`.
fn short_duration(seconds: i64) -> String {
    let seconds = seconds.max(0);
    let within_hour = format!("{:02}:{:02}", seconds / 60 % 60, seconds % 60);
    match (seconds / 86_400, seconds / 3600 % 24) {
        (0, 0) => within_hour,
        (0, hours) => format!("{hours}:{within_hour}"),
        (days, hours) => format!("{days}+{hours:02}:{within_hour}"),
    }
}

#[cfg(test)]
mod tests {
    use eyrie_config::ConfigSource;

    use super::*;
    use crate::queue::tests::ad;

    fn policy(text: &str) -> Policy {
        Policy::read(&Config::load(&ConfigSource::text(text), "SCHEDD", None).unwrap()).unwrap()
    }

    #[test]
    fn the_job_speaks_before_the_system_and_each_has_its_code() {
        let system = policy(
            "SYSTEM_PERIODIC_HOLD_NAMES = Big\nSYSTEM_PERIODIC_HOLD_Big = Size > 5\n\
             SYSTEM_PERIODIC_HOLD_Big_REASON = strcat(\"size \", Size)\nSYSTEM_PERIODIC_HOLD_Big_SUBCODE = 9",
        );
        let verdict = |job| system.periodic(&ad(job), 100);
        assert_eq!(verdict("JobStatus = 1; Size = 5"), None);
        assert_eq!(verdict("JobStatus = 1; Size = 6"), Some(Verdict::Hold(Hold::new(26, "size 6").with(9))));
        let own = Hold::new(3, "The job attribute PeriodicHold expression 'Size > 1' evaluated to TRUE");
        assert_eq!(verdict("JobStatus = 2; Size = 6; PeriodicHold = Size > 1"), Some(Verdict::Hold(own)));
    }

    #[test]
    fn only_a_user_releases_what_a_user_held() {
        let verdict = |code| {
            policy("").periodic(&ad(&format!("JobStatus = 5; PeriodicRelease = true; HoldReasonCode = {code}")), 0)
        };
        assert!(verdict(1).is_none() && verdict(16).is_none() && matches!(verdict(13), Some(Verdict::Release(_))));
    }

    #[test]
    fn an_exit_is_final_unless_an_expression_is_plainly_false() {
        let verdict = |rest| policy("").at_exit(&ad(&format!("JobStatus = 2; ExitCode = 1; {rest}")), 0);
        assert_eq!(verdict("OnExitRemove = Missing"), None);
        assert!(matches!(verdict("OnExitRemove = ExitCode == 0"), Some(Verdict::Rerun(_))));
        assert!(matches!(verdict("OnExitRemove = false; OnExitHold = ExitCode == 1"), Some(Verdict::Hold(_))));
    }

    #[test]
    fn execution_time_counts_only_from_this_run() {
        let job = |began| {
            ad(&format!(
                "JobStatus = 2; JobCurrentStartDate = 50; AllowedExecuteDuration = 10; JobCurrentStartExecutingDate = {began}"
            ))
        };
        assert_eq!(policy("").periodic(&job(40), 100), None);
        assert!(matches!(policy("").periodic(&job(60), 100), Some(Verdict::Hold(Hold { code: 47, .. }))));
    }

    #[test]
    fn a_running_jobs_policy_reads_its_time_so_far_its_exact_sizes_and_its_requests_as_matched() {
        let holds = |rest| policy("").periodic(&ad(&format!("JobStatus = 2; ShadowBday = 90; {rest}")), 100).is_some();
        assert!(holds("RemoteWallClockTime = 5.0; PeriodicHold = RemoteWallClockTime == 15"));
        assert!(!holds("JobUniverse = 7; RemoteWallClockTime = 0.0; PeriodicHold = RemoteWallClockTime > 0"));
        assert!(!holds("DiskUsage = 7500; DiskUsage_RAW = 5092; PeriodicHold = DiskUsage > 6000"));
        assert!(holds(
            "DiskUsage = 9; RequestDisk = DiskUsage; EyrieRunRequestDisk = 5; PeriodicHold = DiskUsage > RequestDisk"
        ));
    }

    #[test]
    fn limits_may_be_expressions_that_read_the_clock() {
        let verdict = |rest| policy("").periodic(&ad(&format!("JobStatus = 2; JobCurrentStartDate = 50; {rest}")), 100);
        let too_long = Hold::new(46, "The job exceeded allowed job duration of 00:30");
        assert_eq!(verdict("AllowedJobDuration = 130 - time()"), Some(Verdict::Hold(too_long)));
        assert_eq!(verdict("TimerRemove = time() + 5"), None);
        assert!(matches!(verdict("TimerRemove = time() - 5"), Some(Verdict::Remove(_))));
    }

    #[test]
    fn a_slip_in_a_reason_costs_only_that_text_and_one_in_a_rule_is_refused() {
        let slip =
            "SYSTEM_PERIODIC_HOLD = true\nSYSTEM_PERIODIC_HOLD_REASON = strcat(\nSYSTEM_PERIODIC_HOLD_SUBCODE = 1 +";
        let usual = Hold::new(26, "The system macro SYSTEM_PERIODIC_HOLD expression 'true' evaluated to TRUE");
        assert_eq!(policy(slip).periodic(&ad("JobStatus = 1"), 0), Some(Verdict::Hold(usual)));
        assert!(
            Policy::read(&Config::load(&ConfigSource::text("SYSTEM_PERIODIC_HOLD = ("), "SCHEDD", None).unwrap())
                .is_err()
        );
    }

    #[test]
    fn a_rule_with_the_shadows_prefix_applies_only_to_jobs_that_run_on_workers() {
        let config = Config::load(&ConfigSource::text("SHADOW.SYSTEM_PERIODIC_HOLD = true"), "SCHEDD", None).unwrap();
        let policy = Policy::read(&config.with_part("SHADOW", |_| false).unwrap()).unwrap();
        let jobs = ["JobStatus = 2", "JobStatus = 1", "JobStatus = 2; JobUniverse = 7"];
        assert_eq!(jobs.map(|job| policy.periodic(&ad(job), 0).is_some()), [true, false, false]);
    }

    #[test]
    fn releases_end_at_the_systems_limit() {
        let policy = policy("SYSTEM_MAX_RELEASES = 2");
        let job =
            |holds| ad(&format!("JobStatus = 5; HoldReasonCode = 13; PeriodicRelease = true; NumHolds = {holds}"));
        assert_eq!([1, 2].map(|holds| policy.periodic(&job(holds), 0).is_some()), [true, false]);
        assert_eq!([2, 3].map(|holds| policy.may_release(&job(holds))), [true, false]);
    }
}
