//! Small pools, written as text.

mod idle;
mod job;
mod multipliers;
mod properties;

use std::cell::Cell;
use std::time::Duration;

use eyrie_classad::{Ad, Expr, Name};

use crate::*;

const NOW: i64 = 1000;
const ID: JobOrCluster = JobOrCluster { cluster: 1, process: Some(0) };

/// What a startd says of a slot, and what `condor_submit` makes of a job.
const SLOT: &str = "Requirements = START && WithinResourceLimits; START = true; Cpus = 1; Memory = 1000; Disk = 1000;
    WithinResourceLimits = TARGET.RequestCpus <= MY.Cpus && TARGET.RequestMemory <= MY.Memory && TARGET.RequestDisk <= MY.Disk";
const JOB: &str = r#"ClusterId = 1; ProcId = 0; JobStatus = 1; User = "ann@x"; RequestCpus = 1; RequestMemory = 100;
    RequestDisk = 100; Requirements = TARGET.Memory >= RequestMemory && TARGET.Disk >= RequestDisk"#;

type SubmitterEdit = fn(&mut SubmitterView);

#[derive(Default)]
struct PoolUnderTest {
    slots: Vec<(Ad, SlotAvailability)>,
    submitters: Vec<SubmitterView>,
    slot_constraint: Option<Expr>,
    job_constraint: Option<Expr>,
    significant: Vec<Name>,
    rank: Option<Expr>,
    /// Time runs out after so many looks at the clock.
    ticks: Option<u64>,
}

/// Attributes are separated by `;`, and a later one replaces an earlier.
fn ad(text: &str) -> Ad {
    let lines: Vec<_> = text.split(';').map(str::trim).filter(|line| !line.is_empty()).collect();
    Ad::from_lines(&lines, &[]).unwrap().0
}

fn job(changes: &str) -> Ad {
    ad(&format!("{JOB}; {changes}"))
}

fn expr(text: &str) -> Option<Expr> {
    Some(Expr::parse(text).unwrap())
}

fn submitter(user: &str, jobs: impl IntoIterator<Item = Ad>) -> SubmitterView {
    let requests: Vec<_> = jobs.into_iter().map(|ad| RequestView { ad, count: 1, obstacle: None }).collect();
    SubmitterView {
        user: user.into(),
        schedd: "submit".into(),
        group: "physics".into(),
        idle_jobs: requests.len(),
        contact: ScheddContact::Answered,
        priority: 500.0,
        usage: 0.0,
        bound: None,
        requests,
        out_of_time: false,
    }
}

impl PoolUnderTest {
    fn of(slots: &[&str]) -> Self {
        slots.iter().fold(Self::default(), |pool, slot| pool.with(SlotAvailability::Free, slot))
    }

    fn with(mut self, availability: SlotAvailability, changes: &str) -> Self {
        self.slots.push((ad(&format!("{SLOT}; {changes}")), availability));
        self
    }

    /// Ann's jobs.
    fn queue(mut self, jobs: &[&str]) -> Self {
        self.submitters.insert(0, submitter("ann@x", jobs.iter().map(|changes| job(changes))));
        self
    }

    fn view<T>(&self, analyse: impl FnOnce(&PoolView) -> T) -> T {
        let ticks = Cell::new(0);
        analyse(&PoolView {
            now: NOW,
            slots: self
                .slots
                .iter()
                .map(|(ad, availability)| SlotView { ad: ad.clone(), availability: *availability })
                .collect(),
            submitters: self.submitters.clone(),
            slot_constraint: self.slot_constraint.as_ref(),
            job_constraint: self.job_constraint.as_ref(),
            significant: self.significant.clone(),
            policies: self.rank.iter().map(|rank| ("NEGOTIATOR_PRE_JOB_RANK", rank)).collect(),
            views: self,
            elapsed: &|| Duration::from_secs(ticks.replace(ticks.get() + 1)),
            time_limit: Duration::from_secs(self.ticks.unwrap_or(1 << 40)),
        })
    }

    fn why(&self, job: &Ad) -> JobReport {
        self.view(|view| explain_job(view, ID, &["submit".into()], Some(job)))
    }

    /// Of the first request.
    fn why_first(&self) -> JobReport {
        self.why(&self.submitters[0].requests[0].ad)
    }

    fn idle(&self) -> IdleReport {
        self.view(|view| explain_idle(view, None))
    }
}

impl MatchViews for PoolUnderTest {
    fn slot(&self, slot: &Ad) -> Ad {
        match slot.attribute("NegotiatorRequirements") {
            Some(substitute) => slot.edit().copy("Requirements", substitute).build(),
            None => slot.clone(),
        }
    }

    fn job(&self, job: &Ad, submitter: usize) -> Ad {
        job.edit().set("SubmitterUserPrio", self.submitters[submitter].priority).build()
    }

    fn reaches(&self, _: usize, slot: &Ad) -> bool {
        slot.boolean("OnlyIpv6") != Some(true)
    }
}
