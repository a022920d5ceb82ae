//! Gets. A get waits for a link to its ticket's owner, then for the parcel, and then reads it.

use crate::error::{Error, ErrorKind};
use crate::ops::OpQueue;
use crate::relay::context::LinkContext;
use crate::relay::links::PerLink;
use crate::relay::parcel::reader::{Inspection, ParcelReader, ReadStep};

/// The gets that a pass over their link may move on. They complete in any order.
#[derive(Default)]
struct LinkGets {
    queue: OpQueue,
    count: usize,
    /// Where a partial [scan](crate::relay::scan) goes on, and when it last did.
    next_to_scan: Option<u16>,
    scanned_ns: u64,
}

#[derive(Default)]
pub(crate) struct TicketReceiver {
    /// The gets that wait for a connection.
    unlinked: OpQueue,
    links: PerLink<LinkGets>,
    /// Of all the links together, so that an endpoint without gets need not look at each.
    count: usize,
}

impl TicketReceiver {
    pub(crate) fn add_link(&mut self, link: u16) {
        self.links.reset(link);
    }

    #[inline]
    pub(crate) fn has_work(&self, link: u16) -> bool {
        self.count > 0 && self.links[link].count > 0
    }

    /// Starts a get whose owner is at the other end of `link`.
    #[inline]
    pub(crate) fn start(&mut self, cx: &mut LinkContext<'_>, reader: &mut ParcelReader, link: u16, op: u16) {
        // Among many, a scan would not come to it soon.
        let goes_first = !(1..=cx.links.scans.min_items).contains(&self.links[link].count) || cx.is_ordered(op);
        self.attach(cx, link, op);
        if goes_first {
            self.serve_one(cx, reader, link, op);
        }
    }

    /// Starts a get whose owner is being connected to.
    pub(crate) fn await_link(&mut self, cx: &mut LinkContext<'_>, op: u16) {
        cx.lane.ops.queues.push_back(&mut self.unlinked, op);
    }

    /// The connection to the endpoint with this incarnation has been made, or has failed.
    pub(crate) fn on_dialed(&mut self, cx: &mut LinkContext<'_>, owner: u64, result: Result<u16, Error>) {
        let mut next = self.unlinked.front();
        while let Some(op) = next {
            next = cx.lane.ops.queues.after(op);
            if cx.lane.ops.arguments(op).ticket().owner != owner {
                continue;
            }
            cx.lane.ops.queues.remove(&mut self.unlinked, op);
            match &result {
                Ok(link) => self.attach(cx, *link, op),
                Err(error) => cx.fail(op, error.clone()),
            }
        }
    }

    #[inline]
    fn attach(&mut self, cx: &mut LinkContext<'_>, index: u16, op: u16) {
        cx.bind(op, index);
        let (ticket, link) = (cx.lane.ops.arguments(op).ticket(), &mut cx.links[index]);
        link.transport.follow_ticket(&link.remote.parcels, ticket.parcel, ticket.whole_at);
        cx.lane.ops.queues.push_back(&mut self.links[index].queue, op);
        self.links[index].count += 1;
        self.count += 1;
    }

    pub(crate) fn serve(&mut self, cx: &mut LinkContext<'_>, reader: &mut ParcelReader, link: u16) {
        let gets = &mut self.links[link];
        if let Some(part) = cx.links.scans.part_of(gets.count, &mut gets.scanned_ns) {
            return self.serve_part(cx, reader, link, part);
        }
        let mut next = gets.queue.front();
        while let Some(op) = next.filter(|_| cx.budget_bytes > 0) {
            next = cx.lane.ops.queues.after(op);
            self.serve_one(cx, reader, link, op);
        }
    }

    /// The oldest come first, since the owner gives credit in the order of its puts.
    #[inline(never)]
    fn serve_part(&mut self, cx: &mut LinkContext<'_>, reader: &mut ParcelReader, link: u16, part: usize) {
        let mut tried = None;
        while let Some(op) = self.links[link].queue.front().filter(|&op| tried != Some(op) && cx.budget_bytes > 0) {
            tried = Some(op);
            self.serve_one(cx, reader, link, op);
        }
        for _ in 0..part {
            let gets = &mut self.links[link];
            let Some(op) = gets.next_to_scan.or(gets.queue.front()).filter(|_| cx.budget_bytes > 0) else { break };
            gets.next_to_scan = Some(op);
            self.serve_one(cx, reader, link, op);
            // One that has used up the budget has more to copy, and stays next.
            if cx.budget_bytes > 0 && self.links[link].next_to_scan == Some(op) {
                self.links[link].next_to_scan = cx.lane.ops.queues.after(op);
            }
        }
    }

    #[inline]
    fn serve_one(&mut self, cx: &mut LinkContext<'_>, reader: &mut ParcelReader, link: u16, op: u16) {
        let step = match if reader.has(op) { Ok(true) } else { claim(cx, reader, link, op) } {
            Ok(true) => reader.advance(cx, op),
            Ok(false) => return,
            Err(reason) => {
                cx.spend_step();
                ReadStep::failed(reason)
            }
        };
        self.on_step(cx, op, step);
    }

    /// Acts on how a get stands.
    #[inline]
    pub(crate) fn on_step(&mut self, cx: &mut LinkContext<'_>, op: u16, step: ReadStep) {
        if !matches!(step, ReadStep::Copying) {
            let (link, queues) = (cx.op(op).link, &mut cx.lane.ops.queues);
            match link.map(|link| &mut self.links[link]) {
                Some(gets) if queues.is_queued(op) => {
                    if gets.next_to_scan == Some(op) {
                        gets.next_to_scan = queues.after(op);
                    }
                    gets.count -= 1;
                    self.count -= 1;
                    queues.remove(&mut gets.queue, op);
                }
                Some(_) => {}
                None => queues.remove(&mut self.unlinked, op),
            }
            step.report(cx, op);
        }
    }
}

/// Tries to win a get's parcel. False means that it must wait.
#[inline]
fn claim(cx: &mut LinkContext<'_>, reader: &mut ParcelReader, link: u16, op: u16) -> Result<bool, ErrorKind> {
    if cx.lane.ops.is_gated(op) {
        return Ok(false);
    }
    let id = cx.lane.ops.arguments(op).ticket().parcel;
    let fault = match reader.inspect(cx, link, op, id) {
        Inspection::Wait => return Ok(false),
        Inspection::Ready(parcel) if ParcelReader::claim(cx, link, &parcel) => {
            if !cx.links[link].rings.has_peer_detached() {
                cx.lane.ops.outcome(op).len = parcel.len;
                reader.begin(cx, link, op, &parcel);
                return Ok(true);
            }
            // The owner would never hear of this read, so the ticket stays for another.
            let remote = &cx.links[link].remote;
            remote.parcels.claim(id.slot).withdraw(id, remote.our_claimant);
            ErrorKind::PeerGone
        }
        Inspection::Ready(_) | Inspection::Gone => return Err(ErrorKind::Stale),
        Inspection::Unsuitable { reason, .. } => return Err(reason),
        Inspection::Malformed => ErrorKind::Protocol,
    };
    cx.links.mark_faulty(link, fault);
    Err(fault)
}
