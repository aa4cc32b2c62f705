//! The slots, and every change to them. No I/O: what must be told to others collects in [`PendingUpdates`].

mod derived;
mod describe;
mod disk;
mod drain;
mod review;
mod statistics;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub(crate) use derived::Latch;
pub(crate) use disk::BarredJobs;
use drain::DrainHistory;
pub(crate) use drain::{AfterDrain, Drain};
use eyrie_classad::{Ad, EvalContext, Name};
use statistics::Statistics;
use tokio::sync::oneshot;
use tracing::debug;

use crate::StartdSettings;
use crate::claim_id::{ClaimIdText, IssuedClaimId};
use crate::keyboard::LastInput;
use crate::layout::SlotLayout;
use crate::order::{Cause, Eviction, ShutdownMode, code};
use crate::resources::{Resources, STANDARD};
use crate::slot::{Activation, ClaimRequest, JobTimes, Kind, Slot, SlotClaim, SlotId, SlotState};

pub(crate) struct Machine {
    pub(crate) name: String,
    pub(crate) settings: Arc<StartdSettings>,
    /// As at the start.
    pub(crate) layout: SlotLayout,
    pub(crate) slots: BTreeMap<SlotId, Slot>,
    /// The attributes that all slots have in common.
    pub(crate) host: Ad,
    pub(crate) reports: crate::cron::CronAds,
    pub(crate) drain: Option<Drain>,
    drain_history: DrainHistory,
    pub(crate) leaving: Option<Eviction>,
    /// Why the scratch disk cannot take these jobs.
    disk_faults: BTreeMap<BarredJobs, String>,
    statistics: Statistics,
    /// The `STARTD_SLOT_ATTRS` of all slots.
    shared: Ad,
    pub(crate) last_input: LastInput,
    started: i64,
    /// When the last claim ended, or else when the startd began.
    pub(crate) idle_since: i64,
    pub(crate) pending: PendingUpdates,
    pub(crate) now: i64,
    issue: Box<dyn Fn(bool) -> IssuedClaimId + Send>,
}

#[derive(Default)]
pub(crate) struct PendingUpdates {
    pub(crate) changed: BTreeSet<SlotId>,
    /// Something has changed that the startd's own ad shows too.
    pub(crate) concerns_daemon: bool,
    /// The names of slots that are no more.
    pub(crate) gone: BTreeSet<Arc<str>>,
    /// Something has changed that a match could depend on.
    pub(crate) is_urgent: bool,
    /// Claims whose schedds are yet to hear that they have ended.
    pub(crate) ended: Vec<SlotClaim>,
}

pub(crate) enum ClaimGrant {
    Now(SlotId),
    /// When the slot's job has left. The sender is dropped if that is called off.
    Later(oneshot::Receiver<()>),
}

pub(crate) enum Refusal {
    /// The last job has yet to leave.
    NotYet,
    Never(String),
}

impl Machine {
    pub(crate) fn new(
        name: String,
        settings: Arc<StartdSettings>,
        now: i64,
        issue: Box<dyn Fn(bool) -> IssuedClaimId + Send>,
    ) -> Self {
        let layout = settings.layout.clone();
        let host = settings.facts.clone();
        let (slots, reports, drain, leaving, pending) = Default::default();
        let mut machine = Self {
            name,
            settings,
            layout,
            slots,
            host,
            reports,
            drain,
            drain_history: DrainHistory::default(),
            leaving,
            disk_faults: BTreeMap::new(),
            statistics: Statistics::default(),
            shared: Ad::default(),
            last_input: LastInput::default(),
            started: now,
            idle_since: now,
            pending,
            now,
            issue,
        };
        for (number, plan) in (1..).zip(machine.layout.slots.clone()) {
            let kind = if plan.is_partitionable { Kind::Partitionable } else { Kind::Static };
            machine.add(SlotId(number, 0), kind, plan.size);
        }
        machine
    }

