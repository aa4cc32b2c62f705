//! What the state file holds: a part for each collector's ads, and one for each daemon's sessions.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::sync::Arc;

use eyrie_classad::{ArchiveReader, ArchiveWriter};
use eyrie_collector::{CollectorContents, OwnAds, RestoreCounts, SavedAds, StartingCollector};
use eyrie_daemon::Daemon;
use eyrie_security::SavedSessions;

/// Each part begins with one of these numbers, and then with its daemon's name.
const ADS_PART: usize = 1;
const SESSIONS_PART: usize = 2;
const END_OF_PARTS: usize = 0;

/// The state while it is in use. A clone is cheap, and shares the ads.
#[derive(Clone, Default)]
pub(super) struct AdsAndSessions {
    /// By the name of the collector at the top of each tree.
    pub(super) ads: BTreeMap<String, CollectorContents>,
    /// By the name of the daemon.
    pub(super) sessions: BTreeMap<String, DaemonSessions>,
}

#[derive(Clone)]
pub(super) enum DaemonSessions {
    /// The daemon has them.
    Running(Arc<Daemon>),
    /// They wait for the daemon to start.
    Stopped(SavedSessions),
}

/// The state at one moment, ready to be written.
#[derive(Hash)]
pub(super) struct StateFileContents {
    ads: Vec<(String, SavedAds)>,
    pub(super) sessions: Vec<(String, SavedSessions)>,
}

impl AdsAndSessions {
    /// Keeps only the ads that have not expired, and that one of the `collectors` would take.
    pub(super) fn read(
        source: &mut dyn Read,
        collectors: &[StartingCollector],
        now: i64,
    ) -> io::Result<(Self, RestoreCounts)> {
        let mut archive = ArchiveReader::new(source);
        let mut restored = Self::default();
        let mut counts = RestoreCounts::default();
        while let part @ (ADS_PART | SESSIONS_PART) = archive.number_up_to(SESSIONS_PART)? {
            let name = archive.text()?.to_owned();
            if part == SESSIONS_PART {
                restored.sessions.insert(name, DaemonSessions::Stopped(SavedSessions::read(&mut archive)?));
                continue;
            }
            let ads = CollectorContents::restore(&mut archive, &name, collectors, now, &mut counts)?;
            if collectors.iter().any(|collector| collector.name == name && collector.parent.is_none()) {
                restored.ads.insert(name, ads);
            }
        }
        archive.finish()?;
        Ok((restored, counts))
    }

    pub(super) fn into_file_contents(self, own_ads: &OwnAds, now: i64) -> StateFileContents {
        let saved = |sessions| match sessions {
            DaemonSessions::Running(daemon) => daemon.security().save_sessions(),
            DaemonSessions::Stopped(saved) => saved,
        };
        StateFileContents {
            ads: self.ads.into_iter().map(|(name, ads)| (name, ads.save(own_ads, now))).collect(),
            sessions: self.sessions.into_iter().map(|(name, sessions)| (name, saved(sessions))).collect(),
        }
    }
}

impl StateFileContents {
    pub(super) fn write(&self, sink: &mut dyn Write) -> io::Result<()> {
        let mut archive = ArchiveWriter::new(sink);
        for (name, ads) in &self.ads {
            ads.write(archive.number(ADS_PART as u64).text(name));
        }
        for (name, sessions) in &self.sessions {
            sessions.write(archive.number(SESSIONS_PART as u64).text(name));
        }
        archive.number(END_OF_PARTS as u64);
        archive.finish()
    }
}
