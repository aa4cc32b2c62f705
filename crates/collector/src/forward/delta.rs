//! The format of `EYRIE_FORWARD`: each ad as its differences from the last version that went by the same connection.
//!
//! Both ends keep that version, under a number. A batch is NUL-ended fields, deflated as one stream for the whole
//! connection. Each item is `COMMAND NUMBER BASE PARTS`, and then for each part its lines and an empty field. A line is
//! `Name = value` to set an attribute, `-Name` to remove one, or `*Name SOURCE KEPT NEW` for a secret.
//!
//! A secret starts with `KEPT` bytes of its old value, or of the secret before it if `SOURCE` is 1, and its `NEW` bytes
//! travel beside the batch. They are never compressed, since a batch's size would tell how much of them another ad had
//! guessed.

use std::io::{self, Write};

use eyrie_classad::{Ad, Secrets};
use eyrie_host::hash::SipHashMap;
use eyrie_wire::Command;
use flate2::Compression;
use flate2::write::{DeflateDecoder, DeflateEncoder};

use super::backlog::AdId;

const MAX_NUMBERS: usize = 4_000_000;
/// The most bytes that the kept ads would take if each were whole, which is about 300,000 real slots.
const MAX_KEPT_BYTES: usize = 8 << 30;
/// The most bytes that a batch's ads would take if each were whole. A sender stops at half of it.
const MAX_BYTES: usize = 64 << 20;
/// A sender also stops at so many bytes of differences, to fit in one message.
const FULL_BATCH_BYTES: usize = 2 << 20;
const MAX_ITEMS: usize = 4096;
/// The number under which an ad goes that is not worth keeping.
const SCRATCH: usize = 0;

/// An ad, and after a slot perhaps its private ad.
pub(crate) type AdParts = Vec<(Ad, Secrets)>;

pub(crate) struct DeltaEncoder {
    bases: BaseAds,
    /// The number under which each ad is kept.
    numbers: SipHashMap<AdId, usize>,
    /// The numbers that can be used again.
    free: Vec<usize>,
    /// With so many numbers in use, it is time to look for ads that have expired.
    prune_at: usize,
    /// The number of the last ad that was sent.
    latest: usize,
    deflater: DeflateEncoder<Vec<u8>>,
    fields: String,
    secrets: String,
    /// The size of the present batch's ads when they are whole.
    size: usize,
}

pub(crate) struct DeltaDecoder {
    bases: BaseAds,
    inflater: DeflateDecoder<BoundedBuffer>,
}

/// The last version of each ad, with its size, by its number. Both ends have the same.
struct BaseAds {
    all: Vec<(AdParts, usize)>,
    /// How many more bytes may be kept.
    room: usize,
}

/// A buffer that refuses to grow beyond [`MAX_BYTES`], whatever a batch inflates to.
#[derive(Default)]
struct BoundedBuffer(Vec<u8>);

impl DeltaEncoder {
    pub(crate) fn new() -> Self {
        Self {
            bases: BaseAds::new(),
            numbers: SipHashMap::default(),
            free: Vec::new(),
            prune_at: 0,
            latest: SCRATCH,
            deflater: DeflateEncoder::new(Vec::new(), Compression::default()),
            fields: String::new(),
            secrets: String::new(),
            size: 0,
        }
    }

    pub(crate) fn update(&mut self, command: Command, id: AdId, parts: AdParts) {
        let known = self.numbers.remove(&id);
        let size = size(&parts);
        self.free.extend(known);
        let number = self.free.last().copied().unwrap_or(self.bases.all.len());
        let number = if self.bases.admits(number, size) { number } else { SCRATCH };
        if number != SCRATCH {
            self.free.pop();
            self.numbers.insert(id, number);
        }
        // A new ad is most like the one before it, which is often of the same machine.
        self.put(command, number, known.unwrap_or(self.latest), parts, size);
        self.latest = number;
    }

    pub(crate) fn invalidate(&mut self, command: Command, id: &AdId, query: Ad) {
        self.free.extend(self.numbers.remove(id));
        let parts = vec![(query, Secrets::default())];
        let size = size(&parts);
        self.put(command, SCRATCH, SCRATCH, parts, size);
    }

