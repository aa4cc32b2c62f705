//! `NEGOTIATE`: one round for one submitter. The negotiator asks for its requests, and answers with matches and
//! rejections, perhaps in a later round. The connection stays open for the next.

use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, EvalContext, Expr, Name, Value};
use eyrie_daemon::{AfterCommand, CommandError, CommandRequest};
use eyrie_host::{Instant, now};
use eyrie_job::attr;
use eyrie_wire::{Command, Message, WireError};

use crate::claim::Offer;
use crate::flock::near::Look;
use crate::job::{JobId, one_line};
use crate::query::expression;
use crate::queue::Demand;
use crate::suspects::JobKind;
use crate::{Schedd, off_thread};

/// The most autoclusters of one submitter in one round. The rest wait until more urgent ones have gone.
const MAX_REQUESTS: usize = 20_000;
const MAX_BYTES: usize = 128 << 20;
/// Real pools have about a hundred.
const MAX_SIGNIFICANT: usize = 5000;
const MESSAGES_PER_WRITE: usize = 32;
const PATIENCE: Duration = Duration::from_secs(600);

struct Round {
    submitter: Arc<str>,
    /// The negotiator's entry in `FLOCK_TO`; empty for the schedd's own pool.
    pool: Arc<str>,
    /// The negotiator's name, if it gives one.
    negotiator: Option<String>,
    /// Its place in `FLOCK_TO`, if other pools are asked too.
    rival: Option<usize>,
    /// The last slot, with which the next may share storage.
    previous: Ad,
    has_rejected: bool,
}

impl Schedd {
    pub(crate) async fn negotiate(self: Arc<Self>, mut request: CommandRequest) -> Result<AfterCommand, CommandError> {
        let greeting = request.receive().await?.ad()?;
        let settings = self.settings();
        let tag = eyrie_security::negotiators_pool(request.peer()).map(Into::into).or(greeting.string("SubmitterTag"));
        let pool: Arc<str> = tag.unwrap_or_default().into();
        let number = settings.flock_to.iter().position(|(name, _)| **name == *pool).map(|at| at + 1);
        let number = number.or(pool.is_empty().then_some(0));
        let number = number.ok_or_else(|| CommandError::Refused(format!("the pool {pool:?} is not in FLOCK_TO")))?;
        let submitter: Arc<str> = greeting.string(attr::OWNER).unwrap_or_default().into();
        let is_asked = self.notices.lock().reach.furthest(&submitter, settings.flocking) >= number;
        // A stock negotiator matches in the middle of a round.
        request.stream()?.set_timeout(PATIENCE);
        let rival = Some(number)
            .filter(|_| number > 0 && self.notices.lock().far_pools_asked(&submitter, settings.flocking) > 1);
        let negotiator = greeting.string("NegotiatorName").map(|name| one_line(&name));
        let mut round = Round {
            submitter: submitter.clone(),
            pool,
            negotiator,
            rival,
            previous: Ad::default(),
            has_rejected: false,
        };
        let mut requests = (!is_asked).then(Default::default);
        loop {
            let mut message = request.next_call().await?;
            let most = match message.command()? {
                Command::SEND_RESOURCE_REQUEST_LIST => message.int()?.max(1) as usize,
                Command::SEND_JOB_INFO => 1,
                Command::END_NEGOTIATE => break,
                _ if !is_asked => continue,
                verdict => {
                    self.hear(verdict, &mut message, &mut round)?;
                    continue;
                }
            };
            if requests.is_none() {
                let schedd = self.clone();
                let greeting = greeting.clone();
                let submitter = submitter.clone();
                let pool = round.pool.clone();
                requests = Some(off_thread(move || schedd.requests(&submitter, &greeting, &pool)).await.into_iter());
            }
            let stream = request.stream()?;
            let list = Vec::from_iter(requests.iter_mut().flatten().take(most));
            for part in list.chunks(MESSAGES_PER_WRITE) {
                let mut messages = Vec::from_iter(part.iter().map(|_| stream.message()));
                messages.iter_mut().zip(part).for_each(|(message, ad)| _ = message.command(Command::JOB_INFO).ad(ad));
                stream.send_all(&mut messages).await?;
            }
            if list.len() < most {
                stream.send(stream.message().command(Command::NO_MORE_JOBS)).await?;
            }
            // After an empty list the negotiator does not end the round itself.
            if list.is_empty() {
                break;
            }
        }
        if self.notices.lock().reach.note_round(
            &submitter,
            number,
            round.has_rejected,
            settings.flocking,
            Instant::now(),
        ) {
            self.signals.reschedule.notify_one();
            self.signals.advertise.notify_one();
        }
        Ok(request.keep_open())
    }

