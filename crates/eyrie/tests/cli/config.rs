//! `eyrie config`.

use std::process::{Command, Stdio};

use serde_json::json;
use tempfile::TempDir;

/// `eyrie config`, in a directory whose file `root` holds `text`.
fn command(text: &str, arguments: &str) -> (Command, TempDir) {
    let directory = TempDir::new().unwrap();
    std::fs::write(directory.path().join("root"), format!("{text}\nUSER_CONFIG_FILE =\n")).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_eyrie"));
    command.env_clear().env("CONDOR_CONFIG", "root").env("_CONDOR_NETWORK_HOSTNAME", "cm.example");
    command.current_dir(&directory).arg("config").args(arguments.split(' '));
    (command, directory)
}

/// Exit status, standard output and standard error.
fn outcome(command: &mut Command) -> (i32, String, String) {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

fn run(text: &str, arguments: &str) -> (i32, String, String) {
    let (mut command, _directory) = command(text, arguments);
    outcome(&mut command)
}

#[test]
fn an_undefined_knob_gives_status_1_and_the_others_still_print() {
    assert_eq!(run("A = $(HOSTNAME)", "A B HOUR"), (1, "cm\n3600\n".into(), "Not defined: B\n".into()));
}

#[test]
fn verbose_shows_the_place_the_raw_value_and_the_default() {
    let (status, out, _) = run("COLLECTOR.QUERY_TIMEOUT = $(HOUR)", "--subsystem COLLECTOR --verbose QUERY_TIMEOUT");
    let expected =
        "QUERY_TIMEOUT = 3600\n # at: root, line 1\n # raw: COLLECTOR.QUERY_TIMEOUT = $(HOUR)\n # default: 60\n";
    assert_eq!((status, &*out), (0, expected));
}

#[test]
fn dump_selects_by_part_of_the_name() {
    let text = "Site_B = $(SITE_A)2\nSITE_A = 1";
    assert_eq!(run(text, "--dump site_").1, "SITE_A = 1\nSite_B = 12\n");
    let parsed: serde_json::Value = serde_json::from_str(&run(text, "--json --dump site_").1).unwrap();
    let expected = json!({
        "name": "Site_B", "value": "12", "set_as": "Site_B", "raw": "$(SITE_A)2", "origin": "root, line 1", "default": null
    });
    assert_eq!(parsed[1], expected);
}

#[test]
fn the_environment_overrides_files_or_replaces_them() {
    let (mut command, _directory) = command("A = file", "A");
    assert_eq!(outcome(command.env("_condor_a", "$(A) $ENV(WORD)").env("WORD", "env")).1, "file env\n");
    assert_eq!(outcome(command.env("CONDOR_CONFIG", "ONLY_ENV").env("_CONDOR_USER_CONFIG_FILE", "")).1, " env\n");
    assert_eq!(outcome(command.env("CONDOR_CONFIG", "/bin/echo A = piped |")).1, "piped env\n");
}

#[test]
fn a_broken_config_gives_status_2_and_no_output() {
    for text in ["A = 1\noops", "A = $(B)\nB = $(A)"] {
        let (status, out, error) = run(text, "--json A");
        assert_eq!((status, &*out), (2, ""));
        assert!(error.contains("root, line "), "{error}");
    }
}

#[test]
fn a_closed_pipe_ends_the_output_quietly() {
    let (mut command, _directory) = command("", "--dump");
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert_eq!(outcome(command.stdout(Stdio::from(writer))), (0, String::new(), String::new()));
}
