//! A copy of the accounts in HTCondor's own file, `ACCOUNTANT_DATABASE_FILE`. `condor_replication` carries that file to
//! the other central managers, and HTCondor's negotiator can resume from it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use eyrie_host::Instant;

use super::account::Account;
use super::edit::{AdminSetting, LeasedValue};
use super::settings::AccountantSettings;

/// An attribute of the accountant's own record, which marks a file that Eyrie wrote. Its value is the version of
/// Eyrie's additions to the format.
pub(super) const EXPORT_VERSION: &str = "EyrieExportVersion";
/// An attribute that repeats a factor which an administrator chose. HTCondor's attributes cannot tell that from a copy
/// of the configured factor.
pub(super) const CHOSEN_FACTOR: &str = "EyrieChosenFactor";

/// After a copy that took longer than this, the next one waits for [`EXPORT_REST_FACTOR`] times as long as it took.
const QUICK_EXPORT: Duration = Duration::from_millis(250);
const EXPORT_REST_FACTOR: u32 = 20;

pub(super) struct AccountsExport {
    path: PathBuf,
    /// Whether the accounts have changed since the file was written.
    pub(super) is_stale: bool,
    not_before: Instant,
}

impl AccountsExport {
    pub(super) fn new(path: PathBuf) -> Self {
        Self { path, is_stale: true, not_before: Instant::now() }
    }

    pub(super) fn is_due(&self) -> bool {
        self.not_before <= Instant::now()
    }

    /// Writes the file if it needs it. A failure is only logged, since the accounts themselves are safe, and the next
    /// call tries again.
    pub(super) fn renew(
        &mut self,
        accountant: &BTreeMap<String, Account>,
        updated: i64,
        settings: &AccountantSettings,
    ) {
        // Replication offers the file only when its time changes, and a backup may have missed the last offer.
        if !self.is_stale && !settings.is_replicated {
            return;
        }
        let began = Instant::now();
        match replace(&self.path, |out| write(out, accountant, updated, settings)) {
            Ok(()) => self.is_stale = false,
            Err(error) => tracing::warn!(
                "cannot copy the accounts to {}: {error}; a failover, or a move back to HTCondor, would find older ones",
                self.path.display()
            ),
        }
        if began.elapsed() > QUICK_EXPORT {
            self.not_before = began + began.elapsed() * EXPORT_REST_FACTOR;
        }
    }
}

/// Replaces a file so that a crash leaves the old one or the whole new one. A symbolic link stays a link.
fn replace(path: &Path, contents: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    eyrie_host::disk::before_write(path)?;
    let path = path.canonicalize().unwrap_or_else(|_| path.into());
    let temporary = path.with_added_extension("eyrie-new");
    let written = File::create(&temporary).and_then(|file| {
        let mut out = BufWriter::new(&file);
        contents(&mut out)?;
        out.flush()?;
        file.sync_data()?;
        fs::rename(&temporary, &path)
    });
    // A part of a copy is of no use, and the first error is the one to report.
    if written.is_err() {
        let _ = fs::remove_file(&temporary);
    }
    written
}

/// Writes the journal format that [`eyrie_store::journal`] describes.
fn write(
    out: &mut dyn Write,
    accountant: &BTreeMap<String, Account>,
    updated: i64,
    settings: &AccountantSettings,
) -> io::Result<()> {
    writeln!(out, "107 1 CreationTimestamp {}", eyrie_host::now())?;
    writeln!(out, "101 Accountant. * *")?;
    writeln!(out, "103 Accountant. LastUpdateTime {updated}")?;
    for (name, account) in accountant {
        let key = [b"Customer.", &*eyrie_classad::bytes_from_text(name)].concat();
        out.write_all(&[b"101 ", &*key, b" * *\n"].concat())?;
        for (attribute, value) in fields(account, settings.factor(name)) {
            out.write_all(b"103 ")?;
            out.write_all(&key)?;
            writeln!(out, " {attribute} {value}")?;
        }
    }
    // This line comes last, so that any line after it shows that HTCondor's negotiator has had the file.
    writeln!(out, "103 Accountant. {EXPORT_VERSION} 1")
}

fn fields(account: &Account, configured_factor: f64) -> Vec<(String, String)> {
    let real = |number: f64| format!("{number:?}");
    let usage = [
        ("Priority", real(account.priority)),
        ("ResourcesUsed", account.held.slots.to_string()),
        ("WeightedResourcesUsed", real(account.held.weight)),
        ("AccumulatedUsage", real(account.slot_seconds)),
        ("WeightedAccumulatedUsage", real(account.weight_seconds)),
        ("BeginUsageTime", account.first_use.to_string()),
        ("LastUsageTime", account.last_use.to_string()),
    ];
    let mut fields = Vec::from(usage.map(|(name, value)| (name.to_owned(), value)));
    for (setting, LeasedValue { value, lease }) in AdminSetting::ALL.into_iter().zip(account.admin_settings) {
        let name = setting.attribute();
        let spell = |value: Option<f64>| match setting {
            AdminSetting::Factor => real(value.unwrap_or(configured_factor)),
            AdminSetting::Floor => value.unwrap_or(0.0).to_string(),
            AdminSetting::Ceiling => value.unwrap_or(-1.0).to_string(),
        };
        // Without a value, whoever reads the file applies its own config.
        if value.is_some() {
            fields.push((name.into(), spell(value)));
        }
        if value.is_some() && setting == AdminSetting::Factor {
            fields.push((CHOSEN_FACTOR.into(), spell(value)));
        }
        if let Some(lease) = lease {
            fields.push((format!("{name}LeaseExpiration"), lease.until.to_string()));
            fields.push((format!("{name}PreLeaseValue"), spell(lease.before)));
        }
    }
    fields
}
