//! The templates of `use CATEGORY : Name(arguments)`, from `data/templates.txt`.

use std::sync::LazyLock;

use crate::limits::{ConfigLimit, MAX_VALUE_BYTES, excerpt};
use crate::load_error::LoadProblem;
use crate::syntax::comma_items;

pub(crate) struct ConfigTemplate {
    /// `CATEGORY:Name`
    pub(crate) title: &'static str,
    category: &'static str,
    name: &'static str,
    body: &'static str,
}

pub(crate) fn find(category: &str, name: &str) -> Result<&'static ConfigTemplate, LoadProblem> {
    in_category(category).find(|template| template.is_named(name)).ok_or_else(|| {
        let names: Vec<_> = in_category(category).map(|template| template.name).collect();
        if names.is_empty() {
            LoadProblem::UnknownCategory(excerpt(category))
        } else {
            LoadProblem::UnknownTemplate { category: category.to_owned(), name: excerpt(name), known: names.join(", ") }
        }
    })
}

pub(crate) fn in_category(category: &str) -> impl Iterator<Item = &'static ConfigTemplate> {
    TEMPLATES.iter().filter(move |template| template.category.eq_ignore_ascii_case(category))
}

/// The templates that `Name, Other(a, b)` names, each with its arguments.
pub(crate) fn calls<'a>(
    category: &str,
    mut list: &'a str,
) -> Result<Vec<(&'static ConfigTemplate, &'a str)>, LoadProblem> {
    if list.len() > MAX_VALUE_BYTES {
        return Err(ConfigLimit::ValueSize.into());
    }
    in_category(category).next().ok_or_else(|| LoadProblem::UnknownCategory(excerpt(category)))?;
    let is_gap = |c: char| c == ',' || c.is_ascii_whitespace();
    let mut calls = Vec::new();
    // As in stock, a name without parentheses gets the arguments of the name before it.
    let mut arguments = "";
    loop {
        list = list.trim_start_matches(is_gap);
        let (name, rest) = list.split_at(list.find(|c| is_gap(c) || c == '(').unwrap_or(list.len()));
        if name.is_empty() {
            return Ok(calls);
        }
        list = rest.trim_ascii_start();
        if let Some(inside) = list.strip_prefix('(') {
            (arguments, list) = split_at_close(inside).ok_or_else(|| LoadProblem::UnclosedArguments(excerpt(name)))?;
        }
        calls.push((find(category, name)?, arguments));
    }
}

impl ConfigTemplate {
    pub(crate) fn is_named(&self, name: &str) -> bool {
        self.name.eq_ignore_ascii_case(name)
    }

    /// The template's lines, with `arguments` filled in.
    pub(crate) fn text(&self, arguments: &str) -> String {
        fill(self.body, arguments)
    }
}

fn fill(mut text: &str, arguments: &str) -> String {
    let mut filled = String::new();
    while let Some((before, rest)) = text.split_once("$(") {
        filled.push_str(before);
        match rest.starts_with(|c: char| c.is_ascii_digit()).then(|| split_at_close(rest)).flatten() {
            Some((placeholder, after)) => {
                filled.push_str(&argument(placeholder, arguments));
                text = after;
            }
            None => {
                filled.push_str("$(");
                text = rest;
            }
        }
    }
    filled + text
}

/// `placeholder` is one digit, then perhaps `+`, `?` or `#`, then perhaps `:default`.
fn argument(placeholder: &str, arguments: &str) -> String {
    let (selector, default) = placeholder.split_once(':').unwrap_or((placeholder, ""));
    let number = usize::from(selector.as_bytes()[0] - b'0');
    let suffix = &selector[1..];
    let chosen = match (number, suffix) {
        (0, "#") => return comma_items(arguments).count().to_string(),
        (0, _) => arguments,
        (_, "+") => (1..number).fold(arguments, |rest, _| without_first(rest)),
        _ => comma_items(arguments).nth(number - 1).unwrap_or_default(),
    };
    match (suffix, chosen.trim_ascii()) {
        ("?", chosen) => u8::from(!chosen.is_empty()).to_string(),
        (_, "") => fill(default, arguments),
        (_, chosen) => chosen.to_owned(),
    }
}

fn without_first(arguments: &str) -> &str {
    let arguments = arguments.trim_start_matches(|c: char| c == ',' || c.is_ascii_whitespace());
    arguments.split_once(',').map_or("", |(_, rest)| rest)
}

/// The text before and after the `)` that closes a parenthesis opened just before `text`.
fn split_at_close(text: &str) -> Option<(&str, &str)> {
    let mut depth = 0_usize;
    for (at, parenthesis) in text.match_indices(['(', ')']) {
        match (parenthesis, depth) {
            ("(", _) => depth += 1,
            (_, 0) => return Some((&text[..at], &text[at + 1..])),
            _ => depth -= 1,
        }
    }
    None
}

static TEMPLATES: LazyLock<Vec<ConfigTemplate>> = LazyLock::new(|| {
    let parse = |section: &'static str| {
        let (title, body) = section.split_once(']')?;
        let (category, name) = title.split_once(':')?;
        Some(ConfigTemplate { title, category, name, body })
    };
    let sections = include_str!("../data/templates.txt").split("\n[").skip(1);
    sections.map(|section| parse(section).expect("each template starts with [CATEGORY:Name]")).collect()
});
