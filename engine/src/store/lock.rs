//! Who may write and who may read, with no socket and no clock.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::sys::NEVER;

/// Names a connection. It is never used again.
pub(super) type ClientId = u64;

/// What a client may do. Its connection is the lock, so a client that dies holds none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Lock {
    /// Map what was committed, read-only, beside other readers.
    #[default]
    #[serde(rename = "ro")]
    Read,
    /// Build a new layout. Readers wait, unless the daemon keeps its last commit.
    #[serde(rename = "rw")]
    Write,
    /// Asks for `Write` if nothing is committed, and otherwise for `Read`.
    #[serde(rename = "rw_or_ro")]
    WriteIfEmpty,
}

/// What a handshake may ask for: a [`Lock`], or a sealed layout, which only other clients use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum WantedLock {
    #[serde(rename = "ro")]
    Read,
    #[serde(rename = "rw")]
    Write,
    #[serde(rename = "rw_or_ro")]
    WriteIfEmpty,
    /// `WriteData` if a layout is sealed, and otherwise `Write`.
    #[serde(rename = "rw_data_or_rw")]
    WriteDataIfSealed,
}

impl WantedLock {
    fn always_writes(self) -> bool {
        matches!(self, Self::Write | Self::WriteDataIfSealed)
    }
}

impl From<Lock> for WantedLock {
    fn from(lock: Lock) -> Self {
        match lock {
            Lock::Read => Self::Read,
            Lock::Write => Self::Write,
            Lock::WriteIfEmpty => Self::WriteIfEmpty,
        }
    }
}

/// What a client holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum GrantedLock {
    #[serde(rename = "ro")]
    Read,
    #[serde(rename = "rw")]
    Write,
    /// Alone, it writes the memory of a sealed layout. It cannot change the layout.
    #[serde(rename = "rw_data")]
    WriteData,
}

/// What the store holds apart from a writer's draft.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum StoreContents {
    Nothing,
    /// Allocations that outlast their writer, and whose contents are not for readers.
    Sealed,
    Committed,
}

/// Who has the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum State {
    /// Nobody, and nothing is committed.
    #[serde(rename = "EMPTY")]
    Empty,
    /// A writer, and maybe readers of a commit that is kept.
    #[serde(rename = "RW")]
    Writing,
    /// Nobody, and a layout is committed.
    #[serde(rename = "COMMITTED")]
    Committed,
    /// Readers.
    #[serde(rename = "RO")]
    Reading,
    /// Nobody, and a writer has sealed a layout for its successor. Readers wait.
    #[serde(rename = "LAYOUT_COMMITTED")]
    Sealed,
}

/// The protocol's name for the state.
impl fmt::Display for State {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(match self {
            Self::Empty => "EMPTY",
            Self::Writing => "RW",
            Self::Committed => "COMMITTED",
            Self::Reading => "RO",
            Self::Sealed => "LAYOUT_COMMITTED",
        })
    }
}

/// The holders, and the queue. The caller says what the store holds, where that matters.
#[derive(Default)]
pub(super) struct LockTable {
    /// Then a writer leaves the committed layout alone, so it and the readers do not wait for each other.
    pub(super) keeps_last_commit: bool,
    /// The one client that holds `Write` or `WriteData`.
    writer: Option<(ClientId, GrantedLock)>,
    readers: HashSet<ClientId>,
    /// The clients that wait, by turn, which is the order of asking.
    queue: BTreeMap<u64, (ClientId, WantedLock)>,
    /// The turn and deadline of each client in the queue.
    waiting: HashMap<ClientId, (u64, u64)>,
    deadlines: BTreeSet<(u64, ClientId)>,
    turns: u64,
}

impl LockTable {
    pub(super) fn new(keeps_last_commit: bool) -> Self {
        Self { keeps_last_commit, ..Self::default() }
    }

    pub(super) fn ask(&mut self, client: ClientId, lock: WantedLock, deadline_ns: u64) {
        self.turns += 1;
        self.queue.insert(self.turns, (client, lock));
        self.waiting.insert(client, (self.turns, deadline_ns));
        self.deadlines.insert((deadline_ns, client));
    }

    /// Who may enter now, and as what. Where readers and writers exclude each other, only readers with nothing
    /// to read are overtaken, so a waiting writer holds back the readers behind it, and nobody starves.
    pub(super) fn next(&self, contents: StoreContents) -> Option<(ClientId, GrantedLock)> {
        if self.writer.is_some() {
            let is_readable = self.keeps_last_commit && contents == StoreContents::Committed;
            let reader = is_readable.then(|| self.queue.values().find(|(_, lock)| !lock.always_writes()))?;
            return reader.map(|&(client, _)| (client, GrantedLock::Read));
        }
        let can_enter =
            |(_, lock): &&(_, WantedLock)| contents == StoreContents::Committed || *lock != WantedLock::Read;
        let &(client, wanted) = self.queue.values().find(can_enter)?;
        match (wanted, contents) {
            (WantedLock::Read | WantedLock::WriteIfEmpty, StoreContents::Committed) => {
                Some((client, GrantedLock::Read))
            }
            (WantedLock::WriteDataIfSealed, StoreContents::Sealed) => Some((client, GrantedLock::WriteData)),
            _ => (self.keeps_last_commit || self.readers.is_empty()).then_some((client, GrantedLock::Write)),
        }
    }

