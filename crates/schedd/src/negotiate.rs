//! `NEGOTIATE`: one round of negotiation for one submitter.
//!
//! The negotiator asks for the submitter's resource requests, one for each autocluster. It answers with matches and
//! rejections, in this round or a later one. The connection stays open for the next round.

mod offers;

use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, EvalContext, Expr, Name};
use eyrie_daemon::{AfterCommand, CommandError, CommandRequest, Daemon};
use eyrie_host::now;
use eyrie_job::{JobId, attr, one_line};
use eyrie_queue::{AutoclusterRequest, HomePoolEvent, QueueEvent};
use eyrie_wire::{Command, Message, Stream, WireError};
use offers::OfferWindow;

use crate::advertise::ScheddAdvertiser;
use crate::black_holes::BlackHoles;
use crate::blocking::off_thread;
use crate::claim::ReceivedMatch;
use crate::dispatch::Dispatcher;
use crate::flock::{Flocking, RoundResult};
use crate::query_ad::expression;
use crate::queue::QueueHandle;
use crate::settings::SharedSettings;

/// The most autoclusters of one submitter in one round. The rest wait until more urgent ones have gone.
const MAX_REQUESTS: usize = 20_000;
const MAX_REQUEST_BYTES: usize = 128 << 20;
/// The most significant attributes. Real pools have about a hundred.
const MAX_SIGNIFICANT: usize = 5000;
const MESSAGES_PER_WRITE: usize = 32;
/// HTCondor's negotiator does its matching in the middle of a round.
const ROUND_TIMEOUT: Duration = Duration::from_secs(600);

/// The schedd's side of negotiation, with its own pool's negotiator and with those of the pools that it flocks to.
pub(crate) struct Negotiations {
    daemon: Arc<Daemon>,
    settings: SharedSettings,
    queue: QueueHandle,
    dispatcher: Arc<Dispatcher>,
    advertiser: Arc<ScheddAdvertiser>,
    black_holes: Arc<BlackHoles>,
    flocking: Arc<Flocking>,
    offer_window: Arc<OfferWindow>,
}

#[derive(Clone)]
struct NegotiationRound {
    /// The ad with which the negotiator has opened the round.
    opening: Ad,
    submitter: Arc<str>,
    /// The pool's entry in `FLOCK_TO`, or the empty string for the schedd's own.
    pool: Arc<str>,
    pool_level: usize,
    /// Whether the matches are compared with other pools' before any is taken.
    has_competition: bool,
    negotiator_name: Option<String>,
    /// The latest matched slot, with which the next may share storage.
    latest_slot: Ad,
    result: RoundResult,
}

impl Negotiations {
    pub(crate) fn new(
        daemon: &Arc<Daemon>,
        settings: &SharedSettings,
        queue: &QueueHandle,
        dispatcher: &Arc<Dispatcher>,
        advertiser: &Arc<ScheddAdvertiser>,
        black_holes: &Arc<BlackHoles>,
        flocking: &Arc<Flocking>,
    ) -> Arc<Self> {
        let offer_window = OfferWindow {
            daemon: daemon.clone(),
            settings: settings.clone(),
            queue: queue.clone(),
            dispatcher: dispatcher.clone(),
            gathered: parking_lot::Mutex::default(),
        };
        Arc::new(Self {
            daemon: daemon.clone(),
            settings: settings.clone(),
            queue: queue.clone(),
            dispatcher: dispatcher.clone(),
            advertiser: advertiser.clone(),
            black_holes: black_holes.clone(),
            flocking: flocking.clone(),
            offer_window: Arc::new(offer_window),
        })
    }

    pub(crate) async fn answer_negotiate(
        self: Arc<Self>,
        mut request: CommandRequest,
    ) -> Result<AfterCommand, CommandError> {
        let opening = request.receive().await?.ad()?;
        let mut round = self.begin_round(opening, eyrie_security::negotiators_pool(request.peer()))?;
        request.stream()?.set_timeout(ROUND_TIMEOUT);
        // A pool beyond the submitter's flock level hears of no job, and its matches are not taken.
        let is_pool_asked = self.flocking.level(&round.submitter) >= round.pool_level;
        let mut unsent = None;
        loop {
            let mut message = request.receive_next_call().await?;
            let wanted = match message.command()? {
                Command::SEND_RESOURCE_REQUEST_LIST => message.int()?.max(1) as usize,
                Command::SEND_JOB_INFO => 1,
                Command::END_NEGOTIATE => break,
                answer if is_pool_asked => {
                    self.take_answer(answer, &mut message, &mut round)?;
                    continue;
                }
                _ => continue,
            };
            if unsent.is_none() && is_pool_asked {
                let negotiations = self.clone();
                let round = round.clone();
                unsent = Some(off_thread(move || negotiations.resource_requests(&round)).await.into_iter());
            }
            let requests = Vec::from_iter(unsent.iter_mut().flatten().take(wanted));
            send_requests(request.stream()?, &requests, wanted).await?;
            // After an empty list the negotiator does not end the round itself.
            if requests.is_empty() {
                break;
            }
        }
        self.flocking.note_round(&round.submitter, round.pool_level, round.result);
        Ok(request.keep_open())
    }

