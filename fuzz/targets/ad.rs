//! Versions of an ad, with an empty line between them. Each must read the same as a patch over the one before as it
//! does alone, come back from an archive, and evaluate against itself.
#![no_main]

use std::collections::BTreeMap;

use eyrie_classad::{Ad, ArchiveReader, ArchiveWriter, EvalContext, Expr};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = ArchiveReader::new(&mut &*bytes).ad().map(|ad| contents(&ad).len());
    let lines: Vec<_> = bytes.split(|&byte| byte == b'\n').collect();
    let mut last: Option<Ad> = None;
    for version in lines.split(|line| line.is_empty()) {
        let Ok((alone, secrets)) = Ad::from_lines(version, &[]) else { continue };
        let (ad, same_secrets) = Ad::from_lines(version, &Vec::from_iter(&last)).unwrap();
        assert_eq!((contents(&ad), same_secrets), (contents(&alone), secrets));
        assert_eq!(contents(&archived(&ad)), contents(&ad));
        for attribute in ad.iter() {
            let _ = EvalContext::new(0).my(&ad).target(&alone).attribute(attribute.name()).to_string();
            let printed = Expr::parse(attribute.text()).unwrap().to_string();
            let _ = Expr::parse(&printed);
        }
        last = Some(ad.edit().set("Heard", 1).build());
    }
});

fn contents(ad: &Ad) -> BTreeMap<&str, &str> {
    ad.iter().map(|attribute| (attribute.name().as_str(), attribute.text())).collect()
}

fn archived(ad: &Ad) -> Ad {
    let mut bytes = Vec::new();
    let mut writer = ArchiveWriter::new(&mut bytes);
    writer.ad(ad);
    writer.finish().unwrap();
    ArchiveReader::new(&mut &*bytes).ad().unwrap()
}
