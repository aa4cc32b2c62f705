//! Counts and lists as messages word them.

/// The most names that a message lists.
pub(crate) const MAX_NAMES: usize = 10;

/// Gives `1 job` or `2 jobs`.
pub fn count_of_jobs(count: u64) -> String {
    format!("{count} job{}", if count == 1 { "" } else { "s" })
}

/// Gives the first names with commas between them, and then how many more there are.
pub(crate) fn list_of_names<'a>(names: impl ExactSizeIterator<Item = &'a str>) -> String {
    let more = names.len().saturating_sub(MAX_NAMES);
    let first = names.take(MAX_NAMES).collect::<Vec<_>>().join(", ");
    if more == 0 { first } else { format!("{first} and {more} more") }
}
