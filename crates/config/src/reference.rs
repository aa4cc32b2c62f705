//! Finds `$(NAME)`, `$(NAME:default)` and `$FUNCTION(arguments)` in text.

use std::ops::Range;

use crate::filename;
use crate::limits::{ConfigLimit, WorkBudget};
use crate::syntax::is_name_byte;

pub(crate) struct MacroReference<'a> {
    pub(crate) function: Option<MacroFunction<'a>>,
    /// What stands between the parentheses.
    pub(crate) body: &'a str,
    pub(crate) span: Range<usize>,
    /// Where to search from once `span` is replaced. In `$(HOST_$(N))` that is before the span.
    pub(crate) resume: usize,
}

/// The functions that a reference may name, as in `$INT(X)`.
#[derive(Clone, Copy)]
pub(crate) enum MacroFunction<'a> {
    Basename,
    Choice,
    Env,
    Eval,
    /// `$F`, with its option letters.
    Filename(&'a str),
    Dirname,
    Int,
    RandomChoice,
    RandomInteger,
    Real,
    String,
    Substr,
}

impl<'a> MacroFunction<'a> {
    pub(crate) fn named(word: &'a str) -> Option<Self> {
        Some(match word {
            "BASENAME" => Self::Basename,
            "CHOICE" => Self::Choice,
            "DIRNAME" => Self::Dirname,
            "ENV" => Self::Env,
            "EVAL" => Self::Eval,
            "INT" => Self::Int,
            "RANDOM_CHOICE" => Self::RandomChoice,
            "RANDOM_INTEGER" => Self::RandomInteger,
            "REAL" => Self::Real,
            "STRING" => Self::String,
            "SUBSTR" => Self::Substr,
            _ => Self::Filename(word.strip_prefix('F').filter(|letters| filename::are_options(letters))?),
        })
    }
}

impl<'a> MacroReference<'a> {
    /// The first reference at or after `from` that is `wanted`. A `$` that starts no reference is plain text.
    pub(crate) fn find(
        text: &'a str,
        from: usize,
        budget: &mut WorkBudget,
        wanted: impl Fn(&Self) -> bool,
    ) -> Result<Option<Self>, ConfigLimit> {
        let mut next = from;
        let mut resume = from;
        let mut seen_up_to = from;
        while let Some(offset) = text[next..].find('$') {
            let dollar = next + offset;
            if dollar >= seen_up_to {
                resume = dollar;
            }
            let word_start = dollar + if text[dollar..].starts_with("$$") { 2 } else { 1 };
            let open = skip(text, word_start, |byte| byte.is_ascii_alphanumeric() || byte == b'_');
            let word = &text[dollar + 1..open];
            let function = MacroFunction::named(word);
            let mut stop = open;
            next = open;
            if text[open..].starts_with('(') && (word.is_empty() || function.is_some()) {
                stop = match function {
                    None | Some(MacroFunction::Env) => end_of_name_and_default(text, open + 1),
                    Some(_) => skip(text, open + 1, |byte| byte != b')'),
                };
                if text[stop..].starts_with(')') {
                    next = stop;
                    let found = Self { function, body: &text[open + 1..stop], span: dollar..stop + 1, resume };
                    if wanted(&found) {
                        budget.examine(stop - dollar)?;
                        return Ok(Some(found));
                    }
                }
            }
            budget.examine(stop - dollar + 16)?;
            seen_up_to = seen_up_to.max(stop + 1);
        }
        Ok(None)
    }

    pub(crate) fn name(&self) -> &'a str {
        self.body.split_once(':').map_or(self.body, |(name, _)| name)
    }

    pub(crate) fn default(&self) -> Option<&'a str> {
        Some(self.body.split_once(':')?.1)
    }
}

/// Stock allows few characters in a default, except inside one level of parentheses.
fn end_of_name_and_default(text: &str, start: usize) -> usize {
    let mut at = skip(text, start, is_name_byte);
    if !text[at..].starts_with(':') {
        return at;
    }
    loop {
        at = skip(text, at, |byte| is_name_byte(byte) || matches!(byte, b':' | b'$' | b' ' | b',' | b'\\'));
        if !text[at..].starts_with('(') {
            return at;
        }
        at = text.len().min(skip(text, at, |byte| byte != b')') + 1);
    }
}

fn skip(text: &str, from: usize, keep_going: impl Fn(u8) -> bool) -> usize {
    from + text.as_bytes()[from..].iter().take_while(|&&byte| keep_going(byte)).count()
}
