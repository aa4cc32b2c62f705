//! Daemons that let anyone in, and peers that speak the protocol one message at a time.

use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use eyrie_broker::Broker;
use eyrie_config::{Config, ConfigSource};
use eyrie_daemon::{CommandPort, Daemon, NetworkSettings};
use eyrie_wire::ccb::{CcbContact, CcbMessage};
use eyrie_wire::{Address, Command, Stream};
use tokio::net::TcpSocket;

/// Only a test that hangs gets this far.
const HANG_TIMEOUT: Duration = Duration::from_secs(60);
const OPEN: &str = "
    BIND_ALL_INTERFACES = false
    SEC_DEFAULT_AUTHENTICATION = NEVER
    SEC_DEFAULT_ENCRYPTION = NEVER
    SEC_DEFAULT_INTEGRITY = NEVER
    ALLOW_READ = *
    ALLOW_DAEMON = *
";

pub(crate) struct BrokerHost {
    pub(crate) daemon: Arc<Daemon>,
    pub(crate) broker: Arc<Broker>,
    _port: CommandPort,
}

pub(crate) struct BareTarget {
    pub(crate) link: Stream,
    pub(crate) id: u64,
    /// What the broker replied, and so what to register with next time.
    pub(crate) grant: CcbMessage,
}

pub(crate) fn config(spool: &Path, more: &str) -> Config {
    let text = format!("{OPEN}\nSPOOL = {}\n{more}", spool.display());
    Config::load(&ConfigSource::text(&text), "COLLECTOR", None).unwrap()
}

impl BrokerHost {
    /// It goes by a socket name, so that its reconnect file does not depend on its port.
    pub(crate) fn start(spool: &Path, more: &str) -> Self {
        let config = config(spool, more);
        let network = NetworkSettings::read(&config).unwrap();
        let port = CommandPort::open(&network, CommandPort::bind(&network, 0, false).unwrap(), None).unwrap();
        let settings = daemon_settings(&config);
        let control = tokio::sync::mpsc::channel(1).0;
        let daemon = Daemon::start("COLLECTOR", settings, port.router(), Some("collector"), control);
        for sock in ["", "collector"] {
            daemon.attach_to(port.router(), sock);
        }
        let broker = Broker::start(daemon.clone(), eyrie_broker::BrokerSettings::read(&config).unwrap());
        Self { daemon, broker, _port: port }
    }

    pub(crate) fn reconfigure(&self, spool: &Path, more: &str) {
        let config = config(spool, more);
        self.daemon.reconfigure(daemon_settings(&config));
        self.broker.reconfigure(eyrie_broker::BrokerSettings::read(&config).unwrap());
    }

    pub(crate) async fn stop(self) {
        self.broker.stop().await;
        self.daemon.stop().await;
    }

    pub(crate) fn statistic(&self, name: &str) -> i64 {
        self.daemon.describe().build().int(name).unwrap()
    }

    pub(crate) async fn register(&self) -> BareTarget {
        self.register_from(Ipv4Addr::LOCALHOST, &CcbMessage::default()).await
    }

    pub(crate) async fn register_from(&self, ip: Ipv4Addr, old: &CcbMessage) -> BareTarget {
        let mut link = send_from(ip, &self.daemon.address(), Command::CCB_REGISTER, old).await;
        let grant = receive(&mut link).await;
        BareTarget { link, id: CcbContact::parse(&grant.ccbid).unwrap().id, grant }
    }

    pub(crate) async fn send(&self, command: Command, message: &CcbMessage) -> Stream {
        send_from(Ipv4Addr::LOCALHOST, &self.daemon.address(), command, message).await
    }

    /// The return address is never dialled, since the bare targets only say that they did.
    pub(crate) async fn request(&self, id: u64, secret: &str, wants_relay: bool) -> Stream {
        let ccbid = id.to_string();
        let address = self.daemon.address().to_string();
        let secret = secret.into();
        self.send(Command::CCB_REQUEST, &CcbMessage { ccbid, address, secret, wants_relay, ..CcbMessage::default() })
            .await
    }
}

impl BareTarget {
    /// The next request with this connect id. Those of requesters that have left may come first.
    pub(crate) async fn call(&mut self, secret: &str) -> CcbMessage {
        loop {
            let call = receive(&mut self.link).await;
            if call.secret == secret {
                return call;
            }
        }
    }

    pub(crate) async fn report(&mut self, call: CcbMessage, outcome: Result<(), String>) {
        send(
            &mut self.link,
            &CcbMessage { request: call.request, secret: call.secret, ..CcbMessage::outcome(outcome) },
        )
        .await;
    }
}

pub(crate) async fn send(stream: &mut Stream, message: &CcbMessage) {
    stream.send(message.write(&mut stream.message())).await.unwrap();
}

pub(crate) async fn receive(stream: &mut Stream) -> CcbMessage {
    CcbMessage::read(&mut stream.receive().await.unwrap()).unwrap()
}

pub(crate) async fn assert_ends(mut stream: Stream) {
    let error = stream.receive().await.err().expect("a message came instead");
    assert!(!matches!(error, eyrie_wire::WireError::TimedOut(_)), "the connection stayed open");
}

pub(crate) async fn until(mut is_done: impl FnMut() -> bool) {
    let poll = async {
        while !is_done() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(HANG_TIMEOUT, poll).await.expect("it never came true");
}

fn daemon_settings(config: &Config) -> eyrie_daemon::DaemonSettings {
    eyrie_daemon::DaemonSettings::read(config, |_| true).unwrap()
}

async fn send_from(ip: Ipv4Addr, to: &Address, command: Command, message: &CcbMessage) -> Stream {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_nodelay(true).unwrap();
    if ip != Ipv4Addr::LOCALHOST {
        socket.bind((ip, 0).into()).unwrap();
    }
    let mut stream = Stream::new(socket.connect(to.sockets()[0]).await.unwrap(), HANG_TIMEOUT);
    stream.send(message.write(stream.message().command(command))).await.unwrap();
    stream
}
