//! The worker's side of a job's transfers. What comes from a URL or goes to one is left to the caller.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use eyrie_classad::{Ad, Value, path_from_text, text_from_os};
use eyrie_host::hash::SipHashMap;
use eyrie_job::attr;
use eyrie_wire::Stream;
use parking_lot::Mutex;
use rustix::io::Errno;

use crate::command::WORK_FOLDER;
use crate::destination::ReceivePurpose;
use crate::file_stamp::FileStamp;
use crate::framing::TransferPiece;
use crate::go_ahead::GoAhead;
use crate::job_files::{JobFiles, STREAMS};
use crate::limits::MAX_ITEMS;
use crate::listing::{FileListing, ListedItem, ListingSide, OutsideOutput, is_starters_file, name_for_owner};
use crate::outcome::{
    RECEIVE_FAILED, SEND_FAILED, SandboxKind, TransferError, TransferFailure, TransferTotals, one_line,
};
use crate::owner::{FileOwner, OwnerRights};
use crate::reader::DiskSource;
use crate::receiver::{self, PieceSink, ReceiveLimits, TransferEnding};
use crate::remaps::Remaps;
use crate::writer::DiskSink;
use crate::{file_name, report, sender, stats};

/// The most bytes of all of a job's URLs.
const MAX_URLS: usize = 64 << 20;
/// The most bytes of `SpooledOutputFiles`, which stays in the job's ad.
const MAX_TOP_NAMES: usize = 32 << 10;

/// One job's files on the execution point: the scratch folder that it runs in.
#[derive(Clone)]
pub struct ExecuteSandbox {
    job: JobFiles,
    folder: PathBuf,
    owner: FileOwner,

    url_stats: Arc<Mutex<UrlStats>>,
}

/// The files and bytes that plugins have moved, by protocol.
#[derive(Default)]
struct UrlStats {
    inputs: BTreeMap<String, i64>,
    outputs: BTreeMap<String, i64>,
}

/// A file that a plugin is to move from or to a URL. The URL may hold a secret, so this cannot be printed.
#[derive(Clone)]
pub struct TransferUrl {
    pub url: String,
    pub file: PathBuf,
}

/// What was at the top of the folder when the job began; for a command, all that was in its work folder.
#[derive(Default)]
pub struct FileCatalog(SipHashMap<PathBuf, FileStamp>);

/// Why outputs are sent, which decides which are.
#[derive(Clone, Copy, PartialEq)]
pub enum OutputOccasion {
    Exit,
    /// The job wants its outputs only if it succeeds, and has not.
    Failure,
    Eviction,
    /// The job was evicted, and wants what it has made so far as its final outputs.
    FinalEviction,
    /// The job is a command that was stopped, and wants only its standard output and error.
    Streams,
}

/// The outputs that one transfer is to send.
pub struct OutputSet {
    listing: FileListing,
    is_final: bool,
    /// The outputs that plugins must store before the rest is sent.
    pub urls: Vec<TransferUrl>,
    /// Outputs outside the scratch folder. They are left out, unless they are copied and the outputs are listed again.
    pub outside_outputs: Vec<OutsideOutput>,
}

impl OutputSet {
    /// Makes the transfer fail, once the other outputs have been sent.
    pub fn fail(&mut self, detail: String) {
        self.listing.deferred_error.get_or_insert(TransferError::new(SEND_FAILED, 0, detail));
    }

    /// `SpooledOutputFiles`: the files and folders at the top of what goes to the schedd, but for the job's two streams.
    ///
    /// `None` if such a list cannot hold them. A schedd then goes by the files' dates.
    pub fn top_names(&self, streams: &[Option<String>]) -> Option<String> {
        let names = self.listing.items.keys().filter(|name| name.iter().count() == 1).map(text_from_os);
        let mut names = Vec::from_iter(names.filter(|name| !streams.iter().flatten().any(|stream| stream == name)));
        names.sort_unstable();
        let fit = names
            .iter()
            .all(|name| name.trim() == name && !name.contains(|letter: char| letter == ',' || letter.is_control()));
        Some(names.join(",")).filter(|list| fit && list.len() <= MAX_TOP_NAMES)
    }
}

