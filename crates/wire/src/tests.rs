use std::net::SocketAddr;
use std::time::Duration;

use eyrie_classad::{Ad, Secrets};
use eyrie_host::Instant;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

use crate::*;

const STREAM_TIMEOUT: Duration = Duration::from_secs(30);

fn run<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(work)
}

fn protection(cipher: Cipher, encrypt: bool, sign: bool) -> Protection {
    Protection { key: SessionKey::new(cipher, b"thirty-two bytes of key material"), encrypt, sign }
}

fn any_protection() -> impl Strategy<Value = Option<Protection>> {
    let cipher = prop_oneof![Just(Cipher::Aes), Just(Cipher::Blowfish), Just(Cipher::TripleDes)];
    prop::option::of((cipher, any::<bool>(), any::<bool>()).prop_map(|(cipher, e, s)| protection(cipher, e, s)))
}

/// The bytes that one message puts on the wire.
async fn sent(protection: Option<Protection>, fill: impl FnOnce(&mut OutgoingMessage)) -> Vec<u8> {
    let (near, mut far) = duplex(1 << 20);
    let mut stream = Stream::new(near, STREAM_TIMEOUT);
    protection.into_iter().for_each(|protection| stream.protect(protection).unwrap());
    let mut message = stream.message();
    let mut bytes = Vec::new();
    fill(&mut message);
    stream.send(&mut message).await.unwrap();
    drop(stream);
    far.read_to_end(&mut bytes).await.unwrap();
    bytes
}

async fn received(protection: Option<Protection>, bytes: &[u8]) -> Result<Message, WireError> {
    let (near, mut far) = duplex(1 << 20);
    far.write_all(bytes).await.unwrap();
    drop(far);
    let mut stream = Stream::new(near, STREAM_TIMEOUT);
    protection.into_iter().for_each(|protection| stream.protect(protection).unwrap());
    stream.receive().await
}

fn sender() -> SocketAddr {
    ([127, 0, 0, 1], 9618).into()
}

#[test]
fn a_message_that_waits_for_the_next_keeps_the_protection_of_its_time() {
    run(async {
        let (near, far) = duplex(1 << 10);
        let mut near = Stream::new(near, STREAM_TIMEOUT);
        let mut far = Stream::new(far, STREAM_TIMEOUT);
        near.send_with_next(near.message().int(1)).unwrap();
        near.protect(protection(Cipher::Aes, true, true)).unwrap();
        near.send(near.message().int(2)).await.unwrap();
        assert_eq!(far.receive().await.unwrap().int().unwrap(), 1);
        far.protect(protection(Cipher::Aes, true, true)).unwrap();
        assert_eq!(far.receive().await.unwrap().int().unwrap(), 2);
    });
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), cases: 100, ..ProptestConfig::default() })]

    #[test]
    fn fields_survive_every_protection_however_the_bytes_are_cut(
        protection in any_protection(), pipe in 1..5000usize, number: i64, text in "[a-zé\"]{0,300}", real in -1e9..1e9f64,
    ) {
        run(async {
            let (near, far) = duplex(pipe);
            let mut near = Stream::new(near, STREAM_TIMEOUT);
            let mut far = Stream::new(far, STREAM_TIMEOUT);
            let ad = Ad::builder().set("Text", text.as_str()).set("Number", number / 2).build();
            let sending = async {
                near.send(near.message().int(7)).await.unwrap();
                protection.iter().for_each(|protection| near.protect(protection.clone()).unwrap());
                for _ in 0..2 {
                    let mut message = near.message();
                    near.send_part(message.int(number).secret(&text).real(real)).await.unwrap();
                    message.ad_with_secrets(&ad, &Secrets::of("ClaimId", &text)).null_string().string(&text);
                    near.send(&mut message).await.unwrap();
                }
            };
            let receiving = async {
                assert_eq!(far.receive().await.unwrap().int().unwrap(), 7);
                protection.iter().for_each(|protection| far.protect(protection.clone()).unwrap());
                for _ in 0..2 {
                    let mut message = far.receive().await.unwrap();
                    assert_eq!((message.int().unwrap(), message.secret().unwrap()), (number, text.clone()));
                    assert!((message.real().unwrap() - real).abs() <= real.abs() * 1e-9);
                    let (got, secrets) = message.ad_with_secrets().unwrap();
                    assert_eq!((got.to_string(), &*secrets.expose("ClaimId").unwrap()), (ad.to_string(), &*text));
                    assert_eq!((message.string().unwrap(), message.string().unwrap()), (String::new(), text.clone()));
                    assert!(message.is_finished());
                }
            };
            tokio::join!(sending, receiving);
        });
    }

    #[test]
    fn a_damaged_message_is_refused_or_read_but_never_panics(
        protection in any_protection(), at: prop::sample::Index, flip in 1..=255u8,
    ) {
        run(async {
            let ad = Ad::builder().set("Name", "é").set("Cpus", 4).build();
            let fill = |message: &mut OutgoingMessage| _ = message.ad_with_secrets(&ad, &Secrets::of("ClaimId", "x"));
            let mut bytes = sent(protection.clone(), fill).await;
            let at = 1 + at.index(bytes.len() - 1);
            bytes[at] ^= flip;
            let read = received(protection.clone(), &bytes).await.and_then(|mut message| message.ad());
            assert!(read.is_err() || !protection.is_some_and(|protection| protection.signs()));
        });
    }

    #[test]
    fn fragments_may_come_in_any_order_and_twice(length in 0..6000usize, order: Vec<prop::sample::Index>, encrypt: bool) {
        let protection = encrypt.then(|| protection(Cipher::Blowfish, true, false));
        let mut message = OutgoingMessage::new(protection.as_ref());
        let text = "x".repeat(length);
        message.string(&text);
        let packets = seal_datagrams(message, "host:1").unwrap();
        let mut reassembler = Reassembler::default();
        let mut shuffled = order.iter().map(|index| index.get(&packets)).chain(packets.iter().rev());
        let whole = shuffled.find_map(|packet| reassembler.take(packet, sender(), Instant::now()).unwrap()).unwrap();
        prop_assert_eq!(whole.session(), encrypt.then_some("host:1"));
        prop_assert_eq!(whole.open(protection.as_ref().map(|p| &p.key)).unwrap().string().unwrap(), text);
    }

    #[test]
    fn an_address_prints_as_it_parses(text in "<?(a|::1|\\[::1\\]|1.2.3.4)?(:[0-9]{0,5})?(\\?([a-c]=?(%[2-4][06cf]|é|\\+)*&?)*)?>?") {
        if let Ok(address) = Address::parse_or_port(&text, 9618) {
            prop_assert_eq!(Address::parse(&address.to_string()), Ok(address));
        }
    }
}

