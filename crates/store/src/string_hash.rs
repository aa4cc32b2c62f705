//! The short hashes that pages cache and that prefilters compare.

use std::hash::{BuildHasher, Hasher};
use std::sync::LazyLock;

use eyrie_classad::{Ad, Name, Value};
use foldhash::quality::RandomState;

/// A hash of a string that ignores case, as `==` does.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct StringHash(u16);

impl StringHash {
    /// Stands for an attribute that is missing, or is a literal of another type.
    pub(crate) const NO_STRING: Self = Self(0);
    /// Stands for an expression, which may evaluate to anything.
    pub(crate) const EXPRESSION: Self = Self(1);

    pub(crate) fn of(ad: &Ad, name: &Name) -> Self {
        match ad.get(name).map(|attribute| Value::literal(attribute.text())) {
            Some(Some(Value::Str(text))) => Self::of_string(&text),
            Some(None) => Self::EXPRESSION,
            Some(Some(_)) | None => Self::NO_STRING,
        }
    }

    pub(crate) fn of_string(text: &str) -> Self {
        static SEED: LazyLock<RandomState> = LazyLock::new(RandomState::default);
        let mut hasher = SEED.build_hasher();
        for piece in text.as_bytes().chunks(64) {
            let folded = &mut [0; 64][..piece.len()];
            folded.copy_from_slice(piece);
            folded.make_ascii_lowercase();
            hasher.write(folded);
        }
        Self((hasher.finish() as u16).max(Self::EXPRESSION.0 + 1))
    }
}
