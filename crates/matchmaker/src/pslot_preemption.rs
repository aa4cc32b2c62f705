//! `ALLOW_PSLOT_PREEMPTION`: making room in a partitionable slot by preempting as many of its dynamic slots as it
//! takes.

use crate::consumption_policy::{adjust, resources};
use crate::search::{SlotCandidate, SlotSearch};
use crate::submitter_limit::MatchKind;

impl SlotSearch<'_, '_> {
    /// Chooses the dynamic slots to preempt, starting with the jobs that the slot ranks lowest. `None` if the job fits
    /// without preemption, or would not fit even with it.
    pub(crate) fn preempt_dynamic_slots(&self, index: usize) -> Option<SlotCandidate> {
        let round = self.constants.round;
        let slot = self.slot(index);
        let offered = &round.slots[index];
        if offered.children.is_empty()
            || !offered.protocols.overlap(self.protocols)
            || self.requirements_match(&self.job, &slot)
        {
            return None;
        }
        let rank = self.context(&slot).attribute(&self.constants.rank).as_real().unwrap_or(0.0);
        let rank_of = |child: usize| offered.children[child].ad.real("CurrentRank").unwrap_or(0.0);
        let mut children: Vec<_> = (0..offered.children.len()).filter(|&child| rank_of(child) <= rank).collect();
        children.sort_by(|&a, &b| rank_of(a).total_cmp(&rank_of(b)));

        let listed = offered.ad.string("MachineResources").unwrap_or("Cpus Memory Disk".into());
        let requirements = round.policy.preemption.as_ref()?.requirements.as_ref();
        let mut grown = offered.ad.clone();
        let mut victims = Vec::new();
        let mut kind = MatchKind::Rank;
        for at in children {
            let child = &offered.children[at];
            if rank_of(at) == rank {
                let held = self.claimed_slot(&child.ad, Some(child.holder));
                if child.holder == self.account || !requirements.is_some_and(|rule| self.holds(rule, &held)) {
                    continue;
                }
                kind = MatchKind::Priority;
            }
            victims.push(at);
            let mut more = grown.edit();
            for name in resources(&listed) {
                adjust(&mut more, &grown, name, child.ad.real(name).unwrap_or(0.0));
            }
            grown = more.build();
            if self.requirements_match(&self.job, &slot.of(&grown)) {
                let cost = round.policy.weight(&grown, round.now);
                return Some(SlotCandidate { slot: index, kind, cost, leftover: None, victims });
            }
        }
        None
    }
}
