//! What one side of a link writes about leases, if the link lacks the feature `LEASE_STREAM`.
//!
//! ```text
//! 0          4224     4352      4480             5504
//! | question | answer | changes | 256 counters |
//! ```
//!
//! A question and an answer each start with a stamp and a length. Questions are stamped from 1,
//! and an answer has its question's stamp. Neither is overwritten before the other has come.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use spinlane_ring::parcel::ParcelId;
use spinlane_ring::sync::Padded;
use zerocopy::IntoBytes;

use super::mailbox_message::{Answer, Question, reply};
use crate::memory::{AtomicLayout, load_bytes, store_bytes};

#[repr(C, align(128))]
pub(crate) struct MessageSlot<const WORDS: usize> {
    stamp: AtomicU64,
    len: AtomicU64,
    words: [AtomicU64; WORDS],
}

impl<const WORDS: usize> MessageSlot<WORDS> {
    pub(crate) const CAPACITY: usize = 8 * WORDS;

    #[inline]
    pub(crate) fn stamp(&self) -> u64 {
        // Acquire: pairs with `post`.
        self.stamp.load(Acquire)
    }

    /// Bytes past the capacity are dropped.
    pub(crate) fn post(&self, stamp: u64, bytes: &[u8]) {
        let bytes = &bytes[..bytes.len().min(Self::CAPACITY)];
        store_bytes(&self.words, bytes);
        self.len.store(bytes.len() as u64, Relaxed);
        // Release: publishes the message.
        self.stamp.store(stamp, Release);
    }

    /// Copies the message out, and returns its length.
    pub(crate) fn read(&self, bytes: &mut [u8]) -> usize {
        let len = (self.len.load(Relaxed) as usize).min(Self::CAPACITY).min(bytes.len());
        load_bytes(&self.words, &mut bytes[..len]);
        len
    }

    pub(crate) fn with_bytes(&self, work: impl FnOnce(&[u8])) {
        let mut words = [0u64; WORDS];
        let len = self.read(words.as_mut_bytes());
        work(&words.as_bytes()[..len]);
    }
}

/// What one side keeps privately of the two mailboxes.
#[derive(Default)]
pub(crate) struct MailboxState {
    /// The stamps of our last question, and of the last one whose answer has been read.
    pub(crate) asked_stamp: u64,
    pub(crate) answered_stamp: u64,
    pub(crate) changes_seen: u64,
    /// The stamp of the peer's last question that was taken, and the change counter of its key.
    pub(crate) taken_stamp: u64,
    pub(crate) taken_counter: u8,
}

#[repr(C)]
pub(crate) struct LeaseMailbox {
    pub(crate) question: MessageSlot<{ size_of::<Question>() / 8 }>,
    pub(crate) answer: MessageSlot<{ size_of::<Answer>() / 8 }>,
    /// The sum of the counters.
    changes: Padded<AtomicU64>,
    counters: [AtomicU32; 256],
}

// SAFETY: the mailbox is atomics alone.
#[expect(unsafe_code)]
unsafe impl AtomicLayout for LeaseMailbox {}

const _: () = assert!(size_of::<LeaseMailbox>() == 5504);

impl LeaseMailbox {
    /// Says that an offer whose key belongs to this counter has changed.
    pub(crate) fn announce(&self, counter: u8) {
        self.set_count(counter, self.count(counter).wrapping_add(1));
    }

    pub(crate) fn set_count(&self, counter: u8, count: u32) {
        self.counters[usize::from(counter)].store(count, Relaxed);
        // Release: publishes the counter.
        self.changes.store(self.changes.load(Relaxed) + 1, Release);
    }

    #[inline]
    pub(crate) fn changes(&self) -> u64 {
        // Acquire: pairs with `set_count`.
        self.changes.load(Acquire)
    }

    /// The parcel that the last answer names, if any.
    pub(crate) fn answered_parcel(&self) -> Option<ParcelId> {
        let mut answer = Answer::default();
        self.answer.read(answer.as_mut_bytes());
        (answer.reply == reply::PARCEL).then(|| answer.parcel())
    }

    pub(crate) fn count(&self, counter: u8) -> u32 {
        self.counters[usize::from(counter)].load(Relaxed)
    }
}
