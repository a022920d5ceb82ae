//! An endpoint's forms side by side: which of them hears of an operation's events, and in what
//! order they get their turn in a pass.

use crate::error::{ErrorKind, Result};
use crate::ops::Sink;
use crate::relay::channel::receiver::ChannelReceiver;
use crate::relay::channel::sender::ChannelSender;
use crate::relay::context::{LinkContext, Role};
use crate::relay::lease::owner::LayersUpdate;
use crate::relay::lease::sides::LeaseSides;
use crate::relay::limits::RETURNS_PER_PASS;
use crate::relay::parcel::owner::ParcelOwner;
use crate::relay::parcel::reader::{GRACE_NS, ParcelReader, ReadStep};
use crate::relay::ticket::receiver::TicketReceiver;
use crate::relay::ticket::sender::TicketSender;

pub(crate) struct Forms {
    pub(crate) owner: ParcelOwner,
    pub(crate) reader: ParcelReader,
    pub(crate) channel_sender: ChannelSender,
    pub(crate) channel_receiver: ChannelReceiver,
    pub(crate) ticket_sender: TicketSender,
    pub(crate) ticket_receiver: TicketReceiver,
    leases: LeaseSides,
}

impl Forms {
    pub(crate) fn new(owner: ParcelOwner) -> Result<Self> {
        Ok(Self {
            reader: ParcelReader::new(owner.table.slots)?,
            channel_sender: ChannelSender::default(),
            channel_receiver: ChannelReceiver::default(),
            ticket_sender: TicketSender::new(owner.table.slots)?,
            ticket_receiver: TicketReceiver::default(),
            leases: LeaseSides::default(),
            owner,
        })
    }

    pub(crate) fn start_offer(&mut self, cx: &mut LinkContext<'_>, op: u16, readers: u32, layers_ready: u32) {
        match self.leases.owner_or_new(cx) {
            Ok(leases) => leases.start_offer(cx, &self.owner, op, readers, layers_ready),
            Err(error) => cx.fail(op, error),
        }
    }

    pub(crate) fn start_layers_update(&mut self, cx: &mut LinkContext<'_>, op: u16, update: LayersUpdate) {
        self.leases.owner().start_update(cx, op, update);
    }

    /// Starts a pull, a renewal or a release.
    pub(crate) fn start_lease_request(&mut self, cx: &mut LinkContext<'_>, link: u16, op: u16, duration_ns: u64) {
        match self.leases.reader_or_new(cx) {
            Ok(leases) => leases.start(cx, link, op, duration_ns),
            Err(error) => cx.fail(op, error),
        }
    }

    /// Lets an ordered receive find its message and queue its whole copy, if it can now.
    pub(crate) fn hurry_recv(&mut self, cx: &mut LinkContext<'_>, op: u16) {
        match cx.op(op).link {
            Some(link) => self.channel_receiver.serve(cx, &mut self.reader, link),
            None => self.pass_out_of_line(cx),
        }
        // The pass may have run out of budget between the claim and the copy.
        if cx.role(op) == Some(Role::Recv(Sink::Copy)) && self.reader.is_reading(op) {
            cx.budget_bytes = usize::MAX;
            let step = self.reader.advance(cx, op);
            self.channel_receiver.on_step(cx, op, step);
        }
    }

    /// Whether the copy of an operation's every byte has been started.
    pub(crate) fn has_queued_all(&self, cx: &mut LinkContext<'_>, op: u16) -> bool {
        self.owner.is_queued(op) || self.reader.is_queued(op) || self.channel_receiver.is_copying_inline(cx, op)
    }

    /// How much longer an operation at its deadline gets, if it gets any. A stream never waits longer.
    pub(crate) fn grace_ns(&mut self, cx: &mut LinkContext<'_>, op: u16) -> Option<u64> {
        match cx.role(op).filter(|_| !cx.is_ordered(op))? {
            Role::Recv(_) if self.channel_receiver.is_copying_inline(cx, op) => Some(GRACE_NS),
            Role::Recv(_) | Role::Get(_) => self.reader.grace_ns(cx, op),
            Role::Pull | Role::Renew | Role::EndLease if !cx.lane.ops.is_completed(op) => {
                self.leases.reader_of(op)?.grace_ns(cx, op)
            }
            _ => None,
        }
    }

    /// Fails an operation, unless its result is known already.
    pub(crate) fn abort(&mut self, cx: &mut LinkContext<'_>, op: u16, reason: ErrorKind) {
        let owner = &mut self.owner;
        match cx.op(op).role {
            Role::Reservation | Role::Loan => {}
            Role::Connect | Role::OfferLayers => cx.finish(op, Err(reason)),
            Role::Send => self.channel_sender.abort(cx, owner, op, reason),
            Role::Put | Role::Reserve => self.ticket_sender.abort(cx, owner, op, reason),
            Role::Offer => self.leases.owner().end_offer(cx, owner, op, Err(reason)),
            Role::Serve => self.leases.owner().abort_serve(cx, owner, op, reason),
            Role::Recv(_) | Role::Get(_) | Role::EndLoan => self.end_read(cx, op, Err(reason)),
            Role::Pull | Role::Renew | Role::EndLease => {
                self.leases.reader_of(op).into_iter().for_each(|leases| leases.abort(cx, &mut self.reader, op, reason))
            }
        }
    }

