//! One job's calls to its schedd, on the connection that activated its claim, and its two transfers.

use std::time::Duration;

use eyrie_classad::{Ad, AdBuilder, peek_line};
use eyrie_host::now;
use eyrie_job::starter_call::*;
use eyrie_security::{ClaimId, DialTarget};
use eyrie_transfer::{TransferFailure, worker};
use eyrie_wire::{Address, Command, Message, OutgoingMessage, Stream, VERSION};

use super::SimulatedWorkers;
use super::startd::{Claim, Core};
use crate::SwarmError;
use crate::ads::mix;
use crate::link::{Place, loopback};

/// What it takes to move a job's files.
struct Files {
    from: Place,
    schedd: Address,
    session: ClaimId,
    key: String,
}

impl SimulatedWorkers {
    pub(super) async fn run_job(&self, core: Core, stream: &mut Stream) -> Result<(), SwarmError> {
        let files = Box::pin(self.begin(core, stream)).await?;
        self.turns.add_permits(1);
        tokio::select! {
            end = self.ends.acquire() => end.into_iter().for_each(|end| end.forget()),
            _ = stream.readable() => return Err(SwarmError::Unexpected("hung up on a running job, or spoke unasked")),
        }
        Box::pin(self.end(core, &files, stream)).await
    }

    async fn begin(&self, core: Core, stream: &mut Stream) -> Result<Files, SwarmError> {
        let mut job = call(stream, GET_JOB, |_| {}).await?;
        let lines = job.ad_lines()?;
        let text = |name| peek_line(&lines, name).map(|text| text.trim_matches('"'));
        let number = |name| text(name)?.parse().ok();
        let lacking = || SwarmError::Unexpected("sent a job without its id, or the way to its files");
        self.started.lock().push(number("ClusterId").zip(number("ProcId")).ok_or_else(lacking)?);
        let schedd = text("TransferSocket").and_then(|text| Address::parse(text).ok()).ok_or_else(lacking)?;
        let key = text("TransferKey").ok_or_else(lacking)?.to_owned();

        let machine = self.machine(core.worker, 0);
        let mut starter = Ad::builder();
        starter.set("StarterIpAddr", machine.address()).set("Machine", machine.machine.as_str());
        starter.set("CondorVersion", VERSION).set("Arch", "X86_64").set("OpSys", "LINUX").set("HasReconnect", true);
        call(stream, REGISTER_STARTER, |call| _ = call.ad(&starter.build())).await?;

        let mut sessions = call(stream, GET_SESSIONS, |call| _ = call.string("").string("")).await?;
        let mut session =
            || Ok::<_, SwarmError>([sessions.secret()?, "#".into(), sessions.secret()?, sessions.secret()?]);
        let _for_reconnecting = session()?;
        let for_files = session()?;
        let session = ClaimId::parse(&for_files.concat()).ok_or(SwarmError::Unexpected("sent no session for files"))?;
        // One address for all would run out of ports.
        let files = Files { from: Place { ip: machine.ip, round_trip: Duration::ZERO }, schedd, session, key };
        let mut transfer = self.open(&files, Command::FILETRANS_UPLOAD).await?;
        let moved = worker::discard_inputs(&mut transfer).await.map_err(failed)?;
        drop(transfer);

        call(stream, BEGIN_EXECUTION, |_| {}).await?;
        call(stream, UPDATE, |call| _ = call.ad(&usage(core, "Running").build())).await?;
        let mut activity = self.activity.lock();
        activity.executed += 1;
        activity.input_bytes += moved.bytes;
        Ok(files)
    }

    async fn end(&self, core: Core, files: &Files, stream: &mut Stream) -> Result<(), SwarmError> {
        let _turn = self.turns.acquire().await;
        let report = usage(core, "Exited").set("ExitBySignal", false).set("ExitCode", 0).build();
        call(stream, TERMINATION, |call| _ = call.ad(&report)).await?;
        let mut transfer = self.open(files, Command::FILETRANS_DOWNLOAD).await?;
        let outputs = [("_condor_stdout", Self::OUTPUT.as_bytes()), ("_condor_stderr", &[])];
        worker::send_outputs(&mut transfer, &outputs).await.map_err(failed)?;
        drop(transfer);
        self.advance(core, Claim::Busy, Claim::Spent)?;
        call(stream, EXIT, |call| _ = call.int(0).int(EXITED).ad(&report)).await?;
        self.activity.lock().exited += 1;
        Ok(())
    }

    async fn open(&self, files: &Files, command: Command) -> Result<Stream, SwarmError> {
        let to =
            DialTarget { address: &files.schedd, socket: loopback(&files.schedd)?, is_relayed: false, reply_to: None };
        let mut stream = files.from.open(&files.schedd).await?;
        self.security.start(&mut stream, &to, command, Some(&files.session)).await?;
        stream.send(stream.message().secret(&files.key)).await?;
        Ok(stream)
    }
}

/// Gives what follows the answer's number.
async fn call(
    stream: &mut Stream,
    number: i64,
    arguments: impl FnOnce(&mut OutgoingMessage),
) -> Result<Message, SwarmError> {
    let mut call = stream.message();
    arguments(call.int(number));
    stream.send(&mut call).await?;
    let mut answer = stream.receive().await?;
    if answer.int()? < 0 { Err(SwarmError::Unexpected("refused a starter's call")) } else { Ok(answer) }
}

fn usage(core: Core, state: &str) -> AdBuilder {
    const COUNTS: &str = "ImageSize ResidentSetSize DiskUsage JobPid BlockReads BlockWrites BlockReadKbytes \
        BlockWriteKbytes BlockReadBytes BlockWriteBytes RecentBlockReads RecentBlockWrites RecentBlockReadKbytes \
        RecentBlockWriteKbytes RecentBlockReadBytes RecentBlockWriteBytes";
    let mut ad = Ad::builder();
    let key = mix(core.worker as u64, core.index as u64);
    for (place, name) in (0..).zip(COUNTS.split(' ')) {
        ad.set(name, 1000 + (mix(key, place) % 9000) as i64);
    }
    ad.set("JobState", state).set("NumPids", 1).set("JobStartDate", now()).set("ScratchDirFileCount", 9);
    ad.set("RemoteUserCpu", 0.0).set("RemoteSysCpu", 0.0).set("CpusUsage", (key % 1000) as f64 / 1e5);
    ad.set_text("MemoryUsage", "((ResidentSetSize + 1023) / 1024)");
    ad
}

fn failed(failure: TransferFailure) -> SwarmError {
    SwarmError::Transfer(failure.reason)
}
