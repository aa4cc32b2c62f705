//! The calls by which tools submit, read and edit jobs.
//!
//! Each is a number and its arguments. The answer is a number, and after a negative one an errno.

mod commit;
mod transaction;

use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, Expr, Value};
use eyrie_daemon::{AfterCommand, CommandError, CommandRequest};
use eyrie_host::{Instant, now};
use eyrie_store::Projection;
use eyrie_wire::{Command, Message, OutgoingMessage, Stream, WireError};
use nix::errno::Errno;
pub(crate) use transaction::changes;
use transaction::{Key, Transaction};

use crate::Schedd;
use crate::access::Caller;
use crate::admission::refusal;
use crate::query::put_job;
use crate::scan::{Found, while_wanted};

/// `condor_submit` may be reading its items from a slow program.
const PATIENCE: Duration = Duration::from_secs(300);
/// How long the edit of many jobs keeps an I/O thread from other connections.
const LONGEST_TURN: Duration = Duration::from_millis(2);

const NEW_CLUSTER: i64 = 10002;
const NEW_PROC: i64 = 10003;
const DESTROY_CLUSTER: i64 = 10004;
const DESTROY_PROC: i64 = 10005;
const SET: i64 = 10006;
const COMMIT: i64 = 10007;
const GET_REAL: i64 = 10008;
const GET_INT: i64 = 10009;
const GET_STRING: i64 = 10010;
const GET_EXPR: i64 = 10011;
const DELETE: i64 = 10012;
const GET_NEXT: i64 = 10013;
const GET_JOB: i64 = 10018;
const GET_FIRST_MATCH: i64 = 10019;
const GET_NEXT_MATCH: i64 = 10020;
const SET_MATCHES: i64 = 10021;
const BEGIN: i64 = 10023;
const ABORT: i64 = 10024;
const SET_TIMER: i64 = 10025;
const GET_MATCHES: i64 = 10026;
const SET_WITH_FLAGS: i64 = 10027;
const CLOSE: i64 = 10028;
const ACT_AS: i64 = 10030;
const COMMIT_WITH_FLAGS: i64 = 10031;
const SET_MATCHES_WITH_FLAGS: i64 = 10032;
const ALLOW_PROTECTED: i64 = 10035;
const GET_CAPABILITIES: i64 = 10036;
const SET_FACTORY: i64 = 10037;
const SEND_ITEMS: i64 = 10039;

const NO_ANSWER: u8 = 2;
const ONLY_MY_JOBS: u8 = 16;
const ONLY_ASK: u8 = 32;

#[derive(Clone, Debug)]
struct Refusal {
    errno: Errno,
    reason: String,
}

struct Session {
    schedd: Arc<Schedd>,
    real: Caller,
    /// As it has asked to be taken.
    caller: Caller,
    /// The `AuthToken*` attributes of the token with which it authenticated.
    token: Ad,
    may_write: bool,
    /// It has asked not to use a superuser's right to change protected attributes.
    is_modest: bool,
    transaction: Transaction,
    /// Between a commit and the next beginning, each edit is committed by itself.
    is_open: bool,
    /// The rest of the jobs that it is stepping through.
    cursor: std::vec::IntoIter<Found>,
}

impl Schedd {
    pub(crate) async fn manage_queue(
        self: Arc<Self>,
        mut request: CommandRequest,
    ) -> Result<AfterCommand, CommandError> {
        let caller = self.settings().access.caller(request.peer());
        let may_write = request.command() == Command::QMGMT_WRITE_CMD;
        let real = caller.clone();
        let (transaction, cursor) = Default::default();
        let token = request.peer().token_attributes();
        let mut session = Session {
            schedd: self,
            real,
            caller,
            token,
            may_write,
            is_modest: false,
            transaction,
            is_open: true,
            cursor,
        };
        request.stream()?.set_timeout(PATIENCE);
        loop {
            let mut call = match request.next_call().await {
                Err(CommandError::Wire(WireError::Closed)) => return Ok(AfterCommand::Close),
                call => call?,
            };
            let number = call.int()?;
            let stream = request.stream()?;
            if number == CLOSE {
                return Ok(AfterCommand::Close);
            }
            let mut answer = stream.message();
            session.answer(number, &mut call, &mut answer, stream).await?;
            if answer.pending() > 0 {
                stream.send(&mut answer).await?;
            }
        }
    }
}

