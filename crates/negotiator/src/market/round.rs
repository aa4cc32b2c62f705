//! One round of matching. It talks to nobody: it ends in letters, which the cycle sends.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use eyrie_host::Instant;
use eyrie_matchmaker::{MatchPlan, PlannedMatch, PreemptionPolicy, RoundExtent, SubmitterMatches};

use super::Market;
use crate::census::{Charge, Role};
use crate::conversation::{Grant, Verdict};
use crate::draft::Draft;
use crate::roster::{Freshness, Schedd};
use crate::schedds::Waiting;
use crate::statistics::Statistics;
use crate::{Negotiator, claims, offline};

/// A submitter whose requests take longer than this to match is left for the next cycle.
const TIME_BETWEEN_CYCLES: Duration = Duration::from_secs(5);

/// What each submitter of one schedd is told.
type Letters = Vec<(Waiting, Vec<Verdict>)>;

impl Market {
    /// Plans with every list that is known. What falls to a fresh list is handed out. What falls to an old one is set
    /// aside, and that list is read again.
    pub(crate) fn round(
        &mut self,
        negotiator: &Negotiator,
        portion: RoundExtent,
        statistics: &mut Statistics,
    ) -> BTreeMap<Schedd, Letters> {
        let mut draft = self.draft(portion);
        let is_open = |role: &Role| matches!(role, Role::Free | Role::Preemptable(_));
        let offers: Vec<_> = if draft.needs_old_slots() {
            self.census.offers.values().collect()
        } else {
            self.census.new.iter().filter_map(|key| self.census.offers.get(key)).collect()
        };
        for offer in
            offers.into_iter().filter(|offer| is_open(&offer.reading.role) && !self.handouts.has(&offer.record.key))
        {
            draft.add_slot(&self.census, offer);
        }
        let plan = self.plan(negotiator, &mut draft);
        self.census.new.clear();
        (self.time, self.has_news, self.has_reservations, self.census.tally.is_relieved) =
            (draft.round.now, false, false, false);

        let handouts = self.handouts.keys().len();
        let mut letters = BTreeMap::<_, Letters>::new();
        for (index, award) in plan.awards.iter().enumerate() {
            if let Some(letter) = self.settle(&draft, index, award, statistics) {
                letters.entry(draft.schedds[index].clone()).or_default().push(letter);
            }
        }
        for queue in self.roster.desks.values_mut().flat_map(|desk| desk.queues.values_mut()) {
            if queue.freshness == Freshness::Fresh {
                queue.freshness = Freshness::Old;
            }
        }
        self.rotation += usize::from(self.handouts.keys().len() > handouts);
        self.update_accounts(negotiator);
        if portion == RoundExtent::Whole {
            statistics.count_plan(&plan);
            self.note_plan(negotiator, &draft, &plan);
            self.mark_offline_slots(negotiator);
            // Stock's rounding leaves slots for the next cycle.
            self.census.tally.is_relieved = true;
        }
        self.publish(negotiator);
        letters
    }

    fn draft(&mut self, portion: RoundExtent) -> Draft {
        let mut draft = Draft::new(&self.census, portion, self.rotation);
        let now = Instant::now();
        let is_relieved = self.census.tally.is_relieved || self.has_reservations;
        let is_cycle = portion == RoundExtent::Whole;
        draft.round.time_per_submitter = (!is_cycle).then_some(TIME_BETWEEN_CYCLES);
        // Where slots can be taken from them, those who only hold slots have a share too.
        let counts_holders = draft.round.policy.preemption.as_ref().is_some_and(PreemptionPolicy::is_by_priority);
        for (schedd, desk) in &mut self.roster.desks {
            let is_silent = desk.silence(now).is_some();
            for (user, queue) in desk.queues.iter_mut().filter(|(_, queue)| queue.has_jobs()) {
                // Without matching on change, a list that has had its round is not read again before the next cycle.
                let is_served = !self.is_followed && queue.freshness == Freshness::Old && queue.is_waiting();
                if is_silent || queue.has_failed() {
                    // It misses this round's new slots.
                    queue.reasons.fill(None);
                } else if !is_cycle && (queue.out_of_time || is_served) {
                    continue;
                } else if is_cycle || counts_holders || queue.is_waiting() || queue.requests.is_none() {
                    draft.add_submitter(&self.census, schedd, user, queue, is_relieved);
                }
            }
        }
        draft
    }

    fn plan(&self, negotiator: &Negotiator, draft: &mut Draft) -> MatchPlan {
        draft.close(&self.census, negotiator);
        let start = eyrie_host::Instant::now();
        draft.round.plan(&|| if *negotiator.stopping.borrow() { Duration::MAX } else { start.elapsed() })
    }

