//! The stage that removes a job's cgroup and scratch folder. It comes before the shadow hears of the end, so that the
//! claim's next job finds the disk free.

use eyrie_exec::scratch;

use crate::starter::sandbox::JobSandbox;

pub(in crate::starter) async fn remove_sandbox(sandbox: JobSandbox<'_>) {
    let JobSandbox { scratch: folder, user, cgroup, .. } = sandbox;
    let folder = folder.to_owned();
    let remove = move || {
        drop(cgroup);
        scratch::remove(&folder, &user.account);
    };
    // The removal logs its own failure, and the shadow must hear of the job in any case.
    let _ = eyrie_host::spawn_blocking(remove).await;
}
