//! Invented samples, in the proportions of a real glidein pool.
//!
//! There a slot has about 575 attributes. About 150 are the same everywhere, 155 take one of a few values, 70 go with
//! the site, 90 with the host, and 105 describe the slot's siblings. Few hosts have the very same set of names.

use fastrand::Rng;

use super::hash::{digest, mix};
use super::template::{OF_HOST_UPDATE, OF_JOB, OF_JOB_UPDATE, SampleAd};

const SITES: u64 = 42;
const SAMPLES: u64 = 420;
/// A Unix time. Each is moved to the present when it is sent.
const SAMPLE_TIME: u64 = 1_750_000_000;

const FIELDS: [&str; 12] =
    ["astro", "bio", "climate", "fusion", "geo", "lattice", "lensing", "muon", "neutrino", "ocean", "protein", "xray"];
const TOOLS: &str = "Apptainer Checkpoint Compiler Curl Fuse Java Julia Mpi Namespaces Numpy Overlay Perl Python \
    Rsync Squashfs Sshd Tar Webdav Xrootd Zstd";
const COUNTERS: &str = "JobStarts ClaimRequests ActivationRequests JobBusyTimeCount JobDurationCount TransferInputFiles \
    TransferOutputFiles ScratchSweeps ValidationRuns";
const TIMERS: &str = "JobBusyTimeAvg JobBusyTimeMax JobBusyTimeMin JobDurationAvg JobDurationMax JobDurationMin \
    TransferSecondsAvg TransferSecondsMax";
const SIZES: &str = "DetectedMemory TotalMemory TotalDisk TotalVirtualMemory KFlops Mips MonitorSelfImageSize \
    MonitorSelfSecuritySessions SharedMemoryAvailable ScratchFreeBefore ScratchFreeAfter ScratchFiles \
    PILOT_ClusterId PILOT_ParentPid PILOT_BatchJobNumber TotalTimeClaimedIdle TotalTimeUnclaimedIdle";
const MOMENTS: &str = "DaemonLastReconfigTime LastBenchmark PILOT_LastValidation PILOT_LastPeriodicScript \
    PILOT_LastFeatureProbe PILOT_ImagesFetched PILOT_CredentialRenewed";
const HOST_TEXTS: &str = "FileSystemDomain UidDomain UtsnameNodename PrivateNetworkName HardwareAddress PILOT_MasterName \
    PILOT_WorkDirectory PILOT_TokenFile PILOT_CollectorList PILOT_BatchSlot PILOT_DefaultImage PILOT_ImageTable \
    PILOT_LastScript PILOT_LastProbe PILOT_LogFile PILOT_Secondary PILOT_Uuid PILOT_CacheFolder";
const SITE_TEXTS: &str = "Entry Gatekeeper Queue ResourceName Proxy Kernel KernelBuild Credential Signature Runtime \
    RuntimePath RuntimeVersion Distribution Subnet Cache Region Contact";

pub(super) fn samples(seed: u64) -> Vec<SampleAd> {
    (0..SAMPLES).map(|number| SampleInventor::new(seed, number).sample()).collect()
}

struct SampleInventor {
    seed: u64,
    site: u64,
    host: Rng,
    sample: SampleAd,
}

impl SampleInventor {
    fn new(seed: u64, number: u64) -> Self {
        let mut host = Rng::with_seed(mix(seed, number));
        // A few sites are large.
        let site = if number < SITES { number } else { host.u64(..SITES).min(host.u64(..SITES)) };
        Self { seed, site, host, sample: Vec::new() }
    }

    fn sample(mut self) -> SampleAd {
        self.policy();
        self.software();
        self.repositories();
        self.site_details();
        self.host_details();
        self.siblings();
        self.sample
    }

