//! Accounts as the ads that `condor_userprio` reads.

use std::cmp::Reverse;
use std::collections::VecDeque;

use eyrie_classad::{Ad, MAX_ATTRIBUTES, Value};
use eyrie_matchmaker::GroupQuota;

use super::Accountant;
use super::account::{Account, WeightedUsage, is_group_name};
use super::edit::AdminSetting;
use super::settings::AccountantSettings;

/// The most accounts in a numbered listing. Each takes about 500 bytes of its one message.
const MAX_NUMBERED: usize = 30_000;
const NUMBERED_PER_PIECE: usize = 1000;

/// HTCondor describes a group a little differently in each listing, and `condor_userprio` shows the differences.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ListingForm {
    /// Sent to the collector.
    Advertised,
    /// The answer to a query.
    Direct,
    /// All in one ad.
    Numbered,
    /// All in one ad, with each group's usage summed over its subtree.
    RolledUp,
}

type AccountFields = Vec<(&'static str, Value<'static>)>;

impl Accountant {
    /// The names of the configured groups, level by level, and then of every other account.
    pub(crate) fn names<'a>(&'a self, settings: &'a AccountantSettings) -> impl Iterator<Item = &'a str> {
        let groups = &settings.groups;
        let is_listed = |name: &str| groups.named(name).is_some_and(|group| groups.all()[group].name == name);
        let mut pending = VecDeque::from([0]);
        let levels =
            std::iter::from_fn(move || pending.pop_front().inspect(|&group| pending.extend(groups.children(group))));
        let others = self.by_name.keys().map(String::as_str).filter(move |name| !is_listed(name));
        levels.map(|group| groups.all()[group].name.as_str()).chain(others)
    }

    /// One account's accounting ad. `None` if there is neither such an account nor such a group.
    pub(crate) fn ad(
        &self,
        name: &str,
        form: ListingForm,
        settings: &AccountantSettings,
        negotiator: &str,
    ) -> Option<Ad> {
        let account = self.by_name.get(name).or(settings.groups.named(name).map(|_| &Account::NEW))?;
        let mut ad = Ad::builder();
        ad.set("MyType", "Accounting").set("NegotiatorName", negotiator).set("LastUpdate", self.updated);
        ad.set("Name", name).set("AccountingGroup", belongs_to(name, form, settings));
        for (attribute, value) in self.fields(name, account, form, settings) {
            ad.set(attribute, value);
        }
        for (setting, leased) in AdminSetting::ALL.into_iter().zip(account.admin_settings) {
            if let Some(lease) = leased.lease {
                ad.set(&format!("{}LeaseExpiration", setting.attribute()), lease.until);
                ad.set(&format!("{}PreLeaseValue", setting.attribute()), shown(setting, lease.before, name, settings));
            }
        }
        Some(ad.build())
    }

    /// The older form of the listing, with `Name1`, `Priority1`, `Name2` and so on. It travels as one ad, but is in
    /// pieces here, since it may have more attributes than an [`Ad`] can.
    pub(crate) fn numbered(&self, form: ListingForm, settings: &AccountantSettings) -> Vec<Ad> {
        let totals = if form == ListingForm::RolledUp { self.rolled_up(settings) } else { Vec::new() };
        let groups = settings.groups.all().len();
        let mut names: Vec<_> = self.names(settings).take(groups).collect();
        names.extend(self.by_name.keys().map(String::as_str).filter(|name| !is_group_name(name)));
        if names.len() > MAX_NUMBERED {
            tracing::warn!("listing only the {MAX_NUMBERED} accounts that were used last");
            names[groups..].sort_by_cached_key(|name| Reverse(self.by_name[*name].last_use));
            names.truncate(MAX_NUMBERED);
        }
        let piece = |(index, names): (usize, &[&str])| {
            let mut ad = Ad::builder();
            for (number, &name) in (index * NUMBERED_PER_PIECE + 1..).zip(names) {
                let total = settings.groups.named(name).and_then(|group| totals.get(group));
                let account = total.or(self.by_name.get(name)).unwrap_or(&Account::NEW);
                ad.set(&format!("Name{number}"), name);
                ad.set(&format!("AccountingGroup{number}"), belongs_to(name, form, settings));
                for (attribute, value) in self.fields(name, account, form, settings) {
                    ad.set(&format!("{attribute}{number}"), value);
                }
            }
            ad.build()
        };
        let mut head = Ad::builder();
        head.set("LastUpdate", self.updated).set("NumSubmittors", names.len() as i64);
        for (limit, in_use) in self.limits.iter().take(MAX_ATTRIBUTES - 2) {
            let limit = limit.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
            head.set(&format!("ConcurrencyLimit_{limit:.200}"), *in_use);
        }
        [head.build()].into_iter().chain(names.chunks(NUMBERED_PER_PIECE).enumerate().map(piece)).collect()
    }

