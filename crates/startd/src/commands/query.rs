//! `QUERY_STARTD_ADS` and `QUERY_MULTIPLE_ADS`: what `condor_status -direct` and `condor_who` ask the startd itself.

use std::sync::Arc;

use eyrie_classad::{Ad, EvalContext, Name, Secrets};
use eyrie_daemon::{AfterCommand, CommandError, CommandRequest};
use eyrie_host::{now, spawn_blocking};
use eyrie_job::attr;
use eyrie_wire::{Command, OutgoingMessage};

use crate::machine::Machine;
use crate::shared_machine::SharedMachine;
use crate::slot::Slot;

/// Each ad of the reply follows `MORE`, as in a collector's.
const MORE: i64 = 1;
const DONE: i64 = 0;

/// All that a snapshot shows of a job. The rest may hold secrets, such as its environment and its URLs, and a glidein lets
/// anybody read.
const PUBLIC_JOB_ATTRIBUTES: [&str; 11] = [
    attr::REMOTE_HOST,
    attr::CLUSTER_ID,
    attr::PROC_ID,
    attr::GLOBAL_JOB_ID,
    attr::OWNER,
    attr::USER,
    attr::JOB_UNIVERSE,
    attr::REQUEST_CPUS,
    attr::REQUEST_DISK,
    attr::REQUEST_GPUS,
    attr::REQUEST_MEMORY,
];

/// The kinds of ad that a query wants.
struct WantedAds {
    daemon: bool,
    slots: bool,
    /// The jobs of the slots' claims, as ads of type `Slot.Claim`.
    claims: bool,
    /// What the cron jobs have printed, as ads of type `Machine.Extra`.
    cron: bool,
    /// With `Snapshot`, the constraint may also select a slot by its job.
    is_snapshot: bool,
}

/// The ads that a query may get, copied out of the machine so that its constraint is evaluated without the lock.
struct QueriedAds {
    daemon: Option<Ad>,
    slots: Vec<QueriedSlot>,
    cron: Vec<Ad>,
}

struct QueriedSlot {
    slot: Ad,
    job: Option<Ad>,
}

pub(super) async fn query_ads(
    machine: Arc<SharedMachine>,
    mut request: CommandRequest,
) -> Result<AfterCommand, CommandError> {
    let query = request.receive().await?.ad()?;
    let wanted = WantedAds::of(request.command(), &query);
    let snapshot = machine.update(|machine| QueriedAds::take(machine, &wanted));
    let stream = request.stream()?;
    let mut reply = stream.message();
    let write = move || {
        write_ads(&snapshot.select(&query, &wanted), &query, &mut reply);
        reply
    };
    let mut reply = spawn_blocking(write).await.map_err(|why| CommandError::Refused(why.to_string()))?;
    stream.send(&mut reply).await?;
    Ok(AfterCommand::Close)
}

impl WantedAds {
    fn of(command: Command, query: &Ad) -> Self {
        let types = query.string("TargetType").unwrap_or_default().to_lowercase();
        let names = |ad_type| types.split(',').any(|wanted| [ad_type, "any"].contains(&wanted.trim()));
        let is_snapshot = query.value("Snapshot").is_true();
        // A snapshot that is asked for as slots has every kind of ad that belongs to them.
        let is_whole_snapshot = is_snapshot && command == Command::QUERY_STARTD_ADS;
        let daemon = names("startd");
        Self {
            daemon,
            slots: names("machine") || names("slot") || is_whole_snapshot || !(daemon || is_snapshot),
            claims: is_whole_snapshot || is_snapshot && (names("slot.claim") || names("job")),
            cron: is_whole_snapshot || is_snapshot && names("machine.extra"),
            is_snapshot,
        }
    }
}

impl QueriedAds {
    fn take(machine: &mut Machine, wanted: &WantedAds) -> Self {
        machine.describe_totals();
        let mut snapshot =
            Self { daemon: wanted.daemon.then(|| machine.daemon_ad()), slots: Vec::new(), cron: Vec::new() };
        if wanted.slots || wanted.claims {
            for (&id, slot) in &machine.slots {
                let Some((ad, _claim_ids)) = machine.ad_for_collector(id) else { continue };
                snapshot
                    .slots
                    .push(QueriedSlot { slot: ad, job: if wanted.is_snapshot { claim_ad(slot) } else { None } });
            }
        }
        if wanted.cron {
            for (name, printed) in machine.cron_ads.printed() {
                snapshot.cron.push(printed.edit().set("MyType", "Machine.Extra").set("Name", name).build());
            }
        }
        snapshot
    }

