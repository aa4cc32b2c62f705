//! The collector's ads in memory. It does no I/O and reads no clock.
//!
//! An update makes a `record`, which the `store` puts into the `table` of its `kind`. A table keeps its records in
//! pages (`page`). A query takes a `snapshot`, which shares those pages; skips most ads with a `prefilter`; and sends a
//! `projection` of the rest, or their sums in `groups`.
//!
//! `origin` lets a tree of collectors share one store. [`journal`] reads the files in which HTCondor keeps ads.

mod groups;
pub mod journal;
mod kind;
mod origin;
mod page;
mod prefilter;
mod projection;
mod record;
mod snapshot;
mod store;
mod string_hash;
mod table;
#[cfg(test)]
mod tests;

pub use groups::{AdGroups, BadGroupBy, GROUP_BY, GroupSums, SLOT_STATES};
pub use kind::AdKind;
pub use origin::{CollectorOrigin, VisibleOrigins};
pub use prefilter::StringPrefilter;
pub use projection::Projection;
pub use record::{AdRecord, PrivateAd};
pub use snapshot::AdSnapshot;
pub use store::AdStore;
pub use table::{MAX_ADS, MAX_KINDS, StoreFull};
