//! An operation in flight, and how its result reaches the caller.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use spinlane::{Lane, Ticket};

use crate::completion::Completion;
use crate::errors::{Failure, Result, exception};
use crate::finished::Tracked;
use crate::pending::{OnCompletion, PendingOps, Started};
use crate::progress::{Goal, Progress, Undelivered};
use crate::read::Stage;
use crate::relay::Peer;
use crate::shared_lane::SharedLane;
use crate::unawaited;
use crate::view::KeepAlive;
use crate::warnings::warn;

/// Where an operation puts the message or the peer that it takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Destination {
    /// The caller can look there without asking for the result.
    Out,
    Result,
    Nowhere,
}

/// What waiting gives.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ResultKind {
    Completion,
    Peer,
    /// Nothing, as soon as the tensors are free.
    Released,
}

#[pyclass(frozen, generic, weakref, module = "spinlane")]
pub(crate) struct Operation {
    pub(crate) shared: Arc<SharedLane>,
    pub(crate) token: usize,
    pub(crate) progress: Arc<Progress>,
    pub(crate) result_kind: ResultKind,
    pub(crate) ticket: Option<Box<Ticket>>,
    /// None unless it is a read or an accept.
    destination: Option<Destination>,
    is_awaited: AtomicBool,
}

/// An operation without its lane, so that the lane can keep it.
pub(crate) struct Detached {
    pub(crate) started: Started,
    result_kind: ResultKind,
    ticket: Option<Box<Ticket>>,
    destination: Option<Destination>,
}

impl Detached {
    pub(crate) fn attach(self, shared: &Arc<SharedLane>) -> Operation {
        let Self { started, result_kind, ticket, destination } = self;
        Operation { ticket, destination, ..Operation::new(shared, started, result_kind) }
    }
}

impl Operation {
    pub(crate) fn new(shared: &Arc<SharedLane>, (token, progress): Started, result_kind: ResultKind) -> Self {
        let (shared, is_awaited) = (shared.clone(), AtomicBool::new(false));
        Self { shared, token, progress, result_kind, ticket: None, destination: None, is_awaited }
    }

    /// Starts a read or an accept. `start` is told whether an event loop is running.
    pub(crate) fn take<'py>(
        py: Python<'py>,
        shared: &Arc<SharedLane>,
        (result_kind, destination): (ResultKind, Destination),
        start: impl FnOnce(&mut PendingOps, bool) -> Result<Started>,
    ) -> Result<Bound<'py, Self>> {
        let is_in_loop = unawaited::prepare_read(py)?;
        let started = shared.with_ops(py, |ops| start(ops, is_in_loop))?;
        let this = Bound::new(py, Self { destination: Some(destination), ..Self::new(shared, started, result_kind) })?;
        // A signal that is still pending would raise as soon as this call returns, and nobody would
        // have the operation.
        if let Err(error) = py.check_signals() {
            this.get().interrupt(py);
            return Err(error.into());
        }
        if is_in_loop {
            unawaited::note_read(&this);
        }
        Ok(this)
    }

    /// Starts what `submit` makes of a token. `keep` lasts until nothing touches its memory.
    pub(crate) fn start(
        py: Python<'_>,
        shared: &Arc<SharedLane>,
        keep: KeepAlive,
        on_completion: OnCompletion,
        submit: impl FnOnce(&mut Lane, u64) -> Result<spinlane::Operation>,
    ) -> Result<Self> {
        let started = shared.with_ops(py, |ops| {
            ops.start(keep, on_completion, |ops, token| submit(ops.lane()?, token as u64).map(Some))
        })?;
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

    pub(crate) fn goal(&self) -> Goal {
        if self.result_kind == ResultKind::Released { Goal::Released } else { Goal::Completed }
    }

    fn mark_awaited(this: &Bound<'_, Self>) {
        this.get().is_awaited.store(true, Ordering::Relaxed);
        if this.get().destination.is_some() {
            unawaited::forget_read(this);
        }
    }

    fn result(&self, py: Python<'_>) -> Result<Py<PyAny>> {
        let delivered = self.shared.wait(py, self.token, &self.progress, self.goal()).and_then(|()| {
            match (self.destination, self.result_kind) {
                (None, _) => Ok(()),
                (_, ResultKind::Released) => self.deliver_out(py),
                _ => self.deliver(py),
            }
        });
        delivered.inspect_err(|_| self.interrupt(py))?;
        let Some(outcome) = self.progress.outcome.get().filter(|_| self.result_kind != ResultKind::Released) else {
            return Ok(py.None());
        };
        let completion = || Completion { shared: self.shared.clone(), progress: self.progress.clone() }.into_py_any(py);
        match (&outcome.failure, outcome.peer) {
            (Some(fault), _) => Err(exception(py, fault.kind, &fault.text, Some(completion()?)).into()),
            (None, Some(handle)) if self.result_kind == ResultKind::Peer => {
                Ok(Peer { shared: self.shared.clone(), handle }.into_py_any(py)?)
            }
            _ => Ok(completion()?),
        }
    }

    /// Abandons it, and waits until a message in its `out` has been saved, since the caller is about
    /// to have that tensor back. A second signal ends this wait.
    fn interrupt(&self, py: Python<'_>) {
        self._abandon(py);
        if self.destination == Some(Destination::Out) {
            let _ = self.shared.wait(py, self.token, &self.progress, Goal::Completed);
        }
    }

    /// Makes the message or the peer that it has taken the caller's for good.
    fn deliver(&self, py: Python<'_>) -> Result<()> {
        // A pending signal would raise as soon as this call returns, and the result would be lost.
        py.check_signals()?;
        let mut payload = self.progress.payload();
        if let (Some(Undelivered::Message(read)), Some(outcome)) = (&payload.undelivered, self.progress.outcome.get())
            && let Some(mismatch) = read.mismatch(outcome)
        {
            drop(payload);
            warn(py, &format!("{mismatch}; its bytes were copied as they are"))?;
            py.check_signals()?;
            payload = self.progress.payload();
        }
        if payload.is_returned() {
            drop(payload);
            return self.shared.with_ops(py, |ops| ops.reclaim(&self.progress));
        }
        let delivered = (payload.undelivered.take(), std::mem::take(&mut payload.keep));
        drop(payload);
        drop(delivered);
        Ok(())
    }

    /// A caller who has seen that a receive is over may use its `out` without asking for the result.
    fn deliver_out(&self, py: Python<'_>) -> Result<()> {
        let is_in_out = self.destination == Some(Destination::Out) && !self.progress.payload().is_returned();
        if is_in_out { self.deliver(py) } else { Ok(()) }
    }
}

