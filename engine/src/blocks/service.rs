//! Cuts copies into batches, and feeds them to the GPU or the CPU, urgent ones first.

use arrayvec::ArrayVec;

use super::route::MAX_ORDERED_COMMANDS;
use crate::copy::{Direction, GpuSignal, Method, Route, StagingBuffer, StreamClass, Tile, choose_method, copy_by_cpu};
use crate::error::{ErrorKind, Result};
use crate::kv::{BlockMajor, Plan};
use crate::memory::Span;
use crate::ops::{Action, Command, Flags, OpQueue, Service, Steps, filled};
use crate::resources::Resources;

/// How many batches one queue launches in one pass.
const LAUNCHES_PER_PASS: usize = 4;
/// A background queue keeps only this much on the GPU, about a third of a millisecond, which is all
/// that an urgent copy can find ahead of it.
const BACKGROUND_BATCHES: usize = 2;
const BACKGROUND_BATCH_BYTES: usize = 8 << 20;
/// Enough to keep the link busy while a caller-driven lane is away for some milliseconds.
const URGENT_BATCHES: usize = 8;
const URGENT_BATCH_BYTES: usize = 128 << 20;
/// Within a GPU, bytes move this much faster.
const WITHIN_GPU_FACTOR: usize = 32;
/// The first list of a copy is short, so that the GPU works while the next ones are written.
const FIRST_LIST_PIECES: usize = 512;
/// The driver's call lasts in proportion.
const ENGINE_LIST_PIECES: usize = 256;
/// A queue launches no more once it has this many on its stream, since the driver's calls block at
/// about a thousand.
const QUEUE_COMMANDS: usize = 512;
/// The staging buffers that one copy uses: one for the CPU, and the rest for the GPU meanwhile.
const STAGES: usize = 3;

/// The copies of one direction and one urgency, in the order of their arrival.
#[derive(Default)]
struct CopyQueue {
    /// Those that have batches left to launch.
    waiting: OpQueue,
    batches_in_flight: usize,
    commands_in_flight: usize,
}

#[derive(Default)]
struct CopyJob {
    route: Route,
    is_background: bool,
    /// It is queued whole, perhaps behind a slow stream, and so takes no place in a queue.
    is_ordered: bool,
    is_waiting: bool,
    /// It is one step of another service's operation, which that service ends.
    is_step: bool,
    /// Bytes that have not been launched.
    bytes_left: usize,
    pieces_launched: usize,
    tile: Tile,
    /// Staging buffers in flight, oldest first, each with the bytes that it carries.
    stages: ArrayVec<(StagingBuffer, usize), STAGES>,
    /// Set at a failure. Batches may be in flight for longer.
    failure: Option<ErrorKind>,
}

impl CopyJob {
    fn queue(&self) -> usize {
        2 * self.route.direction().map_or(0, |direction| direction as usize + 1) + usize::from(self.is_background)
    }
}

/// What one step of a copy has moved or launched.
struct Launched {
    bytes: usize,
    /// The entries that it takes in a stream's queue.
    commands: usize,
}

pub(crate) struct BlockCopies {
    jobs: Box<[CopyJob]>,
    /// For the CPU and then each direction: the urgent queue, then the background one.
    queues: [CopyQueue; 8],
    waiting_jobs: usize,
    ordered_commands: usize,
    /// The last of the lane's steps in host memory that was ours.
    last_host_step: u64,
    /// Steps that touch no memory any more, until their service takes them.
    ended_steps: OpQueue,
}

impl BlockCopies {
    pub(crate) fn new(max_operations: usize) -> Result<Self> {
        let jobs = filled(max_operations, |_| CopyJob::default())?;
        Ok(Self {
            jobs,
            queues: Default::default(),
            waiting_jobs: 0,
            ordered_commands: 0,
            last_host_step: 0,
            ended_steps: OpQueue::default(),
        })
    }

    fn job(&mut self, op: u16) -> &mut CopyJob {
        &mut self.jobs[usize::from(op)]
    }

    /// # Safety
    /// The memory of the plan in the arguments stays valid, and is left alone, until it is reported free.
    pub(crate) unsafe fn start(&mut self, lane: &mut Resources, command: &Command) {
        let op = command.op;
        let route = if let Action::Copy(route) = command.action { Some(route) } else { None };
        let (is_background, is_ordered) = (command.flags.has(Flags::BACKGROUND), command.flags.has(Flags::ORDERED));
        let bytes_left = command.len;
        *self.job(op) =
            CopyJob { route: route.unwrap_or_default(), is_background, is_ordered, bytes_left, ..CopyJob::default() };
        let outcome = lane.ops.outcome(op);
        (outcome.len, outcome.path) = (command.len, route.map(Route::path));
        if is_ordered {
            self.launch_in_order(lane, op);
        } else if !lane.ops.is_gated(op) {
            self.admit(lane, op);
        }
    }

