//! Asking for the instances that a fleet lacks, many at a time, and never twice for one job.

use std::collections::BTreeMap;
use std::fs::Permissions;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use eyrie_classad::{bytes_from_text, path_from_text};
use eyrie_ec2::{Ec2Error, InstanceRequest};
use eyrie_host::{Instant, now};
use eyrie_os_user::on_owner_thread;
use rustix::fs::OFlags;

use super::Attempt;
use super::fleet::{Fleet, TAG};
use super::line::{Line, read};
use super::order::{LEASE_END, Order, Placement};
use super::pass::SETTLED;
use crate::job::JobId;
use crate::user_file;

/// EC2 admits a thousand instances at once, and then two a second, so a larger request would wait long.
const BATCH: usize = 100;
/// For how long a placement that is sold out is not asked for.
pub(super) const REST: Duration = Duration::from_secs(60);

impl Fleet {
    pub(super) async fn launch_missing(&mut self, line: &Line) -> Result<(), Ec2Error> {
        let mut fresh = BTreeMap::<_, Vec<_>>::new();
        let mut unanswered = BTreeMap::<_, (_, _, Vec<_>)>::new();
        let mut missing = self.those(|id, berth| berth.instance.is_none() && self.is_wanted(id));
        self.limit_unproven(&mut missing);
        for id in missing {
            // It may have been edited while it waited. A launch that is sent again must stay the same.
            if let Some((job, _)) = self.jobs.get_mut(&id).filter(|(_, berth)| berth.launch.is_none()) {
                self.schedd.queue.lock().job(id).inspect(|current| job.ad = current.ad.clone());
            }
            let (job, berth) = &self.jobs[&id];
            match (Order::of(&job.ad, self.key_name(id)), berth.launch.clone()) {
                (Err(why), _) => self.hold(id, &why),
                (Ok(_), None) if job.ad.int(LEASE_END).is_some_and(|end| end <= now()) => {}
                (Ok(order), None) => fresh.entry(order).or_default().push(id),
                (Ok(order), Some(attempt)) => {
                    unanswered.entry(attempt.token.clone()).or_insert((order, attempt, Vec::new())).2.push(id)
                }
            }
            tokio::task::coop::consume_budget().await;
        }
        for (order, attempt, ids) in unanswered.into_values() {
            if now() - attempt.time < SETTLED && attempt.key_id == line.key_id {
                let again = async {
                    let launch = self.request(line, &order, &attempt).await?;
                    self.send(line, launch, order.market(&attempt.placement()), &ids, false).await
                };
                match again.await {
                    Err(Ec2Error::Refused(why)) => ids.iter().for_each(|id| self.note_problem(*id, &why)),
                    outcome => outcome?,
                }
            }
        }
        for (order, ids) in fresh {
            match self.fill(line, &order, &ids).await {
                Err(Ec2Error::Refused(why)) => {
                    ids.iter().filter(|id| self.jobs[id].1.launch.is_none()).for_each(|id| self.hold(*id, &why))
                }
                outcome => outcome?,
            }
        }
        Ok(())
    }

    /// Takes as many as there are of each placement in turn.
    async fn fill(&mut self, line: &Line, order: &Order, ids: &[JobId]) -> Result<(), Ec2Error> {
        let mut left = Vec::from_iter(ids.iter().rev().copied());
        let mut problem = String::new();
        for placement in &order.placements {
            let market = order.market(placement);
            while !left.is_empty() && !self.sold_out.contains_key(&market) {
                let batch =
                    Vec::from_iter(std::iter::from_fn(|| left.pop()).filter(|id| self.is_wanted(*id)).take(BATCH));
                if !batch.is_empty() {
                    let outcome = self.launch(line, order, placement, &batch).await;
                    for id in batch.iter().filter(|id| self.jobs[id].1.launch.is_none()) {
                        self.delete_key_pair(line, *id).await;
                    }
                    outcome?;
                }
                left.extend(batch.into_iter().rev().filter(|id| self.jobs[id].1.launch.is_none()));
            }
            self.sold_out.get(&market).inspect(|(_, why)| problem.clone_from(why));
        }
        left.into_iter().for_each(|id| self.note_problem(id, &problem));
        Ok(())
    }

