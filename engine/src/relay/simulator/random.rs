//! The choices of one run.

use crate::sys::random::mix;

pub(super) struct Choices(u64);

impl Choices {
    pub(super) fn new(seed: u64) -> Self {
        Self(mix(seed))
    }

    /// A number below `end`, which is not zero.
    pub(super) fn below(&mut self, end: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        (mix(self.0) % end as u64) as usize
    }

    pub(super) fn one_in(&mut self, cases: usize) -> bool {
        self.below(cases) == 0
    }

    pub(super) fn pick<T: Copy>(&mut self, values: &[T]) -> T {
        values[self.below(values.len())]
    }

    pub(super) fn pick_any<T: Copy>(&mut self, values: impl IntoIterator<Item = T>) -> Option<T> {
        Some(Vec::from_iter(values)).filter(|values| !values.is_empty()).map(|values| self.pick(&values))
    }
}
