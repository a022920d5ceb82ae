//! The book of operations in flight, which notices one that completes twice or never.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use spinlane::{ErrorKind, Path, Peer};

/// Far longer than any stop or timeout of the run.
pub(super) const PATIENCE: Duration = Duration::from_secs(30);

/// A call of the lease form. A seed is its key, and describes its blocks.
#[derive(Clone, Copy, Debug)]
pub(super) enum LeaseCall {
    Offer {
        cache: usize,
        slot: usize,
        seed: u64,
        is_once: bool,
    },
    /// With the path that it must take, if that is known.
    Pull {
        slot: usize,
        seed: u64,
        path: Option<Path>,
    },
    /// One that has no blocks.
    Other,
}

/// How an operation must end, unless its peer is lost.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Expected {
    Success,
    Failure(ErrorKind),
    /// It is hurried, or its peer is.
    Either,
}

/// Whether a timeout or a cancel, on either side, explains the failure of a side job.
pub(super) fn may_fail_by_haste(reason: ErrorKind) -> bool {
    use ErrorKind::{Aborted, Cancelled, Closed, Declined, Stale, TimedOut, Unreachable};
    matches!(reason, Aborted | Cancelled | TimedOut | Closed | Declined | Stale | Unreachable)
}

/// What a message of the channel is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Message {
    /// A payload whose length follows from its tag.
    Payload,
    /// A payload of the greatest length. It is sent again until that succeeds.
    Long,
    /// The report of a message that this side missed. It too is sent again.
    Missed { id: u64 },
    /// The peer's part in a side job of this kind.
    Note { kind: u64 },
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Job {
    Send {
        message: Message,
        number: u64,
    },
    Recv,
    Put {
        seed: u64,
    },
    /// What may fail or succeed, and brings nothing to check.
    Unchecked,
    /// Of an rpc client.
    Connect,
    Get {
        seed: u64,
        len: usize,
    },
    /// From a slot of the source to one of the destination.
    Copy {
        from: usize,
        to: usize,
    },
    Lease(LeaseCall, Expected),
    Call {
        seed: u64,
        len: usize,
    },
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct SoakCounts {
    pub(super) messages: u64,
    pub(super) bytes: u64,
    pub(super) gets: u64,
    pub(super) pulls: u64,
    pub(super) direct_pulls: u64,
    /// Pulls whose offer ended after the owner had answered them.
    pub(super) interrupted_pulls: u64,
    /// Those of them that had read what the owner wrote over the offer.
    pub(super) overwritten_pulls: u64,
    /// Pulls that failed because the owner was gone.
    pub(super) orphaned_pulls: u64,
    pub(super) replaced_caches: u64,
    pub(super) copies: u64,
    pub(super) calls: u64,
    pub(super) failures: u64,
    /// The peers' reports of messages that they missed.
    pub(super) missed: u64,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Entry {
    pub(super) job: Job,
    pub(super) peer: Peer,
    is_held: bool,
}

pub(super) struct Jobs {
    entries: HashMap<u64, Entry>,
    last_token: u64,
    /// Every operation up to this token must have ended by this time.
    due: (u64, Instant),
}

impl Jobs {
    pub(super) fn new() -> Self {
        Self { entries: HashMap::new(), last_token: 0, due: (0, Instant::now()) }
    }

    pub(super) fn begin(&mut self, peer: Peer, job: Job) -> u64 {
        self.last_token += 1;
        self.entries.insert(self.last_token, Entry { job, peer, is_held: false });
        self.last_token
    }

    pub(super) fn complete(&mut self, token: u64, is_held: bool) -> Result<Entry> {
        let entry =
            self.entries.remove(&token).filter(|entry| !entry.is_held).context("an operation COMPLETED TWICE")?;
        if is_held {
            self.entries.insert(token, Entry { is_held, ..entry });
        }
        Ok(entry)
    }

    pub(super) fn release(&mut self, token: u64) -> Result<Entry> {
        self.entries.remove(&token).filter(|entry| entry.is_held).context("an operation was RELEASED, but was not held")
    }

    pub(super) fn any(&self) -> Option<&Entry> {
        self.entries.values().next()
    }

    pub(super) fn check_for_hangs(&mut self) -> Result<()> {
        if Instant::now() >= self.due.1 {
            if let Some((_, entry)) = self.entries.iter().find(|&(&token, _)| token <= self.due.0) {
                bail!("an operation HUNG: {entry:?}");
            }
            self.due = (self.last_token, Instant::now() + PATIENCE);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_doubled_or_lost_completion_is_noticed() {
        let (mut jobs, peer) = (Jobs::new(), Peer::from_raw(1).unwrap());
        let [plain, held, _lost] = [(); 3].map(|()| jobs.begin(peer, Job::Recv));
        assert!(jobs.complete(plain, false).is_ok() && jobs.complete(plain, false).is_err());
        assert!(jobs.complete(held, true).is_ok() && jobs.release(held).is_ok() && jobs.release(held).is_err());
        jobs.check_for_hangs().unwrap();
        jobs.due.1 = Instant::now();
        assert!(jobs.check_for_hangs().is_err());
    }
}
