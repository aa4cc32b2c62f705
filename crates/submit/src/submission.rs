//! From a description to its jobs, one at a time.

use std::iter::StepBy;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use eyrie_classad::Ad;
use eyrie_config::{ConfigSource, KnobOrigin, SubmitMacros};
use eyrie_job::attr;

use crate::commands::{self, PatternCommands};
use crate::draft::{DraftPurpose, JobDraft};
use crate::notes::SubmissionNotes;
use crate::statement::{MAX_JOBS, QueueStatement};
use crate::{SubmitError, SubmitSettings, SubmittedJob, items};

/// The text of a submit file, and what it is read with.
pub struct SubmitDescription {
    name: String,
    text: String,
    folder: PathBuf,
    overrides: Vec<(String, String)>,
    source: ConfigSource,
}

impl SubmitDescription {
    /// `name` is for messages. Relative paths start from `folder`, which is absolute.
    pub fn new(name: &str, text: &str, folder: impl Into<PathBuf>) -> Self {
        let name = name.to_owned();
        // A last line without an end would keep its trailing spaces.
        let text = format!("{text}\n");
        Self { name, text, folder: folder.into(), overrides: Vec::new(), source: ConfigSource::from_process() }
    }

    /// Gives a command or a macro a value that the text cannot change.
    pub fn set(&mut self, name: &str, value: &str) {
        self.overrides.push((name.trim_ascii().to_owned(), value.trim_ascii().to_owned()));
    }
}

/// The jobs of a description. They all go into one cluster.
pub struct Submission<'a> {
    description: &'a SubmitDescription,
    settings: &'a SubmitSettings,
    macros: SubmitMacros<'a>,
    notes: SubmissionNotes,
    /// What every job has, unless its commands say otherwise.
    base: Ad,
    /// `None` between statements.
    cursor: Option<QueueCursor>,
    /// The whole ad of the first job.
    first: Option<Ad>,
    made: u32,
    /// Whether every line has been read, and every job made.
    is_finished: bool,
}

/// A `queue` statement, at one of its jobs.
struct QueueCursor {
    origin: KnobOrigin,
    count: u32,
    variables: Vec<String>,
    items: Vec<String>,
    later_rows: StepBy<Range<usize>>,
    row: usize,
    step: u32,
    names: PatternCommands,
}

impl<'a> Submission<'a> {
    /// Reads as far as the first job and tries to make it, so that most mistakes are found with no schedd.
    pub fn new(description: &'a SubmitDescription, settings: &'a SubmitSettings) -> Result<Self, SubmitError> {
        let now = eyrie_host::local_time();
        let mut macros = SubmitMacros::new(&description.source, &description.name, &description.text);
        set_defaults(&mut macros, &description.name, settings, &now);
        macros.set_folder(&description.folder);
        for (name, value) in &description.overrides {
            macros.assign(name, value, &KnobOrigin::Argument)?;
        }
        let base = commands::base(settings, now.timestamp().as_second())?;
        let mut notes = SubmissionNotes::default();
        let end = KnobOrigin::Line {
            file: Arc::from(&*description.name),
            line: description.text.trim_end().lines().count().max(1),
        };
        // A description without `queue` has one job.
        let (text, origin) = macros.next_queue()?.unwrap_or((String::new(), end));
        let cursor = QueueCursor::start(&text, origin, &mut macros, description, &mut notes)?;
        let mut submission =
            Self { description, settings, macros, notes, base, cursor, first: None, made: 0, is_finished: false };
        submission.find_job()?;
        // The real first job repeats what this one warns of, with the right cluster in its file names.
        let warned = submission.notes.warnings.len();
        submission.draft(0, DraftPurpose::Trial)?;
        submission.notes.warnings.truncate(warned);
        Ok(submission)
    }

    /// Whether [`Submission::next_job`] has no more to give.
    pub fn is_finished(&self) -> bool {
        self.is_finished
    }

    /// Makes the next job, for a cluster of this number. `None` after the last.
    pub fn next_job(&mut self, cluster: u32) -> Result<Option<SubmittedJob>, SubmitError> {
        let Some(whole) = self.draft(cluster, DraftPurpose::Submit)? else { return Ok(None) };
        let Some(cursor) = &mut self.cursor else { return Ok(None) };
        if self.made == MAX_JOBS {
            return Err(SubmitError::at(&cursor.origin, format_args!("a cluster holds at most {MAX_JOBS} jobs")));
        }
        let job = SubmittedJob::split(&whole, &mut self.first, cluster, self.made);
        let job = job.map_err(|problem| SubmitError::at(&cursor.origin, problem))?;
        self.made += 1;
        if !cursor.advance() {
            for name in &cursor.variables {
                self.macros.bind(name, "", &cursor.origin)?;
            }
            self.cursor = None;
            self.find_job()?;
        }
        Ok(Some(job))
    }

