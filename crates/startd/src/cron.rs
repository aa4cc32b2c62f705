//! Startd cron: the administrator's programs, whose output becomes attributes of the slots.

mod ads;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use ads::CronAds;
use eyrie_classad::{Ad, AdBuilder, Expr, split_line, text_from_bytes};
use eyrie_config::{BadKnob, Config};
use eyrie_host::Instant;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::time::{sleep, sleep_until, timeout};
use tracing::warn;

use crate::Startd;
use crate::process::{LaunchSpec, own_environment};

/// The most that a program may print for one ad.
const MAX_OUTPUT: u64 = 1 << 20;

#[derive(Clone)]
pub(crate) struct Job {
    pub(crate) name: String,
    program: PathBuf,
    arguments: Vec<String>,
    environment: Vec<(String, String)>,
    folder: PathBuf,
    prefix: String,
    slots: Vec<usize>,
    mode: Mode,
    period: Duration,
    /// Whether a run that is still going at the end of its period is killed.
    is_killed: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    /// From one start to the next.
    Periodic,
    /// From an exit to the next start.
    WaitForExit,
    OneShot,
}

impl Job {
    pub(crate) fn read_all(config: &Config) -> Result<Vec<Self>, BadKnob> {
        let names = BTreeMap::from_iter(
            config.list("STARTD_CRON_JOBLIST")?.into_iter().map(|name| (name.to_uppercase(), name)),
        );
        names.into_values().map(|name| Self::read(config, name)).collect()
    }

    fn read(config: &Config, name: String) -> Result<Self, BadKnob> {
        let knob = |part| format!("STARTD_CRON_{name}_{part}");
        let mode = match config.get(&knob("MODE"))?.map(|mode| mode.to_lowercase()).as_deref() {
            None | Some("periodic") => Mode::Periodic,
            Some("waitforexit") => Mode::WaitForExit,
            Some("oneshot") => Mode::OneShot,
            Some(_) => return Err(config.bad(&knob("MODE"), "Eyrie has Periodic, WaitForExit and OneShot")),
        };
        let period = match config.get(&knob("PERIOD"))? {
            None if mode != Mode::Periodic => Some(Duration::ZERO),
            text => period(&text.unwrap_or_default()),
        };
        let slots = config.list(&knob("SLOTS"))?.iter().map(|number| number.parse()).collect::<Result<_, _>>();
        Ok(Self {
            program: config.path(&knob("EXECUTABLE"))?,
            arguments: config.arguments(&knob("ARGS"))?,
            environment: config.environment(&knob("ENV"))?,
            folder: config.optional(&knob("CWD"))?.unwrap_or("/".into()),
            prefix: config.get(&knob("PREFIX"))?.unwrap_or_default(),
            slots: slots.map_err(|_| config.bad(&knob("SLOTS"), "expected the numbers of slots"))?,
            period: period.ok_or_else(|| config.bad(&knob("PERIOD"), "expected a time such as 90, 90s, 5m or 2h"))?,
            is_killed: config.optional(&knob("KILL"))?.unwrap_or(false) && mode == Mode::Periodic,
            mode,
            name,
        })
    }
}

fn period(text: &str) -> Option<Duration> {
    let text = text.to_lowercase();
    let unit = [('s', 1), ('m', 60), ('h', 3600)]
        .into_iter()
        .find_map(|(letter, unit)| Some((text.strip_suffix(letter)?, unit)));
    let (digits, unit) = unit.unwrap_or((&text, 1));
    Some(Duration::from_secs(u64::from(digits.trim().parse::<u32>().ok()?) * unit))
}

impl Startd {
    pub(crate) async fn keep_running(self: Arc<Self>, job: Job) {
        let period = job.period.max(Duration::from_secs(1));
        loop {
            let began = Instant::now();
            let allowed = if job.is_killed { period } else { Duration::MAX };
            let outcome = timeout(allowed, self.run_once(&job)).await.unwrap_or(Err("it outlasted its period".into()));
            outcome.unwrap_or_else(|why| {
                warn!("the cron job {} failed, and its attributes stay as they were: {why}", job.name)
            });
            match job.mode {
                Mode::Periodic => sleep_until(began + period).await,
                Mode::WaitForExit => sleep(period).await,
                Mode::OneShot => return,
            }
        }
    }

    async fn run_once(self: &Arc<Self>, job: &Job) -> Result<(), String> {
        let mut launch = LaunchSpec::new(job.program.clone(), self.own_account.clone(), job.folder.clone());
        launch.arguments.clone_from(&job.arguments);
        launch.environment.extend(own_environment().chain(job.environment.clone()));
        let (mut process, output) = self.launcher.launch_with_output(launch).await.map_err(|cause| cause.text)?;
        let read = async {
            let mut output = BufReader::new(output).take(MAX_OUTPUT);
            let mut ad = None::<AdBuilder>;
            let mut line = Vec::new();
            while output.read_until(b'\n', &mut line).await.map_err(|why| why.to_string())? > 0 {
                let text = text_from_bytes(&line).trim_start_matches('\u{feff}').trim().to_owned();
                line.clear();
                match split_line(&text).filter(|(_, value)| Expr::parse(value).is_ok()) {
                    _ if output.limit() == 0 => return Err(format!("it printed over {MAX_OUTPUT} bytes for one ad")),
                    _ if text.is_empty() || text.starts_with('#') => {}
                    _ if let Some(separator) = text.strip_prefix('-') => {
                        // An ad with no attributes leaves the last one standing, as in HTCondor.
                        ad.take().into_iter().for_each(|ad| self.publish(job, tag(separator), ad));
                        output.set_limit(MAX_OUTPUT);
                    }
                    Some((name, value)) => {
                        _ = ad.get_or_insert_with(Ad::builder).set_text(&format!("{}{name}", job.prefix), value)
                    }
                    None => return Err("it printed a line that is not `Name = expression`".into()),
                }
            }
            ad.into_iter().for_each(|ad| self.publish(job, "", ad));
            Ok(())
        };
        let ((), ended) = tokio::try_join!(read, async { Ok(process.wait().await) })?;
        if !ended.status.success() {
            warn!("the cron job {} ended with {}", job.name, ended.status);
        }
        Ok(())
    }

    fn publish(self: &Arc<Self>, job: &Job, tag: &str, ad: AdBuilder) {
        self.with(|machine| {
            if machine.reports.replace(job, tag, ad, machine.now) {
                machine.touch_all();
            }
        });
    }
}

/// The name that the line which ends an ad gives it. A word with a colon, such as `update:true`, is an option.
fn tag(separator: &str) -> &str {
    separator
        .split([' ', '\t', ','])
        .find(|word| !word.is_empty())
        .filter(|word| !word.contains(':'))
        .unwrap_or_default()
}
