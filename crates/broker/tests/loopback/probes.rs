//! What a probe makes of a port, and of what a broker knows.

use std::net::{IpAddr, Ipv4Addr, TcpListener};

use eyrie_daemon::ProbeResult;
use eyrie_wire::Address;
use eyrie_wire::ccb::{CcbContact, CcbMessage};

use crate::rig::{BrokerHost, send, until};

const HERE: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

fn hidden(contact: &str) -> Address {
    Address::new("127.0.0.1", 1).with("CCBID", contact)
}

#[tokio::test]
async fn only_a_target_that_hung_up_in_good_order_is_known_to_have_gone() {
    let spool = tempfile::tempdir().unwrap();
    let host = BrokerHost::start(spool.path(), "");
    let closed = host.register().await;
    let mut reset = host.register().await;
    let grant = closed.grant.clone();
    let addresses = [&closed, &reset].map(|target| hidden(&target.grant.ccbid));
    let probe = async |at: usize| host.daemon.probe(&addresses[at], HERE, &[]).await;
    assert_eq!([probe(0).await, probe(1).await], [ProbeResult::Inconclusive; 2]);

    // The broker drops this one itself, as it does when a link breaks.
    send(&mut reset.link, &CcbMessage::default()).await;
    drop(closed);
    until(|| host.statistic("CCBEndpointsConnected") == 0).await;
    assert_eq!([probe(0).await, probe(1).await], [ProbeResult::Gone, ProbeResult::NotRegistered]);
    assert_eq!(host.statistic("CCBRequests"), 0);

    let mut back = host.register_from(Ipv4Addr::LOCALHOST, &grant).await;
    assert_eq!(probe(0).await, ProbeResult::Inconclusive);
    send(&mut back.link, &CcbMessage::default()).await;
    until(|| host.statistic("CCBEndpointsConnected") == 0).await;
    assert_eq!(probe(0).await, ProbeResult::NotRegistered);
}

#[tokio::test]
async fn a_probe_dials_only_the_senders_own_host_and_trusted_brokers() {
    let spool = tempfile::tempdir().unwrap();
    let host = BrokerHost::start(spool.path(), "");
    let listener = TcpListener::bind((HERE, 0)).unwrap();
    listener.set_nonblocking(true).unwrap();
    let direct = Address::of(listener.local_addr().unwrap(), &[]);
    let brokered = hidden(&CcbContact { broker: direct.clone(), id: 1 }.to_string());
    assert_eq!(host.daemon.probe(&direct, [127, 0, 0, 2].into(), &[]).await, ProbeResult::Inconclusive);
    assert_eq!(host.daemon.probe(&brokered, HERE, &[]).await, ProbeResult::Inconclusive);
    assert!(listener.accept().is_err());
    assert_eq!(host.daemon.probe(&direct, HERE, &[]).await, ProbeResult::Inconclusive);
    assert!(listener.accept().is_ok());

    // Nobody has registered there, so it is asked as one in another process would be.
    let far = BrokerHost::start(spool.path(), "");
    let brokered = hidden(&CcbContact { broker: far.daemon.address(), id: 1 }.to_string());
    assert_eq!(host.daemon.probe(&brokered, HERE, &far.daemon.address().sockets()).await, ProbeResult::NotRegistered);
}
