//! The pool's users, who submit, edit, hold, release and remove jobs with Eyrie's own client, and note what they are told.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, Expr};
use eyrie_client::{EditError, JobAction, JobQuery, PoolClient, QueueError, ScheddClient, SubmitJobsError};
use eyrie_config::{Config, ConfigSource};
use eyrie_daemon::{DaemonClient, NetworkSettings};
use eyrie_job::{JobId, JobStatus, attr};
use eyrie_security::SecuritySettings;
use eyrie_submit::{Submission, SubmitDescription, SubmitSettings};
use eyrie_wire::Address;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::{sleep, sleep_until};

use crate::lifeline::Lifeline;
use crate::machine::{PORT, ip_of};
use crate::record::{PoolRecord, RecordedEdit, RecordedJob, ToolVerdict};
use crate::scenario::{ClusterPlan, MachineRole, Scenario, USERS, UserAction};

/// The event log that all jobs share, in the users' folder.
pub(crate) const USER_LOG: &str = "jobs.log";
const PROGRAM: &str = "program";
/// How often the users look whether the pool has drained.
const LOOK_INTERVAL: Duration = Duration::from_secs(20);

/// The file to which a job's standard output comes back, in the users' folder.
pub(crate) fn output_file(job: JobId) -> String {
    format!("{job}.out")
}

pub(crate) struct PoolUsers {
    login: Arc<Lifeline>,
    record: Arc<Mutex<PoolRecord>>,
    /// The users' folder, which the schedd's machine mounts too.
    home: PathBuf,
    tools: BTreeMap<&'static str, UserTools>,
    pool: PoolClient,
}

struct UserTools {
    schedd: ScheddClient,
    submit_settings: SubmitSettings,
}

impl PoolUsers {
    /// Call it inside the process of the login machine, whose config `source` is.
    pub(crate) fn new(login: Arc<Lifeline>, source: &ConfigSource, record: Arc<Mutex<PoolRecord>>) -> Arc<Self> {
        let home = login.machine.folder.clone();
        std::fs::write(home.join(PROGRAM), "#!/bin/sh\n").expect("the users' folder is new");
        let config_of = |user| {
            let source = source.replacing("SEC_CLAIMTOBE_USER", Some(user)).replacing("USERNAME", Some(user));
            Config::load(&source, "SUBMIT", None).expect("the users' config is sound")
        };
        let configs = USERS.map(config_of);
        let tools = USERS.into_iter().zip(configs.iter().map(UserTools::new)).collect();
        let pool = PoolClient::new(configs[0].clone(), None).expect("the users' config is sound");
        Arc::new(Self { login, record, home, tools, pool })
    }

    /// Does what the scenario says, waits for the pool to drain, and reads the history.
    pub(crate) async fn run(self: Arc<Self>, scenario: Arc<Scenario>) {
        let mut actions = JoinSet::new();
        for &(time, action) in &scenario.actions {
            actions.spawn(self.clone().act_at(time, action));
        }
        actions.join_all().await;
        sleep_until(self.login.instant(scenario.calm)).await;
        loop {
            match self.history_once_drained(&scenario).await {
                Ok(history) => return self.record.lock().history = Some(history),
                Err(undrained) => self.record.lock().undrained = undrained.to_string(),
            }
            sleep(LOOK_INTERVAL).await;
        }
    }

    async fn act_at(self: Arc<Self>, time: Duration, action: UserAction) {
        sleep_until(self.login.instant(time)).await;
        let known = Vec::from_iter(self.record.lock().jobs.iter().map(|(id, job)| (*id, job.plan.user)));
        match (action, fastrand::choice(known)) {
            (UserAction::Submit(plan), _) => self.submit(plan).await,
            (_, None) => {}
            (UserAction::Edit, Some((job, user))) => {
                self.edit(user, job, format!("EditedAt{}", time.as_millis())).await
            }
            (UserAction::Hold(lasts), Some((job, user))) => {
                self.act_on(user, job, JobAction::Hold).await;
                sleep(lasts).await;
                self.act_on(user, job, JobAction::Release).await;
            }
            (UserAction::Remove, Some((job, user))) => {
                self.record.lock().jobs.entry(job).and_modify(|job| job.may_be_removed = true);
                self.act_on(user, job, JobAction::Remove).await;
            }
        }
    }

