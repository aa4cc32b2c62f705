//! The knobs of the methods FS and CLAIMTOBE.

use std::path::PathBuf;

use eyrie_config::{BadKnob, Config};
use nix::unistd::{Uid, User};

pub(crate) struct FsSettings {
    /// Where a server asks its clients to make their directories.
    pub(crate) folder: PathBuf,
    /// The user that root counts as.
    pub(crate) root_is: Option<String>,
    /// Whether to refuse servers before 25.14, whose directory names do not say who asked. `None` if the config does
    /// not say.
    pub(crate) must_bind: Option<bool>,
}

pub(crate) struct ClaimToBeSettings {
    /// Whom to claim to be, in place of this process's user.
    pub(crate) user: Option<String>,
    pub(crate) with_domain: bool,
}

impl FsSettings {
    pub(super) fn read(config: &Config) -> Result<Self, BadKnob> {
        const BINDING: &str = "SEC_FS_ENFORCE_CHANNEL_BINDING";
        Ok(Self {
            folder: config.optional("FS_LOCAL_DIR")?.unwrap_or_else(|| PathBuf::from("/tmp")),
            root_is: if config.optional("FS_ROOT_TO_CONDOR")?.unwrap_or(true) { condor_user(config)? } else { None },
            must_bind: config.optional(BINDING)?.filter(|_| config.is_set(BINDING)),
        })
    }
}

impl ClaimToBeSettings {
    pub(super) fn read(config: &Config) -> Result<Self, BadKnob> {
        Ok(Self {
            user: config.get("SEC_CLAIMTOBE_USER")?,
            with_domain: config.boolean("SEC_CLAIMTOBE_INCLUDE_DOMAIN")?,
        })
    }
}

/// The account that HTCondor's daemons would run as.
fn condor_user(config: &Config) -> Result<Option<String>, BadKnob> {
    let ids = config.get("CONDOR_IDS")?.and_then(|ids| ids.split('.').next()?.parse().ok().map(Uid::from_raw));
    let uid = if Uid::current().is_root() { ids } else { Some(Uid::current()) };
    let user = match uid {
        Some(uid) => User::from_uid(uid),
        None => User::from_name("condor"),
    };
    Ok(user.ok().flatten().map(|user| user.name))
}
