//! What the replies that list jobs have in common.

use eyrie_classad::{Ad, AdBuilder, Attribute, Secrets};
use eyrie_daemon::{AfterCommand, CommandError};
use eyrie_host::now;
use eyrie_job::attr;
use eyrie_store::Projection;
use eyrie_wire::{OutgoingMessage, Stream};

use crate::scan::ScannedJob;

/// Adds a job to a reply, with the attributes that are worked out when they are asked for.
pub(super) fn put_job(message: &mut OutgoingMessage, job: &ScannedJob, projection: &Projection) {
    let mut computed = Ad::builder();
    if let Some(autocluster) = job.autocluster {
        computed.set("AutoClusterId", autocluster);
    }
    let computed = computed.set("ServerTime", now()).build();
    let is_stored = |attribute: &Attribute| computed.get(attribute.name()).is_none();
    let stored = projection.of(&job.ad).into_iter().filter(is_stored);
    message.attributes(stored.chain(computed.iter()), &Secrets::default());
}

/// The ad that ends a listing. Tools know it by its `Owner`, since no job has a number there.
pub(super) fn final_ad() -> AdBuilder {
    let mut ad = Ad::builder();
    ad.set(attr::OWNER, 0);
    ad
}

/// Ends a listing with an error, which the tool shows to its user.
pub(super) async fn refuse(stream: &mut Stream, why: &str) -> Result<AfterCommand, CommandError> {
    stream.send(stream.message().ad(&final_ad().set("ErrorCode", 1).set("ErrorString", why).build())).await?;
    Ok(AfterCommand::Close)
}
