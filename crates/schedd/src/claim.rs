//! A claim on a slot: one task, which asks for it, runs one job after another on it, and gives it up.

mod choice;
mod startd;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use eyrie_classad::{Ad, AdBuilder};
use eyrie_daemon::{AccessLevel, AfterCommand, ClaimId, CommandError, CommandRequest};
use eyrie_host::Instant;
use eyrie_job::attr;
use eyrie_wire::{Address, Command};
pub(crate) use startd::Unreached;
use tokio::sync::watch;
use tracing::{debug, info, warn};

use crate::Schedd;
use crate::job::JobId;
use crate::job::view::NEGOTIATOR_PREFIX;
use crate::queue::{Ending, Stop, Taken};
use crate::run::{Aftermath, Run};
use crate::suspects::{JobKind, Terms};

/// The most that `keep_claim_idle` may ask for.
const LONGEST_IDLE: Duration = Duration::from_secs(3600);
/// A slot's ad has these from the negotiator, and the slots that are carved from it do not.
const OF_THE_MATCH: [&str; 4] = ["RemotePool", "RemoteGroup", "RemoteNegotiatingGroup", "RemoteAutoregroup"];
/// Only the first slot that is carved is counted against these.
const LIMITS: &str = "MatchedConcurrencyLimits";

/// A slot that may be claimed. It holds secrets, so it cannot be printed.
pub(crate) struct Offer {
    id: String,
    /// The claim ids of the dynamic slots that must make room.
    victims: Vec<String>,
    pub(crate) slot: Ad,
    /// The negotiator's attributes, which the slots that are carved from this one inherit.
    notes: Ad,
    submitter: Arc<str>,
}

/// While it lives, the startd may call in its session.
pub(crate) struct Claim {
    pub(crate) schedd: Arc<Schedd>,
    id: Arc<str>,
    /// Under which it is saved.
    number: i64,
    pub(crate) session: Option<ClaimId>,
    /// Whether each of that session and the one for files is this claim's to end.
    has_sessions: [bool; 2],
    pub(crate) startd: Address,
    /// Empty for a claim that was found again after a restart.
    pub(crate) slot: Ad,
    /// See [`Offer::notes`].
    notes: Ad,
    submitter: Arc<str>,
    /// Whether the startd has ended it.
    pub(crate) ended: watch::Receiver<bool>,
}

/// How a running job's claim is stored: the startd's address, a space, and the claim id.
pub(crate) struct Whereabouts;

impl Whereabouts {
    pub(crate) fn text(startd: &str, id: &str) -> Arc<str> {
        format!("{startd} {id}").into()
    }
}

impl Offer {
    /// `claims` are separated by spaces.
    pub(crate) fn new(claims: &str, slot: Ad, submitter: Arc<str>) -> Self {
        let mut claims = claims.split_whitespace().map(String::from);
        let mut notes = Ad::builder();
        slot.iter()
            .filter(|it| is_from_negotiator(it.name().as_str()))
            .for_each(|it| _ = notes.copy(it.name().as_str(), it));
        Self { id: claims.next().unwrap_or_default(), victims: claims.collect(), slot, notes: notes.build(), submitter }
    }
}

fn is_from_negotiator(name: &str) -> bool {
    OF_THE_MATCH.iter().chain(&[LIMITS]).any(|own| own.eq_ignore_ascii_case(name))
        || name.get(..NEGOTIATOR_PREFIX.len()).is_some_and(|start| start.eq_ignore_ascii_case(NEGOTIATOR_PREFIX))
}

/// For an ad from a user or a worker.
fn without_negotiators_words(ad: &Ad) -> AdBuilder {
    let mut edited = ad.edit();
    for name in ad.iter().map(|attribute| attribute.name().as_str()).filter(|name| is_from_negotiator(name)) {
        edited.remove(name);
    }
    edited
}

impl Schedd {
    /// Claims the slot, if a job wants it. `named` is the job whose request the negotiator matched it with.
    pub(crate) fn consider(self: &Arc<Self>, offer: Offer, named: Option<JobId>) {
        let Offer { id, victims, slot, notes, submitter } = offer;
        let Some(startd) = slot.string("MyAddress").and_then(|address| Address::parse(&address).ok()) else {
            return warn!("a match is passed over, since its slot has no usable MyAddress");
        };
        let Some(claim) = Claim::open(self, &id, startd, slot, notes, submitter) else {
            return debug!("a match is passed over, since the schedd has that claim already or cannot keep it");
        };
        if let Some(job) = claim.choose(named, true) {
            self.daemon.spawn(claim.pursue(job, victims));
        }
    }

