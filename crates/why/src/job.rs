//! Why one job waits. Its `status` may say so at once. Otherwise its submitter and its request are found, a
//! `slot_survey` compares it with every slot, `verdict` picks the reason, and `suggest` looks for a change that would
//! match.

mod comparison;
mod slot_survey;
mod status;
mod suggest;
mod verdict;

use eyrie_classad::Ad;
use eyrie_job::{Universe, attr};
use slot_survey::SlotSurvey;
pub use status::explain_status;

use crate::evaluator::TimedEvaluator;
use crate::report::counted;
use crate::{JobOrCluster, JobReport, PoolView, RequestView, ScheddContact, SubmitterView, WaitReason};
use eyrie_incidents::excerpt;

/// A job, and what the negotiator knows of it.
struct JobContext<'a> {
    job: &'a Ad,
    /// Whether the ad is the job's own, and not only its request's.
    is_whole: bool,
    /// An index into the pool's submitters.
    submitter: Option<usize>,
    request: Option<&'a RequestView>,
}

/// Explains why a job of one of these `schedds` is not running. Without its ad, it is sought among the requests that
/// they last sent.
pub fn explain_job(pool: &PoolView, id: JobOrCluster, schedds: &[String], job: Option<&Ad>) -> JobReport {
    let schedds: foldhash::HashSet<_> = schedds.iter().map(|name| name.to_ascii_lowercase()).collect();
    let is_there = |(_, submitter): &(usize, &SubmitterView)| schedds.contains(&submitter.schedd.to_ascii_lowercase());
    let submitters: Vec<_> = pool.submitters.iter().enumerate().filter(is_there).collect();
    match job {
        Some(job) => {
            explain_status(id, job, pool.now).unwrap_or_else(|| JobContext::of(job, &submitters).explain(pool, id))
        }
        None => from_requests(pool, id, &submitters),
    }
}

fn from_requests(pool: &PoolView, id: JobOrCluster, submitters: &[(usize, &SubmitterView)]) -> JobReport {
    let requests = submitters.iter().flat_map(|&(index, own)| own.requests.iter().map(move |request| (index, request)));
    let of_cluster = requests.filter(|(_, request)| number(&request.ad, attr::CLUSTER_ID) == Some(id.cluster.into()));
    let is_another =
        |request: &RequestView| id.process.is_some_and(|own| number(&request.ad, attr::PROC_ID) != Some(own.into()));
    if let Some((submitter, request)) = of_cluster.min_by_key(|(_, request)| is_another(request)) {
        let context =
            JobContext { job: &request.ad, is_whole: false, submitter: Some(submitter), request: Some(request) };
        let mut report = context.explain(pool, id);
        let sample = JobOrCluster::of(&request.ad).unwrap_or(id);
        report.notes.push(format!("This is from the request that the schedd last sent for job {sample}."));
        return report;
    }
    match submitters.iter().find(|(_, submitter)| matches!(submitter.contact, ScheddContact::Failed(_))) {
        Some((_, submitter)) => {
            let mut report = JobReport::new(id, WaitReason::ScheddUnreachable, verdict::of_contact(submitter));
            report.schedd = Some(excerpt(&submitter.schedd, 300));
            report
        }
        None => {
            let explanation = "The schedd could not be asked, and none of the requests that it last sent is from that \
                               cluster. Ask again on the schedd's host.";
            JobReport::new(id, WaitReason::UnknownJob, explanation.into())
        }
    }
}

impl<'a> JobContext<'a> {
    fn of(job: &'a Ad, submitters: &[(usize, &'a SubmitterView)]) -> Self {
        let found = account_names(job).iter().find_map(|name| {
            let without_domain = |user: &'a str| user.rsplit_once('@').map_or(user, |(user, _)| user);
            let exact = submitters.iter().find(|(_, submitter)| submitter.user == *name);
            exact.or_else(|| submitters.iter().find(|(_, submitter)| without_domain(&submitter.user) == name))
        });
        let request = found.and_then(|(_, submitter)| request_for(job, &submitter.requests));
        Self { job, is_whole: true, submitter: found.map(|(index, _)| *index), request }
    }

    fn explain(&self, pool: &PoolView, id: JobOrCluster) -> JobReport {
        let view = self.submitter.map_or_else(|| self.job.clone(), |submitter| pool.views.job(self.job, submitter));
        let evaluator = TimedEvaluator::until(pool, 0.6);
        let is_excluded = self.is_whole && matches!(evaluator.admits(pool.job_constraint, self.job), Ok(false));
        let excluded_by = if is_excluded { pool.job_constraint } else { None };
        let survey = SlotSurvey::take(pool, &evaluator, &view, self.submitter);
        let counts = &survey.counts;

        let mut report = verdict::give(pool, self, id, excluded_by, counts);
        if counts.matching == 0
            && let Some(lack) = verdict::of_features(self.job, survey.lacking_feature)
        {
            report.explanation = format!("{} {lack}", report.explanation);
        }
        if let Some(submitter) = self.submitter.map(|index| &pool.submitters[index]) {
            report.submitter = Some(excerpt(&submitter.user, 300));
            report.schedd = Some(excerpt(&submitter.schedd, 300));
        }
        if counts.examined < counts.total {
            report.cut_short = true;
            let examined = counts.examined;
            let total = counted(counts.total, "slot");
            report.notes.push(format!("Time ran out: the counts are of an even sample, {examined} of {total}."));
        }
        let evaluator = TimedEvaluator::until(pool, 1.0);
        if suggest::gather(&evaluator, &view, &survey, &mut report.suggestions).is_err() {
            report.cut_short = true;
            report.notes.push("Time ran out in the search for a change that would match.".into());
        }
        report.slots = Some(counts.clone());
        (report.job_clauses, report.slot_clauses) = survey.into_clauses();
        report
    }
}

/// What the job's submitter may be called, the likeliest first.
fn account_names(job: &Ad) -> Vec<String> {
    let names: &[&str] = match job.string(attr::ACCOUNTING_GROUP) {
        _ if Universe::of(job) == Some(Universe::Parallel) => &["Scheduler"],
        Some(group) if !group.is_empty() => &[attr::ACCOUNTING_GROUP],
        _ => &[attr::USER, attr::OWNER],
    };
    names.iter().filter_map(|name| job.string(name)).map(String::from).collect()
}

/// The request that stands for the job. A request names only the first of its jobs; the others have its
/// `AutoClusterId`, once the schedd has worked that out.
fn request_for<'a>(job: &Ad, requests: &'a [RequestView]) -> Option<&'a RequestView> {
    let by_numbers = |names: &[&str]| {
        let own: Vec<_> = names.iter().map(|name| number(job, name)).collect::<Option<_>>()?;
        requests
            .iter()
            .find(|request| names.iter().zip(&own).all(|(name, own)| number(&request.ad, name) == Some(*own)))
    };
    let is_alike = |request: &&RequestView| {
        let mut shared = request.ad.iter().filter(|attribute| RequestView::is_shared(attribute.name()));
        shared.all(|attribute| job.get(attribute.name()).is_some_and(|own| own.text() == attribute.text()))
    };
    by_numbers(&[attr::CLUSTER_ID, attr::PROC_ID])
        .or_else(|| by_numbers(&["AutoClusterId"]))
        .or_else(|| requests.iter().find(is_alike))
}

/// An attribute that is a literal integer. Evaluating nothing keeps the search through many requests cheap, whatever
/// they hold.
fn number(ad: &Ad, name: &str) -> Option<i64> {
    ad.attribute(name)?.text().parse().ok()
}
