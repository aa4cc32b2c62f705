//! One run of a job on a claim: what stock spends a shadow process on.

mod calls;
mod expand;
mod ferry;
mod matched;
mod reconnect;
mod usage;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, AdBuilder, Name, path_from_text};
use eyrie_host::{Instant, now};
use eyrie_job::attr;
use eyrie_wire::{Stream, WireError};
pub(crate) use ferry::Ferry;
use ferry::Pass;
use matched::{MachineAttrs, describe_match};
use tokio::sync::watch;
use tokio::time::{sleep_until, timeout};
use tracing::debug;
pub(crate) use usage::absorb_exit;

use crate::Schedd;
use crate::claim::Claim;
use crate::job::edit::{EXECUTION_END, IS_EXECUTING, is_executing, vacate_reason};
use crate::job::{Hold, JobId, Place, Status, code, evaluated_int, view};
use crate::queue::{Ending, Job, Stop, Taken};
use crate::suspects::QUICK;

/// How long a starter gets to leave by itself, once it has reported its job's end or a transfer has failed.
const FAREWELL: Duration = Duration::from_secs(5);
/// How long a worker gets to end a job. After that the schedd gives up the claim, and takes no more files.
const TO_STOP_GENTLY: Duration = Duration::from_secs(3600);
/// On top of a job's own `JobMaxVacateTime`.
const TO_SEND_FILES: Duration = Duration::from_secs(600);
const TO_STOP_AT_ONCE: Duration = Duration::from_secs(30);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// Until the starter says how often it reports.
const FIRST_SILENCE: Duration = Duration::from_secs(86_400);

pub(crate) struct Run<'a> {
    claim: &'a Claim,
    schedd: &'a Arc<Schedd>,
    id: JobId,
    stop: watch::Receiver<Stop>,
    /// What the startd has been told.
    told: Stop,
    pass: Pass,
    /// Whether the job's program has begun.
    is_executing: bool,
    /// The `MATCH_*` attributes that this match has added. Stock's workers do not get them.
    new_expansions: Vec<Name>,
    /// The job's scratch directory, from when the starter names it until the execute event does.
    scratch: Option<String>,
    /// The starter's latest update, if that says how the program ended.
    exit_report: Option<Ad>,
    last_contact: Instant,
    /// After so long without a call, the connection counts as lost.
    silence: Duration,
}

/// What a run means for its claim.
#[derive(Default)]
pub(crate) struct Aftermath {
    pub(crate) is_usable: bool,
    /// `None` if the run says nothing about the worker.
    pub(crate) failed_quickly: Option<bool>,
}

enum Break {
    /// The starter has said its last, and this is the connection on which it did.
    Reported(Ending, Box<Stream>),
    /// The starter may still be there.
    Abandoned(Ending),
    Disconnected(WireError),
}

impl<'a> Run<'a> {
    /// Runs the job to its end, and gives it back.
    pub(crate) async fn start(claim: &'a Claim, job: Taken) -> Aftermath {
        let schedd = &claim.schedd;
        let id = job.id;
        schedd.starts.turn(schedd.settings().starts).await;
        let began = Instant::now();
        let (mut run, stream) = match Box::pin(Self::launch(claim, job)).await {
            Ok(launched) => launched,
            Err((ending, aftermath)) => {
                schedd.end_run(id, ending);
                return aftermath;
            }
        };
        let (is_reported, has_failed) = run.follow(Ok(stream)).await;
        let failed_quickly = (run.told == Stop::No).then(|| has_failed && began.elapsed() < QUICK);
        // A job is vacated so that it goes elsewhere, so stock gives up the claim then.
        let is_vacated = |job: &Job| job.status == Status::Idle && vacate_reason(&job.ad).is_some();
        let is_usable = is_reported && !schedd.queue.lock().job(id).is_some_and(is_vacated);
        Aftermath { is_usable, failed_quickly }
    }

    /// For a job that was running when the schedd stopped.
    pub(crate) async fn resume(claim: &'a Claim, job: Taken) {
        let schedd = &claim.schedd;
        let id = job.id;
        match Box::pin(Self::new(claim, job)).await {
            Ok(mut run) => _ = run.follow(Err(None)).await,
            Err(hold) => schedd.end_run(id, Ending::Failed(hold)),
        }
    }

    async fn new(claim: &'a Claim, job: Taken) -> Result<Self, Hold> {
        let schedd = &claim.schedd;
        Ok(Self {
            claim,
            schedd,
            id: job.id,
            told: Stop::No,
            pass: Pass::issue(schedd, job.id, &view::as_matched(&job.ad).build()).await?,
            stop: job.stop,
            is_executing: is_executing(&job.ad),
            new_expansions: Vec::new(),
            scratch: None,
            exit_report: None,
            last_contact: Instant::now(),
            silence: FIRST_SILENCE,
        })
    }