impl ExecuteSandbox {
    /// `folder` must have no link in its path.
    pub fn new(job: &Ad, folder: &Path, rights: Arc<dyn OwnerRights>) -> Self {
        let job = JobFiles::new(job.edit().set(attr::IWD, &*text_from_os(folder)).build(), PathBuf::new());
        // Many jobs of one owner may run here, on a disk that is the worker's own. So each job has its own threads.
        let owner = FileOwner { name: folder.to_string_lossy().into(), rights };
        Self { job, folder: folder.into(), owner, url_stats: Arc::default() }
    }

    /// Whether it is a job of `eyrie submit -- COMMAND`, and its schedd knows that.
    pub fn is_command(&self) -> bool {
        self.job.is_command()
            && self.job.ad.string(attr::WHEN_TO_TRANSFER_OUTPUT).as_deref() == Some("ON_EXIT_OR_EVICT")
    }

    /// The names of the files for the job's standard output and error; `None` for one that is thrown away.
    pub fn streams(&self) -> [Option<String>; 2] {
        let [out, err] = STREAMS.map(|(renamed, attribute)| {
            let is_renamed = self.job.ad.boolean(&format!("Stream{attribute}")).is_some();
            self.job
                .file_attribute(attribute)
                .map(|path| if is_renamed { renamed } else { file_name::base(&path) }.to_owned())
        });
        if self.job.file_attribute(attr::OUT) == self.job.file_attribute(attr::ERR) {
            [out.clone(), out]
        } else {
            [out, err]
        }
    }

    /// Follows `FILETRANS_UPLOAD` and the transfer key. Gives what is still to be fetched.
    pub async fn receive_inputs(&self, stream: &mut Stream) -> Result<Vec<TransferUrl>, TransferFailure> {
        let disk = DiskSink::new(&self.job, &self.owner, ReceivePurpose::Inputs);
        let remaps = Remaps::parse(&self.job.ad.string(attr::TRANSFER_INPUT_REMAPS).unwrap_or_default());
        let mut sink = InputSink { disk, folder: &self.folder, remaps, urls: Ok(Vec::new()), url_bytes: 0 };
        let limits = ReceiveLimits { accepts_proxy: true, ..ReceiveLimits::default() };
        let mut moved = TransferTotals::default();
        let received = receiver::receive(stream, GoAhead::without_queue(), limits, &mut sink, &mut moved).await;
        received.and(sink.urls).map_err(|error| failure_on_worker(error, SandboxKind::Input, moved))
    }

    /// Counts files that have been moved from or to URLs, for the job's transfer statistics.
    pub async fn count_urls(&self, urls: &[TransferUrl], are_inputs: bool) {
        let urls = urls.to_vec();
        let url_stats = self.url_stats.clone();
        let count = move || {
            for TransferUrl { url, file } in urls {
                let scheme = url.split("://").next().and_then(|scheme| scheme.rsplit('+').next()).unwrap_or_default();
                let size = fs::symlink_metadata(file).map_or(0, |file| file.len() as i64);
                let UrlStats { inputs, outputs } = &mut *url_stats.lock();
                let numbers = if are_inputs { inputs } else { outputs };
                for (kind, number) in [("FilesCount", 1), ("SizeBytes", size)] {
                    let sum = numbers.entry(format!("{}{kind}", scheme.to_ascii_uppercase())).or_default();
                    *sum = sum.saturating_add(number);
                }
            }
        };
        // No job fails for its statistics.
        let _ = self.owner.act(count).await;
    }

