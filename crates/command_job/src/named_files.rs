//! The files that a command's words name.
//!
//! A word may be a path, have one after `=`, or hold several, as the script of `sh -c` does. Whatever exists here under
//! such a name is an input. A path that does not exist, in a folder that does, may be an output and needs that folder.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use eyrie_classad::{path_from_text, text_from_os};
use nix::unistd::{AccessFlags, access, geteuid};

use crate::script::ROOT_MARK;

/// The most that is sent without `--transfer`.
pub(crate) const MAX_BYTES: u64 = 4 << 30;
pub(crate) const MAX_FILES: u64 = 20_000;
/// Every worker has these, and what is in them is its own.
const SYSTEM_FOLDERS: [&str; 12] =
    ["/bin", "/sbin", "/lib", "/lib64", "/usr", "/etc", "/dev", "/proc", "/sys", "/run", "/nix", "/cvmfs"];
const SEPARATORS: &str = ";|&<>(){}'\"`=,@";
const STICKY: u32 = 0o1000;

/// What the words of one job name, by absolute paths.
#[derive(Default)]
pub(crate) struct NamedFiles {
    pub(crate) inputs: BTreeSet<PathBuf>,
    pub(crate) outputs: BTreeSet<PathBuf>,
    /// These exist here, but are not the user's own, so the worker must have them too.
    pub(crate) foreign: BTreeSet<PathBuf>,
    /// Whether a script reaches one of them through `~` or `$HOME`.
    pub(crate) uses_home: bool,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct InputSize {
    pub(crate) bytes: u64,
    files: u64,
}

/// Finds and measures the files that words name. It remembers sizes from one job to the next.
pub(crate) struct NamedFileFinder {
    pub(crate) home: Option<PathBuf>,
    sizes: HashMap<PathBuf, InputSize>,
}

impl NamedFileFinder {
    pub(crate) fn new() -> Self {
        Self { home: std::env::home_dir().and_then(|home| home.canonicalize().ok()), sizes: HashMap::new() }
    }

    /// Adds what `word` names. Gives the word with [`ROOT_MARK`] before each absolute path that a worker gets a copy of.
    pub(crate) fn read_word(&self, word: &str, is_script: bool, folder: &Path, named: &mut NamedFiles) -> String {
        let mut marks = BTreeSet::new();
        let is_one_path = folder.join(path_from_text(word)).exists();
        for piece in if is_one_path { vec![word] } else { pieces(word) } {
            let has_pattern = is_script && piece.contains(['*', '?', '[']) && (piece != "*" || !word.contains("(("));
            let mut is_copied = self.add(&path_from_text(piece), folder, named);
            for path in has_pattern.then(|| matches(piece, folder)).into_iter().flatten() {
                is_copied |= self.add(path.strip_prefix(folder).unwrap_or(&path), folder, named);
            }
            if is_copied && piece.starts_with('/') {
                marks.insert(piece.as_ptr().addr() - word.as_ptr().addr());
            }
        }
        if let Some(home) = self.home.as_ref().filter(|_| is_script) {
            let script = word.replace("${HOME}", "$HOME").replace("\"$HOME\"", "$HOME");
            for piece in pieces(&script) {
                if let Some(rest) = piece.strip_prefix("~/").or(piece.strip_prefix("$HOME/")) {
                    named.uses_home |= self.add(&home.join(path_from_text(rest)), folder, named);
                    for path in rest.contains(['*', '?', '[']).then(|| matches(rest, home)).into_iter().flatten() {
                        named.uses_home |= self.add(&path, folder, named);
                    }
                }
            }
        }
        let mut marked = word.to_owned();
        for at in marks.into_iter().rev() {
            marked.insert_str(at, ROOT_MARK);
        }
        marked
    }

    /// Notes one path as an input or an output. Says whether a worker gets it, or the folder for it.
    fn add(&self, given: &Path, folder: &Path, named: &mut NamedFiles) -> bool {
        let path = normalized(&folder.join(given));
        let is_inside = path.starts_with(folder);
        if given.as_os_str().is_empty() || !is_inside && is_system(&path) {
            return false;
        }
        let is_near = is_inside || given.is_relative();
        if let Ok(found) = fs::metadata(folder.join(given)) {
            if !found.is_file() && !found.is_dir() || access(&path, AccessFlags::R_OK).is_err() {
                return false;
            }
            let is_sent = is_near || is_own(&found) && found.mode() & STICKY == 0;
            if is_sent {
                named.inputs.insert(path);
            } else {
                named.foreign.insert(path);
            }
            return is_sent;
        }
        let Some((above, found)) = path.ancestors().find_map(|above| Some((above, fs::metadata(above).ok()?))) else {
            return false;
        };
        let is_writable = is_near || above.parent().is_some() && (is_own(&found) || found.mode() & STICKY != 0);
        if found.is_dir() && is_writable && above != folder {
            named.outputs.insert(path.clone());
        }
        found.is_dir() && is_writable
    }

    /// The size of these paths, or `None` if it is too much to send unasked. So is the user's home, with its keys, and any folder above that.
    pub(crate) fn size<'a>(&mut self, paths: impl IntoIterator<Item = &'a PathBuf>) -> Option<InputSize> {
        let mut total = InputSize::default();
        for path in paths {
            if self.home.as_ref().is_some_and(|home| path.canonicalize().is_ok_and(|real| home.starts_with(real))) {
                return None;
            }
            let size = self.sizes.entry(path.clone()).or_insert_with(|| InputSize::of(path));
            total.bytes = total.bytes.saturating_add(size.bytes);
            total.files += size.files;
        }
        total.is_allowed().then_some(total)
    }
}

