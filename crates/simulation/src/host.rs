//! What a simulated process gets when it asks `eyrie_host` about its machine.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use eyrie_host::simulated::{Connecting, LocalValue, SimulatedHost, SimulatedListener, SimulatedUdpSocket};
use fastrand::Rng;
use parking_lot::Mutex;

use crate::lifeline::Lifeline;
use crate::machine::{DOMAIN, PoolMachine};
use crate::sockets::{VirtualListener, VirtualStream, VirtualUdpSocket};

/// Every simulation starts at midnight on 1 January 2020, which is before the real time of any file that it writes.
const START: Duration = Duration::from_secs(1_577_836_800);
const DISK_BYTES: u64 = 100 << 30;
const ENOSPC: i32 = 28;

pub(crate) struct VirtualHost {
    pub(crate) lifeline: Arc<Lifeline>,
    /// All the machines of the pool, for DNS.
    machines: Vec<Arc<PoolMachine>>,
    process_id: u32,
    hash_seed: u64,
    rng: Mutex<Rng>,
    locals: Mutex<BTreeMap<usize, LocalValue>>,
    /// The earliest time at which some delayed blocking work is to go on.
    wake_time: Mutex<Option<Duration>>,
}

/// The payload with which a crash unwinds the work that was about to write.
struct Crashed;

impl VirtualHost {
    pub(crate) fn new(lifeline: Arc<Lifeline>, machines: Vec<Arc<PoolMachine>>, mut rng: Rng) -> Self {
        Self {
            lifeline,
            machines,
            process_id: rng.u32(1000..30_000),
            hash_seed: rng.u64(..),
            rng: Mutex::new(rng),
            locals: Mutex::default(),
            wake_time: Mutex::default(),
        }
    }

    pub(crate) fn take_wake_time(&self) -> Option<Duration> {
        self.wake_time.lock().take()
    }

    /// Most blocking work is done at once. Some takes a while, so that other things happen in the middle of it.
    fn thread_delay(&self) -> Duration {
        let mut rng = self.rng.lock();
        Duration::from_millis(match rng.u8(..) {
            0 => rng.u64(..1500),
            1..32 => rng.u64(..20),
            _ => 0,
        })
    }
}

impl SimulatedHost for VirtualHost {
    fn system_time(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + START + self.lifeline.now()
    }

    fn process_id(&self) -> u32 {
        self.process_id
    }

    fn hash_seed(&self) -> u64 {
        self.hash_seed
    }

    fn fill_secret(&self, bytes: &mut [u8]) {
        self.rng.lock().fill(bytes);
    }

    fn local(&self, key: usize) -> Option<LocalValue> {
        self.locals.lock().get(&key).copied()
    }

    fn set_local(&self, key: usize, value: LocalValue) {
        self.locals.lock().insert(key, value);
    }

    fn wait_for_thread(&self) -> Pin<Box<dyn Future<Output = ()> + Send>> {
        let delay = self.thread_delay();
        let lifeline = self.lifeline.clone();
        if !delay.is_zero() {
            let due = lifeline.now() + delay;
            let mut wake_time = self.wake_time.lock();
            *wake_time = Some(wake_time.map_or(due, |earlier| earlier.min(due)));
        }
        Box::pin(async move {
            if !delay.is_zero() {
                tokio::time::sleep(delay).await;
            }
            if !lifeline.is_alive() {
                std::future::pending().await
            }
        })
    }

    fn before_write(&self, _: &Path) -> io::Result<()> {
        let lifeline = &self.lifeline;
        if !lifeline.is_alive() {
            return Err(io::Error::other("the process has crashed"));
        }
        if !lifeline.survives_step() {
            std::panic::resume_unwind(Box::new(Crashed));
        }
        let now = lifeline.now();
        lifeline.trace.detail(now, format_args!("{} writes to its disk", lifeline.machine.name));
        if lifeline.machine.is_disk_full(now) { Err(io::Error::from_raw_os_error(ENOSPC)) } else { Ok(()) }
    }

    fn disk_total_bytes(&self) -> u64 {
        DISK_BYTES
    }

    fn disk_free_bytes(&self) -> u64 {
        if self.lifeline.machine.is_disk_full(self.lifeline.now()) { 0 } else { DISK_BYTES }
    }

    fn ip(&self) -> IpAddr {
        self.lifeline.machine.ip
    }

    fn ip_of(&self, name: &str) -> Option<IpAddr> {
        let name = name.strip_suffix(DOMAIN)?.strip_suffix('.')?;
        self.machines.iter().find(|machine| machine.name == name).map(|machine| machine.ip)
    }

    fn name_of(&self, ip: IpAddr) -> Option<String> {
        self.machines.iter().find(|machine| machine.ip == ip).map(|machine| format!("{}.{DOMAIN}", machine.name))
    }

    fn listen(&self, port: u16) -> io::Result<Box<dyn SimulatedListener>> {
        Ok(Box::new(VirtualListener::bind(self.lifeline.clone(), port)?))
    }

    fn connect(&self, to: SocketAddr) -> Connecting {
        Box::pin(VirtualStream::connect(self.lifeline.clone(), to))
    }

    fn bind_udp(&self, port: u16) -> io::Result<Box<dyn SimulatedUdpSocket>> {
        Ok(Box::new(VirtualUdpSocket::bind(self.lifeline.clone(), port)?))
    }
}
