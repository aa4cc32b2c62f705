//! Messages over UDP: fragments, and the header that names the session whose key protects them.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use eyrie_host::Instant;

use crate::cipher::TAG_LENGTH;
use crate::{Cipher, MAX_MESSAGE, Message, OutgoingMessage, Protection, SessionKey, WireError};

const FRAGMENT_MAGIC: &[u8; 8] = b"MaGic6.0";
const SECURITY_MAGIC: &[u8; 4] = b"CRAP";
const SIGNED: u16 = 1;
const ENCRYPTED: u16 = 2;
const FRAGMENT_SIZE: usize = 1000;

/// Unfinished messages are dropped, oldest first, past either bound.
const MAX_WAIT: Duration = Duration::from_secs(10);
const MAX_HELD_BYTES: usize = 64 << 20;
/// What holding a fragment costs beside its bytes.
const FRAGMENT_OVERHEAD: usize = 512;

/// A whole message that came by UDP, still encrypted.
#[derive(Default)]
pub struct Datagram {
    session: Option<String>,
    signature: Option<[u8; TAG_LENGTH]>,
    encrypted: bool,
    body: Vec<u8>,
}

/// Puts fragments together, in whatever order they come.
#[derive(Default)]
pub struct Reassembler {
    unfinished: eyrie_host::hash::SipHashMap<MessageId, UnfinishedDatagram>,
    by_age: VecDeque<(Instant, MessageId)>,
    held_bytes: usize,
}

type MessageId = (SocketAddr, [u8; 12]);

#[derive(Default)]
struct UnfinishedDatagram {
    fragments: BTreeMap<u16, Datagram>,
    last: Option<u16>,
    cost: usize,
}

impl Reassembler {
    /// Takes one UDP packet, and gives a message if that completes one.
    pub fn take(&mut self, packet: &[u8], from: SocketAddr, now: Instant) -> Result<Option<Datagram>, WireError> {
        self.evict(now);
        let Some(rest) = packet.strip_prefix(FRAGMENT_MAGIC) else { return Datagram::parse(packet).map(Some) };
        let short = || WireError::Missing("a fragment header");
        let (&[is_last, high, low, _, _], rest) = rest.split_first_chunk().ok_or_else(short)?;
        let (&id, rest) = rest.split_first_chunk().ok_or_else(short)?;
        let number = u16::from_be_bytes([high, low]);
        let id = (from, id);
        let fragment = Datagram::parse(rest)?;

        let message = self.unfinished.entry(id).or_insert_with(|| {
            self.by_age.push_back((now, id));
            self.held_bytes += FRAGMENT_OVERHEAD;
            UnfinishedDatagram::default()
        });
        if message.cost + rest.len() > MAX_MESSAGE {
            return Err(WireError::TooLong(MAX_MESSAGE));
        }
        message.cost += rest.len() + FRAGMENT_OVERHEAD;
        self.held_bytes += rest.len() + FRAGMENT_OVERHEAD;
        message.fragments.insert(number, fragment);
        message.last = message.last.or((is_last != 0).then_some(number));
        let highest = message.fragments.last_key_value().map(|last| *last.0);
        if message.last != highest || highest.map(usize::from) != Some(message.fragments.len() - 1) {
            return Ok(None);
        }
        Ok(self.forget(&id).and_then(|message| {
            message.fragments.into_values().reduce(|mut whole, fragment| {
                whole.body.extend(fragment.body);
                whole
            })
        }))
    }

    fn evict(&mut self, now: Instant) {
        while let Some((_, id)) =
            self.by_age.pop_front_if(|(since, _)| self.held_bytes > MAX_HELD_BYTES || *since + MAX_WAIT < now)
        {
            self.held_bytes -= FRAGMENT_OVERHEAD;
            self.forget(&id);
        }
    }

    fn forget(&mut self, id: &MessageId) -> Option<UnfinishedDatagram> {
        self.unfinished.remove(id).inspect(|message| self.held_bytes -= message.cost)
    }
}

impl Datagram {
    /// The session whose key signed or encrypted it.
    pub fn session(&self) -> Option<&str> {
        self.session.as_deref()
    }

    pub fn is_encrypted(&self) -> bool {
        self.encrypted
    }

    pub fn is_signed(&self) -> bool {
        self.signature.is_some()
    }

    /// `key` is that of [`Datagram::session`], for a legacy cipher.
    pub fn open(self, key: Option<&SessionKey>) -> Result<Message, WireError> {
        let Some(key) = key.filter(|key| key.cipher() != Cipher::Aes) else {
            return if self.session.is_none() { Message::new(self.body, None) } else { Err(WireError::Forged) };
        };
        if let Some(signature) = &self.signature {
            key.verify(&self.body, signature)?;
        }
        Message::new(self.body, Some(&Protection { key: key.clone(), encrypt: self.encrypted, sign: false }))
    }

    fn parse(bytes: &[u8]) -> Result<Self, WireError> {
        let Some(mut rest) = bytes.strip_prefix(SECURITY_MAGIC) else {
            return Ok(Self { body: bytes.into(), ..Self::default() });
        };
        let mut take = |count: usize| rest.split_off(..count).ok_or(WireError::Missing("a security header"));
        let mut number = || take(2).map(|bytes| u16::from_be_bytes([bytes[0], bytes[1]]));
        let flags = number()?;
        let signer = number()?;
        let encrypter = number()?;
        let mut datagram = Self::default();
        let mut name = |id: &[u8]| {
            // The sender's address may follow the id.
            let id = String::from_utf8_lossy(id).split(',').next().map(String::from);
            let agrees = datagram.session.is_none() || datagram.session == id;
            datagram.session = id;
            if agrees { Ok(()) } else { Err(WireError::Malformed("the keys of two sessions")) }
        };
        if flags & SIGNED != 0 && signer > 0 {
            name(take(signer.into())?)?;
            datagram.signature = take(TAG_LENGTH)?.try_into().ok();
        }
        if flags & ENCRYPTED != 0 && encrypter > 0 {
            name(take(encrypter.into())?)?;
            datagram.encrypted = true;
        }
        datagram.body = rest.into();
        Ok(datagram)
    }
}

/// The UDP packets for one message. `session` is named in them if the message is encrypted.
pub fn seal_datagrams(mut message: OutgoingMessage, session: &str) -> Result<Vec<Vec<u8>>, WireError> {
    let mut security = Vec::new();
    if message.protection().is_some_and(|protection| protection.encrypt) {
        let length = u16::try_from(session.len()).map_err(|_| WireError::Malformed("an overlong session id"))?;
        security =
            [SECURITY_MAGIC, &ENCRYPTED.to_be_bytes()[..], &[0, 0], &length.to_be_bytes(), session.as_bytes()].concat();
    }
    let mut id = [0; 12];
    eyrie_host::fill_secret(&mut id, openssl::rand::rand_bytes)?;
    message.drain(|body| match body.len().div_ceil(FRAGMENT_SIZE) {
        0 | 1 => Ok(vec![[&security, body].concat()]),
        count if body.len() <= MAX_MESSAGE => Ok((body.chunks(FRAGMENT_SIZE).enumerate())
            .map(|(number, piece)| {
                let last = [u8::from(number + 1 == count)];
                let length = ((security.len() + piece.len()) as u16).to_be_bytes();
                [&FRAGMENT_MAGIC[..], &last, &(number as u16).to_be_bytes(), &length, &id, &security, piece].concat()
            })
            .collect()),
        _ => Err(WireError::TooLong(MAX_MESSAGE)),
    })
}
