//! The slots of one glidein, and their ads as they go on an encrypted connection.

use std::fmt::{self, Write};
use std::net::{Ipv4Addr, SocketAddr};

use eyrie_wire::{Address, OutgoingMessage};

use super::GlideinCatalog;
use super::hash::{digest, mix};
use super::template::{AdTemplate, DrawnValue, RedrawnWith, SimulatedResource, SlotFact, TemplatePiece};

/// One static slot, or a partitionable slot followed by its dynamic ones.
pub(crate) struct SimulatedStartd<'a> {
    template: &'a AdTemplate,
    users: &'a [String],
    key: u64,
    pub(crate) ip: Ipv4Addr,
    pub(crate) machine: String,
    /// What follows the `@` in its slots' names.
    name: String,
    direct: Address,
    address: String,
    contact: String,
    born: u64,
    /// For each slot, how many jobs it has had.
    jobs: Vec<u32>,
    /// The number of the update that is being sent.
    pub(crate) sequence: u32,
    /// For one that runs jobs, a core to each: how many cores its partitionable slot has left.
    spare: Option<u64>,
}

#[derive(Clone, Copy, PartialEq)]
enum SimulatedSlotKind {
    Static,
    Partitionable,
    Dynamic,
}

/// An ad being written.
struct WireAdWriter {
    bytes: Vec<u8>,
    lines: usize,
}

impl<'a> SimulatedStartd<'a> {
    /// `port` goes into its address, and `epoch` is the Unix time at which the pool began.
    pub(crate) fn new(catalog: &'a GlideinCatalog, number: u64, slots: usize, port: u16, epoch: i64) -> Self {
        let key = mix(catalog.seed, number);
        let template = &catalog.templates[(key % catalog.templates.len() as u64) as usize];
        let ip = Ipv4Addr::from(0x7f01_0001 + (number % 0xfd_0000) as u32);
        let machine = format!("node{number:07}.compute.{}.invalid", template.site);
        let direct = Address::of(SocketAddr::new(ip.into(), port), &[]).with("alias", machine.as_str());
        let direct = direct.with("noUDP", "").with("sock", format!("startd_{}_{:04x}", key % 999_983, key >> 48));
        Self {
            name: format!("glidein_{}_{}@{machine}", mix(key, 1) % 4_000_000, mix(key, 2) % 1_000_000_000),
            address: direct.to_string(),
            contact: String::new(),
            born: epoch.unsigned_abs().saturating_sub(mix(key, 3) % 86_400),
            jobs: vec![0; slots],
            sequence: 0,
            spare: None,
            direct,
            template,
            users: &catalog.users,
            key,
            ip,
            machine,
        }
    }

    /// Makes it a worker with `spare` free cores and one in each dynamic slot, behind a shared port on 127.0.0.1.
    pub(crate) fn for_jobs(mut self, spare: usize) -> Self {
        let shared = Address::of(SocketAddr::new(Ipv4Addr::LOCALHOST.into(), self.direct.port()), &[]);
        let shared = shared.with("alias", self.machine.as_str()).with("noUDP", "");
        self.direct = shared.with("sock", self.direct.sock().unwrap_or_default());
        Self { address: self.direct.to_string(), spare: Some(spare as u64), ..self }
    }

    pub(crate) fn address(&self) -> &str {
        &self.address
    }

    pub(crate) fn slots(&self) -> usize {
        self.jobs.len()
    }

    /// From now on its address leads through a broker.
    pub(crate) fn set_ccb_contact(&mut self, contact: &str) {
        self.address = self.direct.clone().with("CCBID", contact).with("PrivNet", self.machine.as_str()).to_string();
        self.contact = contact.into();
    }

    /// Ends the slot's job, and mostly starts another.
    pub(crate) fn change_state(&mut self, slot: usize) {
        self.jobs[slot] = self.jobs[slot].wrapping_add(1);
    }

    /// Writes the slot's public ad, with some more lines.
    pub(crate) fn write_ad(&self, slot: usize, now: i64, more: &[String], message: &mut OutgoingMessage) {
        let mut ad = WireAdWriter::new(36 << 10);
        let now = now.unsigned_abs();
        let job = self.job(slot);
        let sequence = u64::from(self.sequence);
        let is_claimed = self.is_claimed(slot);
        for (place, piece) in (0..).zip(&self.template.pieces) {
            match piece {
                TemplatePiece::Run { bytes, lines } => {
                    ad.bytes.extend_from_slice(bytes);
                    ad.lines += lines;
                }
                TemplatePiece::Drawn { owner: RedrawnWith::Job | RedrawnWith::JobUpdate, form, .. }
                    if !is_claimed && matches!(form, DrawnValue::Text(..)) => {}
                TemplatePiece::Drawn { start, owner, form } => {
                    let (key, time) = match owner {
                        RedrawnWith::Host => (self.key, self.born),
                        RedrawnWith::HostUpdate => (mix(self.key, sequence), now),
                        RedrawnWith::Job => (job, self.born + u64::from(self.jobs[slot])),
                        RedrawnWith::JobUpdate => (mix(job, sequence), now),
                    };
                    ad.line(start, |ad| ad.draw(form, mix(key, place), time));
                }
                TemplatePiece::Known { start, fact } if self.has(*fact, slot) => {
                    ad.line(start, |ad| self.write_fact(*fact, slot, now, ad))
                }
                TemplatePiece::Known { .. } => {}
            }
        }
        if !self.users.is_empty() {
            ad.line("EyrieSimulated = ", |ad| ad.text("true"));
        }
        for line in more {
            ad.line(line, |_| {});
        }
        ad.finish(message);
    }

