//! Backing an arena with memory, while the daemon serves.
//!
//! A page is charged to the cgroup of whoever touches it first. So the daemon touches them all, from the first on, and
//! clients pin only what it has filled.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::Duration;

use spinlane_ring::fork::Lineage;

use crate::cache::arena::Arena;
use crate::cache::huge_pages::collapse;
use crate::error::Result;
use crate::sys::cpu::CpuMask;
use crate::sys::host_limits::HostLimits;

const THREAD_NAME: &str = "spinlane-fill";
const MAX_THREADS: usize = 8;
/// What one thread fills in one round.
const SHARE_BYTES: usize = 32 << 20;
const RETRY_PERIOD: Duration = Duration::from_millis(200);

/// The thread that fills an arena of ordinary pages. Dropping it stops it.
pub(super) struct ArenaFiller {
    must_stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
    lineage: Lineage,
}

impl ArenaFiller {
    /// Goes on where an earlier daemon stopped.
    pub(super) fn start(arena: Arc<Arena>) -> Result<Self> {
        let must_stop = Arc::new(AtomicBool::new(false));
        let is_stopped = Arc::clone(&must_stop);
        let thread = CpuMask::current().spawn(THREAD_NAME, move || fill_until(&arena, &is_stopped))?;
        Ok(Self { must_stop, thread: Some(thread), lineage: Lineage::current() })
    }
}

impl Drop for ArenaFiller {
    fn drop(&mut self) {
        self.must_stop.store(true, Relaxed);
        let Some(thread) = self.thread.take() else { return };
        if self.lineage.is_inherited() {
            // A forked child does not have the thread.
            std::mem::forget(thread);
        } else {
            thread.thread().unpark();
            // A panic there has been printed, and has cost only speed.
            let _ = thread.join();
        }
    }
}

fn fill_until(arena: &Arena, must_stop: &AtomicBool) {
    let (limits, mut has_warned) = (HostLimits::new(), false);
    while let Some(round) = next_round(arena).filter(|_| !must_stop.load(Relaxed)) {
        // Memory that was there at the start may have gone to others since, or an earlier arena may still be pinned.
        if limits.available_bytes() < round.len() || !fill_round(arena, round, fill_ordinary_pages) {
            if !std::mem::replace(&mut has_warned, true) {
                tracing::warn!(filled_bytes = arena.filled_bytes(), "the cache waits for the rest of its memory");
            }
            std::thread::park_timeout(RETRY_PERIOD);
        }
    }
}

/// Fills an arena of reserved huge pages now, and says whether it could.
pub(super) fn fill_huge_pages(arena: &Arena) -> bool {
    let fill = |arena: &Arena, share: Range<usize>| advise(arena, share, libc::MADV_POPULATE_WRITE).ok().map(|()| true);
    std::iter::from_fn(|| next_round(arena)).all(|round| fill_round(arena, round, fill))
}

/// It leaves most cores to the engines, which may be loading their models.
fn next_round(arena: &Arena) -> Option<Range<usize>> {
    let (start, capacity_bytes) = (arena.filled_bytes(), arena.geometry().capacity_bytes());
    let threads = (CpuMask::current().cores().len() / 2).clamp(1, MAX_THREADS);
    (start < capacity_bytes)
        .then(|| start / SHARE_BYTES * SHARE_BYTES..capacity_bytes.min(start + threads * SHARE_BYTES))
}

/// `fill` gives None if it failed, and else whether the pages are huge.
fn fill_round(arena: &Arena, round: Range<usize>, fill: fn(&Arena, Range<usize>) -> Option<bool>) -> bool {
    let fill_share = |start: usize| {
        let share = start..round.end.min(start + SHARE_BYTES);
        fill(arena, share.clone()).map(|is_huge| if is_huge { share.len() as u64 } else { 0 })
    };
    let huge_page_bytes = std::thread::scope(|scope| {
        let start_thread = |start| CpuMask::current().spawn_scoped(scope, THREAD_NAME, move || fill_share(start));
        let threads = Vec::from_iter(round.clone().step_by(SHARE_BYTES).map(start_thread));
        threads.into_iter().map(|thread| thread.ok()?.join().ok()?).sum::<Option<u64>>()
    });
    // Relaxed: the counts publish nothing but themselves.
    huge_page_bytes.is_some_and(|bytes| {
        arena.header().huge_page_bytes.fetch_add(bytes, Relaxed);
        arena.header().filled_bytes.store(round.end as u64, Relaxed);
        true
    })
}

fn fill_ordinary_pages(arena: &Arena, share: Range<usize>) -> Option<bool> {
    // SAFETY: the share is inside the mapping.
    let is_huge = unsafe { collapse(arena.chunks().add(share.start), share.len()) };
    match advise(arena, share.clone(), libc::MADV_POPULATE_WRITE) {
        // Before Linux 5.14.
        Err(cause) if cause.raw_os_error() == Some(libc::EINVAL) => touch(arena, share.clone()),
        result => result.ok()?,
    }
    // The file keeps the pages. Mapped here too, they would make the daemon slow to die, and the OOM killer's choice.
    let _ = advise(arena, share, libc::MADV_DONTNEED);
    Some(is_huge)
}

fn touch(arena: &Arena, range: Range<usize>) {
    for offset in range.step_by(rustix::param::page_size()) {
        // SAFETY: the offset is inside the mapping, and the value is not used. Reading shared memory allocates it.
        unsafe { arena.chunks().add(offset).read_volatile() };
    }
}

fn advise(arena: &Arena, range: Range<usize>, advice: libc::c_int) -> std::io::Result<()> {
    // SAFETY: the range is inside the mapping, and no caller's advice changes the contents of a shared one.
    let status = unsafe { libc::madvise(arena.chunks().add(range.start).cast(), range.len(), advice) };
    if status == 0 { Ok(()) } else { Err(std::io::Error::last_os_error()) }
}
