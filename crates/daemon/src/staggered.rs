//! Starts several attempts position the same thing, one shortly after another, so that one that hangs costs only a moment.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::Poll;
use std::time::Duration;

use eyrie_host::Instant;
use parking_lot::Mutex;

pub(crate) struct StaggeredAttempts {
    /// How long an attempt runs alone before the next one starts.
    head_start: Duration,
    next_start: Mutex<Instant>,
}

impl StaggeredAttempts {
    pub(crate) fn new(head_start: Duration) -> Self {
        Self { head_start, next_start: Mutex::new(Instant::now()) }
    }

    /// Holds back the next attempt, since one that is running is getting somewhere.
    pub(crate) fn note_progress(&self) {
        *self.next_start.lock() = Instant::now() + self.head_start;
    }

    /// Starts each attempt when another fails or the head start is up. The first success ends the rest, and comes
    /// with its index. Otherwise the error is the first attempt's, if there was one.
    pub(crate) async fn run<T, E, F>(&self, attempts: Vec<F>) -> Result<(usize, T), Option<E>>
    where
        F: Future<Output = Result<T, E>>,
    {
        let mut waiting = attempts.into_iter().enumerate();
        let mut running = Vec::<(usize, Pin<Box<F>>)>::new();
        let mut first_error = None;
        let mut alarm = pin!(tokio::time::sleep(Duration::ZERO));
        poll_fn(|context| {
            loop {
                let mut position = 0;
                let mut is_due = running.is_empty();
                while let Some((index, attempt)) = running.get_mut(position) {
                    match attempt.as_mut().poll(context) {
                        Poll::Ready(Ok(success)) => return Poll::Ready(Ok((*index, success))),
                        Poll::Ready(Err(error)) => {
                            if running.remove(position).0 == 0 {
                                first_error = Some(error);
                            }
                            is_due = true;
                        }
                        Poll::Pending => position += 1,
                    }
                }
                if waiting.len() == 0 {
                    return if running.is_empty() { Poll::Ready(Err(first_error.take())) } else { Poll::Pending };
                }
                alarm.as_mut().reset(*self.next_start.lock());
                if !is_due && alarm.as_mut().poll(context).is_pending() {
                    return Poll::Pending;
                }
                running.extend(waiting.next().map(|(index, attempt)| (index, Box::pin(attempt))));
                self.note_progress();
            }
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn attempt(outcome: Option<Result<u8, u8>>) -> Result<u8, u8> {
        match outcome {
            Some(outcome) => outcome,
            None => std::future::pending().await,
        }
    }

    #[tokio::test]
    async fn an_attempt_that_hangs_is_overtaken() {
        let attempts = [None, Some(Err(1)), Some(Ok(2))].map(attempt).into();
        assert_eq!(StaggeredAttempts::new(Duration::from_millis(1)).run(attempts).await, Ok((2, 2)));
    }

    #[tokio::test]
    async fn failures_forfeit_their_head_start_and_the_first_is_reported() {
        let attempts = [Some(Err(1)), Some(Err(2))].map(attempt).into();
        assert_eq!(StaggeredAttempts::new(Duration::from_secs(86_400)).run(attempts).await, Err(Some(1)));
    }
}
