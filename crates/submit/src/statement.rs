//! The grammar of `queue [count] [variables] [in | from | matching [files | dirs]] [slice] items`.

use crate::error::excerpt;
use crate::line::{integer, is_identifier, strip_prefix_any_case};

/// A schedd numbers jobs with 32-bit integers.
pub(crate) const MAX_JOBS: u32 = i32::MAX as u32;
const MAX_VARIABLES: usize = 1000;

#[derive(Debug, PartialEq)]
pub(crate) struct QueueStatement<'a> {
    /// How many jobs each item makes.
    pub(crate) count: u32,
    pub(crate) variables: Vec<String>,
    pub(crate) mode: Option<ItemSource>,
    pub(crate) slice: ItemSlice,
    /// What follows the keywords: the items, a `(` that opens them, or a file's name.
    pub(crate) rest: &'a str,
}

/// Where the items come from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ItemSource {
    In,
    From,
    Matching { files: bool, folders: bool },
}

/// Which items are used: a slice as in Python, with a positive step.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct ItemSlice {
    start: Option<i32>,
    end: Option<i32>,
    step: Option<i32>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum BadQueueStatement {
    #[error("Eyrie does not support `queue from table`; name the columns before `from`")]
    Table,
    #[error("`queue` lacks its items; put them, or the `(` that opens them, on the same line")]
    NoItems,
    #[error("`queue` has more than {MAX_VARIABLES} variables")]
    TooManyVariables,
    #[error("expected a slice [start:end:step] with a step above 0, not [{0}]")]
    ItemSlice(String),
    #[error("expected a count from 0 to {MAX_JOBS}, or `in`, `from` or `matching`, but found `{0}`")]
    Count(String),
}

impl<'a> QueueStatement<'a> {
    /// `text` is what follows `queue`, with its macros expanded.
    pub(crate) fn parse(text: &'a str) -> Result<Self, BadQueueStatement> {
        let Some((head, mut mode, mut rest)) = split_at_keyword(text) else {
            return Ok(Self {
                count: count(text)?,
                variables: vec![],
                mode: None,
                slice: ItemSlice::default(),
                rest: "",
            });
        };
        let mut slice = ItemSlice::default();
        loop {
            rest = rest.trim_ascii();
            let (word, following) = first_word(rest);
            let is_matching = matches!(mode, ItemSource::Matching { .. });
            match word.to_ascii_lowercase().as_str() {
                "table" if mode == ItemSource::From && !following.is_empty() => {
                    return Err(BadQueueStatement::Table);
                }
                kind @ ("files" | "dirs" | "any") if is_matching && !following.is_empty() => {
                    mode = ItemSource::Matching { files: kind != "dirs", folders: kind != "files" };
                    rest = following;
                }
                _ => match rest.strip_prefix('[').and_then(|inside| inside.split_once(']')) {
                    // A pattern may start with a bracket too.
                    Some((inside, _)) if is_matching && !inside.contains(':') => break,
                    Some((inside, following)) => {
                        slice = ItemSlice::parse(inside)?;
                        rest = following;
                    }
                    None => break,
                },
            }
        }
        if rest.is_empty() {
            return Err(BadQueueStatement::NoItems);
        }
        let (number, variables) = split_off_variables(head);
        if variables.len() > MAX_VARIABLES {
            return Err(BadQueueStatement::TooManyVariables);
        }
        let variables = if variables.is_empty() { vec!["Item".into()] } else { variables };
        Ok(Self { count: count(number)?, variables, mode: Some(mode), slice, rest })
    }
}

impl ItemSlice {
    fn parse(text: &str) -> Result<Self, BadQueueStatement> {
        let bound = |part: &str| (!part.is_empty()).then(|| part.parse::<i32>()).transpose();
        let parts: Result<Vec<_>, _> = text.split(':').map(str::trim_ascii).map(bound).collect();
        let part = |parts: &[Option<i32>], index: usize| parts.get(index).copied().flatten();
        match parts {
            Ok(parts) if parts.len() <= 3 && part(&parts, 2).is_none_or(|step| step > 0) => {
                Ok(Self { start: part(&parts, 0), end: part(&parts, 1), step: part(&parts, 2) })
            }
            _ => Err(BadQueueStatement::ItemSlice(excerpt(text))),
        }
    }

