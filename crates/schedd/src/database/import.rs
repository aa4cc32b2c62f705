//! Reading the jobs and the users of a stock schedd from its `job_queue.log`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use eyrie_classad::{Ad, AdBuilder, Expr, Value};
use eyrie_job::{HoldCode, JobId, JobStatus, RunsOn, attr};
use eyrie_queue::{ClaimedSlot, JobRow, UserRecords, check_features, is_proof_of_identity, status_of};
use eyrie_store::journal::{self, JournalEntry};
use tracing::warn;

use super::error::QueueImportError;
use super::export;
use super::live_log::LIVE_LOG_MARK;
use super::log_writer::NEXT_CLUSTER_NUM;
use super::records::{ClusterIdentity, QueueChanges};

/// HTCondor's values of `JobMaterializePaused` for a factory that makes no more jobs: it is done, or was removed.
const FACTORY_HAS_ENDED: [i64; 2] = [2, 3];

#[derive(Default)]
pub(super) struct StockContents {
    pub(super) next_cluster: u32,
    pub(super) clusters: Vec<StockCluster>,
    pub(super) users: UserRecords,
    /// Whether the stock schedd started from a file that Eyrie wrote for it.
    pub(super) is_from_eyrie: bool,
    /// If that file had Eyrie's jobs, the count of saves that they were of.
    pub(super) handed_over: Option<i64>,
    /// Whether the stock schedd was made to start from Eyrie's live log.
    pub(super) is_from_live_log: bool,
}

pub(super) struct StockCluster {
    pub(super) number: u32,
    ad: Ad,
    entry: JournalEntry,
    /// By process id.
    pub(super) jobs: BTreeMap<u32, JournalEntry>,
}

/// What an ad of the log is, by its key.
enum LogKey {
    Header,
    UserRecord,
    Cluster(u32),
    Job(JobId),
    /// A job set, or another record that holds no job.
    Other,
}

/// Reads the log, and leaves it as it is.
pub(super) fn read(path: &Path) -> Result<StockContents, QueueImportError> {
    if let Some(line) = first_garbled_line(BufReader::new(File::open(path)?))? {
        return Err(QueueImportError::GarbledLine(line));
    }
    let journal = journal::read(BufReader::new(File::open(path)?), |_| true)?;
    if let Some(line) = journal.unfinished {
        warn!(
            "{} ends within the write that begins at line {line}, which is left out. After a crash of the stock schedd that \
             is right; otherwise the file is damaged, and jobs may be missing",
            path.display()
        );
    } else if journal.ads.is_empty() {
        warn!("{} is empty; if the stock schedd had jobs, the file is damaged and they are missing", path.display());
    }
    let mut stock = StockContents::default();
    let mut clusters = BTreeMap::new();
    let mut jobs = Vec::new();
    for (key, entry) in journal.ads {
        match LogKey::parse(&key).ok_or(QueueImportError::BadKey(entry.line))? {
            LogKey::Header => stock.read_header(&whole_ad(&entry)),
            LogKey::UserRecord => stock.users.insert(whole_ad(&entry)),
            LogKey::Cluster(number) => {
                clusters.insert(number, StockCluster { number, ad: whole_ad(&entry), entry, jobs: BTreeMap::new() });
            }
            LogKey::Job(id) => jobs.push((id, entry)),
            LogKey::Other => {}
        }
    }
    for (id, entry) in jobs {
        let cluster = clusters.get_mut(&id.cluster).ok_or(QueueImportError::NoCluster { line: entry.line, id })?;
        cluster.jobs.insert(id.proc, entry);
    }
    stock.next_cluster = stock.next_cluster.max(clusters.keys().last().map_or(1, |last| last + 1));
    stock.clusters = clusters.into_values().collect();
    Ok(stock)
}

