//! The user whose jobs they are: who submits them, asks after them, and reads their files.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, chown};
use std::sync::Arc;

use anyhow::{Context, ensure};
use eyrie_classad::Expr;
use eyrie_client::{JobQuery, ScheddClient, SubmitTransaction};
use eyrie_config::{Config, ConfigSource};
use eyrie_daemon::{DaemonClient, NetworkSettings};
use eyrie_job::JobId;
use eyrie_security::{Security, TokenSpec};
use eyrie_submit::{Submission, SubmitDescription};
use eyrie_swarm::SimulatedWorkers;
use eyrie_wire::Address;
use indicatif::ProgressBar;
use nix::unistd::{Uid, User};
use tempfile::TempDir;

use super::sorted;
use crate::testbed::{Testbed, pool_config};

const JOBS_PER_CLUSTER: usize = 5000;
const PROGRAM: &str = "#!/bin/sh\nsleep \"$1\" && echo slept\n";
const DATA: [u8; 1000] = [b'x'; 1000];
pub(crate) const INPUT_BYTES: usize = PROGRAM.len() + DATA.len();
const DESCRIPTION: &str = "\
executable = sleep.sh
arguments = 86400 $(Process)
transfer_input_files = ../data
should_transfer_files = yes
output = $(Process).out
error = $(Process).err
log = log
request_cpus = 1
request_disk = 1GB
requirements = TARGET.Arch == \"X86_64\" && TARGET.OpSys == \"LINUX\"
+ProjectName = \"bench\"
";

pub(crate) struct JobOwner {
    name: String,
    uid: u32,
    client: Arc<DaemonClient>,
    settings: eyrie_submit::SubmitSettings,
    /// The jobs' folder. It is outside the testbed's, which no other user may enter.
    home: TempDir,
}

impl JobOwner {
    /// Whoever runs the bench; but root may not own jobs, so its schedd acts for `nobody`.
    pub(crate) fn new(testbed: &Testbed) -> anyhow::Result<Self> {
        let account = if Uid::current().is_root() { User::from_name("nobody") } else { User::from_uid(Uid::current()) };
        let account = account?.context("the jobs need an owner with an account; run this as an ordinary user")?;
        let home =
            tempfile::Builder::new().prefix("eyrie-jobs-").permissions(PermissionsExt::from_mode(0o700)).tempdir()?;
        for (name, bytes) in [("sleep.sh", PROGRAM.as_bytes()), ("data", &DATA)] {
            let path = home.path().join(name);
            File::options().write(true).create_new(true).mode(0o700).open(&path)?.write_all(bytes)?;
            chown(path, Some(account.uid.as_raw()), None)?;
        }
        chown(home.path(), Some(account.uid.as_raw()), None)?;
        let is_open =
            |folder: &std::path::Path| folder.metadata().is_ok_and(|found| found.permissions().mode() & 1 == 1);
        ensure!(
            !Uid::current().is_root() || home.path().ancestors().skip(1).all(is_open),
            "the jobs' owner, nobody, cannot reach {}; set TMPDIR to a folder that anyone may enter",
            home.path().display()
        );

        let folder = testbed.folder.path();
        let user = format!("{}@bench.invalid", account.name);
        let grant = TokenSpec { user: &user, key: "POOL", scopes: &[], seconds: None };
        let token = Security::new(testbed.security("SCHEDD")?, eyrie_host::now).mint(&grant)?;
        let tokens = folder.join("owner");
        fs::create_dir(&tokens)?;
        writeln!(File::options().write(true).create_new(true).mode(0o600).open(tokens.join("token"))?, "{token}")?;
        let knobs = format!(
            "SEC_CLIENT_AUTHENTICATION_METHODS = IDTOKENS\nSEC_TOKEN_DIRECTORY = {0}\nSEC_TOKEN_SYSTEM_DIRECTORY = {0}\n",
            tokens.display()
        );
        let config =
            Config::load(&ConfigSource::text(&(pool_config(folder, testbed.options) + &knobs)), "SUBMIT", None)?;
        let client =
            DaemonClient::new(eyrie_security::SecuritySettings::read(&config)?, NetworkSettings::read(&config)?);
        Ok(Self {
            name: user,
            uid: account.uid.as_raw(),
            client: Arc::new(client),
            settings: eyrie_submit::SubmitSettings::read(&config)?,
            home,
        })
    }

    pub(crate) fn user(&self) -> String {
        self.name.clone()
    }