    /// `proven_pool` is the pool whose capability the negotiator has used. It counts for more than what it says itself.
    fn begin_round(&self, opening: Ad, proven_pool: Option<&str>) -> Result<NegotiationRound, CommandError> {
        let pool: Arc<str> = proven_pool.map(Into::into).or(opening.string("SubmitterTag")).unwrap_or_default().into();
        let Some(pool_level) = self.settings.get().flock.level_of(&pool) else {
            return Err(CommandError::Refused(format!("the pool {pool:?} is not in FLOCK_TO")));
        };
        let submitter: Arc<str> = opening.string(attr::OWNER).unwrap_or_default().into();
        Ok(NegotiationRound {
            has_competition: pool_level > 0
                && self.advertiser.reachable_flock_pools(self.flocking.level(&submitter)) > 1,
            negotiator_name: opening.string("NegotiatorName").map(|name| one_line(&name)),
            latest_slot: Ad::default(),
            result: RoundResult::NoRejection,
            opening,
            submitter,
            pool,
            pool_level,
        })
    }

    /// What the submitter asks of this pool, most urgent first. It may regroup all idle jobs, which takes long.
    fn resource_requests(&self, round: &NegotiationRound) -> Vec<Ad> {
        let constraint = expression(&round.opening, "NegotiatorJobConstraint");
        let significant = self.significant_attributes(&round.opening, constraint.as_ref());
        // Other pools leave room for the attributes that the schedd's own needs.
        let max_significant = if round.pool_level == 0 { MAX_SIGNIFICANT } else { MAX_SIGNIFICANT / 2 };
        let max_claims = self.settings.get().max_claims(&self.daemon);
        let (free_claims, autoclusters) = self.queue.with_significant(significant, max_significant, |queue| {
            let free_claims = max_claims.saturating_sub(queue.claimed_jobs());
            let most = if free_claims == 0 { 0 } else { MAX_REQUESTS };
            (free_claims, Vec::from_iter(queue.resource_requests(&round.submitter).take(most)))
        });

        let excluded = self.black_holes.excluded_machines(&round.submitter);
        let mut flock_route = self.flocking.route_to(&round.pool);
        let mut bytes = 0;
        let mut requests = Vec::new();
        for mut autocluster in autoclusters {
            let meets = |constraint: &Expr| constraint.eval(&EvalContext::new(now()).my(&autocluster.job)).is_true();
            if !constraint.as_ref().is_none_or(meets) {
                continue;
            }
            if let Some(route) = &mut flock_route {
                autocluster.count = self.queue.read(|queue| route.count_ready_jobs(queue, &autocluster));
            } else {
                let requested = HomePoolEvent::Requested { last: autocluster.last };
                self.queue.apply(QueueEvent::HomePool(autocluster.first, requested));
            }
            if autocluster.count == 0 {
                continue;
            }
            bytes += autocluster.attributes().map(|attribute| attribute.text().len()).sum::<usize>();
            if bytes > MAX_REQUEST_BYTES {
                break;
            }
            let excluded = excluded.as_ref().and_then(|excluded| excluded.for_job(&autocluster.job));
            requests.push(request_ad(&autocluster, free_claims, excluded));
        }
        requests
    }

    /// The job attributes on which this negotiator's matches may depend.
    fn significant_attributes(&self, opening: &Ad, constraint: Option<&Expr>) -> Vec<Name> {
        let settings = self.settings.get();
        let listed = opening.string("AutoClusterAttrs").unwrap_or_default();
        let mut names = Vec::from_iter(listed.split([',', ' ']).filter(|name| !name.is_empty()).map(Name::new));
        names.retain(|name| !settings.removed_significant.contains(name));
        names.extend(settings.added_significant.iter().cloned());
        if let Some(constraint) = constraint {
            constraint.references(&mut |_, name| names.push(name.clone()));
        }
        names
    }

