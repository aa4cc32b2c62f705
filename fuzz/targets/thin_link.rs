//! Any text as the batches of a thin link, one after another, before it is deflated. 0xFF ends a batch or its secrets.
#![no_main]

use std::io::Write;

use flate2::Compression;
use flate2::write::DeflateEncoder;

// By its path, since the collector keeps it private.
#[allow(dead_code)]
#[path = "../../crates/collector/src/forward/delta.rs"]
mod delta;

mod backlog {
    pub type AdId = u8;
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let _ = delta::DeltaDecoder::new().decode(input, "");

    let mut decoder = delta::DeltaDecoder::new();
    let mut deflater = DeflateEncoder::new(Vec::new(), Compression::none());
    let mut pieces = input.split(|&byte| byte == 0xFF);
    while let Some(fields) = pieces.next() {
        deflater.write_all(fields).and_then(|()| deflater.flush()).unwrap();
        let secrets = String::from_utf8_lossy(pieces.next().unwrap_or_default());
        let Some(items) = decoder.decode(&std::mem::take(deflater.get_mut()), &secrets) else { return };
        for (ad, _) in items.iter().flat_map(|(_, parts)| parts) {
            let rebased = ad.rebased();
            assert_eq!(ad.iter().count(), rebased.iter().count());
            assert!(ad.iter().all(|it| rebased.get(it.name()).is_some_and(|other| other.text() == it.text())));
        }
    }
});
