//! A nearby client, which asks a server what it holds and compares that with what the swarm has sent.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use eyrie_classad::{Ad, Expr};
use eyrie_daemon::{DaemonClient, NetworkSettings};
use eyrie_swarm::{ConnectedGlidein, Swarm};
use eyrie_wire::{Address, Command};

use super::server::BenchServer;
use super::testbed::Testbed;

const START_LIMIT: Duration = Duration::from_secs(120);

#[derive(Clone)]
pub(super) struct PoolObserver {
    pub(super) client: Arc<DaemonClient>,
    collector: Address,
}

/// The machines that the collector lists, by name.
pub(super) struct SlotListing(pub(super) HashMap<String, ListedMachine>);

pub(super) struct ListedMachine {
    slots: usize,
    /// The lowest `UpdateSequenceNumber` of its slots.
    oldest_update: i64,
}

/// The moment at which a server had all that was sent, and its CPU time by then.
pub(super) struct ArrivalTime {
    pub(super) time: Instant,
    pub(super) cpu: Duration,
}

impl PoolObserver {
    /// Waits until each of the server's collectors answers, and the server is at rest.
    pub(super) async fn new(testbed: &Testbed<'_>, server: &BenchServer) -> anyhow::Result<Self> {
        let client = Arc::new(DaemonClient::new(
            testbed.security("SCHEDD")?,
            NetworkSettings::read(&testbed.config("SCHEDD")?)?,
        ));
        let mut last = Ok(());
        let started = async {
            for collector in server.collectors.iter().chain([&server.address]) {
                let observer = Self { client: client.clone(), collector: collector.clone() };
                let answers = async || {
                    last = observer.query(Command::QUERY_STARTD_ADS, "false", "").await.map(drop);
                    last.is_ok()
                };
                server.until(answers).await?;
            }
            server.quiet().await
        };
        let started = tokio::time::timeout(START_LIMIT, started).await;
        let late = || format!("the server was not ready within {} s", START_LIMIT.as_secs());
        started.map_err(|elapsed| last.err().unwrap_or(elapsed.into())).with_context(late)??;
        Ok(Self { client, collector: server.address.clone() })
    }

    pub(super) async fn query(&self, command: Command, constraint: &str, projection: &str) -> anyhow::Result<Vec<Ad>> {
        let kind = match command {
            Command::QUERY_NEGOTIATOR_ADS => "Negotiator",
            Command::QUERY_SUBMITTOR_ADS => "Submitter",
            _ => "Machine",
        };
        let mut query = Ad::builder();
        query.set("MyType", "Query").set("TargetType", kind).set_expr("Requirements", &Expr::parse(constraint)?);
        if !projection.is_empty() {
            query.set("Projection", projection);
        }
        let ads = self.client.query(std::slice::from_ref(&self.collector), command, &query.build()).await?;
        Ok(ads.into_iter().map(|(ad, _)| ad).collect())
    }

    /// Fetches and checks one glidein's whole ads. Gives how long they took to come, and the glidein's address.
    pub(super) async fn machine(&self, glidein: &ConnectedGlidein) -> anyhow::Result<(Duration, Address)> {
        let began = Instant::now();
        let machine = &*glidein.machine;
        let ads = self.query(Command::QUERY_STARTD_ADS, &format!("Machine == \"{machine}\""), "").await?;
        let took = began.elapsed();
        let right =
            ads.iter().filter(|ad| ad.string("Machine").as_deref() == Some(machine) && ad.int("Memory").is_some());
        let found = ads.len();
        let right = right.count();
        let slots = glidein.slots;
        ensure!(
            [found, right] == [slots; 2],
            "{machine} has {slots} slots; a query gave {found} ads, {right} of them its own"
        );
        let address = ads.first().and_then(|ad| ad.string("MyAddress")).unwrap_or_default();
        Ok((took, Address::parse(&address).with_context(|| format!("the address of {machine} came back damaged"))?))
    }

    pub(super) async fn list_slots(&self) -> anyhow::Result<SlotListing> {
        let mut machines = HashMap::new();
        for ad in self.query(Command::QUERY_STARTD_ADS, "true", "Machine UpdateSequenceNumber").await? {
            let name = ad.string("Machine").unwrap_or_default().into();
            let machine = machines.entry(name).or_insert(ListedMachine { slots: 0, oldest_update: i64::MAX });
            machine.slots += 1;
            machine.oldest_update = machine.oldest_update.min(ad.int("UpdateSequenceNumber").unwrap_or(0));
        }
        Ok(SlotListing(machines))
    }

    /// Waits until every glidein is connected and listed in full. For a server that has other work too.
    pub(super) async fn complete(&self, server: &BenchServer, swarm: &Swarm) -> anyhow::Result<()> {
        let is_complete =
            async || is_connected(swarm) && self.list_slots().await.is_ok_and(|listing| listing.has_all(swarm));
        server.until(is_complete).await
    }

    /// As [`PoolObserver::complete`], but asks only once the server is at rest, so as not to add to what is measured.
    pub(super) async fn arrival(&self, server: &BenchServer, swarm: &Swarm) -> anyhow::Result<ArrivalTime> {
        server.until(async || is_connected(swarm)).await?;
        self.at_rest(server, |listing| listing.has_all(swarm)).await
    }

    /// Waits until the server is idle and its listing satisfies `is_whole`.
    pub(super) async fn at_rest(
        &self,
        server: &BenchServer,
        is_whole: impl Fn(&SlotListing) -> bool,
    ) -> anyhow::Result<ArrivalTime> {
        loop {
            let arrival = ArrivalTime { time: server.quiet().await?, cpu: server.cpu() };
            if self.list_slots().await.is_ok_and(|listing| is_whole(&listing)) {
                return Ok(arrival);
            }
        }
    }
}

fn is_connected(swarm: &Swarm) -> bool {
    swarm.counts().connected == swarm.layout().glideins()
}

impl SlotListing {
    pub(super) fn slots(&self) -> usize {
        self.0.values().map(|machine| machine.slots).sum()
    }

    /// Whether exactly so many slots are listed, and each is from that round of updates.
    pub(super) fn has_round(&self, slots: usize, sequence: i64) -> bool {
        self.slots() == slots && self.0.values().all(|machine| machine.oldest_update == sequence)
    }

    /// Whether all the glidein's slots are listed, and none is stale.
    pub(super) fn shows(&self, glidein: &ConnectedGlidein) -> bool {
        self.0
            .get(&*glidein.machine)
            .is_some_and(|machine| machine.slots == glidein.slots && machine.oldest_update >= glidein.sequence.into())
    }

    fn has_all(&self, swarm: &Swarm) -> bool {
        swarm.connected_glideins().iter().filter(|glidein| self.shows(glidein)).count() == swarm.layout().glideins()
    }
}

/// Gives a step of a scenario so many seconds. `swarm` may know why it took longer.
pub(super) async fn within<T>(
    seconds: u64,
    what: &str,
    swarm: Option<&Swarm>,
    step: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    let late =
        || format!("{what} took over {seconds} s, the --time-limit{}", swarm.map(swarm_status).unwrap_or_default());
    tokio::time::timeout(Duration::from_secs(seconds), step).await.ok().with_context(late)?
}

/// How the swarm is doing, as the end of a message about a timeout.
pub(super) fn swarm_status(swarm: &Swarm) -> String {
    let counts = swarm.counts();
    let error = counts.last_error.map(|error| format!("; the last error was {error}")).unwrap_or_default();
    format!("; {} of {} glideins were connected{error}", counts.connected, swarm.layout().glideins())
}