/// Holds a job that must not run as it was found.
pub(super) fn hold(job: &mut AdBuilder, why: &str) {
    job.set(attr::JOB_STATUS, JobStatus::Held).set(attr::HOLD_REASON, why);
    job.set(attr::HOLD_REASON_CODE, HoldCode::UNSPECIFIED);
}

impl StockContents {
    /// Checks that Eyrie can go on from this queue without losing a job, or dropping a guard.
    pub(super) fn check(&self) -> Result<(), QueueImportError> {
        if let Some(record) = self.users.iter().find(|record| record.int("MaxJobsRunning").is_some()) {
            let name = record.string(attr::USER).or(record.string("Name")).unwrap_or_default();
            return Err(QueueImportError::MaxJobsRunning(name.into()));
        }
        self.clusters.iter().try_for_each(|cluster| cluster.check(&self.users))
    }

    fn read_header(&mut self, header: &Ad) {
        self.next_cluster = header.int(NEXT_CLUSTER_NUM).and_then(|number| number.try_into().ok()).unwrap_or(1);
        self.is_from_eyrie = header.attribute(export::CHECKSUM).is_some();
        self.handed_over = header.int(export::HANDED_OVER);
        self.is_from_live_log = header.attribute(LIVE_LOG_MARK).is_some();
    }
}

impl StockCluster {
    pub(super) fn identity(&self) -> ClusterIdentity {
        ClusterIdentity::of(self.number, &self.ad)
    }

    /// `handed_over` is the cluster as Eyrie had it, if Eyrie handed it over.
    pub(super) fn add_to(self, changes: &mut QueueChanges, handed_over: Option<&Ad>) {
        if self.jobs.is_empty() {
            return;
        }
        // To some HTCondor releases these are attributes like any other, which a job's owner can set.
        let is_believed = |name: &str| {
            let is_eyries = name.get(..5).is_some_and(|start| start.eq_ignore_ascii_case("Eyrie"));
            !(is_proof_of_identity(name) || is_eyries && handed_over.is_none())
        };
        let mut cluster = ad_of(None, &self.entry, is_believed).edit();
        for attribute in handed_over.iter().flat_map(|ad| ad.iter()) {
            if is_proof_of_identity(attribute.name().as_str()) {
                cluster.copy(attribute.name().as_str(), attribute);
            }
        }
        let cluster = cluster.build();
        let unreadable_in_cluster = unreadable_attribute(&self.entry);
        for (proc, entry) in &self.jobs {
            let job = ad_of(Some(&cluster), entry, is_believed);
            let row = job_row(&job, &cluster, entry, unreadable_in_cluster.or_else(|| unreadable_attribute(entry)));
            changes.jobs.push((JobId { cluster: self.number, proc: *proc }, Some(row)));
        }
        changes.clusters.push((self.number, Some(cluster)));
    }

    fn check(&self, users: &UserRecords) -> Result<(), QueueImportError> {
        if self.has_jobs_to_materialize() {
            return Err(QueueImportError::UnfinishedFactory(self.number));
        }
        // Unlike a job's, the `OsUser` of a user's record is the schedd's own word.
        let record = self.ad.string(attr::USER).and_then(|user| users.of_user(&user));
        match record.and_then(|record| record.string(attr::OS_USER)).zip(self.ad.string(attr::OWNER)) {
            Some((os_user, owner)) if os_user != owner => Err(QueueImportError::OtherOsUser {
                cluster: self.number,
                os_user: os_user.into(),
                owner: owner.into(),
            }),
            _ => Ok(()),
        }
    }

    fn has_jobs_to_materialize(&self) -> bool {
        let has_ended = self.ad.int("JobMaterializePaused").is_some_and(|mode| FACTORY_HAS_ENDED.contains(&mode));
        let progress = self.ad.int("JobMaterializeNextProcId").zip(self.ad.int("TotalSubmitProcs"));
        let has_made_all = progress.is_some_and(|(next, total)| next >= total);
        self.ad.attribute("JobMaterializeDigestFile").is_some() && !has_ended && !has_made_all
    }
}

