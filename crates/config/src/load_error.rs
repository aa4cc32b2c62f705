//! Why a config cannot be loaded.

use std::{fmt, io};

use crate::KnobOrigin;
use crate::input::ConfigInputError;
use crate::limits::{ConfigLimit, excerpt};

/// A config that cannot be loaded: the file and line, the cause, and the lines that led to that file.
#[derive(Debug)]
pub struct LoadError {
    problem: Box<LoadProblem>,
    /// The line at fault, then the line that included its file, and so on.
    trail: Vec<KnobOrigin>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum LoadProblem {
    #[error(
        "found no config in /etc/condor, /usr/local/etc or ~condor; \
         set CONDOR_CONFIG to a file, or to ONLY_ENV for the defaults"
    )]
    NoRootFile,
    #[error("cannot read {name}: {error}{advice}")]
    Input { name: String, error: ConfigInputError, advice: &'static str },
    #[error("cannot write {0} for `include command into`: {1}")]
    WriteCache(String, io::Error),
    #[error("expected `NAME = value`, `use CATEGORY : Name`, `include : file` or a # comment, but found `{0}`")]
    NotAStatement(String),
    #[error("expected `name = value`, `queue`, `include : file` or a # comment, but found `{0}`{1}")]
    NotASubmitStatement(String, String),
    #[error(
        "Eyrie does not support `use` in a submit description; put the template's lines in a file and `include` it"
    )]
    SubmitTemplate,
    #[error("`queue` is not allowed in an included file; move it to the submit description itself")]
    IncludedQueue,
    #[error("{0:?} is not a knob name; use letters, digits, `_` and `.`, and put a space before `+=` or `@=`")]
    BadName(String),
    #[error("after #opt:strict, `:` does not assign; write `{0} = value`")]
    StrictColon(String),
    #[error("this value never ends; add a line `@{0}` after it")]
    UnclosedBlock(String),
    #[error("expected `include [ifexist] [command [into FILE]] : file or command`")]
    IncludeOptions,
    #[error(
        "cannot test `{0}`; `if` takes true, false, a number, `defined NAME` or `version >= X.Y`. \
         For an expression, assign it to a knob and write `if $INT(KNOB)`"
    )]
    Condition(String),
    #[error("this `if` is never closed; add `endif` in the same file")]
    UnclosedIf,
    #[error("`{0}` has no `if` before it in this file")]
    WithoutIf(&'static str),
    #[error("`{0}` follows `else`, which must be the last branch")]
    AfterElse(&'static str),
    #[error("`{0}` is not a category of templates; use ROLE, FEATURE, POLICY or SECURITY")]
    UnknownCategory(String),
    #[error("{category} has no template `{name}`; it has {known}")]
    UnknownTemplate { category: String, name: String, known: String },
    #[error("the arguments of {0} lack a closing `)`")]
    UnclosedArguments(String),
    #[error("{name} = {value}: {problem}")]
    Knob { name: String, value: String, problem: String },
    /// An `error` line.
    #[error("{0}")]
    Raised(String),
    #[error(transparent)]
    Limit(#[from] ConfigLimit),
}

impl LoadProblem {
    pub(crate) fn not_a_statement(line: &str) -> Self {
        Self::NotAStatement(excerpt(line))
    }

    pub(crate) fn at(self, origin: &KnobOrigin) -> LoadError {
        LoadError::from(self).included_from(origin)
    }
}

impl LoadError {
    /// The line at fault.
    pub fn origin(&self) -> Option<&KnobOrigin> {
        self.trail.first()
    }

    /// Whether there is no config at all, and `CONDOR_CONFIG` names none.
    pub fn is_absence(&self) -> bool {
        matches!(*self.problem, LoadProblem::NoRootFile)
    }

    /// Adds the next place outwards.
    pub(crate) fn included_from(mut self, origin: &KnobOrigin) -> Self {
        // A place in a template already names the line that used it.
        if !self.trail.last().is_some_and(|inner| is_template_used_at(inner, origin)) {
            self.trail.push(origin.clone());
        }
        self
    }
}

fn is_template_used_at(inner: &KnobOrigin, outer: &KnobOrigin) -> bool {
    matches!(inner, KnobOrigin::Template { used_at, .. } if **used_at == *outer || is_template_used_at(used_at, outer))
}

impl From<LoadProblem> for LoadError {
    fn from(cause: LoadProblem) -> Self {
        Self { problem: Box::new(cause), trail: Vec::new() }
    }
}

impl From<ConfigLimit> for LoadError {
    fn from(limit: ConfigLimit) -> Self {
        LoadProblem::from(limit).into()
    }
}

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((place, outer)) = self.trail.split_first() else { return self.problem.fmt(f) };
        write!(f, "{place}: {}", self.problem)?;
        outer.chunk_by(PartialEq::eq).try_for_each(|repeats| write!(f, "\n  read from {}", repeats[0]))
    }
}

impl std::error::Error for LoadError {}
