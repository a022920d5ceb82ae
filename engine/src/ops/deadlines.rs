//! The operations' deadlines, as a binary heap from which any entry can be removed.

use super::op_map::{filled, reserved};
use super::queue::NO_OP;
use crate::error::Result;
use crate::sys::NEVER;

pub(super) struct Deadlines {
    heap: Vec<(u64, u16)>,
    /// Where each operation is in the heap.
    positions: Box<[u16]>,
}

impl Deadlines {
    pub(super) fn new(max_operations: usize) -> Result<Self> {
        Ok(Self { heap: reserved(max_operations)?, positions: filled(max_operations, |_| NO_OP)? })
    }

    #[inline]
    pub(super) fn earliest_ns(&self) -> u64 {
        self.heap.first().map_or(NEVER, |&(deadline_ns, _)| deadline_ns)
    }

    pub(super) fn of(&self, op: u16) -> u64 {
        self.heap.get(usize::from(self.positions[usize::from(op)])).map_or(NEVER, |&(deadline_ns, _)| deadline_ns)
    }

    pub(super) fn insert(&mut self, op: u16, deadline_ns: u64) {
        self.heap.push((deadline_ns, op));
        self.settle(self.heap.len() - 1);
    }

    /// Removing an operation that has no deadline does nothing.
    #[inline]
    pub(super) fn remove(&mut self, op: u16) {
        let position = std::mem::replace(&mut self.positions[usize::from(op)], NO_OP);
        if position != NO_OP {
            self.heap.swap_remove(position.into());
            if usize::from(position) < self.heap.len() {
                self.settle(position.into());
            }
        }
    }

    pub(super) fn pop_due(&mut self, now_ns: u64) -> Option<u16> {
        let &(_, op) = self.heap.first().filter(|&&(deadline_ns, _)| deadline_ns <= now_ns)?;
        self.remove(op);
        Some(op)
    }

    /// Moves the entry at `position` up or down to where it belongs.
    fn settle(&mut self, mut position: usize) {
        let entry = self.heap[position];
        while position > 0 && entry < self.heap[(position - 1) / 2] {
            self.put(position, self.heap[(position - 1) / 2]);
            position = (position - 1) / 2;
        }
        loop {
            let children = 2 * position + 1..self.heap.len().min(2 * position + 3);
            let Some(child) = children.min_by_key(|&child| self.heap[child]).filter(|&child| self.heap[child] < entry)
            else {
                break;
            };
            self.put(position, self.heap[child]);
            position = child;
        }
        self.put(position, entry);
    }

    fn put(&mut self, position: usize, entry: (u64, u16)) {
        self.heap[position] = entry;
        self.positions[usize::from(entry.1)] = position as u16;
    }
}
