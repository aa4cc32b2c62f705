//! Archived ads come back whole, and a damaged archive is refused or gives sound ads.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn written(ads: &[Ad]) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut writer = ArchiveWriter::new(&mut bytes);
    for ad in ads {
        writer.ad(ad);
    }
    writer.finish().unwrap();
    bytes
}

fn read(mut bytes: &[u8], count: usize) -> io::Result<Vec<Ad>> {
    let mut reader = ArchiveReader::new(&mut bytes);
    let ads = (0..count).map(|_| reader.ad()).collect::<io::Result<_>>()?;
    reader.finish()?;
    Ok(ads)
}

/// Each ad is an edit of the one before it, or starts afresh.
fn edit_history() -> impl Strategy<Value = Vec<Ad>> {
    let text = prop_oneof!["[1-3]", "\"[aé]{0,70}\"", "A[0-9] \\+ 1"];
    let changes = prop::collection::vec((0..90, prop::option::weighted(0.8, text)), 0..60);
    prop::collection::vec((prop::bool::weighted(0.2), changes), 1..6).prop_map(|steps| {
        let mut ads: Vec<Ad> = Vec::new();
        for (is_fresh, changes) in steps {
            let mut ad = ads.last().filter(|_| !is_fresh).map_or_else(Ad::builder, Ad::edit);
            for (n, text) in changes {
                match text {
                    Some(text) => ad.set_expr(&format!("A{n}"), &crate::Expr::parse(&text).unwrap()),
                    None => ad.remove(&format!("A{n}")),
                };
            }
            ads.push(ad.build());
        }
        ads
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), cases: 200, ..ProptestConfig::default() })]

    #[test]
    fn ads_come_back_with_their_text_and_their_sharing(ads in edit_history()) {
        let back = read(&written(&ads), ads.len()).unwrap();
        let texts = |ads: &[Ad]| ads.iter().map(Ad::to_string).collect::<Vec<_>>();
        let shares_base = |ads: &[Ad]| ads.windows(2).map(|two| Arc::ptr_eq(&two[0].0.base, &two[1].0.base)).collect::<Vec<_>>();
        prop_assert_eq!((texts(&back), shares_base(&back)), (texts(&ads), shares_base(&ads)));
    }

    #[test]
    fn damaged_bytes_give_an_error_or_sound_ads(ads in edit_history(), at: prop::sample::Index, byte: u8) {
        let mut bytes = written(&ads);
        let at = at.index(bytes.len());
        prop_assert!(read(&bytes[..at], ads.len()).is_err());
        bytes[at] = byte;
        for ad in read(&bytes, ads.len()).unwrap_or_default() {
            prop_assert!(ad.iter().all(|one| ad.get(one.name()).map(|found| found.text()) == Some(one.text())));
        }
    }
}

#[test]
fn a_long_value_is_written_once() {
    let long = "x".repeat(1000);
    let ads = ["A", "B", "C"].map(|name| Ad::builder().set(name, long.as_str()).build());
    assert!(written(&ads).len() < 1100);
}

#[test]
fn a_huge_length_and_a_private_name_are_refused() {
    let huge = read(b"\0\0\x01\xff\xff\xff\xff\xff\xff\xff\xff\x7f", 1).unwrap_err();
    assert_eq!(huge.kind(), io::ErrorKind::UnexpectedEof);
    assert!(read(b"\0\0\x01\x07ClaimIt\x051\0\0\0", 1).is_ok());
    assert!(read(b"\0\0\x01\x07ClaimId\x051\0\0\0", 1).unwrap_err().to_string().contains("private name"));
}
