//! Ads as bytes that keep their sharing: each base, list of names and long value is written once.
//!
//! docs/restart.md describes the encoding. It is stored on disk, so any change to it needs a new version there.

#[cfg(test)]
mod tests;

use std::io::{self, BufRead, BufReader, Read, Write};
use std::marker::PhantomData;
use std::sync::Arc;

use foldhash::HashMap;

use super::interned_value::InternedValue;
use super::lines::assemble;
use super::name_list::NameList;
use super::packed_values::{PackedValues, StoredValue, ValueToPack};
use super::{Ad, BaseTable, MAX_ATTRIBUTES, Secrets, is_private};
use crate::Name;

const BUFFER_BYTES: usize = 256 << 10;

/// The low two bits of a value's code say what kind it is. The other bits are the length of its text, or for `KNOWN`
/// its number. This kind has no value.
const REMOVED: u64 = 0;
/// A text that is written in full and not numbered.
const PLAIN: u64 = 1;
/// A text that is written in full and takes the next number.
const FIRST: u64 = 2;
/// A text that was written before.
const KNOWN: u64 = 3;

/// Writes ads, and the numbers and strings around them. Its methods do not fail: the first error is kept for
/// [`ArchiveWriter::finish`].
pub struct ArchiveWriter<'a> {
    sink: &'a mut dyn Write,
    outcome: io::Result<()>,
    buffer: Vec<u8>,
    /// The texts of the row that is being written.
    texts: Vec<u8>,
    bases: WrittenObjects<'a, BaseTable>,
    name_lists: WrittenObjects<'a, NameList>,
    interned: WrittenObjects<'a, InternedValue>,
}

/// The number of each object written so far, by its address. The borrow keeps an address from being reused.
struct WrittenObjects<'a, T>(HashMap<*const T, u64>, PhantomData<&'a T>);

/// Reads what an [`ArchiveWriter`] wrote, with the same calls in the same order.
///
/// It allocates only for what it has read, whatever the lengths claim. Its errors never quote the input.
pub struct ArchiveReader<'a> {
    source: BufReader<&'a mut dyn Read>,
    bases: Vec<Arc<BaseTable>>,
    name_lists: Vec<Arc<NameList>>,
    interned: Vec<Arc<InternedValue>>,
    /// The codes of the row that was read last.
    codes: Vec<u64>,
    texts: Vec<u8>,
}

impl<'a> ArchiveWriter<'a> {
    pub fn new(sink: &'a mut dyn Write) -> Self {
        Self {
            sink,
            outcome: Ok(()),
            buffer: Vec::with_capacity(2 * BUFFER_BYTES),
            texts: Vec::new(),
            bases: WrittenObjects::new(),
            name_lists: WrittenObjects::new(),
            interned: WrittenObjects::new(),
        }
    }

    /// Writes an unsigned integer, seven bits to a byte.
    #[inline]
    pub fn number(&mut self, mut number: u64) -> &mut Self {
        while number >= 0x80 {
            self.buffer.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.buffer.push(number as u8);
        self
    }

    pub fn int(&mut self, int: i64) -> &mut Self {
        self.number(int.cast_unsigned())
    }

    pub fn flag(&mut self, flag: bool) -> &mut Self {
        self.number(flag.into())
    }

    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.number(bytes.len() as u64).buffer.extend_from_slice(bytes);
        self.flush_at(BUFFER_BYTES)
    }

    pub fn text(&mut self, text: &str) -> &mut Self {
        self.bytes(text.as_bytes())
    }

    pub fn ad(&mut self, ad: &'a Ad) -> &mut Self {
        let ad = &*ad.0;
        let known = self.bases.number_or_register(&ad.base);
        self.number(known.map_or(0, |number| number + 1));
        if known.is_none() {
            self.name_list(&ad.base.name_list).row(&ad.base.values, ad.base.name_list.names().len());
        }
        self.number((ad.own_count() - ad.added.names().len()) as u64);
        let mut next = 0;
        for (word, override_bits) in ad.overridden.iter().enumerate() {
            let mut bits = override_bits.bits;
            while bits != 0 {
                let position = word as u64 * 32 + u64::from(bits.trailing_zeros());
                self.number(position - next);
                bits &= bits - 1;
                next = position + 1;
            }
        }
        self.name_list(&ad.added).row(&ad.values, ad.own_count())
    }

    pub fn secrets(&mut self, secrets: &Secrets) -> &mut Self {
        self.number(secrets.expose_all().count() as u64);
        for (name, text) in secrets.expose_all() {
            self.text(name.as_str()).text(&text);
        }
        self
    }

