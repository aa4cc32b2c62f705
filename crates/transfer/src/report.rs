//! The two ads that end a transfer: the sender's report, then the receiver's.

use eyrie_classad::Ad;
use eyrie_job::{HoldCode, attr};
use eyrie_wire::WireError;

use crate::framing::TransferStream;
use crate::limits::{MAX_NOTES, MAX_REASON};
use crate::outcome::{TransferError, TransferTotals, one_line};
use crate::stats::{self, STATS};

/// A stock shadow finds the details of a reason after this mark.
const DETAILS: &str = "|Error: ";

/// What an Eyrie worker adds to its report: a list of [`TransferTotals::notes`], and the numbers of [`TransferTotals::peer_input_stats`].
pub(crate) const NOTES: &str = "EyrieNotes";
pub(crate) const INPUT_STATS: &str = "EyrieInputStats";

pub(crate) fn send(
    stream: &mut TransferStream<'_>,
    error: Option<&TransferError>,
    remarks: &Ad,
) -> Result<(), WireError> {
    let mut ad = remarks.edit();
    match error {
        None => ad.set("Result", 0),
        Some(error) => ad
            .set("Result", if error.try_again { 1 } else { -1 })
            .set(attr::HOLD_REASON_CODE, error.code)
            .set(attr::HOLD_REASON_SUB_CODE, error.subcode)
            .set(attr::HOLD_REASON, format!("{DETAILS}{}", one_line(&error.detail))),
    };
    stream.put(|message| message.ad(&ad.build()))
}

/// Reads the peer's report into `totals`, and gives the peer's own failure if it reports one.
pub(crate) async fn receive(
    stream: &mut TransferStream<'_>,
    totals: &mut TransferTotals,
) -> Result<Option<TransferError>, WireError> {
    let ad = stream.ad().await?;
    let result = ad.int("Result").ok_or(WireError::Missing("the Result of a transfer's report"))?;
    totals.peer_stats = stats::numbers_in(&ad, STATS);
    totals.peer_input_stats = stats::numbers_in(&ad, INPUT_STATS);
    let notes = ad.attribute(NOTES).and_then(|notes| notes.expr()?.as_list()).unwrap_or_default();
    let notes = notes.iter().take(MAX_NOTES).filter_map(|note| note.as_literal()?.into_str());
    totals.notes = notes.map(|note| one_line(&details(Some(&note)))).collect();
    Ok((result != 0).then(|| peer_error(&ad, result > 0)))
}

pub(crate) fn peer_error(ad: &Ad, try_again: bool) -> TransferError {
    let number = |name| ad.int(name).filter(|&number| i32::try_from(number).is_ok()).unwrap_or(0);
    let detail = details(ad.string(attr::HOLD_REASON).as_deref());
    TransferError {
        try_again,
        is_at_peer: true,
        ..TransferError::new(HoldCode(number(attr::HOLD_REASON_CODE)), number(attr::HOLD_REASON_SUB_CODE), detail)
    }
}

/// The part of a peer's `HoldReason` that says what went wrong, cut to a bounded length.
pub(crate) fn details(reason: Option<&str>) -> String {
    let reason = reason.unwrap_or("the peer gave no reason");
    reason.split_once(DETAILS).map_or(reason, |(_, details)| details).chars().take(MAX_REASON).collect()
}
