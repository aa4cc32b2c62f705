//! What a job's ad may hold: the attributes that are not the user's to set, the administrator's submit requirements
//! and limits, and the features that Eyrie lacks.

use eyrie_classad::{Ad, EvalContext, Expr, Name};
use eyrie_config::{BadKnob, Config};
use eyrie_host::hash::HashSet;
use eyrie_job::{RunsOn, attr};
use tracing::warn;

use crate::admission_error::AdmissionError;
use crate::counts::QueueCounts;

/// Whatever the config says, these cannot be changed once a job is queued.
const ALWAYS_IMMUTABLE: [&str; 9] = [
    attr::OWNER,
    attr::USER,
    attr::OS_USER,
    attr::CLUSTER_ID,
    attr::PROC_ID,
    attr::GLOBAL_JOB_ID,
    attr::JOB_UNIVERSE,
    attr::JOB_STATUS,
    attr::MY_TYPE,
];

pub struct AdmissionRules {
    /// `IMMUTABLE_JOB_ATTRS`: nobody may change these once the job is queued.
    immutable: HashSet<Name>,
    /// `SECURE_JOB_ATTRS`: only the schedd may set these, since other programs take them as proof.
    secure: HashSet<Name>,
    /// `PROTECTED_JOB_ATTRS`: only a superuser may change these.
    protected: HashSet<Name>,
    requirements: Vec<SubmitRequirement>,
    max_jobs: i64,
    max_per_owner: i64,
    max_per_submission: i64,
}

/// `SUBMIT_REQUIREMENT_<Name>`.
struct SubmitRequirement {
    name: String,
    condition: Expr,
    reason: Option<Expr>,
    is_warning: bool,
}

/// The rights with which a job is edited.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Editor {
    Owner,
    SuperUser,
}

/// A limit on the number of jobs. The numbers are those by which `condor_submit` knows each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SubmitLimit {
    InQueue = -2,
    PerOwner = -3,
    PerSubmission = -4,
}

impl AdmissionRules {
    pub(crate) fn read(config: &Config) -> Result<Self, BadKnob> {
        let limit =
            |limit: SubmitLimit| config.integer(limit.knob()).map(|most| if most < 0 { i64::MAX } else { most });
        let mut immutable = attribute_names(config, "IMMUTABLE_JOB_ATTRS")?;
        immutable.extend(ALWAYS_IMMUTABLE.map(Name::new));
        let mut requirements = Vec::new();
        for name in config.list("SUBMIT_REQUIREMENT_NAMES")? {
            requirements.push(SubmitRequirement::read(config, name)?);
        }
        Ok(Self {
            immutable,
            secure: attribute_names(config, "SECURE_JOB_ATTRS")?,
            protected: attribute_names(config, "PROTECTED_JOB_ATTRS")?,
            requirements,
            max_jobs: limit(SubmitLimit::InQueue)?,
            max_per_owner: limit(SubmitLimit::PerOwner)?,
            max_per_submission: limit(SubmitLimit::PerSubmission)?,
        })
    }

    /// Whether only the schedd may set this attribute.
    pub fn is_secure(&self, name: &str) -> bool {
        is_proof_of_identity(name) || self.secure.contains(&Name::new(name))
    }

    /// Whether a job that is queued may have this attribute changed.
    pub fn may_edit(&self, name: &str, editor: Editor) -> bool {
        let key = Name::new(name);
        let is_protected = editor != Editor::SuperUser && self.protected.contains(&key);
        !self.immutable.contains(&key) && !self.is_secure(name) && !is_protected
    }

    /// Gives the first limit that so many new jobs of this user would exceed.
    pub fn check_limits(&self, counts: &QueueCounts, user: &str, new_jobs: i64) -> Result<(), SubmitLimit> {
        if counts.all.total() + new_jobs > self.max_jobs {
            Err(SubmitLimit::InQueue)
        } else if counts.of_user(user).total() + new_jobs > self.max_per_owner {
            Err(SubmitLimit::PerOwner)
        } else if new_jobs > self.max_per_submission {
            Err(SubmitLimit::PerSubmission)
        } else {
            Ok(())
        }
    }

