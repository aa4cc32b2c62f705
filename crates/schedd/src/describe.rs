//! The schedd's own ad, and those of its submitters.

use std::fs;
use std::sync::Arc;

use eyrie_classad::{Ad, EvalContext, Secrets};
use eyrie_daemon::{AfterCommand, CommandError, CommandRequest};
use eyrie_host::hash::HashMap;
use eyrie_host::now;
use eyrie_store::Projection;
use eyrie_wire::{Command, PLATFORM, VERSION};
use tracing::warn;

use crate::job::Status;
use crate::queue::{Tallies, Tally};
use crate::{Schedd, off_thread};

/// What one pool is told of one submitter. A pair is jobs and their cores.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Figures {
    pub(crate) idle: (i64, i64),
    /// The idle jobs that may go to this other pool. It is not in the ad, but a change has the ad sent.
    pub(crate) going: usize,
    running: (i64, i64),
    running_elsewhere: i64,
    held: i64,
    /// Idle and running jobs of the scheduler universe.
    here: (i64, i64),
}

impl Figures {
    /// `pool` is "" for the schedd's own. Another hears only of those who ask it for slots, or have some of them.
    pub(crate) fn in_pool(tallies: &Tallies, pool: &str, asks: impl Fn(&str) -> bool) -> HashMap<String, Self> {
        let pair = |tally: &Tally, status| (tally.on_workers(status), tally.cores(status));
        let mut all = HashMap::default();
        for (name, tally) in &tallies.submitters {
            let figures = Self {
                idle: if asks(name) { pair(tally, Status::Idle) } else { (0, 0) },
                running: if pool.is_empty() { pair(tally, Status::Running) } else { (0, 0) },
                going: 0,
                running_elsewhere: 0,
                held: tally.away_from_here(Status::Held) + tally.here(Status::Held),
                here: (tally.here(Status::Idle), tally.here(Status::Running)),
            };
            all.insert(name.clone(), figures);
        }
        for ((name, far), tally) in &tallies.away {
            let sign = i64::from(far == pool) - i64::from(pool.is_empty());
            let (jobs, cores) = pair(tally, Status::Running);
            all.entry(name.clone())
                .and_modify(|it| it.running = (it.running.0 + sign * jobs, it.running.1 + sign * cores));
        }
        all.retain(|name, figures| {
            let running = tallies.submitters.get(name).map_or(0, |tally| tally.on_workers(Status::Running));
            figures.running_elsewhere = running - figures.running.0;
            pool.is_empty() || figures.idle.0 + figures.running.0 > 0
        });
        all
    }
}

impl Schedd {
    /// `condor_status -direct`: a query ad in; one message with the ads that meet it out.
    pub(crate) async fn show_ads(self: Arc<Self>, mut request: CommandRequest) -> Result<AfterCommand, CommandError> {
        let query = request.receive().await?.ad()?;
        let wants_own = request.command() == Command::QUERY_SCHEDD_ADS;
        let projection = Projection::parse(&query.string("Projection").unwrap_or_default());
        let ads = off_thread(move || {
            let submitters = Figures::in_pool(&self.queue.lock().tallies, "", |_| true);
            let submitters = submitters.iter().map(|(name, figures)| self.submitter_ad(name, "", figures));
            let mut ads = if wants_own { vec![self.own_ad()] } else { submitters.collect() };
            let requirements = crate::query::expression(&query, "Requirements");
            ads.retain(|ad| requirements.iter().all(|it| it.eval(&EvalContext::new(now()).my(ad)).is_true()));
            ads
        });
        let ads = ads.await;
        let stream = request.stream()?;
        let mut message = stream.message();
        ads.iter().for_each(|ad| _ = message.int(1).attributes(projection.of(ad), &Secrets::default()));
        stream.send(message.int(0)).await?;
        Ok(AfterCommand::Close)
    }

    pub(crate) fn own_ad(&self) -> Ad {
        let settings = self.settings();
        let mut ad = self.daemon.describe();
        let (all, submitters, owners, autoclusters, away) = {
            let queue = self.queue.lock();
            let Tallies { all, submitters, users, away, .. } = &queue.tallies;
            (*all, submitters.len(), users.len(), queue.autoclusters(), away.values().map(Tally::total).sum::<i64>())
        };
        ad.merge(&settings.host)
            .set("MyType", "Scheduler")
            .set("Name", self.name.as_str())
            .set("UidDomain", settings.uid_domain.as_str());
        ad.set("ScheddIpAddr", self.daemon.address().to_string()).set("JobQueueBirthdate", self.daemon.start_time());
        ad.set("NumUsers", submitters as i64).set("NumOwners", owners as i64).set("Autoclusters", autoclusters as i64);
        ad.set("TotalJobAds", all.total())
            .set("TotalFlockedJobs", away)
            .set("MaxJobsRunning", self.most_claims() as i64);
        for status in [Status::Idle, Status::Running] {
            ad.set(&format!("Total{status:?}Jobs"), all.on_workers(status));
            ad.set(&format!("TotalSchedulerJobs{status:?}"), all.here(status))
                .set(&format!("TotalLocalJobs{status:?}"), 0);
        }
        for status in [Status::Held, Status::Removed] {
            ad.set(&format!("Total{status:?}Jobs"), all.away_from_here(status) + all.here(status));
        }
        for (way, load) in [("Upload", self.transfers.uploads()), ("Download", self.transfers.downloads())] {
            ad.set(&format!("TransferQueueNum{way}ing"), load.running as i64);
            ad.set(&format!("TransferQueueNumWaitingTo{way}"), load.waiting as i64);
        }
        ad.build()
    }

    /// Tools on this host find the schedd by these files.
    pub(crate) fn write_own_ad(&self) {
        let settings = self.settings();
        let address = self.daemon.direct_address().to_string();
        let ad = self.own_ad().edit().set("MyAddress", address.as_str()).set("ScheddIpAddr", address.as_str()).build();
        let texts = [
            (&settings.ad_file, ad.to_string()),
            (&settings.super_address_file, format!("{address}\n{VERSION}\n{PLATFORM}\n")),
        ];
        for (path, text) in texts.iter().filter_map(|(path, text)| Some((path.as_ref()?, text))) {
            let draft = path.with_added_extension("new");
            if let Err(why) = fs::write(&draft, text).and_then(|()| fs::rename(draft, path)) {
                warn!(
                    "cannot write {}: {why}; tools on this host may have to ask the collector for the schedd",
                    path.display()
                );
            }
        }
    }

    pub(crate) fn submitter_ad(&self, name: &str, pool: &str, figures: &Figures) -> Ad {
        let mut ad = Ad::builder();
        let address = self.daemon.address().to_string();
        ad.set("MyType", "Submitter").set("Name", name).set("ScheddName", self.name.as_str()).set("SubmitterTag", pool);
        ad.set("MyAddress", address.as_str()).set("ScheddIpAddr", address.as_str());
        ad.set("Machine", self.daemon.hostname()).set("CondorVersion", VERSION).set("CondorPlatform", PLATFORM);
        for (status, (jobs, cores), here) in
            [("Idle", figures.idle, figures.here.0), ("Running", figures.running, figures.here.1)]
        {
            ad.set(&format!("{status}Jobs"), jobs).set(&format!("Weighted{status}Jobs"), cores);
            ad.set(&format!("SchedulerJobs{status}"), here).set(&format!("LocalJobs{status}"), 0);
        }
        ad.set("HeldJobs", figures.held).set("FlockedJobs", figures.running_elsewhere).build()
    }
}
