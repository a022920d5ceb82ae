//! One endpoint, as the lane's core sees it: its forms, its transports, and its peers' coming and going.

use super::address_links::AddressLinks;
use super::dialer::Dialer;
use super::forms::Forms;
use crate::error::{ErrorKind, Result};
use crate::ops::{Action, Command, Flags, Notice, Peer, Sink};
use crate::relay::context::{ActiveOps, LinkContext, Role};
use crate::relay::limits::PASS_BYTES;
use crate::relay::link::Link;
use crate::relay::links::Links;
use crate::relay::short::records::promote_all;
use crate::relay::to_endpoint::{DialPurpose, ToEndpoint};
use crate::relay::transport::nixl::agent::AgentState;
use crate::relay::transport::nixl::core::NixlCore;
use crate::relay::transport::nixl::event::NixlEvent;
use crate::relay::transport::shm::arrival::{AcceptedPeer, DepartedPeer};
use crate::relay::transport::shm::link::RegionState;
use crate::relay::wire::link_segment::work;
use crate::resources::Resources;
use crate::sys::{NEVER, now_ns};

/// The longest sleep while a peer sends without barriers, since that peer may fail to see us asleep.
const BURST_NAP_NS: u64 = 10_000_000;

/// Aligned, so that lanes which were made on one thread share no cache line.
#[repr(align(128))]
pub(crate) struct EndpointCore {
    parts: EndpointParts,
    links: Links,
    active: ActiveOps,
}

/// The parts of an endpoint that act. Each owns its state, and borrows the rest through a [`LinkContext`].
pub(crate) struct EndpointParts {
    /// First, so that the agent drops before the pools that it has registered.
    nixl: Option<Box<NixlCore>>,
    dialer: Dialer,
    pub(crate) addresses: AddressLinks,
    pub(crate) forms: Forms,
}

impl EndpointCore {
    pub(crate) fn new(links: Links, active: ActiveOps, forms: Forms, nixl: Option<Box<NixlCore>>) -> Box<Self> {
        let dialer = Dialer::new(nixl.as_ref().map(|nixl| nixl.control.clone()));
        Box::new(Self {
            parts: EndpointParts { nixl, dialer, addresses: AddressLinks::default(), forms },
            links,
            active,
        })
    }

    /// For anything but the short path. It may leave work, so the next pass is a full one.
    #[inline]
    pub(crate) fn enter<'a>(&'a mut self, lane: &'a mut Resources) -> (&'a mut EndpointParts, LinkContext<'a>) {
        self.links.needs_full_pass = true;
        self.enter_short(lane)
    }

    #[inline]
    pub(crate) fn enter_short<'a>(&'a mut self, lane: &'a mut Resources) -> (&'a mut EndpointParts, LinkContext<'a>) {
        let Self { parts, links, active } = self;
        (parts, LinkContext { lane, links, active, budget_bytes: PASS_BYTES, worked: false })
    }

    /// Whether it has only short operations, short loans and reservations, and nothing else to do.
    pub(crate) fn is_idle(&self) -> bool {
        !self.links.needs_full_pass
    }

    pub(crate) fn is_releasing(&self) -> bool {
        let ops = &self.active.by_slot;
        ops.slots().any(|op| ops.get(op).is_some_and(|active| active.role == Role::EndLoan))
    }

    pub(crate) fn wake_at_ns(&mut self) -> u64 {
        let for_nixl_ns = self.parts.nixl.as_mut().map_or(NEVER, |nixl| nixl.wake_at_ns(&self.links));
        for_nixl_ns.min(self.links.take_wake_at_ns())
    }

    pub(crate) fn arm(&mut self) {
        let (forms, mut may_miss_wake) = (&self.parts.forms, false);
        self.links.arm(forms.listens_to_all(), |index, link| {
            may_miss_wake |= forms.channel_receiver.awaits_frame(index) && link.rings.is_peer_in_burst();
            if forms.ticket_receiver.has_work(index) { work::LINK | work::TICKETS } else { work::LINK }
        });
        if may_miss_wake {
            self.links.wake_by(now_ns() + BURST_NAP_NS);
        }
    }

    pub(crate) fn shut_agent(&self) {
        self.parts.nixl.iter().for_each(|nixl| nixl.agent.shut());
    }

    pub(crate) fn disarm(&mut self) {
        self.links.disarm();
    }
}

/// Operations.
impl EndpointParts {
    /// Whether the short pass can visit every link, as an operation needs that any peer may end.
    #[inline]
    pub(crate) fn has_few_local_links(&self, cx: &LinkContext<'_>) -> bool {
        self.nixl.is_none() && !cx.links.is_crowded()
    }

