//! The commands with which `condor_userprio` reads the accounts.

use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, EvalContext, MAX_ATTRIBUTES, Name, Secrets};
use eyrie_daemon::{AfterCommand, CommandError, CommandRequest, CpuActivity};
use eyrie_host::Instant;
use eyrie_matchmaker::SlotStanding;
use eyrie_store::{AdRecord, Projection};
use eyrie_wire::{Command, WireError};

use crate::Negotiator;
use crate::accountant::{Accountant, ListingForm};

/// How long one query's constraint may be evaluated.
const QUERY_TIME: Duration = Duration::from_secs(10);
/// How long a listing may keep its permit.
const LISTING_TIMEOUT: Duration = Duration::from_secs(60);

/// `QUERY_ACCOUNTING_ADS` and `QUERY_NEGOTIATOR_ADS`: one query ad in; the matching ads out, as from a collector.
pub(super) async fn query(
    negotiator: Arc<Negotiator>,
    mut request: CommandRequest,
) -> Result<AfterCommand, CommandError> {
    let command = request.command();
    let mut message = request.receive().await?;
    with_permit(&negotiator, async {
        let work = move |negotiator: &Negotiator| select(negotiator, command, &message.ad()?);
        let ads = compute(&negotiator, work).await?;
        let stream = request.stream()?;
        let mut reply = stream.message();
        for ad in ads {
            if reply.int(1).attributes(ad.iter(), &Secrets::default()).pending() > 1 << 16 {
                stream.send_part(&mut reply).await?;
            }
        }
        Ok(stream.send(reply.int(0)).await?)
    })
    .await
}

fn select(negotiator: &Negotiator, command: Command, query: &Ad) -> Result<Vec<Ad>, CommandError> {
    let settings = negotiator.settings();
    let is_own = command == Command::QUERY_NEGOTIATOR_ADS;
    let accountant = if is_own { Accountant::default() } else { negotiator.shared.accountant.lock().clone() };
    let ad = |name| accountant.ad(name, ListingForm::Direct, &settings.accounting, &negotiator.name);
    let ads: Box<dyn Iterator<Item = Ad>> = match command {
        Command::QUERY_NEGOTIATOR_ADS => Box::new([negotiator.ad()].into_iter()),
        _ => Box::new(accountant.names(&settings.accounting).filter_map(ad)),
    };
    let start = Instant::now();
    let context = EvalContext::new(eyrie_host::now());
    let holds = |ad: &Ad| match query.get(&Name::new("Requirements")).map(|constraint| constraint.expr()) {
        Some(Some(constraint)) => constraint.eval(&context.my(ad)).is_true(),
        Some(None) => query.value("Requirements").is_true(),
        None => true,
    };
    let limit = query.int("LimitResults").filter(|&limit| limit > 0).map_or(usize::MAX, |limit| limit as usize);
    // A long projection is as costly as a constraint, so it too is applied against the clock.
    let projection = Projection::parse(&query.string("Projection").unwrap_or_default());
    let project = |ad: Ad| {
        let mut part = Ad::builder();
        for attribute in projection.of(&ad) {
            part.copy(attribute.name().as_str(), attribute);
        }
        part.build()
    };
    let selected = ads.take_while(|_| start.elapsed() < QUERY_TIME).filter(holds).take(limit).map(project).collect();
    if start.elapsed() >= QUERY_TIME {
        return Err(CommandError::Refused(format!("it ran for {QUERY_TIME:?}; simplify its constraint or projection")));
    }
    Ok(selected)
}

/// `GET_PRIORITY` and `GET_PRIORITY_ROLLUP`: nothing in; every account out, in one ad with numbered attributes.
pub(super) async fn numbered(
    negotiator: Arc<Negotiator>,
    mut request: CommandRequest,
) -> Result<AfterCommand, CommandError> {
    let form =
        if request.command() == Command::GET_PRIORITY_ROLLUP { ListingForm::RolledUp } else { ListingForm::Numbered };
    let list = move |negotiator: &Negotiator| {
        let accountant = negotiator.shared.accountant.lock().clone();
        accountant.numbered(form, &negotiator.settings().accounting)
    };
    with_permit(&negotiator, async { send_as_one(&negotiator, &mut request, list).await }).await
}

