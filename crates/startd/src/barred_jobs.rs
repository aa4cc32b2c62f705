//! The jobs that a fault of the scratch disk keeps away from the machine.

use std::fmt;

use eyrie_classad::Value;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum BarredJobs {
    Everyone,
    Owner(String),
    /// The jobs whose executable would lie in the scratch folder.
    TransferredPrograms,
}

impl BarredJobs {
    /// An expression for a slot's ad that is true of all other jobs.
    pub(crate) fn exemption(&self) -> String {
        match self {
            Self::Everyone => "false".into(),
            Self::Owner(owner) => format!("TARGET.Owner =!= {}", Value::from(owner.as_str())),
            Self::TransferredPrograms => {
                "(TARGET.TransferExecutable =?= false || TARGET.ShouldTransferFiles =?= \"NO\" || \
                TARGET.ShouldTransferFiles =!= \"YES\" && TARGET.FileSystemDomain =?= MY.FileSystemDomain)"
                    .into()
            }
        }
    }
}

impl fmt::Display for BarredJobs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Everyone => f.write_str("all jobs"),
            Self::Owner(owner) => write!(f, "the jobs of {owner:?}"),
            Self::TransferredPrograms => f.write_str("jobs that transfer their executable"),
        }
    }
}
