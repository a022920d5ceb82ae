//! A node's caller: it submits operations, and checks what it hears of them.

use super::control::address_of;
use super::ledger::{Ledger, read, with_bytes};
use super::node::{BLOCKS_PER_OPERATION, CANARY, LAYERS, Node, OPERATIONS, PIECE_BYTES, Way};
use crate::kv::{BlockSet, Blocks, Plan};
use crate::memory::Span;
use crate::ops::limits::MAX_INLINE_BYTES;
use crate::ops::{
    Action, Command, Delivery, Flags, LeaseOptions, Notice, Origin, Outcome, Path, Peer, Sender, Sink, Steps, Subject,
    TicketFacts,
};
use crate::relay::wire::parcel_table::parcel_id;
use crate::sys::NEVER;

/// What a get needs, as a control plane would carry it.
#[derive(Clone, Copy, Debug)]
pub(super) struct IssuedTicket {
    pub(super) message: usize,
    pub(super) owner: usize,
    pub(super) len: usize,
    incarnation: u64,
    parcel: spinlane_ring::parcel::ParcelId,
    whole_at: Option<Span>,
}

/// What a caller can ask for.
#[derive(Clone, Copy, Debug)]
pub(super) enum Call {
    Connect {
        node: usize,
        over_nixl: bool,
    },
    Send {
        peer: Peer,
        len: usize,
    },
    /// Sends what a reservation holds, in place.
    Publish {
        peer: Peer,
        reservation: u16,
    },
    Recv {
        from: Sender,
        sink: Sink,
        room: usize,
    },
    Put {
        len: usize,
    },
    Get {
        ticket: IssuedTicket,
        sink: Sink,
        over_nixl: bool,
    },
    Reserve {
        len: usize,
    },
    /// Ends a loan, and learns whether its bytes were right.
    Release {
        loan: u16,
    },
    Offer {
        key: u8,
        readers: u32,
        layers_ready: usize,
        is_once: bool,
    },
    OfferLayers {
        offer: u16,
    },
    Pull {
        peer: Peer,
        key: u8,
        path: Option<Path>,
        is_background: bool,
        /// Its timeout is that for the offer, and this one for the copy.
        copy_timeout_ns: Option<u64>,
    },
    Renew {
        peer: Peer,
        key: u8,
    },
    EndLease {
        peer: Peer,
        key: u8,
        readers: Option<u32>,
    },
}

impl Call {
    fn lease_options(self, timeout_ns: u64) -> LeaseOptions {
        let plain = LeaseOptions::default();
        match self {
            Self::Offer { is_once, .. } => LeaseOptions { is_once, ..plain },
            Self::Pull { copy_timeout_ns, .. } => {
                LeaseOptions { timeouts_ns: Some(timeout_ns).zip(copy_timeout_ns), ..plain }
            }
            Self::EndLease { readers, .. } => LeaseOptions { readers, ..plain },
            _ => plain,
        }
    }

    /// Its place in the ledger's counts of short operations.
    fn short_kind(self, way: Way) -> Option<usize> {
        Some(match self {
            _ if way == Way::Full => return None,
            Self::Send { .. } if way == Way::SoleLink => 7,
            _ if way == Way::SoleLink => 8,
            Self::Send { len: ..=MAX_INLINE_BYTES, .. } => 0,
            Self::Send { .. } => 1,
            Self::Publish { .. } => 2,
            Self::Recv { sink: Sink::Borrow, .. } => 9,
            Self::Release { .. } => 10,
            Self::Recv { from: Sender::Peer(_), .. } => 3,
            Self::Recv { .. } => 4,
            Self::Put { .. } => 5,
            _ => 6,
        })
    }

    /// The owner and the key of a pull, a renewal or a release.
    fn asks(self) -> Option<(Peer, u8)> {
        let (Self::Pull { peer, key, .. } | Self::Renew { peer, key } | Self::EndLease { peer, key, .. }) = self else {
            return None;
        };
        Some((peer, key))
    }
}

