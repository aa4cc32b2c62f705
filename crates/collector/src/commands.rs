//! Which command does what to which kind of ad, and who may send it.

use std::sync::Arc;

use eyrie_daemon::AccessLevel;
use eyrie_store::AdKind;
use eyrie_wire::Command as C;

use crate::Collector;

/// Where the kind is `None`, the ad or the query names it.
pub(crate) enum CommandAction {
    Update(Option<AdKind>),
    Query(Option<AdKind>),
    Invalidate(Option<AdKind>),
}

/// The commands to update, query and invalidate one kind, and the level for the first and the last.
type Family = (Option<AdKind>, [C; 3], &'static [AccessLevel]);

const DAEMON: &[AccessLevel] = &[AccessLevel::Daemon];
const NEGOTIATOR: &[AccessLevel] = &[AccessLevel::Negotiator];
const STARTD: &[AccessLevel] = &[AccessLevel::AdvertiseStartd];
const SCHEDD: &[AccessLevel] = &[AccessLevel::AdvertiseSchedd];
const MASTER: &[AccessLevel] = &[AccessLevel::AdvertiseMaster];
const ANY_ADVERTISER: &[AccessLevel] = &[
    AccessLevel::AdvertiseStartd,
    AccessLevel::AdvertiseSchedd,
    AccessLevel::AdvertiseMaster,
    AccessLevel::Daemon,
    AccessLevel::Negotiator,
];
const READ: &[AccessLevel] = &[AccessLevel::Read];

#[rustfmt::skip]
static FAMILIES: [Family; 13] = [
    (Some(AdKind::Slot), [C::UPDATE_STARTD_AD, C::QUERY_STARTD_ADS, C::INVALIDATE_STARTD_ADS], STARTD),
    (Some(AdKind::Master), [C::UPDATE_MASTER_AD, C::QUERY_MASTER_ADS, C::INVALIDATE_MASTER_ADS], MASTER),
    (Some(AdKind::Schedd), [C::UPDATE_SCHEDD_AD, C::QUERY_SCHEDD_ADS, C::INVALIDATE_SCHEDD_ADS], SCHEDD),
    (Some(AdKind::Submitter), [C::UPDATE_SUBMITTOR_AD, C::QUERY_SUBMITTOR_ADS, C::INVALIDATE_SUBMITTOR_ADS], SCHEDD),
    (Some(AdKind::Collector), [C::UPDATE_COLLECTOR_AD, C::QUERY_COLLECTOR_ADS, C::INVALIDATE_COLLECTOR_ADS], DAEMON),
    (Some(AdKind::Negotiator), [C::UPDATE_NEGOTIATOR_AD, C::QUERY_NEGOTIATOR_ADS, C::INVALIDATE_NEGOTIATOR_ADS], NEGOTIATOR),
    (Some(AdKind::Accounting), [C::UPDATE_ACCOUNTING_AD, C::QUERY_ACCOUNTING_ADS, C::INVALIDATE_ACCOUNTING_ADS], NEGOTIATOR),
    (Some(AdKind::Grid), [C::UPDATE_GRID_AD, C::QUERY_GRID_ADS, C::INVALIDATE_GRID_ADS], DAEMON),
    (Some(AdKind::License), [C::UPDATE_LICENSE_AD, C::QUERY_LICENSE_ADS, C::INVALIDATE_LICENSE_ADS], DAEMON),
    (Some(AdKind::Storage), [C::UPDATE_STORAGE_AD, C::QUERY_STORAGE_ADS, C::INVALIDATE_STORAGE_ADS], DAEMON),
    (Some(AdKind::Had), [C::UPDATE_HAD_AD, C::QUERY_HAD_ADS, C::INVALIDATE_HAD_ADS], DAEMON),
    (Some(AdKind::CheckpointServer), [C::UPDATE_CKPT_SRVR_AD, C::QUERY_CKPT_SRVR_ADS, C::INVALIDATE_CKPT_SRVR_ADS], DAEMON),
    (None, [C::UPDATE_AD_GENERIC, C::QUERY_GENERIC_ADS, C::INVALIDATE_ADS_GENERIC], DAEMON),
];

const OTHERS: [(C, &[AccessLevel]); 7] = [
    (C::UPDATE_STARTD_AD_WITH_ACK, STARTD),
    (C::MERGE_STARTD_AD, NEGOTIATOR),
    // Open to all, since the handler checks that the ad is the sender's own.
    (C::UPDATE_OWN_SUBMITTOR_AD, &[AccessLevel::Daemon, AccessLevel::Allow]),
    (C::QUERY_STARTD_PVT_ADS, NEGOTIATOR),
    (C::QUERY_ANY_ADS, READ),
    (C::QUERY_MULTIPLE_ADS, READ),
    (C::QUERY_MULTIPLE_PVT_ADS, NEGOTIATOR),
];

impl CommandAction {
    pub(crate) fn of(command: C) -> Option<Self> {
        match command {
            C::UPDATE_STARTD_AD_WITH_ACK | C::MERGE_STARTD_AD => Some(Self::Update(Some(AdKind::Slot))),
            C::UPDATE_OWN_SUBMITTOR_AD => Some(Self::Update(Some(AdKind::Submitter))),
            C::QUERY_STARTD_PVT_ADS | C::QUERY_ANY_ADS | C::QUERY_MULTIPLE_ADS | C::QUERY_MULTIPLE_PVT_ADS => {
                Some(Self::Query(None))
            }
            _ => FAMILIES.iter().find_map(|(kind, commands, _)| {
                let action =
                    [Self::Update, Self::Query, Self::Invalidate][commands.iter().position(|&c| c == command)?];
                Some(action(kind.clone()))
            }),
        }
    }
}

/// The commands to update and to invalidate an ad of this kind.
pub(crate) fn to_change(kind: &AdKind) -> [C; 2] {
    let kind = if *kind == AdKind::StartDaemon { &AdKind::Slot } else { kind };
    let [.., generic] = &FAMILIES;
    let (_, [update, _, invalidate], _) = FAMILIES.iter().find(|(of, ..)| of.as_ref() == Some(kind)).unwrap_or(generic);
    [*update, *invalidate]
}

/// `None` for a command that no collector forwards.
pub(crate) fn levels_to_change(command: C) -> Option<&'static [AccessLevel]> {
    FAMILIES
        .iter()
        .find(|(_, [update, _, invalidate], _)| [update, invalidate].contains(&&command))
        .map(|family| family.2)
}

pub(crate) fn route(collector: &Arc<Collector>) {
    let families = FAMILIES
        .iter()
        .flat_map(|&(_, [update, query, invalidate], levels)| [(update, levels), (query, READ), (invalidate, levels)]);
    for (command, levels) in families.chain(OTHERS) {
        let daemon = &collector.daemon;
        let this = collector.clone();
        let command = &[command];
        match CommandAction::of(command[0]) {
            Some(CommandAction::Query(kind)) => {
                daemon.route(command, levels, move |request| this.clone().serve_query(request, kind.clone()));
            }
            Some(CommandAction::Invalidate(kind)) => {
                daemon.route(command, levels, move |request| this.clone().serve_invalidation(request, kind.clone()));
            }
            _ => daemon.route(command, levels, move |request| this.clone().serve_update(request)),
        }
    }
    let this = collector.clone();
    collector.daemon.route(&[C::EYRIE_FORWARD], ANY_ADVERTISER, move |request| this.clone().serve_child(request));
    let this = collector.clone();
    collector.daemon.route(&[C::EYRIE_WHY_WORKER], READ, move |request| this.clone().serve_why(request));
}
