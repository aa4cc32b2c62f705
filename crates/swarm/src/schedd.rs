//! A schedd that only negotiates: it advertises its submitters, asks for slots, and claims nothing.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use eyrie_classad::{Ad, AttributePicker, EvalContext, Expr, Name, Secrets};
use eyrie_config::Config;
use eyrie_daemon::{AccessLevel, AfterCommand, CommandError, CommandPort, CommandRequest, Daemon, NetworkSettings};
use eyrie_host::now;
use eyrie_job::JobStatus;
use eyrie_wire::{Address, Command, Message, Stream, VERSION, WireError};
use parking_lot::Mutex;

use crate::SwarmError;
use crate::jobs::{DisplayOnlyJobs, RecordedMatch, SimulatedCluster, SimulatedQueue};
use crate::link::{IO_TIMEOUT, loopback};

/// Asks a negotiator for slots, and checks the matches that it gets.
pub struct SimulatedSchedd {
    name: String,
    daemon: Arc<Daemon>,
    state: Arc<Mutex<SimulatedScheddState>>,
    _port: CommandPort,
}

/// How far a negotiator has got with the queue.
pub struct NegotiationProgress {
    pub matches: usize,
    /// Clusters with idle jobs that have had no rejection.
    pub unanswered: usize,
    /// When the last match or rejection came.
    pub last_verdict: Option<Instant>,
    /// The least memory, in MB, that an idle job asks for.
    pub least_memory: Option<i64>,
}

struct SimulatedScheddState {
    queue: SimulatedQueue,
    display_only: DisplayOnlyJobs,
    started: i64,
    last_verdict: Option<Instant>,
}

impl SimulatedSchedd {
    /// Listens with `jobs` that most free slots suit, and a few that none does. `config` is a schedd's.
    pub fn start(name: &str, jobs: usize, config: &Config) -> Result<Self, SwarmError> {
        let network = NetworkSettings::read(config)?;
        loopback(&network.address(0))?;
        let port = CommandPort::open(&network, CommandPort::bind(&network, 0, false)?, None)?;
        let settings = eyrie_daemon::DaemonSettings::read(config, |_| true)?;
        let control = tokio::sync::mpsc::channel(1).0;
        let daemon = Daemon::start("SCHEDD", settings, port.router(), None, control);
        daemon.attach_to(port.router(), "");
        let queue = SimulatedQueue::new(jobs).map_err(WireError::from)?;
        let state = Arc::new(Mutex::new(SimulatedScheddState {
            queue,
            display_only: DisplayOnlyJobs::default(),
            started: now(),
            last_verdict: None,
        }));
        let shared = state.clone();
        daemon.route(&[Command::NEGOTIATE], &[AccessLevel::Negotiator], move |request| {
            negotiate(request, shared.clone())
        });
        let queries = [Command::QUERY_JOB_ADS, Command::QUERY_SCHEDD_HISTORY];
        let shared = state.clone();
        daemon.route(&queries, &[AccessLevel::Read], move |request| show_jobs(request, shared.clone()));
        Ok(Self { name: name.into(), daemon, state, _port: port })
    }

    /// Puts the jobs of these users in the place of its queue.
    pub fn refill(&self, jobs: usize, users: &[String]) -> Result<(), SwarmError> {
        self.state.lock().queue = SimulatedQueue::of(jobs, users).map_err(WireError::from)?;
        Ok(())
    }

    /// From now on it lists a running job for each of these slots that has a `RemoteUser`, and a few held ones.
    pub fn pretend_to_use(&self, slots: &[Ad]) {
        self.state.lock().display_only.follow(slots, now());
    }

