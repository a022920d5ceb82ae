//! One run: a stretch of random steps and faults, and then a calm in which everything must end.

use std::hash::{DefaultHasher, Hash};

use super::caller::{Call, Caller, IssuedTicket, Submitted, check_canary, outcome_in};
use super::control::ControlThreads;
use super::ledger::Ledger;
use super::network::SharedSwitch;
use super::node::{LAYERS, Node, NodeSettings, OPERATIONS, PEER_TIMEOUT_NS};
use super::random::Choices;
use crate::error::ErrorKind;
use crate::ops::limits::MAX_INLINE_BYTES;
use crate::ops::{Flags, Path, Sender, Sink, Steps};
use crate::relay::to_endpoint::ToEndpoint;
use crate::relay::transport::nixl::link::agent_name;
use crate::relay::wire::features::Features;
use crate::sys::NEVER;
use crate::sys::virtual_time::{self, VirtualTime};

const MAX_LINKS: usize = 64;

pub(super) struct World {
    nodes: Vec<Option<Node>>,
    callers: Vec<Caller>,
    /// For how many more steps each node's lane is not polled, and its whole process is stopped.
    unpolled: Vec<usize>,
    stopped: Vec<usize>,
    control: ControlThreads,
    pub(super) switch: SharedSwitch,
    pub(super) ledger: Ledger,
    tickets: Vec<IssuedTicket>,
    choices: Choices,
    /// The pairs of nodes that share no host, as bits by the sum of their indices.
    distant_pairs: usize,
    /// A step is a fault once in this many.
    fault_rarity: usize,
    /// The forms that callers use, as bits: the channel, tickets and leases.
    forms: usize,
    /// Whether callers mostly trade inline messages with one peer, as a sole link needs.
    is_simple: bool,
    /// Of everything that callers have heard, and when.
    pub(super) digest: DefaultHasher,
    pub(super) is_traced: bool,
    _time: VirtualTime,
}

impl World {
    pub(super) fn new(seed: u64, features: Features) -> Self {
        let (time, mut choices, switch) = (VirtualTime::start(seed), Choices::new(seed), SharedSwitch::default());
        switch.lock().reports_resets = choices.one_in(2);
        let (count, distant_pairs, is_large) =
            (2 + choices.below(2), choices.pick(&[0, !0, !0, 0b0110]), choices.one_in(32));
        let is_simple = seed.is_multiple_of(8);
        let distant_pairs = if is_simple { 0 } else { distant_pairs };
        let features = if choices.one_in(4) { Features(features.0 & !Features::LEASE_STREAM.0) } else { features };
        let mut make_node = |index: usize| {
            let settings = NodeSettings {
                pool_bytes: if is_large { 512 << 10 } else { choices.pick(&[8 << 10, 16 << 10, 64 << 10]) },
                quota_percent: choices.pick(&[25, 50, 100]),
                max_message_bytes: if is_large { 600 << 10 } else { 20 << 10 },
                has_nixl: distant_pairs != 0,
                is_registered: choices.one_in(2),
                is_direct: choices.one_in(2),
                features,
                scans_in_parts: choices.one_in(3),
                has_short_path: !(seed + index as u64).is_multiple_of(5),
            };
            Some(Node::new(settings, &switch).expect("a node can be made"))
        };
        Self {
            nodes: (0..count).map(&mut make_node).collect(),
            callers: (0..count).map(Caller::new).collect(),
            unpolled: vec![0; count],
            stopped: vec![0; count],
            control: ControlThreads::default(),
            switch,
            ledger: Ledger::default(),
            tickets: Vec::new(),
            distant_pairs,
            fault_rarity: choices.pick(&[8, 30, 30, 200]),
            forms: if is_simple { 1 } else { choices.pick(&[1, 2, 3, 4, 4, 4, 5, 6, 7]) },
            is_simple,
            choices,
            digest: DefaultHasher::new(),
            is_traced: false,
            _time: time,
        }
    }

