//! Making a connection. Each attempt has a thread of its own, since looking up a name can block
//! for longer than the control thread may.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::io::Errno;

use super::link::ClientLink;
use super::shared::ClientShared;
use crate::error::{Error, ErrorKind, Result};
use crate::net;
use crate::rpc::Backend;
use crate::rpc::handshake::Greeting;
use crate::rpc::pipe::{Pipe, ShmPipe, TcpPipe};
use crate::rpc::socket::{HandshakeSocket, PartialGreeting};
use crate::rpc::wire::{MessageKind, violation};
use crate::sys::verbs::{QueuePair, QueuePairAddress};
use crate::sys::{NEVER, now_ns, poll, socket, tcp};

/// How soon an attempt notices that it has been given up.
const CHECK_PERIOD_NS: u64 = 10_000_000;

/// One attempt. The lane keeps the time, and clears `is_wanted` when it has run out.
pub(super) struct ConnectAttempt<'a> {
    pub(super) shared: &'a Arc<ClientShared>,
    pub(super) is_wanted: &'a AtomicBool,
}

impl ConnectAttempt<'_> {
    /// Returns the link, and how many calls the server takes at once.
    pub(super) fn run(&self) -> Result<(ClientLink, u32)> {
        let ClientShared { url, service, limits, .. } = &**self.shared;
        let queue_pair =
            self.shared.domain.as_deref().map(|domain| ClientLink::queue_pair(domain, limits.inflight)).transpose()?;
        let socket = match url.backend {
            Backend::SharedMemory => HandshakeSocket::Unix(self.connect_unix()?),
            _ => HandshakeSocket::Tcp(self.connect_tcp()?),
        };
        socket.check_user(&self.shared.allowed_users)?;
        let address = queue_pair.as_ref().map_or_else(QueuePairAddress::default, QueuePair::address);
        let hello = Greeting::hello(service, &host_name(), url.backend, *limits, address);
        let mut partial = PartialGreeting::default();
        let ack = self.shake_hands(&socket, &hello, &mut partial).map_err(|error| match error.kind() {
            ErrorKind::PeerGone => Error::new(
                ErrorKind::PeerGone,
                format!("{url} closed without an answer; it may be at its connection limit"),
            ),
            _ => error,
        })?;
        let granted = ack.granted(url.backend, *limits)?;
        let link = match (socket, queue_pair) {
            (HandshakeSocket::Tcp(socket), Some(queue_pair)) => {
                queue_pair.connect(&ack.queue_pair())?;
                ClientLink::over_rdma(queue_pair, socket, self.shared.clone())
            }
            (HandshakeSocket::Tcp(socket), None) => ClientLink::over_pipe(Pipe::Tcp(TcpPipe::new(socket))),
            (HandshakeSocket::Unix(socket), _) => {
                let memory = partial.fds.first().ok_or_else(|| violation("the server sent no shared memory"))?;
                ClientLink::over_pipe(Pipe::Shm(ShmPipe::for_client(socket, memory.as_fd())?))
            }
        };
        Ok((link, granted))
    }

    fn shake_hands(
        &self,
        socket: &HandshakeSocket,
        hello: &Greeting,
        partial: &mut PartialGreeting,
    ) -> Result<Greeting> {
        socket.send_greeting(hello, &[])?;
        loop {
            self.wait_readable(socket.as_fd())?;
            if let Some(ack) = socket.receive_greeting(partial, MessageKind::HelloAck)? {
                return Ok(ack);
            }
        }
    }

    fn check_wanted(&self) -> Result<()> {
        // Relaxed: the flag publishes nothing.
        if self.is_wanted.load(Ordering::Relaxed) { Ok(()) } else { Err(ErrorKind::Cancelled.into()) }
    }

    fn wait_readable(&self, fd: BorrowedFd<'_>) -> Result<()> {
        while !poll::wait_for(fd, PollFlags::IN, now_ns() + CHECK_PERIOD_NS) {
            self.check_wanted()?;
        }
        self.check_wanted()
    }

    fn connect_unix(&self) -> Result<socket::Socket> {
        loop {
            match socket::Socket::connect(&self.shared.url.location()) {
                // Its backlog is full.
                Err(Errno::AGAIN) => std::thread::sleep(Duration::from_nanos(CHECK_PERIOD_NS)),
                connected => return connected.map_err(|cause| self.cannot_connect(cause)),
            }
            self.check_wanted()?;
        }
    }

    fn connect_tcp(&self) -> Result<tcp::TcpStream> {
        let url = &self.shared.url;
        net::dial(&url.host_port().resolve()?, url.bind, NEVER, || self.check_wanted().is_ok())
            .map_err(|cause| self.cannot_connect(cause))
    }

    fn cannot_connect(&self, cause: Errno) -> Error {
        let url = &self.shared.url;
        match (cause, url.bind) {
            (Errno::ADDRNOTAVAIL, Some(local)) => Error::invalid(format!("{local} is not an address of this host")),
            (Errno::AFNOSUPPORT, Some(local)) => {
                Error::invalid(format!("{url} has no address of the family of {local}"))
            }
            (Errno::CONNREFUSED | Errno::NOENT, _) => {
                Error::new(ErrorKind::Unreachable, format!("nothing listens at {url}"))
            }
            (Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::NETUNREACH | Errno::CONNRESET, _) => {
                Error::new(ErrorKind::Unreachable, format!("cannot reach {url}: {cause}"))
            }
            _ => Error::system(format_args!("connect to {url}"), cause),
        }
    }
}

fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}
