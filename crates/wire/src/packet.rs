//! TCP packets: a flag, a length and a body, under whatever protection the connection has reached.

use openssl::sha::Sha256;

use crate::cipher::{AesGcm, IV_LENGTH, TAG_LENGTH};
use crate::{Cipher, Protection, SessionKey, WireError};

const HEADER_LENGTH: usize = 5;
const MAX_BODY: usize = 1 << 20;
/// Peers stop hashing the clear part of a connection here.
const MAX_TRANSCRIPT: usize = 1 << 20;

/// Frames and checks the packets of one connection, in both directions.
pub(crate) enum PacketCodec {
    Clear(Box<[ClearTranscript; 2]>),
    Signed(SessionKey),
    Encrypted { gcm: AesGcm, directions: [GcmDirection; 2] },
}

const SENT: usize = 0;
const RECEIVED: usize = 1;

/// What went one way in the clear. The first encrypted packet vouches for it, so nobody can have altered it.
#[derive(Default)]
pub(crate) struct ClearTranscript {
    hash: Sha256,
    length: usize,
}

/// The state of AES-GCM in one direction.
pub(crate) enum GcmDirection {
    /// No packet has been encrypted yet. This holds the hashes of what this direction's sender sent and received.
    Unused(Box<[u8; 64]>),
    /// Each packet's IV is the first one, `base`, plus the count of packets so far.
    Running { base: [u8; IV_LENGTH], count: u32 },
}

impl PacketCodec {
    pub(crate) fn new() -> Self {
        Self::Clear(Box::default())
    }

    pub(crate) fn protect(&mut self, protection: &Protection) -> Result<(), WireError> {
        let Self::Clear(transcripts) = self else { return Err(WireError::Malformed("a second key exchange")) };
        if protection.key.cipher() == Cipher::Aes {
            let [sent, received] = std::mem::take(&mut **transcripts).map(ClearTranscript::finish);
            let unused = |first: [u8; 32], second: [u8; 32]| {
                GcmDirection::Unused(Box::new(std::array::from_fn(
                    |at| if at < 32 { first[at] } else { second[at - 32] },
                )))
            };
            let directions = [unused(sent, received), unused(received, sent)];
            *self = Self::Encrypted { gcm: AesGcm::new(&protection.key)?, directions };
        } else if protection.sign {
            *self = Self::Signed(protection.key.clone());
        }
        Ok(())
    }

    /// Appends one packet to `out`.
    pub(crate) fn write(&mut self, body: &[u8], is_last: bool, out: &mut Vec<u8>) -> Result<(), WireError> {
        let header = |length: usize| {
            let [a, b, c, d] = (length as u32).to_be_bytes();
            [is_last.into(), a, b, c, d]
        };
        match self {
            Self::Clear(transcripts) => {
                let start = out.len();
                out.extend(header(body.len()));
                out.extend(body);
                transcripts[SENT].add(&out[start..]);
            }
            Self::Signed(key) => {
                out.extend(header(body.len()));
                out.extend(key.signature(body)?);
                out.extend(body);
            }
            Self::Encrypted { gcm, directions } => match &mut directions[SENT] {
                GcmDirection::Unused(hashes) => {
                    let header = header(IV_LENGTH + body.len() + TAG_LENGTH);
                    let mut base = [0; IV_LENGTH];
                    openssl::rand::rand_bytes(&mut base)?;
                    out.extend(header);
                    out.extend(base);
                    gcm.seal(&base, &[&hashes[..], &header].concat(), body, out)?;
                    directions[SENT] = GcmDirection::Running { base, count: 1 };
                }
                GcmDirection::Running { base, count } => {
                    let header = header(body.len() + TAG_LENGTH);
                    out.extend(header);
                    gcm.seal(&next_iv(base, count)?, &header, body, out)?;
                }
            },
        }
        Ok(())
    }

    /// The length of the packet that starts `bytes`, once its header is there.
    pub(crate) fn length(&self, bytes: &[u8]) -> Result<Option<usize>, WireError> {
        match *bytes {
            [11..=255, ..] => Err(WireError::NotCedar),
            [_, a, b, c, d, ..] => match u32::from_be_bytes([a, b, c, d]) as usize {
                body @ 1..=MAX_BODY => {
                    Ok(Some(HEADER_LENGTH + body + if matches!(self, Self::Signed(_)) { TAG_LENGTH } else { 0 }))
                }
                _ => Err(WireError::NotCedar),
            },
            _ => Ok(None),
        }
    }

    /// Appends the body of one whole packet to `message`, and says whether it was the message's last.
    pub(crate) fn read(&mut self, packet: &[u8], message: &mut Vec<u8>) -> Result<bool, WireError> {
        let (header, body) = packet.split_at(HEADER_LENGTH);
        match self {
            Self::Clear(transcripts) => {
                transcripts[RECEIVED].add(packet);
                message.extend(body);
            }
            Self::Signed(key) => {
                let (signature, body) = body.split_at(TAG_LENGTH);
                key.verify(body, signature)?;
                message.extend(body);
            }
            Self::Encrypted { gcm, directions } => match &mut directions[RECEIVED] {
                GcmDirection::Unused(hashes) => {
                    let (&base, body) = body.split_first_chunk().ok_or(WireError::Forged)?;
                    gcm.open(&base, &[&hashes[..], header].concat(), body, message)?;
                    directions[RECEIVED] = GcmDirection::Running { base, count: 1 };
                }
                GcmDirection::Running { base, count } => gcm.open(&next_iv(base, count)?, header, body, message)?,
            },
        }
        Ok(header[0] != 0)
    }
}

fn next_iv(base: &[u8; IV_LENGTH], count: &mut u32) -> Result<[u8; IV_LENGTH], WireError> {
    let mut iv = *base;
    let first = u32::from_be_bytes([iv[0], iv[1], iv[2], iv[3]]).wrapping_add(*count);
    iv[..4].copy_from_slice(&first.to_be_bytes());
    *count = count.checked_add(1).ok_or(WireError::Malformed("more packets than one key may protect"))?;
    Ok(iv)
}

impl ClearTranscript {
    fn add(&mut self, packet: &[u8]) {
        if self.length < MAX_TRANSCRIPT {
            self.hash.update(packet);
            self.length += packet.len();
        }
    }

    fn finish(self) -> [u8; 32] {
        if self.length == 0 { [0; 32] } else { self.hash.finish() }
    }
}
