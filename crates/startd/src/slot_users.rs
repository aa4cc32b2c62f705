//! Whom a job runs as, when not as its owner.

use std::collections::HashMap;
use std::sync::Arc;

use eyrie_account::{Account, Accounts};
use eyrie_config::{BadKnob, Config};

use crate::slot::SlotId;

/// Only a starter's config has it, so it is filled in here.
const SLOT_NAME: &str = "$(STARTER_SLOT_NAME)";

pub(crate) struct SlotUsers {
    /// By the slot's name, in lower case.
    own: HashMap<String, String>,
    others: String,
}

impl SlotUsers {
    pub(crate) fn read(config: &Config) -> Result<Self, BadKnob> {
        let mut own = HashMap::new();
        for knob in config.names() {
            let name = knob.to_lowercase();
            if let Some(slot) = name.strip_suffix("_user").filter(|slot| slot.starts_with("slot")) {
                own.extend(config.get(&knob)?.map(|user| (slot.to_owned(), user)));
            }
        }
        let pattern = config.explain("NOBODY_SLOT_USER").map(|it| it.raw).filter(|raw| raw.contains(SLOT_NAME));
        Ok(Self { own, others: pattern.or(config.get("NOBODY_SLOT_USER")?).unwrap_or("nobody".into()) })
    }

    pub(crate) async fn account(&self, id: SlotId, accounts: &Accounts) -> Result<Arc<Account>, String> {
        accounts.find(&self.of(id)).await
    }

    pub(crate) fn of(&self, id: SlotId) -> String {
        let own = [id, id.top()].into_iter().find_map(|id| self.own.get(&id.to_string()));
        own.cloned().unwrap_or_else(|| self.others.replace(SLOT_NAME, &id.to_string()))
    }
}

#[cfg(test)]
mod tests {
    use eyrie_config::Source;

    use super::*;

    #[test]
    fn a_dynamic_slot_has_its_own_user_or_its_parents_or_one_named_after_it() {
        let text = "Slot1_2_User = a\nSLOT1_USER = b\nNOBODY_SLOT_USER = u$(STARTER_SLOT_NAME)";
        let users = SlotUsers::read(&Config::load(&Source::text(text), "STARTD", None).unwrap()).unwrap();
        assert_eq!([SlotId(1, 2), SlotId(1, 3), SlotId(2, 7)].map(|id| users.of(id)), ["a", "b", "uslot2_7"]);
    }
}
