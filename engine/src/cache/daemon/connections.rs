//! The daemon's sockets. Nothing here blocks on a client.

use std::collections::{HashMap, VecDeque};
use std::os::fd::AsFd;
use std::path::Path;

use rustix::io::Errno;
use rustix::net::SocketType;
use spinlane_ring::fork::Fd;

use crate::cache::limits::{MAX_CONNECTIONS, MAX_MESSAGE_BYTES};
use crate::cache::wire::CacheReply;
use crate::error::{Error, ErrorKind, Result};
use crate::net::{Acceptor, check_peer_user, listen_at_path};
use crate::sys::poll::{Interest, Poller};
use crate::sys::socket::{Socket, UnixListener};

/// A connection's key in the poller. None is used twice.
pub(super) type ConnectionId = u64;

pub(super) const LISTENER_KEY: u64 = 0;
/// Lower keys are for the daemon's other descriptors.
const FIRST_CONNECTION: ConnectionId = 16;

/// A message with the files that ride on it.
pub(super) struct CachePacket {
    pub(super) bytes: Vec<u8>,
    pub(super) files: Vec<Fd>,
}

impl CachePacket {
    pub(super) fn reply(id: u64, reply: CacheReply<'_>) -> Self {
        Self { bytes: reply.encode(id), files: Vec::new() }
    }

    pub(super) fn failure(id: u64, error: &Error) -> Self {
        Self::reply(id, CacheReply::Failed { kind: error.kind(), reason: &error.to_string() })
    }
}

struct CacheConnection {
    socket: Socket,
    /// No request is read while any is here, so a client that does not read costs only the replies that it was owed.
    unsent: VecDeque<CachePacket>,
    interest: Interest,
}

pub(super) struct CacheConnections {
    pub(super) poller: Poller,
    acceptor: Acceptor<UnixListener>,
    allowed_users: Vec<u32>,
    connections: HashMap<ConnectionId, CacheConnection>,
    next_id: ConnectionId,
    buffer: Vec<u8>,
    /// A refused client dials ten times a second, so only a new reason is logged.
    last_warning: Option<Error>,
}

impl CacheConnections {
    pub(super) fn listen(path: &Path, allowed_users: &[u32]) -> Result<Self> {
        let listener = listen_at_path(SocketType::SEQPACKET, path, !allowed_users.is_empty())?;
        Ok(Self {
            poller: Poller::new()?,
            acceptor: Acceptor::new(listener, LISTENER_KEY),
            allowed_users: allowed_users.into(),
            connections: HashMap::new(),
            next_id: FIRST_CONNECTION,
            buffer: vec![0; MAX_MESSAGE_BYTES],
            last_warning: None,
        })
    }

    /// Leaves the socket's file behind, which tells the next daemon to wait for an arena.
    pub(super) fn keep_file(&mut self) {
        self.acceptor.listener_mut().keep_file();
    }

    /// Waits until the deadline for descriptors to be ready, accepts a new connection, and gives the other keys.
    pub(super) fn wait(&mut self, deadline_ns: u64) -> impl Iterator<Item = u64> + use<> {
        let keys = self.poller.ready(deadline_ns.min(self.acceptor.watch(&self.poller)));
        if keys.contains(&LISTENER_KEY) {
            self.accept();
        }
        keys.into_iter().filter(|&key| key != LISTENER_KEY)
    }

    pub(super) fn socket(&self, id: ConnectionId) -> Option<&Socket> {
        self.connections.get(&id).map(|connection| &connection.socket)
    }

    /// The next request, once the connection's replies have gone. After an error the caller closes the connection.
    pub(super) fn receive(&mut self, id: ConnectionId) -> Result<Option<CachePacket>> {
        let Some(connection) = self.connections.get_mut(&id) else { return Ok(None) };
        connection.flush(&self.poller, id)?;
        if !connection.unsent.is_empty() {
            return Ok(None);
        }
        match connection.socket.receive_parts(&mut self.buffer) {
            Ok((0, _)) => Err(ErrorKind::PeerGone.into()),
            // Without room for the descriptors, an earlier arena is lost and nothing else.
            Ok((len, files)) => {
                Ok(Some(CachePacket { bytes: self.buffer[..len].into(), files: files.unwrap_or_default() }))
            }
            // A client that has closed with replies unread gives a reset first, and then its last requests.
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNRESET) => Ok(None),
            Err(cause) => Err(Error::system("read a request", cause)),
        }
    }

    /// After an error the caller closes the connection.
    pub(super) fn send(&mut self, id: ConnectionId, packet: CachePacket) -> Result<()> {
        let Some(connection) = self.connections.get_mut(&id) else { return Ok(()) };
        connection.unsent.push_back(packet);
        connection.flush(&self.poller, id)
    }

    /// Tells the client why, unless it has gone.
    pub(super) fn close(&mut self, id: ConnectionId, reason: Error) {
        let Some(connection) = self.connections.remove(&id) else { return };
        self.poller.remove(&connection.socket);
        if reason.kind() != ErrorKind::PeerGone {
            self.turn_away(&connection.socket, reason);
        }
    }

    fn accept(&mut self) {
        let Some(socket) = self.acceptor.accept(&self.poller) else { return };
        match self.check_admission(&socket).and_then(|()| self.poller.add(&socket, self.next_id, Interest::IN)) {
            Ok(()) => {
                let connection = CacheConnection { socket, unsent: VecDeque::new(), interest: Interest::IN };
                self.connections.insert(self.next_id, connection);
                self.next_id += 1;
            }
            Err(error) => self.turn_away(&socket, error),
        }
    }

    fn check_admission(&self, socket: &Socket) -> Result<()> {
        let cure = |user| format!("the cache does not admit user {user} unless it is started with --allow-user {user}");
        check_peer_user(socket, &self.allowed_users, cure)?;
        match self.connections.len() + 1 {
            ..=MAX_CONNECTIONS => Ok(()),
            count => Err(Error::limit(ErrorKind::Full, "the most connections to a cache", count, MAX_CONNECTIONS)),
        }
    }

    fn turn_away(&mut self, socket: &Socket, error: Error) {
        // The connection closes whether or not the client gets the reason.
        let _ = socket.send(&CachePacket::failure(0, &error).bytes, &[]);
        if self.last_warning.as_ref() != Some(&error) {
            tracing::warn!(%error, "the cache closed a connection");
            self.last_warning = Some(error);
        }
    }
}

impl CacheConnection {
    fn flush(&mut self, poller: &Poller, id: ConnectionId) -> Result<()> {
        while let Some(packet) = self.unsent.front() {
            match self.socket.send(&packet.bytes, &Vec::from_iter(packet.files.iter().map(Fd::as_fd))) {
                // A client that has closed may have left requests, such as one that gives its reservations up.
                Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => self.unsent.pop_front(),
                Err(Errno::AGAIN | Errno::INTR) => break,
                Err(cause) => return Err(Error::system("answer a client", cause)),
            };
        }
        let interest = if self.unsent.is_empty() { Interest::IN } else { Interest::OUT };
        if std::mem::replace(&mut self.interest, interest) == interest {
            return Ok(());
        }
        poller.change(&self.socket, id, interest)
    }
}
