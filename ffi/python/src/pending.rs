//! A lane's operations in flight: what each keeps alive, and who waits for it. Nothing here needs
//! the GIL, or drops a Python object.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use slab::Slab;
use spinlane::rpc::{Client, Reply};
use spinlane::{Buffer, Completion, Device, Endpoint, ErrorKind, Event, Lane, Options, Path, Peer, Sender, TensorInfo};

use crate::acceptors::Acceptors;
use crate::errors::{Failure, Result};
use crate::tensor::{Tensor, info_or_bytes};
use crate::view::KeepAlive;
use crate::waker::Sleeper;

const MAX_BUSY_DRAIN: Duration = Duration::from_micros(500);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Goal {
    Completed,
    /// Nothing touches its tensors any more.
    Released,
}

#[derive(Default)]
pub(crate) struct Outcome {
    pub(crate) failure: Option<(ErrorKind, String)>,
    pub(crate) len: usize,
    pub(crate) path: Option<Path>,
    pub(crate) peer: Option<Peer>,
    pub(crate) tag: u64,
    pub(crate) info: Option<TensorInfo>,
    pub(crate) tensor: Option<Tensor>,
    pub(crate) reply: Option<Reply>,
}

/// What is known of an operation. It is read without the lane's lock.
#[derive(Default)]
pub(crate) struct Progress {
    pub(crate) outcome: OnceLock<Outcome>,
    is_released: AtomicBool,
}

impl Progress {
    pub(crate) fn has_reached(&self, goal: Goal) -> bool {
        // Acquire: the writes to its tensors have been made.
        if goal == Goal::Released { self.is_released.load(Ordering::Acquire) } else { self.outcome.get().is_some() }
    }
}

/// What to do with an operation's completion, besides recording it.
#[derive(Default)]
pub(crate) struct OnCompletion {
    /// Its buffer is ours, and becomes the result's tensor.
    pub(crate) owns_buffer: bool,
    /// A receive with no room yet, to be made again with these options once the length is known.
    pub(crate) retry: Option<(Sender, Options, Option<Instant>)>,
    /// What its errors begin with.
    pub(crate) context: Option<String>,
    /// The rpc client whose last error may explain a failure.
    pub(crate) client: Option<Client>,
}

struct Pending {
    progress: Arc<Progress>,
    /// None for an accept.
    operation: Option<spinlane::Operation>,
    keep: KeepAlive,
    on_completion: OnCompletion,
    listeners: Vec<(Arc<Sleeper>, Goal, Option<u64>)>,
}

pub(crate) struct PendingOps {
    /// First, so that it has stopped before any tensor is let go.
    lane: Option<Lane>,
    pending: Slab<Pending>,
    acceptors: Acceptors,
    /// The senders of the receives that may be made again, by token.
    sizing: Vec<(Sender, usize)>,
    /// Memory that endpoints have registered.
    pub(crate) registered: Vec<(Endpoint, KeepAlive)>,
    /// The waiters that are asleep, and so rely on the lane's descriptor being armed.
    asleep: Vec<Arc<Sleeper>>,
    sleepers: Vec<Weak<Sleeper>>,
    /// Python objects to drop, which only a thread with the GIL and without the lock may do.
    pub(crate) garbage: Vec<KeepAlive>,
}

impl PendingOps {
    pub(crate) fn new(lane: Lane) -> Self {
        let (pending, acceptors, sizing, registered, asleep, sleepers, garbage) = Default::default();
        Self { lane: Some(lane), pending, acceptors, sizing, registered, asleep, sleepers, garbage }
    }

    pub(crate) fn lane(&mut self) -> Result<&mut Lane> {
        self.lane.as_mut().ok_or_else(|| Failure::new(ErrorKind::Closed, "the lane has been closed"))
    }

