//! Taking an ad in.

use std::sync::Arc;

use eyrie_classad::{Ad, EvalContext, Name, Secrets, peek_line, split_line};
use eyrie_daemon::{AfterCommand, CommandError, CommandRequest, CpuActivity};
use eyrie_host::now;
use eyrie_security::Peer;
use eyrie_store::{AdKind, AdRecord, PrivateAd};
use eyrie_wire::{Command, Message, WireError};
use tracing::{debug, warn};

use crate::commands::CommandAction;
use crate::departure::StoredUpdate;
use crate::forward::trail;
use crate::ownership::{SenderAuthority, may_send_own_submitter};
use crate::{Collector, CollectorSettings, stamp};

/// Reading a message this long would keep other connections waiting.
const LARGE_UPDATE: usize = 128 << 10;
/// A private ad's copies of these are never used: a query gets the slot's.
pub(crate) const INHERITED: [&str; 4] = ["MyType", "Name", "MyAddress", "LastHeardFrom"];

pub(crate) struct AdUpdate {
    pub(crate) command: Command,
    pub(crate) ad: Ad,
    pub(crate) secrets: Secrets,
    pub(crate) private: Option<PrivateAd>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum UpdateRefusal {
    #[error("the ad named {name} is malformed: {cause}")]
    Malformed { name: String, cause: WireError },
    #[error("the ad needs {0}")]
    Nameless(&'static str),
    #[error("COLLECTOR_REQUIREMENTS is not true for {0:?}")]
    Requirements(String),
    #[error("MyAddress and {1} of {0:?} differ, which COLLECTOR_REQUIREMENTS forbids")]
    TwoAddresses(String, &'static str),
    #[error("{0:?} is another user's submitter ad")]
    NotOwn(String),
    #[error(
        "the ad named {name:?} was sent by {owner}, and is theirs until it expires; give the sender another name, or \
         remove that ad as an administrator, or grant DAEMON to a collector that forwards"
    )]
    AnothersAd { name: String, owner: String },
    #[error(
        "the MyType of {name:?} is {my_type:.80}; it must be a plain string, and no type that takes another command"
    )]
    WrongType { name: String, my_type: String },
    #[error("{0:?} is the name of a collector higher up this tree; give the sender its own COLLECTOR_NAME")]
    NameOfAncestor(String),
    #[error("there is no slot {0:?} to merge into")]
    NothingToMerge(String),
    #[error(transparent)]
    Full(#[from] eyrie_store::StoreFull),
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
        let mut taken = None;
        if let Some((update, mut outcome)) = read.and_then(|read| read.map_err(|why| refuse(why, None)).ok()) {
            // Few updates need more authority, so the others are spared the access lists.
            if matches!(outcome, Err(UpdateRefusal::AnothersAd { .. } | UpdateRefusal::WrongType { .. }))
                && Box::pin(self.authority_of(&peer)).await == SenderAuthority::AllAds
            {
                outcome = self.take_update(&update, &peer, SenderAuthority::AllAds);
            }
            taken = outcome.map_err(|why| refuse(why, Some(&update.ad))).ok();
        }
        if let Some(Some(stored)) = &taken {
            self.watch_sender(&mut request, stored);
        }
        let taken = taken.is_some();
        if command != Command::UPDATE_STARTD_AD_WITH_ACK && (taken || !is_open_to_all) {
            return Ok(request.keep_open());
        }
        if taken {
            let stream = request.stream()?;
            stream.send(stream.message().int(1)).await?;
        }
        Ok(AfterCommand::Close)
    }

    fn read(&self, command: Command, mut message: Message) -> Result<AdUpdate, UpdateRefusal> {
        let malformed =
            |name: Option<&str>, cause| UpdateRefusal::Malformed { name: name.unwrap_or("nothing").into(), cause };
        let lines = message.ad_lines().map_err(|cause| malformed(None, cause))?;
        // Only a guess at who this is, to find the stored ads that it can share storage with.
        let [my_type, name, address] = ["MyType", "Name", "MyAddress"].map(|name| peek_line(&lines, name));
        let unquoted = |text| str::trim_matches(text, '"');
        let kind = kind_of(command, my_type.map(unquoted));
        let previous = kind.as_ref().zip(name).and_then(|(kind, name)| self.store.get(kind, unquoted(name)));
        let sibling = kind.and_then(|kind| self.store.latest_from(&kind, address.unwrap_or("")));
        let relatives: Vec<_> = previous.iter().chain(&sibling).map(|record| &record.ad).collect();
        let (ad, secrets) = Ad::from_lines(&lines, &relatives).map_err(|cause| malformed(name, cause.into()))?;

        let has_private = command == Command::UPDATE_STARTD_AD && !message.is_finished();
        let private = has_private.then(|| read_private(&mut message, previous.iter().chain(&sibling))).transpose();
        let private = private.map_err(|cause| malformed(ad.attribute("Name").map(|name| name.text()), cause))?;
        Ok(AdUpdate { command, ad, secrets, private })
    }

    /// `None` for a merge, and for a forwarded ad that is no news.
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
            return self.merge(key, ad, secrets).map(|()| None);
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
        let expires = expiry(&ad, &settings, now);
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

    /// An ad must satisfy each collector up the tree. To those above, its sender is their child.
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

    fn merge(&self, key: String, changes: &Ad, secrets: &Secrets) -> Result<(), UpdateRefusal> {
        let mut changes = changes.edit();
        let kept = ["MyType", "TargetType", "AuthenticatedIdentity", "AuthenticationMethod", trail::ATTRIBUTE];
        let changes = kept.into_iter().fold(&mut changes, |changes, name| changes.remove(name)).build();
        while let Some(old) = self.get(&AdKind::Slot, &key) {
            let ad = old.ad.edit().merge(&changes).build();
            // The slot may have its lifetime from a view.
            let is_renewed = ["LastHeardFrom", "ClassAdLifetime"].iter().any(|name| changes.attribute(name).is_some());
            let expires = if is_renewed { expiry(&ad, &self.settings(), now()) } else { old.expires };
            let secrets = old.secrets.merged(secrets);
            if self.store.replace(&AdKind::Slot, &old, Some(AdRecord { ad, secrets, expires, ..(*old).clone() })) {
                self.forward_update(&AdKind::Slot, &key, None);
                return Ok(());
            }
        }
        Err(UpdateRefusal::NothingToMerge(key))
    }
}