impl Session {
    async fn answer(
        &mut self,
        number: i64,
        call: &mut Message,
        answer: &mut OutgoingMessage,
        stream: &mut Stream,
    ) -> Result<(), CommandError> {
        let flags = |call: &mut Message| call.bytes(1).map_or(0, |flags| flags[0]);
        match number {
            // Two greetings of old tools.
            10001 | 10022 => {}
            // Told the truth, condor_submit would drop `max_materialize` without a word. Only a commit can say why not.
            GET_CAPABILITIES => {
                answer.ad(&Ad::builder().set("LateMaterialize", true).set("LateMaterializeVersion", 2).build());
            }
            SET_FACTORY | SEND_ITEMS => {
                self.transaction
                    .note(Err(Refusal::invalid(refusal("late materialization (max_materialize, max_idle)"))));
                if number == SEND_ITEMS {
                    let (_, items) = (key(call)?, call.bytes(call.remaining())?);
                    answer.string("items").int(memchr::memchr_iter(b'\n', items).count() as i64);
                }
                answer.int(0);
            }
            ACT_AS => put(answer, &self.act_as(&call.string()?)),
            ALLOW_PROTECTED => {
                let was_modest = std::mem::replace(&mut self.is_modest, call.int()? == 0);
                put(answer, &Ok((!was_modest).into()));
            }
            BEGIN | ABORT => {
                if number == ABORT {
                    self.transaction = Transaction::default();
                }
                self.is_open = number == BEGIN;
                put(answer, &Ok(0));
            }
            NEW_CLUSTER => {
                let cluster = self.new_cluster().await;
                put(answer, &cluster);
                cluster.err().map(|refusal| answer.ad(&refusal.ad()));
            }
            NEW_PROC => {
                let proc = self.new_proc(call.int()?);
                // These are the numbers by which condor_submit tells which limit was reached.
                match proc {
                    Err((code, errno)) => _ = answer.int(code).int(errno as i64),
                    Ok(proc) => _ = answer.int(proc),
                }
            }
            DESTROY_PROC => put(answer, &self.transaction.destroy(key(call)?)),
            DESTROY_CLUSTER => put(answer, &self.transaction.destroy(Key::new(call.int()?, -1))),
            SET | SET_WITH_FLAGS => {
                let key = key(call)?;
                let text = call.string()?;
                let name = call.string()?;
                let flags = flags(call);
                let outcome = self.edit(key, &name, Some(&text), flags & ONLY_ASK != 0).await;
                match flags & NO_ANSWER {
                    0 => put(answer, &outcome),
                    _ => self.transaction.note(outcome),
                }
            }
            SET_TIMER => {
                let key = key(call)?;
                let name = call.string()?;
                let time = now().saturating_add(call.int()?);
                put(answer, &self.edit(key, &name, Some(&time.to_string()), false).await);
            }
            DELETE => put(answer, &self.edit(key(call)?, &call.string()?, None, false).await),
            SET_MATCHES | SET_MATCHES_WITH_FLAGS => {
                let constraint = call.string()?;
                let text = call.string()?;
                let name = call.string()?;
                let flags = flags(call);
                put(answer, &while_wanted(stream, self.edit_matches(&constraint, &name, &text, flags)).await?);
            }
            COMMIT | COMMIT_WITH_FLAGS => {
                let outcome = while_wanted(stream, self.commit()).await?;
                put(answer, &outcome.as_ref().map(|_| 0).map_err(Refusal::clone));
                let mut warning = Ad::builder();
                outcome.iter().flatten().for_each(|text| _ = warning.set("WarningReason", text.as_str()));
                answer.ad(&outcome.map_or_else(|refusal| refusal.ad(), |_| warning.build()));
                self.is_open = false;
            }
            GET_REAL | GET_INT | GET_STRING | GET_EXPR => {
                put_attribute(answer, number, self.view(key(call)?), &call.string()?)
            }
            GET_JOB => put_ad(answer, self.view(key(call)?)),
            GET_FIRST_MATCH => {
                let jobs = while_wanted(stream, self.matches(&call.string()?)).await?;
                put_ad(answer, jobs.into_iter().next().map(|job| job.ad));
            }
            GET_NEXT | GET_NEXT_MATCH => {
                if call.int()? != 0 {
                    self.cursor =
                        while_wanted(stream, self.matches(&call.string().unwrap_or_default())).await?.into_iter();
                }
                put_ad(answer, self.cursor.next().map(|job| job.ad));
            }
            GET_MATCHES => {
                let jobs = while_wanted(stream, self.matches(&call.string()?)).await?;
                let projection = Projection::parse(&call.string()?);
                for job in &jobs {
                    put_job(answer.int(0), job, &projection);
                    stream.send_part(answer).await?;
                }
                put_ad(answer, None);
            }
            _ => {
                let why = format!("Eyrie's schedd lacks the queue call {number}");
                return Err(CommandError::Refused(why));
            }
        }
        Ok(())
    }

