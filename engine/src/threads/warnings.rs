//! Turns the engine's warnings into lines of text, for programs that have no `tracing` subscriber.
//!
//! Whoever warns only queues a line. A thread of its own hands the lines on, so a log that is slow
//! or stuck never holds up a lane, the control thread or a daemon.

use std::collections::VecDeque;
use std::fmt::{self, Display, Write};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::ThreadId;
use std::time::Duration;

use spinlane_ring::fork::Lineage;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Metadata, span};

use crate::sys::cpu::CpuMask;

/// Lines that find this many waiting are only counted.
const MAX_WAITING_LINES: usize = 256;
/// A longer line is cut, since a peer may have chosen part of it.
const MAX_LINE_BYTES: usize = 2048;

/// Has `receiver` called with each warning from now on, as one [`printable`] line with no line end.
///
/// The calls come in order from one thread, which starts at the first warning, in a forked child
/// too. Only the first receiver of a process counts, and none does if `tracing` has a subscriber.
pub fn forward_warnings(receiver: fn(&str)) {
    let _ = tracing::subscriber::set_global_default(LineSubscriber { receiver, cores: CpuMask::current() });
}

/// Waits until the receiver has returned from all warnings so far, or for `timeout`. Called by the
/// receiver itself, it does not wait.
pub fn flush_warnings(timeout: Duration) {
    Backlog::of_this_process().flush(timeout);
}

/// A log for a daemon's own lines. It has a queue and a thread apart from the warnings', since the
/// two go to different files, of which only one may be stuck. Both last as long as the process.
pub struct LineLog {
    backlog: &'static Backlog,
    receiver: fn(&str),
    cores: CpuMask,
}

impl LineLog {
    /// `receiver` is called with each line, in order. A forked child must not use its parent's log.
    pub fn new(receiver: fn(&str)) -> Self {
        Self { backlog: Box::leak(Box::new(Backlog::new())), receiver, cores: CpuMask::current() }
    }

    /// Queues a line, and never waits for the receiver.
    pub fn print(&self, line: impl Display) {
        self.backlog.push(line.to_string(), self.receiver, &self.cores);
    }

    /// Waits until the receiver has returned from all lines so far, or for `timeout`.
    pub fn flush(&self, timeout: Duration) {
        self.backlog.flush(timeout);
    }
}

impl fmt::Debug for LineLog {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("LineLog").finish_non_exhaustive()
    }
}

/// Spells out whatever in `text` could steer a terminal or forge a line of a log.
pub fn printable(text: impl Display) -> String {
    let mut escaped = String::new();
    for character in text.to_string().chars() {
        let reorders_text = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character.is_control() || reorders_text {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

struct LineSubscriber {
    receiver: fn(&str),
    cores: CpuMask,
}

impl tracing::Subscriber for LineSubscriber {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::WARN
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LevelFilter::WARN)
    }

    fn event(&self, event: &Event<'_>) {
        Backlog::of_this_process().push(line_of(event), self.receiver, &self.cores);
    }

    // No span is enabled, so none of these is called.
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

/// The message, then the field `error` or `cause` after a colon, then each other field in brackets.
fn line_of(event: &Event<'_>) -> String {
    let (mut message, mut cause, mut details) = (String::new(), String::new(), String::new());
    event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
        // Writing to a string cannot fail.
        let _ = match field.name() {
            "message" => write!(message, "{value:?}"),
            "error" | "cause" => write!(cause, ": {value:?}"),
            name => write!(details, " ({name} {value:?})"),
        };
    });
    let mut line = printable(message + &cause + &details);
    if let Some((cut, _)) = line.char_indices().find(|&(start, _)| start >= MAX_LINE_BYTES) {
        line.replace_range(cut.., "...");
    }
    line
}

/// The lines that a receiver has not had yet.
struct Backlog {
    lineage: Lineage,
    /// Never held while the receiver runs.
    state: Mutex<BacklogState>,
    changed: Condvar,
}

#[derive(Default)]
struct BacklogState {
    waiting: VecDeque<BacklogEntry>,
    /// How many entries have ever been queued, and from how many the receiver has returned.
    queued: u64,
    delivered: u64,
    thread: Option<ThreadId>,
}

enum BacklogEntry {
    Line(String),
    Dropped { count: u64 },
}

