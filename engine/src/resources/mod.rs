//! What a lane's core lends to each of its services in turn.

mod gpu;

use crate::copy::{CopyPace, CopyThreads, GpuQueue, HostStep, copy_by_cpu};
use crate::error::Result;
use crate::kv::{Plan, RangeCursor};
use crate::ops::{Command, Flags, Ops, Outcome, Timing, filled};
use crate::sys::cpu::CpuMask;
use crate::sys::cuda::Stream;
use crate::sys::poll::Poller;
use crate::threads::Reaper;

pub(crate) struct Resources {
    pub(crate) ops: Ops,
    /// What the lane sleeps on.
    pub(crate) poller: Poller,
    pub(crate) reaper: Reaper,
    /// For the threads that a service starts.
    pub(crate) cores: CpuMask,
    pace: CopyPace,
    copy_threads: Option<CopyThreads>,
    gpu: Option<GpuQueue>,
    /// By operation, on a lane with a GPU: the stream that all its copies go on, once it has one.
    streams: Box<[Option<Stream>]>,
}

impl Resources {
    pub(crate) fn new(ops: Ops, gpu: Option<GpuQueue>, cores: CpuMask) -> Result<Self> {
        let streams = filled(if gpu.is_some() { ops.slots() } else { 0 }, |_| None)?;
        let (poller, reaper) = (Poller::new()?, Reaper::get(&cores)?);
        Ok(Self { ops, poller, reaper, cores, pace: CopyPace::new(), copy_threads: None, gpu, streams })
    }

    /// Has so many threads share large copies within host memory, the lane's own among them.
    pub(crate) fn start_copy_threads(&mut self, count: usize) -> Result<()> {
        self.copy_threads = (count > 1).then(|| CopyThreads::start(count - 1, &self.cores)).transpose()?;
        Ok(())
    }

    #[inline]
    pub(crate) fn has_gpu(&self) -> bool {
        self.gpu.is_some()
    }

    /// Enters a caller's operation in the table.
    #[inline]
    pub(crate) fn begin(&mut self, command: &Command) {
        self.ops.begin(command);
        if !command.action.is_message_or_call() {
            self.pace.count_other_operation();
        }
        if self.gpu.is_some() {
            self.begin_on_gpu(command.op);
        }
    }

    /// Enters a short operation of the relay in the table, and returns its outcome so far.
    pub(crate) fn promote(&mut self, op: u16, flags: Flags, timing: Timing, deadline_ns: u64) -> &mut Outcome {
        self.ops.promote(op, flags, timing, deadline_ns);
        // A receive into host memory needs a stream if its message lies on a GPU.
        if self.gpu.is_some() {
            self.begin_on_gpu(op);
        }
        self.ops.outcome(op)
    }

    /// Enters an operation that the core starts itself, if one of their slots is free.
    pub(crate) fn begin_internal(&mut self) -> Option<u16> {
        let op = self.ops.begin_internal()?;
        if self.gpu.is_some() {
            self.begin_on_gpu(op);
        }
        Some(op)
    }

    /// Copies as much of two cursors as suits one step of a pass. Only this function changes `last_step`, which
    /// starts at zero: see [`CopyPace::step`].
    ///
    /// # Safety
    /// The cursors' ranges are host memory that may be read and written.
    pub(crate) unsafe fn copy_on_host(
        &mut self,
        from: &mut impl RangeCursor,
        to: &mut impl RangeCursor,
        last_step: &mut u64,
    ) -> HostStep {
        // SAFETY: the caller vouches for the ranges.
        self.pace.step(self.ops.counters.submitted.get(), last_step, |step_bytes| unsafe {
            match &mut self.copy_threads {
                Some(threads) => threads.copy(from, to, step_bytes),
                None => copy_by_cpu(from, to, step_bytes),
            }
        })
    }

    /// Lends out the plan of an operation that has one, for work that needs the resources too.
    /// The work must not retire the operation.
    #[inline]
    pub(crate) fn with_plan<T>(&mut self, op: u16, work: impl FnOnce(&mut Self, &mut Plan) -> T) -> T {
        let mut plan = self.ops.plan_slot(op).take().expect("the operation has a plan");
        let result = work(self, &mut plan);
        *self.ops.plan_slot(op) = Some(plan);
        result
    }
}
