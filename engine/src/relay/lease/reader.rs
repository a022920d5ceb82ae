//! The reader's side of a lease: pulls, renewals and releases, from their questions to their ends.

use spinlane_ring::returns::Verdict;

use super::direct::{DirectRounds, ExportState};
use super::mailbox;
use super::messages::{failure_of, send};
use super::order::KeyOrder;
use super::pull::{Granted, PullProgress};
use super::turns::{LinkTurns, Urgency};
use crate::error::{Error, ErrorKind, Result};
use crate::kv::PeerRegions;
use crate::ops::{OpMap, OpQueue, Path};
use crate::relay::context::{LinkContext, Role};
use crate::relay::links::PerLink;
use crate::relay::parcel::reader::{Inspection, ParcelReader, ReadStep};
use crate::relay::wire::lease_message::{Asking, LeaseMessage, RoundRequest, wish};
use crate::sys::now_ns;
use crate::sys::random::KeyHasher;

/// Only the owner knows whether it has an offer. A request whose time for that is over gets this much
/// more for the owner's word, and again while its link is busy with others.
const ANSWER_GRACE_NS: u64 = 250_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// It waits for its gate, or for an earlier request under its key.
    Held,
    /// It waits for a turn to ask.
    Ready,
    Asked {
        tag: u8,
    },
    /// The owner will say when its key has changed. One of the first release moves this counter off this count.
    Waiting {
        counter: (u8, u32),
    },
    /// It asks again once the owner's cache has been mapped.
    Mapping,
    /// It reads a parcel.
    Reading,
    Direct,
    /// It is in no queue and has no turn.
    Between,
}

struct LeaseRequest {
    stage: Stage,
    link: u16,
    urgency: Urgency,
    key_token: u64,
    /// The generation of the offer that has answered it, or 0.
    offer_generation: u64,
    /// Of a renewal.
    duration_ns: u64,
    pull: PullProgress,
    /// When it last asked.
    asked_ns: u64,
    /// When its offer must have been found, until it has.
    offer_deadline_ns: Option<u64>,
    /// How many answers its link had had when it was last given grace.
    answers_seen: Option<u64>,
    /// Why it was aborted. That counts for more than how its round ends.
    failure: Option<ErrorKind>,
}

/// It is made by an endpoint's first pull, renewal or release.
pub(crate) struct LeaseReader {
    requests: OpMap<LeaseRequest>,
    order: KeyOrder,
    links: PerLink<LinkTurns>,
    direct: DirectRounds,
    hasher: KeyHasher,
    owners_regions: PeerRegions,
    scratch: Vec<u8>,
}

/// Requests that start and ask.
impl LeaseReader {
    pub(crate) fn new(cx: &LinkContext<'_>, slots: usize) -> Result<Box<Self>> {
        let mut links = PerLink::default();
        cx.links.indices().for_each(|link| links.reset(link));
        Ok(Box::new(Self {
            requests: OpMap::new(slots)?,
            order: KeyOrder::new(slots)?,
            links,
            direct: DirectRounds::new(slots)?,
            hasher: KeyHasher::new()?,
            owners_regions: PeerRegions::default(),
            scratch: Vec::new(),
        }))
    }

    pub(crate) fn add_link(&mut self, link: u16) {
        self.links.reset(link);
    }

    pub(crate) fn has(&self, op: u16) -> bool {
        self.requests.get(op).is_some()
    }

    pub(crate) fn start(&mut self, cx: &mut LinkContext<'_>, link: u16, op: u16, duration_ns: u64) {
        cx.bind(op, link);
        if let Some(error) = needs_stream(cx, op).filter(|_| !cx.links[link].has_lease_stream()) {
            return cx.fail(op, error);
        }
        let (role, pins_peers_memory, arguments) =
            (cx.op(op).role, cx.lane.pins_peers_memory(), cx.lane.ops.arguments(op));
        let key_token = self.hasher.hash(arguments.key());
        let offer_deadline_ns = arguments.lease.timeouts_ns.map(|(offer_ns, _)| now_ns().saturating_add(offer_ns));
        let (urgency, pull) =
            match (role == Role::Pull).then(|| PullProgress::new(cx.lane.ops.plan(op), pins_peers_memory)) {
                Some(pull) if pull.wishes & wish::BACKGROUND != 0 => (Urgency::BackgroundPull, pull),
                Some(pull) => (Urgency::Pull, pull),
                None => (Urgency::Control, PullProgress::default()),
            };
        let (stage, offer_generation, answers_seen, failure) = (Stage::Held, 0, None, None);
        let request = LeaseRequest {
            stage,
            link,
            urgency,
            key_token,
            offer_generation,
            duration_ns,
            pull,
            asked_ns: 0,
            offer_deadline_ns,
            answers_seen,
            failure,
        };
        self.requests.insert(op, request);
        self.order.push(op, (link, key_token), role == Role::EndLease);
        self.release_if_free(cx, op);
    }

