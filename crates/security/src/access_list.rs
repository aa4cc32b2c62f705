//! One `ALLOW_*` or `DENY_*` list: entries of the form `user/host`, either half of which may hold wildcards.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use crate::host_names::addresses_of;

pub(crate) struct AccessList {
    /// The knob that the list came from, for refusals to name.
    pub(crate) knob: String,
    entries: Vec<AccessEntry>,
}

struct AccessEntry {
    /// A pattern in lower case, as a host's name is.
    user: String,
    host: HostPattern,
}

#[derive(Clone)]
enum HostPattern {
    Any,
    Network(IpNet),
    Name(String),
}

/// Whether a list names a peer.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ListMatch {
    Listed,
    Unlisted,
    /// The list names the user on some named hosts, so only the peer's host names can tell.
    NeedsHostNames,
}

/// Whether a list is an `ALLOW_*` or a `DENY_*` list.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum AccessListKind {
    Allow,
    Deny,
}

/// Why an entry was left out of its list.
#[derive(Debug, thiserror::Error)]
pub(crate) enum AccessEntryError {
    #[error("{0} is a netgroup, which Eyrie cannot check; list its members instead")]
    Netgroup(String),
    #[error("{0} has a second * that is not at the end of the name")]
    SecondWildcard(String),
}

impl AccessList {
    /// The empty list of a knob that has no value.
    pub(crate) fn unset(knob: String) -> Self {
        Self { knob, entries: Vec::new() }
    }

    /// Gives the list, and what is wrong with each entry that was left out. With `pool_alias`, `condor@` and
    /// `condor_pool@` stand for each other, because HTCondor 23.9 renamed the pool password's identity.
    pub(crate) fn parse(
        knob: &str,
        words: &[String],
        kind: AccessListKind,
        pool_alias: bool,
    ) -> (Self, Vec<AccessEntryError>) {
        let mut entries = Vec::new();
        let mut problems = Vec::new();
        for word in words {
            let lower = word.to_ascii_lowercase();
            let (user, host) = split_user_and_host(&lower);
            if word.starts_with('+') {
                problems.push(AccessEntryError::Netgroup(word.clone()));
                continue;
            }
            // HTCondor never matches such an entry, so the entry must not start to admit anyone here.
            if kind == AccessListKind::Allow
                && !(is_stock_pattern(user) && (is_stock_pattern(host) || parse_network(host).is_some()))
            {
                problems.push(AccessEntryError::SecondWildcard(word.clone()));
                continue;
            }
            let alias = match (user.strip_prefix("condor@"), user.strip_prefix("condor_pool@")) {
                (Some(domain), _) if pool_alias => Some(format!("condor_pool@{domain}")),
                (_, Some(domain)) if pool_alias => Some(format!("condor@{domain}")),
                _ => None,
            };
            for host in host_patterns(host) {
                let users = alias.iter().map(String::as_str).chain([user]);
                entries.extend(users.map(|user| AccessEntry { user: user.into(), host: host.clone() }));
            }
        }
        (Self { knob: knob.into(), entries }, problems)
    }

    /// Whether the list names the user on some host. `None` asks about any user.
    pub(crate) fn may_list(&self, user: Option<&str>) -> bool {
        self.entries
            .iter()
            .any(|entry| user.is_none_or(|user| matches_wildcard(&entry.user, &user.to_ascii_lowercase())))
    }

    /// Whether the list names the user on every host. `None` asks about every user.
    pub(crate) fn lists_everywhere(&self, user: Option<&str>) -> bool {
        self.users_from_anywhere().any(|pattern| matches_wildcard(pattern, &user.unwrap_or("*@*").to_ascii_lowercase()))
    }

    /// The user patterns of the entries that match every host.
    pub(crate) fn users_from_anywhere(&self) -> impl Iterator<Item = &str> {
        let is_anywhere = |host: &HostPattern| match host {
            HostPattern::Network(network) => network.prefix_len() == 0,
            other => matches!(other, HostPattern::Any),
        };
        self.entries.iter().filter(move |entry| is_anywhere(&entry.host)).map(|entry| entry.user.as_str())
    }

    /// As [`AccessList::check`], for a peer whose host cannot be known. The answer is [`ListMatch::NeedsHostNames`] if
    /// the host would decide.
    pub(crate) fn check_without_host(&self, user: &str) -> ListMatch {
        if self.lists_everywhere(Some(user)) {
            ListMatch::Listed
        } else if self.may_list(Some(user)) {
            ListMatch::NeedsHostNames
        } else {
            ListMatch::Unlisted
        }
    }

    /// Looks for a peer in the list. `user` and `names` must be in lower case, and `names` is `None` until the peer's
    /// host has been looked up.
    pub(crate) fn check(&self, user: &str, ip: IpAddr, names: Option<&[String]>) -> ListMatch {
        let mut verdict = ListMatch::Unlisted;
        for entry in self.entries.iter().filter(|entry| matches_wildcard(&entry.user, user)) {
            match (&entry.host, names) {
                (HostPattern::Any, _) => return ListMatch::Listed,
                (HostPattern::Network(network), _) if network.contains(&ip) => return ListMatch::Listed,
                (HostPattern::Name(name), Some(names)) if names.iter().any(|own| matches_wildcard(name, own)) => {
                    return ListMatch::Listed;
                }
                (HostPattern::Name(_), None) => verdict = ListMatch::NeedsHostNames,
                _ => {}
            }
        }
        verdict
    }
}

