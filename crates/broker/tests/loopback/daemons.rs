//! Whole daemons and tools that reach each other through brokers.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use eyrie_classad::Ad;
use eyrie_daemon::{AccessLevel, AfterCommand, CommandRequest, DaemonClient, NetworkSettings};
use eyrie_wire::{Address, Command, Stream};
use parking_lot::Mutex;

use crate::rig::{BrokerHost, config, until};

async fn hidden(spool: &Path, brokers: &[&BrokerHost], network: &str) -> BrokerHost {
    let addresses: Vec<_> = brokers.iter().map(|broker| broker.daemon.address().to_string()).collect();
    let host =
        BrokerHost::start(spool, &format!("CCB_ADDRESS = {}\nPRIVATE_NETWORK_NAME = {network}", addresses.join(" ")));
    host.daemon.register_with_brokers();
    until(|| host.daemon.address().ccb_contacts().len() == brokers.len()).await;
    host
}

fn tool(spool: &Path, more: &str) -> DaemonClient {
    let config = config(spool, more);
    DaemonClient::new(eyrie_security::SecuritySettings::read(&config).unwrap(), NetworkSettings::read(&config).unwrap())
}

async fn instance(mut stream: Stream) -> Vec<u8> {
    stream.receive().await.unwrap().bytes(16).unwrap().into()
}

async fn instance_at(tool: &DaemonClient, address: &Address) -> Vec<u8> {
    instance(tool.dial(address, Command::DC_QUERY_INSTANCE, None).await.unwrap()).await
}

#[tokio::test]
async fn tools_and_daemons_are_called_back_and_hidden_daemons_are_relayed() {
    let spool = tempfile::tempdir().unwrap();
    let spool = spool.path();
    let broker = BrokerHost::start(spool, "");
    let target = hidden(spool, &[&broker], "lab").await;
    let other = hidden(spool, &[&broker], "office").await;
    let address = target.daemon.address();
    let requests = || (broker.statistic("CCBRequests"), broker.statistic("CCBStreamingRequests"));

    let expected = instance_at(&tool(spool, "PRIVATE_NETWORK_NAME = lab"), &address).await;
    assert_eq!(requests(), (0, 0));
    assert_eq!(instance_at(&tool(spool, "CCB_CLIENT_STREAMING = false"), &address).await, expected);
    assert_eq!(requests(), (1, 0));
    for (requester, must_relay) in [(&broker, false), (&other, true)] {
        let stream = requester.daemon.dial(&address, Command::DC_QUERY_INSTANCE, None).await.unwrap();
        assert_eq!(instance(stream).await, expected);
        assert!(!must_relay || requests().1 > 0);
    }
}

#[tokio::test]
async fn a_daemon_is_reached_through_whichever_of_its_brokers_is_left() {
    let spool = tempfile::tempdir().unwrap();
    let [one, two] = [(); 2].map(|()| BrokerHost::start(spool.path(), ""));
    let target = hidden(spool.path(), &[&one, &two], "lab").await;
    let tool = tool(spool.path(), "");
    let address = target.daemon.address();
    let expected = instance_at(&tool, &address).await;
    one.broker.stop().await;
    for _ in 0..10 {
        assert_eq!(instance_at(&tool, &address).await, expected);
    }
    two.broker.stop().await;
    let error = tool.dial(&address, Command::DC_NOP, None).await.err().unwrap().to_string();
    assert!(error.contains("its broker 127.0.0.1"), "{error}");
}

#[tokio::test]
async fn a_daemon_advertises_each_new_address_and_never_uses_its_own_broker() {
    let spool = tempfile::tempdir().unwrap();
    let [broker, host] = [(); 2].map(|()| BrokerHost::start(spool.path(), ""));
    let seen = Arc::new(Mutex::new(String::new()));
    let direct = host.daemon.address().to_string();
    let latest = seen.clone();
    host.daemon.set_local_collector(Some(Arc::new(move |_, ad, _| {
        *latest.lock() = ad.string("MasterIpAddr").unwrap().into();
    })));
    host.daemon.register_with_brokers();
    host.daemon.advertise(Command::UPDATE_MASTER_AD, host.daemon.describe().set("MasterIpAddr", &*direct).build());

    host.reconfigure(spool.path(), &format!("CCB_ADDRESS = {direct} {}", broker.daemon.address()));
    until(|| seen.lock().contains("CCBID")).await;
    assert_eq!((host.statistic("CCBEndpointsConnectedPeak"), broker.statistic("CCBEndpointsConnected")), (0, 1));
    host.reconfigure(spool.path(), "");
    until(|| *seen.lock() == direct && broker.statistic("CCBEndpointsConnected") == 0).await;
}

#[tokio::test]
async fn a_query_passes_over_a_collector_that_never_answers() {
    let spool = tempfile::tempdir().unwrap();
    let [stuck, working] = [(); 2].map(|()| BrokerHost::start(spool.path(), ""));
    let asked = Arc::new(AtomicUsize::new(0));
    let count = asked.clone();
    stuck.daemon.route(&[Command::QUERY_ANY_ADS], &[AccessLevel::Read], move |request| {
        count.fetch_add(1, Relaxed);
        async move {
            let _open = request;
            std::future::pending().await
        }
    });
    working.daemon.route(&[Command::QUERY_ANY_ADS], &[AccessLevel::Read], async |mut request: CommandRequest| {
        let echo = request.receive().await?.ad()?;
        let stream = request.stream()?;
        stream.send(stream.message().int(1).ad(&echo).int(0)).await?;
        Ok(AfterCommand::Close)
    });
    let pool = [stuck.daemon.address(), working.daemon.address()];
    let tool = tool(spool.path(), "");
    for round in 0..20 {
        let ads = tool.query(&pool, Command::QUERY_ANY_ADS, &Ad::builder().set("Round", round).build()).await.unwrap();
        assert_eq!(ads[0].0.int("Round"), Some(round));
    }
    assert!((1..20).contains(&asked.load(Relaxed)), "the one that answered should be asked first");
}