    fn policy(&mut self) {
        let barred = |site| (0..6).map(|n| format!("project{}", (site + n * 7) % 60)).collect::<Vec<_>>().join(",");
        let start = [
            "PILOT_NodeValidated && !PILOT_IsBlackHole".into(),
            "(time() + (TARGET.EstimatedHours ?: 10) * 3600 < GLIDEIN_ToRetire)".into(),
            "(isUndefined(TARGET.DESIRED_Sites) || stringListIMember(GLIDEIN_Site, TARGET.DESIRED_Sites, \",\"))"
                .into(),
            "(isUndefined(TARGET.UNDESIRED_Sites) || !stringListIMember(GLIDEIN_Site, TARGET.UNDESIRED_Sites, \",\"))"
                .into(),
            format!(
                "isString(TARGET.ProjectName) && !stringListMember(TARGET.ProjectName, \"{}\")",
                barred(self.site % 4)
            ),
            "(TARGET.ContainerImage =?= undefined || (HasApptainer =?= true && PILOT_ImageIsAllowed))".into(),
            "((TARGET.RequestGPUs ?: 0) > 0 || (GPUs ?: 0) == 0 || PILOT_RoomBesideGpuJobs)".into(),
            "(TARGET.JobUniverse == 5 || TARGET.JobUniverse == 12)".into(),
            "((TARGET.NumJobStarts ?: 0) < 20 || regexp(\"^(ops|test)\", TARGET.Owner))".into(),
            "(TARGET.LastRemoteSite =!= GLIDEIN_Site || (TARGET.NumShadowExceptions ?: 0) < 3)".into(),
        ];
        self.set("START", start.join(" && "));
        let fits = |name| format!("(MY.{name} > 0 && TARGET.Request{name} <= MY.{name})");
        let limits = ["Cpus", "Memory", "Disk"].map(fits).join(" && ");
        self.set("WithinResourceLimits", format!("{limits} && ((TARGET.RequestGPUs ?: 0) <= (MY.GPUs ?: 0))"));
        for (name, text) in [
            ("Requirements", "START && WithinResourceLimits"),
            ("Rank", "ifThenElse(TARGET.RequestCpus > 1, 2, 1) + (TARGET.ProjectName =?= \"project0\")"),
            ("CurrentRank", "1.0"),
            ("SlotWeight", "Cpus"),
            ("SlotID", "1"),
            ("GPUs", "0"),
            ("TargetType", "\"Job\""),
            ("Arch", "\"X86_64\""),
            ("OpSys", "\"LINUX\""),
            ("MachineResources", "\"Cpus Memory Disk Swap GPUs\""),
            ("MemoryUsage", "(ResidentSetSize + 1023) / 1024"),
            ("HasFileTransfer", "true"),
            ("PILOT_NodeValidated", "true"),
            ("PILOT_IsBlackHole", "false"),
            ("PILOT_ImageIsAllowed", "substr(TARGET.ContainerImage, 0, 7) == \"/cvmfs/\" || HasSquashfs =?= true"),
            (
                "PILOT_RoomBesideGpuJobs",
                "Cpus - TARGET.RequestCpus >= GPUs && Memory - TARGET.RequestMemory >= 4000 * GPUs",
            ),
            ("CondorPlatform", "\"$CondorPlatform: x86_64_AlmaLinux9 $\""),
        ] {
            self.set(name, text);
        }
        let patch = self.of_site("version") % 6;
        self.set("CondorVersion", format!("\"$CondorVersion: 24.0.{patch} 2025-01-06 BuildID: 77{patch}214 $\""));
        for (name, clauses) in [("DaemonShutdown", 9), ("MaxJobRetirementTime", 3), ("PILOT_ShouldDrain", 4)] {
            let seconds = 600 * (1 + self.of_site(name) % 2);
            let clause = |n| {
                format!(
                    "ifThenElse(isUndefined(slot1_{n}_State), time() > GLIDEIN_ToDie, slot1_{n}_Activity == \"Idle\" && \
                     slot1_{n}_TotalTimeClaimedBusy < {seconds})"
                )
            };
            self.set(name, (1..=clauses).map(clause).collect::<Vec<_>>().join(" && "));
        }
    }

    fn software(&mut self) {
        for tool in TOOLS.split(' ') {
            let choice = self.of_site(tool);
            let lower = tool.to_lowercase();
            self.set(format!("Supports{tool}Probe"), "true");
            self.set(format!("PILOT_{tool}_Required"), "false");
            self.set(format!("PILOT_{tool}_ProbeTimeout"), 10 * tool.len());
            self.set(format!("PILOT_{tool}_Failures"), 0);
            self.set(format!("PILOT_{tool}_Policy"), "\"PREFERRED\"");
            self.set(format!("PILOT_{tool}_Source"), "\"system\"");
            if !choice.is_multiple_of(10) && self.host.u8(..50) > 0 {
                self.set(format!("Has{tool}"), !(choice >> 8).is_multiple_of(8));
                self.set(format!("{tool}Version"), format!("\"{lower} version 3.{}.1-2.el9\"", (choice >> 16) % 5));
                self.set(format!("{tool}Path"), format!("\"/opt/software/v{}/bin/{lower}\"", (choice >> 24) % 3));
            }
        }
    }

