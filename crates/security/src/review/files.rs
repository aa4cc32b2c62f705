//! The checks of `eyrie doctor` on keys, tokens and certificates: whether any is missing, exposed or out of date.

use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use eyrie_config::Severity::{Error, Info, Warning};
use eyrie_config::{Config, ConfigFinding, Severity};
use openssl::asn1::Asn1Time;
use openssl::x509::X509;

use crate::key_reader::{KeyReader, OwnRightsReader};
use crate::level::AccessLevel;
use crate::method::AuthMethod;
use crate::settings::SecuritySettings;
use crate::tls::credential::TlsCredential;
use crate::tls::{TlsContextCache, TlsRole};

/// A certificate is reported this long before it expires, which is enough to get a new one.
const NOTICE_DAYS: i64 = 30;
const DAY: i64 = 86_400;
/// Permission bits that a secret file must not have.
const GROUP_AND_OTHERS: u32 = 0o077;
const OTHERS: u32 = 0o007;

struct FileReview<'a> {
    settings: &'a SecuritySettings,
    config: &'a Config,
    now: i64,
    findings: Vec<ConfigFinding>,
}

impl SecuritySettings {
    /// Checks the files that the security knobs name. It reads with this process's own rights, and writes nothing.
    pub fn review_files(&self, config: &Config, now: i64) -> Vec<ConfigFinding> {
        let mut review = FileReview { settings: self, config, now, findings: Vec::new() };
        review.keys();
        review.tokens();
        review.certificates(&self.tls.server, TlsRole::Server);
        review.certificates(&self.tls.client, TlsRole::Client);
        review.findings
    }
}

