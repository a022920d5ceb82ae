//! Queues of operations that never allocate, and that an operation leaves in O(1) from anywhere.

use super::op_map::filled;
use crate::error::Result;

pub(crate) const NO_OP: u16 = u16::MAX;
/// Stands for both neighbours of an operation that is in no queue.
const NOT_QUEUED: u16 = u16::MAX - 1;

/// The two ends of one queue.
#[derive(Clone, Copy, Debug)]
pub(crate) struct OpQueue {
    head: u16,
    tail: u16,
}

impl Default for OpQueue {
    fn default() -> Self {
        Self { head: NO_OP, tail: NO_OP }
    }
}

impl OpQueue {
    #[inline]
    pub(crate) fn front(self) -> Option<u16> {
        (self.head != NO_OP).then_some(self.head)
    }

    pub(crate) fn back(self) -> Option<u16> {
        (self.tail != NO_OP).then_some(self.tail)
    }

    #[inline]
    pub(crate) fn is_empty(self) -> bool {
        self.head == NO_OP
    }
}

/// Each operation's neighbours in the one queue that it may be in.
pub(crate) struct QueueLinks(Box<[Neighbours]>);

#[derive(Clone, Copy)]
struct Neighbours {
    previous: u16,
    next: u16,
}

impl QueueLinks {
    pub(crate) fn new(count: usize) -> Result<Self> {
        filled(count, |_| Neighbours { previous: NOT_QUEUED, next: NOT_QUEUED }).map(Self)
    }

    #[inline]
    pub(crate) fn push_back(&mut self, queue: &mut OpQueue, op: u16) {
        self.0[usize::from(op)] = Neighbours { previous: queue.tail, next: NO_OP };
        match std::mem::replace(&mut queue.tail, op) {
            NO_OP => queue.head = op,
            previous => self.0[usize::from(previous)].next = op,
        }
    }

    /// The operation is in this queue or in none.
    #[inline]
    pub(crate) fn remove(&mut self, queue: &mut OpQueue, op: u16) {
        let unqueued = Neighbours { previous: NOT_QUEUED, next: NOT_QUEUED };
        let Neighbours { previous, next } = std::mem::replace(&mut self.0[usize::from(op)], unqueued);
        match previous {
            NOT_QUEUED => return,
            NO_OP => queue.head = next,
            _ => self.0[usize::from(previous)].next = next,
        }
        match next {
            NO_OP => queue.tail = previous,
            _ => self.0[usize::from(next)].previous = previous,
        }
    }

    #[inline]
    pub(crate) fn is_queued(&self, op: u16) -> bool {
        self.0[usize::from(op)].previous != NOT_QUEUED
    }

    #[inline]
    pub(crate) fn after(&self, op: u16) -> Option<u16> {
        Some(self.0[usize::from(op)].next).filter(|&next| next < NOT_QUEUED)
    }
}
