//! The start of a process, in the order that root demands: bind the ports, give up root, and only then open files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use eyrie_config::ConfigSource;
use eyrie_daemon::{ClaimId, Inheritance, ParentMaster};
use nix::unistd::{Uid, getppid};
use tokio::sync::mpsc;
use tracing::{info, warn};

use super::{DaemonNames, Supervisor};
use crate::daemon_list::COLLECTOR;
use crate::dashboard::DashboardServer;
use crate::instance_lock::InstanceLock;
use crate::log::{self, LogOutputs};
use crate::order::{MasterOrder, StopMode, order_channel};
use crate::plan::{DaemonSpec, MasterPlan, ProcessRole};
use crate::ports::OpenPorts;
use crate::privileges::{give_up_root, set_root_aside};
use crate::root_helper::{RootHelper, RootHelperSetup};
use crate::running::RunningDaemons;
use crate::saved_state::SavedState;
use crate::signals::{forward_glidein_signals, forward_signals};
use crate::under_master::MasterLink;

/// How a process was started, as opposed to what its config says.
pub(crate) struct SupervisorOptions {
    pub(crate) role: ProcessRole,
    /// It is asked each time that the config is read.
    pub(crate) source: Box<dyn FnMut() -> ConfigSource>,
    pub(crate) root_policy: RootPolicy,
    pub(crate) helper_setup: RootHelperSetup,
    /// What a child has got from its master.
    pub(crate) inheritance: Option<Inheritance>,
    /// Folders to make besides those of the config.
    pub(crate) extra_folders: Vec<PathBuf>,
    /// The time after which it exits gracefully.
    pub(crate) run_for: Option<Duration>,
}

/// What a process that root has started does about that.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RootPolicy {
    BecomeCondorUser,
    /// For a pool whose folder belongs to whoever started it.
    StayRoot,
}

impl Supervisor {
    /// Returns once the daemons of this process are listening, and the children have been told to start.
    pub(crate) async fn start(mut options: SupervisorOptions) -> anyhow::Result<Self> {
        let (order_sender, orders) = order_channel();
        match options.role {
            ProcessRole::Glidein => forward_glidein_signals(&order_sender)?,
            _ => forward_signals(&order_sender)?,
        }
        if let Some(run_for) = options.run_for {
            order_sender.send_after(run_for, MasterOrder::Exit(StopMode::Graceful));
        }
        let plan = options.read_plan().await?;
        log::set_format(plan.process.log_format);
        let (parent, sockets) =
            options.inheritance.take().map(|inherited| (inherited.parent, inherited.sockets)).unzip();

        for folder in &options.extra_folders {
            plan.process.make_folder(folder)?;
        }
        plan.process.prepare()?;
        if let Some(folder) = plan.instance_lock.as_deref().and_then(std::path::Path::parent)
            && folder.is_absolute()
        {
            plan.process.make_folder(folder)?;
        }
        let shared_port_cookie: Arc<str> = eyrie_security::shared_port_cookie()?.into();
        let ports = match OpenPorts::bind(&plan, shared_port_cookie.clone(), sockets) {
            // A child's standard error may lead nowhere, so the reason must reach its log file.
            Err(why) if parent.is_some() => {
                options.drop_root(&plan)?;
                options.configure_log(&plan);
                return Err(why);
            }
            ports => ports?,
        };
        let mut dashboard = DashboardServer::default();
        dashboard.apply(plan.web.clone())?;
        create_missing_credentials(&plan);
        let root_helper = options.drop_root(&plan)?;

        options.configure_log(&plan);
        let instance_lock = plan.instance_lock.as_deref().map(InstanceLock::take).transpose()?;
        let founds_family = plan.process.uses_family_session && parent.is_none();
        let family_session = founds_family.then(eyrie_security::new_family_session).transpose()?;
        let family_claim = match &parent {
            Some(parent) if plan.process.uses_family_session => parent.family.clone(),
            _ => family_session.as_deref().and_then(ClaimId::parse),
        };
        // This runs on a thread that takes updates, whose allocator can then reuse the memory of the ads that they replace.
        let (saved_state, plan) = tokio::spawn(async move { (restore_saved_state(&plan), plan) }).await?;
        tokio::spawn(saved_state.clone().keep_saving());

        let (admin_request_sender, admin_requests) = mpsc::channel(16);
        let mut supervisor = Self {
            options,
            in_process: RunningDaemons::new(
                ports,
                saved_state,
                family_claim,
                admin_request_sender,
                order_sender.clone(),
            ),
            children: BTreeMap::new(),
            dashboard,
            names: DaemonNames::default(),
            root_helper,
            family_session,
            shared_port_cookie,
            is_exiting: false,
            admin_requests,
            order_sender,
            orders,
            _instance_lock: instance_lock,
        };
        supervisor.apply(plan).await?;
        supervisor.announce_changes();
        if let Some(parent) = parent {
            supervisor.link_to_master(parent)?;
        }
        Ok(supervisor)
    }