    /// Gives the reasons of the requirements that only warn and that the job does not meet.
    pub(crate) fn check_requirements(&self, job: &Ad, schedd: &Ad, now: i64) -> Result<Vec<String>, AdmissionError> {
        let context = EvalContext::new(now).my(schedd).target(job);
        let mut warnings = Vec::new();
        for SubmitRequirement { name, condition, reason, is_warning } in &self.requirements {
            match condition.eval(&context).as_bool() {
                Some(true) => continue,
                Some(false) => {}
                // As in HTCondor, this refuses the job even if the requirement is only a warning.
                None => return Err(AdmissionError::RequirementNotBoolean { name: name.clone() }),
            }
            let reason = reason.as_ref().and_then(|reason| reason.eval(&context).as_str().map(String::from));
            let reason = reason.unwrap_or_else(|| format!("Submit requirement {name} not met."));
            if !is_warning {
                return Err(AdmissionError::RequirementNotMet(reason));
            }
            warnings.push(reason);
        }
        Ok(warnings)
    }
}

impl SubmitRequirement {
    fn read(config: &Config, name: String) -> Result<Self, BadKnob> {
        let knob = format!("SUBMIT_REQUIREMENT_{name}");
        let condition =
            config.optional(&knob)?.ok_or_else(|| config.bad(&knob, "SUBMIT_REQUIREMENT_NAMES lists it"))?;
        let is_warning = config.optional(&format!("{knob}_IS_WARNING"))?.unwrap_or(false);
        let reason = config.optional(&format!("{knob}_REASON")).unwrap_or_else(|why| {
            warn!("{why}; a job that fails the requirement is told only its name");
            None
        });
        Ok(Self { name, condition, reason, is_warning })
    }
}

impl SubmitLimit {
    pub fn code(self) -> i64 {
        self as i64
    }

    pub fn knob(self) -> &'static str {
        match self {
            Self::InQueue => "MAX_JOBS_SUBMITTED",
            Self::PerOwner => "MAX_JOBS_PER_OWNER",
            Self::PerSubmission => "MAX_JOBS_PER_SUBMISSION",
        }
    }
}

/// Whether the attribute is `OsUser` or one of `AuthToken*`, which only the schedd may set, whatever the config says.
pub fn is_proof_of_identity(name: &str) -> bool {
    name.eq_ignore_ascii_case(attr::OS_USER)
        || name.get(..9).is_some_and(|start| start.eq_ignore_ascii_case("AuthToken"))
}

/// Refuses a job that needs what Eyrie lacks.
pub fn check_features(job: &Ad) -> Result<(), AdmissionError> {
    eyrie_support::check_job(job)?;
    if RunsOn::of(job) == RunsOn::Ec2 && ec2_endpoint(job).is_none() {
        return Err(AdmissionError::UnsupportedGrid);
    }
    Ok(())
}

/// The URL of `grid_resource = ec2 URL`.
pub fn ec2_endpoint(job: &Ad) -> Option<String> {
    let resource = job.string(attr::GRID_RESOURCE)?;
    let [kind, url] = Vec::from_iter(resource.split_whitespace())[..] else { return None };
    let is_web = url.starts_with("http://") || url.starts_with("https://");
    (kind.eq_ignore_ascii_case("ec2") && is_web).then(|| url.into())
}

/// The names that this knob lists, with those of its `SYSTEM_` twin.
fn attribute_names(config: &Config, knob: &str) -> Result<HashSet<Name>, BadKnob> {
    let system = config.list(&format!("SYSTEM_{knob}"))?;
    Ok(system.iter().chain(&config.list(knob)?).map(|name| Name::new(name)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::ad;

    #[test]
    fn what_is_lacking_is_refused_by_name_unless_it_is_turned_off() {
        let refusal = |job| check_features(&ad(job)).err().map(|why| why.to_string()).unwrap_or_default();
        assert_eq!(refusal("JobUniverse = 5; StreamOut = false; OAuthServicesNeeded = \"\""), "");
        assert!(refusal("JobUniverse = 11").contains("the parallel universe"));
        assert!(refusal("JobUniverse = 2 + 3").contains("universe"));
        assert!(refusal("JobUniverse = 7; streamout = true").contains("stream_output"));
        assert!(refusal("JobUniverse = 5; CronMinute = 0").contains("cron_minute"));
        assert!(refusal("JobUniverse = 9; GridResource = \"batch slurm\"").contains("the grid universe"));
    }
}
