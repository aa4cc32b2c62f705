//! One run of a job on a claim: what stock spends a shadow process on.

mod calls;
mod expand;
mod ferry;
mod reconnect;
mod usage;

use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, AdBuilder};
use eyrie_daemon::now;
use eyrie_wire::{Stream, WireError};
pub(crate) use ferry::Ferry;
use ferry::Pass;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout};
use tracing::debug;
pub(crate) use usage::absorb_exit;

use crate::Schedd;
use crate::claim::Claim;
use crate::job::{Hold, JobId, Status, code};
use crate::queue::{Ending, Stop, Taken};
use crate::suspects::QUICK;

/// How long a starter that has reported its job's end gets to leave by itself.
const FAREWELL: Duration = Duration::from_secs(5);
/// How long a worker gets to end a job. After that the schedd gives up the claim, and takes no more files.
const TO_STOP_GENTLY: Duration = Duration::from_secs(3600);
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
    is_suspended: bool,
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
        let (schedd, id) = (&claim.schedd, job.id);
        schedd.starts.turn(schedd.settings().starts).await;
        let began = Instant::now();
        let (mut run, stream) = match Box::pin(Self::launch(claim, job)).await {
            Ok(launched) => launched,
            Err((ending, aftermath)) => {
                schedd.queue.lock().end(id, ending, &schedd.settings().policy);
                return aftermath;
            }
        };
        let (is_reported, has_failed) = run.follow(Ok(stream)).await;
        let failed_quickly = (run.told == Stop::No).then(|| has_failed && began.elapsed() < QUICK);
        Aftermath { is_usable: is_reported, failed_quickly }
    }

    /// For a job that was running when the schedd stopped.
    pub(crate) async fn resume(claim: &'a Claim, job: Taken) {
        let (schedd, id) = (&claim.schedd, job.id);
        match Box::pin(Self::new(claim, job)).await {
            Ok(mut run) => _ = run.follow(Err(None)).await,
            Err(hold) => schedd.queue.lock().end(id, Ending::Failed(hold), &schedd.settings().policy),
        }
    }

    async fn new(claim: &'a Claim, job: Taken) -> Result<Self, Hold> {
        let (schedd, began) = (&claim.schedd, job.ad.int("JobCurrentStartExecutingDate"));
        Ok(Self {
            claim,
            schedd,
            id: job.id,
            told: Stop::No,
            pass: Pass::issue(schedd, job.id, &expand::applied(&job.ad)).await?,
            stop: job.stop,
            is_executing: job.ad.boolean("EyrieIsExecuting").unwrap_or(began >= job.ad.int("JobCurrentStartDate")),
            is_suspended: false,
            last_contact: Instant::now(),
            silence: FIRST_SILENCE,
        })
    }

    async fn launch(claim: &'a Claim, mut job: Taken) -> Result<(Self, Stream), (Ending, Aftermath)> {
        let (schedd, id) = (&claim.schedd, job.id);
        let usable = || Aftermath { is_usable: true, failed_quickly: None };
        // The claim would take a job that is not held again at once.
        let unfit = |hold: Hold| {
            let is_usable = !hold.is_passing();
            (Ending::Failed(hold), Aftermath { is_usable, failed_quickly: None })
        };
        // It may have been edited since it was taken.
        job.ad = schedd.queue.lock().job(id).map_or(job.ad, |current| current.ad.clone());
        let expansions = expand::all(&job.ad, &claim.slot, now()).map_err(unfit)?;
        {
            let mut queue = schedd.queue.lock();
            if !queue.start(id, claim.whereabouts(), |old, ad| describe_match(claim, old, ad.merge(&expansions))) {
                return Err((Ending::Unused, usable()));
            }
            job.ad = queue.job(id).map_or(job.ad, |current| current.ad.clone());
        }
        let run = Self::new(claim, job).await.map_err(unfit)?;
        // A job whose claim is not on disk could not be found again after a crash, and would run twice.
        schedd.saved().await.map_err(|_| (Ending::Unused, Aftermath::default()))?;
        match claim.activate(&run.ad_for_worker().build()).await {
            Ok(stream) => Ok((run, stream)),
            Err(why) => {
                let why = Hold::new(code::NOT_ACTIVATED, format!("Failed to activate claim: {why}"));
                Err((Ending::Failed(why), Aftermath { is_usable: false, failed_quickly: Some(true) }))
            }
        }
    }

    /// Sees the job through, and gives it back. Says whether the starter reported the end, and whether the job failed.
    ///
    /// Without a connection, it is given the error that ended the last one, if this process had one.
    async fn follow(&mut self, connection: Result<Stream, Option<WireError>>) -> (bool, bool) {
        let stop = self.stop.clone();
        let (ending, stream) = tokio::select! {
            ended = self.attend(connection) => ended,
            () = overdue(stop) => (vacated(), None),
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
        loop {
            let (told, ferry) = (self.told, self.pass.ferry().clone());
            let step = tokio::select! {
                biased;
                Ok(stop) = async { self.stop.wait_for(|stop| *stop > told).await.map(|stop| *stop) } => Err(stop),
                readable = stream.readable() => Ok(readable),
                hold = ferry.failure() => return Break::Abandoned(Ending::Failed(hold)),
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
        let has_failed = {
            let mut queue = schedd.queue.lock();
            let is_clean = |job: &Ad| job.int("ExitCode") == Some(0) && job.boolean("ExitBySignal") != Some(true);
            let has_succeeded =
                matches!(ending, Ending::Exited) && queue.job(self.id).is_some_and(|job| is_clean(&job.ad));
            queue.end(self.id, ending, &schedd.settings().policy);
            !has_succeeded
        };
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
        let (job, settings) = (expand::applied(&self.job()), self.schedd.settings());
        let mut ad = job.edit();
        if job.attribute("JobLeaseDuration").is_none() && settings.default_lease > 0 {
            ad.set("JobLeaseDuration", settings.default_lease);
        }
        self.introduce(ad.set("ScheddName", self.schedd.name.as_str()).remove("SpooledOutputFiles"));
        ad
    }

    /// What a starter must know of its shadow.
    fn introduce(&self, ad: &mut AdBuilder) {
        let address = self.schedd.daemon.address().to_string();
        ["ShadowIpAddr", "TransferSocket", "MyAddress"].iter().for_each(|name| _ = ad.set(name, address.as_str()));
        ad.set("ShadowVersion", eyrie_wire::VERSION).set("UidDomain", self.schedd.settings().uid_domain.as_str());
    }
}

/// Waits until a job that was told to stop has had its time.
async fn overdue(mut stop: watch::Receiver<Stop>) {
    // The sender lives for as long as the job is taken.
    let _ = stop.wait_for(|stop| *stop != Stop::No).await.is_ok();
    if timeout(TO_STOP_GENTLY, async { stop.wait_for(|stop| *stop == Stop::AtOnce).await.is_ok() }).await.is_ok() {
        tokio::time::sleep(TO_STOP_AT_ONCE).await;
    }
}

fn vacated() -> Ending {
    Ending::Failed(Hold::new(code::USER_VACATE, "The job was vacated"))
}

fn describe_match(claim: &Claim, old: &Ad, ad: &mut AdBuilder) {
    let (slot, settings) = (&claim.slot, claim.schedd.settings());
    ad.set("RemoteHost", slot.value("Name")).set("RemoteSlotID", slot.value("SlotID"));
    ad.set("StartdIpAddr", claim.startd.to_string()).set("PublicClaimId", claim.public_id());
    ad.set("LastMatchTime", now()).set("NumJobMatches", old.int("NumJobMatches").unwrap_or(0).saturating_add(1));
    ad.set("EyrieIsExecuting", false);
    slot.attribute("RemotePool").map(|pool| ad.copy("RemotePool", pool));
    let resources = slot.string("MachineResources").unwrap_or("Cpus Memory Disk".into());
    let is_name =
        |name: &&str| !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    for name in resources.split([' ', ',']).filter(is_name).filter(|name| !name.eq_ignore_ascii_case("Swap")).take(32) {
        slot.int(name).map(|amount| ad.set(&format!("{name}Provisioned"), amount));
    }
    let own = old.string("JobMachineAttrs").unwrap_or_default();
    let kept = old.int("JobMachineAttrsHistoryLength").unwrap_or(0).max(settings.machine_history).clamp(0, 100);
    let names = settings.machine_attributes.iter().map(String::as_str).chain(own.split([' ', ',']).filter(is_name));
    for name in names.take(if kept == 0 { 0 } else { 100 }) {
        for age in 1..kept {
            old.attribute(&format!("MachineAttr{name}{}", age - 1))
                .map(|it| ad.copy(&format!("MachineAttr{name}{age}"), it));
        }
        ad.set(&format!("MachineAttr{name}0"), slot.value(name));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_worker_has_a_deadline_only_once_its_job_is_to_stop() {
        for (stop, allowed) in
            [(Stop::No, None), (Stop::Gently, Some(TO_STOP_GENTLY)), (Stop::AtOnce, Some(TO_STOP_AT_ONCE))]
        {
            let ((_keeper, told), start) = (watch::channel(stop), Instant::now());
            let waited = timeout(2 * TO_STOP_GENTLY, overdue(told)).await.ok().map(|()| start.elapsed());
            assert_eq!(waited, allowed);
        }
    }
}
