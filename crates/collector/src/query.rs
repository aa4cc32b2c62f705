//! What a query ad asks for.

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
    /// Whether it asks for the slots' private ads rather than the slots.
    pub(crate) private: bool,
    pub(crate) filter: QueryFilter,
}

/// Cheap to clone, so that asking for many types costs no more than asking for one.
#[derive(Clone)]
pub(crate) struct QueryFilter {
    pub(crate) constraint: Option<Arc<Expr>>,
    pub(crate) prefilter: Arc<StringPrefilter>,
    pub(crate) skip_absent: bool,
    pub(crate) columns: Arc<QueryProjection>,
    pub(crate) limit: usize,
}

pub(crate) enum QueryProjection {
    Fixed(Projection),
    /// The query's attribute of this name gives the projection, ad by ad.
    Computed(Name),
}

/// `kind` is the command's own, if it has one. The error says what is wrong with the query.
pub(crate) fn plan(
    command: Command,
    kind: Option<AdKind>,
    query: &Ad,
    collector: &Collector,
    hide_absent: bool,
) -> Result<Vec<QueryPart>, &'static str> {
    let target = query.string("TargetType").unwrap_or_default();
    let general = QueryFilter::everything(hide_absent).amended(query, "", hide_absent);
    let part = |kind: AdKind, private, filter| QueryPart { ads: collector.snapshot(&kind), kind, private, filter };
    let kinds = match (command, kind) {
        (Command::QUERY_STARTD_PVT_ADS, _) => return Ok(vec![part(AdKind::Slot, true, general)]),
        (Command::QUERY_MULTIPLE_ADS | Command::QUERY_MULTIPLE_PVT_ADS, _) => {
            let mut seen = SipHashSet::default();
            let names = target.split([',', ' ']).filter(|name| !name.is_empty() && seen.insert(name.to_lowercase()));
            let names: Vec<_> = names.take(MAX_TYPES + 1).collect();
            if !(1..=MAX_TYPES).contains(&names.len()) {
                return Err("TargetType must list between 1 and 100 types");
            }
            let one = |name: &str| {
                let private = name.eq_ignore_ascii_case("MachinePrivate");
                if private && command != Command::QUERY_MULTIPLE_PVT_ADS {
                    return Err("private ads need the command for negotiators");
                }
                let filter = general.clone().amended(query, name, hide_absent);
                Ok(part(if private { AdKind::Slot } else { AdKind::named(name) }, private, filter))
            };
            return names.into_iter().map(one).collect();
        }
        (_, Some(AdKind::Slot)) if AdKind::named(&target) == AdKind::StartDaemon => vec![AdKind::StartDaemon],
        // A tool that looks for a startd may have been given its name or a slot's.
        (_, Some(AdKind::Slot)) if query.attribute("LocationQuery").is_some() => {
            vec![AdKind::StartDaemon, AdKind::Slot]
        }
        (_, Some(kind)) => vec![kind],
        (Command::QUERY_GENERIC_ADS, _) if target.is_empty() => return Err("TargetType must name a type"),
        (Command::QUERY_GENERIC_ADS, _) => vec![AdKind::Generic(Name::new(&target))],
        _ => {
            let mut kinds = collector.store.kinds();
            // A view has an ad of its own even when the store has none.
            kinds.extend((!kinds.contains(&AdKind::Collector)).then_some(AdKind::Collector));
            kinds
        }
    };
    Ok(kinds.into_iter().map(|kind| part(kind, false, general.clone())).collect())
}

impl QueryFilter {
    fn everything(skip_absent: bool) -> Self {
        Self {
            constraint: None,
            prefilter: Arc::default(),
            skip_absent,
            columns: Arc::new(QueryProjection::Fixed(Projection::default())),
            limit: usize::MAX,
        }
    }

    /// In a query for several types, attributes that begin with a type's name override the general ones.
    fn amended(mut self, query: &Ad, prefix: &str, hide_absent: bool) -> Self {
        if let Some(constraint) = expression(query, &format!("{prefix}Requirements")) {
            self.skip_absent = hide_absent;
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
