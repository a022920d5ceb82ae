//! Two byte streams through one shared segment. The reader copies out while the writer still
//! copies in, and neither uses a byte where the other could change it.
//!
//! ```text
//! 0         | layout | the server's features |
//! 128       | the client's SideHeader: doorbell, consumed | the server's |
//! 4 KiB     | 64 slots towards the server | 64 slots towards the client |
//! 64 KiB    | 64 chunks of 32 KiB towards the server | 64 towards the client |
//!
//! slot      | stamp 4 | len 4 | the bytes, if they are 248 at most; else they are in its chunk |
//! short     | stamp 4 | SHORT | a header but for its first 8 bytes, 56 | the whole body, of 192 bytes at most |
//! ```
//!
//! A short slot saves a cache line, and holds exactly one frame. A client writes them if the server has that feature,
//! and a server once it has read one.

use std::io::IoSlice;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use rustix::io::Errno;
use rustix::net::RecvFlags;
use spinlane_ring::doorbell::{self, Doorbell, Ringer};
use spinlane_ring::fork::Fd;
use spinlane_ring::segment::{Access, Segment};
use spinlane_ring::spsc::{self, Consumer, Producer};
use spinlane_ring::sync::{LINE_BYTES, Padded, demote, prefetch, prefetch_for_write};
use zerocopy::IntoBytes;

use super::TURN_BYTES;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{create_segment, join_segment};
use crate::rpc::wire::{HEADER_BYTES, Header, KIND_BYTES, MessageKind, violation};
use crate::sys::socket::Socket;

/// The last byte is the version.
const LAYOUT: u64 = u64::from_le_bytes(*b"splrpc\0\x01");
/// A bit of the server's features. The first release leaves that word zero.
const HAS_SHORT_SLOTS: u64 = 1;
/// What a short slot has in place of a length.
const SHORT: u32 = 1 << 31;
pub(in crate::rpc) const MAX_SHORT_BYTES: usize = INLINE_BYTES + KIND_BYTES - HEADER_BYTES;
const SLOTS: usize = 64;
const INLINE_BYTES: usize = 248;
const CHUNK_BYTES: usize = 32 << 10;
const SIDES_AT: usize = 128;
const SLOTS_AT: usize = 4 << 10;
const CHUNKS_AT: usize = 64 << 10;
const SEGMENT_BYTES: usize = CHUNKS_AT + 2 * SLOTS * CHUNK_BYTES;
/// Giving slots back costs a fence, so it is done in batches. A writer waits only for a full ring,
/// whose reader is sure to complete a batch.
const RELEASE_BATCH: u64 = 8;

/// What a sleeper may wait for.
const BYTES: u8 = 1;
const ROOM: u8 = 2;

#[repr(C, align(256))]
struct PipeSlot {
    stamp: AtomicU32,
    len: AtomicU32,
    inline: [AtomicU64; INLINE_BYTES / 8],
}

impl spsc::Slot for PipeSlot {
    #[inline]
    fn stamp(&self) -> &AtomicU32 {
        &self.stamp
    }
}

/// What one side writes, besides its slots and chunks.
#[repr(C)]
struct SideHeader {
    doorbell: Padded<Doorbell>,
    consumed: Padded<AtomicU64>,
}

const _: () = assert!(std::mem::offset_of!(PipeSlot, inline) == KIND_BYTES);
const _: () = assert!(SIDES_AT + 2 * size_of::<SideHeader>() <= SLOTS_AT);
const _: () = assert!(SLOTS_AT + 2 * SLOTS * size_of::<PipeSlot>() <= CHUNKS_AT);

pub(crate) struct ShmPipe {
    /// It carries wake-ups, and closes when the peer dies.
    pub(super) socket: Socket,
    producer: Producer<PipeSlot>,
    consumer: Consumer<PipeSlot>,
    slots_read: u64,
    /// The addresses of what is left of the slot at the consumer's position.
    unread: Range<usize>,
    ringer: Ringer,
    peer_reads_short_slots: bool,
    /// 0 for the client and 1 for the server.
    side: usize,
    segment: Segment,
}

fn sides(segment: &Segment) -> &[SideHeader] {
    // SAFETY: a side is atomics alone.
    unsafe { segment.view(SIDES_AT, 2) }
}

fn layout(segment: &Segment) -> &AtomicU64 {
    // SAFETY: it is an atomic.
    unsafe { &segment.view(0, 1)[0] }
}

fn features(segment: &Segment) -> &AtomicU64 {
    // SAFETY: it is an atomic.
    unsafe { &segment.view(size_of::<u64>(), 1)[0] }
}

impl ShmPipe {
    /// Server: makes the memory, and the descriptor that goes with the ack.
    pub(crate) fn create_segment() -> Result<(Segment, Fd)> {
        let (segment, fd) = create_segment("spinlane-rpc", SEGMENT_BYTES, Access::ReadWrite)?;
        segment.populate().map_err(|cause| Error::system("allocate a connection's shared memory", cause))?;
        // Relaxed: sending the descriptor orders it.
        layout(&segment).store(LAYOUT, Ordering::Relaxed);
        features(&segment).store(HAS_SHORT_SLOTS, Ordering::Relaxed);
        Ok((segment, fd))
    }

