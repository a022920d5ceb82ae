//! The client's thread. It dials, carries the lanes' requests, and finds out whether the daemon still answers.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;

use crossbeam::channel::Receiver;
use rustix::io::Errno;
use spinlane_ring::fork::Fd;

use super::mapping::MappedArena;
use super::requests::{ArenaAccess, PacketQueue, PendingRequests, SlotWriter};
use super::shared::{CONNECTION_ID, CacheClientShared, DaemonState, LookupReport, ToConnection, closed};
use crate::cache::admin::dial;
use crate::cache::arena::{Arena, ArenaFiles};
use crate::cache::directory::Directory;
use crate::cache::limits::{ADOPTION_WAIT_NS, MAX_MESSAGE_BYTES, REDIAL_PERIOD_NS};
use crate::cache::wire::{CacheReply, CacheRequest, Welcome};
use crate::error::{Error, ErrorKind, Result};
use crate::net::check_peer_user;
use crate::sys::cpu::CpuMask;
use crate::sys::cuda::Context;
use crate::sys::poll::{Interest, Poller};
use crate::sys::socket::Socket;
use crate::sys::{NEVER, now_ns};

/// A daemon that has said nothing for this long is asked for a sign of life.
const PING_PERIOD_NS: u64 = 1_000_000_000;
/// It counts as stopped if it leaves that unanswered for this long, or for the shorter time once an operation has
/// timed out or the client closes.
const MAX_SILENCE_NS: u64 = 3_000_000_000;
const MAX_SUSPECT_SILENCE_NS: u64 = 250_000_000;
/// After a look-up, the thread looks for further ones this soon, so that they need not wake it.
const REPORT_PERIOD_NS: u64 = 1_000_000;
/// Reports of look-ups are dropped while the socket is behind by this many packets.
const MAX_QUEUED_REPORTS: usize = 4096;
/// Neither source keeps the thread from the other.
const MAX_MESSAGES_PER_TURN: usize = 1024;
const LAST_PING_ID: u64 = u64::MAX;
/// The reply to a ping with this id shows that the daemon has read the `Abandon` before it.
const ABANDON_PING_ID: u64 = u64::MAX - 1;
const WAKER_KEY: u64 = 0;
const SOCKET_KEY: u64 = 1;

pub(super) struct DialSettings {
    pub(super) socket: PathBuf,
    pub(super) allowed_users: Vec<u32>,
    pub(super) wants_arena: bool,
    pub(super) gpu: Option<&'static Context>,
    pub(super) cores: CpuMask,
}

/// One connection, from the dial on.
struct DaemonSocket {
    socket: Socket,
    out: PacketQueue,
    waits_for_room: bool,
    /// These two come with the daemon's greeting.
    directory: Option<Arc<Directory>>,
    access: Option<ArenaAccess>,
    /// Earlier writers that the daemon is being told of, in order. The next is told again if this one dies first.
    abandoned: VecDeque<Arc<SlotWriter>>,
    /// `NEVER` while a ping or the greeting is awaited.
    ping_at_ns: u64,
    /// When the daemon counts as stopped, unless it says something before.
    silent_at_ns: u64,
    /// The client waits only for the reply to its last ping.
    is_closing: bool,
}

impl DaemonSocket {
    fn ping(&mut self, patience_ns: u64) {
        if std::mem::replace(&mut self.ping_at_ns, NEVER) != NEVER {
            self.out.push_back(CacheRequest::Ping.encode(CONNECTION_ID));
        }
        self.silent_at_ns = self.silent_at_ns.min(now_ns() + patience_ns);
    }
}

pub(super) struct ClientThread {
    settings: DialSettings,
    shared: Arc<CacheClientShared>,
    mail: Receiver<ToConnection>,
    poller: Poller,
    link: Option<DaemonSocket>,
    /// Why requests fail at once, if they do.
    absence: Option<Error>,
    dial_at_ns: u64,
    requests: PendingRequests,
    /// The latest arena, which is kept for the next daemon to adopt.
    arena: Option<(Arc<MappedArena>, ArenaFiles)>,
    /// Those of earlier connections, which a daemon has yet to be told are done.
    old_writers: Vec<Arc<SlotWriter>>,
    pin_threads: Vec<JoinHandle<()>>,
}

