//! A lane's operations in flight: what each keeps alive, and who waits for it. Nothing here needs
//! the GIL, or drops a Python object.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;
use spinlane::rpc::Client;
use spinlane::{Buffer, Completion, Endpoint, ErrorKind, Event, Lane, Peer};

use crate::acceptors::Acceptors;
use crate::allocation::trim;
use crate::errors::{Failure, Fault, Result};
use crate::finished::{Finished, Tracked};
use crate::progress::{Goal, Outcome, Payload, Progress, Undelivered};
use crate::read::{Read, Source, Stage};
use crate::reads::{EndedRead, Reads};
use crate::registrations::Registrations;
use crate::rpc_clients::RpcClients;
use crate::sleepers::{Listener, Sleepers};
use crate::tensor::{Tensor, info_or_bytes};
use crate::view::KeepAlive;
use crate::waker::Sleeper;

const MAX_BUSY_DRAIN: Duration = Duration::from_micros(500);

/// What to do with an operation's completion, besides recording it.
#[derive(Default)]
pub(crate) enum OnCompletion {
    #[default]
    Nothing,
    /// Notes the new peer's endpoint, or names the target in the error.
    Connect { endpoint: Endpoint, target: String },
    /// There is none: [`Acceptors`] ends the operation.
    Accept,
    /// Passes it to [`Reads`].
    Read,
    /// Counts it for its client, and makes a tensor of the reply if the call had no `out`.
    Rpc { client: Client, returns_reply: bool },
}

struct Pending {
    progress: Arc<Progress>,
    /// None for an accept, a read, or a wait for finished operations.
    operation: Option<spinlane::Operation>,
    keep: KeepAlive,
    on_completion: OnCompletion,
    listeners: Vec<(Goal, Listener)>,
    tracked: Vec<Tracked>,
}

/// An operation's token, and its progress, which tells it from later ones with that token.
pub(crate) type Started = (usize, Arc<Progress>);

pub(crate) struct PendingOps {
    /// First, so that it has stopped before any tensor is let go.
    lane: Option<Lane>,
    pending: Slab<Pending>,
    completions: u64,
    acceptors: Acceptors,
    reads: Reads,
    clients: RpcClients,
    finished: Finished,
    pub(crate) registrations: Registrations,
    pub(crate) sleepers: Sleepers,
    /// The deadline that the sleepers know of.
    announced_deadline: Option<Instant>,
    /// Python objects to drop, which only a thread with the GIL and without the lock may do.
    pub(crate) garbage: Vec<KeepAlive>,
}

fn open(lane: &mut Option<Lane>) -> Result<&mut Lane> {
    lane.as_mut().ok_or_else(|| Failure::new(ErrorKind::Closed, "the lane has been closed"))
}

impl PendingOps {
    pub(crate) fn new(lane: Lane) -> Result<Self> {
        let (pending, completions, acceptors, reads, clients, finished, registrations, garbage) = Default::default();
        let (sleepers, lane, announced_deadline) = (Sleepers::new(&lane)?, Some(lane), None);
        Ok(Self {
            lane,
            pending,
            completions,
            acceptors,
            reads,
            clients,
            finished,
            registrations,
            sleepers,
            announced_deadline,
            garbage,
        })
    }

    pub(crate) fn lane(&mut self) -> Result<&mut Lane> {
        open(&mut self.lane)
    }

    /// Records the operation that `submit` starts under the token that it is given.
    pub(crate) fn start(
        &mut self,
        keep: KeepAlive,
        on_completion: OnCompletion,
        submit: impl FnOnce(&mut Self, usize) -> Result<Option<spinlane::Operation>>,
    ) -> Result<Started> {
        // Operations that nobody waits for would otherwise keep their slots and tensors.
        let drained = if self.pending.is_empty() { Ok(()) } else { self.drain() };
        let token = self.pending.vacant_key();
        match drained.and_then(|()| submit(self, token)) {
            Ok(operation) => {
                if let OnCompletion::Rpc { client, .. } = on_completion {
                    self.clients.on_started(client);
                }
                let (progress, listeners, tracked) = (Arc::<Progress>::default(), Vec::new(), Vec::new());
                self.pending.insert(Pending {
                    progress: progress.clone(),
                    operation,
                    keep,
                    on_completion,
                    listeners,
                    tracked,
                });
                Ok((token, progress))
            }
            Err(failure) => {
                self.garbage.push(keep);
                Err(failure)
            }
        }
    }

