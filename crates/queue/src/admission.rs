//! Admission: from the attributes that a submitter has sent to the ads that enter the queue.
//!
//! [`Admission::cluster`] makes a cluster's ad once, and [`Admission::job`] makes each job from it, in these stages:
//!
//! 1. The job's own attributes are laid over its cluster's, and it gets its id.
//! 2. The ad is transformed: what the schedd rewrites in every job is rewritten here.
//! 3. The result is checked: its project, the features that it needs, and the submit requirements.
//! 4. It gets its first status, and its first events.
//!
//! Admission reads no queue and changes none, so it may be called at any time, for one job or for many.

use eyrie_classad::{Ad, AdBuilder};
use eyrie_job::{HoldCode, JobId, JobStatus, UserLogEntry, UserLogEvent, attr};

use crate::ad_edit::{apply_change, attribute_changes};
use crate::admission_error::AdmissionError;
use crate::admission_rules::check_features;
use crate::settings::QueueSettings;
use crate::users::UserRecords;

/// What a job has unless it says otherwise, since tools and policies read these.
const DEFAULTS: [(&str, &str); 26] = [
    (attr::JOB_PRIO, "0"),
    (attr::RANK, "0.0"),
    (attr::REQUIREMENTS, "true"),
    (attr::CURRENT_HOSTS, "0"),
    (attr::MIN_HOSTS, "1"),
    (attr::MAX_HOSTS, "1"),
    (attr::COMMITTED_TIME, "0"),
    (attr::COMMITTED_SLOT_TIME, "0"),
    (attr::CUMULATIVE_SLOT_TIME, "0"),
    (attr::REMOTE_WALL_CLOCK_TIME, "0.0"),
    (attr::REMOTE_USER_CPU, "0.0"),
    (attr::REMOTE_SYS_CPU, "0.0"),
    (attr::CUMULATIVE_REMOTE_USER_CPU, "0.0"),
    (attr::CUMULATIVE_REMOTE_SYS_CPU, "0.0"),
    (attr::EXIT_BY_SIGNAL, "false"),
    (attr::EXIT_STATUS, "0"),
    (attr::NUM_JOB_STARTS, "0"),
    (attr::NUM_JOB_COMPLETIONS, "0"),
    (attr::NUM_SYSTEM_HOLDS, "0"),
    (attr::NUM_RESTARTS, "0"),
    (attr::TOTAL_SUSPENSIONS, "0"),
    (attr::LAST_SUSPENSION_TIME, "0"),
    (attr::CUMULATIVE_SUSPENSION_TIME, "0"),
    (attr::COMMITTED_SUSPENSION_TIME, "0"),
    (attr::NUM_CKPTS, "0"),
    ("NumCkpts_RAW", "0"),
];

/// All that admission knows of the schedd.
pub struct Admission<'a> {
    pub settings: &'a QueueSettings,
    pub users: &'a UserRecords,
    /// Submit requirements read it as `MY`.
    pub schedd_ad: &'a Ad,
    pub schedd_name: &'a str,
    pub schedd_address: &'a str,
    /// Gives the attributes that point a job at its folder in the spool.
    pub spooled_attributes: &'a dyn Fn(JobId, &Ad) -> Ad,
    pub now: i64,
}

/// Who submits, as the schedd has authenticated them.
pub struct JobSubmitter<'a> {
    /// With its domain, as in `alice@example.org`.
    pub user: &'a str,
    /// The account under which the jobs run.
    pub owner: &'a str,
    /// The `AuthToken*` attributes of the token that was shown, if any was.
    pub token: &'a Ad,
}

pub struct AdmittedCluster {
    pub ad: Ad,
    number: u32,
    user: String,
    owner: String,
    /// The text of `JobStatus` for a job that has none of its own. The cluster's ad itself has no status.
    status: String,
    /// The schedd's ad as submit requirements see it: they may also say `JOB` for `TARGET` and `SCHEDD` for `MY`.
    schedd_ad: Ad,
}

