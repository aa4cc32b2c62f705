//! One signed request, its retries, and what its failure means.

use std::fmt::Display;
use std::time::{Duration, SystemTime};

use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4;
use backon::{BlockingRetryable, ExponentialBuilder};
use roxmltree::{Document, Node, ParsingOptions};
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig, TlsProvider};

use crate::Ec2Client;

const VERSION: &str = "2016-11-15";
const FORM: &str = "application/x-www-form-urlencoded; charset=utf-8";
const RETRIES: usize = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(350);
const PATIENCE: Duration = Duration::from_secs(60);
/// A thousand instances take about 6 MB.
const MAX_REPLY: u64 = 64 << 20;
const MAX_TEXT: usize = 16 << 10;
/// A real reply has fewer than twenty levels. The parser uses the stack for each.
const MAX_DEPTH: usize = 100;
const THROTTLED: [&str; 5] =
    ["RequestLimitExceeded", "RequestResourceCountExceeded", "RequestThrottled", "Throttling", "ThrottlingException"];
const DEFERRED: [&str; 4] = ["RequestExpired", "PendingVerification", "InvalidPaginationToken", "ConcurrentTagAccess"];
/// So is every code that begins with `Insufficient`. Quotas free up as other instances end.
const SOLD_OUT: [&str; 12] = [
    "AddressLimitExceeded",
    "InstanceLimitExceeded",
    "InvalidIPAddress.InUse",
    "MaxIOPSLimitExceeded",
    "MaxSpotInstanceCountExceeded",
    "NetworkInterfaceLimitExceeded",
    "ReservationCapacityExceeded",
    "SpotMaxPriceTooLow",
    "UnfulfillableCapacity",
    "Unsupported",
    "VcpuLimitExceeded",
    "VolumeLimitExceeded",
];
const BAD_KEY: [&str; 4] = ["AuthFailure", "Blocked", "InvalidClientTokenId", "SignatureDoesNotMatch"];
/// AWS takes a signature for wrong if its time is off by more seconds than this.
const MAX_SKEW: u64 = 300;

/// But for the last, the request had no effect.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Ec2Error {
    #[error("{0}")]
    Throttled(String),
    /// The same request may be taken later.
    #[error("{0}")]
    Deferred(String),
    /// Another type of instance may be had, or this one in another place.
    #[error("{0}")]
    SoldOut(String),
    #[error("{0}")]
    Refused(String),
    /// Any other request with this key and endpoint would be refused too.
    #[error("{0}")]
    NoAccess(String),
    #[error("{0}")]
    Unsure(String),
}

impl Ec2Error {
    /// Whether it lasts until someone changes the job or the key.
    pub fn is_final(&self) -> bool {
        matches!(self, Self::Refused(_) | Self::NoAccess(_))
    }
}

#[derive(Clone, Default)]
pub(crate) struct Parameters(pub(crate) Vec<(String, String)>);

impl Parameters {
    pub(crate) fn set(&mut self, name: &str, value: impl Display) -> &mut Self {
        self.0.push((name.into(), value.to_string()));
        self
    }

    pub(crate) fn list(&mut self, name: &str, values: &[String]) -> &mut Self {
        (1..).zip(values).fold(self, |all, (number, value)| all.set(&format!("{name}.{number}"), value))
    }
}

pub(crate) fn agent() -> Agent {
    let tls = TlsConfig::builder().provider(TlsProvider::NativeTls).root_certs(RootCerts::PlatformVerifier).build();
    let config = Agent::config_builder().tls_config(tls).timeout_global(Some(PATIENCE));
    config.http_status_as_error(false).max_redirects(0).build().new_agent()
}

impl Ec2Client {
    /// For a request that does no harm twice.
    pub(crate) fn call<T>(
        &self,
        action: &str,
        parameters: &Parameters,
        read: impl Fn(Node) -> T,
    ) -> Result<T, Ec2Error> {
        persist(
            || self.send(action, parameters, &read),
            |why| matches!(why, Ec2Error::Throttled(_) | Ec2Error::Unsure(_)),
        )
    }

    pub(crate) fn call_once<T>(
        &self,
        action: &str,
        parameters: &Parameters,
        read: impl Fn(Node) -> T,
    ) -> Result<T, Ec2Error> {
        persist(|| self.send(action, parameters, &read), |why| matches!(why, Ec2Error::Throttled(_)))
    }

    fn send<T>(&self, action: &str, parameters: &Parameters, read: impl Fn(Node) -> T) -> Result<T, Ec2Error> {
        let unfit = |why: &dyn Display| Ec2Error::Refused(format!("cannot make a request for {}: {why}", self.url));
        let form = serde_urlencoded::to_string(&parameters.clone().set("Action", action).set("Version", VERSION).0);
        let form = form.map_err(|why| unfit(&why))?;
        let identity = self.credentials.clone().into();
        let terms = v4::SigningParams::builder().identity(&identity).region(&self.region).name("ec2");
        let terms =
            terms.time(SystemTime::now()).settings(SigningSettings::default()).build().map_err(|why| unfit(&why))?;
        let signable = SignableRequest::new(
            "POST",
            &self.url,
            [("content-type", FORM)].into_iter(),
            SignableBody::Bytes(form.as_bytes()),
        );
        let signed = signable.and_then(|signable| sign(signable, &terms.into())).map_err(|why| unfit(&why))?;
        let request = signed
            .output()
            .headers()
            .fold(self.agent.post(&self.url), |request, (name, value)| request.header(name, value));

        let lost = |why| Ec2Error::Unsure(format!("{action} at {} failed: {why}", self.url));
        let mut reply = request.header("content-type", FORM).send(&form).map_err(lost)?;
        let body = reply.body_mut().with_config().limit(MAX_REPLY).read_to_string().map_err(lost)?;
        let date = reply.headers().get("date").and_then(|date| jiff::fmt::rfc2822::parse(date.to_str().ok()?).ok());
        let skew = date.map_or(0, |date| date.timestamp().as_second().abs_diff(jiff::Timestamp::now().as_second()));
        match interpret(action, reply.status().as_u16(), &body, read) {
            Err(Ec2Error::NoAccess(why) | Ec2Error::Deferred(why)) if skew > MAX_SKEW => {
                Err(Ec2Error::Deferred(format!("{why} (this host's clock is {skew} s off EC2's; set it right)")))
            }
            outcome => outcome,
        }
    }
}

