//! The part of `condor_master`: it starts the daemons of `DAEMON_LIST`, keeps them running, and stops them.
//!
//! The collectors and the negotiator run in the master's own process. The schedd and the startd act for users, so each
//! is a child process, as are the programs that Eyrie does not replace.
//!
//! | To follow | Read |
//! |---|---|
//! | A start | `run`, or `condor_master`; then `supervisor` |
//! | From the config to what should be running | `daemon_list`, `endpoint`, `plan` |
//! | A daemon in this process | `running`, `ports`, `saved_state` |
//! | A daemon in another process | `child_daemon` and `root_helper`; from its own side, `under_master` |
//! | `condor_off`, `condor_who` and signals | `master_daemon`, `readiness`, `signals`, `order` |

mod address_file;
mod child_daemon;
#[cfg(test)]
mod compatibility;
mod condor_master;
mod daemon_list;
mod dashboard;
mod endpoint;
mod instance_lock;
pub mod log;
mod master_daemon;
mod order;
mod plan;
mod ports;
mod privileges;
mod process;
mod readiness;
mod root_helper;
mod run;
mod running;
mod saved_state;
mod signals;
mod supervisor;
mod under_master;

pub use condor_master::{MasterFlags, MasterPlacement, kill_master, run_as_condor_master};
pub use plan::{DaemonSpec, MasterPlan, PlanError, ProcessRole};
pub use process::{reset_umask_and_descriptors, set_process_name};
pub use root_helper::run_root_helper;
pub use run::{run_as_child, run_glidein, run_master, run_personal_pool};