    async fn launch(claim: &'a Claim, mut job: Taken) -> Result<(Self, Stream), (Ending, Aftermath)> {
        let schedd = &claim.schedd;
        let id = job.id;
        let usable = || Aftermath { is_usable: true, failed_quickly: None };
        let refused = |hold| (Ending::Refused(hold), usable());
        // The claim would take a job that is not held again at once.
        let unfit =
            |why: Hold| if why.is_passing() { (Ending::Failed(why), Aftermath::default()) } else { refused(why) };
        // It may have been edited since it was taken.
        job.ad = schedd.queue.lock().job(id).map_or(job.ad, |current| current.ad.clone());
        let expansions = expand::all(&job.ad, &claim.slot, now()).map_err(refused)?;
        let new_expansions = expansions.iter().map(|it| it.name().clone()).filter(|name| job.ad.get(name).is_none());
        let new_expansions = Vec::from_iter(new_expansions);
        {
            let mut queue = schedd.queue.lock();
            if !queue.start(id, claim.whereabouts(), |old, ad| describe_match(claim, old, ad.merge(&expansions))) {
                return Err((Ending::Unused, usable()));
            }
            job.ad = queue.job(id).map_or(job.ad, |current| current.ad.clone());
        }
        let run = Self { new_expansions, ..Self::new(claim, job).await.map_err(unfit)? };
        // A job whose claim is not on disk could not be found again after a crash, and would run twice.
        let ad = run.ad_for_worker().build();
        let (saved, checked) = tokio::join!(schedd.saved(), run.check_iwd(&ad));
        checked.map_err(refused)?;
        saved.map_err(|_| (Ending::Unused, Aftermath::default()))?;
        if !run.is_wanted() {
            return Err((Ending::Unused, usable()));
        }
        match claim.activate(&ad).await {
            Ok(stream) => Ok((run, stream)),
            Err(why) => {
                let why = Hold::new(code::NOT_ACTIVATED, format!("Failed to activate claim: {why}"));
                Err((Ending::Failed(why), Aftermath { is_usable: false, failed_quickly: Some(true) }))
            }
        }
    }

    /// A job whose directory is gone could deliver nothing, so it is held before it has run. The check gives way to a
    /// request to stop, since the directory's disk may hang.
    async fn check_iwd(&self, job: &Ad) -> Result<(), Hold> {
        let owner = job.string(attr::OWNER).unwrap_or_default();
        let iwd = job.string(attr::IWD).unwrap_or_default();
        let account = self.schedd.accounts.find(&owner).await.map_err(|why| Hold::new(code::NO_ACCOUNT, why))?;
        let inside = std::path::Path::new("/").join(path_from_text(&iwd)).join(".");
        let enter = move || account.act(|| std::fs::metadata(inside)).flatten();
        let mut stop = self.stop.clone();
        let entered = tokio::select! {
            entered = eyrie_os_user::on_owner_thread(&owner, enter) => entered,
            _ = stop.wait_for(|stop| *stop != Stop::No) => return Ok(()),
        };
        entered.map(drop).map_err(|why| {
            let number = why.raw_os_error().unwrap_or(0);
            let problem = nix::errno::Errno::from_raw(number).desc();
            let reason = format!("Cannot access initial working directory {iwd}: {problem}");
            Hold::new(code::IWD_ERROR, reason).with(number.into())
        })
    }

    /// Sees the job through, and gives it back. Says whether the starter reported the end, and whether the job failed.
    ///
    /// Without a connection, it is given the error that ended the last one, if this process had one.
    async fn follow(&mut self, connection: Result<Stream, Option<WireError>>) -> (bool, bool) {
        let stop = self.stop.clone();
        let reviews = self.schedd.keep_reviewing(self.id);
        let to_stop_gently = time_to_stop_gently(&self.job());
        let (ending, stream) = tokio::select! {
            ended = self.attend(connection) => ended,
            never = reviews => match never {},
            () = overdue(stop, to_stop_gently) => (vacated(), None),
        };
        Box::pin(self.conclude(ending, stream)).await
    }

