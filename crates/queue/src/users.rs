//! The records of `condor_qusers`, which say who may not submit.
//!
//! A user's record has `User`. A project's has `Name` in its place.

use std::collections::BTreeMap;

use eyrie_classad::Ad;
use eyrie_host::hash::HashMap;
use eyrie_job::{JobStatus, attr, literal_string};

use crate::admission_error::AdmissionError;
use crate::counts::JobCounts;

/// The records that are stored. A user who has none may submit.
#[derive(Clone, Default)]
pub struct UserRecords(BTreeMap<UserRecordKey, Ad>);

/// Account names have case. Domains and projects' names do not, and are kept here in lower case.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum UserRecordKey {
    User { name: String, domain: String },
    Project(String),
}

impl UserRecords {
    pub fn iter(&self) -> impl Iterator<Item = &Ad> {
        self.0.values()
    }

    /// Replaces the record of the same user or project. An ad that names neither is passed over.
    pub fn insert(&mut self, record: Ad) {
        if let Some(key) = UserRecordKey::of(&record) {
            self.0.insert(key, record);
        }
    }

    pub fn of_user(&self, user: &str) -> Option<&Ad> {
        self.0.get(&UserRecordKey::user(user))
    }

    pub fn of_project(&self, name: &str) -> Option<&Ad> {
        self.0.get(&UserRecordKey::Project(name.to_ascii_lowercase()))
    }

    /// Checks that the user may submit.
    pub fn check_user(&self, user: &str) -> Result<(), AdmissionError> {
        match self.of_user(user) {
            Some(record) if !is_user_enabled(record) => {
                Err(AdmissionError::UserDisabled { user: user.into(), reason: disable_reason(record) })
            }
            _ => Ok(()),
        }
    }

    /// Checks that a job which came with a project's token is in that project, and that its project is not disabled.
    pub fn check_project_of(&self, job: &Ad) -> Result<(), AdmissionError> {
        if let Some(proved) = job.string(attr::AUTH_TOKEN_PROJECT) {
            let named = job.attribute(attr::PROJECT_NAME).and_then(literal_string);
            if named.is_none_or(|project| !project.eq_ignore_ascii_case(&proved)) {
                return Err(AdmissionError::WrongProject { proved: proved.into() });
            }
        }
        let Some(project) = job.string(attr::PROJECT_NAME) else { return Ok(()) };
        match self.of_project(&project) {
            Some(record) if !is_user_enabled(record) => {
                Err(AdmissionError::ProjectDisabled { project: project.into(), reason: disable_reason(record) })
            }
            _ => Ok(()),
        }
    }

    /// The stored records, and one for every other user who has jobs, each with its type and its counts of jobs.
    pub fn with_counts(&self, counts: &HashMap<String, JobCounts>) -> Vec<Ad> {
        let mut records = self.0.clone();
        for user in counts.keys() {
            records.entry(UserRecordKey::user(user)).or_insert_with(|| new_user_record(user));
        }
        let describe = |record: &Ad| {
            let mut ad = record.edit();
            let Some(user) = record.string(attr::USER) else { return ad.set(attr::MY_TYPE, "Project").build() };
            let jobs = counts.get(&*user).copied().unwrap_or_default();
            for (status, remote, local) in [
                (JobStatus::Idle, "NumIdle", "NumSchedulerIdle"),
                (JobStatus::Running, "NumRunning", "NumSchedulerRunning"),
                (JobStatus::Removed, "NumRemoved", "NumSchedulerRemoved"),
                (JobStatus::Completed, "NumCompleted", "NumSchedulerCompleted"),
                (JobStatus::Held, "NumHeld", "NumSchedulerHeld"),
            ] {
                ad.set(remote, jobs.remote(status)).set(local, jobs.local(status));
            }
            ad.set("NumJobs", jobs.total()).set(attr::MY_TYPE, "Owner").build()
        };
        records.values().map(describe).collect()
    }
}

impl FromIterator<Ad> for UserRecords {
    fn from_iter<I: IntoIterator<Item = Ad>>(records: I) -> Self {
        Self(records.into_iter().filter_map(|record| Some((UserRecordKey::of(&record)?, record))).collect())
    }
}

impl UserRecordKey {
    fn of(record: &Ad) -> Option<Self> {
        match record.string(attr::USER) {
            Some(user) => Some(Self::user(&user)),
            None => Some(Self::Project(record.string("Name")?.to_ascii_lowercase())),
        }
    }

    fn user(user: &str) -> Self {
        let (name, domain) = user.rsplit_once('@').unwrap_or((user, ""));
        Self::User { name: name.into(), domain: domain.to_ascii_lowercase() }
    }
}

/// The record that a user has until an administrator changes it.
pub fn new_user_record(user: &str) -> Ad {
    let owner = user.rsplit_once('@').map_or(user, |(name, _)| name);
    Ad::builder().set(attr::USER, user).set(attr::OWNER, owner).set("Enabled", 1).build()
}

/// Whether the user or the project of this record may submit.
pub fn is_user_enabled(record: &Ad) -> bool {
    record.attribute("Enabled").is_none() || record.value("Enabled").is_true()
}

fn disable_reason(record: &Ad) -> String {
    record.string("DisableReason").unwrap_or_default().into()
}
