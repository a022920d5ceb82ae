//! The requests that lanes have open: which messages each sends, and what its replies add up to.
//!
//! It has no socket and no clock. A message takes a limited number of keys, so a request may be several of them,
//! with ids in a row. Its lane hears of it once all have been answered, or one has failed.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use spinlane_ring::fork::Fd;

use super::mapping::MappedArena;
use super::request::{KeyAnswer, RequestRecord, SlotGrant};
use crate::cache::geometry::SlotId;
use crate::cache::limits::MAX_KEYS_PER_MESSAGE;
use crate::cache::wire::{CacheReply, CacheRequest, KeyList, NO_ROOM, PRESENT, Welcome};
use crate::error::{Error, ErrorKind, Result};
use crate::kv::ChunkMove;
use crate::memory::Hold;

/// Packets that the socket has not taken yet.
pub(super) type PacketQueue = VecDeque<Vec<u8>>;

/// One connection's right to write slots. Each request that was sent on the connection keeps a reference, since its
/// copies may go on after the connection has ended.
pub(super) struct SlotWriter {
    pub(super) welcome: Welcome,
    /// It carries the lock that shows later daemons that the writer lives.
    pub(super) _headers: Fd,
}

/// What a connection's requests are served from.
pub(super) struct ArenaAccess {
    pub(super) arena: Arc<MappedArena>,
    pub(super) writer: Arc<SlotWriter>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum RequestStage {
    Unsent,
    Asked,
    Granted,
    Publishing,
    /// It has failed, and the daemon may still have it open.
    Failed,
    /// The daemon has nothing of it open.
    Over,
}

struct PendingRequest {
    record: Arc<RequestRecord>,
    stage: RequestStage,
    /// Present while the lane waits for an answer.
    lane: Option<Hold>,
    /// For each message, whether its reply is still to come.
    awaited: Vec<bool>,
    /// While it is `Asked`: the answers so far.
    grant: Option<SlotGrant>,
    /// Its share of the connection's limit.
    reserved_bytes: u64,
    _writer: Option<Arc<SlotWriter>>,
}

impl PendingRequest {
    fn ids(&self) -> Range<u64> {
        self.record.id..self.record.id + self.awaited.len() as u64
    }

    /// Tells the lane, if that waits for an answer.
    fn fail(&mut self, cause: &Error) {
        let Some(_lane) = self.lane.take() else { return };
        // A store that has its slots is waiting to publish them.
        if self.record.grant.set(Err(cause.clone())).is_err() {
            self.record.published.get_or_init(|| Err(cause.clone()));
        }
        let is_open = !matches!(self.stage, RequestStage::Unsent | RequestStage::Over);
        (self.stage, self.grant) = (if is_open { RequestStage::Failed } else { RequestStage::Over }, None);
    }

    /// Tells the lane, if every message has been answered.
    fn succeed_if_answered(&mut self) {
        if self.awaited.contains(&true) {
            return;
        }
        if let Some(grant) = self.grant.take() {
            self.record.grant.get_or_init(|| Ok(grant));
            self.stage = RequestStage::Granted;
        } else {
            self.record.published.get_or_init(|| Ok(()));
            self.stage = RequestStage::Over;
        }
        self.lane = None;
    }

    fn send(&mut self, access: &ArenaAccess, stride: u32, out: &mut PacketQueue) {
        let record = &*self.record;
        let mut parent = record.parent;
        for (keys, id) in record.keys.chunks(MAX_KEYS_PER_MESSAGE).zip(record.id..) {
            let list = KeyList { namespace: &record.namespace, format: record.format, keys };
            let message = match record.way {
                ChunkMove::Load => CacheRequest::Hold { list },
                ChunkMove::Store => CacheRequest::Reserve { list, parent },
            };
            out.push_back(message.encode(id));
            parent = keys.last().copied();
        }
        let answers = vec![KeyAnswer::NoRoom; record.keys.len()];
        self.grant =
            Some(SlotGrant { arena: access.arena.clone(), daemon: access.writer.welcome.daemon, stride, answers });
        (self.stage, self._writer) = (RequestStage::Asked, Some(access.writer.clone()));
        self.succeed_if_answered();
    }

