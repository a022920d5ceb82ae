//! Bare loops over shared memory, with no checks, credits or queues. Which of them is quickest depends on the size and
//! on the machine, so several run and the quickest is the floor.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicU64;

use anyhow::Result;
use rustix::event::EventfdFlags;
use spinlane_ring::sync::{LINE_BYTES, demote, prefetch_range_for_write};

use super::copies::Copies;
use super::pair::{Carrier, Pair};
use super::payload::Payload;
use super::ping_pong::Duplex;
use super::slot::{Flag, Slot};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const FLAG_BYTES: usize = 8;
/// Processors fetch cache lines in pairs.
const ENTRY_ALIGNMENT_BYTES: usize = 2 * LINE_BYTES;

/// How a bare loop lays out its messages.
#[derive(Clone, Copy)]
enum Layout {
    /// A ring of whole messages, each with its flag in front. The acknowledgement is written to that flag.
    FlagFirst { entries: usize },
    /// The same, and the sender moves the message's lines to the cache that the cores share, and takes the next one's.
    Demoted { entries: usize },
    /// A ring with each flag behind its message, and the acknowledgement on a line of its own.
    FlagLast { entries: usize },
    /// The same, and after each message the sender takes the next entry's cache lines from the receiver.
    Prefetched { entries: usize },
    /// A ring of chunks, so that the receiver copies one while the sender copies the next.
    Pipelined { chunk_bytes: usize, chunks: usize, copies: Copies },
}

impl Layout {
    fn worth_trying(len: usize) -> Vec<Self> {
        use Copies::*;
        let pipelined = |(chunk_bytes, ring_bytes, copies): (usize, usize, Copies)| Self::Pipelined {
            chunk_bytes,
            chunks: ring_bytes.div_ceil(chunk_bytes).next_power_of_two(),
            copies,
        };
        if len <= 8 * KIB {
            vec![
                Self::FlagFirst { entries: 64 },
                Self::Demoted { entries: 64 },
                Self::FlagLast { entries: 64 },
                Self::FlagLast { entries: 1 },
                Self::Prefetched { entries: 64 },
                Self::Prefetched { entries: 2 },
                pipelined((len.next_multiple_of(ENTRY_ALIGNMENT_BYTES), 2 * len, Prefetched)),
            ]
        } else if len <= 256 * KIB {
            let by_memcpy = [(8 * KIB, len, Memcpy), (16 * KIB, len, Memcpy), (16 * KIB, 8 * MIB, Memcpy)];
            let with_lookahead = [4 * KIB, 8 * KIB, 32 * KIB].map(|chunk_bytes| (chunk_bytes, len, Lookahead));
            let prefetched = [4 * KIB, 8 * KIB, 16 * KIB].map(|chunk_bytes| (chunk_bytes, 2 * len, Prefetched));
            [by_memcpy, with_lookahead, prefetched].concat().into_iter().map(pipelined).collect()
        } else {
            let by_memcpy = [(32 * KIB, MIB, Memcpy), (64 * KIB, 256 * KIB, Memcpy), (64 * KIB, 4 * MIB, Memcpy)];
            let with_lookahead = [256 * KIB, 512 * KIB, MIB].map(|ring_bytes| (32 * KIB, ring_bytes, Lookahead));
            let streamed =
                [(64 * KIB, MIB, StreamedOut), (64 * KIB, 4 * MIB, Streamed), (32 * KIB, 16 * MIB, Streamed)];
            [by_memcpy, with_lookahead, streamed].concat().into_iter().map(pipelined).collect()
        }
    }
}

/// One direction of a bare loop. Its rings have a power of two of places.
pub(crate) struct Floor {
    slot: Slot,
    layout: Layout,
    ring_bytes: usize,
    /// Of the messages so far, or of the chunks.
    count: u64,
}

impl Floor {
    /// The loops that may be the quickest for messages of `len` bytes.
    pub(crate) fn candidates(pair: &Pair<'_>, len: usize) -> Result<Vec<Self>> {
        Layout::worth_trying(len).into_iter().map(|layout| Self::new(pair, len, layout)).collect()
    }

