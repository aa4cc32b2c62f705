//! Taking an ad in: `UPDATE_*_AD` and `MERGE_STARTD_AD`.

use std::sync::Arc;

use eyrie_classad::{Ad, Name, Secrets, peek_line};
use eyrie_daemon::{AfterCommand, CommandError, CommandRequest, CpuActivity};
use eyrie_host::now;
use eyrie_security::Peer;
use eyrie_store::{AdKind, AdRecord, PrivateAd};
use eyrie_wire::{Command, Message};
use tracing::{debug, warn};

use crate::admission::{UpdateRefusal, admit};
use crate::commands::CommandAction;
use crate::departure::StoredUpdate;
use crate::forward::trail;
use crate::ownership::{SenderAuthority, may_send_own_submitter};
use crate::{Collector, private_ad, stamp};

/// A message longer than this is parsed away from the I/O threads.
const LARGE_UPDATE: usize = 128 << 10;

/// An update as it arrived, before anything is checked.
pub(crate) struct AdUpdate {
    pub(crate) command: Command,
    pub(crate) ad: Ad,
    pub(crate) secrets: Secrets,
    pub(crate) private: Option<PrivateAd>,
}

impl Collector {
    /// An ad in, and after a slot perhaps its private ad; nothing out, except for the command that asks to be
    /// acknowledged. A bad ad costs only itself, so the connection stays for the next.
    pub(crate) async fn serve_update(
        self: Arc<Self>,
        mut request: CommandRequest,
    ) -> Result<AfterCommand, CommandError> {
        let command = request.command();
        let peer = request.peer().clone();
        let is_open_to_all = command == Command::UPDATE_OWN_SUBMITTOR_AD;
        if is_open_to_all && !may_send_own_submitter(&peer) {
            let needs = "it takes an authenticated user, whose token, if it has scopes, has ADVERTISE_SCHEDD or WRITE";
            return Err(CommandError::Refused(needs.into()));
        }
        let message = request.receive().await?;
        let is_large = message.remaining() > LARGE_UPDATE;
        let sender = peer.clone();
        let work = move |collector: &Self| {
            let update = collector.read(command, message)?;
            let outcome = collector.take_update(&update, &sender, SenderAuthority::OwnAds);
            Ok((update, outcome))
        };
        let read = if is_large { self.off_thread(CpuActivity::Updates, work).await } else { Some(work(&self)) };
        let refuse = |why: UpdateRefusal, ad: Option<&Ad>| {
            warn!(peer = %peer.socket(), user = peer.user(), "{command} ignored: {why}");
            self.note_refusal(&why, ad, &peer);
        };
        let mut taken = false;
        match read {
            Some(Ok((update, mut outcome))) => {
                // Few updates need more authority, so the others are spared the access lists.
                if matches!(outcome, Err(UpdateRefusal::AnothersAd { .. } | UpdateRefusal::WrongType { .. }))
                    && Box::pin(self.authority_of(&peer)).await == SenderAuthority::AllAds
                {
                    outcome = self.take_update(&update, &peer, SenderAuthority::AllAds);
                }
                taken = outcome.is_ok();
                match outcome {
                    Ok(Some(stored)) => self.watch_sender(&mut request, &stored),
                    Ok(None) => {}
                    Err(why) => refuse(why, Some(&update.ad)),
                }
            }
            Some(Err(why)) => refuse(why, None),
            // The work was cut short.
            None => {}
        }
        if command != Command::UPDATE_STARTD_AD_WITH_ACK && (taken || !is_open_to_all) {
            return Ok(request.keep_open());
        }
        if taken {
            let stream = request.stream()?;
            stream.send(stream.message().int(1)).await?;
        }
        Ok(AfterCommand::Close)
    }

