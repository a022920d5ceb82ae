//! Writing replies into a client's memory. The worker posts whole answers and any thread posts
//! early pieces, so the send queue's room is counted without a lock. A chain is a list of writes that
//! is posted at once and has one completion.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use arrayvec::ArrayVec;

use super::slots::Exchange;
use crate::error::Result;
use crate::rpc::MAX_RANGES;
use crate::rpc::pieces::{MAX_PIECES, chunks, cuts};
use crate::rpc::slot_memory::SlotMemory;
use crate::rpc::wire::HEADER_BYTES;
use crate::sys::verbs::{Domain, MAX_CHAIN, QueuePair, QueuePairAddress, RegisteredBytes, Verb};

const SEND_DEPTH: u32 = 256;
/// A reply's capacity is at most this many of the device's longest messages.
const MAX_REPLY_MESSAGES: u32 = 16;
/// Marks the id of a chain that ends with a response's header. The rest of an id is the chain's length.
const ENDS_ANSWER: u64 = 1 << 32;

type WriteChain = ArrayVec<(Verb, RegisteredBytes), MAX_CHAIN>;

// A chain holds a reply's gaps, cut where its ranges end and at the device's longest message, and the header.
const _: () = assert!(MAX_PIECES + MAX_RANGES + (MAX_REPLY_MESSAGES as usize) < MAX_CHAIN);
const _: () = assert!(MAX_CHAIN <= SEND_DEPTH as usize);

pub(super) struct RdmaSender {
    pub(super) queue_pair: QueuePair,
    max_write_bytes: u32,
    /// How many more writes the send queue has room for.
    credits: AtomicU32,
    /// How many answers the NIC has finished with.
    delivered_answers: AtomicU64,
}

impl RdmaSender {
    /// Makes a queue pair, and connects it to the client's.
    pub(super) fn connect(domain: &Domain, inflight: u32, client: &QueuePairAddress) -> Result<Self> {
        let (queue_pair, max_write_bytes) =
            (domain.queue_pair(SEND_DEPTH, inflight)?, domain.message_limits().write_bytes);
        queue_pair.connect(client)?;
        Ok(Self { queue_pair, max_write_bytes, credits: SEND_DEPTH.into(), delivered_answers: 0.into() })
    }

    /// The longest reply that one chain can write.
    pub(super) fn max_reply_bytes(&self) -> u32 {
        self.max_write_bytes.saturating_mul(MAX_REPLY_MESSAGES)
    }

    /// Takes back the room of finished chains, and says whether there was one.
    #[inline]
    pub(super) fn reclaim(&self) -> Result<bool> {
        let mut has_reclaimed = false;
        while let Some(id) = self.queue_pair.next_sent()? {
            // Release: whoever uses the room, or the reply's memory, does so after the completion.
            self.credits.fetch_add(id as u32, Ordering::Release);
            self.delivered_answers.fetch_add(id / ENDS_ANSWER, Ordering::Release);
            has_reclaimed = true;
        }
        Ok(has_reclaimed)
    }

    #[inline]
    pub(super) fn delivered_answers(&self) -> u64 {
        self.delivered_answers.load(Ordering::Acquire)
    }

    /// Posts a piece of the reply, unless the queue is full.
    pub(super) fn post_piece(&self, replies: &SlotMemory, exchange: &Exchange, bytes: Range<u32>) -> Result<bool> {
        let mut chain = WriteChain::new();
        self.add_writes(&mut chain, replies, exchange, bytes);
        self.post(&chain, 0)
    }

    /// Posts what has not gone out early and then the header in the slot's prefix, unless the queue is full.
    /// The NIC reads the slot until `delivered_answers` has counted it.
    #[inline]
    pub(super) fn post_answer(&self, replies: &SlotMemory, exchange: &Exchange, reply_len: u32) -> Result<bool> {
        let (mut chain, request) = (WriteChain::new(), &exchange.request);
        for gap in exchange.sent_early.gaps(reply_len) {
            self.add_writes(&mut chain, replies, exchange, gap);
        }
        let (address, key) = (request.response_address.get(), request.response_key.get());
        let immediate = Some(request.id.get() as u32);
        chain.push((Verb::Write { address, key, immediate }, replies.for_nic(exchange.slot, 0..HEADER_BYTES)));
        self.post(&chain, ENDS_ANSWER)
    }

    #[inline]
    fn post(&self, chain: &WriteChain, mark: u64) -> Result<bool> {
        let count = chain.len() as u32;
        if self.credits.fetch_update(Ordering::Acquire, Ordering::Relaxed, |left| left.checked_sub(count)).is_err() {
            return Ok(false);
        }
        // SAFETY: the connection keeps its memory registered for longer than the queue pair lives.
        unsafe { self.queue_pair.post(chain, mark | u64::from(count)) }.map(|()| true)
    }

    #[inline]
    fn add_writes(&self, chain: &mut WriteChain, replies: &SlotMemory, exchange: &Exchange, bytes: Range<u32>) {
        for (index, offset, cut) in cuts(exchange.ranges.iter().map(|range| range.len.get()), bytes) {
            let range = &exchange.ranges[index];
            for write in chunks(cut.clone(), self.max_write_bytes) {
                let address = range.address.get().wrapping_add((offset + (write.start - cut.start)).into());
                let source = replies
                    .for_nic(exchange.slot, HEADER_BYTES + write.start as usize..HEADER_BYTES + write.end as usize);
                chain.push((Verb::Write { address, key: range.key.get(), immediate: None }, source));
            }
        }
    }
}
