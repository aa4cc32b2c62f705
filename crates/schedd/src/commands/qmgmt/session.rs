//! One tool's session: who it is, its open transaction, and what each call does.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, Expr, is_private};
use eyrie_host::{Instant, now};
use eyrie_os_user::OsUserCache;
use eyrie_queue::{AdEdit, Editor, UserChange, attribute_changes};
use eyrie_security::Peer;
use eyrie_store::Projection;

use super::call::{AttributeForm, QmgmtCall, QueueAdKey, SetAttributeFlags};
use super::edit_checks::{check_new_value, check_syntax};
use super::refusal::{MAX_INHERITED_CHANGES, QmgmtRefusal};
use super::reply::{AttributeValue, QmgmtReply};
use super::submit::{AdmittedTransaction, JobAdmitter};
use super::transaction::{QueueTransaction, TransactionBudget};
use crate::access::Caller;
use crate::commit::Committer;
use crate::queue::QueueHandle;
use crate::scan::{QueueScanner, ScannedJob};
use crate::settings::SharedSettings;
use crate::user_log::UserLogWriter;

/// How long the edit of many jobs keeps an I/O thread from other connections.
const MAX_TIME_WITHOUT_YIELD: Duration = Duration::from_millis(2);

/// What all sessions share.
pub(crate) struct QmgmtParts {
    pub(crate) settings: SharedSettings,
    pub(crate) queue: QueueHandle,
    pub(crate) scanner: QueueScanner,
    pub(crate) os_users: Arc<OsUserCache>,
    pub(crate) admitter: JobAdmitter,
    pub(crate) committer: Committer,
    pub(crate) user_log: UserLogWriter,
    pub(crate) budget: TransactionBudget,
}

pub(super) struct QmgmtSession<'a> {
    parts: &'a QmgmtParts,
    rights: ConnectionRights,
    /// The user who authenticated.
    authenticated: Caller,
    /// The user as whom it has asked to act; at first the same.
    caller: Caller,
    /// The `AuthToken*` attributes of the token with which it authenticated.
    token: Ad,
    /// Whether a superuser wants the right to change protected attributes.
    allows_protected_changes: bool,
    transaction: QueueTransaction,
    /// Between a commit and the next beginning, each edit is committed by itself.
    commits_each_edit: bool,
    /// The rest of the jobs that it is stepping through.
    cursor: std::vec::IntoIter<ScannedJob>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum ConnectionRights {
    ReadOnly,
    ReadAndWrite,
}

/// What comes of a change that is not refused.
#[derive(PartialEq)]
enum ChangeEffect {
    Applies,
    /// The tool is told that all is well, and nothing changes.
    Ignored,
}

impl<'a> QmgmtSession<'a> {
    pub(super) fn new(parts: &'a QmgmtParts, peer: &Peer, rights: ConnectionRights) -> Self {
        let caller = parts.settings.get().access.caller(peer);
        Self {
            parts,
            rights,
            authenticated: caller.clone(),
            caller,
            token: peer.token_attributes(),
            allows_protected_changes: true,
            transaction: QueueTransaction::new(&parts.budget),
            commits_each_edit: false,
            cursor: Vec::new().into_iter(),
        }
    }

