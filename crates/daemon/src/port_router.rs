//! The way in to the daemons behind one port, whether a connection was accepted, passed on or reversed.

use std::net::SocketAddr;
use std::sync::Arc;

use eyrie_host::net::TcpStream;
use eyrie_wire::Address;
use tokio::sync::watch;

use crate::connection;
use crate::dispatcher::CommandDispatcher;
use crate::fd_budget::{FD_BUDGET, grace};
use crate::network::Carrier;
use crate::panics::contain_panics;
use crate::routing_table::RoutingTable;
use crate::shared_port::SharedPortForwarder;

/// A port's addresses, and the daemons that are [attached](crate::Daemon::attach_to) to it. Clones share them.
#[derive(Clone)]
pub struct PortRouter(Arc<PortState>);

struct PortState {
    direct: Address,
    public: watch::Sender<Address>,
    daemons: Arc<RoutingTable>,
    is_open: watch::Sender<bool>,
}

impl PortRouter {
    pub(crate) fn new(direct: Address) -> Self {
        let public = watch::Sender::new(direct.clone());
        Self(Arc::new(PortState { direct, public, daemons: Arc::default(), is_open: watch::Sender::new(false) }))
    }

    /// Makes this a shared port. Connections that ask for no name go to the daemon named `default`, and those that ask
    /// for a name that is not attached go to the `forwarder`.
    pub fn share(&self, default: &str, forwarder: SharedPortForwarder) {
        self.0.daemons.share(default, forwarder);
    }

    pub fn is_shared(&self) -> bool {
        self.0.daemons.is_shared()
    }

    /// A port that is not shared opens with its one daemon.
    pub(crate) fn attach(&self, sock: &str, daemon: Arc<CommandDispatcher>) {
        self.0.daemons.insert(sock, daemon);
        if !self.is_shared() {
            self.open();
        }
    }

    pub(crate) fn detach(&self, daemon: &Arc<CommandDispatcher>) {
        self.0.daemons.remove(daemon);
    }

    /// Says that every daemon of a shared port is attached. Until then peers wait in the kernel's queue, since one
    /// that is turned away may not try again for minutes.
    pub fn open(&self) {
        self.0.is_open.send_replace(true);
    }

    pub(crate) async fn opened(&self) {
        // The wait cannot fail, since `self` holds the sender.
        let _ = self.0.is_open.subscribe().wait_for(|is_open| *is_open).await;
    }

    /// The address of the port itself, without any broker or private network.
    pub fn direct(&self) -> &Address {
        &self.0.direct
    }

    /// The address that the daemons here advertise, less their `sock`.
    pub fn public(&self) -> watch::Receiver<Address> {
        self.0.public.subscribe()
    }

    pub(crate) fn set_public(&self, address: Address) {
        self.0.public.send_if_modified(|old| std::mem::replace(old, address.clone()) != address);
    }

    /// Serves a connection on which the peer is about to speak as a client.
    pub(crate) fn serve(&self, socket: TcpStream, carrier: Carrier) {
        let transient = FD_BUDGET.admit(grace::FIRST_MESSAGE);
        tokio::spawn(contain_panics(connection::serve(socket, carrier, transient, self.0.daemons.clone())));
    }

    /// A stock shared port does not say how a connection came about. One whose other end is the port of one of this
    /// port's brokers is a relay, or cannot be told from one.
    pub(crate) fn infer_carrier(&self, socket: &TcpStream) -> Carrier {
        let Ok(from) = socket.peer_addr() else { return Carrier::Broker };
        let from = SocketAddr::new(from.ip().to_canonical(), from.port());
        let contacts = self.0.public.borrow().ccb_contacts();
        let is_broker = contacts.iter().any(|contact| contact.broker.sockets().contains(&from));
        if is_broker { Carrier::Broker } else { Carrier::Direct }
    }

    /// The daemon that gets the port's datagrams.
    pub(crate) fn default_daemon(&self) -> Option<Arc<CommandDispatcher>> {
        self.0.daemons.default_daemon()
    }
}
