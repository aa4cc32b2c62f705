//! Whom a job runs as, when not as its owner.

use std::sync::Arc;

use eyrie_config::{BadKnob, Config};
use eyrie_host::hash::HashMap;
use eyrie_os_user::{OsUser, OsUserCache};

use crate::slot::SlotId;

/// Only a starter's config has it, so it is filled in here.
const SLOT_NAME: &str = "$(STARTER_SLOT_NAME)";
const FIRST_UID: &str = "EYRIE_FIRST_SLOT_UID";
/// A slot and its dynamic slots have this many user ids.
const UIDS_OF_A_SLOT: usize = 4096;

pub(crate) struct SlotUsers {
    /// By the slot's name, in lower case.
    own: HashMap<String, String>,
    others: String,
    /// If set, a slot that names no user runs its jobs under a number of its own from here on, which needs no account.
    first_uid: Option<u32>,
}

impl SlotUsers {
    pub(crate) fn read(config: &Config) -> Result<Self, BadKnob> {
        let mut own = HashMap::default();
        for knob in config.names() {
            let name = knob.to_lowercase();
            if let Some(slot) = name.strip_suffix("_user").filter(|slot| slot.starts_with("slot")) {
                own.extend(config.get(&knob)?.map(|user| (slot.to_owned(), user)));
            }
        }
        let pattern = config.explain("NOBODY_SLOT_USER").map(|it| it.raw).filter(|raw| raw.contains(SLOT_NAME));
        let first_uid = config.optional::<i64>(FIRST_UID)?.map(|uid| {
            u32::try_from(uid)
                .ok()
                .filter(|uid| *uid >= 1000)
                .ok_or_else(|| config.bad(FIRST_UID, "expected a user id of 1000 or more"))
        });
        Ok(Self {
            own,
            first_uid: first_uid.transpose()?,
            others: pattern.or(config.get("NOBODY_SLOT_USER")?).unwrap_or("nobody".into()),
        })
    }

    pub(crate) async fn account(&self, id: SlotId, accounts: &OsUserCache) -> Result<Arc<OsUser>, String> {
        match self.first_uid.filter(|_| self.named(id).is_none()) {
            Some(first) => {
                let uid = numbered(first, id).ok_or_else(|| format!("{FIRST_UID} leaves no user id for {id}"))?;
                Ok(Arc::new(OsUser::bare(uid, uid)))
            }
            None => accounts.find(&self.of(id)).await,
        }
    }

    /// Whether the slot's jobs run as the one user of all slots that have none of their own.
    pub(crate) fn is_shared(&self, id: SlotId) -> bool {
        self.named(id).is_none() && self.first_uid.is_none() && !self.others.contains(SLOT_NAME)
    }

    fn named(&self, id: SlotId) -> Option<&String> {
        [id, id.top()].into_iter().find_map(|id| self.own.get(&id.to_string()))
    }

    pub(crate) fn of(&self, id: SlotId) -> String {
        self.named(id).cloned().unwrap_or_else(|| self.others.replace(SLOT_NAME, &id.to_string()))
    }
}

fn numbered(first: u32, SlotId(top, dynamic): SlotId) -> Option<u32> {
    let offset = u32::try_from((top - 1) * UIDS_OF_A_SLOT + dynamic).ok().filter(|_| dynamic < UIDS_OF_A_SLOT)?;
    first.checked_add(offset).filter(|uid| *uid < i32::MAX as u32)
}

#[cfg(test)]
mod tests {
    use eyrie_config::ConfigSource;

    use super::*;

    #[test]
    fn a_dynamic_slot_has_its_own_user_or_its_parents_or_one_named_after_it() {
        let text = "Slot1_2_User = a\nSLOT1_USER = b\nNOBODY_SLOT_USER = u$(STARTER_SLOT_NAME)";
        let users = SlotUsers::read(&Config::load(&ConfigSource::text(text), "STARTD", None).unwrap()).unwrap();
        assert_eq!([SlotId(1, 2), SlotId(1, 3), SlotId(2, 7)].map(|id| users.of(id)), ["a", "b", "uslot2_7"]);
    }

    #[test]
    fn only_slots_without_a_user_of_their_own_share_one() {
        for (text, expected) in [
            ("", true),
            ("NOBODY_SLOT_USER = guest\nSLOT2_USER = b", true),
            ("SLOT1_USER = b", false),
            ("NOBODY_SLOT_USER = u$(STARTER_SLOT_NAME)", false),
            ("EYRIE_FIRST_SLOT_UID = 5000", false),
        ] {
            let users = SlotUsers::read(&Config::load(&ConfigSource::text(text), "STARTD", None).unwrap()).unwrap();
            assert_eq!(users.is_shared(SlotId(1, 2)), expected, "{text}");
        }
    }

    #[test]
    fn no_two_slots_have_the_same_numbered_user() {
        let uids = [SlotId(1, 0), SlotId(1, 4095), SlotId(1, 4096), SlotId(2, 0)].map(|id| numbered(5000, id));
        assert_eq!(uids, [Some(5000), Some(9095), None, Some(9096)]);
    }
}
