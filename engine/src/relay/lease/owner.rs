//! The owner's side of a lease: its offers, and the parcels that it serves from them.

use std::collections::{HashMap, VecDeque};

use zerocopy::{FromZeros, IntoBytes};

use super::key_of;
use super::message::{Answer, Question, reply, verb};
use crate::error::ErrorKind;
use crate::memory::Span;
use crate::ops::{Path, Peer, Steps};
use crate::relay::limits::{PASS_BYTES, SERVES};
use crate::relay::port::Port;
use crate::relay::service::parcel_id;
use crate::relay::transfer::{Cx, Role, Stake, Transfer};

/// How many failed offers are remembered, so that their readers fail rather than wait.
const REMEMBERED_FAILURES: usize = 4096;

pub(super) struct Offers {
    /// By operation.
    records: Box<[Record]>,
    /// By the hash of the key: the open offer, or none for one that has failed.
    by_key: HashMap<u64, Option<u16>>,
    failures: VecDeque<u64>,
    last_parcel_generation: u64,
}

#[derive(Default)]
struct Record {
    key_hash: u64,
    layers_ready: u32,
    releases_left: u32,
    /// The peers that have asked about it, and whether each has released it.
    readers: Vec<(Peer, bool)>,
    has_lost_reader: bool,
    /// The parcels that are being gathered from it.
    serves: usize,
}

#[derive(Default)]
pub(super) struct LinkOwner {
    answered: u64,
    /// The operation that gathers for this reader, and its offer.
    serving: Option<(u16, u16)>,
    /// The answer that waits for that operation to get credit.
    unsent: Option<Answer>,
    /// The counters that the reader watches.
    watched: [u64; 4],
}

fn watch_bit(counter: u8) -> (usize, u64) {
    (usize::from(counter / 64), 1 << (counter % 64))
}

impl Offers {
    fn new(operations: usize) -> Box<Self> {
        let record = || Record { readers: Vec::with_capacity(2), ..Record::default() };
        Box::new(Self {
            records: std::iter::repeat_with(record).take(operations).collect(),
            // A table that is under half full tidies itself in place.
            by_key: HashMap::with_capacity(2 * (operations + REMEMBERED_FAILURES)),
            failures: VecDeque::with_capacity(REMEMBERED_FAILURES),
            last_parcel_generation: 0,
        })
    }

    fn remember_failure(&mut self, key_hash: u64) {
        if self.failures.len() == REMEMBERED_FAILURES
            && let Some(oldest) = self.failures.pop_front()
            && self.by_key.get(&oldest) == Some(&None)
        {
            self.by_key.remove(&oldest);
        }
        self.failures.push_back(key_hash);
        self.by_key.insert(key_hash, None);
    }
}

impl Port {
    fn offers(&mut self) -> &mut Offers {
        self.leases.offers.get_or_insert_with(|| Offers::new(self.board.slots))
    }

    fn record(&mut self, offer: u16) -> &mut Record {
        &mut self.offers().records[usize::from(offer)]
    }

    pub(in crate::relay) fn start_offer(&mut self, cx: &mut Cx<'_>, op: u16, readers: u32, layers_ready: u32) {
        self.leases.are_used = true;
        let key_hash = self.leases.hash(key_of(cx, op));
        let entry = self.offers().by_key.entry(key_hash).or_default();
        if entry.is_some() {
            self.retire(cx, op);
            return cx.lane.ops.finish(op, Err(ErrorKind::KeyInUse));
        }
        *entry = Some(op);
        let record = self.record(op);
        record.readers.clear();
        (record.key_hash, record.layers_ready) = (key_hash, layers_ready);
        (record.releases_left, record.has_lost_reader) = (readers, false);
        self.announce_change(op);
    }

