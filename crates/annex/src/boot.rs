//! The script that an instance runs at its first start.

use std::net::IpAddr;

use shell_words::{join, quote};

use crate::error::BadAnnexOption;

/// The instance's metadata service.
#[derive(Clone)]
pub struct MetadataService {
    url: String,
    address: IpAddr,
}

/// What an instance's user data is made from.
pub(crate) struct BootScript<'a> {
    pub(crate) lease_end: i64,
    /// A URL of the program, and its digest.
    pub(crate) download: Option<(&'a str, &'a str)>,
    /// The arguments of `eyrie glidein`.
    pub(crate) arguments: &'a [String],
    pub(crate) token: &'a str,
    pub(crate) metadata: Option<MetadataService>,
    /// Whether jobs may ask the metadata service, which also serves this script with its token.
    pub(crate) shares_metadata: bool,
}

impl MetadataService {
    pub fn parse(url: &str) -> Result<Self, BadAnnexOption> {
        let host = url.strip_prefix("http://").unwrap_or_default().trim_end_matches('/');
        let address = host.parse::<std::net::SocketAddr>().map(|socket| socket.ip());
        let address = address.or_else(|_| host.trim_matches(['[', ']']).parse());
        Ok(Self { url: url.into(), address: address.map_err(|_| BadAnnexOption::MetadataUrl)? })
    }

    /// Only an instance of AWS's own is known to have one, so no other endpoint's instance is sent to that address.
    pub(crate) fn of_endpoint(endpoint: &str) -> Option<Self> {
        let host = endpoint.split_once("://")?.1.split(['/', ':']).next()?.to_ascii_lowercase();
        let is_aws = [".amazonaws.com", ".amazonaws.com.cn", ".api.aws"].iter().any(|domain| host.ends_with(domain));
        if is_aws { Self::parse("http://169.254.169.254").ok() } else { None }
    }
}

