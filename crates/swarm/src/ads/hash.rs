//! The hashes from which every invented value is drawn. They are the same in each run, so a seed decides a pool.

/// Scatters two numbers into one, with the finalizer of SplitMix64.
pub(crate) fn mix(a: u64, b: u64) -> u64 {
    let mut x = a.rotate_left(23).wrapping_add(b.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

pub(crate) fn digest(text: &str) -> u64 {
    text.bytes().fold(0, |sum, byte| mix(sum, byte.into()))
}
