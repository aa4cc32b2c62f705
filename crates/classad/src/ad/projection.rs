//! Fetches the attributes of a query's projection from many ads, with one search for all ads that have the same names.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;

use super::name_list::NameList;
use super::{Ad, Attribute};
use crate::Name;

/// The picker forgets its layouts when they take more than this.
const MAX_CACHE_BYTES: usize = 256 << 10;

/// Fetches one list of attributes from ad after ad, and remembers where they were found.
#[derive(Default)]
pub struct AttributePicker {
    names: Vec<Name>,
    /// The layouts seen so far, by the addresses of an ad's two name lists: its base's and its added one.
    layouts: Mutex<HashMap<[usize; 2], ProjectionLayout>>,
}

/// Where each wanted attribute is, in every ad that has one pair of name lists.
struct ProjectionLayout {
    /// The lists are held so that their addresses, which are the key, cannot be reused by other lists.
    _name_lists: [Arc<NameList>; 2],
    locations: Box<[AttributeLocation]>,
}

#[derive(Clone, Copy)]
enum AttributeLocation {
    Base(u16),
    Added(u16),
    Nowhere,
}

impl AttributePicker {
    pub fn new(names: Vec<Name>) -> Self {
        Self { names, layouts: Mutex::default() }
    }

    /// The wanted attributes that `ad` has, in the order and the spelling in which they were asked for.
    pub fn pick<'a>(&'a self, ad: &'a Ad) -> Vec<Attribute<'a>> {
        let ad = &*ad.0;
        let mut layouts = self.layouts.lock();
        if layouts.len() * (size_of::<ProjectionLayout>() + self.names.len() * size_of::<AttributeLocation>())
            > MAX_CACHE_BYTES
        {
            layouts.clear();
        }
        let name_lists = [&ad.base.name_list, &ad.added];
        let layout = layouts.entry(name_lists.map(|name_list| Arc::as_ptr(name_list).addr())).or_insert_with(|| {
            ProjectionLayout {
                _name_lists: name_lists.map(Arc::clone),
                locations: self.names.iter().map(|name| AttributeLocation::of(name, name_lists)).collect(),
            }
        });
        // All the codes are read before any is used, so that the waits for memory overlap.
        let mut codes = Vec::with_capacity(self.names.len());
        for (name, location) in self.names.iter().zip(&layout.locations) {
            let (values, index) = match *location {
                AttributeLocation::Base(position) => ad.locate(position.into()),
                AttributeLocation::Added(index) => (&ad.values, index.into()),
                AttributeLocation::Nowhere => continue,
            };
            codes.push((name, values, values.code(index)));
        }
        let mut picked = Vec::with_capacity(codes.len());
        picked.extend(
            codes.iter().filter_map(|&(name, values, code)| Some(Attribute { name, stored: values.decode(code)? })),
        );
        picked
    }
}

impl AttributeLocation {
    fn of(name: &Name, [base, added]: [&Arc<NameList>; 2]) -> Self {
        let position_in =
            |name_list: &NameList| Some(name_list.find(name.folded_hash(), |other| other == name)?.0 as u16);
        position_in(base).map(Self::Base).or_else(|| position_in(added).map(Self::Added)).unwrap_or(Self::Nowhere)
    }
}
