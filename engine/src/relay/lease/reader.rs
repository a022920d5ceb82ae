//! The reader's side of a lease: pulls, renewals and releases take turns to ask.

use spinlane_ring::returns::Verdict;
use zerocopy::IntoBytes;

use super::key_of;
use super::message::{Answer, Question, reply, verb};
use crate::error::ErrorKind;
use crate::ops::{OpQueue, Path};
use crate::relay::inbound::Finding;
use crate::relay::limits::PASS_BYTES;
use crate::relay::port::Port;
use crate::relay::transfer::{Cx, Queue, Role, Stake};

/// How far one operation has come.
#[derive(Clone, Copy, Default)]
pub(super) struct Ask {
    key_hash: u64,
    /// The offer that has answered it, or 0.
    generation: u64,
    duration_ns: u64,
    /// It asks again once this counter no longer has this count.
    waits_for: Option<(u8, u32)>,
    /// The first layer that it lacks.
    layer: u32,
    /// Where the rounds from that layer end, once the first of them has been answered.
    layers_end: Option<u32>,
    /// The blocks of the round.
    first_block: usize,
    block_count: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Turn {
    #[default]
    Free,
    Asked(u16),
    /// The operation that asked has ended. Its answer counts as a user of the link.
    Orphaned,
    Reading(u16),
}

#[derive(Default)]
pub(super) struct LinkReader {
    /// In the order of their arrival.
    asks: OpQueue,
    turn: Turn,
    asked: u64,
    changes_seen: u64,
    /// An operation that could not ask may be able to now.
    needs_scan: bool,
}

impl super::LinkLeases {
    pub(in crate::relay) fn asks(&mut self) -> &mut OpQueue {
        &mut self.reader.asks
    }
}

impl Port {
    fn reader(&mut self, index: u16) -> &mut LinkReader {
        &mut self.links[index].leases.reader
    }

    fn ask_of(&mut self, op: u16) -> &mut Ask {
        &mut self.leases.asks[usize::from(op)]
    }

    pub(in crate::relay) fn start_ask(&mut self, cx: &mut Cx<'_>, index: u16, op: u16, duration_ns: u64) {
        self.leases.are_used = true;
        self.leases.asks.resize(self.board.slots, Ask::default());
        let key_hash = self.leases.hash(key_of(cx, op));
        let layer = if cx.transfer(op).role == Role::Pull { next_layer(cx, op, 0).unwrap_or(0) } else { 0 };
        *self.ask_of(op) = Ask { key_hash, duration_ns, layer, ..Ask::default() };
        self.bind(cx, op, index);
        self.requeue(cx, op, Queue::Asks);
        self.rescan_asks(index);
        if self.reader(index).turn == Turn::Free {
            self.ask_next(cx, index);
        }
    }

    pub(in crate::relay) fn rescan_asks(&mut self, index: u16) {
        self.reader(index).needs_scan = true;
    }

    pub(super) fn serve_asks(&mut self, cx: &mut Cx<'_>, index: u16) {
        let link = &self.links[index];
        let reader = &link.leases.reader;
        if matches!(reader.turn, Turn::Asked(_) | Turn::Orphaned)
            && link.rings.their_leases().answer.stamp() == reader.asked
        {
            self.take_answer(cx, index);
        }
        if let Turn::Reading(op) = self.reader(index).turn
            && cx.transfer(op).stake == Stake::Claimed
        {
            cx.budget_bytes = PASS_BYTES;
            self.drain(cx, index, op);
        }
        if self.reader(index).turn == Turn::Free && !self.reader(index).asks.is_empty() {
            self.ask_next(cx, index);
        }
    }

    fn ask_next(&mut self, cx: &mut Cx<'_>, index: u16) {
        let changes = self.links[index].rings.their_leases().changes();
        let reader = self.reader(index);
        let has_news = std::mem::replace(&mut reader.changes_seen, changes) != changes;
        let mut next = reader.asks.front().filter(|_| has_news | std::mem::take(&mut reader.needs_scan));
        while let Some(op) = next {
            if self.may_ask(cx, index, op) {
                return self.ask(cx, index, op);
            }
            next = cx.lane.ops.queues.after(op);
        }
    }

