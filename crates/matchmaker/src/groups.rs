//! The tree of accounting groups. `quotas` works out their quotas, and `surplus` shares what they leave unused.

mod quotas;
mod surplus;

use eyrie_classad::Expr;
use eyrie_host::hash::HashMap;
pub(crate) use quotas::EffectiveQuotas;
pub(crate) use surplus::{QuotaRounding, allocate_quotas};

/// The accounting group of everybody who is in no other.
pub const ROOT_GROUP: &str = "<none>";

/// The groups of `GROUP_NAMES`, each known by its index. The root is 0, and a parent comes before its children.
#[derive(Clone, Debug)]
pub struct GroupTree {
    groups: Vec<AccountingGroup>,
    parents: Vec<usize>,
    children: Vec<Vec<usize>>,
    by_name: HashMap<String, usize>,
}

#[derive(Clone, Debug)]
pub struct AccountingGroup {
    /// The whole path, such as `physics.theory`.
    pub name: String,
    pub quota: GroupQuota,
    /// It may take what other groups leave of their quotas.
    pub accepts_surplus: bool,
    /// Its users compete once more, with no quota, for whatever is left.
    pub autoregroup: bool,
    /// The priority factor of its users.
    pub factor: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GroupQuota {
    /// In slot weight.
    Static(f64),
    /// A fraction of what the parent has left after the static quotas.
    Dynamic(f64),
}

/// The knobs that govern how quotas are divided.
#[derive(Clone, Default)]
pub struct QuotaRules {
    /// `NEGOTIATOR_ALLOW_QUOTA_OVERSUBSCRIPTION`: static quotas stand even if they add up to more than the parent has.
    pub oversubscribe: bool,
    /// `NEGOTIATOR_STRICT_ENFORCE_QUOTA`: a group that accepts no surplus is held to its quota together with its
    /// subgroups.
    pub strict: bool,
    /// `GROUP_QUOTA_MAX_ALLOCATION_ROUNDS`: how many times quotas may be divided in one round. Zero counts as one.
    pub divisions: usize,
    /// `GROUP_QUOTA_ROUND_ROBIN_RATE`: groups take turns in steps of this weight.
    pub step: Option<f64>,
    /// `GROUP_SORT_EXPR`: groups negotiate in ascending order of this.
    pub order: Option<Expr>,
}

/// What a round made of one group.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct GroupState {
    /// The quota of the group's own users.
    pub quota: f64,
    /// The quota of the group together with its subgroups.
    pub subtree_quota: f64,
    /// The weight that its users hold or wait for.
    pub requested: f64,
    /// Its value of `GROUP_SORT_EXPR`.
    pub sort_key: f64,
}

/// Why a group has no place in the tree.
#[derive(Debug, thiserror::Error)]
pub enum MisplacedGroup {
    #[error("there is one of that name already")]
    Duplicate,
    #[error("its parent is not listed")]
    NoParent,
}

impl Default for GroupTree {
    fn default() -> Self {
        let root = AccountingGroup {
            name: ROOT_GROUP.into(),
            quota: GroupQuota::Dynamic(0.0),
            accepts_surplus: true,
            autoregroup: false,
            factor: None,
        };
        Self { groups: vec![root], parents: vec![0], children: vec![Vec::new()], by_name: HashMap::default() }
    }
}

impl GroupTree {
    /// Adds a group below its parent, which must have been added before.
    pub fn add(&mut self, group: AccountingGroup) -> Result<(), MisplacedGroup> {
        let name = group.name.to_ascii_lowercase();
        if name == ROOT_GROUP || self.by_name.contains_key(&name) {
            return Err(MisplacedGroup::Duplicate);
        }
        let parent = match name.rsplit_once('.') {
            Some((parent, _)) => *self.by_name.get(parent).ok_or(MisplacedGroup::NoParent)?,
            None => 0,
        };
        self.groups[0].autoregroup |= group.autoregroup;
        self.by_name.insert(name, self.groups.len());
        self.children[parent].push(self.groups.len());
        self.groups.push(group);
        self.parents.push(parent);
        self.children.push(Vec::new());
        Ok(())
    }

    pub fn all(&self) -> &[AccountingGroup] {
        &self.groups
    }

    /// The index of the group with exactly this name, in any case.
    pub fn named(&self, name: &str) -> Option<usize> {
        if name == ROOT_GROUP { Some(0) } else { self.by_name.get(&name.to_ascii_lowercase()).copied() }
    }

    /// The deepest group on the path of a submitter named `group.subgroup.user@domain`.
    pub fn of(&self, submitter: &str) -> usize {
        let path = submitter.rsplit_once('@').map_or("", |(path, _)| path).to_ascii_lowercase();
        path.match_indices('.').map_while(|(end, _)| self.by_name.get(&path[..end]).copied()).last().unwrap_or(0)
    }

    /// The group, its parent, and so on up to the root.
    pub fn lineage(&self, group: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(group), |&group| (group != 0).then(|| self.parents[group]))
    }

    pub fn children(&self, group: usize) -> &[usize] {
        &self.children[group]
    }
}
