//! Tries the steps by which a worker joins a pool, one at a time, so that `eyrie doctor` can say which one fails.

use eyrie_security::SecurityError;
use eyrie_wire::ccb::{CcbMessage, MAX_CCB_MESSAGE};
use eyrie_wire::{Address, Command, Stream, WireError};

use super::DaemonClient;

/// The steps, in their order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum JoinStep {
    /// Looking up the server's name.
    Name,
    Tcp,
    Authentication,
    Authorization,
    /// Registering with a broker.
    Ccb,
}

/// Each step that was tried, with a sentence on what it found or why it failed. Only the last can have failed.
pub type JoinCheck = Vec<(JoinStep, Result<String, String>)>;

impl DaemonClient {
    /// Checks that this host could advertise a startd and a master to a collector. It advertises nothing.
    pub async fn check_update(&self, collector: &Address) -> JoinCheck {
        let mut steps = JoinCheck::new();
        if self.check_start(&mut steps, collector, Command::DC_NOP_ADVERTISE_STARTD).await.is_some() {
            let outcome = match self.dial(collector, Command::DC_NOP_ADVERTISE_MASTER, None).await {
                Ok(_) => Ok("it may advertise a startd and a master".into()),
                Err(why) => Err(format!("it may advertise a startd, but not a master: {why}")),
            };
            steps.push((JoinStep::Authorization, outcome));
        }
        steps
    }

    /// Checks that this host could register with a broker. It does register, and then hangs up.
    pub async fn check_registration(&self, broker: &Address) -> JoinCheck {
        let mut steps = JoinCheck::new();
        if let Some(stream) = self.check_start(&mut steps, broker, Command::CCB_REGISTER).await {
            steps.push((JoinStep::Authorization, Ok("it may register".into())));
            let outcome = match register(stream).await {
                Ok(ccbid) => Ok(format!("registered as {ccbid}")),
                Err(why) => Err(format!("the broker gave no id: {why}")),
            };
            steps.push((JoinStep::Ccb, outcome));
        }
        steps
    }

    /// Starts a command in a new session. If that succeeds, the last step that it adds is authentication.
    async fn check_start(&self, steps: &mut JoinCheck, server: &Address, command: Command) -> Option<Stream> {
        let server = &*match self.locate(server).await {
            Ok(located) => located,
            Err(why) => {
                steps.push((JoinStep::Name, Err(why.to_string())));
                return None;
            }
        };
        match self.resolve(server).await {
            Ok(sockets) => {
                let ips = Vec::from_iter(sockets.iter().map(|socket| socket.ip().to_string()));
                steps.push((JoinStep::Name, Ok(ips.join(", "))));
            }
            Err(why) => {
                steps.push((JoinStep::Name, Err(format!("{}: {why}", server.host()))));
                return None;
            }
        }
        let (mut stream, target) = match self.connect(server).await {
            Ok(connected) => connected,
            Err(why) => {
                steps.push((JoinStep::Tcp, Err(why.to_string())));
                return None;
            }
        };
        steps.push((JoinStep::Tcp, Ok(format!("connected to {}", target.socket))));
        match Box::pin(self.security.sibling().start(&mut stream, &target, command, None)).await {
            Ok(peer) => {
                let method = peer.method().map_or("none was demanded".into(), |method| format!("by {method}"));
                steps.push((JoinStep::Authentication, Ok(method)));
                Some(stream)
            }
            Err(why) => {
                add_failed_handshake(steps, &why);
                None
            }
        }
    }
}

/// A handshake covers two steps, and its error tells which of them failed.
fn add_failed_handshake(steps: &mut JoinCheck, why: &SecurityError) {
    let authentication = match why {
        SecurityError::DeniedByServer { user, .. } if user == "unauthenticated@unmapped" => {
            Err("the worker proved no identity, and strangers are not allowed".into())
        }
        SecurityError::DeniedByServer { .. } => Ok("the server knows who this is".into()),
        SecurityError::Denied { .. } => Ok("this worker knows who the server is".into()),
        _ => Err(why.to_string()),
    };
    let is_authenticated = authentication.is_ok();
    steps.push((JoinStep::Authentication, authentication));
    if is_authenticated {
        steps.push((JoinStep::Authorization, Err(why.to_string())));
    }
}

/// Gives the CCBID that the broker grants.
async fn register(mut broker: Stream) -> Result<String, WireError> {
    broker.set_limit(MAX_CCB_MESSAGE);
    let registration = CcbMessage { name: "eyrie doctor".into(), ..CcbMessage::of(Command::CCB_REGISTER) };
    broker.send(registration.write(&mut broker.message())).await?;
    Ok(CcbMessage::read(&mut broker.receive().await?)?.ccbid)
}
