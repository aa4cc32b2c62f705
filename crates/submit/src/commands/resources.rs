//! `request_*`, and what a job asks of its GPUs.

use eyrie_classad::{AdBuilder, Expr};
use eyrie_config::Severity;
use eyrie_job::attr;

use crate::draft::JobDraft;
use crate::line::{KIB, MIB, SubmitLine, is_attribute, strip_prefix_any_case};
use crate::{SubmitError, SubmitSettings};

/// A command, its attribute, and the unit of that if it is a size.
const STANDARD: [(&str, &str, Option<u64>); 4] = [
    ("request_cpus", attr::REQUEST_CPUS, None),
    ("request_memory", attr::REQUEST_MEMORY, Some(MIB)),
    ("request_disk", attr::REQUEST_DISK, Some(KIB)),
    ("request_gpus", attr::REQUEST_GPUS, None),
];

/// These misspelt requests get a warning. As custom resources they would leave the job idle for ever.
const MISSPELT_REQUESTS: [&str; 4] = ["cpu", "gpu", "gpu_memory", "gpus_memory"];

/// A command, its attribute, and the property of a GPU that it bounds.
const GPU_BOUNDS: [(&str, &str, &str, &str); 4] = [
    ("gpus_minimum_capability", "GPUsMinCapability", "Capability", ">="),
    ("gpus_maximum_capability", "GPUsMaxCapability", "Capability", "<="),
    ("gpus_minimum_memory", "GPUsMinMemory", "GlobalMemoryMb", ">="),
    ("gpus_minimum_runtime", "GPUsMinRuntime", "MaxSupportedVersion", ">="),
];

pub(super) fn is_custom(name: &str) -> bool {
    let Some(resource) = strip_prefix_any_case(name, "request_") else { return false };
    let is_standard = STANDARD.iter().any(|(command, ..)| command.eq_ignore_ascii_case(name));
    let is_misspelt = MISSPELT_REQUESTS.iter().any(|misspelt| misspelt.eq_ignore_ascii_case(resource));
    is_resource(resource) && is_attribute(name) && !is_standard && !is_misspelt
}

pub(super) fn is_resource(name: &str) -> bool {
    name.len() >= 2 && !name.starts_with('_')
}

pub(super) fn defaults(ad: &mut AdBuilder, settings: &SubmitSettings) -> Result<(), SubmitError> {
    for (_, attribute, unit) in STANDARD {
        if let Some((_, value)) = settings.requests.iter().find(|(name, _)| *name == attribute) {
            let knob = format!("JOB_DEFAULT_{}", attribute.to_ascii_uppercase());
            set_amount(ad, attribute, &SubmitLine::of_knob(&knob, value), unit)?;
        }
    }
    Ok(())
}

pub(super) fn read(draft: &mut JobDraft, custom: &[String]) -> Result<(), SubmitError> {
    let mut wants_gpus = draft.settings.requests.iter().any(|(name, _)| *name == attr::REQUEST_GPUS);
    for (command, attribute, unit) in STANDARD {
        let Some(line) = draft.find(&[command, attribute])? else { continue };
        if let Some(unit) = unit
            && let Some(severity) = draft.settings.missing_units
            && line.value.parse::<f64>().is_ok()
        {
            let advice = format!("this is in {}; add a unit such as MB or GB", if unit == KIB { "KiB" } else { "MiB" });
            if severity == Severity::Error {
                return Err(line.error(advice));
            }
            draft.notes.warn(&line.origin, format_args!("{command}: {advice}"));
        }
        set_amount(&mut draft.ad, attribute, &line, unit)?;
        wants_gpus |= command == "request_gpus";
    }
    for name in custom {
        if let Some(line) = draft.named(name)? {
            draft.ad.set_expr(&format!("Request{}", &name["request_".len()..]), &line.expr()?);
        }
    }
    if wants_gpus {
        return gpu_properties(draft);
    }
    for command in GPU_BOUNDS.map(|(command, ..)| command).into_iter().chain(["require_gpus"]) {
        if let Some(line) = draft.find(&[command])? {
            draft.notes.warn(&line.origin, format_args!("{command} has no effect without request_gpus"));
        }
    }
    Ok(())
}

fn set_amount(ad: &mut AdBuilder, attribute: &str, line: &SubmitLine, unit: Option<u64>) -> Result<(), SubmitError> {
    match unit.and_then(|unit| line.size(unit)) {
        Some(size) => ad.set(attribute, size),
        None if line.value.eq_ignore_ascii_case("undefined") => ad.remove(attribute),
        None if unit.is_none() => ad.set_expr(attribute, &line.expr()?),
        None => {
            let expr = line.expr().map_err(|_| line.error("expected a size such as 2 GB, or a ClassAd expression"))?;
            ad.set_expr(attribute, &expr)
        }
    };
    Ok(())
}

fn gpu_properties(draft: &mut JobDraft) -> Result<(), SubmitError> {
    let own = draft.find(&["require_gpus", attr::REQUIRE_GPUS])?.map(|line| line.expr()).transpose()?;
    let mut clauses = Vec::new();
    for (command, attribute, property, comparison) in GPU_BOUNDS {
        let Some(line) = draft.find(&[command, attribute])? else { continue };
        match runtime_version(&line.value).filter(|_| attribute == "GPUsMinRuntime") {
            Some(version) => {
                draft.ad.set(attribute, version);
            }
            None => set_amount(&mut draft.ad, attribute, &line, (attribute == "GPUsMinMemory").then_some(MIB))?,
        }
        let mut is_tested = false;
        if let Some(own) = &own {
            own.references(&mut |_, name| is_tested |= name.is(property));
        }
        if !is_tested {
            clauses.push(format!("{property} {comparison} {attribute}"));
        }
    }
    if let Some(own) = own {
        clauses
            .insert(0, if clauses.is_empty() { own.to_string() } else { super::policy::operand(&own, &["||", "?"]) });
    }
    if !clauses.is_empty() {
        let all = Expr::parse(&clauses.join(" && ")).map_err(|why| draft.error(format_args!("require_gpus: {why}")))?;
        draft.ad.set_expr(attr::REQUIRE_GPUS, &all);
    }
    Ok(())
}

/// CUDA writes 12.1 as 12010.
fn runtime_version(text: &str) -> Option<i64> {
    let (major, minor) = text.split_once('.').unwrap_or((text, "0"));
    let major = i64::from(major.parse::<u32>().ok()?);
    let minor = i64::from(minor.parse::<u8>().ok()?);
    Some(if major > 1000 { major } else { 1000 * major + 10 * minor })
}
