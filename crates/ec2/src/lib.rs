//! The few calls of the EC2 API that start, list and end instances, and an instance's questions about itself.
//!
//! All of them block. Start with [`Ec2Client`].

mod client;
mod error;
mod metadata;
#[cfg(test)]
mod mock_tests;
mod model;
mod reply;
mod request;

pub use client::Ec2Client;
pub use error::Ec2Error;
pub use metadata::InstanceMetadata;
pub use model::{Ec2Instance, InstanceRequest, LAUNCH_BURST, LAUNCHES_PER_SECOND, SpotPrice, Subnet, is_burstable};
