//! `eyrie doctor`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use serde_json::Value;
use tempfile::TempDir;

use crate::harness::{TestPool, eyrie};

const SOUND_CONFIG: &str = "\
ETC = .
LOCAL_DIR = .
USER_CONFIG_FILE =
NETWORK_INTERFACE = 127.0.0.1
NETWORK_HOSTNAME = localhost
ENABLE_IPV6 = false
COLLECTOR_HOST = 127.0.0.1:9618
DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR
SEC_DEFAULT_AUTHENTICATION = REQUIRED
SEC_DEFAULT_AUTHENTICATION_METHODS = FS, PASSWORD
SEC_PASSWORD_FILE = key
ALLOW_DAEMON = condor_pool@*
include : more
";

fn examine(folder: &Path, arguments: &[&str]) -> Value {
    let output = eyrie(folder, &["doctor", "--json"]).args(arguments).current_dir(folder).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let findings = report["findings"].as_array().unwrap();
    assert_eq!(output.status.code(), Some(findings.iter().any(|finding| finding["severity"] == "error").into()));
    assert!(findings.iter().all(|finding| finding["fix"].as_str().is_some_and(|fix| fix.ends_with(['.', '?']))));
    report
}

/// The findings for a sound config with `more` added.
fn findings(more: impl AsRef<[u8]>) -> Vec<Value> {
    let folder = TempDir::new().unwrap();
    for (name, bytes, mode) in
        [("condor_config", SOUND_CONFIG.as_bytes(), 0o644), ("more", more.as_ref(), 0o644), ("key", b"k", 0o600)]
    {
        fs::write(folder.path().join(name), bytes).unwrap();
        fs::set_permissions(folder.path().join(name), PermissionsExt::from_mode(mode)).unwrap();
    }
    let mut findings = examine(folder.path(), &[])["findings"].as_array().unwrap().clone();
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 3, "it wrote something");
    // This machine's own limit may be low.
    findings.retain(|finding| finding["check"] != "descriptors" || finding["line"].is_number());
    findings
}

fn brief(more: impl AsRef<[u8]>) -> String {
    let one =
        |finding: &Value| ["severity", "check", "knob"].map(|field| finding[field].as_str().unwrap_or("-")).join(" ");
    Vec::from_iter(findings(more).iter().map(one)).join("; ")
}

#[test]
fn what_is_sound_raises_no_alarm() {
    for more in [
        "",
        "ALLOW_DAEMON = *\nALLOW_READ = *\nSEC_READ_AUTHENTICATION = OPTIONAL",
        "SEC_DEFAULT_AUTHENTICATION = OPTIONAL\nALLOW_DAEMON = *\nDENY_DAEMON = *@unmapped",
        "ALLOW_DAEMON =\nALLOW_ADVERTISE_STARTD = condor@password",
        "NUM_CPUS = 4\nMY_OWN = 1\nSTARTD_ATTRS = MY_OWN\nVM_TYPE = kvm\nUSE_PID_NAMESPACES = true\nALLOW_WRITER = a@b\nALLOW_WRITE = $(ALLOW_WRITER)\nSCHEDD_DEBUG = D_PID",
        "CONDOR_VIEW_CLASSAD_TYPES = Machine\nHOSTALLOW_WRITE = a@b\nALLOW_WRITE = $(HOSTALLOW_WRITE)\nMATLAB_LIMIT = 3",
        "CONDOR_HOST = localhost\nBIN = /bin\nLIB = /lib\nFLOCK_FROM = a.example\nTOOL_DEBUG = D_PID",
        "\u{feff}collector_name\t=  Zürich \r\n\r\n  negotiator_interval=5\r\n",
    ] {
        assert_eq!(brief(more), "", "{more}");
    }
}

