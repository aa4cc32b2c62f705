//! A tool's changes to an ad, as text: a line `Name = value` sets an attribute, and a bare name removes one.

use eyrie_classad::{AdBuilder, split_line};

/// An attribute's name and its new text, which is `None` for a removal.
pub type AttributeChange<'a> = (&'a str, Option<&'a str>);

pub fn attribute_changes(lines: &str) -> impl Iterator<Item = AttributeChange<'_>> {
    lines.split_terminator('\n').map(|line| split_line(line).map_or((line, None), |(name, text)| (name, Some(text))))
}

pub fn apply_change((name, text): AttributeChange, ad: &mut AdBuilder) {
    match text {
        Some(text) => ad.set_text(name, text),
        None => ad.remove(name),
    };
}
