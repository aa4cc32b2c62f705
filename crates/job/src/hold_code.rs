//! HTCondor's numbers for why a job was held (`HoldReasonCode`) or, from 1000 on, vacated (`VacateReasonCode`).

use eyrie_classad::Value;

/// A peer or a policy may give any number, so this is not an enum.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct HoldCode(pub i64);

/// Defines a constant for each code, and the lookup of its name.
macro_rules! hold_codes {
    ($($constant:ident = $number:literal, $name:literal;)*) => {
        impl HoldCode {
            $(pub const $constant: Self = Self($number);)*

            /// The name under which `NumHoldsByReason` and `NumVacatesByReason` count the code.
            pub fn name(self) -> &'static str {
                match self.0 {
                    $($number => $name,)*
                    _ => "Unspecified",
                }
            }
        }
    };
}

hold_codes! {
    UNSPECIFIED = 0, "Unspecified";
    USER_REQUEST = 1, "UserRequest";
    GLOBUS_GRAM_ERROR = 2, "GlobusGramError";
    JOB_POLICY = 3, "JobPolicy";
    CORRUPTED_CREDENTIAL = 4, "CorruptedCredential";
    JOB_POLICY_UNDEFINED = 5, "JobPolicyUndefined";
    FAILED_TO_CREATE_PROCESS = 6, "FailedToCreateProcess";
    UNABLE_TO_OPEN_OUTPUT = 7, "UnableToOpenOutput";
    UNABLE_TO_OPEN_INPUT = 8, "UnableToOpenInput";
    UNABLE_TO_OPEN_OUTPUT_STREAM = 9, "UnableToOpenOutputStream";
    UNABLE_TO_OPEN_INPUT_STREAM = 10, "UnableToOpenInputStream";
    INVALID_TRANSFER_ACK = 11, "InvalidTransferAck";
    TRANSFER_OUTPUT_ERROR = 12, "TransferOutputError";
    TRANSFER_INPUT_ERROR = 13, "TransferInputError";
    IWD_ERROR = 14, "IwdError";
    SUBMITTED_ON_HOLD = 15, "SubmittedOnHold";
    SPOOLING_INPUT = 16, "SpoolingInput";
    JOB_SHADOW_MISMATCH = 17, "JobShadowMismatch";
    INVALID_TRANSFER_GO_AHEAD = 18, "InvalidTransferGoAhead";
    HOOK_PREPARE_JOB_FAILURE = 19, "HookPrepareJobFailure";
    MISSED_DEFERRED_EXECUTION_TIME = 20, "MissedDeferredExecutionTime";
    STARTD_HELD_JOB = 21, "StartdHeldJob";
    UNABLE_TO_INIT_USER_LOG = 22, "UnableToInitUserLog";
    FAILED_TO_ACCESS_USER_ACCOUNT = 23, "FailedToAccessUserAccount";
    NO_COMPATIBLE_SHADOW = 24, "NoCompatibleShadow";
    INVALID_CRON_SETTINGS = 25, "InvalidCronSettings";
    SYSTEM_POLICY = 26, "SystemPolicy";
    SYSTEM_POLICY_UNDEFINED = 27, "SystemPolicyUndefined";
    GLEXEC_CHOWN_SANDBOX_TO_USER = 28, "GlexecChownSandboxToUser";
    PRIVSEP_CHOWN_SANDBOX_TO_USER = 29, "PrivsepChownSandboxToUser";
    GLEXEC_CHOWN_SANDBOX_TO_CONDOR = 30, "GlexecChownSandboxToCondor";
    PRIVSEP_CHOWN_SANDBOX_TO_CONDOR = 31, "PrivsepChownSandboxToCondor";
    MAX_TRANSFER_INPUT_SIZE_EXCEEDED = 32, "MaxTransferInputSizeExceeded";
    MAX_TRANSFER_OUTPUT_SIZE_EXCEEDED = 33, "MaxTransferOutputSizeExceeded";
    JOB_OUT_OF_RESOURCES = 34, "JobOutOfResources";
    INVALID_DOCKER_IMAGE = 35, "InvalidDockerImage";
    FAILED_TO_CHECKPOINT = 36, "FailedToCheckpoint";
    EC2_USER_ERROR = 37, "EC2UserError";
    EC2_INTERNAL_ERROR = 38, "EC2InternalError";
    EC2_ADMIN_ERROR = 39, "EC2AdminError";
    EC2_CONNECTION_PROBLEM = 40, "EC2ConnectionProblem";
    EC2_SERVER_ERROR = 41, "EC2ServerError";
    EC2_INSTANCE_POTENTIALLY_LOST_ERROR = 42, "EC2InstancePotentiallyLostError";
    PRE_SCRIPT_FAILED = 43, "PreScriptFailed";
    POST_SCRIPT_FAILED = 44, "PostScriptFailed";
    SINGULARITY_TEST_FAILED = 45, "SingularityTestFailed";
    JOB_DURATION_EXCEEDED = 46, "JobDurationExceeded";
    JOB_EXECUTE_EXCEEDED = 47, "JobExecuteExceeded";
    HOOK_SHADOW_PREPARE_JOB_FAILURE = 48, "HookShadowPrepareJobFailure";
    CANNOT_SWITCH_PRIMARY_GROUP = 49, "CannotSwitchPrimaryGroup";
    VACATE_BASE = 1000, "VacateBase";
    SYSTEM_POLICY_VACATE = 1001, "SystemPolicyVacate";
    SHADOW_EXCEPTION = 1002, "ShadowException";
    JOB_NOT_STARTED = 1003, "JobNotStarted";
    USER_VACATE_JOB = 1004, "UserVacateJob";
    JOB_SHOULD_REQUEUE = 1005, "JobShouldRequeue";
    FAILED_TO_ACTIVATE_CLAIM = 1006, "FailedToActivateClaim";
    STARTER_ERROR = 1007, "StarterError";
    RECONNECT_FAILED = 1008, "ReconnectFailed";
    CLAIM_DEACTIVATED = 1009, "ClaimDeactivated";
    STARTD_VACATE_COMMAND = 1010, "StartdVacateCommand";
    STARTD_PREEMPT_EXPRESSION = 1011, "StartdPreemptExpression";
    STARTD_EXCEPTION = 1012, "StartdException";
    STARTD_SHUTDOWN = 1013, "StartdShutdown";
    STARTD_DRAINING = 1014, "StartdDraining";
    STARTD_COALESCE = 1015, "StartdCoalesce";
    STARTD_HIBERNATE = 1016, "StartdHibernate";
    STARTD_RELEASE_COMMAND = 1017, "StartdReleaseCommand";
    STARTD_PREEMPTING_CLAIM_RANK = 1018, "StartdPreemptingClaimRank";
    STARTD_PREEMPTING_CLAIM_USER_PRIO = 1019, "StartdPreemptingClaimUserPrio";
    VM_ERROR = 1020, "VMError";
    CONTAINER_ERROR = 1021, "ContainerError";
    SCHEDD_VACATE = 1022, "ScheddVacate";
    JOB_REMOVED = 1023, "JobRemoved";
    SCRATCH_DIR_ERROR = 1024, "ScratchDirError";
    SUCCESSFUL_CHECKPOINT = 1025, "SuccessfulCheckpoint";
    ACTIVATION_REFUSED_BAD_REQUEST = 1026, "ActivationRefusedBadRequest";
    ACTIVATION_REFUSED_NO_MATCH = 1027, "ActivationRefusedNoMatch";
    ACTIVATION_REFUSED_STILL_CLEANING = 1028, "ActivationRefusedStillCleaning";
    ACTIVATION_REFUSED_WORKLIFE_EXPIRED = 1029, "ActivationRefusedWorklifeExpired";
    ACTIVATION_REFUSED_PREEMPTED = 1030, "ActivationRefusedPreempted";
    ACTIVATION_REFUSED_BROKEN = 1031, "ActivationRefusedBroken";
    ACTIVATION_REFUSED_NOT_IDLE = 1032, "ActivationRefusedNotIdle";
    ACTIVATION_REFUSED_UNCLAIMED = 1033, "ActivationRefusedUnclaimed";
    ACTIVATION_REFUSED_CLAIM_NOT_FOUND = 1034, "ActivationRefusedClaimNotFound";
    ACTIVATION_REFUSED_OLD_CLAIM = 1035, "ActivationRefusedOldClaim";
    ACTIVATION_REFUSED_UNHEALTHY = 1036, "ActivationRefusedUnhealthy";
    STARTD_REHOMING = 1037, "StartdRehoming";
}

