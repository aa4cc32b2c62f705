//! What a job's ad may hold: the attributes that are not the user's to set, and the features that Eyrie lacks.

use eyrie_classad::{Ad, Context, Expr, Name, Value};
use eyrie_config::{BadKnob, Config};
use foldhash::HashSet;

use crate::job::{GRID, SCHEDULER, VANILLA};
use crate::queue::Tallies;

/// Whatever the config says, these are fixed once a job is queued.
const FIXED: [&str; 9] =
    ["Owner", "User", "OsUser", "ClusterId", "ProcId", "GlobalJobId", "JobUniverse", "JobStatus", "MyType"];

/// An attribute, and the submit command that sets it. A job is refused if it is there, and not false or empty.
const LACKING: [(&str, &str); 23] = [
    ("StreamIn", "stream_input"),
    ("StreamOut", "stream_output"),
    ("StreamErr", "stream_error"),
    ("WantIOProxy", "want_io_proxy (condor_chirp)"),
    ("WantParallelScheduling", "parallel scheduling"),
    ("CronMinute", "cron_minute"),
    ("CronHour", "cron_hour"),
    ("CronDayOfMonth", "cron_day_of_month"),
    ("CronMonth", "cron_month"),
    ("CronDayOfWeek", "cron_day_of_week"),
    ("DeferralTime", "deferral_time"),
    ("NextJobStartDelay", "next_job_start_delay"),
    ("OAuthServicesNeeded", "use_oauth_services"),
    ("SendCredential", "send_credential"),
    ("DockerSendCredentials", "docker_send_credentials"),
    ("CheckpointDestination", "checkpoint_destination"),
    ("CommonInputFiles", "common input files"),
    ("CommonInputCatalogs", "common input files"),
    ("OnEvictChecks", "retry_request_memory and on_evict_checks"),
    ("DataReuseManifestSHA256", "data reuse manifests"),
    ("FlockTo", "a job's own FlockTo"),
    ("UserLogUseXML", "log_xml"),
    ("PrimaryUnixGroup", "primary_unix_group"),
];

/// The same, for what a job can run without. These get a warning.
const WITHOUT_EFFECT: [(&str, &str); 4] = [
    ("JobNotification", "notification"),
    ("JobAdInformationAttrs", "job_ad_information_attrs"),
    ("UserLogExecuteEventAttrs", "ulog_execute_attrs"),
    ("LastMatchListLength", "match_list_length"),
];

pub(crate) struct Rules {
    fixed: HashSet<Name>,
    /// Only the schedd may set these, since other programs take them as proof.
    secure: HashSet<Name>,
    /// Only a superuser may change these.
    protected: HashSet<Name>,
    requirements: Vec<Requirement>,
    max_jobs: i64,
    max_per_owner: i64,
    max_per_submission: i64,
}

struct Requirement {
    name: String,
    holds: Expr,
    reason: Option<Expr>,
    is_warning: bool,
}

impl Rules {
    pub(crate) fn read(config: &Config) -> Result<Self, BadKnob> {
        let names = |kind: &str| {
            let lists = [config.list(&format!("SYSTEM_{kind}_JOB_ATTRS"))?, config.list(&format!("{kind}_JOB_ATTRS"))?];
            Ok::<HashSet<_>, BadKnob>(lists.concat().iter().map(|name| Name::new(name)).collect())
        };
        let requirement = |name: String| {
            let knob = format!("SUBMIT_REQUIREMENT_{name}");
            let holds =
                config.optional(&knob)?.ok_or_else(|| config.bad(&knob, "SUBMIT_REQUIREMENT_NAMES lists it"))?;
            let is_warning = config.optional(&format!("{knob}_IS_WARNING"))?.unwrap_or(false);
            let reason = config.optional(&format!("{knob}_REASON")).unwrap_or_else(|why| {
                tracing::warn!("{why}; a job that fails the requirement is told only its name");
                None
            });
            Ok::<_, BadKnob>(Requirement { name, holds, reason, is_warning })
        };
        let limit = |knob| config.integer(knob).map(|limit| if limit < 0 { i64::MAX } else { limit });
        Ok(Self {
            fixed: names("IMMUTABLE")?.into_iter().chain(FIXED.map(Name::new)).collect(),
            secure: names("SECURE")?,
            protected: names("PROTECTED")?,
            requirements: config
                .list("SUBMIT_REQUIREMENT_NAMES")?
                .into_iter()
                .map(requirement)
                .collect::<Result<_, _>>()?,
            max_jobs: limit("MAX_JOBS_SUBMITTED")?,
            max_per_owner: limit("MAX_JOBS_PER_OWNER")?,
            max_per_submission: limit("MAX_JOBS_PER_SUBMISSION")?,
        })
    }

