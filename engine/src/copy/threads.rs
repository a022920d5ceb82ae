//! Threads that share a lane's large copies within host memory.
//!
//! A step is over when its call returns, so no buffer is ever held for these threads. The lane lists the step's
//! runs and cuts the list into shares. Then it and the threads take one share after another. The lane takes all
//! that no thread has, so it waits only for a share that is being copied.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::thread::JoinHandle;

use rustix::thread::futex;
use spinlane_ring::sync::Padded;

use super::pace;
use super::runs::{LISTED_RUNS, Runs, list_runs};
use crate::error::Result;
use crate::kv::RangeCursor;
use crate::sys::cpu::CpuMask;
use crate::sys::now_ns;
use spinlane_ring::stores::Stores;

/// Each thread copies as much in a step as a lane without threads does in this many. The longest take 100 to 200 µs.
const LONE_STEPS: usize = 4;
/// The lane copies a whole step itself if no thread gets a core.
const MAX_STEP_BYTES: usize = 8 << 20;
/// The most that a thread takes at a time. The others wait this long for the last share of a step.
const SHARE_BYTES: usize = 64 << 10;
/// A step wakes one thread for so many of the longest shares, which take about as long as the thread needs to wake.
const SHARES_PER_WAKE: usize = 4;
/// Short steps wake all threads once in so many. If they follow each other closely, the threads then stay awake.
const SHORT_STEPS_PER_WAKE: u64 = 32;
/// It bridges the rest of the lane's pass, between two steps of one copy.
const SPIN_NS: u64 = 50_000;
/// After this, the thread with the last share has probably lost its core, perhaps to the lane.
const SPINS_BEFORE_YIELD: u32 = 1 << 10;
const MAX_RUNS: usize = 8192;

pub(crate) struct CopyThreads {
    step: Arc<CopyStep>,
    threads: Vec<JoinHandle<()>>,
    /// How many short steps have had more to copy than they could.
    short_steps: u64,
}

/// The three counts of shares go on from step to step, so that a late thread cannot take a share twice.
/// The lane writes the list only while all three are equal.
struct CopyStep {
    listed: Padded<AtomicU64>,
    taken: Padded<AtomicU64>,
    copied: Padded<AtomicU64>,
    /// The number of the step's first share.
    first_share: AtomicU64,
    is_streaming: AtomicBool,
    runs: Box<[[AtomicUsize; 3]]>,
    /// Where each share starts among the runs, and then where the last one ends.
    bounds: Box<[AtomicUsize]>,
    sleepers: AtomicU32,
    /// The threads sleep on this word, which changes before they are woken.
    wakes: AtomicU32,
    must_stop: AtomicBool,
}

impl CopyThreads {
    /// Starts `count` threads, beside the lane's own.
    pub(crate) fn start(count: usize, cores: &CpuMask) -> Result<Self> {
        let max_shares = ((count + 1) * LONE_STEPS * pace::MAX_STEP_BYTES).min(MAX_STEP_BYTES) / SHARE_BYTES;
        let step = Arc::new(CopyStep {
            listed: Padded::default(),
            taken: Padded::default(),
            copied: Padded::default(),
            first_share: AtomicU64::new(0),
            is_streaming: AtomicBool::new(false),
            runs: (0..MAX_RUNS).map(|_| Default::default()).collect(),
            bounds: (0..=max_shares).map(|_| AtomicUsize::new(0)).collect(),
            sleepers: AtomicU32::new(0),
            wakes: AtomicU32::new(0),
            must_stop: AtomicBool::new(false),
        });
        let mut started = Self { step, threads: Vec::with_capacity(count), short_steps: 0 };
        for _ in 0..count {
            let step = started.step.clone();
            started.threads.push(cores.spawn("spinlane-copy", move || step.serve())?);
        }
        Ok(started)
    }

