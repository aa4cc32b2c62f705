//! A knob's list of absolute paths. Commas or spaces separate them. A path with either stands in double quotes, within which a
//! quote is written twice.

use std::path::PathBuf;

use eyrie_classad::path_from_text;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum PathListError {
    #[error("{0:?} is no absolute path; put a path that has a space or a comma in double quotes")]
    Relative(String),
    #[error("a double quote is not closed")]
    OpenQuote,
}

pub fn parse_path_list(list: &str) -> Result<Vec<PathBuf>, PathListError> {
    let mut entries = Vec::new();
    let mut entry = String::new();
    let mut is_quoted = false;
    let mut letters = list.chars().peekable();
    while let Some(letter) = letters.next() {
        match letter {
            // Within quotes, a doubled quote falls through to the last arm, and stands for one.
            '"' if !is_quoted || letters.next_if_eq(&'"').is_none() => is_quoted = !is_quoted,
            ',' | ' ' | '\t' | '\n' if !is_quoted => entries.push(std::mem::take(&mut entry)),
            _ => entry.push(letter),
        }
    }
    if is_quoted {
        return Err(PathListError::OpenQuote);
    }
    entries.push(entry);
    let absolute = |entry: String| {
        if entry.starts_with('/') { Ok(path_from_text(&entry)) } else { Err(PathListError::Relative(entry)) }
    };
    entries.into_iter().filter(|entry| !entry.is_empty()).map(absolute).collect()
}

/// Writes a path as an entry of such a list.
pub fn quote_path(path: &str) -> String {
    format!("\"{}\"", path.replace('"', "\"\""))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    #[test]
    fn a_path_that_a_space_has_cut_in_two_is_refused() {
        assert_eq!(parse_path_list("/a,/b \"/my state\"/c").unwrap(), ["/a", "/b", "/my state/c"].map(PathBuf::from));
        assert_eq!(parse_path_list("/my state/token"), Err(PathListError::Relative("state/token".into())));
        assert_eq!(parse_path_list("\"/a"), Err(PathListError::OpenQuote));
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn quoted_paths_read_back(paths in prop::collection::vec("/[a\", /]{0,8}", 0..4)) {
            let list = Vec::from_iter(paths.iter().map(|path| quote_path(path))).join(", ");
            let read = Vec::from_iter(parse_path_list(&list).unwrap().iter().map(|path| path.display().to_string()));
            prop_assert_eq!(read, paths);
        }
    }
}
