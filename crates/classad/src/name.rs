//! Attribute names, which are interned so that most comparisons are of two pointers.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use crate::intern::{self, Interner};

/// An attribute name. It keeps its spelling, and compares and hashes without regard to case.
#[derive(Clone)]
pub struct Name(Arc<InternedName>);

const EQUALS: &str = " = ";

/// The one copy of a name in one spelling.
struct InternedName {
    /// The name and `EQUALS`, as a line of an ad starts.
    line_start: Box<str>,
    folded_hash: u64,
}

static NAMES: Interner<InternedName> = Interner::new();

impl Name {
    pub fn new(text: &str) -> Self {
        let hash = intern::hash(text.as_bytes());
        let known = NAMES.find(hash, |known| known.text() == text);
        Self(known.unwrap_or_else(|| {
            NAMES.add(hash, InternedName { line_start: [text, EQUALS].concat().into(), folded_hash: folded_hash(text) })
        }))
    }

    pub fn as_str(&self) -> &str {
        self.0.text()
    }

    /// The name and ` = `, as a line of an ad starts.
    #[inline(always)]
    pub fn line_start(&self) -> &str {
        &self.0.line_start
    }

    /// The value's text, if `line` gives this name and is spelt and spaced as stock HTCondor writes it.
    #[inline(always)]
    pub(crate) fn value_in_line<'a>(&self, line: &'a [u8]) -> Option<&'a [u8]> {
        line.strip_prefix(self.0.line_start.as_bytes())
    }

    /// Whether this is `text`, in any case.
    pub fn is(&self, text: &str) -> bool {
        self.0.text().eq_ignore_ascii_case(text)
    }

    pub(crate) fn folded_hash(&self) -> u64 {
        self.0.folded_hash
    }
}

/// The hash that every spelling of `text` shares.
pub(crate) fn folded_hash(text: &str) -> u64 {
    match [0; 64].get_mut(..text.len()) {
        Some(folded) => {
            folded.copy_from_slice(text.as_bytes());
            folded.make_ascii_lowercase();
            intern::hash(folded)
        }
        None => intern::hash(text.to_ascii_lowercase().as_bytes()),
    }
}

impl InternedName {
    #[inline]
    fn text(&self) -> &str {
        &self.line_start[..self.line_start.len() - EQUALS.len()]
    }
}

impl Drop for InternedName {
    fn drop(&mut self) {
        NAMES.forget(intern::hash(self.text().as_bytes()), self);
    }
}

impl PartialEq for Name {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || (self.folded_hash() == other.folded_hash() && self.is(other.as_str()))
    }
}

impl Eq for Name {}

impl Hash for Name {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.folded_hash());
    }
}

impl From<&str> for Name {
    fn from(text: &str) -> Self {
        Self::new(text)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}