    /// Writes the slot's public ad, then its private one.
    pub(crate) fn write_update(&self, slot: usize, now: i64, message: &mut OutgoingMessage) {
        self.write_ad(slot, now, &[], message);
        let mut ad = self.heading("\"Machine\"", slot);
        ad.line("ClaimId = ", |ad| self.claim(slot, ad));
        if self.kind(slot) == SimulatedSlotKind::Partitionable {
            ad.line("NumDynamicSlots = ", |ad| self.write_fact(SlotFact::Children, slot, 0, ad));
            ad.line("ChildClaimIds = ", |ad| self.each_child(ad, |child, ad| self.claim(child, ad)));
        }
        ad.finish(message);
    }

    pub(crate) fn write_invalidation(&self, slot: usize, message: &mut OutgoingMessage) {
        let mut ad = self.heading("\"Query\"", slot);
        ad.line("TargetType = ", |ad| ad.text("\"Machine\""));
        ad.line("Requirements = TARGET.Name == ", |ad| self.write_fact(SlotFact::Name, slot, 0, ad));
        ad.finish(message);
    }

    fn heading(&self, kind: &'static str, slot: usize) -> WireAdWriter {
        let mut ad = WireAdWriter::new(2048);
        for (start, fact) in
            [("MyType = ", SlotFact::Fixed(kind)), ("Name = ", SlotFact::Name), ("MyAddress = ", SlotFact::Address)]
        {
            ad.line(start, |ad| self.write_fact(fact, slot, 0, ad));
        }
        ad
    }

    fn kind(&self, slot: usize) -> SimulatedSlotKind {
        match (self.slots(), slot) {
            (1, _) if self.spare.is_none() => SimulatedSlotKind::Static,
            (_, 0) => SimulatedSlotKind::Partitionable,
            _ => SimulatedSlotKind::Dynamic,
        }
    }

    fn job(&self, slot: usize) -> u64 {
        mix(mix(!self.key, slot as u64), self.jobs[slot].into())
    }

    fn is_claimed(&self, slot: usize) -> bool {
        match self.kind(slot) {
            SimulatedSlotKind::Static => !self.job(slot).is_multiple_of(5),
            kind => kind == SimulatedSlotKind::Dynamic,
        }
    }

    fn has(&self, fact: SlotFact, slot: usize) -> bool {
        match fact {
            SlotFact::PublicClaim | SlotFact::User => self.is_claimed(slot),
            SlotFact::IsPartitionable | SlotFact::Children | SlotFact::OfChildren(_) => {
                self.kind(slot) == SimulatedSlotKind::Partitionable
            }
            SlotFact::IsDynamic | SlotFact::DynamicId => self.kind(slot) == SimulatedSlotKind::Dynamic,
            _ => true,
        }
    }

    fn write_fact(&self, fact: SlotFact, slot: usize, now: u64, ad: &mut WireAdWriter) {
        let job = self.job(slot);
        let is_claimed = self.is_claimed(slot);
        match fact {
            SlotFact::Fixed(text) => ad.text(text),
            SlotFact::Name => ad.format(format_args!("\"{}\"", self.slot_name(slot))),
            SlotFact::Machine => ad.format(format_args!("\"{}\"", self.machine)),
            SlotFact::Address => ad.format(format_args!("\"{}\"", self.address)),
            SlotFact::Routes => self.routes(ad),
            SlotFact::PublicClaim => ad.format(format_args!("\"{}#{}#{}#...\"", self.address, self.born, job % 99_991)),
            SlotFact::State => ad.text(if is_claimed { "\"Claimed\"" } else { "\"Unclaimed\"" }),
            SlotFact::Activity => ad.text(if is_claimed && !job.is_multiple_of(23) { "\"Busy\"" } else { "\"Idle\"" }),
            SlotFact::SlotType => ad.text(["\"Static\"", "\"Partitionable\"", "\"Dynamic\""][self.kind(slot) as usize]),
            SlotFact::IsPartitionable | SlotFact::IsDynamic => ad.text("true"),
            SlotFact::DynamicId => ad.number(slot as u64),
            SlotFact::Children => ad.number(self.slots() as u64 - 1),
            SlotFact::Amount(resource) => ad.number(self.amount(resource, slot)),
            SlotFact::OfChildren(fact) => self.each_child(ad, |child, ad| self.write_fact(*fact, child, now, ad)),
            SlotFact::User => match self.users.get((job >> 8) as usize % self.users.len().max(1)) {
                Some(user) => ad.format(format_args!("\"{user}\"")),
                None => ad.format(format_args!("\"scientist{}@access.invalid\"", (job >> 8) % 211)),
            },
            SlotFact::Now => ad.number(now),
            SlotFact::Sequence => ad.number(self.sequence.into()),
            SlotFact::Born(later) => ad.number(self.born + later),
        }
    }

