//! A daemon's ClassAd user maps and the user directory, for the functions `userMap` and `userHome`.

use std::sync::Arc;

use eyrie_classad::{UserTables, install_user_tables};
use eyrie_config::{BadKnob, Config};
use eyrie_host::hash::SipHashMap;
use parking_lot::Mutex;

use crate::map_file::UserMap;

/// Users' expressions choose the names, so the cache is emptied when it has this many.
const MAX_CACHED_HOMES: usize = 10_000;
/// Longer than any user's name.
const MAX_USER_NAME: usize = 256;

/// The tables that one daemon's expressions can look names up in.
pub struct DaemonUserTables {
    daemon: String,
    /// The user maps, by their names in lower case.
    maps: SipHashMap<String, UserMap>,
    /// A cache of users' home directories. `None` if `CLASSAD_ENABLE_USER_HOME` is false.
    homes: Option<Mutex<SipHashMap<String, Option<String>>>>,
}

impl DaemonUserTables {
    /// A map that cannot be read is an error, since it may be a ban list.
    pub fn read(config: &Config) -> Result<Self, BadKnob> {
        let daemon = config.subsystem();
        let also_plays = match daemon {
            "SCHEDD" => Some("SHADOW"),
            "STARTD" => Some("STARTER"),
            _ => None,
        };
        let mut maps = SipHashMap::default();
        for subsystem in also_plays.into_iter().chain([daemon]) {
            for name in config.list(&format!("{subsystem}_CLASSAD_USER_MAP_NAMES"))? {
                maps.insert(name.to_ascii_lowercase(), UserMap::read(config, subsystem, &name)?);
            }
        }
        let homes = config.boolean("CLASSAD_ENABLE_USER_HOME")?.then(Mutex::default);
        Ok(Self { daemon: daemon.into(), maps, homes })
    }

    /// From now on, expressions in this process see these tables in place of the daemon's earlier ones.
    pub fn install(self) {
        install_user_tables(&self.daemon.clone(), Arc::new(self));
    }
}

impl UserTables for DaemonUserTables {
    fn map(&self, map: &str, input: &str) -> Option<String> {
        let (name, method) = map.split_once('.').unwrap_or((map, "*"));
        self.maps.get(&name.to_ascii_lowercase())?.get_by_method(method, input)
    }

    fn home(&self, user: &str) -> Option<String> {
        let homes = self.homes.as_ref().filter(|_| user.len() <= MAX_USER_NAME)?;
        if let Some(known) = homes.lock().get(user) {
            return known.clone();
        }
        let account = nix::unistd::User::from_name(user).ok()?;
        let home = account.map(|account| eyrie_classad::text_from_os(&account.dir).into_owned());
        let mut homes = homes.lock();
        if homes.len() >= MAX_CACHED_HOMES {
            homes.clear();
        }
        homes.insert(user.into(), home.clone());
        home
    }
}

#[cfg(test)]
mod tests {
    use eyrie_config::ConfigSource;

    use super::*;

    fn tables(config: &str) -> Result<DaemonUserTables, BadKnob> {
        DaemonUserTables::read(&Config::load(&ConfigSource::text(config), "SCHEDD", None).unwrap())
    }

    #[test]
    fn a_map_is_searched_by_name_pattern_method_or_prefix() {
        let tables = tables(
            "SCHEDD_CLASSAD_USER_MAP_NAMES = Labs\nSHADOW_CLASSAD_USER_MAP_NAMES = Stores\n\
             CLASSAD_USER_MAPDATA_Labs @=end\n* ana physics,art\n* /^guest(.*)/ visitors\\1\nssl ana secure\n@end\n\
             CLASSAD_USER_MAP_PREFIX_Stores = true\n\
             CLASSAD_USER_MAPDATA_Stores @=end\n* /data any\n* /data/fast flash\n@end\n",
        )
        .unwrap();
        for (map, input, expected) in [
            ("labs", "ana", Some("physics,art")),
            ("Labs", "guest7", Some("visitors7")),
            ("Labs.ssl", "ana", Some("secure")),
            ("Labs", "bea", None),
            ("Stores", "/data/fast/x", Some("flash")),
            ("Stores", "/data/slow", Some("any")),
            ("Stores", "/dat", None),
        ] {
            assert_eq!(tables.map(map, input).as_deref(), expected, "{map} {input}");
        }
    }

    #[test]
    fn a_map_that_is_missing_is_an_error() {
        assert!(tables("SCHEDD_CLASSAD_USER_MAP_NAMES = Bans\nCLASSAD_USER_MAPFILE_Bans = /nonexistent").is_err());
    }

    #[test]
    fn homes_are_given_unless_that_is_turned_off() {
        assert!(tables("").unwrap().home("root").is_some_and(|home| home.starts_with('/')));
        assert_eq!(tables("CLASSAD_ENABLE_USER_HOME = false").unwrap().home("root"), None);
    }
}
