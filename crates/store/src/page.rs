//! The unit in which snapshots share ads with the live table.

use std::sync::Arc;

use eyrie_classad::{Ad, Name};
use parking_lot::Mutex;

use crate::AdRecord;
use crate::sieve::Mark;

pub(crate) const PAGE: usize = 64;
/// A page keeps the marks of this many attributes, the latest that were asked for.
const MAX_COLUMNS: usize = 8;

/// In this order, so that taking a snapshot brings the way to the columns into the cache.
#[repr(C)]
pub(crate) struct Page {
    /// Filled in by queries, so that an update pays only for rubbing out its own marks.
    columns: Mutex<Vec<Column>>,
    records: [Option<Arc<AdRecord>>; PAGE],
}

#[derive(Clone)]
struct Column {
    name: Name,
    /// A bit for each place whose mark is yet to be read.
    stale: u64,
    marks: [Mark; PAGE],
}

impl Page {
    pub(crate) fn new(records: [Option<Arc<AdRecord>>; PAGE]) -> Self {
        Self { records, columns: Mutex::default() }
    }

    pub(crate) fn records(&self) -> &[Option<Arc<AdRecord>>; PAGE] {
        &self.records
    }

    pub(crate) fn replace(&mut self, at: usize, record: Option<Arc<AdRecord>>) -> Option<Arc<AdRecord>> {
        self.columns.get_mut().iter_mut().for_each(|column| column.stale |= 1 << at);
        std::mem::replace(&mut self.records[at], record)
    }

    /// Readies the ads in these places to be read.
    pub(crate) fn warm(&self, places: u64) {
        Ad::warm(ones(places).filter_map(|at| Some(&self.records[at].as_ref()?.ad)));
    }

    /// The mark of one attribute in each place.
    pub(crate) fn marks(&self, name: &Name) -> [Mark; PAGE] {
        let known = self.columns.lock().iter().find(|column| column.name == *name).map(|c| (c.stale, c.marks));
        let (stale, mut marks) = known.unwrap_or((u64::MAX, [Mark::NO_STRING; PAGE]));
        if stale == 0 {
            return marks;
        }
        self.warm(stale);
        for at in ones(stale) {
            marks[at] = self.records[at].as_ref().map_or(Mark::NO_STRING, |record| Mark::of(&record.ad, name));
        }
        let mut columns = self.columns.lock();
        columns.retain(|column| column.name != *name);
        columns.truncate(MAX_COLUMNS - 1);
        columns.reserve_exact(1);
        columns.insert(0, Column { name: name.clone(), stale: 0, marks });
        marks
    }
}

impl Clone for Page {
    fn clone(&self) -> Self {
        Self { records: self.records.clone(), columns: Mutex::new(self.columns.lock().clone()) }
    }
}

/// The positions of the bits that are set, lowest first.
pub(crate) fn ones(bits: u64) -> impl Iterator<Item = usize> + Clone {
    let rest = |bits: u64| Some(bits).filter(|bits| *bits != 0);
    std::iter::successors(rest(bits), move |bits| rest(bits & (bits - 1))).map(|bits| bits.trailing_zeros() as usize)
}
