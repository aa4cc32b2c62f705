//! The attributes that are blamed for too many autoclusters.

use super::*;

/// 200 requests of Ann's, which differ by `vary`, in a pool that asks for `significant`.
fn pool(significant: &[&str], vary: impl Fn(usize) -> String) -> PoolUnderTest {
    let slots =
        [r#"Name = "nosy"; START = GlobalJobId =!= "x""#, r#"Name = "own"; GlobalJobId = 1; START = GlobalJobId"#, ""];
    let jobs =
        (0..200).map(|n| job(&format!(r#"ProcId = {n}; AutoClusterId = {n}; GlobalJobId = "s#1.{n}"; {}"#, vary(n))));
    let submitters = vec![submitter("bob@x", [job("RequestCpus = 2"), job("")]), submitter("ann@x", jobs)];
    PoolUnderTest {
        submitters,
        significant: significant.iter().map(|name| Name::new(name)).collect(),
        ..PoolUnderTest::of(&slots)
    }
}

fn found(pool: &PoolUnderTest) -> Vec<(String, usize, usize)> {
    let summary = |mut found: RequestMultiplier| {
        found.attributes.sort();
        (found.attributes.join(" "), found.requests, found.without)
    };
    pool.idle().multipliers.into_iter().map(summary).collect()
}

#[test]
fn an_attribute_is_named_with_the_slots_and_knobs_that_refer_to_it() {
    let mut pool = pool(&["GlobalJobId"], |n| format!("RequestCpus = {}", n % 2));
    pool.rank = expr("size(TARGET.GlobalJobId)");
    assert_eq!(found(&pool), [("GlobalJobId".into(), 200, 2)]);
    let found = pool.idle().multipliers.remove(0);
    assert_eq!((found.submitters, found.slots), (vec!["ann@x".into()], 1));
    for words in ["NEGOTIATOR_PRE_JOB_RANK", "1 slot, such as nosy", "REMOVE_SIGNIFICANT_ATTRIBUTES"] {
        assert!(found.advice.contains(words), "{}", found.advice);
    }
}

#[test]
fn attributes_that_multiply_only_together_are_named_together() {
    assert_eq!(found(&pool(&["GlobalJobId"], |n| format!("QDate = {n}"))), [("GlobalJobId QDate".into(), 200, 1)]);
    assert_eq!(found(&pool(&["ProcId"], |n| format!("A = {n}; B = {n}"))), [("A B ProcId".into(), 200, 1)]);
}

#[test]
fn a_jobs_number_counts_only_if_something_reads_it() {
    assert_eq!(found(&pool(&[], |n| format!("Tag = {n}"))), [("Tag".into(), 200, 1)]);
    assert_eq!(found(&pool(&[], |_| "Requirements = ProcId >= 0".into())), [("ProcId".into(), 200, 1)]);
}

#[test]
fn a_schedd_that_tells_jobs_apart_unasked_is_blamed() {
    let by_job = pool(&[], |_| String::new());
    assert_eq!(found(&by_job), [("GlobalJobId".into(), 200, 1)]);
    assert!(by_job.idle().multipliers[0].advice.contains("on the schedd"));
    assert_eq!(found(&pool(&[], |n| format!("ClusterId = {n}"))), [("ClusterId".into(), 200, 1)]);
}

#[test]
fn a_resource_request_is_not_to_be_removed_and_a_few_requests_are_no_trouble() {
    let mut pool = pool(&["RequestMemory"], |n| format!("RequestMemory = {n}"));
    assert!(pool.idle().multipliers[0].advice.starts_with("Have the jobs use fewer values of RequestMemory"));
    pool.submitters[1].requests.truncate(40);
    pool.submitters[1].idle_jobs = 40;
    assert!(found(&pool).is_empty());
}

#[test]
fn the_head_of_a_long_queue_is_enough_to_judge_by() {
    let mut pool = pool(&["GlobalJobId"], |_| String::new());
    pool.submitters[1].requests.truncate(20);
    assert_eq!(found(&pool), [("GlobalJobId".into(), 20, 1)]);
    let report = pool.idle();
    assert_eq!((report.offered_jobs, report.multipliers[0].idle_jobs), (22, 200));
}
