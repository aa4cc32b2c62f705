//! Finding a schedd: on this host, or through the collector.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::ensure;
use eyrie_classad::Ad;
use eyrie_wire::Address;

use crate::tool::PoolClient;

pub const MOST_NAMED: usize = 10;

#[derive(Clone)]
pub struct ScheddLocation {
    pub name: String,
    pub address: String,
}

/// A schedd leaves its address in one file, and its ad in another.
pub fn local(tool: &PoolClient) -> anyhow::Result<Option<ScheddLocation>> {
    let Some(address) = local_address(tool)? else { return Ok(None) };
    let at_collector = || {
        let place =
            |address: &str| Address::parse(address).ok().map(|own| (own.sockets(), own.sock().map(String::from)));
        Some(advertised(tool).ok()?.into_iter().find(|schedd| place(&schedd.address) == place(&address))?.name)
    };
    Ok(Some(ScheddLocation {
        name: local_name(tool)?.or_else(at_collector).unwrap_or_else(|| address.clone()),
        address,
    }))
}

pub fn local_address(tool: &PoolClient) -> anyhow::Result<Option<String>> {
    Ok(read(tool, "SCHEDD_ADDRESS_FILE")?.and_then(|text| text.lines().next().map(String::from)))
}

pub fn local_name(tool: &PoolClient) -> anyhow::Result<Option<String>> {
    Ok(read(tool, "SCHEDD_DAEMON_AD_FILE")?.and_then(|text| {
        let lines: Vec<_> = text.lines().filter(|line| line.contains('=')).collect();
        Some(Ad::from_lines(&lines, &[]).ok()?.0.string("Name")?.into_owned())
    }))
}

fn read(tool: &PoolClient, knob: &str) -> anyhow::Result<Option<String>> {
    Ok(tool.config.optional::<PathBuf>(knob)?.and_then(|path| std::fs::read_to_string(path).ok()))
}

/// A schedd that flocks here sends only submitter ads.
pub fn advertised(tool: &PoolClient) -> anyhow::Result<Vec<ScheddLocation>> {
    let mut addresses = BTreeMap::new();
    for ad in tool.list("Scheduler,Submitter", &["Name", "MyAddress", "ScheddName", "ScheddIpAddr"])? {
        let text = |name| ad.string(name).map(String::from);
        match (text("ScheddName").zip(text("ScheddIpAddr")), text("Name").zip(text("MyAddress"))) {
            (Some((name, address)), _) => _ = addresses.entry(name).or_insert(address),
            (None, Some((name, address))) => _ = addresses.insert(name, address),
            (None, None) => {}
        }
    }
    Ok(addresses.into_iter().map(|(name, address)| ScheddLocation { name, address }).collect())
}

/// The one of exactly that name, or else those whose name starts with that word. Never empty.
pub fn named(mut schedds: Vec<ScheddLocation>, wanted: &str) -> anyhow::Result<Vec<ScheddLocation>> {
    let known = if schedds.is_empty() { "none".into() } else { listed(schedds.iter().map(|schedd| &*schedd.name)) };
    let is_named = |name: &str| name.eq_ignore_ascii_case(wanted);
    let is_exact = schedds.iter().any(|schedd| is_named(&schedd.name));
    schedds.retain(|ScheddLocation { name, .. }| {
        is_named(if is_exact { name } else { name.split(['.', '@']).next().unwrap_or(name) })
    });
    ensure!(!schedds.is_empty(), "no schedd is named {wanted}; the collector knows of {known}");
    Ok(schedds)
}

pub fn listed<'a>(names: impl ExactSizeIterator<Item = &'a str>) -> String {
    let more = names.len().saturating_sub(MOST_NAMED);
    let first = names.take(MOST_NAMED).collect::<Vec<_>>().join(", ");
    if more == 0 { first } else { format!("{first} and {more} more") }
}
