//! The authentication methods that Eyrie has, with their names and their bits on the wire.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AuthMethod {
    Fs,
    Password,
    /// IDTOKENS.
    Token,
    Ssl,
    SciToken,
    ClaimToBe,
    Anonymous,
}

impl AuthMethod {
    /// Reads any of HTCondor's spellings of a method.
    pub(crate) fn parse(name: &str) -> Option<Self> {
        match name.to_ascii_uppercase().as_str() {
            "FS" => Some(Self::Fs),
            "PASSWORD" => Some(Self::Password),
            "TOKEN" | "TOKENS" | "IDTOKEN" | "IDTOKENS" => Some(Self::Token),
            "SSL" => Some(Self::Ssl),
            "SCITOKEN" | "SCITOKENS" => Some(Self::SciToken),
            "CLAIMTOBE" => Some(Self::ClaimToBe),
            "ANONYMOUS" => Some(Self::Anonymous),
            _ => None,
        }
    }

    /// The name in map files and in the log.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Fs => "FS",
            Self::Password => "PASSWORD",
            Self::Token => "IDTOKENS",
            Self::Ssl => "SSL",
            Self::SciToken => "SCITOKENS",
            Self::ClaimToBe => "CLAIMTOBE",
            Self::Anonymous => "ANONYMOUS",
        }
    }

    /// The name in the ads of a negotiation.
    pub(crate) fn wire_name(self) -> &'static str {
        if self == Self::Token { "TOKEN" } else { self.name() }
    }

    pub(crate) fn uses_tls(self) -> bool {
        matches!(self, Self::Ssl | Self::SciToken)
    }

    /// The method's bit in the mask that a client offers.
    pub(crate) fn bit(self) -> i64 {
        match self {
            Self::ClaimToBe => 2,
            Self::Fs => 4,
            Self::Anonymous => 128,
            Self::Ssl => 256,
            Self::Password => 512,
            Self::Token => 2048,
            Self::SciToken => 4096,
        }
    }
}
