//! The config language as a submit description uses it: with `+Attribute`, `queue`, and defaults of its own.

use std::path::Path;
use std::sync::Arc;

use crate::condition::OpenConditions;
use crate::expand::MacroExpander;
use crate::input::CommandOutput;
use crate::limits::{WorkBudget, excerpt};
use crate::load_error::LoadProblem;
use crate::reader::ConfigReader;
use crate::syntax::ConfigLines;
use crate::table::{KnobTable, SubmitScope};
use crate::{ConfigSource, KnobOrigin, LoadError, RawKnob};

/// The macros of a submit description, which is read from one `queue` statement to the next.
pub struct SubmitMacros<'a> {
    reader: ConfigReader<'a>,
    file: Arc<str>,
    lines: ConfigLines<'a>,
    branches: OpenConditions,
}

impl<'a> SubmitMacros<'a> {
    /// Only the environment of `source` is used.
    pub fn new(source: &'a ConfigSource, file: &str, text: &'a str) -> Self {
        let mut table = KnobTable::new("", None);
        table.submit_scope = Some(SubmitScope::default());
        let reader = ConfigReader::new(source, table);
        Self { reader, file: file.into(), lines: ConfigLines::new(text), branches: OpenConditions::default() }
    }

    /// Carries out the lines up to the next `queue`. It gives the rest of that line, unexpanded, and its place.
    pub fn next_queue(&mut self) -> Result<Option<(String, KnobOrigin)>, LoadError> {
        let origin = |line| KnobOrigin::Line { file: self.file.clone(), line };
        self.reader.read_until_queue(&mut self.lines, &mut self.branches, &origin)
    }

    /// The next line that is neither blank nor a comment. It is not carried out.
    pub fn next_line(&mut self) -> Option<String> {
        self.lines.next().map(|line| line.text)
    }

    /// As a line `name = value` at `origin` would.
    pub fn assign(&mut self, name: &str, value: &str, origin: &KnobOrigin) -> Result<(), LoadError> {
        let name = self.reader.name(name, origin).map_err(|cause| cause.at(origin))?;
        self.reader.assign(&name, value, origin).map_err(|limit| LoadProblem::from(limit).at(origin))
    }

    /// Sets a variable of the `queue` statement at `origin`. Unlike a line, it may be set any number of times.
    pub fn bind(&mut self, name: &str, value: &str, origin: &KnobOrigin) -> Result<(), LoadError> {
        self.reader
            .table
            .set(name, value.to_owned(), origin.clone())
            .map_err(|limit| LoadProblem::from(limit).at(origin))
    }

    /// What `name` stands for unless it is assigned.
    pub fn set_default(&mut self, name: &str, value: String) {
        self.scope().defaults.insert(name.to_ascii_uppercase(), value);
    }

    /// Where `$Ff()` starts from.
    pub fn set_folder(&mut self, folder: &Path) {
        folder.clone_into(&mut self.scope().folder);
    }

    /// The expanded value; `None` when undefined or empty.
    pub fn get(&self, name: &str) -> Result<Option<String>, LoadError> {
        let Some(raw) = self.reader.table.read(name) else { return Ok(None) };
        let value = self.expand(raw, self.origin(name).unwrap_or(&KnobOrigin::Default))?;
        Ok(Some(value.trim_ascii().to_owned()).filter(|value| !value.is_empty()))
    }

    /// An error is blamed on `origin`.
    pub fn expand(&self, text: &str, origin: &KnobOrigin) -> Result<String, LoadError> {
        let mut budget = WorkBudget::for_knob();
        let mut expander = MacroExpander::new(&self.reader.table, self.reader.source, &mut budget);
        let value = expander.expand(text).map_err(|limit| LoadProblem::from(limit).at(origin))?;
        expander.into_first_error().map_or(Ok(value), |fault| Err(LoadProblem::Raised(fault).at(origin)))
    }

    /// What a command prints. It is run as `include command` runs one, but it must succeed.
    pub fn output_of(&mut self, command: &str, origin: &KnobOrigin) -> Result<String, LoadError> {
        let text = self.reader.run(command).and_then(CommandOutput::if_successful);
        text.map_err(|error| LoadProblem::Input { name: excerpt(command), error, advice: "" }.at(origin))
    }

    pub fn origin(&self, name: &str) -> Option<&KnobOrigin> {
        self.reader.table.origin(name)
    }

    /// The names that are assigned so far, in no order. `+Name` is `MY.Name`.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.reader.table.set_names()
    }

    /// The settings that neither [`SubmitMacros::get`] nor a macro has read.
    pub fn unread(&self) -> Vec<RawKnob> {
        self.reader.table.unread()
    }

    /// What `warning` lines said, and what else looked wrong. Each names its place.
    pub fn warnings(&self) -> &[String] {
        &self.reader.warnings
    }

    /// The variables that `$ENV()` sees.
    pub fn environment(&self) -> impl Iterator<Item = (&'a str, &'a str)> + use<'a> {
        self.reader.source.environment().iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    fn scope(&mut self) -> &mut SubmitScope {
        self.reader.table.submit_scope.get_or_insert_default()
    }
}
