//! The HTTP API and the metrics.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use eyrie_classad::Ad;
use eyrie_config::{Config, ConfigSource};
use eyrie_swarm::SimulatedSchedd;
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use crate::harness::{TestPool, error_text, eyrie, slot, wait_until};

/// HTTP/1.0, so that a body comes as it is.
fn open(pool: &TestPool, line: &str, headers: &str) -> BufReader<TcpStream> {
    let mut socket = TcpStream::connect(&pool.dashboard).unwrap();
    write!(socket, "{line} HTTP/1.0\r\n{headers}\r\n\r\n").unwrap();
    BufReader::new(socket)
}

fn request(pool: &TestPool, line: &str, headers: &str) -> (u16, String) {
    let mut text = String::new();
    open(pool, line, headers).read_to_string(&mut text).unwrap();
    (text[9..12].parse().unwrap(), text.split_once("\r\n\r\n").unwrap().1.into())
}

fn get(pool: &TestPool, path: &str) -> (u16, String) {
    request(pool, &format!("GET {path}"), "Host: localhost")
}

pub(crate) fn json(pool: &TestPool, path: &str) -> Value {
    serde_json::from_str(&get(pool, path).1).unwrap()
}

#[test]
fn pages_hold_each_slot_once_although_others_arrive_meanwhile() {
    let pool = TestPool::manager_only("");
    let names = Vec::from_iter((10..35).map(|number| format!("n{number}")));
    assert!(names.iter().rev().all(|name| pool.advertise(&slot(name))));
    let mut seen = Vec::new();
    let mut after = Some(String::new());
    while let Some(key) = after {
        let page = json(&pool, &format!("/api/v1/slots?limit=10&attributes=Name&after={key}"));
        seen.extend(page["ads"].as_array().unwrap().iter().map(|ad| ad["Name"].as_str().unwrap().to_string()));
        after = page["next"].as_str().map(String::from);
        assert!(pool.advertise(&slot(&format!("early{key}"))));
    }
    assert_eq!(seen, names);
    assert_eq!(json(&pool, "/api/v1/slots?search=N2+unclaimed&constraint=Name%3E%22n27%22")["total"], 2);
    assert_eq!(json(&pool, "/api/v1/groups?by=State")["groups"][0]["slots"], 28);
}

/// A simulated schedd named `ap` with so many idle jobs, one that runs for ann, and one of hers that is held.
fn schedd(pool: &TestPool, runtime: &Runtime, jobs: usize) -> SimulatedSchedd {
    let config = Config::load(&ConfigSource::file(pool.folder.path().join("condor_config")), "SCHEDD", None).unwrap();
    let schedd = runtime.block_on(async { SimulatedSchedd::start("ap", jobs, &config) }).unwrap();
    schedd.pretend_to_use(&[Ad::builder().set("Name", "slot1@w").set("RemoteUser", "ann@here").build()]);
    runtime.block_on(schedd.advertise(&pool.address)).unwrap();
    wait_until(|| json(pool, "/api/v1/schedds")["total"] == 1);
    schedd
}

fn ids(page: &Value) -> Vec<&str> {
    page["jobs"].as_array().unwrap().iter().map(|job| job["id"].as_str().unwrap()).collect()
}

#[test]
fn pages_of_jobs_skip_none_although_the_schedd_lists_them_out_of_order() {
    let pool = TestPool::manager_only("");
    let runtime = Runtime::new().unwrap();
    // Five in each cluster, of which the first sample holds only four.
    let _schedd = schedd(&pool, &runtime, 2500);
    let first = json(&pool, "/api/v1/jobs?schedd=ap&limit=7");
    assert_eq!(ids(&first), ["1.0", "1.1", "1.2", "1.3", "1.4", "2.0", "2.1"]);
    let totals = json!({"jobs": 2512, "idle": 2510, "running": 1, "held": 1, "completed": 0, "removed": 0});
    assert_eq!((&first["totals"], &first["next"]), (&totals, &json!("2.1")));
    assert_eq!(ids(&json(&pool, "/api/v1/jobs?schedd=ap&limit=4&after=2.1")), ["2.2", "2.3", "2.4", "3.0"]);
    let last = json(&pool, "/api/v1/jobs?schedd=ap&limit=2&after=510.0");
    assert_eq!((ids(&last), &last["next"]), (vec!["1001.0", "1001.1"], &Value::Null));
}

