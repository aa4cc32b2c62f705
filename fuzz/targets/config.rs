//! Any text as a config. A build for fuzzing reads no other file and runs no command.
#![no_main]

use eyrie_config::{Config, ConfigSource};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let source = ConfigSource::text(text);
    let config = match Config::load(&source, "COLLECTOR", Some("CHILD")) {
        Ok(config) => config,
        Err(error) => return assert!(!error.to_string().is_empty()),
    };
    for name in config.settings().iter().take(20).map(|setting| &*setting.name) {
        let _ = (config.boolean(name), config.real(name), config.seconds(name), config.bytes(name), config.list(name));
    }
});