    fn trace(&self, index: usize, what: impl std::fmt::Debug) {
        if self.is_traced {
            println!("{:>12} ns, node {index}: {what:?}", crate::sys::now_ns());
        }
    }

    fn is_distant(&self, one: usize, other: usize) -> bool {
        self.distant_pairs >> (one + other) & 1 == 1
    }

    /// Links every pair of nodes, without faults.
    pub(super) fn connect_all(&mut self) {
        for (index, node) in (0..self.nodes.len()).flat_map(|index| (0..index).map(move |node| (index, node))) {
            self.submit(index, Call::Connect { node, over_nixl: self.is_distant(index, node) }, NEVER);
        }
        self.run_until_quiet();
    }

    /// Takes one random step, and checks the promises.
    pub(super) fn step(&mut self) {
        let index = self.choices.below(self.nodes.len());
        self.unpolled.iter_mut().chain(&mut self.stopped).for_each(|steps| *steps = steps.saturating_sub(1));
        let (runs, is_polled) = (self.stopped[index] == 0, self.stopped[index] == 0 && self.unpolled[index] == 0);
        virtual_time::advance(self.choices.below(20_000) as u64);
        match self.choices.below(16) {
            _ if self.choices.one_in(self.fault_rarity) => self.inject_fault(index),
            0..=2 if is_polled => self.make_call(index),
            3..=6 if is_polled => self.nodes[index].iter_mut().for_each(Node::poll),
            7..=8 if is_polled => drop(self.nodes[index].as_mut().map(Node::pass)),
            9 if is_polled && self.choices.one_in(4) => self.pass_without_agent(index),
            9 if runs => self.control.run(&self.nodes, index),
            10..=13 => self.switch.lock().deliver(if self.choices.one_in(8) { self.choices.below(4) } else { 0 }),
            _ => drop(self.switch.lock().advance_read(&mut self.choices)),
        }
        self.check(index);
    }

    /// Another thread has the agent. A receive over NIXL that succeeded now could not tell its sender, and its
    /// caller need never poll again.
    fn pass_without_agent(&mut self, index: usize) {
        let Some(node) = &mut self.nodes[index] else { return };
        let Some((agent, _)) = node.nixl.clone() else { return };
        let _held = agent.lock();
        // Closing waits for the agent.
        if !node.core.lane.is_empty() {
            return;
        }
        node.pass();
        let (caller, notices) = (&self.callers[index], Vec::from_iter(node.lane.ops.notices.iter().copied()));
        for notice in notices {
            if let Some(outcome) = outcome_in(notice)
                && (outcome.status, outcome.path) == (Ok(()), Some(Path::Inline))
                && let Some(Submitted { call: Call::Recv { .. }, steps, .. }) = caller.ops[usize::from(outcome.op)]
                && let Some(sender) = caller.node_of(outcome.peer).filter(|_| !steps.has(Steps::COMPLETED))
            {
                assert!(!self.is_distant(index, sender), "a receive succeeded, and its sender cannot be told");
            }
        }
    }

    /// Lets a node's caller hear what has happened.
    fn check(&mut self, index: usize) {
        self.nodes[index].iter().for_each(|node| self.callers[index].count_promotions(node, &mut self.ledger));
        while let Some(notice) = self.nodes[index].as_mut().and_then(|node| node.lane.ops.notices.pop_front()) {
            self.trace(index, notice);
            if let Some(outcome) = outcome_in(notice) {
                (crate::sys::now_ns(), index, outcome.op, outcome.status, outcome.len, outcome.path)
                    .hash(&mut self.digest);
            }
            self.callers[index].on_notice(&mut self.ledger, notice);
        }
        self.nodes[index].iter().for_each(|node| self.callers[index].check_credit(node, MAX_LINKS));
    }