    /// Records the operation that `submit` starts under the token that it is given.
    pub(crate) fn start(
        &mut self,
        keep: KeepAlive,
        on_completion: OnCompletion,
        submit: impl FnOnce(&mut Lane, u64) -> Result<Option<spinlane::Operation>>,
    ) -> Result<(usize, Arc<Progress>)> {
        // Operations that nobody waits for would otherwise keep their slots and tensors.
        let drained = if self.pending.is_empty() { Ok(()) } else { self.drain() };
        let token = self.pending.vacant_key();
        match drained.and_then(|()| submit(self.lane()?, token as u64)) {
            Ok(operation) => {
                let progress = Arc::<Progress>::default();
                let listeners = Vec::new();
                self.sizing.extend(on_completion.retry.map(|(from, ..)| (from, token)));
                self.pending.insert(Pending { progress: progress.clone(), operation, keep, on_completion, listeners });
                Ok((token, progress))
            }
            Err(failure) => {
                self.garbage.push(keep);
                Err(failure)
            }
        }
    }

    /// Refuses a read that could overtake a receive with no room yet. An endpoint's receives have
    /// no order among its peers, so there may be many such.
    pub(crate) fn refuse_overtaking(&mut self, from: Sender, is_sizing: bool) -> Result<()> {
        let is_behind = |ops: &Self| ops.sizing.iter().any(|&(other, _)| other == from);
        if is_behind(self) && !(is_sizing && matches!(from, Sender::Any(_))) {
            self.drain()?;
            if is_behind(self) {
                return Err(Failure::new(
                    ErrorKind::NotReady,
                    "a receive with no `out` is in flight; wait for it first",
                ));
            }
        }
        Ok(())
    }

    pub(crate) fn accept(&mut self, endpoint: Endpoint, timeout: Option<Duration>) -> Result<(usize, Arc<Progress>)> {
        self.drain()?;
        let is_open = |lane: &mut Lane, _| Ok(lane.endpoint_info(endpoint).map(|_| None)?);
        let (token, progress) = self.start(KeepAlive::Nothing, OnCompletion::default(), is_open)?;
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        if let Some(peer) = self.acceptors.accept(endpoint, token, deadline) {
            self.record(token, Some(Outcome { peer: Some(peer), ..Outcome::default() }), true);
        }
        Ok((token, progress))
    }

    fn find(&mut self, token: usize, progress: &Arc<Progress>) -> Option<&mut Pending> {
        self.pending.get_mut(token).filter(|pending| Arc::ptr_eq(&pending.progress, progress))
    }

    /// The engine's handle, while the operation is in flight.
    pub(crate) fn operation(&mut self, token: usize, progress: &Arc<Progress>) -> Option<spinlane::Operation> {
        self.find(token, progress)?.operation
    }

    pub(crate) fn cancel(&mut self, token: usize, progress: &Arc<Progress>) -> Result<()> {
        let Some(pending) = self.find(token, progress) else { return Ok(()) };
        pending.on_completion.retry = None;
        match pending.operation {
            Some(operation) => self.lane()?.cancel(operation)?,
            None => self.fail_accepts(ErrorKind::Cancelled, |_, other, _| other == token),
        }
        self.drain()
    }

    fn fail_accepts(&mut self, reason: ErrorKind, is_wanted: impl Fn(Endpoint, usize, Option<Instant>) -> bool) {
        while let Some(token) = self.acceptors.take(&is_wanted) {
            let failure = Some((reason, format!("no peer connected: {reason}")));
            self.record(token, Some(Outcome { failure, ..Outcome::default() }), true);
        }
    }

    pub(crate) fn close_endpoint(&mut self, endpoint: Endpoint) -> Result<()> {
        let Some(lane) = self.lane.as_mut().filter(|lane| lane.endpoint_info(endpoint).is_ok()) else { return Ok(()) };
        lane.close(endpoint)?;
        self.fail_accepts(ErrorKind::Closed, |at, _, _| at == endpoint);
        self.garbage.extend(self.registered.extract_if(.., |(at, _)| *at == endpoint).map(|(_, keep)| keep));
        self.drain()
    }

    pub(crate) fn close(&mut self) {
        // Whatever has succeeded is reported so. A fault changes nothing below.
        let _ = self.drain();
        self.lane = None;
        for token in self.pending.iter().map(|(token, _)| token).collect::<Vec<_>>() {
            let failure = Some((ErrorKind::Closed, "the lane has been closed".into()));
            self.record(token, Some(Outcome { failure, ..Outcome::default() }), true);
        }
        self.acceptors = Acceptors::default();
        self.garbage.extend(self.registered.drain(..).map(|(_, keep)| keep));
        self.wake_everyone();
    }

