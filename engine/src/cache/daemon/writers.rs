//! When the slots of a writer that has left without giving them up may be used again.
//!
//! A closed socket proves nothing: the writer may be stopped in the middle of a copy, and a dying process's GPU goes on
//! writing until the driver has been closed. So the slots wait until the whole process has gone.
//!
//! A daemon cannot always watch that process, as when it has adopted the slots of a writer in another container. Each
//! writer therefore has the arena's headers open with a lock on the byte of its number. The kernel drops that lock only
//! once the writer has neither that descriptor nor a mapping of it, and its slots are free a good while later.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;

use rustix::event::PollFlags;
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open, test_kill_process};
use spinlane_ring::fork::Fd;

use crate::cache::geometry::SlotId;
use crate::cache::limits::UNLOCKED_WRITER_GRACE_NS;
use crate::error::{Error, Result};
use crate::memory::reopen;
use crate::sys::poll::wait_for;
use crate::sys::socket::Socket;

/// What we have of a writer's process. With neither field, it never seems to exit.
#[derive(Default)]
pub(super) struct WriterProcess {
    pid: Option<Pid>,
    pidfd: Option<Fd>,
}

impl WriterProcess {
    pub(super) fn of_peer(socket: &Socket) -> Self {
        // Some sandboxes' kernels give the caller's own id for every peer.
        let pid = socket.peer_process().filter(|&pid| pid != getpid());
        Self { pid, pidfd: socket.peer_pidfd().ok().or_else(|| open_pidfd(pid?)) }
    }

    /// Undoes [`record`](Self::record). If another process has the id by now, that only makes the wait longer.
    pub(super) fn recorded(record: u64) -> Self {
        let pid =
            i32::try_from(record as u32).ok().and_then(Pid::from_raw).filter(|_| Some(record >> 32) == pid_namespace());
        Self { pid, pidfd: pid.and_then(open_pidfd) }
    }

    /// What a later daemon needs to find the process.
    pub(super) fn record(&self) -> u64 {
        self.pid.zip(pid_namespace()).map_or(0, |(pid, namespace)| namespace << 32 | pid.as_raw_pid() as u64)
    }

    fn has_exited(&self) -> bool {
        match (&self.pidfd, self.pid) {
            (Some(pidfd), _) => wait_for(pidfd.as_fd(), PollFlags::IN, 0),
            (None, pid) => pid.is_some_and(|pid| test_kill_process(pid) == Err(Errno::SRCH)),
        }
    }
}

fn open_pidfd(pid: Pid) -> Option<Fd> {
    Fd::create(|| pidfd_open(pid, PidfdFlags::empty())).ok()
}

fn pid_namespace() -> Option<u64> {
    std::fs::metadata("/proc/self/ns/pid").ok().map(|file| file.ino()).filter(|inode| inode >> 32 == 0)
}

/// The headers, opened for one writer and with its lock.
pub(super) fn open_for_writer(headers: &Fd, writer: u64) -> Result<Fd> {
    let file = reopen(headers, OFlags::RDWR)?;
    match writer_lock(&file, libc::F_OFD_SETLK, writer) {
        // A kernel without such locks cannot test them either, so its writers never seem to have let go.
        Err(cause) if cause.raw_os_error() != Some(libc::EINVAL) => Err(Error::system("lock a writer's number", cause)),
        _ => Ok(file),
    }
}

/// Sets or tests a writer's lock, and gives the type of lock that the call leaves in its argument.
fn writer_lock(headers: &Fd, command: libc::c_int, writer: u64) -> std::io::Result<libc::c_int> {
    let (l_type, l_whence, l_start) = (libc::F_WRLCK as _, libc::SEEK_SET as _, (writer % (1 << 62)) as _);
    let mut lock = libc::flock { l_type, l_whence, l_start, l_len: 1, l_pid: 0 };
    // SAFETY: both commands read and write one `flock`.
    let status = unsafe { libc::fcntl(headers.as_raw_fd(), command, &raw mut lock) };
    if status == 0 { Ok(lock.l_type.into()) } else { Err(std::io::Error::last_os_error()) }
}

struct DepartedWriter {
    process: WriterProcess,
    slots: Vec<SlotId>,
    unlocked_at_ns: Option<u64>,
}

/// By their numbers.
#[derive(Default)]
pub(super) struct DepartedWriters(BTreeMap<u64, DepartedWriter>);

impl DepartedWriters {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn add(&mut self, writer: u64, process: impl FnOnce() -> WriterProcess, slots: &[SlotId]) {
        if !slots.is_empty() {
            let new = || DepartedWriter { process: process(), slots: Vec::new(), unlocked_at_ns: None };
            self.0.entry(writer).or_insert_with(new).slots.extend(slots);
        }
    }

    /// The slots of a writer that says itself that it has finished with them.
    pub(super) fn take(&mut self, writer: u64) -> Vec<SlotId> {
        self.0.remove(&writer).map(|departed| departed.slots).unwrap_or_default()
    }

    /// The slots of the writers that can no longer write.
    pub(super) fn take_gone(&mut self, headers: &Fd, now_ns: u64) -> Vec<SlotId> {
        let mut slots = Vec::new();
        self.0.retain(|&writer, departed| {
            if writer_lock(headers, libc::F_OFD_GETLK, writer).is_ok_and(|kind| kind == libc::F_UNLCK) {
                departed.unlocked_at_ns.get_or_insert(now_ns);
            }
            let has_let_go = departed.unlocked_at_ns.is_some_and(|at_ns| now_ns - at_ns >= UNLOCKED_WRITER_GRACE_NS);
            let is_gone = has_let_go || departed.process.has_exited();
            if is_gone {
                slots.append(&mut departed.slots);
            }
            !is_gone
        });
        slots
    }
}