    /// Sends an ad for each submitter and for itself, and says how many submitters there are.
    pub async fn advertise(&self, collector: &Address) -> Result<usize, SwarmError> {
        loopback(collector)?;
        let mut idle = BTreeMap::<_, i64>::new();
        for cluster in &self.state.lock().queue.clusters {
            *idle.entry(cluster.user.clone()).or_default() += cluster.idle as i64;
        }
        let address = self.daemon.address().to_string();
        let count = |status| move |user: &String| self.state.lock().display_only.count(user, status);
        let running = count(JobStatus::Running);
        let held = count(JobStatus::Held);
        let mut own = Ad::builder();
        own.set("MyType", "Scheduler").set("Name", self.name.as_str()).set("MyAddress", address.as_str());
        own.set("TotalIdleJobs", idle.values().sum::<i64>()).set("EyrieSimulated", true);
        own.set("TotalRunningJobs", idle.keys().map(running).sum::<i64>());
        own.set("TotalHeldJobs", idle.keys().map(held).sum::<i64>());
        let mut stream = self.daemon.dial(collector, Command::UPDATE_SCHEDD_AD, None).await?;
        stream.send(stream.message().ad(&own.build())).await?;
        for (user, &jobs) in &idle {
            let mut ad = Ad::builder();
            ad.set("MyType", "Submitter").set("Name", user.as_str()).set("ScheddName", self.name.as_str());
            ad.set("MyAddress", address.as_str()).set("ScheddIpAddr", address.as_str()).set("SubmitterTag", "");
            ad.set("IdleJobs", jobs).set("WeightedIdleJobs", jobs).set("CondorVersion", VERSION);
            ad.set("RunningJobs", running(user)).set("WeightedRunningJobs", running(user)).set("HeldJobs", held(user));
            let mut stream = self.daemon.dial(collector, Command::UPDATE_SUBMITTOR_AD, None).await?;
            stream.send(stream.message().ad(&ad.build())).await?;
        }
        Ok(idle.len())
    }

    /// Asks for a cycle.
    pub async fn reschedule(&self, negotiator: &Address) -> Result<(), SwarmError> {
        loopback(negotiator)?;
        self.daemon.dial(negotiator, Command::RESCHEDULE, None).await?;
        Ok(())
    }

    pub fn progress(&self) -> NegotiationProgress {
        let SimulatedScheddState { queue, last_verdict, .. } = &*self.state.lock();
        let waiting = || queue.clusters.iter().filter(|cluster| cluster.idle > 0);
        NegotiationProgress {
            matches: queue.matches.len(),
            unanswered: waiting().filter(|cluster| !cluster.is_rejected).count(),
            last_verdict: *last_verdict,
            least_memory: waiting().filter_map(|cluster| cluster.ad.int("RequestMemory")).min(),
        }
    }

    /// What is wrong with the matches so far. `free` are the unclaimed slots with [`NegotiationProgress::least_memory`].
    pub fn faults(&self, free: &[Ad]) -> Vec<String> {
        self.state.lock().queue.faults(free, now())
    }

    pub async fn stop(self) {
        self.daemon.stop().await;
    }
}

/// A query in; the jobs that meet it out, and then the queue's totals. It has no history.
async fn show_jobs(
    mut request: CommandRequest,
    state: Arc<Mutex<SimulatedScheddState>>,
) -> Result<AfterCommand, CommandError> {
    let query = request.receive().await?.ad()?;
    let requirements = query.attribute("Requirements").and_then(|clause| Expr::parse(clause.text()).ok());
    let names = query.string("Projection").unwrap_or_default();
    let names = Vec::from_iter(names.split([',', ' ', '\n']).filter(|name| !name.is_empty()).map(Name::new));
    let projection = (!names.is_empty()).then(|| AttributePicker::new(names));
    let mut left = match request.command() {
        Command::QUERY_JOB_ADS => query.int("LimitResults").filter(|most| *most >= 0).unwrap_or(i64::MAX),
        _ => 0,
    };
    let (summary, mut jobs) = state.lock().listing();
    let stream = request.stream()?;
    while left > 0
        && let Some(job) = jobs.next()
    {
        if requirements.as_ref().is_none_or(|clause| clause.eval(&EvalContext::new(now()).my(&job)).is_true()) {
            let chosen = projection.as_ref().map_or_else(|| job.iter().collect(), |picker| picker.pick(&job));
            stream.send(stream.message().attributes(chosen, &Secrets::default())).await?;
            left -= 1;
        }
        tokio::task::coop::consume_budget().await;
    }
    stream.send(stream.message().ad(&summary)).await?;
    Ok(AfterCommand::Close)
}

/// `NEGOTIATE`: one round for one submitter. The connection stays open for the next.
async fn negotiate(
    mut request: CommandRequest,
    state: Arc<Mutex<SimulatedScheddState>>,
) -> Result<AfterCommand, CommandError> {
    let user = request.receive().await?.ad()?.string("Owner").unwrap_or_default().into_owned();
    let stream = request.stream()?;
    stream.set_timeout(IO_TIMEOUT);
    let mut unsent = 0;
    loop {
        let mut message = stream.receive().await?;
        let most = match message.command()? {
            Command::SEND_RESOURCE_REQUEST_LIST => message.int()?.max(1) as usize,
            Command::SEND_JOB_INFO => 1,
            Command::END_NEGOTIATE => break,
            verdict => {
                state.lock().note(verdict, &mut message)?;
                continue;
            }
        };
        let requests = state.lock().requests(&user, &mut unsent, most);
        list(stream, &requests, most).await?;
        if requests.is_empty() {
            break;
        }
    }
    Ok(request.keep_open())
}

