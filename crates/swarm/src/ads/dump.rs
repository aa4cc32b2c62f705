//! Reading samples from the output of `condor_status -long`.

use std::collections::BTreeMap;
use std::io::{self, BufRead, Read};

use eyrie_classad::{Ad, AdError, MAX_ATTRIBUTES, split_line};

use super::hash::digest;
use super::template::SampleAd;

/// A larger pool is represented by this many of its machines, picked by a hash of their names.
const MAX_MACHINES: usize = 1000;
const MAX_LINE_BYTES: u64 = 1 << 20;

/// Why a dump cannot be used. It never quotes a value, since a dump may hold claim ids.
#[derive(Debug, thiserror::Error)]
pub enum BadDump {
    #[error(transparent)]
    Unreadable(#[from] io::Error),
    #[error("line {0} is not of the form `Name = value`; give the output of `condor_status -long`")]
    NotAnAttribute(usize),
    #[error("line {0} has a NUL byte; if the file is UTF-16, save it as UTF-8")]
    NotText(usize),
    #[error("line {0} is over 1 MiB long; remove it")]
    TooLong(usize),
    #[error("in the ad that starts on line {line}, {why}; mend or remove it")]
    BadAd { line: usize, why: AdError },
    #[error("it has no ad with MyType = \"Machine\"; give the output of `condor_status -long`")]
    NoSlots,
}

/// One slot of each machine: a claimed one if there is any, since that has the most attributes.
pub(super) fn samples(mut dump: impl BufRead) -> Result<Vec<SampleAd>, BadDump> {
    let mut machines = BTreeMap::new();
    let mut lines = Vec::new();
    let mut bytes = Vec::new();
    for number in 1.. {
        bytes.clear();
        let length = dump.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes)?;
        let text = String::from_utf8_lossy(&bytes);
        match text.trim_start_matches('\u{feff}').trim() {
            _ if bytes.contains(&0) => return Err(BadDump::NotText(number)),
            _ if length as u64 == MAX_LINE_BYTES => return Err(BadDump::TooLong(number)),
            "" => {
                keep(&lines, &mut machines).map_err(|why| BadDump::BadAd { line: number - lines.len(), why })?;
                lines.clear();
            }
            line if split_line(line).is_none() => return Err(BadDump::NotAnAttribute(number)),
            _ if lines.len() == MAX_ATTRIBUTES => {
                let why = AdError::TooManyAttributes(lines.len() + 1);
                return Err(BadDump::BadAd { line: number - lines.len(), why });
            }
            line => lines.push(line.to_owned()),
        }
        if length == 0 {
            break;
        }
    }
    let sample =
        |ad: Ad| ad.iter().map(|attribute| (attribute.name().as_str().into(), attribute.text().into())).collect();
    if machines.is_empty() { Err(BadDump::NoSlots) } else { Ok(machines.into_values().map(sample).collect()) }
}

fn keep(lines: &[String], machines: &mut BTreeMap<u64, Ad>) -> Result<(), AdError> {
    let (ad, _) = Ad::from_lines(lines, &[])?;
    if ad.string("MyType").is_some_and(|kind| kind.eq_ignore_ascii_case("Machine")) {
        let machine = digest(&ad.string("Machine").or_else(|| ad.string("Name")).unwrap_or_default());
        if !machines.contains_key(&machine) || ad.string("State").as_deref() == Some("Claimed") {
            machines.insert(machine, ad);
        }
        if machines.len() > MAX_MACHINES {
            machines.pop_last();
        }
    }
    Ok(())
}
