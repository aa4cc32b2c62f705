//! Finding a schedd: on this host by its address file, or by name through the collector.

use std::collections::BTreeMap;
use std::path::PathBuf;

use eyrie_classad::Ad;
use eyrie_config::BadKnob;
use eyrie_daemon::DialError;
use eyrie_wire::{Address, BadAddress};

use crate::pool::PoolClient;
use crate::schedd::ScheddClient;
use crate::wording::list_of_names;

/// Why no schedd was found.
#[derive(Debug, thiserror::Error)]
pub enum LocateError {
    #[error(transparent)]
    Config(#[from] BadKnob),
    #[error("cannot look for the schedd {wanted}: {cause}")]
    Collector { wanted: String, cause: DialError },
    #[error("no schedd is named {wanted}; the collector knows of {known}")]
    Unknown { wanted: String, known: String },
    #[error("{wanted} could be {candidates}; give the whole name")]
    Ambiguous { wanted: String, candidates: String },
    #[error(
        "no schedd runs on this host (there is no address in {address_file}); start one, or choose one with --name"
    )]
    NoLocalSchedd { address_file: String },
    #[error("the address of the schedd on {name} is {cause}")]
    Address { name: String, cause: BadAddress },
}

/// A schedd's name and address, as it published them.
pub(crate) struct ScheddLocation {
    pub(crate) name: String,
    pub(crate) address: String,
}

impl PoolClient {
    /// Finds the schedd of that name. Without a name it is the one of `SCHEDD_HOST`, or else this host's.
    pub async fn find_schedd(&self, name: Option<&str>) -> Result<ScheddClient, LocateError> {
        let ScheddLocation { name, address } = match name.map(String::from).or(self.config.optional("SCHEDD_HOST")?) {
            Some(wanted) => self.only_schedd_named(wanted).await?,
            None => {
                let Some(address) = self.local_schedd_address()? else {
                    let address_file = self.config.get("SCHEDD_ADDRESS_FILE")?.unwrap_or_default();
                    return Err(LocateError::NoLocalSchedd { address_file });
                };
                ScheddLocation { name: self.local_schedd_name()?.unwrap_or_else(|| "this host".into()), address }
            }
        };
        match Address::parse(&address) {
            Ok(address) => Ok(ScheddClient::new(self.client.clone(), name, address)),
            Err(cause) => Err(LocateError::Address { name, cause }),
        }
    }

    async fn only_schedd_named(&self, wanted: String) -> Result<ScheddLocation, LocateError> {
        let advertised = match self.advertised_schedds().await {
            Ok(advertised) => advertised,
            Err(cause) => return Err(LocateError::Collector { wanted, cause }),
        };
        let mut named = schedds_named(advertised, &wanted)?;
        if named.len() > 1 {
            let candidates = list_of_names(named.iter().map(|schedd| &*schedd.name));
            return Err(LocateError::Ambiguous { wanted, candidates });
        }
        Ok(named.remove(0))
    }

    /// This host's schedd under the name that the negotiator knows it by, if that can be learnt.
    pub(crate) async fn local_schedd(&self) -> Result<Option<ScheddLocation>, BadKnob> {
        let Some(address) = self.local_schedd_address()? else { return Ok(None) };
        let name = match self.local_schedd_name()? {
            Some(name) => name,
            None => self.name_advertised_at(&address).await.unwrap_or_else(|| address.clone()),
        };
        Ok(Some(ScheddLocation { name, address }))
    }

    async fn name_advertised_at(&self, address: &str) -> Option<String> {
        let endpoint = |text: &str| {
            let address = Address::parse(text).ok()?;
            Some((address.sockets(), address.sock().map(String::from)))
        };
        let advertised = self.advertised_schedds().await.ok()?;
        Some(advertised.into_iter().find(|schedd| endpoint(&schedd.address) == endpoint(address))?.name)
    }

    /// Every schedd that the collector knows of, in the order of their names.
    pub(crate) async fn advertised_schedds(&self) -> Result<Vec<ScheddLocation>, DialError> {
        let mut addresses = BTreeMap::new();
        // A schedd that flocks here sends only submitter ads. If there is an ad of the schedd itself, that one counts.
        for ad in self.list("Scheduler,Submitter", &["Name", "MyAddress", "ScheddName", "ScheddIpAddr"]).await? {
            let text = |name| ad.string(name).map(String::from);
            if let Some((name, address)) = text("ScheddName").zip(text("ScheddIpAddr")) {
                addresses.entry(name).or_insert(address);
            } else if let Some((name, address)) = text("Name").zip(text("MyAddress")) {
                addresses.insert(name, address);
            }
        }
        Ok(addresses.into_iter().map(|(name, address)| ScheddLocation { name, address }).collect())
    }

    fn local_schedd_address(&self) -> Result<Option<String>, BadKnob> {
        Ok(self.read_file_named_by("SCHEDD_ADDRESS_FILE")?.and_then(|text| text.lines().next().map(String::from)))
    }

    fn local_schedd_name(&self) -> Result<Option<String>, BadKnob> {
        Ok(self.read_file_named_by("SCHEDD_DAEMON_AD_FILE")?.and_then(|text| {
            let lines: Vec<_> = text.lines().filter(|line| line.contains('=')).collect();
            let (ad, _) = Ad::from_lines(&lines, &[]).ok()?;
            Some(ad.string("Name")?.into_owned())
        }))
    }

    /// A file that cannot be read counts as absent, as it is while no schedd runs.
    fn read_file_named_by(&self, knob: &str) -> Result<Option<String>, BadKnob> {
        Ok(self.config.optional::<PathBuf>(knob)?.and_then(|path| std::fs::read_to_string(path).ok()))
    }
}

/// Keeps the schedd of exactly that name, or else those whose name starts with that word. It keeps at least one.
pub(crate) fn schedds_named(
    mut schedds: Vec<ScheddLocation>,
    wanted: &str,
) -> Result<Vec<ScheddLocation>, LocateError> {
    let known = if schedds.is_empty() { "none".into() } else { list_of_names(schedds.iter().map(|one| &*one.name)) };
    let is_wanted = |name: &str| name.eq_ignore_ascii_case(wanted);
    if schedds.iter().any(|schedd| is_wanted(&schedd.name)) {
        schedds.retain(|schedd| is_wanted(&schedd.name));
    } else {
        schedds.retain(|schedd| schedd.name.split(['.', '@']).next().is_some_and(is_wanted));
    }
    if schedds.is_empty() {
        return Err(LocateError::Unknown { wanted: wanted.into(), known });
    }
    Ok(schedds)
}
