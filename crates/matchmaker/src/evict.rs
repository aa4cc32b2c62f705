//! Making room in a partitionable slot, by preempting as many of its dynamic slots as it takes.

use crate::carve::{adjust, resources};
use crate::pair::{Fit, Kind, Search};

impl Search<'_, '_> {
    /// The jobs that the slot ranks lowest go first. `None` if the job fits as it is, or never.
    pub(crate) fn eviction(&self, index: usize) -> Option<Fit> {
        let round = self.pairs.round;
        let slot = self.slot(index);
        let offered = &round.slots[index];
        if offered.children.is_empty() || !offered.protocols.meet(self.protocols) || self.agree(&self.job, &slot) {
            return None;
        }
        let rank = self.context(&slot).attribute(&self.pairs.rank).as_real().unwrap_or(0.0);
        let rank_of = |child: usize| offered.children[child].ad.real("CurrentRank").unwrap_or(0.0);
        let mut children: Vec<_> = (0..offered.children.len()).filter(|&child| rank_of(child) <= rank).collect();
        children.sort_by(|&a, &b| rank_of(a).total_cmp(&rank_of(b)));

        let listed = offered.ad.string("MachineResources").unwrap_or("Cpus Memory Disk".into());
        let requirements = round.policy.preemption.as_ref()?.requirements.as_ref();
        let mut grown = offered.ad.clone();
        let mut victims = Vec::new();
        let mut kind = Kind::Rank;
        for at in children {
            let child = &offered.children[at];
            if rank_of(at) == rank {
                let held = self.held(&child.ad, Some(child.holder));
                if child.holder == self.account || !requirements.is_some_and(|rule| self.holds(rule, &held)) {
                    continue;
                }
                kind = Kind::Priority;
            }
            victims.push(at);
            let mut more = grown.edit();
            resources(&listed).for_each(|name| adjust(&mut more, &grown, name, child.ad.real(name).unwrap_or(0.0)));
            grown = more.build();
            if self.agree(&self.job, &slot.of(&grown)) {
                let cost = round.policy.weight(&grown, round.now);
                return Some(Fit { slot: index, kind, cost, leftover: None, victims });
            }
        }
        None
    }
}
