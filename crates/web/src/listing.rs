//! Ads a page at a time, and sums over them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, AttributePicker, EvalContext, Expr, Name};
use eyrie_host::{Instant, now};
use eyrie_store::{AdGroups, AdKind, AdRecord, AdSnapshot, AdStore, GroupSums, SLOT_STATES, StringPrefilter};
use eyrie_why::SiteNaming;
use serde::Deserialize;
use serde_json::{Value as Json, json};

use crate::reply::{self, ErrorReply, Response};

const MAX_ADS: usize = 1000;
/// A page ends with the ad that takes it past this.
const MAX_BYTES: usize = 2 << 20;
const MAX_ATTRIBUTES: usize = 200;
const MAX_GROUPS: usize = 10_000;
const SCAN_TIMEOUT: Duration = Duration::from_secs(10);

const LISTS: [(&str, AdKind, &str); 7] = [
    ("slots", AdKind::Slot, "Name,Machine,State,Activity,Cpus,Memory,SlotType,RemoteUser"),
    ("schedds", AdKind::Schedd, "Name,TotalRunningJobs,TotalIdleJobs,TotalHeldJobs"),
    ("submitters", AdKind::Submitter, "Name,ScheddName,RunningJobs,IdleJobs,HeldJobs"),
    ("accounts", AdKind::Accounting, "Name,IsAccountingGroup,WeightedResourcesUsed,EffectiveQuota,Priority"),
    ("negotiators", AdKind::Negotiator, "Name,MyAddress"),
    ("collectors", AdKind::Collector, "Name,MyAddress"),
    ("masters", AdKind::Master, "Name,MyAddress"),
];

/// One kind of ad that the API lists.
pub(crate) struct AdListRoute {
    pub(crate) kind: AdKind,
    usual_attributes: &'static str,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct AdPageParams {
    constraint: Option<String>,
    search: Option<String>,
    attributes: Option<String>,
    limit: Option<usize>,
    after: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct GroupsParams {
    by: String,
    constraint: Option<String>,
}

/// Which attributes to show; `None` for all.
pub(crate) struct ShownAttributes(Option<AttributePicker>);

impl AdListRoute {
    pub(crate) fn named(name: &str) -> Option<Self> {
        LISTS
            .into_iter()
            .find(|(known, ..)| *known == name)
            .map(|(_, kind, usual_attributes)| Self { kind, usual_attributes })
    }

    pub(crate) fn columns(&self, attributes: Option<&str>) -> Result<ShownAttributes, ErrorReply> {
        let names = attributes.unwrap_or(self.usual_attributes).split([',', ' ']).filter(|name| !name.is_empty());
        let names = Vec::from_iter(names.map(Name::new));
        if names.len() > MAX_ATTRIBUTES {
            return Err(ErrorReply::bad_request(format!("attributes: name at most {MAX_ATTRIBUTES}, or * for all")));
        }
        Ok(ShownAttributes((attributes != Some("*")).then(|| AttributePicker::new(names))))
    }

