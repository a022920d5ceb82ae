//! The native half of `_asyncio.py`.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, Weak};

use pyo3::prelude::*;
use spinlane::ErrorKind;

use crate::errors::Result;
use crate::operation::Operation;
use crate::shared_lane::SharedLane;
use crate::sleepers::Listener;
use crate::waker::Sleeper;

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
        let sleeper = operation.shared.with_ops(py, |ops| ops.new_loop_sleeper())?;
        Ok(Self { shared: Arc::downgrade(&operation.shared), sleeper })
    }

    fn fileno(&self) -> i32 {
        self.sleeper.as_fd().as_raw_fd()
    }

    fn listen(&self, py: Python<'_>, operation: &Operation, key: u64) -> Result<bool> {
        let (Operation { shared, token, progress, .. }, listener) =
            (operation, Listener::Loop(self.sleeper.clone(), key));
        shared.with_ops(py, |ops| Ok(ops.listen(*token, progress, operation.goal(), listener)))
    }

    /// Returns the keys that have finished, of `waiting`, and for how long to sleep.
    fn poll(&self, py: Python<'_>, waiting: usize) -> Result<(Vec<u64>, Option<f64>)> {
        self.shared.upgrade().ok_or(ErrorKind::Closed)?.with_ops(py, |ops| {
            ops.sleepers.unregister(&self.sleeper);
            ops.drain_while_busy(|| self.sleeper.has_finished())?;
            let finished = self.sleeper.take_finished();
            if finished.len() >= waiting {
                return Ok((finished, None));
            }
            // If the lane cannot be armed, unlocking wakes the sleeper, and the loop comes straight back.
            ops.sleepers.register(&self.sleeper);
            Ok((finished, ops.max_sleep().map(|limit| limit.as_secs_f64())))
        })
    }
}