    /// Lets a request that has been held ask, if nothing holds it any more.
    pub(crate) fn release_if_free(&mut self, cx: &mut LinkContext<'_>, op: u16) {
        let is_held = self.requests.get(op).is_some_and(|request| request.stage == Stage::Held);
        if is_held && self.order.may_ask(op) && !cx.lane.ops.is_gated(op) {
            self.set_stage(cx, op, Stage::Ready);
            self.ask_next(cx, self.requests[op].link);
        }
    }

    /// The queue that a request is in at its stage.
    fn queue_of(&mut self, op: u16) -> Option<&mut OpQueue> {
        let (request, turns) = (&self.requests[op], &mut self.links[self.requests[op].link]);
        match request.stage {
            Stage::Ready => Some(turns.ready(request.urgency)),
            Stage::Waiting { .. } => Some(&mut turns.waiting),
            Stage::Mapping => Some(&mut turns.mapping.0),
            _ => None,
        }
    }

    /// Moves a request between its link's queues and turns. One that has asked must have had its answer.
    fn set_stage(&mut self, cx: &mut LinkContext<'_>, op: u16, stage: Stage) {
        self.queue_of(op).into_iter().for_each(|queue| cx.lane.ops.queues.remove(queue, op));
        let request = &mut self.requests[op];
        match (std::mem::replace(&mut request.stage, stage), stage) {
            (Stage::Reading, _) => self.links[request.link].end_read(op, request.urgency),
            (_, Stage::Reading) => self.links[request.link].begin_read(op, request.urgency),
            _ => {}
        }
        self.queue_of(op).into_iter().for_each(|queue| cx.lane.ops.queues.push_back(queue, op));
    }

    /// Gives the link's free turns to the requests that are ready.
    #[inline]
    fn ask_next(&mut self, cx: &mut LinkContext<'_>, link: u16) {
        while !cx.links[link].is_detached()
            && let Some((op, tag)) = self.links[link].next(&mut cx.lane.ops.queues, cx.links[link].has_lease_stream())
        {
            self.ask(cx, op, tag);
        }
    }

    fn ask(&mut self, cx: &mut LinkContext<'_>, op: u16, tag: u8) {
        let (role, path, request, arguments) =
            (cx.op(op).role, cx.op(op).path, &mut self.requests[op], cx.lane.ops.arguments(op));
        let (key, readers) = (arguments.key_copy(), arguments.lease.readers.unwrap_or(0));
        let asking = Asking { tag, key: &key, key_token: request.key_token, generation: request.offer_generation };
        let message = match role {
            Role::Pull => {
                let has_stream = cx.links[request.link].has_lease_stream();
                let rivals = (self.links[request.link].moving_pulls() - 1) as u8;
                let round = request.pull.request(cx.lane.ops.plan(op), path, has_stream, &mut self.scratch);
                LeaseMessage::Pull { asking, request: RoundRequest { rivals, ..round } }
            }
            Role::Renew => LeaseMessage::Renew { asking, duration_ns: request.duration_ns },
            _ => LeaseMessage::Release { asking, readers },
        };
        send(cx.links, request.link, &message);
        (request.stage, request.asked_ns, cx.worked) = (Stage::Asked { tag }, now_ns(), true);
    }

