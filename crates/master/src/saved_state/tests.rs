//! The state file's format, what is refused, and when the file is written.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use eyrie_classad::{Ad, Secrets};
use eyrie_config::ConfigSource;
use eyrie_security::Security;
use eyrie_store::{AdRecord, CollectorOrigin};

use super::*;

/// These bytes follow docs/restart.md, and not the code. Every later Eyrie must read it, or say which version it is.
const VERSION_1: &[u8] = b"Eyrie state\n\x01\0\0\0\
    \x01\x09COLLECTOR\x64\x01\x03SUB\
    \x02\
    \x01\x01a\xe8\x07\
        \0\0\x03\x04Name\x04Cpus\x05Start\x0d\x05\x22\"a\"4Cpus > 1\0\0\0\
        \0\x01\x01\x07ClaimId\x06\"hush\"\0\
    \x02\x01b\xe9\x07\
        \x01\x02\0\0\0\x01\x04Rank\x03\x0d\0\"b\"\
        \0\0\
    \0\0\
    \x02\x09COLLECTOR\
    \x01\x03sid\x05a@b.c\x08IDTOKENS\
        \x01\x04POOL\x05HS256\0\0\x01\x03iss\x15\"b.c\"\0\x02\x01\x04READ\
        \x18\0\x05\x01\x03AES\x03key\x01\x01\xe8\x07\x3c\x64\x04READ\x5a\x07\
    \0\
    \0\
    \x0b\xe7\xdd\x00";

fn config() -> Config {
    Config::load(&ConfigSource::text("TRUST_DOMAIN = b.c\nSEC_PASSWORD_DIRECTORY = /nonexistent"), "COLLECTOR", None)
        .unwrap()
}

fn write_file(path: &Path, bytes: &[u8], mode: u32) {
    fs::write(path, bytes).and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode))).unwrap();
}

fn refusal(path: &Path) -> String {
    file::open(path, Uid::effective()).err().expect("the file was taken").to_string()
}

fn state(path: PathBuf) -> SavedState {
    let settings = SavedStateSettings { path, interval: SaveInterval::Adaptive, own_ads: OwnAds::default() };
    SavedState::new(settings, AdsAndSessions::default())
}

fn advertise(state: &SavedState, expires: i64) {
    let key = "a".into();
    let ad = Ad::default();
    let secrets = Secrets::default();
    let origin = CollectorOrigin::default();
    state
        .ads_of("COLLECTOR")
        .store
        .put(&AdKind::Slot, AdRecord { key, ad, secrets, private: None, expires, origin })
        .unwrap();
}

#[test]
fn version_1_is_read_and_written_as_documented() {
    let file = tempfile::NamedTempFile::new().unwrap();
    write_file(file.path(), VERSION_1, 0o600);
    let settings = &eyrie_collector::CollectorSettings::read(&config(), Vec::new()).unwrap();
    let collectors = [("COLLECTOR", None), ("SUB", Some("COLLECTOR"))].map(|(name, parent)| StartingCollector {
        name,
        parent,
        settings,
    });
    let restored =
        AdsAndSessions::read(&mut file::open(file.path(), Uid::effective()).unwrap(), &collectors, 110).unwrap().0;

    let store = &restored.ads["COLLECTOR"].store;
    let a = store.get(&AdKind::Slot, "a").unwrap();
    let b = store.get(&AdKind::Slot, "b").unwrap();
    assert_eq!((a.ad.to_string().as_str(), a.expires), ("Name = \"a\"\nCpus = 4\nStart = Cpus > 1\n", 1000));
    assert_eq!(a.private.as_ref().unwrap().secrets.expose("ClaimId").as_deref(), Some("hush"));
    assert_eq!(b.ad.to_string(), "Name = \"b\"\nStart = Cpus > 1\nRank = Cpus > 1\n");
    assert_eq!([a.origin, b.origin], [CollectorOrigin::default(), store.view("SUB", CollectorOrigin::default())]);

    let contents = restored.into_file_contents(&OwnAds::default(), 110);
    let security = Security::new(eyrie_security::SecuritySettings::read(&config()).unwrap(), || 110);
    let refused = security.restore_sessions(contents.sessions[0].1.clone()).1;
    assert!(refused.into_keys().eq(["made with another signing key, pool password, map file or set of CAs"]));
    file::replace(file.path(), |sink| contents.write(sink)).unwrap();
    assert_eq!(fs::read(file.path()).unwrap().escape_ascii().to_string(), VERSION_1.escape_ascii().to_string());
}

