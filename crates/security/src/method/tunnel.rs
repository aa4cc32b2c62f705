//! TLS whose records travel in frames of a status and a blob. The two ends take strict turns.

use std::collections::VecDeque;
use std::io::{self, Read, Write};

use eyrie_host::HostLocal;
use eyrie_meter::CpuActivity;
use eyrie_wire::{Stream, WireError};
use openssl::ssl::{self, ErrorCode, Ssl, SslRef, SslStream};
use openssl::x509::X509VerifyResult;
use tokio::sync::Semaphore;

const READY: i64 = 0;
const WANTS_MORE: i64 = 2;
const QUITTING: i64 = 3;
const FINISHED: i64 = 4;
const BROKEN: i64 = -1;
const MAX_TURNS: usize = 8;
const MAX_FRAME: usize = 256 << 10;

/// Signing takes a millisecond, so it runs off the I/O threads and leaves them a core.
static SIGNERS: HostLocal<Semaphore> = HostLocal::new(|| Semaphore::new(eyrie_host::process::cores().max(2) - 1));

pub(super) struct Tunnel<'a> {
    stream: &'a mut Stream,
    tls: SslStream<Records>,
}

pub(super) enum Failure {
    /// Both ends know, and the next method can follow.
    Refused(String),
    Wire(WireError),
}

#[derive(Default)]
struct Records {
    received: VecDeque<u8>,
    to_send: Vec<u8>,
}

impl<'a> Tunnel<'a> {
    pub(super) async fn accept(stream: &'a mut Stream, ssl: Result<Ssl, String>) -> Result<Self, Failure> {
        stream.send(stream.message().int(if ssl.is_ok() { READY } else { BROKEN })).await?;
        let theirs = stream.receive().await?.int()?;
        let mut ssl = ssl.map_err(Failure::Refused)?;
        if theirs != READY {
            return Err(Failure::Refused("the client lacks its certificate, key, CA or token".into()));
        }
        ssl.set_accept_state();
        let mut tunnel = Self { stream, tls: SslStream::new(ssl, Records::default())? };
        let theirs = tunnel.hear().await?;
        tunnel.shake(theirs).await
    }

    pub(super) async fn connect(stream: &'a mut Stream, ssl: Result<Ssl, String>) -> Result<Self, Failure> {
        let theirs = stream.receive().await?.int()?;
        stream.send(stream.message().int(if ssl.is_ok() { READY } else { BROKEN })).await?;
        let mut ssl = ssl.map_err(Failure::Refused)?;
        if theirs != READY {
            return Err(Failure::Refused("the server cannot load its certificate".into()));
        }
        ssl.set_connect_state();
        Self { stream, tls: SslStream::new(ssl, Records::default())? }.shake(WANTS_MORE).await
    }

    pub(super) fn ssl(&self) -> &SslRef {
        self.tls.ssl()
    }

    /// Takes a turn: sends `bytes` if all is well, and otherwise quits.
    pub(super) async fn answer<T>(&mut self, verdict: Result<T, String>, bytes: &[u8]) -> Result<T, Failure> {
        if verdict.is_ok() {
            self.tls.write_all(bytes).map_err(WireError::from)?;
        }
        self.say(if verdict.is_ok() { FINISHED } else { QUITTING }).await?;
        verdict.map_err(Failure::Refused)
    }

    /// What the other end sends in its turn.
    pub(super) async fn listen(&mut self) -> Result<Vec<u8>, Failure> {
        if self.hear().await? != FINISHED {
            return Err(WireError::Malformed("an SSL status that is out of turn").into());
        }
        let mut bytes = Vec::new();
        match self.tls.read_to_end(&mut bytes) {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(WireError::from(error).into()),
            _ => Ok(bytes),
        }
    }

    /// It is our turn. Ends once both have said that they have finished.
    async fn shake(mut self, mut theirs: i64) -> Result<Self, Failure> {
        for _ in 0..MAX_TURNS {
            let turn = SIGNERS.acquire().await;
            let mut tls = self.tls;
            let stepping =
                eyrie_host::spawn_blocking(move || (CpuActivity::Handshakes.count(|| tls.do_handshake()), tls, turn));
            let step;
            (step, self.tls, _) = stepping.await.map_err(|error| WireError::from(io::Error::other(error)))?;
            let ours = match step {
                Ok(()) => FINISHED,
                Err(error) if error.code() == ErrorCode::WANT_READ => WANTS_MORE,
                Err(error) => {
                    self.say(QUITTING).await?;
                    return Err(Failure::Refused(self.explain(&error)));
                }
            };
            self.say(ours).await?;
            if (ours, theirs) != (FINISHED, FINISHED) {
                theirs = self.hear().await?;
            }
            if (ours, theirs) == (FINISHED, FINISHED) {
                return Ok(self);
            }
        }
        Err(WireError::Malformed("a TLS handshake that does not end").into())
    }

    async fn say(&mut self, status: i64) -> Result<(), WireError> {
        let records = std::mem::take(&mut self.tls.get_mut().to_send);
        self.stream.send(self.stream.message().int(status).blob(&records)).await
    }

    async fn hear(&mut self) -> Result<i64, Failure> {
        let mut frame = self.stream.receive().await?;
        let status = frame.int()?;
        let records = frame.blob()?;
        let received = &mut self.tls.get_mut().received;
        if received.len() + records.len() > MAX_FRAME {
            return Err(WireError::TooLong(MAX_FRAME).into());
        }
        received.extend(records);
        match status {
            QUITTING | BROKEN => Err(Failure::Refused(match self.ssl().is_server() {
                true => "the client does not trust this host's certificate, or knows the host by another name".into(),
                false => "the server refused our certificate, or wants one; its log says why".into(),
            })),
            _ => Ok(status),
        }
    }

    fn explain(&self, error: &ssl::Error) -> String {
        let (them, us) = if self.ssl().is_server() { ("client", "SERVER") } else { ("server", "CLIENT") };
        match self.ssl().verify_result() {
            X509VerifyResult::OK => {
                let reason = error.ssl_error().and_then(|stack| stack.errors().first()?.reason());
                format!("TLS failed: {}", reason.unwrap_or("no reason given"))
            }
            why => format!("the {them}'s certificate is refused: {why}; check it, and the AUTH_SSL_{us}_CA* knobs"),
        }
    }
}

impl Read for Records {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        if self.received.is_empty() { Err(io::ErrorKind::WouldBlock.into()) } else { self.received.read(bytes) }
    }
}

impl Write for Records {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.to_send.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl<E: Into<WireError>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Wire(error.into())
    }
}
