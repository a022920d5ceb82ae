//! Sends what `ofl_client_submit` has left unsent, since ofl promises that it needs no further call.
//! The thread starts when a socket is first found full, and otherwise sleeps.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use spinlane::bindings::CpuMask;

use crate::tickets::TicketClient;

/// The client's own thread may take the wake-up that this thread has asked for.
const MAX_SLEEP_MS: libc::c_int = 5;

pub(crate) struct BackgroundSender {
    must_stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl BackgroundSender {
    pub(crate) fn start(tickets: Arc<Mutex<TicketClient>>, cores: CpuMask) -> spinlane::Result<Self> {
        let must_stop = Arc::new(AtomicBool::new(false));
        let flag = must_stop.clone();
        let thread = cores.spawn("spinlane-ofl", move || {
            // Relaxed: unparking orders it.
            while !flag.load(Ordering::Relaxed) {
                if !take_turn(&tickets) {
                    std::thread::park();
                }
            }
        })?;
        Ok(Self { must_stop, thread: Some(thread) })
    }

    pub(crate) fn wake(&self) {
        self.thread.iter().for_each(|thread| thread.thread().unpark());
    }
}

/// Says whether there is more to send.
fn take_turn(tickets: &Mutex<TicketClient>) -> bool {
    let Ok(mut tickets) = tickets.lock() else { return false };
    if !tickets.has_unsent_requests() || tickets.poll().is_err() || !tickets.has_unsent_requests() {
        return false;
    }
    let may_sleep = tickets.lane.prepare_to_sleep() == Ok(true);
    let mut lane = libc::pollfd { fd: tickets.lane.as_fd().as_raw_fd(), events: libc::POLLIN, revents: 0 };
    drop(tickets);
    if may_sleep {
        // SAFETY: the call reads and writes one entry, whose descriptor lasts as long as the client.
        unsafe { libc::poll(&mut lane, 1, MAX_SLEEP_MS) };
    } else {
        std::thread::yield_now();
    }
    true
}

impl Drop for BackgroundSender {
    fn drop(&mut self) {
        self.must_stop.store(true, Ordering::Relaxed);
        self.wake();
        // A panic there has been reported already.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
