//! The worker's side of a job's transfers. What comes from a URL or goes to one is left to the caller.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use eyrie_classad::Ad;
use eyrie_wire::Stream;
use rustix::io::Errno;

use crate::destination::{Purpose, STREAMS};
use crate::go_ahead::Gate;
use crate::job::Job;
use crate::limits::MAX_ITEMS;
use crate::line::Piece;
use crate::listing::{Item, Listing};
use crate::outcome::{Failure, Fault, INPUT, Moved, OUTPUT, RECEIVING, SENDING};
use crate::reader::Files;
use crate::receiver::{self, Expected, Sink};
use crate::remaps::Remaps;
use crate::rights::{self, Rights};
use crate::writer::Store;
use crate::{name, sender};

/// The bytes of all of a job's URLs.
const MAX_URLS: usize = 64 << 20;

/// The folder that a job runs in.
#[derive(Clone)]
pub struct Scratch {
    job: Job,
    folder: PathBuf,
    rights: Arc<dyn Rights>,
}

/// It may hold a secret, so it cannot be printed.
#[derive(Clone)]
pub struct Url {
    pub url: String,
    pub file: PathBuf,
}

/// What was at the top of the folder when the job began.
#[derive(Default)]
pub struct Catalog(HashMap<OsString, Stamp>);

/// An inode, a size and a time of change.
type Stamp = (u64, u64, i64, i64);

#[derive(Clone, Copy, PartialEq)]
pub enum Occasion {
    Exit,
    /// The job wants its outputs only if it succeeds, and has not.
    Failure,
    Eviction,
}

pub struct Outputs {
    listing: Listing,
    is_final: bool,
    /// To be stored before the rest is sent.
    pub urls: Vec<Url>,
}

impl Scratch {
    /// `folder` must have no link in its path. No output may lie outside it, since the `rights` may reach files that are
    /// hidden from the job itself.
    pub fn new(job: &Ad, folder: &Path, rights: Arc<dyn Rights>) -> Self {
        let ad = job.edit().set("Iwd", &*folder.to_string_lossy()).build();
        Self { job: Job { ad, spool: PathBuf::new() }, folder: folder.into(), rights }
    }

    /// The names of the files for the job's standard output and error; `None` for one that is thrown away.
    pub fn streams(&self) -> [Option<String>; 2] {
        let [out, err] = STREAMS.map(|(renamed, attribute)| {
            let is_renamed = self.job.ad.boolean(&format!("Stream{attribute}")).is_some();
            self.job.file(attribute).map(|path| if is_renamed { renamed } else { name::base(&path) }.to_owned())
        });
        if self.job.file("Out") == self.job.file("Err") { [out.clone(), out] } else { [out, err] }
    }

    /// Follows command 61000 and the transfer key. Gives what is still to be fetched.
    pub async fn receive_inputs(&self, stream: &mut Stream) -> Result<Vec<Url>, Failure> {
        let store = Store::new(&self.job, &self.rights, Purpose::Inputs);
        let mut inbox = Inbox { store, folder: &self.folder, urls: Ok(Vec::new()), weight: 0 };
        let (expected, mut moved) = (Expected { proxy: true, ..Expected::default() }, Moved::default());
        let received = receiver::receive(stream, Gate::open(), expected, &mut inbox, &mut moved).await;
        received.and(inbox.urls).map_err(|fault| failure(fault, INPUT, moved))
    }

    /// It blocks, and needs the rights.
    pub fn catalog(&self) -> Catalog {
        let mut files = HashMap::from_iter(self.top_files());
        // What an earlier run made is output still.
        self.job
            .list("TransferIntermediate")
            .iter()
            .flatten()
            .for_each(|name| _ = files.remove(name.as_ref() as &std::ffi::OsStr));
        Catalog(files)
    }

    /// What cannot be listed is reported at the end of the transfer, so that the rest still arrives.
    pub async fn list_outputs(&self, catalog: &Arc<Catalog>, occasion: Occasion) -> Outputs {
        let (this, catalog, is_final) = (self.clone(), catalog.clone(), occasion != Occasion::Eviction);
        let listed = rights::act(&self.rights, move || this.list(&catalog, occasion)).await;
        let mut listing = listed.unwrap_or_else(|fault| {
            let mut none = Listing::default();
            none.fault = Some(fault);
            none
        });
        let urls = if is_final { self.take_urls(&mut listing) } else { Vec::new() };
        Outputs { listing, is_final, urls }
    }

    /// Follows command 61001 and the transfer key.
    pub async fn send_outputs(&self, stream: &mut Stream, outputs: Outputs) -> Result<Moved, Failure> {
        let (Outputs { listing, is_final, .. }, mut moved) = (outputs, Moved::default());
        let mut files = Files::list(&self.rights, None, move || Ok(listing)).await;
        match sender::send(stream, Gate::open(), is_final, &mut files, &mut moved).await {
            Ok(()) => Ok(moved),
            Err(fault) => Err(failure(fault, OUTPUT, moved)),
        }
    }

