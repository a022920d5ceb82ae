//! How often a sleeping thread returns to Python, so that signals' handlers can run.

use std::time::Duration;

use pyo3::prelude::*;

/// The system may give a signal to any thread, so the main thread cannot rely on being woken by it.
pub(crate) const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

/// For one wait. Python runs handlers only on its main thread, so the others may sleep for ever.
pub(crate) struct SignalCheck {
    /// Found out only after the first interval, to keep short waits quick.
    is_main_thread: Option<bool>,
}

impl SignalCheck {
    pub(crate) fn new() -> Self {
        Self { is_main_thread: None }
    }

    /// For how long this thread may sleep before the next `run`.
    pub(crate) fn interval(&self) -> Option<Duration> {
        (self.is_main_thread != Some(false)).then_some(SIGNAL_INTERVAL)
    }

    pub(crate) fn run(&mut self, py: Python<'_>) -> PyResult<()> {
        if self.is_main_thread.is_none() {
            // Python's main thread is the process's first unless it is embedded, and `threading`
            // knows better unless green threads have replaced it.
            let threading = py.import("threading")?;
            let is_first = rustix::thread::gettid() == rustix::process::getpid();
            self.is_main_thread =
                Some(is_first || threading.call_method0("current_thread")?.is(&threading.call_method0("main_thread")?));
        }
        py.check_signals()
    }
}