    /// Runs an operation's plan for another service, which passes its signals and its abort on. A failure
    /// completes the operation at once, and all else is left to whoever calls `take_ended_step`.
    ///
    /// # Safety
    /// The memory of the plan stays valid, and is left alone, until the step has ended.
    pub(crate) unsafe fn start_step(&mut self, lane: &mut Resources, op: u16, route: Route) {
        let (is_background, bytes_left) = (lane.ops.flags(op).has(Flags::BACKGROUND), lane.ops.plan(op).bytes);
        *self.job(op) = CopyJob { route, is_background, is_step: true, bytes_left, ..CopyJob::default() };
        let outcome = lane.ops.outcome(op);
        (outcome.len, outcome.path) = (bytes_left, (bytes_left > 0).then(|| route.path()));
        self.admit(lane, op);
    }

    /// A step that has ended. Any other call may end some.
    pub(crate) fn take_ended_step(&mut self, lane: &mut Resources) -> Option<(u16, Result<(), ErrorKind>)> {
        let op = self.ended_steps.front()?;
        lane.ops.queues.remove(&mut self.ended_steps, op);
        Some((op, self.job(op).failure.map_or(Ok(()), Err)))
    }

    /// Puts a copy that may start in its queue. A fence is a copy of nothing.
    fn admit(&mut self, lane: &mut Resources, op: u16) {
        let job = &mut self.jobs[usize::from(op)];
        if job.bytes_left == 0 {
            return self.settle(lane, op);
        }
        let queue = job.queue();
        job.is_waiting = true;
        self.waiting_jobs += 1;
        lane.ops.queues.push_back(&mut self.queues[queue].waiting, op);
        // The CPU's share waits for a pass, so that submitting is quick.
        if matches!(job.route, Route::Direct(..)) {
            self.serve(lane, queue);
        }
    }

    fn dequeue(&mut self, lane: &mut Resources, op: u16) {
        let job = &mut self.jobs[usize::from(op)];
        if std::mem::take(&mut job.is_waiting) {
            self.waiting_jobs -= 1;
            lane.ops.queues.remove(&mut self.queues[job.queue()].waiting, op);
        }
    }

    /// Launches all of a copy that a stream waits for, or none of it.
    fn launch_in_order(&mut self, lane: &mut Resources, op: u16) {
        let (route, queued) = (self.job(op).route, self.ordered_commands);
        let fits = lane.with_plan(op, |lane, plan| {
            let (Route::Direct(_, method), launcher) = (route, lane.launcher()?) else {
                return Err(ErrorKind::PathUnavailable);
            };
            let arrays = launcher.arrays_needed(plan, method);
            let commands = method.commands(plan.runs).max(arrays);
            if arrays > launcher.ordered_arrays || commands > MAX_ORDERED_COMMANDS {
                Err(ErrorKind::TooLarge)
            } else if arrays > launcher.free_ordered_arrays() || queued + commands > MAX_ORDERED_COMMANDS {
                Err(ErrorKind::Full)
            } else {
                Ok(())
            }
        });
        let launched = fits.and_then(|()| {
            while self.job(op).bytes_left > 0 {
                self.step(lane, op)?.then_some(()).ok_or(ErrorKind::Full)?;
            }
            lane.order_callers_stream(op)
        });
        self.job(op).failure = launched.err();
        self.settle(lane, op);
    }

    /// Whether a pass has nothing to do.
    pub(crate) fn is_idle(&self) -> bool {
        self.waiting_jobs == 0
    }

    /// Makes one bounded pass, and says whether anything happened.
    #[inline]
    pub(crate) fn pass(&mut self, lane: &mut Resources) -> bool {
        self.waiting_jobs > 0 && self.serve_all(lane)
    }

    /// Every urgent queue has its pick of the descriptor pool before any background queue.
    fn serve_all(&mut self, lane: &mut Resources) -> bool {
        [0, 2, 4, 6, 1, 3, 5, 7].into_iter().fold(false, |worked, queue| self.serve(lane, queue) | worked)
    }