    fn take_answer(
        &self,
        answer: Command,
        message: &mut Message,
        round: &mut NegotiationRound,
    ) -> Result<(), WireError> {
        match answer {
            Command::PERMISSION_AND_AD => return self.take_match(message, round),
            Command::REJECTED_WITH_REASON => self.record_rejection(&message.string()?, round),
            Command::REJECTED => {}
            _ => return Err(WireError::Malformed("a message that has no place in a negotiation")),
        }
        round.result = RoundResult::Rejected;
        Ok(())
    }

    /// A match is the claim ids, and then the slot's ad.
    fn take_match(&self, message: &mut Message, round: &mut NegotiationRound) -> Result<(), WireError> {
        let claim_ids = message.secret()?;
        let (slot, _secrets) = Ad::from_lines(&message.ad_lines()?, &[&round.latest_slot])?;
        let cluster_and_proc = slot.int("_condor_RESOURCE_CLUSTER").zip(slot.int("_condor_RESOURCE_PROC"));
        let matched_job = cluster_and_proc.and_then(|(cluster, proc)| JobId::new(cluster, proc));
        let mut with_pool = slot.edit();
        if round.pool_level == 0 {
            with_pool.remove(attr::REMOTE_POOL);
        } else {
            with_pool.set(attr::REMOTE_POOL, &*round.pool);
        }
        let received = ReceivedMatch::new(&claim_ids, with_pool.build(), round.submitter.clone());
        round.latest_slot = slot;
        if round.has_competition {
            self.offer_window.add(received, matched_job, round.pool_level);
        } else {
            self.dispatcher.accept_match(received, matched_job);
        }
        Ok(())
    }

    /// `text` has the form `reason|autocluster|job id|`.
    fn record_rejection(&self, text: &str, round: &NegotiationRound) {
        let mut fields = text.split('|');
        let reason = one_line(fields.next().unwrap_or_default());
        let Some(Ok(id)) = fields.nth(1).map(str::parse::<JobId>) else { return };
        self.queue.update(|queue| {
            queue.annotate(id, |job| {
                job.ad.set(attr::LAST_REJ_MATCH_REASON, reason).set(attr::LAST_REJ_MATCH_TIME, job.now);
                match &round.negotiator_name {
                    Some(name) => job.ad.set(attr::LAST_REJ_MATCH_NEGOTIATOR, name.as_str()),
                    None => job.ad.remove(attr::LAST_REJ_MATCH_NEGOTIATOR),
                };
            });
            if round.pool_level == 0 {
                queue.apply(QueueEvent::HomePool(id, HomePoolEvent::Rejected));
            }
        });
    }
}

/// Each request is a message. A list that is shorter than the negotiator `wanted` ends with a mark.
async fn send_requests(stream: &mut Stream, requests: &[Ad], wanted: usize) -> Result<(), WireError> {
    for batch in requests.chunks(MESSAGES_PER_WRITE) {
        let mut messages = Vec::with_capacity(batch.len());
        for request in batch {
            let mut message = stream.message();
            message.command(Command::JOB_INFO).ad(request);
            messages.push(message);
        }
        stream.send_all(&mut messages).await?;
    }
    if requests.len() < wanted {
        stream.send(stream.message().command(Command::NO_MORE_JOBS)).await?;
    }
    Ok(())
}

/// `excluded` is a ClassAd list of the machines that these jobs must avoid.
fn request_ad(autocluster: &AutoclusterRequest, free_claims: usize, excluded: Option<&str>) -> Ad {
    let mut ad = Ad::builder();
    for attribute in autocluster.attributes().chain(autocluster.job.attribute(attr::GLOBAL_JOB_ID)) {
        ad.copy(attribute.name().as_str(), attribute);
    }
    ad.set(attr::CLUSTER_ID, i64::from(autocluster.first.cluster))
        .set(attr::PROC_ID, i64::from(autocluster.first.proc))
        .set(attr::AUTO_CLUSTER_ID, autocluster.autocluster_id)
        .set("_condor_RESOURCE_COUNT", autocluster.count.min(free_claims) as i64)
        .set(attr::MY_TYPE, "Job")
        .set("WantMatchDiagnostics", 2)
        .set("WantPslotPreemption", true);
    if let Some(excluded) = excluded
        && let Some(requirements) = autocluster.job.attribute(attr::REQUIREMENTS)
    {
        let narrowed = format!("({}) && member(TARGET.Machine, {excluded}) =!= true", requirements.text());
        ad.set_text(attr::REQUIREMENTS, &narrowed);
    }
    ad.build()
}