    /// False if the slots would be laid out differently, which they are not until the next start.
    pub(crate) fn reconfigure(&mut self, settings: Arc<StartdSettings>) -> bool {
        for (id, slot) in &mut self.slots {
            slot.terms = settings.terms.get(id.0 - 1).unwrap_or(&slot.terms).clone();
        }
        self.reports.keep_those_of(&settings.cron);
        self.settings = settings;
        self.shared = Ad::default();
        self.touch_all();
        self.settings.layout.is_like(&self.layout)
    }

    pub(crate) fn touch_all(&mut self) {
        self.pending.changed.extend(self.slots.keys());
        self.pending.concerns_daemon = true;
        self.pending.is_urgent = true;
    }

    /// For when the address in them no longer leads here.
    pub(crate) fn renew_offers(&mut self) {
        Vec::from_iter(self.slots.keys().copied()).into_iter().for_each(|id| _ = self.renew_offer(id));
    }

    pub(crate) fn is_vacant(&self) -> bool {
        self.slots.values().all(|slot| slot.claim.is_none())
    }

    pub(crate) fn holding(&self, claim_id: &ClaimIdText) -> Option<SlotId> {
        self.find(|slot| slot.claim.as_ref().is_some_and(|claim| claim.claim_id.id == *claim_id))
    }

    pub(crate) fn find(&self, is_it: impl Fn(&Slot) -> bool) -> Option<SlotId> {
        self.slots.iter().find(|(_, slot)| is_it(slot)).map(|(id, _)| *id)
    }

    pub(crate) fn claim(&mut self, id: SlotId) -> Option<&mut SlotClaim> {
        self.slots.get_mut(&id)?.claim.as_mut()
    }

    /// Changes the claim with this id, if there is one, and acts on the result.
    pub(crate) fn with_claim<T>(
        &mut self,
        claim_id: &ClaimIdText,
        change: impl FnOnce(&mut SlotClaim) -> T,
    ) -> Option<T> {
        let id = self.holding(claim_id)?;
        let result = change(self.claim(id)?);
        self.review(id);
        Some(result)
    }

    pub(crate) fn evict(&mut self, id: SlotId, eviction: Eviction) {
        self.claim(id).into_iter().for_each(|claim| eviction.clone().join(&mut claim.eviction));
        self.review(id);
    }

    pub(crate) fn note_match(&mut self, claim_id: &ClaimIdText) {
        let is_it =
            |slot: &Slot| slot.offer.id == *claim_id && slot.kind == Kind::Static && slot.phase == SlotState::Unclaimed;
        if let Some(id) = self.find(is_it) {
            self.slots.entry(id).and_modify(|slot| slot.matched_at = Some(self.now));
            self.review(id);
        }
    }

