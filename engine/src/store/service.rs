//! What the daemon answers, with no socket and no clock.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use serde::Deserialize;
use serde_bytes::ByteBuf;
use spinlane_ring::fork::Fd;

use super::layout::StoreLayout;
use super::limits::{EVENTS_KEPT, quoted};
use super::lock::{ClientId, GrantedLock, LockTable, StoreContents, WantedLock};
use super::wire::{self, StoreMessage};
use super::{Allocation, AllocationStore, Entry, Event, State, frame};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::NEVER;

pub(super) struct ResponseFrame {
    pub(super) frame: Vec<u8>,
    pub(super) fd: Option<Fd>,
    /// The connection closes after it.
    pub(super) is_last: bool,
}

impl ResponseFrame {
    fn new(message: &impl StoreMessage) -> Self {
        Self { frame: frame::encode(message), fd: None, is_last: false }
    }

    fn last(message: &impl StoreMessage) -> Self {
        Self { is_last: true, ..Self::new(message) }
    }

    pub(super) fn refusal(error: &Error) -> Self {
        Self::new(&wire::ErrorResponse {
            error: error.to_string(),
            code: Some(0),
            spinlane_kind: Some(error.kind().code()),
        })
    }
}

/// The writer's allocation, while it waits for memory.
struct WaitingAllocation {
    client: ClientId,
    size: usize,
    tag: String,
    started_ns: u64,
    next_ns: u64,
}

/// A layout that its writer has committed or sealed, and that no longer changes.
struct FinishedLayout {
    layout: StoreLayout,
    hash: String,
    is_sealed: bool,
}

pub(super) struct StoreService {
    locks: LockTable,
    /// The layout that the writer is building. It is empty while there is no writer.
    draft: StoreLayout,
    finished: Option<Arc<FinishedLayout>>,
    /// The layout on which each reader entered. It goes on seeing that one, whatever is committed later.
    being_read: HashMap<ClientId, Arc<FinishedLayout>>,
    /// Layouts whose memory is yet to be freed. That can take seconds, so the client whose request
    /// replaced them is answered first: one that gave up meanwhile would have cleared the store for nothing.
    /// One that has readers stays until they leave.
    replaced: Vec<Arc<FinishedLayout>>,
    /// Whether any client has asked for a sealed layout or made one. Only then do the states have the
    /// key `layout_committed`, so that a daemon that never seals answers as it did in the first release.
    has_met_sealing: bool,
    waiting_allocation: Option<WaitingAllocation>,
    history: VecDeque<Event>,
    /// Events that the daemon's owner has not been told of.
    pub(super) unreported_events: Vec<Event>,
}

fn parse<'a, M: StoreMessage + Deserialize<'a>>(body: &'a [u8]) -> Result<M> {
    frame::unpack(body).map_err(|cause| Error::invalid(format!("the {} is malformed: {cause}", M::TYPE)))
}

/// For a layout that has been replaced.
fn has_readers(replaced: &Arc<FinishedLayout>) -> bool {
    Arc::strong_count(replaced) > 1
}

impl StoreService {
    pub(super) fn new(store: AllocationStore, keeps_last_commit: bool) -> Self {
        let (finished, being_read, replaced, has_met_sealing, waiting_allocation, history, unreported_events) =
            Default::default();
        Self {
            locks: LockTable::new(keeps_last_commit),
            draft: StoreLayout::new(store),
            finished,
            being_read,
            replaced,
            has_met_sealing,
            waiting_allocation,
            history,
            unreported_events,
        }
    }

    /// No reply means that one will come from [`next_due`](Self::next_due), and that the client's
    /// next request must wait for it. An error means that the connection must close.
    pub(super) fn request(&mut self, client: ClientId, body: &[u8], now_ns: u64) -> Result<Option<ResponseFrame>> {
        self.free_replaced();
        let kind = frame::type_of(body)?;
        let answer = match self.locks.held_by(client) {
            None => self.serve_without_lock(client, kind, body, now_ns),
            Some(GrantedLock::Write) => self.serve_writer(client, kind, body, now_ns),
            Some(lock) => self.serve_query(client, lock, kind, body).map(Some),
        };
        Ok(answer.unwrap_or_else(|error| Some(ResponseFrame::refusal(&error))))
    }