    fn requests(&self, submitter: &str, greeting: &Ad, pool: &str) -> Vec<Ad> {
        let is_home = pool.is_empty();
        let mut journey = self.journey(pool);
        let constraint = expression(greeting, "NegotiatorJobConstraint");
        let listed = greeting.string("AutoClusterAttrs").unwrap_or_default();
        let mut names = Vec::from_iter(listed.split([',', ' ']).filter(|name| !name.is_empty()).map(Name::new));
        let settings = self.settings();
        names.retain(|name| !settings.insignificant.contains(name));
        names.extend(settings.significant.iter().cloned());
        constraint.iter().for_each(|constraint| constraint.references(&mut |_, name| names.push(name.clone())));
        let shunned = Value::from_iter(
            self.suspects.lock().set_aside(submitter, self.suspicion()).into_iter().map(|it| it.to_owned().into()),
        );
        let shunned = Some(shunned.to_string()).filter(|list| list.contains('"'));
        let shunning = shunned.as_ref().map(|_| self.suspects.lock().kinds_that_run_elsewhere(submitter));
        let shunned_by = |job: &Ad| {
            shunned.as_deref().filter(|_| shunning.as_ref().is_some_and(|kinds| kinds.contains(&JobKind::of(job))))
        };

        let mut queue = self.queue.lock();
        // Other pools leave room for what the schedd's own needs.
        queue.distinguish_by(names, if is_home { MAX_SIGNIFICANT } else { MAX_SIGNIFICANT / 2 });
        let room = self.most_claims().saturating_sub(queue.claimed());
        let demands = Vec::from_iter(queue.demands(submitter).take(if room == 0 { 0 } else { MAX_REQUESTS }));
        drop(queue);
        let meets = |job: &Ad, constraint: &Expr| constraint.eval(&EvalContext::new(now()).my(job)).is_true();
        let wanted =
            demands.into_iter().filter(|demand| constraint.iter().all(|constraint| meets(&demand.job, constraint)));
        let wanted = wanted.filter_map(|mut demand| {
            let mut queue = self.queue.lock();
            match &mut journey {
                Some(journey) => demand.count = journey.count(&queue, &demand),
                None => queue.look(demand.first).into_iter().for_each(|look| look.note_asked(demand.last, now())),
            }
            (demand.count > 0).then_some(demand)
        });
        let mut bytes = 0;
        let fits = |demand: &Demand| {
            bytes += demand.attributes().map(|attribute| attribute.text().len()).sum::<usize>();
            bytes <= MAX_BYTES
        };
        wanted.take_while(fits).map(|demand| request(&demand, room, shunned_by(&demand.job))).collect()
    }

    fn hear(self: &Arc<Self>, verdict: Command, message: &mut Message, round: &mut Round) -> Result<(), WireError> {
        round.has_rejected |= verdict != Command::PERMISSION_AND_AD;
        match verdict {
            Command::PERMISSION_AND_AD => {
                let claims = message.secret()?;
                round.previous = Ad::from_lines(&message.ad_lines()?, &[&round.previous])?.0;
                let [cluster, proc] =
                    ["CLUSTER", "PROC"].map(|part| round.previous.int(&format!("_condor_RESOURCE_{part}")));
                let named = cluster.zip(proc).and_then(|(cluster, proc)| JobId::new(cluster, proc));
                let mut slot = round.previous.edit();
                _ = if round.pool.is_empty() {
                    slot.remove("RemotePool")
                } else {
                    slot.set("RemotePool", &*round.pool)
                };
                let offer = Offer::new(&claims, slot.build(), round.submitter.clone());
                match round.rival {
                    Some(pool) => self.compare(offer, named, pool),
                    None => self.consider(offer, named),
                }
            }
            Command::REJECTED_WITH_REASON => {
                let text = message.string()?;
                let reason = one_line(text.split('|').next().unwrap_or_default());
                let id = text.split('|').nth(2);
                if let Some(id) = id.and_then(JobId::parse) {
                    let note = |_: &Ad, ad: &mut eyrie_classad::AdBuilder| {
                        ad.set("LastRejMatchReason", reason).set("LastRejMatchTime", now());
                        match &round.negotiator {
                            Some(name) => ad.set("LastRejMatchNegotiator", name.as_str()),
                            None => ad.remove("LastRejMatchNegotiator"),
                        };
                    };
                    let mut queue = self.queue.lock();
                    queue.annotate(id, note);
                    queue.look(id).filter(|_| round.pool.is_empty()).into_iter().for_each(Look::note_refused);
                }
            }
            Command::REJECTED => {}
            _ => return Err(WireError::Malformed("a message that has no place in a negotiation")),
        }
        Ok(())
    }
}

/// `shunned` is a list of the machines that are set aside.
fn request(demand: &Demand, room: usize, shunned: Option<&str>) -> Ad {
    let mut ad = Ad::builder();
    demand.attributes().for_each(|attribute| _ = ad.copy(attribute.name().as_str(), attribute));
    demand.job.attribute("GlobalJobId").map(|id| ad.copy("GlobalJobId", id));
    ad.set(attr::CLUSTER_ID, i64::from(demand.first.cluster)).set(attr::PROC_ID, i64::from(demand.first.proc));
    ad.set("AutoClusterId", demand.autocluster).set("_condor_RESOURCE_COUNT", demand.count.min(room) as i64);
    ad.set("MyType", "Job").set("WantMatchDiagnostics", 2).set("WantPslotPreemption", true);
    if let Some((requirements, shunned)) = demand.job.attribute(attr::REQUIREMENTS).zip(shunned) {
        ad.set_text(
            attr::REQUIREMENTS,
            &format!("({}) && member(TARGET.Machine, {shunned}) =!= true", requirements.text()),
        );
    }
    ad.build()
}
