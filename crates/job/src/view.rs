//! A running job as HTCondor's shadow sees it, which is not quite as the queue has it.

use eyrie_classad::{Ad, AdBuilder};

use crate::attr;

/// Starts the names of the schedd's own notes on a run, which leave the job's ad when the run ends.
pub const RUN_PREFIX: &str = "EyrieRun";
/// With this before its name, an attribute has the value that it came to once `$$()` was filled in.
pub const EXPANDED_PREFIX: &str = "MATCH_EXP_";
/// Starts the names of the attributes that the negotiator adds to a match.
pub const NEGOTIATOR_PREFIX: &str = "NegotiatorMatchExpr";
/// Each size that the queue has rounded, with the attribute that has it exactly.
const MEASURED_SIZES: [(&str, &str); 4] = [
    (attr::IMAGE_SIZE, "ImageSize_RAW"),
    (attr::RESIDENT_SET_SIZE, "ResidentSetSize_RAW"),
    (attr::PROPORTIONAL_SET_SIZE_KB, "ProportionalSetSizeKb_RAW"),
    (attr::DISK_USAGE, "DiskUsage_RAW"),
];

/// The job as it was matched: `$$()` is filled in, and each `Request<Resource>` is the amount that it came to then.
pub fn as_matched(job: &Ad) -> AdBuilder {
    let mut ad = job.edit();
    for attribute in job.iter() {
        let stored_as = attribute.name().as_str();
        if let Some(name) = stored_as.strip_prefix(EXPANDED_PREFIX) {
            // A user can write these too, so they stand only for what had something to expand, which an owner's name
            // never has.
            let has_macro = || job.attribute(name).is_some_and(|original| original.text().contains("$$("));
            if name.starts_with(NEGOTIATOR_PREFIX) || has_macro() {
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
pub fn while_running(job: &Ad, now: i64) -> AdBuilder {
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

/// The image, resident and proportional sizes. A change in one of them is worth an event in the user log.
pub fn memory_sizes(job: &Ad) -> [Option<i64>; 3] {
    let [image, resident, proportional, _disk] = MEASURED_SIZES.map(|(name, raw)| job.int(raw).or(job.int(name)));
    [image, resident, proportional]
}