pub(crate) fn expiry(ad: &Ad, settings: &CollectorSettings, now: i64) -> i64 {
    ad.int("LastHeardFrom").unwrap_or(now).saturating_add(ad.int("ClassAdLifetime").unwrap_or(settings.lifetime))
}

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

fn read_private<'a>(
    message: &mut Message,
    relatives: impl Iterator<Item = &'a Arc<AdRecord>>,
) -> Result<PrivateAd, WireError> {
    let mut lines = message.ad_lines()?;
    let is_inherited = |name: &str| INHERITED.iter().any(|inherited| inherited.eq_ignore_ascii_case(name));
    lines.retain(|line| !str::from_utf8(line).ok().and_then(split_line).is_some_and(|(name, _)| is_inherited(name)));
    let relatives: Vec<_> = relatives.filter_map(|record| record.private.as_ref()?.rest.as_ref()).collect();
    let (rest, secrets) = Ad::from_lines(&lines, &relatives)?;
    let has_rest = rest.iter().next().is_some();
    Ok(PrivateAd { rest: has_rest.then_some(rest), secrets })
}

/// A submitter is named `group.user@domain`.
fn is_own(ad: &Ad, peer: &Peer) -> bool {
    let name = ad.string("Name").unwrap_or_default();
    let owner = name.split('@').next().and_then(|name| name.rsplit('.').next());
    owner == peer.user().split('@').next()
}

pub(crate) fn admit(
    settings: &CollectorSettings,
    kind: &AdKind,
    key: &str,
    ad: &Ad,
    now: i64,
) -> Result<(), UpdateRefusal> {
    let Some(requirements) = &settings.admit else { return Ok(()) };
    // The expression may test either address, so both must be the same.
    let other = match kind {
        AdKind::Slot | AdKind::StartDaemon => "StartdIpAddr",
        AdKind::Schedd | AdKind::Submitter => "ScheddIpAddr",
        AdKind::Master => "MasterIpAddr",
        AdKind::Negotiator => "NegotiatorIpAddr",
        AdKind::Collector => "CollectorIpAddr",
        _ => "MyAddress",
    };
    if ad.string(other).is_some_and(|address| Some(address) != ad.string("MyAddress")) {
        return Err(UpdateRefusal::TwoAddresses(key.into(), other));
    }
    let nothing = Ad::default();
    let admitted = requirements.eval(&EvalContext::new(now).my(&nothing).target(ad)).is_true();
    if admitted { Ok(()) } else { Err(UpdateRefusal::Requirements(key.into())) }
}
