//! The life of a glidein: join, advertise, answer the broker, come back after a restart, leave.

use std::sync::Arc;
use std::time::Duration;

use eyrie_host::now;
use eyrie_security::Security;
use eyrie_wire::ccb::{CcbContact, CcbMessage};
use eyrie_wire::{Address, Command, Stream, WireError};
use fastrand::Rng;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use crate::ads::{SimulatedStartd, digest, mix};
use crate::link::PeerLocation;
use crate::state::{SwarmOrders, SwarmState};
use crate::{ConnectedGlidein, SwarmError};

const FIRST_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(16);
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(300);

/// Whether the glidein on this machine will go without invalidating its slots, as one in ten does.
pub fn dies_abruptly(machine: &str) -> bool {
    digest(machine).is_multiple_of(10)
}

/// Runs a glidein at this position of the layout, and another whenever that one leaves.
pub(crate) async fn run_glideins_at(shared: Arc<SwarmState>, position: usize) {
    let plan = &shared.plan;
    for number in (plan.first + position as u64..).step_by(shared.positions.len()) {
        let startd =
            SimulatedStartd::new(&plan.catalog, number, plan.layout.0[position] as usize, shared.port.number, now());
        let random = Rng::with_seed(mix(digest(&startd.machine), number));
        let glidein = SimulatedGlidein {
            shared: &shared,
            position,
            collector: &plan.collectors[position % plan.collectors.len()],
            location: PeerLocation { ip: startd.ip, round_trip: plan.round_trip },
            security: shared.security.sibling(),
            orders: shared.orders.subscribe(),
            refreshes: shared.orders.borrow().refreshes,
            grant: CcbMessage::default(),
            startd,
            random,
        };
        glidein.run().await;
    }
}

struct SimulatedGlidein<'a> {
    shared: &'a SwarmState,
    position: usize,
    startd: SimulatedStartd<'a>,
    collector: &'a Address,
    location: PeerLocation,
    security: Security,
    orders: watch::Receiver<SwarmOrders>,
    /// How many of the refreshes that were asked for it has done.
    refreshes: u32,
    /// The broker's last answer, with which it asks for the same id again.
    grant: CcbMessage,
    random: Rng,
}

/// A glidein's connections to the collector and to the broker.
struct GlideinConnections {
    updates: Stream,
    broker: Option<Stream>,
}

/// On a new connection, the handshake has already named the command of the first update.
#[derive(Clone, Copy, PartialEq)]
enum FirstCommand {
    SentInHandshake,
    NotSent,
}

