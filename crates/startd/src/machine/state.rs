//! What the machine holds, and how slots are added to it and found in it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use eyrie_classad::Ad;

use super::statistics::MachineStatistics;
use crate::barred_jobs::BarredJobs;
use crate::claim::StartdClaim;
use crate::claim_id::{ClaimIdIssuer, ClaimIdText, IssuedClaimId};
use crate::cron_ads::CronAds;
use crate::drain::{DrainHistory, DrainRequest};
use crate::eviction::Eviction;
use crate::keyboard::LastInput;
use crate::layout::MachineLayout;
use crate::resources::Resources;
use crate::settings::StartdSettings;
use crate::slot::{Slot, SlotKind};
use crate::slot_id::SlotId;

/// All slots of one startd. Times are Unix time.
pub(crate) struct Machine {
    pub(crate) name: String,
    pub(crate) settings: Arc<StartdSettings>,
    /// The layout with which the startd started. A new config does not change it.
    pub(super) layout: MachineLayout,
    pub(crate) slots: BTreeMap<SlotId, Slot>,
    /// The attributes that all slots have in common.
    pub(super) host_ad: Ad,
    /// The `STARTD_SLOT_ATTRS` of all slots, which each slot shows.
    pub(super) cross_slot_ad: Ad,
    pub(crate) cron_ads: CronAds,
    pub(super) drain: Option<DrainRequest>,
    pub(super) drain_history: DrainHistory,
    /// The eviction that applies to every claim once the startd is shutting down.
    pub(crate) shutdown: Option<Eviction>,
    /// Whether a graceful shutdown is to let jobs finish, as after `condor_off -peaceful`.
    pub(crate) prefers_peaceful_shutdown: bool,
    /// The jobs that the scratch disk cannot take, each with the reason.
    pub(super) disk_faults: BTreeMap<BarredJobs, String>,
    pub(super) statistics: MachineStatistics,
    pub(crate) last_input: LastInput,
    pub(super) started_at: i64,
    /// When the last claim ended, or else when the startd started.
    pub(crate) idle_since: i64,
    pub(crate) pending: PendingUpdates,
    /// The present time, which is set before each change.
    pub(crate) now: i64,
    issuer: ClaimIdIssuer,
}

/// What the collectors and the schedds have yet to be told.
#[derive(Default)]
pub(crate) struct PendingUpdates {
    pub(crate) changed_slots: BTreeSet<SlotId>,
    /// The names of dynamic slots that have been given back.
    pub(crate) removed_slots: BTreeSet<Arc<str>>,
    pub(crate) has_daemon_ad_changed: bool,
    /// Whether something has changed that a match could depend on.
    pub(crate) is_urgent: bool,
    /// The claims whose schedds are to be sent `RELEASE_CLAIM`.
    pub(crate) ended_claims: Vec<StartdClaim>,
}

impl Machine {
    pub(crate) fn new(name: String, settings: Arc<StartdSettings>, issuer: ClaimIdIssuer, now: i64) -> Self {
        let mut machine = Self {
            name,
            layout: settings.layout.clone(),
            slots: BTreeMap::new(),
            host_ad: settings.host_facts.clone(),
            settings,
            cross_slot_ad: Ad::default(),
            cron_ads: CronAds::default(),
            drain: None,
            drain_history: DrainHistory::default(),
            shutdown: None,
            prefers_peaceful_shutdown: false,
            disk_faults: BTreeMap::new(),
            statistics: MachineStatistics::default(),
            last_input: LastInput::default(),
            started_at: now,
            idle_since: now,
            pending: PendingUpdates::default(),
            now,
            issuer,
        };
        for (number, planned) in (1..).zip(machine.layout.slots.clone()) {
            let kind = if planned.is_partitionable { SlotKind::Partitionable } else { SlotKind::Static };
            machine.add_slot(SlotId::new(number), kind, planned.resources);
        }
        machine
    }

    /// Whether `new` changes something that takes effect only at the next start.
    pub(crate) fn needs_restart_for(&self, new: &StartdSettings) -> bool {
        let old = &self.settings;
        new.name != old.name
            || new.starter.execute != old.starter.execute
            || new.starter.base_cgroup != old.starter.base_cgroup
            || !new.layout.has_same_slots(&self.layout)
    }

    pub(crate) fn reconfigure(&mut self, settings: Arc<StartdSettings>) {
        for (id, slot) in &mut self.slots {
            if let Some(config) = settings.slot_configs.get(id.layout_index()) {
                slot.config = config.clone();
            }
        }
        self.cron_ads.retain_jobs(&settings.cron_jobs);
        self.settings = settings;
        self.cross_slot_ad = Ad::default();
        self.mark_all_changed();
    }

    pub(crate) fn has_no_claims(&self) -> bool {
        self.slots.values().all(|slot| slot.claim.is_none())
    }

    pub(crate) fn find_slot(&self, is_wanted: impl Fn(&Slot) -> bool) -> Option<SlotId> {
        self.slots.iter().find(|(_, slot)| is_wanted(slot)).map(|(id, _)| *id)
    }

    pub(crate) fn slot_claimed_by(&self, claim_id: &ClaimIdText) -> Option<SlotId> {
        self.find_slot(|slot| slot.is_claimed_by(claim_id))
    }

    pub(crate) fn claim_mut(&mut self, id: SlotId) -> Option<&mut StartdClaim> {
        self.slots.get_mut(&id)?.claim.as_mut()
    }

    /// Has all ads sent to the collectors soon.
    pub(crate) fn mark_all_changed(&mut self) {
        self.pending.changed_slots.extend(self.slots.keys());
        self.pending.has_daemon_ad_changed = true;
        self.pending.is_urgent = true;
    }

    /// Has the ads of a slot and of its parent sent to the collectors soon.
    pub(super) fn mark_changed(&mut self, id: SlotId) {
        self.pending.changed_slots.extend([id, id.parent()]);
        self.pending.is_urgent = true;
    }

    /// Gives every slot a new claim id, for when the address in the old ones no longer leads here.
    pub(crate) fn renew_all_claim_ids(&mut self) {
        for id in self.slot_ids() {
            self.renew_claim_id(id);
        }
    }

    /// Gives the slot a new claim id to advertise, and returns the old one.
    pub(super) fn renew_claim_id(&mut self, id: SlotId) -> Option<IssuedClaimId> {
        self.mark_changed(id);
        let slot = self.slots.get_mut(&id)?;
        Some(std::mem::replace(&mut slot.advertised_id, self.issuer.issue(self.settings.has_match_sessions)))
    }

    pub(super) fn add_slot(&mut self, id: SlotId, kind: SlotKind, resources: Resources) {
        let name = Arc::from(format!("{id}@{}", self.name));
        let config = match self.slots.get(&id.parent()) {
            Some(parent) => parent.config.clone(),
            None => self.settings.slot_configs[id.layout_index()].clone(),
        };
        self.pending.removed_slots.remove(&name);
        let claim_id = self.issuer.issue(self.settings.has_match_sessions);
        self.slots.insert(id, Slot::new(name, kind, config, resources, claim_id, self.now));
        self.mark_changed(id);
    }

    /// The ids of all slots, for a loop that changes the machine.
    pub(super) fn slot_ids(&self) -> Vec<SlotId> {
        self.slots.keys().copied().collect()
    }
}
