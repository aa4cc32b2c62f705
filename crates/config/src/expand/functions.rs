//! The `$FUNCTION()` macros.
//!
//! A function that fails reports an error and yields what `condor_config_val` yields, usually nothing.

use fish_printf::{Arg, ToArg};

use super::MacroExpander;
use crate::limits::{ConfigLimit, excerpt};
use crate::reference::MacroFunction;
use crate::syntax::{comma_items, leading_integer, list_items};
use crate::{evaluate, filename};

pub(super) fn call(function: MacroFunction, body: &str, expander: &mut MacroExpander) -> Result<String, ConfigLimit> {
    match function {
        MacroFunction::Basename => Ok(match body.rsplit_once(',') {
            Some((path, suffix)) => filename::without_suffix(&expander.knob_or_text(path)?, suffix.trim_ascii_start()),
            None => filename::select(&expander.knob_or_text(body)?, "nx"),
        }),
        MacroFunction::Choice => choice(body, expander),
        MacroFunction::Dirname => Ok(filename::select(&expander.knob_or_text(body)?, "p")),
        MacroFunction::Env => {
            let (name, default) = body.split_once(':').unwrap_or((body, "UNDEFINED"));
            Ok(expander.variable(name).unwrap_or(default).to_owned())
        }
        MacroFunction::Eval => eval(body, expander),
        MacroFunction::Filename(options) => {
            let path = expander.knob_or_text(body)?;
            let path = if options.contains(['f', 'F']) { expander.full_path(&path) } else { path };
            Ok(filename::select(&path, options))
        }
        MacroFunction::Int => int(body, expander),
        MacroFunction::RandomChoice => random_choice(body, expander),
        MacroFunction::RandomInteger => Ok(random_integer(body, expander)),
        MacroFunction::Real => real(body, expander),
        MacroFunction::String => string(body, expander),
        MacroFunction::Substr => substr(body, expander),
    }
}

/// `$CHOICE(index, LIST_KNOB)` or `$CHOICE(index, item, item...)`
fn choice(body: &str, expander: &mut MacroExpander) -> Result<String, ConfigLimit> {
    let Some((index, list)) = body.split_once(',') else {
        return Ok(fail(expander, "$CHOICE() needs an index and a list".to_owned()));
    };
    let index = expander.knob_or_text(index.trim_ascii())?;
    let index = evaluate::integer(&index).and_then(|index| usize::try_from(index).ok()).unwrap_or_else(|| {
        expander.report(format!("$CHOICE() needs an index of 0 or more, not `{}`", excerpt(&index)));
        0
    });
    let items = if list.contains(',') { Some(list.to_owned()) } else { expander.knob(list.trim_ascii())? };
    let Some(items) = items else {
        return Ok(fail(expander, format!("$CHOICE() takes its list from {}, which is not set", excerpt(list.trim()))));
    };
    Ok(match items.split(',').nth(index) {
        Some(item) => item.trim_ascii().to_owned(),
        None => fail(expander, format!("$CHOICE() has no item {index}; it counts from 0")),
    })
}

/// `$RANDOM_CHOICE(LIST_KNOB)` or `$RANDOM_CHOICE(item, item...)`
fn random_choice(body: &str, expander: &mut MacroExpander) -> Result<String, ConfigLimit> {
    let written: Vec<_> = comma_items(body).collect();
    let listed = if let [name] = written[..] { expander.knob(name)? } else { None };
    let items = listed.as_deref().map_or(written, |list| list_items(list).collect());
    Ok(match fastrand::choice(items) {
        Some(item) => item.to_owned(),
        None => fail(expander, "$RANDOM_CHOICE() has nothing to choose from".to_owned()),
    })
}

/// `$RANDOM_INTEGER(min, max [, step])`
fn random_integer(body: &str, expander: &mut MacroExpander) -> String {
    let mut numbers = comma_items(body).map(|item| leading_integer(item).map(i128::from));
    let min = numbers.next().flatten();
    let max = numbers.next().flatten();
    let step = numbers.next().unwrap_or(Some(1)).filter(|&step| step > 0);
    if min.is_none() || max < min || step.is_none() {
        expander.report("$RANDOM_INTEGER() needs a minimum, a maximum at least as large, and a step above 0".into());
    }
    let max = max.or(min).unwrap_or(0);
    let min = min.unwrap_or(0).min(max);
    let step = step.unwrap_or(1);
    (min + step * fastrand::i128(0..=(max - min) / step)).to_string()
}

/// `$SUBSTR(KNOB, start [, length])`, in bytes. Negative numbers count from the end.
fn substr(body: &str, expander: &mut MacroExpander) -> Result<String, ConfigLimit> {
    let mut arguments = body.splitn(3, ',');
    let name = arguments.next().unwrap_or_default();
    let mut number = |text: &str| Ok(evaluate::integer(&expander.knob_or_text(text)?));
    let start = arguments.next().map_or(Ok(None), &mut number)?;
    let length = arguments.next().map_or(Ok(Some(i64::MAX)), &mut number)?;
    let (Some(start), Some(length)) = (start, length) else {
        return Ok(fail(expander, "$SUBSTR() needs a knob, a start and, if you like, a length".to_owned()));
    };
    let position = |offset: i64, bytes: &[u8]| {
        let distance = usize::try_from(offset.unsigned_abs()).unwrap_or(usize::MAX).min(bytes.len());
        if offset < 0 { bytes.len() - distance } else { distance }
    };
    let value = expander.knob(name)?.unwrap_or_default();
    let rest = &value.as_bytes()[position(start, value.as_bytes())..];
    Ok(String::from_utf8_lossy(&rest[..position(length, rest)]).into_owned())
}