impl SimulatedGlidein<'_> {
    async fn run(mut self) {
        let mut pause = FIRST_RETRY_DELAY;
        loop {
            // The sender outlives every glidein.
            let _ = self.orders.wait_for(|orders| !orders.is_silent).await;
            let why = match Box::pin(self.join()).await {
                Ok(links) => {
                    let Err(why) = self.serve_and_leave(links).await else { return };
                    self.shared.counts.lock().lost_connections += 1;
                    pause = FIRST_RETRY_DELAY;
                    why
                }
                Err(why) => {
                    self.shared.counts.lock().failed_joins += 1;
                    why
                }
            };
            self.shared.counts.lock().last_error = Some(format!("{}: {why}", self.startd.machine));
            sleep(pause.mul_f64(0.5 + self.random.f64() / 2.0)).await;
            pause = (pause * 2).min(MAX_RETRY_DELAY);
        }
    }

    async fn join(&mut self) -> Result<GlideinConnections, SwarmError> {
        let _permit = self.shared.joining.acquire().await;
        let broker = if self.shared.plan.ccb { Some(self.register().await?) } else { None };
        let mut updates = self.location.dial(&self.security, self.collector, Command::UPDATE_STARTD_AD).await?;
        self.advertise(&mut updates, 0..self.startd.slots(), FirstCommand::SentInHandshake).await?;
        Ok(GlideinConnections { updates, broker })
    }

    /// As in HTCondor, a registration never resumes a session.
    async fn register(&mut self) -> Result<Stream, SwarmError> {
        let mut link = self.location.dial(&self.security.sibling(), self.collector, Command::CCB_REGISTER).await?;
        let ccbid = self.grant.ccbid.clone();
        let secret = self.grant.secret.clone();
        let name = self.startd.machine.clone();
        link.send(
            CcbMessage { ccbid, secret, name, ..CcbMessage::of(Command::CCB_REGISTER) }.write(&mut link.message()),
        )
        .await?;
        let grant = CcbMessage::read(&mut link.receive().await?)?;
        CcbContact::parse(&grant.ccbid).ok_or(WireError::Malformed("no CCBID of the form address#number"))?;
        self.shared.counts.lock().ccb_ids_kept += usize::from(grant.ccbid == self.grant.ccbid);
        self.startd.set_ccb_contact(&grant.ccbid);
        self.grant = grant;
        Ok(link)
    }

    /// Serves the pool until the glidein leaves, and then invalidates its slots, unless it dies abruptly.
    async fn serve_and_leave(&mut self, mut links: GlideinConnections) -> Result<(), SwarmError> {
        let position = self.position;
        let machine = self.startd.machine.as_str().into();
        let slots = self.startd.slots();
        let connected =
            ConnectedGlidein { position, machine, slots, sequence: self.startd.sequence, since: Instant::now().into() };
        *self.shared.positions[position].lock() = Some(connected);
        {
            let mut counts = self.shared.counts.lock();
            counts.connected += 1;
            counts.joins += 1;
        }
        let served = self.serve(&mut links).await;
        *self.shared.positions[position].lock() = None;
        self.shared.counts.lock().connected -= 1;
        served?;
        if dies_abruptly(&self.startd.machine) {
            self.shared.counts.lock().died += 1;
            return Ok(());
        }
        for slot in 0..slots {
            let mut message = links.updates.message();
            self.startd.write_invalidation(slot, message.command(Command::INVALIDATE_STARTD_ADS));
            links.updates.send(&mut message).await?;
        }
        self.shared.counts.lock().left += 1;
        Ok(())
    }

    /// Sends updates and answers the broker until the glidein's time is up.
    async fn serve(
        &mut self,
        GlideinConnections { updates, broker }: &mut GlideinConnections,
    ) -> Result<(), SwarmError> {
        let plan = &self.shared.plan;
        let slots = self.startd.slots();
        let between_changes = plan.job_time.map(|time| time / slots as u32);
        let mut update = plan.update_interval.map(|interval| Instant::now() + interval.mul_f64(self.random.f64()));
        let mut change = random_deadline(between_changes, &mut self.random);
        let mut heartbeat = Instant::now() + HEARTBEAT_INTERVAL;
        let mut refresh = None;
        let mut end = None;
        loop {
            let orders = *self.orders.borrow_and_update();
            if orders.refreshes != self.refreshes && refresh.is_none() {
                let share = self.position as f64 / self.shared.positions.len() as f64;
                refresh = Some(Instant::now() + orders.spread.mul_f64(share));
            }
            end = end.or_else(|| random_deadline(plan.lifetime, &mut self.random));
            if !orders.is_churning {
                end = None;
            }
            let next = [update, change, refresh, end].into_iter().flatten().fold(heartbeat, Instant::min);
            tokio::select! {
                readable = updates.readable() => {
                    readable?;
                    return Err(WireError::Malformed("an answer to an update").into());
                }
                Some(readable) = async { Some(broker.as_mut()?.readable().await) } => {
                    readable?;
                    if let Some(link) = broker {
                        Box::pin(self.answer(link)).await?;
                    }
                    continue;
                }
                _ = self.orders.changed() => continue,
                () = sleep_until(next) => {}
            }
            if Some(next) == end {
                return Ok(());
            } else if Some(next) == update {
                update = plan.update_interval.map(|interval| Instant::now() + interval);
                self.advertise(updates, 0..slots, FirstCommand::NotSent).await?;
            } else if Some(next) == refresh {
                refresh = None;
                self.refreshes = orders.refreshes;
                self.advertise(updates, 0..slots, FirstCommand::NotSent).await?;
                if let Some(connected) = &mut *self.shared.positions[self.position].lock() {
                    connected.sequence = self.startd.sequence;
                }
                self.shared.counts.lock().refreshes += 1;
            } else if Some(next) == change {
                change = random_deadline(between_changes, &mut self.random);
                let slot = self.random.usize(..slots);
                self.startd.change_state(slot);
                self.shared.counts.lock().state_changes += 1;
                // A partitionable slot lists its children's states.
                self.advertise(updates, [slot].into_iter().chain((slot > 0).then_some(0)), FirstCommand::NotSent)
                    .await?;
            } else {
                heartbeat = Instant::now() + HEARTBEAT_INTERVAL;
                if let Some(link) = broker {
                    link.send(CcbMessage::of(Command::ALIVE).write(&mut link.message())).await?;
                }
            }
        }
    }

    async fn advertise(
        &mut self,
        stream: &mut Stream,
        slots: impl Iterator<Item = usize>,
        first: FirstCommand,
    ) -> Result<(), WireError> {
        self.startd.sequence += 1;
        for (index, slot) in slots.enumerate() {
            let mut message = stream.message();
            if index > 0 || first == FirstCommand::NotSent {
                message.command(Command::UPDATE_STARTD_AD);
            }
            self.startd.write_update(slot, now(), &mut message);
            stream.send(&mut message).await?;
            self.shared.counts.lock().slots_sent += 1;
        }
        Ok(())
    }

    async fn answer(&self, link: &mut Stream) -> Result<(), WireError> {
        let request = CcbMessage::read(&mut link.receive().await?)?;
        if request.command != Some(Command::CCB_REQUEST) {
            return Ok(());
        }
        let outcome = self.call(&request).await.map_err(|why| why.to_string());
        self.shared.counts.lock().calls_answered += usize::from(outcome.is_ok());
        let report = CcbMessage { request: request.request, secret: request.secret, ..CcbMessage::outcome(outcome) };
        link.send(report.write(&mut link.message())).await
    }

    /// Connects back to the broker's client. A glidein serves no commands, so it hangs up once it has said who it is.
    async fn call(&self, request: &CcbMessage) -> Result<(), SwarmError> {
        let address = Address::parse(&request.address).map_err(|_| WireError::Malformed("a bad return address"))?;
        let mut stream = self.location.open(&address).await?;
        let mut message = stream.message();
        let hello = CcbMessage { command: None, ..request.clone() };
        Ok(stream.send(hello.write(message.command(Command::CCB_REVERSE_CONNECT))).await?)
    }
}

/// A moment after a random, exponentially distributed wait with this mean.
fn random_deadline(mean: Option<Duration>, random: &mut Rng) -> Option<Instant> {
    let wait = Duration::try_from_secs_f64(mean?.as_secs_f64() * (1.0 - random.f64()).ln().abs()).ok()?;
    Instant::now().checked_add(wait)
}
