//! The machine's rules, tested with no daemon, no process and no clock.

use eyrie_classad::Ad;
use eyrie_config::{Config, ConfigSource};
use eyrie_job::HoldCode;
use tokio::sync::{mpsc, watch};

use super::claims::{ClaimGrant, ClaimRefusal};
use super::requirements::UnmetRequirement;
use super::state::Machine;
use crate::activation::{Activation, StarterOrder};
use crate::barred_jobs::BarredJobs;
use crate::claim::ClaimRequest;
use crate::claim_id::{ClaimIdIssuer, ClaimIdText, IssuedClaimId};
use crate::drain::{AfterDrain, DrainRequest};
use crate::eviction::ShutdownMode;
use crate::settings::StartdSettings;
use crate::slot::SlotState;
use crate::slot_id::SlotId;

const FIRST: SlotId = SlotId::new(1);
const STATIC: &str = "NUM_SLOTS_TYPE_1 = 1\n";

fn machine(knobs: &str) -> Machine {
    let text = format!("NUM_CPUS = 8\nMEMORY = 1000\nDISK = 100000\n{knobs}");
    let settings = StartdSettings::read(&Config::load(&ConfigSource::text(&text), "STARTD", None).unwrap()).unwrap();
    let mut machine = Machine::new("host".into(), settings.into(), ClaimIdIssuer::without_daemon(), 1000);
    machine.describe_host(Ad::builder(), 0.0);
    machine
}

fn job(more: &str) -> Ad {
    let text = format!("JobUniverse = 5;RequestCpus = 1;RequestMemory = 100;RequestDisk = 10;User = \"a@b\";{more}");
    Ad::from_lines(&Vec::from_iter(text.split_terminator(';')), &[]).unwrap().0
}

impl Machine {
    fn request_for(&mut self, id: SlotId, more: &str) -> (ClaimIdText, Result<ClaimGrant, ClaimRefusal>) {
        let claim_id = self.slots[&id].advertised_id.text.clone();
        let schedd = eyrie_wire::Address::new("127.0.0.1", 1);
        let granted = self
            .request_claim(&claim_id, ClaimRequest { job: job(more), schedd, schedd_ip: None, alive_interval: 300 });
        (claim_id, granted)
    }

    fn start_job(&mut self, more: &str) -> ClaimIdText {
        let claim_id = self.request_for(FIRST, more).0;
        assert!(self.run_job(&claim_id, more).is_some());
        claim_id
    }

    /// Activates the claim, and returns where the job's usage goes unless it is refused.
    fn run_job(&mut self, claim_id: &ClaimIdText, more: &str) -> Option<watch::Sender<Ad>> {
        let usage = watch::Sender::new(Ad::default());
        let activation =
            Activation::new(watch::Sender::new(StarterOrder::Run), usage.subscribe(), mpsc::channel(1).0, self.now);
        self.activate_claim(claim_id, &job(more), activation).ok().map(|_| usage)
    }

    fn figures<const N: usize>(&mut self, id: SlotId, names: [&str; N]) -> [Option<i64>; N] {
        self.describe_totals();
        names.map(|name| self.slot_ad(id).int(name))
    }

    fn order_code(&self, id: SlotId) -> Option<HoldCode> {
        Some(self.slots[&id].activation()?.orders.borrow().stop_reason()?.code)
    }

    /// Moves the clock to so many seconds after the start, applies the policy, and returns the first slot's state.
    fn state_at(&mut self, seconds: i64) -> SlotState {
        self.now = 1000 + seconds;
        self.evaluate_all();
        self.evaluate_drain();
        self.slots[&FIRST].state
    }
}

#[test]
fn a_preempted_job_retires_is_asked_to_leave_and_is_killed() {
    let mut machine = machine(&format!(
        "{STATIC}PREEMPT = TotalJobRunTime == 10\nMAXJOBRETIREMENTTIME = 100\nMachineMaxVacateTime = 30"
    ));
    let claim_id = machine.start_job("");
    use SlotState::{Busy, Killing, Retiring, Vacating};
    assert_eq!(
        [9, 10, 69, 70, 99, 100].map(|time| machine.state_at(time)),
        [Busy, Retiring, Retiring, Vacating, Vacating, Killing]
    );
    machine.end_activation(&claim_id, None);
    assert_eq!((machine.state_at(101), machine.pending.ended_claims.len()), (SlotState::Unclaimed, 1));
}

