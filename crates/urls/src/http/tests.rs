//! The plugin against a scripted server on loopback.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use super::failure::HttpError;
use super::*;

/// An answer that ends in this is followed by silence, on a connection that stays open.
const STALL: &str = "<stall>";
/// An answer that ends in this goes on with one byte after another, slowly.
const TRICKLE: &str = "<trickle>";

struct Server {
    url: String,
    /// In lower case, each with its body.
    requests: Arc<Mutex<Vec<String>>>,
}

impl Server {
    /// Gives each connection the next of `answers`, and the last one from then on. `|` stands for the end of a line.
    fn new(answers: &[&str]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let requests = Arc::<Mutex<Vec<String>>>::default();
        let answers = Vec::from_iter(answers.iter().map(|answer| {
            format!("HTTP/1.1 {}", answer.replacen('|', " X|Connection: close|", 1).replace('|', "\r\n"))
        }));
        let seen = requests.clone();
        std::thread::spawn(move || {
            let mut stalled = Vec::new();
            for (number, stream) in listener.incoming().enumerate() {
                let mut stream = BufReader::new(stream.unwrap());
                let mut request = String::new();
                while stream.read_line(&mut request).unwrap() > 2 {}
                request.make_ascii_lowercase();
                let length = request.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
                let length = length.filter(|_| !request.contains("expect: 100")).unwrap_or(0);
                stream.by_ref().take(length).read_to_string(&mut request).unwrap();
                seen.lock().unwrap().push(request);
                let answer = &answers[number.min(answers.len() - 1)];
                stream.get_mut().write_all(answer.replace(STALL, "").replace(TRICKLE, "").as_bytes()).unwrap();
                while answer.ends_with(TRICKLE) && stream.get_mut().write_all(b"x").is_ok() {
                    std::thread::sleep(Duration::from_millis(20));
                }
                stalled.extend(answer.ends_with(STALL).then_some(stream));
            }
        });
        Self { url, requests }
    }

    fn requests(&self) -> Vec<String> {
        self.requests.lock().unwrap().clone()
    }
}

fn client(low_speed_time: Duration, variables: &[(&str, &str)]) -> HttpClient {
    let limits =
        RetryLimits { low_speed: 1024, low_speed_time, retries: 20, redirects: 3, first_pause: Duration::ZERO };
    HttpClient::new(limits, variables.iter().copied().collect())
}

fn patient_client() -> HttpClient {
    client(Duration::from_secs(60), &[])
}

fn download(mut client: HttpClient, url: &str) -> Result<String, HttpError> {
    let file = tempfile::NamedTempFile::new().unwrap();
    client.download(url, file.path()).map(|_| fs::read_to_string(file.path()).unwrap())
}

fn upload(server: &Server, text: &str) -> Result<u64, HttpError> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(file.path(), text).unwrap();
    patient_client().upload(&format!("{}/first", server.url), file.path())
}

#[test]
fn a_cut_download_is_resumed_only_with_the_same_version_of_the_file() {
    const CUT: &str = "200|ETag: \"1\"|Content-Length: 6||abc";
    const NEW: &str = "200|ETag: \"2\"|Content-Length: 6||ABCDEF";
    let cases: [(&[&str], _, &[bool]); 8] = [
        (&[CUT, "206|ETag: \"1\"|Content-Range: bytes 3-5/6||def"], "abcdef", &[false, true]),
        (&[CUT, NEW], "ABCDEF", &[false, true]),
        (&[CUT, "206|ETag: \"2\"|Content-Range: bytes 3-5/6||DEF", NEW], "ABCDEF", &[false, true, false]),
        (&[CUT, "206|ETag: \"1\"|Content-Range: bytes 2-5/6||cdef", NEW], "ABCDEF", &[false, true, false]),
        (&[CUT, "416|Content-Range: bytes */2||", NEW], "ABCDEF", &[false, true, false]),
        (&["200|ETag: W/\"1\"|Content-Length: 6||abc", NEW], "ABCDEF", &[false, false]),
        (&["200|Last-Modified: now|Date: now|Content-Length: 6||abc", NEW], "ABCDEF", &[false, false]),
        (
            &[
                "200|Last-Modified: then|Date: now|Transfer-Encoding: chunked||3|abc|",
                "503||",
                "206|Last-Modified: then|Content-Range: bytes 3-3/6||d",
                "206|Last-Modified: then|Content-Range: bytes 4-5/6||ef",
            ],
            "abcdef",
            &[false, true, true, true],
        ),
    ];
    for (answers, expected, resumes) in cases {
        let server = Server::new(answers);
        assert_eq!(download(patient_client(), &server.url).unwrap(), expected, "{answers:?}");
        let asked = server.requests().into_iter().map(|it| it.contains("\nrange: bytes=") && it.contains("if-range: "));
        assert_eq!(Vec::from_iter(asked), resumes, "{answers:?}");
    }
}