    /// The positions that it picks among `length` items.
    pub(crate) fn rows(self, length: usize) -> std::iter::StepBy<std::ops::Range<usize>> {
        let position = |bound: i32| match bound.unsigned_abs() as usize {
            distance if bound < 0 => length.saturating_sub(distance),
            distance => distance.min(length),
        };
        let step = self.step.map_or(1, |step| step.unsigned_abs() as usize);
        (self.start.map_or(0, position)..self.end.map_or(length, position)).step_by(step)
    }
}

fn count(text: &str) -> Result<u32, BadQueueStatement> {
    let text = text.trim_ascii();
    let count = if text.is_empty() { Some(1) } else { integer(text).and_then(|count| u32::try_from(count).ok()) };
    count.filter(|&count| count <= MAX_JOBS).ok_or_else(|| BadQueueStatement::Count(excerpt(text)))
}

fn first_word(text: &str) -> (&str, &str) {
    text.split_at(text.find(|c: char| c.is_ascii_whitespace() || c == '(').unwrap_or(text.len()))
}

fn split_at_keyword(text: &str) -> Option<(&str, ItemSource, &str)> {
    let modes = [
        ("in", ItemSource::In),
        ("from", ItemSource::From),
        ("matching", ItemSource::Matching { files: true, folders: true }),
    ];
    let after_spaces = text.match_indices([' ', '\t']).map(|(at, _)| at + 1);
    [0].into_iter().chain(after_spaces).find_map(|start| {
        modes.iter().find_map(|&(keyword, mode)| {
            let rest = strip_prefix_any_case(&text[start..], keyword)
                .filter(|rest| rest.is_empty() || rest.starts_with([' ', '\t', '(']));
            Some((&text[..start], mode, rest?))
        })
    })
}

/// The variables are the names at the end, and the count is whatever comes before them.
fn split_off_variables(mut head: &str) -> (&str, Vec<String>) {
    let is_separator = |c: char| c == ',' || c.is_ascii_whitespace();
    let mut variables = Vec::new();
    loop {
        head = head.trim_end_matches(is_separator);
        match head.rsplit(is_separator).next().filter(|name| name.split('.').all(is_identifier)) {
            Some(name) => {
                variables.push(name.to_owned());
                head = &head[..head.len() - name.len()];
            }
            None => return (head, variables.into_iter().rev().collect()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_count_is_what_precedes_the_variables() {
        let statement = QueueStatement::parse("2 * 3 input, from_2 x1 FROM [1:] list.txt").unwrap();
        assert_eq!((statement.count, statement.mode, statement.rest), (6, Some(ItemSource::From), "list.txt"));
        assert_eq!(statement.variables, ["input", "from_2", "x1"]);
    }

    #[test]
    fn a_bracket_after_matching_may_be_a_pattern() {
        let statement = QueueStatement::parse("matching dirs [::2] [ab]*").unwrap();
        assert_eq!(
            (statement.mode, statement.rest),
            (Some(ItemSource::Matching { files: false, folders: true }), "[ab]*")
        );
    }

    #[test]
    fn slices_pick_as_in_python() {
        for (text, rows) in [("1:", &[1, 2, 3, 4][..]), (":-3", &[0, 1]), ("-9:9:2", &[0, 2, 4]), ("3:1", &[])] {
            assert_eq!(ItemSlice::parse(text).unwrap().rows(5).collect::<Vec<_>>(), rows, "{text}");
        }
    }

    #[test]
    fn nonsense_is_refused() {
        for text in
            ["-1", "many", "3000000000", "x in", "in [::0] (a)", "in [a:b] (a)", "from table x.csv", "1 2 x in a"]
        {
            assert!(QueueStatement::parse(text).is_err(), "{text}");
        }
    }
}