    fn serve(&mut self, lane: &mut Resources, queue: usize) -> bool {
        let (is_background, urgent) = (queue % 2 == 1, &self.queues[queue & !1]);
        if is_background && (urgent.batches_in_flight > 0 || !urgent.waiting.is_empty()) {
            return false;
        }
        let max_in_flight = if is_background { BACKGROUND_BATCHES } else { URGENT_BATCHES };
        let mut worked = false;
        for _ in 0..LAUNCHES_PER_PASS {
            let CopyQueue { waiting, batches_in_flight, commands_in_flight } = &self.queues[queue];
            let has_room = *batches_in_flight < max_in_flight && *commands_in_flight < QUEUE_COMMANDS;
            let Some(op) = waiting.front().filter(|_| has_room) else { break };
            match self.step(lane, op) {
                Ok(false) => break,
                Ok(true) if self.job(op).bytes_left > 0 => {}
                Ok(true) => {
                    self.dequeue(lane, op);
                    self.settle(lane, op);
                }
                Err(reason) => self.abort(lane, op, reason),
            }
            worked = true;
            if !matches!(self.job(op).route, Route::Direct(..)) {
                break;
            }
        }
        worked
    }

    /// Moves or launches a copy's next batch. False means that a pool is empty.
    fn step(&mut self, lane: &mut Resources, op: u16) -> Result<bool, ErrorKind> {
        let job = &mut self.jobs[usize::from(op)];
        let launched = lane.with_plan(op, |lane, plan| match job.route {
            Route::Cpu => {
                // SAFETY: the job's memory is valid until it completes, and both sides are the host's.
                let step =
                    unsafe { lane.copy_on_host(&mut plan.source, &mut plan.destination, &mut self.last_host_step) };
                Ok(Some(Launched { bytes: step.bytes, commands: 0 }))
            }
            Route::Direct(direction, method) => job.launch_direct(lane, op, plan, direction, method),
            Route::Staged(direction) => job.launch_staged(lane, op, plan, direction),
        })?;
        let Some(Launched { bytes, commands }) = launched else { return Ok(false) };
        job.bytes_left -= bytes;
        if job.is_ordered {
            self.ordered_commands += commands;
        } else if commands > 0 {
            let queue = &mut self.queues[job.queue()];
            queue.batches_in_flight += 1;
            queue.commands_in_flight += commands;
        }
        Ok(true)
    }

    pub(crate) fn on_signal(&mut self, lane: &mut Resources, signal: GpuSignal, status: Result<(), ErrorKind>) {
        let op = signal.op();
        if let Err(reason) = status {
            self.job(op).failure.get_or_insert(reason);
            self.dequeue(lane, op);
        }
        let job = &mut self.jobs[usize::from(op)];
        match signal {
            GpuSignal::Gate { .. } if job.failure.is_none() => return self.admit(lane, op),
            GpuSignal::Gate { .. } => {}
            GpuSignal::Copied { progress: commands, .. } if job.is_ordered => self.ordered_commands -= commands,
            GpuSignal::Copied { progress: commands, .. } => {
                let queue = &mut self.queues[job.queue()];
                queue.batches_in_flight -= 1;
                queue.commands_in_flight -= commands;
                job.finish_stage(lane, op);
            }
        }
        self.settle(lane, op);
    }

    pub(crate) fn abort(&mut self, lane: &mut Resources, op: u16, reason: ErrorKind) {
        if !lane.ops.is_completed(op) {
            self.job(op).failure = Some(reason);
            self.dequeue(lane, op);
            self.settle(lane, op);
        }
    }

    pub(crate) fn close_all(&mut self, lane: &mut Resources) {
        for op in 0..self.jobs.len() as u16 {
            if lane.ops.service(op) == Service::Blocks {
                self.abort(lane, op, ErrorKind::Closed);
            }
        }
    }

    /// Reports a failure at once, and anything else when the last batch has run.
    fn settle(&mut self, lane: &mut Resources, op: u16) {
        let job = self.job(op);
        if job.is_step && !lane.ops.is_copying(op) && (job.failure.is_some() || job.bytes_left == 0) {
            lane.ops.queues.push_back(&mut self.ended_steps, op);
        } else if let Some(reason) = job.failure {
            lane.ops.outcome(op).status = Err(reason);
            lane.ops.advance(op, if lane.ops.is_copying(op) { Steps::COMPLETED } else { Steps::ALL });
        } else if job.bytes_left == 0 && !lane.ops.is_copying(op) {
            let len = lane.ops.outcome(op).len;
            lane.ops.count_bytes(op, len);
            lane.ops.finish(op, Ok(()));
        }
    }
}

