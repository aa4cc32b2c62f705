//! The bytes that pass between a collector and its parent, and the memory that they take there.

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use eyrie_swarm::{GlideinLayout, UpdateFeed};
use serde::Serialize;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use super::figure::figure;
use super::observer::{PoolObserver, within};
use super::options;
use super::report::BenchReport;
use super::server::{BenchServer, ManagerProgram, find_stock};
use super::testbed::Testbed;

#[derive(clap::Args)]
pub(super) struct ForwardScenario {
    #[arg(long, default_value_t = 5000, value_parser = options::count())]
    slots: usize,
    /// HTCondor's condor_master [default: that on the PATH]
    #[arg(long, value_name = "PATH")]
    stock: Option<PathBuf>,
    /// For sending every slot once
    #[arg(long, value_name = "SECONDS", default_value_t = 300, value_parser = options::seconds())]
    time_limit: u64,
}

/// The costs of one slot. Traffic counts in both directions.
#[derive(Serialize)]
struct ForwardingTraffic {
    contestant: &'static str,
    first_bytes: f64,
    refresh_bytes: f64,
    parent_memory_bytes: f64,
}

pub(super) async fn run(args: &ForwardScenario, testbed: &Testbed<'_>) -> anyhow::Result<BenchReport> {
    let master = args.stock.clone().or_else(find_stock);
    let own = [
        ("Eyrie", ManagerProgram::Eyrie, ""),
        ("Eyrie, with whole ads", ManagerProgram::Eyrie, "EYRIE_FORWARD_CHANGES = false"),
    ];
    let stock = master.as_deref().map(|master| ("HTCondor", ManagerProgram::Stock { master, children: 0 }, ""));
    let mut report = BenchReport::new("forward");
    let mut all = Vec::new();
    testbed.progress.set_length(2 + u64::from(stock.is_some()));
    for (contestant, program, knobs) in own.into_iter().chain(stock) {
        testbed.show_step(contestant);
        let traffic = measure(args, testbed, contestant, &program, knobs).await?;
        let bytes = [traffic.first_bytes, traffic.refresh_bytes, traffic.parent_memory_bytes];
        report.rows.push([contestant.into()].into_iter().chain(bytes.map(Some).map(figure)).collect());
        all.push(traffic);
        testbed.progress.inc(1);
    }
    report.headings = &["Contestant", "Bytes for a new slot", "For a refresh", "Of the parent's memory"];
    let least = all[1..].iter().map(|whole| whole.refresh_bytes).fold(f64::MAX, f64::min);
    report.target_at_least("A refresh by whole ads, over one by changes", least / all[0].refresh_bytes, 30.0, "times");
    report.notes.push("The bytes are TCP's payload. Whole ads go as they do to an HTCondor parent.".into());
    report.figures = json!({ "slots": args.slots, "contestants": all });
    Ok(report)
}

async fn measure(
    args: &ForwardScenario,
    testbed: &Testbed<'_>,
    contestant: &'static str,
    program: &ManagerProgram<'_>,
    knobs: &str,
) -> anyhow::Result<ForwardingTraffic> {
    const COLLECTOR: &str = "DAEMON_LIST = MASTER, COLLECTOR\nCLASSAD_LIFETIME = 86400";
    let parent = BenchServer::start(testbed, program, COLLECTOR)?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let observer = PoolObserver::new(testbed, &parent).await?;
    let place = listener.local_addr()?;
    let bytes = Arc::<AtomicU64>::default();
    let mut relays = JoinSet::new();
    relays.spawn(relay(listener, parent.address.port(), bytes.clone()));
    let child = BenchServer::start(testbed, program, &format!("{COLLECTOR}\nCONDOR_VIEW_HOST = {place}\n{knobs}"))?;
    PoolObserver::new(testbed, &child).await?;

    let layout =
        GlideinLayout::new(args.slots, args.slots.div_ceil(GlideinLayout::SLOTS_PER_GLIDEIN), testbed.options.seed);
    let mut feed =
        UpdateFeed::new(testbed.catalog.clone(), layout, child.address.clone(), testbed.security("STARTD")?)?;
    let mut rounds = [0.0; 2];
    let empty = parent.memory();
    for round in &mut rounds {
        let arrival = async {
            let sequence = i64::from(feed.round().await?);
            observer.at_rest(&parent, |listing| listing.has_round(args.slots, sequence)).await
        };
        within(args.time_limit, "getting every slot to the parent", None, arrival).await?;
        *round = bytes.swap(0, Relaxed) as f64 / args.slots as f64;
    }
    let parent_memory_bytes = (parent.memory() - empty) * 1e6 / args.slots as f64;
    Ok(ForwardingTraffic { contestant, first_bytes: rounds[0], refresh_bytes: rounds[1], parent_memory_bytes })
}

/// Passes each connection on to the port, and counts its bytes.
async fn relay(listener: TcpListener, port: u16, bytes: Arc<AtomicU64>) -> std::io::Result<()> {
    let mut copies = JoinSet::new();
    loop {
        let near = listener.accept().await?.0;
        let far = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
        let (from_child, to_child) = near.into_split();
        let (from_parent, to_parent) = far.into_split();
        copies.spawn(copy(from_child, to_parent, bytes.clone()));
        copies.spawn(copy(from_parent, to_child, bytes.clone()));
    }
}

async fn copy(mut from: OwnedReadHalf, mut to: OwnedWriteHalf, bytes: Arc<AtomicU64>) -> std::io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    while let count @ 1.. = from.read(&mut buffer).await? {
        bytes.fetch_add(count as u64, Relaxed);
        to.write_all(&buffer[..count]).await?;
    }
    Ok(())
}
