//! What a client's callers and lanes share with its threads.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crossbeam::channel::{Receiver, Sender};

use super::mapping::MappedArena;
use super::request::RequestRecord;
use crate::cache::directory::Directory;
use crate::cache::wire::Key;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Hold;
use crate::sys::poll::Waker;

/// The id of the messages that belong to no request.
pub(super) const CONNECTION_ID: u64 = 1;

/// Mail for the client's thread. Dropping a [`Hold`] tells its lane to look for the answer, and a request that has
/// none then fails.
pub(super) enum ToConnection {
    Ask(Arc<RequestRecord>, Hold),
    /// The store with this id has filled its slots.
    Publish(u64, Hold),
    /// Nothing copies for the request with this id, and nothing will.
    End(u64),
    /// An operation has timed out while it waited for the daemon.
    TimedOut,
    LookedUp(LookupReport),
    /// Asks for a dial now, if there is no connection. The sender is dropped after it.
    Dial(Sender<()>),
}

pub(super) struct LookupReport {
    pub(super) namespace: Box<str>,
    pub(super) hits: u32,
    pub(super) misses: u32,
    pub(super) last_hit: Key,
}

/// What the client's thread knows of the daemon.
#[derive(Clone)]
pub(super) enum DaemonState {
    /// It has not greeted us yet.
    Awaited,
    Answers {
        directory: Arc<Directory>,
        arena: Option<Arc<MappedArena>>,
    },
    Absent(Error),
}

pub(super) struct CacheClientShared {
    /// A channel and not a mailbox, because it drops what is posted once the thread has ended.
    mail: Sender<ToConnection>,
    pub(super) waker: Waker,
    /// Set while the thread would not look at its mail soon. Look-ups that follow each other make one system call.
    pub(super) sleeps_long: AtomicBool,
    /// The open client, and each request that is on a lane. The thread ends after the last.
    users: AtomicUsize,
    next_id: AtomicU64,
    daemon: Mutex<DaemonState>,
    readiness_changed: Condvar,
}

pub(super) fn closed() -> Error {
    Error::fixed(ErrorKind::Closed, "the cache's client has been closed")
}

impl CacheClientShared {
    pub(super) fn new() -> Result<(Arc<Self>, Receiver<ToConnection>)> {
        let (mail, receiver) = crossbeam::channel::unbounded();
        let shared = Self {
            mail,
            waker: Waker::new()?,
            sleeps_long: AtomicBool::new(false),
            users: AtomicUsize::new(1),
            next_id: AtomicU64::new(CONNECTION_ID + 1),
            daemon: Mutex::new(DaemonState::Awaited),
            readiness_changed: Condvar::new(),
        };
        Ok((Arc::new(shared), receiver))
    }

    pub(super) fn post(&self, mail: ToConnection) {
        drop(self.mail.send(mail));
        self.waker.wake();
    }

    pub(super) fn report(&self, report: LookupReport) {
        drop(self.mail.send(ToConnection::LookedUp(report)));
        // SeqCst: the thread sets the flag and then looks at its mail, so one of us sees the other.
        if self.sleeps_long.swap(false, Ordering::SeqCst) {
            self.waker.wake();
        }
    }

    /// Adds a request, and gives it this many ids in a row.
    pub(super) fn add_user(&self, ids: usize) -> Result<u64> {
        let add = |users| (users > 0).then_some(users + 1);
        // Relaxed: neither count publishes anything here.
        self.users.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).map_err(|_| closed())?;
        Ok(self.next_id.fetch_add(ids as u64, Ordering::Relaxed))
    }

    /// Says whether that was the last.
    pub(super) fn remove_user(&self) -> bool {
        // Release: a thread that finds no users left finds all their mail.
        let was_last = self.users.fetch_sub(1, Ordering::Release) == 1;
        if was_last {
            self.waker.wake();
        }
        was_last
    }

    pub(super) fn has_users(&self) -> bool {
        self.users.load(Ordering::Acquire) > 0
    }

    fn daemon(&self) -> MutexGuard<'_, DaemonState> {
        self.daemon.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn set_daemon(&self, state: DaemonState) {
        // Unmapping the old directory must not hold up a look-up.
        let _old = std::mem::replace(&mut *self.daemon(), state);
        self.readiness_changed.notify_all();
    }

    pub(super) fn directory(&self) -> Option<Arc<Directory>> {
        if let DaemonState::Answers { directory, .. } = &*self.daemon() { Some(directory.clone()) } else { None }
    }

    pub(super) fn on_pinning_ended(&self) {
        // A waiter has either not looked yet, or is asleep.
        drop(self.daemon());
        self.readiness_changed.notify_all();
    }

    pub(super) fn wait_ready(&self, timeout: Duration) -> Result<()> {
        let is_on_its_way = |state: &mut DaemonState| match state {
            DaemonState::Awaited => true,
            DaemonState::Answers { arena, .. } => arena.as_ref().is_some_and(|arena| arena.is_pinning()),
            DaemonState::Absent(_) => false,
        };
        let waited = self.readiness_changed.wait_timeout_while(self.daemon(), timeout, is_on_its_way);
        match &*waited.unwrap_or_else(PoisonError::into_inner).0 {
            DaemonState::Awaited => Err(Error::fixed(ErrorKind::TimedOut, "the cache's daemon has not answered yet")),
            DaemonState::Answers { arena, .. } => arena.as_ref().map_or(Ok(()), |arena| arena.check_pinned()),
            DaemonState::Absent(cause) => Err(cause.clone()),
        }
    }
}
