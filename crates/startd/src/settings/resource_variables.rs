//! The variables that tell a job which units of a custom resource it has, such as `CUDA_VISIBLE_DEVICES`.

use std::sync::Arc;

use eyrie_classad::{Ad, EvalContext};
use eyrie_config::{BadKnob, Config};

use crate::resources::{GPUS, Resources};

/// The variables of one resource.
pub(super) struct ResourceVariables {
    resource: Arc<str>,
    variables: Vec<AssignedVariable>,
    /// The names and values for a job that has no unit of the resource.
    without_units: Vec<(String, String)>,
}

/// An entry of `ENVIRONMENT_FOR_Assigned<name>`: `NAME`, or `NAME=/pattern/replacement/`.
struct AssignedVariable {
    name: String,
    rewrite: Option<IdRewrite>,
}

/// How a unit's id is changed for one variable, in the terms of the ClassAd function `replace`.
struct IdRewrite {
    pattern: String,
    replacement: String,
}

impl ResourceVariables {
    /// GPUs are among the resources even if the machine offers none, so that its jobs do not use those that it has.
    pub(super) fn read_all(config: &Config, total: &Resources) -> Result<Vec<Self>, BadKnob> {
        let mut names = Vec::from_iter(total.custom().iter().map(|resource| resource.name.clone()));
        if total.gpus().is_none() {
            names.push(GPUS.into());
        }
        names.into_iter().map(|name| Self::read(config, name)).collect()
    }

    pub(super) fn of_job(&self, resources: &Resources) -> Vec<(String, String)> {
        match resources.custom().iter().find(|resource| resource.name == self.resource && resource.amount > 0) {
            // Units without names cannot be told apart, so they give no variables.
            Some(resource) => resource.ids.as_deref().map(|ids| self.with_ids(ids)).unwrap_or_default(),
            None => self.without_units.clone(),
        }
    }

    fn read(config: &Config, resource: Arc<str>) -> Result<Self, BadKnob> {
        let knob = format!("ENVIRONMENT_FOR_Assigned{resource}");
        let variables = parse_variables(&config.get(&knob)?.unwrap_or_default())
            .ok_or_else(|| config.bad(&knob, "expected NAME or NAME=/pattern/replacement/, for each variable"))?;
        let unassigned = config.get(&format!("ENVIRONMENT_VALUE_FOR_UnAssigned{resource}"))?.unwrap_or_default();
        let is_gpus = resource.eq_ignore_ascii_case(GPUS);
        let mut all = Self { resource, variables, without_units: Vec::new() };
        if !all.variables.is_empty() {
            all.without_units = all.with_ids(&[unassigned.into()]);
        }
        if is_gpus && config.optional("AUTO_SET_NVIDIA_VISIBLE_DEVICES")? != Some(false) {
            all.without_units.push(("NVIDIA_VISIBLE_DEVICES".into(), "none".into()));
            let rewrite = Some(IdRewrite { pattern: "^CUDA".into(), replacement: String::new() });
            all.variables.push(AssignedVariable { name: "NVIDIA_VISIBLE_DEVICES".into(), rewrite });
        }
        Ok(all)
    }

    fn with_ids(&self, ids: &[Arc<str>]) -> Vec<(String, String)> {
        let value = |variable: &AssignedVariable| Vec::from_iter(ids.iter().map(|id| variable.show_id(id))).join(",");
        let configured = self.variables.iter().map(|variable| (variable.name.clone(), value(variable)));
        configured.chain([(format!("_CONDOR_Assigned{}", self.resource), ids.join(","))]).collect()
    }
}

impl AssignedVariable {
    fn show_id(&self, id: &str) -> String {
        let takes_numbers = ["CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"].contains(&&*self.name);
        match &self.rewrite {
            Some(IdRewrite { pattern, replacement }) if !pattern.is_empty() => {
                let mut ad = Ad::builder();
                ad.set("Pattern", pattern.as_str()).set("Id", id).set("Replacement", replacement.as_str());
                let ad = ad.set_text("Shown", "replace(Pattern, Id, Replacement)").build();
                EvalContext::new(0).my(&ad).attribute(&"Shown".into()).as_str().unwrap_or(id).into()
            }
            _ if takes_numbers => id.strip_prefix("CUDA").or(id.strip_prefix("OCL")).unwrap_or(id).into(),
            _ => id.into(),
        }
    }
}

fn parse_variables(mut text: &str) -> Option<Vec<AssignedVariable>> {
    let is_separator = |letter: char| letter == ',' || letter.is_whitespace();
    let mut variables = Vec::new();
    loop {
        text = text.trim_start_matches(is_separator);
        if text.is_empty() {
            return Some(variables);
        }
        let name_length = text.find(|letter| letter == '=' || is_separator(letter)).unwrap_or(text.len());
        let (name, after_name) = text.split_at(name_length);
        if name.is_empty() {
            return None;
        }
        let mut variable = AssignedVariable { name: name.into(), rewrite: None };
        text = after_name;
        if let Some(after_equals) = after_name.strip_prefix('=') {
            let (rewrite, rest) = parse_rewrite(after_equals.trim_start())?;
            variable.rewrite = Some(rewrite);
            text = rest;
        }
        variables.push(variable);
    }
}

/// Reads `/pattern/replacement/`, in which any character may stand for the slashes, and returns what follows it too.
fn parse_rewrite(text: &str) -> Option<(IdRewrite, &str)> {
    let mut letters = text.chars();
    let delimiter = letters.next()?;
    let (pattern, rest) = letters.as_str().split_once(delimiter)?;
    let (replacement, rest) = rest.split_once(delimiter)?;
    // The knob names a group with a dollar, and the ClassAd function with a backslash.
    let mut replacement = replacement.to_owned();
    for group in 0..10 {
        replacement = replacement.replace(&format!("${group}"), &format!("\\{group}"));
    }
    Some((IdRewrite { pattern: pattern.into(), replacement }, rest))
}

#[cfg(test)]
mod tests {
    use eyrie_config::ConfigSource;

    use super::*;
    use crate::resources::SlotResource;

    fn variables(config: &str, ids: &[&str]) -> String {
        let config = Config::load(&ConfigSource::text(config), "STARTD", None).unwrap();
        let mut resources = Resources { all: vec![SlotResource { name: "".into(), amount: 1, ids: None }; 3] };
        let units = Some(ids.iter().map(|id| Arc::from(*id)).collect());
        resources.all.extend((!ids.is_empty()).then(|| SlotResource {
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
        assert!(["A=", "A=/x/", "=/x/y/"].iter().all(|text| parse_variables(text).is_none()));
    }
}
