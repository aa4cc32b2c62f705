//! The things that the EC2 API is asked for, and tells of.

/// By default an account may launch this many instances at once, and then `LAUNCHES_PER_SECOND`.
pub const LAUNCH_BURST: u32 = 1000;
pub const LAUNCHES_PER_SECOND: u32 = 2;

/// A `RunInstances` request.
pub struct InstanceRequest {
    /// The same token with the same parameters gives the same instances, however often it is sent.
    pub token: String,
    /// The most instances to launch. EC2 may give fewer.
    pub count: usize,
    pub tags: Vec<(String, String)>,
    /// All other parameters, by their names in the API.
    pub parameters: Vec<(String, String)>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ec2Instance {
    pub id: String,
    /// Such as `pending`, `running` or `terminated`.
    pub state: String,
    /// Why it has ended, such as `Server.SpotInstanceTermination`.
    pub reason: String,
    /// Its public DNS name, or else its private one.
    pub host: String,
    /// The ids of the volumes that are attached to it.
    pub volumes: Vec<String>,
    /// The token of the request that launched it.
    pub launch_token: String,
    /// Which of that request's instances it is.
    pub launch_index: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SpotPrice {
    pub instance_type: String,
    pub zone: String,
    /// In dollars an hour.
    pub price: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Subnet {
    pub id: String,
    pub zone: String,
    pub free_addresses: u64,
    pub gives_public_addresses: bool,
}

impl Ec2Instance {
    pub fn is_up(&self) -> bool {
        ["pending", "running"].contains(&self.state.as_str())
    }
}

/// Whether the type, such as `t3.micro`, can buy CPU credits. EC2 refuses a `CreditSpecification` for any other.
pub fn is_burstable(instance_type: &str) -> bool {
    matches!(instance_type.as_bytes(), [b't', b'2'..=b'9', ..])
}
