//! The submit commands that each set one attribute and nothing else.

use eyrie_job::attr;

use crate::SubmitError;
use crate::draft::Draft;
use crate::line::list;

/// How a command's value is read.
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

/// Each row is a submit command, its attribute, and how its value is read. The attribute's name serves as a command too.
const COMMANDS: &[(&str, &str, Kind)] = &[
    ("allowed_execute_duration", attr::ALLOWED_EXECUTE_DURATION, Kind::Expr),
    ("allowed_job_duration", attr::ALLOWED_JOB_DURATION, Kind::Expr),
    ("batch_id", attr::JOB_BATCH_ID, Kind::Unquoted),
    ("batch_name", attr::JOB_BATCH_NAME, Kind::Unquoted),
    ("checkpoint_destination", attr::CHECKPOINT_DESTINATION, Kind::Text),
    ("container_target_dir", attr::CONTAINER_TARGET_DIR, Kind::Unquoted),
    ("core_size", attr::CORE_SIZE, Kind::Integer),
    ("dag_node_name", attr::DAG_NODE_NAME, Kind::Text),
    ("dagman_job_id", attr::DAGMAN_JOB_ID, Kind::Integer),
    ("description", attr::JOB_DESCRIPTION, Kind::Text),
    ("docker_network_type", attr::DOCKER_NETWORK_TYPE, Kind::Text),
    ("docker_override_entrypoint", attr::DOCKER_OVERRIDE_ENTRYPOINT, Kind::Boolean),
    ("docker_pull_policy", attr::DOCKER_PULL_POLICY, Kind::Text),
    ("email_attributes", attr::EMAIL_ATTRIBUTES, Kind::List),
    ("erase_output_and_error_on_restart", attr::ERASE_OUTPUT_AND_ERROR_ON_RESTART, Kind::Boolean),
    ("job_ad_information_attrs", attr::JOB_AD_INFORMATION_ATTRS, Kind::Text),
    ("job_machine_attrs", attr::JOB_MACHINE_ATTRS, Kind::Text),
    ("job_machine_attrs_history_length", attr::JOB_MACHINE_ATTRS_HISTORY_LENGTH, Kind::Integer),
    ("job_max_vacate_time", attr::JOB_MAX_VACATE_TIME, Kind::Expr),
    ("keep_claim_idle", attr::KEEP_CLAIM_IDLE, Kind::Expr),
    ("kill_sig_timeout", attr::KILL_SIG_TIMEOUT, Kind::Integer),
    ("leave_in_queue", attr::LEAVE_JOB_IN_QUEUE, Kind::Expr),
    ("log_xml", attr::USER_LOG_USE_XML, Kind::Boolean),
    ("manifest", attr::MANIFEST_DESIRED, Kind::Boolean),
    ("manifest_dir", attr::MANIFEST_DIR, Kind::Text),
    ("match_list_length", attr::LAST_MATCH_LIST_LENGTH, Kind::Integer),
    ("max_job_retirement_time", attr::MAX_JOB_RETIREMENT_TIME, Kind::Expr),
    ("max_transfer_input_mb", attr::MAX_TRANSFER_INPUT_MB, Kind::Expr),
    ("max_transfer_output_mb", attr::MAX_TRANSFER_OUTPUT_MB, Kind::Expr),
    ("mount_under_scratch", attr::MOUNT_UNDER_SCRATCH, Kind::Unquoted),
    ("next_job_start_delay", attr::NEXT_JOB_START_DELAY, Kind::Expr),
    ("noop_job", attr::IS_NOOP_JOB, Kind::Expr),
    ("noop_job_exit_code", attr::NOOP_JOB_EXIT_CODE, Kind::Expr),
    ("noop_job_exit_signal", attr::NOOP_JOB_EXIT_SIGNAL, Kind::Expr),
    ("notify_user", attr::NOTIFY_USER, Kind::Text),
    ("on_exit_hold", attr::ON_EXIT_HOLD, Kind::Expr),
    ("on_exit_hold_reason", attr::ON_EXIT_HOLD_REASON, Kind::Expr),
    ("on_exit_hold_subcode", attr::ON_EXIT_HOLD_SUB_CODE, Kind::Expr),
    ("output_destination", attr::OUTPUT_DESTINATION, Kind::Text),
    ("periodic_hold", attr::PERIODIC_HOLD, Kind::Expr),
    ("periodic_hold_reason", attr::PERIODIC_HOLD_REASON, Kind::Expr),
    ("periodic_hold_subcode", attr::PERIODIC_HOLD_SUB_CODE, Kind::Expr),
    ("periodic_release", attr::PERIODIC_RELEASE, Kind::Expr),
    ("periodic_remove", attr::PERIODIC_REMOVE, Kind::Expr),
    ("periodic_vacate", attr::PERIODIC_VACATE, Kind::Expr),
    ("preserve_relative_paths", attr::PRESERVE_RELATIVE_PATHS, Kind::Boolean),
    ("prio", attr::JOB_PRIO, Kind::Integer),
    ("priority", attr::JOB_PRIO, Kind::Integer),
    ("project_name", attr::PROJECT_NAME, Kind::Text),
    ("remote_initialdir", attr::REMOTE_IWD, Kind::Text),
    ("run_as_owner", attr::RUN_AS_OWNER, Kind::Boolean),
    ("stack_size", attr::STACK_SIZE, Kind::Expr),
    ("submit_event_notes", attr::SUBMIT_EVENT_NOTES, Kind::Text),
    ("submit_event_user_notes", attr::SUBMIT_EVENT_USER_NOTES, Kind::Text),
    ("transfer_checkpoint_files", attr::TRANSFER_CHECKPOINT, Kind::Text),
    ("transfer_container", attr::TRANSFER_CONTAINER, Kind::Boolean),
    ("transfer_output_remaps", attr::TRANSFER_OUTPUT_REMAPS, Kind::Unquoted),
    ("transfer_plugins", attr::TRANSFER_PLUGINS, Kind::Text),
    ("ulog_execute_attrs", attr::USER_LOG_EXECUTE_EVENT_ATTRS, Kind::Text),
    ("want_graceful_removal", attr::WANT_GRACEFUL_REMOVAL, Kind::Expr),
    ("want_io_proxy", attr::WANT_IO_PROXY, Kind::Boolean),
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
