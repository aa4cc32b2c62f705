//! A job ad in the making, and the commands that it is made from.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use eyrie_classad::{Ad, AdBuilder};
use eyrie_config::{KnobOrigin, SubmitMacros};

use crate::line::Line;
use crate::notes::Notes;
use crate::{SubmitError, SubmitSettings};

/// Of all the values of one job. A whole ad has to fit in one message.
const MOST_BYTES: usize = 8 << 20;

pub(crate) struct Draft<'a, 'b> {
    pub(crate) ad: AdBuilder,
    pub(crate) settings: &'a SubmitSettings,
    pub(crate) notes: &'a mut Notes,
    pub(crate) script: &'a mut SubmitMacros<'b>,
    /// Where the description is submitted from.
    pub(crate) home: &'a Path,
    /// The job's `initialdir`.
    pub(crate) folder: PathBuf,
    /// The `queue` statement, which takes the blame for what no one line does wrong.
    queue: &'a KnobOrigin,
    /// Only a trial notes which commands it looks for.
    is_trial: bool,
    bytes: usize,
}

impl<'a, 'b> Draft<'a, 'b> {
    pub(crate) fn new(
        script: &'a mut SubmitMacros<'b>,
        settings: &'a SubmitSettings,
        notes: &'a mut Notes,
        base: &Ad,
        home: &'a Path,
        queue: &'a KnobOrigin,
        is_trial: bool,
    ) -> Self {
        script.set_folder(home);
        Self { ad: base.edit(), settings, notes, script, home, folder: home.into(), queue, is_trial, bytes: 0 }
    }

    /// The command that has the first of these names, or failing that the next.
    pub(crate) fn find(&mut self, names: &[&'static str]) -> Result<Option<Line>, SubmitError> {
        if self.is_trial {
            self.notes.commands.extend(names.first());
        }
        names.iter().find_map(|name| self.named(name).transpose()).transpose()
    }

    pub(crate) fn named(&mut self, name: &str) -> Result<Option<Line>, SubmitError> {
        let Some(origin) = self.script.origin(name).cloned() else { return Ok(None) };
        let Some(value) = self.script.get(name)? else { return Ok(None) };
        self.bytes += value.len();
        if self.bytes > MOST_BYTES {
            let problem = format!("with {name} the job's values exceed {} MiB; move data to a file", MOST_BYTES >> 20);
            return Err(SubmitError::at(&origin, problem));
        }
        Ok(Some(Line { name: name.to_owned(), value, origin }))
    }

    pub(crate) fn boolean(&mut self, names: &[&'static str]) -> Result<Option<bool>, SubmitError> {
        self.find(names)?.map(|line| line.boolean()).transpose()
    }

    pub(crate) fn integer(&mut self, names: &[&'static str]) -> Result<Option<i64>, SubmitError> {
        self.find(names)?.map(|line| line.integer()).transpose()
    }

    pub(crate) fn fault(&self, problem: impl Display) -> SubmitError {
        SubmitError::at(self.queue, problem)
    }

    /// Reports a file that the job will miss: as an error if `is_fatal`, unless `skip_filechecks` says otherwise.
    pub(crate) fn miss(&mut self, line: &Line, is_fatal: bool, problem: impl Display) -> Result<(), SubmitError> {
        let is_fatal = match self.find(&["skip_filechecks"])? {
            Some(skip) if skip.value.eq_ignore_ascii_case("warn") => false,
            Some(skip) if skip.boolean()? => return Ok(()),
            _ => is_fatal,
        };
        if is_fatal {
            return Err(line.quiet_fault(problem));
        }
        self.notes.warn(&line.origin, format_args!("{}: {problem}", line.name));
        Ok(())
    }
}
