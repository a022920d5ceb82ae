//! The two ways to drive a core, behind the same calls.

use std::os::fd::{AsFd, BorrowedFd};

use super::core::Core;
use super::worker::Worker;
use crate::ops::{Command, Notice};

/// A caller whose every poll finds an event waiting still gets a pass this often.
const MAX_POLLS_WITHOUT_PASS: u32 = 256;

pub(crate) enum Driver {
    Caller { core: Box<Core>, polls_without_pass: u32 },
    Worker(Worker),
}

/// What one look at a core brought.
pub(crate) enum Step {
    Notice(Notice),
    /// No notice, but the core is moving something.
    Busy,
    Idle,
}

impl Step {
    #[inline(always)]
    pub(crate) fn notice(self) -> Option<Notice> {
        if let Self::Notice(notice) = self { Some(notice) } else { None }
    }
}

impl Driver {
    /// # Safety
    /// As for [`Core::submit`].
    #[inline(always)]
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

    #[inline(always)]
    pub(crate) fn step(&mut self) -> Step {
        match self {
            Self::Caller { core, polls_without_pass } => {
                let mut worked = false;
                *polls_without_pass += 1;
                if core.notices().is_empty() || *polls_without_pass == MAX_POLLS_WITHOUT_PASS {
                    *polls_without_pass = 0;
                    worked = core.pass();
                }
                core.next_notice().map_or(if worked { Step::Busy } else { Step::Idle }, Step::Notice)
            }
            Self::Worker(worker) => worker.next_notice().map_or(Step::Idle, Step::Notice),
        }
    }

    /// Makes the descriptor readable as soon as `step` has work, and says whether it has none.
    pub(crate) fn prepare_to_sleep(&mut self) -> bool {
        match self {
            Self::Caller { core, .. } => core.notices().is_empty() && core.prepare_to_sleep(),
            Self::Worker(worker) => worker.prepare_to_sleep(),
        }
    }

    #[inline(always)]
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
