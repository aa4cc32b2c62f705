use super::*;
use crate::transfer_queue::QueueDirection::{Download, Upload};

fn strict(limit: usize) -> TransferQueue {
    let queue = TransferQueue::new(limit, limit);
    queue.set_threshold(0);
    queue
}

#[tokio::test(start_paused = true)]
async fn users_take_turns_and_a_larger_queue_admits_more() {
    let queue = strict(1);
    let [first, mut second, mut third, gone, mut other] =
        ["a", "a", "a", "c", "b"].map(|user| queue.join(Upload, user, 1).unwrap());
    assert!(queue.join(Upload, "a", 0).is_none() && !queue.join(Download, "a", 1).unwrap().must_wait());
    drop((gone, first));
    second.wait_for_turn().await;
    drop(second);
    tokio::time::timeout(STREAM_TIMEOUT, other.wait_for_turn()).await.unwrap();
    assert_eq!(queue.uploads(), TransferLoad { running: 1, waiting: 1 });
    queue.resize(0, 0);
    third.wait_for_turn().await;
    drop((third, other));
    assert_eq!(queue.uploads(), TransferLoad { running: 0, waiting: 0 });
}

#[test]
fn a_turn_that_is_never_taken_is_passed_on() {
    let queue = strict(1);
    let [first, second, _third] = ["a"; 3].map(|user| queue.join(Upload, user, 1).unwrap());
    drop((first, second));
    assert_eq!(queue.uploads(), TransferLoad { running: 1, waiting: 0 });
}

#[tokio::test(start_paused = true)]
async fn a_peer_is_kept_alive_through_hours_in_the_queue() {
    let job = TestJob::new("Cmd = \"run\"");
    let queue = strict(1);
    job.write("home/run", "x");
    for direction in [Upload, Download] {
        let ahead = queue.join(direction, "other", 1);
        let (mut near, mut far) = pair(true);
        let mut told = Vec::new();
        let schedd = async {
            let mut tell = |step| told.push(step);
            match direction {
                Upload => job.sandbox().send_inputs(&mut near, terms(&queue, &mut tell)).await,
                Download => job.sandbox().receive_outputs(&mut near, terms(&queue, &mut tell)).await,
            }
        };
        let worker = async {
            match direction {
                Upload => simulated_worker::discard_inputs(&mut far).await,
                Download => simulated_worker::send_outputs(&mut far, &[("out", b"x")]).await,
            }
        };
        let wait = async {
            tokio::time::sleep(Duration::from_secs(7200)).await;
            drop(ahead);
        };
        let (here, there, ()) = tokio::join!(schedd, worker, wait);
        assert_eq!((here.unwrap().bytes, there.unwrap().bytes), (1, 1));
        assert_eq!(told, [TransferProgress::Queued, TransferProgress::Started]);
    }
    assert_eq!([queue.uploads(), queue.downloads()], [TransferLoad { running: 0, waiting: 0 }; 2]);
}

#[tokio::test(start_paused = true)]
async fn a_peer_that_hangs_up_leaves_the_queue_at_once() {
    let job = TestJob::new("");
    let queue = strict(1);
    let (mut near, mut far) = pair(true);
    let _ahead = queue.join(Download, "other", 1);
    let start = eyrie_host::Instant::now();
    let worker = async move {
        tokio::time::timeout(STREAM_TIMEOUT, simulated_worker::send_outputs(&mut far, &[("a", b"x")])).await
    };
    let sandbox = job.sandbox();
    let mut ignore = drop;
    let failure = tokio::join!(sandbox.receive_outputs(&mut near, terms(&queue, &mut ignore)), worker).0.unwrap_err();
    assert!(failure.try_again && start.elapsed() < 2 * STREAM_TIMEOUT);
    assert_eq!(queue.downloads(), TransferLoad { running: 1, waiting: 0 });
}