    /// Each warning names its place. Ask after the last job, since that may be the one that uses a macro.
    pub fn warnings(&self) -> Vec<String> {
        // DAGMan and other tools keep notes of their own under names with a dot.
        let unread = self.macros.unread().into_iter().filter(|line| !line.raw.is_empty() && !line.name.contains('.'));
        let unused = unread.filter(|_| self.is_finished && self.made > 0).take(100).map(|line| {
            let written = line.name.to_ascii_lowercase();
            let likeness = |command: &&str| strsim::normalized_damerau_levenshtein(&written, command);
            let likely = self.notes.commands.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
            let advice = match likely.filter(|command| likeness(command) >= 0.7) {
                Some(command) if **command == written => "has no effect on these jobs".to_owned(),
                Some(command) => format!("is not used; did you mean `{command}`?"),
                None => "is not used; is it misspelt?".to_owned(),
            };
            format!("{}: `{}` {advice}", line.origin, crate::error::excerpt(&line.name))
        });
        self.settings
            .warnings
            .iter()
            .chain(self.macros.warnings())
            .chain(&self.notes.warnings)
            .cloned()
            .chain(unused)
            .collect()
    }

    /// Reads on to the next `queue` statement that has a job, unless it is at one.
    fn find_job(&mut self) -> Result<(), SubmitError> {
        self.macros.set_folder(&self.description.folder);
        while self.cursor.is_none()
            && let Some((text, origin)) = self.macros.next_queue()?
        {
            self.cursor = QueueCursor::start(&text, origin, &mut self.macros, self.description, &mut self.notes)?;
        }
        self.is_finished = self.cursor.is_none();
        Ok(())
    }

    fn draft(&mut self, cluster: u32, purpose: DraftPurpose) -> Result<Option<Ad>, SubmitError> {
        let Some(cursor) = &self.cursor else { return Ok(None) };
        if cursor.step == 0 {
            cursor.bind(&mut self.macros)?;
        }
        let row = cursor.row as u32;
        for (name, number) in [
            ("Cluster", cluster),
            (attr::CLUSTER_ID, cluster),
            ("Process", self.made),
            (attr::PROC_ID, self.made),
            ("Row", row),
            ("ItemIndex", row),
            ("Step", cursor.step),
        ] {
            self.macros.set_default(name, number.to_string());
        }
        let Self { macros, settings, notes, base, description, .. } = self;
        let draft = JobDraft::new(macros, settings, notes, base, &description.folder, &cursor.origin, purpose);
        commands::make(draft, &cursor.names).map(Some)
    }
}

impl QueueCursor {
    /// `None` if the statement has no jobs.
    fn start(
        text: &str,
        origin: KnobOrigin,
        macros: &mut SubmitMacros,
        description: &SubmitDescription,
        notes: &mut SubmissionNotes,
    ) -> Result<Option<Self>, SubmitError> {
        let text = macros.expand(text, &origin)?;
        let statement = QueueStatement::parse(&text).map_err(|problem| SubmitError::at(&origin, problem))?;
        let items = items::load(&statement, macros, &description.folder, &origin, notes)?;
        let QueueStatement { count, variables, slice, .. } = statement;
        let mut later_rows = slice.rows(items.len());
        let Some(row) = later_rows.next().filter(|_| count > 0) else { return Ok(None) };
        let mut cursor =
            Self { origin, count, variables, items, later_rows, row, step: 0, names: PatternCommands::default() };
        cursor.bind(macros)?;
        cursor.names = PatternCommands::sort(macros);
        Ok(Some(cursor))
    }

    fn bind(&self, macros: &mut SubmitMacros) -> Result<(), SubmitError> {
        let fields = items::fields(&self.items[self.row], self.variables.len());
        for (name, field) in self.variables.iter().zip(fields) {
            macros.bind(name, field, &self.origin)?;
        }
        Ok(())
    }

    /// Moves on to the next job. False if that was the last.
    fn advance(&mut self) -> bool {
        self.step = (self.step + 1) % self.count;
        if self.step == 0 {
            let Some(row) = self.later_rows.next() else { return false };
            self.row = row;
        }
        true
    }
}

fn set_defaults(macros: &mut SubmitMacros, file: &str, settings: &SubmitSettings, now: &jiff::Zoned) {
    let fixed = [
        ("SUBMIT_FILE", file),
        ("JobId", "$(ClusterId).$(ProcId)"),
        ("JobListId", "$(ClusterId)"),
        ("IsWindows", "false"),
        ("request_cpus", "$(RequestCpus)"),
        ("request_memory", "$(RequestMemory)"),
    ];
    for (name, value) in fixed.into_iter().chain(settings.macros.iter().map(|(name, value)| (*name, &**value))) {
        macros.set_default(name, value.to_owned());
    }
    for (name, format) in [("SUBMIT_TIME", "%s"), ("Year", "%Y"), ("Month", "%m"), ("Day", "%d")] {
        macros.set_default(name, now.strftime(format).to_string());
    }
}