#[test]
fn jobs_are_filtered_and_opened_without_their_environment() {
    let pool = TestPool::manager_only("");
    let runtime = Runtime::new().unwrap();
    let schedd = schedd(&pool, &runtime, 4);
    for (filter, expected) in [
        ("owner=ann", &["1001.0", "1001.1"][..]),
        ("owner=ann@here&status=held", &["1001.0"]),
        ("status=idle&constraint=ProcId%3D%3D1%7C%7CClusterId%3E3", &["1.1", "2.1", "4.0"]),
        ("owner=nobody", &[]),
    ] {
        assert_eq!(ids(&json(&pool, &format!("/api/v1/jobs?schedd=ap&{filter}"))), expected, "{filter}");
    }
    let job = json(&pool, "/api/v1/job?schedd=ap&id=1001.1");
    assert_eq!([&job["status"], &job["host"], &job["ad"]["User"]], ["running", "slot1@w", "ann@here"]);
    assert!(job["withheld"] == json!(["Environment"]) && !job.to_string().contains("hush"), "{job}");
    assert_eq!(get(&pool, "/api/v1/job?schedd=ap&id=1001.2").0, 404);

    runtime.block_on(schedd.stop());
    drop(runtime);
    let (status, body) = get(&pool, "/api/v1/jobs?schedd=ap");
    assert!(status == 502 && body.contains("cannot read the queue of ap"), "{status} {body}");
}

#[test]
fn what_cannot_be_answered_gets_its_status_and_its_reason() {
    let pool = TestPool::manager_only("EYRIE_HTTP_HOSTS = pool.example");
    for (line, headers, status, reason) in [
        ("GET /healthz", "Host: POOL.example:80", 200, "ok"),
        ("GET /", "Host: [::1]:9680", 200, "<title>"),
        ("GET /", "Host: evil.example", 403, "EYRIE_HTTP_HOSTS"),
        ("GET /api/v1/slots", "Host: localhost.evil.example", 403, "EYRIE_HTTP_HOSTS"),
        ("GET /api/v1/slots", "Accept: */*", 400, "Host"),
        ("GET /api/v1/slots", "Host: localhost\r\nSec-Fetch-Site: cross-site", 403, "other sites"),
        ("POST /api/v1/slots", "Host: localhost", 405, "read-only"),
        ("GET /../condor_config", "Host: localhost", 404, "nothing here"),
        ("GET /api/v1/slots?limit=0", "Host: localhost", 400, "limit"),
        ("GET /api/v1/slots?limt=5", "Host: localhost", 400, "limt"),
        ("GET /api/v1/slots?constraint=Cpus%3E", "Host: localhost", 400, "constraint"),
        ("GET /api/v1/why/job?id=x", "Host: localhost", 400, "12.0"),
        ("GET /api/v1/why/job?id=1.0", "Host: localhost", 502, "no schedd"),
        ("GET /api/v1/jobs", "Host: localhost", 400, "schedd"),
        ("GET /api/v1/jobs?schedd=127.0.0.1:1", "Host: localhost", 404, "knows no schedd"),
        ("GET /api/v1/jobs?schedd=a&limit=201", "Host: localhost", 400, "limit"),
        ("GET /api/v1/jobs?schedd=a&after=12", "Host: localhost", 400, "12.0"),
        ("GET /api/v1/jobs?schedd=a&status=busy", "Host: localhost", 400, "running"),
        ("GET /api/v1/jobs?schedd=a&owner=a%22", "Host: localhost", 400, "owner"),
        ("GET /api/v1/jobs?schedd=a&constraint=size(MY.env)", "Host: localhost", 400, "cannot be tested"),
        ("GET /api/v1/jobs?schedd=a&constraint=MATCH_EXP_Environment", "Host: localhost", 400, "cannot be tested"),
        ("GET /api/v1/jobs?schedd=a&constraint=size(ClaimId)", "Host: localhost", 400, "cannot be tested"),
        ("GET /api/v1/jobs?schedd=a&constraint=eval(%22Env%22)", "Host: localhost", 400, "plainly"),
        ("GET /api/v1/jobs?schedd=a&constraint=MY%5B%22Env%22%5D", "Host: localhost", 400, "plainly"),
    ] {
        let (got, body) = request(&pool, line, headers);
        assert!(got == status && body.contains(reason), "{line}, {headers}: {got} {body}");
    }
}

#[test]
fn no_route_shows_a_private_attribute_or_lets_one_be_guessed() {
    let pool = TestPool::manager_only("");
    assert!(pool.advertise(&slot("a")));
    for path in ["slots?attributes=*", "slots?attributes=Name,ClaimId", "groups?by=ClaimId", "why/idle?by=ClaimId"] {
        wait_until(|| get(&pool, &format!("/api/v1/{path}")).0 == 200);
        assert!(!get(&pool, &format!("/api/v1/{path}")).1.contains("hush"), "{path}");
    }
    assert_eq!(json(&pool, "/api/v1/slots?constraint=ClaimId%20isnt%20undefined")["total"], 0);
}

