//! The owner's side of a lease: keeping offers, and answering readers' questions about them.

use spinlane_ring::parcel::ParcelId;

use super::mailbox;
use super::messages::{send, send_failure};
use super::offers::{KeyState, OfferState, OfferTable};
use super::rounds::{RoundContext, RoundPlanner};
use super::serves::{EndedServe, Serves};
use super::watches::Watches;
use crate::error::{Error, ErrorKind, Result};
use crate::ops::{OpMap, Steps};
use crate::relay::context::{LinkContext, Role};
use crate::relay::parcel::owner::ParcelOwner;
use crate::relay::wire::lease_message::{Asking, LeaseMessage, RoundRequest, wish};

/// An `offer_layers` that waits for its gate.
#[derive(Clone, Copy)]
pub(crate) struct LayersUpdate {
    pub(crate) offer: u16,
    pub(crate) offer_generation: u64,
    pub(crate) layers_ready: u32,
}

/// It is made by an endpoint's first offer. From then on, every link is polled for questions.
pub(crate) struct LeaseOwner {
    offers: OfferTable,
    watches: Watches,
    planner: RoundPlanner,
    serves: Serves,
    updates: OpMap<LayersUpdate>,
}

/// What the caller asks for.
impl LeaseOwner {
    pub(crate) fn new(cx: &mut LinkContext<'_>) -> Result<Box<Self>> {
        let slots = cx.lane.ops.slots();
        let mut owner = Box::new(Self {
            offers: OfferTable::new(slots)?,
            watches: Watches::new(slots)?,
            planner: RoundPlanner::default(),
            serves: Serves::new(slots)?,
            updates: OpMap::new(slots)?,
        });
        for link in cx.links.indices() {
            owner.add_link(link);
        }
        // A link may have become dormant over a question that nobody was there to hear.
        for position in 0..cx.links.live_count() {
            cx.links.keep_due(cx.links.live_at(position));
        }
        Ok(owner)
    }

    pub(crate) fn add_link(&mut self, link: u16) {
        self.watches.add_link(link);
        self.serves.add_link(link);
    }

    pub(crate) fn start_offer(
        &mut self,
        cx: &mut LinkContext<'_>,
        parcels: &ParcelOwner,
        op: u16,
        readers: u32,
        layers_ready: u32,
    ) {
        let key_hash = self.offers.hash(cx.lane.ops.arguments(op).key());
        match self.offers.find(key_hash) {
            Some(KeyState::Offered(_)) => return cx.finish(op, Err(ErrorKind::KeyInUse)),
            Some(KeyState::Retired) => {
                return cx.fail(
                    op,
                    Error::fixed(ErrorKind::KeyInUse, "an earlier offer has used this key once and for all"),
                );
            }
            _ => self.offers.open(op, key_hash, readers, layers_ready, cx.lane.ops.arguments(op).lease.is_once),
        }
        // A direct reader looks at this after its copy, to see that the blocks were still offered.
        parcels.table.descriptor(op).open(parcels.id_of(cx, op), 0);
        self.announce_change(cx, op);
    }

    /// Wakes the readers that wait for this offer.
    pub(crate) fn announce_change(&mut self, cx: &mut LinkContext<'_>, offer: u16) {
        self.watches.announce(cx.links, self.offers[offer].key_hash);
    }

    pub(crate) fn start_update(&mut self, cx: &mut LinkContext<'_>, op: u16, update: LayersUpdate) {
        self.updates.insert(op, update);
        if !cx.lane.ops.is_gated(op) {
            self.apply_update(cx, op);
        }
    }

    /// Runs an `offer_layers` whose gate is open.
    pub(crate) fn apply_update(&mut self, cx: &mut LinkContext<'_>, op: u16) {
        let LayersUpdate { offer, offer_generation, layers_ready } = self.updates[op];
        if !self.is_open(cx, offer) || cx.op(offer).generation != offer_generation {
            return cx.finish(op, Err(ErrorKind::Stale));
        }
        self.offers[offer].layers_ready = self.offers[offer].layers_ready.max(layers_ready);
        self.announce_change(cx, offer);
        cx.finish(op, Ok(()));
    }

    fn is_open(&self, cx: &LinkContext<'_>, op: u16) -> bool {
        cx.role(op) == Some(Role::Offer) && self.offers[op].state == OfferState::Open
    }

