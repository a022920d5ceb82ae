//! Descriptors to sleep on: epoll, eventfd and timerfd.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

pub(crate) use rustix::event::epoll::EventFlags as Interest;
use rustix::event::{EventfdFlags, PollFd, PollFlags, epoll};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};
use spinlane_ring::doorbell::Pending;
use spinlane_ring::fork::Fd;
use spinlane_ring::sync::Padded;

use super::{NEVER, now_ns, timespec};
use crate::error::{Error, Result};

fn time_left(deadline_ns: u64) -> Option<rustix::time::Timespec> {
    // An hour at most, since epoll counts milliseconds in 32 bits.
    (deadline_ns != NEVER).then(|| timespec(deadline_ns.saturating_sub(now_ns()).min(3_600_000_000_000)))
}

/// Sleeps until `fd` is readable, the deadline passes or a signal comes.
pub(crate) fn wait_readable(fd: BorrowedFd<'_>, deadline_ns: u64) {
    // Every caller looks again at what it waits for, so an early return is harmless.
    wait_for(fd, PollFlags::IN, deadline_ns);
}

/// Sleeps until `fd` has one of `events` or an error, and says whether it has. A signal ends the sleep early.
pub(crate) fn wait_for(fd: BorrowedFd<'_>, events: PollFlags, deadline_ns: u64) -> bool {
    rustix::event::poll(&mut [PollFd::from_borrowed_fd(fd, events)], time_left(deadline_ns).as_ref()) == Ok(1)
}

/// A set of descriptors, itself readable when one of them is ready.
pub(crate) struct Poller(Fd);

impl Poller {
    pub(crate) fn new() -> Result<Self> {
        Fd::create(|| epoll::create(epoll::CreateFlags::CLOEXEC))
            .map(Self)
            .map_err(|cause| Error::system("create an epoll set", cause))
    }

    pub(crate) fn add(&self, fd: impl AsFd, key: u64, interest: Interest) -> Result<()> {
        epoll::add(&self.0, fd, epoll::EventData::new_u64(key), interest)
            .map_err(|cause| Error::system("watch a descriptor", cause))
    }

    pub(crate) fn change(&self, fd: impl AsFd, key: u64, interest: Interest) -> Result<()> {
        epoll::modify(&self.0, fd, epoll::EventData::new_u64(key), interest)
            .map_err(|cause| Error::system("watch a descriptor", cause))
    }

    /// Removing a descriptor that is not in the set does nothing.
    pub(crate) fn remove(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.0, fd);
    }

    /// The keys of some ready descriptors, waiting for one until the deadline.
    pub(crate) fn ready(&self, deadline_ns: u64) -> arrayvec::ArrayVec<u64, 64> {
        let mut events = [MaybeUninit::uninit(); 64];
        match epoll::wait(&self.0, &mut events, time_left(deadline_ns).as_ref()) {
            Ok((ready, _)) => ready.iter().map(|event: &epoll::Event| { event.data }.u64()).collect(),
            Err(_interrupted) => arrayvec::ArrayVec::new(),
        }
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A descriptor that any thread can make readable.
pub(crate) struct Waker {
    fd: Fd,
    /// Raised with every wake-up, for a thread that spins and so never looks at the descriptor.
    pub(crate) pending: Padded<Pending>,
}

impl Waker {
    pub(crate) fn new() -> Result<Self> {
        Fd::create(|| rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK))
            .map(|fd| Self { fd, pending: Padded::default() })
            .map_err(|cause| Error::system("create an eventfd", cause))
    }

    pub(crate) fn wake(&self) {
        self.pending.raise();
        // It fails only when the count is at its maximum, and is then readable already.
        let _ = rustix::io::write(&self.fd, &1u64.to_ne_bytes());
    }

    pub(crate) fn clear(&self) {
        let _ = rustix::io::read(&self.fd, &mut [0; 8]);
    }
}

impl AsFd for Waker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// A descriptor that becomes readable at a set time.
pub(crate) struct Alarm {
    fd: Fd,
    deadline_ns: u64,
}

impl Alarm {
    pub(crate) fn new() -> Result<Self> {
        Fd::create(|| rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC))
            .map(|fd| Self { fd, deadline_ns: NEVER })
            .map_err(|cause| Error::system("create a timerfd", cause))
    }

    /// Replaces the time. The descriptor is readable exactly when that time has passed.
    pub(crate) fn set(&mut self, deadline_ns: u64) {
        if std::mem::replace(&mut self.deadline_ns, deadline_ns) != deadline_ns {
            let it_value = timespec(if deadline_ns == NEVER { 0 } else { deadline_ns.max(1) });
            let setting = Itimerspec { it_interval: timespec(0), it_value };
            // It fails only for a malformed time.
            let _ = rustix::time::timerfd_settime(&self.fd, TimerfdTimerFlags::ABSTIME, &setting);
        }
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
