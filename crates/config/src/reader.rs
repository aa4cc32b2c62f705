//! Carries out the statements of a file, and of the files and templates that it pulls in.

use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use eyrie_classad::bytes_from_text;

use crate::condition::{self, Branches};
use crate::expand::Expander;
use crate::input::{self, InputError, Output};
use crate::limits::{Budget, COMMAND_TIME, Limit, MAX_FILES, MAX_INCLUDE_DEPTH, MAX_WARNINGS, excerpt};
use crate::load_error::Cause;
use crate::syntax::{Include, Lines, Statement, after_keyword, is_name};
use crate::table::Table;
use crate::templates::{self, Template};
use crate::{ConfigSource, KnobOrigin, LoadError};

pub(crate) struct Reader<'a> {
    pub(crate) source: &'a ConfigSource,
    pub(crate) table: Table,
    pub(crate) files: Vec<PathBuf>,
    pub(crate) warnings: Vec<String>,
    budget: Budget,
    depth: usize,
    /// Files and commands, including those that turned out not to exist.
    inputs: usize,
    /// Set by the first command.
    deadline: Option<Instant>,
}

/// Whether a file or command has to exist.
#[derive(Clone, Copy)]
pub(crate) enum Need {
    Optional,
    /// With the advice that ends the error message.
    Required(&'static str),
}

impl<'a> Reader<'a> {
    pub(crate) fn new(source: &'a ConfigSource, table: Table) -> Self {
        let files = Vec::new();
        let warnings = Vec::new();
        let budget = Budget::for_load();
        Self { source, table, files, warnings, budget, depth: 0, inputs: 0, deadline: None }
    }

    /// Reads a file, or the output of `command |`.
    pub(crate) fn read(&mut self, name: &str, need: Need) -> Result<(), LoadError> {
        if !name.contains('|') {
            return self.read_file(name.as_ref(), need);
        }
        self.count_input()?;
        let output = if name.ends_with('|') { self.run(name) } else { Err(InputError::BadCommand) };
        self.read_input(name, output.and_then(Output::if_successful), Need::Required(""))
    }

    pub(crate) fn read_file(&mut self, path: &Path, need: Need) -> Result<(), LoadError> {
        self.count_input()?;
        // Stock takes a directory for an empty file, and pools may rely on that.
        if path.is_dir() {
            self.warn(path.display(), "this is a directory, so it is skipped; LOCAL_CONFIG_DIR reads directories");
            return Ok(());
        }
        let text = input::read_file(path).inspect(|_| self.files.push(path.to_owned()));
        self.read_input(&path.to_string_lossy(), text, need)
    }

    pub(crate) fn read_text(&mut self, name: &str, text: &str) -> Result<(), LoadError> {
        let file = Arc::<str>::from(name);
        self.nested(text, &|line| KnobOrigin::Line { file: file.clone(), line })
    }

    pub(crate) fn use_template(
        &mut self,
        template: &Template,
        arguments: &str,
        at: &KnobOrigin,
    ) -> Result<(), LoadError> {
        let origin = KnobOrigin::Template { name: template.title, used_at: Arc::new(at.clone()) };
        let text = template.text(arguments);
        // Filling in a template costs far more than reading a file of the same length.
        self.budget.examine(32 * text.len())?;
        self.nested(&text, &|_| origin.clone())
    }

    pub(crate) fn assign(&mut self, name: &str, value: &str, at: &KnobOrigin) -> Result<(), Limit> {
        if self.table.job.is_some()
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
        if let Some(oddity) = value.chars().find_map(oddity) {
            self.warn(at, format_args!("the value of {} has {oddity}", excerpt(name)));
        }
        if self.table.job.is_none() && *bytes_from_text(value) != *value.as_bytes() {
            let advice = "which tools may not show; save the file as UTF-8";
            self.warn(at, format_args!("the value of {} has bytes that are not UTF-8, {advice}", excerpt(name)));
        }
        let raw = Expander::new(&self.table, self.source, &mut self.budget).expand_own(name, value)?;
        self.table.set(name, raw, at.clone())
    }

