//! An engine's control thread. It sleeps on one poller, and runs the services' slow tasks: whatever
//! takes a system call or an allocation that a lane must not make.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use spinlane_ring::fork::Lineage;

use crate::error::Result;
use crate::relay::{ShmConnector, ToControl};
use crate::sys::cpu::CpuMask;
use crate::sys::poll::{Interest, Poller, Waker};
use crate::threads::{Mailbox, Reaper};

/// The waker's key in the poller. Every other key belongs to a task.
const WAKER_KEY: u64 = 0;

/// Dropping it ends the thread, and waits until the engine's garbage has been freed.
pub(crate) struct ControlThread {
    /// To the relay's task.
    pub(crate) relay: Arc<Mailbox<ToControl>>,
    must_stop: Arc<AtomicBool>,
    waker: Arc<Waker>,
    thread: Option<JoinHandle<()>>,
    reaper: Reaper,
    lineage: Lineage,
}

impl ControlThread {
    pub(crate) fn start(cores: &CpuMask) -> Result<Self> {
        let (poller, waker) = (Arc::new(Poller::new()?), Arc::new(Waker::new()?));
        poller.add(&*waker, WAKER_KEY, Interest::IN)?;
        let (relay, reaper) = (Arc::new(Mailbox::new(waker.clone())), Reaper::get(cores)?);
        let must_stop = Arc::new(AtomicBool::new(false));
        let thread = cores.spawn("spinlane-control", {
            let (waker, relay, must_stop, reaper) = (waker.clone(), relay.clone(), must_stop.clone(), reaper.clone());
            move || run(&poller, &waker, &relay, &must_stop, &reaper)
        })?;
        Ok(Self { relay, must_stop, waker, thread: Some(thread), reaper, lineage: Lineage::current() })
    }

    /// Whether this is a forked child, which does not have the thread.
    pub(crate) fn is_inherited(&self) -> bool {
        self.lineage.is_inherited()
    }
}

impl Drop for ControlThread {
    fn drop(&mut self) {
        if self.is_inherited() {
            // The thread is the parent's, and may have been in the middle of the mailbox.
            return std::mem::forget((self.thread.take(), self.relay.clone()));
        }
        // Release: messages posted before this are handled before the thread ends.
        self.must_stop.store(true, Ordering::Release);
        self.waker.wake();
        // A panic there has been reported already.
        let _ = self.thread.take().map(JoinHandle::join);
        self.reaper.flush();
    }
}

fn run(poller: &Arc<Poller>, waker: &Waker, relay: &Mailbox<ToControl>, must_stop: &AtomicBool, reaper: &Reaper) {
    // A panic drops every listener and connection, so peers see this engine die. The thread goes on
    // with none, since callers wait for its answers when they close their endpoints.
    while catch_unwind(AssertUnwindSafe(|| serve(poller, waker, relay, must_stop, reaper))).is_err() {
        waker.wake();
    }
}

fn serve(poller: &Arc<Poller>, waker: &Waker, relay: &Mailbox<ToControl>, must_stop: &AtomicBool, reaper: &Reaper) {
    let mut connector = ShmConnector::new(poller.clone(), reaper.clone());
    loop {
        for key in poller.ready(connector.on_time()) {
            if key == WAKER_KEY { waker.clear() } else { connector.on_ready(key) }
        }
        let is_last_round = must_stop.load(Ordering::Acquire);
        while let Some(message) = relay.take() {
            #[cfg(test)]
            assert!(!matches!(message, ToControl::Disconnect { connection: tests::PANICS }));
            connector.on_message(message);
        }
        if is_last_round {
            break;
        }
    }
}

#[cfg(test)]
mod tests {
    use crossbeam::channel::{RecvTimeoutError, bounded};

    use super::*;
    use crate::ops::Endpoint;

    /// No connection has this number.
    pub(super) const PANICS: u64 = u64::MAX;

    #[test]
    fn an_endpoint_can_be_closed_after_a_panic() {
        let (control, (done, waiter)) = (ControlThread::start(&CpuMask::current()).unwrap(), bounded(0));
        control.relay.post(ToControl::Disconnect { connection: PANICS });
        control.relay.post(ToControl::Close(Endpoint::new(0), done));
        assert_eq!(waiter.recv_timeout(std::time::Duration::from_secs(30)), Err(RecvTimeoutError::Disconnected));
    }
}
