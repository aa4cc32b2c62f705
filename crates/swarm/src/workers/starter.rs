//! One job's calls to its schedd, on the connection that activated its claim, and its two transfers.

use std::time::Duration;

use eyrie_classad::{Ad, AdBuilder, peek_line};
use eyrie_host::now;
use eyrie_job::JobId;
use eyrie_job::starter_call::{JobExitReason, ShadowReply, StarterCall};
use eyrie_security::{ClaimId, DialTarget};
use eyrie_transfer::{TransferFailure, simulated_worker};
use eyrie_wire::{Address, Command, Stream, VERSION};

use super::SimulatedWorkers;
use super::startd::{SimulatedClaimState, WorkerCore};
use crate::SwarmError;
use crate::ads::mix;
use crate::link::{PeerLocation, loopback};

const REFUSED: &str = "refused a starter's call";

/// What it takes to move a job's files.
struct SimulatedTransfers {
    from: PeerLocation,
    schedd: Address,
    session: ClaimId,
    key: String,
}

impl SimulatedWorkers {
    pub(super) async fn run_job(&self, core: WorkerCore, stream: &mut Stream) -> Result<(), SwarmError> {
        let files = Box::pin(self.begin(core, stream)).await?;
        self.job_permits.add_permits(1);
        tokio::select! {
            () = Self::take_permits(&self.ends, 1) => {}
            _ = stream.readable() => return Err(SwarmError::Unexpected("hung up on a running job, or spoke unasked")),
        }
        Box::pin(self.end(core, &files, stream)).await
    }

    async fn begin(&self, core: WorkerCore, stream: &mut Stream) -> Result<SimulatedTransfers, SwarmError> {
        stream.send(stream.message().starter_call(&StarterCall::GetJobInfo)).await?;
        let mut job = stream.receive().await?;
        let lines = job.job_info_lines()?.ok_or(SwarmError::Unexpected(REFUSED))?;
        let text = |name| peek_line(&lines, name).map(|text| text.trim_matches('"'));
        let number = |name| text(name)?.parse().ok();
        let lacking = || SwarmError::Unexpected("sent a job without its id, or the way to its files");
        let (cluster, proc) = number("ClusterId").zip(number("ProcId")).ok_or_else(lacking)?;
        self.started.lock().push(JobId { cluster, proc });
        let schedd = text("TransferSocket").and_then(|text| Address::parse(text).ok()).ok_or_else(lacking)?;
        let key = text("TransferKey").ok_or_else(lacking)?.to_owned();

        let machine = self.machine(core.worker, 0);
        let mut starter = Ad::builder();
        starter.set("StarterIpAddr", machine.address()).set("Machine", machine.machine.as_str());
        starter.set("CondorVersion", VERSION).set("Arch", "X86_64").set("OpSys", "LINUX").set("HasReconnect", true);
        call(stream, StarterCall::RegisterStarterInfo(starter.build())).await?;

        let session = match call(stream, StarterCall::GetSecSessionInfo).await? {
            ShadowReply::SecSessionInfo { file_transfer, .. } => ClaimId::parse(&file_transfer.expose_claim_id()),
            _ => None,
        };
        let session = session.ok_or(SwarmError::Unexpected("sent no session for files"))?;
        // One address for all would run out of ports.
        let files = SimulatedTransfers {
            from: PeerLocation { ip: machine.ip, round_trip: Duration::ZERO },
            schedd,
            session,
            key,
        };
        let mut transfer = self.open(&files, Command::FILETRANS_UPLOAD).await?;
        let moved = simulated_worker::discard_inputs(&mut transfer).await.map_err(failed)?;
        drop(transfer);

        call(stream, StarterCall::BeginExecution).await?;
        call(stream, StarterCall::RegisterJobInfo(usage(core, "Running").build())).await?;
        let mut counts = self.counts.lock();
        counts.executed += 1;
        counts.input_bytes += moved.bytes;
        Ok(files)
    }

    async fn end(&self, core: WorkerCore, files: &SimulatedTransfers, stream: &mut Stream) -> Result<(), SwarmError> {
        let _permit = self.job_permits.acquire().await;
        let report = usage(core, "Exited").set("ExitBySignal", false).set("ExitCode", 0).build();
        call(stream, StarterCall::JobTermination(report.clone())).await?;
        let mut transfer = self.open(files, Command::FILETRANS_DOWNLOAD).await?;
        let outputs = [("_condor_stdout", Self::OUTPUT.as_bytes()), ("_condor_stderr", &[])];
        simulated_worker::send_outputs(&mut transfer, &outputs).await.map_err(failed)?;
        drop(transfer);
        self.advance(core, SimulatedClaimState::Busy, SimulatedClaimState::Spent)?;
        call(stream, StarterCall::JobExit { wait_status: 0, reason: JobExitReason::EXITED, report }).await?;
        self.counts.lock().exited += 1;
        Ok(())
    }

    async fn open(&self, files: &SimulatedTransfers, command: Command) -> Result<Stream, SwarmError> {
        let to =
            DialTarget { address: &files.schedd, socket: loopback(&files.schedd)?, is_relayed: false, reply_to: None };
        let mut stream = files.from.open(&files.schedd).await?;
        self.security.start(&mut stream, &to, command, Some(&files.session)).await?;
        stream.send(stream.message().secret(&files.key)).await?;
        Ok(stream)
    }
}

async fn call(stream: &mut Stream, call: StarterCall) -> Result<ShadowReply, SwarmError> {
    stream.send(stream.message().starter_call(&call)).await?;
    match stream.receive().await?.shadow_reply(&call)? {
        ShadowReply::Refused { .. } => Err(SwarmError::Unexpected(REFUSED)),
        reply => Ok(reply),
    }
}

/// An invented report of what a job has used.
fn usage(core: WorkerCore, state: &str) -> AdBuilder {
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
