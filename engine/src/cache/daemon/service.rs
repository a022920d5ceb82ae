//! What each request does, and what each client has open.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;

use spinlane_ring::fork::Fd;

use super::connections::{CachePacket, ConnectionId};
use super::index::{CacheIndex, SlotHold, SlotReservation};
use super::memory::MemoryTier;
use super::ownership::OwnedArena;
use super::tiering::{AwaitedHold, DiskAnswer, Fetch, Tiering};
use super::writers::{WriterProcess, open_for_writer};
use crate::cache::arena::{ArenaFiles, WriterId};
use crate::cache::limits::{MAX_OPEN_KEYS, MAX_OPEN_NS, MAX_OPEN_REQUESTS};
use crate::cache::status::{Status, StatusPage};
use crate::cache::wire::{CacheReply, CacheRequest, Key, KeyList, Welcome};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::NEVER;
use crate::sys::socket::Socket;

/// How often the status page is written while anything changes, and open requests are checked for their age.
const REPORT_PERIOD_NS: u64 = 250_000_000;
/// How often departed writers are looked at.
const RECLAIM_PERIOD_NS: u64 = 20_000_000;
const NO_ROOM: &str = "the cache has these entries on disk, but its memory has no room for them beside the other loads \
    and stores; load fewer at once, or raise its capacity";

enum OpenSlots {
    Reserved(SlotReservation),
    Held(SlotHold),
    Awaited(AwaitedHold),
}

impl OpenSlots {
    /// Nothing may write to reserved slots any more.
    fn give_back(self, index: &mut CacheIndex) {
        match self {
            Self::Reserved(reservation) => index.abandon(reservation),
            Self::Held(hold) => index.release(hold),
            Self::Awaited(hold) => index.unpin(hold.pins),
        }
    }
}

struct OpenRequest {
    slots: OpenSlots,
    key_count: usize,
    since_ns: u64,
}

/// What the daemon knows of one connection.
#[derive(Default)]
struct CacheSession {
    is_welcomed: bool,
    has_asked_status: bool,
    /// Only a client that has the arena may reserve and hold.
    writer: Option<WriterId>,
    process: WriterProcess,
    /// Whether it has said that its copies have drained for good.
    has_abandoned: bool,
    open: HashMap<u64, OpenRequest>,
    open_keys: usize,
    reserved_bytes: usize,
}

impl CacheSession {
    fn check_room(&self, id: u64, key_count: usize) -> Result<WriterId> {
        let writer = self.writer.ok_or(Error::fixed(ErrorKind::Protocol, "the client has not asked for the arena"))?;
        if self.open.contains_key(&id) {
            return Err(Error::fixed(ErrorKind::Protocol, "the request's id is in use"));
        }
        let check = |name, count, limit| {
            if count <= limit { Ok(()) } else { Err(Error::limit(ErrorKind::Full, name, count, limit)) }
        };
        check("the most loads and stores of a client in flight", self.open.len() + 1, MAX_OPEN_REQUESTS)?;
        check("the most keys of a client in flight", self.open_keys + key_count, MAX_OPEN_KEYS)?;
        Ok(writer)
    }

    fn open(&mut self, id: u64, request: OpenRequest) {
        self.open_keys += request.key_count;
        if let OpenSlots::Reserved(reservation) = &request.slots {
            self.reserved_bytes += reservation.bytes();
        }
        self.open.insert(id, request);
    }

    fn close(&mut self, id: u64) -> Option<OpenSlots> {
        let request = self.open.remove(&id)?;
        self.open_keys -= request.key_count;
        if let OpenSlots::Reserved(reservation) = &request.slots {
            self.reserved_bytes -= reservation.bytes();
        }
        Some(request.slots)
    }
}

pub(super) struct CacheService {
    pub(super) memory: MemoryTier,
    pub(super) disk: Option<Tiering>,
    sessions: HashMap<ConnectionId, CacheSession>,
    /// For the server to send, in order.
    pub(super) replies: Vec<(ConnectionId, CachePacket)>,
    socket: PathBuf,
    status_page: (StatusPage, Fd),
    report_at_ns: u64,
    reclaim_at_ns: u64,
}

impl CacheService {
    pub(super) fn new(memory: MemoryTier, socket: PathBuf) -> Result<Self> {
        let (sessions, replies, status_page) = (HashMap::new(), Vec::new(), StatusPage::create()?);
        let service =
            Self { memory, disk: None, sessions, replies, socket, status_page, report_at_ns: 0, reclaim_at_ns: 0 };
        service.report();
        Ok(service)
    }

