//! The tokens that the engine is given for C's operations.
//!
//! Most are the caller's own. An operation on a reservation needs more remembered, so it gets a key into a table here,
//! and so does one whose token looks like a key.

use slab::Slab;

/// Callers seldom use numbers near this. A key lasts until its event has been read, and no memory holds this many events.
const FIRST_KEY: u64 = 0xffff_ffff_8000_0000;
const KEYS: u64 = 1 << 30;

/// What becomes of the buffer that an operation ends with.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    /// There is none, or it only points at the caller's memory.
    Plain,
    /// It is a new reservation.
    Reserve,
    /// It goes back under this reservation's number.
    Publish(u64),
}

/// The caller's token and the purpose of each operation that has a key.
pub(crate) struct Tokens(Slab<(u64, Purpose)>);

impl Tokens {
    pub(crate) fn new(capacity: usize) -> Self {
        Self(Slab::with_capacity(capacity))
    }

    /// Whether a plain operation's token is the same for the caller and the engine.
    #[inline]
    pub(crate) fn is_passed_on(token: u64) -> bool {
        token.wrapping_sub(FIRST_KEY) >= KEYS
    }

    /// The engine's token for the next operation. It counts once [`add`](Self::add) has been called.
    #[inline]
    pub(crate) fn next(&self, token: u64, purpose: Purpose) -> u64 {
        let needs_key = !matches!(purpose, Purpose::Plain) || !Self::is_passed_on(token);
        if needs_key { FIRST_KEY + self.0.vacant_key() as u64 } else { token }
    }

    #[inline]
    pub(crate) fn add(&mut self, engines: u64, token: u64, purpose: Purpose) {
        if !Self::is_passed_on(engines) {
            self.0.insert((token, purpose));
        }
    }

    /// The caller's token and the purpose. With `is_last`, the operation has no more events.
    #[inline]
    pub(crate) fn resolve(&mut self, engines: u64, is_last: bool) -> (u64, Purpose) {
        if Self::is_passed_on(engines) { (engines, Purpose::Plain) } else { self.look_up(engines, is_last) }
    }

    #[inline(never)]
    fn look_up(&mut self, engines: u64, is_last: bool) -> (u64, Purpose) {
        let key = (engines - FIRST_KEY) as usize;
        if is_last { self.0.remove(key) } else { self.0[key] }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_token_comes_back_even_one_that_looks_like_a_key() {
        let mut tokens = Tokens::new(4);
        let near_keys = [FIRST_KEY - 1, FIRST_KEY, FIRST_KEY + 1, FIRST_KEY + KEYS - 1, FIRST_KEY + KEYS];
        let mut started = Vec::new();
        for token in [0, u64::MAX].into_iter().chain(near_keys) {
            for purpose in [Purpose::Publish(7), Purpose::Plain] {
                let engines = tokens.next(token, purpose);
                tokens.add(engines, token, purpose);
                started.push((engines, token, matches!(purpose, Purpose::Plain)));
            }
        }
        for (engines, token, is_plain) in started {
            let (found, purpose) = tokens.resolve(engines, true);
            assert_eq!((found, matches!(purpose, Purpose::Plain)), (token, is_plain));
        }
        assert!(tokens.0.is_empty());
    }
}