    pub(super) async fn execute(&mut self, call: QmgmtCall) -> QmgmtReply {
        match call {
            QmgmtCall::InitializeConnection => QmgmtReply::Nothing,
            // Told the truth, condor_submit would drop `max_materialize` without a word. Only a commit can say why not.
            QmgmtCall::GetCapabilities => QmgmtReply::Capabilities(
                Ad::builder().set("LateMaterialize", true).set("LateMaterializeVersion", 2).build(),
            ),
            QmgmtCall::SetJobFactory => {
                self.transaction.defer_refusal(QmgmtRefusal::LateMaterialization);
                QmgmtReply::done(Ok(()))
            }
            QmgmtCall::SendMaterializeData { items } => {
                self.transaction.defer_refusal(QmgmtRefusal::LateMaterialization);
                QmgmtReply::ItemsReceived(items)
            }
            QmgmtCall::SetEffectiveOwner(name) => QmgmtReply::done(self.set_effective_owner(name)),
            QmgmtCall::AllowProtectedChanges(allows) => {
                let allowed_before = std::mem::replace(&mut self.allows_protected_changes, allows);
                QmgmtReply::Number(Ok(allowed_before.into()))
            }

            QmgmtCall::BeginTransaction => {
                self.commits_each_edit = false;
                QmgmtReply::done(Ok(()))
            }
            QmgmtCall::AbortTransaction => {
                drop(self.end_transaction());
                QmgmtReply::done(Ok(()))
            }
            QmgmtCall::CommitTransaction => QmgmtReply::Committed(self.commit().await),
            QmgmtCall::NewCluster => QmgmtReply::NewCluster(self.new_cluster().await),
            QmgmtCall::NewProc { cluster } => QmgmtReply::NewProc(self.new_proc(cluster)),
            QmgmtCall::Destroy(key) => QmgmtReply::done(self.transaction.destroy(key)),

            QmgmtCall::SetAttribute { key, name, value, flags } => {
                let outcome = self.edit(key, &name, Some(&value), flags).await;
                if !flags.no_ack {
                    return QmgmtReply::done(outcome);
                }
                if let Err(refusal) = outcome {
                    self.transaction.defer_refusal(refusal);
                }
                QmgmtReply::Nothing
            }
            QmgmtCall::SetTimerAttribute { key, name, seconds } => {
                let time = now().saturating_add(seconds).to_string();
                QmgmtReply::done(self.edit(key, &name, Some(&time), SetAttributeFlags::default()).await)
            }
            QmgmtCall::DeleteAttribute { key, name } => {
                QmgmtReply::done(self.edit(key, &name, None, SetAttributeFlags::default()).await)
            }
            QmgmtCall::SetAttributeByConstraint { constraint, name, value, flags } => {
                QmgmtReply::Number(self.edit_matches(&constraint, &name, &value, flags).await)
            }

            QmgmtCall::GetAttribute { key, name, form } => QmgmtReply::Attribute(self.attribute(key, &name, form)),
            QmgmtCall::GetJobAd(key) => QmgmtReply::Job(self.view(key)),
            QmgmtCall::GetJobByConstraint(constraint) => {
                QmgmtReply::Job(self.matches(&constraint).await.into_iter().next().map(|job| job.ad))
            }
            QmgmtCall::GetNextJob { restart_with } => {
                if let Some(constraint) = restart_with {
                    self.cursor = self.matches(&constraint).await.into_iter();
                }
                QmgmtReply::Job(self.cursor.next().map(|job| job.ad))
            }
            QmgmtCall::GetAllJobsByConstraint { constraint, projection } => {
                QmgmtReply::Jobs(self.matches(&constraint).await, Projection::parse(&projection))
            }
        }
    }

    fn set_effective_owner(&mut self, name: String) -> Result<(), QmgmtRefusal> {
        let has_jobs = |user: &str| self.parts.queue.read(|queue| queue.counts().users.contains_key(user));
        let Some(caller) = self.parts.settings.get().access.impersonate(&self.authenticated, &name, has_jobs) else {
            return Err(QmgmtRefusal::MayNotImpersonate { user: self.authenticated.user.clone(), other: name });
        };
        self.caller = caller;
        Ok(())
    }

    async fn new_cluster(&mut self) -> Result<u32, QmgmtRefusal> {
        self.check_may_write()?;
        let owner = self.parts.settings.get().access.owner(&self.caller)?;
        self.parts.queue.read(|queue| queue.users().check_user(&self.caller.user))?;
        self.parts.os_users.look_up(owner).await?;
        let number = self.transaction.add_cluster(self.caller.clone(), || self.parts.queue.new_cluster_id())?;
        self.commits_each_edit = false;
        Ok(number)
    }

    fn new_proc(&mut self, cluster: u32) -> Result<u32, QmgmtRefusal> {
        let submitter = self.transaction.submitter_of(cluster).ok_or(QmgmtRefusal::ClusterNotOpen)?;
        self.parts.admitter.check_limits(&submitter.user, self.transaction.new_jobs() + 1)?;
        self.transaction.add_job(cluster)
    }

