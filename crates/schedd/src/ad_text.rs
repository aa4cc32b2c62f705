//! An ad as `Name = value` lines, which is how the database and the history store it.

use eyrie_classad::{Ad, Attribute, split_line};

pub(crate) fn to_lines<'a>(attributes: impl IntoIterator<Item = Attribute<'a>>) -> String {
    let mut text = String::with_capacity(2048);
    for attribute in attributes {
        text.extend([attribute.name().as_str(), " = "]);
        match attribute.text() {
            value if value.contains('\n') => text += &value.replace('\n', " "),
            value => text += value,
        }
        text.push('\n');
    }
    text
}

/// Sets the lines in a copy of `base`, with which the new ad shares its storage.
pub(crate) fn from_lines(base: Option<&Ad>, lines: &str) -> Ad {
    let mut ad = base.map_or_else(Ad::builder, Ad::edit);
    for (name, value) in lines.split('\n').filter_map(split_line) {
        ad.set_text(name, value);
    }
    ad.build()
}
