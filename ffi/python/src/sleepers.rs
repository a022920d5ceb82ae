//! The threads and event loops that sleep on one lane.
//!
//! Each event loop watches a [`Sleeper`] of its own. Of the threads, only one watches the lane, with
//! a sleeper that was made with the lane. The others are parked until their operation ends or the
//! watcher leaves, so they need no descriptor and cost nothing.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::thread::{self, Thread, ThreadId};

use spinlane::Lane;

use crate::errors::Result;
use crate::waker::Sleeper;

/// Who is told when an operation reaches a goal.
pub(crate) enum Listener {
    Thread(Thread),
    /// The loop knows the operation by this key.
    Loop(Arc<Sleeper>, u64),
}

pub(crate) struct Sleepers {
    /// Those that rely on the lane's descriptor being armed.
    asleep: Vec<Arc<Sleeper>>,
    of_loops: Vec<Weak<Sleeper>>,
    /// None once the lane is closed.
    of_threads: Option<Arc<Sleeper>>,
    /// While any thread is parked, there is a watcher, or a parked thread has been woken to be one.
    watcher: Option<ThreadId>,
    parked: HashMap<ThreadId, Thread>,
}

impl Sleepers {
    pub(crate) fn new(lane: &Lane) -> Result<Self> {
        let (asleep, of_loops, watcher, parked) = Default::default();
        Ok(Self { asleep, of_loops, of_threads: Some(Arc::new(Sleeper::new(lane.as_fd())?)), watcher, parked })
    }

    pub(crate) fn add_loop(&mut self, sleeper: &Arc<Sleeper>) {
        self.of_loops.retain(|sleeper| sleeper.strong_count() > 0);
        self.of_loops.push(Arc::downgrade(sleeper));
    }

    /// Counts the sleeper's owner as asleep. `rearm_or_wake` must follow.
    pub(crate) fn register(&mut self, sleeper: &Arc<Sleeper>) {
        self.asleep.push(sleeper.clone());
    }

    /// The sleeper's owner is polling again.
    pub(crate) fn unregister(&mut self, sleeper: &Arc<Sleeper>) {
        self.asleep.retain(|other| !Arc::ptr_eq(other, sleeper));
        sleeper.waker.clear();
    }

    /// Counts this thread as asleep, and returns what it sleeps on, or None if it is to park.
    pub(crate) fn register_thread(&mut self) -> Option<Arc<Sleeper>> {
        let thread = thread::current();
        if *self.watcher.get_or_insert(thread.id()) != thread.id() {
            self.parked.insert(thread.id(), thread);
            return None;
        }
        self.of_threads.clone().inspect(|sleeper| self.register(sleeper))
    }

    /// This thread is polling again. If it is the watcher, it stays so.
    pub(crate) fn unregister_thread(&mut self) {
        let id = thread::current().id();
        match self.of_threads.clone() {
            Some(sleeper) if self.watcher == Some(id) => self.unregister(&sleeper),
            _ => drop(self.parked.remove(&id)),
        }
    }

    /// This thread stops polling, so another may have to watch.
    pub(crate) fn remove_thread(&mut self) {
        self.unregister_thread();
        self.watcher.take_if(|watcher| *watcher == thread::current().id());
        self.parked.values().next().filter(|_| self.watcher.is_none()).into_iter().for_each(Thread::unpark);
    }

    pub(crate) fn notify(&mut self, listener: Listener) {
        let sleeper = match listener {
            Listener::Thread(thread) if self.watcher != Some(thread.id()) => return thread.unpark(),
            Listener::Thread(_) => self.of_threads.clone(),
            Listener::Loop(sleeper, key) => {
                sleeper.push_finished(key);
                Some(sleeper)
            }
        };
        let is_it = |other: &mut Arc<Sleeper>| sleeper.as_ref().is_some_and(|sleeper| Arc::ptr_eq(other, sleeper));
        self.asleep.extract_if(.., is_it).for_each(|sleeper| sleeper.waker.wake());
    }

    /// Has whoever watches the lane poll it again.
    pub(crate) fn wake_watchers(&mut self) {
        self.asleep.drain(..).for_each(|sleeper| sleeper.waker.wake());
    }

    /// Any use of the lane disarms its descriptor, so whoever unlocks it while others sleep must arm
    /// it again, or wake them.
    pub(crate) fn rearm_or_wake(&mut self, lane: Option<&mut Lane>) {
        if !self.asleep.is_empty() && !lane.is_some_and(|lane| lane.prepare_to_sleep() == Ok(true)) {
            self.wake_watchers();
        }
    }

    /// Lets event loops know that they can stop watching.
    pub(crate) fn close(&mut self) {
        self.wake_watchers();
        self.of_threads = None;
        self.of_loops.drain(..).filter_map(|sleeper| sleeper.upgrade()).for_each(|sleeper| sleeper.waker.wake());
    }
}

impl Drop for Sleepers {
    fn drop(&mut self) {
        self.close();
    }
}
