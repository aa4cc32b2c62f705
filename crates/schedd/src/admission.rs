//! What a job's ad may hold: the attributes that are not the user's to set, and the features that Eyrie lacks.

use eyrie_classad::{Ad, EvalContext, Expr, Name};
use eyrie_config::{BadKnob, Config};
use eyrie_host::hash::HashSet;
use eyrie_job::attr;

use crate::job::GRID;
use crate::queue::Tallies;

/// Whatever the config says, these are fixed once a job is queued.
const FIXED: [&str; 9] = [
    "Owner",
    "User",
    attr::OS_USER,
    attr::CLUSTER_ID,
    attr::PROC_ID,
    "GlobalJobId",
    attr::JOB_UNIVERSE,
    attr::JOB_STATUS,
    "MyType",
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
        let context = EvalContext::new(now).my(schedd).target(job);
        let mut warning = eyrie_support::ignored_features(job);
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
    name.eq_ignore_ascii_case(attr::OS_USER)
        || name.get(..9).is_some_and(|start| start.eq_ignore_ascii_case("AuthToken"))
}

/// The schedd's ad as submit requirements see it, which may also say `JOB` for `TARGET` and `SCHEDD` for `MY`.
pub(crate) fn for_requirements(schedd: &Ad) -> Ad {
    schedd.edit().set_text("JOB", "TARGET").set_text("SCHEDD", "MY").build()
}

pub(crate) fn check_features(job: &Ad) -> Result<(), String> {
    eyrie_support::check_job(job).map_err(|why| why.to_string())?;
    if job.int(attr::JOB_UNIVERSE) == Some(GRID) && crate::cloud::endpoint(job).is_none() {
        return Err(refusal("the grid universe, but for `grid_resource = ec2 URL`"));
    }
    Ok(())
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
                Rules::read(&Config::load(&eyrie_config::ConfigSource::text(&text), "SCHEDD", None).unwrap()).unwrap();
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
