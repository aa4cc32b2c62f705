//! What each signal does to a process of daemons, and to the root helper.

use std::io;

use tokio::signal::unix::{SignalKind, signal};

use crate::order::{MasterOrder, OrderSender, StopMode};

/// With these a batch system warns its job that time is running out.
const WARNING_SIGNALS: [SignalKind; 3] =
    [SignalKind::user_defined1(), SignalKind::user_defined2(), SignalKind::from_raw(nix::libc::SIGXCPU)];

/// Turns signals into orders as HTCondor's daemons do.
pub(crate) fn forward_signals(orders: &OrderSender) -> io::Result<()> {
    forward_stop_signals(orders)?;
    forward(SignalKind::hangup(), MasterOrder::Reconfigure, orders)?;
    WARNING_SIGNALS.into_iter().try_for_each(catch)
}

/// The same for a glidein, which is itself a job of some batch system.
pub(crate) fn forward_glidein_signals(orders: &OrderSender) -> io::Result<()> {
    forward_stop_signals(orders)?;
    // A glidein has no file to read again, and would only move to other brokers.
    catch(SignalKind::hangup())?;
    WARNING_SIGNALS.into_iter().try_for_each(|kind| forward(kind, MasterOrder::Exit(StopMode::Graceful), orders))
}

/// A service manager signals every process, and the master needs the root helper in order to stop its children.
pub(crate) fn outlive_signals() -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let _entered = runtime.enter();
    let kinds = [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup(), SignalKind::quit()];
    kinds.into_iter().chain(WARNING_SIGNALS).try_for_each(catch)
}

fn forward_stop_signals(orders: &OrderSender) -> io::Result<()> {
    forward(SignalKind::terminate(), MasterOrder::Exit(StopMode::Graceful), orders)?;
    forward(SignalKind::interrupt(), MasterOrder::Exit(StopMode::Fast), orders)?;
    forward(SignalKind::quit(), MasterOrder::Exit(StopMode::Fast), orders)
}

fn forward(kind: SignalKind, order: MasterOrder, orders: &OrderSender) -> io::Result<()> {
    let mut arrivals = signal(kind)?;
    let orders = orders.clone();
    tokio::spawn(async move {
        while arrivals.recv().await.is_some() {
            orders.send(order.clone());
        }
    });
    Ok(())
}

/// Keeps a signal from killing the process. It is caught and not ignored, since children would inherit that.
fn catch(kind: SignalKind) -> io::Result<()> {
    // Tokio's handler stays in place after its stream is dropped.
    signal(kind).map(drop)
}
