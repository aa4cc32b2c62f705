//! The table as a whole, and what follows from it for settings and for jobs.

use std::collections::HashSet;

use eyrie_classad::{Ad, EvalContext, Expr};
use eyrie_config::{Config, ConfigSource};

use crate::*;

fn load(subsystem: &str, text: &str) -> Config {
    with_shadow_or_starter(Config::load(&ConfigSource::text(text), subsystem, None).unwrap()).unwrap()
}

fn refused(subsystem: &str, text: &str) -> Vec<String> {
    refused_knobs(&load(subsystem, text)).iter().map(|knob| knob.name().to_owned()).collect()
}

fn job(text: &str) -> Ad {
    let mut ad = Ad::builder();
    for (name, value) in text.split("; ").filter_map(|line| line.split_once(" = ")) {
        ad.set_expr(name, &Expr::parse(value).unwrap());
    }
    ad.build()
}

#[test]
fn each_name_has_one_row_and_each_refusal_a_reason() {
    for section in [&KNOBS, &COMMANDS, &ATTRIBUTES, &FUNCTIONS] {
        let mut seen = HashSet::new();
        for row in section.rows() {
            let needs_reason =
                matches!(row.status, SupportStatus::Refused | SupportStatus::Needless) || row.is_obsolete;
            assert!(row.reason.is_some() || !needs_reason, "{row:?}");
            for form in &row.forms {
                assert!(seen.insert(form.split(':').next().unwrap().to_uppercase()), "{form} is listed twice");
            }
        }
    }
}

#[test]
fn every_knob_that_has_a_default_is_in_the_table() {
    let config = load("MASTER", "");
    let names = config.names();
    let is_missing = |name: &&String| {
        config.explain(name).is_some_and(|setting| setting.origin == eyrie_config::KnobOrigin::Default)
            && KNOBS.find(name.rsplit('.').next().unwrap()).is_none()
    };
    assert_eq!(Vec::from_iter(names.iter().filter(is_missing)), [""; 0]);
}

#[test]
fn the_most_exact_name_wins() {
    for (name, form) in [
        ("schedd_log", "<DAEMON>_LOG"),
        ("SCHEDD_SECURITY_LOG", "<DAEMON>_*_LOG"),
        ("MY_DAEMON_LOG", "*_LOG"),
        ("Site_HOOK_PREPARE_JOB", "*_HOOK_PREPARE_JOB"),
        ("SITE_HOOK_PREPARE_JOB_ARGS", "*_HOOK_PREPARE_JOB_ARGS"),
        ("CGROUP_LOW_MEMORY_LIMIT", "CGROUP_LOW_MEMORY_LIMIT"),
        ("SCHEDD_DAEMON_AD_FILE", "SCHEDD_DAEMON_AD_FILE"),
    ] {
        assert_eq!(KNOBS.find(name).map(|entry| entry.form), Some(form));
    }
    assert!(KNOBS.find("NO_SUCH_THING").is_none());
}

