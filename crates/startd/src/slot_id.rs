//! The numbers in a slot's name.

use std::fmt;
use std::ops::RangeInclusive;

/// Ids sort so that a partitionable slot comes just before its dynamic slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SlotId {
    /// `SlotID`: the 2 of `slot2` and of `slot2_5`. It counts from 1.
    pub(crate) number: usize,
    /// `DSlotId`: the 5 of `slot2_5`, or 0 in a slot that is not dynamic.
    pub(crate) dynamic: usize,
}

impl SlotId {
    /// The id of a static or partitionable slot.
    pub(crate) const fn new(number: usize) -> Self {
        Self { number, dynamic: 0 }
    }

    pub(crate) const fn child(self, dynamic: usize) -> Self {
        Self { dynamic, ..self }
    }

    /// The partitionable slot that a dynamic slot was carved from. Any other slot is its own parent.
    pub(crate) fn parent(self) -> Self {
        Self::new(self.number)
    }

    pub(crate) fn children(self) -> RangeInclusive<Self> {
        self.child(1)..=self.child(usize::MAX)
    }

    pub(crate) fn is_dynamic(self) -> bool {
        self.dynamic != 0
    }

    /// The place of the slot, or of its parent, in the layout.
    pub(crate) fn layout_index(self) -> usize {
        self.number - 1
    }
}

impl fmt::Display for SlotId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "slot{}", self.number)?;
        if self.is_dynamic() { write!(f, "_{}", self.dynamic) } else { Ok(()) }
    }
}
