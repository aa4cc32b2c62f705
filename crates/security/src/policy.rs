//! Security negotiation: what each end wants of a connection, and what the two then agree on.

use eyrie_classad::{Ad, AdBuilder};
use eyrie_wire::Cipher;

use crate::error::{PolicyMismatch, SecurityError};
use crate::method::AuthMethod;
use crate::security_ad::{cipher_list, ciphers_in, duration_in, is_yes, method_list, methods_in};

/// How much one end wants a feature, such as encryption. The order is from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SecRequirement {
    Never,
    Optional,
    Preferred,
    Required,
}

/// The `SEC_<level>_*` knobs of one authorization level.
#[derive(Clone, Debug)]
pub(crate) struct SecurityPolicy {
    pub(crate) negotiation: SecRequirement,
    pub(crate) authentication: SecRequirement,
    pub(crate) encryption: SecRequirement,
    pub(crate) integrity: SecRequirement,
    pub(crate) methods: Vec<AuthMethod>,
    pub(crate) ciphers: Vec<Cipher>,
    /// How many seconds a session lasts.
    pub(crate) duration: i64,
    /// How long a session may go unused; 0 for no limit.
    pub(crate) lease: i64,
}

/// What the server decided from the two ends' policies.
#[derive(Debug)]
pub(crate) struct NegotiatedPolicy {
    pub(crate) authenticate: bool,
    /// Whether the connection ends if every method fails.
    pub(crate) must_authenticate: bool,
    pub(crate) encrypt: bool,
    /// Whether messages carry an integrity check.
    pub(crate) sign: bool,
    pub(crate) methods: Vec<AuthMethod>,
    /// The first is the session's.
    pub(crate) ciphers: Vec<Cipher>,
    pub(crate) duration: i64,
    pub(crate) lease: i64,
}

/// How one level's own knobs contradict each other.
#[derive(Debug, thiserror::Error)]
pub(crate) enum PolicyConflict {
    #[error("authentication is required, and Eyrie has none of the listed methods")]
    NoMethod,
    #[error("encryption is required, and authentication is NEVER")]
    EncryptionWithoutAuthentication,
    #[error("integrity is required, and authentication is NEVER")]
    IntegrityWithoutAuthentication,
    #[error("a cipher is required, and Eyrie has none of the listed ones")]
    NoCipher,
    #[error("negotiation is NEVER, and something that needs it is required")]
    NoNegotiation,
}

impl SecRequirement {
    /// Only the first letter counts, as in HTCondor.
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

    /// Whether a feature is on, when `self` is the client's requirement and `ours` is the server's.
    fn agree(self, ours: Self, feature: &'static str) -> Result<bool, SecurityError> {
        match (self.min(ours), self.max(ours)) {
            (Self::Never, Self::Required) => {
                Err(PolicyMismatch::Feature { feature, client: self.name(), server: ours.name() }.into())
            }
            (least, most) => Ok(least > Self::Never && most > Self::Optional),
        }
    }
}

impl SecurityPolicy {
    /// Turns off what the policy's other settings rule out, and fails if that was required. Keys come from negotiation,
    /// so negotiation is wanted as much as anything that needs it.
    pub(crate) fn consistent(mut self) -> Result<Self, PolicyConflict> {
        let forbid = |need: &mut SecRequirement, why| match std::mem::replace(need, SecRequirement::Never) {
            SecRequirement::Required => Err(why),
            _ => Ok(()),
        };
        if self.methods.is_empty() {
            forbid(&mut self.authentication, PolicyConflict::NoMethod)?;
        } else if self.authentication == SecRequirement::Never {
            forbid(&mut self.encryption, PolicyConflict::EncryptionWithoutAuthentication)?;
            forbid(&mut self.integrity, PolicyConflict::IntegrityWithoutAuthentication)?;
        }
        if self.ciphers.is_empty() {
            for need in [&mut self.encryption, &mut self.integrity] {
                forbid(need, PolicyConflict::NoCipher)?;
            }
        }
        if self.negotiation == SecRequirement::Never {
            for need in [&mut self.authentication, &mut self.encryption, &mut self.integrity] {
                forbid(need, PolicyConflict::NoNegotiation)?;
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

    /// Writes the policy into a client's request.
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

    /// The server's side: combines this policy with a client's request.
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
            return Err(PolicyMismatch::NoCommonCipher.into());
        }
        if negotiated.authenticate && negotiated.ciphers.first() == Some(&Cipher::Aes) {
            negotiated.encrypt = true;
            negotiated.sign = true;
        }
        Ok(negotiated)
    }

    /// The client's side: reads the server's decision, which must not be weaker than this policy allows.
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
            return Err(PolicyMismatch::ServerDeclined.into());
        }
        if negotiated.ciphers.first().is_some_and(|cipher| !self.ciphers.contains(cipher)) {
            return Err(PolicyMismatch::CipherNotOffered.into());
        }
        Ok(negotiated)
    }
}

impl NegotiatedPolicy {
    /// Writes the decision into the server's reply.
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
