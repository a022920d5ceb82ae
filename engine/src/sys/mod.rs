//! Thin wrappers of the operating system, the CUDA driver and NIXL.

pub(crate) mod cpu;
pub(crate) mod cuda;
pub mod diagnosis;
pub(crate) mod host_limits;
pub(crate) mod nixl;
pub(crate) mod poll;
pub(crate) mod random;
pub(crate) mod socket;
pub(crate) mod tcp;
pub(crate) mod verbs;
#[cfg(any(test, fuzzing))]
pub(crate) mod virtual_time;

use std::mem::MaybeUninit;

use rustix::time::Timespec;

/// The monotonic clock, which costs no system call.
#[inline(always)]
pub(crate) fn now_ns() -> u64 {
    #[cfg(any(test, fuzzing))]
    if let Some(now_ns) = virtual_time::now_ns() {
        return now_ns;
    }
    read_clock(libc::CLOCK_MONOTONIC)
}

/// When a timeout that starts now ends. With none, it reads no clock.
#[inline(always)]
pub(crate) fn deadline_after(timeout_ns: u64) -> u64 {
    // The C API takes a nanosecond off every timeout, the endless one too.
    if timeout_ns >= NEVER - 1 { NEVER } else { now_ns().saturating_add(timeout_ns) }
}

/// Whether a time has come. While that is far off it reads only the coarse clock, which is several times quicker.
#[inline]
pub(crate) fn has_come(time_ns: u64) -> bool {
    /// The coarse clock is behind by up to one of the kernel's ticks, which last 10 ms at most. It can stall for longer
    /// while a virtual machine's CPU is not run, and the answer is then late by as much. It is never early.
    const MAX_LAG_NS: u64 = 20_000_000;
    #[cfg(any(test, fuzzing))]
    if let Some(now_ns) = virtual_time::now_ns() {
        return time_ns <= now_ns;
    }
    time_ns != NEVER && time_ns <= read_clock(libc::CLOCK_MONOTONIC_COARSE) + MAX_LAG_NS && time_ns <= now_ns()
}

#[inline]
fn read_clock(clock: libc::clockid_t) -> u64 {
    let mut now = MaybeUninit::uninit();
    // SAFETY: the call fills `now`. It cannot fail for a clock that every kernel has.
    let now = unsafe {
        libc::clock_gettime(clock, now.as_mut_ptr());
        now.assume_init()
    };
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// Lets other threads run, in a loop that waits for the clock.
pub(crate) fn yield_now() {
    #[cfg(any(test, fuzzing))]
    virtual_time::advance(10_000_000);
    std::thread::yield_now();
}

/// A time or a duration that never comes.
pub(crate) const NEVER: u64 = u64::MAX;

/// A duration in nanoseconds. None, and anything over 584 years, is [`NEVER`].
#[inline]
pub(crate) fn duration_ns(duration: Option<std::time::Duration>) -> u64 {
    duration.and_then(|duration| u64::try_from(duration.as_nanos()).ok()).unwrap_or(NEVER)
}

/// Whether a switch in the environment is on, which it is unless set to `0`, `off`, `no` or `false`.
fn switch(variable: &str) -> bool {
    let value = std::env::var(variable).unwrap_or_default();
    !["0", "off", "no", "n", "false"].iter().any(|off| value.trim().eq_ignore_ascii_case(off))
}

fn timespec(ns: u64) -> Timespec {
    Timespec { tv_sec: (ns / 1_000_000_000) as _, tv_nsec: (ns % 1_000_000_000) as _ }
}

/// Fails unless this many descriptors could be made now. It is for libraries that do not recover from a shortage.
#[cfg(any(feature = "nixl", feature = "rdma"))]
fn check_spare_descriptors(count: usize) -> rustix::io::Result<()> {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    let limit = limit.and_then(|limit| i32::try_from(limit).ok()).unwrap_or(i32::MAX);
    // It only looks, since descriptors made for a trial would be missing in other threads. The highest are taken last.
    // SAFETY: the call takes no pointer, and changes nothing.
    let free = (0..limit).rev().filter(|&fd| unsafe { libc::fcntl(fd, libc::F_GETFD) } < 0);
    if free.take(count).count() == count { Ok(()) } else { Err(rustix::io::Errno::MFILE) }
}
