//! The relay as a lane's core drives it: commands, passes, mail and GPU signals go to their endpoints.

use std::sync::Arc;

use super::context::{ActiveOp, LinkContext, Role};
use super::endpoint::core::{EndpointCore, EndpointParts};
use super::endpoint::inbox::RelayInbox;
use super::lease::owner::LayersUpdate;
use super::short;
use super::short::sole_link::{SoleLink, SolePoll};
use super::to_endpoint::ToEndpoint;
use crate::copy::GpuSignal;
use crate::error::{Error, ErrorKind};
use crate::memory::{Span, ValidSpan};
use crate::ops::limits::MAX_INLINE_BYTES;
use crate::ops::{Action, Command, Endpoint, Flags, Notice, Peer, Sender, Sink};
use crate::resources::Resources;
use crate::sys::NEVER;

type Entered<'a> = (&'a mut EndpointParts, LinkContext<'a>);

pub(crate) struct Relay {
    /// By the index in an endpoint's handle.
    endpoints: Vec<Option<Box<EndpointCore>>>,
    /// It must [give its link back](Self::end_sole_link) before an endpoint is entered.
    sole: SoleLink,
    inbox: Arc<RelayInbox>,
}

impl Relay {
    pub(crate) fn new(inbox: Arc<RelayInbox>) -> Self {
        Self { endpoints: Vec::new(), sole: SoleLink::new(), inbox }
    }

    #[inline]
    fn enter<'a>(&'a mut self, lane: &'a mut Resources, index: u8) -> Option<Entered<'a>> {
        self.end_sole_link(lane);
        Some(self.endpoints.get_mut(usize::from(index))?.as_deref_mut()?.enter(lane))
    }

    #[inline]
    fn enter_open<'a>(&'a mut self, lane: &'a mut Resources, endpoint: Endpoint) -> Option<Entered<'a>> {
        self.enter(lane, endpoint.endpoint_index())
            .filter(|(_, cx)| cx.links.endpoint == endpoint && !cx.links.is_closed)
    }

    /// The endpoint of an operation, if that is in progress.
    fn enter_for<'a>(&'a mut self, lane: &'a mut Resources, op: u16) -> Option<Entered<'a>> {
        let index = lane.ops.endpoint_index(op);
        self.enter(lane, index).filter(|(_, cx)| cx.role(op).is_some())
    }

    /// Starts an operation on the [short path](short), or changes nothing and says no. With `is_call_over`, the call
    /// that made the command may have returned.
    ///
    /// # Safety
    /// As for [`start`](Self::start).
    #[inline]
    #[expect(unsafe_code)]
    pub(crate) unsafe fn start_short(&mut self, lane: &mut Resources, command: &Command, is_call_over: bool) -> bool {
        if command.flags.has_any(Flags::USES_GPU) {
            return false;
        }
        // SAFETY: the caller vouches for the command, which does not use the GPU.
        let buffer = unsafe { host_buffer(command) };
        let endpoint = match command.action {
            Action::Send { peer, tag } => {
                let Some((parts, mut cx)) = self.enter_short(lane, peer.endpoint_index()) else { return false };
                return short::send::send(&mut parts.forms, &mut cx, command, (peer, tag), buffer);
            }
            Action::Recv(Sender::Peer(peer), sink) => {
                let Some((parts, mut cx)) = self.enter_short(lane, peer.endpoint_index()) else { return false };
                return short::receive::recv(&mut parts.forms, &mut cx, command, (Some(peer), sink), buffer);
            }
            Action::Release => {
                let entered = self.enter_short(lane, lane.ops.endpoint_index(command.op));
                return entered.is_some_and(|(_, mut cx)| short::loans::release(&mut cx, command));
            }
            Action::Recv(Sender::Any(endpoint), _) | Action::Put(endpoint) | Action::Get(endpoint, Sink::Copy) => {
                endpoint
            }
            _ => return false,
        };
        let entered = self.enter_short(lane, endpoint.endpoint_index());
        let Some((parts, cx)) = &mut entered.filter(|(_, cx)| cx.links.endpoint == endpoint && !cx.links.is_closed)
        else {
            return false;
        };
        match command.action {
            Action::Get(..) => short::receive::get(&mut parts.forms, cx, command, buffer),
            _ if !parts.has_few_local_links(cx) => false,
            Action::Recv(_, sink) => short::receive::recv(&mut parts.forms, cx, command, (None, sink), buffer),
            _ => short::send::put(&mut parts.forms, cx, command, buffer, is_call_over),
        }
    }

