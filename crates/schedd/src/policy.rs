//! The expressions by which a job, or the administrator, holds, releases, removes and reruns it.

use eyrie_classad::{Ad, Context, Expr, Name, Value};
use eyrie_config::{BadKnob, Config};

use crate::job::{Hold, Status, code};

#[derive(Default)]
pub(crate) struct Policy {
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
    Vacate,
    /// It has exited, and is to run again.
    Rerun(String),
    /// It has ended, and no longer asks to stay in the queue.
    Leave,
}

impl Policy {
    pub(crate) fn read(config: &Config) -> Result<Self, BadKnob> {
        let rules = |what| {
            let base = format!("SYSTEM_PERIODIC_{what}");
            let named = config.list(&format!("{base}_NAMES"))?.into_iter().map(|name| format!("{base}_{name}"));
            let mut rules = Vec::new();
            for knob in named.chain([base.clone()]) {
                let [reason, subcode] = ["REASON", "SUBCODE"].map(|part| config.optional(&format!("{knob}_{part}")));
                let (reason, subcode) = (reason?, subcode?);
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

    pub(crate) fn periodic(&self, job: &Ad, now: i64) -> Option<Verdict> {
        let (status, context) = (Status::of(job), Context::modest(now).my(job));
        let fired = |attribute, rules| fired(job, &context, attribute, rules);
        if status.is_final() && !context.attribute(&Name::new("LeaveJobInQueue")).is_true() {
            return Some(Verdict::Leave);
        }
        let is_running = status == Status::Running;
        if let Some(hold) = overtime(job, now).filter(|_| is_running) {
            return Some(Verdict::Hold(hold));
        }
        if is_running && fired("PeriodicVacate", &self.vacate).is_some() {
            return Some(Verdict::Vacate);
        }
        let change = match status {
            Status::Removed => return None,
            _ if job.int("TimerRemove").is_some_and(|time| (0..now).contains(&time)) => {
                Some(Verdict::Remove("The time in the job attribute TimerRemove has passed".into()))
            }
            Status::Idle | Status::Running => fired("PeriodicHold", &self.hold).map(Verdict::Hold),
            Status::Held if !matches!(job.int("HoldReasonCode"), Some(code::USER_REQUEST | code::SPOOLING)) => {
                fired("PeriodicRelease", &self.release).map(|why| Verdict::Release(why.reason))
            }
            Status::Held | Status::Completed => None,
        };
        change.or_else(|| fired("PeriodicRemove", &self.remove).map(|why| Verdict::Remove(why.reason)))
    }

    /// For a job whose ad has its exit status. `None` if it is complete.
    pub(crate) fn at_exit(&self, job: &Ad, now: i64) -> Option<Verdict> {
        let context = Context::modest(now).my(job);
        let rerun = || {
            let check = job.attribute("OnExitRemove")?;
            let reason = || format!("The job attribute OnExitRemove expression '{}' evaluated to FALSE", check.text());
            (context.attribute(check.name()).as_bool() == Some(false)).then(|| Verdict::Rerun(reason()))
        };
        let periodic = self.periodic(job, now).filter(|verdict| *verdict != Verdict::Vacate);
        periodic.or_else(|| fired(job, &context, "OnExitHold", &[]).map(Verdict::Hold)).or_else(rerun)
    }
}

/// Why, if the job's own expression or one of the rules is true.
fn fired(job: &Ad, context: &Context, attribute: &str, rules: &[Rule]) -> Option<Hold> {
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
    let started = job.int("JobCurrentStartDate")?;
    let executing = job.int("JobCurrentStartExecutingDate").filter(|time| *time >= started);
    let check = |attribute, since: Option<i64>, code, what| {
        let allowed = job.int(attribute)?;
        let (hours, minutes, seconds) = (allowed / 3600, allowed / 60 % 60, allowed % 60);
        let reason = || format!("The job exceeded allowed {what} duration of {hours}:{minutes:02}:{seconds:02}");
        (now.saturating_sub(since?) > allowed).then(|| Hold::new(code, reason()))
    };
    check("AllowedJobDuration", Some(started), code::JOB_DURATION, "job")
        .or_else(|| check("AllowedExecuteDuration", executing, code::EXECUTE_DURATION, "execute"))
}

#[cfg(test)]
mod tests {
    use eyrie_config::Source;

    use super::*;
    use crate::queue::tests::ad;

    fn policy(text: &str) -> Policy {
        Policy::read(&Config::load(&Source::text(text), "SCHEDD", None).unwrap()).unwrap()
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
}