    /// Carries a request out. An error means that the client has broken the protocol, and must be disconnected.
    pub(super) fn request(
        &mut self,
        client: ConnectionId,
        socket: &Socket,
        packet: CachePacket,
        now_ns: u64,
    ) -> Result<()> {
        let (id, request) = CacheRequest::decode(&packet.bytes)?;
        let done = || Some(CachePacket::reply(id, CacheReply::Done));
        self.note_change(now_ns);
        let result = match request {
            CacheRequest::Hello { wants_arena } => {
                self.welcome(client, id, wants_arena.then_some(socket), packet.files).map(Some)
            }
            CacheRequest::Ping => Ok(done()),
            CacheRequest::Reserve { list, parent } => self.reserve(client, id, list, parent, now_ns).map(Some),
            CacheRequest::Publish => self.publish(client, id).map(|()| done()),
            CacheRequest::Hold { list } => self.fetch_and_hold(client, id, list, now_ns),
            CacheRequest::Release => {
                self.release(client, id);
                Ok(None)
            }
            CacheRequest::LookedUp { namespace, hits, misses, last_hit } => {
                self.memory.index.looked_up(namespace, hits, misses, &last_hit);
                if let Some(disk) = &mut self.disk {
                    disk.looked_up(&mut self.memory, namespace, hits, last_hit, now_ns);
                }
                Ok(None)
            }
            CacheRequest::Abandon { arena_id, writer } => {
                self.abandon(arena_id, writer);
                Ok(None)
            }
            CacheRequest::Status => self.share_status(client, id).map(Some),
            CacheRequest::Clear { namespace } => {
                self.memory.clear(namespace);
                let later = self.disk.as_mut().map(|disk| disk.clear(&mut self.memory, namespace, Some((client, id))));
                Ok(done().filter(|_| later.is_none()))
            }
        };
        self.answer(client, id, result)
    }

    fn answer(&mut self, client: ConnectionId, id: u64, result: Result<Option<CachePacket>>) -> Result<()> {
        self.memory.apply();
        let reply = match result {
            Ok(reply) => reply,
            Err(error) if error.kind() == ErrorKind::Protocol => return Err(error),
            Err(error) => {
                self.memory.index.counts.errors += u64::from(error.kind() != ErrorKind::Stale);
                Some(CachePacket::failure(id, &error))
            }
        };
        self.replies.extend(reply.map(|reply| (client, reply)));
        Ok(())
    }

    /// The connection has closed. Its holds end, since a reader checks its slots after its copy.
    pub(super) fn leave(&mut self, client: ConnectionId, now_ns: u64) {
        let Some(session) = self.sessions.remove(&client) else { return };
        let (index, mut slots) = (&mut self.memory.index, Vec::new());
        for request in session.open.into_values() {
            match request.slots {
                OpenSlots::Reserved(reservation) if !session.has_abandoned => slots.extend(index.withdraw(reservation)),
                other => other.give_back(index),
            }
        }
        if let Some(writer) = session.writer {
            self.memory.departed.add(writer.number, || session.process, &slots);
        }
        self.memory.apply();
        self.note_change(now_ns);
    }

    /// Whether a client may have the arena, and so hand it to the next daemon.
    pub(super) fn has_writers(&self) -> bool {
        self.sessions.values().any(|session| session.writer.is_some())
    }

    /// When [`advance`](Self::advance) next has something to do.
    pub(super) fn deadline_ns(&self) -> u64 {
        let reclaim_at_ns = if self.memory.departed.is_empty() { NEVER } else { self.reclaim_at_ns };
        let disk_ns = self.disk.as_ref().map_or(NEVER, Tiering::deadline_ns);
        if self.memory.is_importing() { 0 } else { self.report_at_ns.min(reclaim_at_ns).min(disk_ns) }
    }

    /// Does what is due, and gives the clients that have kept a request open for too long.
    pub(super) fn advance(&mut self, now_ns: u64) -> Vec<ConnectionId> {
        if self.memory.is_importing() {
            self.memory.import_some();
            self.note_change(now_ns);
        }
        if !self.memory.departed.is_empty() && now_ns >= self.reclaim_at_ns {
            self.memory.reclaim(now_ns);
            self.reclaim_at_ns = now_ns + RECLAIM_PERIOD_NS;
            self.note_change(now_ns);
        }
        self.advance_disk(now_ns);
        if now_ns < self.report_at_ns {
            return Vec::new();
        }
        self.report();
        let arena = &self.memory.owned.arena;
        let is_filling = arena.filled_bytes() < arena.geometry().capacity_bytes();
        let is_busy = is_filling || self.sessions.values().any(|session| !session.open.is_empty());
        self.report_at_ns = if is_busy { now_ns + REPORT_PERIOD_NS } else { NEVER };
        let is_overdue = |request: &OpenRequest| now_ns - request.since_ns > MAX_OPEN_NS;
        let overdue = self.sessions.iter().filter(|(_, session)| session.open.values().any(is_overdue));
        overdue.map(|(&client, _)| client).collect()
    }

