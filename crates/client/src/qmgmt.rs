//! The client's side of the queue management protocol (`QMGMT_WRITE_CMD`): submitting a cluster, and editing a job.
//!
//! A connection is one transaction, which the schedd takes whole at the commit or not at all.

use eyrie_classad::{Ad, Expr};
use eyrie_daemon::DialError;
use eyrie_job::{JobId, JobStatus, QueueCall, attr};
use eyrie_submit::{SubmittedJob, excerpt};
use eyrie_wire::{Command, Message, OutgoingMessage, Stream, WireError};

use crate::schedd::ScheddClient;

/// The flags of a `SetAttribute` that the schedd answers.
const NO_FLAGS: u8 = 0;
/// The flag of a `SetAttribute` that the schedd does not answer. A failure is then reported by the commit.
const NO_ACK: u8 = 2;
/// The process number that stands for a cluster's own ad.
const CLUSTER_AD: i64 = -1;

/// The most jobs in one round trip. Their answers must fit the socket's buffer, since they are read only afterwards.
const BATCH_JOBS: u32 = 500;
const BATCH_BYTES: usize = 256 << 10;

/// Why a [`SubmitTransaction`] failed.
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

/// Why [`ScheddClient::submit`] failed.
#[derive(Debug, thiserror::Error)]
pub enum SubmitJobsError<E> {
    /// The next job could not be made.
    #[error("{0}")]
    Job(E),
    #[error("cannot submit to {schedd}: {cause}")]
    Queue { schedd: String, cause: QueueError },
}

/// Why [`ScheddClient::edit`] failed.
#[derive(Debug, thiserror::Error)]
pub enum EditError {
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error("lost the schedd, and the job was not changed: {0}")]
    Lost(WireError),
    #[error("lost the schedd while it stored the change; look in the queue: {0}")]
    InDoubt(WireError),
    #[error("the schedd refused, and the job was not changed: {0}")]
    Refused(String),
}

impl ScheddClient {
    /// Submits one cluster. `next_job` is given the cluster's number, and is called until it has no more jobs.
    pub async fn submit<E>(
        &self,
        mut next_job: impl FnMut(u32) -> Result<Option<SubmittedJob>, E>,
    ) -> Result<SubmitReceipt, SubmitJobsError<E>> {
        let failed = |cause| SubmitJobsError::Queue { schedd: self.name.clone(), cause };
        let mut transaction = SubmitTransaction::begin(self).await.map_err(failed)?;
        while let Some(job) = next_job(transaction.cluster()).map_err(SubmitJobsError::Job)? {
            transaction.add(&job).await.map_err(failed)?;
        }
        transaction.commit().await.map_err(failed)
    }

    /// Sets one attribute of a job, as `condor_qedit` does.
    pub async fn edit(&self, job: JobId, attribute: &str, value: &Expr) -> Result<(), EditError> {
        let mut stream = self.connect(Command::QMGMT_WRITE_CMD).await?;
        let mut set = new_call(&stream, QueueCall::SetAttributeWithFlags);
        set.int(job.cluster.into())
            .int(job.proc.into())
            .string(&value.to_string())
            .string(attribute)
            .bytes(&[NO_FLAGS]);
        let reply = exchange(&mut stream, set).await.map_err(EditError::Lost)?;
        if let Some(reason) = reply.refusal() {
            return Err(EditError::Refused(reason));
        }
        match commit(stream).await.map_err(EditError::InDoubt)?.refusal() {
            Some(reason) => Err(EditError::Refused(reason)),
            None => Ok(()),
        }
    }
}

/// One new cluster on its way to a schedd. Dropping the transaction abandons the cluster.
pub struct SubmitTransaction<'a> {
    schedd: &'a ScheddClient,
    stream: Stream,
    cluster: u32,
    added: u32,
    /// How many of the added jobs the schedd has answered for.
    confirmed: u32,
    /// The calls that are not sent yet, and their size.
    calls: Vec<OutgoingMessage>,
    bytes: usize,
}

/// What a schedd has accepted.
#[derive(Debug)]
pub struct SubmitReceipt {
    pub cluster: u32,
    /// How many jobs there are. They are numbered from 0.
    pub jobs: u32,
    pub warning: Option<String>,
}

impl<'a> SubmitTransaction<'a> {
    /// Connects, and has the schedd number a new cluster.
    pub async fn begin(schedd: &'a ScheddClient) -> Result<Self, QueueError> {
        let mut stream = schedd.connect(Command::QMGMT_WRITE_CMD).await?;
        stream.send(&mut new_call(&stream, QueueCall::NewCluster)).await?;
        let cluster = read_new_id(stream.receive().await?)?;
        Ok(Self { schedd, stream, cluster, added: 0, confirmed: 0, calls: Vec::new(), bytes: 0 })
    }

    pub fn cluster(&self) -> u32 {
        self.cluster
    }

