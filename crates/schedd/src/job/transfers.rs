//! What a job's ad says of its file transfers. Bytes are counted as the job sees them: it receives its inputs.

use eyrie_classad::Ad;
use eyrie_job::attr;
use eyrie_transfer::TransferTotals;

use super::edit::{Counts, JobEdit};

/// The size of the mode that is all that is sent of a folder.
const FOLDER_BYTES: u64 = 4;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Direction {
    Input,
    Output,
}

#[derive(Clone, Copy)]
pub(crate) enum TransferStep<'a> {
    Queued,
    Started,
    /// Whether or not it has succeeded.
    Finished(&'a TransferTotals),
}

/// The attributes of one direction.
pub(crate) struct TransferAttributes {
    pub(crate) queued: &'static str,
    started: [&'static str; 2],
    finished: [&'static str; 2],
    is_active: &'static str,
    starts: &'static str,
    statistics: &'static str,
    pub(crate) total_bytes: &'static str,
    pub(crate) run_bytes: &'static str,
}

impl Direction {
    pub(crate) fn attributes(self) -> TransferAttributes {
        match self {
            Self::Input => TransferAttributes {
                queued: "TransferInQueued",
                started: ["TransferInStarted", "JobCurrentStartTransferInputDate"],
                finished: ["TransferInFinished", "JobCurrentFinishTransferInputDate"],
                is_active: "TransferringInput",
                starts: "NumInputTransferStarts",
                statistics: "TransferInputStats",
                total_bytes: "BytesRecvd",
                run_bytes: "EyrieRunInputBytes",
            },
            Self::Output => TransferAttributes {
                queued: "TransferOutQueued",
                started: ["TransferOutStarted", "JobCurrentStartTransferOutputDate"],
                finished: ["TransferOutFinished", "JobCurrentFinishTransferOutputDate"],
                is_active: "TransferringOutput",
                starts: "NumOutputTransferStarts",
                statistics: "TransferOutputStats",
                total_bytes: "BytesSent",
                run_bytes: "EyrieRunOutputBytes",
            },
        }
    }
}

impl JobEdit<'_> {
    pub(crate) fn count_inputs(&mut self) {
        inputs_by_protocol(self.old).write(self.ad, "TransferInputFileCounts");
    }

    /// A job has these whether or not it moves any files.
    pub(super) fn start_transfer_totals(&mut self) {
        for names in [Direction::Input, Direction::Output].map(Direction::attributes) {
            if self.old.attribute(names.total_bytes).is_none() {
                self.ad.set(names.total_bytes, 0.0);
            }
            if self.old.attribute(names.statistics).is_none() {
                Counts::default().write(self.ad, names.statistics);
            }
        }
    }

    pub(crate) fn note_transfer(&mut self, direction: Direction, step: TransferStep) {
        let names = direction.attributes();
        self.ad.set(attr::TRANSFER_QUEUED, matches!(step, TransferStep::Queued));
        self.ad.set(names.is_active, !matches!(step, TransferStep::Finished(_)));
        let dates = match step {
            TransferStep::Queued => &[names.queued][..],
            TransferStep::Started => {
                self.add(names.starts, 1);
                &names.started
            }
            TransferStep::Finished(moved) => {
                // HTCondor counts folders in the bytes of the inputs, and among the files of the outputs.
                let (bytes, files) = match direction {
                    Direction::Input => ((moved.bytes + FOLDER_BYTES * moved.folders) as f64, moved.files),
                    Direction::Output => (moved.bytes as f64, moved.files + moved.folders),
                };
                self.add_real(names.total_bytes, bytes).add_real(names.run_bytes, bytes);
                self.add_statistics(&names, &TransferTotals { files, ..moved.clone() });
                if moved.peer_input_stats.iter().next().is_some() {
                    let fetched =
                        TransferTotals { peer_stats: moved.peer_input_stats.clone(), ..TransferTotals::default() };
                    self.add_statistics(&Direction::Input.attributes(), &fetched);
                }
                &names.finished
            }
        };
        for date in dates {
            self.ad.set(date, self.now);
        }
    }

    fn add_statistics(&mut self, names: &TransferAttributes, moved: &TransferTotals) {
        let mut counts = Counts::read(self.old, names.statistics);
        if self.old.real(names.run_bytes).is_none() {
            counts.0.retain(|name, _| !name.ends_with("LastRun"));
        }
        let own = [("CedarFilesCount", moved.files as i64), ("CedarSizeBytes", moved.bytes as i64)];
        let reported = moved.peer_stats.iter().map(|attribute| attribute.name().as_str());
        let reported = reported.filter(|name| !name.to_ascii_lowercase().starts_with("cedar"));
        let reported = reported.filter_map(|name| Some((name, moved.peer_stats.int(name)?)));
        for (name, amount) in own.into_iter().chain(reported).filter(|(_, amount)| *amount > 0) {
            counts.add(&format!("{name}LastRun"), amount);
            counts.add(&format!("{name}Total"), amount);
        }
        counts.write(self.ad, names.statistics);
    }
}

/// How many inputs the job names for each protocol. A folder counts as one.
fn inputs_by_protocol(job: &Ad) -> Counts {
    let mut counts = Counts::default();
    let listed = job.string(attr::TRANSFER_INPUT).unwrap_or_default();
    let unlisted = [("Cmd", attr::TRANSFER_EXECUTABLE), ("In", attr::TRANSFER_IN)]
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
