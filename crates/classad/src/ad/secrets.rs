//! Private attributes. Whoever holds a claim id holds the slot, so they are kept out of every `Ad`.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use super::AdError;
use super::interned_value::InternedValue;
use super::lines::keep_last;
use crate::{EvalContext, Expr, Name, Value};

/// Whether HTCondor treats an attribute of this name as a secret.
pub fn is_private(name: &str) -> bool {
    const NAMES: [&str; 6] = ["ClaimId", "ClaimIds", "ClaimIdList", "ChildClaimIds", "Capability", "TransferKey"];
    const PREFIX: &str = "_condor_priv";
    NAMES.iter().any(|private| private.eq_ignore_ascii_case(name))
        || name.get(..PREFIX.len()).is_some_and(|start| start.eq_ignore_ascii_case(PREFIX))
}

/// The private attributes that came with an ad. They cannot be printed; each way out is called `expose`.
#[derive(Clone, Default, PartialEq)]
pub struct Secrets(Box<[(Name, SecretText)]>);

/// The wire text of a private attribute. Most of a claim id is its daemon's address, which is no secret and is interned
/// already, so only the rest is stored here.
#[derive(Clone)]
struct SecretText {
    /// The address as a quoted string. Less its closing quote, it is the start of the text.
    address: Option<Arc<InternedValue>>,
    rest: Arc<str>,
}

impl Secrets {
    /// One private attribute whose value is a string.
    pub fn of(name: &str, secret: &str) -> Self {
        Self([(Name::new(name), SecretText::new(&Value::from(secret).to_string()))].into())
    }

    /// One private attribute whose value is a list of strings.
    pub fn list<'a>(name: &str, secrets: impl Iterator<Item = &'a str>) -> Self {
        Self([(Name::new(name), SecretText::new(&Value::from_iter(secrets.map(Value::from)).to_string()))].into())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// These secrets together with `newer`, whose value wins where both have a name.
    pub fn merged(&self, newer: &Self) -> Self {
        let replaced: std::collections::HashSet<_> = newer.0.iter().map(|secret| &secret.0).collect();
        let kept = self.0.iter().filter(|secret| !replaced.contains(&secret.0));
        Self(newer.0.iter().chain(kept).take(super::MAX_ATTRIBUTES).cloned().collect())
    }

    /// The secrets whose names `keep` accepts.
    pub fn filtered(&self, keep: impl Fn(&Name) -> bool) -> Self {
        Self(self.0.iter().filter(|secret| keep(&secret.0)).cloned().collect())
    }

    /// The value of an attribute that is a string.
    pub fn expose(&self, name: &str) -> Option<String> {
        let text = self.text(name)?;
        match Value::literal(&text) {
            Some(value) => value.as_str().map(String::from),
            None => Expr::parse(&text).ok()?.eval(&EvalContext::new(0)).as_str().map(String::from),
        }
    }

    /// The members of an attribute that is a list of strings.
    pub fn expose_list(&self, name: &str) -> Option<Vec<String>> {
        Expr::parse(&self.text(name)?).ok()?.eval(&EvalContext::new(0)).strings()
    }

    /// Each name, with its expression's wire text.
    pub fn expose_all(&self) -> impl Iterator<Item = (&Name, Cow<'_, str>)> {
        self.0.iter().map(|(name, text)| (name, text.full_text()))
    }

    fn text(&self, name: &str) -> Option<Cow<'_, str>> {
        self.0.iter().find(|secret| secret.0.is(name)).map(|secret| secret.1.full_text())
    }

    /// Takes the private lines of an ad, as names and wire texts, and checks their syntax.
    pub(super) fn checked(mut lines: Vec<(&str, &str)>) -> Result<Self, AdError> {
        if lines.len() > 2 || matches!(lines[..], [(first, _), (second, _)] if first.eq_ignore_ascii_case(second)) {
            keep_last(&mut lines);
        }
        let mut secrets: Vec<(Name, SecretText)> = Vec::with_capacity(lines.len());
        for &(name, text) in &lines {
            super::interned_value::check_syntax(text)
                .map_err(|why| AdError::BadValue { name: name.into(), why: why.to_string() })?;
            // A startd sends each claim id under two names.
            let same_value = secrets
                .iter()
                .zip(&lines)
                .take(4)
                .find(|(_, line)| line.1 == text)
                .map(|((_, earlier), _)| earlier.clone());
            secrets.push((Name::new(name), same_value.unwrap_or_else(|| SecretText::new(text))));
        }
        Ok(Self(secrets.into()))
    }
}

impl SecretText {
    fn new(text: &str) -> Self {
        let split = text.starts_with("\"<").then(|| text.split_at(text.find('>').map_or(0, |end| end + 1)));
        match split.and_then(|(address, rest)| Some((InternedValue::of(&[address, "\""].concat()).ok()?, rest))) {
            Some((address, rest)) => Self { address: Some(address), rest: rest.into() },
            None => Self { address: None, rest: text.into() },
        }
    }

    fn full_text(&self) -> Cow<'_, str> {
        match self.address.as_ref().and_then(|address| address.text().strip_suffix('"')) {
            Some(address) => [address, &self.rest].concat().into(),
            None => Cow::Borrowed(&self.rest),
        }
    }
}

impl PartialEq for SecretText {
    fn eq(&self, other: &Self) -> bool {
        self.full_text() == other.full_text()
    }
}

impl fmt::Debug for Secrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.iter().map(|secret| &secret.0)).finish()
    }
}