    fn act_as(&mut self, name: &str) -> Result<i64, Refusal> {
        let has_jobs = |user: &str| self.schedd.queue.lock().tallies.users.contains_key(user);
        let caller = self.schedd.settings().access.impersonate(&self.real, name, has_jobs);
        self.caller = caller.ok_or_else(|| Refusal::denied(format!("{} may not act as {name:?}", self.real.user)))?;
        Ok(0)
    }

    async fn matches(&self, constraint: &str) -> Vec<Found> {
        match Some(constraint).filter(|text| !text.trim().is_empty()).map(Expr::parse).transpose() {
            Ok(constraint) => self.schedd.scan(constraint).on_behalf_of(&self.caller).all().await,
            Err(_) => Vec::new(),
        }
    }

    /// Gives the number of jobs.
    async fn edit_matches(&mut self, constraint: &str, name: &str, text: &str, flags: u8) -> Result<i64, Refusal> {
        let mut jobs = self.matches(constraint).await;
        jobs.retain(|job| flags & ONLY_MY_JOBS == 0 || self.caller.may_change(&job.ad));
        if jobs.is_empty() {
            return Err(Refusal::new(Errno::ENOENT, "no job matches"));
        }
        self.check_room().await?;
        for only_ask in if flags & ONLY_ASK == 0 { &[true, false][..] } else { &[true] } {
            let mut since = Instant::now();
            for job in &jobs {
                self.stage(job.id.into(), name, Some(text), *only_ask)?;
                if since.elapsed() > LONGEST_TURN {
                    tokio::task::yield_now().await;
                    since = Instant::now();
                }
            }
        }
        self.commit_unless_open().await.map(|_| jobs.len() as i64)
    }

    async fn edit(&mut self, key: Key, name: &str, text: Option<&str>, only_ask: bool) -> Result<i64, Refusal> {
        if !self.transaction.new.contains_key(&key.cluster) {
            self.check_room().await?;
        }
        self.stage(key, name, text, only_ask)?;
        self.commit_unless_open().await
    }

    /// `condor_prio` does not look at the answer to its commit, so an edit that could not be saved is refused before that.
    async fn check_room(&self) -> Result<(), Refusal> {
        self.schedd.check_room().await.map_err(|why| Refusal::new(Errno::ENOSPC, why))
    }

    async fn commit_unless_open(&mut self) -> Result<i64, Refusal> {
        if self.is_open { Ok(0) } else { Box::pin(self.commit()).await.map(|_| 0) }
    }
}

impl Refusal {
    fn new(errno: Errno, reason: impl Into<String>) -> Self {
        Self { errno, reason: reason.into() }
    }

    fn denied(reason: impl Into<String>) -> Self {
        Self::new(Errno::EACCES, reason)
    }

    fn invalid(reason: impl Into<String>) -> Self {
        Self::new(Errno::EINVAL, reason)
    }

    fn ad(&self) -> Ad {
        Ad::builder().set("ErrorCode", self.errno as i64).set("ErrorReason", self.reason.as_str()).build()
    }
}

fn key(call: &mut Message) -> Result<Key, WireError> {
    Ok(Key::new(call.int()?, call.int()?))
}

fn put(answer: &mut OutgoingMessage, outcome: &Result<i64, Refusal>) {
    match outcome {
        Ok(number) => answer.int(*number),
        Err(refusal) => answer.int(-1).int(refusal.errno as i64),
    };
}

fn put_ad(answer: &mut OutgoingMessage, job: Option<Ad>) {
    match job {
        Some(job) => answer.int(0).ad(&job),
        None => answer.int(-1).int(Errno::ENOENT as i64),
    };
}

fn put_attribute(answer: &mut OutgoingMessage, call: i64, job: Option<Ad>, name: &str) {
    let Some(job) = job else { return put_ad(answer, None) };
    match (call, job.value(name), job.attribute(name)) {
        (GET_EXPR, _, Some(attribute)) => answer.int(0).string(attribute.text()),
        (GET_STRING, Value::Str(text), _) => answer.int(0).string(&text),
        (GET_INT, value, _) if let Some(number) = value.as_int() => answer.int(0).int(number),
        (GET_REAL, value, _) if let Some(number) = value.as_real() => answer.int(0).real(number),
        _ => answer.int(-1).int(Errno::EINVAL as i64),
    };
}
