//! `ACT_ON_JOBS`: hold, release, remove and vacate.
//!
//! An ad with the action and its jobs in; an ad with what would become of each out. The tool confirms, and is told once
//! the change is durable.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, Expr};
use eyrie_daemon::{AfterCommand, CommandError, CommandRequest};
use eyrie_job::attr;
use serde::{Deserialize, Serialize};

use crate::access::Caller;
use crate::job::{Hold, JobId, Place, Status, code, one_line};
use crate::order::Order;
use crate::query::expression;
use crate::queue::{Queue, Stop};
use crate::scan::while_wanted;
use crate::{Schedd, off_thread};

/// How long a reply waits for the save that comes before the action's events. Stock's tools give up after 20 s.
const FOR_EVENTS: Duration = Duration::from_secs(5);
/// The tool asks for each job's result, and not for totals.
const IN_DETAIL: i64 = 1;

/// The names are part of the queue's format.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Action {
    Hold,
    Release,
    Remove,
    /// Of a job that is removed already, and slow to go.
    Force,
    Vacate,
    VacateFast,
}

/// The numbers are those of the protocol.
#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Success = 1,
    NotFound = 2,
    BadStatus = 3,
    AlreadyDone = 4,
    Denied = 5,
    /// The job has used up `SYSTEM_MAX_RELEASES`.
    LimitExceeded = 6,
}

/// What an action would do.
#[derive(Default)]
struct Forecast {
    outcomes: Vec<(JobId, Outcome)>,
    /// Of the jobs that it would change.
    owners: BTreeSet<String>,
}

impl Schedd {
    pub(crate) async fn act_on_jobs(
        self: Arc<Self>,
        mut request: CommandRequest,
    ) -> Result<AfterCommand, CommandError> {
        let asked = request.receive().await?.ad()?;
        let settings = self.settings();
        let number = asked.int("JobAction").unwrap_or(0);
        let caller = settings.access.caller(request.peer());
        let (action, reason) = match number {
            1 => (Action::Hold, "HoldReason"),
            2 => (Action::Release, attr::RELEASE_REASON),
            3 => (Action::Remove, attr::REMOVE_REASON),
            4 => (Action::Force, attr::REMOVE_REASON),
            5 => (Action::Vacate, ""),
            6 => (Action::VacateFast, ""),
            8 | 9 => return Err(CommandError::Refused("Eyrie's schedd cannot suspend or continue jobs".into())),
            _ => return Err(CommandError::Refused(format!("Eyrie's schedd does not have the job action {number}"))),
        };
        let reason = asked.string(reason).map(|reason| format!("{reason} (by user {})", caller.name()));
        let reason = one_line(&reason.unwrap_or_default());
        let stream = request.stream()?;
        let Forecast { outcomes, owners } = while_wanted(stream, self.foresee(&asked, action, &caller)).await?;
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
        head.set("IsQueueSuperUser", caller.is_super).set("TotalJobAds", self.queue.lock().tallies.all.total());
        stream.send(stream.message().ad(&head.merge(&reply.build()).build())).await?;
        if ids.is_empty() || stream.receive().await?.int()? != 1 {
            return Ok(AfterCommand::Close);
        }
        let subcode = asked.int("HoldReasonSubCode").unwrap_or(0);
        let order = Order::Act { action, reason, subcode, ids: ids.into_iter().collect() };
        // Stock's tools take any number for a confirmation. Only a closed connection tells them of a failure.
        while_wanted(stream, self.carry_out(order)).await?.map_err(CommandError::Refused)?;
        // The order stands. This only lets the tool's user find its events in the logs.
        if tokio::time::timeout(FOR_EVENTS, self.saved()).await.is_ok_and(|saved| saved.is_ok()) {
            self.letters_written(owners).await;
        }
        stream.send(stream.message().int(1)).await?;
        Ok(AfterCommand::Close)
    }

    /// Removes the jobs that these name in `OtherJobRemoveRequirements`, as DAGMan does its nodes. It does not wait:
    /// `done` is called with each user's leaders once their dependents are removed.
    pub(crate) fn remove_dependents(
        self: &Arc<Self>,
        leaders: Vec<(JobId, Ad)>,
        done: impl FnOnce(Vec<JobId>) + Clone + Send + 'static,
    ) {
        let mut by_user = BTreeMap::<String, (BTreeMap<String, JobId>, Vec<JobId>)>::new();
        for (id, job) in leaders {
            let (wishes, ids) = by_user.entry(job.string(attr::USER).unwrap_or_default().into()).or_default();
            ids.push(id);
            if let Some(text) = job.string(attr::OTHER_JOB_REMOVE_REQUIREMENTS) {
                wishes.entry(text.into()).or_insert(id);
            }
        }
        for (user, (wishes, leaders)) in by_user {
            let schedd = self.clone();
            let done = done.clone();
            self.daemon.spawn(async move {
                let caller = Caller { user, is_super: false, is_known: true };
                for (text, leader) in wishes {
                    let Ok(constraint) = Expr::parse(&text) else { continue };
                    let found = schedd.scan(Some(constraint)).on_behalf_of(&caller).all().await;
                    let ids = found.iter().filter(|job| caller.may_change(&job.ad)).map(|job| job.id).collect();
                    let reason = format!(
                        "removed because <OtherJobRemoveRequirements = {text}> fired when job ({leader}) was removed"
                    );
                    let schedd = schedd.clone();
                    off_thread(move || {
                        schedd.apply_order(&Order::Act { action: Action::Remove, reason, subcode: 0, ids })
                    })
                    .await;
                }
                done(leaders);
            });
        }
    }

