//! `ACT_ON_JOBS`: hold, release, remove and vacate.
//!
//! An ad with the action and its jobs in; an ad with what would become of each out. The tool confirms, and is told once
//! the change is durable.

use std::collections::BTreeSet;
use std::sync::Arc;

use eyrie_classad::{Ad, Expr};
use eyrie_daemon::{CommandError, Request, Then};

use crate::access::Caller;
use crate::job::{Hold, JobId, Place, Status, code};
use crate::query::expression;
use crate::queue::{Queue, Stop};
use crate::{Schedd, off_thread};

/// So many jobs are changed before others get a turn at the queue's lock.
const AT_ONCE: usize = 500;
/// The tool asks for each job's result, and not for totals.
const IN_DETAIL: i64 = 1;

#[derive(Clone, Copy, PartialEq)]
enum Action {
    Hold,
    Release,
    Remove,
    /// Of a job that is removed already, and slow to go.
    Force,
    Vacate(Stop),
}

/// The numbers are those of the protocol.
#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Success = 1,
    NotFound = 2,
    BadStatus = 3,
    AlreadyDone = 4,
    Denied = 5,
}

struct Order {
    action: Action,
    caller: Caller,
    hold: Hold,
    removal: Stop,
}

impl Schedd {
    pub(crate) async fn act_on_jobs(self: Arc<Self>, mut request: Request) -> Result<Then, CommandError> {
        let (asked, settings) = (request.receive().await?.ad()?, self.settings());
        let (number, caller) = (asked.int("JobAction").unwrap_or(0), settings.access.caller(request.peer()));
        let (action, reason) = match number {
            1 => (Action::Hold, "HoldReason"),
            2 => (Action::Release, "ReleaseReason"),
            3 => (Action::Remove, "RemoveReason"),
            4 => (Action::Force, "RemoveReason"),
            5 => (Action::Vacate(Stop::Gently), ""),
            6 => (Action::Vacate(Stop::AtOnce), ""),
            8 | 9 => return Err(CommandError::Refused("Eyrie's schedd cannot suspend or continue jobs".into())),
            _ => return Err(CommandError::Refused(format!("Eyrie's schedd does not have the job action {number}"))),
        };
        let reason = asked.string(reason).map(|reason| format!("{reason} (by user {})", caller.name()));
        let hold = Hold::new(code::USER_REQUEST, reason.unwrap_or_default());
        let hold = hold.with(asked.int("HoldReasonSubCode").unwrap_or(0));
        let order = Order { action, caller, hold, removal: settings.removal };

        let outcomes = self.foresee(&asked, &order).await;
        let mut reply = Ad::builder();
        if asked.int("ActionResultType") == Some(IN_DETAIL) {
            let name = |id: &JobId| format!("job_{}_{}", id.cluster, id.proc);
            outcomes.iter().for_each(|(id, outcome)| _ = reply.set(&name(id), *outcome as i64));
            reply.set("ActionResultType", IN_DETAIL);
        } else {
            let total = |kind| outcomes.iter().filter(|(_, outcome)| *outcome as i64 == kind).count() as i64;
            (0..=6).for_each(|kind| _ = reply.set(&format!("result_total_{kind}"), total(kind)));
            reply.set("ActionResultType", 2);
        }
        let ids =
            Vec::from_iter(outcomes.iter().filter(|(_, outcome)| *outcome == Outcome::Success).map(|(id, _)| *id));
        let mut head = Ad::builder();
        head.set("JobAction", number).set("ActionResult", i64::from(!ids.is_empty()));
        head.set("IsQueueSuperUser", order.caller.is_super).set("TotalJobAds", self.queue.lock().tallies.all.total());
        let stream = request.stream()?;
        stream.send(stream.message().ad(&head.merge(&reply.build()).build())).await?;
        if ids.is_empty() || stream.receive().await?.int()? != 1 {
            return Ok(Then::Close);
        }
        let owners = self.carry_out(order, ids).await;
        let saved = self.saved().await;
        self.letters_written(owners).await;
        stream.send(stream.message().int(saved.is_ok().into())).await?;
        saved.map(|()| Then::Close).map_err(CommandError::Refused)
    }

