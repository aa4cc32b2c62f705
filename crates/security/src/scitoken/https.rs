//! Blocking HTTPS requests, bounded in time and size.

use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

use eyrie_host::Instant;
use httparse::Status::Complete;
use openssl::error::ErrorStack;
use openssl::ssl::{SslConnector, SslMethod, SslVersion};

use crate::tls::trust::TrustedCas;

/// The time for all the requests of one [`HttpsClient`] together. It is less than a client waits for its handshake.
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
const MAX_ANSWER: usize = 1 << 20;

pub(super) struct HttpsClient {
    connector: SslConnector,
    deadline: Instant,
}

/// A socket on which a trickle cannot outlast the deadline.
#[derive(Debug)]
struct DeadlineSocket {
    socket: TcpStream,
    deadline: Instant,
}

/// Why a request gave no body.
#[derive(Debug, thiserror::Error)]
pub(crate) enum HttpsError {
    #[error("it is not an https URL")]
    NotHttps,
    #[error(transparent)]
    Io(#[from] io::Error),
    /// OpenSSL's account of a failed handshake. Its own error is not kept, since that holds the socket open.
    #[error("{0}")]
    Handshake(String),
    #[error("the answer has status {0}")]
    Status(u16),
    #[error("the answer is cut short")]
    CutShort,
    #[error("the answer is longer than 1 MiB")]
    TooLong,
    #[error("a chunk has no size")]
    NoChunkSize,
    #[error(transparent)]
    BadHead(#[from] httparse::Error),
    #[error(transparent)]
    BadNumber(#[from] std::num::ParseIntError),
    #[error(transparent)]
    BadText(#[from] std::str::Utf8Error),
    #[error(transparent)]
    HugeChunk(#[from] std::num::TryFromIntError),
}

impl HttpsClient {
    pub(super) fn new() -> Result<Self, ErrorStack> {
        let mut connector = SslConnector::builder(SslMethod::tls_client())?;
        connector.set_min_proto_version(Some(SslVersion::TLS1_2))?;
        connector.set_cert_store(TrustedCas { system: true, ..TrustedCas::default() }.store()?);
        Ok(Self { connector: connector.build(), deadline: Instant::now() + FETCH_TIMEOUT })
    }

    /// Fetches the body at a URL. Redirections are not followed.
    pub(super) fn get(&self, url: &str) -> Result<Vec<u8>, HttpsError> {
        let rest = url.strip_prefix("https://").filter(|rest| rest.bytes().all(|byte| byte.is_ascii_graphic()));
        let rest = rest.ok_or(HttpsError::NotHttps)?;
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        let (host, port) =
            authority.rsplit_once(':').filter(|_| !authority.ends_with(']')).unwrap_or((authority, "443"));
        let host = host.trim_matches(['[', ']']);

        let mut socket: io::Result<TcpStream> = Err(io::ErrorKind::AddrNotAvailable.into());
        for address in (host, port.parse::<u16>()?).to_socket_addrs()? {
            let timeout = time_left(self.deadline).map(|left| left.min(CONNECT_TIMEOUT));
            socket = socket.or_else(|_| TcpStream::connect_timeout(&address, timeout?));
        }
        let socket = DeadlineSocket { socket: socket?, deadline: self.deadline };
        let mut tls = self.connector.connect(host, socket).map_err(|error| HttpsError::Handshake(error.to_string()))?;
        let headers =
            format!("Host: {authority}\r\nUser-Agent: Eyrie\r\nAccept: application/json\r\nConnection: close");
        tls.write_all(format!("GET /{path} HTTP/1.1\r\n{headers}\r\n\r\n").as_bytes())?;

        let mut answer = Vec::new();
        let mut piece = [0; 16 << 10];
        while answer.len() <= MAX_ANSWER {
            let count = tls.read(&mut piece)?;
            answer.extend(&piece[..count]);
            match body(&answer, count == 0)? {
                Some(body) => return Ok(body),
                None if count == 0 => return Err(HttpsError::CutShort),
                None => {}
            }
        }
        Err(HttpsError::TooLong)
    }
}

/// The body of an HTTP answer, or `None` while more of it must come.
fn body(answer: &[u8], has_ended: bool) -> Result<Option<Vec<u8>>, HttpsError> {
    let mut headers = [httparse::EMPTY_HEADER; 100];
    let mut head = httparse::Response::new(&mut headers);
    let Complete(start) = head.parse(answer)? else { return Ok(None) };
    if head.code != Some(200) {
        return Err(HttpsError::Status(head.code.unwrap_or(0)));
    }
    let header = |name| head.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name));
    let mut rest = &answer[start..];
    if header("transfer-encoding").is_none() {
        let Some(length) = header("content-length") else { return Ok(has_ended.then(|| rest.into())) };
        return Ok(rest.get(..str::from_utf8(length.value)?.trim().parse::<usize>()?).map(Vec::from));
    }
    let mut body = Vec::new();
    while let Complete((start, size)) = httparse::parse_chunk_size(rest).map_err(|_| HttpsError::NoChunkSize)? {
        if size == 0 {
            return Ok(Some(body));
        }
        let Some((chunk, [_, _, after @ ..])) = rest[start..].split_at_checked(size.try_into()?) else { break };
        body.extend(chunk);
        rest = after;
    }
    Ok(None)
}

fn time_left(deadline: Instant) -> io::Result<Duration> {
    let left = deadline.saturating_duration_since(Instant::now());
    if left.is_zero() { Err(too_slow()) } else { Ok(left) }
}

fn too_slow() -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, format!("no answer within {} s", FETCH_TIMEOUT.as_secs()))
}

/// OpenSSL would take `WouldBlock` as an invitation to try again.
fn timed_out(error: io::Error) -> io::Error {
    if error.kind() == io::ErrorKind::WouldBlock { too_slow() } else { error }
}

impl Read for DeadlineSocket {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.socket.set_read_timeout(Some(time_left(self.deadline)?))?;
        self.socket.read(bytes).map_err(timed_out)
    }
}

impl Write for DeadlineSocket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.socket.set_write_timeout(Some(time_left(self.deadline)?))?;
        self.socket.write(bytes).map_err(timed_out)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_body_is_given_only_once_it_is_whole() {
        for rest in ["Content-Length: 5\r\n\r\nhello", "Transfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n3\r\nllo\r\n0\r\n"]
        {
            let answer = format!("HTTP/1.1 200 OK\r\n{rest}").into_bytes();
            assert_eq!(body(&answer, false).unwrap().unwrap(), b"hello");
            assert!((0..answer.len()).all(|cut| body(&answer[..cut], true).unwrap().is_none()));
        }
        assert!(body(b"HTTP/1.1 302 Found\r\n\r\n", true).unwrap_err().to_string().contains("302"));
    }
}
