//! The relay as a lane's core drives it: commands, passes, mail and GPU marks go to their ports.

use std::sync::Arc;

use spinlane_ring::parcel::ParcelId;

use super::limits::PASS_BYTES;
use super::mail::{Letter, Request};
use super::port::Port;
use super::transfer::{Cx, Queue, Role, Stake, Transfer};
use crate::copy::GpuSignal;
use crate::error::ErrorKind;
use crate::memory::Span;
use crate::ops::{Action, Command, Endpoint, Flags, Notice, Peer, Sender, Sink};
use crate::resources::Resources;
use crate::sys::NEVER;
use crate::sys::random::mix;
use crate::threads::Mailbox;

pub(crate) struct Relay {
    /// By the number in an endpoint's handle.
    ports: Vec<Option<Box<Port>>>,
    transfers: Box<[Transfer]>,
    letters: Arc<Mailbox<Letter>>,
    requests: Arc<Mailbox<Request>>,
}

/// The name of the parcel that an endpoint makes for an operation.
#[inline(always)]
pub(super) fn parcel_id(incarnation: u64, op: u16, generation: u64) -> ParcelId {
    ParcelId { slot: op, generation, nonce: mix(incarnation ^ generation) }
}

impl Relay {
    pub(crate) fn new(max_operations: usize, letters: Arc<Mailbox<Letter>>, requests: Arc<Mailbox<Request>>) -> Self {
        let transfers = std::iter::repeat_with(Transfer::default).take(max_operations).collect();
        Self { ports: Vec::new(), transfers, letters, requests }
    }

