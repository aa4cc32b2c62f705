//! What the daemons need of this host: their folders, their users and their programs.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use eyrie_account::Account;
use eyrie_config::Severity::Error;
use eyrie_config::{Config, Finding};
use nix::fcntl::{AT_FDCWD, AtFlags};
use nix::unistd::{AccessFlags, Uid, User, faccessat};

use crate::serve::{Member, Plan};

/// Who must be able to write in a folder that is there already.
#[derive(Clone, Copy)]
enum Writer<'a> {
    /// No daemon stops for lack of that.
    Nobody,
    /// The user who starts the daemons.
    ThisUser,
    /// The user that the daemons become when root starts them.
    Daemons(&'a Account),
}

pub(super) fn review(plan: &Plan, master: &Config) -> Vec<Finding> {
    let account = plan
        .process
        .account
        .filter(|_| eyrie_account::can_switch())
        .map(|(uid, gid)| Account::bare(uid.as_raw(), gid.as_raw()));
    let has_children = !(plan.apart.is_empty() && plan.programs.is_empty());
    let made = if has_children { &["LOG", "SPOOL", "LOCK", "RUN", "EXECUTE"][..] } else { &["LOG", "SPOOL"] };
    let mut findings = Vec::from_iter(made.iter().filter_map(|knob| folder(master, knob, Writer::Nobody)));
    for config in plan.members.iter().chain(&plan.apart).map(|member| &member.config) {
        match config.subsystem() {
            "NEGOTIATOR" | "SCHEDD" => {
                findings.extend(folder(config, "SPOOL", account.as_ref().map_or(Writer::ThisUser, Writer::Daemons)));
            }
            "STARTD" => {
                // The startd takes up root again to make a job's folder.
                findings.extend(folder(config, "EXECUTE", Writer::ThisUser));
                findings.extend(slot_users(config));
                findings.extend(config.optional::<String>("USER_JOB_WRAPPER").ok().flatten().and_then(|wrapper| {
                    program(config, "USER_JOB_WRAPPER", Some(Path::new(&wrapper)), "no job could start")
                }));
            }
            _ => {}
        }
    }
    let obstacles = plan.apart.iter().flat_map(Member::check_host);
    findings.extend(obstacles.map(|obstacle| super::broken(&obstacle.into())));
    let stock = plan.programs.iter();
    findings
        .extend(stock.filter_map(|(name, path)| program(master, name, path.as_deref(), "that daemon cannot start")));
    findings
}

/// A folder must be there, or be possible to make.
fn folder(config: &Config, knob: &str, writer: Writer) -> Option<Finding> {
    let path = std::path::absolute(config.path(knob).ok()?).ok()?;
    let nearest = path.ancestors().find(|folder| folder.symlink_metadata().is_ok())?;
    let may_write = || faccessat(AT_FDCWD, nearest, AccessFlags::W_OK | AccessFlags::X_OK, AtFlags::AT_EACCESS);
    let problem = if !nearest.is_dir() {
        format!("{} is not a folder", nearest.display())
    } else if nearest != path {
        format!("{} cannot be made in {}: {}", path.display(), nearest.display(), may_write().err()?.desc())
    } else {
        let (uid, outcome) = match writer {
            Writer::Nobody => return None,
            Writer::ThisUser => (Uid::effective().as_raw(), may_write()),
            // The account has no further groups here, so a folder that some group may write gets the benefit of the doubt.
            Writer::Daemons(_) if nearest.metadata().is_ok_and(|found| found.mode() & 0o020 != 0) => return None,
            Writer::Daemons(account) => (account.uid.as_raw(), account.act(may_write).ok()?),
        };
        format!("User {uid} cannot write in {}: {}", path.display(), outcome.err()?.desc())
    };
    let fix = format!("Make the folder for the user that runs the daemons, or set {knob} to another.");
    Some(config.finding((Error, "folder"), knob, format!("{problem}."), fix))
}

/// Without root, every job runs as the startd's own user.
fn slot_users(config: &Config) -> Vec<Finding> {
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
        .filter(|knob| eyrie_account::can_switch() && is_slot_user(knob))
        .filter_map(review)
        .collect()
}

fn program(config: &Config, knob: &str, path: Option<&Path>, effect: &str) -> Option<Finding> {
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
