//! The negotiator's messages, against a schedd that is played by hand.

use std::time::Duration;

use super::*;
use crate::pool::tests::{ad, pool};

const PLENTY: RequestListLimit = RequestListLimit { requests: 10, bytes: 1 << 20 };

fn connection() -> (Stream, Stream) {
    let (near, far) = tokio::io::duplex(1 << 20);
    (Stream::new(near, Duration::from_secs(60)), Stream::new(far, Duration::from_secs(60)))
}

/// What `fetch` makes of these requests, and the commands that the schedd gets.
async fn fetched(jobs: &[&str], limit: RequestListLimit) -> (Vec<usize>, Vec<Command>) {
    let (mut negotiator, mut schedd) = connection();
    for job in jobs {
        let mut message = schedd.message();
        message.command(Command::JOB_INFO).int(job.split(';').count() as i64);
        for line in job.split(';') {
            message.string(line.trim());
        }
        schedd.send(message.string("").string("")).await.unwrap();
    }
    schedd.send(schedd.message().command(Command::NO_MORE_JOBS)).await.unwrap();
    let requests = fetch(&mut negotiator, limit).await.unwrap();
    drop(negotiator);
    let mut commands = Vec::new();
    while let Ok(mut message) = schedd.receive().await {
        commands.push(message.command().unwrap());
    }
    (requests.iter().map(|request| request.count).collect(), commands)
}

#[tokio::test]
async fn an_exchange_is_ended_unless_its_list_was_empty() {
    let ask = Command::SEND_RESOURCE_REQUEST_LIST;
    let end = Command::END_NEGOTIATE;
    assert_eq!(fetched(&[], PLENTY).await, (vec![], vec![ask]));
    let job = "ClusterId = 1; ProcId = 0; _condor_RESOURCE_COUNT = 7";
    assert_eq!(fetched(&[job], PLENTY).await, (vec![7], vec![ask, end]));
}

#[tokio::test]
async fn a_malformed_request_costs_only_itself() {
    let jobs = ["ProcId = 0", "ClusterId = 1; ProcId = (", "ClusterId = 1; ProcId = 0; _condor_RESOURCE_COUNT = -4"];
    assert_eq!(fetched(&jobs, PLENTY).await.0, [1]);
}

#[tokio::test]
async fn no_more_requests_are_kept_than_the_limit_allows() {
    let jobs = ["ClusterId = 1; ProcId = 0"; 5];
    assert_eq!(fetched(&jobs, RequestListLimit { requests: 3, ..PLENTY }).await.0.len(), 3);
    assert_eq!(fetched(&jobs, RequestListLimit { bytes: 80, ..PLENTY }).await.0.len(), 2);
}

#[tokio::test]
async fn a_match_names_its_job_and_carries_no_secret_but_the_claim_ids() {
    let pool = pool(&[r#"_condor_PrivRemoteAdminCapability = "admin"; ChildClaimIds = { "child" }"#]);
    let job = ad("ClusterId = 4; ProcId = 2; AutoClusterId = 9").0;
    let slot = pool.slots().next().unwrap().clone();
    let (mut negotiator, mut schedd) = connection();
    let claim = "claim0".into();
    let victims = vec!["child".into()];
    let policy = Arc::default();
    let slot_match =
        SlotMatch { slot, claim, victims, limits: Some("db".into()), policy, group: 0, negotiating_group: 0 };
    let mut outcomes = vec![
        RequestOutcome::Match(job.clone(), slot_match.into()),
        RequestOutcome::Rejection(job, RejectReason::NoMatch),
    ];
    deliver(&mut negotiator, &mut outcomes).await.unwrap();

    let mut found = schedd.receive().await.unwrap();
    assert_eq!(
        (found.command().unwrap(), found.secret().unwrap()),
        (Command::PERMISSION_AND_AD, "claim0 child ".into())
    );
    let (slot, secrets) = found.ad_with_secrets().unwrap();
    assert!(secrets.is_empty());
    assert_eq!(slot.string("MatchedConcurrencyLimits").as_deref(), Some("db"));
    assert_eq!((slot.int("_condor_RESOURCE_CLUSTER"), slot.int("_condor_RESOURCE_PROC")), (Some(4), Some(2)));

    let mut rejection = schedd.receive().await.unwrap();
    assert_eq!(rejection.command().unwrap(), Command::REJECTED_WITH_REASON);
    assert_eq!(rejection.string().unwrap(), "no match found |9|4.2|");
    assert_eq!(schedd.receive().await.unwrap().command().unwrap(), Command::END_NEGOTIATE);
}
