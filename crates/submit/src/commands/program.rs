//! What runs: the universe, the executable and its arguments.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use eyrie_classad::{path_from_text, text_from_os};
use eyrie_job::{Universe, attr};

use crate::draft::{FileCheck, JobDraft};
use crate::line::{KIB, SubmitLine};
use crate::{SubmitError, words};

/// The values of the `universe` command. Two of them have no `JobUniverse` of their own.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum SubmitUniverse {
    Vanilla,
    Scheduler,
    Grid,
    /// To a schedd this and the next are vanilla.
    ContainerNeeds,
    Docker,
}

pub(super) fn universe(draft: &mut JobDraft) -> Result<SubmitUniverse, SubmitError> {
    let default = draft.settings.universe.as_deref().map(|name| SubmitLine::of_knob("DEFAULT_UNIVERSE", name));
    let universe = match draft.find(&["universe", attr::JOB_UNIVERSE])?.or(default) {
        None => SubmitUniverse::Vanilla,
        Some(line) => match line.value.to_ascii_lowercase().as_str() {
            "vanilla" | "5" => SubmitUniverse::Vanilla,
            "scheduler" | "7" => SubmitUniverse::Scheduler,
            "grid" | "9" => SubmitUniverse::Grid,
            "container" => SubmitUniverse::ContainerNeeds,
            "docker" => SubmitUniverse::Docker,
            _ => {
                return Err(
                    line.error("Eyrie supports only the vanilla, scheduler, grid, container and docker universes")
                );
            }
        },
    };
    if let Some(line) = draft.find(&["grid_resource"])?.filter(|_| universe != SubmitUniverse::Grid) {
        return Err(line.error("this needs `universe = grid`"));
    }
    let job_universe = match universe {
        SubmitUniverse::Scheduler => Universe::Scheduler,
        SubmitUniverse::Grid => Universe::Grid,
        SubmitUniverse::Vanilla | SubmitUniverse::ContainerNeeds | SubmitUniverse::Docker => Universe::Vanilla,
    };
    draft.ad.set(attr::JOB_UNIVERSE, job_universe);
    Ok(universe)
}

/// Reads `executable` and `arguments`, or `shell`. Gives the executable's size in KiB.
pub(super) fn executable(draft: &mut JobDraft, has_image: bool) -> Result<i64, SubmitError> {
    let (command, is_transferred) = match draft.find(&["shell"])? {
        Some(shell) => {
            draft.ad.set(attr::ARGUMENTS, words::join(["-c", &shell.value]));
            ("/bin/sh".to_owned(), false)
        }
        None => {
            arguments(draft)?;
            named_executable(draft, has_image)?
        }
    };
    let size = if command.is_empty() { 0 } else { draft.notes.size(&draft.folder.join(path_from_text(&command))) };
    let image_size = match draft.find(&["image_size", attr::IMAGE_SIZE])? {
        Some(line) => {
            line.size(KIB).filter(|&size| size > 0).ok_or_else(|| line.error("expected a size, such as 2 GB"))?
        }
        None => size,
    };
    draft.ad.set(attr::CMD, command).set(attr::EXECUTABLE_SIZE, size).set(attr::IMAGE_SIZE, image_size);
    if !is_transferred {
        draft.ad.set(attr::TRANSFER_EXECUTABLE, false);
    }
    Ok(size)
}

/// Gives the job's `Cmd`, and whether that is transferred.
fn named_executable(draft: &mut JobDraft, has_image: bool) -> Result<(String, bool), SubmitError> {
    let is_transferred = draft.boolean(&["transfer_executable", attr::TRANSFER_EXECUTABLE])?.unwrap_or(true);
    match draft.find(&["executable", attr::CMD])? {
        None if has_image => Ok((String::new(), false)),
        None => {
            Err(draft.error("the job has nothing to run; add `executable = FILE` or `shell = COMMAND` before `queue`"))
        }
        Some(line) if !is_transferred => Ok((line.value, false)),
        Some(line) => {
            // Unlike every other file, it is not looked for in `initialdir`.
            let path = draft.submit_folder.join(path_from_text(&line.value));
            if let Some(defect) = defect(&path).filter(|_| !line.value.contains("$$")) {
                draft.report_bad_file(&line, FileCheck::Required, format_args!("{} {defect}", path.display()))?;
            }
            Ok((text_from_os(&path).into_owned(), true))
        }
    }
}

/// Why the file cannot be run, as the end of a sentence.
fn defect(path: &Path) -> Option<String> {
    let found = match fs::metadata(path) {
        Ok(found) => found,
        Err(why) => {
            return Some(format!("cannot be read: {why}; if only workers have it, set transfer_executable = false"));
        }
    };
    if !found.is_file() || found.len() == 0 {
        return Some("is empty, or is not a file".into());
    }
    let mut start = Vec::new();
    File::open(path).and_then(|file| file.take(256).read_to_end(&mut start)).ok()?;
    let first_line = start.split(|&byte| byte == b'\n').next()?;
    (first_line.starts_with(b"#!") && first_line.ends_with(b"\r"))
        .then(|| "is a script with Windows line ends, and would not start; convert it with dos2unix".into())
}

fn arguments(draft: &mut JobDraft) -> Result<(), SubmitError> {
    match draft.find(&["arguments", attr::ARGS])? {
        None => draft.ad.set(attr::ARGUMENTS, ""),
        Some(line) if line.value.starts_with('"') => draft.ad.set(
            attr::ARGUMENTS,
            words::join(words::split_quoted(&line.value).map_err(|why| line.error_without_value(why))?),
        ),
        Some(line) => draft
            .ad
            .set(attr::ARGS, words::split_plain(&line.value).map_err(|why| line.error_without_value(why))?.join(" ")),
    };
    Ok(())
}
