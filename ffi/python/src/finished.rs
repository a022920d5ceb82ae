//! The operations that `Lane.finished` returns. Only tracked ones are kept, so nothing piles up in other programs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use crate::errors::Result;
use crate::operation::{Detached, Operation};
use crate::progress::Goal;
use crate::shared_lane::SharedLane;

/// An operation, and the caller's name for it. It does not keep its lane open.
pub(crate) struct Tracked {
    pub(crate) token: Py<PyAny>,
    pub(crate) operation: Detached,
}

#[derive(Default)]
pub(crate) struct Finished {
    pub(crate) operations: Vec<Tracked>,
    /// The tokens of the calls that wait for one. Each has an entry in the table of pending operations.
    pub(crate) waiters: Vec<usize>,
}

/// Takes every tracked operation that has finished, waiting for the first for `timeout` at most.
pub(crate) fn take(
    py: Python<'_>,
    shared: &Arc<SharedLane>,
    timeout: Option<Duration>,
) -> Result<Vec<(Py<PyAny>, Operation)>> {
    let end = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    loop {
        let (finished, waiter) = shared.with_ops(py, |ops| {
            let finished = ops.take_finished()?;
            let must_wait = finished.is_empty() && end.is_none_or(|end| Instant::now() < end);
            Ok((finished, must_wait.then(|| ops.start_waiting_for_finished()).transpose()?))
        })?;
        let Some((token, progress)) = waiter else {
            return Ok(finished.into_iter().map(|tracked| (tracked.token, tracked.operation.attach(shared))).collect());
        };
        let waited = shared.wait_until(py, token, &progress, Goal::Completed, end);
        shared.with_ops(py, |ops| {
            ops.stop_waiting_for_finished(token, &progress);
            waited
        })?;
    }
}
