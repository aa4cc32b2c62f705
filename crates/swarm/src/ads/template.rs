//! A sample, cut into runs of ready-made wire bytes and the lines between them that vary.

use std::collections::{HashMap, HashSet};

use super::hash::digest;

/// The names and value texts of one slot's ad.
pub(super) type SampleAd = Vec<(String, String)>;

/// The template from which the slot ads of one kind of glidein are written.
pub(super) struct AdTemplate {
    /// Its site's name, in a form that is fit for a host name.
    pub(super) site: String,
    pub(super) pieces: Vec<TemplatePiece>,
}

pub(super) enum TemplatePiece {
    /// Whole lines, each with its length before it.
    Run {
        bytes: Vec<u8>,
        lines: usize,
    },
    /// `start` is `Name = `.
    Drawn {
        start: String,
        owner: RedrawnWith,
        form: DrawnValue,
    },
    Known {
        start: String,
        fact: SlotFact,
    },
}

/// When a drawn value changes: with the host, with the job, or with each update of either.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum RedrawnWith {
    Host,
    HostUpdate,
    Job,
    JobUpdate,
}

/// What a drawn value looks like.
pub(super) enum DrawnValue {
    /// From half of this to half as much again.
    Int(u64),
    Real(u64),
    Time,
    /// Six hex digits go between the two.
    Text(String, String),
}