    pub(crate) fn is_secure(&self, name: &str) -> bool {
        is_proof_of_identity(name) || self.secure.contains(&Name::new(name))
    }

    /// Whether a job that is queued may have this attribute changed.
    pub(crate) fn may_edit(&self, name: &str, is_super: bool) -> bool {
        let key = Name::new(name);
        !self.fixed.contains(&key) && !self.is_secure(name) && (is_super || !self.protected.contains(&key))
    }

    /// The first limit that so many new jobs would pass: the number by which `condor_submit` knows it, and its knob.
    pub(crate) fn limit_passed(&self, tallies: &Tallies, user: &str, new: i64) -> Option<(i64, &'static str)> {
        let limits = [
            (-2, "MAX_JOBS_SUBMITTED", tallies.all.total(), self.max_jobs),
            (-3, "MAX_JOBS_PER_OWNER", tallies.of_user(user).total(), self.max_per_owner),
            (-4, "MAX_JOBS_PER_SUBMISSION", 0, self.max_per_submission),
        ];
        limits.into_iter().find(|(_, _, queued, limit)| queued + new > *limit).map(|(code, knob, ..)| (code, knob))
    }

    /// A refusal, or else perhaps a warning.
    pub(crate) fn judge(&self, job: &Ad, schedd: &Ad, now: i64) -> Result<Option<String>, String> {
        check_features(job)?;
        let context = Context::new(now).my(schedd).target(job);
        let idle = WITHOUT_EFFECT.iter().find(|(name, _)| job.attribute(name).is_some_and(|it| is_on(name, it.text())));
        let mut warning = idle.map(|(_, command)| format!("`{command}` has no effect in Eyrie's schedd"));
        for Requirement { name, holds, reason, is_warning } in &self.requirements {
            // As in HTCondor, this refuses the job even if the requirement is only a warning.
            let Some(is_met) = holds.eval(&context).as_bool() else {
                return Err(format!("Submit requirement {name} evaluated to non-boolean."));
            };
            if !is_met {
                let reason = reason.as_ref().and_then(|reason| reason.eval(&context).as_str().map(String::from));
                let reason = reason.unwrap_or_else(|| format!("Submit requirement {name} not met."));
                if !is_warning {
                    return Err(reason);
                }
                warning = Some(warning.map(|earlier| format!("{earlier}\n{reason}")).unwrap_or(reason));
            }
        }
        Ok(warning)
    }
}

/// Whether it is `OsUser` or one of `AuthToken*`, which only the schedd may set, whatever the config says.
pub(crate) fn is_proof_of_identity(name: &str) -> bool {
    name.eq_ignore_ascii_case("OsUser") || name.get(..9).is_some_and(|start| start.eq_ignore_ascii_case("AuthToken"))
}

/// The schedd's ad as submit requirements see it, which may also say `JOB` for `TARGET` and `SCHEDD` for `MY`.
pub(crate) fn for_requirements(schedd: &Ad) -> Ad {
    schedd.edit().set_text("JOB", "TARGET").set_text("SCHEDD", "MY").build()
}

