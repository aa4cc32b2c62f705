//! Peers that are written out message by message: what only stock sends, and what nobody should.

use openssl::asn1::Asn1Time;
use openssl::hash::MessageDigest;
use openssl::pkey::{HasPublic, PKey, Private};
use openssl::rsa::Rsa;
use openssl::x509::{X509, X509Req};

use super::*;
use crate::framing::TransferStream;

fn ad(lines: &str) -> Ad {
    Ad::from_lines(&lines.lines().collect::<Vec<_>>(), &[]).unwrap().0
}

/// Opens a transfer and its first item, and passes the go-ahead.
async fn open(line: &mut TransferStream<'_>, kind: i64, name: &str) {
    line.put(|message| message.int(1).ad(&ad("SandboxSize = 9"))).unwrap();
    line.put_int(kind).unwrap();
    line.put(|message| message.string(name)).unwrap();
    line.put_int(300).unwrap();
    assert_eq!(line.ad().await.unwrap().int("Result"), Some(2));
    assert_eq!(line.int().await.unwrap(), 300);
    line.put(|message| message.ad(&ad("Result = 2"))).unwrap();
}

async fn close(line: &mut TransferStream<'_>, report: &str) {
    line.put_int(0).unwrap();
    line.put(|message| message.ad(&ad(report))).unwrap();
}

/// The peer stays connected until the receiver is done.
async fn receive(
    job: &TestJob,
    spooling: bool,
    peer: impl AsyncFnOnce(&mut TransferStream<'_>),
) -> Result<TransferTotals, TransferFailure> {
    let (mut near, mut far) = pair(true);
    let sandbox = job.sandbox();
    let queue = TransferQueue::new(0, 0);
    let mut ignore = drop;
    let terms = terms(&queue, &mut ignore);
    let peer = async {
        let mut line = TransferStream::new(&mut far).unwrap();
        peer(&mut line).await;
        line.flush().await.unwrap();
    };
    if spooling {
        tokio::join!(sandbox.receive_spooled(&mut near, terms), peer).0
    } else {
        tokio::join!(sandbox.receive_outputs(&mut near, terms), peer).0
    }
}

#[tokio::test(start_paused = true)]
async fn a_worker_may_take_hours_to_store_a_file_at_a_url() {
    let job = TestJob::new("OutputDestination = \"https://example.org/\"");
    let stored = async |result: &str| {
        let peer = async |line: &mut TransferStream<'_>| {
            open(line, 999, "a").await;
            line.flush().await.unwrap();
            tokio::time::sleep(Duration::from_secs(7200)).await;
            line.put(|message| message.ad(&ad(&format!("SubCommand = 7\n{result}")))).unwrap();
            close(line, "Result = 0\nTransferStats = [ HttpsSizeBytes = 5; Note = \"dropped\" ]").await;
        };
        receive(&job, false, peer).await
    };
    let moved = stored("Result = 0").await.unwrap();
    assert_eq!((moved.urls, moved.peer_stats.to_string().trim()), (1, "HttpsSizeBytes = 5"));
    let failure = stored("Result = 1\nErrorString = \"403\"").await.unwrap_err();
    assert!(failure.code.0 == 12 && !failure.try_again && failure.reason.ends_with("403"), "{failure:?}");
}

#[tokio::test(start_paused = true)]
async fn a_worker_that_runs_a_plugin_keeps_nobody_waiting() {
    let job = TestJob::new("OutputDestination = \"https://example.org/\"");
    let queue = TransferQueue::new(1, 1);
    queue.set_threshold(0);
    let (mut near, mut far) = pair(true);
    let sandbox = job.sandbox();
    let mut ignore = drop;
    let worker = async {
        let line = &mut TransferStream::new(&mut far).unwrap();
        open(line, 999, "a").await;
        assert_eq!(queue.downloads().running, 1);
        line.flush().await.unwrap();
        tokio::time::sleep(STREAM_TIMEOUT).await;
        assert_eq!(queue.downloads().running, 0);
        line.put(|message| message.ad(&ad("SubCommand = 7\nResult = 0"))).unwrap();
        close(line, "Result = 0").await;
        line.ad().await.unwrap();
    };
    tokio::join!(sandbox.receive_outputs(&mut near, terms(&queue, &mut ignore)), worker).0.unwrap();
    assert_eq!(queue.downloads().running, 0);
}

