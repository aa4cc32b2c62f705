//! Choosing jobs by id, owner and constraint, and turning the choice into one expression for the schedd.

use eyrie_classad::{Expr, SyntaxError, Value};
use eyrie_why::JobOrCluster;

/// The jobs that pass all three tests. An empty selection has every job.
#[derive(Default)]
pub struct JobSelection {
    pub ids: Vec<JobOrCluster>,
    pub constraint: Option<Expr>,
    /// The jobs' `Owner`.
    pub user: Option<String>,
}

#[derive(Debug, thiserror::Error)]
#[error("the choice of jobs is too long or too deep; give fewer at a time: {0}")]
pub struct SelectionTooLarge(SyntaxError);

impl JobSelection {
    pub fn of(ids: &[JobOrCluster]) -> Self {
        Self { ids: ids.to_vec(), ..Self::default() }
    }

    pub fn to_constraint(&self) -> Result<Expr, SelectionTooLarge> {
        let ids = (!self.ids.is_empty()).then(|| any_of(&self.ids));
        let user = self.user.as_deref().map(|user| format!("Owner == {}", Value::from(user)));
        let tests = [ids, user, self.constraint.as_ref().map(Expr::to_string)];
        let tests: Vec<_> = tests.iter().flatten().map(|test| format!("({test})")).collect();
        let all = if tests.is_empty() { "true".into() } else { tests.join(" && ") };
        Expr::parse(&all).map_err(SelectionTooLarge)
    }
}

/// Runs of jobs become ranges, since HTCondor's schedd passes the text to a helper as one argument.
fn any_of(ids: &[JobOrCluster]) -> String {
    let mut ids: Vec<_> = ids.iter().map(|id| (id.cluster, id.process)).collect();
    ids.sort_unstable();
    ids.dedup();
    let runs = ids.chunk_by(|(cluster, proc), (next_cluster, next_proc)| {
        cluster == next_cluster && proc.is_some_and(|proc| proc.checked_add(1) == *next_proc)
    });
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
            let expr = JobSelection::of(&ids).to_constraint().unwrap();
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