    /// Notes the files that are there before the job runs. This blocks, and needs the owner's rights.
    pub fn catalog(&self) -> FileCatalog {
        if self.is_command() {
            let mut listing = self.listing();
            // What cannot be listed now counts as new at the end.
            let _ = listing.add(self.folder.join(WORK_FOLDER), WORK_FOLDER.into());
            let stamp =
                |(name, item)| if let ListedItem::File { stamp, .. } = item { Some((name, stamp)) } else { None };
            return FileCatalog(listing.items.into_iter().filter_map(stamp).collect());
        }
        let mut files =
            SipHashMap::from_iter(self.top_entries().map(|(name, metadata)| (name, FileStamp::of(&metadata))));
        // What an earlier run saved is output still. HTCondor 25's shadow names it only in `SpooledOutputFiles`.
        let saves_at_eviction = self
            .job
            .ad
            .string(attr::WHEN_TO_TRANSFER_OUTPUT)
            .is_some_and(|when| when.eq_ignore_ascii_case("ON_EXIT_OR_EVICT"));
        let spooled = || self.job.list_attribute("SpooledOutputFiles").filter(|_| saves_at_eviction);
        for name in self.job.list_attribute("TransferIntermediate").or_else(spooled).unwrap_or_default() {
            files.remove(&path_from_text(&name));
        }
        FileCatalog(files)
    }

    /// What cannot be listed is reported at the end of the transfer, so that the rest still arrives.
    pub async fn list_outputs(&self, catalog: &Arc<FileCatalog>, occasion: OutputOccasion) -> OutputSet {
        let sandbox = self.clone();
        let catalog = catalog.clone();
        let listed = self.owner.act(move || sandbox.list(&catalog, occasion)).await;
        let (mut listing, mut urls) = listed.unwrap_or_else(|error| {
            let mut none = self.listing();
            none.deferred_error = Some(error);
            (none, Vec::new())
        });
        let is_final = !matches!(occasion, OutputOccasion::Eviction | OutputOccasion::Streams);
        if is_final {
            urls.extend(self.take_urls(&mut listing));
        }
        // A command's link to shared data should not come back as a copy of the data.
        let borrowed = if self.is_command() { Vec::new() } else { std::mem::take(&mut listing.outside_outputs) };
        OutputSet { listing, is_final, urls, outside_outputs: borrowed }
    }

    /// Follows `FILETRANS_DOWNLOAD` and the transfer key.
    pub async fn send_outputs(
        &self,
        stream: &mut Stream,
        outputs: OutputSet,
    ) -> Result<TransferTotals, TransferFailure> {
        let OutputSet { listing, is_final, .. } = outputs;
        let mut moved = TransferTotals::default();
        let allowed = self.job.check_encryption(stream, &[attr::ENCRYPT_OUTPUT_FILES]);
        let mut files = DiskSource::list(&self.owner, None, move || allowed.map(|()| listing)).await;
        files.remarks = self.remarks(&files.notes);
        match sender::send(stream, GoAhead::without_queue(), is_final, &mut files, &mut moved).await {
            Ok(()) => Ok(moved),
            Err(error) => Err(failure_on_worker(error, SandboxKind::Output, moved)),
        }
    }

    fn remarks(&self, notes: &[String]) -> Ad {
        let mut remarks = Ad::builder();
        if !notes.is_empty() {
            remarks.set(report::NOTES, Value::from_iter(notes.iter().map(|note| one_line(note).into())));
        }
        let url_stats = self.url_stats.lock();
        for (attribute, numbers) in [(report::INPUT_STATS, &url_stats.inputs), (stats::STATS, &url_stats.outputs)] {
            if !numbers.is_empty() {
                remarks.set_text(attribute, &stats::record(numbers));
            }
        }
        remarks.build()
    }

    fn listing(&self) -> FileListing {
        FileListing::new(ListingSide::Worker { scratch: self.folder.clone() })
    }

