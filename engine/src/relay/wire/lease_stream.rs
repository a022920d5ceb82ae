//! The two streams of bytes, one each way, that carry a link's messages about leases. They need the
//! feature `LEASE_STREAM`.
//!
//! A message is its length in 32 bits, its bytes, and zeros up to a multiple of 8. Over NIXL, `Lease` records
//! carry the stream. On one host it passes through a ring at the end of each side's link segment:
//!
//! ```text
//! 0         128        256
//! | written | consumed | 8,192 words |
//! ```
//!
//! The two counts are of words: those written here, and those consumed of the peer's ring.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use spinlane_ring::sync::Padded;

use super::codec::Decoder;
use crate::memory::{AtomicLayout, load_bytes, store_bytes};

const RING_WORDS: usize = 8192;
/// Set in `written` while more waits for room, so that the peer wakes this side once it has made some.
const HAS_MORE: u64 = 1 << 63;
/// Above all that an honest peer can have under way: a message with the most regions, for each turn of either side.
const MAX_BUFFERED_BYTES: usize = 128 << 20;
/// What a buffer keeps of the room that a burst has needed.
const KEPT_BYTES: usize = 1 << 20;

#[repr(C)]
pub(crate) struct LeaseRing {
    written: Padded<AtomicU64>,
    consumed: Padded<AtomicU64>,
    words: [AtomicU64; RING_WORDS],
}

// SAFETY: the ring is atomics alone.
#[expect(unsafe_code)]
unsafe impl AtomicLayout for LeaseRing {}

/// The words of a ring from `position` on: to its end, and then from its start.
fn stretches(ring: &LeaseRing, position: u64, count: usize) -> [&[AtomicU64]; 2] {
    let start = position as usize % RING_WORDS;
    let first = count.min(RING_WORDS - start);
    [&ring.words[start..start + first], &ring.words[..count - first]]
}

/// One side's private ends of the two streams.
#[derive(Default)]
pub(crate) struct LeaseStream {
    /// Whole messages, of which the first `sent_bytes` have gone.
    outbox: Vec<u8>,
    sent_bytes: usize,
    inbox: Vec<u8>,
    written: u64,
    consumed: u64,
}

impl LeaseStream {
    /// Adds the message that `encode` appends.
    pub(crate) fn push(&mut self, encode: impl FnOnce(&mut Vec<u8>)) {
        let start = self.outbox.len();
        self.outbox.extend_from_slice(&[0; 4]);
        encode(&mut self.outbox);
        let len = (self.outbox.len() - start - 4) as u32;
        self.outbox[start..start + 4].copy_from_slice(&len.to_le_bytes());
        self.outbox.resize(self.outbox.len().next_multiple_of(8), 0);
    }

    #[inline]
    pub(crate) fn unsent(&self) -> &[u8] {
        &self.outbox[self.sent_bytes..]
    }

    pub(crate) fn mark_sent(&mut self, len: usize) {
        self.sent_bytes += len;
        if 2 * self.sent_bytes >= self.outbox.len() {
            self.outbox.drain(..std::mem::take(&mut self.sent_bytes));
            self.outbox.shrink_to(KEPT_BYTES.max(2 * self.outbox.len()));
        }
    }

    /// Whether the peer has sent more, or has left more unread, than an honest one can.
    #[inline]
    pub(crate) fn is_overrun(&self) -> bool {
        self.inbox.len().max(self.unsent().len()) > MAX_BUFFERED_BYTES
    }

    pub(crate) fn receive(&mut self, bytes: &[u8]) {
        self.inbox.extend_from_slice(bytes);
    }

    /// Moves what fits into our ring, and says whether that was anything.
    pub(crate) fn write_to(&mut self, ours: &LeaseRing, theirs: &LeaseRing) -> bool {
        // Acquire: pairs with `read_from`, so the peer is done with the words that it has consumed.
        let in_ring = self.written.wrapping_sub(theirs.consumed.load(Acquire)).min(RING_WORDS as u64) as usize;
        let count = (self.unsent().len() / 8).min(RING_WORDS - in_ring);
        for words in stretches(ours, self.written, count) {
            store_bytes(words, &self.unsent()[..8 * words.len()]);
            self.mark_sent(8 * words.len());
        }
        self.written += count as u64;
        let word = if self.unsent().is_empty() { self.written } else { self.written | HAS_MORE };
        if ours.written.load(Relaxed) != word {
            // Release: publishes the words.
            ours.written.store(word, Release);
        }
        count > 0
    }

    /// Takes what the peer's ring has. Returns whether the peer waits for the room, or None if there was nothing.
    #[inline]
    pub(crate) fn read_from(&mut self, ours: &LeaseRing, theirs: &LeaseRing) -> Option<bool> {
        // Acquire: pairs with `write_to`.
        let written = theirs.written.load(Acquire);
        let count = (written & !HAS_MORE).wrapping_sub(self.consumed).min(RING_WORDS as u64) as usize;
        if count == 0 {
            return None;
        }
        for words in stretches(theirs, self.consumed, count) {
            let start = self.inbox.len();
            self.inbox.resize(start + 8 * words.len(), 0);
            load_bytes(words, &mut self.inbox[start..]);
        }
        self.consumed += count as u64;
        // Release: the words have been read.
        ours.consumed.store(self.consumed, Release);
        // A writer that finds the ring full says so only afterwards.
        Some(written & HAS_MORE != 0 || count == RING_WORDS)
    }

    #[inline]
    pub(crate) fn has_message(&self) -> bool {
        next_message(&mut &self.inbox[..]).is_some()
    }

    /// Lends out what has come. It must be put back before more is received.
    pub(crate) fn take_inbox(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.inbox)
    }

    /// The last `unread_bytes` are kept.
    pub(crate) fn put_back_inbox(&mut self, mut inbox: Vec<u8>, unread_bytes: usize) {
        inbox.drain(..inbox.len() - unread_bytes);
        inbox.shrink_to(KEPT_BYTES.max(2 * inbox.len()));
        self.inbox = inbox;
    }
}

/// Takes the first message off a stream's bytes, if all of it has come.
#[inline]
pub(crate) fn next_message<'a>(stream: &mut &'a [u8]) -> Option<&'a [u8]> {
    let message: &[u8] = Decoder(stream).take()?;
    *stream = stream.get((4 + message.len()).next_multiple_of(8)..)?;
    Some(message)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::AtomicMemory;
    use crate::sys::random::mix;

    #[test]
    fn messages_of_any_length_pass_whole_and_in_order() {
        let memory = AtomicMemory::private(2 * size_of::<LeaseRing>()).unwrap();
        let [ours, theirs] = memory.view::<LeaseRing>(0, 2) else { unreachable!() };
        let message = |number: u64| vec![number as u8; mix(number) as usize % [9, 3000, 200_000][number as usize % 3]];
        let (mut writer, mut reader, mut received) = (LeaseStream::default(), LeaseStream::default(), 0);
        for number in 0..400 {
            if number < 150 {
                writer.push(|out| out.extend(message(number)));
            }
            writer.write_to(ours, theirs);
            let is_blocked = !writer.unsent().is_empty();
            assert!(reader.read_from(theirs, ours) == Some(true) || !is_blocked, "a writer that waits is not woken");
            let inbox = reader.take_inbox();
            let mut rest = &inbox[..];
            while let Some(bytes) = next_message(&mut rest) {
                assert_eq!(bytes, message(received));
                received += 1;
            }
            let unread_bytes = rest.len();
            reader.put_back_inbox(inbox, unread_bytes);
        }
        assert_eq!(received, 150);
    }
}
