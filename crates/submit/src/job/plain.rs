//! The commands that each set one attribute and nothing else.

use crate::SubmitError;
use crate::draft::Draft;
use crate::line::list;

#[derive(Clone, Copy)]
enum Kind {
    Boolean,
    Expr,
    Integer,
    List,
    Text,
    /// Text that may be written in double quotes.
    Unquoted,
}

/// The attribute's name serves as the command's too.
const COMMANDS: &[(&str, &str, Kind)] = &[
    ("allowed_execute_duration", "AllowedExecuteDuration", Kind::Expr),
    ("allowed_job_duration", "AllowedJobDuration", Kind::Expr),
    ("batch_id", "JobBatchId", Kind::Unquoted),
    ("batch_name", "JobBatchName", Kind::Unquoted),
    ("checkpoint_destination", "CheckpointDestination", Kind::Text),
    ("container_target_dir", "ContainerTargetDir", Kind::Unquoted),
    ("core_size", "CoreSize", Kind::Integer),
    ("dag_node_name", "DAGNodeName", Kind::Text),
    ("dagman_job_id", "DAGManJobId", Kind::Integer),
    ("description", "JobDescription", Kind::Text),
    ("docker_network_type", "DockerNetworkType", Kind::Text),
    ("docker_override_entrypoint", "DockerOverrideEntrypoint", Kind::Boolean),
    ("docker_pull_policy", "DockerPullPolicy", Kind::Text),
    ("email_attributes", "EmailAttributes", Kind::List),
    ("erase_output_and_error_on_restart", "EraseOutputAndErrorOnRestart", Kind::Boolean),
    ("job_ad_information_attrs", "JobAdInformationAttrs", Kind::Text),
    ("job_machine_attrs", "JobMachineAttrs", Kind::Text),
    ("job_machine_attrs_history_length", "JobMachineAttrsHistoryLength", Kind::Integer),
    ("job_max_vacate_time", "JobMaxVacateTime", Kind::Expr),
    ("keep_claim_idle", "KeepClaimIdle", Kind::Expr),
    ("kill_sig_timeout", "KillSigTimeout", Kind::Integer),
    ("leave_in_queue", "LeaveJobInQueue", Kind::Expr),
    ("log_xml", "UserLogUseXML", Kind::Boolean),
    ("manifest", "ManifestDesired", Kind::Boolean),
    ("manifest_dir", "ManifestDir", Kind::Text),
    ("match_list_length", "LastMatchListLength", Kind::Integer),
    ("max_job_retirement_time", "MaxJobRetirementTime", Kind::Expr),
    ("max_transfer_input_mb", "MaxTransferInputMB", Kind::Expr),
    ("max_transfer_output_mb", "MaxTransferOutputMB", Kind::Expr),
    ("mount_under_scratch", "MountUnderScratch", Kind::Unquoted),
    ("next_job_start_delay", "NextJobStartDelay", Kind::Expr),
    ("noop_job", "IsNoopJob", Kind::Expr),
    ("noop_job_exit_code", "NoopJobExitCode", Kind::Expr),
    ("noop_job_exit_signal", "NoopJobExitSignal", Kind::Expr),
    ("notify_user", "NotifyUser", Kind::Text),
    ("on_exit_hold", "OnExitHold", Kind::Expr),
    ("on_exit_hold_reason", "OnExitHoldReason", Kind::Expr),
    ("on_exit_hold_subcode", "OnExitHoldSubCode", Kind::Expr),
    ("output_destination", "OutputDestination", Kind::Text),
    ("periodic_hold", "PeriodicHold", Kind::Expr),
    ("periodic_hold_reason", "PeriodicHoldReason", Kind::Expr),
    ("periodic_hold_subcode", "PeriodicHoldSubCode", Kind::Expr),
    ("periodic_release", "PeriodicRelease", Kind::Expr),
    ("periodic_remove", "PeriodicRemove", Kind::Expr),
    ("periodic_vacate", "PeriodicVacate", Kind::Expr),
    ("preserve_relative_paths", "PreserveRelativePaths", Kind::Boolean),
    ("prio", "JobPrio", Kind::Integer),
    ("priority", "JobPrio", Kind::Integer),
    ("project_name", "ProjectName", Kind::Text),
    ("remote_initialdir", "RemoteIwd", Kind::Text),
    ("run_as_owner", "RunAsOwner", Kind::Boolean),
    ("stack_size", "StackSize", Kind::Expr),
    ("submit_event_notes", "SubmitEventNotes", Kind::Text),
    ("submit_event_user_notes", "SubmitEventUserNotes", Kind::Text),
    ("transfer_checkpoint_files", "TransferCheckpoint", Kind::Text),
    ("transfer_container", "TransferContainer", Kind::Boolean),
    ("transfer_output_remaps", "TransferOutputRemaps", Kind::Unquoted),
    ("transfer_plugins", "TransferPlugins", Kind::Text),
    ("ulog_execute_attrs", "UserLogExecuteEventAttrs", Kind::Text),
    ("want_graceful_removal", "WantGracefulRemoval", Kind::Expr),
    ("want_io_proxy", "WantIOProxy", Kind::Boolean),
];

pub(super) fn read(draft: &mut Draft) -> Result<(), SubmitError> {
    for &(command, attribute, kind) in COMMANDS {
        let Some(line) = draft.find(&[command, attribute])? else { continue };
        match kind {
            Kind::Boolean => draft.ad.set(attribute, line.boolean()?),
            Kind::Expr => draft.ad.set_expr(attribute, &line.expr()?),
            Kind::Integer => draft.ad.set(attribute, line.integer()?),
            Kind::List => draft.ad.set(attribute, list(&line.value).collect::<Vec<_>>().join(",")),
            Kind::Text => draft.ad.set(attribute, line.value),
            Kind::Unquoted => draft.ad.set(attribute, line.unquoted()),
        };
    }
    Ok(())
}
