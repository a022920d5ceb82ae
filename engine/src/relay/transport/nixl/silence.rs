//! Telling the lane that a dial over TCP has had no answer for a while, and that one has come after all.

use std::cell::Cell;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use rustix::event::PollFlags;

use crate::error::Result;
use crate::net::HostPort;
use crate::relay::limits::SILENCE_NS;
use crate::relay::to_endpoint::{DialPurpose, ToEndpoint};
use crate::sys::cpu::CpuMask;
use crate::sys::now_ns;
use crate::sys::poll::wait_for;

#[derive(Clone, Copy)]
enum SilenceStage {
    Waiting { silent_at_ns: u64 },
    Silent,
    Answered,
}

/// Runs on a dial's thread, from before the host's name is resolved until the listener's first greeting.
pub(super) struct SilenceTimer<'a> {
    stage: Cell<SilenceStage>,
    purpose: DialPurpose,
    post: &'a dyn Fn(ToEndpoint),
}

impl<'a> SilenceTimer<'a> {
    pub(super) fn start(purpose: DialPurpose, post: &'a dyn Fn(ToEndpoint)) -> Self {
        Self { stage: Cell::new(SilenceStage::Waiting { silent_at_ns: now_ns() + SILENCE_NS }), purpose, post }
    }

    /// Reports the silence, if it is time to.
    pub(super) fn check(&self) {
        if matches!(self.stage.get(), SilenceStage::Waiting { silent_at_ns } if silent_at_ns <= now_ns()) {
            self.stage.set(SilenceStage::Silent);
            (self.post)(ToEndpoint::Silent(self.purpose));
        }
    }

    pub(super) fn on_greeting(&self) {
        if matches!(self.stage.replace(SilenceStage::Answered), SilenceStage::Silent) {
            (self.post)(ToEndpoint::Answered(self.purpose));
        }
    }

    /// Waits until the socket is readable, unless the timer ends first.
    pub(super) fn await_bytes(&self, socket: BorrowedFd<'_>) {
        while let SilenceStage::Waiting { silent_at_ns } = self.stage.get()
            && !wait_for(socket, PollFlags::IN, silent_at_ns)
        {
            self.check();
        }
    }

    pub(super) fn resolve(&self, place: HostPort<'_>) -> Result<Vec<SocketAddr>> {
        if place.host.parse::<IpAddr>().is_ok() { place.resolve() } else { self.run_beside(|| place.resolve()) }
    }

    /// Work that cannot be interrupted needs a thread of its own, so that this one can keep the time.
    fn run_beside<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        std::thread::scope(|scope| {
            let (is_working, ended) = channel::<()>();
            let thread = CpuMask::current().spawn_scoped(scope, "spinlane-dial", move || {
                let _is_working = is_working;
                work()
            })?;
            while let SilenceStage::Waiting { silent_at_ns } = self.stage.get()
                && ended.recv_timeout(Duration::from_nanos(silent_at_ns.saturating_sub(now_ns())))
                    == Err(RecvTimeoutError::Timeout)
            {
                self.check();
            }
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn silence_is_reported_while_a_name_is_resolved() {
        let (sender, reports) = crossbeam::channel::unbounded();
        let post = |message| sender.send(matches!(message, ToEndpoint::Silent(_))).unwrap();
        let timer = SilenceTimer::start(DialPurpose::Address { index: 0, number: 1 }, &post);
        assert_eq!(timer.run_beside(|| Ok(reports.recv_timeout(Duration::from_secs(30)))).unwrap(), Ok(true));
        timer.on_greeting();
        timer.check();
        assert_eq!(Vec::from_iter(reports.try_iter()), [false]);
    }
}
