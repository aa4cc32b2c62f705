//! The command line of `condor_master`, which Eyrie takes when it is run through a link of that name.
//!
//! HTCondor's flags have one dash, and most are known by their first letter, so clap cannot parse them.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::str::FromStr;
use std::time::Duration;

use eyrie_master::{MasterFlags, MasterPlacement};
use eyrie_wire::{PLATFORM, VERSION};

const USAGE: &str = "\
Usage: condor_master [FLAG]...

This is Eyrie, in the place of HTCondor's master. It runs the daemons of DAEMON_LIST.

  -b                Go into the background, once the daemons have started (the default)
  -f                Stay in the foreground
  -t                Stay in the foreground, and write the master's log to standard error
  -c FILE           Read this config, and not CONDOR_CONFIG
  -local-name NAME  Also read the knobs with the prefix NAME.
  -n NAME           Use this name, and not MASTER_NAME
  -p PORT           Listen on this port
  -sock NAME        Use this name on the shared port
  -l FOLDER         Keep the master's log and address file here, and not in LOG
  -a SUFFIX         Add .SUFFIX to the name of the master's log
  -d                Add this host's address and the process id to LOG, SPOOL and EXECUTE
  -pidfile FILE     Write the process id to this file
  -r MINUTES        Stop gracefully after this long
  -k FILE           Stop the master whose process id is in this file, and wait for it
  -q                Keep an error in the config short, as Eyrie always does
  -v                Print the version of HTCondor that Eyrie speaks
  -h                Print this help
";

/// What the command line asks for.
#[derive(Debug, PartialEq)]
enum MasterCommand {
    Run(MasterFlags),
    Kill { flags: MasterFlags, pid_file: PathBuf },
    PrintVersion,
    PrintHelp,
}