    /// None if the reply does not fit its message, or names a slot that the arena lacks.
    fn take_slots(&mut self, message: usize, reply: &CacheReply<'_>) -> Option<()> {
        let grant = self.grant.as_mut()?;
        let (geometry, stride) = (grant.arena.get().geometry(), grant.stride);
        let existing = |number| geometry.locate(SlotId { stride, number }).map(|_| number);
        let answers = grant.answers.chunks_mut(MAX_KEYS_PER_MESSAGE).nth(message)?;
        match (self.record.way, *reply) {
            (ChunkMove::Load, CacheReply::Held { slots }) if slots.len() == answers.len() => {
                for (answer, held) in answers.iter_mut().zip(slots) {
                    *answer = KeyAnswer::Held { slot: existing(held.slot.get())?, generation: held.generation.get() };
                }
            }
            (ChunkMove::Store, CacheReply::Reserved { slots }) if slots.len() == answers.len() => {
                for (answer, &slot) in answers.iter_mut().zip(slots) {
                    *answer = match slot {
                        _ if slot == PRESENT => KeyAnswer::Present,
                        _ if slot == NO_ROOM => KeyAnswer::NoRoom,
                        _ => KeyAnswer::Reserved { slot: existing(slot.get())? },
                    };
                }
            }
            _ => return None,
        }
        Some(())
    }
}

#[derive(Default)]
pub(super) struct PendingRequests {
    /// By the id of the first message.
    open: BTreeMap<u64, PendingRequest>,
    /// They wait for the daemon's greeting, and stores also for earlier ones to leave them room within the limit.
    unsent_loads: VecDeque<u64>,
    unsent_stores: VecDeque<u64>,
    reserved_bytes: u64,
}

impl PendingRequests {
    pub(super) fn add(&mut self, record: Arc<RequestRecord>, lane: Hold) {
        let id = record.id;
        if record.way == ChunkMove::Load { &mut self.unsent_loads } else { &mut self.unsent_stores }.push_back(id);
        let request = PendingRequest {
            awaited: vec![true; record.keys.len().div_ceil(MAX_KEYS_PER_MESSAGE)],
            record,
            stage: RequestStage::Unsent,
            lane: Some(lane),
            grant: None,
            reserved_bytes: 0,
            _writer: None,
        };
        self.open.insert(id, request);
    }

    pub(super) fn send_unsent(&mut self, access: &ArenaAccess, out: &mut PacketQueue) {
        for unsent in [&mut self.unsent_loads, &mut self.unsent_stores] {
            while let Some(id) = unsent.front() {
                if let Some(request) = self.open.get_mut(id).filter(|request| request.stage == RequestStage::Unsent) {
                    match access.arena.get().geometry().stride(request.record.format.chunk_bytes) {
                        Err(too_large) => request.fail(&too_large),
                        Ok(stride) if request.record.way == ChunkMove::Load => request.send(access, stride, out),
                        Ok(stride) => {
                            let bytes = u64::from(stride) * request.record.keys.len() as u64;
                            let limit = access.writer.welcome.max_reserved_bytes;
                            if self.reserved_bytes > 0 && self.reserved_bytes + bytes > limit {
                                break;
                            }
                            (request.reserved_bytes, self.reserved_bytes) = (bytes, self.reserved_bytes + bytes);
                            request.send(access, stride, out);
                        }
                    }
                }
                unsent.pop_front();
            }
        }
    }

    pub(super) fn publish(&mut self, id: u64, lane: Hold, out: &mut PacketQueue) {
        let Some(request) = self.open.get_mut(&id) else { return };
        request.lane = Some(lane);
        if request.stage != RequestStage::Granted {
            return request.fail(&Error::fixed(ErrorKind::PeerGone, "the cache's daemon went away during the store"));
        }
        out.extend(request.ids().map(|id| CacheRequest::Publish.encode(id)));
        self.reserved_bytes -= std::mem::take(&mut request.reserved_bytes);
        request.stage = RequestStage::Publishing;
        request.awaited.fill(true);
        request.succeed_if_answered();
    }

    /// Its copies have drained.
    pub(super) fn end(&mut self, id: u64, out: &mut PacketQueue) {
        let Some(request) = self.open.remove(&id) else { return };
        self.reserved_bytes -= request.reserved_bytes;
        if !matches!(request.stage, RequestStage::Unsent | RequestStage::Over) {
            out.extend(request.ids().map(|id| CacheRequest::Release.encode(id)));
        }
    }

    /// An error means that the daemon has broken the protocol.
    pub(super) fn on_reply(&mut self, id: u64, reply: &CacheReply<'_>) -> Result<()> {
        // A request may have failed or ended before its replies came.
        let is_awaited = |request: &&mut PendingRequest| {
            request.ids().contains(&id) && matches!(request.stage, RequestStage::Asked | RequestStage::Publishing)
        };
        let Some(request) = self.open.range_mut(..=id).next_back().map(|(_, request)| request).filter(is_awaited)
        else {
            return Ok(());
        };
        let message = (id - request.record.id) as usize;
        let fits = match *reply {
            CacheReply::Failed { kind, reason } => {
                request.fail(&Error::new(kind, crate::threads::printable(reason)));
                return Ok(());
            }
            _ if !std::mem::take(&mut request.awaited[message]) => false,
            CacheReply::Done => request.stage == RequestStage::Publishing,
            _ => request.take_slots(message, reply).is_some(),
        };
        if !fits {
            return Err(Error::fixed(ErrorKind::Protocol, "a reply of the cache's daemon does not fit its request"));
        }
        request.succeed_if_answered();
        Ok(())
    }

