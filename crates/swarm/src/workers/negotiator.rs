//! The negotiator's side of `NEGOTIATE`. It gives each worker to the most urgent request, and evaluates nothing.

use std::sync::Arc;

use eyrie_classad::Ad;
use eyrie_host::now;
use eyrie_security::Security;
use eyrie_wire::{Address, Command, Stream};

use super::SimulatedWorkers;
use super::startd::WorkerCore;
use crate::SwarmError;
use crate::link::PeerLocation;

/// The attributes of a job that the slots' policy reads.
const SIGNIFICANT: &str = "ContainerImage,DESIRED_Sites,EstimatedHours,JobUniverse,LastRemoteSite,NumJobStarts,\
    NumShadowExceptions,Owner,ProjectName,RequestCpus,RequestDisk,RequestGPUs,RequestMemory,UNDESIRED_Sites";

impl SimulatedWorkers {
    /// Offers every worker to the submitter, with a negotiator's `security`. The schedd claims the leftovers by itself.
    pub fn offer(self: &Arc<Self>, schedd: Address, submitter: String, security: eyrie_security::SecuritySettings) {
        let workers = self.clone();
        self.spawn(async move { workers.negotiate(&schedd, &submitter, &Security::new(security, now)).await });
    }

    async fn negotiate(&self, schedd: &Address, submitter: &str, security: &Security) -> Result<(), SwarmError> {
        const MATCHES_PER_ROUND: usize = 100;
        let mut greeting = Ad::builder();
        greeting.set("Owner", submitter).set("AutoClusterAttrs", SIGNIFICANT).set("SubmitterTag", "");
        let mut stream = PeerLocation::NEARBY.dial(security, schedd, Command::NEGOTIATE).await?;
        let mut worker = 0;
        let workers = self.plan.cores.div_ceil(self.plan.cores_each);
        while worker < workers {
            let mut message = stream.message();
            if worker > 0 {
                message.command(Command::NEGOTIATE);
            }
            stream.send(message.ad(&greeting.build())).await?;
            let request = first_request(&mut stream).await?;
            let number = |name| request.int(name).unwrap_or(0);
            let named = [
                format!("_condor_RESOURCE_CLUSTER = {}", number("ClusterId")),
                format!("_condor_RESOURCE_PROC = {}", number("ProcId")),
            ];
            // Each match goes on to take a job for every core, and the request must last until the round's end.
            let wanted =
                (number("_condor_RESOURCE_COUNT") as usize).div_ceil(self.plan.cores_each).clamp(1, MATCHES_PER_ROUND);
            for _ in 0..wanted.min(workers - worker) {
                Self::take_permits(&self.job_permits, self.cores_of(worker)).await;
                let machine = self.machine(worker, 0);
                let mut message = stream.message();
                message
                    .command(Command::PERMISSION_AND_AD)
                    .secret(&self.issue(&machine, WorkerCore { worker, index: 0 })?);
                machine.write_ad(0, now(), &named, &mut message);
                stream.send(&mut message).await?;
                worker += 1;
            }
            stream.send(stream.message().command(Command::END_NEGOTIATE)).await?;
        }
        Ok(())
    }
}

async fn first_request(stream: &mut Stream) -> Result<Ad, SwarmError> {
    const REQUEST_LIST_LENGTH: usize = 200;
    stream.send(stream.message().command(Command::SEND_RESOURCE_REQUEST_LIST).int(REQUEST_LIST_LENGTH as i64)).await?;
    let mut requests = Vec::new();
    while requests.len() < REQUEST_LIST_LENGTH {
        let mut message = stream.receive().await?;
        if message.command()? != Command::JOB_INFO {
            break;
        }
        requests.push(message.ad()?);
    }
    requests.into_iter().next().ok_or(SwarmError::Unexpected("asks for no slot, though it has idle jobs and room"))
}
