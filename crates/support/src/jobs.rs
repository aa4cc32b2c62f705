//! The features of a job that Eyrie's schedd or its workers lack.

use std::fmt;
use std::sync::LazyLock;

use eyrie_classad::{Ad, Name, Value};
use eyrie_job::Universe;

use crate::functions::lacking_function;
use crate::table::{ATTRIBUTES, NameReader, SupportStatus, TableRow};

/// Something that a job asks for, by an attribute.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JobFeature {
    /// Such as "OAuth tokens".
    pub name: &'static str,
    pub attribute: &'static str,
    /// The submit command that sets the attribute, if there is one.
    pub command: Option<&'static str>,
}

/// Why Eyrie's schedd turns a job away.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("Eyrie's schedd does not support {0}; leave it out, or submit to an HTCondor schedd")]
pub struct UnsupportedJob(pub JobFeature);

/// An attribute that is refused or reported. Every job is checked against all of them, so the names are interned once.
struct AttributeLimitation {
    attribute: Name,
    feature: JobFeature,
    row: &'static TableRow,
}

static LIMITATIONS: LazyLock<Vec<AttributeLimitation>> = LazyLock::new(|| {
    let mut limitations = Vec::new();
    for row in ATTRIBUTES.rows().iter().filter(|row| row.status >= SupportStatus::Reported) {
        for &form in &row.forms {
            let (attribute, command) = match form.split_once(':') {
                Some((attribute, command)) => (attribute, Some(command)),
                None => (form, None),
            };
            let feature = JobFeature { name: row.reason.unwrap_or(attribute), attribute, command };
            limitations.push(AttributeLimitation { attribute: Name::new(attribute), feature, row });
        }
    }
    limitations
});

/// Fails for a job that Eyrie's schedd cannot serve. Which grid resources it has is for the schedd to say.
pub fn check_job(job: &Ad) -> Result<(), UnsupportedJob> {
    let universe = universe(job);
    if !matches!(universe, Some(Universe::Vanilla | Universe::Scheduler | Universe::Grid)) {
        return Err(UnsupportedJob(universe_feature(universe)));
    }
    // HTCondor's shadow signs these with the user's keys.
    for attribute in ["TransferInput", "TransferOutputRemaps", "OutputDestination"] {
        if job.string(attribute).is_some_and(|files| files.contains("s3://") || files.contains("gs://")) {
            return Err(UnsupportedJob(JobFeature { name: "s3:// and gs:// URLs", attribute, command: None }));
        }
    }
    match asked_for(job, SupportStatus::Refused, NameReader::Schedd).next() {
        Some(feature) => Err(UnsupportedJob(feature)),
        None => Ok(()),
    }
}

/// Fails if Eyrie's schedd could not serve a job whose attribute `name` were set to `text`.
pub fn check_attribute(name: &str, text: &str) -> Result<(), UnsupportedJob> {
    let mut refused = limitations(SupportStatus::Refused, NameReader::Schedd);
    match refused.find(|limitation| limitation.feature.attribute.eq_ignore_ascii_case(name)) {
        Some(limitation) if limitation.is_asked_for_by(text) => Err(UnsupportedJob(limitation.feature)),
        _ => Ok(()),
    }
}

/// A warning about all that the job asks for and can run without, but does not get from Eyrie.
pub fn ignored_features(job: &Ad) -> Option<String> {
    let mut warnings = Vec::new();
    for (reader, place) in [(NameReader::Schedd, "in Eyrie's schedd"), (NameReader::Starter, "on Eyrie's workers")] {
        let features = asked_for(job, SupportStatus::Reported, reader);
        let mut names = Vec::from_iter(features.map(|feature| feature.command.unwrap_or(feature.attribute)));
        names.extend(reported_by_ending(job, reader));
        warnings.extend(names.into_iter().map(|name| format!("`{name}` has no effect {place}")));
    }
    warnings.extend(lacking_functions(job));
    (!warnings.is_empty()).then(|| warnings.join("; "))
}