    fn may_ask(&mut self, cx: &mut Cx<'_>, index: u16, op: u16) -> bool {
        let (asks, link) = (&self.leases.asks, &self.links[index]);
        let ask = &asks[usize::from(op)];
        if cx.lane.ops.is_gated(op)
            || ask.waits_for.is_some_and(|(counter, count)| link.rings.their_leases().count(counter) == count)
        {
            return false;
        }
        // A release comes after all that was asked under its key before.
        let earlier = std::iter::successors(link.leases.reader.asks.front(), |&other| cx.lane.ops.queues.after(other));
        cx.transfers[usize::from(op)].role != Role::EndLease
            || earlier.take_while(|&other| other != op).all(|other| asks[usize::from(other)].key_hash != ask.key_hash)
    }

    fn ask(&mut self, cx: &mut Cx<'_>, index: u16, op: u16) {
        let transfer = cx.transfer(op);
        let (role, path, on_gpu) = (transfer.role, transfer.insisted, transfer.buffer.on_gpu);
        let verb = match role {
            Role::Pull => verb::PULL,
            Role::Renew => verb::RENEW,
            _ => verb::RELEASE,
        };
        let (mut question, ask) = (Question::new(verb, key_of(cx, op)), self.ask_of(op));
        (question.generation, question.duration_ns, ask.waits_for) = (ask.generation, ask.duration_ns, None);
        if role == Role::Pull {
            (question.path, question.reader_is_on_gpu) = (path.map_or(0, Path::code), on_gpu.into());
            cx.lane.with_plan(op, |_, plan| {
                question.set_terms(&plan.terms);
                question.round_layers = [ask.layer, ask.layers_end.unwrap_or(plan.terms.layers.end)];
                ask.block_count = question.set_positions(&plan.source.ids[ask.first_block..]);
            });
        }
        let link = &mut self.links[index];
        let reader = &mut link.leases.reader;
        (reader.turn, reader.asked, reader.needs_scan) = (Turn::Asked(op), reader.asked + 1, true);
        link.rings.our_leases().question.post(reader.asked, question.used_bytes());
        self.owe_ring(index);
        cx.worked = true;
    }

    fn take_answer(&mut self, cx: &mut Cx<'_>, index: u16) {
        let (link, mut answer) = (&mut self.links[index], Answer::default());
        link.rings.their_leases().answer.read(answer.as_mut_bytes());
        cx.worked = true;
        let Turn::Asked(op) = std::mem::take(&mut link.leases.reader.turn) else {
            link.users -= 1;
            return self.spurn(index, &answer);
        };
        let is_pull = cx.transfer(op).role == Role::Pull;
        let status = match answer.reply {
            reply::NOT_YET => return self.await_change(cx, index, op, &answer),
            reply::PARCEL if is_pull => match self.start_round(cx, index, op, &answer) {
                Ok(()) => return,
                Err(reason) => Err(reason),
            },
            reply::DONE if !is_pull || cx.lane.ops.outcome(op).len == 0 => Ok(()),
            reply::FAILED => Err(ErrorKind::from_code(answer.error as i32).unwrap_or(ErrorKind::Protocol)),
            _ => Err(ErrorKind::Protocol),
        };
        if status == Err(ErrorKind::Protocol) {
            self.condemn(index, ErrorKind::Protocol);
        }
        self.spurn(index, &answer);
        self.end_inbound(cx, op, status);
    }

    /// Gives back the parcel of an answer, if it has one, unread.
    fn spurn(&mut self, index: u16, answer: &Answer) {
        if answer.reply == reply::PARCEL {
            self.give_back(index, answer.parcel(), Verdict::Abandoned);
        }
    }

