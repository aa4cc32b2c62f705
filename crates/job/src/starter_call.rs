//! The numbers of the calls that a starter makes to the submit side, and of what they carry.

pub const GET_JOB: i64 = -63;
pub const EXIT: i64 = -65;
pub const GET_USER: i64 = -76;
pub const REGISTER_STARTER: i64 = -77;
pub const BEGIN_EXECUTION: i64 = -78;
pub const UPDATE: i64 = -81;
pub const TERMINATION: i64 = -82;
pub const STATISTICS: i64 = -84;
/// It has no answer.
pub const LOG_EVENT: i64 = 284;
pub const GET_SESSIONS: i64 = 288;
pub const NOTIFY: i64 = 304;

/// The reason for an [`EXIT`] when the program ended by itself.
pub const EXITED: i64 = 100;
/// The reason for an [`EXIT`] when the worker ended it.
pub const EVICTED: i64 = 107;
/// The event with which a [`LOG_EVENT`] says that the job cannot run.
pub const REMOTE_ERROR_EVENT: i64 = 21;
