//! Any bytes as a TCP stream under each protection, and as UDP packets. The first byte says how they are read.
#![no_main]

use std::io::Cursor;
use std::time::Duration;

use eyrie_host::Instant;
use eyrie_wire::ccb::CcbMessage;
use eyrie_wire::{Cipher, Message, Protection, Reassembler, SessionKey, Stream, WireError};
use tokio::runtime::{Builder, Runtime};

thread_local!(static RUNTIME: Runtime = Builder::new_current_thread().enable_time().build().unwrap());

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&mode, bytes)) = input.split_first() else { return };
    let ciphers = [None, Some(Cipher::Aes), Some(Cipher::Blowfish), Some(Cipher::TripleDes)];
    let key = ciphers[usize::from(mode & 3)].map(|cipher| SessionKey::new(cipher, &[7; 32]));

    let mut reassembler = Reassembler::default();
    let from = ([127, 0, 0, 1], 9618).into();
    for packet in bytes.split(|&byte| byte == 0xFE) {
        if let Ok(Some(datagram)) = reassembler.take(packet, from, Instant::now()) {
            let _ = datagram.open(key.as_ref()).and_then(|message| read(message, mode));
        }
    }

    let mut stream = Stream::new(Cursor::new(bytes.to_vec()), Duration::from_secs(1));
    if let Some(key) = key {
        stream.protect(Protection { key, encrypt: mode & 4 != 0, sign: mode & 8 != 0 }).unwrap();
    }
    RUNTIME.with(|runtime| {
        while let Ok(message) = runtime.block_on(stream.receive()) {
            let _ = read(message, mode);
        }
    });
});

fn read(mut message: Message, mode: u8) -> Result<(), WireError> {
    while !message.is_finished() {
        match mode >> 4 & 3 {
            0 => drop(message.ad_with_secrets()?),
            1 => drop(CcbMessage::read(&mut message)?),
            2 => drop((message.secret()?, message.string()?)),
            _ => drop((message.real()?, message.blob()?.to_vec())),
        }
    }
    Ok(())
}
