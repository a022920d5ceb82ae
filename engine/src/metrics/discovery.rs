//! Finding other processes' counters among their descriptors, which leaves nothing to clean up.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering;

use rustix::fs::{Mode, OFlags};
use spinlane_ring::segment::{Access, Segment};

use super::LaneMetrics;
use crate::error::{Error, Result};
use crate::ops::counters::{CounterPage, MAGIC, SEGMENT_NAME};

/// Reads every lane on this host whose process the caller may inspect: as a rule those of its own
/// user, or all of them for root. They come in the order of process and lane.
pub fn on_host() -> Result<Vec<LaneMetrics>> {
    let mut lanes = Vec::from_iter(memfds_on_host(SEGMENT_NAME)?.filter_map(|(pid, fd)| read(&fd, pid)));
    lanes.sort_by_key(|lane| (lane.pid, lane.lane));
    lanes.dedup_by_key(|lane| (lane.pid, lane.lane));
    Ok(lanes)
}

/// Opens each memfd of this name for reading, and gives the process that has it.
pub(crate) fn memfds_on_host(name: &str) -> Result<impl Iterator<Item = (u32, OwnedFd)>> {
    let processes = std::fs::read_dir("/proc").map_err(|cause| Error::system("list /proc", cause))?;
    let pids = processes.flatten().filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok());
    let links = pids.flat_map(|pid| {
        std::fs::read_dir(format!("/proc/{pid}/fd"))
            .into_iter()
            .flatten()
            .flatten()
            .map(move |entry| (pid, entry.path()))
    });
    let target = format!("/memfd:{name} (deleted)");
    let memfds = links.filter(move |(_, link)| link.read_link().is_ok_and(|file| file.as_os_str() == &*target));
    // The number may name a pipe or a terminal by now.
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    Ok(memfds.filter_map(move |(pid, link)| Some((pid, rustix::fs::open(link, flags, Mode::empty()).ok()?))))
}

fn read(fd: &OwnedFd, pid: u32) -> Option<LaneMetrics> {
    let segment = Segment::join(fd.as_fd(), size_of::<CounterPage>(), Access::Read).ok()?;
    // SAFETY: a page is atomics alone, and they are only loaded.
    let page = &unsafe { segment.view::<CounterPage>(0, 1) }[0];
    // Only a relaxed load is sure to work on read-only memory. The fence pairs with the magic's store.
    let is_ready = page.magic.load(Ordering::Relaxed) == MAGIC;
    std::sync::atomic::fence(Ordering::Acquire);
    // A reader of the page has its descriptor too for a moment, and the page's pid is not that one's.
    (is_ready && page.pid.get() == own_pid(pid)?).then(|| LaneMetrics::read(page, pid))
}

/// The number that a process has in its own namespace.
pub(crate) fn own_pid(pid: u32) -> Option<u64> {
    let status = std::fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let numbers = status.lines().find_map(|line| line.strip_prefix("NSpid:"));
    numbers.map_or(Some(pid.into()), |numbers| numbers.split_whitespace().last()?.parse().ok())
}