    /// The error says why not.
    pub(crate) fn request(&mut self, claim_id: &ClaimIdText, application: ClaimRequest) -> Result<ClaimGrant, String> {
        self.statistics.claim_requests.count(self.now);
        let id =
            self.find(|slot| slot.offer.id == *claim_id).ok_or("its claim id is old, or was never this startd's")?;
        self.slots.entry(id).and_modify(|slot| slot.matched_at = None);
        self.settle(id);
        // Whatever comes of it, the id is spent.
        let ad = self.ad(id);
        let claim_id = self.renew_offer(id).ok_or("the slot is gone")?;
        let now = self.now;
        let slot = &self.slots[&id];
        let of_slot = |name| EvalContext::modest(now).my(&ad).target(&application.job).attribute(&Name::new(name));
        if !of_slot("Requirements").is_true() {
            let unmet = first_unmet(&ad, &application.job, now);
            return Err(format!("{id} refuses the job: {}", unmet.unwrap_or("it takes none now".into())));
        }
        let rank = of_slot("Rank").as_real().unwrap_or(0.0);
        let carved = self.amounts(&ad, &slot.resources, &application.job);
        let rivals = slot.claim.iter().chain(slot.successor.iter().map(|(claim, _)| claim));
        if rivals.into_iter().any(|rival| rival.rank > rank) {
            return Err(format!("{id} has a claim of a higher RANK"));
        }
        let (has_run, is_forsaken, eviction, run) = Default::default();
        let began = now;
        let renewed = now;
        let asked = now;
        let began_while_draining = self.drain.is_some();
        let claim = SlotClaim {
            claim_id,
            match_attributes: match_attributes(&application.job),
            concurrency_limits: concurrency_limits(&application.job, &ad, now),
            past_jobs: JobTimes::default(),
            application,
            rank,
            began,
            renewed,
            asked,
            has_run,
            began_while_draining,
            eviction,
            is_forsaken,
            run,
        };
        let id = if slot.kind == Kind::Partitionable { self.carve(id, &carved)? } else { id };
        let slot = self.slots.get_mut(&id).ok_or("the slot is gone")?;
        if slot.claim.is_none() {
            slot.claim = Some(claim);
            self.settle(id);
            return Ok(ClaimGrant::Now(id));
        }
        let statistics = &mut self.statistics;
        statistics.preemptions.count(now);
        match slot.claim.as_ref().is_some_and(|holder| rank > holder.rank) {
            true => statistics.rank_preemptions.count(now),
            false => statistics.priority_preemptions.count(now),
        }
        let (sender, turn) = oneshot::channel();
        slot.successor = Some((claim, sender));
        self.review(id);
        Ok(ClaimGrant::Later(turn))
    }

    /// Kills the jobs of dynamic slots whose room a negotiator has promised to another. The error says why not.
    pub(crate) fn make_room(&mut self, claim_id: &ClaimIdText, victims: &[ClaimIdText]) -> Result<(), String> {
        let parent = self.find(|slot| slot.offer.id == *claim_id).ok_or("its claim id is old")?;
        let is_victim = |slot: &Slot| {
            victims.contains(&slot.offer.id) || slot.claim.iter().any(|it| victims.contains(&it.claim_id.id))
        };
        let ids =
            Vec::from_iter(self.slots.range(parent.children()).filter(|(_, slot)| is_victim(slot)).map(|(id, _)| *id));
        if let Some(id) = ids.iter().find(|id| self.ad(**id).int("RetirementTimeRemaining") > Some(0)) {
            return Err(format!("the job in {id} has retirement time left"));
        }
        ids.into_iter().for_each(|id| self.evict(id, Cause::new(code::PRIORITY, PREEMPTED).at(ShutdownMode::Fast)));
        Ok(())
    }

    /// Gives the slot's ad as the job is to see it.
    pub(crate) fn activate(
        &mut self,
        claim_id: &ClaimIdText,
        job: &Ad,
        run: impl FnOnce() -> Activation,
    ) -> Result<(SlotId, Ad), Refusal> {
        self.statistics.activation_requests.count(self.now);
        let id = self.holding(claim_id).ok_or(Refusal::Never("it has no such claim".into()))?;
        match self.slots[&id].run() {
            Some(run) if run.vacating_since.is_some() => return Err(Refusal::NotYet),
            Some(_) => return Err(Refusal::Never(format!("{id} is running a job already"))),
            None => {}
        }
        let ad = self.ad(id);
        let now = self.now;
        if let Some(unmet) = first_unmet(&ad, job, now) {
            return Err(Refusal::Never(format!("{id} refuses it: {unmet}")));
        }
        let Some(claim) = self.claim(id) else { return Err(Refusal::NotYet) };
        let mut trusted = job.edit();
        for name in OF_THE_MATCH {
            match claim.match_attributes.attribute(name) {
                Some(attribute) => trusted.copy(name, attribute),
                None => trusted.remove(name),
            };
        }
        let job = trusted.build();
        let mut run = run();
        run.allowance = review::allowance(&ad, &job, 0, now);
        claim.rank =
            EvalContext::modest(now).my(&ad).target(&job).attribute(&Name::new("Rank")).as_real().unwrap_or(0.0);
        claim.concurrency_limits = concurrency_limits(&job, &ad, now);
        claim.application.job = job;
        claim.has_run = true;
        claim.run = Some(run);
        self.statistics.job_starts.count(now);
        self.settle(id);
        Ok((id, self.ad(id)))
    }

