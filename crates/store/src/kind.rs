//! The kinds of ad, and what identifies an ad within its kind.

use eyrie_classad::{Ad, Name};

/// The collector's tables. Keys are unique within each.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum AdKind {
    Slot,
    StartDaemon,
    Schedd,
    Submitter,
    Master,
    Collector,
    Negotiator,
    Accounting,
    Grid,
    License,
    Storage,
    Had,
    CheckpointServer,
    /// Ads of this `MyType` that came by the generic command.
    Generic(Name),
}

impl AdKind {
    /// The kind that a query means by this `TargetType`.
    pub fn named(name: &str) -> Self {
        match name.to_ascii_lowercase().as_str() {
            "machine" | "slot" => Self::Slot,
            "startd" => Self::StartDaemon,
            "scheduler" => Self::Schedd,
            "submitter" => Self::Submitter,
            "daemonmaster" => Self::Master,
            "collector" => Self::Collector,
            "negotiator" => Self::Negotiator,
            "accounting" => Self::Accounting,
            "grid" => Self::Grid,
            "license" => Self::License,
            "storage" => Self::Storage,
            "had" => Self::Had,
            "ckptserver" => Self::CheckpointServer,
            _ => Self::Generic(Name::new(name)),
        }
    }

    /// What makes two ads versions of the same one. The error names the attributes that the ad lacks for that.
    ///
    /// The host is no part of a key: as in HTCondor, a daemon that moves replaces its old ad.
    pub fn key(&self, ad: &Ad) -> Result<String, &'static str> {
        let text = |name| ad.string(name).map(String::from);
        let name_or_machine = || text("Name").or_else(|| text("Machine"));
        let and = |key: String, name| key + &ad.string(name).unwrap_or_default();
        let addressed =
            |other| ["MyAddress", other].iter().any(|name| ad.string(name).is_some_and(|address| !address.is_empty()));
        match self {
            Self::Slot | Self::StartDaemon => {
                let slot = || ad.int("SlotID").map(|id| format!(":{id}")).unwrap_or_default();
                text("Name").or_else(|| Some(text("Machine")? + &slot())).ok_or("Name or Machine")
            }
            Self::Schedd | Self::Submitter => match name_or_machine() {
                Some(name) if addressed("ScheddIpAddr") => Ok(and(name, "ScheddName")),
                _ => Err("Name and MyAddress"),
            },
            Self::License => match name_or_machine() {
                Some(name) if addressed("MyAddress") => Ok(name),
                _ => Err("Name and MyAddress"),
            },
            Self::Master | Self::Collector => name_or_machine().ok_or("Name or Machine"),
            Self::CheckpointServer => text("Machine").ok_or("Machine"),
            Self::Accounting => text("Name").map(|name| and(name, "NegotiatorName")).ok_or("Name"),
            Self::Grid => {
                let schedd = text("ScheddName").or_else(|| text("ScheddIpAddr").map(|_| String::new()));
                let key = || Some(text("HashName")? + &text("Owner")? + &schedd?);
                key().map(|key| and(key, "GridmanagerSelectionValue")).ok_or("HashName, Owner and ScheddName")
            }
            Self::Negotiator | Self::Storage | Self::Had | Self::Generic(_) => text("Name").ok_or("Name"),
        }
    }
}
