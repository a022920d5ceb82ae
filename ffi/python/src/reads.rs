//! A lane's reads in flight, and the order among them.
//!
//! The engine serves reads in the order in which it gets them, and that is nearly always enough.
//! This type holds a read back while it could overtake one that takes two steps, or one whose waiter
//! has left and whose message may therefore be given back. A message that is given back goes to the
//! oldest read that matches it, which is recalled from the engine if it is there already.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use spinlane::{Buffer, Endpoint, ErrorKind, Lane, Loan, Peer};

use crate::allocation::trim;
use crate::errors::{Failure, Fault, Result};
use crate::progress::{Outcome, Payload, Undelivered};
use crate::read::{Fence, Obstacle, Read, Sink, Source, Stage};
use crate::tensor::{Tensor, info_or_bytes};
use crate::unclaimed::{Message, Unclaimed};

/// The engine ignores the recall of a read that has begun on a message, whose sender may have stopped.
/// The messages of an endpoint's other peers wait for such a read no longer than this.
const MAX_RECALL_TIME: Duration = Duration::from_millis(100);

/// A read that is over, for the table of operations to record.
pub(crate) struct EndedRead {
    pub(crate) token: usize,
    pub(crate) outcome: Outcome,
    pub(crate) payload: Payload,
    /// The GPU or a peer may still touch its `out`.
    pub(crate) is_held: bool,
}

#[derive(Default)]
pub(crate) struct Reads {
    by_token: Vec<Option<Box<Read>>>,
    /// The tokens of the reads that others may wait for, by the reason and the serial number.
    obstacles: BTreeMap<(Obstacle, u64), usize>,
    /// The tokens of the queued reads whose turn may have come, by their serial numbers.
    maybe_ready: BTreeMap<u64, usize>,
    /// The channels whose messages have been given back, until no read is left to recall for them.
    to_recall_for: Vec<Source>,
    unclaimed: Unclaimed,
    started: u64,
    /// No queued read times out, and no recall is overdue, before this.
    next_deadline: Option<Instant>,
    /// An obstacle has gone or a message has come back since `advance` last ran.
    may_advance: bool,
    ended: Vec<EndedRead>,
}

impl Reads {
    fn get(&self, token: usize) -> Option<&Read> {
        self.by_token.get(token)?.as_deref()
    }

    fn insert(&mut self, token: usize, read: Box<Read>) {
        if let Some(obstacle) = read.obstacle() {
            self.obstacles.insert((obstacle, read.serial), token);
        }
        if read.stage == Stage::Queued {
            self.maybe_ready.insert(read.serial, token);
        }
        self.next_deadline = self.next_deadline.into_iter().chain(read.wait_deadline()).min();
        if self.by_token.len() <= token {
            self.by_token.resize_with(token + 1, || None);
        }
        self.by_token[token] = Some(read);
    }

    fn remove(&mut self, token: usize) -> Option<Box<Read>> {
        let read = self.by_token.get_mut(token)?.take()?;
        if let Some(obstacle) = read.obstacle() {
            self.remove_obstacle(obstacle, &read);
        }
        Some(read)
    }

    /// Notes the queued reads that may have waited for nothing else.
    fn remove_obstacle(&mut self, obstacle: Obstacle, read: &Read) {
        self.obstacles.remove(&(obstacle, read.serial));
        self.may_advance = true;
        let (Obstacle::Queued(queue) | Obstacle::TwoSteps(queue)) = obstacle else {
            let is_waiting = |other: &Read| other.stage == Stage::Queued && other.source.overlaps(&read.source);
            let obstacles = self.obstacles.range((Obstacle::Withdrawn, u64::MAX)..);
            let waiting = obstacles.filter(|&(_, &token)| self.by_token[token].as_deref().is_some_and(is_waiting));
            return self.maybe_ready.extend(waiting.map(|(&(_, serial), &token)| (serial, token)));
        };
        let first = self.obstacles.range((Obstacle::Queued(queue), 0)..(Obstacle::Queued(queue), u64::MAX)).next();
        self.maybe_ready.extend(first.map(|(&(_, serial), &token)| (serial, token)));
    }

