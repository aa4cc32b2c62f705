//! Being turned off. After `condor_off -peaceful` the schedd starts no job, and exits when the last has ended.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use eyrie_daemon::{AccessLevel, AdminRequest, AfterCommand, CommandRequest};
use eyrie_host::Instant;
use eyrie_wire::Command;
use tokio::sync::mpsc;
use tokio::time::sleep;
use tracing::{error, info};

use crate::Schedd;

const LOOK_AGAIN: Duration = Duration::from_millis(200);
const FOR_CLAIMS: Duration = Duration::from_secs(3);
/// How long a stop waits for finished jobs to reach the history. Those that do not, do so after the next start.
const FOR_HISTORY: Duration = Duration::from_secs(3);

/// How the schedd is told to stop. Jobs on workers run on through the last two, for the next start to find.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScheddShutdown {
    Peaceful,
    Graceful,
    Fast,
}

impl Schedd {
    /// True if the schedd may be stopped now. Otherwise it asks to exit once its running jobs have ended.
    pub fn leave(self: &Arc<Self>, how: ScheddShutdown) -> bool {
        match how {
            ScheddShutdown::Peaceful => self.is_peaceful.store(true, Relaxed),
            ScheddShutdown::Graceful => {}
            ScheddShutdown::Fast => self.is_peaceful.store(false, Relaxed),
        }
        if !self.is_peaceful.load(Relaxed) {
            return true;
        }
        let mut queue = self.queue.lock();
        queue.stop_starting();
        self.signals.leave.notify_one();
        !queue.has_running_jobs()
    }

    /// Has the schedd answer `condor_off` itself. It asks to exit through `control`.
    pub fn take_off_commands(self: &Arc<Self>, control: mpsc::Sender<AdminRequest>) {
        let commands = [
            Command::DC_OFF_PEACEFUL,
            Command::DC_OFF_GRACEFUL,
            Command::DC_OFF_FAST,
            Command::DC_OFF_FORCE,
            Command::DC_SET_PEACEFUL_SHUTDOWN,
            Command::DC_SET_FORCE_SHUTDOWN,
        ];
        self.answer(&commands, &[AccessLevel::Administrator], |schedd, request| async move {
            schedd.obey_off_command(&request);
            Ok(AfterCommand::Close)
        });
        let schedd = self.clone();
        self.daemon.spawn(async move {
            schedd.signals.leave.notified().await;
            while schedd.is_peaceful.load(Relaxed) && schedd.queue.lock().has_running_jobs() {
                sleep(LOOK_AGAIN).await;
            }
            // The slots are given back first, or they would idle until their leases end.
            let deadline = Instant::now() + FOR_CLAIMS;
            while schedd.is_peaceful.load(Relaxed) && !schedd.claims.lock().is_empty() && Instant::now() < deadline {
                sleep(LOOK_AGAIN).await;
            }
            // Nobody listens only when the process is on its way out.
            let _ = control.send(AdminRequest::Exit(schedd.daemon.entry().into())).await;
        });
    }

    /// Saves the queue and withdraws its ads. Jobs on workers run on, for the next start to find.
    pub async fn stop(&self) {
        self.queue.lock().stop_starting();
        self.stop_jobs_here().await;
        let deadline = Instant::now() + FOR_HISTORY;
        if self.saved().await.is_ok() {
            while self.queue.lock().has_jobs_leaving() && Instant::now() < deadline {
                sleep(LOOK_AGAIN / 10).await;
            }
            self.letters_written(self.post.owners()).await;
        }
        if let Err(why) = self.close_queue().await {
            error!("{why}");
        }
        self.withdraw();
    }

    fn obey_off_command(self: &Arc<Self>, request: &CommandRequest) {
        let command = request.command();
        info!(peer = %request.peer().socket(), user = request.peer().user(), "the schedd got {command}");
        if command != Command::DC_OFF_GRACEFUL {
            let is_peaceful = matches!(command, Command::DC_OFF_PEACEFUL | Command::DC_SET_PEACEFUL_SHUTDOWN);
            self.is_peaceful.store(is_peaceful, Relaxed);
        }
        if !matches!(command, Command::DC_SET_PEACEFUL_SHUTDOWN | Command::DC_SET_FORCE_SHUTDOWN) {
            if !self.leave(ScheddShutdown::Graceful) {
                info!("the schedd starts no more jobs, and stops when those that run have ended");
            }
            self.signals.leave.notify_one();
        }
    }
}
