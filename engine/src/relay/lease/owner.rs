//! The owner's side of a lease: answering readers' questions, and serving parcels from its offers.

use spinlane_ring::parcel::ParcelId;
use zerocopy::{FromZeros, IntoBytes};

use super::offers::{KeyState, OfferState, OfferTable};
use crate::error::{ErrorKind, Result};
use crate::memory::ValidSpan;
use crate::ops::{Flags, OpMap, Path, Peer, Steps};
use crate::relay::context::{ActiveOp, LinkContext, Role};
use crate::relay::links::PerLink;
use crate::relay::parcel::owner::ParcelOwner;
use crate::relay::parcel::transfer::CallerMemory;
use crate::relay::wire::lease_message::{Answer, Question, reply, verb};
use crate::sys::now_ns;

/// While questions wait for a slot, a reader whose parcel has not moved for this long loses its pull.
const MAX_STALL_NS: u64 = 5_000_000_000;
/// The same for blocks that are read where they lie, whose progress the owner cannot see.
const MAX_IN_PLACE_NS: u64 = 120_000_000_000;
const STALL_CHECK_NS: u64 = MAX_STALL_NS / 10;

/// What the owner is doing for one link's reader.
#[derive(Clone, Copy, Default)]
enum Serving {
    #[default]
    Nothing,
    /// The parcel of `serve` waits for credit, and so does the answer that names it.
    AwaitingCredit { serve: u16, offer: u16, answer: Answer },
    /// The reader has its answer, and the parcel is being filled or read.
    Gathering { serve: u16, offer: u16 },
}

impl Serving {
    /// The operation that gathers, and its offer.
    fn ops(&self) -> Option<(u16, u16)> {
        let (Self::AwaitingCredit { serve, offer, .. } | Self::Gathering { serve, offer }) = *self else { return None };
        Some((serve, offer))
    }
}

#[derive(Default)]
struct ServedReader {
    /// The stamp of the last question that was taken.
    taken_stamp: u64,
    serving: Serving,
    /// One bit for each counter that the reader watches.
    watched: [u64; 4],
    /// While readers wait for a slot: how much of its parcel was last seen filled, and since when.
    stall: Option<(usize, u64)>,
}

/// An `offer_layers` that waits for its gate.
#[derive(Clone, Copy)]
pub(crate) struct LayersUpdate {
    pub(crate) offer: u16,
    pub(crate) offer_generation: u64,
    pub(crate) layers_ready: u32,
}

/// It is made by an endpoint's first offer. From then on, every link is polled for questions.
pub(crate) struct LeaseOwner {
    offers: OfferTable,
    readers: PerLink<ServedReader>,
    updates: OpMap<LayersUpdate>,
    last_serve_generation: u64,
    stall_check_at_ns: u64,
    /// The lane's count of shortages at the last check.
    shortages_seen: u64,
}

fn watch_bit(counter: u8) -> (usize, u64) {
    (usize::from(counter / 64), 1 << (counter % 64))
}

/// What the caller asks for.
impl LeaseOwner {
    pub(crate) fn new(cx: &LinkContext<'_>, slots: usize) -> Result<Box<Self>> {
        let mut readers = PerLink::default();
        cx.links.indices().for_each(|link| readers.reset(link));
        Ok(Box::new(Self {
            offers: OfferTable::new(slots)?,
            readers,
            updates: OpMap::new(slots)?,
            last_serve_generation: 0,
            stall_check_at_ns: 0,
            shortages_seen: 0,
        }))
    }

    pub(crate) fn add_link(&mut self, link: u16) {
        self.readers.reset(link);
    }

    pub(crate) fn start_offer(&mut self, cx: &mut LinkContext<'_>, op: u16, readers: u32, layers_ready: u32) {
        let key_hash = self.offers.hash(cx.lane.ops.arguments(op).key());
        match self.offers.open(op, key_hash, readers, layers_ready) {
            Ok(()) => self.announce_change(cx, op),
            Err(reason) => cx.finish(op, Err(reason)),
        }
    }

    /// Wakes the readers that wait for this offer.
    pub(crate) fn announce_change(&mut self, cx: &mut LinkContext<'_>, offer: u16) {
        let counter = self.offers[offer].key_hash as u8;
        let (word, bit) = watch_bit(counter);
        for position in 0..cx.links.live_count() {
            let link = cx.links.live_at(position);
            let watched = &mut self.readers[link].watched[word];
            if *watched & bit != 0 {
                *watched &= !bit;
                cx.links[link].rings.our_leases().announce(counter);
                cx.links.owe_wake(link);
            }
        }
    }

