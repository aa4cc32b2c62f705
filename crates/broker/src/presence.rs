//! Tells a collector in this process what has become of a target, which spares it a `CCB_REQUEST`.

use eyrie_daemon::{BrokerPresence, LocalBroker};
use eyrie_wire::ccb::CcbContact;

use crate::Broker;

impl LocalBroker for Broker {
    fn presence(&self, contact: &CcbContact) -> Option<BrokerPresence> {
        // A broker at which nobody has registered since it started knows nothing.
        self.ccbids.get()?;
        let own = self.address();
        if own.sock() != contact.broker.sock() || own.sockets() != contact.broker.sockets() {
            return None;
        }
        if self.targets.lock().as_ref()?.contains_key(&contact.id) {
            return Some(BrokerPresence::Connected);
        }
        Some(if self.hang_ups.lock().contains(contact.id) { BrokerPresence::HungUp } else { BrokerPresence::Missing })
    }
}
