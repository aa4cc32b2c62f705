//! `if`, `elif`, `else` and `endif`.

use std::cmp::Ordering;

use crate::limits::excerpt;
use crate::load_error::LoadProblem;
use crate::syntax::{after_keyword, is_name, leading_integer, strip_prefix_ignore_case};
use crate::table::KnobTable;
use crate::{KnobOrigin, defaults, templates};

/// The `if` blocks that are open at a line, outermost first.
#[derive(Default)]
pub(crate) struct OpenConditions(Vec<IfBlock>);

struct IfBlock {
    opened_at: KnobOrigin,
    state: BranchState,
    had_else: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum BranchState {
    /// No branch has been taken yet.
    Waiting,
    Taking,
    /// A branch was taken before, or the whole block is being skipped.
    Done,
}

impl OpenConditions {
    pub(crate) fn is_active(&self) -> bool {
        self.0.last().is_none_or(|block| block.state == BranchState::Taking)
    }

    pub(crate) fn unclosed(&self) -> Option<&KnobOrigin> {
        self.0.last().map(|block| &block.opened_at)
    }

    /// Acts on `line` and returns true if it is one of the four keywords. Only conditions that matter are tested.
    pub(crate) fn follow_line(
        &mut self,
        line: &str,
        at: &KnobOrigin,
        test: impl FnOnce(&str) -> Result<bool, LoadProblem>,
    ) -> Result<bool, LoadProblem> {
        let decide =
            |condition| Ok::<_, LoadProblem>(if test(condition)? { BranchState::Taking } else { BranchState::Waiting });
        if let Some(condition) = after_keyword(line, "if") {
            let state = if self.is_active() { decide(condition)? } else { BranchState::Done };
            self.0.push(IfBlock { opened_at: at.clone(), state, had_else: false });
        } else if let Some(condition) = after_keyword(line, "elif") {
            let block = self.next_branch("elif")?;
            block.state = if block.state == BranchState::Waiting { decide(condition)? } else { BranchState::Done };
        } else if after_keyword(line, "else").is_some() {
            let block = self.next_branch("else")?;
            block.state = if block.state == BranchState::Waiting { BranchState::Taking } else { BranchState::Done };
            block.had_else = true;
        } else if after_keyword(line, "endif").is_some() {
            self.0.pop().ok_or(LoadProblem::WithoutIf("endif"))?;
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    fn next_branch(&mut self, keyword: &'static str) -> Result<&mut IfBlock, LoadProblem> {
        let block = self.0.last_mut().ok_or(LoadProblem::WithoutIf(keyword))?;
        if block.had_else { Err(LoadProblem::AfterElse(keyword)) } else { Ok(block) }
    }
}

/// Tests a condition whose macros have been expanded. One that expanded to nothing is false.
pub(crate) fn test_condition(condition: &str, table: &KnobTable) -> Result<bool, LoadProblem> {
    let condition = condition.trim_ascii();
    let (negated, test) = condition.strip_prefix('!').map_or((false, condition), |rest| (true, rest.trim_ascii()));
    let result = if test.is_empty() {
        Some(false)
    } else if let Some(subject) = after_keyword(test, "defined") {
        is_defined(subject, table)
    } else if let Some(comparison) = strip_prefix_ignore_case(test, "version") {
        compare_version(comparison)
    } else {
        literal(test)
    };
    result.map(|result| result != negated).ok_or_else(|| LoadProblem::Condition(excerpt(condition)))
}

fn literal(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "t" => Some(true),
        "false" | "no" | "f" => Some(false),
        // Rust would also take `+1`, `inf` and `nan`.
        number if number.trim_start_matches('-').starts_with(|c: char| c.is_ascii_digit() || c == '.') => {
            number.parse::<f64>().ok().map(|number| number != 0.0)
        }
        _ => None,
    }
}

fn is_defined(subject: &str, table: &KnobTable) -> Option<bool> {
    if let Some(template) = after_keyword(subject, "use").filter(|template| !template.is_empty()) {
        let (category, name) = template.split_once(':').unwrap_or((template, ""));
        let exists = || templates::in_category(category).any(|t| name.is_empty() || t.is_named(name));
        return (!template.contains([' ', '\t'])).then(exists);
    }
    if subject.is_empty() {
        return Some(false);
    }
    // `defined $(X)` tests what X holds, and a number or an IPv4 address counts as defined.
    let is_literal = literal(subject).is_some() || subject.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    is_name(subject).then(|| table.read(subject).map_or(is_literal, |raw| !raw.is_empty()))
}

/// `comparison` is the rest of `version >= 25.14`. Only as many parts as it gives are compared.
fn compare_version(comparison: &str) -> Option<bool> {
    // Stock refuses a comparison that has no space in it.
    comparison.find([' ', '\t'])?;
    let comparison = comparison.trim_ascii();
    let (operator, version) = comparison.split_at(comparison.find(|c| !"<=>!".contains(c))?);
    let version = version.trim_ascii().trim_start_matches(['v', 'V']);
    let theirs = version_parts(version);
    if theirs.len() < 2 || theirs[0] < 6 || !version.chars().all(|c| c.is_ascii_alphanumeric() || ". ".contains(c)) {
        return None;
    }
    let ours = version_parts(&defaults::find("CONDOR_VERSION")?.raw);
    let order = ours.get(..theirs.len())?.cmp(&theirs);
    let test = match operator {
        "<" => Ordering::is_lt,
        "<=" => Ordering::is_le,
        "=" | "==" => Ordering::is_eq,
        "!=" | "!==" => Ordering::is_ne,
        ">=" => Ordering::is_ge,
        ">" => Ordering::is_gt,
        _ => return None,
    };
    Some(test(order))
}

fn version_parts(version: &str) -> Vec<i64> {
    version.split('.').map_while(leading_integer).take(3).collect()
}
