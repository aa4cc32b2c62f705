//! The grid universe, for EC2: a job is an instance.
//!
//! The jobs of one owner, endpoint and key are a `fleet`, with a task. Each `pass` lists the instances that have the fleet's
//! tag, brings the jobs into line with them, ends those that no job wants, and has the missing ones `launch`ed. A launch is
//! on disk before it is sent, and a job leaves only after its instance has ended, so a crash loses track of none.

mod fleet;
mod joining;
mod launch;
mod line;
mod order;
mod pass;

use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, Value};
use eyrie_host::hash::HashMap;
use eyrie_job::attr;
use fleet::Fleet;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use crate::Schedd;
use crate::job::{Hold, code};
use crate::queue::{Ending, Taken};

/// `condor_rm -forcex` sets this.
pub(crate) const FORCED: &str = "EyrieIsAbandoned";
/// So that jobs that come together are launched together.
const PAUSE: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(crate) struct Fleets(Mutex<HashMap<Access, Dock>>);

/// Where jobs wait for their fleet's task.
struct Dock {
    fleet: String,
    arrivals: Vec<(Taken, Berth)>,
    woken: Arc<Notify>,
}

/// The keys are paths.
#[derive(Clone, Hash, PartialEq, Eq, Deserialize, Serialize)]
struct Access {
    owner: String,
    url: String,
    keys: [String; 2],
}

/// All that it takes to find a job's instance. It is saved as the job's claim, where the owner cannot edit it.
#[derive(Deserialize, Serialize)]
struct Berth {
    access: Access,
    /// The value of the tag. It is random, so that no other fleet anywhere takes these instances for strays.
    fleet: String,
    launch: Option<Attempt>,
    instance: Option<String>,
    /// Whether the instance has been seen in the pool.
    #[serde(default)]
    has_joined: bool,
}

/// A request for instances that may have been sent. The job's is that with its `index`.
#[derive(Clone, Deserialize, Serialize)]
struct Attempt {
    token: String,
    index: usize,
    count: usize,
    kind: String,
    /// The subnet or zone that was chosen, if the job left a choice.
    #[serde(default)]
    place: Option<String>,
    /// The id of the key that can see its instances.
    key_id: String,
    time: i64,
    /// When it was last known to be on its way. After a restart that may be just now.
    #[serde(skip, default = "eyrie_host::now")]
    sent: i64,
}

/// The URL of `grid_resource = ec2 URL`.
pub(crate) fn endpoint(job: &Ad) -> Option<String> {
    match Vec::from_iter(job.string(attr::GRID_RESOURCE)?.split_whitespace())[..] {
        [kind, url]
            if kind.eq_ignore_ascii_case("ec2") && ["http://", "https://"].iter().any(|it| url.starts_with(it)) =>
        {
            Some(url.into())
        }
        _ => None,
    }
}

impl Schedd {
    /// `found` are the jobs that had a claim when the schedd stopped.
    pub(crate) fn start_cloud(self: &Arc<Self>, found: Vec<(Taken, Arc<str>)>) {
        let mut fleets = self.fleets.0.lock();
        for (job, claim) in found {
            match serde_json::from_str::<Berth>(&claim) {
                Ok(berth) => self.dock(&mut fleets, &berth.access, || berth.fleet.clone()).arrivals.push((job, berth)),
                Err(why) => {
                    self.turn_away(&job, format!("The record of its instance is damaged ({why}); end that by hand"))
                }
            }
        }
        self.daemon.spawn(self.clone().keep_docking());
    }

    async fn keep_docking(self: Arc<Self>) {
        loop {
            while let Some(job) = { self.queue.lock().take_for_cloud() } {
                self.admit_to_cloud(job);
                tokio::task::coop::consume_budget().await;
            }
            self.fleets.0.lock().values().for_each(|dock| dock.woken.notify_one());
            self.signals.cloud.notified().await;
            tokio::time::sleep(PAUSE).await;
        }
    }

    fn admit_to_cloud(self: &Arc<Self>, job: Taken) {
        let keys = [attr::EC2_ACCESS_KEY_ID, attr::EC2_SECRET_ACCESS_KEY].map(|name| order::path(&job.ad, name));
        let (Some(url), [Some(id), Some(secret)], Ok(tag)) = (endpoint(&job.ad), keys, eyrie_security::new_secret())
        else {
            return self.turn_away(
                &job,
                "It needs `grid_resource = ec2 URL`, ec2_access_key_id and ec2_secret_access_key".into(),
            );
        };
        let access = Access { owner: job.ad.string(attr::OWNER).unwrap_or_default().into(), url, keys: [id, secret] };
        let mut fleets = self.fleets.0.lock();
        let dock = self.dock(&mut fleets, &access, || tag[..16].into());
        let berth = Berth { access, fleet: dock.fleet.clone(), launch: None, instance: None, has_joined: false };
        let mut queue = self.queue.lock();
        queue.set_claim(job.id, berth.text());
        queue.annotate(job.id, |old, ad| {
            let stale =
                [attr::JOB_CURRENT_START_DATE, "GridJobId", "GridJobStatus", "EC2InstanceName", "EC2StatusReasonCode"];
            stale
                .iter()
                .filter(|name| old.attribute(name).is_some())
                .for_each(|name| _ = ad.set(name, Value::Undefined));
        });
        dock.arrivals.push((job, berth));
    }

    fn dock<'a>(
        self: &Arc<Self>,
        fleets: &'a mut HashMap<Access, Dock>,
        access: &Access,
        tag: impl FnOnce() -> String,
    ) -> &'a mut Dock {
        fleets.entry(access.clone()).or_insert_with(|| {
            let fleet = tag();
            let woken = Arc::<Notify>::default();
            self.daemon.spawn(Fleet::new(self.clone(), access.clone(), fleet.clone()).run(woken.clone()));
            Dock { fleet, arrivals: Vec::new(), woken }
        })
    }

    fn turn_away(&self, job: &Taken, why: String) {
        let mut queue = self.queue.lock();
        queue.hold(job.id, &Hold::new(code::CANNOT_START, why));
        queue.end(job.id, Ending::Unused, &self.settings().policy);
    }
}

impl Berth {
    fn text(&self) -> Arc<str> {
        serde_json::json!(self).to_string().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claim_that_the_first_release_saved_still_loads() {
        let saved = r#"{"access":{"keys":["/id","/secret"],"owner":"alice","url":"http://127.0.0.1/"},"fleet":"f",
            "instance":"i-1","launch":{"count":2,"index":1,"key_id":"k","kind":"m5.large","time":7,"token":"f-t"}}"#;
        let berth: Berth = serde_json::from_str(saved).unwrap();
        let launch = berth.launch.unwrap();
        assert_eq!((berth.instance.as_deref(), berth.has_joined), (Some("i-1"), false));
        assert_eq!((&*launch.kind, launch.place, launch.index), ("m5.large", None, 1));
    }
}
