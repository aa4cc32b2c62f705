//! What the collector writes into the ads that it takes.

use eyrie_classad::{Ad, AdBuilder};
use eyrie_security::Peer;
use eyrie_wire::Address;

/// Writes who sent the ad. Readers trust these attributes, so whatever the ad said is overwritten.
pub(crate) fn sender(ad: &mut AdBuilder, peer: &Peer) {
    ad.set("AuthenticatedIdentity", peer.user());
    match peer.method() {
        Some(method) => ad.set("AuthenticationMethod", method),
        None => ad.remove("AuthenticationMethod"),
    };
}

/// The count of one daemon's updates, and of those that never came.
#[derive(Default)]
pub(crate) struct UpdateSequence {
    /// How many went missing just before this one; `None` if it cannot be told.
    gap: Option<i64>,
    total: i64,
    sequenced: i64,
    lost: i64,
    /// A bit for each of the last 128 updates, the newest highest, which is set if it was lost.
    history: u128,
}

impl UpdateSequence {
    /// The counts after `ad`. Those so far are read from the `previous` ad, so they need no table of their own.
    pub(crate) fn between(previous: Option<&Ad>, ad: &Ad) -> Self {
        let gap = previous.and_then(|previous| gap(previous, ad));
        let before = previous.filter(|previous| same_host(previous, ad)).map(Self::read).unwrap_or_default();
        let missed = gap.unwrap_or(0);
        let history = match missed {
            ..128 => before.history >> missed | !(u128::MAX >> missed),
            _ => u128::MAX,
        };
        Self {
            gap,
            total: before.total.saturating_add(1),
            sequenced: before.sequenced.saturating_add(gap.map_or(0, |missed| missed + 1)),
            lost: before.lost.saturating_add(missed),
            history: history >> 1,
        }
    }

    pub(crate) fn lost(&self) -> Option<i64> {
        self.gap
    }

    pub(crate) fn write(&self, ad: &mut AdBuilder) {
        ad.set("UpdatesTotal", self.total).set("UpdatesSequenced", self.sequenced).set("UpdatesLost", self.lost);
        ad.set("UpdatesHistory", format!("{:032x}", self.history));
    }

    fn read(ad: &Ad) -> Self {
        let total = ad.int("UpdatesTotal").unwrap_or(0);
        let sequenced = ad.int("UpdatesSequenced").unwrap_or(0);
        let lost = ad.int("UpdatesLost").unwrap_or(0);
        let history = ad.string("UpdatesHistory").and_then(|digits| u128::from_str_radix(&digits, 16).ok());
        Self { gap: None, total, sequenced, lost, history: history.unwrap_or(0) }
    }
}

/// How many updates went missing between two ads of one daemon. `None` if they carry no sequence numbers.
fn gap(previous: &Ad, ad: &Ad) -> Option<i64> {
    let position = |ad: &Ad| Some((ad.int("DaemonStartTime")?, ad.int("UpdateSequenceNumber")?));
    let (was_started, was) = position(previous)?;
    let (started, number) = position(ad)?;
    Some(match number.saturating_sub(was) {
        _ if started != was_started => 0,
        step @ 1.. => (step - 1).min(i32::MAX.into()),
        _ => 1,
    })
}

fn same_host(previous: &Ad, ad: &Ad) -> bool {
    let text = |ad| Ad::attribute(ad, "MyAddress").map(|address| address.text());
    let host = |ad: &Ad| Some(Address::parse(&ad.string("MyAddress")?).ok()?.host().to_string());
    text(previous) == text(ad) || host(previous) == host(ad)
}

/// A startd before 23.2 sends no ad of its own, so one is made from its first slot to stand in. `None` for any other
/// slot.
pub(crate) fn daemon_ad_for_old_startd(slot: &Ad) -> Option<Ad> {
    let lacks = |name| slot.attribute(name).is_none();
    if !(lacks("HasStartDaemonAd") && lacks("DynamicSlot") && slot.int("SlotID") == Some(1)) {
        return None;
    }
    let of_the_slot = ["Requirements", "Rank", "Start", "State", "Activity", "SlotID", "SlotType", "SlotTypeID"];
    Some(of_the_slot.into_iter().fold(slot.edit().set("MyType", "StartD"), |ad, name| ad.remove(name)).build())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(previous: Option<&Ad>, number: i64, started: i64) -> Ad {
        let ad = Ad::builder().set("UpdateSequenceNumber", number).set("DaemonStartTime", started).build();
        let mut stamped = ad.edit();
        UpdateSequence::between(previous, &ad).write(&mut stamped);
        stamped.build()
    }

    fn counts(ad: &Ad) -> (i64, i64, i64, u128) {
        let read = UpdateSequence::read(ad);
        (read.total, read.sequenced, read.lost, read.history >> 120)
    }

    #[test]
    fn skipped_numbers_are_lost_updates_unless_the_daemon_restarted() {
        let first = after(None, 3, 1);
        assert_eq!(counts(&first), (1, 0, 0, 0));
        let second = after(Some(&first), 6, 1);
        assert_eq!(counts(&second), (2, 3, 2, 0x60));
        assert_eq!(counts(&after(Some(&second), 1, 2)), (3, 4, 2, 0x30));
        assert_eq!(counts(&after(Some(&second), i64::MAX, 1)).3, 0x7f);
        assert_eq!(counts(&after(Some(&second), i64::MIN, 1)).2, 3);
    }
}
