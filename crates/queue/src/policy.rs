//! Job policy: the expressions by which a job's user or the administrator has it held, released, removed or rerun.

use std::time::Duration;

use eyrie_classad::{Ad, EvalContext, Expr, Name, Value};
use eyrie_config::{BadKnob, Config};
use eyrie_job::{HoldCode, JobStatus, RunsOn, StopReason, attr, evaluated_int, view};
use tracing::warn;

use crate::ad_edit::{completions_after_exit, is_executing};
use crate::state::status_of;

/// The policy reads only ads, so the schedd can evaluate it while the queue is free for others.
pub struct JobPolicy {
    of_schedd: SystemRules,
    /// The rules for a job that is running on a worker. `SHADOW.` knobs can make them differ.
    of_shadow: SystemRules,
    /// `SHADOW.PERIODIC_EXPR_INTERVAL`, if the schedd's own reviews of all jobs are too rare for it.
    pub shadow_interval: Option<Duration>,
    /// `SYSTEM_MAX_RELEASES`; `None` for no limit.
    max_releases: Option<i64>,
    /// `SYSTEM_ON_VACATE_COOL_DOWN`: for how many seconds a job stays idle after its run was cut short.
    vacate_cool_down: Option<Expr>,
    /// The seconds for which a job of the scheduler universe stays idle after it has failed.
    pub scheduler_cool_down: i64,
}

/// `SYSTEM_PERIODIC_HOLD`, `SYSTEM_PERIODIC_RELEASE`, `SYSTEM_PERIODIC_REMOVE` and `SYSTEM_PERIODIC_VACATE`.
struct SystemRules {
    hold: Vec<SystemRule>,
    release: Vec<SystemRule>,
    remove: Vec<SystemRule>,
    vacate: Vec<SystemRule>,
}

/// One of those knobs, or one that its `_NAMES` lists, with its `_REASON` and `_SUBCODE`.
struct SystemRule {
    knob: String,
    when: Expr,
    reason: Option<Expr>,
    subcode: Option<Expr>,
}

/// What the policy wants done with a job. Each text is the reason that the job's ad and its user log get.
#[derive(Debug, PartialEq)]
pub enum PolicyVerdict {
    Hold(StopReason),
    Release(String),
    Remove(String),
    Vacate(StopReason),
    /// The job has exited, and is to run again.
    Rerun(String),
    /// The job has finished, and no longer asks to stay in the queue.
    Leave,
}

