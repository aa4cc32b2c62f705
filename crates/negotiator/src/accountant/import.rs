//! Taking over the accounts of HTCondor's negotiator, from its `ACCOUNTANT_DATABASE_FILE`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufReader};
use std::path::Path;

use eyrie_matchmaker::ROOT_GROUP;
use eyrie_store::journal::{self, JournalEntry, UnreadableJournal};

use super::Accountant;
use super::account::{Account, WeightedUsage, is_group_name, is_user_name};
use super::edit::{AdminSetting, LeasedValue, MAX_ACCOUNTS, SettingLease, WORST_PRIORITY};
use super::export::{CHOSEN_FACTOR, EXPORT_VERSION};
use super::settings::AccountantSettings;

#[derive(Debug, thiserror::Error)]
pub enum AccountsImportError {
    #[error(transparent)]
    Journal(#[from] UnreadableJournal),
    #[error("it is damaged at line {line}: {name} is {text:.40}, which is not a number")]
    Number { line: usize, name: String, text: String },
    #[error("line {line} is no record of an accountant")]
    Foreign { line: usize },
    #[error("it has more than {MAX_ACCOUNTS} accounts; remove some with stock's condor_userprio -delete")]
    TooMany,
}

pub(super) struct ImportedAccounts {
    pub(super) accountant: Accountant,
    /// The time up to which the file says that usage is charged.
    pub(super) clock: Option<i64>,
    /// Whether Eyrie wrote the file, though HTCondor's negotiator may have carried on with it.
    pub(super) is_export: bool,
    /// Whether it is still just as Eyrie wrote it.
    is_untouched: bool,
}

impl ImportedAccounts {
    /// Whether the file should replace a database that is charged up to `clock`. A failover, or a time under HTCondor,
    /// leaves the file with a later clock. An edit under HTCondor leaves it with the same clock.
    pub(super) fn is_newer_than(&self, clock: i64) -> bool {
        self.clock.is_some_and(|own| own > clock || (own == clock && !self.is_untouched))
    }
}

/// Reads the file at `path`. `None` if there is none.
pub(super) fn read(
    path: &Path,
    settings: &AccountantSettings,
) -> Result<Option<ImportedAccounts>, AccountsImportError> {
    let file = match fs::metadata(path) {
        Ok(file) if file.is_file() => File::open(path),
        Ok(_) => Err(io::Error::other("it is not a plain file")),
        Err(error) if error.kind() == io::ErrorKind::NotFound && !path.is_symlink() => return Ok(None),
        Err(error) => Err(error),
    };
    // The `Resource` records are the slots, which may be millions and are in the collector anyway.
    let contents =
        journal::read(BufReader::new(file.map_err(UnreadableJournal::Io)?), |key| !key.starts_with("Resource."))?;
    match contents.unfinished {
        Some(line @ 1) => return Err(AccountsImportError::Foreign { line }),
        Some(line) => tracing::warn!(
            "{} ends in an unfinished write, from line {line}; as stock would, the import leaves that out",
            path.display()
        ),
        None => {}
    }
    let mut by_name = BTreeMap::new();
    let mut updated = None;
    let mut is_export = false;
    for (key, entry) in &contents.ads {
        match key.split_once('.') {
            Some(("Accountant", _)) => {
                updated = number(entry, "LastUpdateTime")?.filter(|&time| time > 0.0);
                is_export = number(entry, EXPORT_VERSION)?.is_some();
            }
            Some(("Customer", name)) if is_user_name(name) || name == ROOT_GROUP => {
                let account = account(name, entry, settings)?;
                if account != Account::NEW {
                    by_name.insert(name.to_owned(), account);
                }
            }
            Some(("Customer", name)) => {
                tracing::warn!("{}, line {}: no account can be named {name:.80?}", path.display(), entry.line);
            }
            _ => return Err(AccountsImportError::Foreign { line: entry.line }),
        }
    }
    if by_name.len() > MAX_ACCOUNTS {
        return Err(AccountsImportError::TooMany);
    }
    let clock = updated.map(|time| time as i64);
    let accountant = Accountant::restore(by_name, clock.unwrap_or_else(eyrie_host::now), settings);
    let last = contents.ads.values().flat_map(|entry| entry.fields.values()).max_by_key(|field| field.line);
    let is_untouched = last.is_some_and(|field| field.name == EXPORT_VERSION);
    Ok(Some(ImportedAccounts { accountant, clock, is_export, is_untouched }))
}

fn account(name: &str, entry: &JournalEntry, settings: &AccountantSettings) -> Result<Account, AccountsImportError> {
    let or_zero = |attribute| number(entry, attribute).map(Option::unwrap_or_default);
    let slot_seconds = or_zero("AccumulatedUsage")?;
    let weight_seconds = number(entry, "WeightedAccumulatedUsage")?.unwrap_or(slot_seconds);
    let mut account = Account {
        priority: or_zero("Priority")?.max(Account::NEW.priority),
        held: WeightedUsage { slots: or_zero("ResourcesUsed")? as i64, weight: or_zero("WeightedResourcesUsed")? },
        // HTCondor keeps the usage of the claims that began or ended since its last update in attributes of their own.
        slot_seconds: (slot_seconds + or_zero("UnchargedTime")?).max(0.0),
        weight_seconds: (weight_seconds + or_zero("WeightedUnchargedTime")?).max(0.0),
        first_use: or_zero("BeginUsageTime")? as i64,
        last_use: or_zero("LastUsageTime")? as i64,
        ..Account::NEW
    };
    // No tool sets anything on a group, so its factor is only a copy of the config's.
    if !is_group_name(name) {
        for setting in AdminSetting::ALL {
            account.admin_settings[setting as usize] = read_setting(setting, entry, settings.factor(name))?;
        }
    }
    Ok(account)
}

fn read_setting(
    setting: AdminSetting,
    entry: &JournalEntry,
    configured_factor: f64,
) -> Result<LeasedValue, AccountsImportError> {
    let field = |suffix: &str| number(entry, &format!("{}{suffix}", setting.attribute()));
    // HTCondor writes the configured factor, to six places, into every account; one under 1 stands for none.
    let chosen = number(entry, CHOSEN_FACTOR)?;
    let is_choice = |&number: &f64| {
        let differs = number >= 1.0 && (number - configured_factor.max(1.0)).abs() > 1e-6;
        setting != AdminSetting::Factor || differs || Some(number) == chosen
    };
    let value_of = |number: Option<f64>| setting.value_of(number.filter(is_choice)?).ok()?;
    let until = field("LeaseExpiration")?.filter(|&until| until > 0.0);
    let before = value_of(field("PreLeaseValue")?);
    Ok(LeasedValue {
        value: value_of(field("")?),
        lease: until.map(|until| SettingLease { until: until as i64, before }),
    })
}

fn number(entry: &JournalEntry, name: &str) -> Result<Option<f64>, AccountsImportError> {
    let Some(field) = entry.fields.get(&name.to_ascii_lowercase()) else { return Ok(None) };
    match field.text.parse::<f64>() {
        Ok(number) if !number.is_nan() => Ok(Some(number.clamp(-WORST_PRIORITY, WORST_PRIORITY))),
        _ => Err(AccountsImportError::Number { line: field.line, name: field.name.clone(), text: field.text.clone() }),
    }
}
