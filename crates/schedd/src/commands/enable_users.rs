//! `ENABLE_USERREC` and `DISABLE_USERREC`, which `condor_qusers -enable` and `-disable` send.
//!
//! A count and an ad for each user, project or constraint in; an ad with the result out.

use std::sync::Arc;

use eyrie_classad::{Ad, Name};
use eyrie_daemon::{AfterCommand, CommandError, CommandRequest};
use eyrie_job::{attr, one_line};
use eyrie_queue::{UserRecords, new_user_record};
use eyrie_wire::Command;
use tracing::info;

use super::query_users::UserRecordSearch;
use crate::commit::{Committer, SaveError};
use crate::database::QueueChanges;
use crate::queue::QueueHandle;
use crate::settings::SharedSettings;

/// The most ads that one command may have.
const MAX_SELECTORS: i64 = 100_000;
/// Says that an ad of the command names a project.
const CREATE_PROJECT: &str = "_userrec_opt_create_project";
/// What an ad of the command may have. Any other attribute asks for a change that Eyrie cannot make.
const KNOWN_ATTRIBUTES: [&str; 9] = [
    "User",
    "Name",
    "Requirements",
    "MyType",
    "TargetType",
    "DisableReason",
    "create",
    "_userrec_opt_create",
    CREATE_PROJECT,
];

pub(crate) struct EnableUsersHandler {
    pub(crate) settings: SharedSettings,
    pub(crate) queue: QueueHandle,
    pub(crate) committer: Committer,
    pub(crate) search: UserRecordSearch,
    /// Held from reading the records until their successors are saved.
    pub(crate) editing: tokio::sync::Mutex<()>,
}

#[derive(Clone, Copy, PartialEq)]
enum SubmitRight {
    Enabled,
    Disabled,
}

#[derive(Debug, thiserror::Error)]
enum EnableUsersError {
    #[error("Eyrie's schedd only enables and disables users, and cannot set {0}")]
    OtherAttribute(String),
    #[error("the command names no user")]
    NoUser,
    #[error(transparent)]
    Save(#[from] SaveError),
}

impl EnableUsersHandler {
    pub(crate) async fn answer(self: Arc<Self>, mut request: CommandRequest) -> Result<AfterCommand, CommandError> {
        let mut message = request.receive().await?;
        let count = message.int()?;
        if !(1..=MAX_SELECTORS).contains(&count) {
            return Err(CommandError::Refused(format!(
                "it names {count} users, and may name from 1 to {MAX_SELECTORS}"
            )));
        }
        let selectors = (0..count).map(|_| message.ad()).collect::<Result<Vec<_>, _>>()?;
        let right =
            if request.command() == Command::ENABLE_USERREC { SubmitRight::Enabled } else { SubmitRight::Disabled };

        let mut reply = Ad::builder();
        match self.set_right(&selectors, right, request.peer().user()).await {
            Ok(changed) => reply.set("Result", 0).set("NumAds", changed as i64),
            Err(why) => reply.set("Result", 1).set("NumAds", 0).set("ErrorString", why.to_string()),
        };
        let stream = request.stream()?;
        stream.send(stream.message().ad(&reply.build())).await?;
        Ok(AfterCommand::Close)
    }

    /// Changes all of the records or none, and gives their number.
    async fn set_right(
        &self,
        selectors: &[Ad],
        right: SubmitRight,
        administrator: &str,
    ) -> Result<usize, EnableUsersError> {
        let _editing = self.editing.lock().await;
        let mut records = UserRecords::clone(&self.queue.read(|queue| queue.users().clone()));
        let mut changed = Vec::new();
        for selector in selectors {
            for record in self.select(selector, &records, administrator).await? {
                let mut record = record.edit();
                record.set("Enabled", i64::from(right == SubmitRight::Enabled)).remove("DisableReason");
                if right == SubmitRight::Disabled
                    && let Some(reason) = selector.string("DisableReason")
                {
                    record.set("DisableReason", one_line(&reason));
                }
                changed.push(record.build());
            }
        }
        for record in &changed {
            records.insert(record.clone());
        }
        self.committer.commit(QueueChanges { users: Some(records), ..QueueChanges::default() }).await?;
        let verb = if right == SubmitRight::Enabled { "enabled" } else { "disabled" };
        for name in changed.iter().filter_map(|record| record.string(attr::USER).or(record.string("Name"))) {
            info!("{administrator} has {verb} {name:?}");
        }
        Ok(changed.len())
    }

    /// The stored records that one ad of the command names. A user or a project that has none gets one.
    async fn select(
        &self,
        selector: &Ad,
        records: &UserRecords,
        administrator: &str,
    ) -> Result<Vec<Ad>, EnableUsersError> {
        let is_known = |name: &Name| KNOWN_ATTRIBUTES.iter().any(|known| name.is(known));
        if let Some(other) = selector.iter().find(|attribute| !is_known(attribute.name())) {
            return Err(EnableUsersError::OtherAttribute(other.name().as_str().into()));
        }
        let is_for_projects = selector.attribute(CREATE_PROJECT).is_some()
            || selector.string("TargetType").is_some_and(|kind| kind.eq_ignore_ascii_case("Project"));
        let stored = |user: &str| records.of_user(user).cloned().unwrap_or_else(|| new_user_record(user));
        if selector.attribute(attr::REQUIREMENTS).is_some() {
            let is_candidate = |record: &Ad| record.attribute(attr::USER).is_none() == is_for_projects;
            let found = self.search.find(selector, administrator, is_candidate).await;
            // What was found has counts of jobs, which are not to be stored.
            let without_counts =
                |record: &Ad| record.string(attr::USER).map_or_else(|| record.clone(), |user| stored(&user));
            return Ok(found.iter().map(without_counts).collect());
        }
        let record = match (selector.string(attr::USER), selector.string("Name")) {
            (Some(user), _) if user.contains('@') => stored(&user),
            (Some(name), _) => stored(&format!("{name}@{}", self.settings.get().uid_domain)),
            (None, Some(name)) if is_for_projects => {
                records.of_project(&name).cloned().unwrap_or_else(|| Ad::builder().set("Name", &*name).build())
            }
            _ => return Err(EnableUsersError::NoUser),
        };
        Ok(vec![record])
    }
}
