//! Finds out whether the schedd's own pool could ever run a job. A negotiator gives the same rejection when the slots
//! are busy as when none would do.

use std::collections::BTreeSet;
use std::time::Duration;

use eyrie_classad::{Ad, EvalContext, Name};
use eyrie_daemon::Daemon;
use eyrie_host::hash::HashSet;
use eyrie_host::now;
use eyrie_job::attr;
use eyrie_queue::{AutoclusterRequest, HomePoolEvent, QueueEvent};
use eyrie_wire::Command;

use crate::blocking::off_thread;
use crate::queue::QueueHandle;

const MAX_SLOTS: i64 = 20_000;
/// The most slots that are tried, counting as one those that are alike in all that the jobs read.
const MAX_DISTINCT_SLOTS: usize = 5000;
const QUERY_TIMEOUT: Duration = Duration::from_secs(10);

/// Tells the queue, for each autocluster, whether any slot of the home pool would run its jobs if it were empty.
pub(super) async fn survey_home_pool(daemon: &Daemon, queue: QueueHandle, requests: Vec<AutoclusterRequest>) {
    let resources = BTreeSet::from_iter(requests.iter().flat_map(|request| requested_resources(&request.job)));
    let query = slot_query(&requests, &resources);
    let slots = match tokio::time::timeout(QUERY_TIMEOUT, daemon.query(Command::QUERY_STARTD_ADS, &query)).await {
        Ok(Ok(slots)) => slots,
        // A pool whose collector does not answer runs no job.
        Ok(Err(_)) | Err(_) => Vec::new(),
    };
    off_thread(move || {
        let mut seen = HashSet::default();
        let slots = slots.iter().map(|(slot, _)| as_if_empty(slot, &resources));
        let slots = Vec::from_iter(slots.filter(|slot| seen.insert(slot.to_string())).take(MAX_DISTINCT_SLOTS));
        for request in requests {
            let fits = slots.iter().any(|slot| fits(&request.job, slot));
            queue.apply(QueueEvent::HomePool(request.first, HomePoolEvent::Surveyed { fits }));
        }
    })
    .await;
}

/// Asks for only those attributes that the jobs read.
fn slot_query(requests: &[AutoclusterRequest], resources: &BTreeSet<String>) -> Ad {
    let mut names = BTreeSet::from(["Start".to_owned()]);
    for expr in requests.iter().flat_map(AutoclusterRequest::attributes).filter_map(|attribute| attribute.expr()) {
        expr.references(&mut |_, name| {
            names.insert(name.to_string());
        });
    }
    names.extend(resources.iter().flat_map(|name| [name.clone(), format!("TotalSlot{name}")]));
    Ad::builder()
        .set("MyType", "Query")
        .set("TargetType", "Machine")
        .set("LimitResults", MAX_SLOTS)
        .set_text(attr::REQUIREMENTS, "DynamicSlot =!= true && Offline =!= true")
        .set("Projection", Vec::from_iter(names).join(" "))
        .build()
}

/// The `<name>` of each of the job's `Request<name>`, in lower case.
fn requested_resources(job: &Ad) -> impl Iterator<Item = String> {
    let resource = |name: &str| Some(name.to_lowercase().strip_prefix("request")?.to_owned());
    job.iter().filter_map(move |attribute| resource(attribute.name().as_str())).filter(|name| !name.is_empty())
}

fn as_if_empty(slot: &Ad, resources: &BTreeSet<String>) -> Ad {
    let mut empty = slot.edit();
    for name in resources {
        if let Some(total) = slot.attribute(&format!("TotalSlot{name}")) {
            empty.copy(name, total);
        }
    }
    empty.build()
}

fn fits(job: &Ad, slot: &Ad) -> bool {
    let context = EvalContext::for_policy(now());
    let of_job = |name: &str| context.my(job).target(slot).attribute(&Name::new(name));
    let has_enough = |resource: String| {
        let requested = of_job(&format!("Request{resource}")).as_real();
        requested.zip(slot.real(&resource)).is_none_or(|(requested, available)| requested <= available)
    };
    of_job(attr::REQUIREMENTS).is_true()
        && (slot.attribute("Start").is_none() || context.my(slot).target(job).attribute(&Name::new("Start")).is_true())
        && requested_resources(job).all(has_enough)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::queue::tests::ad;

    #[test]
    fn a_busy_slot_counts_with_what_it_has_when_empty() {
        let slot = ad("Memory = 0; TotalSlotMemory = 4000; Cpus = 0; TotalSlotCpus = 2; Start = TARGET.Shy =!= true");
        for (requests, expected) in [
            ("RequestMemory = 4000", true),
            ("RequestMemory = 4001", false),
            ("RequestMemory = 1; RequestCpus = 3", false),
            ("RequestMemory = 1; Shy = true", false),
        ] {
            let job = ad(&format!("Requirements = TARGET.Memory >= RequestMemory; {requests}"));
            assert_eq!(fits(&job, &as_if_empty(&slot, &requested_resources(&job).collect())), expected, "{requests}");
        }
    }
}
