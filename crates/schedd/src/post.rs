//! Getting events into users' logs, each exactly once.
//!
//! A letter is saved with the change that it tells of, and struck off once it is written. One that a crash leaves in
//! doubt is looked for at the end of its log first. Each owner has a task, so a stuck disk delays only its users.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use eyrie_classad::Ad;
use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use rustix::fs::OFlags;
use rustix::io::Errno;
use tokio::sync::oneshot;
use tracing::warn;

use crate::event::{END, Event};
use crate::job::JobId;
use crate::{Schedd, off_thread};

const RETRY: Duration = Duration::from_secs(2);
/// How far before the letter's own length it is looked for, since other programs may write to the log too.
const SLACK: u64 = 1 << 20;
/// The most that waits for one owner's logs while they cannot be written, and for how long.
const MAX_BACKLOG: usize = 256 << 20;
const LONGEST_FAULT: Duration = Duration::from_secs(86_400);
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
}

#[derive(Default)]
struct Parcel {
    numbers: Vec<i64>,
    text: String,
    /// Some of it may be in the log already.
    is_in_doubt: bool,
    failing_since: Option<Instant>,
}

impl Letter {
    /// For the job's own log, and for DAGMan's if that asks for this kind of event.
    pub(crate) fn all(id: JobId, job: &Ad, event: &Event) -> Vec<Self> {
        let log = |name| job.string(name).filter(|path| !path.is_empty() && path != "/dev/null");
        let is_listed = |mask: &str| mask.split(',').any(|number| number.trim().parse() == Ok(event.number()));
        let dagman =
            log("DAGManNodesLog").filter(|_| job.string("DAGManNodesMask").is_none_or(|mask| is_listed(&mask)));
        let mut paths = Vec::from_iter(log("UserLog").into_iter().chain(dagman));
        let (owner, folder) = (job.string("Owner").unwrap_or_default(), job.string("Iwd").unwrap_or_default());
        paths.retain(|path| path.len() + folder.len() < 2 * MAX_PATH);
        paths.dedup();
        if paths.is_empty() {
            return Vec::new();
        }
        let text = event.text(id, job, jiff::Zoned::now().strftime("%Y-%m-%d %H:%M:%S"));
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
                text,
                is_in_doubt,
                failing_since: None,
            });
        }
    }

    /// Waits a little for what has been sent to these owners to be written.
    pub(crate) async fn letters_written(&self, owners: impl IntoIterator<Item = String>) {
        let wait = |owner| {
            let (waiter, written) = oneshot::channel();
            self.post.boxes.lock().get_mut(&owner).map(|mailbox| mailbox.waiters.push(waiter)).and(Some(written))
        };
        let deadline = tokio::time::Instant::now() + PATIENCE;
        for written in Vec::from_iter(HashSet::from_iter(owners).into_iter().filter_map(wait)) {
            let _ = tokio::time::timeout_at(deadline, written).await;
        }
    }

    async fn deliver(self: Arc<Self>, owner: String) {
        let mut backlog = BTreeMap::<String, Parcel>::new();
        loop {
            // Dropping the waiters tells them.
            let Mailbox { by_path, waiters } = {
                let mut boxes = self.post.boxes.lock();
                let mailbox = boxes.get_mut(&owner).map(std::mem::take).unwrap_or_default();
                if mailbox.by_path.is_empty() && backlog.is_empty() {
                    boxes.remove(&owner);
                    return;
                }
                mailbox
            };
            let is_only_retry = by_path.is_empty();
            by_path.into_iter().for_each(|(path, parcel)| backlog.entry(path).or_default().add(parcel));
            let (account, this) = (self.accounts.find(&owner).await, self.clone());
            backlog = off_thread(move || {
                let (sync, mut room) = (this.settings().sync_event_logs, MAX_BACKLOG);
                backlog.retain(|path, parcel| {
                    let account = account.as_ref().map_err(|why| io::Error::other(why.clone()));
                    let written = account.and_then(|account| account.act(|| parcel.append_to(path.as_ref(), sync))?);
                    this.post.must_keep(path, parcel, written, &mut room)
                });
                backlog
            })
            .await;
            drop(waiters);
            if is_only_retry && !backlog.is_empty() {
                tokio::time::sleep(RETRY).await;
            }
        }
    }
}