    /// The same for a ping-pong.
    pub(crate) fn duplex_candidates(pair: &Pair<'_>, len: usize) -> Result<Vec<Box<dyn Duplex>>> {
        let both_ways = |(there, back)| -> Box<dyn Duplex> {
            let (outgoing, incoming) = if pair.is_sender { (there, back) } else { (back, there) };
            Box::new(BothWays { outgoing, incoming })
        };
        Ok(Self::candidates(pair, len)?.into_iter().zip(Self::candidates(pair, len)?).map(both_ways).collect())
    }

    fn new(pair: &Pair<'_>, len: usize, layout: Layout) -> Result<Self> {
        let ring_bytes = match layout {
            Layout::FlagFirst { entries }
            | Layout::Demoted { entries }
            | Layout::FlagLast { entries }
            | Layout::Prefetched { entries } => entries * entry_bytes(len),
            Layout::Pipelined { chunk_bytes, chunks, .. } => chunks * chunk_bytes,
        };
        Ok(Self { slot: Slot::new(pair, ring_bytes)?, layout, ring_bytes, count: 0 })
    }

    /// Where a message or a chunk lies, in a ring of this many places.
    #[inline(always)]
    fn place(&self, number: u64, places: usize, place_bytes: usize) -> *mut u8 {
        self.slot.data(self.ring_bytes).wrapping_add((number as usize & (places - 1)) * place_bytes)
    }

    /// The latest message's flag and bytes, if it lies whole in the ring. The flag is twice its number once it is there.
    #[inline(always)]
    fn entry(&self, entries: usize, len: usize) -> (Flag<'_>, *mut u8) {
        let entry = self.place(self.count, entries, entry_bytes(len));
        let (flag, bytes) = match self.layout {
            Layout::FlagFirst { .. } | Layout::Demoted { .. } => (entry, entry.wrapping_add(FLAG_BYTES)),
            _ => (entry.wrapping_add(len.next_multiple_of(FLAG_BYTES)), entry),
        };
        // SAFETY: every message has the length that the ring was made for. So the word is aligned and mapped, and is only
        // used as an atomic.
        (Flag(unsafe { AtomicU64::from_ptr(flag.cast()) }), bytes)
    }

    /// The flag that acknowledges the latest message, and the value with which it does.
    #[inline(always)]
    fn acknowledgement(&self, len: usize) -> (Flag<'_>, u64) {
        match self.layout {
            Layout::FlagFirst { entries } | Layout::Demoted { entries } => {
                (self.entry(entries, len).0, 2 * self.count + 1)
            }
            _ => (self.slot.read(), self.count),
        }
    }

