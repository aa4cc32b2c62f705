use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use eyrie_config::{Config, Source};
use tokio::sync::{mpsc, watch};

use super::*;
use crate::order::Order;

const FIRST: SlotId = SlotId(1, 0);
const STATIC: &str = "NUM_SLOTS = 1\n";

fn machine(knobs: &str) -> Machine {
    let text = format!("NUM_CPUS = 8\nMEMORY = 1000\nDISK = 100000\n{knobs}");
    let (settings, serial) =
        (Settings::read(&Config::load(&Source::text(&text), "STARTD", None).unwrap()).unwrap(), AtomicU32::new(0));
    let issue = move |_| Ticket::plain(Id::new(&serial.fetch_add(1, Relaxed).to_string()));
    let mut machine = Machine::new("host".into(), settings.into(), 1000, Box::new(issue));
    machine.describe_host(Ad::builder(), 0.0);
    machine
}

fn job(more: &str) -> Ad {
    let text = format!("JobUniverse = 5;RequestCpus = 1;RequestMemory = 100;RequestDisk = 10;User = \"a@b\";{more}");
    Ad::from_lines(&Vec::from_iter(text.split_terminator(';')), &[]).unwrap().0
}

impl Machine {
    fn apply(&mut self, id: SlotId, more: &str) -> (Id, Result<Grant, String>) {
        let (ticket, schedd) = (self.slots[&id].offer.id.clone(), eyrie_wire::Address::new("127.0.0.1", 1));
        let granted = self
            .request(&ticket, Application { job: job(more), schedd, from: [127, 0, 0, 1].into(), alive_interval: 300 });
        (ticket, granted)
    }

    fn start_job(&mut self, more: &str) -> Id {
        let (ticket, began) = (self.apply(FIRST, more).0, self.now);
        let (orders, usage, returns) =
            (watch::Sender::new(Order::Run), watch::channel(Ad::default()).1, mpsc::channel(1).0);
        let running = || Running { orders, usage, returns, began, vacating_since: None, is_suspended_by_user: false };
        assert!(self.activate(&ticket, &job(more), running).is_ok());
        ticket
    }

    fn end_job(&mut self, ticket: &Id) {
        self.with_claim(ticket, |claim| claim.run = None);
    }

    /// The first slot's phase, so many seconds after the start.
    fn at(&mut self, seconds: i64) -> Phase {
        self.now = 1000 + seconds;
        self.review_all(false);
        self.review_drain();
        self.slots[&FIRST].phase
    }
}

#[test]
fn a_preempted_job_retires_is_asked_to_leave_and_is_killed() {
    let mut machine = machine(&format!(
        "{STATIC}PREEMPT = TotalJobRunTime == 10\nMAXJOBRETIREMENTTIME = 100\nMachineMaxVacateTime = 30"
    ));
    let ticket = machine.start_job("");
    use Phase::{Busy, Killing, Retiring, Vacating};
    assert_eq!(
        [9, 10, 69, 70, 99, 100].map(|time| machine.at(time)),
        [Busy, Retiring, Retiring, Vacating, Vacating, Killing]
    );
    machine.end_job(&ticket);
    assert_eq!((machine.at(101), machine.news.ended.len()), (Phase::Unclaimed, 1));
}

#[test]
fn a_suspended_job_continues_or_is_preempted() {
    let policy = "WANT_SUSPEND = true\nSUSPEND = TotalJobRunTime % 10 == 1\nCONTINUE = TotalJobRunTime == 5\nPREEMPT = TotalJobRunTime > 6";
    let mut machine = machine(&format!("{STATIC}{policy}"));
    machine.start_job("");
    use Phase::{Busy, Suspended, Vacating};
    assert_eq!(
        [0, 1, 4, 5, 8, 11, 12].map(|time| machine.at(time)),
        [Busy, Suspended, Suspended, Busy, Busy, Suspended, Vacating]
    );
}