    fn serve_without_lock(
        &mut self,
        client: ClientId,
        kind: &str,
        body: &[u8],
        now_ns: u64,
    ) -> Result<Option<ResponseFrame>> {
        match kind {
            wire::HandshakeRequest::TYPE => {
                let wire::HandshakeRequest { lock_type, timeout_ms } = parse(body)?;
                let deadline_ns = timeout_ms.map_or(NEVER, |ms| now_ns.saturating_add(ms.saturating_mul(1_000_000)));
                self.has_met_sealing |= lock_type == WantedLock::WriteDataIfSealed;
                self.locks.ask(client, lock_type, deadline_ns);
                Ok(None)
            }
            wire::GetRuntimeStateRequest::TYPE => Ok(Some(ResponseFrame::last(&self.runtime_state()))),
            wire::GetEventHistoryRequest::TYPE => Ok(Some(ResponseFrame::last(&wire::GetEventHistoryResponse {
                events: Some(self.history.clone().into()),
            }))),
            _ => Err(Error::invalid(format!("{} cannot come before the handshake", quoted(kind)))),
        }
    }

    fn serve_writer(
        &mut self,
        client: ClientId,
        kind: &str,
        body: &[u8],
        now_ns: u64,
    ) -> Result<Option<ResponseFrame>> {
        Ok(Some(match kind {
            wire::AllocateRequest::TYPE => {
                let wire::AllocateRequest { size, tag } = parse(body)?;
                let tag = tag.unwrap_or("default");
                let result = self.draft.store.try_allocate(size, tag);
                if matches!(result.as_ref().map_err(Error::kind), Err(ErrorKind::OutOfMemory | ErrorKind::TooLarge)) {
                    self.record("allocation_oom", 0);
                }
                let retry = WaitingAllocation { client, size, tag: tag.into(), started_ns: now_ns, next_ns: now_ns };
                return Ok(self.answer_or_retry(retry, result, now_ns));
            }
            wire::FreeAllocationRequest::TYPE => ResponseFrame::new(&wire::FreeAllocationResponse {
                success: self.draft.free(parse::<wire::FreeAllocationRequest>(body)?.allocation_id),
            }),
            wire::MetadataPutRequest::TYPE => {
                let wire::MetadataPutRequest { key, allocation_id, offset_bytes: offset, value } = parse(body)?;
                self.draft.put(key, Entry { allocation_id: allocation_id.into(), offset, value: value.into() })?;
                ResponseFrame::new(&wire::MetadataPutResponse { success: true })
            }
            wire::MetadataDeleteRequest::TYPE => ResponseFrame::new(&wire::MetadataDeleteResponse {
                deleted: self.draft.delete(parse::<wire::MetadataDeleteRequest>(body)?.key),
            }),
            wire::CommitRequest::TYPE => self.commit(client)?,
            wire::CommitLayoutRequest::TYPE => self.seal(client),
            _ => self.serve_query(client, GrantedLock::Write, kind, body)?,
        }))
    }

    fn serve_query(&self, client: ClientId, lock: GrantedLock, kind: &str, body: &[u8]) -> Result<ResponseFrame> {
        let (layout, hash) = match self.being_read.get(&client).or(self.finished.as_ref()).map(Arc::as_ref) {
            Some(FinishedLayout { layout, hash, .. }) if lock != GrantedLock::Write => (layout, hash.as_str()),
            _ => (&self.draft, ""),
        };
        Ok(match kind {
            wire::MetadataGetRequest::TYPE => {
                let entry = layout.get(parse::<wire::MetadataGetRequest>(body)?.key);
                ResponseFrame::new(&wire::MetadataGetResponse {
                    found: entry.is_some(),
                    allocation_id: entry.map(|entry| entry.allocation_id.clone()),
                    offset_bytes: entry.map(|entry| entry.offset),
                    value: entry.map(|entry| ByteBuf::from(entry.value.clone())),
                })
            }
            wire::MetadataListRequest::TYPE => {
                let prefix = parse::<wire::MetadataListRequest>(body)?.prefix.unwrap_or("");
                ResponseFrame::new(&wire::MetadataListResponse { keys: Some(layout.keys(prefix)) })
            }
            wire::GetAllocationRequest::TYPE => {
                let id = parse::<wire::GetAllocationRequest>(body)?.allocation_id;
                ResponseFrame::new(&wire::GetAllocationResponse::from(layout.store.get(id)?))
            }
            wire::ExportAllocationRequest::TYPE => {
                let id = parse::<wire::ExportAllocationRequest>(body)?.allocation_id;
                let reply = ResponseFrame::new(&wire::ExportAllocationResponse::from(layout.store.get(id)?));
                ResponseFrame { fd: Some(layout.store.export(id)?.into()), ..reply }
            }
            wire::ListAllocationsRequest::TYPE => {
                let tag = parse::<wire::ListAllocationsRequest>(body)?.tag;
                ResponseFrame::new(&wire::ListAllocationsResponse {
                    allocations: Some(layout.store.list(tag).map(Into::into).collect()),
                })
            }
            wire::GetMemoryLayoutHashRequest::TYPE => {
                ResponseFrame::new(&wire::GetMemoryLayoutHashResponse { memory_layout_hash: hash.into() })
            }
            wire::GetLockStateRequest::TYPE => ResponseFrame::new(&self.lock_state()),
            wire::GetAllocationStateRequest::TYPE => {
                ResponseFrame::new(&wire::GetAllocationStateResponse { allocation_count: layout.store.len() })
            }
            wire::AllocateRequest::TYPE
            | wire::FreeAllocationRequest::TYPE
            | wire::MetadataPutRequest::TYPE
            | wire::MetadataDeleteRequest::TYPE
            | wire::CommitRequest::TYPE
            | wire::CommitLayoutRequest::TYPE => {
                // Dynamo's tests match "not allowed for RO session".
                let text = match lock {
                    GrantedLock::WriteData => {
                        format!("{kind} is not allowed for RW_DATA session: the layout is sealed")
                    }
                    _ => format!("{kind} is not allowed for RO session: only the writer may send it"),
                };
                return Err(Error::new(ErrorKind::PermissionDenied, text));
            }
            wire::HandshakeRequest::TYPE | wire::GetRuntimeStateRequest::TYPE | wire::GetEventHistoryRequest::TYPE => {
                return Err(Error::invalid(format!("{kind} must be a connection's first message")));
            }
            _ => return Err(Error::invalid(format!("unknown request {}", quoted(kind)))),
        })
    }

