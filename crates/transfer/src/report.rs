//! The two ads that end a transfer: the sender's report, then the receiver's.

use eyrie_classad::{Ad, Value};
use eyrie_wire::WireError;

use crate::limits::MAX_REASON;
use crate::line::Line;
use crate::outcome::{Fault, Moved, one_line};

/// A stock shadow finds the details of a reason after this mark.
const DETAILS: &str = "|Error: ";
const MAX_STATS: usize = 64;

pub(crate) fn put(line: &mut Line<'_>, fault: Option<&Fault>) -> Result<(), WireError> {
    let mut ad = Ad::builder();
    match fault {
        None => ad.set("Result", 0),
        Some(fault) => ad
            .set("Result", if fault.try_again { 1 } else { -1 })
            .set("HoldReasonCode", fault.code)
            .set("HoldReasonSubCode", fault.subcode)
            .set("HoldReason", format!("{DETAILS}{}", one_line(&fault.detail))),
    };
    line.put(|message| message.ad(&ad.build()))
}

/// The peer's own failure, if it reports one.
pub(crate) async fn get(line: &mut Line<'_>, moved: &mut Moved) -> Result<Option<Fault>, WireError> {
    let ad = line.ad().await?;
    let result = ad.int("Result").ok_or(WireError::Missing("the Result of a transfer's report"))?;
    let fields = ad.attribute("TransferStats").and_then(|stats| stats.expr()?.as_record()).unwrap_or_default();
    if !fields.is_empty() {
        let mut stats = Ad::builder();
        for (name, value) in fields.iter().take(MAX_STATS) {
            if let Some(number @ (Value::Int(_) | Value::Real(_))) = value.as_literal() {
                stats.set(name.as_str(), number);
            }
        }
        moved.peer_stats = stats.build();
    }
    Ok((result != 0).then(|| peer_fault(&ad, result > 0)))
}

pub(crate) fn peer_fault(ad: &Ad, try_again: bool) -> Fault {
    let number = |name| ad.int(name).filter(|&number| i32::try_from(number).is_ok()).unwrap_or(0);
    let detail = details(ad.string("HoldReason").as_deref());
    Fault { try_again, at_peer: true, ..Fault::new(number("HoldReasonCode"), number("HoldReasonSubCode"), detail) }
}

pub(crate) fn details(reason: Option<&str>) -> String {
    let reason = reason.unwrap_or("the peer gave no reason");
    reason.split_once(DETAILS).map_or(reason, |(_, details)| details).chars().take(MAX_REASON).collect()
}