    /// The receiver must be known to have the last message.
    #[inline(always)]
    fn write(&mut self, source: &Payload) -> Result<()> {
        let (from, len) = (source.host_ptr(), source.len());
        match self.layout {
            Layout::FlagFirst { entries }
            | Layout::Demoted { entries }
            | Layout::FlagLast { entries }
            | Layout::Prefetched { entries } => {
                self.count += 1;
                let (flag, bytes) = self.entry(entries, len);
                // SAFETY: the entry is free, and both ranges have that length.
                unsafe { bytes.copy_from_nonoverlapping(from, len) };
                flag.set(2 * self.count);
                if let Layout::Demoted { .. } = self.layout {
                    (1..=len / LINE_BYTES).for_each(|line| demote(bytes.wrapping_add(line * LINE_BYTES - FLAG_BYTES)));
                }
                if let Layout::Prefetched { .. } | Layout::Demoted { .. } = self.layout {
                    let next = self.place(self.count + 1, entries, entry_bytes(len));
                    // The flag's line is left out, since the receiver polls it.
                    let skipped_bytes = if let Layout::Demoted { .. } = self.layout { LINE_BYTES } else { 0 };
                    prefetch_range_for_write(next.wrapping_add(skipped_bytes), len - len % LINE_BYTES);
                }
            }
            Layout::Pipelined { chunk_bytes, chunks, copies } => {
                for offset in (0..len).step_by(chunk_bytes) {
                    self.count += 1;
                    if offset >= self.ring_bytes {
                        self.slot.read().reach(self.count - chunks as u64)?;
                    }
                    let chunk = self.place(self.count, chunks, chunk_bytes);
                    // SAFETY: the place is free, and the chunk is within it and the source.
                    unsafe { copies.copy_in(from.add(offset), chunk, chunk_bytes.min(len - offset)) };
                    self.slot.written().set(self.count);
                }
                if copies == Copies::Prefetched {
                    for ahead in 1..=len.div_ceil(chunk_bytes) as u64 {
                        prefetch_range_for_write(self.place(self.count + ahead, chunks, chunk_bytes), chunk_bytes);
                    }
                }
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn read(&mut self, destination: &mut Payload) -> Result<()> {
        let (to, len) = (destination.host_ptr(), destination.len());
        match self.layout {
            Layout::FlagFirst { entries }
            | Layout::Demoted { entries }
            | Layout::FlagLast { entries }
            | Layout::Prefetched { entries } => {
                self.count += 1;
                let (flag, bytes) = self.entry(entries, len);
                flag.reach_eagerly(2 * self.count)?;
                // SAFETY: the sender leaves the entry alone until it hears from us, and both ranges have that length.
                unsafe { bytes.copy_to_nonoverlapping(to, len) };
            }
            Layout::Pipelined { chunk_bytes, chunks, copies } => {
                for offset in (0..len).step_by(chunk_bytes) {
                    self.count += 1;
                    self.slot.written().reach(self.count)?;
                    let chunk = self.place(self.count, chunks, chunk_bytes);
                    // SAFETY: the sender leaves the place alone until it hears from us, and the chunk is within both.
                    unsafe { copies.copy_out(chunk, to.add(offset), chunk_bytes.min(len - offset)) };
                    if offset + self.ring_bytes < len {
                        self.slot.read().set(self.count);
                    }
                }
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn await_acknowledgement(&self, len: usize) -> Result<()> {
        let (flag, value) = self.acknowledgement(len);
        flag.reach_eagerly(value).map(drop)
    }
}

#[inline(always)]
fn entry_bytes(len: usize) -> usize {
    (len + FLAG_BYTES).next_multiple_of(ENTRY_ALIGNMENT_BYTES)
}

impl Carrier for Floor {
    fn send(&mut self, source: &mut Payload) -> Result<()> {
        self.write(source)?;
        self.await_acknowledgement(source.len())
    }

    fn recv(&mut self, destination: &mut Payload) -> Result<()> {
        self.read(destination)?;
        let (flag, value) = self.acknowledgement(destination.len());
        flag.set(value);
        Ok(())
    }
}

/// The floor of a ping-pong, in which an answer is the only acknowledgement.
struct BothWays {
    outgoing: Floor,
    incoming: Floor,
}

impl Duplex for BothWays {
    fn post(&mut self, source: &mut Payload) -> Result<()> {
        self.outgoing.write(source)
    }

    fn take(&mut self, destination: &mut Payload) -> Result<()> {
        self.incoming.read(destination)
    }
}

/// The floor of a wake-up: a small message whose receiver is asleep in a read of an eventfd.
pub(super) struct SleepingFloor {
    floor: Floor,
    bell: OwnedFd,
}

impl SleepingFloor {
    pub(super) fn new(pair: &Pair<'_>, len: usize) -> Result<Self> {
        let bell = if pair.is_sender {
            rustix::event::eventfd(0, EventfdFlags::CLOEXEC)?
        } else {
            pair.control_socket.recv_fd()?
        };
        if pair.is_sender {
            pair.control_socket.send_fd(bell.as_fd())?;
        }
        Ok(Self { floor: Floor::new(pair, len, Layout::FlagLast { entries: 1 })?, bell })
    }
}

impl Carrier for SleepingFloor {
    fn send(&mut self, source: &mut Payload) -> Result<()> {
        self.floor.write(source)?;
        rustix::io::write(&self.bell, &1u64.to_ne_bytes())?;
        self.floor.await_acknowledgement(source.len())
    }

    fn recv(&mut self, destination: &mut Payload) -> Result<()> {
        rustix::io::retry_on_intr(|| rustix::io::read(&self.bell, &mut [0u8; 8]))?;
        self.floor.recv(destination)
    }
}