#[test]
fn a_suspended_job_continues_or_is_preempted() {
    let policy = "WANT_SUSPEND = true\nSUSPEND = time() % 10 == 1\nCONTINUE = TotalJobSuspendTime == 4 && TotalJobRunTime == 1\nPREEMPT = time() > 1006";
    let mut machine = machine(&format!("{STATIC}{policy}"));
    machine.start_job("");
    use SlotState::{Busy, Suspended, Vacating};
    assert_eq!(
        [0, 1, 4, 5, 8, 11, 12].map(|time| machine.state_at(time)),
        [Busy, Suspended, Suspended, Busy, Busy, Suspended, Vacating]
    );
}

#[test]
fn a_claim_of_a_higher_rank_waits_for_the_slot_and_may_withdraw() {
    let mut machine = machine(&format!("{STATIC}RANK = TARGET.Worth\nMAXJOBRETIREMENTTIME = 1000"));
    let first = machine.start_job("Worth = 5");
    assert!(machine.request_for(FIRST, "Worth = 4").1.is_err());
    let (second, _granted) = machine.request_for(FIRST, "Worth = 6");
    assert_eq!(machine.state_at(1), SlotState::Retiring);
    machine.release_claim(&second);
    assert_eq!(machine.state_at(2), SlotState::Busy);

    let (third, Ok(ClaimGrant::AfterPreemption(mut granted))) = machine.request_for(FIRST, "Worth = 7") else {
        panic!("it was not made to wait")
    };
    assert!(granted.try_recv().is_err());
    machine.end_activation(&first, None);
    assert_eq!(
        (granted.try_recv(), machine.slot_claimed_by(&third), machine.state_at(3)),
        (Ok(()), Some(FIRST), SlotState::Idle)
    );
}

#[test]
fn a_claim_id_works_once_and_an_idle_claim_ends_with_its_lease() {
    let mut machine = machine("");
    let (claim_id, _) = machine.request_for(FIRST, "JobLeaseDuration = 60");
    let request = machine.claim_mut(SlotId::new(1).child(1)).unwrap().request.clone();
    assert!(machine.request_claim(&claim_id, request).is_err());
    machine.state_at(60);
    assert_eq!(machine.slots.len(), 2);
    machine.state_at(61);
    assert_eq!(machine.slots.len(), 1);
}

#[test]
fn a_job_that_wants_what_eyrie_lacks_is_refused() {
    for wanted in ["WantContainer = true", "JobUniverse = 10", "StreamOut = true"] {
        assert!(
            matches!(
                machine("").request_for(FIRST, wanted).1,
                Err(ClaimRefusal::Requirements(_, UnmetRequirement::NotTrue("EyrieSupportsJob")))
            ),
            "{wanted}"
        );
    }
}

#[test]
fn jobs_that_start_during_a_drain_go_when_the_others_have() {
    let mut machine = machine("MAXJOBRETIREMENTTIME = 10000");
    let old = machine.start_job("");
    let start = eyrie_classad::Expr::parse("TARGET.IsShort =?= true").ok();
    let drain = DrainRequest {
        id: "7".into(),
        reason: "".into(),
        mode: ShutdownMode::Graceful,
        start,
        afterwards: AfterDrain::Stay,
        has_older_claims: true,
    };
    machine.begin_drain(drain, None).unwrap();
    assert!(machine.request_for(FIRST, "").1.is_err());
    let short = machine.start_job("IsShort = true");
    machine.state_at(1);
    assert_eq!(
        [1, 2].map(|number| machine.slots[&SlotId::new(1).child(number)].state),
        [SlotState::Retiring, SlotState::Busy]
    );
    machine.end_activation(&old, None);
    assert_eq!(
        (machine.state_at(2), machine.slots[&SlotId::new(1).child(2)].state),
        (SlotState::Draining, SlotState::Vacating)
    );
    machine.end_activation(&short, None);
    assert_eq!(machine.state_at(3), SlotState::Drained);
    assert!(machine.cancel_drain("8").is_err() && machine.cancel_drain("7").is_ok());
    assert_eq!(machine.state_at(4), SlotState::Unclaimed);
}