    /// Lets in the client that [`next`](Self::next) named, or changes the writer's lock.
    pub(super) fn grant(&mut self, client: ClientId, lock: GrantedLock) {
        self.leave(client);
        if lock == GrantedLock::Read {
            self.readers.insert(client);
        } else {
            self.writer = Some((client, lock));
        }
    }

    /// Forgets a client, and says what it held.
    pub(super) fn leave(&mut self, client: ClientId) -> Option<GrantedLock> {
        let held = self.held_by(client);
        if let Some((turn, deadline_ns)) = self.waiting.remove(&client) {
            self.queue.remove(&turn);
            self.deadlines.remove(&(deadline_ns, client));
        }
        self.writer.take_if(|(writer, _)| *writer == client);
        self.readers.remove(&client);
        held
    }

    pub(super) fn held_by(&self, client: ClientId) -> Option<GrantedLock> {
        match self.writer {
            Some((writer, lock)) if writer == client => Some(lock),
            _ => self.readers.contains(&client).then_some(GrantedLock::Read),
        }
    }

    pub(super) fn deadline_ns(&self) -> u64 {
        self.deadlines.first().map_or(NEVER, |(deadline_ns, _)| *deadline_ns)
    }

    pub(super) fn overdue(&self, now_ns: u64) -> Option<ClientId> {
        self.deadlines.first().filter(|(deadline_ns, _)| *deadline_ns <= now_ns).map(|(_, client)| *client)
    }

    pub(super) fn state(&self, contents: StoreContents) -> State {
        match (self.writer, self.readers.len(), contents) {
            (Some(_), ..) => State::Writing,
            (None, 1.., _) => State::Reading,
            (None, 0, StoreContents::Committed) => State::Committed,
            (None, 0, StoreContents::Sealed) => State::Sealed,
            (None, 0, StoreContents::Nothing) => State::Empty,
        }
    }

    pub(super) fn reader_count(&self) -> usize {
        self.readers.len()
    }

    pub(super) fn waiting_writers(&self) -> usize {
        self.queue.values().filter(|(_, lock)| lock.always_writes()).count()
    }
}

#[cfg(test)]
mod tests {
    use super::WantedLock::{Read, Write, WriteDataIfSealed, WriteIfEmpty};
    use super::*;
    use crate::sys::random::mix;

    fn admit(locks: &mut LockTable, contents: StoreContents) -> Vec<(ClientId, GrantedLock)> {
        let grant = || locks.next(contents).inspect(|&(client, lock)| locks.grant(client, lock));
        std::iter::from_fn(grant).collect()
    }

    #[test]
    fn clients_enter_in_the_order_of_asking() {
        let mut locks = LockTable::default();
        for (client, lock) in (0..).zip([Read, WriteIfEmpty, WriteIfEmpty, Write, Read]) {
            locks.ask(client, lock, NEVER);
        }
        assert_eq!(admit(&mut locks, StoreContents::Nothing), [(1, GrantedLock::Write)]);
        locks.leave(1);
        assert_eq!(admit(&mut locks, StoreContents::Committed), [(0, GrantedLock::Read), (2, GrantedLock::Read)]);
        locks.leave(0);
        assert_eq!(admit(&mut locks, StoreContents::Committed), []);
        locks.leave(2);
        assert_eq!(admit(&mut locks, StoreContents::Committed), [(3, GrantedLock::Write)]);
    }

    #[test]
    fn with_a_kept_commit_only_writers_wait_for_each_other() {
        let mut locks = LockTable::new(true);
        for (client, lock) in (0..).zip([Read, Write, Write, WriteIfEmpty, Read]) {
            locks.ask(client, lock, NEVER);
        }
        let (read, write) = (GrantedLock::Read, GrantedLock::Write);
        assert_eq!(admit(&mut locks, StoreContents::Committed), [(0, read), (1, write), (3, read), (4, read)]);
        locks.leave(1);
        assert_eq!(admit(&mut locks, StoreContents::Committed), [(2, write)]);
        locks.ask(5, Read, NEVER);
        assert_eq!(admit(&mut locks, StoreContents::Sealed), []);
    }

    #[test]
    fn a_writer_is_always_alone_and_nobody_is_left_behind() {
        let (mut locks, mut contents, mut present) = (LockTable::default(), StoreContents::Nothing, Vec::new());
        for step in 0..20_000 {
            let choice = mix(step) as usize;
            if present.len() < choice % 7 {
                locks.ask(step, [Read, Write, WriteIfEmpty, WriteDataIfSealed][choice / 7 % 4], step + 50);
                present.push(step);
            } else if !present.is_empty() {
                let client = locks.overdue(step).unwrap_or(present[choice / 7 % present.len()]);
                present.retain(|other| *other != client);
                if locks.leave(client) == Some(GrantedLock::Write) {
                    contents =
                        [StoreContents::Nothing, StoreContents::Sealed, StoreContents::Committed][choice / 100 % 3];
                }
            }
            admit(&mut locks, contents);
            assert!(locks.readers.is_empty() || (contents == StoreContents::Committed && locks.writer.is_none()));
            match locks.state(contents) {
                State::Committed => assert!(locks.queue.is_empty()),
                State::Empty | State::Sealed => assert!(locks.queue.values().all(|(_, lock)| *lock == Read)),
                State::Reading => assert!(locks.queue.values().next().is_none_or(|(_, lock)| lock.always_writes())),
                State::Writing => {}
            }
            let holders = locks.reader_count() + usize::from(locks.writer.is_some());
            assert_eq!([locks.queue.len(), locks.waiting.len(), locks.deadlines.len()], [present.len() - holders; 3]);
        }
    }
}
