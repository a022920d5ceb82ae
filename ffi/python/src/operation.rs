//! An operation in flight, its result, and what an event loop watches it with.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, Weak};

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use spinlane::{ErrorKind, Lane, Ticket};

use crate::dtype;
use crate::errors::{Failure, Result, exception};
use crate::pending::{Goal, OnCompletion, Outcome, Progress};
use crate::relay::Peer;
use crate::shared_lane::SharedLane;
use crate::tensor::Tensor;
use crate::view::KeepAlive;
use crate::waker::Sleeper;

/// What waiting gives.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ResultKind {
    Completion,
    Peer,
    /// Nothing, as soon as the tensors are free.
    Released,
}

#[pyclass(frozen, generic, module = "spinlane")]
pub(crate) struct Operation {
    pub(crate) shared: Arc<SharedLane>,
    pub(crate) token: usize,
    pub(crate) progress: Arc<Progress>,
    pub(crate) result_kind: ResultKind,
    pub(crate) ticket: Option<Box<Ticket>>,
}

impl Operation {
    pub(crate) fn new(
        shared: &Arc<SharedLane>,
        (token, progress): (usize, Arc<Progress>),
        result_kind: ResultKind,
    ) -> Self {
        Self { shared: shared.clone(), token, progress, result_kind, ticket: None }
    }

    /// Starts what `submit` makes of a token. `keep` lasts until nothing touches its memory.
    pub(crate) fn start(
        py: Python<'_>,
        shared: &Arc<SharedLane>,
        keep: KeepAlive,
        on_completion: OnCompletion,
        submit: impl FnOnce(&mut Lane, u64) -> Result<spinlane::Operation>,
    ) -> Result<Self> {
        let started =
            shared.with_ops(py, |ops| ops.start(keep, on_completion, |lane, token| submit(lane, token).map(Some)))?;
        Ok(Self::new(shared, started, ResultKind::Completion))
    }

    /// The same for one that has no tensors and needs nothing done on completion.
    pub(crate) fn plain(
        py: Python<'_>,
        shared: &Arc<SharedLane>,
        submit: impl FnOnce(&mut Lane, u64) -> spinlane::Result<spinlane::Operation>,
    ) -> Result<Self> {
        Self::start(py, shared, KeepAlive::Nothing, OnCompletion::default(), |lane, token| Ok(submit(lane, token)?))
    }

    fn goal(&self) -> Goal {
        if self.result_kind == ResultKind::Released { Goal::Released } else { Goal::Completed }
    }
}

#[pymethods]
impl Operation {
    fn wait(&self, py: Python<'_>) -> Result<Py<PyAny>> {
        if let Err(failure) = self.shared.wait(py, self.token, &self.progress, self.goal()) {
            // An interrupted receive must not take the next message.
            let _ = self.cancel(py);
            return Err(failure);
        }
        let Some(outcome) = self.progress.outcome.get().filter(|_| self.result_kind != ResultKind::Released) else {
            return Ok(py.None());
        };
        let completion = || Completion { shared: self.shared.clone(), progress: self.progress.clone() }.into_py_any(py);
        match (&outcome.failure, outcome.peer) {
            (Some((kind, text)), _) => Err(exception(py, *kind, text, Some(completion()?)).into()),
            (None, Some(handle)) if self.result_kind == ResultKind::Peer => {
                Ok(Peer { shared: self.shared.clone(), handle }.into_py_any(py)?)
            }
            _ => Ok(completion()?),
        }
    }

    fn done(&self, py: Python<'_>) -> Result<bool> {
        if !self.progress.has_reached(self.goal()) {
            self.shared.with_ops(py, |ops| ops.drain())?;
        }
        Ok(self.progress.has_reached(self.goal()))
    }

    fn cancel(&self, py: Python<'_>) -> Result<()> {
        self.shared.with_ops(py, |ops| ops.cancel(self.token, &self.progress))
    }

    fn released(&self) -> Self {
        Self::new(&self.shared, (self.token, self.progress.clone()), ResultKind::Released)
    }