    fn submit(&mut self, index: usize, call: Call, timeout_ns: u64) {
        self.trace(index, (call, timeout_ns));
        let flags = Flags::default()
            .with(Flags::BLOCKING, self.choices.one_in(4))
            .with(Flags::REPORTS_COPY, self.choices.one_in(2));
        if let Some(node) = &mut self.nodes[index] {
            // A get picks a link, which unread mail may have ended, so a lane reads its mail first.
            if let Call::Get { .. } = call {
                node.relay.read_mail(&mut node.lane);
                self.check(index);
            }
        }
        if let Some(node) = &mut self.nodes[index] {
            self.tickets.extend(self.callers[index].submit(node, &mut self.ledger, call, flags, timeout_ns));
        }
        self.check(index);
    }

    fn make_call(&mut self, index: usize) {
        let timeout_ns = self.choices.pick(&[NEVER, NEVER, 0, 100_000, 1_000_000, 3_000_000, 200_000_000]);
        match self.choose_call(index) {
            Some(call) => self.submit(index, call, timeout_ns),
            None => self.drop_a_hold(index),
        }
    }

    fn choose_call(&mut self, index: usize) -> Option<Call> {
        let settings = self.nodes[index].as_ref()?.settings;
        let other = (index + 1 + self.choices.below(self.nodes.len() - 1)) % self.nodes.len();
        let recent_tickets = self.tickets.iter().rev().filter(|ticket| ticket.owner != index).take(3).copied();
        let ticket = self.choices.pick_any(recent_tickets).map(|ticket| (ticket, self.is_distant(index, ticket.owner)));
        let (over_nixl, caller, choices) = (self.is_distant(index, other), &self.callers[index], &mut self.choices);
        let peer = choices.pick_any(caller.peers.iter().map(|&(peer, ..)| peer));
        if self.is_simple && !choices.one_in(12) {
            let (peer, len) = (caller.peers.first()?.0, choices.below(MAX_INLINE_BYTES + 1));
            let room = if choices.one_in(16) { len } else { settings.max_message_bytes };
            return Some(
                choices.pick(&[Call::Send { peer, len }, Call::Recv { from: peer.into(), sink: Sink::Copy, room }]),
            );
        }
        let longest = choices.pick(&[1, 200, 1000, 6000, settings.max_message_bytes]);
        let (len, key) = (choices.below(longest + 1), choices.below(2) as u8);
        let sink = choices.pick(&[Sink::Copy, Sink::Copy, Sink::Copy, Sink::Copy, Sink::Borrow, Sink::Discard]);
        let mut find = |is_wanted: &dyn Fn(u16, Call, bool) -> bool| {
            let is_usable = |steps: Steps, is_held: bool| is_held || !steps.has(Steps::COMPLETED);
            let found = caller.submitted().filter(|(op, it)| {
                is_usable(it.steps, it.hold.is_some()) && is_wanted(*op, it.call, it.hold.is_some())
            });
            choices.pick_any(found.map(|(op, _)| op))
        };
        let reservation =
            find(&|op, call, is_held| is_held && matches!(call, Call::Reserve { .. }) && !caller.is_published(op));
        let loan = find(&|_, call, is_held| is_held && !matches!(call, Call::Reserve { .. }));
        let offer = find(&|_, call, _| matches!(call, Call::Offer { .. }));
        let form = choices.pick_any((0..3).filter(|form| self.forms >> form & 1 == 1))?;
        let any = Sender::Any(self.nodes[index].as_ref()?.core.endpoint);
        Some(match (form, choices.below(16)) {
            (_, 0) if peer.is_none() || choices.one_in(16) => Call::Connect { node: other, over_nixl },
            (0 | 1, 0 | 15) => Call::Release { loan: loan? },
            (0, 1..=6) => Call::Send { peer: peer?, len },
            (0, 7..=12) => {
                let room = if choices.one_in(8) { len } else { settings.max_message_bytes };
                Call::Recv { from: peer.filter(|_| !choices.one_in(3)).map_or(any, Sender::Peer), sink, room }
            }
            (0, 13) => Call::Publish { peer: peer?, reservation: reservation? },
            (0, 14) => Call::Reserve { len: len.clamp(1, settings.pool_bytes / 2) },
            (1, 1..=6) => Call::Put { len: len.min(settings.pool_bytes) },
            (1, 7..=14) => ticket.map(|(ticket, over_nixl)| Call::Get { ticket, sink, over_nixl })?,
            (2, 0..=3) => Call::Offer {
                key,
                readers: choices.pick(&[1, 1, 2]),
                layers_ready: choices.below(LAYERS + 1),
                is_once: choices.one_in(24),
            },
            (2, 4..=5) => Call::OfferLayers { offer: offer? },
            (2, 6..=11) => Call::Pull {
                peer: peer?,
                key,
                path: choices.one_in(3).then(|| choices.pick(&[Path::Nixl, Path::Nixl, Path::Direct, Path::HostSlot])),
                is_background: choices.one_in(5),
                copy_timeout_ns: choices.one_in(4).then(|| choices.pick(&[NEVER, 100_000, 200_000_000])),
            },
            (2, 12) => Call::Renew { peer: peer?, key },
            (2, _) => Call::EndLease { peer: peer?, key, readers: choices.one_in(4).then(|| choices.pick(&[1, 2, 3])) },
            _ => return None,
        })
    }

