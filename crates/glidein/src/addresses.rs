//! A list of collectors or brokers, in which a number at the end of an entry may be a range.

use std::net::IpAddr;
use std::str::FromStr;

use eyrie_wire::{Address, BadAddress};

const MAX_ADDRESSES: usize = 10_000;
const COLLECTOR_PORT: u16 = 9618;

/// One or more addresses, such as `cm:9618,cm2:9620-9639` or `cm:9618?sock=collector1-40`.
#[derive(Clone)]
pub struct AddressList(Vec<Address>);

#[derive(Debug, thiserror::Error)]
pub enum BadAddressList {
    #[error("{text} is {cause}")]
    Address { text: String, cause: BadAddress },
    #[error("expected 1 to {MAX_ADDRESSES} addresses")]
    Count,
    #[error("the range in {0} must rise, by less than {MAX_ADDRESSES}")]
    Range(String),
}

impl FromStr for AddressList {
    type Err = BadAddressList;

    fn from_str(text: &str) -> Result<Self, BadAddressList> {
        let mut all = Vec::new();
        for entry in text.split([',', ' ']).filter(|entry| !entry.is_empty()) {
            for one in expand(entry)? {
                all.push(
                    Address::parse_or_port(&one, COLLECTOR_PORT)
                        .map_err(|cause| BadAddressList::Address { text: one.clone(), cause })?,
                );
            }
        }
        if (1..=MAX_ADDRESSES).contains(&all.len()) { Ok(Self(all)) } else { Err(BadAddressList::Count) }
    }
}

impl AddressList {
    pub(crate) fn has_several(&self) -> bool {
        self.0.len() > 1
    }

    pub fn is_loopback(&self) -> bool {
        self.0.iter().all(|one| {
            one.host() == "localhost" || one.host().parse().is_ok_and(|ip: IpAddr| ip.is_ipv4() && ip.is_loopback())
        })
    }

    /// Gives the addresses in a random order, again and again.
    pub(crate) fn rotation(mut self) -> impl Iterator<Item = String> {
        fastrand::shuffle(&mut self.0);
        self.0.into_iter().map(|one| one.to_string()).cycle()
    }
}

/// Spells out an entry's range. A host's own name, such as `node1-2`, is no range.
fn expand(entry: &str) -> Result<Vec<String>, BadAddressList> {
    let range = entry.rsplit_once('-').filter(|(start, _)| start.contains([':', '='])).and_then(|(start, last)| {
        let stem = start.trim_end_matches(|letter: char| letter.is_ascii_digit());
        Some((stem, start[stem.len()..].parse::<usize>().ok()?, last.parse::<usize>().ok()?))
    });
    match range {
        None => Ok(vec![entry.into()]),
        Some((stem, first, last)) if first <= last && last - first < MAX_ADDRESSES => {
            Ok((first..=last).map(|number| format!("{stem}{number}")).collect())
        }
        Some(_) => Err(BadAddressList::Range(entry.into())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_and_sockets_may_be_ranges_and_host_names_are_not() {
        let addresses: AddressList = "node1-2, cm:9620-9621 cm?sock=c9-10".parse().unwrap();
        let expected = ["<node1-2:9618>", "<cm:9620>", "<cm:9621>", "<cm:9618?sock=c9>", "<cm:9618?sock=c10>"];
        assert_eq!(Vec::from_iter(addresses.0.iter().map(Address::to_string)), expected);
        assert!(["", "cm:2-1", "cm:1-99999", "cm:65535-65536"].iter().all(|text| text.parse::<AddressList>().is_err()));
    }
}
