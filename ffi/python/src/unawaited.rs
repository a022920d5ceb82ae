//! The native half of `_unawaited.py`. Nearly every read is awaited before anything else happens, so
//! the latest one waits here, and the Python half hears of it only if it is not.

use std::cell::Cell;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::operation::Operation;

#[derive(Default)]
struct ThreadState {
    /// The latest read that this thread started in an event loop, until somebody waits for it.
    latest_read: Cell<Option<Py<Operation>>>,
    /// The address of a loop whose `Unawaited` has a check scheduled and follows no operation, or 0.
    /// That object keeps the loop alive, so no other loop has the address.
    quiet_loop: Cell<usize>,
}

thread_local! {
    static THIS_THREAD: ThreadState = ThreadState::default();
}

fn running_loop(py: Python<'_>) -> PyResult<Option<Bound<'_, PyAny>>> {
    static GET: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    Ok(Some(GET.import(py, "asyncio", "_get_running_loop")?.call0()?).filter(|running| !running.is_none()))
}

/// The loop's `Unawaited`, which is about to be used.
fn of_loop<'py>(running: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    static OF_LOOP: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    THIS_THREAD.with(|state| state.quiet_loop.set(0));
    OF_LOOP.import(running.py(), "spinlane._unawaited", "of_loop")?.call1((running,))
}

/// Abandons the operations of cancelled tasks, so that a new read takes their place. It says whether
/// an event loop is running, in which case [`note_read`] must follow.
pub(crate) fn prepare_read(py: Python<'_>) -> PyResult<bool> {
    let Some(running) = running_loop(py)? else { return Ok(false) };
    let address = running.as_ptr() as usize;
    let is_quiet = THIS_THREAD.with(|state| {
        let latest = state.latest_read.take();
        let is_quiet = latest.is_none() && state.quiet_loop.get() == address;
        state.latest_read.set(latest);
        is_quiet
    });
    if !is_quiet && of_loop(&running)?.call_method0(intern!(py, "prepare_read"))?.is_truthy()? {
        THIS_THREAD.with(|state| state.quiet_loop.set(address));
    }
    Ok(true)
}

pub(crate) fn note_read(read: &Bound<'_, Operation>) {
    THIS_THREAD.with(|state| state.latest_read.set(Some(read.clone().unbind())));
}

/// Somebody waits for the read, so the loop need not follow it.
pub(crate) fn forget_read(read: &Bound<'_, Operation>) {
    THIS_THREAD.with(|state| state.latest_read.set(state.latest_read.take().filter(|latest| !latest.is(read))));
}

/// Has the running loop follow an operation that asyncio is about to give to a task.
pub(crate) fn follow(operation: &Bound<'_, Operation>) -> PyResult<()> {
    let Some(running) = running_loop(operation.py())? else { return Ok(()) };
    of_loop(&running)?.call_method1(intern!(operation.py(), "add"), (operation,)).map(drop)
}

/// Hands the latest read over to the Python half, which then hears of the next read too.
#[pyfunction]
pub(crate) fn take_latest_read() -> Option<Py<Operation>> {
    THIS_THREAD.with(|state| {
        state.quiet_loop.set(0);
        state.latest_read.take()
    })
}
