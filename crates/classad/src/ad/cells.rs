//! A row of values, packed: four bytes each, and the text of the short ones in one piece.

use std::sync::Arc;

use super::shared::{Parsed, Shared};
use crate::Value;

/// Scalars up to this length cost less to repeat than to share.
const INLINE: usize = 63;
const LENGTH_BITS: u32 = 6;
const SHARED: u32 = 1 << 31;
const REMOVED: u32 = u32::MAX;
/// Marks a piece of `FREQUENT`, which holds a third of a slot's values.
const IN_FREQUENT: u32 = 1 << 30;
const FREQUENT: &str = "truefalseundefined0.01";

#[derive(Default)]
pub(super) struct Cells {
    /// `REMOVED`, `SHARED` with an index, or the offset and length of a piece of `text`.
    codes: Box<[u32]>,
    text: Box<str>,
    shared: Box<[Arc<Shared>]>,
}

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
        let mut inline = |piece: &str| {
            text.push_str(piece);
            code(text.len() - piece.len(), piece)
        };
        let mut share = |value| {
            shared.push(value);
            SHARED | (shared.len() - 1) as u32
        };
        for source in sources {
            codes.push(match source {
                Source::Removed => REMOVED,
                Source::Cell(Cell::Inline(piece)) | Source::Text(piece) if let Some(code) = frequent(piece) => code,
                Source::Cell(Cell::Inline(piece)) => inline(piece),
                Source::Cell(Cell::Shared(value)) => share(value.clone()),
                Source::Text(piece) if is_inline(piece) => inline(piece),
                Source::Text(piece) => share(Shared::of(piece).map_err(|why| (codes.len(), why))?),
            });
        }
        // Copied, not shrunk in place: the tail that shrinking frees is too small for the allocator to reuse.
        Ok(Self { codes: codes.into(), text: text.as_str().into(), shared: shared.drain(..).collect() })
    }

    /// `None` for an attribute that was removed.
    #[inline]
    pub(super) fn get(&self, index: usize) -> Option<Cell<'_>> {
        let code = self.codes[index];
        if code & SHARED != 0 {
            return self.shared(index).map(Cell::Shared);
        }
        let text = if code & IN_FREQUENT == 0 { &*self.text } else { FREQUENT };
        let start = ((code & !IN_FREQUENT) >> LENGTH_BITS) as usize;
        Some(Cell::Inline(&text[start..start + (code as usize & INLINE)]))
    }

    #[inline]
    pub(super) fn shared(&self, index: usize) -> Option<&Arc<Shared>> {
        self.shared.get((self.codes[index] ^ SHARED) as usize)
    }
}

fn code(start: usize, piece: &str) -> u32 {
    (start << LENGTH_BITS | piece.len()) as u32
}

#[inline]
fn frequent(piece: &str) -> Option<u32> {
    let start = match piece {
        "true" => 0,
        "false" => 4,
        "undefined" => 9,
        "0" | "0.0" => 18,
        "1" => 21,
        _ => return None,
    };
    Some(IN_FREQUENT | code(start, piece))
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
