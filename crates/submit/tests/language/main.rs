//! Descriptions in, jobs out. `tests/pools/test_submit_language.py` compares the ads with HTCondor's own.

mod jobs;
mod properties;
mod refusals;

use std::path::Path;
use std::sync::LazyLock;

use eyrie_classad::Ad;
use eyrie_config::{Config, ConfigSource};
use eyrie_submit::{Submission, SubmitDescription, SubmitSettings};

static SETTINGS: LazyLock<SubmitSettings> = LazyLock::new(|| settings(""));

fn settings(config: &str) -> SubmitSettings {
    SubmitSettings::read(&Config::load(&ConfigSource::text(config), "SUBMIT", None).unwrap()).unwrap()
}

/// Its first line gives the job something to run.
fn describe(text: &str, folder: &Path) -> SubmitDescription {
    SubmitDescription::new("x.sub", &format!("executable = /bin/sh\n{text}"), folder)
}

/// The whole ads of the first hundred jobs, and the warnings.
fn read(description: &SubmitDescription, settings: &SubmitSettings) -> Result<(Vec<Ad>, Vec<String>), String> {
    let mut submission = Submission::new(description, settings).map_err(|error| error.to_string())?;
    let jobs =
        std::iter::from_fn(|| submission.next_job(5).transpose()).take(100).map(|job| job.map(|job| job.whole()));
    let jobs = jobs.collect::<Result<_, _>>().map_err(|error| error.to_string())?;
    Ok((jobs, submission.warnings()))
}

fn jobs(text: &str) -> Result<Vec<Ad>, String> {
    Ok(read(&describe(text, Path::new("/nonexistent")), &SETTINGS)?.0)
}

fn strings(jobs: &[Ad], name: &str) -> Vec<String> {
    jobs.iter().map(|job| job.string(name).unwrap_or_default().into()).collect()
}
