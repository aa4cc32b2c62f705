//! Moving one file: its redirects, its retries, and resuming a download.

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use eyrie_classad::bytes_from_text;
use ureq::http::{Response, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig, TlsProvider};
use ureq::{Agent, Body, Proxy};

use super::failure::HttpError;
use super::{PluginEnvironment, location, proxy};

/// This many failures in a row, with no new bytes between them, end a transfer.
const MAX_FAILURES: u32 = 6;
/// A stall takes long, so it counts as this many failures.
const STALL_WEIGHT: u32 = 3;
/// A server may take this many times `LowSpeedTime` to store and check a large upload.
const STORING_FACTOR: u32 = 10;
/// As in curl, a larger upload first asks whether the server wants it, so a redirect does not cost the whole file.
const LARGE_UPLOAD: u64 = 1 << 20;

#[derive(Clone, Copy)]
pub(super) struct RetryLimits {
    /// `LowSpeedLimit`, in bytes a second.
    pub(super) low_speed: u64,
    /// `LowSpeedTime`: how long a server may be silent, or slower than that.
    pub(super) low_speed_time: Duration,
    pub(super) retries: u64,
    pub(super) redirects: u64,
    /// The pause before the first retry. It doubles with each failure in a row.
    pub(super) first_pause: Duration,
}

pub(super) struct HttpClient {
    limits: RetryLimits,
    environment: PluginEnvironment,
    /// One agent for each proxy, so that connections are reused.
    agents: Vec<(Option<Proxy>, Agent)>,
}

/// The start of a file, which a later try can continue.
struct PartialDownload {
    /// Where the redirects led. An entity tag means nothing at another place.
    source: String,
    /// The header that tells this version of the file from others, and its value.
    validator: (&'static str, String),
    length: u64,
}

impl HttpClient {
    pub(super) fn new(limits: RetryLimits, environment: PluginEnvironment) -> Self {
        Self { limits, environment, agents: Vec::new() }
    }

    /// Gives the file's size.
    pub(super) fn download(&mut self, url: &str, path: &Path) -> Result<u64, HttpError> {
        let uri = location::parse(&bytes_from_text(url))?;
        let mut partial = None;
        self.with_retries(|client| {
            let outcome = client.get(&uri, path, &mut partial);
            (outcome, partial.as_ref().map_or(0, |partial| partial.length))
        })
    }

    /// Gives the file's size.
    pub(super) fn upload(&mut self, url: &str, path: &Path) -> Result<u64, HttpError> {
        let uri = location::parse(&bytes_from_text(url))?;
        self.with_retries(|client| (client.put(&uri, path), 0))
    }

    /// Repeats `attempt` while its error is transient. `attempt` also tells how many bytes need not be moved again.
    fn with_retries(
        &mut self,
        mut attempt: impl FnMut(&mut Self) -> (Result<u64, HttpError>, u64),
    ) -> Result<u64, HttpError> {
        let mut retries_left = self.limits.retries;
        let mut failures = 0;
        let mut most_kept = 0;
        loop {
            let (failure, kept) = match attempt(self) {
                (Err(failure), kept) if failure.is_transient() && retries_left > 0 => (failure, kept),
                (outcome, _) => return outcome,
            };
            let is_stall = matches!(failure, HttpError::Stalled);
            // A server that trickles gains a little each time, and must still be given up.
            if kept > most_kept && (!is_stall || kept - most_kept >= self.limits.least_bytes()) {
                failures = 0;
            }
            most_kept = most_kept.max(kept);
            failures += if is_stall { STALL_WEIGHT } else { 1 };
            if failures >= MAX_FAILURES {
                return Err(failure);
            }
            retries_left -= 1;
            std::thread::sleep(
                self.limits.first_pause.mul_f64(f64::from(1 << (failures - 1)) * (0.5 + fastrand::f64())),
            );
        }
    }

    fn get(&mut self, uri: &Uri, path: &Path, partial: &mut Option<PartialDownload>) -> Result<u64, HttpError> {
        let (source, response, _) = self.follow(uri, &[301, 302, 303, 307, 308], |agent, uri| {
            let mut request = agent.get(uri);
            if let Some(partial) = partial.as_ref().filter(|partial| partial.source == source_of(uri)) {
                request = request.header("Range", format!("bytes={}-", partial.length));
                request = request.header("If-Range", &partial.validator.1);
            }
            Ok(request.call()?)
        })?;
        let source = source_of(&source);
        let (file, mut length, expected) = match response.status().as_u16() {
            200 | 203 | 204 => {
                *partial = validator(&response).map(|validator| PartialDownload { source, validator, length: 0 });
                (File::create(path), 0, response.body().content_length())
            }
            206 | 416 => {
                let kept = partial.take().filter(|partial| partial.source == source).ok_or(HttpError::WrongRange)?;
                let total = kept.total_if_continued_by(&response).ok_or(HttpError::WrongRange)?;
                (File::options().append(true).open(path), partial.insert(kept).length, Some(total))
            }
            _ => return Err(HttpError::Status(response.status())),
        };
        let copied = self.copy(response.into_body().into_reader(), file.map_err(HttpError::File)?, &mut length);
        *partial = partial.take().filter(|_| length > 0).map(|partial| PartialDownload { length, ..partial });
        match (copied, expected) {
            (Ok(()) | Err(HttpError::Connection(_)), Some(expected)) if length < expected => {
                Err(HttpError::ShortBody { received: length, expected })
            }
            (Ok(()), Some(expected)) if length > expected => {
                *partial = None;
                Err(HttpError::WrongRange)
            }
            (copied, _) => copied.map(|()| length),
        }
    }