    pub(crate) fn expand(&mut self, text: &str, at: &KnobOrigin) -> Result<String, Limit> {
        self.budget.step(text.len())?;
        if !text.contains('$') {
            return Ok(text.to_owned());
        }
        let mut expander = Expander::new(&self.table, self.source, &mut self.budget);
        let expanded = expander.expand(text)?;
        if let Some(fault) = expander.into_fault() {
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

    pub(crate) fn count_input(&mut self) -> Result<(), Limit> {
        self.inputs += 1;
        if self.inputs > MAX_FILES { Err(Limit::Files) } else { Ok(()) }
    }

    fn nested(&mut self, text: &str, origin: &dyn Fn(usize) -> KnobOrigin) -> Result<(), LoadError> {
        if self.depth == MAX_INCLUDE_DEPTH {
            return Err(Limit::IncludeDepth.into());
        }
        self.budget.examine(text.len())?;
        self.depth += 1;
        let result = self.statements(text, origin);
        self.depth -= 1;
        result
    }

    fn statements(&mut self, text: &str, origin: &dyn Fn(usize) -> KnobOrigin) -> Result<(), LoadError> {
        let queue = self.until_queue(&mut Lines::new(text), &mut Branches::default(), origin)?;
        queue.map_or(Ok(()), |(_, at)| Err(Cause::IncludedQueue.at(&at)))
    }

    /// Stops at the end, or at a submit description's `queue`, and then gives the rest of that line.
    pub(crate) fn until_queue(
        &mut self,
        lines: &mut Lines,
        branches: &mut Branches,
        origin: &dyn Fn(usize) -> KnobOrigin,
    ) -> Result<Option<(String, KnobOrigin)>, LoadError> {
        while let Some(line) = lines.next() {
            let at = origin(line.number);
            self.budget.step(0).map_err(|limit| Cause::from(limit).at(&at))?;
            // A leading colon once hid conditionals from releases that lacked them.
            let hidden = |rest: &&str| branches.unclosed().is_some() || after_keyword(rest, "if").is_some();
            let text = line.text.strip_prefix(':').filter(hidden).unwrap_or(&line.text);
            let text = match self.source.skips(&at) {
                true if after_keyword(text, "if").is_some() => "if false",
                true if after_keyword(text, "elif").is_some() => "elif false",
                true => continue,
                false => text,
            };

            let is_branch = branches.follow(text, &at, |condition| self.test(condition, &at));
            if is_branch.map_err(|cause| cause.at(&at))? {
                if after_keyword(text, "else").is_some_and(|rest| after_keyword(rest, "if").is_some()) {
                    self.warn(&at, "`else if` is a plain `else`, and its condition is ignored; write `elif`");
                }
            } else if branches.active() {
                let is_submit = self.table.job.is_some();
                if is_submit && let Some(rest) = after_keyword(text, "queue") {
                    return Ok(Some((rest.to_owned(), at)));
                }
                let statement = if is_submit { Statement::parse_submit(text) } else { Statement::parse(text) };
                let statement = statement.map_err(|cause| cause.at(&at))?;
                self.carry_out(statement, lines, &at).map_err(|error| error.via(&at))?;
            }
        }
        branches.unclosed().map_or(Ok(None), |opened_at| Err(Cause::UnclosedIf.at(opened_at)))
    }

    fn test(&mut self, condition: &str, at: &KnobOrigin) -> Result<bool, Cause> {
        if matches!(condition, "" | "!") {
            return Err(Cause::Condition(condition.to_owned()));
        }
        condition::holds(&self.expand(condition, at)?, &self.table)
    }

    fn carry_out(&mut self, statement: Statement, lines: &mut Lines, at: &KnobOrigin) -> Result<(), LoadError> {
        match statement {
            Statement::Assign { name, value, with_colon } => {
                // Stock's own sample config wrote this one knob with a colon.
                if with_colon && !name.eq_ignore_ascii_case("RunBenchmarks") {
                    if lines.strict {
                        return Err(Cause::StrictColon(excerpt(name)).into());
                    }
                    self.warn(at, format_args!("assigning with `:` is obsolete; write `{} = value`", excerpt(name)));
                }
                let name = self.name(name, at)?;
                self.assign(&name, value, at)?;
            }
            Statement::Append { name, separator, value } => {
                let name = self.name(name, at)?;
                let value = match self.table.read(&name) {
                    Some(old) if !old.is_empty() => [old, separator, value].concat(),
                    _ => value.to_owned(),
                };
                self.assign(&name, &value, at)?;
            }
            Statement::Block { name, tag } => {
                let name = self.name(name, at)?;
                self.assign(&name, &block(lines, tag)?, at)?;
            }
            Statement::Use { category, templates } => {
                let category = self.expand(category, at)?;
                for (template, arguments) in templates::calls(&category, templates)? {
                    self.use_template(template, arguments, at)?;
                }
            }
            Statement::Include { options, target } => self.include(&options, target, at)?,
            Statement::Error { message } => return Err(Cause::Raised(self.expand(message, at)?).into()),
            Statement::Warning { message } => {
                let message = self.expand(message, at)?;
                self.warn(at, excerpt(&message));
            }
            Statement::Section => {}
        }
        Ok(())
    }

    pub(crate) fn name(&mut self, written: &str, at: &KnobOrigin) -> Result<String, Cause> {
        // In stock, a template's argument that ends up in a name cannot be a macro.
        let name =
            if matches!(at, KnobOrigin::Template { .. }) { written.to_owned() } else { self.expand(written, at)? };
        let name = match name.strip_prefix('+') {
            Some(attribute) if self.table.job.is_some() => format!("MY.{attribute}"),
            _ => name,
        };
        if is_name(&name) { Ok(name) } else { Err(Cause::BadName(excerpt(&name))) }
    }

    fn include(&mut self, options: &Include, target: &str, at: &KnobOrigin) -> Result<(), LoadError> {
        let target = self.expand(target, at)?;
        let advice = "; check the name, or write `include ifexist`";
        let need = if options.optional { Need::Optional } else { Need::Required(advice) };
        if let Some(cache) = options.cache {
            let cache = PathBuf::from(self.expand(cache, at)?);
            match self.fill_cache(&cache, &target) {
                Err(cause) if options.optional => self.warn(at, cause),
                filled => filled?,
            }
            self.read_file(&cache, need)
        } else if options.command || target.ends_with('|') {
            self.count_input()?;
            let output = self.run(&target);
            // Stock reads an included command's output however the command ends.
            if let Some(status) = output.as_ref().ok().map(|output| output.status).filter(|status| !status.success()) {
                self.warn(at, InputError::Failed(status));
            }
            self.read_input(&target, output.map(|output| output.text), need)
        } else {
            self.read_file(target.as_ref(), need)
        }
    }

    fn fill_cache(&mut self, cache: &Path, command: &str) -> Result<(), Cause> {
        if cache.exists() {
            return Ok(());
        }
        let text = self.run(command).and_then(Output::if_successful);
        let text = text.map_err(|error| Cause::Input { name: excerpt(command), error, advice: "" })?;
        // Renamed into place, so that a daemon starting at the same time never reads half of it.
        let draft = cache.with_added_extension(format!("{:x}~", fastrand::u64(..)));
        fs::write(&draft, text).and_then(|()| fs::rename(&draft, cache)).map_err(|error| {
            let _ = fs::remove_file(&draft);
            Cause::WriteCache(excerpt(&cache.to_string_lossy()), error)
        })
    }

    fn read_input(&mut self, name: &str, text: Result<String, InputError>, need: Need) -> Result<(), LoadError> {
        let (error, advice) = match (text, need) {
            (Ok(text), _) => return self.read_text(name, &text),
            (Err(InputError::Absent(_)), Need::Optional) => return Ok(()),
            (Err(error @ InputError::Absent(_)), Need::Required(advice)) => (error, advice),
            (Err(error), _) => (error, ""),
        };
        Err(Cause::Input { name: excerpt(name), error, advice }.into())
    }

    pub(crate) fn run(&mut self, command: &str) -> Result<Output, InputError> {
        let deadline = *self.deadline.get_or_insert_with(|| Instant::now() + COMMAND_TIME);
        input::run(command, self.source.environment(), deadline)
    }
}

fn block(lines: &mut Lines, tag: &str) -> Result<String, Cause> {
    let mut value = String::new();
    for line in lines {
        if line.text.strip_prefix('@') == Some(tag) {
            value.pop();
            return Ok(value);
        }
        value.extend([&line.text, "\n"]);
    }
    Err(Cause::UnclosedBlock(excerpt(tag)))
}

/// What an editor or a web page leaves in a value, where it looks like something else.
pub(crate) fn oddity(letter: char) -> Option<&'static str> {
    Some(match letter {
        '\u{a0}' | '\u{2000}'..='\u{200a}' | '\u{202f}' | '\u{3000}' => {
            "a no-break or wide space, which is kept and separates nothing; retype the space"
        }
        '\u{200b}' | '\u{2060}' | '\u{feff}' => "an invisible character, which is kept; retype the line",
        '\u{201c}' | '\u{201d}' => "a curly quote, which quotes nothing; retype it as \"",
        _ => return None,
    })
}
