//! Asks EC2 for the instances that a fleet lacks: many at a time, and never twice for one job.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use eyrie_classad::bytes_from_text;
use eyrie_ec2::{Ec2Error, InstanceRequest};
use eyrie_host::now;
use eyrie_job::{JobId, attr};

use super::connection::Ec2Connection;
use super::fleet::{FLEET_TAG, Fleet, LISTING_LAG_SECONDS};
use super::record::LaunchAttempt;
use super::spec::{InstanceChoice, InstanceSpec, NewKeyPair};

/// EC2 admits a thousand instances at once, and then two a second, so a larger request would wait long.
const MAX_BATCH: usize = 100;

/// One request for instances, and the jobs that wait for it.
struct LaunchBatch<'a> {
    spec: &'a InstanceSpec,
    attempt: &'a LaunchAttempt,
    ids: &'a [JobId],
}

/// A request that was sent, and whose instances no listing has shown yet.
struct UnansweredLaunch {
    spec: InstanceSpec,
    attempt: LaunchAttempt,
    ids: Vec<JobId>,
}

#[derive(Clone, Copy, PartialEq)]
enum LaunchTry {
    First,
    Repeated,
}

/// The jobs that lack an instance.
#[derive(Default)]
struct MissingInstances {
    unlaunched: BTreeMap<InstanceSpec, Vec<JobId>>,
    /// By client token.
    unanswered: BTreeMap<String, UnansweredLaunch>,
}

impl Fleet {
    pub(super) async fn launch_missing(&mut self, ec2: &Ec2Connection) -> Result<(), Ec2Error> {
        let missing = self.find_missing().await;
        for launch in missing.unanswered.into_values() {
            match self.repeat_launch(ec2, &launch).await {
                Err(Ec2Error::Refused(why)) => {
                    for id in launch.ids {
                        self.note_problem(id, &why);
                    }
                }
                outcome => outcome?,
            }
        }
        for (spec, ids) in missing.unlaunched {
            match self.launch_in_batches(ec2, &spec, &ids).await {
                Err(Ec2Error::Refused(why)) => {
                    for id in ids.into_iter().filter(|id| !self.is_launched(*id)) {
                        self.hold(id, &why);
                    }
                }
                outcome => outcome?,
            }
        }
        Ok(())
    }

    async fn find_missing(&mut self) -> MissingInstances {
        let mut missing = MissingInstances::default();
        let mut ids = self.jobs_where(|id, record| record.instance_id.is_none() && self.is_wanted(id));
        self.limit_unproven_annexes(&mut ids);
        for id in ids {
            tokio::task::coop::consume_budget().await;
            let key_pair_name = self.key_pair_name(id);
            let Some(job) = self.jobs.get_mut(&id) else { continue };
            // The job may have been edited while it waited. But a launch that is sent again must stay the same.
            if job.record.launch.is_none()
                && let Some(current) = self.context.queue.ad(id)
            {
                job.taken.ad = current;
            }
            let is_lease_over = job.taken.ad.int(attr::EYRIE_LEASE_END).is_some_and(|end| end <= now());
            match (InstanceSpec::of(&job.taken.ad, key_pair_name), job.record.launch.clone()) {
                (Err(why), _) => self.hold(id, &why.to_string()),
                (Ok(_), None) if is_lease_over => {}
                (Ok(spec), None) => missing.unlaunched.entry(spec).or_default().push(id),
                (Ok(spec), Some(attempt)) => {
                    let launch = missing.unanswered.entry(attempt.token.clone());
                    launch.or_insert(UnansweredLaunch { spec, attempt, ids: Vec::new() }).ids.push(id);
                }
            }
        }
        missing
    }

    /// The same token gives the same instances, so a recent request is safe to send again with the same key.
    async fn repeat_launch(&mut self, ec2: &Ec2Connection, launch: &UnansweredLaunch) -> Result<(), Ec2Error> {
        let UnansweredLaunch { spec, attempt, ids } = launch;
        if now() - attempt.first_sent >= LISTING_LAG_SECONDS || attempt.key_id != ec2.key_id {
            return Ok(());
        }
        let batch = LaunchBatch { spec, attempt, ids };
        let request = self.instance_request(ec2, &batch).await?;
        self.send_request(ec2, request, &batch, LaunchTry::Repeated).await
    }