impl JobPolicy {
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
        })
    }

    /// What the periodic expressions and the limits on a job's duration ask for now, if anything.
    pub fn periodic(&self, job: &Ad, now: i64) -> Option<PolicyVerdict> {
        if status_of(job) != JobStatus::Running {
            return self.check_in_any_status(job, now);
        }
        let job = match RunsOn::of(job) {
            RunsOn::Slot => view::while_running(job, now).build(),
            RunsOn::Schedd | RunsOn::Ec2 => job.clone(),
        };
        if let Some(why) = check_duration(&job, now) {
            return Some(PolicyVerdict::Hold(why));
        }
        if let Some(why) = self.check_vacate(&job, now) {
            return Some(PolicyVerdict::Vacate(why));
        }
        self.check_in_any_status(&job, now)
    }

    /// What becomes of a running job whose ad has its exit status. `None` means that it is complete.
    pub fn at_exit(&self, job: &Ad, now: i64) -> Option<PolicyVerdict> {
        let mut ad = if RunsOn::of(job) == RunsOn::Slot { view::while_running(job, now) } else { job.edit() };
        let job = ad.set(attr::NUM_JOB_COMPLETIONS, completions_after_exit(job)).build();
        if let Some(why) = check_duration(&job, now) {
            return Some(PolicyVerdict::Hold(why));
        }
        if let Some(verdict) = self.check_in_any_status(&job, now) {
            return Some(verdict);
        }
        let context = EvalContext::for_policy(now).my(&job);
        if let Some(why) = fired(&job, &context, attr::ON_EXIT_HOLD, &[]) {
            return Some(PolicyVerdict::Hold(why));
        }
        let on_exit_remove = job.attribute(attr::ON_EXIT_REMOVE)?;
        if context.attribute(on_exit_remove.name()).as_bool() != Some(false) {
            return None;
        }
        let text = on_exit_remove.text();
        Some(PolicyVerdict::Rerun(format!("The job attribute OnExitRemove expression '{text}' evaluated to FALSE")))
    }

    /// Whether `SYSTEM_MAX_RELEASES` lets a user who is no superuser release this held job.
    pub fn may_release(&self, job: &Ad) -> bool {
        self.max_releases.is_none_or(|limit| job.int(attr::NUM_HOLDS).unwrap_or(0) <= limit)
    }

    /// For how many seconds a job whose run was cut short stays idle. Any such time takes the place of a hold.
    pub(crate) fn cool_down_after_vacate(&self, job: &Ad, now: i64) -> i64 {
        let rule = self.vacate_cool_down.as_ref().filter(|_| RunsOn::of(job) == RunsOn::Slot);
        rule.and_then(|rule| rule.eval(&EvalContext::for_policy(now).my(job)).as_int()).unwrap_or(0).max(0)
    }

    fn rules_for(&self, job: &Ad) -> &SystemRules {
        let has_shadow = status_of(job) == JobStatus::Running && RunsOn::of(job) == RunsOn::Slot;
        if has_shadow { &self.of_shadow } else { &self.of_schedd }
    }

    fn check_vacate(&self, job: &Ad, now: i64) -> Option<StopReason> {
        let context = EvalContext::for_policy(now).my(job);
        let why = fired(job, &context, attr::PERIODIC_VACATE, &self.rules_for(job).vacate)?;
        let code = match why.code {
            HoldCode::JOB_POLICY => HoldCode::JOB_POLICY_VACATE,
            _ => HoldCode::SYSTEM_POLICY_VACATE,
        };
        Some(StopReason { code, ..why })
    }

    /// The first of these that applies: `LeaveJobInQueue`, `TimerRemove`, a hold or a release, and a removal.
    fn check_in_any_status(&self, job: &Ad, now: i64) -> Option<PolicyVerdict> {
        let status = status_of(job);
        let context = EvalContext::for_policy(now).my(job);
        let rules = self.rules_for(job);
        let fired = |attribute, rules| fired(job, &context, attribute, rules);
        if status.is_final() && !asks_to_stay(job, now) {
            return Some(PolicyVerdict::Leave);
        }
        let hold_code = job.int(attr::HOLD_REASON_CODE).map(HoldCode).filter(|_| status == JobStatus::Held);
        if status == JobStatus::Removed || hold_code == Some(HoldCode::SPOOLING_INPUT) {
            return None;
        }
        // HTCondor lets a policy release a job once less often than it lets a user.
        let may_release = || self.max_releases.is_none_or(|limit| job.int(attr::NUM_HOLDS).unwrap_or(0) < limit);
        let change = || match status {
            JobStatus::Idle | JobStatus::Running => fired(attr::PERIODIC_HOLD, &rules.hold).map(PolicyVerdict::Hold),
            JobStatus::Held if hold_code != Some(HoldCode::USER_REQUEST) && may_release() => {
                fired(attr::PERIODIC_RELEASE, &rules.release).map(|why| PolicyVerdict::Release(why.message))
            }
            _ => None,
        };
        let remove = || fired(attr::PERIODIC_REMOVE, &rules.remove).map(|why| PolicyVerdict::Remove(why.message));
        check_timer(job, now).or_else(change).or_else(remove)
    }
}

impl SystemRules {
    fn read(config: &Config) -> Result<Self, BadKnob> {
        Ok(Self {
            hold: SystemRule::read_all(config, "SYSTEM_PERIODIC_HOLD")?,
            release: SystemRule::read_all(config, "SYSTEM_PERIODIC_RELEASE")?,
            remove: SystemRule::read_all(config, "SYSTEM_PERIODIC_REMOVE")?,
            vacate: SystemRule::read_all(config, "SYSTEM_PERIODIC_VACATE")?,
        })
    }
}

impl SystemRule {
    /// The rules that `<base>_NAMES` lists, and then `<base>` itself.
    fn read_all(config: &Config, base: &str) -> Result<Vec<Self>, BadKnob> {
        let named = config.list(&format!("{base}_NAMES"))?.into_iter().map(|name| format!("{base}_{name}"));
        let mut rules = Vec::new();
        for knob in named.chain([base.to_owned()]) {
            let reason = explanation(config, &format!("{knob}_REASON"));
            let subcode = explanation(config, &format!("{knob}_SUBCODE"));
            if let Some(when) = config.optional(&knob)? {
                rules.push(Self { knob, when, reason, subcode });
            }
        }
        Ok(rules)
    }
}

