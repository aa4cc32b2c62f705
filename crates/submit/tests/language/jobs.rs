//! Descriptions that make jobs, and what those jobs hold.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use eyrie_classad::bytes_from_text;
use eyrie_config::{Config, ConfigSource};
use eyrie_submit::{Submission, SubmitSettings};
use tempfile::TempDir;

use crate::{SETTINGS, describe, jobs, read, settings, strings};

#[test]
fn jobs_are_made_on_demand_and_hold_only_their_differences() {
    let description = describe("arguments = $(Cluster).$(Process)\nqueue 2000000000", Path::new("/"));
    let mut submission = Submission::new(&description, &SETTINGS).unwrap();
    let first = submission.next_job(9).unwrap().unwrap();
    let second = submission.next_job(9).unwrap().unwrap();
    assert!(first.cluster.is(&second.cluster));
    assert_eq!((first.cluster.int("ClusterId"), first.cluster.string("Args").as_deref()), (Some(9), Some("9.0")));
    let mut own: Vec<_> = second.own.to_string().lines().map(String::from).collect();
    own.sort();
    assert_eq!(own, ["Args = \"9.1\"", "JobStatus = 1", "ProcId = 1"]);
}

#[test]
fn names_that_are_not_utf8_are_matched_and_keep_their_bytes() {
    let top = TempDir::new().unwrap();
    let folder = top.path().join(OsStr::from_bytes(b"d\xe9"));
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join(OsStr::from_bytes(b"caf\xe9.in")), "").unwrap();
    let description = describe("input = $(name)\nqueue name matching files *.in", &folder);
    let (jobs, warnings) = read(&description, &SETTINGS).unwrap();
    let bytes = |name| Vec::from_iter(strings(&jobs, name).iter().map(|text| bytes_from_text(text).into_owned()));
    assert_eq!(bytes("In"), [b"caf\xe9.in"]);
    assert!(bytes("Iwd")[0].ends_with(b"/d\xe9") && warnings.is_empty(), "{warnings:?}");
}

#[test]
fn a_knob_of_condor_submit_is_refused_if_it_forbids_and_else_warned_of() {
    let config = Config::load(&ConfigSource::text("SUBMIT_MAX_PROCS_IN_CLUSTER = 2"), "SUBMIT", None).unwrap();
    assert_eq!(SubmitSettings::read(&config).err().unwrap().name(), "SUBMIT_MAX_PROCS_IN_CLUSTER");
    let settings = settings("SEC_CREDENTIAL_PRODUCER = /bin/producer\nVM_TYPE = kvm");
    let (_, warnings) = read(&describe("queue", Path::new("/")), &settings).unwrap();
    assert!(warnings.len() == 1 && warnings[0].contains("does not act on SEC_CREDENTIAL_PRODUCER"), "{warnings:?}");
}

#[test]
fn a_later_job_inherits_nothing_that_it_lacks() {
    let jobs = jobs("arguments = \"a b\"\nbatch_name = x\nqueue\narguments = c\nbatch_name =\nqueue").unwrap();
    assert_eq!(strings(&jobs, "Arguments"), ["a b", ""]);
    assert_eq!(strings(&jobs, "Args"), ["", "c"]);
    assert_eq!(strings(&jobs, "JobBatchName"), ["x", ""]);
}

#[test]
fn a_variable_ends_with_its_statement_and_an_empty_statement_is_passed_over() {
    let jobs = jobs("arguments = $(x:none)\nqueue 0\nqueue x in (a)\nqueue x in ()\nqueue").unwrap();
    assert_eq!(strings(&jobs, "Args"), ["a", "none"]);
}

#[test]
fn an_override_wins_even_in_a_condition() {
    let mut description = describe("big = false\nif $(big)\narguments = large\nendif\n+Tag = 1\nqueue", Path::new("/"));
    description.set("BIG", "true");
    description.set("+Tag", "2");
    let (jobs, warnings) = read(&description, &SETTINGS).unwrap();
    assert_eq!((strings(&jobs, "Args"), jobs[0].int("Tag"), warnings), (vec!["large".into()], Some(2), vec![]));
}

#[test]
fn items_are_read_from_a_windows_file() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("items"), "\u{feff}a,1\r\n\r\nb , 2 \r\n").unwrap();
    let description = describe("arguments = $(x)=$(y)\nqueue x, y from items", folder.path());
    assert_eq!(strings(&read(&description, &SETTINGS).unwrap().0, "Args"), ["a=1", "b=2"]);
}

#[test]
fn patterns_work_in_a_folder_whose_name_looks_like_one() {
    let folder = TempDir::with_prefix("[x]*").unwrap();
    fs::create_dir(folder.path().join("sub")).unwrap();
    for name in ["b.in", "a.in", ".c.in", "sub/d.in"] {
        fs::write(folder.path().join(name), "").unwrap();
    }
    let found = |patterns: &str| {
        let description = describe(&format!("arguments = $(Item)\nqueue matching {patterns}"), folder.path());
        let (jobs, warnings) = read(&description, &SETTINGS).unwrap();
        (strings(&jobs, "Args").join(" "), warnings)
    };
    assert_eq!(found("**.in */*.in a.in .*"), ("a.in b.in sub/d.in .c.in".into(), vec![]));
    assert_eq!(found("sub/../b* z*"), ("sub/../b.in".into(), vec!["x.sub, line 3: nothing matches z*".into()]));
    let absolute = folder.path().parent().unwrap().display().to_string() + "/";
    assert_eq!(found(&absolute).0, absolute);
}

#[test]
fn a_missing_input_is_a_warning_unless_the_pool_insists() {
    let text = "transfer_input_files = gone, https://example.org/x, $$(Later)\noutput = sub/out\nqueue 3";
    let description = describe(text, Path::new("/nonexistent"));
    let warnings = read(&description, &SETTINGS).unwrap().1;
    assert_eq!(warnings.len(), 2, "{warnings:?}");
    assert!(warnings[0].starts_with("x.sub, line 3: output: cannot write to /nonexistent/sub"), "{warnings:?}");
    assert!(warnings[1].starts_with("x.sub, line 2: transfer_input_files: cannot read /nonexistent/gone"));

    let strict = settings("SUBMIT_SKIP_FILECHECKS = false");
    assert_eq!(read(&description, &strict).unwrap_err(), warnings[0]);
    let skipping = describe(&format!("skip_filechecks = true\n{text}"), Path::new("/nonexistent"));
    assert_eq!(read(&skipping, &strict).unwrap().1, [""; 0]);
}

#[test]
fn lines_without_effect_are_named_but_their_values_are_not() {
    let description = describe("request_cpu = 4\nrequire_gpus = true\ntoken = hush\nqueue", Path::new("/"));
    let (jobs, warnings) = read(&description, &SETTINGS).unwrap();
    assert!(jobs[0].attribute("RequestCpu").is_none());
    let expected = [
        "x.sub, line 3: require_gpus has no effect without request_gpus",
        "x.sub, line 2: `request_cpu` is not used; did you mean `request_cpus`?",
        "x.sub, line 4: `token` is not used; is it misspelt?",
    ];
    assert_eq!(warnings, expected);
}