/// Sends the requests, and `NO_MORE_JOBS` after them if the negotiator asked for more.
async fn list(stream: &mut Stream, requests: &[Ad], most: usize) -> Result<(), WireError> {
    let mut messages: Vec<_> = (0..most.min(requests.len() + 1)).map(|_| stream.message()).collect();
    for (index, message) in messages.iter_mut().enumerate() {
        match requests.get(index) {
            Some(request) => message.command(Command::JOB_INFO).ad(request),
            None => message.command(Command::NO_MORE_JOBS),
        };
    }
    stream.send_all(&mut messages).await
}

impl SimulatedScheddState {
    /// The totals and the jobs, at one moment.
    fn listing(&self) -> (Ad, impl Iterator<Item = Ad> + Send + use<>) {
        (self.summary(), self.jobs())
    }

    /// Every job, and like HTCondor's not in the order of their ids. Each is made when it is reached.
    fn jobs(&self) -> impl Iterator<Item = Ad> + Send + use<> {
        let submitted = |cluster: &SimulatedCluster| {
            let mut ad = cluster.ad.edit();
            ad.set("QDate", self.started).set("EnteredCurrentStatus", self.started);
            (ad.set("JobBatchName", &*cluster.ad.string("ProjectName").unwrap_or_default()).build(), cluster.size)
        };
        let clusters = Vec::from_iter(self.queue.clusters.iter().map(submitted));
        let largest = clusters.iter().map(|(_, size)| *size).max().unwrap_or(0);
        let idle = (0..largest).flat_map(move |process| {
            let having = clusters.iter().filter(|(_, size)| process < *size);
            Vec::from_iter(having.map(|(ad, _)| ad.edit().set("ProcId", process as i64).build()))
        });
        idle.chain(Vec::from_iter(self.display_only.jobs().cloned()))
    }

    /// The ad that ends a list of jobs.
    fn summary(&self) -> Ad {
        let idle = self.queue.clusters.iter().map(|cluster| cluster.size as i64).sum::<i64>();
        let count = |status| self.display_only.jobs().filter(|job| JobStatus::of(job) == Some(status)).count() as i64;
        let running = count(JobStatus::Running);
        let held = count(JobStatus::Held);
        let mut ad = Ad::builder();
        ad.set("MyType", "Summary").set("Owner", 0).set("AllusersJobs", idle + running + held);
        ad.set("AllusersIdle", idle).set("AllusersRunning", running).set("AllusersHeld", held).build()
    }

    /// The user's next requests, from the cluster at `unsent` on.
    fn requests(&self, user: &str, unsent: &mut usize, most: usize) -> Vec<Ad> {
        let rest = self.queue.clusters.iter().enumerate().skip(*unsent);
        let wanted = rest.filter(|(_, cluster)| cluster.user == user && cluster.idle > 0).take(most);
        let request = wanted.map(|(index, cluster)| {
            *unsent = index + 1;
            cluster.ad.edit().set("_condor_RESOURCE_COUNT", cluster.idle as i64).build()
        });
        request.collect()
    }

    /// Records a match or a rejection.
    fn note(&mut self, verdict: Command, message: &mut Message) -> Result<(), WireError> {
        let queue = &mut self.queue;
        match verdict {
            Command::PERMISSION_AND_AD => {
                let claim = message.secret()?;
                let slot = message.ad()?;
                if let Some(index) = queue.cluster_of(&slot) {
                    queue.clusters[index].idle = queue.clusters[index].idle.saturating_sub(1);
                }
                queue.matches.push(RecordedMatch { claim, slot });
            }
            Command::REJECTED_WITH_REASON => {
                let id = message.string()?.split('|').nth(1).and_then(|id| id.parse::<usize>().ok());
                if let Some(cluster) = id.and_then(|id| queue.clusters.get_mut(id.checked_sub(1)?)) {
                    cluster.is_rejected = true;
                }
            }
            Command::REJECTED => {}
            _ => return Err(WireError::Malformed("a message that has no place in a negotiation")),
        }
        self.last_verdict = Some(Instant::now());
        Ok(())
    }
}