#[test]
fn a_secret_is_never_in_the_clear_once_there_is_a_key() {
    let fill = |message: &mut OutgoingMessage| {
        message.string("open").secret("hush").ad_with_secrets(&Ad::default(), &Secrets::of("ClaimId", "hush"));
    };
    let bytes = run(sent(Some(protection(Cipher::Blowfish, false, false)), fill));
    let text = String::from_utf8_lossy(&bytes);
    assert!(text.contains("open") && !text.contains("hush"));
}

#[test]
fn bytes_that_are_not_utf8_cost_only_themselves() {
    let fill = |message: &mut OutgoingMessage| _ = message.int(2).bytes(b"A = \"caf\xe9\"\0B = \"\xc3\xa9\"\0\0\0");
    let ad = run(async { received(None, &sent(None, fill).await).await }).unwrap().ad().unwrap();
    assert_eq!(ad.to_string(), "A = \"caf\u{10fee9}\"\nB = \"é\"\n");
}

#[test]
fn other_protocols_and_overlong_messages_are_refused_at_once() {
    assert!(matches!(run(received(None, b"GET /")), Err(WireError::NotCedar)));
    assert!(matches!(run(received(None, &[1, 0, 0, 0, 9, 0])), Err(WireError::Truncated)));
    run(async {
        let (near, mut far) = duplex(64);
        let mut stream = Stream::new(near, STREAM_TIMEOUT);
        stream.set_limit(1000);
        far.write_all(&[1, 0, 0, 4, 0]).await.unwrap();
        assert!(matches!(stream.receive().await, Err(WireError::TooLong(1000))));
    });
}

#[test]
fn fragments_that_never_finish_are_forgotten() {
    let mut message = OutgoingMessage::new(None);
    message.string(&"x".repeat(1500));
    let packets = seal_datagrams(message, "").unwrap();
    let start = Instant::now();
    let mut reassembler = Reassembler::default();
    assert!(reassembler.take(&packets[0], sender(), start).unwrap().is_none());
    assert!(reassembler.take(&packets[1], sender(), start + Duration::from_secs(11)).unwrap().is_none());
    assert!(reassembler.take(&packets[0], sender(), start + Duration::from_secs(12)).unwrap().is_some());
}

#[test]
fn a_glideins_address_gives_its_sockets_and_parameters() {
    let text = "<10.0.0.1:9618?CCBID=cm:9618%3fsock%3dc1#7&addrs=10.0.0.1-9618+[fd00--1]-9618&noUDP&sock=startd_1>";
    let address = Address::parse(text).unwrap();
    assert_eq!(address.sockets(), ["10.0.0.1:9618".parse().unwrap(), "[fd00::1]:9618".parse().unwrap()]);
    assert_eq!((address.sock(), address.param("CCBID")), (Some("startd_1"), Some("cm:9618?sock=c1#7")));
    assert_eq!((address.to_string().as_str(), address.takes_udp()), (text, false));
    assert!(Address::parse("cm.example").is_err());
}

#[test]
fn bytes_that_are_not_utf_8_leave_as_they_came() {
    let lines: [&[u8]; 3] = [b"A = 1", b"Args = \"caf\xe9\"", b"B = \"\xc3\xa9\""];
    let (ad, _) = Ad::from_lines(&lines, &[]).unwrap();
    let name = eyrie_classad::text_from_bytes(b"r\xe9sum\xe9");
    for protection in [None, Some(protection(Cipher::Aes, true, true))] {
        let bytes = run(sent(protection.clone(), |message| _ = message.ad(&ad).string(&name).int(7)));
        let mut message = run(received(protection, &bytes)).unwrap();
        assert_eq!(message.ad_lines().unwrap(), lines);
        assert_eq!(message.string().unwrap(), name);
        assert_eq!(message.int().unwrap(), 7);
    }
}