#[test]
fn where_tokens_are_demanded_only_a_good_one_with_read_is_let_in() {
    let mut pool = TestPool::manager_only("EYRIE_HTTP_REQUIRE_TOKEN = true\nDENY_READ = mallory@*");
    let token = |arguments: &[&str]| pool.run(&[&["token", "create"], arguments].concat()).trim().to_string();
    let good = token(&["ann", "--scope", "READ"]);
    let denied = token(&["mallory"]);
    let forged = format!("{}.{}", good.rsplit_once('.').unwrap().0, denied.rsplit_once('.').unwrap().1);
    let status = |pool: &TestPool, path: &str, token: &str| {
        request(pool, &format!("GET {path}"), &format!("Host: localhost\r\nAuthorization: Bearer {token}")).0
    };
    let unsigned = format!("{}.", good.rsplit_once('.').unwrap().0);
    let tokens =
        [(&good, 200), (&denied, 403), (&token(&["ann", "--scope", "CLIENT"]), 403), (&forged, 401), (&unsigned, 401)];
    for path in ["/metrics", "/api/v1/slots", "/api/v1/why/worker"] {
        assert_eq!(tokens.map(|(token, _)| status(&pool, path, token)), tokens.map(|(_, status)| status), "{path}");
        assert_eq!(get(&pool, path).0, 401);
    }
    assert_eq!((get(&pool, "/healthz").0, get(&pool, "/").0), (200, 200));

    let mut stream = open(&pool, "GET /api/v1/changes", &format!("Host: localhost\r\nAuthorization: Bearer {good}"));
    assert!(stream.by_ref().lines().any(|line| line.unwrap() == "event: sync"));
    pool.reconfigure("EYRIE_HTTP_REQUIRE_TOKEN = true\nSEC_TOKEN_REVOCATION_EXPR = sub == \"ann@eyrie.local\"");
    stream.read_to_end(&mut Vec::new()).unwrap();
    assert_eq!(status(&pool, "/metrics", &good), 401);
    assert!(
        pool.reconfigure("EYRIE_HTTP_ADDRESS = 0.0.0.0:0\nEYRIE_HTTP_REQUIRE_TOKEN = false")
            .contains("only on loopback")
    );
}

#[test]
fn the_change_stream_gives_what_is_there_and_then_what_changes() {
    let pool = TestPool::manager_only("");
    assert!(pool.advertise(&slot("a")));
    let lines = open(&pool, "GET /api/v1/changes?initial=true&attributes=Cpus", "Host: localhost").lines();
    let data =
        lines.map(Result::unwrap).filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data: ")?).ok());
    let mut changes = data.filter(|data| data["key"].is_string());
    assert_eq!(changes.next().unwrap(), json!({"key": "a", "ad": {"Cpus": 4}}));
    assert!(pool.advertise(&slot("a").edit().set("Cpus", 2).set("ClassAdLifetime", 5).build()));
    assert_eq!(Vec::from_iter(changes.take(2)), [json!({"key": "a", "ad": {"Cpus": 2}}), json!({"key": "a"})]);
}

#[test]
fn metrics_escape_their_labels_and_have_only_so_many() {
    let pool = TestPool::manager_only("");
    let sites = (0..150).map(|number| if number < 3 { "a\"b\nc".into() } else { format!("site{number}") });
    assert!(
        sites.enumerate().all(|(at, site)| pool.advertise(&slot(&at.to_string()).edit().set("Site", site).build()))
    );
    wait_until(|| json(&pool, "/api/v1/summary")["slots"] == 150);
    let text = get(&pool, "/metrics").1;
    let sites = Vec::from_iter(text.lines().filter_map(|line| line.strip_prefix("eyrie_site_slots{site=")));
    assert_eq!((sites.len(), sites[0], sites[99]), (100, r#""a\"b\nc"} 3"#, r#""(others)"} 49"#));
    assert!(text.contains("eyrie_slots{state=\"Unclaimed\"} 150\n"));
    wait_until(|| json(&pool, "/api/v1/history")["samples"].as_array().unwrap().last().unwrap()["slots"] == 150);
}

#[test]
fn http_closes_with_its_knob_and_a_taken_port_is_named() {
    let mut pool = TestPool::manager_only("");
    let other = tempfile::TempDir::new().unwrap();
    let arguments = ["up", "--port", "0", "--dir", other.path().to_str().unwrap(), "--http-port"];
    let second = eyrie(other.path(), &arguments).arg(pool.dashboard.rsplit(':').next().unwrap()).output().unwrap();
    assert!(error_text(second).contains("EYRIE_HTTP_ADDRESS"));
    let mut stream = open(&pool, "GET /api/v1/changes", "Host: localhost");
    assert!(stream.by_ref().lines().any(|line| line.unwrap() == "event: sync"));
    pool.reconfigure("EYRIE_HTTP_ADDRESS =");
    stream.read_to_end(&mut Vec::new()).unwrap();
}
