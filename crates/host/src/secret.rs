//! Randomness that nobody may guess.

use crate::simulated;

/// Fills `bytes` from `generator`, which must be fit for cryptography. A simulated host fills them from its seed
/// instead, because claim ids and the like are keys of tables, and so decide the order in which things happen.
pub fn fill_secret<E>(bytes: &mut [u8], generator: impl FnOnce(&mut [u8]) -> Result<(), E>) -> Result<(), E> {
    match simulated::with(|host| host.fill_secret(bytes)) {
        Some(()) => Ok(()),
        None => generator(bytes),
    }
}
