//! What one slot's ad means to the negotiator.

use eyrie_classad::{Ad, EvalContext, Expr, Value};
use eyrie_matchmaker::{SlotStanding, holder};
use eyrie_store::AdRecord;

use crate::NegotiatorSettings;

const MAX_PARTITION_NAME_LENGTH: usize = 256;

#[derive(PartialEq)]
pub(crate) struct SlotSummary {
    pub(crate) weight: f64,
    /// What it adds to the pie.
    pub(super) pie_weight: f64,
    /// What it adds to the capacity that quotas divide.
    pub(super) capacity: f64,
    /// Its value of `EYRIE_PARTITION_BY`.
    pub(crate) partition: Option<String>,
    /// The user who is charged for it.
    pub(super) user: Option<String>,
    /// The user whose preempting claim waits for the running job to retire.
    pub(super) preempting_user: Option<String>,
    /// The concurrency limits of both users' jobs, in lower case.
    pub(super) limits: String,
    pub(crate) role: SlotRole,
}

/// What the negotiator may do with a slot.
#[derive(PartialEq)]
pub(crate) enum SlotRole {
    Free,
    /// Claimed by this user, but a job could preempt it.
    Preemptable(String),
    /// A dynamic slot of this user, which may be preempted to make room in its parent.
    Evictable(String),
    /// Its machine is asleep, so it can only be marked as wanted.
    Offline,
    /// Its startd knows of a match, and waits for the claim.
    Matched,
    Withheld,
}

impl SlotSummary {
    /// `None` for a slot that is no part of this negotiator's pool. The same ad at the same `now` gives the same
    /// summary.
    pub(super) fn of(record: &AdRecord, settings: &NegotiatorSettings, now: i64) -> Option<Self> {
        let ad = &record.ad;
        let policy = &settings.policy;
        let context = EvalContext::new(now).my(&record.ad);
        let holds = |constraint: &Option<Expr>| constraint.as_ref().is_none_or(|rule| rule.eval(&context).is_true());
        let standing = SlotStanding::of(ad);
        if record.expires < now || standing == SlotStanding::Absent || !holds(&policy.slot_constraint) {
            return None;
        }
        let weight = policy.weight(ad, now);
        let is_carved = policy.ignore_weights && ad.boolean("PartitionableSlot") == Some(true);
        let capacity = if is_carved { ad.int("Cpus").unwrap_or(1).clamp(0, 1 << 31) as f64 } else { weight };
        let (pie_weight, capacity) =
            if holds(&settings.pool_size_constraint) { (weight, capacity) } else { (0.0, 0.0) };
        let partition = policy.partition_by.as_ref().map(|by| match by.eval(&context) {
            Value::Str(text) => text.chars().take(MAX_PARTITION_NAME_LENGTH).collect(),
            other => other.to_string().chars().take(MAX_PARTITION_NAME_LENGTH).collect(),
        });
        let mut summary = Self {
            weight,
            pie_weight,
            capacity,
            partition,
            user: None,
            preempting_user: None,
            limits: String::new(),
            role: SlotRole::Withheld,
        };
        match standing {
            SlotStanding::Used(user) => summary.note_claims(ad, &user, settings),
            SlotStanding::Free => summary.role = SlotRole::Free,
            _ if ad.boolean("Offline") == Some(true) => summary.role = SlotRole::Offline,
            _ if ad.string("State").as_deref() == Some("Matched") => summary.role = SlotRole::Matched,
            _ => {}
        }
        if matches!(summary.role, SlotRole::Free | SlotRole::Preemptable(_))
            && is_leaving(ad, settings.shutdown_margin, now)
        {
            summary.role = SlotRole::Withheld;
        }
        Some(summary)
    }

    /// Fills in the users, limits and role of a claimed slot.
    fn note_claims(&mut self, ad: &Ad, user: &str, settings: &NegotiatorSettings) {
        let is_excused = settings.discount_suspended && ad.string("Activity").as_deref() == Some("Suspended");
        self.user = (!is_excused).then(|| user.to_owned());
        self.preempting_user = ad.string("PreemptingUser").and_then(|_| holder(ad)).map(String::from);
        for limits in ["ConcurrencyLimits", "PreemptingConcurrencyLimits"].iter().filter_map(|name| ad.string(name)) {
            self.limits.extend([&limits.to_ascii_lowercase(), ","]);
        }
        let holder = || self.preempting_user.clone().unwrap_or_else(|| user.to_owned());
        let may_make_room = settings.policy.preemption.as_ref().is_some_and(|rules| rules.partitionable)
            && ad.boolean("DynamicSlot") == Some(true)
            && ad.string("State").as_deref() == Some("Claimed")
            && ad.int("RetirementTimeRemaining").unwrap_or(0) <= 0;
        if settings.policy.may_preempt(ad) {
            self.role = SlotRole::Preemptable(holder());
        } else if may_make_room && self.preempting_user.is_none() {
            self.role = SlotRole::Evictable(holder());
        }
    }
}

/// Whether its startd will shut itself down within `margin` seconds.
pub(crate) fn is_leaving(slot: &Ad, margin: i64, now: i64) -> bool {
    margin > 0 && {
        let later = EvalContext::new(slot.int("MyCurrentTime").unwrap_or(now).saturating_add(margin)).my(slot);
        ["DaemonShutdown", "DaemonShutdownFast"].into_iter().any(|name| later.attribute(&name.into()).is_true())
    }
}

impl SlotRole {
    pub(super) fn is_matched_with_jobs(&self) -> bool {
        matches!(self, Self::Free | Self::Preemptable(_) | Self::Offline)
    }
}
