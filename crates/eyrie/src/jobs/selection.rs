//! The arguments that say which jobs a command is about.

use eyrie_classad::Expr;
use eyrie_client::JobSelection;
use eyrie_why::JobOrCluster;

#[derive(clap::Args)]
pub(super) struct SelectionArgs {
    /// Jobs such as 12.0, or clusters such as 12
    #[arg(value_name = "JOB")]
    ids: Vec<JobOrCluster>,

    /// Only the jobs for which this is true
    #[arg(long, value_name = "EXPR", value_parser = |text: &str| Expr::parse(text))]
    constraint: Option<Expr>,

    /// Only this user's jobs
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
}

impl SelectionArgs {
    pub(super) fn to_selection(&self) -> JobSelection {
        JobSelection { ids: self.ids.clone(), constraint: self.constraint.clone(), user: self.user.clone() }
    }
}
