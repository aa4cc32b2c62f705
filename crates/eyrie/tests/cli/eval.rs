//! `eyrie eval`.

use std::process::{Command, Stdio};

/// Runs `eyrie eval` in a directory that holds `files`. Gives the exit status, standard output and standard error.
fn eval(files: &[(&str, &str)], args: &[&str]) -> (Option<i32>, String, String) {
    let directory = tempfile::tempdir().unwrap();
    for (name, text) in files {
        std::fs::write(directory.path().join(name), text).unwrap();
    }
    let mut command = Command::new(env!("CARGO_BIN_EXE_eyrie"));
    let done = command.current_dir(&directory).env("RUST_BACKTRACE", "0").arg("eval").args(args).output().unwrap();
    (done.status.code(), String::from_utf8(done.stdout).unwrap(), String::from_utf8(done.stderr).unwrap())
}

#[test]
fn each_value_gets_one_line() {
    let (status, out, _) = eval(&[], &["-1 + 3", "-x", "--5", r#"formatTime(0, "a%nb")"#]);
    assert_eq!((status, out.as_str()), (Some(0), "2\nundefined\n5\n\"a\\nb\"\n"));
}

#[test]
fn ads_are_read_in_either_form_however_they_were_saved() {
    let slot = "\u{feff}# a slot\r\nMemory = 4096\r\n\r\n  Path = \"C:\\\"\r\n";
    let job = "# a job\n[\n  RequestMemory = 1024;\n  Note = \"a\\\\b\"\n]\n";
    let args = ["--my", "slot", "--target", "job", "Memory / TARGET.RequestMemory", "Path", "Note"];
    assert_eq!(eval(&[("slot", slot), ("job", job)], &args).1, "4\n\"C:\\\"\n\"a\\b\"\n");
}

#[test]
fn a_line_that_does_not_parse_is_pointed_at_and_the_rest_go_on() {
    let (status, out, errors) = eval(&[("exprs", "1\n2 + * 3\n4\n")], &["--file", "exprs"]);
    assert_eq!((status, out.as_str()), (Some(1), "1\nparse error\n4\n"));
    assert_eq!(errors, "exprs:2: expected a value at column 5\n2 + * 3\n    ^\n");
}

#[test]
fn a_bad_ad_is_refused_by_file_and_line() {
    let cases = [
        ("a = 1\n\nb = (2\n", "line 3, in the value of b: expected `)`"),
        ("a = 1\nnonsense\n", "line 2 is not of the form"),
        ("a = 1\n\na = 2\n", "line 3 sets a again"),
        ("# note\n[ a = 1;\n  b ]", "expected `=` at line 3"),
    ];
    for (ad, reason) in cases {
        let (status, out, errors) = eval(&[("slot.ad", ad)], &["--my", "slot.ad", "a"]);
        assert_eq!((status, out.as_str()), (Some(1), ""));
        assert!(errors.contains("slot.ad") && errors.contains(reason), "{errors}");
    }
}

#[test]
fn json_has_a_value_or_an_error_for_each_expression() {
    let report: serde_json::Value = serde_json::from_str(&eval(&[], &["--json", "{1, x}", "("]).1).unwrap();
    let expected = serde_json::json!([
        {"expression": "{1, x}", "value": [1, "/Expr(x)/"]},
        {"expression": "(", "error": "expected a value at column 2"},
    ]);
    assert_eq!(report, expected);
}

#[test]
fn a_late_option_is_not_taken_for_an_expression() {
    let (status, _, errors) = eval(&[], &["1", "--json"]);
    assert!(status == Some(1) && errors.contains("--json must come before"), "{errors}");
}

#[test]
fn a_closed_pipe_ends_the_run_quietly() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = Command::new(env!("CARGO_BIN_EXE_eyrie"));
    let done = command.args(["eval", "1"]).stdout(writer).stderr(Stdio::piped()).output().unwrap();
    assert_eq!((done.status.code(), done.stderr), (Some(0), Vec::new()));
}
