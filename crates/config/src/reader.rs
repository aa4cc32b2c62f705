//! Carries out the statements of a file, and of the files and templates that it pulls in.

use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use eyrie_classad::bytes_from_text;

use crate::condition::{self, OpenConditions};
use crate::expand::MacroExpander;
use crate::input::{self, CommandOutput, ConfigInputError};
use crate::limits::{COMMANDS_TIMEOUT, ConfigLimit, MAX_FILES, MAX_INCLUDE_DEPTH, MAX_WARNINGS, WorkBudget, excerpt};
use crate::load_error::LoadProblem;
use crate::syntax::{ConfigLines, ConfigStatement, IncludeOptions, after_keyword, is_name, look_alike_problem};
use crate::table::KnobTable;
use crate::templates::{self, ConfigTemplate};
use crate::{ConfigSource, KnobOrigin, LoadError};

pub(crate) struct ConfigReader<'a> {
    pub(crate) source: &'a ConfigSource,
    pub(crate) table: KnobTable,
    pub(crate) files: Vec<PathBuf>,
    pub(crate) warnings: Vec<String>,
    budget: WorkBudget,
    depth: usize,
    /// The files and commands so far, including those that turned out not to exist.
    input_count: usize,
    /// When all commands must have ended. The first command sets it.
    command_deadline: Option<Instant>,
}

/// What to do if a file or a command does not exist.
#[derive(Clone, Copy)]
pub(crate) enum IfAbsent {
    Skip,
    /// With the advice that ends the error message.
    Fail(&'static str),
}

impl<'a> ConfigReader<'a> {
    pub(crate) fn new(source: &'a ConfigSource, table: KnobTable) -> Self {
        Self {
            source,
            table,
            files: Vec::new(),
            warnings: Vec::new(),
            budget: WorkBudget::for_load(),
            depth: 0,
            input_count: 0,
            command_deadline: None,
        }
    }

    /// Reads a file, or the output of `command |`.
    pub(crate) fn read(&mut self, name: &str, if_absent: IfAbsent) -> Result<(), LoadError> {
        if !name.contains('|') {
            return self.read_file(name.as_ref(), if_absent);
        }
        self.count_input()?;
        let output = if name.ends_with('|') { self.run(name) } else { Err(ConfigInputError::BadCommand) };
        self.read_input(name, output.and_then(CommandOutput::if_successful), IfAbsent::Fail(""))
    }

    pub(crate) fn read_file(&mut self, path: &Path, if_absent: IfAbsent) -> Result<(), LoadError> {
        self.count_input()?;
        // Stock takes a directory for an empty file, and pools may rely on that.
        if path.is_dir() {
            self.warn(path.display(), "this is a directory, so it is skipped; LOCAL_CONFIG_DIR reads directories");
            return Ok(());
        }
        let text = input::read_file(path).inspect(|_| self.files.push(path.to_owned()));
        self.read_input(&path.to_string_lossy(), text, if_absent)
    }

    pub(crate) fn read_text(&mut self, name: &str, text: &str) -> Result<(), LoadError> {
        let file = Arc::<str>::from(name);
        self.nested(text, &|line| KnobOrigin::Line { file: file.clone(), line })
    }

    pub(crate) fn use_template(
        &mut self,
        template: &ConfigTemplate,
        arguments: &str,
        at: &KnobOrigin,
    ) -> Result<(), LoadError> {
        let origin = KnobOrigin::Template { name: template.title, used_at: Arc::new(at.clone()) };
        let text = template.text(arguments);
        // Filling in a template costs far more than reading a file of the same length.
        self.budget.examine(32 * text.len())?;
        self.nested(&text, &|_| origin.clone())
    }

    pub(crate) fn assign(&mut self, name: &str, value: &str, at: &KnobOrigin) -> Result<(), ConfigLimit> {
        if self.table.submit_scope.is_some()
            && self.table.origin(name) == Some(&KnobOrigin::Argument)
            && *at != KnobOrigin::Argument
        {
            return Ok(());
        }
        let value = match self.source.replaced().get(&name.to_ascii_uppercase()) {
            Some(Some(replacement)) => replacement,
            Some(None) => return Ok(()),
            None => value,
        };
        if let Some(problem) = value.chars().find_map(look_alike_problem) {
            self.warn(at, format_args!("the value of {} has {problem}", excerpt(name)));
        }
        if self.table.submit_scope.is_none() && *bytes_from_text(value) != *value.as_bytes() {
            let advice = "which tools may not show; save the file as UTF-8";
            self.warn(at, format_args!("the value of {} has bytes that are not UTF-8, {advice}", excerpt(name)));
        }
        let raw = MacroExpander::new(&self.table, self.source, &mut self.budget).expand_own(name, value)?;
        self.table.set(name, raw, at.clone())
    }