    fn link_to_master(&self, master: ParentMaster) -> anyhow::Result<()> {
        let (ProcessRole::Child { subsystem, has_stock_master, .. }, [running]) =
            (&self.options.role, self.in_process.all())
        else {
            return Ok(());
        };
        // Eyrie's master has its root helper start the children, and that ends when the master does.
        let parent_pid = if *has_stock_master { master.pid } else { getppid().as_raw() };
        MasterLink { master, parent_pid, subsystem, daemon: running.daemon.clone() }.start(&self.order_sender)
    }
}

impl SupervisorOptions {
    pub(crate) fn new(role: ProcessRole, source: ConfigSource) -> Self {
        Self {
            role,
            source: Box::new(move || source.clone()),
            root_policy: RootPolicy::BecomeCondorUser,
            helper_setup: RootHelperSetup::default(),
            inheritance: None,
            extra_folders: Vec::new(),
            run_for: None,
        }
    }

    /// For a config file that is the user's own, and is read instead of `CONDOR_CONFIG`.
    pub(crate) fn with_own_config(role: ProcessRole, config: PathBuf) -> Self {
        let mut options = Self::new(role, ConfigSource::file(&config));
        options.root_policy = RootPolicy::StayRoot;
        options.helper_setup.variables.push(("CONDOR_CONFIG".into(), config.into()));
        options
    }

    pub(super) async fn read_plan(&mut self) -> anyhow::Result<MasterPlan> {
        let source = (self.source)();
        let role = self.role.clone();
        let local_name = self.helper_setup.local_name.clone();
        Ok(eyrie_host::spawn_blocking(move || MasterPlan::read_as(&source, &role, local_name.as_deref())).await??)
    }

    pub(super) fn configure_log(&self, plan: &MasterPlan) {
        let files = plan.in_process.iter().map(|spec| (spec.name.clone(), spec.log.clone())).collect();
        log::set_format(plan.process.log_format);
        log::configure(plan.process.log_level, LogOutputs { files, stderr: self.helper_setup.stderr });
    }

    pub(super) fn start_root_helper(&self, key_paths: Vec<PathBuf>) -> anyhow::Result<RootHelper> {
        RootHelper::start(&self.helper_setup, key_paths).context("cannot start the root helper")
    }

    /// Becomes the condor user, if this is root. A process that gives root up for good leaves a root helper behind.
    fn drop_root(&self, plan: &MasterPlan) -> anyhow::Result<Option<RootHelper>> {
        if self.root_policy == RootPolicy::StayRoot || !Uid::current().is_root() {
            return Ok(None);
        }
        let Some((uid, gid)) = plan.process.account else {
            if !plan.process.has_condor_ids {
                warn!("Eyrie stays root, since there is no user named condor; add one, or set CONDOR_IDS");
            }
            return Ok(None);
        };
        if plan.in_process.iter().any(DaemonSpec::acts_for_users) {
            set_root_aside(uid, gid)?;
            return Ok(None);
        }
        let key_paths =
            BTreeSet::from_iter(plan.in_process.iter().flat_map(|spec| spec.daemon.security.key_reader_paths()));
        let root_helper = self.start_root_helper(key_paths.into_iter().collect())?;
        eyrie_security::install_key_reader(Box::new(root_helper.clone()));
        give_up_root(uid, gid)?;
        Ok(Some(root_helper))
    }
}

/// As in HTCondor, the main collector makes the pool's signing key and certificates at its first start.
fn create_missing_credentials(plan: &MasterPlan) {
    if let Some(collector) = plan.in_process.iter().find(|spec| spec.name == COLLECTOR && spec.is_collector()) {
        for report in collector.daemon.security.create_missing_credentials() {
            info!("{report}");
        }
    }
}

fn restore_saved_state(plan: &MasterPlan) -> Arc<SavedState> {
    let collectors = Vec::from_iter(plan.in_process.iter().filter_map(DaemonSpec::as_starting_collector));
    let daemons = Vec::from_iter(plan.in_process.iter().map(|spec| spec.name.as_str()));
    SavedState::restore(&plan.saved_state, &collectors, &daemons)
}