impl BootScript<'_> {
    /// However the script ends, the instance is shut down, which terminates it. So it needs no word from the schedd.
    /// A reboot would lose the glidein and the timer, so that ends in a shutdown too.
    pub(crate) fn script(&self) -> String {
        let lease_end = self.lease_end;
        format!(
            r#"#!/bin/sh
trap 'shutdown -h now' EXIT
set -e
left() {{ echo $(({lease_end} - $(date +%s))); }}
[ "$(left)" -gt 0 ]
shutdown -h +$(($(left) / 60 + 1)) || true
per_boot=${{EYRIE_PER_BOOT:-/var/lib/cloud/scripts/per-boot}}
if [ -w "$per_boot" ]; then
  printf '#!/bin/sh\nshutdown -h now\n' >"$per_boot/eyrie"
  chmod 755 "$per_boot/eyrie"
fi
{}
{}
"#,
            self.fetch(),
            self.run()
        )
    }

    fn fetch(&self) -> String {
        let Some((url, digest)) = self.download else { return "program=eyrie".into() };
        format!(
            r#"program=$(mktemp -d)/eyrie
chmod 755 "${{program%/*}}"
curl --fail --silent --show-error --location --retry 8 --max-time 600 --output "$program" --url {}
echo {}"  $program" | sha256sum --check
chmod 755 "$program""#,
            quote(url),
            quote(digest)
        )
    }

    /// After a spot notice the instance waits for EC2 to take it, since one that shuts itself down is not replaced.
    fn run(&self) -> String {
        let token = quote(self.token);
        let arguments = join(self.arguments);
        let glidein = format!(r#"echo {token} | "$program" glidein --token - --lifetime "$(left)" {arguments}"#);
        let Some(MetadataService { url, address }) = &self.metadata else { return glidein };
        let url = quote(url);
        let family = if address.is_ipv6() { 6 } else { 4 };
        // systemd-networkd removes a rule that is not its own, unless that says it is the kernel's.
        let guard = match self.shares_metadata {
            true => String::new(),
            false => format!("ip -{family} rule add to {address} uidrange 1-4294967294 prohibit protocol kernel\n"),
        };
        format!(
            r#"{guard}set --
if id=$("$program" annex instance-id {url}); then
  set -- "--set=EC2InstanceID=\"$id\"" '--set=STARTD_ATTRS=$(STARTD_ATTRS) EC2InstanceID'
fi
notice=$(mktemp -d)/notice
{glidein} "$@" &
glidein=$!
{{ "$program" annex await-spot-notice {url} && : >"$notice" && kill "$glidein"; }} &
wait "$glidein" || true
[ ! -e "$notice" ] || sleep 300"#
        )
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    fn script(lease_end: i64, download: Option<(&str, &str)>, arguments: &[String], token: &str) -> String {
        BootScript { lease_end, download, arguments, token, metadata: None, shares_metadata: false }.script()
    }

    #[test]
    fn a_spot_notice_ends_the_glidein_and_not_the_instance_and_no_job_runs_unless_the_metadata_is_closed() {
        // The stand-ins contact nothing. Each glidein tells its watcher through a pipe that it can take the signal.
        let run = |ip: &str, watcher: &str, glidein: &str| {
            let metadata = MetadataService::parse("http://127.0.0.1:1").ok();
            let lease_end = eyrie_host::now() + 600;
            let boot =
                BootScript { lease_end, download: None, arguments: &[], token: "", metadata, shares_metadata: false };
            let stand_ins = format!(
                r#"cd "$TMPDIR"; mkfifo ready
                shutdown() {{ [ "$2" != now ] || echo off; }}; sleep() {{ echo waits; }}; ip() {{ echo "$5"; {ip}; }}
                eyrie() {{ case $2 in
                    instance-id) echo i-1;;
                    await-spot-notice) read -r _ <ready; {watcher};;
                    *) trap 'echo left; exit' TERM; echo "$6"; echo >ready; {glidein};;
                esac; }}"#
            );
            let folder = tempfile::tempdir().unwrap();
            let mut shell = Command::new("sh");
            shell.envs(["TMPDIR", "EYRIE_PER_BOOT"].map(|name| (name, folder.path())));
            let done = shell.args(["-c", &format!("{stand_ins}\n{}", boot.script())]).output().unwrap();
            String::from_utf8(done.stdout).unwrap().replace('\n', " ")
        };
        let stays = "while :; do command sleep 0.05; done";
        assert_eq!(run("true", "true", stays), r#"127.0.0.1 --set=EC2InstanceID="i-1" left waits off "#);
        assert_eq!(run("true", "false", "true"), r#"127.0.0.1 --set=EC2InstanceID="i-1" off "#);
        assert_eq!(run("false", "false", "true"), "127.0.0.1 off ");
    }

    #[test]
    fn only_an_endpoint_of_aws_implies_a_metadata_service() {
        let endpoints = ["https://ec2.eu-west-3.amazonaws.com/", "http://127.0.0.1:5000/x.amazonaws.com"];
        assert_eq!(endpoints.map(|url| MetadataService::of_endpoint(url).is_some()), [true, false]);
    }

    #[test]
    fn words_reach_the_glidein_unchanged_and_every_end_shuts_the_instance_down() {
        let run = |lease_end, download| {
            let script = script(lease_end, download, &["it's $(id)".into()], "to'ken");
            let stand_ins =
                "shutdown() { echo \"$2\"; }; curl() { return 1; }; eyrie() { cat; echo \"$6\"; return 1; }";
            let folder = tempfile::tempdir().unwrap();
            let done = Command::new("sh")
                .envs(["TMPDIR", "EYRIE_PER_BOOT"].map(|name| (name, folder.path())))
                .args(["-c", &format!("{stand_ins}\n{script}")])
                .output()
                .unwrap();
            assert_eq!(folder.path().join("eyrie").exists(), lease_end > 0);
            String::from_utf8(done.stdout).unwrap()
        };
        let soon = eyrie_host::now() + 590;
        assert_eq!(run(soon, None), "+10\nto'ken\nit's $(id)\nnow\n");
        assert_eq!(run(soon, Some(("url", "digest"))), "+10\nnow\n");
        assert_eq!(run(0, None), "now\n");
    }

    #[test]
    fn a_downloaded_program_runs_only_if_it_has_the_digest() {
        const DIGEST: &str = "e23628ed42e31358d7234aac753c38be5a80846413438c57305799b91760056f";
        let stand_ins = r#"shutdown() { :; }
            curl() { while [ "$1" != --output ]; do shift; done; printf '#!/bin/sh\necho ran\n' >"$2"; }"#;
        let has_run = |digest| {
            let script = script(eyrie_host::now() + 600, Some(("url", digest)), &[], "");
            let folder = tempfile::tempdir().unwrap();
            let mut shell = Command::new("sh");
            shell.envs(["TMPDIR", "EYRIE_PER_BOOT"].map(|name| (name, folder.path())));
            shell.args(["-c", &format!("{stand_ins}\n{script}")]).output().unwrap().stdout.ends_with(b"ran\n")
        };
        assert_eq!([has_run(DIGEST), has_run(&"0".repeat(64))], [true, false]);
    }
}