    /// Parses an update so that its ad shares storage with the stored ads that are most like it.
    fn read(&self, command: Command, mut message: Message) -> Result<AdUpdate, UpdateRefusal> {
        let malformed =
            |name: Option<&str>, cause| UpdateRefusal::Malformed { name: name.unwrap_or("nothing").into(), cause };
        let lines = message.ad_lines().map_err(|cause| malformed(None, cause))?;
        // These are only a guess at who the sender is, which is enough to find the ads that it can share storage with.
        let my_type = peek_line(&lines, "MyType");
        let name = peek_line(&lines, "Name");
        let address = peek_line(&lines, "MyAddress");
        let unquoted = |text| str::trim_matches(text, '"');
        let kind = kind_of(command, my_type.map(unquoted));
        let previous = kind.as_ref().zip(name).and_then(|(kind, name)| self.store.get(kind, unquoted(name)));
        let sibling = kind.and_then(|kind| self.store.latest_from(&kind, address.unwrap_or("")));
        let relatives: Vec<_> = previous.iter().chain(&sibling).map(|record| &record.ad).collect();
        let (ad, secrets) = Ad::from_lines(&lines, &relatives).map_err(|cause| malformed(name, cause.into()))?;

        let has_private = command == Command::UPDATE_STARTD_AD && !message.is_finished();
        let private = has_private.then(|| private_ad::read(&mut message, previous.iter().chain(&sibling))).transpose();
        let private = private.map_err(|cause| malformed(ad.attribute("Name").map(|name| name.text()), cause))?;
        Ok(AdUpdate { command, ad, secrets, private })
    }

    /// Checks, stamps, stores and forwards an ad. `None` for a merge, and for a forwarded ad that is a repeat or out of
    /// date.
    pub(crate) fn take_update(
        &self,
        update: &AdUpdate,
        peer: &Peer,
        authority: SenderAuthority,
    ) -> Result<Option<StoredUpdate>, UpdateRefusal> {
        let &AdUpdate { command, ref ad, ref secrets, ref private } = update;
        let settings = self.settings();
        let now = now();
        let kind = kind_of(command, ad.string("MyType").as_deref()).ok_or(UpdateRefusal::Nameless("MyType"))?;
        let key = kind.key(ad).map_err(UpdateRefusal::Nameless)?;
        if !authority.allows_type(&kind, ad) {
            let my_type = ad.attribute("MyType").map_or("", |my_type| my_type.text());
            return Err(UpdateRefusal::WrongType { name: key, my_type: my_type.into() });
        }
        if command == Command::UPDATE_OWN_SUBMITTOR_AD && !is_own(ad, peer) {
            return Err(UpdateRefusal::NotOwn(key));
        }
        // A merge may well be an edited copy of an ad from a parent.
        if command != Command::MERGE_STARTD_AD && trail::has(ad, &self.mark) {
            debug!(peer = %peer.socket(), "the ad of {key:?} was forwarded in a circle");
            return Ok(None);
        }
        if kind == AdKind::Collector && self.is_name_of_ancestor(&key) {
            return Err(UpdateRefusal::NameOfAncestor(key));
        }
        let mut stamped = ad.edit();
        stamp::sender(&mut stamped, peer);
        if command == Command::MERGE_STARTD_AD {
            self.admit(&kind, &key, &stamped.build(), peer, now)?;
            self.merge(key, ad, secrets)?;
            return Ok(None);
        }
        let previous = self.store.get(&kind, &key);
        let barred_by = |record: &AdRecord| authority.update_barred_by(record, peer.user(), now);
        if let Some(owner) = previous.as_deref().and_then(barred_by) {
            return Err(UpdateRefusal::AnothersAd { name: key, owner });
        }
        if previous.as_ref().is_some_and(|previous| trail::is_overtaken(ad, &previous.ad)) {
            return Ok(None);
        }
        let sequence = stamp::UpdateSequence::between(previous.as_ref().map(|record| &record.ad), ad);
        if settings.count_updates {
            sequence.write(&mut stamped);
        }
        if ad.attribute("LastHeardFrom").is_none() {
            stamped.set("LastHeardFrom", now);
        }
        if command == Command::UPDATE_STARTD_AD_WITH_ACK
            && self.top().journal.is_some()
            && ad.boolean("Offline").is_none()
        {
            crate::offline::mark_offline(&mut stamped, settings.offline_lifetime, now);
        }
        let ad = stamped.build();
        self.admit(&kind, &key, &ad, peer, now)?;

        if kind == AdKind::Negotiator && settings.only_one_negotiator {
            self.remove_where(&kind, |record| *record.key != *key);
        }
        let expires = settings.expiry(&ad, now);
        let origin = self.origin;
        if kind == AdKind::Slot
            && let Some(ad) = stamp::daemon_ad_for_old_startd(&ad)
            && self.store.get(&AdKind::StartDaemon, &key).is_none_or(|daemon| barred_by(&daemon).is_none())
        {
            let record =
                AdRecord { key: key.as_str().into(), ad, secrets: secrets.clone(), private: None, expires, origin };
            self.store.put(&AdKind::StartDaemon, record)?;
        }
        // A dynamic slot says nothing new of where its worker is.
        if kind == AdKind::Slot && previous.is_none() && ad.attribute("DynamicSlot").is_none() {
            self.note_arrival(&ad, peer);
        }
        // A forwarder may leave out the private ad of a claimed slot.
        let private = private.clone().or_else(|| previous.as_ref()?.private.clone());
        let secrets = secrets.clone();
        let replaced =
            self.store.put(&kind, AdRecord { key: key.as_str().into(), ad, secrets, private, expires, origin })?;
        self.forward_update(&kind, &key, replaced.as_deref());
        for collector in self.lineage() {
            let window = collector.settings.read().window;
            collector.stats.lock().count_update(&kind, sequence.lost(), now, window);
        }
        Ok(Some(StoredUpdate { kind, key, replaced }))
    }