    pub(crate) fn for_server(socket: Socket, segment: Segment) -> Self {
        Self::new(socket, segment, 1)
    }

    pub(crate) fn for_client(socket: Socket, memory: BorrowedFd<'_>) -> Result<Self> {
        let segment = join_segment(memory, SEGMENT_BYTES, Access::ReadWrite)?;
        if layout(&segment).load(Ordering::Relaxed) != LAYOUT {
            let text = "the server's shared memory has another layout; run one release of spinlane on both sides";
            return Err(Error::fixed(ErrorKind::Incompatible, text));
        }
        segment.prefault();
        let peer_reads_short_slots = features(&segment).load(Ordering::Relaxed) & HAS_SHORT_SLOTS != 0;
        Ok(Self { peer_reads_short_slots, ..Self::new(socket, segment, 0) })
    }

    fn new(socket: Socket, segment: Segment, side: usize) -> Self {
        // SAFETY: a slot is atomics alone, and the segment lives as long as the rings' ends.
        let (producer, consumer) = unsafe {
            let slots = |writer: usize| &segment.view::<PipeSlot>(SLOTS_AT, 2 * SLOTS)[writer * SLOTS..][..SLOTS];
            let sides = sides(&segment);
            (
                Producer::new(slots(side), &sides[1 - side].consumed),
                Consumer::new(slots(1 - side), &sides[side].consumed),
            )
        };
        Self {
            socket,
            producer,
            consumer,
            slots_read: 0,
            unread: 0..0,
            ringer: Ringer::default(),
            peer_reads_short_slots: false,
            side,
            segment,
        }
    }

    #[inline]
    fn chunk(&self, writer: usize, position: u64) -> usize {
        self.segment.as_ptr() as usize + CHUNKS_AT + (writer * SLOTS + position as usize % SLOTS) * CHUNK_BYTES
    }

