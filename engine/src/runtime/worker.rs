//! A pinned thread that drives a lane's core, and the pair of rings through which it is reached.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use spinlane_ring::doorbell::{self, ANY_WORK, Doorbell, Ringer};
use spinlane_ring::queue::{self, Receiver, Sender};
use spinlane_ring::sync::Padded;

use super::core::{Core, CoreHandles, CoreSettings};
use crate::error::{ErrorKind, Result, no_memory_for_tables};
use crate::memory::LaneShared;
use crate::ops::{Command, Notice, PackedCommand};
use crate::sys::poll::{Waker, wait_readable};
use crate::sys::{NEVER, cpu, now_ns};
use crate::threads::{Idle, IdleStep, Idler};

const COMMANDS_PER_PASS: usize = 64;
/// How long a worker sleeps while its caller has no room for more notices.
const BACKLOG_NAP_NS: u64 = 1_000_000;

struct Signals {
    /// Armed while the caller sleeps.
    caller: Padded<Doorbell>,
    caller_waker: Waker,
    /// Set while the caller waits for its commands to have been run.
    flush: AtomicBool,
    stop: AtomicBool,
    stopped: AtomicBool,
}

/// The caller's end.
pub(crate) struct Worker {
    commands: Sender<PackedCommand>,
    notices: Receiver<Notice>,
    /// The one that the caller is looking at.
    fetched: VecDeque<Notice>,
    signals: Arc<Signals>,
    shared: Arc<LaneShared>,
    ringer: Ringer,
    may_park: bool,
    is_armed: bool,
    thread: JoinHandle<()>,
}

impl Worker {
    pub(crate) fn start(settings: CoreSettings, idle: Idle) -> Result<(Self, CoreHandles)> {
        let (core_id, cores) = (settings.pinned_to, settings.cores);
        let signals = Arc::new(Signals {
            caller: Padded::default(),
            caller_waker: Waker::new()?,
            flush: AtomicBool::new(false),
            stop: AtomicBool::new(false),
            stopped: AtomicBool::new(false),
        });
        let (started, start) = crossbeam::channel::bounded(1);
        let thread_signals = signals.clone();
        let name = core_id.map_or("spinlane-worker".into(), |core_id| format!("spinlane-{core_id}"));
        let thread = cores.spawn(&name, move || {
            let set_up = || -> Result<_> {
                core_id.map_or(Ok(()), cpu::pin_to)?;
                // A slot has at most five commands on their way: a late recall and cancel, a start, and its own two.
                let slots = settings.max_operations + settings.offer_slots;
                let commands = queue::try_bounded(5 * slots).map_err(no_memory_for_tables)?;
                let notices = queue::try_bounded(settings.max_operations.max(64)).map_err(no_memory_for_tables)?;
                Ok((commands, notices, Core::new(settings)?))
            };
            match set_up() {
                Err(error) => drop(started.send(Err(error))),
                Ok(((command_sender, commands), (notices, notice_receiver), (core, handles))) => {
                    drop(started.send(Ok((command_sender, notice_receiver, handles))));
                    WorkerThread { commands, notices, ringer: Ringer::default(), signals: thread_signals }
                        .run(core, idle);
                }
            }
        })?;
        let (commands, notices, handles) = start.recv().unwrap_or(Err(ErrorKind::Poisoned.into()))?;
        let (shared, may_park) = (handles.shared.clone(), idle != Idle::Spin);
        Ok((
            Self {
                commands,
                notices,
                fetched: VecDeque::with_capacity(1),
                signals,
                shared,
                ringer: Ringer::default(),
                may_park,
                is_armed: false,
                thread,
            },
            handles,
        ))
    }

    /// # Safety
    /// As for [`Core::submit`].
    #[inline]
    pub(super) unsafe fn submit(&mut self, command: &Command) {
        assert!(self.commands.push((*command).into()).is_ok(), "the command ring has room for every slot");
        if self.may_park {
            doorbell::barrier();
            if self.ringer.should_ring(&self.shared.doorbell, ANY_WORK) {
                self.shared.waker.wake();
            }
        }
    }

    /// Waits until the core has been given every command so far, or the thread has panicked.
    pub(super) fn flush(&self) {
        // Release: the worker sees those commands once it sees the flag.
        self.signals.flush.store(true, Ordering::Release);
        self.shared.waker.wake();
        while self.signals.flush.load(Ordering::Acquire) && !self.has_stopped() {
            std::thread::yield_now();
        }
    }

