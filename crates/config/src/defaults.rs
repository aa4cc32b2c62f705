//! The built-in defaults, from `data/defaults.txt`.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::LazyLock;

pub(crate) struct KnobDefault {
    pub(crate) name: &'static str,
    pub(crate) raw: String,
}

/// `key` is the name in upper case.
pub(crate) fn find(key: &str) -> Option<&'static KnobDefault> {
    KNOBS.get(key)
}

pub(crate) fn starting_with(start: &str) -> impl Iterator<Item = (&'static String, &'static KnobDefault)> {
    let from = (Bound::Included(start), Bound::Unbounded);
    KNOBS.range::<str, _>(from).take_while(move |(key, _)| key.starts_with(start))
}

static KNOBS: LazyLock<BTreeMap<String, KnobDefault>> = LazyLock::new(|| {
    let mut lines = include_str!("../data/defaults.txt").lines().peekable();
    let mut knobs = BTreeMap::new();
    while let Some(line) = lines.find(|line| !line.is_empty() && !line.starts_with('#')) {
        let (name, first) = line.split_once(" = ").expect("each default is written as `NAME = value`");
        let mut raw = first.to_owned();
        while let Some(more) = lines.next_if(|line| line.starts_with('|')) {
            raw.extend(["\n", &more[1..]]);
        }
        knobs.insert(name.to_ascii_uppercase(), KnobDefault { name, raw });
    }
    knobs
});
