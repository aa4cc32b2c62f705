//! The commands that the negotiator answers: `condor_reschedule`'s, and `condor_userprio`'s.

use std::sync::Arc;
use std::time::{Duration, Instant};

use eyrie_classad::{Ad, Context, Name, Secrets};
use eyrie_daemon::{CommandError, Level, Request, Then};
use eyrie_security::Peer;
use eyrie_store::Projection;
use eyrie_wire::{Command, Message, WireError};

use crate::Negotiator;
use crate::accounts::Edit;

/// How long one query's constraint may be evaluated.
const QUERY_TIME: Duration = Duration::from_secs(10);

const EDITS: [Command; 6] = [
    Command::SET_PRIORITY,
    Command::SET_ACCUMUSAGE,
    Command::SET_BEGINTIME,
    Command::SET_LASTTIME,
    Command::RESET_USAGE,
    Command::DELETE_USER,
];

type Outcome = Result<Then, CommandError>;

pub(crate) fn route(negotiator: &Arc<Negotiator>) {
    let schedds = &[Level::Daemon, Level::AdvertiseSchedd, Level::Administrator];
    add(negotiator, &[Command::RESCHEDULE], schedds, reschedule);
    add(negotiator, &[Command::QUERY_ACCOUNTING_ADS, Command::QUERY_NEGOTIATOR_ADS], &[Level::Read], query);
    add(negotiator, &[Command::GET_PRIORITY, Command::GET_PRIORITY_ROLLUP], &[Level::Read], list_numbered);
    add(negotiator, &[Command::SET_PRIORITYFACTOR], &[Level::Write], set_factor);
    add(negotiator, &EDITS, &[Level::Administrator], edit);
    add(negotiator, &[Command::RESET_ALL_USAGE], &[Level::Administrator], reset_all_usage);
}

fn add<F: Future<Output = Outcome> + Send + 'static>(
    negotiator: &Arc<Negotiator>,
    commands: &[Command],
    levels: &'static [Level],
    handler: fn(Arc<Negotiator>, Request) -> F,
) {
    let own = negotiator.clone();
    negotiator.daemon.route(commands, levels, move |request| handler(own.clone(), request));
}

/// Nothing in, nothing out. It only leaves a mark, so the schedd never waits for a cycle.
async fn reschedule(negotiator: Arc<Negotiator>, _: Request) -> Outcome {
    negotiator.want_cycle();
    Ok(Then::Close)
}

/// One query ad in; the accounting ads, or the negotiator's own, out as from a collector.
async fn query(negotiator: Arc<Negotiator>, mut request: Request) -> Outcome {
    let (command, query) = (request.command(), request.receive().await?.ad()?);
    let projection = Projection::parse(&query.string("Projection").unwrap_or_default());
    let Some(ads) = negotiator.off_thread(move |negotiator| select(negotiator, command, &query)).await else {
        tracing::warn!(peer = %request.peer().socket(), "dropping a query whose constraint ran for {QUERY_TIME:?}");
        return Ok(Then::Close);
    };
    let stream = request.stream()?;
    let mut reply = stream.message();
    for ad in ads {
        if reply.int(1).attributes(projection.of(&ad), &Secrets::default()).pending() > 1 << 16 {
            stream.send_part(&mut reply).await?;
        }
    }
    stream.send(reply.int(0)).await?;
    Ok(Then::Close)
}

fn select(negotiator: &Negotiator, command: Command, query: &Ad) -> Option<Vec<Ad>> {
    let (settings, accounts) = (negotiator.settings(), negotiator.accounts.lock().clone());
    let ads: Box<dyn Iterator<Item = Ad>> = match command {
        Command::QUERY_NEGOTIATOR_ADS => Box::new([negotiator.ad()].into_iter()),
        _ => Box::new(accounts.names().filter_map(|name| accounts.ad(name, &settings.accounting, &negotiator.name))),
    };
    let (start, context) = (Instant::now(), Context::new(eyrie_daemon::now()));
    let holds = |ad: &Ad| match query.get(&Name::new("Requirements")).map(|constraint| constraint.expr()) {
        Some(Some(constraint)) => constraint.eval(&context.my(ad)).is_true(),
        Some(None) => query.value("Requirements").is_true(),
        None => true,
    };
    let limit = query.int("LimitResults").filter(|&limit| limit > 0).map_or(usize::MAX, |limit| limit as usize);
    let selected = ads.take_while(|_| start.elapsed() < QUERY_TIME).filter(holds).take(limit).collect();
    (start.elapsed() < QUERY_TIME).then_some(selected)
}

