//! Requests and relays, with peers that leave or stall at every step.

use eyrie_wire::ccb::CcbMessage;
use eyrie_wire::{Command, Stream};

use crate::rig::{BareTarget, BrokerHost, assert_ends, receive, until};

const STEPS: usize = 10;

#[tokio::test]
async fn ten_thousand_requests_that_are_cut_at_every_step_all_end_and_leave_nothing() {
    let spool = tempfile::tempdir().unwrap();
    let host = BrokerHost::start(spool.path(), "CCB_SWEEP_INTERVAL = 1");
    for round in 0..10_000 {
        cut_at(&host, round % STEPS).await;
    }
    for table in ["EndpointsConnected", "EndpointsRegistered", "StreamingHandshakesActive", "StreamingActive"] {
        until(|| host.statistic(&format!("CCB{table}")) == 0).await;
    }
    assert_eq!(host.statistic("CCBRequests"), 10_000);
}

async fn cut_at(host: &BrokerHost, step: usize) {
    let mut target = host.register().await;
    let mut requester = host.request(target.id, "secret", step >= 4).await;
    if step == 0 {
        drop(target);
        return assert_eq!(receive(&mut requester).await.result, Some(false));
    }
    let call = receive(&mut target.link).await;
    match step {
        1 | 4 => {
            drop(target);
            assert!(receive(&mut requester).await.error.contains("lost its connection"));
        }
        2 => {
            drop(requester);
            target.report(call, Ok(())).await;
        }
        3 => {
            target.report(call, Ok(())).await;
            drop(target);
            assert_eq!(receive(&mut requester).await.result, Some(true));
        }
        5 => {
            target.report(call, Err("no route".into())).await;
            assert!(receive(&mut requester).await.error.contains("no route"));
        }
        6 => {
            drop(requester);
            assert_ends(host.send(Command::CCB_REVERSE_CONNECT, &call).await).await;
        }
        _ => {
            let mut ends = [host.send(Command::CCB_REVERSE_CONNECT, &call).await, requester];
            expect_relay(&mut ends[1], "secret").await;
            drop(target);
            if step == 9 {
                exchange(&mut ends).await;
            }
            ends.rotate_left(step % 2);
            let [leaves, stays] = ends;
            drop(leaves);
            assert_ends(stays).await;
        }
    }
}

async fn expect_relay(requester: &mut Stream, secret: &str) {
    assert!(receive(requester).await.is_relayed);
    let mut hello = requester.receive().await.unwrap();
    assert_eq!(hello.command().unwrap(), Command::CCB_REVERSE_CONNECT);
    assert_eq!(CcbMessage::read(&mut hello).unwrap().secret, secret);
}

async fn exchange([one, two]: &mut [Stream; 2]) {
    one.send(one.message().int(1)).await.unwrap();
    two.send(two.message().int(2)).await.unwrap();
    assert_eq!(one.receive().await.unwrap().int().unwrap(), 2);
    assert_eq!(two.receive().await.unwrap().int().unwrap(), 1);
}

async fn open_relay(host: &BrokerHost, target: &mut BareTarget) -> [Stream; 2] {
    let mut requester = host.request(target.id, "secret", true).await;
    let reversed = host.send(Command::CCB_REVERSE_CONNECT, &receive(&mut target.link).await).await;
    expect_relay(&mut requester, "secret").await;
    [requester, reversed]
}

#[tokio::test]
async fn requests_that_were_given_up_take_no_room_from_later_ones() {
    let spool = tempfile::tempdir().unwrap();
    let host = BrokerHost::start(spool.path(), "");
    let mut target = host.register().await;
    for _ in 0..5000 {
        let _requester = host.request(target.id, "early", false).await;
        target.call("early").await;
    }
    let mut requester = host.request(target.id, "late", false).await;
    let call = target.call("late").await;
    target.report(call, Ok(())).await;
    assert_eq!(receive(&mut requester).await.result, Some(true));
}