/// An operation that has not retired.
#[derive(Clone, Debug)]
pub(super) struct Submitted {
    pub(super) call: Call,
    pub(super) steps: Steps,
    generation: u64,
    /// The number of its message or its offer in the ledger.
    number: usize,
    /// The caller's memory that it was given.
    buffers: Vec<Span>,
    /// The memory of a reservation or a loan, until the caller lets go.
    pub(super) hold: Option<Span>,
    /// Of a release: what the loan held when it ended.
    lent_bytes: Vec<u8>,
    /// Of a lease's release: the offers that later pulls under its key have read meanwhile.
    overtaken_by: Vec<usize>,
    /// Its place in the ledger's counts if it began as a short operation, until it is seen to be promoted.
    short_kind: Option<usize>,
}

#[derive(Default)]
pub(super) struct Caller {
    pub(super) index: usize,
    pub(super) ops: [Option<Submitted>; OPERATIONS],
    /// Each connected peer, with its node if we dialled it, and the last message that it has sent us.
    pub(super) peers: Vec<(Peer, Option<usize>, Option<usize>)>,
    last_generation: u64,
}

impl Caller {
    pub(super) fn new(index: usize) -> Self {
        Self { index, ..Self::default() }
    }

    pub(super) fn submitted(&self) -> impl Iterator<Item = (u16, &Submitted)> {
        self.ops.iter().zip(0..).filter_map(|(submitted, op)| Some((op, submitted.as_ref()?)))
    }

    /// Whether a send still reads a reservation.
    pub(super) fn is_published(&self, op: u16) -> bool {
        self.submitted().any(|(_, send)| {
            matches!(send.call, Call::Publish { reservation, .. } if reservation == op)
                && !send.steps.has(Steps::BUFFER_FREE)
        })
    }

    pub(super) fn node_of(&self, peer: Option<Peer>) -> Option<usize> {
        self.peers.iter().find(|(other, ..)| Some(*other) == peer)?.1
    }

    /// Starts an operation unless the lane is full. A put gives its ticket.
    pub(super) fn submit(
        &mut self,
        node: &mut Node,
        ledger: &mut Ledger,
        call: Call,
        flags: Flags,
        timeout_ns: u64,
    ) -> Option<IssuedTicket> {
        let free = self.ops.iter().position(Option::is_none).map(|op| op as u16);
        let op = if let Call::Release { loan } = call { loan } else { free? };
        self.last_generation += 1;
        let (generation, steps) = (self.last_generation, Steps::default());
        let mut submitted = Submitted {
            call,
            steps,
            generation,
            number: 0,
            buffers: Vec::new(),
            hold: None,
            lent_bytes: Vec::new(),
            overtaken_by: Vec::new(),
            short_kind: None,
        };
        let mut command =
            Command { action: Action::Release, op, flags, path: None, generation, timeout_ns, address: 0, len: 0 };
        let subject = self.prepare(node, ledger, &mut submitted, &mut command);
        // SAFETY: the core has no operation in progress in this slot.
        let arguments = unsafe { node.lane.ops.argument_table.get(op) };
        (arguments.subject, arguments.lease) = (subject, call.lease_options(timeout_ns));
        let message = submitted.number;
        submitted.short_kind = call.short_kind(node.submit(&command));
        self.ops[usize::from(op)] = Some(submitted);
        let Call::Put { len } = call else { return None };
        let (incarnation, descriptor) = (node.profile.incarnation, node.table.descriptor(op));
        let parcel = parcel_id(incarnation, op, generation);
        let whole_at = match descriptor.inspect(parcel) {
            spinlane_ring::parcel::Sighting::Open { placement: Some(at), .. }
                if descriptor.written() == Some(len as u64) =>
            {
                node.pool.0.part(at.offset as usize, len)
            }
            _ => None,
        };
        Some(IssuedTicket { message, owner: self.index, len, incarnation, parcel, whole_at })
    }