/// Nothing in; every account out, in one ad with numbered attributes.
async fn list_numbered(negotiator: Arc<Negotiator>, mut request: Request) -> Outcome {
    let list = |negotiator: &Negotiator| {
        let accounts = negotiator.accounts.lock().clone();
        accounts.numbered(&negotiator.settings().accounting)
    };
    let ad = negotiator.off_thread(list).await;
    let stream = request.stream()?;
    stream.send(stream.message().bare_attributes(ad.iter(), &Secrets::default())).await?;
    Ok(Then::Close)
}

/// A user and a factor in; an ad with `ErrorCode` out, once the change is durable.
///
/// As in stock, WRITE is enough to ask, so that whoever is refused is told why.
async fn set_factor(negotiator: Arc<Negotiator>, mut request: Request) -> Outcome {
    let mut message = request.receive().await?;
    let (user, factor) = (message.string()?, message.real()?);
    let peer = request.peer().clone();
    let outcome = match negotiator.daemon.security().authorize(&peer, &[Level::Administrator]).await {
        Ok(()) => apply(&negotiator, &peer, &user, Edit::Factor(factor)).await,
        Err(denied) => {
            tracing::warn!(peer = %peer.socket(), "refusing to set a priority factor: {denied}");
            Err(format!("{} is not an administrator of the negotiator", peer.user()))
        }
    };
    let mut reply = Ad::builder();
    match outcome {
        Ok(()) => reply.set("ErrorCode", 0),
        Err(why) => reply.set("ErrorCode", 1).set("ErrorString", why),
    };
    let stream = request.stream()?;
    stream.send(stream.message().ad(&reply.build())).await?;
    Ok(Then::Close)
}

/// A user and perhaps a value in; nothing out, so a refusal shows only in the log.
async fn edit(negotiator: Arc<Negotiator>, mut request: Request) -> Outcome {
    let mut message = request.receive().await?;
    let user = message.string()?;
    let (peer, edit) = (request.peer().clone(), decode(request.command(), &mut message)?);
    _ = apply(&negotiator, &peer, &user, edit).await;
    Ok(Then::Close)
}

fn decode(command: Command, message: &mut Message) -> Result<Edit, WireError> {
    Ok(match command {
        Command::SET_PRIORITY => Edit::Priority(message.real()?),
        Command::SET_ACCUMUSAGE => Edit::WeightSeconds(message.real()?),
        Command::SET_BEGINTIME => Edit::FirstUse(message.int()?),
        Command::SET_LASTTIME => Edit::LastUse(message.int()?),
        Command::RESET_USAGE => Edit::ResetUsage,
        Command::DELETE_USER => Edit::Delete,
        _ => return Err(WireError::Malformed("a command that edits no account")),
    })
}

async fn apply(negotiator: &Arc<Negotiator>, peer: &Peer, user: &str, edit: Edit) -> Result<(), String> {
    let edited = negotiator.accounts.lock().edit(user, edit, eyrie_daemon::now());
    let outcome = match edited {
        Ok(()) => negotiator.save().await.map_err(|error| error.to_string()),
        Err(refused) => Err(refused.to_string()),
    };
    match &outcome {
        Ok(()) => {
            tracing::info!(peer = %peer.socket(), "{} edited the account of {user:.200?}: {edit:?}", peer.user());
            negotiator.advertise_accounts([user]);
        }
        Err(why) => tracing::warn!(peer = %peer.socket(), "cannot edit the account of {user:.200?}: {why}"),
    }
    outcome
}

/// Nothing in, nothing out.
async fn reset_all_usage(negotiator: Arc<Negotiator>, request: Request) -> Outcome {
    negotiator.accounts.lock().reset_all_usage(eyrie_daemon::now());
    tracing::info!(peer = %request.peer().socket(), "{} reset everybody's usage", request.peer().user());
    if let Err(error) = negotiator.save().await {
        tracing::warn!("{error}");
    }
    Ok(Then::Close)
}