    fn amount(&self, resource: SimulatedResource, slot: usize) -> u64 {
        let is_leftover = self.kind(slot) == SimulatedSlotKind::Partitionable;
        if let Some(spare) = self.spare {
            return [1, 2048, 4 << 20][resource as usize] * if is_leftover { spare } else { 1 };
        }
        let job = self.job(slot);
        let cpus = if is_leftover { [0, 1, 1, 2, 4, 8, 16] } else { [1, 1, 1, 1, 1, 2, 4] }[(job >> 16) as usize % 7];
        match resource {
            SimulatedResource::Cpus => cpus,
            SimulatedResource::Memory if is_leftover => cpus * (1000 + (job >> 24) % 3000) + (job >> 40) % 2000,
            SimulatedResource::Memory => cpus * 128 * (8 + (job >> 24) % 24),
            SimulatedResource::Disk => 1_000_000 + (job >> 32) % 200_000_000,
        }
    }

    pub(crate) fn slot_name(&self, slot: usize) -> String {
        if slot == 0 { format!("slot1@{}", self.name) } else { format!("slot1_{slot}@{}", self.name) }
    }

    /// Writes the slot's claim id. It ends in a digest of the slot's name, by which a schedd can tell whose it is.
    fn claim(&self, slot: usize, ad: &mut WireAdWriter) {
        const SESSION: &str = r#"[Encryption=\"YES\";Integrity=\"YES\";CryptoMethods=\"AES\";]"#;
        let job = self.job(slot);
        let mark = digest(&self.slot_name(slot));
        let address = &self.address;
        let born = self.born;
        let count = job % 99_991;
        let fresh = mix(job, 1);
        ad.format(format_args!("\"{address}#{born}#{count}#{SESSION}{fresh:016x}{:016x}{mark:016x}\"", mix(job, 2)));
    }

    /// Writes an `AddressV1` as long as that of a glidein with two brokers, each with several addresses.
    fn routes(&self, ad: &mut WireAdWriter) {
        let ip = self.ip;
        let port = self.direct.port();
        let sock = self.direct.sock().unwrap_or_default();
        let id = self.contact.rsplit('#').next().unwrap_or_default();
        let route = format!(
            r#"[ p=\"IPv4\"; a=\"{ip}\"; port={port}; n=\"Internet\"; alias=\"{}\"; spid=\"{sock}\"; ccbid=\"{id}\"; noUDP=true; ]"#,
            self.machine
        );
        ad.format(format_args!("\"{{{}}}\"", [route.as_str(); 8].join(", ")));
    }

    fn each_child(&self, ad: &mut WireAdWriter, write: impl Fn(usize, &mut WireAdWriter)) {
        ad.text("{ ");
        for child in 1..self.slots() {
            ad.text(if child == 1 { "" } else { "," });
            write(child, ad);
        }
        ad.text(" }");
    }
}

pub(crate) fn is_claim_of(claim: &str, slot_name: &str) -> bool {
    claim.ends_with(&format!("{:016x}", digest(slot_name)))
}

impl WireAdWriter {
    fn new(capacity: usize) -> Self {
        Self { bytes: Vec::with_capacity(capacity), lines: 0 }
    }

    fn line(&mut self, start: &str, value: impl FnOnce(&mut Self)) {
        let at = self.bytes.len();
        self.bytes.extend_from_slice(&[0; 8]);
        self.text(start);
        value(self);
        self.bytes.push(0);
        let length = (self.bytes.len() - at - 8) as u64;
        self.bytes[at..at + 8].copy_from_slice(&length.to_be_bytes());
        self.lines += 1;
    }

    fn draw(&mut self, form: &DrawnValue, random: u64, time: u64) {
        match form {
            DrawnValue::Int(about) => self.number(about / 2 + random % about),
            DrawnValue::Real(about) => {
                self.number(about / 2 + random % (about + 1));
                self.text(".");
                self.number((random >> 20) % 1_000_000_000_000);
            }
            DrawnValue::Time => self.number(time.saturating_sub(random % 3600)),
            DrawnValue::Text(before, after) => self.format(format_args!("{before}{:06x}{after}", random >> 40)),
        }
    }

    fn text(&mut self, text: &str) {
        self.bytes.extend_from_slice(text.as_bytes());
    }

    fn number(&mut self, number: u64) {
        self.format(format_args!("{number}"));
    }

    fn format(&mut self, text: fmt::Arguments) {
        // Writing to memory cannot fail.
        let _ = self.write_fmt(text);
    }

    fn finish(self, message: &mut OutgoingMessage) {
        message.int(self.lines as i64).bytes(&self.bytes).string("").string("");
    }
}

impl Write for WireAdWriter {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.text(text);
        Ok(())
    }
}
