//! How a pool's slots are spread over its glideins.

/// The number of slots of each glidein, by its position. A glidein that leaves is replaced by one of the same size.
#[derive(Clone)]
pub struct GlideinLayout(pub(crate) Vec<u32>);

impl GlideinLayout {
    /// The mean of real pools.
    pub const SLOTS_PER_GLIDEIN: usize = 5;

    /// Two glideins in five have one static slot; the others share the rest unevenly. Every glidein has a slot, so
    /// there may be fewer than asked for.
    pub fn new(slots: usize, glideins: usize, seed: u64) -> Self {
        let glideins = glideins.max(1).min(slots);
        let mut random = fastrand::Rng::with_seed(seed);
        let weight = |position| if position > 0 && random.u8(..5) < 2 { 0 } else { random.u128(1..=14) };
        let weights: Vec<_> = (0..glideins).map(weight).collect();
        let total = weights.iter().sum::<u128>();
        let spare = (slots - glideins) as u128;
        let mut so_far = 0;
        let mut given = 0;
        let share = |weight| {
            so_far += weight;
            let due = spare * so_far / total;
            1 + (due - std::mem::replace(&mut given, due)) as u32
        };
        Self(weights.into_iter().map(share).collect())
    }

    pub fn glideins(&self) -> usize {
        self.0.len()
    }

    pub fn slots(&self) -> usize {
        self.0.iter().map(|&slots| slots as usize).sum()
    }
}

#[test]
fn every_slot_has_a_glidein_and_every_glidein_a_slot() {
    for (slots, glideins, positions) in [(0, 3, 0), (1, 0, 1), (7, 7, 7), (5, 9, 5), (9, 1, 1), (100_000, 9500, 9500)] {
        let layout = GlideinLayout::new(slots, glideins, 1);
        assert_eq!((layout.slots(), layout.glideins()), (slots, positions));
        assert!(!layout.0.contains(&0));
    }
}
