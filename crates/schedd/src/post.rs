//! Getting events into users' logs, each exactly once.
//!
//! A letter is saved with the change that it tells of, and struck off once it is written. One that a crash leaves in
//! doubt is looked for at the end of its log first. Each owner has a task, so a stuck disk delays only its users.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, bytes_from_text, path_from_text};
use eyrie_host::Instant;
use eyrie_host::hash::{HashMap, HashSet};
use eyrie_job::attr;
use eyrie_os_user::on_owner_thread;
use parking_lot::Mutex;
use rustix::fs::OFlags;
use rustix::io::Errno;
use tokio::sync::{Notify, oneshot};
use tokio::time::timeout_at;
use tracing::{error, warn};

use crate::Schedd;
use crate::event::{END, Event};
use crate::job::JobId;

/// A log that cannot be written is tried again after a tenth of the time that it has failed for, within these bounds.
const SOONEST_RETRY: Duration = Duration::from_secs(1);
const LATEST_RETRY: Duration = Duration::from_secs(60);
/// How far before the letter's own length it is looked for, since other programs may write to the log too.
const SLACK: u64 = 1 << 20;
/// The most that waits for one owner's logs while they cannot be written, and for how long.
const MAX_BACKLOG: usize = 256 << 20;
const LONGEST_FAULT: Duration = Duration::from_secs(7 * 86_400);
const MAX_PATH: usize = 4096;
/// How long a reply waits for its events to be written.
const PATIENCE: Duration = Duration::from_secs(5);

/// Whole events, for one log.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Letter {
    pub(crate) owner: String,
    pub(crate) path: String,
    pub(crate) text: String,
}

#[derive(Default)]
pub(crate) struct Post {
    /// Only owners whose task is running have one.
    boxes: Mutex<HashMap<String, Mailbox>>,
    pub(crate) delivered: Mutex<Vec<i64>>,
}

#[derive(Default)]
struct Mailbox {
    by_path: BTreeMap<String, Parcel>,
    waiters: Vec<oneshot::Sender<()>>,
    /// Wakes the owner's task while it waits to try a log again.
    has_news: Arc<Notify>,
    /// When the write began that is under way.
    writing_since: Option<Instant>,
}

#[derive(Default)]
struct Parcel {
    numbers: Vec<i64>,
    text: String,
    /// So much of the start of `text` may be in the log already.
    in_doubt: usize,
    failing_since: Option<Instant>,
}

/// One owner's events that wait for logs that cannot be written.
#[derive(Default)]
struct Backlog {
    /// Each with the time of its next try.
    by_path: HashMap<String, (Instant, Parcel)>,
    retries: BTreeSet<(Instant, String)>,
    bytes: usize,
}

impl Letter {
    /// For the job's own log, and for DAGMan's if that asks for this kind of event.
    pub(crate) fn all(id: JobId, job: &Ad, event: &Event) -> Vec<Self> {
        let log = |name| job.string(name).filter(|path| !path.is_empty() && path != "/dev/null");
        let is_listed = |mask: &str| mask.split(',').any(|number| number.trim().parse() == Ok(event.number()));
        let dagman = log(attr::DAGMAN_NODES_LOG)
            .filter(|_| job.string(attr::DAGMAN_NODES_MASK).is_none_or(|mask| is_listed(&mask)));
        let mut paths = Vec::from_iter(log(attr::USER_LOG).into_iter().chain(dagman));
        let owner = job.string(attr::OWNER).unwrap_or_default();
        let folder = job.string(attr::IWD).unwrap_or_default();
        paths.retain(|path| path.len() + folder.len() < 2 * MAX_PATH);
        paths.dedup();
        if paths.is_empty() {
            return Vec::new();
        }
        let text = event.text(id, job, eyrie_host::local_time().strftime("%Y-%m-%d %H:%M:%S"));
        let whole = |path: &str| Path::new("/").join(&*folder).join(path).to_string_lossy().into();
        paths.iter().map(|path| Self { owner: owner.to_string(), path: whole(path), text: text.clone() }).collect()
    }
}

impl Schedd {
    pub(crate) fn send_letters(self: &Arc<Self>, letters: Vec<(i64, Letter)>, is_in_doubt: bool) {
        let mut boxes = self.post.boxes.lock();
        for (number, Letter { owner, path, text }) in letters {
            let mailbox = boxes.entry(owner).or_insert_with_key(|owner| {
                self.daemon.spawn(self.clone().deliver(owner.clone()));
                Mailbox::default()
            });
            mailbox.by_path.entry(path).or_default().add(Parcel {
                numbers: vec![number],
                in_doubt: if is_in_doubt { text.len() } else { 0 },
                text,
                ..Parcel::default()
            });
            mailbox.has_news.notify_one();
        }
    }