    /// Now and then, frees the numbers of the ads that are gone.
    pub(crate) fn prune(&mut self, is_live: impl Fn(&AdId) -> bool) {
        if self.numbers.len() > self.prune_at {
            self.free.extend(self.numbers.extract_if(|id, _| !is_live(id)).map(|(_, number)| number));
            self.prune_at = self.numbers.len() * 3 / 2 + 100;
        }
    }

    pub(crate) fn is_full(&self) -> bool {
        self.size >= MAX_BYTES / 2 || self.fields.len() + self.secrets.len() >= FULL_BATCH_BYTES
    }

    /// Ends the batch, and returns it with its secrets.
    pub(crate) fn finish(&mut self) -> io::Result<(Vec<u8>, String)> {
        self.deflater.write_all(std::mem::take(&mut self.fields).as_bytes())?;
        self.deflater.flush()?;
        self.size = 0;
        Ok((std::mem::take(self.deflater.get_mut()), std::mem::take(&mut self.secrets)))
    }

    /// Writes an item as its differences from the ad numbered `base`, and keeps it under its own number.
    fn put(&mut self, command: Command, number: usize, base: usize, parts: AdParts, size: usize) {
        let fields = &mut self.fields;
        let nothing = (Ad::default(), Secrets::default());
        let mut field = |pieces: &[&str]| fields.extend(pieces.iter().copied().chain(["\0"]));
        field(&[&format!("{} {number} {base} {}", command.0, parts.len())]);
        for (at, (ad, secrets)) in parts.iter().enumerate() {
            let (old, old_secrets) = self.bases.all[base].0.get(at).unwrap_or(&nothing);
            for attribute in ad.differences_from(old).iter() {
                field(&[attribute.name().as_str(), " = ", attribute.text()]);
            }
            for removed in old.iter().filter(|attribute| ad.get(attribute.name()).is_none()) {
                field(&["-", removed.name().as_str()]);
            }
            let mut before = String::new();
            let old_secrets = texts(old_secrets);
            for (name, text) in secrets.expose_all() {
                let sources = [old_secrets.get(name.as_str()).map_or("", |old| old), &before];
                let kept = sources.map(|source| {
                    text.floor_char_boundary(source.bytes().zip(text.bytes()).take_while(|(a, b)| a == b).count())
                });
                let source = usize::from(kept[1] > kept[0]);
                field(&[&format!("*{name} {source} {} {}", kept[source], text.len() - kept[source])]);
                self.secrets += &text[kept[source]..];
                before = text.into();
            }
            field(&[]);
        }
        self.size += size;
        self.bases.keep(number, parts, size);
    }
}

impl DeltaDecoder {
    pub(crate) fn new() -> Self {
        Self { bases: BaseAds::new(), inflater: DeflateDecoder::new(BoundedBuffer::default()) }
    }

    /// The items of a batch. `None` if no encoder would have made it, after which the two ends are out of step for
    /// good.
    pub(crate) fn decode(&mut self, batch: &[u8], mut secrets: &str) -> Option<Vec<(Command, AdParts)>> {
        self.inflater.write_all(batch).and_then(|()| self.inflater.flush()).ok()?;
        let text = String::from_utf8(std::mem::take(&mut self.inflater.get_mut().0)).ok()?;
        let mut fields = text.split_terminator('\0');
        let mut items = Vec::new();
        let mut room = MAX_BYTES;
        while let Some(heading) = fields.next() {
            let [command, number, base, count] = numbers(heading)?;
            if !(1..=2).contains(&count) || items.len() >= MAX_ITEMS {
                return None;
            }
            let base = &self.bases.all.get(base)?.0;
            let nothing = (Ad::default(), Secrets::default());
            let mut part = |at: usize| {
                let lines = fields.by_ref().take_while(|line| !line.is_empty());
                rebuild(base.get(at).unwrap_or(&nothing), lines, &mut secrets)
            };
            let parts = (0..count).map(&mut part).collect::<Option<AdParts>>()?;
            let size = size(&parts);
            room = room.checked_sub(size)?;
            if !self.bases.admits(number, size) {
                return None;
            }
            self.bases.keep(number, parts.clone(), size);
            items.push((Command(command.try_into().ok()?), parts));
        }
        Some(items)
    }
}

