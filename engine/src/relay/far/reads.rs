//! One-sided reads: straight into registered memory, or through staging buffers.

use std::collections::VecDeque;

use super::Ranges;
use super::fabric::Wires;
use crate::error::ErrorKind;
use crate::kv::{RangeCursor, next_run};
use crate::memory::{Pool, Span};
use crate::relay::limits::PASS_BYTES;
use crate::relay::port::Port;
use crate::relay::transfer::{Cx, Role};
use crate::sys::nixl::Request;

const STAGE_BYTES: usize = 512 << 10;
const STAGES: usize = 64;
pub(super) const STAGING_BYTES: usize = STAGES * STAGE_BYTES;
/// Nothing stops a read, so this is also what a peer that is cut off can tie up.
const STAGES_PER_LINK: usize = 4;
const READS_PER_LINK: usize = 16;
const READS_PER_PASS: usize = 16;
/// Some transports copy within the call that posts.
const MAX_READ_BYTES: usize = 4 << 20;
const MAX_RUNS: usize = 256;
const SPARE_REQUESTS: usize = 32;

pub(super) struct Reads {
    /// By operation.
    courses: Box<[Course]>,
    /// The operations that have bytes left to ask for, oldest first.
    waiting: VecDeque<u16>,
    /// In the order of their posting.
    flights: Vec<Flight>,
    /// Finished requests of one run, with their links. A loop over the same buffers posts them again.
    spares: VecDeque<(u16, [usize; 3], Request)>,
    free_stages: Vec<Span>,
    runs: Vec<[usize; 3]>,
    _staging: Pool,
}

#[derive(Clone, Copy, Default)]
struct Course {
    is_started: bool,
    is_direct: bool,
    is_pages: bool,
    /// The bytes that have been asked for.
    fetched: usize,
}

struct Flight {
    link: u16,
    /// None once a staged read's operation has ended.
    op: Option<u16>,
    /// None once the read is over.
    request: Option<Request>,
    /// The read, if it is one run.
    run: Option<[usize; 3]>,
    /// The staging buffer, cut to the read's length.
    stage: Option<Span>,
    /// How far the operation has come once these bytes are in place.
    progress: usize,
}

impl Reads {
    pub(super) fn new(staging: Pool, operations: usize) -> Self {
        Self {
            courses: vec![Course::default(); operations].into(),
            waiting: VecDeque::with_capacity(operations),
            flights: Vec::with_capacity(4 * STAGES),
            spares: VecDeque::with_capacity(SPARE_REQUESTS),
            free_stages: (0..STAGES).filter_map(|stage| staging.span.part(stage * STAGE_BYTES, STAGE_BYTES)).collect(),
            runs: Vec::with_capacity(MAX_RUNS),
            _staging: staging,
        }
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.flights.is_empty()
    }

    pub(super) fn has_flight_on(&self, link: u16) -> bool {
        self.flights.iter().any(|flight| flight.link == link)
    }

    pub(super) fn plan(&mut self, op: u16, is_direct: bool, is_pages: bool) {
        self.courses[usize::from(op)] = Course { is_direct, is_pages, ..Course::default() };
    }

    /// Says whether the operation is new.
    pub(super) fn start(&mut self, op: u16) -> bool {
        let is_new = !std::mem::replace(&mut self.courses[usize::from(op)].is_started, true);
        self.waiting.extend(is_new.then_some(op));
        is_new
    }

    /// Asks for no more, and cuts the operation loose from its staged reads.
    pub(super) fn stop(&mut self, op: u16) {
        if std::mem::take(&mut self.courses[usize::from(op)].is_started) {
            self.waiting.iter().position(|&other| other == op).map(|position| self.waiting.remove(position));
            for flight in self.flights.iter_mut().filter(|flight| flight.stage.is_some()) {
                flight.op.take_if(|other| *other == op);
            }
        }
    }

    pub(super) fn release_spares(&mut self, wires: &mut Wires, link: u16) {
        while let Some((.., request)) =
            self.spares.iter().position(|spare| spare.0 == link).and_then(|position| self.spares.remove(position))
        {
            wires.agent.release(request);
        }
    }

    fn has_room(&self, link: u16, is_direct: bool) -> bool {
        let flights = || self.flights.iter().filter(|flight| flight.link == link);
        let may_stage = || {
            !self.free_stages.is_empty() && flights().filter(|flight| flight.stage.is_some()).count() < STAGES_PER_LINK
        };
        flights().count() < READS_PER_LINK && (is_direct || may_stage())
    }
}