    fn drop_a_hold(&mut self, index: usize) {
        let caller = &mut self.callers[index];
        let held =
            caller.submitted().filter(|&(op, it)| it.hold.is_some() && !caller.is_published(op)).map(|(op, _)| op);
        if let (Some(op), Some(node)) = (self.choices.pick_any(held), &mut self.nodes[index]) {
            caller.ops[usize::from(op)].iter_mut().for_each(|submitted| submitted.hold = None);
            node.relay.on_hold_dropped(&mut node.lane, op);
            self.trace(index, ("drop", op));
        }
        self.check(index);
    }

    fn cancel(&mut self, index: usize, op: u16) {
        self.trace(index, ("cancel", op));
        if let Some(node) = &mut self.nodes[index]
            && self.callers[index].ops[usize::from(op)].as_ref().is_some_and(|it| !it.steps.has(Steps::COMPLETED))
        {
            node.relay.promote_all(&mut node.lane);
            node.relay.abort(&mut node.lane, op, ErrorKind::Cancelled);
        }
        self.check(index);
    }

    fn inject_fault(&mut self, index: usize) {
        let Some(node) = &self.nodes[index] else { return };
        let (fault, peer) =
            (self.choices.below(64), self.choices.pick_any(self.callers[index].peers.iter().map(|peer| peer.0)));
        match fault {
            0 => self.kill(index),
            1 => {
                node.core.post(ToEndpoint::Close);
                self.control.close_sockets(index);
            }
            2..=3 => peer.into_iter().for_each(|peer| node.core.post(ToEndpoint::Disconnect(peer))),
            4..=7 => self.stopped[index] = self.choices.below(150),
            8..=17 => self.unpolled[index] = self.choices.below(150),
            18..=27 => virtual_time::advance(self.choices.pick(&[1_000_000, 120_000_000, 300_000_000])),
            _ => {
                let op = self.choices.below(OPERATIONS) as u16;
                self.cancel(index, op);
            }
        }
        self.trace(index, ("fault", fault));
    }

    fn kill(&mut self, index: usize) {
        if let Some(node) = self.nodes[index].take() {
            self.switch.lock().lose_last_notifications(&agent_name(node.profile.incarnation), self.choices.below(3));
            self.control.close_sockets(index);
            self.callers[index] = Caller::new(index);
        }
    }