impl LogKey {
    fn parse(key: &str) -> Option<Self> {
        let (cluster, proc) = key.split_once('.')?;
        let cluster = u32::try_from(cluster.parse::<i32>().ok()?).ok()?;
        Some(match (cluster, proc.parse::<i32>().ok()?) {
            (0, 0) => Self::Header,
            (0, 1..) => Self::UserRecord,
            (_, -1) => Self::Cluster(cluster),
            (_, proc @ 0..) => Self::Job(JobId { cluster, proc: proc as u32 }),
            _ => Self::Other,
        })
    }
}

/// The journal's reader passes over all that follows an unfinished write, and takes any bytes for a value. So it would
/// miss a garbled end of a transaction, and a block of zeros that has swallowed whole lines.
fn first_garbled_line(file: impl BufRead) -> io::Result<Option<usize>> {
    for (number, line) in (1..).zip(file.split(b'\n')) {
        let line = line?;
        let text = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
        let is_operation = matches!(text, [b'1', b'0', b'1'..=b'7'] | [b'1', b'0', b'1'..=b'7', b' ' | b'\t', ..]);
        if !(is_operation || b"10".starts_with(text)) || text.contains(&0) {
            return Ok(Some(number));
        }
    }
    Ok(None)
}

/// The job as Eyrie stores it: running if it can be found again, and held if it must not run as it is.
fn job_row(job: &Ad, cluster: &Ad, entry: &JournalEntry, unreadable: Option<&str>) -> JobRow {
    let status = status_of(job);
    let mut ad = job.edit();
    if !status.is_final()
        && let Some(why) = reason_to_hold(job, unreadable)
    {
        hold(&mut ad, &why);
        return JobRow { ad: ad.build(), cluster: cluster.clone(), claim: None };
    }
    let claim = if status.is_running() { slot_claim(job, entry) } else { None };
    ad.set(attr::JOB_STATUS, if status.is_running() && claim.is_none() { JobStatus::Idle } else { status });
    JobRow { ad: ad.build(), cluster: cluster.clone(), claim: claim.map(|claim| claim.to_stored()) }
}

fn slot_claim(job: &Ad, entry: &JournalEntry) -> Option<ClaimedSlot> {
    if RunsOn::of(job) != RunsOn::Slot {
        return None;
    }
    let claim_id = Expr::parse(&entry.fields.get("claimid")?.text).ok()?;
    Some(ClaimedSlot::new(&job.string(attr::STARTD_IP_ADDR)?, claim_id.as_literal()?.as_str()?))
}

fn reason_to_hold(job: &Ad, unreadable: Option<&str>) -> Option<String> {
    if let Err(why) = check_features(job) {
        return Some(why.to_string());
    }
    if RunsOn::of(job) == RunsOn::Ec2 && job.string(attr::GRID_JOB_ID).is_some() {
        return Some("HTCondor started its instance; end that by hand, since a release starts another".into());
    }
    let name = unreadable?;
    Some(format!("Its {name} could not be read from HTCondor's queue; set it with condor_qedit, and release the job"))
}

/// The name of an attribute whose value does not parse.
fn unreadable_attribute(entry: &JournalEntry) -> Option<&str> {
    let parses = |text: &str| Value::literal(text).is_some() || Expr::parse(text).is_ok();
    Some(&entry.fields.values().find(|field| !parses(&field.text))?.name)
}

fn whole_ad(entry: &JournalEntry) -> Ad {
    ad_of(None, entry, |_| true)
}

fn ad_of(base: Option<&Ad>, entry: &JournalEntry, is_wanted: impl Fn(&str) -> bool) -> Ad {
    let mut ad = base.map_or_else(Ad::builder, Ad::edit);
    for field in entry.fields.values().filter(|field| is_wanted(&field.name)) {
        ad.set_text(&field.name, &field.text);
    }
    ad.build()
}