    /// Applies the query's `Requirements` and `LimitResults`, for which a slot and its job count as one result.
    fn select(self, query: &Ad, wanted: &WantedAds) -> Vec<Ad> {
        let limit = query.int("LimitResults").and_then(|limit| usize::try_from(limit).ok()).unwrap_or(usize::MAX);
        let matches = |ad: &Ad| meets_requirements(query, ad);
        let mut selected = Vec::from_iter(self.daemon.filter(|ad| limit > 0 && matches(ad)));
        let slots = self.slots.into_iter().filter(|ads| matches(&ads.slot) || ads.job.as_ref().is_some_and(matches));
        for QueriedSlot { slot, job } in slots.take(limit - selected.len()) {
            if wanted.slots {
                selected.push(slot);
            }
            if wanted.claims {
                selected.extend(job);
            }
        }
        selected.extend(self.cron);
        selected
    }
}

/// The job of the slot's claim, with the pid of its program if that is running.
fn claim_ad(slot: &Slot) -> Option<Ad> {
    let mut ad = public_part(slot.job()?).edit();
    if let Some(pid) = slot.activation().and_then(|activation| activation.usage.borrow().int("JobPid")) {
        ad.set("JobPid", pid);
    }
    Some(ad.set("MyType", "Slot.Claim").build())
}

fn public_part(job: &Ad) -> Ad {
    let mut public = Ad::builder();
    for name in PUBLIC_JOB_ATTRIBUTES {
        if let Some(attribute) = job.attribute(name) {
            public.copy(name, attribute);
        }
    }
    public.build()
}

fn meets_requirements(query: &Ad, ad: &Ad) -> bool {
    let Some(requirements) = query.attribute("Requirements") else { return true };
    match requirements.expr() {
        Some(expr) => expr.eval(&EvalContext::for_policy(now()).my(ad)).is_true(),
        None => requirements.text().eq_ignore_ascii_case("true"),
    }
}

fn write_ads(ads: &[Ad], query: &Ad, reply: &mut OutgoingMessage) {
    let projection = query.string("Projection").unwrap_or_default();
    let names = Vec::from_iter(projection.split([' ', ',', '\n']).filter(|name| !name.is_empty()).map(Name::new));
    for ad in ads {
        let shown = ad.iter().filter(|attribute| names.is_empty() || names.contains(attribute.name()));
        reply.int(MORE).attributes(shown, &Secrets::default());
    }
    reply.int(DONE);
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The `Id`s of the ads that a query gets from a startd with one busy slot, one idle slot and one cron job.
    fn answer(command: Command, query: &[&str]) -> String {
        let ad = |id: &str| Ad::builder().set("Id", id).build();
        let query = Ad::from_lines(query, &[]).unwrap().0;
        let wanted = WantedAds::of(command, &query);
        let busy = QueriedSlot { slot: ad("busy"), job: wanted.is_snapshot.then(|| ad("job")) };
        let snapshot = QueriedAds {
            daemon: wanted.daemon.then(|| ad("daemon")),
            slots: vec![busy, QueriedSlot { slot: ad("idle"), job: None }],
            cron: Vec::from_iter(wanted.cron.then(|| ad("cron"))),
        };
        let selected = snapshot.select(&query, &wanted);
        Vec::from_iter(selected.iter().filter_map(|ad| ad.string("Id"))).join(" ")
    }

    #[test]
    fn only_a_snapshot_has_jobs_and_cron_ads() {
        let slots = "TargetType = \"Machine\"";
        assert_eq!(answer(Command::QUERY_STARTD_ADS, &[slots]), "busy idle");
        assert_eq!(answer(Command::QUERY_STARTD_ADS, &[slots, "Snapshot = true"]), "busy job idle cron");
        assert_eq!(answer(Command::QUERY_MULTIPLE_ADS, &["TargetType = \"StartD\""]), "daemon");
        assert_eq!(answer(Command::QUERY_MULTIPLE_ADS, &["TargetType = \"Slot.Claim\"", "Snapshot = 1"]), "job");
    }

    #[test]
    fn a_snapshot_shows_no_secret_of_a_job() {
        let lines =
            ["ClusterId = 7", r#"Environment = "KEY=hush""#, r#"Arguments = "hush""#, r#"TransferInput = "x://hush""#];
        let public = public_part(&Ad::from_lines(&lines, &[]).unwrap().0);
        assert_eq!(public.to_string().trim(), "ClusterId = 7");
    }

    #[test]
    fn a_slot_and_its_job_are_selected_and_counted_together() {
        let types = "TargetType = \"StartD,Slot,Slot.Claim\"";
        let snapshot = |more| answer(Command::QUERY_MULTIPLE_ADS, &[types, "Snapshot = true", more]);
        assert_eq!(snapshot("Requirements = Id == \"job\""), "busy job");
        assert_eq!(snapshot("LimitResults = 2"), "daemon busy job");
        assert_eq!(snapshot("LimitResults = 0"), "");
    }
}
