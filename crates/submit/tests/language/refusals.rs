//! Descriptions that are refused, and what the message says.

use std::fs;
use std::path::Path;

use tempfile::TempDir;

use crate::{SETTINGS, describe, jobs, read, settings};

#[test]
fn what_eyrie_lacks_is_refused_by_name_and_line() {
    for (text, message) in [
        ("Max_Idle = 5", "line 2: Max_Idle: Eyrie does not support this command (late materialization)"),
        ("gce_image = 1", "line 2: gce_image: Eyrie does not support this command (other universes)"),
        ("queue\nuse_oauth_services = box\nqueue", "line 3: use_oauth_services: Eyrie does not support"),
        ("queue cron_hour in (1)", "line 2: cron_hour: Eyrie does not support"),
        ("universe = java", "line 2: universe = java: Eyrie supports only"),
        ("universe = grid\nqueue", "line 3: a job of the grid universe needs `grid_resource = ...`"),
        ("grid_resource = ec2 http://a/", "line 2: grid_resource = ec2 http://a/: this needs `universe = grid`"),
        ("use template : x", "line 2: Eyrie does not support `use`"),
        ("queue from table (csv) x", "line 2: Eyrie does not support `queue from table`"),
        ("transfer_input_files = s3://a/b\nqueue", "line 3: Eyrie cannot sign s3://"),
    ] {
        let error = jobs(text).unwrap_err();
        assert!(error.starts_with(&format!("x.sub, {message}")), "{error}");
    }
    assert_eq!(jobs("use_x509userproxy = False\nmax_idle =").unwrap().len(), 1);
}

#[test]
fn what_no_schedd_could_take_is_refused() {
    for (text, message) in [
        ("+ClaimId = 1", "line 2: a job cannot have an attribute MY.ClaimId"),
        ("+a.b = 1", "line 2: a job cannot have an attribute MY.a.b"),
        ("description @=x\na\nb\n@x\nqueue", "line 6: JobDescription has a line break"),
        ("queue\nuniverse = scheduler\nqueue", "line 4: the jobs of one description must have one universe"),
        (
            "queue\u{a0}2",
            "line 2: expected `name = value`, `queue`, `include : file` or a # comment, but found `queue\u{a0}2`; it has a no-break",
        ),
        ("output: x", "line 2: expected `name = value`"),
    ] {
        let error = jobs(text).unwrap_err();
        assert!(error.starts_with(&format!("x.sub, {message}")), "{error}");
    }
}

#[test]
fn a_description_cannot_exhaust_memory_or_time() {
    let doubling: String = (1..40).map(|n| format!("m{n} = $(m{0})$(m{0})\n", n - 1)).collect();
    let large = format!("m = {}\n", "1".repeat(3 << 20)) + "description = $(m)\nbatch_name = $(m)\nbatch_id = $(m)";
    let many: String = (0..10_001).map(|n| format!("+a{n} = 1\n")).collect();
    for (text, message) in [
        ("a = $(b)\nb = $(a)\narguments = $(a)", "in a loop"),
        (&format!("m0 = x\n{doubling}arguments = $(m39)"), "each use the one before"),
        (&large, "values exceed 8 MiB"),
        (&many, "at most 10000 attributes"),
        (&format!("+Deep = {}1", "(".repeat(100_000)), "expected a ClassAd expression"),
        ("queue from /dev/zero", "longer than 16 MiB"),
    ] {
        let error = jobs(text).unwrap_err();
        assert!(error.contains(message) && error.len() < 1000, "{error:.1000}");
    }
}

#[test]
fn a_broken_environment_is_not_quoted() {
    for value in ["\"TOKEN=hush 'open\"", "\"TOKEN=hush hush\"", "TOKEN=hush;=hush"] {
        let error = jobs(&format!("environment = {value}")).unwrap_err();
        assert!(error.starts_with("x.sub, line 2: environment: ") && !error.contains("hush"), "{error}");
    }
}

#[test]
fn files_that_cannot_work_are_named() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("dos.sh"), "#!/bin/sh\r\ntrue\r\n").unwrap();
    fs::write(folder.path().join("more"), "\nqueue\n").unwrap();
    let error = |text: &str| read(&describe(text, folder.path()), &SETTINGS).unwrap_err();
    assert!(error("executable = dos.sh").contains("Windows line ends"));
    let included = error(&format!("include : {}/more", folder.path().display()));
    assert!(
        included.contains("more, line 2: `queue` is not allowed") && included.ends_with("x.sub, line 2"),
        "{included}"
    );
}

#[test]
fn the_pool_may_forbid_getenv_and_bare_sizes() {
    let strict = settings("SUBMIT_ALLOW_GETENV = false\nSUBMIT_REQUEST_MISSING_UNITS = error");
    let outcome = |text| read(&describe(text, Path::new("/")), &strict).map(drop);
    assert!(outcome("getenv = true").unwrap_err().contains("SUBMIT_ALLOW_GETENV"));
    assert!(outcome("request_disk = 5").unwrap_err().contains("this is in KiB"));
    assert_eq!(outcome("getenv = PATH\nrequest_disk = 5 GB"), Ok(()));
}
