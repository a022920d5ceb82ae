//! Bare loops over shared memory, with no checks, credits or queues.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use rustix::event::EventfdFlags;
use spinlane_ring::segment::Segment;
use spinlane_ring::sync::Padded;

use super::pair::{Carrier, Pair};
use super::payload::Payload;
use crate::harness::spin_until;

const DATA_OFFSET: usize = 4096;

/// Shared bytes, and a rising count for each side to write.
pub(crate) struct Slot {
    pub(crate) segment: Segment,
    len: usize,
}

impl Slot {
    pub(crate) fn new(pair: &Pair<'_>, len: usize) -> Result<Self> {
        Ok(Self { segment: pair.share(DATA_OFFSET + len)?, len })
    }

    #[inline(always)]
    fn flag(&self, index: usize) -> Flag<'_> {
        // SAFETY: the segment starts with a page that holds only these atomics.
        Flag(unsafe { &*self.segment.as_ptr().cast::<Padded<AtomicU64>>().add(index) })
    }

    #[inline(always)]
    pub(crate) fn written(&self) -> Flag<'_> {
        self.flag(0)
    }

    #[inline(always)]
    pub(crate) fn read(&self) -> Flag<'_> {
        self.flag(1)
    }

    /// The start of `len` bytes, which the flags hand from side to side.
    #[inline(always)]
    pub(crate) fn data(&self, len: usize) -> *mut u8 {
        assert!(len <= self.len);
        self.segment.as_ptr().wrapping_add(DATA_OFFSET)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Flag<'a>(pub(crate) &'a AtomicU64);

impl Flag<'_> {
    #[inline(always)]
    pub(crate) fn set(self, count: u64) {
        self.0.store(count, Ordering::Release);
    }

    /// Spins until the count is at least `count`, and returns it.
    #[inline(always)]
    pub(crate) fn reach(self, count: u64) -> Result<u64> {
        spin_until(|| Some(self.0.load(Ordering::Acquire)).filter(|&seen| seen >= count))
    }
}

/// The floor of a round trip: two `memcpy` calls and two flags.
pub(crate) struct Floor {
    slot: Slot,
    count: u64,
}

impl Floor {
    pub(crate) fn new(pair: &Pair<'_>, len: usize) -> Result<Self> {
        Ok(Self { slot: Slot::new(pair, len)?, count: 0 })
    }

    #[inline(always)]
    fn publish(&mut self, source: &Payload) {
        self.count += 1;
        // SAFETY: the receiver has acknowledged the last message, and both ranges have that length.
        unsafe { self.slot.data(source.len()).copy_from_nonoverlapping(source.host_ptr(), source.len()) };
        self.slot.written().set(self.count);
    }
}

impl Carrier for Floor {
    fn send(&mut self, source: &mut Payload) -> Result<()> {
        self.publish(source);
        self.slot.read().reach(self.count).map(drop)
    }

    fn recv(&mut self, destination: &mut Payload) -> Result<()> {
        self.count += 1;
        self.slot.written().reach(self.count)?;
        let len = destination.len();
        // SAFETY: the sender waits for our flag, and both ranges have that length.
        unsafe { destination.host_ptr().copy_from_nonoverlapping(self.slot.data(len), len) };
        self.slot.read().set(self.count);
        Ok(())
    }
}

/// The floor of a wake-up: the same, with the receiver asleep in a read of an eventfd.
pub(crate) struct SleepingFloor {
    floor: Floor,
    bell: OwnedFd,
}

impl SleepingFloor {
    pub(crate) fn new(pair: &Pair<'_>, len: usize) -> Result<Self> {
        let bell = if pair.is_sender {
            rustix::event::eventfd(0, EventfdFlags::CLOEXEC)?
        } else {
            pair.control_socket.recv_fd()?
        };
        if pair.is_sender {
            pair.control_socket.send_fd(bell.as_fd())?;
        }
        Ok(Self { floor: Floor::new(pair, len)?, bell })
    }
}

impl Carrier for SleepingFloor {
    fn send(&mut self, source: &mut Payload) -> Result<()> {
        self.floor.publish(source);
        rustix::io::write(&self.bell, &1u64.to_ne_bytes())?;
        self.floor.slot.read().reach(self.floor.count).map(drop)
    }

    fn recv(&mut self, destination: &mut Payload) -> Result<()> {
        rustix::io::retry_on_intr(|| rustix::io::read(&self.bell, &mut [0u8; 8]))?;
        self.floor.recv(destination)
    }
}
