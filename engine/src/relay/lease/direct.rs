//! Direct rounds: the reader copies out of the owner's cache, which it has mapped.
//!
//! The owner takes no part, and may end its offer and reuse the blocks at any time. It ends the offer's descriptor
//! first, so a round succeeds only if that is still open after the last byte has been read.

#![expect(unsafe_code, reason = "this is where a direct pull's bytes are copied")]

use std::sync::Arc;

use spinlane_ring::parcel::ParcelId;

use super::messages::send_quietly;
use crate::copy::{Direction, Method, StreamClass, Tile};
use crate::error::{Error, ErrorKind, Result};
use crate::kv::{MemoryKind, RegionPlace};
use crate::memory::SharedMemory;
use crate::ops::{OpMap, OpQueue};
use crate::relay::context::LinkContext;
use crate::relay::limits::GPU_STEP_COST_BYTES;
use crate::relay::parcel::reader::ReadStep;
use crate::relay::transport::location::Obstacle;
use crate::relay::transport::shm::control::ToControl;
use crate::relay::wire::lease_message::LeaseMessage;
use crate::sys::now_ns;

/// A pull up to this size has a stream apart from the larger ones.
const MAX_SMALL_PULL_BYTES: usize = 32 << 20;
/// Across PCIe, a launch of the same duration moves this many times fewer bytes than within a GPU.
const PCIE_FACTOR: usize = 8;

/// No process dies, is missed and is replaced in less time, so a quicker round makes no system call to look.
const MIN_RESTART_NS: u64 = 1_000_000;

/// The exports that a round reads, sorted by their ids.
pub(super) type Exports = Vec<(u64, Arc<SharedMemory>)>;

/// How the rounds of one queue are launched within a GPU. Another stream's kernel starts between two launches.
struct Pace {
    stream: StreamClass,
    launch_bytes: usize,
    max_launches: usize,
}

const SMALL: usize = 0;
const LARGE: usize = 1;
const BACKGROUND: usize = 2;
const PACES: [Pace; 3] = [
    Pace { stream: StreamClass::Messages, launch_bytes: MAX_SMALL_PULL_BYTES, max_launches: 32 },
    Pace { stream: StreamClass::Urgent, launch_bytes: 128 << 20, max_launches: 16 },
    Pace { stream: StreamClass::Background, launch_bytes: 64 << 20, max_launches: 2 },
];

struct DirectRound {
    link: u16,
    /// The descriptor that is open while the offer is.
    offer: ParcelId,
    asked_ns: u64,
    exports: Exports,
    queue: usize,
    len: usize,
    /// Bytes whose copy has not been started.
    bytes_left: usize,
    tile: Tile,
    launches: usize,
    failure: Option<ErrorKind>,
}

/// Whether a round's exports can be read.
pub(super) enum ExportState {
    Ready,
    /// This one, at least, is being mapped.
    Awaited(u64),
    Failed(Error),
}

pub(super) struct DirectRounds {
    rounds: OpMap<DirectRound>,
    /// The rounds that have bytes left, which take turns.
    queues: [OpQueue; 3],
    /// How many kernels each queue has on the GPU.
    launches: [usize; 3],
    /// The last of the lane's steps in host memory that was ours.
    last_host_step: u64,
    /// The exports of the round that is about to begin.
    pub(super) next_exports: Exports,
    spare_exports: Vec<Exports>,
}

impl DirectRounds {
    pub(super) fn new(slots: usize) -> Result<Self> {
        let (queues, launches, next_exports, spare_exports) = Default::default();
        Ok(Self { rounds: OpMap::new(slots)?, queues, launches, last_host_step: 0, next_exports, spare_exports })
    }

