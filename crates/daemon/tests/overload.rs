//! A daemon on loopback, and more peers than it would like.

use std::sync::Arc;
use std::time::Duration;

use eyrie_config::{Config, ConfigSource};
use eyrie_daemon::{AccessLevel, AfterCommand, CommandPort, Daemon, DaemonClient, DaemonSettings, NetworkSettings};
use eyrie_wire::Command;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;

const CONFIG: &str = "
    BIND_ALL_INTERFACES = false
    SEC_DEFAULT_AUTHENTICATION = REQUIRED
    SEC_DEFAULT_AUTHENTICATION_METHODS = CLAIMTOBE
    SEC_DEFAULT_AUTHENTICATION_TIMEOUT = 600
    ALLOW_READ = *
    ALLOW_ADVERTISE_STARTD = *
";

fn config() -> Config {
    Config::load(&ConfigSource::text(CONFIG), "COLLECTOR", None).unwrap()
}

/// It answers each update with the size of its payload.
fn start() -> (Arc<Daemon>, CommandPort) {
    let (daemon, port) = unattached();
    daemon.attach_to(port.router(), "");
    (daemon, port)
}

fn unattached() -> (Arc<Daemon>, CommandPort) {
    let config = config();
    let control = tokio::sync::mpsc::channel(1).0;
    let network = NetworkSettings::read(&config).unwrap();
    let port = CommandPort::open(&network, CommandPort::bind(&network, 0, false).unwrap(), None).unwrap();
    let daemon =
        Daemon::start("COLLECTOR", DaemonSettings::read(&config, |_| true).unwrap(), port.router(), None, control);
    daemon.route(&[Command::UPDATE_STARTD_AD], &[AccessLevel::AdvertiseStartd], async |mut request| {
        let size = request.receive().await?.remaining();
        let stream = request.stream()?;
        stream.send(stream.message().int(size as i64)).await?;
        Ok(AfterCommand::Close)
    });
    (daemon, port)
}

/// With a session of its own.
fn update(daemon: &Daemon, config: &Config, size: usize) -> impl Future<Output = ()> + use<> {
    let client = DaemonClient::new(
        eyrie_security::SecuritySettings::read(config).unwrap(),
        NetworkSettings::read(config).unwrap(),
    );
    let address = daemon.address();
    async move {
        let mut stream = client.dial(&address, Command::UPDATE_STARTD_AD, None).await.unwrap();
        stream.send(stream.message().string(&"x".repeat(size))).await.unwrap();
        assert!(stream.receive().await.unwrap().int().unwrap() > size as i64);
    }
}

#[tokio::test]
async fn a_worker_that_comes_while_the_daemon_is_starting_waits_for_it() {
    let (daemon, port) = unattached();
    let early = tokio::spawn(update(&daemon, &config(), 1));
    tokio::time::sleep(Duration::from_millis(200)).await;
    daemon.attach_to(port.router(), "");
    early.await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn every_worker_of_a_storm_gets_in() {
    let (daemon, _port) = start();
    let config = config();
    let storm: Vec<_> = (0..200).map(|_| update(&daemon, &config, 1)).collect();
    JoinSet::from_iter(storm).join_all().await;
    assert_eq!(daemon.security().session_count(), 200);
}

#[tokio::test]
async fn strangers_hold_only_so_much_in_unfinished_messages_and_workers_do_not_notice() {
    const SIZE: usize = 1_000_000;
    let (daemon, _port) = start();
    let mut strangers = JoinSet::new();
    let unfinished = [&[1][..], &(SIZE as u32 + 1).to_be_bytes(), &vec![0; SIZE]].concat();
    for _ in 0..100 {
        let mut link = TcpStream::connect(daemon.address().sockets()[0]).await.unwrap();
        let sent = link.write_all(&unfinished).await;
        strangers.spawn(async move { sent.is_err() || link.read_u8().await.is_err() });
    }
    // 64 MiB has room for 69. The time that a message may take ends the others, but not as soon as this.
    let dropped = async {
        for _ in 69..100 {
            assert!(strangers.join_next().await.unwrap().unwrap());
        }
    };
    tokio::time::timeout(Duration::from_secs(25), dropped).await.expect("too many are held");
    update(&daemon, &config(), 4 * SIZE).await;
    assert!(!strangers.is_empty());
}