    #[inline(always)]
    fn enter<'a>(&'a mut self, lane: &'a mut Resources, port: u8) -> Option<(&'a mut Port, Cx<'a>)> {
        let port = self.ports.get_mut(usize::from(port))?.as_deref_mut()?;
        Some((port, Cx { lane, transfers: &mut self.transfers, budget_bytes: PASS_BYTES, worked: false }))
    }

    /// The port of an operation that is in progress.
    fn enter_for<'a>(&'a mut self, lane: &'a mut Resources, op: u16) -> Option<(&'a mut Port, Cx<'a>)> {
        let transfer = &self.transfers[usize::from(op)];
        let port = (transfer.role != Role::Idle).then_some(transfer.port)?;
        self.enter(lane, port)
    }

    /// # Safety
    /// The command's buffer stays valid, and is left alone, until it is reported free.
    #[inline(always)]
    pub(crate) unsafe fn start(&mut self, lane: &mut Resources, command: &Command) {
        let (role, sink, whom) = match command.action {
            Action::Send { peer, .. } => (Role::Send, Sink::Copy, Sender::Peer(peer)),
            Action::Recv(sender, sink) => (Role::Recv, sink, sender),
            Action::Put(endpoint) => (Role::Put, Sink::Copy, Sender::Any(endpoint)),
            Action::Get(endpoint, sink) => (Role::Get, sink, Sender::Any(endpoint)),
            Action::Reserve(endpoint) => (Role::Reserve, Sink::Copy, Sender::Any(endpoint)),
            Action::Connect(endpoint) => (Role::Connect, Sink::Copy, Sender::Any(endpoint)),
            Action::Offer { endpoint, .. } => (Role::Offer, Sink::Copy, Sender::Any(endpoint)),
            Action::Pull(peer) => (Role::Pull, Sink::Copy, Sender::Peer(peer)),
            Action::Renew { peer, .. } => (Role::Renew, Sink::Copy, Sender::Peer(peer)),
            Action::EndLease(peer) => (Role::EndLease, Sink::Copy, Sender::Peer(peer)),
            Action::OfferLayers { offer, generation, layers_ready } => {
                return self.start_offer_layers(lane, command.op, (offer, generation), layers_ready);
            }
            Action::Release => return self.let_go(lane, command.op),
            _ => unreachable!("the command is for another service"),
        };
        let op = command.op;
        let entered = match whom {
            Sender::Peer(peer) => {
                self.enter(lane, peer.port()).and_then(|(port, cx)| Some((Some(port.link_of(peer)?), port, cx)))
            }
            Sender::Any(endpoint) => self
                .enter(lane, endpoint.port())
                .filter(|(port, _)| port.handle == endpoint && !port.state.closed)
                .map(|(port, cx)| (None, port, cx)),
        };
        let Some((link, port, mut cx)) = entered else {
            return lane.ops.finish(
                op,
                Err(if matches!(whom, Sender::Peer(_)) { ErrorKind::PeerGone } else { ErrorKind::Closed }),
            );
        };
        port.state.operations += 1;
        *cx.transfer(op) = Transfer {
            role,
            sink,
            port: port.handle.port(),
            insisted: command.path,
            buffer: Span { address: command.address, len: command.len, on_gpu: command.flags.has(Flags::ON_GPU) },
            parcel: match role {
                Role::Get => cx.lane.ops.annex(op).parcel,
                // It learns its parcel from a frame.
                Role::Recv => ParcelId::default(),
                _ => parcel_id(port.incarnation, op, command.generation),
            },
            ..Transfer::default()
        };
        if matches!(role, Role::Send | Role::Put | Role::Reserve | Role::Pull) {
            cx.lane.ops.outcome(op).len = command.len;
        }
        let is_ordered = command.flags.has(Flags::ORDERED);
        if is_ordered {
            cx.budget_bytes = usize::MAX;
        }
        match (command.action, link) {
            (Action::Send { tag, .. }, Some(index)) => {
                cx.lane.ops.outcome(op).tag = tag;
                port.start_send(&mut cx, index, op);
            }
            (Action::Recv(..), Some(index)) => {
                port.bind(&mut cx, op, index);
                port.requeue(&mut cx, op, Queue::Recvs);
            }
            started => {
                match started {
                    (Action::Recv(..), _) => port.requeue(&mut cx, op, Queue::AnyRecvs),
                    (Action::Get(..), _) => port.start_get(&mut cx, op),
                    (Action::Connect(_), _) => port.start_connect(&mut cx, op),
                    (Action::Offer { readers, layers_ready, .. }, _) => {
                        port.start_offer(&mut cx, op, readers, layers_ready)
                    }
                    (Action::Renew { duration_ns, .. }, Some(index)) => port.start_ask(&mut cx, index, op, duration_ns),
                    (_, Some(index)) => port.start_ask(&mut cx, index, op, 0),
                    (_, None) => port.start_put(&mut cx, op),
                }
                port.ring_sleepers();
            }
        }
        if is_ordered {
            Self::order_or_refuse(port, &mut cx, op);
        }
        if port.far.is_some() && !matches!(role, Role::Recv | Role::Put) {
            port.flush_far(&mut cx);
        }
    }

    fn start_offer_layers(
        &mut self,
        lane: &mut Resources,
        op: u16,
        (offer, generation): (u16, u64),
        layers_ready: u32,
    ) {
        let is_offer = self.transfers.get(usize::from(offer)).is_some_and(|transfer| transfer.role == Role::Offer);
        let Some((port, mut cx)) = (if is_offer { self.enter_for(lane, offer) } else { None }) else {
            return lane.ops.finish(op, Err(ErrorKind::Stale));
        };
        port.state.operations += 1;
        *cx.transfer(op) = Transfer {
            role: Role::OfferLayers,
            port: port.handle.port(),
            parcel: parcel_id(port.incarnation, offer, generation),
            buffer: Span { len: layers_ready as usize, ..Span::default() },
            ..Transfer::default()
        };
        if !cx.lane.ops.is_gated(op) {
            port.ready_layers(&mut cx, op);
            port.ring_sleepers();
        }
    }

    /// A stream can safely wait only for work that is queued already. Holding it on a flag
    /// instead deadlocks as soon as the caller frees memory or loads a kernel.
    fn order_or_refuse(port: &mut Port, cx: &mut Cx<'_>, op: u16) {
        if cx.transfer(op).role == Role::Recv {
            match cx.transfer(op).link {
                Some(index) => port.serve_recvs(cx, index),
                None => port.pass(cx),
            }
            // The pass may have run out of budget between the claim and the copy.
            let transfer = cx.transfer(op);
            if let (Role::Recv, Stake::Claimed, None, Some(index)) =
                (transfer.role, transfer.stake, transfer.status, transfer.link)
            {
                cx.budget_bytes = usize::MAX;
                port.drain(cx, index, op);
            }
        }
        if !cx.lane.ops.is_completed(op) {
            let transfer = cx.transfer(op);
            let has_begun = transfer.window.is_some() || matches!(transfer.stake, Stake::Frame(_));
            let ordered = match has_begun && transfer.queued == transfer.buffer.len {
                true => cx.lane.order_callers_stream(op),
                false => Err(ErrorKind::NotReady),
            };
            if let Err(reason) = ordered {
                port.abort(cx, op, reason);
            }
        }
        port.ring_sleepers();
    }

    pub(crate) fn abort(&mut self, lane: &mut Resources, op: u16, reason: ErrorKind) {
        if let Some((port, mut cx)) = self.enter_for(lane, op) {
            if reason == ErrorKind::TimedOut
                && let Some(grace_ns) = port.grace_ns(&mut cx, op)
            {
                return cx.lane.ops.set_timeout(op, grace_ns);
            }
            port.abort(&mut cx, op, reason);
            if port.far.is_some() {
                port.flush_far(&mut cx);
            }
            port.ring_sleepers();
        }
    }

    /// Whether a kernel may still read a loan that has been released.
    pub(crate) fn is_releasing(&self) -> bool {
        self.transfers.iter().any(|transfer| transfer.role == Role::Releasing)
    }

    /// The caller is done with a reservation or a loan.
    pub(crate) fn let_go(&mut self, lane: &mut Resources, op: u16) {
        if let Some((port, mut cx)) = self.enter_for(lane, op) {
            match cx.transfer(op).role {
                Role::Reserved => port.settle_outbound(&mut cx, op),
                _ => port.release(&mut cx, op),
            }
            port.ring_sleepers();
        }
    }

    pub(crate) fn on_signal(&mut self, lane: &mut Resources, signal: GpuSignal, status: Result<(), ErrorKind>) {
        let op = signal.op();
        let Some((port, mut cx)) = self.enter_for(lane, op) else { return };
        let transfer = cx.transfer(op);
        match (signal, transfer.role, status) {
            (.., Err(reason)) => port.abort(&mut cx, op, reason),
            (GpuSignal::Copied { progress, .. }, Role::Send | Role::Put | Role::Serve, _) => {
                port.on_filled(&mut cx, op, progress)
            }
            (GpuSignal::Copied { progress, .. }, ..) => port.on_drained(&mut cx, op, progress),
            (GpuSignal::Gate { .. }, Role::Put | Role::Reserve, _) if transfer.status.is_none() => {
                port.start_put(&mut cx, op)
            }
            (GpuSignal::Gate { .. }, Role::Releasing, _) => port.release(&mut cx, op),
            (GpuSignal::Gate { .. }, Role::Offer, _) => port.announce_change(op),
            (GpuSignal::Gate { .. }, Role::OfferLayers, _) => port.ready_layers(&mut cx, op),
            (GpuSignal::Gate { .. }, Role::Pull | Role::Renew | Role::EndLease, _) => {
                transfer.link.into_iter().for_each(|index| port.rescan_asks(index))
            }
            // The others wait in a queue, where the pass finds them.
            (GpuSignal::Gate { .. }, ..) => {}
        }
    }

    /// Makes one bounded pass, and says whether anything happened.
    #[inline(always)]
    pub(crate) fn pass(&mut self, lane: &mut Resources) -> bool {
        let worked = self.read_mail(lane);
        let mut cx = Cx { lane, transfers: &mut self.transfers, budget_bytes: PASS_BYTES, worked };
        for entry in &mut self.ports {
            let Some(port) = entry else { continue };
            if port.far.is_some() {
                port.pass_far(&mut cx)
            } else {
                port.pass(&mut cx)
            }
            if port.state.closed && port.state.operations == 0 {
                cx.lane.ops.notices.push_back(Notice::EndpointRetired(port.handle));
                self.requests.post(Request::Free(Box::new(entry.take())));
            }
        }
        cx.worked
    }

    #[inline(always)]
    pub(crate) fn read_mail(&mut self, lane: &mut Resources) -> bool {
        let has_mail = !self.letters.is_empty();
        if has_mail {
            self.deliver_letters(lane);
        }
        has_mail
    }

    #[cold]
    fn deliver_letters(&mut self, lane: &mut Resources) {
        while let Some(letter) = self.letters.take() {
            match letter {
                Letter::Open(port) => {
                    let index = usize::from(port.handle.port());
                    self.ports.resize_with(self.ports.len().max(index + 1), || None);
                    self.ports[index] = Some(port);
                }
                Letter::To(endpoint, mail) => match self.enter_open(lane, endpoint) {
                    Some((port, mut cx)) => port.read_mail(&mut cx, mail),
                    None => self.requests.post(Request::Free(Box::new(mail))),
                },
            }
        }
    }

    fn enter_open<'a>(&'a mut self, lane: &'a mut Resources, endpoint: Endpoint) -> Option<(&'a mut Port, Cx<'a>)> {
        self.enter(lane, endpoint.port()).filter(|(port, _)| port.handle == endpoint && !port.state.closed)
    }

    /// When a lane that has nothing to do must look again. Zero means that it must not sleep.
    pub(crate) fn wake_at_ns(&mut self) -> u64 {
        self.ports.iter_mut().flatten().map(|port| port.far_wake_at_ns()).min().unwrap_or(NEVER)
    }

    pub(crate) fn arm(&self) {
        self.ports.iter().flatten().for_each(|port| port.arm());
    }

    pub(crate) fn disarm(&self) {
        self.ports.iter().flatten().for_each(|port| port.disarm());
    }

    /// Silences the bell that has this key in the lane's poller.
    pub(crate) fn clear_bell(&mut self, lane: &mut Resources, key: u64) {
        if let Some(peer) = Peer::from_raw(key)
            && let Some((port, mut cx)) = self.enter(lane, peer.port())
        {
            port.clear_bell(&mut cx, peer);
        }
    }

    pub(crate) fn close_all(&mut self, lane: &mut Resources) {
        for index in 0..self.ports.len() {
            if let Some((port, mut cx)) = self.enter(lane, index as u8) {
                port.close(&mut cx);
            }
        }
    }
}
