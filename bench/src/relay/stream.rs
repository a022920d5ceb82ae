//! Small messages one after another, on one pair of lanes and on several at once.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use spinlane::{Device, LaneConfig};
use spinlane_ring::sync::prefetch_for_write;

use super::link::{Api, Link};
use super::pair::{Carrier, Pair, Round};
use super::payload::Payload;
use super::slot::{Flag, Slot};
use crate::harness::{Timing, pin, spin_until};

pub(super) const MESSAGE_BYTES: usize = 64;
/// The carriers here cut a payload into this many messages, so that every one of them is checked.
pub(super) const MESSAGES: usize = 4096;
/// How many messages every contender may have in flight.
const DEPTH: usize = 256;
/// It divides `MESSAGES`, so the last message of a payload ends a batch.
const RETURN_BATCH: u64 = 32;
const PREFETCH_ENTRIES: u64 = 8;

pub(super) fn payload() -> Result<Payload> {
    Payload::new(Device::Cpu, MESSAGES * MESSAGE_BYTES)
}

/// A send and a receive for each message, and a completion for each of those.
pub(super) struct Stream<L>(pub(super) L);

impl<L: Api> Stream<L> {
    #[inline(always)]
    fn keep_full(&mut self, len: usize, mut submit: impl FnMut(&mut L, Range<usize>) -> Result<()>) -> Result<()> {
        let count = len / MESSAGE_BYTES;
        for number in 0..count + DEPTH {
            if number >= DEPTH {
                self.0.complete()?;
            }
            if number < count {
                submit(&mut self.0, number * MESSAGE_BYTES..(number + 1) * MESSAGE_BYTES)?;
            }
        }
        Ok(())
    }
}

impl<L: Api> Carrier for Stream<L> {
    fn send(&mut self, source: &mut Payload) -> Result<()> {
        // SAFETY: the parts do not overlap, and we wait for all completions.
        self.keep_full(source.len(), |link, bytes| unsafe { link.send(source, bytes) })
    }

    fn recv(&mut self, destination: &mut Payload) -> Result<()> {
        // SAFETY: as in `send`.
        self.keep_full(destination.len(), |link, bytes| unsafe { link.recv(destination, bytes) })
    }
}

/// How the sender of a bare ring says that messages are there.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Signal {
    /// By a cursor, which the receiver reads only when it must.
    Cursor,
    /// By a flag behind each message.
    Flag,
    /// The same, and it takes the cache lines of later entries ahead of time.
    FlagWithPrefetch,
}

/// A floor. The sender publishes each message by itself, and the receiver gives entries back in batches.
pub(super) struct BareRing {
    slot: Slot,
    signal: Signal,
    entry_bytes: usize,
    position: u64,
    /// How far this side knows that it may go.
    limit: u64,
}

impl BareRing {
    pub(super) fn new(pair: &Pair<'_>, signal: Signal) -> Result<Self> {
        let entry_bytes = if signal == Signal::Cursor { MESSAGE_BYTES } else { 2 * MESSAGE_BYTES };
        Ok(Self { slot: Slot::new(pair, DEPTH * entry_bytes)?, signal, entry_bytes, position: 0, limit: 0 })
    }

    #[inline(always)]
    fn entry(&self, position: u64) -> *mut u8 {
        self.slot.data(DEPTH * self.entry_bytes).wrapping_add(position as usize % DEPTH * self.entry_bytes)
    }

    /// It is above the position once the message is there.
    #[inline(always)]
    fn flag(&self) -> Flag<'_> {
        match self.signal {
            Signal::Cursor => self.slot.written(),
            // SAFETY: the word is aligned and within the entry, and is only used as an atomic.
            _ => Flag(unsafe { AtomicU64::from_ptr(self.entry(self.position).add(MESSAGE_BYTES).cast()) }),
        }
    }
}