#[pymethods]
impl Operation {
    fn wait(this: &Bound<'_, Self>) -> Result<Py<PyAny>> {
        Self::mark_awaited(this);
        this.get().result(this.py())
    }

    fn done(&self, py: Python<'_>) -> Result<bool> {
        if !self.progress.has_reached(self.goal()) {
            self.shared.with_ops(py, |ops| ops.drain())?;
        }
        let is_done = self.progress.has_reached(self.goal());
        if is_done {
            self.deliver_out(py)?;
        }
        Ok(is_done)
    }

    fn cancel(&self, py: Python<'_>) -> Result<()> {
        self.shared.with_ops(py, |ops| ops.cancel(self.token, &self.progress, Stage::Cancelled))
    }

    fn track<'py>(this: &Bound<'py, Self>, token: Py<PyAny>) -> Result<Bound<'py, Self>> {
        Self::mark_awaited(this);
        let &Self { ref shared, ref progress, result_kind, ref ticket, destination, .. } = this.get();
        let started = (this.get().token, progress.clone());
        let operation = Detached { started, result_kind, ticket: ticket.clone(), destination };
        shared.with_ops(this.py(), |ops| {
            ops.track(Tracked { token, operation });
            Ok(this.clone())
        })
    }

    fn released(&self) -> Self {
        let started = (self.token, self.progress.clone());
        Self { destination: self.destination, ..Self::new(&self.shared, started, ResultKind::Released) }
    }

    #[getter(ticket)]
    fn ticket_bytes(&self) -> Result<&[u8]> {
        self.ticket.as_deref().map(Ticket::as_bytes).ok_or_else(|| Failure::invalid("only a put has a ticket"))
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        static WAIT: pyo3::sync::PyOnceLock<Py<PyAny>> = pyo3::sync::PyOnceLock::new();
        Self::mark_awaited(this);
        WAIT.import(this.py(), "spinlane._asyncio", "wait_for")?.call1((this,))
    }

    /// asyncio asks for this just before it wraps an awaitable in a task. None says that it is no future.
    #[getter]
    fn _asyncio_future_blocking(this: &Bound<'_, Self>) -> PyResult<Option<bool>> {
        unawaited::follow(this).map(|()| None)
    }

    #[getter]
    fn _is_awaited(&self) -> bool {
        self.is_awaited.load(Ordering::Relaxed)
    }

    #[getter]
    fn _destination(&self) -> Option<&'static str> {
        self.destination.map(|destination| match destination {
            Destination::Out => "out",
            Destination::Result => "result",
            Destination::Nowhere => "nowhere",
        })
    }

    /// Cancels it for a waiter who has left. If the lane is closed or broken, there is no next read to help.
    fn _abandon(&self, py: Python<'_>) {
        let _ = self.shared.with_ops(py, |ops| ops.abandon(self.token, &self.progress));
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