    /// Copies the body to the file, and adds what is written to `length`. Only the time spent waiting for the server counts against its speed.
    fn copy(&self, mut body: impl Read, mut file: File, length: &mut u64) -> Result<(), HttpError> {
        let mut buffer = vec![0; 128 << 10];
        let mut window_start = *length;
        let mut waited = Duration::ZERO;
        loop {
            let began = Instant::now();
            let count = body.read(&mut buffer).map_err(ureq::Error::from)?;
            if count == 0 {
                return Ok(());
            }
            waited += began.elapsed();
            file.write_all(&buffer[..count]).map_err(HttpError::File)?;
            *length += count as u64;
            if *length - window_start >= self.limits.least_bytes() {
                window_start = *length;
                waited = Duration::ZERO;
            } else if waited > self.limits.low_speed_time {
                return Err(HttpError::Stalled);
            }
        }
    }

    fn put(&mut self, uri: &Uri, path: &Path) -> Result<u64, HttpError> {
        let size = path.metadata().map_err(HttpError::File)?.len();
        let is_large = size > LARGE_UPLOAD;
        let wait = Some(self.limits.low_speed_time * if is_large { STORING_FACTOR } else { 1 });
        let send = |agent: &Agent, uri: &Uri, asks_first: bool| -> Result<_, HttpError> {
            let mut request = agent.put(uri).config().timeout_recv_response(wait).timeout_per_read(wait).build();
            if asks_first {
                request = request.header("Expect", "100-continue");
            }
            Ok(request.send(File::open(path).map_err(HttpError::File)?)?)
        };
        // A 303 points at something to GET, and says nothing of the upload.
        let (_, response, redirects) =
            self.follow(uri, &[301, 302, 307, 308], |agent, uri| match send(agent, uri, is_large)? {
                refusal if is_large && refusal.status() == StatusCode::EXPECTATION_FAILED => send(agent, uri, false),
                response => Ok(response),
            })?;
        // These two also lead to login pages, which answer 200 to anything.
        let may_be_login_page = redirects.iter().any(|status| matches!(status, 301 | 302));
        match response.status().as_u16() {
            200 | 202 if may_be_login_page => Err(HttpError::UnconfirmedUpload(response.status())),
            200..=202 | 204 => Ok(size),
            _ => Err(HttpError::Status(response.status())),
        }
    }

    /// Sends a request again wherever one of `statuses` points. Gives the last place, its answer, and the statuses met.
    fn follow(
        &mut self,
        uri: &Uri,
        statuses: &[u16],
        send: impl Fn(&Agent, &Uri) -> Result<Response<Body>, HttpError>,
    ) -> Result<(Uri, Response<Body>, Vec<u16>), HttpError> {
        let mut uri = uri.clone();
        let mut met = Vec::new();
        while met.len() as u64 <= self.limits.redirects {
            let response = send(&self.agent_for(&uri)?, &uri)?;
            let status = response.status().as_u16();
            match response.headers().get("Location").filter(|_| statuses.contains(&status)) {
                Some(location) => uri = location::resolve(&uri, location.as_bytes())?,
                None => return Ok((uri, response, met)),
            }
            met.push(status);
        }
        Err(HttpError::TooManyRedirects(self.limits.redirects))
    }

    /// ureq would keep one proxy through all redirects, so it follows none itself.
    fn agent_for(&mut self, uri: &Uri) -> Result<Agent, HttpError> {
        let proxy = proxy::choose(uri, &self.environment)?;
        if let Some((_, agent)) = self.agents.iter().find(|(known, _)| *known == proxy) {
            return Ok(agent.clone());
        }
        let tls = TlsConfig::builder().provider(TlsProvider::NativeTls).root_certs(RootCerts::PlatformVerifier).build();
        let wait = Some(self.limits.low_speed_time);
        let config = Agent::config_builder()
            .tls_config(tls)
            .proxy(proxy.clone())
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_resolve(wait)
            .timeout_connect(wait)
            .timeout_recv_response(wait)
            .timeout_per_read(wait)
            .timeout_per_write(wait);
        let agent = config.build().new_agent();
        self.agents.push((proxy, agent.clone()));
        Ok(agent)
    }
}

impl RetryLimits {
    /// What a server must send within `low_speed_time`.
    fn least_bytes(&self) -> u64 {
        (self.low_speed as f64 * self.low_speed_time.as_secs_f64()) as u64
    }
}

impl PartialDownload {
    /// The size of the whole file, if `response` goes on with the same version of it just where this ends. A server may
    /// ignore `If-Range`, so the version is checked here too.
    fn total_if_continued_by(&self, response: &Response<Body>) -> Option<u64> {
        let (name, value) = &self.validator;
        let (range, total) = header(response, "Content-Range")?.strip_prefix("bytes ")?.split_once('/')?;
        let start = range.split_once('-')?.0.parse::<u64>().ok()?;
        let is_same = header(response, name) == Some(value);
        total
            .parse()
            .ok()
            .filter(|_| response.status() == StatusCode::PARTIAL_CONTENT && is_same && start == self.length)
    }
}

/// A signed URL gets a new query at each redirect, and is the same file.
fn source_of(uri: &Uri) -> String {
    format!("{}{}", uri.host().unwrap_or_default(), uri.path())
}

/// Only a strong validator may join two parts (RFC 9110, section 13.1.5). A file that changed in the second of the
/// answer may change again under the same date.
fn validator(response: &Response<Body>) -> Option<(&'static str, String)> {
    if let Some(tag) = header(response, "ETag") {
        return tag.starts_with('"').then(|| ("ETag", tag.into()));
    }
    let modified = header(response, "Last-Modified")?;
    (header(response, "Date")? != modified).then(|| ("Last-Modified", modified.into()))
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}
