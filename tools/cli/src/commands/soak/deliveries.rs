//! The check that every successful send or put was received.
//!
//! A reader reports each message that it missed: one whose number it never saw, or whose get failed.
//! The sender's operation must then have failed too. The report may come before that result or after it.

use std::collections::HashMap;

use anyhow::{Result, bail};

/// Names a put by its payload's seed. A channel's messages go by their numbers, which never get this high.
pub(super) fn id_of_put(seed: u64) -> u64 {
    seed | 1 << 63
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    InFlight,
    /// Still in flight, but its reader has missed it.
    MustFail,
    Failed,
}

/// What one process has sent to one peer. Successes are forgotten, so whatever is unknown has succeeded.
#[derive(Default)]
pub(super) struct Deliveries(HashMap<u64, State>);

impl Deliveries {
    pub(super) fn begin(&mut self, id: u64) {
        self.0.insert(id, State::InFlight);
    }

    pub(super) fn complete(&mut self, id: u64, has_succeeded: bool) -> Result<()> {
        if !has_succeeded {
            self.0.insert(id, State::Failed);
        } else if self.0.remove(&id) == Some(State::MustFail) {
            return lost(id);
        }
        Ok(())
    }

    pub(super) fn on_missed(&mut self, id: u64) -> Result<()> {
        match self.0.get_mut(&id) {
            Some(state @ State::InFlight) => *state = State::MustFail,
            Some(_) => {}
            None => return lost(id),
        }
        Ok(())
    }
}

fn lost(id: u64) -> Result<()> {
    if id == id_of_put(id) {
        bail!("a MESSAGE WAS LOST: its put succeeded, and its get failed");
    }
    bail!("a MESSAGE WAS LOST: send number {id} succeeded, and no receive returned it")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missed_message_must_have_failed_whichever_is_known_first() {
        for has_succeeded in [false, true] {
            let mut deliveries = Deliveries::default();
            [1, 2].into_iter().for_each(|id| deliveries.begin(id));
            deliveries.complete(1, has_succeeded).unwrap();
            assert_eq!(deliveries.on_missed(1).is_err(), has_succeeded);
            deliveries.on_missed(2).unwrap();
            assert_eq!(deliveries.complete(2, has_succeeded).is_err(), has_succeeded);
        }
    }
}
