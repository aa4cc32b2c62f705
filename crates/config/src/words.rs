//! Knobs that hold a program's arguments or its environment.

use crate::{BadKnob, Config};

impl Config {
    pub fn arguments(&self, knob: &str) -> Result<Vec<String>, BadKnob> {
        words(&self.get(knob)?.unwrap_or_default(), &[' ', '\t']).map_err(|why| self.bad(knob, why))
    }

    pub fn environment(&self, knob: &str) -> Result<Vec<(String, String)>, BadKnob> {
        let pair = |word: &String| {
            word.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("each entry must be NAME=value")
        };
        let words = words(&self.get(knob)?.unwrap_or_default(), &[';']);
        words.and_then(|words| words.iter().map(pair).collect()).map_err(|why| self.bad(knob, why))
    }
}

/// HTCondor's two syntaxes. In double quotes, words are split at spaces outside single quotes, and a quote is
/// written twice to stand for itself. Otherwise they are split at `separators`, with no quoting.
fn words(text: &str, separators: &[char]) -> Result<Vec<String>, &'static str> {
    let Some(inner) = text.strip_prefix('"') else {
        return Ok(text.split(separators).map(str::trim).filter(|word| !word.is_empty()).map(String::from).collect());
    };
    let inner = inner.strip_suffix('"').ok_or("the closing double quote is missing")?.replace("\"\"", "\"");
    let mut words = Vec::new();
    let mut word = None::<String>;
    let mut is_quoted = false;
    let mut rest = inner.chars().peekable();
    while let Some(next) = rest.next() {
        match next {
            '\'' if !is_quoted || rest.next_if_eq(&'\'').is_none() => {
                is_quoted = !is_quoted;
                word.get_or_insert_default();
            }
            ' ' | '\t' if !is_quoted => words.extend(word.take()),
            _ => word.get_or_insert_default().push(next),
        }
    }
    words.extend(word);
    if is_quoted { Err("a closing single quote is missing") } else { Ok(words) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_syntaxes_give_their_words() {
        assert_eq!(words("-p  9620 'a", &[' ']).unwrap(), ["-p", "9620", "'a"]);
        assert_eq!(words(r#""a 'b c'd '' 'it''s' ""q""""#, &[]).unwrap(), ["a", "b cd", "", "it's", "\"q\""]);
        assert!(words("\"a 'b\"", &[]).is_err() && words("\"a", &[]).is_err());
    }
}
