//! An ad under the attributes that stock would write into it during a cycle.

use eyrie_classad::{Ad, Binding, EvalScope, Expr, Name, Value};
use eyrie_host::hash::HashMap;

use crate::MatchPolicy;

#[derive(Clone, Copy)]
pub(crate) struct AdView<'a> {
    pub(crate) ad: &'a Ad,
    fields: &'a SuppliedAttributes,
    user: Option<UserFigures<'a>>,
}

/// A job's submitter, or the holder of a slot.
#[derive(Clone, Copy)]
pub(crate) struct UserFigures<'a> {
    pub(crate) priority: f64,
    pub(crate) floor: f64,
    pub(crate) usage: f64,
    /// Absent in a pool without groups.
    pub(crate) group: Option<GroupFigures<'a>>,
    /// The group whose turn it is.
    pub(crate) negotiating_group: &'a str,
    pub(crate) is_regrouped: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct GroupFigures<'a> {
    pub(crate) name: &'a str,
    pub(crate) usage: Option<f64>,
    pub(crate) quota: Option<f64>,
}

/// The attributes that the negotiator supplies. Where one has no value, the ad's own shows.
pub(crate) struct SuppliedAttributes(HashMap<Name, Supplied>);

enum Supplied {
    Priority,
    Floor,
    Usage,
    Group,
    GroupUsage,
    GroupQuota,
    NegotiatingGroup,
    IsRegrouped,
    Zero,
    /// Another attribute of the ad.
    Instead(Name),
    Always(Expr),
    IfMissing(Expr),
}

/// Equal keys stand for attributes that no expression can tell apart.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum ValueKey<'a> {
    Missing,
    /// By address: ads share equal expressions.
    Expr(usize),
    /// A scalar, as the ad spells it.
    Literal(&'a str),
    Text(&'a str),
    Real(u64),
    Bool(bool),
}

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
            ("SubmitterUserPrio", Supplied::Priority),
            ("SubmittorPrio", Supplied::Priority),
            ("SubmitterUserResourcesInUse", Supplied::Usage),
            ("SubmitterGroup", Supplied::Group),
            ("SubmitterGroupResourcesInUse", Supplied::GroupUsage),
            ("SubmitterGroupQuota", Supplied::GroupQuota),
            ("SubmitterNegotiatingGroup", Supplied::NegotiatingGroup),
            ("SubmitterAutoregroup", Supplied::IsRegrouped),
        ])
    }

    pub(crate) fn of_slots(policy: &MatchPolicy) -> Self {
        let mut fields = Self::named([
            ("RemoteUserPrio", Supplied::Priority),
            ("RemoteUserFloor", Supplied::Floor),
            ("RemoteUserResourcesInUse", Supplied::Usage),
            ("RemoteGroup", Supplied::Group),
            ("RemoteGroupResourcesInUse", Supplied::GroupUsage),
            ("RemoteGroupQuota", Supplied::GroupQuota),
            ("MachineMatchCount", Supplied::Zero),
            ("Requirements", Supplied::Instead(Name::new("NegotiatorRequirements"))),
            ("CurrentRank", Supplied::Instead(Name::new("PreemptingRank"))),
        ]);
        let weight = policy.slot_weight.clone();
        let weight = weight.map(if policy.force_slot_weight { Supplied::Always } else { Supplied::IfMissing });
        fields.0.extend(weight.map(|weight| (Name::new("SlotWeight"), weight)));
        fields.0.extend(policy.match_exprs.iter().map(|(name, expr)| (name.clone(), Supplied::Always(expr.clone()))));
        fields
    }

    /// Whether the attribute can change in the course of a round.
    pub(crate) fn is_live(&self, name: &Name) -> bool {
        matches!(self.0.get(name), Some(Supplied::Usage | Supplied::GroupUsage))
    }

    fn named<const N: usize>(fields: [(&str, Supplied); N]) -> Self {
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

    /// With the attribute's expression, unless it is a scalar.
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
                Some(Binding::Value(value)) => _ = ad.set(name.as_str(), value),
                Some(Binding::Expr(expr)) => _ = ad.set_expr(name.as_str(), expr),
                None => {}
            }
        }
        ad.build()
    }

    fn source(&self, name: &Name) -> Option<ValueSource<'a>> {
        let user = self.user.as_ref();
        Some(match self.fields.0.get(name)? {
            Supplied::Priority => ValueSource::Real(user?.priority),
            Supplied::Floor => ValueSource::Real(user?.floor),
            Supplied::Usage => ValueSource::Real(user?.usage),
            Supplied::Group => ValueSource::Text(user?.group?.name),
            Supplied::GroupUsage => ValueSource::Real(user?.group?.usage?),
            Supplied::GroupQuota => ValueSource::Real(user?.group?.quota?),
            Supplied::NegotiatingGroup => ValueSource::Text(user?.negotiating_group),
            Supplied::IsRegrouped => ValueSource::Bool(user?.is_regrouped),
            Supplied::Zero => ValueSource::Zero,
            Supplied::Instead(other) => self.ad.get(other).map(|_| ValueSource::Ad(other))?,
            Supplied::IfMissing(_) if self.ad.get(name).is_some() => return None,
            Supplied::Always(expr) | Supplied::IfMissing(expr) => ValueSource::Expr(expr),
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
