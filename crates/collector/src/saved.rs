//! Saving the ads of a tree of collectors into the master's state file, and restoring them after a restart.

#[cfg(test)]
mod tests;

use std::hash::{Hash, Hasher};
use std::io;
use std::sync::Arc;

use eyrie_classad::{Ad, ArchiveReader, ArchiveWriter, Name};
use eyrie_security::Peer;
use eyrie_store::{AdKind, AdRecord, AdSnapshot, AdStore, CollectorOrigin, PrivateAd};

use crate::completeness::ViewCompleteness;
use crate::forward::trail::ForwardMark;
use crate::{CollectorContents, CollectorSettings, admission, stamp};

/// In the file a kind is its position here, counted from 2. 1 is a generic kind, and 0 ends the list.
const KINDS: [AdKind; 13] = [
    AdKind::Slot,
    AdKind::StartDaemon,
    AdKind::Schedd,
    AdKind::Submitter,
    AdKind::Master,
    AdKind::Collector,
    AdKind::Negotiator,
    AdKind::Accounting,
    AdKind::Grid,
    AdKind::License,
    AdKind::Storage,
    AdKind::Had,
    AdKind::CheckpointServer,
];
const MAX_VIEWS: usize = 100_000;

/// A collector's ads as they were at one moment, ready to be written.
pub struct SavedAds {
    /// Every living daemon that first reported before this time is among the ads.
    before: i64,
    views: Vec<(CollectorOrigin, Box<str>)>,
    ads: Vec<(AdKind, AdSnapshot)>,
    own: OwnAds,
}

/// The ads of the daemons that end with this process. Restored, they would describe what is gone.
#[derive(Clone, Default, PartialEq)]
pub struct OwnAds {
    /// The kinds that the process itself advertises.
    pub kinds: Vec<AdKind>,
    /// This host's name, if the process is the master of any startd on it.
    pub machine: Option<String>,
}

/// A collector that is about to start, by its entry in `DAEMON_LIST`.
pub struct StartingCollector<'a> {
    pub name: &'a str,
    /// The collector that it is a view of.
    pub parent: Option<&'a str>,
    pub settings: &'a CollectorSettings,
}

/// What became of the ads in the file.
#[derive(Debug, Default, PartialEq)]
pub struct RestoreCounts {
    pub ads: usize,
    pub expired: usize,
    pub refused: usize,
}

impl CollectorContents {
    /// Takes a snapshot of all ads. Writing it leaves out those that `own` describes.
    pub fn save(&self, own: &OwnAds, now: i64) -> SavedAds {
        // Read first, so that it vouches for no ad that comes after the snapshots.
        let before = self.completeness.before(now);
        let ads = self.store.kinds().into_iter().map(|kind| (kind.clone(), self.store.snapshot(&kind))).collect();
        SavedAds { before, ads, views: self.store.views(), own: own.clone() }
    }

    /// Reads the ads of the tree under `top`, before it starts. They are dropped if `top` is not among `collectors`.
    pub fn restore(
        input: &mut ArchiveReader,
        top: &str,
        collectors: &[StartingCollector],
        now: i64,
        counts: &mut RestoreCounts,
    ) -> io::Result<Self> {
        let store = AdStore::default();
        let earlier = counts.ads;
        let before = input.int()?;
        let under_top = |name: &str| {
            Some(lineage(collectors, name)).filter(|chain| chain.last().is_some_and(|last| last.name == top))
        };
        let top = under_top(top).unwrap_or_default();
        let mut views = vec![(CollectorOrigin::default(), top.clone())];
        for _ in 0..input.number_up_to(MAX_VIEWS)? {
            // The ads of a view that has left the config stay with the top, as they do through a reconfig.
            let chain = under_top(input.text()?).unwrap_or_else(|| top.clone());
            views.push((
                chain.iter().rev().skip(1).fold(CollectorOrigin::default(), |up, view| store.view(view.name, up)),
                chain,
            ));
        }
        while let Some(kind) = read_kind(input)? {
            let journal =
                top.first().map(|top| top.settings).filter(|top| kind == AdKind::Slot && top.journal.is_some());
            while let Some(view) = input.number_up_to(views.len())?.checked_sub(1) {
                let (origin, chain) = &views[view];
                let record = read_record(input, *origin)?;
                // The journal knows better which slots are away, and an expired one may yet become absent.
                if journal.is_some() && crate::offline::is_away(&record) {
                    continue;
                }
                if record.expires < now && journal.is_none_or(|top| top.absent.is_none()) {
                    counts.expired += 1;
                } else if is_admitted(chain, &kind, &record, now) && store.put(&kind, record).is_ok() {
                    counts.ads += 1;
                } else {
                    counts.refused += 1;
                }
            }
        }
        Ok(Self {
            store: store.into(),
            completeness: ViewCompleteness::restored(before, counts.ads - earlier).into(),
            mark: ForwardMark::default(),
        })
    }
}