    /// The answer holds for every pull under the same key that needs a layer which is not ready.
    /// Those behind it were made before the answer came, but the counter covers what has changed.
    fn await_change(&mut self, cx: &mut Cx<'_>, index: u16, op: u16, answer: &Answer) {
        let (key_hash, mut next) = (self.ask_of(op).key_hash, Some(op));
        if answer.generation != 0 {
            self.ask_of(op).generation = answer.generation;
        }
        while let Some(other) = next {
            let ask = self.ask_of(other);
            let is_alike = cx.transfer(other).role == Role::Pull
                && ask.key_hash == key_hash
                && ask.layer >= answer.layers_end
                && [0, answer.generation].contains(&ask.generation);
            if other == op || is_alike {
                ask.waits_for = Some((answer.counter as u8, answer.count));
            }
            next = cx.lane.ops.queues.after(other);
        }
        self.rescan_asks(index);
    }

    fn start_round(&mut self, cx: &mut Cx<'_>, index: u16, op: u16, answer: &Answer) -> Result<(), ErrorKind> {
        let ask = self.ask_of(op);
        let (layers, blocks) = (ask.layer..answer.layers_end, ask.first_block..ask.first_block + ask.block_count);
        let len = cx.lane.with_plan(op, |_, plan| {
            let is_in_range = ask.layers_end.map_or(layers.end <= plan.terms.layers.end, |end| end == layers.end);
            if is_in_range { plan.select_round(layers, blocks) } else { 0 }
        });
        (ask.generation, ask.layers_end) = (answer.generation, Some(answer.layers_end));
        cx.transfer(op).buffer.len = len;
        match self.inspect(cx, index, op, answer.parcel()) {
            Finding::Ready(found) if found.len == len && len > 0 => self.begin_reading(cx, index, op, found),
            Finding::Gone => return Err(ErrorKind::Stale),
            Finding::Unsuitable { reason: ErrorKind::PathUnavailable, .. } => return Err(ErrorKind::PathUnavailable),
            _ => return Err(ErrorKind::Protocol),
        }
        self.reader(index).turn = Turn::Reading(op);
        Ok(())
    }

    /// A round has been read and returned. Says whether the pull needs another.
    pub(in crate::relay) fn start_next_round(&mut self, cx: &mut Cx<'_>, index: u16, op: u16) -> bool {
        let ask = self.ask_of(op);
        ask.first_block += ask.block_count;
        if ask.first_block == cx.lane.ops.plan(op).source.ids.len() {
            let Some(layer) = ask.layers_end.take().and_then(|end| next_layer(cx, op, end)) else { return false };
            (ask.layer, ask.first_block) = (layer, 0);
        }
        let transfer = cx.transfer(op);
        (transfer.window, transfer.queued, transfer.copied, transfer.strides) = (None, 0, 0, 0);
        self.reader(index).turn = Turn::Free;
        true
    }

    /// An operation has ended, and gives up its turn if it has it.
    pub(in crate::relay) fn leave_asks(&mut self, index: u16, op: u16) {
        let link = &mut self.links[index];
        let reader = &mut link.leases.reader;
        reader.needs_scan = true;
        if reader.turn == Turn::Asked(op) && !link.severed {
            (reader.turn, link.users) = (Turn::Orphaned, link.users + 1);
        } else if [Turn::Asked(op), Turn::Reading(op)].contains(&reader.turn) {
            reader.turn = Turn::Free;
        }
    }

    /// No answer will come over a link that is severed.
    pub(in crate::relay) fn stop_awaiting_answer(&mut self, index: u16) {
        let link = &mut self.links[index];
        if link.leases.reader.turn == Turn::Orphaned {
            (link.leases.reader.turn, link.users) = (Turn::Free, link.users - 1);
        }
    }
}

/// The first layer from `start` on that a pull wants.
fn next_layer(cx: &mut Cx<'_>, op: u16, start: u32) -> Option<u32> {
    cx.lane.with_plan(op, |_, plan| {
        plan.cache.as_ref()?.first_layer(plan.terms.group, start.max(plan.terms.layers.start)..plan.terms.layers.end)
    })
}