    /// The earlier reads that `read` must wait for.
    fn blockers<'a>(&'a self, read: &'a Read) -> impl Iterator<Item = &'a Read> {
        let earlier =
            read.waits_for().flat_map(|obstacle| self.obstacles.range((obstacle, 0)..(obstacle, read.serial)));
        earlier.filter_map(|(_, &token)| self.get(token)).filter(|earlier| earlier.source.overlaps(&read.source))
    }

    /// Outside an event loop, a read behind a live receive with no `out` is refused. In one it is
    /// queued, since the task that has that receive may have been cancelled without our knowing yet.
    pub(crate) fn start(&mut self, lane: &mut Lane, token: usize, mut read: Box<Read>, is_in_loop: bool) -> Result<()> {
        (read.serial, self.started) = (self.started, self.started + 1);
        if self.obstacles.is_empty() || self.blockers(&read).next().is_none() {
            return self.launch(lane, token, read);
        }
        if read.settings.is_ordered() {
            return Err(Failure::new(ErrorKind::NotReady, "an earlier read is in flight, so the stream cannot wait"));
        }
        if !is_in_loop && self.blockers(&read).any(|other| other.stage == Stage::Submitted && other.sink == Sink::New) {
            return Err(Failure::new(ErrorKind::NotReady, "a receive with no `out` is in flight; wait for it first"));
        }
        self.insert(token, read);
        Ok(())
    }

    fn launch(&mut self, lane: &mut Lane, token: usize, mut read: Box<Read>) -> Result<()> {
        read.stage = Stage::Submitted;
        if let Some(stream) = read.stream_to_fence().filter(|_| self.unclaimed.has_one_for(&read)) {
            read.start_fence(lane, token as u64, stream)?;
            self.insert(token, read);
        } else if let Some((outcome, tensor)) = self.unclaimed.serve(lane, &mut read) {
            self.end(lane, token, read, outcome, tensor, false);
        } else {
            read.submit(lane, token as u64, None)?;
            self.insert(token, read);
        }
        Ok(())
    }

    fn end(
        &mut self,
        lane: &mut Lane,
        token: usize,
        read: Box<Read>,
        mut outcome: Outcome,
        tensor: Option<Tensor>,
        is_held: bool,
    ) {
        let mut payload = Payload::default();
        if outcome.failure.is_none() {
            // A probe has checked the dtype, unless the stream was to wait or another message has come first.
            if let Some(refusal) = read.refusal(&outcome) {
                self.give_back(lane, &read, &outcome, tensor);
                outcome.failure = Some(refusal);
            } else if read.stage == Stage::Abandoned {
                self.give_back(lane, &read, &outcome, tensor);
                payload.undelivered = Some(Undelivered::ReturnedMessage(read.serial, read.sink));
            } else {
                (payload.tensor, payload.undelivered) = (tensor.map(Box::new), Some(Undelivered::Message(read)));
            }
        }
        self.ended.push(EndedRead { token, outcome, payload, is_held });
    }

    fn fail(&mut self, token: usize, fault: Fault, is_held: bool) {
        self.ended.push(EndedRead { token, outcome: Outcome::failed(fault), payload: Payload::default(), is_held });
    }

    /// Keeps the message of a successful read for the next.
    pub(crate) fn give_back(&mut self, lane: &mut Lane, read: &Read, outcome: &Outcome, tensor: Option<Tensor>) {
        Message::save(lane, read, outcome, tensor).into_iter().for_each(|message| self.unclaimed.insert(message));
        let source = read.source.narrowed_to(outcome.peer);
        if !source.is_ticket() && !self.to_recall_for.iter().any(|other| other.overlaps(&source)) {
            self.to_recall_for.push(source);
        }
        self.may_advance = true;
    }

