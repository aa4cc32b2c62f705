//! The two directions of a job's file transfers, and the attributes that record each.

use crate::attr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransferDirection {
    Input,
    Output,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransferStage {
    /// The transfer waits for its turn in the schedd's transfer queue.
    Queued,
    Started,
    /// The transfer has ended, well or not.
    Finished,
}

/// The names of the attributes that record the transfers of one direction.
pub struct TransferAttributes {
    pub queued_date: &'static str,
    pub start_dates: [&'static str; 2],
    pub finish_dates: [&'static str; 2],
    pub is_active: &'static str,
    pub start_count: &'static str,
    pub statistics: &'static str,
    /// Over all of the job's runs.
    pub total_bytes: &'static str,
    /// In the present run.
    pub run_bytes: &'static str,
}

impl TransferDirection {
    /// Bytes are counted as the job sees them: it receives its inputs, and sends its outputs.
    pub fn attributes(self) -> TransferAttributes {
        match self {
            Self::Input => TransferAttributes {
                queued_date: attr::TRANSFER_IN_QUEUED,
                start_dates: [attr::TRANSFER_IN_STARTED, attr::JOB_CURRENT_START_TRANSFER_INPUT_DATE],
                finish_dates: [attr::TRANSFER_IN_FINISHED, attr::JOB_CURRENT_FINISH_TRANSFER_INPUT_DATE],
                is_active: attr::TRANSFERRING_INPUT,
                start_count: attr::NUM_INPUT_TRANSFER_STARTS,
                statistics: attr::TRANSFER_INPUT_STATS,
                total_bytes: attr::BYTES_RECVD,
                run_bytes: attr::EYRIE_RUN_INPUT_BYTES,
            },
            Self::Output => TransferAttributes {
                queued_date: attr::TRANSFER_OUT_QUEUED,
                start_dates: [attr::TRANSFER_OUT_STARTED, attr::JOB_CURRENT_START_TRANSFER_OUTPUT_DATE],
                finish_dates: [attr::TRANSFER_OUT_FINISHED, attr::JOB_CURRENT_FINISH_TRANSFER_OUTPUT_DATE],
                is_active: attr::TRANSFERRING_OUTPUT,
                start_count: attr::NUM_OUTPUT_TRANSFER_STARTS,
                statistics: attr::TRANSFER_OUTPUT_STATS,
                total_bytes: attr::BYTES_SENT,
                run_bytes: attr::EYRIE_RUN_OUTPUT_BYTES,
            },
        }
    }
}