    /// Starts an operation on the [sole link](short::sole_link), or changes nothing and says no.
    ///
    /// # Safety
    /// As for [`start`](Self::start).
    #[inline(always)]
    #[expect(unsafe_code)]
    pub(crate) unsafe fn start_on_sole_link(&mut self, lane: &mut Resources, command: &Command) -> bool {
        let Some(peer) = peer_if_simple(command) else { return false };
        // SAFETY: the caller vouches for the command, which does not use the GPU.
        let buffer = unsafe { host_buffer(command) };
        match command.action {
            Action::Send { tag, .. } => self.sole.send(&mut lane.ops, command, (peer, tag), buffer),
            _ => self.sole.recv(&mut lane.ops, command, peer, buffer),
        }
    }

    /// Makes the link of a command the sole one, if the command suits that and the relay has nothing else in progress.
    /// The caller knows the same of the rest of the lane, and calls [`end_sole_link`](Self::end_sole_link) when that ends.
    pub(crate) fn try_sole_link(&mut self, lane: &mut Resources, command: &Command) {
        let Some(peer) = peer_if_simple(command).filter(|&peer| self.sole.peer() != Some(peer)) else { return };
        self.end_sole_link(lane);
        if !lane.ops.has_short()
            && self.cores().all(EndpointCore::is_idle)
            && let Some(Some(endpoint)) = self.endpoints.get_mut(usize::from(peer.endpoint_index()))
        {
            let (parts, mut cx) = endpoint.enter_short(lane);
            self.sole.take_link(&parts.forms, &mut cx, peer, matches!(command.action, Action::Recv(..)));
        }
    }

    #[inline]
    pub(crate) fn end_sole_link(&mut self, lane: &mut Resources) {
        if let Some(peer) = self.sole.peer() {
            self.give_sole_link_back(lane, peer);
        }
    }

    #[inline(never)]
    fn give_sole_link_back(&mut self, lane: &mut Resources, peer: Peer) {
        let endpoint = self.endpoints[usize::from(peer.endpoint_index())].as_mut();
        let (parts, mut cx) = endpoint.expect("an endpoint that has lent a link is not entered").enter_short(lane);
        self.sole.give_back(&mut parts.forms, &mut cx);
    }

    /// Stands for a pass, unless it says otherwise. The lane has no notice and no mail.
    #[inline(always)]
    pub(crate) fn poll_sole_link(&mut self, lane: &mut Resources) -> SolePoll {
        self.sole.poll(&mut lane.ops)
    }

    #[inline]
    fn enter_short<'a>(&'a mut self, lane: &'a mut Resources, index: u8) -> Option<Entered<'a>> {
        self.end_sole_link(lane);
        Some(self.endpoints.get_mut(usize::from(index))?.as_deref_mut()?.enter_short(lane))
    }

    /// Makes full operations of the short ones. It comes before [`abort`](Self::abort) and [`recall`](Self::recall).
    pub(crate) fn promote_all(&mut self, lane: &mut Resources) {
        self.end_sole_link(lane);
        for endpoint in self.endpoints.iter_mut().flatten() {
            if !lane.ops.has_short() {
                break;
            }
            short::records::promote_all(&mut endpoint.enter_short(lane).1);
        }
    }