impl ClientThread {
    pub(super) fn new(
        settings: DialSettings,
        shared: Arc<CacheClientShared>,
        mail: Receiver<ToConnection>,
    ) -> Result<Self> {
        let poller = Poller::new()?;
        poller.add(&shared.waker, WAKER_KEY, Interest::IN)?;
        Ok(Self {
            settings,
            shared,
            mail,
            poller,
            link: None,
            absence: None,
            dial_at_ns: 0,
            requests: PendingRequests::default(),
            arena: None,
            old_writers: Vec::new(),
            pin_threads: Vec::new(),
        })
    }

    pub(super) fn run(mut self) {
        let mut buffer = vec![0; MAX_MESSAGE_BYTES];
        loop {
            let has_users = self.shared.has_users();
            if self.link.is_none() && has_users && self.dial_at_ns <= now_ns() {
                self.dial();
            }
            // Replies come first, so that no request is sent to a daemon that has gone, and a process that was itself
            // stopped does not take its daemon for silent.
            if let Err(cause) = self.receive(&mut buffer) {
                self.disconnect(cause);
            }
            let has_reports = self.read_mail();
            self.check_silence();
            if !has_users && self.mail.is_empty() && self.say_goodbye() {
                break;
            }
            if let Err(cause) = self.send() {
                self.disconnect(cause);
            }
            self.sleep(has_reports);
        }
        let pin_threads = std::mem::take(&mut self.pin_threads);
        drop(self);
        // A panic there has been reported already.
        pin_threads.into_iter().for_each(|thread| drop(thread.join()));
    }

    fn sleep(&mut self, has_reports: bool) {
        let due_ns = self.link.as_ref().map_or(self.dial_at_ns, |link| link.ping_at_ns.min(link.silent_at_ns));
        // SeqCst: see `report`.
        self.shared.sleeps_long.store(!has_reports, Ordering::SeqCst);
        let due_ns = match (self.mail.is_empty(), has_reports) {
            (false, _) => 0,
            (true, true) => due_ns.min(now_ns() + REPORT_PERIOD_NS),
            (true, false) => due_ns,
        };
        if self.poller.ready(due_ns).contains(&WAKER_KEY) {
            self.shared.waker.clear();
        }
    }

    fn dial(&mut self) {
        match self.connect() {
            Ok(link) => {
                (self.link, self.absence) = (Some(link), None);
                self.shared.set_daemon(DaemonState::Awaited);
            }
            Err(cause) => self.disconnect(cause),
        }
    }

    fn connect(&self) -> Result<DaemonSocket> {
        let DialSettings { socket: path, allowed_users, wants_arena, .. } = &self.settings;
        let socket = dial(path)?;
        check_peer_user(&socket, allowed_users, |user| format!("have the cache's client allow user {user}"))?;
        let files = self.arena.as_ref().map(|(_, files)| files.as_fds());
        let hello = CacheRequest::Hello { wants_arena: *wants_arena }.encode(CONNECTION_ID);
        match socket.send(&hello, files.as_ref().map_or(&[], |files| files)) {
            // A daemon that has refused us already has left its reason to be read.
            Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => {}
            Err(cause) => return Err(Error::system("greet the cache's daemon", cause)),
        }
        self.poller.add(&socket, SOCKET_KEY, Interest::IN)?;
        Ok(DaemonSocket {
            socket,
            out: PacketQueue::new(),
            waits_for_room: false,
            directory: None,
            access: None,
            abandoned: VecDeque::new(),
            ping_at_ns: NEVER,
            silent_at_ns: now_ns() + ADOPTION_WAIT_NS + MAX_SILENCE_NS,
            is_closing: false,
        })
    }

    fn disconnect(&mut self, cause: Error) {
        if let Some(link) = self.link.take() {
            self.poller.remove(&link.socket);
            self.old_writers.extend(link.abandoned.into_iter().chain(link.access.map(|access| access.writer)));
        }
        let is_gone = cause.kind() == ErrorKind::PeerGone;
        self.set_absent(if is_gone { Error::new(ErrorKind::Unreachable, cause.to_string()) } else { cause.clone() });
        self.requests.disconnect(&cause);
        self.dial_at_ns = now_ns() + REDIAL_PERIOD_NS;
    }

    fn set_absent(&mut self, cause: Error) {
        self.shared.set_daemon(DaemonState::Absent(cause.clone()));
        self.absence = Some(cause);
    }