    /// Finds a job again that was running when the schedd stopped.
    pub(crate) fn resume(self: &Arc<Self>, job: Taken, whereabouts: &str) {
        let submitter = self.queue.lock().tallies.submitter(&job.ad).into();
        match Claim::reopen(self, whereabouts, submitter) {
            Some(claim) => self.daemon.spawn(async move {
                Run::resume(&claim, job).await;
                Box::pin(claim.release()).await;
            }),
            None => self.end_run(job.id, Ending::Lost("the schedd was restarted".into())),
        }
    }

    /// Gives up those claims from before a restart that no job has resumed. Their slots would else idle for minutes.
    pub(crate) fn release_orphans(self: &Arc<Self>, saved: Vec<(i64, Arc<str>)>) {
        for (number, whereabouts) in saved {
            if let Some(claim) = Claim::reopen(self, &whereabouts, "".into()) {
                self.daemon.spawn(async move { claim.release().await });
            }
            self.save_claim(number, None);
        }
    }

    /// `ALIVE` and `RELEASE_CLAIM`: a claim id in. To the first, the seconds until the next is due, or -1.
    pub(crate) async fn hear_of_claim(
        self: Arc<Self>,
        mut request: CommandRequest,
    ) -> Result<AfterCommand, CommandError> {
        self.admit_worker(&request.peer().clone(), AccessLevel::Read).await?;
        let id = request.receive().await?.secret()?;
        let claim = self.claims.lock().get(id.as_str()).cloned();
        if request.command() == Command::RELEASE_CLAIM {
            claim.map(|ended| ended.send_replace(true));
        } else {
            let seconds = self.settings().alive_interval.as_secs() as i64;
            let stream = request.stream()?;
            stream.send(stream.message().int(claim.map_or(-1, |_| seconds))).await?;
        }
        Ok(AfterCommand::Close)
    }

    /// Each running job holds a descriptor, unless its worker is simulated in this process.
    pub(crate) fn most_claims(&self) -> usize {
        self.settings().max_running.min(self.daemon.client().most_connections())
    }

    pub(crate) fn suspicion(&self) -> Terms {
        let settings = self.settings();
        Terms { failures: settings.set_aside_after, lasts: settings.set_aside_for, now: Instant::now() }
    }
}

impl Claim {
    /// `None` if there is one with this id, or if its worker could not call in its session.
    fn open(schedd: &Arc<Schedd>, id: &str, startd: Address, slot: Ad, notes: Ad, submitter: Arc<str>) -> Option<Self> {
        let id = Arc::<str>::from(id);
        let (sender, ended) = watch::channel(false);
        match schedd.claims.lock().entry(id.clone()) {
            std::collections::hash_map::Entry::Occupied(_) => return None,
            vacant => vacant.or_insert(sender),
        };
        let session = ClaimId::parse(&id).filter(|_| schedd.settings().match_password);
        let expect = |session: ClaimId| schedd.daemon.security().expect_worker(&session);
        let expected = session.as_ref().map_or([Ok(false), Ok(false)], |it| [it.clone(), it.for_files()].map(expect));
        let has_sessions = expected.each_ref().map(|outcome| matches!(outcome, Ok(true)));
        let number = schedd.latest_claim.fetch_add(1, Relaxed) + 1;
        let claim =
            Self { schedd: schedd.clone(), id, number, session, has_sessions, startd, slot, notes, submitter, ended };
        if let Some(why) = expected.iter().find_map(|outcome| outcome.as_ref().err()) {
            warn!("a claim on {} is given up, since its worker could not call back: {why}", claim.startd);
            schedd.daemon.spawn(async move { claim.release().await });
            return None;
        }
        schedd.save_claim(number, Some(claim.whereabouts()));
        Some(claim)
    }

    fn reopen(schedd: &Arc<Schedd>, whereabouts: &str, submitter: Arc<str>) -> Option<Self> {
        let (startd, id) = whereabouts.split_once(' ')?;
        Self::open(schedd, id, Address::parse(startd).ok()?, Ad::default(), Ad::default(), submitter)
    }

    pub(crate) fn whereabouts(&self) -> Arc<str> {
        Whereabouts::text(&self.startd.to_string(), &self.id)
    }