impl HoldCode {
    /// HTCondor has two names for 1000, and counts it under the other.
    pub const JOB_POLICY_VACATE: Self = Self::VACATE_BASE;

    /// The subcodes of [`Self::JOB_OUT_OF_RESOURCES`].
    pub const OUT_OF_MEMORY_SUBCODE: i64 = 102;
    pub const OUT_OF_DISK_SUBCODE: i64 = 104;

    /// Whether the code, with this subcode, sends the job back to wait for another run and does not hold it.
    pub fn is_requeue(self, subcode: i64) -> bool {
        !(1..Self::VACATE_BASE.0).contains(&self.0) || subcode <= -Self::VACATE_BASE.0
    }

    /// Whether the code says that the job's user, or a policy at the schedd, asked for the hold.
    pub fn is_requested(self) -> bool {
        matches!(
            self,
            Self::USER_REQUEST
                | Self::JOB_POLICY
                | Self::JOB_POLICY_UNDEFINED
                | Self::SUBMITTED_ON_HOLD
                | Self::SPOOLING_INPUT
                | Self::SYSTEM_POLICY
                | Self::JOB_DURATION_EXCEEDED
                | Self::JOB_EXECUTE_EXCEEDED
        )
    }
}

impl From<HoldCode> for Value<'_> {
    fn from(code: HoldCode) -> Self {
        code.0.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_have_htcondors_names_and_an_unknown_one_is_unspecified() {
        let name = |number| HoldCode(number).name();
        let expected =
            "TransferInputError JobOutOfResources JobExecuteExceeded ReconnectFailed JobRemoved StartdRehoming";
        assert_eq!([13, 34, 47, 1008, 1023, 1037].map(name).join(" "), expected);
        assert_eq!([i64::MIN, -1, 50, 999, 1038, i64::MAX].map(name), ["Unspecified"; 6]);
    }
}
