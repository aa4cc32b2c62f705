//! The commands with which `condor_userprio` changes the accounts.

use std::sync::Arc;

use eyrie_classad::{Ad, AdBuilder};
use eyrie_daemon::{AccessLevel, AfterCommand, CommandError, CommandRequest};
use eyrie_security::Peer;
use eyrie_wire::{Command, Message, WireError};

use crate::Negotiator;
use crate::accountant::{AccountEdit, AccountRefusal, AccountsError, AdminSetting};

/// Why an edit was not made, or not saved. The tool prints it.
#[derive(Debug, thiserror::Error)]
enum AccountEditError {
    #[error("{0} is not an administrator, and PRIORITY_FACTOR_AUTHORIZATION gives them no such user")]
    NotAuthorized(String),
    #[error("there are so many accounts that only an administrator may open another")]
    TooManyAccounts,
    #[error("the request needs a {0}")]
    MissingAttribute(&'static str),
    #[error("the request needs an Action of \"set\" or \"cancel\"")]
    UnknownAction,
    #[error(transparent)]
    Refused(#[from] AccountRefusal),
    #[error("it is in force, but not yet saved: {0}")]
    NotSaved(#[from] AccountsError),
}

/// `SET_PRIORITYFACTOR`: a user and a factor in; an ad with `ErrorCode` out, once the change is durable.
///
/// WRITE is enough to ask, since a map may let others than administrators set some users' factors.
pub(super) async fn set_factor(
    negotiator: Arc<Negotiator>,
    mut request: CommandRequest,
) -> Result<AfterCommand, CommandError> {
    let mut message = request.receive().await?;
    let user = message.string()?;
    let factor = as_typed(message.real()?);
    let peer = request.peer().clone();
    let outcome = match negotiator.daemon.security().authorize(&peer, &[AccessLevel::Administrator]).await {
        Err(denied) if !negotiator.settings().accounting.may_set_factor(peer.user(), &user) => {
            tracing::warn!(peer = %peer.socket(), "refusing to set a priority factor: {denied}");
            Err(AccountEditError::NotAuthorized(peer.user().into()))
        }
        Err(_) if !negotiator.shared.accountant.lock().has_room_to_spare_for(&user) => {
            Err(AccountEditError::TooManyAccounts)
        }
        _ => apply(&negotiator, &peer, &user, AccountEdit::Set(AdminSetting::Factor, factor)).await,
    };
    let mut reply = Ad::builder();
    match outcome {
        Ok(()) => reply.set("ErrorCode", 0),
        Err(why) => reply.set("ErrorCode", 1).set("ErrorString", why.to_string()),
    };
    answer(request, &reply).await
}

/// `MANAGE_CEILING`, `MANAGE_FLOOR` and `MANAGE_PRIORITY_FACTOR`: an ad that starts or cancels a lease in; an ad with
/// `Success` out, once the change is durable.
pub(super) async fn lease(
    negotiator: Arc<Negotiator>,
    mut request: CommandRequest,
) -> Result<AfterCommand, CommandError> {
    let setting = match request.command() {
        Command::MANAGE_CEILING => AdminSetting::Ceiling,
        Command::MANAGE_FLOOR => AdminSetting::Floor,
        _ => AdminSetting::Factor,
    };
    let lease_request = request.receive().await?.ad()?;
    let peer = request.peer().clone();
    let outcome = match decode_lease(setting, &lease_request) {
        Ok((user, edit)) => apply(&negotiator, &peer, &user, edit).await,
        Err(why) => Err(why),
    };
    let mut reply = Ad::builder();
    reply
        .set("Success", outcome.is_ok())
        .set("ErrorString", outcome.err().map(|why| why.to_string()).unwrap_or_default());
    answer(request, &reply).await
}

fn decode_lease(setting: AdminSetting, lease_request: &Ad) -> Result<(String, AccountEdit), AccountEditError> {
    let user = lease_request.string("Submitter").ok_or(AccountEditError::MissingAttribute("Submitter"))?;
    let edit = match lease_request.string("Action").unwrap_or_default().to_ascii_lowercase().as_str() {
        "set" => AccountEdit::Lease {
            setting,
            value: lease_request
                .real(setting.attribute())
                .ok_or(AccountEditError::MissingAttribute(setting.attribute()))?,
            seconds: lease_request.int("Duration").ok_or(AccountEditError::MissingAttribute("Duration"))?,
        },
        "cancel" => AccountEdit::CancelLease(setting),
        _ => return Err(AccountEditError::UnknownAction),
    };
    Ok((user.into(), edit))
}

/// `SET_PRIORITY`, `RESET_USAGE` and the other edits that have no reply: a user and perhaps a value in; nothing out.
pub(super) async fn edit_without_reply(
    negotiator: Arc<Negotiator>,
    mut request: CommandRequest,
) -> Result<AfterCommand, CommandError> {
    let mut message = request.receive().await?;
    let user = message.string()?;
    let peer = request.peer().clone();
    let edit = decode(request.command(), &mut message)?;
    // The protocol cannot report a refusal, and `apply` has logged it.
    _ = apply(&negotiator, &peer, &user, edit).await;
    Ok(AfterCommand::Close)
}

fn decode(command: Command, message: &mut Message) -> Result<AccountEdit, WireError> {
    Ok(match command {
        Command::SET_PRIORITY => AccountEdit::Priority(as_typed(message.real()?)),
        Command::SET_FLOOR => AccountEdit::Set(AdminSetting::Floor, message.int()? as f64),
        Command::SET_CEILING => AccountEdit::Set(AdminSetting::Ceiling, message.int()? as f64),
        Command::SET_ACCUMUSAGE => AccountEdit::WeightSeconds(as_typed(message.real()?)),
        Command::SET_BEGINTIME => AccountEdit::FirstUse(message.int()?),
        Command::SET_LASTTIME => AccountEdit::LastUse(message.int()?),
        Command::RESET_USAGE => AccountEdit::ResetUsage,
        Command::DELETE_USER => AccountEdit::Delete,
        _ => return Err(WireError::Malformed("a command that edits no account")),
    })
}

/// The protocol keeps 31 bits of a real, so 2.0 arrives as 1.999999999. This gives the shortest decimal that is as close.
fn as_typed(received: f64) -> f64 {
    let rounded = (0..9).filter_map(|decimals| format!("{received:.decimals$e}").parse::<f64>().ok());
    let mut close = rounded.filter(|number| (number - received).abs() <= received.abs() * 1e-9);
    close.next().unwrap_or(received)
}

/// `RESET_ALL_USAGE`: nothing in, nothing out.
pub(super) async fn reset_all_usage(
    negotiator: Arc<Negotiator>,
    request: CommandRequest,
) -> Result<AfterCommand, CommandError> {
    negotiator.shared.accountant.lock().reset_all_usage(eyrie_host::now());
    tracing::info!(peer = %request.peer().socket(), "{} reset everybody's usage", request.peer().user());
    if let Err(error) = negotiator.save().await {
        tracing::warn!("{error}");
    }
    Ok(AfterCommand::Close)
}

/// Makes an edit, saves it, logs it and advertises the account.
async fn apply(
    negotiator: &Arc<Negotiator>,
    peer: &Peer,
    user: &str,
    edit: AccountEdit,
) -> Result<(), AccountEditError> {
    let edited = negotiator.shared.accountant.lock().edit(user, edit, eyrie_host::now());
    let outcome = match edited {
        Ok(()) => negotiator.save().await.map_err(AccountEditError::from),
        Err(refused) => Err(refused.into()),
    };
    match &outcome {
        Ok(()) => {
            tracing::info!(peer = %peer.socket(), "{} edited the account of {user:.200?}: {edit:?}", peer.user());
            negotiator.advertise_account(user, &negotiator.settings().accounting);
        }
        Err(why) => tracing::warn!(peer = %peer.socket(), "cannot edit the account of {user:.200?}: {why}"),
    }
    outcome
}

async fn answer(mut request: CommandRequest, reply: &AdBuilder) -> Result<AfterCommand, CommandError> {
    let stream = request.stream()?;
    stream.send(stream.message().ad(&reply.build())).await?;
    Ok(AfterCommand::Close)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use eyrie_wire::Stream;

    use super::*;

    #[tokio::test]
    async fn a_number_reads_back_as_it_was_typed() {
        let (near, far) = tokio::io::duplex(1024);
        let mut tool = Stream::new(near, Duration::from_secs(60));
        let mut negotiator = Stream::new(far, Duration::from_secs(60));
        for typed in [0.0, 1.0, 2.0, 7.5, 0.1, 1024.0, 4242.0, 1e10, 123_456.78, 87_654_321.0] {
            tool.send(tool.message().real(typed)).await.unwrap();
            assert_eq!(as_typed(negotiator.receive().await.unwrap().real().unwrap()), typed);
        }
    }
}
