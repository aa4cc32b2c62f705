//! Skipping the ads that cannot meet a constraint, without reading them.
//!
//! Most queries ask for an attribute that equals a string: a machine, a site, a state. A page keeps a short hash of
//! such an attribute for each of its ads, so that only those with the right hash are evaluated.

use eyrie_classad::{Expr, Name};

use crate::page::AdPage;
use crate::string_hash::StringHash;

/// The most attributes that are tested. More would seldom skip enough ads to pay for their hashes.
const MAX_NAMES: usize = 4;

/// What a constraint demands of an ad's strings. The default passes every ad.
#[derive(Default)]
pub struct StringPrefilter {
    /// An ad must meet every demand. It meets one if any of that demand's attributes has one of the listed hashes.
    demands: Vec<Vec<(Name, Vec<StringHash>)>>,
}

impl StringPrefilter {
    /// The prefilter of a constraint that is evaluated within each ad, with no target.
    pub fn new(constraint: &Expr) -> Self {
        let mut demands = Vec::new();
        let mut room = MAX_NAMES;
        for choices in constraint.required_strings() {
            let mut demand: Vec<(Name, Vec<StringHash>)> = Vec::new();
            for (name, text) in choices {
                match demand.iter_mut().find(|(known, _)| known == name) {
                    Some((_, hashes)) => hashes.push(StringHash::of_string(text)),
                    None => demand.push((name.clone(), vec![StringHash::EXPRESSION, StringHash::of_string(text)])),
                }
                if demand.len() > room {
                    break;
                }
            }
            if demand.len() <= room {
                room -= demand.len();
                demands.push(demand);
            }
        }
        Self { demands }
    }

    /// A bit for each position of the page whose ad may meet the constraint.
    pub(crate) fn pass(&self, page: &AdPage) -> u64 {
        let having = |(name, wanted): &(Name, Vec<StringHash>)| {
            let hashes = page.hashes(name);
            let positions = |wanted: &StringHash| {
                (0..).zip(&hashes).fold(0, |bits, (at, hash)| bits | u64::from(hash == wanted) << at)
            };
            // This test is much the quicker, and most pages fail it.
            let is_there = |wanted: &&StringHash| hashes.iter().fold(false, |found, hash| found | (hash == *wanted));
            wanted.iter().filter(is_there).map(positions).fold(0, |all, some| all | some)
        };
        let meeting = |demand: &Vec<_>| demand.iter().map(having).fold(0, |all, some| all | some);
        self.demands.iter().fold(u64::MAX, |left, demand| if left == 0 { 0 } else { left & meeting(demand) })
    }
}