    /// Wakes the readers that wait for this offer.
    pub(in crate::relay) fn announce_change(&mut self, offer: u16) {
        let counter = self.record(offer).key_hash as u8;
        let (word, bit) = watch_bit(counter);
        for position in 0..self.state.live.len() {
            let index = self.state.live[position].1;
            let link = &mut self.links[index];
            if link.leases.owner.watched[word] & bit != 0 {
                link.leases.owner.watched[word] &= !bit;
                link.rings.our_leases().announce(counter);
                self.owe_ring(index);
            }
        }
    }

    /// RangeCursor an `offer_layers` whose gate is open. Its parcel names the offer, and its length is the layers.
    pub(in crate::relay) fn ready_layers(&mut self, cx: &mut Cx<'_>, op: u16) {
        let (target, layers) = (cx.transfer(op).parcel, cx.transfer(op).buffer.len as u32);
        let offer = cx.transfer(target.slot);
        let is_open = offer.role == Role::Offer && offer.parcel == target && offer.status.is_none();
        if is_open {
            let record = self.record(target.slot);
            record.layers_ready = record.layers_ready.max(layers);
            self.announce_change(target.slot);
        }
        self.retire(cx, op);
        cx.lane.ops.finish(op, if is_open { Ok(()) } else { Err(ErrorKind::Stale) });
    }

    pub(in crate::relay) fn end_offer(&mut self, cx: &mut Cx<'_>, op: u16, status: Result<(), ErrorKind>) {
        if cx.transfer(op).status.is_some() {
            return;
        }
        let key_hash = self.record(op).key_hash;
        match status {
            Ok(()) => drop(self.offers().by_key.remove(&key_hash)),
            Err(_) => self.offers().remember_failure(key_hash),
        }
        self.announce_change(op);
        for serve in serve_slots(cx) {
            let transfer = cx.transfer(serve);
            if let Some(index) =
                transfer.link.filter(|_| transfer.role == Role::Serve && transfer.port == self.handle.port())
                && self.links[index].leases.owner.serving == Some((serve, op))
            {
                self.abort_outbound(cx, serve, ErrorKind::Stale);
            }
        }
        cx.transfer(op).status = Some(status);
        cx.lane.ops.outcome(op).status = status;
        self.settle_offer(cx, op);
    }

    /// An offer that has ended is `held` while the GPU still gathers from it.
    fn settle_offer(&mut self, cx: &mut Cx<'_>, op: u16) {
        if self.record(op).serves == 0 {
            self.retire(cx, op);
            cx.lane.ops.advance(op, Steps::ALL);
        } else if cx.lane.ops.outcome(op).status.is_err() {
            cx.lane.ops.advance(op, Steps::COMPLETED);
        }
    }

    /// A reader that has gone releases what it had begun on.
    pub(in crate::relay) fn lose_reader(&mut self, cx: &mut Cx<'_>, peer: Peer) {
        for op in 0..if self.leases.has_offered() { self.board.slots as u16 } else { 0 } {
            let transfer = cx.transfer(op);
            let is_open =
                transfer.role == Role::Offer && transfer.port == self.handle.port() && transfer.status.is_none();
            if is_open && self.record(op).readers.contains(&(peer, false)) {
                self.record(op).has_lost_reader = true;
                self.count_release(cx, op, peer);
            }
        }
    }

    fn count_release(&mut self, cx: &mut Cx<'_>, offer: u16, peer: Peer) {
        let record = self.record(offer);
        record.readers.iter_mut().filter(|(reader, _)| *reader == peer).for_each(|(_, released)| *released = true);
        record.releases_left -= 1;
        if record.releases_left == 0 {
            let status = if record.has_lost_reader { Err(ErrorKind::PeerGone) } else { Ok(()) };
            self.end_offer(cx, offer, status);
        }
    }

