//! What can keep a worker out of the pool or take it out, and the cure for each.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! causes {
    ($($variant:ident = $name:literal, $fix:literal;)*) => {
        /// The causes of refusal come first, and then those of loss.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Deserialize, Serialize)]
        pub enum IncidentCause {
            $(#[serde(rename = $name)] $variant,)*
        }

        impl IncidentCause {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub(crate) fn fix(self) -> &'static str {
                match self {
                    $(Self::$variant => $fix,)*
                }
            }
        }

        impl fmt::Display for IncidentCause {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(Self::$variant => $name,)*
                })
            }
        }
    };
}

causes! {
    Authentication = "authentication",
        "Give the worker a token, password or certificate that this pool takes; `eyrie doctor --connect` tests it there.";
    Authorization = "authorization",
        "Add its identity to ALLOW_ADVERTISE_STARTD and _MASTER or to ALLOW_DAEMON, and look for it in DENY_*.";
    SecurityPolicy = "security_policy",
        "Make SEC_CLIENT_* on the worker and SEC_* here agree on authentication, encryption and integrity.";
    Handshake = "handshake",
        "The worker broke off, or was too slow. It may not trust this host's certificate; its own log says.";
    Overload = "overload",
        "Raise COLLECTOR_MAX_FILE_DESCRIPTORS, add cores, or spread the workers over more collectors.";
    CollectorRequirements = "collector_requirements", "Change COLLECTOR_REQUIREMENTS, or what the worker advertises.";
    BadAd = "bad_ad", "Correct the ad at its sender; STARTD_ATTRS and startd cron are the usual sources.";
    Expired = "expired",
        "See whether the worker was killed or cut off. If it lives, keep its UPDATE_INTERVAL well below CLASSAD_LIFETIME.";
    Died = "died", "The startd ended without withdrawing its slots; its batch system's log says why.";
    CcbLost = "ccb_lost",
        "A NAT or firewall may drop quiet connections; lower CCB_HEARTBEAT_INTERVAL on the worker.";
    CcbClosed = "ccb_closed", "None is needed if the worker was meant to end or to restart.";
}

impl IncidentCause {
    /// Whether the worker was kept out. Otherwise it had been let in, and was lost.
    pub fn is_refusal(self) -> bool {
        self < Self::Expired
    }
}