    fn list(&self, catalog: &Catalog, occasion: Occasion) -> Listing {
        let (mut listing, mut faults, job) = (Listing::default(), Vec::new(), &self.job);
        let listed = match occasion {
            Occasion::Failure => job.list("FailureFiles").or(Some(Vec::new())),
            Occasion::Exit | Occasion::Eviction => job.list("TransferOutput"),
        };
        let streams = self.streams().into_iter().flatten().filter(|name| self.folder.join(name).exists());
        for entry in streams.chain(listed.clone().unwrap_or_default()).filter(|entry| !name::is_url(entry)) {
            let added = listing.add_entry(&self.folder, &entry, job.preserves_paths());
            // A job that was cut short may not have made them all.
            faults.extend(added.err().filter(|_| occasion == Occasion::Exit));
        }
        if listed.is_none() {
            let executable = job.executable().map(|path| OsString::from(name::base(&path)));
            let is_new = |(name, stamp): &(OsString, Stamp)| {
                catalog.0.get(name) != Some(stamp) && Some(name) != executable.as_ref()
            };
            for (name, _) in self.top_files().filter(is_new) {
                faults.extend(listing.add(self.folder.join(&name), name.into()).err());
            }
        }
        listing.is_resolved = true;
        listing.items.retain(|_, item| self.confine(item).map_err(|fault| faults.push(fault)).is_ok());
        listing.fault = faults.into_iter().next();
        listing
    }

    fn confine(&self, item: &mut Item) -> Result<(), Fault> {
        let Item::File { path, .. } = item else { return Ok(()) };
        let real = path.canonicalize().map_err(|error| Fault::reading(path, error))?;
        if !real.starts_with(&self.folder) {
            let detail = format!("{} leads out of the job's scratch folder", path.display());
            return Err(Fault::errno(SENDING, Errno::PERM, detail).advise("have the job copy the file there"));
        }
        *path = real;
        Ok(())
    }

    /// One more than may be sent, so that a listing of too many fails.
    fn top_files(&self) -> impl Iterator<Item = (OsString, Stamp)> {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten().take(MAX_ITEMS as usize + 1);
        entries.filter_map(|entry| {
            let file = fs::metadata(entry.path()).ok().filter(fs::Metadata::is_file)?;
            Some((entry.file_name(), (file.ino(), file.len(), file.mtime(), file.mtime_nsec())))
        })
    }

    fn take_urls(&self, listing: &mut Listing) -> Vec<Url> {
        let (job, mut urls) = (&self.job, Vec::new());
        let remaps = Remaps::parse(&job.ad.string("TransferOutputRemaps").unwrap_or_default());
        let destination = job.file("OutputDestination").filter(|destination| name::is_url(destination));
        listing.items.retain(|sent, item| {
            let stream = STREAMS.iter().find(|(renamed, _)| sent == Path::new(renamed));
            let original = stream.and_then(|(_, attribute)| job.file(attribute));
            let name = original.as_deref().map_or(sent.as_path(), |path| Path::new(name::base(path)));
            let url = match remaps.find(name).ok().flatten().filter(|(to, _)| name::is_url(to)) {
                Some((url, rest)) if rest.as_os_str().is_empty() => Some(url),
                Some((url, rest)) => Some(format!("{url}/{}", rest.display())),
                None => destination.as_ref().map(|url| format!("{}/{}", url.trim_end_matches('/'), name.display())),
            };
            if let (Some(url), Item::File { path, .. }) = (&url, item) {
                urls.push(Url { url: url.clone(), file: path.clone() });
            }
            url.is_none()
        });
        urls
    }
}

pub(crate) fn failure(fault: Fault, code: i64, moved: Moved) -> Failure {
    let place = if fault.at_peer { "the access point" } else { "the execution point" };
    fault.into_failure(code, place, moved)
}

/// Stores files, and notes URLs.
struct Inbox<'a> {
    store: Store,
    folder: &'a Path,
    urls: Result<Vec<Url>, Fault>,
    weight: usize,
}

impl Inbox<'_> {
    fn without_urls(&mut self, mut pieces: Vec<Piece>) -> Vec<Piece> {
        pieces.retain(|piece| {
            let Piece::Url { name, url } = piece else { return true };
            self.weight += url.len();
            let refusal =
                |why: String| Err(Fault::errno(RECEIVING, Errno::PERM, format!("refused to fetch {name:?}: {why}")));
            match (name::confined(name), &mut self.urls) {
                (Err(why), _) => self.urls = refusal(why.to_string()),
                _ if self.weight > MAX_URLS => {
                    self.urls = refusal(format!("the URLs come to over {} MiB", MAX_URLS >> 20))
                }
                (Ok(name), Ok(urls)) => urls.push(Url { url: url.clone(), file: self.folder.join(name) }),
                (Ok(_), Err(_)) => {}
            }
            false
        });
        pieces
    }
}

impl Sink for Inbox<'_> {
    fn begin(&mut self, _: bool) {}

    async fn take(&mut self, pieces: Vec<Piece>) {
        let pieces = self.without_urls(pieces);
        self.store.take(pieces).await;
    }

    async fn finish(&mut self, pieces: Vec<Piece>, whole: bool) -> Result<(), Fault> {
        let pieces = self.without_urls(pieces);
        self.store.finish(pieces, whole).await
    }
}
