//! The job's folder, its three streams and its logs. Files are looked at, and never made or emptied.

use std::path::Path;

use eyrie_classad::{path_from_text, text_from_os};
use eyrie_job::attr;
use nix::unistd::{AccessFlags, access};

use crate::SubmitError;
use crate::draft::{FileCheck, JobDraft};
use crate::line::SubmitLine;

const NULL_FILE: &str = "/dev/null";

/// A stream's attribute, and the names of its three commands. The last name of a switch is its attribute.
struct StreamCommands {
    attribute: &'static str,
    file: [&'static str; 2],
    transfer: [&'static str; 2],
    stream: [&'static str; 2],
}

const STREAMS: [StreamCommands; 3] = [
    StreamCommands {
        attribute: attr::IN,
        file: ["input", "stdin"],
        transfer: ["transfer_input", attr::TRANSFER_IN],
        stream: ["stream_input", attr::STREAM_IN],
    },
    StreamCommands {
        attribute: attr::OUT,
        file: ["output", "stdout"],
        transfer: ["transfer_output", attr::TRANSFER_OUT],
        stream: ["stream_output", attr::STREAM_OUT],
    },
    StreamCommands {
        attribute: attr::ERR,
        file: ["error", "stderr"],
        transfer: ["transfer_error", attr::TRANSFER_ERR],
        stream: ["stream_error", attr::STREAM_ERR],
    },
];

pub(super) fn folder(draft: &mut JobDraft) -> Result<(), SubmitError> {
    if let Some(line) = draft.find(&["initialdir", attr::IWD, "initial_dir", "job_iwd"])? {
        draft.folder = draft.submit_folder.join(path_from_text(&line.value));
        draft.macros.set_folder(&draft.folder);
        if !draft.folder.is_dir() {
            draft.report_bad_file(
                &line,
                FileCheck::Required,
                format!("there is no folder {}; make it first", draft.folder.display()),
            )?;
        }
    }
    if let Some(file) = draft.macros.get("SUBMIT_FILE")? {
        draft.ad.set(attr::JOB_SUBMIT_FILE, file);
    }
    draft.ad.set(attr::IWD, text_from_os(&draft.folder).into_owned());
    Ok(())
}

/// Reads the commands of the streams and the logs. Gives the size of the standard input in KiB, if that is transferred.
pub(super) fn streams(draft: &mut JobDraft) -> Result<i64, SubmitError> {
    let mut size = 0;
    for StreamCommands { attribute, file, transfer, stream } in &STREAMS {
        let file = draft.find(file)?.filter(|line| line.value != NULL_FILE);
        let is_transferred = draft.boolean(transfer)?;
        let is_streamed = draft.boolean(stream)?;
        draft.ad.set(attribute, file.as_ref().map_or(NULL_FILE, |line| &line.value));
        let Some(line) = file.filter(|_| is_transferred != Some(false)) else {
            draft.ad.set(transfer[1], false);
            continue;
        };
        draft.ad.set(stream[1], is_streamed == Some(true));
        match *attribute {
            attr::IN => size = input(draft, &line, &line.value)?,
            _ => output(draft, &line)?,
        }
    }
    for names in [["log", attr::USER_LOG], ["dagman_log", attr::DAGMAN_NODES_LOG]] {
        if let Some(line) = draft.find(&names)? {
            output(draft, &line)?;
            draft.ad.set(names[1], text_from_os(&draft.folder.join(path_from_text(&line.value))).into_owned());
        }
    }
    Ok(size)
}

/// Checks that an input can be read, and gives its size in KiB.
pub(super) fn input(draft: &mut JobDraft, line: &SubmitLine, name: &str) -> Result<i64, SubmitError> {
    if !is_local(name) {
        return Ok(0);
    }
    let path = draft.folder.join(path_from_text(name));
    if let Err(why) = access(&path, AccessFlags::R_OK) {
        draft.report_bad_file(
            line,
            FileCheck::AsConfigured,
            format_args!("cannot read {}: {}", path.display(), why.desc()),
        )?;
    }
    Ok(draft.notes.size(&path))
}

fn output(draft: &mut JobDraft, line: &SubmitLine) -> Result<(), SubmitError> {
    let path = draft.folder.join(path_from_text(&line.value));
    let target = if path.exists() { &path } else { path.parent().unwrap_or(Path::new("/")) };
    match access(target, AccessFlags::W_OK) {
        Err(why) if is_local(&line.value) => draft.report_bad_file(
            line,
            FileCheck::AsConfigured,
            format_args!("cannot write to {}: {}", target.display(), why.desc()),
        ),
        _ => Ok(()),
    }
}

/// A name with `$$()` in it is known only once the job is matched.
fn is_local(name: &str) -> bool {
    scheme(name).is_none() && !name.contains("$$(")
}

/// The transfer method of a URL. In `token+https://` the first part names a credential.
pub(super) fn scheme(name: &str) -> Option<&str> {
    let (scheme, _) = name.split_once("://")?;
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "+-.".contains(c);
    (scheme.starts_with(|c: char| c.is_ascii_alphabetic()) && scheme.chars().all(is_allowed))
        .then_some(scheme)?
        .rsplit('+')
        .next()
}