    /// Fails every request whose lane waits for an answer.
    pub(super) fn fail_awaited(&mut self, cause: &Error) {
        self.open.values_mut().for_each(|request| request.fail(cause));
        self.unsent_loads.clear();
        self.unsent_stores.clear();
    }

    /// The connection has ended. Copies that are under way go on, but no store of them can be published.
    pub(super) fn disconnect(&mut self, cause: &Error) {
        self.fail_awaited(cause);
        self.open.values_mut().for_each(|request| (request.stage, request.reserved_bytes) = (RequestStage::Over, 0));
        self.reserved_bytes = 0;
    }

    /// Fails one request, while there is no daemon to answer it.
    pub(super) fn fail(&mut self, id: u64, cause: &Error) {
        self.open.get_mut(&id).into_iter().for_each(|request| request.fail(cause));
        self.unsent_loads.retain(|&unsent| unsent != id);
        self.unsent_stores.retain(|&unsent| unsent != id);
    }
}

#[cfg(test)]
mod tests {
    use spinlane_ring::segment::Access;

    use super::*;
    use crate::cache::arena::Arena;
    use crate::cache::geometry::ArenaGeometry;
    use crate::cache::wire::{ChunkFormat, HeldSlot};
    use crate::memory::{LaneShared, create_segment};
    use crate::sys::cpu::CpuMask;

    #[test]
    fn a_reply_that_does_not_fit_never_reaches_the_lane() {
        let chunks = create_segment("test", 1 << 20, Access::ReadWrite).unwrap().1;
        let (arena, files) = Arena::create(ArenaGeometry::for_capacity(1 << 20).unwrap(), chunks).unwrap();
        let arena = Arc::new(MappedArena::start(arena, None, &CpuMask::current(), || {}).unwrap().0);
        let welcome = Welcome { daemon: 1, arena_id: 1, writer: 1, max_reserved_bytes: 1 << 19 };
        let access = ArenaAccess { arena, writer: Arc::new(SlotWriter { welcome, _headers: files.headers }) };
        let held = |slot: u32| HeldSlot { slot: slot.into(), generation: 2.into() };
        // A chunk takes 12 KiB, so slot 21 would span two extents, and slot 85 lies past the end.
        for (way, reply, fits) in [
            (ChunkMove::Load, CacheReply::Held { slots: &[held(84)] }, true),
            (ChunkMove::Load, CacheReply::Held { slots: &[held(85)] }, false),
            (ChunkMove::Load, CacheReply::Held { slots: &[held(21)] }, false),
            (ChunkMove::Load, CacheReply::Held { slots: &[] }, false),
            (ChunkMove::Load, CacheReply::Held { slots: &[held(0), held(1)] }, false),
            (ChunkMove::Load, CacheReply::Reserved { slots: &[PRESENT] }, false),
            (ChunkMove::Load, CacheReply::Done, false),
            (ChunkMove::Store, CacheReply::Reserved { slots: &[84.into()] }, true),
            (ChunkMove::Store, CacheReply::Reserved { slots: &[85.into()] }, false),
            (ChunkMove::Store, CacheReply::Held { slots: &[held(0)] }, false),
            (ChunkMove::Store, CacheReply::Welcome(welcome), false),
        ] {
            let (mut requests, lane) = (PendingRequests::default(), Arc::new(LaneShared::new(1).unwrap()));
            let record = Arc::new(RequestRecord {
                id: 5,
                way,
                namespace: "model".into(),
                format: ChunkFormat { chunk_bytes: 10_000, digest: [0; 32] },
                keys: [[0; 32]].into(),
                parent: None,
                grant: Default::default(),
                published: Default::default(),
            });
            requests.add(record.clone(), Hold::new(&lane, 0));
            requests.send_unsent(&access, &mut PacketQueue::new());
            assert_eq!([4, 6].map(|other_id| requests.on_reply(other_id, &reply)), [Ok(()), Ok(())]);
            let answered =
                [requests.on_reply(5, &reply).is_ok(), record.grant.get().is_some(), lane.next_dropped().is_some()];
            assert_eq!(answered, [fits; 3], "{reply:?}");
        }
    }
}