    /// Makes ready those of a queue that `is_woken` picks.
    fn wake(&mut self, cx: &mut LinkContext<'_>, queue: OpQueue, is_woken: impl Fn(&LinkContext<'_>, Stage) -> bool) {
        let mut next = queue.front();
        while let Some(op) = next {
            next = cx.lane.ops.queues.after(op);
            if is_woken(cx, self.requests[op].stage) {
                self.set_stage(cx, op, Stage::Ready);
            }
        }
    }
}

/// The pass, and the owner's answers.
impl LeaseReader {
    /// Reads on in a link's parcels, each for its own share of the pass, and asks the next questions.
    #[inline]
    pub(super) fn serve(&mut self, cx: &mut LinkContext<'_>, parcels: &mut ParcelReader, link: u16) {
        for op in self.links[link].reading.clone() {
            if parcels.is_reading(op) {
                cx.renew_budget();
                let step = parcels.advance(cx, op);
                self.on_step(cx, op, step);
            }
        }
        let (mapping, export) = self.links[link].mapping;
        if !mapping.is_empty() && !cx.links[link].transport.shm().is_some_and(|shm| shm.awaits(export)) {
            self.wake(cx, mapping, |_, _| true);
        }
        self.ask_next(cx, link);
    }

    /// Copies for the direct rounds of all links.
    #[inline]
    pub(crate) fn serve_direct(&mut self, cx: &mut LinkContext<'_>) {
        if self.direct.has_queued() {
            cx.renew_budget();
            while let Some((op, step)) = self.direct.advance(cx) {
                self.on_step(cx, op, step);
            }
        }
    }

    /// Hears an owner of the first release.
    #[inline]
    pub(super) fn poll_mailbox(&mut self, cx: &mut LinkContext<'_>, parcels: &mut ParcelReader, link: u16) {
        let answer = mailbox::take_answer(&mut cx.links[link]);
        if let Some(answer) = answer {
            match mailbox::answer_as_message(&answer) {
                Some(message) => self.on_message(cx, parcels, link, &message, (answer.counter as u8, answer.count)),
                None => cx.links.mark_faulty(link, ErrorKind::Protocol),
            }
        }
        let has_moved =
            |cx: &LinkContext<'_>, (counter, count)| cx.links[link].rings.their_leases().count(counter) != count;
        // The counter of an answer may have moved before the answer was read.
        if mailbox::has_changes(&mut cx.links[link])
            | answer.is_some_and(|answer| has_moved(cx, (answer.counter as u8, answer.count)))
        {
            self.wake(
                cx,
                self.links[link].waiting,
                |cx, stage| matches!(stage, Stage::Waiting { counter } if has_moved(cx, counter)),
            );
        }
    }

    /// `counter` is what a `NotYet` of the first release waits on.
    pub(super) fn on_message(
        &mut self,
        cx: &mut LinkContext<'_>,
        parcels: &mut ParcelReader,
        link: u16,
        message: &LeaseMessage<'_>,
        counter: (u8, u32),
    ) {
        cx.worked = true;
        let tag = match *message {
            LeaseMessage::Changed { key_token } => return self.on_changed(cx, link, key_token),
            LeaseMessage::AllChanged {} => return self.wake(cx, self.links[link].waiting, |_, _| true),
            LeaseMessage::Resume {} => return self.links[link].on_resume(),
            LeaseMessage::Found { tag, generation } => {
                return self.links[link].asker(tag).into_iter().for_each(|op| self.on_offer_found(cx, op, generation));
            }
            _ => message.answered_tag(),
        };
        let Some((op, _)) = tag.and_then(|tag| self.links[link].on_answer(tag)) else {
            return cx.links.mark_faulty(link, ErrorKind::Protocol);
        };
        let Some(op) = op else {
            cx.links.remove_user(link);
            return return_unread(cx, link, message);
        };
        self.requests[op].stage = Stage::Between;
        if let Err(error) = self.on_answer(cx, parcels, op, message, counter) {
            if error.kind() == ErrorKind::Protocol {
                cx.links.mark_faulty(link, ErrorKind::Protocol);
            }
            return_unread(cx, link, message);
            self.end(cx, op, Err(error), false);
        }
    }

