//! From a transaction to jobs in the queue.

use std::collections::BTreeMap;
use std::sync::Arc;

use eyrie_classad::Ad;
use eyrie_daemon::now;
use eyrie_transfer::spooled_attributes;
use nix::errno::Errno;

use super::transaction::{Key, Transaction, apply, changes};
use super::{Refusal, Session};
use crate::event::Event;
use crate::job::{JobId, Status, code};
use crate::ledger::{Changes, Row};
use crate::post::Letter;
use crate::queue::{self, whole};
use crate::{Schedd, off_thread};

/// So many attributes are edited before others get a turn at the queue's lock.
const AT_ONCE: usize = 500;
/// For a job, and again for its cluster.
const MAX_ATTRIBUTES: usize = 10_000;

/// What a job has unless it says otherwise, since tools and policies read these.
const DEFAULTS: [(&str, &str); 20] = [
    ("JobPrio", "0"),
    ("Rank", "0.0"),
    ("Requirements", "true"),
    ("CurrentHosts", "0"),
    ("MinHosts", "1"),
    ("MaxHosts", "1"),
    ("CommittedTime", "0"),
    ("CommittedSlotTime", "0"),
    ("CumulativeSlotTime", "0"),
    ("RemoteWallClockTime", "0.0"),
    ("RemoteUserCpu", "0.0"),
    ("RemoteSysCpu", "0.0"),
    ("CumulativeRemoteUserCpu", "0.0"),
    ("CumulativeRemoteSysCpu", "0.0"),
    ("ExitBySignal", "false"),
    ("ExitStatus", "0"),
    ("NumJobStarts", "0"),
    ("NumJobCompletions", "0"),
    ("NumSystemHolds", "0"),
    ("NumRestarts", "0"),
];

impl Session {
    /// Returns once it is durable, perhaps with a warning. After a refusal none of its jobs is queued.
    pub(super) async fn commit(&mut self) -> Result<Option<String>, Refusal> {
        let (mut transaction, schedd) = (std::mem::take(&mut self.transaction), self.schedd.clone());
        transaction.failure.take().map_or(Ok(()), Err)?;
        if transaction.edits.values().any(|lines| memchr::memchr_iter(b'\n', lines.as_bytes()).count() > MAX_ATTRIBUTES)
        {
            return Err(Refusal::new(Errno::E2BIG, format!("a job may set at most {MAX_ATTRIBUTES} attributes")));
        }
        if let Some(made) = transaction.new.values().next() {
            // Others may have been committed since it began.
            let tallies = &schedd.queue.lock().tallies;
            if let Some((_, knob)) =
                schedd.settings().admission.limit_passed(tallies, &made.submitter.user, transaction.jobs)
            {
                return Err(Refusal::invalid(format!("the submission would exceed {knob}")));
            }
        }
        let unsaved = |why| Refusal::new(Errno::ENOSPC, why);
        let mut warning = None;
        if !transaction.new.is_empty() {
            let (this, new);
            this = schedd.clone();
            (transaction, new, warning) = off_thread(move || {
                let (new, warning) = this.prepare(&mut transaction)?;
                Ok::<_, Refusal>((transaction, new, warning))
            })
            .await?;
            let owners = Vec::from_iter(transaction.new.values().map(|cluster| cluster.submitter.name().to_owned()));
            for (id, row) in &new.jobs {
                if let Some(Row { ad, .. }) = row.as_ref().filter(|row| row.ad.attribute("SUBMIT_Iwd").is_some()) {
                    schedd.make_spool(*id, ad).await.map_err(unsaved)?;
                }
            }
            schedd.enqueue(new).await.map_err(unsaved)?;
            schedd.letters_written(owners).await;
        }
        if !transaction.edits.is_empty() {
            let this = schedd.clone();
            off_thread(move || this.edit(&transaction.edits)).await;
            schedd.saved().await.map_err(unsaved)?;
        }
        Ok(warning)
    }
}