    /// Answers a try at an allocation, unless there is to be another.
    fn answer_or_retry(
        &mut self,
        retry: WaitingAllocation,
        result: Result<Allocation>,
        now_ns: u64,
    ) -> Option<ResponseFrame> {
        match result {
            Ok(Allocation { id, size, aligned_size, layout_slot, .. }) => {
                Some(ResponseFrame::new(&wire::AllocateResponse { allocation_id: id, size, aligned_size, layout_slot }))
            }
            Err(error) => match self.draft.store.retry_at(&error, retry.started_ns, now_ns) {
                Ok(next_ns) => {
                    self.waiting_allocation = Some(WaitingAllocation { next_ns, ..retry });
                    None
                }
                Err(error) => Some(ResponseFrame::refusal(&error)),
            },
        }
    }

    fn commit(&mut self, client: ClientId) -> Result<ResponseFrame> {
        self.draft.store.seal()?;
        let hash = self.finish_draft(false);
        self.locks.leave(client);
        self.record("committed", 0);
        Ok(ResponseFrame::last(&wire::CommitResponse { success: true, spinlane_layout_hash: Some(hash) }))
    }

    /// Fixes the set of allocations. They stay writable, and the client stays to write them.
    fn seal(&mut self, client: ClientId) -> ResponseFrame {
        let (memory_layout_hash, granted_lock_type) = (self.finish_draft(true), GrantedLock::WriteData);
        self.locks.grant(client, granted_lock_type);
        self.has_met_sealing = true;
        ResponseFrame::new(&wire::CommitLayoutResponse { success: true, memory_layout_hash, granted_lock_type })
    }

    /// Puts the draft in place of the last finished layout, and returns its hash.
    fn finish_draft(&mut self, is_sealed: bool) -> String {
        self.clear_finished();
        let hash = self.draft.hash();
        self.finished = Some(Arc::new(FinishedLayout { layout: self.take_draft(), hash: hash.clone(), is_sealed }));
        hash
    }

    fn contents(&self) -> StoreContents {
        match self.finished.as_deref() {
            None => StoreContents::Nothing,
            Some(FinishedLayout { is_sealed: true, .. }) => StoreContents::Sealed,
            Some(_) => StoreContents::Committed,
        }
    }

    /// The daemon calls this once it has sent the replies that are due.
    pub(super) fn free_replaced(&mut self) {
        self.replaced.retain(has_readers);
    }