    /// Gives the connection too, if the starter has reported the end on it.
    async fn attend(&mut self, mut connection: Result<Stream, Option<WireError>>) -> (Ending, Option<Stream>) {
        let mut pause = Duration::ZERO;
        loop {
            let stream = match connection {
                Ok(stream) => stream,
                Err(why) => match Box::pin(self.reconnect(why)).await {
                    Ok(stream) => stream,
                    Err(ending) => return (ending, None),
                },
            };
            let connected = Instant::now();
            match self.serve(stream).await {
                Break::Reported(ending, stream) => return (ending, Some(*stream)),
                Break::Abandoned(ending) => return (ending, None),
                Break::Disconnected(why) => connection = Err(Some(why)),
            }
            // A starter that hangs up each time is called less and less often.
            sleep_until(connected + pause).await;
            pause = if connected.elapsed() > 2 * LONGEST_PAUSE {
                Duration::ZERO
            } else {
                (pause * 2).clamp(Duration::from_secs(1), LONGEST_PAUSE)
            };
        }
    }

    async fn serve(&mut self, mut stream: Stream) -> Break {
        // After a failed transfer: its hold, and until when the starter may give its own account for the event log.
        let mut failed: Option<(Hold, Instant)> = None;
        loop {
            let told = self.told;
            let ferry = self.pass.ferry().clone();
            let step = tokio::select! {
                biased;
                Ok(stop) = async { self.stop.wait_for(|stop| *stop > told).await.map(|stop| *stop) } => Err(stop),
                readable = stream.readable() => Ok(readable),
                hold = ferry.failure(), if failed.is_none() => {
                    failed = Some((hold, Instant::now() + FAREWELL));
                    continue;
                }
                Some(hold) = async {
                    let (hold, deadline) = failed.as_ref()?;
                    sleep_until(*deadline).await;
                    Some(hold.clone())
                } => return Break::Abandoned(Ending::Failed(hold)),
                () = sleep_until(self.last_contact + self.silence) => Ok(Err(WireError::TimedOut(self.silence.as_secs()))),
            };
            match step {
                Ok(Ok(())) => match Box::pin(self.answer(&mut stream)).await {
                    Ok(None) => {}
                    Ok(Some(calls::Last::Exit(ending))) => return Break::Reported(ending, stream.into()),
                    Ok(Some(calls::Last::Error(hold))) => return Break::Abandoned(Ending::Failed(hold)),
                    Err(why) => return Break::Disconnected(why),
                },
                Ok(Err(why)) => return Break::Disconnected(why),
                Err(stop) if Box::pin(self.pass_on(stop)).await => {}
                Err(_) => return Break::Abandoned(vacated()),
            }
        }
    }

    /// Tells the startd to stop the job. False if it cannot be reached.
    async fn pass_on(&mut self, stop: Stop) -> bool {
        self.schedd.stops.turn(self.schedd.settings().stops).await;
        self.told = stop;
        let outcome = self.claim.deactivate(stop).await;
        outcome.inspect_err(|why| debug!("job {} is left to its lease: {why}", self.id)).is_ok()
    }

