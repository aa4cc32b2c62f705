//! What the daemons need of this host: their folders, their users and their programs.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use eyrie_config::Severity::Error;
use eyrie_config::{Config, ConfigFinding};
use eyrie_master::{DaemonSpec, MasterPlan};
use eyrie_os_user::OsUser;
use nix::fcntl::{AT_FDCWD, AtFlags};
use nix::unistd::{AccessFlags, Uid, User, faccessat};

use crate::findings::{invalid, of_bad_knob};

/// Who must be able to write in a folder.
#[derive(Clone, Copy)]
enum FolderWriter<'a> {
    /// The user who starts the daemons.
    ThisUser,
    /// The user that the daemons become when root starts them.
    Daemons(&'a OsUser),
}

/// A folder without which a daemon does not start.
struct NeededFolder<'a> {
    config: &'a Config,
    knob: &'static str,
    path: PathBuf,
    writer: FolderWriter<'a>,
}

pub(crate) fn review(plan: &MasterPlan, master: &Config) -> Vec<ConfigFinding> {
    let account = plan
        .process
        .account
        .filter(|_| eyrie_os_user::can_switch_ids())
        .map(|(uid, gid)| OsUser::from_ids(uid.as_raw(), gid.as_raw()));
    let has_children = !(plan.eyrie_children.is_empty() && plan.programs.is_empty());
    let made = if has_children { &["LOG", "SPOOL", "LOCK", "RUN", "EXECUTE"][..] } else { &["LOG", "SPOOL"] };
    let mut findings = Vec::from_iter(made.iter().filter_map(|knob| can_be_made(master, knob)));
    let made = Vec::from_iter(made.iter().filter_map(|knob| master.path(knob).ok()));
    let daemons = account.as_ref().map_or(FolderWriter::ThisUser, FolderWriter::Daemons);
    let mut needed = Vec::new();
    if has_children && master.boolean("USE_SHARED_PORT").is_ok_and(|is_used| is_used) {
        needed.extend(NeededFolder::folder_of_file(master, "SHARED_PORT_DAEMON_AD_FILE", daemons));
    }
    for config in plan.in_process.iter().chain(&plan.eyrie_children).map(|daemon| &daemon.config) {
        match config.subsystem() {
            "NEGOTIATOR" => {
                let own_file = NeededFolder::folder_of_file(config, "EYRIE_ACCOUNTS_FILE", daemons);
                needed.extend(own_file.or_else(|| NeededFolder::folder(config, "SPOOL", daemons)));
            }
            "SCHEDD" => needed.extend(NeededFolder::folder(config, "SPOOL", daemons)),
            "STARTD" => {
                // The startd takes up root again to make a job's folder.
                needed.extend(NeededFolder::folder(config, "EXECUTE", FolderWriter::ThisUser));
                findings.extend(slot_users(config));
                findings.extend(config.optional::<String>("USER_JOB_WRAPPER").ok().flatten().and_then(|wrapper| {
                    program(config, "USER_JOB_WRAPPER", Some(Path::new(&wrapper)), "no job could start")
                }));
            }
            _ => {}
        }
    }
    findings.extend(needed.iter().filter_map(|needed| needed.review(&made)));
    let obstacles = plan.eyrie_children.iter().flat_map(DaemonSpec::check_host);
    findings.extend(obstacles.map(|obstacle| match obstacle.downcast_ref() {
        Some(knob) => of_bad_knob(knob),
        None => invalid(format!("{obstacle:#}")),
    }));
    let stock = plan.programs.iter();
    findings
        .extend(stock.filter_map(|(name, path)| program(master, name, path.as_deref(), "that daemon cannot start")));
    findings
}

/// Checks a folder that the master makes if it is not there.
fn can_be_made(master: &Config, knob: &str) -> Option<ConfigFinding> {
    let path = std::path::absolute(master.path(knob).ok()?).ok()?;
    let nearest = path.ancestors().find(|folder| folder.symlink_metadata().is_ok())?;
    let problem = if nearest.is_dir() {
        let refusal = may_write(nearest).err().filter(|_| nearest != path)?;
        format!("{} cannot be made in {}: {}", path.display(), nearest.display(), refusal.desc())
    } else {
        format!("{} is not a folder", nearest.display())
    };
    Some(about_folder(master, knob, &problem))
}

