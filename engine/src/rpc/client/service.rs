//! A lane's clients as its core drives them: commands, passes, mail and GPU signals go to their connections.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::ShortSender;
use super::connect::ConnectAttempt;
use super::core::ClientCore;
use super::link::ClientLink;
use super::shared::ClientShared;
use crate::error::{Error, ErrorKind, Result};
use crate::ops::{Action, Command};
use crate::resources::Resources;
use crate::threads::Mailbox;

/// Marks our keys in the lane's poller. The rest is a client's index.
const POLLER_KEY: u64 = 1 << 63;

/// A message to a lane's core. A client is named by its index, which is used again only once its operations have retired.
pub(crate) enum ToClients {
    Open(Arc<ClientShared>),
    /// It applies to the operations up to this generation, which a worker may not have seen yet.
    Disconnect {
        index: u8,
        generation: u64,
    },
    Close {
        index: u8,
    },
    ConnectResult(Box<ConnectResult>),
}

pub(crate) struct ConnectResult {
    index: u8,
    generation: u64,
    result: Result<(Box<ClientLink>, u32)>,
}

/// A connect in progress.
struct PendingConnect {
    op: u16,
    generation: u64,
    is_wanted: Arc<AtomicBool>,
}

struct ClientEntry {
    core: ClientCore,
    connect: Option<PendingConnect>,
    /// Operations up to this generation were submitted before a disconnect, and fail.
    disconnected_through: u64,
    is_closed: bool,
    /// Whether it is in [`ClientService::listed`].
    is_listed: bool,
}

pub(crate) struct ClientService {
    entries: Vec<Option<Box<ClientEntry>>>,
    /// The clients that a pass must visit.
    listed: Vec<u8>,
    /// It is empty until there is a client, and stale for the operations of other services.
    client_of_op: Vec<u8>,
    max_operations: usize,
    mailbox: Arc<Mailbox<ToClients>>,
}

impl ClientEntry {
    fn disconnect(&mut self, lane: &mut Resources, cause: Error) {
        self.core.disconnect(lane, cause.clone());
        if let Some(connect) = self.connect.take() {
            // Relaxed: the flag publishes nothing.
            connect.is_wanted.store(false, Ordering::Relaxed);
            fail(lane, connect.op, cause);
        }
    }
}

#[cold]
fn fail(lane: &mut Resources, op: u16, cause: Error) {
    let reason = lane.ops.explain(op, cause);
    lane.ops.finish(op, Err(reason));
}

fn disconnected() -> Error {
    Error::fixed(ErrorKind::Closed, "the connection was closed on this side")
}

impl ClientService {
    pub(crate) fn new(max_operations: usize, mailbox: Arc<Mailbox<ToClients>>) -> Self {
        Self { entries: Vec::new(), listed: Vec::new(), client_of_op: Vec::new(), max_operations, mailbox }
    }

    pub(crate) fn owns_key(key: u64) -> bool {
        key & !u64::from(u8::MAX) == POLLER_KEY
    }

    #[inline]
    fn entry(&mut self, index: u8) -> Option<&mut ClientEntry> {
        self.entries.get_mut(usize::from(index))?.as_deref_mut()
    }

    /// The entry, which the next pass will visit.
    #[inline]
    fn visit(&mut self, index: u8) -> Option<&mut ClientEntry> {
        let entry = self.entries.get_mut(usize::from(index))?.as_deref_mut()?;
        if !std::mem::replace(&mut entry.is_listed, true) {
            self.listed.push(index);
        }
        Some(entry)
    }

    /// # Safety
    /// A call's slot has its plan, whose memory stays valid until it is reported free.
    #[inline]
    pub(crate) unsafe fn start(&mut self, lane: &mut Resources, command: &Command) {
        let (Action::Call { client, .. } | Action::RpcConnect { client }) = command.action else { return };
        let op = command.op;
        self.client_of_op[usize::from(op)] = client;
        let is_open = |entry: &&mut ClientEntry| !entry.is_closed && command.generation > entry.disconnected_through;
        let Some(entry) = self.visit(client).filter(is_open) else {
            return fail(lane, op, disconnected());
        };
        match command.action {
            Action::Call { slot, .. } if entry.core.is_connected() || entry.connect.is_some() => {
                // SAFETY: the caller vouches for the plan.
                unsafe { entry.core.start(lane, op, slot) }
            }
            Action::Call { .. } => fail(lane, op, entry.core.refusal.clone()),
            _ => self.connect(lane, command, client),
        }
    }

