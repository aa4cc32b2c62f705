//! Users that are only imagined, so that a test can run daemons for several owners, as root or not.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::marker::PhantomData;

thread_local! {
    static USERS: RefCell<BTreeSet<String>> = const { RefCell::new(BTreeSet::new()) };
    /// A process that is about to run a program reads this flag, so its first use must not allocate.
    static IS_ACTIVE: Cell<bool> = const { Cell::new(false) };
}

/// Ends the simulation of users on its thread when it is dropped.
#[must_use]
pub struct SimulatedUsers(PhantomData<*const ()>);

/// Replaces the password database for the calling thread.
///
/// Each of `names` then exists, with the ids of this process, and no other user does. No thread's ids are changed.
pub fn simulate_users(names: impl IntoIterator<Item = impl Into<String>>) -> SimulatedUsers {
    USERS.set(names.into_iter().map(Into::into).collect());
    IS_ACTIVE.set(true);
    SimulatedUsers(PhantomData)
}

impl Drop for SimulatedUsers {
    fn drop(&mut self) {
        IS_ACTIVE.set(false);
    }
}

pub(crate) fn is_active() -> bool {
    IS_ACTIVE.get()
}

/// Returns `None` unless users are simulated on this thread.
pub(crate) fn has_user(name: &str) -> Option<bool> {
    is_active().then(|| USERS.with_borrow(|users| users.contains(name)))
}