#[test]
fn each_mistake_is_laid_at_its_knob() {
    let child =
        "C2 = $(COLLECTOR)\nC2_ARGS = -p 9620\nDAEMON_LIST = $(DAEMON_LIST) C2\nCONDOR_VIEW_HOST = 127.0.0.1:9618\n";
    for (more, expected) in [
        ("ALLOW_DAEMON =\nALLOW_WRITE = condor_pool@*/*", "error admits_no_worker ALLOW_DAEMON"),
        ("ALLOW_DAEMON = worker@pool.example", "error admits_no_worker ALLOW_DAEMON"),
        ("DENY_DAEMON = *", "error admits_no_worker DENY_DAEMON"),
        ("SEC_DAEMON_AUTHENTICATION_METHODS = FS", "error admits_no_worker SEC_DAEMON_AUTHENTICATION_METHODS"),
        ("ALLOW_DAEMON = *\nSEC_DAEMON_AUTHENTICATION = PREFERRED", "error admits_everyone ALLOW_DAEMON"),
        ("SEC_DEFAULT_AUTHENTICATION_METHODS = CLAIMTOBE", "error admits_everyone ALLOW_DAEMON"),
        ("SEC_PASSWORD_FILE = absent", "error missing_key SEC_PASSWORD_FILE"),
        ("SEC_PASSWORD_FILE = more", "error exposed_key SEC_PASSWORD_FILE"),
        ("NEGOTIATOR_INTERVAL = soon", "error invalid NEGOTIATOR_INTERVAL"),
        ("if true", "error invalid -"),
        ("collector.CLASSAD_LIFTIME = 5", "warning misspelt collector.CLASSAD_LIFTIME"),
        ("DENY_DEAMON = x@y", "warning misspelt DENY_DEAMON"),
        ("COLECTOR_DEBUG = D_PID", "warning misspelt COLECTOR_DEBUG"),
        ("EYRIE_GO_FASTER = true", "warning misspelt EYRIE_GO_FASTER"),
        ("GROUP_NAMES = cms\nGROUP_QUOTA_csm = 5", "warning misspelt GROUP_QUOTA_csm"),
        ("LeaseManager.PRUNE_INTERVAL = 60", "warning obsolete LeaseManager.PRUNE_INTERVAL"),
        ("GSI_DAEMON_CERT = x", "warning obsolete GSI_DAEMON_CERT"),
        ("SEC_READ_AUTHENTICATION_METHODS = FS, GSI", "warning obsolete SEC_READ_AUTHENTICATION_METHODS"),
        ("KEEP_POOL_HISTORY = true", "warning not_honoured KEEP_POOL_HISTORY"),
        ("PLUGINS = /site.so", "warning not_honoured PLUGINS"),
        ("NO_SUCH_THING = 1", "warning unknown NO_SUCH_THING"),
        ("START_MASTER = false", "error refused START_MASTER"),
        ("NEGOTIATOR.START_DAEMONS = false", "error refused NEGOTIATOR.START_DAEMONS"),
        ("EYRIE_ACCOUNTS_FILE = absent/accounts", "error folder EYRIE_ACCOUNTS_FILE"),
        ("NEGOTIATOR.SPOOL = absent", "error folder NEGOTIATOR.SPOOL"),
        ("EYRIE_HTTP_ADDRESS = 127.0.0.1:9618", "error listen EYRIE_HTTP_ADDRESS"),
        ("NEGOTIATOR_ARGS = -p 9618", "error listen NEGOTIATOR_ARGS"),
        ("LOG = key/log", "error folder LOG"),
        ("DAEMON_LIST = $(DAEMON_LIST) HAD\nHAD = /no/such/program", "error program HAD"),
        ("COLLECTOR_QUERY_WORKERS = 16", "info needless COLLECTOR_QUERY_WORKERS"),
        ("COLLECTOR_MAX_FILE_DESCRIPTORS = 1024", "warning descriptors COLLECTOR_MAX_FILE_DESCRIPTORS"),
        ("CONDOR_VIEW_HOST = 127.0.0.1", "warning forwards_to_itself CONDOR_VIEW_HOST"),
        (child, "info needless DAEMON_LIST"),
        (
            &format!("{child}C2.CONDOR_VIEW_HOST = 127.0.0.1:9620"),
            "error forwards_to_itself C2.CONDOR_VIEW_HOST; warning forwards_to_itself CONDOR_VIEW_HOST",
        ),
        (
            &format!("{child}C2_ENVIRONMENT = _CONDOR_COLLECTOR_LOG=x"),
            "warning obsolete C2_ENVIRONMENT; info needless DAEMON_LIST",
        ),
    ] {
        assert_eq!(brief(more), expected, "{more}");
    }
    assert_eq!(brief(b"COLLECTOR_NAME = Z\xfcrich"), "warning syntax COLLECTOR_NAME");
}