#[tokio::test]
async fn a_target_cannot_settle_anothers_request_and_one_that_stalls_delays_nobody_else() {
    let spool = tempfile::tempdir().unwrap();
    let host = BrokerHost::start(spool.path(), "");
    let mut stalled = host.register().await;
    let mut other = host.register().await;
    let mut waiting = host.request(stalled.id, "one", false).await;
    let call = stalled.call("one").await;
    other.report(call.clone(), Ok(())).await;

    let mut served = host.request(other.id, "two", false).await;
    let second = other.call("two").await;
    other.report(second, Ok(())).await;
    assert_eq!(receive(&mut served).await.result, Some(true));
    stalled.report(call, Err("its own".into())).await;
    assert!(receive(&mut waiting).await.error.contains("its own"));
}

#[tokio::test]
async fn a_request_that_a_target_would_choke_on_is_refused_with_the_reason() {
    let spool = tempfile::tempdir().unwrap();
    let host = BrokerHost::start(spool.path(), "");
    let target = host.register().await;
    let ccbid = target.id.to_string();
    let address = host.daemon.address().to_string();
    let good = CcbMessage { ccbid, address, secret: "a".into(), ..CcbMessage::default() };
    for (message, reason) in [
        (CcbMessage { secret: String::new(), ..good.clone() }, "connect id"),
        (CcbMessage { address: "<name.invalid:1>".into(), ..good.clone() }, "IP address"),
        (CcbMessage { ccbid: "1#2".into(), ..good.clone() }, "tunnel"),
        (CcbMessage { ccbid: "1".into(), ..good }, "no daemon is connected"),
    ] {
        let answer = receive(&mut host.send(Command::CCB_REQUEST, &message).await).await;
        assert!(answer.result == Some(false) && answer.error.contains(reason), "{}", answer.error);
    }
}

#[tokio::test]
async fn relays_are_refused_at_each_limit_and_allowed_again_below_it() {
    let spool = tempfile::tempdir().unwrap();
    let limits = "CCB_SERVER_MAX_STREAMING_SESSIONS = 2\nCCB_SERVER_MAX_STREAMING_HANDSHAKES = 1";
    let host = BrokerHost::start(spool.path(), limits);
    let mut target = host.register().await;
    let id = target.id;
    let refusal = async || receive(&mut host.request(id, "x", true).await).await.error;

    let waiting = host.request(id, "first", true).await;
    receive(&mut target.link).await;
    assert!(refusal().await.contains("CCB_SERVER_MAX_STREAMING_HANDSHAKES"));
    drop(waiting);
    until(|| host.statistic("CCBStreamingHandshakesActive") == 0).await;

    let mut relays = [open_relay(&host, &mut target).await, open_relay(&host, &mut target).await];
    assert!(refusal().await.contains("CCB_SERVER_MAX_STREAMING_SESSIONS"));
    host.reconfigure(spool.path(), "CCB_SERVER_STREAMING_HANDSHAKE_TIMEOUT = 1");
    assert!(refusal().await.contains("did not answer within 1 s"));
    host.reconfigure(spool.path(), "CCB_SERVER_STREAMING = false");
    assert!(refusal().await.contains("CCB_SERVER_STREAMING is false"));
    exchange(&mut relays[1]).await;
}

#[tokio::test]
async fn a_relay_delivers_every_byte_that_was_sent_before_the_sender_left() {
    let spool = tempfile::tempdir().unwrap();
    let host = BrokerHost::start(spool.path(), "");
    let [mut sender, mut receiver] = open_relay(&host, &mut host.register().await).await;
    let bytes: Vec<_> = (0..8 << 20).map(|at| (at % 251) as u8).collect();
    let mut message = sender.message();
    message.blob(&bytes);
    let (sent, received) = tokio::join!(async move { sender.send(&mut message).await }, receiver.receive());
    assert!(sent.is_ok() && received.unwrap().blob().unwrap() == bytes);
    assert_ends(receiver).await;
}
