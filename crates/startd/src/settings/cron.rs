//! The knobs of startd cron: `STARTD_CRON_JOBLIST` and `STARTD_CRON_<name>_*`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use eyrie_config::{BadKnob, Config};

#[derive(Clone)]
pub(crate) struct CronJobSettings {
    pub(crate) name: String,
    pub(crate) program: PathBuf,
    pub(crate) arguments: Vec<String>,
    pub(crate) environment: Vec<(String, String)>,
    pub(crate) working_folder: PathBuf,
    /// What is put before the name of each attribute that the program prints.
    pub(crate) prefix: String,
    /// The numbers of the slots that get those attributes. All slots do if this is empty.
    pub(crate) slots: Vec<usize>,
    pub(crate) mode: CronMode,
    pub(crate) period: Duration,
    /// Whether a run that is still going at the end of its period is killed.
    pub(crate) kills_late_run: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CronMode {
    /// The period is the time from one start to the next.
    Periodic,
    /// The period is the time from an exit to the next start.
    WaitForExit,
    OneShot,
}

impl CronJobSettings {
    /// A name that is listed twice, in whatever case, gives one job.
    pub(crate) fn read_all(config: &Config) -> Result<Vec<Self>, BadKnob> {
        let listed = config.list("STARTD_CRON_JOBLIST")?;
        let names = BTreeMap::from_iter(listed.into_iter().map(|name| (name.to_uppercase(), name)));
        names.into_values().map(|name| Self::read(config, name)).collect()
    }

    fn read(config: &Config, name: String) -> Result<Self, BadKnob> {
        let knob = |part| format!("STARTD_CRON_{name}_{part}");
        let mode = match config.get(&knob("MODE"))?.map(|mode| mode.to_lowercase()).as_deref() {
            None | Some("periodic") => CronMode::Periodic,
            Some("waitforexit") => CronMode::WaitForExit,
            Some("oneshot") => CronMode::OneShot,
            Some(_) => return Err(config.bad(&knob("MODE"), "Eyrie has Periodic, WaitForExit and OneShot")),
        };
        let period = match config.get(&knob("PERIOD"))? {
            None if mode != CronMode::Periodic => Some(Duration::ZERO),
            text => parse_period(&text.unwrap_or_default()),
        };
        let slots = config.list(&knob("SLOTS"))?.iter().map(|number| number.parse()).collect::<Result<_, _>>();
        Ok(Self {
            program: config.path(&knob("EXECUTABLE"))?,
            arguments: config.arguments(&knob("ARGS"))?,
            environment: config.environment(&knob("ENV"))?,
            working_folder: config.optional(&knob("CWD"))?.unwrap_or("/".into()),
            prefix: config.get(&knob("PREFIX"))?.unwrap_or_default(),
            slots: slots.map_err(|_| config.bad(&knob("SLOTS"), "expected the numbers of slots"))?,
            period: period.ok_or_else(|| config.bad(&knob("PERIOD"), "expected a time such as 90, 90s, 5m or 2h"))?,
            kills_late_run: config.optional(&knob("KILL"))?.unwrap_or(false) && mode == CronMode::Periodic,
            mode,
            name,
        })
    }
}

fn parse_period(text: &str) -> Option<Duration> {
    const UNITS: [(char, u64); 3] = [('s', 1), ('m', 60), ('h', 3600)];
    let text = text.to_lowercase();
    let with_unit = UNITS.into_iter().find_map(|(letter, seconds)| Some((text.strip_suffix(letter)?, seconds)));
    let (digits, unit_seconds) = with_unit.unwrap_or((&text, 1));
    Some(Duration::from_secs(u64::from(digits.trim().parse::<u32>().ok()?) * unit_seconds))
}