    /// The same for an operation that succeeds at once if `submit` gives the engine nothing to do.
    pub(crate) fn start_or_succeed(
        &mut self,
        submit: impl FnOnce(&mut Lane, u64) -> Result<Option<spinlane::Operation>>,
    ) -> Result<Started> {
        let submit = |ops: &mut Self, token| submit(ops.lane()?, token as u64);
        let (token, progress) = self.start(KeepAlive::Nothing, OnCompletion::Nothing, submit)?;
        if self.operation(token, &progress).is_none() {
            self.record(token, Outcome::default(), Payload::default(), false);
        }
        Ok((token, progress))
    }

    pub(crate) fn read(&mut self, mut read: Box<Read>, keep: KeepAlive, is_in_loop: bool) -> Result<Started> {
        if let Source::Peer(peer, endpoint) = &mut read.source {
            *endpoint = self.acceptors.endpoint_of(*peer);
        }
        let started = self.start(keep, OnCompletion::Read, |ops, token| {
            ops.reads.start(open(&mut ops.lane)?, token, read, is_in_loop).map(|()| None)
        });
        self.advance_reads();
        started
    }

    pub(crate) fn accept(&mut self, endpoint: Endpoint, timeout: Option<Duration>) -> Result<Started> {
        self.drain()?;
        let is_open = |ops: &mut Self, _| Ok(ops.lane()?.endpoint_info(endpoint).map(|_| None)?);
        let (token, progress) = self.start(KeepAlive::Nothing, OnCompletion::Accept, is_open)?;
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        if let Some(peer) = self.acceptors.accept(endpoint, token, deadline) {
            self.record_accepted(token, endpoint, peer);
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

    /// `stage` says what becomes of a read: it is `Cancelled` or `Abandoned`.
    pub(crate) fn cancel(&mut self, token: usize, progress: &Arc<Progress>, stage: Stage) -> Result<()> {
        let Some(pending) = self.find(token, progress) else { return Ok(()) };
        match (&pending.on_completion, pending.operation) {
            (_, Some(operation)) => self.lane()?.cancel(operation)?,
            (OnCompletion::Accept, _) => self.fail_accepts(ErrorKind::Cancelled, |_, other, _| other == token),
            _ => self.reads.cancel(open(&mut self.lane)?, token, stage)?,
        }
        self.advance_reads();
        self.drain()
    }

    /// Cancels an operation whose waiter has left. A message or a peer that it has taken, or still
    /// takes, goes to the next call that asks for one.
    pub(crate) fn abandon(&mut self, token: usize, progress: &Arc<Progress>) -> Result<()> {
        let Some(outcome) = progress.outcome.get() else { return self.cancel(token, progress, Stage::Abandoned) };
        let (lane, mut payload) = (open(&mut self.lane)?, progress.payload());
        payload.undelivered = match (payload.undelivered.take(), outcome.peer) {
            (Some(Undelivered::Message(read)), _) => {
                self.reads.give_back(lane, &read, outcome, payload.tensor.take().as_deref().map(Tensor::share));
                let returned = Undelivered::ReturnedMessage(read.serial, read.sink);
                self.garbage.push(std::mem::take(&mut payload.keep));
                Some(returned)
            }
            (Some(Undelivered::Peer(endpoint)), Some(peer)) => {
                if let Some(next) = self.acceptors.give_back(endpoint, peer) {
                    self.record_accepted(next, endpoint, peer);
                }
                Some(Undelivered::ReturnedPeer(peer))
            }
            (other, _) => other,
        };
        drop(payload);
        self.advance_reads();
        self.drain()
    }

    /// Undoes `abandon` for a caller who asks for the result after all, unless another call has had it.
    pub(crate) fn reclaim(&mut self, progress: &Progress) -> Result<()> {
        let mut payload = progress.payload();
        match (&payload.undelivered, progress.outcome.get()) {
            (&Some(Undelivered::ReturnedMessage(serial, sink)), Some(outcome)) => {
                payload.tensor = self.reads.reclaim(serial, outcome.arrival, sink)?.map(Box::new);
            }
            (&Some(Undelivered::ReturnedPeer(peer)), _) if !self.acceptors.reclaim(peer) => {
                return Err(Fault::passed_on().into());
            }
            _ => {}
        }
        payload.undelivered = None;
        Ok(())
    }

    fn fail_accepts(&mut self, reason: ErrorKind, is_wanted: impl Fn(Endpoint, usize, Option<Instant>) -> bool) {
        while let Some(token) = self.acceptors.take(&is_wanted) {
            let fault = Fault::new(reason, format_args!("no peer connected: {reason}"));
            self.record(token, Outcome::failed(fault), Payload::default(), false);
        }
    }

    pub(crate) fn take_reply_room(&mut self, client: Client) -> Result<Buffer> {
        self.clients.take_reply_room(open(&mut self.lane)?, client)
    }

    pub(crate) fn close_client(&mut self, client: Client) -> Result<()> {
        self.clients.close(self.lane.as_mut(), client)?;
        self.drain()
    }

    /// Closes the client once it has no operation in flight.
    pub(crate) fn drop_client(&mut self, client: Client) -> Result<()> {
        self.clients.on_dropped(self.lane.as_mut(), client);
        self.drain()
    }

    pub(crate) fn close_endpoint(&mut self, endpoint: Endpoint) -> Result<()> {
        let Some(lane) = self.lane.as_mut().filter(|lane| lane.endpoint_info(endpoint).is_ok()) else { return Ok(()) };
        lane.close(endpoint)?;
        self.fail_accepts(ErrorKind::Closed, |at, _, _| at == endpoint);
        self.garbage.extend(self.registrations.remove(|at| at == endpoint));
        let drained = self.drain();
        self.acceptors.forget_endpoint(endpoint);
        self.reads.forget_endpoint(endpoint);
        drained
    }

    pub(crate) fn close(&mut self) {
        // Whatever has succeeded is reported so. A fault changes nothing below.
        let _ = self.drain();
        (self.lane, self.acceptors, self.clients) = Default::default();
        self.reads.close();
        for token in self.pending.iter().map(|(token, _)| token).collect::<Vec<_>>() {
            let fault = Fault::new(ErrorKind::Closed, "the lane has been closed");
            self.record(token, Outcome::failed(fault), Payload::default(), false);
        }
        self.garbage.extend(self.registrations.remove(|_| true));
        self.sleepers.close();
    }

    /// Takes in every event that is there.
    pub(crate) fn drain(&mut self) -> Result<()> {
        while let Some(event) = self.lane.as_mut().map(Lane::poll).transpose()?.flatten() {
            self.on_event(event);
        }
        if self.next_deadline().is_some() {
            let now = Instant::now();
            self.fail_accepts(ErrorKind::TimedOut, |_, _, deadline| deadline.is_some_and(|deadline| deadline <= now));
            self.reads.expire(now);
            self.advance_reads();
        }
        Ok(())
    }

    /// Drains, and goes on for a while if the lane is in the middle of a copy. One pass copies
    /// little, and a turn of an event loop takes about as long as a pass.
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
            None if self.next_deadline().is_some() => self.drain()?,
            None => {}
        }
        Ok(())
    }

