//! Accounts as the ads that `condor_userprio` reads.

use std::cmp::Reverse;
use std::collections::VecDeque;

use eyrie_classad::{Ad, MAX_ATTRIBUTES, Value};
use eyrie_matchmaker::Quota;

use super::{Account, Accounting, Accounts, Dial, Usage, is_group_name};

/// The most concurrency limits in the numbered listing.
const MOST_LIMITS: usize = MAX_ATTRIBUTES / 8;

/// Stock describes a group a little differently in each listing, and `condor_userprio` shows the differences.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Form {
    /// Sent to the collector.
    Advertised,
    /// The answer to a query.
    Direct,
    /// All in one ad.
    Numbered,
    /// All in one ad, with each group's usage summed over its subtree.
    RolledUp,
}

type Fields = Vec<(&'static str, Value<'static>)>;

impl Accounts {
    /// The configured groups level by level, and then every other account.
    pub(crate) fn names<'a>(&'a self, settings: &'a Accounting) -> impl Iterator<Item = &'a str> {
        let groups = &settings.groups;
        let is_listed = |name: &str| groups.named(name).is_some_and(|group| groups.all()[group].name == name);
        let mut queue = VecDeque::from([0]);
        let levels =
            std::iter::from_fn(move || queue.pop_front().inspect(|&group| queue.extend(groups.children(group))));
        let others = self.by_name.keys().map(String::as_str).filter(move |name| !is_listed(name));
        levels.map(|group| groups.all()[group].name.as_str()).chain(others)
    }

    pub(crate) fn ad(&self, name: &str, form: Form, settings: &Accounting, negotiator: &str) -> Option<Ad> {
        let account = self.by_name.get(name).or(settings.groups.named(name).map(|_| &Account::NEW))?;
        let mut ad = Ad::builder();
        ad.set("MyType", "Accounting").set("NegotiatorName", negotiator).set("LastUpdate", self.updated);
        ad.set("Name", name).set("AccountingGroup", belongs_to(name, form, settings));
        for (attribute, value) in self.fields(name, account, form, settings) {
            ad.set(attribute, value);
        }
        for (dial, setting) in Dial::ALL.into_iter().zip(account.dials) {
            if let Some(lease) = setting.lease {
                ad.set(&format!("{}LeaseExpiration", dial.attribute()), lease.until);
                ad.set(&format!("{}PreLeaseValue", dial.attribute()), shown(dial, lease.before, name, settings));
            }
        }
        Some(ad.build())
    }

    /// The older form of the listing: one ad, with `Name1`, `Priority1`, `Name2` and so on.
    pub(crate) fn numbered(&self, form: Form, settings: &Accounting) -> Ad {
        let (mut ad, mut count) = (Ad::builder(), 0_i64);
        let limits = &self.limits[..self.limits.len().min(MOST_LIMITS)];
        for (limit, in_use) in limits {
            let limit = limit.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
            ad.set(&format!("ConcurrencyLimit_{limit:.200}"), *in_use);
        }
        let mut room = MAX_ATTRIBUTES - limits.len() - 2;
        let totals = if form == Form::RolledUp { self.rolled_up(settings) } else { Vec::new() };
        let mut names: Vec<_> = self.names(settings).collect();
        // If some must be left out, let it be those whom the tool would hide.
        names[settings.groups.all().len()..].sort_by_cached_key(|name| Reverse(self.by_name[*name].last_use));
        for name in names {
            let account = match settings.groups.named(name) {
                Some(group) if settings.groups.all()[group].name == name => {
                    totals.get(group).or(self.by_name.get(name))
                }
                _ if is_group_name(name) => continue,
                _ => self.by_name.get(name),
            };
            let fields = self.fields(name, account.unwrap_or(&Account::NEW), form, settings);
            let Some(left) = room.checked_sub(fields.len() + 2) else {
                tracing::warn!("one ad has room for only {count} accounts; list them without -grouprollup");
                break;
            };
            (room, count) = (left, count + 1);
            ad.set(&format!("Name{count}"), name);
            ad.set(&format!("AccountingGroup{count}"), belongs_to(name, form, settings));
            for (attribute, value) in fields {
                ad.set(&format!("{attribute}{count}"), value);
            }
        }
        ad.set("LastUpdate", self.updated).set("NumSubmittors", count).build()
    }

