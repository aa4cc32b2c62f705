//! The stages of a job's run. `starter.rs` calls them in order.

mod check_job;
mod choose_user;
mod create_sandbox;
mod launch;
mod monitor;
mod remove_sandbox;
mod report_end;
mod transfer_input;
mod transfer_output;

pub(super) use check_job::check_job;
pub(super) use choose_user::choose_user;
pub(super) use create_sandbox::create_sandbox;
pub(super) use launch::launch;
pub(super) use monitor::{ExecutionEnd, monitor};
pub(super) use remove_sandbox::remove_sandbox;
pub(super) use report_end::report_end;
pub(super) use transfer_input::transfer_input;
pub(super) use transfer_output::transfer_output;
