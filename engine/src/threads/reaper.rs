//! The thread that drops whatever takes long to free. Unmapping is slow, and unpinning waits for
//! every running kernel, so neither may happen on a lane or on the control thread.

use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread::JoinHandle;

use crossbeam::channel::Sender;
use spinlane_ring::fork::{Lineage, NoFork};

use crate::error::Result;
use crate::sys::cpu::CpuMask;

const THREAD_NAME: &str = "spinlane-free";

type Garbage = Box<dyn Send>;

/// A handle of the process's one reaper. The thread ends when the last handle is dropped.
#[derive(Clone)]
pub(crate) struct Reaper(Arc<ReaperThread>);

struct ReaperThread {
    /// None only while the thread is being stopped.
    running: Option<(Sender<Garbage>, JoinHandle<()>)>,
    lineage: Lineage,
}

impl Reaper {
    /// The reaper that is running, or else a new one on `cores`.
    pub(crate) fn get(cores: &CpuMask) -> Result<Self> {
        static CURRENT: Mutex<Weak<ReaperThread>> = Mutex::new(Weak::new());
        // No fork may happen while the lock is held, or the child could never take it.
        let _no_fork = NoFork::enter();
        let mut current = CURRENT.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(thread) = current.upgrade().filter(|thread| !thread.lineage.is_inherited()) {
            return Ok(Self(thread));
        }
        let (garbage, incoming) = crossbeam::channel::unbounded();
        let thread = cores.spawn(THREAD_NAME, move || incoming.into_iter().for_each(drop))?;
        let thread = Arc::new(ReaperThread { running: Some((garbage, thread)), lineage: Lineage::current() });
        *current = Arc::downgrade(&thread);
        Ok(Self(thread))
    }

    /// Whether the caller is some garbage that is being dropped, and so may take its time.
    pub(crate) fn is_current_thread() -> bool {
        std::thread::current().name() == Some(THREAD_NAME)
    }

    /// Drops `garbage` on the reaper's thread, after all that was handed over before.
    pub(crate) fn free(&self, garbage: impl Send + 'static) {
        if let Some((sender, _)) = self.0.running.as_ref().filter(|_| !self.0.lineage.is_inherited()) {
            // If the thread has panicked, the garbage comes back and is dropped here.
            drop(sender.send(Box::new(garbage)));
        }
    }

    /// Waits until all that was handed over so far has been dropped.
    pub(crate) fn flush(&self) {
        if !self.0.lineage.is_inherited() {
            let (marker, dropped) = crossbeam::channel::bounded::<()>(0);
            self.free(marker);
            let _ = dropped.recv();
        }
    }
}

impl Drop for ReaperThread {
    fn drop(&mut self) {
        let Some((garbage, thread)) = self.running.take() else { return };
        if self.lineage.is_inherited() {
            // The thread is the parent's, and may have been in the middle of the channel.
            return std::mem::forget((garbage, thread));
        }
        drop(garbage);
        // The last handle may have been inside some garbage, and a thread cannot wait for itself.
        if thread.thread().id() != std::thread::current().id() {
            // A panic there has been reported already.
            let _ = thread.join();
        }
    }
}
