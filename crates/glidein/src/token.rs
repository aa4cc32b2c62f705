//! A glidein's token, which is only in its memory.

use std::path::Path;

use eyrie_security::{KeyReadError, KeyReader};

/// The glidein's `SEC_TOKEN_DIRECTORY`. It names no real folder.
pub(crate) const TOKEN_DIRECTORY: &str = "/proc/self/eyrie-tokens";

/// The one secret that a glidein has.
pub struct GlideinToken(String);

impl GlideinToken {
    /// `None` if no line of the text looks like a token.
    pub fn new(text: String) -> Option<Self> {
        let has_token = text.lines().any(|line| line.trim().starts_with("eyJ") && line.split('.').count() == 3);
        has_token.then_some(Self(text))
    }

    /// From now on this process reads no key or token from a file, and has only this one.
    pub fn install(self) {
        eyrie_security::install_key_reader(Box::new(self));
    }
}

impl KeyReader for GlideinToken {
    fn read(&self, path: &Path, _: bool) -> Result<Vec<u8>, KeyReadError> {
        path.starts_with(TOKEN_DIRECTORY)
            .then(|| self.0.clone().into())
            .ok_or_else(|| KeyReadError::Other(format!("{}: a glidein has only its token", path.display())))
    }

    fn list(&self, folder: &Path) -> Vec<String> {
        Vec::from_iter((folder == Path::new(TOKEN_DIRECTORY)).then(|| "token".into()))
    }
}
