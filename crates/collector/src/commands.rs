//! Which command does what to which kind of ad, and who may send it.

use eyrie_daemon::AccessLevel;
use eyrie_store::AdKind;
use eyrie_wire::Command;

/// What a command does. Where the kind is `None`, the ad or the query names it.
pub(crate) enum CommandAction {
    Update(Option<AdKind>),
    Query(Option<AdKind>),
    Invalidate(Option<AdKind>),
}

/// The three commands for one kind of ad.
pub(crate) struct KindCommands {
    kind: Option<AdKind>,
    pub(crate) update: Command,
    query: Command,
    pub(crate) invalidate: Command,
    /// Who may update and invalidate. A query takes only READ.
    writers: &'static [AccessLevel],
}

const DAEMON: &[AccessLevel] = &[AccessLevel::Daemon];
const NEGOTIATOR: &[AccessLevel] = &[AccessLevel::Negotiator];
const STARTD: &[AccessLevel] = &[AccessLevel::AdvertiseStartd];
const SCHEDD: &[AccessLevel] = &[AccessLevel::AdvertiseSchedd];
const MASTER: &[AccessLevel] = &[AccessLevel::AdvertiseMaster];
pub(crate) const ANY_ADVERTISER: &[AccessLevel] = &[
    AccessLevel::AdvertiseStartd,
    AccessLevel::AdvertiseSchedd,
    AccessLevel::AdvertiseMaster,
    AccessLevel::Daemon,
    AccessLevel::Negotiator,
];
pub(crate) const READ: &[AccessLevel] = &[AccessLevel::Read];

/// The generic commands come last.
static BY_KIND: [KindCommands; 13] = [
    KindCommands {
        kind: Some(AdKind::Slot),
        update: Command::UPDATE_STARTD_AD,
        query: Command::QUERY_STARTD_ADS,
        invalidate: Command::INVALIDATE_STARTD_ADS,
        writers: STARTD,
    },
    KindCommands {
        kind: Some(AdKind::Master),
        update: Command::UPDATE_MASTER_AD,
        query: Command::QUERY_MASTER_ADS,
        invalidate: Command::INVALIDATE_MASTER_ADS,
        writers: MASTER,
    },
    KindCommands {
        kind: Some(AdKind::Schedd),
        update: Command::UPDATE_SCHEDD_AD,
        query: Command::QUERY_SCHEDD_ADS,
        invalidate: Command::INVALIDATE_SCHEDD_ADS,
        writers: SCHEDD,
    },
    KindCommands {
        kind: Some(AdKind::Submitter),
        update: Command::UPDATE_SUBMITTOR_AD,
        query: Command::QUERY_SUBMITTOR_ADS,
        invalidate: Command::INVALIDATE_SUBMITTOR_ADS,
        writers: SCHEDD,
    },
    KindCommands {
        kind: Some(AdKind::Collector),
        update: Command::UPDATE_COLLECTOR_AD,
        query: Command::QUERY_COLLECTOR_ADS,
        invalidate: Command::INVALIDATE_COLLECTOR_ADS,
        writers: DAEMON,
    },
    KindCommands {
        kind: Some(AdKind::Negotiator),
        update: Command::UPDATE_NEGOTIATOR_AD,
        query: Command::QUERY_NEGOTIATOR_ADS,
        invalidate: Command::INVALIDATE_NEGOTIATOR_ADS,
        writers: NEGOTIATOR,
    },
    KindCommands {
        kind: Some(AdKind::Accounting),
        update: Command::UPDATE_ACCOUNTING_AD,
        query: Command::QUERY_ACCOUNTING_ADS,
        invalidate: Command::INVALIDATE_ACCOUNTING_ADS,
        writers: NEGOTIATOR,
    },
    KindCommands {
        kind: Some(AdKind::Grid),
        update: Command::UPDATE_GRID_AD,
        query: Command::QUERY_GRID_ADS,
        invalidate: Command::INVALIDATE_GRID_ADS,
        writers: DAEMON,
    },
    KindCommands {
        kind: Some(AdKind::License),
        update: Command::UPDATE_LICENSE_AD,
        query: Command::QUERY_LICENSE_ADS,
        invalidate: Command::INVALIDATE_LICENSE_ADS,
        writers: DAEMON,
    },
    KindCommands {
        kind: Some(AdKind::Storage),
        update: Command::UPDATE_STORAGE_AD,
        query: Command::QUERY_STORAGE_ADS,
        invalidate: Command::INVALIDATE_STORAGE_ADS,
        writers: DAEMON,
    },
    KindCommands {
        kind: Some(AdKind::Had),
        update: Command::UPDATE_HAD_AD,
        query: Command::QUERY_HAD_ADS,
        invalidate: Command::INVALIDATE_HAD_ADS,
        writers: DAEMON,
    },
    KindCommands {
        kind: Some(AdKind::CheckpointServer),
        update: Command::UPDATE_CKPT_SRVR_AD,
        query: Command::QUERY_CKPT_SRVR_ADS,
        invalidate: Command::INVALIDATE_CKPT_SRVR_ADS,
        writers: DAEMON,
    },
    KindCommands {
        kind: None,
        update: Command::UPDATE_AD_GENERIC,
        query: Command::QUERY_GENERIC_ADS,
        invalidate: Command::INVALIDATE_ADS_GENERIC,
        writers: DAEMON,
    },
];

