//! `eyrie submit`, as far as it goes without a schedd.

use std::fs;
use std::process::Output;

use serde_json::{Value as Json, json};
use tempfile::TempDir;

use crate::harness::{error_text, eyrie};

fn submit(file: &str, arguments: &[&str]) -> Output {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("condor_config"), format!("LOCAL_DIR = {}", folder.path().display())).unwrap();
    fs::write(folder.path().join("job.sub"), file).unwrap();
    let mut command = eyrie(folder.path(), &[&["submit"], arguments].concat());
    command.current_dir(folder.path()).env("PATH", "/nonexistent:/bin").output().unwrap()
}

fn ads(file: &str, arguments: &[&str]) -> Json {
    let output = submit(file, &[&["--dry-run", "--json"], arguments].concat());
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn words_and_flags_override_the_file() {
    let file = "shell = echo $(word) $(Process)\nword = old\nrequest_memory = 1\nqueue 2";
    let ads = ads(file, &["word=new", "job.sub", "--memory", "2GB", "+Tag=1"]);
    assert_eq!((&ads["cluster"]["RequestMemory"], &ads["cluster"]["Tag"]), (&json!(2048), &json!(1)));
    assert_eq!(ads["jobs"][1], json!({"ProcId": 1, "JobStatus": 1, "Arguments": "-c 'echo new 1'"}));
}

#[test]
fn a_command_keeps_its_words_but_for_two_macros() {
    let ads = ads(
        "",
        &[
            "--count",
            "2",
            "--cpus",
            "4",
            "--",
            "sh",
            "-c",
            "echo $$ $$$ $1$2 $a$$ $(date) $((1+$x)) $ENV(HOME) \"$(Process)\"",
            "",
        ],
    );
    let cluster = &ads["cluster"];
    assert_eq!((&cluster["EyrieProgram"], &cluster["TransferInput"]), (&json!("/bin/sh"), &json!("")));
    assert_eq!((&cluster["RequestCpus"], &cluster["Out"]), (&json!(4), &json!("job.1.0.out")));
    assert_eq!(ads["jobs"][1]["Arguments"], "-c 'echo $$ $$$ $1$2 $a$$ $(date) $((1+$x)) $ENV(HOME) \"1\"' ''");
}

#[test]
fn a_dry_run_cannot_steer_a_terminal() {
    let output = submit("shell = a\x1b[2Jb\n\x1b[2J = 1", &["--dry-run", "job.sub"]);
    assert!(!error_text(output).contains('\x1b'));
    let printed = String::from_utf8(submit("shell = a\x1b[2Jb", &["--dry-run", "job.sub"]).stdout).unwrap();
    assert!(printed.starts_with("Arguments = \"-c a\\u{1b}[2Jb\"\n"), "{printed}");
}

#[test]
fn mistakes_are_found_before_a_schedd_is_needed() {
    for (file, arguments, message) in [
        ("shell = true\nuniverse = vm\nqueue", &["job.sub"][..], "job.sub, line 2: universe = vm"),
        (
            "shell = true\nqueue matching *.dat",
            &["job.sub"],
            "nothing matches *.dat\nerror: there is nothing to submit",
        ),
        ("shell = true", &["job.sub", "--memory", "4 bags"], "the command line: request_memory = 4 bags"),
        ("#!/bin/sh\necho", &["job.sub"], "is a script, not a submit file"),
        ("", &["gone.sub"], "cannot read gone.sub"),
        ("", &["job.sub", "--", "sh"], "expected one submit file, or a command"),
        ("", &["--", "job.sub"], "write ./job.sub"),
        ("a", &["--dry-run", "--", "./job.sub"], "use chmod +x"),
        ("", &["--dry-run", "--count", "2", "--output", "o", "--", "sh"], "put '$(Process)' in the name that --output"),
        ("", &["--dry-run", "--env", "NOT_EXPORTED", "--", "sh"], "no such variable is exported"),
        ("shell = true", &["job.sub"], "no schedd runs on this host"),
    ] {
        let printed = error_text(submit(file, arguments));
        assert!(printed.contains(message), "{printed}");
    }
}
