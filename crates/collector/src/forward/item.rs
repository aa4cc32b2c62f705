//! What an update and an invalidation look like on their way to a parent.

use eyrie_classad::{Ad, EvalContext, Expr};
use eyrie_store::{AdKind, AdRecord, Projection};
use eyrie_wire::OutgoingMessage;

use super::delta::AdParts;
use super::policy::ForwardPolicy;
use super::trail;
use crate::private_ad;

/// Every attribute from which Eyrie or HTCondor makes a key, for any kind of ad.
const IDENTITY: [&str; 11] = [
    "Name",
    "Machine",
    "SlotID",
    "MyAddress",
    "StartdIpAddr",
    "ScheddName",
    "ScheddIpAddr",
    "NegotiatorName",
    "HashName",
    "Owner",
    "GridmanagerSelectionValue",
];

/// Writes an ad as HTCondor's update commands carry it.
pub(crate) fn write_update(out: &mut OutgoingMessage, record: &AdRecord, policy: &ForwardPolicy, mark: &str, now: i64) {
    let (ad, projection) = marked(record, policy, mark, now);
    out.attributes(projection.of(&ad), &projection.of_secrets(&record.secrets));
    if has_private_part(record, policy)
        && let Some((private, secrets)) = private_ad::of(record)
    {
        out.ad_with_secrets(&private, secrets);
    }
}

/// The ad as it goes to an Eyrie parent, which adds the slot's name to a private ad by itself.
pub(crate) fn parts(record: &AdRecord, policy: &ForwardPolicy, mark: &str, now: i64) -> AdParts {
    let (mut ad, projection) = marked(record, policy, mark, now);
    if !projection.keeps_everything() {
        let mut kept = Ad::builder();
        for attribute in projection.of(&ad) {
            kept.copy(attribute.name().as_str(), attribute);
        }
        ad = kept.build();
    }
    let private = if has_private_part(record, policy) { record.private.as_ref() } else { None };
    let private = private.map(|private| (private.rest.clone().unwrap_or_default(), private.secrets.clone()));
    [(ad, projection.of_secrets(&record.secrets))].into_iter().chain(private).collect()
}

/// The ad with our mark added to its trail, and the projection that `COLLECTOR_FORWARD_PROJECTION` gives for it.
fn marked(record: &AdRecord, policy: &ForwardPolicy, mark: &str, now: i64) -> (Ad, Projection) {
    let mut ad = record.ad.edit();
    // An HTCondor child leaves its filter's verdict in `ShouldForward`, and an HTCondor parent would obey it.
    let ad = ad.set(trail::ATTRIBUTE, trail::extended(&record.ad, mark)).remove("ShouldForward").build();
    let list = policy.projection.as_ref().map(|expr| expr.eval(&EvalContext::new(now).my(&record.ad)));
    let list = list.as_ref().and_then(|list| list.as_str()).filter(|list| !list.trim_matches([' ', ',']).is_empty());
    (ad, list.map(|list| Projection::parse(&format!("{} {list}", trail::ATTRIBUTE))).unwrap_or_default())
}

fn has_private_part(record: &AdRecord, policy: &ForwardPolicy) -> bool {
    policy.claimed_private_ads || record.ad.string("State").as_deref() != Some("Claimed")
}

/// A query that invalidates just this ad. The query that removed it, `cause`, may have an expression that would also
/// remove other children's ads.
pub(crate) fn invalidation(kind: &AdKind, ad: &Ad, cause: &Ad, mark: &str) -> Ad {
    let mut query = Ad::builder();
    for name in IDENTITY.into_iter().filter(|name| ad.attribute(name).is_some()) {
        query.set(name, ad.value(name));
    }
    match (kind, ad.string("MyType")) {
        (AdKind::Slot, _) | (_, None) => query.set("TargetType", "Machine"),
        (_, Some(name)) => query.set("TargetType", &*name),
    };
    // HTCondor falls back on this where it cannot make a key.
    let by_name = ad.attribute("Name").and_then(|name| Expr::parse(&format!("TARGET.Name == ({})", name.text())).ok());
    match by_name {
        Some(expr) => query.set_expr("Requirements", &expr),
        None => query.set("Requirements", false),
    };
    query.set("MyType", "Query").set(trail::ATTRIBUTE, trail::extended(cause, mark)).build()
}