#[test]
fn carving_and_releasing_neither_make_nor_lose_anything() {
    let mut machine = machine("MACHINE_RESOURCE_GPUs = a b c");
    let mut random = fastrand::Rng::with_seed(1);
    let mut held = Vec::new();
    for _ in 0..500 {
        let wanted = format!(
            "RequestCpus = {};RequestMemory = {};RequestGPUs = {}",
            random.i64(-1..4),
            random.i64(0..500),
            random.i64(-1..3)
        );
        match machine.request_for(FIRST, &wanted) {
            (claim_id, Ok(_)) => held.push(claim_id),
            _ if held.is_empty() => {}
            _ => machine.release_claim(&held.swap_remove(random.usize(..held.len()))),
        }
        let mut sum = machine.slots[&FIRST].resources.clone();
        for (_, slot) in machine.slots.range(FIRST.children()) {
            sum.give_back(slot.resources.clone());
        }
        sum.all[3].ids.as_mut().unwrap().sort();
        assert_eq!((&sum, machine.slots.len()), (&machine.layout.total, held.len() + 1));
    }
}

#[test]
fn the_policy_sees_a_jobs_usage_in_the_slot_and_in_the_job() {
    for side in ["MY", "TARGET"] {
        let mut machine = machine(&format!("{STATIC}PREEMPT = {side}.ImageSize > 1000"));
        let claim_id = machine.request_for(FIRST, "").0;
        let usage = machine.run_job(&claim_id, "ImageSize = 5").unwrap();
        assert_eq!(machine.state_at(1), SlotState::Busy);
        usage.send_replace(Ad::builder().set("ImageSize", 2000).build());
        assert_eq!(machine.state_at(2), SlotState::Vacating, "{side}");
    }
}

#[test]
fn want_hold_holds_only_a_job_that_is_preempted_and_has_retired() {
    let policy = "WANT_HOLD = true\nWANT_HOLD_REASON = \"unclosed\nPREEMPT = TotalJobRunTime > 5";
    let mut machine = machine(&format!("{STATIC}{policy}\nMAXJOBRETIREMENTTIME = 20\nMachineMaxVacateTime = 0"));
    machine.start_job("");
    let codes = [5, 6, 20].map(|time| (machine.state_at(time), machine.order_code(FIRST)));
    assert_eq!(
        codes,
        [(SlotState::Busy, None), (SlotState::Retiring, None), (SlotState::Killing, Some(HoldCode::STARTD_HELD_JOB))]
    );
}

#[test]
fn one_policy_expression_may_name_another_and_the_vanilla_one_comes_first() {
    let mut machine =
        machine(&format!("{STATIC}SUSPEND = TotalJobRunTime > 5\nPREEMPT = false\nPREEMPT_VANILLA = SUSPEND"));
    machine.start_job("");
    assert_eq!([5, 6].map(|time| machine.state_at(time)), [SlotState::Busy, SlotState::Vacating]);
}

#[test]
fn time_spent_suspended_is_counted_apart_and_uses_no_retirement() {
    let policy = "WANT_SUSPEND = true\nSUSPEND = time() == 1010\nCONTINUE = time() == 1015\nMAXJOBRETIREMENTTIME = 100";
    let mut machine = machine(&format!("{STATIC}{policy}"));
    let claim_id = machine.start_job("");
    assert_eq!(
        [10, 15, 18].map(|time| machine.state_at(time)),
        [SlotState::Suspended, SlotState::Busy, SlotState::Busy]
    );
    let of_job = ["TotalJobRunTime", "TotalJobSuspendTime", "RetirementTimeRemaining", "TotalTimeClaimedSuspended"];
    assert_eq!(machine.figures(FIRST, of_job), [13, 5, 87, 5].map(Some));

    machine.end_activation(&claim_id, None);
    machine.state_at(30);
    machine.run_job(&claim_id, "").unwrap();
    machine.state_at(32);
    let of_claim =
        ["TotalJobRunTime", "TotalClaimRunTime", "TotalClaimSuspendTime", "TotalTimeClaimedIdle", "JobStarts"];
    assert_eq!(machine.figures(FIRST, of_claim), [2, 15, 5, 12, 2].map(Some));
}

#[test]
fn a_drain_is_estimated_by_the_work_that_it_would_lose() {
    let mut machine = machine("MAXJOBRETIREMENTTIME = 1000\nMachineMaxVacateTime = 10");
    machine.start_job("RequestCpus = 2");
    machine.state_at(100);
    machine.start_job("MaxJobRetirementTime = 0");
    machine.state_at(150);
    let names =
        ["GracefulDrainingBadput", "GracefulDrainingCompletion", "QuickDrainingBadput", "QuickDrainingCompletion"];
    let estimates = names.map(|name| machine.figures(FIRST, [&format!("ExpectedMachine{name}")])[0]);
    assert_eq!(estimates, [2 * 1000 + 60, 2000, 2 * 160 + 60, 1160].map(Some));
}

