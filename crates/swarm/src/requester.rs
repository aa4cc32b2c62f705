//! Asking a broker to have a hidden glidein connect back, as a schedd does before it claims a slot.

use std::net::Ipv4Addr;

use eyrie_daemon::DaemonClient;
use eyrie_wire::ccb::{CcbMessage, random_cookie};
use eyrie_wire::{Address, Command, Stream, WireError};
use tokio::net::TcpListener;

use crate::SwarmError;
use crate::link::{IO_TIMEOUT, loopback};

/// Succeeds once the glidein has connected and shown the right connect id. It tries once, and asks for no relay.
pub async fn call_back(client: &DaemonClient, glidein: &Address) -> Result<(), SwarmError> {
    let contact = glidein.ccb_contacts().pop().ok_or(WireError::Malformed("an address without a CCBID"))?;
    loopback(&contact.broker)?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let address = Address::of(listener.local_addr()?, &[]).to_string();
    let secret = format!("{:x}", random_cookie()?);
    let request =
        CcbMessage { ccbid: contact.id.to_string(), address, secret, name: "swarm".into(), ..CcbMessage::default() };
    let mut broker = client.dial(&contact.broker, Command::CCB_REQUEST, None).await?;
    broker.send(request.write(&mut broker.message())).await?;
    let answer = CcbMessage::read(&mut broker.receive().await?)?;
    if answer.result != Some(true) {
        return Err(SwarmError::Refused(answer.error));
    }
    let (socket, _) = tokio::time::timeout(IO_TIMEOUT, listener.accept()).await.map_err(std::io::Error::from)??;
    let mut hello = Stream::new(socket, IO_TIMEOUT).receive().await?;
    if hello.command()? != Command::CCB_REVERSE_CONNECT || CcbMessage::read(&mut hello)?.secret != request.secret {
        return Err(WireError::Malformed("another request's connect id").into());
    }
    Ok(())
}