impl Carrier for BareRing {
    fn send(&mut self, source: &mut Payload) -> Result<()> {
        for offset in (0..source.len()).step_by(MESSAGE_BYTES) {
            if self.position == self.limit {
                self.limit = self.slot.read().reach((self.position + 1).saturating_sub(DEPTH as u64))? + DEPTH as u64;
            }
            if self.signal == Signal::FlagWithPrefetch && self.position + PREFETCH_ENTRIES < self.limit {
                let later = self.entry(self.position + PREFETCH_ENTRIES);
                [later, later.wrapping_add(MESSAGE_BYTES)].into_iter().for_each(|line| prefetch_for_write(line));
            }
            // SAFETY: the receiver has given the entry back, and the message is within the source.
            unsafe { self.entry(self.position).copy_from_nonoverlapping(source.host_ptr().add(offset), MESSAGE_BYTES) };
            self.flag().set(self.position + 1);
            self.position += 1;
        }
        self.slot.read().reach(self.position).map(drop)
    }

    fn recv(&mut self, destination: &mut Payload) -> Result<()> {
        for offset in (0..destination.len()).step_by(MESSAGE_BYTES) {
            if self.position == self.limit {
                self.limit = self.flag().reach(self.position + 1)?;
            }
            // SAFETY: the sender has published the entry, and the message is within the destination.
            unsafe {
                self.entry(self.position).copy_to_nonoverlapping(destination.host_ptr().add(offset), MESSAGE_BYTES)
            };
            self.position += 1;
            if self.position.is_multiple_of(RETURN_BATCH) {
                self.slot.read().set(self.position);
            }
        }
        Ok(())
    }
}

/// One thread's part in [`scale`]. The payload is dropped last.
struct ThreadStreams {
    carriers: [Box<dyn Carrier + Send>; 2],
    payload: Payload,
}

/// The time for each message of all that are sent, by the floor and by the channel: on one pair
/// of threads, and then on `pairs`.
pub(super) fn scale(pair: &Pair<'_>, pairs: usize) -> Result<Vec<Timing>> {
    let streams = |_| -> Result<ThreadStreams> {
        Ok(ThreadStreams {
            carriers: [
                Box::new(BareRing::new(pair, Signal::FlagWithPrefetch)?),
                Box::new(Stream(Link::new(pair, &LaneConfig::new())?)),
            ],
            payload: payload()?,
        })
    };
    let mut all_streams = (0..pairs).map(streams).collect::<Result<Vec<_>>>()?;
    let threads_of = |contender| if contender < 2 { 1 } else { pairs };
    let timings = pair.rounds(4, |round, samples| {
        let threads = threads_of(round.contender);
        let waiting = &AtomicUsize::new(threads);
        let spans = std::thread::scope(|scope| {
            let start = |(thread, streams)| scope.spawn(move || play(pair, round, thread, streams, waiting));
            let started: Vec<_> = all_streams[..threads].iter_mut().enumerate().map(start).collect();
            started
                .into_iter()
                .map(|thread| thread.join().map_err(|_| anyhow!("a thread panicked"))?)
                .collect::<Result<Vec<_>>>()
        })?;
        let (starts, ends): (Vec<_>, Vec<_>) = spans.into_iter().unzip();
        let whole: Duration =
            ends.iter().max().zip(starts.iter().min()).map(|(&end, &start)| end - start).context("no thread ran")?;
        samples.push(whole / (round.count as u32 - 1));
        Ok(())
    })?;
    Ok(timings.iter().enumerate().map(|(contender, timing)| timing.per(MESSAGES * threads_of(contender))).collect())
}

/// Returns when the timed part began and ended. The first payload is not timed: it shows that
/// the other process's thread is running.
fn play(
    pair: &Pair<'_>,
    round: Round,
    thread: usize,
    streams: &mut ThreadStreams,
    waiting: &AtomicUsize,
) -> Result<(Instant, Instant)> {
    pin(pair.core(thread))?;
    let (carrier, payload) = (&mut *streams.carriers[round.contender % 2], &mut streams.payload);
    if !pair.is_sender {
        let start = Instant::now();
        return round.receive(carrier, payload).map(|()| (start, Instant::now()));
    }
    round.send(0, carrier, payload)?;
    waiting.fetch_sub(1, Ordering::Relaxed);
    spin_until(|| (waiting.load(Ordering::Relaxed) == 0).then_some(()))?;
    let start = Instant::now();
    (1..round.count).try_for_each(|number| round.send(number, carrier, payload))?;
    let end = Instant::now();
    round.send_proof(carrier, payload).map(|()| (start, end))
}
