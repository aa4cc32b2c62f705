//! A running job as stock's shadow sees it, which is not quite as the queue has it.

use eyrie_classad::{Ad, AdBuilder};
use eyrie_job::attr;

use super::RUN_PREFIX;

/// Before the name of an attribute: its value once `$$()` is filled in.
pub(crate) const EXPANDED_PREFIX: &str = "MATCH_EXP_";
pub(crate) const NEGOTIATOR_PREFIX: &str = "NegotiatorMatchExpr";
const MEASURED_SIZES: [(&str, &str); 4] = [
    (attr::IMAGE_SIZE, "ImageSize_RAW"),
    ("ResidentSetSize", "ResidentSetSize_RAW"),
    ("ProportionalSetSizeKb", "ProportionalSetSizeKb_RAW"),
    (attr::DISK_USAGE, "DiskUsage_RAW"),
];

/// The job as it was matched: `$$()` is filled in, and each `Request<Resource>` is the amount that it came to then.
pub(crate) fn as_matched(job: &Ad) -> AdBuilder {
    let mut ad = job.edit();
    for attribute in job.iter() {
        let stored_as = attribute.name().as_str();
        if let Some(name) = stored_as.strip_prefix(EXPANDED_PREFIX) {
            // A user can write these too, so they stand only for what had something to expand, which an owner's name
            // never has.
            if name.starts_with(NEGOTIATOR_PREFIX) || job.attribute(name).is_some_and(|it| it.text().contains("$$(")) {
                ad.copy(name, attribute);
            }
        } else if let Some(name) = stored_as.strip_prefix(RUN_PREFIX) {
            ad.remove(stored_as);
            if name.starts_with("Request") && job.attribute(name).is_some_and(|request| request.expr().is_some()) {
                ad.copy(name, attribute);
            }
        }
    }
    ad
}

/// What policy and the event log read: the job as it was matched, with its sizes before rounding, and with the
/// present run counted in `RemoteWallClockTime`.
pub(crate) fn while_running(job: &Ad, now: i64) -> AdBuilder {
    let mut ad = as_matched(job);
    for (name, raw) in MEASURED_SIZES {
        if let Some(size) = job.int(raw) {
            ad.set(name, size);
        }
    }
    if let Some(began) = job.int(attr::SHADOW_BDAY) {
        let seconds = now.saturating_sub(began).max(0) as f64;
        ad.set(attr::REMOTE_WALL_CLOCK_TIME, job.real(attr::REMOTE_WALL_CLOCK_TIME).unwrap_or(0.0) + seconds);
    }
    ad
}

/// The figures of which a change is worth an event.
pub(crate) fn memory_sizes(job: &Ad) -> [Option<i64>; 3] {
    let [image, resident, proportional, _disk] = MEASURED_SIZES.map(|(name, raw)| job.int(raw).or(job.int(name)));
    [image, resident, proportional]
}