    async fn launch(
        &mut self,
        line: &Line,
        order: &Order,
        placement: &Placement,
        ids: &[JobId],
    ) -> Result<(), Ec2Error> {
        let random = eyrie_security::new_secret().map_err(|why| Ec2Error::Unsure(why.to_string()))?;
        let attempt = Attempt {
            token: format!("{}-{}", self.tag, &random[..16]),
            index: 0,
            count: ids.len(),
            kind: placement.kind.clone(),
            place: placement.place.clone(),
            key_id: line.key_id.clone(),
            time: now(),
            sent: now(),
        };
        let launch = self.request(line, order, &attempt).await?;
        if let Some((name, file)) = order.key_pair.clone() {
            make_key_pair(line, name, file).await?;
        }
        for (index, id) in ids.iter().enumerate() {
            self.record(*id, |berth| berth.launch = Some(Attempt { index, ..attempt.clone() }));
        }
        if let Err(why) = self.schedd.saved().await {
            ids.iter().for_each(|id| self.record(*id, |berth| berth.launch = None));
            return Err(Ec2Error::Unsure(why.to_string()));
        }
        self.send(line, launch, order.market(placement), ids, true).await
    }

    /// For an instance that EC2 took on, and then found no room for.
    pub(super) fn note_sold_out(&mut self, id: JobId, why: &str) {
        let (job, berth) = &self.jobs[&id];
        if let (Ok(order), Some(attempt)) = (Order::of(&job.ad, self.key_name(id)), &berth.launch) {
            self.sold_out.insert(order.market(&attempt.placement()), (Instant::now(), why.into()));
        }
    }

    async fn request(&self, line: &Line, order: &Order, attempt: &Attempt) -> Result<InstanceRequest, Ec2Error> {
        let mut parameters = order.parameters_for(&attempt.placement());
        let mut tags = order.tags.clone();
        let mut user_data = bytes_from_text(&order.user_data).into_owned();
        if let Some(file) = order.user_data_file.clone() {
            user_data.extend(read(&line.owner_name, &line.owner, file).await?);
        }
        parameters.extend((!user_data.is_empty()).then(|| ("UserData".into(), BASE64_STANDARD.encode(user_data))));
        tags.push((TAG.into(), self.tag.clone()));
        Ok(InstanceRequest { token: attempt.token.clone(), count: attempt.count, tags, parameters })
    }

    /// Jobs that surely get no instance from it are free for another launch.
    async fn send(
        &mut self,
        line: &Line,
        launch: InstanceRequest,
        market: Vec<(String, String)>,
        ids: &[JobId],
        is_first: bool,
    ) -> Result<(), Ec2Error> {
        let outcome = line.ask(move |cloud| cloud.launch(launch)).await;
        let is_certain = match &outcome {
            Ok(_) => true,
            Err(Ec2Error::Unsure(_)) => false,
            // An earlier try may still take effect.
            Err(_) => is_first,
        };
        if matches!(outcome, Ok(_) | Err(Ec2Error::Unsure(_))) {
            ids.iter().for_each(|id| {
                self.record(*id, |berth| berth.launch.iter_mut().for_each(|launch| launch.sent = now()))
            });
        }
        self.assign(outcome.iter().flatten());
        let unserved = Vec::from_iter(ids.iter().filter(|id| is_certain && self.jobs[id].1.instance.is_none()));
        unserved.iter().for_each(|id| self.record(**id, |berth| berth.launch = None));
        let why = match outcome {
            Ok(_) if unserved.is_empty() => return Ok(()),
            Ok(_) => "EC2 gave fewer instances than were asked for".into(),
            Err(Ec2Error::SoldOut(why)) => why,
            Err(why) => return Err(why),
        };
        self.sold_out.insert(market, (Instant::now(), why));
        Ok(())
    }
}

impl Attempt {
    pub(super) fn placement(&self) -> Placement {
        Placement { kind: self.kind.clone(), place: self.place.clone() }
    }
}

async fn make_key_pair(line: &Line, name: String, path: String) -> Result<(), Ec2Error> {
    let key = line.ask(move |cloud| cloud.delete_key_pair(&name).and_then(|()| cloud.create_key_pair(&name))).await?;
    let owner = line.owner.clone();
    on_owner_thread(&line.owner_name, move || {
        let write = || {
            let mut file = user_file::open(&path_from_text(&path), OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC)?;
            file.set_permissions(Permissions::from_mode(0o600))?;
            writeln!(file, "{key}")
        };
        owner.act(write).flatten().map_err(|why| Ec2Error::Refused(format!("cannot write {path}: {why}")))
    })
    .await
}
