//! Why the queue refuses a job. The texts go to the user's tool.

use eyrie_support::UnsupportedJob;

#[derive(Debug, thiserror::Error)]
pub enum AdmissionError {
    #[error("User {user} is disabled{}", after_colon(.reason))]
    UserDisabled { user: String, reason: String },
    #[error("Project {project} is suspended{}", after_colon(.reason))]
    ProjectDisabled { project: String, reason: String },
    #[error("ProjectName must be {proved:?}, the project of the job's token")]
    WrongProject { proved: String },
    #[error("{user} may not submit jobs that belong to {claimed:?}")]
    WrongOwner { user: String, claimed: String },
    #[error(transparent)]
    Unsupported(#[from] UnsupportedJob),
    #[error("{}", unsupported("the grid universe, but for `grid_resource = ec2 URL`"))]
    UnsupportedGrid,
    /// It has the administrator's reason.
    #[error("{0}")]
    RequirementNotMet(String),
    #[error("Submit requirement {name} evaluated to non-boolean.")]
    RequirementNotBoolean { name: String },
    #[error("a new job must be idle or held")]
    BadStatus,
}

impl AdmissionError {
    /// Whether the user lacks a right. Otherwise the job itself is at fault.
    pub fn is_denial(&self) -> bool {
        matches!(
            self,
            Self::UserDisabled { .. }
                | Self::ProjectDisabled { .. }
                | Self::WrongProject { .. }
                | Self::WrongOwner { .. }
        )
    }
}

/// What a user is told who asks for a feature that the schedd lacks.
pub fn unsupported(feature: &str) -> String {
    format!("Eyrie's schedd does not support {feature}; leave it out, or submit to an HTCondor schedd")
}

fn after_colon(reason: &str) -> String {
    if reason.is_empty() { String::new() } else { format!(": {reason}") }
}