    async fn foresee(self: &Arc<Self>, asked: &Ad, action: Action, caller: &Caller) -> Forecast {
        let mut forecast = Forecast::default();
        if let Some(constraint) = expression(asked, "ActionConstraint") {
            self.foresee_matches(constraint, action, caller, &mut forecast).await;
            // A constraint means only the jobs that the action suits.
            forecast
                .outcomes
                .retain(|(_, outcome)| matches!(outcome, Outcome::Success | Outcome::Denied | Outcome::LimitExceeded));
            return forecast;
        }
        let listed = asked.string("ActionIds").unwrap_or_default();
        let parse = |word: &str| match (JobId::parse(word), word.trim_end_matches(".-1").parse()) {
            (Some(id), _) => Some((id.cluster, Some(id.proc))),
            (None, cluster) => Some((cluster.ok()?, None)),
        };
        let named = BTreeSet::from_iter(listed.split([',', ' ']).filter_map(parse));
        for (cluster, proc) in named {
            match proc.map(|proc| JobId { cluster, proc }) {
                Some(id) => {
                    let job = self.queue.lock().job(id).map(|job| job.ad.clone());
                    match job {
                        Some(job) => forecast.add(id, &job, self.outcome(action, caller, &job)),
                        None => forecast.outcomes.push((id, Outcome::NotFound)),
                    }
                }
                None if self.queue.lock().cluster(cluster).is_none() => {}
                None => {
                    let Ok(constraint) = Expr::parse(&format!("ClusterId == {cluster}")) else { continue };
                    self.foresee_matches(constraint, action, caller, &mut forecast).await;
                }
            }
        }
        forecast
    }

    async fn foresee_matches(
        self: &Arc<Self>,
        constraint: Expr,
        action: Action,
        caller: &Caller,
        forecast: &mut Forecast,
    ) {
        let mut scan = self.scan(Some(constraint)).on_behalf_of(caller);
        while let Some(page) = scan.page(|page| page).await {
            page.iter().for_each(|job| forecast.add(job.id, &job.ad, self.outcome(action, caller, &job.ad)));
        }
    }

    fn outcome(&self, action: Action, caller: &Caller, job: &Ad) -> Outcome {
        match action.outcome(job) {
            Outcome::Success if !caller.may_change(job) => Outcome::Denied,
            Outcome::Success
                if action == Action::Release && !caller.is_super && !self.settings().policy.may_release(job) =>
            {
                Outcome::LimitExceeded
            }
            outcome => outcome,
        }
    }
}

impl Forecast {
    fn add(&mut self, id: JobId, job: &Ad, outcome: Outcome) {
        self.outcomes.push((id, outcome));
        if let Some(owner) =
            job.string(attr::OWNER).filter(|owner| outcome == Outcome::Success && !self.owners.contains(&**owner))
        {
            self.owners.insert(owner.into());
        }
    }
}

impl Action {
    /// It does nothing if the job has changed so that the action no longer suits it.
    pub(crate) fn apply(self, queue: &mut Queue, id: JobId, reason: &str, subcode: i64, removal: Stop) {
        let Some(job) = queue.job(id).map(|job| job.ad.clone()) else { return };
        if self.outcome(&job) != Outcome::Success {
            return;
        }
        match self {
            Self::Hold => queue.hold(id, &Hold::new(code::USER_REQUEST, reason).with(subcode)),
            Self::Release => queue.release(id, reason),
            Self::Remove => {
                let is_gentle = job.boolean(attr::WANT_GRACEFUL_REMOVAL);
                let how = is_gentle.map_or(removal, |is_gentle| if is_gentle { Stop::Gently } else { Stop::AtOnce });
                queue.remove(id, reason, how);
            }
            Self::Force => {
                queue.stop(id, Stop::AtOnce);
                queue.change(id, |_, ad| _ = ad.set(attr::LEAVE_JOB_IN_QUEUE, false));
                if Place::of(&job) == Place::Cloud {
                    queue.change(id, |_, ad| _ = ad.set(crate::cloud::FORCED, true));
                }
            }
            Self::Vacate => queue.stop(id, Stop::Gently),
            Self::VacateFast => queue.stop(id, Stop::AtOnce),
        }
    }

    /// For a caller who may change the job.
    fn outcome(self, job: &Ad) -> Outcome {
        let code = job.int(attr::HOLD_REASON_CODE);
        match (self, Status::of(job)) {
            (Self::Hold, Status::Held) if matches!(code, Some(code::USER_REQUEST | code::SPOOLING)) => {
                Outcome::AlreadyDone
            }
            (Self::Hold, Status::Idle | Status::Running | Status::Held) => Outcome::Success,
            (Self::Release, Status::Held) if code != Some(code::SPOOLING) => {
                // A job that was imported may be held for needing what Eyrie lacks.
                if crate::admission::check_features(job).is_ok() { Outcome::Success } else { Outcome::BadStatus }
            }
            (Self::Remove, Status::Removed) => Outcome::AlreadyDone,
            (Self::Remove, _) | (Self::Force, Status::Removed) | (Self::Vacate | Self::VacateFast, Status::Running) => {
                Outcome::Success
            }
            _ => Outcome::BadStatus,
        }
    }
}
