//! The steps by which a worker joins a pool, tried one at a time.

use eyrie_security::SecurityError;
use eyrie_wire::ccb::{CcbMessage, MAX_NOTE};
use eyrie_wire::{Address, Command, WireError};

use crate::DaemonClient;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum JoinStep {
    Name,
    Tcp,
    Authentication,
    Authorization,
    Ccb,
}

/// Each step that was tried, and what it found or why it failed. Only the last can have failed.
pub type JoinCheck = Vec<(JoinStep, Result<String, String>)>;

impl DaemonClient {
    /// It advertises nothing.
    pub async fn rehearse_update(&self, collector: &Address) -> JoinCheck {
        let mut steps = JoinCheck::new();
        if self.rehearse_start(&mut steps, collector, Command::DC_NOP_ADVERTISE_STARTD).await.is_some() {
            let outcome = match self.dial(collector, Command::DC_NOP_ADVERTISE_MASTER, None).await {
                Ok(_) => Ok("it may advertise a startd and a master".into()),
                Err(why) => Err(format!("it may advertise a startd, but not a master: {why}")),
            };
            steps.push((JoinStep::Authorization, outcome));
        }
        steps
    }

    /// It registers, and hangs up.
    pub async fn rehearse_registration(&self, broker: &Address) -> JoinCheck {
        let mut steps = JoinCheck::new();
        let Some(mut link) = self.rehearse_start(&mut steps, broker, Command::CCB_REGISTER).await else { return steps };
        steps.push((JoinStep::Authorization, Ok("it may register".into())));
        link.set_limit(MAX_NOTE);
        let register = async {
            let note = CcbMessage { name: "eyrie doctor".into(), ..CcbMessage::of(Command::CCB_REGISTER) };
            link.send(note.write(&mut link.message())).await?;
            Ok::<_, WireError>(format!("registered as {}", CcbMessage::read(&mut link.receive().await?)?.ccbid))
        };
        steps.push((JoinStep::Ccb, register.await.map_err(|why| format!("the broker gave no id: {why}"))));
        steps
    }

    /// If all goes well, the last step that it adds is authentication.
    async fn rehearse_start(
        &self,
        steps: &mut JoinCheck,
        to: &Address,
        command: Command,
    ) -> Option<eyrie_wire::Stream> {
        let mut passed = |step, outcome: Result<String, String>| {
            let has_passed = outcome.is_ok();
            steps.push((step, outcome));
            has_passed.then_some(())
        };
        let ips =
            self.sockets(to).await.map(|found| Vec::from_iter(found.iter().map(|socket| socket.ip().to_string())));
        passed(JoinStep::Name, ips.map(|ips| ips.join(", ")).map_err(|why| format!("{}: {why}", to.host())))?;
        let (mut stream, target) = match self.connect(to).await {
            Ok(connected) => connected,
            Err(why) => return passed(JoinStep::Tcp, Err(why.to_string())).and(None),
        };
        passed(JoinStep::Tcp, Ok(format!("connected to {}", target.socket)));
        let (outcome, refusal) = match Box::pin(self.security.sibling().start(&mut stream, &target, command, None))
            .await
        {
            Ok(server) => {
                (Ok(server.method().map_or("none was demanded".into(), |method| format!("by {method}"))), None)
            }
            Err(SecurityError::Unwelcome { user, .. }) if user == "unauthenticated@unmapped" => {
                (Err("the worker proved no identity, and strangers are not allowed".into()), None)
            }
            Err(why @ SecurityError::Unwelcome { .. }) => (Ok("the server knows who this is".into()), Some(why)),
            Err(why @ SecurityError::Denied { .. }) => (Ok("this worker knows who the server is".into()), Some(why)),
            Err(why) => (Err(why.to_string()), None),
        };
        passed(JoinStep::Authentication, outcome)?;
        refusal.map_or(Some(stream), |why| passed(JoinStep::Authorization, Err(why.to_string())).and(None))
    }
}
