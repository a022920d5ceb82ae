//! One endpoint, as the lane sees it: its pools, its queues, and the pass over its links.

use std::sync::Arc;

use spinlane_ring::doorbell;

use super::far::Far;
use super::layout::{Board, work};
use super::lease::Leases;
use super::limits::PASS_BYTES;
use super::link::{Links, PerPool};
use super::mail::Request;
use super::roster::Roster;
use super::transfer::{Cx, Queue, Role};
use crate::error::ErrorKind;
use crate::memory::Pool;
use crate::ops::counters::Gauges;
use crate::ops::{Endpoint, OpQueue, Peer};
use crate::threads::Mailbox;

/// Aligned, so that lanes which were made on one thread share no cache line.
#[repr(align(128))]
pub(crate) struct Port {
    pub(super) handle: Endpoint,
    pub(super) incarnation: u64,
    pub(super) board: Board,
    /// Before the pools, which must outlive their registration.
    pub(super) far: Option<Box<Far>>,
    pub(super) pool: Pool,
    pub(super) device_pool: Option<Pool>,
    pub(super) quotas: PerPool,
    pub(super) gauges: Gauges,
    pub(super) roster: Arc<Roster>,
    pub(super) requests: Arc<Mailbox<Request>>,
    pub(super) links: Links,
    pub(super) leases: Leases,
    pub(super) state: PortState,
}

#[derive(Default)]
pub(super) struct PortState {
    /// The links that are not severed, with their peers' incarnations, sorted by those.
    pub(super) live: Vec<(u64, u16)>,
    /// The links that have operations, or had them in the last pass.
    pub(super) busy: Vec<u16>,
    /// The links that owe a ring.
    pub(super) owing: Vec<u16>,
    /// Where the pass over all links starts, so that peers take turns.
    pub(super) next_turn: usize,
    pub(super) credit_waiters: OpQueue,
    pub(super) filling: OpQueue,
    pub(super) any_recvs: OpQueue,
    pub(super) unrouted: OpQueue,
    /// The incarnations that gets are connecting to.
    pub(super) dialing: Vec<u64>,
    /// Puts that any peer might return.
    pub(super) puts: usize,
    /// A put has moved on, and its reader may sleep.
    pub(super) tickets_moved: bool,
    /// A link is to be severed or freed.
    pub(super) needs_sweep: bool,
    pub(super) operations: usize,
    pub(super) closed: bool,
}

impl Port {
    /// The link of a peer that is still connected.
    #[inline(always)]
    pub(super) fn link_of(&self, peer: Peer) -> Option<u16> {
        self.links.get(peer.link()).filter(|link| link.peer == Some(peer) && !link.severed).map(|_| peer.link())
    }

    /// Whether links that have no operation of their own must be polled too.
    #[inline(always)]
    fn listens_to_all(&self) -> bool {
        self.state.puts > 0 || !self.state.any_recvs.is_empty() || self.leases.has_offered()
    }

    #[inline]
    pub(super) fn pass(&mut self, cx: &mut Cx<'_>) {
        if self.listens_to_all() {
            let (count, first) = (self.state.live.len(), self.state.next_turn);
            for turn in (first.min(count)..count).chain(0..first.min(count)) {
                let waiting = self.state.any_recvs.front();
                self.poll_link(cx, self.state.live[turn].1);
                if waiting != self.state.any_recvs.front() {
                    self.state.next_turn = turn + 1;
                }
            }
        } else {
            let mut position = 0;
            while let Some(&index) = self.state.busy.get(position) {
                let link = &mut self.links[index];
                if link.users == 0 || link.severed {
                    link.in_busy_list = false;
                    self.state.busy.swap_remove(position);
                } else {
                    self.poll_link(cx, index);
                    position += 1;
                }
            }
        }
        if !self.state.credit_waiters.is_empty() || !self.state.filling.is_empty() {
            cx.budget_bytes = PASS_BYTES;
            self.serve_puts(cx);
        }
        self.ring_sleepers();
        if self.state.needs_sweep {
            self.sweep(cx);
        }
    }

    #[inline(always)]
    pub(super) fn poll_link(&mut self, cx: &mut Cx<'_>, index: u16) {
        let link = &self.links[index];
        let receives = link.receiving.is_some()
            || (!(link.recvs.is_empty() && self.state.any_recvs.is_empty()) && link.rings.frames_in.peek().is_some());
        let (gets, sends, inline_sends) = (!link.gets.is_empty(), !link.sends.is_empty(), link.inline_sends > 0);
        if link.rings.returns_in.peek().is_some() {
            self.collect_returns(cx, index);
        }
        if inline_sends {
            self.collect_acknowledgements(cx, index);
        }
        if receives {
            cx.budget_bytes = PASS_BYTES;
            self.serve_recvs(cx, index);
        }
        if gets {
            cx.budget_bytes = PASS_BYTES;
            self.serve_gets(cx, index);
        }
        if sends {
            cx.budget_bytes = PASS_BYTES;
            self.serve_sends(cx, index);
        }
        if self.leases.are_used {
            self.poll_leases(cx, index);
        }
    }

