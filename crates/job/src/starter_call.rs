//! The calls that a starter makes to its shadow while it runs a job, and the shadow's replies.
//!
//! HTCondor calls them remote system calls; `StarterCall::GetJobInfo` is its `CONDOR_get_job_info`, and so on. The
//! types here say nothing of bytes, so any transport can carry them. `eyrie_wire` has the codec for HTCondor's protocol.

use std::fmt;

use eyrie_classad::{Ad, Secrets};

/// What a starter asks of its shadow, or tells it. The shadow never speaks first.
#[derive(Clone, Debug)]
pub enum StarterCall {
    /// Asks for the job's ad. The reply is [`ShadowReply::JobInfo`].
    GetJobInfo,
    /// Asks for the ids of the job's owner on the submit host. The reply is [`ShadowReply::UserInfo`].
    GetUserInfo,
    /// Asks for the security sessions of this run. The reply is [`ShadowReply::SecSessionInfo`].
    GetSecSessionInfo,
    /// Describes the starter: its address, its version and the job's scratch directory.
    RegisterStarterInfo(Ad),
    /// Says that the job's program has started.
    BeginExecution,
    /// Reports the job's state and what it has used so far.
    RegisterJobInfo(Ad),
    /// Says how the program ended, before its outputs are sent.
    JobTermination(Ad),
    /// Names a moment of the run in the ad's `EventType`.
    EventNotification(Ad),
    /// Offers a line of statistics for the shadow's debug log. Eyrie's shadow has no such log.
    DprintfStats,
    /// Gives an event for the job's user log. It is the only call that has no reply.
    Ulog(Ad),
    /// Ends the run. The starter repeats it, after a reconnection, until it has the reply.
    JobExit {
        /// The program's status as `wait` gives it.
        wait_status: i64,
        reason: JobExitReason,
        /// The final usage and, for an eviction, its reason.
        report: Ad,
    },
    /// One of HTCondor's calls for remote I/O or credentials, by its number. The shadow refuses it.
    Unsupported(i64),
}

impl StarterCall {
    pub fn has_reply(&self) -> bool {
        !matches!(self, Self::Ulog(_))
    }
}

/// The shadow's reply to a [`StarterCall`].
#[derive(Clone)]
pub enum ShadowReply {
    /// The reply to every call that asks for nothing.
    Done,
    /// The job's ad. Its secrets hold the `TransferKey`.
    JobInfo {
        ad: Ad,
        secrets: Secrets,
    },
    UserInfo {
        uid: i64,
        gid: i64,
    },
    SecSessionInfo {
        /// The session in which the shadow finds the starter again after a lost connection.
        reconnect: SecSession,
        /// The session in which the starter moves the job's files.
        file_transfer: SecSession,
    },
    Refused {
        errno: i64,
    },
}

/// A security session that both ends derive from the claim, so that neither has to authenticate.
#[derive(Clone, PartialEq)]
pub struct SecSession {
    pub id: String,
    /// The session's settings, in square brackets.
    pub info: String,
    pub key: String,
}

impl SecSession {
    /// The session in the form of a claim id, with its key.
    pub fn expose_claim_id(&self) -> String {
        [&self.id, "#", &self.info, &self.key].concat()
    }
}

impl From<[String; 3]> for SecSession {
    fn from([id, info, key]: [String; 3]) -> Self {
        Self { id, info, key }
    }
}

impl fmt::Debug for SecSession {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}#...", self.id)
    }
}

/// Why a run ended, in [`StarterCall::JobExit`]. A peer may give any number, so this is not an enum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JobExitReason(pub i64);

impl JobExitReason {
    /// The program ended by itself.
    pub const EXITED: Self = Self(100);
    /// The program was ended by a signal, and left a core file.
    pub const CORE_DUMPED: Self = Self(103);
    /// The worker evicted the job.
    pub const SHOULD_REQUEUE: Self = Self(107);
    /// The program ended by itself, and the claim will take no further job.
    pub const EXITED_AND_CLAIM_CLOSING: Self = Self(115);

    /// Whether the program came to its own end, and was not evicted.
    pub fn is_own_exit(self) -> bool {
        matches!(self.normalized(), Self::EXITED | Self::CORE_DUMPED | Self::EXITED_AND_CLAIM_CLOSING)
    }

    pub fn is_core_dump(self) -> bool {
        self.normalized() == Self::CORE_DUMPED
    }

    /// Some starters send the reason without its offset of 100.
    fn normalized(self) -> Self {
        Self(100 + self.0.rem_euclid(100))
    }
}

/// The `EventTypeNumber` with which a [`StarterCall::Ulog`] reports an error on the worker.
pub const REMOTE_ERROR_EVENT: i64 = 21;
/// The `EventType` with which a [`StarterCall::EventNotification`] says that the program has ended.
pub const ACTIVATION_EXECUTION_EXIT: &str = "ActivationExecutionExit";