    pub(crate) fn reclaim(&mut self, serial: u64, arrival: u64, sink: Sink) -> Result<Option<Tensor>> {
        self.unclaimed.reclaim(serial, arrival, sink)
    }

    pub(crate) fn drop_excess_messages(&mut self, is_connected: impl Fn(Peer) -> bool) {
        self.unclaimed.drop_excess(is_connected);
    }

    /// The stream of a read is done with its `out`, so a message that was given back may be copied there.
    fn on_fence_ended(&mut self, token: usize, mut read: Box<Read>, failure: Option<Fault>, is_held: bool) {
        match failure.or_else(|| (read.stage != Stage::Recalled).then(|| ErrorKind::Cancelled.into())) {
            Some(fault) => self.fail(token, fault, is_held),
            None => {
                (read.stage, read.operation, read.fence) = (Stage::Queued, None, Fence::Passed);
                self.insert(token, read);
            }
        }
    }

    pub(crate) fn on_completion(
        &mut self,
        lane: &mut Lane,
        token: usize,
        mut outcome: Outcome,
        (buffer, loan): (Option<Buffer>, Option<Loan>),
        is_held: bool,
    ) {
        let Some(mut read) = self.remove(token) else { return };
        if read.fence == Fence::InFlight {
            return self.on_fence_ended(token, read, outcome.failure, is_held);
        }
        let buffer = read.on_returned(buffer).filter(|_| read.sink == Sink::New && outcome.failure.is_none());
        let info = || info_or_bytes(outcome.info, outcome.len).ok();
        let tensor = match (loan, buffer) {
            (Some(loan), _) => info().map(|info| Tensor::of_loan(loan, info)),
            (_, Some(buffer)) => info().map(|info| Tensor::of_buffer(trim(buffer, outcome.len).0, info)),
            _ => None,
        };
        let has_failed_with = |kind| outcome.failure.as_ref().is_some_and(|fault| fault.kind == kind);
        let (was_cancelled, is_too_small) =
            (has_failed_with(ErrorKind::Cancelled), has_failed_with(ErrorKind::TooSmall));
        let is_live = matches!(read.stage, Stage::Submitted | Stage::RecallOverdue);
        let must_make_way = read.stage == Stage::Recalled
            || read.stage == Stage::RecallOverdue && was_cancelled
            || is_live && !read.settings.is_ordered() && self.unclaimed.has_one_from(&read.source);
        // What a skip has discarded cannot be given back.
        if must_make_way && !(read.sink == Sink::Discard && outcome.failure.is_none()) {
            if outcome.failure.is_none() {
                self.give_back(lane, &read, &outcome, tensor);
            }
            (read.stage, self.may_advance) = (if is_held { Stage::Recalled } else { Stage::Queued }, true);
            return self.insert(token, read);
        }
        // New memory can be too small again, if the message that it was made for has been withdrawn.
        if is_too_small && read.has_two_steps() && (read.is_probing || read.sink == Sink::New) {
            let refusal = if is_live { read.refusal(&outcome) } else { Some(ErrorKind::Cancelled.into()) };
            outcome.failure =
                refusal.or_else(|| read.submit(lane, token as u64, Some(outcome.len)).err().map(Fault::from));
            if outcome.failure.is_none() {
                return self.insert(token, read);
            }
        }
        self.end(lane, token, read, outcome, tensor, is_held);
    }

    /// Takes back the `out` of a recalled read that was held, and says whether the token was such a one.
    pub(crate) fn on_released(&mut self, token: usize, buffer: Option<Buffer>) -> bool {
        let Some(mut read) = self.remove(token) else { return false };
        read.on_returned(buffer);
        read.stage = Stage::Queued;
        self.insert(token, read);
        true
    }

    /// `stage` is `Cancelled` or `Abandoned`.
    pub(crate) fn cancel(&mut self, lane: &mut Lane, token: usize, stage: Stage) -> Result<()> {
        let Some(mut read) = self.remove(token) else { return Ok(()) };
        let Some(operation) = read.operation else {
            self.fail(token, ErrorKind::Cancelled.into(), read.stage == Stage::Recalled);
            return Ok(());
        };
        if read.stage != Stage::Abandoned {
            read.stage = stage;
        }
        self.insert(token, read);
        Ok(lane.cancel(operation)?)
    }