impl FileReview<'_> {
    fn keys(&mut self) {
        let keyring = &self.settings.keyring;
        let password = keyring.locations.password.as_deref();
        let pool_key = self.settings.pool_key_file();
        let mut keys = Vec::from_iter(password.map(|path| ("SEC_PASSWORD_FILE", path.to_owned())));
        keys.extend(
            pool_key.filter(|_| pool_key != password).map(|path| ("SEC_TOKEN_POOL_SIGNING_KEY_FILE", path.into())),
        );
        let others = keyring.files(keyring.locations.key_folder.as_deref()).into_values();
        let others = others.filter(|path| ![password, pool_key].contains(&Some(path)));
        keys.extend(others.map(|path| ("SEC_PASSWORD_DIRECTORY", path)));
        for (knob, path) in &keys {
            self.check_secret_file(knob, path, GROUP_AND_OTHERS);
        }

        if password.is_none_or(is_missing)
            && let Some(severity) = self.severity_if_broken(AuthMethod::Password)
        {
            let place =
                password.map_or("SEC_PASSWORD_FILE is empty".into(), |path| format!("{} is missing", path.display()));
            let fix = "Copy the pool's password file there, or make one with `condor_store_cred -f FILE`.";
            self.add((severity, "missing_key"), "SEC_PASSWORD_FILE", format!("PASSWORD cannot work: {place}."), fix);
        }
        let is_collector = self.settings.subsystem == "COLLECTOR";
        if is_collector
            && keys.iter().all(|(_, path)| is_missing(path))
            && self.severity_if_broken(AuthMethod::Token).is_some()
        {
            let message = "There is no signing key, so no token that workers already hold can be checked.";
            let fix =
                "If the pool has tokens, copy its key here. Otherwise the collector makes a key at its first start.";
            self.add((Warning, "missing_key"), "SEC_TOKEN_POOL_SIGNING_KEY_FILE", message, fix);
        }
    }

    fn tokens(&mut self) {
        let keyring = &self.settings.keyring;
        let knob = if self.config.is_set("SEC_TOKEN_DIRECTORY") {
            "SEC_TOKEN_DIRECTORY"
        } else {
            "SEC_TOKEN_SYSTEM_DIRECTORY"
        };
        for path in keyring.files(keyring.locations.token_folder.as_deref()).values() {
            self.check_secret_file(knob, path, GROUP_AND_OTHERS);
        }
        for token in self.settings.held_tokens().into_iter().flatten() {
            if token.int("exp").is_some_and(|end| end < self.now) {
                let message = format!("A token in {} has expired.", token.string("file").unwrap_or_default());
                self.add((Warning, "expired"), knob, message, "Issue a new one with `eyrie token create`.");
            }
        }
    }

    fn certificates(&mut self, contexts: &TlsContextCache, role: TlsRole) {
        let certfile = format!("AUTH_SSL_{role}_CERTFILE");
        let keyfile = format!("AUTH_SSL_{role}_KEYFILE");
        let cafile = format!("AUTH_SSL_{role}_CAFILE");
        let works =
            |(certificate, key): &(_, _)| TlsCredential::load(Path::new(certificate), Path::new(key), self.now).is_ok();
        let has_working_pair = contexts.pairs().iter().any(works);
        let need = self
            .severity_if_broken(AuthMethod::Ssl)
            .filter(|_| role == TlsRole::Server && self.config.is_set(&certfile));
        for (certificate, key) in contexts.pairs() {
            // A certificate's key is often shared with a group, and HTCondor does not mind.
            self.check_secret_file(&keyfile, key, OTHERS);
            let has_expired =
                self.check_expiry(&certfile, certificate, if has_working_pair { Warning } else { Error }, 1);
            let is_closed = [certificate, key].iter().any(|path| is_closed(path));
            if let (Some(severity), Err(why)) = (need, TlsCredential::load(certificate, key, self.now))
                && !(has_working_pair || has_expired || is_closed || self.settings.bootstrap.is_some())
            {
                let knob = if certificate.exists() { &keyfile } else { &certfile };
                let fix = format!("Name a certificate in {certfile}, and its key in {keyfile}.");
                self.add((severity, "missing_key"), knob, format!("SSL cannot work: {why}."), fix);
            }
        }
        if let Some(authorities) = contexts.authority_file() {
            self.check_expiry(&cafile, authorities, Error, usize::MAX);
        }
    }

    /// Reports a certificate file that expires soon, and gives true if it has expired. Of the file's `first`
    /// certificates, the one that lasts longest counts.
    fn check_expiry(&mut self, knob: &str, path: &Path, severity: Severity, first: usize) -> bool {
        let chain =
            OwnRightsReader.read(path, false).ok().and_then(|pem| X509::stack_from_pem(&pem).ok()).unwrap_or_default();
        let seconds_left = |certificate: &X509| {
            let left = Asn1Time::from_unix(self.now).and_then(|now| now.diff(certificate.not_after())).ok()?;
            Some(i64::from(left.days) * DAY + i64::from(left.secs))
        };
        let left = chain
            .iter()
            .take(first)
            .filter_map(|certificate| Some((seconds_left(certificate)?, certificate)))
            .max_by_key(|(left, _)| *left);
        let Some((left, last)) = left.filter(|(left, _)| *left < NOTICE_DAYS * DAY) else { return false };
        let (severity, verb) = if left < 0 { (severity, "expired") } else { (Warning, "expires") };
        let message = format!("The certificate in {} {verb} on {}.", path.display(), last.not_after());
        self.add(
            (severity, "expired"),
            knob,
            message,
            "Renew it. A running Eyrie reads the new file within five minutes.",
        );
        left < 0
    }

    /// Reports a secret that has any of the `forbidden` permission bits, or that cannot be used.
    fn check_secret_file(&mut self, knob: &str, path: &Path, forbidden: u32) {
        let shown = path.display();
        let file = path.metadata();
        match file {
            Ok(file) if file.is_file() && file.mode() & forbidden != 0 => {
                let message = format!("{shown} is a secret, but has mode {:04o}.", file.mode() & 0o7777);
                let fix = "Give it mode 0600. If anyone untrusted could have read it, replace it.";
                self.add((Error, "exposed_key"), knob, message, fix);
            }
            _ if is_closed(path) => {
                let fix = "Run `eyrie doctor` as the user who starts Eyrie.";
                self.add(
                    (Info, "unchecked"),
                    knob,
                    format!("{shown} is closed to this user, and was not checked."),
                    fix,
                );
            }
            Ok(_) if forbidden == GROUP_AND_OTHERS => {
                if let Err(why) = OwnRightsReader.read(path, true) {
                    self.add((Error, "missing_key"), knob, format!("It cannot be used: {why}."), "Correct the file.");
                }
            }
            _ => {}
        }
    }

    /// How bad it is if a method does not work; `None` if the administrator has not listed it.
    fn severity_if_broken(&self, method: AuthMethod) -> Option<Severity> {
        let level =
            if self.settings.subsystem == "COLLECTOR" { AccessLevel::AdvertiseStartd } else { AccessLevel::Client };
        let methods = |level| self.settings.policy(level).map_or(&[][..], |policy| &policy.methods);
        let lists =
            |level| methods(level).contains(&method) && self.config.is_set(&self.settings.rules(level).methods_knob);
        let is_the_only_way =
            lists(level) && methods(level).iter().all(|other| [method, AuthMethod::Fs].contains(other));
        AccessLevel::ALL.into_iter().any(lists).then_some(if is_the_only_way { Error } else { Warning })
    }

    fn add(&mut self, kind: (Severity, &'static str), knob: &str, message: impl Into<String>, fix: impl Into<String>) {
        self.findings.push(self.config.finding(kind, knob, message, fix));
    }
}

fn is_missing(path: &Path) -> bool {
    matches!(path.try_exists(), Ok(false))
}

/// Whether this user is denied the right to read the file.
fn is_closed(path: &Path) -> bool {
    // Opening anything but a plain file might block.
    let opened =
        path.metadata().and_then(|file| if file.is_file() { std::fs::File::open(path).map(drop) } else { Ok(()) });
    opened.is_err_and(|why| why.kind() == ErrorKind::PermissionDenied)
}
