//! What each end wants of a connection, and what the two then agree on.

use eyrie_classad::{Ad, AdBuilder};
use eyrie_wire::{Cipher, Message, WireError};

use crate::SecurityError;
use crate::method::AuthMethod;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SecRequirement {
    Never,
    Optional,
    Preferred,
    Required,
}

/// The `SEC_<level>_*` settings of one level, or a client's request.
#[derive(Clone, Debug)]
pub(crate) struct SecurityPolicy {
    pub(crate) negotiation: SecRequirement,
    pub(crate) authentication: SecRequirement,
    pub(crate) encryption: SecRequirement,
    pub(crate) integrity: SecRequirement,
    pub(crate) methods: Vec<AuthMethod>,
    pub(crate) ciphers: Vec<Cipher>,
    pub(crate) duration: i64,
    /// How long a session may go unused; 0 for no limit.
    pub(crate) lease: i64,
}

/// The server's decision.
#[derive(Debug)]
pub(crate) struct NegotiatedPolicy {
    pub(crate) authenticate: bool,
    pub(crate) must_authenticate: bool,
    pub(crate) encrypt: bool,
    pub(crate) sign: bool,
    pub(crate) methods: Vec<AuthMethod>,
    /// The first is the session's.
    pub(crate) ciphers: Vec<Cipher>,
    pub(crate) duration: i64,
    pub(crate) lease: i64,
}

impl SecRequirement {
    /// Only the first letter counts, as in stock.
    pub(crate) fn parse(word: &str) -> Option<Self> {
        match word.bytes().next()?.to_ascii_uppercase() {
            b'R' | b'Y' | b'T' => Some(Self::Required),
            b'P' => Some(Self::Preferred),
            b'O' => Some(Self::Optional),
            b'N' | b'F' => Some(Self::Never),
            _ => None,
        }
    }

    fn name(self) -> &'static str {
        ["NEVER", "OPTIONAL", "PREFERRED", "REQUIRED"][self as usize]
    }

    fn agree(self, ours: Self, feature: &str) -> Result<bool, SecurityError> {
        match (self.min(ours), self.max(ours)) {
            (Self::Never, Self::Required) => Err(SecurityError::Policy(format!(
                "SEC_*_{feature} is {} at the client and {} at the server",
                self.name(),
                ours.name()
            ))),
            (least, most) => Ok(least > Self::Never && most > Self::Optional),
        }
    }
}

impl SecurityPolicy {
    /// Keys come from negotiation, so it is wanted as much as anything that needs it, and NEVER rules those out.
    pub(crate) fn consistent(mut self) -> Result<Self, &'static str> {
        let forbid = |need: &mut SecRequirement, why| match std::mem::replace(need, SecRequirement::Never) {
            SecRequirement::Required => Err(why),
            _ => Ok(()),
        };
        if self.methods.is_empty() {
            forbid(&mut self.authentication, "authentication is required, and Eyrie has none of the listed methods")?;
        } else if self.authentication == SecRequirement::Never {
            forbid(&mut self.encryption, "encryption is required, and authentication is NEVER")?;
            forbid(&mut self.integrity, "integrity is required, and authentication is NEVER")?;
        }
        if self.ciphers.is_empty() {
            for need in [&mut self.encryption, &mut self.integrity] {
                forbid(need, "a cipher is required, and Eyrie has none of the listed ones")?;
            }
        }
        if self.negotiation == SecRequirement::Never {
            for need in [&mut self.authentication, &mut self.encryption, &mut self.integrity] {
                forbid(need, "negotiation is NEVER, and something that needs it is required")?;
            }
        }
        self.negotiation = self.negotiation.max(self.authentication).max(self.encryption).max(self.integrity);
        Ok(self)
    }

    /// Before 23.10 a key came only with authentication, so peers that old must hear that it is wanted.
    pub(crate) fn authentication_for_old_peers(&self) -> SecRequirement {
        match self.authentication {
            SecRequirement::Never => SecRequirement::Never,
            need => need.max(self.encryption).max(self.integrity),
        }
    }

    pub(crate) fn write_request(&self, ad: &mut AdBuilder) {
        ad.set("OutgoingNegotiation", self.negotiation.name())
            .set("Authentication", self.authentication_for_old_peers().name())
            .set("AuthenticationNew", self.authentication.name())
            .set("Encryption", self.encryption.name())
            .set("Integrity", self.integrity.name())
            .set("AuthMethods", method_list(&self.methods))
            .set("CryptoMethods", cipher_list(&self.ciphers))
            .set("SessionDuration", self.duration.to_string())
            .set("SessionLease", self.lease);
    }

    /// Answers a client's request.
    pub(crate) fn decide(&self, request: &Ad) -> Result<NegotiatedPolicy, SecurityError> {
        let need = |name| request.string(name).and_then(|word| SecRequirement::parse(&word));
        let (theirs, ours) = match need("AuthenticationNew") {
            Some(theirs) => (theirs, self.authentication),
            None => (need("Authentication").unwrap_or(SecRequirement::Never), self.authentication_for_old_peers()),
        };
        let methods = methods_in(request, "AuthMethods");
        let ciphers = ciphers_in(request, "CryptoMethods");
        let lease = request.int("SessionLease").filter(|lease| *lease > 0);
        let mut negotiated = NegotiatedPolicy {
            authenticate: theirs.agree(ours, "AUTHENTICATION")?,
            must_authenticate: theirs.max(ours) == SecRequirement::Required,
            encrypt: need("Encryption").unwrap_or(SecRequirement::Never).agree(self.encryption, "ENCRYPTION")?,
            sign: need("Integrity").unwrap_or(SecRequirement::Never).agree(self.integrity, "INTEGRITY")?,
            methods: self.methods.iter().copied().filter(|method| methods.contains(method)).collect(),
            ciphers: self.ciphers.iter().copied().filter(|cipher| ciphers.contains(cipher)).collect(),
            duration: duration_in(request).min(self.duration),
            lease: lease.map_or(self.lease, |lease| if self.lease == 0 { lease } else { lease.min(self.lease) }),
        };
        if negotiated.authenticate && negotiated.methods.is_empty() {
            if negotiated.must_authenticate {
                return Err(SecurityError::Authentication(format!(
                    "the client offers {:?} and this daemon takes {:?}; if IDTOKENS is missing from the offer, \
                     the client has no token, or one that has expired",
                    request.string("AuthMethods").unwrap_or_default(),
                    method_list(&self.methods)
                )));
            }
            negotiated.authenticate = false;
        }
        if (negotiated.encrypt || negotiated.sign) && negotiated.ciphers.is_empty() {
            return Err(SecurityError::Policy("SEC_*_CRYPTO_METHODS have no cipher in common".into()));
        }
        if negotiated.authenticate && negotiated.ciphers.first() == Some(&Cipher::Aes) {
            (negotiated.encrypt, negotiated.sign) = (true, true);
        }
        Ok(negotiated)
    }

    /// Reads a server's decision, which must not be weaker than this policy allows.
    pub(crate) fn accept(&self, decision: &Ad) -> Result<NegotiatedPolicy, SecurityError> {
        let mut negotiated = NegotiatedPolicy {
            authenticate: is_yes(decision, "Authentication"),
            must_authenticate: self.authentication == SecRequirement::Required
                || decision.boolean("AuthRequired") != Some(false),
            encrypt: is_yes(decision, "Encryption"),
            sign: is_yes(decision, "Integrity"),
            methods: methods_in(decision, "AuthMethodsList"),
            ciphers: [ciphers_in(decision, "CryptoMethods"), ciphers_in(decision, "CryptoMethodsList")].concat(),
            duration: duration_in(decision).min(self.duration),
            lease: decision.int("SessionLease").unwrap_or(0).max(0),
        };
        negotiated.methods.retain(|method| self.methods.contains(method));
        let declined = [
            (self.authentication, negotiated.authenticate),
            (self.encryption, negotiated.encrypt),
            (self.integrity, negotiated.sign),
        ];
        if declined.contains(&(SecRequirement::Required, false)) {
            return Err(SecurityError::Policy("the server declined something that SEC_CLIENT_* requires".into()));
        }
        if negotiated.ciphers.first().is_some_and(|cipher| !self.ciphers.contains(cipher)) {
            return Err(SecurityError::Policy("the server chose a cipher that was not offered".into()));
        }
        Ok(negotiated)
    }
}

