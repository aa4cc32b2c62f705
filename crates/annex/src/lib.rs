//! An annex: EC2 instances that join a pool as glideins, for the length of a lease.
//!
//! An annex is one cluster of EC2 jobs, so the schedd keeps it and starts its instances. Only the instances' user data
//! is kept apart, in a file. An [`AnnexRequest`] is priced into a `plan`; `launch` writes the `boot` script and submits
//! the jobs; and `status` finds and stops the annex through those jobs.

mod boot;
mod error;
mod files;
mod launch;
mod plan;
mod request;
mod status;

pub use boot::MetadataService;
pub use error::{
    AnnexLaunchError, AnnexLookupError, AnnexPlanError, AnnexStopError, BadAnnexOption, NoUserDataFolder,
    UnreadableSecret,
};
pub use plan::{AnnexPlan, InstanceType, parse_name, parse_price};
pub use request::{AnnexRequest, PlannedAnnex};
pub use status::{AnnexStatus, annex_statuses, stop_annex};
