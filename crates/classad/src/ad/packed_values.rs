//! A row of attribute values, packed to take little memory.
//!
//! Each value has a three-byte code. The code of a short scalar points into the row's own text, which lies in the same
//! allocation as the codes. The code of an expression or a long string points to an [`InternedValue`].

use std::hint::black_box;
use std::sync::Arc;

use super::interned_value::{InternedValue, ParsedExpr, ValueSyntaxError};
use crate::Value;

/// Scalars up to this length cost less to repeat than to share.
const MAX_INLINE_BYTES: usize = 63;
/// How far the number in a code can count. Scalars that would start later in a row's text are interned instead.
const CODE_RANGE: usize = 1 << 14;
/// The commonest values, run together. A third of a slot's values are substrings of this, and take no room in the row.
const FREQUENT_TEXT: &str = "truefalseundefined0.01";

/// The first tag for a substring of [`FREQUENT_TEXT`]; its length is added to the tag. A lower tag is the length of a
/// substring of the row's own text.
const FREQUENT: u8 = 64;
/// The tag of an attribute that has no value in this row.
const REMOVED: u8 = 95;
/// The first tag for an interned value. Each further tag adds [`CODE_RANGE`] to the value's index.
const INTERNED: u8 = 96;

/// The values of a base table, or those that one ad stores itself.
#[derive(Default)]
pub(super) struct PackedValues {
    /// The short values, and then the codes from the last to the first.
    packed: Box<str>,
    interned: Box<[Arc<InternedValue>]>,
}

/// Says where a value is: a tag, and a 14-bit offset or index. The bytes are ASCII, so that they may stand in a `str`.
#[derive(Clone, Copy)]
pub(super) struct ValueCode([u8; 3]);

/// One value of a row.
#[derive(Clone, Copy)]
pub(super) enum StoredValue<'a> {
    Inline(&'a str),
    Interned(&'a Arc<InternedValue>),
}

/// A value on its way into a new row.
#[derive(Clone, Copy)]
pub(super) enum ValueToPack<'a> {
    /// Wire text whose syntax has not been checked yet.
    Text(&'a str),
    /// A value from another row, which needs no check.
    Stored(StoredValue<'a>),
    Removed,
}

impl ValueToPack<'_> {
    #[inline(always)]
    pub(super) fn is_removed(&self) -> bool {
        matches!(self, Self::Removed)
    }
}

/// A row that is being built.
struct ValuePacker {
    text: String,
    interned: Vec<Arc<InternedValue>>,
}

impl PackedValues {
    /// Packs values into a new row. An error gives the index of the text that does not parse, and why.
    pub(super) fn pack<'a>(sources: impl Iterator<Item = ValueToPack<'a>>) -> Result<Self, (usize, ValueSyntaxError)> {
        let count = sources.size_hint().0;
        let text = String::with_capacity(count * 16);
        let interned = Vec::with_capacity(count / 4);
        let mut packer = ValuePacker { text, interned };
        let mut codes = Vec::with_capacity(count);
        for source in sources {
            codes.push(packer.add(source).map_err(|why| (codes.len(), why))?.0);
        }
        codes.reverse();
        Ok(packer.finish(&codes))
    }

    /// Copies this row of `count` values, and fills in some that were removed. Returns `None` if a text does not parse.
    pub(super) fn with_filled(&self, count: usize, gaps: &[(usize, ValueToPack)]) -> Option<Self> {
        let (text, codes) = self.packed.split_at(self.packed.len() - count * size_of::<ValueCode>());
        let mut packer =
            ValuePacker { text: String::with_capacity(text.len() + 256), interned: self.interned.to_vec() };
        packer.text.push_str(text);
        let mut codes = codes.as_bytes().as_chunks().0.to_vec();
        for &(index, source) in gaps {
            codes[count - 1 - index] = packer.add(source).ok()?.0;
        }
        Some(packer.finish(&codes))
    }

    /// The value at `index`, or `None` for an attribute that was removed.
    #[inline(always)]
    pub(super) fn get(&self, index: usize) -> Option<StoredValue<'_>> {
        self.decode(self.code(index))
    }

    #[inline(always)]
    pub(super) fn code(&self, index: usize) -> ValueCode {
        let codes = self.packed.as_bytes().as_rchunks().1;
        ValueCode(codes[codes.len() - 1 - index])
    }

    #[inline(always)]
    pub(super) fn decode(&self, code: ValueCode) -> Option<StoredValue<'_>> {
        let (tag, number) = code.parts();
        if tag >= REMOVED {
            return Some(StoredValue::Interned(
                &self.interned[usize::from(tag.checked_sub(INTERNED)?) * CODE_RANGE + number],
            ));
        }
        let text = if tag < FREQUENT { &*self.packed } else { FREQUENT_TEXT };
        Some(StoredValue::Inline(&text[number..number + usize::from(tag % FREQUENT)]))
    }

    /// Returns a function from an index to the value's bytes. It is quicker than [`PackedValues::get`] for comparing
    /// many texts.
    #[inline(always)]
    pub(super) fn texts<'a>(&'a self) -> impl Fn(usize) -> Option<&'a [u8]> {
        let packed = self.packed.as_bytes();
        let interned = &*self.interned;
        let codes: &[[u8; 3]] = packed.as_rchunks().1;
        #[inline(always)]
        move |index| {
            let (tag, number) = ValueCode(codes[codes.len() - 1 - index]).parts();
            if tag >= REMOVED {
                return Some(interned[usize::from(tag.checked_sub(INTERNED)?) * CODE_RANGE + number].text().as_bytes());
            }
            let text = if tag < FREQUENT { packed } else { FREQUENT_TEXT.as_bytes() };
            text.get(number..number + usize::from(tag % FREQUENT))
        }
    }

    /// Prefetches the codes and the short values into the processor's cache.
    pub(super) fn prefetch(&self) {
        prefetch(&self.packed);
    }

    pub(super) fn prefetch_interned(&self) {
        black_box(self.interned.iter().map(|value| value.text().len()).sum::<usize>());
        for value in &self.interned {
            prefetch(value.text());
        }
    }
}

