//! How much the CPU copies in one step, during which the rest of the lane waits.
//!
//! Long steps are quicker in all, but a message or a call waits for one at each of its turns. So a step is about a
//! thousandth of what has been copied since the last of those was submitted. That also covers a caller who submits
//! one every few milliseconds, and a receive that stays open for ever costs the copies nothing.

/// About 3 µs from memory.
const MIN_STEP_BYTES: usize = 16 << 10;
/// The least that a copy gets of a step which several share.
const MIN_SHARED_STEP_BYTES: usize = 2 << 10;
pub(super) const MAX_STEP_BYTES: usize = 256 << 10;
/// A step may be this many times shorter than what has been copied undisturbed.
const STEPS_TO_GROW: usize = 1024;

pub(crate) struct CopyPace {
    /// The lane's operations that were neither messages nor calls. Those two are counted as the rest, at no cost to them.
    bulk_operations: u64,
    /// The count of messages and calls at the last step, and what has been copied since it changed.
    small_operations: u64,
    undisturbed_bytes: usize,
    step_bytes: usize,
    sharers: usize,
}

impl CopyPace {
    pub(crate) fn new() -> Self {
        Self {
            bulk_operations: 0,
            small_operations: 0,
            undisturbed_bytes: usize::MAX,
            step_bytes: MAX_STEP_BYTES,
            sharers: 1,
        }
    }

    pub(crate) fn count_bulk_operation(&mut self) {
        self.bulk_operations += 1;
    }

    /// Says that so many copies will each take a step in this pass, until it is said again.
    pub(crate) fn share_among(&mut self, copies: usize) {
        self.sharers = copies.max(1);
    }

    /// Runs `copy` with the length of the next step, given how many operations the lane has had in all. Returns
    /// the bytes that it says it has copied.
    pub(crate) fn step(&mut self, operations: u64, copy: impl FnOnce(usize) -> usize) -> usize {
        let small_operations = operations.wrapping_sub(self.bulk_operations);
        if std::mem::replace(&mut self.small_operations, small_operations) != small_operations {
            self.undisturbed_bytes = 0;
        }
        let allowed_bytes = (self.undisturbed_bytes / STEPS_TO_GROW).max(MIN_STEP_BYTES) / self.sharers;
        self.step_bytes = 1 << allowed_bytes.clamp(MIN_SHARED_STEP_BYTES, MAX_STEP_BYTES).ilog2();
        let bytes = copy(self.step_bytes);
        self.undisturbed_bytes = self.undisturbed_bytes.saturating_add(bytes);
        bytes
    }

    /// What so many bytes of the last step count against a budget that one long step would use up.
    pub(crate) fn cost_of(&self, bytes: usize) -> usize {
        bytes * (MAX_STEP_BYTES / self.step_bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_shrink_at_a_small_operation_alone_and_grow_back() {
        let mut pace = CopyPace::new();
        pace.count_bulk_operation();
        assert_eq!(pace.step(1, |bytes| bytes), MAX_STEP_BYTES);
        let steps: Vec<_> = (0..6000).map(|_| pace.step(2, |bytes| bytes)).collect();
        assert!(steps.is_sorted() && steps[..2048] == [MIN_STEP_BYTES; 2048] && steps[5999] == MAX_STEP_BYTES);
        assert_eq!(pace.step(3, |bytes| bytes), MIN_STEP_BYTES);
        assert_eq!(pace.cost_of(MIN_STEP_BYTES), MAX_STEP_BYTES);
    }
}
