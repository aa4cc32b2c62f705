//! Functions that match and replace with regular expressions.

use pcre2::bytes::CaptureLocations;

use super::regex_cache::{CachedRegex, RegexOptions};
use super::string_lists::DelimiterSet;
use super::{CallArgs, CallResult, ExceptionalValue, list, strict, string};
use crate::value::Value;
use crate::{bytes_from_text, text_from_bytes};

/// `regexp(pattern, text, options)`.
pub(super) fn matches<'a>(args: CallArgs<'_, 'a>) -> CallResult<Value<'a>> {
    let [source, subject, letters] = strict([args.value(0), args.value(1), args.value_or(2, "")])?;
    let budget = args.evaluator.budget;
    let pattern = CachedRegex::cached(&string(source)?, RegexOptions::new(&string(letters)?), budget)?;
    pattern.is_match(&string(subject)?, budget).map(Value::Bool)
}

/// `regexpMember`, in which a pattern that does not compile merely matches nothing.
pub(super) fn matches_member<'a>(args: CallArgs<'_, 'a>) -> CallResult<Value<'a>> {
    let [source, members, letters] = strict([args.value(0), args.value(1), args.value_or(2, "")])?;
    let budget = args.evaluator.budget;
    let pattern = CachedRegex::cached(&string(source)?, RegexOptions::new(&string(letters)?), budget).ok();
    let mut otherwise = Value::Bool(false);
    for member in args.evaluator.members(&list(members)?) {
        match (member, &pattern) {
            (Value::Str(subject), Some(pattern)) if pattern.is_match(&subject, budget)? => return Ok(true.into()),
            (Value::Str(_), _) => {}
            (Value::Undefined, _) => otherwise = Value::Undefined,
            _ => return Err(ExceptionalValue::Error),
        }
    }
    Ok(otherwise)
}

/// `stringList_regexpMember`, which is undefined for an empty list.
pub(super) fn matches_item<'a>(args: CallArgs<'_, 'a>) -> CallResult<Value<'a>> {
    let source = string(args.value(0))?;
    let list = string(args.value(1))?;
    let delimiters = DelimiterSet::new(&string(args.value_or(2, ", "))?);
    let options = RegexOptions::new(&string(args.value_or(3, ""))?.to_ascii_lowercase());
    let pattern = CachedRegex::cached(&source, options, args.evaluator.budget)?;
    let mut otherwise = Value::Undefined;
    for item in delimiters.items(&list) {
        if pattern.is_match(item, args.evaluator.budget)? {
            return Ok(true.into());
        }
        otherwise = false.into();
    }
    Ok(otherwise)
}

/// `regexps`, `replace` and `replaceAll`, which differ in their `implied` options. The option `f` keeps the text around
/// matches, and `g` goes on after the first.
pub(super) fn substitute<'a>(args: CallArgs<'_, 'a>, implied: &str) -> CallResult<Value<'a>> {
    let [source, subject, template, letters] =
        strict([args.value(0), args.value(1), args.value(2), args.value_or(3, "")])?;
    let letters = string(letters)? + implied;
    let replaced = replace(args, &string(source)?, &bytes_from_text(&string(subject)?), &string(template)?, &letters)?;
    Ok(text_from_bytes(&replaced).into_owned().into())
}

fn replace(args: CallArgs<'_, '_>, source: &str, subject: &[u8], template: &str, letters: &str) -> CallResult<Vec<u8>> {
    let full = letters.contains('f');
    let global = letters.contains('g');
    let mut options = RegexOptions::new(letters);
    let budget = args.evaluator.budget;
    let mut out = Vec::new();
    let mut at = 0;
    loop {
        args.charge_bytes(source.len() + template.len())?;
        let groups = CachedRegex::cached(source, options, budget)?.captures(subject, at, budget)?;
        let found = groups.and_then(|groups| Some((groups.get(0)?, groups)));
        match found.filter(|((start, _), _)| !options.advancing || *start == at) {
            Some(((start, end), groups)) => {
                if full {
                    out.extend(subject.get(at..start).ok_or(ExceptionalValue::Error)?);
                }
                expand(args, template.as_bytes(), subject, &groups, &mut out)?;
                at = end;
                options.advancing |= start == end;
            }
            // After an empty match HTCondor copies one byte to move on, and fails if there is none.
            None if options.advancing => {
                out.push(*subject.get(at).ok_or(ExceptionalValue::Error)?);
                at += 1;
                options.advancing = false;
            }
            None => break,
        }
        if !global {
            break;
        }
    }
    if full {
        out.extend(&subject[at..]);
    }
    Ok(out)
}

/// Appends `template`, in which `\0` to `\9` stand for groups. Naming a group after the last that took part is an
/// error.
fn expand(
    args: CallArgs<'_, '_>,
    mut template: &[u8],
    subject: &[u8],
    groups: &CaptureLocations,
    out: &mut Vec<u8>,
) -> CallResult<()> {
    let last = (0..groups.len()).rfind(|group| groups.get(*group).is_some()).unwrap_or(0);
    loop {
        template = match template {
            [] => return Ok(()),
            [b'\\', digit @ b'0'..=b'9', rest @ ..] => {
                let group = usize::from(digit - b'0');
                if group > last {
                    return Err(ExceptionalValue::Error);
                }
                let text = groups.get(group).and_then(|(start, end)| subject.get(start..end)).unwrap_or_default();
                args.charge_bytes(text.len())?;
                out.extend(text);
                rest
            }
            [byte, rest @ ..] => {
                out.push(*byte);
                rest
            }
        };
    }
}
