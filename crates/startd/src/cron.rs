//! Startd cron: running the administrator's programs, whose output becomes attributes of the slots.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, AdBuilder, Expr, split_line, text_from_bytes};
use eyrie_exec::{LaunchError, LaunchSpec, Launcher, own_environment};
use eyrie_host::Instant;
use eyrie_os_user::OsUser;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::time::{sleep, sleep_until, timeout};
use tracing::warn;

use crate::settings::{CronJobSettings, CronMode};
use crate::shared_machine::SharedMachine;

/// The most bytes that a program may print for one ad.
const MAX_AD_BYTES: u64 = 1 << 20;

/// The task of one cron job.
pub(crate) struct CronRunner {
    pub(crate) job: CronJobSettings,
    pub(crate) machine: Arc<SharedMachine>,
    pub(crate) launcher: Launcher,
    pub(crate) user: Arc<OsUser>,
}

#[derive(Debug, thiserror::Error)]
enum CronError {
    #[error(transparent)]
    Launch(#[from] LaunchError),
    #[error(transparent)]
    Read(#[from] io::Error),
    #[error("it outlasted its period")]
    TooSlow,
    #[error("it printed over {MAX_AD_BYTES} bytes for one ad")]
    TooMuchOutput,
    #[error("it printed a line that is not `Name = expression`")]
    BadLine,
}

impl CronRunner {
    pub(crate) async fn run(self) {
        let period = self.job.period.max(Duration::from_secs(1));
        let time_limit = if self.job.kills_late_run { period } else { Duration::MAX };
        loop {
            let started_at = Instant::now();
            if let Err(why) = timeout(time_limit, self.run_once()).await.unwrap_or(Err(CronError::TooSlow)) {
                warn!("the cron job {} failed, and its attributes stay as they were: {why}", self.job.name);
            }
            match self.job.mode {
                CronMode::Periodic => sleep_until(started_at + period).await,
                CronMode::WaitForExit => sleep(period).await,
                CronMode::OneShot => return,
            }
        }
    }

    async fn run_once(&self) -> Result<(), CronError> {
        let job = &self.job;
        let mut spec = LaunchSpec::new(job.program.clone(), self.user.clone(), job.working_folder.clone());
        spec.arguments.clone_from(&job.arguments);
        spec.environment.extend(own_environment().chain(job.environment.clone()));
        let (mut process, output) = self.launcher.launch_with_output(spec).await?;
        let ((), exit) = tokio::try_join!(self.read_ads(output), async { Ok(process.wait().await) })?;
        if !exit.status.success() {
            warn!("the cron job {} ended with {}", job.name, exit.status);
        }
        Ok(())
    }

    /// Publishes each ad as soon as it is whole. An ad ends with a line that starts with `-`, or with the output.
    async fn read_ads(&self, output: impl AsyncRead + Unpin) -> Result<(), CronError> {
        let mut output = BufReader::new(output).take(MAX_AD_BYTES);
        let mut ad: Option<AdBuilder> = None;
        let mut bytes = Vec::new();
        while output.read_until(b'\n', &mut bytes).await? > 0 {
            if output.limit() == 0 {
                return Err(CronError::TooMuchOutput);
            }
            let line = text_from_bytes(&bytes).trim_start_matches('\u{feff}').trim().to_owned();
            bytes.clear();
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            if let Some(separator) = line.strip_prefix('-') {
                // An ad with no attributes leaves the last one standing, as in HTCondor.
                if let Some(ad) = ad.take() {
                    self.publish(tag_of(separator), ad);
                }
                output.set_limit(MAX_AD_BYTES);
                continue;
            }
            let assignment = split_line(&line).filter(|(_, value)| Expr::parse(value).is_ok());
            let (name, value) = assignment.ok_or(CronError::BadLine)?;
            ad.get_or_insert_with(Ad::builder).set_text(&format!("{}{name}", self.job.prefix), value);
        }
        if let Some(ad) = ad {
            self.publish("", ad);
        }
        Ok(())
    }

    fn publish(&self, tag: &str, ad: AdBuilder) {
        self.machine.update(|machine| {
            if machine.cron_ads.replace(&self.job, tag, ad, machine.now) {
                machine.mark_all_changed();
            }
        });
    }
}

/// The name that an ad gets from the line that ends it. A word with a colon, such as `update:true`, is an option instead.
fn tag_of(separator: &str) -> &str {
    match separator.split([' ', '\t', ',']).find(|word| !word.is_empty()) {
        Some(word) if !word.contains(':') => word,
        _ => "",
    }
}
