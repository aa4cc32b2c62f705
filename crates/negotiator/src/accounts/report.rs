//! Accounts as the ads that `condor_userprio` reads.

use eyrie_classad::{Ad, AdBuilder, MAX_ATTRIBUTES, Value};

use super::{Account, Accounting, Accounts, ROOT_GROUP};

impl Accounts {
    /// The root group, and then every user.
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        [ROOT_GROUP].into_iter().chain(self.by_name.keys().map(String::as_str).filter(|name| *name != ROOT_GROUP))
    }

    pub(crate) fn ad(&self, name: &str, settings: &Accounting, negotiator: &str) -> Option<Ad> {
        let mut ad = Ad::builder();
        ad.set("MyType", "Accounting").set("NegotiatorName", negotiator).set("LastUpdate", self.updated);
        self.describe(&mut ad, name, settings, "").map(|()| ad.build())
    }

    /// The older form of the listing: one ad, with `Name1`, `Priority1`, `Name2` and so on.
    pub(crate) fn numbered(&self, settings: &Accounting) -> Ad {
        const MOST_ATTRIBUTES_EACH: usize = 16;
        let (mut ad, mut count) = (Ad::builder(), 0_i64);
        for name in self.names().take(MAX_ATTRIBUTES / MOST_ATTRIBUTES_EACH - 1) {
            count += 1;
            self.describe(&mut ad, name, settings, &count.to_string());
        }
        ad.set("LastUpdate", self.updated).set("NumSubmittors", count).build()
    }

    fn describe(&self, ad: &mut AdBuilder, name: &str, settings: &Accounting, suffix: &str) -> Option<()> {
        let account = self.by_name.get(name).or((name == ROOT_GROUP).then_some(&Account::NEW))?;
        let factor = account.factor.unwrap_or_else(|| settings.factor(name));
        for (attribute, value) in [
            ("Name", name.into()),
            ("IsAccountingGroup", (name == ROOT_GROUP).into()),
            ("AccountingGroup", ROOT_GROUP.into()),
            ("Priority", (account.priority * factor).into()),
            ("PriorityFactor", factor.into()),
            ("Ceiling", (-1).into()),
            ("Floor", 0.into()),
            ("ResourcesUsed", account.held.slots.into()),
            ("WeightedResourcesUsed", account.held.weight.into()),
            ("AccumulatedUsage", account.slot_seconds.into()),
            ("WeightedAccumulatedUsage", account.weight_seconds.into()),
            ("BeginUsageTime", account.first_use.into()),
            ("LastUsageTime", account.last_use.into()),
            ("SubmitterShare", account.share.0.into()),
            ("SubmitterLimit", Value::Real(account.share.1)),
        ] {
            ad.set(&format!("{attribute}{suffix}"), value);
        }
        Some(())
    }
}
