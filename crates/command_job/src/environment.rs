//! Which of the shell's exported variables a command gets.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use crate::error::CommandJobError;

/// These describe the submit host or this login, and the worker has its own. A `*` stands for any ending.
const HOST_ONLY: &str = "_ HOME USER USERNAME LOGNAME UID EUID PPID PWD OLDPWD SHLVL SHELLOPTS BASHOPTS BASH_ENV BASH_FUNC_* ENV \
    IFS OPTIND PS1 PS2 PS4 PROMPT_COMMAND LS_COLORS HOST HOSTNAME MAIL TMPDIR TMP TEMP DISPLAY WAYLAND_DISPLAY XAUTHORITY XDG_* \
    DBUS_* SESSION_MANAGER TERM TERM_* COLORTERM COLUMNS LINES TMUX TMUX_* STY WINDOWID SSH_* GPG_* SUDO_* KRB5CCNAME \
    X509_USER_PROXY INVOCATION_ID JOURNAL_STREAM NOTIFY_SOCKET LISTEN_* MAKEFLAGS MFLAGS HTTP_PROXY HTTPS_PROXY FTP_PROXY \
    ALL_PROXY NO_PROXY CUDA_VISIBLE_DEVICES NVIDIA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES HIP_VISIBLE_DEVICES GPU_DEVICE_ORDINAL \
    BATCH_SYSTEM CONDOR_* _CONDOR_* SLURM_* PBS_* LSB_* SGE_* VSCODE_* \
    DESKTOP_SESSION GDMSESSION GNOME_* KDE_* ITERM_* WT_* GIT_CONFIG_*";
/// A name looks like that of a secret if one of its words, between underscores, is one of these.
const SECRET_WORDS: &str =
    "KEY KEYS PASS PWD PW PAT AUTH AUTHORIZATION BEARER JWT CREDS COOKIE DSN SESSION WEBHOOK PIN";
/// So does a name if one of its words ends in one of these.
const SECRET_ENDINGS: &str = "TOKEN SECRET SECRETS PASSWORD PASSWD PASSPHRASE CREDENTIAL CREDENTIALS APIKEY ACCESSKEY SECRETKEY PRIVATEKEY AUTHKEY";
/// How well-known kinds of token begin.
const SECRET_BEGINNINGS: &str = "ghp_ gho_ ghs_ github_pat_ glpat- xoxb- xoxp- sk- hf_ pypi- AKIA AIza eyJ";
const MIN_TOKEN_LENGTH: usize = 20;

/// The variables that the job gets.
pub(crate) struct CommandEnvironment {
    pub(crate) variables: BTreeMap<String, OsString>,
    /// The names of those that look like secrets, and stay here.
    pub(crate) withheld: Vec<String>,
}

impl CommandEnvironment {
    /// `asked` are the values of `--env`: `NAME` or `NAME=VALUE`. Unless `sends_all`, only those are sent.
    pub(crate) fn choose(
        exported: impl IntoIterator<Item = (OsString, OsString)>,
        asked: &[OsString],
        sends_all: bool,
    ) -> Result<Self, CommandJobError> {
        let exported = exported.into_iter().filter_map(|(name, value)| Some((shell_name(&name)?.to_owned(), value)));
        let exported = BTreeMap::from_iter(exported);
        let mut variables = BTreeMap::new();
        for entry in asked {
            let mut parts = entry.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
            let name = parts.next().and_then(shell_name);
            let name = name.ok_or(CommandJobError::BadVariableName)?;
            let value = parts.next().or(exported.get(name).map(OsString::as_os_str));
            let value = value.ok_or_else(|| CommandJobError::NotExported(name.into()))?;
            variables.insert(name.to_owned(), value.to_owned());
        }
        let mut withheld = Vec::new();
        for (name, value) in exported {
            if !sends_all || variables.contains_key(&name) || is_host_only(&name) {
                continue;
            }
            if looks_secret(&name, &value.to_string_lossy()) {
                withheld.push(name);
            } else {
                variables.insert(name, value);
            }
        }
        Ok(Self { variables, withheld })
    }
}

