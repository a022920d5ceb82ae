//! Making a connection. Each attempt has a thread of its own, since looking up a name can block
//! for longer than the control thread may.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::io::Errno;

use super::link::Link;
use super::stage::Stage;
use crate::error::{Error, ErrorKind, Result};
use crate::net;
use crate::rpc::Backend;
use crate::rpc::handshake::Greeting;
use crate::rpc::pipe::{Pipe, ShmPipe, TcpPipe};
use crate::rpc::socket::{Incoming, Socket};
use crate::rpc::wire::{Kind, violation};
use crate::sys::verbs::{Identity, QueuePair};
use crate::sys::{NEVER, now_ns, poll, socket, tcp};

/// How soon an attempt notices that it has been given up.
const CHECK_PERIOD_NS: u64 = 10_000_000;

/// One attempt. The lane keeps the time, and clears `is_wanted` when it has run out.
pub(super) struct Attempt<'a> {
    pub(super) stage: &'a Stage,
    pub(super) is_wanted: &'a AtomicBool,
}

impl Attempt<'_> {
    /// Returns the link, and how many calls the server takes at once.
    pub(super) fn run(&self) -> Result<(Link, u32)> {
        let Stage { url, service, limits, .. } = self.stage;
        let queue_pair =
            self.stage.domain.as_deref().map(|domain| Link::queue_pair(domain, limits.inflight)).transpose()?;
        let socket = match url.backend {
            Backend::SharedMemory => Socket::Unix(self.connect_unix()?),
            _ => Socket::Tcp(self.connect_tcp()?),
        };
        socket.check_user(&self.stage.allowed_users)?;
        let identity = queue_pair.as_ref().map_or_else(Identity::default, QueuePair::identity);
        let hello = Greeting::hello(service, &host_name(), url.backend, *limits, identity);
        let mut incoming = Incoming::default();
        let ack = self.shake_hands(&socket, &hello, &mut incoming).map_err(|error| match error.kind() {
            ErrorKind::PeerGone => Error::new(
                ErrorKind::PeerGone,
                format!("{url} closed without an answer; it may be at its connection limit"),
            ),
            _ => error,
        })?;
        let granted = ack.granted(url.backend, *limits)?;
        let link = match (socket, queue_pair) {
            (Socket::Tcp(socket), Some(queue_pair)) => {
                queue_pair.connect(&ack.identity())?;
                Link::over_rdma(queue_pair, socket, limits.inflight)
            }
            (Socket::Tcp(socket), None) => Link::over_pipe(Pipe::Tcp(TcpPipe::new(socket))),
            (Socket::Unix(socket), _) => {
                let memory = incoming.fds.first().ok_or_else(|| violation("the server sent no shared memory"))?;
                Link::over_pipe(Pipe::Shm(ShmPipe::for_client(socket, memory.as_fd())?))
            }
        };
        Ok((link, granted))
    }

    fn shake_hands(&self, socket: &Socket, hello: &Greeting, incoming: &mut Incoming) -> Result<Greeting> {
        socket.greet(hello, &[])?;
        loop {
            self.wait_readable(socket.as_fd())?;
            if let Some(ack) = socket.hear(incoming, Kind::HelloAck)? {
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
            match socket::Socket::connect(&self.stage.url.location()) {
                // Its backlog is full.
                Err(Errno::AGAIN) => std::thread::sleep(Duration::from_nanos(CHECK_PERIOD_NS)),
                connected => return connected.map_err(|cause| self.cannot_connect(cause)),
            }
            self.check_wanted()?;
        }
    }

    fn connect_tcp(&self) -> Result<tcp::TcpStream> {
        let url = &self.stage.url;
        net::dial(&url.host_port().resolve()?, url.bind, NEVER, || self.check_wanted().is_ok())
            .map_err(|cause| self.cannot_connect(cause))
    }

    fn cannot_connect(&self, cause: Errno) -> Error {
        let url = &self.stage.url;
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
