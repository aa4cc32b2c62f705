//! The calls of HTCondor's queue management protocol (qmgmt), by which tools submit and edit jobs.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum QueueCall {
    InitializeConnection = 10001,
    NewCluster = 10002,
    NewProc = 10003,
    DestroyCluster = 10004,
    DestroyProc = 10005,
    SetAttribute = 10006,
    CommitTransactionNoFlags = 10007,
    GetAttributeFloat = 10008,
    GetAttributeInt = 10009,
    GetAttributeString = 10010,
    GetAttributeExpr = 10011,
    DeleteAttribute = 10012,
    GetNextJob = 10013,
    GetJobAd = 10018,
    GetJobByConstraint = 10019,
    GetNextJobByConstraint = 10020,
    SetAttributeByConstraint = 10021,
    InitializeReadOnlyConnection = 10022,
    BeginTransaction = 10023,
    AbortTransaction = 10024,
    SetTimerAttribute = 10025,
    GetAllJobsByConstraint = 10026,
    SetAttributeWithFlags = 10027,
    CloseSocket = 10028,
    SetEffectiveOwner = 10030,
    CommitTransaction = 10031,
    SetAttributeByConstraintWithFlags = 10032,
    SetAllowProtectedAttrChanges = 10035,
    GetCapabilities = 10036,
    SetJobFactory = 10037,
    SendMaterializeData = 10039,
}

impl QueueCall {
    pub const ALL: [Self; 31] = [
        Self::InitializeConnection,
        Self::NewCluster,
        Self::NewProc,
        Self::DestroyCluster,
        Self::DestroyProc,
        Self::SetAttribute,
        Self::CommitTransactionNoFlags,
        Self::GetAttributeFloat,
        Self::GetAttributeInt,
        Self::GetAttributeString,
        Self::GetAttributeExpr,
        Self::DeleteAttribute,
        Self::GetNextJob,
        Self::GetJobAd,
        Self::GetJobByConstraint,
        Self::GetNextJobByConstraint,
        Self::SetAttributeByConstraint,
        Self::InitializeReadOnlyConnection,
        Self::BeginTransaction,
        Self::AbortTransaction,
        Self::SetTimerAttribute,
        Self::GetAllJobsByConstraint,
        Self::SetAttributeWithFlags,
        Self::CloseSocket,
        Self::SetEffectiveOwner,
        Self::CommitTransaction,
        Self::SetAttributeByConstraintWithFlags,
        Self::SetAllowProtectedAttrChanges,
        Self::GetCapabilities,
        Self::SetJobFactory,
        Self::SendMaterializeData,
    ];

    pub fn from_number(number: i64) -> Option<Self> {
        Self::ALL.into_iter().find(|known| known.number() == number)
    }

    pub const fn number(self) -> i64 {
        self as i64
    }
}
