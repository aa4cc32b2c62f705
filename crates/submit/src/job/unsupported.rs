//! HTCondor's submit commands that Eyrie does not implement. A job that relied on one would not do as it was told.

use crate::SubmitError;
use crate::draft::Draft;
use crate::line::{after, list};

/// What each group of commands is for, and their names.
const GROUPS: [(&str, &str); 10] = [
    ("late materialization", "max_idle max_materialize materialize_max_idle"),
    ("job sets", "jobset"),
    (
        "deferred starts",
        "deferral_time deferral_window deferral_prep_time DeferralTime cron_minute cron_hour cron_day_of_month \
         cron_month cron_day_of_week cron_window cron_prep_time",
    ),
    (
        "credentials",
        "x509userproxy use_x509userproxy delegate_job_gsi_credentials_lifetime use_scitokens use_scitoken \
         scitokens_file use_oauth_services UseOAuthServices send_credential docker_send_credentials aws_region \
         aws_access_key_id_file aws_secret_access_key_file s3_access_key_id_file s3_secret_access_key_file \
         gs_access_key_id_file gs_secret_access_key_file",
    ),
    (
        "requests that grow",
        "retry_request_memory retry_request_memory_max retry_request_memory_increase retry_request_disk on_evict_checks",
    ),
    (
        "other universes",
        "remote_universe remote_grid_resource arc_rte arc_application arc_resources arc_data_staging \
         batch_extra_submit_args batch_project batch_queue batch_runtime machine_count node_count NodeCount \
         WantParallelScheduling parallel_script_shadow parallel_script_starter jar_files java_vm_args \
         java_vm_arguments java_vm_arguments2 vm_type vm_memory vm_vcpus vm_disk vm_macaddr vm_checkpoint \
         vm_networking vm_networking_type vm_no_output_vm vm_vnc xen_kernel xen_initrd xen_root xen_kernel_params",
    ),
    (
        "special transfers",
        "transfer_common_input container_is_common public_input_files output_directory skip_if_dataflow copy_to_spool \
         encrypt_input_files encrypt_output_files dont_encrypt_input_files dont_encrypt_output_files",
    ),
    (
        "special set-ups on the worker",
        "encrypt_execute_directory container_service_names want_job_networking primary_unix_group load_profile \
         cuda_version starter_debug starter_log suspend_job_at_exec interactive_executable interactive_args",
    ),
    ("structured notes", "submit_event_notes_attrs"),
    (
        "obsolete features",
        "arguments2 environment2 allow_arguments_v1 allow_environment_v1 file_remaps buffer_files buffer_size \
         buffer_block_size fetch_files compress_files append_files local_files exit_requirements rendezvousdir",
    ),
];

const FAMILIES: [(&str, &str); 4] = [
    ("other universes", "gce_ azure_ cloud_label_"),
    ("job sets", "jobset."),
    ("requests that grow", "transform_body_"),
    ("tool daemons", "tool_daemon_"),
];

pub(super) fn is_command(name: &str) -> bool {
    purpose(name).is_some()
}

pub(super) fn refuse(draft: &mut Draft, names: &[String]) -> Result<(), SubmitError> {
    for name in names {
        // To switch a feature off asks for nothing.
        if let Some(line) = draft.named(name)?.filter(|line| !line.value.eq_ignore_ascii_case("false")) {
            let purpose = purpose(name).unwrap_or_default();
            return Err(line.quiet_fault(format_args!(
                "Eyrie does not support this command ({purpose}); remove it, or use condor_submit"
            )));
        }
    }
    Ok(())
}

fn purpose(name: &str) -> Option<&'static str> {
    let group = GROUPS.iter().find(|(_, names)| list(names).any(|command| command.eq_ignore_ascii_case(name)));
    let family = || FAMILIES.iter().find(|(_, starts)| list(starts).any(|start| after(name, start).is_some()));
    group.or_else(family).map(|&(purpose, _)| purpose)
}
