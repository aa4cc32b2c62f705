//! The client's side of `QMGMT_WRITE_CMD`: one new cluster, which the schedd takes whole or not at all.

use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_daemon::{DaemonClient, DialError};
use eyrie_job::attr;
use eyrie_wire::{Address, Command, Message, OutgoingMessage, Stream, WireError};

use crate::SubmittedJob;
use crate::error::excerpt;
use crate::job::IDLE;

const NEW_CLUSTER: i64 = 10002;
const NEW_PROC: i64 = 10003;
const COMMIT: i64 = 10007;
const ABORT: i64 = 10024;
const SET_ATTRIBUTE: i64 = 10027;
const CLOSE: i64 = 10028;
/// A failure is then reported by the commit.
const NO_ANSWER: u8 = 2;
const CLUSTER_AD: i64 = -1;

/// Jobs in one round trip. Their answers must fit the socket's buffer, since they are read only afterwards.
const BATCH_JOBS: u32 = 500;
const BATCH_BYTES: usize = 256 << 10;
/// A stock schedd does all the work of a large cluster at the commit.
const PATIENCE: Duration = Duration::from_secs(300);

#[derive(Debug, thiserror::Error)]
pub enum QueueError {
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error("lost the schedd, and no job was submitted: {0}")]
    Lost(WireError),
    #[error("lost the schedd while it stored cluster {0}; look in the queue before you submit again: {1}")]
    InDoubt(u32, WireError),
    #[error("the schedd refused, and no job was submitted: {0}")]
    Refused(String),
}

impl From<WireError> for QueueError {
    fn from(error: WireError) -> Self {
        Self::Lost(error)
    }
}

/// Dropping it abandons the cluster.
pub struct SubmitTransaction<'a> {
    client: &'a DaemonClient,
    schedd: &'a Address,
    stream: Stream,
    cluster: u32,
    added: u32,
    /// Jobs for which the schedd has answered.
    confirmed: u32,
    calls: Vec<OutgoingMessage>,
    bytes: usize,
}

#[derive(Debug)]
pub struct SubmitReceipt {
    pub cluster: u32,
    /// They are numbered from 0.
    pub jobs: u32,
    pub warning: Option<String>,
}

impl<'a> SubmitTransaction<'a> {
    pub async fn begin(client: &'a DaemonClient, schedd: &'a Address) -> Result<Self, QueueError> {
        let mut stream = client.dial(schedd, Command::QMGMT_WRITE_CMD, None).await?;
        stream.set_timeout(PATIENCE);
        stream.send(stream.message().int(NEW_CLUSTER)).await?;
        let cluster = new_number(stream.receive().await?)?;
        Ok(Self { client, schedd, stream, cluster, added: 0, confirmed: 0, calls: Vec::new(), bytes: 0 })
    }

    pub fn cluster(&self) -> u32 {
        self.cluster
    }

    /// Only the first job's cluster ad is sent. `ClusterId` and `ProcId` are set here, whatever the ads say.
    pub async fn add(&mut self, job: &SubmittedJob) -> Result<(), QueueError> {
        // A schedd numbers jobs in order, so there is no need to wait for its answer.
        let process = i64::from(self.added);
        let mut call = self.stream.message();
        call.int(NEW_PROC).int(self.cluster.into());
        self.calls.push(call);
        if self.added == 0 {
            self.set(CLUSTER_AD, attr::CLUSTER_ID, &self.cluster.to_string());
            self.set_all(CLUSTER_AD, &job.cluster);
        }
        let status = job.own.int(attr::JOB_STATUS).or_else(|| job.cluster.int(attr::JOB_STATUS)).unwrap_or(IDLE);
        self.set(process, attr::PROC_ID, &process.to_string());
        self.set(process, attr::JOB_STATUS, &status.to_string());
        self.set_all(process, &job.own);
        self.added += 1;
        if self.added - self.confirmed == BATCH_JOBS || self.bytes > BATCH_BYTES { self.flush().await } else { Ok(()) }
    }

