//! Choosing cores, pinning to them, and spinning on them.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

const PATIENCE: Duration = Duration::from_secs(10);
const SPINS_PER_CLOCK_READ: u32 = 1 << 16;

/// The CPU mask from before any pinning.
pub(super) fn inherited_mask() -> Result<CpuSet> {
    static MASK: OnceLock<rustix::io::Result<CpuSet>> = OnceLock::new();
    (*MASK.get_or_init(|| sched_getaffinity(None))).context("cannot read the CPU mask")
}

/// The cores for spinning threads, best first: those `asked` for, or else all that may be used.
pub fn choose_cores(asked: &[usize]) -> Result<Vec<usize>> {
    static QUOTA: OnceLock<usize> = OnceLock::new();
    let mask = inherited_mask()?;
    let allowed: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|&core| mask.is_set(core)).collect();
    for (position, core) in asked.iter().enumerate() {
        ensure!(allowed.contains(core), "cannot run on core {core}: this process may use cores {allowed:?}");
        ensure!(!asked[..position].contains(core), "core {core} is named twice; each thread needs its own");
    }
    if !asked.is_empty() {
        return Ok(asked.to_vec());
    }
    let topology = |core: usize, name: &str| {
        let text = std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu{core}/topology/{name}"));
        text.ok().and_then(|text| text.trim().parse().ok())
    };
    let mut cores = one_thread_each(&allowed, |core| {
        (topology(core, "physical_package_id").unwrap_or(0), topology(core, "core_id").unwrap_or(core))
    });
    // More spinning threads than the cgroup's quota would be throttled.
    cores.truncate(*QUOTA.get_or_init(|| std::thread::available_parallelism().map_or(1, usize::from)));
    Ok(cores)
}

/// Orders cores by package, from the last down since the first ones tend to take the interrupts,
/// and with the second threads of physical cores at the end.
fn one_thread_each(allowed: &[usize], package_and_core: impl Fn(usize) -> (usize, usize)) -> Vec<usize> {
    let mut places: Vec<_> = allowed.iter().map(|&core| (package_and_core(core), core)).collect();
    places.sort_unstable_by(|a, b| b.cmp(a));
    let siblings = places.chunk_by(|a, b| a.0 == b.0);
    let mut ranked: Vec<_> = siblings.flat_map(|threads| threads.iter().enumerate()).collect();
    ranked.sort_by_key(|&(rank, _)| rank);
    ranked.into_iter().map(|(_, &(_, core))| core).collect()
}

/// Pins the calling thread. Threads that it starts later inherit the core, so make the engine and
/// the CUDA context first. Processes from [`Partner`](super::Partner) do not.
pub fn pin(core: usize) -> Result<()> {
    inherited_mask()?;
    ensure!(core < CpuSet::MAX_CPU, "there is no core {core}");
    let mut mask = CpuSet::new();
    mask.set(core);
    sched_setaffinity(None, &mask).with_context(|| format!("cannot run on core {core}"))
}

/// Calls `poll` until it has a value. It gives up after ten seconds, since a bare loop cannot tell
/// that its peer has died.
#[inline(always)]
pub fn poll_until<T>(mut poll: impl FnMut() -> Option<T>) -> Result<T> {
    let mut since = None;
    loop {
        for _ in 0..SPINS_PER_CLOCK_READ {
            if let Some(value) = poll() {
                return Ok(value);
            }
        }
        ensure!(since.get_or_insert_with(Instant::now).elapsed() < PATIENCE, "the other side has stopped answering");
    }
}

/// The same with a pause after each try. It sees a change later, but takes a cache line from its writer less often.
#[inline(always)]
pub fn spin_until<T>(mut poll: impl FnMut() -> Option<T>) -> Result<T> {
    poll_until(|| {
        poll().or_else(|| {
            std::hint::spin_loop();
            None
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fills_one_package_first_and_takes_second_threads_last() {
        // Two packages of two cores, whose second threads are numbered from 4.
        let place = |core: usize| (core % 4 / 2, core % 2);
        assert_eq!(one_thread_each(&[0, 1, 2, 3, 4, 5, 6, 7], place), [7, 6, 5, 4, 3, 2, 1, 0]);
        assert_eq!(one_thread_each(&[0, 1, 2, 3], |core| (0, core / 2)), [3, 1, 2, 0]);
    }

    #[test]
    fn refuses_cores_that_cannot_be_used() {
        assert!(choose_cores(&[1 << 20]).unwrap_err().to_string().contains("may use cores"));
        let core = choose_cores(&[]).unwrap()[0];
        assert!(choose_cores(&[core, core]).unwrap_err().to_string().contains("twice"));
    }
}