impl NegotiatedPolicy {
    pub(crate) fn write(&self, ad: &mut AdBuilder) {
        let word = |yes| if yes { "YES" } else { "NO" };
        ad.set("Authentication", word(self.authenticate))
            .set("Encryption", word(self.encrypt))
            .set("Integrity", word(self.sign))
            .set("AuthMethodsList", method_list(&self.methods))
            .set("AuthMethods", self.methods.first().map_or("", |method| method.wire_name()))
            .set("CryptoMethodsList", cipher_list(&self.ciphers))
            .set("SessionDuration", self.duration.to_string())
            .set("SessionLease", self.lease);
        if let Some(cipher) = self.ciphers.first() {
            ad.set("CryptoMethods", cipher.name());
        }
        if self.authenticate && !self.must_authenticate {
            ad.set("AuthRequired", false);
        }
    }
}

/// An ad of the handshake. It comes from a stranger, so nothing in it is evaluated.
pub(crate) fn read_security_ad(message: &mut Message) -> Result<Ad, WireError> {
    let lines = message.ad_lines()?;
    if lines.len() > 100 || lines.iter().any(|line| line.len() > 32 << 10) {
        return Err(WireError::Malformed("a security ad of over 100 attributes, or one of over 32 KiB"));
    }
    let (ad, _) = Ad::from_lines(&lines, &[])?;
    if ad.iter().all(|attribute| attribute.expr().is_none()) {
        return Ok(ad);
    }
    let mut plain = ad.edit();
    for attribute in ad.iter().filter(|attribute| attribute.expr().is_some()) {
        plain.remove(attribute.name().as_str());
    }
    Ok(plain.build())
}

pub(crate) fn is_yes(ad: &Ad, name: &str) -> bool {
    ad.string(name).is_some_and(|word| word.starts_with(['Y', 'y']))
}

/// The items of a list in a security ad.
pub(crate) fn list_items(list: &str) -> impl Iterator<Item = &str> {
    list.split([',', ' ', '\t']).filter(|item| !item.is_empty())
}

/// Inside a claim id the separator is a dot.
pub(crate) fn ciphers_in(ad: &Ad, name: &str) -> Vec<Cipher> {
    list_items(&ad.string(name).unwrap_or_default().replace('.', ",")).filter_map(Cipher::parse).take(8).collect()
}

pub(crate) fn methods_in(ad: &Ad, name: &str) -> Vec<AuthMethod> {
    list_items(&ad.string(name).unwrap_or_default()).filter_map(AuthMethod::parse).take(16).collect()
}

fn duration_in(ad: &Ad) -> i64 {
    ad.string("SessionDuration").and_then(|digits| digits.parse().ok()).unwrap_or(0).max(0)
}

fn method_list(methods: &[AuthMethod]) -> String {
    methods.iter().map(|method| method.wire_name()).collect::<Vec<_>>().join(",")
}

pub(crate) fn cipher_list(ciphers: &[Cipher]) -> String {
    ciphers.iter().map(|cipher| cipher.name()).collect::<Vec<_>>().join(",")
}
