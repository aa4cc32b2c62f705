//! Reading the jobs and the users of a stock schedd from its `job_queue.log`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use eyrie_classad::{Ad, AdBuilder, Expr, Value};
use eyrie_job::attr;
use eyrie_store::journal::{self, JournalEntry};
use tracing::warn;

use super::live_log::LIVE_LOG_MARK;
use super::{Changes, QueueDbError, Row, export};
use crate::admission::{check_features, is_proof_of_identity};
use crate::claim::Whereabouts;
use crate::job::{JobId, Place, Status};
use crate::users::UserRecords;

/// Stock's values of `JobMaterializePaused` for a factory that makes no more jobs: it is done, or was removed.
const FACTORY_HAS_ENDED: [i64; 2] = [2, 3];

#[derive(Default)]
pub(super) struct StockContents {
    pub(super) next_cluster: u32,
    pub(super) clusters: Vec<StockCluster>,
    pub(super) users: UserRecords,
    /// Whether the stock schedd started from a file that Eyrie wrote.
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
    pub(super) jobs: BTreeMap<u32, JournalEntry>,
}

/// The file is left as it is.
pub(super) fn read(path: &Path) -> Result<StockContents, QueueDbError> {
    let failed = |why: String| QueueDbError::Import { path: path.into(), why };
    let open = || File::open(path).map(BufReader::new).map_err(|why| failed(why.to_string()));
    if let Some(line) = first_garbled_line(open()?).map_err(|why| failed(why.to_string()))? {
        return Err(failed(format!("it is damaged at line {line}, which is no operation of a journal")));
    }
    let journal = journal::read(open()?, |_| true).map_err(|why| failed(why.to_string()))?;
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
        let numbers =
            key.split_once('.').and_then(|(cluster, proc)| cluster.parse().ok().zip(proc.parse::<i32>().ok()));
        match numbers.filter(|(cluster, _): &(u32, _)| i32::try_from(*cluster).is_ok()) {
            Some((0, 0)) => {
                let header = with_fields(None, &entry, |_| true);
                stock.next_cluster = header.int("NextClusterNum").and_then(|it| it.try_into().ok()).unwrap_or(1);
                stock.is_from_eyrie = header.attribute(export::CHECKSUM).is_some();
                stock.handed_over = header.int(export::HANDED_OVER);
                stock.is_from_live_log = header.attribute(LIVE_LOG_MARK).is_some();
            }
            Some((0, 1..)) => stock.users.insert(with_fields(None, &entry, |_| true)),
            Some((number, -1)) => {
                let ad = with_fields(None, &entry, |_| true);
                clusters.insert(number, StockCluster { number, ad, entry, jobs: BTreeMap::new() });
            }
            Some((cluster, proc @ 0..)) => jobs.push((JobId { cluster, proc: proc as u32 }, entry)),
            // Job sets, and other records that hold no job.
            Some(_) => {}
            None => return Err(failed(format!("it is damaged at line {}: that is no job's id", entry.line))),
        }
    }
    for (id, entry) in jobs {
        let orphan = || failed(format!("it is damaged at line {}: job {id} has no cluster", entry.line));
        clusters.get_mut(&id.cluster).ok_or_else(orphan)?.jobs.insert(id.proc, entry);
    }
    stock.next_cluster = stock.next_cluster.max(clusters.keys().last().map_or(1, |last| last + 1));
    stock.clusters = clusters.into_values().collect();
    Ok(stock)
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

impl StockContents {
    /// Why Eyrie cannot go on from this queue without losing a job, or dropping a guard.
    pub(super) fn obstacle(&self) -> Option<String> {
        if let Some(record) = self.users.iter().find(|record| record.int("MaxJobsRunning").is_some()) {
            let name = record.string(attr::USER).or(record.string("Name")).unwrap_or_default();
            return Some(format!(
                "{name} has a MaxJobsRunning, which Eyrie's schedd does not enforce; lift it with condor_qusers under HTCondor"
            ));
        }
        self.clusters.iter().find_map(|cluster| cluster.obstacle(&self.users))
    }
}

impl StockCluster {
    /// Tells it from another cluster that had the same id.
    pub(super) fn key(&self) -> (u32, i64) {
        (self.number, self.ad.int("QDate").unwrap_or(0))
    }

