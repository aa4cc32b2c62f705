//! From text to lines, from a line to a statement, and from a value to its items.

use crate::limits::excerpt;
use crate::load_error::LoadProblem;

/// The lines of a file, trimmed and joined at backslashes, without comments and blank lines.
pub(crate) struct ConfigLines<'a> {
    physical: std::iter::Enumerate<std::str::SplitInclusive<'a, char>>,
    /// After `#opt:oldcomment`, backslashes join lines before comments are recognised.
    old_comments: bool,
    /// After `#opt:strict`, a colon no longer assigns.
    pub(crate) is_strict: bool,
}

pub(crate) struct ConfigLine {
    /// The number of the first physical line, counted from 1.
    pub(crate) number: usize,
    pub(crate) text: String,
}

impl<'a> ConfigLines<'a> {
    pub(crate) fn new(text: &'a str) -> Self {
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        Self { physical: text.split_inclusive('\n').enumerate(), old_comments: false, is_strict: false }
    }

    fn joined(&mut self) -> Option<ConfigLine> {
        let (index, mut physical) = self.physical.next()?;
        let mut text = String::new();
        loop {
            // Stock leaves the end of a file that lacks a final newline as it is, spaces or backslash included.
            let complete = physical.ends_with('\n');
            let piece = if complete { physical.trim_ascii() } else { physical.trim_ascii_start() };
            let continues = if !piece.starts_with('#') || self.old_comments {
                text.push_str(piece);
                complete && text.ends_with('\\') && text.pop().is_some()
            } else if text.is_empty() {
                text.push_str(piece);
                false
            } else {
                piece.ends_with('\\')
            };
            if !continues {
                break;
            }
            let Some((_, next)) = self.physical.next() else { break };
            physical = next;
        }
        Some(ConfigLine { number: index + 1, text })
    }
}

impl Iterator for ConfigLines<'_> {
    type Item = ConfigLine;

    fn next(&mut self) -> Option<ConfigLine> {
        loop {
            let line = self.joined()?;
            match line.text.strip_prefix('#').map(str::to_ascii_lowercase).as_deref() {
                None if !line.text.is_empty() => return Some(line),
                Some("opt:oldcomment") => self.old_comments = true,
                Some("opt:newcomment") => self.old_comments = false,
                Some("opt:strict") => self.is_strict = true,
                _ => {}
            }
        }
    }
}

#[derive(Debug, PartialEq)]
pub(crate) enum ConfigStatement<'a> {
    /// `NAME = value`, or `NAME : value` as it was once written.
    Assign {
        name: &'a str,
        value: &'a str,
        with_colon: bool,
    },
    /// `NAME += value`, or with a separator, `NAME +,= value` and `NAME +&&= value`.
    Append {
        name: &'a str,
        separator: &'a str,
        value: &'a str,
    },
    /// `NAME @=tag`, whose value is the lines up to `@tag`.
    Block {
        name: &'a str,
        tag: &'a str,
    },
    Use {
        category: &'a str,
        templates: &'a str,
    },
    Include {
        options: IncludeOptions<'a>,
        target: &'a str,
    },
    Error {
        message: &'a str,
    },
    Warning {
        message: &'a str,
    },
    /// `[name]`, which means nothing.
    Section,
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct IncludeOptions<'a> {
    pub(crate) is_optional: bool,
    pub(crate) is_command: bool,
    /// The file that keeps the command's output. While it exists, the command is not run.
    pub(crate) cache: Option<&'a str>,
}

impl<'a> ConfigStatement<'a> {
    pub(crate) fn parse(line: &'a str) -> Result<Self, LoadProblem> {
        let malformed = || LoadProblem::not_a_statement(line);
        let Some(end_of_name) = line.find(|c: char| c.is_ascii_whitespace() || c == '=' || c == ':') else {
            return if line.starts_with('[') { Ok(Self::Section) } else { Err(malformed()) };
        };
        let (name, rest) = line.split_at(end_of_name);
        // Only keywords give these words a meaning; in an assignment stock ignores them.
        let (words, rest) = rest.split_at(rest.find(['=', ':', '@', '+']).ok_or_else(malformed)?);
        if let Some(value) = rest.strip_prefix(':') {
            return Self::with_colon(name, words.trim_ascii(), value.trim_ascii_start());
        }
        let (operator, value) = rest.split_once('=').ok_or_else(malformed)?;
        let value = value.trim_ascii_start();
        Ok(match operator {
            "" => Self::Assign { name, value, with_colon: false },
            "@" => Self::Block { name, tag: value },
            _ => Self::Append { name, separator: separator(operator).ok_or_else(malformed)?, value },
        })
    }

