//! The answers to calls. On the wire most begin with a number, and after a negative one comes an errno.

use eyrie_classad::Ad;
use eyrie_store::Projection;
use eyrie_wire::{OutgoingMessage, Stream, WireError};

use super::refusal::QmgmtRefusal;
use crate::commands::job_listing::put_job;
use crate::scan::ScannedJob;

const SUCCESS: i64 = 0;
const FAILURE: i64 = -1;

pub(super) enum QmgmtReply {
    /// For a call whose tool waits for no answer.
    Nothing,
    Number(Result<i64, QmgmtRefusal>),
    Capabilities(Ad),
    NewCluster(Result<u32, QmgmtRefusal>),
    NewProc(Result<u32, QmgmtRefusal>),
    /// With a warning for the user, if there is one.
    Committed(Result<Option<String>, QmgmtRefusal>),
    ItemsReceived(usize),
    Attribute(Result<AttributeValue, QmgmtRefusal>),
    Job(Option<Ad>),
    Jobs(Vec<ScannedJob>, Projection),
}

pub(super) enum AttributeValue {
    Integer(i64),
    Real(f64),
    /// A string's contents, or an expression's text.
    Text(String),
}

impl QmgmtReply {
    pub(super) fn done(outcome: Result<(), QmgmtRefusal>) -> Self {
        Self::Number(outcome.map(|()| SUCCESS))
    }

    pub(super) async fn send(self, stream: &mut Stream) -> Result<(), WireError> {
        if matches!(self, Self::Nothing) {
            return Ok(());
        }
        let mut message = stream.message();
        if let Self::Jobs(jobs, projection) = &self {
            for job in jobs {
                put_job(message.int(SUCCESS), job, projection);
                stream.send_part(&mut message).await?;
            }
        }
        self.put_end(&mut message);
        stream.send(&mut message).await
    }

    /// The whole answer, but for a list of jobs, of which this is what follows the last.
    fn put_end<'a>(&self, message: &'a mut OutgoingMessage) -> &'a mut OutgoingMessage {
        match self {
            Self::Nothing => message,
            Self::Number(Ok(number)) => message.int(*number),
            Self::Capabilities(ad) => message.ad(ad),
            Self::NewCluster(Ok(id)) | Self::NewProc(Ok(id)) => message.int((*id).into()),
            // By this number `condor_submit` tells which limit was reached.
            Self::NewProc(Err(refusal @ QmgmtRefusal::Limit(limit))) => {
                message.int(limit.code()).int(refusal.errno() as i64)
            }
            Self::Committed(Ok(warning)) => message.int(SUCCESS).ad(&warning_ad(warning.as_deref())),
            Self::ItemsReceived(count) => message.string("items").int(*count as i64).int(SUCCESS),
            Self::Attribute(Ok(AttributeValue::Integer(number))) => message.int(SUCCESS).int(*number),
            Self::Attribute(Ok(AttributeValue::Real(number))) => message.int(SUCCESS).real(*number),
            Self::Attribute(Ok(AttributeValue::Text(text))) => message.int(SUCCESS).string(text),
            Self::Job(Some(job)) => message.int(SUCCESS).ad(job),
            Self::Job(None) | Self::Jobs(..) => put_refusal(message, &QmgmtRefusal::NoSuchJob),
            Self::Number(Err(refusal)) | Self::NewProc(Err(refusal)) | Self::Attribute(Err(refusal)) => {
                put_refusal(message, refusal)
            }
            Self::NewCluster(Err(refusal)) | Self::Committed(Err(refusal)) => {
                put_refusal(message, refusal).ad(&error_ad(refusal))
            }
        }
    }
}

fn put_refusal<'a>(message: &'a mut OutgoingMessage, refusal: &QmgmtRefusal) -> &'a mut OutgoingMessage {
    message.int(FAILURE).int(refusal.errno() as i64)
}

fn error_ad(refusal: &QmgmtRefusal) -> Ad {
    Ad::builder().set("ErrorCode", refusal.errno() as i64).set("ErrorReason", refusal.to_string()).build()
}

fn warning_ad(warning: Option<&str>) -> Ad {
    let mut ad = Ad::builder();
    if let Some(warning) = warning {
        ad.set("WarningReason", warning);
    }
    ad.build()
}
