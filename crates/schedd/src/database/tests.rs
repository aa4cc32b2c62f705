//! The database through crashes and damage, and the jobs on their way to and from a stock schedd.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use eyrie_classad::Ad;
use eyrie_job::JobId;
use eyrie_queue::{AdEdit, JobRow, UserChange};
use rusqlite::Connection;

use super::*;
use crate::queue::tests::ad;

fn summary(contents: &QueueContents) -> Vec<(String, String, Option<&str>)> {
    let sorted = |ad: &Ad| std::collections::BTreeSet::from_iter(ad.to_string().lines().map(String::from));
    let one_line = |ad| Vec::from_iter(sorted(ad)).join("; ");
    contents.jobs.iter().map(|job| (job.id.to_string(), one_line(&job.ad), job.claim.as_deref())).collect()
}

#[test]
fn what_is_saved_comes_back_and_what_is_deleted_does_not() {
    let folder = tempfile::tempdir().unwrap();
    let cluster = ad(r#"A = 1; B = "x\y""#);
    let path = folder.path().join("queue");
    let id = |proc| JobId { cluster: 7, proc };
    let row = |a: i64, claim: Option<&str>| {
        Some(JobRow { ad: cluster.edit().set("A", a).build(), cluster: cluster.clone(), claim: claim.map(Arc::from) })
    };
    let events = PendingEvents { owner: "alice".into(), path: "/log".into(), text: "text".into() };
    let first = QueueChanges {
        next_cluster: 8,
        clusters: vec![(7, Some(cluster.clone()))],
        jobs: vec![(id(0), row(1, None)), (id(1), row(2, Some("claim"))), (id(2), row(3, None))],
        events: vec![(1, events.clone()), (2, events.clone())],
        claims: vec![(1, Some("gone".into())), (2, Some("idle".into()))],
        ..QueueChanges::default()
    };
    let second = QueueChanges {
        jobs: vec![(id(2), None)],
        claims: vec![(1, None)],
        written_events: vec![1],
        ..QueueChanges::default()
    };
    QueueDb::open(&path, None).unwrap().0.save(&[&first, &second], ReserveUse::None).unwrap();

    let (_, contents) = QueueDb::open(&path, None).unwrap();
    let expected = [("7.0", r#"A = 1; B = "x\y""#, None), ("7.1", r#"A = 2; B = "x\y""#, Some("claim"))];
    assert_eq!(summary(&contents), expected.map(|(id, ad, claim)| (id.into(), ad.into(), claim)));
    assert_eq!(contents.claims, [(2, "idle".into())]);
    assert_eq!((contents.next_cluster, contents.events), (8, vec![(2, events)]));
    assert_eq!(std::os::unix::fs::MetadataExt::mode(&path.metadata().unwrap()) & 0o777, 0o600);
}

/// Written out, so that it goes on testing the first format when there are later ones.
#[test]
fn a_file_of_version_1_opens_and_one_of_a_later_version_is_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("queue");
    let run = |sql| Connection::open(&path).unwrap().execute_batch(sql).unwrap();
    run("CREATE TABLE counter (next_cluster INTEGER NOT NULL) STRICT; INSERT INTO counter VALUES (3);
         CREATE TABLE clusters (id INTEGER PRIMARY KEY, ad TEXT NOT NULL) STRICT;
         CREATE TABLE jobs (id INTEGER PRIMARY KEY, ad TEXT NOT NULL, claim TEXT) STRICT;
         CREATE TABLE claims (id INTEGER PRIMARY KEY, claim TEXT NOT NULL) STRICT;
         CREATE TABLE letters (id INTEGER PRIMARY KEY, owner TEXT NOT NULL, path TEXT NOT NULL, text TEXT NOT NULL) STRICT;
         INSERT INTO clusters VALUES (2, 'A = 1\nosuser = \"root\"\nB = 2\n');
         INSERT INTO jobs VALUES (8589934597, 'B = 3\nAuthTokenId = \"forged\"\n', '<a:1> id');
         INSERT INTO claims VALUES (4, '<a:1> id'); INSERT INTO letters VALUES (9, 'alice', '/log', 'event');
         PRAGMA user_version = 1");
    for _ in 0..2 {
        let (_, contents) = QueueDb::open(&path, None).unwrap();
        assert_eq!(summary(&contents), [("2.5".into(), "A = 1; B = 3".into(), Some("<a:1> id"))]);
        assert_eq!((contents.next_cluster, contents.claims), (3, vec![(4, "<a:1> id".into())]));
        assert_eq!(
            contents.events,
            [(9, PendingEvents { owner: "alice".into(), path: "/log".into(), text: "event".into() })]
        );
    }
    run("PRAGMA user_version = 99");
    assert!(matches!(QueueDb::open(&path, None), Err(QueueDbError::Newer { found: 99, .. })));
}

/// A `SPOOL`.
struct TestSpool(tempfile::TempDir);

impl TestSpool {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn open(&self) -> Result<(QueueDb, QueueContents), QueueDbError> {
        let log = JobQueueLogSettings { path: self.file("job_queue.log"), is_live: false };
        QueueDb::open(&self.file("queue"), Some(&log))
    }

    fn open_with_live_log(&self) -> QueueDb {
        let log = JobQueueLogSettings { path: self.file("job_queue.log"), is_live: true };
        QueueDb::open(&self.file("queue"), Some(&log)).unwrap().0
    }

    fn text(&self, name: &str) -> String {
        fs::read_to_string(self.file(name)).unwrap_or_default()
    }

    fn keeps_stock_out(&self) -> bool {
        self.text("spool_version").starts_with("minimum compatible spool version 1000\n")
    }

    fn ids(&self) -> Vec<String> {
        self.open().unwrap().1.jobs.iter().map(|job| job.id.to_string()).collect()
    }

    fn refusal(&self) -> String {
        self.open().map(drop).unwrap_err().to_string()
    }

    /// Adds to `job_queue.log`, as a stock schedd does.
    fn append(&self, lines: &str) {
        let mut file = File::options().append(true).create(true).open(self.file("job_queue.log")).unwrap();
        io::Write::write_all(&mut file, lines.as_bytes()).unwrap();
    }

    /// The clusters that a stock schedd would find.
    fn stock_clusters(&self) -> Vec<u32> {
        import::read(&self.file("job_queue.log")).unwrap().clusters.iter().map(|cluster| cluster.number).collect()
    }

    /// What a crash at this moment would leave.
    fn crashed(&self) -> Self {
        let copy = Self::new();
        for entry in fs::read_dir(self.0.path()).unwrap().flatten() {
            fs::copy(entry.path(), copy.0.path().join(entry.file_name())).unwrap();
        }
        copy
    }
}

fn submit(database: &mut QueueDb, number: u32) {
    let cluster =
        ad(&format!("ClusterId = {number}; JobUniverse = 5; Owner = \"alice\"; QDate = 1; Note = \"of {number}\""));
    let row = JobRow { ad: cluster.edit().set("JobStatus", 1).build(), cluster: cluster.clone(), claim: None };
    let changes = QueueChanges {
        next_cluster: number + 1,
        clusters: vec![(number, Some(cluster))],
        jobs: vec![(JobId { cluster: number, proc: 0 }, Some(row))],
        ..QueueChanges::default()
    };
    database.save(&[&changes], ReserveUse::MustBeWhole).unwrap();
}

fn stock_job(number: u32, submitted: i64) -> String {
    format!(
        "105\n101 0{number}.-1 Job Machine\n103 0{number}.-1 JobUniverse 5\n103 0{number}.-1 QDate {submitted}\n\
         103 0{number}.-1 Owner \"bob\"\n103 0{number}.-1 User \"bob@here\"\n101 {number}.0 Job Machine\n\
         103 {number}.0 JobStatus 1\n106\n"
    )
}

const HEADER: &str = "107 1 CreationTimestamp 5\n101 0.0 Job Machine\n";
const BOB_IS_DISABLED: &str = "101 0.2 Owner *\n103 0.2 User \"bob@here\"\n103 0.2 Enabled 0\n";

#[test]
fn damage_to_either_file_leaves_the_queue_whole_or_keeps_it_from_opening() {
    let spool = TestSpool::new();
    let (mut database, _) = spool.open().unwrap();
    (1..=10).for_each(|number| submit(&mut database, number));
    let crashed = spool.crashed();
    drop(database);
    let whole = format!("{:?}", summary(&spool.open().unwrap().1));
    let mut random = fastrand::Rng::with_seed(14);
    let mut refusals = 0;
    for round in 0..60 {
        let (copy, name) = if round % 2 == 0 { (crashed.crashed(), "queue-wal") } else { (spool.crashed(), "queue") };
        let mut bytes = fs::read(copy.file(name)).unwrap();
        let written = Vec::from_iter((0..bytes.len()).filter(|at| bytes[*at] != 0));
        let at = written[random.usize(..written.len())];
        match round / 2 {
            0 => bytes.clear(),
            1..8 => bytes.truncate(at),
            _ => bytes[at] ^= 1 << random.u8(..8),
        }
        fs::write(copy.file(name), bytes).unwrap();
        match copy.open() {
            Ok((_, contents)) => assert_eq!(format!("{:?}", summary(&contents)), whole, "byte {at} of {name}"),
            Err(_) => refusals += 1,
        }
    }
    assert!(refusals > 30, "{refusals}");
    for (copy, name) in [(crashed.crashed(), "queue-wal"), (crashed.crashed(), "queue"), (spool.crashed(), "queue")] {
        fs::remove_file(copy.file(name)).unwrap();
        assert!(copy.refusal().contains("is damaged") && copy.refusal().contains("accept-loss"), "{name}");
    }
}

#[test]
fn with_consent_the_schedd_starts_with_what_is_left_and_gives_out_no_id_again() {
    let spool = TestSpool::new();
    let (mut database, _) = spool.open().unwrap();
    (1..=2).for_each(|number| submit(&mut database, number));
    database.file.connection().execute("UPDATE clusters SET ad = replace(ad, 'of 1', 'of 7')", []).unwrap();
    let intact = fs::metadata(spool.file("queue-wal")).unwrap().len();
    submit(&mut database, 3);
    let spool = spool.crashed();
    File::options().write(true).open(spool.file("queue-wal")).unwrap().set_len(intact + 100).unwrap();
    assert!(spool.refusal().contains("lacks the last 1 of its saves"));
    assert_eq!(fs::metadata(spool.file("queue-wal")).unwrap().len(), intact + 100);
    fs::write(spool.file("queue.accept-loss"), "").unwrap();
    assert_eq!(spool.ids(), ["2.0"]);
    assert!(!spool.file("queue.accept-loss").exists());
    assert_eq!(spool.open().unwrap().1.next_cluster, 4);
}

#[test]
fn a_users_change_comes_back_until_its_effects_are_saved() {
    let spool = TestSpool::new();
    let change = || UserChange::Edit(vec![AdEdit { cluster: 1, proc: None, lines: "A = 1\n".into() }]);
    let save = |changes: QueueChanges| spool.open().unwrap().0.save(&[&changes], ReserveUse::None).unwrap();
    save(QueueChanges { user_changes: vec![(5, change())], ..QueueChanges::default() });
    assert_eq!(spool.open().unwrap().1.user_changes, [(5, change())]);
    save(QueueChanges { applied_user_changes: vec![5], ..QueueChanges::default() });
    assert_eq!(spool.open().unwrap().1.user_changes, []);
}

#[test]
fn an_imported_job_keeps_its_claim_and_loses_what_its_owner_could_have_forged() {
    let spool = TestSpool::new();
    spool.append(&[HEADER, BOB_IS_DISABLED, &stock_job(4, 1), &stock_job(5, 1), &stock_job(6, 1)].concat());
    spool.append(
        "103 0.0 NextClusterNum 12\n103 4.0 JobStatus 2\n103 4.0 StartdIpAddr \"<a:1>\"\n103 4.0 ClaimId \"\\\"id\"\n\
         101 4.1 Job Machine\n103 4.1 JobStatus 2\n103 4.1 OSUSER \"root\"\n103 04.-1 AuthTokenProject \"x\"\n\
         103 05.-1 JobUniverse 9\n103 6.0 Args \"cut sh\n",
    );
    for _ in 0..2 {
        let (database, contents) = spool.open().unwrap();
        let jobs = contents.jobs.iter().map(|job| (job.ad.int("JobStatus").unwrap(), job.claim.as_deref()));
        assert_eq!(Vec::from_iter(jobs), [(2, Some("<a:1> \"id")), (1, None), (5, None), (5, None)]);
        let forged = &contents.jobs[1].ad;
        let grid = &contents.jobs[2].ad;
        let garbled = &contents.jobs[3].ad;
        assert_eq!((forged.string("OsUser"), forged.string("AuthTokenProject")), (None, None));
        assert!(grid.string("HoldReason").unwrap().contains("grid"));
        assert!(garbled.string("HoldReason").unwrap().contains("Args"));
        assert_eq!(contents.next_cluster, 12);
        assert_eq!(contents.users.check_user("bob@HERE").unwrap_err().to_string(), "User bob@HERE is disabled");
        database.close().unwrap();
        spool.append("105\n106\n");
    }
}

#[test]
fn a_stock_queue_is_left_alone_if_importing_it_would_lose_a_job_or_a_guard() {
    let job = stock_job(1, 1);
    for (journal, complaint) in [
        ("103 9.0 A 1\n".into(), "damaged at line 3"),
        (job.replace("106", "1?6"), "damaged at line 11"),
        (job.replace("\"bob\"\n103", "\"bob\0\0\0\0\0"), "damaged at line 7"),
        ("101 2.0 Job Machine\n".into(), "job 2.0 has no cluster"),
        (format!("{job}103 01.-1 JobMaterializeDigestFile \"d\"\n"), "yet to materialize"),
        (format!("{BOB_IS_DISABLED}103 0.2 MaxJobsRunning 5\n"), "MaxJobsRunning"),
        (format!("{job}{BOB_IS_DISABLED}103 0.2 OsUser \"guest\"\n"), "as guest"),
    ] {
        let spool = TestSpool::new();
        spool.append(&[HEADER, &journal].concat());
        let foreseen = import_obstacle(&spool.file("queue"), &spool.file("job_queue.log"));
        assert_eq!(foreseen.unwrap().to_string(), spool.refusal());
        assert!(spool.refusal().contains(complaint), "{}", spool.refusal());
        assert_eq!(fs::read_to_string(spool.file("job_queue.log")).unwrap(), [HEADER, &journal].concat());
    }
}

#[test]
fn the_jobs_go_back_to_a_stock_schedd_and_return_as_it_has_left_them() {
    let spool = TestSpool::new();
    spool.append(&[HEADER, &stock_job(1, 1)].concat());
    let (mut database, _) = spool.open().unwrap();
    submit(&mut database, 2);
    assert!(spool.stock_clusters().is_empty());
    database.close().unwrap();
    assert_eq!(spool.stock_clusters(), [1, 2]);
    let (database, contents) = spool.open().unwrap();
    assert_eq!((contents.jobs.len(), contents.next_cluster, spool.stock_clusters()), (2, 3, vec![]));
    database.close().unwrap();
    spool.append(&["102 2.0\n102 02.-1\n103 1.0 JobStatus 5\n", &stock_job(3, 9)].concat());
    assert_eq!(spool.ids(), ["1.0", "3.0"]);
    assert_eq!(spool.open().unwrap().1.jobs[0].ad.int("JobStatus"), Some(5));
}

#[test]
fn a_stock_schedd_that_starts_after_a_crash_runs_none_of_eyries_jobs_and_repeats_no_id() {
    let spool = TestSpool::new();
    spool.append(&[HEADER, BOB_IS_DISABLED, &stock_job(1, 1)].concat());
    submit(&mut spool.open().unwrap().0, 5000);
    let left = import::read(&spool.file("job_queue.log")).unwrap();
    assert!(left.clusters.is_empty() && left.next_cluster > 5000 && left.users.check_user("bob@here").is_err());
    spool.append(&["103 0.2 Enabled 1\n", &stock_job(left.next_cluster, 9)].concat());
    assert_eq!(spool.ids(), ["1.0".into(), "5000.0".into(), format!("{}.0", left.next_cluster)]);
    assert!(spool.open().unwrap().1.users.check_user("bob@here").is_ok());
}

#[test]
fn an_unrelated_stock_queue_is_added_and_what_was_imported_before_is_not() {
    let spool = TestSpool::new();
    spool.append(&[HEADER, BOB_IS_DISABLED, &stock_job(1, 1)].concat());
    let (mut database, _) = spool.open().unwrap();
    submit(&mut database, 2);
    let finished = QueueChanges {
        clusters: vec![(1, None)],
        jobs: vec![(JobId { cluster: 1, proc: 0 }, None)],
        ..QueueChanges::default()
    };
    database.save(&[&finished], ReserveUse::None).unwrap();
    database.close().unwrap();
    let unrelated =
        [HEADER, &BOB_IS_DISABLED.replace("Enabled 0", "Enabled 1"), &stock_job(1, 1), &stock_job(2, 9)].concat();
    fs::write(spool.file("job_queue.log"), unrelated).unwrap();
    assert_eq!(spool.ids(), ["2.0", "3.0"]);
    let (_, contents) = spool.open().unwrap();
    let owners = contents
        .jobs
        .iter()
        .map(|job| (job.ad.string("Owner").unwrap().into_owned(), job.ad.int("EyrieFormerClusterId")));
    assert_eq!(Vec::from_iter(owners), [("bob".into(), None), ("alice".into(), Some(2))]);
    assert_eq!(contents.jobs[1].ad.int("ClusterId"), Some(3));
    assert!(contents.users.check_user("bob@here").is_err());
}

#[test]
fn of_a_stock_queue_that_format_1_had_imported_only_the_later_jobs_are_taken() {
    let spool = TestSpool::new();
    fs::write(spool.file("queue.imported"), "").unwrap();
    spool.append(&[HEADER, &stock_job(1, 1), &stock_job(2, eyrie_host::now() + 60)].concat());
    assert_eq!(spool.ids(), ["2.0"]);
    fs::copy(spool.file("job_queue.log.before-eyrie"), spool.file("job_queue.log")).unwrap();
    assert_eq!(spool.ids(), ["2.0"]);
}

#[test]
fn a_cluster_that_was_handed_over_is_not_doubled_after_a_start_without_the_stock_queue() {
    let spool = TestSpool::new();
    spool.append(HEADER);
    let (mut database, _) = spool.open().unwrap();
    submit(&mut database, 1);
    database.close().unwrap();
    spool.append(&stock_job(7, 9));
    submit(&mut QueueDb::open(&spool.file("queue"), None).unwrap().0, 2);
    assert_eq!(spool.ids(), ["1.0", "2.0", "7.0"]);
}

#[test]
fn a_stock_schedd_is_kept_out_exactly_while_only_eyrie_knows_of_spooled_jobs() {
    let spool = TestSpool::new();
    let open = || spool.open().unwrap().0;
    let save = |database: &mut QueueDb, proc, job: Option<&str>| {
        let row = job.map(|job| JobRow { ad: ad(job), cluster: ad("JobStatus = 1"), claim: None });
        let clusters = vec![(1, Some(ad("JobStatus = 1")))];
        let changes =
            QueueChanges { clusters, jobs: vec![(JobId { cluster: 1, proc }, row)], ..QueueChanges::default() };
        database.save(&[&changes], ReserveUse::MustBeWhole).unwrap();
    };
    let spooled = Some(r#"JobStatus = 1; SUBMIT_Iwd = "/home""#);

    let mut database = open();
    save(&mut database, 0, Some("JobStatus = 1"));
    assert!(!spool.keeps_stock_out());
    save(&mut database, 1, spooled);
    assert!(spool.keeps_stock_out());
    save(&mut database, 1, None);
    assert!(!spool.keeps_stock_out());
    save(&mut database, 2, spooled);
    database.close().unwrap();
    assert!(spool.keeps_stock_out(), "there was no stock queue to hand the jobs to");

    fs::write(spool.file("job_queue.log"), "").unwrap();
    open().close().unwrap();
    assert!(!spool.keeps_stock_out());
    drop(open());
    assert!(spool.keeps_stock_out(), "a crash hands nothing over");
}

/// The changes by which job 1.0 of [`submit`] gets these attributes, one set after another, within one save.
fn edits_of_first_job(steps: &[&str]) -> QueueChanges {
    let id = JobId { cluster: 1, proc: 0 };
    let cluster = ad(r#"ClusterId = 1; JobUniverse = 5; Owner = "alice"; QDate = 1; Note = "of 1""#);
    let status_changes = Vec::from_iter(steps.iter().map(|step| (id, cluster.edit().merge(&ad(step)).build())));
    let last = status_changes.last().unwrap().1.clone();
    let row = JobRow { ad: last, cluster, claim: Some("<a:1> secret".into()) };
    QueueChanges { jobs: vec![(id, Some(row))], status_changes, ..QueueChanges::default() }
}

#[test]
fn the_live_log_has_each_status_in_order_and_no_claim_id() {
    let spool = TestSpool::new();
    let mut database = spool.open_with_live_log();
    submit(&mut database, 1);
    let before = spool.text("job_queue.log");
    let steps = ["JobStatus = 5; HoldReasonCode = 1", "JobStatus = 1", "JobStatus = 2; ClaimId = \"secret\""];
    database.save(&[&edits_of_first_job(&steps)], ReserveUse::None).unwrap();
    let gone = QueueChanges {
        clusters: vec![(1, None)],
        jobs: vec![(JobId { cluster: 1, proc: 0 }, None)],
        ..QueueChanges::default()
    };
    database.save(&[&gone], ReserveUse::None).unwrap();
    assert_eq!(
        spool.text("job_queue.log").strip_prefix(&before).unwrap(),
        "105 \n103 1.0 HoldReasonCode 1\n103 1.0 JobStatus 5\n104 1.0 HoldReasonCode\n103 1.0 JobStatus 1\n\
         103 1.0 JobStatus 2\n106 \n105 \n102 1.0\n102 01.-1\n106 \n"
    );
    assert!(before.contains("103 0.0 NextClusterNum 2\n") && before.ends_with("103 1.0 JobStatus 1\n106 \n"));
}

#[test]
fn the_live_log_is_compacted_under_a_new_sequence_number() {
    let spool = TestSpool::new();
    let mut database = spool.open_with_live_log();
    submit(&mut database, 1);
    assert!(spool.text("job_queue.log").starts_with("107 1 "));
    let steps = Vec::from_iter((0..33).map(|step| format!("JobStatus = 1; Big = \"{}{step}\"", "x".repeat(1 << 20))));
    database.save(&[&edits_of_first_job(&Vec::from_iter(steps.iter().map(String::as_str)))], ReserveUse::None).unwrap();
    submit(&mut database, 2);
    let log = spool.text("job_queue.log");
    assert!(log.starts_with("107 2 ") && log.len() < 2 << 20 && log.contains("x32\"\n"));
    assert_eq!(spool.stock_clusters(), [1, 2]);
}

#[test]
fn a_live_log_is_never_imported_whatever_end_a_crash_has_left_it() {
    let spool = TestSpool::new();
    let mut database = spool.open_with_live_log();
    submit(&mut database, 1);
    let with_first_job = spool.text("job_queue.log");
    let gone = QueueChanges {
        clusters: vec![(1, None)],
        jobs: vec![(JobId { cluster: 1, proc: 0 }, None)],
        ..QueueChanges::default()
    };
    database.save(&[&gone], ReserveUse::None).unwrap();
    submit(&mut database, 2);
    for end in ["", "105 \n102 1.", "\0\0\0\0"] {
        let crashed = spool.crashed();
        fs::write(crashed.file("job_queue.log"), [&with_first_job, end].concat()).unwrap();
        assert!(crashed.keeps_stock_out());
        assert!(import_obstacle(&crashed.file("queue"), &crashed.file("job_queue.log")).is_none());
        assert_eq!(crashed.ids(), ["2.0"]);
        assert!(crashed.stock_clusters().is_empty() && !crashed.keeps_stock_out(), "the knob is off again");
    }
}

#[test]
fn a_good_stop_hands_the_jobs_over_in_place_of_the_live_log() {
    let spool = TestSpool::new();
    let mut database = spool.open_with_live_log();
    submit(&mut database, 1);
    database.save(&[&edits_of_first_job(&["JobStatus = 2"])], ReserveUse::None).unwrap();
    database.close().unwrap();
    assert!(!spool.keeps_stock_out() && spool.text("job_queue.log").contains("103 1.0 ClaimId \"secret\"\n"));
    spool.append(&["102 1.0\n102 01.-1\n", &stock_job(2, 9)].concat());
    drop(spool.open_with_live_log());
    assert!(spool.keeps_stock_out());
    assert_eq!(spool.stock_clusters(), [2]);
    assert_eq!(spool.ids(), ["2.0"]);
}

#[test]
fn a_stock_schedd_that_was_forced_to_start_from_the_live_log_is_noticed() {
    let spool = TestSpool::new();
    submit(&mut spool.open_with_live_log(), 1);
    fs::write(spool.file("spool_version"), "minimum compatible spool version 1\ncurrent spool version 1\n").unwrap();
    spool.append(&stock_job(2, 9));
    let foreseen = import_obstacle(&spool.file("queue"), &spool.file("job_queue.log"));
    assert_eq!(foreseen.unwrap().to_string(), spool.refusal());
    assert!(spool.refusal().contains("both have the same jobs"));
    fs::remove_file(spool.file("job_queue.log")).unwrap();
    assert_eq!(spool.ids(), ["1.0"]);
}

#[test]
fn a_job_that_keeps_the_old_value_of_an_edited_cluster_keeps_it_in_the_live_log() {
    let spool = TestSpool::new();
    let mut database = spool.open_with_live_log();
    submit(&mut database, 1);
    let before = spool.text("job_queue.log");
    let mut changes = edits_of_first_job(&["JobStatus = 1"]);
    let row = changes.jobs[0].1.as_mut().unwrap();
    row.cluster = row.cluster.edit().set("Note", "new").build();
    changes.clusters.push((1, Some(row.cluster.clone())));
    database.save(&[&changes], ReserveUse::None).unwrap();
    let appended = "105 \n103 01.-1 Note \"new\"\n103 1.0 Note \"of 1\"\n106 \n";
    assert_eq!(spool.text("job_queue.log").strip_prefix(&before), Some(appended));
}