    /// Gives also the listed files that a remap leads to URLs. Their plugins judge them, even if they are missing.
    fn list(&self, catalog: &FileCatalog, occasion: OutputOccasion) -> (FileListing, Vec<TransferUrl>) {
        let job = &self.job;
        let mut listing = self.listing();
        listing.notes_every_link = self.is_command();
        let listed = match occasion {
            OutputOccasion::Failure => job.list_attribute("FailureFiles").or(Some(Vec::new())),
            OutputOccasion::Streams => Some(Vec::new()),
            OutputOccasion::Exit | OutputOccasion::Eviction | OutputOccasion::FinalEviction => {
                job.list_attribute(attr::TRANSFER_OUTPUT)
            }
        };

        let core = (occasion == OutputOccasion::Exit).then(|| format!("core.{}", job.id()));
        let unlisted = self.streams().into_iter().flatten().chain(core.filter(|_| !self.is_command()));
        let unlisted = unlisted.filter(|name| self.folder.join(path_from_text(name)).exists());
        let mut first_error = None;
        let mut urls = Vec::new();
        let remaps = (occasion == OutputOccasion::Exit && job.stores_outputs_at_urls()).then(|| job.remaps());
        for entry in unlisted.chain(listed.clone().unwrap_or_default()).filter(|entry| !file_name::is_url(entry)) {
            let file = self.folder.join(path_from_text(&entry));
            let url_of = |name: &str| remaps.as_ref()?.url_of(&path_from_text(name));
            let by_last_name = || url_of(file_name::base(&entry)).filter(|_| !file.exists());
            if let Some(url) = url_of(&entry).or_else(by_last_name).filter(|_| !file.is_dir()) {
                urls.push(TransferUrl { url, file });
                continue;
            }
            let added = listing.add_entry(&self.folder, &entry, job.preserves_paths());
            // A job that was cut short may not have made them all.
            first_error = first_error.or(added.err().filter(|_| occasion == OutputOccasion::Exit));
        }
        if listed.is_none() {
            let kept_back = [job.executable(), job.file_attribute(attr::X509_USER_PROXY)];
            let kept_back = kept_back.map(|path| path.map(|path| path_from_text(file_name::base(&path))));
            for (name, metadata) in self.top_entries() {
                let is_new = !catalog.0.get(&name).is_some_and(|old| old.has_contents_of(&FileStamp::of(&metadata)));
                if is_new && !kept_back.iter().flatten().any(|kept| *kept == name) {
                    first_error = first_error.or(listing.add_top_file(self.folder.join(&name), name, &metadata).err());
                }
            }
        }
        if self.is_command() && occasion == OutputOccasion::Exit {
            let removed = Vec::from_iter(catalog.0.keys().filter(|name| !listing.items.contains_key(*name)));
            for name in removed {
                listing.note(format!("{} is still there: the job removed only its own copy", name_for_owner(name)));
            }
            listing.items.retain(
                |name, item| !matches!(item, ListedItem::File { stamp, .. } if catalog.0.get(name) == Some(stamp)),
            );
        }
        listing.deferred_error = first_error.or(listing.deferred_error.take());
        (listing, urls)
    }

    /// What is at the top of the scratch folder: at most one more than may be sent, so that a listing of too many fails.
    /// Links are not followed.
    fn top_entries(&self) -> impl Iterator<Item = (PathBuf, fs::Metadata)> {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten().take(MAX_ITEMS as usize + 1);
        let entries = entries.filter(|entry| !is_starters_file(&entry.file_name()));
        entries.filter_map(|entry| Some((entry.file_name().into(), entry.metadata().ok()?)))
    }

    fn take_urls(&self, listing: &mut FileListing) -> Vec<TransferUrl> {
        let job = &self.job;
        if !job.stores_outputs_at_urls() {
            return Vec::new();
        }
        let mut urls = Vec::new();
        let remaps = job.remaps();
        let destination =
            job.file_attribute(attr::OUTPUT_DESTINATION).filter(|destination| file_name::is_url(destination));
        listing.items.retain(|sent, item| {
            let stream = STREAMS.iter().find(|(renamed, _)| sent == Path::new(renamed));
            let original = stream.and_then(|(_, attribute)| job.file_attribute(attribute));
            let name = original.map_or_else(|| sent.clone(), |path| path_from_text(file_name::base(&path)));
            let url = match remaps.find(&name).ok().flatten().filter(|(to, _)| file_name::is_url(to)) {
                Some((url, rest)) if rest.as_os_str().is_empty() => Some(url),
                Some((url, rest)) => Some(url_within(&url, rest)),
                None => destination.as_ref().map(|url| url_within(url, &name)),
            };
            // A folder at a URL is only part of its files' names.
            if let (Some(url), ListedItem::File { path, .. }) = (&url, item) {
                urls.push(TransferUrl { url: url.clone(), file: path.clone() });
            }
            url.is_none()
        });
        urls
    }
}

