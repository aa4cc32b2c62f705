//! The commands with which peers get IDTOKENS. `condor_token_fetch` gets one at once, for the name that it has proved.
//! `condor_token_request` may ask for any name, and waits for approval.

use eyrie_classad::Ad;
use eyrie_wire::{Command, Message, WireError};
use tracing::info;

use crate::level::AccessLevel;
use crate::peer::Peer;
use crate::security::Security;
use crate::security_ad::read_security_ad;
use crate::token_grant::TokenCommandError;

impl Security {
    /// The ads that answer one of the `DC_*_TOKEN*` commands, a message each. They may hold a token.
    pub async fn answer_token_command(
        &self,
        command: Command,
        mut payload: Message,
        peer: &Peer,
    ) -> Result<Vec<Ad>, WireError> {
        let request_ad = read_security_ad(&mut payload)?;
        match self.token_answers(command, &request_ad, peer).await {
            Ok(answers) => Ok(answers),
            Err(why) => {
                info!(peer = %peer.socket, user = peer.user(), "{command} refused: {why}");
                let mut refusal = Ad::builder();
                refusal.set("ErrorCode", why.code()).set("ErrorString", why.to_string()).set("Owner", 0);
                Ok(vec![refusal.build()])
            }
        }
    }

    pub(crate) async fn token_answers(
        &self,
        command: Command,
        request_ad: &Ad,
        peer: &Peer,
    ) -> Result<Vec<Ad>, TokenCommandError> {
        let settings = self.settings();
        let now = (self.clock)();
        // Anyone may ask, but only over a connection that is as strong as DAEMON's policy demands.
        if command != Command::DC_AUTO_APPROVE_TOKEN_REQUEST
            && settings.check_policy(peer, AccessLevel::Daemon).is_err()
        {
            return Err(TokenCommandError::Needs("the authentication and encryption of SEC_DAEMON_*"));
        }
        if command == Command::DC_GET_SESSION_TOKEN {
            return Ok(vec![Ad::builder().set("Token", settings.fetch(request_ad, peer, now)?).build()]);
        }
        if !settings.issuing.takes_requests {
            return Err(TokenCommandError::Disabled("SEC_ENABLE_TOKEN_REQUEST"));
        }
        let is_public = [Command::DC_START_TOKEN_REQUEST, Command::DC_FINISH_TOKEN_REQUEST].contains(&command);
        if !is_public && command != Command::DC_AUTO_APPROVE_TOKEN_REQUEST && peer.identity.is_anonymous() {
            return Err(TokenCommandError::Needs("a login that maps to a user"));
        }
        let is_administrator = !is_public && self.authorize(peer, &[AccessLevel::Administrator]).await.is_ok();
        let mut requests = self.requests.lock();
        let mut handler = requests.handler(&settings, peer, is_administrator, now);
        // An owner of 0 ends a list.
        let done = Ad::builder().set("ErrorCode", 0).set("Owner", 0).build();
        Ok(match command {
            Command::DC_START_TOKEN_REQUEST => vec![handler.start(request_ad)?],
            Command::DC_FINISH_TOKEN_REQUEST => vec![handler.finish(request_ad)?],
            Command::DC_LIST_TOKEN_REQUEST => handler.list(request_ad).chain([done]).collect(),
            Command::DC_APPROVE_TOKEN_REQUEST => {
                handler.approve(request_ad)?;
                vec![done]
            }
            _ => {
                handler.add_rule(request_ad)?;
                vec![done]
            }
        })
    }
}
