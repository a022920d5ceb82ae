//! Sharing one lane between threads and event loops. Nobody sleeps while holding its lock.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, PoisonError, TryLockError};
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use spinlane::bindings::Lineage;
use spinlane::{Device, Lane};

use crate::errors::{Result, check_process};
use crate::pending::PendingOps;
use crate::progress::{Goal, Progress};
use crate::signals::SignalCheck;
use crate::sleepers::Listener;
use crate::waker::{Sleeper, sleep_on};

/// How long a wait keeps the lock at a time, and the GIL at first: getting that back from a busy
/// thread takes milliseconds.
const TURN: Duration = Duration::from_micros(20);

/// How long a spinning thread stays away from the lock for others. They need the GIL first, so this
/// is more than Python's switch interval.
const MAX_YIELDING: Duration = Duration::from_millis(10);

/// A panic under the lock wakes nobody, so the thread that watches the lane looks this often.
const MAX_SLEEP: Duration = Duration::from_secs(1);

pub(crate) struct SharedLane {
    ops: Mutex<PendingOps>,
    /// How many threads want the lock. It is not fair, so a spinning thread would always win it.
    contenders: AtomicU32,
    lineage: Lineage,
    spin: Duration,
    pub(crate) device: Device,
}

impl SharedLane {
    pub(crate) fn new(lane: Lane, device: Device, spin: Duration) -> Result<Self> {
        let (ops, lineage) = (Mutex::new(PendingOps::new(lane)?), Lineage::current());
        Ok(Self { ops, contenders: AtomicU32::new(0), lineage, spin, device })
    }

    pub(crate) fn is_inherited(&self) -> bool {
        self.lineage.is_inherited()
    }

    /// Runs quick work under the lock. It must not call into Python, which could come back for the lock.
    pub(crate) fn with_ops<T>(&self, py: Python<'_>, work: impl FnOnce(&mut PendingOps) -> Result<T>) -> Result<T> {
        check_process(self.lineage)?;
        let mut ops = match self.ops.try_lock() {
            Ok(ops) => ops,
            // The lock is let go before the GIL is taken back. At exit Python stops a thread that
            // asks for the GIL, and that thread would keep the lock for ever.
            Err(_) => self.contend(|| {
                loop {
                    match self.ops.try_lock() {
                        Ok(ops) => break Ok(ops),
                        Err(TryLockError::Poisoned(error)) => break Err(error),
                        Err(TryLockError::WouldBlock) => py.detach(|| drop(self.ops.lock())),
                    }
                }
            })?,
        };
        let result = work(&mut ops);
        ops.rearm_or_wake();
        // Usually there is one at most, and then the list keeps its memory.
        let Some(last) = ops.garbage.pop() else { return result };
        let garbage = (last, (!ops.garbage.is_empty()).then(|| std::mem::take(&mut ops.garbage)));
        drop(ops);
        drop(garbage);
        result
    }

    /// Runs set-up without the GIL.
    pub(crate) fn with_ops_detached<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut PendingOps) -> Result<T> + Send,
    ) -> Result<T> {
        check_process(self.lineage)?;
        let result = py.detach(|| {
            let mut ops = self.contend(|| self.ops.lock())?;
            let result = work(&mut ops);
            ops.rearm_or_wake();
            result
        });
        self.with_ops(py, |_| Ok(())).and(result)
    }

    fn contend<T>(&self, lock: impl FnOnce() -> T) -> T {
        // Relaxed: the count is only a hint, and the lock orders everything.
        self.contenders.fetch_add(1, Ordering::Relaxed);
        let locked = lock();
        self.contenders.fetch_sub(1, Ordering::Relaxed);
        locked
    }

    /// Spins for one turn, and says whether the operation has reached the goal.
    pub(crate) fn take_turn(&self, py: Python<'_>, progress: &Progress, goal: Goal) -> Result<bool> {
        if !progress.has_reached(goal) {
            self.with_ops(py, |ops| turn(ops, progress, goal))?;
        }
        Ok(progress.has_reached(goal))
    }

    /// Fails only if a signal's handler has raised, or the lane is broken.
    pub(crate) fn wait(&self, py: Python<'_>, token: usize, progress: &Arc<Progress>, goal: Goal) -> Result<()> {
        self.wait_until(py, token, progress, goal, None)
    }

    /// The same, but it also returns at `end`.
    pub(crate) fn wait_until(
        &self,
        py: Python<'_>,
        token: usize,
        progress: &Arc<Progress>,
        goal: Goal,
        end: Option<Instant>,
    ) -> Result<()> {
        if self.take_turn(py, progress, goal)? {
            return Ok(());
        }
        let (awake_since, mut signals) = (Instant::now(), SignalCheck::new());
        let mut waiter = Waiter { shared: self, token, progress, goal, has_slept: false, awake_since };
        loop {
            let left = end.map(|end| end.saturating_duration_since(Instant::now()));
            py.detach(|| waiter.wait_a_while(signals.interval().into_iter().chain(left).min()))?;
            if progress.has_reached(goal) || end.is_some_and(|end| end <= Instant::now()) {
                // This drops the garbage, which has the operation's tensors.
                return self.with_ops(py, |_| Ok(()));
            }
            signals.run(py)?;
        }
    }
}