    fn on_changed(&mut self, cx: &mut LinkContext<'_>, link: u16, key_token: u64) {
        let mut next = self.order.first((link, key_token));
        while let Some(op) = next.filter(|&op| self.order.may_ask(op)) {
            next = self.order.after(op);
            if let Stage::Waiting { .. } = self.requests[op].stage {
                self.set_stage(cx, op, Stage::Ready);
            }
        }
    }

    fn on_answer(
        &mut self,
        cx: &mut LinkContext<'_>,
        parcels: &mut ParcelReader,
        op: u16,
        message: &LeaseMessage<'_>,
        counter: (u8, u32),
    ) -> Result<()> {
        let is_pull = cx.op(op).role == Role::Pull;
        match *message {
            LeaseMessage::Done { .. } if !is_pull || cx.lane.ops.outcome(op).len == 0 => {
                self.end(cx, op, Ok(()), false)
            }
            LeaseMessage::Failed { reason, cause, .. } => return Err(failure_of(reason, cause)),
            LeaseMessage::NotYet { generation, .. } => {
                self.on_offer_found(cx, op, generation);
                self.set_stage(cx, op, Stage::Waiting { counter });
                if self.requests[op].offer_deadline_ns.is_some_and(|deadline_ns| deadline_ns <= now_ns()) {
                    return Err(ErrorKind::TimedOut.into());
                }
            }
            LeaseMessage::Busy { .. } if is_pull => {
                self.links[self.requests[op].link].on_busy();
                self.set_stage(cx, op, Stage::Ready);
            }
            LeaseMessage::Granted { round, regions, places, ids, .. } if is_pull => {
                self.on_offer_found(cx, op, round.generation);
                let granted = Granted { round, regions, places, ids };
                let begun = if round.is_direct {
                    self.begin_direct(cx, op, &granted)
                } else {
                    self.begin_read(cx, parcels, op, &granted)
                };
                self.direct.drop_next_exports(cx);
                return begun;
            }
            _ => return Err(ErrorKind::Protocol.into()),
        }
        Ok(())
    }

    /// From here on the request is bound to this offer, unless `generation` is 0, and its time is that for the copy.
    fn on_offer_found(&mut self, cx: &mut LinkContext<'_>, op: u16, generation: u64) {
        let request = &mut self.requests[op];
        if generation != 0 {
            request.offer_generation = generation;
            if let Some((_, copy_ns)) =
                request.offer_deadline_ns.take().and(cx.lane.ops.arguments(op).lease.timeouts_ns)
            {
                cx.lane.ops.restart_timeout(op, copy_ns);
            }
        }
    }

    fn begin_direct(&mut self, cx: &mut LinkContext<'_>, op: u16, granted: &Granted<'_>) -> Result<()> {
        let (request, wished) =
            (&mut self.requests[op], if granted.round.on_gpu { wish::DIRECT_FROM_GPU } else { wish::DIRECT_FROM_HOST });
        if request.pull.wishes & wished == 0 || cx.op(op).path.is_some_and(|path| path != Path::Direct) {
            return Err(ErrorKind::Protocol.into());
        }
        let stage = match self.direct.find_exports(cx, request.link, granted.places) {
            ExportState::Awaited(export) => {
                self.links[request.link].mapping.1 = export;
                Stage::Mapping
            }
            ExportState::Failed(cause) => request.pull.give_up_direct(cx.op(op).path, cause).map(|()| Stage::Ready)?,
            ExportState::Ready => {
                request.pull.begin_round(
                    cx.lane.ops.plan(op),
                    granted,
                    &self.direct.next_exports,
                    &mut self.owners_regions,
                )?;
                cx.lane.ops.outcome(op).path = Some(Path::Direct);
                self.direct.begin(
                    cx,
                    (request.link, op),
                    granted.round.parcel,
                    request.pull.round_bytes,
                    request.asked_ns,
                );
                Stage::Direct
            }
        };
        self.set_stage(cx, op, stage);
        Ok(())
    }

