//! Signs and sends one request, and sends it again when that is safe.

use std::fmt::Display;
use std::time::Duration;

use aws_credential_types::Credentials;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4;
use backon::{BlockingRetryable, ExponentialBuilder};
use roxmltree::Node;
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig, TlsProvider};

use crate::error::Ec2Error;
use crate::reply::interpret;

const API_VERSION: &str = "2016-11-15";
const CONTENT_TYPE: &str = "application/x-www-form-urlencoded; charset=utf-8";
const MAX_RETRIES: usize = 4;
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(350);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
/// A thousand instances take about 6 MB.
const MAX_REPLY_BYTES: u64 = 64 << 20;
/// AWS takes a signature for wrong if its time is off by more than this.
const MAX_CLOCK_SKEW_SECONDS: u64 = 300;

/// A URL of the EC2 API, and the key that signs the requests to it.
pub(crate) struct Ec2Endpoint {
    agent: Agent,
    url: String,
    region: String,
    credentials: Credentials,
}

/// A request's parameters, by their names in the API.
#[derive(Clone, Default)]
pub(crate) struct Ec2Parameters(pub(crate) Vec<(String, String)>);

impl Ec2Endpoint {
    pub(crate) fn new(url: &str, access_key_id: &str, secret_access_key: &str) -> Self {
        let tls = TlsConfig::builder().provider(TlsProvider::NativeTls).root_certs(RootCerts::PlatformVerifier).build();
        let config = Agent::config_builder().tls_config(tls).timeout_global(Some(REQUEST_TIMEOUT));
        Self {
            agent: config.http_status_as_error(false).max_redirects(0).build().new_agent(),
            url: url.into(),
            region: region_of(url).into(),
            credentials: Credentials::new(access_key_id, secret_access_key, None, None, "files"),
        }
    }

    /// For a request that does no harm if it is carried out twice.
    pub(crate) fn call<T>(
        &self,
        action: &str,
        parameters: &Ec2Parameters,
        read: impl Fn(Node) -> T,
    ) -> Result<T, Ec2Error> {
        with_retries(
            || self.send(action, parameters, &read),
            |why| matches!(why, Ec2Error::Throttled(_) | Ec2Error::Unsure(_)),
        )
    }

    /// For a request that is sent again only if it surely had no effect.
    pub(crate) fn call_once<T>(
        &self,
        action: &str,
        parameters: &Ec2Parameters,
        read: impl Fn(Node) -> T,
    ) -> Result<T, Ec2Error> {
        with_retries(|| self.send(action, parameters, &read), |why| matches!(why, Ec2Error::Throttled(_)))
    }

    fn send<T>(&self, action: &str, parameters: &Ec2Parameters, read: impl Fn(Node) -> T) -> Result<T, Ec2Error> {
        let form = serde_urlencoded::to_string(&parameters.clone().set("Action", action).set("Version", API_VERSION).0);
        let form = form.map_err(|why| self.unsendable(why))?;
        let mut request = self.agent.post(&self.url);
        for (name, value) in self.signature_headers(&form)? {
            request = request.header(name, value);
        }

        let lost = |why| Ec2Error::Unsure(format!("{action} at {} failed: {why}", self.url));
        let mut reply = request.header("content-type", CONTENT_TYPE).send(&form).map_err(lost)?;
        let body = reply.body_mut().with_config().limit(MAX_REPLY_BYTES).read_to_string().map_err(lost)?;
        let date = reply.headers().get("date").and_then(|date| jiff::fmt::rfc2822::parse(date.to_str().ok()?).ok());
        let skew = date.map_or(0, |date| date.timestamp().as_second().abs_diff(eyrie_host::now()));
        match interpret(action, reply.status().as_u16(), &body, read) {
            Err(Ec2Error::NoAccess(why) | Ec2Error::Deferred(why)) if skew > MAX_CLOCK_SKEW_SECONDS => {
                Err(Ec2Error::Deferred(format!("{why} (this host's clock is {skew} s off EC2's; set it right)")))
            }
            outcome => outcome,
        }
    }

    fn signature_headers(&self, form: &str) -> Result<Vec<(String, String)>, Ec2Error> {
        let identity = self.credentials.clone().into();
        let signing = v4::SigningParams::builder()
            .identity(&identity)
            .region(&self.region)
            .name("ec2")
            .time(eyrie_host::system_time())
            .settings(SigningSettings::default())
            .build()
            .map_err(|why| self.unsendable(why))?;
        let headers = [("content-type", CONTENT_TYPE)].into_iter();
        let request = SignableRequest::new("POST", &self.url, headers, SignableBody::Bytes(form.as_bytes()));
        let signed = request.and_then(|request| sign(request, &signing.into())).map_err(|why| self.unsendable(why))?;
        Ok(signed.output().headers().map(|(name, value)| (name.into(), value.into())).collect())
    }

    fn unsendable(&self, why: impl Display) -> Ec2Error {
        Ec2Error::Refused(format!("cannot make a request for {}: {why}", self.url))
    }
}

impl Ec2Parameters {
    pub(crate) fn set(&mut self, name: &str, value: impl Display) -> &mut Self {
        self.0.push((name.into(), value.to_string()));
        self
    }

    /// Sets `name.1`, `name.2` and so on.
    pub(crate) fn list(&mut self, name: &str, values: &[String]) -> &mut Self {
        for (number, value) in (1..).zip(values) {
            self.set(&format!("{name}.{number}"), value);
        }
        self
    }
}

fn region_of(url: &str) -> &str {
    let labels = Vec::from_iter(url.split("://").nth(1).unwrap_or_default().split(['.', '/', ':']));
    match labels[..] {
        ["ec2" | "ec2-fips", region, ..] if region.contains('-') => region,
        _ => "us-east-1",
    }
}

/// The delays double, and are jittered.
fn with_retries<T>(attempt: impl Fn() -> Result<T, Ec2Error>, may_retry: fn(&Ec2Error) -> bool) -> Result<T, Ec2Error> {
    let delays = ExponentialBuilder::new().with_min_delay(FIRST_RETRY_DELAY).with_max_times(MAX_RETRIES).with_jitter();
    attempt.retry(delays).when(may_retry).call()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_region_comes_from_the_endpoint() {
        let urls = ["https://ec2.eu-west-3.amazonaws.com/", "https://ec2.amazonaws.com", "http://127.0.0.1:5000"];
        assert_eq!(urls.map(region_of), ["eu-west-3", "us-east-1", "us-east-1"]);
    }
}
