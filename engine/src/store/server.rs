//! The daemon's sockets: one thread, one epoll set, and nothing that blocks on a client.

use std::collections::HashMap;
use std::fmt;
use std::os::fd::AsFd;
use std::path::Path;

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SocketType};
use spinlane_ring::fork::Lineage;

use super::frame::FrameBuffer;
use super::limits::{MAX_CONNECTIONS, MAX_REQUEST_BYTES};
use super::lock::ClientId;
use super::service::{ResponseFrame, StoreService};
use super::{AllocationStore, Event, StoreConfig};
use crate::error::{Error, ErrorKind, Result};
use crate::net::{Acceptor, check_peer_user, listen_at_path};
use crate::sys::now_ns;
use crate::sys::poll::{Interest, Poller, wait_for};
use crate::sys::socket::{Socket, UnixListener};

const STOP_KEY: u64 = 0;
const LISTENER_KEY: u64 = 1;

/// How a daemon behaves.
#[derive(Clone, Debug, Default)]
pub struct ServerConfig {
    store: StoreConfig,
    allowed_users: Vec<u32>,
    keep_last_commit: bool,
}

impl ServerConfig {
    /// A default store, for this user alone.
    pub fn new() -> Self {
        Self::default()
    }

    /// The memory that it serves.
    pub fn store(self, store: StoreConfig) -> Self {
        Self { store, ..self }
    }

    /// Admits processes of this user too. They can read everything, and replace it.
    pub fn allow_user(mut self, user_id: u32) -> Self {
        self.allowed_users.push(user_id);
        self
    }

    /// Has a writer build beside the committed layout, which is then replaced only on commit. Readers and
    /// the writer do not wait for each other, and a reader keeps the layout on which it entered until it leaves.
    /// The capacity must hold them all.
    pub fn keep_last_commit(self, keep_last_commit: bool) -> Self {
        Self { keep_last_commit, ..self }
    }
}

struct ClientConnection {
    socket: Socket,
    received: FrameBuffer,
    /// The reply that is being sent, and how many of its bytes have gone. No request is read meanwhile,
    /// so a client that does not read costs one reply.
    reply: Option<(ResponseFrame, usize)>,
    /// Whether its request waits for the lock, or for memory.
    is_waiting: bool,
    interest: Interest,
}

/// The daemon. Dropping it removes its socket and lets go of every allocation.
pub struct Server {
    acceptor: Acceptor<UnixListener>,
    poller: Poller,
    service: StoreService,
    allowed_users: Vec<u32>,
    connections: HashMap<ClientId, ClientConnection>,
    last_client: ClientId,
    lineage: Lineage,
}

impl Server {
    /// Listens at `path`. It replaces a socket that nobody listens on, and nothing else.
    pub fn bind(path: impl AsRef<Path>, config: &ServerConfig) -> Result<Self> {
        // Listening comes before the driver is loaded, which takes a while: early clients then wait in the backlog.
        let listener = listen_at_path(SocketType::STREAM, path.as_ref(), !config.allowed_users.is_empty())?;
        let service = StoreService::new(AllocationStore::new(&config.store)?, config.keep_last_commit);
        Ok(Self {
            acceptor: Acceptor::new(listener, LISTENER_KEY),
            poller: Poller::new()?,
            service,
            allowed_users: config.allowed_users.clone(),
            connections: HashMap::new(),
            last_client: LISTENER_KEY,
            lineage: Lineage::current(),
        })
    }

    /// Serves on this thread until `stop` is readable, such as a signalfd, or a socket whose other
    /// end has closed. `observe` is told of each event that enters the history. Nobody is served
    /// meanwhile, so it must not wait, as a write to a full pipe does.
    pub fn run(mut self, stop: impl AsFd, mut observe: impl FnMut(&Event)) -> Result<()> {
        super::check_process(self.lineage)?;
        self.poller.add(&stop, STOP_KEY, Interest::IN)?;
        loop {
            let deadline_ns = self.service.deadline_ns().min(self.acceptor.watch(&self.poller));
            for key in self.poller.ready(deadline_ns) {
                match key {
                    STOP_KEY => return Ok(()),
                    LISTENER_KEY => self.accept(),
                    client => self.drive(client, ClientConnection::receive),
                }
            }
            while let Some((client, reply)) = self.next_due() {
                self.drive(client, |connection| {
                    (connection.reply, connection.is_waiting) = (Some((reply, 0)), false);
                    Ok(())
                });
            }
            self.service.unreported_events.drain(..).for_each(|event| observe(&event));
            self.service.free_replaced();
        }
    }