impl InputSize {
    /// Measures a file or a folder. It stops counting once there is too much.
    fn of(path: &Path) -> Self {
        let mut size = Self::default();
        let mut paths = vec![(path.to_owned(), true)];
        while let Some((path, follows_link)) = paths.pop().filter(|_| size.is_allowed()) {
            match fs::metadata(&path) {
                Ok(found) if found.is_file() => size.bytes = size.bytes.saturating_add(found.len()),
                Ok(found) if found.is_dir() && (follows_link || !leads_above_itself(&path)) => {
                    let entries = fs::read_dir(&path).into_iter().flatten().flatten().take(MAX_FILES as usize + 1);
                    let before = paths.len();
                    paths.extend(entries.map(|entry| (entry.path(), false)));
                    size.files += (paths.len() - before) as u64;
                }
                _ => {}
            }
        }
        size
    }

    fn is_allowed(&self) -> bool {
        self.bytes <= MAX_BYTES && self.files <= MAX_FILES
    }
}

fn leads_above_itself(path: &Path) -> bool {
    let real = |path: &Path| path.canonicalize().ok();
    path.is_symlink() && path.parent().and_then(real).zip(real(path)).is_some_and(|(above, to)| above.starts_with(to))
}

/// The parts of a word that could be paths.
fn pieces(word: &str) -> Vec<&str> {
    // A value of an option is one path, whatever is in it.
    let mut pieces = Vec::from_iter(word.split_once('=').map(|(_, value)| value));
    pieces.extend((!word.contains(char::is_whitespace) && !word.starts_with('-')).then_some(word));
    let is_short_option = word.starts_with('-') && !word.starts_with("--");
    pieces.extend(word.get(2..).filter(|value| is_short_option && value.contains(['.', '/'])));
    let quoted = ['\'', '"'].into_iter().flat_map(|quote| word.split(quote).skip(1).step_by(2));
    let parts = word.split(|letter: char| letter.is_whitespace() || SEPARATORS.contains(letter));
    // In a script, a lone dot or slash is more often punctuation than a folder.
    pieces.extend(quoted.chain(parts).filter(|part| part.contains(|letter| letter != '.' && letter != '/')));
    pieces.retain(|piece| !piece.starts_with("//") && !piece.contains("://"));
    pieces
}

fn matches(pattern: &str, folder: &Path) -> impl Iterator<Item = PathBuf> {
    let pattern = Path::new(&glob::Pattern::escape(&text_from_os(folder))).join(pattern.replace("**", "*"));
    let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    glob::glob_with(&pattern.to_string_lossy(), options).into_iter().flatten().flatten()
}

/// The path without `.` and `..`, as a worker that has no links will read it.
pub(crate) fn normalized(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in path.components() {
        match part {
            Component::ParentDir => {
                plain.pop();
            }
            part => plain.push(part),
        }
    }
    plain
}

pub(crate) fn is_system(path: &Path) -> bool {
    path.parent().is_none() || SYSTEM_FOLDERS.iter().any(|folder| path.starts_with(folder))
}

pub(crate) fn is_own(found: &Metadata) -> bool {
    found.uid() == geteuid().as_raw()
}

/// Whether it can be an entry of `TransferInput`.
pub(crate) fn fits_a_list(name: &str) -> bool {
    !name.is_empty()
        && name.trim() == name
        && !name.contains(|letter: char| letter.is_control() || ",\\\"".contains(letter))
        && !name.contains("$$")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_options_and_scripts_name_files() {
        let top = tempfile::tempdir().unwrap();
        let top = top.path().canonicalize().unwrap();
        let folder = top.join("here");
        fs::create_dir_all(folder.join("out")).unwrap();
        for name in ["here/a", "here/b c", "here/x.txt", "here/y.txt", "here/.hidden.txt", "beside"] {
            fs::write(top.join(name), "").unwrap();
        }
        let absolute = format!("--in={}/beside", top.display());
        let cases: [(&str, bool, &[&str], &[&str]); 9] = [
            ("a", false, &["here/a"], &[]),
            ("--in=b c", false, &["here/b c"], &[]),
            ("-Ix.txt", false, &["here/x.txt"], &[]),
            ("*.txt", false, &[], &[]),
            (
                ". ./a; cat 'b c' *.txt>out/sum",
                true,
                &["here/a", "here/b c", "here/x.txt", "here/y.txt"],
                &["here/out/sum"],
            ),
            ("echo $((2 * 3)) . /etc/passwd s/a/b/ new", true, &[], &[]),
            ("../beside", false, &["beside"], &[]),
            ("../made", false, &[], &["made"]),
            (&absolute, false, &["beside"], &[]),
        ];
        for (word, is_script, inputs, outputs) in cases {
            let mut named = NamedFiles::default();
            let marked = NamedFileFinder::new().read_word(word, is_script, &folder, &mut named);
            let paths = |names: &[&str]| BTreeSet::from_iter(names.iter().map(|name| top.join(name)));
            assert_eq!((named.inputs, named.outputs), (paths(inputs), paths(outputs)), "{word}");
            assert_eq!(
                marked,
                if word == absolute { word.replace('=', &format!("={ROOT_MARK}")) } else { word.into() }
            );
        }
    }
}
