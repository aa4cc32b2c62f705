//! A frozen list of ads. It shares pages with the live table, which copies a page before it changes it.

use std::sync::Arc;

use crate::Record;

pub(crate) const PAGE: usize = 64;

pub(crate) type Page = [Option<Arc<Record>>; PAGE];

/// Taking one costs a pointer for every 64 ads.
#[derive(Clone, Default)]
pub struct Snapshot {
    pub(crate) pages: Vec<Arc<Page>>,
}

impl FromIterator<Arc<Record>> for Snapshot {
    fn from_iter<I: IntoIterator<Item = Arc<Record>>>(records: I) -> Self {
        let (mut records, mut pages) = (records.into_iter().fuse().peekable(), Vec::new());
        while records.peek().is_some() {
            pages.push(Arc::new(std::array::from_fn(|_| records.next())));
        }
        Self { pages }
    }
}

impl Snapshot {
    pub fn iter(&self) -> impl Iterator<Item = &Arc<Record>> {
        self.pages.iter().flat_map(|page| page.iter().flatten())
    }

    /// The ads from a place on, each with the place after it, so that a long scan can pause.
    pub fn iter_from(&self, place: usize) -> impl Iterator<Item = (usize, &Arc<Record>)> {
        let places = self.pages.iter().skip(place / PAGE).flat_map(|page| page.iter()).skip(place % PAGE);
        (place + 1..).zip(places).filter_map(|(next, record)| Some((next, record.as_ref()?)))
    }

    /// The change feed: what `older` held and what this holds, for each place where they differ.
    ///
    /// However often an ad changed in between, it appears once. A place may have passed to another key.
    pub fn changes_since<'a>(&'a self, older: &'a Self) -> impl Iterator<Item = [Option<&'a Arc<Record>>; 2]> {
        let pages = (0..self.pages.len().max(older.pages.len())).map(|at| [older.pages.get(at), self.pages.get(at)]);
        pages
            .filter(|[old, new]| old.map(Arc::as_ptr) != new.map(Arc::as_ptr))
            .flat_map(|pages| (0..PAGE).map(move |at| pages.map(|page| page?[at].as_ref())))
            .filter(|[old, new]| old.map(Arc::as_ptr) != new.map(Arc::as_ptr))
    }
}