    fn next_due(&mut self) -> Option<(ClientId, ResponseFrame)> {
        let is_connected = |client| self.connections.get(&client).is_some_and(|connection| !connection.has_hung_up());
        self.service.next_due(now_ns(), is_connected)
    }

    fn accept(&mut self) {
        let Some(socket) = self.acceptor.accept(&self.poller) else { return };
        self.last_client += 1;
        match self.check_admission(&socket).and_then(|()| self.poller.add(&socket, self.last_client, Interest::IN)) {
            Ok(()) => {
                let (received, interest) = (FrameBuffer::default(), Interest::IN);
                let connection = ClientConnection { socket, received, reply: None, is_waiting: false, interest };
                self.connections.insert(self.last_client, connection);
            }
            Err(error) => {
                tracing::warn!(%error, "the store refused a connection");
                // The connection closes whether or not the client gets the reason.
                let _ = socket.send(&ResponseFrame::refusal(&error).frame, &[]);
            }
        }
    }

    fn check_admission(&self, socket: &Socket) -> Result<()> {
        let cure = |user| format!("the store does not admit user {user} unless it is started with --allow-user {user}");
        check_peer_user(socket, &self.allowed_users, cure)?;
        match self.connections.len() + 1 {
            ..=MAX_CONNECTIONS => Ok(()),
            count => Err(Error::limit(ErrorKind::Full, "the most connections to a store", count, MAX_CONNECTIONS)),
        }
    }

    /// Applies `start` to a connection, takes it as far as it goes, and closes it on any error.
    fn drive(&mut self, client: ClientId, start: impl FnOnce(&mut ClientConnection) -> Result<()>) {
        let Some(connection) = self.connections.get_mut(&client) else { return };
        let result = start(connection).and_then(|()| {
            let interest = connection.advance(client, &mut self.service)?;
            if std::mem::replace(&mut connection.interest, interest) == interest {
                return Ok(());
            }
            self.poller.change(&connection.socket, client, interest)
        });
        if let Err(error) = result {
            if !matches!(error.kind(), ErrorKind::PeerGone | ErrorKind::Closed) {
                tracing::warn!(%error, "the store closed a connection");
            }
            self.poller.remove(&connection.socket);
            self.connections.remove(&client);
            self.service.leave(client);
        }
    }
}

impl ClientConnection {
    /// Reads once, so that a busy client cannot keep the others waiting.
    fn receive(&mut self) -> Result<()> {
        if self.is_waiting {
            // Nothing but a hang-up is watched for, though the event may be from before the wait.
            return if self.has_hung_up() { Err(ErrorKind::PeerGone.into()) } else { Ok(()) };
        }
        if self.reply.is_none() {
            // With no room for descriptors, the kernel closes any that a client sends.
            match rustix::net::recv(&self.socket, self.received.space(), RecvFlags::DONTWAIT) {
                Ok((len @ 1.., _)) => self.received.filled(len),
                Err(Errno::AGAIN | Errno::INTR) => {}
                _ => return Err(ErrorKind::PeerGone.into()),
            }
        }
        Ok(())
    }

    /// Answers the requests that have arrived, and says what to wait for next.
    fn advance(&mut self, client: ClientId, service: &mut StoreService) -> Result<Interest> {
        while self.flush()? {
            if self.is_waiting {
                return Ok(Interest::empty());
            }
            let Some(body) = self.received.first(MAX_REQUEST_BYTES)? else { return Ok(Interest::IN) };
            self.reply = service.request(client, body, now_ns())?.map(|reply| (reply, 0));
            self.is_waiting = self.reply.is_none();
            self.received.consume(body.len());
        }
        Ok(Interest::OUT)
    }

    /// Whether the reply, if there is one, has gone.
    fn flush(&mut self) -> Result<bool> {
        let Some((reply, sent)) = &mut self.reply else { return Ok(true) };
        while *sent < reply.frame.len() {
            match self.socket.send_some(&reply.frame[*sent..], reply.fd.as_ref().map(AsFd::as_fd).as_slice()) {
                Ok(len) => (*sent, reply.fd) = (*sent + len, None),
                Err(Errno::AGAIN | Errno::INTR) => return Ok(false),
                Err(Errno::PIPE | Errno::CONNRESET) => return Err(ErrorKind::PeerGone.into()),
                Err(cause) => return Err(Error::system("answer a client", cause)),
            }
        }
        if reply.is_last {
            return Err(ErrorKind::Closed.into());
        }
        self.reply = None;
        Ok(true)
    }

    fn has_hung_up(&self) -> bool {
        wait_for(self.socket.as_fd(), PollFlags::empty(), 0)
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Server").field("connections", &self.connections.len()).finish_non_exhaustive()
    }
}