    /// # Safety
    /// The command's buffer stays valid, and is left alone, until it is reported free.
    #[expect(unsafe_code)]
    pub(crate) unsafe fn start(&mut self, lane: &mut Resources, command: &Command) {
        let op = command.op;
        let (role, whom) = match command.action {
            Action::Send { peer, .. } => (Role::Send, Sender::Peer(peer)),
            Action::Recv(sender, sink) => (Role::Recv(sink), sender),
            Action::Put(endpoint) => (Role::Put, Sender::Any(endpoint)),
            Action::Get(endpoint, sink) => (Role::Get(sink), Sender::Any(endpoint)),
            Action::Reserve(endpoint) => (Role::Reserve, Sender::Any(endpoint)),
            Action::Connect(endpoint) => (Role::Connect, Sender::Any(endpoint)),
            Action::Offer { endpoint, .. } => (Role::Offer, Sender::Any(endpoint)),
            Action::Pull(peer) => (Role::Pull, Sender::Peer(peer)),
            Action::Renew { peer, .. } => (Role::Renew, Sender::Peer(peer)),
            Action::EndLease(peer) => (Role::EndLease, Sender::Peer(peer)),
            Action::OfferLayers { offer, generation, layers_ready } => {
                let update = LayersUpdate { offer, offer_generation: generation, layers_ready };
                return self.start_layers_update(lane, command, update);
            }
            Action::Release => return self.on_hold_dropped(lane, op),
            _ => unreachable!("the command is for another service"),
        };
        let entered = match whom {
            Sender::Peer(peer) => self
                .enter(lane, peer.endpoint_index())
                .and_then(|(parts, cx)| Some((Some(cx.links.of_peer(peer)?), parts, cx))),
            Sender::Any(endpoint) => self.enter_open(lane, endpoint).map(|(parts, cx)| (None, parts, cx)),
        };
        let Some((link, parts, mut cx)) = entered else {
            return match whom {
                Sender::Peer(peer) if peer.address_index().is_some() => {
                    self.start_at_address(lane, command, role, peer)
                }
                Sender::Peer(_) => lane.ops.finish(op, Err(ErrorKind::PeerGone)),
                Sender::Any(_) => lane.ops.finish(op, Err(ErrorKind::Closed)),
            };
        };
        let span = Span { address: command.address, len: command.len, on_gpu: command.flags.has(Flags::ON_GPU) };
        let buffer = match role {
            // SAFETY: the caller vouches for it, and an operation reports it free only after its last copy.
            Role::Send | Role::Recv(_) | Role::Put | Role::Get(_) => unsafe { ValidSpan::new(span) },
            _ => ValidSpan::default(),
        };
        cx.begin(op, ActiveOp { role, link: None, path: command.path, generation: command.generation, buffer });
        if matches!(role, Role::Send | Role::Put | Role::Reserve | Role::Pull) {
            cx.lane.ops.outcome(op).len = command.len;
        }
        parts.start(&mut cx, link, command);
    }

    /// Starts an operation whose peer is an address's handle.
    #[inline(never)]
    fn start_at_address(&mut self, lane: &mut Resources, command: &Command, role: Role, peer: Peer) {
        let Command { op, path, generation, len, .. } = *command;
        if command.action.lease_owner().is_none() {
            let text = "a handle from peer_at serves only to pull, renew and release leases; use connect for messages";
            return fail(lane, op, Error::fixed(ErrorKind::InvalidArgument, text));
        }
        // It picks a link, which unread mail may have ended.
        self.read_mail(lane);
        let entered = self.enter(lane, peer.endpoint_index()).filter(|(_, cx)| !cx.links.is_closed);
        let Some((index, parts, mut cx)) =
            entered.and_then(|(parts, cx)| Some((parts.addresses.index_of(peer)?, parts, cx)))
        else {
            let text = "this handle's address has been forgotten, or its endpoint has closed; call peer_at again";
            return fail(lane, op, Error::fixed(ErrorKind::PeerGone, text));
        };
        cx.begin(op, ActiveOp { role, link: None, path, generation, buffer: ValidSpan::default() });
        cx.lane.ops.outcome(op).len = len;
        parts.start_at_address(&mut cx, index, command);
    }

    fn start_layers_update(&mut self, lane: &mut Resources, command: &Command, update: LayersUpdate) {
        let is_in_table = usize::from(update.offer) < lane.ops.slots();
        let entered = if is_in_table { self.enter_for(lane, update.offer) } else { None };
        let Some((parts, mut cx)) = entered.filter(|(_, cx)| cx.role(update.offer) == Some(Role::Offer)) else {
            return lane.ops.finish(command.op, Err(ErrorKind::Stale));
        };
        let (role, generation) = (Role::OfferLayers, command.generation);
        cx.begin(command.op, ActiveOp { role, link: None, path: None, generation, buffer: ValidSpan::default() });
        parts.forms.start_layers_update(&mut cx, command.op, update);
        cx.links.wake_sleepers();
    }