    #[inline]
    pub(super) fn write(&mut self, parts: &[IoSlice<'_>]) -> usize {
        let turn = parts.iter().map(|part| part.len()).sum::<usize>().min(TURN_BYTES);
        let (mut later_parts, mut part, mut moved) = (parts.iter(), &[][..], 0);
        while moved < turn {
            let chunk = self.chunk(self.side, self.producer.position());
            let Some(slot) = self.producer.reserve() else { break };
            let len = (turn - moved).min(CHUNK_BYTES);
            let start = if len <= INLINE_BYTES { slot.inline.as_ptr() as usize } else { chunk };
            let mut filled = 0;
            while filled < len {
                if part.is_empty() {
                    part = later_parts.next().expect("the parts hold the whole turn");
                }
                let (step, rest) = part.split_at(part.len().min(len - filled));
                // SAFETY: the slot or its chunk has room for `len` bytes, and the peer reads them only after `commit`.
                unsafe { ((start + filled) as *mut u8).copy_from_nonoverlapping(step.as_ptr(), step.len()) };
                (part, filled) = (rest, filled + step.len());
            }
            // Relaxed: `commit` publishes it.
            slot.len.store(len as u32, Ordering::Relaxed);
            self.producer.commit();
            moved += len;
        }
        if moved > 0 {
            self.wake_peer(BYTES);
        }
        moved
    }

    #[inline]
    pub(super) fn read(&mut self, into: &mut [u8]) -> Result<usize> {
        // SAFETY: `consume` gives bytes of the segment, and no more than `into` holds. A peer that writes
        // them meanwhile garbles only its own message.
        self.consume(into.len(), |from, len| unsafe { into.as_mut_ptr().copy_from_nonoverlapping(from, len) })
    }

    pub(super) fn skip(&mut self, most: usize) -> Result<usize> {
        self.consume(most, |_, _| {})
    }

    /// Shows `take` up to `most` bytes of the next slot, and returns how many they were.
    #[inline]
    fn consume(&mut self, most: usize, take: impl FnOnce(*const u8, usize)) -> Result<usize> {
        if self.unread.is_empty() {
            let Some(slot) = self.consumer.peek() else { return Ok(0) };
            // Relaxed: `peek` has acquired it.
            let len = slot.len.load(Ordering::Relaxed) as usize;
            let start = match len {
                1..=INLINE_BYTES => slot.inline.as_ptr() as usize,
                _ if len == 0 || len > CHUNK_BYTES => {
                    return Err(violation("the peer wrote a length that no slot has"));
                }
                _ => self.chunk(1 - self.side, self.slots_read),
            };
            self.unread = start..start + len;
        }
        let len = most.min(self.unread.len());
        take(self.unread.start as *const u8, len);
        self.unread.start += len;
        if self.unread.is_empty() {
            self.finish_slot();
        }
        Ok(len)
    }

    #[inline]
    fn finish_slot(&mut self) {
        self.consumer.advance();
        self.slots_read += 1;
        if self.slots_read.is_multiple_of(RELEASE_BATCH) {
            self.consumer.release();
            self.wake_peer(ROOM);
        }
    }

    /// Starts to take the next slot's first lines from the peer, which polls them. That takes about 100 ns, and they
    /// are soon taken back, so it pays only just before a write.
    #[inline]
    pub(in crate::rpc) fn prepare_to_write(&self) {
        let slot = std::ptr::from_ref(self.producer.slot_at(self.producer.position()));
        prefetch_for_write(slot.wrapping_byte_add(LINE_BYTES));
        prefetch_for_write(slot);
    }

    /// Writes a whole frame as a short slot, between two others. False means that nothing was written.
    #[inline(always)]
    pub(in crate::rpc) fn write_short(&mut self, header: &Header, body: &[u8]) -> bool {
        if !self.peer_reads_short_slots || body.len() > MAX_SHORT_BYTES {
            return false;
        }
        let Some(slot) = self.producer.reserve() else { return false };
        let (start, rest) = (slot.inline.as_ptr() as *mut u8, &header.as_bytes()[KIND_BYTES..]);
        // SAFETY: the slot has room for both, and the peer reads them only after `commit`. The body comes first, so
        // that the line which the peer polls is written in one go.
        unsafe {
            start.add(rest.len()).copy_from_nonoverlapping(body.as_ptr(), body.len());
            start.copy_from_nonoverlapping(rest.as_ptr(), rest.len());
        }
        // Relaxed: `commit` publishes it.
        slot.len.store(SHORT, Ordering::Relaxed);
        self.producer.commit();
        // It speeds up the reader's miss on the body, and the barrier below has to wait in any case.
        if !body.is_empty() {
            demote(start.wrapping_add(rest.len()));
        }
        self.wake_peer(BYTES);
        true
    }

    /// Whether a read would give nothing.
    #[inline]
    pub(in crate::rpc) fn is_empty(&self) -> bool {
        // A small frame ends in the second line. Were that fetched only after the stamp, the two misses would add up.
        prefetch(self.consumer.ahead(0).wrapping_byte_add(LINE_BYTES));
        self.unread.is_empty() && self.consumer.peek().is_none()
    }

    /// The next slot's header, if that slot is a short one and its body fits it. Nothing else is checked, and the peer
    /// can change it, so whoever looks again must check again.
    #[inline(always)]
    pub(in crate::rpc) fn peek_short(&self) -> Option<Header> {
        // Relaxed: `peek` acquires the slot. Atomic loads make sure that each word is read once.
        let slot =
            self.consumer.peek().filter(|slot| self.unread.is_empty() && slot.len.load(Ordering::Relaxed) == SHORT)?;
        let mut header = Header::new(if self.side == 0 { MessageKind::Response } else { MessageKind::Request }, 0);
        let rest = header.as_mut_bytes()[KIND_BYTES..].as_chunks_mut().0;
        rest.iter_mut().zip(&slot.inline).for_each(|(bytes, word)| *bytes = word.load(Ordering::Relaxed).to_ne_bytes());
        (header.len.get() as usize <= MAX_SHORT_BYTES).then_some(header)
    }

    /// Moves past the slot that `peek_short` has found, and copies out the start of its body.
    #[inline(always)]
    pub(in crate::rpc) fn take_short(&mut self, body: &mut [u8]) {
        assert!(body.len() <= MAX_SHORT_BYTES);
        // SAFETY: the slot has that many bytes. A peer that writes them meanwhile garbles only its own message.
        unsafe { body.as_mut_ptr().copy_from_nonoverlapping(self.short_body(), body.len()) };
        self.peer_reads_short_slots = true;
        self.finish_slot();
    }

    /// In place of `take_short`, leaves a body of `len` bytes to the next reads.
    pub(super) fn stream_short(&mut self, len: usize) {
        assert!(len <= MAX_SHORT_BYTES);
        let body = self.short_body() as usize;
        (self.unread, self.peer_reads_short_slots) = (body..body + len, true);
        if len == 0 {
            self.finish_slot();
        }
    }

    #[inline]
    fn short_body(&self) -> *const u8 {
        self.consumer.ahead(0).cast::<u8>().wrapping_add(HEADER_BYTES)
    }

    #[inline]
    fn wake_peer(&mut self, offered: u8) {
        doorbell::barrier();
        if self.ringer.should_ring(&sides(&self.segment)[1 - self.side].doorbell, offered) {
            // A full socket is ringing already, and a closed one has nobody to wake.
            let _ = self.socket.send(&[1], &[]);
        }
    }

    pub(super) fn arm(&self, is_writing: bool) {
        sides(&self.segment)[self.side].doorbell.arm(if is_writing { BYTES | ROOM } else { BYTES });
    }

    pub(super) fn disarm(&self) {
        sides(&self.segment)[self.side].doorbell.disarm();
    }

    pub(super) fn clear_wake_ups(&self) -> bool {
        // It reads a few wake-ups at most, since a peer may send them without end.
        let ring = || rustix::net::recv(self.socket.as_fd(), &mut [0; 1], RecvFlags::DONTWAIT);
        matches!((0..8).map(|_| ring()).find(|rung| !matches!(rung, Ok((1.., _)))), None | Some(Err(Errno::AGAIN)))
    }
}
