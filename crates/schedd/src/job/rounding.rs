//! `SCHEDD_ROUND_ATTR_<Name>`: sizes are rounded up, so that jobs which differ little share an autocluster. The exact
//! value is kept as `<Name>_RAW`.

use eyrie_classad::{AdBuilder, Value};
use eyrie_config::{BadKnob, Config};

const PREFIX: &str = "SCHEDD_ROUND_ATTR_";
/// HTCondor has a default for each of these.
const USUAL: [&str; 6] =
    ["DiskUsage", "ExecutableSize", "ImageSize", "NumCkpts", "ProportionalSetSizeKb", "ResidentSetSize"];

#[derive(Default)]
pub(crate) struct Rounding(Vec<(String, Step)>);

/// What a value becomes a multiple of.
#[derive(Clone, Copy)]
enum Step {
    /// So many percent of the power of ten that is near the value.
    Percent(f64),
    Fixed(i64),
}

impl Rounding {
    pub(crate) fn read(config: &Config) -> Result<Self, BadKnob> {
        let mut attributes = Vec::from(USUAL.map(String::from));
        for knob in config.names() {
            let Some(start) = knob.to_ascii_uppercase().find(PREFIX) else { continue };
            let attribute = &knob[start + PREFIX.len()..];
            if !attributes.iter().any(|known| known.eq_ignore_ascii_case(attribute)) {
                attributes.push(attribute.into());
            }
        }
        let mut rules = Vec::new();
        for attribute in attributes {
            let knob = format!("{PREFIX}{attribute}");
            let Some(text) = config.get(&knob)?.filter(|text| !matches!(text.as_str(), "" | "0")) else { continue };
            let step = match text.strip_suffix('%') {
                Some(percent) => percent.parse().ok().filter(|it| (0.0..=1000.0).contains(it)).map(Step::Percent),
                None => text.parse().ok().filter(|digits| *digits <= 9).map(|digits| Step::Fixed(10_i64.pow(digits))),
            };
            let problem = || config.bad(&knob, "write a percentage such as 25%, or a number of digits from 0 to 9");
            rules.push((attribute, step.ok_or_else(problem)?));
        }
        Ok(Self(rules))
    }

    /// Rounds those of these changes that have a rule and are numbers. The builder has them all already.
    pub(crate) fn apply<'a>(&self, changes: impl IntoIterator<Item = (&'a str, Option<&'a str>)>, ad: &mut AdBuilder) {
        for (name, text) in changes {
            let Some((_, step)) = self.0.iter().find(|(attribute, _)| attribute.eq_ignore_ascii_case(name)) else {
                continue;
            };
            let Some(exact) = text.and_then(Value::literal) else { continue };
            let rounded = match exact {
                Value::Int(number) => Value::Int(step.round_up(number as f64) as i64),
                Value::Real(number) => Value::Real(step.round_up(number)),
                _ => continue,
            };
            ad.set(&format!("{name}_RAW"), exact).set(name, rounded);
        }
    }
}

impl Step {
    fn round_up(self, value: f64) -> f64 {
        let step = match self {
            Self::Fixed(step) => step as f64,
            Self::Percent(percent) => 10_f64.powi(((value.abs() / 5.0).log10() + 1.0) as i32) * percent / 100.0,
        };
        if value.abs() < 1e-6 || step < 1e-12 { value } else { (value / step).ceil() * step }
    }
}

#[cfg(test)]
mod tests {
    use eyrie_classad::Ad;
    use eyrie_config::Source;

    use super::*;

    fn rounded(config: &str, name: &str, text: &str) -> [String; 2] {
        let rounding = Rounding::read(&Config::load(&Source::text(config), "SCHEDD", None).unwrap()).unwrap();
        let mut ad = Ad::builder();
        rounding.apply([(name, Some(text))], ad.set_text(name, text));
        [name.to_owned(), format!("{name}_RAW")].map(|name| ad.build().value(&name).to_string())
    }

    #[test]
    fn sizes_are_rounded_as_htcondor_25_rounds_them() {
        for (exact, expected) in [("0", "0"), ("1", "1"), ("17", "17"), ("2752", "3000"), ("5092", "7500")] {
            assert_eq!(rounded("", "ImageSize", exact), [expected, exact]);
        }
    }

    #[test]
    fn a_site_adds_rules_and_turns_them_off() {
        assert_eq!(rounded("SCHEDD_ROUND_ATTR_Events = 2", "events", "101"), ["200", "101"]);
        assert_eq!(rounded("SCHEDD_ROUND_ATTR_ImageSize = 0", "ImageSize", "5092"), ["5092", "undefined"]);
        assert_eq!(rounded("", "ImageSize", "5000 + 92"), ["5092", "undefined"]);
    }
}