pub(crate) fn check_features(job: &Ad) -> Result<(), String> {
    let universe = match job.attribute("JobUniverse").and_then(|universe| universe.text().parse().ok()) {
        Some(VANILLA | SCHEDULER) => None,
        Some(GRID) => {
            crate::cloud::endpoint(job).is_none().then_some("the grid universe, but for `grid_resource = ec2 URL`")
        }
        Some(10) => Some("the java universe"),
        Some(11) => Some("the parallel universe"),
        Some(12) => Some("the local universe"),
        Some(13) => Some("the vm universe"),
        _ => Some("the job's universe"),
    };
    let lacking = || LACKING.iter().find_map(|(name, _)| lacks(name, job.attribute(name)?.text()));
    // Stock's shadow signs these with the user's keys.
    let is_signed = |name| job.string(name).is_some_and(|files| files.contains("s3://") || files.contains("gs://"));
    let signing = ["TransferInput", "TransferOutputRemaps", "OutputDestination"].into_iter().any(is_signed);
    universe.or(signing.then_some("s3:// and gs:// URLs")).map(refusal).or_else(lacking).map_or(Ok(()), Err)
}

/// The refusal, if this value of this attribute asks for what Eyrie does not have.
pub(crate) fn lacks(name: &str, text: &str) -> Option<String> {
    let (attribute, command) = LACKING.iter().find(|(attribute, _)| attribute.eq_ignore_ascii_case(name))?;
    is_on(attribute, text).then(|| refusal(command))
}

fn is_on(attribute: &str, text: &str) -> bool {
    match Value::literal(text) {
        Some(Value::Undefined | Value::Bool(false)) => false,
        Some(Value::Int(0)) => attribute.starts_with("Cron"),
        Some(Value::Str(text)) => !text.is_empty(),
        _ => true,
    }
}

pub(crate) fn refusal(feature: &str) -> String {
    format!("Eyrie's schedd does not support {feature}; leave it out, or submit to an HTCondor schedd")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::queue::tests::ad;

    #[test]
    fn a_submit_requirement_refuses_unless_it_is_true_or_plainly_only_warns() {
        let judge = |requirement: &str, is_warning: bool| {
            let text = format!(
                "SUBMIT_REQUIREMENT_NAMES = R\nSUBMIT_REQUIREMENT_R = {requirement}\n\
                 SUBMIT_REQUIREMENT_R_IS_WARNING = {is_warning}\nSUBMIT_REQUIREMENT_R_REASON = \"unclosed"
            );
            let rules =
                Rules::read(&Config::load(&eyrie_config::Source::text(&text), "SCHEDD", None).unwrap()).unwrap();
            rules.judge(&ad("JobUniverse = 5; Owner = \"bob\""), &for_requirements(&ad("Load = 3")), 0)
        };
        assert_eq!(judge("JOB.Owner == \"bob\" && SCHEDD.Load == 3 && 1", false), Ok(None));
        assert_eq!(judge("1", false), Ok(None));
        assert_eq!(judge("JOB.Owner =!= \"bob\"", false), Err("Submit requirement R not met.".into()));
        assert_eq!(judge("false", true), Ok(Some("Submit requirement R not met.".into())));
        for broken in ["Missing > 1", "1 / 0", "\"yes\""] {
            assert!(judge(broken, true).unwrap_err().contains("non-boolean"), "{broken}");
        }
    }

    #[test]
    fn what_is_lacking_is_refused_by_name_unless_it_is_turned_off() {
        let refusal = |job| check_features(&ad(job)).err().unwrap_or_default();
        assert_eq!(refusal("JobUniverse = 5; StreamOut = false; OAuthServicesNeeded = \"\""), "");
        assert!(refusal("JobUniverse = 11").contains("the parallel universe"));
        assert!(refusal("JobUniverse = 2 + 3").contains("universe"));
        assert!(refusal("JobUniverse = 7; streamout = true").contains("stream_output"));
        assert!(refusal("JobUniverse = 5; CronMinute = 0").contains("cron_minute"));
    }
}