    fn on_event(&mut self, event: Event) {
        match event {
            Event::Completed(completion) => self.on_completion(completion),
            Event::Released { token, buffer, .. } => {
                let was_a_read = self.reads.on_released(token as usize, buffer);
                if !was_a_read {
                    self.update(token as usize, true);
                }
            }
            Event::PeerJoined { endpoint, peer, .. } => {
                if let Some(token) = self.acceptors.on_joined(endpoint, peer) {
                    self.record_accepted(token, endpoint, peer);
                }
            }
            Event::PeerLeft { peer, .. } => self.acceptors.on_left(peer),
            _ => {}
        }
        self.advance_reads();
    }

    fn on_completion(&mut self, completion: Completion) {
        let token = completion.token as usize;
        let (Some(pending), Some(lane)) = (self.pending.get(token), &mut self.lane) else { return };
        let failure = completion.status.err().and_then(|_| explain(lane, &pending.on_completion, &completion));
        let duration = completion.duration();
        let Completion { len, path, held, peer, tag, tensor: info, buffer, loan, reply, .. } = completion;
        self.completions += 1;
        let outcome = Outcome { failure, arrival: self.completions, len, path, peer, tag, info, reply, duration };
        let (is_success, mut payload) = (outcome.failure.is_none(), Payload::default());
        match (&pending.on_completion, peer, buffer) {
            (OnCompletion::Read, _, buffer) => {
                return self.reads.on_completion(lane, token, outcome, (buffer, loan), held);
            }
            (&OnCompletion::Connect { endpoint, .. }, Some(peer), _) if is_success => {
                self.acceptors.on_connected(endpoint, peer);
            }
            (&OnCompletion::Rpc { client, returns_reply: true }, _, Some(room)) if is_success => {
                let (reply, spare) = trim(room, len);
                spare.into_iter().for_each(|spare| self.clients.keep_reply_room(client, spare));
                payload.tensor = info_or_bytes(info, len).ok().map(|info| Box::new(Tensor::of_buffer(reply, info)));
            }
            _ => {}
        }
        if let OnCompletion::Rpc { client, .. } = pending.on_completion {
            self.clients.on_ended(Some(lane), client);
        }
        self.record(token, outcome, payload, held);
    }

