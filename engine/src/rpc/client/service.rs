//! A lane's clients as its core drives them: commands, passes, mail and GPU signals go to their connections.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::connection::Connection;
use super::dial::Attempt;
use super::link::Link;
use super::stage::Stage;
use crate::error::{Error, ErrorKind, Result};
use crate::ops::{Action, Command};
use crate::resources::Resources;
use crate::threads::Mailbox;

/// Marks our keys in the lane's poller. The rest is a client's index.
const KEY: u64 = 1 << 63;

/// To a lane. A client is named by its index, which is used again only once its operations have retired.
pub(crate) enum Letter {
    Open(Arc<Stage>),
    /// It applies to the operations up to this generation, which a worker may not have seen yet.
    Disconnect {
        index: u8,
        generation: u64,
    },
    Close {
        index: u8,
    },
    Dialed(Box<Dialed>),
}

pub(crate) struct Dialed {
    index: u8,
    generation: u64,
    result: Result<(Box<Link>, u32)>,
    /// The link's queue pair must go before the memory that it can reach.
    _stage: Arc<Stage>,
}

/// A connect in progress.
struct Dial {
    op: u16,
    generation: u64,
    is_wanted: Arc<AtomicBool>,
}

struct Entry {
    connection: Connection,
    dial: Option<Dial>,
    disconnected_through: u64,
    is_closed: bool,
    is_listed: bool,
}

pub(crate) struct Clients {
    entries: Vec<Option<Box<Entry>>>,
    /// Those that a pass must visit.
    listed: Vec<u8>,
    /// The client of each operation's last start. It is empty until there is a client.
    owners: Vec<u8>,
    max_operations: usize,
    letters: Arc<Mailbox<Letter>>,
}

impl Entry {
    fn break_off(&mut self, lane: &mut Resources, cause: Error) {
        let (dial, reason) = (self.dial.take(), cause.kind());
        self.connection.break_off(lane, cause);
        if let Some(dial) = dial {
            // Relaxed: the flag publishes nothing.
            dial.is_wanted.store(false, Ordering::Relaxed);
            lane.ops.finish(dial.op, Err(reason));
        }
    }
}

fn disconnected() -> Error {
    Error::fixed(ErrorKind::Closed, "the connection was closed on this side")
}

impl Clients {
    pub(crate) fn new(max_operations: usize, letters: Arc<Mailbox<Letter>>) -> Self {
        Self { entries: Vec::new(), listed: Vec::new(), owners: Vec::new(), max_operations, letters }
    }

    pub(crate) fn owns_key(key: u64) -> bool {
        key & !u64::from(u8::MAX) == KEY
    }

    #[inline(always)]
    fn entry(&mut self, index: u8) -> Option<&mut Entry> {
        self.entries.get_mut(usize::from(index))?.as_deref_mut()
    }

    /// The entry, which the next pass will visit.
    #[inline(always)]
    fn visit(&mut self, index: u8) -> Option<&mut Entry> {
        let entry = self.entries.get_mut(usize::from(index))?.as_deref_mut()?;
        if !std::mem::replace(&mut entry.is_listed, true) {
            self.listed.push(index);
        }
        Some(entry)
    }

    /// # Safety
    /// A call's slot has its plan, whose memory stays valid until it is reported free.
    #[inline(always)]
    pub(crate) unsafe fn start(&mut self, lane: &mut Resources, command: &Command) {
        let (Action::Call { client, .. } | Action::Dial { client }) = command.action else { return };
        let op = command.op;
        self.owners[usize::from(op)] = client;
        let is_open = |entry: &&mut Entry| !entry.is_closed && command.generation > entry.disconnected_through;
        let Some(entry) = self.visit(client).filter(is_open) else {
            return lane.ops.finish(op, Err(ErrorKind::Closed));
        };
        match command.action {
            Action::Call { slot, .. } if entry.connection.is_connected() || entry.dial.is_some() => {
                // SAFETY: the caller vouches for the plan.
                unsafe { entry.connection.start(lane, op, slot) }
            }
            Action::Call { .. } => lane.ops.finish(op, Err(entry.connection.refusal)),
            _ => self.dial(lane, command, client),
        }
    }

    #[cold]
    fn dial(&mut self, lane: &mut Resources, command: &Command, index: u8) {
        let (letters, generation) = (self.letters.clone(), command.generation);
        let Some(entry) = self.entry(index) else { return };
        entry.break_off(lane, disconnected());
        let (stage, is_wanted) = (entry.connection.stage.clone(), Arc::new(AtomicBool::new(true)));
        entry.dial = Some(Dial { op: command.op, generation, is_wanted: is_wanted.clone() });
        let started = lane.cores.spawn("spinlane-dial", move || {
            let result = Attempt { stage: &stage, is_wanted: &is_wanted }.run();
            let result = result.map(|(link, granted_inflight)| (Box::new(link), granted_inflight));
            if is_wanted.load(Ordering::Relaxed) {
                letters.post(Letter::Dialed(Box::new(Dialed { index, generation, result, _stage: stage })));
            }
        });
        if let Err(error) = started {
            entry.break_off(lane, error);
        }
    }