    /// Answers a link's question, and carries on with its parcel.
    pub(super) fn serve_reader(&mut self, cx: &mut Cx<'_>, index: u16) {
        let link = &self.links[index];
        if link.leases.owner.serving.is_none()
            && link.rings.their_leases().question.stamp() != link.leases.owner.answered
        {
            self.take_question(cx, index);
        }
        if let Some((serve, _)) =
            self.links[index].leases.owner.serving.filter(|&(serve, _)| cx.transfer(serve).status.is_none())
        {
            cx.budget_bytes = PASS_BYTES;
            self.gather(cx, index, serve);
        }
    }

    fn take_question(&mut self, cx: &mut Cx<'_>, index: u16) {
        let Some(serve) = serve_slots(cx).find(|&op| cx.transfer(op).role == Role::Idle) else { return };
        let link = &mut self.links[index];
        let mut question = Question::new_zeroed();
        link.leases.owner.answered = link.rings.their_leases().question.stamp();
        link.rings.their_leases().question.read(question.as_mut_bytes());
        cx.worked = true;
        match self.consider(cx, index, &question, serve) {
            Ok(answer) if answer.reply == reply::PARCEL => self.links[index].leases.owner.unsent = Some(answer),
            Ok(answer) => self.answer(index, answer),
            Err(ErrorKind::Protocol) => self.condemn(index, ErrorKind::Protocol),
            Err(reason) => self.answer(index, Answer::failed(reason)),
        }
    }

    fn answer(&mut self, index: u16, answer: Answer) {
        let link = &self.links[index];
        link.rings.our_leases().answer.post(link.leases.owner.answered, answer.as_bytes());
        self.owe_ring(index);
    }

    fn not_yet(&mut self, index: u16, key_hash: u64) -> Answer {
        let (link, counter) = (&mut self.links[index], key_hash as u8);
        let (word, bit) = watch_bit(counter);
        link.leases.owner.watched[word] |= bit;
        Answer { counter: counter.into(), count: link.rings.our_leases().count(counter), ..Answer::of(reply::NOT_YET) }
    }

    fn consider(&mut self, cx: &mut Cx<'_>, index: u16, question: &Question, serve: u16) -> Result<Answer, ErrorKind> {
        let (key, peer) = question.key().zip(self.links[index].peer).ok_or(ErrorKind::Protocol)?;
        let key_hash = self.leases.hash(key);
        let offer = match self.offers().by_key.get(&key_hash) {
            Some(&Some(offer)) if key_of(cx, offer) == key => offer,
            None if question.generation == 0 => return Ok(self.not_yet(index, key_hash)),
            _ => return Err(ErrorKind::Stale),
        };
        let (generation, record) = (cx.transfer(offer).parcel.generation, self.record(offer));
        if ![0, generation].contains(&question.generation) || record.readers.contains(&(peer, true)) {
            return Err(ErrorKind::Stale);
        }
        if !record.readers.contains(&(peer, false)) {
            record.readers.push((peer, false));
        }
        match question.verb {
            verb::PULL => return Ok(Answer { generation, ..self.consider_pull(cx, index, question, offer, serve)? }),
            verb::RENEW => cx.lane.ops.postpone_deadline(offer, question.duration_ns),
            verb::RELEASE => self.count_release(cx, offer, peer),
            _ => return Err(ErrorKind::Protocol),
        }
        Ok(Answer::of(reply::DONE))
    }

