//! Any text as an address. One that parses must print as text that means the same.
#![no_main]

use eyrie_wire::ccb::CcbContact;
use eyrie_wire::{Address, Version};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = (CcbContact::parse(text), Version::parse(text));
    let Ok(address) = Address::parse_or_port(text, 9618) else { return };
    let _ = (address.ccb_contacts(), address.sockets(), address.seen_from(address.param("PrivNet")));
    assert_eq!(Address::parse(&address.to_string()).ok(), Some(address));
});