    /// Notes that a link's peer has something new to look at.
    #[inline(always)]
    pub(super) fn owe_ring(&mut self, index: u16) {
        if !std::mem::replace(&mut self.links[index].owes_ring, true) {
            self.state.owing.push(index);
        }
    }

    /// Wakes the peers that sleep through something new, with one barrier for all of them.
    #[inline(always)]
    pub(super) fn ring_sleepers(&mut self) {
        if self.state.owing.is_empty() && !self.state.tickets_moved {
            return;
        }
        doorbell::barrier();
        while let Some(index) = self.state.owing.pop() {
            let link = &mut self.links[index];
            link.owes_ring = false;
            link.ring_if_asleep(work::LINK);
        }
        if std::mem::take(&mut self.state.tickets_moved) {
            for &(_, index) in &self.state.live {
                self.links[index].ring_if_asleep(work::TICKETS);
            }
        }
    }

    /// Asks the peers that something waits for to wake the lane.
    pub(super) fn arm(&self) {
        for &(_, index) in &self.state.live {
            if self.listens_to_all() || self.links[index].users > 0 {
                self.links[index].arm();
            }
        }
    }

    pub(super) fn disarm(&self) {
        for &(_, index) in &self.state.live {
            self.links[index].rings.our_doorbell().disarm();
        }
    }

    /// Ties an operation to a link until it retires.
    #[inline(always)]
    pub(super) fn bind(&mut self, cx: &mut Cx<'_>, op: u16, index: u16) {
        let link = &mut self.links[index];
        if cx.transfer(op).link.replace(index).is_none() {
            link.users += 1;
            cx.lane.ops.outcome(op).peer = link.peer;
            if !std::mem::replace(&mut link.in_busy_list, true) {
                self.state.busy.push(index);
            }
        }
    }

    /// Forgets an operation that has given back everything else.
    #[inline(always)]
    pub(super) fn retire(&mut self, cx: &mut Cx<'_>, op: u16) {
        let transfer = cx.transfer(op);
        transfer.role = Role::Idle;
        self.state.operations -= 1;
        self.state.needs_sweep |= self.state.closed;
        if let Some(index) = transfer.link {
            let link = &mut self.links[index];
            link.users -= 1;
            self.state.needs_sweep |= link.severed;
        }
    }

    #[inline(always)]
    fn list(&mut self, queue: Queue, link: Option<u16>) -> Option<&mut OpQueue> {
        Some(match queue {
            Queue::None => return None,
            Queue::Credit => &mut self.state.credit_waiters,
            Queue::Filling => &mut self.state.filling,
            Queue::AnyRecvs => &mut self.state.any_recvs,
            Queue::Unrouted => &mut self.state.unrouted,
            Queue::Sends => &mut self.links[link?].sends,
            Queue::Recvs => &mut self.links[link?].recvs,
            Queue::Gets => &mut self.links[link?].gets,
            Queue::Asks => self.links[link?].leases.asks(),
        })
    }

    /// Takes an operation out of its queue, and puts it last in `queue`.
    #[inline(always)]
    pub(super) fn requeue(&mut self, cx: &mut Cx<'_>, op: u16, queue: Queue) {
        let transfer = cx.transfer(op);
        let (previous, link) = (std::mem::replace(&mut transfer.queue, queue), transfer.link);
        if let Some(list) = self.list(previous, link) {
            cx.lane.ops.queues.remove(list, op);
        }
        if let Some(list) = self.list(queue, link) {
            cx.lane.ops.queues.push_back(list, op);
        }
    }

    /// Fails an operation, unless its result is known already.
    pub(super) fn abort(&mut self, cx: &mut Cx<'_>, op: u16, reason: ErrorKind) {
        match cx.transfer(op).role {
            Role::Idle | Role::Reserved | Role::Borrowed => {}
            Role::Connect => self.end_connect(cx, op, Err(reason)),
            Role::Offer => self.end_offer(cx, op, Err(reason)),
            Role::OfferLayers => {
                self.retire(cx, op);
                cx.lane.ops.finish(op, Err(reason));
            }
            Role::Send | Role::Put | Role::Reserve | Role::Serve => self.abort_outbound(cx, op, reason),
            Role::Recv | Role::Get | Role::Releasing | Role::Pull | Role::Renew | Role::EndLease => {
                self.end_inbound(cx, op, Err(reason))
            }
        }
    }
}