impl Backlog {
    fn new() -> Self {
        Self { lineage: Lineage::current(), state: Mutex::default(), changed: Condvar::new() }
    }

    /// The backlog of warnings. A forked child starts its own, since its parent's has no thread and
    /// may be locked.
    fn of_this_process() -> &'static Self {
        static CURRENT: AtomicPtr<Backlog> = AtomicPtr::new(std::ptr::null_mut());
        loop {
            let current = CURRENT.load(Ordering::Acquire);
            // SAFETY: the pointer is null, or came from a box that is never freed.
            if let Some(backlog) = unsafe { current.as_ref() }.filter(|backlog| !backlog.lineage.is_inherited()) {
                return backlog;
            }
            // A thread that loses this race leaks an empty backlog.
            let new = Box::into_raw(Box::new(Self::new()));
            let _ = CURRENT.compare_exchange(current, new, Ordering::Release, Ordering::Relaxed);
        }
    }

    fn lock(&self) -> MutexGuard<'_, BacklogState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn push(&'static self, line: String, receiver: fn(&str), cores: &CpuMask) {
        let mut state = self.lock();
        let is_full = state.waiting.len() >= MAX_WAITING_LINES;
        match state.waiting.back_mut() {
            Some(BacklogEntry::Dropped { count }) if is_full => *count += 1,
            _ => {
                state.waiting.push_back(if is_full {
                    BacklogEntry::Dropped { count: 1 }
                } else {
                    BacklogEntry::Line(line)
                });
                state.queued += 1;
            }
        }
        if state.thread.is_none() {
            // If no thread can be started now, the next line tries again.
            let thread = cores.spawn("spinlane-warn", move || self.deliver_for_ever(receiver));
            state.thread = thread.ok().map(|thread| thread.thread().id());
        }
        self.changed.notify_all();
    }

    fn deliver_for_ever(&self, receiver: fn(&str)) {
        loop {
            let woken = self.changed.wait_while(self.lock(), |state| state.waiting.is_empty());
            let entry = woken.unwrap_or_else(PoisonError::into_inner).waiting.pop_front();
            match entry.expect("the wait ends only with an entry") {
                BacklogEntry::Line(line) => receiver(&line),
                BacklogEntry::Dropped { count } => {
                    receiver(&format!("the log was too slow, and missed {count} of its lines"));
                }
            }
            self.lock().delivered += 1;
            self.changed.notify_all();
        }
    }

    fn flush(&self, timeout: Duration) {
        let state = self.lock();
        if state.thread.is_some_and(|thread| thread != std::thread::current().id()) {
            let queued = state.queued;
            drop(self.changed.wait_timeout_while(state, timeout, |state| state.delivered < queued));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn a_warning_becomes_one_printable_line() {
        static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());
        let subscriber =
            LineSubscriber { receiver: |line| LINES.lock().unwrap().push(line.into()), cores: CpuMask::current() };
        tracing::subscriber::with_default(subscriber, || {
            tracing::info!("no warning");
            tracing::warn!(connection = 3, error = %"a\nb\x1b[2J", "it was closed");
            tracing::warn!("{}", "é".repeat(MAX_LINE_BYTES));
        });
        flush_warnings(Duration::MAX);
        let cut = "é".repeat(MAX_LINE_BYTES / 2) + "...";
        assert_eq!(*LINES.lock().unwrap(), [r"it was closed: a\nb\u{1b}[2J (connection 3)", &cut]);
    }

    #[test]
    fn a_stuck_receiver_holds_nobody_up_and_hears_what_it_missed() {
        static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());
        static STUCK: Barrier = Barrier::new(2);
        fn receive(line: &str) {
            if line == "first" {
                STUCK.wait();
                STUCK.wait();
            }
            LINES.lock().unwrap().push(line.into());
        }
        let log = LineLog::new(receive);
        log.print("first");
        STUCK.wait();
        for number in 0..MAX_WAITING_LINES + 40 {
            log.print(number);
        }
        log.flush(Duration::from_millis(1));
        STUCK.wait();
        log.flush(Duration::MAX);

        let kept = (0..MAX_WAITING_LINES).map(|number| number.to_string());
        let missed = "the log was too slow, and missed 40 of its lines".into();
        assert_eq!(
            *LINES.lock().unwrap(),
            ["first".into()].into_iter().chain(kept).chain([missed]).collect::<Vec<_>>()
        );
    }
}
