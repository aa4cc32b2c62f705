//! The startd: it divides a machine into slots, lets schedds claim them, and runs their jobs.
//!
//! `startd` puts the parts together. `machine` holds the slots and their claims and applies the policy to them, with no
//! I/O. Schedds and tools change it through `commands`, `polling` moves its time on, and `advertise` tells the collectors.
//! Each running job has a `starter`, which is a task here and not a process.
//!
//! | To find | Read |
//! |---|---|
//! | `REQUEST_CLAIM`, `RANK`, and how a dynamic slot is carved | `commands/request_claim.rs`, `machine/claims.rs` |
//! | `ACTIVATE_CLAIM` | `commands/activate_claim.rs`, `machine/activations.rs` |
//! | `PREEMPT`, `SUSPEND`, `KILL`, `WANT_HOLD`, `MaxJobRetirementTime` | `machine/job_policy.rs` |
//! | A slot's state and activity, `IS_OWNER`, `CLAIM_WORKLIFE` | `machine/eval_policy.rs` |
//! | The attributes of a slot | `machine/slot_ads.rs` |
//! | The stages of a job's run | `starter.rs` |
//! | The hold for using too much memory, disk or CPU (`JobOutOfResources`) | `starter/limits.rs` |
//! | The knobs | `settings.rs` |

mod activation;
mod advertise;
mod barred_jobs;
mod claim;
mod claim_id;
mod commands;
mod cron;
mod cron_ads;
mod drain;
mod eviction;
mod host_facts;
mod host_monitor;
mod keyboard;
mod layout;
mod lifetime;
mod machine;
mod plugins;
mod policy;
mod polling;
mod resources;
mod schedd_calls;
mod scratch_disk;
mod settings;
mod shared_machine;
mod slot;
mod slot_id;
mod startd;
mod starter;

pub use eviction::ShutdownMode;
pub use eyrie_exec::scratch::clear_jobs;
pub use settings::StartdSettings;
pub use startd::{Startd, StartdStartError};
