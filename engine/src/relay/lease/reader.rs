//! The reader's side of a lease: pulls, renewals and releases take turns to ask the owner.

use spinlane_ring::returns::Verdict;
use zerocopy::IntoBytes;

use super::order::KeyOrder;
use crate::error::{Error, ErrorKind, Result};
use crate::ops::{Flags, OpMap, OpQueue, Path};
use crate::relay::context::{LinkContext, Role};
use crate::relay::links::PerLink;
use crate::relay::parcel::reader::{Inspection, ParcelReader, ReadStep};
use crate::relay::wire::lease_message::{Answer, Question, reply, verb};
use crate::sys::random::KeyHasher;

/// How far one pull, renewal or release has come.
#[derive(Clone, Copy, Default)]
struct LeaseRequest {
    /// The generation of the offer that has answered it, or 0.
    offer_generation: u64,
    /// Of a renewal.
    duration_ns: u64,
    /// It asks again once this counter no longer has this count.
    waits_for: Option<(u8, u32)>,
    /// The first layer that a pull lacks.
    layer: u32,
    /// Where the rounds from that layer end, once the first of them has been answered.
    layers_end: Option<u32>,
    /// The blocks of the round.
    first_block: usize,
    block_count: usize,
}

/// Who has a link's one question.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Turn {
    #[default]
    Free,
    Asked(u16),
    /// The operation that asked has ended. The answer that is still due counts as a user of the link.
    Orphaned,
    /// A pull reads the parcel that it was answered with.
    Reading(u16),
}

#[derive(Default)]
struct LinkRequests {
    /// In the order of their arrival.
    queue: OpQueue,
    turn: Turn,
    /// The stamp of the last question.
    asked_stamp: u64,
    changes_seen: u64,
    /// A request that could not ask may be able to now.
    needs_scan: bool,
}

/// It is made by an endpoint's first pull, renewal or release.
pub(crate) struct LeaseReader {
    requests: OpMap<LeaseRequest>,
    order: KeyOrder,
    links: PerLink<LinkRequests>,
    hasher: KeyHasher,
}

impl LeaseReader {
    pub(crate) fn new(cx: &LinkContext<'_>, slots: usize) -> Result<Box<Self>> {
        let mut links = PerLink::default();
        cx.links.indices().for_each(|link| links.reset(link));
        Ok(Box::new(Self {
            requests: OpMap::new(slots)?,
            order: KeyOrder::new(slots)?,
            links,
            hasher: KeyHasher::new()?,
        }))
    }

    pub(crate) fn add_link(&mut self, link: u16) {
        self.links.reset(link);
    }

    pub(crate) fn start(&mut self, cx: &mut LinkContext<'_>, link: u16, op: u16, duration_ns: u64) {
        let key_hash = self.hasher.hash(cx.lane.ops.arguments(op).key());
        let layer = if cx.op(op).role == Role::Pull { next_layer(cx, op, 0).unwrap_or(0) } else { 0 };
        self.order.push(op, (link, key_hash), cx.op(op).role == Role::EndLease);
        self.requests.insert(op, LeaseRequest { duration_ns, layer, ..LeaseRequest::default() });
        cx.bind(op, link);
        cx.lane.ops.queues.push_back(&mut self.links[link].queue, op);
        self.rescan(link);
        self.ask_next(cx, link);
    }

    /// Has a link's requests looked at again, since one of them may be able to ask now.
    pub(crate) fn rescan(&mut self, link: u16) {
        self.links[link].needs_scan = true;
    }

    /// Takes a link's answer, reads on in its parcel, and asks the next question.
    #[inline]
    pub(crate) fn serve(&mut self, cx: &mut LinkContext<'_>, parcels: &mut ParcelReader, link: u16) {
        let requests = &self.links[link];
        if matches!(requests.turn, Turn::Asked(_) | Turn::Orphaned)
            && cx.links[link].rings.their_leases().answer.stamp() == requests.asked_stamp
        {
            self.take_answer(cx, parcels, link);
        }
        if let Turn::Reading(op) = self.links[link].turn
            && parcels.is_reading(op)
        {
            cx.renew_budget();
            let step = parcels.advance(cx, op);
            self.on_step(cx, op, step);
        }
        self.ask_next(cx, link);
    }

    /// If the turn is free, gives it to the first request that may ask.
    #[inline]
    fn ask_next(&mut self, cx: &mut LinkContext<'_>, link: u16) {
        let requests = &mut self.links[link];
        if requests.turn != Turn::Free || requests.queue.is_empty() {
            return;
        }
        let changes = cx.links[link].rings.their_leases().changes();
        let has_news = std::mem::replace(&mut requests.changes_seen, changes) != changes;
        let mut next = requests.queue.front().filter(|_| has_news | std::mem::take(&mut requests.needs_scan));
        while let Some(op) = next {
            if self.may_ask(cx, link, op) {
                return self.ask(cx, link, op);
            }
            next = cx.lane.ops.queues.after(op);
        }
    }