    /// Finds the exports that `places` name, and has those mapped that are new.
    pub(super) fn find_exports(&mut self, cx: &mut LinkContext<'_>, link: u16, places: &[u8]) -> ExportState {
        let mut mapping = ExportState::Ready;
        for id in RegionPlace::all_in(places).map(|place| place.memory) {
            let Err(position) = self.next_exports.binary_search_by_key(&id, |(id, _)| *id) else { continue };
            match cx.links[link].transport.shm_mut().map_or(Err(Obstacle::Malformed), |shm| shm.export(id)) {
                Ok(export) => self.next_exports.insert(position, (id, export)),
                Err(Obstacle::UnmappedRegion { connection, id }) => {
                    cx.links.control.post(ToControl::WantRegion { connection, id });
                    mapping = ExportState::Awaited(id);
                }
                Err(Obstacle::AwaitingRegion) => mapping = ExportState::Awaited(id),
                Err(Obstacle::Shortage(cause)) => return ExportState::Failed(*cause),
                Err(Obstacle::Unreachable | Obstacle::Malformed) => {
                    let text = "this process cannot map the owner's cache: its GPU is out of reach, or the owner is this process";
                    return ExportState::Failed(Error::fixed(ErrorKind::PathUnavailable, text));
                }
            }
        }
        mapping
    }

    /// No round begins with the exports that were found.
    pub(super) fn drop_next_exports(&mut self, cx: &LinkContext<'_>) {
        let_go(cx, &mut self.next_exports);
    }

    /// Takes on a round of `len` bytes, whose cursors have been started within the exports that were found.
    pub(super) fn begin(
        &mut self,
        cx: &mut LinkContext<'_>,
        (link, op): (u16, u16),
        offer: ParcelId,
        len: usize,
        asked_ns: u64,
    ) {
        let plan = cx.lane.ops.plan(op);
        let queue = match plan.bytes {
            _ if plan.is_background => BACKGROUND,
            ..=MAX_SMALL_PULL_BYTES => SMALL,
            _ => LARGE,
        };
        let exports = std::mem::replace(&mut self.next_exports, self.spare_exports.pop().unwrap_or_default());
        let (bytes_left, tile) = (len, Tile::default());
        self.rounds.insert(
            op,
            DirectRound { link, offer, asked_ns, exports, queue, len, bytes_left, tile, launches: 0, failure: None },
        );
        cx.lane.ops.queues.push_back(&mut self.queues[queue], op);
    }

    #[inline]
    pub(super) fn has_queued(&self) -> bool {
        self.queues.iter().any(|queue| !queue.is_empty())
    }

    /// Copies or launches for the queues in turn, until the budget is spent or a round has a result.
    pub(super) fn advance(&mut self, cx: &mut LinkContext<'_>) -> Option<(u16, ReadStep)> {
        while cx.budget_bytes > 0 {
            let is_urgent_idle =
                [SMALL, LARGE].iter().all(|&queue| self.queues[queue].is_empty() && self.launches[queue] == 0);
            let mut has_stepped = false;
            for queue in if is_urgent_idle { BACKGROUND..BACKGROUND + 1 } else { SMALL..BACKGROUND } {
                let Some(op) = self.queues[queue].front().filter(|_| self.launches[queue] < PACES[queue].max_launches)
                else {
                    continue;
                };
                let stepped = self.step(cx, op);
                has_stepped |= stepped == Ok(true);
                cx.lane.ops.queues.remove(&mut self.queues[queue], op);
                match stepped {
                    Err(reason) => return Some((op, self.abort(cx, op, reason))),
                    Ok(_) if self.rounds[op].bytes_left > 0 => {
                        cx.lane.ops.queues.push_back(&mut self.queues[queue], op)
                    }
                    Ok(_) if cx.lane.ops.is_copying(op) => {}
                    Ok(_) => return Some((op, self.settle(cx, op))),
                }
            }
            if !has_stepped {
                break;
            }
        }
        None
    }