    #[getter(ticket)]
    fn ticket_bytes(&self) -> Result<&[u8]> {
        self.ticket.as_deref().map(Ticket::as_bytes).ok_or_else(|| Failure::invalid("only a put has a ticket"))
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        static WAIT: pyo3::sync::PyOnceLock<Py<PyAny>> = pyo3::sync::PyOnceLock::new();
        WAIT.import(this.py(), "spinlane._asyncio", "wait_for")?.call1((this,))
    }

    /// Spins for some microseconds, which is less than a trip through the event loop takes.
    fn _ends_soon(&self, py: Python<'_>) -> Result<bool> {
        self.shared.take_turn(py, &self.progress, self.goal())
    }

    /// No other lane has it while this one, or a listener of it, lives.
    fn _lane_key(&self) -> usize {
        Arc::as_ptr(&self.shared) as usize
    }
}

#[pyclass(frozen, module = "spinlane")]
pub(crate) struct Completion {
    shared: Arc<SharedLane>,
    progress: Arc<Progress>,
}

impl Completion {
    fn outcome(&self) -> &Outcome {
        self.progress.outcome.get().expect("a completion is made from an outcome")
    }
}

#[pymethods]
impl Completion {
    #[getter]
    fn nbytes(&self) -> usize {
        self.outcome().len
    }

    #[getter]
    fn path(&self) -> Option<String> {
        self.outcome().path.map(|path| path.to_string())
    }

    #[getter]
    fn peer(&self) -> Option<Peer> {
        self.outcome().peer.map(|handle| Peer { shared: self.shared.clone(), handle })
    }

    #[getter]
    fn tag(&self) -> u64 {
        self.outcome().tag
    }

    #[getter]
    fn dtype(&self) -> Option<&'static str> {
        dtype::name_of(self.outcome().info?.dtype())
    }

    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyTuple>>> {
        self.outcome().info.map(|info| PyTuple::new(py, dtype::shape_of(&info))).transpose()
    }

    #[getter]
    fn data(&self) -> Result<Tensor> {
        let tensor = self.outcome().tensor.as_ref().map(Tensor::share);
        tensor.ok_or_else(|| Failure::invalid("only a borrow, or a read with no `out`, brings a tensor"))
    }

    #[getter]
    fn reply_status(&self) -> Option<i32> {
        self.outcome().reply.map(|reply| reply.status)
    }

    fn __repr__(&self) -> String {
        format!("<spinlane.Completion of {} bytes by {}>", self.nbytes(), self.path().as_deref().unwrap_or("no path"))
    }
}

/// One event loop's place among those who wait on a lane.
#[pyclass(frozen, module = "spinlane._native")]
pub(crate) struct LoopWaiter {
    /// Weak, since an idle loop must not keep a lane open.
    shared: Weak<SharedLane>,
    sleeper: Arc<Sleeper>,
}

#[pymethods]
impl LoopWaiter {
    #[new]
    fn new(py: Python<'_>, operation: &Operation) -> Result<Self> {
        Ok(Self {
            shared: Arc::downgrade(&operation.shared),
            sleeper: operation.shared.with_ops(py, |ops| ops.new_sleeper())?,
        })
    }

    fn fileno(&self) -> i32 {
        self.sleeper.as_fd().as_raw_fd()
    }

    fn listen(&self, py: Python<'_>, operation: &Operation, key: u64) -> Result<bool> {
        let listener = (self.sleeper.clone(), operation.goal(), Some(key));
        operation.shared.with_ops(py, |ops| Ok(ops.listen(operation.token, &operation.progress, listener)))
    }

    /// Returns the keys that have finished, of `waiting`, and for how long to sleep.
    fn poll(&self, py: Python<'_>, waiting: usize) -> Result<(Vec<u64>, Option<f64>)> {
        self.shared.upgrade().ok_or(ErrorKind::Closed)?.with_ops(py, |ops| {
            ops.unregister_sleeper(&self.sleeper);
            ops.drain_while_busy(|| self.sleeper.has_finished())?;
            let finished = self.sleeper.take_finished();
            // If the lane cannot be armed, unlocking wakes the sleeper, and the loop comes straight back.
            let limit = if finished.len() < waiting { ops.register_sleeper(&self.sleeper) } else { None };
            Ok((finished, limit.map(|limit| limit.as_secs_f64())))
        })
    }
}