#[test]
fn a_claim_of_a_higher_rank_waits_for_the_slot_and_may_withdraw() {
    let mut machine = machine(&format!("{STATIC}RANK = TARGET.Worth\nMAXJOBRETIREMENTTIME = 1000"));
    let first = machine.start_job("Worth = 5");
    assert!(machine.apply(FIRST, "Worth = 4").1.is_err());
    let (second, _turn) = machine.apply(FIRST, "Worth = 6");
    assert_eq!(machine.at(1), Phase::Retiring);
    machine.release(&second);
    assert_eq!(machine.at(2), Phase::Busy);

    let (third, Ok(Grant::Later(mut turn))) = machine.apply(FIRST, "Worth = 7") else {
        panic!("it was not made to wait")
    };
    assert!(turn.try_recv().is_err());
    machine.end_job(&first);
    assert_eq!((turn.try_recv(), machine.holding(&third), machine.at(3)), (Ok(()), Some(FIRST), Phase::Idle));
}

#[test]
fn a_claim_id_works_once_and_an_idle_claim_lapses() {
    let mut machine = machine("");
    let (ticket, _) = machine.apply(FIRST, "JobLeaseDuration = 60");
    let application = machine.claim(SlotId(1, 1)).unwrap().application.clone();
    assert!(machine.request(&ticket, application).is_err());
    assert_eq!([60, 61].map(|time| (machine.at(time), machine.slots.len()).1), [2, 1]);
}

#[test]
fn a_job_that_wants_what_eyrie_lacks_is_refused() {
    for wish in ["WantContainer = true", "JobUniverse = 10", "StreamOut = true"] {
        assert!(machine("").apply(FIRST, wish).1.is_err_and(|why| why.contains("EyrieSupportsJob")), "{wish}");
    }
}

#[test]
fn jobs_that_start_during_a_drain_go_when_the_others_have() {
    let mut machine = machine("MAXJOBRETIREMENTTIME = 10000");
    let old = machine.start_job("");
    let start = eyrie_classad::Expr::parse("TARGET.IsShort =?= true").ok();
    let drain = Drain {
        id: "7".into(),
        reason: "".into(),
        pace: Pace::Graceful,
        start,
        afterwards: Afterwards::Stay,
        began: 0,
        is_waiting: true,
    };
    machine.begin_drain(drain, None).unwrap();
    assert!(machine.apply(FIRST, "").1.is_err());
    let short = machine.start_job("IsShort = true");
    machine.at(1);
    assert_eq!([1, 2].map(|number| machine.slots[&SlotId(1, number)].phase), [Phase::Retiring, Phase::Busy]);
    machine.end_job(&old);
    assert_eq!((machine.at(2), machine.slots[&SlotId(1, 2)].phase), (Phase::Draining, Phase::Vacating));
    machine.end_job(&short);
    assert_eq!(machine.at(3), Phase::Drained);
    assert!(machine.cancel_drain("8").is_err() && machine.cancel_drain("7").is_ok());
    assert_eq!(machine.at(4), Phase::Unclaimed);
}

#[test]
fn carving_and_releasing_neither_make_nor_lose_anything() {
    let (mut machine, mut random, mut held) =
        (machine("MACHINE_RESOURCE_GPUs = a b c"), fastrand::Rng::with_seed(1), Vec::new());
    for _ in 0..500 {
        let wish = format!(
            "RequestCpus = {};RequestMemory = {};RequestGPUs = {}",
            random.i64(-1..4),
            random.i64(0..500),
            random.i64(-1..3)
        );
        match machine.apply(FIRST, &wish) {
            (ticket, Ok(_)) => held.push(ticket),
            _ if held.is_empty() => {}
            _ => machine.release(&held.swap_remove(random.usize(..held.len()))),
        }
        let mut sum = machine.slots[&FIRST].assets.clone();
        machine.slots.range(FIRST.children()).for_each(|(_, slot)| sum.give_back(slot.assets.clone()));
        sum.0[3].ids.iter_mut().for_each(|ids| ids.sort());
        assert_eq!((&sum, machine.slots.len()), (&machine.layout.total, held.len() + 1));
    }
}