    /// Only the first job's cluster ad is sent. `ClusterId` and `ProcId` are set here, whatever the ads say.
    pub async fn add(&mut self, job: &SubmittedJob) -> Result<(), QueueError> {
        // A schedd numbers jobs in order, so there is no need to wait for its answer.
        let proc = i64::from(self.added);
        let mut call = new_call(&self.stream, QueueCall::NewProc);
        call.int(self.cluster.into());
        self.calls.push(call);
        if self.added == 0 {
            self.set(CLUSTER_AD, attr::CLUSTER_ID, &self.cluster.to_string());
            self.set_all(CLUSTER_AD, &job.cluster);
        }
        let status = job
            .own
            .int(attr::JOB_STATUS)
            .or_else(|| job.cluster.int(attr::JOB_STATUS))
            .unwrap_or(JobStatus::Idle.number());
        self.set(proc, attr::PROC_ID, &proc.to_string());
        self.set(proc, attr::JOB_STATUS, &status.to_string());
        self.set_all(proc, &job.own);
        self.added += 1;
        if self.added - self.confirmed == BATCH_JOBS || self.bytes > BATCH_BYTES { self.flush().await } else { Ok(()) }
    }

    pub async fn commit(mut self) -> Result<SubmitReceipt, QueueError> {
        self.flush().await?;
        let reply = commit(self.stream).await.map_err(|cause| QueueError::InDoubt(self.cluster, cause))?;
        if let Some(reason) = reply.refusal() {
            return Err(QueueError::Refused(reason));
        }
        // The jobs are in the queue now. If this fails, they only start later.
        let _ = self.schedd.connect(Command::RESCHEDULE).await;
        let warning = reply.details.string("WarningReason").filter(|text| !text.is_empty()).map(|text| excerpt(&text));
        Ok(SubmitReceipt { cluster: self.cluster, jobs: self.added, warning })
    }

    fn set_all(&mut self, proc: i64, ad: &Ad) {
        for attribute in ad.iter() {
            if ![attr::CLUSTER_ID, attr::PROC_ID, attr::JOB_STATUS].iter().any(|name| attribute.name().is(name)) {
                self.set(proc, attribute.name().as_str(), attribute.text());
            }
        }
    }

    fn set(&mut self, proc: i64, name: &str, value: &str) {
        let mut call = new_call(&self.stream, QueueCall::SetAttributeWithFlags);
        call.int(self.cluster.into()).int(proc).string(value).string(name).bytes(&[NO_ACK]);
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
            let number = read_new_id(self.stream.receive().await?);
            self.confirmed += 1;
            match number {
                Ok(number) if number == self.confirmed - 1 => {}
                Ok(_) => return Err(WireError::Malformed("a job number out of order").into()),
                Err(refusal) => {
                    // The refusal is what the user needs to hear, whatever becomes of the connection.
                    let _ = self.abort().await;
                    return Err(refusal);
                }
            }
        }
        Ok(sent?)
    }

    /// The attributes of a refused job have failed too. Unless told to forget that, 23.9 fails the next user's commit.
    async fn abort(&mut self) -> Result<(), WireError> {
        self.stream.send(&mut new_call(&self.stream, QueueCall::AbortTransaction)).await?;
        for _ in self.confirmed..=self.added {
            self.stream.receive().await?;
        }
        Ok(())
    }
}

fn new_call(stream: &Stream, call: QueueCall) -> OutgoingMessage {
    let mut message = stream.message();
    message.int(call.number());
    message
}

async fn exchange(stream: &mut Stream, mut call: OutgoingMessage) -> Result<CallReply, WireError> {
    stream.send(&mut call).await?;
    CallReply::read(stream.receive().await?)
}

async fn commit(mut stream: Stream) -> Result<CallReply, WireError> {
    let call = new_call(&stream, QueueCall::CommitTransactionNoFlags);
    let reply = exchange(&mut stream, call).await?;
    if reply.result >= 0 {
        // The change is saved, so a failure to say goodbye loses nothing.
        let _ = stream.send(&mut new_call(&stream, QueueCall::CloseSocket)).await;
    }
    Ok(reply)
}

/// Reads the reply to `NewCluster` or `NewProc`.
fn read_new_id(message: Message) -> Result<u32, QueueError> {
    let reply = CallReply::read(message)?;
    u32::try_from(reply.result).map_err(|_| {
        QueueError::Refused(match (reply.result, reply.stated_reason()) {
            (-2, _) => "its queue is full (MAX_JOBS_SUBMITTED); try again later".into(),
            (-3, _) => "you would have more jobs than MAX_JOBS_PER_OWNER; wait for some to finish".into(),
            (-4, _) => "there are more jobs than MAX_JOBS_PER_SUBMISSION; submit them in parts".into(),
            (_, Some(reason)) => reason,
            (-7..=-5, None) => "you are not enabled as one of its users; ask its administrator".into(),
            (_, None) => reply.errno_reason(),
        })
    })
}

/// The schedd's reply to one call.
struct CallReply {
    /// It is negative if the call failed.
    result: i64,
    errno: i64,
    details: Ad,
}

impl CallReply {
    fn read(mut message: Message) -> Result<Self, WireError> {
        let result = message.int()?;
        let errno = if result < 0 { message.int()? } else { 0 };
        Ok(Self { result, errno, details: if message.is_finished() { Ad::default() } else { message.ad()? } })
    }

    /// Why the call failed, if it did.
    fn refusal(&self) -> Option<String> {
        (self.result < 0).then(|| self.stated_reason().unwrap_or_else(|| self.errno_reason()))
    }

    fn stated_reason(&self) -> Option<String> {
        self.details.string("ErrorReason").filter(|text| !text.is_empty()).map(|text| excerpt(text.trim()))
    }

    fn errno_reason(&self) -> String {
        format!("{}; its log may say more", std::io::Error::from_raw_os_error(self.errno as i32))
    }
}
