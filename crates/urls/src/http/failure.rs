//! Why one attempt at a transfer failed, and whether another may succeed.

use std::io;

use ureq::http::StatusCode;

/// No message quotes a URL or a variable's value, since either may hold a secret.
#[derive(Debug, thiserror::Error)]
pub(super) enum HttpError {
    #[error("it is no http:// or https:// URL, or is redirected to one that is not")]
    BadUrl,
    #[error("its scheme names an OAuth credential, which Eyrie's own plugin cannot present")]
    NeedsCredential,
    #[error("the worker's {0} names no http:// or https:// proxy")]
    BadProxy(&'static str),
    #[error("the server answered {0}")]
    Status(StatusCode),
    #[error("the server redirected the upload, and then answered {0}, which does not say that it stored the file")]
    UnconfirmedUpload(StatusCode),
    #[error("it is redirected more than {0} times")]
    TooManyRedirects(u64),
    #[error("the server fell silent, or is slower than LowSpeedLimit")]
    Stalled,
    #[error("the body ended after {received} of {expected} bytes")]
    ShortBody { received: u64, expected: u64 },
    #[error("the server sent a part of the file that was not asked for")]
    WrongRange,
    #[error("the connection failed: {0}")]
    Connection(String),
    #[error("{0}")]
    Unusable(String),
    #[error("cannot use the job's file: {0}")]
    File(io::Error),
}

impl HttpError {
    pub(super) fn is_transient(&self) -> bool {
        match self {
            Self::Status(status) => matches!(status.as_u16(), 408 | 429 | 500 | 502..=504),
            Self::Stalled | Self::ShortBody { .. } | Self::WrongRange | Self::Connection(_) => true,
            _ => false,
        }
    }
}

impl From<ureq::Error> for HttpError {
    fn from(error: ureq::Error) -> Self {
        use ureq::Error;
        match error {
            Error::Timeout(_) => Self::Stalled,
            Error::BadUri(_) | Error::Http(_) => Self::BadUrl,
            Error::Io(why) => Self::Connection(why.to_string()),
            Error::HostNotFound | Error::ConnectionFailed | Error::Protocol(_) => Self::Connection(error.to_string()),
            _ => Self::Unusable(error.to_string()),
        }
    }
}