    fn may_ask(&self, cx: &LinkContext<'_>, link: u16, op: u16) -> bool {
        let (request, mailbox) = (&self.requests[op], cx.links[link].rings.their_leases());
        let is_waiting = request.waits_for.is_some_and(|(counter, count)| mailbox.count(counter) == count);
        !is_waiting && self.order.may_ask(op) && !cx.lane.ops.is_gated(op)
    }

    fn ask(&mut self, cx: &mut LinkContext<'_>, link: u16, op: u16) {
        let (role, path, request) = (cx.op(op).role, cx.op(op).path, &mut self.requests[op]);
        let verb = match role {
            Role::Pull => verb::PULL,
            Role::Renew => verb::RENEW,
            _ => verb::RELEASE,
        };
        let mut question = Question::new(verb, cx.lane.ops.arguments(op).key());
        (question.generation, question.duration_ns) = (request.offer_generation, request.duration_ns);
        request.waits_for = None;
        if role == Role::Pull {
            question.path = path.map_or(0, Path::code);
            question.reader_is_on_gpu = cx.lane.ops.flags(op).has(Flags::ON_GPU).into();
            let plan = cx.lane.ops.plan(op);
            question.set_terms(&plan.terms);
            question.round_layers = [request.layer, request.layers_end.unwrap_or(plan.terms.layers.end)];
            request.block_count = question.set_positions(&plan.positions[request.first_block..]);
        }
        let requests = &mut self.links[link];
        (requests.turn, requests.asked_stamp, requests.needs_scan) = (Turn::Asked(op), requests.asked_stamp + 1, true);
        cx.links[link].rings.our_leases().question.post(requests.asked_stamp, question.used_bytes());
        cx.links.owe_wake(link);
        cx.worked = true;
    }

    fn take_answer(&mut self, cx: &mut LinkContext<'_>, parcels: &mut ParcelReader, link: u16) {
        let mut answer = Answer::default();
        cx.links[link].rings.their_leases().answer.read(answer.as_mut_bytes());
        cx.worked = true;
        let Turn::Asked(op) = std::mem::take(&mut self.links[link].turn) else {
            cx.links.remove_user(link);
            return return_unread(cx, link, &answer);
        };
        let is_pull = cx.op(op).role == Role::Pull;
        let status = match answer.reply {
            reply::NOT_YET => return self.await_change(cx, link, op, &answer),
            reply::PARCEL if is_pull => match self.start_round(cx, parcels, link, op, &answer) {
                Ok(()) => return,
                Err(reason) => Err(reason),
            },
            reply::DONE if !is_pull || cx.lane.ops.outcome(op).len == 0 => Ok(()),
            reply::FAILED => Err(ErrorKind::from_code(answer.error as i32).unwrap_or(ErrorKind::Protocol)),
            _ => Err(ErrorKind::Protocol),
        };
        if status == Err(ErrorKind::Protocol) {
            cx.links.mark_faulty(link, ErrorKind::Protocol);
        }
        return_unread(cx, link, &answer);
        self.end(cx, op, status, false);
    }

    /// The answer holds for every pull under the same key that needs a layer which is not ready.
    /// Those behind it were made before the answer came, but the counter covers what has changed.
    fn await_change(&mut self, cx: &LinkContext<'_>, link: u16, op: u16, answer: &Answer) {
        let mut next = Some(op);
        if answer.generation != 0 {
            self.requests[op].offer_generation = answer.generation;
        }
        while let Some(other) = next {
            let request = &mut self.requests[other];
            let is_alike = cx.role(other) == Some(Role::Pull)
                && request.layer >= answer.layers_end
                && [0, answer.generation].contains(&request.offer_generation);
            if other == op || is_alike {
                request.waits_for = Some((answer.counter as u8, answer.count));
            }
            next = self.order.after(other).filter(|&later| self.order.may_ask(later));
        }
        self.rescan(link);
    }

