//! A job ad in the making, and the commands that it is made from.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use eyrie_classad::{Ad, AdBuilder};
use eyrie_config::{KnobOrigin, SubmitMacros};

use crate::line::SubmitLine;
use crate::notes::SubmissionNotes;
use crate::{SubmitError, SubmitSettings};

/// The limit on all the values of one job. A whole ad has to fit in one message.
const MAX_BYTES: usize = 8 << 20;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum DraftPurpose {
    /// The job is made only to find mistakes early, and to learn which commands are looked for.
    Trial,
    Submit,
}

/// What it means that a job's file is missing or unusable.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum FileCheck {
    /// The job could never start.
    Required,
    /// It is only a warning, unless `SUBMIT_SKIP_FILECHECKS` is false.
    AsConfigured,
}

/// Each submit command is read from `macros`, and sets attributes in `ad`.
pub(crate) struct JobDraft<'a, 'b> {
    pub(crate) ad: AdBuilder,
    pub(crate) settings: &'a SubmitSettings,
    pub(crate) notes: &'a mut SubmissionNotes,
    pub(crate) macros: &'a mut SubmitMacros<'b>,
    /// Where the description is submitted from.
    pub(crate) submit_folder: &'a Path,
    /// The job's `initialdir`.
    pub(crate) folder: PathBuf,
    /// The `queue` statement, which takes the blame for what no one line does wrong.
    queue: &'a KnobOrigin,
    purpose: DraftPurpose,
    bytes: usize,
}

impl<'a, 'b> JobDraft<'a, 'b> {
    pub(crate) fn new(
        macros: &'a mut SubmitMacros<'b>,
        settings: &'a SubmitSettings,
        notes: &'a mut SubmissionNotes,
        base: &Ad,
        submit_folder: &'a Path,
        queue: &'a KnobOrigin,
        purpose: DraftPurpose,
    ) -> Self {
        macros.set_folder(submit_folder);
        Self {
            ad: base.edit(),
            settings,
            notes,
            macros,
            submit_folder,
            folder: submit_folder.into(),
            queue,
            purpose,
            bytes: 0,
        }
    }

    /// The command that has the first of these names, or failing that the next.
    pub(crate) fn find(&mut self, names: &[&'static str]) -> Result<Option<SubmitLine>, SubmitError> {
        if self.purpose == DraftPurpose::Trial {
            self.notes.commands.extend(names.first());
        }
        names.iter().find_map(|name| self.named(name).transpose()).transpose()
    }

    /// The command of this name, with its macros expanded. `None` if it is absent or empty.
    pub(crate) fn named(&mut self, name: &str) -> Result<Option<SubmitLine>, SubmitError> {
        let Some(origin) = self.macros.origin(name).cloned() else { return Ok(None) };
        let Some(value) = self.macros.get(name)? else { return Ok(None) };
        self.bytes += value.len();
        if self.bytes > MAX_BYTES {
            let problem = format!("with {name} the job's values exceed {} MiB; move data to a file", MAX_BYTES >> 20);
            return Err(SubmitError::at(&origin, problem));
        }
        Ok(Some(SubmitLine { name: name.to_owned(), value, origin }))
    }

    pub(crate) fn boolean(&mut self, names: &[&'static str]) -> Result<Option<bool>, SubmitError> {
        self.find(names)?.map(|line| line.boolean()).transpose()
    }

    pub(crate) fn integer(&mut self, names: &[&'static str]) -> Result<Option<i64>, SubmitError> {
        self.find(names)?.map(|line| line.integer()).transpose()
    }

    /// An error at the `queue` statement.
    pub(crate) fn error(&self, problem: impl Display) -> SubmitError {
        SubmitError::at(self.queue, problem)
    }

    /// Reports a file that the job will miss: as an error or as a warning. `skip_filechecks` overrides the `check`.
    pub(crate) fn report_bad_file(
        &mut self,
        line: &SubmitLine,
        check: FileCheck,
        problem: impl Display,
    ) -> Result<(), SubmitError> {
        let is_fatal = match self.find(&["skip_filechecks"])? {
            Some(skip) if skip.value.eq_ignore_ascii_case("warn") => false,
            Some(skip) if skip.boolean()? => return Ok(()),
            _ => check == FileCheck::Required || self.settings.insists_on_files,
        };
        if is_fatal {
            return Err(line.error_without_value(problem));
        }
        self.notes.warn(&line.origin, format_args!("{}: {problem}", line.name));
        Ok(())
    }
}
