//! Starting, confining and measuring a job's program, for the startd and for the schedd's scheduler universe.
//!
//! A [`Launcher`] turns a [`LaunchSpec`] into a [`JobProcess`]. Each program is the child of a supervisor, which is the small
//! program in `supervisor/`. Whatever the job starts stays below that, however it forks or changes its session.

mod abilities;
mod cgroup;
mod execute_cover;
mod exit;
mod landlock;
mod launch;
mod launcher;
mod own_root;
mod path_list;
mod process;
#[path = "../supervisor/report.rs"]
mod report;
mod setup;
mod simulated;
mod socket_filter;
mod spawn;
mod supervised;
mod supervisor_image;
#[cfg(test)]
mod tests;
pub mod tree;
mod usage;
mod view;

/// `build.rs` compiles it. It is named here so that `cargo fmt` finds it.
#[cfg(false)]
#[path = "../supervisor/main.rs"]
mod supervisor;

pub use abilities::{Isolation, IsolationAbilities, IsolationMethod};
pub use cgroup::{Cgroup, CgroupLimits, CgroupMemory, CgroupParent};
pub use execute_cover::SharedUser;
pub use exit::{EVICTION_WINDOW, ProgramExit};
pub use launch::{LaunchError, LaunchSpec, LaunchStep, ResourceLimits, own_environment};
pub use launcher::{Launcher, LauncherError};
pub use path_list::{PathListError, parse_path_list, quote_path};
pub use process::{JobProcess, ProcessFamily};
pub use rustix::process::Signal;
pub use simulated::{SimulatedMachine, SimulatedProgram};
pub use usage::{ProcessUsage, ProportionalMemory};
pub use view::FilesystemView;