    fn end_read(&mut self, cx: &mut LinkContext<'_>, op: u16, status: Result<(), ErrorKind>) {
        let step = self.reader.end_any(cx, op, status);
        self.on_read_step(cx, op, step);
    }

    /// Tells the form that started a read how that stands.
    pub(crate) fn on_read_step(&mut self, cx: &mut LinkContext<'_>, op: u16, step: ReadStep) {
        match cx.op(op).role {
            Role::Recv(_) => self.channel_receiver.on_step(cx, op, step),
            Role::Get(_) => self.ticket_receiver.on_step(cx, op, step),
            Role::Pull => self.leases.reader_of(op).into_iter().for_each(|leases| leases.on_step(cx, op, step)),
            _ => step.report(cx, op),
        }
    }

    /// Tells the form that made a parcel that this has a result.
    #[inline]
    pub(crate) fn settle(&mut self, cx: &mut LinkContext<'_>, op: u16) {
        match cx.op(op).role {
            Role::Send => self.channel_sender.settle(cx, &mut self.owner, op),
            Role::Put => self.ticket_sender.settle(cx, &mut self.owner, op),
            _ => self.leases.owner().settle_serve(cx, &mut self.owner, op),
        }
    }

    /// Ends a reservation, or a loan once its gate is open.
    pub(crate) fn end_hold(&mut self, cx: &mut LinkContext<'_>, op: u16) {
        if cx.op(op).role == Role::Reservation {
            return self.ticket_sender.end_reservation(cx, &mut self.owner, op);
        }
        cx.op(op).role = Role::EndLoan;
        if !cx.lane.ops.is_gated(op) {
            self.reader.end_any(cx, op, Ok(())).report(cx, op);
        }
    }

    /// The GPU has copied an operation's first `progress` bytes.
    pub(crate) fn on_copied(&mut self, cx: &mut LinkContext<'_>, op: u16, progress: usize) {
        if self.owner.has(op) {
            if self.owner.on_copied(cx, op, progress) {
                self.settle(cx, op);
            }
        } else if !self.reader.has(op) {
            match self.leases.reader_of(op) {
                Some(leases) => leases.on_copied(cx, op),
                // It was an inline message.
                None => self.end_read(cx, op, Ok(())),
            }
        } else if let Some(step) = self.reader.on_copied(cx, op, progress) {
            self.on_read_step(cx, op, step);
        }
    }

    /// The caller's stream has reached the point where an operation may start.
    pub(crate) fn on_gate_opened(&mut self, cx: &mut LinkContext<'_>, op: u16) {
        match (cx.op(op).role, cx.op(op).link) {
            (Role::Put, _) if self.owner.has_result(op) => {}
            (Role::Put | Role::Reserve, _) => self.ticket_sender.admit(cx, &mut self.owner, op),
            (Role::EndLoan, _) => self.end_hold(cx, op),
            (Role::Offer, _) => self.leases.owner().announce_change(cx, op),
            (Role::OfferLayers, _) => self.leases.owner().apply_update(cx, op),
            (Role::Pull | Role::Renew | Role::EndLease, _) => {
                self.leases.reader_of(op).into_iter().for_each(|leases| leases.release_if_free(cx, op))
            }
            // The others wait in a queue, where the pass finds them.
            _ => {}
        }
    }
}

/// The pass.
impl Forms {
    /// Whether a full pass has nothing to wait for. A reservation needs none, and leases' peers may ask at any time.
    pub(crate) fn is_idle(&self, cx: &LinkContext<'_>) -> bool {
        cx.active.count() == self.ticket_sender.reservation_count() && !self.leases.is_in_use()
    }

    /// Whether links that have no operation of their own must be polled too.
    #[inline]
    pub(crate) fn listens_to_all(&self) -> bool {
        self.owner.has_open_puts() || self.channel_receiver.awaits_any_peer() || self.leases.owner.is_some()
    }

    #[inline]
    pub(crate) fn pass(&mut self, cx: &mut LinkContext<'_>) {
        let listens_to_all = self.listens_to_all();
        if cx.links.begin_pass(listens_to_all) {
            self.poll_due_links(cx);
        } else if listens_to_all {
            let count = cx.links.live_count();
            let first = self.channel_receiver.first_turn(cx).min(count);
            for turn in (first..count).chain(0..first) {
                self.poll_link(cx, cx.links.live_at(turn));
            }
        } else {
            let mut position = 0;
            while let Some(link) = cx.links.next_busy(position) {
                self.poll_link(cx, link);
                position += 1;
            }
        }
        if self.ticket_sender.has_work() {
            cx.renew_budget();
            self.ticket_sender.serve(cx, &mut self.owner);
        }
        if let Some(leases) = &mut self.leases.reader {
            leases.serve_direct(cx);
        }
        cx.links.wake_sleepers();
    }

