//! What the commands that serve have in common.

mod log;

use std::ffi::CString;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{FromRawFd, OwnedFd};

use anyhow::{Context, Result};

pub(super) use log::DaemonLog;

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
