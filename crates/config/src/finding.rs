//! Something about a config that its administrator should know.

use crate::KnobOrigin;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// The pool will not work, or is not safe.
    Error,
    Warning,
    Info,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ConfigFinding {
    pub severity: Severity,
    /// The name of the check that found it.
    pub check: &'static str,
    pub knob: Option<String>,
    /// Where the knob was set, if it was.
    pub origin: Option<KnobOrigin>,
    pub message: String,
    pub fix: String,
}

impl crate::Config {
    /// The knob is given as it was spelt where it was set.
    pub fn finding(
        &self,
        (severity, check): (Severity, &'static str),
        knob: &str,
        message: impl Into<String>,
        fix: impl Into<String>,
    ) -> ConfigFinding {
        let setting = self.explain(knob).filter(|setting| setting.origin.is_administrator());
        let (knob, origin) = setting.map_or((knob.into(), None), |setting| (setting.name, Some(setting.origin)));
        ConfigFinding { severity, check, knob: Some(knob), origin, message: message.into(), fix: fix.into() }
    }
}
