//! The `known_hosts` file, which lists servers that are trusted by their own certificate and not by a CA. Its lines are
//! `[!]host SSL base64`, where `!` marks one that nobody has approved yet.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use eyrie_config::{BadKnob, Config};
use nix::unistd::Uid;
use parking_lot::Mutex;

use crate::key_reader::{KeyReadError, read_public};

/// Stands for the certificate of a host that a CA vouches for.
const BY_CA: &str = "@trusted";
/// A file stops growing at this size, since anyone who may advertise can make a daemon dial new names.
const MAX_FILE: u64 = 16 << 20;

pub(crate) struct KnownHosts {
    file: Option<PathBuf>,
    /// A second file, which is read after the first. A daemon that has given up root cannot write the first, and writes
    /// this one.
    in_spool: Option<PathBuf>,
    /// `BOOTSTRAP_SSL_SERVER_TRUST`.
    trusts_first_use: bool,
}

struct KnownHost {
    file: PathBuf,
    is_trusted: bool,
    certificate: String,
}

/// Why the known hosts do not let a server pass.
#[derive(Debug, thiserror::Error)]
pub(crate) enum KnownHostError {
    #[error(transparent)]
    Read(#[from] KeyReadError),
    #[error(
        "the certificate of {host} is not the one in {}; if it was replaced on purpose, delete that line",
        file.display()
    )]
    Changed { host: String, file: PathBuf },
    #[error(
        "no trusted CA signed the certificate of {host}; set AUTH_SSL_CLIENT_CAFILE, or check the line for it in \
         {} and remove the !",
        file.display()
    )]
    NotApproved { host: String, file: PathBuf },
    #[error("no trusted CA signed the certificate of {0}; set AUTH_SSL_CLIENT_CAFILE")]
    NoTrustedCa(String),
    #[error("{0:?} is not a host name")]
    BadHostName(String),
    #[error("cannot remember {0}; set SEC_KNOWN_HOSTS to a file that this user may write")]
    Unwritable(String),
}

static EDITING: Mutex<()> = Mutex::new(());

impl KnownHosts {
    pub(crate) fn read(config: &Config) -> Result<Self, BadKnob> {
        let is_tool = config.subsystem() == "TOOL";
        let home = std::env::home_dir().filter(|_| is_tool && !Uid::current().is_root());
        let own = config.optional("SEC_KNOWN_HOSTS")?.or(home.map(|home| home.join(".condor/known_hosts")));
        let file = own.or(config.optional("SEC_SYSTEM_KNOWN_HOSTS")?);
        let spool = config.optional::<PathBuf>("SPOOL")?.filter(|_| !is_tool);
        let in_spool = spool.map(|spool| spool.join("known_hosts"));
        Ok(Self { file, in_spool, trusts_first_use: config.boolean("BOOTSTRAP_SSL_SERVER_TRUST")? })
    }

    /// The file that may be read as root. The one in the spool may not, since whoever can write there could link it to
    /// any of root's files.
    pub(crate) fn key_reader_path(&self) -> Option<&PathBuf> {
        self.file.as_ref()
    }

    /// Decides whether to trust a server. `untrusted_root` is the top of its chain, in DER, if no trusted CA signed
    /// that. This blocks.
    pub(crate) fn check(&self, host: &str, untrusted_root: Option<&[u8]>) -> Result<(), KnownHostError> {
        if untrusted_root.is_none() && !self.trusts_first_use {
            return Ok(());
        }
        let _editing = EDITING.lock();
        let known = self.find(host)?;
        let Some(seen) = untrusted_root.map(|der| BASE64_STANDARD.encode(der)) else {
            // The host is noted, or else an impostor's certificate would later count as its first.
            return if known.is_none() { self.add("", host, BY_CA).map(drop) } else { Ok(()) };
        };
        let not_approved = |file: &Path| KnownHostError::NotApproved { host: host.into(), file: file.into() };
        match known {
            Some(entry) if entry.certificate != seen => {
                Err(KnownHostError::Changed { host: host.into(), file: entry.file })
            }
            Some(entry) if entry.is_trusted => Ok(()),
            Some(entry) => Err(not_approved(&entry.file)),
            None if self.trusts_first_use => self.add("", host, &seen).map(drop),
            None => Err(match self.add("!", host, &seen) {
                Ok(file) => not_approved(file),
                Err(_) => KnownHostError::NoTrustedCa(host.into()),
            }),
        }
    }

    fn find(&self, host: &str) -> Result<Option<KnownHost>, KnownHostError> {
        for file in self.files().filter(|file| file.try_exists().unwrap_or(true)) {
            let bytes = read_public(file)?;
            for line in String::from_utf8_lossy(&bytes).lines() {
                if let [name, method, certificate, ..] = line.split_whitespace().collect::<Vec<_>>()[..]
                    && name.trim_start_matches('!').eq_ignore_ascii_case(host)
                {
                    let is_trusted = !name.starts_with('!') && method == "SSL";
                    return Ok(Some(KnownHost { file: file.into(), is_trusted, certificate: certificate.into() }));
                }
            }
        }
        Ok(None)
    }

    /// Appends a line to the first file that can be written, and gives that file.
    fn add(&self, mark: &str, host: &str, certificate: &str) -> Result<&Path, KnownHostError> {
        // The name comes from an address that a peer advertised, and must not be able to forge a line.
        if host.is_empty() || !host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_:".contains(&byte)) {
            return Err(KnownHostError::BadHostName(host.into()));
        }
        let append = |file: &Path| {
            // If the folder cannot be made, opening the file fails too.
            let _ = file.parent().map(fs::create_dir_all);
            if file.metadata().is_ok_and(|file| !file.is_file() || file.len() > MAX_FILE) {
                return false;
            }
            let lacks_newline = fs::read(file).is_ok_and(|text| text.last().is_some_and(|end| *end != b'\n'));
            let line = format!("{}{mark}{host} SSL {certificate}\n", if lacks_newline { "\n" } else { "" });
            let opened = OpenOptions::new().append(true).create(true).mode(0o644).open(file);
            opened.and_then(|mut file| file.write_all(line.as_bytes())).is_ok()
        };
        let written = self.files().find(|file| append(file));
        written.ok_or_else(|| KnownHostError::Unwritable(host.into()))
    }

    fn files(&self) -> impl Iterator<Item = &Path> {
        self.file.iter().chain(&self.in_spool).map(PathBuf::as_path)
    }
}
