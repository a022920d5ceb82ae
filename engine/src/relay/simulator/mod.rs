//! A seeded simulator of the relay.
//!
//! It runs real endpoint cores on one thread and on virtual time, linked through shared memory or
//! through a simulated network. A seed decides every step: what callers submit and cancel, which lane is
//! polled, what is delayed, and who stops, disconnects or dies. After each step, [`ledger`] checks the
//! promises. A seed replays exactly.
//!
//! `SPINLANE_SEEDS=FIRST..END cargo test -p spinlane simulator` runs other seeds, on every core.
//! `SPINLANE_TRACE=1` with `--nocapture` prints each step.

#![expect(unsafe_code, reason = "the simulator is the caller that vouches for buffers")]

mod caller;
mod control;
pub(crate) mod fuzzing;
mod ledger;
mod network;
mod node;
mod random;
#[cfg(test)]
mod tests;
mod world;
