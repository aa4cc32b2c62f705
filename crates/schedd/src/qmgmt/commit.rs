//! From a transaction to jobs in the queue.

use std::sync::Arc;

use eyrie_classad::Ad;
use eyrie_host::now;
use eyrie_job::attr;
use eyrie_transfer::spooled_attributes;
use nix::errno::Errno;

use super::transaction::{Key, Transaction, apply, changes};
use super::{Refusal, Session};
use crate::Schedd;
use crate::admission::for_requirements;
use crate::event::Event;
use crate::job::{JobId, Status, code, literal_string};
use crate::ledger::{Changes, Row};
use crate::order::{Edit, Order};
use crate::post::Letter;
use crate::queue::whole;

/// For a job, and again for its cluster.
const MAX_ATTRIBUTES: usize = 10_000;

/// The most attributes that one transaction may change by editing clusters, counted for each job. Saves wait for that.
const MAX_INHERITED: usize = 2_000_000;

/// What a job has unless it says otherwise, since tools and policies read these.
const DEFAULTS: [(&str, &str); 26] = [
    (attr::JOB_PRIO, "0"),
    ("Rank", "0.0"),
    ("Requirements", "true"),
    (attr::CURRENT_HOSTS, "0"),
    (attr::MIN_HOSTS, "1"),
    (attr::MAX_HOSTS, "1"),
    ("CommittedTime", "0"),
    ("CommittedSlotTime", "0"),
    ("CumulativeSlotTime", "0"),
    (attr::REMOTE_WALL_CLOCK_TIME, "0.0"),
    (attr::REMOTE_USER_CPU, "0.0"),
    ("RemoteSysCpu", "0.0"),
    ("CumulativeRemoteUserCpu", "0.0"),
    ("CumulativeRemoteSysCpu", "0.0"),
    ("ExitBySignal", "false"),
    ("ExitStatus", "0"),
    ("NumJobStarts", "0"),
    (attr::NUM_JOB_COMPLETIONS, "0"),
    ("NumSystemHolds", "0"),
    ("NumRestarts", "0"),
    ("TotalSuspensions", "0"),
    (attr::LAST_SUSPENSION_TIME, "0"),
    ("CumulativeSuspensionTime", "0"),
    ("CommittedSuspensionTime", "0"),
    ("NumCkpts", "0"),
    ("NumCkpts_RAW", "0"),
];

impl Session {
    /// Returns once it is durable, perhaps with a warning. After a refusal nothing of it is left.
    pub(super) async fn commit(&mut self) -> Result<Option<String>, Refusal> {
        let mut transaction = std::mem::take(&mut self.transaction);
        let schedd = self.schedd.clone();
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
        let mut new = Changes::default();
        let mut warning = None;
        if !transaction.new.is_empty() {
            for made in transaction.new.values() {
                schedd.users.lock().check_user(&made.submitter.user).map_err(Refusal::denied)?;
            }
            let this = schedd.clone();
            let token = self.token.clone();
            let prepared = schedd.turns.one_at_a_time(format!("the submits of {}", self.caller.user), move || {
                let (new, warning) = this.prepare(&mut transaction, &token)?;
                Ok::<_, Refusal>((transaction, new, warning))
            });
            (transaction, new, warning) = prepared.await?;
            for (id, row) in &new.jobs {
                if let Some(Row { ad, .. }) = row.as_ref().filter(|row| row.ad.attribute("SUBMIT_Iwd").is_some()) {
                    schedd.make_spool(*id, ad).await.map_err(unsaved)?;
                }
            }
        }
        if !transaction.edits.is_empty() {
            schedd.check_inherited(&transaction)?;
            let rounding = &schedd.settings().policy.rounding;
            let edits = std::mem::take(&mut transaction.edits).into_iter();
            let edits =
                edits.map(|(Key { cluster, proc }, lines)| Edit { cluster, proc, lines: rounding.round_lines(&lines) });
            new.orders.push((0, Order::Edit(edits.collect())));
        }
        if !(new.jobs.is_empty() && new.orders.is_empty()) {
            schedd.enqueue(new).await.map_err(unsaved)?;
        }
        let owners = Vec::from_iter(transaction.new.values().map(|cluster| cluster.submitter.name().to_owned()));
        schedd.letters_written(owners).await;
        Ok(warning)
    }
}

