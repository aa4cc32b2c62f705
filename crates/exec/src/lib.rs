//! Starting, confining and measuring a job's program: all of a job's run that depends on the operating system.
//!
//! The startd uses it, and so does the schedd for the scheduler universe. A [`Launcher`] turns a [`LaunchSpec`] into a
//! [`JobProcess`]. Each program is the child of a supervisor, which is the small program in `supervisor/`. Whatever the
//! job starts stays below that, however it forks or changes its session.
//!
//! | Subject | Modules |
//! |---|---|
//! | Starting a program | `launch`, `launcher`, `spawn`, `vfork`, `child_setup` |
//! | A running program | `process`, `supervised`, `simulated`, `exit`, `tree` |
//! | What it can reach | `view`, `abilities`, `mounts`, `own_root`, `landlock`, `gpu_devices` |
//! | What it uses | `cgroup`, `usage` |
//! | Its files | `scratch`, `disk`, `job_files` |

mod abilities;
mod cgroup;
mod child_calls;
mod child_setup;
mod disk;
mod execute_cover;
mod exit;
mod gpu_devices;
mod hidden_files;
pub mod job_files;
mod landlock;
mod launch;
mod launcher;
mod mounts;
mod own_root;
mod path_list;
mod process;
#[path = "../supervisor/report.rs"]
mod report;
pub mod scratch;
mod signal_names;
mod simulated;
mod socket_filter;
mod spawn;
mod supervised;
mod supervisor_image;
#[cfg(test)]
mod tests;
pub mod tree;
mod usage;
mod vfork;
mod view;

/// `build.rs` compiles the supervisor. It is named here so that `cargo fmt` finds it.
#[cfg(false)]
#[path = "../supervisor/main.rs"]
mod supervisor;

pub use abilities::{IsolationAbilities, IsolationMethod};
pub use cgroup::{Cgroup, CgroupLimits, CgroupParent, OomKill};
pub use disk::{DiskError, DiskStatus, WriteProbe, free_disk_kib};
pub use exit::{EVICTION_WINDOW, ProgramExit};
pub use gpu_devices::GpuDevices;
pub use launch::{LaunchError, LaunchSpec, LaunchStep, OWN_PROGRAM, ResourceLimits, own_environment};
pub use launcher::{Launcher, LauncherError};
pub use path_list::{PathListError, parse_path_list, quote_path};
pub use process::{JobProcess, ProcessFamily};
pub use rustix::process::Signal;
pub use signal_names::{signal_description, signal_named};
pub use simulated::{SimulatedMachine, SimulatedProgram};
pub use usage::{ProcessUsage, ProportionalMemory};
pub use view::{FilesystemView, Isolation, SharedUser};
