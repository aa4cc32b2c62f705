//! Records the workers that are refused or lost in the process's incident log, and answers `EYRIE_WHY_WORKER` from it.

use std::net::IpAddr;
use std::sync::Arc;

use eyrie_classad::Ad;
use eyrie_daemon::{AfterCommand, CommandError, CommandRequest, CpuActivity, incident_log};
use eyrie_host::{HostLocal, now};
use eyrie_incidents::{Incident, IncidentCause, WorkerQuery};
use eyrie_security::Peer;
use eyrie_store::AdKind;
use eyrie_wire::Address;
use serde_json::json;
use tokio::sync::Mutex;

use crate::Collector;
use crate::admission::UpdateRefusal;

const MAX_QUESTION: usize = 4096;
/// Makes answers take turns, since each takes a pass over the pool and holds the incident log for a moment.
static TURN: HostLocal<Mutex<()>> = HostLocal::new(Mutex::default);

impl Collector {
    /// Records the site of a worker that got in, from which the site of a refused neighbour is guessed.
    pub(crate) fn note_arrival(&self, slot: &Ad, peer: &Peer) {
        if address(slot).is_some_and(|address| peer.is_startd_at(&address)) {
            let site = self.settings().sites.of(slot);
            incident_log().note_arrival(peer.socket().ip(), &site);
        }
    }

    pub(crate) fn note_refusal(&self, why: &UpdateRefusal, ad: Option<&Ad>, peer: &Peer) {
        let cause = match why {
            UpdateRefusal::Requirements(_) | UpdateRefusal::TwoAddresses(..) => IncidentCause::CollectorRequirements,
            UpdateRefusal::NotOwn(_) | UpdateRefusal::AnothersAd { .. } | UpdateRefusal::WrongType { .. } => {
                IncidentCause::Authorization
            }
            UpdateRefusal::Full(_) => IncidentCause::Overload,
            UpdateRefusal::Malformed { .. } | UpdateRefusal::Nameless(_) | UpdateRefusal::NameOfAncestor(_) => {
                IncidentCause::BadAd
            }
            UpdateRefusal::NothingToMerge(_) => return,
        };
        self.note_incident(cause, ad.unwrap_or(&Ad::default()), Some(peer.socket().ip()), &why.to_string());
    }

    /// Records an incident of the worker that `ad` describes. Without `from`, its address is the one in the ad.
    pub(crate) fn note_incident(&self, cause: IncidentCause, ad: &Ad, from: Option<IpAddr>, detail: &str) {
        let site = self.settings().sites.of(ad);
        let host = host(ad);
        let address = from.or_else(|| ip(ad));
        incident_log().note(Incident { cause, address, host: host.as_deref(), site: Some(&site), detail }, now());
    }

    /// `EYRIE_WHY_WORKER`: a worker in JSON in, or `null` for all; a report in JSON out.
    pub(crate) async fn serve_why(self: Arc<Self>, mut request: CommandRequest) -> Result<AfterCommand, CommandError> {
        let question = request.receive().await?.string()?;
        let worker = (question.len() <= MAX_QUESTION).then(|| serde_json::from_str(&question).ok()).flatten();
        let worker: Option<WorkerQuery> =
            worker.ok_or(CommandError::Refused("the question is not understood".into()))?;
        let turn = TURN.lock().await;
        let answer = self.off_thread(CpuActivity::Queries, move |this| this.explain(worker.as_ref()).to_string()).await;
        drop(turn);
        let stream = request.stream()?;
        stream.send(stream.message().blob(answer.unwrap_or_default().as_bytes())).await?;
        Ok(AfterCommand::Close)
    }

    /// The report on one worker, which takes a pass over the pool, or the sums for all.
    pub fn explain(&self, worker: Option<&WorkerQuery>) -> serde_json::Value {
        let Some(worker) = worker else {
            let summary = incident_log().summary();
            return json!(summary);
        };
        let slots = self.slots_of(worker);
        let report = incident_log().about(worker, slots);
        json!(report)
    }

    fn slots_of(&self, worker: &WorkerQuery) -> usize {
        let is_its = |slot: &Ad| worker.is(host(slot).as_deref(), ip(slot)) && slot.boolean("Absent") != Some(true);
        self.store.snapshot(&AdKind::Slot).read().filter(|record| is_its(&record.ad)).count()
    }
}

fn host(ad: &Ad) -> Option<String> {
    Some(ad.string("Machine").or_else(|| ad.string("Name"))?.rsplit('@').next()?.into())
}

fn address(ad: &Ad) -> Option<Address> {
    Address::parse(&ad.string("MyAddress")?).ok()
}

fn ip(ad: &Ad) -> Option<IpAddr> {
    let address = ad.string("MyAddress")?;
    let socket: std::net::SocketAddr = address.trim_start_matches('<').split(['?', '>']).next()?.parse().ok()?;
    Some(socket.ip())
}
