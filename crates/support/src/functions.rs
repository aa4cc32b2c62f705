//! The ClassAd functions that HTCondor's negotiator and startd add to the language, and Eyrie's lack.

use crate::table::{FUNCTIONS, NameReader};

/// The first function that an expression calls, of those that this daemon has in HTCondor and lacks in Eyrie.
pub(crate) fn lacking_function(expression: &str, reader: NameReader) -> Option<&str> {
    let (before_last_bracket, _) = expression.rsplit_once('(')?;
    let is_outside_name = |letter: char| !letter.is_ascii_alphanumeric() && letter != '_';
    let mut called = before_last_bracket.split('(').filter_map(|text| text.trim_end().rsplit(is_outside_name).next());
    called.find(|name| FUNCTIONS.find(name).is_some_and(|entry| entry.concerns(reader)))
}
