//! The two syntaxes of `arguments` and `environment`.

#[derive(Debug, thiserror::Error)]
pub(crate) enum BadQuoting {
    #[error("double quotes go around the whole value, and one inside it is written twice")]
    StrayDoubleQuote,
    #[error("a single quote is never closed; inside single quotes, write one twice")]
    OpenSingleQuote,
    #[error("to group words, put the whole value in double quotes and each group in single quotes")]
    QuoteInOldSyntax,
}

/// The words of `"one 'two three'"`, where a quote of either kind stands for itself when it is doubled.
pub(crate) fn split_quoted(text: &str) -> Result<Vec<String>, BadQuoting> {
    let inside = text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).ok_or(BadQuoting::StrayDoubleQuote)?;
    let mut characters = inside.chars().peekable();
    let mut words = Vec::new();
    let mut word = None::<String>;
    let mut is_quoted = false;
    while let Some(next) = characters.next() {
        match next {
            '"' => word.get_or_insert_default().push(characters.next_if_eq(&'"').ok_or(BadQuoting::StrayDoubleQuote)?),
            '\'' if !is_quoted || characters.next_if_eq(&'\'').is_none() => {
                word.get_or_insert_default();
                is_quoted = !is_quoted;
            }
            ' ' | '\t' | '\r' | '\n' if !is_quoted => words.extend(word.take()),
            _ => word.get_or_insert_default().push(next),
        }
    }
    words.extend(word);
    if is_quoted { Err(BadQuoting::OpenSingleQuote) } else { Ok(words) }
}

/// The words of the old syntax, in which nothing groups and a double quote is `\"`.
pub(crate) fn split_plain(text: &str) -> Result<Vec<String>, BadQuoting> {
    if text.split("\\\"").any(|piece| piece.contains('"')) {
        return Err(BadQuoting::QuoteInOldSyntax);
    }
    Ok(text.split_ascii_whitespace().map(|word| word.replace("\\\"", "\"")).collect())
}

/// Joins words as a job ad holds those of the new syntax.
pub(crate) fn join(words: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let quoted = |word: &str| match word.is_empty() || word.contains([' ', '\t', '\r', '\n', '\'']) {
        true => format!("'{}'", word.replace('\'', "''")),
        false => word.to_owned(),
    };
    words.into_iter().map(|word| quoted(word.as_ref())).collect::<Vec<_>>().join(" ")
}

/// The value of `arguments` or `environment` that stands for these words. Macros in them are still expanded.
pub fn quote_words(words: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    format!("\"{}\"", join(words).replace('"', "\"\""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_group_and_double() {
        let words = split_quoted(r#""a 'b c'd '' 'it''s' ""q""""#).unwrap();
        assert_eq!(words, ["a", "b cd", "", "it's", "\"q\""]);
        for text in [r#""a 'b""#, r#""a" "b""#, r#""a"#, "\""] {
            assert!(split_quoted(text).is_err(), "{text}");
        }
    }

    #[test]
    fn the_old_syntax_splits_at_every_space() {
        assert_eq!(split_plain(r#"'a  b' \"c\""#).unwrap(), ["'a", "b'", "\"c\""]);
        assert!(split_plain(r#"a "b c""#).is_err());
    }
}