/// Lists the next runs between two cursors, each within one registration at either end.
fn list_runs(
    (from, remote, from_gpu): (&mut dyn RangeCursor, &Ranges, bool),
    (to, local, to_gpu): (&mut dyn RangeCursor, &Ranges, bool),
    mut max_bytes: usize,
    runs: &mut Vec<[usize; 3]>,
) -> Option<()> {
    runs.clear();
    while max_bytes > 0 && runs.len() < MAX_RUNS {
        let room = remote.room(from.peek()?.0, from_gpu)?.min(local.room(to.peek()?.0, to_gpu)?);
        let run @ [.., len] = next_run(from, to, room.min(max_bytes))?;
        max_bytes -= len;
        runs.push(run);
    }
    Some(())
}

impl Port {
    pub(super) fn advance_reads(&mut self, cx: &mut Cx<'_>, wires: &mut Wires) {
        let (mut position, mut posts, mut full_link) = (0, 0, None);
        while let Some(&op) = self.far().reads.waiting.get(position).filter(|_| posts < READS_PER_PASS) {
            let (reads, Some(index)) = (&self.far().reads, cx.transfer(op).link) else { break };
            if full_link == Some(index) || !reads.has_room(index, reads.courses[usize::from(op)].is_direct) {
                (position, full_link) = (position + 1, Some(index));
                continue;
            }
            match self.post_next(cx, wires, index, op) {
                Ok(has_posted) => posts += usize::from(has_posted),
                Err(reason) => self.fail_read(cx, index, op, reason),
            }
            let reads = &mut self.far().reads;
            if reads.waiting.get(position) == Some(&op) {
                match reads.courses[usize::from(op)].fetched == cx.transfer(op).buffer.len {
                    true => drop(reads.waiting.remove(position)),
                    false => position += 1,
                }
            }
        }
        self.land_flights(cx, wires);
    }

    fn fail_read(&mut self, cx: &mut Cx<'_>, index: u16, op: u16, reason: ErrorKind) {
        match reason {
            ErrorKind::PeerGone => self.links[index].far().is_lost = true,
            ErrorKind::Protocol => self.condemn(index, reason),
            _ => {}
        }
        cx.worked = true;
        self.end_inbound(cx, op, Err(reason));
    }

    /// Posts a read of what the owner has written since the last, and says whether there was any.
    fn post_next(&mut self, cx: &mut Cx<'_>, wires: &mut Wires, index: u16, op: u16) -> Result<bool, ErrorKind> {
        let (link, transfer) = (&mut self.links[index], &cx.transfers[usize::from(op)]);
        let (Some(far), Some(peer), Some(window)) = (self.far.as_deref_mut(), link.far.as_deref_mut(), transfer.window)
        else {
            return Ok(false);
        };
        let (reads, buffer, descriptor) =
            (&mut far.reads, transfer.buffer, link.remote.board.descriptor(transfer.parcel.slot));
        let Course { is_direct, is_pages, fetched, .. } = reads.courses[usize::from(op)];
        if !descriptor.is_intact(transfer.parcel) {
            return Err(if transfer.role == Role::Get { ErrorKind::Stale } else { ErrorKind::Aborted });
        }
        let written = descriptor.written().map_or(0, |written| buffer.len.min(written as usize));
        if written <= fetched {
            return Ok(false);
        }
        let offset = fetched % window.len;
        let max_bytes =
            (written - fetched).min(window.len - offset).min(if is_direct { MAX_READ_BYTES } else { STAGE_BYTES });
        let stage = reads.free_stages.last().copied().filter(|_| !is_direct);
        let mut source = Span { address: window.address.wrapping_add(offset), len: max_bytes, ..window };
        let from: &mut dyn RangeCursor = if is_pages { &mut peer.pages } else { &mut source };
        let (from, to_gpu) = ((from, &peer.card.ranges, window.on_gpu), is_direct && buffer.on_gpu);
        let list = |to: &mut dyn RangeCursor| list_runs(from, (to, &far.ranges, to_gpu), max_bytes, &mut reads.runs);
        match stage {
            Some(mut stage) => list(&mut stage),
            None if transfer.role == Role::Pull => cx.lane.with_plan(op, |_, plan| list(&mut plan.destination)),
            None => list(&mut Span { address: buffer.address + fetched, ..buffer }),
        }
        .ok_or(ErrorKind::Protocol)?;

        let (len, run) =
            (reads.runs.iter().map(|[.., len]| len).sum::<usize>(), (reads.runs.len() == 1).then(|| reads.runs[0]));
        let spare = reads.spares.iter().position(|spare| (spare.0, Some(spare.1)) == (index, run));
        let request = match spare.and_then(|position| reads.spares.remove(position)) {
            Some((.., request)) => request,
            None => {
                let (from, to) = (window.on_gpu.then_some(peer.card.gpu), to_gpu.then_some(wires.card.gpu));
                // The runs have been checked, so NIXL has dropped the peer.
                wires.agent.prepare_read(&peer.agent, from, to, &reads.runs).map_err(|_| ErrorKind::PeerGone)?
            }
        };
        // SAFETY: the flight keeps its staging buffer, or keeps its operation copying, until the read is over.
        if let Err(reason) = unsafe { wires.agent.post(&request) } {
            wires.agent.release(request);
            return Err(reason);
        }
        match stage {
            Some(_) => drop(reads.free_stages.pop()),
            None => cx.lane.ops.begin_copy(op),
        }
        let (stage, progress) = (stage.map(|stage| Span { len, ..stage }), fetched + len);
        reads.flights.push(Flight { link: index, op: Some(op), request: Some(request), run, stage, progress });
        reads.courses[usize::from(op)].fetched = progress;
        cx.worked = true;
        Ok(true)
    }

