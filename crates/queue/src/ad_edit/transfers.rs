//! What a job's ad says of its file transfers.

use eyrie_classad::{Ad, AdBuilder};
use eyrie_job::{TransferAttributes, TransferDirection, TransferStage, attr};

use super::named_counts::NamedCounts;

/// Only a folder's mode is sent, which takes so many bytes.
const FOLDER_BYTES: u64 = 4;

#[derive(Clone, Copy)]
pub enum TransferStep<'a> {
    Queued,
    Started,
    /// The transfer has ended, well or not.
    Finished(TransferAmounts<'a>),
}

/// What a transfer has moved.
#[derive(Clone, Copy)]
pub struct TransferAmounts<'a> {
    pub files: u64,
    pub bytes: u64,
    pub folders: u64,
    /// The worker's own statistics, such as `HttpsSizeBytes`. It may have made them up.
    pub peer_stats: &'a Ad,
    /// The same for the inputs that the worker fetched from URLs, which it tells along with the outputs.
    pub peer_input_stats: &'a Ad,
}

impl TransferStep<'_> {
    pub fn stage(&self) -> TransferStage {
        match self {
            Self::Queued => TransferStage::Queued,
            Self::Started => TransferStage::Started,
            Self::Finished(_) => TransferStage::Finished,
        }
    }
}

pub(super) fn note_step(old: &Ad, ad: &mut AdBuilder, direction: TransferDirection, step: TransferStep, now: i64) {
    let names = direction.attributes();
    ad.set(attr::TRANSFER_QUEUED, step.stage() == TransferStage::Queued);
    ad.set(names.is_active, step.stage() != TransferStage::Finished);
    let dates = match step {
        TransferStep::Queued => &[names.queued_date][..],
        TransferStep::Started => {
            ad.set(names.start_count, old.int(names.start_count).unwrap_or(0).saturating_add(1));
            &names.start_dates
        }
        TransferStep::Finished(moved) => {
            add_amounts(old, ad, direction, moved);
            &names.finish_dates
        }
    };
    for date in dates {
        ad.set(date, now);
    }
}

/// Sets the totals that a job has whether or not it moves any files.
pub(super) fn start_totals(old: &Ad, ad: &mut AdBuilder) {
    for names in [TransferDirection::Input, TransferDirection::Output].map(TransferDirection::attributes) {
        if old.attribute(names.total_bytes).is_none() {
            ad.set(names.total_bytes, 0.0);
        }
        if old.attribute(names.statistics).is_none() {
            NamedCounts::default().write(ad, names.statistics);
        }
    }
}

/// How many inputs the job names for each protocol. A folder counts as one.
pub(super) fn inputs_by_protocol(job: &Ad) -> NamedCounts {
    let mut counts = NamedCounts::default();
    let listed = job.string(attr::TRANSFER_INPUT).unwrap_or_default();
    let unlisted = [(attr::CMD, attr::TRANSFER_EXECUTABLE), (attr::IN, attr::TRANSFER_IN)]
        .map(|(name, switch)| job.string(name).filter(|_| job.boolean(switch) != Some(false)));
    let names = listed.split(',').map(str::trim).chain(unlisted.iter().flatten().map(|name| &**name));
    for name in names.filter(|name| !matches!(*name, "" | "/dev/null")) {
        match name.split_once("://") {
            Some((scheme, _)) => counts.add(&scheme.rsplit('+').next().unwrap_or(scheme).to_ascii_uppercase(), 1),
            None => counts.add("CEDAR", 1),
        }
    }
    counts
}

fn add_amounts(old: &Ad, ad: &mut AdBuilder, direction: TransferDirection, moved: TransferAmounts) {
    let names = direction.attributes();
    // HTCondor counts folders in the bytes of the inputs, and among the files of the outputs.
    let (bytes, files) = match direction {
        TransferDirection::Input => (moved.bytes + FOLDER_BYTES * moved.folders, moved.files),
        TransferDirection::Output => (moved.bytes, moved.files + moved.folders),
    };
    for sum in [names.total_bytes, names.run_bytes] {
        ad.set(sum, old.real(sum).unwrap_or(0.0) + bytes as f64);
    }
    let own = [("CedarFilesCount", files as i64), ("CedarSizeBytes", moved.bytes as i64)];
    add_statistics(old, ad, &names, own.into_iter().chain(reported(moved.peer_stats)));
    if moved.peer_input_stats.iter().next().is_some() {
        add_statistics(old, ad, &TransferDirection::Input.attributes(), reported(moved.peer_input_stats));
    }
}

/// A worker's statistics, but for those of HTCondor's own protocol, which the schedd counts itself.
fn reported(statistics: &Ad) -> impl Iterator<Item = (&str, i64)> {
    let names = statistics.iter().map(|attribute| attribute.name().as_str());
    let names = names.filter(|name| !name.to_ascii_lowercase().starts_with("cedar"));
    names.filter_map(|name| Some((name, statistics.int(name)?)))
}

fn add_statistics<'a>(
    old: &Ad,
    ad: &mut AdBuilder,
    names: &TransferAttributes,
    amounts: impl Iterator<Item = (&'a str, i64)>,
) {
    let mut counts = NamedCounts::read(old, names.statistics);
    let is_first_of_run = old.real(names.run_bytes).is_none();
    if is_first_of_run {
        counts.0.retain(|name, _| !name.ends_with("LastRun"));
    }
    for (name, amount) in amounts.filter(|(_, amount)| *amount > 0) {
        counts.add(&format!("{name}LastRun"), amount);
        counts.add(&format!("{name}Total"), amount);
    }
    counts.write(ad, names.statistics);
}
