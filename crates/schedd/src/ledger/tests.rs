use super::*;
use crate::queue::tests::ad;

fn summary(contents: &Contents) -> Vec<(String, String, Option<&str>)> {
    let sorted = |ad: &Ad| std::collections::BTreeSet::from_iter(ad.to_string().lines().map(String::from));
    let job = |ad| Vec::from_iter(sorted(ad)).join("; ");
    contents.jobs.iter().map(|(id, ad, claim)| (id.to_string(), job(ad), claim.as_deref())).collect()
}

#[test]
fn what_is_saved_comes_back_and_what_is_struck_off_does_not() {
    let (folder, cluster) = (tempfile::tempdir().unwrap(), ad(r#"A = 1; B = "x\y""#));
    let (path, id) = (folder.path().join("queue"), |proc| JobId { cluster: 7, proc });
    let row = |a: i64, claim: Option<&str>| {
        Some(Row { ad: cluster.edit().set("A", a).build(), cluster: cluster.clone(), claim: claim.map(Arc::from) })
    };
    let letter = Letter { owner: "alice".into(), path: "/log".into(), text: "text".into() };
    let first = Changes {
        next_cluster: 8,
        clusters: vec![(7, Some(cluster.clone()))],
        jobs: vec![(id(0), row(1, None)), (id(1), row(2, Some("claim"))), (id(2), row(3, None))],
        letters: vec![(1, letter.clone()), (2, letter.clone())],
        claims: vec![(1, Some("gone".into())), (2, Some("idle".into()))],
        delivered: Vec::new(),
    };
    let second =
        Changes { jobs: vec![(id(2), None)], claims: vec![(1, None)], delivered: vec![1], ..Changes::default() };
    Ledger::open(&path, None).unwrap().0.save(&[&first, &second]).unwrap();

    let (_, contents) = Ledger::open(&path, None).unwrap();
    let expected = [("7.0", r#"A = 1; B = "x\y""#, None), ("7.1", r#"A = 2; B = "x\y""#, Some("claim"))];
    assert_eq!(summary(&contents), expected.map(|(id, ad, claim)| (id.into(), ad.into(), claim)));
    assert_eq!(contents.claims, [(2, "idle".into())]);
    assert_eq!((contents.next_cluster, contents.letters), (8, vec![(2, letter)]));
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
         INSERT INTO clusters VALUES (2, 'A = 1\nB = 2\n'); INSERT INTO jobs VALUES (8589934597, 'B = 3\n', '<a:1> id');
         PRAGMA user_version = 1");
    assert_eq!(
        summary(&Ledger::open(&path, None).unwrap().1),
        [("2.5".into(), "A = 1; B = 3".into(), Some("<a:1> id"))]
    );
    run("PRAGMA user_version = 99");
    assert!(matches!(Ledger::open(&path, None), Err(LedgerError::Newer { found: 99, .. })));
}

#[test]
fn stocks_queue_is_imported_once_and_a_job_that_needs_what_is_lacking_is_held() {
    let folder = tempfile::tempdir().unwrap();
    let (path, stock) = (folder.path().join("queue"), folder.path().join("job_queue.log"));
    let journal = "101 0.0 Job Machine\n103 0.0 NextClusterNum 12\n101 0.1 Owner *\n\
        101 04.-1 Job Machine\n103 04.-1 JobUniverse 5\n101 4.0 Job Machine\n103 4.0 JobStatus 2\n\
        103 4.0 StartdIpAddr \"<a:1>\"\n103 4.0 ClaimId \"\\\"id\"\n101 4.1 Job Machine\n103 4.1 JobStatus 2\n\
        101 05.-1 Job Machine\n103 05.-1 JobUniverse 9\n101 5.0 Job Machine\n103 5.0 JobStatus 1\n";
    std::fs::write(&stock, "103 9.0 A 1\n").unwrap();
    assert!(matches!(Ledger::open(&path, Some(&stock)), Err(LedgerError::Import { .. })));
    for text in [journal, ""] {
        std::fs::write(&stock, text).unwrap();
        let (_, contents) = Ledger::open(&path, Some(&stock)).unwrap();
        let jobs = contents.jobs.iter().map(|(_, job, claim)| (job.int("JobStatus").unwrap(), claim.as_deref()));
        assert_eq!(
            (contents.next_cluster, Vec::from_iter(jobs)),
            (12, vec![(2, Some("<a:1> \"id")), (1, None), (5, None)])
        );
        assert!(contents.jobs[2].1.string("HoldReason").unwrap().contains("the grid universe"));
    }
    std::fs::write(&stock, journal).unwrap();
    std::fs::remove_file(&path).unwrap();
    assert!(Ledger::open(&path, Some(&stock)).unwrap().1.jobs.is_empty());
}
