//! Whether the schedd's own pool could ever run a job. A negotiator gives the same refusal for busy slots as for none.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, EvalContext, Name};
use eyrie_host::hash::HashSet;
use eyrie_host::now;
use eyrie_job::attr;
use eyrie_wire::Command;

use crate::queue::Demand;
use crate::{Schedd, off_thread};

const MAX_SLOTS: i64 = 20_000;
/// Of slots that differ in what the jobs read.
const MAX_KINDS: usize = 5000;
const PATIENCE: Duration = Duration::from_secs(10);

impl Schedd {
    /// Without an answer from the collector, no job fits.
    pub(super) async fn survey(self: &Arc<Self>, demands: Vec<Demand>) {
        let mut names = BTreeSet::from(["Start".to_owned()]);
        for attribute in demands.iter().flat_map(Demand::attributes) {
            attribute.expr().inspect(|expr| expr.references(&mut |_, name| _ = names.insert(name.to_string())));
        }
        let resources = BTreeSet::from_iter(demands.iter().flat_map(|demand| requested(&demand.job)));
        names.extend(resources.iter().flat_map(|name| [name.clone(), format!("TotalSlot{name}")]));
        let mut query = Ad::builder();
        query.set("MyType", "Query").set("TargetType", "Machine").set("LimitResults", MAX_SLOTS);
        query.set_text(attr::REQUIREMENTS, "DynamicSlot =!= true && Offline =!= true");
        let query = query.set("Projection", Vec::from_iter(names).join(" ")).build();
        let slots = tokio::time::timeout(PATIENCE, self.daemon.query(Command::QUERY_STARTD_ADS, &query)).await;
        let slots = slots.ok().and_then(Result::ok).unwrap_or_default();
        let schedd = self.clone();
        off_thread(move || {
            let mut seen = HashSet::default();
            let emptied = slots.iter().map(|(slot, _)| emptied(slot, &resources));
            let kinds = Vec::from_iter(emptied.filter(|slot| seen.insert(slot.to_string())).take(MAX_KINDS));
            for Demand { first, job, .. } in demands {
                let fits = kinds.iter().any(|slot| fits(&job, slot));
                schedd.queue.lock().look(first).into_iter().for_each(|look| look.fits = Some((fits, now())));
            }
        })
        .await;
    }
}

fn requested(job: &Ad) -> impl Iterator<Item = String> {
    let resource = |name: &str| Some(name.to_lowercase().strip_prefix("request")?.to_owned());
    job.iter().filter_map(move |attribute| resource(attribute.name().as_str())).filter(|name| !name.is_empty())
}

fn emptied(slot: &Ad, resources: &BTreeSet<String>) -> Ad {
    let mut empty = slot.edit();
    for name in resources {
        slot.attribute(&format!("TotalSlot{name}")).map(|total| empty.copy(name, total));
    }
    empty.build()
}

fn fits(job: &Ad, slot: &Ad) -> bool {
    let context = EvalContext::modest(now());
    let of_job = |name: &str| context.my(job).target(slot).attribute(&Name::new(name));
    let has = |name: String| {
        of_job(&format!("Request{name}")).as_real().zip(slot.real(&name)).is_none_or(|(asked, there)| asked <= there)
    };
    of_job("Requirements").is_true()
        && (slot.attribute("Start").is_none() || context.my(slot).target(job).attribute(&Name::new("Start")).is_true())
        && requested(job).all(has)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::queue::tests::ad;

    #[test]
    fn a_busy_slot_counts_with_what_it_has_when_empty() {
        let job = |more: &str| ad(&format!("Requirements = TARGET.Memory >= RequestMemory; {more}"));
        let slot = ad("Memory = 0; TotalSlotMemory = 4000; Cpus = 0; TotalSlotCpus = 2; Start = TARGET.Shy =!= true");
        let wishes = [
            "RequestMemory = 4000",
            "RequestMemory = 4001",
            "RequestMemory = 1; RequestCpus = 3",
            "RequestMemory = 1; Shy = true",
        ];
        let verdict = |wish| fits(&job(wish), &emptied(&slot, &requested(&job(wish)).collect()));
        assert_eq!(wishes.map(verdict), [true, false, false, false]);
    }
}