    fn fields(&self, name: &str, account: &Account, form: Form, settings: &Accounting) -> Fields {
        let group = settings.groups.named(name);
        let factor = account.dial(Dial::Factor).unwrap_or_else(|| settings.factor(name));
        let (priority, factor) = match (group, form) {
            (Some(_), Form::RolledUp) => (0.0, factor),
            (Some(group), Form::Numbered) => {
                (account.priority * factor, settings.groups.all()[group].factor.unwrap_or(0.0))
            }
            _ => (account.priority * factor, factor),
        };
        let mut fields = vec![
            ("IsAccountingGroup", is_group_name(name).into()),
            ("Priority", priority.into()),
            ("PriorityFactor", factor.into()),
            ("ResourcesUsed", account.held.slots.into()),
            ("WeightedResourcesUsed", account.held.weight.into()),
            ("AccumulatedUsage", account.slot_seconds.into()),
            ("WeightedAccumulatedUsage", account.weight_seconds.into()),
            ("BeginUsageTime", account.first_use.into()),
            ("LastUsageTime", account.last_use.into()),
        ];
        if group.is_none() || form == Form::Direct {
            let limits = [Dial::Floor, Dial::Ceiling];
            fields.extend(limits.map(|dial| (dial.attribute(), shown(dial, account.dial(dial), name, settings))));
            fields.extend([("SubmitterShare", account.share.0.into()), ("SubmitterLimit", account.share.1.into())]);
        }
        if let Some(group) = group.map(|group| &settings.groups.all()[group]) {
            let state = self.quotas.get(&group.name).copied().unwrap_or_default();
            let (Quota::Static(configured) | Quota::Dynamic(configured)) = group.quota;
            let surplus = match (group.autoregroup, group.accepts_surplus) {
                (true, _) => "regroup",
                (false, true) => "byquota",
                (false, false) => "no",
            };
            fields.extend([
                ("HierWeightedResourcesUsed", account.held_in_subtree.weight.into()),
                ("ConfigQuota", configured.into()),
                ("EffectiveQuota", state.quota.into()),
                ("SubtreeQuota", state.subtree_quota.into()),
                ("GroupSortKey", state.sort_key.into()),
                ("Requested", state.requested.into()),
                ("SurplusPolicy", surplus.into()),
            ]);
        }
        fields
    }

    /// Each group's account, with the usage of all the groups below it added.
    fn rolled_up(&self, settings: &Accounting) -> Vec<Account> {
        let groups = &settings.groups;
        let own = groups.all().iter().map(|group| self.by_name.get(&group.name).copied().unwrap_or(Account::NEW));
        let mut totals: Vec<_> = own.collect();
        for group in (0..totals.len()).rev() {
            for &child in groups.children(group) {
                let (part, total) = (totals[child], &mut totals[group]);
                total.held.exchange(Usage::default(), part.held);
                total.slot_seconds += part.slot_seconds;
                total.weight_seconds += part.weight_seconds;
                total.first_use = [total.first_use, part.first_use].into_iter().filter(|&t| t > 0).min().unwrap_or(0);
                total.last_use = total.last_use.max(part.last_use);
            }
        }
        totals
    }
}

/// A user's group, or a group's parent. In the answer to a query, a group names itself.
fn belongs_to<'a>(name: &str, form: Form, settings: &'a Accounting) -> &'a str {
    let groups = &settings.groups;
    let group = match groups.named(name) {
        Some(group) if form == Form::Direct => group,
        Some(group) => groups.lineage(group).nth(1).unwrap_or(group),
        None => groups.of(name),
    };
    &groups.all()[group].name
}

fn shown(dial: Dial, value: Option<f64>, name: &str, settings: &Accounting) -> Value<'static> {
    match dial {
        Dial::Factor => value.unwrap_or_else(|| settings.factor(name)).into(),
        Dial::Floor => value.map_or(0, |floor| floor as i64).into(),
        Dial::Ceiling => value.map_or(-1, |ceiling| ceiling as i64).into(),
    }
}