    /// The letter to one submitter, if its list was fresh.
    fn settle(
        &mut self,
        draft: &Draft,
        index: usize,
        award: &SubmitterMatches,
        statistics: &mut Statistics,
    ) -> Option<(Waiting, Vec<Verdict>)> {
        let submitter = &draft.round.submitters[index];
        let user = &draft.users[submitter.account];
        let desk = self.roster.desks.get_mut(&draft.schedds[index])?;
        let is_idle = desk.busy_since().is_none();
        let queue = desk.queues.get_mut(user)?;
        let Some(bid) = &submitter.requests else {
            self.has_reservations = true;
            return None;
        };
        let is_delivered = is_idle && queue.freshness == Freshness::Fresh;
        if award.out_of_time {
            statistics.note_out_of_time(user);
        }
        if is_delivered {
            statistics.count_award(&draft.schedds[index], user, queue.idle_jobs, award);
        }
        queue.settle(bid, award, is_delivered);
        if !is_delivered {
            self.has_reservations |= !award.matches.is_empty();
            self.census.new.extend(award.matches.iter().map(|found| draft.sources[found.slot].record.key.clone()));
            return None;
        }
        let waiting = Waiting { user: user.clone(), record: queue.record.clone() };
        let reasons = queue.reasons.iter().zip(bid.iter());
        let rejections: Vec<_> = reasons
            .filter_map(|(reason, request)| Some(Verdict::Rejection(request.ad.clone(), reason.clone()?)))
            .collect();
        let matches = award.matches.iter().filter_map(|found| {
            Some(Verdict::Match(bid[found.request].ad.clone(), self.hand_out(draft, index, found)?.into()))
        });
        Some((waiting, matches.chain(rejections).collect()))
    }

    fn hand_out(&mut self, draft: &Draft, index: usize, found: &PlannedMatch) -> Option<Grant> {
        let account = draft.round.submitters[index].account;
        let source = &draft.sources[found.slot];
        let user = &draft.users[account];
        let policy = &draft.round.policy;
        let claim = claims::of(&source.record).into_iter().nth(found.claim)?;
        tracing::debug!("matched {} to {user}", source.record.key);
        let charge = Charge {
            user: user.clone(),
            weight: found.cost,
            part: source.part.clone(),
            limits: found.limits.clone().unwrap_or_default(),
            is_promise: draft.round.slots[found.slot].holder.is_some(),
        };
        self.handouts.add(&mut self.census, &source.record, claim.clone(), charge);
        let posted = self.posted.entry(draft.schedds[index].clone()).or_default();
        posted.push((source.record.key.clone(), claim.clone()));
        Some(Grant {
            slot: source.record.clone(),
            claim,
            victims: found.victims.iter().map(|&child| source.children[child].clone()).collect(),
            limits: found.limits.clone(),
            policy: policy.clone(),
            group: draft.round.accounts[account].group,
            turn_of: found.group,
        })
    }

    /// An offline slot is matched only with jobs that no live one took, and costs nobody anything.
    fn mark_offline_slots(&mut self, negotiator: &Negotiator) {
        if !self.census.offers.values().any(|offer| offer.reading.role == Role::Offline) {
            return;
        }
        let mut draft = self.draft(RoundExtent::Whole);
        (draft.round.portion, draft.round.time_per_submitter) = (RoundExtent::Trickle, Some(TIME_BETWEEN_CYCLES));
        for requests in draft.round.submitters.iter_mut().filter_map(|submitter| submitter.requests.as_mut()) {
            Arc::make_mut(requests).iter_mut().for_each(|request| request.only_new = false);
        }
        for offer in self.census.offers.values().filter(|offer| offer.reading.role == Role::Offline) {
            draft.add_slot(&self.census, offer);
        }
        let plan = self.plan(negotiator, &mut draft);
        offline::mark(&negotiator.daemon, &draft, &plan);
    }

    fn note_plan(&self, negotiator: &Negotiator, draft: &Draft, plan: &MatchPlan) {
        let mut accounts = negotiator.accounts.lock();
        for (user, &(share, weight)) in draft.users.iter().zip(&plan.shares).filter(|(_, (share, _))| *share > 0.0) {
            accounts.note_share(user, share, weight / share);
        }
        accounts.note_groups(&plan.groups, &self.census.settings.accounting);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::roster::tests::{ads, request};
    use crate::settings::tests::settings;

    #[test]
    fn between_cycles_a_round_has_only_those_who_can_use_it_or_lose_by_it() {
        let submitters = [("costly", "a", 1), ("fresh", "a", 1), ("holder", "a", 1), ("old", "a", 1)];
        for (knobs, is_followed, expected) in [
            ("", true, &["fresh", "old"][..]),
            ("", false, &["fresh"]),
            ("PREEMPTION_REQUIREMENTS = true", true, &["fresh", "holder", "old"]),
        ] {
            let mut market = Market { is_followed, ..Market::new(settings(knobs).unwrap().into()) };
            market.roster.follow(ads(&submitters), &market.census.settings, 0);
            for (user, queue) in market.roster.desks.values_mut().flat_map(|desk| &mut desk.queues) {
                queue.requests = Some(vec![request("AutoClusterId = 1", usize::from(user != "holder"))].into());
                queue.out_of_time = user == "costly";
                queue.freshness = if user == "old" { Freshness::Old } else { Freshness::Fresh };
            }
            assert_eq!(market.draft(RoundExtent::Trickle).users, expected, "{knobs}");
            assert_eq!(market.draft(RoundExtent::Whole).users.len(), submitters.len());
        }
    }
}
