//! One entry of `DAEMON_LIST`, as the master's config describes it.

use std::path::{Path, PathBuf};

use eyrie_config::{BadKnob, Config};

pub(super) const MASTER: &str = "MASTER";
pub(super) const COLLECTOR: &str = "COLLECTOR";
pub(super) const NEGOTIATOR: &str = "NEGOTIATOR";
pub(super) const SCHEDD: &str = "SCHEDD";
pub(super) const STARTD: &str = "STARTD";
const SHARED_PORT: &str = "SHARED_PORT";

/// HTCondor's own daemons. They know their names; any other is told its name with `-local-name`.
const STOCK_NAMES: &str = "MASTER STARTD SCHEDD KBDD COLLECTOR NEGOTIATOR EVENTD CREDD HAD REPLICATION JOB_ROUTER \
                           ROOSTER SHARED_PORT DEFRAG GANGLIAD ANNEXD PLACEMENTD";

#[derive(Clone)]
pub(super) struct DaemonListEntry {
    pub(super) name: String,
    pub(super) program: Option<PathBuf>,
    pub(super) arguments: Vec<String>,
    pub(super) environment: Vec<(String, String)>,
    /// The subsystem of the program that it names, if that is one of HTCondor's.
    pub(super) subsystem: Option<&'static str>,
    /// Whether it takes HTCondor's commands and arguments.
    pub(super) is_condor: bool,
    /// Whether Eyrie plays it, rather than starting the program.
    pub(super) is_played: bool,
    /// Whether the program to start is Eyrie's own, as it is for a role that acts for users and so must keep root.
    pub(super) is_apart: bool,
}

impl DaemonListEntry {
    /// The master itself comes last.
    pub(super) fn all(master: &Config) -> Result<Vec<Self>, BadKnob> {
        let names = |knob| {
            master
                .list(knob)
                .map(|words| words.iter().map(|word| word.trim_start_matches('+').to_uppercase()).collect::<Vec<_>>())
        };
        let stock = names("EYRIE_STOCK_DAEMONS")?;
        let condor = names("DC_DAEMON_LIST")?;
        if stock.iter().any(|name| name == MASTER || name == SHARED_PORT) {
            return Err(
                master.bad("EYRIE_STOCK_DAEMONS", "to keep a stock master and shared port, run Eyrie under them")
            );
        }
        let programs = STOCK_NAMES.split_whitespace().map(|name| Ok((name, master.optional::<PathBuf>(name)?)));
        let programs = programs.collect::<Result<Vec<_>, BadKnob>>()?;
        let mut entries: Vec<Self> = Vec::new();
        for name in names("DAEMON_LIST")?
            .into_iter()
            .filter(|name| name != MASTER && name != SHARED_PORT)
            .chain([MASTER.into()])
        {
            if entries.iter().any(|entry| entry.name == name) {
                continue;
            }
            let program = master.optional::<PathBuf>(&name)?;
            let by_name = programs.iter().find(|(known, _)| *known == name);
            let by_program = || programs.iter().find(|(_, its)| is_same_program(its.as_deref(), program.as_deref()));
            let subsystem = by_name.or_else(by_program).map(|found| found.0);
            let is_played =
                (subsystem == Some(COLLECTOR) || name == NEGOTIATOR || name == MASTER) && !stock.contains(&name);
            let arguments = master.arguments(&format!("{name}_ARGS"))?;
            let environment = master.environment(&format!("{name}_ENVIRONMENT"))?;
            let is_condor = subsystem.is_some() || condor.contains(&name);
            let is_apart = matches!(subsystem, Some(SCHEDD | STARTD)) && !stock.contains(&name);
            entries.push(Self { name, program, arguments, environment, subsystem, is_condor, is_played, is_apart });
        }
        Ok(entries)
    }

    /// The entry that a stock master has started this process for.
    pub(super) fn child(subsystem: &'static str, arguments: &[String]) -> Self {
        let arguments = arguments.to_vec();
        let environment = Vec::new();
        let program = None;
        let entry = Self {
            name: subsystem.into(),
            program,
            arguments,
            environment,
            subsystem: Some(subsystem),
            is_condor: true,
            is_played: true,
            is_apart: false,
        };
        Self { name: entry.local_name().unwrap_or(subsystem).to_uppercase(), ..entry }
    }

    /// What follows one of these flags in its arguments.
    pub(super) fn option(&self, flags: &[&str]) -> Option<&str> {
        self.arguments.windows(2).find(|pair| flags.contains(&pair[0].as_str())).map(|pair| pair[1].as_str())
    }

    /// The prefix of its own knobs.
    pub(super) fn local_name(&self) -> Option<&str> {
        self.option(&["-local-name"]).or((self.subsystem != Some(&self.name)).then_some(&self.name))
    }
}

fn is_same_program(a: Option<&Path>, b: Option<&Path>) -> bool {
    a.is_some() && a.and_then(Path::file_name) == b.and_then(Path::file_name)
}

#[cfg(test)]
mod tests {
    use eyrie_config::ConfigSource;

    use super::*;

    #[test]
    fn collectors_are_known_by_their_program_and_others_are_left_to_stock() {
        let text = "C2 = $(COLLECTOR)\nC3 = /opt/condor_collector\nC3_ARGS = -local-name third\nTOOL = /bin/tool\n\
                    DAEMON_LIST = master c2 C3 C2 SCHEDD NEGOTIATOR TOOL SHARED_PORT\nEYRIE_STOCK_DAEMONS = negotiator";
        let entries = DaemonListEntry::all(&Config::load(&ConfigSource::text(text), MASTER, None).unwrap()).unwrap();
        let seen: Vec<_> =
            entries.iter().map(|entry| (&*entry.name, entry.is_played, entry.is_condor, entry.local_name())).collect();
        let expected = [
            ("C2", true, true, Some("C2")),
            ("C3", true, true, Some("third")),
            ("SCHEDD", false, true, None),
            ("NEGOTIATOR", false, true, None),
            ("TOOL", false, false, Some("TOOL")),
            ("MASTER", true, true, None),
        ];
        assert_eq!(seen, expected);
    }
}
