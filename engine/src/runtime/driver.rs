//! The two ways to drive a core, behind the same calls.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};

use super::core::Core;
use super::worker::Worker;
use crate::ops::{Command, Notice};
use crate::relay::SolePoll;

/// A caller whose every poll finds an event waiting still gets a pass this often.
const MAX_POLLS_WITHOUT_PASS: u32 = 256;

/// A tag of its own is quicker to test than a niche.
#[repr(u8)]
pub(crate) enum Driver {
    Caller { core: Box<Core>, polls_without_pass: u32 },
    Worker(Worker),
}

impl Driver {
    /// # Safety
    /// As for [`Core::submit`].
    pub(crate) unsafe fn submit(&mut self, command: &Command) {
        // SAFETY: the caller vouches for the command.
        unsafe {
            match self {
                Self::Caller { core, .. } => core.submit(command, false),
                Self::Worker(worker) => worker.submit(command),
            }
        }
    }

    /// Makes mail that the caller has just posted count for its next command.
    pub(crate) fn deliver_mail(&mut self) {
        if let Self::Caller { core, .. } = self {
            core.read_mail();
        }
    }

    /// Keeps mail that the caller posts next from overtaking its commands so far.
    pub(crate) fn deliver_commands(&self) {
        if let Self::Worker(worker) = self {
            worker.flush();
        }
    }

    /// Comes before [`advance`](Self::advance), and often makes that needless.
    #[inline(always)]
    pub(crate) fn poll_sole_link(&mut self) -> SolePoll {
        match self {
            Self::Caller { core, .. } => core.poll_sole_link(),
            Self::Worker(_) => SolePoll::Unknown,
        }
    }

    /// Looks for notices, unless some are waiting. Gives those for the caller to take, and whether the core has moved
    /// anything.
    #[inline]
    pub(crate) fn advance(&mut self) -> (&mut VecDeque<Notice>, bool) {
        match self {
            Self::Caller { core, polls_without_pass } => {
                if !core.notices().is_empty() && *polls_without_pass < MAX_POLLS_WITHOUT_PASS {
                    *polls_without_pass += 1;
                    return (core.notices(), false);
                }
                *polls_without_pass = 0;
                let worked = core.pass();
                (core.notices(), worked)
            }
            Self::Worker(worker) => (worker.fetch_notice(), false),
        }
    }

    /// Makes the descriptor readable as soon as `advance` has work, and says whether it has none.
    pub(crate) fn prepare_to_sleep(&mut self) -> bool {
        match self {
            Self::Caller { core, .. } => core.notices().is_empty() && core.prepare_to_sleep(),
            Self::Worker(worker) => worker.prepare_to_sleep(),
        }
    }

    #[inline]
    pub(crate) fn has_died(&self) -> bool {
        matches!(self, Self::Worker(worker) if worker.has_stopped())
    }

    /// A call has panicked: returns once nothing touches its buffer any more.
    pub(crate) fn stop_after_panic(&mut self) {
        match self {
            Self::Caller { core, .. } => core.stop_after_panic(),
            Self::Worker(worker) => worker.stop_and_wait(),
        }
    }

    /// Says whether every buffer is known to be free.
    pub(crate) fn shut_down(self) -> bool {
        match self {
            Self::Caller { core, .. } => {
                core.shut_down();
                true
            }
            Self::Worker(worker) => worker.stop(),
        }
    }
}

impl AsFd for Driver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Caller { core, .. } => core.as_fd(),
            Self::Worker(worker) => worker.as_fd(),
        }
    }
}
