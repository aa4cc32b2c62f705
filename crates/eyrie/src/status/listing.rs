//! A row for each ad.

use std::collections::BTreeMap;
use std::io::{self, Write};

use anyhow::Context;
use eyrie_classad::{Ad, AdBuilder, Value};
use eyrie_client::PoolClient;
use eyrie_terminal::{printable, table};
use serde_json::Value as Json;

use super::natural_order::natural_key;
use crate::output::rounded;

/// Which ads a view lists, and which of their attributes.
pub(super) struct ListingColumns {
    /// Its key in the JSON.
    name: &'static str,
    ad_types: &'static str,
    attributes: &'static [&'static str],
    /// The headings of the first attributes. The rest are only in the JSON.
    headings: &'static [&'static str],
}

pub(super) const DAEMONS: ListingColumns = ListingColumns {
    name: "daemons",
    ad_types: "Collector,Negotiator,Scheduler",
    attributes: &["MyType", "Name", "MyAddress"],
    headings: &["MyType", "Name"],
};
const SLOT_ATTRIBUTES: &[&str] = &["Name", "State", "Activity", "Cpus", "Memory", "SlotType", "RemoteUser"];
pub(super) const SLOTS: ListingColumns =
    ListingColumns { name: "slots", ad_types: "Machine", attributes: SLOT_ATTRIBUTES, headings: SLOT_ATTRIBUTES };
pub(super) const SCHEDDS: ListingColumns = ListingColumns {
    name: "schedds",
    ad_types: "Scheduler",
    attributes: &["Name", "TotalRunningJobs", "TotalIdleJobs", "TotalHeldJobs", "MyAddress"],
    headings: &["Schedd", "Running", "Idle", "Held"],
};
pub(super) const SUBMITTERS: ListingColumns = ListingColumns {
    name: "submitters",
    ad_types: "Submitter",
    attributes: &["Name", "ScheddName", "RunningJobs", "IdleJobs", "HeldJobs"],
    headings: &["Submitter", "Schedd", "Running", "Idle", "Held"],
};
pub(super) const SHARES: ListingColumns = ListingColumns {
    name: "shares",
    ad_types: "Accounting",
    attributes: &[
        "Name",
        "WeightedResourcesUsed",
        "EffectiveQuota",
        "Requested",
        "SubmitterShare",
        "Priority",
        "PriorityFactor",
        "IsAccountingGroup",
        "AccountingGroup",
        "NegotiatorName",
    ],
    headings: &["User or group", "In use", "Quota", "Requested", "Share", "Priority", "Factor"],
};

pub(super) struct AdListing {
    columns: &'static ListingColumns,
    ads: Vec<Ad>,
}

impl AdListing {
    pub(super) async fn fetch(
        pool: &PoolClient,
        columns: &'static ListingColumns,
        mut query: AdBuilder,
    ) -> anyhow::Result<Self> {
        let mut ads =
            pool.query(&mut query, columns.ad_types, columns.attributes).await.context("cannot list the pool")?;
        ads.sort_by_cached_key(|ad| natural_key(&cells(ad, &columns.attributes[..2]).join(" ")));
        Ok(Self { columns, ads })
    }

    pub(super) fn write_table(&self, out: &mut Vec<u8>) -> io::Result<()> {
        let ListingColumns { name, attributes, headings, .. } = self.columns;
        if self.ads.is_empty() {
            return writeln!(out, "No {name}.");
        }
        table(out, headings, self.ads.iter().map(|ad| cells(ad, &attributes[..headings.len()])))?;
        if *name == SLOTS.name { writeln!(out, "\n{}", totals(&self.ads)) } else { Ok(()) }
    }

    pub(super) fn add_to_json(&self, object: &mut Json) {
        let to_json =
            |ad: &Ad| Json::from_iter(self.columns.attributes.iter().map(|&name| (name, ad.value(name).to_json())));
        object[self.columns.name] = self.ads.iter().map(to_json).collect();
    }
}

fn cells(ad: &Ad, attributes: &[&str]) -> Vec<String> {
    let cell = |name: &&str| match ad.value(name) {
        Value::Undefined => String::new(),
        Value::Str(text) => text.into(),
        Value::Real(amount) => rounded(amount),
        other => other.to_string(),
    };
    attributes.iter().map(cell).collect()
}

fn totals(slots: &[Ad]) -> String {
    let mut states = BTreeMap::<_, usize>::new();
    for slot in slots {
        *states.entry(slot.string("State").unwrap_or("unknown".into())).or_default() += 1;
    }
    let parts: Vec<_> = states.iter().map(|(state, count)| format!("{count} {}", printable(state))).collect();
    format!("{} {}: {}", slots.len(), if slots.len() == 1 { "slot" } else { "slots" }, parts.join(", "))
}