/// The URL of a file in the folder at `url`. Only the web's schemes have queries and escapes.
fn url_within(url: &str, name: &Path) -> String {
    let scheme = url.split("://").next().and_then(|scheme| scheme.rsplit('+').next()).unwrap_or_default();
    if !["http", "https", "dav", "davs"].iter().any(|web| scheme.eq_ignore_ascii_case(web)) {
        return format!("{}/{}", url.trim_end_matches('/'), text_from_os(name));
    }
    let (folder, query) = url.split_at(url.find('?').unwrap_or(url.len()));
    let name =
        file_name::percent_encoded(name, |byte| byte.is_ascii_alphanumeric() || b"/-._~!$&'()*+,;=:@".contains(&byte));
    format!("{}/{name}{query}", folder.trim_end_matches('/'))
}

pub(crate) fn failure_on_worker(error: TransferError, kind: SandboxKind, moved: TransferTotals) -> TransferFailure {
    let place = if error.is_at_peer { "the access point" } else { "the execution point" };
    error.into_failure(kind, place, moved)
}

/// Writes the input files to the scratch folder, and sets the URLs aside for the plugins.
struct InputSink<'a> {
    disk: DiskSink,
    folder: &'a Path,
    /// The names that the remaps give are confined like any others.
    remaps: Remaps,
    urls: Result<Vec<TransferUrl>, TransferError>,
    url_bytes: usize,
}

impl InputSink<'_> {
    fn without_urls(&mut self, mut pieces: Vec<TransferPiece>) -> Vec<TransferPiece> {
        for piece in &mut pieces {
            if let TransferPiece::File { name, .. }
            | TransferPiece::Folder { name, .. }
            | TransferPiece::Url { name, .. } = piece
                && let Ok(Some((path, rest))) = self.remaps.find(name)
            {
                *name = path_from_text(&path).join(rest);
            }
        }
        pieces.retain(|piece| {
            let TransferPiece::Url { name, url } = piece else { return true };
            self.url_bytes += url.len();
            let refusal = |why: String| {
                Err(TransferError::errno(RECEIVE_FAILED, Errno::PERM, format!("refused to fetch {name:?}: {why}")))
            };
            match (file_name::confine(name), &mut self.urls) {
                (Err(why), _) => self.urls = refusal(why.to_string()),
                _ if self.url_bytes > MAX_URLS => {
                    self.urls = refusal(format!("the URLs come to over {} MiB", MAX_URLS >> 20))
                }
                (Ok(name), Ok(urls)) => urls.push(TransferUrl { url: url.clone(), file: self.folder.join(name) }),
                (Ok(_), Err(_)) => {}
            }
            false
        });
        pieces
    }
}

impl PieceSink for InputSink<'_> {
    fn begin(&mut self, _: bool) {}

    async fn take(&mut self, pieces: Vec<TransferPiece>) {
        let pieces = self.without_urls(pieces);
        self.disk.take(pieces).await;
    }

    async fn finish(&mut self, pieces: Vec<TransferPiece>, ending: TransferEnding) -> Result<(), TransferError> {
        let pieces = self.without_urls(pieces);
        self.disk.finish(pieces, ending).await.map_err(TransferError::blaming_scratch_disk)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_escaped_and_goes_before_the_query() {
        let name = Path::new("a b/c#1?%");
        assert_eq!(url_within("https://host/d/?key=1", name), "https://host/d/a%20b/c%231%3F%25?key=1");
        assert_eq!(url_within("file:///d/", name), "file:///d/a b/c#1?%");
    }
}