impl<'a> NeededFolder<'a> {
    fn folder(config: &'a Config, knob: &'static str, writer: FolderWriter<'a>) -> Option<Self> {
        Some(Self { config, knob, path: config.optional(knob).ok()??, writer })
    }

    fn folder_of_file(config: &'a Config, knob: &'static str, writer: FolderWriter<'a>) -> Option<Self> {
        let file = Self::folder(config, knob, writer)?;
        Some(Self { path: std::path::absolute(&file.path).ok()?.parent()?.into(), ..file })
    }

    /// `made` are the folders that the master makes, with those above them.
    fn review(&self, made: &[PathBuf]) -> Option<ConfigFinding> {
        let path = std::path::absolute(&self.path).ok()?;
        let is_made = made.iter().any(|made| std::path::absolute(made).is_ok_and(|made| made.starts_with(&path)));
        if !path.is_dir() {
            let problem = format!("There is no folder {}", path.display());
            return (!is_made).then(|| about_folder(self.config, self.knob, &problem));
        }
        let (uid, outcome) = match self.writer {
            FolderWriter::ThisUser => (Uid::effective().as_raw(), may_write(&path)),
            // The account has no further groups here, so a folder that a group may write gets the benefit of the doubt.
            FolderWriter::Daemons(_) if path.metadata().is_ok_and(|found| found.mode() & 0o020 != 0) => return None,
            FolderWriter::Daemons(account) => (account.uid.as_raw(), account.with_rights(|| may_write(&path)).ok()?),
        };
        let problem = format!("User {uid} cannot write in {}: {}", path.display(), outcome.err()?.desc());
        Some(about_folder(self.config, self.knob, &problem))
    }
}

fn may_write(folder: &Path) -> nix::Result<()> {
    faccessat(AT_FDCWD, folder, AccessFlags::W_OK | AccessFlags::X_OK, AtFlags::AT_EACCESS)
}

fn about_folder(config: &Config, knob: &str, problem: &str) -> ConfigFinding {
    let fix = format!("Make the folder for the user that runs the daemons, or change {knob}.");
    config.finding((Error, "folder"), knob, format!("{problem}."), fix)
}

/// Checks the accounts that slots run jobs as. Without root, every job runs as the startd's own user.
fn slot_users(config: &Config) -> Vec<ConfigFinding> {
    let is_slot_user = |knob: &String| {
        let knob = knob.to_ascii_uppercase();
        knob == "NOBODY_SLOT_USER" || knob.starts_with("SLOT") && knob.ends_with("_USER")
    };
    let review = |knob: String| {
        // A name that is made from the slot's is known only once there is such a slot.
        config.explain(&knob).filter(|setting| !setting.raw.to_ascii_uppercase().contains("STARTER_SLOT_NAME"))?;
        let name = config.get(&knob).ok()??;
        let problem = match User::from_name(&name).ok()? {
            None => "has no account on this host",
            Some(user) if user.uid.is_root() => "has root's id",
            Some(_) => return None,
        };
        let message = format!("{name} {problem}, so no job can run as that user.");
        Some(config.finding((Error, "user"), &knob, message, "Add an ordinary account of that name, or name another."))
    };
    config
        .names()
        .into_iter()
        .filter(|knob| eyrie_os_user::can_switch_ids() && is_slot_user(knob))
        .filter_map(review)
        .collect()
}

fn program(config: &Config, knob: &str, path: Option<&Path>, effect: &str) -> Option<ConfigFinding> {
    let problem = match path {
        None => format!("{knob} is not set to a program"),
        // A bare name is looked up in the PATH that the master will have.
        Some(path) if path.components().count() == 1 => return None,
        Some(path) if path.is_dir() => format!("{} is a folder", path.display()),
        Some(path) => {
            let refusal = faccessat(AT_FDCWD, path, AccessFlags::X_OK, AtFlags::AT_EACCESS).err()?;
            format!("{} cannot be run ({})", path.display(), refusal.desc())
        }
    };
    let fix = format!("Install the program, or correct {knob}.");
    Some(config.finding((Error, "program"), knob, format!("{problem}, so {effect}."), fix))
}
