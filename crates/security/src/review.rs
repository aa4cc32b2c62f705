//! The checks of `eyrie doctor` on a collector's access settings: whether they admit no worker, or admit everyone.

mod files;

use eyrie_config::Severity::{Error, Warning};
use eyrie_config::{Config, ConfigFinding};

use crate::level::AccessLevel;
use crate::method::AuthMethod;
use crate::policy::{SecRequirement, SecurityPolicy};
use crate::settings::SecuritySettings;

const UNAUTHENTICATED_USER: &str = "unauthenticated@unmapped";
/// The levels that must not be open to everyone, and what each would let an intruder do.
const DANGEROUS_LEVELS: [(AccessLevel, &str); 5] = [
    (AccessLevel::Administrator, "stop or reconfigure the daemons"),
    (AccessLevel::Negotiator, "read every claim id, and so use every slot"),
    (AccessLevel::AdvertiseStartd, "join as a worker, and get users' jobs and credentials"),
    (AccessLevel::AdvertiseSchedd, "join as a schedd, and run jobs on the workers"),
    (AccessLevel::Daemon, "act as one of the pool's daemons"),
];

impl SecuritySettings {
    /// Finds the settings that admit no worker, or everyone. With `has_own_worker` the former are only warnings, since
    /// a startd of the same master needs no entry in any list.
    pub fn review_access(&self, config: &Config, has_own_worker: bool) -> Vec<ConfigFinding> {
        let mut findings = Vec::from_iter(self.admits_no_worker(config));
        if has_own_worker {
            for finding in &mut findings {
                finding.severity = Warning;
            }
        }
        for (level, power) in DANGEROUS_LEVELS {
            let Some((how, fix)) = self.access_without_secret(level) else { continue };
            let knob = &self.rules(level).allow.knob;
            let message = format!("Anyone who can reach this host may {power}: {how}.");
            let finding = config.finding((Error, "admits_everyone"), knob, message, fix);
            if findings.iter().all(|known| (known.check, &known.knob) != (finding.check, &finding.knob)) {
                findings.push(finding);
            }
        }
        findings
    }

    fn admits_no_worker(&self, config: &Config) -> Option<ConfigFinding> {
        let rules = self.rules(AccessLevel::AdvertiseStartd);
        let found = |severity, knob: &str, why: &str, fix: &str| {
            Some(config.finding(
                (severity, "admits_no_worker"),
                knob,
                format!("No worker of another host can join: {why}."),
                fix,
            ))
        };
        let policy = match self.policy(AccessLevel::AdvertiseStartd) {
            Ok(policy) => policy,
            Err(why) => {
                let fix = "List IDTOKENS, PASSWORD or SSL, and set nothing to NEVER that a REQUIRED setting needs.";
                return found(Error, &rules.methods_knob, &why.to_string(), fix);
            }
        };
        if !rules.allow.may_list(None) {
            let knob = if config.get(&rules.allow.knob).is_ok_and(|set| set.is_some()) {
                &rules.allow.knob
            } else {
                "ALLOW_DAEMON"
            };
            let fix = "List the workers' identities in ALLOW_DAEMON, or in ALLOW_ADVERTISE_STARTD and _MASTER.";
            if self.rules(AccessLevel::Write).allow.may_list(None) {
                let why = format!("{knob} lists nobody, and ALLOW_WRITE no longer lets a daemon advertise");
                return found(Error, knob, &why, fix);
            }
            // This may be only a part of a config, whose security is in another file.
            return found(Warning, knob, &format!("{knob} lists nobody"), fix);
        }
        let remote_identities = self.remote_identities(policy);
        if remote_identities.is_empty() {
            let fix = "Add IDTOKENS, PASSWORD or SSL, and give the workers the credential.";
            return found(Error, &rules.methods_knob, "the only method is FS, which works on one host alone", fix);
        }
        let listed =
            Vec::from_iter(remote_identities.iter().map(Option::as_deref).filter(|user| rules.allow.may_list(*user)));
        if listed.is_empty() {
            let names = Vec::from_iter(remote_identities.into_iter().flatten()).join(" or ");
            let why = format!("with these methods a worker is {names}, whom {} does not list", rules.allow.knob);
            return found(
                Error,
                &rules.allow.knob,
                &why,
                "List that identity, or add a method that gives a listed one.",
            );
        }
        if listed.iter().all(|user| rules.deny.lists_everywhere(*user)) {
            let why = format!("{} excludes all whom {} lists", rules.deny.knob, rules.allow.knob);
            return found(Error, &rules.deny.knob, &why, "Narrow it; a DENY list wins over an ALLOW list.");
        }
        None
    }

    /// The identities that a peer on another host can have. `None` stands for any.
    fn remote_identities(&self, policy: &SecurityPolicy) -> Vec<Option<String>> {
        let mut identities = Vec::new();
        if policy.authentication != SecRequirement::Never {
            for method in &policy.methods {
                match method {
                    AuthMethod::Fs => {}
                    AuthMethod::Password => {
                        identities.push(Some("condor@password".into()));
                        identities.push(Some(format!("condor_pool@{}", self.uid_domain)));
                    }
                    _ => identities.push(None),
                }
            }
        }
        if policy.authentication != SecRequirement::Required {
            identities.push(Some(UNAUTHENTICATED_USER.into()));
        }
        identities
    }

    /// How a peer with no secret at all gets this level from any address, and how to stop that.
    fn access_without_secret(&self, level: AccessLevel) -> Option<(String, String)> {
        let rules = self.rules(level);
        let policy = self.policy(level).ok()?;
        let list = &rules.allow.knob;
        let methods = &rules.methods_knob;
        let is_in = |user: &str| rules.allow.lists_everywhere(Some(user)) && !rules.deny.lists_everywhere(Some(user));
        let offers = |method| policy.authentication != SecRequirement::Never && policy.methods.contains(&method);
        let is_in_by = |method, name: &str, unmapped: &str| {
            offers(method) && is_in(&self.map.user(method, name, &self.uid_domain).unwrap_or(unmapped.into()))
        };
        let name_them = format!("List identities such as condor@{} in {list}", self.uid_domain);
        Some(if policy.authentication != SecRequirement::Required && is_in(UNAUTHENTICATED_USER) {
            let fix = format!("{name_them}, and set SEC_DEFAULT_AUTHENTICATION = REQUIRED.");
            (format!("authentication is not required, and {list} lists every peer"), fix)
        } else if offers(AuthMethod::ClaimToBe) && rules.allow.users_from_anywhere().any(is_in) {
            ("CLAIMTOBE believes any name".into(), format!("Take CLAIMTOBE out of {methods}."))
        } else if is_in_by(AuthMethod::Anonymous, "CONDOR_ANONYMOUS_USER", "CONDOR_ANONYMOUS_USER") {
            (format!("{list} lists ANONYMOUS peers too"), format!("Take ANONYMOUS out of {methods}."))
        } else if !self.tls.requires_certificate
            && is_in_by(AuthMethod::Ssl, "unauthenticated", UNAUTHENTICATED_USER)
            && (self.bootstrap.is_some() || self.tls.server.pairs().iter().any(|(certificate, _)| certificate.exists()))
        {
            (format!("SSL asks a client for no certificate, and {list} lists every peer"), name_them + ".")
        } else {
            return None;
        })
    }
}
