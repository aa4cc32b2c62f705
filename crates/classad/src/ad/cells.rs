//! A row of values, packed: three bytes each, in one piece with the text of the short ones.

use std::hint::black_box;
use std::sync::Arc;

use super::shared::{Parsed, Shared};
use crate::Value;

/// Scalars up to this length cost less to repeat than to share.
const INLINE: usize = 63;
/// What the number in a code can count to. Scalars that would start later in a row are shared instead.
const NUMBERS: usize = 1 << 14;
/// A third of a slot's values are pieces of this.
const FREQUENT_TEXT: &str = "truefalseundefined0.01";

/// Tags. One below them all is the length of a piece of the row's text.
const FREQUENT: u8 = 64;
const REMOVED: u8 = 95;
const SHARED: u8 = 96;

#[derive(Default)]
pub(super) struct Cells {
    /// The short values, and then the codes from the last to the first.
    packed: Box<str>,
    shared: Box<[Arc<Shared>]>,
}

/// A tag and a number, in ASCII so that they may stand in a `str`.
#[derive(Clone, Copy)]
pub(super) struct Code([u8; 3]);

#[derive(Clone, Copy)]
pub(super) enum Cell<'a> {
    Inline(&'a str),
    Shared(&'a Arc<Shared>),
}

/// What a new cell is made from.
#[derive(Clone, Copy)]
pub(super) enum Source<'a> {
    Text(&'a str),
    Cell(Cell<'a>),
    Removed,
}

struct Packer {
    text: String,
    shared: Vec<Arc<Shared>>,
}

impl Cells {
    /// An error gives the index of the text that does not parse, and why.
    pub(super) fn pack<'a>(sources: impl Iterator<Item = Source<'a>>) -> Result<Self, (usize, String)> {
        let count = sources.size_hint().0;
        let text = String::with_capacity(count * 16);
        let shared = Vec::with_capacity(count / 4);
        let mut packer = Packer { text, shared };
        let mut codes = Vec::with_capacity(count);
        for source in sources {
            codes.push(packer.add(source).map_err(|why| (codes.len(), why))?.0);
        }
        codes.reverse();
        Ok(packer.finish(&codes))
    }

    /// A copy of this row of `count` values, with some that were removed filled in. `None` if a text does not parse.
    pub(super) fn filled(&self, count: usize, gaps: &[(usize, Source)]) -> Option<Self> {
        let (text, codes) = self.packed.split_at(self.packed.len() - count * size_of::<Code>());
        let mut packer = Packer { text: String::with_capacity(text.len() + 256), shared: self.shared.to_vec() };
        packer.text.push_str(text);
        let mut codes = codes.as_bytes().as_chunks().0.to_vec();
        for &(index, source) in gaps {
            codes[count - 1 - index] = packer.add(source).ok()?.0;
        }
        Some(packer.finish(&codes))
    }

    /// `None` for an attribute that was removed.
    #[inline(always)]
    pub(super) fn get(&self, index: usize) -> Option<Cell<'_>> {
        self.cell(self.code(index))
    }

    #[inline(always)]
    pub(super) fn code(&self, index: usize) -> Code {
        let codes = self.packed.as_bytes().as_rchunks().1;
        Code(codes[codes.len() - 1 - index])
    }

    #[inline(always)]
    pub(super) fn cell(&self, code: Code) -> Option<Cell<'_>> {
        let (tag, number) = code.parts();
        if tag >= REMOVED {
            return Some(Cell::Shared(&self.shared[usize::from(tag.checked_sub(SHARED)?) * NUMBERS + number]));
        }
        let text = if tag < FREQUENT { &*self.packed } else { FREQUENT_TEXT };
        Some(Cell::Inline(&text[number..number + usize::from(tag % FREQUENT)]))
    }

    /// As [`Cells::get`], for comparing many texts.
    #[inline(always)]
    pub(super) fn texts<'a>(&'a self) -> impl Fn(usize) -> Option<&'a [u8]> {
        let packed = self.packed.as_bytes();
        let shared = &*self.shared;
        let codes: &[[u8; 3]] = packed.as_rchunks().1;
        #[inline(always)]
        move |index| {
            let (tag, number) = Code(codes[codes.len() - 1 - index]).parts();
            if tag >= REMOVED {
                return Some(shared[usize::from(tag.checked_sub(SHARED)?) * NUMBERS + number].text().as_bytes());
            }
            let text = if tag < FREQUENT { packed } else { FREQUENT_TEXT.as_bytes() };
            text.get(number..number + usize::from(tag % FREQUENT))
        }
    }

    /// Draws the codes and the short values into the processor's cache.
    pub(super) fn warm(&self) {
        warm(&self.packed);
    }

    pub(super) fn warm_shared(&self) {
        black_box(self.shared.iter().map(|value| value.text().len()).sum::<usize>());
        self.shared.iter().for_each(|value| warm(value.text()));
    }
}