impl Post {
    fn must_keep(&self, path: &str, parcel: &mut Parcel, written: io::Result<()>, room: &mut usize) -> bool {
        if let Err(why) = written {
            let passing =
                [Errno::NOSPC, Errno::DQUOT, Errno::MFILE, Errno::NFILE, Errno::IO, Errno::STALE, Errno::ROFS];
            // The other kind is a failed look-up of the owner.
            let may_pass =
                Errno::from_io_error(&why).map_or(why.kind() == ErrorKind::Other, |it| passing.contains(&it));
            let is_first = parcel.failing_since.is_none();
            let is_recent = parcel.failing_since.get_or_insert_with(Instant::now).elapsed() < LONGEST_FAULT;
            if may_pass && is_recent && parcel.text.len() <= *room {
                (*room, parcel.is_in_doubt) = (*room - parcel.text.len(), true);
                if is_first {
                    warn!("cannot write to the event log {path:?}: {why}; its events wait");
                }
                return true;
            }
            warn!("cannot write to the event log {path:?}: {why}; those events are lost");
        }
        self.delivered.lock().append(&mut parcel.numbers);
        false
    }
}

impl Parcel {
    fn add(&mut self, later: Self) {
        self.numbers.extend(later.numbers);
        self.text += &later.text;
        self.is_in_doubt |= later.is_in_doubt;
    }

    fn append_to(&self, path: &Path, sync: bool) -> io::Result<()> {
        let access = if self.is_in_doubt { OFlags::RDWR } else { OFlags::WRONLY };
        let mut log = crate::user_file::open(path, access | OFlags::APPEND | OFlags::CREATE)?;
        let found = log.metadata()?;
        if !found.is_file() {
            return Err(io::Error::new(ErrorKind::InvalidInput, "it is not a plain file"));
        }
        if self.is_in_doubt {
            let length = found.len();
            let mut tail = vec![0; length.min(self.text.len() as u64 + SLACK) as usize];
            let start = length - tail.len() as u64;
            log.read_exact_at(&mut tail, start)?;
            log.write_all(&missing(&self.text, &tail))?;
        } else {
            log.write_all(self.text.as_bytes())?;
        }
        if sync { log.sync_data() } else { Ok(()) }
    }
}

/// What must follow `tail` for it to have every event of `text`. Its last event may be cut short.
fn missing(text: &str, tail: &[u8]) -> Vec<u8> {
    let mut present = HashMap::<&[u8], usize>::default();
    events(tail).for_each(|event| *present.entry(event).or_default() += 1);
    let mut missing = Vec::new();
    for event in events(text.as_bytes()) {
        match present.get_mut(event) {
            Some(count @ 1..) => *count -= 1,
            _ => missing.extend_from_slice(event),
        }
    }
    let fragment = events(tail).last().filter(|last| !last.ends_with(format!("\n{END}").as_bytes()));
    fragment.and_then(|fragment| missing.strip_prefix(fragment)).unwrap_or(&missing).to_vec()
}

fn events(log: &[u8]) -> impl Iterator<Item = &[u8]> {
    let (mut start, ends) = (0, memchr::memmem::find_iter(log, "\n...\n").map(|at| at + 1 + END.len()));
    ends.chain([log.len()]).map(move |end| &log[std::mem::replace(&mut start, end)..end]).filter(|it| !it.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_that_stopped_at_any_byte_is_completed_and_nothing_is_repeated() {
        let earlier = "000 (001.000.000) then Job submitted\n...\n";
        let letter = "012 (001.000.000) now held é...\n...\n013 released\n...\n012 (001.000.000) now held é...\n...\n";
        for written in 0..=letter.len() {
            let mut log = [earlier.as_bytes(), &letter.as_bytes()[..written]].concat();
            log.extend(missing(letter, &log));
            assert_eq!(String::from_utf8(log).unwrap(), [earlier, letter].concat(), "after {written} bytes");
        }
    }
}