    /// Starts the queued reads whose turn has come, and finds reads for messages that were given back.
    pub(crate) fn advance(&mut self, lane: &mut Lane) {
        while std::mem::take(&mut self.may_advance) {
            while let Some((_, token)) = self.maybe_ready.pop_first() {
                let is_ready = |read: &Read| read.stage == Stage::Queued && self.blockers(read).next().is_none();
                if self.get(token).is_some_and(is_ready)
                    && let Some(read) = self.remove(token)
                {
                    self.launch(lane, token, read).unwrap_or_else(|failure| self.fail(token, failure.into(), false));
                }
            }
            let mut sources = std::mem::take(&mut self.to_recall_for);
            sources.retain(|source| self.unclaimed.has_one_from(source) && self.recall_for(lane, source));
            self.to_recall_for = sources;
        }
    }

    /// Says whether a read of this source is recalled now. It is one at a time, the oldest first.
    fn recall_for(&mut self, lane: &mut Lane, source: &Source) -> bool {
        let reads = self.by_token.iter().enumerate().filter_map(|(token, read)| Some((token, read.as_ref()?)));
        let reads = reads.filter(|(_, read)| read.source.overlaps(source) && !read.settings.is_ordered());
        let live = reads.filter(|(_, read)| matches!(read.stage, Stage::Recalled | Stage::Submitted));
        let first = live.min_by_key(|(_, read)| (read.stage == Stage::Submitted, read.serial));
        let first =
            first.filter(|(_, read)| read.stage == Stage::Recalled || self.unclaimed.has_one_from(&read.source));
        let Some((token, stage)) = first.map(|(token, read)| (token, read.stage)) else { return false };
        if stage == Stage::Submitted
            && let Some(mut read) = self.remove(token)
        {
            // A lane that cannot cancel is broken, which its next poll reports.
            let _ = read.operation.map(|operation| lane.recall(operation));
            read.stage = Stage::Recalled;
            read.recall_deadline = matches!(read.source, Source::AnyPeer(_)).then(|| Instant::now() + MAX_RECALL_TIME);
            self.insert(token, read);
        }
        true
    }

    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        self.next_deadline
    }

    /// Fails the queued reads whose time is up, and stops waiting for overdue recalls. The engine times the others.
    pub(crate) fn expire(&mut self, now: Instant) {
        if self.next_deadline.take_if(|deadline| *deadline <= now).is_none() {
            return;
        }
        for token in self.obstacles.values().copied().collect::<Vec<_>>() {
            match self.get(token).and_then(Read::wait_deadline) {
                Some(deadline) if deadline <= now => match self.remove(token) {
                    Some(mut read) if read.stage == Stage::Recalled => {
                        read.stage = Stage::RecallOverdue;
                        self.insert(token, read);
                    }
                    _ => {
                        self.fail(token, Fault::new(ErrorKind::TimedOut, "an earlier read did not end in time"), false)
                    }
                },
                deadline => self.next_deadline = self.next_deadline.into_iter().chain(deadline).min(),
            }
        }
    }

    /// Whether `advance` or `pop_ended` has anything to do.
    pub(crate) fn has_work(&self) -> bool {
        self.may_advance || !self.ended.is_empty()
    }

    pub(crate) fn pop_ended(&mut self) -> Option<EndedRead> {
        self.ended.pop()
    }

    pub(crate) fn forget_endpoint(&mut self, endpoint: Endpoint) {
        self.unclaimed.forget_endpoint(endpoint);
    }

    /// Forgets the reads of a lane that has closed. Their messages can still be reclaimed.
    pub(crate) fn close(&mut self) {
        *self = Self { unclaimed: std::mem::take(&mut self.unclaimed), ..Self::default() };
    }
}