/// No read here depends on another, so the processor waits for them all at once. More than this would not stay.
#[inline]
fn warm(text: &str) {
    black_box(text.as_bytes().chunks(64).take(256).fold(0, |all, line| all ^ line[0]));
}

impl Packer {
    #[inline(always)]
    fn add(&mut self, source: Source) -> Result<Code, String> {
        let has_room = self.text.len() < NUMBERS;
        Ok(match source {
            Source::Removed => Code::new(REMOVED, 0),
            Source::Cell(Cell::Shared(value)) => self.share(value.clone()),
            Source::Cell(Cell::Inline(piece)) | Source::Text(piece) if let Some(code) = frequent(piece) => code,
            Source::Cell(Cell::Inline(piece)) if has_room => self.inline(piece),
            Source::Text(piece) if has_room && is_inline(piece) => self.inline(piece),
            Source::Cell(Cell::Inline(piece)) | Source::Text(piece) => self.share(Shared::of(piece)?),
        })
    }

    #[inline(always)]
    fn inline(&mut self, piece: &str) -> Code {
        self.text.push_str(piece);
        Code::new(piece.len() as u8, self.text.len() - piece.len())
    }

    fn share(&mut self, value: Arc<Shared>) -> Code {
        let index = self.shared.len();
        self.shared.push(value);
        Code::new(SHARED + (index / NUMBERS) as u8, index)
    }

    fn finish(mut self, codes: &[[u8; 3]]) -> Cells {
        let codes = str::from_utf8(codes.as_flattened()).expect("codes are ASCII");
        // Copied, not shrunk in place: the tail that shrinking frees is too small for the allocator to reuse.
        Cells { packed: [&self.text, codes].concat().into(), shared: self.shared.drain(..).collect() }
    }
}

impl Code {
    fn new(tag: u8, number: usize) -> Self {
        Self([tag, (number >> 7) as u8 & 127, number as u8 & 127])
    }

    #[inline(always)]
    fn parts(self) -> (u8, usize) {
        (self.0[0], usize::from(self.0[1]) << 7 | usize::from(self.0[2]))
    }
}

#[inline]
fn frequent(piece: &str) -> Option<Code> {
    let start = match piece {
        "true" => 0,
        "false" => 4,
        "undefined" => 9,
        "0" | "0.0" => 18,
        "1" => 21,
        _ => return None,
    };
    Some(Code::new(FREQUENT + piece.len() as u8, start))
}

fn is_inline(text: &str) -> bool {
    text.len() <= INLINE && Value::literal(text).is_some()
}

impl<'a> Cell<'a> {
    #[inline]
    pub(super) fn text(self) -> &'a str {
        match self {
            Self::Inline(text) => text,
            Self::Shared(shared) => shared.text(),
        }
    }

    pub(super) fn parsed(self) -> Option<&'a Parsed> {
        match self {
            Self::Inline(_) => None,
            Self::Shared(shared) => shared.parsed(),
        }
    }
}
