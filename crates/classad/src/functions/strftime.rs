//! glibc's `strftime` in the C locale. Unlike jiff's, it takes any year, and copies what it does not know.

use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::time::{AbsTime, CivilTime};

/// The longest result, since HTCondor's buffer holds no more.
const LONGEST: usize = 1022;

/// Formats a time whose `parts` run from the year to the second. They are shown as they are, even if out of range.
pub(super) fn strftime(format: &str, parts: [i64; 6]) -> Option<String> {
    // A year that C cannot hold is an error, not an unknown directive.
    i32::try_from(parts[0]).ok()?;
    let mut out = String::new();
    let mut rest = format;
    while let Some((text, directive)) = rest.split_once('%').filter(|_| out.len() <= LONGEST) {
        out.push_str(text);
        let (flags, after) = split_while(directive, |c| "_-0^#".contains(c));
        let (width, after) = split_while(after, |c| c.is_ascii_digit());
        // The C locale has no other forms for `E` and `O` to choose, but not every letter takes them.
        let refused = match after.chars().next() {
            Some('E') => "aAbBdDeFgGhHIjklmMSUVwW",
            Some('O') => "aAcDFxXY",
            _ => "",
        };
        let mut after = after[usize::from(!refused.is_empty())..].chars();
        let letter = after.next();
        rest = after.as_str();
        let field = letter.filter(|letter| !refused.contains(*letter)).and_then(|letter| field(letter, parts));
        let field =
            field.unwrap_or_else(|| StrftimeField::Text(format!("%{}", &directive[..directive.len() - rest.len()])));
        let width = if width.is_empty() { 0 } else { width.parse().ok().filter(|width| *width <= LONGEST)? };
        out.push_str(&styled(field, letter, flags, width));
    }
    out.push_str(rest);
    if out.len() <= LONGEST { Some(out) } else { None }
}

/// What one directive stands for, before its flags and width are applied.
enum StrftimeField {
    /// A number, with its usual width and padding.
    Number(i64, usize, char),
    Text(String),
}

fn field(letter: char, parts: [i64; 6]) -> Option<StrftimeField> {
    let [year, month, day, hour, minute, second] = parts;
    let date = CivilTime::at(CivilTime::seconds([year, month, day, 0, 0, 0])?);
    let weekday = date.day_of_week();
    let yearday = date.day_of_year();
    let week = date.in_cycle.date().iso_week_date();
    let week_year = date.year + i64::from(week.year() - date.in_cycle.year());
    let zeros = |value: i64, width| StrftimeField::Number(value, width, '0');
    let composite = |format| strftime(format, parts).map(StrftimeField::Text);
    let named = |civil: CivilTime, format| StrftimeField::Text(civil.in_cycle.strftime(format).to_string());
    Some(match letter {
        'a' => named(date, "%a"),
        'A' => named(date, "%A"),
        'b' | 'h' | 'B' if !(1..=12).contains(&month) => StrftimeField::Text("?".into()),
        'b' | 'h' | 'B' => {
            named(CivilTime::at(CivilTime::seconds([0, month, 1, 0, 0, 0])?), if letter == 'B' { "%B" } else { "%b" })
        }
        'c' => composite("%a %b %e %H:%M:%S %Y")?,
        'C' => zeros(year.div_euclid(100), 2),
        'd' => zeros(day, 2),
        'D' | 'x' => composite("%m/%d/%y")?,
        'e' => StrftimeField::Number(day, 2, '_'),
        'F' => composite("%Y-%m-%d")?,
        'g' => zeros(week_year.rem_euclid(100), 2),
        'G' => zeros(week_year, 1),
        'H' => zeros(hour, 2),
        'I' => zeros((hour + 11) % 12 + 1, 2),
        'j' => zeros(yearday + 1, 3),
        'k' => StrftimeField::Number(hour, 2, '_'),
        'l' => StrftimeField::Number((hour + 11) % 12 + 1, 2, '_'),
        'm' => zeros(month, 2),
        'M' => zeros(minute, 2),
        'n' => StrftimeField::Text("\n".into()),
        'p' => StrftimeField::Text(if hour > 11 { "PM" } else { "AM" }.into()),
        'P' => StrftimeField::Text(if hour > 11 { "pm" } else { "am" }.into()),
        'r' => composite("%I:%M:%S %p")?,
        'R' => composite("%H:%M")?,
        's' => StrftimeField::Number(AbsTime::from_wall(CivilTime::seconds(parts)?).seconds, 1, '_'),
        'S' => zeros(second, 2),
        't' => StrftimeField::Text("\t".into()),
        'T' | 'X' => composite("%H:%M:%S")?,
        'u' => zeros((weekday + 6) % 7 + 1, 1),
        'U' => zeros((yearday + 7 - weekday) / 7, 2),
        'V' => zeros(week.week().into(), 2),
        'w' => zeros(weekday, 1),
        'W' => zeros((yearday + 7 - (weekday + 6) % 7) / 7, 2),
        'y' => zeros(year.rem_euclid(100), 2),
        'Y' => zeros(year, 1),
        // HTCondor hands `strftime` no offset, and never says that it is summer.
        'z' => StrftimeField::Text("+0000".into()),
        'Z' => {
            let zone = TimeZone::system();
            let seasons =
                [1, 7].map(|month| Timestamp::from_second(CivilTime::seconds([year, month, 1, 0, 0, 0])?).ok());
            let mut names = seasons.into_iter().map(|instant| zone.to_offset_info(instant.unwrap_or_default()));
            StrftimeField::Text(names.find(|name| name.dst().is_std())?.abbreviation().into())
        }
        '%' => StrftimeField::Text("%".into()),
        _ => return None,
    })
}

fn styled(field: StrftimeField, letter: Option<char>, flags: &str, width: usize) -> String {
    let padding = flags.chars().rfind(|flag| "_-0".contains(*flag));
    match field {
        StrftimeField::Number(value, usual, pad) => match padding.unwrap_or(pad) {
            '0' => format!("{value:0width$}", width = width.max(usual)),
            '_' => format!("{value:width$}", width = width.max(usual)),
            _ => format!("{value:width$}"),
        },
        StrftimeField::Text(text) => {
            let text = match (letter, flags.contains('#')) {
                (Some('P'), _) | (Some('p' | 'Z'), true) => text.to_ascii_lowercase(),
                (Some('a' | 'A' | 'b' | 'B' | 'h'), true) => text.to_ascii_uppercase(),
                _ if flags.contains('^') => text.to_ascii_uppercase(),
                _ => text,
            };
            if padding == Some('0') { format!("{text:0>width$}") } else { format!("{text:>width$}") }
        }
    }
}

fn split_while(text: &str, test: impl Fn(char) -> bool) -> (&str, &str) {
    text.split_at(text.len() - text.trim_start_matches(test).len())
}