    /// Passes on the reads that are over, in the order of each operation's.
    fn land_flights(&mut self, cx: &mut Cx<'_>, wires: &mut Wires) {
        let mut position = 0;
        while position < self.far().reads.flights.len() {
            // Such a read stays held until the agent is shut.
            let link = self.far().reads.flights[position].link;
            let may_go_on = !wires.unloaded.is_empty() && wires.unloaded.contains(&self.links[link].remote.incarnation);
            let reads = &mut self.far().reads;
            let (earlier, [flight, ..]) = reads.flights.split_at_mut(position) else { break };
            let (index, op, progress) = (flight.link, flight.op, flight.progress);
            let is_unread =
                |other: &Flight, cx: &mut Cx<'_>| other.op.is_some_and(|op| cx.transfer(op).queued < other.progress);
            let waits_for_turn = earlier.iter().any(|other| other.op == op && is_unread(other, cx));
            let status = flight
                .request
                .as_ref()
                .map_or(Ok(true), |request| if waits_for_turn { Ok(false) } else { wires.agent.is_done(request) });

            if status == Ok(false) || (status.is_err() && may_go_on) {
                position += 1;
                continue;
            }
            match (flight.request.take(), flight.run.filter(|_| status.is_ok())) {
                (Some(request), Some(run)) => {
                    if reads.spares.len() == SPARE_REQUESTS {
                        reads.spares.pop_front().into_iter().for_each(|(.., oldest)| wires.agent.release(oldest));
                    }
                    reads.spares.push_back((index, run, request));
                }
                (request, _) => request.into_iter().for_each(|request| wires.agent.release(request)),
            }
            let stage = flight.stage;
            if let Some(op) = op {
                let landed = match stage {
                    Some(stage) => status.and_then(|_| self.empty_stage(cx, op, stage, progress)),
                    None => {
                        cx.lane.ops.end_copy(op);
                        (cx.transfer(op).queued, cx.worked) = (progress, true);
                        status.map(|_| self.on_drained(cx, op, progress))
                    }
                };
                landed.unwrap_or_else(|reason| self.fail_read(cx, index, op, reason));
            }
            let reads = &mut self.far().reads;
            // The GPU may still be emptying the staging buffer.
            if stage.is_some() && reads.flights[position].op.is_some_and(|op| cx.transfer(op).copied < progress) {
                position += 1;
            } else {
                reads.flights.remove(position);
                reads.free_stages.extend(stage.map(|stage| Span { len: STAGE_BYTES, ..stage }));
            }
        }
    }

    /// Copies on what is left in a staging buffer whose bytes end at `progress`.
    fn empty_stage(&mut self, cx: &mut Cx<'_>, op: u16, stage: Span, progress: usize) -> Result<(), ErrorKind> {
        let copied = cx.transfer(op).copied;
        while let left @ 1.. = progress.saturating_sub(cx.transfer(op).queued) {
            cx.budget_bytes = PASS_BYTES;
            cx.copy_with(op, Span { address: stage.address + stage.len - left, len: left, ..stage })?;
            if progress - cx.transfer(op).queued == left {
                break;
            }
        }
        if cx.transfer(op).copied > copied {
            let copied = cx.transfer(op).copied;
            self.on_drained(cx, op, copied);
        }
        Ok(())
    }

    /// The agent is gone, and with it every read.
    pub(super) fn drop_flights(&mut self, cx: &mut Cx<'_>) {
        for flight in std::mem::take(&mut self.far().reads.flights) {
            if let (Some(op), None) = (flight.op, flight.stage) {
                cx.lane.ops.end_copy(op);
                self.end_inbound(cx, op, Err(ErrorKind::Closed));
            }
        }
    }
}
