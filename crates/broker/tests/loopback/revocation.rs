//! A target whose token is revoked while it is connected.

use std::time::Duration;

use eyrie_security::{DialTarget, Security, SecuritySettings, create_key};
use eyrie_wire::ccb::CcbMessage;
use eyrie_wire::{Command, Stream};
use tokio::net::TcpStream;

use crate::rig::{BrokerHost, assert_ends, config, receive, send};

#[tokio::test]
async fn revoking_a_token_ends_its_link() {
    let spool = tempfile::tempdir().unwrap();
    create_key(&spool.path().join("keys/POOL")).unwrap();
    let by_token = "SEC_DEFAULT_AUTHENTICATION = REQUIRED\nSEC_DEFAULT_AUTHENTICATION_METHODS = IDTOKENS
        SEC_PASSWORD_DIRECTORY = $(SPOOL)/keys\nSEC_TOKEN_DIRECTORY = $(SPOOL)/tokens\nTRUST_DOMAIN = test\n";
    let host = BrokerHost::start(spool.path(), by_token);
    let address = host.daemon.address();
    let target = DialTarget { address: &address, socket: address.sockets()[0], is_relayed: false, reply_to: None };
    let mut link = Stream::new(TcpStream::connect(target.socket).await.unwrap(), Duration::from_secs(60));
    let client = Security::new(SecuritySettings::read(&config(spool.path(), by_token)).unwrap(), eyrie_host::now);
    client.start(&mut link, &target, Command::CCB_REGISTER, None).await.unwrap();
    send(&mut link, &CcbMessage::default()).await;
    receive(&mut link).await;

    host.reconfigure(spool.path(), &format!("{by_token}SEC_TOKEN_REVOCATION_EXPR = false"));
    send(&mut link, &CcbMessage::of(Command::ALIVE)).await;
    assert_eq!(receive(&mut link).await.command, Some(Command::ALIVE));
    host.reconfigure(spool.path(), &format!("{by_token}SEC_TOKEN_REVOCATION_EXPR = true"));
    assert_ends(link).await;
}