    /// The claim's job has left. With an `eviction`, the claim takes no other.
    pub(crate) fn end_job(&mut self, claim_id: &ClaimIdText, eviction: Option<Eviction>) {
        let now = self.now;
        let Some(id) = self.holding(claim_id) else { return };
        let cpus = self.slots[&id].resources.cpus();
        let Some(claim) = self.claim(id) else { return };
        let Some(run) = claim.run.take() else { return };
        claim.past_jobs = claim.past_jobs.plus(run.times(now));
        claim.renewed = now;
        if let Some(eviction) = eviction {
            eviction.join(&mut claim.eviction);
        }
        self.statistics.busy_times.record((now - run.began) as f64, now);
        self.statistics.job_durations.record(run.usage.borrow().real("JobDuration").unwrap_or(0.0), now);
        if run.orders.borrow().cause().is_some_and(|cause| cause.code == code::DRAINING) {
            self.drain_history.badput += run.times(now).running * cpus;
        }
        if id == id.top() {
            self.fit_slot_to_disk(id);
        }
        self.review(id);
    }

    /// Ends the claim, whether it holds its slot or waits for it.
    pub(crate) fn release(&mut self, claim_id: &ClaimIdText) {
        self.with_claim(claim_id, |claim| {
            claim.is_forsaken = true;
            Cause::new(code::RELEASED, "Schedd released the claim").at(ShutdownMode::Fast).join(&mut claim.eviction);
        });
        if let Some(id) =
            self.find(|slot| slot.successor.as_ref().is_some_and(|(claim, _)| claim.claim_id.id == *claim_id))
        {
            self.slots.entry(id).and_modify(|slot| slot.successor = None);
            self.review(id);
        }
    }

    /// How much of each resource a slot that is carved for the job gets.
    fn amounts(&self, slot: &Ad, free: &Resources, job: &Ad) -> Vec<i64> {
        let context = EvalContext::modest(self.now).my(job).target(slot);
        let amount = |(at, resource): (usize, &crate::resources::SlotResource)| {
            let asked = context.attribute(&Name::new(&format!("Request{}", resource.name))).as_real();
            let asked = (asked.unwrap_or(0.0).ceil() as i64).max((at < STANDARD.len()).into());
            let rounding = self.settings.rounding.get(at).and_then(Option::as_ref);
            let rounded = rounding.and_then(|expr| expr.eval(&context).as_real()).map_or(asked, |it| it.ceil() as i64);
            rounded.min(resource.amount).max(asked)
        };
        free.0.iter().enumerate().map(amount).collect()
    }

    fn carve(&mut self, parent: SlotId, amounts: &[i64]) -> Result<SlotId, String> {
        let free = &mut self.slots.get_mut(&parent).ok_or("the slot is gone")?.resources;
        let resources = free.take(amounts).map_err(|name| format!("{parent} has too little {name} left"))?;
        let taken = (1..).zip(self.slots.range(parent.children())).take_while(|(number, (id, _))| id.1 == *number);
        let id = SlotId(parent.0, taken.count() + 1);
        self.slots.entry(parent).and_modify(|parent| parent.children_changed = self.now);
        self.add(id, Kind::Dynamic, resources);
        Ok(id)
    }

