//! What a thread does while it has no work.

use std::time::Duration;

use crate::sys::{NEVER, duration_ns, now_ns};

/// What a worker, or a caller inside a waiting call, does while nothing happens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Idle {
    /// Spins for ever: the lowest latency, for a core of its own.
    Spin,
    /// Spins for this long, then sleeps until there is work. The default spins for 200 µs.
    SpinThenPark(Duration),
}

impl Default for Idle {
    fn default() -> Self {
        Self::SpinThenPark(Duration::from_micros(200))
    }
}

/// Reading the clock costs about as much as a pass.
const SPINS_PER_CLOCK_READ: u32 = 16;
/// A small message's answer comes within about this many spins, and a pause or the clock would delay seeing it.
const EAGER_SPINS: u32 = 48;

pub(crate) enum IdleStep {
    Spin,
    Park,
    GiveUp,
}

/// Times one wait. It reads no clock for a wait that is over within a few spins.
pub(crate) struct Idler {
    spin_ns: u64,
    timeout_ns: u64,
    spins: u32,
    eager_spins_left: u32,
    deadline_ns: Option<u64>,
    park_at_ns: Option<u64>,
}

impl Idler {
    #[inline]
    pub(crate) fn new(idle: Idle, timeout_ns: u64) -> Self {
        let spin_ns = match idle {
            Idle::Spin => NEVER,
            Idle::SpinThenPark(spin) => duration_ns(Some(spin)),
        };
        Self { spin_ns, timeout_ns, spins: 0, eager_spins_left: EAGER_SPINS, deadline_ns: None, park_at_ns: None }
    }

    /// What to do after a pass that brought no result.
    #[inline]
    pub(crate) fn next(&mut self, worked: bool) -> IdleStep {
        if worked {
            (self.park_at_ns, self.eager_spins_left) = (None, EAGER_SPINS);
        } else if self.eager_spins_left > 0 && self.timeout_ns != 0 {
            self.eager_spins_left -= 1;
            return IdleStep::Spin;
        } else {
            std::hint::spin_loop();
        }
        // A pass that worked may have been long.
        self.spins += if worked && self.timeout_ns != NEVER { SPINS_PER_CLOCK_READ } else { 1 };
        if self.spins < SPINS_PER_CLOCK_READ && self.timeout_ns != 0 { IdleStep::Spin } else { self.read_clock(worked) }
    }

    fn read_clock(&mut self, worked: bool) -> IdleStep {
        let now_ns = now_ns();
        self.spins = 0;
        if now_ns >= *self.deadline_ns.get_or_insert(now_ns.saturating_add(self.timeout_ns)) {
            return IdleStep::GiveUp;
        }
        if worked || now_ns < *self.park_at_ns.get_or_insert(now_ns.saturating_add(self.spin_ns)) {
            return IdleStep::Spin;
        }
        IdleStep::Park
    }

    /// What is left of the timeout.
    pub(crate) fn remaining_ns(&self) -> u64 {
        self.deadline_ns
            .filter(|&deadline_ns| deadline_ns != NEVER)
            .map_or(self.timeout_ns, |ns| ns.saturating_sub(now_ns()))
    }

    /// When a sleep must end.
    pub(crate) fn deadline_ns(&self) -> u64 {
        self.deadline_ns.unwrap_or(NEVER)
    }
}