    fn advance_reads(&mut self) {
        if !self.reads.has_work() {
            return;
        }
        self.lane.iter_mut().for_each(|lane| self.reads.advance(lane));
        self.reads.drop_excess_messages(|peer| self.acceptors.endpoint_of(peer).is_some());
        while let Some(EndedRead { token, outcome, payload, is_held }) = self.reads.pop_ended() {
            self.record(token, outcome, payload, is_held);
        }
    }

    fn record_accepted(&mut self, token: usize, endpoint: Endpoint, peer: Peer) {
        let payload = Payload { undelivered: Some(Undelivered::Peer(endpoint)), ..Payload::default() };
        self.record(token, Outcome { peer: Some(peer), ..Outcome::default() }, payload, false);
    }

    /// Ends an operation, unless it has ended.
    fn record(&mut self, token: usize, outcome: Outcome, mut payload: Payload, is_held: bool) {
        let Some(pending) = self.pending.get_mut(token) else { return };
        // Until the caller has seen the message, it may have to be saved from `out`.
        if matches!(payload.undelivered, Some(Undelivered::Message(_))) && !matches!(pending.keep, KeepAlive::Nothing) {
            payload.keep = std::mem::replace(&mut pending.keep, KeepAlive::Progress(pending.progress.clone()));
        }
        if payload.tensor.is_some() || payload.undelivered.is_some() {
            *pending.progress.payload() = payload;
        }
        pending.progress.outcome.get_or_init(|| outcome);
        self.update(token, !is_held);
    }

    /// Tells those whose goal an operation has reached, and forgets it once it has reached both.
    fn update(&mut self, token: usize, is_released: bool) {
        let Some(Pending { progress, keep, listeners, .. }) = self.pending.get_mut(token) else { return };
        if is_released {
            self.garbage.push(std::mem::take(keep));
            progress.mark_released();
        }
        for (_, listener) in listeners.extract_if(.., |(goal, _)| progress.has_reached(*goal)) {
            self.sleepers.notify(listener);
        }
        if progress.has_reached(Goal::Completed) && progress.has_reached(Goal::Released) {
            self.pending.remove(token).tracked.into_iter().for_each(|tracked| self.add_finished(tracked));
        }
    }

    /// Counts the operation as finished once it has completed and been released.
    pub(crate) fn track(&mut self, tracked: Tracked) {
        let (token, progress) = &tracked.operation.started;
        match self.find(*token, progress) {
            Some(pending) => pending.tracked.push(tracked),
            None => self.add_finished(tracked),
        }
    }

