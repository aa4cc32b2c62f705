//! When an annex's instance counts as having failed to join the pool.

use eyrie_classad::Ad;
use eyrie_ec2::Ec2Instance;
use eyrie_host::hash::HashMap;
use eyrie_host::now;
use eyrie_job::attr;

/// An instance that is launched this many seconds before its lease ends has no time to join.
const TOO_LATE_SECONDS: i64 = 120;

pub(super) struct JoinWatch {
    /// An instance may have joined unseen up to this time, as the schedd was down or the collector did not answer.
    pub(super) blind_until: i64,
    pub(super) is_collector_silent: bool,
    /// For each cluster, its failures since an instance last joined.
    pub(super) failures: HashMap<u32, usize>,
}

/// The seconds within which the job's instance must have a slot in the collector. A job without them is not watched.
pub(super) fn join_timeout(job: &Ad) -> Option<i64> {
    job.int(attr::EYRIE_JOIN_TIMEOUT).filter(|seconds| *seconds > 0)
}

impl JoinWatch {
    pub(super) fn new() -> Self {
        Self { blind_until: now(), is_collector_silent: false, failures: HashMap::default() }
    }

    /// Why an instance that has not been seen in the pool counts as failed, if it does.
    pub(super) fn failure(&self, job: &Ad, launched: i64, instance: &Ec2Instance, now: i64) -> Option<String> {
        let timeout = join_timeout(job)?;
        if self.is_collector_silent
            || job.int(attr::EYRIE_LEASE_END).is_some_and(|end| end.saturating_sub(now) < TOO_LATE_SECONDS)
        {
            return None;
        }
        let what = if instance.reason == "Client.InstanceInitiatedShutdown" && launched >= self.blind_until {
            "shut down before it joined the pool".into()
        } else if instance.is_up() && now - launched.max(self.blind_until) >= timeout {
            format!("did not join the pool within {timeout} s")
        } else {
            return None;
        };
        Some(format!("An instance {what}; check the image, --download, the token, and that it can reach the collector"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::queue::tests::ad;

    #[test]
    fn an_instance_fails_only_if_it_could_have_been_seen_to_join() {
        const OFF: &str = "Client.InstanceInitiatedShutdown";
        let job = ad("EyrieJoinTimeout = 600; EyrieLeaseEnd = 5000");
        for (blind_until, state, reason, now, expected) in [
            (0, "running", "", 699, None),
            (0, "running", "", 700, Some("within 600 s")),
            (0, "pending", "", 700, Some("within 600 s")),
            (500, "running", "", 700, None),
            (500, "running", "", 1100, Some("within 600 s")),
            (0, "terminated", OFF, 130, Some("shut down before")),
            (120, "terminated", OFF, 130, None),
            (0, "terminated", OFF, 4990, None),
            (0, "terminated", "Server.SpotInstanceTermination", 700, None),
        ] {
            let watch = JoinWatch { blind_until, ..JoinWatch::new() };
            let instance = Ec2Instance { state: state.into(), reason: reason.into(), ..Ec2Instance::default() };
            let failure = watch.failure(&job, 100, &instance, now);
            assert_eq!(failure.is_some(), expected.is_some(), "{state} at {now}");
            assert!(failure.unwrap_or_default().contains(expected.unwrap_or_default()));
            assert_eq!(watch.failure(&ad("EyrieLeaseEnd = 5000"), 100, &instance, now), None);
        }
    }
}
