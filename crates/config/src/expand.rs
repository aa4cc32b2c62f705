//! Macro expansion.
//!
//! The language is defined by rewriting: replace the first reference, then look at the result again. That is
//! why a name can be built from other macros, and why a default is expanded only when it is used.

mod functions;

use std::borrow::Cow;

use eyrie_classad::{path_from_text, text_from_os};

use crate::ConfigSource;
use crate::limits::{ConfigLimit, MAX_FUNCTION_DEPTH, MAX_MACRO_DEPTH, MAX_VALUE_BYTES, WorkBudget, excerpt};
use crate::reference::{MacroFunction, MacroReference};
use crate::table::KnobTable;

pub(crate) struct MacroExpander<'a> {
    table: &'a KnobTable,
    source: &'a ConfigSource,
    budget: &'a mut WorkBudget,
    function_depth: usize,
    first_error: Option<String>,
}

/// A replacement whose own references are still being expanded.
struct OpenReference {
    reference: String,
    /// How much text follows the replacement. Unlike its position, this holds while the replacement is rewritten.
    following: usize,
}

impl<'a> MacroExpander<'a> {
    pub(crate) fn new(table: &'a KnobTable, source: &'a ConfigSource, budget: &'a mut WorkBudget) -> Self {
        Self { table, source, budget, function_depth: 0, first_error: None }
    }

    pub(crate) fn expand(&mut self, text: &str) -> Result<String, ConfigLimit> {
        let is_dollar = |found: &MacroReference| found.function.is_none() && found.body.eq_ignore_ascii_case("DOLLAR");
        let mut text = self.rewrite(text, |found| !is_dollar(found))?;

        // Last of all, so that `$(DOLLAR)(X)` comes out as `$(X)`.
        let mut from = 0;
        while let Some(MacroReference { span, resume, .. }) = MacroReference::find(&text, from, self.budget, is_dollar)?
        {
            self.budget.step(text.len() - resume)?;
            text.replace_range(span, "$");
            from = resume;
        }
        Ok(text)
    }

    /// Replaces only references to the knob being assigned, so that `A = $(A) more` extends its old value.
    pub(crate) fn expand_own(&mut self, name: &str, text: &str) -> Result<String, ConfigLimit> {
        let bare = self.table.without_own_prefix(name).unwrap_or(name);
        self.rewrite(text, |found| {
            matches!(found.function, None | Some(MacroFunction::Filename(_)))
                && [name, bare].iter().any(|own| found.name().eq_ignore_ascii_case(own))
        })
    }

    /// What went wrong in the first function that failed.
    pub(crate) fn into_first_error(self) -> Option<String> {
        self.first_error
    }

    pub(crate) fn report(&mut self, problem: String) {
        self.first_error.get_or_insert(problem);
    }

    pub(crate) fn variable(&self, name: &str) -> Option<&'a str> {
        self.source.variable(name)
    }

    /// The path from a submit description's folder. It is unchanged in a config, which has no folder to start from.
    pub(crate) fn full_path(&self, path: &str) -> String {
        self.table
            .submit_scope
            .as_ref()
            .map_or_else(|| path.to_owned(), |job| text_from_os(&job.folder.join(path_from_text(path))).into_owned())
    }

    /// The expanded value of the knob that a function's argument names, if it names one.
    pub(crate) fn knob(&mut self, argument: &str) -> Result<Option<String>, ConfigLimit> {
        self.table.read(argument).map(|raw| self.argument(raw)).transpose()
    }

    pub(crate) fn knob_or_text(&mut self, argument: &str) -> Result<String, ConfigLimit> {
        self.argument(self.table.read(argument).unwrap_or(argument))
    }

    pub(crate) fn uses_macros(&self, argument: &str) -> bool {
        self.table.read(argument).unwrap_or(argument).contains('$')
    }

    fn argument(&mut self, text: &str) -> Result<String, ConfigLimit> {
        if self.function_depth == MAX_FUNCTION_DEPTH {
            return Err(ConfigLimit::FunctionDepth);
        }
        self.function_depth += 1;
        let expanded = self.expand(text);
        self.function_depth -= 1;
        self.budget.evaluate(expanded.as_ref().map_or(0, String::len))?;
        expanded
    }

    fn rewrite(&mut self, text: &str, wanted: impl Fn(&MacroReference) -> bool) -> Result<String, ConfigLimit> {
        if text.len() > MAX_VALUE_BYTES {
            return Err(ConfigLimit::ValueSize);
        }
        self.budget.step(text.len())?;
        let mut text = text.to_owned();
        let mut open = Vec::<OpenReference>::new();
        let mut from = 0;
        while let Some(found) = MacroReference::find(&text, from, self.budget, &wanted)? {
            let following = text.len() - found.span.end;
            while open.pop_if(|outer| outer.following > following).is_some() {}
            open.push(OpenReference { reference: text[found.span.clone()].to_owned(), following });
            if open.len() > MAX_MACRO_DEPTH {
                return Err(find_loop(&open).unwrap_or(ConfigLimit::MacroDepth));
            }

            let replacement = self.replacement(&found)?;
            let length = found.span.start + replacement.len() + following;
            if length > MAX_VALUE_BYTES {
                return Err(find_loop(&open).unwrap_or(ConfigLimit::ValueSize));
            }
            self.budget.step(length - from)?;
            from = found.resume;
            text.replace_range(found.span, &replacement);
        }
        Ok(text)
    }

    fn replacement(&mut self, found: &MacroReference) -> Result<Cow<'a, str>, ConfigLimit> {
        Ok(match found.function {
            Some(function) => functions::call(function, found.body, self)?.into(),
            None => match self.table.read(found.name()) {
                Some(raw) if !raw.is_empty() => raw.into(),
                _ => found.default().unwrap_or_default().to_owned().into(),
            },
        })
    }
}

fn find_loop(open: &[OpenReference]) -> Option<ConfigLimit> {
    (1..open.len()).find_map(|end| {
        let start = open[..end].iter().position(|outer| outer.reference == open[end].reference)?;
        let chain: Vec<_> = open[start..=end].iter().map(|step| step.reference.as_str()).collect();
        Some(ConfigLimit::MacroLoop(excerpt(&chain.join(" -> "))))
    })
}