#[test]
fn one_run_finds_all_that_would_stop_any_daemon() {
    const ALL: &str = "DAEMON_LIST = $(DAEMON_LIST) SCHEDD STARTD\nNUM_CPUS = 2\nCONDOR_IDS = 0.0\n";
    assert_eq!(brief(ALL), "");
    let mistakes = [
        ("this is no setting", "invalid -"),
        ("if what is this\nendif", "invalid -"),
        ("NEGOTIATOR_INTERVAL = soon", "invalid NEGOTIATOR_INTERVAL"),
        ("CLASSAD_LIFETIME = long", "invalid CLASSAD_LIFETIME"),
        ("MAX_JOBS_RUNNING = many", "invalid MAX_JOBS_RUNNING"),
        ("SUBMIT_REQUIREMENT_NAMES = Absent", "invalid SUBMIT_REQUIREMENT_Absent"),
        ("NUM_SLOTS_TYPE_1 = 1\nSLOT_TYPE_1 = cpus=64", "invalid NUM_SLOTS_TYPE_1"),
        ("STARTER.UPDATE_INTERVAL = 1\nSTARTER.DISABLE_SETUID = perhaps", "invalid STARTER.DISABLE_SETUID"),
        ("ENCRYPT_EXECUTE_DIRECTORY = true", "refused ENCRYPT_EXECUTE_DIRECTORY"),
        ("STARTER.SITE_HOOK_PREPARE_JOB = /bin/false", "refused STARTER.SITE_HOOK_PREPARE_JOB"),
        ("JOB_TRANSFORM_NAMES = Mine", "refused JOB_TRANSFORM_NAMES"),
        ("EXECUTE = key", "folder EXECUTE"),
    ];
    let error_text = |more: &str| {
        let found = brief(format!("{ALL}{more}"));
        let mut error_text =
            Vec::from_iter(found.split("; ").filter_map(|finding| finding.strip_prefix("error ")).map(String::from));
        error_text.sort();
        error_text
    };
    let mut expected = mistakes.map(|(_, error)| error);
    expected.sort();
    assert_eq!(error_text(&mistakes.map(|(lines, _)| lines).join("\n")), expected);
    assert_eq!(brief(format!("{ALL}STARTER.EXECUTE = /scratch")), "warning not_honoured STARTER.EXECUTE");
}

#[test]
fn a_finding_has_its_file_and_line() {
    for line in ["NEGOTIATOR_INTERVL = 5", "NEGOTIATOR_INTERVAL = soon", "if true", "A =\u{a0}b", "DENY_DAEMON = *"] {
        let finding = &findings(format!("# a comment\r\n\r\n{line}\r\n"))[0];
        assert!(finding["file"] == "more" && finding["line"] == 3, "{finding}");
    }
    assert_eq!(findings("NEGOTIATOR_INTERVL = 5")[0]["fix"], "Did you mean NEGOTIATOR_INTERVAL?");
}

#[test]
fn connect_stops_at_the_step_that_fails() {
    let pool = TestPool::manager_only("DENY_ADVERTISE_MASTER = banned@*");
    let worker = TempDir::new().unwrap();
    let conf = pool.folder.path().join("worker.conf");
    let token = worker.path().join("banned/token");
    fs::create_dir(worker.path().join("banned")).unwrap();
    fs::write(&token, pool.run(&["token", "create", "banned"])).unwrap();
    fs::set_permissions(token, PermissionsExt::from_mode(0o600)).unwrap();
    for (more, expected) in [
        ("CCB_ADDRESS = $(COLLECTOR_HOST)", "ok ok ok ok ok ok ok ok ok"),
        ("COLLECTOR_HOST = [::1]:1", "failed skipped skipped skipped skipped"),
        ("COLLECTOR_HOST = 127.0.0.1:1", "ok failed skipped skipped skipped"),
        ("SEC_TOKEN_DIRECTORY = none", "ok ok failed skipped skipped"),
        ("SEC_TOKEN_DIRECTORY = banned", "ok ok ok failed skipped"),
    ] {
        let text =
            format!("ETC = .\ninclude : {}\nSEC_CLIENT_AUTHENTICATION_METHODS = IDTOKENS\n{more}\n", conf.display());
        fs::write(worker.path().join("condor_config"), text).unwrap();
        let report = examine(worker.path(), &["--connect"]);
        let statuses =
            Vec::from_iter(report["steps"].as_array().unwrap().iter().map(|step| step["status"].as_str().unwrap()));
        assert_eq!(statuses.join(" "), expected, "{report:#}");
        assert_eq!(report["findings"][0]["severity"] == "error", expected.contains("failed"), "{report:#}");
    }
}
