//! Runs scenarios, each on a thread and in a folder of its own, and reports how they went.

use std::cell::RefCell;
use std::fmt;
use std::path::Path;
use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tempfile::TempDir;
use tracing::Level;
use tracing::subscriber::DefaultGuard;
use tracing_subscriber::fmt::TestWriter;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::writer::MakeWriterExt;

use crate::machine::PoolMachine;
use crate::pool::SimulatedPool;
use crate::process::running_process;
use crate::record::PoolRecord;
use crate::rules::{self, PoolRule, Violation};
use crate::scenario::{MachineRole, Scenario};
use crate::trace::Trace;
use crate::users::USER_LOG;

/// A debug build's futures are large.
const STACK_BYTES: usize = 16 << 20;

thread_local! {
    /// The first panic on this thread. Tokio and the daemons catch panics, so the pool would not learn of it otherwise.
    static FIRST_PANIC: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// How a scenario went.
pub(crate) struct SimulationReport {
    pub(crate) verdict: Result<(), Violation>,
    pub(crate) trace: Vec<String>,
    pub(crate) record: PoolRecord,
    /// The virtual time that it took.
    pub(crate) duration: Duration,
    /// How many steps each server's last process took.
    pub(crate) steps: Vec<(MachineRole, u64)>,
}

/// Runs the scenarios on all cores. The reports are in the same order.
pub(crate) fn run_all<T: Send>(scenarios: &[Scenario], digest: impl Fn(SimulationReport) -> T + Sync) -> Vec<T> {
    let next = AtomicUsize::new(0);
    let results = Mutex::new(Vec::new());
    std::thread::scope(|scope| {
        for _ in 0..eyrie_host::process::cores() {
            scope.spawn(|| {
                loop {
                    let index = next.fetch_add(1, Relaxed);
                    let Some(scenario) = scenarios.get(index) else { return };
                    let result = digest(run(scenario, None));
                    results.lock().push((index, result));
                }
            });
        }
    });
    let mut results = results.into_inner();
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

/// With a `log_level`, it prints the trace, the daemons' logs and the user log.
pub(crate) fn run(scenario: &Scenario, log_level: Option<Level>) -> SimulationReport {
    note_panics();
    // The matchmaker works on the rayon pool that it is called in. In a pool of one thread, it does so in order.
    let thread = rayon::ThreadPoolBuilder::new().num_threads(1).stack_size(STACK_BYTES).build();
    thread.expect("a thread can be started").install(|| match log_level {
        None => play(scenario, Trace::default(), |_| {}),
        Some(level) => {
            let _logs = print_logs(level);
            play(scenario, Trace::printed(), |user_log| println!("The user log:\n{user_log}"))
        }
    })
}

fn play(scenario: &Scenario, trace: Trace, show_user_log: impl FnOnce(&str)) -> SimulationReport {
    let root = new_folder();
    let mut pool = SimulatedPool::new(scenario.clone(), root.path(), trace.clone());
    pool.run(|| FIRST_PANIC.with_borrow(Option::is_some));
    let duration = pool.now();
    let steps = scenario.servers().into_iter().map(|role| (role, pool.steps_of(role))).collect();
    let record = pool.finish();

    let home = PoolMachine::new(MachineRole::Login, root.path()).folder;
    let user_log = std::fs::read_to_string(home.join(USER_LOG)).unwrap_or_default();
    let user_log = user_log.replace(&*root.path().to_string_lossy(), "");
    show_user_log(&user_log);
    let verdict = match FIRST_PANIC.take() {
        Some(panic) => PoolRule::DaemonsSurvive.broken(panic),
        None => rules::check(scenario, &record, &home),
    };
    let mut trace = trace.lines();
    trace.extend(user_log.lines().map(String::from));
    SimulationReport { verdict, trace, record, duration, steps }
}

/// The daemons sync their files all the time, which costs nothing in memory.
fn new_folder() -> TempDir {
    let mut builder = tempfile::Builder::new();
    builder.prefix("eyrie-simulation-");
    builder.tempdir_in(Path::new("/dev/shm")).or_else(|_| builder.tempdir()).expect("there is a temporary folder")
}

fn note_panics() {
    static HOOKED: Once = Once::new();
    HOOKED.call_once(|| {
        let print = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            FIRST_PANIC.with_borrow_mut(|first| _ = first.get_or_insert_with(|| panic.to_string()));
            print(panic);
        }));
    });
}

/// Prints the daemons' logs until the result is dropped. What a process logs after its crash is left out.
fn print_logs(level: Level) -> DefaultGuard {
    let stamp: fn(&mut Writer) -> fmt::Result = |line| match running_process() {
        Some(process) => write!(line, "{:9.3} {:10}", process.now().as_secs_f64(), process.machine.name),
        None => Ok(()),
    };
    let writer = TestWriter::new().with_filter(|_| running_process().is_some_and(|process| process.is_alive()));
    let log = tracing_subscriber::fmt().with_max_level(level).with_timer(stamp).with_target(false);
    tracing::subscriber::set_default(log.with_writer(writer).finish())
}
