//! The two ads that end a transfer: the sender's report, then the receiver's.

use eyrie_classad::Ad;
use eyrie_job::attr;
use eyrie_wire::WireError;

use crate::limits::{MAX_NOTES, MAX_REASON};
use crate::line::Line;
use crate::outcome::{Fault, TransferTotals, one_line};

/// A stock shadow finds the details of a reason after this mark.
const DETAILS: &str = "|Error: ";

/// What an Eyrie worker adds to its report: a list of [`TransferTotals::notes`], and the numbers of [`TransferTotals::peer_input_stats`].
pub(crate) const NOTES: &str = "EyrieNotes";
pub(crate) const INPUT_STATS: &str = "EyrieInputStats";
pub(crate) const STATS: &str = "TransferStats";

pub(crate) fn put(line: &mut Line<'_>, fault: Option<&Fault>, remarks: &Ad) -> Result<(), WireError> {
    let mut ad = remarks.edit();
    match fault {
        None => ad.set("Result", 0),
        Some(fault) => ad
            .set("Result", if fault.try_again { 1 } else { -1 })
            .set(attr::HOLD_REASON_CODE, fault.code)
            .set("HoldReasonSubCode", fault.subcode)
            .set("HoldReason", format!("{DETAILS}{}", one_line(&fault.detail))),
    };
    line.put(|message| message.ad(&ad.build()))
}

/// The peer's own failure, if it reports one.
pub(crate) async fn get(line: &mut Line<'_>, moved: &mut TransferTotals) -> Result<Option<Fault>, WireError> {
    let ad = line.ad().await?;
    let result = ad.int("Result").ok_or(WireError::Missing("the Result of a transfer's report"))?;
    moved.peer_stats = crate::stats::numbers_in(&ad, STATS);
    moved.peer_input_stats = crate::stats::numbers_in(&ad, INPUT_STATS);
    let notes = ad.attribute(NOTES).and_then(|notes| notes.expr()?.as_list()).unwrap_or_default();
    let notes = notes.iter().take(MAX_NOTES).filter_map(|note| note.as_literal()?.into_str());
    moved.notes = notes.map(|note| one_line(&details(Some(&note)))).collect();
    Ok((result != 0).then(|| peer_fault(&ad, result > 0)))
}

pub(crate) fn peer_fault(ad: &Ad, try_again: bool) -> Fault {
    let number = |name| ad.int(name).filter(|&number| i32::try_from(number).is_ok()).unwrap_or(0);
    let detail = details(ad.string("HoldReason").as_deref());
    Fault {
        try_again,
        at_peer: true,
        ..Fault::new(number(attr::HOLD_REASON_CODE), number("HoldReasonSubCode"), detail)
    }
}

pub(crate) fn details(reason: Option<&str>) -> String {
    let reason = reason.unwrap_or("the peer gave no reason");
    reason.split_once(DETAILS).map_or(reason, |(_, details)| details).chars().take(MAX_REASON).collect()
}
