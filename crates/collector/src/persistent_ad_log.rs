//! `COLLECTOR_PERSISTENT_AD_LOG`, in HTCondor's own journal format, so that either program can take over the other's.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use eyrie_classad::{Ad, Expr};
use eyrie_store::journal::{self, JournalContents, UnreadableJournal};
use eyrie_store::{AdRecord, AdSnapshot};

/// The file is rewritten once it has grown by this much, and by as much as it held.
const SLACK: u64 = 1 << 20;

pub(crate) struct PersistentAdLog {
    path: PathBuf,
    /// The file, open for appending, with its length when it was last rewritten. `None` asks for a rewrite.
    file: Option<(File, u64)>,
    /// The ads as the file knows them.
    saved: AdSnapshot,
}

/// Why `COLLECTOR_PERSISTENT_AD_LOG` cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum JournalError {
    #[error("cannot use COLLECTOR_PERSISTENT_AD_LOG {}: {cause}", .path.display())]
    Io { path: PathBuf, cause: io::Error },
    #[error("cannot read COLLECTOR_PERSISTENT_AD_LOG {}: {cause}; mend it, or move it away to start empty", .path.display())]
    Unreadable { path: PathBuf, cause: UnreadableJournal },
}

impl PersistentAdLog {
    /// Reads the file, and returns the ads that it holds as well. Nothing is written yet.
    pub(crate) fn open(path: &Path) -> Result<(Self, Vec<Ad>), JournalError> {
        let journal = Self { path: path.into(), file: None, saved: AdSnapshot::default() };
        let contents = match fs::metadata(path) {
            Ok(file) if file.is_file() => journal.read()?,
            Ok(_) => return Err(journal.failed(io::Error::other("it is not a plain file"))),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => JournalContents::default(),
            Err(cause) => return Err(journal.failed(cause)),
        };
        let mut ads: Vec<Ad> = Vec::new();
        for (key, entry) in contents.ads {
            let lines: Vec<_> = entry.fields.values().map(|field| format!("{} = {}", field.name, field.text)).collect();
            match Ad::from_lines(&lines, ads.last().as_slice()) {
                Ok((ad, _)) => ads.push(ad),
                Err(why) => tracing::warn!("{key} in COLLECTOR_PERSISTENT_AD_LOG was skipped: {why}"),
            }
        }
        Ok((journal, ads))
    }

    /// Brings the file up to date with those of `ads` that are to be kept.
    pub(crate) fn follow(&mut self, ads: AdSnapshot, keep: impl Fn(&AdRecord) -> bool) -> Result<(), JournalError> {
        let is_short = |(file, was): &(File, u64)| file.metadata().is_ok_and(|now| now.len() < 2 * was + SLACK);
        let written = match self.file.take().filter(is_short) {
            Some((file, was)) => self.append(&file, &ads, keep).map(|()| (file, was)),
            None => self.rewrite(&ads, keep),
        };
        self.file = Some(written.map_err(|cause| self.failed(cause))?);
        self.saved = ads;
        Ok(())
    }

    /// Writes the changes since the last save as one transaction.
    fn append(&self, mut file: &File, ads: &AdSnapshot, keep: impl Fn(&AdRecord) -> bool) -> io::Result<()> {
        let mut removals = Vec::new();
        let mut additions = Vec::new();
        for [old, new] in ads.changes_since(&self.saved) {
            if let Some(old) = old.filter(|old| keep(old)) {
                writeln!(removals, "102 {}", key(old))?;
            }
            if let Some(new) = new.filter(|new| keep(new)) {
                write_ad(&mut additions, new)?;
            }
        }
        if removals.is_empty() && additions.is_empty() {
            return Ok(());
        }
        file.write_all(&[b"105 \n", &removals[..], &additions, b"106 \n"].concat())?;
        file.sync_data()
    }

    fn rewrite(&self, ads: &AdSnapshot, keep: impl Fn(&AdRecord) -> bool) -> io::Result<(File, u64)> {
        let temporary = self.path.with_added_extension("tmp");
        // If a file is left over that cannot be removed, creating it fails with the reason.
        let _ = fs::remove_file(&temporary);
        let mut out = BufWriter::new(File::create_new(&temporary)?);
        writeln!(out, "107 1 CreationTimestamp {}", eyrie_host::now())?;
        for record in ads.iter().filter(|record| keep(record)) {
            write_ad(&mut out, record)?;
        }
        let file = out.into_inner()?;
        file.sync_data()?;
        fs::rename(temporary, &self.path)?;
        file.metadata().map(|written| (file, written.len()))
    }

    fn read(&self) -> Result<JournalContents, JournalError> {
        let file = BufReader::new(File::open(&self.path).map_err(|cause| self.failed(cause))?);
        journal::read(file, |_| true).map_err(|cause| JournalError::Unreadable { path: self.path.clone(), cause })
    }

    fn failed(&self, cause: io::Error) -> JournalError {
        JournalError::Io { path: self.path.clone(), cause }
    }
}

fn key(record: &AdRecord) -> String {
    format!("<{}>", record.key.replace(char::is_whitespace, ""))
}

fn write_ad(out: &mut impl Write, record: &AdRecord) -> io::Result<()> {
    let key = key(record);
    writeln!(out, "101 {key} Machine Job")?;
    for attribute in record.ad.iter().filter(|attribute| !attribute.name().as_str().contains(' ')) {
        // Printing anew drops comments, which a line break would have ended.
        let reprinted = attribute.text().contains('\n').then(|| attribute.expr()).flatten().map(Expr::to_string);
        let text = reprinted.as_deref().unwrap_or(attribute.text());
        writeln!(out, "103 {key} {} {}", attribute.name(), text.replace('\n', " "))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use eyrie_store::{AdKind, AdStore};

    use super::*;

    fn names(path: &Path) -> Vec<String> {
        PersistentAdLog::open(path).unwrap().1.iter().map(|ad| ad.string("Name").unwrap().into()).collect()
    }

    #[test]
    fn it_follows_the_kept_ads_and_ignores_an_unfinished_write() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("log");
        let store = AdStore::default();
        let mut journal = PersistentAdLog::open(&path).unwrap().0;
        for (name, away) in [("a", true), ("b", false), ("c", true), ("a", false)] {
            let (odd, _) = Ad::from_lines(&["Sum = 1 + // comment\n2", "Note = \"two\n102 <c>\""], &[]).unwrap();
            let ad = odd.edit().set("Name", name).set("Away", away).build();
            let record = AdRecord {
                key: name.into(),
                ad,
                secrets: Default::default(),
                private: None,
                expires: 0,
                origin: Default::default(),
            };
            store.put(&AdKind::Slot, record).unwrap();
            journal.follow(store.snapshot(&AdKind::Slot), |record| record.ad.boolean("Away") == Some(true)).unwrap();
        }
        assert_eq!(names(&path), ["c"]);
        journal.file.unwrap().0.write_all(b"105 \n102 <c>\n101 <d").unwrap();
        assert_eq!(names(&path), ["c"]);
    }

    #[test]
    fn a_damaged_file_is_named_with_its_line_and_left_alone() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "101 <a> Machine Job\r\nnonsense\n").unwrap();
        assert!(PersistentAdLog::open(file.path()).err().unwrap().to_string().contains("damaged at line 2"));
    }
}