/// What the swarm decides for itself, whatever the sample says.
#[derive(Clone, Copy)]
pub(super) enum SlotFact {
    Fixed(&'static str),
    Name,
    Machine,
    Address,
    Routes,
    PublicClaim,
    State,
    Activity,
    SlotType,
    IsPartitionable,
    IsDynamic,
    DynamicId,
    Children,
    Amount(SimulatedResource),
    OfChildren(&'static SlotFact),
    User,
    Now,
    Sequence,
    /// So many seconds after the glidein's start.
    Born(u64),
}

#[derive(Clone, Copy)]
pub(super) enum SimulatedResource {
    Cpus,
    Memory,
    Disk,
}

const CPUS: SlotFact = SlotFact::Amount(SimulatedResource::Cpus);
const MEMORY: SlotFact = SlotFact::Amount(SimulatedResource::Memory);
const DISK: SlotFact = SlotFact::Amount(SimulatedResource::Disk);
const FACTS: &[(&str, SlotFact)] = &[
    ("MyType", SlotFact::Fixed("\"Machine\"")),
    ("HasStartDaemonAd", SlotFact::Fixed("true")),
    ("Name", SlotFact::Name),
    ("Machine", SlotFact::Machine),
    ("MyAddress", SlotFact::Address),
    ("StartdIpAddr", SlotFact::Address),
    ("AddressV1", SlotFact::Routes),
    ("PublicClaimId", SlotFact::PublicClaim),
    ("State", SlotFact::State),
    ("Activity", SlotFact::Activity),
    ("SlotType", SlotFact::SlotType),
    ("PartitionableSlot", SlotFact::IsPartitionable),
    ("DynamicSlot", SlotFact::IsDynamic),
    ("DSlotId", SlotFact::DynamicId),
    ("NumDynamicSlots", SlotFact::Children),
    ("Cpus", CPUS),
    ("Memory", MEMORY),
    ("Disk", DISK),
    ("TotalSlotCpus", CPUS),
    ("TotalSlotMemory", MEMORY),
    ("TotalSlotDisk", DISK),
    ("ChildCpus", SlotFact::OfChildren(&CPUS)),
    ("ChildMemory", SlotFact::OfChildren(&MEMORY)),
    ("ChildDisk", SlotFact::OfChildren(&DISK)),
    ("ChildName", SlotFact::OfChildren(&SlotFact::Name)),
    ("ChildState", SlotFact::OfChildren(&SlotFact::State)),
    ("ChildActivity", SlotFact::OfChildren(&SlotFact::Activity)),
    ("ChildRemoteUser", SlotFact::OfChildren(&SlotFact::User)),
    ("ChildRemoteOwner", SlotFact::OfChildren(&SlotFact::User)),
    ("RemoteUser", SlotFact::User),
    ("RemoteOwner", SlotFact::User),
    ("MyCurrentTime", SlotFact::Now),
    ("UpdateSequenceNumber", SlotFact::Sequence),
    ("DaemonStartTime", SlotFact::Born(0)),
    ("GLIDEIN_ToRetire", SlotFact::Born(3 * 86_400)),
    ("GLIDEIN_ToDie", SlotFact::Born(4 * 86_400)),
];

/// What a collector adds, and what would change how it or the negotiator treats the slot.
const LEFT_OUT: &str = "AuthenticatedIdentity AuthenticationMethod LastHeardFrom UpdatesHistory UpdatesLost \
    UpdatesSequenced UpdatesTotal ClassAdLifetime Absent Offline AccountingGroup ShouldForward LastForwarded \
    EyrieForwardedBy";
pub(super) const OF_JOB: &str = "GlobalJobId JobId JobPid JobStart StarterPid ScratchDirFileCount StderrMtime \
    StdoutMtime ExecutableSize NumPids ProjectName ClientMachine RemoteScheddName";
pub(super) const OF_JOB_UPDATE: &str = "CPUsUsage CondorLoadAvg LoadAvg DiskUsage ImageSize ResidentSetSize \
    RetirementTimeRemaining TotalClaimRunTime TotalJobRunTime TotalTimeClaimedBusy";
pub(super) const OF_HOST_UPDATE: &str = "ClockMin ConsoleIdle KeyboardIdle DaemonCoreDutyCycle LastUpdate \
    RecentDaemonCoreDutyCycle ExpectedMachineGracefulDrainingBadput ExpectedMachineGracefulDrainingCompletion \
    ExpectedMachineQuickDrainingBadput ExpectedMachineQuickDrainingCompletion MonitorSelfAge MonitorSelfCPUUsage \
    MonitorSelfResidentSetSize MonitorSelfTime TotalCondorLoadAvg TotalLoadAvg";
const OF_STATE: &str = "EnteredCurrentState EnteredCurrentActivity";

impl AdTemplate {
    pub(super) fn all(samples: &[SampleAd]) -> Vec<Self> {
        let mut values: HashMap<&str, (usize, HashSet<&str>)> = HashMap::new();
        for (name, text) in samples.iter().flatten() {
            let (count, distinct) = values.entry(name).or_default();
            *count += 1;
            distinct.insert(text);
        }
        let rules = values.into_iter().filter_map(|(name, (count, distinct))| {
            let is_in = |list: &str| list.split(' ').any(|listed| listed.eq_ignore_ascii_case(name));
            if is_in(LEFT_OUT) || FACTS.iter().any(|(fact, _)| fact.eq_ignore_ascii_case(name)) {
                return None;
            }
            let lists = [
                (OF_JOB, RedrawnWith::Job),
                (OF_STATE, RedrawnWith::Job),
                (OF_JOB_UPDATE, RedrawnWith::JobUpdate),
                (OF_HOST_UPDATE, RedrawnWith::HostUpdate),
            ];
            let listed = lists.into_iter().find(|(list, _)| is_in(list)).map(|(_, owner)| owner);
            let owner = listed.or((count >= 8 && distinct.len() > count / 2).then_some(RedrawnWith::Host));
            Some((name, (digest(name), owner)))
        });
        let rules = rules.collect();
        samples.iter().map(|sample| Self::new(sample, &rules)).collect()
    }

    fn new(sample: &SampleAd, rules: &HashMap<&str, (u64, Option<RedrawnWith>)>) -> Self {
        let known = |&(name, fact)| (digest(name), TemplatePiece::Known { start: format!("{name} = "), fact });
        let mut lines: Vec<_> = FACTS.iter().map(known).collect();
        for (name, text) in sample {
            let Some(&(place, owner)) = rules.get(name.as_str()) else { continue };
            let piece = match owner.and_then(|owner| Some((owner, DrawnValue::of(text)?))) {
                Some((owner, form)) => TemplatePiece::Drawn { start: format!("{name} = "), owner, form },
                None => {
                    let line = format!("{name} = {text}\0");
                    TemplatePiece::Run {
                        bytes: [&(line.len() as u64).to_be_bytes(), line.as_bytes()].concat(),
                        lines: 1,
                    }
                }
            };
            lines.push((place, piece));
        }
        // HTCondor sends an ad in the order of a hash table, so the lines that change are scattered.
        lines.sort_by_key(|(place, _)| *place);
        let mut pieces = Vec::new();
        for (_, piece) in lines {
            match (pieces.last_mut(), piece) {
                (Some(TemplatePiece::Run { bytes, lines }), TemplatePiece::Run { bytes: more, .. }) => {
                    bytes.extend(more);
                    *lines += 1;
                }
                (_, piece) => pieces.push(piece),
            }
        }
        let site = sample.iter().find(|(name, _)| name == "GLIDEIN_Site").map_or("", |(_, text)| text);
        let site: String = site.chars().filter(char::is_ascii_alphanumeric).take(40).collect();
        Self { site: if site.is_empty() { "site".into() } else { site.to_lowercase() }, pieces }
    }
}

impl DrawnValue {
    /// `None` for what cannot safely be varied: an expression, a boolean, a string with escapes.
    fn of(text: &str) -> Option<Self> {
        const MAX_NUMBER: u64 = 1 << 50;
        if let Some(inner) = text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
            let middle = inner.len() / 2;
            let before = middle.saturating_sub(3);
            let after = inner.len().min(middle + 3);
            let is_plain = inner.is_ascii() && !inner.contains(['"', '\\']);
            return is_plain.then(|| Self::Text(format!("\"{}", &inner[..before]), format!("{}\"", &inner[after..])));
        }
        match text.parse::<i64>() {
            Ok(1_500_000_000..2_100_000_000) => Some(Self::Time),
            Ok(number) => Some(Self::Int(number.unsigned_abs().min(MAX_NUMBER) + 20)),
            Err(_) => {
                let real = text.parse::<f64>().ok().filter(|real| real.is_finite())?;
                Some(Self::Real((real.abs() as u64).min(MAX_NUMBER)))
            }
        }
    }
}
