//! A row of values, packed: three bytes each, in one piece with the text of the short ones.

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

impl Cells {
    /// An error gives the index of the text that does not parse, and why.
    pub(super) fn pack<'a>(sources: impl Iterator<Item = Source<'a>>) -> Result<Self, (usize, String)> {
        let count = sources.size_hint().0;
        let mut codes = Vec::with_capacity(count);
        let (mut text, mut shared) = (String::with_capacity(count * 16), Vec::with_capacity(count / 4));
        let mut share = |value| {
            shared.push(value);
            Code::new(SHARED + ((shared.len() - 1) / NUMBERS) as u8, shared.len() - 1)
        };
        let inline = |text: &mut String, piece: &str| {
            text.push_str(piece);
            Code::new(piece.len() as u8, text.len() - piece.len())
        };
        for source in sources {
            let Code(code) = match source {
                Source::Removed => Code::new(REMOVED, 0),
                Source::Cell(Cell::Shared(value)) => share(value.clone()),
                Source::Cell(Cell::Inline(piece)) | Source::Text(piece) if let Some(code) = frequent(piece) => code,
                Source::Cell(Cell::Inline(piece)) if text.len() < NUMBERS => inline(&mut text, piece),
                Source::Text(piece) if text.len() < NUMBERS && is_inline(piece) => inline(&mut text, piece),
                Source::Cell(Cell::Inline(piece)) | Source::Text(piece) => {
                    share(Shared::of(piece).map_err(|why| (codes.len(), why))?)
                }
            };
            codes.push(code);
        }
        codes.reverse();
        let codes = str::from_utf8(codes.as_flattened()).expect("codes are ASCII");
        // Copied, not shrunk in place: the tail that shrinking frees is too small for the allocator to reuse.
        Ok(Self { packed: [&text, codes].concat().into(), shared: shared.drain(..).collect() })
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
    pub(super) fn cell(&self, Code([tag, high, low]): Code) -> Option<Cell<'_>> {
        let number = usize::from(high) << 7 | usize::from(low);
        if tag >= REMOVED {
            return Some(Cell::Shared(&self.shared[usize::from(tag.checked_sub(SHARED)?) * NUMBERS + number]));
        }
        let text = if tag < FREQUENT { &*self.packed } else { FREQUENT_TEXT };
        Some(Cell::Inline(&text[number..number + usize::from(tag % FREQUENT)]))
    }

    /// A byte of each cache line.
    pub(super) fn sample(&self) -> impl Iterator<Item = &u8> {
        self.packed.as_bytes().iter().rev().step_by(64)
    }
}

impl Code {
    fn new(tag: u8, number: usize) -> Self {
        Self([tag, (number >> 7) as u8 & 127, number as u8 & 127])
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