/// The pauses double, and are jittered.
fn persist<T>(attempt: impl Fn() -> Result<T, Ec2Error>, may_pass: fn(&Ec2Error) -> bool) -> Result<T, Ec2Error> {
    let pauses = ExponentialBuilder::new().with_min_delay(FIRST_PAUSE).with_max_times(RETRIES).with_jitter();
    attempt.retry(pauses).when(may_pass).call()
}

fn interpret<T>(action: &str, status: u16, body: &str, read: impl Fn(Node) -> T) -> Result<T, Ec2Error> {
    let options = ParsingOptions { nodes_limit: 2_000_000, ..ParsingOptions::default() };
    let document = is_shallow(body).then(|| Document::parse_with_options(body, options).ok()).flatten();
    let root = document.as_ref().map(Document::root_element);
    if let Some(root) =
        root.filter(|root| status == 200 && root.tag_name().name().strip_suffix("Response") == Some(action))
    {
        return Ok(read(root));
    }
    let error = root.and_then(|root| root.descendants().find(|node| node.tag_name().name() == "Error"));
    let Some([code, message]) = error.map(|error| ["Code", "Message"].map(|name| text(error, name))) else {
        let what = format!("{action} got HTTP status {status}, and no answer of the EC2 API; check the URL");
        return Err(if (300..500).contains(&status) && ![408, 429].contains(&status) {
            Ec2Error::NoAccess(what)
        } else {
            Ec2Error::Unsure(what)
        });
    };
    let kind = match code.as_str() {
        code if THROTTLED.contains(&code) => Ec2Error::Throttled,
        code if DEFERRED.contains(&code) => Ec2Error::Deferred,
        code if SOLD_OUT.contains(&code) || code.starts_with("Insufficient") => Ec2Error::SoldOut,
        code if BAD_KEY.contains(&code) => Ec2Error::NoAccess,
        // An earlier request with this token was taken.
        "IdempotentParameterMismatch" | "IdempotentInstanceTerminated" => Ec2Error::Unsure,
        // EC2 has yet to learn of its own new instance.
        "InvalidInstanceID.NotFound" | "IncorrectState" | "IncorrectInstanceState"
            if action != "TerminateInstances" =>
        {
            Ec2Error::Unsure
        }
        _ if status >= 500 || status == 408 => Ec2Error::Unsure,
        _ => Ec2Error::Refused,
    };
    Err(kind(format!("{action} failed with {code}: {message}")))
}

/// It errs towards no: the API's replies have no comments, and no empty elements with attributes.
fn is_shallow(xml: &str) -> bool {
    let step = |depth: usize, tag: &str| match tag.split_once('>').map_or(tag, |(tag, _)| tag) {
        tag if tag.starts_with('/') => depth.checked_sub(1),
        tag if tag.starts_with('!') => None,
        tag if tag.starts_with('?') || tag.ends_with('/') && !tag.contains(['"', '\'']) => Some(depth),
        _ => Some(depth + 1).filter(|depth| *depth <= MAX_DEPTH),
    };
    xml.split('<').skip(1).try_fold(0, step).is_some()
}

pub(crate) fn child<'a, 'i>(node: Node<'a, 'i>, name: &str) -> Option<Node<'a, 'i>> {
    node.children().find(|child| child.tag_name().name() == name)
}

pub(crate) fn text(node: Node, name: &str) -> String {
    let text = child(node, name).and_then(|child| child.text()).unwrap_or_default().trim();
    text[..text.floor_char_boundary(MAX_TEXT)].into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_clear_refusal_counts_as_having_had_no_effect() {
        let coded = |code| {
            format!("<Response><Errors><Error><Code>{code}</Code><Message>m</Message></Error></Errors></Response>")
        };
        let cases = [
            (503, coded("RequestLimitExceeded"), "Err(Throttled"),
            (500, coded("InsufficientInstanceCapacity"), "Err(SoldOut"),
            (400, coded("InsufficientFreeAddressesInSubnet"), "Err(SoldOut"),
            (400, coded("RequestExpired"), "Err(Deferred"),
            (401, coded("AuthFailure"), "Err(NoAccess"),
            (400, coded("InvalidAMIID.NotFound"), "Err(Refused"),
            (400, coded("IdempotentParameterMismatch"), "Err(Unsure"),
            (500, coded("InternalError"), "Err(Unsure"),
            (200, "<html/>".into(), "Err(Unsure"),
            (200, "<RunResponse><id>".into(), "Err(Unsure"),
            (200, "<a>".repeat(1_000_000), "Err(Unsure"),
            (200, r#"<a b="/>">"#.repeat(1_000_000), "Err(Unsure"),
            (
                200,
                r#"<?xml version="1.0"?><RunResponse xmlns="urn:x"><id> 7 </id><none/></RunResponse>"#.into(),
                r#"Ok("7")"#,
            ),
        ];
        for (status, body, expected) in cases {
            let outcome = format!("{:?}", interpret("Run", status, &body, |root| text(root, "id")));
            assert!(outcome.starts_with(expected), "{outcome}");
        }
    }
}
