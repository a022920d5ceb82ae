//! How much the CPU copies in one step, during which the rest of the lane waits.
//!
//! Long steps are quicker in all, but a message or a call waits for them in every pass. So the steps of one pass add
//! up to about a thousandth of what has been copied since the last message or call was submitted. That also covers a
//! caller who submits one every few milliseconds, and a receive that stays open for ever costs the copies nothing.

/// A peer on this host usually answers while so much is copied. Until then every step is the shortest.
const FIRST_BYTES: usize = 64 << 10;
/// What a pass copies after that. It takes about 3 µs from memory.
const MIN_PASS_BYTES: usize = 16 << 10;
/// A shorter step would be mostly bookkeeping. So with more than four steps, a pass copies more than the above.
const MIN_STEP_BYTES: usize = 4 << 10;
pub(super) const MAX_STEP_BYTES: usize = 256 << 10;
/// A pass may copy one byte for every so many that have been copied since the last message or call.
const UNDISTURBED_BYTES_PER_BYTE: usize = 1024;

pub(crate) struct CopyPace {
    /// The count of messages and calls is that of all operations minus this one, so that their path has no counter
    /// of its own.
    other_operations: u64,
    /// That count at the last step, and what has been copied since it last changed.
    messages_and_calls: u64,
    undisturbed_bytes: usize,
    /// By how much it changed the last two times.
    bursts: [usize; 2],
    /// The number of the last step.
    steps: u64,
}

/// What one step has copied.
pub(crate) struct HostStep {
    pub(crate) bytes: usize,
    /// What that counts against a budget which the longest step would use up.
    pub(crate) cost_bytes: usize,
}

impl CopyPace {
    pub(crate) fn new() -> Self {
        Self { other_operations: 0, messages_and_calls: 0, undisturbed_bytes: usize::MAX, bursts: [0; 2], steps: 0 }
    }

    /// Counts an operation that is neither a message nor a call.
    pub(crate) fn count_other_operation(&mut self) {
        self.other_operations += 1;
    }

    /// Runs `copy` with the length of the next step, given how many operations the lane has had in all.
    ///
    /// Whatever takes a step in every pass keeps the number of its `last_step`. How far that lies back says how many
    /// steps a pass has.
    pub(crate) fn step(&mut self, operations: u64, last_step: &mut u64, copy: impl FnOnce(usize) -> usize) -> HostStep {
        let messages_and_calls = operations.wrapping_sub(self.other_operations);
        let burst =
            messages_and_calls.wrapping_sub(std::mem::replace(&mut self.messages_and_calls, messages_and_calls));
        if burst > 0 {
            (self.undisturbed_bytes, self.bursts) = (0, [burst as usize, self.bursts[0]]);
        }
        self.steps += 1;
        let steps_in_pass = (self.steps - std::mem::replace(last_step, self.steps)) as usize;
        // A caller with many messages between two passes would starve the copies, so each earns them a shortest step.
        // One burst alone may be all that came while there was nothing to copy.
        let earned_bytes = self.bursts[0].min(self.bursts[1]).saturating_mul(MIN_STEP_BYTES);
        let pass_bytes = match self.undisturbed_bytes / UNDISTURBED_BYTES_PER_BYTE {
            MAX_STEP_BYTES.. => usize::MAX,
            _ if self.undisturbed_bytes < FIRST_BYTES => earned_bytes,
            grown_bytes => grown_bytes.max(MIN_PASS_BYTES).max(earned_bytes),
        };
        let step_bytes = 1 << (pass_bytes / steps_in_pass).clamp(MIN_STEP_BYTES, MAX_STEP_BYTES).ilog2();
        let bytes = copy(step_bytes);
        self.undisturbed_bytes = self.undisturbed_bytes.saturating_add(bytes);
        HostStep { bytes, cost_bytes: bytes * (MAX_STEP_BYTES / step_bytes) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_shrink_at_a_message_alone_and_grow_back() {
        let (mut pace, mut last_step) = (CopyPace::new(), 0);
        pace.count_other_operation();
        let mut step = |operations| pace.step(operations, &mut last_step, |bytes| bytes);
        assert_eq!(step(1).bytes, MAX_STEP_BYTES);
        let steps: Vec<_> = (0..6000).map(|_| step(2).bytes).collect();
        assert!(steps.is_sorted() && steps[5999] == MAX_STEP_BYTES);
        assert!(steps[..16] == [MIN_STEP_BYTES; 16] && steps[16..2000] == [MIN_PASS_BYTES; 1984]);
        let HostStep { bytes, cost_bytes } = step(3);
        assert_eq!((bytes, cost_bytes), (MIN_STEP_BYTES, MAX_STEP_BYTES));
    }

    #[test]
    fn many_messages_between_passes_do_not_starve_a_copy() {
        let (mut pace, mut last_step) = (CopyPace::new(), 0);
        let steps = [256, 512, 520, 521].map(|operations| pace.step(operations, &mut last_step, |bytes| bytes).bytes);
        assert_eq!(steps, [MIN_STEP_BYTES, MAX_STEP_BYTES, 8 * MIN_STEP_BYTES, MIN_STEP_BYTES]);
    }

    #[test]
    fn the_copies_that_move_share_a_pass_until_it_has_grown_back() {
        let (mut pace, mut last_steps) = (CopyPace::new(), [0; 16]);
        let mut pass = |copies: usize| -> usize {
            last_steps[..copies].iter_mut().map(|last_step| pace.step(1, last_step, |bytes| bytes).bytes).sum()
        };
        assert_eq!(pass(16), FIRST_BYTES);
        for (copies, pass_bytes) in
            [(2, MIN_PASS_BYTES), (16, 16 * MIN_STEP_BYTES), (4, MIN_PASS_BYTES), (1, MIN_PASS_BYTES)]
        {
            pass(copies);
            assert_eq!(pass(copies), pass_bytes, "{copies} copies");
        }
        let copied: usize = std::iter::repeat_with(|| pass(16)).take_while(|&bytes| bytes < 16 * MAX_STEP_BYTES).sum();
        assert!(copied <= 260 << 20);
    }
}
