//! Why a call is refused. The tool gets an errno, and for some calls the text too.

use eyrie_os_user::UserLookupError;
use eyrie_queue::{AdmissionError, SubmitLimit, unsupported};
use nix::errno::Errno;

use crate::access::OwnerRefused;
use crate::commit::SaveError;
use crate::spool::SpoolError;

/// The most bytes of one job, and again of its cluster. A job with a long environment has 50 kB.
pub(super) const MAX_AD_BYTES: usize = 4 << 20;
/// The most attributes that a transaction may set in one job, and again in its cluster.
pub(super) const MAX_ATTRIBUTES: usize = 10_000;
/// The most attributes that one transaction may change by editing clusters, counted for each job. Saves wait for that.
pub(super) const MAX_INHERITED_CHANGES: usize = 2_000_000;

#[derive(Debug, thiserror::Error)]
pub(super) enum QmgmtRefusal {
    #[error("this connection may only read")]
    ReadOnly,
    #[error("{user} may not act as {other:?}")]
    MayNotImpersonate { user: String, other: String },
    #[error(transparent)]
    MayNotOwn(#[from] OwnerRefused),
    #[error(transparent)]
    NoAccount(#[from] UserLookupError),
    #[error("{0} may not change another user's job")]
    NotOwner(String),
    #[error("{0} cannot be changed")]
    Immutable(String),
    #[error("only a job that is not yet committed can be destroyed")]
    AlreadyCommitted,
    #[error("jobs can be added only to a cluster of the open transaction")]
    ClusterNotOpen,

    #[error(transparent)]
    Admission(#[from] AdmissionError),
    #[error("the submission would exceed {}", .0.knob())]
    Limit(SubmitLimit),
    #[error("{}", unsupported("late materialization (max_materialize, max_idle)"))]
    LateMaterialization,
    #[error("{}", unsupported("jobs that another daemon manages, such as the job router"))]
    ExternalManager,
    /// The text says which feature the attribute asks for.
    #[error("{0}")]
    UnsupportedAttribute(String),
    #[error("an attribute's name must be at most 256 letters, digits and underscores")]
    BadName,
    #[error("the value of {0} has a line break")]
    LineBreak(String),
    #[error("the value of {0} is not an expression")]
    BadExpression(String),
    #[error("AccountingGroup can be changed only to a plain string")]
    AccountingGroupExpression,
    #[error("the attribute is missing, or has another type")]
    NoSuchValue,

    #[error("there is no such job")]
    NoSuchJob,
    #[error("no job matches")]
    NoMatch,

    #[error("a job's ad may take 4 MiB; put the data in a file")]
    AdTooLarge,
    #[error("a job may set at most {MAX_ATTRIBUTES} attributes")]
    TooManyAttributes,
    #[error("one edit may change {MAX_INHERITED_CHANGES} attributes in all its jobs together; edit fewer at a time")]
    EditTooLarge,
    #[error("open transactions hold too much; submit in smaller parts, or later")]
    OverBudget,
    #[error("the cluster numbers are used up; start a new queue")]
    NoClusterId,
    #[error(transparent)]
    Spool(#[from] SpoolError),
    #[error(transparent)]
    Save(#[from] SaveError),
}

impl QmgmtRefusal {
    pub(super) fn errno(&self) -> Errno {
        match self {
            Self::ReadOnly
            | Self::MayNotImpersonate { .. }
            | Self::MayNotOwn(_)
            | Self::NoAccount(_)
            | Self::NotOwner(_)
            | Self::Immutable(_)
            | Self::AlreadyCommitted
            | Self::ClusterNotOpen => Errno::EACCES,
            Self::Admission(why) if why.is_denial() => Errno::EACCES,
            Self::Admission(_)
            | Self::Limit(_)
            | Self::LateMaterialization
            | Self::ExternalManager
            | Self::UnsupportedAttribute(_)
            | Self::BadName
            | Self::LineBreak(_)
            | Self::BadExpression(_)
            | Self::AccountingGroupExpression
            | Self::NoSuchValue => Errno::EINVAL,
            Self::NoSuchJob | Self::NoMatch => Errno::ENOENT,
            Self::AdTooLarge | Self::TooManyAttributes | Self::EditTooLarge => Errno::E2BIG,
            Self::OverBudget => Errno::ENOMEM,
            Self::NoClusterId => Errno::EOVERFLOW,
            Self::Spool(_) | Self::Save(_) => Errno::ENOSPC,
        }
    }
}
