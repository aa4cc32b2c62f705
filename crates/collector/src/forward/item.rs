//! What an update and an invalidation look like on their way to a parent.

use eyrie_classad::{Ad, EvalContext, Expr};
use eyrie_store::{AdKind, AdRecord, Projection};
use eyrie_wire::OutgoingMessage;

use super::delta::AdParts;
use super::{ForwardPolicy, trail};

/// All that Eyrie or HTCondor makes a key from, for any kind.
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

pub(super) fn write_update(out: &mut OutgoingMessage, record: &AdRecord, policy: &ForwardPolicy, mark: &str, now: i64) {
    let (ad, projection) = marked(record, policy, mark, now);
    out.attributes(projection.of(&ad), &projection.of_secrets(&record.secrets));
    if let Some((private, secrets)) = crate::scan::private_ad(record).filter(|_| has_private_part(record, policy)) {
        out.ad_with_secrets(&private, secrets);
    }
}

/// The same for an Eyrie parent, which gives a private ad its slot's name by itself.
pub(super) fn parts(record: &AdRecord, policy: &ForwardPolicy, mark: &str, now: i64) -> AdParts {
    let (mut ad, projection) = marked(record, policy, mark, now);
    if !projection.keeps_everything() {
        let mut kept = Ad::builder();
        projection.of(&ad).into_iter().for_each(|attribute| _ = kept.copy(attribute.name().as_str(), attribute));
        ad = kept.build();
    }
    let private = record.private.iter().filter(|_| has_private_part(record, policy));
    let private = private.map(|private| (private.rest.clone().unwrap_or_default(), private.secrets.clone()));
    [(ad, projection.of_secrets(&record.secrets))].into_iter().chain(private).collect()
}

fn marked(record: &AdRecord, policy: &ForwardPolicy, mark: &str, now: i64) -> (Ad, Projection) {
    let mut ad = record.ad.edit();
    // A stock child leaves its verdict in the ad, and a stock parent would obey it.
    let ad = ad.set(trail::ATTRIBUTE, trail::extended(&record.ad, mark)).remove("ShouldForward").build();
    let list = policy.projection.as_ref().map(|expr| expr.eval(&EvalContext::new(now).my(&record.ad)));
    let list = list.as_ref().and_then(|list| list.as_str()).filter(|list| !list.trim_matches([' ', ',']).is_empty());
    (ad, list.map(|list| Projection::parse(&format!("{} {list}", trail::ATTRIBUTE))).unwrap_or_default())
}

fn has_private_part(record: &AdRecord, policy: &ForwardPolicy) -> bool {
    policy.claimed_private_ads || record.ad.string("State").as_deref() != Some("Claimed")
}

/// It names the one ad, since `cause` may have an expression that would also remove other children's ads.
pub(super) fn invalidation(kind: &AdKind, ad: &Ad, cause: &Ad, mark: &str) -> Ad {
    let mut query = Ad::builder();
    for name in IDENTITY.into_iter().filter(|name| ad.attribute(name).is_some()) {
        query.set(name, ad.value(name));
    }
    match (kind, ad.string("MyType")) {
        (AdKind::Slot, _) | (_, None) => query.set("TargetType", "Machine"),
        (_, Some(name)) => query.set("TargetType", &*name),
    };
    // Stock falls back on this where it cannot make a key.
    let by_name = ad.attribute("Name").and_then(|name| Expr::parse(&format!("TARGET.Name == ({})", name.text())).ok());
    match by_name {
        Some(expr) => query.set_expr("Requirements", &expr),
        None => query.set("Requirements", false),
    };
    query.set("MyType", "Query").set(trail::ATTRIBUTE, trail::extended(cause, mark)).build()
}
