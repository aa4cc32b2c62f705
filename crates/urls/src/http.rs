//! A file transfer plugin for HTTP, so that a worker needs none of HTCondor's.

mod client;
mod failure;
mod location;
mod proxy;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use client::{HttpClient, RetryLimits};
use eyrie_classad::{path_from_text, text_from_bytes};

use crate::ads::PluginAd;
use crate::{PluginReport, PluginRequest, without_secrets};

/// The variables that name files or folders of trusted CAs.
pub const CA_VARIABLES: [&str; 5] =
    ["X509_CERT_DIR", "SSL_CERT_DIR", "X509_CERT_FILE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"];

/// The plugin's environment variables. One that is empty counts as unset.
pub struct PluginEnvironment(BTreeMap<String, String>);

/// Moves each file, and gives a report for each that it tried. One failed download ends the work, since the job cannot
/// start. The other outputs are still worth storing.
pub fn run(transfers: &[PluginRequest], is_upload: bool, environment: PluginEnvironment) -> Vec<PluginReport> {
    let mut client = HttpClient::new(environment.limits(), environment);
    let mut reports = Vec::new();
    let mut unreachable = 0;
    for PluginRequest { url, file } in transfers {
        let path = path_from_text(file);
        let moved = if is_upload { client.upload(url, &path) } else { client.download(url, &path) };
        unreachable += usize::from(moved.as_ref().is_err_and(|failure| failure.is_transient()));
        reports.push(PluginReport {
            url: url.clone(),
            file: file.clone(),
            succeeded: moved.is_ok(),
            bytes: *moved.as_ref().unwrap_or(&0),
            error: moved.as_ref().err().map(|failure| format!("{}: {failure}", without_secrets(url))),
        });
        // A server that is down would cost a minute for each file.
        if moved.is_err() && !is_upload || unreachable > 1 {
            break;
        }
    }
    reports
}

impl PluginEnvironment {
    /// OpenSSL reads only its own two variables. These are the values that they need, for those that lack them.
    pub fn changes_for_openssl(&self) -> Vec<(&'static str, String)> {
        let mut changes = Vec::new();
        if let Some(grid) = self.get("X509_CERT_DIR") {
            match self.get("SSL_CERT_DIR") {
                Some(own) if format!(":{own}:").contains(&format!(":{grid}:")) => {}
                Some(own) => changes.push(("SSL_CERT_DIR", format!("{grid}:{own}"))),
                None => changes.push(("SSL_CERT_DIR", grid.into())),
            }
        }
        let bundle = self.get("X509_CERT_FILE").or(self.get("CURL_CA_BUNDLE"));
        if let Some(bundle) = bundle.filter(|bundle| self.get("SSL_CERT_FILE") != Some(bundle)) {
            changes.push(("SSL_CERT_FILE", bundle.into()));
        }
        changes
    }

    /// The names and defaults are those of HTCondor's `curl_plugin`.
    fn limits(&self) -> RetryLimits {
        let ad = |variable| Some(PluginAd::of_lines(&text_from_bytes(&fs::read(self.get(variable)?).ok()?)));
        let ads = ["_CONDOR_JOB_AD", "_CONDOR_MACHINE_AD"].map(ad);
        let attribute =
            |name| ads.iter().flatten().find_map(|ad| ad.read(name, |value| u32::try_from(value.as_int()?).ok()));
        let retries = self.number("CONDOR_CURL_MAX_RETRY_ATTEMPTS").or(self.number("CURL_MAX_RETRY_ATTEMPTS"));
        RetryLimits {
            low_speed: attribute("LowSpeedLimit").unwrap_or(1024).into(),
            low_speed_time: Duration::from_secs(
                attribute("LowSpeedTime").filter(|time| *time > 0).unwrap_or(30).into(),
            ),
            retries: retries.unwrap_or(20),
            redirects: self.number("CURL_MAX_REDIRS").filter(|most| *most > 0).unwrap_or(30),
            first_pause: Duration::from_secs(1),
        }
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    fn number(&self, name: &str) -> Option<u64> {
        self.get(name)?.parse().ok()
    }
}

impl<S: Into<String>> FromIterator<(S, S)> for PluginEnvironment {
    fn from_iter<I: IntoIterator<Item = (S, S)>>(variables: I) -> Self {
        Self(variables.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}