/// The user and the host of an entry.
fn split_user_and_host(entry: &str) -> (&str, &str) {
    match entry.split_once('/') {
        Some(_) if parse_network(entry).is_some() => ("*", entry),
        Some(parts) => parts,
        None if entry.contains('@') => (entry, "*"),
        None => ("*", entry),
    }
}

/// The patterns for the host half of an entry. A plain name also stands for its addresses, so that it works without
/// reverse DNS.
fn host_patterns(text: &str) -> Vec<HostPattern> {
    if text == "*" {
        return vec![HostPattern::Any];
    }
    if let Some(network) = parse_network(text) {
        return vec![HostPattern::Network(network)];
    }
    let addresses = if text.contains('*') { Vec::new() } else { addresses_of(text) };
    addresses
        .into_iter()
        .map(|address| HostPattern::Network(address.into()))
        .chain([HostPattern::Name(text.into())])
        .collect()
}

/// Reads an address, `address/bits`, `address/mask`, or the first parts of an address followed by `*`.
pub(crate) fn parse_network(text: &str) -> Option<IpNet> {
    let text = text.replace(['[', ']'], "");
    if let Some((address, mask)) = text.split_once('/') {
        let address = address.parse().ok()?;
        return match mask.parse() {
            Ok(bits) => IpNet::new(address, bits).ok(),
            Err(_) => IpNet::with_netmask(address, mask.parse().ok()?).ok(),
        };
    }
    if let Some((start, rest)) = text.split_once(".*").filter(|_| !text.contains(':')) {
        let parts = start.split('.').count();
        let whole = format!("{start}{}", ".0".repeat(4_usize.checked_sub(parts)?)).parse::<Ipv4Addr>().ok()?;
        return IpNet::new(whole.into(), 8 * parts as u8).ok().filter(|_| rest.replace(".*", "").is_empty());
    }
    if let Some(start) = text.strip_suffix(":*") {
        let whole = format!("{start}::").parse::<Ipv6Addr>().ok()?;
        return IpNet::new(whole.into(), 16 * start.split(':').count() as u8).ok();
    }
    text.parse::<IpAddr>().ok().map(|address| address.to_canonical().into())
}

/// Whether HTCondor can match the pattern: it knows one `*`, and a second only at the end.
fn is_stock_pattern(pattern: &str) -> bool {
    pattern.strip_suffix('*').unwrap_or(pattern).matches('*').count() <= 1
}

/// Whether the text fits the pattern, in which each `*` stands for any run of characters.
pub(crate) fn matches_wildcard(pattern: &str, text: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = text.strip_prefix(start).and_then(|text| text.strip_suffix(end));
    let after = |text: &str, piece: &str| text.find(piece).map(|at| at + piece.len());
    inner.is_some_and(|inner| {
        middle.split('*').try_fold(0, |at, piece| Some(at + after(&inner[at..], piece)?)).is_some()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lists(entry: &str, user: &str, ip: &str, name: &str) -> bool {
        let (list, _) = AccessList::parse("ALLOW_READ", &[entry.into()], AccessListKind::Allow, true);
        list.check(user, ip.parse().unwrap(), Some(&[name.into()])) == ListMatch::Listed
    }

    #[test]
    fn each_form_of_entry_matches_its_own_and_no_other() {
        for entry in [
            "10.1.*",
            "10.1.*.*",
            "10.1.2.3",
            "10.1.0.0/16",
            "10.1.0.0/255.255.0.0",
            "*/10.1.2.0/30",
            "*.SITE.example",
            "al*@*/node*",
            "*/*site*",
        ] {
            assert!(lists(entry, "alice@x", "10.1.2.3", "node.site.example"), "{entry}");
            assert!(!lists(entry, "alice@x", "10.10.2.3", "evil.example"), "{entry}");
        }
        for entry in ["fd00::/16", "[fd00::1]", "fd00:*", "alice@x/fd00::1"] {
            assert!(lists(entry, "alice@x", "fd00::1", "") && !lists(entry, "alice@x", "fd01::1", ""), "{entry}");
        }
        assert!(lists("*@x", "alice@x", "::1", "") && !lists("*@x", "alice@x.y", "::1", ""));
        assert!(lists("condor_pool@*", "condor@password", "::1", ""));
        assert!(!lists("a*a", "u@x", "::1", "a"));
    }

    #[test]
    fn an_entry_that_stock_never_matches_admits_nobody_and_is_reported() {
        let (list, problems) =
            AccessList::parse("ALLOW_READ", &["*@*.example".into(), "+staff".into()], AccessListKind::Allow, true);
        assert!(list.entries.is_empty() && problems.len() == 2);
    }
}