    /// Starts an operation that has been made active. `link` is its peer's, if the command names one.
    #[inline]
    pub(crate) fn start(&mut self, cx: &mut LinkContext<'_>, link: Option<u16>, command: &Command) {
        let (op, forms, is_ordered) = (command.op, &mut self.forms, command.flags.has(Flags::ORDERED));
        if is_ordered {
            cx.budget_bytes = usize::MAX;
        }
        match (command.action, link) {
            (Action::Send { tag, .. }, Some(link)) => {
                cx.lane.ops.outcome(op).tag = tag;
                forms.channel_sender.start(cx, &mut forms.owner, link, op);
            }
            (Action::Recv(_, sink), _) => {
                forms.channel_receiver.start(cx, link, op, is_ordered || sink == Sink::Borrow)
            }
            started => {
                match started {
                    (Action::Put(_), _) => forms.ticket_sender.start_put(cx, &mut forms.owner, op),
                    (Action::Get(..), _) => self.start_get(cx, op),
                    (Action::Reserve(_), _) => forms.ticket_sender.admit(cx, &mut forms.owner, op),
                    (Action::Offer { readers, layers_ready, .. }, _) => {
                        forms.start_offer(cx, op, readers, layers_ready)
                    }
                    (Action::Renew { duration_ns, .. }, Some(link)) => {
                        forms.start_lease_request(cx, link, op, duration_ns)
                    }
                    (_, Some(link)) => forms.start_lease_request(cx, link, op, 0),
                    (_, None) => self.dialer.start_connect(cx, op),
                }
                cx.links.wake_sleepers();
            }
        }
        if is_ordered {
            self.order_or_refuse(cx, op);
        }
        if self.nixl.is_some() && !matches!(command.action, Action::Recv(..) | Action::Put(_) | Action::Reserve(_)) {
            self.flush(cx);
        }
    }

    /// Finds a get's link, connecting on first use.
    #[inline]
    fn start_get(&mut self, cx: &mut LinkContext<'_>, op: u16) {
        let (forms, owner) = (&mut self.forms, cx.lane.ops.arguments(op).ticket().owner);
        if let Some(link) = cx.links.to_incarnation(owner) {
            return forms.ticket_receiver.start(cx, &mut forms.reader, link, op);
        }
        match self.dialer.dial_owner(cx, op, owner) {
            Ok(()) => forms.ticket_receiver.await_link(cx, op),
            Err(error) => cx.fail(op, error),
        }
    }

    /// Starts an active pull, renewal or release at the address that has this index, connecting if need be.
    pub(crate) fn start_at_address(&mut self, cx: &mut LinkContext<'_>, index: u16, command: &Command) {
        if self.addresses.was_disconnected_after(index, command.generation) {
            return cx.finish(command.op, Err(ErrorKind::Closed));
        }
        self.addresses.link(index).into_iter().for_each(|link| self.disconnect_if_ended(cx, link));
        match self.addresses.link(index) {
            Some(link) => {
                self.start_lease_request(cx, link, command.op, command.action);
                cx.links.wake_sleepers();
            }
            None => self.addresses.await_link(cx, &self.dialer, index, command),
        }
        self.flush(cx);
    }

    fn start_lease_request(&mut self, cx: &mut LinkContext<'_>, link: u16, op: u16, action: Action) {
        let duration_ns = if let Action::Renew { duration_ns, .. } = action { duration_ns } else { 0 };
        self.forms.start_lease_request(cx, link, op, duration_ns);
    }

    /// A stream can safely wait only for work that is queued already. Holding it on a flag
    /// instead deadlocks as soon as the caller frees memory or loads a kernel.
    fn order_or_refuse(&mut self, cx: &mut LinkContext<'_>, op: u16) {
        if let Some(Role::Recv(_)) = cx.role(op) {
            // Earlier receives must take their messages first.
            promote_all(cx);
            cx.thoroughly(|cx| self.forms.hurry_recv(cx, op));
        }
        if !cx.lane.ops.is_completed(op) {
            let is_queued = self.forms.has_queued_all(cx, op);
            if let Err(reason) = if is_queued { cx.lane.order_callers_stream(op) } else { Err(ErrorKind::NotReady) } {
                self.abort(cx, op, reason);
            }
        }
        cx.links.wake_sleepers();
    }

    /// How much longer an active operation at its deadline gets, if it gets any.
    pub(crate) fn grace_ns(&mut self, cx: &mut LinkContext<'_>, op: u16) -> Option<u64> {
        if cx.op(op).role == Role::Connect { self.addresses.grace_ns(cx, op) } else { self.forms.grace_ns(cx, op) }
    }

