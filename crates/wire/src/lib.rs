//! HTCondor's CEDAR protocol: framing, ciphers, the ad codec and addresses. It opens no sockets.
//!
//! A [`Stream`] turns the `packet`s of a TCP connection into [`Message`]s, under a session's `cipher`, and sends
//! [`OutgoingMessage`]s. A `datagram` does the same for UDP. A request opens with a [`Command`].

mod address;
pub mod ccb;
mod cipher;
mod command;
mod datagram;
mod error;
mod message;
mod outgoing;
mod packet;
mod starter_call;
mod stream;
#[cfg(test)]
mod tests;
mod version;

pub use address::{Address, BadAddress};
pub use cipher::{Cipher, Protection, SessionKey};
pub use command::Command;
pub use datagram::{Datagram, Reassembler, seal_datagrams};
pub use error::WireError;
pub use message::Message;
pub use outgoing::OutgoingMessage;
pub use stream::{MAX_MESSAGE, Stream, Transport};
pub use version::{PLATFORM, VERSION, Version, handshake_version};