#[derive(Debug, PartialEq, thiserror::Error)]
enum MasterFlagError {
    #[error("{0} needs another argument")]
    MissingValue(String),
    #[error("{flag} needs {expected}, and not {found:?}")]
    BadValue { flag: String, expected: &'static str, found: String },
    #[error("Eyrie does not take {0}; `condor_master -h` lists the flags that it does")]
    Unknown(String),
    #[error("the argument {0:?} is not UTF-8")]
    NotUtf8(OsString),
}

/// Whether the program was started under the name `condor_master`.
pub(crate) fn is_program_name() -> bool {
    let program = std::env::args_os().next().unwrap_or_default();
    Path::new(&program).file_name().is_some_and(|name| name == "condor_master")
}

pub(crate) fn run() -> anyhow::Result<ExitCode> {
    let arguments =
        std::env::args_os().skip(1).map(|argument| argument.into_string().map_err(MasterFlagError::NotUtf8));
    match parse(arguments.collect::<Result<_, _>>()?)? {
        MasterCommand::Run(flags) => return eyrie_master::run_as_condor_master(&flags),
        MasterCommand::Kill { flags, pid_file } => eyrie_master::kill_master(&flags, pid_file)?,
        MasterCommand::PrintVersion => writeln!(io::stdout(), "{VERSION}\n{PLATFORM}")?,
        MasterCommand::PrintHelp => write!(io::stdout(), "{USAGE}")?,
    }
    Ok(ExitCode::SUCCESS)
}

fn parse(arguments: Vec<String>) -> Result<MasterCommand, MasterFlagError> {
    let mut flags = MasterFlags::default();
    let mut pid_file_to_kill = None;
    let mut arguments = arguments.into_iter();
    while let Some(flag) = arguments.next() {
        let mut value = || arguments.next().ok_or_else(|| MasterFlagError::MissingValue(flag.clone()));
        match short_form(&flag) {
            // As in HTCondor, -t keeps the master in the foreground whatever else is given.
            "-b" | "-f" if flags.placement == MasterPlacement::Terminal => {}
            "-b" => flags.placement = MasterPlacement::Background,
            "-f" => flags.placement = MasterPlacement::Foreground,
            "-t" => flags.placement = MasterPlacement::Terminal,
            "-c" => flags.config = Some(value()?),
            "-local-name" => flags.local_name = Some(value()?),
            "-n" => flags.name = Some(value()?),
            "-p" => flags.port = Some(number(&flag, value()?, "a port number")?),
            "-sock" => flags.sock = Some(value()?),
            "-l" => flags.log_folder = Some(value()?),
            "-a" => flags.log_suffix = Some(value()?),
            "-d" | "-dynamic" => flags.has_dynamic_folders = true,
            "-pidfile" => flags.pid_file = Some(value()?.into()),
            "-r" => {
                let minutes: u32 = number(&flag, value()?, "a number of minutes")?;
                flags.run_for = (minutes > 0).then(|| Duration::from_mins(minutes.into()));
            }
            "-k" => pid_file_to_kill = Some(value()?.into()),
            // This shortens HTCondor's advice about a missing config, which Eyrie gives in one line anyway.
            "-q" => {}
            "-v" | "--version" => return Ok(MasterCommand::PrintVersion),
            "-h" | "--help" => return Ok(MasterCommand::PrintHelp),
            _ => return Err(MasterFlagError::Unknown(flag)),
        }
    }
    Ok(match pid_file_to_kill {
        Some(pid_file) => MasterCommand::Kill { flags, pid_file },
        None => MasterCommand::Run(flags),
    })
}

/// HTCondor reads `-f`, `-fore` and `-foreground` alike, except where a longer name has a meaning of its own.
fn short_form(flag: &str) -> &str {
    const SPELT_OUT: [&str; 6] = ["--", "-a2", "-d", "-ht", "-local-name", "-s"];
    if flag.starts_with("-pi") {
        "-pidfile"
    } else if flag == "-ld" || SPELT_OUT.iter().any(|prefix| flag.starts_with(prefix)) {
        flag
    } else {
        flag.get(..2).unwrap_or(flag)
    }
}

fn number<T: FromStr>(flag: &str, text: String, expected: &'static str) -> Result<T, MasterFlagError> {
    text.parse().map_err(|_| MasterFlagError::BadValue { flag: flag.into(), expected, found: text })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_line(line: &str) -> Result<MasterCommand, MasterFlagError> {
        parse(line.split_whitespace().map(String::from).collect())
    }

    #[test]
    fn long_and_short_flags_mean_the_same() {
        let expected = MasterCommand::Run(MasterFlags {
            placement: MasterPlacement::Foreground,
            config: Some("a".into()),
            local_name: Some("b".into()),
            log_folder: Some("c".into()),
            pid_file: Some("d".into()),
            port: Some(5),
            run_for: Some(Duration::from_secs(120)),
            ..MasterFlags::default()
        });
        assert_eq!(parse_line("-f -c a -local-name b -l c -pi d -p 5 -r 2").as_ref(), Ok(&expected));
        assert_eq!(parse_line("-foreground -config a -local-name b -log c -pidfile d -port 5 -runfor 2"), Ok(expected));
    }

    #[test]
    fn the_last_of_b_and_f_counts_unless_t_is_given() {
        for (line, placement) in [
            ("", MasterPlacement::Background),
            ("-f -b", MasterPlacement::Background),
            ("-b -f", MasterPlacement::Foreground),
            ("-t -b", MasterPlacement::Terminal),
        ] {
            assert_eq!(parse_line(line), Ok(MasterCommand::Run(MasterFlags { placement, ..MasterFlags::default() })));
        }
    }

    #[test]
    fn what_is_not_honoured_is_refused() {
        for flag in ["-ld", "-a2", "-http", "-dyn", "-socket", "-x", "-", "-é", "--foreground", "serve"] {
            assert_eq!(parse_line(flag), Err(MasterFlagError::Unknown(flag.into())));
        }
        assert_eq!(parse_line("-f -pidfile").unwrap_err().to_string(), "-pidfile needs another argument");
        assert_eq!(parse_line("-p 70000").unwrap_err().to_string(), "-p needs a port number, and not \"70000\"");
    }
}
