//! A daemon's standard output, which may be a pipe that nobody reads, or a file on a full disk.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, SyncSender, channel, sync_channel};
use std::time::Duration;

use anyhow::{Context, Result};

use crate::terminal;

const MAX_WAITING_LINES: usize = 1024;
/// How long a daemon that is stopping waits for its last lines to be taken.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// Hands lines to a thread that writes them. While that is stuck, further lines are only counted.
pub struct DaemonLog {
    /// None once it is being dropped, which ends the thread.
    lines: Option<SyncSender<String>>,
    missed_lines: Arc<AtomicUsize>,
    /// Disconnects when the thread has ended.
    thread_end: Receiver<()>,
}

impl DaemonLog {
    /// The thread inherits the signal mask, so the daemon must have blocked its signals.
    pub fn start() -> Result<Self> {
        let ((lines, waiting), (is_running, thread_end)) = (sync_channel::<String>(MAX_WAITING_LINES), channel());
        let missed_lines = Arc::<AtomicUsize>::default();
        let missed = missed_lines.clone();
        let write_all = move || {
            let _until_the_end = is_running;
            // A log that cannot be written is no reason to stop serving.
            while let Ok(first) = waiting.recv() {
                std::iter::once(first).chain(waiting.try_iter()).for_each(|line| drop(terminal::print(line)));
                // Relaxed: the count publishes nothing else.
                if let count @ 1.. = missed.swap(0, Ordering::Relaxed) {
                    let lines = terminal::count(count, "line");
                    drop(terminal::print(format_args!("the log was too slow, and missed {lines}")));
                }
            }
        };
        std::thread::Builder::new().name("spinlane-log".into()).spawn(write_all).context("cannot start the log")?;
        Ok(Self { lines: Some(lines), missed_lines, thread_end })
    }

    /// It never waits.
    pub fn print(&self, line: impl Display) {
        if self.lines.as_ref().is_some_and(|lines| lines.try_send(line.to_string()).is_err()) {
            self.missed_lines.fetch_add(1, Ordering::Relaxed);
        }
    }
}

impl Drop for DaemonLog {
    fn drop(&mut self) {
        self.lines = None;
        let _ = self.thread_end.recv_timeout(FLUSH_TIMEOUT);
    }
}
