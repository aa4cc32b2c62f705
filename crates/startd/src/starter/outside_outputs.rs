//! Listing a job's outputs, some of which may be links that lead out of its scratch folder.
//!
//! The worker's rights may reach files that are hidden from the job. So such an output is first copied into the scratch
//! folder, by a process that sees exactly what the job did.

use std::sync::Arc;

use eyrie_classad::text_from_os;
use eyrie_exec::{LaunchSpec, Signal};
use eyrie_job::{HoldCode, StopReason};
use eyrie_transfer::{ExecuteSandbox, FileCatalog, OutputOccasion, OutputSet, OutsideOutput};

use super::confinement::{confined_launch, launch_failure};
use super::context::has_hold_code;
use super::sandbox::JobSandbox;

/// How many outputs one process copies, which keeps its arguments within the kernel's limit.
const COPIES_PER_PROCESS: usize = 200;
/// The script takes three arguments for each output: its path, the path for its copy, and whether the job names it.
/// A copy gets its name only when it is whole. The status is 1 if a named output could not be copied, and over 128 if a
/// signal ended a copy.
const COPY_SCRIPT: &str = r#"PATH=/usr/bin:/bin:$PATH status=0
copy_tree='for it do if [ -d "$it" ]; then mkdir -p "$0/$it"; else cp "$it" "$0/$it"; fi || exit; done'
while [ $# -gt 0 ]; do
    if [ -f "$1" ] || [ "$1" -ef /dev/null ]; then mkdir -p "${2%/*}" && cp "$1" "$2.part" && mv "$2.part" "$2"
    elif [ -d "$1" ] && "$3"; then
        (cd "$1" && find -L . \( -type d -o -type f \) -exec sh -c "$copy_tree" "$2.part" {} +) && mv "$2.part" "$2"
    fi
    case $?:$3 in 0:* | ?:false) ;; 129:* | 1[3-9]?:*) exit 143 ;; *) status=1 ;; esac
    [ ! -e "$2.part" ] || rm -rf "$2.part"
    shift 3
done
exit $status"#;

pub(super) async fn list_outputs(
    sandbox: &JobSandbox<'_>,
    transfer: &ExecuteSandbox,
    catalog: &Arc<FileCatalog>,
    occasion: OutputOccasion,
) -> Result<OutputSet, StopReason> {
    let outputs = transfer.list_outputs(catalog, occasion).await;
    if outputs.outside_outputs.is_empty() {
        return Ok(outputs);
    }
    let mut are_all_copied = true;
    for batch in outputs.outside_outputs.chunks(COPIES_PER_PROCESS) {
        are_all_copied &= Box::pin(copy_as_job(sandbox, batch)).await?;
    }
    let mut outputs = transfer.list_outputs(catalog, occasion).await;
    if !are_all_copied && let Some(lost) = outputs.outside_outputs.iter().find(|output| output.is_named) {
        let path = lost.path.display();
        outputs.fail(format!("cannot copy what {path} leads to; have the job copy it into its scratch folder"));
    }
    Ok(outputs)
}

/// Returns false if an output that the job names could not be copied.
async fn copy_as_job(sandbox: &JobSandbox<'_>, outputs: &[OutsideOutput]) -> Result<bool, StopReason> {
    let mut spec = LaunchSpec { program: "/bin/sh".into(), ..confined_launch(sandbox)? };
    spec.arguments.extend(["-c", COPY_SCRIPT, "sh"].map(Into::into));
    for OutsideOutput { path, copy, is_named } in outputs {
        spec.arguments.extend([text_from_os(path).into(), text_from_os(copy).into(), is_named.to_string()]);
    }
    let mut process = match sandbox.starter.services.launcher.launch(spec).await.map_err(|error| launch_failure(&error))
    {
        Ok(process) => process,
        Err(reason) if has_hold_code(&reason) => return Ok(false),
        Err(reason) => return Err(reason),
    };
    let interruption = tokio::select! {
        () = process.exited() => None,
        reason = sandbox.starter.told_to_die() => Some(reason),
    };
    if let Some(reason) = interruption {
        process.signal_all(Signal::KILL);
        process.wait().await;
        return Err(reason);
    }
    match process.wait().await.status.code() {
        Some(status @ 0..128) => Ok(status == 0),
        _ => {
            let message = "A signal ended the worker's copying of the job's outputs";
            Err(StopReason::new(HoldCode::JOB_SHOULD_REQUEUE, message))
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;
    use std::process::Command;

    use super::*;

    #[test]
    fn a_copy_is_whole_or_absent_and_a_dead_link_does_not_spoil_a_folder() {
        let top = tempfile::tempdir().unwrap();
        let path = |name: &str| top.path().join(name);
        fs::create_dir_all(path("tree/sub")).unwrap();
        fs::write(path("tree/sub/file"), "a").unwrap();
        symlink("gone", path("tree/dead")).unwrap();
        let copy = |from: &str, to: &str, is_named: &str| {
            let mut shell = Command::new("/bin/sh");
            shell.args(["-c", COPY_SCRIPT, "sh"]).args([path(from), path(to)]).arg(is_named);
            (shell.output().unwrap().status.code(), path(to).exists())
        };
        assert_eq!(copy("tree", "copies/tree", "true"), (Some(0), true));
        assert_eq!(fs::read_to_string(path("copies/tree/sub/file")).unwrap(), "a");
        assert_eq!(copy("tree/sub/file", "copies/file", "false"), (Some(0), true));
        assert_eq!(copy("tree", "copies/unnamed", "false"), (Some(0), false));
        assert_eq!(copy("tree/dead", "copies/dead", "true"), (Some(0), false));
        assert_eq!(copy("tree/sub/file", "copies/file/blocked", "true"), (Some(1), false));
        assert_eq!(copy("tree/sub/file", "copies/file/blocked", "false"), (Some(0), false));
    }
}