    /// Copies or launches a round's next part. False means that the descriptor arrays are in use.
    fn step(&mut self, cx: &mut LinkContext<'_>, op: u16) -> Result<bool, ErrorKind> {
        let round = &mut self.rounds[op];
        if !is_offered(cx, round) {
            return Err(ErrorKind::Stale);
        }
        let mut cost_bytes = GPU_STEP_COST_BYTES / 4;
        let (bytes, is_launch) = cx.lane.with_plan(op, |lane, plan| {
            let (from_gpu, to_gpu) = (plan.source.kind == MemoryKind::Gpu, plan.destination.kind == MemoryKind::Gpu);
            if !from_gpu && !to_gpu {
                // SAFETY: the source lies within the round's exports, and whoever registered the cache vouches for the blocks.
                let step =
                    unsafe { lane.copy_on_host(&mut plan.source, &mut plan.destination, &mut self.last_host_step) };
                cost_bytes = step.cost_bytes;
                return Ok((step.bytes, false));
            }
            let (pace, is_within_gpu) = (&PACES[round.queue], from_gpu && to_gpu);
            let max_bytes = if is_within_gpu { pace.launch_bytes } else { pace.launch_bytes / PCIE_FACTOR };
            let Some(batch) = lane.launcher()?.tile(plan, &mut round.tile, max_bytes) else { return Ok((0, false)) };
            let (bytes, stream) = (batch.bytes, (pace.stream, Direction::between(from_gpu, to_gpu)));
            // SAFETY: as above, and the round keeps its exports while it is copying. The pull has asked only for
            // memory that the GPU can reach.
            unsafe { lane.launch(op, stream, batch, Method::kernel(is_within_gpu, plan.max_sms), 0) }
                .map(|()| (bytes, true))
        })?;
        round.bytes_left -= bytes;
        round.launches += usize::from(is_launch);
        self.launches[round.queue] += usize::from(is_launch);
        if bytes > 0 {
            cx.spend(cost_bytes);
        }
        Ok(bytes > 0)
    }

    /// One of a round's kernels has run.
    pub(super) fn on_copied(&mut self, cx: &mut LinkContext<'_>, op: u16) -> ReadStep {
        let round = &mut self.rounds[op];
        round.launches -= 1;
        self.launches[round.queue] -= 1;
        self.settle(cx, op)
    }

    pub(super) fn abort(&mut self, cx: &mut LinkContext<'_>, op: u16, reason: ErrorKind) -> ReadStep {
        let round = &mut self.rounds[op];
        round.failure.get_or_insert(reason);
        cx.lane.ops.queues.remove(&mut self.queues[round.queue], op);
        cx.worked = true;
        self.settle(cx, op)
    }

    /// Reports a failure at once, and a success when the last kernel has run. Either forgets the round then.
    fn settle(&mut self, cx: &mut LinkContext<'_>, op: u16) -> ReadStep {
        let (round, is_touched) = (&mut self.rounds[op], cx.lane.ops.is_copying(op));
        let status = match round.failure {
            Some(reason) => Err(reason),
            None if is_touched || round.bytes_left > 0 => return ReadStep::Waiting,
            None if !is_offered(cx, round) => Err(ErrorKind::Stale),
            None if has_owner_died(cx, round) => Err(ErrorKind::PeerGone),
            None => {
                send_quietly(
                    cx.links,
                    round.link,
                    &LeaseMessage::Pulled { offer: round.offer, bytes: round.len as u64 },
                );
                Ok(())
            }
        };
        if !is_touched {
            // A kernel that has failed is not counted off one by one.
            self.launches[round.queue] -= round.launches;
            let_go(cx, &mut round.exports);
            self.spare_exports.extend(self.rounds.take(op).map(|round| round.exports));
        }
        ReadStep::Ended { status, is_touched }
    }
}

/// Whether all that has been read so far was read while the offer stood.
fn is_offered(cx: &LinkContext<'_>, round: &DirectRound) -> bool {
    let table = &cx.links[round.link].remote.parcels;
    table.has_descriptor(round.offer.slot) && table.descriptor(round.offer.slot).is_intact(round.offer)
}

/// An owner that is killed ends no descriptor, and its successor may reuse memory that has outlived it.
fn has_owner_died(cx: &LinkContext<'_>, round: &DirectRound) -> bool {
    now_ns() - round.asked_ns >= MIN_RESTART_NS
        && cx.links[round.link].transport.shm().is_some_and(|shm| shm.wake_socket.has_hung_up())
}

/// Unmapping is slow, so a last reference goes to the reaper.
fn let_go(cx: &LinkContext<'_>, exports: &mut Exports) {
    exports.drain(..).filter_map(|(_, export)| Arc::into_inner(export)).for_each(|export| cx.lane.reaper.free(export));
}