#[test]
fn a_guard_is_refused_only_when_it_confines_and_only_by_its_own_daemon() {
    for (subsystem, line) in [
        ("STARTD", "ENCRYPT_EXECUTE_DIRECTORY = true"),
        ("STARTD", "STARTER.ENCRYPT_EXECUTE_DIRECTORY = true"),
        ("STARTD", "STARTD.NO_JOB_NETWORKING = true"),
        ("STARTD", "SLOT_TYPE_2.NO_JOB_NETWORKING = true"),
        ("STARTD", "SINGULARITY_JOB = TARGET.Image =!= undefined"),
        ("STARTD", "Site_HOOK_PREPARE_JOB = /bin/hook"),
        ("STARTD", "ENABLE_URL_TRANSFERS = 1 == 2"),
        ("STARTD", "SLOT_TYPE_1.USER_JOB_WRAPPER = /bin/wrapper"),
        ("STARTD", "STARTER.UID_DOMAIN = elsewhere"),
        ("STARTD", "START = Cpus > 0 && (slotEval (1, State) == \"Owner\")"),
        ("SCHEDD", "JOB_TRANSFORM_NAMES = Mine"),
        ("SCHEDD", "MASTER_HA_LIST = CREDD, SCHEDD"),
        ("SCHEDD", "SHADOW.SEC_TOKEN_REVOCATION_EXPR = sub == \"eve\""),
        ("SCHEDD", "SHADOW.SEC_DAEMON_ENCRYPTION = REQUIRED"),
        ("SCHEDD", "DENY_WRITE_SHADOW = *.example"),
        ("SCHEDD", "SHADOW.ALLOW_WRITE = a.example"),
        ("SUBMIT", "SUBMIT_MAX_PROCS_IN_CLUSTER = 5"),
    ] {
        let text = format!("SEC_DEFAULT_ENCRYPTION = OPTIONAL\nALLOW_WRITE = a.example, b.example\n{line}");
        for daemon in ["MASTER", "COLLECTOR", "SCHEDD", "STARTD", "SUBMIT"] {
            let expected = Vec::from_iter(line.split(' ').next().filter(|_| daemon == subsystem));
            assert_eq!(refused(daemon, &text), expected, "{daemon}: {line}");
        }
    }
    let harmless = "ENCRYPT_EXECUTE_DIRECTORY = false\nNO_JOB_NETWORKING = true\nSTARTER.NO_JOB_NETWORKING = False\n\
                    STARTER_RLIMIT_AS = 0\nSite_HOOK_PREPARE_JOB =\nMASTER_HA_LIST = CREDD\nSTART = (SlotEval > 1)\n\
                    ALLOW_WRITE = a.example\nSHADOW.ALLOW_WRITE = $(ALLOW_WRITE) b.example\nALLOW_WRITE_STARTER = *\n\
                    SEC_DEFAULT_ENCRYPTION = REQUIRED\nSHADOW.SEC_DAEMON_ENCRYPTION = REQUIRED\n\
                    STARTER.SEC_DEFAULT_INTEGRITY = OPTIONAL\nOTHER.USE_PID_NAMESPACES = true\n\
                    STARTER.USER_JOB_WRAPPER = /bin/wrapper\nSCHEDD.ALLOW_READ = *\nALLOW_READ = a.example";
    assert_eq!([refused("SCHEDD", harmless), refused("STARTD", harmless)], [[""; 0]; 2]);
}

#[test]
fn a_starters_knob_has_the_value_that_a_starter_would_read() {
    let text = "USER_JOB_WRAPPER = /a\nSTARTER.USER_JOB_WRAPPER = /b\nSTARTER.NUM_CPUS = 9\nSTARTD.BASE_CGROUP = own\n\
                if $(IsStarter)\nDISABLE_SETUID = true\nendif\nSTARTER.SLOT1_USER = guest";
    let config = load("STARTD", text);
    let values =
        ["USER_JOB_WRAPPER", "BASE_CGROUP", "DISABLE_SETUID", "SLOT1_USER"].map(|knob| config.text(knob).unwrap());
    assert_eq!(values, ["/b", "own", "true", "guest"]);
    assert_ne!(config.text("NUM_CPUS").unwrap(), "9");
    assert!(config.names().contains(&"SLOT1_USER".into()));
}

#[test]
fn a_setting_without_effect_is_reported_on_the_hosts_that_it_concerns() {
    let text = "VM_TYPE = kvm\nENABLE_SSH_TO_JOB = false\nMAX_ACCEPTS_PER_CYCLE = 9\nNO_SUCH_THING = 1\nMINE = 2\n\
                START = $(MINE) > 1\nSTARTER.EXECUTE = /elsewhere\nSLOT_TYPE_7 = cpus=1\nHOSTALLOW_READ = *\n\
                DAGMAN_VERBOSITY = 3\nEVENT_LOG = /log\nTOOL.PLUGINS = /a.so\nUSE_PID_NAMESPACES = true\nuse FEATURE : POLICY_EXPR_FRAGMENTS";
    let dropped = dropped_settings(&[&load("STARTD", text)]);
    let found = Vec::from_iter(dropped.iter().map(|dropped| (dropped.setting.name.as_str(), dropped.reason)));
    assert!(
        matches!(
            found[..],
            [
                ("HOSTALLOW_READ", DropReason::Obsolete(_)),
                ("MAX_ACCEPTS_PER_CYCLE", DropReason::Needless(_)),
                ("NO_SUCH_THING", DropReason::Unknown),
                ("SLOT_TYPE_7", DropReason::Unlisted),
                ("STARTER.EXECUTE", DropReason::Prefix),
                ("VM_TYPE", DropReason::Lacking(Some(_))),
            ]
        ),
        "{found:#?}"
    );
}

