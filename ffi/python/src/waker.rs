//! The descriptors that waiting threads and event loops sleep on.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, epoll};
use spinlane::bindings::Fd;

use crate::errors::Result;

/// A descriptor that is readable from `wake` until `clear`.
pub(crate) struct Waker(Fd);

impl Waker {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self(Fd::create(|| rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK))?))
    }

    pub(crate) fn wake(&self) {
        // It fails only if it is readable already, or in a forked child.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub(crate) fn clear(&self) {
        // It fails if it was not readable.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Waker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Returns when the descriptor is readable, a signal has come, or the time has passed.
pub(crate) fn sleep_on(fd: impl AsFd, time: Option<Duration>) {
    let _ = rustix::event::poll(
        &mut [PollFd::new(&fd, PollFlags::IN)],
        time.and_then(|time| time.try_into().ok()).as_ref(),
    );
}

/// Readable when the lane's descriptor is, or when another thread has handled an event that this
/// waiter wants. It has a descriptor of its own, so that the lane can close while a loop watches it.
pub(crate) struct Sleeper {
    epoll: Fd,
    pub(crate) waker: Waker,
    /// The keys of an event loop's operations that have reached their goal.
    finished: Mutex<Vec<u64>>,
}

impl Sleeper {
    pub(crate) fn new(lane: BorrowedFd<'_>) -> Result<Self> {
        let (epoll, waker) = (Fd::create(|| epoll::create(epoll::CreateFlags::CLOEXEC))?, Waker::new()?);
        for fd in [lane, waker.as_fd()] {
            epoll::add(&epoll, fd, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        }
        Ok(Self { epoll, waker, finished: Mutex::default() })
    }

    pub(crate) fn push_finished(&self, key: u64) {
        self.finished.lock().unwrap_or_else(PoisonError::into_inner).push(key);
    }

    pub(crate) fn has_finished(&self) -> bool {
        !self.finished.lock().unwrap_or_else(PoisonError::into_inner).is_empty()
    }

    pub(crate) fn take_finished(&self) -> Vec<u64> {
        std::mem::take(&mut self.finished.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl AsFd for Sleeper {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
