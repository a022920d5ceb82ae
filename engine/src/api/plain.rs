//! Plain calls: those on host memory that set nothing but a timeout, and completions that bring nothing but a buffer.
//!
//! Nearly all small messages are such. Their way makes no draft and moves no large value, since those would cost
//! more than the [short path](crate::relay) below. The bindings use it with bare addresses.

use super::lane::LaneState;
use super::slots::Waiter;
use super::{Lane, Operation};
use crate::memory::{Buffer, Owner};
use crate::ops::{Action, Command, Done, Endpoint, Flags, Notice, Path, Peer, Replied, Sender, Sink, Subject};
use crate::relay::{SolePoll, Ticket};
use crate::rpc::Reply;
use crate::runtime::Driver;
use crate::threads::Idler;

/// Host memory that stays the caller's, and what else every plain call has.
#[derive(Clone, Copy, Debug)]
pub struct PlainCall {
    /// Comes back in the completion.
    pub token: u64,
    /// The first byte.
    pub address: usize,
    /// In bytes.
    pub len: usize,
    /// `u64::MAX` means never.
    pub timeout_ns: u64,
}

/// What [`Lane::poll_plain`] has found.
#[derive(Clone, Copy, Debug)]
pub enum Polled {
    /// There is no event.
    Nothing,
    /// An operation on memory that stays the caller's has succeeded. Its completion has nothing else.
    #[expect(missing_docs, reason = "they are a completion's")]
    Done { token: u64, len: usize, tag: u64, path: Option<Path>, peer: Option<Peer>, reply: Option<Reply> },
    /// Call `poll`, or `wait` with what is left of the timeout.
    #[expect(missing_docs, reason = "the variant says it")]
    Other { timeout_ns: u64 },
}

/// What is first in a lane's queue.
pub(super) enum Found {
    Nothing,
    /// It has been taken out.
    Done(Done, Option<Reply>),
    /// Any other notice, an event of the backlog, or an error. It has been left.
    Other,
}

/// For the bindings. A call that gives None has changed nothing, and its usual form says why it is refused.
#[doc(hidden)]
impl Lane {
    /// # Safety
    /// The memory is as for [`Buffer::from_raw`], until the completion.
    #[inline(always)]
    pub unsafe fn send_plain(&mut self, call: PlainCall, peer: Peer, tag: u64) -> Option<Operation> {
        let op = self.0.free_slot()?;
        // SAFETY: the caller vouches for the memory.
        Some(unsafe { self.0.launch_plain(op, call, Action::Send { peer, tag }) })
    }

    /// It calls `from` only in a process that may use the lane.
    ///
    /// # Safety
    /// As for `send_plain`.
    #[inline(always)]
    pub unsafe fn recv_plain(&mut self, call: PlainCall, from: impl FnOnce() -> Option<Sender>) -> Option<Operation> {
        let (op, from) = (self.0.free_slot()?, from()?);
        // SAFETY: the caller vouches for the memory.
        Some(unsafe { self.0.launch_plain(op, call, Action::Recv(from, Sink::Copy)) })
    }

    /// # Safety
    /// As for `send_plain`.
    #[inline]
    pub unsafe fn put_plain(&mut self, call: PlainCall, endpoint: Endpoint) -> Option<Operation> {
        let op = self.0.slot_for_put(endpoint, call.len)?;
        // SAFETY: the caller vouches for the memory.
        Some(unsafe { self.0.launch_plain(op, call, Action::Put(endpoint)) })
    }

    /// The ticket of the plain put that has just been accepted.
    #[inline]
    pub fn plain_ticket(&mut self, put: Operation, endpoint: Endpoint, len: usize) -> Ticket {
        let front = self.0.front_at(endpoint.endpoint_index()).expect("the put has been accepted");
        front.ticket(put.op(), put.generation(), len)
    }

    /// # Safety
    /// As for `send_plain`.
    #[inline]
    pub unsafe fn get_plain(&mut self, call: PlainCall, endpoint: Endpoint, ticket: &Ticket) -> Option<Operation> {
        let op = self.0.slot_for_get(endpoint, ticket, call.len)?;
        // SAFETY: the caller vouches for the memory.
        Some(unsafe { self.0.launch_plain(op, call, Action::Get(endpoint, Sink::Copy)) })
    }

    /// [`poll`](Self::poll), or with a timeout [`wait`](Self::wait), for a caller that copies only to and from its
    /// own memory.
    #[inline(always)]
    pub fn poll_plain(&mut self, timeout_ns: Option<u64>) -> Polled {
        let state = &mut *self.0;
        let mut idler = timeout_ns.map(|timeout_ns| Idler::new(state.idle, timeout_ns));
        match state.find(idler.as_mut(), false) {
            Found::Nothing => Polled::Nothing,
            Found::Done(Done { op, path, len, peer, tag }, reply) => {
                let slot = state.slots.retire(op);
                // The buffer of a binding's copy owns nothing.
                debug_assert!(slot.buffer.as_ref().is_none_or(|buffer| matches!(buffer.owner(), Owner::Foreign)));
                std::mem::forget(slot.buffer.take());
                Polled::Done { token: slot.token, len, tag, path, peer, reply }
            }
            Found::Other => Polled::Other { timeout_ns: idler.map_or(0, |idler| idler.remaining_ns()) },
        }
    }
}

