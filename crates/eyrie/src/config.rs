//! `eyrie config`: what a knob is set to, and where.

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use eyrie_config::{BadKnob, Config, ConfigSource, RawKnob};
use serde_json::json;

/// Exit status: 0 if every knob has a value, 1 if one is undefined or empty, 2 if the config is broken.
#[derive(clap::Args)]
pub(crate) struct ConfigArgs {
    /// Knobs to print, one value a line
    #[arg(value_name = "NAME", required_unless_present = "dump")]
    names: Vec<String>,

    /// Print every knob, or those whose name contains PATTERN, in any case
    #[arg(long, value_name = "PATTERN", num_args = 0..=1, default_missing_value = "", conflicts_with = "names")]
    dump: Option<String>,

    /// Read the config as this daemon does, such as COLLECTOR or SCHEDD
    #[arg(long, value_name = "SUBSYSTEM", default_value = "TOOL")]
    subsystem: String,

    /// Read the config as the daemon started with this -local-name does
    #[arg(long, value_name = "NAME")]
    local_name: Option<String>,

    /// Also show the file and line that set each knob, its raw value and its default
    #[arg(short, long)]
    verbose: bool,

    /// Print an array with one object for each knob
    #[arg(long)]
    json: bool,
}

const EXIT_UNDEFINED: u8 = 1;
const EXIT_BROKEN: u8 = 2;

pub(crate) fn run(args: ConfigArgs) -> anyhow::Result<ExitCode> {
    let config = match Config::load(&ConfigSource::from_process(), &args.subsystem, args.local_name.as_deref()) {
        Ok(config) => config,
        Err(error) => {
            print_to_stderr(format_args!("error: {error}"));
            return Ok(EXIT_BROKEN.into());
        }
    };
    for warning in config.warnings() {
        print_to_stderr(format_args!("warning: {warning}"));
    }
    Ok(report(&config, &args, &mut BufWriter::new(io::stdout().lock()))?.into())
}

fn report(config: &Config, args: &ConfigArgs, out: &mut impl Write) -> io::Result<u8> {
    let mut status = 0;
    let mut printed = 0;
    for name in selected_names(config, args) {
        let knob = match KnobLookup::read(config, name) {
            Ok(knob) => knob,
            // Going on would repeat the cost and the message for each knob that uses the broken one.
            Err(error) => {
                print_to_stderr(format_args!("error: {error}"));
                status = EXIT_BROKEN;
                break;
            }
        };
        if knob.value.is_none() && args.dump.is_none() {
            let cause = knob.setting.as_ref().map(|setting| format!(" (it is empty: {})", setting.origin));
            print_to_stderr(format_args!("Not defined: {}{}", knob.name, cause.unwrap_or_default()));
            status = EXIT_UNDEFINED;
        }
        if args.json {
            write!(out, "{}\n  {}", if printed == 0 { "[" } else { "," }, knob.to_json())?;
        } else if args.verbose || args.dump.is_some() {
            knob.write_assignment(out, args.verbose)?;
        } else if let Some(value) = &knob.value {
            out.write_all(&eyrie_classad::bytes_from_text(&format!("{value}\n")))?;
        }
        printed += 1;
    }
    match (args.json, printed, status) {
        (false, ..) | (true, 0, EXIT_BROKEN) => {}
        (true, 0, _) => writeln!(out, "[]")?,
        (true, ..) => writeln!(out, "\n]")?,
    }
    out.flush()?;
    Ok(status)
}

fn selected_names(config: &Config, args: &ConfigArgs) -> Vec<String> {
    let Some(pattern) = args.dump.as_deref().map(str::to_ascii_uppercase) else { return args.names.clone() };
    config.names().into_iter().filter(|name| name.to_ascii_uppercase().contains(&pattern)).collect()
}

struct KnobLookup {
    name: String,
    value: Option<String>,
    setting: Option<RawKnob>,
}

impl KnobLookup {
    fn read(config: &Config, name: String) -> Result<Self, BadKnob> {
        // Like condor_config_val, look up the winning spelling afresh, which lets LOCALNAME.SUBSYSTEM.NAME win.
        let winner = config.explain(&name).map_or_else(|| name.clone(), |setting| setting.name);
        let expanded = config.lenient(&winner)?;
        if let Some(fault) = expanded.fault {
            print_to_stderr(format_args!("warning: {fault}"));
        }
        Ok(Self { name, value: expanded.value, setting: config.explain(&winner) })
    }

    fn write_assignment(&self, out: &mut impl Write, verbose: bool) -> io::Result<()> {
        let Some(setting) = &self.setting else { return Ok(()) };
        match &self.value {
            None => writeln!(out, "{} =", self.name)?,
            Some(value) if value.contains('\n') => writeln!(out, "{} @=end\n{value}\n@end", self.name)?,
            Some(value) => out.write_all(&eyrie_classad::bytes_from_text(&format!("{} = {value}\n", self.name)))?,
        }
        if verbose {
            let commented = |text: &str| text.replace('\n', "\n #   ");
            writeln!(out, " # at: {}", setting.origin)?;
            writeln!(out, " # raw: {} = {}", setting.name, commented(&setting.raw))?;
            if let Some(default) = &setting.default {
                writeln!(out, " # default: {}", commented(default))?;
            }
        }
        Ok(())
    }

    fn to_json(&self) -> serde_json::Value {
        let setting = self.setting.as_ref();
        json!({
            "name": self.name,
            "value": self.value,
            "set_as": setting.map(|setting| &setting.name),
            "raw": setting.map(|setting| &setting.raw),
            "origin": setting.map(|setting| setting.origin.to_string()),
            "default": setting.and_then(|setting| setting.default.as_ref()),
        })
    }
}

/// Unlike `eprintln!`, this does not panic when standard error is closed.
fn print_to_stderr(message: std::fmt::Arguments) {
    let _ = writeln!(io::stderr(), "{message}");
}