    /// Waits a little for what has been sent to these owners to be written. It does not wait for a disk that has hung.
    pub(crate) async fn letters_written(&self, owners: impl IntoIterator<Item = String>) {
        let now = Instant::now();
        let wait = |owner| {
            let mut boxes = self.post.boxes.lock();
            let mailbox = boxes.get_mut(&owner)?;
            let deadline = Some(mailbox.writing_since.unwrap_or(now) + PATIENCE).filter(|deadline| *deadline > now)?;
            let (waiter, written) = oneshot::channel();
            mailbox.waiters.push(waiter);
            mailbox.has_news.notify_one();
            Some((deadline, written))
        };
        for (deadline, written) in Vec::from_iter(HashSet::from_iter(owners).into_iter().filter_map(wait)) {
            let _ = timeout_at(deadline, written).await;
        }
    }

    async fn deliver(self: Arc<Self>, owner: String) {
        let mut backlog = Backlog::default();
        loop {
            let (new, waiters, has_news) = {
                let mut boxes = self.post.boxes.lock();
                let Some(mailbox) = boxes.get_mut(&owner).filter(|it| !(it.by_path.is_empty() && backlog.is_empty()))
                else {
                    boxes.remove(&owner);
                    return;
                };
                mailbox.writing_since = Some(Instant::now());
                (std::mem::take(&mut mailbox.by_path), std::mem::take(&mut mailbox.waiters), mailbox.has_news.clone())
            };
            let due = backlog.take_due(new, Instant::now());
            let account = self.accounts.find(&owner).await;
            let sync = self.settings().sync_event_logs;
            let tried = on_owner_thread(&owner, move || {
                let write = |(path, mut parcel): (String, Parcel)| {
                    let account = account.as_ref().map_err(|why| io::Error::other(why.clone()));
                    let written =
                        account.and_then(|account| account.act(|| parcel.append_to(&path_from_text(&path), sync))?);
                    (path, parcel, written)
                };
                Vec::from_iter(due.into_iter().map(write))
            });
            for (path, parcel, written) in tried.await {
                let done = match written {
                    Ok(()) => Some(parcel),
                    Err(why) => backlog.keep(path, parcel, &why, Instant::now()),
                };
                self.post.delivered.lock().extend(done.into_iter().flat_map(|parcel| parcel.numbers));
            }
            // Dropping the waiters tells them.
            drop(waiters);
            self.post.boxes.lock().entry(owner.clone()).and_modify(|mailbox| mailbox.writing_since = None);
            if let Some((retry_at, _)) = backlog.retries.first() {
                let _ = timeout_at(*retry_at, has_news.notified()).await;
            }
        }
    }
}

impl Post {
    /// Those who have events that are not written yet.
    pub(crate) fn owners(&self) -> Vec<String> {
        self.boxes.lock().keys().cloned().collect()
    }
}

impl Backlog {
    fn is_empty(&self) -> bool {
        self.by_path.is_empty()
    }

    /// What is to be written now: each log that has new events, behind those that wait for it, and each whose time has come.
    fn take_due(&mut self, new: BTreeMap<String, Parcel>, now: Instant) -> Vec<(String, Parcel)> {
        let mut due = Vec::new();
        for (path, parcel) in new {
            let mut all = self.take(&path).unwrap_or_default();
            all.add(parcel);
            due.push((path, all));
        }
        while let Some((_, path)) = self.retries.first().filter(|(time, _)| *time <= now).cloned() {
            due.extend(self.take(&path).map(|parcel| (path, parcel)));
        }
        due
    }

    fn take(&mut self, path: &str) -> Option<Parcel> {
        let (retry_at, parcel) = self.by_path.remove(path)?;
        self.retries.remove(&(retry_at, path.into()));
        self.bytes -= parcel.text.len();
        Some(parcel)
    }

    /// Gives the parcel back if its events are given up.
    fn keep(&mut self, path: String, mut parcel: Parcel, why: &io::Error, now: Instant) -> Option<Parcel> {
        // A folder that is not mounted shows as missing or as forbidden, so nearly any fault may pass.
        let never_passes = why.kind() == ErrorKind::InvalidInput
            || Errno::from_io_error(why)
                .is_some_and(|it| [Errno::ISDIR, Errno::NAMETOOLONG, Errno::NXIO].contains(&it));
        let is_first = parcel.failing_since.is_none();
        let failed_for = now - *parcel.failing_since.get_or_insert(now);
        if never_passes || failed_for > LONGEST_FAULT || self.bytes + parcel.text.len() > MAX_BACKLOG {
            error!("cannot write to the event log {path:?}: {why}; those events are lost");
            return Some(parcel);
        }
        if is_first {
            warn!("cannot write to the event log {path:?}: {why}; its events wait");
        }
        let retry_at = now + (failed_for / 10).clamp(SOONEST_RETRY, LATEST_RETRY);
        self.bytes += parcel.text.len();
        self.retries.insert((retry_at, path.clone()));
        self.by_path.insert(path, (retry_at, parcel));
        None
    }
}