    /// Fills in a call's command and its memory, and returns what it is about.
    fn prepare(
        &mut self,
        node: &Node,
        ledger: &mut Ledger,
        submitted: &mut Submitted,
        command: &mut Command,
    ) -> Subject {
        let (op, endpoint, mut subject) = (command.op, node.core.endpoint, Subject::None);
        let address = |node, over_nixl| address_of(node, over_nixl).bytes().collect();
        let ids = Vec::from_iter(
            (0..BLOCKS_PER_OPERATION as u32).map(|block| u32::from(op) * BLOCKS_PER_OPERATION as u32 + block),
        );
        let (mut plan, mut span) = (Box::<Plan>::default(), Span::default());
        match submitted.call {
            Call::Send { len, .. } | Call::Put { len } | Call::Recv { room: len, sink: Sink::Copy, .. } => {
                span = node.buffer(op, len)
            }
            Call::Get { ticket, sink: Sink::Copy, .. } => span = node.buffer(op, ticket.len),
            Call::Offer { .. } | Call::Pull { .. } => {
                submitted.buffers.extend((0..LAYERS).map(|layer| node.blocks(op, layer)))
            }
            _ => {}
        }
        submitted.buffers.push(span);
        submitted.buffers.iter().for_each(|&buffer| check_canary(buffer));
        if let Call::Offer { key, .. } | Call::Pull { key, .. } | Call::Renew { key, .. } | Call::EndLease { key, .. } =
            submitted.call
        {
            subject = Subject::Key([key].into_iter().collect());
        }
        command.action = match submitted.call {
            Call::Connect { node, over_nixl } => {
                subject = Subject::Address(address(node, over_nixl));
                Action::Connect(endpoint)
            }
            Call::Send { peer, .. } | Call::Publish { peer, .. } => {
                if let Call::Publish { reservation, .. } = submitted.call {
                    span =
                        self.ops[usize::from(reservation)].as_ref().and_then(|held| held.hold).expect("a reservation");
                    (command.path, subject) = (Some(Path::InPlace), Subject::Origin(Origin::Pool));
                    submitted.buffers.push(span);
                }
                submitted.number = ledger.add_message(self.index, span);
                (0..8)
                    .filter(|&node| self.node_of(Some(peer)).is_none_or(|known| known == node) && node != self.index)
                    .for_each(|node| ledger.add_reader(submitted.number, node));
                Action::Send { peer, tag: submitted.number as u64 }
            }
            Call::Recv { from, sink, .. } => Action::Recv(from, sink),
            Call::Put { .. } => {
                submitted.number = ledger.add_message(self.index, span);
                Action::Put(endpoint)
            }
            Call::Get {
                ticket: IssuedTicket { message, owner, incarnation, parcel, whole_at, .. },
                sink,
                over_nixl,
            } => {
                submitted.number = message;
                ledger.add_reader(message, self.index);
                subject = Subject::Ticket(TicketFacts {
                    address: address(owner, over_nixl),
                    owner: incarnation,
                    parcel,
                    whole_at,
                });
                Action::Get(endpoint, sink)
            }
            Call::Reserve { len } => {
                (span.len, command.path) = (len, Some(Path::HostSlot));
                Action::Reserve(endpoint)
            }
            Call::Release { loan } => {
                let loan = self.ops[usize::from(loan)].as_ref().expect("a loan");
                (submitted.number, submitted.lent_bytes) = (loan.number, loan.hold.map(read).expect("a loan"));
                command.timeout_ns = NEVER;
                Action::Release
            }
            Call::Offer { key, readers, layers_ready, .. } => {
                submitted.number = ledger.add_offer(self.index, key);
                (0..layers_ready)
                    .for_each(|layer| Ledger::fill_layer(submitted.number, layer, submitted.buffers[layer]));
                plan.lease.offer(&node.cache, &[&ids]).expect("the blocks exist");
                Action::Offer { endpoint, readers, layers_ready: layers_ready as u32 }
            }
            Call::OfferLayers { offer: offer_op } => {
                let offer = self.ops[usize::from(offer_op)].as_ref().expect("an offer");
                (0..LAYERS).for_each(|layer| Ledger::fill_layer(offer.number, layer, offer.buffers[layer]));
                Action::OfferLayers { offer: offer_op, generation: offer.generation, layers_ready: LAYERS as u32 }
            }
            Call::Pull { peer, path, is_background, .. } => {
                plan.is_background = is_background;
                let (positions, mut seen) = (Vec::from_iter(0..BLOCKS_PER_OPERATION as u32), BlockSet::default());
                seen.reserve_for(&node.cache);
                plan.bytes =
                    plan.lease.pull(&node.cache, &Blocks::new(&positions, &ids), &mut seen).expect("the blocks exist");
                (span.len, command.path) = (plan.bytes, path);
                Action::Pull(peer)
            }
            Call::Renew { peer, .. } => Action::Renew { peer, duration_ns: 3_000_000 },
            Call::EndLease { peer, .. } => Action::EndLease(peer),
        };
        (command.address, command.len) = (span.address, span.len);
        // SAFETY: the core has no operation in progress in this slot.
        *unsafe { node.lane.ops.argument_table.plan(op) } = Some(plan);
        subject
    }