/// Reads one byte of each cache line. No read depends on another, so the processor waits for them all at once. It stops
/// after 16 KiB, because more would not stay in the cache.
#[inline]
fn prefetch(text: &str) {
    black_box(text.as_bytes().chunks(64).take(256).fold(0, |all, line| all ^ line[0]));
}

impl ValuePacker {
    #[inline(always)]
    fn add(&mut self, source: ValueToPack) -> Result<ValueCode, ValueSyntaxError> {
        let has_room = self.text.len() < CODE_RANGE;
        Ok(match source {
            ValueToPack::Removed => ValueCode::new(REMOVED, 0),
            ValueToPack::Stored(StoredValue::Interned(value)) => self.add_interned(value.clone()),
            ValueToPack::Stored(StoredValue::Inline(piece)) | ValueToPack::Text(piece)
                if let Some(code) = frequent_code(piece) =>
            {
                code
            }
            ValueToPack::Stored(StoredValue::Inline(piece)) if has_room => self.add_inline(piece),
            ValueToPack::Text(piece) if has_room && is_inline(piece) => self.add_inline(piece),
            ValueToPack::Stored(StoredValue::Inline(piece)) | ValueToPack::Text(piece) => {
                self.add_interned(InternedValue::of(piece)?)
            }
        })
    }

    #[inline(always)]
    fn add_inline(&mut self, piece: &str) -> ValueCode {
        self.text.push_str(piece);
        ValueCode::new(piece.len() as u8, self.text.len() - piece.len())
    }

    fn add_interned(&mut self, value: Arc<InternedValue>) -> ValueCode {
        let index = self.interned.len();
        self.interned.push(value);
        ValueCode::new(INTERNED + (index / CODE_RANGE) as u8, index)
    }

    fn finish(mut self, codes: &[[u8; 3]]) -> PackedValues {
        let codes = str::from_utf8(codes.as_flattened()).expect("codes are ASCII");
        // Copied, not shrunk in place: the tail that shrinking frees is too small for the allocator to reuse.
        PackedValues { packed: [&self.text, codes].concat().into(), interned: self.interned.drain(..).collect() }
    }
}

impl ValueCode {
    fn new(tag: u8, number: usize) -> Self {
        Self([tag, (number >> 7) as u8 & 127, number as u8 & 127])
    }

    #[inline(always)]
    fn parts(self) -> (u8, usize) {
        (self.0[0], usize::from(self.0[1]) << 7 | usize::from(self.0[2]))
    }
}

/// The code of a value that is part of [`FREQUENT_TEXT`].
#[inline]
fn frequent_code(piece: &str) -> Option<ValueCode> {
    let start = match piece {
        "true" => 0,
        "false" => 4,
        "undefined" => 9,
        "0" | "0.0" => 18,
        "1" => 21,
        _ => return None,
    };
    Some(ValueCode::new(FREQUENT + piece.len() as u8, start))
}

fn is_inline(text: &str) -> bool {
    text.len() <= MAX_INLINE_BYTES && Value::literal(text).is_some()
}

impl<'a> StoredValue<'a> {
    #[inline]
    pub(super) fn text(self) -> &'a str {
        match self {
            Self::Inline(text) => text,
            Self::Interned(interned) => interned.text(),
        }
    }

    pub(super) fn parsed(self) -> Option<&'a ParsedExpr> {
        match self {
            Self::Inline(_) => None,
            Self::Interned(interned) => interned.parsed(),
        }
    }
}