    /// Has the next notice, if there is one.
    pub(super) fn fetch_notice(&mut self) -> &mut VecDeque<Notice> {
        if std::mem::take(&mut self.is_armed) {
            self.signals.caller.disarm();
        }
        if self.fetched.is_empty()
            && let Some(notice) = self.notices.pop()
        {
            self.fetched.push_back(notice);
        }
        &mut self.fetched
    }

    /// Makes the descriptor readable as soon as there is a notice, and says whether there is none.
    pub(super) fn prepare_to_sleep(&mut self) -> bool {
        self.signals.caller_waker.clear();
        self.is_armed = true;
        self.signals.caller.arm(ANY_WORK);
        doorbell::barrier();
        self.fetched.is_empty() && self.notices.is_empty() && !self.has_stopped()
    }

    /// Before `stop`, this means that the thread has panicked.
    #[inline]
    pub(super) fn has_stopped(&self) -> bool {
        // Acquire: the thread has stopped touching buffers.
        self.signals.stopped.load(Ordering::Acquire)
    }

    /// Shuts the core down, and says whether that went well.
    pub(super) fn stop(self) -> bool {
        self.ask_to_stop();
        self.thread.join().is_ok()
    }

    /// The same for a lane that is kept, though poisoned.
    pub(super) fn stop_and_wait(&self) {
        self.ask_to_stop();
        while !self.has_stopped() {
            std::thread::yield_now();
        }
    }

    fn ask_to_stop(&self) {
        // Release: the commands pushed so far are run first.
        self.signals.stop.store(true, Ordering::Release);
        self.shared.waker.wake();
    }
}

impl AsFd for Worker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.signals.caller_waker.as_fd()
    }
}

/// The worker's end.
struct WorkerThread {
    commands: Receiver<PackedCommand>,
    notices: Sender<Notice>,
    ringer: Ringer,
    signals: Arc<Signals>,
}

impl WorkerThread {
    fn run(mut self, core: Box<Core>, idle: Idle) {
        // After a panic the core is leaked, since loans point into it.
        let mut core = std::mem::ManuallyDrop::new(core);
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| self.drive(&mut core, idle))) {
            // The caller hears of the stop only after this, when `self` drops.
            core.stop_after_panic();
            resume_unwind(panic);
        }
        std::mem::ManuallyDrop::into_inner(core).shut_down();
    }

    fn drive(&mut self, core: &mut Core, idle: Idle) {
        let mut idler = Idler::new(idle, NEVER);
        while !(self.must_stop() && self.commands.is_empty()) {
            if self.must_flush() && self.commands.is_empty() {
                self.signals.flush.store(false, Ordering::Release);
            }
            let worked = self.run_commands(core) | core.pass() | self.forward_notices(core);
            if let IdleStep::Park = idler.next(worked)
                && core.prepare_to_sleep()
                && self.commands.is_empty()
                && !(self.must_stop() || self.must_flush())
            {
                let deadline_ns = if core.notices().is_empty() { NEVER } else { now_ns() + BACKLOG_NAP_NS };
                wait_readable(core.as_fd(), deadline_ns);
            }
        }
    }

    #[inline]
    fn must_stop(&self) -> bool {
        self.signals.stop.load(Ordering::Acquire)
    }

    #[inline]
    fn must_flush(&self) -> bool {
        self.signals.flush.load(Ordering::Acquire)
    }

    #[inline]
    fn run_commands(&mut self, core: &mut Core) -> bool {
        for count in 0..COMMANDS_PER_PASS {
            let Some(command) = self.commands.pop() else { return count > 0 };
            core.read_mail();
            // SAFETY: `Worker::submit` asks the same of its caller.
            unsafe { core.submit(&command.into(), true) };
        }
        true
    }

    #[inline]
    fn forward_notices(&mut self, core: &mut Core) -> bool {
        let mut forwarded = false;
        while core.notices().front().is_some_and(|&notice| self.notices.push(notice).is_ok()) {
            core.notices().pop_front();
            forwarded = true;
        }
        if forwarded {
            doorbell::barrier();
            if self.ringer.should_ring(&self.signals.caller, ANY_WORK) {
                self.signals.caller_waker.wake();
            }
        }
        forwarded
    }
}

impl Drop for WorkerThread {
    fn drop(&mut self) {
        // Release: pairs with `has_stopped`.
        self.signals.stopped.store(true, Ordering::Release);
        self.signals.caller_waker.wake();
    }
}