    pub(super) fn status(&self) -> Status {
        let clients = self.sessions.values().filter(|session| session.is_welcomed).count() as u64;
        let mut status =
            Status { pid: std::process::id(), socket: self.socket.clone(), clients, ..self.memory.status() };
        self.disk.iter().for_each(|disk| disk.complete(&mut status));
        status
    }

    fn advance_disk(&mut self, now_ns: u64) {
        let Some(disk) = &mut self.disk else { return self.memory.new_entries.clear() };
        let Some(answers) = disk.advance(&mut self.memory, now_ns) else { return };
        self.note_change(now_ns);
        for answer in answers {
            let ((client, id), result) = match answer {
                DiskAnswer::Read((client, id)) => ((client, id), self.resume_hold(client, id, now_ns)),
                DiskAnswer::Cleared((client, id), outcome) => {
                    ((client, id), outcome.map(|()| Some(CachePacket::reply(id, CacheReply::Done))))
                }
            };
            // Neither can find that the client has broken the protocol.
            let _ = self.answer(client, id, result);
        }
    }

    fn note_change(&mut self, now_ns: u64) {
        self.report_at_ns = self.report_at_ns.min(now_ns + REPORT_PERIOD_NS);
    }

    fn report(&self) {
        self.status_page.0.write(&self.status());
    }

    /// No writer may have more reserved, so that a stopped one leaves room for the others.
    fn max_reserved_bytes(&self) -> usize {
        self.memory.owned.arena.geometry().capacity_bytes() / 2
    }

    /// `writer` is the socket of a client that wants the arena.
    fn welcome(
        &mut self,
        client: ConnectionId,
        id: u64,
        writer: Option<&Socket>,
        handed: Vec<Fd>,
    ) -> Result<CachePacket> {
        if self.sessions.entry(client).or_default().is_welcomed {
            return Err(Error::fixed(ErrorKind::Protocol, "the client has said hello before"));
        }
        // As a rule it is our own arena, whose lock we have.
        if let Some(Ok(earlier)) = ArenaFiles::from_fds(handed).map(|files| OwnedArena::claim(&files)) {
            self.memory.start_import(earlier);
        }
        let (max_reserved_bytes, owned) = (self.max_reserved_bytes() as u64, &self.memory.owned);
        let mut welcome =
            Welcome { daemon: owned.incarnation, arena_id: owned.arena.id(), writer: 0, max_reserved_bytes };
        let mut files = vec![duplicate(self.memory.directory.file())?];
        let session = self.sessions.entry(client).or_default();
        if let Some(socket) = writer {
            welcome.writer = owned.arena.header().last_writer.fetch_add(1, Relaxed).wrapping_add(1).max(1);
            files.push(duplicate(owned.files.chunks.as_fd())?);
            files.push(open_for_writer(&owned.files.headers, welcome.writer)?);
            session.process = WriterProcess::of_peer(socket);
            session.writer = Some(WriterId { number: welcome.writer, process: session.process.record() });
        }
        session.is_welcomed = true;
        Ok(CachePacket { files, ..CachePacket::reply(id, CacheReply::Welcome(welcome)) })
    }

    fn reserve(
        &mut self,
        client: ConnectionId,
        id: u64,
        list: KeyList<'_>,
        parent: Option<Key>,
        now_ns: u64,
    ) -> Result<CachePacket> {
        self.disk.iter_mut().for_each(|disk| disk.share_format(&mut self.memory, list.namespace));
        let (max_reserved_bytes, session) = (self.max_reserved_bytes(), self.sessions.entry(client).or_default());
        let writer = session.check_room(id, list.keys.len())?;
        let reservation =
            self.memory.index.reserve(list, parent, writer, max_reserved_bytes - session.reserved_bytes)?;
        let reply = CachePacket::reply(id, CacheReply::Reserved { slots: &reservation.answers });
        session.open(
            id,
            OpenRequest { slots: OpenSlots::Reserved(reservation), key_count: list.keys.len(), since_ns: now_ns },
        );
        Ok(reply)
    }