    fn gone(&self) -> Error {
        Error::new(ErrorKind::PeerGone, format!("the cache's daemon at {:?} has gone", self.settings.socket))
    }

    /// Says whether a look-up was reported.
    fn read_mail(&mut self) -> bool {
        let (mut has_reports, mut nowhere) = (false, PacketQueue::new());
        for _ in 0..MAX_MESSAGES_PER_TURN {
            let Ok(mail) = self.mail.try_recv() else { break };
            let has_link = self.link.is_some();
            let greeted = self.link.as_mut().filter(|link| link.directory.is_some());
            match (mail, greeted) {
                (ToConnection::Ask(record, lane), _) => {
                    let id = record.id;
                    self.requests.add(record, lane);
                    self.absence.iter().for_each(|cause| self.requests.fail(id, cause));
                }
                (ToConnection::Publish(id, lane), link) => {
                    self.requests.publish(id, lane, link.map_or(&mut nowhere, |link| &mut link.out));
                    self.absence.iter().for_each(|cause| self.requests.fail(id, cause));
                }
                (ToConnection::End(id), link) => self.requests.end(id, link.map_or(&mut nowhere, |link| &mut link.out)),
                (ToConnection::TimedOut, Some(link)) => link.ping(MAX_SUSPECT_SILENCE_NS),
                (ToConnection::LookedUp(LookupReport { namespace, hits, misses, last_hit }), Some(link)) => {
                    has_reports = true;
                    if link.out.len() < MAX_QUEUED_REPORTS {
                        let report = CacheRequest::LookedUp { namespace: &namespace, hits, misses, last_hit };
                        link.out.push_back(report.encode(CONNECTION_ID));
                    }
                }
                (ToConnection::Dial(_asker), _) if !has_link => self.dial(),
                (ToConnection::TimedOut | ToConnection::LookedUp(_) | ToConnection::Dial(_), _) => {}
            }
        }
        has_reports
    }

    fn receive(&mut self, buffer: &mut [u8]) -> Result<()> {
        for _ in 0..MAX_MESSAGES_PER_TURN {
            let Some(link) = &mut self.link else { break };
            let (len, fds) = match link.socket.receive(buffer) {
                Err(Errno::AGAIN) => break,
                // The reset is reported once, ahead of what the daemon had sent.
                Err(Errno::CONNRESET) => continue,
                Ok((0, _)) => return Err(self.gone()),
                Err(cause) => return Err(Error::system("hear from the cache's daemon", cause)),
                Ok(received) => received,
            };
            let (id, reply) = CacheReply::decode(&buffer[..len])?;
            let is_greeted = link.directory.is_some();
            match link.is_closing {
                true if id == LAST_PING_ID => return Err(closed()),
                true => continue,
                false => {}
            }
            (link.ping_at_ns, link.silent_at_ns) = (now_ns() + PING_PERIOD_NS, NEVER);
            match reply {
                CacheReply::Failed { kind, reason } if id <= CONNECTION_ID => {
                    return Err(Error::new(kind, crate::threads::printable(reason)));
                }
                CacheReply::Welcome(welcome) if !is_greeted => self.on_welcome(welcome, fds)?,
                _ if !is_greeted => {
                    return Err(Error::fixed(ErrorKind::Protocol, "the cache's daemon sent no greeting"));
                }
                CacheReply::Done if id == ABANDON_PING_ID => drop(link.abandoned.pop_front()),
                _ => self.requests.on_reply(id, &reply)?,
            }
            if self.absence.take().is_some() | !is_greeted
                && let Some(DaemonSocket { directory: Some(directory), access, .. }) = &self.link
            {
                let arena = access.as_ref().map(|access| access.arena.clone());
                self.shared.set_daemon(DaemonState::Answers { directory: directory.clone(), arena });
            }
        }
        Ok(())
    }

    fn on_welcome(&mut self, welcome: Welcome, mut fds: Vec<Fd>) -> Result<()> {
        let lacks_files = || Error::fixed(ErrorKind::Protocol, "the greeting of the cache's daemon lacks its files");
        let arena_fds = fds.split_off(fds.len().min(1));
        let directory = Directory::join(fds.first().ok_or_else(lacks_files)?.as_fd())?;
        let access = match self.settings.wants_arena {
            true => Some(self.take_arena(welcome, ArenaFiles::from_fds(arena_fds).ok_or_else(lacks_files)?)?),
            false => None,
        };
        if let Some(link) = &mut self.link {
            (link.directory, link.access) = (Some(Arc::new(directory)), access);
        }
        Ok(())
    }

