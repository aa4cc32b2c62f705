//! The knobs of the log: its level, its format, and each daemon's file.

use std::path::PathBuf;

use eyrie_config::{BadKnob, Config};
use tracing_subscriber::filter::LevelFilter;

/// `EYRIE_LOG_FORMAT`.
#[derive(Clone, Copy, Default)]
pub(crate) enum LogFormat {
    #[default]
    Text,
    Json,
}

/// Which lines go to standard error.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum StderrUse {
    #[default]
    EveryLine,
    /// Only those of a daemon that has no file, as in HTCondor.
    LinesWithoutFile,
}

/// Where the lines of this process go.
pub(crate) struct LogOutputs {
    /// Each daemon's name in `DAEMON_LIST`, and its file. The last also takes the lines that belong to no daemon.
    pub(crate) files: Vec<(String, Option<LogFileSettings>)>,
    pub(crate) stderr: StderrUse,
}

/// One daemon's log file.
#[derive(Clone)]
pub(crate) struct LogFileSettings {
    pub(super) path: PathBuf,
    pub(super) limit: RotationLimit,
    /// How many rotated files to keep.
    pub(super) rotations: usize,
}

/// `MAX_<SUBSYS>_LOG`: when a file is rotated. 0 means never.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum RotationLimit {
    Bytes(u64),
    Seconds(u64),
}

/// The daemons of a process share a level, so any one of them can ask for detail.
pub(crate) fn log_level(daemons: &[&Config]) -> Result<LevelFilter, BadKnob> {
    const DETAIL_FLAGS: [&str; 3] = ["D_FULLDEBUG", "D_ALL", "D_ALWAYS:2"];
    let mut flags = Vec::new();
    for config in daemons {
        flags.extend(config.list("ALL_DEBUG")?);
        flags.extend(config.list(&format!("{}_DEBUG", config.subsystem()))?);
    }
    let wants_detail = flags.iter().any(|flag| DETAIL_FLAGS.contains(&flag.to_uppercase().as_str()));
    Ok(if wants_detail { LevelFilter::TRACE } else { LevelFilter::INFO })
}

impl LogFormat {
    pub(crate) fn read(config: &Config) -> Result<Self, BadKnob> {
        match config.get("EYRIE_LOG_FORMAT")?.map(|format| format.to_lowercase()).as_deref() {
            None | Some("text") => Ok(Self::Text),
            Some("json") => Ok(Self::Json),
            Some(_) => Err(config.bad("EYRIE_LOG_FORMAT", "expected text or json")),
        }
    }
}

impl LogFileSettings {
    /// Gives `None` for a daemon that logs only to standard error. `config` is the daemon's own.
    pub(crate) fn read(config: &Config, master: &Config) -> Result<Option<Self>, BadKnob> {
        let subsystem = config.subsystem();
        let Some(path) = log_path(config, master)? else { return Ok(None) };
        let limit_knob = format!("MAX_{subsystem}_LOG");
        let limit = match config.get(&limit_knob)?.as_deref().and_then(parse_seconds) {
            Some(seconds) => RotationLimit::Seconds(seconds),
            None => RotationLimit::Bytes(config.bytes(&limit_knob)?.unwrap_or(0)),
        };
        let own_rotations = config.optional(&format!("MAX_NUM_{subsystem}_LOG"))?;
        let rotations = own_rotations.or(config.optional("MAX_NUM_DEFAULT_LOG")?).unwrap_or(1).max(1);
        Ok(Some(Self { path, limit, rotations }))
    }
}

/// The value of `<SUBSYS>_LOG`, or `None` if that names no file.
pub(crate) fn log_path(config: &Config, master: &Config) -> Result<Option<PathBuf>, BadKnob> {
    let knob = format!("{}_LOG", config.subsystem());
    let path = config.get(&knob)?;
    // A second daemon of one kind must not write into the first one's log.
    if let Some(local_name) = config.local_name()
        && path == master.get(&knob)?
        && !config.is_set(&format!("{local_name}.{knob}"))
    {
        return Ok(Some(config.path("LOG")?.join(format!("{}Log", camel_case(local_name)))));
    }
    // Eyrie does not write to syslog, and in the background nobody reads standard error.
    if path.as_deref() == Some("SYSLOG") {
        return Ok(Some(config.path("LOG")?.join(format!("{}Log", camel_case(config.subsystem())))));
    }
    Ok(path.filter(|path| !["1>", "2>"].contains(&path.as_str())).map(PathBuf::from))
}

/// `VIEW_SERVER` gives `ViewServer`.
fn camel_case(name: &str) -> String {
    let mut joined = String::new();
    for word in name.to_lowercase().split('_') {
        let mut letters = word.chars();
        joined.extend(letters.next().into_iter().flat_map(char::to_uppercase));
        joined.extend(letters);
    }
    joined
}

/// Reads a time such as `1 Day`.
fn parse_seconds(text: &str) -> Option<u64> {
    const UNITS: [(&str, u64); 5] = [("s", 1), ("min", 60), ("h", 3600), ("d", 86_400), ("w", 604_800)];
    let (count, unit) = text.split_at(text.find(|letter: char| !letter.is_ascii_digit())?);
    let unit = unit.trim().to_lowercase();
    let (_, seconds) = UNITS.iter().find(|(prefix, _)| unit.starts_with(prefix))?;
    count.parse::<u64>().ok()?.checked_mul(*seconds)
}

#[cfg(test)]
mod tests {
    use eyrie_config::ConfigSource;

    use super::*;

    #[test]
    fn a_sub_collectors_log_is_named_after_it_unless_it_is_given_one() {
        let source = ConfigSource::text("LOG = /l\nB.COLLECTOR_LOG = /b\nMAX_DEFAULT_LOG = 2 Days");
        let master = Config::load(&source, "MASTER", None).unwrap();
        let settings = |local_name| {
            LogFileSettings::read(&Config::load(&source, "COLLECTOR", local_name).unwrap(), &master).unwrap().unwrap()
        };
        let paths = [None, Some("VIEW_SERVER2"), Some("B")].map(|local_name| settings(local_name).path);
        assert_eq!(paths, ["/l/CollectorLog", "/l/ViewServer2Log", "/b"].map(PathBuf::from));
        assert_eq!(settings(None).limit, RotationLimit::Seconds(172_800));
    }
}