impl SavedAds {
    /// Writes the ads as [`CollectorContents::restore`] reads them.
    pub fn write<'a>(&'a self, out: &mut ArchiveWriter<'a>) {
        out.int(self.before).number(self.views.len() as u64);
        for (_, name) in &self.views {
            out.text(name);
        }
        for (kind, ads) in &self.ads {
            match kind {
                AdKind::Generic(name) => out.number(1).text(name.as_str()),
                _ => out.number(KINDS.iter().take_while(|known| *known != kind).count() as u64 + 2),
            };
            for record in self.kept(kind, ads) {
                let view = self.views.iter().position(|view| view.0 == record.origin);
                write_record(out.number(view.map_or(1, |at| at as u64 + 2)), record);
            }
            out.number(0);
        }
        out.number(0);
    }

    /// The ads of one kind that are saved, which are all but this process's own.
    fn kept<'a>(&self, kind: &AdKind, ads: &'a AdSnapshot) -> impl Iterator<Item = &'a Arc<AdRecord>> + use<'a> {
        let machine = if matches!(kind, AdKind::Slot | AdKind::StartDaemon) { self.own.machine.clone() } else { None };
        let may_be_own = self.own.kinds.contains(kind) || machine.is_some();
        let has_no_version = *kind == AdKind::Accounting;
        let is_own = move |ad: &Ad| {
            ad.string("AuthenticationMethod").as_deref() == Some("FAMILY")
                && match &machine {
                    // A sub-collector of the family forwards other hosts' slots.
                    Some(machine) => ad.string("Machine").as_deref() == Some(machine),
                    None => has_no_version || ad.attribute("EyrieVersion").is_some(),
                }
        };
        ads.iter().filter(move |record| !(may_be_own && is_own(&record.ad)))
    }
}

/// The hash changes when an ad comes, goes or is replaced, so the master can tell whether to save again. Comparing with
/// an older snapshot would keep its ads in memory.
impl Hash for SavedAds {
    fn hash<H: Hasher>(&self, state: &mut H) {
        for record in self.ads.iter().flat_map(|(kind, ads)| self.kept(kind, ads)) {
            (Arc::as_ptr(record), record.expires).hash(state);
        }
    }
}

/// The collector of this name, its parent, and so on.
fn lineage<'a>(collectors: &'a [StartingCollector<'a>], name: &str) -> Vec<&'a StartingCollector<'a>> {
    let find = |name: &str| collectors.iter().find(|collector| collector.name.eq_ignore_ascii_case(name));
    std::iter::successors(find(name), |collector| find(collector.parent?)).take(collectors.len()).collect()
}

/// Whether the ad would be admitted as an update by the first of the collectors, and by those above it.
fn is_admitted(chain: &[&StartingCollector], kind: &AdKind, AdRecord { key, ad, .. }: &AdRecord, now: i64) -> bool {
    let Some((first, above)) = chain.split_first() else { return false };
    let admits =
        |collector: &StartingCollector, ad: &Ad| admission::admit(collector.settings, kind, key, ad, now).is_ok();
    let relayed = || {
        let mut relayed = ad.edit();
        stamp::sender(&mut relayed, &Peer::family(([127, 0, 0, 1], 0).into()));
        relayed.build()
    };
    let mut stricter =
        above.iter().filter(|up| up.settings.admit.is_some() && up.settings.admit != first.settings.admit);
    admits(first, ad) && stricter.all(|up| admits(up, &relayed()))
}

fn read_kind(input: &mut ArchiveReader) -> io::Result<Option<AdKind>> {
    Ok(match input.number_up_to(KINDS.len() + 1)? {
        0 => None,
        1 => Some(AdKind::Generic(Name::new(input.text()?))),
        number => Some(KINDS[number - 2].clone()),
    })
}

fn write_record<'a>(out: &mut ArchiveWriter<'a>, record: &'a AdRecord) {
    out.text(&record.key).int(record.expires).ad(&record.ad).secrets(&record.secrets).flag(record.private.is_some());
    if let Some(PrivateAd { rest, secrets }) = &record.private {
        out.secrets(secrets).flag(rest.is_some());
        if let Some(rest) = rest {
            out.ad(rest);
        }
    }
}

fn read_record(input: &mut ArchiveReader, origin: CollectorOrigin) -> io::Result<AdRecord> {
    let key = input.text()?.into();
    let expires = input.int()?;
    let ad = input.ad()?;
    let secrets = input.secrets()?;
    let private = match input.flag()? {
        true => Some(PrivateAd { secrets: input.secrets()?, rest: input.flag()?.then(|| input.ad()).transpose()? }),
        false => None,
    };
    Ok(AdRecord { key, ad, secrets, private, expires, origin })
}