/// Applies the lines of one part to its base. `new` is the rest of the batch's secret bytes.
fn rebuild<'a>(
    (old, old_secrets): &(Ad, Secrets),
    changes: impl Iterator<Item = &'a str>,
    new: &mut &str,
) -> Option<(Ad, Secrets)> {
    let mut ad = old.edit();
    let mut lines = Vec::<std::borrow::Cow<[u8]>>::new();
    let mut before = String::new();
    let mut room = MAX_BYTES;
    let old_secrets = texts(old_secrets);
    for (count, line) in changes.enumerate() {
        if count >= 3 * eyrie_classad::MAX_ATTRIBUTES {
            return None;
        }
        if let Some(name) = line.strip_prefix('-') {
            ad.remove(name);
        } else if let Some((name, recipe)) = line.strip_prefix('*').and_then(|line| line.split_once(' ')) {
            let [source, kept, length] = numbers(recipe)?;
            let source = if source == 1 { &before } else { old_secrets.get(name).map_or("", |old| old) };
            let (rest, unused) = new.split_at_checked(length)?;
            *new = unused;
            before = [source.get(..kept)?, rest].concat();
            room = room.checked_sub(before.len())?;
            lines.push(format!("{name} = {before}").into_bytes().into());
        } else {
            lines.push(line.as_bytes().into());
        }
    }
    let (changed, secrets) = Ad::from_lines(&lines, &[]).ok()?;
    let ad = ad.merge(&changed).build();
    // Each ad is stored as an edit of another, so differences would pile up. An ad that has drifted far, or is a
    // daemon's first, becomes a base of its own.
    let is_new_base = changed.attribute("MyAddress").is_some() || ad.has_drifted();
    Some((if is_new_base { ad.rebased() } else { ad }, secrets))
}

fn texts(secrets: &Secrets) -> SipHashMap<&str, std::borrow::Cow<'_, str>> {
    secrets.expose_all().map(|(name, text)| (name.as_str(), text)).collect()
}

fn numbers<const N: usize>(text: &str) -> Option<[usize; N]> {
    text.splitn(N, ' ').map(|word| word.parse().ok()).collect::<Option<Vec<_>>>()?.try_into().ok()
}

fn size(parts: &AdParts) -> usize {
    let public = parts
        .iter()
        .flat_map(|(ad, _)| ad.iter())
        .map(|attribute| attribute.name().as_str().len() + attribute.text().len());
    public.chain(parts.iter().flat_map(|(_, secrets)| secrets.expose_all()).map(|(_, text)| text.len())).sum()
}

impl BaseAds {
    fn new() -> Self {
        Self { all: vec![Default::default()], room: MAX_KEPT_BYTES }
    }

    fn admits(&self, number: usize, size: usize) -> bool {
        let freed = self.all.get(number).map_or(0, |(_, size)| *size);
        number == SCRATCH || number <= self.all.len() && number < MAX_NUMBERS && size <= self.room + freed
    }

    fn keep(&mut self, number: usize, parts: AdParts, size: usize) {
        self.all.resize_with(self.all.len().max(number + 1), Default::default);
        let (_, freed) = std::mem::replace(&mut self.all[number], (parts, size));
        if number != SCRATCH {
            self.room = self.room + freed - size;
        }
    }
}

