//! Functions of lists that are written in one string, such as `"a, b, c"`.

use std::borrow::Cow;
use std::cmp::Ordering;

use super::{CallArgs, CallResult, ExceptionalValue, strict, string};
use crate::number;
use crate::syntax::is_space;
use crate::value::Value;

/// A set of characters, as a bit for each byte.
#[derive(Clone, Copy)]
pub(super) struct DelimiterSet([u64; 4]);

impl DelimiterSet {
    pub(super) fn new(characters: &str) -> Self {
        let mut bits = [0; 4];
        for byte in characters.bytes() {
            bits[usize::from(byte / 64)] |= 1 << (byte % 64);
        }
        Self(bits)
    }

    /// The items of a list, trimmed of space. None is empty.
    pub(super) fn items(self, list: &str) -> impl Iterator<Item = &str> {
        self.pieces(list).map(|item| item.trim_matches(is_space)).filter(|item| !item.is_empty())
    }

    fn pieces(self, list: &str) -> impl Iterator<Item = &str> {
        list.split(move |c| self.contains(c)).filter(|piece| !piece.is_empty())
    }

    fn contains(self, c: char) -> bool {
        let has = |byte: u8| self.0[usize::from(byte / 64)] >> (byte % 64) & 1 == 1;
        if c.is_ascii() { has(c as u8) } else { c.encode_utf8(&mut [0; 4]).bytes().all(has) }
    }
}

/// `split(text, delimiters)`. Only a repeat of one delimiter that is not space leaves an empty item.
pub(super) fn split<'a>(args: CallArgs<'_, 'a>) -> CallResult<Value<'a>> {
    let text = string(args.value(0))?;
    let delimiters = DelimiterSet::new(&string(args.value_or(1, ", \t"))?);
    let mut last_mark = None;
    let items = text.split_inclusive(|c| delimiters.contains(c)).filter_map(|piece| {
        let delimiter = piece.chars().next_back().filter(|c| delimiters.contains(*c));
        let item = &piece[..piece.len() - delimiter.map_or(0, char::len_utf8)];
        let repeated = delimiter == last_mark;
        last_mark = delimiter.filter(|c| !is_space(*c)).or(last_mark);
        (repeated || !item.is_empty()).then(|| item.to_owned().into())
    });
    Ok(args.evaluator.list(items))
}

pub(super) fn size<'a>(args: CallArgs<'_, 'a>) -> CallResult<Value<'a>> {
    let (list, delimiters) = list_and_delimiters(args)?;
    Ok(Value::Int(delimiters.items(&list).count() as i64))
}

/// `stringListSum` and `stringListAvg`. `finish` is given the sum and the count.
pub(super) fn total<'a>(args: CallArgs<'_, 'a>, finish: fn(f64, f64) -> f64) -> CallResult<Value<'a>> {
    Ok(fold(args, 0.0, |sum, item| sum + item, finish)?.unwrap_or(Value::Real(0.0)))
}

/// `stringListMin` and `stringListMax`. HTCondor starts from the ends of C's positive `float`s, so the maximum of
/// negative numbers is about zero.
pub(super) fn extreme<'a>(args: CallArgs<'_, 'a>, wanted: Ordering) -> CallResult<Value<'a>> {
    let start = if wanted == Ordering::Less { f32::MAX } else { f32::MIN_POSITIVE };
    let better = |best: f64, item: f64| if item.partial_cmp(&best) == Some(wanted) { item } else { best };
    fold(args, start.into(), better, |best, _| best)?.ok_or(ExceptionalValue::Undefined)
}

/// Combines the items as numbers. The result is an integer if every item is written as one, and `None` if there is no
/// item.
fn fold<'a>(
    args: CallArgs<'_, 'a>,
    mut result: f64,
    combine: impl Fn(f64, f64) -> f64,
    finish: fn(f64, f64) -> f64,
) -> CallResult<Option<Value<'a>>> {
    let (list, delimiters) = list_and_delimiters(args)?;
    let mut count = 0_u32;
    let mut integers = true;
    for item in delimiters.items(&list) {
        result = combine(result, number::leading_real(item).ok_or(ExceptionalValue::Error)?);
        integers &= item.bytes().all(|byte| byte.is_ascii_digit() || byte == b'+' || byte == b'-');
        count += 1;
    }
    let result = finish(result, count.into());
    Ok((count > 0).then(|| if integers { number::truncate(result).into() } else { result.into() }))
}

