//! A row for each ad.

use std::collections::BTreeMap;
use std::io::{self, Write};

use anyhow::Context;
use eyrie_classad::{Ad, AdBuilder, Value};
use serde_json::Value as Json;

use super::{Section, natural, number};
use eyrie_client::tool::PoolClient;
use eyrie_terminal::{printable, table};

pub(super) struct Form {
    /// Its key in the JSON.
    name: &'static str,
    types: &'static str,
    attributes: &'static [&'static str],
    /// For the first attributes; the rest are only in the JSON.
    headings: &'static [&'static str],
}

pub(super) const DAEMONS: Form = Form {
    name: "daemons",
    types: "Collector,Negotiator,Scheduler",
    attributes: &["MyType", "Name", "MyAddress"],
    headings: &["MyType", "Name"],
};
const SLOT: &[&str] = &["Name", "State", "Activity", "Cpus", "Memory", "SlotType", "RemoteUser"];
pub(super) const SLOTS: Form = Form { name: "slots", types: "Machine", attributes: SLOT, headings: SLOT };
pub(super) const SCHEDDS: Form = Form {
    name: "schedds",
    types: "Scheduler",
    attributes: &["Name", "TotalRunningJobs", "TotalIdleJobs", "TotalHeldJobs", "MyAddress"],
    headings: &["Schedd", "Running", "Idle", "Held"],
};
pub(super) const SUBMITTERS: Form = Form {
    name: "submitters",
    types: "Submitter",
    attributes: &["Name", "ScheddName", "RunningJobs", "IdleJobs", "HeldJobs"],
    headings: &["Submitter", "Schedd", "Running", "Idle", "Held"],
};
pub(super) const SHARES: Form = Form {
    name: "shares",
    types: "Accounting",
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

pub(super) struct Listing {
    form: &'static Form,
    ads: Vec<Ad>,
}

impl Listing {
    pub(super) fn fetch(tool: &PoolClient, form: &'static Form, mut query: AdBuilder) -> anyhow::Result<Self> {
        let mut ads = tool.query(&mut query, form.types, form.attributes).context("cannot list the pool")?;
        ads.sort_by_cached_key(|ad| natural(&cells(ad, &form.attributes[..2]).join(" ")));
        Ok(Self { form, ads })
    }
}

impl Section for Listing {
    fn write(&self, out: &mut Vec<u8>) -> io::Result<()> {
        let Form { name, attributes, headings, .. } = self.form;
        if self.ads.is_empty() {
            return writeln!(out, "No {name}.");
        }
        table(out, headings, self.ads.iter().map(|ad| cells(ad, &attributes[..headings.len()])))?;
        if *name == SLOTS.name { writeln!(out, "\n{}", totals(&self.ads)) } else { Ok(()) }
    }

    fn describe(&self, object: &mut Json) {
        let one = |ad: &Ad| Json::from_iter(self.form.attributes.iter().map(|&name| (name, ad.value(name).to_json())));
        object[self.form.name] = self.ads.iter().map(one).collect();
    }
}

fn cells(ad: &Ad, attributes: &[&str]) -> Vec<String> {
    let cell = |name: &&str| match ad.value(name) {
        Value::Undefined => String::new(),
        Value::Str(text) => text.into(),
        Value::Real(amount) => number(amount),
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
