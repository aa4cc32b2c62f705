//! The jobs' programs, which are all that is imagined of a worker.
//!
//! A program's arguments are its job's id, the seconds that it takes, and its exit code. At its end it writes one line.

use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use eyrie_exec::{LaunchSpec, ProcessUsage, Signal, SimulatedMachine, SimulatedProgram};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::lifeline::Lifeline;
use crate::record::{PoolRecord, ProgramRun};

/// The longest that a program takes to obey SIGTERM.
pub(crate) const SLOWEST_EXIT: Duration = Duration::from_secs(3);

/// Starts the programs of one worker.
pub(crate) struct ProgramLauncher {
    pub(crate) worker: usize,
    pub(crate) startd: Arc<Lifeline>,
    pub(crate) record: Arc<Mutex<PoolRecord>>,
}

#[derive(Clone)]
struct ImaginedProgram {
    startd: Arc<Lifeline>,
    record: Arc<Mutex<PoolRecord>>,
    /// Its place among the record's runs.
    run: usize,
    exit_status: watch::Sender<Option<ExitStatus>>,
}

impl SimulatedMachine for ProgramLauncher {
    fn launch(&self, spec: &LaunchSpec) -> io::Result<Arc<dyn SimulatedProgram>> {
        if !self.startd.is_alive() {
            return Err(io::Error::other("the startd has crashed"));
        }
        let [job, seconds, exit_code] = &spec.arguments[..] else { panic!("wrong arguments: {:?}", spec.arguments) };
        let takes = Duration::from_secs(seconds.parse().expect("the second argument is a number"));
        let exit_code: i32 = exit_code.parse().expect("the third argument is a number");
        for stream in spec.streams[1..].iter().flatten() {
            fs::write(spec.working_folder.join(stream), "")?;
        }
        let run = ProgramRun {
            job: job.parse().expect("the first argument is the job's id"),
            worker: self.worker,
            slot: spec.environment["_CONDOR_SLOT"].clone(),
            started: self.startd.now(),
            ended: None,
            is_complete: false,
        };
        self.startd.trace.event(run.started, format_args!("{job} starts on {}@worker{}", run.slot, run.worker));
        let mut record = self.record.lock();
        let program = ImaginedProgram {
            startd: self.startd.clone(),
            record: self.record.clone(),
            run: record.runs.len(),
            exit_status: watch::Sender::new(None),
        };
        record.runs.push(run);
        let output = spec.streams[1].as_ref().map(|stream| spec.working_folder.join(stream));
        tokio::spawn(program.clone().run_to_end(takes, exit_code, output));
        Ok(Arc::new(program))
    }
}

impl ImaginedProgram {
    async fn run_to_end(self, takes: Duration, exit_code: i32, output: Option<PathBuf>) {
        tokio::time::sleep(takes).await;
        if self.exit_status.borrow().is_some() || !self.startd.is_alive() {
            return;
        }
        let run = self.record.lock().runs[self.run].clone();
        if let Some(output) = output {
            fs::write(output, run.output()).expect("the scratch folder stays while its program runs");
        }
        self.record.lock().runs[self.run].is_complete = true;
        self.end(ExitStatus::from_raw(exit_code << 8));
    }

    fn end(&self, status: ExitStatus) {
        if self.exit_status.borrow().is_some() {
            return;
        }
        let now = self.startd.now();
        let run = &mut self.record.lock().runs[self.run];
        run.ended = Some(now);
        self.startd.trace.event(now, format_args!("{} ends on {}@worker{}, {status}", run.job, run.slot, run.worker));
        self.exit_status.send_replace(Some(status));
    }
}

impl SimulatedProgram for ImaginedProgram {
    fn signal(&self, signal: Signal) {
        let killed = ExitStatus::from_raw(signal.as_raw());
        if signal == Signal::KILL {
            self.end(killed);
        } else if signal == Signal::TERM {
            let program = self.clone();
            let delay = Duration::from_millis(fastrand::u64(..SLOWEST_EXIT.as_millis() as u64));
            tokio::spawn(async move {
                tokio::time::sleep(delay).await;
                program.end(killed);
            });
        }
    }

    fn usage(&self) -> ProcessUsage {
        ProcessUsage { image: 2048, resident: 1024, processes: 1, ..ProcessUsage::default() }
    }

    fn exit_status(&self) -> watch::Receiver<Option<ExitStatus>> {
        self.exit_status.subscribe()
    }
}
