//! A clock and random numbers that a simulation controls, on its own thread alone.

use std::cell::Cell;

thread_local! {
    /// The time, and the last random number's index.
    static STATE: Cell<Option<(u64, u64)>> = const { Cell::new(None) };
}

/// While this lives, the thread's clock moves only by [`advance`].
pub(crate) struct VirtualTime(());

impl VirtualTime {
    pub(crate) fn start(seed: u64) -> Self {
        STATE.set(Some((1, seed << 32)));
        Self(())
    }
}

impl Drop for VirtualTime {
    fn drop(&mut self) {
        STATE.set(None);
    }
}

pub(super) fn now_ns() -> Option<u64> {
    STATE.get().map(|(now_ns, _)| now_ns)
}

/// It does nothing on real time.
pub(crate) fn advance(by_ns: u64) {
    STATE.set(STATE.get().map(|(now_ns, index)| (now_ns + by_ns, index)));
}

/// A number that this run has not had before.
pub(super) fn next_index() -> Option<u64> {
    STATE.set(STATE.get().map(|(now_ns, index)| (now_ns, index + 1)));
    STATE.get().map(|(_, index)| index)
}