    fn begin_read(
        &mut self,
        cx: &mut LinkContext<'_>,
        parcels: &mut ParcelReader,
        op: u16,
        granted: &Granted<'_>,
    ) -> Result<()> {
        let (LeaseRequest { link, pull, .. }, plan) = (&mut self.requests[op], cx.lane.ops.plan(op));
        let (link, has_stream) = (*link, cx.links[*link].has_lease_stream());
        match has_stream {
            true => pull.begin_round(plan, granted, &[], &mut self.owners_regions),
            false => pull.begin_round_alike(plan, &mut cx.links[link], granted.round.layers_end),
        }?;
        // The parcel was made for this link, so it needs no claim.
        match parcels.inspect(cx, link, op, granted.round.parcel) {
            Inspection::Ready(parcel) if parcel.len == pull.round_bytes && parcel.len > 0 => {
                parcels.begin(cx, link, op, &parcel);
                self.set_stage(cx, op, Stage::Reading);
            }
            Inspection::Gone if has_stream => self.repeat_round(cx, op),
            Inspection::Gone => return Err(ErrorKind::Stale.into()),
            Inspection::Unsuitable { reason: ErrorKind::PathUnavailable, .. } => {
                return Err(ErrorKind::PathUnavailable.into());
            }
            _ => return Err(ErrorKind::Protocol.into()),
        }
        Ok(())
    }

    /// The owner has taken a parcel back. Its next answer says whether the offer has ended, or the pull was only slow.
    fn repeat_round(&mut self, cx: &mut LinkContext<'_>, op: u16) {
        self.requests[op].pull.wishes |= wish::WITHIN_QUOTA;
        self.set_stage(cx, op, Stage::Ready);
    }
}

/// Rounds and requests that end.
impl LeaseReader {
    /// One of the kernels of a direct round has run.
    pub(crate) fn on_copied(&mut self, cx: &mut LinkContext<'_>, op: u16) {
        let step = self.direct.on_copied(cx, op);
        self.on_step(cx, op, step);
    }

    /// Acts on how the round of a pull stands.
    pub(crate) fn on_step(&mut self, cx: &mut LinkContext<'_>, op: u16, step: ReadStep) {
        let ReadStep::Ended { status, is_touched } = step else { return };
        let request = &mut self.requests[op];
        let (link, status) = (request.link, request.failure.map_or(status, Err));
        let may_repeat =
            request.stage == Stage::Reading && request.failure.is_none() && cx.links[link].has_lease_stream();
        match status {
            Ok(()) if request.pull.end_round(cx.lane.ops.plan(op)) => self.set_stage(cx, op, Stage::Ready),
            Ok(()) => {
                cx.lane.ops.outcome(op).len = request.pull.pulled_bytes;
                self.end(cx, op, Ok(()), false);
            }
            Err(ErrorKind::Aborted | ErrorKind::Stale) if may_repeat && is_touched => {}
            Err(ErrorKind::Aborted | ErrorKind::Stale) if may_repeat => self.repeat_round(cx, op),
            Err(ErrorKind::Aborted) => self.end(cx, op, Err(ErrorKind::Stale.into()), is_touched),
            Err(reason) => self.end(cx, op, Err(reason.into()), is_touched),
        }
        self.ask_next(cx, link);
    }

    /// Fails a request, unless its result is known already.
    pub(crate) fn abort(&mut self, cx: &mut LinkContext<'_>, parcels: &mut ParcelReader, op: u16, reason: ErrorKind) {
        let request = &mut self.requests[op];
        request.failure.get_or_insert(reason);
        let step = match request.stage {
            Stage::Direct => self.direct.abort(cx, op, reason),
            _ => parcels.end_any(cx, op, Err(reason)),
        };
        self.on_step(cx, op, step);
    }

    /// Completes a request. While its blocks are still touched it stays, and is ended again afterwards.
    fn end(&mut self, cx: &mut LinkContext<'_>, op: u16, status: Result<()>, is_touched: bool) {
        let status = status.map_err(|error| self.explain(cx, op, error));
        let LeaseRequest { link, stage, .. } = self.requests[op];
        if let Stage::Asked { tag } = stage {
            self.links[link].orphan(tag);
            // The answer that is still due counts as a user of the link.
            if !cx.links[link].is_detached() {
                cx.links.add_user(link);
            }
        }
        self.requests[op].failure = status.err();
        if !(is_touched && stage == Stage::Direct) {
            self.set_stage(cx, op, Stage::Between);
        }
        if !is_touched {
            self.requests.remove(op);
        }
        cx.end_read(op, status, is_touched);
        let mut freed = self.order.remove(op);
        while let Some(other) = freed.filter(|&other| self.order.may_ask(other)) {
            freed = self.order.after(other);
            self.release_if_free(cx, other);
        }
    }