    /// Lets event loops know that they can stop watching.
    fn wake_everyone(&mut self) {
        self.asleep.clear();
        self.sleepers.drain(..).filter_map(|sleeper| sleeper.upgrade()).for_each(|sleeper| sleeper.waker.wake());
    }

    /// Takes in every event that is there.
    pub(crate) fn drain(&mut self) -> Result<()> {
        while let Some(event) = self.lane.as_mut().map(Lane::poll).transpose()?.flatten() {
            self.on_event(event);
        }
        if self.acceptors.next_deadline().is_some() {
            let now = Instant::now();
            self.fail_accepts(ErrorKind::TimedOut, |_, _, deadline| deadline.is_some_and(|deadline| deadline <= now));
        }
        Ok(())
    }

    /// Drains, and goes on for a while if the lane is in the middle of a copy. With only one pass in
    /// each turn of an event loop, a large copy would take twice as long.
    pub(crate) fn drain_while_busy(&mut self, has_finished: impl Fn() -> bool) -> Result<()> {
        let start = Instant::now();
        self.drain()?;
        while !has_finished()
            && start.elapsed() < MAX_BUSY_DRAIN
            && self.lane.as_mut().is_some_and(|lane| lane.prepare_to_sleep() == Ok(false))
        {
            self.drain()?;
        }
        Ok(())
    }

    /// Takes in one event, if it comes within a short time.
    pub(crate) fn spin(&mut self, time: Duration) -> Result<()> {
        match self.lane.as_mut().map(|lane| lane.wait(Some(time))).transpose()?.flatten() {
            Some(event) => self.on_event(event),
            None if self.acceptors.next_deadline().is_some() => self.drain()?,
            None => {}
        }
        Ok(())
    }

    fn on_event(&mut self, event: Event) {
        match event {
            Event::Completed(completion) => self.on_completion(completion),
            Event::Released { token, .. } => self.record(token as usize, None, true),
            Event::PeerJoined { endpoint, peer, .. } => {
                if let Some(token) = self.acceptors.on_joined(endpoint, peer) {
                    self.record(token, Some(Outcome { peer: Some(peer), ..Outcome::default() }), true);
                }
            }
            Event::PeerLeft { peer, .. } => self.acceptors.on_left(peer),
            _ => {}
        }
    }

    fn on_completion(&mut self, completion: Completion) {
        let Completion { token, status, len, path, held, peer, tag, tensor: info, buffer, loan, reply, .. } =
            completion;
        let (Some(pending), Some(lane)) = (self.pending.get_mut(token as usize), &mut self.lane) else { return };
        let mut failure = status.err().map(|kind| (kind, explain(lane, &pending.on_completion, kind, len, reply)));
        if let (Err(ErrorKind::TooSmall), Some(retry)) = (status, pending.on_completion.retry) {
            match receive_again(lane, token, len, retry) {
                Ok(operation) => return pending.operation = Some(operation),
                Err(error) => failure = Some((error.kind(), error.to_string())),
            }
        }
        let tensor = match (loan, buffer.filter(|_| pending.on_completion.owns_buffer && failure.is_none())) {
            (Some(loan), _) => info_or_bytes(info, len).ok().map(|info| Tensor::of_loan(loan, info)),
            (_, Some(buffer)) => info_or_bytes(info, len).ok().map(|info| Tensor::of_buffer(buffer, info)),
            _ => None,
        };
        self.record(token as usize, Some(Outcome { failure, len, path, peer, tag, info, tensor, reply }), !held);
    }

