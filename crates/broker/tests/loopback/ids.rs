//! Who gets which id.

use std::fs;
use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;

use eyrie_wire::Command;
use eyrie_wire::ccb::CcbMessage;

use crate::rig::{BrokerHost, assert_ends, receive, send, until};

const HERE: Ipv4Addr = Ipv4Addr::LOCALHOST;
const FILE: &str = "127.0.0.1-collector.ccb_reconnect";

#[tokio::test]
async fn a_target_that_returns_takes_over_its_id_only_with_the_cookie() {
    let spool = tempfile::tempdir().unwrap();
    let host = BrokerHost::start(spool.path(), "");
    let first = host.register().await;
    let guess = host.register_from(HERE, &CcbMessage { secret: "1".into(), ..first.grant.clone() }).await;
    assert_ne!(guess.id, first.id);

    let mut second = host.register_from(HERE, &first.grant).await;
    assert_eq!(second.id, first.id);
    assert_ends(first.link).await;
    let _requester = host.request(first.id, "a", false).await;
    second.call("a").await;
    assert_eq!((host.statistic("CCBReconnects"), host.statistic("CCBEndpointsRegistered")), (1, 2));
}

#[tokio::test]
async fn a_target_keeps_its_id_at_a_new_ip_address_only_where_that_is_allowed() {
    let spool = tempfile::tempdir().unwrap();
    let host = BrokerHost::start(spool.path(), "CCB_RECONNECT_ALLOWED_FROM_ANY_IP = true");
    let first = host.register().await;
    let moved = Ipv4Addr::new(127, 0, 0, 2);
    assert_eq!(host.register_from(moved, &first.grant).await.id, first.id);

    host.reconfigure(spool.path(), "");
    assert_ne!(host.register_from(HERE, &first.grant).await.id, first.id);
    assert_eq!(host.register_from(moved, &first.grant).await.id, first.id);
}

#[tokio::test]
async fn ids_are_read_from_a_damaged_file_and_saved_privately_while_the_broker_runs() {
    let spool = tempfile::tempdir().unwrap();
    let file = spool.path().join(FILE);
    fs::write(&file, b"127.0.0.1 7 1234\n\xff\0\n127.0.0.1 18446744073709551615 1\n127.0.0.1 8").unwrap();
    let host = BrokerHost::start(spool.path(), "");
    let old = CcbMessage { ccbid: "127.0.0.1:9618#7".into(), secret: "1234".into(), ..CcbMessage::default() };
    assert_eq!(host.register_from(HERE, &old).await.id, 7);

    let mut expected = vec!["127.0.0.1 7 1234".to_string()];
    for _ in 0..2 {
        let new = host.register().await;
        expected.push(format!("127.0.0.1 {} {}", new.id, new.grant.secret));
        until(|| {
            let text = String::from_utf8_lossy(&fs::read(&file).unwrap()).into_owned();
            text.lines().count() == expected.len() && text.lines().all(|line| expected.contains(&line.into()))
        })
        .await;
    }
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
}

#[tokio::test]
async fn a_broker_serves_even_when_its_file_is_a_pipe_or_cannot_be_written() {
    let spool = tempfile::tempdir().unwrap();
    nix::unistd::mkfifo(&spool.path().join(FILE), nix::sys::stat::Mode::S_IRWXU).unwrap();
    for spool in [spool.path(), &spool.path().join("missing")] {
        let host = BrokerHost::start(spool, "");
        let first = host.register().await;
        assert_eq!(host.register_from(HERE, &first.grant).await.id, first.id);
        host.stop().await;
    }
}

#[tokio::test]
async fn brokers_that_are_given_one_file_keep_each_others_ids_in_it() {
    let spool = tempfile::tempdir().unwrap();
    let mut lines = Vec::new();
    let hosts = [(); 3].map(|()| BrokerHost::start(spool.path(), "CCB_RECONNECT_FILE = $(SPOOL)/all"));
    for host in &hosts {
        let target = host.register().await;
        lines.push(format!("127.0.0.1 {} {}", target.id, target.grant.secret));
    }
    for host in hosts {
        host.stop().await;
    }
    let saved = fs::read_to_string(spool.path().join("all.ccb_reconnect")).unwrap();
    let mut saved: Vec<_> = saved.lines().collect();
    saved.sort_unstable();
    assert_eq!(saved, lines);
}

#[tokio::test]
async fn the_id_of_a_target_that_stays_away_is_forgotten_and_never_given_again() {
    let spool = tempfile::tempdir().unwrap();
    let host = BrokerHost::start(spool.path(), "CCB_SWEEP_INTERVAL = 1");
    let stays = host.register().await;
    let leaves = host.register().await;
    drop(leaves.link);
    let only = format!("127.0.0.1 {} {}\n", stays.id, stays.grant.secret);
    until(|| host.statistic("CCBEndpointsRegistered") == 1).await;
    until(|| fs::read_to_string(spool.path().join(FILE)).is_ok_and(|text| text == only)).await;
    assert!(host.register_from(HERE, &leaves.grant).await.id > leaves.id);
}

#[tokio::test]
async fn a_silent_target_is_tested_and_then_dropped() {
    let spool = tempfile::tempdir().unwrap();
    let host = BrokerHost::start(spool.path(), "CCB_HEARTBEAT_INTERVAL = 1");
    let mut target = host.register().await;
    assert_eq!(receive(&mut target.link).await.command, Some(Command::CCB_REQUEST));
    assert_ends(target.link).await;
    assert_eq!(host.statistic("CCBEndpointsConnected"), 0);
}

#[tokio::test]
async fn turning_the_broker_off_hangs_up_on_targets_and_turning_it_on_lets_them_back() {
    let spool = tempfile::tempdir().unwrap();
    let host = BrokerHost::start(spool.path(), "");
    let mut target = host.register().await;
    send(&mut target.link, &CcbMessage::of(Command::ALIVE)).await;
    assert_eq!(receive(&mut target.link).await.command, Some(Command::ALIVE));

    host.reconfigure(spool.path(), "ENABLE_CCB_SERVER = false");
    assert_ends(target.link).await;
    assert_ends(host.send(Command::CCB_REGISTER, &target.grant).await).await;
    host.reconfigure(spool.path(), "");
    assert_eq!(host.register_from(HERE, &target.grant).await.id, target.id);
}