fn list_and_delimiters<'a>(args: CallArgs<'_, 'a>) -> CallResult<(Cow<'a, str>, DelimiterSet)> {
    Ok((string(args.value(0))?, DelimiterSet::new(&string(args.value_or(1, ", "))?)))
}

/// `stringListMember`, `stringListSubsetMatch` and their caseless forms. An undefined argument counts as empty, unless
/// both are undefined.
pub(super) fn membership<'a>(
    args: CallArgs<'_, 'a>,
    test: fn(&str, &str, DelimiterSet) -> bool,
) -> CallResult<Value<'a>> {
    let lenient = |value| if matches!(value, Value::Undefined) { Ok(None) } else { string(value).map(Some) };
    let wanted = lenient(args.value(0))?;
    let list = lenient(args.value(1))?;
    let delimiters = lenient(args.value_or(2, Value::Undefined))?;
    if wanted.is_none() && list.is_none() {
        return Err(ExceptionalValue::Undefined);
    }
    let delimiters = DelimiterSet::new(delimiters.as_deref().unwrap_or(", \t\r\n"));
    Ok(test(&wanted.unwrap_or_default(), &list.unwrap_or_default(), delimiters).into())
}

pub(super) fn has(wanted: &str, list: &str, delimiters: DelimiterSet) -> bool {
    // Most answers are no, and a substring search gives those much sooner than splitting does.
    list.contains(wanted) && delimiters.items(list).any(|item| item == wanted)
}

pub(super) fn has_in_any_case(wanted: &str, list: &str, delimiters: DelimiterSet) -> bool {
    delimiters.items(list).any(|item| item.eq_ignore_ascii_case(wanted))
}

/// Whether `list` has every item of `wanted`. `""` is a subset of anything, but a list of nothing but delimiters is a
/// subset of nothing.
pub(super) fn has_all(wanted: &str, list: &str, delimiters: DelimiterSet) -> bool {
    let mut found = contains_each(delimiters.items(wanted), || delimiters.items(list)).peekable();
    wanted.is_empty() || (found.peek().is_some() && found.all(|found| found))
}

pub(super) fn has_all_in_any_case(wanted: &str, list: &str, delimiters: DelimiterSet) -> bool {
    // Letters may be delimiters, so the case is folded after splitting.
    let folded = |list| delimiters.items(list).map(str::to_ascii_lowercase);
    let mut found = contains_each(folded(wanted), || folded(list)).peekable();
    wanted.is_empty() || (found.peek().is_some() && found.all(|found| found))
}

/// `stringListsIntersect(a, b, delimiters)`.
pub(super) fn intersect<'a>(args: CallArgs<'_, 'a>) -> CallResult<Value<'a>> {
    let [a, b, delimiters] = strict([args.value(0), args.value(1), args.value_or(2, "")])?;
    let a = string(a)?;
    let b = string(b)?;
    let delimiters = string(delimiters)?;
    let delimiters = DelimiterSet::new(if delimiters.is_empty() { ", " } else { &delimiters });
    Ok(contains_each(delimiters.pieces(&a), || delimiters.pieces(&b)).any(|found| found).into())
}

/// Whether `list` has each of `wanted`. A few are found by scanning; more would make that quadratic.
fn contains_each<T: std::hash::Hash + Eq, I: Iterator<Item = T>>(
    wanted: impl Iterator<Item = T>,
    list: impl Fn() -> I,
) -> impl Iterator<Item = bool> {
    const SCANS: usize = 4;
    let mut set = None::<foldhash::HashSet<T>>;
    wanted.enumerate().map(move |(index, wanted)| match index {
        ..SCANS => list().any(|item| item == wanted),
        _ => set.get_or_insert_with(|| list().collect()).contains(&wanted),
    })
}
