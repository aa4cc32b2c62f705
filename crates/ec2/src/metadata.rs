//! What an instance can ask EC2 about itself. The service's address is always the caller's to give.

use std::time::Duration;

use ureq::Agent;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_REPLY_BYTES: u64 = 4096;

/// A client of the instance metadata service.
pub struct InstanceMetadata {
    agent: Agent,
    url: String,
}

impl InstanceMetadata {
    pub fn new(url: &str) -> Self {
        let config = Agent::config_builder().proxy(None).max_redirects(0).timeout_global(Some(REQUEST_TIMEOUT));
        Self { agent: config.build().new_agent(), url: url.trim_end_matches('/').into() }
    }

    /// The id holds only letters, digits and dashes.
    pub fn instance_id(&self) -> Option<String> {
        let is_plain =
            |id: &String| !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        self.get("instance-id").filter(is_plain)
    }

    /// Whether EC2 has announced that it will take this spot instance away, as it does two minutes before.
    pub fn has_spot_notice(&self) -> bool {
        self.get("spot/instance-action").is_some_and(|notice| notice.contains("\"action\""))
    }

    /// Version 2 of the service wants a session's token. Where there is none to be had, version 1 may answer.
    fn get(&self, item: &str) -> Option<String> {
        let text = |mut reply: ureq::http::Response<ureq::Body>| {
            let text = reply.body_mut().with_config().limit(MAX_REPLY_BYTES).read_to_string().ok()?;
            (reply.status() == 200).then(|| text.trim().to_owned())
        };
        let session = self.agent.put(format!("{}/latest/api/token", self.url));
        let token = session.header("X-aws-ec2-metadata-token-ttl-seconds", "60").send_empty().ok().and_then(text);
        let mut request = self.agent.get(format!("{}/latest/meta-data/{item}", self.url));
        if let Some(token) = token {
            request = request.header("X-aws-ec2-metadata-token", token);
        }
        request.call().ok().and_then(text)
    }
}
