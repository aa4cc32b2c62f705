//! What `userMap` and `userHome` look in. This crate does no I/O, so each daemon supplies its own.

use std::sync::Arc;

use parking_lot::RwLock;

/// One daemon's map files and user directory.
pub trait UserTables: Send + Sync {
    /// What the map called `map` makes of `input`. `NAME.METHOD` chooses the lines of one method.
    fn map(&self, map: &str, input: &str) -> Option<String>;
    /// The home folder of a user of this host.
    fn home(&self, user: &str) -> Option<String>;
}

/// The tables of each daemon, by its name. As in HTCondor, every evaluation in the process sees them.
static INSTALLED: RwLock<Vec<(String, Arc<dyn UserTables>)>> = RwLock::new(Vec::new());

/// Replaces the tables of the daemon with this name. The daemons of one process see each other's maps.
pub fn install_user_tables(daemon: &str, tables: Arc<dyn UserTables>) {
    let mut installed = INSTALLED.write();
    installed.retain(|(name, _)| name != daemon);
    installed.push((daemon.into(), tables));
}

/// The first answer of any daemon's tables.
pub(crate) fn ask(question: impl Fn(&dyn UserTables) -> Option<String>) -> Option<String> {
    // A lookup may wait for the user directory, and must not keep a reconfig waiting for the lock.
    let installed: Vec<_> = INSTALLED.read().iter().map(|(_, tables)| tables.clone()).collect();
    installed.iter().find_map(|tables| question(&**tables))
}