    fn repositories(&mut self) {
        for field in FIELDS {
            for store in ["software_example_org", "data_example_org", "images_example_org"] {
                let name = format!("{field}_{store}");
                if !self.of_site(&name).is_multiple_of(8) && self.host.u8(..40) > 0 {
                    let revision = digest(&name) % 200_000 + self.host.u64(..5);
                    let errors = self.host.u8(..12) / 10;
                    self.set(format!("HAS_CVMFS_{name}"), "true");
                    self.set(format!("CVMFS_{name}_REVISION"), revision);
                    self.set(format!("CVMFS_{name}_ERRORS"), errors);
                }
            }
        }
    }

    fn site_details(&mut self) {
        self.set("GLIDEIN_Site", format!("\"Site{:02}\"", self.site + 1));
        for name in SITE_TEXTS.split(' ') {
            let choice = self.of_site(name);
            let limit = self.host.u64(..30);
            let load = self.host.u64(..20);
            self.set(format!("SITE_{name}"), format!("\"{}-{choice:016x}\"", name.to_lowercase()));
            self.set(format!("SITE_{name}_Origin"), format!("\"ce{}.site{}.invalid\"", choice % 9, self.site));
            self.set(format!("SITE_{name}_Limit"), choice % 1000 + limit / 25);
            self.set(format!("SITE_{name}_Load"), load);
        }
    }

    fn host_details(&mut self) {
        for name in HOST_TEXTS.split(' ') {
            let text = format!("\"/scratch/{}/pilot_{:016x}\"", name.to_lowercase(), self.host.u64(..));
            self.set(name, text);
        }
        for period in ["", "Recent"] {
            for name in COUNTERS.split(' ') {
                self.draw(&format!("{period}{name}"), 0..5000);
            }
            for name in TIMERS.split(' ') {
                self.draw_real(&format!("{period}{name}"), 60_000.0);
            }
        }
        for name in SIZES.split(' ') {
            self.draw(name, 10_000..9_000_000);
        }
        let clocks = MOMENTS.split(' ').chain(["EnteredCurrentState", "EnteredCurrentActivity"]);
        for name in clocks {
            self.draw(name, SAMPLE_TIME..SAMPLE_TIME + 86_400);
        }
        for name in [OF_JOB, OF_JOB_UPDATE, OF_HOST_UPDATE].into_iter().flat_map(|list| list.split(' ')) {
            let has = |parts: &[&str]| parts.iter().any(|part| name.ends_with(part));
            if has(&["JobId", "Name", "Machine"]) {
                self.set(name, "\"ap1.access.invalid#1234567.0\"");
            } else if has(&["Start", "Mtime", "Update", "Completion", "SelfTime"]) {
                self.draw(name, SAMPLE_TIME..SAMPLE_TIME + 86_400);
            } else if has(&["Avg", "Cycle", "CPUUsage", "CPUsUsage"]) {
                self.draw_real(name, 4.0);
            } else {
                self.draw(name, 1000..900_000);
            }
        }
    }

    /// What `STARTD_SLOT_ATTRS` copies into every slot.
    fn siblings(&mut self) {
        for sibling in 1..=self.host.u32(..34) {
            self.set(format!("slot1_{sibling}_State"), "\"Claimed\"");
            self.set(format!("slot1_{sibling}_Activity"), "\"Busy\"");
            self.draw(&format!("slot1_{sibling}_JobStarts"), 0..5000);
            self.draw(&format!("slot1_{sibling}_TotalTimeClaimedBusy"), 0..90_000);
            self.draw(
                &format!("slot1_{sibling}_ExpectedMachineGracefulDrainingCompletion"),
                SAMPLE_TIME..SAMPLE_TIME + 86_400,
            );
        }
    }

    fn of_site(&self, what: &str) -> u64 {
        mix(mix(self.seed, self.site), digest(what))
    }

    fn draw(&mut self, name: &str, range: std::ops::Range<u64>) {
        let number = self.host.u64(range);
        self.set(name, number);
    }

    fn draw_real(&mut self, name: &str, most: f64) {
        let number = self.host.f64() * most;
        self.set(name, format!("{number:.11}"));
    }

    fn set(&mut self, name: impl Into<String>, text: impl ToString) {
        self.sample.push((name.into(), text.to_string()));
    }
}
