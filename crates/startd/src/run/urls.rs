//! Running plugins for a job's URLs, as the job itself would run.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;

use eyrie_transfer::Url;
use nix::libc::{O_NOFOLLOW, O_NONBLOCK};
use rustix::process::Signal;

use super::Site;
use crate::acting_as;
use crate::order::{Cause, code};
use crate::plugins::Plugin;
use crate::process::{Launch, own_environment};

const MAX_RESULTS: u64 = 16 << 20;
const MAX_REASON: usize = 1000;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    In,
    Out,
}

impl Site<'_> {
    pub(super) async fn move_urls(&self, urls: &[Url], direction: Direction) -> Result<(), Cause> {
        if urls.is_empty() {
            return Ok(());
        }
        let (plugins, mut batches) =
            (self.run.startd.plugins.read().and_those_of(self.job, &self.folder), BTreeMap::<_, Vec<_>>::new());
        for url in urls {
            let plugin = plugins
                .find(&url.url)
                .map_err(|scheme| failure(direction, &format!("no plugin knows {scheme}:// URLs"), 0))?;
            batches.entry(plugin).or_default().push(url);
        }
        for (plugin, urls) in batches {
            for batch in urls.chunks(if plugin.takes_many { urls.len() } else { 1 }) {
                Box::pin(self.run_plugin(plugin, batch, direction)).await?;
            }
        }
        Ok(())
    }

    async fn run_plugin(&self, plugin: &Plugin, urls: &[&Url], direction: Direction) -> Result<(), Cause> {
        let [wanted, results] =
            ["in", "out"].map(|end| self.folder.join(format!(".plugin.{:x}.{end}", fastrand::u64(..))));
        let mut launch = Launch { program: plugin.program.clone(), ..self.confined()? };
        launch.arguments.extend(plugin.command.map(String::from));
        // The job's own plugin learns of the site's proxies, and of nothing else in the startd's environment.
        let is_shown =
            |name: &str| !plugin.program.starts_with(&self.folder) || name.to_lowercase().ends_with("_proxy");
        own_environment()
            .filter(|(name, _)| is_shown(name) && !name.starts_with("X509_"))
            .for_each(|(name, value)| _ = launch.environment.entry(name).or_insert(value));
        let mut list = String::new();
        for Url { url, file } in urls {
            let (url, file) = (url.clone(), file.to_string_lossy().into_owned());
            let _ = writeln!(list, "[ Url = {}; LocalFileName = {} ]", quoted(&url), quoted(&file));
            launch.arguments.extend(
                (!plugin.takes_many)
                    .then(|| if direction == Direction::In { [url, file] } else { [file, url] })
                    .into_iter()
                    .flatten(),
            );
        }
        if plugin.takes_many {
            launch.arguments.extend([
                "-infile".into(),
                wanted.display().to_string(),
                "-outfile".into(),
                results.display().to_string(),
            ]);
            launch.arguments.extend((direction == Direction::Out).then(|| "-upload".into()));
        }
        let path = wanted.clone();
        let written = acting_as(&self.account, move || File::create_new(path)?.write_all(list.as_bytes())).await;
        written.map_err(|why| failure(direction, &format!("cannot write the list for a plugin: {why}"), 0))?;

        let mut process = self
            .run
            .startd
            .launcher
            .launch(launch)
            .await
            .map_err(|cause| failure(direction, &cause.text, cause.subcode))?;
        let interruption = tokio::select! {
            () = process.exited() => None,
            cause = self.run.interrupted(direction == Direction::In) => Some(cause),
            () = tokio::time::sleep(self.run.settings.jobs.plugin_timeout) => {
                Some(failure(direction, "the plugin outlasted MAX_FILE_TRANSFER_PLUGIN_LIFETIME", nix::libc::ETIME.into()))
            }
        };
        interruption.iter().for_each(|_| process.signal_all(Signal::KILL));
        let status = process.wait().await.status;
        let read = move || {
            let (file, mut text) =
                (File::options().read(true).custom_flags(O_NOFOLLOW | O_NONBLOCK).open(&results), Vec::new());
            let _ = (fs::remove_file(wanted), fs::remove_file(results));
            file?.take(MAX_RESULTS).read_to_end(&mut text).map(|_| String::from_utf8_lossy(&text).into_owned())
        };
        let results = acting_as(&self.account, read).await.unwrap_or_default();
        match interruption {
            None if status.success() => Ok(()),
            None => {
                let why = first_error(&results)
                    .unwrap_or_else(|| format!("{} ended with {status}", plugin.program.display()));
                Err(failure(direction, &why, i64::from(status.code().unwrap_or(0)) << 8))
            }
            Some(cause) => Err(cause),
        }
    }
}

fn failure(direction: Direction, why: &str, subcode: i64) -> Cause {
    let (code, files) =
        if direction == Direction::In { (code::INPUT_TRANSFER, "input") } else { (code::OUTPUT_TRANSFER, "output") };
    Cause::new(code, format!("Transfer {files} files failure at the execution point. Details: {why}")).with(subcode)
}

/// As a string of the language's newer syntax.
fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"))
}

/// Plugins write their ads in either syntax. A URL's user and query are left out, since they may be secrets.
fn first_error(results: &str) -> Option<String> {
    let value = |(at, name): (usize, &str)| {
        results[at + name.len()..].trim_start().strip_prefix('=')?.trim_start().strip_prefix('"')
    };
    let text = results.match_indices("TransferError").find_map(value)?;
    let end = text.match_indices('"').find(|(at, _)| !text[..*at].ends_with('\\')).map_or(text.len(), |(at, _)| at);
    let plain = |word: &str| match word.split_once("://") {
        Some((scheme, rest)) => {
            format!("{scheme}://{}", rest.split('?').next().and_then(|it| it.rsplit('@').next()).unwrap_or_default())
        }
        None => word.into(),
    };
    Some(Vec::from_iter(text[..end].split(' ').map(plain)).join(" ").chars().take(MAX_REASON).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plugins_complaint_is_passed_on_without_the_secrets_of_its_url() {
        let results =
            r#"[ TransferErrorData = {}; TransferError = "404 for https://me:pw@host/f?token=hush \"now\""; X = "y" ]"#;
        assert_eq!(first_error(results).unwrap(), r#"404 for https://host/f \"now\""#);
        assert_eq!(first_error("TransferSuccess = true\nTransferError"), None);
    }
}
