//! The submit commands that each set one attribute and nothing else.

use eyrie_job::attr;

use crate::SubmitError;
use crate::draft::JobDraft;
use crate::line::list;

/// How a command's value is read.
#[derive(Clone, Copy)]
enum CommandValue {
    Boolean,
    Expr,
    Integer,
    List,
    Text,
    /// Text that may be written in double quotes.
    Unquoted,
}

/// Each row is a submit command, its attribute, and how its value is read. The attribute's name serves as a command too.
const COMMANDS: &[(&str, &str, CommandValue)] = &[
    ("allowed_execute_duration", attr::ALLOWED_EXECUTE_DURATION, CommandValue::Expr),
    ("allowed_job_duration", attr::ALLOWED_JOB_DURATION, CommandValue::Expr),
    ("batch_id", attr::JOB_BATCH_ID, CommandValue::Unquoted),
    ("batch_name", attr::JOB_BATCH_NAME, CommandValue::Unquoted),
    ("checkpoint_destination", attr::CHECKPOINT_DESTINATION, CommandValue::Text),
    ("container_target_dir", attr::CONTAINER_TARGET_DIR, CommandValue::Unquoted),
    ("core_size", attr::CORE_SIZE, CommandValue::Integer),
    ("dag_node_name", attr::DAG_NODE_NAME, CommandValue::Text),
    ("dagman_job_id", attr::DAGMAN_JOB_ID, CommandValue::Integer),
    ("description", attr::JOB_DESCRIPTION, CommandValue::Text),
    ("docker_network_type", attr::DOCKER_NETWORK_TYPE, CommandValue::Text),
    ("docker_override_entrypoint", attr::DOCKER_OVERRIDE_ENTRYPOINT, CommandValue::Boolean),
    ("docker_pull_policy", attr::DOCKER_PULL_POLICY, CommandValue::Text),
    ("email_attributes", attr::EMAIL_ATTRIBUTES, CommandValue::List),
    ("erase_output_and_error_on_restart", attr::ERASE_OUTPUT_AND_ERROR_ON_RESTART, CommandValue::Boolean),
    ("job_ad_information_attrs", attr::JOB_AD_INFORMATION_ATTRS, CommandValue::Text),
    ("job_machine_attrs", attr::JOB_MACHINE_ATTRS, CommandValue::Text),
    ("job_machine_attrs_history_length", attr::JOB_MACHINE_ATTRS_HISTORY_LENGTH, CommandValue::Integer),
    ("job_max_vacate_time", attr::JOB_MAX_VACATE_TIME, CommandValue::Expr),
    ("keep_claim_idle", attr::KEEP_CLAIM_IDLE, CommandValue::Expr),
    ("kill_sig_timeout", attr::KILL_SIG_TIMEOUT, CommandValue::Integer),
    ("leave_in_queue", attr::LEAVE_JOB_IN_QUEUE, CommandValue::Expr),
    ("log_xml", attr::USER_LOG_USE_XML, CommandValue::Boolean),
    ("manifest", attr::MANIFEST_DESIRED, CommandValue::Boolean),
    ("manifest_dir", attr::MANIFEST_DIR, CommandValue::Text),
    ("match_list_length", attr::LAST_MATCH_LIST_LENGTH, CommandValue::Integer),
    ("max_job_retirement_time", attr::MAX_JOB_RETIREMENT_TIME, CommandValue::Expr),
    ("max_transfer_input_mb", attr::MAX_TRANSFER_INPUT_MB, CommandValue::Expr),
    ("max_transfer_output_mb", attr::MAX_TRANSFER_OUTPUT_MB, CommandValue::Expr),
    ("mount_under_scratch", attr::MOUNT_UNDER_SCRATCH, CommandValue::Unquoted),
    ("next_job_start_delay", attr::NEXT_JOB_START_DELAY, CommandValue::Expr),
    ("noop_job", attr::IS_NOOP_JOB, CommandValue::Expr),
    ("noop_job_exit_code", attr::NOOP_JOB_EXIT_CODE, CommandValue::Expr),
    ("noop_job_exit_signal", attr::NOOP_JOB_EXIT_SIGNAL, CommandValue::Expr),
    ("notify_user", attr::NOTIFY_USER, CommandValue::Text),
    ("on_exit_hold", attr::ON_EXIT_HOLD, CommandValue::Expr),
    ("on_exit_hold_reason", attr::ON_EXIT_HOLD_REASON, CommandValue::Expr),
    ("on_exit_hold_subcode", attr::ON_EXIT_HOLD_SUB_CODE, CommandValue::Expr),
    ("output_destination", attr::OUTPUT_DESTINATION, CommandValue::Text),
    ("periodic_hold", attr::PERIODIC_HOLD, CommandValue::Expr),
    ("periodic_hold_reason", attr::PERIODIC_HOLD_REASON, CommandValue::Expr),
    ("periodic_hold_subcode", attr::PERIODIC_HOLD_SUB_CODE, CommandValue::Expr),
    ("periodic_release", attr::PERIODIC_RELEASE, CommandValue::Expr),
    ("periodic_remove", attr::PERIODIC_REMOVE, CommandValue::Expr),
    ("periodic_vacate", attr::PERIODIC_VACATE, CommandValue::Expr),
    ("preserve_relative_paths", attr::PRESERVE_RELATIVE_PATHS, CommandValue::Boolean),
    ("prio", attr::JOB_PRIO, CommandValue::Integer),
    ("priority", attr::JOB_PRIO, CommandValue::Integer),
    ("project_name", attr::PROJECT_NAME, CommandValue::Text),
    ("remote_initialdir", attr::REMOTE_IWD, CommandValue::Text),
    ("run_as_owner", attr::RUN_AS_OWNER, CommandValue::Boolean),
    ("stack_size", attr::STACK_SIZE, CommandValue::Expr),
    ("submit_event_notes", attr::SUBMIT_EVENT_NOTES, CommandValue::Text),
    ("submit_event_user_notes", attr::SUBMIT_EVENT_USER_NOTES, CommandValue::Text),
    ("transfer_checkpoint_files", attr::TRANSFER_CHECKPOINT, CommandValue::Text),
    ("transfer_container", attr::TRANSFER_CONTAINER, CommandValue::Boolean),
    ("transfer_output_remaps", attr::TRANSFER_OUTPUT_REMAPS, CommandValue::Unquoted),
    ("transfer_plugins", attr::TRANSFER_PLUGINS, CommandValue::Text),
    ("ulog_execute_attrs", attr::USER_LOG_EXECUTE_EVENT_ATTRS, CommandValue::Text),
    ("want_graceful_removal", attr::WANT_GRACEFUL_REMOVAL, CommandValue::Expr),
    ("want_io_proxy", attr::WANT_IO_PROXY, CommandValue::Boolean),
];

pub(super) fn read(draft: &mut JobDraft) -> Result<(), SubmitError> {
    for &(command, attribute, kind) in COMMANDS {
        let Some(line) = draft.find(&[command, attribute])? else { continue };
        match kind {
            CommandValue::Boolean => draft.ad.set(attribute, line.boolean()?),
            CommandValue::Expr => draft.ad.set_expr(attribute, &line.expr()?),
            CommandValue::Integer => draft.ad.set(attribute, line.integer()?),
            CommandValue::List => draft.ad.set(attribute, list(&line.value).collect::<Vec<_>>().join(",")),
            CommandValue::Text => draft.ad.set(attribute, line.value),
            CommandValue::Unquoted => draft.ad.set(attribute, line.unquoted()),
        };
    }
    Ok(())
}
