//! The links behind the handles that stand for addresses, and the operations that wait for one to be made.

use super::dialer::{Dialer, explain_single_try};
use crate::error::{Error, ErrorKind};
use crate::ops::{Action, Command, DeferredRequest, Notice, OpQueue, Peer};
use crate::relay::context::{LinkContext, Role};
use crate::relay::to_endpoint::DialPurpose;
use crate::relay::wire::address::Address;

#[derive(Clone, Copy, PartialEq, Eq)]
enum AddressState {
    Unused,
    /// The dial goes on even if nothing waits for it any more. Otherwise operations whose timeouts are shorter
    /// than a handshake would never get a link, and each would leave a thread behind at a silent host.
    Dialing {
        number: u64,
        /// The operations up to this generation were waiting when it began.
        last_generation: u64,
        is_silent: bool,
    },
    Linked(u16),
}

struct AddressEntry {
    peer: Peer,
    address: Address,
    state: AddressState,
    /// In the order of their submission. It is empty unless a dial is under way.
    waiting: OpQueue,
    /// Operations of earlier generations were submitted before the last `disconnect`.
    first_generation: u64,
}

/// An operation that waits here has the role of a connect, so that no form hears of it before it has a link.
#[derive(Default)]
pub(crate) struct AddressLinks {
    /// By the index in a handle.
    entries: Vec<AddressEntry>,
    /// By a link's index, the entry that it was made for.
    by_link: Vec<Option<u16>>,
    last_dial: u64,
}

impl AddressLinks {
    fn entry(&mut self, index: u16) -> &mut AddressEntry {
        &mut self.entries[usize::from(index)]
    }

    /// The caller gives out indices in order, and reuses only those of unused addresses.
    pub(super) fn add(&mut self, peer: Peer, address: Address) {
        let (state, waiting) = (AddressState::Unused, OpQueue::default());
        let entry = AddressEntry { peer, address, state, waiting, first_generation: 0 };
        match peer.address_index().and_then(|index| self.entries.get_mut(usize::from(index))) {
            Some(forgotten) => {
                debug_assert!(forgotten.state == AddressState::Unused);
                *forgotten = entry;
            }
            None => self.entries.push(entry),
        }
    }

    /// None unless the handle stands for an address here.
    pub(crate) fn index_of(&self, peer: Peer) -> Option<u16> {
        peer.address_index()
            .filter(|&index| self.entries.get(usize::from(index)).is_some_and(|entry| entry.peer == peer))
    }

    pub(super) fn link(&self, index: u16) -> Option<u16> {
        if let AddressState::Linked(link) = self.entries[usize::from(index)].state { Some(link) } else { None }
    }

    pub(super) fn is_dialing(&self, index: u16, dial: u64) -> bool {
        matches!(self.entries[usize::from(index)].state, AddressState::Dialing { number, .. } if number == dial)
    }

    pub(super) fn was_disconnected_after(&self, index: u16, generation: u64) -> bool {
        generation < self.entries[usize::from(index)].first_generation
    }

    /// Has an operation wait for the address's dial, which it starts if none is under way.
    pub(super) fn await_link(&mut self, cx: &mut LinkContext<'_>, dialer: &Dialer, index: u16, command: &Command) {
        let entry = self.entry(index);
        cx.op(command.op).role = Role::Connect;
        cx.lane.ops.arguments(command.op).deferred =
            Some(DeferredRequest { action: command.action, timeout_ns: command.timeout_ns, has_had_grace: false });
        cx.lane.ops.queues.push_back(&mut entry.waiting, command.op);
        if entry.state == AddressState::Unused {
            cx.lane.ops.notices.push_back(Notice::AddressInUse(entry.peer, true));
            self.dial(cx, dialer, index, command.generation);
        }
    }

    fn dial(&mut self, cx: &mut LinkContext<'_>, dialer: &Dialer, index: u16, last_generation: u64) {
        self.last_dial += 1;
        let (number, entry) = (self.last_dial, self.entry(index));
        entry.state = AddressState::Dialing { number, last_generation, is_silent: false };
        if let Err(error) = dialer.dial_address(cx, entry.address, DialPurpose::Address { index, number }) {
            self.give_up(cx, index, &error);
        }
    }

    /// The waiting operations must then be taken.
    pub(super) fn on_linked(&mut self, index: u16, link: u16) {
        self.entry(index).state = AddressState::Linked(link);
        self.by_link.resize(self.by_link.len().max(usize::from(link) + 1), None);
        self.by_link[usize::from(link)] = Some(index);
    }

    /// The first operation that waits, which has its own role again. Its time to find an offer starts now.
    pub(super) fn take_waiting(&mut self, cx: &mut LinkContext<'_>, index: u16) -> Option<(u16, Action)> {
        let waiting = &mut self.entry(index).waiting;
        let op = waiting.front()?;
        cx.lane.ops.queues.remove(waiting, op);
        let arguments = cx.lane.ops.arguments(op);
        let DeferredRequest { action, timeout_ns, .. } = arguments.deferred.take().expect("the operation waits");
        if arguments.lease.timeouts_ns.is_some() {
            cx.lane.ops.restart_timeout(op, timeout_ns);
        }
        cx.op(op).role = match action {
            Action::Pull(_) => Role::Pull,
            Action::Renew { .. } => Role::Renew,
            _ => Role::EndLease,
        };
        Some((op, action))
    }