    fn start_round(
        &mut self,
        cx: &mut LinkContext<'_>,
        parcels: &mut ParcelReader,
        link: u16,
        op: u16,
        answer: &Answer,
    ) -> Result<(), ErrorKind> {
        let (request, plan) = (&mut self.requests[op], cx.lane.ops.plan(op));
        let layers = request.layer..answer.layers_end;
        let is_in_range = request.layers_end.map_or(layers.end <= plan.terms.layers.end, |end| end == layers.end);
        let blocks = request.first_block..request.first_block + request.block_count;
        let len = if is_in_range { plan.select_round(layers, blocks) } else { 0 };
        (request.offer_generation, request.layers_end) = (answer.generation, Some(answer.layers_end));
        cx.links[link].transport.nixl().inspect(|nixl| nixl.copy_pages(&mut plan.source));
        // The parcel was made for this link, so it needs no claim.
        match parcels.inspect(cx, link, op, answer.parcel()) {
            Inspection::Ready(parcel) if parcel.len == len && len > 0 => parcels.begin(cx, link, op, &parcel),
            Inspection::Gone => return Err(ErrorKind::Stale),
            Inspection::Unsuitable { reason: ErrorKind::PathUnavailable, .. } => {
                return Err(ErrorKind::PathUnavailable);
            }
            _ => return Err(ErrorKind::Protocol),
        }
        self.links[link].turn = Turn::Reading(op);
        Ok(())
    }

    /// Acts on how a request, or the round that it reads, stands.
    pub(crate) fn on_step(&mut self, cx: &mut LinkContext<'_>, op: u16, step: ReadStep) {
        match step {
            ReadStep::Ended { status: Ok(()), .. } if self.start_next_round(cx, op) => {}
            // The owner takes a parcel back only when its offer ends, or the pull has stalled.
            ReadStep::Ended { status: Err(ErrorKind::Aborted), is_touched } => {
                self.end(cx, op, Err(ErrorKind::Stale), is_touched);
            }
            ReadStep::Ended { status, is_touched } => self.end(cx, op, status, is_touched),
            _ => {}
        }
    }

    /// A round has been read and returned. Says whether the pull needs another.
    fn start_next_round(&mut self, cx: &mut LinkContext<'_>, op: u16) -> bool {
        let request = &mut self.requests[op];
        request.first_block += request.block_count;
        if request.first_block == cx.lane.ops.plan(op).positions.len() {
            let Some(layer) = request.layers_end.take().and_then(|end| next_layer(cx, op, end)) else { return false };
            (request.layer, request.first_block) = (layer, 0);
        }
        cx.op(op).link.inspect(|&link| self.links[link].turn = Turn::Free);
        true
    }

    /// Completes a request, which gives up its turn if it has it.
    fn end(&mut self, cx: &mut LinkContext<'_>, op: u16, status: Result<(), ErrorKind>, is_touched: bool) {
        if let Some(cause) = status.err().and_then(|reason| self.cause_of(op, reason)) {
            cx.lane.ops.explain(op, cause);
        }
        self.order.remove(op);
        if let Some(link) = cx.op(op).link {
            let requests = &mut self.links[link];
            cx.lane.ops.queues.remove(&mut requests.queue, op);
            requests.needs_scan = true;
            if requests.turn == Turn::Asked(op) && !cx.links[link].is_detached() {
                requests.turn = Turn::Orphaned;
                cx.links.add_user(link);
            } else if [Turn::Asked(op), Turn::Reading(op)].contains(&requests.turn) {
                requests.turn = Turn::Free;
            }
        }
        cx.end_read(op, status, is_touched);
    }

    /// An answer has room only for a kind of error, so this says what that kind means for a lease.
    #[cold]
    fn cause_of(&self, op: u16, reason: ErrorKind) -> Option<Error> {
        let request = &self.requests[op];
        let text = match reason {
            ErrorKind::TimedOut if request.waits_for.is_none() => return None,
            ErrorKind::TimedOut if request.offer_generation == 0 => "the peer made no offer under this key in time",
            ErrorKind::TimedOut => "the offer's layers were not made ready in time",
            ErrorKind::Stale => {
                "the offer under this key has expired or was cancelled, or this reader has released it or has stalled"
            }
            ErrorKind::InvalidArgument => "a position is past the last block of the offer",
            ErrorKind::Mismatch => {
                "the two caches differ in their fingerprint, their layers or the size of their pieces"
            }
            _ => return None,
        };
        Some(Error::fixed(reason, text))
    }

    /// No answer will come over a link that is detached.
    pub(crate) fn on_detached(&mut self, cx: &mut LinkContext<'_>, link: u16) {
        if self.links[link].turn == Turn::Orphaned {
            self.links[link].turn = Turn::Free;
            cx.links.remove_user(link);
        }
    }
}

/// Gives back the parcel of an answer, if it has one.
fn return_unread(cx: &mut LinkContext<'_>, link: u16, answer: &Answer) {
    if answer.reply == reply::PARCEL {
        cx.links.give_back(link, answer.parcel(), Verdict::Abandoned);
    }
}

/// The first layer from `start` on that a pull wants.
fn next_layer(cx: &mut LinkContext<'_>, op: u16, start: u32) -> Option<u32> {
    let plan = cx.lane.ops.plan(op);
    plan.cache.as_ref()?.first_layer(plan.terms.group, start.max(plan.terms.layers.start)..plan.terms.layers.end)
}
