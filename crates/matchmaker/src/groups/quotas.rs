//! Turns the configured quotas into weights, for a pool of a given size.

use crate::{GroupQuota, GroupTree, QuotaRules};

/// The effective quotas in slot weight, indexed by group.
pub(crate) struct EffectiveQuotas {
    /// The quota of the group's own users.
    pub(crate) own: Vec<f64>,
    /// The quota of the group together with its subgroups.
    pub(crate) subtree: Vec<f64>,
}

impl EffectiveQuotas {
    pub(crate) fn new(groups: &GroupTree, rules: &QuotaRules, capacity: f64) -> Self {
        let count = groups.all().len();
        let mut own = vec![0.0; count];
        let mut subtree = vec![0.0; count];
        subtree[0] = capacity;
        for parent in 0..count {
            let whole = subtree[parent];
            let children = groups.children(parent);
            if whole <= 0.0 {
                continue;
            }
            let mut fixed = 0.0;
            let mut fractions = 0.0;
            for &child in children {
                match groups.all()[child].quota {
                    GroupQuota::Static(weight) => fixed += weight,
                    GroupQuota::Dynamic(fraction) => fractions += fraction,
                }
            }
            let scale = if fixed > whole && !rules.oversubscribe { whole / fixed } else { 1.0 };
            let per_fraction = (whole - fixed).max(0.0) / f64::max(fractions, 1.0);
            for &child in children {
                subtree[child] = match groups.all()[child].quota {
                    GroupQuota::Static(weight) => weight * scale,
                    GroupQuota::Dynamic(fraction) => fraction * per_fraction,
                };
            }
            let given: f64 = children.iter().map(|&child| subtree[child]).sum();
            own[parent] = if rules.oversubscribe && parent != 0 { whole } else { (whole - given).max(0.0) };
        }
        Self { own, subtree }
    }

    /// The most that a group which accepts no surplus may hold, with all below it.
    pub(crate) fn strict_limit(&self, groups: &GroupTree, group: usize) -> Option<f64> {
        let settings = &groups.all()[group];
        (!settings.accepts_surplus).then_some(match settings.quota {
            GroupQuota::Static(weight) => weight,
            GroupQuota::Dynamic(_) => self.subtree[group],
        })
    }
}
