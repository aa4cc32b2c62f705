//! Choosing the attributes that a query asked for.

use eyrie_classad::{Ad, Attribute, AttributePicker, Name, Secrets};
use eyrie_host::hash::HashSet;

/// The names in a query's `Projection`. With none, it keeps everything.
#[derive(Default)]
pub struct Projection {
    picker: AttributePicker,
    named: HashSet<Name>,
}

impl Projection {
    pub fn parse(list: &str) -> Self {
        let mut named = HashSet::default();
        let names = list.split([',', ' ', '\t', '\r', '\n']).filter(|name| !name.is_empty()).map(Name::new);
        let names = names.filter(|name| named.insert(name.clone())).take(eyrie_classad::MAX_ATTRIBUTES).collect();
        Self { picker: AttributePicker::new(names), named }
    }

    pub fn keeps_everything(&self) -> bool {
        self.named.is_empty()
    }

    /// The named attributes, and all that their expressions refer to, so that the reader can evaluate them.
    /// Each is spelt as it was asked for, as in HTCondor.
    pub fn of<'a>(&'a self, ad: &'a Ad) -> Vec<Attribute<'a>> {
        if self.keeps_everything() {
            return ad.iter().collect();
        }
        let mut chosen = self.picker.pick(ad);
        let mut referred = HashSet::with_hasher(self.named.hasher().clone());
        let mut next = 0;
        while let Some(attribute) = chosen.get(next) {
            for name in attribute.own_references() {
                if !self.named.contains(name) && referred.insert(name) {
                    chosen.extend(ad.get_spelt_as(name));
                }
            }
            next += 1;
        }
        chosen
    }

    /// The private attributes that are named.
    pub fn of_secrets(&self, secrets: &Secrets) -> Secrets {
        secrets.filtered(|name| self.keeps_everything() || self.named.contains(name))
    }
}