    /// Takes as many instances as EC2 has of each of the spec's choices in turn.
    async fn launch_in_batches(
        &mut self,
        ec2: &Ec2Connection,
        spec: &InstanceSpec,
        ids: &[JobId],
    ) -> Result<(), Ec2Error> {
        // The next job is at the end.
        let mut waiting = Vec::from_iter(ids.iter().rev().copied());
        let mut problem = String::new();
        for choice in &spec.choices {
            let pool = spec.capacity_pool(choice);
            while !self.shortages.contains_key(&pool) {
                let batch = std::iter::from_fn(|| waiting.pop()).filter(|id| self.is_wanted(*id)).take(MAX_BATCH);
                let mut batch = Vec::from_iter(batch);
                if batch.is_empty() {
                    return Ok(());
                }
                let outcome = self.launch(ec2, spec, choice, &batch).await;
                batch.retain(|id| !self.is_launched(*id));
                for id in batch.into_iter().rev() {
                    self.delete_key_pair(ec2, id).await;
                    waiting.push(id);
                }
                outcome?;
            }
            problem.clone_from(&self.shortages[&pool].message);
        }
        for id in waiting {
            self.note_problem(id, &problem);
        }
        Ok(())
    }

    /// Saves the attempt in each job's record, and only then sends it.
    async fn launch(
        &mut self,
        ec2: &Ec2Connection,
        spec: &InstanceSpec,
        choice: &InstanceChoice,
        ids: &[JobId],
    ) -> Result<(), Ec2Error> {
        let random = eyrie_security::new_secret().map_err(|why| Ec2Error::Unsure(why.to_string()))?;
        let attempt = LaunchAttempt {
            token: format!("{}-{}", self.tag, &random[..16]),
            index: 0,
            count: ids.len(),
            instance_type: choice.instance_type.clone(),
            location: choice.location.clone(),
            key_id: ec2.key_id.clone(),
            first_sent: now(),
            last_sent: now(),
        };
        let batch = LaunchBatch { spec, attempt: &attempt, ids };
        let request = self.instance_request(ec2, &batch).await?;
        if let Some(key_pair) = spec.key_pair.clone() {
            create_key_pair(ec2, key_pair).await?;
        }
        for (index, id) in ids.iter().enumerate() {
            self.update_record(*id, |record| record.launch = Some(LaunchAttempt { index, ..attempt.clone() }));
        }
        if let Err(why) = self.context.committer.saved().await {
            for id in ids {
                self.update_record(*id, |record| record.launch = None);
            }
            return Err(Ec2Error::Unsure(why.to_string()));
        }
        self.send_request(ec2, request, &batch, LaunchTry::First).await
    }

    async fn instance_request(
        &self,
        ec2: &Ec2Connection,
        batch: &LaunchBatch<'_>,
    ) -> Result<InstanceRequest, Ec2Error> {
        let LaunchBatch { spec, attempt, .. } = batch;
        let mut user_data = bytes_from_text(&spec.user_data).into_owned();
        if let Some(file) = spec.user_data_file.clone() {
            user_data.extend(ec2.files.read(file).await?);
        }
        let mut parameters = spec.parameters_for(&attempt.choice());
        if !user_data.is_empty() {
            parameters.push(("UserData".into(), BASE64_STANDARD.encode(user_data)));
        }
        let mut tags = spec.tags.clone();
        tags.push((FLEET_TAG.into(), self.tag.clone()));
        Ok(InstanceRequest { token: attempt.token.clone(), count: attempt.count, tags, parameters })
    }

    /// Jobs that surely get no instance from the request are free for another launch afterwards.
    async fn send_request(
        &mut self,
        ec2: &Ec2Connection,
        request: InstanceRequest,
        batch: &LaunchBatch<'_>,
        launch_try: LaunchTry,
    ) -> Result<(), Ec2Error> {
        let outcome = ec2.call(move |client| client.launch(request)).await;
        if matches!(outcome, Ok(_) | Err(Ec2Error::Unsure(_))) {
            for id in batch.ids {
                self.update_record(*id, |record| {
                    if let Some(launch) = &mut record.launch {
                        launch.last_sent = now();
                    }
                });
            }
        }
        self.assign_instances(outcome.iter().flatten());

        let is_outcome_certain = match &outcome {
            Ok(_) => true,
            Err(Ec2Error::Unsure(_)) => false,
            // After a refusal, an earlier try may still take effect.
            Err(_) => launch_try == LaunchTry::First,
        };
        let unserved = Vec::from_iter(batch.ids.iter().filter(|id| self.jobs[id].record.instance_id.is_none()));
        if is_outcome_certain {
            for id in &unserved {
                self.update_record(**id, |record| record.launch = None);
            }
        }
        let shortage = match outcome {
            Ok(_) if unserved.is_empty() => return Ok(()),
            Ok(_) => "EC2 gave fewer instances than were asked for".into(),
            Err(Ec2Error::SoldOut(why)) => why,
            Err(why) => return Err(why),
        };
        self.note_shortage(batch.spec.capacity_pool(&batch.attempt.choice()), shortage);
        Ok(())
    }
}

/// A pair of that name that an earlier attempt has left is replaced.
async fn create_key_pair(ec2: &Ec2Connection, NewKeyPair { name, file }: NewKeyPair) -> Result<(), Ec2Error> {
    let create = ec2.call(move |client| {
        client.delete_key_pair(&name)?;
        client.create_key_pair(&name)
    });
    ec2.files.write_private_key(file, create.await?).await
}
