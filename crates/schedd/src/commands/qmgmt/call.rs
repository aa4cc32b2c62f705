//! The calls of the queue management protocol, as typed values. On the wire each is a number and its arguments.

use eyrie_daemon::CommandError;
use eyrie_job::{JobId, QueueCall};
use eyrie_wire::{Message, WireError};

pub(super) enum QmgmtCall {
    /// What older tools begin with. It has no effect and no answer.
    InitializeConnection,
    GetCapabilities,
    /// Act as another user from now on, or with an empty name as the authenticated one.
    SetEffectiveOwner(String),
    /// Whether a superuser uses the right to change protected attributes.
    AllowProtectedChanges(bool),
    BeginTransaction,
    AbortTransaction,
    CommitTransaction,
    NewCluster,
    NewProc {
        cluster: u32,
    },
    /// Take back a job or a cluster of the open transaction.
    Destroy(QueueAdKey),
    SetJobFactory,
    SendMaterializeData {
        items: usize,
    },
    SetAttribute {
        key: QueueAdKey,
        name: String,
        value: String,
        flags: SetAttributeFlags,
    },
    /// Set an attribute to the time so many seconds from now.
    SetTimerAttribute {
        key: QueueAdKey,
        name: String,
        seconds: i64,
    },
    SetAttributeByConstraint {
        constraint: String,
        name: String,
        value: String,
        flags: SetAttributeFlags,
    },
    DeleteAttribute {
        key: QueueAdKey,
        name: String,
    },
    GetAttribute {
        key: QueueAdKey,
        name: String,
        form: AttributeForm,
    },
    GetJobAd(QueueAdKey),
    GetJobByConstraint(String),
    /// Step through jobs. A constraint, which may be empty, starts a new pass.
    GetNextJob {
        restart_with: Option<String>,
    },
    GetAllJobsByConstraint {
        constraint: String,
        projection: String,
    },
}

/// A job, or with no `proc` a cluster, which sorts before its jobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct QueueAdKey {
    pub(super) cluster: u32,
    pub(super) proc: Option<u32>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct SetAttributeFlags {
    /// The tool does not wait for an answer, and hears of a refusal when it commits.
    pub(super) no_ack: bool,
    /// A constraint means only the jobs that the caller may change.
    pub(super) only_my_jobs: bool,
    /// Say whether the change would be allowed, and do not make it.
    pub(super) query_only: bool,
}

/// How a tool wants an attribute: evaluated to one of three types, or as its text.
#[derive(Clone, Copy)]
pub(super) enum AttributeForm {
    Real,
    Integer,
    String,
    Expression,
}

