//! Sharing one lane between threads and event loops. Nobody sleeps while holding its lock.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, TryLockError};
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use spinlane::{Device, Lane};
use spinlane_ring::fork::Lineage;

use crate::errors::{Result, check_process};
use crate::pending::{Goal, PendingOps, Progress};
use crate::waker::{SIGNAL_INTERVAL, Sleeper, sleep_on};

/// How long a wait keeps the lock at a time, and the GIL at first: getting that back from a busy
/// thread takes milliseconds.
const TURN: Duration = Duration::from_micros(20);

/// How long a spinning thread stays away from the lock for others. They need the GIL first, so this
/// is more than Python's switch interval.
const MAX_YIELDING: Duration = Duration::from_millis(10);

pub(crate) struct SharedLane {
    ops: Mutex<PendingOps>,
    /// How many threads want the lock. It is not fair, so a spinning thread would always win it.
    contenders: AtomicU32,
    lineage: Lineage,
    spin: Duration,
    pub(crate) device: Device,
}

impl SharedLane {
    pub(crate) fn new(lane: Lane, device: Device, spin: Duration) -> Self {
        let (ops, lineage) = (Mutex::new(PendingOps::new(lane)), Lineage::current());
        Self { ops, contenders: AtomicU32::new(0), lineage, spin, device }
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
        let garbage = std::mem::take(&mut ops.garbage);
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
        if self.take_turn(py, progress, goal)? {
            return Ok(());
        }
        let mut waiter = Waiter { shared: self, token, progress, goal, sleeper: None, awake_since: Instant::now() };
        let mut result = Ok(());
        while result.is_ok() && !progress.has_reached(goal) {
            result = py.detach(|| waiter.wait_a_while()).and_then(|()| Ok(py.check_signals()?));
        }
        // A signal's handler may have forked, and `with_ops` checks that.
        self.with_ops(py, |ops| {
            waiter.sleeper.iter().for_each(|sleeper| ops.unregister_sleeper(sleeper));
            result
        })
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
    /// Made for the first sleep.
    sleeper: Option<Arc<Sleeper>>,
    awake_since: Instant,
}

impl Waiter<'_> {
    /// Returns at the goal, or when it is time to look for signals.
    fn wait_a_while(&mut self) -> Result<()> {
        check_process(self.shared.lineage)?;
        let end = Instant::now() + SIGNAL_INTERVAL;
        while !self.progress.has_reached(self.goal) && Instant::now() < end {
            self.yield_to_contenders();
            if let Some(sleep_time) = self.poll()?
                && let Some(sleeper) = &self.sleeper
            {
                let start = Instant::now();
                sleep_on(&**sleeper, sleep_time);
                if start.elapsed() < sleep_time {
                    self.awake_since = Instant::now();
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

    /// Takes a turn, and says for how long to sleep after it.
    fn poll(&mut self) -> Result<Option<Duration>> {
        let mut ops = self.shared.ops.lock()?;
        self.sleeper.iter().for_each(|sleeper| ops.unregister_sleeper(sleeper));
        let sleep_time = turn(&mut ops, self.progress, self.goal).and_then(|()| self.prepare_to_sleep(&mut ops));
        ops.rearm_or_wake();
        Ok(sleep_time?.filter(|_| self.sleeper.as_ref().is_some_and(|sleeper| ops.is_asleep(sleeper))))
    }

    fn prepare_to_sleep(&mut self, ops: &mut PendingOps) -> Result<Option<Duration>> {
        if self.progress.has_reached(self.goal) || self.awake_since.elapsed() < self.shared.spin {
            return Ok(None);
        }
        if self.sleeper.is_none() {
            let sleeper = self.sleeper.insert(ops.new_sleeper()?);
            ops.listen(self.token, self.progress, (sleeper.clone(), self.goal, None));
        }
        let limit = self.sleeper.as_ref().and_then(|sleeper| ops.register_sleeper(sleeper));
        Ok(Some(limit.map_or(SIGNAL_INTERVAL, |limit| limit.min(SIGNAL_INTERVAL))))
    }
}