#[test]
fn only_a_whole_body_is_a_download() {
    for (answer, expected, tries) in [
        ("200|Content-Length: 6||abc", "the body ended after 3 of 6 bytes", 6),
        ("200|Transfer-Encoding: chunked||3|abc|", "the connection failed", 6),
        ("206|Content-Range: bytes 0-2/6||abc", "not asked for", 6),
        ("503||", "503", 6),
        ("404||", "404", 1),
        ("202||staging", "202", 1),
        ("304||", "304", 1),
        ("302||", "302", 1),
        ("302|Location: /again||", "redirected more than 3 times", 4),
    ] {
        let server = Server::new(&[answer]);
        let failure = download(patient_client(), &server.url).unwrap_err().to_string();
        assert!(failure.contains(expected), "{answer}: {failure}");
        assert_eq!(server.requests().len(), tries, "{answer}");
    }
}

#[test]
fn a_silent_or_trickling_server_is_given_up() {
    for answer in ["200|Server: <stall>", "200|Content-Length: 6||abc<stall>", "200|ETag: \"1\"||<trickle>"] {
        let server = Server::new(&[answer]);
        let outcome = download(client(Duration::from_millis(200), &[]), &server.url);
        assert!(matches!(outcome, Err(HttpError::Stalled)), "{answer}: {outcome:?}");
        assert!(server.requests().len() <= 2);
    }
}

#[test]
fn an_upload_counts_only_when_a_server_has_taken_the_file() {
    let cases: [(&[&str], _); 8] = [
        (&["200||"], true),
        (&["503||", "201||"], true),
        (&["307|Location: /second||", "200||"], true),
        (&["302|Location: /second||", "201||"], true),
        (&["302|Location: /login||", "200||please log in"], false),
        (&["303|Location: /second||", "200||"], false),
        (&["302||"], false),
        (&["403||"], false),
    ];
    for (answers, is_stored) in cases {
        let server = Server::new(answers);
        assert_eq!(upload(&server, "result").is_ok(), is_stored, "{answers:?}");
        assert!(server.requests().iter().all(|request| request.starts_with("put ") && request.ends_with("result")));
    }
}

#[test]
fn a_large_upload_asks_first_and_does_without_if_the_server_objects() {
    let server = Server::new(&["307|Location: /second||", "417||", "201||"]);
    let text = "x".repeat(2 << 20);
    upload(&server, &text).unwrap();
    assert_eq!(Vec::from_iter(server.requests().iter().map(|it| it.ends_with(&text))), [false, false, true]);
}

#[test]
fn each_step_of_a_redirect_has_its_own_proxy_and_password() {
    let origin = Server::new(&["200||data"]);
    let proxy = Server::new(&[&format!("302|Location: {}/file||", origin.url)]);
    let client = client(Duration::from_secs(60), &[("http_proxy", &proxy.url), ("no_proxy", "127.0.0.1")]);
    assert_eq!(download(client, "http://me:pw@localhost:1/a b").unwrap(), "data");
    assert!(proxy.requests()[0].starts_with("get http://localhost:1/a%20b "));
    assert!(proxy.requests()[0].contains("authorization: basic") && !origin.requests()[0].contains("authorization"));
}

#[test]
fn one_refused_output_does_not_cost_the_others_and_its_report_has_no_secret() {
    let server = Server::new(&["403||", "201||"]);
    let file = tempfile::NamedTempFile::new().unwrap();
    let transfer = PluginRequest { url: format!("{}/f?hush", server.url), file: file.path().display().to_string() };
    let reports = run(&[transfer.clone(), transfer], true, PluginEnvironment(BTreeMap::new()));
    assert_eq!(Vec::from_iter(reports.iter().map(|report| report.succeeded)), [false, true]);
    assert_eq!(reports[0].error, Some(format!("{}/f: the server answered 403 Forbidden", server.url)));
}

#[test]
fn the_grids_variables_reach_openssl_in_one_step() {
    let mut environment = PluginEnvironment::from_iter([
        ("X509_CERT_DIR", "/grid"),
        ("SSL_CERT_DIR", "/own"),
        ("CURL_CA_BUNDLE", "/ca.pem"),
    ]);
    let changes = environment.changes_for_openssl();
    assert_eq!(changes, [("SSL_CERT_DIR", "/grid:/own".into()), ("SSL_CERT_FILE", "/ca.pem".into())]);
    environment.0.extend(changes.into_iter().map(|(name, value)| (name.into(), value)));
    assert_eq!(environment.changes_for_openssl(), []);
}
