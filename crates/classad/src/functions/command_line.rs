//! Functions of a job's arguments and environment, in HTCondor's V1 syntax (no quoting) and V2 syntax (single quotes).

use std::collections::BTreeMap;

use super::{CallArgs, CallResult, ExceptionalValue, list, string};
use crate::limits;
use crate::value::Value;

const BLANKS: [char; 4] = [' ', '\t', '\n', '\r'];

/// HTCondor's two ways to write arguments in one string.
#[derive(Clone, Copy, PartialEq)]
enum ArgsSyntax {
    /// Words are split at blanks, and nothing can be quoted.
    V1,
    /// Single quotes protect blanks.
    V2,
}

pub(super) fn args_to_list<'a>(args: CallArgs<'_, 'a>) -> CallResult<Value<'a>> {
    let syntax = requested_syntax(args)?;
    let line = string(args.value(0))?;
    Ok(args.evaluator.list(words(args, &line, syntax)?.into_iter().map(Value::from)))
}

pub(super) fn list_to_args<'a>(args: CallArgs<'_, 'a>) -> CallResult<Value<'a>> {
    let syntax = requested_syntax(args)?;
    let words = list(args.value(0)).or(Err(ExceptionalValue::Error))?;
    let mut line = String::new();
    for word in args.evaluator.members(&words) {
        match string(word)? {
            word if syntax == ArgsSyntax::V2 => push_quoted(&mut line, &word),
            word if word.contains(BLANKS) => return Err(ExceptionalValue::Error),
            word => line.extend([if line.is_empty() { "" } else { " " }, &word]),
        }
    }
    Ok(line.into())
}

/// `envV1ToV2`. The text may start with its own delimiter, in place of `;`.
pub(super) fn upgrade_environment<'a>(args: CallArgs<'_, 'a>) -> CallResult<Value<'a>> {
    let value = args.value(0);
    let text = value.as_str().ok_or(ExceptionalValue::of(&value))?;
    let delimiter = text.chars().next().filter(|first| "!#$%&*+,-/:;<>?@^`|~\x1F".contains(*first)).unwrap_or(';');
    let mut environment = EnvironmentEntries::default();
    let entries = text.split([delimiter, '\n']).map(|entry| entry.trim_start_matches(BLANKS));
    for entry in entries.filter(|entry| !entry.is_empty()) {
        environment.set(args, entry)?;
    }
    Ok(environment.line().into())
}

pub(super) fn merge_environment<'a>(args: CallArgs<'_, 'a>) -> CallResult<Value<'a>> {
    let mut environment = EnvironmentEntries::default();
    for value in (0..args.exprs.len()).map(|index| args.value(index)).filter(|value| *value != Value::Undefined) {
        for entry in words(args, &string(value)?, ArgsSyntax::V2)? {
            environment.set(args, &entry)?;
        }
    }
    Ok(environment.line().into())
}

/// Whole entries, by the name of their variable.
#[derive(Default)]
struct EnvironmentEntries(BTreeMap<String, String>);

impl EnvironmentEntries {
    fn set(&mut self, args: CallArgs<'_, '_>, entry: &str) -> CallResult<()> {
        charge_word(args)?;
        let name = match entry.split_once('=') {
            Some((name, _)) if !name.is_empty() => name,
            // A `$$(…)` macro becomes an assignment when the job is matched.
            None if entry.contains("$$") => entry,
            _ => return Err(ExceptionalValue::Error),
        };
        self.0.insert(name.to_owned(), entry.to_owned());
        Ok(())
    }

    fn line(&self) -> String {
        let mut line = String::new();
        for entry in self.0.values() {
            push_quoted(&mut line, entry);
        }
        line
    }
}

/// The syntax that the second argument asks for, which is V2 by default.
fn requested_syntax(args: CallArgs<'_, '_>) -> CallResult<ArgsSyntax> {
    match args.value_or(1, 2) {
        Value::Int(version) if version as i32 == 1 => Ok(ArgsSyntax::V1),
        Value::Int(version) if version as i32 == 2 => Ok(ArgsSyntax::V2),
        _ => Err(ExceptionalValue::Error),
    }
}

fn charge_word(args: CallArgs<'_, '_>) -> CallResult<()> {
    args.charge_bytes(limits::STEPS_PER_MEMBER * limits::BYTES_PER_STEP)
}

/// Splits a line into words. Inside single quotes, two of them stand for one.
fn words(args: CallArgs<'_, '_>, line: &str, syntax: ArgsSyntax) -> CallResult<Vec<String>> {
    let mut words = Vec::new();
    let mut word = None::<String>;
    let mut quoted = false;
    let mut characters = line.chars().peekable();
    while let Some(c) = characters.next() {
        if !quoted && BLANKS.contains(&c) {
            if let Some(word) = word.take() {
                charge_word(args)?;
                words.push(word);
            }
            continue;
        }
        let word = word.get_or_insert_default();
        if c != '\'' || syntax == ArgsSyntax::V1 || (quoted && characters.next_if_eq(&'\'').is_some()) {
            word.push(c);
        } else {
            quoted = !quoted;
        }
    }
    words.extend(word);
    if quoted { Err(ExceptionalValue::Error) } else { Ok(words) }
}

/// Appends a word in V2 syntax. Quotes go around each run of characters that need them, not around the word.
fn push_quoted(line: &mut String, word: &str) {
    if !line.is_empty() {
        line.push(' ');
    }
    let mut quoted = false;
    for c in word.chars() {
        if quoted != (c == '\'' || BLANKS.contains(&c)) {
            quoted = !quoted;
            line.push('\'');
        }
        line.extend(std::iter::repeat_n(c, if c == '\'' { 2 } else { 1 }));
    }
    if word.is_empty() {
        line.push_str("''");
    } else if quoted {
        line.push('\'');
    }
}
