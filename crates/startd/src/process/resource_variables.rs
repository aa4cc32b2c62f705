//! The variables that tell a job which units of a custom resource it has, such as `CUDA_VISIBLE_DEVICES`.

use std::sync::Arc;

use eyrie_classad::{Ad, EvalContext};
use eyrie_config::{BadKnob, Config};

use crate::resources::Resources;

pub(super) const GPUS: &str = "GPUs";

pub(super) struct ResourceVariables {
    resource: Arc<str>,
    variables: Vec<Variable>,
    /// What a job that has no unit gets.
    without_units: Vec<(String, String)>,
}

/// An entry of `ENVIRONMENT_FOR_Assigned<name>`: `NAME`, or `NAME=/pattern/replacement/`.
#[derive(Debug, PartialEq)]
struct Variable {
    name: String,
    rewrite: Option<(String, String)>,
}

impl ResourceVariables {
    /// GPUs are among them even if the machine offers none, so that its jobs do not use those that it has.
    pub(super) fn read_all(config: &Config, total: &Resources) -> Result<Vec<Self>, BadKnob> {
        let mut resources = Vec::from_iter(total.custom().iter().map(|resource| resource.name.clone()));
        if !resources.iter().any(|name| name.eq_ignore_ascii_case(GPUS)) {
            resources.push(GPUS.into());
        }
        resources.into_iter().map(|resource| Self::read(config, resource)).collect()
    }

    fn read(config: &Config, resource: Arc<str>) -> Result<Self, BadKnob> {
        let knob = format!("ENVIRONMENT_FOR_Assigned{resource}");
        let variables = parse(&config.get(&knob)?.unwrap_or_default())
            .ok_or_else(|| config.bad(&knob, "expected NAME or NAME=/pattern/replacement/, for each variable"))?;
        let nothing = config.get(&format!("ENVIRONMENT_VALUE_FOR_UnAssigned{resource}"))?.unwrap_or_default();
        let mut all = Self { resource, variables, without_units: Vec::new() };
        if !all.variables.is_empty() {
            all.without_units = all.with_ids(&[nothing.into()]);
        }
        if all.resource.eq_ignore_ascii_case(GPUS) && config.optional("AUTO_SET_NVIDIA_VISIBLE_DEVICES")? != Some(false)
        {
            all.without_units.push(("NVIDIA_VISIBLE_DEVICES".into(), "none".into()));
            let rewrite = Some(("^CUDA".into(), String::new()));
            all.variables.push(Variable { name: "NVIDIA_VISIBLE_DEVICES".into(), rewrite });
        }
        Ok(all)
    }

    pub(super) fn of_job(&self, resources: &Resources) -> Vec<(String, String)> {
        match resources.custom().iter().find(|resource| resource.name == self.resource && resource.amount > 0) {
            // Units without names cannot be told apart.
            Some(resource) => resource.ids.as_deref().map(|ids| self.with_ids(ids)).unwrap_or_default(),
            None => self.without_units.clone(),
        }
    }

    fn with_ids(&self, ids: &[Arc<str>]) -> Vec<(String, String)> {
        let value = |variable: &Variable| Vec::from_iter(ids.iter().map(|id| variable.show(id))).join(",");
        let named = self.variables.iter().map(|variable| (variable.name.clone(), value(variable)));
        named.chain([(format!("_CONDOR_Assigned{}", self.resource), ids.join(","))]).collect()
    }
}

impl Variable {
    fn show(&self, id: &str) -> String {
        let takes_numbers = ["CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"].contains(&&*self.name);
        match &self.rewrite {
            Some((pattern, replacement)) if !pattern.is_empty() => {
                let mut ad = Ad::builder();
                ad.set("Pattern", pattern.as_str()).set("Id", id).set("Replacement", replacement.as_str());
                let ad = ad.set_text("Shown", "replace(Pattern, ClaimIdText, Replacement)").build();
                EvalContext::new(0).my(&ad).attribute(&"Shown".into()).as_str().unwrap_or(id).into()
            }
            _ if takes_numbers => id.strip_prefix("CUDA").or(id.strip_prefix("OCL")).unwrap_or(id).into(),
            _ => id.into(),
        }
    }
}

/// The first character after `=` marks the ends of the pattern and of its replacement.
fn parse(mut text: &str) -> Option<Vec<Variable>> {
    let is_space = |letter: char| letter == ',' || letter.is_whitespace();
    let mut variables = Vec::new();
    loop {
        text = text.trim_start_matches(is_space);
        if text.is_empty() {
            return Some(variables);
        }
        let (name, rest) = text.split_at(text.find(|letter| letter == '=' || is_space(letter)).unwrap_or(text.len()));
        let mut rewrite = None;
        text = rest;
        if let Some(rest) = rest.strip_prefix('=') {
            let mut letters = rest.trim_start().chars();
            let mark = letters.next()?;
            let (pattern, rest) = letters.as_str().split_once(mark)?;
            let (replacement, rest) = rest.split_once(mark)?;
            // The ClassAd function names a group with a backslash.
            let replacement =
                (0..10).fold(replacement.to_owned(), |text, n| text.replace(&format!("${n}"), &format!("\\{n}")));
            rewrite = Some((pattern.into(), replacement));
            text = rest;
        }
        variables.push(Variable { name: Some(name).filter(|name| !name.is_empty())?.into(), rewrite });
    }
}

#[cfg(test)]
mod tests {
    use eyrie_config::ConfigSource;

    use super::*;
    use crate::resources::SlotResource;

    fn variables(config: &str, ids: &[&str]) -> String {
        let config = Config::load(&ConfigSource::text(config), "STARTD", None).unwrap();
        let mut resources = Resources(vec![SlotResource { name: "".into(), amount: 1, ids: None }; 3]);
        let units = Some(ids.iter().map(|id| Arc::from(*id)).collect());
        resources.0.extend((!ids.is_empty()).then(|| SlotResource {
            name: GPUS.into(),
            amount: ids.len() as i64,
            ids: units,
        }));
        let all = ResourceVariables::read_all(&config, &resources).unwrap();
        Vec::from_iter(all[0].of_job(&resources).iter().map(|(name, value)| format!("{name}={value}"))).join(" ")
    }

    #[test]
    fn a_job_is_shown_its_own_gpus_or_none() {
        assert_eq!(
            variables("", &[]),
            "GPU_DEVICE_ORDINAL=10000 CUDA_VISIBLE_DEVICES=10000 _CONDOR_AssignedGPUs=10000 NVIDIA_VISIBLE_DEVICES=none"
        );
        assert_eq!(
            variables("", &["CUDA0", "GPU-a1"]),
            "GPU_DEVICE_ORDINAL=0,GPU-a1 CUDA_VISIBLE_DEVICES=0,GPU-a1 NVIDIA_VISIBLE_DEVICES=0,GPU-a1 \
             _CONDOR_AssignedGPUs=CUDA0,GPU-a1"
        );
        let own = "ENVIRONMENT_FOR_AssignedGPUs = A=|CUDA(.)|dev/$1|, B\nAUTO_SET_NVIDIA_VISIBLE_DEVICES = false";
        assert_eq!(variables(own, &["CUDA3"]), "A=dev/3 B=CUDA3 _CONDOR_AssignedGPUs=CUDA3");
        assert!(["A=", "A=/x/", "=/x/y/"].iter().all(|text| parse(text).is_none()));
    }
}
