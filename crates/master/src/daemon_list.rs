//! The entries of `DAEMON_LIST`, as the master's config describes them.

use std::path::{Path, PathBuf};

use eyrie_config::{BadKnob, Config};

pub(crate) const MASTER: &str = "MASTER";
pub(crate) const COLLECTOR: &str = "COLLECTOR";
pub(crate) const NEGOTIATOR: &str = "NEGOTIATOR";
pub(crate) const SCHEDD: &str = "SCHEDD";
pub(crate) const STARTD: &str = "STARTD";
pub(crate) const SHARED_PORT: &str = "SHARED_PORT";

/// HTCondor's own daemons. They know their names; any other is told its name with `-local-name`.
const SUBSYSTEMS: &str = "MASTER STARTD SCHEDD KBDD COLLECTOR NEGOTIATOR EVENTD CREDD HAD REPLICATION JOB_ROUTER \
                          ROOSTER SHARED_PORT DEFRAG GANGLIAD ANNEXD PLACEMENTD";

#[derive(Clone)]
pub(crate) struct DaemonListEntry {
    /// In upper case. The knob of this name gives `program`, and it is the prefix of `_ARGS` and `_ENVIRONMENT`.
    pub(crate) name: String,
    pub(crate) program: Option<PathBuf>,
    pub(crate) arguments: Vec<String>,
    pub(crate) environment: Vec<(String, String)>,
    /// The subsystem of the program that it names, if that is one of HTCondor's.
    pub(crate) subsystem: Option<&'static str>,
    /// Whether it is built on HTCondor's DaemonCore, and so takes its flags and commands, and reports to its master.
    pub(crate) uses_daemon_core: bool,
    pub(crate) runs_as: RunsAs,
}

/// How the master runs an entry.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RunsAs {
    /// Tasks in this process.
    InProcess,
    /// Another process of Eyrie's, for a daemon that acts for users and so must keep root.
    EyrieChild,
    /// The program that its knob names.
    Program,
}

impl DaemonListEntry {
    /// Every entry once, with the master last. The shared port is left out, since it is a part of the master.
    pub(crate) fn all(master: &Config) -> Result<Vec<Self>, BadKnob> {
        let stock_daemons = daemon_names(master, "EYRIE_STOCK_DAEMONS")?;
        let daemon_core_list = daemon_names(master, "DC_DAEMON_LIST")?;
        let is_part_of_master = |name: &String| name == MASTER || name == SHARED_PORT;
        if stock_daemons.iter().any(is_part_of_master) {
            let advice = "to keep a stock master and shared port, run Eyrie under them";
            return Err(master.bad("EYRIE_STOCK_DAEMONS", advice));
        }
        let mut programs = Vec::new();
        for subsystem in SUBSYSTEMS.split_whitespace() {
            programs.push((subsystem, master.optional::<PathBuf>(subsystem)?));
        }
        let mut names = daemon_names(master, "DAEMON_LIST")?;
        names.retain(|name| !is_part_of_master(name));
        names.push(MASTER.into());

        let mut entries = Vec::<Self>::new();
        for name in names {
            if entries.iter().any(|entry| entry.name == name) {
                continue;
            }
            let program = master.optional::<PathBuf>(&name)?;
            let subsystem = subsystem_of(&name, program.as_deref(), &programs);
            let runs_as = match subsystem {
                _ if stock_daemons.contains(&name) => RunsAs::Program,
                _ if name == MASTER || name == NEGOTIATOR => RunsAs::InProcess,
                Some(COLLECTOR) => RunsAs::InProcess,
                Some(SCHEDD | STARTD) => RunsAs::EyrieChild,
                _ => RunsAs::Program,
            };
            entries.push(Self {
                arguments: master.arguments(&format!("{name}_ARGS"))?,
                environment: master.environment(&format!("{name}_ENVIRONMENT"))?,
                uses_daemon_core: subsystem.is_some() || daemon_core_list.contains(&name),
                name,
                program,
                subsystem,
                runs_as,
            });
        }
        Ok(entries)
    }

    /// The entry of a process that runs one daemon alone, and was started with these arguments.
    pub(crate) fn alone(subsystem: &'static str, arguments: &[String]) -> Self {
        Self {
            name: flag_value(arguments, &["-local-name"]).unwrap_or(subsystem).to_uppercase(),
            program: None,
            arguments: arguments.to_vec(),
            environment: Vec::new(),
            subsystem: Some(subsystem),
            uses_daemon_core: true,
            runs_as: RunsAs::InProcess,
        }
    }

    /// The prefix of the knobs that are for this daemon alone.
    pub(crate) fn local_name(&self) -> Option<&str> {
        let is_named_for_subsystem = self.subsystem == Some(&self.name);
        flag_value(&self.arguments, &["-local-name"]).or((!is_named_for_subsystem).then_some(&self.name))
    }
}

/// The argument that follows the first of these flags.
pub(crate) fn flag_value<'a>(arguments: &'a [String], flags: &[&str]) -> Option<&'a str> {
    arguments.windows(2).find(|pair| flags.contains(&pair[0].as_str())).map(|pair| pair[1].as_str())
}

/// `MASTER_<NAME>_CONTROLLER`: the daemon that turns this one on and off, as HAD does a negotiator.
pub(crate) fn controller_of(master: &Config, name: &str) -> Result<Option<String>, BadKnob> {
    Ok(master.get(&format!("MASTER_{name}_CONTROLLER"))?.map(|controller| controller.to_uppercase()))
}

fn daemon_names(master: &Config, knob: &str) -> Result<Vec<String>, BadKnob> {
    Ok(master.list(knob)?.iter().map(|word| word.trim_start_matches('+').to_uppercase()).collect())
}

/// The subsystem of that name, or else the one whose program has the same file name.
fn subsystem_of(
    name: &str,
    program: Option<&Path>,
    programs: &[(&'static str, Option<PathBuf>)],
) -> Option<&'static str> {
    let has_same_program = |other: &Option<PathBuf>| {
        other.is_some() && other.as_deref().and_then(Path::file_name) == program.and_then(Path::file_name)
    };
    let by_name = programs.iter().find(|(subsystem, _)| *subsystem == name);
    let (subsystem, _) = by_name.or_else(|| programs.iter().find(|(_, other)| has_same_program(other)))?;
    Some(subsystem)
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
        let seen =
            entries.iter().map(|entry| (&*entry.name, entry.runs_as, entry.uses_daemon_core, entry.local_name()));
        let expected = [
            ("C2", RunsAs::InProcess, true, Some("C2")),
            ("C3", RunsAs::InProcess, true, Some("third")),
            ("SCHEDD", RunsAs::EyrieChild, true, None),
            ("NEGOTIATOR", RunsAs::Program, true, None),
            ("TOOL", RunsAs::Program, false, Some("TOOL")),
            ("MASTER", RunsAs::InProcess, true, None),
        ];
        assert_eq!(Vec::from_iter(seen), expected);
    }
}
