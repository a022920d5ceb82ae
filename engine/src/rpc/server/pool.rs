//! A server's workers, as its accepting thread starts them and gives them connections.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use super::connection::ServerConnection;
use super::control::ServerControl;
use super::counters::ServerCounters;
use super::worker::{Handler, ServerWorker, WorkerInbox, WorkerReservation};
use crate::error::{ErrorKind, Result};
use crate::rpc::Backend;
use crate::sys::cpu::{self, CpuMask};
use crate::threads::{Idle, Mailbox};

thread_local! {
    /// On a worker, the address of its server's counters, which no other server shares.
    static OWN_SERVER: Cell<*const ServerCounters> = const { Cell::new(std::ptr::null()) };
}

/// Whether the calling thread is a worker of the server that has these counters.
pub(super) fn is_worker_of(server: &Arc<ServerCounters>) -> bool {
    OWN_SERVER.get() == Arc::as_ptr(server)
}

/// Where a server's threads run, and how they wait.
#[derive(Clone)]
pub(super) struct WorkerSettings {
    /// A worker is pinned to each of these. With none, each connection gets a thread of its own.
    pub(super) cores: Vec<usize>,
    /// The engine's mask, for the threads that are not pinned.
    pub(super) mask: CpuMask,
    pub(super) idle: Idle,
    /// It replaces `idle` on the thread of one TCP connection.
    pub(super) tcp_idle: Idle,
}

/// Dropping it stops the workers, and waits for them.
pub(super) struct WorkerPool {
    workers: Vec<(Arc<WorkerInbox>, JoinHandle<()>)>,
    /// Workers send the connections that have ended here, since freeing one takes long.
    ended: Arc<Mailbox<Box<ServerConnection>>>,
    make_handler: Box<dyn Fn() -> Handler + Send>,
    settings: WorkerSettings,
    counters: Arc<ServerCounters>,
}

impl WorkerPool {
    /// Starts the pinned workers, if there are to be any.
    pub(super) fn start(
        settings: &WorkerSettings,
        control: &ServerControl,
        make_handler: Box<dyn Fn() -> Handler + Send>,
    ) -> Result<Self> {
        let (ended, counters) = (Arc::new(Mailbox::new(control.waker.clone())), control.counters.clone());
        let mut pool = Self { workers: Vec::new(), ended, make_handler, settings: settings.clone(), counters };
        for &core in &settings.cores {
            pool.start_worker(Some(core), settings.idle, Arc::new(WorkerInbox::new()?))?;
        }
        Ok(pool)
    }

    /// The loop of the accepting thread.
    pub(super) fn serve(mut self, mut control: ServerControl, must_stop: &AtomicBool) {
        while !must_stop.load(Ordering::Relaxed) {
            while self.ended.take().is_some() {}
            if self.settings.cores.is_empty() {
                // A connection's own thread lowers its count before it sends the connection here, and then ends.
                let idle = self.workers.extract_if(.., |(inbox, _)| inbox.connection_count() == 0);
                idle.for_each(|(_, thread)| drop(thread.join()));
            }
            control.turn(&mut |backend| self.reserve(backend));
            control.wait();
        }
    }

    fn reserve(&mut self, backend: Backend) -> Result<WorkerReservation> {
        self.workers.retain(|(_, thread)| !thread.is_finished());
        let pinned = self.workers.iter().map(|(inbox, _)| inbox).filter(|_| !self.settings.cores.is_empty());
        if let Some(inbox) = pinned.min_by_key(|inbox| inbox.connection_count()) {
            return Ok(inbox.reserve());
        }
        let idle = if backend == Backend::Tcp { self.settings.tcp_idle } else { self.settings.idle };
        let inbox = Arc::new(WorkerInbox::new()?);
        let reservation = inbox.reserve();
        self.start_worker(None, idle, inbox).map(|()| reservation)
    }

    /// Returns once the thread has been pinned, if it is to be.
    fn start_worker(&mut self, core: Option<usize>, idle: Idle, inbox: Arc<WorkerInbox>) -> Result<()> {
        let (started, start) = crossbeam::channel::bounded(1);
        let worker = ServerWorker::new(inbox.clone(), self.ended.clone(), (self.make_handler)())?;
        let counters = self.counters.clone();
        let name = core.map_or("spinlane-rpc".into(), |core| format!("spinlane-rpc{core}"));
        let thread = self.settings.mask.spawn(&name, move || {
            OWN_SERVER.set(Arc::as_ptr(&counters));
            let pinned = core.map_or(Ok(()), cpu::pin_to);
            let may_run = pinned.is_ok();
            drop(started.send(pinned));
            if may_run {
                worker.run(idle, core.is_none());
            }
        })?;
        self.workers.push((inbox, thread));
        start.recv().unwrap_or(Err(ErrorKind::Poisoned.into()))
    }
}

impl Drop for WorkerPool {
    fn drop(&mut self) {
        self.workers.iter().for_each(|(inbox, _)| inbox.stop());
        self.workers.drain(..).for_each(|(_, thread)| drop(thread.join()));
    }
}
