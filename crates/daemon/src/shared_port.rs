//! Passes connections between processes on one host, as HTCondor's shared port does.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::path::PathBuf;
use std::sync::Arc;

use eyrie_host::net::TcpStream;
use eyrie_wire::{Command, OutgoingMessage};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::io::{AsyncReadExt, Interest};
use tokio::net::UnixStream;

use crate::network::Carrier;

/// A packet that holds only the command `SHARED_PORT_PASS_SOCK`. One byte with the descriptor follows it.
const ANNOUNCEMENT: [u8; 13] = [1, 0, 0, 0, 8, 0, 0, 0, 0, 0, 0, 0, 76];
/// The values of that byte. Stock daemons send 0, and ignore what they get.
const DIRECT: u8 = b'D';
const RELAYED: u8 = b'R';

/// Passes connections to the stock daemons behind a shared port, each of which listens on a Unix socket.
#[derive(Clone)]
pub struct SharedPortForwarder {
    /// `CONDOR_PRIVATE_SHARED_PORT_COOKIE`: a secret, so that no stranger can pose as a daemon.
    pub cookie: Arc<str>,
    /// `DAEMON_SOCKET_DIR`, for daemons that were started without the cookie.
    pub folder: Arc<PathBuf>,
}

impl SharedPortForwarder {
    /// Passes a connection to the daemon called `name`. It never waits: a daemon that is stuck loses the
    /// connections that its queue cannot hold.
    pub(crate) fn pass(&self, connection: TcpStream, carrier: Carrier, name: &str) -> io::Result<()> {
        if name.is_empty() || name.starts_with('.') || !is_sock_name(name) {
            return Err(io::ErrorKind::NotFound.into());
        }
        let TcpStream::Real(connection) = connection else { return Err(io::ErrorKind::NotFound.into()) };
        let daemon = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
        match daemon.connect(&SockAddr::unix(format!("\0{}/{name}", self.cookie))?) {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => {
                daemon.connect(&SockAddr::unix(self.folder.join(name))?)?
            }
            other => other?,
        }
        let connection = connection.into_std()?;
        connection.set_nonblocking(false)?;
        daemon.send_with_flags(&ANNOUNCEMENT, nix::libc::MSG_NOSIGNAL)?;
        let byte = [if carrier == Carrier::Broker { RELAYED } else { DIRECT }];
        let descriptors = [connection.as_raw_fd()];
        sendmsg::<()>(
            daemon.as_raw_fd(),
            &[IoSlice::new(&byte)],
            &[ControlMessage::ScmRights(&descriptors)],
            MsgFlags::MSG_NOSIGNAL,
            None,
        )?;
        Ok(())
    }
}

/// Writes the message that asks a shared port for the daemon called `sock`.
pub(crate) fn write_connect_request(message: &mut OutgoingMessage, sock: &str) {
    const NO_DEADLINE: i64 = -1;
    const MORE_ARGUMENTS: i64 = 0;
    message.command(Command::SHARED_PORT_CONNECT).string(sock).string("Eyrie").int(NO_DEADLINE).int(MORE_ARGUMENTS);
}

pub(crate) fn is_sock_name(name: &str) -> bool {
    name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

/// The other end of [`SharedPortForwarder::pass`], for a daemon behind another process's shared port. Only Eyrie's
/// shared port names the carrier.
pub(crate) async fn receive_connection(mut shared_port: UnixStream) -> io::Result<(TcpStream, Option<Carrier>)> {
    shared_port.read_exact(&mut [0; ANNOUNCEMENT.len()]).await?;
    let mut byte = [0];
    let receive = || {
        let mut space = nix::cmsg_space!(RawFd);
        let mut into = [IoSliceMut::new(&mut byte)];
        let message = recvmsg::<()>(shared_port.as_raw_fd(), &mut into, Some(&mut space), MsgFlags::MSG_CMSG_CLOEXEC)?;
        let descriptors = message.cmsgs()?.flat_map(|control| match control {
            ControlMessageOwned::ScmRights(descriptors) => descriptors,
            _ => Vec::new(),
        });
        descriptors.map(adopt).last().ok_or_else(|| io::Error::other("no connection came with the message"))
    };
    let connection = std::net::TcpStream::from(shared_port.async_io(Interest::READABLE, receive).await?);
    connection.set_nonblocking(true)?;
    connection.set_nodelay(true)?;
    let carrier = match byte {
        [DIRECT] => Some(Carrier::Direct),
        [RELAYED] => Some(Carrier::Broker),
        _ => None,
    };
    Ok((TcpStream::Real(tokio::net::TcpStream::from_std(connection)?), carrier))
}

/// Call it only for an open descriptor that another process has just passed to this one, and only once.
#[expect(unsafe_code, reason = "the kernel hands over a descriptor as a bare number")]
pub(crate) fn adopt(descriptor: RawFd) -> OwnedFd {
    // SAFETY: nothing else in this process knows of the descriptor.
    unsafe { OwnedFd::from_raw_fd(descriptor) }
}