#[test]
fn a_job_cannot_change_what_was_said_of_its_match_or_want_what_the_slot_lacks() {
    let mut machine = machine(STATIC);
    let claim_id = machine.request_for(FIRST, "RemoteNegotiatingGroup = \"a\";RemotePool = \"far\"").0;
    assert!(machine.run_job(&claim_id, "WantContainer = true").is_none());
    machine.run_job(&claim_id, "RemoteNegotiatingGroup = \"b\";RemoteGroup = \"b\";ScheddName = \"b\"").unwrap();
    let ad = machine.slot_ad(FIRST);
    let shown = ["RemoteNegotiatingGroup", "RemoteGroup", "RemotePool", "RemoteScheddName"].map(|name| ad.string(name));
    assert_eq!(shown, [Some("a".into()), None, None, None]);
}

#[test]
fn slots_follow_the_disks_room_and_a_running_job_keeps_its_share() {
    let mut machine = machine("");
    let claim_id = machine.start_job("RequestDisk = 10240");
    let disks = |machine: &mut Machine, free| {
        machine.fit_to_disk(free);
        [FIRST, SlotId::new(1).child(1)].map(|id| machine.slot_ad(id).int("Disk").unwrap())
    };
    assert_eq!(disks(&mut machine, 50_000), [39_760, 10_240]);
    assert_eq!(disks(&mut machine, 900_000), [89_760, 10_240]);
    assert_eq!(disks(&mut machine, 5000), [0, 10_240]);
    machine.end_activation(&claim_id, None);
    assert_eq!((machine.slot_claimed_by(&claim_id), machine.slot_ad(FIRST).int("Disk")), (None, Some(5000)));
}

#[test]
fn a_fault_of_the_disk_keeps_away_the_jobs_that_it_would_fail_until_it_passes() {
    let mut machine = machine("");
    let idle = machine.request_for(FIRST, "").0;
    machine.bar(BarredJobs::Everyone, "full".into());
    assert_eq!((machine.slot_claimed_by(&idle), machine.slot_ad(FIRST).int("Disk")), (None, Some(0)));
    assert!(machine.request_for(FIRST, "").1.is_err_and(|why| why.to_string().contains("full")));
    machine.lift_bar(&BarredJobs::Everyone);

    machine.bar(BarredJobs::Owner("a\"b".into()), "quota".into());
    machine.bar(BarredJobs::TransferredPrograms, "noexec".into());
    for (more, is_taken) in [
        ("Owner = \"a\\\"b\";TransferExecutable = false", false),
        ("Owner = \"c\";ShouldTransferFiles = \"YES\"", false),
        ("Owner = \"c\";TransferExecutable = false", true),
    ] {
        assert_eq!(machine.request_for(FIRST, more).1.is_ok(), is_taken, "{more}");
    }
}

#[test]
fn a_slot_with_no_claim_id_is_shut_until_it_has_one() {
    let mut machine = machine(STATIC);
    machine.slots.get_mut(&FIRST).unwrap().advertised_id = IssuedClaimId::void("void");
    assert_eq!(machine.slot_ad(FIRST).boolean("Requirements"), Some(false));
    machine.state_at(1);
    assert!(machine.request_for(FIRST, "").1.is_ok());
}

#[test]
fn the_desktop_policy_gives_way_to_the_owners_typing_and_load() {
    let mut machine = machine(&format!("{STATIC}use POLICY : Desktop"));
    machine.start_job("");
    assert_eq!(machine.state_at(100), SlotState::Busy);
    machine.last_input.keyboard = 1100;
    assert_eq!([101, 500].map(|time| machine.state_at(time)), [SlotState::Suspended, SlotState::Busy]);
    machine.describe_host(Ad::builder(), 1.0);
    assert_eq!(
        [501, 621, 622].map(|time| machine.state_at(time)),
        [SlotState::Busy, SlotState::Busy, SlotState::Suspended]
    );
}

#[test]
fn each_slot_shows_the_shared_attributes_of_the_others() {
    let mut machine =
        machine("NUM_SLOTS_TYPE_1 = 2\nSTARTD_SLOT_ATTRS = State\nSTART = SlotID == 1 || slot1_State != \"Claimed\"");
    machine.start_job("");
    assert!(machine.request_for(SlotId::new(2), "").1.is_err_and(|why| why.to_string().contains("Start")));
}
