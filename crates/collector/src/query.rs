//! Reading a query ad: which kinds of ad it asks for, under what constraint, and with which attributes.

use std::sync::Arc;

use eyrie_classad::{Ad, Expr, Name};
use eyrie_host::hash::SipHashSet;
use eyrie_store::{AdKind, AdSnapshot, Projection, StringPrefilter};
use eyrie_wire::Command;

use crate::Collector;

/// Far more than there are types worth asking for at once.
const MAX_TYPES: usize = 100;

/// The part of a query that concerns one kind of ad.
pub(crate) struct QueryPart {
    pub(crate) kind: AdKind,
    pub(crate) ads: AdSnapshot,
    pub(crate) half: AdHalf,
    pub(crate) filter: QueryFilter,
}

/// Which ads of one kind are sent, and how. It is cheap to clone, so that asking for many types costs no more than
/// asking for one.
#[derive(Clone)]
pub(crate) struct QueryFilter {
    pub(crate) constraint: Option<Arc<Expr>>,
    pub(crate) prefilter: Arc<StringPrefilter>,
    /// Whether the pool keeps absent ads.
    has_absent: bool,
    /// Whether those are left out, as they are unless the constraint mentions `Absent`.
    pub(crate) skip_absent: bool,
    pub(crate) columns: Arc<QueryProjection>,
    pub(crate) limit: usize,
}

/// Which of a slot's two ads a query asks for. Other kinds have only a public one.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum AdHalf {
    Public,
    Private,
}

pub(crate) enum QueryProjection {
    Fixed(Projection),
    /// The query's attribute of this name gives the projection, ad by ad.
    Computed(Name),
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum BadQuery {
    #[error("TargetType must list between 1 and {MAX_TYPES} types")]
    TypeCount,
    #[error("private ads need the command for negotiators")]
    PrivateAds,
    #[error("TargetType must name a type")]
    NoType,
}

/// Splits a query by the kinds that it asks for, and takes a snapshot of each. `kind` is the command's own, if it has
/// one.
pub(crate) fn plan(
    command: Command,
    kind: Option<AdKind>,
    query: &Ad,
    collector: &Collector,
) -> Result<Vec<QueryPart>, BadQuery> {
    let target = query.string("TargetType").unwrap_or_default();
    let general = QueryFilter::everything(collector).amended(query, "");
    let part = |kind: AdKind, half, filter| QueryPart { ads: collector.snapshot(&kind), kind, half, filter };
    let kinds = match (command, kind) {
        (Command::QUERY_STARTD_PVT_ADS, _) => return Ok(vec![part(AdKind::Slot, AdHalf::Private, general)]),
        (Command::QUERY_MULTIPLE_ADS | Command::QUERY_MULTIPLE_PVT_ADS, _) => {
            let mut seen = SipHashSet::default();
            let names = target.split([',', ' ']).filter(|name| !name.is_empty() && seen.insert(name.to_lowercase()));
            let names: Vec<_> = names.take(MAX_TYPES + 1).collect();
            if !(1..=MAX_TYPES).contains(&names.len()) {
                return Err(BadQuery::TypeCount);
            }
            let one = |name: &str| {
                let private = name.eq_ignore_ascii_case("MachinePrivate");
                if private && command != Command::QUERY_MULTIPLE_PVT_ADS {
                    return Err(BadQuery::PrivateAds);
                }
                let filter = general.clone().amended(query, name);
                Ok(if private {
                    part(AdKind::Slot, AdHalf::Private, filter)
                } else {
                    part(AdKind::named(name), AdHalf::Public, filter)
                })
            };
            return names.into_iter().map(one).collect();
        }
        (_, Some(AdKind::Slot)) if AdKind::named(&target) == AdKind::StartDaemon => vec![AdKind::StartDaemon],
        // A tool that looks for a startd may have been given its name or a slot's.
        (_, Some(AdKind::Slot)) if query.attribute("LocationQuery").is_some() => {
            vec![AdKind::StartDaemon, AdKind::Slot]
        }
        (_, Some(kind)) => vec![kind],
        (Command::QUERY_GENERIC_ADS, _) if target.is_empty() => return Err(BadQuery::NoType),
        (Command::QUERY_GENERIC_ADS, _) => vec![AdKind::Generic(Name::new(&target))],
        _ => {
            let mut kinds = collector.store.kinds();
            // A view has an ad of its own even when the store has none.
            if !kinds.contains(&AdKind::Collector) {
                kinds.push(AdKind::Collector);
            }
            kinds
        }
    };
    Ok(kinds.into_iter().map(|kind| part(kind, AdHalf::Public, general.clone())).collect())
}

impl QueryFilter {
    fn everything(collector: &Collector) -> Self {
        let has_absent = collector.top().settings().absent.is_some();
        Self {
            constraint: None,
            prefilter: Arc::default(),
            has_absent,
            skip_absent: has_absent,
            columns: Arc::new(QueryProjection::Fixed(Projection::default())),
            limit: usize::MAX,
        }
    }

    /// Applies the query's attributes whose names begin with `prefix`. In a query for several types, those that begin
    /// with a type's name override the general ones.
    fn amended(mut self, query: &Ad, prefix: &str) -> Self {
        if let Some(constraint) = expression(query, &format!("{prefix}Requirements")) {
            self.skip_absent = self.has_absent;
            constraint.references(&mut |_, name| self.skip_absent &= !name.is("Absent"));
            self.prefilter = StringPrefilter::new(&constraint).into();
            self.constraint = Some(constraint.into());
        }
        if let Some(projection) = query.attribute(&format!("{prefix}Projection")) {
            self.columns = Arc::new(match query.string(projection.name().as_str()) {
                Some(list) => QueryProjection::Fixed(Projection::parse(&list)),
                None => QueryProjection::Computed(projection.name().clone()),
            });
        }
        Self { limit: limit(query, &format!("{prefix}LimitResults")), ..self }
    }
}

pub(crate) fn limit(query: &Ad, name: &str) -> usize {
    query.int(name).filter(|limit| *limit > 0).map_or(usize::MAX, |limit| limit as usize)
}

/// An attribute of the query, to evaluate within other ads.
pub(crate) fn expression(query: &Ad, name: &str) -> Option<Expr> {
    Expr::parse(query.attribute(name)?.text()).ok()
}