    /// Fails an active operation, unless its result is known already.
    pub(crate) fn abort(&mut self, cx: &mut LinkContext<'_>, op: u16, reason: ErrorKind) {
        if cx.op(op).role == Role::Connect && !self.addresses.stop_waiting(cx, op, reason) {
            self.dialer.stop_connect(cx, op);
        }
        cx.op(op).link.inspect(|&link| cx.links.keep_due(link));
        self.forms.abort(cx, op, reason);
    }

    /// Looks at whatever the last passes have left out, so that what has arrived by its deadline succeeds.
    pub(crate) fn catch_up(&mut self, cx: &mut LinkContext<'_>) {
        if promote_all(cx) | std::mem::take(&mut cx.links.scans.has_skipped) {
            cx.thoroughly(|cx| self.pass(cx));
        }
    }

    pub(crate) fn pass(&mut self, cx: &mut LinkContext<'_>) {
        if self.nixl.is_some() {
            self.pass_with_nixl(cx)
        } else {
            self.forms.pass(cx)
        }
        if cx.links.needs_sweep() {
            self.sweep(cx);
        }
        cx.links.needs_full_pass = cx.worked || cx.links.is_closed || self.nixl.is_some() || !self.forms.is_idle(cx);
    }
}

/// NIXL's share of the work. While another thread has the agent, the lane goes without.
impl EndpointParts {
    fn with_agent(&mut self, work: impl FnOnce(&mut Self, Option<&mut AgentState>)) {
        if let Some(agent) = self.nixl.as_ref().map(|nixl| nixl.agent.clone()) {
            work(self, agent.try_lock().as_deref_mut().and_then(Option::as_mut));
        }
    }

    #[inline(never)]
    fn pass_with_nixl(&mut self, cx: &mut LinkContext<'_>) {
        self.with_agent(|parts, state| {
            let Some(state) = state else {
                cx.links.lacks_agent = true;
                parts.forms.pass_out_of_line(cx);
                cx.links.lacks_agent = false;
                return;
            };
            parts.receive(cx, state);
            parts.forms.pass_out_of_line(cx);
            parts.push_out(cx, state);
            parts.disconnect_lost_links(cx, state);
        });
    }

    fn disconnect_lost_links(&mut self, cx: &mut LinkContext<'_>, state: &mut AgentState) {
        while let Some(link) = self.nixl.as_mut().and_then(|nixl| nixl.next_lost_link(cx, state)) {
            // Its last notifications may have come since this pass began.
            self.receive(cx, state);
            self.forms.drain_before_close(cx, link);
            self.disconnect(cx, link, ErrorKind::PeerGone);
            // Other links may have been answered, and the lane need not be polled again.
            self.transmit(cx, state);
            cx.worked = true;
        }
    }

    /// Sends at once what a command has led to. Links on this host need no such step.
    #[inline(never)]
    pub(crate) fn flush(&mut self, cx: &mut LinkContext<'_>) {
        self.nixl.iter_mut().for_each(|nixl| nixl.liveness.note_activity());
        self.with_agent(|parts, state| state.into_iter().for_each(|state| parts.push_out(cx, state)));
    }

    fn receive(&mut self, cx: &mut LinkContext<'_>, state: &mut AgentState) {
        state.poll();
        // The inbox may have notifications for these.
        while let Some((link, purpose)) = state.arrivals.pop_front() {
            self.admit(cx, link, purpose);
            cx.worked = true;
        }
        if let Some(nixl) = self.nixl.as_mut().filter(|_| !state.inbox.is_empty()) {
            nixl.receive(cx, state, &mut self.forms.owner, &mut self.forms.reader);
            self.apply_nixl_events(cx);
        }
    }

    fn push_out(&mut self, cx: &mut LinkContext<'_>, state: &mut AgentState) {
        self.transmit(cx, state);
        if self.nixl.as_mut().is_some_and(|nixl| nixl.advance_reads(cx, state, &mut self.forms.reader)) {
            self.apply_nixl_events(cx);
            self.transmit(cx, state);
        }
    }

    fn transmit(&mut self, cx: &mut LinkContext<'_>, state: &mut AgentState) {
        self.nixl.iter_mut().for_each(|nixl| nixl.transmit(cx, state, &self.forms.owner));
    }

    fn apply_nixl_events(&mut self, cx: &mut LinkContext<'_>) {
        for event in self.nixl.iter_mut().flat_map(|nixl| nixl.events.drain(..)) {
            match event {
                NixlEvent::Returned { op } => self.forms.settle(cx, op),
                NixlEvent::Read { op, step } => self.forms.on_read_step(cx, op, step),
            }
        }
    }
}