    /// A promoted operation has an entry in the lane's table.
    pub(super) fn count_promotions(&mut self, node: &Node, ledger: &mut Ledger) {
        for (submitted, op) in self.ops.iter_mut().zip(0..).filter_map(|(it, op)| Some((it.as_mut()?, op))) {
            if !node.lane.ops.is_completed(op)
                && let Some(kind) = submitted.short_kind.take()
            {
                ledger.promoted[kind] += 1;
            }
        }
    }

    pub(super) fn on_notice(&mut self, ledger: &mut Ledger, notice: Notice) {
        match notice {
            Notice::Done(done) => self.on_outcome(ledger, &done.into()),
            Notice::Replied(_) => unreachable!("the simulator makes no rpc calls"),
            Notice::Op(outcome) => self.on_outcome(ledger, &outcome),
            Notice::PeerJoined(_, peer) => self.peers.push((peer, None, None)),
            Notice::PeerLeft(_, peer, reason) => {
                assert!(
                    ledger.trusts_nobody || reason != crate::ErrorKind::Protocol,
                    "an honest peer was taken for a faulty one"
                );
                self.peers.retain(|(other, ..)| *other != peer);
            }
            Notice::PeerRefused(..) | Notice::AddressInUse(..) | Notice::EndpointRetired(_) => {}
        }
    }

    fn on_outcome(&mut self, ledger: &mut Ledger, outcome: &Outcome) {
        let mut submitted = self.ops[usize::from(outcome.op)].take().expect("an operation is heard of after its end");
        let before = std::mem::replace(&mut submitted.steps, outcome.steps);
        assert!(outcome.steps.has(before) && outcome.steps != before, "an operation takes a step twice");
        assert!(outcome.steps.has(Steps::ALL) || !outcome.steps.has(Steps::RETIRED), "an operation retires unfinished");
        let is_new = |step| outcome.steps.has(step) && !before.has(step);
        if is_new(Steps::COMPLETED) && outcome.status.is_ok() {
            self.on_success(ledger, &mut submitted, outcome);
        }
        if is_new(Steps::BUFFER_FREE) {
            // A read that comes too late finds other bytes, and a write that does is found.
            submitted.buffers.iter().for_each(|&buffer| with_bytes(buffer, |bytes| bytes.fill(CANARY)));
        }
        self.ops[usize::from(outcome.op)] = Some(submitted).filter(|_| !outcome.steps.has(Steps::RETIRED));
    }