    /// `known` is the cluster as Eyrie had it, if Eyrie handed it over.
    pub(super) fn add_to(self, changes: &mut Changes, known: Option<&Ad>) {
        if self.jobs.is_empty() {
            return;
        }
        // To some HTCondor releases these are attributes like any other, which a job's owner can set.
        let is_believed = |name: &str| {
            let is_eyries = name.get(..5).is_some_and(|start| start.eq_ignore_ascii_case("Eyrie"));
            !(is_proof_of_identity(name) || is_eyries && known.is_none())
        };
        let mut cluster = with_fields(None, &self.entry, is_believed).edit();
        for proved in known.iter().flat_map(|ad| ad.iter()).filter(|it| is_proof_of_identity(it.name().as_str())) {
            cluster.copy(proved.name().as_str(), proved);
        }
        let cluster = cluster.build();
        let flaw_of_cluster = flaw(&self.entry);
        for (proc, entry) in &self.jobs {
            let job = with_fields(Some(&cluster), entry, is_believed);
            let row = row(job, cluster.clone(), entry, flaw_of_cluster.clone().or_else(|| flaw(entry)));
            changes.jobs.push((JobId { cluster: self.number, proc: *proc }, Some(row)));
        }
        changes.clusters.push((self.number, Some(cluster)));
    }

    fn obstacle(&self, users: &UserRecords) -> Option<String> {
        let number = self.number;
        let ad = &self.ad;
        let has_made_all = ad.int("JobMaterializePaused").is_some_and(|mode| FACTORY_HAS_ENDED.contains(&mode))
            || ad
                .int("JobMaterializeNextProcId")
                .zip(ad.int("TotalSubmitProcs"))
                .is_some_and(|(next, all)| next >= all);
        if ad.attribute("JobMaterializeDigestFile").is_some() && !has_made_all {
            return Some(format!(
                "cluster {number} has jobs yet to materialize, which Eyrie's schedd cannot make; let it finish, or remove \
                 it, under HTCondor"
            ));
        }
        // Unlike a job's, the `OsUser` of a user's record is the schedd's own word.
        let account = users.of_user(&ad.string(attr::USER)?)?.string(attr::OS_USER)?;
        let owner = ad.string(attr::OWNER)?;
        (account != owner).then(|| {
            format!(
                "HTCondor runs cluster {number} as {account}, and Eyrie would run it as its owner, {owner}; let it finish, or \
                 remove it, under HTCondor"
            )
        })
    }
}

pub(super) fn hold(job: &mut AdBuilder, why: &str) {
    job.set(attr::JOB_STATUS, Status::Held as i64).set("HoldReason", why).set(attr::HOLD_REASON_CODE, 0);
}

fn row(job: Ad, cluster: Ad, entry: &JournalEntry, flaw: Option<String>) -> Row {
    let status = Status::of(&job);
    let mut ad = job.edit();
    let claim = entry.fields.get("claimid");
    let claim = claim.and_then(|field| Some(Expr::parse(&field.text).ok()?.as_literal()?.as_str()?.to_owned()));
    let claim = claim
        .zip(job.string("StartdIpAddr"))
        .filter(|_| status == Status::Running && Place::of(&job) == Place::Workers);
    let mut claim = claim.map(|(id, startd)| Whereabouts::text(&startd, &id));
    ad.set(attr::JOB_STATUS, if status == Status::Running && claim.is_none() { Status::Idle } else { status } as i64);
    let has_instance = Place::of(&job) == Place::Cloud && job.string("GridJobId").is_some();
    let orphan =
        has_instance.then(|| "HTCondor started its instance; end that by hand, since a release starts another".into());
    if let Some(why) = check_features(&job).err().or(orphan).or(flaw).filter(|_| !status.is_final()) {
        hold(&mut ad, &why);
        claim = None;
    }
    Row { ad: ad.build(), cluster, claim }
}

/// Why a job must not run as it was read: a value of it does not parse.
fn flaw(entry: &JournalEntry) -> Option<String> {
    let is_whole = |text: &str| Value::literal(text).is_some() || Expr::parse(text).is_ok();
    let field = entry.fields.values().find(|field| !is_whole(&field.text))?;
    Some(format!(
        "Its {} could not be read from HTCondor's queue; set it with condor_qedit, and release the job",
        field.name
    ))
}

fn with_fields(base: Option<&Ad>, entry: &JournalEntry, is_wanted: impl Fn(&str) -> bool) -> Ad {
    let mut ad = base.map_or_else(Ad::builder, Ad::edit);
    for field in entry.fields.values().filter(|field| is_wanted(&field.name)) {
        ad.set_text(&field.name, &field.text);
    }
    ad.build()
}