impl CopyJob {
    fn stream_class(&self) -> StreamClass {
        if self.is_background { StreamClass::Background } else { StreamClass::Urgent }
    }

    /// Launches nothing if the descriptor pool is empty.
    fn launch_direct(
        &mut self,
        lane: &mut Resources,
        op: u16,
        plan: &mut Plan,
        direction: Direction,
        method: Method,
    ) -> Result<Option<Launched>, ErrorKind> {
        let (max_bytes, max_pieces) = if self.is_ordered {
            (usize::MAX, usize::MAX)
        } else {
            let bytes = if self.is_background { BACKGROUND_BATCH_BYTES } else { URGENT_BATCH_BYTES };
            let pieces = if method == Method::Engines {
                ENGINE_LIST_PIECES
            } else {
                FIRST_LIST_PIECES.max(3 * self.pieces_launched)
            };
            (if direction == Direction::WithinGpu { bytes * WITHIN_GPU_FACTOR } else { bytes }, pieces)
        };
        let batch = match method {
            Method::Kernel(_) if plan.has_ids => lane.launcher()?.tile(plan, &mut self.tile, max_bytes),
            _ if plan.is_block_major_on_host() => {
                let (from, to) = (&mut BlockMajor(&mut plan.source), &mut BlockMajor(&mut plan.destination));
                lane.launcher()?.list(from, to, max_pieces, max_bytes)
            }
            _ => lane.launcher()?.list(&mut plan.source, &mut plan.destination, max_pieces, max_bytes),
        };
        let Some(batch) = batch else { return Ok(None) };
        let (bytes, commands) = (batch.bytes, method.commands(batch.pieces));
        self.pieces_launched += batch.pieces;
        // SAFETY: the job's memory is valid while it is copying, and the GPU reaches both sides.
        unsafe { lane.launch(op, (self.stream_class(), direction), batch, method, commands) }?;
        Ok(Some(Launched { bytes, commands }))
    }

    /// Launches nothing unless a staging buffer and a descriptor array are free.
    fn launch_staged(
        &mut self,
        lane: &mut Resources,
        op: u16,
        plan: &mut Plan,
        direction: Direction,
    ) -> Result<Option<Launched>, ErrorKind> {
        if self.stages.is_full() {
            return Ok(None);
        }
        let Some(buffer) = lane.launcher()?.staging.take() else { return Ok(None) };
        let launched = self.launch_through(buffer.span(), lane, op, plan, direction);
        match &launched {
            Ok(Some(launched)) => self.stages.push((buffer, launched.bytes)),
            _ => lane.launcher()?.staging.give_back(buffer),
        }
        launched
    }

    /// Launches the next batch through a free staging buffer, which the caller keeps if there was one.
    fn launch_through(
        &self,
        staging: Span,
        lane: &mut Resources,
        op: u16,
        plan: &mut Plan,
        direction: Direction,
    ) -> Result<Option<Launched>, ErrorKind> {
        let launcher = lane.launcher()?;
        let batch = match direction {
            Direction::ToGpu => launcher.list(&mut { staging }, &mut plan.destination, usize::MAX, staging.len),
            _ => launcher.list(&mut plan.source, &mut { staging }, usize::MAX, staging.len),
        };
        let Some(batch) = batch else { return Ok(None) };
        let (bytes, method) = (batch.bytes, choose_method(batch.pieces, batch.bytes, false, None));
        let commands = method.commands(batch.pieces);
        if direction == Direction::ToGpu {
            // SAFETY: the source is the job's host memory, and the staging buffer is free.
            unsafe { copy_by_cpu(&mut plan.source, &mut Span { len: bytes, ..staging }, usize::MAX) };
        }
        // SAFETY: the job's memory is valid while it is copying, and it keeps the staging buffer.
        unsafe { lane.launch(op, (self.stream_class(), direction), batch, method, commands) }?;
        Ok(Some(Launched { bytes, commands }))
    }

    /// The oldest batch has run. If it was staged, its buffer is emptied and given back.
    fn finish_stage(&mut self, lane: &mut Resources, op: u16) {
        let Some((buffer, len)) = self.stages.pop_at(0) else { return };
        if self.failure.is_none() && self.route == Route::Staged(Direction::ToHost) {
            // SAFETY: the GPU has filled the buffer, and the destination is the job's host memory.
            lane.with_plan(op, |_, plan| unsafe {
                copy_by_cpu(&mut Span { len, ..buffer.span() }, &mut plan.destination, usize::MAX)
            });
        }
        if let Ok(launcher) = lane.launcher() {
            launcher.staging.give_back(buffer);
        }
    }
}
