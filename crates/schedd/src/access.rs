//! Who may change a job, and who may read all of it.

use eyrie_classad::Ad;
use eyrie_config::{BadKnob, Config};
use eyrie_daemon::{AccessLevel, CommandError, Daemon};
use eyrie_job::attr;
use eyrie_security::Peer;
use pcre2::bytes::Regex;

/// The last two are the copies in which `$$()` has been filled in.
const ENVIRONMENTS: [&str; 4] = ["Environment", "Env", "MATCH_EXP_Environment", "MATCH_EXP_Env"];

/// The knobs that say who is who to the queue.
pub(crate) struct QueueAccess {
    uid_domain: String,
    trusts_any_domain: bool,
    /// Each with its domain.
    superusers: Vec<String>,
    /// Whom a superuser may act as. Without it, those who have jobs.
    may_impersonate: Option<Regex>,
    /// `EYRIE_PRIVATE_JOBS`
    has_private_jobs: bool,
}

/// What a caller may read of jobs. A constraint must be evaluated on no more than that, or it could spell out the rest.
#[derive(Clone)]
pub(crate) enum ReadRights {
    Everything,
    /// Other users' history and environments are withheld from this caller.
    Own(Caller),
}

/// The user on whose behalf a command runs.
#[derive(Clone)]
pub(crate) struct Caller {
    /// `name@domain`.
    pub(crate) user: String,
    pub(crate) is_superuser: bool,
    /// Whether it has a name of its own in this pool.
    pub(crate) is_known: bool,
}

/// Why a caller may not own jobs.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum OwnerRefused {
    #[error("{user} may not own jobs; authenticate as a user of the schedd's host")]
    Unknown { user: String },
    #[error("{user} may not own jobs, since the schedd's UID_DOMAIN is {uid_domain}; map the user into it")]
    OtherDomain { user: String, uid_domain: String },
}

impl QueueAccess {
    pub(crate) fn read(config: &Config) -> Result<Self, BadKnob> {
        const KNOB: &str = "QUEUE_SUPER_USER_MAY_IMPERSONATE";
        let uid_domain = config.text("UID_DOMAIN")?;
        let qualified = |name: String| if name.contains('@') { name } else { format!("{name}@{uid_domain}") };
        let pattern = config.optional::<String>(KNOB)?.map(|pattern| Regex::new(&pattern));
        Ok(Self {
            trusts_any_domain: config.optional("TRUST_UID_DOMAIN")?.unwrap_or(false),
            superusers: config.list("QUEUE_SUPER_USERS")?.into_iter().map(qualified).collect(),
            may_impersonate: pattern.transpose().map_err(|why| config.bad(KNOB, why))?,
            has_private_jobs: has_private_jobs(config)?,
            uid_domain,
        })
    }

    pub(crate) fn read_rights(&self, caller: &Caller) -> ReadRights {
        if self.has_private_jobs && !caller.is_superuser {
            ReadRights::Own(caller.clone())
        } else {
            ReadRights::Everything
        }
    }

    pub(crate) fn caller(&self, peer: &Peer) -> Caller {
        let user = peer.user();
        let is_known = !matches!(peer.method(), None | Some("ANONYMOUS" | "MATCH")) && !user.ends_with("@unmapped");
        let is_listed = is_known && self.superusers.iter().any(|listed| is_same_user(listed, user));
        Caller { user: user.into(), is_superuser: is_listed || peer.method() == Some("FAMILY"), is_known }
    }

    /// The caller as the user `name`, if it may act as that user. `has_jobs` says whether a user has jobs in the queue.
    pub(crate) fn impersonate(&self, real: &Caller, name: &str, has_jobs: impl Fn(&str) -> bool) -> Option<Caller> {
        if name.is_empty() || name == real.name() || is_same_user(name, &real.user) {
            return Some(real.clone());
        }
        let user = if name.contains('@') { name.into() } else { format!("{name}@{}", self.uid_domain) };
        let other = Caller::ordinary_user(user);
        let is_allowed = match &self.may_impersonate {
            Some(pattern) => pattern.is_match(other.name().as_bytes()).unwrap_or(false),
            None => has_jobs(&other.user),
        };
        (real.is_superuser && is_allowed).then_some(other)
    }

    /// The account whose rights the caller's jobs have.
    pub(crate) fn owner<'a>(&self, caller: &'a Caller) -> Result<&'a str, OwnerRefused> {
        let user = &caller.user;
        if !caller.is_known {
            return Err(OwnerRefused::Unknown { user: user.clone() });
        }
        match user.rsplit_once('@') {
            Some((name, domain)) if self.trusts_any_domain || domain.eq_ignore_ascii_case(&self.uid_domain) => Ok(name),
            _ => Err(OwnerRefused::OtherDomain { user: user.clone(), uid_domain: self.uid_domain.clone() }),
        }
    }
}

impl Caller {
    pub(crate) fn ordinary_user(user: String) -> Self {
        Self { user, is_superuser: false, is_known: true }
    }