impl Write for BoundedBuffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_BYTES {
            Err(io::ErrorKind::FileTooLarge.into())
        } else {
            self.0.write(bytes)
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use eyrie_store::AdKind;
    use proptest::collection::{btree_map, vec};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn part(lines: BTreeMap<String, String>) -> (Ad, Secrets) {
        Ad::from_lines(&Vec::from_iter(lines.iter().map(|(name, text)| format!("{name} = {text}"))), &[]).unwrap()
    }

    fn plain(parts: &AdParts) -> Vec<BTreeMap<String, String>> {
        let secret = |secrets: &Secrets| {
            Vec::from_iter(secrets.expose_all().map(|(name, text)| (name.to_string(), text.into())))
        };
        parts
            .iter()
            .map(|(ad, secrets)| {
                ad.iter()
                    .map(|attribute| (attribute.name().to_string(), attribute.text().into()))
                    .chain(secret(secrets))
                    .collect()
            })
            .collect()
    }

    fn deflated(fields: &[u8]) -> Vec<u8> {
        let mut deflater = DeflateEncoder::new(Vec::new(), Compression::fast());
        deflater.write_all(fields).and_then(|()| deflater.flush()).unwrap();
        deflater.get_ref().clone()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn the_far_end_gets_exactly_what_was_put_in(batches in vec(vec(
            (0..5u8, any::<bool>(), vec(btree_map("[A-D]|ClaimId|Capability", r#"[1-3]|A \+ 1|"(<a>#)?[éèx]{0,4}""#, 0..6), 1..3)), 0..6), 1..6),
            room in 0..300usize,
        ) {
            let mut encoder = DeltaEncoder::new();
            let mut decoder = DeltaDecoder::new();
            encoder.bases.room = room;
            decoder.bases.room = room;
            for batch in batches {
                let mut sent = Vec::new();
                for (key, is_update, parts) in batch {
                    let id = (AdKind::Slot, key.to_string().into());
                    let mut parts = Vec::from_iter(parts.into_iter().map(part));
                    if is_update {
                        encoder.update(Command::UPDATE_STARTD_AD, id, parts.clone());
                    } else {
                        parts = vec![(parts[0].0.clone(), Secrets::default())];
                        encoder.invalidate(Command::INVALIDATE_STARTD_ADS, &id, parts[0].0.clone());
                    }
                    sent.push((is_update, plain(&parts)));
                }
                encoder.prune_at = 0;
                encoder.prune(|id| &*id.1 != "0");
                let (bytes, secrets) = encoder.finish().unwrap();
                let got = decoder.decode(&bytes, &secrets).unwrap();
                prop_assert_eq!(Vec::from_iter(got.iter().map(|(command, parts)| (*command == Command::UPDATE_STARTD_AD, plain(parts)))), sent);
                prop_assert!(decoder.bases.all.len() <= 6);
            }
        }

        #[test]
        fn nonsense_gives_no_more_items_than_it_has_fields(fields in vec(r"([0-2] ){3}[0-3]||\*ClaimId [01] [0-3] [0-3]|-?A( = 1)?", 0..9)) {
            let items = DeltaDecoder::new().decode(&deflated(fields.join("\0").as_bytes()), "1é1");
            prop_assert!(items.unwrap_or_default().len() <= fields.len());
        }
    }

    #[test]
    fn a_new_claim_id_costs_only_its_new_end_and_stays_out_of_the_compressed_part() {
        let claims = |key| {
            vec![part(
                ["Capability", "ClaimId"].map(|name| (name.into(), format!("\"<10.0.0.1:9618>#1#{key}\""))).into(),
            )]
        };
        let mut encoder = DeltaEncoder::new();
        let mut send = |key| {
            encoder.update(Command::UPDATE_STARTD_AD, (AdKind::Slot, "a".into()), claims(key));
            encoder.finish().unwrap().1
        };
        assert_eq!(["old", "new", "new"].map(&mut send), ["\"<10.0.0.1:9618>#1#old\"", "new\"", ""]);
    }

    #[test]
    fn differences_do_not_pile_up_along_a_link() {
        let mut encoder = DeltaEncoder::new();
        let mut decoder = DeltaDecoder::new();
        for slot in 0..50 {
            let lines = (0..100).map(|name| (format!("A{name}"), u8::from(name / 2 == slot).to_string()));
            encoder.update(
                Command::UPDATE_STARTD_AD,
                (AdKind::Slot, slot.to_string().into()),
                vec![part(lines.collect())],
            );
        }
        let items = decoder.decode(&encoder.finish().unwrap().0, "").unwrap();
        assert_eq!(items.iter().filter(|(_, parts)| !parts[0].0.has_drifted()).count(), 50);
    }

    #[test]
    fn a_batch_that_would_swell_past_the_limit_is_refused() {
        let large = format!("0 0 0 1\0A = \"{}\"\0\0", "x".repeat(1 << 20));
        let copies = |count| {
            DeltaDecoder::new()
                .decode(&deflated((large.clone() + &"0 0 0 1\0\0".repeat(count)).as_bytes()), "")
                .is_some()
        };
        assert_eq!([10, 70].map(copies), [true, false]);
    }
}