    pub(crate) fn start_update(&mut self, cx: &mut LinkContext<'_>, op: u16, update: LayersUpdate) {
        self.updates.insert(op, update);
        if !cx.lane.ops.is_gated(op) {
            self.apply_update(cx, op);
        }
    }

    /// Runs an `offer_layers` whose gate is open.
    pub(crate) fn apply_update(&mut self, cx: &mut LinkContext<'_>, op: u16) {
        let LayersUpdate { offer, offer_generation, layers_ready } = self.updates[op];
        if !self.is_open(cx, offer) || cx.op(offer).generation != offer_generation {
            return cx.finish(op, Err(ErrorKind::Stale));
        }
        self.offers[offer].layers_ready = self.offers[offer].layers_ready.max(layers_ready);
        self.announce_change(cx, offer);
        cx.finish(op, Ok(()));
    }

    fn is_open(&self, cx: &LinkContext<'_>, op: u16) -> bool {
        cx.role(op) == Some(Role::Offer) && self.offers[op].state == OfferState::Open
    }

    /// Ends an offer unless it has ended, and cuts short the pulls that are reading it.
    pub(crate) fn end_offer(
        &mut self,
        cx: &mut LinkContext<'_>,
        parcels: &mut ParcelOwner,
        op: u16,
        status: Result<(), ErrorKind>,
    ) {
        if !self.is_open(cx, op) {
            return;
        }
        self.announce_change(cx, op);
        for link in cx.links.indices() {
            if self.offers[op].serves == 0 {
                break;
            }
            if let Some((serve, _)) = self.readers[link].serving.ops().filter(|&(_, offer)| offer == op) {
                self.abort_serve(cx, parcels, serve, ErrorKind::Stale);
            }
        }
        self.offers.end(op, status);
        self.settle_offer(cx, op);
    }

    /// An offer that has failed is `held` while the GPU still gathers from it, and any other waits for that.
    fn settle_offer(&mut self, cx: &mut LinkContext<'_>, op: u16) {
        let OfferState::Ended(status) = self.offers[op].state else { return };
        if self.offers[op].serves == 0 {
            cx.finish(op, status);
        } else if status.is_err() {
            cx.lane.ops.outcome(op).status = status;
            cx.lane.ops.advance(op, Steps::COMPLETED);
        }
    }

    /// A reader that has gone releases what it had begun on.
    pub(crate) fn lose_reader(&mut self, cx: &mut LinkContext<'_>, parcels: &mut ParcelOwner, peer: Peer) {
        for op in cx.active.by_slot.slots() {
            if self.is_open(cx, op) && self.offers[op].readers.contains(&(peer, false)) {
                self.offers[op].has_lost_reader = true;
                self.count_release(cx, parcels, op, peer);
            }
        }
    }

    fn count_release(&mut self, cx: &mut LinkContext<'_>, parcels: &mut ParcelOwner, offer: u16, peer: Peer) {
        let record = &mut self.offers[offer];
        record.readers.iter_mut().filter(|(reader, _)| *reader == peer).for_each(|(_, released)| *released = true);
        record.releases_left -= 1;
        if record.releases_left == 0 {
            let status = if record.has_lost_reader { Err(ErrorKind::PeerGone) } else { Ok(()) };
            self.end_offer(cx, parcels, offer, status);
        }
    }
}

/// What readers ask for.
impl LeaseOwner {
    /// Answers a link's question, and carries on with its parcel.
    #[inline]
    pub(crate) fn serve(&mut self, cx: &mut LinkContext<'_>, parcels: &mut ParcelOwner, link: u16) {
        let reader = &self.readers[link];
        if reader.serving.ops().is_none() && cx.links[link].rings.their_leases().question.stamp() != reader.taken_stamp
        {
            self.take_question(cx, parcels, link);
        }
        if let Some((serve, _)) = self.readers[link].serving.ops().filter(|&(serve, _)| !parcels.has_result(serve)) {
            cx.renew_budget();
            if let Err(reason) = self.gather(cx, parcels, link, serve) {
                self.abort_serve(cx, parcels, serve, reason);
            } else if self.shortages_seen != cx.lane.ops.internal_shortages {
                self.end_stalled_serve(cx, parcels);
            }
        }
    }