    /// Gives the jobs that the schedd acknowledged, in order.
    pub(crate) async fn submit(
        &self,
        schedd: &Address,
        jobs: usize,
        progress: &ProgressBar,
    ) -> anyhow::Result<Vec<JobId>> {
        let mut acknowledged = Vec::with_capacity(jobs);
        let schedd = self.client_of(schedd);
        let mut later = Vec::new();
        for (turn, first) in (0..jobs).step_by(JOBS_PER_CLUSTER).enumerate() {
            let memory = 2048 - 64 * (turn % 20);
            let count = JOBS_PER_CLUSTER.min(jobs - first);
            let mut transaction = SubmitTransaction::begin(&schedd).await?;
            let cluster = transaction.cluster();
            let folder = self.home.path().join(transaction.cluster().to_string());
            fs::create_dir(&folder).and_then(|()| chown(&folder, Some(self.uid), None))?;
            let text = format!("{DESCRIPTION}initialdir = {cluster}\nrequest_memory = {memory}\nqueue {count}\n");
            let description = SubmitDescription::new("the bench's jobs", &text, self.home.path());
            let mut submission = Submission::new(&description, &self.settings)?;
            transaction.add(&submission.next_job(cluster)?.context("a cluster has no job")?).await?;
            // What later jobs add to their cluster's ad is the same in each, and is slower to make than to submit.
            while turn == 0
                && let Some(job) = submission.next_job(cluster)?
            {
                later.push(job);
            }
            for job in &later[..count - 1] {
                transaction.add(job).await?;
            }
            let receipt = transaction.commit().await?;
            acknowledged.extend((0..receipt.jobs).map(|proc| JobId { cluster, proc }));
            progress.inc(receipt.jobs.into());
        }
        Ok(acknowledged)
    }

    /// Gives the matching jobs of the queue, in order.
    pub(crate) async fn queue(&self, schedd: &Address, constraint: &str) -> anyhow::Result<Vec<JobId>> {
        let mut jobs = Vec::new();
        self.client_of(schedd).queue(ids_query(&Expr::parse(constraint)?), |job| jobs.extend(JobId::of(&job))).await?;
        Ok(sorted(jobs))
    }

    pub(crate) async fn queue_length(&self, schedd: &Address) -> anyhow::Result<usize> {
        let constraint = Expr::parse("true")?;
        let totals = self.client_of(schedd).queue(JobQuery { limit: Some(0), ..ids_query(&constraint) }, drop).await?;
        Ok(totals.int("AllusersJobs").context("the schedd's summary has no AllusersJobs")? as usize)
    }

    /// Gives the matching jobs of the history, in order.
    pub(crate) async fn history(&self, schedd: &Address, constraint: &str) -> anyhow::Result<Vec<JobId>> {
        let mut jobs = Vec::new();
        self.client_of(schedd)
            .history(ids_query(&Expr::parse(constraint)?), None, |job| jobs.extend(JobId::of(&job)))
            .await?;
        Ok(sorted(jobs))
    }

    fn client_of(&self, schedd: &Address) -> ScheddClient {
        ScheddClient::new(self.client.clone(), "the schedd", schedd.clone())
    }

    pub(crate) fn has_output(&self, JobId { cluster, proc }: JobId) -> bool {
        let read = |ending| fs::read_to_string(self.home.path().join(format!("{cluster}/{proc}.{ending}"))).ok();
        read("out").as_deref() == Some(SimulatedWorkers::OUTPUT) && read("err").as_deref() == Some("")
    }

    /// The jobs of the logs' submit, execute and terminate events, each in order.
    pub(crate) fn events(&self) -> anyhow::Result<[Vec<JobId>; 3]> {
        let mut events = [const { Vec::new() }; 3];
        let heading = |line: &str| {
            let (number, rest) = line.split_once(" (")?;
            let kind = ["000", "001", "005"].iter().position(|event| *event == number)?;
            let mut id = rest.split('.');
            Some((kind, JobId { cluster: id.next()?.parse().ok()?, proc: id.next()?.parse().ok()? }))
        };
        for entry in fs::read_dir(self.home.path())? {
            let path = entry?.path().join("log");
            if path.exists() {
                for line in BufReader::new(File::open(path)?).lines() {
                    if let Some((kind, job)) = heading(&line?) {
                        events[kind].push(job);
                    }
                }
            }
        }
        Ok(events.map(sorted))
    }
}

/// Its limit is no limit: a benchmark may queue more jobs than a client reads by default.
fn ids_query(constraint: &Expr) -> JobQuery<'_> {
    JobQuery { constraint, projection: &["ClusterId", "ProcId"], limit: Some(i32::MAX as usize) }
}
