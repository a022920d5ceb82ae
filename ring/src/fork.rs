//! Keeps a forked child away from its parent's descriptors.
//!
//! A child that held our sockets would keep a dead parent alive in the eyes of its peers, and one
//! that used or tidied them would harm a live parent. So every [`Fd`] is closed in the child at
//! once, and objects remember their [`Lineage`] to know that they were inherited.

use std::cell::UnsafeCell;
use std::collections::BTreeSet;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// A pthread mutex, because the lock is taken in one fork handler and released in another.
struct Registry {
    lock: UnsafeCell<libc::pthread_mutex_t>,
    open: UnsafeCell<BTreeSet<RawFd>>,
}

// SAFETY: `open` is touched only under `lock`.
unsafe impl Sync for Registry {}

static REGISTRY: Registry =
    Registry { lock: UnsafeCell::new(libc::PTHREAD_MUTEX_INITIALIZER), open: UnsafeCell::new(BTreeSet::new()) };

extern "C" fn lock() {
    // SAFETY: the mutex is initialised and never moves.
    unsafe { libc::pthread_mutex_lock(REGISTRY.lock.get()) };
}

extern "C" fn unlock() {
    // SAFETY: every caller holds the mutex.
    unsafe { libc::pthread_mutex_unlock(REGISTRY.lock.get()) };
}

extern "C" fn disown_in_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    // SAFETY: the lock was taken before the fork.
    let open = std::mem::take(unsafe { &mut *REGISTRY.open.get() });
    for &fd in &open {
        // SAFETY: the `Fd` that owns it sees that it was inherited, and never closes it.
        unsafe { libc::close(fd) };
    }
    // The allocator may be unusable until its own fork handler has run.
    std::mem::forget(open);
    unlock();
}

/// Which process of a family made an object.
#[derive(Clone, Copy, Debug)]
pub struct Lineage(u32);

impl Lineage {
    /// This process.
    pub fn current() -> Self {
        static HANDLERS: Once = Once::new();
        // SAFETY: the handlers call only what is safe after a fork.
        HANDLERS.call_once(|| unsafe {
            libc::pthread_atfork(Some(lock), Some(unlock), Some(disown_in_child));
        });
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Whether the object came to this process through a fork.
    #[inline]
    pub fn is_inherited(self) -> bool {
        // Relaxed: the count changes only while the child has a single thread.
        FORKS.load(Ordering::Relaxed) != self.0
    }
}

/// Holds off `fork` while descriptors are made, so that none slips into a child unregistered.
/// Nothing that blocks, and no drop of an [`Fd`], may happen under it.
pub struct NoFork {
    lineage: Lineage,
    _same_thread: std::marker::PhantomData<*const ()>,
}

impl NoFork {
    /// Waits for a fork in progress, and holds off the next.
    pub fn enter() -> Self {
        let lineage = Lineage::current();
        lock();
        Self { lineage, _same_thread: std::marker::PhantomData }
    }

    /// Registers a descriptor.
    pub fn adopt(&mut self, fd: OwnedFd) -> Fd {
        let raw = fd.into_raw_fd();
        self.open().insert(raw);
        Fd { raw, lineage: self.lineage }
    }

    fn open(&mut self) -> &mut BTreeSet<RawFd> {
        // SAFETY: `self` holds the lock.
        unsafe { &mut *REGISTRY.open.get() }
    }
}

impl Drop for NoFork {
    fn drop(&mut self) {
        unlock();
    }
}

/// An owned descriptor that a forked child does not keep.
#[derive(Debug)]
pub struct Fd {
    raw: RawFd,
    lineage: Lineage,
}

impl Fd {
    /// Makes a descriptor with `open`, which must not block.
    pub fn create<E>(open: impl FnOnce() -> Result<OwnedFd, E>) -> Result<Self, E> {
        let mut no_fork = NoFork::enter();
        Ok(no_fork.adopt(open()?))
    }
}

impl From<OwnedFd> for Fd {
    fn from(fd: OwnedFd) -> Self {
        NoFork::enter().adopt(fd)
    }
}

impl AsFd for Fd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open while `self` lives. In a child its number may name
        // another file, so the answer there is a number that is never open.
        unsafe { BorrowedFd::borrow_raw(self.as_raw_fd()) }
    }
}

impl AsRawFd for Fd {
    fn as_raw_fd(&self) -> RawFd {
        if self.lineage.is_inherited() { RawFd::MAX } else { self.raw }
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        if !self.lineage.is_inherited() {
            let mut no_fork = NoFork::enter();
            no_fork.open().remove(&self.raw);
            // SAFETY: we own the descriptor.
            unsafe { libc::close(self.raw) };
        }
    }
}
