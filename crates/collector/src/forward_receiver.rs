//! The parent's end of `EYRIE_FORWARD`, by which an Eyrie child sends only what has changed in each ad.

use std::sync::Arc;

use eyrie_daemon::{AfterCommand, CommandError, CommandRequest, CpuActivity};
use eyrie_security::Peer;
use eyrie_store::PrivateAd;
use eyrie_wire::{Command, WireError};
use tracing::warn;

use crate::Collector;
use crate::commands::{self, CommandAction};
use crate::forward::delta::{AdParts, DeltaDecoder};
use crate::ownership::SenderAuthority;
use crate::update::AdUpdate;

impl Collector {
    /// `EYRIE_FORWARD`: batches and their secrets in; for each batch, the number of its items that were refused out.
    pub(crate) async fn serve_child(self: Arc<Self>, request: CommandRequest) -> Result<AfterCommand, CommandError> {
        let peer = request.peer().clone();
        let mut decoder = DeltaDecoder::new();
        let mut stream = request.into_lasting_stream()?;
        while stream.readable().await.is_ok() {
            let mut message = stream.receive().await?;
            let batch = message.blob()?.to_vec();
            let secrets = message.secret()?;
            let decode = move |_: &Self| decoder.decode(&batch, &secrets).map(|items| (decoder, items));
            let decoded = self.off_thread(CpuActivity::Updates, decode).await.flatten();
            let (advanced, items) =
                decoded.ok_or(WireError::Malformed("a batch of changes that does not fit those before it"))?;
            decoder = advanced;
            let allowed = self.allowed_commands(&items, &peer).await?;
            let authority = self.authority_of(&peer).await;
            let peer = peer.clone();
            let take = move |collector: &Self| {
                let taken = items.into_iter().map(|(command, parts)| {
                    allowed.contains(&command) && collector.take_item(command, parts, &peer, authority)
                });
                taken.filter(|is_taken| !is_taken).count()
            };
            let refused = self.off_thread(CpuActivity::Updates, take).await.unwrap_or(0);
            stream.send(stream.message().int(refused as i64)).await?;
        }
        Ok(AfterCommand::Close)
    }

    /// Those of a batch's commands that the child may send. Each needs the level that it would need by itself, under the
    /// present config.
    async fn allowed_commands(&self, items: &[(Command, AdParts)], peer: &Peer) -> Result<Vec<Command>, WireError> {
        let mut judged = Vec::new();
        let mut allowed = Vec::new();
        for &(command, _) in items {
            if judged.contains(&command) {
                continue;
            }
            judged.push(command);
            let levels =
                commands::levels_to_change(command).ok_or(WireError::Malformed("a command that changes no ad"))?;
            match self.daemon.security().authorize(peer, levels).await {
                Ok(()) => allowed.push(command),
                Err(why) => warn!(peer = %peer.socket(), "a forwarded {command} is refused: {why}"),
            }
        }
        Ok(allowed)
    }

    /// Applies one update or invalidation. False if it is refused.
    fn take_item(&self, command: Command, parts: AdParts, peer: &Peer, authority: SenderAuthority) -> bool {
        let mut parts = parts.into_iter();
        let (ad, secrets) = parts.next().unwrap_or_default();
        if let Some(CommandAction::Invalidate(kind)) = CommandAction::of(command) {
            self.invalidate(kind, &ad, peer, authority).log(peer);
            return true;
        }
        let private = if command == Command::UPDATE_STARTD_AD { parts.next() } else { None };
        let private = private
            .map(|(rest, secrets)| PrivateAd { rest: Some(rest).filter(|ad| ad.iter().next().is_some()), secrets });
        let outcome = self.take_update(&AdUpdate { command, ad: ad.clone(), secrets, private }, peer, authority);
        if let Err(why) = &outcome {
            warn!(peer = %peer.socket(), user = peer.user(), "a forwarded {command} is ignored: {why}");
            self.note_refusal(why, Some(&ad), peer);
        }
        outcome.is_ok()
    }
}