    pub(crate) fn parse_submit(line: &'a str) -> Result<Self, LoadProblem> {
        match Self::parse(line) {
            Ok(Self::Use { .. }) => Err(LoadProblem::SubmitTemplate),
            Ok(Self::Assign { with_colon: true, .. } | Self::Section) | Err(LoadProblem::NotAStatement(_)) => {
                let problem = line.chars().find_map(look_alike_problem).map(|problem| format!("; it has {problem}"));
                Err(LoadProblem::NotASubmitStatement(excerpt(line), problem.unwrap_or_default()))
            }
            other => other,
        }
    }

    fn with_colon(name: &'a str, words: &'a str, value: &'a str) -> Result<Self, LoadProblem> {
        Ok(match name.strip_prefix('@').unwrap_or(name).to_ascii_lowercase().as_str() {
            "use" => Self::Use { category: words, templates: value },
            "include" => Self::Include { options: IncludeOptions::parse(words)?, target: value },
            "error" => Self::Error { message: value },
            "warning" => Self::Warning { message: value },
            _ => Self::Assign { name, value, with_colon: true },
        })
    }
}

impl<'a> IncludeOptions<'a> {
    fn parse(text: &'a str) -> Result<Self, LoadProblem> {
        let mut words = text.split_ascii_whitespace().peekable();
        let mut take = |allowed: &[&str]| words.next_if(|word| allowed.iter().any(|a| a.eq_ignore_ascii_case(word)));
        let optional = take(&["ifexist", "ifexists"]).is_some();
        let command = take(&["command", "output"]).is_some();
        let cached = command && take(&["into"]).is_some();
        match (cached, words.next()) {
            (true, cache @ Some(_)) | (false, cache @ None) => {
                Ok(Self { is_optional: optional, is_command: command, cache })
            }
            _ => Err(LoadProblem::IncludeOptions),
        }
    }
}

fn separator(operator: &str) -> Option<&'static str> {
    const SINGLE: [&str; 5] = [",", ";", "|", "&", "*"];
    const DOUBLE: [&str; 5] = [" ,, ", " ;; ", " || ", " && ", " ** "];
    let written = operator.strip_prefix('+')?;
    [" "].into_iter().chain(SINGLE).chain(DOUBLE).find(|separator| separator.trim() == written)
}

pub(crate) fn is_name_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'.' | b'/')
}

pub(crate) fn is_name(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(is_name_byte)
}

/// Items separated by commas or white space.
pub(crate) fn list_items(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c == ',' || c.is_ascii_whitespace()).filter(|item| !item.is_empty())
}

/// Items separated by commas, trimmed. Empty ones do not count.
pub(crate) fn comma_items(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim_ascii).filter(|item| !item.is_empty())
}

/// The integer that `text` starts with, whatever follows it.
pub(crate) fn leading_integer(text: &str) -> Option<i64> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let rest = unsigned.trim_start_matches(|c: char| c.is_ascii_digit());
    text[..text.len() - rest.len()].parse().ok()
}

pub(crate) fn strip_prefix_ignore_case<'a>(text: &'a str, prefix: &str) -> Option<&'a str> {
    let (start, rest) = text.split_at_checked(prefix.len())?;
    start.eq_ignore_ascii_case(prefix).then_some(rest)
}

/// What follows `keyword`, if that is the first word of `text`.
pub(crate) fn after_keyword<'a>(text: &'a str, keyword: &str) -> Option<&'a str> {
    let rest = strip_prefix_ignore_case(text, keyword)?;
    rest.bytes().next().is_none_or(|byte| byte.is_ascii_whitespace()).then(|| rest.trim_ascii_start())
}

/// What an editor or a web page leaves in a value, where it looks like something else.
pub(crate) fn look_alike_problem(letter: char) -> Option<&'static str> {
    Some(match letter {
        '\u{a0}' | '\u{2000}'..='\u{200a}' | '\u{202f}' | '\u{3000}' => {
            "a no-break or wide space, which is kept and separates nothing; retype the space"
        }
        '\u{200b}' | '\u{2060}' | '\u{feff}' => "an invisible character, which is kept; retype the line",
        '\u{201c}' | '\u{201d}' => "a curly quote, which quotes nothing; retype it as \"",
        _ => return None,
    })
}
