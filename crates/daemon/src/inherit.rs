//! What a stock `condor_master` passes to a daemon that it starts.

use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use eyrie_security::ClaimId;
use eyrie_wire::Address;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};

use crate::shared_port::adopt;

/// The words that announce a socket in `CONDOR_INHERIT`.
const TCP_SOCKET: &str = "1";
const UDP_SOCKET: &str = "2";

/// The contents of `CONDOR_INHERIT` and `CONDOR_PRIVATE_INHERIT`.
pub struct Inheritance {
    pub parent: ParentMaster,
    pub sockets: InheritedSockets,
}

/// The master that started this process.
#[derive(Clone)]
pub struct ParentMaster {
    pub pid: i32,
    pub address: Option<Address>,
    /// The security session for commands between the master and this daemon.
    pub session: Option<ClaimId>,
    /// The security session that all daemons of that master share.
    pub family: Option<ClaimId>,
}

/// A command port's sockets, which are bound already: by the master, or by this process before it gave up root.
#[derive(Default)]
pub struct InheritedSockets {
    /// The daemon's name on the shared port, and the socket over which connections are passed to it.
    pub(crate) shared: Option<(String, OwnedFd)>,
    pub(crate) tcp: Vec<OwnedFd>,
    pub(crate) udp: Vec<OwnedFd>,
}

impl Inheritance {
    /// The result is `None` if no master started this process, and on any later call.
    /// Call it before opening any file.
    pub fn take() -> io::Result<Option<Self>> {
        static TAKEN: AtomicBool = AtomicBool::new(false);
        let Some(public) = std::env::var("CONDOR_INHERIT").ok().filter(|_| !TAKEN.swap(true, Relaxed)) else {
            return Ok(None);
        };
        let private = std::env::var("CONDOR_PRIVATE_INHERIT").unwrap_or_default();
        let claim = |key: &str| private.split(' ').find_map(|word| ClaimId::parse(word.strip_prefix(key)?));
        let broken =
            || io::Error::other("CONDOR_INHERIT is not as condor_master writes it; unset it to run without a master");

        let mut words = public.split(' ');
        let pid = words.next().and_then(|digits| digits.parse().ok()).ok_or_else(broken)?;
        let address = words.next().and_then(|text| Address::parse(text).ok());
        // A list of other sockets, which a master never passes, ends with a 0. The command sockets follow.
        let mut words = words.skip_while(|word| *word != "0").skip(1);
        let mut sockets = InheritedSockets::default();
        let mut adopted = Vec::new();
        // A socket's state begins with its descriptor.
        let mut socket = |state: &str| {
            let number = state.split('*').next().and_then(|digits| digits.parse::<RawFd>().ok());
            let is_open = |number: &RawFd| std::fs::read_link(format!("/proc/self/fd/{number}")).is_ok();
            let number = number
                .filter(|number| *number > 2 && is_open(number) && !adopted.contains(number))
                .ok_or_else(broken)?;
            adopted.push(number);
            let socket = adopt(number);
            // No job may inherit it in turn.
            fcntl(&socket, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
            io::Result::Ok(socket)
        };
        while let Some(word) = words.next() {
            match word.strip_prefix("SharedPort:").and_then(|rest| rest.split_once('*')) {
                Some((path, state)) => {
                    sockets.shared = Some((path.rsplit('/').next().unwrap_or(path).into(), socket(state)?))
                }
                None if word == TCP_SOCKET => sockets.tcp.push(socket(words.next().unwrap_or_default())?),
                None if word == UDP_SOCKET => sockets.udp.push(socket(words.next().unwrap_or_default())?),
                None => break,
            }
        }
        let parent = ParentMaster { pid, address, session: claim("SessionKey:"), family: claim("FamilySessionKey:") };
        Ok(Some(Self { parent, sockets }))
    }
}

impl InheritedSockets {
    /// Listens where the master's shared port will pass connections for `sock`.
    pub fn behind_shared_port(sock: &str, folder: &Path) -> io::Result<Self> {
        let address = match std::env::var("CONDOR_PRIVATE_SHARED_PORT_COOKIE") {
            Ok(cookie) => SocketAddr::from_abstract_name(format!("{cookie}/{sock}"))?,
            Err(_) => SocketAddr::from_pathname(folder.join(sock))?,
        };
        Ok(Self { shared: Some((sock.into(), UnixListener::bind_addr(&address)?.into())), ..Self::default() })
    }

    pub fn is_empty(&self) -> bool {
        self.shared.is_none() && self.tcp.is_empty()
    }

    /// The daemon's name on the shared port, if it is behind one.
    pub fn sock(&self) -> Option<&str> {
        self.shared.as_ref().map(|(sock, _)| sock.as_str())
    }
}