/// `$EVAL(expression)`
fn eval(body: &str, expander: &mut MacroExpander) -> Result<String, ConfigLimit> {
    let text = expander.knob_or_text(body)?;
    Ok(evaluate::printed(&text).unwrap_or_else(|| {
        // Stock keeps text that does not parse only if the text used a macro.
        if expander.uses_macros(body) { text } else { String::new() }
    }))
}

/// `$INT(expression [, format])`
fn int(body: &str, expander: &mut MacroExpander) -> Result<String, ConfigLimit> {
    let (argument, written) = body.split_once(',').unwrap_or((body, "%lld"));
    let Some(format) = PrintfFormat::parse(written, "diouxXc") else {
        return Ok(bad_format(expander, "$INT", written, "%d"));
    };
    let text = expander.knob_or_text(argument)?;
    let Some(number) = evaluate::integer(&text) else {
        return Ok(fail(expander, format!("$INT() needs a number, but `{}` does not give one", excerpt(&text))));
    };
    // As in C, a format without `l` shows the low 32 bits, and only `d` and `i` show a sign.
    let number = match (format.conversion, format.is_long) {
        ('d' | 'i', true) => number.to_arg(),
        ('d' | 'i', false) => (number as i32).to_arg(),
        ('c', _) => char::from(number as u8).to_arg(),
        (_, true) => (number as u64).to_arg(),
        (_, false) => (number as u32).to_arg(),
    };
    Ok(format.apply(number).unwrap_or_else(|| bad_format(expander, "$INT", written, "%d")))
}

/// `$REAL(expression [, format])`
fn real(body: &str, expander: &mut MacroExpander) -> Result<String, ConfigLimit> {
    let (argument, written) = body.split_once(',').unwrap_or((body, "%.16G"));
    let Some(format) = PrintfFormat::parse(written, "aAeEfFgG") else {
        return Ok(bad_format(expander, "$REAL", written, "%.2f"));
    };
    let text = expander.knob_or_text(argument)?;
    let Some(number) = evaluate::real(&text) else {
        return Ok(fail(expander, format!("$REAL() needs a number, but `{}` does not give one", excerpt(&text))));
    };
    Ok(match format.apply(number.to_arg()) {
        Some(printed) if body.contains(',') && !printed.contains('.') => printed + ".0",
        Some(printed) => printed,
        None => bad_format(expander, "$REAL", written, "%.2f"),
    })
}

/// `$STRING(expression [, format])`. Text that does not evaluate to a string stands for itself.
fn string(body: &str, expander: &mut MacroExpander) -> Result<String, ConfigLimit> {
    let (argument, written) = body.split_once(',').unwrap_or((body, "%s"));
    let Some(format) = PrintfFormat::parse(written, "s") else {
        return Ok(bad_format(expander, "$STRING", written, "%s"));
    };
    let text = expander.knob_or_text(argument)?;
    let text = evaluate::string(&text).unwrap_or(text);
    Ok(format.apply(text.to_arg()).unwrap_or_else(|| bad_format(expander, "$STRING", written, "%s")))
}

fn fail(expander: &mut MacroExpander, problem: String) -> String {
    expander.report(problem);
    String::new()
}

fn bad_format(expander: &mut MacroExpander, function: &str, written: &str, example: &str) -> String {
    expander.report(format!("{function}() needs a format with one field like {example}, not `{}`", excerpt(written)));
    written.to_owned()
}

/// A printf format with exactly one field.
struct PrintfFormat<'a> {
    text: &'a str,
    conversion: char,
    is_long: bool,
}

impl<'a> PrintfFormat<'a> {
    /// Keeps a width or precision from asking for gigabytes.
    const MAX_DIGITS: usize = 4;

    fn parse(text: &'a str, conversions: &str) -> Option<Self> {
        let unescaped = text.replace("%%", "");
        let (_, field) = unescaped.split_once('%').filter(|(_, field)| !field.contains('%'))?;
        let (options, rest) = field.split_at(field.find(|c| !"0123456789.+-# 'hlLjzt".contains(c))?);
        let conversion = rest.chars().next().filter(|&c| conversions.contains(c))?;
        let modest = options.split(|c: char| !c.is_ascii_digit()).all(|digits| digits.len() <= Self::MAX_DIGITS);
        modest.then(|| Self { text, conversion, is_long: options.contains(['l', 'L', 'j', 'z', 't']) })
    }

    fn apply(&self, value: Arg) -> Option<String> {
        let mut printed = String::new();
        fish_printf::printf_c_locale(&mut printed, self.text, &mut [value]).ok()?;
        Some(printed)
    }
}