pub struct AdmittedJob {
    pub id: JobId,
    pub ad: Ad,
    /// What the submitter should be told although the job is accepted.
    pub warning: Option<String>,
    /// These go to the job's user log once the job is on disk.
    pub log_entries: Vec<UserLogEntry>,
}

impl Admission<'_> {
    /// `lines` has a line for each attribute that was sent for the cluster, and `jobs` is how many jobs it will have.
    pub fn cluster(
        &self,
        number: u32,
        submitter: &JobSubmitter,
        lines: &str,
        jobs: usize,
    ) -> Result<AdmittedCluster, AdmissionError> {
        let JobSubmitter { user, owner, token } = *submitter;
        let lines = self.settings.rounding.round_lines(lines);
        let sent = |wanted| attribute_changes(&lines).filter(|(name, _)| name.eq_ignore_ascii_case(wanted)).last();
        let mut ad = Ad::builder();
        for (name, text) in DEFAULTS {
            ad.set_text(name, text);
        }
        ad.set(attr::ENTERED_CURRENT_STATUS, self.now);
        for change in attribute_changes(&lines) {
            apply_change(change, &mut ad);
        }
        check_owner(&ad.build(), user, owner)?;

        ad.set(attr::OWNER, owner).set(attr::USER, user);
        ad.set(attr::CLUSTER_ID, i64::from(number)).set(attr::Q_DATE, self.now);
        ad.set(attr::MY_TYPE, "Job").set(attr::TARGET_TYPE, "Machine").set(attr::TOTAL_SUBMIT_PROCS, jobs as i64);
        ad.merge(token);
        if let Some(project) = token.attribute(attr::AUTH_TOKEN_PROJECT)
            && sent(attr::PROJECT_NAME).is_none()
        {
            ad.copy(attr::PROJECT_NAME, project);
        }
        Ok(AdmittedCluster {
            ad: ad.remove(attr::PROC_ID).remove(attr::JOB_STATUS).remove(attr::GLOBAL_JOB_ID).build(),
            number,
            user: user.into(),
            owner: owner.into(),
            status: sent(attr::JOB_STATUS).and_then(|(_, text)| text).unwrap_or("1").into(),
            schedd_ad: self.schedd_ad.edit().set_text("JOB", "TARGET").set_text("SCHEDD", "MY").build(),
        })
    }

    /// `lines` has a line for each attribute that was sent for this job alone.
    pub fn job(&self, cluster: &AdmittedCluster, proc: u32, lines: &str) -> Result<AdmittedJob, AdmissionError> {
        let id = JobId { cluster: cluster.number, proc };
        let ad = self.assemble(cluster, id, lines)?;
        let ad = transform(ad);
        let warning = self.check(cluster, &ad)?;
        let (ad, status) = self.first_status(id, ad)?;

        let entry = |event| UserLogEntry::new(id, &ad, event, self.now);
        let mut log_entries = Vec::from_iter(entry(UserLogEvent::Submit { host: self.schedd_address.into() }));
        if status == JobStatus::Completed {
            log_entries.extend(entry(UserLogEvent::Terminated));
        }
        Ok(AdmittedJob { id, ad, warning, log_entries })
    }

    fn assemble(&self, cluster: &AdmittedCluster, id: JobId, lines: &str) -> Result<Ad, AdmissionError> {
        let mut ad = cluster.ad.edit();
        ad.set_text(attr::JOB_STATUS, &cluster.status);
        for (name, text) in attribute_changes(&self.settings.rounding.round_lines(lines)) {
            // A job cannot lack what its cluster has, so a removal leaves the attribute undefined.
            ad.set_text(name, text.unwrap_or("undefined"));
        }
        ad.set(attr::CLUSTER_ID, i64::from(id.cluster)).set(attr::PROC_ID, i64::from(id.proc));
        let ad = ad.set(attr::GLOBAL_JOB_ID, format!("{}#{id}#{}", self.schedd_name, self.now)).build();
        if !ad.differences_from(&cluster.ad).iter().any(|own| own.name().is(attr::OWNER) || own.name().is(attr::USER)) {
            return Ok(ad);
        }
        check_owner(&ad, &cluster.user, &cluster.owner)?;
        Ok(ad.edit().set(attr::OWNER, cluster.owner.as_str()).set(attr::USER, cluster.user.as_str()).build())
    }

    /// Gives the warning for the submitter, if there is one.
    fn check(&self, cluster: &AdmittedCluster, job: &Ad) -> Result<Option<String>, AdmissionError> {
        self.users.check_project_of(job)?;
        check_features(job)?;
        let mut warnings = Vec::from_iter(eyrie_support::ignored_features(job));
        warnings.extend(self.settings.admission.check_requirements(job, &cluster.schedd_ad, self.now)?);
        Ok((!warnings.is_empty()).then(|| warnings.join("\n")))
    }

    /// A job enters the queue idle or held, or complete if it is a `noop_job`.
    fn first_status(&self, id: JobId, job: Ad) -> Result<(Ad, JobStatus), AdmissionError> {
        match job.attribute(attr::JOB_STATUS).map(|status| status.text()) {
            Some("1") if job.boolean(attr::IS_NOOP_JOB) == Some(true) => {
                Ok((self.complete_noop(&job).build(), JobStatus::Completed))
            }
            Some("1") => Ok((job, JobStatus::Idle)),
            Some("5") => Ok((self.note_first_hold(id, job), JobStatus::Held)),
            _ => Err(AdmissionError::BadStatus),
        }
    }

    fn complete_noop(&self, job: &Ad) -> AdBuilder {
        let mut ad = job.edit();
        ad.set(attr::JOB_STATUS, JobStatus::Completed).set(attr::COMPLETION_DATE, self.now);
        match job.int(attr::NOOP_JOB_EXIT_SIGNAL) {
            Some(signal) => ad.set(attr::EXIT_BY_SIGNAL, true).set(attr::EXIT_SIGNAL, signal),
            None => ad.set(attr::EXIT_CODE, job.int(attr::NOOP_JOB_EXIT_CODE).unwrap_or(0)),
        };
        ad
    }

    fn note_first_hold(&self, id: JobId, job: Ad) -> Ad {
        let mut ad = job.edit();
        match job.int(attr::HOLD_REASON_CODE).map(HoldCode) {
            Some(HoldCode::SPOOLING_INPUT) => ad.merge(&(self.spooled_attributes)(id, &job)),
            Some(HoldCode::SUBMITTED_ON_HOLD) => {
                ad.set(attr::NUM_HOLDS, 1).set_text(attr::NUM_HOLDS_BY_REASON, "[ SubmittedOnHold = 1 ]")
            }
            _ => return job,
        };
        ad.set(attr::INITIAL_JOB_STATUS, JobStatus::Held).build()
    }
}

