//! Which command does what to which kind of ad, and who may send it.

use std::sync::Arc;

use eyrie_daemon::Level;
use eyrie_store::Kind;
use eyrie_wire::Command as C;

use crate::Collector;

/// Where the kind is `None`, the ad or the query names it.
pub(crate) enum Action {
    Update(Option<Kind>),
    Query(Option<Kind>),
    Invalidate(Option<Kind>),
}

/// The commands to update, query and invalidate one kind, and the level for the first and the last.
type Family = (Option<Kind>, [C; 3], &'static [Level]);

const DAEMON: &[Level] = &[Level::Daemon];
const NEGOTIATOR: &[Level] = &[Level::Negotiator];
const STARTD: &[Level] = &[Level::AdvertiseStartd];
const SCHEDD: &[Level] = &[Level::AdvertiseSchedd];
const MASTER: &[Level] = &[Level::AdvertiseMaster];
const ANY_ADVERTISER: &[Level] =
    &[Level::AdvertiseStartd, Level::AdvertiseSchedd, Level::AdvertiseMaster, Level::Daemon, Level::Negotiator];
const READ: &[Level] = &[Level::Read];

#[rustfmt::skip]
static FAMILIES: [Family; 13] = [
    (Some(Kind::Slot), [C::UPDATE_STARTD_AD, C::QUERY_STARTD_ADS, C::INVALIDATE_STARTD_ADS], STARTD),
    (Some(Kind::Master), [C::UPDATE_MASTER_AD, C::QUERY_MASTER_ADS, C::INVALIDATE_MASTER_ADS], MASTER),
    (Some(Kind::Schedd), [C::UPDATE_SCHEDD_AD, C::QUERY_SCHEDD_ADS, C::INVALIDATE_SCHEDD_ADS], SCHEDD),
    (Some(Kind::Submitter), [C::UPDATE_SUBMITTOR_AD, C::QUERY_SUBMITTOR_ADS, C::INVALIDATE_SUBMITTOR_ADS], SCHEDD),
    (Some(Kind::Collector), [C::UPDATE_COLLECTOR_AD, C::QUERY_COLLECTOR_ADS, C::INVALIDATE_COLLECTOR_ADS], DAEMON),
    (Some(Kind::Negotiator), [C::UPDATE_NEGOTIATOR_AD, C::QUERY_NEGOTIATOR_ADS, C::INVALIDATE_NEGOTIATOR_ADS], NEGOTIATOR),
    (Some(Kind::Accounting), [C::UPDATE_ACCOUNTING_AD, C::QUERY_ACCOUNTING_ADS, C::INVALIDATE_ACCOUNTING_ADS], NEGOTIATOR),
    (Some(Kind::Grid), [C::UPDATE_GRID_AD, C::QUERY_GRID_ADS, C::INVALIDATE_GRID_ADS], DAEMON),
    (Some(Kind::License), [C::UPDATE_LICENSE_AD, C::QUERY_LICENSE_ADS, C::INVALIDATE_LICENSE_ADS], DAEMON),
    (Some(Kind::Storage), [C::UPDATE_STORAGE_AD, C::QUERY_STORAGE_ADS, C::INVALIDATE_STORAGE_ADS], DAEMON),
    (Some(Kind::Had), [C::UPDATE_HAD_AD, C::QUERY_HAD_ADS, C::INVALIDATE_HAD_ADS], DAEMON),
    (Some(Kind::CheckpointServer), [C::UPDATE_CKPT_SRVR_AD, C::QUERY_CKPT_SRVR_ADS, C::INVALIDATE_CKPT_SRVR_ADS], DAEMON),
    (None, [C::UPDATE_AD_GENERIC, C::QUERY_GENERIC_ADS, C::INVALIDATE_ADS_GENERIC], DAEMON),
];

const OTHERS: [(C, &[Level]); 7] = [
    (C::UPDATE_STARTD_AD_WITH_ACK, STARTD),
    (C::MERGE_STARTD_AD, NEGOTIATOR),
    // Open to all, since the handler checks that the ad is the sender's own.
    (C::UPDATE_OWN_SUBMITTOR_AD, &[Level::Daemon, Level::Allow]),
    (C::QUERY_STARTD_PVT_ADS, NEGOTIATOR),
    (C::QUERY_ANY_ADS, READ),
    (C::QUERY_MULTIPLE_ADS, READ),
    (C::QUERY_MULTIPLE_PVT_ADS, NEGOTIATOR),
];

impl Action {
    pub(crate) fn of(command: C) -> Option<Self> {
        match command {
            C::UPDATE_STARTD_AD_WITH_ACK | C::MERGE_STARTD_AD => Some(Self::Update(Some(Kind::Slot))),
            C::UPDATE_OWN_SUBMITTOR_AD => Some(Self::Update(Some(Kind::Submitter))),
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
pub(crate) fn to_change(kind: &Kind) -> [C; 2] {
    let kind = if *kind == Kind::StartDaemon { &Kind::Slot } else { kind };
    let [.., generic] = &FAMILIES;
    let (_, [update, _, invalidate], _) = FAMILIES.iter().find(|(of, ..)| of.as_ref() == Some(kind)).unwrap_or(generic);
    [*update, *invalidate]
}

/// `None` for a command that no collector forwards.
pub(crate) fn levels_to_change(command: C) -> Option<&'static [Level]> {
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
        match Action::of(command[0]) {
            Some(Action::Query(kind)) => {
                daemon.route(command, levels, move |request| this.clone().serve_query(request, kind.clone()));
            }
            Some(Action::Invalidate(kind)) => {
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
