//! The slot and submitter ads of one cycle, from this process's store or from a collector.

use std::sync::Arc;

use eyrie_classad::{Ad, Expr, Secrets, Value};
use eyrie_daemon::Daemon;
use eyrie_host::hash::HashMap;
use eyrie_matchmaker::SlotStanding;
use eyrie_store::{AdKind, AdRecord, AdSnapshot, AdStore, PrivateAd};
use eyrie_wire::Command;

use crate::NegotiatorSettings;

pub(crate) struct PoolAds {
    pub(crate) slots: AdSnapshot,
    pub(crate) submitters: AdSnapshot,
}

impl PoolAds {
    pub(crate) fn of(store: &AdStore) -> Self {
        Self { slots: store.snapshot(&AdKind::Slot), submitters: store.snapshot(&AdKind::Submitter) }
    }

    /// With `settings`, only what a cycle under them needs.
    pub(crate) async fn download(daemon: &Daemon, settings: Option<&NegotiatorSettings>) -> Result<Self, String> {
        let ask = async |command, query| daemon.query(command, &query).await.map_err(|error| error.to_string());
        let private = ask(Command::QUERY_STARTD_PVT_ADS, query("MachinePrivate")).await?;
        let mut public = query("Submitter,Machine").edit();
        if let Some(constraint) = settings.and_then(|settings| settings.policy.slot_constraint.as_ref()) {
            public.set_expr("MachineRequirements", constraint);
        }
        if let Some(Ok(projection)) = settings.and_then(projection).as_deref().map(Expr::parse) {
            public.set_expr("MachineProjection", &projection);
        }
        let public = ask(Command::QUERY_MULTIPLE_PVT_ADS, public.build()).await?;
        eyrie_host::spawn_blocking(|| Self::join(public, private)).await.map_err(|error| error.to_string())
    }

    pub(crate) fn slots(&self) -> impl Iterator<Item = &Arc<AdRecord>> {
        self.slots.iter()
    }

    /// Gives each slot the claim ids that came under the same name from the same address.
    pub(crate) fn join(public: Vec<(Ad, Secrets)>, private: Vec<(Ad, Secrets)>) -> Self {
        let identity = |ad: &Ad| ["Name", "MyAddress"].map(|name| ad.string(name).unwrap_or_default().into_owned());
        let mut private: HashMap<_, _> = private.into_iter().map(|(ad, secrets)| (identity(&ad), secrets)).collect();
        let mut slots = Vec::<Arc<AdRecord>>::new();
        let mut submitters = Vec::<Arc<AdRecord>>::new();
        for (ad, secrets) in public {
            let kind = AdKind::named(&ad.string("MyType").unwrap_or_default());
            let Ok(key) = kind.key(&ad) else { continue };
            let mut record =
                AdRecord { key: key.into(), ad, secrets, private: None, expires: i64::MAX, origin: Default::default() };
            match kind {
                AdKind::Slot => {
                    record.private =
                        private.remove(&identity(&record.ad)).map(|secrets| PrivateAd { rest: None, secrets });
                    slots.push(record.into());
                }
                AdKind::Submitter => submitters.push(record.into()),
                _ => {}
            }
        }
        Self { slots: slots.into_iter().collect(), submitters: submitters.into_iter().collect() }
    }
}

impl crate::Negotiator {
    /// Every slot, whole, whatever the constraints say.
    pub(crate) async fn whole_pool(&self) -> Result<PoolAds, String> {
        let store = self.store.lock().clone();
        match store {
            Some(store) => Ok(PoolAds::of(&store)),
            None => PoolAds::download(&self.daemon, None).await,
        }
    }

    /// Each slot in use, with the user who is charged for it.
    pub(crate) async fn holdings(self: &Arc<Self>) -> Vec<(String, Ad)> {
        let pool = self.whole_pool().await;
        let Ok(pool) = pool.inspect_err(|error| tracing::warn!("cannot list the slots in use: {error}")) else {
            return Vec::new();
        };
        let holding = |record: &Arc<AdRecord>| match SlotStanding::of(&record.ad) {
            SlotStanding::Used(user) => Some((user.to_string(), record.ad.clone())),
            _ => None,
        };
        self.off_thread(move |_| pool.slots().filter_map(holding).collect()).await
    }
}

fn query(types: &str) -> Ad {
    let mut query = Ad::builder();
    query.set("MyType", "Query").set("TargetType", types).set("Requirements", true);
    query.set("SendPrivateAttributes", true).build()
}

/// Most slots are claimed. Of those that no job can take, only what they cost, and whom, is needed.
fn projection(settings: &NegotiatorSettings) -> Option<String> {
    let policy = &settings.policy;
    let is_kept = match &policy.preemption {
        None => "false",
        Some(rules) if rules.partitionable || rules.is_by_priority() => return None,
        Some(_) => r#"unparse(Rank) != "0.0" && unparse(Rank) != "0""#,
    };
    let mut names = "Name MyType State Activity Absent DynamicSlot PartitionableSlot Cpus AccountingGroup RemoteUser \
                     PreemptingAccountingGroup PreemptingUser ConcurrencyLimits PreemptingConcurrencyLimits \
                     Requirements SlotWeight EnteredCurrentState StartdIpAddr"
        .to_owned();
    let read = [&policy.slot_weight, &policy.slot_constraint, &policy.partition_by, &settings.pool_size_constraint];
    for expr in read.into_iter().flatten() {
        if expr.is_dynamic() {
            return None;
        }
        expr.references(&mut |_, name| names.extend([" ", name.as_str()]));
    }
    Some(format!(r#"ifThenElse(State =?= "Claimed" && !({is_kept}), {}, "")"#, Value::from(names)))
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// Attributes are separated by `;`.
    pub(crate) fn ad(text: &str) -> (Ad, Secrets) {
        Ad::from_lines(&text.split(';').map(str::trim).collect::<Vec<_>>(), &[]).unwrap()
    }

    /// Named `s0`, `s1` and so on.
    pub(crate) fn slot(number: usize, text: &str, claim: &str) -> AdRecord {
        let named = |rest: &str| ad(&format!(r#"MyType = "Machine"; Name = "s{number}"; MyAddress = "<a:1>"; {rest}"#));
        let pool = PoolAds::join(vec![named(text)], vec![named(&format!("ClaimId = {claim:?}"))]);
        AdRecord::clone(pool.slots().next().unwrap())
    }

    pub(crate) fn pool(slots: &[&str]) -> PoolAds {
        let slots = slots.iter().enumerate().map(|(n, text)| Arc::new(slot(n, text, &format!("claim{n}"))));
        PoolAds { slots: slots.collect(), submitters: AdSnapshot::default() }
    }
}