    /// Records the cause of a failure. Where that is only a kind, it says what the kind means for a lease.
    #[cold]
    fn explain(&self, cx: &mut LinkContext<'_>, op: u16, error: Error) -> ErrorKind {
        let (request, reason) = (&self.requests[op], error.kind());
        let is_waiting = matches!(request.stage, Stage::Waiting { .. }) || request.offer_deadline_ns.is_some();
        let text = match reason {
            _ if error != reason.into() => return cx.lane.ops.explain(op, error),
            ErrorKind::TimedOut if !is_waiting => return reason,
            ErrorKind::TimedOut if matches!(request.stage, Stage::Asked { .. }) => {
                "no offer was found in time, since the peer does not answer; it may be stopped"
            }
            ErrorKind::TimedOut if request.offer_generation == 0 => "the peer made no offer under this key in time",
            ErrorKind::TimedOut => "the offer's layers were not made ready in time",
            ErrorKind::Stale => "the offer under this key has expired, was cancelled, or has been released",
            ErrorKind::InvalidArgument => "a position is past the last block of the offer",
            ErrorKind::Mismatch => {
                "the two caches differ in their fingerprint, their layers or the size of their pieces"
            }
            _ => return reason,
        };
        cx.lane.ops.explain(op, Error::fixed(reason, text))
    }

    /// How much longer a request gets whose time for finding its offer is over.
    pub(crate) fn grace_ns(&mut self, cx: &mut LinkContext<'_>, op: u16) -> Option<u64> {
        let (request, now_ns) = (&self.requests[op], now_ns());
        let (deadline_ns, (_, copy_ns)) = request.offer_deadline_ns.zip(cx.lane.ops.arguments(op).lease.timeouts_ns)?;
        let (turns, first) =
            (&self.links[request.link], &self.requests[self.order.first((request.link, request.key_token))?]);
        let is_unoffered =
            |request: &LeaseRequest| matches!(request.stage, Stage::Waiting { .. }) && request.offer_generation == 0;
        if now_ns < deadline_ns {
            return Some(deadline_ns - now_ns);
        } else if is_unoffered(request) || is_unoffered(first) {
            return None;
        }
        let is_delayed = first.offer_generation != 0 || cx.lane.ops.is_gated(op) || !turns.reading.is_empty();
        let answers = turns.answers;
        let has_hope = self.requests[op]
            .answers_seen
            .replace(answers)
            .is_none_or(|seen| (is_delayed || seen != answers) && now_ns < deadline_ns.saturating_add(copy_ns));
        has_hope.then_some(ANSWER_GRACE_NS)
    }

    /// No answer will come over a link that is detached.
    pub(crate) fn on_detached(&mut self, cx: &mut LinkContext<'_>, link: u16) {
        (0..self.links[link].drop_orphans()).for_each(|_| cx.links.remove_user(link));
    }
}

/// The error of a request that an owner of the first release would get wrong.
fn needs_stream(cx: &mut LinkContext<'_>, op: u16) -> Option<Error> {
    let is_counted =
        cx.op(op).role == Role::EndLease && cx.lane.ops.arguments(op).lease.readers.is_some_and(|readers| readers > 1);
    match cx.op(op).path {
        _ if is_counted => Some(Error::fixed(
            ErrorKind::Incompatible,
            "the owner's release of spinlane cannot be told a count of readers; upgrade it",
        )),
        Some(Path::Direct) => Some(Error::fixed(
            ErrorKind::PathUnavailable,
            "the owner's release of spinlane has no direct pulls; upgrade it",
        )),
        _ => None,
    }
}

/// Gives back the parcel of an answer, if it has one.
fn return_unread(cx: &mut LinkContext<'_>, link: u16, message: &LeaseMessage<'_>) {
    if let LeaseMessage::Granted { round, .. } = message
        && !round.is_direct
    {
        cx.links.give_back(link, round.parcel, Verdict::Abandoned);
    }
}
