//! A test that reads the daemons' source, so that none goes round `eyrie_host` unnoticed.
//!
//! Clippy's `disallowed-methods` cannot do this: it would also forbid these calls to the tools and to every test.

use std::fs;
use std::path::{Path, PathBuf};

/// The crates whose code runs in a simulated daemon.
const CRATES: [&str; 17] = [
    "broker",
    "collector",
    "daemon",
    "incidents",
    "job",
    "matchmaker",
    "meter",
    "negotiator",
    "os_user",
    "queue",
    "schedd",
    "security",
    "startd",
    "store",
    "submit",
    "transfer",
    "wire",
];

/// Each call that goes round the host, and what in `eyrie_host` takes its place.
const BYPASSES: [(&str, &str); 16] = [
    ("SystemTime::now", "system_time"),
    ("UNIX_EPOCH.elapsed", "system_time"),
    ("Timestamp::now", "system_time"),
    ("Zoned::now", "local_time"),
    ("std::time::Instant", "Instant"),
    ("std::time::{Duration, Instant", "Instant"),
    ("task::spawn_blocking", "spawn_blocking"),
    ("thread::spawn", "DedicatedThread"),
    ("thread::Builder", "DedicatedThread"),
    ("new_multi_thread", "TaskThreads"),
    ("net::TcpStream::connect", "net::TcpStream"),
    ("to_socket_addrs", "dns::lookup"),
    ("available_parallelism", "process::cores"),
    ("std::process::id", "process::id"),
    ("Semaphore = Semaphore::const_new", "HostLocal"),
    ("rand::rand_bytes(", "fill_secret"),
];

/// Files that a simulation never reaches, or whose bypass it cannot notice.
const EXCEPTIONS: [&str; 4] = [
    // It makes a real process's runtime, and logs its last words.
    "daemon/src/panics.rs",
    // A simulated pool has no SciTokens, whose keys these fetch.
    "security/src/scitoken/https.rs",
    "security/src/scitoken/issuers.rs",
    // The IV of a stream's cipher changes nothing but the bytes on the wire.
    "wire/src/packet.rs",
];

#[test]
fn no_daemon_goes_round_the_host() {
    let crates = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let mut files = Vec::new();
    for name in CRATES {
        add_sources(&crates.join(name).join("src"), &mut files);
    }
    let mut faults = Vec::new();
    for file in files.iter().filter(|file| !EXCEPTIONS.iter().any(|exception| file.ends_with(exception))) {
        let text = fs::read_to_string(file).unwrap();
        let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        for (call, instead) in BYPASSES.iter().filter(|(call, _)| code.contains(call)) {
            faults.push(format!("{} has {call}; use eyrie_host::{instead}", file.display()));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

/// Adds the Rust files under `folder` that are not tests.
fn add_sources(folder: &Path, files: &mut Vec<PathBuf>) {
    for entry in fs::read_dir(folder).unwrap_or_else(|why| panic!("{}: {why}", folder.display())) {
        let path = entry.unwrap().path();
        if path.file_stem().is_some_and(|stem| stem == "tests") {
            continue;
        }
        if path.is_dir() {
            add_sources(&path, files);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push(path);
        }
    }
}