fn turn(ops: &mut PendingOps, progress: &Progress, goal: Goal) -> Result<()> {
    let mut start = None;
    while !progress.has_reached(goal) {
        ops.spin(TURN / 2)?;
        if !progress.has_reached(goal) && start.get_or_insert_with(Instant::now).elapsed() >= TURN / 2 {
            break;
        }
    }
    Ok(())
}

struct Waiter<'a> {
    shared: &'a SharedLane,
    token: usize,
    progress: &'a Arc<Progress>,
    goal: Goal,
    /// It is among the operation's listeners, and may be among the lane's sleepers.
    has_slept: bool,
    awake_since: Instant,
}

/// What a waiting thread does after a turn.
enum Rest {
    Spin,
    /// It watches the lane for all threads, for this long at most.
    Watch(Arc<Sleeper>, Duration),
    Park,
}

impl Waiter<'_> {
    /// Returns at the goal, or after `interval`.
    fn wait_a_while(&mut self, interval: Option<Duration>) -> Result<()> {
        // A signal's handler may have forked.
        check_process(self.shared.lineage)?;
        let result =
            catch_unwind(AssertUnwindSafe(|| self.take_turns(interval.map(|interval| Instant::now() + interval))));
        // Another thread must watch while this one waits for the GIL, runs a signal's handler, or panics.
        if self.has_slept {
            self.shared.ops.lock().unwrap_or_else(PoisonError::into_inner).sleepers.remove_thread();
        }
        result.unwrap_or_else(|panic| resume_unwind(panic))
    }

    fn take_turns(&mut self, end: Option<Instant>) -> Result<()> {
        while !self.progress.has_reached(self.goal) && end.is_none_or(|end| Instant::now() < end) {
            self.yield_to_contenders();
            let (rest, start) = (self.poll()?, Instant::now());
            match (rest, end.map(|end| end.saturating_duration_since(start))) {
                (Rest::Spin, _) => {}
                (Rest::Park, None) => std::thread::park(),
                (Rest::Park, Some(left)) => std::thread::park_timeout(left),
                (Rest::Watch(sleeper, limit), left) => {
                    let limit = left.map_or(limit, |left| left.min(limit));
                    sleep_on(&*sleeper, Some(limit));
                    if start.elapsed() < limit {
                        self.awake_since = Instant::now();
                    }
                }
            }
        }
        Ok(())
    }

    /// A contender needs the GIL too, so this may take a while, but never for ever.
    fn yield_to_contenders(&self) {
        let start = Instant::now();
        while self.shared.contenders.load(Ordering::Relaxed) > 0 && start.elapsed() < MAX_YIELDING {
            std::thread::yield_now();
        }
    }

    fn poll(&mut self) -> Result<Rest> {
        let mut ops = self.shared.ops.lock()?;
        if self.has_slept {
            ops.sleepers.unregister_thread();
        }
        let rest = turn(&mut ops, self.progress, self.goal).map(|()| self.choose_rest(&mut ops));
        // If the lane cannot be armed, this wakes the watcher's sleeper, and its sleep ends at once.
        ops.rearm_or_wake();
        rest
    }

    fn choose_rest(&mut self, ops: &mut PendingOps) -> Rest {
        if self.progress.has_reached(self.goal) || self.awake_since.elapsed() < self.shared.spin {
            return Rest::Spin;
        }
        if !std::mem::replace(&mut self.has_slept, true) {
            ops.listen(self.token, self.progress, self.goal, Listener::Thread(std::thread::current()));
        }
        let limit = ops.max_sleep().map_or(MAX_SLEEP, |limit| limit.min(MAX_SLEEP));
        ops.sleepers.register_thread().map_or(Rest::Park, |sleeper| Rest::Watch(sleeper, limit))
    }
}