    pub(crate) fn expand(&mut self, text: &str, at: &KnobOrigin) -> Result<String, ConfigLimit> {
        self.budget.step(text.len())?;
        if !text.contains('$') {
            return Ok(text.to_owned());
        }
        let mut expander = MacroExpander::new(&self.table, self.source, &mut self.budget);
        let expanded = expander.expand(text)?;
        if let Some(fault) = expander.into_first_error() {
            self.warn(at, fault);
        }
        self.budget.examine(expanded.len())?;
        Ok(expanded)
    }

    pub(crate) fn warn(&mut self, at: impl Display, message: impl Display) {
        if self.warnings.len() < MAX_WARNINGS {
            self.warnings.push(format!("{at}: {message}"));
        }
    }

    pub(crate) fn count_input(&mut self) -> Result<(), ConfigLimit> {
        self.input_count += 1;
        if self.input_count > MAX_FILES { Err(ConfigLimit::Files) } else { Ok(()) }
    }

    fn nested(&mut self, text: &str, origin: &dyn Fn(usize) -> KnobOrigin) -> Result<(), LoadError> {
        if self.depth == MAX_INCLUDE_DEPTH {
            return Err(ConfigLimit::IncludeDepth.into());
        }
        self.budget.examine(text.len())?;
        self.depth += 1;
        let result = self.statements(text, origin);
        self.depth -= 1;
        result
    }

    fn statements(&mut self, text: &str, origin: &dyn Fn(usize) -> KnobOrigin) -> Result<(), LoadError> {
        let queue = self.read_until_queue(&mut ConfigLines::new(text), &mut OpenConditions::default(), origin)?;
        queue.map_or(Ok(()), |(_, at)| Err(LoadProblem::IncludedQueue.at(&at)))
    }

    /// Stops at the end, or at a submit description's `queue`, and then gives the rest of that line.
    pub(crate) fn read_until_queue(
        &mut self,
        lines: &mut ConfigLines,
        branches: &mut OpenConditions,
        origin: &dyn Fn(usize) -> KnobOrigin,
    ) -> Result<Option<(String, KnobOrigin)>, LoadError> {
        while let Some(line) = lines.next() {
            let at = origin(line.number);
            self.budget.step(0).map_err(|limit| LoadProblem::from(limit).at(&at))?;
            // A leading colon once hid conditionals from releases that lacked them.
            let hidden = |rest: &&str| branches.unclosed().is_some() || after_keyword(rest, "if").is_some();
            let text = line.text.strip_prefix(':').filter(hidden).unwrap_or(&line.text);
            let text = match self.source.skips(&at) {
                true if after_keyword(text, "if").is_some() => "if false",
                true if after_keyword(text, "elif").is_some() => "elif false",
                true => continue,
                false => text,
            };

            let is_branch = branches.follow_line(text, &at, |condition| self.test(condition, &at));
            if is_branch.map_err(|problem| problem.at(&at))? {
                if after_keyword(text, "else").is_some_and(|rest| after_keyword(rest, "if").is_some()) {
                    self.warn(&at, "`else if` is a plain `else`, and its condition is ignored; write `elif`");
                }
            } else if branches.is_active() {
                let is_submit = self.table.submit_scope.is_some();
                if is_submit && let Some(rest) = after_keyword(text, "queue") {
                    return Ok(Some((rest.to_owned(), at)));
                }
                let statement =
                    if is_submit { ConfigStatement::parse_submit(text) } else { ConfigStatement::parse(text) };
                let statement = statement.map_err(|problem| problem.at(&at))?;
                self.carry_out(statement, lines, &at).map_err(|error| error.included_from(&at))?;
            }
        }
        branches.unclosed().map_or(Ok(None), |opened_at| Err(LoadProblem::UnclosedIf.at(opened_at)))
    }

    fn test(&mut self, condition: &str, at: &KnobOrigin) -> Result<bool, LoadProblem> {
        if matches!(condition, "" | "!") {
            return Err(LoadProblem::Condition(condition.to_owned()));
        }
        condition::test_condition(&self.expand(condition, at)?, &self.table)
    }

