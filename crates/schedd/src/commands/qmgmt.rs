//! `QMGMT_READ_CMD` and `QMGMT_WRITE_CMD`: a connection over which a tool submits, reads and edits jobs, call by call.
//!
//! `call` decodes each call, the `session` carries it out, and `reply` encodes the answer, so the session knows nothing
//! of the wire. Changes collect in a `transaction`, and `submit` turns its new clusters into jobs.

mod call;
mod edit_checks;
mod refusal;
mod reply;
mod session;
mod submit;
mod transaction;

use std::sync::Arc;
use std::time::Duration;

use call::QmgmtCall;
use eyrie_daemon::{AfterCommand, CommandError, CommandRequest};
use eyrie_wire::{Command, WireError};
pub(crate) use session::QmgmtParts;
use session::{ConnectionRights, QmgmtSession};
pub(crate) use submit::JobAdmitter;
pub(crate) use transaction::TransactionBudget;

use crate::blocking::while_connected;

/// How long a tool may pause between two calls. `condor_submit` may be reading its items from a slow program.
const CALL_TIMEOUT: Duration = Duration::from_secs(300);

pub(crate) struct QmgmtHandler(pub(crate) QmgmtParts);

impl QmgmtHandler {
    pub(crate) async fn answer(self: Arc<Self>, mut request: CommandRequest) -> Result<AfterCommand, CommandError> {
        let rights = match request.command() {
            Command::QMGMT_WRITE_CMD => ConnectionRights::ReadAndWrite,
            _ => ConnectionRights::ReadOnly,
        };
        let mut session = QmgmtSession::new(&self.0, request.peer(), rights);
        request.stream()?.set_timeout(CALL_TIMEOUT);
        loop {
            let mut message = match request.receive_next_call().await {
                Err(CommandError::Wire(WireError::Closed)) => return Ok(AfterCommand::Close),
                message => message?,
            };
            let Some(call) = QmgmtCall::decode(&mut message)? else { return Ok(AfterCommand::Close) };
            let stream = request.stream()?;
            let reply = if call.ends_if_tool_hangs_up() {
                while_connected(stream, session.execute(call)).await?
            } else {
                session.execute(call).await
            };
            reply.send(stream).await?;
        }
    }
}
