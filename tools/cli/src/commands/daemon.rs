//! What the commands that serve have in common.

use std::ffi::CString;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{FromRawFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use spinlane::bindings::LineLog;

use crate::terminal;

/// How long a daemon that is stopping waits for its last lines to be taken.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// Gives `serve` the standard output as a log that never holds it up. That may be a pipe that nobody
/// reads, or a file on a full disk, and neither is a reason to stop serving.
pub(super) fn with_log(serve: impl FnOnce(&LineLog) -> Result<()>) -> Result<()> {
    let log = LineLog::new(|line| drop(terminal::print(line)));
    let result = serve(&log);
    log.flush(FLUSH_TIMEOUT);
    result
}

/// Takes as many descriptors as the hard limit allows. If that fails, whoever runs out is told so.
pub(super) fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// A descriptor that is readable once SIGTERM or SIGINT has come.
pub(super) fn stop_signals() -> io::Result<OwnedFd> {
    let mut signals = MaybeUninit::uninit();
    // SAFETY: the set is filled before it is read, and the new descriptor is ours.
    unsafe {
        libc::sigemptyset(signals.as_mut_ptr());
        libc::sigaddset(signals.as_mut_ptr(), libc::SIGTERM);
        libc::sigaddset(signals.as_mut_ptr(), libc::SIGINT);
        libc::pthread_sigmask(libc::SIG_BLOCK, signals.as_ptr(), std::ptr::null_mut());
        match libc::signalfd(-1, signals.as_ptr(), libc::SFD_CLOEXEC) {
            -1 => Err(io::Error::last_os_error()),
            fd => Ok(OwnedFd::from_raw_fd(fd)),
        }
    }
}

pub(super) fn parse_user(text: &str) -> Result<u32> {
    if let Ok(id) = text.trim().parse() {
        return Ok(id);
    }
    let name = CString::new(text.trim())?;
    // SAFETY: the name is a C string, and no other thread is running to reuse the record.
    let user = unsafe { libc::getpwnam(name.as_ptr()).as_ref() };
    Ok(user.context("there is no such user; give a name or a numeric id")?.pw_uid)
}