    /// For callers off the quickest path, which need no copy of the pass of their own.
    #[inline(never)]
    pub(crate) fn pass_out_of_line(&mut self, cx: &mut LinkContext<'_>) {
        self.pass(cx);
    }

    #[inline(never)]
    fn poll_due_links(&mut self, cx: &mut LinkContext<'_>) {
        let due = cx.links.due().unwrap_or_default();
        let (first, count) = (self.channel_receiver.first_turn_among(due), due.len());
        for turn in (first..count).chain(0..first) {
            let Some(link) = cx.links.due().map(|due| due[turn]).filter(|&link| !cx.links[link].is_detached()) else {
                continue;
            };
            let had_worked = std::mem::take(&mut cx.worked);
            self.poll_link(cx, link);
            // An unread message keeps its place in the turns at receives from any peer.
            if cx.worked || cx.links[link].rings.frames_in.peek().is_some() {
                cx.links.keep_due(link);
            } else if cx.links.begin_last_look(link) {
                self.poll_link(cx, link);
                cx.links.end_last_look(link, cx.worked);
            }
            cx.worked |= had_worked;
        }
    }

    /// Returns come first, since they free the credit that sends wait for.
    #[inline]
    fn poll_link(&mut self, cx: &mut LinkContext<'_>, link: u16) {
        let (awaits_acknowledgements, has_queued) = self.channel_sender.work_of(link);
        let (has_receives, has_gets) = (self.channel_receiver.has_work(cx, link), self.ticket_receiver.has_work(link));
        if cx.links[link].rings.returns_in.peek().is_some() {
            self.collect_returns(cx, link, RETURNS_PER_PASS);
        }
        if awaits_acknowledgements {
            self.channel_sender.collect_acknowledgements(cx, link);
        }
        if has_receives {
            cx.renew_budget();
            self.channel_receiver.serve(cx, &mut self.reader, link);
        }
        if has_gets {
            cx.renew_budget();
            self.ticket_receiver.serve(cx, &mut self.reader, link);
        }
        if has_queued {
            cx.renew_budget();
            self.channel_sender.serve(cx, &mut self.owner, link);
        }
        if self.leases.is_in_use() {
            self.poll_leases(cx, link);
        }
    }

    #[inline(never)]
    fn poll_leases(&mut self, cx: &mut LinkContext<'_>, link: u16) {
        if LeaseSides::receive(cx, link) {
            // A reader returns its rounds before it releases their offer, and they must count in that order.
            self.collect_all_returns(cx, link);
            self.leases.hear(cx, (&mut self.owner, &mut self.reader), link);
        }
        self.leases.serve(cx, (&mut self.owner, &mut self.reader), link);
    }

    /// This is bounded, since a faulty peer could write for ever.
    fn collect_all_returns(&mut self, cx: &mut LinkContext<'_>, link: u16) {
        self.collect_returns(cx, link, 4 * self.owner.table.slots + RETURNS_PER_PASS);
    }

    pub(crate) fn collect_returns(&mut self, cx: &mut LinkContext<'_>, link: u16, most: usize) {
        for _ in 0..most {
            let Some(message) = cx.links[link].rings.returns_in.pop() else { break };
            cx.worked = true;
            if let Some(op) = self.owner.on_return(cx, link, message) {
                self.settle(cx, op);
            }
        }
    }
}

/// Links that come and go.
impl Forms {
    pub(crate) fn add_link(&mut self, cx: &LinkContext<'_>, link: u16) {
        self.owner.pools.add_link(link);
        self.reader.add_link(link);
        self.channel_sender.add_link(link);
        self.channel_receiver.add_link(cx, link);
        self.ticket_receiver.add_link(link);
        self.leases.add_link(link);
    }

    /// A peer may read a message and exit at once. What it said before it went still counts.
    pub(crate) fn drain_before_close(&mut self, cx: &mut LinkContext<'_>, link: u16) {
        self.collect_all_returns(cx, link);
        self.channel_sender.collect_acknowledgements(cx, link);
        if self.leases.is_in_use() {
            self.poll_leases(cx, link);
        }
    }

    /// Stops listening to a link. Its operations are left to be aborted.
    pub(crate) fn detach(&mut self, cx: &mut LinkContext<'_>, link: u16) {
        cx.links.detach(cx.lane, link);
        self.owner.claimants.remove(cx.links[link].claimant);
        self.leases.on_detached(cx, link);
    }

    /// Fails the operations whose parcels a peer has claimed, and those that are bound to its link.
    pub(crate) fn reclaim(&mut self, cx: &mut LinkContext<'_>, claimant: u16, link: Option<u16>, reason: ErrorKind) {
        self.owner.claimants.remove(claimant);
        for op in cx.active.by_slot.slots() {
            let is_bound = cx.active.by_slot.get(op).is_some_and(|active| link.is_some() && active.link == link);
            if is_bound || self.owner.is_claimed_by(op, claimant) {
                self.abort(cx, op, reason);
            }
        }
        if let (Some(leases), Some(link)) = (&mut self.leases.owner, link) {
            leases.lose_reader(cx, &mut self.owner, link);
        }
    }
}
