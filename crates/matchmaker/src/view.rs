//! An ad under the attributes that stock would write into it during a cycle.

use eyrie_classad::{Ad, Binding, EvalScope, Expr, Name, Value};
use eyrie_host::hash::HashMap;

use crate::MatchPolicy;

#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    pub(crate) ad: &'a Ad,
    fields: &'a Fields,
    party: Option<Party<'a>>,
}

/// A job's submitter, or the holder of a slot.
#[derive(Clone, Copy)]
pub(crate) struct Party<'a> {
    pub(crate) priority: f64,
    pub(crate) floor: f64,
    pub(crate) usage: f64,
    /// Absent in a pool without groups.
    pub(crate) group: Option<Membership<'a>>,
    /// The group whose turn it is.
    pub(crate) turn_of: &'a str,
    pub(crate) is_regrouped: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Membership<'a> {
    pub(crate) name: &'a str,
    pub(crate) usage: Option<f64>,
    pub(crate) quota: Option<f64>,
}

/// The attributes that the negotiator supplies. Where one has no value, the ad's own shows.
pub(crate) struct Fields(HashMap<Name, Field>);

enum Field {
    Priority,
    Floor,
    Usage,
    Group,
    GroupUsage,
    GroupQuota,
    TurnOf,
    IsRegrouped,
    Zero,
    /// Another attribute of the ad.
    Instead(Name),
    Always(Expr),
    IfMissing(Expr),
}

/// Equal keys stand for attributes that no expression can tell apart.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Key<'a> {
    Missing,
    /// By address: ads share equal expressions.
    Expr(usize),
    /// A scalar, as the ad spells it.
    Literal(&'a str),
    Text(&'a str),
    Real(u64),
    Bool(bool),
}

enum Source<'a> {
    Ad(&'a Name),
    Expr(&'a Expr),
    Text(&'a str),
    Real(f64),
    Bool(bool),
    Zero,
}

impl Fields {
    pub(crate) fn of_jobs() -> Self {
        Self::named([
            ("SubmitterUserPrio", Field::Priority),
            ("SubmittorPrio", Field::Priority),
            ("SubmitterUserResourcesInUse", Field::Usage),
            ("SubmitterGroup", Field::Group),
            ("SubmitterGroupResourcesInUse", Field::GroupUsage),
            ("SubmitterGroupQuota", Field::GroupQuota),
            ("SubmitterNegotiatingGroup", Field::TurnOf),
            ("SubmitterAutoregroup", Field::IsRegrouped),
        ])
    }

    pub(crate) fn of_slots(policy: &MatchPolicy) -> Self {
        let mut fields = Self::named([
            ("RemoteUserPrio", Field::Priority),
            ("RemoteUserFloor", Field::Floor),
            ("RemoteUserResourcesInUse", Field::Usage),
            ("RemoteGroup", Field::Group),
            ("RemoteGroupResourcesInUse", Field::GroupUsage),
            ("RemoteGroupQuota", Field::GroupQuota),
            ("MachineMatchCount", Field::Zero),
            ("Requirements", Field::Instead(Name::new("NegotiatorRequirements"))),
            ("CurrentRank", Field::Instead(Name::new("PreemptingRank"))),
        ]);
        let weight = policy.slot_weight.clone();
        let weight = weight.map(if policy.force_slot_weight { Field::Always } else { Field::IfMissing });
        fields.0.extend(weight.map(|weight| (Name::new("SlotWeight"), weight)));
        fields.0.extend(policy.match_exprs.iter().map(|(name, expr)| (name.clone(), Field::Always(expr.clone()))));
        fields
    }

    /// Whether the attribute can change in the course of a round.
    pub(crate) fn is_live(&self, name: &Name) -> bool {
        matches!(self.0.get(name), Some(Field::Usage | Field::GroupUsage))
    }

    fn named<const N: usize>(fields: [(&str, Field); N]) -> Self {
        Self(fields.into_iter().map(|(name, field)| (Name::new(name), field)).collect())
    }
}

impl<'a> View<'a> {
    pub(crate) fn new(ad: &'a Ad, fields: &'a Fields, party: Option<Party<'a>>) -> Self {
        Self { ad, fields, party }
    }

    /// The same party's view of another ad.
    pub(crate) fn of<'b>(&self, ad: &'b Ad) -> View<'b>
    where
        'a: 'b,
    {
        View { ad, ..*self }
    }

    pub(crate) fn binding(&self, name: &Name) -> Option<Binding<'a>> {
        Some(match self.source(name) {
            None => return self.ad.lookup(name),
            Some(Source::Ad(other)) => return self.ad.lookup(other),
            Some(Source::Expr(expr)) => Binding::Expr(expr),
            Some(Source::Text(text)) => Binding::Value(text.into()),
            Some(Source::Real(number)) => Binding::Value(number.into()),
            Some(Source::Bool(truth)) => Binding::Value(truth.into()),
            Some(Source::Zero) => Binding::Value(Value::Int(0)),
        })
    }

    /// With the attribute's expression, unless it is a scalar.
    pub(crate) fn key(&self, name: &Name) -> (Key<'a>, Option<&'a Expr>) {
        let of_expr = |expr: &'a Expr| (Key::Expr(std::ptr::from_ref(expr).addr()), Some(expr));
        let of_ad = |name| match self.ad.get(name) {
            Some(attribute) => attribute.expr().map_or_else(|| (Key::Literal(attribute.text()), None), of_expr),
            None => (Key::Missing, None),
        };
        match self.source(name) {
            None => of_ad(name),
            Some(Source::Ad(other)) => of_ad(other),
            Some(Source::Expr(expr)) => of_expr(expr),
            Some(Source::Text(text)) => (Key::Text(text), None),
            Some(Source::Real(number)) => (Key::Real(number.to_bits()), None),
            Some(Source::Bool(truth)) => (Key::Bool(truth), None),
            Some(Source::Zero) => (Key::Literal("0"), None),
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

    fn source(&self, name: &Name) -> Option<Source<'a>> {
        let party = self.party.as_ref();
        Some(match self.fields.0.get(name)? {
            Field::Priority => Source::Real(party?.priority),
            Field::Floor => Source::Real(party?.floor),
            Field::Usage => Source::Real(party?.usage),
            Field::Group => Source::Text(party?.group?.name),
            Field::GroupUsage => Source::Real(party?.group?.usage?),
            Field::GroupQuota => Source::Real(party?.group?.quota?),
            Field::TurnOf => Source::Text(party?.turn_of),
            Field::IsRegrouped => Source::Bool(party?.is_regrouped),
            Field::Zero => Source::Zero,
            Field::Instead(other) => self.ad.get(other).map(|_| Source::Ad(other))?,
            Field::IfMissing(_) if self.ad.get(name).is_some() => return None,
            Field::Always(expr) | Field::IfMissing(expr) => Source::Expr(expr),
        })
    }
}

impl EvalScope for View<'_> {
    fn lookup(&self, name: &Name) -> Option<Binding<'_>> {
        self.binding(name)
    }

    fn names(&self) -> Vec<Name> {
        let added = self.fields.0.keys().filter(|name| self.ad.get(name).is_none() && self.source(name).is_some());
        self.ad.names().into_iter().chain(added.cloned()).collect()
    }
}
