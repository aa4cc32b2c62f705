//! `eyrie hold`, `eyrie release` and `eyrie rm`, which are all `ACT_ON_JOBS`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use eyrie_classad::{Ad, AdBuilder, Expr};
use eyrie_job::attr;
use eyrie_why::JobOrCluster;
use eyrie_wire::Command;
use serde_json::json;

use super::schedd::{Choice, PATIENCE, Schedd};
use super::selection::Selection;
use super::{complain, jobs, print_json};
use eyrie_client::tool::PoolClient;

/// The answer has an attribute for each, and an ad has room for only so many.
const IDS_AT_ONCE: usize = 10_000;
const FOR_EACH_JOB: i64 = 1;
const IN_TOTAL: i64 = 2;

// What became of a job.
const DONE: i64 = 1;
const NOT_FOUND: i64 = 2;
const WRONG_STATE: i64 = 3;
const DONE_BEFORE: i64 = 4;
const FORBIDDEN: i64 = 5;
const OVER_LIMIT: i64 = 6;

/// By its number in the protocol.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Action {
    Hold = 1,
    Release = 2,
    Remove = 3,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("which").args(["ids", "constraint", "user", "all"]).required(true).multiple(true))]
pub(crate) struct Args {
    #[command(flatten)]
    selection: Selection,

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
    schedd: Choice,
}

/// A stock schedd drops a hold's reason if it has a double quote.
fn one_line(text: &str) -> Result<String, &'static str> {
    if text.contains(char::is_control) { Err("expected one line of text") } else { Ok(text.replace('"', "'")) }
}

struct Request<'a> {
    schedd: Schedd<'a>,
    action: Action,
    reason: Option<String>,
    changed: u64,
    problems: Vec<String>,
}

