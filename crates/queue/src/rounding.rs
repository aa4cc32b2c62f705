//! `SCHEDD_ROUND_ATTR_<Name>`: sizes are rounded up, so that jobs which differ little share an autocluster. The exact
//! value is kept as `<Name>_RAW`.

use eyrie_classad::{Value, split_line};
use eyrie_config::{BadKnob, Config};
use eyrie_job::attr;

const PREFIX: &str = "SCHEDD_ROUND_ATTR_";
/// HTCondor has a default for each of these.
const ROUNDED_BY_DEFAULT: [&str; 6] = [
    attr::DISK_USAGE,
    attr::EXECUTABLE_SIZE,
    attr::IMAGE_SIZE,
    attr::NUM_CKPTS,
    attr::PROPORTIONAL_SET_SIZE_KB,
    attr::RESIDENT_SET_SIZE,
];

pub struct AttrRounding(Vec<(String, RoundingStep)>);

/// What a value becomes a multiple of.
#[derive(Clone, Copy)]
enum RoundingStep {
    /// So many percent of the power of ten that is near the value.
    Percent(f64),
    Fixed(i64),
}

impl AttrRounding {
    pub(crate) fn read(config: &Config) -> Result<Self, BadKnob> {
        let mut attributes = Vec::from(ROUNDED_BY_DEFAULT.map(String::from));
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
                Some(percent) => {
                    percent.parse().ok().filter(|percent| (0.0..=1000.0).contains(percent)).map(RoundingStep::Percent)
                }
                None => text
                    .parse()
                    .ok()
                    .filter(|digits| *digits <= 9)
                    .map(|digits| RoundingStep::Fixed(10_i64.pow(digits))),
            };
            let problem = || config.bad(&knob, "write a percentage such as 25%, or a number of digits from 0 to 9");
            rules.push((attribute, step.ok_or_else(problem)?));
        }
        Ok(Self(rules))
    }

    /// The value to store in place of this one, if the attribute has a rule and the value is a number. The caller then
    /// keeps `text` as `<Name>_RAW`.
    pub fn rounded(&self, name: &str, text: &str) -> Option<Value<'static>> {
        let (_, step) = self.0.iter().find(|(attribute, _)| attribute.eq_ignore_ascii_case(name))?;
        match Value::literal(text)? {
            Value::Int(number) => Some(Value::Int(step.round_up(number as f64) as i64)),
            Value::Real(number) => Some(Value::Real(step.round_up(number))),
            _ => None,
        }
    }

    /// Rounds a tool's changes, which are `Name = value` lines.
    pub fn round_lines(&self, lines: &str) -> String {
        let mut result = String::with_capacity(lines.len());
        for line in lines.split_terminator('\n') {
            match split_line(line).and_then(|(name, text)| Some((name, text, self.rounded(name, text)?))) {
                Some((name, text, rounded)) => result += &format!("{name}_RAW = {text}\n{name} = {rounded}\n"),
                None => result.extend([line, "\n"]),
            }
        }
        result
    }
}

impl RoundingStep {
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
    use crate::testing::{ad, settings};

    fn rounded(config: &str, name: &str, text: &str) -> [String; 2] {
        let rounding = &settings(config).rounding;
        let ad = ad(&rounding.round_lines(&format!("{name} = {text}\n")));
        [name.to_owned(), format!("{name}_RAW")].map(|name| ad.value(&name).to_string())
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