    /// Runs everything, without delays, until nothing moves.
    fn run_until_quiet(&mut self) {
        for _ in 0..10_000 {
            let mut worked = false;
            for index in 0..self.nodes.len() {
                self.control.run(&self.nodes, index);
                worked |= self.nodes[index].as_mut().is_some_and(Node::last_pass);
                self.check(index);
                let mut switch = self.switch.lock();
                while !switch.in_flight.is_empty() || switch.advance_read(&mut self.choices) {
                    switch.deliver(0);
                    worked = true;
                }
            }
            if !worked && self.nodes.iter().flatten().all(|node| node.shm_control.is_empty()) {
                return;
            }
        }
        panic!("the lanes never come to rest");
    }

    /// Runs for long enough that every death has been noticed.
    fn outwait_peer_timeout(&mut self) {
        for _ in 0..8 {
            virtual_time::advance(PEER_TIMEOUT_NS / 5);
            self.run_until_quiet();
        }
    }

    /// Cancels the operations that `is_unwanted` picks, and lets go of every reservation and loan that can be.
    fn give_up(&mut self, is_unwanted: impl Fn(Call) -> bool) {
        for (index, op) in (0..self.nodes.len()).flat_map(|index| (0..OPERATIONS).map(move |op| (index, op))) {
            if self.callers[index].ops[op].as_ref().is_some_and(|submitted| is_unwanted(submitted.call)) {
                self.cancel(index, op as u16);
            }
            self.drop_a_hold(index);
        }
        self.run_until_quiet();
    }

    /// Ends the faults, and checks that every send ends once its peer receives, that every other
    /// operation can be cancelled, and that all credit comes back.
    pub(super) fn finish(&mut self) {
        let is_send = |call| matches!(call, Call::Send { .. } | Call::Publish { .. });
        // Other forms could keep the pool from a pull.
        if self.forms == 0b100 && !self.ledger.trusts_nobody {
            self.outwait_peer_timeout();
            self.callers.iter().for_each(|caller| caller.check_none_is_forgotten(&self.callers));
        }
        self.give_up(|call| !is_send(call));
        self.outwait_peer_timeout();
        for round in 0..4 * OPERATIONS {
            // A send that must be whole may wait for the room of a reservation that is published behind it.
            self.give_up(|call| !is_send(call) || (round >= 2 * OPERATIONS && matches!(call, Call::Publish { .. })));
            // A lane that is full of sends cannot receive, so one of them must go.
            for index in 0..self.nodes.len() {
                if self.callers[index].ops.iter().all(Option::is_some) {
                    (0..OPERATIONS as u16).for_each(|op| self.cancel(index, op));
                }
                let Some(node) = &self.nodes[index] else { continue };
                let (from, room) = (Sender::Any(node.core.endpoint), node.settings.max_message_bytes);
                self.submit(index, Call::Recv { from, sink: Sink::Copy, room }, NEVER);
            }
            self.run_until_quiet();
            virtual_time::advance(PEER_TIMEOUT_NS / 5);
            if !self.callers.iter().flat_map(Caller::submitted).any(|(_, submitted)| is_send(submitted.call)) {
                break;
            }
        }
        // A peer that lies may keep its own parcels for as long as it stays connected.
        let may_hang = self.ledger.trusts_nobody;
        self.give_up(|call| may_hang || !is_send(call));
        self.give_up(|_| false);
        for (node, caller) in
            self.nodes.iter().zip(&self.callers).filter_map(|(node, caller)| Some((node.as_ref()?, caller)))
        {
            let left = Vec::from_iter(caller.submitted().map(|(op, submitted)| (op, submitted.call, submitted.steps)));
            assert!(left.is_empty() || may_hang, "operations of node {} never end: {left:?}", caller.index);
            for op in (0..OPERATIONS as u16).filter(|&op| caller.ops[usize::from(op)].is_none()) {
                check_canary(node.buffer(op, node.settings.max_message_bytes));
                (0..LAYERS).for_each(|layer| check_canary(node.blocks(op, layer)));
            }
        }
    }

    /// The nodes that have died, as bits.
    pub(super) fn dead_nodes(&self) -> u8 {
        self.nodes.iter().zip(0..).map(|(node, index)| u8::from(node.is_none()) << index).sum()
    }
}