    fn carry_out(
        &mut self,
        statement: ConfigStatement,
        lines: &mut ConfigLines,
        at: &KnobOrigin,
    ) -> Result<(), LoadError> {
        match statement {
            ConfigStatement::Assign { name, value, with_colon } => {
                // Stock's own sample config wrote this one knob with a colon.
                if with_colon && !name.eq_ignore_ascii_case("RunBenchmarks") {
                    if lines.is_strict {
                        return Err(LoadProblem::StrictColon(excerpt(name)).into());
                    }
                    self.warn(at, format_args!("assigning with `:` is obsolete; write `{} = value`", excerpt(name)));
                }
                let name = self.name(name, at)?;
                self.assign(&name, value, at)?;
            }
            ConfigStatement::Append { name, separator, value } => {
                let name = self.name(name, at)?;
                let value = match self.table.read(&name) {
                    Some(old) if !old.is_empty() => [old, separator, value].concat(),
                    _ => value.to_owned(),
                };
                self.assign(&name, &value, at)?;
            }
            ConfigStatement::Block { name, tag } => {
                let name = self.name(name, at)?;
                self.assign(&name, &read_block(lines, tag)?, at)?;
            }
            ConfigStatement::Use { category, templates } => {
                let category = self.expand(category, at)?;
                for (template, arguments) in templates::calls(&category, templates)? {
                    self.use_template(template, arguments, at)?;
                }
            }
            ConfigStatement::Include { options, target } => self.include(&options, target, at)?,
            ConfigStatement::Error { message } => return Err(LoadProblem::Raised(self.expand(message, at)?).into()),
            ConfigStatement::Warning { message } => {
                let message = self.expand(message, at)?;
                self.warn(at, excerpt(&message));
            }
            ConfigStatement::Section => {}
        }
        Ok(())
    }

    pub(crate) fn name(&mut self, written: &str, at: &KnobOrigin) -> Result<String, LoadProblem> {
        // In stock, a template's argument that ends up in a name cannot be a macro.
        let name =
            if matches!(at, KnobOrigin::Template { .. }) { written.to_owned() } else { self.expand(written, at)? };
        let name = match name.strip_prefix('+') {
            Some(attribute) if self.table.submit_scope.is_some() => format!("MY.{attribute}"),
            _ => name,
        };
        if is_name(&name) { Ok(name) } else { Err(LoadProblem::BadName(excerpt(&name))) }
    }

    fn include(&mut self, options: &IncludeOptions, target: &str, at: &KnobOrigin) -> Result<(), LoadError> {
        let target = self.expand(target, at)?;
        let advice = "; check the name, or write `include ifexist`";
        let if_absent = if options.is_optional { IfAbsent::Skip } else { IfAbsent::Fail(advice) };
        if let Some(cache) = options.cache {
            let cache = PathBuf::from(self.expand(cache, at)?);
            match self.fill_cache(&cache, &target) {
                Err(problem) if options.is_optional => self.warn(at, problem),
                filled => filled?,
            }
            self.read_file(&cache, if_absent)
        } else if options.is_command || target.ends_with('|') {
            self.count_input()?;
            let output = self.run(&target);
            // Stock reads an included command's output however the command ends.
            if let Some(status) = output.as_ref().ok().map(|output| output.status).filter(|status| !status.success()) {
                self.warn(at, ConfigInputError::Failed(status));
            }
            self.read_input(&target, output.map(|output| output.text), if_absent)
        } else {
            self.read_file(target.as_ref(), if_absent)
        }
    }

    fn fill_cache(&mut self, cache: &Path, command: &str) -> Result<(), LoadProblem> {
        if cache.exists() {
            return Ok(());
        }
        let text = self.run(command).and_then(CommandOutput::if_successful);
        let text = text.map_err(|error| LoadProblem::Input { name: excerpt(command), error, advice: "" })?;
        // Renamed into place, so that a daemon starting at the same time never reads half of it.
        let draft = cache.with_added_extension(format!("{:x}~", fastrand::u64(..)));
        fs::write(&draft, text).and_then(|()| fs::rename(&draft, cache)).map_err(|error| {
            // After a failure there may be no draft to remove.
            let _ = fs::remove_file(&draft);
            LoadProblem::WriteCache(excerpt(&cache.to_string_lossy()), error)
        })
    }

    fn read_input(
        &mut self,
        name: &str,
        text: Result<String, ConfigInputError>,
        if_absent: IfAbsent,
    ) -> Result<(), LoadError> {
        let (error, advice) = match (text, if_absent) {
            (Ok(text), _) => return self.read_text(name, &text),
            (Err(ConfigInputError::Absent(_)), IfAbsent::Skip) => return Ok(()),
            (Err(error @ ConfigInputError::Absent(_)), IfAbsent::Fail(advice)) => (error, advice),
            (Err(error), _) => (error, ""),
        };
        Err(LoadProblem::Input { name: excerpt(name), error, advice }.into())
    }

    pub(crate) fn run(&mut self, command: &str) -> Result<CommandOutput, ConfigInputError> {
        let deadline = *self.command_deadline.get_or_insert_with(|| Instant::now() + COMMANDS_TIMEOUT);
        input::run(command, self.source.environment(), deadline)
    }
}

fn read_block(lines: &mut ConfigLines, tag: &str) -> Result<String, LoadProblem> {
    let mut value = String::new();
    for line in lines {
        if line.text.strip_prefix('@') == Some(tag) {
            value.pop();
            return Ok(value);
        }
        value.extend([&line.text, "\n"]);
    }
    Err(LoadProblem::UnclosedBlock(excerpt(tag)))
}
