//! `eyrie hold`, `eyrie release` and `eyrie rm`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Context;
use eyrie_client::{ActionOutcome, JobAction, JobSelection, ScheddClient, count_of_jobs};
use eyrie_job::JobId;
use serde_json::json;

use super::selection::SelectionArgs;
use crate::output::{print_json, print_message};
use crate::tool::ScheddOptions;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("which").args(["ids", "constraint", "user", "all"]).required(true).multiple(true))]
pub(crate) struct ActArgs {
    #[command(flatten)]
    selection: SelectionArgs,

    /// Every job that you may change: your own, or as a queue superuser everyone's
    #[arg(long, conflicts_with_all = ["ids", "constraint", "user"])]
    all: bool,

    /// Why, for the jobs' ads and logs
    #[arg(long, value_name = "TEXT", value_parser = one_line)]
    reason: Option<String>,

    /// Print one object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    schedd: ScheddOptions,
}

/// HTCondor's schedd drops a hold's reason if it has a double quote.
fn one_line(text: &str) -> Result<String, &'static str> {
    if text.contains(char::is_control) { Err("expected one line of text") } else { Ok(text.replace('"', "'")) }
}

pub(super) async fn run(action: JobAction, args: ActArgs) -> anyhow::Result<ExitCode> {
    let schedd = args.schedd.find(&args.schedd.pool_client()?).await?;
    let reason = args.reason.as_deref().unwrap_or(match action {
        JobAction::Hold => "via eyrie hold",
        JobAction::Release => "via eyrie release",
        JobAction::Remove => "via eyrie rm",
    });
    let mut run = ActionRun { schedd, action, reason, changed: 0, problems: Vec::new() };
    let outcome = if args.all {
        run.on_matching(&JobSelection::default(), None).await
    } else {
        run.on_selection(args.selection.to_selection()).await
    };
    // What was changed before a failure is still reported.
    let ActionRun { changed, mut problems, .. } = run;
    if let Err(error) = outcome {
        problems.push(format!("{error:#}"));
    }
    if args.json {
        print_json(&json!({"changed": changed, "errors": problems}))?;
    } else {
        if changed > 0 || problems.is_empty() {
            writeln!(io::stdout(), "{} {}.", count_of_jobs(changed), participle(action))?;
        }
        for problem in &problems {
            print_message("error", problem);
        }
    }
    Ok(if problems.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The requests of one command, and what there is to tell of them so far.
struct ActionRun<'a> {
    schedd: ScheddClient,
    action: JobAction,
    reason: &'a str,
    changed: u64,
    problems: Vec<String>,
}

impl ActionRun<'_> {
    /// Jobs and clusters that are only named are reported on one by one.
    async fn on_selection(&mut self, selection: JobSelection) -> anyhow::Result<()> {
        if selection.constraint.is_some() || selection.user.is_some() {
            return self.on_matching(&selection, Some("that choice")).await;
        }
        let mut ids = selection.ids;
        ids.sort_unstable_by_key(|id| (id.cluster, id.process));
        ids.dedup_by(|id, before| id.cluster == before.cluster && (before.process.is_none() || id == before));
        let mut jobs = Vec::new();
        for id in ids {
            match id.process {
                Some(proc) => jobs.push(JobId { cluster: id.cluster, proc }),
                None => self.on_matching(&JobSelection::of(&[id]), Some(&format!("cluster {id}"))).await?,
            }
        }
        for jobs in jobs.chunks(ScheddClient::MAX_IDS_IN_ACTION) {
            self.on_jobs(jobs).await?;
        }
        Ok(())
    }

    /// To change nothing is a problem if the selection has a `name` to report it under.
    async fn on_matching(&mut self, selection: &JobSelection, name: Option<&str>) -> anyhow::Result<()> {
        let totals = self.schedd.act_on_matching(self.action, &selection.to_constraint()?, self.reason).await;
        let totals = totals.with_context(|| self.failure())?;
        self.changed = self.changed.saturating_add(totals.count(ActionOutcome::Success));
        let has_effect = totals.count(ActionOutcome::Success) > 0 || totals.count(ActionOutcome::AlreadyDone) > 0;
        let over_limit = totals.count(ActionOutcome::LimitExceeded);
        if over_limit > 0 {
            let obstacle = obstacle(self.action, ActionOutcome::LimitExceeded);
            self.problems.push(format!("{} {obstacle}", count_of_jobs(over_limit)));
        } else if let Some(name) = name
            && !has_effect
        {
            // Other users' jobs may match beside the user's own, so they are mentioned only if nothing else did.
            self.problems.push(match totals.count(ActionOutcome::PermissionDenied) {
                0 => format!("{name} has no job that can be {}", participle(self.action)),
                _ => format!("the jobs of {name} are not yours to change"),
            });
        }
        Ok(())
    }

    async fn on_jobs(&mut self, ids: &[JobId]) -> anyhow::Result<()> {
        let outcomes = self.schedd.act_on_jobs(self.action, ids, self.reason).await.with_context(|| self.failure())?;
        for (id, outcome) in ids.iter().zip(outcomes) {
            match outcome {
                ActionOutcome::Success => self.changed += 1,
                ActionOutcome::AlreadyDone => {}
                _ => self.problems.push(format!("job {id} {}", obstacle(self.action, outcome))),
            }
        }
        Ok(())
    }

    fn failure(&self) -> String {
        format!("cannot change jobs at {}", self.schedd.name)
    }
}

fn participle(action: JobAction) -> &'static str {
    match action {
        JobAction::Hold => "held",
        JobAction::Release => "released",
        JobAction::Remove => "removed",
    }
}

/// The end of a sentence about a job that was not changed.
fn obstacle(action: JobAction, outcome: ActionOutcome) -> &'static str {
    match (outcome, action) {
        (ActionOutcome::NotFound, _) => "is not in the queue",
        (ActionOutcome::BadStatus, JobAction::Release) => "is not held, or is waiting for its input",
        (ActionOutcome::BadStatus, _) => "has already ended",
        // HTCondor's schedd gives both the same number.
        (ActionOutcome::PermissionDenied, JobAction::Hold) => "is not yours to change, or has already ended",
        (ActionOutcome::PermissionDenied, _) => "is not yours to change",
        (ActionOutcome::LimitExceeded, _) => "reached SYSTEM_MAX_RELEASES; ask the administrator",
        _ => "was not changed; the schedd's log may say why",
    }
}
