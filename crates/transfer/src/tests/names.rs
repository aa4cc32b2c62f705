use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn any_name() -> impl Strategy<Value = String> {
    let part = prop::sample::select(&["..", ".", "", "a", "listed", "link", "log", "far", "secret", "...", "home"]);
    prop::collection::vec(part, 1..5).prop_map(|parts| parts.join("/"))
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 128, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn whatever_a_worker_sends_nothing_changes_outside_its_outputs(
        names in prop::collection::vec(any_name(), 1..12),
        list in prop::sample::select(&["undefined", "\"listed\"", "\"all/\""]),
        is_final: bool,
    ) {
        let job = TestJob::new(&format!("UserLog = \"log\"\nTransferOutput = {list}"));
        ["far/secret", "home/log", "home/listed/a", "spool/a"].iter().for_each(|name| job.write(name, "untouched"));
        ["home/link", "home/listed/link", "spool/link"].iter().for_each(|name| job.link(name, "far"));
        job.link("home/secret", "far/secret");
        let is_open = |name: &String| match (is_final, list) {
            (false, _) => name.starts_with("spool/"),
            (true, "\"listed\"") => name.starts_with("home/listed/") || name.starts_with("home/job.7.0.files"),
            (true, _) => name.starts_with("home/"),
        };
        let closed = || job.tree("").into_iter().filter(|name| !is_open(name)).collect::<Vec<_>>();
        let before = closed();

        // Names that are absolute or climb stay within the job, so that a failure of this test does no harm.
        let within = |name: &String| name.matches("..").count() < 2;
        let root = job.root.path().display();
        let names = names.iter().filter(|name| within(name) && !(name.starts_with('/') && name.contains("..")));
        let names: Vec<_> = names.map(|name| if name.starts_with('/') { format!("{root}{name}") } else { name.clone() }).collect();
        let entries: Vec<_> = names.iter().map(|name| (&**name, if name.ends_with('/') { "" } else { "x" })).collect();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let (here, there) = runtime.block_on(job.outputs(is_final, pieces(&entries)));

        prop_assert_eq!(here.is_ok(), there.is_ok());
        prop_assert_eq!(closed(), before);
        prop_assert_eq!([job.read("far/secret"), job.read("home/log")], ["untouched"; 2]);
    }
}