    /// Pages go by key, so an ad that stays is on exactly one of them, whatever else comes and goes.
    pub(crate) fn page(
        &self,
        store: &AdStore,
        sites: &SiteNaming,
        params: AdPageParams,
    ) -> Result<Response, ErrorReply> {
        let columns = self.columns(params.attributes.as_deref())?;
        let limit = params.limit.unwrap_or(100);
        if !(1..=MAX_ADS).contains(&limit) {
            return Err(ErrorReply::bad_request(format!("limit: expected a number from 1 to {MAX_ADS}")));
        }
        let search = params.search.unwrap_or_default().to_lowercase();
        let snapshot = store.snapshot(&self.kind);
        let mut total = 0;
        let mut following = 0;
        let mut first = BTreeMap::<&str, &Ad>::new();
        scan(&snapshot, params.constraint.as_deref(), |record| {
            if !search.split_whitespace().all(|word| mentions(record, sites, word)) {
                return;
            }
            total += 1;
            if params.after.as_deref().is_none_or(|after| *record.key > *after) {
                following += 1;
                if first.len() < limit || first.last_key_value().is_some_and(|(last, _)| *record.key < **last) {
                    first.insert(&record.key, &record.ad);
                    if first.len() > limit {
                        first.pop_last();
                    }
                }
            }
        })?;
        let mut ads = Vec::new();
        let mut bytes = 0;
        let mut last = None;
        for (key, ad) in first {
            let mut shown = columns.of(ad);
            if self.kind == AdKind::Slot && params.attributes.is_none() {
                shown["EyrieSite"] = sites.of(ad).into();
            }
            bytes += shown.to_string().len();
            last = Some(key);
            ads.push(shown);
            if bytes > MAX_BYTES {
                break;
            }
        }
        Ok(reply::json(&json!({"total": total, "next": last.filter(|_| ads.len() < following), "ads": ads})))
    }
}

impl ShownAttributes {
    /// Nothing is evaluated. An [`Ad`] never holds a private attribute.
    pub(crate) fn of(&self, ad: &Ad) -> Json {
        let chosen = self.0.as_ref().map_or_else(|| ad.iter().collect(), |picker| picker.pick(ad));
        chosen.iter().map(|attribute| (attribute.name().as_str(), attribute.to_json())).collect()
    }
}

pub(crate) fn groups(store: &AdStore, params: GroupsParams) -> Result<Response, ErrorReply> {
    let mut groups = AdGroups::by(&params.by).map_err(|why| ErrorReply::bad_request(format!("by: {why}")))?;
    let now = now();
    scan(&store.snapshot(&AdKind::Slot), params.constraint.as_deref(), |record| groups.add(&record.ad, now))?;
    if groups.rows().nth(MAX_GROUPS).is_some() {
        return Err(ErrorReply::bad_request(format!("there are over {MAX_GROUPS} groups; add a constraint")));
    }
    Ok(reply::json(&groups_as_json(&groups)))
}

/// The sums of slots, as the API and `eyrie status --json` both give them.
pub fn groups_as_json(groups: &AdGroups) -> Json {
    let row = |(key, sums): (&[String], &GroupSums)| {
        let states = Json::from_iter(SLOT_STATES.into_iter().zip(sums.slots));
        json!({"key": key, "slots": sums.count(), "states": states, "cpus": sums.cpus, "memory": sums.memory})
    };
    let by = Vec::from_iter(groups.expressions().iter().map(Expr::to_string));
    json!({"by": by, "groups": Json::from_iter(groups.rows().map(row)), "total": row((&[], &groups.total()))})
}

pub(crate) fn expression(parameter: &str, text: Option<&str>) -> Result<Option<Expr>, ErrorReply> {
    text.map(Expr::parse).transpose().map_err(|why| ErrorReply::bad_request(format!("{parameter}: {why}")))
}

fn scan<'a>(
    ads: &'a AdSnapshot,
    constraint: Option<&str>,
    mut take: impl FnMut(&'a Arc<AdRecord>),
) -> Result<(), ErrorReply> {
    let constraint = expression("constraint", constraint)?;
    let start = Instant::now();
    let now = now();
    let prefilter = constraint.as_ref().map(StringPrefilter::new).unwrap_or_default();
    for record in ads.prefiltered_from(0, &prefilter).filter_map(|(_, record)| record) {
        if constraint.as_ref().is_none_or(|constraint| constraint.eval(&EvalContext::new(now).my(&record.ad)).is_true())
        {
            take(record);
        }
        if start.elapsed() > SCAN_TIMEOUT {
            return Err(ErrorReply::bad_request(format!("this takes over {} s; simplify it", SCAN_TIMEOUT.as_secs())));
        }
    }
    Ok(())
}

/// Whether a search word, in lower case, is in the slot's name, state, user or site.
fn mentions(record: &AdRecord, sites: &SiteNaming, word: &str) -> bool {
    let has = |text: &str| text.to_lowercase().contains(word);
    has(&record.key)
        || ["State", "Activity"]
            .iter()
            .any(|name| record.ad.string(name).is_some_and(|text| text.eq_ignore_ascii_case(word)))
        || record.ad.string("RemoteUser").is_some_and(|user| has(&user))
        || has(&sites.of(&record.ad))
}