    pub async fn commit(mut self) -> Result<SubmitReceipt, QueueError> {
        self.flush().await?;
        let stream = &mut self.stream;
        let answer = async {
            stream.send(stream.message().int(COMMIT)).await?;
            Answer::read(stream.receive().await?)
        };
        let Answer { result, errno, details } = answer.await.map_err(|why| QueueError::InDoubt(self.cluster, why))?;
        if result < 0 {
            return Err(QueueError::Refused(reason(&details).unwrap_or_else(|| os_error(errno))));
        }
        // The jobs are in the queue now. Without these two messages they would only start later.
        let _ = stream.send(stream.message().int(CLOSE)).await;
        drop(self.stream);
        let _ = self.client.dial(self.schedd, Command::RESCHEDULE, None).await;
        let warning = details.string("WarningReason").filter(|text| !text.is_empty()).map(|text| excerpt(&text));
        Ok(SubmitReceipt { cluster: self.cluster, jobs: self.added, warning })
    }

    fn set_all(&mut self, process: i64, ad: &Ad) {
        for attribute in ad.iter() {
            if ![attr::CLUSTER_ID, attr::PROC_ID, attr::JOB_STATUS].iter().any(|name| attribute.name().is(name)) {
                self.set(process, attribute.name().as_str(), attribute.text());
            }
        }
    }

    fn set(&mut self, process: i64, name: &str, value: &str) {
        let mut call = self.stream.message();
        call.int(SET_ATTRIBUTE).int(self.cluster.into()).int(process).string(value).string(name).bytes(&[NO_ANSWER]);
        self.bytes += call.pending();
        self.calls.push(call);
    }

    async fn flush(&mut self) -> Result<(), QueueError> {
        let sent = self.stream.send_all(&mut std::mem::take(&mut self.calls)).await;
        self.bytes = 0;
        if let Err(error @ WireError::TimedOut(_)) = sent {
            return Err(error.into());
        }
        // A schedd that hung up may have said why.
        while self.confirmed < self.added {
            let number = new_number(self.stream.receive().await?);
            self.confirmed += 1;
            match number {
                Ok(number) if number == self.confirmed - 1 => {}
                Ok(_) => return Err(WireError::Malformed("a job number out of order").into()),
                Err(refusal) => {
                    let _ = self.abort().await;
                    return Err(refusal);
                }
            }
        }
        Ok(sent?)
    }

    /// The attributes of a refused job have failed too. Unless told to forget that, 23.9 fails the next user's commit.
    async fn abort(&mut self) -> Result<(), WireError> {
        self.stream.send(self.stream.message().int(ABORT)).await?;
        for _ in self.confirmed..=self.added {
            self.stream.receive().await?;
        }
        Ok(())
    }
}

struct Answer {
    result: i64,
    errno: i64,
    details: Ad,
}

impl Answer {
    fn read(mut message: Message) -> Result<Self, WireError> {
        let result = message.int()?;
        let errno = if result < 0 { message.int()? } else { 0 };
        Ok(Self { result, errno, details: if message.is_finished() { Ad::default() } else { message.ad()? } })
    }
}

/// Of a cluster or a job.
fn new_number(message: Message) -> Result<u32, QueueError> {
    let Answer { result, errno, details } = Answer::read(message)?;
    u32::try_from(result).map_err(|_| {
        QueueError::Refused(match (result, reason(&details)) {
            (-2, _) => "its queue is full (MAX_JOBS_SUBMITTED); try again later".into(),
            (-3, _) => "you would have more jobs than MAX_JOBS_PER_OWNER; wait for some to finish".into(),
            (-4, _) => "there are more jobs than MAX_JOBS_PER_SUBMISSION; submit them in parts".into(),
            (_, Some(reason)) => reason,
            (-7..=-5, None) => "you are not enabled as one of its users; ask its administrator".into(),
            (_, None) => os_error(errno),
        })
    })
}

fn reason(details: &Ad) -> Option<String> {
    details.string("ErrorReason").filter(|text| !text.is_empty()).map(|text| excerpt(text.trim()))
}

fn os_error(errno: i64) -> String {
    format!("{}; its log may say more", std::io::Error::from_raw_os_error(errno as i32))
}
