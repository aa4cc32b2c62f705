//! What a query ad asks for.

use std::sync::Arc;

use eyrie_classad::{Ad, Expr, Name};
use eyrie_store::{Kind, Projection, Snapshot, Store};
use eyrie_wire::Command;

/// Far more than there are types worth asking for at once.
const MAX_TYPES: usize = 100;

/// The part of a query that concerns one kind of ad.
pub(crate) struct Part {
    pub(crate) kind: Kind,
    pub(crate) ads: Snapshot,
    /// Whether it asks for the slots' private ads rather than the slots.
    pub(crate) private: bool,
    pub(crate) wish: Arc<Wish>,
}

pub(crate) struct Wish {
    pub(crate) constraint: Option<Expr>,
    pub(crate) skip_absent: bool,
    pub(crate) columns: Columns,
    pub(crate) limit: usize,
}

pub(crate) enum Columns {
    Fixed(Projection),
    /// The query's attribute of this name gives the projection, ad by ad.
    Computed(Name),
}

/// `kind` is the command's own, if it has one. The error says what is wrong with the query.
pub(crate) fn plan(
    command: Command,
    kind: Option<Kind>,
    query: &Ad,
    store: &Store,
    hide_absent: bool,
) -> Result<Vec<Part>, &'static str> {
    let target = query.string("TargetType").unwrap_or_default();
    let general = Arc::new(Wish::read(query, "", hide_absent));
    let part = |kind: Kind, private, wish| Part { ads: store.snapshot(&kind), kind, private, wish };
    let kinds = match (command, kind) {
        (Command::QUERY_STARTD_PVT_ADS, _) => return Ok(vec![part(Kind::Slot, true, general)]),
        (Command::QUERY_MULTIPLE_ADS | Command::QUERY_MULTIPLE_PVT_ADS, _) => {
            let names: Vec<_> = target.split([',', ' ']).filter(|name| !name.is_empty()).collect();
            if !(1..=MAX_TYPES).contains(&names.len()) {
                return Err("TargetType must list between 1 and 100 types");
            }
            let one = |name: &str| {
                let private = name.eq_ignore_ascii_case("MachinePrivate");
                if private && command != Command::QUERY_MULTIPLE_PVT_ADS {
                    return Err("private ads need the command for negotiators");
                }
                let is_special = ["Requirements", "Projection", "LimitResults"]
                    .iter()
                    .any(|key| query.attribute(&format!("{name}{key}")).is_some());
                let wish = if is_special { Arc::new(Wish::read(query, name, hide_absent)) } else { general.clone() };
                Ok(part(if private { Kind::Slot } else { Kind::named(name) }, private, wish))
            };
            return names.into_iter().map(one).collect();
        }
        (_, Some(Kind::Slot)) if Kind::named(&target) == Kind::StartDaemon => vec![Kind::StartDaemon],
        // A tool that looks for a startd may have been given its name or a slot's.
        (_, Some(Kind::Slot)) if query.attribute("LocationQuery").is_some() => vec![Kind::StartDaemon, Kind::Slot],
        (_, Some(kind)) => vec![kind],
        (Command::QUERY_GENERIC_ADS, _) if target.is_empty() => return Err("TargetType must name a type"),
        (Command::QUERY_GENERIC_ADS, _) => vec![Kind::Generic(Name::new(&target))],
        _ => store.kinds(),
    };
    Ok(kinds.into_iter().map(|kind| part(kind, false, general.clone())).collect())
}

impl Wish {
    /// In a query for several types, attributes that begin with a type's name override the general ones.
    fn read(query: &Ad, prefix: &str, hide_absent: bool) -> Self {
        let name = |key: &str| {
            Some(format!("{prefix}{key}")).filter(|own| query.attribute(own).is_some()).unwrap_or(key.into())
        };
        let (constraint, projection) = (expression(query, &name("Requirements")), name("Projection"));
        let mut asks_for_absent = false;
        if let Some(constraint) = &constraint {
            constraint.references(&mut |_, name| asks_for_absent |= name.is("Absent"));
        }
        let columns = match query.string(&projection) {
            None if query.attribute(&projection).is_some() => Columns::Computed(Name::new(&projection)),
            list => Columns::Fixed(Projection::parse(&list.unwrap_or_default())),
        };
        Self {
            constraint,
            skip_absent: hide_absent && !asks_for_absent,
            columns,
            limit: limit(query, &name("LimitResults")),
        }
    }
}

pub(crate) fn limit(query: &Ad, name: &str) -> usize {
    query.int(name).filter(|limit| *limit > 0).map_or(usize::MAX, |limit| limit as usize)
}

/// An attribute of the query, to evaluate within other ads.
pub(crate) fn expression(query: &Ad, name: &str) -> Option<Expr> {
    Expr::parse(query.attribute(name)?.text()).ok()
}