    /// Removes the jobs that removed jobs name in `OtherJobRemoveRequirements`, as DAGMan does its nodes.
    pub(crate) fn remove_dependents<'a>(self: &Arc<Self>, removed: impl Iterator<Item = &'a Ad>) {
        let wish =
            |job: &Ad| Some((job.string("User")?.into_owned(), job.string("OtherJobRemoveRequirements")?.into_owned()));
        let (wishes, schedd) = (BTreeSet::from_iter(removed.filter_map(wish)), self.clone());
        if wishes.is_empty() {
            return;
        }
        self.daemon.spawn(async move {
            for (user, text) in wishes {
                let Ok(constraint) = Expr::parse(&text) else { continue };
                let caller = Caller { user, is_super: false, is_known: true };
                let hold =
                    Hold::new(0, format!("removed with another job, whose OtherJobRemoveRequirements is {text}"));
                let ids = schedd.scan(Some(constraint)).all().await.into_iter().map(|job| job.id).collect();
                schedd
                    .carry_out(Order { action: Action::Remove, caller, hold, removal: schedd.settings().removal }, ids)
                    .await;
            }
        });
    }

    async fn foresee(self: &Arc<Self>, asked: &Ad, order: &Order) -> Vec<(JobId, Outcome)> {
        if let Some(constraint) = expression(asked, "ActionConstraint") {
            let found = self.scan(Some(constraint)).all().await;
            let outcomes = found.into_iter().map(|job| (job.id, order.foresee(&job.ad)));
            // A constraint means only the jobs that the action suits.
            return outcomes.filter(|(_, outcome)| matches!(outcome, Outcome::Success | Outcome::Denied)).collect();
        }
        let (listed, mut outcomes) = (asked.string("ActionIds").unwrap_or_default(), Vec::new());
        let parse = |word: &str| match (JobId::parse(word), word.trim_end_matches(".-1").parse()) {
            (Some(id), _) => Some((id.cluster, Some(id.proc))),
            (None, cluster) => Some((cluster.ok()?, None)),
        };
        let named = BTreeSet::from_iter(listed.split([',', ' ']).filter_map(parse));
        for (cluster, proc) in named {
            match proc.map(|proc| JobId { cluster, proc }) {
                Some(id) => {
                    let job = self.queue.lock().job(id).map(|job| job.ad.clone());
                    outcomes.push((id, job.map_or(Outcome::NotFound, |job| order.foresee(&job))));
                }
                None if self.queue.lock().cluster(cluster).is_none() => {}
                None => {
                    let found = self.scan(Expr::parse(&format!("ClusterId == {cluster}")).ok()).all().await;
                    outcomes.extend(found.iter().map(|job| (job.id, order.foresee(&job.ad))));
                }
            }
        }
        outcomes
    }

    /// Gives the owners of the jobs that it changed.
    async fn carry_out(self: &Arc<Self>, order: Order, ids: Vec<JobId>) -> foldhash::HashSet<String> {
        let schedd = self.clone();
        off_thread(move || {
            let mut owners = foldhash::HashSet::default();
            for ids in ids.chunks(AT_ONCE) {
                let mut queue = schedd.queue.lock();
                owners.extend(ids.iter().filter_map(|id| order.apply(&mut queue, *id)));
                parking_lot::MutexGuard::unlock_fair(queue);
            }
            owners
        })
        .await
    }
}

impl Order {
    fn foresee(&self, job: &Ad) -> Outcome {
        let code = job.int("HoldReasonCode");
        let outcome = match (self.action, Status::of(job)) {
            (Action::Hold, Status::Held) if matches!(code, Some(code::USER_REQUEST | code::SPOOLING)) => {
                Outcome::AlreadyDone
            }
            (Action::Hold, Status::Idle | Status::Running | Status::Held) => Outcome::Success,
            (Action::Release, Status::Held) if code != Some(code::SPOOLING) => {
                // A job that was imported may be held for needing what Eyrie lacks.
                if crate::admission::check_features(job).is_ok() { Outcome::Success } else { Outcome::BadStatus }
            }
            (Action::Remove, Status::Removed) => Outcome::AlreadyDone,
            (Action::Remove, _) | (Action::Force, Status::Removed) | (Action::Vacate(_), Status::Running) => {
                Outcome::Success
            }
            _ => Outcome::BadStatus,
        };
        if outcome == Outcome::Success && !self.caller.may_change(job) { Outcome::Denied } else { outcome }
    }

    /// Gives the job's owner, unless the job has changed so that the action no longer suits it.
    fn apply(&self, queue: &mut Queue, id: JobId) -> Option<String> {
        let job = queue.job(id).filter(|job| self.foresee(&job.ad) == Outcome::Success)?.ad.clone();
        match self.action {
            Action::Hold => queue.hold(id, &self.hold),
            Action::Release => queue.release(id, &self.hold.reason),
            Action::Remove => {
                let is_gentle = job.boolean("WantGracefulRemoval");
                let how =
                    is_gentle.map_or(self.removal, |is_gentle| if is_gentle { Stop::Gently } else { Stop::AtOnce });
                queue.remove(id, &self.hold.reason, how);
            }
            Action::Force => {
                queue.stop(id, Stop::AtOnce);
                queue.change(id, |_, ad| _ = ad.set("LeaveJobInQueue", false));
                if Place::of(&job) == Place::Cloud {
                    queue.change(id, |_, ad| _ = ad.set(crate::cloud::FORCED, true));
                }
            }
            Action::Vacate(how) => queue.stop(id, how),
        }
        job.string("Owner").map(String::from)
    }
}