impl Parcel {
    fn add(&mut self, later: Self) {
        self.numbers.extend(later.numbers);
        if later.in_doubt > 0 {
            self.in_doubt = self.text.len() + later.in_doubt;
        }
        self.text += &later.text;
    }

    fn append_to(&mut self, path: &Path, sync: bool) -> io::Result<()> {
        eyrie_host::disk::before_write(path)?;
        let access = if self.in_doubt > 0 { OFlags::RDWR } else { OFlags::WRONLY };
        let mut log = crate::user_file::open(path, access | OFlags::APPEND | OFlags::CREATE)?;
        let found = log.metadata()?;
        if !found.is_file() {
            return Err(io::Error::new(ErrorKind::InvalidInput, "it is not a plain file"));
        }
        let (doubted, sure) = self.text.split_at(self.in_doubt);
        let mut lacking = Vec::new();
        if !doubted.is_empty() {
            let length = found.len();
            let mut tail = vec![0; length.min(doubted.len() as u64 + SLACK) as usize];
            let start = length - tail.len() as u64;
            log.read_exact_at(&mut tail, start)?;
            lacking = missing(&bytes_from_text(doubted), &tail);
        }
        lacking.extend_from_slice(&bytes_from_text(sure));
        self.in_doubt = self.text.len();
        log.write_all(&lacking)?;
        if sync {
            log.sync_data()?;
        }
        // A network file system may report a full quota only now.
        Ok(nix::unistd::close(log)?)
    }
}

/// What must follow `tail` for it to have every event of `text`. Its last event may be cut short.
fn missing(text: &[u8], tail: &[u8]) -> Vec<u8> {
    let mut present = HashMap::<&[u8], usize>::default();
    events(tail).for_each(|event| *present.entry(event).or_default() += 1);
    let mut missing = Vec::new();
    for event in events(text) {
        match present.get_mut(event) {
            Some(count @ 1..) => *count -= 1,
            _ => missing.extend_from_slice(event),
        }
    }
    let fragment = events(tail).last().filter(|last| !last.ends_with(format!("\n{END}").as_bytes()));
    fragment.and_then(|fragment| missing.strip_prefix(fragment)).unwrap_or(&missing).to_vec()
}

fn events(log: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut start = 0;
    let ends = memchr::memmem::find_iter(log, "\n...\n").map(|at| at + 1 + END.len());
    ends.chain([log.len()]).map(move |end| &log[std::mem::replace(&mut start, end)..end]).filter(|it| !it.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_wait_in_order_for_a_folder_that_is_away_and_equal_ones_are_all_written() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("mount/log").to_string_lossy().into_owned();
        let mut backlog = Backlog::default();
        let mut now = Instant::now();
        let mut deliver = |text: Option<&str>, after: Duration| {
            now += after;
            let new = text.map(|text| (path.clone(), Parcel { text: text.into(), ..Parcel::default() }));
            for (path, mut parcel) in backlog.take_due(new.into_iter().collect(), now) {
                if let Err(why) = parcel.append_to(path.as_ref(), false) {
                    assert!(backlog.keep(path, parcel, &why, now).is_none(), "{why}");
                }
            }
            backlog.bytes
        };
        let [held, released] = ["012 held\n...\n", "013 released\n...\n"];
        deliver(Some(released), Duration::ZERO);
        deliver(Some(held), Duration::from_secs(86_400));
        std::fs::create_dir(folder.path().join("mount")).unwrap();
        std::fs::write(&path, held).unwrap();
        assert_eq!(deliver(None, LATEST_RETRY), 0);
        assert_eq!(std::fs::read_to_string(&path).unwrap(), [held, released, held].concat());
    }

    #[test]
    fn a_write_that_stopped_at_any_byte_is_completed_and_nothing_is_repeated() {
        let earlier = "000 (001.000.000) then Job submitted\n...\n";
        let letter = "012 (001.000.000) now held é...\n...\n013 released\n...\n012 (001.000.000) now held é...\n...\n";
        for written in 0..=letter.len() {
            let mut log = [earlier.as_bytes(), &letter.as_bytes()[..written]].concat();
            log.extend(missing(letter.as_bytes(), &log));
            assert_eq!(String::from_utf8(log).unwrap(), [earlier, letter].concat(), "after {written} bytes");
        }
    }
}