/// Peers coming and going.
impl EndpointParts {
    pub(crate) fn on_message(&mut self, cx: &mut LinkContext<'_>, message: ToEndpoint) {
        promote_all(cx);
        match message {
            ToEndpoint::Open => unreachable!("the relay takes a new endpoint in"),
            ToEndpoint::Linked(link, purpose) => self.admit(cx, link, purpose),
            ToEndpoint::Accepted(arrival) => match arrival.take() {
                Some(AcceptedPeer::Connected(link)) => self.admit(cx, link, None),
                Some(AcceptedPeer::Departed(departed)) => self.on_departed(cx, departed),
                None => {}
            },
            ToEndpoint::DialFailed(purpose, error) => self.end_dial(cx, purpose, Err(error)),
            ToEndpoint::StillDialing(purpose, error) => Dialer::on_try_failed(cx, purpose, &error),
            ToEndpoint::Silent(purpose) => self.addresses.on_silence(cx, purpose),
            ToEndpoint::Answered(purpose) => self.addresses.on_answer(purpose),
            ToEndpoint::DialAgain(purpose, error) => self.dialer.dial_again(cx, purpose, error),
            ToEndpoint::Registered(ranges) => self.nixl.iter_mut().for_each(|nixl| nixl.on_registered(cx, &ranges)),
            ToEndpoint::StopUsing(span, answer) => {
                // The caller has gone only if its lane has.
                let _ = answer.send(self.nixl.as_mut().is_none_or(|nixl| nixl.stop_using(cx, span)));
            }
            ToEndpoint::Refused(reason) => {
                cx.lane.ops.notices.push_back(Notice::PeerRefused(cx.links.endpoint, reason))
            }
            ToEndpoint::NeverLinked { claimant } => self.forms.reclaim(cx, claimant, None, ErrorKind::PeerGone),
            ToEndpoint::Lost { connection, reason } => {
                if let Some(link) = cx.links.of_connection(connection) {
                    self.forms.drain_before_close(cx, link);
                    self.disconnect(cx, link, reason);
                }
            }
            ToEndpoint::Region { connection, id, state } => {
                let link = cx.links.of_connection(connection).and_then(|link| cx.links[link].transport.shm_mut());
                let unused = match (link, state) {
                    (Some(link), Some(state)) => link.regions.insert(id, state),
                    (Some(link), None) => link.regions.remove(&id),
                    (None, state) => state,
                };
                if let Some(RegionState::Mapped(region)) = unused {
                    cx.lane.reaper.free(region);
                }
            }
            ToEndpoint::Disconnect(peer) => {
                cx.links.of_peer(peer).into_iter().for_each(|link| self.disconnect(cx, link, ErrorKind::Closed));
            }
            ToEndpoint::AddAddress(peer, address) => self.addresses.add(peer, *address),
            ToEndpoint::DisconnectAddress { peer, next_generation } => {
                if let Some(link) = self.addresses.disconnect(cx, &self.dialer, peer, next_generation) {
                    self.disconnect(cx, link, ErrorKind::Closed);
                }
            }
            ToEndpoint::Close => self.close(cx),
        }
    }

    /// Disconnects a live link whose end is known already, though no pass has come to it. The mail must have been read.
    fn disconnect_if_ended(&mut self, cx: &mut LinkContext<'_>, link: u16) {
        if let Some(reason) = cx.links.fault(link) {
            self.disconnect(cx, link, reason);
        } else if cx.links[link].transport.nixl().is_some() {
            cx.links.keep_due(link);
            self.with_agent(|parts, state| {
                let Some(state) = state else { return };
                parts.receive(cx, state);
                // The first look may only mark the link, from the heartbeats that could not be sent.
                parts.disconnect_lost_links(cx, state);
                parts.disconnect_lost_links(cx, state);
            });
        } else if cx.links[link].rings.has_peer_detached() {
            self.forms.drain_before_close(cx, link);
            self.disconnect(cx, link, ErrorKind::PeerGone);
        }
    }

    fn is_wanted(&self, cx: &LinkContext<'_>, purpose: DialPurpose) -> bool {
        match purpose {
            DialPurpose::Address { index, number } => self.addresses.is_dialing(index, number),
            _ => Dialer::is_wanted(cx, purpose),
        }
    }