    /// Sets an attribute, or with no value removes it.
    async fn edit(
        &mut self,
        key: QueueAdKey,
        name: &str,
        value: Option<&str>,
        flags: SetAttributeFlags,
    ) -> Result<(), QmgmtRefusal> {
        if !self.transaction.makes_cluster(key.cluster) {
            // `condor_prio` does not look at the answer to its commit, so an edit that could not be saved is refused now.
            self.parts.committer.check_room().await?;
        }
        let value = value.map(str::trim);
        if self.check_change(key, name, value)? == ChangeEffect::Applies && !flags.query_only {
            self.transaction.add_change(key, name, value)?;
        }
        self.commit_if_outside_transaction().await
    }

    /// Changes all of the matching jobs or none, and gives their number.
    async fn edit_matches(
        &mut self,
        constraint: &str,
        name: &str,
        value: &str,
        flags: SetAttributeFlags,
    ) -> Result<i64, QmgmtRefusal> {
        let mut jobs = self.matches(constraint).await;
        if flags.only_my_jobs {
            jobs.retain(|job| self.caller.may_change(&job.ad));
        }
        if jobs.is_empty() {
            return Err(QmgmtRefusal::NoMatch);
        }
        self.parts.committer.check_room().await?;
        let value = Some(value.trim());
        let mut last_yield = Instant::now();
        let mut to_change = Vec::new();
        for job in &jobs {
            if self.check_change(job.id.into(), name, value)? == ChangeEffect::Applies && !flags.query_only {
                to_change.push(job.id);
            }
            yield_if_due(&mut last_yield).await;
        }
        for id in to_change {
            self.transaction.add_change(id.into(), name, value)?;
            yield_if_due(&mut last_yield).await;
        }
        self.commit_if_outside_transaction().await?;
        Ok(jobs.len() as i64)
    }

    fn check_change(&self, key: QueueAdKey, name: &str, value: Option<&str>) -> Result<ChangeEffect, QmgmtRefusal> {
        self.check_may_write()?;
        check_syntax(name, value)?;
        let settings = self.parts.settings.get();
        let rules = &settings.queue.admission;
        if self.transaction.makes_cluster(key.cluster) {
            if !self.transaction.makes(key) {
                return Err(QmgmtRefusal::NoSuchJob);
            }
            // HTCondor's tools send some of these, and its schedd passes over them too.
            let is_reserved = is_private(name) || rules.is_secure(name);
            return Ok(if is_reserved { ChangeEffect::Ignored } else { ChangeEffect::Applies });
        }
        let job = self.queued_ad(key).ok_or(QmgmtRefusal::NoSuchJob)?;
        if !self.caller.may_change(&job) {
            return Err(QmgmtRefusal::NotOwner(self.caller.user.clone()));
        }
        let is_superuser = self.caller.is_superuser && self.allows_protected_changes;
        if is_private(name) || !rules.may_edit(name, if is_superuser { Editor::SuperUser } else { Editor::Owner }) {
            let is_same = job.attribute(name).map(|old| old.text()) == value;
            return if is_same { Ok(ChangeEffect::Ignored) } else { Err(QmgmtRefusal::Immutable(name.into())) };
        }
        check_new_value(&job, name, value, &self.parts.queue)?;
        Ok(ChangeEffect::Applies)
    }

    async fn commit_if_outside_transaction(&mut self) -> Result<(), QmgmtRefusal> {
        if self.commits_each_edit {
            // It is boxed so that the future of each edit, which a submit makes by the thousand, stays small.
            Box::pin(self.commit()).await?;
        }
        Ok(())
    }

