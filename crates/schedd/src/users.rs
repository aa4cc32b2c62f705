//! The records of `condor_qusers`, which say who may not submit.
//!
//! A user's record has `User`. That of a project has `Name` instead, and comes only from a stock schedd's queue.

use std::collections::BTreeMap;
use std::sync::Arc;

use eyrie_classad::{Ad, EvalContext, Secrets};
use eyrie_daemon::{AfterCommand, CommandError, CommandRequest};
use eyrie_host::now;
use eyrie_wire::Command;
use tracing::info;

use crate::Schedd;
use crate::job::{Status, one_line};
use crate::ledger::Changes;
use crate::query::{expression, limit, projection};
use crate::turns::Share;

/// The most records that one command may name.
const MAX_NAMED: i64 = 100_000;

#[derive(Clone, Default)]
pub(crate) struct UserRecords(BTreeMap<RecordKey, Ad>);

/// Account names have case. Domains and projects' names do not, and are kept here in lower case.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum RecordKey {
    User { name: String, domain: String },
    Project(String),
}

impl RecordKey {
    fn user(user: &str) -> Self {
        let (name, domain) = user.rsplit_once('@').unwrap_or((user, ""));
        Self::User { name: name.into(), domain: domain.to_ascii_lowercase() }
    }

    fn of(record: &Ad) -> Option<Self> {
        match record.string("User") {
            Some(user) => Some(Self::user(&user)),
            None => Some(Self::Project(record.string("Name")?.to_ascii_lowercase())),
        }
    }
}

impl UserRecords {
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Ad> {
        self.0.values()
    }

    pub(crate) fn insert(&mut self, record: Ad) {
        if let Some(key) = RecordKey::of(&record) {
            self.0.insert(key, record);
        }
    }

    pub(crate) fn of_user(&self, user: &str) -> Option<&Ad> {
        self.0.get(&RecordKey::user(user))
    }

    /// The error says why the user may not submit.
    pub(crate) fn check_user(&self, user: &str) -> Result<(), String> {
        check(self.of_user(user), || format!("User {user} is disabled"))
    }

    pub(crate) fn check_project(&self, name: &str) -> Result<(), String> {
        check(self.0.get(&RecordKey::Project(name.to_ascii_lowercase())), || format!("Project {name} is suspended"))
    }
}

impl FromIterator<Ad> for UserRecords {
    fn from_iter<I: IntoIterator<Item = Ad>>(records: I) -> Self {
        Self(records.into_iter().filter_map(|record| Some((RecordKey::of(&record)?, record))).collect())
    }
}

pub(crate) fn is_enabled(record: &Ad) -> bool {
    record.attribute("Enabled").is_none() || record.value("Enabled").is_true()
}

fn check(record: Option<&Ad>, refusal: impl Fn() -> String) -> Result<(), String> {
    let Some(record) = record.filter(|record| !is_enabled(record)) else { return Ok(()) };
    match record.string("DisableReason").filter(|reason| !reason.is_empty()) {
        Some(reason) => Err(format!("{}: {reason}", refusal())),
        None => Err(refusal()),
    }
}

fn new_record(user: &str) -> Ad {
    let owner = user.rsplit_once('@').map_or(user, |(name, _)| name);
    Ad::builder().set("User", user).set("Owner", owner).set("Enabled", 1).build()
}

impl Schedd {
    /// `QUERY_USERREC_ADS`: a query ad in; the records and a summary out, in one message.
    pub(crate) async fn show_users(self: Arc<Self>, mut request: CommandRequest) -> Result<AfterCommand, CommandError> {
        let query = request.receive().await?.ad()?;
        let kinds = query.string("TargetType").unwrap_or("Owner".into()).to_ascii_lowercase();
        let mut records = self.all_records();
        records.retain(|record| kinds.contains(&record.string("MyType").unwrap_or_default().to_ascii_lowercase()));
        let records = self.matching(records, &query, &mut Share::of(request.peer().user())).await;
        let projection = projection(&query);
        let stream = request.stream()?;
        let mut message = stream.message();
        for record in records.iter().take(limit(&query, "LimitResults")) {
            message.attributes(projection.of(record), &Secrets::default());
            stream.send_part(&mut message).await?;
        }
        stream.send(message.ad(&Ad::builder().set("MyType", "Summary").build())).await?;
        Ok(AfterCommand::Close)
    }

    /// `ENABLE_USERREC` and `DISABLE_USERREC`: a count and an ad for each user or constraint in; an ad with the result out.
    pub(crate) async fn act_on_users(
        self: Arc<Self>,
        mut request: CommandRequest,
    ) -> Result<AfterCommand, CommandError> {
        let mut message = request.receive().await?;
        let count = message.int()?;
        if !(1..=MAX_NAMED).contains(&count) {
            return Err(CommandError::Refused(format!("it names {count} users, and may name from 1 to {MAX_NAMED}")));
        }
        let asked = (0..count).map(|_| message.ad()).collect::<Result<Vec<_>, _>>()?;
        let enable = request.command() == Command::ENABLE_USERREC;
        let mut reply = Ad::builder();
        match self.set_enabled(&asked, enable, request.peer().user()).await {
            Ok(changed) => reply.set("Result", 0).set("NumAds", changed as i64),
            Err(why) => reply.set("Result", 1).set("NumAds", 0).set("ErrorString", why),
        };
        let stream = request.stream()?;
        stream.send(stream.message().ad(&reply.build())).await?;
        Ok(AfterCommand::Close)
    }