pub(super) fn run(action: Action, args: Args) -> anyhow::Result<ExitCode> {
    let tool = PoolClient::new(&args.schedd.pool)?;
    let schedd = args.schedd.find(&tool)?;
    let mut request = Request { schedd, action, reason: args.reason, changed: 0, problems: Vec::new() };
    // What was changed before a failure is still reported.
    if let Err(why) = tool.runtime.block_on(request.carry_out(&args.selection, args.all)) {
        request.problems.push(format!("{why:#}"));
    }
    let Request { changed, problems, .. } = request;
    if args.json {
        print_json(&json!({"changed": changed, "errors": problems}))?;
    } else {
        if changed > 0 || problems.is_empty() {
            writeln!(io::stdout(), "{} {}.", jobs(changed), action.participle())?;
        }
        problems.iter().for_each(|problem| complain("error", problem));
    }
    Ok(if problems.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

pub(super) async fn remove(schedd: Schedd<'_>, constraint: Expr, reason: &str) -> anyhow::Result<()> {
    let mut request =
        Request { schedd, action: Action::Remove, reason: Some(reason.into()), changed: 0, problems: Vec::new() };
    request.on_matching(&Selection { constraint: Some(constraint), ..Selection::of(&[]) }, None).await
}

impl Request<'_> {
    async fn carry_out(&mut self, selection: &Selection, all: bool) -> anyhow::Result<()> {
        if all || selection.constraint.is_some() || selection.user.is_some() {
            return self.on_matching(selection, (!all).then_some("that choice")).await;
        }
        let mut ids = selection.ids.clone();
        ids.sort_unstable_by_key(|id| (id.cluster, id.process));
        ids.dedup_by(|id, before| id.cluster == before.cluster && (before.process.is_none() || id == before));
        let (clusters, single): (Vec<_>, Vec<_>) = ids.into_iter().partition(|id| id.process.is_none());
        for cluster in clusters {
            self.on_matching(&Selection::of(&[cluster]), Some(&format!("cluster {cluster}"))).await?;
        }
        for some in single.chunks(IDS_AT_ONCE) {
            self.on_jobs(some).await?;
        }
        Ok(())
    }

    /// To find nothing is a problem if the selection has a `name`.
    async fn on_matching(&mut self, selection: &Selection, name: Option<&str>) -> anyhow::Result<()> {
        let mut request = Ad::builder();
        let answer = self.ask(request.set_expr("ActionConstraint", &selection.expr()?), IN_TOTAL).await?;
        let count = |outcome| answer.int(&format!("result_total_{outcome}")).unwrap_or(0).max(0).cast_unsigned();
        self.changed = self.changed.saturating_add(count(DONE));
        let has_effect = count(DONE) > 0 || count(DONE_BEFORE) > 0;
        let participle = self.action.participle();
        // Other users' jobs may match as well, and are not meant.
        let is_forbidden = count(FORBIDDEN) > 0 && !has_effect;
        match name {
            _ if count(OVER_LIMIT) > 0 => {
                self.problems.push(format!("{} {}", jobs(count(OVER_LIMIT)), self.action.obstacle(OVER_LIMIT)))
            }
            Some(name) if is_forbidden => self.problems.push(format!("the jobs of {name} are not yours to change")),
            Some(name) if !has_effect => self.problems.push(format!("{name} has no job that can be {participle}")),
            _ => {}
        }
        Ok(())
    }

    async fn on_jobs(&mut self, ids: &[JobOrCluster]) -> anyhow::Result<()> {
        let names: Vec<_> = ids.iter().map(JobOrCluster::to_string).collect();
        let answer = self.ask(Ad::builder().set("ActionIds", names.join(",")), FOR_EACH_JOB).await?;
        for name in names {
            match answer.int(&format!("job_{}", name.replace('.', "_"))).unwrap_or(0) {
                DONE => self.changed += 1,
                DONE_BEFORE => {}
                outcome => self.problems.push(format!("job {name} {}", self.action.obstacle(outcome))),
            }
        }
        Ok(())
    }

    /// If anything would change, the schedd waits for a word of assent, and then confirms.
    async fn ask(&self, request: &mut AdBuilder, form: i64) -> anyhow::Result<Ad> {
        let (attribute, command) = match self.action {
            Action::Hold => ("HoldReason", "via eyrie hold"),
            Action::Release => (attr::RELEASE_REASON, "via eyrie release"),
            Action::Remove => (attr::REMOVE_REASON, "via eyrie rm"),
        };
        request.set("JobAction", self.action as i64).set("ActionResultType", form);
        request.set(attribute, self.reason.as_deref().unwrap_or(command));
        let exchange = async {
            let mut stream = self.schedd.tool.client.dial(&self.schedd.address, Command::ACT_ON_JOBS, None).await?;
            stream.set_timeout(PATIENCE);
            stream.send(stream.message().ad(&request.build())).await?;
            let answer = stream.receive().await?.ad()?;
            if answer.int("ActionResult") == Some(1) {
                stream.send(stream.message().int(1)).await?;
                ensure!(stream.receive().await?.int()? == 1, "it did not confirm the change; look in the queue");
            }
            Ok(answer)
        };
        exchange.await.with_context(|| format!("cannot change jobs at {}", self.schedd.name))
    }
}

impl Action {
    fn participle(self) -> &'static str {
        match self {
            Self::Hold => "held",
            Self::Release => "released",
            Self::Remove => "removed",
        }
    }

    fn obstacle(self, outcome: i64) -> &'static str {
        match (outcome, self) {
            (NOT_FOUND, _) => "is not in the queue",
            (WRONG_STATE, Self::Release) => "is not held, or is waiting for its input",
            (WRONG_STATE, _) => "has already ended",
            // A stock schedd gives both the same number.
            (FORBIDDEN, Self::Hold) => "is not yours to change, or has already ended",
            (FORBIDDEN, _) => "is not yours to change",
            (OVER_LIMIT, _) => "reached SYSTEM_MAX_RELEASES; ask the administrator",
            _ => "was not changed; the schedd's log may say why",
        }
    }
}