    /// Writes what is still buffered, and reports the first error.
    pub fn finish(mut self) -> io::Result<()> {
        self.flush_at(0);
        self.outcome
    }

    fn name_list(&mut self, name_list: &'a Arc<NameList>) -> &mut Self {
        if let Some(number) = self.name_lists.number_or_register(name_list) {
            return self.number(number + 1);
        }
        self.number(0).number(name_list.names().len() as u64);
        for name in name_list.names() {
            self.text(name.as_str());
        }
        self
    }

    fn row(&mut self, values: &'a PackedValues, count: usize) -> &mut Self {
        for index in 0..count {
            let (text, tag) = match values.get(index) {
                None => ("", REMOVED),
                Some(StoredValue::Inline(text)) => (text, PLAIN),
                // Not numbering what only one row holds keeps the table small.
                Some(StoredValue::Interned(value)) if Arc::strong_count(value) == 1 => (value.text(), PLAIN),
                Some(StoredValue::Interned(value)) => match self.interned.number_or_register(value) {
                    None => (value.text(), FIRST),
                    Some(number) => {
                        self.number(number << 2 | KNOWN);
                        continue;
                    }
                },
            };
            self.number((text.len() as u64) << 2 | tag).texts.extend_from_slice(text.as_bytes());
        }
        self.buffer.append(&mut self.texts);
        self.flush_at(BUFFER_BYTES)
    }

    /// Hands the buffer to the sink if it holds at least `least` bytes.
    fn flush_at(&mut self, least: usize) -> &mut Self {
        if self.buffer.len() >= least {
            if self.outcome.is_ok() {
                self.outcome = self.sink.write_all(&self.buffer);
            }
            self.buffer.clear();
        }
        self
    }
}

impl<'a, T> WrittenObjects<'a, T> {
    fn new() -> Self {
        Self(HashMap::default(), PhantomData)
    }

    /// The object's number, if it has been written before. Otherwise it takes the next number, and the result is
    /// `None`.
    fn number_or_register(&mut self, object: &'a Arc<T>) -> Option<u64> {
        let next = self.0.len() as u64;
        let number = *self.0.entry(Arc::as_ptr(object)).or_insert(next);
        if number == next { None } else { Some(number) }
    }
}

impl<'a> ArchiveReader<'a> {
    pub fn new(source: &'a mut dyn Read) -> Self {
        Self {
            source: BufReader::with_capacity(BUFFER_BYTES, source),
            bases: Vec::new(),
            name_lists: Vec::new(),
            interned: Vec::new(),
            codes: Vec::new(),
            texts: Vec::new(),
        }
    }

    /// The error for input that holds `what`, which no writer makes.
    pub fn damaged(what: &str) -> io::Error {
        io::Error::new(io::ErrorKind::InvalidData, format!("it holds {what}"))
    }