/// The name, if a shell can have a variable of that name.
fn shell_name(name: &OsStr) -> Option<&str> {
    name.to_str().filter(|name| {
        name.starts_with(|first: char| !first.is_ascii_digit())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    })
}

fn is_host_only(name: &str) -> bool {
    let upper = name.to_ascii_uppercase();
    // Only proxies and HTCondor's knobs are named in either case. A user's own `host` or `lines` is not the host's.
    let name = if upper.ends_with("_PROXY") || upper.starts_with("_CONDOR_") { &upper } else { name };
    let matches = |pattern: &str| pattern.strip_suffix('*').map_or(name == pattern, |start| name.starts_with(start));
    HOST_ONLY.split_whitespace().any(matches)
}

fn looks_secret(name: &str, value: &str) -> bool {
    let is_secret_word = |word: &str| {
        let word = word.trim_end_matches(|last: char| last.is_ascii_digit());
        SECRET_WORDS.split(' ').any(|secret| word == secret) || SECRET_ENDINGS.split(' ').any(|end| word.ends_with(end))
    };
    let has_password = |after_scheme: &str| {
        let authority = after_scheme.split('/').next().unwrap_or_default();
        authority.rsplit_once('@').is_some_and(|(user, _)| user.contains(':') || user.len() >= MIN_TOKEN_LENGTH)
    };
    let lower = value.to_ascii_lowercase();
    name.to_ascii_uppercase().split('_').any(is_secret_word)
        || value.len() >= MIN_TOKEN_LENGTH && SECRET_BEGINNINGS.split(' ').any(|start| value.starts_with(start))
        || ["private key-----", "password=", "token=", "secret=", "accountkey="].iter().any(|mark| lower.contains(mark))
        || value.split("://").skip(1).any(has_password)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(
        exported: &[(&str, &str)],
        asked: &[&str],
        sends_all: bool,
    ) -> Result<CommandEnvironment, CommandJobError> {
        let exported = exported.iter().map(|(name, value)| (name.into(), value.into()));
        CommandEnvironment::choose(exported, &Vec::from_iter(asked.iter().map(OsString::from)), sends_all)
    }

    #[test]
    fn secrets_and_the_hosts_own_variables_stay_unless_they_are_named() {
        let exported = [
            ("PATH", "/bin"),
            ("TOKENIZERS_PARALLELISM", "false"),
            ("KEYBOARD", "us"),
            ("REMOTE", "ssh://git@example.org/a"),
            ("HOME", "/home/a"),
            ("https_proxy", "http://proxy"),
            ("BASH_FUNC_f%%", "() { :; }"),
            ("AWS_SECRET_ACCESS_KEY", "x"),
            ("DATABASE_URL", "postgres://a:b@host/db"),
            ("GH", "ghp_00000000000000000000"),
            ("PGPASSWORD", "x"),
            ("HF_TOKEN", "x"),
        ];
        let chosen = choose(&exported, &["HF_TOKEN", "NEW=a=b"], true).unwrap();
        let sent = ["HF_TOKEN", "KEYBOARD", "NEW", "PATH", "REMOTE", "TOKENIZERS_PARALLELISM"];
        assert_eq!(Vec::from_iter(chosen.variables.keys()), sent);
        assert_eq!(chosen.withheld, ["AWS_SECRET_ACCESS_KEY", "DATABASE_URL", "GH", "PGPASSWORD"]);
        assert_eq!(chosen.variables["NEW"], "a=b");
        assert_eq!(Vec::from_iter(choose(&exported, &["HOME"], false).unwrap().variables.keys()), ["HOME"]);
    }

    #[test]
    fn a_name_that_is_not_exported_or_is_no_name_is_refused() {
        for asked in ["ABSENT", "a b=1", "=1", "1A=1"] {
            assert!(choose(&[], &[asked], true).is_err(), "{asked}");
        }
    }
}