    /// Comes before operations time out.
    pub(crate) fn catch_up(&mut self, lane: &mut Resources) {
        self.end_sole_link(lane);
        for endpoint in self.endpoints.iter_mut().flatten() {
            let (parts, mut cx) = endpoint.enter(lane);
            parts.catch_up(&mut cx);
        }
    }

    /// Fails an operation, unless it has ended.
    pub(crate) fn abort(&mut self, lane: &mut Resources, op: u16, reason: ErrorKind) {
        let Some((parts, mut cx)) = self.enter_for(lane, op) else { return };
        if reason == ErrorKind::TimedOut
            && let Some(grace_ns) = parts.grace_ns(&mut cx, op)
        {
            return cx.lane.ops.set_timeout(op, grace_ns);
        }
        parts.abort(&mut cx, op, reason);
        parts.flush(&mut cx);
        cx.links.wake_sleepers();
    }

    /// Cancels a read, unless that would fail a message which it has begun on.
    pub(crate) fn recall(&mut self, lane: &mut Resources, op: u16) {
        let has_begun = |(parts, mut cx): Entered<'_>| {
            parts.forms.reader.has(op) || parts.forms.channel_receiver.is_copying_inline(&mut cx, op)
        };
        if !self.enter_for(lane, op).is_some_and(has_begun) {
            self.abort(lane, op, ErrorKind::Cancelled);
        }
    }

    /// The caller is done with a reservation or a loan.
    pub(crate) fn on_hold_dropped(&mut self, lane: &mut Resources, op: u16) {
        let entered = self.enter_short(lane, lane.ops.endpoint_index(op));
        if entered.is_some_and(|(_, mut cx)| short::loans::end_dropped(&mut cx, op)) {
            return;
        }
        if let Some((parts, mut cx)) = self.enter_for(lane, op) {
            parts.forms.end_hold(&mut cx, op);
            cx.links.wake_sleepers();
        }
    }

    pub(crate) fn on_signal(&mut self, lane: &mut Resources, signal: GpuSignal, status: Result<(), ErrorKind>) {
        let Some((parts, mut cx)) = self.enter_for(lane, signal.op()) else { return };
        match (signal, status) {
            (_, Err(reason)) => parts.abort(&mut cx, signal.op(), reason),
            (GpuSignal::Copied { op, progress }, _) => parts.forms.on_copied(&mut cx, op, progress),
            (GpuSignal::Gate { op }, _) => parts.forms.on_gate_opened(&mut cx, op),
        }
    }

    /// Makes one bounded pass, and says whether anything happened. It does not read the mail.
    #[inline]
    pub(crate) fn pass(&mut self, lane: &mut Resources) -> bool {
        let mut worked = false;
        if self.sole.peer().is_some() {
            if let Some(worked) = self.sole.pass(&mut lane.ops) {
                return worked;
            }
            self.end_sole_link(lane);
            worked = true;
        }
        for entry in &mut self.endpoints {
            let Some(endpoint) = entry else { continue };
            let (parts, mut cx) = endpoint.enter_short(lane);
            short::pass::pass(&mut parts.forms, &mut cx);
            if !cx.worked {
                parts.forms.owner.pools.prefetch();
            }
            worked |= cx.worked;
            if cx.links.needs_full_pass {
                worked |= pass_in_full(entry, lane);
            }
        }
        worked
    }

    #[inline]
    pub(crate) fn read_mail(&mut self, lane: &mut Resources) -> bool {
        let has_mail = !self.inbox.messages.is_empty();
        if has_mail {
            self.deliver_mail(lane);
        }
        has_mail
    }

    #[cold]
    fn deliver_mail(&mut self, lane: &mut Resources) {
        self.end_sole_link(lane);
        while let Some((endpoint, message)) = self.inbox.messages.take() {
            if let ToEndpoint::Open = message {
                let index = usize::from(endpoint.endpoint_index());
                self.endpoints.resize_with(self.endpoints.len().max(index + 1), || None);
                self.endpoints[index] = self.inbox.take_opened();
            } else if let Some((parts, mut cx)) = self.enter_open(lane, endpoint) {
                parts.on_message(&mut cx, message);
            } else {
                lane.reaper.free(message);
            }
        }
    }

    fn cores(&self) -> impl Iterator<Item = &EndpointCore> {
        self.endpoints.iter().flatten().map(Box::as_ref)
    }

    /// Whether a kernel may still read a loan that has been released.
    pub(crate) fn is_releasing(&self) -> bool {
        self.cores().any(EndpointCore::is_releasing)
    }

    /// When a lane that has nothing to do must look again. Zero means that it must not sleep.
    pub(crate) fn wake_at_ns(&mut self) -> u64 {
        self.endpoints.iter_mut().flatten().map(|endpoint| endpoint.wake_at_ns()).min().unwrap_or(NEVER)
    }

    /// Asks the peers that something waits for to wake the lane.
    pub(crate) fn arm(&mut self, lane: &mut Resources) {
        self.promote_all(lane);
        self.endpoints.iter_mut().flatten().for_each(|endpoint| endpoint.arm());
    }

    pub(crate) fn disarm(&mut self) {
        self.endpoints.iter_mut().flatten().for_each(|endpoint| endpoint.disarm());
    }

    /// Silences the wake socket that has this key in the lane's poller.
    pub(crate) fn on_ready(&mut self, lane: &mut Resources, key: u64) {
        if let Some(peer) = Peer::from_raw(key)
            && let Some((_, cx)) = self.enter(lane, peer.endpoint_index())
        {
            cx.links.clear_wake_socket(cx.lane, peer);
        }
    }

    /// Stops NIXL's reads, whatever state their operations are in.
    pub(crate) fn shut_agents(&self) {
        self.cores().for_each(EndpointCore::shut_agent);
    }

    pub(crate) fn close_all(&mut self, lane: &mut Resources) {
        self.end_sole_link(lane);
        for endpoint in self.endpoints.iter_mut().flatten() {
            let (parts, mut cx) = endpoint.enter(lane);
            parts.close(&mut cx);
        }
    }
}

