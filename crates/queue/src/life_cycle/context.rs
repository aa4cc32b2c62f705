//! What a transition works with: one job, and the places where its changes and its effects are collected.

use eyrie_classad::Ad;
use eyrie_job::{JobId, UserLogEntry, UserLogEvent, attr};

use crate::ad_edit::JobAdEdit;
use crate::cluster::JobCluster;
use crate::effect::{Effect, JobMilestone};
use crate::job::QueuedJob;
use crate::save::UnsavedChanges;
use crate::settings::QueueSettings;
use crate::state::JobState;

pub(crate) struct TransitionContext<'a> {
    pub(crate) id: JobId,
    pub(crate) job: &'a mut QueuedJob,
    pub(crate) cluster: &'a mut JobCluster,
    pub(crate) settings: &'a QueueSettings,
    pub(crate) unsaved: &'a mut UnsavedChanges,
    pub(crate) effects: &'a mut Vec<Effect>,
    pub(crate) now: i64,
}

impl TransitionContext<'_> {
    /// Puts the job in a new state, and writes the `JobStatus` that follows from it into the ad along with `edit`.
    pub(super) fn enter(&mut self, state: JobState, edit: impl FnOnce(&mut JobAdEdit)) {
        let status = state.status();
        self.job.state = state;
        self.edit(|job| edit(job.enter(status)));
    }

    /// Changes the job's ad, to be saved.
    pub(super) fn edit(&mut self, edit: impl FnOnce(&mut JobAdEdit)) {
        let new = self.edited(edit);
        self.unsaved.note_status_change(self.id, &self.job.ad, &new);
        self.job.ad = new;
        self.mark_unsaved();
    }

    /// As [`Self::edit`], for a change from outside the life cycle.
    pub(super) fn edit_keeping_status(&mut self, edit: impl FnOnce(&mut JobAdEdit)) {
        self.annotate_keeping_status(edit);
        self.mark_unsaved();
    }

    /// Changes the job's ad, but for its `JobStatus`, which only follows the job's state.
    pub(super) fn annotate_keeping_status(&mut self, edit: impl FnOnce(&mut JobAdEdit)) {
        let new = self.edited(edit);
        let status = |job| Ad::attribute(job, attr::JOB_STATUS).map(|status| status.text());
        let is_kept = status(&new) == status(&self.job.ad);
        self.job.ad = if is_kept { new } else { new.edit().set(attr::JOB_STATUS, self.job.status()).build() };
    }

    pub(super) fn mark_unsaved(&mut self) {
        self.unsaved.rows.jobs.insert(self.id);
        self.effects.push(Effect::Save);
    }

    pub(super) fn archive_once_saved(&mut self) {
        self.unsaved.rows.finished.push(self.id);
        self.effects.push(Effect::Save);
    }

    /// Adds an event to the job's user log, and reports it in the schedd's own if it is a milestone.
    pub(super) fn log(&mut self, event: UserLogEvent) {
        if let Some(milestone) = milestone(&event) {
            self.effects.push(Effect::Report(self.id, self.job.ad.clone(), milestone));
        }
        if let Some(entry) = UserLogEntry::new(self.id, &self.job.ad, event, self.now) {
            self.unsaved.log_entries.push(entry);
            self.effects.push(Effect::Save);
        }
    }

    fn edited(&self, edit: impl FnOnce(&mut JobAdEdit)) -> Ad {
        let mut ad = self.job.ad.edit();
        edit(&mut JobAdEdit { old: &self.job.ad, ad: &mut ad, cluster: &self.cluster.ad, now: self.now });
        ad.build()
    }
}

fn milestone(event: &UserLogEvent) -> Option<JobMilestone> {
    match event {
        UserLogEvent::Execute { .. } => Some(JobMilestone::Started),
        UserLogEvent::Terminated => Some(JobMilestone::Completed),
        UserLogEvent::Requeued(_) => Some(JobMilestone::Requeued),
        UserLogEvent::Evicted(_) => Some(JobMilestone::Evicted),
        UserLogEvent::Held(_) => Some(JobMilestone::Held),
        UserLogEvent::Aborted(_) => Some(JobMilestone::Removed),
        _ => None,
    }
}