    fn add(&mut self, id: SlotId, kind: Kind, resources: Resources) {
        let name = Arc::from(format!("{id}@{}", self.name));
        let terms =
            self.slots.get(&id.top()).map_or_else(|| &self.settings.terms[id.0 - 1], |parent| &parent.terms).clone();
        self.pending.gone.remove(&name);
        let offer = (self.issue)(self.settings.match_password);
        self.slots.insert(id, Slot::new(name, kind, terms, resources, offer, self.now));
        self.touch(id);
    }

    /// For a claim that has no job.
    fn close(&mut self, id: SlotId) {
        let Some(slot) = self.slots.get_mut(&id) else { return };
        debug!("the claim on {id} has ended");
        self.pending.ended.extend(slot.claim.take().filter(|claim| !claim.is_forsaken));
        self.idle_since = self.now;
        let successor = slot.successor.take().filter(|_| self.leaving.is_none() && self.drain.is_none());
        if let Some((claim, ())) = successor.and_then(|(claim, turn)| Some((claim, turn.send(()).ok()?))) {
            slot.enter(slot.phase, self.now);
            slot.entered_state = self.now;
            slot.claim = Some(SlotClaim { began: self.now, renewed: self.now, ..claim });
        } else if slot.kind == Kind::Dynamic {
            let Some(Slot { name, resources, .. }) = self.slots.remove(&id) else { return };
            self.slots.entry(id.top()).and_modify(|parent| {
                parent.resources.give_back(resources);
                parent.children_changed = self.now;
            });
            self.fit_slot_to_disk(id);
            self.share_attributes(id);
            self.pending.changed.remove(&id);
            self.pending.gone.insert(name);
            return self.touch(id.top());
        }
        self.touch(id);
        self.settle(id);
    }

    /// Gives the old one.
    fn renew_offer(&mut self, id: SlotId) -> Option<IssuedClaimId> {
        self.touch(id);
        Some(std::mem::replace(&mut self.slots.get_mut(&id)?.offer, (self.issue)(self.settings.match_password)))
    }

    fn touch(&mut self, id: SlotId) {
        self.pending.changed.extend([id, id.top()]);
        self.pending.is_urgent = true;
    }
}

/// Which of the slot's conditions the job does not meet.
fn first_unmet(slot: &Ad, job: &Ad, now: i64) -> Option<String> {
    let holds = |name| EvalContext::modest(now).my(slot).target(job).attribute(&Name::new(name)).is_true();
    if let Some(fault) = slot.string("EyrieScratchFault").filter(|_| !holds("EyrieScratchTakesJob")) {
        return Some(fault.into_owned());
    }
    let unmet = ["Start", "EyrieSupportsJob", "WithinResourceLimits"].into_iter().find(|name| !holds(name));
    unmet.map(|name| format!("{name} is not true"))
}

/// Values only, since an expression could mean something else in the slot's ad.
fn match_attributes(request: &Ad) -> Ad {
    let renamed = [("RemoteOwner", "User"), ("RemoteScheddName", "ScheddName"), ("RemoteProject", "ProjectName")];
    let mut attributes = Ad::builder();
    for (name, from) in OF_THE_MATCH.map(|name| (name, name)).into_iter().chain(renamed) {
        if request.attribute(from).is_some() {
            attributes.set(name, request.value(from));
        }
    }
    if request.attribute("RemoteNegotiatingGroup").is_some() && request.attribute("RemoteAutoregroup").is_none() {
        attributes.set("RemoteAutoregroup", false);
    }
    attributes.build()
}

/// With `concurrency_limits_expr`, they depend on the slot.
fn concurrency_limits(job: &Ad, slot: &Ad, now: i64) -> Option<String> {
    let limits = EvalContext::modest(now).my(job).target(slot).attribute(&Name::new("ConcurrencyLimits"));
    limits.as_str().map(str::to_lowercase)
}

const PREEMPTED: &str = "Preempted for a Priority user";
/// What the negotiator says of a match. It comes with the request for the claim.
const OF_THE_MATCH: [&str; 3] = ["RemoteGroup", "RemoteNegotiatingGroup", "RemoteAutoregroup"];
