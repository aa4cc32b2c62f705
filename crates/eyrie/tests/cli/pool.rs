//! `eyrie up` and `serve`, on loopback.

use std::io::Write;
use std::net::TcpStream;

use eyrie_wire::Command as Wire;
use nix::sys::signal::Signal;
use tempfile::TempDir;

use crate::harness::{TestPool, error_text, eyrie, slot};

#[test]
fn status_lists_what_was_advertised_and_sigterm_ends_it_cleanly() {
    let mut pool = TestPool::manager_only("");
    assert!(pool.status(&[]).contains("No slots"));
    assert!(["slot10@a", "slot2@a", "\u{1b}[2Jevil"].iter().all(|name| pool.advertise(&slot(name))));
    let table = pool.status(&[]);
    assert!(table.find("slot2@a") < table.find("slot10@a") && table.contains("3 slots: 3 Unclaimed"), "{table}");
    assert!(!table.contains('\u{1b}'));
    let json: serde_json::Value = serde_json::from_str(&pool.status(&["--json"])).unwrap();
    assert_eq!((&json["slots"][1]["Name"], &json["slots"][1]["Cpus"]), (&"slot2@a".into(), &4.into()));

    pool.signal(Signal::SIGTERM);
    assert!(pool.process.wait().unwrap().success());
    assert!(error_text(eyrie(pool.folder.path(), &["status"]).output().unwrap()).contains("cannot connect"));
}

#[test]
fn a_new_config_applies_without_losing_ads_and_a_bad_one_does_not() {
    let mut pool = TestPool::manager_only("NO_SUCH_KNOB = 1");
    assert!(pool.logged("does not act on").contains("NO_SUCH_KNOB"));
    assert!(pool.advertise(&slot("early")));
    assert!(pool.reconfigure("COLLECTOR_REQUIREMENTS = Name != \"late\"").contains("new config is in force"));
    let refusal = pool.reconfigure("\nCOLLECTOR_REQUIREMENTS = Name !=");
    assert!(refusal.contains("local.conf, line 3") && refusal.contains("stays"), "{refusal}");
    assert!(!pool.advertise(&slot("late")));
    assert!(pool.status(&[]).contains("early"));
}

#[test]
fn queries_honour_constraint_projection_and_limit_for_each_type() {
    let pool = TestPool::manager_only("");
    assert!(["a", "b", "c"].iter().all(|name| pool.advertise(&slot(name))));
    let several = [
        r#"TargetType = "Machine, Collector, machine""#,
        r#"MachineRequirements = Name != "a""#,
        "MachineLimitResults = 1",
        r#"Projection = ifThenElse(TARGET.MyType == "Machine", "Name", "MyType")"#,
    ];
    let texts: Vec<_> = pool.query(Wire::QUERY_MULTIPLE_ADS, &several).iter().map(|(ad, _)| ad.to_string()).collect();
    assert_eq!(texts, ["Name = \"b\"\n", "MyType = \"Collector\"\n"]);
    assert!(pool.query(Wire::QUERY_STARTD_ADS, &[]).iter().all(|(_, secrets)| secrets.is_empty()));
    let asked = pool.query(Wire::QUERY_STARTD_ADS, &["SendPrivateAttributes = true", "LimitResults = 2"]);
    assert_eq!((asked.len(), asked[0].1.expose("ClaimId").as_deref()), (2, Some("hush")));
}

#[test]
fn a_reader_gets_no_secrets_by_asking_for_them() {
    let pool = TestPool::manager_only("DENY_ADMINISTRATOR = *\nDENY_NEGOTIATOR = *");
    assert!(pool.advertise(&slot("a")));
    let ads = pool.query(Wire::QUERY_ANY_ADS, &["SendPrivateAttributes = true"]);
    assert!(ads.len() > 1 && ads.iter().all(|(_, secrets)| secrets.is_empty()));
}

#[test]
fn nonsense_on_the_port_is_logged_with_its_sender_and_costs_nothing_else() {
    let mut pool = TestPool::manager_only("");
    TcpStream::connect(pool.address.sockets()[0]).unwrap().write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    assert!(pool.logged("not HTCondor's protocol").contains("peer=127.0.0.1"));
    assert!(pool.advertise(&slot("a")));
}

#[test]
fn a_restart_closes_update_connections_so_that_no_update_is_lost() {
    let pool = TestPool::manager_only("");
    pool.runtime.block_on(async {
        let mut updates = pool.client.dial(&pool.address, Wire::UPDATE_STARTD_AD, None).await.unwrap();
        updates.send(updates.message().ad(&slot("a"))).await.unwrap();
        pool.client.dial(&pool.address, Wire::DC_OFF_GRACEFUL, None).await.unwrap();
        assert!(updates.readable().await.is_err());
    });
}