    /// Keeps the mapping, and its pins, if the daemon has adopted the arena.
    fn take_arena(&mut self, welcome: Welcome, files: ArenaFiles) -> Result<ArenaAccess> {
        let headers = Fd::create(|| files.headers.as_fd().try_clone_to_owned())
            .map_err(|cause| Error::system("keep the cache's arena", cause))?;
        let arena = match self.arena.take_if(|(arena, _)| arena.get().id() == welcome.arena_id) {
            Some((arena, _)) => arena,
            None => {
                let (arena, shared) = (Arena::join(&files)?, self.shared.clone());
                let DialSettings { gpu, cores, .. } = &self.settings;
                let (arena, thread) = MappedArena::start(arena, *gpu, cores, move || shared.on_pinning_ended())?;
                self.pin_threads.retain(|thread| !thread.is_finished());
                self.pin_threads.push(thread);
                Arc::new(arena)
            }
        };
        self.arena = Some((arena.clone(), files));
        Ok(ArenaAccess { arena, writer: Arc::new(SlotWriter { welcome, _headers: headers }) })
    }

    fn check_silence(&mut self) {
        let (Some(link), now_ns) = (&mut self.link, now_ns()) else { return };
        if link.ping_at_ns <= now_ns {
            link.ping(MAX_SILENCE_NS);
        } else if link.silent_at_ns <= now_ns {
            link.silent_at_ns = NEVER;
            let text = format!("the cache's daemon at {:?} does not answer", self.settings.socket);
            let cause = Error::new(ErrorKind::Unreachable, text);
            self.set_absent(cause.clone());
            self.requests.fail_awaited(&cause);
        }
    }

    fn send(&mut self) -> Result<()> {
        let Some(link) = &mut self.link else { return Ok(()) };
        if let Some(access) = &link.access {
            for drained in self.old_writers.extract_if(.., |writer| Arc::strong_count(writer) == 1) {
                link.out.extend([abandon(&drained), CacheRequest::Ping.encode(ABANDON_PING_ID)]);
                link.abandoned.push_back(drained);
            }
            self.requests.send_unsent(access, &mut link.out);
        }
        while let Some(packet) = link.out.front() {
            match link.socket.send(packet, &[]) {
                Err(Errno::AGAIN) => break,
                // The daemon has hung up, and reading will say why.
                Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => link.out.pop_front(),
                Err(cause) => return Err(Error::system("write to the cache's daemon", cause)),
            };
        }
        if link.waits_for_room == link.out.is_empty() {
            link.waits_for_room = !link.out.is_empty();
            let room = if link.waits_for_room { Interest::OUT } else { Interest::empty() };
            self.poller.change(&link.socket, SOCKET_KEY, Interest::IN | room)?;
        }
        Ok(())
    }

    /// Gives up what is reserved, now that nothing copies any more, and waits briefly for the daemon to have read that.
    /// It says whether the thread may end.
    fn say_goodbye(&mut self) -> bool {
        let Some(link) = self.link.as_mut().filter(|link| link.directory.is_some()) else { return true };
        if !link.is_closing {
            self.old_writers.extend(link.access.take().map(|access| access.writer));
            link.out.extend(self.old_writers.drain(..).map(|writer| abandon(&writer)));
            link.out.push_back(CacheRequest::Ping.encode(LAST_PING_ID));
            (link.is_closing, link.ping_at_ns) = (true, NEVER);
            (link.silent_at_ns, self.absence) = (now_ns() + MAX_SUSPECT_SILENCE_NS, None);
        }
        self.absence.is_some()
    }
}

fn abandon(writer: &SlotWriter) -> Vec<u8> {
    CacheRequest::Abandon { arena_id: writer.welcome.arena_id, writer: writer.welcome.writer }.encode(CONNECTION_ID)
}

impl Drop for ClientThread {
    /// Also after a panic, nobody waits for the thread or trusts its directory any more.
    fn drop(&mut self) {
        self.shared.set_daemon(DaemonState::Absent(closed()));
    }
}
