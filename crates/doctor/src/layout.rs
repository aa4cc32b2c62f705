//! How the collectors of this host are arranged, and whether they have room for the pool.

use eyrie_config::ConfigFinding;
use eyrie_config::Severity::{Error, Info, Warning};
use eyrie_master::{DaemonSpec, MasterPlan};
use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::Uid;

/// A glidein's startd and master each keep a connection for updates, and it has one for CCB.
const DESCRIPTORS_PER_WORKER: usize = 3;
/// Without `--workers`, room for fewer is worth a warning.
const SMALL_POOL: usize = 3000;

pub(crate) fn review(plan: &MasterPlan, workers: Option<u32>) -> Vec<ConfigFinding> {
    let collectors = Vec::from_iter(plan.in_process.iter().filter(|daemon| daemon.is_collector()));
    let Some(top) = collectors.first() else { return Vec::new() };
    let views = collectors.iter().filter(|collector| collector.local_collector.is_some()).count();
    let mut findings = Vec::from_iter(descriptors(plan, top, workers));
    if views > 0 {
        let message = format!(
            "Eyrie needs no tree on one host: it runs the sub-collectors, {views} here, as views of one store."
        );
        let fix = "They cost little. Remove them once no worker is sent to their addresses.";
        findings.push(top.config.finding((Info, "needless"), "DAEMON_LIST", message, fix));
    }
    findings.extend(collectors.iter().filter_map(|collector| forwarding(collector, views)));
    let mut recipes = collectors.iter().filter_map(|collector| log_recipe(collector));
    findings.extend(recipes.next().map(|first| match recipes.count() {
        0 => first,
        more => ConfigFinding { fix: format!("{} Do the same for {more} more sub-collectors.", first.fix), ..first },
    }));
    findings
}

/// Finds a collector that is told to forward its ads to itself.
fn forwarding(
    DaemonSpec { name, config, forwards_to_itself, local_collector, .. }: &DaemonSpec,
    views: usize,
) -> Option<ConfigFinding> {
    let is_child = config.local_name().is_some();
    // A whole tree usually shares one CONDOR_VIEW_HOST, which names its top.
    if !forwards_to_itself || views > 0 && !is_child {
        return None;
    }
    let has_one_view_host = config.list("CONDOR_VIEW_HOST").is_ok_and(|hosts| hosts.len() == 1);
    let (severity, effect, fix) = if is_child && local_collector.is_none() && has_one_view_host {
        (Error, "so its ads reach no other collector", "Name the main collector there.")
    } else {
        (Warning, "which is skipped", "Remove that entry, unless sub-collectors share this file.")
    };
    let message = format!("{name} is told to forward to itself, {effect}.");
    Some(config.finding((severity, "forwards_to_itself"), "CONDOR_VIEW_HOST", message, fix))
}

/// Finds an old way of giving a sub-collector its own log.
fn log_recipe(DaemonSpec { name, config, .. }: &DaemonSpec) -> Option<ConfigFinding> {
    let knob = format!("{name}_ENVIRONMENT");
    let local = config.local_name()?;
    config.explain(&knob).filter(|setting| setting.raw.to_ascii_uppercase().contains("_CONDOR_COLLECTOR_LOG"))?;
    let message = "This way of giving a sub-collector its log dates from before local names. Eyrie needs none.";
    let fix = format!("Remove it, or set {local}.COLLECTOR_LOG.");
    Some(config.finding((Warning, "obsolete"), &knob, message, fix))
}

/// Checks that the limit on descriptors leaves room for the workers.
fn descriptors(plan: &MasterPlan, top: &DaemonSpec, workers: Option<u32>) -> Option<ConfigFinding> {
    let hard = getrlimit(Resource::RLIMIT_NOFILE).ok()?.1;
    let wanted = plan.process.descriptors.unwrap_or(hard);
    // Root raises the hard limit.
    let limit = if Uid::current().is_root() { wanted } else { wanted.min(hard) };
    let room = eyrie_daemon::max_lasting_connections(limit.try_into().ok()?) / DESCRIPTORS_PER_WORKER;
    let (severity, pool) = workers.map_or((Warning, SMALL_POOL), |workers| (Error, workers as usize));
    let enough = (pool * DESCRIPTORS_PER_WORKER * 11 / 10 + 128).next_multiple_of(1000);
    let message = format!("{limit} descriptors are room for about {room} workers; more would be turned away.");
    let fix = format!(
        "For {pool} workers, set it to {enough}. Unless root starts Eyrie, raise the hard limit too (`ulimit -Hn`, LimitNOFILE)."
    );
    (room < pool).then(|| top.config.finding((severity, "descriptors"), "COLLECTOR_MAX_FILE_DESCRIPTORS", message, fix))
}