    /// Ends an offer unless it has ended, and cuts short the pulls that are reading it.
    pub(crate) fn end_offer(
        &mut self,
        cx: &mut LinkContext<'_>,
        parcels: &mut ParcelOwner,
        op: u16,
        status: Result<(), ErrorKind>,
    ) {
        if !self.is_open(cx, op) {
            return;
        }
        parcels.table.descriptor(op).end(parcels.id_of(cx, op));
        self.announce_change(cx, op);
        for serve in self.serves.of_offer(op) {
            self.abort_serve(cx, parcels, serve, ErrorKind::Stale);
        }
        self.offers.end(op, status);
        self.settle_offer(cx, op);
    }

    /// An offer that has failed is `held` while the GPU still gathers from it, and any other waits for that.
    fn settle_offer(&mut self, cx: &mut LinkContext<'_>, op: u16) {
        let OfferState::Ended(status) = self.offers[op].state else { return };
        if self.offers[op].serves == 0 {
            cx.finish(op, status);
        } else if status.is_err() {
            cx.lane.ops.outcome(op).status = status;
            cx.lane.ops.advance(op, Steps::COMPLETED);
        }
    }

    /// A reader that has gone releases what it had begun on.
    pub(crate) fn lose_reader(&mut self, cx: &mut LinkContext<'_>, parcels: &mut ParcelOwner, link: u16) {
        let Some(peer) = cx.links[link].peer else { return };
        for op in cx.active.by_slot.slots() {
            if self.is_open(cx, op)
                && let Some(status) = self.offers[op].lose(peer)
            {
                self.end_offer(cx, parcels, op, status);
            }
        }
    }

    pub(crate) fn on_detached(&mut self, link: u16) {
        self.watches.forget_link(link);
    }
}

/// What readers ask for.
impl LeaseOwner {
    /// Carries on with a link's parcels, each for its own share of the pass.
    #[inline]
    pub(super) fn serve(&mut self, cx: &mut LinkContext<'_>, parcels: &mut ParcelOwner, link: u16) {
        if !self.serves.has_work(link) {
            return;
        }
        for serve in self.serves.of_link(link) {
            if !parcels.has_result(serve) {
                cx.renew_budget();
                self.gather(cx, parcels, link, serve);
            }
        }
        if let Some(stalled) = self.serves.find_stalled(cx, parcels) {
            self.abort_serve(cx, parcels, stalled, ErrorKind::Stale);
        }
        self.serves.resume(cx, link);
    }

    fn gather(&mut self, cx: &mut LinkContext<'_>, parcels: &mut ParcelOwner, link: u16, serve: u16) {
        if let Err(reason) = self.serves.gather(cx, parcels, &mut self.planner, (link, serve)) {
            self.abort_serve(cx, parcels, serve, reason);
        }
    }

    /// A reader of the first release cannot be told to wait, so its question stays until it can be served.
    #[inline]
    pub(super) fn poll_mailbox(&mut self, cx: &mut LinkContext<'_>, parcels: &mut ParcelOwner, link: u16) {
        if mailbox::has_question(&cx.links[link]) && !self.serves.has_work(link) && self.serves.has_slot_for(cx, link) {
            let question = mailbox::take_question(&mut cx.links[link], |key| self.offers.hash(key));
            match mailbox::as_message(&question, cx.links[link].lease_mailbox.taken_counter) {
                Some(message) => self.on_message(cx, parcels, link, &message),
                None => cx.links.mark_faulty(link, ErrorKind::Protocol),
            }
        }
    }

    pub(super) fn on_message(
        &mut self,
        cx: &mut LinkContext<'_>,
        parcels: &mut ParcelOwner,
        link: u16,
        message: &LeaseMessage<'_>,
    ) {
        cx.worked = true;
        let asking = match *message {
            LeaseMessage::Pull { asking, .. }
            | LeaseMessage::Renew { asking, .. }
            | LeaseMessage::Release { asking, .. } => asking,
            LeaseMessage::Pulled { offer, bytes } => return self.count_pulled(cx, offer, bytes),
            _ => return cx.links.mark_faulty(link, ErrorKind::Protocol),
        };
        match self.consider(cx, parcels, (link, &asking), message) {
            Ok(()) => {}
            Err(error) if error.kind() == ErrorKind::Protocol => cx.links.mark_faulty(link, ErrorKind::Protocol),
            Err(error) => send_failure(cx.links, link, asking.tag, error),
        }
    }

    fn count_pulled(&mut self, cx: &mut LinkContext<'_>, offer: ParcelId, bytes: u64) {
        if self.is_open(cx, offer.slot) && cx.op(offer.slot).generation == offer.generation {
            add_pulled(cx, offer.slot, bytes as usize);
        }
    }

