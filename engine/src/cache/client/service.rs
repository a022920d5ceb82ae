//! Loads and stores as a lane's core runs them.
//!
//! | Stage | Waits for | If it fails now |
//! |---|---|---|
//! | `Asked` | the slots, from the client's thread | it completes, and retires once that thread has let go |
//! | `Gated` | the caller's stream | it ends |
//! | `Copying` | the blocks service | it completes, and is `held`, with its slots, until the GPU has stopped |
//! | `Publishing` | the daemon's word that a store's entries are visible | as `Asked` |
//!
//! The client's thread answers by dropping a [`Hold`], so a lane has nothing to poll.

use std::sync::{Arc, Weak};

use super::request::SlotRequest;
use crate::blocks::BlockCopies;
use crate::copy::{GpuSignal, Route};
use crate::error::{Error, ErrorKind, Result};
use crate::kv::ChunkMove;
use crate::memory::{Hold, LaneShared};
use crate::ops::{Command, OpMap, Path, Steps, Subject};
use crate::resources::Resources;

#[derive(Clone, Copy, PartialEq, Eq)]
enum CacheStage {
    Asked,
    Gated,
    Copying,
    Publishing,
}

struct CacheJob {
    stage: CacheStage,
    /// Dropping it gives up the slots, so it lasts until nothing copies them.
    request: SlotRequest,
    path: Option<Path>,
}

pub(crate) struct CacheTransfers {
    /// An operation that has failed before its answer came has none.
    jobs: OpMap<CacheJob>,
    /// Weak, since it keeps the services of a lane that has gone.
    shared: Weak<LaneShared>,
}

impl CacheTransfers {
    pub(crate) fn new(max_operations: usize, shared: &Arc<LaneShared>) -> Result<Self> {
        Ok(Self { jobs: OpMap::new(max_operations)?, shared: Arc::downgrade(shared) })
    }

    fn hold(&self, op: u16) -> Hold {
        Hold::new(&self.shared.upgrade().expect("the core keeps it"), op)
    }

    /// # Safety
    /// The memory of the operation's plan stays valid, and is left alone, until it is reported free.
    pub(crate) unsafe fn start(&mut self, lane: &mut Resources, command: &Command) {
        let op = command.op;
        let Subject::Opaque(request) = std::mem::replace(&mut lane.ops.arguments(op).subject, Subject::None) else {
            unreachable!("a load or a store has a request")
        };
        let request: SlotRequest = *request.downcast().expect("the request is the cache's");
        request.ask(self.hold(op));
        self.jobs.insert(op, CacheJob { stage: CacheStage::Asked, request, path: command.path });
    }

    /// The client's thread has answered, or has let go of an operation that failed.
    pub(crate) fn on_answer(&mut self, lane: &mut Resources, blocks: &mut BlockCopies, op: u16) {
        let Some(job) = self.jobs.get_mut(op) else { return lane.ops.advance(op, Steps::ALL) };
        if job.stage == CacheStage::Publishing {
            let published = job.request.published();
            return self.end(lane, op, published);
        }
        job.stage = CacheStage::Gated;
        match job.request.grant() {
            Err(error) => self.end(lane, op, Err(error)),
            Ok(_) if lane.ops.is_gated(op) => {}
            Ok(_) => self.copy(lane, blocks, op),
        }
    }

    fn copy(&mut self, lane: &mut Resources, blocks: &mut BlockCopies, op: u16) {
        let job = &mut self.jobs[op];
        let route = job.request.grant().and_then(|grant| {
            let plan = lane.ops.plan(op);
            plan.place_chunks(job.request.way(), grant.memory(), grant.slots());
            // With nothing to copy, any path that the caller insists on will do.
            if plan.bytes == 0 {
                return Ok(Route::Cpu);
            }
            // Even an urgent load is routed as a background copy. It runs beside a model, which the kernel would
            // slow down, and with pieces that suit the copy engines they are the quicker too.
            Route::choose(plan, job.path, plan.max_sms, false, true)
        });
        match route {
            Ok(route) => {
                job.stage = CacheStage::Copying;
                // SAFETY: the caller of `start` vouches for the blocks, and the job keeps the slots mapped.
                unsafe { blocks.start_step(lane, op, route) };
                self.take_ended_copies(lane, blocks);
            }
            Err(error) => self.end(lane, op, Err(error)),
        }
    }

    /// It must follow every call of the blocks service that may have launched or ended a copy.
    pub(crate) fn take_ended_copies(&mut self, lane: &mut Resources, blocks: &mut BlockCopies) {
        while let Some((op, status)) = blocks.take_ended_step(lane) {
            let request = &self.jobs[op].request;
            let result = match (status, request.way()) {
                (Err(reason), _) => Err(reason.into()),
                (Ok(()), ChunkMove::Load) => request.grant().and_then(|grant| grant.check_unchanged()),
                (Ok(()), ChunkMove::Store) => {
                    request.publish(self.hold(op));
                    self.jobs[op].stage = CacheStage::Publishing;
                    continue;
                }
            };
            self.end(lane, op, result);
        }
    }

    pub(crate) fn on_signal(
        &mut self,
        lane: &mut Resources,
        blocks: &mut BlockCopies,
        signal: GpuSignal,
        status: Result<(), ErrorKind>,
    ) {
        match (signal, status) {
            (GpuSignal::Copied { .. }, _) => blocks.on_signal(lane, signal, status),
            (GpuSignal::Gate { op }, Err(reason)) => self.abort(lane, blocks, op, reason),
            (GpuSignal::Gate { op }, Ok(())) => {
                if self.jobs.get(op).is_some_and(|job| job.stage == CacheStage::Gated) {
                    self.copy(lane, blocks, op);
                }
            }
        }
    }

    pub(crate) fn abort(&mut self, lane: &mut Resources, blocks: &mut BlockCopies, op: u16, reason: ErrorKind) {
        let Some(job) = self.jobs.get(op) else { return };
        match job.stage {
            CacheStage::Gated => self.end(lane, op, Err(reason.into())),
            CacheStage::Copying => {
                blocks.abort(lane, op, reason);
                self.take_ended_copies(lane, blocks);
            }
            CacheStage::Asked | CacheStage::Publishing => {
                if reason == ErrorKind::TimedOut {
                    job.request.report_timeout();
                    lane.ops.explain(op, Error::fixed(reason, "the cache's daemon did not answer in time"));
                }
                self.jobs.remove(op);
                lane.ops.outcome(op).status = Err(reason);
                lane.ops.advance(op, Steps::COMPLETED.with(Steps::BUFFER_FREE, true));
            }
        }
    }

    pub(crate) fn close_all(&mut self, lane: &mut Resources, blocks: &mut BlockCopies) {
        self.jobs.slots().for_each(|op| self.abort(lane, blocks, op, ErrorKind::Closed));
    }

    /// Nothing copies for the operation, and the client's thread has no hold of it.
    fn end(&mut self, lane: &mut Resources, op: u16, result: Result<()>) {
        self.jobs.remove(op);
        match result {
            Ok(()) => {
                let len = lane.ops.outcome(op).len;
                lane.ops.count_bytes(op, len);
                lane.ops.finish(op, Ok(()));
            }
            Err(error) => {
                // A bare kind must not replace the cause that a failed copy has recorded.
                let reason = if error == error.kind().into() { error.kind() } else { lane.ops.explain(op, error) };
                lane.ops.finish(op, Err(reason));
            }
        }
    }
}