    fn on_success(&mut self, ledger: &mut Ledger, submitted: &mut Submitted, outcome: &Outcome) {
        if let Some(kind) = submitted.short_kind {
            ledger.stayed_short[kind] += 1;
        }
        if let Delivery::Memory { address, on_gpu } = outcome.delivery {
            submitted.hold = Some(Span { address, len: outcome.len, on_gpu });
        }
        match submitted.call {
            Call::Connect { node, .. } => self.peers.extend(outcome.peer.map(|peer| (peer, Some(node), None))),
            Call::Send { .. } | Call::Publish { .. } | Call::Put { .. } => ledger.on_send_succeeded(submitted.number),
            Call::Recv { sink, .. } | Call::Get { sink, .. } => {
                if let Call::Recv { .. } = submitted.call {
                    submitted.number = outcome.tag as usize;
                    let last =
                        self.peers.iter_mut().find(|(peer, ..)| Some(*peer) == outcome.peer).map(|(.., last)| last);
                    let is_in_order = last.is_none_or(|last| last.replace(submitted.number) < Some(submitted.number));
                    assert!(is_in_order || ledger.trusts_nobody, "message {} came out of order", submitted.number);
                }
                ledger.on_taken(submitted.number, outcome.len, self.node_of(outcome.peer));
                if sink == Sink::Copy {
                    ledger.check_bytes(submitted.number, &read(submitted.buffers[0])[..outcome.len]);
                }
            }
            Call::Release { .. } => ledger.check_bytes(submitted.number, &submitted.lent_bytes),
            Call::Pull { peer, key, .. } => {
                ledger.direct_pulls += usize::from(outcome.path == Some(Path::Direct));
                let offer = ledger.check_pull(self.node_of(Some(peer)), key, &submitted.buffers[..LAYERS]);
                for release in self.ops.iter_mut().flatten().filter(|other| other.generation < submitted.generation) {
                    if matches!(release.call, Call::EndLease { readers: None, .. })
                        && release.call.asks() == Some((peer, key))
                    {
                        release.overtaken_by.extend(offer);
                    }
                }
            }
            Call::EndLease { .. } => {
                let was_read_later = submitted.overtaken_by.iter().any(|&offer| ledger.is_latest_offer(offer));
                assert!(!was_read_later, "a pull made after a release has read the offer that it released");
            }
            Call::Reserve { .. } | Call::Offer { .. } | Call::OfferLayers { .. } | Call::Renew { .. } => {}
        }
    }

    /// Once all has come to rest: no request that is first under its key still waits for an offer that is whole.
    pub(super) fn check_none_is_forgotten(&self, callers: &[Self]) {
        let unfinished = |caller: &Self| {
            Vec::from_iter(caller.ops.iter().flatten().filter(|it| !it.steps.has(Steps::COMPLETED)).cloned())
        };
        let own = unfinished(self);
        for (request, (peer, key)) in own.iter().filter_map(|it| Some((it, it.call.asks()?))) {
            let is_first = own
                .iter()
                .all(|other| other.call.asks() != Some((peer, key)) || other.generation >= request.generation);
            let offers = self.node_of(Some(peer)).map(|owner| unfinished(&callers[owner])).unwrap_or_default();
            let is_offered = offers
                .iter()
                .any(|it| matches!(it.call, Call::Offer { key: same, layers_ready: LAYERS, .. } if same == key));
            assert!(
                !(is_first && is_offered),
                "{:?} of node {} waits for an offer that is there",
                request.call,
                self.index
            );
        }
    }

    /// Checks that no more of the pool is taken than the operations in progress can account for.
    pub(super) fn check_credit(&self, node: &Node, max_links: usize) {
        let most = |(_, submitted): (_, &Submitted)| match submitted.call {
            Call::Send { len, .. } | Call::Put { len } | Call::Reserve { len } => len.max(1).next_multiple_of(256),
            Call::Offer { .. } => max_links * OPERATIONS * LAYERS * BLOCKS_PER_OPERATION * PIECE_BYTES,
            _ => 0,
        };
        let (taken, quarantined) =
            (node.gauges.credit_bytes.get() as usize, node.gauges.quarantined_bytes.get() as usize);
        assert!(quarantined <= taken && taken <= self.submitted().map(most).sum(), "credit has leaked");
    }
}

pub(super) fn outcome_in(notice: Notice) -> Option<Outcome> {
    match notice {
        Notice::Done(done) => Some(done.into()),
        Notice::Op(outcome) => Some(outcome),
        _ => None,
    }
}

pub(super) fn check_canary(buffer: Span) {
    assert!(read(buffer) == vec![CANARY; buffer.len], "a buffer was written after it had been reported free");
}
