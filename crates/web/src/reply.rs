//! Responses, and the headers that every one of them has.

use http_body_util::channel::Channel;
use http_body_util::{Either, Full};
use hyper::StatusCode;
use hyper::body::Bytes;
use hyper::header::{self, HeaderValue};
use serde::Serialize;

pub(crate) type ResponseBody = Either<Full<Bytes>, Channel<Bytes>>;
pub(crate) type Response = hyper::Response<ResponseBody>;

/// Nothing is loaded from elsewhere, and no markup in an ad could run even if it got into the page.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

/// A request that cannot be answered, and why.
pub(crate) struct ErrorReply(pub(crate) StatusCode, pub(crate) String);

pub(crate) fn whole(kind: &'static str, bytes: impl Into<Bytes>) -> Response {
    of(kind, Either::Left(Full::new(bytes.into())))
}

pub(crate) fn json(value: &impl Serialize) -> Response {
    // Only a map whose keys are not strings could fail, and there are none.
    whole("application/json", serde_json::to_string(value).unwrap_or_default() + "\n")
}

pub(crate) fn of(kind: &'static str, body: ResponseBody) -> Response {
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
        (header::REFERRER_POLICY, "no-referrer"),
    ];
    let mut response = Response::new(body);
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

impl ErrorReply {
    pub(crate) fn bad_request(why: impl Into<String>) -> Self {
        Self(StatusCode::BAD_REQUEST, why.into())
    }

    pub(crate) fn unavailable(why: impl Into<String>) -> Self {
        Self(StatusCode::SERVICE_UNAVAILABLE, why.into())
    }

    pub(crate) fn into_response(self) -> Response {
        let mut response = json(&serde_json::json!({"error": self.1}));
        *response.status_mut() = self.0;
        let hint = match self.0 {
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
            StatusCode::METHOD_NOT_ALLOWED => Some((header::ALLOW, "GET, HEAD")),
            _ => None,
        };
        response.headers_mut().extend(hint.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }
}