impl QmgmtCall {
    /// `None` for the call by which the tool closes the connection.
    pub(super) fn decode(message: &mut Message) -> Result<Option<Self>, CommandError> {
        let number = message.int()?;
        let Some(call) = QueueCall::from_number(number) else {
            return Err(CommandError::Refused(format!("Eyrie's schedd lacks the queue call {number}")));
        };
        // The fields are read in the order in which they are written here.
        Ok(Some(match call {
            QueueCall::CloseSocket => return Ok(None),
            QueueCall::InitializeConnection | QueueCall::InitializeReadOnlyConnection => Self::InitializeConnection,
            QueueCall::GetCapabilities => Self::GetCapabilities,
            QueueCall::SetEffectiveOwner => Self::SetEffectiveOwner(message.string()?),
            QueueCall::SetAllowProtectedAttrChanges => Self::AllowProtectedChanges(message.int()? != 0),
            QueueCall::BeginTransaction => Self::BeginTransaction,
            QueueCall::AbortTransaction => Self::AbortTransaction,
            QueueCall::CommitTransaction | QueueCall::CommitTransactionNoFlags => Self::CommitTransaction,
            QueueCall::NewCluster => Self::NewCluster,
            QueueCall::NewProc => Self::NewProc { cluster: QueueAdKey::new(message.int()?, -1).cluster },
            QueueCall::DestroyCluster => Self::Destroy(QueueAdKey::new(message.int()?, -1)),
            QueueCall::DestroyProc => Self::Destroy(QueueAdKey::decode(message)?),
            QueueCall::SetJobFactory => Self::SetJobFactory,
            QueueCall::SendMaterializeData => {
                let _cluster_and_flags = QueueAdKey::decode(message)?;
                Self::SendMaterializeData {
                    items: memchr::memchr_iter(b'\n', message.bytes(message.remaining())?).count(),
                }
            }
            QueueCall::SetAttribute | QueueCall::SetAttributeWithFlags => Self::SetAttribute {
                key: QueueAdKey::decode(message)?,
                value: message.string()?,
                name: message.string()?,
                flags: SetAttributeFlags::decode(message),
            },
            QueueCall::SetTimerAttribute => Self::SetTimerAttribute {
                key: QueueAdKey::decode(message)?,
                name: message.string()?,
                seconds: message.int()?,
            },
            QueueCall::SetAttributeByConstraint | QueueCall::SetAttributeByConstraintWithFlags => {
                Self::SetAttributeByConstraint {
                    constraint: message.string()?,
                    value: message.string()?,
                    name: message.string()?,
                    flags: SetAttributeFlags::decode(message),
                }
            }
            QueueCall::DeleteAttribute => {
                Self::DeleteAttribute { key: QueueAdKey::decode(message)?, name: message.string()? }
            }
            QueueCall::GetAttributeFloat => Self::get_attribute(message, AttributeForm::Real)?,
            QueueCall::GetAttributeInt => Self::get_attribute(message, AttributeForm::Integer)?,
            QueueCall::GetAttributeString => Self::get_attribute(message, AttributeForm::String)?,
            QueueCall::GetAttributeExpr => Self::get_attribute(message, AttributeForm::Expression)?,
            QueueCall::GetJobAd => Self::GetJobAd(QueueAdKey::decode(message)?),
            QueueCall::GetJobByConstraint => Self::GetJobByConstraint(message.string()?),
            QueueCall::GetNextJob | QueueCall::GetNextJobByConstraint => {
                let restarts = message.int()? != 0;
                // The first of the two calls has no constraint.
                Self::GetNextJob { restart_with: restarts.then(|| message.string().unwrap_or_default()) }
            }
            QueueCall::GetAllJobsByConstraint => {
                Self::GetAllJobsByConstraint { constraint: message.string()?, projection: message.string()? }
            }
        }))
    }

    /// Whether the call may take long, and is dropped once nobody waits for its answer.
    pub(super) fn ends_if_tool_hangs_up(&self) -> bool {
        matches!(
            self,
            Self::CommitTransaction
                | Self::SetAttributeByConstraint { .. }
                | Self::GetJobByConstraint(_)
                | Self::GetNextJob { .. }
                | Self::GetAllJobsByConstraint { .. }
        )
    }

    fn get_attribute(message: &mut Message, form: AttributeForm) -> Result<Self, WireError> {
        Ok(Self::GetAttribute { key: QueueAdKey::decode(message)?, name: message.string()?, form })
    }
}

impl QueueAdKey {
    pub(super) fn of_cluster(cluster: u32) -> Self {
        Self { cluster, proc: None }
    }

    pub(super) fn job(self) -> Option<JobId> {
        self.proc.map(|proc| JobId { cluster: self.cluster, proc })
    }

    /// A `proc` of -1 means the cluster. Numbers out of range give a key in cluster 0, which does not exist.
    fn new(cluster: i64, proc: i64) -> Self {
        match proc {
            -1 => Self::of_cluster(JobId::new(cluster, 0).unwrap_or_default().cluster),
            _ => JobId::new(cluster, proc).unwrap_or_default().into(),
        }
    }

    fn decode(message: &mut Message) -> Result<Self, WireError> {
        Ok(Self::new(message.int()?, message.int()?))
    }
}

impl From<JobId> for QueueAdKey {
    fn from(id: JobId) -> Self {
        Self { cluster: id.cluster, proc: Some(id.proc) }
    }
}

impl SetAttributeFlags {
    const NO_ACK: u8 = 2;
    const ONLY_MY_JOBS: u8 = 16;
    const QUERY_ONLY: u8 = 32;

    /// The calls without flags simply end before them.
    fn decode(message: &mut Message) -> Self {
        let bits = message.bytes(1).map_or(0, |bytes| bytes[0]);
        Self {
            no_ack: bits & Self::NO_ACK != 0,
            only_my_jobs: bits & Self::ONLY_MY_JOBS != 0,
            query_only: bits & Self::QUERY_ONLY != 0,
        }
    }
}
