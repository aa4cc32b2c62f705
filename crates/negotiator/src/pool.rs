//! The slot and submitter ads of one cycle, from this process's store or from a collector.

use std::sync::Arc;

use eyrie_classad::{Ad, Expr, Secrets, Value};
use eyrie_daemon::{Daemon, DialError};
use eyrie_host::hash::HashMap;
use eyrie_store::{AdKind, AdRecord, AdSnapshot, AdStore, PrivateAd};
use eyrie_wire::Command;
use tokio::task::JoinError;

use crate::NegotiatorSettings;

pub(crate) struct PoolAds {
    pub(crate) slots: AdSnapshot,
    pub(crate) submitters: AdSnapshot,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum PoolDownloadError {
    #[error(transparent)]
    Query(#[from] DialError),
    #[error(transparent)]
    Join(#[from] JoinError),
}

impl PoolAds {
    pub(crate) fn of(store: &AdStore) -> Self {
        Self { slots: store.snapshot(&AdKind::Slot), submitters: store.snapshot(&AdKind::Submitter) }
    }

    /// Queries the collector. With `settings`, it asks only for the slots and attributes that a cycle needs.
    pub(crate) async fn download(
        daemon: &Daemon,
        settings: Option<&NegotiatorSettings>,
    ) -> Result<Self, PoolDownloadError> {
        let private = daemon.query(Command::QUERY_STARTD_PVT_ADS, &query("MachinePrivate")).await?;
        let mut public = query("Submitter,Machine").edit();
        if let Some(constraint) = settings.and_then(|settings| settings.policy.slot_constraint.as_ref()) {
            public.set_expr("MachineRequirements", constraint);
        }
        if let Some(Ok(projection)) = settings.and_then(projection).as_deref().map(Expr::parse) {
            public.set_expr("MachineProjection", &projection);
        }
        let public = daemon.query(Command::QUERY_MULTIPLE_PVT_ADS, &public.build()).await?;
        Ok(eyrie_host::spawn_blocking(|| Self::join(public, private)).await?)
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

fn query(types: &str) -> Ad {
    let mut query = Ad::builder();
    query.set("MyType", "Query").set("TargetType", types).set("Requirements", true);
    query.set("SendPrivateAttributes", true).build()
}

/// A projection that trims the ads of the claimed slots that no job can preempt to what accounting reads. In a busy
/// pool those are most slots. `None` if every ad is needed whole.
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