/// Whether a job that has finished asks to stay in the queue, as a spooled one does until its outputs are fetched.
pub fn asks_to_stay(job: &Ad, now: i64) -> bool {
    EvalContext::for_policy(now).my(job).attribute(&Name::new(attr::LEAVE_JOB_IN_QUEUE)).is_true()
}

/// A rule's reason or subcode. A mistake in it costs only that text, since the rule itself can still be enforced.
fn explanation(config: &Config, knob: &str) -> Option<Expr> {
    config.optional(knob).inspect_err(|why| warn!("{why}; the rule applies without it")).ok()?
}

/// `TimerRemove` has the time after which the job is removed.
fn check_timer(job: &Ad, now: i64) -> Option<PolicyVerdict> {
    let timer = job.attribute(attr::TIMER_REMOVE)?;
    let reason = |value| format!("The job attribute TimerRemove expression '{}' evaluated to {value}", timer.text());
    match evaluated_int(job, attr::TIMER_REMOVE, now) {
        Some(time) => (0..now).contains(&time).then(|| PolicyVerdict::Remove(reason("TRUE"))),
        None if status_of(job) == JobStatus::Running && RunsOn::of(job) == RunsOn::Slot => {
            Some(PolicyVerdict::Hold(StopReason::new(HoldCode::JOB_POLICY_UNDEFINED, reason("UNDEFINED"))))
        }
        None => None,
    }
}

/// The reason for acting, if the job's own expression or one of the rules is true.
fn fired(job: &Ad, context: &EvalContext, attribute: &str, rules: &[SystemRule]) -> Option<StopReason> {
    let explained = |code, reason: Value, subcode: Value, usual: String| {
        let reason = reason.as_str().filter(|reason| !reason.is_empty()).unwrap_or(&usual);
        StopReason::new(code, reason).with_subcode(subcode.as_int().unwrap_or(0))
    };
    if let Some(own) = job.attribute(attribute).filter(|own| context.attribute(own.name()).is_true()) {
        let reason = context.attribute(&Name::new(&format!("{attribute}Reason")));
        let subcode = context.attribute(&Name::new(&format!("{attribute}SubCode")));
        let usual = format!("The job attribute {attribute} expression '{}' evaluated to TRUE", own.text());
        return Some(explained(HoldCode::JOB_POLICY, reason, subcode, usual));
    }
    let SystemRule { knob, when, reason, subcode } = rules.iter().find(|rule| rule.when.eval(context).is_true())?;
    let reason = reason.as_ref().map_or(Value::Undefined, |reason| reason.eval(context));
    let subcode = subcode.as_ref().map_or(Value::Undefined, |subcode| subcode.eval(context));
    let usual = format!("The system macro {knob} expression '{when}' evaluated to TRUE");
    Some(explained(HoldCode::SYSTEM_POLICY, reason, subcode, usual))
}

/// The hold for a job that has exceeded `AllowedJobDuration` or `AllowedExecuteDuration`.
fn check_duration(job: &Ad, now: i64) -> Option<StopReason> {
    let started = job.int(attr::JOB_CURRENT_START_DATE)?;
    let exceeded = |code, what, allowed| {
        StopReason::new(code, format!("The job exceeded allowed {what} duration of {}", short_duration(allowed)))
    };
    if let Some(allowed) = evaluated_int(job, attr::ALLOWED_JOB_DURATION, now)
        && now.saturating_sub(started) >= allowed
    {
        return Some(exceeded(HoldCode::JOB_DURATION_EXCEEDED, "job", allowed));
    }
    let allowed = evaluated_int(job, attr::ALLOWED_EXECUTE_DURATION, now)?;
    let executing = match RunsOn::of(job) {
        RunsOn::Schedd => started,
        _ => job.int(attr::JOB_CURRENT_START_EXECUTING_DATE).filter(|_| is_executing(job))?,
    };
    // The limit holds for the time since the last checkpoint.
    let since = executing.max(job.int(attr::TRANSFER_OUT_FINISHED).unwrap_or(0));
    (now.saturating_sub(since) > allowed).then(|| exceeded(HoldCode::JOB_EXECUTE_EXCEEDED, "execute", allowed))
}

