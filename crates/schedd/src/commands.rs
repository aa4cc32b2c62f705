//! The commands by which tools read and change the queue, one to a file.
//!
//! Each handler decodes its request, checks what the caller may do, acts, and replies. The daemon has already
//! authenticated the peer and checked its access level. The commands of negotiators and workers are answered where
//! their state is kept: in `negotiate`, `claim` and `job_transfers`.

mod act_on_jobs;
mod enable_users;
mod job_listing;
mod off;
mod qmgmt;
mod query_history;
mod query_jobs;
mod query_users;
mod spool_job_files;
mod spool_transfer;
mod transfer_data;

pub(crate) use act_on_jobs::ActOnJobsHandler;
pub(crate) use enable_users::EnableUsersHandler;
pub(crate) use off::OffHandler;
pub(crate) use qmgmt::{JobAdmitter, QmgmtHandler, QmgmtParts, TransactionBudget};
pub(crate) use query_history::QueryHistoryHandler;
pub(crate) use query_jobs::QueryJobsHandler;
pub(crate) use query_users::{QueryUsersHandler, UserRecordSearch};
pub(crate) use spool_job_files::SpoolJobFilesHandler;
pub(crate) use spool_transfer::SpoolTransfer;
pub(crate) use transfer_data::TransferDataHandler;
