//! The two kinds of warning. What a call finds wrong with its tensor goes to Python's `warnings`, and
//! what the engine notices goes to `logging`.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use pyo3::prelude::*;
use spinlane::bindings::{flush_warnings, forward_warnings};

const MAX_FLUSH: Duration = Duration::from_secs(1);

static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// It raises if the program has turned warnings into errors.
pub(crate) fn warn(py: Python<'_>, text: &str) -> PyResult<()> {
    py.import("spinlane._errors")?.call_method1("warn", (text,)).map(drop)
}

pub(crate) fn start_logging(module: &Bound<'_, PyModule>) -> PyResult<()> {
    forward_warnings(log);
    module.py().import("atexit")?.call_method1("register", (wrap_pyfunction!(stop_logging, module)?,)).map(drop)
}

/// Runs on a thread that does nothing else, so only that thread ever waits for the GIL.
fn log(line: &str) {
    if !IS_EXITING.load(Ordering::SeqCst) {
        Python::try_attach(|py| {
            let logger = py.import("logging").and_then(|logging| logging.call_method1("getLogger", ("spinlane",)));
            if let Err(error) = logger.and_then(|logger| logger.call_method1("warning", ("%s", line))) {
                error.write_unraisable(py, None);
            }
        });
    }
}

/// Python aborts if it ends while another thread is writing to standard error. The second flush
/// waits for a line that came just before the flag.
#[pyfunction]
fn stop_logging(py: Python<'_>) {
    py.detach(|| {
        flush_warnings(MAX_FLUSH);
        IS_EXITING.store(true, Ordering::SeqCst);
        flush_warnings(MAX_FLUSH);
    });
}
