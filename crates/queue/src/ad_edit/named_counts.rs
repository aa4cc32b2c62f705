//! Attributes that are nested ads of integers, such as `NumHoldsByReason` and `TransferInputStats`.

use std::collections::BTreeMap;

use eyrie_classad::{Ad, AdBuilder};
use eyrie_job::is_identifier;

#[derive(Default)]
pub(super) struct NamedCounts(pub(super) BTreeMap<String, i64>);

impl NamedCounts {
    /// More names than this would be made up by the job's user or by a worker.
    const MAX_NAMES: usize = 200;

    pub(super) fn read(job: &Ad, name: &str) -> Self {
        let mut counts = Self::default();
        for (name, value) in job.attribute(name).and_then(|table| table.expr()?.as_record()).unwrap_or_default() {
            if let Some(count) = value.as_literal().and_then(|value| value.as_int()) {
                counts.add(name.as_str(), count);
            }
        }
        counts
    }

    pub(super) fn add(&mut self, name: &str, more: i64) {
        if let Some(count) = self.0.get_mut(name) {
            *count = count.saturating_add(more);
        } else if self.0.len() < Self::MAX_NAMES && name.len() <= 64 && is_identifier(name) {
            self.0.insert(name.into(), more);
        }
    }

    pub(super) fn write(&self, ad: &mut AdBuilder, name: &str) {
        let fields = Vec::from_iter(self.0.iter().map(|(name, count)| format!("{name} = {count}")));
        ad.set_text(name, &format!("[ {} ]", fields.join("; ")));
    }
}