    /// Copies one step of two cursors, and returns how many bytes that was. A lane without threads would copy
    /// `lone_step_bytes`.
    ///
    /// # Safety
    /// The cursors' ranges are host memory that may be read and written.
    pub(crate) unsafe fn copy(
        &mut self,
        from: &mut impl RangeCursor,
        to: &mut impl RangeCursor,
        lone_step_bytes: usize,
    ) -> usize {
        let (step, is_short) = (&*self.step, lone_step_bytes < SHARE_BYTES);
        let awake = || self.threads.len() - step.sleepers.load(SeqCst) as usize;
        // A short step is over before a sleeper could wake.
        let copiers = 1 + if is_short { awake() } else { self.threads.len() };
        let share_bytes = lone_step_bytes.min(SHARE_BYTES);
        let max_shares = copiers * LONE_STEPS * (lone_step_bytes / share_bytes);
        let (shares, bytes) = step.list(from, to, max_shares, share_bytes);
        let first_share = step.listed.load(Relaxed);
        step.first_share.store(first_share, Relaxed);
        step.is_streaming.store(Stores::for_bytes(to.cache_bytes()) == Stores::Streaming, Relaxed);
        let end = first_share + shares as u64;
        // SeqCst: it publishes the list, and either we see a sleeper or the sleeper sees this.
        step.listed.store(end, SeqCst);
        // Those that are awake count, and so does the lane.
        let (awake, longest_shares) = (awake(), shares * share_bytes / SHARE_BYTES);
        let mut wanted = (longest_shares / SHARES_PER_WAKE).saturating_sub(1).min(self.threads.len());
        if is_short && shares == max_shares {
            self.short_steps += 1;
            wanted = if self.short_steps.is_multiple_of(SHORT_STEPS_PER_WAKE) { self.threads.len() } else { 0 };
        }
        if wanted > awake {
            step.wake(wanted - awake);
        }
        step.copy_shares();
        let mut spins = 0;
        // Acquire: the threads have done with the memory and with the list.
        while step.copied.load(Acquire) != end {
            if spins < SPINS_BEFORE_YIELD {
                spins += 1;
                std::hint::spin_loop();
            } else {
                std::thread::yield_now();
            }
        }
        bytes
    }
}

impl Drop for CopyThreads {
    fn drop(&mut self) {
        self.step.must_stop.store(true, Relaxed);
        self.step.wake(self.threads.len());
        // A panic there has been reported already.
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

impl CopyStep {
    /// Lists the next runs, and returns how many shares and bytes they make.
    fn list(
        &self,
        from: &mut impl RangeCursor,
        to: &mut impl RangeCursor,
        max_shares: usize,
        share_bytes: usize,
    ) -> (usize, usize) {
        let (mut shares, mut runs, mut bytes, mut listed) = (0, 0, 0, Runs::new());
        for end in self.bounds[1..].iter().take(max_shares) {
            let mut room = share_bytes;
            while runs + LISTED_RUNS <= MAX_RUNS
                && let len @ 1.. = list_runs(from, to, &mut room, &mut listed)
            {
                for (words, run) in self.runs[runs..].iter().zip(&listed) {
                    words.iter().zip(run).for_each(|(word, &value)| word.store(value, Relaxed));
                }
                (runs, bytes) = (runs + listed.len(), bytes + len);
            }
            if room == share_bytes {
                break;
            }
            end.store(runs, Relaxed);
            shares += 1;
        }
        (shares, bytes)
    }

    /// Takes and copies shares until none is left, and says whether there was one.
    fn copy_shares(&self) -> bool {
        // Acquire: the list is written before its shares are counted.
        let take = |share| (share < self.listed.load(Acquire)).then_some(share + 1);
        let Ok(mut share) = self.taken.fetch_update(Relaxed, Relaxed, take) else { return false };
        // The step cannot end before this thread has counted its shares, so all of them are of one step.
        let stores = if self.is_streaming.load(Relaxed) { Stores::Streaming } else { Stores::Cached };
        let (first_share, mut copied) = (self.first_share.load(Relaxed), 0);
        loop {
            let index = (share - first_share) as usize;
            let runs = &self.runs[self.bounds[index].load(Relaxed)..self.bounds[index + 1].load(Relaxed)];
            for runs in runs.chunks(LISTED_RUNS) {
                let runs: Runs = runs.iter().map(|run| run.each_ref().map(|word| word.load(Relaxed))).collect();
                // SAFETY: the lane's caller vouches for the ranges, and the lane waits for this share.
                unsafe { stores.copy(&runs) };
            }
            copied += 1;
            let Ok(next) = self.taken.fetch_update(Relaxed, Relaxed, take) else { break };
            share = next;
        }
        stores.finish();
        self.copied.fetch_add(copied, Release);
        true
    }

    fn wake(&self, threads: usize) {
        self.wakes.fetch_add(1, Release);
        // A thread that stays asleep only leaves its shares to the others.
        let _ = futex::wake(&self.wakes, futex::Flags::PRIVATE, threads as u32);
    }

    /// What each thread runs.
    fn serve(&self) {
        let mut sleep_at_ns = 0;
        loop {
            // Acquire: whoever changed it had first listed its shares, or asked for the stop.
            let wakes = self.wakes.load(Acquire);
            if self.must_stop.load(Relaxed) {
                return;
            }
            let listed = self.listed.load(Relaxed);
            if self.copy_shares() {
                sleep_at_ns = now_ns() + SPIN_NS;
            } else if now_ns() < sleep_at_ns {
                std::hint::spin_loop();
            } else {
                self.sleepers.fetch_add(1, SeqCst);
                if self.listed.load(SeqCst) == listed {
                    // However the wait ends, the loop looks again.
                    let _ = futex::wait(&self.wakes, futex::Flags::PRIVATE, wakes, None);
                }
                self.sleepers.fetch_sub(1, Relaxed);
            }
        }
    }
}
