//! Taking over the jobs of a stock schedd, from its `job_queue.log`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, ErrorKind};
use std::path::Path;

use eyrie_classad::{Ad, Expr};
use eyrie_store::journal::{self, Entry};

use super::{Changes, LedgerError, Row};
use crate::admission::check_features;
use crate::claim::Whereabouts;
use crate::job::{JobId, Place, Status};

/// `None` if there is no such file. The file is left as it is.
pub(super) fn read(path: &Path) -> Result<Option<Changes>, LedgerError> {
    let failed = |why: String| LedgerError::Import { path: path.into(), why };
    let file = match File::open(path) {
        Err(why) if why.kind() == ErrorKind::NotFound => return Ok(None),
        file => file.map_err(|why| failed(why.to_string()))?,
    };
    let entries = journal::read(BufReader::new(file), |_| true).map_err(|why| failed(why.to_string()))?.ads;
    let next = entries.get("0.0").and_then(|header| text(header, "nextclusternum")?.parse().ok());
    let mut changes = Changes { next_cluster: next.unwrap_or(1), ..Changes::default() };
    let mut clusters = BTreeMap::new();
    // Cluster 0 holds the header and the records of users.
    for (id, entry) in entries.iter().filter_map(|(key, entry)| Some((JobId::parse(key)?, entry))) {
        let Some(shared) = entries.get(&format!("0{}.-1", id.cluster)).filter(|_| id.cluster > 0) else { continue };
        let cluster = clusters.entry(id.cluster).or_insert_with(|| with_fields(None, shared));
        changes.jobs.push((id, Some(row(with_fields(Some(cluster), entry), cluster.clone(), entry))));
        changes.next_cluster = changes.next_cluster.max(id.cluster + 1);
    }
    changes.clusters = clusters.into_iter().map(|(number, ad)| (number, Some(ad))).collect();
    tracing::info!("imports {} jobs from {}, which is left as it is", changes.jobs.len(), path.display());
    Ok(Some(changes))
}

fn row(job: Ad, cluster: Ad, entry: &Entry) -> Row {
    let (status, mut ad) = (Status::of(&job), job.edit());
    let claim =
        text(entry, "claimid").and_then(|text| Some(Expr::parse(text).ok()?.as_literal()?.as_str()?.to_owned()));
    let claim = claim
        .zip(job.string("StartdIpAddr"))
        .filter(|_| status == Status::Running && Place::of(&job) == Place::Workers);
    let mut claim = claim.map(|(id, startd)| Whereabouts::text(&startd, &id));
    ad.set("JobStatus", if status == Status::Running && claim.is_none() { Status::Idle } else { status } as i64);
    let is_factory = job.attribute("JobMaterializeDigestFile").is_some();
    if is_factory && job.int("ProcId") == job.int("JobMaterializeNextProcId").map(|next| next.saturating_sub(1)) {
        let number = job.int("ClusterId").unwrap_or(0);
        tracing::warn!("cluster {number} is a job factory: the jobs that it has not made yet must be submitted again");
    }
    let has_instance = Place::of(&job) == Place::Cloud && job.string("GridJobId").is_some();
    let orphan =
        has_instance.then(|| "HTCondor started its instance; end that by hand, since a release starts another".into());
    if let Some(why) = check_features(&job).err().or(orphan).filter(|_| !status.is_final()) {
        ad.set("JobStatus", Status::Held as i64).set("HoldReason", why).set("HoldReasonCode", 0);
        claim = None;
    }
    Row { ad: ad.build(), cluster, claim }
}

fn with_fields(base: Option<&Ad>, entry: &Entry) -> Ad {
    let mut ad = base.map_or_else(Ad::builder, Ad::edit);
    entry.fields.values().for_each(|field| _ = ad.set_text(&field.name, &field.text));
    ad.build()
}

fn text<'a>(entry: &'a Entry, name: &str) -> Option<&'a str> {
    entry.fields.get(name).map(|field| field.text.as_str())
}
