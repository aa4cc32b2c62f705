//! HTCondor's numbers for `HoldReasonCode`, and from 1000 on for `VacateReasonCode`.

pub(crate) const UNSPECIFIED: i64 = 0;
pub(crate) const USER_REQUEST: i64 = 1;
pub(crate) const JOB_POLICY: i64 = 3;
pub(crate) const JOB_POLICY_UNDEFINED: i64 = 5;
pub(crate) const CANNOT_START: i64 = 6;
pub(crate) const OUTPUT_TRANSFER: i64 = 12;
pub(crate) const INPUT_TRANSFER: i64 = 13;
pub(crate) const IWD_ERROR: i64 = 14;
pub(crate) const SUBMITTED_ON_HOLD: i64 = 15;
pub(crate) const SPOOLING: i64 = 16;
pub(crate) const NO_ACCOUNT: i64 = 23;
pub(crate) const SYSTEM_POLICY: i64 = 26;
pub(crate) const JOB_DURATION: i64 = 46;
pub(crate) const EXECUTE_DURATION: i64 = 47;
pub(crate) const FIRST_VACATE: i64 = 1000;
pub(crate) const JOB_POLICY_VACATE: i64 = 1000;
pub(crate) const SYSTEM_POLICY_VACATE: i64 = 1001;
pub(crate) const USER_VACATE: i64 = 1004;
pub(crate) const SHOULD_REQUEUE: i64 = 1005;
pub(crate) const NOT_ACTIVATED: i64 = 1006;
pub(crate) const STARTER_ERROR: i64 = 1007;
pub(crate) const RECONNECT_FAILED: i64 = 1008;
pub(crate) const CLAIM_DEACTIVATED: i64 = 1009;
pub(crate) const SCHEDD_VACATE: i64 = 1022;
pub(crate) const JOB_REMOVED: i64 = 1023;

/// The names of the codes from 0 on.
const HOLD_NAMES: &str = "Unspecified UserRequest GlobusGramError JobPolicy CorruptedCredential JobPolicyUndefined \
    FailedToCreateProcess UnableToOpenOutput UnableToOpenInput UnableToOpenOutputStream UnableToOpenInputStream \
    InvalidTransferAck TransferOutputError TransferInputError IwdError SubmittedOnHold SpoolingInput JobShadowMismatch \
    InvalidTransferGoAhead HookPrepareJobFailure MissedDeferredExecutionTime StartdHeldJob UnableToInitUserLog \
    FailedToAccessUserAccount NoCompatibleShadow InvalidCronSettings SystemPolicy SystemPolicyUndefined \
    GlexecChownSandboxToUser PrivsepChownSandboxToUser GlexecChownSandboxToCondor PrivsepChownSandboxToCondor \
    MaxTransferInputSizeExceeded MaxTransferOutputSizeExceeded JobOutOfResources InvalidDockerImage FailedToCheckpoint \
    EC2UserError EC2InternalError EC2AdminError EC2ConnectionProblem EC2ServerError EC2InstancePotentiallyLostError \
    PreScriptFailed PostScriptFailed SingularityTestFailed JobDurationExceeded JobExecuteExceeded \
    HookShadowPrepareJobFailure CannotSwitchPrimaryGroup";

/// The names of the codes from 1000 on. HTCondor has two for 1000, and counts it under this one.
const VACATE_NAMES: &str = "VacateBase SystemPolicyVacate ShadowException JobNotStarted UserVacateJob JobShouldRequeue \
    FailedToActivateClaim StarterError ReconnectFailed ClaimDeactivated StartdVacateCommand StartdPreemptExpression \
    StartdException StartdShutdown StartdDraining StartdCoalesce StartdHibernate StartdReleaseCommand \
    StartdPreemptingClaimRank StartdPreemptingClaimUserPrio VMError ContainerError ScheddVacate JobRemoved \
    ScratchDirError SuccessfulCheckpoint ActivationRefusedBadRequest ActivationRefusedNoMatch \
    ActivationRefusedStillCleaning ActivationRefusedWorklifeExpired ActivationRefusedPreempted ActivationRefusedBroken \
    ActivationRefusedNotIdle ActivationRefusedUnclaimed ActivationRefusedClaimNotFound ActivationRefusedOldClaim \
    ActivationRefusedUnhealthy StartdRehoming";

/// The name under which `NumHoldsByReason` and `NumVacatesByReason` count the code.
pub(crate) fn name(code: i64) -> &'static str {
    let (names, index) = if code < FIRST_VACATE { (HOLD_NAMES, code) } else { (VACATE_NAMES, code - FIRST_VACATE) };
    usize::try_from(index).ok().and_then(|index| names.split(' ').nth(index)).unwrap_or("Unspecified")
}

/// Whether the code says that the job's user or a policy at the schedd asked for the hold.
pub(crate) fn is_requested(code: i64) -> bool {
    matches!(
        code,
        USER_REQUEST
            | JOB_POLICY
            | JOB_POLICY_UNDEFINED
            | SUBMITTED_ON_HOLD
            | SPOOLING
            | SYSTEM_POLICY
            | JOB_DURATION
            | EXECUTE_DURATION
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_have_htcondors_names_and_an_unknown_one_is_unspecified() {
        let names = [INPUT_TRANSFER, 34, EXECUTE_DURATION, RECONNECT_FAILED, JOB_REMOVED, 1037].map(name).join(" ");
        let expected =
            "TransferInputError JobOutOfResources JobExecuteExceeded ReconnectFailed JobRemoved StartdRehoming";
        assert_eq!(names, expected);
        assert_eq!([i64::MIN, -1, 50, 999, 1038, i64::MAX].map(name), ["Unspecified"; 6]);
    }
}