impl Schedd {
    /// Takes the new clusters' edits out of the transaction, and makes their jobs.
    fn prepare(self: &Arc<Self>, transaction: &mut Transaction) -> Result<(Changes, Option<String>), Refusal> {
        let (settings, now, own_ad) = (self.settings(), now(), self.own_ad());
        let (mut new, mut warning, host) = (Changes::default(), None, self.daemon.direct_address().to_string());
        for (&number, made) in &transaction.new {
            let keys = Key { cluster: number, proc: None }..=Key { cluster: number, proc: Some(u32::MAX) };
            let staged = Vec::from_iter(transaction.edits.extract_if(keys, |_, _| true));
            let Some(((_, shared), jobs @ [_, ..])) = staged.split_first() else { continue };
            let (user, owner) = (made.submitter.user.as_str(), made.submitter.name());
            let mut cluster = Ad::builder();
            DEFAULTS.iter().for_each(|(name, text)| _ = cluster.set_text(name, text));
            apply(shared, cluster.set("EnteredCurrentStatus", now));
            check_owner(&cluster.build(), user, owner)?;
            cluster.set("Owner", owner).set("User", user).set("ClusterId", i64::from(number)).set("QDate", now);
            cluster.set("MyType", "Job").set("TargetType", "Machine").set("TotalSubmitProcs", jobs.len() as i64);
            let cluster = cluster.remove("ProcId").remove("JobStatus").remove("GlobalJobId").build();
            let usual_status = changes(shared).filter(|(name, _)| name.eq_ignore_ascii_case("JobStatus")).last();

            for (id, lines) in jobs.iter().filter_map(|(key, lines)| Some((key.job()?, lines))) {
                let mut ad = cluster.edit();
                ad.set_text("JobStatus", usual_status.and_then(|(_, text)| text).unwrap_or("1"));
                // A job cannot lack what its cluster has.
                changes(lines).for_each(|(name, text)| _ = ad.set_text(name, text.unwrap_or("undefined")));
                ad.set("ClusterId", i64::from(number)).set("ProcId", i64::from(id.proc));
                let mut ad = ad.set("GlobalJobId", format!("{}#{id}#{now}", self.name)).build();
                if ad.beyond(&cluster).iter().any(|own| own.name().is("Owner") || own.name().is("User")) {
                    check_owner(&ad, user, owner)?;
                    ad = ad.edit().set("Owner", owner).set("User", user).build();
                }
                if ad.attribute("AccountingGroup").is_some_and(|group| group.expr().is_some()) {
                    // A job must stay with one submitter while nothing changes it.
                    ad = ad.edit().set("AccountingGroup", ad.value("AccountingGroup")).build();
                }
                warning = settings.admission.judge(&ad, &own_ad, now).map_err(Refusal::invalid)?.or(warning);
                let (ad, is_done) = self.first_state(id, ad, now)?;
                let events = [Some(Event::Submit { host: &host }), is_done.then_some(Event::Terminated)];
                new.letters
                    .extend(events.iter().flatten().flat_map(|event| Letter::all(id, &ad, event)).map(|it| (0, it)));
                new.jobs.push((id, Some(Row { ad, cluster: cluster.clone(), claim: None })));
            }
            new.clusters.push((number, Some(cluster)));
            new.next_cluster = number + 1;
        }
        Ok((new, warning))
    }

    /// The job as it enters the queue, and whether it is complete already.
    fn first_state(&self, id: JobId, job: Ad, now: i64) -> Result<(Ad, bool), Refusal> {
        Ok(match job.attribute("JobStatus").map(|status| status.text()) {
            Some("1") if job.boolean("IsNoopJob") == Some(true) => {
                let mut ad = job.edit();
                ad.set("JobStatus", Status::Completed as i64).set("CompletionDate", now);
                match job.int("NoopJobExitSignal") {
                    Some(signal) => ad.set("ExitBySignal", true).set("ExitSignal", signal),
                    None => ad.set("ExitCode", job.int("NoopJobExitCode").unwrap_or(0)),
                };
                (ad.build(), true)
            }
            Some("5") if job.int("HoldReasonCode") == Some(code::SPOOLING) => {
                (job.edit().merge(&spooled_attributes(&job, &self.spool_folder(id))).build(), false)
            }
            Some("1" | "5") => (job, false),
            _ => return Err(Refusal::invalid("a new job must be idle or held")),
        })
    }

    fn edit(&self, edits: &BTreeMap<Key, String>) {
        let (mut queue, mut done) = (self.queue.lock(), 0);
        for (key, lines) in edits {
            let changes = Vec::from_iter(changes(lines));
            let cluster = match key.proc {
                Some(_) => queue.cluster(key.cluster).cloned(),
                None => queue.change_cluster(key.cluster, &changes),
            };
            let Some(cluster) = cluster else { continue };
            let ids = Vec::from_iter(queue.range(key.job().map_or(whole(key.cluster), |id| id..=id)).map(|(id, _)| id));
            for id in ids {
                // A job cannot lack what its cluster has.
                let kept = |name| cluster.attribute(name).map(|_| "undefined");
                let own =
                    |ad: &mut _| changes.iter().for_each(|(name, text)| queue::apply((name, text.or(kept(name))), ad));
                match key.proc {
                    Some(_) => _ = queue.change(id, |_, ad| own(ad)),
                    None => queue.inherit(id, &cluster, &changes),
                }
                done += changes.len();
                if done >= AT_ONCE {
                    done = 0;
                    parking_lot::MutexGuard::bump(&mut queue);
                }
            }
        }
    }
}

/// Tools leave these undefined, or say what the schedd knows already.
fn check_owner(job: &Ad, user: &str, owner: &str) -> Result<(), Refusal> {
    let claims = [job.string("Owner"), job.string("User")];
    match claims.iter().flatten().find(|claimed| claimed.split('@').next() != owner.split('@').next()) {
        Some(claimed) => Err(Refusal::denied(format!("{user} may not submit jobs that belong to {claimed:?}"))),
        None => Ok(()),
    }
}