    /// All of them or none. Gives the number of records.
    async fn set_enabled(&self, asked: &[Ad], enable: bool, administrator: &str) -> Result<usize, String> {
        let _one_at_a_time = self.editing_users.lock().await;
        let mut records = self.users.lock().clone();
        let mut changed = Vec::new();
        for wish in asked {
            for record in self.meant(wish, &records, administrator).await? {
                let mut record = record.edit();
                record.set("Enabled", i64::from(enable)).remove("DisableReason");
                if let Some(reason) = wish.string("DisableReason").filter(|_| !enable) {
                    record.set("DisableReason", one_line(&reason));
                }
                changed.push(record.build());
            }
        }
        changed.iter().for_each(|record| records.insert(record.clone()));
        self.enqueue(Changes { users: Some(records), ..Changes::default() }).await?;
        for name in changed.iter().filter_map(|record| record.string("User").or(record.string("Name"))) {
            info!("{administrator} has {} {name:?}", if enable { "enabled" } else { "disabled" });
        }
        Ok(changed.len())
    }

    /// The stored records that one ad of a command names. A user who has none gets one.
    async fn meant(&self, wish: &Ad, records: &UserRecords, administrator: &str) -> Result<Vec<Ad>, String> {
        const KNOWN: [&str; 8] =
            ["User", "Name", "Requirements", "MyType", "TargetType", "DisableReason", "create", "_userrec_opt_create"];
        let is_known =
            |name: &eyrie_classad::Name| name.is("_userrec_opt_create_project") || KNOWN.iter().any(|it| name.is(it));
        if let Some(other) = wish.iter().find(|attribute| !is_known(attribute.name())) {
            let name = other.name().as_str();
            return Err(format!("Eyrie's schedd only enables and disables users, and cannot set {name}"));
        }
        let is_for_projects = wish.attribute("_userrec_opt_create_project").is_some()
            || wish.string("TargetType").is_some_and(|kind| kind.eq_ignore_ascii_case("Project"));
        let stored = |user: &str| records.of_user(user).cloned().unwrap_or_else(|| new_record(user));
        if wish.attribute("Requirements").is_some() {
            let mut all = self.all_records();
            all.retain(|record| record.attribute("User").is_none() == is_for_projects);
            let found = self.matching(all, wish, &mut Share::of(administrator)).await;
            let original = |record: Ad| record.string("User").map_or_else(|| record.clone(), |user| stored(&user));
            return Ok(found.into_iter().map(original).collect());
        }
        match (wish.string("User"), wish.string("Name")) {
            (Some(user), _) if user.contains('@') => Ok(vec![stored(&user)]),
            (Some(name), _) => Ok(vec![stored(&format!("{name}@{}", self.settings().uid_domain))]),
            (None, Some(name)) if is_for_projects => {
                let known = records.0.get(&RecordKey::Project(name.to_ascii_lowercase())).cloned();
                Ok(vec![known.unwrap_or_else(|| Ad::builder().set("Name", &*name).build())])
            }
            _ => Err("the command names no user".into()),
        }
    }

    /// The stored records, and one for every other user who has jobs, each with its type and its counts of jobs.
    fn all_records(&self) -> Vec<Ad> {
        let mut records = self.users.lock().clone();
        let tallies = self.queue.lock().tallies.users.clone();
        for user in tallies.keys() {
            records.0.entry(RecordKey::user(user)).or_insert_with(|| new_record(user));
        }
        let describe = |record: &Ad| {
            let mut ad = record.edit();
            let Some(user) = record.string("User") else { return ad.set("MyType", "Project").build() };
            let tally = tallies.get(&*user).copied().unwrap_or_default();
            for status in [Status::Idle, Status::Running, Status::Removed, Status::Completed, Status::Held] {
                ad.set(&format!("Num{status:?}"), tally.away_from_here(status));
                ad.set(&format!("NumScheduler{status:?}"), tally.here(status));
            }
            ad.set("NumJobs", tally.total()).set("MyType", "Owner").build()
        };
        records.iter().map(describe).collect()
    }

    async fn matching(&self, records: Vec<Ad>, query: &Ad, share: &mut Share) -> Vec<Ad> {
        let Some(constraint) = expression(query, "Requirements").map(Arc::new) else { return records };
        let mut found = Vec::new();
        for record in records {
            let constraint = constraint.clone();
            let judge = move |_: &_| constraint.eval(&EvalContext::new(now()).my(&record)).is_true().then_some(record);
            found.extend(self.turns.take(share, judge).await);
        }
        found
    }
}
