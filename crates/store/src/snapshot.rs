//! A frozen list of ads. It shares pages with the live table, which copies a page before it changes it.

use std::sync::Arc;

use crate::page::{AdPage, PAGE_SIZE, set_bits};
use crate::{AdRecord, StringPrefilter};

/// The ads of one kind at one moment. Taking it costs a pointer for every 64 ads.
#[derive(Clone, Default)]
pub struct AdSnapshot {
    pub(crate) pages: Vec<Arc<AdPage>>,
}

impl FromIterator<Arc<AdRecord>> for AdSnapshot {
    fn from_iter<I: IntoIterator<Item = Arc<AdRecord>>>(records: I) -> Self {
        let mut records = records.into_iter().fuse().peekable();
        let mut pages = Vec::new();
        while records.peek().is_some() {
            pages.push(Arc::new(AdPage::new(std::array::from_fn(|_| records.next()))));
        }
        Self { pages }
    }
}

impl AdSnapshot {
    pub fn iter(&self) -> impl Iterator<Item = &Arc<AdRecord>> {
        self.pages.iter().flat_map(|page| page.records().iter().flatten())
    }

    /// As [`AdSnapshot::iter`], but it prefetches each page's ads, which is quicker if every one is then read.
    pub fn read(&self) -> impl Iterator<Item = &Arc<AdRecord>> {
        self.pages.iter().inspect(|page| page.warm(u64::MAX)).flat_map(|page| page.records().iter().flatten())
    }

    /// The ads from position `from` on that pass the prefilter, each with the position to go on from.
    ///
    /// After each page there is also a step without an ad, so that a long scan can pause even while nothing passes.
    pub fn prefiltered_from<'a>(
        &'a self,
        from: usize,
        prefilter: &StringPrefilter,
    ) -> impl Iterator<Item = (usize, Option<&'a Arc<AdRecord>>)> {
        self.pages.iter().enumerate().skip(from / PAGE_SIZE).flat_map(move |(number, page)| {
            let start = number * PAGE_SIZE;
            let passed = prefilter.pass(page) & u64::MAX << from.saturating_sub(start);
            page.warm(passed);
            set_bits(passed)
                .map(move |at| (start + at + 1, page.records()[at].as_ref()))
                .chain([(start + PAGE_SIZE, None)])
        })
    }

    /// The old and the new record, for each position at which `older` and this snapshot differ.
    ///
    /// However often an ad changed in between, it appears once. A position may have passed to another key.
    pub fn changes_since<'a>(&'a self, older: &'a Self) -> impl Iterator<Item = [Option<&'a Arc<AdRecord>>; 2]> {
        let pages = (0..self.pages.len().max(older.pages.len())).map(|at| [older.pages.get(at), self.pages.get(at)]);
        pages
            .filter(|[old, new]| old.map(Arc::as_ptr) != new.map(Arc::as_ptr))
            .flat_map(|pages| (0..PAGE_SIZE).map(move |at| pages.map(|page| page?.records()[at].as_ref())))
            .filter(|[old, new]| old.map(Arc::as_ptr) != new.map(Arc::as_ptr))
    }
}
