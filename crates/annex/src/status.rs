//! Finding a user's annexes among the jobs of a schedd, and stopping one.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use eyrie_classad::{Ad, Expr, Value};
use eyrie_client::{JobAction, JobQuery, PoolClient, ScheddClient};
use eyrie_host::Instant;
use eyrie_job::{JobStatus, attr};
use serde::Serialize;

use crate::error::{AnnexLookupError, AnnexStopError};
use crate::files::user_data_folder;

const ATTRIBUTES: [&str; 8] = [
    attr::EYRIE_ANNEX,
    attr::EYRIE_LEASE_END,
    attr::EC2_USER_DATA_FILE,
    attr::JOB_STATUS,
    attr::GRID_JOB_STATUS,
    attr::EYRIE_INSTANCE_TYPE,
    attr::EYRIE_CLOUD_PROBLEM,
    attr::HOLD_REASON,
];
const MAX_PROBLEMS: usize = 10;
const STOP_POLL_INTERVAL: Duration = Duration::from_millis(500);

/// How one annex is doing.
#[derive(Default, Serialize)]
pub struct AnnexStatus {
    /// A Unix time.
    pub lease_end: Option<i64>,
    /// Its jobs, counted by the state of their instances.
    pub states: BTreeMap<String, usize>,
    /// Its instances, counted by their type.
    pub types: BTreeMap<String, usize>,
    /// How many of its slots the collector lists. `None` if that does not answer.
    pub slots: Option<usize>,
    pub problems: BTreeSet<String>,
    #[serde(skip)]
    user_data: PathBuf,
}

/// Gives the user's annexes by name: all of them, or the one named.
pub async fn annex_statuses(
    pool: &PoolClient,
    schedd: &ScheddClient,
    name: Option<&str>,
) -> Result<BTreeMap<String, AnnexStatus>, AnnexLookupError> {
    let mut annexes = find_annexes(pool, schedd, name).await?;
    for (name, annex) in &mut annexes {
        let wanted = format!("GLIDEIN_Site == {} && DynamicSlot =!= true", Value::from(name.as_str()));
        let slots = pool.query(Ad::builder().set_text(attr::REQUIREMENTS, &wanted), "Machine", &["Name"]).await;
        annex.slots = slots.ok().map(|slots| slots.len());
    }
    Ok(annexes)
}

/// Removes the annex's jobs, and waits until the schedd has terminated their instances.
pub async fn stop_annex(
    pool: &PoolClient,
    schedd: &ScheddClient,
    name: &str,
    timeout: Duration,
) -> Result<(), AnnexStopError> {
    let began = Instant::now();
    let annex = find_annexes(pool, schedd, Some(name)).await?.remove(name);
    let user_data = annex.ok_or_else(|| AnnexStopError::NoSuchAnnex(name.into()))?.user_data;
    let removed = schedd.act_on_matching(JobAction::Remove, &jobs_of(pool, Some(name))?, "via eyrie annex stop").await;
    removed.map_err(|cause| AnnexStopError::Remove { schedd: schedd.name.clone(), cause })?;
    while let Some(mut annex) = find_annexes(pool, schedd, Some(name)).await?.remove(name) {
        if began.elapsed() >= timeout {
            return Err(AnnexStopError::TimedOut {
                instances: annex.states.values().sum(),
                problem: annex.problems.pop_first(),
            });
        }
        tokio::time::sleep(STOP_POLL_INTERVAL).await;
    }
    // The file is not here if the annex was started from another host.
    let _ = std::fs::remove_file(user_data_folder()?.join(user_data.file_name().unwrap_or_default()));
    Ok(())
}

/// As [`annex_statuses`], without asking the collector for slots.
pub(crate) async fn find_annexes(
    pool: &PoolClient,
    schedd: &ScheddClient,
    name: Option<&str>,
) -> Result<BTreeMap<String, AnnexStatus>, AnnexLookupError> {
    let mut annexes = BTreeMap::<String, AnnexStatus>::new();
    let query = JobQuery { constraint: &jobs_of(pool, name)?, projection: &ATTRIBUTES, limit: None };
    let add = |job: Ad| annexes.entry(job.string(attr::EYRIE_ANNEX).unwrap_or_default().into()).or_default().add(&job);
    schedd.queue(query, add).await?;
    Ok(annexes)
}

fn jobs_of(pool: &PoolClient, name: Option<&str>) -> Result<Expr, AnnexLookupError> {
    let which = name.map_or("isString(EyrieAnnex)".into(), |name| format!("EyrieAnnex =?= {}", Value::from(name)));
    Ok(Expr::parse(&format!("{which} && Owner == {}", Value::from(pool.user_name()?)))?)
}

impl AnnexStatus {
    fn add(&mut self, job: &Ad) {
        self.user_data = job.string(attr::EC2_USER_DATA_FILE).unwrap_or_default().as_ref().into();
        self.lease_end = job.int(attr::EYRIE_LEASE_END);
        let instance_state = job.string(attr::GRID_JOB_STATUS);
        if instance_state.is_some()
            && let Some(kind) = job.string(attr::EYRIE_INSTANCE_TYPE)
        {
            *self.types.entry(kind.into()).or_default() += 1;
        }
        let state = match JobStatus::of(job) {
            Some(JobStatus::Removed) => "stopping",
            Some(JobStatus::Held) => "held",
            _ => instance_state.as_deref().unwrap_or("waiting"),
        };
        *self.states.entry(state.into()).or_default() += 1;
        if self.problems.len() < MAX_PROBLEMS
            && let Some(problem) = job.string(attr::HOLD_REASON).or(job.string(attr::EYRIE_CLOUD_PROBLEM))
        {
            self.problems.insert(problem.into());
        }
    }
}
