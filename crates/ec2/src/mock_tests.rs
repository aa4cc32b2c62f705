//! The calls against a mock on loopback, which refuses what AWS's model of the API refuses.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use super::*;

type MockForm = BTreeMap<String, String>;

/// Serves each request's head, in lower case, and body. The answer is a status with more header lines, and a body.
fn serve(answer: impl Fn(&str, &str) -> (String, String) + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for stream in listener.incoming() {
            let mut stream = BufReader::new(stream.unwrap());
            let mut head = String::new();
            while stream.read_line(&mut head).unwrap() > 2 {}
            head.make_ascii_lowercase();
            let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
            let mut body = String::new();
            stream.by_ref().take(length.unwrap_or(0)).read_to_string(&mut body).unwrap();
            let (status, body) = answer(&head, &body);
            write!(stream.get_mut(), "HTTP/1.1 {status}\r\nConnection: close\r\n\r\n{body}").unwrap();
        }
    });
    url
}

fn refusal(code: &str) -> String {
    format!("<Response><Errors><Error><Code>{code}</Code><Message>No.</Message></Error></Errors></Response>")
}

/// The members of each request that Eyrie uses, with `N` for a number, and the most items of a list.
fn violation(form: &MockForm) -> Option<&'static str> {
    let (members, most_items) = match form["Action"].as_str() {
        "DescribeInstances" | "DescribeSubnets" => ("Filter.N.Name Filter.N.Value.N MaxResults NextToken", 200),
        "DescribeSpotPriceHistory" => ("InstanceType.N ProductDescription.N StartTime MaxResults NextToken", 1000),
        "TerminateInstances" => ("InstanceId.N", 1000),
        _ => return Some("InvalidAction"),
    };
    for name in form.keys().filter(|name| !["Action", "Version"].contains(&name.as_str())) {
        let shape = Vec::from_iter(name.split('.').map(|part| if part.parse::<u32>().is_ok() { "N" } else { part }));
        if !members.split(' ').any(|member| member == shape.join(".")) {
            return Some("UnknownParameter");
        } else if name.split('.').flat_map(str::parse::<u32>).any(|number| !(1..=most_items).contains(&number)) {
            return Some("InvalidParameterValue");
        }
    }
    form.get("MaxResults").filter(|most| !(5..=1000).contains(&most.parse().unwrap())).map(|_| "InvalidParameterValue")
}

/// `answer` gives what is inside the reply, or the code of a refusal.
fn cloud(answer: impl Fn(&MockForm) -> Result<String, &'static str> + Send + 'static) -> Ec2Client {
    let url = serve(move |_, body| {
        let form: MockForm = serde_urlencoded::from_str(body).unwrap();
        match violation(&form).map_or_else(|| answer(&form), Err) {
            Ok(inside) => ("200 OK".into(), format!("<{0}Response>{inside}</{0}Response>", form["Action"])),
            Err(code) => ("400 Bad Request".into(), refusal(code)),
        }
    });
    Ec2Client::new(&url, "id", "secret")
}

fn ids(count: usize) -> Vec<String> {
    (0..count).map(|number| format!("i-{number}")).collect()
}

#[test]
fn each_zone_has_its_own_latest_price() {
    let item = |zone, price, day| {
        format!(
            "<item><instanceType>m</instanceType><availabilityZone>{zone}</availabilityZone>\
             <spotPrice>{price}</spotPrice><timestamp>2026-01-0{day}T00:00:00.000Z</timestamp></item>"
        )
    };
    let cloud = cloud(move |form| {
        let (items, next) = match form.get("NextToken") {
            None => (item("a", "0.1", 1) + &item("b", "0.2", 1), "more"),
            Some(_) => (item("a", "0.9", 2) + &item("c", "NaN", 1), ""),
        };
        Ok(format!("<spotPriceHistorySet>{items}</spotPriceHistorySet><nextToken>{next}</nextToken>"))
    });
    let prices = cloud.spot_prices(&["m".into()], "2026-01-03T00:00:00Z").unwrap();
    assert_eq!(Vec::from_iter(prices.iter().map(|spot| (&*spot.zone, spot.price))), [("a", 0.9), ("b", 0.2)]);
}

