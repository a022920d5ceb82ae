//! The application's handle of a server.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

use spinlane_ring::fork::Lineage;

use super::config::{ServerConfig, ThreadModel};
use super::control::ServerControl;
use super::counters::ServerCounters;
use super::pool::{WorkerPool, WorkerSettings, is_worker_of};
use super::worker::Handler;
use super::{Request, ServerStats};
use crate::error::{Error, ErrorKind, Result, check_range};
use crate::sys::cpu::CpuMask;
use crate::sys::poll::Waker;

const MAX_WORKERS: usize = 1024;

/// Answers requests on threads of its own. Dropping it stops it.
///
/// ```
/// use spinlane::rpc::{Request, ServerConfig};
///
/// # fn main() -> spinlane::Result<()> {
/// let server = spinlane::Engine::new()?.rpc_server(&ServerConfig::new("o1tcp://127.0.0.1:0", "lengths"))?;
/// server.start(|request: Request| {
///     let len = request.payload().len() as u32;
///     request.answer_with(&len.to_le_bytes());
/// })?;
/// println!("serving at {}", server.urls()[0]);
/// # Ok(())
/// # }
/// ```
pub struct Server {
    state: Mutex<ServerState>,
    workers: Box<WorkerSettings>,
    urls: Vec<String>,
    counters: Arc<ServerCounters>,
    must_stop: Arc<AtomicBool>,
    waker: Arc<Waker>,
    lineage: Lineage,
}

enum ServerState {
    Listening(Box<ServerControl>),
    Serving(JoinHandle<()>),
    Stopped,
}

impl Server {
    /// `next_core` gives the core of each worker for which the configuration names none.
    pub(crate) fn listen(config: &ServerConfig, mask: CpuMask, next_core: impl Fn() -> usize) -> Result<Self> {
        let check_count = |count| check_range("the number of workers", count, 1..=MAX_WORKERS);
        let cores = match &config.threads {
            ThreadModel::Workers(count) => check_count(*count).map(|()| (0..*count).map(|_| next_core()).collect())?,
            ThreadModel::WorkersOn(cores) => check_count(cores.len()).map(|()| cores.clone())?,
            ThreadModel::PerConnection => Vec::new(),
        };
        let (control, urls) = ServerControl::new(&config.settings)?;
        Ok(Server {
            counters: control.counters.clone(),
            waker: control.waker.clone(),
            state: Mutex::new(ServerState::Listening(Box::new(control))),
            workers: Box::new(WorkerSettings {
                cores,
                mask,
                idle: config.idle,
                tcp_idle: config.tcp_idle.unwrap_or(config.idle),
            }),
            urls,
            must_stop: Arc::default(),
            lineage: Lineage::current(),
        })
    }

    /// Starts to serve, once. Each worker calls a clone of `handler` for the requests of its
    /// connections. It holds up all of those while it runs, so a slow one should pass the
    /// [`Request`] to another thread. One that panics fails its request alone.
    pub fn start(&self, handler: impl FnMut(Request) + Clone + Send + 'static) -> Result<()> {
        self.start_with(Box::new(move || Box::new(handler.clone())))
    }

    fn state(&self) -> MutexGuard<'_, ServerState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A worker must not take the lock of the state, whose holder may be waiting for that worker to end.
    fn is_own_thread(&self) -> bool {
        is_worker_of(&self.counters)
    }

    fn start_with(&self, make_handler: Box<dyn Fn() -> Handler + Send>) -> Result<()> {
        if self.lineage.is_inherited() {
            return Err(ErrorKind::Forked.into());
        }
        let state = (!self.is_own_thread()).then(|| self.state());
        let Some(mut state) = state.filter(|state| matches!(**state, ServerState::Listening(_))) else {
            return Err(Error::fixed(ErrorKind::InvalidArgument, "the server has been started or stopped before"));
        };
        let ServerState::Listening(control) = std::mem::replace(&mut *state, ServerState::Stopped) else {
            unreachable!()
        };
        let pool = WorkerPool::start(&self.workers, &control, make_handler)?;
        let must_stop = self.must_stop.clone();
        *state =
            ServerState::Serving(self.workers.mask.spawn("spinlane-accept", move || pool.serve(*control, &must_stop))?);
        Ok(())
    }

    /// Stops listening, closes every connection, and waits for the handlers that are running. From
    /// one of those it only begins to.
    pub fn stop(&self) {
        if self.lineage.is_inherited() {
            return;
        }
        // Relaxed: the waker's system calls order it.
        self.must_stop.store(true, Ordering::Relaxed);
        self.waker.wake();
        if let Some(mut state) = (!self.is_own_thread()).then(|| self.state())
            && let ServerState::Serving(thread) = std::mem::replace(&mut *state, ServerState::Stopped)
        {
            // A panic there has been reported already.
            let _ = thread.join();
        }
    }

    /// Where it listens, in the order of its config, with the ports that it got.
    pub fn urls(&self) -> &[String] {
        &self.urls
    }

    /// Its counters, which include every answer that a client has seen.
    pub fn stats(&self) -> ServerStats {
        if self.lineage.is_inherited() { ServerStats::default() } else { self.counters.stats() }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop();
        if self.lineage.is_inherited() {
            // The thread is the parent's.
            std::mem::forget(std::mem::replace(&mut self.state, Mutex::new(ServerState::Stopped)));
        }
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Server").field("urls", &self.urls).finish_non_exhaustive()
    }
}