    fn consider_pull(
        &mut self,
        cx: &mut Cx<'_>,
        index: u16,
        question: &Question,
        offer: u16,
        serve: u16,
    ) -> Result<Answer, ErrorKind> {
        let Record { key_hash, layers_ready, .. } = *self.record(offer);
        let ready = if cx.lane.ops.is_gated(offer) { 0 } else { layers_ready };
        let (terms, layers) = (question.terms(), question.round_layers[0]..question.round_layers[1].min(ready));
        cx.lane.begin_internal(serve);
        let len = cx.lane.with_plan(offer, |ops, offered| {
            let (cache, ids) = offered.accept(&terms)?;
            if cache.first_layer(terms.group, layers.clone()).is_none() {
                return Ok(None);
            }
            ops.with_plan(serve, |_, plan| {
                plan.source.ids.clear();
                for positions in question.positions().ok_or(ErrorKind::Protocol)? {
                    plan.source.ids.extend_from_slice(ids.get(positions).ok_or(ErrorKind::Protocol)?);
                }
                plan.select_offered(cache, &terms, layers.clone()).map(Some)
            })
        })?;
        let len = match len {
            None => return Ok(Answer { layers_end: ready, ..self.not_yet(index, key_hash) }),
            Some(0) => return Ok(Answer::of(reply::DONE)),
            Some(len) => len,
        };
        let on_gpu = cx.transfer(offer).buffer.on_gpu;
        let path = match self.links[index].far {
            Some(_) => self.path_of_far_serve(cx, serve, Path::from_code(question.path))?,
            None => self.path_of_serve(index, question, on_gpu)?,
        };
        self.offers().last_parcel_generation += 1;
        let parcel = parcel_id(self.incarnation, serve, self.offers().last_parcel_generation);
        *cx.transfer(serve) = Transfer {
            role: Role::Serve,
            port: self.handle.port(),
            insisted: Some(path),
            buffer: Span { address: 0, len, on_gpu },
            parcel,
            ..Transfer::default()
        };
        self.state.operations += 1;
        self.bind(cx, serve, index);
        self.record(offer).serves += 1;
        self.links[index].leases.owner.serving = Some((serve, offer));
        Ok(Answer { layers_end: layers.end, ..Answer::of(reply::PARCEL) }.with_parcel(parcel))
    }

    /// Gathering takes a kernel either way, so between GPUs a host slot would gain nothing.
    fn path_of_serve(&self, index: u16, question: &Question, on_gpu: bool) -> Result<Path, ErrorKind> {
        let may_stay_on_gpu = on_gpu
            && question.reader_is_on_gpu != 0
            && self.device_pool.is_some()
            && self.links[index].reads_device_pool;
        match Path::from_code(question.path) {
            None | Some(Path::DeviceSlot) if may_stay_on_gpu => Ok(Path::DeviceSlot),
            None | Some(Path::HostSlot) => Ok(Path::HostSlot),
            Some(_) => Err(ErrorKind::PathUnavailable),
        }
    }

    fn gather(&mut self, cx: &mut Cx<'_>, index: u16, serve: u16) {
        if cx.transfer(serve).stake == Stake::None {
            match self.place(cx, serve) {
                Ok(Some(_)) => cx.spend(0),
                Ok(None) => return,
                Err(reason) => return self.abort_outbound(cx, serve, reason),
            }
            self.open_parcel(cx, serve);
            self.publish_progress(cx, serve);
            if let Some(answer) = self.links[index].leases.owner.unsent.take() {
                self.answer(index, answer);
            }
        }
        self.fill(cx, serve);
    }

    /// Nothing reads the offer's blocks for this operation any more.
    pub(in crate::relay) fn end_serve(&mut self, cx: &mut Cx<'_>, serve: u16) {
        let transfer = cx.transfer(serve);
        let (Some(index), Some(status), len) = (transfer.link, transfer.status, transfer.buffer.len) else { return };
        let owner = &mut self.links[index].leases.owner;
        let Some((_, offer)) = owner.serving.take() else { return };
        if owner.unsent.take().is_some() {
            self.answer(index, Answer::failed(status.err().unwrap_or(ErrorKind::Stale)));
        }
        self.record(offer).serves -= 1;
        if cx.transfer(offer).status.is_some() {
            self.settle_offer(cx, offer);
        } else if status.is_ok() {
            cx.lane.ops.outcome(offer).len += len;
        }
    }
}

/// The operations past the caller's.
fn serve_slots(cx: &Cx<'_>) -> std::ops::Range<u16> {
    (cx.transfers.len() - SERVES) as u16..cx.transfers.len() as u16
}