    /// The job's ad for the request for the claim. The startd accounts for the slot by some of its attributes, which
    /// are the negotiator's to say.
    fn with_terms_of_match(&self, job: &Ad) -> AdBuilder {
        let mut ad = without_negotiators_words(job);
        for attribute in OF_THE_MATCH.iter().filter_map(|name| self.slot.attribute(name)) {
            ad.copy(attribute.name().as_str(), attribute);
        }
        ad
    }

    /// The claim id less its secret.
    pub(crate) fn public_id(&self) -> String {
        format!("{}#...", self.id.rsplit_once('#').map_or("", |(public, _)| public))
    }

    async fn pursue(self, job: Taken, victims: Vec<String>) {
        let schedd = self.schedd.clone();
        let settings = self.schedd.settings();
        let route = self.slot.string("RemotePool").and_then(|pool| schedd.atlas.route(&pool));
        let settle = |id| route.iter().for_each(|route| route.settle(id));
        let claim = match Box::pin(self.request(&job, victims)).await {
            Ok(claim) => claim,
            Err(why) => {
                info!("job {} did not get its match: {why}", job.id);
                settle(job.id);
                return schedd.queue.lock().end(job.id, Ending::Unused, &settings.policy);
            }
        };
        drop(settings);
        let worker = claim.worker();
        schedd.suspects.lock().note_claim(&claim.submitter, &worker, true, Instant::now());
        let mut next = Some(job);
        while let Some(job) = next {
            let idle =
                Duration::from_secs(job.ad.int(attr::KEEP_CLAIM_IDLE).unwrap_or(0).max(0) as u64).min(LONGEST_IDLE);
            let kind = JobKind::of(&job.ad);
            schedd.suspects.lock().note_start(&claim.submitter, &worker, kind, Instant::now());
            let id = job.id;
            let Aftermath { is_usable, failed_quickly } = Run::start(&claim, job).await;
            settle(id);
            let terms = schedd.suspicion();
            if failed_quickly
                .is_some_and(|failed| schedd.suspects.lock().note_run(&claim.submitter, &worker, failed, terms))
                && schedd.suspects.lock().kinds_that_run_elsewhere(&claim.submitter).contains(&kind)
            {
                let submitter = &claim.submitter;
                let seconds = terms.lasts.as_secs();
                warn!(
                    "{worker:?} is set aside for {seconds} s: it fails the jobs of {submitter} at once, and others do not"
                );
            }
            let is_usable = is_usable && Box::pin(claim.deactivate(Stop::AtOnce)).await.unwrap_or(false);
            next = if is_usable { Box::pin(claim.await_job(idle)).await } else { None };
        }
        schedd.suspects.lock().note_claim(&claim.submitter, &worker, false, Instant::now());
        Box::pin(claim.release()).await;
    }

    async fn await_job(&self, idle: Duration) -> Option<Taken> {
        let deadline = eyrie_host::Instant::now() + idle;
        let mut ended = self.ended.clone();
        while !*ended.borrow() {
            let work = self.schedd.signals.work.notified();
            match self.choose(None, false) {
                None if eyrie_host::Instant::now() < deadline => {}
                job => return job,
            }
            tokio::select! {
                _ = tokio::time::timeout_at(deadline, work) => {}
                _ = ended.changed() => {}
            }
        }
        None
    }

    /// What is left of a partitionable slot goes to the submitter's next job, without the negotiator.
    fn offer_leftovers(&self, id: &str, slot: Ad) {
        let notes = self.notes.edit().remove(LIMITS).build();
        let submitter = self.submitter.clone();
        let slot = self.adopt(&slot, &notes);
        self.schedd.consider(Offer { id: id.into(), victims: Vec::new(), slot, notes, submitter }, None);
    }

    /// A slot that the startd has described, with what the negotiator said of this one.
    fn adopt(&self, slot: &Ad, notes: &Ad) -> Ad {
        let mut ad = without_negotiators_words(slot);
        ad.set("MyAddress", self.startd.to_string());
        ad.merge(notes).build()
    }

    fn worker(&self) -> String {
        self.slot.string("Machine").unwrap_or_default().into()
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.schedd.claims.lock().remove(&self.id);
        if !self.schedd.is_stopping.load(Relaxed) {
            self.schedd.save_claim(self.number, None);
        }
        let sessions = self.session.iter().flat_map(|session| [session.clone(), session.for_files()]);
        for (session, _) in sessions.zip(self.has_sessions).filter(|(_, is_ours)| *is_ours) {
            self.schedd.daemon.security().dismiss_worker(&session);
        }
    }
}
