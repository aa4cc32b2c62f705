//! TLS inside HTCondor's own messages: its records travel in frames of a status and a blob. The two ends take strict
//! turns.

use std::collections::VecDeque;
use std::io::{self, Read, Write};

use eyrie_host::HostLocal;
use eyrie_meter::CpuActivity;
use eyrie_wire::{Stream, WireError};
use openssl::ssl::{self, ErrorCode, Ssl, SslRef, SslStream};
use openssl::x509::X509VerifyResult;
use tokio::sync::Semaphore;

use crate::authenticate::ssl_error::SslMethodError;

/// This and the next four are the statuses that a frame can carry.
const READY: i64 = 0;
const WANTS_MORE: i64 = 2;
const QUITTING: i64 = 3;
const FINISHED: i64 = 4;
const BROKEN: i64 = -1;
const MAX_TURNS: usize = 8;
const MAX_FRAME: usize = 256 << 10;

/// Signing takes a millisecond, so it runs off the I/O threads and leaves them a core.
static SIGNERS: HostLocal<Semaphore> = HostLocal::new(|| Semaphore::new(eyrie_host::process::cores().max(2) - 1));

pub(super) struct TlsChannel<'a> {
    stream: &'a mut Stream,
    tls: SslStream<TlsRecords>,
}

pub(super) enum TlsChannelError {
    /// Both ends know of the failure, and the next method can follow.
    Refused(SslMethodError),
    Wire(WireError),
}

/// The buffers that OpenSSL reads and writes in place of a socket.
#[derive(Default)]
struct TlsRecords {
    received: VecDeque<u8>,
    to_send: Vec<u8>,
}

impl<'a> TlsChannel<'a> {
    /// Shakes hands as the server. If `ssl` is an error, the client is told so that both can move on.
    pub(super) async fn accept(
        stream: &'a mut Stream,
        ssl: Result<Ssl, SslMethodError>,
    ) -> Result<Self, TlsChannelError> {
        stream.send(stream.message().int(if ssl.is_ok() { READY } else { BROKEN })).await?;
        let theirs = stream.receive().await?.int()?;
        let mut ssl = ssl.map_err(TlsChannelError::Refused)?;
        if theirs != READY {
            return Err(TlsChannelError::Refused(SslMethodError::ClientNotReady));
        }
        ssl.set_accept_state();
        let mut channel = Self { stream, tls: SslStream::new(ssl, TlsRecords::default())? };
        let theirs = channel.receive_frame().await?;
        channel.handshake(theirs).await
    }

    /// Shakes hands as the client. If `ssl` is an error, the server is told so that both can move on.
    pub(super) async fn connect(
        stream: &'a mut Stream,
        ssl: Result<Ssl, SslMethodError>,
    ) -> Result<Self, TlsChannelError> {
        let theirs = stream.receive().await?.int()?;
        stream.send(stream.message().int(if ssl.is_ok() { READY } else { BROKEN })).await?;
        let mut ssl = ssl.map_err(TlsChannelError::Refused)?;
        if theirs != READY {
            return Err(TlsChannelError::Refused(SslMethodError::ServerNotReady));
        }
        ssl.set_connect_state();
        Self { stream, tls: SslStream::new(ssl, TlsRecords::default())? }.handshake(WANTS_MORE).await
    }

    pub(super) fn ssl(&self) -> &SslRef {
        self.tls.ssl()
    }

    /// Takes a turn: sends `bytes` if all is well, and otherwise quits.
    pub(super) async fn send_turn<T>(
        &mut self,
        verdict: Result<T, SslMethodError>,
        bytes: &[u8],
    ) -> Result<T, TlsChannelError> {
        if verdict.is_ok() {
            self.tls.write_all(bytes).map_err(WireError::from)?;
        }
        self.send_frame(if verdict.is_ok() { FINISHED } else { QUITTING }).await?;
        verdict.map_err(TlsChannelError::Refused)
    }

    /// What the other end sends in its turn.
    pub(super) async fn receive_turn(&mut self) -> Result<Vec<u8>, TlsChannelError> {
        if self.receive_frame().await? != FINISHED {
            return Err(WireError::Malformed("an SSL status that is out of turn").into());
        }
        let mut bytes = Vec::new();
        match self.tls.read_to_end(&mut bytes) {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(WireError::from(error).into()),
            _ => Ok(bytes),
        }
    }

    /// Runs the TLS handshake, starting with our turn, until both ends have said that they have finished.
    async fn handshake(mut self, mut theirs: i64) -> Result<Self, TlsChannelError> {
        for _ in 0..MAX_TURNS {
            let permit = SIGNERS.acquire().await;
            let mut tls = self.tls;
            let stepping =
                eyrie_host::spawn_blocking(move || (CpuActivity::Handshakes.count(|| tls.do_handshake()), tls, permit));
            let (step, tls, _) = stepping.await.map_err(|error| WireError::from(io::Error::other(error)))?;
            self.tls = tls;
            let ours = match step {
                Ok(()) => FINISHED,
                Err(error) if error.code() == ErrorCode::WANT_READ => WANTS_MORE,
                Err(error) => {
                    self.send_frame(QUITTING).await?;
                    return Err(TlsChannelError::Refused(self.explain(&error)));
                }
            };
            self.send_frame(ours).await?;
            if (ours, theirs) != (FINISHED, FINISHED) {
                theirs = self.receive_frame().await?;
            }
            if (ours, theirs) == (FINISHED, FINISHED) {
                return Ok(self);
            }
        }
        Err(WireError::Malformed("a TLS handshake that does not end").into())
    }

    async fn send_frame(&mut self, status: i64) -> Result<(), WireError> {
        let records = std::mem::take(&mut self.tls.get_mut().to_send);
        self.stream.send(self.stream.message().int(status).blob(&records)).await
    }

    /// Hands the frame's records to OpenSSL, and gives the frame's status.
    async fn receive_frame(&mut self) -> Result<i64, TlsChannelError> {
        let mut frame = self.stream.receive().await?;
        let status = frame.int()?;
        let records = frame.blob()?;
        let received = &mut self.tls.get_mut().received;
        if received.len() + records.len() > MAX_FRAME {
            return Err(WireError::TooLong(MAX_FRAME).into());
        }
        received.extend(records);
        match status {
            QUITTING | BROKEN => Err(TlsChannelError::Refused(if self.ssl().is_server() {
                SslMethodError::ClientQuit
            } else {
                SslMethodError::ServerQuit
            })),
            _ => Ok(status),
        }
    }

    fn explain(&self, error: &ssl::Error) -> SslMethodError {
        match self.ssl().verify_result() {
            X509VerifyResult::OK => {
                let reason = error.ssl_error().and_then(|stack| stack.errors().first()?.reason());
                SslMethodError::Handshake(reason.unwrap_or("no reason given"))
            }
            why if self.ssl().is_server() => SslMethodError::ClientUnverified(why),
            why => SslMethodError::ServerUnverified(why),
        }
    }
}

impl Read for TlsRecords {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        if self.received.is_empty() { Err(io::ErrorKind::WouldBlock.into()) } else { self.received.read(bytes) }
    }
}

impl Write for TlsRecords {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.to_send.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl<E: Into<WireError>> From<E> for TlsChannelError {
    fn from(error: E) -> Self {
        Self::Wire(error.into())
    }
}