/// `GET_RESLIST`: a user in; the slots that they hold out, in one ad with numbered attributes.
pub(super) async fn slots(
    negotiator: Arc<Negotiator>,
    mut request: CommandRequest,
) -> Result<AfterCommand, CommandError> {
    let user = request.receive().await?.string()?;
    with_permit(&negotiator, async {
        let _permit = negotiator.permits.slot_listings.acquire().await;
        let holdings = slots_in_use(&negotiator).await;
        send_as_one(&negotiator, &mut request, move |_| slots_of(&user, &holdings)).await
    })
    .await
}

/// Each slot in use, with the user who is charged for it.
async fn slots_in_use(negotiator: &Arc<Negotiator>) -> Vec<(String, Ad)> {
    let pool = match negotiator.whole_pool().await {
        Ok(pool) => pool,
        Err(error) => {
            tracing::warn!("cannot list the slots in use: {error}");
            return Vec::new();
        }
    };
    let holding = |record: &Arc<AdRecord>| match SlotStanding::of(&record.ad) {
        SlotStanding::Used(user) => Some((user.to_string(), record.ad.clone())),
        _ => None,
    };
    negotiator.off_thread(move |_| pool.slots().filter_map(holding).collect()).await
}

fn slots_of(user: &str, holdings: &[(String, Ad)]) -> Vec<Ad> {
    const PER_PIECE: usize = MAX_ATTRIBUTES / 2;
    let entry = |slot: &Ad| {
        // The tool cuts the name at its last `@`, where HTCondor puts the startd's address.
        let address = slot.string("StartdIpAddr").unwrap_or_default();
        let since = slot.int("EnteredCurrentState").unwrap_or_else(eyrie_host::now);
        (format!("{}@{address}", slot.string("Name").unwrap_or_default()), since)
    };
    let mut slots: Vec<_> = holdings.iter().filter(|(holder, _)| holder == user).map(|(_, slot)| entry(slot)).collect();
    slots.sort_unstable();
    let piece = |(index, slots): (usize, &[(String, i64)])| {
        let mut ad = Ad::builder();
        for (number, (name, since)) in (index * PER_PIECE + 1..).zip(slots) {
            ad.set(&format!("Name{number}"), name.as_str()).set(&format!("StartTime{number}"), *since);
        }
        ad.build()
    };
    slots.chunks(PER_PIECE).enumerate().map(piece).collect()
}

async fn with_permit(
    negotiator: &Negotiator,
    listing: impl Future<Output = Result<(), CommandError>>,
) -> Result<AfterCommand, CommandError> {
    let _permit = negotiator.permits.listings.acquire().await;
    tokio::time::timeout(LISTING_TIMEOUT, listing)
        .await
        .map_err(|_| WireError::TimedOut(LISTING_TIMEOUT.as_secs()))??;
    Ok(AfterCommand::Close)
}

async fn compute<T: Send + 'static>(
    negotiator: &Arc<Negotiator>,
    work: impl FnOnce(&Negotiator) -> T + Send + 'static,
) -> T {
    negotiator.off_thread(|negotiator| CpuActivity::Queries.count(|| work(negotiator))).await
}

/// Sends the attributes of several ads as one ad, which may be larger than an [`Ad`] can be.
async fn send_as_one(
    negotiator: &Arc<Negotiator>,
    request: &mut CommandRequest,
    pieces: impl FnOnce(&Negotiator) -> Vec<Ad> + Send + 'static,
) -> Result<(), CommandError> {
    let stream = request.stream()?;
    let mut reply = stream.message();
    let write = move |negotiator: &Negotiator| {
        reply.bare_attributes(pieces(negotiator).iter().flat_map(Ad::iter), &Secrets::default());
        reply
    };
    Ok(stream.send(&mut compute(negotiator, write).await).await?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_with_more_slots_than_an_ad_has_room_for_gets_them_all() {
        let slot = |n| Ad::builder().set("Name", format!("slot{n:05}@node")).set("EnteredCurrentState", n).build();
        let holdings: Vec<_> = (0..=30_000_i64).map(|n| (if n == 0 { "bo" } else { "ann" }.into(), slot(n))).collect();
        let pieces = slots_of("ann", &holdings);
        assert_eq!(pieces.iter().flat_map(Ad::iter).count(), 60_000);
        assert_eq!(pieces[1].string("Name30000").unwrap(), "slot30000@node@");
        assert_eq!(pieces[1].int("StartTime30000"), Some(30_000));
    }
}
