//! Passing over the ads that cannot meet a constraint, without reading them.
//!
//! Most queries ask for an attribute that equals a string: a machine, a site, a state. A page keeps a short hash of
//! such an attribute for each of its ads, so that only those with the right hash are evaluated.

use std::hash::{BuildHasher, Hasher};
use std::sync::LazyLock;

use eyrie_classad::{Ad, Expr, Name, Value};
use foldhash::quality::RandomState;

use crate::page::AdPage;

/// Further demands would seldom remove enough ads to pay for their marks.
const MAX_NAMES: usize = 4;

/// What a constraint demands of an ad's strings. The default passes every ad.
#[derive(Default)]
pub struct StringPrefilter {
    /// An ad must meet every demand, and meets one by having any of its marks.
    demands: Vec<Vec<(Name, Vec<StringHash>)>>,
}

/// A hash of a string that ignores case, as `==` does.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct StringHash(u16);

impl StringPrefilter {
    /// For a constraint that is evaluated within each ad, with no target.
    pub fn new(constraint: &Expr) -> Self {
        let mut demands = Vec::new();
        let mut room = MAX_NAMES;
        for choices in constraint.demanded_strings() {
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

    /// A bit for each place of the page whose ad may meet the constraint.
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

impl StringHash {
    pub(crate) const NO_STRING: Self = Self(0);
    /// It may evaluate to anything.
    const EXPRESSION: Self = Self(1);

    pub(crate) fn of(ad: &Ad, name: &Name) -> Self {
        match ad.get(name).map(|attribute| Value::literal(attribute.text())) {
            Some(Some(Value::Str(text))) => Self::of_string(&text),
            Some(None) => Self::EXPRESSION,
            Some(Some(_)) | None => Self::NO_STRING,
        }
    }

    fn of_string(text: &str) -> Self {
        static SEED: LazyLock<RandomState> = LazyLock::new(RandomState::default);
        let mut hasher = SEED.build_hasher();
        for piece in text.as_bytes().chunks(64) {
            let folded = &mut [0; 64][..piece.len()];
            folded.copy_from_slice(piece);
            folded.make_ascii_lowercase();
            hasher.write(folded);
        }
        Self((hasher.finish() as u16).max(Self::EXPRESSION.0 + 1))
    }
}
