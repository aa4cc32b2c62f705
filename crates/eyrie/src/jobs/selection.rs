//! Which jobs a command is about.

use anyhow::Context;
use eyrie_classad::{Expr, Value};
use eyrie_why::JobOrCluster;

#[derive(clap::Args)]
pub(super) struct Selection {
    /// Jobs such as 12.0, or clusters such as 12
    #[arg(value_name = "JOB")]
    pub(super) ids: Vec<JobOrCluster>,

    /// Only the jobs for which this is true
    #[arg(long, value_name = "EXPR", value_parser = |text: &str| Expr::parse(text))]
    pub(super) constraint: Option<Expr>,

    /// Only this user's jobs
    #[arg(long, value_name = "NAME")]
    pub(super) user: Option<String>,
}

impl Selection {
    /// True of the jobs that pass all three tests.
    pub(super) fn expr(&self) -> anyhow::Result<Expr> {
        let ids = (!self.ids.is_empty()).then(|| any_of(&self.ids));
        let user = self.user.as_deref().map(|user| format!("Owner == {}", Value::from(user)));
        let tests = [ids, user, self.constraint.as_ref().map(Expr::to_string)];
        let tests: Vec<_> = tests.iter().flatten().map(|test| format!("({test})")).collect();
        let all = if tests.is_empty() { "true".into() } else { tests.join(" && ") };
        Expr::parse(&all).context("the choice of jobs is too long or too deep; give fewer at a time")
    }

    pub(super) fn of(ids: &[JobOrCluster]) -> Self {
        Self { ids: ids.to_vec(), constraint: None, user: None }
    }
}

/// Runs of jobs become ranges, since a stock schedd passes the text to a helper as one argument.
fn any_of(ids: &[JobOrCluster]) -> String {
    let mut ids: Vec<_> = ids.iter().map(|id| (id.cluster, id.process)).collect();
    ids.sort_unstable();
    ids.dedup();
    let runs = ids.chunk_by(|a, b| a.0 == b.0 && a.1.is_some_and(|process| process.checked_add(1) == b.1));
    let test = |run: &[(u32, Option<u32>)]| match (run[0], run[run.len() - 1].1) {
        ((cluster, Some(first)), Some(last)) if first == last => format!("ClusterId == {cluster} && ProcId == {first}"),
        ((cluster, Some(first)), Some(last)) => {
            format!("ClusterId == {cluster} && ProcId >= {first} && ProcId <= {last}")
        }
        ((cluster, _), _) => format!("ClusterId == {cluster}"),
    };
    runs.map(test).collect::<Vec<_>>().join(" || ")
}

#[cfg(test)]
mod tests {
    use eyrie_classad::{Ad, EvalContext};

    use super::*;

    #[test]
    fn the_expression_picks_exactly_the_named_jobs() {
        let mut random = fastrand::Rng::with_seed(1);
        for count in (1..40).chain([3000]) {
            let mut id = || JobOrCluster {
                cluster: random.u32(..count),
                process: (random.u8(..8) > 0).then(|| random.u32(..6)),
            };
            let ids: Vec<_> = (0..count).map(|_| id()).collect();
            let expr = Selection::of(&ids).expr().unwrap();
            for (cluster, process) in (0..6).flat_map(|cluster| (0..7).map(move |process| (cluster, process))) {
                let job = Ad::builder().set("ClusterId", i64::from(cluster)).set("ProcId", i64::from(process)).build();
                let is_named =
                    ids.iter().any(|id| id.cluster == cluster && id.process.is_none_or(|own| own == process));
                assert_eq!(
                    expr.eval(&EvalContext::new(0).my(&job)).is_true(),
                    is_named,
                    "{cluster}.{process} in {expr}"
                );
            }
        }
    }
}