impl Schedd {
    /// Takes the new clusters' edits out of the transaction, and makes their jobs.
    fn prepare(
        self: &Arc<Self>,
        transaction: &mut Transaction,
        token: &Ad,
    ) -> Result<(Changes, Option<String>), Refusal> {
        let settings = self.settings();
        let now = now();
        let own_ad = self.own_ad();
        let own_ad = for_requirements(&own_ad);
        let mut new = Changes::default();
        let mut warning = None;
        let host = self.daemon.direct_address().to_string();
        for (&number, made) in &transaction.new {
            let keys = Key { cluster: number, proc: None }..=Key { cluster: number, proc: Some(u32::MAX) };
            let staged = transaction.edits.extract_if(keys, |_, _| true);
            let staged = Vec::from_iter(staged.map(|(key, lines)| (key, settings.policy.rounding.round_lines(&lines))));
            let Some(((_, shared), jobs @ [_, ..])) = staged.split_first() else { continue };
            let user = made.submitter.user.as_str();
            let owner = made.submitter.name();
            let mut cluster = Ad::builder();
            DEFAULTS.iter().for_each(|(name, text)| _ = cluster.set_text(name, text));
            apply(shared, cluster.set("EnteredCurrentStatus", now));
            check_owner(&cluster.build(), user, owner)?;
            cluster
                .set(attr::OWNER, owner)
                .set(attr::USER, user)
                .set(attr::CLUSTER_ID, i64::from(number))
                .set("QDate", now);
            cluster.set("MyType", "Job").set("TargetType", "Machine").set("TotalSubmitProcs", jobs.len() as i64);
            cluster.merge(token);
            if let Some(project) = token.attribute("AuthTokenProject").filter(|_| !sets(shared, attr::PROJECT_NAME)) {
                cluster.copy(attr::PROJECT_NAME, project);
            }
            let cluster = cluster.remove(attr::PROC_ID).remove(attr::JOB_STATUS).remove("GlobalJobId").build();
            let usual_status = changes(shared).filter(|(name, _)| name.eq_ignore_ascii_case(attr::JOB_STATUS)).last();

            for (id, lines) in jobs.iter().filter_map(|(key, lines)| Some((key.job()?, lines))) {
                let mut ad = cluster.edit();
                ad.set_text(attr::JOB_STATUS, usual_status.and_then(|(_, text)| text).unwrap_or("1"));
                // A job cannot lack what its cluster has.
                changes(lines).for_each(|(name, text)| _ = ad.set_text(name, text.unwrap_or("undefined")));
                ad.set(attr::CLUSTER_ID, i64::from(number)).set(attr::PROC_ID, i64::from(id.proc));
                let mut ad = ad.set("GlobalJobId", format!("{}#{id}#{now}", self.name)).build();
                if ad.beyond(&cluster).iter().any(|own| own.name().is("Owner") || own.name().is("User")) {
                    check_owner(&ad, user, owner)?;
                    ad = ad.edit().set(attr::OWNER, owner).set(attr::USER, user).build();
                }
                if ad.attribute(attr::ACCOUNTING_GROUP).is_some_and(|group| group.expr().is_some()) {
                    // A job must stay with one submitter while nothing changes it.
                    ad = ad.edit().set(attr::ACCOUNTING_GROUP, ad.value(attr::ACCOUNTING_GROUP)).build();
                }
                self.check_project(&ad)?;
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
        Ok(match job.attribute(attr::JOB_STATUS).map(|status| status.text()) {
            Some("1") if job.boolean(attr::IS_NOOP_JOB) == Some(true) => {
                let mut ad = job.edit();
                ad.set(attr::JOB_STATUS, Status::Completed as i64).set(attr::COMPLETION_DATE, now);
                match job.int(attr::NOOP_JOB_EXIT_SIGNAL) {
                    Some(signal) => ad.set("ExitBySignal", true).set("ExitSignal", signal),
                    None => ad.set("ExitCode", job.int(attr::NOOP_JOB_EXIT_CODE).unwrap_or(0)),
                };
                (ad.build(), true)
            }
            Some("5") if job.int(attr::HOLD_REASON_CODE) == Some(code::SPOOLING) => {
                let mut ad = job.edit();
                ad.merge(&spooled_attributes(&job, &self.spool_folder(id)));
                (ad.set("InitialJobStatus", Status::Held as i64).build(), false)
            }
            Some("5") if job.int(attr::HOLD_REASON_CODE) == Some(code::SUBMITTED_ON_HOLD) => {
                let mut ad = job.edit();
                ad.set("NumHolds", 1).set_text("NumHoldsByReason", "[ SubmittedOnHold = 1 ]");
                (ad.set("InitialJobStatus", Status::Held as i64).build(), false)
            }
            Some("1" | "5") => (job, false),
            _ => return Err(Refusal::invalid("a new job must be idle or held")),
        })
    }

    fn check_inherited(&self, transaction: &Transaction) -> Result<(), Refusal> {
        let of_clusters = transaction.edits.iter().filter(|(key, _)| key.proc.is_none());
        let jobs = |key: &Key| self.queue.lock().range(whole(key.cluster)).count();
        if of_clusters.map(|(key, lines)| changes(lines).count() * jobs(key)).sum::<usize>() > MAX_INHERITED {
            let why = format!(
                "one edit may change {MAX_INHERITED} attributes in all its jobs together; edit fewer at a time"
            );
            return Err(Refusal::new(Errno::E2BIG, why));
        }
        Ok(())
    }

    /// A job that came with a project's token stays in that project, and none joins a project that is disabled.
    pub(super) fn check_project(&self, job: &Ad) -> Result<(), Refusal> {
        let project = job.attribute(attr::PROJECT_NAME).and_then(literal_string);
        if let Some(proved) = job.string("AuthTokenProject")
            && project.as_ref().is_none_or(|project| !project.eq_ignore_ascii_case(&proved))
        {
            return Err(Refusal::denied(format!("ProjectName must be {proved:?}, the project of the job's token")));
        }
        let project = job.string(attr::PROJECT_NAME);
        project.map_or(Ok(()), |project| self.users.lock().check_project(&project).map_err(Refusal::denied))
    }
}

fn sets(lines: &str, attribute: &str) -> bool {
    changes(lines).any(|(name, _)| name.eq_ignore_ascii_case(attribute))
}

/// Tools leave these undefined, or say what the schedd knows already.
fn check_owner(job: &Ad, user: &str, owner: &str) -> Result<(), Refusal> {
    let claims = [job.string(attr::OWNER), job.string(attr::USER)];
    match claims.iter().flatten().find(|claimed| claimed.split('@').next() != owner.split('@').next()) {
        Some(claimed) => Err(Refusal::denied(format!("{user} may not submit jobs that belong to {claimed:?}"))),
        None => Ok(()),
    }
}