const OTHERS: [(Command, &[AccessLevel]); 7] = [
    (Command::UPDATE_STARTD_AD_WITH_ACK, STARTD),
    (Command::MERGE_STARTD_AD, NEGOTIATOR),
    // This is open to all, since the handler checks that the ad is the sender's own.
    (Command::UPDATE_OWN_SUBMITTOR_AD, &[AccessLevel::Daemon, AccessLevel::Allow]),
    (Command::QUERY_STARTD_PVT_ADS, NEGOTIATOR),
    (Command::QUERY_ANY_ADS, READ),
    (Command::QUERY_MULTIPLE_ADS, READ),
    (Command::QUERY_MULTIPLE_PVT_ADS, NEGOTIATOR),
];

impl CommandAction {
    pub(crate) fn of(command: Command) -> Option<Self> {
        match command {
            Command::UPDATE_STARTD_AD_WITH_ACK | Command::MERGE_STARTD_AD => Some(Self::Update(Some(AdKind::Slot))),
            Command::UPDATE_OWN_SUBMITTOR_AD => Some(Self::Update(Some(AdKind::Submitter))),
            Command::QUERY_STARTD_PVT_ADS
            | Command::QUERY_ANY_ADS
            | Command::QUERY_MULTIPLE_ADS
            | Command::QUERY_MULTIPLE_PVT_ADS => Some(Self::Query(None)),
            _ => BY_KIND.iter().find_map(|commands| commands.action(command)),
        }
    }
}

impl KindCommands {
    /// A startd's own ad travels by the commands for slots, and an invented type by the generic ones.
    pub(crate) fn of(kind: &AdKind) -> &'static Self {
        let kind = if *kind == AdKind::StartDaemon { &AdKind::Slot } else { kind };
        let [.., generic] = &BY_KIND;
        BY_KIND.iter().find(|commands| commands.kind.as_ref() == Some(kind)).unwrap_or(generic)
    }

    fn action(&self, command: Command) -> Option<CommandAction> {
        if command == self.update {
            Some(CommandAction::Update(self.kind.clone()))
        } else if command == self.query {
            Some(CommandAction::Query(self.kind.clone()))
        } else if command == self.invalidate {
            Some(CommandAction::Invalidate(self.kind.clone()))
        } else {
            None
        }
    }
}

/// Each of HTCondor's commands that the collector serves, with the access levels that may send it.
pub(crate) fn all() -> impl Iterator<Item = (Command, &'static [AccessLevel])> {
    let of_kind = |commands: &KindCommands| {
        [(commands.update, commands.writers), (commands.query, READ), (commands.invalidate, commands.writers)]
    };
    BY_KIND.iter().flat_map(of_kind).chain(OTHERS)
}

/// The access levels that may send an update or an invalidation. `None` for a command that no collector forwards.
pub(crate) fn levels_to_change(command: Command) -> Option<&'static [AccessLevel]> {
    let commands = BY_KIND.iter().find(|commands| command == commands.update || command == commands.invalidate)?;
    Some(commands.writers)
}
