//! Whom a job runs as when it does not run as its owner: `SLOT<N>_USER`, `NOBODY_SLOT_USER` and `EYRIE_FIRST_SLOT_UID`.

use std::sync::Arc;

use eyrie_config::{BadKnob, Config};
use eyrie_host::hash::HashMap;
use eyrie_os_user::{OsUser, OsUserCache, UserLookupError};

use crate::slot_id::SlotId;

/// Only the config of HTCondor's starter defines this macro, so it is expanded here.
const SLOT_NAME_MACRO: &str = "$(STARTER_SLOT_NAME)";
const FIRST_UID_KNOB: &str = "EYRIE_FIRST_SLOT_UID";
/// A slot and its dynamic slots have this many user ids between them.
const UIDS_PER_SLOT: usize = 4096;

pub(crate) struct SlotUsers {
    /// The users that slots name, by the slot's name in lower case.
    by_slot: HashMap<String, String>,
    /// The user of all other slots, whose name may have [`SLOT_NAME_MACRO`] in it.
    nobody: String,
    /// If this is set, each of those other slots runs its jobs under a number of its own instead, which needs no account.
    first_uid: Option<u32>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum SlotUserError {
    #[error("{FIRST_UID_KNOB} leaves no user id for {0}")]
    NoUid(SlotId),
    #[error(transparent)]
    Lookup(#[from] UserLookupError),
}

impl SlotUsers {
    pub(super) fn read(config: &Config) -> Result<Self, BadKnob> {
        let mut by_slot = HashMap::default();
        for knob in config.names() {
            if let Some(slot) = knob.to_lowercase().strip_suffix("_user")
                && slot.starts_with("slot")
                && let Some(user) = config.get(&knob)?
            {
                by_slot.insert(slot.to_owned(), user);
            }
        }
        let first_uid = match config.optional::<i64>(FIRST_UID_KNOB)?.map(u32::try_from) {
            None => None,
            Some(Ok(uid @ 1000..)) => Some(uid),
            Some(_) => return Err(config.bad(FIRST_UID_KNOB, "expected a user id of 1000 or more")),
        };
        let unexpanded = config.explain("NOBODY_SLOT_USER").map(|definition| definition.raw);
        let pattern = unexpanded.filter(|text| text.contains(SLOT_NAME_MACRO));
        let nobody = pattern.or(config.get("NOBODY_SLOT_USER")?).unwrap_or("nobody".into());
        Ok(Self { by_slot, nobody, first_uid })
    }

    pub(crate) async fn look_up(&self, id: SlotId, users: &OsUserCache) -> Result<Arc<OsUser>, SlotUserError> {
        if let Some(first_uid) = self.first_uid
            && self.named_user(id).is_none()
        {
            let uid = numbered_uid(first_uid, id).ok_or(SlotUserError::NoUid(id))?;
            return Ok(Arc::new(OsUser::from_ids(uid, uid)));
        }
        Ok(users.look_up(&self.name_for(id)).await?)
    }

    /// Whether the slot's jobs run as the one user of all slots that have none of their own.
    pub(crate) fn is_shared(&self, id: SlotId) -> bool {
        self.named_user(id).is_none() && self.first_uid.is_none() && !self.nobody.contains(SLOT_NAME_MACRO)
    }

    pub(crate) fn name_for(&self, id: SlotId) -> String {
        self.named_user(id).cloned().unwrap_or_else(|| self.nobody.replace(SLOT_NAME_MACRO, &id.to_string()))
    }

    fn named_user(&self, id: SlotId) -> Option<&String> {
        [id, id.parent()].into_iter().find_map(|id| self.by_slot.get(&id.to_string()))
    }
}

fn numbered_uid(first_uid: u32, id: SlotId) -> Option<u32> {
    if id.dynamic >= UIDS_PER_SLOT {
        return None;
    }
    let offset = u32::try_from(id.layout_index() * UIDS_PER_SLOT + id.dynamic).ok()?;
    first_uid.checked_add(offset).filter(|uid| *uid < i32::MAX as u32)
}

#[cfg(test)]
mod tests {
    use eyrie_config::ConfigSource;

    use super::*;

    #[test]
    fn a_dynamic_slot_has_its_own_user_or_its_parents_or_one_named_after_it() {
        let text = "Slot1_2_User = a\nSLOT1_USER = b\nNOBODY_SLOT_USER = u$(STARTER_SLOT_NAME)";
        let users = SlotUsers::read(&Config::load(&ConfigSource::text(text), "STARTD", None).unwrap()).unwrap();
        assert_eq!(
            [SlotId::new(1).child(2), SlotId::new(1).child(3), SlotId::new(2).child(7)].map(|id| users.name_for(id)),
            ["a", "b", "uslot2_7"]
        );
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
            assert_eq!(users.is_shared(SlotId::new(1).child(2)), expected, "{text}");
        }
    }

    #[test]
    fn no_two_slots_have_the_same_numbered_user() {
        let uids = [SlotId::new(1), SlotId::new(1).child(4095), SlotId::new(1).child(4096), SlotId::new(2)]
            .map(|id| numbered_uid(5000, id));
        assert_eq!(uids, [Some(5000), Some(9095), None, Some(9096)]);
    }
}