    /// Answers a question or has it answered, unless it fails.
    fn consider(
        &mut self,
        cx: &mut LinkContext<'_>,
        parcels: &mut ParcelOwner,
        (link, asking): (u16, &Asking<'_>),
        message: &LeaseMessage<'_>,
    ) -> Result<()> {
        let (key_hash, peer) = (self.offers.hash(asking.key), cx.links[link].peer.ok_or(ErrorKind::Protocol)?);
        let offer = match self.offers.find(key_hash) {
            Some(KeyState::Offered(offer)) if cx.lane.ops.arguments(offer).key() == asking.key => offer,
            None if asking.generation == 0 => {
                self.not_yet(cx, (link, asking), key_hash, 0);
                return Ok(());
            }
            _ => return Err(ErrorKind::Stale.into()),
        };
        if ![0, cx.op(offer).generation].contains(&asking.generation) || !self.offers[offer].admit(peer) {
            return Err(ErrorKind::Stale.into());
        }
        match *message {
            LeaseMessage::Pull { ref request, .. } => {
                return self.consider_pull(cx, parcels, (link, asking), offer, request);
            }
            LeaseMessage::Renew { duration_ns, .. } => cx.lane.ops.postpone_deadline(offer, duration_ns),
            LeaseMessage::Release { readers, .. } => {
                if let Some(status) = self.offers[offer].release(peer, readers) {
                    self.end_offer(cx, parcels, offer, status);
                }
            }
            _ => {}
        }
        send(cx.links, link, &LeaseMessage::Done { tag: asking.tag });
        Ok(())
    }

    /// Tells the reader to ask again when something has changed under this key.
    fn not_yet(
        &mut self,
        cx: &mut LinkContext<'_>,
        (link, asking): (u16, &Asking<'_>),
        key_hash: u64,
        generation: u64,
    ) {
        self.watches.add(cx.links, link, key_hash, asking.key_token);
        send(cx.links, link, &LeaseMessage::NotYet { tag: asking.tag, generation });
    }

    fn consider_pull(
        &mut self,
        cx: &mut LinkContext<'_>,
        parcels: &mut ParcelOwner,
        (link, asking): (u16, &Asking<'_>),
        offer: u16,
        request: &RoundRequest<'_>,
    ) -> Result<()> {
        let (id, layers_ready) =
            (parcels.id_of(cx, offer), if cx.lane.ops.is_gated(offer) { 0 } else { self.offers[offer].layers_ready });
        let plan = &*cx.lane.ops.plan(offer);
        let max_sms = plan.max_sms.into_iter().chain((request.max_sms > 0).then_some(request.max_sms)).min();
        let is_background = plan.is_background || request.wishes & wish::BACKGROUND != 0;
        let at = RoundContext {
            link: (link, &cx.links[link]),
            pools: &mut parcels.pools,
            offer: (offer, plan),
            id,
            layers_ready,
        };
        match self.planner.plan(at, asking.tag, request)? {
            None => self.not_yet(cx, (link, asking), self.offers[offer].key_hash, id.generation),
            Some(grant) if grant.len == 0 => send(cx.links, link, &LeaseMessage::Done { tag: asking.tag }),
            Some(grant) if grant.round.is_direct => self.planner.grant(cx, link, &grant, None),
            Some(grant) => {
                let Some(serve) = self.serves.begin(cx, parcels, &mut self.planner, (link, grant)) else {
                    return Ok(());
                };
                let plan = cx.lane.ops.plan(serve);
                (plan.max_sms, plan.is_background) = (max_sms, is_background);
                self.offers[offer].serves += 1;
                // It takes its credit now, so that the next question's round is cut to what is left.
                cx.budget_bytes = 0;
                self.gather(cx, parcels, link, serve);
            }
        }
        Ok(())
    }

    pub(crate) fn abort_serve(
        &mut self,
        cx: &mut LinkContext<'_>,
        parcels: &mut ParcelOwner,
        serve: u16,
        reason: ErrorKind,
    ) {
        cx.worked = true;
        parcels.abort(cx, serve, reason);
        self.settle_serve(cx, parcels, serve);
    }

    /// The parcel of `serve` has a result.
    pub(crate) fn settle_serve(&mut self, cx: &mut LinkContext<'_>, parcels: &mut ParcelOwner, serve: u16) {
        let Some(EndedServe { offer, len }) = self.serves.settle(cx, parcels, serve) else { return };
        self.offers[offer].serves -= 1;
        if self.offers[offer].state == OfferState::Open {
            add_pulled(cx, offer, len);
        }
        self.settle_offer(cx, offer);
    }
}

/// An offer completes with the bytes that its readers have pulled. A direct reader's count is only its word.
fn add_pulled(cx: &mut LinkContext<'_>, offer: u16, bytes: usize) {
    let pulled = &mut cx.lane.ops.outcome(offer).len;
    *pulled = pulled.saturating_add(bytes);
}
