//! What the failure of a request means for whoever sent it.

const THROTTLED: [&str; 5] =
    ["RequestLimitExceeded", "RequestResourceCountExceeded", "RequestThrottled", "Throttling", "ThrottlingException"];
const DEFERRED: [&str; 4] = ["RequestExpired", "PendingVerification", "InvalidPaginationToken", "ConcurrentTagAccess"];
/// Every code that begins with `Insufficient` counts too. Quotas are here because they free up as other instances end.
const SOLD_OUT: [&str; 12] = [
    "AddressLimitExceeded",
    "InstanceLimitExceeded",
    "InvalidIPAddress.InUse",
    "MaxIOPSLimitExceeded",
    "MaxSpotInstanceCountExceeded",
    "NetworkInterfaceLimitExceeded",
    "ReservationCapacityExceeded",
    "SpotMaxPriceTooLow",
    "UnfulfillableCapacity",
    "Unsupported",
    "VcpuLimitExceeded",
    "VolumeLimitExceeded",
];
const BAD_KEY: [&str; 4] = ["AuthFailure", "Blocked", "InvalidClientTokenId", "SignatureDoesNotMatch"];

/// After any of these but [`Ec2Error::Unsure`], the request has had no effect.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Ec2Error {
    /// The account sends requests too fast.
    #[error("{0}")]
    Throttled(String),
    /// The same request may be taken later.
    #[error("{0}")]
    Deferred(String),
    /// Another type of instance may be had, or this one in another place.
    #[error("{0}")]
    SoldOut(String),
    /// The request is wrong, or not allowed.
    #[error("{0}")]
    Refused(String),
    /// Any other request with this key and endpoint would be refused too.
    #[error("{0}")]
    NoAccess(String),
    /// The request may or may not have been carried out.
    #[error("{0}")]
    Unsure(String),
}

impl Ec2Error {
    /// Whether it lasts until someone changes the job or the key.
    pub fn is_final(&self) -> bool {
        matches!(self, Self::Refused(_) | Self::NoAccess(_))
    }

    /// For a reply that has one of the API's error codes.
    pub(crate) fn from_code(action: &str, http_status: u16, code: &str, message: &str) -> Self {
        let variant = match code {
            code if THROTTLED.contains(&code) => Self::Throttled,
            code if DEFERRED.contains(&code) => Self::Deferred,
            code if SOLD_OUT.contains(&code) || code.starts_with("Insufficient") => Self::SoldOut,
            code if BAD_KEY.contains(&code) => Self::NoAccess,
            // An earlier request with this token was taken.
            "IdempotentParameterMismatch" | "IdempotentInstanceTerminated" => Self::Unsure,
            // EC2 has yet to learn of its own new instance.
            "InvalidInstanceID.NotFound" | "IncorrectState" | "IncorrectInstanceState"
                if action != "TerminateInstances" =>
            {
                Self::Unsure
            }
            _ if http_status >= 500 || http_status == 408 => Self::Unsure,
            _ => Self::Refused,
        };
        variant(format!("{action} failed with {code}: {message}"))
    }
}