    /// The user without the domain.
    pub(crate) fn name(&self) -> &str {
        self.user.rsplit_once('@').map_or(&self.user, |(name, _)| name)
    }

    pub(crate) fn owns(&self, job: &Ad) -> bool {
        self.is_known && job.string(attr::USER).is_some_and(|user| is_same_user(&user, &self.user))
    }

    pub(crate) fn may_change(&self, job: &Ad) -> bool {
        self.is_superuser || self.owns(job)
    }
}

impl ReadRights {
    /// Whether the whole job may be read.
    pub(crate) fn cover(&self, job: &Ad) -> bool {
        match self {
            Self::Everything => true,
            Self::Own(caller) => caller.owns(job),
        }
    }

    /// The part of a queued job or cluster that may be read.
    pub(crate) fn readable_part(&self, job: Ad) -> Ad {
        if self.cover(&job) {
            return job;
        }
        let mut part = job.edit();
        for name in ENVIRONMENTS {
            part.remove(name);
        }
        part.build()
    }
}

/// Lets in a worker that calls in a claim's session, which holds no access level, and any other peer that holds `level`.
pub(crate) async fn authorize_worker(daemon: &Daemon, peer: &Peer, level: AccessLevel) -> Result<(), CommandError> {
    if peer.method() == Some("MATCH") && peer.user() == eyrie_security::EXECUTE_SIDE_USER {
        return Ok(());
    }
    daemon.security().authorize(peer, &[level]).await.map_err(|why| CommandError::Refused(why.to_string()))
}

pub(crate) fn has_private_jobs(config: &Config) -> Result<bool, BadKnob> {
    Ok(config.optional("EYRIE_PRIVATE_JOBS")?.unwrap_or(false))
}

/// Account names have case, and domains do not.
fn is_same_user(a: &str, b: &str) -> bool {
    let parts = a.rsplit_once('@').zip(b.rsplit_once('@'));
    parts.is_some_and(|((a, a_domain), (b, b_domain))| a == b && a_domain.eq_ignore_ascii_case(b_domain))
}

#[cfg(test)]
mod tests {
    use eyrie_config::ConfigSource;

    use super::*;

    fn access(text: &str) -> QueueAccess {
        QueueAccess::read(
            &Config::load(&ConfigSource::text(&format!("UID_DOMAIN = here\n{text}")), "SCHEDD", None).unwrap(),
        )
        .unwrap()
    }

    fn caller(user: &str, is_superuser: bool) -> Caller {
        Caller { user: user.into(), is_superuser, is_known: true }
    }

    #[test]
    fn a_namesake_from_another_domain_is_a_stranger() {
        let job = Ad::builder().set("User", "alice@here").build();
        let namesake = caller("alice@there", false);
        assert!(caller("alice@HERE", false).may_change(&job) && !namesake.may_change(&job));
        assert!(access("").owner(&namesake).unwrap_err().to_string().contains("UID_DOMAIN"));
        assert_eq!(access("TRUST_UID_DOMAIN = true").owner(&namesake), Ok("alice"));
    }

    #[test]
    fn a_private_environment_is_read_only_by_its_owner_and_by_superusers() {
        let cluster = Ad::builder().set("User", "alice@here").set("environment", "KEY=hushed").build();
        let job = cluster.edit().set("MATCH_EXP_Env", "KEY=hushed").set_text("Copy", "Environment").build();
        for (config, reader, is_shown) in [
            ("", caller("bob@here", false), true),
            ("EYRIE_PRIVATE_JOBS = true", caller("alice@here", false), true),
            ("EYRIE_PRIVATE_JOBS = true", caller("root@here", true), true),
            ("EYRIE_PRIVATE_JOBS = true", caller("bob@here", false), false),
            ("EYRIE_PRIVATE_JOBS = true", Caller { is_known: false, ..caller("alice@here", false) }, false),
        ] {
            let rights = access(config).read_rights(&reader);
            let part = rights.readable_part(job.clone());
            assert_eq!(rights.cover(&job), is_shown);
            assert_eq!(part.iter().any(|attribute| attribute.text().contains("hushed")), is_shown);
            assert_eq!(part.string("Copy").is_some(), is_shown);
            assert_eq!(part.string("User").as_deref(), Some("alice@here"));
        }
    }

    #[test]
    fn only_a_superuser_acts_as_another_and_has_no_more_powers_then() {
        let as_bob = |access: QueueAccess, is_superuser, has_jobs| {
            access
                .impersonate(&caller("eve@here", is_superuser), "bob", |_| has_jobs)
                .map(|bob| (bob.user, bob.is_superuser))
        };
        assert_eq!(as_bob(access(""), true, true), Some(("bob@here".into(), false)));
        assert_eq!((as_bob(access(""), false, true), as_bob(access(""), true, false)), (None, None));
        assert_eq!(as_bob(access("QUEUE_SUPER_USER_MAY_IMPERSONATE = ^a"), true, true), None);
    }
}