/// What keeps the job from every slot of Eyrie's.
pub fn lacked_by_workers(job: &Ad) -> Vec<JobFeature> {
    let universe = universe(job);
    let other_universe = (universe != Some(Universe::Vanilla)).then(|| universe_feature(universe));
    other_universe.into_iter().chain(asked_for(job, SupportStatus::Refused, NameReader::Starter)).collect()
}

/// A slot's `EyrieSupportsJob`, which is false for a job that needs what Eyrie's workers lack.
pub fn slot_requirement() -> String {
    let mut clauses = vec![format!("TARGET.JobUniverse =?= {}", Universe::Vanilla.number())];
    for limitation in limitations(SupportStatus::Refused, NameReader::Starter) {
        let attribute = limitation.feature.attribute;
        clauses.push(if limitation.row.is_boolean {
            // `==` lets a number stand for a boolean, as HTCondor's starter does.
            format!("(TARGET.{attribute} == true) =!= true")
        } else {
            format!("(TARGET.{attribute} ?: \"\") =?= \"\"")
        });
    }
    clauses.join(" && ")
}

fn limitations(status: SupportStatus, reader: NameReader) -> impl Iterator<Item = &'static AttributeLimitation> {
    LIMITATIONS
        .iter()
        .filter(move |limitation| limitation.row.status == status && limitation.row.readers.contains(&reader))
}

fn asked_for(job: &Ad, status: SupportStatus, reader: NameReader) -> impl Iterator<Item = JobFeature> {
    let is_asked_for = |limitation: &&AttributeLimitation| {
        job.get(&limitation.attribute).is_some_and(|attribute| limitation.is_asked_for_by(attribute.text()))
    };
    limitations(status, reader).filter(is_asked_for).map(|limitation| limitation.feature)
}

/// A warning for each expression of matching that calls a function which only HTCondor's negotiator or startd has.
fn lacking_functions(job: &Ad) -> impl Iterator<Item = String> {
    ["Requirements", "Rank"].into_iter().filter_map(|name| {
        let text = job.attribute(name)?.text();
        let function =
            lacking_function(text, NameReader::Negotiator).or_else(|| lacking_function(text, NameReader::Startd))?;
        Some(format!("{name} calls `{function}`, which gives `error` in Eyrie"))
    })
}

/// The job's attributes that fall under a name such as `*_PluginData`.
fn reported_by_ending(job: &Ad, reader: NameReader) -> Vec<&str> {
    let mut names = Vec::new();
    for limitation in limitations(SupportStatus::Reported, reader) {
        let Some(ending) = limitation.feature.attribute.strip_prefix('*') else { continue };
        for attribute in job.iter() {
            let name = attribute.name().as_str();
            let end = name.get(name.len().saturating_sub(ending.len())..);
            if end.is_some_and(|end| end.eq_ignore_ascii_case(ending)) && limitation.is_asked_for_by(attribute.text()) {
                names.push(name);
            }
        }
    }
    names
}

impl AttributeLimitation {
    /// An expression always counts, since its value may change.
    fn is_asked_for_by(&self, text: &str) -> bool {
        match Value::literal(text) {
            Some(Value::Undefined | Value::Bool(false)) => false,
            Some(Value::Int(0)) => !self.row.is_boolean && !self.row.harmless.contains(&"0"),
            Some(Value::Str(text)) => !text.is_empty(),
            _ => true,
        }
    }
}

/// Only a plain number counts, since an expression could later give another universe than the one that was checked.
fn universe(job: &Ad) -> Option<Universe> {
    Universe::from_number(job.attribute("JobUniverse")?.text().parse().ok()?)
}

fn universe_feature(universe: Option<Universe>) -> JobFeature {
    let name = match universe {
        Some(Universe::Scheduler) => "the scheduler universe",
        Some(Universe::Grid) => "the grid universe",
        Some(Universe::Java) => "the java universe",
        Some(Universe::Parallel) => "the parallel universe",
        Some(Universe::Local) => "the local universe",
        Some(Universe::Vm) => "the vm universe",
        Some(Universe::Vanilla) | None => "the job's universe",
    };
    JobFeature { name, attribute: "JobUniverse", command: Some("universe") }
}

impl fmt::Display for JobFeature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (`{}`)", self.name, self.command.unwrap_or(self.attribute))
    }
}
