//! A bound on the memory that all unfinished messages may hold together, so that slow senders cannot use it up.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use eyrie_host::HostLocal;
use parking_lot::Mutex;

/// What a peer may hold without asking while it has proved nothing, or may only read.
pub(crate) const UNTRUSTED_FREE_BYTES: usize = 32 << 10;

// The budgets are apart, so that those who have proved nothing cannot use up what the pool's daemons need.
pub(crate) static UNTRUSTED_BUDGET: HostLocal<MessageBudget> =
    HostLocal::new(|| MessageBudget::new(UNTRUSTED_FREE_BYTES, 64 << 20));
pub(crate) static WRITERS_BUDGET: HostLocal<MessageBudget> = HostLocal::new(|| MessageBudget::new(64 << 10, 512 << 20));

pub(crate) struct MessageBudget {
    /// What each connection may hold without asking. A usual message fits, and so is never refused.
    free_bytes: usize,
    /// What all connections together may hold beyond that.
    shared_bytes: usize,
    used_bytes: AtomicUsize,
}

/// Counts what one connection has received since its last command ended.
#[derive(Default)]
pub(crate) struct UnfinishedMessage(Mutex<BudgetCharge>);

/// Dropping it gives back what it has taken from its budget.
#[derive(Default)]
struct BudgetCharge {
    budget: Option<&'static MessageBudget>,
    received_bytes: usize,
    charged_bytes: usize,
}

impl MessageBudget {
    const fn new(free_bytes: usize, shared_bytes: usize) -> Self {
        Self { free_bytes, shared_bytes, used_bytes: AtomicUsize::new(0) }
    }
}

impl UnfinishedMessage {
    /// Starts afresh with another budget. `None` is for a connection whose new owner bounds what it holds.
    pub(crate) fn charge_to(&self, budget: Option<&'static MessageBudget>) {
        *self.0.lock() = BudgetCharge::nothing(budget);
    }

    /// Starts afresh with the same budget.
    pub(crate) fn clear(&self) {
        let mut charge = self.0.lock();
        *charge = BudgetCharge::nothing(charge.budget);
    }

    pub(crate) fn note_received(&self, bytes: usize) {
        let mut charge = self.0.lock();
        charge.received_bytes = charge.received_bytes.saturating_add(bytes);
    }

    /// Call it when a read has to wait. Only bytes that are kept while more are awaited cost anything.
    pub(crate) fn charge(&self) -> io::Result<()> {
        let mut charge = self.0.lock();
        let Some(budget) = charge.budget else { return Ok(()) };
        let more = charge.received_bytes.saturating_sub(budget.free_bytes + charge.charged_bytes);
        if more == 0 {
            return Ok(());
        }
        charge.charged_bytes += more;
        if budget.used_bytes.fetch_add(more, Relaxed) + more > budget.shared_bytes {
            let limit = budget.shared_bytes >> 20;
            return Err(io::Error::other(format!(
                "unfinished messages hold {limit} MiB already; look for stuck senders"
            )));
        }
        Ok(())
    }
}

impl BudgetCharge {
    fn nothing(budget: Option<&'static MessageBudget>) -> Self {
        Self { budget, received_bytes: 0, charged_bytes: 0 }
    }
}

impl Drop for BudgetCharge {
    fn drop(&mut self) {
        if let Some(budget) = self.budget
            && self.charged_bytes > 0
        {
            budget.used_bytes.fetch_sub(self.charged_bytes, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spent_budget_refuses_long_messages_until_one_ends_and_short_ones_never() {
        static BUDGET: MessageBudget = MessageBudget::new(10, 100);
        let holding = |bytes| {
            let message = UnfinishedMessage::default();
            message.charge_to(Some(&BUDGET));
            message.note_received(bytes);
            message.charge().map(|()| message)
        };
        let first = holding(110).unwrap();
        assert!(first.charge().is_ok());
        assert!(holding(11).is_err());
        assert!(holding(10).is_ok());
        first.clear();
        assert!(holding(110).is_ok());
        assert_eq!(BUDGET.used_bytes.load(Relaxed), 0);
    }
}