/// The stage at which HTCondor applies its job transforms: after the submitter's attributes, and before any check.
fn transform(job: Ad) -> Ad {
    // A job must stay with one submitter while nothing changes it, so its group is evaluated once and for all.
    if job.attribute(attr::ACCOUNTING_GROUP).is_some_and(|group| group.expr().is_some()) {
        return job.edit().set(attr::ACCOUNTING_GROUP, job.value(attr::ACCOUNTING_GROUP)).build();
    }
    job
}

/// Tools leave `Owner` and `User` undefined, or say what the schedd knows already.
fn check_owner(job: &Ad, user: &str, owner: &str) -> Result<(), AdmissionError> {
    let mut claims = [attr::OWNER, attr::USER].into_iter().filter_map(|name| job.string(name));
    match claims.find(|claimed| claimed.split('@').next() != owner.split('@').next()) {
        Some(claimed) => Err(AdmissionError::WrongOwner { user: user.into(), claimed: claimed.into() }),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{ad, settings};

    /// The attributes have `;` between them.
    fn admit(config: &str, cluster: &str, job: &str) -> Result<AdmittedJob, AdmissionError> {
        let admission = Admission {
            settings: &settings(config),
            users: &[ad(r#"Name = "Closed"; Enabled = 0; DisableReason = "no funds""#)].into_iter().collect(),
            schedd_ad: &ad("Load = 3"),
            schedd_name: "ap",
            schedd_address: "<ap>",
            spooled_attributes: &|id, _| ad(&format!("Iwd = \"/spool/{id}\"")),
            now: 100,
        };
        let submitter = JobSubmitter { user: "bob@here", owner: "bob", token: &Ad::default() };
        let shared = format!("JobUniverse = 5; UserLog = \"/log\"; {cluster}").replace("; ", "\n");
        admission.job(&admission.cluster(7, &submitter, &shared, 1)?, 0, &job.replace("; ", "\n"))
    }

    fn shown(job: &AdmittedJob, names: &str) -> String {
        Vec::from_iter(names.split(' ').map(|name| job.ad.value(name).to_string())).join(" ")
    }

    #[test]
    fn a_job_has_the_defaults_then_its_clusters_attributes_then_its_own_and_the_schedds_word_on_who_it_is() {
        let job = admit("", "JobPrio = 1; A = 1; B = 1; QDate = 5", "A = 2; B; ProcId = 9").unwrap();
        assert_eq!(shown(&job, "NumJobStarts JobPrio A B JobStatus"), "0 1 2 undefined 1");
        assert_eq!(shown(&job, "User QDate ProcId GlobalJobId"), r#""bob@here" 100 0 "ap#7.0#100""#);
    }

    #[test]
    fn a_job_enters_idle_held_or_complete_and_in_no_other_status() {
        let noop = admit("", "IsNoopJob = true; NoopJobExitCode = 3", "").unwrap();
        assert_eq!(shown(&noop, "JobStatus ExitCode"), "4 3");
        assert_eq!(Vec::from_iter(noop.log_entries.iter().map(|entry| entry.event.number())), [0, 5]);
        let spooled = admit("", "JobStatus = 5; HoldReasonCode = 16", "").unwrap();
        assert_eq!(shown(&spooled, "JobStatus Iwd"), r#"5 "/spool/7.0""#);
        assert!(matches!(admit("", "", "JobStatus = 2"), Err(AdmissionError::BadStatus)));
    }

    #[test]
    fn nobody_submits_for_another_owner_or_into_a_disabled_project() {
        let denial = |cluster, job| admit("", cluster, job).err().filter(|why| why.is_denial()).unwrap().to_string();
        assert_eq!(denial("Owner = \"eve\"", ""), "bob@here may not submit jobs that belong to \"eve\"");
        assert_eq!(denial("", "User = \"eve@here\""), "bob@here may not submit jobs that belong to \"eve@here\"");
        assert_eq!(denial("ProjectName = \"closed\"", ""), "Project closed is suspended: no funds");
    }

    #[test]
    fn a_submit_requirement_refuses_unless_it_is_true_or_plainly_only_warns() {
        let judge = |requirement: &str, is_warning: bool| {
            let config = format!(
                "SUBMIT_REQUIREMENT_NAMES = R\nSUBMIT_REQUIREMENT_R = {requirement}\n\
                 SUBMIT_REQUIREMENT_R_IS_WARNING = {is_warning}\nSUBMIT_REQUIREMENT_R_REASON = \"unclosed"
            );
            admit(&config, "", "").map(|job| job.warning).map_err(|why| why.to_string())
        };
        assert_eq!(judge("JOB.Owner == \"bob\" && SCHEDD.Load == 3 && 1", false), Ok(None));
        assert_eq!(judge("1", false), Ok(None));
        assert_eq!(judge("JOB.Owner =!= \"bob\"", false), Err("Submit requirement R not met.".into()));
        assert_eq!(judge("false", true), Ok(Some("Submit requirement R not met.".into())));
        for broken in ["Missing > 1", "1 / 0", "\"yes\""] {
            assert!(judge(broken, true).unwrap_err().contains("non-boolean"), "{broken}");
        }
    }
}
