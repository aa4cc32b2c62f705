//! What is remembered from one job of a description to the next.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};

use eyrie_config::KnobOrigin;

const MAX_WARNINGS: usize = 20;
const MAX_FOLDERS: usize = 10_000;
/// The most files that are measured in one folder of input, at any depth. A job's disk usage is only a first guess.
const MAX_FILES_MEASURED: usize = 1_000_000;

#[derive(Default)]
pub(crate) struct SubmissionNotes {
    pub(crate) warnings: Vec<String>,
    /// The commands that were looked for, to suggest in place of a misspelt one.
    pub(crate) commands: BTreeSet<&'static str>,
    folder_sizes: HashMap<PathBuf, u64>,
}

impl SubmissionNotes {
    pub(crate) fn warn(&mut self, origin: &KnobOrigin, message: impl Display) {
        let warning = format!("{origin}: {message}");
        if self.warnings.len() < MAX_WARNINGS && !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }

    /// The size of a file or a whole folder, in KiB; 0 if there is none.
    pub(crate) fn size(&mut self, path: &Path) -> i64 {
        if self.folder_sizes.len() == MAX_FOLDERS {
            self.folder_sizes.clear();
        }
        let bytes = match fs::metadata(path) {
            Ok(found) if found.is_dir() => *self.folder_sizes.entry(path.into()).or_insert_with(|| folder_size(path)),
            found => found.map_or(0, |found| found.len()),
        };
        bytes.div_ceil(1024).cast_signed()
    }
}

/// Links are not followed, so there can be no loop.
fn folder_size(top: &Path) -> u64 {
    let mut folders = vec![top.to_owned()];
    let mut bytes = 0_u64;
    let mut seen = 0;
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten().take(MAX_FILES_MEASURED - seen) {
            seen += 1;
            match entry.metadata() {
                Ok(found) if found.is_dir() => folders.push(entry.path()),
                found => bytes = bytes.saturating_add(found.map_or(0, |found| found.len())),
            }
        }
    }
    bytes
}