    async fn conclude(&mut self, ending: Ending, stream: Option<Stream>) -> (bool, bool) {
        let schedd = self.schedd;
        self.pass.revoke();
        schedd.queue.lock().annotate_job(self.id, |job| _ = job.end_activation(job.old.int(EXECUTION_END)));
        let is_clean = |job: Ad| job.int("ExitCode") == Some(0) && job.boolean("ExitBySignal") != Some(true);
        let has_failed = !(matches!(ending, Ending::Exited) && is_clean(self.job()));
        schedd.end_run(self.id, ending);
        let Some(mut stream) = stream else { return (false, has_failed) };
        // Until the starter is answered it keeps the job's end, and tells it again to a schedd that has restarted.
        while schedd.saved().await.is_err() {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        if stream.send(stream.message().int(0)).await.is_ok() {
            let _ = timeout(FAREWELL, stream.readable()).await;
        }
        (true, has_failed)
    }

    fn job(&self) -> Ad {
        self.schedd.queue.lock().job(self.id).map(|job| job.ad.clone()).unwrap_or_default()
    }

    fn is_wanted(&self) -> bool {
        *self.stop.borrow() == Stop::No
            && self.schedd.queue.lock().job(self.id).is_some_and(|job| job.status == Status::Running)
    }

    fn ad_for_worker(&self) -> AdBuilder {
        let job = self.job();
        let settings = self.schedd.settings();
        let mut ad = view::as_matched(&job);
        if job.attribute(attr::JOB_LEASE_DURATION).is_none() && settings.default_lease > 0 {
            ad.set(attr::JOB_LEASE_DURATION, settings.default_lease);
        }
        // The startd has these from the request for the claim, and must not hear others from the job.
        for name in ["RemoteGroup", "RemoteNegotiatingGroup", "RemoteAutoregroup", "ScheddName", IS_EXECUTING] {
            ad.remove(name);
        }
        for name in job.iter().map(|attribute| attribute.name().as_str()) {
            let name = name.strip_prefix(view::EXPANDED_PREFIX).unwrap_or(name);
            if name.starts_with(view::NEGOTIATOR_PREFIX) && self.claim.slot.attribute(name).is_none() {
                ad.remove(name);
            }
        }
        if let Some(resources) = self.claim.slot.attribute("MachineResources") {
            ad.copy("ProvisionedResources", resources);
        }
        for name in &self.new_expansions {
            ad.remove(name.as_str());
        }
        self.introduce(ad.set(attr::OS_USER, job.value(attr::OWNER)));
        ad
    }

    /// What a starter must know of its shadow.
    fn introduce(&self, ad: &mut AdBuilder) {
        let address = self.schedd.daemon.address().to_string();
        ["ShadowIpAddr", "TransferSocket", "MyAddress"].iter().for_each(|name| _ = ad.set(name, address.as_str()));
        ad.set("ShadowVersion", eyrie_wire::VERSION).set("UidDomain", self.schedd.settings().uid_domain.as_str());
    }
}

impl Schedd {
    /// Gives back a job that was taken to be run on a worker or on this host.
    pub(crate) fn end_run(self: &Arc<Self>, id: JobId, ending: Ending) {
        let settings = self.settings();
        let Some((ad, has_run)) = self.queue.lock().job(id).map(|job| (job.ad.clone(), job.claim.is_some())) else {
            return;
        };
        // A user's expressions may be slow, so they are evaluated while the queue is not locked.
        let ending = match ending {
            Ending::Exited => Ending::Judged(settings.policy.at_exit(&ad, now())),
            other => other,
        };
        let machine_attrs = MachineAttrs::of(&ad, &settings);
        let mut queue = self.queue.lock();
        queue.end(id, ending, &settings.policy);
        if queue.job(id).is_some_and(|job| job.status.is_final()) {
            drop(queue);
            self.finish_lingering(id);
        } else if has_run && Place::of(&ad) == Place::Workers && machine_attrs.has_history() {
            queue.change(id, |old, ad| machine_attrs.shift(old, ad));
        }
    }

    /// Reviews a running job when the schedd's reviews of all jobs would come too late: once its `AllowedJobDuration`
    /// is over, and at the shadow's own interval if it has one.
    async fn keep_reviewing(&self, id: JobId) -> Infallible {
        let job = || self.queue.lock().job(id).map(|job| job.ad.clone());
        let time_left = |job: Ad| {
            let end = job.int(attr::JOB_CURRENT_START_DATE)?.checked_add(evaluated_int(
                &job,
                attr::ALLOWED_JOB_DURATION,
                now(),
            )?)?;
            u64::try_from(end.saturating_sub(now())).ok().map(|seconds| Duration::from_secs(seconds.min(1 << 30) + 1))
        };
        while let Some(wait) = job().and_then(time_left).into_iter().chain(self.settings().policy.shadow_interval).min()
        {
            tokio::time::sleep(wait).await;
            if let Some(job) = job() {
                self.review(id, &job);
            }
        }
        std::future::pending().await
    }
}

fn time_to_stop_gently(job: &Ad) -> Duration {
    let asked = evaluated_int(job, attr::JOB_MAX_VACATE_TIME, now()).unwrap_or(0).clamp(0, 1 << 30);
    TO_STOP_GENTLY.max(Duration::from_secs(asked as u64) + TO_SEND_FILES)
}

/// Waits until a job that was told to stop has had its time.
async fn overdue(mut stop: watch::Receiver<Stop>, to_stop_gently: Duration) {
    // The sender lives for as long as the job is taken.
    let _ = stop.wait_for(|stop| *stop != Stop::No).await.is_ok();
    if timeout(to_stop_gently, async { stop.wait_for(|stop| *stop == Stop::AtOnce).await.is_ok() }).await.is_ok() {
        tokio::time::sleep(TO_STOP_AT_ONCE).await;
    }
}

pub(crate) fn vacated() -> Ending {
    Ending::Failed(Hold::new(code::SCHEDD_VACATE, "Job vacated by schedd"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_worker_has_a_deadline_only_once_its_job_is_to_stop() {
        for (stop, allowed) in
            [(Stop::No, None), (Stop::Gently, Some(TO_STOP_GENTLY)), (Stop::AtOnce, Some(TO_STOP_AT_ONCE))]
        {
            let (_keeper, told) = watch::channel(stop);
            let start = Instant::now();
            let waited =
                timeout(2 * TO_STOP_GENTLY, overdue(told, TO_STOP_GENTLY)).await.ok().map(|()| start.elapsed());
            assert_eq!(waited, allowed);
        }
    }
}
