//! The table of `eyrie q --jobs` and `eyrie history`, with a row for each job.

use std::io::{self, Write};

use eyrie_client::{JobList, JobSummary};
use eyrie_terminal::table;

use crate::output::local_time;

const MAX_COMMAND_CHARACTERS: usize = 50;

/// A job of the queue shows when it was submitted, and one of the history when it ended.
pub(super) fn write(out: &mut impl Write, jobs: &[JobSummary], list: JobList) -> io::Result<()> {
    let row = |job: &JobSummary| {
        let mut command = format!("{} {}", job.program(), job.arguments);
        if let Some((end, _)) = command.char_indices().nth(MAX_COMMAND_CHARACTERS) {
            command.replace_range(end.., "...");
        }
        let time = time_cell(if list == JobList::History { job.since } else { job.submitted });
        let seconds = job.run_seconds;
        let run_time = format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
        vec![job.id.clone(), job.owner.clone(), time, job.state.word().into(), run_time, command, job.detail()]
    };
    let time_heading = if list == JobList::History { "ENDED" } else { "SUBMITTED" };
    table(out, &["JOB", "OWNER", time_heading, "STATE", "RUN TIME", "COMMAND", "DETAIL"], jobs.iter().map(row))
}

pub(super) fn time_cell(unix: i64) -> String {
    local_time(unix, "%b %d %H:%M").unwrap_or_default()
}
