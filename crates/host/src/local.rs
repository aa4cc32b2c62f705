//! State of which a process has one copy.

use std::ops::Deref;
use std::sync::OnceLock;

use crate::simulated::{self, SimulatedHost};

/// A static that is made on first use, as a `LazyLock` is, but of which each simulated process has its own.
///
/// ```
/// use eyrie_host::HostLocal;
/// use tokio::sync::Semaphore;
///
/// static LOOKUPS: HostLocal<Semaphore> = HostLocal::new(|| Semaphore::new(64));
/// assert_eq!(LOOKUPS.available_permits(), 64);
/// ```
///
/// Like any static, the value is never dropped, not even when its simulated process ends. So it must own no open file
/// or lock.
pub struct HostLocal<T> {
    real: OnceLock<T>,
    make: fn() -> T,
}

impl<T: Send + Sync + 'static> HostLocal<T> {
    pub const fn new(make: fn() -> T) -> Self {
        Self { real: OnceLock::new(), make }
    }

    fn value_on(&self, host: &dyn SimulatedHost) -> &'static T {
        let key = std::ptr::from_ref(self).addr();
        if let Some(value) = host.local(key).and_then(|value| value.downcast_ref()) {
            return value;
        }
        let value = &*Box::leak(Box::new((self.make)()));
        host.set_local(key, value);
        value
    }
}

impl<T: Send + Sync + 'static> Deref for HostLocal<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        simulated::with(|host| self.value_on(host)).unwrap_or_else(|| self.real.get_or_init(self.make))
    }
}