    /// Takes in a link whose handshake has ended.
    fn admit(&mut self, cx: &mut LinkContext<'_>, link: Box<Link>, purpose: Option<DialPurpose>) {
        let link = cx.links.insert(link);
        self.forms.add_link(cx, link);
        self.nixl.iter_mut().for_each(|nixl| nixl.add_link(cx, link));
        let admitted = match purpose {
            Some(purpose) if !self.is_wanted(cx, purpose) => Err(ErrorKind::Cancelled.into()),
            _ => cx.links.make_live(cx.lane, link),
        };
        if admitted.is_err() {
            self.forms.detach(cx, link);
            self.forms.reclaim(cx, cx.links[link].claimant, None, ErrorKind::PeerGone);
        } else {
            self.forms.owner.pools.gauges.peers.add(1);
            let peer = cx.links[link].peer.filter(|_| !matches!(purpose, Some(DialPurpose::Connect { .. })));
            cx.lane.ops.notices.extend(peer.map(|peer| Notice::PeerJoined(cx.links.endpoint, peer)));
        }
        if let Some(purpose) = purpose {
            self.end_dial(cx, purpose, admitted.map(|()| link));
        }
    }

    /// Tells of a peer whose link the control thread has taken back, as if the lane had seen it come and go.
    fn on_departed(&mut self, cx: &mut LinkContext<'_>, departed: DepartedPeer) {
        let endpoint = cx.links.endpoint;
        // No link has that index.
        let peer = Peer::new(endpoint.endpoint_index(), u16::MAX);
        cx.lane.ops.notices.push_back(Notice::PeerJoined(endpoint, peer));
        for message in departed.returns {
            if let Some(op) = self.forms.owner.on_last_return(cx, peer, message) {
                self.forms.settle(cx, op);
            }
        }
        self.forms.reclaim(cx, departed.claimant, None, departed.reason);
        cx.lane.ops.notices.push_back(Notice::PeerLeft(endpoint, peer, departed.reason));
    }

    fn end_dial(&mut self, cx: &mut LinkContext<'_>, purpose: DialPurpose, result: Result<u16>) {
        match (purpose, result) {
            _ if !self.is_wanted(cx, purpose) => {}
            (DialPurpose::Connect { op, .. }, result) => self.dialer.end_connect(cx, op, result),
            (DialPurpose::Get { owner }, result) => {
                self.dialer.forget_owner(owner);
                self.forms.ticket_receiver.on_dialed(cx, owner, result);
            }
            (DialPurpose::Address { index, .. }, Ok(link)) => {
                self.addresses.on_linked(index, link);
                while let Some((op, action)) = self.addresses.take_waiting(cx, index) {
                    self.start_lease_request(cx, link, op, action);
                }
                cx.links.wake_sleepers();
            }
            (DialPurpose::Address { index, .. }, Err(error)) => {
                self.addresses.on_dial_failed(cx, &self.dialer, index, error)
            }
        }
    }

    /// Ends a connection, and takes back whatever the peer holds.
    fn disconnect(&mut self, cx: &mut LinkContext<'_>, link: u16, reason: ErrorKind) {
        promote_all(cx);
        self.forms.detach(cx, link);
        self.forms.reclaim(cx, cx.links[link].claimant, Some(link), reason);
        self.forms.owner.pools.gauges.peers.sub(1);
        self.addresses.on_link_ended(cx, link);
        cx.lane.ops.notices.extend(cx.links[link].peer.map(|peer| Notice::PeerLeft(cx.links.endpoint, peer, reason)));
    }

    /// Disconnects the faulty links, and frees the detached ones that nothing needs.
    #[cold]
    fn sweep(&mut self, cx: &mut LinkContext<'_>) {
        for link in cx.links.indices() {
            cx.links.fault(link).into_iter().for_each(|reason| self.disconnect(cx, link, reason));
        }
        cx.links.free_unused(cx.lane);
        cx.worked = true;
    }

    /// Drops every peer and fails every operation. Reservations and loans stay until their holders let go.
    pub(crate) fn close(&mut self, cx: &mut LinkContext<'_>) {
        promote_all(cx);
        cx.links.is_closed = true;
        let agent = self.nixl.as_ref().map(|nixl| nixl.agent.clone());
        let mut state = agent.as_ref().map(|agent| agent.lock());
        // The peers hear what they are owed before their links are detached.
        if let Some(Some(state)) = state.as_deref_mut() {
            self.transmit(cx, state);
        }
        while let Some(link) = cx.links.live().last() {
            self.forms.detach(cx, link);
        }
        for op in cx.active.by_slot.slots() {
            if cx.role(op).is_some() {
                self.abort(cx, op, ErrorKind::Closed);
            }
        }
        if let (Some(nixl), Some(state)) = (&mut self.nixl, state.as_deref_mut()) {
            nixl.close(cx, state, &self.forms.owner, &mut self.forms.reader);
            self.apply_nixl_events(cx);
        }
    }
}
