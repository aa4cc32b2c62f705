//! What the schedd saves in order to find a job's instance again. It is the job's placement, as JSON, where the job's
//! owner cannot edit it. The names in that JSON are part of the queue's stored format.

use eyrie_queue::Placement;
use serde::{Deserialize, Serialize};

use super::spec::InstanceChoice;

#[derive(Deserialize, Serialize)]
pub(super) struct InstanceRecord {
    #[serde(rename = "access")]
    pub(super) account: Ec2Account,
    /// The value of the fleet's tag. It is random, so that no other fleet anywhere takes these instances for strays.
    #[serde(rename = "fleet")]
    pub(super) fleet_tag: String,
    pub(super) launch: Option<LaunchAttempt>,
    #[serde(rename = "instance")]
    pub(super) instance_id: Option<String>,
    /// Whether the instance has been seen in the pool.
    #[serde(default)]
    pub(super) has_joined: bool,
}

/// One user's way into one account at one endpoint.
#[derive(Clone, Hash, PartialEq, Eq, Deserialize, Serialize)]
pub(super) struct Ec2Account {
    pub(super) owner: String,
    pub(super) url: String,
    /// The paths of the access key's id and of its secret.
    #[serde(rename = "keys")]
    pub(super) key_files: [String; 2],
}

/// A request for instances that may have been sent.
#[derive(Clone, Deserialize, Serialize)]
pub(super) struct LaunchAttempt {
    /// The client token, which makes the request safe to send again.
    pub(super) token: String,
    /// Which of the `count` instances is this job's.
    pub(super) index: usize,
    pub(super) count: usize,
    #[serde(rename = "kind")]
    pub(super) instance_type: String,
    /// The subnet or zone that was chosen, if the job left a choice.
    #[serde(default, rename = "place")]
    pub(super) location: Option<String>,
    /// The id of the access key that can see the instances.
    pub(super) key_id: String,
    #[serde(rename = "time")]
    pub(super) first_sent: i64,
    /// When the request was last known to be on its way. After a restart that may be just now.
    #[serde(skip, default = "eyrie_host::now")]
    pub(super) last_sent: i64,
}

impl InstanceRecord {
    pub(super) fn new(account: Ec2Account, fleet_tag: String) -> Self {
        Self { account, fleet_tag, launch: None, instance_id: None, has_joined: false }
    }

    pub(super) fn to_placement(&self) -> Placement {
        Placement::Ec2(serde_json::json!(self).to_string().into())
    }
}

impl LaunchAttempt {
    pub(super) fn choice(&self) -> InstanceChoice {
        InstanceChoice { instance_type: self.instance_type.clone(), location: self.location.clone() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_that_the_first_release_saved_still_loads() {
        let saved = r#"{"access":{"keys":["/id","/secret"],"owner":"alice","url":"http://127.0.0.1/"},"fleet":"f",
            "instance":"i-1","launch":{"count":2,"index":1,"key_id":"k","kind":"m5.large","time":7,"token":"f-t"}}"#;
        let record: InstanceRecord = serde_json::from_str(saved).unwrap();
        assert_eq!(record.instance_id.as_deref(), Some("i-1"));
        assert!(!record.has_joined);
        let launch = record.launch.unwrap();
        assert_eq!(launch.choice(), InstanceChoice { instance_type: "m5.large".into(), location: None });
        assert_eq!(launch.index, 1);
    }

    #[test]
    fn a_record_is_saved_under_the_names_that_it_was_read_with() {
        let saved = serde_json::json!({
            "access": {"keys": ["/id", "/secret"], "owner": "alice", "url": "http://127.0.0.1/"},
            "fleet": "f", "instance": "i-1", "has_joined": true,
            "launch": {"count": 2, "index": 1, "key_id": "k", "kind": "m5.large", "place": "a", "time": 7, "token": "t"},
        });
        let record: InstanceRecord = serde_json::from_value(saved.clone()).unwrap();
        assert_eq!(serde_json::json!(record), saved);
    }
}
