//! What the supervisor is told, by administrators, by signals and by the daemons that it runs.

use std::time::Duration;

use tokio::sync::mpsc;

#[derive(Clone)]
pub(crate) enum MasterOrder {
    Reconfigure,
    TurnOn(WhichDaemons),
    TurnOff(WhichDaemons, StopMode),
    Restart(WhichDaemons, StopMode),
    /// Stop every daemon, and end the process.
    Exit(StopMode),
    /// Try again to start this daemon of the process, which could not start.
    RetryStart(String),
    /// `DC_CHILDALIVE`: a child promises to be heard from again within this time.
    ChildAlive {
        pid: u32,
        within: Duration,
    },
    /// `DC_SET_READY`: a child says what state it is in.
    ChildReady {
        pid: u32,
        state: String,
    },
    /// The process of this child has started or ended.
    ChildChanged(String),
}

/// The daemons that an order is for.
#[derive(Clone)]
pub(crate) enum WhichDaemons {
    AllButMaster,
    /// The one with this name in `DAEMON_LIST`.
    Named(String),
}

/// How a daemon treats its running jobs when it stops, from the gentlest way on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum StopMode {
    /// The jobs may finish.
    Peaceful,
    /// The jobs are evicted, and get their time to vacate.
    Graceful,
    /// The jobs are killed.
    Fast,
    /// The daemon itself is killed.
    Kill,
}

/// Passes orders to the supervisor.
#[derive(Clone)]
pub(crate) struct OrderSender(mpsc::UnboundedSender<MasterOrder>);

pub(crate) fn order_channel() -> (OrderSender, mpsc::UnboundedReceiver<MasterOrder>) {
    let (sender, receiver) = mpsc::unbounded_channel();
    (OrderSender(sender), receiver)
}

impl OrderSender {
    pub(crate) fn send(&self, order: MasterOrder) {
        // The supervisor has gone only once every daemon has stopped, when no order is left to carry out.
        let _ = self.0.send(order);
    }

    pub(crate) fn send_after(&self, delay: Duration, order: MasterOrder) {
        let sender = self.clone();
        tokio::spawn(async move {
            tokio::time::sleep(delay).await;
            sender.send(order);
        });
    }
}