    #[inline]
    pub fn number(&mut self) -> io::Result<u64> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let mut byte = [0];
            self.source.read_exact(&mut byte)?;
            number |= u64::from(byte[0] & 0x7f) << shift;
            if byte[0] < 0x80 {
                return Ok(number);
            }
        }
        Err(Self::damaged("a number of over 64 bits"))
    }

    pub fn int(&mut self) -> io::Result<i64> {
        self.number().map(u64::cast_signed)
    }

    pub fn flag(&mut self) -> io::Result<bool> {
        Ok(self.number_up_to(1)? == 1)
    }

    /// Reads a number, and refuses one that is greater than `most`.
    pub fn number_up_to(&mut self, most: usize) -> io::Result<usize> {
        let number = usize::try_from(self.number()?).ok().filter(|number| *number <= most);
        number.ok_or_else(|| Self::damaged("a number that is out of range"))
    }

    pub fn bytes(&mut self) -> io::Result<&[u8]> {
        let length = self.number()?;
        self.fill(length)?;
        Ok(&self.texts)
    }

    pub fn text(&mut self) -> io::Result<&str> {
        utf8(self.bytes()?)
    }

    pub fn ad(&mut self) -> io::Result<Ad> {
        let base = match self.number_up_to(self.bases.len())? {
            0 => self.base()?,
            number => self.bases[number - 1].clone(),
        };
        let size = base.name_list.names().len();
        let mut positions = Vec::with_capacity(256);
        for _ in 0..self.number_up_to(size)? {
            positions.push(positions.last().map_or(0, |last| last + 1) + self.number_up_to(size)?);
        }
        let added = self.name_list()?;
        let names = added.names();
        let is_in_base = |name: &Name| base.name_list.find(name.folded_hash(), |other| other == name).is_some();
        if positions.last().is_some_and(|last| *last >= size) || names.iter().any(is_in_base) {
            return Err(Self::damaged("an ad that does not fit its base"));
        }
        let sources = self.row(names.len() + positions.len())?;
        let additions = names.iter().map(Name::as_str).zip(sources.iter().copied()).collect();
        let overrides: Vec<_> = positions.into_iter().zip(sources[names.len()..].iter().copied()).collect();
        assemble(base, &overrides, additions).map_err(|_| bad_value())
    }

    pub fn secrets(&mut self) -> io::Result<Secrets> {
        let mut lines = Vec::new();
        for _ in 0..self.number_up_to(MAX_ATTRIBUTES)? {
            lines.push((self.text()?.to_owned(), self.text()?.to_owned()));
        }
        Secrets::checked(lines.iter().map(|(name, text)| (&**name, &**text)).collect()).map_err(|_| bad_value())
    }

    /// Checks that nothing follows.
    pub fn finish(mut self) -> io::Result<()> {
        if self.source.fill_buf()?.is_empty() { Ok(()) } else { Err(Self::damaged("bytes after its end")) }
    }

    fn base(&mut self) -> io::Result<Arc<BaseTable>> {
        let name_list = self.name_list()?;
        let values = PackedValues::pack(self.row(name_list.names().len())?.into_iter()).map_err(|_| bad_value())?;
        let base = Arc::new(BaseTable { name_list, values });
        self.bases.push(base.clone());
        Ok(base)
    }

    fn name_list(&mut self) -> io::Result<Arc<NameList>> {
        if let Some(number) = self.number_up_to(self.name_lists.len())?.checked_sub(1) {
            return Ok(self.name_lists[number].clone());
        }
        let mut names = Vec::new();
        for _ in 0..self.number_up_to(MAX_ATTRIBUTES)? {
            names.push(self.text()?.to_owned());
        }
        let name_list =
            NameList::of(names.iter().map(String::as_str)).filter(|_| !names.iter().any(|name| is_private(name)));
        let name_list = name_list.ok_or_else(|| Self::damaged("an ad with a repeated or private name"))?;
        self.name_lists.push(name_list.clone());
        Ok(name_list)
    }

    fn row(&mut self, count: usize) -> io::Result<Vec<ValueToPack<'_>>> {
        let mut length = 0_u64;
        let mut next = self.interned.len();
        self.codes.clear();
        for _ in 0..count {
            let code = self.number()?;
            length = length.saturating_add(text_length(code));
            self.codes.push(code);
        }
        self.fill(length)?;
        let texts = utf8(&self.texts)?;
        let pieces = self.codes.iter().scan(0, |start, &code| {
            let range = *start..*start + text_length(code) as usize;
            *start = range.end;
            Some((code, range))
        });
        let text = |range| texts.get(range).ok_or_else(bad_value);
        for (_, range) in pieces.clone().filter(|(code, _)| code & 3 == FIRST) {
            self.interned.push(InternedValue::of(text(range)?).map_err(|_| bad_value())?);
        }
        let interned =
            |number: usize| self.interned.get(number).map(|value| ValueToPack::Stored(StoredValue::Interned(value)));
        let mut sources = Vec::with_capacity(count);
        for (code, range) in pieces {
            sources.push(match code & 3 {
                REMOVED => ValueToPack::Removed,
                PLAIN => ValueToPack::Text(text(range)?),
                FIRST => {
                    next += 1;
                    interned(next - 1).ok_or_else(bad_value)?
                }
                _ => interned((code >> 2) as usize).ok_or_else(bad_value)?,
            });
        }
        Ok(sources)
    }

    /// Reads `length` bytes into `texts`.
    fn fill(&mut self, mut length: u64) -> io::Result<()> {
        self.texts.clear();
        while length > 0 {
            let ready = self.source.fill_buf()?;
            let taken = length.min(ready.len() as u64) as usize;
            if taken == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            self.texts.extend_from_slice(&ready[..taken]);
            self.source.consume(taken);
            length -= taken as u64;
        }
        Ok(())
    }
}

fn text_length(code: u64) -> u64 {
    if matches!(code & 3, PLAIN | FIRST) { code >> 2 } else { 0 }
}

fn utf8(bytes: &[u8]) -> io::Result<&str> {
    str::from_utf8(bytes).map_err(|_| ArchiveReader::damaged("text that is not UTF-8"))
}

fn bad_value() -> io::Error {
    ArchiveReader::damaged("a value that does not parse")
}