#[test]
fn the_schedd_refuses_by_name_what_it_lacks_unless_it_is_turned_off() {
    let refusal = |text| check_job(&job(text)).err().map(|why| why.to_string()).unwrap_or_default();
    assert_eq!(refusal("JobUniverse = 5; StreamOut = false; OAuthServicesNeeded = \"\"; NextJobStartDelay = 0"), "");
    assert_eq!(refusal("JobUniverse = 5; WantContainer = true"), "");
    assert!(refusal("JobUniverse = 11").contains("the parallel universe"));
    assert!(refusal("JobUniverse = 2 + 3").contains("universe"));
    assert!(refusal("JobUniverse = 7; streamout = true").contains("stream_output"));
    assert!(refusal("JobUniverse = 5; CronMinute = 0").contains("cron_minute"));
    assert!(refusal("JobUniverse = 5; TransferInput = \"s3://bucket/a\"").contains("s3://"));
    assert!(check_attribute("streamerr", "Size > 3").is_err() && check_attribute("StreamErr", "false").is_ok());
}

#[test]
fn one_warning_names_all_that_is_ignored() {
    assert_eq!(ignored_features(&job("JobNotification = 0")), None);
    let warning = ignored_features(&job("JobNotification = 2; SkipIfDataflow = true; HookKeyword = \"A\"")).unwrap();
    assert!(["`notification`", "`skip_if_dataflow`", "`HookKeyword`"].iter().all(|name| warning.contains(name)));
}

#[test]
fn data_for_one_schemes_plugin_is_reported_under_its_own_name() {
    let warning = ignored_features(&job("osdf_plugindata = [ a = 1 ]; MyPluginData = 1; box_PluginData = undefined"));
    assert_eq!(warning.as_deref(), Some("`osdf_plugindata` has no effect on Eyrie's workers"));
}

#[test]
fn the_table_has_no_pattern_of_attributes_that_jobs_are_not_checked_against() {
    for row in ATTRIBUTES.rows().iter().filter(|row| row.status >= SupportStatus::Reported) {
        for form in row.forms.iter().filter(|form| form.contains('*')) {
            assert!(row.status == SupportStatus::Reported && form.rfind('*') == Some(0), "{form}");
        }
    }
}

#[test]
fn a_call_of_a_function_that_eyrie_lacks_is_reported() {
    let warning = ignored_features(&job("Requirements = isUndefined(A); Rank = 0 - ResourcesInUseByUser(Owner)"));
    assert_eq!(warning.as_deref(), Some("Rank calls `ResourcesInUseByUser`, which gives `error` in Eyrie"));
}

#[test]
fn a_slot_declines_exactly_the_jobs_for_which_a_feature_is_named() {
    let requirement = Expr::parse(&slot_requirement()).unwrap();
    let accepts = |job: &Ad| requirement.eval(&EvalContext::new(0).my(&Ad::default()).target(job)).is_true();
    let mut declined = 0;
    for row in ATTRIBUTES.rows() {
        let values: &[&str] =
            if row.is_boolean { &["true", "1", "false", "0"] } else { &["\"a\"", "\"\"", "undefined"] };
        let names = row.forms.iter().filter(|form| !form.contains('*') && **form != "JobUniverse");
        for (form, value) in names.flat_map(|form| values.iter().map(move |value| (form, value))) {
            let job = job(&format!("JobUniverse = 5; {} = {value}", form.split(':').next().unwrap()));
            assert_eq!(accepts(&job), lacked_by_workers(&job).is_empty(), "{form} = {value}");
            declined += usize::from(!accepts(&job));
        }
    }
    assert!(declined > 20);
    assert!(!accepts(&job("JobUniverse = 10")) && !accepts(&job("JobUniverse = 5; OAuthServicesNeeded = \"box\"")));
}