    /// Returns once the transaction is durable, perhaps with a warning. After a refusal nothing of it is left.
    async fn commit(&mut self) -> Result<Option<String>, QmgmtRefusal> {
        let mut transaction = self.end_transaction();
        transaction.check_complete()?;
        let owners: Vec<String> = transaction.submitters().map(|submitter| submitter.name().to_owned()).collect();
        let AdmittedTransaction { mut changes, warning, mut rest } =
            self.parts.admitter.admit(transaction, &self.caller, &self.token).await?;
        let edits = rest.take_edits();
        if !edits.is_empty() {
            changes.user_changes.push((0, self.user_change(edits)?));
        }
        if !changes.jobs.is_empty() || !changes.user_changes.is_empty() {
            self.parts.committer.commit(changes).await?;
        }
        self.parts.user_log.wait_until_written(owners).await;
        Ok(warning)
    }

    fn end_transaction(&mut self) -> QueueTransaction {
        self.commits_each_edit = true;
        std::mem::replace(&mut self.transaction, QueueTransaction::new(&self.parts.budget))
    }

    /// The edits of queued jobs and clusters, as they are saved.
    fn user_change(&self, edits: BTreeMap<QueueAdKey, String>) -> Result<UserChange, QmgmtRefusal> {
        let mut inherited_changes = 0;
        for (key, lines) in edits.iter().filter(|(key, _)| key.proc.is_none()) {
            let jobs = self.parts.queue.read(|queue| queue.jobs_of_cluster(key.cluster).count());
            inherited_changes += jobs * attribute_changes(lines).count();
        }
        if inherited_changes > MAX_INHERITED_CHANGES {
            return Err(QmgmtRefusal::EditTooLarge);
        }
        let rounding = &self.parts.settings.get().queue.rounding;
        let rounded = |(key, lines): (QueueAdKey, String)| AdEdit {
            cluster: key.cluster,
            proc: key.proc,
            lines: rounding.round_lines(&lines),
        };
        Ok(UserChange::Edit(edits.into_iter().map(rounded).collect()))
    }

    fn attribute(&self, key: QueueAdKey, name: &str, form: AttributeForm) -> Result<AttributeValue, QmgmtRefusal> {
        let job = self.view(key).ok_or(QmgmtRefusal::NoSuchJob)?;
        let value = match form {
            AttributeForm::Real => job.value(name).as_real().map(AttributeValue::Real),
            AttributeForm::Integer => job.value(name).as_int().map(AttributeValue::Integer),
            AttributeForm::String => job.string(name).map(|text| AttributeValue::Text(text.into())),
            AttributeForm::Expression => job.attribute(name).map(|found| AttributeValue::Text(found.text().into())),
        };
        value.ok_or(QmgmtRefusal::NoSuchValue)
    }

    /// The job or the cluster, as the transaction would leave it and as far as the caller may read it.
    fn view(&self, key: QueueAdKey) -> Option<Ad> {
        let mut ad = if self.transaction.makes(key) {
            Ad::builder()
        } else {
            self.parts.settings.get().access.read_rights(&self.caller).readable_part(self.queued_ad(key)?).edit()
        };
        self.transaction.apply_to(key, &mut ad);
        Some(ad.build())
    }

    /// An empty constraint matches every job, and one that does not parse matches none.
    async fn matches(&self, constraint: &str) -> Vec<ScannedJob> {
        let constraint = match constraint.trim() {
            "" => None,
            text => match Expr::parse(text) {
                Ok(constraint) => Some(constraint),
                Err(_) => return Vec::new(),
            },
        };
        self.parts.scanner.scan_for(&self.caller, constraint).all().await
    }

    fn queued_ad(&self, key: QueueAdKey) -> Option<Ad> {
        match key.job() {
            Some(id) => self.parts.queue.ad(id),
            None => self.parts.queue.read(|queue| queue.cluster_ad(key.cluster).cloned()),
        }
    }

    fn check_may_write(&self) -> Result<(), QmgmtRefusal> {
        if self.rights == ConnectionRights::ReadAndWrite { Ok(()) } else { Err(QmgmtRefusal::ReadOnly) }
    }
}

async fn yield_if_due(last_yield: &mut Instant) {
    if last_yield.elapsed() > MAX_TIME_WITHOUT_YIELD {
        tokio::task::yield_now().await;
        *last_yield = Instant::now();
    }
}