/// The peer of an inline send or a receive that the sole link could take.
#[inline(always)]
fn peer_if_simple(command: &Command) -> Option<Peer> {
    let is_simple = !command.flags.has_any(Flags::USES_GPU.with(Flags::HAS_TENSOR, true)) && command.path.is_none();
    match command.action {
        Action::Send { peer, .. } if is_simple && command.len <= MAX_INLINE_BYTES => Some(peer),
        Action::Recv(Sender::Peer(peer), Sink::Copy) if is_simple => Some(peer),
        _ => None,
    }
}

/// # Safety
/// The command's buffer is host memory that stays valid, and is left alone, until it is reported free.
#[inline]
#[expect(unsafe_code)]
unsafe fn host_buffer(command: &Command) -> ValidSpan {
    // SAFETY: the caller vouches for it, and an operation reports it free only after its last copy.
    unsafe { ValidSpan::new(Span { address: command.address, len: command.len, on_gpu: false }) }
}

/// Says whether anything happened. It frees an endpoint that has closed, once that has no operation or loan.
#[inline(never)]
fn pass_in_full(entry: &mut Option<Box<EndpointCore>>, lane: &mut Resources) -> bool {
    let Some(endpoint) = entry else { return false };
    let (parts, mut cx) = endpoint.enter(lane);
    parts.pass(&mut cx);
    if !cx.links.is_closed || cx.active.count() > 0 || !cx.active.short.loans.is_empty() {
        return cx.worked;
    }
    cx.lane.ops.notices.push_back(Notice::EndpointRetired(cx.links.endpoint));
    lane.reaper.free(entry.take());
    true
}

/// Ends an operation that no endpoint has taken in.
fn fail(lane: &mut Resources, op: u16, cause: Error) {
    let reason = lane.ops.explain(op, cause);
    lane.ops.finish(op, Err(reason));
}
