//! An ad together with the attributes that the negotiator adds during a cycle, such as `SubmitterUserPrio`.
//!
//! HTCondor writes these into the ads. Here they are laid over the ads, which stay shared with the collector.

use eyrie_classad::{Ad, Binding, EvalScope, Expr, Name, Value};
use eyrie_host::hash::HashMap;

use crate::MatchPolicy;

#[derive(Clone, Copy)]
pub(crate) struct AdView<'a> {
    pub(crate) ad: &'a Ad,
    fields: &'a SuppliedAttributes,
    user: Option<UserFigures<'a>>,
}

/// The priority and usage of a job's submitter, or of the user who has claimed a slot.
#[derive(Clone, Copy)]
pub(crate) struct UserFigures<'a> {
    pub(crate) priority: f64,
    pub(crate) floor: f64,
    pub(crate) usage: f64,
    /// Absent in a pool without groups.
    pub(crate) group: Option<GroupFigures<'a>>,
    /// The name of the group that is negotiating.
    pub(crate) negotiating_group: &'a str,
    /// Whether it negotiates under autoregroup.
    pub(crate) is_regrouped: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct GroupFigures<'a> {
    pub(crate) name: &'a str,
    pub(crate) usage: Option<f64>,
    pub(crate) quota: Option<f64>,
}

/// The attributes that the negotiator supplies, by name. Where it has no value for one, the ad's own shows.
pub(crate) struct SuppliedAttributes(HashMap<Name, SuppliedValue>);

enum SuppliedValue {
    Priority,
    Floor,
    Usage,
    Group,
    GroupUsage,
    GroupQuota,
    NegotiatingGroup,
    IsRegrouped,
    Zero,
    /// The value of this other attribute, if the ad has it.
    Instead(Name),
    Always(Expr),
    IfMissing(Expr),
}

