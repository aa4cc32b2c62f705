//! The flags of `eyrie submit` that stand for submit commands.

use eyrie_submit::SubmitDescription;

#[derive(clap::Args)]
#[command(next_help_heading = "Submit commands, which override the file's")]
pub(super) struct SubmitFlags {
    /// Cores for each job
    #[arg(long, value_name = "N")]
    cpus: Option<String>,
    /// Memory for each job, such as 4GB
    #[arg(long, value_name = "SIZE")]
    memory: Option<String>,
    /// Disk for each job, such as 10GB
    #[arg(long, value_name = "SIZE")]
    disk: Option<String>,
    /// GPUs for each job
    #[arg(long, value_name = "N")]
    gpus: Option<String>,
    /// The job's standard input
    #[arg(long, value_name = "FILE")]
    input: Option<String>,
    /// The job's standard output; for a COMMAND, by default job.$(Cluster).$(Process).out
    #[arg(long, value_name = "FILE")]
    output: Option<String>,
    /// The job's standard error; for a COMMAND, by default job.$(Cluster).$(Process).err
    #[arg(long, value_name = "FILE")]
    error: Option<String>,
    /// The log of the jobs' events
    #[arg(long, value_name = "FILE")]
    log: Option<String>,
    /// Send this file, folder or URL to the worker; a COMMAND is also sent those that its words name
    #[arg(long, value_name = "FILE")]
    transfer: Vec<String>,
    /// The name under which `eyrie q` sums the jobs
    #[arg(long, value_name = "NAME")]
    batch_name: Option<String>,
    /// Submit the jobs on hold
    #[arg(long)]
    hold: bool,
}

impl SubmitFlags {
    pub(super) fn apply(&self, description: &mut SubmitDescription) {
        let commands = [
            ("request_cpus", self.cpus.clone()),
            ("request_memory", self.memory.clone()),
            ("request_disk", self.disk.clone()),
            ("request_gpus", self.gpus.clone()),
            ("input", self.input.clone()),
            ("output", self.output.clone()),
            ("error", self.error.clone()),
            ("log", self.log.clone()),
            ("transfer_input_files", (!self.transfer.is_empty()).then(|| self.transfer.join(","))),
            ("batch_name", self.batch_name.clone()),
            ("hold", self.hold.then(|| "true".into())),
        ];
        for (name, value) in commands {
            if let Some(value) = value {
                description.set(name, &value);
            }
        }
    }
}
