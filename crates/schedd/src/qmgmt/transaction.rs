//! The changes that a tool has asked for and not yet committed. Nobody else sees them.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use eyrie_classad::{Ad, AdBuilder, Expr, Value, is_private, split_line};
use eyrie_job::attr;
use nix::errno::Errno;

use super::{Refusal, Session};
use crate::access::Caller;
use crate::job::JobId;

/// For one job, and again for its cluster. A job with a long environment has 50 kB.
const MAX_AD: usize = 4 << 20;
/// For all open transactions together. A million jobs take about a quarter of it.
const MAX_STAGED: usize = 1 << 30;
/// About what an entry takes beside its text.
const OVERHEAD: usize = 128;

static STAGED: eyrie_host::HostLocal<AtomicUsize> = eyrie_host::HostLocal::new(AtomicUsize::default);

/// A job, or with no `proc` a cluster. It sorts before its jobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    pub(super) cluster: u32,
    pub(super) proc: Option<u32>,
}

#[derive(Default)]
pub(super) struct Transaction {
    /// The clusters that it makes.
    pub(super) new: BTreeMap<u32, NewCluster>,
    /// A line for each change: `Name = value`, or a bare name to remove one.
    pub(super) edits: BTreeMap<Key, String>,
    /// The first refusal that the tool did not wait to hear.
    pub(super) failure: Option<Refusal>,
    pub(super) jobs: i64,
    bytes: usize,
}

pub(super) struct NewCluster {
    pub(super) submitter: Caller,
    next_proc: u32,
}

impl Key {
    /// Numbers out of range give a key that nothing has.
    pub(super) fn new(cluster: i64, proc: i64) -> Self {
        let id = JobId::new(cluster, proc.max(0)).filter(|_| proc >= -1).unwrap_or_default();
        Self { cluster: id.cluster, proc: Some(id.proc).filter(|_| proc != -1) }
    }

    pub(super) fn job(self) -> Option<JobId> {
        self.proc.map(|proc| JobId { cluster: self.cluster, proc })
    }
}

impl From<JobId> for Key {
    fn from(id: JobId) -> Self {
        Self { cluster: id.cluster, proc: Some(id.proc) }
    }
}

impl Session {
    pub(super) async fn new_cluster(&mut self) -> Result<i64, Refusal> {
        let settings = self.schedd.settings();
        self.check_writing()?;
        let owner = settings.access.owner(&self.caller).map_err(Refusal::denied)?;
        self.schedd.users.lock().check_user(&self.caller.user).map_err(Refusal::denied)?;
        self.schedd.accounts.find(owner).await.map_err(Refusal::denied)?;
        self.transaction.charge(2 * OVERHEAD)?;
        let mut queue = self.schedd.queue.lock();
        let number = queue.next_cluster;
        if number >= i32::MAX as u32 {
            return Err(Refusal::new(Errno::EOVERFLOW, "the cluster numbers are used up; start a new queue"));
        }
        queue.next_cluster += 1;
        self.is_open = true;
        self.transaction.new.insert(number, NewCluster { submitter: self.caller.clone(), next_proc: 0 });
        self.transaction.edits.insert(Key { cluster: number, proc: None }, String::new());
        Ok(number.into())
    }

    /// The error has the protocol's number for the limit that was reached.
    pub(super) fn new_proc(&mut self, cluster: i64) -> Result<i64, (i64, Errno)> {
        let settings = self.schedd.settings();
        let cluster = Key::new(cluster, -1).cluster;
        let made = self.transaction.new.get(&cluster).ok_or((-1, Errno::EACCES))?;
        let user = &made.submitter.user;
        let proc = made.next_proc;
        let limit = settings.admission.limit_passed(&self.schedd.queue.lock().tallies, user, self.transaction.jobs + 1);
        limit.map_or(Ok(()), |(code, _)| Err((code, Errno::EINVAL)))?;
        self.transaction.charge(OVERHEAD).map_err(|refusal| (-1, refusal.errno))?;
        self.transaction.new.entry(cluster).and_modify(|made| made.next_proc += 1);
        self.transaction.edits.insert(Key { cluster, proc: Some(proc) }, String::new());
        self.transaction.jobs += 1;
        Ok(proc.into())
    }

    /// Sets an attribute, or with no text removes it.
    pub(super) fn stage(&mut self, key: Key, name: &str, text: Option<&str>, only_ask: bool) -> Result<(), Refusal> {
        self.check_writing()?;
        let settings = self.schedd.settings();
        let text = text.map(str::trim);
        check_syntax(name, text)?;
        let is_new = self.transaction.new.contains_key(&key.cluster);
        if is_new && !self.transaction.edits.contains_key(&key) {
            return Err(no_such_job());
        } else if is_new && (is_private(name) || settings.admission.is_secure(name)) {
            // Stock's tools send some of these, and stock's schedd passes over them too.
            return Ok(());
        } else if !is_new {
            let job = self.queued(key).ok_or_else(no_such_job)?;
            if !self.caller.may_change(&job) {
                return Err(Refusal::denied(format!("{} may not change another user's job", self.caller.user)));
            }
            if !settings.admission.may_edit(name, self.caller.is_super && !self.is_modest) || is_private(name) {
                let is_same = job.attribute(name).map(|old| old.text()) == text;
                return if is_same { Ok(()) } else { Err(Refusal::denied(format!("{name} cannot be changed"))) };
            }
            text.map_or(Ok(()), |text| eyrie_support::check_attribute(name, text))
                .map_err(|why| Refusal::invalid(why.to_string()))?;
            if name.eq_ignore_ascii_case(attr::ACCOUNTING_GROUP)
                && text.is_some_and(|text| Value::literal(text).is_none())
            {
                return Err(Refusal::invalid("AccountingGroup can be changed only to a plain string"));
            }
            if name.eq_ignore_ascii_case(attr::PROJECT_NAME) {
                let mut edited = job.edit();
                crate::queue::apply((name, text), &mut edited);
                self.schedd.check_project(&edited.build())?;
            }
            let size = job.iter().map(|it| it.name().as_str().len() + it.text().len()).sum::<usize>();
            check_size(size / 2 + text.map_or(0, str::len))?;
        }
        if only_ask {
            return Ok(());
        }
        check_size(self.transaction.edits.get(&key).map_or(0, String::len) + text.map_or(0, str::len))?;
        self.transaction.charge(name.len() + text.map_or(0, str::len) + if is_new { 4 } else { OVERHEAD })?;
        let lines = self.transaction.edits.entry(key).or_default();
        lines.extend([name, text.map_or("", |_| " = "), text.unwrap_or_default(), "\n"]);
        Ok(())
    }

