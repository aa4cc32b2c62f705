//! The slot and submitter ads of one cycle, from this process's store or from a collector.

use std::sync::Arc;

use eyrie_classad::{Ad, Expr, Secrets};
use eyrie_daemon::Daemon;
use eyrie_matchmaker::Standing;
use eyrie_store::{Kind, PrivateAd, Record, Snapshot, Store};
use eyrie_wire::Command;
use foldhash::HashMap;

pub(crate) enum Pool {
    Shared { slots: Snapshot, submitters: Snapshot },
    Downloaded { slots: Vec<Arc<Record>>, submitters: Vec<Arc<Record>> },
}

impl Pool {
    pub(crate) fn of(store: &Store) -> Self {
        Self::Shared { slots: store.snapshot(&Kind::Slot), submitters: store.snapshot(&Kind::Submitter) }
    }

    /// `slot_weight` is the pool's stand-in for a missing `SlotWeight`.
    pub(crate) async fn download(daemon: &Daemon, slot_weight: Option<&Expr>) -> Result<Self, String> {
        let ask = async |command, query| daemon.query(command, &query).await.map_err(|error| error.to_string());
        let private = ask(Command::QUERY_STARTD_PVT_ADS, query("MachinePrivate")).await?;
        let mut public = query("Submitter,Machine").edit();
        if let Ok(projection) = Expr::parse(&projection(slot_weight)) {
            public.set_expr("MachineProjection", &projection);
        }
        Ok(Self::join(ask(Command::QUERY_MULTIPLE_PVT_ADS, public.build()).await?, private))
    }

    pub(crate) fn slots(&self) -> Box<dyn Iterator<Item = &Arc<Record>> + '_> {
        match self {
            Self::Shared { slots, .. } => Box::new(slots.iter()),
            Self::Downloaded { slots, .. } => Box::new(slots.iter()),
        }
    }

    pub(crate) fn submitters(&self) -> Box<dyn Iterator<Item = &Arc<Record>> + '_> {
        match self {
            Self::Shared { submitters, .. } => Box::new(submitters.iter()),
            Self::Downloaded { submitters, .. } => Box::new(submitters.iter()),
        }
    }

    /// Gives each slot the claim ids that came under the same name from the same address.
    pub(crate) fn join(public: Vec<(Ad, Secrets)>, private: Vec<(Ad, Secrets)>) -> Self {
        let identity = |ad: &Ad| ["Name", "MyAddress"].map(|name| ad.string(name).unwrap_or_default().into_owned());
        let mut private: HashMap<_, _> = private.into_iter().map(|(ad, secrets)| (identity(&ad), secrets)).collect();
        let (mut slots, mut submitters) = (Vec::new(), Vec::new());
        for (ad, secrets) in public {
            let kind = Kind::named(&ad.string("MyType").unwrap_or_default());
            let Ok(key) = kind.key(&ad) else { continue };
            let mut record =
                Record { key: key.into(), ad, secrets, private: None, expires: i64::MAX, origin: Default::default() };
            match kind {
                Kind::Slot => {
                    record.private =
                        private.remove(&identity(&record.ad)).map(|secrets| PrivateAd { rest: None, secrets });
                    slots.push(record.into());
                }
                Kind::Submitter => submitters.push(record.into()),
                _ => {}
            }
        }
        Self::Downloaded { slots, submitters }
    }
}

impl crate::Negotiator {
    /// Each slot in use, with the user who is charged for it.
    #[allow(dead_code)]
    pub(crate) async fn holdings(self: &Arc<Self>) -> Vec<(String, Ad)> {
        let store = self.store.lock().clone();
        let pool = match store {
            Some(store) => Ok(Pool::of(&store)),
            None => Pool::download(&self.daemon, None).await,
        };
        let Ok(pool) = pool.inspect_err(|error| tracing::warn!("cannot list the slots in use: {error}")) else {
            return Vec::new();
        };
        let holding = |record: &Arc<Record>| match Standing::of(&record.ad) {
            Standing::Used(user) => Some((user.to_string(), record.ad.clone())),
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

/// Most slots are claimed, and of those only what they cost, and whom, is needed.
fn projection(slot_weight: Option<&Expr>) -> String {
    let mut names =
        "Name MyType State Absent DynamicSlot AccountingGroup RemoteUser Requirements SlotWeight".to_owned();
    if let Some(slot_weight) = slot_weight {
        slot_weight.references(&mut |_, name| names.extend([" ", name.as_str()]));
    }
    format!(r#"ifThenElse(State =?= "Claimed", "{names}", "")"#)
}