    fn publish(&mut self, client: ConnectionId, id: u64) -> Result<()> {
        match self.sessions.entry(client).or_default().close(id) {
            Some(OpenSlots::Reserved(reservation)) => {
                self.memory.index.publish(reservation);
                return Ok(());
            }
            Some(other) => other.give_back(&mut self.memory.index),
            None => {}
        }
        Err(Error::fixed(ErrorKind::Protocol, "the client has published what it had not reserved"))
    }

    /// A hold that needs entries from the disk is answered once they have come.
    fn fetch_and_hold(
        &mut self,
        client: ConnectionId,
        id: u64,
        list: KeyList<'_>,
        now_ns: u64,
    ) -> Result<Option<CachePacket>> {
        let session = self.sessions.entry(client).or_default();
        session.check_room(id, list.keys.len())?;
        match self.disk.as_mut().map(|disk| disk.fetch(&mut self.memory, (client, id), list, now_ns)) {
            Some(Fetch::Started(hold)) => {
                let slots = OpenSlots::Awaited(hold);
                session.open(id, OpenRequest { slots, key_count: list.keys.len(), since_ns: now_ns });
                Ok(None)
            }
            // The hold fails, and counts the misses.
            Some(Fetch::NoRoom) => {
                self.hold(client, id, list, now_ns).map(Some).map_err(|error| Error::fixed(error.kind(), NO_ROOM))
            }
            Some(Fetch::Nothing) | None => self.hold(client, id, list, now_ns).map(Some),
        }
    }

    fn resume_hold(&mut self, client: ConnectionId, id: u64, now_ns: u64) -> Result<Option<CachePacket>> {
        let (Some(session), Some(disk)) = (self.sessions.get_mut(&client), &mut self.disk) else { return Ok(None) };
        let Some(OpenRequest { slots: OpenSlots::Awaited(hold), .. }) = session.open.get(&id) else { return Ok(None) };
        if disk.wait(&self.memory, (client, id), hold.list()) {
            return Ok(None);
        }
        let Some(OpenSlots::Awaited(hold)) = session.close(id) else { unreachable!("it was just seen") };
        let reply = self.hold(client, id, hold.list(), now_ns);
        if reply.is_ok() {
            let counts = &mut self.memory.index.counts;
            (counts.hits, counts.misses) = (counts.hits - hold.awaited_count, counts.misses + hold.awaited_count);
        }
        self.memory.index.unpin(hold.pins);
        reply.map(Some)
    }

    fn hold(&mut self, client: ConnectionId, id: u64, list: KeyList<'_>, now_ns: u64) -> Result<CachePacket> {
        let (session, hold) = (self.sessions.entry(client).or_default(), self.memory.index.hold(list)?);
        self.disk.iter_mut().for_each(|disk| disk.note_load(&self.memory, list));
        let reply = CachePacket::reply(id, CacheReply::Held { slots: &hold.answers });
        session.open(id, OpenRequest { slots: OpenSlots::Held(hold), key_count: list.keys.len(), since_ns: now_ns });
        Ok(reply)
    }

    fn release(&mut self, client: ConnectionId, id: u64) {
        if let Some(slots) = self.sessions.get_mut(&client).and_then(|session| session.close(id)) {
            slots.give_back(&mut self.memory.index);
        }
    }

    fn abandon(&mut self, arena_id: u64, writer: u64) {
        if arena_id != self.memory.owned.arena.id() {
            return;
        }
        self.memory.departed.take(writer).into_iter().for_each(|slot| self.memory.index.free_reserved(slot));
        // The writer's own connection may still have requests to be read, so its slots are freed when that closes.
        let own = self.sessions.values_mut().find(|session| session.writer.is_some_and(|own| own.number == writer));
        own.into_iter().for_each(|session| session.has_abandoned = true);
    }

    /// Descriptors that lie unread in a socket count against a limit that all of our replies share.
    fn share_status(&mut self, client: ConnectionId, id: u64) -> Result<CachePacket> {
        if std::mem::replace(&mut self.sessions.entry(client).or_default().has_asked_status, true) {
            return Err(Error::fixed(ErrorKind::Protocol, "the client has asked for the status before"));
        }
        self.report();
        Ok(CachePacket {
            files: vec![duplicate(self.status_page.1.as_fd())?],
            ..CachePacket::reply(id, CacheReply::Done)
        })
    }
}

fn duplicate(file: BorrowedFd<'_>) -> Result<Fd> {
    Fd::create(|| file.try_clone_to_owned()).map_err(|cause| Error::system("share a file with a client", cause))
}
