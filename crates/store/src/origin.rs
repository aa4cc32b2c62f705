//! The collectors of a tree share one store. Each ad remembers by which of them it came in.

/// One collector of the tree. The default is the top.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CollectorOrigin(u32);

/// The origins whose ads one collector sees: its own, and all below it.
pub struct VisibleOrigins(Option<Vec<bool>>);

/// Each view's name and parent. The view at index `n` is `CollectorOrigin(n + 1)`.
#[derive(Default)]
pub(crate) struct ViewTree(Vec<(Box<str>, CollectorOrigin)>);

impl VisibleOrigins {
    pub fn has(&self, origin: CollectorOrigin) -> bool {
        self.0.as_ref().is_none_or(|origins| origins.get(origin.0 as usize) == Some(&true))
    }
}

impl ViewTree {
    /// Adds a view, or moves the one of that name.
    pub(crate) fn attach(&mut self, name: &str, parent: CollectorOrigin) -> CollectorOrigin {
        let at = self.0.iter().position(|(known, _)| known.eq_ignore_ascii_case(name)).unwrap_or_else(|| {
            self.0.push((name.into(), parent));
            self.0.len() - 1
        });
        self.0[at].1 = parent;
        CollectorOrigin(at as u32 + 1)
    }

    pub(crate) fn views(&self) -> Vec<(CollectorOrigin, Box<str>)> {
        (1..).map(CollectorOrigin).zip(self.0.iter().map(|(name, _)| name.clone())).collect()
    }

    pub(crate) fn is_within(&self, origin: CollectorOrigin, view: CollectorOrigin) -> bool {
        let parent = |origin: &CollectorOrigin| Some(self.0.get(origin.0.checked_sub(1)? as usize)?.1);
        // Two views that are swapping places are each other's parent for a moment.
        std::iter::successors(Some(origin), parent).take(self.0.len() + 1).any(|above| above == view)
    }

    pub(crate) fn visible_from(&self, view: CollectorOrigin) -> VisibleOrigins {
        let origins = (0..=self.0.len() as u32).map(|origin| self.is_within(CollectorOrigin(origin), view));
        VisibleOrigins((view != CollectorOrigin::default()).then(|| origins.collect()))
    }
}