    #[inline]
    pub(crate) fn short_sender(&mut self, index: u8) -> Option<ShortSender<'_>> {
        self.entry(index)?.core.short_sender()
    }

    #[cold]
    fn connect(&mut self, lane: &mut Resources, command: &Command, index: u8) {
        let (mailbox, generation) = (self.mailbox.clone(), command.generation);
        let Some(entry) = self.entry(index) else { return };
        entry.disconnect(lane, disconnected());
        let (shared, is_wanted) = (entry.core.shared.clone(), Arc::new(AtomicBool::new(true)));
        entry.connect = Some(PendingConnect { op: command.op, generation, is_wanted: is_wanted.clone() });
        let started = lane.cores.spawn("spinlane-dial", move || {
            let result = ConnectAttempt { shared: &shared, is_wanted: &is_wanted }.run();
            let result = result.map(|(link, granted_inflight)| (Box::new(link), granted_inflight));
            if is_wanted.load(Ordering::Relaxed) {
                mailbox.post(ToClients::ConnectResult(Box::new(ConnectResult { index, generation, result })));
            }
        });
        if let Err(error) = started {
            entry.disconnect(lane, error);
        }
    }

    fn on_connect_result(&mut self, lane: &mut Resources, ConnectResult { index, generation, result }: ConnectResult) {
        let is_awaited =
            |entry: &&mut ClientEntry| entry.connect.as_ref().is_some_and(|connect| connect.generation == generation);
        let Some(entry) = self.visit(index).filter(is_awaited) else { return };
        let key = POLLER_KEY | u64::from(index);
        match result.and_then(|(link, granted_inflight)| entry.core.attach(lane, link, granted_inflight, key)) {
            Ok(()) => entry.connect.take().into_iter().for_each(|connect| lane.ops.finish(connect.op, Ok(()))),
            Err(error) => entry.disconnect(lane, error),
        }
    }

    pub(crate) fn abort(&mut self, lane: &mut Resources, op: u16, reason: ErrorKind) {
        let Some(entry) = self.visit(self.client_of_op[usize::from(op)]) else { return };
        if entry.connect.as_ref().is_some_and(|connect| connect.op == op) {
            let url = &entry.core.shared.url;
            let cause = match reason {
                ErrorKind::TimedOut => Error::new(reason, format!("nothing answered at {url} in time")),
                _ => reason.into(),
            };
            entry.disconnect(lane, cause);
        } else if let Some(slot) = entry.core.slot_of(op) {
            entry.core.abort(lane, slot, reason);
        }
    }

    pub(crate) fn on_signal(&mut self, lane: &mut Resources, op: u16, status: Result<(), ErrorKind>) {
        if let Some(entry) = self.visit(self.client_of_op[usize::from(op)])
            && let Some(slot) = entry.core.slot_of(op)
        {
            entry.core.on_signal(lane, slot, status);
        }
    }

    /// Whether a pass has nothing to do.
    pub(crate) fn is_idle(&self) -> bool {
        self.listed.is_empty()
    }

    /// Makes one bounded pass, and says whether anything happened.
    #[inline]
    pub(crate) fn pass(&mut self, lane: &mut Resources) -> bool {
        !self.listed.is_empty() && self.drive(lane)
    }

    fn drive(&mut self, lane: &mut Resources) -> bool {
        let (mut worked, mut position) = (false, 0);
        while let Some(&index) = self.listed.get(position) {
            let place = &mut self.entries[usize::from(index)];
            if let Some(entry) = place {
                worked |= entry.core.is_busy() && entry.core.drive(lane);
                if entry.core.is_busy() {
                    position += 1;
                    continue;
                }
                entry.is_listed = false;
                if entry.is_closed && !entry.core.has_calls() {
                    lane.reaper.free(place.take());
                }
            }
            self.listed.swap_remove(position);
        }
        worked
    }

    #[inline]
    pub(crate) fn read_mail(&mut self, lane: &mut Resources) -> bool {
        let has_mail = !self.mailbox.is_empty();
        if has_mail {
            self.handle_messages(lane);
        }
        has_mail
    }

    #[cold]
    fn handle_messages(&mut self, lane: &mut Resources) {
        while let Some(message) = self.mailbox.take() {
            match message {
                ToClients::Open(shared) => self.open(lane, shared),
                ToClients::Disconnect { index, generation } => {
                    if let Some(entry) = self.entry(index) {
                        entry.disconnected_through = generation;
                        entry.disconnect(lane, disconnected());
                    }
                }
                ToClients::Close { index } => self.close(lane, index),
                ToClients::ConnectResult(result) => self.on_connect_result(lane, *result),
            }
        }
    }

    fn open(&mut self, lane: &Resources, shared: Arc<ClientShared>) {
        let index = shared.handle.index();
        self.client_of_op.resize(self.max_operations, 0);
        self.entries.resize_with(self.entries.len().max(usize::from(index) + 1), || None);
        self.listed.retain(|&listed| listed != index);
        self.listed.reserve(self.entries.len());
        let core = ClientCore::new(shared);
        let entry = ClientEntry { core, connect: None, disconnected_through: 0, is_closed: false, is_listed: false };
        self.entries[usize::from(index)].replace(Box::new(entry)).into_iter().for_each(|old| lane.reaper.free(old));
    }

    fn close(&mut self, lane: &mut Resources, index: u8) {
        if let Some(entry) = self.visit(index) {
            entry.is_closed = true;
            entry.disconnect(lane, disconnected());
        }
    }

    pub(crate) fn close_all(&mut self, lane: &mut Resources) {
        (0..self.entries.len()).for_each(|index| self.close(lane, index as u8));
    }

    fn listed_connections(&self) -> impl Iterator<Item = &ClientCore> {
        self.listed.iter().flat_map(|&index| &self.entries[usize::from(index)]).map(|entry| &entry.core)
    }

    pub(crate) fn arm(&self) {
        self.listed_connections().for_each(ClientCore::arm);
    }

    pub(crate) fn disarm(&self) {
        self.listed_connections().for_each(ClientCore::disarm);
    }

    /// Handles one of our keys in the lane's poller.
    pub(crate) fn on_ready(&mut self, key: u64) {
        if let Some(entry) = self.visit(key as u8) {
            entry.core.on_ready();
        }
    }
}