#[test]
fn a_file_that_is_cut_short_or_has_any_byte_changed_is_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for at in 0..VERSION_1.len() {
        write_file(file.path(), &VERSION_1[..at], 0o600);
        assert!(refusal(file.path()).contains("cut short"));
        let mut changed = VERSION_1.to_vec();
        changed[at] ^= 3;
        write_file(file.path(), &changed, 0o600);
        let why = match at {
            0..12 => "not a state file",
            12 => "its format is version 2, and this Eyrie reads 1",
            13..16 => "version",
            _ => "checksum",
        };
        assert!(refusal(file.path()).contains(why), "{at}");
    }
}

#[test]
fn a_file_that_someone_else_could_have_written_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state");
    let link = folder.path().join("link");
    let pipe = folder.path().join("pipe");
    for mode in [0o620, 0o602] {
        write_file(&path, VERSION_1, mode);
        assert!(refusal(&path).contains("others may have written it"));
    }
    write_file(&path, VERSION_1, 0o600);
    let stranger = Uid::from_raw(Uid::effective().as_raw() + 1);
    assert!(file::open(&path, stranger).err().unwrap().to_string().contains("belongs to user"));
    std::os::unix::fs::symlink(&path, &link).unwrap();
    assert!(refusal(&link).contains("symbolic link"));
    nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::S_IRWXU).unwrap();
    assert!(refusal(&pipe).contains("not a regular file"));
}

#[test]
fn a_write_that_fails_leaves_the_older_file_and_no_other() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state");
    write_file(&path, VERSION_1, 0o600);
    assert!(file::replace(&path, |sink| sink.write_all(b"half").and(Err(io::ErrorKind::StorageFull.into()))).is_err());
    assert_eq!((fs::read(&path).unwrap().as_slice(), fs::read_dir(&folder).unwrap().count()), (VERSION_1, 1));
}

#[test]
fn it_is_written_only_after_a_change_and_only_for_its_owner() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state");
    let state = state(path.clone());
    let is_rewritten = |kind| {
        write_file(&path, b"old", 0o644);
        state.write(kind);
        fs::read(&path).unwrap() != b"old"
    };
    advertise(&state, 1);
    assert!(is_rewritten(SaveKind::Periodic) && fs::metadata(&path).unwrap().mode() & 0o777 == 0o600);
    assert!(!is_rewritten(SaveKind::Periodic) && is_rewritten(SaveKind::Last));
    advertise(&state, 1);
    assert!(is_rewritten(SaveKind::Periodic));
    fs::remove_file(&path).unwrap();
    state.write(SaveKind::Periodic);
    assert!(path.exists());
}

#[test]
fn saving_resumes_when_a_missing_spool_is_back() {
    let folder = tempfile::tempdir().unwrap();
    let spool = folder.path().join("spool");
    let state = state(spool.join("state"));
    state.write(SaveKind::Periodic);
    assert!(*state.last_save.lock() == LastSave::Failed);
    fs::create_dir(&spool).unwrap();
    state.write(SaveKind::Periodic);
    assert!(file::open(&spool.join("state"), Uid::effective()).is_ok());
}

#[test]
fn costly_saves_come_less_often_unless_the_interval_was_chosen() {
    let pause = |knobs, cost| {
        let config = Config::load(&ConfigSource::text(knobs), "MASTER", None).unwrap();
        SavedStateSettings::read(&config, MASTER, Vec::new()).unwrap().pause_after(Duration::from_secs(cost)).as_secs()
    };
    assert_eq!([pause("", 1), pause("", 10), pause("EYRIE_SNAPSHOT_INTERVAL = 60", 10)], [60, 200, 60]);
}