    fn record(&mut self, token: usize, outcome: Option<Outcome>, is_released: bool) {
        let Some(pending) = self.pending.get_mut(token) else { return };
        if is_released {
            self.garbage.push(std::mem::take(&mut pending.keep));
            pending.progress.is_released.store(true, Ordering::Release);
        }
        if let Some(outcome) = outcome {
            pending.progress.outcome.get_or_init(|| outcome);
            self.sizing.retain(|&(_, other)| other != token);
        }
        let progress = &pending.progress;
        for (sleeper, _, key) in pending.listeners.extract_if(.., |(_, goal, _)| progress.has_reached(*goal)) {
            key.into_iter().for_each(|key| sleeper.push_finished(key));
            self.asleep.extract_if(.., |other| Arc::ptr_eq(other, &sleeper)).for_each(|sleeper| sleeper.waker.wake());
        }
        if progress.has_reached(Goal::Completed) && progress.has_reached(Goal::Released) {
            self.pending.remove(token);
        }
    }

    pub(crate) fn new_sleeper(&mut self) -> Result<Arc<Sleeper>> {
        let sleeper = Arc::new(Sleeper::new(self.lane()?.as_fd())?);
        self.sleepers.retain(|sleeper| sleeper.strong_count() > 0);
        self.sleepers.push(Arc::downgrade(&sleeper));
        Ok(sleeper)
    }

    /// Has the sleeper hear when the operation reaches the goal, and says whether that is yet to come.
    pub(crate) fn listen(
        &mut self,
        token: usize,
        progress: &Arc<Progress>,
        listener: (Arc<Sleeper>, Goal, Option<u64>),
    ) -> bool {
        let pending = self.find(token, progress).filter(|_| !progress.has_reached(listener.1));
        pending.map(|pending| pending.listeners.push(listener)).is_some()
    }

    /// The sleeper's owner is looking again.
    pub(crate) fn unregister_sleeper(&mut self, sleeper: &Arc<Sleeper>) {
        self.asleep.retain(|other| !Arc::ptr_eq(other, sleeper));
        sleeper.waker.clear();
    }

    /// Counts the sleeper's owner as asleep, and says for how long it may be. `rearm_or_wake` must follow.
    pub(crate) fn register_sleeper(&mut self, sleeper: &Arc<Sleeper>) -> Option<Duration> {
        self.asleep.push(sleeper.clone());
        self.acceptors.next_deadline().map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    pub(crate) fn is_asleep(&self, sleeper: &Arc<Sleeper>) -> bool {
        self.asleep.iter().any(|other| Arc::ptr_eq(other, sleeper))
    }

    /// Comes before every unlock. Any use of the lane disarms its descriptor, so whoever leaves
    /// while others sleep must arm it again, or wake them.
    pub(crate) fn rearm_or_wake(&mut self) {
        if !self.asleep.is_empty() && !self.lane.as_mut().is_some_and(|lane| lane.prepare_to_sleep() == Ok(true)) {
            self.asleep.drain(..).for_each(|sleeper| sleeper.waker.wake());
        }
    }
}

impl Drop for PendingOps {
    fn drop(&mut self) {
        self.wake_everyone();
    }
}

fn receive_again(
    lane: &mut Lane,
    token: u64,
    len: usize,
    (from, options, deadline): (Sender, Options, Option<Instant>),
) -> spinlane::Result<spinlane::Operation> {
    let options =
        deadline.map_or(options, |deadline| options.timeout(deadline.saturating_duration_since(Instant::now())));
    Ok(lane.recv(token, from, Buffer::zeroed(Device::Cpu, len)?, &options)?)
}

fn explain(lane: &Lane, on_completion: &OnCompletion, kind: ErrorKind, len: usize, reply: Option<Reply>) -> String {
    let known = on_completion.client.and_then(|client| lane.rpc_last_error(client).ok().flatten());
    let cause = match (kind, reply, known) {
        (ErrorKind::TooSmall, ..) => format!("{kind}: {len} bytes needed"),
        (ErrorKind::Remote, Some(reply), _) => {
            format!("the server's handler answered with the status {}", reply.status)
        }
        (.., Some(known)) if known.kind() == kind => known.to_string(),
        (ErrorKind::Closed, _, Some(known)) => format!("the client is not connected: {known}"),
        _ => kind.to_string(),
    };
    on_completion.context.as_ref().map_or(cause.clone(), |context| format!("{context}: {cause}"))
}