    fn fields(&self, name: &str, account: &Account, form: ListingForm, settings: &AccountantSettings) -> AccountFields {
        let group = settings.groups.named(name);
        let factor = account.setting(AdminSetting::Factor).unwrap_or_else(|| settings.factor(name));
        let (priority, factor) = match (group, form) {
            (Some(_), ListingForm::RolledUp) => (0.0, factor),
            (Some(group), ListingForm::Numbered) => {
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
        if group.is_none() || form == ListingForm::Direct {
            let limits = [AdminSetting::Floor, AdminSetting::Ceiling];
            fields.extend(
                limits.map(|setting| (setting.attribute(), shown(setting, account.setting(setting), name, settings))),
            );
            fields.extend([
                ("SubmitterShare", account.share.fraction.into()),
                ("SubmitterLimit", account.share.weight.into()),
            ]);
        }
        if let Some(group) = group.map(|group| &settings.groups.all()[group]) {
            let state = self.quotas.get(&group.name).copied().unwrap_or_default();
            let (GroupQuota::Static(configured) | GroupQuota::Dynamic(configured)) = group.quota;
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
    fn rolled_up(&self, settings: &AccountantSettings) -> Vec<Account> {
        let groups = &settings.groups;
        let own = groups.all().iter().map(|group| self.by_name.get(&group.name).copied().unwrap_or(Account::NEW));
        let mut totals: Vec<_> = own.collect();
        for group in (0..totals.len()).rev() {
            for &child in groups.children(group) {
                let part = totals[child];
                let total = &mut totals[group];
                total.held.replace_part(WeightedUsage::default(), part.held);
                total.slot_seconds += part.slot_seconds;
                total.weight_seconds += part.weight_seconds;
                total.first_use =
                    [total.first_use, part.first_use].into_iter().filter(|&time| time > 0).min().unwrap_or(0);
                total.last_use = total.last_use.max(part.last_use);
            }
        }
        totals
    }
}

/// A user's group, or a group's parent. In the answer to a query, a group names itself.
fn belongs_to<'a>(name: &str, form: ListingForm, settings: &'a AccountantSettings) -> &'a str {
    let groups = &settings.groups;
    let group = match groups.named(name) {
        Some(group) if form == ListingForm::Direct => group,
        Some(group) => groups.lineage(group).nth(1).unwrap_or(group),
        None => groups.of(name),
    };
    &groups.all()[group].name
}

/// A setting as an ad shows it, where a number stands for one that is unset.
fn shown(setting: AdminSetting, value: Option<f64>, name: &str, settings: &AccountantSettings) -> Value<'static> {
    match setting {
        AdminSetting::Factor => value.unwrap_or_else(|| settings.factor(name)).into(),
        AdminSetting::Floor => value.map_or(0, |floor| floor as i64).into(),
        AdminSetting::Ceiling => value.map_or(-1, |ceiling| ceiling as i64).into(),
    }
}
