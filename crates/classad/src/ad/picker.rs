//! Fetching the same attributes from many ads, with one search for all the ads that have the same names.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;

use super::shape::Shape;
use super::{Ad, Attribute};
use crate::Name;

/// Bounds what a picker remembers, in bytes.
const MEMORY: usize = 256 << 10;

#[derive(Default)]
pub struct AttributePicker {
    names: Vec<Name>,
    /// By the addresses of a base's shape and of the added one.
    layouts: Mutex<HashMap<[usize; 2], Layout>>,
}

struct Layout {
    /// Held so that their addresses cannot pass to other shapes.
    _shapes: [Arc<Shape>; 2],
    places: Box<[Place]>,
}

#[derive(Clone, Copy)]
enum Place {
    Base(u16),
    Added(u16),
    Nowhere,
}

impl AttributePicker {
    pub fn new(names: Vec<Name>) -> Self {
        Self { names, layouts: Mutex::default() }
    }

    /// What [`Ad::get_as`] gives for each name.
    pub fn pick<'a>(&'a self, ad: &'a Ad) -> Vec<Attribute<'a>> {
        let ad = &*ad.0;
        let mut layouts = self.layouts.lock();
        if layouts.len() * (size_of::<Layout>() + self.names.len() * size_of::<Place>()) > MEMORY {
            layouts.clear();
        }
        let shapes = [&ad.base.shape, &ad.added];
        let layout = layouts.entry(shapes.map(|shape| Arc::as_ptr(shape).addr())).or_insert_with(|| Layout {
            _shapes: shapes.map(Arc::clone),
            places: self.names.iter().map(|name| Place::of(name, shapes)).collect(),
        });
        // All the codes are read before any is used, so that the waits for memory overlap.
        let mut codes = Vec::with_capacity(self.names.len());
        for (name, place) in self.names.iter().zip(&layout.places) {
            let (cells, index) = match *place {
                Place::Base(position) => ad.locate(position.into()),
                Place::Added(index) => (&ad.cells, index.into()),
                Place::Nowhere => continue,
            };
            codes.push((name, cells, cells.code(index)));
        }
        let mut picked = Vec::with_capacity(codes.len());
        picked
            .extend(codes.iter().filter_map(|&(name, cells, code)| Some(Attribute { name, cell: cells.cell(code)? })));
        picked
    }
}

impl Place {
    fn of(name: &Name, [base, added]: [&Arc<Shape>; 2]) -> Self {
        let within = |shape: &Shape| Some(shape.find(name.folded_hash(), |other| other == name)?.0 as u16);
        within(base).map(Self::Base).or_else(|| within(added).map(Self::Added)).unwrap_or(Self::Nowhere)
    }
}
