//! Threads, cores and NUMA nodes.

use std::mem::MaybeUninit;
use std::thread::{Builder, JoinHandle, Scope, ScopedJoinHandle};

use rustix::thread::CpuSet;

use crate::error::{Error, ErrorKind, Result};

/// The cores that an engine's threads may run on. A new thread would otherwise inherit the mask of
/// its starter, and compete with a pinned spinner for that one core.
#[derive(Clone, Copy)]
pub struct CpuMask(CpuSet);

impl CpuMask {
    /// The calling thread's mask. It is empty on a machine with more cores than a mask can hold.
    pub fn current() -> Self {
        Self(rustix::thread::sched_getaffinity(None).unwrap_or_default())
    }

    pub(crate) fn cores(&self) -> Vec<usize> {
        (0..CpuSet::MAX_CPU).filter(|&core| self.0.is_set(core)).collect()
    }

    /// Starts a thread on these cores. It takes no signals, since they are meant for the host
    /// program's threads.
    pub fn spawn(&self, name: &str, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
        let mask = *self;
        start_without_signals(name, |builder| builder.spawn(move || mask.run_here(body)))
    }

    /// As [`spawn`](Self::spawn), for a thread that borrows.
    pub(crate) fn spawn_scoped<'scope, T: Send + 'scope>(
        &self,
        scope: &'scope Scope<'scope, '_>,
        name: &str,
        body: impl FnOnce() -> T + Send + 'scope,
    ) -> Result<ScopedJoinHandle<'scope, T>> {
        let mask = *self;
        start_without_signals(name, |builder| builder.spawn_scoped(scope, move || mask.run_here(body)))
    }

    fn run_here<T>(&self, body: impl FnOnce() -> T) -> T {
        // If the process has lost these cores since, the inherited mask will do.
        let _ = rustix::thread::sched_setaffinity(None, &self.0);
        body()
    }
}

fn start_without_signals<T>(name: &str, start: impl FnOnce(Builder) -> std::io::Result<T>) -> Result<T> {
    let (mut blocked, mut previous) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read. The new thread inherits the mask.
    unsafe {
        libc::sigfillset(blocked.as_mut_ptr());
        // A fault must still reach the host's crash handler.
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE] {
            libc::sigdelset(blocked.as_mut_ptr(), fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, blocked.as_ptr(), previous.as_mut_ptr());
    }
    let thread = start(Builder::new().name(name.into()));
    // SAFETY: `previous` was filled above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, previous.as_ptr(), std::ptr::null_mut()) };
    thread.map_err(|cause| Error::system(format_args!("start the thread {name}"), cause))
}

/// Pins the calling thread.
pub(crate) fn pin_to(core: usize) -> Result<()> {
    if core < CpuSet::MAX_CPU {
        let mut only = CpuSet::new();
        only.set(core);
        if rustix::thread::sched_setaffinity(None, &only).is_ok() {
            return Ok(());
        }
    }
    let allowed = CpuMask::current().cores();
    Err(Error::new(
        ErrorKind::InvalidArgument,
        format!("cannot run on core {core}: this process may use cores {allowed:?}"),
    ))
}

/// The NUMA node of the core that the calling thread runs on.
pub(crate) fn current_node() -> Option<u32> {
    let mut node = 0u32;
    let null = std::ptr::null_mut::<libc::c_void>();
    // SAFETY: the kernel writes one integer to `node`.
    (unsafe { libc::syscall(libc::SYS_getcpu, null, &raw mut node, null) } == 0).then_some(node)
}

/// Asks that the untouched pages of a mapping come from `node`. Containers often forbid it, and
/// then the pages lie wherever they are first touched.
pub(crate) fn prefer_node(address: *mut u8, len: usize, node: u32) -> std::io::Result<()> {
    const MPOL_PREFERRED: libc::c_long = 1;
    let mask = 1u64.checked_shl(node).ok_or(rustix::io::Errno::INVAL)?;
    // SAFETY: the call reads one word of mask and changes no memory's contents.
    let status =
        unsafe { libc::syscall(libc::SYS_mbind, address, len, MPOL_PREFERRED, &raw const mask, 65usize, 0usize) };
    if status == 0 { Ok(()) } else { Err(std::io::Error::last_os_error()) }
}
