//! A list of collectors or brokers, in which a number at the end of an entry may be a range.

use std::net::IpAddr;
use std::str::FromStr;

use eyrie_wire::Address;

const MOST: usize = 10_000;

#[derive(Clone)]
pub(crate) struct Places(Vec<Address>);

impl FromStr for Places {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut all = Vec::new();
        for entry in text.split([',', ' ']).filter(|entry| !entry.is_empty()) {
            for one in expand(entry)? {
                all.push(Address::parse_or_port(&one, 9618).map_err(|why| format!("{one} is {why}"))?);
            }
        }
        if (1..=MOST).contains(&all.len()) { Ok(Self(all)) } else { Err(format!("expected 1 to {MOST} addresses")) }
    }
}

impl Places {
    pub(super) fn has_several(&self) -> bool {
        self.0.len() > 1
    }

    pub(crate) fn is_loopback(&self) -> bool {
        self.0.iter().all(|one| {
            one.host() == "localhost" || one.host().parse().is_ok_and(|ip: IpAddr| ip.is_ipv4() && ip.is_loopback())
        })
    }

    /// In a random order, again and again.
    pub(super) fn in_turn(mut self) -> impl Iterator<Item = String> {
        fastrand::shuffle(&mut self.0);
        self.0.into_iter().map(|one| one.to_string()).cycle()
    }
}

/// A host's own name, such as `node1-2`, is no range.
fn expand(entry: &str) -> Result<Vec<String>, String> {
    let range = entry.rsplit_once('-').filter(|(start, _)| start.contains([':', '='])).and_then(|(start, last)| {
        let stem = start.trim_end_matches(|letter: char| letter.is_ascii_digit());
        Some((stem, start[stem.len()..].parse::<usize>().ok()?, last.parse::<usize>().ok()?))
    });
    match range {
        None => Ok(vec![entry.into()]),
        Some((stem, first, last)) if first <= last && last - first < MOST => {
            Ok((first..=last).map(|number| format!("{stem}{number}")).collect())
        }
        Some(_) => Err(format!("the range in {entry} must rise, by less than {MOST}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_and_sockets_may_be_ranges_and_host_names_are_not() {
        let places: Places = "node1-2, cm:9620-9621 cm?sock=c9-10".parse().unwrap();
        let expected = ["<node1-2:9618>", "<cm:9620>", "<cm:9621>", "<cm:9618?sock=c9>", "<cm:9618?sock=c10>"];
        assert_eq!(Vec::from_iter(places.0.iter().map(Address::to_string)), expected);
        assert!(["", "cm:2-1", "cm:1-99999", "cm:65535-65536"].iter().all(|text| text.parse::<Places>().is_err()));
    }
}