    /// The job or the cluster, as this transaction would leave it and as far as the caller may read it.
    pub(super) fn view(&self, key: Key) -> Option<Ad> {
        let Transaction { new, edits, .. } = &self.transaction;
        let is_made = new.contains_key(&key.cluster) && edits.contains_key(&key);
        let rights = self.schedd.settings().access.read_rights(&self.caller);
        let mut ad = if is_made { Ad::builder() } else { rights.readable_part(self.queued(key)?).edit() };
        for key in [Key { proc: None, ..key }, key] {
            apply(edits.get(&key).map_or("", String::as_str), &mut ad);
        }
        Some(ad.build())
    }

    fn queued(&self, key: Key) -> Option<Ad> {
        let queue = self.schedd.queue.lock();
        key.job().map_or_else(|| queue.cluster(key.cluster), |id| queue.job(id).map(|job| &job.ad)).cloned()
    }

    fn check_writing(&self) -> Result<(), Refusal> {
        if self.may_write { Ok(()) } else { Err(Refusal::denied("this connection may only read")) }
    }
}

impl Transaction {
    /// Takes back a job or a cluster that this transaction made. Others are removed with `condor_rm`.
    pub(super) fn destroy(&mut self, key: Key) -> Result<i64, Refusal> {
        if !self.new.contains_key(&key.cluster) {
            return Err(Refusal::denied("only a job that is not yet committed can be destroyed"));
        }
        if key.proc.is_some() {
            self.edits.remove(&key);
        } else {
            self.new.remove(&key.cluster);
            self.edits.extract_if(key..=Key { proc: Some(u32::MAX), ..key }, |_, _| true).for_each(drop);
        }
        Ok(0)
    }

    pub(super) fn note(&mut self, outcome: Result<i64, Refusal>) {
        self.failure = self.failure.take().or(outcome.err());
    }

    fn charge(&mut self, bytes: usize) -> Result<(), Refusal> {
        // Each may take half of what is left, so that one cannot shut the others out.
        let fits = |staged: usize| (staged + self.bytes + 2 * bytes <= MAX_STAGED).then_some(staged + bytes);
        let full =
            |_| Refusal::new(Errno::ENOMEM, "open transactions hold too much; submit in smaller parts, or later");
        STAGED.fetch_update(Relaxed, Relaxed, fits).map_err(full)?;
        self.bytes += bytes;
        Ok(())
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        STAGED.fetch_sub(self.bytes, Relaxed);
    }
}

/// Each change's name, and its value unless it is a removal.
pub(crate) fn changes(lines: &str) -> impl Iterator<Item = (&str, Option<&str>)> {
    lines.split_terminator('\n').map(|line| split_line(line).map_or((line, None), |(name, text)| (name, Some(text))))
}

pub(super) fn apply(lines: &str, ad: &mut AdBuilder) {
    changes(lines).for_each(|change| crate::queue::apply(change, ad));
}

fn check_syntax(name: &str, text: Option<&str>) -> Result<(), Refusal> {
    let is_name = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    if !is_name || !(1..=256).contains(&name.len()) || name.starts_with(|first: char| first.is_ascii_digit()) {
        return Err(Refusal::invalid("an attribute's name must be at most 256 letters, digits and underscores"));
    }
    match text {
        Some(text) if text.contains(['\n', '\r']) => {
            Err(Refusal::invalid(format!("the value of {name} has a line break")))
        }
        Some(text) if Value::literal(text).is_none() => Expr::parse(text)
            .map(drop)
            .map_err(|_| Refusal::invalid(format!("the value of {name} is not an expression"))),
        _ => Ok(()),
    }
}

fn check_size(bytes: usize) -> Result<(), Refusal> {
    if bytes > MAX_AD {
        Err(Refusal::new(Errno::E2BIG, "a job's ad may take 4 MiB; put the data in a file"))
    } else {
        Ok(())
    }
}

fn no_such_job() -> Refusal {
    Refusal::new(Errno::ENOENT, "there is no such job")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_transaction_that_asks_for_too_much_is_refused_and_leaves_room_for_others() {
        let mut greedy = Transaction::default();
        let mut other = Transaction::default();
        let granted = (0..2000).filter(|_| greedy.charge(1 << 20).is_ok()).count();
        assert!(granted == 512 && other.charge(100 << 20).is_ok());
        drop((greedy, other));
        assert_eq!(STAGED.load(Relaxed), 0);
    }
}