#[test]
fn the_negotiator_does_not_work_from_the_ads_of_a_collector_that_is_off() {
    let mut pool = TestPool::manager_only("NEGOTIATOR_INTERVAL = 1\nNEGOTIATOR_MIN_INTERVAL = 1");
    pool.runtime.block_on(async {
        let master = pool.address.clone().with("sock", "master");
        let mut order = pool.client.dial(&master, Wire::DAEMON_OFF, None).await.unwrap();
        order.send(order.message().string("collector")).await.unwrap();
    });
    assert!(pool.logged("negotiation cycle").contains("skipping"));
}

#[test]
fn a_stranger_cannot_stay_connected_by_sending_a_submitter_ad() {
    let mut pool = TestPool::manager_only("SEC_CLIENT_NEGOTIATION = NEVER");
    pool.runtime.block_on(async {
        let mut stream = pool.client.dial(&pool.address, Wire::UPDATE_OWN_SUBMITTOR_AD, None).await.unwrap();
        stream.send(stream.message().ad(&slot("unauthenticated"))).await.unwrap();
        assert!(stream.readable().await.is_err());
    });
    assert!(pool.logged("UPDATE_OWN_SUBMITTOR_AD").contains("authenticated user"));
}

#[test]
fn the_collector_may_keep_its_port_to_itself() {
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let pool = TestPool::manager_only(&format!(
        "COLLECTOR_PORT = {port}\nCOLLECTOR_HOST = 127.0.0.1\nCOLLECTOR_USES_SHARED_PORT = false"
    ));
    assert!(pool.status(&[]).contains("Collector"));
}

#[test]
fn what_keeps_it_from_starting_is_named() {
    let pool = TestPool::manager_only("");
    let folder = pool.folder.path();
    let other = TempDir::new().unwrap();
    let run = |arguments: &[&str]| error_text(eyrie(folder, arguments).output().unwrap());
    assert!(run(&["up", "--dir", folder.to_str().unwrap()]).contains("another `eyrie up`"));
    assert!(
        run(&["up", "--dir", other.path().to_str().unwrap(), "--port", &pool.address.port().to_string()])
            .contains("--port 0")
    );
    assert!(run(&["serve"]).contains("stop what holds the port"));
    std::fs::write(folder.join("local.conf"), "SEC_WRITE_ENCRYPTION = maybe").unwrap();
    assert!(run(&["serve"]).contains("local.conf, line 1"));
}

#[test]
fn a_json_log_has_nothing_but_objects_from_its_first_line() {
    let mut pool = TestPool::manager_only("EYRIE_LOG_FORMAT = JSON\nCOLLECTOR_REQUIREMENTS = Cpus < 1");
    assert!(!pool.advertise(&slot("a\"\\b")));
    let mut lines = std::iter::repeat_with(|| serde_json::from_str::<serde_json::Value>(&pool.logged("")).unwrap());
    assert!(lines.next().unwrap()["message"].as_str().unwrap().ends_with("is starting"));
    let refusal = lines.find(|line| line["peer"].is_string()).unwrap();
    assert_eq!((&refusal["level"], &refusal["daemon"]), (&"warn".into(), &"COLLECTOR".into()));
    assert!(refusal["time"].as_str().unwrap().parse::<jiff::Timestamp>().is_ok());
}

#[test]
fn a_client_that_does_not_authenticate_may_not_read() {
    let mut pool = TestPool::manager_only("TOOL.SEC_CLIENT_NEGOTIATION = NEVER");
    assert!(!eyrie(pool.folder.path(), &["status"]).output().unwrap().status.success());
    assert!(pool.logged("refused").contains("READ requires authentication"));
}

#[test]
fn accounts_that_cannot_be_opened_cost_only_the_negotiator() {
    let mut pool = TestPool::manager_only("EYRIE_ACCOUNTS_FILE = $(LOCAL_DIR)/worker.conf");
    assert!(pool.logged("NEGOTIATOR cannot start").contains("cannot read the accounts"));
    assert!(pool.advertise(&slot("a")));
}

#[test]
fn wait_learns_from_the_event_log_what_no_history_tells() {
    let pool = TestPool::with_every_role("HISTORY =");
    let job = "executable = /bin/sh\narguments = \"-c 'exit $(Process)'\"\nlog = events\n\
               request_memory = 32\nhold = $CHOICE(Process, false, false, true)\nqueue 3\n";
    std::fs::write(pool.folder.path().join("job.sub"), job).unwrap();
    let submitted = eyrie(pool.folder.path(), &["submit", "job.sub"]).current_dir(pool.folder.path()).output().unwrap();
    assert!(submitted.status.success(), "{}", String::from_utf8_lossy(&submitted.stderr));
    let waited = eyrie(pool.folder.path(), &["wait", "1"]).output().unwrap();
    let said = String::from_utf8_lossy(&[waited.stdout, waited.stderr].concat()).into_owned();
    assert!(said.contains("1.1 failed: exit code 1") && said.contains("1 completed, 1 failed, 1 held"), "{said}");
}