#[tokio::test]
async fn a_plugin_that_gives_no_result_still_gives_its_reason() {
    let peer = async |line: &mut TransferStream<'_>| {
        open(line, 999, "a").await;
        close(line, "Result = -1\nHoldReasonSubCode = 256\nHoldReason = \"STARTER failed: |Error: it crashed\"").await;
    };
    let failure = receive(&TestJob::new(""), false, peer).await.unwrap_err();
    assert!(failure.subcode == 256 && failure.reason.ends_with("Details: it crashed"), "{failure:?}");
}

#[tokio::test]
async fn a_request_to_sign_urls_is_refused_in_words() {
    let peer = async |line: &mut TransferStream<'_>| {
        open(line, 999, "").await;
        line.put(|message| message.ad(&ad("SubCommand = 9\nSignList = { \"s3://bucket/a\" }"))).unwrap();
        let answer = line.ad().await.unwrap();
        close(line, &format!("Result = -1\n{answer}")).await;
    };
    assert!(receive(&TestJob::new(""), false, peer).await.unwrap_err().reason.contains("does not sign"));
}

#[tokio::test(start_paused = true)]
async fn a_peer_that_breaks_the_protocol_or_stalls_ends_its_transfer() {
    let long = "n".repeat(4097);
    let cases: [(i64, &[&[i64]], &str); 9] = [
        (1, &[&[0o644], &[-1, 1]], "negative size"),
        (1, &[&[0o644], &[9, 0]], "size of chunk"),
        (1, &[&[0o644], &[9, 1 << 40]], "size of chunk"),
        (1, &[&[0o644], &[9, 4], &[0]], "another size"),
        (1, &[&[0o644], &[0, 1], &[667]], "empty file"),
        (1, &[&[0o644], &[2 << 20, 1]], "max=1 MB"),
        (1, &[&[0o644], &[9, 9]], "600 s"),
        (4, &[], "does not belong"),
        (999, &[], "600 s"),
    ];
    let job = TestJob::new("MaxTransferOutputMB = 1");
    for (kind, messages, words) in cases {
        let peer = async |line: &mut TransferStream<'_>| {
            open(line, kind, "a").await;
            for numbers in messages {
                line.put(|message| numbers.iter().fold(message, |message, number| message.int(*number))).unwrap();
            }
        };
        let failure = receive(&job, false, peer).await.unwrap_err();
        assert!(failure.reason.contains(words), "{words}: {failure}");
        assert!(job.tree("home").is_empty());
    }
    assert!(job.outputs(true, pieces(&[(&long, "")])).await.0.unwrap_err().reason.contains("4,096 bytes"));
}

fn certify<T: HasPublic>(key: &PKey<T>, signer: &PKey<Private>) -> Vec<u8> {
    let mut certificate = X509::builder().unwrap();
    certificate.set_pubkey(key).unwrap();
    certificate.set_not_before(&Asn1Time::days_from_now(0).unwrap()).unwrap();
    certificate.set_not_after(&Asn1Time::days_from_now(1).unwrap()).unwrap();
    certificate.sign(signer, MessageDigest::sha256()).unwrap();
    certificate.build().to_der().unwrap()
}

#[tokio::test]
async fn a_delegated_proxy_is_stored_with_our_key_and_its_chain() {
    let job = TestJob::new("");
    let user = PKey::from_rsa(Rsa::generate(1024).unwrap()).unwrap();
    let delegate = async |honest: bool| {
        let peer = async |line: &mut TransferStream<'_>| {
            open(line, 4, "proxy").await;
            let offered =
                X509Req::from_der(line.message().await.unwrap().blob().unwrap()).unwrap().public_key().unwrap();
            let proxy = if honest { certify(&offered, &user) } else { Vec::new() };
            line.put(|message| message.blob(&[proxy, certify(&user, &user)].concat())).unwrap();
            close(line, "Result = 0").await;
        };
        receive(&job, true, peer).await
    };
    assert!(delegate(false).await.unwrap_err().reason.contains("another key"));
    delegate(true).await.unwrap();
    let file = job.read("spool/proxy");
    let chain = X509::stack_from_pem(file.as_bytes()).unwrap();
    let key = PKey::private_key_from_pem(file.as_bytes()).unwrap();
    assert!(chain.len() == 2 && chain[0].public_key().unwrap().public_eq(&key) && job.mode("spool/proxy") == 0o600);
}