    async fn submit(&self, plan: ClusterPlan) {
        let ClusterPlan { user, jobs, cpus, seconds, exit_code, needs_license } = plan;
        let limits = if needs_license { "concurrency_limits = license" } else { "" };
        let text = format!(
            "executable = {PROGRAM}
             arguments = $(Cluster).$(Process) {seconds} {exit_code}
             output = $(Cluster).$(Process).out
             log = {USER_LOG}
             should_transfer_files = yes
             request_cpus = {cpus}
             request_memory = 128M
             request_disk = 1M
             {limits}
             queue {jobs}"
        );
        let tools = &self.tools[user];
        let description = SubmitDescription::new("simulated.sub", &text, &self.home);
        let mut submission = Submission::new(&description, &tools.submit_settings).expect("the submit file is sound");
        let (cluster, verdict) = match tools.schedd.submit(|cluster| submission.next_job(cluster)).await {
            Ok(receipt) => (receipt.cluster, ToolVerdict::Acknowledged),
            Err(SubmitJobsError::Queue { cause: QueueError::InDoubt(cluster, _), .. }) => {
                (cluster, ToolVerdict::InDoubt)
            }
            Err(why) => {
                tracing::info!("{why}");
                return self.note(format_args!("{user} fails to submit"));
            }
        };
        self.note(format_args!("{user} submits cluster {cluster}: {verdict:?}, {plan:?}"));
        let mut record = self.record.lock();
        for id in (0..jobs).map(|proc| JobId { cluster, proc }) {
            // The id of a cluster that was never saved may be given out again.
            let is_taken = record.jobs.get(&id).is_some_and(|job| job.submission == ToolVerdict::Acknowledged);
            if !is_taken {
                record.jobs.insert(id, RecordedJob { plan, submission: verdict, may_be_removed: false });
            } else if verdict == ToolVerdict::Acknowledged {
                record.reused_ids.insert(id);
            }
        }
    }

    async fn edit(&self, user: &str, job: JobId, attribute: String) {
        let verdict = match self.tools[user].schedd.edit(job, &attribute, &always_true()).await {
            Ok(()) => ToolVerdict::Acknowledged,
            Err(EditError::InDoubt(_)) => ToolVerdict::InDoubt,
            Err(_) => ToolVerdict::Failed,
        };
        self.note(format_args!("{user} sets {attribute} in {job}: {verdict:?}"));
        self.record.lock().edits.push(RecordedEdit { job, attribute, verdict });
    }

    async fn act_on(&self, user: &str, job: JobId, action: JobAction) {
        match self.tools[user].schedd.act_on_jobs(action, &[job], "the simulation wills it").await {
            Ok(outcomes) => self.note(format_args!("{user} asks to {action:?} {job}: {outcomes:?}")),
            Err(why) => self.note(format_args!("{user} asks to {action:?} {job}: {why}")),
        }
    }

    /// The pool has drained when the queue is empty, and the collector shows every CPU unclaimed. Held jobs are released
    /// on the way, since a fault can hold a job or lose its release.
    async fn history_once_drained(&self, scenario: &Scenario) -> Result<Vec<Ad>, Undrained> {
        let schedd = &self.tools[USERS[0]].schedd;
        let all = JobQuery { constraint: &always_true(), projection: &[], limit: None };
        let mut queue = Vec::new();
        let projection = &[attr::CLUSTER_ID, attr::PROC_ID, attr::JOB_STATUS, attr::OWNER];
        schedd.queue(JobQuery { projection, ..all }, |job| queue.push(job)).await?;
        let mut left = Vec::new();
        for job in queue {
            let (id, status) = JobId::of(&job).zip(JobStatus::of(&job)).expect("every job has an id and a status");
            if status == JobStatus::Held {
                self.act_on(&job.string(attr::OWNER).unwrap_or_default(), id, JobAction::Release).await;
            }
            left.push(format!("{id} is {status:?}"));
        }
        if !left.is_empty() {
            return Err(Undrained::Jobs(left.join(", ")));
        }

        let slots = self.pool.list("Machine", &["State", "Cpus"]).await?;
        let unclaimed = slots.iter().filter(|slot| slot.string("State").as_deref() == Some("Unclaimed"));
        let free = unclaimed.filter_map(|slot| slot.int("Cpus")).sum();
        let total = scenario.workers.iter().map(|worker| i64::from(worker.cpus)).sum();
        if free != total {
            return Err(Undrained::Cpus { free, total });
        }

        let mut history = Vec::new();
        schedd.history(all, None, |job| history.push(job)).await?;
        Ok(history)
    }

    fn note(&self, what: std::fmt::Arguments) {
        self.login.trace.event(self.login.now(), what);
    }
}

#[derive(Debug, thiserror::Error)]
enum Undrained {
    #[error("{0}")]
    Jobs(String),
    #[error("the collector shows {free} unclaimed CPUs, and the pool has {total}")]
    Cpus { free: i64, total: i64 },
    #[error(transparent)]
    Schedd(#[from] eyrie_client::JobQueryError),
    #[error(transparent)]
    Collector(#[from] eyrie_daemon::DialError),
}

impl UserTools {
    fn new(config: &Config) -> Self {
        let security = SecuritySettings::read(config).expect("the users' config is sound");
        let network = NetworkSettings::read(config).expect("the users' config is sound");
        let address = Address::of(SocketAddr::new(ip_of(MachineRole::Schedd), PORT), &[]);
        Self {
            schedd: ScheddClient::new(Arc::new(DaemonClient::new(security, network)), "the schedd", address),
            submit_settings: SubmitSettings::read(config).expect("the users' config is sound"),
        }
    }
}

fn always_true() -> Expr {
    Expr::parse("true").expect("it is a literal")
}
