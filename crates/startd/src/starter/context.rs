//! What a starter knows before it has its job: its slot, its claim, and the parts of the startd that it may use.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, AdBuilder};
use eyrie_daemon::Daemon;
use eyrie_exec::{CgroupParent, Isolation, Launcher};
use eyrie_job::{HoldCode, StopReason, attr};
use eyrie_os_user::{OsUser, OsUserCache};
use tokio::sync::watch;

use crate::activation::StarterOrder;
use crate::claim_id::ClaimIdText;
use crate::host_facts::is_own_host;
use crate::plugins::SharedPlugins;
use crate::resources::Resources;
use crate::scratch_disk::ScratchDisk;
use crate::settings::{ProgramSettings, StartdSettings};
use crate::shared_machine::SharedMachine;
use crate::slot_id::SlotId;

/// What all starters of one startd share.
pub(crate) struct StarterServices {
    pub(crate) daemon: Arc<Daemon>,
    pub(crate) machine: Arc<SharedMachine>,
    pub(crate) launcher: Launcher,
    pub(crate) scratch_disk: Arc<ScratchDisk>,
    /// `None` if the startd cannot make cgroups.
    pub(crate) cgroups: Option<CgroupParent>,
    pub(crate) plugins: SharedPlugins,
    /// The user that the startd runs as.
    pub(crate) own_user: Arc<OsUser>,
    pub(crate) users: OsUserCache,
}

/// The starter of one job.
pub(crate) struct Starter {
    pub(crate) services: Arc<StarterServices>,
    /// The settings when the job started, which it keeps through a reconfig.
    pub(crate) settings: Arc<StartdSettings>,
    pub(crate) claim_id: ClaimIdText,
    pub(crate) slot_id: SlotId,
    /// The slot's ad when the job started, with its whole policy.
    pub(crate) slot_ad: Ad,
    /// What the starter tells the shadow of itself.
    pub(crate) starter_ad: Ad,
    pub(crate) resources: Resources,
    /// The path of the job's scratch folder.
    pub(crate) scratch: PathBuf,
    /// Where the claim came from, if that is known.
    pub(crate) schedd_ip: Option<IpAddr>,
    /// How long the job outlasts its connection to the shadow. It is zero if the shadow cannot reconnect.
    pub(crate) lease: Duration,
    /// The slot gives its orders here, and the starter adds its own.
    pub(crate) orders: watch::Sender<StarterOrder>,
    /// What the slot and the shadow are told of the job.
    pub(crate) usage: watch::Sender<Ad>,
}

impl Starter {
    pub(super) fn program_settings(&self) -> &ProgramSettings {
        &self.settings.starter.program
    }

    /// Gives the job an order of the starter's own, and returns whether that changed anything.
    ///
    /// A job that leaves on an order is reported as evicted, and one that leaves without as having met an error.
    pub(super) fn order(&self, order: StarterOrder) -> bool {
        self.orders.send_if_modified(|current| current.advance(order))
    }

    /// Why the job has been told to leave, if it has.
    pub(super) fn stop_reason(&self) -> Option<StopReason> {
        self.orders.borrow().stop_reason().cloned()
    }

    /// Waits until the job is to vacate or to be killed.
    pub(super) async fn told_to_leave(&self) -> StopReason {
        self.wait_for_order(|order| order.stop_reason().is_some()).await
    }

    /// Waits until the job is to be killed.
    pub(super) async fn told_to_die(&self) -> StopReason {
        self.wait_for_order(|order| matches!(order, StarterOrder::Kill(_))).await
    }

    pub(super) fn current_usage(&self) -> Ad {
        self.usage.borrow().clone()
    }

    pub(super) fn update_usage(&self, change: impl FnOnce(&mut AdBuilder)) {
        self.usage.send_modify(|usage| {
            let mut ad = usage.edit();
            change(&mut ad);
            *usage = ad.build();
        });
    }

    /// Whether the job's files are transferred. If they are not, it finds them on a shared file system.
    pub(super) fn transfers_files(&self, job: &Ad) -> bool {
        let own_domain = &self.settings.starter.filesystem_domain;
        match job.string(attr::SHOULD_TRANSFER_FILES).map(|choice| choice.to_uppercase()).as_deref() {
            Some("NO") => false,
            Some("YES") => true,
            _ => !job.string(attr::FILE_SYSTEM_DOMAIN).is_some_and(|domain| domain.eq_ignore_ascii_case(own_domain)),
        }
    }

    pub(super) fn is_schedd_local(&self) -> bool {
        self.schedd_ip.is_some_and(|ip| is_own_host(&self.services.daemon, ip))
    }

    /// What the job may reach, if it is to be isolated.
    pub(super) fn isolation(&self) -> Option<&Isolation> {
        let settings = self.program_settings();
        if self.is_schedd_local() { settings.isolation.as_ref() } else { settings.remote_isolation.as_ref() }
    }

    async fn wait_for_order(&self, is_wanted: fn(&StarterOrder) -> bool) -> StopReason {
        let mut orders = self.orders.subscribe();
        // The channel cannot close, since this starter holds a sender.
        let reason = orders.wait_for(is_wanted).await.ok().and_then(|order| order.stop_reason().cloned());
        reason.unwrap_or_else(lease_expired)
    }
}

pub(super) fn lease_expired() -> StopReason {
    StopReason::new(HoldCode::RECONNECT_FAILED, "The schedd did not come back within the job's lease")
}

/// Whether the reason has one of the codes for a hold, which the shadow must be told as an error.
///
/// A subcode can still make the schedd run such a job again; [`StopReason::is_requeue`] knows of those.
pub(super) fn has_hold_code(reason: &StopReason) -> bool {
    reason.code < HoldCode::VACATE_BASE
}
