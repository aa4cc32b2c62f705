//! The order in which rows are listed.

/// A sort key that puts `slot2` before `slot10`.
pub(super) fn natural_key(text: &str) -> Vec<(usize, Vec<u8>)> {
    let runs = text.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    runs.map(|run| (if run[0].is_ascii_digit() { run.len() } else { 0 }, run.to_vec())).collect()
}
