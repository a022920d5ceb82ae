//! A server and its threads.

use std::cell::Cell;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

use spinlane_ring::fork::Lineage;

use super::config::{ServerConfig, Threads};
use super::worker::{Handler, Post, Worker};
use crate::error::{Error, ErrorKind, Result, check_range};
use crate::rpc::{Acceptor, Backend, Census, Request, ServerStats, Session};
use crate::sys::cpu::{self, CpuMask};
use crate::sys::poll::Waker;
use crate::threads::{Idle, Mailbox};

const MAX_WORKERS: usize = 1024;

thread_local! {
    /// On a worker, names its server, which that thread must not wait for.
    static OWN_SERVER: Cell<*const Census> = const { Cell::new(std::ptr::null()) };
}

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
    life: Mutex<Life>,
    /// Empty for a thread per connection.
    cores: Vec<usize>,
    /// For the threads that are not pinned.
    mask: Box<CpuMask>,
    idle: Idle,
    tcp_idle: Idle,
    urls: Vec<String>,
    census: Arc<Census>,
    must_stop: Arc<AtomicBool>,
    waker: Arc<Waker>,
    lineage: Lineage,
}

enum Life {
    Listening(Box<Acceptor>),
    Serving(JoinHandle<()>),
    Stopped,
}

impl Server {
    /// `next_core` gives the core of each worker for which the configuration names none.
    pub(crate) fn listen(config: &ServerConfig, mask: CpuMask, next_core: impl Fn() -> usize) -> Result<Self> {
        let check_count = |count| check_range("the number of workers", count, 1..=MAX_WORKERS);
        let cores = match &config.threads {
            Threads::Workers(count) => check_count(*count).map(|()| (0..*count).map(|_| next_core()).collect())?,
            Threads::WorkersOn(cores) => check_count(cores.len()).map(|()| cores.clone())?,
            Threads::PerConnection => Vec::new(),
        };
        let (acceptor, urls) = Acceptor::new(&config.offer)?;
        Ok(Server {
            census: acceptor.census.clone(),
            waker: acceptor.waker.clone(),
            life: Mutex::new(Life::Listening(Box::new(acceptor))),
            cores,
            mask: Box::new(mask),
            idle: config.idle,
            tcp_idle: config.tcp_idle.unwrap_or(config.idle),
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

    fn life(&self) -> MutexGuard<'_, Life> {
        self.life.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Such a thread must not take the lock, whose holder may be waiting for it.
    fn is_own_thread(&self) -> bool {
        OWN_SERVER.get() == Arc::as_ptr(&self.census)
    }

    fn start_with(&self, make_handler: Box<dyn Fn() -> Handler + Send>) -> Result<()> {
        if self.lineage.is_inherited() {
            return Err(ErrorKind::Forked.into());
        }
        let life = (!self.is_own_thread()).then(|| self.life());
        let Some(mut life) = life.filter(|life| matches!(**life, Life::Listening(_))) else {
            return Err(Error::fixed(ErrorKind::InvalidArgument, "the server has been started or stopped before"));
        };
        let Life::Listening(acceptor) = std::mem::replace(&mut *life, Life::Stopped) else { unreachable!() };
        let mut crew = Crew {
            workers: Vec::new(),
            departures: Arc::new(Mailbox::new(self.waker.clone())),
            make_handler,
            mask: *self.mask,
            idle: self.idle,
            tcp_idle: self.tcp_idle,
            is_pinned: !self.cores.is_empty(),
            census: self.census.clone(),
        };
        self.cores.iter().try_for_each(|&core| crew.hire(Some(core), self.idle, Post::new()?))?;
        let must_stop = self.must_stop.clone();
        *life = Life::Serving(self.mask.spawn("spinlane-accept", move || crew.serve(*acceptor, &must_stop))?);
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
        if let Some(mut life) = (!self.is_own_thread()).then(|| self.life())
            && let Life::Serving(thread) = std::mem::replace(&mut *life, Life::Stopped)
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
        if self.lineage.is_inherited() { ServerStats::default() } else { self.census.stats() }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop();
        if self.lineage.is_inherited() {
            // The thread is the parent's.
            std::mem::forget(std::mem::replace(&mut self.life, Mutex::new(Life::Stopped)));
        }
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Server").field("urls", &self.urls).finish_non_exhaustive()
    }
}

/// A server's workers. Dropping it stops them.
struct Crew {
    workers: Vec<(Arc<Post>, JoinHandle<()>)>,
    departures: Arc<Mailbox<Box<Session>>>,
    make_handler: Box<dyn Fn() -> Handler + Send>,
    idle: Idle,
    tcp_idle: Idle,
    mask: CpuMask,
    is_pinned: bool,
    census: Arc<Census>,
}

impl Crew {
    fn serve(mut self, mut acceptor: Acceptor, must_stop: &AtomicBool) {
        while !must_stop.load(Ordering::Relaxed) {
            while self.departures.take().is_some() {}
            // Relaxed: a lone worker's count falls before it posts its departure, and it ends next.
            let has_ended = |(post, _): &mut (Arc<Post>, _)| !self.is_pinned && post.load.load(Ordering::Relaxed) == 0;
            self.workers.extract_if(.., has_ended).for_each(|(_, thread)| drop(thread.join()));
            acceptor.turn(|session| {
                if let Err(error) = self.assign(session) {
                    tracing::warn!(%error, "an rpc connection got no thread");
                }
            });
            acceptor.wait();
        }
    }

    fn assign(&mut self, session: Box<Session>) -> Result<()> {
        let idle = if session.table.backend == Backend::Tcp { self.tcp_idle } else { self.idle };
        let hand_over = |post: &Post| {
            // Relaxed: the count only balances the workers, and tells a lone one when to end.
            post.load.fetch_add(1, Ordering::Relaxed);
            post.arrivals.post(session);
        };
        self.workers.retain(|(_, thread)| !thread.is_finished());
        match self.workers.iter().filter(|_| self.is_pinned).min_by_key(|(post, _)| post.load.load(Ordering::Relaxed)) {
            Some((post, _)) => hand_over(post),
            None => self.hire(None, idle, Post::new().inspect(hand_over)?)?,
        }
        Ok(())
    }

    fn hire(&mut self, core: Option<usize>, idle: Idle, post: Post) -> Result<()> {
        let (post, (started, start)) = (Arc::new(post), crossbeam::channel::bounded(1));
        let worker = Worker::new(post.clone(), self.departures.clone(), (self.make_handler)())?;
        let census = self.census.clone();
        let name = core.map_or("spinlane-rpc".into(), |core| format!("spinlane-rpc{core}"));
        let thread = self.mask.spawn(&name, move || {
            OWN_SERVER.set(Arc::as_ptr(&census));
            let pinned = core.map_or(Ok(()), cpu::pin_to);
            let may_run = pinned.is_ok();
            drop(started.send(pinned));
            if may_run {
                worker.run(idle, core.is_none());
            }
        })?;
        self.workers.push((post, thread));
        start.recv().unwrap_or(Err(ErrorKind::Poisoned.into()))
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        self.workers.iter().for_each(|(post, _)| post.stop());
        self.workers.drain(..).for_each(|(_, thread)| drop(thread.join()));
    }
}