/// Equal keys stand for attributes that no expression can tell apart.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum ValueKey<'a> {
    Missing,
    /// An expression, known by its address, since ads share equal expressions.
    Expr(usize),
    /// A scalar, as the ad spells it.
    Literal(&'a str),
    Text(&'a str),
    Real(u64),
    Bool(bool),
}

/// Where the value of a supplied attribute comes from.
enum ValueSource<'a> {
    Ad(&'a Name),
    Expr(&'a Expr),
    Text(&'a str),
    Real(f64),
    Bool(bool),
    Zero,
}

impl SuppliedAttributes {
    pub(crate) fn of_jobs() -> Self {
        Self::named([
            ("SubmitterUserPrio", SuppliedValue::Priority),
            ("SubmittorPrio", SuppliedValue::Priority),
            ("SubmitterUserResourcesInUse", SuppliedValue::Usage),
            ("SubmitterGroup", SuppliedValue::Group),
            ("SubmitterGroupResourcesInUse", SuppliedValue::GroupUsage),
            ("SubmitterGroupQuota", SuppliedValue::GroupQuota),
            ("SubmitterNegotiatingGroup", SuppliedValue::NegotiatingGroup),
            ("SubmitterAutoregroup", SuppliedValue::IsRegrouped),
        ])
    }

    pub(crate) fn of_slots(policy: &MatchPolicy) -> Self {
        let mut fields = Self::named([
            ("RemoteUserPrio", SuppliedValue::Priority),
            ("RemoteUserFloor", SuppliedValue::Floor),
            ("RemoteUserResourcesInUse", SuppliedValue::Usage),
            ("RemoteGroup", SuppliedValue::Group),
            ("RemoteGroupResourcesInUse", SuppliedValue::GroupUsage),
            ("RemoteGroupQuota", SuppliedValue::GroupQuota),
            ("MachineMatchCount", SuppliedValue::Zero),
            ("Requirements", SuppliedValue::Instead(Name::new("NegotiatorRequirements"))),
            ("CurrentRank", SuppliedValue::Instead(Name::new("PreemptingRank"))),
        ]);
        let weight = policy.slot_weight.clone();
        let weight =
            weight.map(if policy.force_slot_weight { SuppliedValue::Always } else { SuppliedValue::IfMissing });
        fields.0.extend(weight.map(|weight| (Name::new("SlotWeight"), weight)));
        fields
            .0
            .extend(policy.match_exprs.iter().map(|(name, expr)| (name.clone(), SuppliedValue::Always(expr.clone()))));
        fields
    }

    /// Whether the attribute can change in the course of a round.
    pub(crate) fn is_live(&self, name: &Name) -> bool {
        matches!(self.0.get(name), Some(SuppliedValue::Usage | SuppliedValue::GroupUsage))
    }

    fn named<const N: usize>(fields: [(&str, SuppliedValue); N]) -> Self {
        Self(fields.into_iter().map(|(name, field)| (Name::new(name), field)).collect())
    }
}

impl<'a> AdView<'a> {
    pub(crate) fn new(ad: &'a Ad, fields: &'a SuppliedAttributes, user: Option<UserFigures<'a>>) -> Self {
        Self { ad, fields, user }
    }

    /// The same party's view of another ad.
    pub(crate) fn of<'b>(&self, ad: &'b Ad) -> AdView<'b>
    where
        'a: 'b,
    {
        AdView { ad, ..*self }
    }

    pub(crate) fn binding(&self, name: &Name) -> Option<Binding<'a>> {
        Some(match self.source(name) {
            None => return self.ad.lookup(name),
            Some(ValueSource::Ad(other)) => return self.ad.lookup(other),
            Some(ValueSource::Expr(expr)) => Binding::Expr(expr),
            Some(ValueSource::Text(text)) => Binding::Value(text.into()),
            Some(ValueSource::Real(number)) => Binding::Value(number.into()),
            Some(ValueSource::Bool(truth)) => Binding::Value(truth.into()),
            Some(ValueSource::Zero) => Binding::Value(Value::Int(0)),
        })
    }

    /// The attribute's key, and its expression unless it is a scalar.
    pub(crate) fn key(&self, name: &Name) -> (ValueKey<'a>, Option<&'a Expr>) {
        let of_expr = |expr: &'a Expr| (ValueKey::Expr(std::ptr::from_ref(expr).addr()), Some(expr));
        let of_ad = |name| match self.ad.get(name) {
            Some(attribute) => attribute.expr().map_or_else(|| (ValueKey::Literal(attribute.text()), None), of_expr),
            None => (ValueKey::Missing, None),
        };
        match self.source(name) {
            None => of_ad(name),
            Some(ValueSource::Ad(other)) => of_ad(other),
            Some(ValueSource::Expr(expr)) => of_expr(expr),
            Some(ValueSource::Text(text)) => (ValueKey::Text(text), None),
            Some(ValueSource::Real(number)) => (ValueKey::Real(number.to_bits()), None),
            Some(ValueSource::Bool(truth)) => (ValueKey::Bool(truth), None),
            Some(ValueSource::Zero) => (ValueKey::Literal("0"), None),
        }
    }

    pub(crate) fn to_ad(self) -> Ad {
        let mut ad = self.ad.edit();
        for name in self.fields.0.keys().filter(|name| self.source(name).is_some()) {
            match self.binding(name) {
                Some(Binding::Value(value)) => ad.set(name.as_str(), value),
                Some(Binding::Expr(expr)) => ad.set_expr(name.as_str(), expr),
                None => continue,
            };
        }
        ad.build()
    }

    fn source(&self, name: &Name) -> Option<ValueSource<'a>> {
        let user = self.user.as_ref();
        Some(match self.fields.0.get(name)? {
            SuppliedValue::Priority => ValueSource::Real(user?.priority),
            SuppliedValue::Floor => ValueSource::Real(user?.floor),
            SuppliedValue::Usage => ValueSource::Real(user?.usage),
            SuppliedValue::Group => ValueSource::Text(user?.group?.name),
            SuppliedValue::GroupUsage => ValueSource::Real(user?.group?.usage?),
            SuppliedValue::GroupQuota => ValueSource::Real(user?.group?.quota?),
            SuppliedValue::NegotiatingGroup => ValueSource::Text(user?.negotiating_group),
            SuppliedValue::IsRegrouped => ValueSource::Bool(user?.is_regrouped),
            SuppliedValue::Zero => ValueSource::Zero,
            SuppliedValue::Instead(other) => self.ad.get(other).map(|_| ValueSource::Ad(other))?,
            SuppliedValue::IfMissing(_) if self.ad.get(name).is_some() => return None,
            SuppliedValue::Always(expr) | SuppliedValue::IfMissing(expr) => ValueSource::Expr(expr),
        })
    }
}

impl EvalScope for AdView<'_> {
    fn lookup(&self, name: &Name) -> Option<Binding<'_>> {
        self.binding(name)
    }

    fn names(&self) -> Vec<Name> {
        let added = self.fields.0.keys().filter(|name| self.ad.get(name).is_none() && self.source(name).is_some());
        self.ad.names().into_iter().chain(added.cloned()).collect()
    }
}

impl MatchPolicy {
    /// An unclaimed slot as matching sees it.
    pub fn slot_view(&self, slot: &Ad) -> Ad {
        AdView::new(slot, &SuppliedAttributes::of_slots(self), None).to_ad()
    }

    /// A job as matching sees it, but for its group's usage and quota.
    pub fn job_view(&self, job: &Ad, priority: f64, usage: f64, group: usize) -> Ad {
        let name = self.groups.all().get(group).map_or(crate::ROOT_GROUP, |group| &group.name);
        let group = self.has_groups().then_some(GroupFigures { name, usage: None, quota: None });
        let user = UserFigures { priority, floor: 0.0, usage, group, negotiating_group: name, is_regrouped: false };
        AdView::new(job, &SuppliedAttributes::of_jobs(), Some(user)).to_ad()
    }
}