    fn add_finished(&mut self, tracked: Tracked) {
        self.finished.operations.push(tracked);
        while let Some(waiter) = self.finished.waiters.pop() {
            self.record(waiter, Outcome::default(), Payload::default(), false);
        }
    }

    pub(crate) fn take_finished(&mut self) -> Result<Vec<Tracked>> {
        self.drain()?;
        Ok(std::mem::take(&mut self.finished.operations))
    }

    /// Starts what completes when a tracked operation has finished, or the lane has closed.
    pub(crate) fn start_waiting_for_finished(&mut self) -> Result<Started> {
        let (token, progress) =
            self.start(KeepAlive::Nothing, OnCompletion::Nothing, |ops, _| ops.lane().map(|_| None))?;
        // Starting it has drained the lane again.
        if self.finished.operations.is_empty() {
            self.finished.waiters.push(token);
        } else {
            self.record(token, Outcome::default(), Payload::default(), false);
        }
        Ok((token, progress))
    }

    pub(crate) fn stop_waiting_for_finished(&mut self, token: usize, progress: &Arc<Progress>) {
        if self.find(token, progress).is_some() {
            self.finished.waiters.retain(|&waiter| waiter != token);
            self.record(token, Outcome::default(), Payload::default(), false);
        }
    }

    pub(crate) fn new_loop_sleeper(&mut self) -> Result<Arc<Sleeper>> {
        let sleeper = Arc::new(Sleeper::new(self.lane()?.as_fd())?);
        self.sleepers.add_loop(&sleeper);
        Ok(sleeper)
    }

    /// Has the listener told when the operation reaches the goal, and says whether that is yet to come.
    pub(crate) fn listen(&mut self, token: usize, progress: &Arc<Progress>, goal: Goal, listener: Listener) -> bool {
        let pending = self.find(token, progress).filter(|_| !progress.has_reached(goal));
        pending.map(|pending| pending.listeners.push((goal, listener))).is_some()
    }

    /// The first timeout of an operation that the engine does not have.
    fn next_deadline(&self) -> Option<Instant> {
        let of_reads = self.reads.next_deadline();
        self.acceptors.next_deadline().map(|of_accepts| of_accepts.min(of_reads.unwrap_or(of_accepts))).or(of_reads)
    }

    /// For how long a waiter may sleep on the lane's descriptor.
    pub(crate) fn max_sleep(&self) -> Option<Duration> {
        self.next_deadline().map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    /// Comes before every unlock, so that no sleeper misses an event or a new deadline.
    pub(crate) fn rearm_or_wake(&mut self) {
        let deadline = self.next_deadline();
        let announced = std::mem::replace(&mut self.announced_deadline, deadline);
        if deadline.is_some_and(|deadline| announced.is_none_or(|announced| deadline < announced)) {
            self.sleepers.wake_watchers();
        }
        self.sleepers.rearm_or_wake(self.lane.as_mut());
    }
}

/// A failed operation's error, with all that is known of its cause.
#[cold]
fn explain(lane: &Lane, on_completion: &OnCompletion, completion: &Completion) -> Option<Fault> {
    let error = completion.error()?;
    let kind = error.kind();
    let of_client = match *on_completion {
        OnCompletion::Rpc { client, .. } if error == kind.into() => lane.rpc_last_error(client).ok().flatten(),
        _ => None,
    };
    Some(match (kind, completion.reply, of_client, on_completion) {
        (ErrorKind::TooSmall, ..) => Fault::too_small(completion.len),
        (ErrorKind::Remote, Some(reply), ..) => {
            Fault::new(kind, format_args!("the server's handler answered with the status {}", reply.status))
        }
        (_, _, Some(cause), _) if cause.kind() == kind => Fault::new(kind, cause),
        (ErrorKind::Closed, _, Some(cause), _) => {
            Fault::new(kind, format_args!("the client is not connected: {cause}"))
        }
        (.., OnCompletion::Connect { target, .. }) => {
            let cause = error.to_string();
            let cause = cause.strip_prefix(&format!("{target}: ")).unwrap_or(&cause);
            Fault::new(kind, format_args!("cannot connect to {target}: {cause}"))
        }
        _ => Fault::new(kind, error),
    })
}