/// Writes a duration as `00:03`, `1:00:00` or `2+00:00:00`.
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
    use crate::testing::ad;

    fn policy(text: &str) -> JobPolicy {
        JobPolicy::read(&Config::load(&ConfigSource::text(text), "SCHEDD", None).unwrap()).unwrap()
    }

    #[test]
    fn the_job_speaks_before_the_system_and_each_has_its_code() {
        let system = policy(
            "SYSTEM_PERIODIC_HOLD_NAMES = Big\nSYSTEM_PERIODIC_HOLD_Big = Size > 5\n\
             SYSTEM_PERIODIC_HOLD_Big_REASON = strcat(\"size \", Size)\nSYSTEM_PERIODIC_HOLD_Big_SUBCODE = 9",
        );
        let verdict = |job| system.periodic(&ad(job), 100);
        assert_eq!(verdict("JobStatus = 1; Size = 5"), None);
        assert_eq!(
            verdict("JobStatus = 1; Size = 6"),
            Some(PolicyVerdict::Hold(StopReason::new(HoldCode::SYSTEM_POLICY, "size 6").with_subcode(9)))
        );
        let own = StopReason::new(
            HoldCode::JOB_POLICY,
            "The job attribute PeriodicHold expression 'Size > 1' evaluated to TRUE",
        );
        assert_eq!(verdict("JobStatus = 2; Size = 6; PeriodicHold = Size > 1"), Some(PolicyVerdict::Hold(own)));
    }

    #[test]
    fn only_a_user_releases_what_a_user_held() {
        let verdict = |code| {
            policy("").periodic(&ad(&format!("JobStatus = 5; PeriodicRelease = true; HoldReasonCode = {code}")), 0)
        };
        assert!(
            verdict(1).is_none() && verdict(16).is_none() && matches!(verdict(13), Some(PolicyVerdict::Release(_)))
        );
    }

    #[test]
    fn an_exit_is_final_unless_an_expression_is_plainly_false() {
        let verdict = |rest| policy("").at_exit(&ad(&format!("JobStatus = 2; ExitCode = 1; {rest}")), 0);
        assert_eq!(verdict("OnExitRemove = Missing"), None);
        assert!(matches!(verdict("OnExitRemove = ExitCode == 0"), Some(PolicyVerdict::Rerun(_))));
        assert!(matches!(verdict("OnExitRemove = false; OnExitHold = ExitCode == 1"), Some(PolicyVerdict::Hold(_))));
    }

    #[test]
    fn execution_time_counts_only_from_this_run() {
        let job = |began| {
            ad(&format!(
                "JobStatus = 2; JobCurrentStartDate = 50; AllowedExecuteDuration = 10; \
                 JobCurrentStartExecutingDate = {began}"
            ))
        };
        assert_eq!(policy("").periodic(&job(40), 100), None);
        assert!(matches!(
            policy("").periodic(&job(60), 100),
            Some(PolicyVerdict::Hold(StopReason { code: HoldCode::JOB_EXECUTE_EXCEEDED, .. }))
        ));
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
        let too_long =
            StopReason::new(HoldCode::JOB_DURATION_EXCEEDED, "The job exceeded allowed job duration of 00:30");
        assert_eq!(verdict("AllowedJobDuration = 130 - time()"), Some(PolicyVerdict::Hold(too_long)));
        assert_eq!(verdict("TimerRemove = time() + 5"), None);
        assert!(matches!(verdict("TimerRemove = time() - 5"), Some(PolicyVerdict::Remove(_))));
    }

    #[test]
    fn a_mistake_in_a_reason_costs_only_that_text_and_one_in_a_rule_is_refused() {
        let mistaken =
            "SYSTEM_PERIODIC_HOLD = true\nSYSTEM_PERIODIC_HOLD_REASON = strcat(\nSYSTEM_PERIODIC_HOLD_SUBCODE = 1 +";
        let usual = StopReason::new(
            HoldCode::SYSTEM_POLICY,
            "The system macro SYSTEM_PERIODIC_HOLD expression 'true' evaluated to TRUE",
        );
        assert_eq!(policy(mistaken).periodic(&ad("JobStatus = 1"), 0), Some(PolicyVerdict::Hold(usual)));
        assert!(
            JobPolicy::read(&Config::load(&ConfigSource::text("SYSTEM_PERIODIC_HOLD = ("), "SCHEDD", None).unwrap())
                .is_err()
        );
    }

    #[test]
    fn a_rule_with_the_shadows_prefix_applies_only_to_jobs_that_run_on_workers() {
        let config = Config::load(&ConfigSource::text("SHADOW.SYSTEM_PERIODIC_HOLD = true"), "SCHEDD", None).unwrap();
        let policy = JobPolicy::read(&config.with_part("SHADOW", |_| false).unwrap()).unwrap();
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