    fn take_question(&mut self, cx: &mut LinkContext<'_>, parcels: &mut ParcelOwner, link: u16) {
        let Some(serve) = cx.lane.begin_internal() else { return cx.links.wake_by(now_ns() + STALL_CHECK_NS) };
        let (mut question, slot) = (Question::new_zeroed(), &cx.links[link].rings.their_leases().question);
        (self.readers[link].taken_stamp, self.readers[link].stall) = (slot.stamp(), None);
        slot.read(question.as_mut_bytes());
        cx.worked = true;
        match self.consider(cx, parcels, link, &question, serve) {
            Ok(None) => return,
            Ok(Some(answer)) => self.answer(cx, link, answer),
            Err(ErrorKind::Protocol) => cx.links.mark_faulty(link, ErrorKind::Protocol),
            Err(reason) => self.answer(cx, link, Answer::failed(reason)),
        }
        cx.lane.ops.end_internal(serve);
    }

    /// A question waits, here or on another endpoint of the lane, and every slot serves another reader.
    /// Stopped readers would keep theirs for ever, so one whose parcel has not moved for long loses its pull.
    #[cold]
    fn end_stalled_serve(&mut self, cx: &mut LinkContext<'_>, parcels: &mut ParcelOwner) {
        let now_ns = now_ns();
        self.shortages_seen = cx.lane.ops.internal_shortages;
        if self.stall_check_at_ns <= now_ns {
            let stalled = cx.links.indices().find_map(|link| {
                let reader = &mut self.readers[link];
                let (serve, _) = reader.serving.ops().filter(|&(serve, _)| !parcels.has_result(serve))?;
                let (filled, is_in_place) = parcels.filling(serve)?;
                let since_ns = reader.stall.filter(|stall| stall.0 == filled).map_or(now_ns, |stall| stall.1);
                reader.stall = Some((filled, since_ns));
                (now_ns - since_ns >= if is_in_place { MAX_IN_PLACE_NS } else { MAX_STALL_NS }).then_some(serve)
            });
            match stalled {
                Some(serve) => self.abort_serve(cx, parcels, serve, ErrorKind::Stale),
                None => self.stall_check_at_ns = now_ns + STALL_CHECK_NS,
            }
        }
    }

    fn answer(&self, cx: &mut LinkContext<'_>, link: u16, answer: Answer) {
        cx.links[link].rings.our_leases().answer.post(self.readers[link].taken_stamp, answer.as_bytes());
        cx.links.owe_wake(link);
    }

    /// Tells the reader to ask again when something has changed under this key.
    fn not_yet(&mut self, cx: &LinkContext<'_>, link: u16, key_hash: u64) -> Answer {
        let counter = key_hash as u8;
        let (word, bit) = watch_bit(counter);
        self.readers[link].watched[word] |= bit;
        let count = cx.links[link].rings.our_leases().count(counter);
        Answer { counter: counter.into(), count, ..Answer::of(reply::NOT_YET) }
    }

    /// The answer to a question, or None if `serve` has been started, and will answer once it has credit.
    fn consider(
        &mut self,
        cx: &mut LinkContext<'_>,
        parcels: &mut ParcelOwner,
        link: u16,
        question: &Question,
        serve: u16,
    ) -> Result<Option<Answer>, ErrorKind> {
        let (key, peer) = question.key().zip(cx.links[link].peer).ok_or(ErrorKind::Protocol)?;
        let key_hash = self.offers.hash(key);
        let offer = match self.offers.find(key_hash) {
            Some(KeyState::Offered(offer)) if cx.lane.ops.arguments(offer).key() == key => offer,
            None if question.generation == 0 => return Ok(Some(self.not_yet(cx, link, key_hash))),
            _ => return Err(ErrorKind::Stale),
        };
        let (generation, readers) = (cx.op(offer).generation, &mut self.offers[offer].readers);
        if ![0, generation].contains(&question.generation) || readers.contains(&(peer, true)) {
            return Err(ErrorKind::Stale);
        }
        if !readers.contains(&(peer, false)) {
            readers.push((peer, false));
        }
        match question.verb {
            verb::PULL => return self.consider_pull(cx, parcels, link, question, (serve, offer)),
            verb::RENEW => cx.lane.ops.postpone_deadline(offer, question.duration_ns),
            verb::RELEASE => self.count_release(cx, parcels, offer, peer),
            _ => return Err(ErrorKind::Protocol),
        }
        Ok(Some(Answer::of(reply::DONE)))
    }