    /// A reply that a client has been waiting for. One that is no longer `is_connected` is passed
    /// over, since letting in a dead writer would clear the store for nothing.
    pub(super) fn next_due(
        &mut self,
        now_ns: u64,
        is_connected: impl Fn(ClientId) -> bool,
    ) -> Option<(ClientId, ResponseFrame)> {
        while let Some((client, lock)) = self.locks.next(self.contents()) {
            if is_connected(client) {
                return Some((client, self.admit(client, lock)));
            }
            self.locks.leave(client);
        }
        if let Some(client) = self.locks.overdue(now_ns) {
            self.locks.leave(client);
            return Some((client, ResponseFrame::last(&self.handshake_response(None))));
        }
        let retry = self.waiting_allocation.take_if(|retry| retry.next_ns <= now_ns)?;
        let result = self.draft.store.try_allocate(retry.size, &retry.tag);
        Some((retry.client, self.answer_or_retry(retry, result, now_ns)?))
    }

    /// When [`next_due`](Self::next_due) has something to do, if no client acts before.
    pub(super) fn deadline_ns(&self) -> u64 {
        self.waiting_allocation.as_ref().map_or(NEVER, |retry| retry.next_ns).min(self.locks.deadline_ns())
    }

    fn admit(&mut self, client: ClientId, lock: GrantedLock) -> ResponseFrame {
        self.locks.grant(client, lock);
        let keeps_finished = self.locks.keeps_last_commit && self.contents() == StoreContents::Committed;
        if lock == GrantedLock::Write && !keeps_finished {
            self.clear_finished();
        }
        if lock == GrantedLock::Read {
            self.being_read.extend(self.finished.clone().map(|finished| (client, finished)));
        } else {
            self.record("rw_connected", 0);
        }
        ResponseFrame::new(&self.handshake_response(Some(lock)))
    }

    pub(super) fn leave(&mut self, client: ClientId) {
        self.being_read.remove(&client);
        if self.locks.leave(client) == Some(GrantedLock::Write) {
            self.waiting_allocation = None;
            self.record("rw_aborted", 0);
            let cleared = self.take_draft().store.len();
            self.record("allocations_cleared", cleared);
        }
    }

    fn take_draft(&mut self) -> StoreLayout {
        let empty = StoreLayout::new(self.draft.store.sibling());
        std::mem::replace(&mut self.draft, empty)
    }

    fn clear_finished(&mut self) {
        if let Some(finished) = self.finished.take() {
            self.record("allocations_cleared", finished.layout.store.len());
            self.replaced.push(finished);
        }
    }

    fn record(&mut self, kind: &str, allocation_count: usize) {
        if self.history.len() == EVENTS_KEPT {
            self.history.pop_front();
        }
        let event = Event { kind: kind.into(), allocation_count };
        self.history.push_back(event.clone());
        self.unreported_events.push(event);
    }

    fn handshake_response(&self, granted_lock_type: Option<GrantedLock>) -> wire::HandshakeResponse {
        let (success, committed) = (granted_lock_type.is_some(), self.contents() == StoreContents::Committed);
        wire::HandshakeResponse {
            success,
            committed,
            granted_lock_type,
            spinlane_site: Some(self.draft.store.pool.store_device),
        }
    }

    fn lock_state(&self) -> wire::GetLockStateResponse {
        let (state, committed) = (self.locks.state(self.contents()), self.contents() == StoreContents::Committed);
        let has_rw_session = state == State::Writing;
        wire::GetLockStateResponse {
            state,
            has_rw_session,
            ro_session_count: self.locks.reader_count(),
            waiting_writers: self.locks.waiting_writers(),
            committed,
            // A writer leaves a layout committed only if readers may enter beside it.
            is_ready: committed,
            layout_committed: self.has_met_sealing.then_some(self.finished.is_some()),
        }
    }

    fn runtime_state(&self) -> wire::GetRuntimeStateResponse {
        let wire::GetLockStateResponse {
            state,
            has_rw_session,
            ro_session_count,
            waiting_writers,
            committed,
            is_ready,
            layout_committed,
        } = self.lock_state();
        let (kept, hash) =
            self.finished.as_ref().map_or((0, ""), |finished| (finished.layout.store.len(), &finished.hash));
        let still_read = self.replaced.iter().filter(|replaced| has_readers(replaced));
        let kept = kept + still_read.map(|replaced| replaced.layout.store.len()).sum::<usize>();
        let pool = &self.draft.store.pool;
        wire::GetRuntimeStateResponse {
            state,
            has_rw_session,
            ro_session_count,
            waiting_writers,
            committed,
            is_ready,
            layout_committed,
            allocation_count: Some(kept + self.draft.store.len()),
            memory_layout_hash: Some(hash.into()),
            spinlane_site: Some(pool.store_device),
            spinlane_used_bytes: Some(pool.used_bytes()),
        }
    }
}

#[cfg(test)]
mod tests;