    pub(super) fn on_dial_failed(&mut self, cx: &mut LinkContext<'_>, dialer: &Dialer, index: u16, error: Error) {
        let entry = self.entry(index);
        let last_failed = match (entry.state, error.kind()) {
            // An owner may have begun to listen between this dial's start and a later operation's.
            (AddressState::Dialing { last_generation, .. }, ErrorKind::PeerGone) => last_generation,
            _ => u64::MAX,
        };
        let error = explain_single_try(entry.address.as_str(), error);
        match entry.waiting.back().map(|op| cx.op(op).generation) {
            Some(last_generation) if last_generation > last_failed => {
                self.fail_waiting(cx, index, last_failed, &error);
                self.dial(cx, dialer, index, last_generation);
            }
            _ => self.give_up(cx, index, &error),
        }
    }

    /// The caller hears that the address is unused first, so that it has the room once it has the completions.
    fn give_up(&mut self, cx: &mut LinkContext<'_>, index: u16, error: &Error) {
        self.set_unused(cx, index);
        self.fail_waiting(cx, index, u64::MAX, error);
    }

    /// Fails the waiting operations up to a generation.
    fn fail_waiting(&mut self, cx: &mut LinkContext<'_>, index: u16, last_generation: u64, error: &Error) {
        while let Some(op) = self.entry(index).waiting.front().filter(|&op| cx.op(op).generation <= last_generation) {
            self.take_waiting(cx, index);
            cx.fail(op, error.clone());
        }
    }

    /// How much longer a connect at its deadline gets. If it is a request whose time to find an offer has passed,
    /// which may be zero, nobody could be asked yet, so the dial gets the request's other timeout. A silent owner
    /// gets none.
    pub(super) fn grace_ns(&self, cx: &mut LinkContext<'_>, op: u16) -> Option<u64> {
        let arguments = cx.lane.ops.arguments(op);
        let (request, (_, timeout_ns)) = arguments.deferred.as_mut().zip(arguments.lease.timeouts_ns)?;
        let entry = &self.entries[usize::from(request.action.lease_owner()?.address_index()?)];
        let is_silent = matches!(entry.state, AddressState::Dialing { is_silent: true, .. });
        (!std::mem::replace(&mut request.has_had_grace, true) && !is_silent).then_some(timeout_ns)
    }

    /// Takes back the grace of the requests that wait for this dial. They ask for it again at once, and get it if
    /// the mail has brought an answer too.
    pub(super) fn on_silence(&mut self, cx: &mut LinkContext<'_>, purpose: DialPurpose) {
        let mut next = self.set_silent(purpose, true).and_then(|entry| entry.waiting.front());
        while let Some(op) = next {
            next = cx.lane.ops.queues.after(op);
            let request = cx.lane.ops.arguments(op).deferred.as_mut();
            if request.is_some_and(|request| std::mem::take(&mut request.has_had_grace)) {
                cx.lane.ops.restart_timeout(op, 0);
            }
        }
    }

    pub(super) fn on_answer(&mut self, purpose: DialPurpose) {
        self.set_silent(purpose, false);
    }

    /// None unless that dial is an address's, and still under way.
    fn set_silent(&mut self, purpose: DialPurpose, value: bool) -> Option<&AddressEntry> {
        let DialPurpose::Address { index, number: dial } = purpose else { return None };
        let entry = self.entry(index);
        match &mut entry.state {
            AddressState::Dialing { number, is_silent, .. } if *number == dial => *is_silent = value,
            _ => return None,
        }
        Some(entry)
    }

    /// Lets go of an operation that is about to fail for this reason. False if it does not wait here.
    pub(super) fn stop_waiting(&mut self, cx: &mut LinkContext<'_>, op: u16, reason: ErrorKind) -> bool {
        let peer = cx.lane.ops.arguments(op).deferred.take().and_then(|request| request.action.lease_owner());
        let Some(entry) = peer.and_then(Peer::address_index).map(|index| self.entry(index)) else { return false };
        cx.lane.ops.queues.remove(&mut entry.waiting, op);
        if reason == ErrorKind::TimedOut {
            cx.lane.ops.explain(op, Error::new(reason, format!("nothing answered at {} in time", entry.address)));
        }
        true
    }

    /// Gives up an address's dial and its operations, or returns its link, which the caller must disconnect.
    pub(super) fn disconnect(
        &mut self,
        cx: &mut LinkContext<'_>,
        dialer: &Dialer,
        peer: Peer,
        next_generation: u64,
    ) -> Option<u16> {
        let index = self.index_of(peer)?;
        self.entry(index).first_generation = next_generation;
        if let AddressState::Dialing { number, .. } = self.entry(index).state {
            dialer.stop(cx, DialPurpose::Address { index, number });
            self.give_up(cx, index, &ErrorKind::Closed.into());
        }
        self.link(index)
    }

    pub(super) fn on_link_ended(&mut self, cx: &mut LinkContext<'_>, link: u16) {
        if let Some(index) = self.by_link.get_mut(usize::from(link)).and_then(Option::take) {
            self.set_unused(cx, index);
        }
    }

    fn set_unused(&mut self, cx: &mut LinkContext<'_>, index: u16) {
        let entry = self.entry(index);
        entry.state = AddressState::Unused;
        cx.lane.ops.notices.push_back(Notice::AddressInUse(entry.peer, false));
    }
}