    fn consider_pull(
        &mut self,
        cx: &mut LinkContext<'_>,
        parcels: &mut ParcelOwner,
        link: u16,
        question: &Question,
        (serve, offer): (u16, u16),
    ) -> Result<Option<Answer>, ErrorKind> {
        let (key_hash, generation) = (self.offers[offer].key_hash, cx.op(offer).generation);
        let ready = if cx.lane.ops.is_gated(offer) { 0 } else { self.offers[offer].layers_ready };
        let layers_end = question.round_layers[1].min(ready);
        let len = match plan_round(cx, question, layers_end, (serve, offer))? {
            None => return Ok(Some(Answer { generation, layers_end: ready, ..self.not_yet(cx, link, key_hash) })),
            Some(0) => return Ok(Some(Answer { generation, ..Answer::of(reply::DONE) })),
            Some(len) => len,
        };
        let on_gpu = cx.lane.ops.flags(offer).has(Flags::ON_GPU);
        let fits_device_pool = on_gpu
            && question.reader_is_on_gpu != 0
            && parcels.pools.span(true).is_ok()
            && cx.links[link].reads_device_pool;
        let blocks = &cx.lane.ops.plan(serve).source;
        let path = cx.links[link].transport.path_of_blocks(blocks, Path::from_code(question.path), fits_device_pool)?;
        let id = self.begin_serve(cx, parcels, (link, serve), path, CallerMemory::Blocks { on_gpu }, len);
        let answer = Answer { generation, layers_end, ..Answer::of(reply::PARCEL) }.with_parcel(id);
        self.offers[offer].serves += 1;
        self.readers[link].serving = Serving::AwaitingCredit { serve, offer, answer };
        Ok(None)
    }

    fn begin_serve(
        &mut self,
        cx: &mut LinkContext<'_>,
        parcels: &mut ParcelOwner,
        (link, serve): (u16, u16),
        path: Path,
        blocks: CallerMemory,
        len: usize,
    ) -> ParcelId {
        self.last_serve_generation += 1;
        let (generation, buffer) = (self.last_serve_generation, ValidSpan::default());
        cx.begin(serve, ActiveOp { role: Role::Serve, link: None, path: Some(path), generation, buffer });
        cx.bind(serve, link);
        parcels.create(cx, serve, blocks, len)
    }

    fn gather(
        &mut self,
        cx: &mut LinkContext<'_>,
        parcels: &mut ParcelOwner,
        link: u16,
        serve: u16,
    ) -> Result<(), ErrorKind> {
        if let Serving::AwaitingCredit { offer, answer, .. } = self.readers[link].serving {
            if !parcels.place(cx, serve)? {
                return Ok(());
            }
            cx.spend_step();
            parcels.open(cx, serve);
            parcels.publish_progress(cx, serve);
            self.answer(cx, link, answer);
            self.readers[link].serving = Serving::Gathering { serve, offer };
        }
        parcels.fill(cx, serve).map(drop)
    }

    pub(crate) fn abort_serve(
        &mut self,
        cx: &mut LinkContext<'_>,
        parcels: &mut ParcelOwner,
        serve: u16,
        reason: ErrorKind,
    ) {
        parcels.abort(cx, serve, reason);
        self.settle_serve(cx, parcels, serve);
    }

    /// The parcel of `serve` has a result. Once nothing reads the offer's blocks for it, the link may ask again.
    pub(crate) fn settle_serve(&mut self, cx: &mut LinkContext<'_>, parcels: &mut ParcelOwner, serve: u16) {
        let Some(link) = cx.op(serve).link else { return };
        let settlement = parcels.settle(cx, serve);
        if !settlement.is_over {
            return;
        }
        cx.lane.ops.end_internal(serve);
        let serving = std::mem::take(&mut self.readers[link].serving);
        if let Serving::AwaitingCredit { .. } = serving {
            self.answer(cx, link, Answer::failed(settlement.status.err().unwrap_or(ErrorKind::Stale)));
        }
        let Some((_, offer)) = serving.ops() else { return };
        self.offers[offer].serves -= 1;
        if self.offers[offer].state == OfferState::Open && settlement.status.is_ok() {
            cx.lane.ops.outcome(offer).len += settlement.len;
        }
        self.settle_offer(cx, offer);
    }
}

/// Checks a pull's question against its offer, and makes the plan of `serve` the blocks of this
/// round. Returns their size, or None if no layer that is asked for is ready.
fn plan_round(
    cx: &mut LinkContext<'_>,
    question: &Question,
    layers_end: u32,
    (serve, offer): (u16, u16),
) -> Result<Option<usize>, ErrorKind> {
    let (terms, layers) = (question.terms(), question.round_layers[0]..layers_end);
    cx.lane.with_plan(offer, |lane, offered| {
        let (cache, ids) = offered.accept(&terms)?;
        if cache.first_layer(terms.group, layers.clone()).is_none() {
            return Ok(None);
        }
        let plan = lane.ops.plan(serve);
        plan.source.ids.clear();
        for positions in question.positions().ok_or(ErrorKind::Protocol)? {
            plan.source.ids.extend_from_slice(ids.get(positions).ok_or(ErrorKind::Protocol)?);
        }
        plan.select_offered(cache, &terms, layers).map(Some)
    })
}