impl LaneState {
    /// The slot that the next operation gets, unless any call would be refused.
    #[inline]
    pub(super) fn free_slot(&self) -> Option<u16> {
        self.check_alive().ok()?;
        self.slots.peek_free()
    }

    /// The same for a put. With NIXL its ticket would need the message's place.
    #[inline]
    pub(super) fn slot_for_put(&mut self, endpoint: Endpoint, len: usize) -> Option<u16> {
        let op = self.free_slot()?;
        let front = self.front_at(endpoint.endpoint_index())?;
        (front.handle == endpoint && !front.has_nixl() && len <= front.pool_bytes()).then_some(op)
    }

    /// The same for a get, which must be launched.
    #[inline]
    pub(super) fn slot_for_get(&mut self, endpoint: Endpoint, ticket: &Ticket, len: usize) -> Option<u16> {
        let op = self.free_slot().filter(|_| len >= ticket.message_len())?;
        self.front_at(endpoint.endpoint_index()).filter(|front| front.handle == endpoint)?;
        // SAFETY: the core has no operation in progress in a free slot.
        unsafe { self.core.argument_table.get(op) }.subject = Subject::Ticket(ticket.facts());
        Some(op)
    }

    /// Starts an operation on a buffer in host memory, in the slot that `free_slot` has given.
    #[inline(always)]
    pub(super) fn submit_plain(
        &mut self,
        (op, token): (u16, u64),
        buffer: Buffer,
        action: Action,
        timeout_ns: u64,
    ) -> Operation {
        let call = PlainCall { token, address: buffer.as_ptr().expose_provenance(), len: buffer.len(), timeout_ns };
        self.slots.slot(op).buffer = Some(buffer);
        // SAFETY: the slot keeps the buffer until the core reports it free.
        unsafe { self.launch_plain(op, call, action) }
    }

    /// # Safety
    /// The slot is the next free one. The memory stays valid, and is left alone, until it is reported free.
    #[inline(always)]
    unsafe fn launch_plain(&mut self, op: u16, call: PlainCall, action: Action) -> Operation {
        let PlainCall { token, address, len, timeout_ns } = call;
        let generation = self.slots.occupy_next(op, token);
        // Each use makes its own, so that the first can stay in registers.
        let command = || Command { action, op, flags: Flags::NONE, path: None, generation, timeout_ns, address, len };
        // SAFETY: the caller vouches for the slot and the memory.
        unsafe {
            let has_started = match &mut self.driver {
                Driver::Caller { core, .. } => core.submit_on_sole_link(&command()),
                Driver::Worker(_) => false,
            };
            if !has_started {
                self.driver.submit(&command());
            }
        }
        Operation::new(op, generation)
    }

    /// Looks for the next event, and with an idler waits until that gives up. Without `takes_owned`, the operation
    /// of a published buffer that owns its memory is [`Found::Other`].
    #[inline(always)]
    pub(super) fn find(&mut self, mut idler: Option<&mut Idler>, takes_owned: bool) -> Found {
        while self.check_alive().is_ok() && self.backlog.is_empty() {
            let worked = match self.driver.poll_sole_link() {
                // Only a blocking call has another waiter than the queue, and it does not come here. Nothing is
                // published on a sole link, so `takes_owned` does not matter.
                SolePoll::Done(done) => return Found::Done(done, None),
                SolePoll::Nothing => false,
                SolePoll::Unknown => match self.find_notice(takes_owned) {
                    (Found::Nothing, worked) => worked,
                    (found, _) => return found,
                },
            };
            if !idler.as_mut().is_some_and(|idler| self.idle_once(idler, worked)) {
                return Found::Nothing;
            }
        }
        Found::Other
    }

    /// Also says whether the core has moved anything.
    fn find_notice(&mut self, takes_owned: bool) -> (Found, bool) {
        let (notices, worked) = self.driver.advance();
        let (done, reply) = match notices.front() {
            Some(&Notice::Done(done)) => (done, None),
            Some(&Notice::Replied(Replied { done, status, server_ns })) => (done, Some(Reply { status, server_ns })),
            Some(_) => return (Found::Other, worked),
            None => return (Found::Nothing, worked),
        };
        let slot = self.slots.slot(done.op);
        let is_owned = slot.buffer.as_ref().is_some_and(|buffer| !matches!(buffer.owner(), Owner::Foreign));
        if slot.waiter != Waiter::Queue || (is_owned && !takes_owned) {
            return (Found::Other, worked);
        }
        notices.pop_front();
        (Found::Done(done, reply), worked)
    }
}