    fn on_dialed(&mut self, lane: &mut Resources, Dialed { index, generation, result, _stage }: Dialed) {
        let is_awaited = |entry: &&mut Entry| entry.dial.as_ref().is_some_and(|dial| dial.generation == generation);
        let Some(entry) = self.visit(index).filter(is_awaited) else { return drop(result) };
        let key = KEY | u64::from(index);
        match result.and_then(|(link, granted_inflight)| entry.connection.attach(lane, link, granted_inflight, key)) {
            Ok(()) => entry.dial.take().into_iter().for_each(|dial| lane.ops.finish(dial.op, Ok(()))),
            Err(error) => entry.break_off(lane, error),
        }
    }

    pub(crate) fn abort(&mut self, lane: &mut Resources, op: u16, reason: ErrorKind) {
        let Some(entry) = self.visit(self.owners[usize::from(op)]) else { return };
        if entry.dial.as_ref().is_some_and(|dial| dial.op == op) {
            let url = &entry.connection.stage.url;
            let cause = match reason {
                ErrorKind::TimedOut => Error::new(reason, format!("nothing answered at {url} in time")),
                _ => reason.into(),
            };
            entry.break_off(lane, cause);
        } else if let Some(slot) = entry.connection.slot_of(op) {
            entry.connection.abort(lane, slot, reason);
        }
    }

    pub(crate) fn on_signal(&mut self, lane: &mut Resources, op: u16, status: Result<(), ErrorKind>) {
        if let Some(entry) = self.visit(self.owners[usize::from(op)])
            && let Some(slot) = entry.connection.slot_of(op)
        {
            entry.connection.on_signal(lane, slot, status);
        }
    }

    /// Makes one bounded pass, and says whether anything happened.
    #[inline(always)]
    pub(crate) fn pass(&mut self, lane: &mut Resources) -> bool {
        self.read_mail(lane) | (!self.listed.is_empty() && self.drive(lane))
    }

    fn drive(&mut self, lane: &mut Resources) -> bool {
        let (mut worked, mut position) = (false, 0);
        while let Some(&index) = self.listed.get(position) {
            let place = &mut self.entries[usize::from(index)];
            if let Some(entry) = place {
                worked |= entry.connection.is_busy() && entry.connection.drive(lane);
                if entry.connection.is_busy() {
                    position += 1;
                    continue;
                }
                entry.is_listed = false;
                if entry.is_closed && !entry.connection.has_calls() {
                    lane.reaper.free(place.take());
                }
            }
            self.listed.swap_remove(position);
        }
        worked
    }

    #[inline(always)]
    pub(crate) fn read_mail(&mut self, lane: &mut Resources) -> bool {
        let has_mail = !self.letters.is_empty();
        if has_mail {
            self.deliver_letters(lane);
        }
        has_mail
    }

    #[cold]
    fn deliver_letters(&mut self, lane: &mut Resources) {
        while let Some(letter) = self.letters.take() {
            match letter {
                Letter::Open(stage) => self.open(lane, stage),
                Letter::Disconnect { index, generation } => {
                    if let Some(entry) = self.entry(index) {
                        entry.disconnected_through = generation;
                        entry.break_off(lane, disconnected());
                    }
                }
                Letter::Close { index } => self.close(lane, index),
                Letter::Dialed(dialed) => self.on_dialed(lane, *dialed),
            }
        }
    }

    fn open(&mut self, lane: &Resources, stage: Arc<Stage>) {
        let index = stage.handle.index();
        self.owners.resize(self.max_operations, 0);
        self.entries.resize_with(self.entries.len().max(usize::from(index) + 1), || None);
        self.listed.retain(|&listed| listed != index);
        self.listed.reserve(self.entries.len());
        let connection = Connection::new(stage);
        let entry = Entry { connection, dial: None, disconnected_through: 0, is_closed: false, is_listed: false };
        self.entries[usize::from(index)].replace(Box::new(entry)).into_iter().for_each(|old| lane.reaper.free(old));
    }

    fn close(&mut self, lane: &mut Resources, index: u8) {
        if let Some(entry) = self.visit(index) {
            entry.is_closed = true;
            entry.break_off(lane, disconnected());
        }
    }

    pub(crate) fn close_all(&mut self, lane: &mut Resources) {
        (0..self.entries.len()).for_each(|index| self.close(lane, index as u8));
    }

    fn listed_connections(&self) -> impl Iterator<Item = &Connection> {
        self.listed.iter().flat_map(|&index| &self.entries[usize::from(index)]).map(|entry| &entry.connection)
    }

    pub(crate) fn arm(&self) {
        self.listed_connections().for_each(Connection::arm);
    }

    pub(crate) fn disarm(&self) {
        self.listed_connections().for_each(Connection::disarm);
    }

    /// Handles one of our keys in the lane's poller.
    pub(crate) fn on_ready(&mut self, key: u64) {
        if let Some(entry) = self.visit(key as u8) {
            entry.connection.on_ready();
        }
    }
}
