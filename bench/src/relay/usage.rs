//! What this process uses of the machine.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::time::{ClockId, clock_gettime};

/// The share of one core that all threads used while `wait` ran.
pub(crate) fn cpu_percent_during(wait: impl FnOnce() -> Result<()>) -> Result<f64> {
    let cpu_time = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
    let (start, used) = (Instant::now(), cpu_time()?);
    wait()?;
    Ok(100.0 * (cpu_time()? - used).div_duration_f64(start.elapsed()))
}

/// The CPU time of all of a process's threads so far.
pub(crate) fn cpu_time_of(process: u32) -> Result<Duration> {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: each call writes one value.
    let is_read = unsafe {
        libc::clock_getcpuclockid(process as libc::pid_t, &mut clock) == 0 && libc::clock_gettime(clock, &mut time) == 0
    };
    ensure!(is_read, "cannot read the CPU time of process {process}");
    Ok(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

/// All resident memory, the program's code included, except the pools, the floors' memory and the C library, which
/// is a second copy of the engine.
pub(crate) fn resident_bytes_beyond_pools() -> Result<u64> {
    let smaps = std::fs::read("/proc/self/smaps").context("cannot read /proc/self/smaps")?;
    Ok(sum_resident(&String::from_utf8_lossy(&smaps)))
}

fn sum_resident(smaps: &str) -> u64 {
    let (mut kib, mut is_counted) = (0, true);
    for line in smaps.lines() {
        let mut words = line.split_whitespace();
        match words.next() {
            Some("Rss:") if is_counted => kib += words.next().and_then(|kib| kib.parse().ok()).unwrap_or(0),
            Some(first) if !first.ends_with(':') => {
                is_counted = !words.any(|word| ["/memfd:spinlane-pool", "/memfd:bench"].contains(&word))
                    && !line.ends_with("/libspinlane.so");
            }
            _ => {}
        }
    }
    kib << 10
}

#[cfg(test)]
mod tests {
    #[test]
    fn leaves_out_the_pools_and_the_c_library_alone() {
        let smaps = "1000-2000 rw-p 0 00:00 0 [heap]\nSize: 99 kB\nRss: 4 kB\n\
                     2000-3000 rw-s 0 00:01 7 /memfd:spinlane-pool (deleted)\nRss: 65536 kB\n\
                     5000-6000 r-xp 0 08:01 9 /my lib/libspinlane.so\nRss: 900 kB\n\
                     3000-4000 rw-s 0 00:01 8 /memfd:spinlane-link (deleted)\nRss: 8 kB\n";
        assert_eq!(super::sum_resident(smaps), 12 << 10);
    }
}