#[test]
fn subnets_are_found_by_id_or_as_the_default_ones() {
    let cloud = cloud(|form| {
        let id = if form["Filter.1.Name"] == "default-for-az" { "default" } else { &form["Filter.1.Value.1"] };
        Ok(format!(
            "<subnetSet><item><subnetId>{id}</subnetId><availabilityZone>a</availabilityZone><mapPublicIpOnLaunch>false\
             </mapPublicIpOnLaunch><availableIpAddressCount>7</availableIpAddressCount></item></subnetSet>"
        ))
    });
    let own = Subnet { id: "subnet-1".into(), zone: "a".into(), free_addresses: 7, gives_public_addresses: false };
    assert_eq!(cloud.subnets(&["subnet-1".into()]).unwrap(), [own]);
    assert_eq!(cloud.subnets(&[]).unwrap()[0].id, "default");
}

#[test]
fn long_lists_are_split_and_one_protected_instance_spares_no_other() {
    let cloud = cloud(|form| match form["Action"].as_str() {
        "TerminateInstances" if form.values().any(|id| id == "i-1234") => Err("OperationNotPermitted"),
        _ => Ok(String::new()),
    });
    assert_eq!(cloud.instances("instance-id", &ids(2500)), Ok(Vec::new()));
    assert_eq!(Vec::from_iter(cloud.terminate(&ids(2500)).unwrap().into_keys()), ["i-1234"]);
}

#[test]
fn a_refusal_of_the_whole_request_is_not_asked_again_for_each_instance() {
    for (code, is_final) in [("AuthFailure", true), ("RequestExpired", false)] {
        let calls = Arc::new(AtomicUsize::new(0));
        let counted = calls.clone();
        let cloud = cloud(move |_| {
            counted.fetch_add(1, SeqCst);
            Err(code)
        });
        assert_eq!(cloud.terminate(&ids(100)).unwrap_err().is_final(), is_final);
        assert_eq!(calls.load(SeqCst), 1);
    }
}

#[test]
fn a_wrong_clock_is_not_taken_for_a_wrong_key() {
    let url = serve(|_, _| ("401 No\r\nDate: Mon, 01 Jan 2001 00:00:00 GMT".into(), refusal("AuthFailure")));
    let outcome = Ec2Client::new(&url, "id", "secret").subnets(&[]);
    assert!(matches!(&outcome, Err(Ec2Error::Deferred(why)) if why.contains("clock")), "{outcome:?}");
}

#[test]
fn the_spot_notice_is_read_with_either_version_of_the_metadata_service() {
    for needs_token in [true, false] {
        let looks = AtomicUsize::new(0);
        let metadata = InstanceMetadata::new(&serve(move |head, _| {
            let (status, body) = match head.split(" http/").next().unwrap() {
                "put /latest/api/token" if needs_token && head.contains("token-ttl-seconds: ") => (200, "session"),
                _ if needs_token != head.contains("x-aws-ec2-metadata-token: session") => (401, ""),
                "get /latest/meta-data/instance-id" => (200, "i-1"),
                "get /latest/meta-data/spot/instance-action" if looks.fetch_add(1, SeqCst) > 0 => {
                    (200, r#"{"action": "terminate", "time": "2026-01-01T00:02:00Z"}"#)
                }
                _ => (404, "no \"action\" yet"),
            };
            (format!("{status} X"), body.into())
        }));
        assert_eq!(metadata.instance_id().as_deref(), Some("i-1"));
        assert_eq!([metadata.has_spot_notice(), metadata.has_spot_notice()], [false, true]);
    }
}