    /// Tests an ad against each collector up the tree. To those above this one, the sender is their child.
    fn admit(&self, kind: &AdKind, key: &str, ad: &Ad, peer: &Peer, now: i64) -> Result<(), UpdateRefusal> {
        let mut below = self.settings();
        admit(&below, kind, key, ad, now)?;
        for settings in self.lineage().skip(1).map(Self::settings) {
            if settings.admit.is_some() && settings.admit != below.admit {
                let mut relayed = ad.edit();
                stamp::sender(&mut relayed, &Peer::family(peer.socket()));
                admit(&settings, kind, key, &relayed.build(), now)?;
                below = settings;
            }
        }
        Ok(())
    }

    /// `MERGE_STARTD_AD`: sets some attributes in a slot's ad. It tries again if an update gets in between.
    fn merge(&self, key: String, changes: &Ad, secrets: &Secrets) -> Result<(), UpdateRefusal> {
        let mut changes = changes.edit();
        let kept = ["MyType", "TargetType", "AuthenticatedIdentity", "AuthenticationMethod", trail::ATTRIBUTE];
        let changes = kept.into_iter().fold(&mut changes, |changes, name| changes.remove(name)).build();
        while let Some(old) = self.get(&AdKind::Slot, &key) {
            let ad = old.ad.edit().merge(&changes).build();
            // The expiry stays unless the merge renews the ad, since it may have come from the `CLASSAD_LIFETIME` of a
            // view.
            let is_renewed = ["LastHeardFrom", "ClassAdLifetime"].iter().any(|name| changes.attribute(name).is_some());
            let expires = if is_renewed { self.settings().expiry(&ad, now()) } else { old.expires };
            let secrets = old.secrets.merged(secrets);
            if self.store.replace(&AdKind::Slot, &old, Some(AdRecord { ad, secrets, expires, ..(*old).clone() })) {
                self.forward_update(&AdKind::Slot, &key, None);
                return Ok(());
            }
        }
        Err(UpdateRefusal::NothingToMerge(key))
    }
}

/// The kind of ad that an update command carries. `None` for a generic ad without a `MyType`.
fn kind_of(command: Command, my_type: Option<&str>) -> Option<AdKind> {
    match CommandAction::of(command)? {
        CommandAction::Update(Some(AdKind::Slot))
            if command != Command::MERGE_STARTD_AD
                && my_type.is_some_and(|name| name.eq_ignore_ascii_case("StartD")) =>
        {
            Some(AdKind::StartDaemon)
        }
        CommandAction::Update(kind) => kind.or_else(|| Some(AdKind::Generic(Name::new(my_type?)))),
        _ => None,
    }
}

/// Whether a submitter ad, which is named `group.user@domain`, is that of the user who sends it.
fn is_own(ad: &Ad, peer: &Peer) -> bool {
    let name = ad.string("Name").unwrap_or_default();
    let owner = name.split('@').next().and_then(|name| name.rsplit('.').next());
    owner == peer.user().split('@').next()
}
