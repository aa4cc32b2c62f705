//! The script that an instance runs at its first start.

use shell_words::{join, quote};

/// However it ends, the instance is shut down, which terminates it. So it needs no word from the schedd.
/// A reboot would lose the glidein and the timer, so that ends in a shutdown too.
pub(super) fn script(lease_end: i64, download: Option<(&str, &str)>, arguments: &[String], token: &str) -> String {
    let fetch = download.map_or("program=eyrie".into(), |(url, digest)| {
        format!(
            "\
program=$(mktemp -d)/eyrie
chmod 755 \"${{program%/*}}\"
curl --fail --silent --show-error --location --retry 8 --max-time 600 --output \"$program\" --url {}
echo {}\"  $program\" | sha256sum --check
chmod 755 \"$program\"",
            quote(url),
            quote(digest)
        )
    });
    format!(
        "\
#!/bin/sh
trap 'shutdown -h now' EXIT
set -e
left() {{ echo $(({lease_end} - $(date +%s))); }}
[ \"$(left)\" -gt 0 ]
shutdown -h +$(($(left) / 60 + 1)) || true
per_boot=${{EYRIE_PER_BOOT:-/var/lib/cloud/scripts/per-boot}}
if [ -w \"$per_boot\" ]; then
  printf '#!/bin/sh\\nshutdown -h now\\n' >\"$per_boot/eyrie\"
  chmod 755 \"$per_boot/eyrie\"
fi
{fetch}
echo {} | \"$program\" glidein --token - --lifetime \"$(left)\" {}
",
        quote(token),
        join(arguments)
    )
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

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
        let soon = eyrie_daemon::now() + 590;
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
            let (script, folder) =
                (script(eyrie_daemon::now() + 600, Some(("url", digest)), &[], ""), tempfile::tempdir().unwrap());
            let mut shell = Command::new("sh");
            shell.envs(["TMPDIR", "EYRIE_PER_BOOT"].map(|name| (name, folder.path())));
            shell.args(["-c", &format!("{stand_ins}\n{script}")]).output().unwrap().stdout.ends_with(b"ran\n")
        };
        assert_eq!([has_run(DIGEST), has_run(&"0".repeat(64))], [true, false]);
    }
}
