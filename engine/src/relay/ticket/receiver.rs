//! Gets. A get waits for a link to its ticket's owner, then for the parcel, and then reads it.

use crate::error::{Error, ErrorKind};
use crate::ops::OpQueue;
use crate::relay::context::LinkContext;
use crate::relay::links::PerLink;
use crate::relay::parcel::reader::{Inspection, ParcelReader, ReadStep};

#[derive(Default)]
pub(crate) struct TicketReceiver {
    /// The gets that wait for a connection.
    unlinked: OpQueue,
    /// The gets that a pass over their link may move on. They complete in any order.
    links: PerLink<OpQueue>,
}

impl TicketReceiver {
    pub(crate) fn add_link(&mut self, link: u16) {
        self.links.reset(link);
    }

    #[inline(always)]
    pub(crate) fn has_work(&self, link: u16) -> bool {
        !self.links[link].is_empty()
    }

    /// Starts a get whose owner is at the other end of `link`.
    #[inline]
    pub(crate) fn start(&mut self, cx: &mut LinkContext<'_>, reader: &mut ParcelReader, link: u16, op: u16) {
        let goes_first = !self.has_work(link) || cx.is_ordered(op);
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
        cx.lane.ops.queues.push_back(&mut self.links[index], op);
    }

    pub(crate) fn serve(&mut self, cx: &mut LinkContext<'_>, reader: &mut ParcelReader, link: u16) {
        let mut next = self.links[link].front();
        while let Some(op) = next.filter(|_| cx.budget_bytes > 0) {
            next = cx.lane.ops.queues.after(op);
            self.serve_one(cx, reader, link, op);
        }
    }

    #[inline]
    fn serve_one(&mut self, cx: &mut LinkContext<'_>, reader: &mut ParcelReader, link: u16, op: u16) {
        let step = match if reader.has(op) { Ok(true) } else { claim(cx, reader, link, op) } {
            Ok(true) => reader.advance(cx, op),
            Ok(false) => return,
            Err(reason) => {
                cx.spend(0);
                ReadStep::failed(reason)
            }
        };
        self.on_step(cx, op, step);
    }

    /// Acts on how a get stands.
    #[inline]
    pub(crate) fn on_step(&mut self, cx: &mut LinkContext<'_>, op: u16, step: ReadStep) {
        if !matches!(step, ReadStep::Copying) {
            let queue = cx.op(op).link.map_or(&mut self.unlinked, |link| &mut self.links[link]);
            cx.lane.ops.queues.remove(queue, op);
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
